//! A new API server, and the operations that all parts of the benchmark run on it.

use std::collections::HashSet;
use std::pin::pin;
use std::time::Duration;

use anyhow::{Context, Result};
use e2e::fixtures::{ApiServer, Operator};
use futures::{StreamExt, TryStreamExt, stream};
use kube::api::{ApiResource, DynamicObject, PostParams};
use kube::runtime::{WatchStreamExt, watcher};
use kube::{Api, Client, ResourceExt};
use queueside_crds::key::{API_VERSION, Kind};
use serde_json::{Value, json};

/// The number of requests that the operator has in flight, to a broker and to the API server.
pub const CONCURRENCY: usize = 16;
pub const NAMESPACE: &str = "default";
const READY_TIMEOUT: Duration = Duration::from_secs(3600);

pub struct Cluster {
    pub api: ApiServer,
    pub client: Client,
}

pub fn build_manifest(kind: Kind, name: &str, spec: Value) -> Value {
    json!({"apiVersion": API_VERSION, "kind": kind.name(), "metadata": {"name": name}, "spec": spec})
}

pub fn build_queue(name: &str) -> Value {
    build_manifest(Kind::Queue, name, json!({"brokerRef": {"name": "main"}}))
}

pub async fn run_concurrently<T>(
    futures: impl IntoIterator<Item = impl Future<Output = Result<T>>>,
) -> Result<()> {
    stream::iter(futures)
        .buffer_unordered(CONCURRENCY)
        .map_ok(drop)
        .try_collect()
        .await
}

impl Cluster {
    pub async fn start() -> Result<Self> {
        let api = ApiServer::start().await?;
        api.install_crds().await?;
        let cluster = Self {
            client: api.create_client().await?,
            api,
        };
        // The first use of a kind fills the API server's caches.
        for kind in Kind::CUSTOM {
            cluster
                .get_api(&kind.to_api_resource())
                .list(&Default::default())
                .await?;
        }
        Ok(cluster)
    }

    /// Starts the operator with its default settings, creates the Broker and Secrets in `manifests`, and waits until
    /// the Broker is Ready.
    pub async fn start_operator(&self, manifests: &[Value]) -> Result<Operator> {
        let operator = Operator::start(self.api.kubeconfig(), &[]).await?;
        for secret in &manifests[1..] {
            self.create(&Kind::Secret.to_api_resource(), secret).await?;
        }
        self.create_ready(&Kind::Broker.to_api_resource(), &manifests[..1])
            .await?;
        Ok(operator)
    }

    pub fn get_api(&self, kind: &ApiResource) -> Api<DynamicObject> {
        Api::namespaced_with(self.client.clone(), NAMESPACE, kind)
    }

    pub async fn create(&self, kind: &ApiResource, manifest: &Value) -> Result<DynamicObject> {
        Ok(self
            .get_api(kind)
            .create(&PostParams::default(), &serde_json::from_value(manifest.clone())?)
            .await?)
    }

    /// Creates resources of one kind, and waits until all are Ready.
    pub async fn create_ready(&self, kind: &ApiResource, manifests: &[Value]) -> Result<()> {
        let creating = run_concurrently(manifests.iter().map(|manifest| self.create(kind, manifest)));
        self.wait_until_ready(kind, manifests, creating).await
    }

    /// Runs `work`, and watches until each of `manifests` has been Ready.
    pub async fn wait_until_ready(
        &self,
        kind: &ApiResource,
        manifests: &[Value],
        work: impl Future<Output = Result<()>>,
    ) -> Result<()> {
        let mut pending_names: HashSet<&str> = manifests
            .iter()
            .filter_map(|manifest| manifest["metadata"]["name"].as_str())
            .collect();
        let objects = watcher(self.get_api(kind), watcher::Config::default())
            .default_backoff()
            .applied_objects();
        let mut objects = pin!(objects);
        let watching = async {
            while !pending_names.is_empty() {
                // The watcher restarts by itself after an error.
                let Ok(object) = objects.next().await.context("the watch has ended")? else {
                    continue;
                };
                if object.data["status"]["conditions"][0]["status"] == "True" {
                    pending_names.remove(&*object.name_any());
                }
            }
            Ok(())
        };
        let result = tokio::time::timeout(READY_TIMEOUT, async { tokio::try_join!(watching, work) });
        result
            .await
            .with_context(|| format!("not every {} became Ready", kind.kind))??;
        Ok(())
    }
}
