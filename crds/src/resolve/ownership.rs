//! Decides which Queue or Topic owns a name on a broker.
//!
//! A name has at most one owner, except that some brokers let a Queue have the name of a Topic that it binds. The
//! owner of NAME also reserves `NAME.dlq`: a Queue can own that name only as its `deadLetterQueue`. Resources
//! share an address only within one namespace.

use super::destination::NameClaim;
use crate::catalog::Catalog;
use crate::dialects::{TopologyFeature, get_dialect};
use crate::error::{Reason, ResourceError};
use crate::key::{Kind, ObjectKey};
use crate::names::{DEAD_LETTER_SUFFIX, derive_dead_letter_queue_name};
use crate::spec::DestinationSpec;

impl Catalog {
    /// Lists the other Queues and Topics that request the same name as `key` on the same broker.
    pub fn list_conflicting_keys<'a>(&'a self, key: &'a ObjectKey) -> impl Iterator<Item = &'a ObjectKey> {
        self.get_claimed_name(key)
            .into_iter()
            .flat_map(move |name| self.list_rival_claimants(key, name))
            .filter(move |claimant| {
                !self.can_share_name(key, claimant) && !self.can_share_name(claimant, key)
            })
    }

    /// Lists the Queues and Topics, other than `key`, that request `name` on the same broker as `key`.
    pub fn list_rival_claimants<'a>(
        &'a self,
        key: &'a ObjectKey,
        name: &'a str,
    ) -> impl Iterator<Item = &'a ObjectKey> {
        self.list_claimants(name)
            .filter(move |claimant| self.is_rival(key, claimant))
    }

    /// Returns the name of `key` if it owns that name.
    pub(super) fn resolve_owned_name(&self, key: &ObjectKey) -> Result<NameClaim<'_>, ResourceError> {
        let claim = self.resolve_name(key)?;
        if let Some(owner) = self.find_preceding_claimant(key) {
            let message = format!(
                "{owner} already owns the name {:?} on this broker: use another name, or delete one of the two resources",
                claim.name
            );
            return Err(ResourceError::new(Reason::Conflict, message));
        }
        if let Some(owner) = self.find_address_owner(key, &claim) {
            let message = format!(
                "{owner} already uses this address on this broker, and namespaces cannot share one: use another name or address"
            );
            return Err(ResourceError::new(Reason::Conflict, message));
        }

        if let Some(source_name) = claim.name.strip_suffix(DEAD_LETTER_SUFFIX)
            && let Some(source) = self.find_reserving_source(key, source_name)
            && !self.precedes_source(key, source)
        {
            return Err(build_dead_letter_conflict(source, key, &claim.name));
        }
        let queue_name = derive_dead_letter_queue_name(&claim.name);
        if let Some(queue) = self
            .list_rival_claimants(key, &queue_name)
            .find(|queue| self.precedes_source(queue, key))
            && self.find_reserving_source(queue, &claim.name) == Some(key)
        {
            return Err(build_dead_letter_conflict(key, queue, &queue_name));
        }
        Ok(claim)
    }

    /// Returns the resource that has precedence over `key` for its name: the one to which the name is already
    /// assigned, or else the oldest that requests it.
    fn find_preceding_claimant<'a>(&'a self, key: &'a ObjectKey) -> Option<&'a ObjectKey> {
        self.find_preceding_key(key, self.list_conflicting_keys(key))
    }

    /// Returns a resource of another namespace that has precedence over `key`, and with which `key` would share an
    /// address. The queues on one address take each other's messages, and share its settings.
    fn find_address_owner<'a>(&'a self, key: &ObjectKey, claim: &NameClaim<'_>) -> Option<&'a ObjectKey> {
        let mut claimants: Vec<&ObjectKey> = self
            .list_address_claimants(&claim.name)
            .chain(self.list_address_claimants(&derive_dead_letter_queue_name(&claim.name)))
            .collect();
        if let Some(address) = &claim.spec.address {
            claimants.extend(self.list_address_claimants(address));
            claimants.extend(self.list_claimants(address));
            if let Some(source_name) = address.strip_suffix(DEAD_LETTER_SUFFIX) {
                claimants.extend(self.list_claimants(source_name));
            }
        }
        claimants.retain(|claimant| claimant.namespace != key.namespace && self.is_rival(key, claimant));
        self.find_preceding_key(key, claimants.into_iter())
    }

    fn find_preceding_key<'a>(
        &self,
        key: &ObjectKey,
        claimants: impl Iterator<Item = &'a ObjectKey>,
    ) -> Option<&'a ObjectKey> {
        // The lowest rank has precedence.
        let get_rank = |key: &ObjectKey| {
            let entry = self.get_entry(key)?;
            Some((entry.assigned_name.is_none(), entry.created, key.clone()))
        };
        claimants
            .min_by_key(|claimant| get_rank(claimant))
            .filter(|claimant| get_rank(claimant) < get_rank(key))
    }

    /// Returns true if `claimant` is another resource on the same broker as `key`.
    fn is_rival(&self, key: &ObjectKey, claimant: &ObjectKey) -> bool {
        claimant != key
            && self
                .get_destination_broker(key)
                .zip(self.get_destination_broker(claimant))
                .is_some_and(|(broker, claimant_broker)| self.is_same_broker(&broker, &claimant_broker))
    }

    /// Returns the owner of `source_name`, unless it names `queue` in `deadLetterQueue`.
    fn find_reserving_source<'a>(
        &'a self,
        queue: &'a ObjectKey,
        source_name: &'a str,
    ) -> Option<&'a ObjectKey> {
        let sources: Vec<&ObjectKey> = self
            .list_rival_claimants(queue, source_name)
            .filter(|source| self.find_preceding_claimant(source).is_none())
            .collect();
        let is_named = sources
            .iter()
            .any(|source| self.get_dead_letter_queue_key(source).as_ref() == Some(queue));
        // Two sources share a name only as a Queue and a Topic. If one of them names `queue`, the other reserves
        // the name only by using it as its default.
        sources.into_iter().find(|source| {
            !is_named
                || self
                    .get_destination_spec(source)
                    .is_some_and(DestinationSpec::has_default_dead_letter_queue)
        })
    }

    /// Returns true if `queue` is in use and `source` is new, so that a conflict must not disable `queue`.
    fn precedes_source(&self, queue: &ObjectKey, source: &ObjectKey) -> bool {
        let is_assigned = |key| {
            self.get_entry(key)
                .is_some_and(|entry| entry.assigned_name.is_some())
        };
        is_assigned(queue) && !is_assigned(source)
    }

    /// Returns true if the Queue `queue` may have the same name as the Topic `topic`.
    fn can_share_name(&self, queue: &ObjectKey, topic: &ObjectKey) -> bool {
        let (Some(queue_spec), Some(topic_spec)) =
            (self.get_destination_spec(queue), self.get_destination_spec(topic))
        else {
            return false;
        };
        let shares_dead_letter_queue =
            queue_spec.has_default_dead_letter_queue() && topic_spec.has_default_dead_letter_queue();
        queue.kind == Kind::Queue
            && queue.namespace == topic.namespace
            && !shares_dead_letter_queue
            && self
                .list_bound_topics(queue)
                .any(|bound_topic| bound_topic == *topic)
            && self
                .get_broker_spec(&queue_spec.broker_ref.resolve_key(queue))
                .is_some_and(|spec| get_dialect(spec).supports(TopologyFeature::SharedNames))
    }
}

fn build_dead_letter_conflict(source: &ObjectKey, queue: &ObjectKey, queue_name: &str) -> ResourceError {
    let message = format!(
        "{queue} has the name {queue_name:?}, which is reserved for the dead letters of {source}: set \
         deadLetterQueue: {} on {source}, or use another name",
        queue.name
    );
    ResourceError::new(Reason::Conflict, message)
}
