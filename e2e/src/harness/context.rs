//! [`TestContext`]: the resources and processes of one test, on a broker that other tests may share.

use std::collections::BTreeMap;
use std::ops::Deref;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, bail};
use parking_lot::Mutex;
use queueside_config::{CONFIG_KEY, SidecarConfig, Terminus};
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::process::Command;
use tokio::sync::OnceCell;

use super::{SidecarBuilder, wait_until_equal};
use crate::fixtures::{
    BrokerKind, Process, ProtonClient, ProtonMessage, Release, TestBroker, create_temp_directory, run_command,
};
use crate::proxy::Proxy;

/// Converts YAML text or JSON to a resource's `spec`.
pub trait IntoSpec {
    fn into_json(self) -> Value;
}

impl IntoSpec for Value {
    fn into_json(self) -> Value {
        self
    }
}

impl IntoSpec for &str {
    /// Parses the contents of a YAML flow mapping: `"send: [{queue: orders}], pool: {idleTimeout: 1s}"`.
    fn into_json(self) -> Value {
        serde_saphyr::from_str(&format!("{{{self}}}")).unwrap_or_else(|error| panic!("{self}: {error}"))
    }
}

impl IntoSpec for String {
    fn into_json(self) -> Value {
        self.as_str().into_json()
    }
}

/// A unique namespace with the Broker `main`. Methods take resource names; the name on the broker is
/// `<namespace>.<name>`. The context's processes are killed when its last clone or sidecar is dropped.
#[derive(Clone)]
pub struct TestContext(Arc<TestContextInner>);

pub struct TestContextInner {
    pub broker: Arc<TestBroker>,
    pub namespace: String,
    /// The release of the operator and the sidecars that the context runs.
    pub release: Release,
    /// The manifests, by kind and name.
    resources: Mutex<BTreeMap<(String, String), Value>>,
    applied: tokio::sync::Mutex<String>,
    processes: Mutex<Vec<(String, Arc<Process>)>>,
    client: OnceCell<ProtonClient>,
    directory: TempDir,
}

impl Deref for TestContext {
    type Target = TestContextInner;

    fn deref(&self) -> &TestContextInner {
        &self.0
    }
}

impl TestContext {
    pub const BROKER: &str = "main";

    pub fn new(broker: Arc<TestBroker>) -> Result<Self> {
        Self::with_release(broker, Release::Current)
    }

    /// Creates a context that runs the programs of `release`.
    pub fn with_release(broker: Arc<TestBroker>, release: Release) -> Result<Self> {
        let namespace: String = std::iter::repeat_with(fastrand::lowercase).take(8).collect();
        let manifests = broker.build_manifests(&namespace, Self::BROKER)?;
        let context = Self(Arc::new(TestContextInner {
            broker,
            namespace,
            release,
            resources: Mutex::default(),
            applied: tokio::sync::Mutex::default(),
            processes: Mutex::default(),
            client: OnceCell::new(),
            directory: create_temp_directory("context")?,
        }));
        for manifest in manifests {
            context.add_manifest(manifest);
        }
        Ok(context)
    }

    pub fn broker_kind(&self) -> BrokerKind {
        self.broker.kind()
    }

    pub fn directory(&self) -> &Path {
        self.directory.path()
    }

    /// Returns the name that the Queue or Topic `name` has on the broker.
    pub fn get_name_on_broker(&self, name: &str) -> String {
        format!("{}.{name}", self.namespace)
    }

    /// Adds a resource or Secret to the namespace, replacing any with the same kind and name.
    pub fn add_manifest(&self, mut manifest: Value) {
        manifest["metadata"]["namespace"] = json!(self.namespace);
        let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
        let key = (text(&manifest["kind"]), text(&manifest["metadata"]["name"]));
        self.resources.lock().insert(key, manifest);
    }

    pub fn remove_manifest(&self, kind: &str, name: &str) {
        self.resources.lock().remove(&(kind.to_owned(), name.to_owned()));
    }

    fn declare_resource(&self, kind: &str, name: &str, spec: Value) {
        let version = "queueside.dev/v1alpha1";
        self.add_manifest(
            json!({"apiVersion": version, "kind": kind, "metadata": {"name": name}, "spec": spec}),
        );
    }

    fn declare_destination(&self, kind: &str, name: &str, mut spec: Value) {
        spec["brokerRef"] = json!({"name": Self::BROKER});
        spec["name"] = json!(self.get_name_on_broker(name));
        self.declare_resource(kind, name, spec);
    }

