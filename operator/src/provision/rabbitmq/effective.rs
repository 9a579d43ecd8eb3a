//! Computes the settings in effect on a queue from its arguments, its policy and its operator policy.
//!
//! The precedence rules are RabbitMQ's. At most one policy and one operator policy apply to a queue, and
//! [`compare_with_broker`] compares the result with the `effective_policy_definition` that the broker reports.

use std::fmt;

use queueside_crds::dialects::rabbitmq::format_policy_name;
use queueside_crds::error::{Reason, ResourceError};
use serde_json::Value;

use super::keys::{self, DELIVERY_LIMIT, Impact, MAX_LENGTH, MAX_LENGTH_BYTES, OVERFLOW, REJECT_PUBLISH};
use super::observed::{Arguments, ObservedState, Policy, PolicyList, Queue, QueueType};

/// Where a setting's value comes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source<'a> {
    /// An argument, which is immutable.
    Argument,
    /// The policy of this name, which a policy of higher priority can override.
    Policy(&'a str),
    /// The operator policy of this name, which no policy can override.
    OperatorPolicy(&'a str),
}

/// One setting in effect. Displays as its key, value and source.
#[derive(Clone, Copy, Debug)]
pub struct Setting<'a> {
    pub key: &'a str,
    pub value: &'a Value,
    pub source: Source<'a>,
}

impl Setting<'_> {
    /// Whether an operator policy sets it.
    pub fn is_from_operator_policy(&self) -> bool {
        matches!(self.source, Source::OperatorPolicy(_))
    }
}

impl fmt::Display for Setting<'_> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { key, value, source } = self;
        match source {
            Source::Argument => write!(formatter, "the argument x-{key} = {value}"),
            Source::Policy(name) => write!(formatter, "{key} = {value} of the policy {name:?}"),
            Source::OperatorPolicy(name) => {
                write!(formatter, "{key} = {value} of the operator policy {name:?}")
            }
        }
    }
}

/// The policies that match one queue, apart from the queue's managed policy.
#[derive(Clone, Copy, Debug)]
pub struct MatchedPolicies<'a> {
    /// The foreign policy that applies unless a managed policy overrides it.
    pub foreign: Option<&'a Policy>,
    /// Whether RabbitMQ might choose another foreign policy of the same priority.
    pub is_ambiguous: bool,
    pub operator: Option<&'a Policy>,
}

impl<'a> MatchedPolicies<'a> {
    /// Matches the queue `name`, which need not exist.
    pub fn find(
        observed: &'a ObservedState,
        name: &str,
        queue_type: QueueType,
    ) -> Result<Self, ResourceError> {
        let find_matches = |policies: &'a PolicyList| {
            let matches = policies.find_matches(name, |policy| is_applicable(policy, queue_type));
            matches.map_err(|policy| create_pattern_error(policy, name))
        };
        let find_reported = |matches: &[&'a Policy], reported_name: Option<&String>| {
            matches
                .iter()
                .copied()
                .find(|policy| Some(&policy.name) == reported_name)
        };
        let queue = observed.queues.get(name);
        let foreign_matches = find_matches(&observed.foreign_policies)?;
        let reported_foreign = find_reported(&foreign_matches, queue.and_then(|queue| queue.policy.as_ref()));
        let operator_matches = find_matches(&observed.operator_policies)?;
        let reported_operator = find_reported(
            &operator_matches,
            queue.and_then(|queue| queue.operator_policy.as_ref()),
        );
        Ok(Self {
            foreign: reported_foreign.or(foreign_matches.first().copied()),
            is_ambiguous: foreign_matches.len() > 1 && reported_foreign.is_none(),
            operator: reported_operator.or(operator_matches.first().copied()),
        })
    }
}

/// Returns the refusal for a policy whose pattern cannot be evaluated against `name`.
pub fn create_pattern_error(policy: &Policy, name: &str) -> ResourceError {
    let message = format!(
        "cannot evaluate the pattern {:?} of the policy {:?} against {name}: simplify the pattern",
        policy.pattern, policy.name
    );
    ResourceError::new(Reason::BrokerRefused, message)
}

