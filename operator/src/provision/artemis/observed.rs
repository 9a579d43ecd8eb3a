//! The state of one node, as the planner sees it. `reader` fills it in.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::str::FromStr;
use std::sync::{Arc, LazyLock};

use queueside_crds::dialects::artemis::address_settings::format_value;
pub use queueside_crds::dialects::artemis::queue_attributes::{ANYCAST, MULTICAST};
use queueside_crds::error::ResourceError;
use serde::{Deserialize, Deserializer, de};
use serde_json::Value;

use super::lookups::format_wildcard_probe_address;
use super::roles::{self, Markers, Roles};
use super::settings::AddressSettings;
use super::wildcards;
use crate::provision::QueueStats;
use crate::provision::jolokia::Node;

/// Artemis's value for a limit that is not set.
pub const UNLIMITED: i64 = -1;

/// A queue, with the fields of Artemis's `QueueConfiguration` that can break a promise.
///
/// The other fields cannot. `max-consumers`, `consumers-before-dispatch`, `delay-before-dispatch`,
/// `consumer-priority` and the `group-*` fields only choose or delay a consumer. `auto-delete-delay` matters
/// only with `auto-delete`. `configuration-managed` matters only with `configDeleteQueues`, which is
/// overridden. `temporary`, `transient` and `internal` queues are not durable or have reserved names. `id`,
/// `user`, `auto-created`, `auto-create-address` and `fqqn` record how the queue was created.
#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Queue {
    /// Unique on the node.
    pub name: String,
    /// The address that it is bound to.
    pub address: String,
    /// [`ANYCAST`] or [`MULTICAST`].
    pub routing_type: String,
    /// Messages that do not match are not stored. Empty if there is none.
    pub filter: String,
    /// Whether it survives a restart.
    #[serde(deserialize_with = "parse_text")]
    pub durable: bool,
    /// Whether one consumer gets all messages.
    #[serde(deserialize_with = "parse_text")]
    pub exclusive: bool,
    /// A disabled queue stores no new message.
    #[serde(deserialize_with = "parse_text")]
    pub enabled: bool,
    /// Whether it discards its messages while it has no consumer.
    #[serde(deserialize_with = "parse_text")]
    pub purge_on_no_consumers: bool,
    /// Whether a message replaces an older one with the same key. Immutable.
    #[serde(deserialize_with = "parse_text")]
    pub last_value: bool,
    /// The number of messages above which it discards the oldest, or [`UNLIMITED`].
    #[serde(deserialize_with = "parse_text")]
    pub ring_size: i64,
    /// Whether the broker deletes it when it has no consumer. Immutable.
    #[serde(deserialize_with = "parse_text")]
    pub auto_delete: bool,
    /// Its messages, including those that a consumer holds.
    #[serde(deserialize_with = "parse_text")]
    pub message_count: i64,
    /// The messages that a consumer holds.
    #[serde(deserialize_with = "parse_text")]
    pub delivering_count: i64,
    /// Its attached consumers.
    #[serde(deserialize_with = "parse_text")]
    pub consumer_count: u64,
    /// Whether an acknowledged message stays in it. Not in the listing; absent unless it was read.
    #[serde(skip)]
    pub non_destructive: Option<bool>,
    /// With `auto_delete`, the most messages that are deleted with it. Absent unless it was read.
    #[serde(skip)]
    pub auto_delete_message_count: Option<i64>,
    /// The bytes of its messages, including large ones. 0 unless its address is measured.
    #[serde(skip)]
    pub stored_bytes: u64,
}

/// A durable queue that discards nothing.
impl Default for Queue {
    fn default() -> Self {
        Self {
            name: String::new(),
            address: String::new(),
            routing_type: ANYCAST.to_owned(),
            filter: String::new(),
            durable: true,
            exclusive: false,
            enabled: true,
            purge_on_no_consumers: false,
            last_value: false,
            ring_size: UNLIMITED,
            auto_delete: false,
            message_count: 0,
            delivering_count: 0,
            consumer_count: 0,
            non_destructive: None,
            auto_delete_message_count: None,
            stored_bytes: 0,
        }
    }
}

impl Queue {
    /// Returns a durable queue that discards nothing.
    pub fn new(name: &str, address: &str, routing_type: &str) -> Self {
        Self {
            name: name.to_owned(),
            address: address.to_owned(),
            routing_type: routing_type.to_owned(),
            non_destructive: Some(false),
            ..Self::default()
        }
    }

    /// Returns whether it is what a JMS client calls a queue: durable, anycast, and named like its address.
    pub fn is_jms_queue(&self) -> bool {
        self.durable && self.routing_type == ANYCAST && self.address == self.name
    }

