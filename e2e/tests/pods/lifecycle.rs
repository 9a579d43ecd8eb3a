//! The lifecycle of a pod with an injected sidecar.

use anyhow::{Context, Result, ensure};
use e2e::fixtures::{BrokerKind, TestBroker, retry_until_ok, run_command};
use e2e::node::BROKER_HOST;
use serde_json::json;

use crate::app::{
    IDLE_SCRIPT, SENDER_SCRIPT, build_container, build_pod, build_workload, count_restarts,
    format_send_command,
};
use crate::namespace::{
    TestNamespace, build_resource, build_secret, create_order_sender_spec, decode_base64, find_condition,
    iter_array,
};

pub async fn job_that_sends_immediately_completes(namespace: &TestNamespace) -> Result<()> {
    namespace.apply_shop_resources(create_order_sender_spec()).await?;
    let mut pod = build_pod("report", "shop", &format_send_command("main"));
    pod["spec"]["initContainers"] = json!([build_container("migrate", &format_send_command("init"))]);
    namespace.apply(&[build_workload("Job", pod)]).await?;

    namespace
        .run_kubectl("wait --for=condition=Complete job/report --timeout=2m")
        .await?;
    assert_eq!(namespace.receive_exactly("orders", 2).await?, ["init", "main"]);
    let sidecar = &namespace.list_pods().await?[0]["status"]["initContainerStatuses"][0];
    assert_eq!(sidecar["state"]["terminated"]["exitCode"], 0, "{sidecar}");
    Ok(())
}

pub async fn pod_sends_through_artemis_and_classic(namespace: &TestNamespace) -> Result<()> {
    for kind in [BrokerKind::Artemis, BrokerKind::Classic] {
        let broker = TestBroker::start(kind).await?;
        let name = kind.name();
        let mut manifests = namespace
            .cluster
            .node
            .build_broker_manifests(&broker, &namespace.name, name)
            .await?;
        manifests.extend([
            build_resource("Queue", name, json!({"brokerRef": {"name": name}})),
            build_resource(
                "Endpoint",
                name,
                json!({"send": [{"queue": name, "as": "orders"}]}),
            ),
        ]);
        namespace.apply(&manifests).await?;
        namespace.wait_for_ready("endpoints", name, "True").await?;
        namespace
            .start_pod(build_pod(
                name,
                name,
                &format!("{}; {IDLE_SCRIPT}", format_send_command("first")),
            ))
            .await?;
        assert_eq!(
            broker
                .connect_client()
                .await?
                .receive(&broker.get_queue_address(name))
                .await?
                .body_text(),
            "first"
        );
    }
    Ok(())
}

