//! Resolves the `bindings` of a Queue or Topic, and the namespaces that may bind a Topic.
//!
//! An entry that does not resolve disables no other entry, and never causes the removal of a binding: its Topic may
//! only be missing while resources are applied or deleted one by one. A withdrawn grant is enforced on the Topic's
//! side instead, so it does not depend on the grantee's resources.

use std::collections::BTreeSet;

use super::ResolvedDestination;
use super::topology::{require_feature, validate_filter};
use crate::catalog::Catalog;
use crate::dialects::{TopologyFeature, get_dialect};
use crate::error::{Reason, ResourceError};
use crate::key::{Kind, ObjectKey};
use crate::model::{Binding, BindingSet, Filter, PruneScope};
use crate::selector;
use crate::spec::{BindingSpec, Routing, Verb};

/// The bindings of one Queue or Topic.
#[derive(Clone, Debug, PartialEq)]
pub struct ResolvedBindings {
    /// What to provision.
    pub set: BindingSet,
    /// The index and the error of each entry of `spec.bindings` that is not in `set`.
    pub errors: Vec<(usize, ResourceError)>,
}

impl ResolvedBindings {
    /// Lists `errors`, each prefixed with the path of its entry.
    pub fn list_field_errors(&self) -> impl Iterator<Item = ResourceError> {
        self.errors
            .iter()
            .map(|(index, error)| error.clone().with_context(format!("spec.bindings[{index}]")))
    }
}

impl Catalog {
    /// Resolves the bindings of `target`. While its settings cannot be applied, none is added or removed.
    pub fn resolve_bindings(&self, target: &ResolvedDestination) -> ResolvedBindings {
        let key = &target.destination.key;
        let mut resolved = ResolvedBindings {
            set: BindingSet {
                destination: target.destination.clone(),
                bindings: Vec::new(),
                prune_scope: PruneScope::Only(BTreeSet::new()),
                grantees: self.list_bind_grantees(target),
            },
            errors: Vec::new(),
        };
        let Some(spec) = self
            .get_destination_spec(key)
            .filter(|_| target.settings_error.is_none())
        else {
            return resolved;
        };

        let mut kept_topics = BTreeSet::new();
        let mut has_unknown_topic = false;
        for (index, entry) in spec.bindings.iter().enumerate() {
            match self.resolve_binding(target, entry) {
                Ok(binding) => resolved.set.bindings.push(binding),
                Err(error) => {
                    resolved.errors.push((index, error));
                    let topic_name = self.get_claimed_name(&entry.resolve_key(key));
                    has_unknown_topic |= topic_name.is_none();
                    kept_topics.extend(topic_name.map(str::to_owned));
                }
            }
        }
        resolved.set.prune_scope = if has_unknown_topic {
            let topics = resolved.set.bindings.iter().map(|binding| &binding.topic.name);
            PruneScope::Only(
                topics
                    .filter(|name| !kept_topics.contains(*name))
                    .cloned()
                    .collect(),
            )
        } else {
            PruneScope::Except(kept_topics)
        };
        resolved
    }

    /// Returns true if the Queue or Topic `key` binds a Topic of another namespace, or grants `bind` to one.
    pub fn has_granted_bindings(&self, key: &ObjectKey) -> bool {
        let grants_bind = self
            .get_destination_spec(key)
            .is_some_and(|spec| spec.list_grantees(Verb::Bind).next().is_some());
        (key.kind == Kind::Topic && grants_bind)
            || self
                .list_bound_topics(key)
                .any(|topic| topic.namespace != key.namespace)
    }

