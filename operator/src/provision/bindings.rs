//! Decides which bindings to remove, for every adapter.
//!
//! An adapter marks each binding that it creates, and the mark holds the binding's `grantee`. Ownership is therefore
//! read from the broker, and needs no state in the operator. A binding without the mark is never removed.

use std::collections::HashMap;

use queueside_crds::key::{Kind, ObjectKey};
use queueside_crds::model::{BindingSet, PruneScope};

use super::desired::DesiredState;

/// A binding on the broker that has the operator's mark.
#[derive(Clone, Copy, Debug)]
pub struct OwnedBinding<'a> {
    /// The name of the topic that it routes from.
    pub topic: &'a str,
    /// The name of the queue or topic that it routes to.
    pub target: &'a str,
    /// Whether `target` is a Queue or a Topic.
    pub target_kind: Kind,
    /// The namespace in its mark, if it was created for another namespace than the topic's.
    pub grantee: Option<&'a str>,
}

/// The binding sets of a desired state, by the kind and the broker name of their destinations.
pub struct BindingIndex<'a>(HashMap<(Kind, &'a str), &'a BindingSet>);

impl<'a> BindingIndex<'a> {
    /// Indexes `desired.binding_sets`.
    pub fn new(desired: &'a DesiredState) -> Self {
        let sets = desired.binding_sets.iter();
        Self(
            sets.map(|set| ((set.destination.key.kind, set.destination.name.as_str()), set))
                .collect(),
        )
    }

    /// Returns the set of the queue or topic `name`, if its resource is in the desired state.
    pub fn get_set(&self, kind: Kind, name: &str) -> Option<&'a BindingSet> {
        self.0.get(&(kind, name)).copied()
    }

    /// Returns the resource that requires the removal of `binding`, or `None` if it stays. `is_declared` is true if
    /// the set of its target has an entry that produces exactly this binding.
    pub fn find_remover(&self, binding: &OwnedBinding<'_>, is_declared: bool) -> Option<&'a ObjectKey> {
        if let Some(grantee) = binding.grantee
            && let Some(topic_set) = self.get_set(Kind::Topic, binding.topic)
            && !topic_set.grantees.contains(grantee)
        {
            return Some(&topic_set.destination.key);
        }
        let target_set = self.get_set(binding.target_kind, binding.target)?;
        let is_in_scope = match &target_set.prune_scope {
            PruneScope::Except(topics) => !topics.contains(binding.topic),
            PruneScope::Only(topics) => topics.contains(binding.topic),
            PruneScope::Granted => binding.grantee.is_some(),
        };
        (is_in_scope && !is_declared).then_some(&target_set.destination.key)
    }
}
