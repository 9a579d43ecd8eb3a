//! Addresses on a broker, and the entries of `send` and `request`.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// The source or target of an AMQP link.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(default)]
pub struct Terminus {
    /// The address, in the broker's syntax.
    pub address: String,
    /// The terminus capabilities to send in the attach frame, such as `queue` or `topic`.
    pub capabilities: Vec<String>,
}

/// The JMS destination type of an address, as sent in `x-opt-jms-dest` and `x-opt-jms-reply-to`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum DestinationKind {
    /// A durable queue.
    #[default]
    Queue,
    /// A topic.
    Topic,
    /// A queue that is deleted with its link or connection.
    TemporaryQueue,
    /// A topic that is deleted with its link or connection.
    TemporaryTopic,
}

/// A binding from an exchange to a queue. The sidecar creates those of its dynamic queues over the
/// `/management` link pair.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Binding {
    /// The source exchange.
    pub exchange: String,
    /// The binding key.
    pub key: String,
    /// The binding arguments: strings, integers, floating-point numbers and booleans.
    pub arguments: BTreeMap<String, serde_json::Value>,
}

/// The fields that the entries of `send`, `request` and `receive` have in common.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Destination {
    /// A key of [`SidecarConfig::brokers`](crate::SidecarConfig::brokers).
    pub broker: String,
    /// The source or target to attach to.
    pub terminus: Terminus,
    /// Whether it is a queue or a topic.
    pub kind: DestinationKind,
    /// The address that other clients use. `Queueside-Reply-To: <name>` puts it in a message.
    pub public_address: String,
    /// The sidecar features that the destination depends on. A sidecar that lacks one rejects this
    /// destination and serves the others.
    #[serde(rename = "needs")]
    pub required_features: Vec<String>,
}

/// One entry of `send`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct SendConfig {
    /// Where messages are sent.
    #[serde(flatten)]
    pub destination: Destination,
    /// Whether a send waits for the broker's confirmation.
    pub confirm: bool,
    /// Whether messages are marked as durable.
    pub persistent: bool,
    /// Whether each message is sent to `<address>/<percent-encoded subject>`.
    pub subject_in_address: bool,
    /// Whether the broker loses a message that expires while the dead-letter queue is full. A TTL is then refused.
    pub is_expiry_lossy: bool,
}

impl Default for SendConfig {
    fn default() -> Self {
        Self {
            destination: Destination::default(),
            confirm: true,
            persistent: true,
            subject_in_address: false,
            is_expiry_lossy: false,
        }
    }
}

/// One entry of `request`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct RequestConfig {
    /// How requests are sent.
    #[serde(flatten)]
    pub send: SendConfig,
    /// The default time to wait for a reply.
    pub timeout_ms: u64,
    /// `replyAddress: Queue`: use the reply queue's own address as reply-to, and ignore
    /// [`ReplyQueueConfig::reply_to`](crate::ReplyQueueConfig::reply_to).
    pub name_reply_queue: bool,
}

impl Default for RequestConfig {
    fn default() -> Self {
        Self {
            send: SendConfig::default(),
            timeout_ms: 30_000,
            name_reply_queue: false,
        }
    }
}
