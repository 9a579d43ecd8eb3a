//! Reconciles a Queue or Topic that is not being deleted, and builds the desired state of any.

use kube::runtime::events::EventType;
use queueside_crds::dialects::get_dialect;
use queueside_crds::key::{Kind, ObjectKey};
use queueside_crds::model::{BindingSet, DeadLetters, Destination, SubscriptionQueue};

use super::finalizer::{is_claimed, is_ready_for_removal, is_retained_deletion};
use super::subscriptions::parse_deletion_request;
use super::update::{Readiness, ResourceUpdate};
use crate::controller::resource_state::ResourceState;
use crate::controller::store::ResourceStore;
use crate::provision::desired::{DesiredState, Removal};

/// Adds the destination with its bindings, or its removal, and the removal of the subscriptions that its annotation names.
pub fn add_desired_state(
    store: &ResourceStore,
    key: &ObjectKey,
    state: &ResourceState,
    desired: &mut DesiredState,
) {
    let Ok(resolved) = store.catalog().resolve_destination(key) else {
        return;
    };
    if is_ready_for_removal(store, key, state) {
        desired.add_removal(key, build_removal(store, resolved.destination));
        return;
    }
    if is_retained_deletion(store, key) {
        desired
            .binding_sets
            .push(BindingSet::for_retained(resolved.destination));
        return;
    }
    let mut binding_set = store.catalog().resolve_bindings(&resolved).set;
    // The deletion of a Topic withdraws its grants, though it stays in the catalog until that is done.
    binding_set
        .bindings
        .retain(|binding| binding.grantee.is_none() || !is_retained_deletion(store, &binding.topic.key));
    desired.binding_sets.push(binding_set);
    if let Some(broker_spec) = store.catalog().get_broker_spec(&resolved.broker) {
        let topic = &resolved.destination.name;
        for id in parse_deletion_request(store, key, state).to_delete {
            let queue = get_dialect(broker_spec).format_subscription_queue(topic, &id);
            desired.add_removal(
                key,
                Removal::Subscription(SubscriptionQueue {
                    topic: topic.clone(),
                    queue,
                }),
            );
        }
    }
    if resolved.settings_error.is_none() {
        desired.destinations.push(resolved.destination);
    }
}

/// Returns the removal of `destination`, without its default dead-letter queue if a Queue takes that over.
fn build_removal(store: &ResourceStore, mut destination: Destination) -> Removal {
    if let DeadLetters::Own(queue) = &destination.dead_letters
        && is_claimed(
            store,
            store.catalog().list_rival_claimants(&destination.key, queue),
        )
    {
        destination.dead_letters = DeadLetters::Shared(queue.clone());
    }
    Removal::Destination(destination)
}

/// Computes the status and the finalizer from the broker's result.
pub fn reconcile_destination(
    store: &ResourceStore,
    key: &ObjectKey,
    state: &ResourceState,
    update: &mut ResourceUpdate,
) -> Readiness {
    let catalog = store.catalog();
    if catalog.get_destination_spec(key).is_some() {
        // A binding that has left the spec is on the broker until a revision has removed it.
        update.status.has_granted_bindings = catalog.has_granted_bindings(key)
            || (state.status.has_granted_bindings && !has_pruned_bindings(store, key, state));
        update.needs_finalizer = catalog.has_delete_policy(key) || update.status.has_granted_bindings;
    }
    if key.kind == Kind::Topic && state.metadata.action_annotation.is_some() {
        complete_deletion_request(store, key, state, update);
    }

    let resolved = catalog.resolve_destination(key)?;
    let binding_error = catalog.resolve_bindings(&resolved).list_field_errors().next();
    let is_provisioned = catalog.is_provisioned(&resolved.broker);
    update.status.name = if is_provisioned {
        catalog
            .get_entry(key)
            .and_then(|entry| entry.assigned_name.clone())
    } else {
        Some(resolved.destination.name)
    };
    if let Some(error) = resolved
        .settings_error
        .or_else(|| state.get_broker_error().cloned())
    {
        return Err(error);
    }
    if update.status.address.replace(resolved.address).is_none() {
        // Endpoints and bindings wait for the first address.
        let is_waiting = |referrer: &&ObjectKey| {
            store
                .get_state(referrer)
                .is_some_and(|state| state.has_all_results() && !state.is_ready())
        };
        update
            .affected_keys
            .extend(catalog.list_referrers(key).filter(is_waiting).cloned());
    }
    // The address is set first: a binding that does not resolve leaves the queue or topic usable.
    if let Some(error) = binding_error {
        return Err(error);
    }
    Ok(match (is_provisioned, resolved.is_capped) {
        (false, _) => "it can be used if it exists on the broker",
        (true, false) => "it is on the broker",
        (true, true) => "it is on the broker, with its limits lowered to the tenant's queueLimits",
    })
}

/// Returns true if the broker has removed every binding to `key` that its spec does not list.
fn has_pruned_bindings(store: &ResourceStore, key: &ObjectKey, state: &ResourceState) -> bool {
    let catalog = store.catalog();
    state.is_provisioned()
        && catalog.resolve_destination(key).is_ok_and(|resolved| {
            resolved.settings_error.is_none() && catalog.resolve_bindings(&resolved).errors.is_empty()
        })
}

fn complete_deletion_request(
    store: &ResourceStore,
    key: &ObjectKey,
    state: &ResourceState,
    update: &mut ResourceUpdate,
) {
    update.removes_annotation = state.is_action_done || state.is_provisioned();
    let skipped = parse_deletion_request(store, key, state).skipped;
    if state.is_provisioned() && !skipped.is_empty() {
        let note = format!(
            "{}: name a subscription as namespace/name; no Endpoint may list it",
            skipped.join(", ")
        );
        update.add_event(EventType::Warning, "NotDeleted", &note);
    }
}
