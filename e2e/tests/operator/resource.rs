//! Applies and reads namespaces and resources on the API server, as a user would.

use std::panic::Location;

use e2e::fixtures::retry_until_ok;
use futures::{StreamExt, TryStreamExt, stream};
use k8s_openapi::api::core::v1::{self as core, Secret};
use kube::api::{DeleteParams, DynamicObject, ListParams, Patch, PatchParams};
use kube::{Api, Client};
use queueside_config::SidecarConfig;
use queueside_crds::key::{API_VERSION, Kind};

use crate::prelude::*;

#[derive(Clone)]
pub struct Namespace {
    pub name: String,
    client: Client,
    /// The namespace of the Broker `main`.
    platform: String,
}

fn create_apply_params() -> PatchParams {
    PatchParams::apply("test").force().validation_strict()
}

impl Namespace {
    pub async fn create(client: &Client, name: String, platform: &str) -> Result<Self> {
        let namespace = Self {
            name,
            client: client.clone(),
            platform: platform.to_owned(),
        };
        namespace.set_labels(json!({})).await?;
        Ok(namespace)
    }

    fn get_namespace_api(&self) -> Api<core::Namespace> {
        Api::all(self.client.clone())
    }

    /// Replaces the namespace's labels.
    pub async fn set_labels(&self, labels: Value) -> Result<()> {
        let manifest = json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": self.name, "labels": labels}});
        self.get_namespace_api()
            .patch(&self.name, &create_apply_params(), &Patch::Apply(manifest))
            .await?;
        Ok(())
    }

    /// Deletes the namespace and waits until it no longer exists.
    pub async fn delete(&self) -> Result<()> {
        let api = self.get_namespace_api();
        api.delete(&self.name, &DeleteParams::default()).await?;
        wait_until(async || Ok(api.get_opt(&self.name).await?), Option::is_none).await?;
        Ok(())
    }

    /// Returns the name that this tenant's Queue or Topic `name` has on the broker.
    pub fn get_name_on_broker(&self, name: &str) -> String {
        format!("{}.{name}", self.name)
    }

    fn get_api(&self, kind: &str) -> Api<DynamicObject> {
        let kind = Kind::CUSTOM
            .into_iter()
            .find(|candidate| candidate.name() == kind)
            .unwrap_or(Kind::Secret);
        Api::namespaced_with(self.client.clone(), &self.name, &kind.to_api_resource())
    }

    pub fn get_resource(&self, kind: &str, name: &str) -> Resource {
        Resource {
            namespace: self.clone(),
            kind: kind.to_owned(),
            name: name.to_owned(),
        }
    }

    /// Builds a manifest. A Queue or Topic references the Broker `main` unless `spec` names another.
    pub fn build_manifest(&self, kind: &str, name: &str, spec: impl IntoSpec) -> Value {
        let mut spec = spec.into_json();
        if matches!(kind, "Queue" | "Topic") {
            let broker = spec["brokerRef"]["name"].as_str().unwrap_or("main").to_owned();
            spec["brokerRef"] = json!({"name": broker, "namespace": self.platform});
        }
        let metadata = json!({"name": name, "namespace": self.name});
        json!({"apiVersion": API_VERSION, "kind": kind, "metadata": metadata, "spec": spec})
    }

    pub async fn apply(&self, manifest: &Value) -> Result<Resource> {
        let names = manifest["kind"]
            .as_str()
            .zip(manifest["metadata"]["name"].as_str());
        let (kind, name) = names.context("the manifest has no kind or name")?;
        self.get_api(kind)
            .patch(name, &create_apply_params(), &Patch::Apply(manifest))
            .await?;
        Ok(self.get_resource(kind, name))
    }

    /// Fails if the API server would reject `manifest`.
    pub async fn dry_run(&self, manifest: &Value) -> Result<(), kube::Error> {
        let api = self.get_api(manifest["kind"].as_str().unwrap_or_default());
        let name = manifest["metadata"]["name"].as_str().unwrap_or_default();
        api.patch(name, &create_apply_params().dry_run(), &Patch::Apply(manifest))
            .await?;
        Ok(())
    }

