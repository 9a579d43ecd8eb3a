//! The limits that Artemis cannot enforce itself, and that the operator checks on every resync.
//!
//! Artemis leaves the bodies of large messages out of `maxSizeBytes`, and a dead-letter queue must not be
//! capped. Past these limits the source address rejects sends until messages have been consumed.

use queueside_crds::model::{DEAD_LETTER_QUOTA_FACTOR, DeadLetters, Destination};

use super::observed::ObservedState;

/// Small messages stay below this multiple of `maxBytes`, so the broker alone limits them.
const STORED_BYTES_FACTOR: u64 = 2;

/// Returns why `destination` must reject sends, if it must.
pub fn find_exceeded_limit(observed: &ObservedState, destination: &Destination) -> Option<String> {
    let excess = find_dead_letter_excess(observed, destination, DEAD_LETTER_QUOTA_FACTOR)
        .or_else(|| find_stored_bytes_excess(observed, destination))?;
    Some(format!(
        "sends are rejected until messages are consumed: {excess}"
    ))
}

/// Returns whether sidecars lose the permission to send to the dead-letter queue of `destination`.
///
/// Once the source rejects sends, its backlog is all that they can add. A dead-letter queue that reaches twice
/// its limit is being filled directly.
pub fn is_dead_letter_queue_flooded(observed: &ObservedState, destination: &Destination) -> bool {
    find_dead_letter_excess(observed, destination, 2 * DEAD_LETTER_QUOTA_FACTOR).is_some()
}

/// Finds a `maxBytes` that bounds nothing between two resyncs.
pub fn find_unenforceable_limit(destination: &Destination) -> Option<String> {
    let max_bytes = destination
        .settings
        .max_bytes
        .filter(|_| destination.settings.max_messages.is_none())?;
    Some(format!(
        "Artemis does not count the bodies of large messages (amqpMinLargeMessageSize, 100 KiB by default) \
         toward maxBytes ({} bytes): set maxMessages too",
        max_bytes.bytes
    ))
}

fn find_dead_letter_excess(
    observed: &ObservedState,
    destination: &Destination,
    factor: u64,
) -> Option<String> {
    let DeadLetters::Own(name) = &destination.dead_letters else {
        return None;
    };
    let limits = destination.tenant_limits?;
    let queue = observed.queues.get(name)?;
    let usages = [
        (
            "maxMessages",
            limits.max_messages,
            queue.message_count.try_into().unwrap_or(0),
            "messages",
        ),
        (
            "maxBytes",
            limits.max_bytes.map(|size| size.bytes),
            queue.stored_bytes,
            "bytes",
        ),
    ];
    usages.into_iter().find_map(|(field, limit, usage, unit)| {
        let limit = limit.filter(|limit| usage >= limit.saturating_mul(factor))?;
        Some(format!(
            "the dead-letter queue {name} holds at least {factor} times the tenant's queueLimits.{field} \
             ({limit} {unit})"
        ))
    })
}

fn find_stored_bytes_excess(observed: &ObservedState, destination: &Destination) -> Option<String> {
    let max_bytes = destination.settings.max_bytes?.bytes;
    let queue = observed
        .list_queues_on(destination.get_address())
        .filter(|queue| destination.address.is_none() || queue.name == destination.name)
        .find(|queue| queue.stored_bytes >= max_bytes.saturating_mul(STORED_BYTES_FACTOR))?;
    Some(format!(
        "with large messages, the queue {} holds at least {STORED_BYTES_FACTOR} times maxBytes ({max_bytes} bytes)",
        queue.name
    ))
}
