//! Applies the patch to sample and generated pods, and checks the result.

use std::net::{Ipv4Addr, Ipv6Addr};

use k8s_openapi::api::core::v1::Pod;
use proptest::prelude::*;

use super::*;

fn create_defaults() -> SidecarDefaults {
    SidecarDefaults {
        image: Some("sidecar:1".into()),
        pull_secrets: vec!["registry".into()],
        resources: serde_json::from_value(
            json!({"requests": {"memory": "16Mi"}, "limits": {"memory": "256Mi"}}),
        )
        .unwrap(),
        log_level: Some("info".into()),
        ..SidecarDefaults::default()
    }
}

fn create_pod(annotations: Value, spec: Value) -> Value {
    let mut pod = json!({
        "metadata": {"labels": {ENDPOINT_LABEL: "checkout"}, "annotations": annotations},
        "spec": {"containers": [{"name": "app"}]},
    });
    json_patch::merge(&mut pod["spec"], &spec);
    pod
}

fn build_patch_for_address(pod: &Value, wildcard_address: IpAddr) -> Result<Vec<Value>, AdmissionError> {
    let pod: Pod = serde_json::from_value(pod.clone()).unwrap();
    let settings = Settings::from_metadata(&pod.metadata, &create_defaults())?.unwrap();
    build_patch(&pod.spec.unwrap(), settings, &create_defaults(), wildcard_address)
}

fn build_ipv4_patch(pod: &Value) -> Result<Vec<Value>, AdmissionError> {
    build_patch_for_address(pod, Ipv4Addr::UNSPECIFIED.into())
}

fn apply_patch(mut pod: Value, patch: Vec<Value>) -> Value {
    json_patch::patch(
        &mut pod,
        &serde_json::from_value::<json_patch::Patch>(patch.into()).unwrap(),
    )
    .unwrap();
    pod
}

fn inject_sidecar(pod: Value) -> Value {
    let patch = build_ipv4_patch(&pod).unwrap();
    apply_patch(pod, patch)
}

fn list_names(list: &Value) -> Vec<&str> {
    list.as_array()
        .into_iter()
        .flatten()
        .map(|item| item["name"].as_str().unwrap())
        .collect()
}

fn get_variable<'a>(container: &'a Value, name: &str) -> Option<&'a str> {
    container["env"]
        .as_array()?
        .iter()
        .find(|variable| variable["name"] == name)?["value"]
        .as_str()
}

#[test]
fn sidecar_precedes_init_containers_and_app_containers_get_its_address() {
    let spec = &inject_sidecar(create_pod(
        json!({}),
        json!({"initContainers": [{"name": "migrate"}]}),
    ))["spec"];
    assert_eq!(list_names(&spec["initContainers"]), ["queueside", "migrate"]);
    assert_eq!(spec["initContainers"][0]["restartPolicy"], "Always");
    for app in [&spec["initContainers"][1], &spec["containers"][0]] {
        assert_eq!(get_variable(app, "QUEUESIDE_URL"), Some("http://127.0.0.1:7070"));
        assert_eq!(
            get_variable(app, "QUEUESIDE_SOCKET"),
            Some("/var/run/queueside/api.sock")
        );
        assert_eq!(
            list_names(&app["volumeMounts"]),
            ["queueside-socket"],
            "the app must not see the config"
        );
    }
    assert_eq!(
        list_names(&spec["volumes"]),
        ["queueside-config", "queueside-socket", "queueside-no-token"]
    );
    assert_eq!(spec["volumes"][0]["secret"]["secretName"], "queueside-checkout");
}

#[test]
fn app_variables_are_kept_and_follow_injected_variables() {
    let env =
        json!([{"name": "QUEUESIDE_SOCKET", "value": "/mine"}, {"name": "API", "value": "$(QUEUESIDE_URL)"}]);
    let pod = inject_sidecar(create_pod(
        json!({}),
        json!({"containers": [{"name": "app", "env": env}]}),
    ));
    let app = &pod["spec"]["containers"][0];
    assert_eq!(
        list_names(&app["env"]),
        ["QUEUESIDE_URL", "QUEUESIDE_SOCKET", "API"]
    );
    assert_eq!(get_variable(app, "QUEUESIDE_SOCKET"), Some("/mine"));
}

