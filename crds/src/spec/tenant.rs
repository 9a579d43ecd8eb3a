//! The entries of a Broker's `tenants`: which other namespaces may use it, and under which restrictions.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::Deserialize;

use super::validation::{MAX_INTEGER, ValidationResult, ensure, validate_range};
use crate::units::{ByteSize, DurationSpec};

const PREFIX_SEPARATOR_MESSAGE: &str = "must have a separator such as a dot after {namespace}, so that the names of two namespaces cannot collide";

/// A set of namespaces that may use the Broker, with their restrictions.
#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Tenant {
    /// Selects the namespaces by their labels. An empty selector matches all namespaces.
    pub namespace_selector: LabelSelector,
    /// The required prefix of these namespaces' queue and topic names on the broker. {namespace} is replaced
    /// with the namespace, and must be followed by a character that a namespace cannot contain, such as a
    /// dot.
    #[serde(default = "default_name_prefix")]
    #[schemars(length(max = 100), extend("x-kubernetes-validations" = [
        {"rule": "!self.matches('[{]namespace[}]([-a-z0-9{]|$)')", "message": PREFIX_SEPARATOR_MESSAGE},
    ]))]
    pub name_prefix: String,
    /// The default and maximum limits of these namespaces' Queues and Topics. A higher limit in a spec is
    /// lowered to these.
    #[serde(default)]
    pub queue_limits: QueueLimits,
    /// Whether these namespaces' pods receive the credentials in clientSecretRef and the Broker's client
    /// certificate.
    #[serde(default)]
    pub share_login: bool,
    /// Whether these namespaces' Endpoints may set a reply.to that permits sending to every queue on the
    /// broker.
    #[serde(default)]
    pub reply_anywhere: bool,
}

impl Tenant {
    pub(super) fn validate(&self) -> ValidationResult {
        let is_separator = |character| !matches!(character, 'a'..='z' | '0'..='9' | '-' | '{');
        for suffix in self.name_prefix.split("{namespace}").skip(1) {
            ensure(
                suffix.starts_with(is_separator),
                "namePrefix",
                PREFIX_SEPARATOR_MESSAGE,
            )?;
        }
        validate_range(
            "queueLimits.maxMessages",
            self.queue_limits.max_messages,
            1..=MAX_INTEGER,
        )
    }
}

fn default_name_prefix() -> String {
    "{namespace}.".into()
}

/// The limits of each of a tenant's queues.
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct QueueLimits {
    /// The maximum number of messages in one queue.
    #[schemars(range(min = 1))]
    pub max_messages: Option<u64>,
    /// The maximum total size of the messages in one queue, such as 10Gi.
    pub max_bytes: Option<ByteSize>,
    /// The maximum time that a message waits before it is dead-lettered, such as 24h.
    #[serde(rename = "messageTTL")]
    pub message_ttl: Option<DurationSpec>,
}

/// A Kubernetes label selector.
#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct LabelSelector {
    /// Labels that must all be present with these values.
    #[serde(default)]
    pub match_labels: BTreeMap<String, String>,
    /// Requirements that must all be met.
    #[serde(default)]
    pub match_expressions: Vec<LabelRequirement>,
}

/// A requirement on the value of one label.
#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct LabelRequirement {
    /// The key of the label.
    pub key: String,
    /// How the label is tested: In, NotIn, Exists or DoesNotExist.
    pub operator: LabelOperator,
    /// The values for the operators In and NotIn.
    #[serde(default)]
    pub values: Vec<String>,
}

/// The test that a [`LabelRequirement`] applies.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize, JsonSchema)]
pub enum LabelOperator {
    /// The label has one of the values.
    In,
    /// The label is missing, or has none of the values.
    NotIn,
    /// The label is present.
    Exists,
    /// The label is missing.
    DoesNotExist,
}

impl LabelSelector {
    /// Returns true if a set of labels matches. `get_label` returns the value of a label by its key.
    pub fn matches<'a>(&self, get_label: impl Fn(&str) -> Option<&'a str>) -> bool {
        let has_labels = self
            .match_labels
            .iter()
            .all(|(key, value)| get_label(key) == Some(value));
        has_labels
            && self
                .match_expressions
                .iter()
                .all(|requirement| requirement.matches(get_label(&requirement.key)))
    }
}

impl LabelRequirement {
    /// Returns true if the label's `value`, which is `None` for a missing label, meets the requirement.
    fn matches(&self, value: Option<&str>) -> bool {
        let is_listed = self.values.iter().any(|listed_value| value == Some(listed_value));
        match self.operator {
            LabelOperator::In => is_listed,
            LabelOperator::NotIn => !is_listed,
            LabelOperator::Exists => value.is_some(),
            LabelOperator::DoesNotExist => value.is_none(),
        }
    }
}
