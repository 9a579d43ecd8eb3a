//! Describes queues as Queues.
//!
//! Lossy behavior becomes an explicit field, such as `whenFull: DropOldest` or `messageTTL`. An operator policy's
//! values are not copied: they are the administrator's, and a spec cannot change them. Each spec is planned, and a
//! queue that would be refused is skipped with that refusal.

use queueside_crds::dialects::rabbitmq::{DEAD_LETTER_EXCHANGE, REJECT_AND_DEAD_LETTER, format_policy_name};
use queueside_crds::model::{DeadLetters, Settings};
use queueside_crds::names::derive_dead_letter_queue_name;
use queueside_crds::spec::{self, DeadLettering, Risk, WhenFull};
use queueside_crds::units::{ByteSize, DurationSpec};
use serde_json::{Value, json};

use super::is_derived;
use crate::provision::desired::DesiredState;
use crate::provision::rabbitmq::effective::EffectiveSettings;
use crate::provision::rabbitmq::keys::{
    self, DEAD_LETTER_EXCHANGE_KEY, DEAD_LETTER_ROUTING_KEY, DEAD_LETTER_STRATEGY, DELIVERY_LIMIT, Impact,
    MAX_LENGTH, MAX_LENGTH_BYTES, MESSAGE_TTL, OVERFLOW, QUEUE_TYPE, SINGLE_ACTIVE_CONSUMER,
};
use crate::provision::rabbitmq::observed::{Arguments, DestinationType, ObservedState, Queue, QueueType};
use crate::provision::rabbitmq::queue::{
    MANAGED_KEY, QueueRequest, Scope, describe_unadoptable, has_managed_arguments, plan_queue,
};
use crate::provision::rabbitmq::routing::{Cause, list_reachable_targets, trace_dead_letters};
use crate::provision::rabbitmq::safety::{PlanContext, QueueRole, uses_managed_route};
use crate::provision::{ImportListing, ImportableDestination};

/// The highest `maxDeliveries` of a spec.
const MAX_DELIVERIES: u32 = 1000;

/// Adds every queue of `observed` to one of the lists of `listing`.
pub fn add_queues(observed: &ObservedState, listing: &mut ImportListing) {
    // The Broker's `allowUnsafe` decides about an operator policy, and `plan` lists its refusals.
    let desired = DesiredState {
        allowed_risks: [Risk::OperatorPolicy].into(),
        ..DesiredState::default()
    };
    let context = PlanContext {
        desired: &desired,
        observed,
    };
    for queue in observed.queues.values().filter(|queue| !is_derived(&queue.name)) {
        match describe_queue(context, queue, DeadLettering::Queue) {
            Ok(destination) => {
                skip_undescribed_settings(observed, queue, listing);
                listing.destinations.push(destination);
            }
            Err(reason) => {
                let is_stream = queue.arguments.get("x-queue-type") == Some(&json!("stream"));
                listing.skip(if is_stream { "stream" } else { "queue" }, &queue.name, reason);
            }
        }
    }
}

/// Returns the name of the dead-letter queue that belongs to `destination`, if it has one.
pub fn get_default_dead_letter_queue(destination: &ImportableDestination) -> Option<String> {
    (destination.dead_lettering == DeadLettering::Queue && destination.dead_letter_queue.is_none())
        .then(|| derive_dead_letter_queue_name(&destination.name))
}

