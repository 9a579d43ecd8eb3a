//! Resolves a Broker: which namespaces may use it, and how the operator reaches its management API.
//!
//! A namespace may use a Broker if it is the Broker's own, or if an entry of `tenants` selects it.

use super::build_not_found_error;
use crate::catalog::Catalog;
use crate::dialects::get_dialect;
use crate::error::{Reason, ResourceError};
use crate::key::ObjectKey;
use crate::model::ManagementConfig;
use crate::spec::{BrokerSpec, Tenant};

/// A Broker, with the tenant rules that apply to one namespace.
#[derive(Clone)]
pub(crate) struct TenantScope<'a> {
    pub broker: ObjectKey,
    pub spec: &'a BrokerSpec,
    /// Absent for the Broker's own namespace.
    pub tenant: Option<&'a Tenant>,
}

impl TenantScope<'_> {
    /// Returns true if the namespace's pods may use the Broker's `clientSecretRef` and client certificate.
    pub fn can_use_shared_credentials(&self) -> bool {
        self.tenant.is_none_or(|tenant| tenant.share_login)
    }
}

impl Catalog {
    /// Returns the rules under which `namespace` uses `broker`, or `NotPermitted` if it may not use it.
    pub(crate) fn resolve_tenant_scope(
        &self,
        broker: &ObjectKey,
        namespace: &str,
    ) -> Result<TenantScope<'_>, ResourceError> {
        let spec = self.require_broker_spec(broker)?;
        let mut scope = TenantScope {
            broker: broker.clone(),
            spec,
            tenant: None,
        };
        if *broker.namespace == *namespace {
            return Ok(scope);
        }
        let get_label = |label: &str| self.get_namespace_label(namespace, label);
        scope.tenant = spec
            .tenants
            .iter()
            .find(|tenant| tenant.namespace_selector.matches(get_label));
        if scope.tenant.is_none() {
            let message =
                format!("namespace {namespace} may not use {broker}: add it to the Broker's spec.tenants");
            return Err(ResourceError::new(Reason::NotPermitted, message));
        }
        Ok(scope)
    }

    /// Returns true if both keys are one Broker resource, or two that have reported the same identity.
    pub(crate) fn is_same_broker(&self, left: &ObjectKey, right: &ObjectKey) -> bool {
        let get_identity = |key| self.get_entry(key).and_then(|entry| entry.assigned_name.as_ref());
        left == right || get_identity(left).is_some_and(|identity| get_identity(right) == Some(identity))
    }

    /// Returns true if the Broker exists, and is of a type on which the operator provisions.
    pub fn is_provisioned(&self, broker: &ObjectKey) -> bool {
        self.get_broker_spec(broker)
            .is_some_and(|spec| get_dialect(spec).is_provisioned())
    }

    /// Returns the settings for `broker`'s management API, or `None` if its type is not provisioned.
    ///
    /// # Errors
    /// The Broker, its `spec.management` or one of the Secrets named there is missing or invalid.
    pub fn resolve_management_config(
        &self,
        broker: &ObjectKey,
    ) -> Result<Option<ManagementConfig>, ResourceError> {
        let spec = self.require_broker_spec(broker)?;
        if !get_dialect(spec).is_provisioned() {
            return Ok(None);
        }
        let Some(management) = &spec.management else {
            let message = format!(
                "spec.management is required to provision a broker of type {}",
                spec.broker_type
            );
            return Err(ResourceError::new(Reason::Invalid, message));
        };
        Ok(Some(ManagementConfig {
            broker_type: spec.broker_type,
            urls: management.urls.clone(),
            credentials: self.read_credentials(&management.secret_ref.resolve_key(broker))?,
            tls: self.read_tls_config(broker, management.tls.as_ref())?,
            origin: management.origin.clone(),
            virtual_host: spec.get_virtual_host().to_owned(),
        }))
    }

    /// Succeeds if the Secrets that `broker` passes to sidecars (`tls` and `clientSecretRef`) exist and have
    /// the required keys.
    pub fn validate_client_secrets(&self, broker: &ObjectKey) -> Result<(), ResourceError> {
        let spec = self.require_broker_spec(broker)?;
        self.read_tls_config(broker, spec.tls.as_ref())?;
        if let Some(secret_ref) = &spec.client_secret_ref {
            self.read_credentials(&secret_ref.resolve_key(broker))?;
        }
        Ok(())
    }

    fn require_broker_spec(&self, broker: &ObjectKey) -> Result<&BrokerSpec, ResourceError> {
        self.get_broker_spec(broker)
            .ok_or_else(|| build_not_found_error(broker))
    }
}
