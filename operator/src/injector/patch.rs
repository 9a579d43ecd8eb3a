//! Builds the JSON patch that injects the sidecar into a pod.
//!
//! The patch has only `add` operations and is empty for a pod that is already injected, so the webhook can be
//! reinvoked after other webhooks have added containers.

use std::net::{IpAddr, SocketAddr};

use k8s_openapi::api::core::v1::{Container, PodSpec};
use queueside_config::CONFIG_KEY;
use queueside_crds::names::derive_config_secret_name;
use serde_json::{Value, json};

use super::SidecarDefaults;
use super::settings::{AdmissionError, ENDPOINT_LABEL, Settings};

const SIDECAR_NAME: &str = "queueside";
const SIDECAR_EXECUTABLE: &str = "/queueside-sidecar";
const CONFIG_VOLUME: &str = "queueside-config";
const CONFIG_DIR: &str = "/etc/queueside";
const SOCKET_VOLUME: &str = "queueside-socket";
const SOCKET_DIR: &str = "/var/run/queueside";
const SOCKET_PATH: &str = "/var/run/queueside/api.sock";
const NO_TOKEN_VOLUME: &str = "queueside-no-token";
const TOKEN_DIR: &str = "/var/run/secrets/kubernetes.io/serviceaccount";
const IMAGE_USER_ID: i64 = 65532;

/// Returns the JSON patch operations for `pod`, or an error if its names or ports conflict with the sidecar's.
pub fn build_patch(
    pod: &PodSpec,
    settings: Settings,
    defaults: &SidecarDefaults,
    wildcard_address: IpAddr,
) -> Result<Vec<Value>, AdmissionError> {
    let init_containers = pod.init_containers.as_deref().unwrap_or_default();
    let is_injected = has_sidecar(pod);
    validate_pod(pod, &settings, is_injected)?;

    let mut patch = Vec::new();
    let url = (!uses_host_network(pod)).then(|| format!("http://127.0.0.1:{}", settings.port));
    for (list, containers) in [
        ("initContainers", init_containers),
        ("containers", &pod.containers),
    ] {
        for (index, container) in containers
            .iter()
            .enumerate()
            .filter(|(_, container)| !is_sidecar(container))
        {
            configure_app_container(
                &mut patch,
                &format!("/spec/{list}/{index}"),
                container,
                url.as_deref(),
            );
        }
    }
    if !is_injected {
        let pull_secrets = pod.image_pull_secrets.as_deref().unwrap_or_default();
        let missing = defaults
            .pull_secrets
            .iter()
            .filter(|name| pull_secrets.iter().all(|existing| existing.name != **name));
        let missing = missing.map(|name| json!({"name": name})).collect();
        insert_items(
            &mut patch,
            "/spec/imagePullSecrets",
            &pod.image_pull_secrets,
            ListPosition::Back,
            missing,
        );
        insert_items(
            &mut patch,
            "/spec/volumes",
            &pod.volumes,
            ListPosition::Back,
            build_volumes(&settings),
        );
        // This operation must be last: it shifts the init container indexes that the paths above use.
        let sidecar = build_sidecar_container(pod, settings, defaults, wildcard_address);
        insert_items(
            &mut patch,
            "/spec/initContainers",
            &pod.init_containers,
            ListPosition::Front,
            vec![sidecar],
        );
    }
    Ok(patch)
}

/// Returns true if the sidecar has already been added to `pod`.
pub fn has_sidecar(pod: &PodSpec) -> bool {
    pod.init_containers.iter().flatten().any(is_sidecar)
}

fn is_sidecar(container: &Container) -> bool {
    container.name == SIDECAR_NAME
        && container
            .volume_mounts
            .iter()
            .flatten()
            .any(|mount| mount.name == CONFIG_VOLUME)
}

fn uses_host_network(pod: &PodSpec) -> bool {
    pod.host_network == Some(true)
}

fn validate_pod(pod: &PodSpec, settings: &Settings, is_injected: bool) -> Result<(), AdmissionError> {
    let apps = pod
        .init_containers
        .iter()
        .flatten()
        .chain(&pod.containers)
        .filter(|app| !is_sidecar(app));
    for app in apps {
        if app.name == SIDECAR_NAME {
            return Err(AdmissionError(format!(
                "the container name {SIDECAR_NAME:?} is reserved for the sidecar; rename that container"
            )));
        }
        let ports = app
            .ports
            .iter()
            .flatten()
            .filter(|port| port.protocol.as_deref().unwrap_or("TCP") == "TCP");
        if uses_host_network(pod) {
            continue;
        }
        for container_port in ports.map(|port| port.container_port) {
            for (annotation, port) in [("port", settings.port), ("admin-port", settings.admin_port)] {
                if container_port == i32::from(port) {
                    return Err(AdmissionError(format!(
                        "container {:?} uses port {port}, which the sidecar needs; \
                         choose another sidecar port with the annotation queueside.dev/{annotation}",
                        app.name
                    )));
                }
            }
        }
    }
    for volume in pod.volumes.iter().flatten() {
        let name = volume.name.as_str();
        if !is_injected && [CONFIG_VOLUME, SOCKET_VOLUME, NO_TOKEN_VOLUME].contains(&name) {
            return Err(AdmissionError(format!(
                "the volume name {name:?} is reserved for the sidecar; remove or rename that volume"
            )));
        }
        let secret = volume
            .secret
            .as_ref()
            .and_then(|secret| secret.secret_name.as_ref());
        if name == CONFIG_VOLUME && secret != Some(&derive_config_secret_name(&settings.endpoint)) {
            return Err(AdmissionError(format!(
                "label {ENDPOINT_LABEL} names {:?}, but this pod already has the sidecar of another Endpoint; \
                 create it from a spec without the sidecar",
                settings.endpoint
            )));
        }
    }
    Ok(())
}