    pub async fn apply_all(&self, manifests: &[Value]) -> Result<Vec<Resource>> {
        stream::iter(manifests)
            .map(|manifest| self.apply(manifest))
            .buffered(8)
            .try_collect()
            .await
    }

    pub async fn apply_queue(&self, name: &str, spec: impl IntoSpec) -> Result<Resource> {
        self.apply(&self.build_manifest("Queue", name, spec)).await
    }

    pub async fn apply_topic(&self, name: &str, spec: impl IntoSpec) -> Result<Resource> {
        self.apply(&self.build_manifest("Topic", name, spec)).await
    }

    pub async fn apply_endpoint(&self, name: &str, spec: impl IntoSpec) -> Result<Resource> {
        self.apply(&self.build_manifest("Endpoint", name, spec)).await
    }

    /// Applies an Endpoint, and waits until it is Ready.
    pub async fn apply_ready_endpoint(&self, name: &str, spec: impl IntoSpec) -> Result<Resource> {
        self.apply_endpoint(name, spec).await?.wait_until_ready().await
    }

    pub async fn apply_secret(&self, name: &str, data: Value) -> Result<Resource> {
        self.apply(
            &json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": name}, "stringData": data}),
        )
        .await
    }

    pub async fn list_objects(&self, kind: &str) -> Result<Vec<Value>> {
        Ok(self
            .get_api(kind)
            .list(&ListParams::default())
            .await?
            .iter()
            .map(|object| json!(object))
            .collect())
    }

    /// Waits until exactly `count` resources of `kind` have `reason`.
    pub async fn wait_for_reason_count(&self, kind: &str, reason: &str, count: usize) -> Result<()> {
        let count_matching = async || {
            Ok(self
                .list_objects(kind)
                .await?
                .iter()
                .filter(|object| has_reason(object, reason))
                .count())
        };
        wait_until_equal(count, count_matching)
            .await
            .with_context(|| format!("{kind}s with the reason {reason}"))?;
        Ok(())
    }

    pub async fn list_events(&self) -> Result<Vec<core::Event>> {
        Ok(Api::namespaced(self.client.clone(), &self.name)
            .list(&ListParams::default())
            .await?
            .items)
    }
}

/// Returns true if the Ready condition has `reason` at the current generation, which is how GitOps tools read it.
pub fn has_reason(object: &Value, reason: &str) -> bool {
    let generation = &object["metadata"]["generation"];
    let status = &object["status"];
    let condition = &status["conditions"][0];
    [&status["observedGeneration"], &condition["observedGeneration"]] == [generation; 2]
        && condition["reason"] == reason
        && (condition["status"] == "True") == (reason == "Ready")
}

#[derive(Clone)]
pub struct Resource {
    namespace: Namespace,
    kind: String,
    pub name: String,
}

impl Resource {
    fn get_api(&self) -> Api<DynamicObject> {
        self.namespace.get_api(&self.kind)
    }

    /// Returns the object, or `Null` if it does not exist.
    pub async fn get_object(&self) -> Result<Value> {
        Ok(json!(self.get_api().get_opt(&self.name).await?))
    }

    pub async fn get_status_field(&self, field: &str) -> Result<Value> {
        Ok(self.get_object().await?["status"][field].take())
    }

    #[track_caller]
    pub fn wait_until_ready(&self) -> impl Future<Output = Result<Self>> {
        let wait = self.wait_for_reason("Ready");
        async { wait.await.map(|_| self.clone()) }
    }

    /// Waits until the Ready condition has `reason`, and returns its message.
    #[track_caller]
    pub fn wait_for_reason(&self, reason: &'static str) -> impl Future<Output = Result<String>> {
        let description = format!(
            "{} {} to have the reason {reason} at {}",
            self.kind,
            self.name,
            Location::caller()
        );
        let check = async move || {
            let object = self.get_object().await?;
            ensure!(has_reason(&object, reason), "the status is {}", object["status"]);
            Ok(object["status"]["conditions"][0]["message"]
                .as_str()
                .unwrap_or_default()
                .to_owned())
        };
        async move { retry_until_ok(&description, check).await }
    }

