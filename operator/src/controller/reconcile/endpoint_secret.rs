//! Decides whether an Endpoint's Secret is written, and with which config.
//!
//! Pods start as soon as the Secret exists, so the first one is written only when the Endpoint is fully
//! provisioned. Later ones leave out new entries that a broker has not accepted, and keep active entries.

use k8s_openapi::jiff::Timestamp;
use queueside_crds::error::{Reason, ResourceError};
use queueside_crds::key::ObjectKey;
use queueside_crds::names;
use queueside_crds::resolve::{ActiveEntries, ResolvedEndpoint};

use super::update::ResourceUpdate;
use crate::controller::api_calls::SecretWrite;
use crate::controller::config_secret::{build_secret, compute_digest};
use crate::controller::resource_state::ResourceState;
use crate::controller::rotation::CredentialRotation;
use crate::controller::store::ResourceStore;

/// Sets `update.secret` if the Secret differs from the desired one. Fails while its last write has failed.
pub fn reconcile_secret(
    store: &ResourceStore,
    key: &ObjectKey,
    state: &ResourceState,
    resolved: &ResolvedEndpoint,
    rotation: &CredentialRotation,
    now: Timestamp,
    update: &mut ResourceUpdate,
) -> Result<(), ResourceError> {
    let observed = store.get_config_secret(key);
    if resolved.lacks_secret || (observed.is_none() && update.status.secret.is_none()) {
        return Ok(());
    }
    let observed_digest = observed.and_then(|secret| secret.digest);
    let no_entries = ActiveEntries::default();
    let active_entries = observed.map_or(&no_entries, |secret| &secret.active_entries);

    let mut resolved = resolved.clone();
    for (broker, result) in state.list_results() {
        let Some(result) = result.as_ref().filter(|_| store.catalog().is_provisioned(broker)) else {
            continue;
        };
        // Pods must keep their addresses until the broker has the new ones.
        if result.error.is_some()
            && observed_digest.is_some()
            && active_entries.has_changed_addresses(&resolved, broker)
        {
            return Ok(());
        }
        resolved.apply_entry_checks(broker, result.entry_checks.as_deref(), active_entries);
        let user_names = names::derive_user_names(&store.settings().installation, key, broker);
        if resolved
            .access
            .get(broker)
            .is_some_and(|access| access.has_managed_user)
            && let Some(credentials) = rotation.get_credentials(&user_names)
        {
            resolved.set_credentials(broker, credentials.clone());
        }
    }

    let old_user_expiry = rotation.get_old_user_expiry(now, store.settings().rotation_grace);
    let spec = store.catalog().get_endpoint_spec(key);
    let secret = build_secret(
        key,
        &state.metadata.uid,
        &resolved.config,
        spec.map(|spec| spec.secret_template.clone()).unwrap_or_default(),
        rotation.completed_request(),
        old_user_expiry,
    )
    .map_err(|error| ResourceError::new(Reason::Invalid, format!("cannot serialize the config: {error}")))?;
    if observed_digest == Some(compute_digest(&secret)) {
        return Ok(());
    }
    let failure = state.secret_failure.as_deref();
    match failure.filter(|failure| now < failure.retry_at) {
        Some(failure) => update.requeue_after(now.duration_until(failure.retry_at).unsigned_abs()),
        None if observed_digest.is_some() => update.secret = Some(SecretWrite::Update(Box::new(secret))),
        None => update.secret = Some(SecretWrite::Create(Box::new(secret))),
    }
    failure.map_or(Ok(()), |failure| Err(failure.error.clone()))
}
