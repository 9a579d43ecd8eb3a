//! The objects of one virtual host as the management API reports them, indexed for planning.

use std::collections::{BTreeMap, HashMap};
use std::fmt;

use fancy_regex::Regex;
use queueside_crds::key::ObjectKey;
use queueside_crds::names::RESERVED_PREFIX;
use queueside_crds::spec;
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::{Value, json};

use super::version::Version;

/// The arguments of an object, or the definition of a policy.
pub type Arguments = BTreeMap<String, Value>;

/// The implementation of a queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum QueueType {
    /// Not replicated. Dead-letters at most once, and has no delivery limit.
    Classic,
    /// Replicated. The default for the queues that the operator creates.
    Quorum,
    /// A stream, or a plugin's type. It cannot be adopted.
    #[serde(other)]
    Other,
}

impl QueueType {
    /// Returns the type of a new queue whose spec has this `queueType`.
    pub fn from_spec(queue_type: Option<spec::QueueType>) -> Self {
        match queue_type {
            Some(spec::QueueType::Classic) => Self::Classic,
            Some(spec::QueueType::Quorum) | None => Self::Quorum,
        }
    }
}

/// A queue.
#[derive(Clone, Debug, PartialEq, Deserialize)]
pub struct Queue {
    pub name: String,
    #[serde(rename = "type")]
    pub queue_type: QueueType,
    #[serde(deserialize_with = "deserialize_flag")]
    pub durable: bool,
    #[serde(deserialize_with = "deserialize_flag")]
    pub auto_delete: bool,
    pub exclusive: bool,
    pub arguments: Arguments,
    /// The name of the policy that the broker applies. RabbitMQ 4.1 does not list it.
    #[serde(default)]
    pub policy: Option<String>,
    /// The name of the operator policy that the broker applies. RabbitMQ 4.1 does not list it.
    #[serde(default)]
    pub operator_policy: Option<String>,
    /// The merged definition of those two. RabbitMQ 4.1 does not list it.
    #[serde(default, deserialize_with = "deserialize_definition")]
    pub effective_policy_definition: Option<Arguments>,
}

impl Queue {
    /// Whether the queue survives a restart of the broker and the loss of its consumers.
    pub fn is_permanent(&self) -> bool {
        self.durable && !self.auto_delete && !self.exclusive
    }
}

/// RabbitMQ 4.1 lists a flag as `"undefined"` if the definitions file that created the object omitted it.
fn deserialize_flag<'de, D: Deserializer<'de>>(input: D) -> Result<bool, D::Error> {
    Ok(Value::deserialize(input)? == true)
}

/// RabbitMQ encodes an empty definition as `[]` or `{}`.
fn deserialize_definition<'de, D: Deserializer<'de>>(input: D) -> Result<Option<Arguments>, D::Error> {
    Ok(match Value::deserialize(input)? {
        Value::Object(definition) => Some(definition.into_iter().collect()),
        Value::Array(_) => Some(Arguments::new()),
        _ => None,
    })
}

/// The counts of a queue. They are some seconds old, and absent for a new queue.
#[derive(Clone, Debug, Default, Deserialize)]
pub struct QueueCounts {
    pub name: String,
    pub messages_ready: Option<u64>,
    /// Waiting and unacknowledged messages.
    pub messages: Option<u64>,
    /// Absent if the metrics collector is disabled.
    pub message_bytes: Option<u64>,
    /// Absent if the metrics collector is disabled.
    pub consumers: Option<u64>,
}

/// An exchange.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Exchange {
    pub name: String,
    #[serde(rename = "type")]
    pub exchange_type: String,
    #[serde(deserialize_with = "deserialize_flag")]
    pub durable: bool,
    #[serde(deserialize_with = "deserialize_flag")]
    pub auto_delete: bool,
    #[serde(deserialize_with = "deserialize_flag")]
    pub internal: bool,
    pub arguments: Arguments,
}

