//! The format of the Secret `queueside-<endpoint>`, which holds an Endpoint's config.
//!
//! The Secret is also where the operator keeps an Endpoint's passwords, the progress of a rotation and the
//! set of active entries, so that a new leader can continue from it. It records which of its labels and
//! annotations come from `secretTemplate`: the operator repairs and removes those, and leaves others unchanged.

use std::collections::BTreeMap;

use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::Secret;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ObjectMeta, OwnerReference};
use k8s_openapi::jiff::Timestamp;
use kube::ResourceExt;
use queueside_config::{CONFIG_KEY, Credentials, SidecarConfig};
use queueside_crds::key::{API_VERSION, Kind, ObjectKey};
use queueside_crds::names;
use queueside_crds::resolve::ActiveEntries;
use queueside_crds::spec::SecretTemplate;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use crate::credentials::list_credentials;

/// Marks the Secrets that the operator has written, which are the only ones that it lists.
pub const ENDPOINT_LABEL: &str = "queueside.dev/config-of";
const ROTATION_ANNOTATION: &str = "queueside.dev/rotation";
const OLD_USER_EXPIRY_ANNOTATION: &str = "queueside.dev/old-login-until";
/// Holds [`TemplateKeys`] as JSON.
const TEMPLATE_KEYS_ANNOTATION: &str = "queueside.dev/template-keys";
/// The annotations that a Secret has only at times.
const OPTIONAL_ANNOTATIONS: [&str; 3] = [
    ROTATION_ANNOTATION,
    OLD_USER_EXPIRY_ANNOTATION,
    TEMPLATE_KEYS_ANNOTATION,
];
/// The keys for an app with a native client. They are present when the Endpoint has exactly one broker.
const NATIVE_CLIENT_KEYS: [&str; 4] = ["url", "username", "password", "ca.crt"];

/// The keys of the labels and annotations that come from the Endpoint's `secretTemplate`.
#[derive(Default, Serialize, Deserialize)]
struct TemplateKeys {
    labels: Vec<String>,
    annotations: Vec<String>,
}

impl From<&ObjectMeta> for TemplateKeys {
    fn from(metadata: &ObjectMeta) -> Self {
        let annotations = metadata.annotations.as_ref();
        let json = annotations.and_then(|annotations| annotations.get(TEMPLATE_KEYS_ANNOTATION));
        json.and_then(|json| serde_json::from_str(json).ok())
            .unwrap_or_default()
    }
}

/// A hash of everything in a Secret that decides whether it must be rewritten.
pub type SecretDigest = [u8; 32];

/// What the controller keeps of a config Secret.
#[derive(Debug, Default)]
pub struct ObservedSecret {
    /// Absent once the Secret has been deleted. Running pods still use the other fields.
    pub digest: Option<SecretDigest>,
    /// The credentials in the config.
    pub credentials: Vec<Credentials>,
    /// The rotation request that the passwords were generated for.
    pub rotation: Option<String>,
    /// When the users from before that rotation are removed.
    pub old_user_expires_at: Option<Timestamp>,
    /// The entries in the config.
    pub active_entries: ActiveEntries,
}

impl From<&Secret> for ObservedSecret {
    fn from(secret: &Secret) -> Self {
        let config: SidecarConfig = serde_json::from_slice(get_value(secret, CONFIG_KEY)).unwrap_or_default();
        let annotations = secret.annotations();
        Self {
            digest: Some(compute_digest(secret)),
            credentials: list_credentials(&config),
            rotation: annotations.get(ROTATION_ANNOTATION).cloned(),
            old_user_expires_at: annotations
                .get(OLD_USER_EXPIRY_ANNOTATION)
                .and_then(|time| time.parse().ok()),
            active_entries: ActiveEntries::from(&config),
        }
    }
}

/// Returns the Endpoint that the Secret `namespace/name` belongs to.
pub fn parse_endpoint_key(secret_path: &str) -> Option<ObjectKey> {
    let (namespace, name) = secret_path.split_once('/')?;
    let endpoint_name = name.strip_prefix(&names::derive_config_secret_name(""))?;
    Some(ObjectKey::new(Kind::Endpoint, namespace, endpoint_name))
}

