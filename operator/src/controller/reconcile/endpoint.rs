//! Reconciles an Endpoint that is not being deleted, and builds the desired state of any.

use std::collections::BTreeSet;

use k8s_openapi::jiff::Timestamp;
use kube::runtime::events::EventType;
use queueside_crds::error::{Reason, ResourceError};
use queueside_crds::key::ObjectKey;
use queueside_crds::names::{self, EndpointId};
use queueside_crds::resolve::ResolvedEndpoint;
use queueside_crds::status::SubscriptionStatus;

use super::endpoint_secret::reconcile_secret;
use super::subscriptions::{build_subscription_statuses, list_subscriptions_to_delete};
use super::update::{Readiness, ResourceUpdate};
use crate::controller::resource_state::ResourceState;
use crate::controller::rotation::{CredentialRotation, RotationProgress};
use crate::controller::store::ResourceStore;
use crate::provision::desired::{DesiredEndpoint, DesiredState, Removal};

/// Adds the Endpoint's users, permissions and subscriptions on `broker`, and the removal of those that it
/// no longer needs. An Endpoint that is being deleted has no resolution, so it needs none of them.
pub fn add_desired_state(
    store: &ResourceStore,
    key: &ObjectKey,
    state: &ResourceState,
    broker: &ObjectKey,
    desired: &mut DesiredState,
) {
    let installation = &store.settings().installation;
    let resolved = store.resolve_endpoint(key);
    let resolved = resolved.as_deref();
    for queue in list_subscriptions_to_delete(store, key, state, resolved, broker) {
        desired.add_removal(key, Removal::Subscription(queue));
    }

    // Two Broker resources can name one broker, so a request on any of them keeps the reply objects.
    let managed_id = EndpointId::new(Some(installation), key);
    let mut accesses = resolved.into_iter().flat_map(|resolved| resolved.access.values());
    if !accesses.any(|access| access.id == managed_id && !access.permissions.requests.is_empty()) {
        desired.remove_replies(installation, key);
    }

    let access = resolved.and_then(|resolved| resolved.access.get(broker));
    let users = match (&state.rotation, access) {
        (Some(rotation), Some(access)) if access.has_managed_user => {
            rotation.list_users(&names::derive_user_names(installation, key, broker))
        }
        _ => Vec::new(),
    };
    desired.remove_users(installation, key, broker, &users);
    if let Some((resolved, access)) = resolved.zip(access) {
        let active_entries = store
            .get_config_secret(key)
            .map(|secret| secret.active_entries.select_ids(resolved));
        desired.endpoints.push(DesiredEndpoint {
            key: key.clone(),
            access: access.clone(),
            users,
            active_entries: active_entries.unwrap_or_default(),
        });
    }
}

/// Computes the status, the finalizer, the next step of a rotation and the Secret from the brokers' results.
pub fn reconcile_endpoint(
    store: &ResourceStore,
    key: &ObjectKey,
    state: &ResourceState,
    now: Timestamp,
    update: &mut ResourceUpdate,
) -> Readiness {
    let Some(resolved) = store.resolve_endpoint(key) else {
        return Err(ResourceError::new(Reason::Invalid, "the spec cannot be read"));
    };

    update.status.subscriptions = build_subscription_statuses(store, key, state, &resolved);
    update.status.brokers = list_brokers_to_clean_up(store, state, &resolved, &update.status.subscriptions);
    update.needs_finalizer = !update.status.brokers.is_empty();

    let rotation = advance_rotation(key, state, now, update);
    update.status.rotation = rotation.completed_request().map(str::to_owned);

    let provisioning_result = check_provisioning(store, state, &resolved);
    if provisioning_result.is_ok() {
        update.status.secret = Some(names::derive_config_secret_name(&key.name));
    }
    let secret_result = reconcile_secret(store, key, state, &resolved, &rotation, now, update);
    update.rotation = Some(rotation);

    provisioning_result?;
    secret_result?;
    // A NetworkPolicy may let pods reach a broker that the operator cannot, so only a sidecar can test the URLs.
    Ok("its config is in its Secret; the operator does not test the Broker's spec.urls")
}

