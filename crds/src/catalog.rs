//! The set of known resources, Secrets and namespace labels, with indexes of their dependencies.
//!
//! Invariants:
//!
//! - Every mutation returns each key whose resolution may have changed. It may return more keys, never fewer.
//! - The indexes are current after every mutation, so resolving one resource never scans the others.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use queueside_config::SecretString;

use crate::claim_index::ClaimIndex;
use crate::key::{Kind, ObjectKey};
use crate::names::{DEAD_LETTER_SUFFIX, derive_dead_letter_queue_name};
use crate::resource::Spec;
use crate::spec::{BrokerSpec, DeletionPolicy, DestinationSpec, EndpointSpec};

/// The only keys of a Secret that queueside reads and keeps in memory.
pub const SECRET_KEYS: [&str; 5] = ["username", "password", "ca.crt", "tls.crt", "tls.key"];

/// The values of a Secret, by their keys in [`SECRET_KEYS`].
pub type SecretData = BTreeMap<&'static str, SecretString>;
/// The labels of a namespace.
pub type Labels = BTreeMap<String, String>;

/// The parts of a resource on which resolution depends.
#[derive(Clone, Debug, PartialEq)]
pub struct Entry {
    /// The resource's spec.
    pub spec: Spec,
    /// The creation order. A lower value is older, and has precedence in a conflict.
    pub created: i64,
    /// A Queue's or Topic's `status.name`, or a Broker's `status.identity`.
    pub assigned_name: Option<String>,
}

/// The input of resolution. The methods that resolve are in [`crate::resolve`].
#[derive(Debug, Default)]
pub struct Catalog {
    entries: BTreeMap<ObjectKey, Entry>,
    secrets: HashMap<ObjectKey, SecretData>,
    namespace_labels: HashMap<String, Labels>,
    /// `(referenced key, referrer)` for each reference in a spec.
    reference_index: BTreeSet<(ObjectKey, ObjectKey)>,
    /// The name of each Queue and Topic that requests a valid one.
    name_claims: ClaimIndex,
    /// The `spec.address` of each Queue in `name_claims` that has one.
    address_claims: ClaimIndex,
}

impl Catalog {
    /// Returns the resource `key`, of any kind but Secret.
    pub fn get_entry(&self, key: &ObjectKey) -> Option<&Entry> {
        self.entries.get(key)
    }

    /// Iterates over the keys of all resources but Secrets, in the order of their kinds.
    pub fn keys(&self) -> impl Iterator<Item = &ObjectKey> {
        self.entries.keys()
    }

    /// Returns the spec of `key` if it is a Broker.
    pub fn get_broker_spec(&self, key: &ObjectKey) -> Option<&BrokerSpec> {
        match &self.entries.get(key)?.spec {
            Spec::Broker(spec) => Some(spec),
            _ => None,
        }
    }

    /// Returns the spec of `key` if it is a Queue or Topic.
    pub fn get_destination_spec(&self, key: &ObjectKey) -> Option<&DestinationSpec> {
        match &self.entries.get(key)?.spec {
            Spec::Destination(spec) => Some(spec),
            _ => None,
        }
    }

    /// Returns the spec of `key` if it is an Endpoint.
    pub fn get_endpoint_spec(&self, key: &ObjectKey) -> Option<&EndpointSpec> {
        match &self.entries.get(key)?.spec {
            Spec::Endpoint(spec) => Some(spec),
            _ => None,
        }
    }

    /// Returns the data of the Secret `key`.
    pub fn get_secret(&self, key: &ObjectKey) -> Option<&SecretData> {
        self.secrets.get(key)
    }

    /// Returns true if `key` is a Queue or Topic with `deletionPolicy: Delete`.
    pub fn has_delete_policy(&self, key: &ObjectKey) -> bool {
        self.get_destination_spec(key)
            .is_some_and(|spec| spec.deletion_policy == DeletionPolicy::Delete)
    }

