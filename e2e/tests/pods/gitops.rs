//! What Helm's `--wait` and the documented Argo CD health check conclude from real statuses.

use std::fs;

use anyhow::{Context, Result};
use e2e::fixtures::tools::{CondaEnvironment, get_repository_root};
use e2e::fixtures::{create_temp_directory, run_command};
use serde_json::{Value, json};

use crate::control_plane::{ControlPlane, build_mailer_manifests, build_resource};

/// Installs or upgrades a chart of `manifests` with `--wait`.
async fn install_and_wait(
    plane: &ControlPlane,
    namespace: &str,
    timeout: &str,
    manifests: &[Value],
) -> Result<String> {
    let chart = create_temp_directory("chart")?;
    fs::write(
        chart.path().join("Chart.yaml"),
        "{apiVersion: v2, name: app, version: 1.0.0}",
    )?;
    fs::create_dir(chart.path().join("templates"))?;
    for (index, manifest) in manifests.iter().enumerate() {
        fs::write(
            chart.path().join(format!("templates/{index}.yaml")),
            serde_saphyr::to_string(manifest)?,
        )?;
    }
    let directory = chart.path().display();
    plane
        .run_shell(&format!(
            "helm -n {namespace} upgrade --install app '{directory}' --wait --timeout {timeout}"
        ))
        .await
}

#[track_caller]
fn assert_timed_out(result: Result<String>) {
    let output = result.unwrap_or_else(|error| format!("{error:#}"));
    assert!(output.contains("context deadline exceeded"), "{output}");
}

pub async fn helm_waits_while_no_operator_runs() -> Result<()> {
    let plane = ControlPlane::get_without_operator().await?;
    let namespace = plane.create_namespace().await?;
    let manifests = build_mailer_manifests();

    assert_timed_out(install_and_wait(&plane, &namespace, "5s", &manifests).await);
    for (plural, name) in [("brokers", "main"), ("queues", "emails"), ("endpoints", "mailer")] {
        let resource = plane.get_resource(&namespace, plural, name).await?;
        assert_eq!(resource["status"], json!({"observedGeneration": -1}));
    }
    Ok(())
}

pub async fn helm_succeeds_only_when_resources_are_ready() -> Result<()> {
    let plane = ControlPlane::get_with_operator().await?;
    let namespace = plane.create_namespace().await?;
    let mut manifests = build_mailer_manifests();

    install_and_wait(&plane, &namespace, "2m", &manifests).await?;
    let endpoint = plane.get_resource(&namespace, "endpoints", "mailer").await?;
    assert_eq!(endpoint["status"]["conditions"][0]["status"], "True");

    manifests.pop();
    manifests.push(build_resource("Endpoint", "mailer", "send: [{queue: emials}]"));
    assert_timed_out(install_and_wait(&plane, &namespace, "5s", &manifests).await);
    Ok(())
}

fn format_lua_value(value: &Value) -> String {
    let fields: Vec<String> = match value {
        Value::Array(items) => items.iter().map(format_lua_value).collect(),
        Value::Object(fields) => {
            let format_field = |(key, value)| format!("[{}] = {}", json!(key), format_lua_value(value));
            fields.iter().map(format_field).collect()
        }
        Value::Null => return "nil".to_owned(),
        scalar => return scalar.to_string(),
    };
    format!("{{{}}}", fields.join(", "))
}

/// Runs the health check in docs/install.md on `resource`, and returns `status: message`.
async fn assess_health(resource: &Value) -> Result<String> {
    let page = fs::read_to_string(get_repository_root().join("docs/install.md"))?;
    let block = page
        .split("```")
        .find(|block| block.contains("health.lua"))
        .context("the page has no health check")?;
    let config_map: Value = serde_saphyr::from_str(block.trim_start_matches("yaml"))?;
    let customizations = config_map["data"]["resource.customizations"]
        .as_str()
        .context("no customizations")?;
    let customizations: Value = serde_saphyr::from_str(customizations)?;
    let script = customizations["queueside.dev/*"]["health.lua"]
        .as_str()
        .context("no script")?;
    // As in Argo CD, the script has the global `obj` and no string library.
    let program = format!(
        "local function check()\n{script}\nend\n\
         setfenv(check, {{obj = {}, ipairs = ipairs}})\n\
         local health = check()\n\
         io.write(health.status, ': ', health.message)",
        format_lua_value(resource)
    );
    let mut lua = CondaEnvironment::install_named("lua")
        .await?
        .create_command("lua");
    run_command(lua.arg("-"), &program).await
}

pub async fn argo_health_check_follows_ready_condition() -> Result<()> {
    let (plane, idle_plane) = tokio::try_join!(
        ControlPlane::get_with_operator(),
        ControlPlane::get_without_operator()
    )?;
    let mut manifests = build_mailer_manifests();
    manifests.push(build_resource("Queue", "orphan", "brokerRef: {name: missing}"));
    manifests.push(build_resource(
        "Queue",
        "limited",
        "brokerRef: {name: main}, maxMessages: 5",
    ));

    let namespace = plane.create_namespace().await?;
    plane.apply(&namespace, "", &manifests).await?;
    for (plural, name, reason, expected_health) in [
        ("brokers", "main", "Ready", "Healthy"),
        ("queues", "emails", "Ready", "Healthy"),
        ("endpoints", "mailer", "Ready", "Healthy"),
        ("queues", "orphan", "NotFound", "Progressing"),
        ("queues", "limited", "Unsupported", "Degraded"),
    ] {
        let resource = plane.wait_for_reason(&namespace, plural, name, reason).await?;
        let message = resource["status"]["conditions"][0]["message"]
            .as_str()
            .context("no message")?;
        assert_eq!(
            assess_health(&resource).await?,
            format!("{expected_health}: {message}")
        );
    }

    // The response to an edit has the new generation and the status of the old one.
    let path = format!("/apis/queueside.dev/v1alpha1/namespaces/{namespace}/queues/emails");
    let edited = plane
        .send_request("PATCH", &path, &json!({"spec": {"maxDeliveries": 3}}))
        .await?;
    let idle_namespace = idle_plane.create_namespace().await?;
    idle_plane.apply(&idle_namespace, "", &manifests).await?;
    let unprocessed = idle_plane
        .get_resource(&idle_namespace, "queues", "emails")
        .await?;
    for resource in [edited, unprocessed] {
        assert_eq!(
            assess_health(&resource).await?,
            "Progressing: waiting for the operator"
        );
    }
    Ok(())
}
