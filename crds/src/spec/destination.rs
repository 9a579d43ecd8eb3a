//! The spec of a Queue and of a Topic, which differ only in `routing`, `queueType` and `address`.

use std::collections::BTreeMap;
use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::validation::{
    DNS_LABEL_PATTERN, DNS_NAME_PATTERN, IMMUTABLE_MESSAGE, MAX_INTEGER, ValidationResult,
    ZERO_DURATION_MESSAGE, ensure, validate_dns_label, validate_dns_name, validate_list, validate_range,
};
use super::{BindingSpec, BrokerRef, DeletionPolicy, MAX_BINDINGS};
use crate::key::{Kind, ObjectKey};
use crate::names::{DEAD_LETTER_SUFFIX, RESERVED_PREFIX};
use crate::units::{ByteSize, DurationSpec};

const MAX_NAME_LENGTH: usize = 200;
const MAX_GRANTS: usize = 256;
pub(crate) const RESERVED_NAME_MESSAGE: &str =
    "must not start with _qs., which is reserved for the names that queueside derives";
pub(crate) const DEAD_LETTER_NAME_MESSAGE: &str =
    "must not end in .dlq, which is reserved for dead-letter queues";
const NAME_PATTERN: &str = r"^[^\x00-\x1f\x7f]+$";
const DEAD_LETTERING_MESSAGE: &str = "requires deadLettering: Queue";

/// The spec of a Queue or a Topic. Only a Topic has `routing`, and only a Queue has `queueType` and `address`.
#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
#[schemars(extend("x-kubernetes-validations" = [
    {"rule": "self.brokerRef == oldSelf.brokerRef", "fieldPath": ".brokerRef", "message": IMMUTABLE_MESSAGE},
    {"rule": "has(self.name) == has(oldSelf.name) && (!has(self.name) || self.name == oldSelf.name)",
        "fieldPath": ".name", "message": IMMUTABLE_MESSAGE},
    {"rule": "!has(self.name) || !self.name.startsWith('_qs.')",
        "fieldPath": ".name", "message": RESERVED_NAME_MESSAGE},
    {"rule": "!has(self.deadLetterQueue) || self.deadLettering == 'Queue'", "fieldPath": ".deadLetterQueue",
        "message": DEAD_LETTERING_MESSAGE},
    {"rule": "!has(self.messageTTL) || self.messageTTL.matches('[1-9]')", "fieldPath": ".messageTTL",
        "message": ZERO_DURATION_MESSAGE},
]))]
pub struct DestinationSpec {
    /// The Broker on which it is provisioned. Cannot be changed.
    pub broker_ref: BrokerRef,
    /// The name on the broker. An existing queue or topic with this name is adopted, with its messages.
    /// Default: the tenant's namePrefix followed by metadata.name. Cannot be changed.
    #[schemars(length(min = 1, max = 200), pattern(NAME_PATTERN))]
    pub name: Option<String>,
    /// How subscriptions filter messages. Properties: by selector. Subject: by subject pattern. Direct: by
    /// exact subject. Fanout: not at all. Cannot be changed.
    #[schemars(extend("default" = "Properties", "x-kubernetes-validations" = [
        {"rule": "self == oldSelf", "message": IMMUTABLE_MESSAGE},
    ]))]
    pub routing: Option<Routing>,
    /// On RabbitMQ, the type of a new queue. Default: Quorum, and an existing queue of either type is adopted.
    /// Cannot be changed.
    pub queue_type: Option<QueueType>,
    /// On Artemis, the address of the queue. Default: its name. Cannot be changed.
    #[schemars(length(min = 1, max = 200), pattern(NAME_PATTERN))]
    pub address: Option<String>,
    /// The Topics whose messages are routed here. Bindings that other clients have made are left unchanged.
    #[serde(default)]
    #[schemars(length(max = 1024))]
    pub bindings: Vec<BindingSpec>,
    /// The maximum number of waiting messages. Default: no limit.
    #[schemars(range(min = 1))]
    pub max_messages: Option<u64>,
    /// The maximum total size of waiting messages, such as 1Gi. Default: no limit.
    pub max_bytes: Option<ByteSize>,
    /// What happens at maxMessages or maxBytes. Reject: new messages are rejected. DropOldest: the oldest
    /// messages are removed.
    #[serde(default)]
    pub when_full: WhenFull,
    /// How long a message may wait before it is dead-lettered, such as 24h. Default: no limit.
    #[serde(rename = "messageTTL")]
    pub message_ttl: Option<DurationSpec>,
    /// The number of times that a message is delivered to an application before it is dead-lettered.
    #[serde(default = "default_max_deliveries")]
    #[schemars(range(min = 1, max = 1000))]
    pub max_deliveries: u32,
    /// Where failed messages go. Queue: to deadLetterQueue. Broker: wherever the broker's own configuration
    /// sends rejected messages, which may discard them. Never: they stay in the queue, and are redelivered
    /// without limit.
    #[serde(default)]
    pub dead_lettering: DeadLettering,
    /// The name of another Queue, in this namespace and on this Broker, that receives the dead letters.
    /// Default: the operator creates the queue `<name>.dlq`.
    #[schemars(length(max = 253), pattern(DNS_NAME_PATTERN))]
    pub dead_letter_queue: Option<String>,
    /// Whether only one consumer at a time receives messages, which preserves their order across pods.
    /// Another takes over if it disconnects.
    #[serde(default)]
    pub single_active_consumer: bool,
    /// What happens when this resource is deleted. Retain: everything stays on the broker. Delete: the queue
    /// or topic is deleted with its messages, its subscriptions and its default dead-letter queue.
    #[serde(default)]
    pub deletion_policy: DeletionPolicy,
    /// The permissions of other namespaces. Default: none.
    #[serde(default)]
    #[schemars(length(max = 256))]
    pub allow: Vec<Grant>,
    /// Broker-specific settings, which are passed through unchanged: policy keys and x- arguments on
    /// RabbitMQ, address settings on Artemis.
    #[serde(default)]
    #[schemars(schema_with = "build_free_form_schema")]
    pub native: BTreeMap<String, Value>,
}

