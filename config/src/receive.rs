//! The entries of `receive`: the source, its retry and dead-letter policy, its reply rules and its push handler.

use std::collections::{BTreeMap, BTreeSet};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Binding, Destination, Terminus};

/// One entry of `receive`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct ReceiveConfig {
    /// The source to attach to. An empty address requests a dynamic queue.
    #[serde(flatten)]
    pub destination: Destination,
    /// The bindings that route messages to a dynamic queue.
    pub bindings: Vec<Binding>,
    /// Whether the queue exists only while the link is attached. If so, the sidecar keeps the link attached.
    pub per_pod: bool,
    /// The selector of the link. It does not include a selector that is stored with a subscription.
    pub selector: Option<String>,
    /// Whether messages that this Endpoint published are skipped.
    pub no_local: bool,
    /// A fixed number of messages to prefetch. Default: estimated from the consumption rate.
    pub prefetch: Option<u32>,
    /// The number of deliveries after which a message is dead-lettered. Absent if there is no limit.
    pub max_deliveries: Option<u32>,
    /// How the sidecar dead-letters a message.
    pub dead_letter: DeadLetter,
    /// The delay before the first retry. It doubles after each failure.
    pub retry_initial_ms: u64,
    /// The maximum delay between retries.
    pub retry_max_ms: u64,
    /// Whether the pushed messages that are ordered behind a failed one wait for its retry.
    pub retry_ordered: bool,
    /// The duration of a lease that specifies none. Default: 30 seconds.
    pub lease_ms: Option<u64>,
    /// The reply-to addresses that the application may reply to. The first matching rule applies.
    pub reply: Vec<ReplyRule>,
    /// Present if messages are pushed to the application, absent if it pulls them.
    pub push: Option<PushConfig>,
    /// The queue's name on the broker, which dead-letter copies record as their source. Absent with `per_pod`.
    pub queue_name: Option<String>,
    /// On a dead-letter queue that has exactly one source queue: that queue's name on the broker.
    pub dead_letter_source: Option<String>,
    /// Whether the entry has `deadLetters: true`.
    pub is_dead_letter_queue: bool,
    /// The topics whose messages reach this source whatever their routing key, which is then not a subject.
    pub keyless_exchanges: BTreeSet<String>,
    /// Whether the queue has `bindings`. A broker may mark the copies that it routes there as it marks dead letters.
    pub is_fed_by_topics: bool,
    /// Whether the broker may enforce a delivery limit that the operator does not control. If so, the sidecar
    /// returns a message to the broker at most once, and from then on redelivers it from memory.
    pub has_unmanaged_delivery_limit: bool,
    /// Whether the broker may discard a rejected message. If so, a message that the sidecar cannot copy to the
    /// dead-letter queue, such as an oversize one, stays in its queue.
    pub is_reject_lossy: bool,
    /// The properties of the link's attach frame. Values have the JSON form of message properties, such as
    /// `{"type": "uint", "value": 5}`.
    pub link_properties: BTreeMap<String, serde_json::Value>,
}

impl Default for ReceiveConfig {
    fn default() -> Self {
        Self {
            destination: Destination::default(),
            bindings: Vec::new(),
            per_pod: false,
            selector: None,
            no_local: false,
            prefetch: None,
            max_deliveries: Some(10),
            dead_letter: DeadLetter::default(),
            retry_initial_ms: 1_000,
            retry_max_ms: 60_000,
            retry_ordered: true,
            lease_ms: None,
            reply: Vec::new(),
            push: None,
            queue_name: None,
            dead_letter_source: None,
            is_dead_letter_queue: false,
            keyless_exchanges: BTreeSet::new(),
            is_fed_by_topics: false,
            has_unmanaged_delivery_limit: false,
            is_reject_lossy: false,
            link_properties: BTreeMap::new(),
        }
    }
}

/// How the sidecar moves a message to its dead-letter queue. The sidecar counts deliveries on every broker.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(tag = "by", rename_all = "camelCase")]
pub enum DeadLetter {
    /// Settle with the `rejected` outcome. The broker moves the message.
    #[default]
    Reject,
    /// Settle with `modified` and undeliverable-here. The broker moves the message and stores the reason.
    Annotate,
    /// Send a copy that records the reason, source and time, and accept the original once it is confirmed.
    Forward {
        /// The target that leads to the dead-letter queue.
        to: Terminus,
    },
    /// Never dead-letter, because the source has no dead-letter queue or is one.
    Refuse,
}

/// A set of reply-to addresses that the application may reply to.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "match", rename_all = "camelCase", rename_all_fields = "camelCase")]
pub enum ReplyRule {
    /// One address.
    Exact {
        /// The reply-to address of the request.
        address: String,
        /// The equivalent address that the Endpoint's user has permission to send to.
        send_to: String,
    },
    /// Every address with a prefix.
    Prefix {
        /// The start of the address.
        prefix: String,
    },
    /// Every address that is a UUID.
    Uuid,
    /// Every address.
    Any,
}

/// How messages are pushed to the application's handler.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct PushConfig {
    /// The handler's URL, in the syntax of [`PushUrl`](crate::PushUrl).
    pub url: String,
    /// The number of concurrent handler calls that the listener starts with.
    pub concurrency_min: u32,
    /// The maximum number of concurrent handler calls.
    pub concurrency_max: u32,
    /// The timeout of one handler call.
    pub timeout_ms: u64,
    /// Whether the handler's sends, its reply and the ack are committed in one transaction.
    pub transacted: bool,
    /// The URL that receives a report of each failure.
    pub error_url: Option<String>,
    /// How a message is represented in a request.
    pub format: PushFormat,
    /// The headers of every request to `url` and `error_url`. They replace a message's headers of the same name.
    pub headers: BTreeMap<String, String>,
}

/// How a message is represented in a request to a push handler.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum PushFormat {
    /// The request's body is the message's body, and its other fields are headers.
    #[default]
    Raw,
    /// The request's body is the JSON form of the message.
    Json,
}

impl Default for PushConfig {
    fn default() -> Self {
        Self {
            url: String::new(),
            concurrency_min: 1,
            concurrency_max: 1,
            timeout_ms: 30_000,
            transacted: false,
            error_url: None,
            format: PushFormat::Raw,
            headers: BTreeMap::new(),
        }
    }
}