impl Exchange {
    /// Returns a permanent exchange without arguments that clients can send to.
    pub fn new(name: &str, exchange_type: &str) -> Self {
        Self {
            name: name.into(),
            exchange_type: exchange_type.into(),
            durable: true,
            auto_delete: false,
            internal: false,
            arguments: Arguments::new(),
        }
    }

    /// Whether the exchange survives a restart of the broker and the loss of its bindings.
    pub fn is_permanent(&self) -> bool {
        self.durable && !self.auto_delete
    }
}

/// What a binding leads to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum DestinationType {
    Queue,
    Exchange,
}

/// A binding from the exchange `source` to a queue or an exchange.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Binding {
    pub source: String,
    pub destination: String,
    pub destination_type: DestinationType,
    pub routing_key: String,
    pub arguments: Arguments,
}

impl Binding {
    /// Returns a binding without arguments from `exchange` to `queue`.
    pub fn new(exchange: &str, queue: &str, routing_key: &str) -> Self {
        Self {
            source: exchange.into(),
            destination: queue.into(),
            destination_type: DestinationType::Queue,
            routing_key: routing_key.into(),
            arguments: Arguments::new(),
        }
    }

    /// Whether the binding leads to the queue `name`.
    pub fn leads_to_queue(&self, name: &str) -> bool {
        self.destination_type == DestinationType::Queue && self.destination == name
    }
}

impl fmt::Display for Binding {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            source,
            destination,
            routing_key,
            arguments,
            ..
        } = self;
        write!(formatter, "from {source} to {destination} for {routing_key:?}")?;
        if !arguments.is_empty() {
            write!(formatter, " {}", json!(arguments))?;
        }
        Ok(())
    }
}

/// A policy or an operator policy.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Policy {
    pub name: String,
    pub pattern: String,
    #[serde(rename = "apply-to")]
    pub apply_to: String,
    pub priority: i64,
    pub definition: Arguments,
}

/// Policies with compiled patterns, ordered by descending priority and then by name.
#[derive(Clone, Debug, Default)]
pub struct PolicyList(Vec<(Policy, Option<Regex>)>);

impl PolicyList {
    /// Inserts `policy` in order.
    pub fn insert(&mut self, policy: Policy) {
        let index = self
            .0
            .partition_point(|(listed, _)| (policy.priority, &listed.name) < (listed.priority, &policy.name));
        let pattern = Regex::new(&policy.pattern).ok();
        self.0.insert(index, (policy, pattern));
    }

    /// Iterates over the policies in order.
    pub fn iter(&self) -> impl Iterator<Item = &Policy> {
        self.0.iter().map(|(policy, _)| policy)
    }

    /// Returns the policies of the highest priority among those that are applicable and match `name`.
    /// RabbitMQ applies an arbitrary one of them.
    ///
    /// # Errors
    /// A policy that may match: its pattern uses a PCRE feature that cannot be evaluated here.
    pub fn find_matches(
        &self,
        name: &str,
        is_applicable: impl Fn(&Policy) -> bool,
    ) -> Result<Vec<&Policy>, &Policy> {
        let mut matches: Vec<&Policy> = Vec::new();
        for (policy, pattern) in self.0.iter().filter(|(policy, _)| is_applicable(policy)) {
            if matches
                .first()
                .is_some_and(|best| best.priority > policy.priority)
            {
                break;
            }
            let is_match = pattern.as_ref().and_then(|pattern| pattern.is_match(name).ok());
            if is_match.ok_or(policy)? {
                matches.push(policy);
            }
        }
        Ok(matches)
    }
}

/// A user in RabbitMQ's internal database.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct User {
    pub name: String,
    pub password_hash: Option<String>,
    pub hashing_algorithm: Option<String>,
    pub tags: Vec<String>,
}

/// The three patterns that a user has on the virtual host.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Permissions {
    pub user: String,
    pub configure: String,
    pub write: String,
    pub read: String,
}

/// Users and their permissions, by user name.
#[derive(Clone, Debug, Default)]
pub struct Accounts {
    pub users: HashMap<String, User>,
    pub permissions: HashMap<String, Permissions>,
}

