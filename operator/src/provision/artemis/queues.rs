//! Plans the addresses of Queues and Topics, with their settings and their queues.

use queueside_crds::error::{Reason, ResourceError};
use queueside_crds::model::{DeadLetters, Destination};

use super::actions::{Operation, build_mutable_attributes};
use super::address_plan::{AddressPlan, Origin};
use super::observed::Queue;
use super::plan::{Planner, StepOwner};
use super::roles::{self, Markers, SEND_REVOKED_MARKER};
use super::safety::{self, Evaluation};
use super::{placement, quotas, settings};
use crate::provision::plan::Stage;

impl Planner<'_> {
    /// Plans a Queue or Topic and its own dead-letter queue, and refuses it if it is unsafe.
    pub fn plan_destination(&mut self, destination: &Destination) {
        let observed = self.observed;
        let key = &destination.key;
        // The address of a queue may be a Topic or Queue that is created in the stage before.
        let stage = match destination.address {
            Some(_) => Stage::Links,
            None => Stage::Destinations,
        };
        let owner = StepOwner { key, stage };
        let Evaluation { mut plan, refusal } =
            match safety::evaluate_destination(self.desired, observed, destination) {
                Ok(evaluation) => evaluation,
                Err(error) => {
                    self.unplanned_keys.insert(key.clone());
                    return self.plan.add_error(key, error);
                }
            };
        if let Some(refusal) = refusal {
            self.plan.add_error(key, refusal);
            // Someone else's address is left untouched. The operator's own may have entries that are in use.
            let own_match = plan.queue_match.as_ref().unwrap_or(&plan.name);
            if plan.origin == Origin::Adopted && !roles::is_managed(observed.get_roles(own_match)) {
                self.unplanned_keys.insert(key.clone());
                return;
            }
        }
        let is_bound = self.needs_own_divert(destination);
        if let Some(message) = quotas::find_exceeded_limit(observed, destination).filter(|_| !plan.is_shared)
        {
            if is_bound {
                plan.fail_sends();
            } else {
                plan.reject_sends();
            }
            self.plan
                .add_error(key, ResourceError::new(Reason::LimitExceeded, message));
        }
        if let DeadLetters::Own(name) = &destination.dead_letters {
            let mut dead_letter_plan = AddressPlan::for_dead_letter_queue(observed, name);
            if quotas::is_dead_letter_queue_flooded(observed, destination) {
                dead_letter_plan.flags.insert(SEND_REVOKED_MARKER.to_owned());
            }
            self.plan_address_with_roles(owner, &dead_letter_plan);
        }
        if destination.address.is_some() {
            return self.plan_addressed_queue(owner, destination, &plan);
        }
        // A key that arrives from two topics is no duplicate, and Artemis would fail the second publish for it.
        if is_bound && plan.is_shared {
            let message = format!(
                "spec.bindings would turn off duplicate detection for the other queues of the address {}: use \
                 another name",
                plan.name
            );
            self.plan
                .add_error(key, ResourceError::new(Reason::Unsupported, message));
            self.unplanned_keys.insert(key.clone());
        } else if is_bound {
            plan.set("idCacheSize", 0);
        }
        self.plan_address_with_roles(owner, &plan);
        if destination.routing.is_some() {
            self.remove_unused_per_pod_address(owner, &plan.name);
        }
    }

    /// The roles hold the markers, and come last: a setting stays recorded until it has been undone.
    fn plan_address_with_roles(&mut self, owner: StepOwner<'_>, plan: &AddressPlan) {
        let step_count = self.plan.steps.len();
        self.plan_address(owner, plan);
        if self.plan.steps.len() > step_count || roles::is_managed(self.observed.get_roles(&plan.name)) {
            self.plan_address_roles(owner, &plan.name, plan.routing_type, &plan.get_markers());
        }
    }

    /// Plans a queue that has an `address`. Its roles are on its own match, so they reach no other queue.
    fn plan_addressed_queue(&mut self, owner: StepOwner<'_>, destination: &Destination, plan: &AddressPlan) {
        let (Some(queue), Some(queue_match)) = (&plan.queue, &plan.queue_match) else {
            return;
        };
        let observed = self.observed;
        let step_count = self.plan.steps.len();
        let markers = observed.get_markers(&plan.name);
        if placement::find_address_owner(self.desired, destination).is_none() {
            self.plan_address_of_queue(owner, plan, &markers);
        }
        self.plan_queue(owner, queue.clone());
        if self.plan.steps.len() > step_count || roles::is_managed(observed.get_roles(queue_match)) {
            self.plan_queue_roles(owner, &plan.name, &queue.name, &plan.queue_flags);
        }
    }

    /// Plans the `address` of a Queue. It gets markers, but no permission.
    fn plan_address_of_queue(&mut self, owner: StepOwner<'_>, plan: &AddressPlan, markers: &Markers) {
        let step_count = self.plan.steps.len();
        if self.claim_object("settings", &plan.name) {
            self.plan_settings(owner, &plan.name, plan, markers);
        }
        let has_new_settings = self.plan.steps.len() > step_count;
        // Every queue of a new address has this step, because they are created concurrently.
        self.plan_address_creation(owner, plan);
        if has_new_settings || roles::is_managed(self.observed.get_roles(&plan.name)) {
            self.plan_address_markers(owner, &plan.name, &plan.get_markers());
        }
    }

    /// Plans an address without its roles. The settings come first, so that they apply to the first message.
    pub fn plan_address(&mut self, owner: StepOwner<'_>, plan: &AddressPlan) {
        self.plan_settings(owner, &plan.name, plan, &self.observed.get_markers(&plan.name));
        self.plan_address_creation(owner, plan);
        if let Some(queue) = &plan.queue {
            self.plan_queue(owner, queue.clone());
        }
    }

    fn plan_address_creation(&mut self, owner: StepOwner<'_>, plan: &AddressPlan) {
        if !self.observed.addresses.contains_key(&plan.name) {
            self.add_step(
                owner,
                Operation::CreateAddress {
                    name: plan.name.clone(),
                    routing_type: plan.routing_type,
                },
            );
        }
    }

    /// Gives the match `match_name` the settings of `plan`, and undoes the others in `markers`.
    pub fn plan_settings(
        &mut self,
        owner: StepOwner<'_>,
        match_name: &str,
        plan: &AddressPlan,
        markers: &Markers,
    ) {
        let effective = self.observed.get_settings(&plan.name);
        let inherited = self.observed.get_inherited_settings(&plan.name);
        if let Some(written) = settings::build_write(&plan.desired_settings, markers, effective, inherited) {
            self.add_step(owner, Operation::SetSettings(match_name.to_owned(), written));
        }
    }

    /// Creates `queue`, or updates its mutable attributes.
    pub fn plan_queue(&mut self, owner: StepOwner<'_>, queue: Queue) {
        match self.observed.queues.get(&queue.name) {
            None => self.add_step(owner, Operation::CreateQueue(queue)),
            Some(existing) if build_mutable_attributes(existing) != build_mutable_attributes(&queue) => {
                self.add_step(owner, Operation::UpdateQueue(queue));
            }
            Some(_) => {}
        }
    }
}
