//! Selects the credentials with which an Endpoint connects to a broker, and reads them from Secrets.
//!
//! In order of precedence: the Endpoint's `spec.credentials`, the Broker's `clientSecretRef` if the namespace may
//! use it, and a user that the operator creates. No error message contains a value from a Secret.

use queueside_config::{BrokerConfig, Credentials, SecretString, TlsConfig};

use super::broker::TenantScope;
use crate::catalog::{Catalog, SecretData};
use crate::dialects::get_dialect;
use crate::error::{Reason, ResourceError};
use crate::key::ObjectKey;
use crate::model::EndpointAccess;
use crate::spec::Tls;

/// Whether broker users can be created for Endpoints.
#[derive(Clone, Copy, Debug)]
pub enum UserProvisioning<'a> {
    /// The operator installation with this name creates them.
    Managed(&'a str),
    /// No user is created, so only credentials from Secrets can be used.
    Unmanaged,
}

impl Catalog {
    /// Returns the installation that creates `endpoint`'s user on the broker, or `None` if no user is created.
    pub(super) fn get_managing_installation<'a>(
        &self,
        endpoint: &ObjectKey,
        scope: &TenantScope<'_>,
        provisioning: UserProvisioning<'a>,
    ) -> Option<&'a str> {
        let UserProvisioning::Managed(installation) = provisioning else {
            return None;
        };
        let needs_user = get_dialect(scope.spec).can_create_users()
            && self.find_credentials_secret(endpoint, scope).is_none();
        needs_user.then_some(installation)
    }

    /// Builds `endpoint`'s connection settings for one broker. The credentials of a managed user are not set.
    pub(super) fn build_broker_config(
        &self,
        endpoint: &ObjectKey,
        scope: &TenantScope<'_>,
        access: &EndpointAccess,
    ) -> Result<BrokerConfig, ResourceError> {
        let TenantScope { broker, spec, .. } = scope;
        let dialect = get_dialect(spec);

        let mut tls = self.read_tls_config(broker, spec.tls.as_ref())?;
        if !scope.can_use_shared_credentials() {
            tls.cert = None;
            tls.key = None;
        }
        let mut has_endpoint_certificate = false;
        if let Some(secret) = self.find_endpoint_secret(endpoint, broker)
            && let Some((certificate, private_key)) = self.read_client_certificate(&secret)?
        {
            tls.cert = Some(certificate);
            tls.key = Some(private_key);
            has_endpoint_certificate = true;
        }

        // An Endpoint's Secret with a client certificate needs no username and password.
        let mut credentials = None;
        if let Some(secret) = self.find_credentials_secret(endpoint, scope)
            && (!has_endpoint_certificate || self.require_secret(&secret)?.contains_key("username"))
        {
            credentials = Some(self.read_credentials(&secret)?);
        }

        let needs_authentication = spec.client_secret_ref.is_some() || dialect.can_create_users();
        let can_authenticate = credentials.is_some() || tls.cert.is_some() || access.has_managed_user;
        if needs_authentication && !can_authenticate {
            return Err(build_missing_credentials_error(scope));
        }
        Ok(BrokerConfig {
            type_name: spec.broker_type.to_string(),
            urls: spec.urls.clone(),
            open_hostname: dialect.get_open_hostname(),
            login: credentials,
            tls,
            container_prefix: access.id.to_container_prefix(),
            capabilities: dialect.get_capabilities(),
            reply_queues: None,
        })
    }

    /// Reads the keys `username` and `password` of `secret`.
    pub(super) fn read_credentials(&self, secret: &ObjectKey) -> Result<Credentials, ResourceError> {
        let Some((username, password)) = self.read_paired_values(secret, "username", "password")? else {
            let message = format!("{secret} must have the keys username and password");
            return Err(ResourceError::new(Reason::Invalid, message));
        };
        // `echo` and editors end a file with a newline, and `kubectl create secret --from-file` keeps it.
        let trim_newline = |value: &SecretString| value.0.trim_end_matches(['\r', '\n']).to_owned();
        Ok(Credentials {
            username: trim_newline(username),
            password: SecretString(trim_newline(password)),
        })
    }

    /// Reads the certificates that `tls`, a field of `broker`, refers to. Returns the defaults if it is absent.
    pub(super) fn read_tls_config(
        &self,
        broker: &ObjectKey,
        tls: Option<&Tls>,
    ) -> Result<TlsConfig, ResourceError> {
        let Some(tls) = tls else {
            return Ok(TlsConfig::default());
        };
        let secret = tls.secret_ref.resolve_key(broker);
        let ca = self.require_secret(&secret)?.get("ca.crt").map(|ca| ca.0.clone());
        let (cert, key) = self.read_client_certificate(&secret)?.unzip();
        if ca.is_none() && cert.is_none() {
            let message = format!("{secret} must have the key ca.crt, or the keys tls.crt and tls.key");
            return Err(ResourceError::new(Reason::Invalid, message));
        }
        Ok(TlsConfig { ca, cert, key })
    }

    /// Returns the Endpoint's own Secret for the broker, or else the Broker's shared one if it may use that.
    fn find_credentials_secret(&self, endpoint: &ObjectKey, scope: &TenantScope<'_>) -> Option<ObjectKey> {
        if let Some(secret) = self.find_endpoint_secret(endpoint, &scope.broker) {
            return Some(secret);
        }
        if !scope.can_use_shared_credentials() {
            return None;
        }
        Some(scope.spec.client_secret_ref.as_ref()?.resolve_key(&scope.broker))
    }

    /// Returns the Secret that `endpoint` lists for `broker` in `spec.credentials`.
    fn find_endpoint_secret(&self, endpoint: &ObjectKey, broker: &ObjectKey) -> Option<ObjectKey> {
        let references = &self.get_endpoint_spec(endpoint)?.credentials;
        let reference = references
            .iter()
            .find(|reference| reference.broker_ref.resolve_key(endpoint) == *broker)?;
        Some(reference.secret_ref.resolve_key(endpoint))
    }

    /// Returns the certificate and the private key in `secret`, if it has them.
    fn read_client_certificate(
        &self,
        secret: &ObjectKey,
    ) -> Result<Option<(String, SecretString)>, ResourceError> {
        let values = self.read_paired_values(secret, "tls.crt", "tls.key")?;
        Ok(values.map(|(certificate, private_key)| (certificate.0.clone(), private_key.clone())))
    }

    /// Reads two keys of `secret` that must be both present or both absent.
    fn read_paired_values(
        &self,
        secret: &ObjectKey,
        first_key: &str,
        second_key: &str,
    ) -> Result<Option<(&SecretString, &SecretString)>, ResourceError> {
        let data = self.require_secret(secret)?;
        match (data.get(first_key), data.get(second_key)) {
            (Some(first_value), Some(second_value)) => Ok(Some((first_value, second_value))),
            (None, None) => Ok(None),
            _ => {
                let message =
                    format!("{secret} has only one of the keys {first_key} and {second_key}: set both");
                Err(ResourceError::new(Reason::Invalid, message))
            }
        }
    }

    fn require_secret(&self, secret: &ObjectKey) -> Result<&SecretData, ResourceError> {
        self.get_secret(secret).ok_or_else(|| {
            ResourceError::new(Reason::NotFound, format!("{secret} does not exist: create it"))
        })
    }
}

fn build_missing_credentials_error(scope: &TenantScope<'_>) -> ResourceError {
    let alternative = if scope.can_use_shared_credentials() {
        "set clientSecretRef on the Broker"
    } else {
        "set shareLogin for this tenant on the Broker"
    };
    let message = format!(
        "no credentials for {}: add an entry to spec.credentials, or {alternative}",
        scope.broker
    );
    ResourceError::new(Reason::NotPermitted, message)
}
