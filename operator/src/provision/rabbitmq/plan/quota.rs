//! Bounds the dead letters of a tenant without limiting the dead-letter queue, which would lose them.
//!
//! Once that queue holds `DEAD_LETTER_QUOTA_FACTOR` times the tenant's `queueLimits`, the exchange that senders
//! use is bound to [`FULL_QUEUE`], which rejects every message. Counts are read only in a full resync. In
//! between, that binding is the record of the state.

use std::collections::{BTreeSet, HashMap};

use queueside_crds::dialects::rabbitmq::format_send_exchange;
use queueside_crds::error::{Reason, ResourceError};
use queueside_crds::model::{DEAD_LETTER_QUOTA_FACTOR, Destination, Settings};
use queueside_crds::spec::WhenFull;
use serde_json::json;

use crate::provision::rabbitmq::effective::MatchedPolicies;
use crate::provision::rabbitmq::keys::{OVERFLOW, REJECT_PUBLISH};
use crate::provision::rabbitmq::observed::{Arguments, ObservedState, QueueType};

/// A queue of length 0. It never stores a message.
pub const FULL_QUEUE: &str = "_qs.full";

/// Whether a destination accepts sends.
pub enum QuotaState {
    Within,
    /// It refuses sends, for this reason.
    Exceeded(ResourceError),
}

/// Returns the arguments of [`FULL_QUEUE`]. A quorum queue accepts some messages beyond its limit.
pub fn build_full_queue_arguments() -> Arguments {
    Arguments::from([
        ("x-queue-type".into(), json!("classic")),
        ("x-max-length".into(), json!(0)),
        ("x-overflow".into(), json!(REJECT_PUBLISH)),
    ])
}

/// Whether `exchange` refuses sends at present.
pub fn is_blocked(observed: &ObservedState, exchange: &str) -> bool {
    !observed.list_bindings_between(exchange, FULL_QUEUE).is_empty()
}

/// Returns the keys with which [`FULL_QUEUE`] gets every message that `exchange` routes.
pub fn list_blocking_keys<'a>(observed: &'a ObservedState, exchange: &str) -> BTreeSet<&'a str> {
    let mut keys = BTreeSet::from(["#"]);
    if observed
        .exchanges
        .get(exchange)
        .is_some_and(|exchange| exchange.exchange_type == "direct")
    {
        let bindings = observed.iter_bindings_from(exchange);
        keys.extend(
            bindings
                .filter(|binding| !binding.leads_to_queue(FULL_QUEUE))
                .map(|binding| &*binding.routing_key),
        );
    }
    keys
}

/// Limits the queue `name`, which a topic feeds, to length 0: it would otherwise store what the topic routes. The
/// limit is safe only if no operator policy can make the queue drop its backlog.
pub fn block_queue(
    observed: &ObservedState,
    name: &str,
    queue_type: QueueType,
    settings: &mut Settings,
) -> Result<(), ResourceError> {
    let operator_policy = MatchedPolicies::find(observed, name, queue_type)?.operator;
    if operator_policy.is_none_or(|policy| !policy.definition.contains_key(OVERFLOW)) {
        settings.max_messages = Some(0);
        settings.when_full = WhenFull::Reject;
    }
    Ok(())
}

/// Compares the dead letters of `destination` with its quota. `destinations` holds the batch's queues, by name.
pub fn evaluate_quota(
    observed: &ObservedState,
    destinations: &HashMap<&str, &Destination>,
    destination: &Destination,
) -> QuotaState {
    let limits = destination.tenant_limits.unwrap_or_default();
    let max_messages = limits
        .max_messages
        .map(|limit| limit.saturating_mul(DEAD_LETTER_QUOTA_FACTOR));
    let max_bytes = limits
        .max_bytes
        .map(|limit| limit.bytes.saturating_mul(DEAD_LETTER_QUOTA_FACTOR));
    if max_messages.or(max_bytes).is_none() {
        return QuotaState::Within;
    }
    let sender_exchange = match destination.routing {
        Some(_) => destination.name.clone(),
        None => format_send_exchange(&destination.name),
    };
    let is_over_quota = |queue: &&str| {
        let counts = observed.queue_counts.get(*queue);
        let Some(counts) = counts.filter(|counts| counts.messages.is_some()) else {
            return is_blocked(observed, &sender_exchange);
        };
        [(counts.messages, max_messages), (counts.message_bytes, max_bytes)]
            .into_iter()
            .any(|(count, quota)| count.zip(quota).is_some_and(|(count, quota)| count >= quota))
    };
    // A `deadLetterQueue` passes on what it drops or expires, so every queue of the chain counts.
    let chain = std::iter::successors(destination.dead_letters.get_queue_name(), |queue| {
        destinations.get(queue)?.dead_letters.get_queue_name()
    });
    let Some(queue) = chain.take(destinations.len() + 1).find(is_over_quota) else {
        return QuotaState::Within;
    };
    let quotas = [
        max_messages.map(|quota| format!("{quota} messages")),
        max_bytes.map(|quota| format!("{quota} bytes")),
    ];
    let message = format!(
        "sends are refused: the dead-letter queue {queue} has reached {} ({DEAD_LETTER_QUOTA_FACTOR} times the \
         tenant's queueLimits); consume or purge its messages",
        Vec::from_iter(quotas.into_iter().flatten()).join(" or ")
    );
    QuotaState::Exceeded(ResourceError::new(Reason::LimitExceeded, message))
}
