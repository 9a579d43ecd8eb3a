//! A sidecar process whose config file follows its Endpoint's Secret with a delay, as a pod's volume does.

use std::fs;
use std::ops::Deref;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use e2e::fixtures::{Process, Release, allocate_port, create_temp_directory, retry_until_ok};
use e2e::harness::{Api, ms};
use tempfile::TempDir;
use tokio::process::Command;
use tokio::task::JoinSet;
use tokio::time::sleep;

use crate::cluster::{Cluster, Configs};

const SECRET_POLL_INTERVAL: Duration = ms(500);

/// How to start a [`Pod`].
pub struct PodSpec<'a> {
    /// The Endpoint, as `namespace/name`.
    pub endpoint: &'a str,
    /// The sidecar's release.
    pub release: Release,
    /// The time from a change of the Secret to the change of the config file.
    pub config_delay: Duration,
    /// Holds the config that the pod starts with, which may be outdated.
    pub initial_configs: &'a Configs,
}

/// A running sidecar. It dereferences to its HTTP API.
pub struct Pod {
    api: Api,
    endpoint: String,
    process: Arc<Process>,
    config_path: PathBuf,
    _config_updater: JoinSet<()>,
    _directory: TempDir,
}

impl Deref for Pod {
    type Target = Api;

    fn deref(&self) -> &Api {
        &self.api
    }
}

impl Pod {
    /// Starts the sidecar, and waits until it is ready.
    pub async fn start(cluster: &Arc<Cluster>, spec: PodSpec<'_>) -> Result<Self> {
        let PodSpec {
            endpoint,
            release,
            config_delay,
            initial_configs,
        } = spec;
        let directory = create_temp_directory("pod")?;
        let config_path = directory.path().join("config.json");
        let config = initial_configs
            .get(endpoint)
            .with_context(|| format!("{endpoint} has no config"))?;
        fs::write(&config_path, config)?;

        let address = format!("127.0.0.1:{}", allocate_port()?);
        let admin_address = format!("127.0.0.1:{}", allocate_port()?);
        let mut command = Command::new(release.get_binary_path("queueside-sidecar").await?);
        command.env_clear().arg("--config").arg(&config_path);
        command
            .env("QUEUESIDE_LISTEN", &address)
            .env("QUEUESIDE_ADMIN_LISTEN", &admin_address);
        command.env("QUEUESIDE_SOCKET", directory.path().join("api.sock"));
        let process = Arc::new(Process::spawn("queueside-sidecar", &mut command)?);
        cluster.register_sidecar(format!("{endpoint} ({release:?}, {address})"), process.clone());

        let mut config_updater = JoinSet::new();
        config_updater.spawn(follow_secret(
            cluster.clone(),
            endpoint.to_owned(),
            config_path.clone(),
            config_delay,
        ));
        let admin_api = Api::from_tcp(&format!("http://{admin_address}"))?;
        process
            .wait_until_ready(|| admin_api.get("/readyz").expect_status(200))
            .await?;
        Ok(Self {
            api: Api::from_tcp(&format!("http://{address}"))?,
            endpoint: endpoint.to_owned(),
            process,
            config_path,
            _config_updater: config_updater,
            _directory: directory,
        })
    }

    /// Waits until the config file equals the Secret.
    pub async fn wait_for_config(&self, cluster: &Cluster) -> Result<()> {
        retry_until_ok("the config to reach the pod", async || {
            let configs = cluster.read_configs().await?;
            ensure!(
                configs.get(&self.endpoint) == Some(&fs::read_to_string(&self.config_path)?),
                "it is outdated"
            );
            Ok(())
        })
        .await
    }

    /// Sends SIGTERM, and fails unless the sidecar exits with status 0.
    pub async fn stop(&self) -> Result<()> {
        let status = self.process.stop().await?;
        ensure!(
            status.success(),
            "the sidecar of {} exited with {status}",
            self.endpoint
        );
        Ok(())
    }
}

async fn follow_secret(cluster: Arc<Cluster>, endpoint: String, config_path: PathBuf, delay: Duration) {
    loop {
        // Like the kubelet, retry after an error. `Pod::wait_for_config` fails if it persists.
        if let Err(error) = update_config(&cluster, &endpoint, &config_path, delay).await {
            eprintln!("cannot update the config of {endpoint}: {error:#}");
        }
        sleep(SECRET_POLL_INTERVAL).await;
    }
}

async fn update_config(cluster: &Cluster, endpoint: &str, config_path: &Path, delay: Duration) -> Result<()> {
    let config = cluster
        .read_configs()
        .await?
        .remove(endpoint)
        .context("the Secret is missing")?;
    if config != fs::read_to_string(config_path)? {
        sleep(delay).await;
        let temporary_path = config_path.with_extension("next");
        fs::write(&temporary_path, config)?;
        fs::rename(temporary_path, config_path)?;
    }
    Ok(())
}