/// Whether RabbitMQ considers `policy` for a queue of `queue_type`.
pub fn is_applicable(policy: &Policy, queue_type: QueueType) -> bool {
    let is_type_selected = match policy.apply_to.as_str() {
        "all" | "queues" => true,
        "classic_queues" => queue_type == QueueType::Classic,
        "quorum_queues" => queue_type == QueueType::Quorum,
        _ => false,
    };
    is_type_selected
        && policy
            .definition
            .keys()
            .all(|key| keys::is_supported(key, queue_type))
}

/// The three layers of a queue's settings.
#[derive(Clone, Debug)]
pub struct EffectiveSettings<'a> {
    pub queue_type: QueueType,
    pub arguments: Arguments,
    /// The definition of the policy in effect, or of the one that is being planned.
    pub definition: Arguments,
    /// The policy that `definition` is attributed to in messages: the foreign one, if one matches.
    policy_name: &'a str,
    pub operator_policy: Option<&'a Policy>,
}

impl<'a> EffectiveSettings<'a> {
    /// Returns the settings that a queue has if no managed policy applies to it.
    pub fn new(queue_type: QueueType, arguments: Arguments, policies: MatchedPolicies<'a>) -> Self {
        Self {
            queue_type,
            arguments,
            definition: policies
                .foreign
                .map(|policy| policy.definition.clone())
                .unwrap_or_default(),
            policy_name: policies.foreign.map_or("", |policy| &policy.name),
            operator_policy: policies.operator,
        }
    }

    /// Returns the settings that `queue` has at present, including those of its managed policy.
    pub fn from_queue(observed: &'a ObservedState, queue: &Queue) -> Result<Self, ResourceError> {
        let policies = MatchedPolicies::find(observed, &queue.name, queue.queue_type)?;
        let mut settings = Self::new(queue.queue_type, queue.arguments.clone(), policies);
        if let Some(managed) = observed.managed_policies.get(&format_policy_name(&queue.name))
            && is_applicable(managed, queue.queue_type)
            && policies
                .foreign
                .is_none_or(|foreign| foreign.priority < managed.priority)
        {
            settings.definition = managed.definition.clone();
            settings.policy_name = policies.foreign.map_or(&managed.name, |foreign| &foreign.name);
        }
        Ok(settings)
    }

    /// Returns the value of the argument `x-<key>`.
    pub fn get_argument(&self, key: &str) -> Option<&Value> {
        self.arguments.get(&format!("x-{key}"))
    }

    /// Returns the setting `key`.
    pub fn get<'s>(&'s self, key: &'s str) -> Option<Setting<'s>> {
        self.merge_argument(key, self.get_from_policies(key))
    }

    /// Returns the value that `key` would have without the operator policy.
    pub fn get_without_operator_policy<'s>(&'s self, key: &'s str) -> Option<&'s Value> {
        let setting = self.merge_argument(key, self.get_from_policy(key));
        setting.map(|setting| setting.value)
    }

    /// Returns the setting `key` as it appears in `effective_policy_definition`.
    pub fn get_from_policies<'s>(&'s self, key: &'s str) -> Option<Setting<'s>> {
        let from_operator_policy = self.operator_policy.and_then(|policy| {
            let value = policy.definition.get(key)?;
            let source = Source::OperatorPolicy(&policy.name);
            Some(Setting { key, value, source })
        });
        merge(from_operator_policy, self.get_from_policy(key))
    }

    /// Returns the value of `key` if it is a string.
    pub fn get_text<'s>(&'s self, key: &'s str) -> Option<&'s str> {
        self.get(key).and_then(|setting| setting.value.as_str())
    }

