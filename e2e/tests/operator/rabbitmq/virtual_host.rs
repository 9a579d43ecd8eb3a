//! A virtual host of a test's own, and the `queueside-operator` commands that act on it.

use std::sync::Arc;

use e2e::fixtures::{create_temp_directory, get_binary_path};
use tempfile::TempDir;
use tokio::process::Command;

use crate::prelude::*;

/// The namespace of the Broker, and of the resources that `import` prints.
pub const NAMESPACE: &str = "company";

/// What a command did.
#[derive(Debug)]
pub struct CommandOutput {
    pub exit_code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

/// A name for a virtual host, with the manifests of a Broker `main` that refers to it.
pub struct VirtualHost {
    pub broker: Arc<TestBroker>,
    pub name: String,
    /// The Broker, followed by its Secrets.
    pub manifests: Vec<Value>,
    directory: TempDir,
}

impl VirtualHost {
    /// Chooses a name. The virtual host is not created.
    pub fn new(broker: &Arc<TestBroker>) -> Result<Self> {
        let name: String = std::iter::repeat_with(fastrand::lowercase).take(10).collect();
        let mut manifests = broker.build_manifests(NAMESPACE, "main")?;
        manifests[0]["spec"]["virtualHost"] = json!(name);
        Ok(Self {
            broker: broker.clone(),
            name,
            manifests,
            directory: create_temp_directory("virtual-host")?,
        })
    }

    /// Creates a virtual host with the objects of `definitions`, which has the format of RabbitMQ's export.
    pub async fn create(broker: &Arc<TestBroker>, definitions: &Value) -> Result<Self> {
        let host = Self::new(broker)?;
        host.send_request(Method::PUT, "vhosts/HOST", Some(json!({})))
            .await?;
        host.send_request(Method::POST, "definitions/HOST", Some(definitions.clone()))
            .await?;
        Ok(host)
    }

    /// Sends a request to the management API. `HOST` in `path` stands for the virtual host.
    pub async fn send_request(&self, method: Method, path: &str, body: Option<Value>) -> Result<Value> {
        let path = path.replace("HOST", &self.name);
        self.broker.send_rabbitmq_request(method, &path, body).await
    }

    pub async fn exists(&self) -> Result<bool> {
        Ok(!self
            .send_request(Method::GET, "vhosts/HOST", None)
            .await?
            .is_null())
    }

    pub async fn delete(&self) -> Result<()> {
        self.send_request(Method::DELETE, "vhosts/HOST", None).await?;
        Ok(())
    }

    /// Runs `queueside-operator <command>` on the Broker and on `resources`, which is YAML.
    pub async fn run_operator(&self, command: &str, resources: &str) -> Result<CommandOutput> {
        let list = json!({"apiVersion": "v1", "kind": "List", "items": self.manifests});
        std::fs::write(self.directory.path().join("broker.json"), list.to_string())?;
        std::fs::write(self.directory.path().join("resources.yaml"), resources)?;
        let output = Command::new(get_binary_path("queueside-operator").await?)
            .current_dir(&self.directory)
            .args(command.split(' '))
            .args(["-f", "broker.json", "resources.yaml"])
            .output()
            .await?;
        Ok(CommandOutput {
            exit_code: output.status.code(),
            stdout: String::from_utf8(output.stdout)?,
            stderr: String::from_utf8(output.stderr)?,
        })
    }

    /// Like [`Self::run_operator`], but fails unless the exit code is 0. For `plan`, that means no changes.
    pub async fn expect_success(&self, command: &str, resources: &str) -> Result<CommandOutput> {
        let output = self.run_operator(command, resources).await?;
        let CommandOutput {
            exit_code,
            stdout,
            stderr,
        } = &output;
        ensure!(
            *exit_code == Some(0),
            "{command} exited with {exit_code:?}:\n{stdout}{stderr}\non:\n{resources}"
        );
        Ok(output)
    }
}

/// Formats a resource of [`NAMESPACE`] as a YAML document.
pub fn format_resource(kind: &str, name: &str, spec: impl IntoSpec) -> String {
    let metadata = json!({"name": name, "namespace": NAMESPACE});
    let spec = spec.into_json();
    let resource =
        json!({"apiVersion": "queueside.dev/v1alpha1", "kind": kind, "metadata": metadata, "spec": spec});
    format!("---\n{resource}\n")
}
