//! The calls to the API server that carry out one [`ApiWrite`].
//!
//! The parts are written in order, and the first failure stops the rest: the finalizer must exist before
//! anything depends on it, and the Secret before the status says Ready.

use std::time::{Duration, Instant};

use k8s_openapi::api::core::v1::{ObjectReference, Secret};
use kube::api::{DynamicObject, Patch, PatchParams, PostParams};
use kube::runtime::events::{self, EventType, Recorder, Reporter};
use kube::{Api, Client, ResourceExt};
use queueside_crds::error::{Reason, ResourceError};
use queueside_crds::key::{API_VERSION, ObjectKey};
use queueside_crds::names;
use queueside_crds::status::Status;
use serde_json::{Value, json};

use super::config_secret::{ENDPOINT_LABEL, build_merge_patch};
use super::watch::{DELETE_SUBSCRIPTIONS_ANNOTATION, Metadata};
use crate::metrics;

const CALL_TIMEOUT: Duration = Duration::from_secs(30);

/// A Kubernetes Event about a resource.
#[derive(Clone, Debug, PartialEq)]
pub struct Event {
    pub event_type: EventType,
    pub reason: String,
    pub note: String,
}

/// A change to a resource's metadata, valid only while the resource still has `expected`.
#[derive(Clone, Debug, PartialEq)]
pub struct MetadataPatch {
    pub expected: Metadata,
    pub finalizers: Vec<String>,
    /// Whether to remove [`DELETE_SUBSCRIPTIONS_ANNOTATION`].
    pub removes_annotation: bool,
}

/// A new version of an Endpoint's Secret.
#[derive(Clone, Debug, PartialEq)]
pub enum SecretWrite {
    Create(Box<Secret>),
    Update(Box<Secret>),
}

impl SecretWrite {
    pub fn secret(&self) -> &Secret {
        let (Self::Create(secret) | Self::Update(secret)) = self;
        secret
    }
}

/// Everything that is to be written for one resource.
#[derive(Debug, Default)]
pub struct ApiWrite {
    /// Keeps the write from reaching a later resource of the same name.
    pub uid: String,
    pub metadata: Option<Box<MetadataPatch>>,
    pub secret: Option<SecretWrite>,
    pub status: Option<Box<Status>>,
    pub events: Vec<Event>,
}

impl ApiWrite {
    pub fn is_empty(&self) -> bool {
        self.metadata.is_none() && self.secret.is_none() && self.status.is_none() && self.events.is_empty()
    }
}

/// Why a part of an [`ApiWrite`] was not written.
#[derive(Debug)]
pub enum WriteError {
    /// The object has been deleted.
    NotFound,
    /// The object has changed since the write was computed; the watch will report how.
    Conflict(String),
    /// The Endpoint's Secret cannot be written, for the reason that its status is to show.
    Secret(ResourceError),
    Other(String),
}

/// The outcome of one [`ApiWrite`].
pub struct WriteResult {
    pub key: ObjectKey,
    pub written: ApiWrite,
    pub unwritten: ApiWrite,
    pub error: Option<WriteError>,
}

/// Writes `write` for the resource `key`.
pub async fn execute_write(client: Client, key: ObjectKey, write: ApiWrite) -> WriteResult {
    let written = ApiWrite {
        uid: write.uid.clone(),
        ..ApiWrite::default()
    };
    let mut result = WriteResult {
        key,
        written,
        unwritten: write,
        error: None,
    };
    result.error = write_parts(&client, &mut result).await.err();
    result
}

async fn write_parts(client: &Client, result: &mut WriteResult) -> Result<(), WriteError> {
    let WriteResult {
        key,
        written,
        unwritten,
        ..
    } = result;
    let api =
        Api::<DynamicObject>::namespaced_with(client.clone(), &key.namespace, &key.kind.to_api_resource());
    let parameters = PatchParams::default();
    if let Some(metadata) = &unwritten.metadata {
        let patch = build_json_patch(&unwritten.uid, list_metadata_operations(metadata))?;
        call_api("metadata", api.patch_metadata(&key.name, &parameters, &patch)).await?;
        written.metadata = unwritten.metadata.take();
    }
    if let Some(secret) = &unwritten.secret {
        write_secret(client, key, secret)
            .await
            .map_err(WriteError::Secret)?;
        written.secret = unwritten.secret.take();
    }
    if let Some(status) = &unwritten.status {
        let patch = build_json_patch(
            &unwritten.uid,
            vec![json!({"op": "add", "path": "/status", "value": status})],
        )?;
        call_api("status", api.patch_status(&key.name, &parameters, &patch)).await?;
        written.status = unwritten.status.take();
    }
    for event in std::mem::take(&mut unwritten.events) {
        // An Event is not retried: a namespace that is being deleted accepts none.
        let _ = call_api("event", publish_event(client, key, &unwritten.uid, event)).await;
    }
    Ok(())
}

fn build_json_patch(uid: &str, mut operations: Vec<Value>) -> Result<Patch<()>, WriteError> {
    operations.insert(0, json!({"op": "test", "path": "/metadata/uid", "value": uid}));
    let patch =
        serde_json::from_value(operations.into()).map_err(|error| WriteError::Other(error.to_string()))?;
    Ok(Patch::Json(patch))
}

