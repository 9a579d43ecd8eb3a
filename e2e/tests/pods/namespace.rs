//! [`TestNamespace`]: the namespace of one test. It enforces the `restricted` Pod Security level.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use anyhow::{Context, Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use e2e::fixtures::{ProtonMessage, TestBroker, retry_until_ok, run_command};
use queueside_config::{Credentials, SecretString};
use serde_json::{Value, json};

use crate::app::App;
use crate::cluster::Cluster;

pub struct TestNamespace {
    pub cluster: Arc<Cluster>,
    pub name: String,
}

pub fn build_resource(kind: &str, name: &str, spec: Value) -> Value {
    json!({"apiVersion": "queueside.dev/v1alpha1", "kind": kind, "metadata": {"name": name}, "spec": spec})
}

pub fn build_secret(name: &str, data: Value) -> Value {
    json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": name}, "stringData": data})
}

impl TestNamespace {
    pub async fn new(cluster: Arc<Cluster>) -> Result<Self> {
        static NEXT_NUMBER: AtomicU32 = AtomicU32::new(10);
        let namespace = Self {
            cluster,
            name: format!("team-{}", NEXT_NUMBER.fetch_add(1, Ordering::Relaxed)),
        };
        let labels = json!({"pod-security.kubernetes.io/enforce": "restricted"});
        let metadata = json!({"name": namespace.name, "labels": labels});
        namespace
            .apply(&[json!({"apiVersion": "v1", "kind": "Namespace", "metadata": metadata})])
            .await?;
        let account = format!("/api/v1/namespaces/{}/serviceaccounts/default", namespace.name);
        retry_until_ok("the namespace's service account", || {
            namespace.cluster.get(&account)
        })
        .await?;
        Ok(namespace)
    }

    pub async fn finish(self, result: Result<()>) -> Result<()> {
        let result = match result {
            Ok(()) => Ok(()),
            Err(error) => Err(anyhow::anyhow!(
                "{error:?}\n\n{}",
                self.cluster.describe(&self.name).await
            )),
        };
        let deletion = self
            .run_kubectl(&format!("delete namespace {} --wait=false", self.name))
            .await;
        result?;
        deletion?;
        Ok(())
    }

    /// Changes the enforced Pod Security level.
    pub async fn set_pod_security_level(&self, level: &str) -> Result<()> {
        let label = format!("pod-security.kubernetes.io/enforce={level}");
        self.run_kubectl(&format!("label --overwrite namespace {} {label}", self.name))
            .await?;
        Ok(())
    }

    /// Runs kubectl in this namespace. `line` is interpreted by a shell. The output includes warnings.
    pub async fn run_kubectl(&self, line: &str) -> Result<String> {
        self.cluster
            .run_shell(&format!("kubectl 2>&1 -n {} {line}", self.name))
            .await
    }

    pub async fn apply(&self, manifests: &[Value]) -> Result<String> {
        self.apply_with("", manifests).await
    }

    pub async fn apply_with(&self, flags: &str, manifests: &[Value]) -> Result<String> {
        let list = json!({"apiVersion": "v1", "kind": "List", "items": manifests});
        let line = format!("kubectl 2>&1 -n {} apply {flags} -f -", self.name);
        run_command(
            &mut self.cluster.node.create_shell_command(&line),
            &list.to_string(),
        )
        .await
    }

    /// Returns a Broker named `main`, followed by its Secrets.
    pub async fn build_broker_manifests(&self, broker: &TestBroker) -> Result<Vec<Value>> {
        self.cluster
            .node
            .build_broker_manifests(broker, &self.name, "main")
            .await
    }

    pub fn build_queue(&self, name: &str) -> Value {
        self.build_destination("Queue", name)
    }

    pub fn build_topic(&self, name: &str) -> Value {
        self.build_destination("Topic", name)
    }

    fn build_destination(&self, kind: &str, name: &str) -> Value {
        build_resource(
            kind,
            name,
            json!({"brokerRef": {"name": "main"}, "name": self.get_name_on_broker(name)}),
        )
    }

    pub fn get_name_on_broker(&self, queue: &str) -> String {
        format!("{}.{queue}", self.name)
    }

