//! The broker-independent description of what to provision.
//!
//! [`crate::resolve`] builds these values from resources, and the operator's adapters apply them. Every name
//! in them is a name on the broker, not the name of a Kubernetes resource.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use queueside_config::{Credentials, DeadLetter, TlsConfig};
use serde_json::Value;

use crate::error::ResourceError;
use crate::key::ObjectKey;
use crate::names::{EndpointId, SubscriptionId};
use crate::spec::{
    BrokerSpec, BrokerType, DeletionPolicy, QueueLimits, QueueType, ReplyTo, Routing, WhenFull,
};
use crate::units::{ByteSize, DurationSpec};

/// The connection settings for a broker's management API.
#[derive(Clone, Debug, PartialEq)]
pub struct ManagementConfig {
    /// The type of the broker, which selects the adapter.
    pub broker_type: BrokerType,
    /// The base URLs of the management API, one for each node.
    pub urls: Vec<String>,
    /// The administrator's credentials.
    pub credentials: Credentials,
    /// The certificates for `https://` URLs.
    pub tls: TlsConfig,
    /// The `Origin` header for Jolokia. If absent, each URL's own origin is used.
    pub origin: Option<String>,
    /// The virtual host; `/` if the Broker sets none.
    pub virtual_host: String,
}

impl ManagementConfig {
    /// Returns true if `spec` has the same type, virtual host and management URLs. Credentials are ignored.
    pub fn has_same_target(&self, spec: &BrokerSpec) -> bool {
        self.broker_type == spec.broker_type
            && self.virtual_host == spec.get_virtual_host()
            && spec
                .management
                .as_ref()
                .is_some_and(|management| management.urls == self.urls)
    }
}

/// A queue or a topic on a broker.
#[derive(Clone, Debug, PartialEq)]
pub struct Destination {
    /// The Queue or Topic resource.
    pub key: ObjectKey,
    /// The name on the broker, without any prefix that the dialect adds (`VirtualTopic.`).
    pub name: String,
    /// How subscriptions select messages. Present exactly for a topic.
    pub routing: Option<Routing>,
    /// The type that the queue must have. If absent, a new queue gets the default type, and any type is adopted.
    pub queue_type: Option<QueueType>,
    /// The address of the queue, if the spec sets one.
    pub address: Option<String>,
    /// The limits and options. A topic's settings apply to each of its subscriptions.
    pub settings: Settings,
    /// Where its dead letters go.
    pub dead_letters: DeadLetters,
    /// The tenant's `queueLimits`, which are already applied to `settings`. Absent in the Broker's own
    /// namespace.
    pub tenant_limits: Option<QueueLimits>,
}

impl Destination {
    /// Returns the address to which senders send, on a broker that separates addresses from queues.
    pub fn get_address(&self) -> &str {
        self.address.as_deref().unwrap_or(&self.name)
    }
}

/// The limits and options of a queue, after the tenant's limits are applied.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Settings {
    /// The maximum number of waiting messages.
    pub max_messages: Option<u64>,
    /// The maximum total size of waiting messages.
    pub max_bytes: Option<ByteSize>,
    /// What happens to a new message at either limit.
    pub when_full: WhenFull,
    /// How long a message may wait before it is dead-lettered.
    pub message_ttl: Option<DurationSpec>,
    /// Whether only one consumer at a time receives messages.
    pub single_active_consumer: bool,
    /// Broker-specific settings, passed through unchanged.
    pub native: BTreeMap<String, Value>,
}

impl Settings {
    /// Lists the spec field names of the settings that differ from their defaults.
    pub fn list_non_default_fields(&self) -> impl Iterator<Item = &'static str> {
        let fields = [
            ("maxMessages", self.max_messages.is_some()),
            ("maxBytes", self.max_bytes.is_some()),
            ("whenFull", self.when_full != WhenFull::Reject),
            ("messageTTL", self.message_ttl.is_some()),
            ("singleActiveConsumer", self.single_active_consumer),
            ("native", !self.native.is_empty()),
        ];
        fields
            .into_iter()
            .filter(|(_, is_set)| *is_set)
            .map(|(field, _)| field)
    }
}

/// The delivery limit that is configured on the broker. Sidecars enforce `maxDeliveries` themselves, so this
/// applies only to deliveries that they cannot count.
pub const BROKER_DELIVERY_LIMIT: u32 = 10_000;

/// A tenant's destination refuses sends once its dead-letter queue holds this multiple of `queueLimits`.
pub const DEAD_LETTER_QUOTA_FACTOR: u64 = 10;

/// Where the dead letters of a queue or topic go.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum DeadLetters {
    /// To this queue, which is created and deleted with the destination and never drops messages.
    Own(String),
    /// To this queue, which belongs to another Queue resource.
    Shared(String),
    /// Wherever the broker's own configuration sends them. That configuration is not changed.
    Broker,
    /// Nowhere: sidecars never reject a message. An existing queue's dead-letter configuration is not
    /// changed.
    Never,
}

