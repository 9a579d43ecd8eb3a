//! Computes the steps that take a virtual host from its observed state to the desired state.
//!
//! Only a removal deletes a queue. A refused destination keeps the objects that its active entries use.

mod bindings;
mod destinations;
mod endpoints;
mod exchanges;
mod quota;
mod removals;
mod steps;

use std::collections::{HashMap, HashSet};

use queueside_crds::key::ObjectKey;
use queueside_crds::model::Destination;

use self::steps::StepBuilder;
use super::actions::Action;
use super::observed::ObservedState;
use super::safety::PlanContext;
use crate::provision::bindings::BindingIndex;
use crate::provision::desired::DesiredState;
use crate::provision::plan::{Effect, Plan, Stage};

/// See [`crate::provision::Adapter::plan`].
pub fn build_plan(desired: &DesiredState, observed: &ObservedState) -> Plan<Action> {
    let mut planner = Planner::new(PlanContext { desired, observed });
    planner.plan_virtual_host();
    for destination in &desired.destinations {
        let result = planner.plan_destination(destination);
        planner.steps.record_result(&destination.key, result);
    }
    planner.plan_bindings();
    for endpoint in &desired.endpoints {
        planner.plan_endpoint(endpoint);
    }
    for (owner, removal) in &desired.removals {
        planner.plan_removal(owner, removal);
    }
    planner.steps.into_plan()
}

struct Planner<'a> {
    context: PlanContext<'a>,
    steps: StepBuilder<'a>,
    /// The queues in `desired.destinations`, by their names on the broker.
    queues: HashMap<&'a str, &'a Destination>,
    binding_index: BindingIndex<'a>,
    /// The queues that the Endpoints in this batch consume.
    consumed_queues: HashSet<&'a str>,
    /// The queues that have been planned. Several resources can need the same one.
    planned_queues: HashSet<String>,
    /// The Queues and Topics in this batch whose queue or exchange can be bound. A refused one keeps its bindings.
    existing_destinations: HashSet<ObjectKey>,
    /// For each exchange that has been planned, whether a dead-letter quota blocks it.
    blocked_exchanges: HashMap<String, bool>,
}

impl<'a> Planner<'a> {
    fn new(context: PlanContext<'a>) -> Self {
        let desired = context.desired;
        let permissions = desired
            .endpoints
            .iter()
            .map(|endpoint| &endpoint.access.permissions);
        Self {
            context,
            steps: StepBuilder::new(context.observed),
            queues: desired
                .destinations
                .iter()
                .filter(|destination| destination.routing.is_none())
                .map(|queue| (&*queue.name, queue))
                .collect(),
            binding_index: BindingIndex::new(desired),
            consumed_queues: permissions
                .flat_map(|granted| &granted.receive_queues)
                .map(String::as_str)
                .collect(),
            planned_queues: HashSet::new(),
            existing_destinations: HashSet::new(),
            blocked_exchanges: HashMap::new(),
        }
    }

    /// Creates a missing virtual host, unless the batch only removes objects.
    fn plan_virtual_host(&mut self) {
        let PlanContext { desired, observed } = self.context;
        let is_needed = desired.is_full_resync
            || !desired.destinations.is_empty()
            || desired
                .endpoints
                .iter()
                .any(|endpoint| !endpoint.access.entries.is_empty() || !endpoint.users.is_empty());
        if is_needed && let Some(missing) = &observed.missing_virtual_host {
            let description = format!("virtual host {}", missing.name);
            self.steps.add(
                Stage::Broker,
                &missing.broker,
                Effect::Create,
                description,
                Action::PutVirtualHost,
            );
        }
    }
}
