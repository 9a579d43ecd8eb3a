//! A node with one wildcard match, for the planner's unit tests. The e2e suite tests the same on a real one.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde_json::{Value, json};

use super::Artemis;
use super::actions::Operation;
use super::lookups::Lookups;
use super::observed::{Address, BrokerAttributes, Divert, ObservedState, Queue, UserRoles};
use super::roles::{PERMISSIONS, Roles};
use super::settings::{self, AddressSettings, REPLY_MATCH, SAMPLE_REPLY_ADDRESS};
use crate::provision::Adapter;
use crate::provision::desired::DesiredState;

/// The state that operations leave behind.
#[derive(Default)]
pub struct SimulatedNode {
    pub wildcard_settings: AddressSettings,
    pub settings: BTreeMap<String, AddressSettings>,
    pub roles: BTreeMap<String, Roles>,
    pub queues: BTreeMap<String, Queue>,
    pub addresses: BTreeMap<String, Address>,
    pub diverts: BTreeMap<String, Divert>,
    pub users: UserRoles,
}

impl SimulatedNode {
    /// Creates a node on which every address inherits `wildcard_settings`.
    pub fn new(wildcard_settings: Value) -> Self {
        Self {
            wildcard_settings: settings::from_json(wildcard_settings),
            ..Self::default()
        }
    }

    /// Adds `queue` and its address, as someone other than the operator would.
    pub fn add_foreign_queue(&mut self, queue: Queue) {
        let address = Address {
            name: queue.address.clone(),
            routing_types: json!([queue.routing_type]),
            ..Address::default()
        };
        self.addresses.insert(queue.address.clone(), address);
        self.queues.insert(queue.name.clone(), queue);
    }

    /// Returns the effective settings of `address`.
    pub fn get_settings(&self, address: &str) -> AddressSettings {
        let match_name = if address == SAMPLE_REPLY_ADDRESS {
            REPLY_MATCH
        } else {
            address
        };
        let mut effective = self.wildcard_settings.clone();
        effective.extend(self.settings.get(match_name).cloned().unwrap_or_default());
        effective
    }

    /// Adds or replaces `divert`.
    pub fn add_divert(&mut self, divert: Divert) {
        self.diverts.insert(divert.unique_name.clone(), divert);
    }

    fn get_roles(&self, name: &str) -> Arc<Roles> {
        let wildcard_roles = || [("amq".into(), PERMISSIONS.into())].into();
        Arc::new(self.roles.get(name).cloned().unwrap_or_else(wildcard_roles))
    }

    /// Returns what the reader would for `desired`.
    pub fn observe(&self, desired: &DesiredState) -> Vec<ObservedState> {
        let broker = BrokerAttributes {
            persistence_enabled: true,
            journal_sync_transactional: true,
            journal_sync_non_transactional: true,
            id_cache_size: 20_000,
            version: "2.58.0".into(),
            ..BrokerAttributes::default()
        };
        let mut observed = ObservedState::new(Arc::default(), broker);
        observed.addresses = self.addresses.clone();
        observed.diverts = self.diverts.clone();
        observed.users = Ok(self.users.clone());
        for queue in self.queues.values() {
            observed.insert_queue(queue.clone());
        }
        let lookups = Lookups::from_desired(desired);
        let matches = lookups.list_matches();
        for name in matches.iter().chain(self.addresses.keys()) {
            observed
                .settings
                .insert(name.clone(), Arc::new(self.get_settings(name)));
        }
        for name in matches.into_iter().chain(lookups.role_matches.clone()) {
            observed.roles.insert(name.clone(), self.get_roles(&name));
        }
        for name in lookups.list_dependent_role_matches(&observed) {
            observed.roles.insert(name.clone(), self.get_roles(&name));
        }
        vec![observed]
    }

    /// Plans and applies `desired`, checks that the next plan is empty, and returns the errors' messages.
    pub fn provision(&mut self, desired: &DesiredState) -> Vec<String> {
        let mut plan = Artemis::plan(desired, &self.observe(desired));
        plan.steps.sort_by_key(|step| step.stage);
        for step in plan.steps {
            self.apply(step.action.operation);
        }
        let remaining_steps = Artemis::plan(desired, &self.observe(desired)).steps;
        assert!(remaining_steps.is_empty(), "{remaining_steps:#?}");
        plan.errors.into_iter().map(|(_, error)| error.message).collect()
    }

    fn apply(&mut self, operation: Operation) {
        match operation {
            Operation::CreateAddress { name, routing_type } => {
                let address = Address {
                    name: name.clone(),
                    routing_types: json!([routing_type]),
                    ..Address::default()
                };
                self.addresses.entry(name).or_insert(address);
            }
            Operation::DeleteAddress(name) => {
                self.addresses.remove(&name);
                self.queues.retain(|_, queue| queue.address != name);
            }
            Operation::CreateQueue(queue) | Operation::UpdateQueue(queue) => {
                self.queues.insert(queue.name.clone(), queue);
            }
            Operation::DestroyQueue(name) => self.queues.retain(|key, _| *key != name),
            Operation::CreateDivert(divert) | Operation::UpdateDivert(divert) => self.add_divert(divert),
            Operation::DestroyDivert(name) => self.diverts.retain(|key, _| *key != name),
            Operation::SetSettings(name, settings) => {
                self.settings.insert(name, settings);
            }
            Operation::RemoveSettings(name) => self.settings.retain(|key, _| *key != name),
            Operation::SetRoles(name, roles) => {
                self.roles.insert(name, roles);
            }
            Operation::RemoveRoles(name) => self.roles.retain(|key, _| *key != name),
            Operation::AddUser { name, roles, .. } | Operation::ResetUser { name, roles, .. } => {
                self.users.insert(name, roles);
            }
            Operation::RemoveUser(name) => self.users.retain(|key, _| *key != name),
        }
    }
}
