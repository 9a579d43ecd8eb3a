//! Resolves resources to broker names, settings and permissions, and to a sidecar's config.
//!
//! The operator, `apply -f` and the sidecar's `--manifests` all use this module, so they agree on every name
//! and permission. Resolution is a pure function of the [`Catalog`](crate::catalog::Catalog). It never compares
//! broker types: whatever differs between them comes from a [`Dialect`](crate::dialects::Dialect).

mod bindings;
mod broker;
mod credentials;
mod destination;
mod endpoint;
mod entries;
mod ownership;
mod receive;
mod reply;
mod send;
mod subscription;
mod topology;

pub use self::bindings::ResolvedBindings;
pub use self::credentials::UserProvisioning;
pub use self::destination::ResolvedDestination;
pub use self::endpoint::ResolvedEndpoint;
pub use self::entries::{ActiveEntries, EntryCheck};
use crate::dialects::get_dialect;
use crate::error::{Reason, ResourceError};
use crate::key::ObjectKey;
use crate::spec::{BrokerSpec, DeletionPolicy};

fn build_not_found_error(key: &ObjectKey) -> ResourceError {
    let message = format!("{key} does not exist or is invalid: create it, or correct the name");
    ResourceError::new(Reason::NotFound, message)
}

/// Rejects `deletionPolicy: Delete` on a broker on which the operator cannot delete anything.
fn validate_deletion_policy(policy: DeletionPolicy, broker_spec: &BrokerSpec) -> Result<(), ResourceError> {
    if policy == DeletionPolicy::Delete && !get_dialect(broker_spec).is_provisioned() {
        return Err(ResourceError::unsupported(
            "deletionPolicy: Delete",
            broker_spec.broker_type,
            "use Retain",
        ));
    }
    Ok(())
}
