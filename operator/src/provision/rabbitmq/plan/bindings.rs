//! Plans `spec.bindings`, and the deletion of the bindings that a guard forbids.
//!
//! A foreign binding that routes the same messages as a declared one is used in its place, and never deleted. If
//! it disappears, the next plan creates the operator's own.

use std::collections::{HashMap, HashSet};

use queueside_crds::error::{Reason, ResourceError};
use queueside_crds::key::{Kind, ObjectKey};
use queueside_crds::model::{self, BindingSet};

use super::Planner;
use crate::provision::plan::Stage;
use crate::provision::rabbitmq::bindings::{
    build_owned_bindings, covers, get_destination_type, is_owned, parse_owned_binding,
};
use crate::provision::rabbitmq::exchange::check_topic_exchange;
use crate::provision::rabbitmq::guards::{GUARD_EXCHANGE, Guard, is_guarded};
use crate::provision::rabbitmq::observed::Binding;

impl<'a> Planner<'a> {
    /// Plans the bindings of every Queue and Topic in this batch. Their queues and exchanges must have been planned.
    pub(super) fn plan_bindings(&mut self) {
        let observed = self.context.observed;
        let mut declared_bindings = HashSet::new();
        for set in &self.context.desired.binding_sets {
            self.plan_binding_set(set, &mut declared_bindings);
        }
        let mut obsolete_bindings: Vec<(&ObjectKey, &Binding)> = Vec::new();
        for binding in observed.iter_bindings() {
            if let Some(owned) = parse_owned_binding(binding)
                && let Some(owner) = self
                    .binding_index
                    .find_remover(&owned, declared_bindings.contains(binding))
            {
                obsolete_bindings.push((owner, binding));
            }
        }
        for guard in observed
            .iter_bindings_from(GUARD_EXCHANGE)
            .map(Guard::from_record)
        {
            if let Some(owner) = self.find_guard_owner(guard) {
                let mut bindings = guard.list_foreign_bindings(observed);
                bindings.retain(|binding| !declared_bindings.contains(*binding));
                obsolete_bindings.extend(bindings.into_iter().map(|binding| (owner, binding)));
            }
        }
        obsolete_bindings.sort_by_cached_key(|(_, binding)| binding.to_string());
        obsolete_bindings.dedup_by_key(|(_, binding)| *binding);
        for (owner, binding) in obsolete_bindings {
            self.steps.unbind(Stage::Removals, owner, binding);
        }
    }

    /// Creates the missing bindings of `set`, and adds all of them to `declared_bindings`.
    fn plan_binding_set(&mut self, set: &BindingSet, declared_bindings: &mut HashSet<Binding>) {
        let observed = self.context.observed;
        let target = &set.destination;
        // By source and key. Only an exchange that routes by subject distinguishes keys, so each is also under `None`.
        let mut existing_by_key: HashMap<(&str, Option<&str>), Vec<&Binding>> = HashMap::new();
        for binding in observed.iter_bindings_to(get_destination_type(target), &target.name) {
            // Between a guarded pair, a foreign binding is about to be deleted.
            if is_owned(binding) || !is_guarded(observed, binding) {
                for key in [None, Some(&*binding.routing_key)] {
                    existing_by_key
                        .entry((&binding.source, key))
                        .or_default()
                        .push(binding);
                }
            }
        }
        for declared in &set.bindings {
            let source_result = self.check_source(declared);
            let can_create = source_result.is_ok() && self.existing_destinations.contains(&target.key);
            self.steps.record_result(&target.key, source_result);
            let routing = declared.topic.routing.unwrap_or_default();
            // Resolution has validated the filter.
            for binding in build_owned_bindings(target, declared).unwrap_or_default() {
                let key = routing.uses_subjects().then_some(&*binding.routing_key);
                let candidates = existing_by_key.get(&(&*binding.source, key));
                let is_satisfied = candidates.into_iter().flatten().any(|existing| {
                    **existing == binding || (!is_owned(existing) && covers(existing, &binding, routing))
                });
                if declared_bindings.insert(binding.clone()) && can_create && !is_satisfied {
                    self.steps.bind(Stage::Links, &target.key, binding);
                }
            }
        }
    }

    fn check_source(&self, binding: &model::Binding) -> Result<(), ResourceError> {
        let topic = &binding.topic;
        let result = if self.steps.will_have_exchange(&topic.name) {
            check_topic_exchange(self.context.observed, topic)
        } else {
            Err(ResourceError::new(Reason::Waiting, "it is not on the broker yet"))
        };
        result.map_err(|error| error.with_context(format!("spec.bindings: {}", topic.key)))
    }

    /// Returns a resource of this batch at either end of `guard`.
    fn find_guard_owner(&self, guard: Guard<'_>) -> Option<&'a ObjectKey> {
        let find_set = |name| {
            let mut kinds = [Kind::Topic, Kind::Queue].into_iter();
            kinds.find_map(|kind| self.binding_index.get_set(kind, name))
        };
        let set = find_set(guard.target).or_else(|| find_set(guard.source))?;
        Some(&set.destination.key)
    }
}
