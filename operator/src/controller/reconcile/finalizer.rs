//! Reconciles a resource between its deletion and the removal of its finalizer.
//!
//! A cleanup that destroys messages or removes bindings waits for its broker without limit, because nothing else
//! would finish it later. Any other is abandoned after a timeout: full resyncs remove users that were left behind.

use std::time::Duration;

use k8s_openapi::jiff::Timestamp;
use queueside_crds::error::{Reason, ResourceError};
use queueside_crds::key::{Kind, ObjectKey};
use queueside_crds::spec::DeletionPolicy;

use super::update::{Finalization, ResourceUpdate};
use crate::controller::resource_state::ResourceState;
use crate::controller::store::ResourceStore;

/// How long a cleanup that must not block a deletion is tried.
const CLEANUP_TIMEOUT: Duration = Duration::from_secs(20);
const RETRY_INTERVAL: Duration = Duration::from_secs(5);

/// How far the cleanup of a deleted resource has come.
enum Cleanup {
    Finished(Finalization),
    /// A batch is queued or running.
    Pending,
    Blocked(ResourceError),
}

/// Releases the finalizer of a resource that was deleted at `deleted_at`, or reports what it waits for.
pub fn reconcile_deletion(
    store: &ResourceStore,
    key: &ObjectKey,
    state: &ResourceState,
    deleted_at: Timestamp,
    now: Timestamp,
    update: &mut ResourceUpdate,
) {
    if !state.has_finalizer() {
        return;
    }
    let is_timed_out = now.duration_since(deleted_at).unsigned_abs() >= CLEANUP_TIMEOUT;
    let can_abandon = can_abandon_cleanup(store, key, state);
    update.finalization = match get_cleanup_state(store, key, state) {
        Cleanup::Finished(finalization) => Some(finalization),
        Cleanup::Pending if can_abandon && is_timed_out => Some(Finalization::Abandoned {
            cause: format!("the broker did not respond within {CLEANUP_TIMEOUT:?}"),
        }),
        Cleanup::Blocked(error)
            if can_abandon && (is_timed_out || error.reason == Reason::BrokerUnreachable) =>
        {
            Some(Finalization::Abandoned { cause: error.message })
        }
        Cleanup::Pending => None,
        Cleanup::Blocked(error) => {
            update.set_readiness(key, state, Err(error), now);
            None
        }
    };
    update.needs_finalizer = update.finalization.is_none();
    if update.needs_finalizer {
        update.requeue_after(RETRY_INTERVAL);
    }
}

/// Returns true if the Queue or Topic `key` is to be removed from its broker now.
pub fn is_ready_for_removal(store: &ResourceStore, key: &ObjectKey, state: &ResourceState) -> bool {
    is_destructive_deletion(store, key, state) && list_dependents(store, key).is_empty()
}

/// Returns true if the Queue or Topic `key` is being deleted, and stays on its broker.
pub fn is_retained_deletion(store: &ResourceStore, key: &ObjectKey) -> bool {
    store
        .get_state(key)
        .is_some_and(|state| state.is_deleting() && !is_destructive_deletion(store, key, state))
}

/// Returns true if one of the resources `claimants` exists and is not being deleted.
pub fn is_claimed<'a>(store: &ResourceStore, mut claimants: impl Iterator<Item = &'a ObjectKey>) -> bool {
    claimants.any(|claimant| {
        store
            .get_state(claimant)
            .is_some_and(|state| !state.is_deleting())
    })
}

/// A retained Queue or Topic waits only for the removal of its bindings between namespaces.
fn get_retention_state(store: &ResourceStore, key: &ObjectKey, state: &ResourceState) -> Cleanup {
    if !state.status.has_granted_bindings && !store.catalog().has_granted_bindings(key) {
        return Cleanup::Finished(Finalization::Retained);
    }
    match state.get_broker_error() {
        Some(error) => Cleanup::Blocked(
            error
                .clone()
                .with_context("deletion waits for the removal of its bindings between namespaces"),
        ),
        None if state.has_all_results() => Cleanup::Finished(Finalization::Retained),
        None => Cleanup::Pending,
    }
}

fn get_cleanup_state(store: &ResourceStore, key: &ObjectKey, state: &ResourceState) -> Cleanup {
    let mut is_complete = state.has_all_results();
    if key.kind != Kind::Endpoint {
        if !is_destructive_deletion(store, key, state) {
            return get_retention_state(store, key, state);
        }
        let dependents = list_dependents(store, key);
        if !dependents.is_empty() {
            let message = format!(
                "deletion waits for {}: remove the reference there, or set deletionPolicy: Retain",
                dependents.join(", ")
            );
            return Cleanup::Blocked(ResourceError::new(Reason::InUse, message));
        }
        is_complete &= state
            .list_results()
            .iter()
            .flat_map(|(_, result)| result)
            .any(|result| result.is_removal);
    }
    match state.get_broker_error() {
        Some(error) => Cleanup::Blocked(error.clone()),
        None if is_complete => Cleanup::Finished(Finalization::Removed),
        None => Cleanup::Pending,
    }
}

fn can_abandon_cleanup(store: &ResourceStore, key: &ObjectKey, state: &ResourceState) -> bool {
    let mut subscriptions = state.status.subscriptions.iter();
    let deletes_messages = key.kind != Kind::Endpoint
        || subscriptions.any(|subscription| subscription.deletion_policy == DeletionPolicy::Delete);
    let is_unrecoverable = store.is_terminating(&key.namespace)
        || state
            .list_results()
            .iter()
            .any(|(broker, _)| store.get_state(broker).is_none());
    is_unrecoverable || !deletes_messages
}

/// Returns true if deleting the Queue or Topic `key` deletes it on the broker. It does not if its final spec
/// cannot be read, since that may say `Retain`, or if another resource claims the name and takes it over.
fn is_destructive_deletion(store: &ResourceStore, key: &ObjectKey, state: &ResourceState) -> bool {
    let catalog = store.catalog();
    state.is_deleting()
        && state.spec_error.is_none()
        && state.status.address.is_some()
        && catalog.has_delete_policy(key)
        && catalog.resolve_destination(key).is_ok()
        && !is_claimed(store, catalog.list_conflicting_keys(key))
}

/// Lists the resources that use the Queue or Topic `key`. One that references it without permission does not.
fn list_dependents(store: &ResourceStore, key: &ObjectKey) -> Vec<String> {
    let is_dependent = |referrer: &&ObjectKey| match referrer.kind {
        Kind::Endpoint => store
            .resolve_endpoint(referrer)
            .is_some_and(|resolved| resolved.destinations.contains(key)),
        // Topics can bind each other, so one that is being deleted must not wait for another.
        _ if key.kind == Kind::Topic => {
            store
                .get_state(referrer)
                .is_some_and(|state| !state.is_deleting())
                && store
                    .catalog()
                    .resolve_destination(referrer)
                    .is_ok_and(|resolved| {
                        let bindings = store.catalog().resolve_bindings(&resolved).set.bindings;
                        bindings.iter().any(|binding| binding.topic.key == *key)
                    })
        }
        _ => {
            let resolved = store.catalog().resolve_destination(referrer);
            resolved.is_ok_and(|resolved| resolved.destination.dead_letters.get_queue_name().is_some())
        }
    };
    store
        .catalog()
        .list_referrers(key)
        .filter(is_dependent)
        .map(ObjectKey::to_string)
        .collect()
}
