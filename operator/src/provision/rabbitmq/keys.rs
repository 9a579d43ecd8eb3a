//! Every policy key and queue argument of RabbitMQ and its bundled plugins, and what it can do to a message.
//!
//! The table covers 4.1 to 4.4.2 and the development branch of 5.0. An argument is its key with the prefix
//! `x-`. A policy key that is not listed was accepted by the broker, so some plugin or later release acts on
//! it: it is treated like [`Impact::Discards`]. An argument that is not listed is stored without validation,
//! as clients do with arguments of their own, and is ignored.

use super::observed::QueueType::{self, Classic, Quorum};

pub const MESSAGE_TTL: &str = "message-ttl";
pub const EXPIRES: &str = "expires";
pub const MAX_LENGTH: &str = "max-length";
pub const MAX_LENGTH_BYTES: &str = "max-length-bytes";
pub const OVERFLOW: &str = "overflow";
pub const DELIVERY_LIMIT: &str = "delivery-limit";
pub const ACQUIRED_LIMIT: &str = "acquired-limit";
pub const DEAD_LETTER_EXCHANGE_KEY: &str = "dead-letter-exchange";
pub const DEAD_LETTER_ROUTING_KEY: &str = "dead-letter-routing-key";
pub const DEAD_LETTER_STRATEGY: &str = "dead-letter-strategy";
pub const ALTERNATE_EXCHANGE: &str = "alternate-exchange";
pub const QUEUE_TYPE: &str = "queue-type";
pub const SINGLE_ACTIVE_CONSUMER: &str = "single-active-consumer";

/// The values of [`OVERFLOW`] that the operator sets.
pub const REJECT_PUBLISH: &str = "reject-publish";
pub const DROP_HEAD: &str = "drop-head";
/// The value of [`DEAD_LETTER_STRATEGY`] that the operator sets.
pub const AT_LEAST_ONCE: &str = "at-least-once";

/// What a setting can do to the messages of a queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Impact {
    /// It removes no message. It is inherited unchanged.
    Harmless,
    /// It can remove messages, depending on other settings. `queue` and `safety` have a rule for it.
    Conditional,
    /// It can discard messages in a way that is not modeled. It is overridden or refused.
    Discards,
}

use Impact::{Conditional, Discards, Harmless};

const BOTH: &[QueueType] = &[Classic, Quorum];
const NEITHER: &[QueueType] = &[];

