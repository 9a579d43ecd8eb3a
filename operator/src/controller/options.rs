//! The controller's command-line flags.

use std::time::Duration;

use anyhow::Context;
use k8s_openapi::api::core::v1::Namespace;
use kube::{Api, Client};
use queueside_crds::names::compute_short_hash;

use super::store::Settings;
use crate::arguments::{parse_dns_label, parse_interval};

/// The flags of `run` that configure the controller.
#[derive(clap::Args)]
#[group(id = "controller")]
pub struct Options {
    /// Watch only these namespaces [default: all]
    #[arg(
        long = "watch-namespace",
        visible_alias = "namespaces",
        env = "QUEUESIDE_NAMESPACES",
        value_name = "NAMESPACE",
        value_delimiter = ',',
        value_parser = parse_dns_label
    )]
    namespaces: Vec<String>,
    /// Part of every user's name, so that clusters can share a broker [default: derived from the cluster's id]
    #[arg(long, env = "QUEUESIDE_INSTALLATION", value_parser = parse_dns_label)]
    installation: Option<String>,
    /// How often each broker is listed, to repair drift and refresh counts
    #[arg(long = "resync", env = "QUEUESIDE_RESYNC", value_name = "DURATION", default_value = "15s", value_parser = parse_interval)]
    pub(super) resync_interval: Duration,
    /// How long the credentials and permissions of an Endpoint's previous config keep working
    #[arg(long, env = "QUEUESIDE_ROTATION_GRACE", value_name = "DURATION", default_value = "10m", value_parser = parse_interval)]
    rotation_grace: Duration,
}

impl Options {
    /// Returns the settings of the store, with the default installation name read from the cluster.
    pub(super) async fn load_settings(&self, client: &Client) -> anyhow::Result<Settings> {
        let installation = match &self.installation {
            Some(name) => name.clone(),
            None => fetch_cluster_id(client).await?,
        };
        Ok(Settings {
            installation,
            watched_namespaces: self.namespaces.clone(),
            rotation_grace: self.rotation_grace,
        })
    }
}

/// Kubernetes has no cluster id, but the namespace `kube-system` lives as long as the cluster.
async fn fetch_cluster_id(client: &Client) -> anyhow::Result<String> {
    let namespace = Api::<Namespace>::all(client.clone())
        .get_metadata("kube-system")
        .await
        .context("cannot read the namespace kube-system; set --installation to run without it")?;
    Ok(compute_short_hash(&namespace.metadata.uid.unwrap_or_default(), 4))
}
