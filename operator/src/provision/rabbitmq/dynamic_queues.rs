//! The settings of reply queues and PerPod subscriptions, which the broker creates when a link attaches.

use queueside_crds::dialects::rabbitmq::DYNAMIC_QUEUE_PREFIX;
use queueside_crds::error::ResourceError;
use queueside_crds::model::Usage;
use queueside_crds::names::EndpointId;

use super::effective::{EffectiveSettings, MatchedPolicies};
use super::keys::{self, Impact, MAX_LENGTH, MESSAGE_TTL, OVERFLOW, REJECT_PUBLISH};
use super::observed::{Arguments, ObservedState, QueueType};
use super::safety::PlanContext;

/// Returns the definition of the managed policy for reply queues and PerPod subscriptions.
pub fn build_dynamic_queue_definition() -> Arguments {
    Arguments::from([(OVERFLOW.into(), REJECT_PUBLISH.into())])
}

/// Returns the settings that the dynamic queues of `endpoint` inherit. They are exclusive classic queues.
pub fn get_dynamic_queue_settings<'a>(
    observed: &'a ObservedState,
    endpoint: &EndpointId,
) -> Result<EffectiveSettings<'a>, ResourceError> {
    let sample_name = format!(
        "{DYNAMIC_QUEUE_PREFIX}{}pod-link-id",
        endpoint.to_container_prefix()
    );
    let policies = MatchedPolicies::find(observed, &sample_name, QueueType::Classic)?;
    Ok(EffectiveSettings::new(
        QueueType::Classic,
        Arguments::new(),
        policies,
    ))
}

/// Whether a dynamic queue with `inherited` settings needs the managed policy. `expires` does not count: it
/// never deletes a queue that has a consumer.
pub fn needs_dynamic_queue_policy(inherited: &EffectiveSettings<'_>) -> bool {
    let may_discard =
        |key: &String| key == MESSAGE_TTL || keys::get_policy_key_impact(key) == Impact::Discards;
    inherited.definition.keys().any(may_discard)
        || inherited
            .definition
            .get(MAX_LENGTH)
            .is_some_and(|limit| limit == 0)
        || (inherited.get_length_limit().is_some() && !inherited.rejects_when_full())
}

/// Refuses an entry with `usage` if the dynamic queues of `endpoint` would lose its messages.
pub fn check_dynamic_queues(
    context: PlanContext<'_>,
    endpoint: &EndpointId,
    usage: &Usage,
) -> Result<(), ResourceError> {
    let mut effective = get_dynamic_queue_settings(context.observed, endpoint)?;
    if needs_dynamic_queue_policy(&effective) {
        effective.definition = build_dynamic_queue_definition();
    }
    if let Some(limit) = effective.get(MAX_LENGTH).filter(|limit| *limit.value == 0) {
        context.refuse_setting(
            limit,
            "lets no message into reply queues and PerPod subscriptions",
            None,
        )?;
    }
    // A reply queue always has credit, so no reply waits in it.
    if *usage == Usage::Request {
        return Ok(());
    }
    if let Some(ttl) = effective.get(MESSAGE_TTL) {
        context.refuse_setting(
            ttl,
            "discards the messages of a PerPod subscription while its pod runs",
            None,
        )?;
    }
    if effective.get_length_limit().is_some()
        && !effective.rejects_when_full()
        && let Some(overflow) = effective.get(OVERFLOW)
    {
        context.refuse_setting(
            overflow,
            "drops the oldest messages of a PerPod subscription",
            None,
        )?;
    }
    Ok(())
}
