//! The specs of Broker, Queue, Topic and Endpoint. The doc comments of their fields are the text of
//! `kubectl explain`.
//!
//! Each validation rule is written twice in the same file: as a schema attribute for the API server, and in a
//! `validate` method for manifest files. The operator's test suite checks that both accept the same specs.

mod binding;
mod broker;
mod destination;
mod endpoint;
mod pool;
mod receive;
mod secret_template;
mod target;
mod tenant;
mod validation;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub use self::binding::*;
pub use self::broker::*;
pub use self::destination::*;
pub use self::endpoint::*;
pub use self::pool::*;
pub use self::receive::*;
pub use self::secret_template::SecretTemplate;
pub use self::target::Target;
pub use self::tenant::*;
pub use self::validation::FieldError;
use self::validation::{
    DNS_LABEL_PATTERN, DNS_NAME_PATTERN, ValidationResult, validate_dns_label, validate_dns_name,
};
pub(crate) use self::validation::{deserialize_field, validate_metadata};
use crate::key::{Kind, ObjectKey};
use crate::units::DurationSpec;

/// A reference to a Broker.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct BrokerRef {
    /// The name of the Broker.
    #[schemars(length(max = 253), pattern(DNS_NAME_PATTERN))]
    pub name: String,
    /// The namespace of the Broker. Default: the namespace of this resource.
    #[schemars(length(max = 63), pattern(DNS_LABEL_PATTERN))]
    pub namespace: Option<String>,
}

impl BrokerRef {
    /// Returns the key of the Broker. `referrer` is the resource that contains this reference.
    pub fn resolve_key(&self, referrer: &ObjectKey) -> ObjectKey {
        referrer.resolve_reference(Kind::Broker, self.namespace.as_deref(), &self.name)
    }

    fn validate(&self) -> ValidationResult {
        validate_dns_name("brokerRef.name", &self.name)?;
        if let Some(namespace) = &self.namespace {
            validate_dns_label("brokerRef.namespace", namespace)?;
        }
        Ok(())
    }
}

/// A reference to a Secret in the same namespace.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct SecretRef {
    /// The name of a Secret in the namespace of this resource.
    #[schemars(length(max = 253), pattern(DNS_NAME_PATTERN))]
    pub name: String,
}

impl SecretRef {
    /// Returns the key of the Secret. `referrer` is the resource that contains this reference.
    pub fn resolve_key(&self, referrer: &ObjectKey) -> ObjectKey {
        referrer.resolve_reference(Kind::Secret, None, &self.name)
    }

    fn validate(&self, field: &str) -> ValidationResult {
        validate_dns_name(&format!("{field}.name"), &self.name)
    }
}

/// What happens to an object on the broker when no resource declares it any more.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum DeletionPolicy {
    /// The object stays on the broker, with its messages.
    #[default]
    Retain,
    /// The object is deleted, with its messages.
    Delete,
}

fn default_true() -> bool {
    true
}

fn default_timeout() -> DurationSpec {
    DurationSpec::seconds(30)
}
