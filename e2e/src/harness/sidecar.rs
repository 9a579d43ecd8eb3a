//! Runs the sidecar binary as a child process.

use std::ffi::{OsStr, OsString};
use std::ops::Deref;
use std::panic::Location;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use futures::FutureExt;
use futures::future::BoxFuture;
use queueside_config::SidecarConfig;
use serde_json::Value;
use tokio::process::Command;

use super::context::replace_file;
use super::grpc::{self, GrpcClient};
use super::{Api, Metrics, TestContext, wait_until, with_timeout};
use crate::fixtures::{CGROUP_ROOT, MemoryCgroup, Process, allocate_port};

/// A sidecar that is not started yet. Awaiting it applies the context, starts the sidecar and waits until it is
/// ready.
#[derive(Clone)]
#[must_use]
pub struct SidecarBuilder {
    context: TestContext,
    endpoint: String,
    /// Default: the sidecar of the context's release.
    program: Option<PathBuf>,
    source: Vec<OsString>,
    arguments: Vec<OsString>,
    variables: Vec<(String, String)>,
    memory_limit_bytes: Option<usize>,
}

impl SidecarBuilder {
    pub(super) fn new(context: &TestContext, endpoint: &str) -> Self {
        let source = vec!["--config".into(), context.get_config_path(endpoint).into()];
        let context = context.clone();
        let endpoint = endpoint.to_owned();
        Self {
            context,
            endpoint,
            program: None,
            source,
            arguments: Vec::new(),
            variables: Vec::new(),
            memory_limit_bytes: None,
        }
    }

    pub fn arg(mut self, flag: &str, value: impl AsRef<OsStr>) -> Self {
        self.arguments.extend([flag.into(), value.as_ref().to_owned()]);
        self
    }

    pub fn env(mut self, name: &str, value: impl ToString) -> Self {
        self.variables.push((name.to_owned(), value.to_string()));
        self
    }

    /// Runs the sidecar in a cgroup with this memory limit, which it must find by itself. It requires root.
    pub fn with_memory_limit(mut self, limit_bytes: usize) -> Self {
        self.memory_limit_bytes = Some(limit_bytes);
        self.env("QUEUESIDE_CGROUP_ROOT", CGROUP_ROOT)
    }

    /// Runs `program` instead of the sidecar of the context's release.
    pub fn with_program(mut self, program: PathBuf) -> Self {
        self.program = Some(program);
        self
    }

    /// Uses `--manifests file` instead of the config that the operator wrote.
    pub fn with_manifests(self, file: &Path) -> Self {
        Self {
            source: vec!["--manifests".into(), file.into()],
            ..self
        }
    }

    /// Starts the sidecar and waits for `/healthz`, which does not require a broker connection.
    pub async fn start_until_healthy(self) -> Result<Sidecar> {
        let sidecar = self.spawn().await?;
        sidecar
            .process
            .wait_until_ready(|| sidecar.admin.get("/healthz").expect_status(200))
            .await?;
        Ok(sidecar)
    }

    /// Expects the sidecar to exit with an error other than a panic, and returns its output.
    pub async fn expect_startup_error(self) -> Result<String> {
        let process = self.spawn().await?.process;
        let status = with_timeout(process.wait()).await??;
        ensure!(
            status.code().is_some_and(|code| code != 0 && code != 101),
            "expected a startup error, but the sidecar exited with {status}"
        );
        Ok(process.read_log())
    }

    /// Starts the sidecar without waiting for it.
    pub async fn spawn(self) -> Result<Sidecar> {
        self.context.apply().await?;
        self.spawn_on_ports(allocate_port()?, allocate_port()?).await
    }

    async fn spawn_on_ports(self, port: u16, admin_port: u16) -> Result<Sidecar> {
        let socket = self.context.directory().join(format!("{port}.sock"));
        let program = match &self.program {
            Some(program) => program.clone(),
            None => self.context.release.get_binary_path("queueside-sidecar").await?,
        };
        let cgroup = self
            .memory_limit_bytes
            .map(MemoryCgroup::create)
            .transpose()?
            .map(Arc::new);
        let mut command = match &cgroup {
            Some(cgroup) => cgroup.create_command(program),
            None => Command::new(program),
        };
        // The defaults are environment variables, so that a test's flags override them. No variable is inherited.
        command
            .env_clear()
            .env("QUEUESIDE_SOCKET", &socket)
            .env("QUEUESIDE_CGROUP_ROOT", self.context.directory());
        command.env("QUEUESIDE_LISTEN", format!("127.0.0.1:{port}"));
        command.env("QUEUESIDE_ADMIN_LISTEN", format!("127.0.0.1:{admin_port}"));
        command
            .args(&self.source)
            .args(&self.arguments)
            .envs(self.variables.iter().cloned());
        let process = self.context.spawn_process(&self.endpoint, &mut command)?;
        let url = format!("http://127.0.0.1:{port}");
        let api = Api::from_tcp(&url)?;
        let admin = Api::from_tcp(&format!("http://127.0.0.1:{admin_port}"))?;
        Ok(Sidecar {
            api,
            admin,
            process,
            cgroup,
            url,
            socket,
            port,
            admin_port,
            builder: self,
        })
    }
}

impl IntoFuture for SidecarBuilder {
    type Output = Result<Sidecar>;
    type IntoFuture = BoxFuture<'static, Result<Sidecar>>;

    fn into_future(self) -> Self::IntoFuture {
        async move {
            let sidecar = self.spawn().await?;
            sidecar.wait_until_ready().await?;
            Ok(sidecar)
        }
        .boxed()
    }
}

