//! Runs RabbitMQ's messaging-topology-operator on the same objects, for comparison.

use std::path::PathBuf;

use anyhow::Result;
use e2e::fixtures::{Process, TestBroker};
use kube::api::{ApiResource, GroupVersionKind};
use queueside_crds::key::Kind;
use serde_json::{Value, json};
use tokio::process::Command;

use crate::baseline::Object;
use crate::cluster::{Cluster, NAMESPACE};

pub struct Peer {
    pub binary: PathBuf,
    pub crds: PathBuf,
}

impl Peer {
    /// Starts the operator and waits until it has created the dead-letter exchange.
    pub async fn start(&self, cluster: &Cluster, broker: &TestBroker, workers: usize) -> Result<Process> {
        let kubectl = cluster.api.kubectl();
        kubectl
            .run(&["apply", "--server-side", "-f", &self.crds.to_string_lossy()])
            .await?;
        e2e::fixtures::retry_until_ok("the topology operator's CRDs", || {
            kubectl.run(&["wait", "--for=condition=Established", "crd", "--all"])
        })
        .await?;
        let mut credentials = json!(broker.admin_credentials());
        credentials["uri"] = broker.management_url().into();
        // That operator reads only Secrets with this label.
        let metadata = json!({"name": "broker", "labels": {"rabbitmq.com/topology-operator": "true"}});
        cluster
            .create(
                &Kind::Secret.to_api_resource(),
                &json!({"metadata": metadata, "stringData": credentials}),
            )
            .await?;

        let mut command = Command::new(&self.binary);
        command
            .arg("--health-probe-bind-address=0")
            .env("KUBECONFIG", cluster.api.kubeconfig());
        command
            .env("OPERATOR_NAMESPACE", NAMESPACE)
            .env("ENABLE_WEBHOOKS", "false")
            .env("NO_PROXY", "127.0.0.1");
        let process = Process::spawn(
            "topology-operator",
            command.env("MAX_CONCURRENT_RECONCILES", workers.to_string()),
        )?;
        let shared = [crate::baseline::build_dead_letter_exchange()];
        tokio::select! {
            result = create_objects(cluster, &shared, "shared") => result?,
            _ = process.wait() => process.ensure_running()?,
        }
        Ok(process)
    }
}

/// Creates a resource for each of `objects`. Bindings are last, so that none fails and backs off.
pub async fn create_objects(cluster: &Cluster, objects: &[Object], prefix: &str) -> Result<()> {
    let manifests = Vec::from_iter(
        objects
            .iter()
            .zip(0..)
            .map(|(object, number)| build_topology_manifest(object, &format!("{prefix}-{number}"))),
    );
    let create_all = async |kind: &str| {
        let resource = ApiResource::from_gvk(&GroupVersionKind::gvk("rabbitmq.com", "v1beta1", kind));
        let manifests_of_kind = Vec::from_iter(
            manifests
                .iter()
                .filter(|manifest| manifest["kind"] == kind)
                .cloned(),
        );
        cluster.create_ready(&resource, &manifests_of_kind).await
    };
    tokio::try_join!(create_all("Queue"), create_all("Exchange"))?;
    create_all("Binding").await
}

fn build_topology_manifest(object: &Object, name: &str) -> Value {
    let (kind, mut spec) = match object {
        Object::Queue { name, arguments } => (
            "Queue",
            json!({"name": name, "durable": true, "arguments": arguments}),
        ),
        Object::Exchange { name, kind } => ("Exchange", json!({"name": name, "durable": true, "type": kind})),
        Object::Binding { exchange, queue, key } => (
            "Binding",
            json!({"source": exchange, "destination": queue, "destinationType": "queue", "routingKey": key}),
        ),
    };
    spec["rabbitmqClusterReference"] = json!({"connectionSecret": {"name": "broker"}});
    json!({"apiVersion": "rabbitmq.com/v1beta1", "kind": kind, "metadata": {"name": name}, "spec": spec})
}