impl DeadLetters {
    /// Returns the name of the dead-letter queue, if queueside manages one.
    pub fn get_queue_name(&self) -> Option<&str> {
        match self {
            Self::Own(queue) | Self::Shared(queue) => Some(queue),
            Self::Broker | Self::Never => None,
        }
    }
}

/// Selects the messages of a topic that a subscription or a binding receives. The default selects all.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Filter {
    /// A JMS selector with valid syntax.
    pub selector: Option<String>,
    /// Subject patterns, of which one must match. Empty matches every subject.
    pub subjects: Vec<String>,
}

/// A route from a topic to a queue or to another topic.
#[derive(Clone, Debug, PartialEq)]
pub struct Binding {
    /// The topic that it routes from.
    pub topic: Destination,
    /// The filter, which the broker's dialect has accepted.
    pub filter: Filter,
    /// The namespace of the target, if that is not the topic's. The binding then exists only while it is granted.
    pub grantee: Option<String>,
}

/// The bindings to and from one queue or topic.
#[derive(Clone, Debug, PartialEq)]
pub struct BindingSet {
    /// The queue or topic.
    pub destination: Destination,
    /// The bindings to it that must exist.
    pub bindings: Vec<Binding>,
    /// Which of the operator's other bindings to it are removed.
    pub prune_scope: PruneScope,
    /// For a topic, the namespaces that may bind it. The operator's bindings with any other grantee are removed.
    pub grantees: BTreeSet<String>,
}

impl BindingSet {
    /// Returns the set of a resource that is deleted while `destination` stays on the broker. The bindings between
    /// namespaces are removed, and those within one stay.
    pub fn for_retained(destination: Destination) -> Self {
        Self {
            destination,
            bindings: Vec::new(),
            prune_scope: PruneScope::Granted,
            grantees: BTreeSet::new(),
        }
    }
}

/// Selects among the operator's bindings to a destination that its spec does not produce.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum PruneScope {
    /// All but those from these topics.
    Except(BTreeSet<String>),
    /// Only those from these topics.
    Only(BTreeSet<String>),
    /// Only those that have a grantee.
    Granted,
}

/// The queue of a Shared subscription.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct SubscriptionQueue {
    /// The topic's `Destination::name`.
    pub topic: String,
    /// The queue's full name on the broker.
    pub queue: String,
}

/// A Shared subscription to provision.
#[derive(Clone, Debug, PartialEq)]
pub struct Subscription {
    /// Its namespace and name, which are unique within the topic.
    pub id: SubscriptionId,
    /// The topic, whose settings also apply to the subscription.
    pub topic: Destination,
    /// The queue's full name on the broker.
    pub queue: String,
    /// The filter, which the broker's dialect has accepted.
    pub filter: Filter,
    /// Whether only one consumer at a time receives messages, by its own setting or by the topic's.
    pub single_active_consumer: bool,
    /// Whether the queue is deleted when no Endpoint lists it.
    pub deletion_policy: DeletionPolicy,
}

/// Everything that one Endpoint may do on one broker.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Permissions {
    /// The queues under `send` or `request`, and the dead-letter queues that its sidecars forward to.
    pub send_queues: BTreeSet<String>,
    /// The topics under `send` or `request`.
    pub send_topics: BTreeSet<String>,
    /// The queues and topics to which it sends through `Dialect::build_ingress_target`.
    pub ingress_names: BTreeSet<String>,
    /// The `address` of each queue in `send_queues` and `receive_queues` that has one.
    pub queue_addresses: BTreeMap<String, String>,
    /// The queues that it consumes, including dead-letter queues.
    pub receive_queues: BTreeSet<String>,
    /// The Shared subscriptions that it consumes.
    pub subscriptions: BTreeSet<SubscriptionQueue>,
    /// The topics to which it has a PerPod subscription.
    pub per_pod_topics: BTreeSet<String>,
    /// The queues and topics under `request`. If there are any, it may create reply queues.
    pub requests: BTreeSet<String>,
    /// The queues and topics to whose requesters it may reply.
    pub reply_destinations: BTreeSet<String>,
    /// The Endpoints that it may reply to: those that send requests to a destination that it consumes.
    pub requesters: BTreeSet<EndpointId>,
    /// The widest `reply.to` among its entries.
    pub reply_to: ReplyTo,
}

impl Permissions {
    /// Records the `address` of `queue`, if it has one.
    pub fn add_queue_address(&mut self, queue: &Destination) {
        if let Some(address) = &queue.address {
            self.queue_addresses.insert(queue.name.clone(), address.clone());
        }
    }

