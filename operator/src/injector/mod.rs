//! The admission webhooks, which add the sidecar to labelled pods and warn about names that do not exist.
//!
//! Every replica serves them, whether or not it is the leader. `settings` parses a pod's annotations, `resources`
//! sizes its sidecar, and `patch` builds the JSON patch. `references` lists the names in a resource, and `lookup`
//! reads from the API server. `admission` and `server` respond to it, and `certificate_manager` provides TLS.

mod admission;
mod certificate;
mod certificate_manager;
mod lookup;
mod patch;
mod quantity;
mod references;
mod resources;
mod server;
mod settings;

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;

use k8s_openapi::api::core::v1::{EnvVar, ResourceRequirements};
use kube::Client;
use serde::de::DeserializeOwned;
use tokio_util::sync::CancellationToken;

use self::admission::AdmissionHandler;
use self::certificate_manager::CertificateManager;

/// The injector's command-line flags.
#[derive(Clone, Debug, clap::Args)]
#[group(id = "injector")]
pub struct Options {
    /// Serve the injector on this address, over TLS.
    #[arg(
        long,
        env = "QUEUESIDE_WEBHOOK_LISTEN",
        value_name = "ADDR",
        requires = "sidecar_image"
    )]
    webhook_listen: Option<SocketAddr>,
    /// The MutatingWebhookConfiguration whose CA bundle the operator maintains. Its certificates are in the Secret of the same name.
    #[arg(
        long,
        env = "QUEUESIDE_WEBHOOK_NAME",
        value_name = "NAME",
        default_value = "queueside-injector"
    )]
    webhook_name: String,
    #[command(flatten)]
    sidecar: SidecarDefaults,
}

/// Settings for every injected sidecar. A pod's annotations override them.
#[derive(Clone, Debug, Default, clap::Args)]
struct SidecarDefaults {
    /// The sidecar's image.
    #[arg(
        id = "sidecar_image",
        long = "sidecar-image",
        env = "QUEUESIDE_SIDECAR_IMAGE",
        value_name = "IMAGE"
    )]
    image: Option<String>,
    /// The sidecar's image pull policy.
    #[arg(
        long = "sidecar-pull-policy",
        env = "QUEUESIDE_SIDECAR_PULL_POLICY",
        value_name = "POLICY"
    )]
    pull_policy: Option<String>,
    /// A pull Secret in the pod's namespace; may be repeated.
    #[arg(
        long = "sidecar-pull-secret",
        env = "QUEUESIDE_SIDECAR_PULL_SECRET",
        value_name = "NAME"
    )]
    pull_secrets: Vec<String>,
    /// The sidecar's resource requests and limits.
    #[arg(
        id = "sidecar_resources",
        long = "sidecar-resources",
        env = "QUEUESIDE_SIDECAR_RESOURCES"
    )]
    #[arg(value_name = "JSON", default_value = "{}", value_parser = parse_json::<ResourceRequirements>)]
    resources: ResourceRequirements,
    /// An environment variable for the sidecar, as in a container's `env`; may be repeated.
    #[arg(id = "sidecar_env", long = "sidecar-env", env = "QUEUESIDE_SIDECAR_ENV")]
    #[arg(value_name = "JSON", value_parser = parse_json::<EnvVar>)]
    env: Vec<EnvVar>,
    /// The sidecar's log level.
    #[arg(
        id = "sidecar_log_level",
        long = "sidecar-log-level",
        env = "QUEUESIDE_SIDECAR_LOG_LEVEL"
    )]
    #[arg(value_name = "LEVEL", value_parser = settings::LOG_LEVELS)]
    log_level: Option<String>,
}

fn parse_json<T: DeserializeOwned>(text: &str) -> serde_json::Result<T> {
    serde_json::from_str(text)
}

/// Serves the webhook until shortly after `stop` is cancelled. Does nothing without `--webhook-listen`.
pub async fn serve(client: Client, options: Options, stop: CancellationToken) -> anyhow::Result<()> {
    let Some(address) = options.webhook_listen else {
        return Ok(());
    };
    // Injected pods use the same address family as the operator's pod.
    let wildcard_address = if address.is_ipv4() {
        Ipv4Addr::UNSPECIFIED.into()
    } else {
        Ipv6Addr::UNSPECIFIED.into()
    };
    let admission_handler = AdmissionHandler::new(client.clone(), options.sidecar, wildcard_address)?;
    let certificate_manager = Arc::new(CertificateManager::new(client, options.webhook_name)?);
    tokio::select! {
        never = certificate_manager.run_sync_loop() => match never {},
        result = server::serve(address, certificate_manager.clone(), admission_handler, stop) => result,
    }
}
