//! The spec of a resource of any kind, and the entry points that parse and validate it.

use serde_json::Value;

use crate::dialects::get_dialect;
use crate::key::{Kind, ObjectKey};
use crate::spec::{
    BrokerSpec, DestinationSpec, EndpointSpec, FieldError, deserialize_field, validate_metadata,
};

/// The spec of a Broker, Queue, Topic or Endpoint.
#[derive(Clone, Debug, PartialEq)]
pub enum Spec {
    /// The spec of a Broker.
    Broker(Box<BrokerSpec>),
    /// The spec of a Queue or a Topic.
    Destination(Box<DestinationSpec>),
    /// The spec of an Endpoint.
    Endpoint(Box<EndpointSpec>),
}

impl Spec {
    /// Deserializes and validates `value`, the spec of the resource `key`.
    pub fn parse(key: &ObjectKey, value: &Value) -> Result<Self, FieldError> {
        let spec = Self::from_value(key.kind, value)?;
        spec.validate(key)?;
        Ok(spec)
    }

    /// Deserializes `value`, checking only the names and types of its fields. Use it for a resource that the API
    /// server has already validated.
    pub fn from_value(kind: Kind, value: &Value) -> Result<Self, FieldError> {
        match kind {
            Kind::Broker => deserialize_field("spec", value).map(Self::Broker),
            Kind::Queue | Kind::Topic => deserialize_field("spec", value).map(Self::Destination),
            Kind::Endpoint => deserialize_field("spec", value).map(Self::Endpoint),
            Kind::Secret => Err(FieldError::new("kind", "has no spec")),
        }
    }

    /// Applies the rules that the API server applies to the resource `key`, and returns the first violation.
    pub fn validate(&self, key: &ObjectKey) -> Result<(), FieldError> {
        validate_metadata(key)?;
        let result = match self {
            Self::Broker(spec) => get_dialect(spec)
                .validate_spec(spec)
                .and_then(|()| spec.validate()),
            Self::Destination(spec) => spec.validate(key),
            Self::Endpoint(spec) => spec.validate(),
        };
        result.map_err(|error| error.with_parent("spec"))
    }
}
