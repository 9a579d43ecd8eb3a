//! The operator's lifecycle: replicas, the webhook certificate, upgrades and uninstallation.

use std::fs;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use e2e::fixtures::{
    create_http_client_builder, create_temp_directory, retry_until_ok, retry_until_ok_within,
};
use e2e::node::SHELL_IMAGE;
use reqwest::Certificate;
use serde_json::{Value, json};

use crate::app::{
    IDLE_SCRIPT, POD_TIMEOUT, SENDER_SCRIPT, build_pod, build_workload, count_restarts, format_send_command,
    is_ready,
};
use crate::cluster::Cluster;
use crate::namespace::{TestNamespace, create_order_sender_spec, decode_base64};

pub const WEBHOOK_PATH: &str =
    "/apis/admissionregistration.k8s.io/v1/mutatingwebhookconfigurations/queueside-injector";
const COLUMNS_POINTER: &str = "/spec/versions/0/additionalPrinterColumns";
const INJECTOR_HOST: &str = "queueside-injector.queueside.svc";

async fn get_ca_bundle(cluster: &Cluster) -> Result<String> {
    decode_base64(&cluster.get(WEBHOOK_PATH).await?["webhooks"][0]["clientConfig"]["caBundle"])
}

fn get_name(object: &Value) -> &str {
    object["metadata"]["name"].as_str().unwrap_or_default()
}

pub async fn injection_continues_during_certificate_renewal(namespace: &TestNamespace) -> Result<()> {
    let cluster = &namespace.cluster;
    let mut replicas = Vec::new();
    for pod in cluster.list_operator_pods().await? {
        let address = pod["status"]["podIP"]
            .as_str()
            .context("the pod has no IP address")?;
        replicas.push(cluster.node.forward_port(&format!("{address}:10250")).await?);
    }
    assert_eq!(replicas.len(), 2);
    let old_bundle = get_ca_bundle(cluster).await?;

    cluster
        .run_shell("kubectl -n queueside delete secret queueside-injector")
        .await?;
    for second in 0.. {
        ensure!(second < 120, "the old certificate is still trusted");
        let bundle = get_ca_bundle(cluster).await?;
        // The API server reuses its connections, so only new ones show which certificate each replica serves.
        for replica in &replicas {
            let client =
                create_http_client_builder().tls_certs_only(Certificate::from_pem_bundle(bundle.as_bytes())?);
            let client = client.resolve(INJECTOR_HOST, *replica).build()?;
            client
                .get(format!("https://{INJECTOR_HOST}:{}/readyz", replica.port()))
                .send()
                .await?
                .error_for_status()?;
        }
        cluster.try_injection(&namespace.name).await?;
        if !bundle.contains(&old_bundle) {
            break;
        }
        tokio::time::sleep(Duration::from_secs(1)).await;
    }

    // Check, as a GitOps tool does, that applying the chart again would change nothing.
    let diff =
        "helm -n queueside get manifest queueside | kubectl diff --server-side --field-manager=gitops -f -";
    cluster.run_shell(diff).await?;
    Ok(())
}

pub async fn removed_ca_bundle_is_restored(namespace: &TestNamespace) -> Result<()> {
    let cluster = &namespace.cluster;
    let bundle = get_ca_bundle(cluster).await?;
    let patch = json!([{"op": "remove", "path": "/webhooks/0/clientConfig/caBundle"}]);
    cluster
        .run_shell(&format!(
            "kubectl patch mutatingwebhookconfiguration queueside-injector --type=json --patch '{patch}'"
        ))
        .await?;
    assert_eq!(
        retry_until_ok("the bundle", || get_ca_bundle(cluster)).await?,
        bundle
    );
    cluster.wait_for_operator().await
}