    /// Replaces the spec.
    pub async fn replace_spec(&self, spec: impl IntoSpec) -> Result<Self> {
        self.namespace
            .apply(&self.namespace.build_manifest(&self.kind, &self.name, spec))
            .await
    }

    pub async fn merge_patch(&self, patch: impl IntoSpec) -> Result<()> {
        self.get_api()
            .patch(
                &self.name,
                &PatchParams::default(),
                &Patch::Merge(patch.into_json()),
            )
            .await?;
        Ok(())
    }

    pub async fn annotate(&self, name: &str, value: &str) -> Result<()> {
        self.merge_patch(json!({"metadata": {"annotations": {name: value}}}))
            .await
    }

    pub async fn begin_deletion(&self) -> Result<()> {
        self.get_api()
            .delete(&self.name, &DeleteParams::default())
            .await?;
        Ok(())
    }

    pub async fn wait_until_deleted(&self) -> Result<()> {
        wait_until_equal(Value::Null, || self.get_object()).await?;
        Ok(())
    }

    pub async fn delete(&self) -> Result<()> {
        self.begin_deletion().await?;
        self.wait_until_deleted().await
    }

    /// Returns the messages of this resource's Events that have `reason`.
    pub async fn list_event_messages(&self, reason: &str) -> Result<Vec<String>> {
        let mut events = self.namespace.list_events().await?;
        events.retain(|event| {
            let object = &event.involved_object;
            [&object.kind, &object.name, &event.reason].map(Option::as_deref)
                == [&*self.kind, &self.name, reason].map(Some)
        });
        Ok(events.into_iter().filter_map(|event| event.message).collect())
    }

    pub async fn wait_for_event(&self, reason: &str) -> Result<String> {
        let messages = wait_until(|| self.list_event_messages(reason), |events| !events.is_empty()).await;
        Ok(messages
            .with_context(|| format!("no Event {reason} on {}", self.name))?
            .join("\n"))
    }

    /// Returns the Secret of this Endpoint.
    pub fn get_config_secret(&self) -> Self {
        self.namespace
            .get_resource("Secret", &format!("queueside-{}", self.name))
    }

    /// Returns the value of `key` in this Endpoint's Secret.
    pub async fn read_secret_value(&self, key: &str) -> Result<String> {
        let secret: Secret = serde_json::from_value(self.get_config_secret().get_object().await?)
            .context("the Secret does not exist")?;
        let value = secret
            .data
            .and_then(|mut data| data.remove(key))
            .with_context(|| format!("the Secret has no key {key}"))?;
        Ok(String::from_utf8(value.0)?)
    }

    pub async fn read_config(&self) -> Result<SidecarConfig> {
        Ok(serde_json::from_str(
            &self.read_secret_value("config.json").await?,
        )?)
    }

    pub async fn read_credentials(&self) -> Result<Credentials> {
        self.read_config()
            .await?
            .brokers
            .remove("main")
            .and_then(|broker| broker.login)
            .context("the config has no credentials for the Broker main")
    }

    /// Returns the terminus to which this Endpoint's sidecar sends `name`.
    pub async fn get_send_target(&self, name: &str) -> Result<queueside_config::Terminus> {
        Ok(self
            .read_config()
            .await?
            .send
            .remove(name)
            .context("the config has no such send entry")?
            .destination
            .terminus)
    }

    pub async fn get_receive_source(&self, name: &str) -> Result<queueside_config::Terminus> {
        Ok(self
            .read_config()
            .await?
            .receive
            .remove(name)
            .context("the config has no such receive entry")?
            .destination
            .terminus)
    }

    /// Returns the queue of this Endpoint's first subscription.
    pub async fn get_subscription_queue(&self) -> Result<String> {
        Ok(self.get_status_field("subscriptions").await?[0]["queue"]
            .as_str()
            .context("the status lists no subscription")?
            .to_owned())
    }
}
