//! The error type of every [`Client`](crate::Client) operation.
//!
//! [`ErrorKind::as_str`] and [`SendStatus::as_str`] are part of the user-facing API and of metric labels, so
//! their values must not change. Each front end maps a kind to its own status codes.

use bytes::Bytes;
use queueside_amqp as amqp;

use crate::workarounds::error_text::classify_error;

/// The stable category of an [`Error`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ErrorKind {
    /// An argument is invalid.
    BadRequest,
    /// The Endpoint lists the destination, but not for this operation.
    NotGranted,
    /// The Endpoint's `reply` rules do not allow the message's reply-to address.
    ReplyNotAllowed,
    /// The request did not come from the local application.
    NotLocal,
    /// The broker denied access.
    BrokerDenied,
    /// The Endpoint lists no destination, listener or broker with this name.
    UnknownName,
    /// The path or resource never existed.
    NotFound,
    /// The front end does not support this method on this path.
    MethodNotAllowed,
    /// The request body did not arrive in time.
    UploadTimeout,
    /// The operation does not apply to the resource in its current state.
    Conflict,
    /// The transaction was rolled back.
    RolledBack,
    /// The lease, transaction or resource has ended.
    Gone,
    /// A message or batch exceeds a size limit.
    TooLarge,
    /// The responder dead-lettered the request.
    ResponderError,
    /// A pool or limit is exhausted. The operation may be retried.
    Busy,
    /// The broker or this build lacks a required feature.
    Unsupported,
    /// The connection failed during the operation.
    ConnectionLost,
    /// The broker reported an error that no other kind describes.
    BrokerError,
    /// There is no connection to the broker.
    BrokerUnavailable,
    /// The destination does not exist on the broker.
    DestinationMissing,
    /// The client is shutting down.
    ShuttingDown,
    /// The operation's timeout elapsed.
    Timeout,
    /// The destination has reached its size limit.
    QueueFull,
}

impl ErrorKind {
    /// Returns the error code that applications and metrics see.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::BadRequest => "bad_request",
            Self::NotGranted => "not_granted",
            Self::ReplyNotAllowed => "reply_not_allowed",
            Self::NotLocal => "not_local",
            Self::BrokerDenied => "broker_denied",
            Self::UnknownName => "unknown_name",
            Self::NotFound => "not_found",
            Self::MethodNotAllowed => "method_not_allowed",
            Self::UploadTimeout => "upload_timeout",
            Self::Conflict => "conflict",
            Self::RolledBack => "rolled_back",
            Self::Gone => "gone",
            Self::TooLarge => "too_large",
            Self::ResponderError => "responder_error",
            Self::Busy => "busy",
            Self::Unsupported => "unsupported",
            Self::ConnectionLost => "connection_lost",
            Self::BrokerError => "broker_error",
            Self::BrokerUnavailable => "broker_unavailable",
            Self::DestinationMissing => "destination_missing",
            Self::ShuttingDown => "shutting_down",
            Self::Timeout => "timeout",
            Self::QueueFull => "queue_full",
        }
    }
}

/// Whether the broker stored the message of a failed operation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SendStatus {
    /// The broker did not store it. A retry creates no duplicate.
    No,
    /// The broker may have stored it.
    Unknown,
    /// The broker stored it, and a later step failed.
    Yes,
}

impl SendStatus {
    /// Returns the value of the `sent` field that applications see.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::No => "no",
            Self::Unknown => "unknown",
            Self::Yes => "yes",
        }
    }
}

/// How a transaction ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TransactionOutcome {
    /// The broker confirmed the commit.
    Committed,
    /// None of the transaction's sends or acks took effect.
    RolledBack,
    /// The commit was written, and the broker did not confirm or reject it.
    Unknown,
}

/// What an application responded to a message that it did not accept.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ResponderResponse {
    /// The status code. `None` if the application pulled the message and rejected it.
    pub status: Option<u16>,
    /// The start of the response's body, or of the reason for the rejection.
    pub body: Bytes,
}

impl ResponderResponse {
    /// The maximum size of `body`.
    pub const MAX_BODY_BYTES: usize = 4096;