    /// Applies the Queues `orders` and `refunds` and the Endpoint `shop` on the shared broker, and waits until they
    /// are ready.
    pub async fn apply_shop_resources(&self, endpoint: Value) -> Result<()> {
        self.apply_shop_resources_with(self.build_broker_manifests(&self.cluster.broker).await?, endpoint)
            .await
    }

    pub async fn apply_shop_resources_with(&self, mut manifests: Vec<Value>, endpoint: Value) -> Result<()> {
        manifests.extend([
            self.build_queue("orders"),
            self.build_queue("refunds"),
            build_resource("Endpoint", "shop", endpoint),
        ]);
        self.apply(&manifests).await?;
        for (plural, name) in [("queues", "orders"), ("queues", "refunds"), ("endpoints", "shop")] {
            self.wait_for_ready(plural, name, "True").await?;
        }
        Ok(())
    }

    /// Waits until the resource's Ready condition has `status`, and returns the condition's message.
    pub async fn wait_for_ready(&self, plural: &str, name: &str, status: &str) -> Result<String> {
        let path = format!(
            "/apis/queueside.dev/v1alpha1/namespaces/{}/{plural}/{name}",
            self.name
        );
        retry_until_ok(&format!("{plural}/{name} to have Ready={status}"), || async {
            let object = self.cluster.get(&path).await?;
            let ready = find_condition(&object, "Ready");
            let is_current = ready["observedGeneration"] == object["metadata"]["generation"];
            ensure!(
                is_current && ready["status"] == status,
                "the Ready condition is {ready}"
            );
            Ok(ready["message"].as_str().unwrap_or_default().to_owned())
        })
        .await
    }

    /// Applies `pod` and waits until it is ready.
    pub async fn start_pod(&self, pod: Value) -> Result<App<'_>> {
        let app = self.get_app(pod["metadata"]["name"].as_str().context("the pod has no name")?);
        self.apply(&[pod]).await?;
        app.wait_until_ready().await?;
        Ok(app)
    }

    pub fn get_app(&self, name: &str) -> App<'_> {
        App {
            namespace: self,
            name: name.to_owned(),
        }
    }

    pub async fn list_pods(&self) -> Result<Vec<Value>> {
        self.cluster
            .list(&format!("/api/v1/namespaces/{}/pods", self.name))
            .await
    }

    /// Returns the Secret that the operator wrote for `shop`.
    pub async fn get_shop_secret(&self) -> Result<Value> {
        self.cluster
            .get(&format!(
                "/api/v1/namespaces/{}/secrets/queueside-shop",
                self.name
            ))
            .await
    }

    pub async fn get_shop_credentials(&self) -> Result<Credentials> {
        let data = &self.get_shop_secret().await?["data"];
        Ok(Credentials {
            username: decode_base64(&data["username"])?,
            password: SecretString(decode_base64(&data["password"])?),
        })
    }

    /// Receives `count` messages from the shared broker with Qpid Proton, and checks that the queue is then empty.
    pub async fn receive_exactly(&self, queue: &str, count: usize) -> Result<Vec<String>> {
        let broker = &self.cluster.broker;
        let address = broker.get_queue_address(&self.get_name_on_broker(queue));
        let messages = broker
            .connect_client()
            .await?
            .receive_exactly(&address, count)
            .await?;
        broker.wait_for_depth(&self.get_name_on_broker(queue), 0).await?;
        Ok(messages.iter().map(ProtonMessage::body_text).collect())
    }

    pub async fn publish_message(&self, queue: &str, body: &str) -> Result<()> {
        let broker = &self.cluster.broker;
        let address = broker.get_queue_address(&self.get_name_on_broker(queue));
        broker
            .connect_client()
            .await?
            .send(&address, &ProtonMessage::from_data(body))
            .await
    }
}

pub fn find_condition<'a>(object: &'a Value, name: &str) -> &'a Value {
    iter_array(&object["status"]["conditions"])
        .find(|condition| condition["type"] == name)
        .unwrap_or(&Value::Null)
}

pub fn iter_array(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

pub fn decode_base64(base64: &Value) -> Result<String> {
    Ok(String::from_utf8(
        BASE64_STANDARD.decode(base64.as_str().context("no such key")?)?,
    )?)
}

pub fn create_order_sender_spec() -> Value {
    json!({"send": [{"queue": "orders"}]})
}
