//! Follows a dead letter through the observed exchanges and bindings, to determine whether a queue stores it.
//!
//! The result is conservative: a route counts only if it exists for every routing key with which a message
//! can enter the source queue.

use std::collections::BTreeSet;

use queueside_crds::names::RESERVED_PREFIX;
use queueside_crds::spec::Routing;

use super::bindings::{Condition, list_conditions};
use super::effective::EffectiveSettings;
use super::exchange::get_alternate_exchange;
use super::keys::{DEAD_LETTER_EXCHANGE_KEY, DEAD_LETTER_ROUTING_KEY, MESSAGE_TTL};
use super::observed::{Arguments, Binding, DestinationType, Exchange, ObservedState};

/// Bounds the recursion through queues that expire messages into each other.
const MAX_HOP_COUNT: usize = 32;

/// Why a message leaves its queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cause {
    /// A consumer rejects it. It may return to the same queue, as in a retry loop.
    Rejection,
    /// Its TTL ends. RabbitMQ drops it if it returns to the same queue.
    Expiry,
}

/// The routing keys that a group of messages can have.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Keys<'a> {
    Exact(&'a str),
    /// Every key that this topic pattern matches.
    Pattern(&'a str),
}

/// Returns the queues that store the dead letters of `queue`, or a sentence that says where they are dropped.
pub fn trace_dead_letters(
    observed: &ObservedState,
    queue: &str,
    settings: &EffectiveSettings<'_>,
    cause: Cause,
) -> Result<BTreeSet<String>, String> {
    let mut targets = BTreeSet::new();
    for route in iter_routes(observed, queue, settings, cause) {
        targets.extend(route?);
    }
    Ok(targets)
}

/// Returns the queues that store the rejected messages of `queue` for at least one routing key.
pub fn list_reachable_targets(
    observed: &ObservedState,
    queue: &str,
    settings: &EffectiveSettings<'_>,
) -> BTreeSet<String> {
    iter_routes(observed, queue, settings, Cause::Rejection)
        .flatten()
        .flatten()
        .collect()
}

/// Iterates over the route of each group of keys with which a message can enter `queue`.
fn iter_routes<'a>(
    observed: &'a ObservedState,
    queue: &'a str,
    settings: &'a EffectiveSettings<'a>,
    cause: Cause,
) -> impl Iterator<Item = Result<BTreeSet<String>, String>> {
    list_incoming_keys(observed, queue).into_iter().map(move |keys| {
        let mut tracer = Tracer {
            observed,
            cause,
            path: vec![queue.to_owned()],
            hop_count: 0,
        };
        tracer.trace(settings, keys)
    })
}

/// Sidecars and the default exchange use the queue's name as the key. Other keys depend on its bindings.
fn list_incoming_keys<'a>(observed: &'a ObservedState, queue: &'a str) -> BTreeSet<Keys<'a>> {
    let mut incoming_keys = BTreeSet::from([Keys::Exact(queue)]);
    for binding in observed.iter_bindings_to(DestinationType::Queue, queue) {
        let exchange = observed.exchanges.get(&binding.source);
        incoming_keys.insert(match exchange.map(|exchange| exchange.exchange_type.as_str()) {
            Some("direct") => Keys::Exact(&binding.routing_key),
            Some("topic") => Keys::Pattern(&binding.routing_key),
            _ if binding.source.starts_with(RESERVED_PREFIX) => continue,
            _ => Keys::Pattern("#"),
        });
    }
    incoming_keys
}

struct Tracer<'a> {
    observed: &'a ObservedState,
    cause: Cause,
    /// The queues that the message has left, starting with its source. Never empty.
    path: Vec<String>,
    hop_count: usize,
}

impl Tracer<'_> {
    /// Routes a dead letter out of the last queue in `path`, which has `settings`.
    fn trace(
        &mut self,
        settings: &EffectiveSettings<'_>,
        keys: Keys<'_>,
    ) -> Result<BTreeSet<String>, String> {
        let queue = self.path.last().cloned().unwrap_or_default();
        let Some(exchange) = settings.get(DEAD_LETTER_EXCHANGE_KEY) else {
            return Err(format!("{queue} has no dead-letter-exchange"));
        };
        let keys = settings
            .get_text(DEAD_LETTER_ROUTING_KEY)
            .map_or(keys, Keys::Exact);
        let exchange_name = exchange.value.as_str().unwrap_or_default();
        let targets = route(self.observed, exchange_name, keys, &mut BTreeSet::new());
        let (Keys::Exact(key) | Keys::Pattern(key)) = keys;
        let mut last_error = format!("{exchange} of {queue} routes the key {key:?} to no durable queue");
        for target in &targets {
            match self.check_target(target, keys) {
                Ok(()) => return Ok(targets),
                Err(error) => last_error = error,
            }
        }
        Err(last_error)
    }

    /// A TTL without a dead-letter exchange is the target's retention period, and its owner's decision.
    fn check_target(&mut self, target: &str, keys: Keys<'_>) -> Result<(), String> {
        if self.cause == Cause::Rejection && self.path.first().is_some_and(|source| source == target) {
            return Ok(());
        }
        self.hop_count += 1;
        if self.path.iter().any(|queue| queue == target) || self.hop_count > MAX_HOP_COUNT {
            return Err(format!(
                "the dead-letter-exchange leads back to {target} in a cycle of expiries"
            ));
        }
        let Some(queue) = self.observed.queues.get(target) else {
            return Err(format!("the queue {target} does not exist"));
        };
        let settings = EffectiveSettings::from_queue(self.observed, queue).map_err(|error| error.message)?;
        if settings.get(MESSAGE_TTL).is_none() || settings.get(DEAD_LETTER_EXCHANGE_KEY).is_none() {
            return Ok(());
        }
        self.path.push(target.to_owned());
        let result = self.trace(&settings, keys);
        self.path.pop();
        result.map(|_| ())
    }
}