/// Each key, its impact, and the queue types that accept a policy with that key. On any other type RabbitMQ
/// ignores the whole policy, and applies the one with the next lower priority.
const KEYS: &[(&str, Impact, &[QueueType])] = &[
    // Remove messages, or the queue.
    (MESSAGE_TTL, Conditional, BOTH),
    (EXPIRES, Conditional, BOTH),
    (MAX_LENGTH, Conditional, BOTH),
    (MAX_LENGTH_BYTES, Conditional, BOTH),
    (OVERFLOW, Conditional, BOTH),
    (DELIVERY_LIMIT, Conditional, &[Quorum]),
    (ACQUIRED_LIMIT, Conditional, &[Quorum]),
    // Decide where a removed message goes.
    (DEAD_LETTER_EXCHANGE_KEY, Conditional, BOTH),
    (DEAD_LETTER_ROUTING_KEY, Conditional, BOTH),
    (DEAD_LETTER_STRATEGY, Conditional, &[Quorum]),
    // The deduplication plugin drops a message whose id it has seen.
    ("message-deduplication", Discards, BOTH),
    // Change the order or the time of deliveries. A timeout returns the message to the queue.
    (SINGLE_ACTIVE_CONSUMER, Harmless, BOTH),
    ("max-priority", Harmless, &[Classic]),
    ("consumer-timeout", Harmless, BOTH),
    ("consumer-disconnected-timeout", Harmless, BOTH),
    ("delayed-retry-type", Harmless, BOTH),
    ("delayed-retry-min", Harmless, BOTH),
    ("delayed-retry-max", Harmless, BOTH),
    // Storage and replica placement.
    (QUEUE_TYPE, Harmless, BOTH),
    ("queue-mode", Harmless, &[Classic]),
    ("queue-version", Harmless, BOTH),
    ("max-in-memory-length", Harmless, &[Quorum]),
    ("max-in-memory-bytes", Harmless, &[Quorum]),
    ("queue-leader-locator", Harmless, BOTH),
    ("queue-master-locator", Harmless, &[Classic]),
    ("quorum-initial-group-size", Harmless, BOTH),
    ("quorum-target-group-size", Harmless, BOTH),
    ("target-group-size", Harmless, &[Quorum]),
    ("member-placement-tag", Harmless, BOTH),
    // Classic queue mirroring was removed in 4.0, but its policies survive an upgrade.
    ("ha-mode", Harmless, &[Classic]),
    ("ha-params", Harmless, &[Classic]),
    ("ha-sync-mode", Harmless, &[Classic]),
    ("ha-sync-batch-size", Harmless, BOTH),
    ("ha-promote-on-shutdown", Harmless, &[Classic]),
    ("ha-promote-on-failure", Harmless, &[Classic]),
    // Act only on streams and JMS queues.
    ("max-age", Harmless, NEITHER),
    ("initial-cluster-size", Harmless, NEITHER),
    ("stream-max-segment-size-bytes", Harmless, NEITHER),
    ("stream-filter-size-bytes", Harmless, BOTH),
    ("stream-initial-offset", Harmless, BOTH),
    ("selector-fields", Harmless, NEITHER),
    ("selector-field-max-bytes", Harmless, NEITHER),
    // Federation brings messages in from an upstream broker, and takes none out.
    ("federation-upstream", Harmless, BOTH),
    ("federation-upstream-set", Harmless, BOTH),
    ("federation-upstream-pattern", Harmless, BOTH),
    // Act only on exchanges. `plan` overrides an alternate exchange on the operator's own exchanges.
    (ALTERNATE_EXCHANGE, Harmless, BOTH),
    ("shards-per-node", Harmless, BOTH),
    ("routing-key", Harmless, BOTH),
];

fn find_row(key: &str) -> Option<&'static (&'static str, Impact, &'static [QueueType])> {
    KEYS.iter().find(|(known_key, ..)| *known_key == key)
}

/// Lists the keys in the table.
pub fn list_known_keys() -> impl Iterator<Item = &'static str> {
    KEYS.iter().map(|(key, ..)| *key)
}

/// Returns the impact of `key` in a policy.
pub fn get_policy_key_impact(key: &str) -> Impact {
    find_row(key).map_or(Discards, |(_, impact, _)| *impact)
}

/// Returns the impact of the argument `x-<key>`.
pub fn get_argument_impact(key: &str) -> Impact {
    find_row(key).map_or(Harmless, |(_, impact, _)| *impact)
}

/// Whether a queue of `queue_type` accepts a policy that has `key`.
pub fn is_supported(key: &str, queue_type: QueueType) -> bool {
    find_row(key).is_none_or(|(_, _, queue_types)| queue_types.contains(&queue_type))
}

/// Whether RabbitMQ or a plugin acts on the argument `x-<key>` of a classic or quorum queue.
pub fn is_queue_argument(key: &str) -> bool {
    const ARGUMENTS: [&str; 10] = [
        QUEUE_TYPE,
        SINGLE_ACTIVE_CONSUMER,
        "max-priority",
        "consumer-timeout",
        "consumer-disconnected-timeout",
        "queue-version",
        "queue-leader-locator",
        "quorum-initial-group-size",
        "quorum-target-group-size",
        "member-placement-tag",
    ];
    get_argument_impact(key) != Harmless || ARGUMENTS.contains(&key) || key.starts_with("delayed-retry-")
}