/// Tests single fields instead of the resource version, which the controller's own status writes change.
fn list_metadata_operations(patch: &MetadataPatch) -> Vec<Value> {
    let expected = &patch.expected;
    let mut operations =
        vec![json!({"op": "test", "path": "/metadata/generation", "value": expected.generation})];
    if patch.finalizers != expected.finalizers {
        // The API server omits an empty list, and a missing field equals null.
        let expected_finalizers = Some(&expected.finalizers).filter(|finalizers| !finalizers.is_empty());
        operations.push(json!({"op": "test", "path": "/metadata/finalizers", "value": expected_finalizers}));
        operations.push(json!({"op": "add", "path": "/metadata/finalizers", "value": patch.finalizers}));
    }
    if patch.removes_annotation {
        let path = format!(
            "/metadata/annotations/{}",
            DELETE_SUBSCRIPTIONS_ANNOTATION.replace('/', "~1")
        );
        operations.push(json!({"op": "test", "path": path, "value": expected.action_annotation}));
        operations.push(json!({"op": "remove", "path": path}));
    }
    operations
}

async fn write_secret(
    client: &Client,
    endpoint: &ObjectKey,
    write: &SecretWrite,
) -> Result<(), ResourceError> {
    let api = Api::<Secret>::namespaced(client.clone(), &endpoint.namespace);
    let path = format!(
        "{}/{}",
        endpoint.namespace,
        names::derive_config_secret_name(&endpoint.name)
    );
    let cause = match call_api("secret", create_or_update_secret(&api, write)).await {
        Ok(true) => return Ok(()),
        Ok(false) => {
            let message = format!(
                "cannot create Secret {path}: it already exists and is not managed by queueside; delete it or rename the Endpoint"
            );
            return Err(ResourceError::new(Reason::Conflict, message));
        }
        Err(WriteError::Secret(error)) => return Err(error),
        Err(WriteError::NotFound) => "it or its namespace has been deleted".to_owned(),
        Err(WriteError::Conflict(cause) | WriteError::Other(cause)) => cause,
    };
    Err(ResourceError::new(
        Reason::Waiting,
        format!("cannot write Secret {path}: {cause}"),
    ))
}

/// Returns false, and writes nothing, if a Secret that the operator does not manage has the name.
async fn create_or_update_secret(api: &Api<Secret>, write: &SecretWrite) -> kube::Result<bool> {
    let secret = write.secret();
    let name = secret.name_any();
    if let SecretWrite::Create(_) = write {
        match api.create(&PostParams::default(), secret).await {
            Err(kube::Error::Api(status)) if status.code == 409 => {}
            result => return result.map(|_| true),
        }
    }
    let Some(existing) = api.get_metadata_opt(&name).await? else {
        return api.create(&PostParams::default(), secret).await.map(|_| true);
    };
    let is_owned = existing
        .owner_references()
        .iter()
        .any(|owner| owner.api_version == API_VERSION);
    let is_managed = is_owned || existing.labels().contains_key(ENDPOINT_LABEL);
    if matches!(write, SecretWrite::Create(_)) && !is_managed {
        return Ok(false);
    }
    let patch = Patch::Merge(build_merge_patch(secret, &existing.metadata));
    api.patch_metadata(&name, &PatchParams::default(), &patch).await?;
    Ok(true)
}

async fn publish_event(client: &Client, key: &ObjectKey, uid: &str, event: Event) -> kube::Result<()> {
    let reference = ObjectReference {
        api_version: Some(API_VERSION.into()),
        kind: Some(key.kind.name().into()),
        namespace: Some(key.namespace.to_string()),
        name: Some(key.name.to_string()),
        uid: Some(uid.to_owned()),
        ..ObjectReference::default()
    };
    let event = events::Event {
        type_: event.event_type,
        reason: event.reason,
        note: Some(event.note),
        action: "Reconcile".into(),
        secondary: None,
    };
    let reporter = Reporter {
        controller: "queueside.dev/operator".into(),
        instance: Some("queueside-operator".into()),
    };
    // A shared recorder would keep every Event for minutes, and drop the note of one with a repeated reason.
    Recorder::new(client.clone(), reporter)
        .publish(&event, &reference)
        .await
}

/// Awaits `request` with a timeout, and records it in the metrics under `target`.
async fn call_api<T>(target: &str, request: impl Future<Output = kube::Result<T>>) -> Result<T, WriteError> {
    let started_at = Instant::now();
    let result = match tokio::time::timeout(CALL_TIMEOUT, request).await {
        Ok(Ok(response)) => Ok(response),
        Ok(Err(kube::Error::Api(status))) => Err(match status.code {
            404 => WriteError::NotFound,
            // A failed test in a JSON patch is 422.
            409 | 422 => WriteError::Conflict(status.message),
            _ => WriteError::Other(status.message),
        }),
        Ok(Err(error)) => Err(WriteError::Other(error.to_string())),
        Err(_) => Err(WriteError::Other(format!(
            "the API server did not respond within {CALL_TIMEOUT:?}"
        ))),
    };
    metrics::record_api_write(target, if result.is_ok() { "done" } else { "failed" }, started_at);
    result
}
