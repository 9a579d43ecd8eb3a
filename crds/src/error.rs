//! The error that makes a resource not Ready, as its status reports it.

use std::fmt;

use crate::spec::Risk;

/// The `reason` of a Ready condition that is False. The variant names are user-facing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reason {
    /// The spec is inconsistent or cannot be parsed.
    Invalid,
    /// A referenced object does not exist.
    NotFound,
    /// The Broker's `tenants` or a destination's `allow` does not permit the request.
    NotPermitted,
    /// Another resource owns the name.
    Conflict,
    /// The broker type does not support a requested feature.
    Unsupported,
    /// The broker cannot change a setting of an existing object.
    Immutable,
    /// A referenced resource is not Ready.
    Waiting,
    /// The deletion is blocked by a resource that depends on this one.
    InUse,
    /// The management API does not respond, or rejects the credentials.
    BrokerUnreachable,
    /// The broker responded with an error, or its configuration does not support the request.
    BrokerRefused,
    /// The broker's own configuration would lose or expose messages, and cannot be overridden.
    Unsafe,
    /// A limit of the broker or of the tenant is exceeded.
    LimitExceeded,
}

impl fmt::Display for Reason {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, formatter)
    }
}

/// The cause of a resource not being Ready.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct ResourceError {
    /// The category of the error.
    pub reason: Reason,
    /// What is wrong and how to correct it. It never contains a password.
    pub message: String,
}

impl ResourceError {
    /// Creates an error.
    pub fn new(reason: Reason, message: impl Into<String>) -> Self {
        Self {
            reason,
            message: message.into(),
        }
    }

    /// Creates an `Unsupported` error for `feature` on `broker_type`. `advice` gives the alternative.
    pub fn unsupported(feature: impl fmt::Display, broker_type: impl fmt::Display, advice: &str) -> Self {
        Self::new(
            Reason::Unsupported,
            format!("{feature} is not supported on {broker_type}: {advice}"),
        )
    }

    /// Creates an `Unsafe` error for the broker's own configuration. `message` names the setting and how to
    /// change it; `risk` is the value of `allowUnsafe` that accepts it, if there is one.
    pub fn unsafe_configuration(message: impl fmt::Display, risk: Option<Risk>) -> Self {
        let message = match risk {
            Some(risk) => format!("{message}; or accept the risk with allowUnsafe: [{risk:?}] on the Broker"),
            None => message.to_string(),
        };
        Self::new(Reason::Unsafe, message)
    }

    /// Prefixes the message with `context`: the field or the other resource in which the error is.
    #[must_use]
    pub fn with_context(self, context: impl fmt::Display) -> Self {
        Self::new(self.reason, format!("{context}: {}", self.message))
    }
}