    /// Lists the broker names of the topics from which a message reaches the Queue or Topic `key` without passing a
    /// topic with `routing: Subject` or `Direct`. The list can include `key` itself.
    pub fn list_keyless_topics(&self, key: &ObjectKey) -> BTreeSet<String> {
        let uses_subjects = |topic: &ObjectKey| {
            let routing = self.get_destination_spec(topic).and_then(|spec| spec.routing);
            routing.is_some_and(Routing::uses_subjects)
        };
        let upstream_keys = self.list_upstream_keys([key.clone()]);
        let subject_topics = upstream_keys.iter().filter(|topic| uses_subjects(topic));
        upstream_keys
            .difference(&self.list_upstream_keys(subject_topics.cloned()))
            .filter(|topic| topic.kind == Kind::Topic)
            .filter_map(|topic| self.get_claimed_name(topic).map(str::to_owned))
            .collect()
    }

    fn resolve_binding(
        &self,
        target: &ResolvedDestination,
        entry: &BindingSpec,
    ) -> Result<Binding, ResourceError> {
        let key = &target.destination.key;
        let topic_key = entry.resolve_key(key);
        let broker_spec = self.resolve_tenant_scope(&target.broker, &key.namespace)?.spec;
        let feature = match key.kind {
            Kind::Topic => TopologyFeature::TopicBindings,
            _ => TopologyFeature::QueueBindings,
        };
        require_feature(broker_spec, feature)?;
        if topic_key == *key {
            return Err(ResourceError::new(Reason::Invalid, "a Topic cannot bind itself"));
        }

        let topic = self.resolve_reference(&topic_key)?;
        self.authorize(key, &topic_key, &target.broker, Verb::Bind)?;
        if topic.broker != target.broker {
            let message = format!("{topic_key} is on another Broker than {}", target.broker);
            return Err(ResourceError::new(Reason::Invalid, message));
        }
        if let Some(error) = topic.settings_error {
            let message = format!("{topic_key} is not ready: {error}");
            return Err(ResourceError::new(Reason::Waiting, message));
        }
        if key.kind == Kind::Topic
            && let Err(error) = require_feature(broker_spec, TopologyFeature::BindingCycles)
            && self.list_upstream_keys([topic_key.clone()]).contains(key)
        {
            return Err(error.with_context(format!("{key} already feeds {topic_key}")));
        }

        if let Err(error) = entry.validate() {
            return Err(ResourceError::new(Reason::Invalid, error.to_string()));
        }
        if let Some(text) = &entry.selector {
            selector::validate(text).map_err(|cause| {
                ResourceError::new(
                    Reason::Invalid,
                    format!("selector is not a JMS selector: {cause}"),
                )
            })?;
        }
        let binding = Binding {
            topic: topic.destination,
            filter: Filter {
                selector: entry.selector.clone(),
                subjects: entry.subjects.clone(),
            },
            grantee: (topic_key.namespace != key.namespace).then(|| key.namespace.to_string()),
        };
        validate_filter(&binding.filter, &binding.topic, "subjects")?;
        get_dialect(broker_spec).validate_binding(&target.destination, &binding)?;
        Ok(binding)
    }

    /// Lists the namespaces to which `topic` grants `bind`, and that may use its Broker.
    fn list_bind_grantees(&self, topic: &ResolvedDestination) -> BTreeSet<String> {
        self.get_destination_spec(&topic.destination.key)
            .into_iter()
            .flat_map(|spec| spec.list_grantees(Verb::Bind))
            .filter(|namespace| self.resolve_tenant_scope(&topic.broker, namespace).is_ok())
            .map(str::to_owned)
            .collect()
    }

    /// Returns `keys` with every Topic that feeds one of them, through any number of granted bindings.
    fn list_upstream_keys(&self, keys: impl IntoIterator<Item = ObjectKey>) -> BTreeSet<ObjectKey> {
        let mut pending_keys = Vec::from_iter(keys);
        let mut upstream_keys = BTreeSet::new();
        while let Some(key) = pending_keys.pop() {
            if upstream_keys.insert(key.clone()) {
                let topics = self.list_bound_topics(&key);
                pending_keys.extend(topics.filter(|topic| self.is_granted(&key, topic, Verb::Bind)));
            }
        }
        upstream_keys
    }
}
