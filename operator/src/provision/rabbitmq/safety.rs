//! Refuses the settings that would lose a confirmed message and that `queue` could not override.
//!
//! Every refusal names the setting, its value and its source. `allowUnsafe: [OperatorPolicy]` accepts exactly
//! those whose source is an operator policy.

use std::collections::BTreeSet;

use queueside_crds::dialects::rabbitmq::DEAD_LETTER_EXCHANGE;
use queueside_crds::error::ResourceError;
use queueside_crds::model::{BROKER_DELIVERY_LIMIT, DeadLetters, Destination, Settings};
use queueside_crds::spec::{Risk, WhenFull};

use super::effective::{EffectiveSettings, MatchedPolicies, Setting, Source};
use super::keys::{
    self, ACQUIRED_LIMIT, DEAD_LETTER_EXCHANGE_KEY, DELIVERY_LIMIT, EXPIRES, Impact, MESSAGE_TTL, OVERFLOW,
};
use super::observed::{Arguments, ObservedState, QueueType};
use super::routing::{Cause, list_reachable_targets, trace_dead_letters};
use crate::provision::desired::DesiredState;

/// The inputs of every planning function.
#[derive(Clone, Copy)]
pub struct PlanContext<'a> {
    pub desired: &'a DesiredState,
    pub observed: &'a ObservedState,
}

/// What a queue is used for.
#[derive(Clone, Copy)]
pub enum QueueRole<'a> {
    /// The queue of a Queue resource, or of a Shared subscription.
    Primary(&'a Settings, &'a DeadLetters),
    /// A default dead-letter queue.
    DeadLetters,
}

impl QueueRole<'_> {
    /// Whether the spec's `native` names a dead-letter exchange.
    pub fn has_native_route(self) -> bool {
        self.find_native_key(DEAD_LETTER_EXCHANGE_KEY).is_some()
    }

    /// Returns the key with which the spec's `native` sets `key`: itself, or its argument.
    pub fn find_native_key(self, key: &str) -> Option<String> {
        let Self::Primary(settings, _) = self else {
            return None;
        };
        [format!("x-{key}"), key.to_owned()]
            .into_iter()
            .find(|native_key| settings.native.contains_key(native_key))
    }
}

/// The queues that store a queue's dead letters, or a sentence that says where they are dropped.
pub type DeadLetterRoute = Result<BTreeSet<String>, String>;

/// Whether the dead letters of a queue with `effective` settings pass through [`DEAD_LETTER_EXCHANGE`].
pub fn uses_managed_route(effective: &EffectiveSettings<'_>) -> bool {
    effective.get_text(DEAD_LETTER_EXCHANGE_KEY) == Some(DEAD_LETTER_EXCHANGE)
}

/// Returns the route of the messages that leave the queue `name` for `cause`, once the plan is applied.
pub fn find_route(
    observed: &ObservedState,
    name: &str,
    role: QueueRole<'_>,
    effective: &EffectiveSettings<'_>,
    cause: Cause,
) -> DeadLetterRoute {
    if let QueueRole::Primary(_, dead_letters) = role
        && let Some(target) = dead_letters.get_queue_name()
        && uses_managed_route(effective)
    {
        return Ok(BTreeSet::from([target.to_owned()]));
    }
    trace_dead_letters(observed, name, effective, cause)
}

/// A limit at which a dead-letter queue rejects new messages.
pub struct TargetLimit {
    /// The queue and the setting, for error messages.
    pub description: String,
    /// The risk that accepts it.
    pub risk: Option<Risk>,
}

