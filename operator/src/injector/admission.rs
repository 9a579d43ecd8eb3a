//! Handles admission requests for pods, workloads and queueside's own resources.
//!
//! A pod is patched. A workload, such as a Deployment, is never modified: it gets the error or warning that its
//! pods would get, because the user who runs kubectl does not see the responses to the workload's controller.
//! A resource is never modified or rejected, because the objects that it names may be applied after it.

use std::net::IpAddr;

use k8s_openapi::api::core::v1::PodTemplateSpec;
use kube::Client;
use kube::api::DynamicObject;
use kube::core::admission::{AdmissionRequest, AdmissionResponse};
use prometheus::IntCounterVec;
use queueside_crds::key::{Kind, ObjectKey};
use queueside_crds::resource::Spec;
use serde_json::json;
use tokio::time::Instant;

use super::SidecarDefaults;
use super::lookup::{Lookup, MAX_WARNINGS};
use super::patch::{build_patch, has_sidecar};
use super::references::{Reference, check_reply_queues, list_references};
use super::resources::size_sidecar;
use super::settings::{ENDPOINT_LABEL, Settings};

/// Computes admission responses and counts their results.
pub struct AdmissionHandler {
    client: Client,
    defaults: SidecarDefaults,
    wildcard_address: IpAddr,
    injection_counter: IntCounterVec,
}

impl AdmissionHandler {
    /// Creates a handler and registers its metric. Sidecars bind their admin port to `wildcard_address`.
    pub fn new(
        client: Client,
        defaults: SidecarDefaults,
        wildcard_address: IpAddr,
    ) -> prometheus::Result<Self> {
        let injection_counter = prometheus::register_int_counter_vec!(
            "queueside_operator_injections_total",
            "Admission requests for pods, by result.",
            &["result"]
        )?;
        for result in ["injected", "unchanged", "refused"] {
            injection_counter.with_label_values(&[result]);
        }
        Ok(Self {
            client,
            defaults,
            wildcard_address,
            injection_counter,
        })
    }

    /// Returns the response to a request for a Broker, Queue, Topic or Endpoint. Reads end at `deadline`.
    pub async fn check_resource(
        &self,
        request: &AdmissionRequest<DynamicObject>,
        deadline: Instant,
    ) -> AdmissionResponse {
        let mut response = AdmissionResponse::from(request);
        let Some((key, spec)) = parse_resource(request) else {
            return response;
        };
        let lookup = Lookup::new(&self.client, &key.namespace, deadline);
        let mut warnings = lookup.check_references(list_references(&key, &spec)).await;
        if let Spec::Endpoint(spec) = &spec {
            warnings.extend(check_reply_queues(spec).take(MAX_WARNINGS - warnings.len()));
        }
        response.warnings = Some(warnings);
        response
    }

    /// Returns the response to a request for a pod or a workload. Any error denies it. Reads end at `deadline`.
    pub async fn inject_sidecar(
        &self,
        request: &AdmissionRequest<DynamicObject>,
        deadline: Instant,
    ) -> AdmissionResponse {
        let response = self
            .build_response(request, deadline)
            .await
            .unwrap_or_else(|error| AdmissionResponse::from(request).deny(error));
        if is_pod(request) && !request.dry_run {
            let result = match (response.allowed, &response.patch) {
                (false, _) => "refused",
                (true, Some(_)) => "injected",
                (true, None) => "unchanged",
            };
            self.injection_counter.with_label_values(&[result]).inc();
        }
        response
    }

    async fn build_response(
        &self,
        request: &AdmissionRequest<DynamicObject>,
        deadline: Instant,
    ) -> anyhow::Result<AdmissionResponse> {
        let mut response = AdmissionResponse::from(request);
        let pod = extract_pod_template(request, request.object.as_ref())?;
        // An update that leaves the template unchanged, such as scaling or finalizer removal, is always allowed.
        if pod == extract_pod_template(request, request.old_object.as_ref())? {
            return Ok(response);
        }
        let Some(mut settings) = Settings::from_metadata(&pod.metadata.unwrap_or_default(), &self.defaults)?
        else {
            return Ok(response);
        };
        let spec = pod.spec.unwrap_or_default();
        let namespace = request.namespace.as_deref().unwrap_or_default();
        let lookup = Lookup::new(&self.client, namespace, deadline);
        let endpoint = ObjectKey::new(Kind::Endpoint, namespace, &settings.endpoint);
        let mut operations = Vec::new();
        let mut warnings = Vec::new();
        // A template lacks the defaults that a LimitRange gives its pods, so only a pod can be sized.
        if is_pod(request) && !has_sidecar(&spec) {
            let sizing = size_sidecar(&spec, &settings, &lookup.read_policies().await)?;
            settings.resources = sizing.sidecar;
            warnings = sizing.warnings;
            if let Some(resources) = sizing.pod_level {
                operations.push(json!({"op": "replace", "path": "/spec/resources", "value": resources}));
            }
        }
        operations.extend(build_patch(
            &spec,
            settings,
            &self.defaults,
            self.wildcard_address,
        )?);
        if is_pod(request) && !operations.is_empty() {
            response = response.with_patch(serde_json::from_value(operations.into())?)?;
        }
        let reference = Reference::new(format!("label {ENDPOINT_LABEL}"), endpoint, None);
        warnings.extend(lookup.check_references(vec![reference]).await);
        response.warnings = Some(warnings);
        Ok(response)
    }
}

/// Returns `None` for a resource that is being deleted, or whose spec the API server is about to reject.
fn parse_resource(request: &AdmissionRequest<DynamicObject>) -> Option<(ObjectKey, Spec)> {
    let kind = Kind::CUSTOM
        .into_iter()
        .find(|kind| kind.name() == request.kind.kind)?;
    let object = request
        .object
        .as_ref()
        .filter(|object| object.metadata.deletion_timestamp.is_none())?;
    let key = ObjectKey::new(kind, request.namespace.as_deref()?, &request.name);
    Some((key, Spec::from_value(kind, &object.data["spec"]).ok()?))
}

fn is_pod(request: &AdmissionRequest<DynamicObject>) -> bool {
    request.kind.kind == "Pod"
}

/// Returns the metadata and spec of a pod, or the pod template of a workload.
fn extract_pod_template(
    request: &AdmissionRequest<DynamicObject>,
    object: Option<&DynamicObject>,
) -> serde_json::Result<PodTemplateSpec> {
    let Some(object) = object else {
        return Ok(PodTemplateSpec::default());
    };
    let spec = &object.data["spec"];
    match request.kind.kind.as_str() {
        "Pod" => Ok(PodTemplateSpec {
            metadata: Some(object.metadata.clone()),
            spec: serde_json::from_value(spec.clone())?,
        }),
        "CronJob" => serde_json::from_value(spec["jobTemplate"]["spec"]["template"].clone()),
        _ => serde_json::from_value(spec["template"].clone()),
    }
}