/// With `DeadLettering::Queue` as the `preference`, a foreign route becomes `deadLetterQueue` where it can.
fn describe_queue(
    context: PlanContext<'_>,
    queue: &Queue,
    preference: DeadLettering,
) -> Result<ImportableDestination, String> {
    let observed = context.observed;
    let name = &queue.name;
    if let Some(description) = describe_unadoptable(queue) {
        return Err(format!("a Queue cannot adopt {description}"));
    }
    let effective = EffectiveSettings::from_queue(observed, queue).map_err(|error| error.message)?;
    let mut settings = describe_settings(observed, queue, &effective);
    let managed_binding = observed.get_bindings_with_key(DEAD_LETTER_EXCHANGE, name).first();
    let dead_letters = match managed_binding.filter(|_| uses_managed_route(&effective)) {
        Some(binding)
            if binding.destination == derive_dead_letter_queue_name(name)
                && is_default_queue(observed, &binding.destination) =>
        {
            DeadLetters::Own(binding.destination.clone())
        }
        Some(binding) => DeadLetters::Shared(binding.destination.clone()),
        None if uses_managed_route(&effective) => DeadLetters::Never,
        None => {
            settings.native.extend(describe_route_settings(&effective));
            let has_route = trace_dead_letters(observed, name, &effective, Cause::Rejection).is_ok();
            let target = (preference == DeadLettering::Queue)
                .then(|| select_dead_letter_queue(context, name, &effective, has_route));
            match target.flatten() {
                Some(target) => DeadLetters::Shared(target),
                None if has_route => DeadLetters::Broker,
                None => DeadLetters::Never,
            }
        }
    };

    let queue_type = (queue.queue_type == QueueType::Classic).then_some(spec::QueueType::Classic);
    let request = QueueRequest {
        name,
        role: QueueRole::Primary(&settings, &dead_letters),
        queue_type,
        is_consumed: false,
    };
    let plan = plan_queue(context, request, Scope::Spec).map_err(|error| error.message)?;
    if let Some(error) = plan.spec_error.or(plan.violation) {
        if matches!(dead_letters, DeadLetters::Shared(_)) && !uses_managed_route(&effective) {
            return describe_queue(context, queue, DeadLettering::Broker);
        }
        return Err(error.message);
    }
    // The broker dead-letters a message on the return after its limit, and a sidecar must not do so earlier.
    let max_deliveries = effective
        .get(DELIVERY_LIMIT)
        .filter(|_| {
            queue_type.is_none() && dead_letters != DeadLetters::Never && !uses_managed_route(&effective)
        })
        .and_then(|limit| u32::try_from(limit.value.as_u64()?).ok())
        .map(|limit| limit.saturating_add(1).min(MAX_DELIVERIES));
    let (dead_lettering, dead_letter_queue) = match dead_letters {
        DeadLetters::Own(_) => (DeadLettering::Queue, None),
        DeadLetters::Shared(target) => (DeadLettering::Queue, Some(target)),
        DeadLetters::Broker => (DeadLettering::Broker, None),
        DeadLetters::Never => (DeadLettering::Never, None),
    };
    Ok(ImportableDestination {
        name: name.clone(),
        queue_type,
        settings,
        max_deliveries,
        dead_lettering,
        dead_letter_queue,
        ..ImportableDestination::default()
    })
}

/// Whether the queue `name` is as the operator creates a default dead-letter queue. One that is not has a spec.
pub fn is_default_queue(observed: &ObservedState, name: &str) -> bool {
    let Some(queue) = observed.queues.get(name) else {
        return false;
    };
    let has_default_settings = |effective: EffectiveSettings<'_>| {
        has_managed_arguments(&effective)
            && queue.queue_type == QueueType::Quorum
            && [
                DEAD_LETTER_EXCHANGE_KEY,
                MESSAGE_TTL,
                MAX_LENGTH,
                MAX_LENGTH_BYTES,
            ]
            .into_iter()
            .all(|key| effective.get_without_operator_policy(key).is_none())
    };
    let mut bindings = observed.iter_bindings_to(DestinationType::Queue, name);
    EffectiveSettings::from_queue(observed, queue).is_ok_and(has_default_settings)
        && bindings.all(|binding| is_derived(&binding.source))
}

/// Returns the queue that the `deadLetterQueue` of the queue `name` should name. That is `NAME.dlq`, which can have
/// a Queue only in this way. If the route works for every key, it is else the only target, if dead letters stay in it.
fn select_dead_letter_queue(
    context: PlanContext<'_>,
    name: &str,
    effective: &EffectiveSettings<'_>,
    has_route: bool,
) -> Option<String> {
    let observed = context.observed;
    let mut targets = list_reachable_targets(observed, name, effective);
    let is_final = |target: &String| {
        let effective = observed
            .queues
            .get(target)
            .map(|queue| EffectiveSettings::from_queue(observed, queue));
        matches!(effective, Some(Ok(effective)) if effective.get(DEAD_LETTER_EXCHANGE_KEY).is_none())
    };
    let target = match targets.take(&derive_dead_letter_queue_name(name)) {
        Some(target) => target,
        None => targets
            .pop_first()
            .filter(|target| has_route && targets.is_empty() && is_final(target))?,
    };
    (!is_derived(&target) && is_importable(context, &target)).then_some(target)
}

/// Whether the queue `name` exists, and a Queue can adopt it.
fn is_importable(context: PlanContext<'_>, name: &str) -> bool {
    let queue = context.observed.queues.get(name);
    queue.is_some_and(|queue| describe_queue(context, queue, DeadLettering::Broker).is_ok())
}

