//! Plans one queue's arguments and managed policy.
//!
//! RabbitMQ matches every queue against every policy whenever a policy is written. Immutable settings are
//! therefore arguments, and a queue has a managed policy only if it needs more. Only one policy applies to a
//! queue, so the managed policy repeats the foreign one that it overrides.
//!
//! On a queue that the operator created, every lossy key of the foreign policy is overridden. On an adopted
//! queue, only what the spec sets is overridden, and `safety` refuses the rest.

mod arguments;
mod overrides;

use queueside_crds::dialects::rabbitmq::format_policy_name;
use queueside_crds::error::{Reason, ResourceError};
use queueside_crds::spec;
use serde_json::json;

pub use self::arguments::{MANAGED_KEY, has_managed_arguments};
use self::arguments::{NO_DELIVERY_LIMIT, build_arguments};
use self::overrides::disable_delivery_limit;
use super::effective::{EffectiveSettings, MatchedPolicies, compare_with_broker};
use super::keys::{DELIVERY_LIMIT, DROP_HEAD, MAX_LENGTH, MAX_LENGTH_BYTES, MESSAGE_TTL, OVERFLOW};
use super::observed::{Arguments, Policy, Queue, QueueType};
use super::permissions::escape_pattern;
use super::routing::Cause;
use super::safety::{PlanContext, QueueRole, SafetyCheck, find_route, uses_managed_route};

/// The lowest priority of a managed policy.
pub const MIN_POLICY_PRIORITY: i64 = 100;
/// How much of a queue's configuration is planned.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Scope {
    /// Everything that the spec sets.
    Spec,
    /// Only what consuming needs. The queue's resource is not in this batch, or its spec is refused.
    Consumers,
}

/// The queue to plan.
#[derive(Clone, Copy)]
pub struct QueueRequest<'a> {
    pub name: &'a str,
    pub role: QueueRole<'a>,
    /// The spec's `queueType`.
    pub queue_type: Option<spec::QueueType>,
    /// Whether an Endpoint in this batch consumes it.
    pub is_consumed: bool,
}

/// The target configuration of one queue.
pub struct QueuePlan<'a> {
    /// The settings once the plan is applied.
    pub effective: EffectiveSettings<'a>,
    /// The managed policy that the queue must have, if any.
    pub policy: Option<Policy>,
    /// Whether the new policy makes the queue discard messages that it already holds.
    pub discards_backlog: bool,
    /// Why the spec cannot be applied. The queue then keeps its settings.
    pub spec_error: Option<ResourceError>,
    /// Why `effective` can lose messages.
    pub violation: Option<ResourceError>,
}

/// Plans the queue of `request`. Fails if nothing can be planned, as for a stream of that name.
pub fn plan_queue<'a>(
    context: PlanContext<'a>,
    request: QueueRequest<'_>,
    scope: Scope,
) -> Result<QueuePlan<'a>, ResourceError> {
    let planner = QueuePlanner::new(context, request)?;
    let Some(queue) = planner.queue else {
        return Ok(planner.finish(planner.apply_spec()?, None));
    };
    let current = EffectiveSettings::from_queue(context.observed, queue)?;
    let keep_current = || planner.finish(current.clone(), Some(&current));
    if scope == Scope::Consumers {
        return Ok(keep_current());
    }
    let mut plan = match planner.apply_spec() {
        Ok(effective) => planner.finish(effective, Some(&current)),
        Err(error) => QueuePlan {
            spec_error: Some(error),
            ..keep_current()
        },
    };
    if plan.violation.is_some() && !planner.is_managed && !uses_managed_route(&current) {
        // A queue that cannot be adopted stays as its other clients know it.
        plan = QueuePlan {
            spec_error: plan.spec_error,
            violation: plan.violation,
            ..keep_current()
        };
    }
    if plan.violation.is_none() && plan.policy.as_ref() == planner.old_policy {
        plan.violation = compare_with_broker(queue, &plan.effective).err();
    }
    Ok(plan)
}

/// Returns what `queue` is, if the operator cannot adopt it.
pub fn describe_unadoptable(queue: &Queue) -> Option<&'static str> {
    match queue {
        _ if queue.queue_type == QueueType::Other => Some("a stream, or a queue of a plugin's type"),
        _ if queue.exclusive => Some("an exclusive queue"),
        _ if queue.auto_delete => Some("an auto-delete queue"),
        _ if !queue.durable => Some("a non-durable queue"),
        _ if queue.name.starts_with("amq.") => Some("a queue whose name the broker generated"),
        _ => None,
    }
}

fn check_adoptable(queue: &Queue) -> Result<(), ResourceError> {
    let Some(description) = describe_unadoptable(queue) else {
        return Ok(());
    };
    let message = format!(
        "{} exists as {description}: delete it, or use another name",
        queue.name
    );
    Err(ResourceError::new(Reason::Immutable, message))
}

