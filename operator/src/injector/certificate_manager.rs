//! Synchronizes the certificate Secret, the webhook's CA bundle and the certificate that this replica serves.
//!
//! Every write carries the `resourceVersion` that was read, so all replicas can run the same loop without
//! coordination. A certificate is served only after it has been written to the CA bundle.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, UNIX_EPOCH};

use anyhow::Context;
use k8s_openapi::ByteString;
use k8s_openapi::api::admissionregistration::v1::MutatingWebhookConfiguration;
use k8s_openapi::api::core::v1::Secret;
use kube::api::{ObjectMeta, Patch, PatchParams, PostParams};
use kube::{Api, Client, Resource};
use prometheus::Gauge;
use rustls::ServerConfig;
use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use serde_json::json;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsAcceptor;
use tracing::{info, warn};

use super::certificate::{self, Certificate};

const SECRET_KEY: &str = "certificates.json";
const SYNC_INTERVAL: Duration = Duration::from_secs(3);
const CONFLICT_RETRY_DELAY: Duration = Duration::from_millis(300);
const SYNC_TIMEOUT: Duration = Duration::from_secs(10);

struct ServedCertificate {
    pem: String,
    acceptor: TlsAcceptor,
}

/// Issues, publishes and renews the webhook's certificates.
pub struct CertificateManager {
    /// The name of both the MutatingWebhookConfiguration and the Secret.
    name: String,
    secrets: Api<Secret>,
    webhook_configurations: Api<MutatingWebhookConfiguration>,
    served_certificate: watch::Sender<Option<ServedCertificate>>,
    expiry_gauge: Gauge,
}

impl CertificateManager {
    /// Creates a manager for the MutatingWebhookConfiguration `name`, and registers its metric.
    pub fn new(client: Client, name: String) -> prometheus::Result<Self> {
        Ok(Self {
            name,
            secrets: Api::default_namespaced(client.clone()),
            webhook_configurations: Api::all(client),
            served_certificate: watch::Sender::new(None),
            expiry_gauge: prometheus::register_gauge!(
                "queueside_operator_webhook_certificate_expiry_timestamp_seconds",
                "Expiry time of the certificate that the injector serves."
            )?,
        })
    }

    /// Returns the TLS acceptor for the current certificate. Waits until one is in the CA bundle.
    pub async fn wait_for_acceptor(&self) -> TlsAcceptor {
        let mut receiver = self.served_certificate.subscribe();
        loop {
            if let Some(served_certificate) = &*receiver.borrow_and_update() {
                return served_certificate.acceptor.clone();
            }
            // `self` owns the sender, so the channel cannot close.
            let _ = receiver.changed().await;
        }
    }

    /// Synchronizes every `SYNC_INTERVAL`. Consecutive identical errors are logged once.
    pub async fn run_sync_loop(&self) -> Infallible {
        let mut last_certificates = Vec::new();
        let mut last_error = None;
        loop {
            let result = timeout(SYNC_TIMEOUT, self.sync_certificates(&last_certificates)).await;
            match result.unwrap_or_else(|elapsed| Err(elapsed.into())) {
                Ok(certificates) => {
                    last_certificates = certificates;
                    last_error = None;
                }
                Err(error) if is_write_conflict(&error) => {
                    sleep(CONFLICT_RETRY_DELAY).await;
                    continue;
                }
                Err(error) => {
                    let message = Some(format!("{error:#}"));
                    if message != last_error {
                        warn!(error = message, "cannot keep the injector's certificate current");
                    }
                    last_error = message;
                }
            }
            sleep(SYNC_INTERVAL).await;
        }
    }

    async fn sync_certificates(&self, last_certificates: &[Certificate]) -> anyhow::Result<Vec<Certificate>> {
        let now = UNIX_EPOCH.elapsed()?.as_secs();
        let configuration = self.webhook_configurations.get(&self.name).await?;
        let certificates = self.sync_secret(&configuration, last_certificates, now).await?;
        self.sync_ca_bundle(&configuration, &certificates).await?;
        let serving_certificate = certificate::select_serving_certificate(&certificates, now)
            .with_context(|| format!("every certificate in Secret {} is past its serveUntil", self.name))?;
        self.set_served_certificate(serving_certificate)?;
        Ok(certificates)
    }

