//! Validates a pod's `queueside.dev/` label and annotations, and merges them over the installation's defaults.
//!
//! An unknown annotation with that prefix is an error, so that a misspelled one is not ignored.

use std::collections::BTreeMap;

use k8s_openapi::DeepMerge;
use k8s_openapi::api::core::v1::{EnvVar, ResourceRequirements};
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use kube::api::ObjectMeta;
use queueside_crds::key::is_dns_label;

use super::SidecarDefaults;
use super::quantity::{MEBIBYTE, Quantities, parse_quantity};

/// The pod label that enables injection and names the Endpoint.
pub const ENDPOINT_LABEL: &str = "queueside.dev/endpoint";
/// The valid values of the sidecar's log level.
pub const LOG_LEVELS: [&str; 5] = ["error", "warn", "info", "debug", "trace"];
const ANNOTATION_PREFIX: &str = "queueside.dev/";
const KNOWN_ANNOTATIONS: &str =
    "cpu-request, cpu-limit, memory-request, memory-limit, port, admin-port, log-level and env";
/// The pod's other containers and the probe depend on these, so only the injector sets them.
const RESERVED_VARIABLES: [&str; 5] = [
    "QUEUESIDE_CONFIG",
    "QUEUESIDE_MANIFESTS",
    "QUEUESIDE_LISTEN",
    "QUEUESIDE_ADMIN_LISTEN",
    "QUEUESIDE_SOCKET",
];
/// A container cannot start with less memory. A lower value is usually `256m` written for `256Mi`.
const MIN_MEMORY_BYTES: f64 = MEBIBYTE;

/// The reason why a pod is rejected. kubectl shows it to the user.
#[derive(Debug, PartialEq, thiserror::Error)]
#[error("{0}")]
pub struct AdmissionError(pub String);

/// The sidecar settings of one pod.
#[derive(Debug)]
pub struct Settings {
    /// The name of the Endpoint in the pod's namespace.
    pub endpoint: String,
    /// The port of the messaging API.
    pub port: u16,
    /// The port of the metrics and health endpoints.
    pub admin_port: u16,
    /// The sidecar container's requests and limits.
    pub resources: ResourceRequirements,
    /// The part of `resources` that the annotations set.
    pub annotated_resources: ResourceRequirements,
    /// The sidecar container's environment.
    pub env: Vec<EnvVar>,
}

impl Settings {
    /// Parses a pod's label and annotations. Returns `None` if it has no `ENDPOINT_LABEL`.
    pub fn from_metadata(
        metadata: &ObjectMeta,
        defaults: &SidecarDefaults,
    ) -> Result<Option<Self>, AdmissionError> {
        let Some(endpoint) = metadata
            .labels
            .as_ref()
            .and_then(|labels| labels.get(ENDPOINT_LABEL))
        else {
            return Ok(None);
        };
        if !endpoint.split('.').all(is_dns_label) {
            return Err(AdmissionError(format!(
                "label {ENDPOINT_LABEL}: {endpoint:?} is not a valid Endpoint name"
            )));
        }
        let mut settings = Self {
            endpoint: endpoint.clone(),
            port: 7070,
            admin_port: 7071,
            resources: defaults.resources.clone(),
            annotated_resources: ResourceRequirements::default(),
            env: defaults.env.clone(),
        };
        if let Some(level) = &defaults.log_level {
            settings.set_variable("QUEUESIDE_LOG_LEVEL", level);
        }
        for (key, value) in metadata.annotations.iter().flatten() {
            if let Some(name) = key.strip_prefix(ANNOTATION_PREFIX) {
                settings
                    .apply_annotation(name, value.trim())
                    .map_err(|cause| AdmissionError(format!("annotation {key}: {cause}")))?;
            }
        }
        settings
            .resources
            .merge_from(settings.annotated_resources.clone());
        settings.validate()?;
        Ok(Some(settings))
    }