pub async fn pod_applied_before_endpoint_starts_when_endpoint_is_ready(
    namespace: &TestNamespace,
) -> Result<()> {
    let output = namespace
        .apply(&[build_pod(
            "early",
            "shop",
            &format!("{}; {IDLE_SCRIPT}", format_send_command("first")),
        )])
        .await?;
    assert!(
        output.contains(r#"Warning: label queueside.dev/endpoint: there is no Endpoint "shop""#),
        "{output}"
    );

    namespace
        .apply(&[build_resource("Endpoint", "shop", create_order_sender_spec())])
        .await?;
    namespace.wait_for_ready("endpoints", "shop", "False").await?;
    let events = format!(
        "/api/v1/namespaces/{}/events?fieldSelector=reason=FailedMount",
        namespace.name
    );
    retry_until_ok("the kubelet to wait for the Secret", || async {
        ensure!(
            namespace
                .cluster
                .get_text(&events)
                .await?
                .contains("queueside-shop")
        );
        Ok(())
    })
    .await?;
    assert_eq!(
        namespace.get_app("early").get_pod().await?["status"]["phase"],
        "Pending"
    );

    namespace.apply_shop_resources(create_order_sender_spec()).await?;
    namespace.get_app("early").wait_until_ready().await?;
    assert_eq!(namespace.receive_exactly("orders", 1).await?, ["first"]);
    namespace.get_app("early").ensure_never_restarted().await
}

pub async fn broker_outage_does_not_restart_pods_or_remove_them_from_service(
    namespace: &TestNamespace,
) -> Result<()> {
    let broker = TestBroker::start(BrokerKind::RabbitMq).await?;
    namespace
        .apply_shop_resources_with(
            namespace.build_broker_manifests(&broker).await?,
            create_order_sender_spec(),
        )
        .await?;
    let app = namespace
        .start_pod(build_pod("web", "shop", SENDER_SCRIPT))
        .await?;
    namespace
        .run_kubectl("expose pod web --port 80 --selector queueside.dev/endpoint=shop")
        .await?;
    let initial_condition = find_condition(&app.get_pod().await?, "Ready").clone();
    app.wait_for_more_statuses(200, 3).await?;

    broker.stop().await?;
    app.wait_for_log("queueside", "broker unreachable", 1).await?;
    let new_app = namespace
        .start_pod(build_pod("late-starter", "shop", IDLE_SCRIPT))
        .await?;
    app.wait_for_more_statuses(503, 2).await?;
    let slices = format!(
        "/apis/discovery.k8s.io/v1/namespaces/{}/endpointslices",
        namespace.name
    );
    retry_until_ok("both pods to be in the Service", || async {
        let slices = namespace.cluster.list(&slices).await?;
        let endpoints = slices.iter().flat_map(|slice| iter_array(&slice["endpoints"]));
        ensure!(
            endpoints
                .filter(|endpoint| endpoint["conditions"]["ready"] == true)
                .count()
                == 2
        );
        Ok(())
    })
    .await?;

    broker.start_process().await?;
    app.stop_and_list_failed_sends(&broker).await?;
    assert_eq!(new_app.post("/v1/send/orders", "late").await?, "200");
    let pod = app.get_pod().await?;
    assert_eq!(
        find_condition(&pod, "Ready")["lastTransitionTime"],
        initial_condition["lastTransitionTime"]
    );
    // A longer outage has the same result, because the sidecar has no probes after startup.
    let sidecar = &pod["spec"]["initContainers"][0];
    assert!(sidecar["readinessProbe"].is_null());
    assert!(sidecar["livenessProbe"].is_null());
    new_app.ensure_never_restarted().await
}

pub async fn killed_sidecar_restarts_without_restarting_app(namespace: &TestNamespace) -> Result<()> {
    namespace.apply_shop_resources(create_order_sender_spec()).await?;
    let app = namespace.start_pod(build_pod("web", "shop", IDLE_SCRIPT)).await?;
    let get_sidecar_status =
        async || anyhow::Ok(app.get_pod().await?["status"]["initContainerStatuses"][0].take());
    let id = get_sidecar_status().await?["containerID"].take();
    let id = id
        .as_str()
        .and_then(|id| id.strip_prefix("containerd://"))
        .context("no container id")?;

    let kill = ["--namespace", "k8s.io", "tasks", "kill", "--signal", "KILL", id];
    run_command(namespace.cluster.node.create_command("ctr").args(kill), "").await?;
    retry_until_ok("a new sidecar to start", || async {
        let status = get_sidecar_status().await?;
        ensure!(
            status["restartCount"] == 1 && status["started"] == true,
            "{status}"
        );
        Ok(())
    })
    .await?;
    app.run_script(&format_send_command("port")).await?;
    app.run_script("curl -sSf --unix-socket $QUEUESIDE_SOCKET -d socket http://localhost/v1/send/orders")
        .await?;
    assert_eq!(namespace.receive_exactly("orders", 2).await?, ["port", "socket"]);
    assert_eq!(count_restarts(&app.get_pod().await?), 1);
    Ok(())
}

const SLOW_SHUTDOWN_SCRIPT: &str = r#"
mkdir /tmp/cgi-bin
printf '#!/bin/sh\ncat >>/tmp/pushed; echo "Status: 200 OK"; echo\n' >/tmp/cgi-bin/refund
chmod +x /tmp/cgi-bin/refund
httpd -p 127.0.0.1:8080 -h /tmp
trap 'echo terminating' TERM
until [ -e /tmp/done ]; do sleep 0.2; done
"#;

pub async fn terminating_app_receives_nothing_new_but_can_send_and_ack(
    namespace: &TestNamespace,
) -> Result<()> {
    let push = json!({"queue": "refunds", "push": {"url": "http://127.0.0.1:8080/cgi-bin/refund"}});
    namespace
        .apply_shop_resources(json!({"send": [{"queue": "orders"}], "receive": [{"queue": "orders"}, push]}))
        .await?;
    let app = namespace
        .start_pod(build_pod("worker", "shop", SLOW_SHUTDOWN_SCRIPT))
        .await?;
    namespace.publish_message("refunds", "early").await?;
    retry_until_ok("the first push", || app.run_script("grep early /tmp/pushed")).await?;
    namespace.publish_message("orders", "held").await?;
    let receive = "curl -sSf -o /dev/null -w '%header{queueside-delivery}' -X POST $QUEUESIDE_URL/v1/receive/orders?lease=5m";
    let token = app.run_script(receive).await?;

    namespace
        .run_kubectl("delete pod worker --wait=false --grace-period=600")
        .await?;
    app.wait_for_log("app", "terminating", 1).await?;
    retry_until_ok("the preStop hook", || {
        app.run_script("curl -sS $QUEUESIDE_URL/v1/listeners | grep stopped")
    })
    .await?;
    namespace.publish_message("refunds", "late").await?;
    namespace.publish_message("orders", "late").await?;
    assert_eq!(app.post("/v1/receive/orders?wait=1s", "").await?, "204");
    assert_eq!(app.post("/v1/send/orders", "final").await?, "200");
    assert_eq!(app.post(&format!("/v1/deliveries/{token}/ack"), "").await?, "204");
    assert_eq!(
        app.run_script("cat /tmp/pushed; (sleep 1; touch /tmp/done) >/dev/null 2>&1 &")
            .await?,
        "early"
    );

    namespace
        .run_kubectl("wait --for=delete pod/worker --timeout=1m")
        .await?;
    assert_eq!(namespace.receive_exactly("orders", 2).await?, ["late", "final"]);
    assert_eq!(namespace.receive_exactly("refunds", 1).await?, ["late"]);
    Ok(())
}

pub async fn endpoint_change_reaches_running_pod_without_failed_requests(
    namespace: &TestNamespace,
) -> Result<()> {
    namespace.apply_shop_resources(create_order_sender_spec()).await?;
    let app = namespace
        .start_pod(build_pod("web", "shop", SENDER_SCRIPT))
        .await?;
    assert_eq!(app.post("/v1/send/refunds", "too early").await?, "404");

    let edited =
        json!({"send": [{"queue": "orders"}, {"queue": "refunds"}], "pool": {"sessions": {"size": 3}}});
    namespace
        .apply(&[build_resource("Endpoint", "shop", edited)])
        .await?;
    app.wait_for_log("queueside", "config loaded", 2).await?;
    assert_eq!(app.post("/v1/send/refunds", "now").await?, "200");
    assert_eq!(namespace.receive_exactly("refunds", 1).await?, ["now"]);
    app.ensure_no_send_failed().await
}

pub async fn unreadable_config_keeps_previous_config_active(namespace: &TestNamespace) -> Result<()> {
    namespace.apply_shop_resources(create_order_sender_spec()).await?;
    // Use a copy, because the operator would restore its own Secret before the kubelet saw the change.
    let config = decode_base64(&namespace.get_shop_secret().await?["data"]["config.json"])?;
    namespace
        .apply(&[build_secret("queueside-copy", json!({"config.json": config}))])
        .await?;
    let app = namespace
        .start_pod(build_pod("web", "copy", SENDER_SCRIPT))
        .await?;

    namespace
        .apply(&[build_secret(
            "queueside-copy",
            json!({"config.json": config[..config.len() - 9]}),
        )])
        .await?;
    let log = app.wait_for_log("queueside", "config refused", 1).await?;
    assert!(!log.contains(&namespace.get_shop_credentials().await?.password.0));
    app.ensure_no_send_failed().await
}

pub async fn mesh_proxy_starting_after_sidecar_causes_no_deadlock(namespace: &TestNamespace) -> Result<()> {
    // As in a service mesh, the pod can reach the broker only through the proxy.
    let mut broker = namespace
        .build_broker_manifests(&namespace.cluster.broker)
        .await?;
    broker[0]["spec"]["urls"] = json!(["amqp://127.0.0.1:15001"]);
    namespace
        .apply_shop_resources_with(broker, create_order_sender_spec())
        .await?;
    let upstream = format!("{BROKER_HOST}:{}", namespace.cluster.broker.amqp_addr().port());
    let mut proxy = build_container(
        "proxy",
        &format!("sleep 3; exec socat TCP-LISTEN:15001,fork TCP:{upstream}"),
    );
    proxy["restartPolicy"] = "Always".into();
    proxy["startupProbe"] =
        json!({"tcpSocket": {"port": 15001}, "periodSeconds": 1, "failureThreshold": 120});
    let mut pod = build_pod(
        "meshed",
        "shop",
        &format!("{}; {IDLE_SCRIPT}", format_send_command("through")),
    );
    pod["spec"]["initContainers"] = json!([proxy]);

    let app = namespace.start_pod(pod).await?;
    assert_eq!(namespace.receive_exactly("orders", 1).await?, ["through"]);
    assert!(app.read_log("queueside").await?.contains("broker unreachable"));
    assert_eq!(count_restarts(&app.get_pod().await?), 0);
    Ok(())
}
