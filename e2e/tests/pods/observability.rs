//! Tests the chart's PodMonitors, dashboard and alert rules with a real Prometheus.

use std::fs;

use anyhow::{Context, Result, ensure};
use e2e::fixtures::tools::{CondaEnvironment, get_repository_root};
use e2e::fixtures::{
    Process, create_http_client_builder, create_temp_directory, retry_until_ok, retry_until_ok_within,
    run_command,
};
use e2e::node::unpack_package;
use serde_json::{Value, json};
use tokio::process::Command;

use crate::app::{IDLE_SCRIPT, POD_TIMEOUT, build_pod};
use crate::chart::{ALL_FEATURES_FLAGS, render};
use crate::namespace::{TestNamespace, build_resource, build_secret, decode_base64, iter_array};

/// A script that produces data for every panel and triggers every alert.
const ALERT_TRIGGER_SCRIPT: &str = r#"
trap exit TERM
call() { curl -s -o /dev/null -w '%header{queueside-delivery}' -d x "$QUEUESIDE_URL/v1/$1" || true; }
while :; do
  call send/orders
  call deliveries/$(call receive/orders)/ack
  call send/orders
  call deliveries/$(call receive/orders)/reject
  call request/refunds?timeout=1s &
  call request/refunds?timeout=1s
  wait
done
"#;

async fn create_promtool_command() -> Result<Command> {
    Ok(Command::new(
        unpack_package("prometheus").await?.join("usr/bin/promtool"),
    ))
}

pub async fn alert_rules_pass_promtool_tests(_: &TestNamespace) -> Result<()> {
    let tests = get_repository_root().join("e2e/tests/pods/alerts.test.yaml");
    run_command(
        create_promtool_command()
            .await?
            .args(["test", "rules"])
            .arg(&tests),
        "",
    )
    .await?;
    let tests = fs::read_to_string(tests)?;
    for rule in iter_array(&render_alert_rules().await?["groups"][0]["rules"]) {
        assert!(
            tests.contains(get_text(&rule["alert"])),
            "{} has no test",
            rule["alert"]
        );
    }
    Ok(())
}