#[test]
fn host_network_pod_gets_only_the_unix_socket() {
    let spec = &inject_sidecar(create_pod(json!({}), json!({"hostNetwork": true})))["spec"];
    assert_eq!(list_names(&spec["containers"][0]["env"]), ["QUEUESIDE_SOCKET"]);
    let sidecar = &spec["initContainers"][0];
    assert_eq!(get_variable(sidecar, "QUEUESIDE_LISTEN"), Some("off"));
    assert_eq!(get_variable(sidecar, "QUEUESIDE_ADMIN_LISTEN"), Some("off"));
    assert_eq!(sidecar["ports"], json!([]));
}

#[test]
fn admin_port_listens_on_ipv6_if_operator_does() {
    let pod = create_pod(json!({}), json!({}));
    let patch = build_patch_for_address(&pod, Ipv6Addr::UNSPECIFIED.into()).unwrap();
    let pod = apply_patch(pod, patch);
    assert_eq!(
        get_variable(&pod["spec"]["initContainers"][0], "QUEUESIDE_ADMIN_LISTEN"),
        Some("[::]:7071")
    );
}

#[test]
fn sidecar_sets_run_as_user_only_in_root_pod() {
    for (pod_user, expected) in [
        (json!(0), json!(65532)),
        (json!(1000), json!(null)),
        (json!(null), json!(null)),
    ] {
        let pod = inject_sidecar(create_pod(
            json!({}),
            json!({"securityContext": {"runAsUser": pod_user}}),
        ));
        assert_eq!(
            pod["spec"]["initContainers"][0]["securityContext"]["runAsUser"],
            expected
        );
    }
}

#[test]
fn annotations_set_resources_ports_log_level_and_variables() {
    let annotations = json!({
        "queueside.dev/cpu-request": "0.5", "queueside.dev/cpu-limit": "500m", "queueside.dev/memory-limit": "1Gi",
        "queueside.dev/port": "9000", "queueside.dev/admin-port": "9001\n", "queueside.dev/log-level": "debug",
        "queueside.dev/env": r#"{"OTEL_SERVICE_NAME": "checkout"}"#, "example.com/port": "not ours",
    });
    let spec = &inject_sidecar(create_pod(annotations, json!({})))["spec"];
    let sidecar = &spec["initContainers"][0];
    let resources =
        json!({"requests": {"cpu": "0.5", "memory": "16Mi"}, "limits": {"cpu": "500m", "memory": "1Gi"}});
    assert_eq!(sidecar["resources"], resources);
    assert_eq!(get_variable(sidecar, "QUEUESIDE_LISTEN"), Some("127.0.0.1:9000"));
    assert_eq!(
        get_variable(sidecar, "QUEUESIDE_ADMIN_LISTEN"),
        Some("0.0.0.0:9001")
    );
    assert_eq!(get_variable(sidecar, "QUEUESIDE_LOG_LEVEL"), Some("debug"));
    assert_eq!(get_variable(sidecar, "OTEL_SERVICE_NAME"), Some("checkout"));
    assert_eq!(
        get_variable(&spec["containers"][0], "QUEUESIDE_URL"),
        Some("http://127.0.0.1:9000")
    );
}

