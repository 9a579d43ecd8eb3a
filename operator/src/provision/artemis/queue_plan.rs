//! The attributes that the queue of a Queue resource is to have.
//!
//! They belong to that queue alone, so they apply on a shared address too. One that is removed from the spec is
//! undone only if the operator set it.

use queueside_crds::dialects::artemis::{format_qualified_name, queue_attributes};
use queueside_crds::model::Destination;
use queueside_crds::spec::WhenFull;

use super::address_plan::{AddressPlan, Origin};
use super::observed::{ObservedState, Queue, UNLIMITED};
use super::roles::{CREATED_MARKER, EXCLUSIVE_MARKER, FILTER_MARKER, RING_MARKER};

impl AddressPlan {
    /// Fills in `queue`, `queue_flags` and `queue_match` for the Queue `destination`.
    pub fn plan_queue(&mut self, observed: &ObservedState, destination: &Destination) {
        let name = &destination.name;
        let existing_queue = observed.queues.get(name).cloned();
        self.queue_match = destination
            .address
            .as_ref()
            .map(|address| format_qualified_name(address, name));
        let markers = observed.get_markers(self.queue_match.as_ref().unwrap_or(name));
        let is_created = match self.queue_match {
            Some(_) => existing_queue.is_none() || markers.contains(CREATED_MARKER),
            None => self.origin == Origin::Created,
        };
        let mut queue = existing_queue.unwrap_or_else(|| Queue::new(name, &self.name, self.routing_type));
        if is_created {
            queue.reset_lossy_attributes();
            if self.queue_match.is_some() {
                self.queue_flags.insert(CREATED_MARKER.to_owned());
            }
        }

        let spec = &destination.settings;
        if spec.single_active_consumer {
            queue.exclusive = true;
            self.queue_flags.insert(EXCLUSIVE_MARKER.to_owned());
        } else if markers.contains(EXCLUSIVE_MARKER) {
            queue.exclusive = false;
        }
        if let Some(max_messages) = spec
            .max_messages
            .filter(|_| spec.when_full == WhenFull::DropOldest)
        {
            queue.ring_size = max_messages.try_into().unwrap_or(i64::MAX);
            self.queue_flags.insert(RING_MARKER.to_owned());
        } else if markers.contains(RING_MARKER) {
            queue.ring_size = UNLIMITED;
        }
        if let Some(filter) = queue_attributes::get_filter(destination) {
            filter.clone_into(&mut queue.filter);
            self.queue_flags.insert(FILTER_MARKER.to_owned());
        } else if markers.contains(FILTER_MARKER) {
            queue.filter.clear();
        }
        self.queue = Some(queue);
    }
}
