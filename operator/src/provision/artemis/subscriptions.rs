//! Plans subscriptions: a queue for each Shared one, and an address and a divert for a topic's PerPod ones.

use queueside_crds::dialects::artemis::format_per_pod_address;
use queueside_crds::dialects::build_jms_selector;
use queueside_crds::error::ResourceError;
use queueside_crds::model::{Destination, Subscription, SubscriptionQueue, Usage};
use queueside_crds::spec::BrokerType;

use super::address_plan::AddressPlan;
use super::observed::{Divert, MULTICAST, Queue};
use super::plan::{Planner, StepOwner};
use super::{filter, placement, roles, safety};
use crate::provision::desired::DesiredEndpoint;
use crate::provision::plan::Stage;

fn format_divert_name(topic: &str) -> String {
    format!("{}.divert", format_per_pod_address(topic))
}

impl Planner<'_> {
    /// Plans the subscriptions of `endpoint`, and disables those whose grant is revoked.
    pub fn plan_subscriptions(&mut self, endpoint: &DesiredEndpoint) {
        let owner = StepOwner {
            key: &endpoint.key,
            stage: Stage::Subscriptions,
        };
        let access = &endpoint.access;
        for subscription in &access.subscriptions {
            match self.build_subscription_queue(subscription) {
                Ok(queue) if self.claim_object("queue", &queue.name) => self.plan_queue(owner, queue),
                Ok(_) => {}
                Err(error) => self.plan.add_error(&endpoint.key, error),
            }
        }
        for entry in &access.entries {
            if entry.usage == Usage::PerPodSubscription && access.has_managed_user {
                self.plan_per_pod_address(owner, &entry.destination);
            }
        }
        // A disabled queue receives no new message, and keeps those that it has.
        for subscription in &access.revoked_subscriptions {
            if let Some(queue) = self.observed.queues.get(&subscription.queue)
                && self.claim_object("queue", &queue.name)
            {
                self.plan_queue(
                    owner,
                    Queue {
                        enabled: false,
                        ..queue.clone()
                    },
                );
            }
        }
    }

    fn build_subscription_queue(&self, subscription: &Subscription) -> Result<Queue, ResourceError> {
        let name = &subscription.queue;
        let topic = &subscription.topic.name;
        safety::check_subscription_type(self.observed, topic, name)?;
        let selector = build_jms_selector(&subscription.filter, BrokerType::Artemis)?;
        let existing_queue = self.observed.queues.get(name).cloned();
        let mut queue = existing_queue.unwrap_or_else(|| Queue::new(name, topic, MULTICAST));
        queue.reset_lossy_attributes();
        queue.filter = selector.as_deref().map(filter::from_selector).unwrap_or_default();
        queue.exclusive = subscription.single_active_consumer;
        Ok(queue)
    }

    /// The divert comes last, because a publish to the topic fails if its target does not exist.
    fn plan_per_pod_address(&mut self, owner: StepOwner<'_>, topic: &Destination) {
        if !self.claim_object("PerPod address", &topic.name) {
            return;
        }
        let dead_letter_address = placement::find_dead_letter_address(self.desired, self.observed, topic);
        let plan = AddressPlan::for_per_pod_subscribers(self.observed, topic, dead_letter_address.as_deref());
        self.plan_address(owner, &plan);
        self.plan_roles(
            owner,
            plan.name.clone(),
            roles::build_per_pod_roles(&topic.name, &plan.get_markers()),
        );
        self.plan_divert(
            owner,
            Divert::new(format_divert_name(&topic.name), &topic.name, &plan.name),
        );
    }

    fn has_per_pod_divert(&self, topic: &str) -> bool {
        self.observed.diverts.contains_key(&format_divert_name(topic))
    }

    /// Stops copying the messages of `topic` once no user of any installation may subscribe to the copies.
    pub fn remove_unused_per_pod_address(&mut self, owner: StepOwner<'_>, topic: &str) {
        // Only a full resync lists the users.
        if !self.desired.is_full_resync || !self.has_per_pod_divert(topic) {
            return;
        }
        let Ok(users) = &self.observed.users else { return };
        let role = roles::format_subscribe_role(topic);
        let is_granted = users.values().any(|user_roles| user_roles.contains(&role));
        let is_desired = self
            .desired
            .endpoints
            .iter()
            .any(|endpoint| endpoint.access.permissions.per_pod_topics.contains(topic));
        if !is_granted && !is_desired {
            self.remove_per_pod_address(owner, topic);
        }
    }

    /// Removes the divert and the address for the PerPod subscribers of `topic`.
    pub fn remove_per_pod_address(&mut self, owner: StepOwner<'_>, topic: &str) {
        self.remove_auxiliary_address(owner, format_per_pod_address(topic), format_divert_name(topic));
    }

    /// Removes a Shared subscription with its messages.
    pub fn remove_subscription(&mut self, owner: StepOwner<'_>, subscription: &SubscriptionQueue) {
        if let Some(queue) = self.observed.queues.get(&subscription.queue)
            && queue.address == subscription.topic
        {
            self.remove_queue(owner, queue);
        }
    }
}
