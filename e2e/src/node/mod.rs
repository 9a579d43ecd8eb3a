//! A single-node Kubernetes cluster that runs real pods from the project's images. It requires root.

mod debian;
mod images;

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::fs;
use std::net::{Ipv4Addr, SocketAddr};
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use serde_json::Value;
use tempfile::TempDir;
use tokio::process::{ChildStdin, Command};
use tokio::sync::Mutex;

pub use self::debian::unpack_package;
pub use self::images::{SHELL_IMAGE, measure_image_sizes};
use crate::fixtures::tools::{CondaEnvironment, get_repository_root};
use crate::fixtures::{
    BrokerKind, Kubectl, Process, TestBroker, allocate_port, create_temp_directory, run_command,
};

/// The host name at which pods reach the ports of [`Node::expose_host_port`]. It resolves only through the DNS search
/// path.
pub const BROKER_HOST: &str = "broker.messaging";

/// The command that installs the chart with the node's preloaded images. Run it in the repository root.
pub const HELM_INSTALL: &str = "helm upgrade --install queueside charts/queueside --namespace queueside \
    --create-namespace --set registry=localhost,tag=dev --wait";

pub fn is_root() -> bool {
    rustix::process::geteuid().is_root()
}

pub struct Node {
    tools: Tools,
    kubectl: Kubectl,
    exposed: Mutex<BTreeSet<u16>>,
    _stdin_pipe: ChildStdin,
    _process: Process,
    directory: TempDir,
}

impl Node {
    /// Starts the node and waits until it can run pods. The operator image, the sidecar image and [`SHELL_IMAGE`] are
    /// preloaded.
    pub async fn start() -> Result<Self> {
        ensure!(is_root(), "running a node requires root");
        debian::install_node_packages().await?;
        let tools = Tools::install().await?;
        let directory = create_temp_directory("node")?;
        let programs = images::prepare_static_binaries().await?;
        images::build_image("pause", directory.path(), None).await?;

        let (process, stdin_pipe, _) = Process::spawn_piped(
            "the node",
            &mut tools.create_node_script_command("run", directory.path()),
        )?;
        let booted = process.wait_until_ready(|| async { Ok(fs::metadata(directory.path().join("ready"))?) });
        let (_, archives) = tokio::try_join!(
            booted,
            images::build_all_images(directory.path(), programs.path())
        )?;

        let kubectl = Kubectl::new(&directory.path().join("kubeconfig")).await?;
        let node = Self {
            tools,
            kubectl,
            exposed: Mutex::default(),
            _stdin_pipe: stdin_pipe,
            _process: process,
            directory,
        };
        for archive in archives {
            run_command(
                node.create_command("ctr")
                    .args(["--namespace", "k8s.io", "images", "import"])
                    .arg(archive),
                "",
            )
            .await?;
        }
        let api = node.forward_port("127.0.0.1:6443").await?.to_string();
        let node_kubeconfig = fs::read_to_string(node.kubeconfig_on_node())?;
        fs::write(node.kubeconfig(), node_kubeconfig.replace("127.0.0.1:6443", &api))?;
        Ok(node)
    }

    /// Returns the path of the administrator's kubeconfig for use outside the node.
    pub fn kubeconfig(&self) -> PathBuf {
        self.directory.path().join("kubeconfig")
    }

    pub fn kubeconfig_on_node(&self) -> PathBuf {
        self.directory.path().join("node.kubeconfig")
    }

    pub fn kubectl(&self) -> &Kubectl {
        &self.kubectl
    }

    /// Creates a shell command in the repository root whose `kubectl` and `helm` use this cluster.
    pub fn create_shell_command(&self, line: &str) -> Command {
        let mut shell = self.tools.create_shell_command(line);
        shell
            .env("KUBECONFIG", self.kubeconfig())
            .env("KUBECACHEDIR", self.directory.path().join("kubectl-cache"));
        shell
    }

    /// Creates a command that runs `program` inside the node, where pod addresses are routable and `KUBECONFIG` is
    /// set.
    pub fn create_command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = self.create_script_command("in");
        command.arg(program);
        command
    }

    /// Makes this machine's `127.0.0.1:port` reachable from pods at [`BROKER_HOST`].
    pub async fn expose_host_port(&self, port: u16) -> Result<()> {
        let mut exposed = self.exposed.lock().await;
        if exposed.insert(port) {
            run_command(self.create_script_command("expose").arg(port.to_string()), "").await?;
        }
        Ok(())
    }

    /// Returns a loopback address on this machine that forwards to `address` in the cluster.
    pub async fn forward_port(&self, address: &str) -> Result<SocketAddr> {
        let port = allocate_port()?;
        run_command(
            self.create_script_command("reach")
                .args([&port.to_string(), address]),
            "",
        )
        .await?;
        Ok((Ipv4Addr::LOCALHOST, port).into())
    }

    /// Returns [`TestBroker::build_manifests`] with addresses that pods can reach.
    pub async fn build_broker_manifests(
        &self,
        broker: &TestBroker,
        namespace: &str,
        name: &str,
    ) -> Result<Vec<Value>> {
        self.expose_host_port(broker.amqp_addr().port()).await?;
        self.expose_host_port(broker.management_addr().port()).await?;
        let mut manifests = broker.build_manifests(namespace, name)?;
        if broker.kind() == BrokerKind::Artemis {
            // By default, Jolokia accepts only a local origin.
            manifests[0]["spec"]["management"]["origin"] = "http://localhost".into();
        }
        let manifests = serde_json::to_string(&manifests)?;
        Ok(serde_json::from_str(
            &manifests.replace("://127.0.0.1:", &format!("://{BROKER_HOST}:")),
        )?)
    }

    fn create_script_command(&self, subcommand: &str) -> Command {
        self.tools
            .create_node_script_command(subcommand, self.directory.path())
    }
}

/// The conda environments with Helm, kubectl and the Kubernetes components.
pub struct Tools([CondaEnvironment; 2]);

impl Tools {
    pub async fn install() -> Result<Self> {
        Ok(Self([
            CondaEnvironment::install_named("pods").await?,
            CondaEnvironment::install_base().await?,
        ]))
    }

    /// Creates a shell command in the repository root with the tools on its `PATH`.
    pub fn create_shell_command(&self, line: &str) -> Command {
        let mut shell = self.create_command(Path::new("bash"));
        shell.args(["-o", "pipefail", "-c", line]);
        shell
    }

    fn create_node_script_command(&self, subcommand: &str, directory: &Path) -> Command {
        let mut script = self.create_command(&get_script_path("node.sh"));
        script.arg(subcommand).arg(directory);
        script
    }

    fn create_command(&self, program: &Path) -> Command {
        let mut path = self.0[0].get_bin_directory().into_os_string();
        path.extend([":".into(), self.0[1].get_search_path(), ":/usr/sbin:/sbin".into()]);
        let mut command = Command::new(program);
        command.env("PATH", path).current_dir(get_repository_root());
        command
    }
}

fn get_script_path(name: &str) -> PathBuf {
    get_repository_root().join("e2e/src/node").join(name)
}