/// Lists the validation rules of the spec that apply only to `kind`.
pub(crate) fn list_kind_rules(kind: Kind) -> Vec<Value> {
    let build_rule = |field: &str, rule: &str, message: &str| json!({"rule": rule, "fieldPath": field, "message": message});
    if kind == Kind::Topic {
        let rule = "!has(self.name) || !self.name.endsWith('.dlq')";
        return vec![build_rule(".name", rule, DEAD_LETTER_NAME_MESSAGE)];
    }
    vec![
        build_rule(
            ".queueType",
            "(has(self.queueType) ? self.queueType : 'Quorum') == (has(oldSelf.queueType) ? oldSelf.queueType : 'Quorum')",
            IMMUTABLE_MESSAGE,
        ),
        build_rule(
            ".address",
            "has(self.address) == has(oldSelf.address) && (!has(self.address) || self.address == oldSelf.address)",
            IMMUTABLE_MESSAGE,
        ),
        build_rule(
            ".address",
            "!has(self.address) || !self.address.startsWith('_qs.')",
            RESERVED_NAME_MESSAGE,
        ),
    ]
}

fn validate_broker_name(field: &str, name: &str) -> ValidationResult {
    let is_printable = !name.contains(|character: char| character.is_ascii_control());
    let has_valid_length = (1..=MAX_NAME_LENGTH).contains(&name.chars().count());
    ensure(
        is_printable && has_valid_length,
        field,
        "must be 1 to 200 characters, without control characters",
    )?;
    ensure(!name.starts_with(RESERVED_PREFIX), field, RESERVED_NAME_MESSAGE)
}

fn default_max_deliveries() -> u32 {
    10
}

fn build_free_form_schema(_: &mut schemars::SchemaGenerator) -> schemars::Schema {
    schemars::json_schema!({"type": "object", "x-kubernetes-preserve-unknown-fields": true})
}

/// How a topic's subscriptions filter messages.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum Routing {
    /// By a selector on message properties.
    #[default]
    Properties,
    /// By patterns on the message subject.
    Subject,
    /// By the exact message subject.
    Direct,
    /// Not at all: every subscription receives every message.
    Fanout,
}

impl Routing {
    /// Returns true if subscriptions and bindings select messages by their subject.
    pub fn uses_subjects(self) -> bool {
        matches!(self, Self::Subject | Self::Direct)
    }
}

/// The type of a RabbitMQ queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum QueueType {
    /// Replicated across the nodes of a cluster.
    Quorum,
    /// Stored on one node.
    Classic,
}