    /// Adds every permission of `additional`.
    pub fn extend(&mut self, additional: &Self) {
        let Self {
            send_queues,
            send_topics,
            ingress_names,
            queue_addresses,
            receive_queues,
            subscriptions,
            per_pod_topics,
            requests,
            reply_destinations,
            requesters,
            reply_to,
        } = additional.clone();
        self.send_queues.extend(send_queues);
        self.send_topics.extend(send_topics);
        self.ingress_names.extend(ingress_names);
        self.queue_addresses.extend(queue_addresses);
        self.receive_queues.extend(receive_queues);
        self.subscriptions.extend(subscriptions);
        self.per_pod_topics.extend(per_pod_topics);
        self.requests.extend(requests);
        self.reply_destinations.extend(reply_destinations);
        self.requesters.extend(requesters);
        self.reply_to = self.reply_to.max(reply_to);
    }
}

/// One of the three lists of entries in an Endpoint's spec.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum EntryList {
    /// `spec.send`
    Send,
    /// `spec.request`
    Request,
    /// `spec.receive`
    Receive,
}

impl EntryList {
    /// Returns the path of the entry at `index`, such as `spec.send[0]`.
    pub fn format_field_path(self, index: usize) -> String {
        format!("spec.{self}[{index}]")
    }
}

impl fmt::Display for EntryList {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self {
            Self::Send => "send",
            Self::Request => "request",
            Self::Receive => "receive",
        })
    }
}

/// Identifies an entry within its Endpoint, in the spec and in `config.json` alike.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct EntryId {
    /// The list that holds the entry.
    pub list: EntryList,
    /// The entry's name in the sidecar's URLs.
    pub name: String,
}

/// What an entry does with its destination.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Usage {
    /// Sends to it.
    Send,
    /// Sends to it, and receives replies on reply queues.
    Request,
    /// Consumes the queue.
    Receive,
    /// Consumes the destination's dead-letter queue.
    ReceiveDeadLetters,
    /// Consumes a Shared subscription of the topic.
    SharedSubscription(SubscriptionQueue),
    /// Consumes a subscription of the topic that exists only while the pod is connected.
    PerPodSubscription,
}

/// What one entry of an Endpoint needs on its broker.
#[derive(Clone, Debug, PartialEq)]
pub struct EntryAccess {
    /// The entry's list and name.
    pub id: EntryId,
    /// The entry's index in its list.
    pub index: usize,
    /// The queue or topic that the entry names.
    pub destination: Destination,
    /// What the entry does with `destination`.
    pub usage: Usage,
    /// The permissions that this entry alone needs.
    pub permissions: Permissions,
    /// The Shared subscription to provision. Absent while the topic's settings cannot be applied.
    pub subscription: Option<Subscription>,
    /// How the sidecar dead-letters. Present exactly for an entry of `receive`.
    pub dead_letter: Option<DeadLetter>,
    /// Why the destination's settings cannot be applied. A new entry is refused with it.
    pub settings_error: Option<ResourceError>,
}

/// What one Endpoint needs on one broker.
#[derive(Clone, Debug, PartialEq)]
pub struct EndpointAccess {
    /// The Endpoint's name in broker objects.
    pub id: EndpointId,
    /// Whether it authenticates as a user that the operator creates.
    pub has_managed_user: bool,
    /// Whether its namespace is a tenant of the Broker, and not the Broker's own.
    pub is_tenant: bool,
    /// Its entries on this broker. Add to them with [`Self::add_entry`].
    pub entries: Vec<EntryAccess>,
    /// The union of the entries' permissions.
    pub permissions: Permissions,
    /// The entries' subscriptions, each once.
    pub subscriptions: Vec<Subscription>,
    /// Subscriptions whose grant is revoked. One that exists must receive nothing new, and keep its backlog.
    pub revoked_subscriptions: Vec<SubscriptionQueue>,
}

impl EndpointAccess {
    /// Returns the access of an Endpoint that has no entries and no managed user.
    pub fn new(id: EndpointId) -> Self {
        Self {
            id,
            has_managed_user: false,
            is_tenant: false,
            entries: Vec::new(),
            permissions: Permissions::default(),
            subscriptions: Vec::new(),
            revoked_subscriptions: Vec::new(),
        }
    }

    /// Adds `entry`, with its permissions and its subscription.
    pub fn add_entry(&mut self, entry: EntryAccess) {
        self.permissions.extend(&entry.permissions);
        if let Some(subscription) = &entry.subscription
            && self
                .subscriptions
                .iter()
                .all(|existing| existing.queue != subscription.queue)
        {
            self.subscriptions.push(subscription.clone());
        }
        self.entries.push(entry);
    }

    /// Replaces all entries, with their permissions and subscriptions.
    pub fn replace_entries(&mut self, entries: Vec<EntryAccess>) {
        self.entries.clear();
        self.permissions = Permissions::default();
        self.subscriptions.clear();
        for entry in entries {
            self.add_entry(entry);
        }
    }
}