    /// Sets the environment variable `name`, replacing any previous value.
    pub fn set_variable(&mut self, name: &str, value: &str) {
        self.env.retain(|variable| variable.name != name);
        self.env.push(EnvVar {
            name: name.to_owned(),
            value: Some(value.to_owned()),
            value_from: None,
        });
    }

    fn apply_annotation(&mut self, name: &str, value: &str) -> Result<(), String> {
        match name {
            "cpu-request" => set_quantity(&mut self.annotated_resources.requests, "cpu", value)?,
            "cpu-limit" => set_quantity(&mut self.annotated_resources.limits, "cpu", value)?,
            "memory-request" => set_quantity(&mut self.annotated_resources.requests, "memory", value)?,
            "memory-limit" => set_quantity(&mut self.annotated_resources.limits, "memory", value)?,
            "port" => self.port = parse_port(value)?,
            "admin-port" => self.admin_port = parse_port(value)?,
            "log-level" if LOG_LEVELS.contains(&value) => self.set_variable("QUEUESIDE_LOG_LEVEL", value),
            "log-level" => return Err(format!("{value:?} is not one of {}", LOG_LEVELS.join(", "))),
            "env" => {
                // The value stays out of the error, since OTEL_EXPORTER_OTLP_HEADERS may hold a token.
                let variables: BTreeMap<String, String> = serde_json::from_str(value).map_err(
                    |_| r#"must be a JSON object of strings, such as {"OTEL_SERVICE_NAME": "checkout"}"#,
                )?;
                for (name, value) in &variables {
                    if RESERVED_VARIABLES.contains(&name.as_str()) {
                        return Err(format!("{name} is set by the injector"));
                    }
                    self.set_variable(name, value);
                }
            }
            "endpoint" => return Err("this is a label, not an annotation".to_owned()),
            _ => {
                return Err(format!(
                    "unknown annotation; the valid pod annotations are {KNOWN_ANNOTATIONS}"
                ));
            }
        }
        Ok(())
    }

    fn validate(&self) -> Result<(), AdmissionError> {
        if self.port == self.admin_port {
            let port = self.port;
            return Err(AdmissionError(format!(
                "annotations {ANNOTATION_PREFIX}port and {ANNOTATION_PREFIX}admin-port: both are {port}, but the ports must differ"
            )));
        }
        for (resource, Quantity(request)) in self.resources.requests.iter().flatten() {
            if let Some(Quantity(limit)) = self
                .resources
                .limits
                .as_ref()
                .and_then(|limits| limits.get(resource))
                && parse_quantity(request)
                    .zip(parse_quantity(limit))
                    .is_some_and(|(request, limit)| request > limit)
            {
                return Err(AdmissionError(format!(
                    "annotations {ANNOTATION_PREFIX}{resource}-request and {ANNOTATION_PREFIX}{resource}-limit: \
                     the request {request} exceeds the limit {limit}"
                )));
            }
        }
        Ok(())
    }
}

/// Parses a port from 1024 to 65535. The sidecar has no privilege to bind a lower one.
fn parse_port(value: &str) -> Result<u16, String> {
    value
        .parse()
        .ok()
        .filter(|port| *port >= 1024)
        .ok_or_else(|| format!("{value:?} is not a port from 1024 to 65535"))
}

fn set_quantity(quantities: &mut Quantities, resource: &str, value: &str) -> Result<(), String> {
    let (minimum, example) = if resource == "memory" {
        (MIN_MEMORY_BYTES, "256Mi")
    } else {
        (0.001, "100m")
    };
    match parse_quantity(value) {
        Some(amount) if amount >= minimum || amount == 0.0 => {
            quantities
                .get_or_insert_default()
                .insert(resource.to_owned(), Quantity(value.to_owned()));
            Ok(())
        }
        _ => Err(format!(
            "{value:?} is not a valid {resource} quantity, such as {example}"
        )),
    }
}