    /// Renews the certificates in the Secret if necessary, and returns them.
    async fn sync_secret(
        &self,
        configuration: &MutatingWebhookConfiguration,
        last_certificates: &[Certificate],
        now: u64,
    ) -> anyhow::Result<Vec<Certificate>> {
        let secret = self.secrets.get_opt(&self.name).await?;
        let stored_certificates = secret.as_ref().and_then(parse_certificates);
        // A deleted or corrupt Secret requests a new key, but other replicas still serve the old certificate.
        let current_certificates = stored_certificates.clone().unwrap_or_else(|| {
            last_certificates
                .iter()
                .map(|certificate| certificate.to_retired(now))
                .collect()
        });
        let hosts = list_service_hosts(configuration);
        let certificates = certificate::renew_certificates(&current_certificates, &hosts, now)?;
        if stored_certificates.as_ref() == Some(&certificates) {
            return Ok(certificates);
        }

        let data = Some(
            [(
                SECRET_KEY.to_owned(),
                ByteString(serde_json::to_vec(&certificates)?),
            )]
            .into(),
        );
        let params = PostParams::default();
        if let Some(secret) = secret {
            self.secrets
                .replace(&self.name, &params, &Secret { data, ..secret })
                .await?;
        } else {
            let metadata = ObjectMeta {
                name: Some(self.name.clone()),
                owner_references: configuration.owner_ref(&()).map(|owner| vec![owner]),
                ..ObjectMeta::default()
            };
            self.secrets
                .create(
                    &params,
                    &Secret {
                        metadata,
                        data,
                        ..Secret::default()
                    },
                )
                .await?;
        }
        Ok(certificates)
    }

    async fn sync_ca_bundle(
        &self,
        configuration: &MutatingWebhookConfiguration,
        certificates: &[Certificate],
    ) -> kube::Result<()> {
        let ca_bundle = Some(ByteString(
            certificate::build_ca_bundle(certificates).into_bytes(),
        ));
        let webhooks = configuration.webhooks.iter().flatten();
        let webhook_patches: Vec<_> = webhooks
            .filter(|webhook| webhook.client_config.ca_bundle != ca_bundle)
            .map(|webhook| json!({"name": webhook.name, "clientConfig": {"caBundle": ca_bundle}}))
            .collect();
        if !webhook_patches.is_empty() {
            let version = &configuration.metadata.resource_version;
            let patch = json!({"metadata": {"resourceVersion": version}, "webhooks": webhook_patches});
            let params = PatchParams {
                field_manager: Some("queueside".to_owned()),
                ..PatchParams::default()
            };
            self.webhook_configurations
                .patch(&self.name, &params, &Patch::Strategic(patch))
                .await?;
        }
        Ok(())
    }

    fn set_served_certificate(&self, certificate: &Certificate) -> anyhow::Result<()> {
        self.expiry_gauge.set(certificate.trust_until as f64);
        if self
            .served_certificate
            .borrow()
            .as_ref()
            .is_some_and(|served| served.pem == certificate.pem)
        {
            return Ok(());
        }
        let provider = CryptoProvider::get_default().context("no rustls CryptoProvider is installed")?;
        let config = ServerConfig::builder_with_provider(provider.clone())
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_single_cert(
                vec![CertificateDer::from_pem_slice(certificate.pem.as_bytes())?],
                PrivateKeyDer::from_pem_slice(certificate.key.0.as_bytes())?,
            )?;
        let acceptor = Arc::new(config).into();
        self.served_certificate.send_replace(Some(ServedCertificate {
            pem: certificate.pem.clone(),
            acceptor,
        }));
        info!(
            expires = certificate.trust_until,
            "serving a new webhook certificate"
        );
        Ok(())
    }
}

fn parse_certificates(secret: &Secret) -> Option<Vec<Certificate>> {
    serde_json::from_slice(&secret.data.as_ref()?.get(SECRET_KEY)?.0).ok()
}

/// Returns the DNS names by which the API server calls the webhooks.
fn list_service_hosts(configuration: &MutatingWebhookConfiguration) -> Vec<String> {
    let webhooks = configuration.webhooks.iter().flatten();
    let mut hosts: Vec<_> = webhooks
        .filter_map(|webhook| webhook.client_config.service.as_ref())
        .map(|service| format!("{}.{}.svc", service.name, service.namespace))
        .collect();
    hosts.dedup();
    hosts
}

/// Returns true if another replica wrote the object between this replica's read and its write.
fn is_write_conflict(error: &anyhow::Error) -> bool {
    matches!(error.downcast_ref(), Some(kube::Error::Api(status)) if status.is_conflict() || status.is_already_exists())
}
