//! Why a handler call failed, and what each status code of a response means.

use std::time::Duration;

use crate::error::ResponderResponse;
use crate::limits::MAX_LEASE_DURATION;

/// What a failed handler call says about its message and about the application.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FailureKind {
    /// There was no connection, so the application did not receive the message.
    Unreachable,
    /// The application asked for the message later. This never counts as a delivery.
    Busy,
    /// Either the handler's URL is wrong or the message failed. The route grace decides which.
    WrongRoute,
    /// A retry cannot change the result, so the message is dead-lettered.
    Rejected,
    /// The message is retried, or dead-lettered at `maxDeliveries`.
    Failed,
    /// The handler accepted the message, and then its reply or its transaction failed. The message is treated as
    /// with `Failed`, but the call shows that the route works.
    Incomplete,
}

/// A handler call that did not end with an ack.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct HandlerFailure {
    /// What the listener does about it.
    pub kind: FailureKind,
    /// The description for logs and the dead-letter reason. It contains nothing of the response's body.
    pub cause: String,
    /// The start of the handler's response, if there was one.
    pub response: Option<ResponderResponse>,
    /// With [`FailureKind::Busy`], the minimum delay before the message is delivered again.
    pub(crate) retry_after: Option<Duration>,
}

impl HandlerFailure {
    /// Creates a failure without a response.
    pub fn new(kind: FailureKind, cause: impl Into<String>) -> Self {
        Self {
            kind,
            cause: cause.into(),
            response: None,
            retry_after: None,
        }
    }

    /// Classifies a response whose `status` is not 2xx. docs/api.md has the same table.
    pub fn from_response(status: u16, body: &[u8], retry_after: Option<Duration>) -> Self {
        let kind = match status {
            400 | 413 | 422 | 431 => FailureKind::Rejected,
            429 | 503 => FailureKind::Busy,
            300..=399 | 401 | 403..=405 => FailureKind::WrongRoute,
            _ => FailureKind::Failed,
        };
        Self {
            kind,
            cause: format!("the handler responded with status {status}"),
            response: Some(ResponderResponse::new(Some(status), body)),
            retry_after: retry_after
                .filter(|_| kind == FailureKind::Busy)
                .map(|delay| delay.min(MAX_LEASE_DURATION)),
        }
    }

    /// Returns the status code of the response, if there was one.
    pub fn status(&self) -> Option<u16> {
        self.response.as_ref()?.status
    }
}
