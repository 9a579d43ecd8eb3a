//! Reconciles a Broker: its status reports whether its management API and its Secrets can be used.

use queueside_crds::error::ResourceError;
use queueside_crds::key::ObjectKey;

use super::update::{Readiness, ResourceUpdate};
use crate::controller::store::ResourceStore;

/// What is known about a Broker's management API.
#[derive(Clone, Copy, Debug, Default)]
pub struct BrokerHealth<'a> {
    /// The version that the broker last reported.
    pub version: Option<&'a str>,
    /// Why it cannot be used.
    pub error: Option<&'a ResourceError>,
}

/// `health` is absent for a Broker on which nothing is provisioned.
pub fn reconcile_broker(
    store: &ResourceStore,
    key: &ObjectKey,
    health: Option<BrokerHealth<'_>>,
    update: &mut ResourceUpdate,
) -> Readiness {
    update.needs_finalizer = false;
    update.status.identity = store
        .catalog()
        .get_entry(key)
        .and_then(|entry| entry.assigned_name.clone());
    let BrokerHealth { version, error } = health.unwrap_or_default();
    if let Some(version) = version {
        update.status.version = Some(version.to_owned());
    }
    if let Some(error) = error {
        return Err(error.clone());
    }
    store.catalog().validate_client_secrets(key)?;
    Ok(match health {
        Some(_) => "the management API is reachable",
        None => "nothing is provisioned or checked on a broker of this type",
    })
}
