//! The fields that every entry of `send`, `request` and `receive` has: which Queue or Topic it uses, and its name.

use super::validation::{ValidationResult, ensure, validate_dns_label, validate_dns_name};
use crate::key::{Kind, ObjectKey};

pub(super) const ALIAS_PATTERN: &str = "^[A-Za-z0-9][-A-Za-z0-9._]*$";
pub(super) const ONE_TARGET_MESSAGE: &str = "must set exactly one of queue and topic";
const MAX_ALIAS_LENGTH: usize = 253;

/// Defines an entry struct with the common fields. A macro is needed because serde does not support `flatten`
/// together with `deny_unknown_fields`.
macro_rules! define_entry {
    ($(#[$attribute:meta])* pub struct $name:ident { $($field:tt)* }) => {
        #[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
        #[serde(rename_all = "camelCase", deny_unknown_fields)]
        $(#[$attribute])*
        pub struct $name {
            /// The name of a Queue resource. Set either queue or topic.
            #[schemars(length(max = 253), pattern(DNS_NAME_PATTERN))]
            pub queue: Option<String>,
            /// The name of a Topic resource. Set either queue or topic.
            #[schemars(length(max = 253), pattern(DNS_NAME_PATTERN))]
            pub topic: Option<String>,
            /// The namespace of the Queue or Topic. Default: the namespace of the Endpoint.
            #[schemars(length(max = 63), pattern(DNS_LABEL_PATTERN))]
            pub namespace: Option<String>,
            /// The name of this entry in the sidecar's URLs. Default: the name of the Queue or Topic.
            #[serde(rename = "as")]
            #[schemars(length(max = 253), pattern(ALIAS_PATTERN))]
            pub alias: Option<String>,
            $($field)*
        }

        impl $name {
            /// Returns the fields that identify the entry's Queue or Topic.
            pub fn target(&self) -> Target<'_> {
                Target {
                    queue: self.queue.as_deref(),
                    topic: self.topic.as_deref(),
                    namespace: self.namespace.as_deref(),
                    alias: self.alias.as_deref(),
                }
            }
        }
    };
}
pub(super) use define_entry;

/// An entry's reference to a Queue or Topic.
#[derive(Clone, Copy, Debug)]
pub struct Target<'a> {
    pub(super) queue: Option<&'a str>,
    pub(super) topic: Option<&'a str>,
    pub(super) namespace: Option<&'a str>,
    pub(super) alias: Option<&'a str>,
}

impl<'a> Target<'a> {
    /// Returns the key of the Queue or Topic. `endpoint` is the resource that contains the entry.
    pub fn resolve_key(self, endpoint: &ObjectKey) -> ObjectKey {
        let kind = if self.queue.is_some() {
            Kind::Queue
        } else {
            Kind::Topic
        };
        endpoint.resolve_reference(kind, self.namespace, self.get_resource_name())
    }

    /// Returns the entry's name in the sidecar's URLs: `as`, or else the name of the Queue or Topic.
    pub fn alias(self) -> &'a str {
        self.alias.unwrap_or(self.get_resource_name())
    }

    pub(super) fn validate(self) -> ValidationResult {
        ensure(
            self.queue.is_some() != self.topic.is_some(),
            "",
            ONE_TARGET_MESSAGE,
        )?;
        let field = if self.queue.is_some() { "queue" } else { "topic" };
        validate_dns_name(field, self.get_resource_name())?;
        if let Some(namespace) = self.namespace {
            validate_dns_label("namespace", namespace)?;
        }
        let message = "must be at most 253 letters, digits, dashes, dots and underscores, starting with a letter or digit";
        ensure(is_valid_alias(self.alias()), "as", message)
    }

    fn get_resource_name(self) -> &'a str {
        self.queue.or(self.topic).unwrap_or_default()
    }
}

fn is_valid_alias(alias: &str) -> bool {
    let is_allowed =
        |character: char| character.is_ascii_alphanumeric() || matches!(character, '-' | '.' | '_');
    alias.len() <= MAX_ALIAS_LENGTH
        && alias.starts_with(|character: char| character.is_ascii_alphanumeric())
        && alias.chars().all(is_allowed)
}