fn describe_settings(observed: &ObservedState, queue: &Queue, effective: &EffectiveSettings<'_>) -> Settings {
    let get_limit = |key| {
        let value = effective.get_without_operator_policy(key);
        value.and_then(Value::as_u64).filter(|limit| *limit > 0)
    };
    let overflow = effective
        .get_without_operator_policy(OVERFLOW)
        .and_then(Value::as_str);
    let drops_oldest = if effective.get_length_limit().is_some() {
        !effective.rejects_when_full()
    } else {
        has_managed_arguments(effective) && !effective.is_rejecting_overflow(overflow)
    };
    Settings {
        max_messages: get_limit(MAX_LENGTH),
        max_bytes: get_limit(MAX_LENGTH_BYTES).map(|bytes| ByteSize { bytes }),
        when_full: if drops_oldest {
            WhenFull::DropOldest
        } else {
            WhenFull::Reject
        },
        message_ttl: get_limit(MESSAGE_TTL).map(|millis| DurationSpec { millis }),
        single_active_consumer: effective.get_argument(SINGLE_ACTIVE_CONSUMER) == Some(&json!(true)),
        native: describe_native_settings(observed, queue, effective),
    }
}

/// Returns the settings that have no field and do not concern dead letters: the arguments that RabbitMQ acts on,
/// the keys of a managed policy, and whatever may discard messages.
fn describe_native_settings(
    observed: &ObservedState,
    queue: &Queue,
    effective: &EffectiveSettings<'_>,
) -> Arguments {
    let has_managed_policy = observed
        .managed_policies
        .contains_key(&format_policy_name(&queue.name));
    let is_native = |key: &str, impact, is_needed| match impact {
        Impact::Harmless => is_needed && ![QUEUE_TYPE, SINGLE_ACTIVE_CONSUMER, MANAGED_KEY].contains(&key),
        Impact::Conditional => false,
        Impact::Discards => true,
    };
    let mut native = effective.definition.clone();
    native.retain(|key, _| is_native(key, keys::get_policy_key_impact(key), has_managed_policy));
    for (argument, value) in &queue.arguments {
        if let Some(key) = argument.strip_prefix("x-")
            && is_native(
                key,
                keys::get_argument_impact(key),
                keys::is_queue_argument(key) || has_managed_arguments(effective),
            )
        {
            native.insert(argument.clone(), value.clone());
        }
    }
    native
}

/// Returns the `native` entries that say when and where a foreign route takes messages.
fn describe_route_settings(effective: &EffectiveSettings<'_>) -> Arguments {
    let mut native = Arguments::new();
    for key in [
        DEAD_LETTER_EXCHANGE_KEY,
        DEAD_LETTER_ROUTING_KEY,
        DEAD_LETTER_STRATEGY,
        DELIVERY_LIMIT,
        OVERFLOW,
    ] {
        let Some(value) = effective.get_without_operator_policy(key) else {
            continue;
        };
        let is_argument = effective.get_argument(key) == Some(value);
        let has_route = effective.get(DEAD_LETTER_EXCHANGE_KEY).is_some();
        let has_effect = match key {
            DELIVERY_LIMIT => {
                effective.queue_type == QueueType::Quorum && (value.is_u64() || (has_route && is_argument))
            }
            OVERFLOW => effective.queue_type == QueueType::Classic && value == REJECT_AND_DEAD_LETTER,
            _ => has_route,
        };
        if has_effect {
            let prefix = if is_argument { "x-" } else { "" };
            native.insert(format!("{prefix}{key}"), value.clone());
        }
    }
    native
}

/// Names the settings of an imported `queue` that its spec does not have.
fn skip_undescribed_settings(observed: &ObservedState, queue: &Queue, listing: &mut ImportListing) {
    let Ok(effective) = EffectiveSettings::from_queue(observed, queue) else {
        return;
    };
    let mut skip =
        |key: &str, reason: &str| listing.skip("setting", format!("{key} of queue {}", queue.name), reason);
    for key in [MESSAGE_TTL, MAX_LENGTH, MAX_LENGTH_BYTES] {
        if effective
            .get_without_operator_policy(key)
            .is_some_and(|limit| limit == 0)
        {
            skip(key, "a spec cannot set it to 0, and it stays on the queue");
        }
    }
    for argument in queue
        .arguments
        .keys()
        .filter(|_| !has_managed_arguments(&effective))
    {
        if !argument.strip_prefix("x-").is_some_and(keys::is_queue_argument) {
            skip(argument, "it has no effect on this queue, and stays on it");
        }
    }
    let Err(missing_route) = trace_dead_letters(observed, &queue.name, &effective, Cause::Rejection) else {
        return;
    };
    if effective.get(DEAD_LETTER_EXCHANGE_KEY).is_some() {
        skip(
            "dead-lettering",
            &format!("the route stays, but sidecars do not use it, because {missing_route}"),
        );
    }
    if queue.queue_type == QueueType::Quorum && effective.get(DELIVERY_LIMIT).is_none() {
        let reason = "the default of 20 drops messages, so it is disabled once an Endpoint receives from the queue; \
            native.delivery-limit keeps it";
        skip(DELIVERY_LIMIT, reason);
    }
}