    pub fn declare_queue(&self, name: &str, spec: impl IntoSpec) {
        self.declare_destination("Queue", name, spec.into_json());
    }

    pub fn declare_topic(&self, name: &str, spec: impl IntoSpec) {
        self.declare_destination("Topic", name, spec.into_json());
    }

    /// Declares an Endpoint, and with default settings each undeclared Queue and Topic that it references. Await the
    /// result to start a sidecar for it.
    pub fn declare_endpoint(&self, name: &str, spec: impl IntoSpec) -> SidecarBuilder {
        let spec = spec.into_json();
        for entry in ["send", "request", "receive"]
            .iter()
            .filter_map(|verb| spec[verb].as_array())
            .flatten()
        {
            for (field, kind) in [("queue", "Queue"), ("topic", "Topic")] {
                let Some(name) = entry[field].as_str() else {
                    continue;
                };
                if !self
                    .resources
                    .lock()
                    .contains_key(&(kind.to_owned(), name.to_owned()))
                {
                    self.declare_destination(kind, name, json!({}));
                }
            }
        }
        self.declare_resource("Endpoint", name, spec);
        self.build_sidecar(name)
    }

    /// Declares the Endpoint `app`, for tests that need only one.
    pub fn declare_app(&self, spec: impl IntoSpec) -> SidecarBuilder {
        self.declare_endpoint("app", spec)
    }

    /// Returns a builder for another replica of `endpoint`.
    pub fn build_sidecar(&self, endpoint: &str) -> SidecarBuilder {
        SidecarBuilder::new(self, endpoint)
    }

    /// Sets fields of the Broker's spec. A null value removes the field.
    pub fn edit_broker(&self, fields: impl IntoSpec) {
        let mut resources = self.resources.lock();
        let broker = resources.get_mut(&("Broker".to_owned(), Self::BROKER.to_owned()));
        if let (Some(spec), Value::Object(fields)) = (
            broker.and_then(|broker| broker["spec"].as_object_mut()),
            fields.into_json(),
        ) {
            spec.extend(fields);
            spec.retain(|_, value| !value.is_null());
        }
    }

    /// Starts a proxy, and points the Broker's `urls` at it from the next `apply`.
    pub async fn start_proxy(&self) -> Result<Proxy> {
        let proxy = Proxy::start(self.broker.amqp_addr().port()).await?;
        self.edit_broker(json!({"urls": [proxy.url()]}));
        Ok(proxy)
    }

    pub fn get_manifests(&self) -> Vec<Value> {
        self.resources.lock().values().cloned().collect()
    }

    /// Runs `queueside-operator apply`, unless the manifests are unchanged since its last success. Running sidecars
    /// then reload their config. An error contains the operator's output.
    pub async fn apply(&self) -> Result<()> {
        let mut applied = self.applied.lock().await;
        let text: String = self
            .get_manifests()
            .iter()
            .map(|manifest| format!("---\n{manifest}\n"))
            .collect();
        if *applied != text {
            let file = self.write_file("manifests.yaml", &text)?;
            let mut command = Command::new(self.release.get_binary_path("queueside-operator").await?);
            command
                .env_clear()
                .args(["apply", "-f"])
                .arg(file)
                .arg("--out")
                .arg(self.directory());
            run_command(&mut command, "").await?;
            *applied = text;
        }
        Ok(())
    }

    /// Expects `apply` to fail, and returns the operator's output.
    pub async fn expect_apply_error(&self) -> Result<String> {
        match self.apply().await {
            Ok(()) => bail!("the operator accepted {}", json!(self.get_manifests())),
            Err(error) => Ok(format!("{error:#}")),
        }
    }

    /// Atomically writes a file in the context's directory.
    pub fn write_file(&self, name: &str, text: &str) -> Result<PathBuf> {
        let path = self.directory().join(name);
        replace_file(&path, text)?;
        Ok(path)
    }

    pub fn get_config_path(&self, endpoint: &str) -> PathBuf {
        self.directory()
            .join(&self.namespace)
            .join(endpoint)
            .join(CONFIG_KEY)
    }

    pub fn read_config(&self, endpoint: &str) -> Result<SidecarConfig> {
        let path = self.get_config_path(endpoint);
        Ok(serde_json::from_slice(
            &std::fs::read(&path).with_context(|| path.display().to_string())?,
        )?)
    }