/// A sidecar that runs until it is stopped or its context is dropped. It dereferences to its [`Api`] over TCP.
#[derive(Clone)]
pub struct Sidecar {
    api: Api,
    pub admin: Api,
    pub process: Arc<Process>,
    pub cgroup: Option<Arc<MemoryCgroup>>,
    pub url: String,
    pub socket: PathBuf,
    port: u16,
    admin_port: u16,
    builder: SidecarBuilder,
}

impl Deref for Sidecar {
    type Target = Api;

    fn deref(&self) -> &Api {
        &self.api
    }
}

impl Sidecar {
    pub async fn connect_grpc(&self) -> Result<GrpcClient> {
        grpc::connect(&self.url).await
    }

    pub async fn wait_until_ready(&self) -> Result<()> {
        tokio::select! {
            ready = wait_until(|| self.admin.get("/readyz").into_future(), |response| response.status == 200) => {
                ready.map(drop).with_context(|| self.process.read_log_tail())
            }
            _ = self.process.wait() => self.process.ensure_running(),
        }
    }

    /// Sends SIGTERM, and fails unless the sidecar exits with status 0.
    pub async fn stop(&self) -> Result<()> {
        let status = self.process.stop().await?;
        ensure!(status.success(), "the sidecar exited with {status}");
        Ok(())
    }

    pub async fn kill(&self) -> Result<()> {
        self.process.kill().await
    }

    /// Starts a new process at the same addresses without waiting for it. The current process must have exited.
    pub async fn respawn(&self) -> Result<Self> {
        self.builder
            .clone()
            .spawn_on_ports(self.port, self.admin_port)
            .await
    }

    /// Kills the process, starts a new one at the same addresses and waits until it is ready.
    pub async fn crash_and_restart(&self) -> Result<Self> {
        self.kill().await?;
        let restarted = self.respawn().await?;
        restarted.wait_until_ready().await?;
        Ok(restarted)
    }

    pub async fn scrape_metrics(&self) -> Result<Metrics> {
        Ok(Metrics(
            self.admin.get("/metrics").expect_status(200).await?.text(),
        ))
    }

    /// See [`Metrics::sum`].
    pub async fn get_metric(&self, selector: &str) -> Result<u64> {
        Ok(self.scrape_metrics().await?.sum(selector) as u64)
    }

    /// Waits until the sum of the series that match `selector` is `expected`.
    #[track_caller]
    pub fn wait_for_metric(&self, selector: &str, expected: u64) -> impl Future<Output = Result<u64>> {
        let location = Location::caller();
        async move {
            let reached = wait_until(|| self.get_metric(selector), |actual| *actual == expected).await;
            reached.with_context(|| format!("{location}: {selector} should be {expected}"))
        }
    }

    /// Returns the Broker's entry in `GET /v1/pools`.
    pub async fn get_pool_status(&self) -> Result<Value> {
        Ok(self.get("/v1/pools").expect_json().await?[TestContext::BROKER].take())
    }

    /// Parses the complete lines of the log. Fails if a line is not JSON.
    pub fn read_logs(&self) -> Result<Vec<Value>> {
        let log = self.process.read_log();
        let complete_lines = log.split_inclusive('\n').filter(|line| line.ends_with('\n'));
        complete_lines
            .map(|line| {
                line.parse()
                    .with_context(|| format!("a log line is not JSON: {line}"))
            })
            .collect()
    }

    /// Counts the log lines whose `message` field is `message`.
    pub async fn count_log_lines(&self, message: &str) -> Result<usize> {
        Ok(self
            .read_logs()?
            .iter()
            .filter(|line| line["message"] == message)
            .count())
    }

    pub fn read_config(&self) -> Result<SidecarConfig> {
        self.builder.context.read_config(&self.builder.endpoint)
    }

    /// Replaces the config file atomically, as the kubelet does.
    pub fn write_config(&self, text: &str) -> Result<()> {
        replace_file(
            &self.builder.context.get_config_path(&self.builder.endpoint),
            text,
        )
    }

    /// Changes the config file, and waits until the sidecar has loaded it.
    pub async fn reconfigure(&self, edit: impl FnOnce(&mut SidecarConfig)) -> Result<()> {
        let get_load_count = || self.get_metric("config_loads_total result=ok");
        let initial_count = get_load_count().await?;
        self.builder.context.edit_config(&self.builder.endpoint, edit)?;
        wait_until(get_load_count, |load_count| *load_count > initial_count).await?;
        Ok(())
    }

    /// Returns the prefix of the Endpoint's container ids, which identifies its connections on the broker.
    pub fn get_container_prefix(&self) -> Result<String> {
        let broker = self
            .read_config()?
            .brokers
            .into_values()
            .next()
            .context("the config has no broker")?;
        Ok(broker.container_prefix)
    }

    /// Returns the number of connections that the broker reports for all replicas of the Endpoint.
    pub async fn count_broker_connections(&self) -> Result<usize> {
        Ok(self
            .builder
            .context
            .broker
            .list_connections_by_owner(&self.get_container_prefix()?)
            .await?
            .len())
    }

    pub async fn count_broker_sessions(&self) -> Result<u64> {
        self.builder
            .context
            .broker
            .count_sessions_by_owner(&self.get_container_prefix()?)
            .await
    }

    pub async fn list_broker_reply_queues(&self) -> Result<Vec<String>> {
        self.builder
            .context
            .broker
            .list_temporary_queues_by_owner(&self.get_container_prefix()?)
            .await
    }
}
