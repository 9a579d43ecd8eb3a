//! Plans the removal of Queues and Topics. An address that still has another resource's or client's queue stays.

use queueside_crds::dialects::artemis::format_qualified_name;
use queueside_crds::model::{DeadLetters, Destination};

use super::actions::Operation;
use super::observed::{ANYCAST, MULTICAST, Queue};
use super::plan::{Planner, StepOwner};
use super::{roles, safety};

impl Planner<'_> {
    /// Removes a Queue or Topic with its messages, its bindings, its subscriptions and its own dead-letter queue.
    pub fn remove_destination(&mut self, owner: StepOwner<'_>, destination: &Destination) {
        let name = &destination.name;
        // Diverts come first, because a publish to a topic fails if a divert's target does not exist.
        self.remove_bindings_of(owner, destination);
        self.remove_ingress_address(owner, name);
        if destination.routing.is_some() {
            self.remove_per_pod_address(owner, name);
            self.remove_topic(owner, name);
        } else if let Some(address) = &destination.address {
            self.remove_addressed_queue(owner, address, name);
        } else {
            self.remove_jms_queue(owner, name);
        }
        if let DeadLetters::Own(queue) = &destination.dead_letters {
            self.remove_jms_queue(owner, queue);
        }
    }

    fn remove_topic(&mut self, owner: StepOwner<'_>, name: &str) {
        if safety::check_address_type(self.observed, name, MULTICAST).is_err() {
            return;
        }
        let mut has_kept_queue = false;
        for queue in self.observed.list_queues_on(name) {
            if queue.routing_type == MULTICAST && !self.belongs_to_queue_resource(queue) {
                self.remove_queue(owner, queue);
            } else {
                has_kept_queue = true;
            }
        }
        if !has_kept_queue {
            self.remove_address(owner, name);
        }
    }

    /// Such a queue follows the `deletionPolicy` of its own resource. Unlike a subscription, it has a role for sending.
    fn belongs_to_queue_resource(&self, queue: &Queue) -> bool {
        let queue_match = format_qualified_name(&queue.address, &queue.name);
        let queue_roles = self.observed.get_roles(&queue_match);
        let mut destinations = self.desired.destinations.iter();
        queue_roles.contains_key(&roles::format_send_role(&queue.name))
            || destinations.any(|destination| destination.address.is_some() && destination.name == queue.name)
    }

    fn remove_jms_queue(&mut self, owner: StepOwner<'_>, name: &str) {
        if safety::check_address_type(self.observed, name, ANYCAST).is_err() {
            return;
        }
        if let Some(queue) = self.observed.queues.get(name) {
            self.remove_queue(owner, queue);
        }
        if self.observed.find_sibling(name, name).is_none() {
            self.remove_address(owner, name);
        }
    }

    fn remove_addressed_queue(&mut self, owner: StepOwner<'_>, address: &str, name: &str) {
        let observed = self.observed;
        if let Some(queue) = observed.queues.get(name).filter(|queue| queue.address == address) {
            self.remove_queue(owner, queue);
        }
        let has_other_use = observed.find_sibling(address, name).is_some()
            || observed.has_address(address, MULTICAST)
            || observed.diverts.values().any(|divert| divert.applies_to(address));
        if !has_other_use {
            self.remove_address(owner, address);
        }
    }

    fn remove_address(&mut self, owner: StepOwner<'_>, name: &str) {
        if self.observed.addresses.contains_key(name) {
            self.add_step(owner, Operation::DeleteAddress(name.to_owned()));
        }
        if roles::is_managed(self.observed.get_roles(name)) {
            self.add_step(owner, Operation::RemoveSettings(name.to_owned()));
            self.add_step(owner, Operation::RemoveRoles(name.to_owned()));
        }
    }

    /// Removes one of the operator's own addresses that stores no durable message, after the divert that connects it.
    pub fn remove_auxiliary_address(&mut self, owner: StepOwner<'_>, address: String, divert: String) {
        if self.observed.diverts.contains_key(&divert) {
            self.add_step(owner, Operation::DestroyDivert(divert));
        }
        if self.observed.addresses.contains_key(&address) {
            self.add_step(owner, Operation::DeleteAddress(address.clone()));
            self.add_step(owner, Operation::RemoveSettings(address.clone()));
            self.add_step(owner, Operation::RemoveRoles(address));
        }
    }

    /// Removes `queue` with its messages, and with the roles on its own match.
    pub fn remove_queue(&mut self, owner: StepOwner<'_>, queue: &Queue) {
        if !self.claim_object("removed queue", &queue.name) {
            return;
        }
        let queue_match = format_qualified_name(&queue.address, &queue.name);
        let is_subscription = queue.routing_type == MULTICAST && queue.durable;
        if is_subscription || roles::is_managed(self.observed.get_roles(&queue_match)) {
            self.add_step(owner, Operation::RemoveRoles(queue_match));
        }
        self.add_step(owner, Operation::DestroyQueue(queue.name.clone()));
    }
}
