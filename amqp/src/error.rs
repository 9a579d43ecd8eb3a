//! The error type of connections, sessions and links.

use std::sync::Arc;

use fe2o3_amqp_types::definitions::{self, AmqpError, ErrorCondition, LinkError};

/// The failure of a connection, session, link or send. Cheap to clone.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{description}")]
pub struct Error {
    kind: ErrorKind,
    description: Arc<str>,
    peer_error: Option<Arc<PeerError>>,
}

/// The error that the peer sent in a frame.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PeerError {
    /// The condition symbol, such as `amqp:not-found`.
    pub condition: String,
    /// The peer's description, unchanged.
    pub description: Option<String>,
}

impl PeerError {
    pub(crate) fn from_frame_error(error: &definitions::Error) -> Self {
        let condition = match serde_amqp::to_value(&error.condition) {
            Ok(serde_amqp::Value::Symbol(symbol)) => symbol.0,
            _ => format!("{:?}", error.condition),
        };
        Self {
            condition,
            description: error.description.clone(),
        }
    }
}

/// The category of an [`Error`]. For an error from the peer, it is derived from the condition alone.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ErrorKind {
    /// The connection has ended, or the session has ended because of another link.
    ConnectionLost,
    /// `amqp:not-found` or `amqp:resource-deleted`.
    NotFound,
    /// `amqp:unauthorized-access`, or a SASL failure.
    Unauthorized,
    /// `amqp:resource-limit-exceeded`, or a rejection without an error.
    ResourceLimitExceeded,
    /// The message exceeds the link's `max-message-size`.
    TooLarge,
    /// `amqp:invalid-field`.
    Invalid,
    /// `amqp:not-implemented`, or a selector that the broker ignored.
    Unsupported,
    /// Any `amqp:transaction:*` condition.
    RolledBack,
    /// Any other failure.
    Other,
}

impl ErrorKind {
    fn from_condition(condition: &ErrorCondition) -> Self {
        match condition {
            ErrorCondition::AmqpError(AmqpError::NotFound | AmqpError::ResourceDeleted) => Self::NotFound,
            ErrorCondition::AmqpError(AmqpError::UnauthorizedAccess) => Self::Unauthorized,
            ErrorCondition::AmqpError(AmqpError::ResourceLimitExceeded) => Self::ResourceLimitExceeded,
            ErrorCondition::AmqpError(AmqpError::InvalidField) => Self::Invalid,
            ErrorCondition::AmqpError(AmqpError::NotImplemented) => Self::Unsupported,
            ErrorCondition::LinkError(LinkError::MessageSizeExceeded) => Self::TooLarge,
            ErrorCondition::TransactionError(_) => Self::RolledBack,
            _ => Self::Other,
        }
    }
}

impl Error {
    /// Creates an error that did not come from the peer.
    pub fn new(kind: ErrorKind, description: impl ToString) -> Self {
        Self {
            kind,
            description: description.to_string().into(),
            peer_error: None,
        }
    }

    /// Creates an error of the kind [`ErrorKind::ConnectionLost`].
    pub fn connection_lost(description: impl ToString) -> Self {
        Self::new(ErrorKind::ConnectionLost, description)
    }

    /// Converts the error field of a frame. `action` completes the sentence "the broker ...", and
    /// `default_kind` applies if the field is empty.
    pub(crate) fn from_peer(
        error: Option<definitions::Error>,
        default_kind: ErrorKind,
        action: &str,
    ) -> Self {
        let Some(error) = error else {
            return Self::new(default_kind, format!("the broker {action}"));
        };
        let peer_error = PeerError::from_frame_error(&error);
        let detail = peer_error.description.as_ref().unwrap_or(&peer_error.condition);
        Self {
            kind: ErrorKind::from_condition(&error.condition),
            description: format!("the broker {action}: {detail}").into(),
            peer_error: Some(Arc::new(peer_error)),
        }
    }

    /// Reclassifies the error for a link that did not cause it. Keeps the text, and drops the peer's error.
    pub(crate) fn with_kind(self, kind: ErrorKind) -> Self {
        Self {
            kind,
            peer_error: None,
            ..self
        }
    }

    /// Prefixes the text with `context`.
    pub(crate) fn with_context(self, context: &str) -> Self {
        Self {
            description: format!("{context}: {}", self.description).into(),
            ..self
        }
    }

    /// The category of the error.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// The peer's error, unless it concerns another link or the whole connection.
    pub fn peer_error(&self) -> Option<&PeerError> {
        self.peer_error.as_deref()
    }
}

impl From<serde_amqp::Error> for Error {
    fn from(error: serde_amqp::Error) -> Self {
        Self::connection_lost(format!("the broker sent a frame that cannot be decoded: {error}"))
    }
}

impl From<std::io::Error> for Error {
    fn from(error: std::io::Error) -> Self {
        Self::connection_lost(error)
    }
}
