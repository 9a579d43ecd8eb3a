//! A message as the application sees it, independent of the front end and of the AMQP encoding.
//!
//! [`Message`] holds the fields that a sender may set. [`ReceivedMessage`] adds the fields that only a broker or
//! the sidecar sets. No send can set those, because no send takes a `ReceivedMessage`.

mod content_type;
mod error_reply;
mod id;
mod property;
mod property_json;
mod received;
mod value_json;

use std::ops::RangeInclusive;
use std::time::Duration;

use bytes::Bytes;
use humantime::format_duration;
pub use queueside_amqp::types::SimpleValue;

pub(crate) use self::content_type::set_utf8_charset;
pub use self::content_type::{PLAIN_TEXT, is_json, is_textual};
pub(crate) use self::error_reply::{create_error_reply, parse_error_reply};
pub use self::id::MessageId;
pub(crate) use self::property::{
    DEAD_LETTER_REASON_PROPERTY, GROUP_SEQUENCE_PROPERTY, REPLY_TO_GROUP_PROPERTY, RESPONDER_ERROR_PROPERTY,
    is_header_annotation, is_reserved_property,
};
pub(crate) use self::property_json::create_json_writer;
pub use self::property_json::{Properties, PropertyJson, parse_property_json, parse_property_json_text};
pub(crate) use self::received::Acquisition;
pub use self::received::{DeadLetterInfo, ReceivedMessage};
use crate::error::Error;
use crate::limits::{MAX_FIELD_BYTES, MAX_MESSAGE_DURATION, MAX_TRACE_STATE_BYTES};

const MAX_PRIORITY: u8 = 9;
/// The longest time to live that a received message can have.
pub(crate) const MAX_FORWARDED_TTL: Duration = Duration::from_millis(u32::MAX as u64);
/// The type with which RabbitMQ tells an AMQP 0-9-1 client that a body is encoded AMQP 1.0.
pub(crate) const ENCODED_BODY_TYPE: &str = "amqp-1.0";

/// Whether the application passes on a message that it received, as shown by received-only fields in the request.
/// A forwarded message may have any value that a received one can have, within the size limits.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Forwarding {
    /// The request has no received-only field.
    #[default]
    None,
    /// It has received-only fields, but no delivery count.
    WithoutDeliveryCount,
    /// It has a delivery count.
    WithDeliveryCount,
}

impl Forwarding {
    /// Classifies a request by the received-only fields that it has.
    pub fn from_fields(has_delivery_count: bool, has_other_field: bool) -> Self {
        match (has_delivery_count, has_other_field) {
            (true, _) => Self::WithDeliveryCount,
            (false, true) => Self::WithoutDeliveryCount,
            (false, false) => Self::None,
        }
    }
}

/// The body and the metadata that a sender may set.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Message {
    /// The body, which the sidecar does not interpret.
    pub body: Bytes,
    /// The media type of the body.
    pub content_type: Option<String>,
    /// The encoding of the body, such as `gzip`.
    pub content_encoding: Option<String>,
    /// The message id. A send generates one if it is absent.
    pub id: Option<MessageId>,
    /// The id of the request that this message replies to, or any id that the application chooses.
    pub correlation_id: Option<MessageId>,
    /// A destination name from the Endpoint. On a received message, an address if the Endpoint has no name for it.
    pub reply_to: Option<String>,
    /// The subject, which a topic may route by.
    pub subject: Option<String>,
    /// The AMQP 0-9-1 property `type`.
    pub message_type: Option<String>,
    /// The AMQP 0-9-1 property `app_id`.
    pub app_id: Option<String>,
    /// From 0 to 9, unless the message is received or forwarded.
    pub priority: Option<u8>,
    /// How long the message may wait in a queue.
    pub ttl: Option<Duration>,
    /// How long the broker waits before it delivers the message.
    pub delay: Option<Duration>,
    /// The message group. The messages of one group are handled in order.
    pub group: Option<String>,
    /// The key by which the broker drops a repeated send from the same Endpoint.
    pub idempotency_key: Option<String>,
    /// The W3C `traceparent`.
    pub traceparent: Option<String>,
    /// The W3C `tracestate`.
    pub tracestate: Option<String>,
    /// The application properties, in order.
    pub properties: Vec<(String, SimpleValue)>,
    /// Whether the application passes on a message that it received.
    pub forwarding: Forwarding,
}

impl Message {
    /// Returns true if the application passes on a message that it received.
    pub fn is_forwarded(&self) -> bool {
        self.forwarding != Forwarding::None
    }

