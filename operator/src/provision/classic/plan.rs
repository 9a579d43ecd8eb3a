//! Plans the queues and topics to add and remove on each node. Pure.
//!
//! Only a `Removal` produces a destructive step. A refused destination is still created, so that entries which
//! are already active keep working.

use std::collections::BTreeSet;

use queueside_crds::dialects::classic::{format_virtual_topic, parse_subscription_topic};
use queueside_crds::error::ResourceError;
use queueside_crds::key::ObjectKey;
use queueside_crds::model::{DeadLetters, Destination};
use queueside_crds::spec::BrokerType;

use super::actions::{Action, Operation};
use super::checks;
use super::observed::ObservedNode;
use crate::provision::desired::{DesiredEndpoint, DesiredState, Removal};
use crate::provision::plan::{Effect, Plan, Stage};

/// Returns the steps and refusals for all `nodes`.
pub fn build_plan(desired: &DesiredState, nodes: &[ObservedNode]) -> Plan<Action> {
    let mut plan = Plan::default();
    for node in nodes {
        let node_suffix = if nodes.len() > 1 {
            format!(" on {}", node.jolokia_node.agent.origin)
        } else {
            String::new()
        };
        NodePlanner {
            plan: &mut plan,
            desired,
            node,
            node_suffix,
        }
        .plan_node();
    }
    plan
}

struct NodePlanner<'a> {
    plan: &'a mut Plan<Action>,
    desired: &'a DesiredState,
    node: &'a ObservedNode,
    /// Names the node in a step's description. Empty if there is only one.
    node_suffix: String,
}

impl<'a> NodePlanner<'a> {
    fn plan_node(&mut self) {
        for destination in &self.desired.destinations {
            self.plan_destination(destination);
        }
        let mut planned_subscriptions = BTreeSet::new();
        for endpoint in &self.desired.endpoints {
            self.plan_subscriptions(endpoint, &mut planned_subscriptions);
        }
        for (owner, removal) in &self.desired.removals {
            match removal {
                Removal::Destination(destination) => self.remove_destination(owner, destination),
                Removal::Subscription(subscription) => self.remove_queue(owner, &subscription.queue),
                Removal::User(_) | Removal::Replies(_) => {}
            }
        }
    }

    fn plan_destination(&mut self, destination: &Destination) {
        let owner = &destination.key;
        if let Err(error) = checks::check_destination(self.node, &self.desired.declared_features, destination)
        {
            self.plan.add_error(owner, error);
        }
        if let DeadLetters::Own(queue) = &destination.dead_letters
            && !self.node.queues.contains_key(queue)
        {
            self.add_step(
                Stage::Destinations,
                owner,
                self.build_action(Operation::AddQueue, queue),
            );
        }
        if destination.routing.is_none() {
            self.add_checked_queue(Stage::Destinations, owner, &destination.name);
            return;
        }
        let topic = format_virtual_topic(&destination.name);
        if !self.node.topics.contains_key(&topic) {
            self.add_step(
                Stage::Destinations,
                owner,
                self.build_action(Operation::AddTopic, &topic),
            );
        }
    }

    fn plan_subscriptions(
        &mut self,
        endpoint: &'a DesiredEndpoint,
        planned_subscriptions: &mut BTreeSet<&'a str>,
    ) {
        for subscription in &endpoint.access.subscriptions {
            if planned_subscriptions.insert(&subscription.queue) {
                self.add_checked_queue(Stage::Subscriptions, &endpoint.key, &subscription.queue);
            }
        }
        for subscription in &endpoint.access.revoked_subscriptions {
            if self.node.queues.contains_key(&subscription.queue) {
                let error = ResourceError::unsupported(
                    format!("stopping the subscription {}", subscription.queue),
                    BrokerType::ActiveMQClassic,
                    "it receives new messages until the broker's owner deletes that queue",
                );
                self.plan.add_error(&endpoint.key, error);
            }
        }
    }

    fn remove_destination(&mut self, owner: &ObjectKey, destination: &Destination) {
        if destination.routing.is_none() {
            self.remove_queue(owner, &destination.name);
        } else {
            for queue in self.node.queues.keys() {
                if parse_subscription_topic(queue) == Some(&destination.name) {
                    self.remove_queue(owner, queue);
                }
            }
            let topic = format_virtual_topic(&destination.name);
            if self.node.topics.contains_key(&topic) {
                self.add_step(
                    Stage::Removals,
                    owner,
                    self.build_action(Operation::RemoveTopic, &topic),
                );
            }
        }
        if let DeadLetters::Own(queue) = &destination.dead_letters {
            self.remove_queue(owner, queue);
        }
    }

    fn add_checked_queue(&mut self, stage: Stage, owner: &ObjectKey, name: &str) {
        if !self.node.queues.contains_key(name) {
            let mut action = self.build_action(Operation::AddQueue, name);
            action.features_to_check = Some(self.desired.declared_features.clone());
            self.add_step(stage, owner, action);
        }
    }

    fn remove_queue(&mut self, owner: &ObjectKey, name: &str) {
        if self.node.queues.contains_key(name) {
            self.add_step(
                Stage::Removals,
                owner,
                self.build_action(Operation::RemoveQueue, name),
            );
        }
    }

    fn build_action(&self, operation: Operation, name: &str) -> Action {
        Action {
            node: self.node.jolokia_node.clone(),
            operation,
            name: name.to_owned(),
            features_to_check: None,
        }
    }

    fn add_step(&mut self, stage: Stage, owner: &ObjectKey, action: Action) {
        let (effect, destination_type) = match action.operation {
            Operation::AddQueue => (Effect::Create, "queue"),
            Operation::AddTopic => (Effect::Create, "topic"),
            Operation::RemoveQueue => (Effect::Destroy, "queue"),
            Operation::RemoveTopic => (Effect::Destroy, "topic"),
        };
        let description = format!("{destination_type} {}{}", action.name, self.node_suffix);
        self.plan.add_step(stage, owner, effect, description, action);
    }
}