    pub fn edit_config(&self, endpoint: &str, edit: impl FnOnce(&mut SidecarConfig)) -> Result<()> {
        let mut config = self.read_config(endpoint)?;
        edit(&mut config);
        replace_file(&self.get_config_path(endpoint), &serde_json::to_string(&config)?)
    }

    /// Spawns a process that is killed with the context, and whose log is included in [`Self::format_logs`].
    pub fn spawn_process(&self, name: &str, command: &mut Command) -> Result<Arc<Process>> {
        let process = Arc::new(Process::spawn(name, command)?);
        self.processes.lock().push((name.to_owned(), process.clone()));
        Ok(process)
    }

    /// Formats the end of the logs of the last four processes, for a failure report.
    pub fn format_logs(&self) -> String {
        let processes = self.processes.lock();
        let latest = &processes[processes.len().saturating_sub(4)..];
        latest
            .iter()
            .map(|(name, process)| format!("--- log of {name}\n{}\n", process.read_log_tail()))
            .collect()
    }

    /// Fails if any process has logged a panic, even in a task that was never joined.
    pub fn ensure_no_panic(&self) -> Result<()> {
        match self
            .processes
            .lock()
            .iter()
            .find(|(_, process)| process.read_log().contains("panicked at"))
        {
            Some((name, _)) => bail!("{name} panicked"),
            None => Ok(()),
        }
    }
}

/// Methods that access the broker directly, through Qpid Proton or the management API.
impl TestContext {
    /// Returns the administrator's connection, which is opened on first use and is not reopened after a broker
    /// restart.
    pub async fn get_client(&self) -> Result<&ProtonClient> {
        self.client.get_or_try_init(|| self.broker.connect_client()).await
    }

    pub fn get_queue_address(&self, queue: &str) -> Terminus {
        self.broker.get_queue_address(&self.get_name_on_broker(queue))
    }

    pub async fn publish_message(&self, queue: &str, message: ProtonMessage) -> Result<()> {
        self.get_client()
            .await?
            .send(&self.get_queue_address(queue), &message)
            .await
    }

    /// Publishes a text message for each of `bodies`.
    pub async fn publish_messages(
        &self,
        queue: &str,
        bodies: impl IntoIterator<Item = impl ToString>,
    ) -> Result<()> {
        let messages: Vec<_> = bodies
            .into_iter()
            .map(|body| ProtonMessage::from_text(&body.to_string()))
            .collect();
        self.get_client()
            .await?
            .send_all(&self.get_queue_address(queue), &messages)
            .await
    }

    /// Receives the next message, or fails after a timeout.
    pub async fn receive_message(&self, queue: &str) -> Result<ProtonMessage> {
        self.get_client()
            .await?
            .receive(&self.get_queue_address(queue))
            .await
    }

    /// Receives all messages that are ready now, and returns their bodies.
    pub async fn drain_queue(&self, queue: &str) -> Result<Vec<String>> {
        let count = self.get_depth(queue).await?.try_into()?;
        let messages = self
            .get_client()
            .await?
            .receive_exactly(&self.get_queue_address(queue), count)
            .await?;
        Ok(messages.iter().map(ProtonMessage::body_text).collect())
    }

    /// Returns the number of ready messages, which excludes unacknowledged deliveries.
    pub async fn get_depth(&self, queue: &str) -> Result<u64> {
        self.broker.get_depth(&self.get_name_on_broker(queue)).await
    }

    pub async fn get_consumer_count(&self, queue: &str) -> Result<u64> {
        self.broker
            .get_consumer_count(&self.get_name_on_broker(queue))
            .await
    }

    /// Waits until `queue` has `depth` ready messages.
    #[track_caller]
    pub fn wait_for_depth(&self, queue: &str, depth: u64) -> impl Future<Output = Result<u64>> {
        wait_until_equal(depth, move || self.get_depth(queue))
    }

    /// Waits until `queue` has no consumer, and therefore no unacknowledged delivery, and has `depth` messages.
    #[track_caller]
    pub fn assert_remaining_messages(
        &self,
        queue: &str,
        depth: u64,
    ) -> impl Future<Output = Result<(u64, u64)>> {
        wait_until_equal((0, depth), move || async move {
            Ok((
                self.get_consumer_count(queue).await?,
                self.get_depth(queue).await?,
            ))
        })
    }
}

pub(super) fn replace_file(path: &Path, text: &str) -> Result<()> {
    let temporary_path = path.with_extension("next");
    std::fs::write(&temporary_path, text)?;
    Ok(std::fs::rename(temporary_path, path)?)
}