/// Returns the policy `policy_name`, which applies to the queue or exchange `name` in place of `overridden`.
pub fn build_managed_policy(
    policy_name: String,
    name: &str,
    apply_to: &str,
    overridden: Option<&Policy>,
    definition: Arguments,
) -> Policy {
    let foreign_priority = overridden.map_or(0, |policy| policy.priority);
    Policy {
        name: policy_name,
        pattern: format!("^{}$", escape_pattern(name)),
        apply_to: apply_to.into(),
        priority: foreign_priority.saturating_add(1).max(MIN_POLICY_PRIORITY),
        definition,
    }
}

struct QueuePlanner<'a, 'r> {
    context: PlanContext<'a>,
    request: QueueRequest<'r>,
    /// Absent if the queue must be created.
    queue: Option<&'a Queue>,
    old_policy: Option<&'a Policy>,
    policies: MatchedPolicies<'a>,
    /// The settings without a managed policy.
    inherited: EffectiveSettings<'a>,
    /// Whether the operator creates or has created the queue.
    is_managed: bool,
}

impl<'a, 'r> QueuePlanner<'a, 'r> {
    fn new(context: PlanContext<'a>, request: QueueRequest<'r>) -> Result<Self, ResourceError> {
        let queue = context.observed.queues.get(request.name);
        let (queue_type, arguments) = match queue {
            Some(queue) => {
                check_adoptable(queue)?;
                (queue.queue_type, queue.arguments.clone())
            }
            None => (QueueType::from_spec(request.queue_type), build_arguments(request)),
        };
        let policies = MatchedPolicies::find(context.observed, request.name, queue_type)?;
        let inherited = EffectiveSettings::new(queue_type, arguments, policies);
        Ok(Self {
            context,
            request,
            queue,
            old_policy: context
                .observed
                .managed_policies
                .get(&format_policy_name(request.name)),
            policies,
            is_managed: has_managed_arguments(&inherited),
            inherited,
        })
    }

    fn has_route(&self, effective: &EffectiveSettings<'_>, cause: Cause) -> bool {
        let QueueRequest { name, role, .. } = self.request;
        find_route(self.context.observed, name, role, effective, cause).is_ok()
    }

    /// Disables the delivery limit of a queue that would drop a message at it. An imported queue is left
    /// unchanged until an Endpoint consumes it, and then keeps the override. A limit in `native` stays in effect.
    fn protect_consumers(&self, effective: &mut EffectiveSettings<'_>) {
        let has_override = self
            .old_policy
            .is_some_and(|policy| policy.definition.get(DELIVERY_LIMIT) == Some(&json!(NO_DELIVERY_LIMIT)));
        if (self.request.is_consumed || has_override)
            && self.request.role.find_native_key(DELIVERY_LIMIT).is_none()
            && !self.has_route(effective, Cause::Rejection)
        {
            disable_delivery_limit(effective);
        }
    }

    /// `current` is absent for a new queue.
    fn finish(
        &self,
        mut effective: EffectiveSettings<'a>,
        current: Option<&EffectiveSettings<'_>>,
    ) -> QueuePlan<'a> {
        self.protect_consumers(&mut effective);
        let policy = self.build_policy(&mut effective);
        let safety_check = SafetyCheck {
            context: self.context,
            name: self.request.name,
            role: self.request.role,
            effective: &effective,
        };
        let violation = safety_check.run().err();
        let discards_backlog = current.is_some_and(|current| {
            [MESSAGE_TTL, MAX_LENGTH, MAX_LENGTH_BYTES]
                .into_iter()
                .any(|key| {
                    self.get_discard_threshold(&effective, key) < self.get_discard_threshold(current, key)
                })
        });
        QueuePlan {
            effective,
            policy,
            discards_backlog,
            spec_error: None,
            violation,
        }
    }

    fn build_policy(&self, effective: &mut EffectiveSettings<'_>) -> Option<Policy> {
        let must_break_tie = self.policies.is_ambiguous && (self.is_managed || self.old_policy.is_some());
        if effective.definition == self.inherited.definition && !must_break_tie {
            return None;
        }
        if effective.definition.is_empty() {
            // RabbitMQ refuses an empty definition, so repeat a value that is in effect anyway.
            let overflow = effective
                .get_argument(OVERFLOW)
                .cloned()
                .unwrap_or(json!(DROP_HEAD));
            effective.definition.insert(OVERFLOW.into(), overflow);
        }
        let name = self.request.name;
        let definition = effective.definition.clone();
        Some(build_managed_policy(
            format_policy_name(name),
            name,
            "queues",
            self.policies.foreign,
            definition,
        ))
    }

    /// Returns the value of the limit `key` if messages are discarded at it, and otherwise `u64::MAX`.
    fn get_discard_threshold(&self, effective: &EffectiveSettings<'_>, key: &str) -> u64 {
        effective
            .get(key)
            .filter(|_| key == MESSAGE_TTL || !effective.rejects_when_full())
            .filter(|_| !self.has_route(effective, Cause::Expiry))
            .and_then(|limit| limit.value.as_u64())
            .unwrap_or(u64::MAX)
    }
}