impl PlanContext<'_> {
    /// Returns the Queue of this batch that has `name` on the broker.
    pub fn find_desired_queue(&self, name: &str) -> Option<&Destination> {
        let mut destinations = self.desired.destinations.iter();
        destinations.find(|destination| destination.name == name && destination.routing.is_none())
    }

    /// Returns the type that the dead-letter queue `name` has or will have. Only a Queue can select one.
    fn get_target_type(&self, name: &str, is_queue_resource: bool) -> QueueType {
        match self.observed.queues.get(name) {
            Some(queue) => queue.queue_type,
            None if is_queue_resource => {
                QueueType::from_spec(self.find_desired_queue(name).and_then(|queue| queue.queue_type))
            }
            None => QueueType::Quorum,
        }
    }

    /// Returns the settings of the dead-letter queue `name`, or those that it would inherit if it is new.
    fn get_target_settings(&self, name: &str) -> Option<EffectiveSettings<'_>> {
        if let Some(queue) = self.observed.queues.get(name) {
            return EffectiveSettings::from_queue(self.observed, queue).ok();
        }
        let mut policies = MatchedPolicies::find(self.observed, name, QueueType::Quorum).ok()?;
        policies.foreign = None;
        let arguments = Arguments::from([(format!("x-{OVERFLOW}"), keys::REJECT_PUBLISH.into())]);
        Some(EffectiveSettings::new(QueueType::Quorum, arguments, policies))
    }

    /// Returns the limit at which the queue `name` drops the dead letters that are sent to it at most once, if
    /// it has one. Only a classic queue does: a quorum queue stores those beyond its limit.
    pub fn find_target_limit(&self, name: &str, dead_letters: &DeadLetters) -> Option<TargetLimit> {
        let is_shared = matches!(dead_letters, DeadLetters::Shared(_));
        if self.get_target_type(name, is_shared) != QueueType::Classic {
            return None;
        }
        let create_limit = |setting: String, risk| TargetLimit {
            description: format!("its classic dead-letter queue {name} is limited by {setting}"),
            risk,
        };
        if is_shared
            && let Some(target) = self.find_desired_queue(name)
            && target.settings.when_full == WhenFull::Reject
            && let Some(field) = target
                .settings
                .list_non_default_fields()
                .find(|field| field.starts_with("max"))
        {
            return Some(create_limit(field.to_owned(), None));
        }
        let mut settings = self.get_target_settings(name)?;
        // The plan makes a default dead-letter queue reject when it is full, and removes a policy's limits.
        if matches!(dead_letters, DeadLetters::Own(own_queue) if own_queue == name) {
            settings.definition = Arguments::from([(OVERFLOW.into(), keys::REJECT_PUBLISH.into())]);
        }
        let limit = settings
            .get_length_limit()
            .filter(|_| settings.rejects_when_full())?;
        Some(create_limit(limit.to_string(), get_risk(limit)))
    }

    /// Fails with `message`, unless the Broker accepts `risk`.
    pub fn refuse_unless_allowed(&self, message: String, risk: Option<Risk>) -> Result<(), ResourceError> {
        if risk.is_some_and(|risk| self.desired.allowed_risks.contains(&risk)) {
            return Ok(());
        }
        Err(ResourceError::unsafe_configuration(message, risk))
    }

    /// Refuses `setting` for its `consequence`. `alternative` is a change to the spec that resolves it.
    pub fn refuse_setting(
        &self,
        setting: Setting<'_>,
        consequence: &str,
        alternative: Option<&str>,
    ) -> Result<(), ResourceError> {
        let remedy = match setting.source {
            Source::Argument => "move to a new queue",
            Source::Policy(_) => "change that policy",
            Source::OperatorPolicy(_) => "change that operator policy",
        };
        let alternative = alternative
            .map(|change| format!(", or {change}"))
            .unwrap_or_default();
        self.refuse_unless_allowed(
            format!("{setting} {consequence}: {remedy}{alternative}"),
            get_risk(setting),
        )
    }
}

fn get_risk(setting: Setting<'_>) -> Option<Risk> {
    setting.is_from_operator_policy().then_some(Risk::OperatorPolicy)
}

/// Checks one queue's effective settings against the promises.
pub struct SafetyCheck<'a> {
    pub context: PlanContext<'a>,
    pub name: &'a str,
    pub role: QueueRole<'a>,
    pub effective: &'a EffectiveSettings<'a>,
}