pub async fn prometheus_finds_data_for_every_panel_and_alert(namespace: &TestNamespace) -> Result<()> {
    let cluster = &namespace.cluster;
    let namespace_name = namespace.name.as_str();
    let files = create_temp_directory("prometheus")?;
    let monitors = render(ALL_FEATURES_FLAGS, "PodMonitor").await?;
    let jobs: Vec<_> = monitors
        .iter()
        .map(|monitor| build_scrape_job(namespace, monitor))
        .collect();
    let config =
        json!({"global": {"scrape_interval": "2s"}, "scrape_configs": jobs, "rule_files": ["rules.json"]});
    fs::write(files.path().join("prometheus.yml"), config.to_string())?;
    fs::write(
        files.path().join("rules.json"),
        render_alert_rules().await?.to_string(),
    )?;
    let mut command = cluster.node.create_command(
        CondaEnvironment::install_named("prometheus")
            .await?
            .get_bin_directory()
            .join("prometheus"),
    );
    let _prometheus = Process::spawn("prometheus", command.current_dir(&files))?;
    let prometheus = format!(
        "http://{}/api/v1/query",
        cluster.node.forward_port("127.0.0.1:9090").await?
    );
    let http = create_http_client_builder().build()?;
    let query = async |query: &str| {
        let response: Value = http
            .get(&prometheus)
            .query(&[("query", query)])
            .send()
            .await?
            .json()
            .await?;
        ensure!(response["status"] == "success", "{response}");
        Ok(response["data"]["result"].clone())
    };
    let wait_for_data = async |expression: &str| {
        retry_until_ok_within(POD_TIMEOUT, &format!("data from {expression}"), || async {
            ensure!(iter_array(&query(expression).await?).any(|series| series["value"][1] != "NaN"));
            Ok(())
        })
        .await
    };

    let unreachable_listener = json!({"queue": "refunds", "push": {"url": "http://127.0.0.1:8080/"}});
    namespace.apply(&[namespace.build_topic("news")]).await?;
    namespace
        .apply_shop_resources(json!({
            "send": [{"queue": "orders"}],
            "request": [{"queue": "refunds"}],
            "receive": [{"queue": "orders"}, {"topic": "news"}, unreachable_listener],
            "pool": {"replyQueues": {"size": 1, "max": 1}, "acquireTimeout": "300ms"},
        }))
        .await?;
    let config = decode_base64(&namespace.get_shop_secret().await?["data"]["config.json"])?;
    let disconnected_config = config.replace(&format!(":{}", cluster.broker.amqp_addr().port()), ":1");
    namespace
        .apply(&[
            build_secret("queueside-cut-off", json!({"config.json": disconnected_config})),
            build_pod("cut-off", "cut-off", IDLE_SCRIPT),
            build_resource("Queue", "orphan", json!({"brokerRef": {"name": "nowhere"}})),
        ])
        .await?;
    namespace
        .publish_message("refunds", "for the unreachable handler")
        .await?;
    let app = namespace
        .start_pod(build_pod("troubled", "shop", ALERT_TRIGGER_SCRIPT))
        .await?;
    wait_for_data(r#"queueside_broker_connected{pod="cut-off"}"#).await?;
    namespace
        .apply(&[build_secret("queueside-cut-off", json!({"config.json": "{"}))])
        .await?;

    let dashboard = &render(ALL_FEATURES_FLAGS, "ConfigMap").await?[0]["data"]["queueside.json"];
    let dashboard: Value = serde_json::from_str(get_text(dashboard))?;
    let panels = iter_array(&dashboard["panels"])
        .flat_map(|panel| iter_array(&panel["targets"]))
        .map(|target| get_text(&target["expr"]));
    let variables = iter_array(&dashboard["templating"]["list"]).filter_map(|variable| {
        Some(
            get_text(&variable["query"])
                .strip_prefix("label_values(")?
                .rsplit_once(',')?
                .0,
        )
    });
    let expressions: Vec<_> = panels.chain(variables).collect();
    assert!(expressions.len() > 20);
    for expression in expressions {
        let expression = expression
            .replace("$namespace", namespace_name)
            .replace("$pod", ".*");
        wait_for_data(&expression.replace("$__rate_interval", "1m")).await?;
    }
    for rule in iter_array(&render_alert_rules().await?["groups"][0]["rules"]) {
        let expression = get_text(&rule["expr"]);
        if rule["alert"] == "QueuesideOperatorDown" {
            assert_eq!(query(expression).await?, json!([]));
        } else {
            wait_for_data(&format!(
                r#"({expression}) and on (namespace) up{{namespace="{namespace_name}"}}"#
            ))
            .await?;
        }
    }

    let mut pages = vec![app.run_script("curl -sSf localhost:7071/metrics").await?];
    for pod in cluster.list_operator_pods().await? {
        let path = format!(
            "/api/v1/namespaces/queueside/pods/{}:8080/proxy/metrics",
            get_text(&pod["metadata"]["name"])
        );
        pages.push(retry_until_ok("the operator's metrics", || cluster.get_text(&path)).await?);
    }
    let documented = fs::read_to_string(get_repository_root().join("docs/observability.md"))?;
    for page in pages {
        run_command(create_promtool_command().await?.args(["check", "metrics"]), &page).await?;
        for name in page
            .lines()
            .filter_map(|line| line.strip_prefix("# TYPE ")?.split(' ').next())
        {
            documented
                .find(&format!("`{name}`"))
                .with_context(|| format!("{name} is not documented"))?;
        }
    }
    Ok(())
}

async fn render_alert_rules() -> Result<Value> {
    Ok(render(ALL_FEATURES_FLAGS, "PrometheusRule").await?[0]["spec"].take())
}

/// Builds the scrape job that the Prometheus operator would generate for `monitor`, limited to the operator's
/// namespace and the test's.
fn build_scrape_job(namespace: &TestNamespace, monitor: &Value) -> Value {
    let selector = &monitor["spec"]["selector"];
    let endpoint = &monitor["spec"]["podMetricsEndpoints"][0];
    let labels = selector["matchLabels"].as_object().into_iter().flatten();
    let labels = labels.map(|(key, value)| format!("{key}={}", get_text(value)));
    let required_keys =
        iter_array(&selector["matchExpressions"]).map(|expression| get_text(&expression["key"]).to_owned());
    json!({
        "job_name": monitor["metadata"]["name"],
        "honor_labels": endpoint["honorLabels"] == true,
        "kubernetes_sd_configs": [{
            "role": "pod",
            "kubeconfig_file": namespace.cluster.node.kubeconfig_on_node(),
            "namespaces": {"names": ["queueside", namespace.name]},
            "selectors": [{"role": "pod", "label": labels.chain(required_keys).collect::<Vec<_>>().join(",")}],
        }],
        "relabel_configs": [
            {"source_labels": ["__meta_kubernetes_pod_container_port_name"], "regex": endpoint["port"], "action": "keep"},
            {"source_labels": ["__meta_kubernetes_namespace"], "target_label": "namespace"},
            {"source_labels": ["__meta_kubernetes_pod_name"], "target_label": "pod"},
        ],
    })
}

fn get_text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}