    /// Returns true if the reply-to is one that the message had when it was received. A request drops it.
    pub fn has_forwarded_reply_to(&self) -> bool {
        self.is_forwarded() && self.reply_to.is_some()
    }

    /// Checks the limits that apply on every front end and every broker.
    ///
    /// # Errors
    /// [`ErrorKind::BadRequest`](crate::ErrorKind::BadRequest), which names the field and its limit.
    pub fn validate(&self) -> Result<(), Error> {
        self.validate_field_lengths()?;
        let max_ttl = if self.is_forwarded() {
            MAX_FORWARDED_TTL
        } else {
            self.validate_new_message()?;
            MAX_MESSAGE_DURATION
        };
        if self.message_type.as_deref() == Some(ENCODED_BODY_TYPE) {
            return Err(Error::bad_request(format!(
                "the type {ENCODED_BODY_TYPE:?} is reserved for the broker"
            )));
        }
        validate_duration("time to live", self.ttl, Duration::from_millis(1)..=max_ttl)?;
        validate_duration("delay", self.delay, Duration::ZERO..=MAX_MESSAGE_DURATION)?;
        property::validate_properties(&self.properties)
    }

    /// Checks the rules that other producers can break, and that therefore do not apply to a forwarded message.
    fn validate_new_message(&self) -> Result<(), Error> {
        for (field, value) in [
            ("content type", &self.content_type),
            ("content encoding", &self.content_encoding),
        ] {
            if value.as_deref().is_some_and(|value| !value.is_ascii()) {
                return Err(Error::bad_request(format!("the {field} must be ASCII")));
            }
        }
        if let Some(priority) = self.priority.filter(|&priority| priority > MAX_PRIORITY) {
            return Err(Error::bad_request(format!(
                "the priority is {priority}, and must be from 0 to {MAX_PRIORITY}"
            )));
        }
        property::validate_new_property_names(&self.properties)
    }

    fn validate_field_lengths(&self) -> Result<(), Error> {
        let get_length = |text: &Option<String>| text.as_ref().map_or(0, String::len);
        let get_id_length = |id: &Option<MessageId>| id.as_ref().map_or(0, MessageId::len);
        let fields = [
            (
                "the content type",
                get_length(&self.content_type),
                MAX_FIELD_BYTES,
            ),
            (
                "the content encoding",
                get_length(&self.content_encoding),
                MAX_FIELD_BYTES,
            ),
            ("the message id", get_id_length(&self.id), MAX_FIELD_BYTES),
            (
                "the correlation id",
                get_id_length(&self.correlation_id),
                MAX_FIELD_BYTES,
            ),
            ("the subject", get_length(&self.subject), MAX_FIELD_BYTES),
            ("the type", get_length(&self.message_type), MAX_FIELD_BYTES),
            ("the app id", get_length(&self.app_id), MAX_FIELD_BYTES),
            ("the group", get_length(&self.group), MAX_FIELD_BYTES),
            (
                "the idempotency key",
                get_length(&self.idempotency_key),
                MAX_FIELD_BYTES,
            ),
            ("traceparent", get_length(&self.traceparent), MAX_FIELD_BYTES),
            ("tracestate", get_length(&self.tracestate), MAX_TRACE_STATE_BYTES),
        ];
        for (field, length, limit) in fields {
            if length > limit {
                return Err(Error::bad_request(format!(
                    "{field} has {length} bytes, and may have at most {limit} bytes"
                )));
            }
        }
        Ok(())
    }
}

fn validate_duration(
    field: &str,
    duration: Option<Duration>,
    range: RangeInclusive<Duration>,
) -> Result<(), Error> {
    match duration {
        Some(duration) if !range.contains(&duration) => Err(Error::bad_request(format!(
            "the {field} is {}, and must be from {} to {}",
            format_duration(duration),
            format_duration(*range.start()),
            format_duration(*range.end())
        ))),
        _ => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn validation_error_names_field_value_and_limit() {
        let cases = [
            (
                Message {
                    subject: Some("s".repeat(256)),
                    ..Message::default()
                },
                "the subject has 256 bytes, and may have at most 255 bytes",
            ),
            (
                Message {
                    priority: Some(10),
                    ..Message::default()
                },
                "the priority is 10, and must be from 0 to 9",
            ),
            (
                Message {
                    ttl: Some(Duration::ZERO),
                    ..Message::default()
                },
                "the time to live is 0s, and must be from 1ms to 24days",
            ),
            (
                Message {
                    content_type: Some("tëxt".into()),
                    ..Message::default()
                },
                "the content type must be ASCII",
            ),
        ];
        for (message, expected) in cases {
            assert_eq!(message.validate().unwrap_err().detail, expected);
        }
    }
}