/// What a queue does with a new message when it is at a limit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum WhenFull {
    /// Rejects the new message.
    #[default]
    Reject,
    /// Removes the oldest messages.
    DropOldest,
}

/// Where failed messages go.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum DeadLettering {
    /// To a dead-letter queue that queueside manages.
    #[default]
    Queue,
    /// Wherever the broker's own configuration sends rejected messages.
    Broker,
    /// Nowhere: they are redelivered without limit.
    Never,
}

/// The permissions of one other namespace.
#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Grant {
    /// The namespace that gets the permissions. It must also be a tenant of the Broker.
    #[schemars(length(max = 63), pattern(DNS_LABEL_PATTERN))]
    pub namespace: String,
    /// Any of send, request and receive, which are the lists in which its Endpoints may use this resource, and
    /// bind, with which its Queues and Topics may list this Topic in their bindings.
    #[schemars(length(min = 1, max = 4))]
    pub verbs: Vec<Verb>,
}

/// An operation that a [`Grant`] permits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub enum Verb {
    /// Sending one-way messages.
    Send,
    /// Sending requests.
    Request,
    /// Receiving messages.
    Receive,
    /// Listing a Topic in `bindings`.
    Bind,
}

impl fmt::Display for Verb {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self {
            Self::Send => "send",
            Self::Request => "request",
            Self::Receive => "receive",
            Self::Bind => "bind",
        })
    }
}

impl DestinationSpec {
    /// Returns true if `allow` grants `verb` to `namespace`.
    pub fn is_allowed(&self, namespace: &str, verb: Verb) -> bool {
        self.list_grantees(verb).any(|grantee| grantee == namespace)
    }

    /// Lists the namespaces to which `allow` grants `verb`.
    pub fn list_grantees(&self, verb: Verb) -> impl Iterator<Item = &str> {
        let grants = self.allow.iter().filter(move |grant| grant.verbs.contains(&verb));
        grants.map(|grant| grant.namespace.as_str())
    }

    /// Returns true if the dead letters go to the queue `<name>.dlq` that the operator creates.
    pub fn has_default_dead_letter_queue(&self) -> bool {
        self.dead_lettering == DeadLettering::Queue && self.dead_letter_queue.is_none()
    }

    pub(crate) fn validate(&self, key: &ObjectKey) -> ValidationResult {
        self.broker_ref.validate()?;
        if let Some(name) = &self.name {
            validate_broker_name("name", name)?;
            ensure(
                key.kind == Kind::Queue || !name.ends_with(DEAD_LETTER_SUFFIX),
                "name",
                DEAD_LETTER_NAME_MESSAGE,
            )?;
        }
        ensure(
            key.kind == Kind::Topic || self.routing.is_none(),
            "routing",
            "unknown field: it is supported only on a Topic",
        )?;
        for (field, is_set) in [
            ("queueType", self.queue_type.is_some()),
            ("address", self.address.is_some()),
        ] {
            let message = "unknown field: it is supported only on a Queue";
            ensure(key.kind == Kind::Queue || !is_set, field, message)?;
        }
        if let Some(address) = &self.address {
            validate_broker_name("address", address)?;
        }
        validate_list("bindings", &self.bindings, MAX_BINDINGS, BindingSpec::validate)?;
        validate_range("maxMessages", self.max_messages, 1..=MAX_INTEGER)?;
        validate_range("maxDeliveries", Some(self.max_deliveries), 1..=1000)?;
        ensure(
            self.message_ttl.is_none_or(|ttl| ttl.millis > 0),
            "messageTTL",
            ZERO_DURATION_MESSAGE,
        )?;
        if let Some(queue) = &self.dead_letter_queue {
            validate_dns_name("deadLetterQueue", queue)?;
            ensure(
                self.dead_lettering == DeadLettering::Queue,
                "deadLetterQueue",
                DEAD_LETTERING_MESSAGE,
            )?;
            ensure(
                key.kind == Kind::Topic || **queue != *key.name,
                "deadLetterQueue",
                "must not be this Queue itself",
            )?;
        }
        validate_list("allow", &self.allow, MAX_GRANTS, |grant| {
            validate_dns_label("namespace", &grant.namespace)?;
            ensure(
                (1..=4).contains(&grant.verbs.len()),
                "verbs",
                "must have 1 to 4 items",
            )
        })
    }
}