    /// Resets every mutable attribute with which it would discard or repeat messages.
    pub fn reset_lossy_attributes(&mut self) {
        self.filter.clear();
        self.enabled = true;
        self.purge_on_no_consumers = false;
        self.ring_size = UNLIMITED;
        self.non_destructive = self.non_destructive.and(Some(false));
    }

    /// Returns its waiting messages and its consumers.
    pub fn get_stats(&self) -> QueueStats {
        let waiting_count = (self.message_count - self.delivering_count)
            .try_into()
            .unwrap_or(0);
        QueueStats {
            messages: Some(waiting_count),
            consumers: Some(self.consumer_count),
        }
    }
}

/// An address, from the listing.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Address {
    /// Unique on the node.
    pub name: String,
    /// A JSON array, or the text of one.
    pub routing_types: Value,
    /// Whether it is the broker's own.
    #[serde(deserialize_with = "parse_text")]
    pub internal: bool,
    /// Whether it ends with a client's connection.
    #[serde(deserialize_with = "parse_text")]
    pub temporary: bool,
}

impl Address {
    /// Returns whether it supports `routing_type`.
    pub fn has_routing_type(&self, routing_type: &str) -> bool {
        self.routing_types.to_string().contains(routing_type)
    }
}

/// Splits `ADDRESS` or `ADDRESS::QUEUE` into the address and the queue.
pub fn split_qualified_name(name: &str) -> (&str, Option<&str>) {
    name.split_once("::")
        .map_or((name, None), |(address, queue)| (address, Some(queue)))
}

/// Listings give numbers and booleans as strings.
fn parse_text<'de, D: Deserializer<'de>, T: FromStr>(deserializer: D) -> Result<T, D::Error> {
    let text = format_value(&Value::deserialize(deserializer)?);
    text.parse()
        .map_err(|_| de::Error::custom(format!("{text:?} is of an unexpected type")))
}

/// A rule that forwards the messages of one address to another.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Divert {
    /// Unique on the node.
    pub unique_name: String,
    /// The source address, which may have wildcards.
    pub address: String,
    /// The target addresses, separated by commas. Each may be the qualified name of a queue.
    pub forwarding_address: String,
    /// Whether it takes the messages, and not copies of them.
    pub exclusive: bool,
    /// Messages that do not match are not forwarded.
    pub filter: Option<String>,
    /// The routing type of a forwarded message: [`ANYCAST`], [`MULTICAST`], `STRIP` for none, or `PASS` for its own.
    pub routing_type: String,
    /// The class that changes each forwarded message.
    pub transformer_class_name: Option<String>,
}

impl Divert {
    /// The attributes that it is read from.
    pub const ATTRIBUTES: [&str; 7] = [
        "UniqueName",
        "Address",
        "ForwardingAddress",
        "Exclusive",
        "Filter",
        "RoutingType",
        "TransformerClassName",
    ];

    /// Returns a divert that copies every message of `address` to the subscribers of `forwarding_address`.
    pub fn new(name: String, address: &str, forwarding_address: &str) -> Self {
        Self {
            unique_name: name,
            address: address.to_owned(),
            forwarding_address: forwarding_address.to_owned(),
            routing_type: MULTICAST.to_owned(),
            ..Self::default()
        }
    }

    /// Returns its filter without surrounding whitespace, if it has one.
    pub fn get_filter(&self) -> Option<&str> {
        self.filter
            .as_deref()
            .map(str::trim)
            .filter(|filter| !filter.is_empty())
    }

    /// Lists the addresses to which it forwards.
    pub fn list_targets(&self) -> impl Iterator<Item = &str> {
        self.forwarding_address
            .split(',')
            .map(|target| split_qualified_name(target.trim()).0)
    }

    /// Returns whether it forwards messages of `address`.
    pub fn applies_to(&self, address: &str) -> bool {
        wildcards::matches_wildcard(&self.address, address)
    }
}

/// The attributes of the broker's own MBean.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct BrokerAttributes {
    /// The same for a primary and its backup.
    #[serde(rename = "NodeID")]
    pub node_id: String,
    /// Such as `2.40.0`.
    pub version: String,
    /// Whether it has a cluster connection.
    pub clustered: bool,
    /// `security-enabled`
    pub security_enabled: bool,
    /// `persistence-enabled`
    pub persistence_enabled: bool,
    /// `journal-sync-transactional`
    pub journal_sync_transactional: bool,
    /// `journal-sync-non-transactional`
    pub journal_sync_non_transactional: bool,
    /// `id-cache-size`, the default of each address's `idCacheSize`.
    #[serde(rename = "IDCacheSize")]
    pub id_cache_size: i64,
    /// An address that every broker has.
    pub management_notification_address: String,
    /// The time since it started.
    pub uptime_millis: u64,
}

