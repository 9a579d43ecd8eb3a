//! Handlers written with FastAPI, Django and Express, on their usual servers, behave as the table in docs/api.md says.
//!
//! The applications are in `e2e/handlers`. Most cases are sent as requests, whose callers see each final response.

use std::fs;
use std::path::PathBuf;

use e2e::fixtures::allocate_port;
use e2e::fixtures::tools::{CondaEnvironment, get_repository_root, install_once, run_with_progress};
use tokio::process::Command;

use crate::prelude::*;

pub fn add(suite: &mut Suite) {
    suite.add_for_brokers(
        &[BrokerKind::RabbitMq],
        test_cases![
            fastapi_handler_behaves_as_documented,
            django_handler_behaves_as_documented,
            express_handler_behaves_as_documented,
        ],
    );
}

const NOTE_LENGTH: usize = 18_000;

fn get_handler_directory(language: &str) -> PathBuf {
    get_repository_root().join("e2e/handlers").join(language)
}

async fn create_python_command(server: &str) -> Result<Command> {
    let mut command = CondaEnvironment::install_named("web-frameworks")
        .await?
        .create_command(server);
    command.current_dir(get_handler_directory("python"));
    Ok(command)
}

/// Copies the application to the tools directory, where Node.js finds the packages that are installed beside it.
async fn create_express_command() -> Result<Command> {
    let read_file = |name| fs::read_to_string(get_handler_directory("node").join(name));
    let manifest = read_file("package.json")?;
    let script = read_file("express_app.ts")?;
    let directory = install_once("express-app", &format!("{manifest}{script}"), async |directory| {
        fs::create_dir_all(&directory)?;
        fs::write(directory.join("package.json"), &manifest)?;
        fs::write(directory.join("express_app.ts"), &script)?;
        let arguments = [
            "install",
            "--omit=dev",
            "--no-audit",
            "--no-fund",
            "--no-package-lock",
        ];
        run_with_progress(Command::new("npm").args(arguments).current_dir(directory)).await
    })
    .await?;
    let mut command = Command::new("node");
    command.arg(directory.join("express_app.ts"));
    Ok(command)
}

/// Returns the `receive` entry that pushes the queue `name` to `path`.
fn create_entry(name: &str, port: u16, path: &str, push: &str) -> Value {
    let mut push = push.into_json();
    push["url"] = json!(format!("http://127.0.0.1:{port}{path}"));
    push["timeout"] = json!("2m");
    json!({"queue": name, "push": push, "retry": {"initial": "50ms"}})
}

/// Declares an Endpoint that requests from its own handlers, and has `additional_entries` in its `receive`.
fn declare_shop(
    context: &TestContext,
    port: u16,
    push: &str,
    additional_entries: &[Value],
) -> SidecarBuilder {
    context.declare_queue("orders", "maxDeliveries: 2");
    let mut receive = vec![
        create_entry(
            "orders",
            port,
            "/orders",
            &format!("concurrency: {{max: 4}}, {push}"),
        ),
        create_entry("envelopes", port, "/envelopes", &format!("format: Json, {push}")),
        json!({"queue": "orders", "deadLetters": true, "as": "failed"}),
    ];
    receive.extend_from_slice(additional_entries);
    let request = ["orders", "envelopes"].map(|queue| json!({"queue": queue, "timeout": "2m"}));
    context.declare_app(json!({"request": request, "receive": receive}))
}

fn request_price(app: &Api, sku: &str) -> ApiRequest {
    app.send_request("orders", "").json(&json!({"sku": sku}))
}

fn add_long_property(request: ApiRequest) -> ApiRequest {
    request.header("Queueside-Properties", json!({"note": "n".repeat(NOTE_LENGTH)}))
}

/// Expects `request` to fail with the handler's `status`, and returns the reason of its dead letter.
async fn expect_dead_letter(app: &Api, request: ApiRequest, status: u16, category: &str) -> Result<String> {
    let problem = request.expect_problem(424, "responder_error").await?;
    assert_eq!(problem["responderStatus"], status, "{problem}");
    let reason = app
        .receive_and_ack("failed")
        .await?
        .dead_letter_reason()
        .to_owned();
    assert!(reason.starts_with(category), "{reason}");
    Ok(reason)
}

