//! The reply that tells a requester that its request was dead-lettered.
//!
//! Sidecars of different releases exchange it, so its format may only be extended. The reserved property
//! [`RESPONDER_ERROR_PROPERTY`], which no application can set through a sidecar, has a JSON object with the `reason`,
//! and with the `status` if a handler responded. The body is the start of the response.

use serde::{Deserialize, Serialize};

use super::{Message, RESPONDER_ERROR_PROPERTY, ReceivedMessage, SimpleValue};
use crate::error::{Error, ErrorKind, ResponderResponse, SendStatus};

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct ErrorDescription {
    reason: String,
    status: Option<u16>,
}

/// Creates the error reply for a request that was dead-lettered for `reason`, after the application's `response`.
pub fn create_error_reply(reason: &str, response: Option<&ResponderResponse>) -> Message {
    let description = ErrorDescription {
        reason: reason.to_owned(),
        status: response.and_then(|response| response.status),
    };
    let description = serde_json::to_string(&description).unwrap_or_default();
    Message {
        body: response.map(|response| response.body.clone()).unwrap_or_default(),
        properties: vec![(
            RESPONDER_ERROR_PROPERTY.to_owned(),
            SimpleValue::String(description),
        )],
        ..Message::default()
    }
}

/// Returns the error that `reply` reports, or `None` if it is an ordinary reply.
pub fn parse_error_reply(reply: &ReceivedMessage) -> Option<Error> {
    let description = reply.responder_error.as_deref()?;
    let ErrorDescription { reason, status } = serde_json::from_str(description).unwrap_or_default();
    let body = &reply.message.body;
    let has_response = status.is_some() || !body.is_empty();
    let detail = format!("the responder dead-lettered the request: {reason}");
    Some(Error {
        responder_response: has_response.then(|| Box::new(ResponderResponse::new(status, body))),
        ..Error::new(ErrorKind::ResponderError, detail).with_send_status(SendStatus::Yes)
    })
}
