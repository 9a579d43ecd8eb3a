//! A broker, an API server and the installed release of the operator.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use e2e::fixtures::{
    ApiServer, BrokerKind, BrokerOptions, Operator, Process, Release, TestBroker, retry_until_ok,
};
use e2e::harness::{IntoSpec, Metrics, secs, wait_until};
use k8s_openapi::api::core::v1::Secret;
use kube::Api;
use kube::api::ListParams;
use parking_lot::Mutex;
use queueside_config::CONFIG_KEY;
use serde_json::{Value, json};

/// The operator's `--rotation-grace`.
pub const ROTATION_GRACE: Duration = secs(24);
const NAMESPACES: [&str; 3] = ["platform", "shop", "billing"];

/// The text of each Endpoint's `config.json`, by `namespace/name`.
pub type Configs = BTreeMap<String, String>;

/// The servers of one test.
pub struct Cluster {
    pub broker: TestBroker,
    api_server: ApiServer,
    secrets: Api<Secret>,
    operator: Mutex<Option<Arc<Operator>>>,
    sidecars: Mutex<Vec<(String, Arc<Process>)>>,
}

/// Builds a resource. `path` is `namespace/name`. A Queue or Topic is on the Broker `platform/main`.
pub fn build_resource(kind: &str, path: &str, spec: impl IntoSpec) -> Value {
    let (namespace, name) = path.split_once('/').unwrap_or(("default", path));
    let mut spec = spec.into_json();
    if kind != "Endpoint" {
        spec["brokerRef"] = json!({"name": "main", "namespace": "platform"});
    }
    let metadata = json!({"name": name, "namespace": namespace});
    json!({"apiVersion": "queueside.dev/v1alpha1", "kind": kind, "metadata": metadata, "spec": spec})
}