pub async fn operator_and_built_in_roles_have_minimal_permissions(namespace: &TestNamespace) -> Result<()> {
    namespace
        .run_kubectl("create rolebinding editor --clusterrole=edit --user=editor")
        .await?;
    let operator = "system:serviceaccount:queueside:queueside-operator";
    for (user, permission, expected) in [
        (operator, "patch queues.queueside.dev", "yes"),
        (operator, "delete queues.queueside.dev", "no"),
        (operator, "get pods", "no"),
        (operator, "get configmaps", "no"),
        (operator, "patch customresourcedefinitions", "no"),
        (operator, "patch mutatingwebhookconfigurations/another", "no"),
        (operator, "update leases/another", "no"),
        ("editor", "create endpoints.queueside.dev", "yes"),
        ("editor", "get brokers.queueside.dev", "yes"),
        ("editor", "create brokers.queueside.dev", "no"),
    ] {
        let output = namespace
            .run_kubectl(&format!("auth can-i {permission} --as {user} || true"))
            .await?;
        assert_eq!(output.lines().last(), Some(expected), "{user}: {permission}");
    }
    Ok(())
}

pub async fn examples_pass_server_side_validation(namespace: &TestNamespace) -> Result<()> {
    let files = "-f examples -f examples/brokers -f examples/apps/endpoints.yaml";
    namespace
        .run_kubectl(&format!("apply --dry-run=server {files}"))
        .await?;
    Ok(())
}