/// A virtual host that does not exist yet.
#[derive(Clone, Debug)]
pub struct MissingVirtualHost {
    pub name: String,
    /// The Broker that names it.
    pub broker: ObjectKey,
}

/// One virtual host.
#[derive(Clone, Debug, Default)]
pub struct ObservedState {
    pub version: Version,
    /// Present if the virtual host must be created. The other fields then describe a new one.
    pub missing_virtual_host: Option<MissingVirtualHost>,
    pub queues: BTreeMap<String, Queue>,
    pub exchanges: BTreeMap<String, Exchange>,
    /// The policies whose names have the reserved prefix, by name.
    pub managed_policies: HashMap<String, Policy>,
    /// All other policies.
    pub foreign_policies: PolicyList,
    pub operator_policies: PolicyList,
    /// Absent if the desired state needs none, or if the management user is not an administrator.
    pub accounts: Option<Accounts>,
    /// By queue name. Read only in a full resync.
    pub queue_counts: HashMap<String, QueueCounts>,
    /// By source, and then by routing key.
    bindings_by_source: HashMap<String, BTreeMap<String, Vec<Binding>>>,
    bindings_by_destination: HashMap<String, Vec<Binding>>,
}

impl ObservedState {
    /// Adds `policy` to `managed_policies` or `foreign_policies`.
    pub fn add_policy(&mut self, policy: Policy) {
        if policy.name.starts_with(RESERVED_PREFIX) {
            self.managed_policies.insert(policy.name.clone(), policy);
        } else {
            self.foreign_policies.insert(policy);
        }
    }

    /// Indexes `binding`, unless it is an implicit binding of the default exchange.
    pub fn add_binding(&mut self, binding: Binding) {
        if binding.source.is_empty() {
            return;
        }
        self.bindings_by_destination
            .entry(binding.destination.clone())
            .or_default()
            .push(binding.clone());
        self.bindings_by_source
            .entry(binding.source.clone())
            .or_default()
            .entry(binding.routing_key.clone())
            .or_default()
            .push(binding);
    }

    /// Removes the bindings for which `should_remove` returns true.
    #[cfg(test)]
    pub fn remove_bindings(&mut self, should_remove: impl Fn(&Binding) -> bool) {
        let by_source = self
            .bindings_by_source
            .values_mut()
            .flat_map(BTreeMap::values_mut);
        for bindings in by_source.chain(self.bindings_by_destination.values_mut()) {
            bindings.retain(|binding| !should_remove(binding));
        }
    }

    /// Iterates over all bindings, in no particular order.
    pub fn iter_bindings(&self) -> impl Iterator<Item = &Binding> {
        self.bindings_by_destination.values().flatten()
    }

    /// Iterates over the bindings whose source is `exchange`.
    pub fn iter_bindings_from(&self, exchange: &str) -> impl Iterator<Item = &Binding> {
        let by_key = self.bindings_by_source.get(exchange);
        by_key.into_iter().flat_map(BTreeMap::values).flatten()
    }

    /// Returns the bindings of `exchange` that have exactly `routing_key`.
    pub fn get_bindings_with_key(&self, exchange: &str, routing_key: &str) -> &[Binding] {
        self.bindings_by_source
            .get(exchange)
            .and_then(|by_key| by_key.get(routing_key))
            .map_or(&[], Vec::as_slice)
    }

    /// Iterates over the bindings that lead to the queue or exchange `name`.
    pub fn iter_bindings_to(
        &self,
        destination_type: DestinationType,
        name: &str,
    ) -> impl Iterator<Item = &Binding> {
        let bindings = self.bindings_by_destination.get(name).into_iter().flatten();
        bindings.filter(move |binding| binding.destination_type == destination_type)
    }

    /// Returns the bindings from `exchange` to `queue`.
    pub fn list_bindings_between(&self, exchange: &str, queue: &str) -> Vec<&Binding> {
        self.iter_bindings_to(DestinationType::Queue, queue)
            .filter(|binding| binding.source == exchange)
            .collect()
    }
}