impl Cluster {
    /// Starts the servers. Artemis has its stock acceptors, which release 0.1.0 accepts.
    pub async fn start(kind: BrokerKind) -> Result<Self> {
        Release::V0_1_0.get_binary_path("queueside-operator").await?;
        let (broker, api_server) = tokio::try_join!(
            TestBroker::start_with(kind, BrokerOptions::with_stock_acceptors()),
            ApiServer::start()
        )?;
        let namespaces = NAMESPACES
            .map(|name| json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name}}));
        api_server.kubectl().apply_all(&namespaces).await?;
        let secrets = Api::all(api_server.create_client().await?);
        Ok(Self {
            broker,
            api_server,
            secrets,
            operator: Mutex::default(),
            sidecars: Mutex::default(),
        })
    }

    /// Applies the CRDs of `release` and then replaces the operator, in the same order as Helm. Returns when the new
    /// operator has reconciled the Broker, if there is one.
    pub async fn install_release(&self, release: Release) -> Result<()> {
        self.api_server.install_release_crds(release).await?;
        let previous_operator = self.operator.lock().take();
        if let Some(operator) = &previous_operator {
            operator.stop().await?;
            ensure!(
                !operator.read_log().contains("panicked at"),
                "the operator panicked"
            );
        }
        let grace = format!("{}s", ROTATION_GRACE.as_secs());
        let arguments = [
            "--installation",
            "test",
            "--resync",
            "1s",
            "--rotation-grace",
            &grace,
        ];
        let operator = Operator::start_release(release, self.api_server.kubeconfig(), &arguments).await?;
        *self.operator.lock() = Some(Arc::new(operator));
        if previous_operator.is_some() {
            self.wait_for_resyncs().await?;
        }
        Ok(())
    }

    /// Applies the Broker, its Secrets and `resources`.
    pub async fn apply_resources(&self, resources: &[Value]) -> Result<()> {
        let mut manifests = self.broker.build_manifests("platform", "main")?;
        manifests[0]["spec"]["tenants"] = json!([{"namespaceSelector": {}, "shareLogin": true}]);
        manifests.extend_from_slice(resources);
        self.api_server.kubectl().apply_all(&manifests).await?;
        Ok(())
    }

    /// Waits until the operator has completed three more batches for the Broker.
    pub async fn wait_for_resyncs(&self) -> Result<()> {
        let operator = self.operator.lock().clone().context("no operator is installed")?;
        let count_batches =
            async || Ok(Metrics(operator.scrape_metrics().await?).sum("operator_reconciles_total"));
        let initial_count = count_batches().await?;
        wait_until(count_batches, |count| *count >= initial_count + 3.0).await?;
        Ok(())
    }

    /// Returns the Ready condition of each resource that is not Ready at its current generation, by kind and path.
    async fn list_unready_conditions(&self) -> Result<BTreeMap<String, Value>> {
        let resources = self
            .api_server
            .kubectl()
            .get_json(&["qsb,qsq,qst,qse", "--all-namespaces"])
            .await?;
        let mut conditions = BTreeMap::new();
        for resource in resources["items"].as_array().context("the list has no items")? {
            let metadata = &resource["metadata"];
            let condition = &resource["status"]["conditions"][0];
            if condition["status"] != "True" || condition["observedGeneration"] != metadata["generation"] {
                let [kind, namespace, name] = [&resource["kind"], &metadata["namespace"], &metadata["name"]]
                    .map(|field| field.as_str().unwrap_or_default());
                conditions.insert(format!("{kind} {namespace}/{name}"), condition.clone());
            }
        }
        Ok(conditions)
    }

    /// Waits until every resource is Ready.
    pub async fn wait_until_all_ready(&self) -> Result<()> {
        wait_until(|| self.list_unready_conditions(), BTreeMap::is_empty).await?;
        Ok(())
    }

    /// Waits until `refused_endpoint` is not Ready, and the delivery race is the only reason why any resource is not.
    pub async fn wait_until_ready_except_delivery_race(&self, refused_endpoint: &str) -> Result<()> {
        retry_until_ok("the refusal of the delivery race", async || {
            let conditions = self.list_unready_conditions().await?;
            ensure!(
                conditions.contains_key(&format!("Endpoint {refused_endpoint}")),
                "{refused_endpoint} is Ready"
            );
            for (resource, condition) in conditions {
                let names_race = condition["message"]
                    .as_str()
                    .is_some_and(|message| message.contains("DeliveryRace"));
                ensure!(
                    condition["reason"] == "Unsafe" && names_race,
                    "{resource}: {condition}"
                );
            }
            Ok(())
        })
        .await
    }

    /// Reads the config of every Endpoint that has one.
    pub async fn read_configs(&self) -> Result<Configs> {
        let mut configs = Configs::new();
        for secret in self.secrets.list(&ListParams::default()).await? {
            let namespace = secret.metadata.namespace.unwrap_or_default();
            if let Some(endpoint) = secret
                .metadata
                .name
                .unwrap_or_default()
                .strip_prefix("queueside-")
                && let Some(config) = secret.data.unwrap_or_default().remove(CONFIG_KEY)
            {
                configs.insert(format!("{namespace}/{endpoint}"), String::from_utf8(config.0)?);
            }
        }
        Ok(configs)
    }

    /// Registers a sidecar for [`Self::format_logs`] and [`Self::check_sidecar_logs`].
    pub fn register_sidecar(&self, name: String, process: Arc<Process>) {
        self.sidecars.lock().push((name, process));
    }

    /// Returns the end of the operator's log, and each sidecar's last warnings and errors.
    pub fn format_logs(&self) -> String {
        let operator_log = self
            .operator
            .lock()
            .as_ref()
            .map(|operator| operator.read_log_tail());
        let mut text = format!("--- log of the operator\n{}\n", operator_log.unwrap_or_default());
        for (name, process) in self.sidecars.lock().iter() {
            let log = process.read_log();
            for line in log
                .lines()
                .rev()
                .filter(|line| !line.contains(r#""level":"INFO""#))
                .take(3)
            {
                text.push_str(&format!("{name}: {line}\n"));
            }
        }
        text
    }

    /// Fails if a sidecar has panicked or refused a config.
    pub fn check_sidecar_logs(&self) -> Result<()> {
        for (name, process) in self.sidecars.lock().iter() {
            let log = process.read_log();
            ensure!(!log.contains("panicked at"), "{name} panicked");
            ensure!(!log.contains("config refused"), "{name} refused a config");
        }
        Ok(())
    }
}
