//! The interface between a push listener and the application.
//!
//! The traits are used as generic parameters and not as trait objects, so a delivery needs no boxed future.

use std::time::Duration;

use queueside_config::PushConfig;

use super::failure::HandlerFailure;
use crate::message::{Message, MessageId, ReceivedMessage};
use crate::transaction::TransactionToken;

/// Creates the handler of each push listener.
pub trait HandlerFactory: Send + Sync + 'static {
    /// The handler type.
    type Handler: Handler;

    /// Creates a handler for `config`. An error refuses that destination alone.
    fn create_handler(&self, config: &PushConfig) -> anyhow::Result<Self::Handler>;

    /// Returns how long a wrong-route response does not count as a delivery, and how long a listener pauses after
    /// a run of dead letters.
    fn route_grace(&self) -> Duration {
        Duration::from_secs(300)
    }
}

/// Delivers pushed messages to the application.
pub trait Handler: Send + Sync + 'static {
    /// Delivers `message`, within `PushConfig::timeout_ms`. Sends that carry `transaction` commit with its ack.
    fn handle(
        &self,
        message: &ReceivedMessage,
        transaction: Option<&TransactionToken>,
    ) -> impl Future<Output = HandlerOutcome> + Send;

    /// Returns whether the application accepts connections, without delivering a message.
    fn is_reachable(&self) -> impl Future<Output = bool> + Send;

    /// Tells the application about a failure. It must not block, and its result changes nothing.
    fn report_failure(&self, failure: &DeliveryFailure);

    /// Called about once a second, so that the handler can close idle connections.
    fn evict_idle_connections(&self);
}

/// The result of one delivery to the application.
#[derive(Debug)]
#[expect(
    clippy::large_enum_variant,
    reason = "boxing the reply would add an allocation to every request"
)]
pub enum HandlerOutcome {
    /// The message is acked.
    Accepted {
        /// Sent before the ack. Set it only if [`ReceivedMessage::expects_reply`].
        reply: Option<Message>,
    },
    /// The message is delivered again or dead-lettered.
    Failed(HandlerFailure),
}

/// A failed delivery or reply.
#[derive(Debug)]
pub struct DeliveryFailure<'a> {
    /// The source's name in the Endpoint.
    pub destination: &'a str,
    /// The id of the pushed message.
    pub message_id: Option<&'a MessageId>,
    /// 1 for the first delivery.
    pub delivery_count: u32,
    /// The description of the failure.
    pub error: &'a str,
    /// What happened to the message.
    pub outcome: FailureOutcome,
}

/// What happened to a message after a failure.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FailureOutcome {
    /// It is delivered again.
    Retry,
    /// It is dead-lettered.
    DeadLettered,
    /// It is acked, and its reply was not allowed or was refused by the broker.
    ReplyRefused,
    /// It is acked, and its reply queue no longer exists.
    ReplyQueueNotFound,
}

impl FailureOutcome {
    /// Returns the value that logs and `errorUrl` get.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Retry => "retry",
            Self::DeadLettered => "dead_lettered",
            Self::ReplyRefused => "reply_refused",
            Self::ReplyQueueNotFound => "reply_gone",
        }
    }
}
