//! The shared node with the chart installed, and a broker that its pods can reach.

use std::sync::Arc;

use anyhow::{Context, Result};
use e2e::fixtures::{BrokerKind, SharedFixture, TestBroker, run_command};
use e2e::node::{HELM_INSTALL, Node};
use serde_json::Value;

/// Well above the time that this node's kubelet needs to update a Secret, but short enough for a test to wait.
const ROTATION_GRACE: &str = "40s";

pub struct Cluster {
    pub node: Node,
    pub broker: Arc<TestBroker>,
    client: kube::Client,
}

impl Cluster {
    pub async fn get_shared() -> Result<Arc<Self>> {
        static CLUSTER: SharedFixture<Cluster> = SharedFixture::new();
        CLUSTER.get_or_start(Self::start).await
    }

    async fn start() -> Result<Self> {
        let (node, broker) = tokio::try_join!(Node::start(), TestBroker::get_shared(BrokerKind::RabbitMq))?;
        let config = kube::config::Kubeconfig::read_from(node.kubeconfig())?;
        let mut config = kube::Config::from_custom_kubeconfig(config, &Default::default()).await?;
        config.proxy_url = None;
        let cluster = Self {
            client: config.try_into()?,
            node,
            broker,
        };
        cluster.run_shell("kubectl create namespace queueside").await?;
        cluster
            .run_shell("kubectl label namespace queueside pod-security.kubernetes.io/enforce=restricted")
            .await?;
        cluster.install("").await?;
        Ok(cluster)
    }

    /// Runs `helm upgrade --install` with `flags`, and waits until only the new operator pods remain.
    pub async fn install(&self, flags: &str) -> Result<()> {
        let short_intervals =
            format!("--set 'operator.args={{--rotation-grace={ROTATION_GRACE},--resync=5s}}'");
        match self
            .run_shell(&format!("{HELM_INSTALL} --timeout 3m {short_intervals} {flags}"))
            .await
        {
            Ok(_) => self.wait_for_operator().await,
            Err(error) => Err(error.context(self.describe("queueside").await)),
        }
    }

    pub async fn wait_for_operator(&self) -> Result<()> {
        e2e::fixtures::retry_until_ok("two ready operator replicas and a working injector", || async {
            let pods = self.list_operator_pods().await?;
            anyhow::ensure!(pods.len() == 2 && pods.iter().all(crate::app::is_ready));
            let deployment = self
                .get("/apis/apps/v1/namespaces/queueside/deployments/queueside-operator")
                .await?;
            let arguments = deployment["spec"]["template"]["spec"]["containers"][0]["args"]
                .as_array()
                .cloned();
            let arguments = arguments.unwrap_or_default();
            let namespace = arguments
                .iter()
                .find_map(|argument| argument.as_str()?.strip_prefix("--watch-namespace="));
            self.try_injection(namespace.unwrap_or("default")).await
        })
        .await
    }

    /// Creates a labelled pod as a dry run, and fails unless the sidecar is injected.
    pub async fn try_injection(&self, namespace: &str) -> Result<()> {
        let pod = crate::app::build_pod("trial", "trial", "true");
        let request = http::Request::post(format!("/api/v1/namespaces/{namespace}/pods?dryRun=All"));
        let request = request
            .header("content-type", "application/json")
            .body(serde_json::to_vec(&pod)?)?;
        let admitted: Value = self.client.request(request).await?;
        anyhow::ensure!(
            admitted["spec"]["initContainers"][0]["name"] == "queueside",
            "the pod got no sidecar"
        );
        Ok(())
    }

    pub async fn run_shell(&self, line: &str) -> Result<String> {
        run_command(&mut self.node.create_shell_command(line), "").await
    }

    /// Sends a GET request to the API server. For polling, this is much cheaper than running kubectl.
    pub async fn get_text(&self, path: &str) -> Result<String> {
        let request = http::Request::get(path).body(Vec::new())?;
        self.client
            .request_text(request)
            .await
            .with_context(|| format!("GET {path}"))
    }

    pub async fn get(&self, path: &str) -> Result<Value> {
        Ok(serde_json::from_str(&self.get_text(path).await?)?)
    }

    pub async fn list(&self, path: &str) -> Result<Vec<Value>> {
        Ok(serde_json::from_value(self.get(path).await?["items"].take())?)
    }

    pub async fn list_operator_pods(&self) -> Result<Vec<Value>> {
        self.list("/api/v1/namespaces/queueside/pods").await
    }

    pub async fn read_operator_logs(&self) -> Result<String> {
        self.run_shell("kubectl -n queueside logs -l app.kubernetes.io/name=queueside --tail=-1")
            .await
    }

    /// Returns the pods, resources, warnings and logs of `namespace`, for a failure report.
    pub async fn describe(&self, namespace: &str) -> String {
        let script = format!(
            "exec 2>&1; kubectl -n {namespace} get pods,queueside -o wide; kubectl -n {namespace} events --types=Warning;
             for pod in $(kubectl -n {namespace} get pods -o name); do
               kubectl -n {namespace} logs $pod --all-containers --prefix --tail=12; done
             kubectl -n queueside logs -l app.kubernetes.io/name=queueside --tail=-1 | grep {namespace} | tail; true"
        );
        self.run_shell(&script)
            .await
            .unwrap_or_else(|error| format!("{error:#}"))
    }
}
