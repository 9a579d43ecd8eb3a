//! The desired state of one broker. It is additive: an object that it does not name is left unchanged.

use std::collections::BTreeSet;
use std::time::Duration;

use k8s_openapi::jiff::Timestamp;
use queueside_config::{Feature, SecretString};
use queueside_crds::key::ObjectKey;
use queueside_crds::model::{BindingSet, Destination, EndpointAccess, EntryId, SubscriptionQueue};
use queueside_crds::names::{self, EndpointId};
use queueside_crds::spec::{BrokerSpec, Risk};

/// The input of one run of an adapter.
#[derive(Clone, Debug, Default)]
pub struct DesiredState {
    /// Queues and topics.
    pub destinations: Vec<Destination>,
    /// The bindings of each Queue and Topic that is not being removed, including those that are not in `destinations`.
    pub binding_sets: Vec<BindingSet>,
    /// Their destinations are in `destinations`, or exist already.
    pub endpoints: Vec<DesiredEndpoint>,
    /// Objects to remove, each with the resource that asks for it. One that does not exist is skipped.
    pub removals: Vec<(ObjectKey, Removal)>,
    /// Whether the [`super::Inventory`] must list queues and users.
    pub is_full_resync: bool,
    /// The Broker's `allowUnsafe`.
    pub allowed_risks: BTreeSet<Risk>,
    /// The Broker's `features`.
    pub declared_features: BTreeSet<Feature>,
    /// When this state was built. Planners have no clock of their own.
    pub now: Timestamp,
    /// How long a pod may keep running with its previous config (`--rotation-grace`).
    pub config_grace: Duration,
}

impl DesiredState {
    /// Returns a state that names no object yet. `broker` is absent if the Broker has been deleted.
    pub fn new(broker: Option<&BrokerSpec>, now: Timestamp, config_grace: Duration) -> Self {
        Self {
            allowed_risks: broker.map(|spec| spec.allow_unsafe.clone()).unwrap_or_default(),
            declared_features: broker.map(|spec| spec.features.clone()).unwrap_or_default(),
            now,
            config_grace,
            ..Self::default()
        }
    }

    /// Asks for `removal` on behalf of the resource `owner`.
    pub fn add_removal(&mut self, owner: &ObjectKey, removal: Removal) {
        self.removals.push((owner.clone(), removal));
    }

    /// Removes the users that `installation` may have created for `endpoint` on `broker`, except `kept_users`.
    pub fn remove_users(
        &mut self,
        installation: &str,
        endpoint: &ObjectKey,
        broker: &ObjectKey,
        kept_users: &[User],
    ) {
        for name in names::derive_user_names(installation, endpoint, broker) {
            if kept_users.iter().all(|user| user.name != name) {
                self.add_removal(endpoint, Removal::User(name));
            }
        }
    }

    /// Removes the objects through which `endpoint` receives replies as a user of `installation`.
    pub fn remove_replies(&mut self, installation: &str, endpoint: &ObjectKey) {
        let reply_name = EndpointId::new(Some(installation), endpoint).to_reply_name();
        self.add_removal(endpoint, Removal::Replies(reply_name));
    }
}

/// The desired state of one Endpoint on one broker.
#[derive(Clone, Debug)]
pub struct DesiredEndpoint {
    /// The Endpoint resource.
    pub key: ObjectKey,
    /// Its entries, permissions and subscriptions.
    pub access: EndpointAccess,
    /// Each gets exactly `access.permissions`. Empty unless the operator manages its user; two during a rotation.
    pub users: Vec<User>,
    /// The entries that its pods already have in their config. A refusal does not remove these.
    pub active_entries: BTreeSet<EntryId>,
}

/// A broker user that the operator manages.
#[derive(Clone, Debug)]
pub struct User {
    /// Its name on the broker.
    pub name: String,
    /// Absent for a user that a rotation is retiring: it keeps its password, and is not created again.
    pub password: Option<SecretString>,
}

/// An object to remove from the broker.
#[derive(Clone, Debug, PartialEq)]
#[allow(clippy::large_enum_variant, reason = "a batch has few removals")]
pub enum Removal {
    /// A queue or topic with its messages, its own dead-letter queue and all its subscriptions.
    Destination(Destination),
    /// A Shared subscription with its messages.
    Subscription(SubscriptionQueue),
    /// A user with its permissions and its open connections.
    User(String),
    /// The objects under this `EndpointId::to_reply_name`.
    Replies(String),
}