/// Returns the permanent queues that `exchange_name` routes every one of `keys` to.
fn route<'a>(
    observed: &'a ObservedState,
    exchange_name: &str,
    keys: Keys<'_>,
    visited_exchanges: &mut BTreeSet<&'a str>,
) -> BTreeSet<String> {
    let is_permanent = |name: &str| {
        observed
            .queues
            .get(name)
            .is_some_and(|queue| queue.is_permanent())
    };
    if exchange_name.is_empty() {
        return match keys {
            Keys::Exact(queue) if is_permanent(queue) => BTreeSet::from([queue.to_owned()]),
            _ => BTreeSet::new(),
        };
    }
    let mut targets = BTreeSet::new();
    let Some(exchange) = observed.exchanges.get(exchange_name) else {
        return targets;
    };
    if !exchange.durable || !visited_exchanges.insert(&exchange.name) {
        return targets;
    }
    let bindings = select_bindings(observed, exchange, keys);
    for binding in &bindings {
        if binding.destination_type == DestinationType::Exchange {
            targets.extend(route(observed, &binding.destination, keys, visited_exchanges));
        } else if is_permanent(&binding.destination) {
            targets.insert(binding.destination.clone());
        }
    }
    if bindings.is_empty()
        && let Some(alternate) = get_alternate_exchange(observed, exchange)
    {
        return route(observed, alternate, keys, visited_exchanges);
    }
    targets
}

fn select_bindings<'a>(
    observed: &'a ObservedState,
    exchange: &'a Exchange,
    keys: Keys<'_>,
) -> Vec<&'a Binding> {
    let bindings = observed.iter_bindings_from(&exchange.name);
    match (exchange.exchange_type.as_str(), keys) {
        ("direct", Keys::Pattern(key)) if key.split('.').any(|word| matches!(word, "*" | "#")) => Vec::new(),
        ("direct", Keys::Exact(key) | Keys::Pattern(key)) => observed
            .get_bindings_with_key(&exchange.name, key)
            .iter()
            .collect(),
        ("topic", _) => bindings
            .filter(|binding| matches_topic(&binding.routing_key, keys))
            .collect(),
        ("headers", _) => bindings.filter(|binding| matches_all_headers(binding)).collect(),
        ("fanout" | "x-consistent-hash" | "x-modulus-hash" | "x-random" | "x-recent-history", _) => {
            bindings.collect()
        }
        _ => Vec::new(),
    }
}

fn matches_all_headers(binding: &Binding) -> bool {
    list_conditions(binding, Routing::Properties)
        .is_ok_and(|conditions| conditions == [Condition::Headers(Arguments::new())])
}

/// Whether the topic pattern `binding_key` matches every one of `keys`.
fn matches_topic(binding_key: &str, keys: Keys<'_>) -> bool {
    let (Keys::Exact(key) | Keys::Pattern(key)) = keys;
    let words: Vec<&str> = key.split_terminator('.').collect();
    // Element `n` is true if the pattern's words so far can match exactly the first `n` of `words`.
    let mut matches_prefix = vec![false; words.len() + 1];
    matches_prefix[0] = true;
    for pattern_word in binding_key.split_terminator('.') {
        let previous = matches_prefix.clone();
        matches_prefix[0] = previous[0] && pattern_word == "#";
        for (index, word) in words.iter().enumerate() {
            matches_prefix[index + 1] = match pattern_word {
                "#" => previous[index + 1] || matches_prefix[index],
                "*" => previous[index] && (*word != "#" || keys == Keys::Exact(key)),
                _ => previous[index] && *word == pattern_word,
            };
        }
    }
    matches_prefix[words.len()]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn topic_binding_matches_only_if_it_covers_every_key() {
        for (binding_key, keys, expected) in [
            ("#", Keys::Exact(""), true),
            ("#", Keys::Pattern("#"), true),
            ("orders.*", Keys::Exact("orders.paid"), true),
            ("orders.*", Keys::Exact("orders"), false),
            ("orders.*", Keys::Pattern("orders.*"), true),
            ("orders.*", Keys::Pattern("orders.#"), false),
            ("orders.#", Keys::Pattern("orders.*.eu"), true),
            ("orders.#", Keys::Exact("orders"), true),
            ("orders.paid", Keys::Pattern("orders.*"), false),
            ("#.eu", Keys::Exact("orders.paid.eu"), true),
            ("#.eu", Keys::Exact("orders.eu.paid"), false),
        ] {
            assert_eq!(
                matches_topic(binding_key, keys),
                expected,
                "{binding_key} {keys:?}"
            );
        }
    }
}
