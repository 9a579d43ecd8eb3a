//! Plans the diverts that implement `bindings`, and repairs all of the operator's diverts.
//!
//! Only a divert whose name marks it as the operator's is changed or removed. None is created that would close a
//! cycle, because Artemis follows one until its stack overflows.

use std::collections::{BTreeSet, HashSet};

use queueside_crds::error::{Reason, ResourceError};
use queueside_crds::model::{BindingSet, Destination};

use super::actions::Operation;
use super::binding_diverts::{build_diverts, parse_name};
use super::observed::{Divert, MULTICAST};
use super::plan::{Planner, StepOwner};
use super::safety;
use crate::provision::plan::Stage;

impl Planner<'_> {
    /// Returns whether the operator has a divert to `destination`, or is about to create one.
    pub fn needs_own_divert(&self, destination: &Destination) -> bool {
        let set = self
            .binding_index
            .get_set(destination.key.kind, &destination.name);
        set.is_some_and(|set| !build_diverts(self.observed, set).is_empty())
    }

    /// Creates and updates the diverts of every binding set, and removes those that are no longer allowed or declared.
    pub fn plan_bindings(&mut self) {
        let mut declared_names = HashSet::new();
        let mut new_diverts = Vec::new();
        for set in &self.desired.binding_sets {
            for divert in build_diverts(self.observed, set) {
                declared_names.insert(divert.unique_name.clone());
                if let Err(error) = self.plan_binding(set, divert, &mut new_diverts) {
                    self.plan
                        .add_error(&set.destination.key, error.with_context("spec.bindings"));
                }
            }
        }

        for name in self.observed.diverts.keys() {
            if let Some(binding) = parse_name(name)
                && let Some(key) = self
                    .binding_index
                    .find_remover(&binding, declared_names.contains(name))
            {
                let owner = StepOwner {
                    key,
                    stage: Stage::Removals,
                };
                self.remove_divert(owner, name);
            }
        }
    }

    fn plan_binding(
        &mut self,
        set: &BindingSet,
        divert: Divert,
        new_diverts: &mut Vec<Divert>,
    ) -> Result<(), ResourceError> {
        let key = &set.destination.key;
        let Some(binding) = parse_name(&divert.unique_name) else {
            return Ok(());
        };
        if self.observed.diverts.contains_key(&divert.unique_name) {
            // Another entry for the same topic is invalid, so the new filter would lack its messages.
            if self.binding_index.find_remover(&binding, false).is_none() {
                return Ok(());
            }
        } else if self.unplanned_keys.contains(key) {
            return Ok(());
        } else {
            self.check_topic_exists(binding.topic)?;
            self.check_no_cycle(binding.topic, binding.target, new_diverts)?;
            new_diverts.push(divert.clone());
        }
        let owner = StepOwner {
            key,
            stage: Stage::Links,
        };
        self.plan_divert(owner, divert);
        Ok(())
    }

    fn check_topic_exists(&self, topic: &str) -> Result<(), ResourceError> {
        safety::check_address_type(self.observed, topic, MULTICAST)?;
        let is_planned = |destination: &Destination| {
            destination.name == topic && !self.unplanned_keys.contains(&destination.key)
        };
        if self.observed.addresses.contains_key(topic) || self.desired.destinations.iter().any(is_planned) {
            return Ok(());
        }
        let message = format!("the topic {topic} is not on the broker yet");
        Err(ResourceError::new(Reason::Waiting, message))
    }

    /// Fails if the node's diverts and `new_diverts` lead from `target` back to `topic`.
    fn check_no_cycle(&self, topic: &str, target: &str, new_diverts: &[Divert]) -> Result<(), ResourceError> {
        let mut visited_addresses = BTreeSet::from([target]);
        let mut pending_addresses = vec![target];
        while let Some(address) = pending_addresses.pop() {
            let diverts = self.observed.diverts.values().chain(new_diverts);
            for divert in diverts.filter(|divert| divert.applies_to(address)) {
                if divert.list_targets().any(|next| next == topic) {
                    let message = format!(
                        "the divert {} leads from {target} back to {topic}, so messages would circulate without \
                         end: remove it, or remove this binding",
                        divert.unique_name
                    );
                    return Err(ResourceError::unsafe_configuration(message, None));
                }
                pending_addresses.extend(
                    divert
                        .list_targets()
                        .filter(|next| visited_addresses.insert(*next)),
                );
            }
        }
        Ok(())
    }

    /// Creates `divert`, or restores it if it has been changed.
    pub fn plan_divert(&mut self, owner: StepOwner<'_>, divert: Divert) {
        let Some(existing) = self.observed.diverts.get(&divert.unique_name) else {
            return self.add_step(owner, Operation::CreateDivert(divert));
        };
        // An update cannot restore these attributes.
        if existing.address != divert.address
            || existing.exclusive
            || existing.transformer_class_name.is_some()
        {
            self.add_step(owner, Operation::DestroyDivert(divert.unique_name.clone()));
            self.add_step(owner, Operation::CreateDivert(divert));
        } else if *existing != divert {
            self.add_step(owner, Operation::UpdateDivert(divert));
        }
    }

    /// Removes the operator's diverts to and from `destination`.
    pub fn remove_bindings_of(&mut self, owner: StepOwner<'_>, destination: &Destination) {
        for name in self.observed.diverts.keys() {
            let Some(binding) = parse_name(name) else { continue };
            let is_target = binding.target == destination.name && binding.target_kind == destination.key.kind;
            if is_target || (binding.topic == destination.name && destination.routing.is_some()) {
                self.remove_divert(owner, name);
            }
        }
    }

    fn remove_divert(&mut self, owner: StepOwner<'_>, name: &str) {
        if self.claim_object("removed divert", name) {
            self.add_step(owner, Operation::DestroyDivert(name.to_owned()));
        }
    }
}