impl SafetyCheck<'_> {
    /// Returns the first violation.
    pub fn run(&self) -> Result<(), ResourceError> {
        self.check_unmodeled_settings()?;
        if let Some(expires) = self.effective.get(EXPIRES) {
            let consequence = format!("deletes {} with its messages when it is unused", self.name);
            self.context.refuse_setting(expires, &consequence, None)?;
        }
        self.check_overflow()?;
        // The plan that creates a queue also creates the route that its `native` names. The next plan checks it.
        if !self.role.has_native_route() || self.context.observed.queues.contains_key(self.name) {
            self.check_native_route()?;
            self.check_rejections()?;
            self.check_ttl()?;
        }
        self.check_shared_dead_letter_queue()
    }

    fn find_route(&self, cause: Cause) -> DeadLetterRoute {
        find_route(self.context.observed, self.name, self.role, self.effective, cause)
    }

    /// A key in `spec.native` is the user's explicit choice.
    fn check_unmodeled_settings(&self) -> Result<(), ResourceError> {
        let effective = self.effective;
        let operator_keys = effective
            .operator_policy
            .iter()
            .flat_map(|policy| policy.definition.keys());
        let policy_keys = (effective.definition.keys().chain(operator_keys))
            .filter(|key| keys::get_policy_key_impact(key) == Impact::Discards)
            .map(|key| (key, key.as_str()));
        let arguments = (effective.arguments.keys())
            .filter_map(|argument| Some((argument, argument.strip_prefix("x-")?)))
            .filter(|(_, key)| keys::get_argument_impact(key) == Impact::Discards);
        for (native_key, key) in policy_keys.chain(arguments) {
            let is_in_spec = matches!(self.role, QueueRole::Primary(settings, _) if settings.native.contains_key(native_key));
            if !is_in_spec && let Some(setting) = effective.get(key) {
                let consequence = format!("may discard messages of {}", self.name);
                let alternative = format!("accept it by repeating it in native.{native_key}");
                self.context
                    .refuse_setting(setting, &consequence, Some(&alternative))?;
            }
        }
        Ok(())
    }

    fn check_overflow(&self) -> Result<(), ResourceError> {
        let Some(limit) = self.effective.get_length_limit() else {
            return Ok(());
        };
        let overflow = self.effective.get(OVERFLOW);
        let operator_overflow = overflow.filter(Setting::is_from_operator_policy);
        let when_full = match self.role {
            QueueRole::Primary(settings, _) => settings.when_full,
            QueueRole::DeadLetters => WhenFull::Reject,
        };
        match (when_full, self.effective.rejects_when_full(), operator_overflow) {
            (WhenFull::Reject, false, _) => {
                let mode = overflow.map_or("the default overflow = \"drop-head\"".into(), |mode| {
                    mode.to_string()
                });
                let (setting, companion) = match operator_overflow {
                    Some(overflow) => (overflow, limit.to_string()),
                    None => (limit, mode),
                };
                let consequence = format!(
                    "drops the oldest messages of {}, together with {companion}",
                    self.name
                );
                let alternative = matches!(self.role, QueueRole::Primary(..))
                    .then_some("accept that with whenFull: DropOldest");
                self.context.refuse_setting(setting, &consequence, alternative)
            }
            (WhenFull::DropOldest, true, Some(overflow)) => {
                let consequence = format!("overrides whenFull: DropOldest on {}", self.name);
                self.context
                    .refuse_setting(overflow, &consequence, Some("set whenFull: Reject"))
            }
            _ => Ok(()),
        }
    }

    fn check_native_route(&self) -> Result<(), ResourceError> {
        let QueueRole::Primary(_, DeadLetters::Shared(target)) = self.role else {
            return Ok(());
        };
        // If the route works only for some routing keys, `entry` has the sidecar send copies.
        let is_reachable =
            || list_reachable_targets(self.context.observed, self.name, self.effective).contains(target);
        if !self.role.has_native_route() || is_reachable() {
            return Ok(());
        }
        let cause = match self.find_route(Cause::Rejection) {
            Ok(targets) => format!("they go to {}", Vec::from_iter(targets).join(" and ")),
            Err(missing_route) => missing_route,
        };
        let message = format!(
            "dead letters do not reach the deadLetterQueue {target}, because {cause}: bind it to the \
             dead-letter-exchange in native, or remove that key"
        );
        self.context.refuse_unless_allowed(message, None)
    }

    /// The broker counts returned messages against its own limits, whatever the sidecar's strategy is.
    fn check_rejections(&self) -> Result<(), ResourceError> {
        let Err(missing_route) = self.find_route(Cause::Rejection) else {
            return Ok(());
        };
        if let QueueRole::Primary(_, DeadLetters::Own(_)) = self.role
            && self.effective.get_argument(DEAD_LETTER_EXCHANGE_KEY).is_some()
        {
            let message = format!(
                "dead letters would be dropped, because {missing_route}: bind a queue to that exchange, or set \
                 deadLettering: Never"
            );
            return self.context.refuse_unless_allowed(message, None);
        }
        if self.effective.queue_type != QueueType::Quorum {
            return Ok(());
        }
        for key in [DELIVERY_LIMIT, ACQUIRED_LIMIT] {
            // `queue` overrides a policy's limit as soon as an Endpoint consumes the queue.
            let mut immutable_settings = self.effective.clone();
            immutable_settings.definition.remove(key);
            let Some(limit) = immutable_settings.get(key) else {
                continue;
            };
            // A queue that was created with a dead-letter queue keeps the messages that it cannot route.
            let is_backstop =
                *limit.value == BROKER_DELIVERY_LIMIT && self.effective.dead_letters_at_least_once();
            // A limit in `native` is kept for the queue's other clients, and `entry` refuses consumers.
            let is_in_spec = limit.source == Source::Argument && self.role.find_native_key(key).is_some();
            if limit.value.is_u64() && !is_backstop && !is_in_spec {
                let consequence =
                    format!("drops a message that is returned too often, because {missing_route}");
                self.context
                    .refuse_setting(limit, &consequence, self.suggest_dead_letter_queue())?;
            }
        }
        Ok(())
    }

    fn suggest_dead_letter_queue(&self) -> Option<&'static str> {
        matches!(
            self.role,
            QueueRole::Primary(_, DeadLetters::Broker | DeadLetters::Never)
        )
        .then_some("set deadLettering: Queue")
    }

    fn check_ttl(&self) -> Result<(), ResourceError> {
        let Some(ttl) = self.effective.get(MESSAGE_TTL) else {
            return Ok(());
        };
        let (spec_ttl, dead_letters) = match self.role {
            QueueRole::Primary(settings, dead_letters) => (settings.message_ttl, dead_letters),
            QueueRole::DeadLetters => (None, &DeadLetters::Never),
        };
        // `messageTTL` without a dead-letter queue asks for expired messages to be discarded.
        let is_discard_requested = dead_letters.get_queue_name().is_none()
            && spec_ttl
                .is_some_and(|spec_ttl| !ttl.is_from_operator_policy() || *ttl.value == spec_ttl.millis);
        if is_discard_requested {
            return Ok(());
        }
        let targets = match self.find_route(Cause::Expiry) {
            Ok(targets) => targets,
            Err(missing_route) => {
                let consequence = format!("discards expired messages, because {missing_route}");
                let alternative = self
                    .suggest_dead_letter_queue()
                    .map(|_| "accept that by setting messageTTL");
                return self.context.refuse_setting(ttl, &consequence, alternative);
            }
        };
        if self.effective.dead_letters_at_least_once() {
            return Ok(());
        }
        for target in &targets {
            if let Some(limit) = self.context.find_target_limit(target, dead_letters) {
                let message = format!(
                    "{} has a message-ttl of {} ms and dead-letters at most once, and {}, so expired messages are \
                     lost while that is full: remove the TTL or the limit",
                    self.name, ttl.value, limit.description
                );
                self.context
                    .refuse_unless_allowed(message, limit.risk.or(get_risk(ttl)))?;
            }
        }
        Ok(())
    }

    /// Another Queue's own spec decides how long it keeps dead letters. An operator policy is in neither spec.
    fn check_shared_dead_letter_queue(&self) -> Result<(), ResourceError> {
        let QueueRole::Primary(_, DeadLetters::Shared(target)) = self.role else {
            return Ok(());
        };
        let Some(settings) = self.context.get_target_settings(target) else {
            return Ok(());
        };
        let mut lossy_keys = vec![EXPIRES, MESSAGE_TTL];
        if settings.get_length_limit().is_some() && !settings.rejects_when_full() {
            lossy_keys.push(OVERFLOW);
        }
        for key in lossy_keys {
            if let Some(setting) = settings.get(key).filter(Setting::is_from_operator_policy) {
                let consequence = format!("removes dead letters from the deadLetterQueue {target}");
                self.context.refuse_setting(setting, &consequence, None)?;
            }
        }
        Ok(())
    }
}
