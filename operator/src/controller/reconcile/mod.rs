//! What each resource needs from its brokers, and what to write back to the API server.
//!
//! Every function here is pure: it reads the store, performs no I/O and reads no clock. A reconcile has
//! two halves, with a broker batch between them:
//!
//! 1. [`list_brokers`] and [`add_desired_state`] say what to provision.
//! 2. [`compute_update`] turns the brokers' results into a status, a finalizer, a Secret and Events.

mod broker;
mod destination;
mod endpoint;
mod endpoint_secret;
mod finalizer;
pub mod resync;
mod subscriptions;
#[cfg(test)]
mod tests;
mod update;

use std::collections::BTreeSet;
use std::time::Duration;

use k8s_openapi::jiff::Timestamp;
use kube::runtime::events::EventType;
use queueside_crds::error::Reason;
use queueside_crds::key::{Kind, ObjectKey};

pub use self::broker::BrokerHealth;
pub use self::update::{Finalization, ResourceUpdate};
use super::resource_state::Lifecycle;
use super::store::ResourceStore;
use crate::provision::desired::DesiredState;

/// The delay before the one immediate retry of a call that a broker refused. Full resyncs retry after that.
const REFUSAL_RETRY_DELAY: Duration = Duration::from_secs(1);

/// Lists the Brokers on which the resource `key` has objects to create or to remove.
pub fn list_brokers(store: &ResourceStore, key: &ObjectKey) -> BTreeSet<ObjectKey> {
    let Some(state) = store.get_state(key) else {
        return BTreeSet::new();
    };
    if store.catalog().get_entry(key).is_none() && !state.is_deleting() {
        return BTreeSet::new();
    }
    let mut brokers = BTreeSet::new();
    match key.kind {
        Kind::Broker => brokers.extend([key.clone()]),
        Kind::Queue | Kind::Topic => {
            brokers.extend(
                store
                    .catalog()
                    .resolve_destination(key)
                    .map(|resolved| resolved.broker),
            );
        }
        Kind::Endpoint => {
            brokers.extend(state.status.list_broker_keys());
            if let Some(resolved) = store.resolve_endpoint(key) {
                brokers.extend(resolved.access.keys().cloned());
            }
        }
        Kind::Secret => {}
    }
    brokers
}

/// Adds to `desired` what the resource `key` needs on `broker`.
pub fn add_desired_state(
    store: &ResourceStore,
    key: &ObjectKey,
    broker: &ObjectKey,
    desired: &mut DesiredState,
) {
    let Some(state) = store.get_state(key) else { return };
    match key.kind {
        Kind::Queue | Kind::Topic => destination::add_desired_state(store, key, state, desired),
        Kind::Endpoint => endpoint::add_desired_state(store, key, state, broker, desired),
        Kind::Broker | Kind::Secret => {}
    }
}

/// Computes what to write for the resource `key`. Returns `None` while a broker's result is outstanding,
/// except for a resource that is being deleted. `health` is that of a Broker's management API.
pub fn compute_update(
    store: &ResourceStore,
    key: &ObjectKey,
    health: Option<BrokerHealth<'_>>,
    now: Timestamp,
) -> Option<ResourceUpdate> {
    let state = store.get_state(key)?;
    let mut update = ResourceUpdate::new(state);
    for note in &state.drift_notes {
        update.add_event(EventType::Warning, "DriftRepaired", note);
    }
    let is_refused = state
        .list_broker_errors()
        .any(|(_, error)| error.reason == Reason::BrokerRefused);
    if is_refused && !state.has_retried_error {
        update.requeue_after(REFUSAL_RETRY_DELAY);
    }
    match state.lifecycle {
        Lifecycle::Finalized => update.needs_finalizer = false,
        Lifecycle::Deleting { since } => {
            finalizer::reconcile_deletion(store, key, state, since, now, &mut update)
        }
        Lifecycle::Active if !state.has_all_results() => return None,
        Lifecycle::Active => {
            let readiness = match key.kind {
                Kind::Broker => broker::reconcile_broker(store, key, health, &mut update),
                Kind::Queue | Kind::Topic => {
                    destination::reconcile_destination(store, key, state, &mut update)
                }
                Kind::Endpoint => endpoint::reconcile_endpoint(store, key, state, now, &mut update),
                Kind::Secret => return None,
            };
            update.set_readiness(key, state, state.spec_error.clone().map_or(readiness, Err), now);
        }
    }
    Some(update)
}
