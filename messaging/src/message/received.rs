//! A message from a broker, with the fields that only a broker or the sidecar sets.

use std::fmt::Write;
use std::time::SystemTime;

use queueside_config::DestinationKind;

use super::Message;

/// A message from a broker.
#[derive(Clone, Debug, Default)]
pub struct ReceivedMessage {
    /// The fields that the sender set. A dead letter has no `ttl` and no `idempotency_key` here, because with
    /// them a broker would expire or drop the message when it is sent back.
    pub message: Message,
    /// The number of earlier deliveries to an application.
    pub failed_deliveries: u32,
    /// The creation time that the sender set. It is between the years 1970 and 9999.
    pub timestamp: Option<SystemTime>,
    /// The user who sent the message. Not every broker verifies it.
    pub user_id: Option<String>,
    /// Present if the message is a dead letter.
    pub dead_letter: Option<Box<DeadLetterInfo>>,
    /// Whether a browse left the body empty, because it exceeds the body limit.
    pub is_body_omitted: bool,
    /// On a request from a sidecar: the reply-to address that accepts an error reply.
    pub(crate) error_to: Option<String>,
    /// On an error reply: the value of its marker property.
    pub(crate) responder_error: Option<Box<str>>,
    /// The Endpoint that published the message to a topic.
    pub(crate) origin: Option<String>,
    /// The JMS destination type of the reply-to address.
    pub(crate) reply_kind: Option<DestinationKind>,
    pub(crate) acquisition: Acquisition,
}

impl ReceivedMessage {
    /// Returns the number of this delivery, starting at 1.
    pub fn delivery_count(&self) -> u32 {
        self.failed_deliveries.saturating_add(1)
    }

    /// Returns `timestamp` in RFC 3339 format, in UTC and with milliseconds.
    pub fn format_timestamp(&self) -> Option<String> {
        self.timestamp.map(format_time)
    }

    /// Returns true if the message has a reply-to address.
    pub fn expects_reply(&self) -> bool {
        self.message
            .reply_to
            .as_deref()
            .is_some_and(|address| !address.is_empty())
    }
}

impl From<Message> for ReceivedMessage {
    /// Creates a first delivery of `message`.
    fn from(message: Message) -> Self {
        Self {
            message,
            ..Self::default()
        }
    }
}

/// Why, where and when a message was dead-lettered. A field is absent if nothing recorded it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct DeadLetterInfo {
    /// A category such as `rejected`, followed by `: ` and details if there are any.
    pub reason: String,
    /// The source queue's name on the broker, or the subscription as `namespace/name`.
    pub source: Option<String>,
    /// The time of dead-lettering. It is between the years 1970 and 9999.
    pub time: Option<SystemTime>,
    /// The idempotency key of the original send.
    pub idempotency_key: Option<String>,
}

impl DeadLetterInfo {
    /// Returns `time` in RFC 3339 format, in UTC and with milliseconds.
    pub fn format_time(&self) -> Option<String> {
        self.time.map(format_time)
    }
}

fn format_time(time: SystemTime) -> String {
    let mut text = String::with_capacity("1970-01-01T00:00:00.000Z".len());
    let _ = write!(text, "{}", humantime::format_rfc3339_millis(time));
    text
}

/// What the broker reports about earlier deliveries of a message, to any consumer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Acquisition {
    /// The header's `first-acquirer` is true.
    First,
    /// The broker has counted at least one earlier delivery, failed or released.
    Counted,
    /// The broker reports neither.
    #[default]
    Unknown,
}