/// Checks the rows of the table that are the same for every framework.
async fn assert_common_rows(app: &Sidecar) -> Result<()> {
    assert_eq!(
        request_price(app, "tea").expect_json().await?,
        json!({"cents": 450})
    );

    let without_sku = app.send_request("orders", "").json(&json!({}));
    assert_contains_all(
        expect_dead_letter(app, without_sku, 422, "rejected").await?,
        &["sku", "required"],
    );

    let reason = expect_dead_letter(app, request_price(app, "crash"), 500, "max-deliveries").await?;
    assert_contains_all(reason, &["on delivery 2"]);

    for status in ["429", "503"] {
        let started_at = Instant::now();
        request_price(app, status).expect_status(200).await?;
        assert!(
            started_at.elapsed() >= secs(1),
            "Retry-After was not honored for {status}"
        );
    }
    let failures = "messages_total destination=orders operation=push outcome=failed";
    assert_eq!(app.get_metric(failures).await?, 3);

    // The 404 becomes an ordinary failure once another message succeeds.
    let deferrals = "messages_total destination=orders operation=push outcome=not_ready";
    let succeed_after_404 = async {
        wait_until(|| app.get_metric(deferrals), |count| *count > 2).await?;
        request_price(app, "tea").expect_status(200).await
    };
    let missing = expect_dead_letter(app, request_price(app, "missing"), 404, "max-deliveries");
    tokio::try_join!(missing, succeed_after_404)?;

    let envelope = add_long_property(app.send_request("envelopes", "").json(&json!({"sku": "tea"})));
    assert_eq!(
        envelope.expect_json().await?,
        json!({"sku": "tea", "noteLength": NOTE_LENGTH})
    );
    Ok(())
}

async fn assert_long_property_is_rejected(app: &Api) -> Result<()> {
    let reason =
        expect_dead_letter(app, add_long_property(request_price(app, "tea")), 431, "rejected").await?;
    assert_contains_all(reason, &["push.format: Json"]);
    Ok(())
}

/// Waits until the listener `name` is paused after a response with `status`, and returns its `pause`.
async fn wait_for_pause(app: &Api, name: &str, status: u16) -> Result<Value> {
    let get_pause = || async {
        let listeners: Vec<Value> = serde_json::from_value(app.get("/v1/listeners").expect_json().await?)?;
        let listener = listeners.into_iter().find(|listener| listener["name"] == name);
        Ok(listener.context("no such listener")?["pause"].take())
    };
    wait_until(get_pause, |pause| pause["status"] == status).await
}

async fn fastapi_handler_behaves_as_documented(context: TestContext) -> Result<()> {
    let port = allocate_port()?;
    let mut uvicorn = create_python_command("uvicorn").await?;
    let misrouted = create_entry("misrouted", port, "/order", "");
    let app = declare_shop(&context, port, "", &[misrouted]).await?;
    context.publish_messages("misrouted", ["{}"]).await?;
    context.spawn_process(
        "uvicorn",
        uvicorn.args(["fastapi_app:app", "--port", &port.to_string()]),
    )?;

    assert_eq!(
        wait_for_pause(&app, "misrouted", 404).await?["body"],
        r#"{"detail":"Not Found"}"#
    );
    assert_common_rows(&app).await
}

async fn django_handler_behaves_as_documented(context: TestContext) -> Result<()> {
    let port = allocate_port()?;
    let mut gunicorn = create_python_command("gunicorn").await?;
    gunicorn.env("HOME", context.directory());
    context.spawn_process(
        "gunicorn",
        gunicorn.args(["django_app:app", "--bind", &format!("127.0.0.1:{port}")]),
    )?;
    let host = "headers: {Host: shop.example}";
    let declare_with_backlog_settings = |push| {
        let entries = [
            create_entry("backlog", port, "/orders", push),
            create_entry("no-slash", port, "/protected", host),
            create_entry("csrf", port, "/protected/", host),
        ];
        declare_shop(&context, port, host, &entries)
    };
    let app = declare_with_backlog_settings("concurrency: {min: 8, max: 8}").await?;

    context
        .publish_messages("backlog", [r#"{"sku": "tea"}"#; 50])
        .await?;
    let pause = wait_for_pause(&app, "backlog", 400).await?;
    assert_eq!(pause["reason"], "dead_letters");
    assert_contains_all(&pause["body"], &["Bad Request (400)"]);
    for (queue, status) in [("no-slash", 301), ("csrf", 403)] {
        context.publish_messages(queue, ["{}"]).await?;
        assert_eq!(wait_for_pause(&app, queue, status).await?["reason"], "not_ready");
    }
    assert_common_rows(&app).await?;
    assert_long_property_is_rejected(&app).await?;

    let _ = declare_with_backlog_settings(host);
    context.apply().await?;
    app.wait_for_metric("messages_total destination=backlog operation=push outcome=ok", 40)
        .await?;
    context.wait_for_depth("backlog.dlq", 10).await?;
    Ok(())
}

async fn express_handler_behaves_as_documented(context: TestContext) -> Result<()> {
    let port = allocate_port()?;
    context.spawn_process(
        "express",
        create_express_command().await?.env("PORT", port.to_string()),
    )?;
    let app = declare_shop(&context, port, "", &[]).await?;
    assert_common_rows(&app).await?;
    assert_long_property_is_rejected(&app).await?;

    let malformed = request_price(&app, "tea").body("{");
    expect_dead_letter(&app, malformed, 400, "rejected").await?;
    expect_dead_letter(&app, request_price(&app, &"s".repeat(1 << 20)), 413, "rejected").await?;
    request_price(&app, "tea").expect_status(200).await?;
    Ok(())
}
