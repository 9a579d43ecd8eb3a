//! An entry of `bindings`: a Topic that feeds a Queue or another Topic.
//!
//! Whether its subjects and its selector are valid depends on the Topic's `routing`, so resolution checks them.

use schemars::JsonSchema;
use serde::Deserialize;

use super::validation::{
    DNS_LABEL_PATTERN, DNS_NAME_PATTERN, ValidationResult, ensure, validate_dns_label, validate_dns_name,
    validate_list,
};
use crate::key::{Kind, ObjectKey};

/// The maximum number of entries in `bindings`.
pub const MAX_BINDINGS: usize = 1024;
/// The maximum number of subjects in one entry of `bindings`.
pub const MAX_BINDING_SUBJECTS: usize = 1024;

/// A Topic whose messages are also routed to this resource.
#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct BindingSpec {
    /// The name of a Topic on the same Broker.
    #[schemars(length(max = 253), pattern(DNS_NAME_PATTERN))]
    pub topic: String,
    /// The namespace of the Topic. A Topic in another namespace must grant the verb bind to this one. Default:
    /// the namespace of this resource.
    #[schemars(length(max = 63), pattern(DNS_LABEL_PATTERN))]
    pub namespace: Option<String>,
    /// The subjects to match: patterns if the Topic has routing: Subject (default: all), and exact subjects if it
    /// has routing: Direct (required). The empty string matches messages without a subject.
    #[serde(default)]
    #[schemars(length(max = 1024), inner(length(max = 255)))]
    pub subjects: Vec<String>,
    /// A JMS selector, such as "region = 'EU'". RabbitMQ supports one only with routing: Properties, and only
    /// with = and AND.
    #[schemars(length(min = 1, max = 4096))]
    pub selector: Option<String>,
}

impl BindingSpec {
    /// Returns the key of the Topic. `referrer` is the resource that contains this entry.
    pub fn resolve_key(&self, referrer: &ObjectKey) -> ObjectKey {
        referrer.resolve_reference(Kind::Topic, self.namespace.as_deref(), &self.topic)
    }

    pub(crate) fn validate(&self) -> ValidationResult {
        validate_dns_name("topic", &self.topic)?;
        if let Some(namespace) = &self.namespace {
            validate_dns_label("namespace", namespace)?;
        }
        if let Some(text) = &self.selector {
            let has_valid_length = (1..=4096).contains(&text.chars().count());
            ensure(has_valid_length, "selector", "must be 1 to 4096 characters")?;
        }
        validate_list("subjects", &self.subjects, MAX_BINDING_SUBJECTS, |subject| {
            ensure(
                subject.chars().count() <= 255,
                "",
                "must be at most 255 characters",
            )
        })
    }
}