/// Lists the Brokers that the Endpoint uses, and those that it has left but could not be removed from.
fn list_brokers_to_clean_up(
    store: &ResourceStore,
    state: &ResourceState,
    resolved: &ResolvedEndpoint,
    subscriptions: &[SubscriptionStatus],
) -> Vec<String> {
    let failed_brokers = state.list_broker_errors().map(|(broker, _)| broker);
    let brokers = resolved
        .access
        .keys()
        .chain(failed_brokers)
        .filter(|broker| store.catalog().is_provisioned(broker));
    let mut paths: BTreeSet<String> = brokers.map(ObjectKey::to_namespaced_name).collect();
    paths.extend(
        subscriptions
            .iter()
            .map(|subscription| subscription.broker.clone()),
    );
    paths.into_iter().collect()
}

fn advance_rotation(
    key: &ObjectKey,
    state: &ResourceState,
    now: Timestamp,
    update: &mut ResourceUpdate,
) -> CredentialRotation {
    let mut rotation = state.rotation.as_deref().cloned().unwrap_or_default();
    let progress = if state.is_provisioned() {
        rotation.finish_revision()
    } else {
        RotationProgress::Unchanged
    };
    match progress {
        RotationProgress::Rotated => {
            let note = "pods get new credentials; the old ones work until the grace period ends";
            update.add_event(EventType::Normal, "Rotated", note);
        }
        RotationProgress::NoManagedUser => {
            let note =
                "the operator manages none of its users: change the password on the broker and in its Secret";
            update.add_event(EventType::Warning, "NotRotated", note);
        }
        RotationProgress::OldUserRemoved
            if rotation.completed_request() != state.metadata.action_annotation.as_deref() =>
        {
            update.affected_keys.push(key.clone());
        }
        RotationProgress::OldUserRemoved | RotationProgress::Unchanged => {}
    }
    if let Some(remaining_grace) = rotation.get_remaining_grace(now) {
        update.requeue_after(remaining_grace);
    }
    rotation
}

/// Succeeds if every entry resolves, has passed its broker's check and is provisioned.
fn check_provisioning(
    store: &ResourceStore,
    state: &ResourceState,
    resolved: &ResolvedEndpoint,
) -> Result<(), ResourceError> {
    let results = state
        .list_results()
        .iter()
        .filter_map(|(_, result)| result.as_ref());
    let checks = results.flat_map(|result| result.entry_checks.iter().flatten());
    let refusals = checks.filter_map(|check| check.refusal.as_ref());
    let mut entry_errors: Vec<&ResourceError> = resolved.errors.iter().chain(refusals).collect();
    if let Some(reason) = entry_errors.first().map(|error| error.reason) {
        entry_errors.extend(
            state
                .get_broker_error()
                .filter(|error| error.reason == Reason::Unsupported),
        );
        let messages: Vec<&str> = entry_errors.iter().map(|error| error.message.as_str()).collect();
        return Err(ResourceError::new(reason, messages.join("; ")));
    }

    // A broker that the Endpoint has left can be unreachable without harm to the app.
    let mut errors = state.list_broker_errors();
    let broker_error = errors
        .find(|(broker, _)| resolved.access.contains_key(broker))
        .map(|(_, error)| error.clone());
    let lacks_address = |key: &&ObjectKey| {
        store
            .get_state(key)
            .is_none_or(|state| state.status.address.is_none())
    };
    match (broker_error, resolved.destinations.iter().find(lacks_address)) {
        (Some(outage), _) if outage.reason == Reason::BrokerUnreachable => Err(outage),
        (_, Some(destination)) => {
            let message = format!("{destination} is not on its broker yet: its status says why");
            Err(ResourceError::new(Reason::Waiting, message))
        }
        (Some(error), None) => Err(error),
        (None, None) => Ok(()),
    }
}