impl BrokerAttributes {
    /// Returns whether its release is at least `minimum`, a major and a minor version.
    pub fn is_at_least(&self, minimum: (u32, u32)) -> bool {
        let mut numbers = self
            .version
            .split(['.', '-'])
            .map(|number| number.parse::<u32>().ok());
        let major = numbers.next().flatten();
        let minor = numbers.next().flatten();
        major.zip(minor).is_some_and(|release| release >= minimum)
    }

    /// The attributes that it is read from.
    pub const ATTRIBUTES: [&str; 10] = [
        "NodeID",
        "Version",
        "Clustered",
        "SecurityEnabled",
        "PersistenceEnabled",
        "JournalSyncTransactional",
        "JournalSyncNonTransactional",
        "IDCacheSize",
        "ManagementNotificationAddress",
        "UptimeMillis",
    ];
}

/// A node of the same cluster.
#[derive(Clone, Debug, Deserialize)]
pub struct ClusterMember {
    /// Its `BrokerAttributes::node_id`.
    #[serde(rename = "nodeID")]
    pub node_id: String,
    /// Its host and port. Absent if it is not live.
    pub primary: Option<String>,
}

/// Each user's roles.
pub type UserRoles = BTreeMap<String, BTreeSet<String>>;

/// What one active node has.
#[derive(Clone, Debug)]
pub struct ObservedState {
    /// How to reach it.
    pub node: Arc<Node>,
    /// Its broker-wide settings.
    pub broker: BrokerAttributes,
    /// What to change, if its acceptors allow the delivery race.
    pub delivery_race: Option<String>,
    /// What to change, if it was probed and may admit anonymous clients.
    pub anonymous_login: Option<String>,
    /// The nodes of its cluster.
    pub members: Vec<ClusterMember>,
    /// By name, without temporary queues. Add to them with [`Self::insert_queue`].
    pub queues: BTreeMap<String, Queue>,
    /// The names of the queues on each address.
    pub queue_names_by_address: HashMap<String, BTreeSet<String>>,
    /// By name.
    pub addresses: BTreeMap<String, Address>,
    /// By name.
    pub diverts: BTreeMap<String, Divert>,
    /// An error if its users cannot be listed or created, as with LDAP.
    pub users: Result<UserRoles, ResourceError>,
    /// The effective settings of each address that was looked up.
    pub settings: HashMap<String, Arc<AddressSettings>>,
    /// The effective roles of each match that was looked up.
    pub roles: HashMap<String, Arc<Roles>>,
}

impl ObservedState {
    /// Returns the state of a node that has no objects.
    pub fn new(node: Arc<Node>, broker: BrokerAttributes) -> Self {
        Self {
            node,
            broker,
            delivery_race: None,
            anonymous_login: None,
            members: Vec::new(),
            queues: BTreeMap::new(),
            queue_names_by_address: HashMap::new(),
            addresses: BTreeMap::new(),
            diverts: BTreeMap::new(),
            users: Ok(UserRoles::new()),
            settings: HashMap::new(),
            roles: HashMap::new(),
        }
    }

    /// Adds `queue`, and indexes it by its address.
    pub fn insert_queue(&mut self, queue: Queue) {
        self.queue_names_by_address
            .entry(queue.address.clone())
            .or_default()
            .insert(queue.name.clone());
        self.queues.insert(queue.name.clone(), queue);
    }

    /// Lists the queues that are bound to `address`.
    pub fn list_queues_on(&self, address: &str) -> impl Iterator<Item = &Queue> {
        let names = self.queue_names_by_address.get(address).into_iter().flatten();
        names.filter_map(|name| self.queues.get(name))
    }

    /// Returns a queue of `address` other than `name`.
    pub fn find_sibling(&self, address: &str, name: &str) -> Option<&Queue> {
        self.list_queues_on(address).find(|queue| queue.name != name)
    }

    /// Returns whether `address` exists and supports `routing_type`.
    pub fn has_address(&self, address: &str, routing_type: &str) -> bool {
        self.addresses
            .get(address)
            .is_some_and(|address| address.has_routing_type(routing_type))
    }

    /// Returns the effective settings of `address`.
    pub fn get_settings(&self, address: &str) -> &AddressSettings {
        static EMPTY: LazyLock<AddressSettings> = LazyLock::new(AddressSettings::new);
        self.settings.get(address).map_or(&EMPTY, Arc::as_ref)
    }

    /// Returns the settings that `address` inherits from wildcards.
    pub fn get_inherited_settings(&self, address: &str) -> &AddressSettings {
        self.get_settings(&format_wildcard_probe_address(address))
    }

    /// Returns the effective roles of the match `name`.
    pub fn get_roles(&self, name: &str) -> &Roles {
        static EMPTY: Roles = Roles::new();
        self.roles.get(name).map_or(&EMPTY, Arc::as_ref)
    }

    /// Returns what the operator has recorded about `address`.
    pub fn get_markers(&self, address: &str) -> Markers {
        roles::parse_markers(self.get_roles(address))
    }
}
