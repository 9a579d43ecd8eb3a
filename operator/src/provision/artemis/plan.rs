//! The planner for one node. `queues`, `bindings`, `subscriptions`, `ingress`, `permissions` and `removals` add its methods.

use std::collections::HashSet;

use queueside_crds::key::ObjectKey;

use super::actions::{Action, Operation};
use super::observed::ObservedState;
use crate::provision::bindings::BindingIndex;
use crate::provision::desired::{DesiredState, Removal};
use crate::provision::plan::{Effect, Plan, Stage};

/// Adds the steps that take one node from `observed` to `desired`.
pub struct Planner<'a> {
    /// Receives the steps and the errors.
    pub plan: &'a mut Plan<Action>,
    /// What the broker is to have.
    pub desired: &'a DesiredState,
    /// What the node has.
    pub observed: &'a ObservedState,
    /// The binding sets of `desired`.
    pub binding_index: BindingIndex<'a>,
    /// The addresses on which `desired` has a queue of another name.
    pub addresses_with_siblings: HashSet<&'a str>,
    /// The resources that were refused before they had an object on the node.
    pub unplanned_keys: HashSet<ObjectKey>,
    /// Names the node in each step, if there are several.
    node_suffix: String,
    /// An object that several resources need is planned for the first of them.
    planned_objects: HashSet<(&'static str, String)>,
}

/// The resource that a step is for, and the stage in which it runs.
#[derive(Clone, Copy)]
pub struct StepOwner<'a> {
    /// The resource.
    pub key: &'a ObjectKey,
    /// The stage.
    pub stage: Stage,
}

impl<'a> Planner<'a> {
    /// Creates the planner for one of `node_count` nodes.
    pub fn new(
        plan: &'a mut Plan<Action>,
        desired: &'a DesiredState,
        observed: &'a ObservedState,
        node_count: usize,
    ) -> Self {
        let node_suffix = if node_count > 1 {
            format!(" on {}", observed.node.agent.origin)
        } else {
            String::new()
        };
        let addresses_with_siblings = desired
            .destinations
            .iter()
            .filter_map(|queue| queue.address.as_deref().filter(|address| *address != queue.name))
            .collect();
        Self {
            plan,
            desired,
            observed,
            binding_index: BindingIndex::new(desired),
            addresses_with_siblings,
            unplanned_keys: HashSet::new(),
            node_suffix,
            planned_objects: HashSet::new(),
        }
    }

    /// Plans every destination, Endpoint and removal.
    pub fn plan_all(mut self) {
        let desired = self.desired;
        for destination in &desired.destinations {
            self.plan_destination(destination);
        }
        self.plan_bindings();
        for endpoint in &desired.endpoints {
            self.plan_ingress_addresses(endpoint);
            self.plan_subscriptions(endpoint);
            self.plan_permissions(endpoint);
        }
        for (key, removal) in &desired.removals {
            let owner = StepOwner {
                key,
                stage: Stage::Removals,
            };
            match removal {
                Removal::Destination(destination) => self.remove_destination(owner, destination),
                Removal::Subscription(subscription) => self.remove_subscription(owner, subscription),
                Removal::User(name) => self.remove_user(owner, name),
                Removal::Replies(name) => self.remove_replies(owner, name),
            }
        }
    }

    /// Returns true the first time that it is called for the object `name` of type `kind`.
    pub fn claim_object(&mut self, kind: &'static str, name: &str) -> bool {
        self.planned_objects.insert((kind, name.to_owned()))
    }

    /// Adds a step that carries out `operation`.
    pub fn add_step(&mut self, owner: StepOwner<'_>, operation: Operation) {
        let (effect, kind, name) = match &operation {
            Operation::CreateAddress { name, .. } => (Effect::Create, "address", name),
            Operation::DeleteAddress(name) => (Effect::Remove, "address", name),
            Operation::CreateQueue(queue) => (Effect::Create, "queue", &queue.name),
            Operation::UpdateQueue(queue) if (0..queue.message_count).contains(&queue.ring_size) => {
                (Effect::Destroy, "ring size of queue", &queue.name)
            }
            Operation::UpdateQueue(queue) => (Effect::Update, "queue", &queue.name),
            Operation::DestroyQueue(name) => (Effect::Destroy, "queue", name),
            Operation::CreateDivert(divert) => (Effect::Create, "divert", &divert.unique_name),
            Operation::UpdateDivert(divert) => (Effect::Update, "divert", &divert.unique_name),
            Operation::DestroyDivert(name) => (Effect::Remove, "divert", name),
            Operation::SetSettings(name, _) => (Effect::Update, "address settings of", name),
            Operation::RemoveSettings(name) => (Effect::Remove, "address settings of", name),
            Operation::SetRoles(name, _) => (Effect::Update, "roles on", name),
            Operation::RemoveRoles(name) => (Effect::Remove, "roles on", name),
            Operation::AddUser { name, .. } => (Effect::Create, "user", name),
            Operation::ResetUser { name, .. } => (Effect::Update, "user", name),
            Operation::RemoveUser(name) => (Effect::Remove, "user", name),
        };
        let description = format!("{kind} {name}{}", self.node_suffix);
        let action = Action {
            node: self.observed.node.clone(),
            operation,
        };
        self.plan
            .add_step(owner.stage, owner.key, effect, description, action);
    }
}