    /// Copies the start of `body`, so that the buffer that contains it can be freed.
    pub fn new(status: Option<u16>, body: &[u8]) -> Self {
        Self {
            status,
            body: Bytes::copy_from_slice(&body[..body.len().min(Self::MAX_BODY_BYTES)]),
        }
    }

    /// Returns `body` as text. Bytes that are not UTF-8 are replaced, and a truncated last character is omitted.
    pub fn format_body(&self) -> String {
        let length = match str::from_utf8(&self.body) {
            Err(error) if error.error_len().is_none() => error.valid_up_to(),
            _ => self.body.len(),
        };
        String::from_utf8_lossy(&self.body[..length]).into_owned()
    }

    /// Returns the text for a dead-letter reason: a handler's response on one line, and a rejection's reason as it is.
    pub(crate) fn format_summary(&self) -> String {
        let text = self.format_body();
        if self.status.is_none() {
            return text;
        }
        let words = text.split(|character: char| character.is_whitespace() || character.is_control());
        words
            .filter(|word| !word.is_empty())
            .collect::<Vec<_>>()
            .join(" ")
    }
}

/// A failed operation.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{detail}")]
pub struct Error {
    /// The category that callers match on.
    pub kind: ErrorKind,
    /// The description for humans.
    pub detail: String,
    /// Set if the operation was to send a message.
    pub send_status: Option<SendStatus>,
    /// Set if the operation was to commit a transaction.
    pub transaction_outcome: Option<TransactionOutcome>,
    /// The index of the batch item that caused the error.
    pub item_index: Option<usize>,
    /// With [`ErrorKind::UnknownName`], the names that the Endpoint lists.
    pub known_names: Option<Vec<String>>,
    /// With [`ErrorKind::ResponderError`], the responder's last response, if there was one.
    pub responder_response: Option<Box<ResponderResponse>>,
}

impl Error {
    /// Creates an error with none of the optional fields.
    pub fn new(kind: ErrorKind, detail: impl Into<String>) -> Self {
        Self {
            kind,
            detail: detail.into(),
            send_status: None,
            transaction_outcome: None,
            item_index: None,
            known_names: None,
            responder_response: None,
        }
    }

    /// Creates an [`ErrorKind::BadRequest`] error.
    pub fn bad_request(detail: impl Into<String>) -> Self {
        Self::new(ErrorKind::BadRequest, detail)
    }

    /// Creates the [`ErrorKind::ShuttingDown`] error.
    pub fn shutting_down() -> Self {
        Self::new(ErrorKind::ShuttingDown, "the sidecar is shutting down")
    }

    /// Sets the send status.
    pub fn with_send_status(mut self, send_status: SendStatus) -> Self {
        self.send_status = Some(send_status);
        self
    }

    /// Sets the send status to [`SendStatus::No`] unless it is set. Every error that occurs after a message
    /// is written has a status, so an error without one occurred before the write.
    pub fn with_default_send_status(mut self) -> Self {
        self.send_status.get_or_insert(SendStatus::No);
        self
    }

    /// Attributes the error to the batch item at `index`.
    pub fn with_item_index(mut self, index: usize) -> Self {
        self.item_index = Some(index);
        self.detail = format!("item {index}: {}", self.detail);
        self
    }

    pub(crate) fn with_transaction_outcome(mut self, outcome: TransactionOutcome) -> Self {
        self.transaction_outcome = Some(outcome);
        self
    }
}

impl From<amqp::Error> for Error {
    fn from(error: amqp::Error) -> Self {
        let kind = match classify_error(&error) {
            amqp::ErrorKind::ConnectionLost => ErrorKind::ConnectionLost,
            amqp::ErrorKind::NotFound => ErrorKind::DestinationMissing,
            amqp::ErrorKind::Unauthorized => ErrorKind::BrokerDenied,
            amqp::ErrorKind::ResourceLimitExceeded => ErrorKind::QueueFull,
            amqp::ErrorKind::TooLarge => ErrorKind::TooLarge,
            amqp::ErrorKind::Invalid => ErrorKind::BadRequest,
            amqp::ErrorKind::Unsupported => ErrorKind::Unsupported,
            amqp::ErrorKind::RolledBack => ErrorKind::RolledBack,
            amqp::ErrorKind::Other => ErrorKind::BrokerError,
        };
        Self::new(kind, error.to_string())
    }
}
