//! Plans the address through which sidecars send to a queue or topic that has bindings.
//!
//! It is created only once an Endpoint sends there, so that adopting the destination alone changes nothing.

use queueside_crds::dialects::artemis::format_ingress_address;
use queueside_crds::model::Destination;

use super::address_plan::AddressPlan;
use super::binding_diverts::build_unfiltered_divert;
use super::observed::MULTICAST;
use super::plan::{Planner, StepOwner};
use super::roles::{self, Markers};
use crate::provision::desired::DesiredEndpoint;
use crate::provision::plan::Stage;

fn format_divert_name(name: &str) -> String {
    format!("{}~divert", format_ingress_address(name))
}

impl Planner<'_> {
    /// Plans the ingress addresses to which `endpoint` sends.
    pub fn plan_ingress_addresses(&mut self, endpoint: &DesiredEndpoint) {
        let owner = StepOwner {
            key: &endpoint.key,
            stage: Stage::Subscriptions,
        };
        for entry in &endpoint.access.entries {
            let destination = &entry.destination;
            if !entry.permissions.ingress_names.is_empty()
                && self.claim_object("ingress address", &destination.name)
            {
                self.plan_ingress_address(owner, destination);
            }
        }
    }

    /// The roles come last, so that no message is accepted before the divert exists.
    fn plan_ingress_address(&mut self, owner: StepOwner<'_>, destination: &Destination) {
        let name = &destination.name;
        let plan = AddressPlan::for_ingress(self.observed, name);
        self.plan_address(owner, &plan);
        self.plan_divert(
            owner,
            build_unfiltered_divert(format_divert_name(name), &plan.name, destination),
        );
        let target_roles = self.build_address_roles(name, MULTICAST, &Markers::new());
        let ingress_roles = roles::build_ingress_roles(name, &target_roles, &plan.get_markers());
        self.plan_roles(owner, plan.name, ingress_roles);
    }

    /// Removes the ingress address of `name`. Until then it stays, since a pod may still have it in its config.
    pub fn remove_ingress_address(&mut self, owner: StepOwner<'_>, name: &str) {
        self.remove_auxiliary_address(owner, format_ingress_address(name), format_divert_name(name));
    }
}