    /// Returns a limit on the queue's length or size, preferring one that an operator policy does not set.
    pub fn get_length_limit(&self) -> Option<Setting<'_>> {
        [MAX_LENGTH, MAX_LENGTH_BYTES]
            .into_iter()
            .filter_map(|key| self.get(key))
            .min_by_key(Setting::is_from_operator_policy)
    }

    /// Whether the queue rejects new messages when it is full. Otherwise it removes its oldest.
    pub fn rejects_when_full(&self) -> bool {
        self.is_rejecting_overflow(self.get_text(OVERFLOW))
    }

    /// Whether this value of `overflow` makes the queue reject new messages.
    pub fn is_rejecting_overflow(&self, overflow: Option<&str>) -> bool {
        // A quorum queue treats `reject-publish-dlx` as `drop-head`.
        overflow == Some(REJECT_PUBLISH)
            || (overflow == Some("reject-publish-dlx") && self.queue_type == QueueType::Classic)
    }

    /// Whether the queue keeps a dead letter until its targets have confirmed it.
    pub fn dead_letters_at_least_once(&self) -> bool {
        self.queue_type == QueueType::Quorum
            && self.get(keys::DEAD_LETTER_EXCHANGE_KEY).is_some()
            && self.get_text(keys::DEAD_LETTER_STRATEGY) == Some(keys::AT_LEAST_ONCE)
            && self.rejects_when_full()
    }

    fn get_from_policy<'s>(&'s self, key: &'s str) -> Option<Setting<'s>> {
        let value = self.definition.get(key)?;
        let source = Source::Policy(self.policy_name);
        Some(Setting { key, value, source })
    }

    fn merge_argument<'s>(&'s self, key: &'s str, from_policies: Option<Setting<'s>>) -> Option<Setting<'s>> {
        let source = Source::Argument;
        let from_argument = self.get_argument(key).map(|value| Setting { key, value, source });
        if key == OVERFLOW && self.queue_type == QueueType::Quorum {
            merge(from_policies, from_argument)
        } else {
            merge(from_argument, from_policies)
        }
    }
}

/// Returns the lower of two numbers, and otherwise `preferred`. A negative delivery limit means no limit.
fn merge<'a>(preferred: Option<Setting<'a>>, fallback: Option<Setting<'a>>) -> Option<Setting<'a>> {
    let get_rank = |setting: Option<Setting<'_>>| {
        let setting = setting?;
        let number = setting.value.as_i64()?;
        Some(if number < 0 && setting.key == DELIVERY_LIMIT {
            i64::MAX
        } else {
            number
        })
    };
    match (get_rank(preferred), get_rank(fallback)) {
        (Some(preferred_rank), Some(fallback_rank)) if fallback_rank < preferred_rank => fallback,
        _ => preferred.or(fallback),
    }
}

/// Compares the planned settings of `queue` with those that the broker reports, where it reports them. A
/// difference means that the broker selects or merges policies in a way that is not modeled here.
pub fn compare_with_broker(queue: &Queue, planned: &EffectiveSettings<'_>) -> Result<(), ResourceError> {
    let Some(reported) = &queue.effective_policy_definition else {
        return Ok(());
    };
    let operator_keys = planned
        .operator_policy
        .iter()
        .flat_map(|policy| policy.definition.keys());
    for key in reported
        .keys()
        .chain(planned.definition.keys())
        .chain(operator_keys)
    {
        let planned_value = planned.get_from_policies(key).map(|setting| setting.value);
        let reported_value = reported.get(key);
        if keys::get_policy_key_impact(key) != Impact::Harmless && planned_value != reported_value {
            let format_value = |value: Option<&Value>| value.map_or("unset".into(), ToString::to_string);
            let message = format!(
                "{key} is {} in the effective_policy_definition of {}, but {} is planned: check the policy {:?} \
                 and the operator policy {:?}, which the broker applies",
                format_value(reported_value),
                queue.name,
                format_value(planned_value),
                queue.policy.as_deref().unwrap_or_default(),
                queue.operator_policy.as_deref().unwrap_or_default(),
            );
            return Err(ResourceError::unsafe_configuration(message, None));
        }
    }
    Ok(())
}