    /// Lists the resources whose specs refer to `key`.
    pub fn list_referrers<'a>(&'a self, key: &ObjectKey) -> impl Iterator<Item = &'a ObjectKey> + use<'a> {
        let key = key.clone();
        self.reference_index
            .range((key.clone(), build_min_key())..)
            .take_while(move |(referenced_key, _)| *referenced_key == key)
            .map(|(_, referrer)| referrer)
    }

    /// Lists the keys that the spec of `key` refers to, whether or not they exist.
    pub fn list_references(&self, key: &ObjectKey) -> Vec<ObjectKey> {
        let mut referenced_keys = Vec::new();
        match self.entries.get(key).map(|entry| &entry.spec) {
            None => {}
            Some(Spec::Broker(spec)) => {
                referenced_keys.extend(
                    spec.list_secret_refs()
                        .map(|secret_ref| secret_ref.resolve_key(key)),
                );
            }
            Some(Spec::Destination(spec)) => {
                if let Some(name) = &spec.dead_letter_queue {
                    referenced_keys.push(key.resolve_reference(Kind::Queue, None, name));
                }
                referenced_keys.extend(self.list_bound_topics(key));
                referenced_keys.push(spec.broker_ref.resolve_key(key));
            }
            Some(Spec::Endpoint(spec)) => {
                referenced_keys.extend(spec.list_targets().map(|target| target.resolve_key(key)));
                for credentials in &spec.credentials {
                    referenced_keys.push(credentials.secret_ref.resolve_key(key));
                }
            }
        }
        referenced_keys
    }

    /// Lists the Topics in the `bindings` of the Queue or Topic `key`, whether or not they exist.
    pub fn list_bound_topics<'a>(&'a self, key: &'a ObjectKey) -> impl Iterator<Item = ObjectKey> {
        let bindings = self
            .get_destination_spec(key)
            .into_iter()
            .flat_map(|spec| &spec.bindings);
        bindings.map(|binding| binding.resolve_key(key))
    }

    /// Adds or replaces the resource `key`, or removes it if `entry` is `None`. Returns the affected keys.
    pub fn put_entry(&mut self, key: &ObjectKey, entry: Option<Entry>) -> BTreeSet<ObjectKey> {
        if self.entries.get(key) == entry.as_ref() {
            return BTreeSet::new();
        }
        // Both the old spec and the new one have dependents.
        let mut affected_keys = self.list_dependent_endpoints(key);
        for referenced_key in self.list_references(key) {
            self.reference_index.remove(&(referenced_key, key.clone()));
        }
        match entry {
            Some(entry) => self.entries.insert(key.clone(), entry),
            None => self.entries.remove(key),
        };
        for referenced_key in self.list_references(key) {
            self.reference_index.insert((referenced_key, key.clone()));
        }
        affected_keys.extend(self.list_dependent_endpoints(key));
        affected_keys.extend(self.propagate_change(vec![key.clone()]));
        affected_keys
    }

    /// Records `name` as a Queue's or Topic's name, or as a Broker's identity. Returns the affected keys.
    pub fn assign_name(&mut self, key: &ObjectKey, name: &str) -> BTreeSet<ObjectKey> {
        match self.entries.get_mut(key) {
            Some(entry) if entry.assigned_name.as_deref() != Some(name) => {
                entry.assigned_name = Some(name.to_owned());
                self.propagate_change(vec![key.clone()])
            }
            _ => BTreeSet::new(),
        }
    }

    /// Adds or replaces the Secret `key`, or removes it if `data` is `None`. Returns the affected keys.
    pub fn put_secret(&mut self, key: &ObjectKey, data: Option<SecretData>) -> BTreeSet<ObjectKey> {
        if self.secrets.get(key) == data.as_ref() {
            return BTreeSet::new();
        }
        match data {
            Some(data) => self.secrets.insert(key.clone(), data),
            None => self.secrets.remove(key),
        };
        self.propagate_change(self.list_referrers(key).cloned().collect())
    }

    /// Replaces the labels of `namespace`, or removes them if `labels` is `None`. Returns the affected keys.
    pub fn put_labels(&mut self, namespace: &str, labels: Option<Labels>) -> BTreeSet<ObjectKey> {
        if self.namespace_labels.get(namespace) == labels.as_ref() {
            return BTreeSet::new();
        }
        match labels {
            Some(labels) => self.namespace_labels.insert(namespace.to_owned(), labels),
            None => self.namespace_labels.remove(namespace),
        };
        let mut changed_keys = Vec::new();
        for kind in [Kind::Queue, Kind::Topic, Kind::Endpoint] {
            for key in self.list_namespace_keys(kind, namespace) {
                changed_keys.push(key.clone());
                // A Topic grants `bind` only to tenants.
                changed_keys.extend(self.list_bound_topics(key));
                // A responder in another namespace may reply only to requesters that are tenants.
                changed_keys.extend(self.list_dependent_endpoints(key));
            }
        }
        self.propagate_change(changed_keys)
    }

    /// Returns the value of `label` on `namespace`. The name label, which the API server adds to every namespace,
    /// is also available for a namespace that has no manifest.
    pub(crate) fn get_namespace_label<'a>(&'a self, namespace: &'a str, label: &str) -> Option<&'a str> {
        if label == "kubernetes.io/metadata.name" {
            return Some(namespace);
        }
        self.namespace_labels
            .get(namespace)?
            .get(label)
            .map(String::as_str)
    }

    /// Returns the name that the Queue or Topic `key` requests, if that name is valid.
    pub(crate) fn get_claimed_name(&self, key: &ObjectKey) -> Option<&str> {
        self.name_claims.get_name(key)
    }

    /// Lists the Queues and Topics that request `name`, on any broker.
    pub(crate) fn list_claimants<'a>(&'a self, name: &str) -> impl Iterator<Item = &'a ObjectKey> + use<'a> {
        self.name_claims.list_claimants(name)
    }

    /// Lists the Queues that request `address`, on any broker.
    pub(crate) fn list_address_claimants<'a>(
        &'a self,
        address: &str,
    ) -> impl Iterator<Item = &'a ObjectKey> + use<'a> {
        self.address_claims.list_claimants(address)
    }

    /// Lists the resources whose name or address is the name or address of `key`, with or without the suffix of a
    /// dead-letter queue.
    fn list_related_claimants(&self, key: &ObjectKey) -> Vec<ObjectKey> {
        let indexes = [&self.name_claims, &self.address_claims];
        let mut claimants = Vec::new();
        for name in indexes.iter().filter_map(|index| index.get_name(key)) {
            let queue_name = derive_dead_letter_queue_name(name);
            for related_name in [name, &queue_name]
                .into_iter()
                .chain(name.strip_suffix(DEAD_LETTER_SUFFIX))
            {
                claimants.extend(
                    indexes
                        .iter()
                        .flat_map(|index| index.list_claimants(related_name))
                        .cloned(),
                );
            }
        }
        claimants
    }

    fn list_namespace_keys(&self, kind: Kind, namespace: &str) -> impl Iterator<Item = &ObjectKey> {
        self.entries
            .range(ObjectKey::new(kind, namespace, "")..)
            .map(|(key, _)| key)
            .take_while(move |key| key.kind == kind && *key.namespace == *namespace)
    }

    /// Returns `pending_keys` with all their transitive dependents, and updates the name claims among them.
    fn propagate_change(&mut self, mut pending_keys: Vec<ObjectKey>) -> BTreeSet<ObjectKey> {
        let mut affected_keys = BTreeSet::new();
        while let Some(key) = pending_keys.pop() {
            if !affected_keys.insert(key.clone()) {
                continue;
            }
            pending_keys.extend(self.list_referrers(&key).cloned());
            if matches!(key.kind, Kind::Queue | Kind::Topic) {
                // The owner of both the old name and the new one can change.
                pending_keys.extend(self.list_related_claimants(&key));
                self.update_name_claim(&key);
                pending_keys.extend(self.list_related_claimants(&key));
            }
        }
        affected_keys
    }

    fn update_name_claim(&mut self, key: &ObjectKey) {
        let claim = self.resolve_name(key).ok();
        let address = claim.as_ref().and_then(|claim| claim.spec.address.clone());
        let name = claim.map(|claim| claim.name);
        self.name_claims.set_name(key, name.as_deref());
        self.address_claims.set_name(key, address.as_deref());
    }

    /// Lists the Endpoints whose permissions or subscriptions depend on the entries of the Endpoint `key`: those
    /// that receive its requests, and those that share a subscription with it. For a Topic, lists the Endpoints of the
    /// Topics that it binds, whose sends must keep the subject routable.
    fn list_dependent_endpoints(&self, key: &ObjectKey) -> BTreeSet<ObjectKey> {
        let mut dependents = BTreeSet::new();
        for topic in self.list_bound_topics(key).filter(|_| key.kind == Kind::Topic) {
            let endpoints = self
                .list_referrers(&topic)
                .filter(|referrer| referrer.kind == Kind::Endpoint);
            dependents.extend(endpoints.cloned());
        }
        let Some(spec) = self.get_endpoint_spec(key) else {
            return dependents;
        };
        for entry in &spec.request {
            let target = entry.target().resolve_key(key);
            let responders = self
                .list_referrers(&target)
                .filter(|referrer| self.is_receiver(referrer, &target));
            dependents.extend(responders.cloned());
        }
        for entry in &spec.receive {
            if let Some(id) = entry.get_shared_subscription(key) {
                let topic = entry.target().resolve_key(key);
                dependents.extend(
                    self.list_subscribers(&topic, &id)
                        .map(|(subscriber, _)| subscriber.clone()),
                );
            }
        }
        dependents
    }

    /// Returns true if `key` is an Endpoint that lists `target` under `receive`.
    fn is_receiver(&self, key: &ObjectKey, target: &ObjectKey) -> bool {
        self.get_endpoint_spec(key).is_some_and(|spec| {
            spec.receive
                .iter()
                .any(|entry| entry.target().resolve_key(key) == *target)
        })
    }
}

/// Returns the key that sorts before every other, as the lower bound of a range scan.
fn build_min_key() -> ObjectKey {
    ObjectKey::new(Kind::Secret, "", "")
}
