//! The changes that the injector makes to a pod.

use anyhow::Result;
use serde_json::{Value, json};

use crate::app::{IDLE_SCRIPT, build_container, build_pod, build_workload, format_send_command};
use crate::namespace::{TestNamespace, create_order_sender_spec, iter_array};

pub async fn sidecar_meets_restricted_level_and_has_no_service_account_token(
    namespace: &TestNamespace,
) -> Result<()> {
    namespace.apply_shop_resources(create_order_sender_spec()).await?;
    let mut pod = build_pod("web", "shop", IDLE_SCRIPT);
    pod["spec"]["shareProcessNamespace"] = true.into();
    let app = namespace.start_pod(pod).await?;

    let status = app
        .run_script("cat /proc/$(pidof queueside-sidecar)/status")
        .await?;
    for line in [
        "Uid:\t65532\t",
        "CapBnd:\t0000000000000000",
        "NoNewPrivs:\t1",
        "Seccomp:\t2",
    ] {
        assert!(status.contains(line), "{line} is not in {status}");
    }
    let admitted = &app.get_pod().await?["spec"];
    assert!(
        admitted["containers"][0]["volumeMounts"]
            .to_string()
            .contains("kube-api-access")
    );
    assert!(
        !admitted["initContainers"][0]
            .to_string()
            .contains("kube-api-access")
    );
    app.run_script("test ! -e /etc/queueside").await?;
    let exec_error = namespace
        .run_kubectl("exec web -c queueside -- /bin/sh -c true")
        .await
        .unwrap_err();
    assert!(
        format!("{exec_error:#}").contains("no such file"),
        "{exec_error:#}"
    );
    Ok(())
}

pub async fn copy_of_injected_pod_has_one_working_sidecar(namespace: &TestNamespace) -> Result<()> {
    namespace.apply_shop_resources(create_order_sender_spec()).await?;
    let original = namespace
        .start_pod(build_pod("original", "shop", IDLE_SCRIPT))
        .await?
        .get_pod()
        .await?;
    let metadata = json!({"name": "copy", "labels": original["metadata"]["labels"]});
    let copy = json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": original["spec"]});
    let copy = namespace.start_pod(copy).await?;

    assert_eq!(copy.get_pod().await?["spec"], original["spec"]);
    copy.run_script(&format_send_command("copied")).await?;
    assert_eq!(namespace.receive_exactly("orders", 1).await?, ["copied"]);
    Ok(())
}

pub async fn host_network_pod_gets_socket_accessible_to_any_user(namespace: &TestNamespace) -> Result<()> {
    namespace.apply_shop_resources(create_order_sender_spec()).await?;
    namespace.set_pod_security_level("privileged").await?;
    let send = "curl -sSf --unix-socket $QUEUESIDE_SOCKET -d $(id -u) http://localhost/v1/send/orders";
    let mut non_root_container = build_container("non-root", send);
    non_root_container["securityContext"] = json!({"runAsUser": 54321, "runAsGroup": 54321});
    let mut pod = build_pod("agent", "shop", &format!("{send}; {IDLE_SCRIPT}"));
    pod["spec"] = json!({
        "hostNetwork": true,
        "dnsPolicy": "ClusterFirstWithHostNet",
        "securityContext": {"runAsUser": 0},
        "initContainers": [non_root_container],
        "containers": pod["spec"]["containers"],
    });
    pod["spec"]["containers"][0]["securityContext"] = json!({"capabilities": {"drop": ["ALL"]}});
    let app = namespace.start_pod(pod).await?;

    assert_eq!(namespace.receive_exactly("orders", 2).await?, ["54321", "0"]);
    let output = app.run_script("env; netstat -ltn").await?;
    assert!(
        output.contains(":6443 "),
        "the output does not list the node's ports: {output}"
    );
    for absent in ["QUEUESIDE_URL", ":7070 ", ":7071 "] {
        assert!(!output.contains(absent), "{absent} is in {output}");
    }
    Ok(())
}

pub async fn annotations_set_sidecar_ports_resources_and_log_level(namespace: &TestNamespace) -> Result<()> {
    namespace.apply_shop_resources(create_order_sender_spec()).await?;
    let mut pod = build_pod("web", "shop", IDLE_SCRIPT);
    pod["metadata"]["annotations"] = json!({
        "queueside.dev/port": "9000",
        "queueside.dev/admin-port": "9001",
        "queueside.dev/memory-limit": "100Mi",
        "queueside.dev/log-level": "error",
        "queueside.dev/env": r#"{"QUEUESIDE_MAX_BODY": "1Ki"}"#,
    });
    let app = namespace.start_pod(pod).await?;

    assert_eq!(
        app.run_script("echo $QUEUESIDE_URL").await?.trim(),
        "http://127.0.0.1:9000"
    );
    assert_eq!(app.post("/v1/send/orders", "small").await?, "200");
    assert_eq!(app.post("/v1/send/orders", &"x".repeat(2000)).await?, "413");
    app.run_script(
        "curl -sSf http://$(hostname -i):9001/healthz; ! curl -s http://$(hostname -i):9000/v1/pools",
    )
    .await?;
    assert_eq!(app.read_log("queueside").await?, "");
    let resources = json!({"requests": {"cpu": "10m", "memory": "16Mi"}, "limits": {"memory": "100Mi"}});
    assert_eq!(
        app.get_pod().await?["spec"]["initContainers"][0]["resources"],
        resources
    );
    Ok(())
}

pub async fn missing_endpoint_and_invalid_annotation_are_reported_for_every_workload(
    namespace: &TestNamespace,
) -> Result<()> {
    namespace.apply_shop_resources(create_order_sender_spec()).await?;
    for kind in ["Pod", "Deployment", "StatefulSet", "DaemonSet", "Job", "CronJob"] {
        let dry_run = async |pod: Value| {
            namespace
                .apply_with(
                    "--dry-run=server",
                    &[if kind == "Pod" {
                        pod
                    } else {
                        build_workload(kind, pod)
                    }],
                )
                .await
        };
        let output = dry_run(build_pod("web", "shpo", IDLE_SCRIPT)).await?;
        assert!(
            output.contains(r#"there is no Endpoint "shpo""#),
            "{kind}: {output}"
        );

        let mut invalid_pod = build_pod("web", "shop", IDLE_SCRIPT);
        invalid_pod["metadata"]["annotations"] = json!({"queueside.dev/memory-limit": "lots"});
        let error = format!("{:#}", dry_run(invalid_pod).await.unwrap_err());
        assert!(
            error.contains(r#"annotation queueside.dev/memory-limit: "lots" is not"#),
            "{kind}: {error}"
        );
    }
    let mut unlabelled = build_pod("plain", "", IDLE_SCRIPT);
    unlabelled["metadata"]["labels"] = json!({"app": "plain"});
    let valid_manifests = [
        build_workload("Deployment", build_pod("web", "shop", IDLE_SCRIPT)),
        build_pod("web", "shop", IDLE_SCRIPT),
        unlabelled,
    ];
    let admitted = namespace
        .apply_with("--dry-run=server -o json", &valid_manifests)
        .await?;
    let admitted: Value = serde_json::from_str(&admitted)?;
    let injected =
        iter_array(&admitted["items"]).map(|object| object["spec"].to_string().contains("queueside-config"));
    assert_eq!(injected.collect::<Vec<_>>(), [false, true, false]);
    Ok(())
}
