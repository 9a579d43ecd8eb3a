//! Describes exchanges as Topics.

use std::collections::HashSet;

use queueside_crds::dialects::rabbitmq::{ALTERNATE_EXCHANGE_ARGUMENT, INTERNAL_KEY, get_built_in_routing};
use queueside_crds::names::{derive_built_in_dead_letter_queue_name, derive_dead_letter_queue_name};
use queueside_crds::spec::DeadLettering;

use super::is_derived;
use super::queues::{get_default_dead_letter_queue, is_default_queue};
use crate::provision::rabbitmq::effective::EffectiveSettings;
use crate::provision::rabbitmq::exchange::{find_routing, get_alternate_exchange, get_alternate_from_policy};
use crate::provision::rabbitmq::keys::{ALTERNATE_EXCHANGE, DEAD_LETTER_EXCHANGE_KEY};
use crate::provision::rabbitmq::observed::{DestinationType, Exchange, ObservedState};
use crate::provision::{ImportListing, ImportableDestination};

/// Adds every exchange of `observed` to one of the lists of `listing`, whose queues have been added.
pub fn add_exchanges(observed: &ObservedState, listing: &mut ImportListing) {
    let referenced_names = list_referenced_names(observed);
    let default_queues: HashSet<String> = listing
        .destinations
        .iter()
        .filter_map(get_default_dead_letter_queue)
        .collect();
    let imported_queues: HashSet<String> = listing
        .destinations
        .iter()
        .map(|queue| queue.name.clone())
        .collect();
    for exchange in observed.exchanges.values() {
        let name = exchange.name.as_str();
        let is_used = referenced_names.contains(name)
            || observed.iter_bindings_from(name).next().is_some()
            || observed
                .iter_bindings_to(DestinationType::Exchange, name)
                .next()
                .is_some();
        if name.is_empty() || is_derived(name) || (name.starts_with("amq.") && !is_used) {
            continue;
        }
        match describe_exchange(observed, exchange) {
            Ok(mut topic) => {
                let queue = format_dead_letter_queue_name(name);
                if !default_queues.contains(&queue) && !imported_queues.contains(name) {
                    if is_default_queue(observed, &queue) {
                        topic.dead_lettering = DeadLettering::Queue;
                    } else if imported_queues.contains(&queue) {
                        // That queue can have a Queue only as this Topic's `deadLetterQueue`.
                        topic.dead_lettering = DeadLettering::Queue;
                        topic.dead_letter_queue = Some(queue);
                    }
                }
                listing.destinations.push(topic);
                for argument in exchange.arguments.keys().filter(|key| *key != ALTERNATE_EXCHANGE) {
                    let reason = "a Topic cannot set it, and it stays on the exchange";
                    listing.skip("setting", format!("{argument} of exchange {name}"), reason);
                }
            }
            Err(reason) => listing.skip("exchange", name, reason),
        }
    }
}

/// Lists the dead-letter exchanges and the alternate exchanges.
fn list_referenced_names(observed: &ObservedState) -> HashSet<String> {
    let dead_letter_exchanges = observed.queues.values().filter_map(|queue| {
        let effective = EffectiveSettings::from_queue(observed, queue).ok()?;
        effective.get_text(DEAD_LETTER_EXCHANGE_KEY).map(str::to_owned)
    });
    let alternates =
        (observed.exchanges.values()).filter_map(|exchange| get_alternate_exchange(observed, exchange));
    dead_letter_exchanges
        .chain(alternates.map(str::to_owned))
        .collect()
}

fn format_dead_letter_queue_name(topic: &str) -> String {
    match get_built_in_routing(topic) {
        Some(_) => derive_built_in_dead_letter_queue_name(topic),
        None => derive_dead_letter_queue_name(topic),
    }
}

fn describe_exchange(observed: &ObservedState, exchange: &Exchange) -> Result<ImportableDestination, String> {
    let Exchange {
        name, exchange_type, ..
    } = exchange;
    let routing = find_routing(exchange_type)
        .ok_or_else(|| format!("its type {exchange_type} has no equivalent in a Topic's routing"))?;
    if !exchange.durable {
        return Err("it is not durable, so a restart of the broker deletes it".into());
    }
    if exchange.auto_delete {
        return Err("it is auto-delete, so the broker deletes it with its last binding".into());
    }
    if name.starts_with("amq.") && get_built_in_routing(name).is_none() {
        return Err("it carries the broker's own messages".into());
    }
    let mut topic = ImportableDestination {
        name: name.clone(),
        routing: Some(routing),
        dead_lettering: DeadLettering::Never,
        ..ImportableDestination::default()
    };
    let native = &mut topic.settings.native;
    if exchange.internal {
        native.insert(INTERNAL_KEY.into(), true.into());
    }
    if let Some(alternate) = exchange.arguments.get(ALTERNATE_EXCHANGE) {
        native.insert(ALTERNATE_EXCHANGE_ARGUMENT.into(), alternate.clone());
    } else if let Some(alternate) = get_alternate_from_policy(observed, name) {
        native.insert(ALTERNATE_EXCHANGE.into(), alternate.clone());
    }
    Ok(topic)
}
