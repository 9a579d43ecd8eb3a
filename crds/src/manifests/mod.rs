//! Builds a [`Catalog`] from manifest files, for the commands that run without Kubernetes.

pub mod files;
mod location;
mod object;

use std::collections::BTreeMap;

use queueside_config::SidecarConfig;
use serde_json::Value;

use self::object::Object;
use crate::catalog::{Catalog, Entry};
use crate::key::{Kind, ObjectKey};
use crate::resolve::UserProvisioning;
use crate::resource::Spec;
use crate::spec::BrokerSpec;

/// The creation order of the first resource without a `creationTimestamp`. It is later than any real timestamp.
const FIRST_UNTIMED_ORDER: i64 = i64::MAX / 2;

/// A syntax error or an invalid field in a manifest file.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{file}:{line}: {message}")]
pub struct ManifestError {
    /// The name of the file.
    pub file: String,
    /// The line number, starting at 1.
    pub line: u64,
    /// The field path, if any, and the cause.
    pub message: String,
}

/// The reason that no sidecar config can be built from a set of manifests.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ConfigError {
    /// The manifests contain no Endpoint.
    #[error("the manifests contain no Endpoint")]
    NoEndpoint,
    /// No Endpoint has the requested name.
    #[error("the manifests contain no Endpoint {requested_name}, only {available_names}")]
    UnknownEndpoint {
        /// The value of `--endpoint`.
        requested_name: String,
        /// The Endpoints in the manifests, separated by commas.
        available_names: String,
    },
    /// More than one Endpoint matches. The value lists them.
    #[error("choose one of the Endpoints with --endpoint: {0}")]
    AmbiguousEndpoint(String),
    /// The Endpoint has entries that cannot be resolved.
    #[error("{endpoint}: {messages}")]
    Unresolved {
        /// The selected Endpoint.
        endpoint: ObjectKey,
        /// The error of each entry, separated by semicolons.
        messages: String,
    },
}

/// The objects of one or more manifest files.
///
/// As with `kubectl apply`, a later object replaces an earlier one with the same key. Objects of other API groups
/// are ignored, so a file can also contain the application's Deployment.
#[derive(Debug, Default)]
pub struct Manifests {
    catalog: Catalog,
    /// Each resource's `creationTimestamp`, or else its position in the input. Replacing a resource keeps it.
    creation_order: BTreeMap<ObjectKey, i64>,
}

impl Manifests {
    /// Adds the objects in `text`, which is YAML or JSON. `file_name` is used only in errors. After an error,
    /// no object of the file has been added.
    pub fn add(&mut self, file_name: &str, text: &str) -> Result<(), ManifestError> {
        let build_error = |line, message| ManifestError {
            file: file_name.to_owned(),
            line,
            message,
        };
        let documents: Vec<Value> =
            location::parse_documents(text).map_err(|(line, message)| build_error(line, message))?;
        let mut objects = Vec::new();
        for (index, document) in documents.into_iter().enumerate() {
            if let Err(error) = object::collect_objects(document, &mut objects) {
                let line = location::find_field_line(text, index, &error.field);
                return Err(build_error(line, error.to_string()));
            }
        }
        for object in objects {
            self.insert_object(object);
        }
        Ok(())
    }

    /// Returns the catalog of all objects added so far.
    pub fn catalog(&self) -> &Catalog {
        &self.catalog
    }

    /// Builds the config of the Endpoint `endpoint_name` (`name` or `namespace/name`), or of the only Endpoint if
    /// it is `None`. No user is created: the sidecar uses the Endpoint's `credentials` or the Broker's
    /// `clientSecretRef`.
    ///
    /// # Errors
    /// The name does not select exactly one Endpoint, or any of its entries cannot be resolved.
    pub fn build_sidecar_config(&self, endpoint_name: Option<&str>) -> Result<SidecarConfig, ConfigError> {
        let key = self.select_endpoint(endpoint_name)?;
        let errors = match self.catalog.resolve_endpoint(key, UserProvisioning::Unmanaged) {
            Ok(resolved) if resolved.errors.is_empty() => return Ok(resolved.config),
            Ok(resolved) => resolved.errors,
            Err(error) => vec![error],
        };
        let messages: Vec<String> = errors.into_iter().map(|error| error.message).collect();
        Err(ConfigError::Unresolved {
            endpoint: key.clone(),
            messages: messages.join("; "),
        })
    }

    fn insert_object(&mut self, object: Object) {
        match object {
            Object::Namespace { name, labels } => self.catalog.put_labels(&name, Some(labels)),
            Object::Secret { key, data } => self.catalog.put_secret(&key, Some(data)),
            Object::Resource {
                key,
                spec,
                created,
                status_name,
            } => {
                let position = i64::try_from(self.creation_order.len()).unwrap_or_default();
                let order = created.unwrap_or(FIRST_UNTIMED_ORDER + position);
                let created = *self.creation_order.entry(key.clone()).or_insert(order);
                let assigned_name = match &spec {
                    Spec::Broker(broker_spec) => derive_broker_identity(broker_spec),
                    Spec::Destination(_) | Spec::Endpoint(_) => status_name,
                };
                self.catalog.put_entry(
                    &key,
                    Some(Entry {
                        spec,
                        created,
                        assigned_name,
                    }),
                )
            }
        };
    }

    fn select_endpoint(&self, name: Option<&str>) -> Result<&ObjectKey, ConfigError> {
        let endpoints: Vec<&ObjectKey> = self
            .catalog
            .keys()
            .filter(|key| key.kind == Kind::Endpoint)
            .collect();
        let is_match =
            |key: &&ObjectKey| name.is_none_or(|name| *key.name == *name || key.to_namespaced_name() == name);
        let matches: Vec<&ObjectKey> = endpoints.iter().copied().filter(is_match).collect();
        match (matches.as_slice(), name) {
            ([key], _) => Ok(key),
            ([], Some(name)) if !endpoints.is_empty() => Err(ConfigError::UnknownEndpoint {
                requested_name: name.to_owned(),
                available_names: join_names(&endpoints),
            }),
            ([], _) => Err(ConfigError::NoEndpoint),
            _ => Err(ConfigError::AmbiguousEndpoint(join_names(&matches))),
        }
    }
}

/// Derives an identity from the broker's URL and virtual host, because no broker has reported one.
fn derive_broker_identity(spec: &BrokerSpec) -> Option<String> {
    let url = spec.urls.iter().min()?;
    Some(format!(
        "{} {}",
        url.trim_end_matches('/'),
        spec.get_virtual_host()
    ))
}

fn join_names(keys: &[&ObjectKey]) -> String {
    let names: Vec<String> = keys.iter().map(|key| key.to_namespaced_name()).collect();
    names.join(", ")
}