/// Hashes the data, the owner, the rotation request and the templated metadata of `secret`.
pub fn compute_digest(secret: &Secret) -> SecretDigest {
    let owner_uid = secret.owner_references().first().map_or("", |owner| &owner.uid);
    let rotation = secret
        .annotations()
        .get(ROTATION_ANNOTATION)
        .map_or("", String::as_str);
    let values = NATIVE_CLIENT_KEYS
        .into_iter()
        .chain([CONFIG_KEY])
        .map(|key| get_value(secret, key));
    let mut hasher = Sha256::new();
    for part in values.chain([owner_uid.as_bytes(), rotation.as_bytes()]) {
        hasher.update(part);
        hasher.update([0]);
    }
    let template_keys = TemplateKeys::from(&secret.metadata);
    for (keys, entries) in [
        (template_keys.labels, secret.labels()),
        (template_keys.annotations, secret.annotations()),
    ] {
        let templated_entries = Vec::from_iter(keys.iter().map(|key| (key, entries.get(key))));
        hasher.update(json!(templated_entries).to_string());
    }
    hasher.finalize().into()
}

/// Builds the Secret of the Endpoint `endpoint`, whose `metadata.uid` is `owner_uid`.
pub fn build_secret(
    endpoint: &ObjectKey,
    owner_uid: &str,
    config: &SidecarConfig,
    template: SecretTemplate,
    rotation: Option<&str>,
    old_user_expires_at: Option<Timestamp>,
) -> serde_json::Result<Secret> {
    let mut data = BTreeMap::from([(CONFIG_KEY, serde_json::to_string(config)?)]);
    if let [broker] = Vec::from_iter(config.brokers.values())[..] {
        let [url_key, username_key, password_key, ca_key] = NATIVE_CLIENT_KEYS;
        data.extend(broker.tls.ca.clone().map(|ca| (ca_key, ca)));
        data.extend(broker.urls.first().map(|url| (url_key, url.clone())));
        if let Some(credentials) = &broker.login {
            data.insert(username_key, credentials.username.clone());
            data.insert(password_key, credentials.password.0.clone());
        }
    }
    let SecretTemplate {
        mut labels,
        mut annotations,
    } = template;
    if !labels.is_empty() || !annotations.is_empty() {
        let keys = TemplateKeys {
            labels: labels.keys().cloned().collect(),
            annotations: annotations.keys().cloned().collect(),
        };
        annotations.insert(TEMPLATE_KEYS_ANNOTATION.to_owned(), serde_json::to_string(&keys)?);
    }
    labels.insert(ENDPOINT_LABEL.to_owned(), endpoint.name.to_string());
    if let Some(rotation) = rotation {
        annotations.insert(ROTATION_ANNOTATION.to_owned(), rotation.to_owned());
    }
    if let Some(expiry) = old_user_expires_at {
        annotations.insert(OLD_USER_EXPIRY_ANNOTATION.to_owned(), expiry.to_string());
    }
    let owner = OwnerReference {
        api_version: API_VERSION.into(),
        kind: endpoint.kind.name().into(),
        name: endpoint.name.to_string(),
        uid: owner_uid.to_owned(),
        controller: Some(true),
        ..OwnerReference::default()
    };
    Ok(Secret {
        metadata: ObjectMeta {
            name: Some(names::derive_config_secret_name(&endpoint.name)),
            labels: Some(labels),
            annotations: Some(annotations),
            owner_references: Some(vec![owner]),
            ..ObjectMeta::default()
        },
        data: Some(
            data.into_iter()
                .map(|(key, value)| (key.to_owned(), ByteString(value.into_bytes())))
                .collect(),
        ),
        ..Secret::default()
    })
}

/// Returns the merge patch that turns a Secret with the metadata `existing` into `secret`.
pub fn build_merge_patch(secret: &Secret, existing: &ObjectMeta) -> Value {
    let mut stale_keys = TemplateKeys::from(existing);
    stale_keys
        .annotations
        .extend(OPTIONAL_ANNOTATIONS.map(String::from));
    let mut patch = json!(secret);
    for (pointer, keys) in [
        ("/data", NATIVE_CLIENT_KEYS.map(String::from).to_vec()),
        ("/metadata/labels", stale_keys.labels),
        ("/metadata/annotations", stale_keys.annotations),
    ] {
        let Some(fields) = patch.pointer_mut(pointer).and_then(Value::as_object_mut) else {
            continue;
        };
        // In a merge patch, null removes a key.
        for key in keys {
            fields.entry(key).or_insert(Value::Null);
        }
    }
    patch
}

fn get_value<'a>(secret: &'a Secret, key: &str) -> &'a [u8] {
    let value = secret.data.as_ref().and_then(|data| data.get(key));
    value.map(|value| value.0.as_slice()).unwrap_or_default()
}