pub async fn chart_notes_lead_to_first_message(namespace: &TestNamespace) -> Result<()> {
    let cluster = &namespace.cluster;
    let broker = &namespace.cluster.broker;
    namespace.set_pod_security_level("baseline").await?;
    let spec = &namespace.build_broker_manifests(broker).await?[0]["spec"];
    let mut notes = cluster.run_shell("helm -n queueside get notes queueside").await?;
    for (example, replacement) in [
        ("-n default", format!("-n {}", namespace.name)),
        ("USER", broker.admin_credentials().username),
        ("PASSWORD", broker.admin_credentials().password.0),
        (r#"["amqp://rabbitmq.messaging:5672"]"#, spec["urls"].to_string()),
        (
            r#"["http://rabbitmq.messaging:15672"]"#,
            spec["management"]["urls"].to_string(),
        ),
        ("curlimages/curl", SHELL_IMAGE.to_owned()),
    ] {
        notes = notes.replace(example, &replacement);
    }
    let commands: Vec<_> = notes
        .split("\n\n")
        .filter(|paragraph| paragraph.starts_with("kubectl"))
        .collect();
    let output = cluster
        .run_shell(&format!("set -e\n{}", commands.join("\n")))
        .await?;
    ensure!(output.ends_with("first message"), "{output}");
    Ok(())
}

async fn list_leaders(cluster: &Cluster) -> Result<Vec<String>> {
    let mut leaders = Vec::new();
    for pod in cluster
        .list_operator_pods()
        .await?
        .iter()
        .filter(|pod| is_ready(pod))
    {
        let metrics = format!(
            "/api/v1/namespaces/queueside/pods/{}:8080/proxy/metrics",
            get_name(pod)
        );
        if cluster
            .get_text(&metrics)
            .await?
            .contains("\nqueueside_operator_leader 1")
        {
            leaders.push(get_name(pod).to_owned());
        }
    }
    Ok(leaders)
}

pub async fn standby_takes_over_when_leader_is_deleted(namespace: &TestNamespace) -> Result<()> {
    let cluster = &namespace.cluster;
    let get_single_leader = || async {
        let [leader] = <[String; 1]>::try_from(list_leaders(cluster).await?)
            .ok()
            .context("not exactly one leader")?;
        Ok(leader)
    };
    let first_leader = retry_until_ok("a leader", get_single_leader).await?;
    let logs = cluster.read_operator_logs().await?;
    assert!(
        !logs.contains("is forbidden: User"),
        "the chart lacks a permission: {logs}"
    );
    retry_until_ok(
        "the disruption budget to allow exactly one disruption",
        || async {
            let budget = cluster
                .get("/apis/policy/v1/namespaces/queueside/poddisruptionbudgets/queueside-operator")
                .await?;
            ensure!(budget["status"]["currentHealthy"] == 2 && budget["status"]["disruptionsAllowed"] == 1);
            Ok(())
        },
    )
    .await?;

    cluster
        .run_shell(&format!(
            "kubectl -n queueside delete pod {first_leader} --wait=false"
        ))
        .await?;
    while cluster
        .list_operator_pods()
        .await?
        .iter()
        .any(|pod| get_name(pod) == first_leader)
    {
        cluster.try_injection(&namespace.name).await?;
        tokio::time::sleep(Duration::from_millis(200)).await;
    }
    assert_ne!(
        retry_until_ok("a new leader", get_single_leader).await?,
        first_leader
    );
    namespace.apply_shop_resources(create_order_sender_spec()).await?;
    cluster.wait_for_operator().await
}

pub async fn stopped_operator_blocks_only_labelled_pods(namespace: &TestNamespace) -> Result<()> {
    let cluster = &namespace.cluster;
    namespace.apply_shop_resources(create_order_sender_spec()).await?;
    let running = namespace
        .start_pod(build_pod("running", "shop", SENDER_SCRIPT))
        .await?;
    let secret = namespace.get_shop_secret().await?;
    let scale =
        |replicas| format!("kubectl -n queueside scale deployment queueside-operator --replicas={replicas}");
    cluster
        .run_shell(&format!(
            "{} && kubectl -n queueside wait --for=delete pods --all --timeout=1m",
            scale(0)
        ))
        .await?;

    let check_while_stopped = async {
        let error = namespace
            .apply(&[build_pod("direct", "shop", IDLE_SCRIPT)])
            .await
            .err()
            .context("the pod was admitted")?;
        ensure!(format!("{error:#}").contains("pods.queueside.dev"), "{error:#}");
        namespace
            .apply(&[build_workload(
                "Deployment",
                build_pod(
                    "web",
                    "shop",
                    &format!("{}; {IDLE_SCRIPT}", format_send_command("back")),
                ),
            )])
            .await?;
        let mut unlabelled = build_pod("plain", "", IDLE_SCRIPT);
        unlabelled["metadata"]["labels"].take();
        namespace.start_pod(unlabelled).await?;
        ensure!(
            namespace.list_pods().await?.len() == 2,
            "a labelled pod was created without the injector"
        );
        running.ensure_no_send_failed().await
    };
    let result = check_while_stopped.await;
    cluster.run_shell(&scale(2)).await?;
    cluster.wait_for_operator().await?;
    result?;

    retry_until_ok_within(POD_TIMEOUT, "the Deployment's pod", || async {
        ensure!(
            namespace
                .list_pods()
                .await?
                .iter()
                .filter(|pod| is_ready(pod))
                .count()
                == 3
        );
        Ok(())
    })
    .await?;
    assert_eq!(namespace.receive_exactly("orders", 1).await?, ["back"]);
    assert_eq!(namespace.get_shop_secret().await?["data"], secret["data"]);
    Ok(())
}

/// Installs a copy of the chart that has no Topic CRD and no printer columns for Queues.
async fn install_older_chart(cluster: &Cluster) -> Result<()> {
    let chart = create_temp_directory("chart")?;
    let directory = chart.path().display();
    let file = chart.path().join("files/crds.yaml");
    cluster
        .run_shell(&format!("cp -r charts/queueside/. '{directory}'"))
        .await?;
    let mut crds: Vec<Value> = serde_saphyr::from_multiple(&fs::read_to_string(&file)?)?;
    crds.retain(|crd| get_name(crd) != "topics.queueside.dev");
    let queues = crds
        .iter_mut()
        .find(|crd| get_name(crd) == "queues.queueside.dev")
        .context("no Queues")?;
    *queues.pointer_mut(COLUMNS_POINTER).context("no columns")? = json!([]);
    fs::write(
        file,
        crds.iter()
            .map(Value::to_string)
            .collect::<Vec<_>>()
            .join("\n---\n"),
    )?;
    cluster
        .run_shell(&format!(
            "helm -n queueside upgrade queueside '{directory}' --reuse-values"
        ))
        .await?;
    cluster
        .run_shell("kubectl delete crd topics.queueside.dev")
        .await?;
    Ok(())
}

pub async fn upgrade_under_traffic_adds_crd_and_disturbs_no_pod(namespace: &TestNamespace) -> Result<()> {
    let cluster = &namespace.cluster;
    namespace.apply_shop_resources(create_order_sender_spec()).await?;
    let old_app = namespace
        .start_pod(build_pod("old", "shop", SENDER_SCRIPT))
        .await?;
    let secret = namespace.get_shop_secret().await?;
    let has_columns = async || {
        let path = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions/queues.queueside.dev";
        anyhow::Ok(cluster.get(path).await?.pointer(COLUMNS_POINTER).is_some())
    };
    install_older_chart(cluster).await?;
    assert!(!has_columns().await?);

    let variable = json!({"name": "OTEL_SERVICE_NAME", "value": "$(HOSTNAME)"});
    cluster
        .install(&format!(
            "--set sidecar.logLevel=warn --set-json 'sidecar.env=[{variable}]'"
        ))
        .await?;
    assert!(has_columns().await?);
    namespace.apply(&[namespace.build_topic("news")]).await?;
    namespace.wait_for_ready("topics", "news", "True").await?;
    namespace.wait_for_ready("endpoints", "shop", "True").await?;

    assert!(
        cluster
            .list_operator_pods()
            .await?
            .iter()
            .all(|pod| count_restarts(pod) == 0)
    );
    assert_eq!(namespace.get_shop_secret().await?["data"], secret["data"]);
    old_app.ensure_no_send_failed().await?;
    let new_app = namespace.start_pod(build_pod("new", "shop", IDLE_SCRIPT)).await?;
    assert_eq!(new_app.post("/v1/send/orders", "upgraded").await?, "200");
    assert_eq!(
        new_app.read_log("queueside").await?,
        "",
        "a new pod has the new log level"
    );
    assert_eq!(
        new_app.get_pod().await?["spec"]["initContainers"][0]["env"][0],
        variable
    );
    Ok(())
}

pub async fn uninstall_keeps_resources_and_reinstall_can_watch_one_namespace(
    namespace: &TestNamespace,
) -> Result<()> {
    let cluster = &namespace.cluster;
    namespace.apply_shop_resources(create_order_sender_spec()).await?;
    let app = namespace
        .start_pod(build_pod("web", "shop", SENDER_SCRIPT))
        .await?;

    cluster
        .run_shell("helm -n queueside uninstall queueside --wait")
        .await?;
    let check_single_namespace = async {
        ensure!(
            cluster.get(WEBHOOK_PATH).await.is_err(),
            "the webhook configuration still exists after the uninstall"
        );
        namespace.wait_for_ready("queues", "orders", "True").await?;
        cluster
            .install(&format!("--set 'watchNamespaces={{{}}}'", namespace.name))
            .await?;
        namespace.apply(&[namespace.build_queue("later")]).await?;
        namespace.wait_for_ready("queues", "later", "True").await?;
        let logs = cluster.read_operator_logs().await?;
        ensure!(
            !logs.contains("is forbidden: User"),
            "the chart lacks a permission: {logs}"
        );
        let operator = "--as system:serviceaccount:queueside:queueside-operator";
        cluster
            .run_shell(&format!("! kubectl -n default auth can-i get secrets {operator}"))
            .await?;
        let error = cluster
            .try_injection("default")
            .await
            .err()
            .context("a pod in an unwatched namespace was injected")?;
        ensure!(error.to_string() == "the pod got no sidecar", "{error:#}");
        app.ensure_no_send_failed().await
    };
    let result = check_single_namespace.await;
    cluster.install("--reset-values").await?;
    result
}
