//! Collects names from a running sidecar: its OpenAPI description, and the `config.json` keys and values it accepts.

use std::sync::atomic::{AtomicBool, Ordering};

use e2e::fixtures::{Process, allocate_port, create_temp_directory, get_binary_path};
use e2e::harness::{Api, Handler, HandlerResponse, Sidecar, TestContext};
use queueside_config::SidecarConfig;
use tempfile::TempDir;
use tokio::process::Command;

use super::Names;
use super::schemas::{iter_object, parse_openapi_names, to_text};
use crate::prelude::*;

/// A config that uses every key and enum value. Add new ones to it. `{port}` is a loopback port with no listener.
const FULL_CONFIG: &str = include_str!("config.json");

/// The config keys whose children are named by the user.
const MAP_KEYS: [&str; 6] = ["brokers", "send", "request", "receive", "arguments", "headers"];

/// The config keys whose values come from a fixed set.
const ENUM_KEYS: [&str; 5] = ["kind", "by", "match", "features", "format"];

/// A sidecar that runs with [`FULL_CONFIG`] and has no broker.
struct OfflineSidecar {
    api: Api,
    config_text: String,
    _process: Process,
    _directory: TempDir,
}

impl OfflineSidecar {
    async fn start() -> Result<Self> {
        let directory = create_temp_directory("public-names")?;
        let config_path = directory.path().join("config.json");
        let config_text = FULL_CONFIG.replace("{port}", &allocate_port()?.to_string());
        std::fs::write(&config_path, &config_text)?;
        let address = format!("127.0.0.1:{}", allocate_port()?);
        let mut command = Command::new(get_binary_path("queueside-sidecar").await?);
        command
            .env_clear()
            .args(["--listen", &address, "--admin-listen", "off", "--config"])
            .arg(config_path);
        let process = Process::spawn("queueside-sidecar", &mut command)?;
        let api = Api::from_tcp(&format!("http://{address}"))?;
        process
            .wait_until_ready(|| api.get("/v1/pools").expect_status(200))
            .await?;
        Ok(Self {
            api,
            config_text,
            _process: process,
            _directory: directory,
        })
    }
}

pub async fn collect_openapi_names() -> Result<Names> {
    let sidecar = OfflineSidecar::start().await?;
    Ok(parse_openapi_names(
        &sidecar.api.get("/v1/openapi.json").expect_json().await?,
    ))
}

/// Collects the keys and enum values that survive parsing and serializing [`FULL_CONFIG`], and the `needs` values
/// that the sidecar supports.
pub async fn collect_config_names() -> Result<Names> {
    let sidecar = OfflineSidecar::start().await?;
    let config: SidecarConfig = serde_json::from_str(&sidecar.config_text)?;
    let mut names = Names::new();
    collect_json_names("", "", &serde_json::to_value(&config)?, &mut names);
    for (destination_name, send_config) in &config.send {
        // A destination with an unsupported `needs` value responds with 501 before it waits for the broker.
        if sidecar.api.send(destination_name, "").await?.status == 503 {
            names.extend(
                send_config
                    .destination
                    .required_features
                    .iter()
                    .map(|feature| format!("needs = {feature}")),
            );
        }
    }
    Ok(names)
}

/// Adds the names in `value`, which is at `path`. `key` is the last key of that path.
fn collect_json_names(path: &str, key: &str, value: &Value, names: &mut Names) {
    for item in iter_array(value) {
        collect_json_names(&format!("{path}[]"), key, item, names);
    }
    for (child_key, child) in iter_object(value) {
        if MAP_KEYS.contains(&key) {
            collect_json_names(&format!("{path}.*"), "", child, names);
        } else {
            let child_path = format!("{path}.{child_key}");
            collect_json_names(&child_path, child_key, child, names);
            names.insert(child_path);
        }
    }
    if value.is_string() && ENUM_KEYS.contains(&key) {
        names.insert(format!("{path} = {}", to_text(value)));
    }
}

/// Starts a sidecar and runs a workload after which each of its metrics has a series.
pub async fn run_workload(context: &TestContext) -> Result<Sidecar> {
    let proxy = context.start_proxy().await?;
    let is_first_request = AtomicBool::new(true);
    let handler = Handler::start(move |_| {
        let status = if is_first_request.swap(false, Ordering::Relaxed) {
            500
        } else {
            200
        };
        HandlerResponse::from_status(status).body("reply")
    })?;
    let spec = json!({
        "send": [{"queue": "orders"}, {"topic": "news"}],
        "request": [{"queue": "pricing"}, {"queue": "unanswered", "timeout": "200ms"}],
        "receive": [
            {"queue": "orders", "retry": {"initial": "10ms"}},
            {"queue": "pricing", "push": {"url": handler.url()}, "retry": {"initial": "10ms"}},
        ],
        "pool": {"sessions": {"size": 1, "max": 1}},
    });
    let app = context.declare_app(spec).await?;

    app.send("news", "unrouted").expect_status(200).await?;
    app.send_request("unanswered", "request")
        .expect_problem(504, "timeout")
        .await?;
    // With one pooled session, one of two concurrent requests waits for it.
    let request = || app.send_request("pricing", "request").expect_status(200);
    tokio::try_join!(request(), request())?;
    for action in ["ack", "reject", "nack"] {
        app.send("orders", action).expect_status(200).await?;
        app.settle(app.lease_message("orders").await?.token(), action)
            .expect_status(204)
            .await?;
    }
    app.receive("orders")
        .query("wait", "60s")
        .query("lease", "1s")
        .expect_status(200)
        .await?;
    app.wait_for_metric("messages_total outcome=expired", 1).await?;

    app.write_config("not JSON")?;
    app.wait_for_metric("config_loads_total result=refused", 1)
        .await?;
    proxy.disconnect_all();
    app.wait_for_metric("reconnects_total", 1).await?;
    Ok(app)
}