#[test]
fn invalid_annotation_is_rejected_by_name() {
    for (name, value) in [
        ("cpu-request", "fast"),
        ("cpu-limit", "-1"),
        ("cpu-limit", ""),
        ("memory-limit", "256MB"),
        ("memory-limit", "256m"),
        ("memory-limit", "8Mi"),
        ("memory-request", "1e9"),
        ("port", "80"),
        ("port", "70000"),
        ("port", "7071"),
        ("admin-port", "http"),
        ("log-level", "loud"),
        ("env", "A=b"),
        ("env", r#"{"QUEUESIDE_LISTEN": "0.0.0.0:7070"}"#),
        ("endpoint", "checkout"),
        ("memory", "1Gi"),
    ] {
        let key = format!("queueside.dev/{name}");
        let AdmissionError(message) =
            build_ipv4_patch(&create_pod(json!({&key: value}), json!({}))).unwrap_err();
        assert!(message.contains(&key), "{key}={value}: {message}");
    }
}

#[test]
fn label_with_invalid_endpoint_name_is_rejected() {
    for name in ["", "Checkout", "check_out", "a..b", "a.-b"] {
        let mut pod = create_pod(json!({}), json!({}));
        pod["metadata"]["labels"][ENDPOINT_LABEL] = name.into();
        assert!(
            build_ipv4_patch(&pod).unwrap_err().0.contains(ENDPOINT_LABEL),
            "{name:?}"
        );
    }
}

#[test]
fn port_or_name_conflict_with_app_is_rejected() {
    for (spec, expected_text) in [
        (
            json!({"containers": [{"name": "app", "ports": [{"containerPort": 7071}]}]}),
            "queueside.dev/admin-port",
        ),
        (json!({"containers": [{"name": "queueside"}]}), "container name"),
        (
            json!({"volumes": [{"name": "queueside-socket"}]}),
            "queueside-socket",
        ),
    ] {
        let AdmissionError(message) = build_ipv4_patch(&create_pod(json!({}), spec)).unwrap_err();
        assert!(message.contains(expected_text), "{message}");
    }
}

#[test]
fn relabelled_copy_of_injected_pod_is_rejected() {
    let mut copy = inject_sidecar(create_pod(json!({}), json!({})));
    copy["metadata"]["labels"][ENDPOINT_LABEL] = "billing".into();
    assert!(
        build_ipv4_patch(&copy)
            .unwrap_err()
            .0
            .contains("another Endpoint")
    );
}

#[test]
fn container_added_by_later_webhook_is_configured_on_reinvocation() {
    let mut pod = inject_sidecar(create_pod(json!({}), json!({})));
    pod["spec"]["containers"]
        .as_array_mut()
        .unwrap()
        .push(json!({"name": "agent"}));
    let spec = &inject_sidecar(pod)["spec"];
    assert_eq!(list_names(&spec["initContainers"]), ["queueside"]);
    assert_eq!(
        list_names(&spec["containers"][1]["env"]),
        ["QUEUESIDE_URL", "QUEUESIDE_SOCKET"]
    );
}

/// Generates null or a subsequence of `items`.
fn arbitrary_sublist(items: Value) -> impl Strategy<Value = Value> {
    let items = items.as_array().unwrap().clone();
    let max_length = items.len();
    proptest::option::of(proptest::sample::subsequence(items, 0..=max_length)).prop_map(|list| json!(list))
}

fn arbitrary_container(name: &'static str) -> impl Strategy<Value = Value> {
    let env =
        arbitrary_sublist(json!([{"name": "A", "value": "b"}, {"name": "QUEUESIDE_URL", "value": "mine"}]));
    (
        env,
        arbitrary_sublist(json!([{"name": "data", "mountPath": "/data"}])),
    )
        .prop_map(move |(env, mounts)| json!({"name": name, "env": env, "volumeMounts": mounts}))
}

/// Returns true if `after` contains every value of `before`, with list items in the same order.
fn is_preserved(before: &Value, after: &Value) -> bool {
    match (before, after) {
        (Value::Null, _) => true,
        (Value::Object(before), _) => before.iter().all(|(key, value)| is_preserved(value, &after[key])),
        (Value::Array(before), Value::Array(after)) => {
            let mut after = after.iter();
            before
                .iter()
                .all(|item| after.any(|candidate| is_preserved(item, candidate)))
        }
        _ => before == after,
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(3), ..Default::default() })]

    #[test]
    fn patch_is_additive_and_idempotent(
        containers in (arbitrary_container("app"), arbitrary_container("logs")),
        init in proptest::option::of(arbitrary_container("migrate").prop_map(|container| [container])),
        volumes in arbitrary_sublist(json!([{"name": "data"}])),
        pull_secrets in arbitrary_sublist(json!([{"name": "mine"}, {"name": "registry"}])),
        host_network: bool,
    ) {
        let before = create_pod(json!({}), json!({
            "containers": containers, "initContainers": init, "volumes": volumes,
            "imagePullSecrets": pull_secrets, "hostNetwork": host_network,
        }));
        let after = inject_sidecar(before.clone());
        prop_assert!(is_preserved(&before, &after));
        prop_assert_eq!(list_names(&after["spec"]["imagePullSecrets"]).iter().filter(|name| **name == "registry").count(), 1);
        prop_assert_eq!(build_ipv4_patch(&after), Ok(vec![]));
    }
}