/// Adds the sidecar's address variables and socket mount to an app container, unless it already sets them.
fn configure_app_container(patch: &mut Vec<Value>, path: &str, container: &Container, url: Option<&str>) {
    let variables = [("QUEUESIDE_URL", url), ("QUEUESIDE_SOCKET", Some(SOCKET_PATH))]
        .into_iter()
        .filter(|(name, value)| {
            value.is_some()
                && container
                    .env
                    .iter()
                    .flatten()
                    .all(|existing| existing.name != *name)
        })
        .map(|(name, value)| json!({"name": name, "value": value}));
    // Inserted first, so that the container's own variables can refer to $(QUEUESIDE_URL).
    insert_items(
        patch,
        &format!("{path}/env"),
        &container.env,
        ListPosition::Front,
        variables.collect(),
    );
    if container
        .volume_mounts
        .iter()
        .flatten()
        .all(|mount| mount.mount_path != SOCKET_DIR)
    {
        let mount = json!({"name": SOCKET_VOLUME, "mountPath": SOCKET_DIR});
        insert_items(
            patch,
            &format!("{path}/volumeMounts"),
            &container.volume_mounts,
            ListPosition::Back,
            vec![mount],
        );
    }
}

/// The `emptyDir` volumes are in memory, because the cluster autoscaler does not evict a pod that has one on disk.
fn build_volumes(settings: &Settings) -> Vec<Value> {
    let items = json!([{"key": CONFIG_KEY, "path": CONFIG_KEY}]);
    vec![
        // Not optional: the kubelet does not start the pod until the Endpoint is ready.
        json!({"name": CONFIG_VOLUME, "secret": {"secretName": derive_config_secret_name(&settings.endpoint), "items": items}}),
        json!({"name": SOCKET_VOLUME, "emptyDir": {"medium": "Memory", "sizeLimit": "1Mi"}}),
        json!({"name": NO_TOKEN_VOLUME, "emptyDir": {"medium": "Memory", "sizeLimit": "4Ki"}}),
    ]
}

fn build_sidecar_container(
    pod: &PodSpec,
    mut settings: Settings,
    defaults: &SidecarDefaults,
    wildcard_address: IpAddr,
) -> Value {
    // With `hostNetwork`, a TCP port would be reachable from every other `hostNetwork` pod on the node.
    let (listen, admin_listen, ports) = if uses_host_network(pod) {
        ("off".to_owned(), "off".to_owned(), json!([]))
    } else {
        let admin = SocketAddr::new(wildcard_address, settings.admin_port);
        let ports = json!([{"name": "queueside-admin", "containerPort": settings.admin_port}]);
        (format!("127.0.0.1:{}", settings.port), admin.to_string(), ports)
    };
    settings.set_variable("QUEUESIDE_LISTEN", &listen);
    settings.set_variable("QUEUESIDE_ADMIN_LISTEN", &admin_listen);
    settings.set_variable("QUEUESIDE_SOCKET", SOCKET_PATH);
    // `runAsUser` is set only to override root, because OpenShift assigns user ids and rejects other values.
    let is_root_pod = pod
        .security_context
        .as_ref()
        .and_then(|context| context.run_as_user)
        == Some(0);
    json!({
        "name": SIDECAR_NAME,
        "image": defaults.image,
        "imagePullPolicy": defaults.pull_policy,
        "restartPolicy": "Always",
        "args": ["--config", format!("{CONFIG_DIR}/{CONFIG_KEY}")],
        "env": settings.env,
        "ports": ports,
        "resources": settings.resources,
        // The probe uses the socket: a service mesh may redirect TCP ports to a proxy that starts later.
        // There is no other probe, so a broker outage neither restarts the pod nor makes it unready.
        "startupProbe": {
            "exec": {"command": [SIDECAR_EXECUTABLE, "probe"]},
            "periodSeconds": 1,
            "timeoutSeconds": 10,
            "failureThreshold": 60,
        },
        "lifecycle": {"preStop": {"exec": {"command": [SIDECAR_EXECUTABLE, "drain"]}}},
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "securityContext": {
            "runAsNonRoot": true,
            "runAsUser": is_root_pod.then_some(IMAGE_USER_ID),
            "allowPrivilegeEscalation": false,
            "readOnlyRootFilesystem": true,
            "capabilities": {"drop": ["ALL"]},
            "seccompProfile": {"type": "RuntimeDefault"},
        },
        "volumeMounts": [
            {"name": CONFIG_VOLUME, "mountPath": CONFIG_DIR, "readOnly": true},
            {"name": SOCKET_VOLUME, "mountPath": SOCKET_DIR},
            // The API server mounts the service account token in every container that has no mount at this path.
            {"name": NO_TOKEN_VOLUME, "mountPath": TOKEN_DIR, "readOnly": true},
        ],
    })
}

enum ListPosition {
    Front,
    Back,
}

fn insert_items<T>(
    patch: &mut Vec<Value>,
    path: &str,
    existing_items: &Option<Vec<T>>,
    position: ListPosition,
    items: Vec<Value>,
) {
    let build_add_operation = |path: String, value: Value| json!({"op": "add", "path": path, "value": value});
    if existing_items.is_some() {
        patch.extend(items.into_iter().enumerate().map(|(index, item)| match position {
            ListPosition::Front => build_add_operation(format!("{path}/{index}"), item),
            ListPosition::Back => build_add_operation(format!("{path}/-"), item),
        }));
    } else if !items.is_empty() {
        patch.push(build_add_operation(path.to_owned(), items.into()));
    }
}

#[cfg(test)]
mod tests;
