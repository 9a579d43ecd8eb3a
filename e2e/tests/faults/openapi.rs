//! Schemathesis generates valid and invalid requests from the sidecar's OpenAPI description.

use anyhow::{Result, ensure};
use e2e::fixtures::run_command;
use e2e::fixtures::tools::CondaEnvironment;
use e2e::harness::TestContext;
use serde_json::json;

/// Runs on Artemis, which has every feature, so that few requests end with a 501.
pub async fn generated_requests_get_documented_responses_and_no_500(context: TestContext) -> Result<()> {
    let environment = CondaEnvironment::install_named("schemathesis").await?;
    let spec = "send: [{queue: orders}], request: [{queue: orders}], receive: [{queue: orders}]";
    let app = context.declare_app(spec).await?;
    // Create nested resources, so that requests for them do not all return 404.
    let connection = app
        .create_resource("/v1/brokers/main/connections", json!({}))
        .await?;
    let session = app
        .create_resource(
            &format!("{connection}/sessions"),
            json!({"acknowledge": "client"}),
        )
        .await?;
    for kind in ["producers", "consumers", "browsers"] {
        app.create_resource(&format!("{session}/{kind}"), json!({"destination": "orders"}))
            .await?;
    }
    let settings = context.write_file("schemathesis.toml", include_str!("schemathesis.toml"))?;

    let connection_id = connection.rsplit('/').next().unwrap_or_default();
    // The DELETE requests run last, because they remove resources that the other requests need.
    for filter in ["--exclude-method", "--include-method"] {
        let mut command = environment.create_command("schemathesis");
        command
            .current_dir(context.directory())
            .env("NO_PROXY", "*")
            .env("CONNECTION", connection_id);
        command.args(["--no-color", "--config-file"]).arg(&settings);
        command.args([
            "run",
            &format!("{}/v1/openapi.json", app.url),
            "--url",
            &app.url,
            filter,
            "DELETE",
        ]);
        let report = run_command(&mut command, "").await?;
        for line in report.lines().filter(|line| line.contains(" generated")) {
            println!("requests:{line}");
        }
    }

    let sent_count = app.get_metric("messages_total operation=send outcome=ok").await?;
    ensure!(sent_count > 0, "no generated message reached the broker");
    app.send("orders", "still there").expect_status(200).await?;
    Ok(())
}
