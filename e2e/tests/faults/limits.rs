//! The limits on concurrent requests, leases, headers and JSON nesting. The conformance suite tests the limits on
//! bodies and batches.

use anyhow::{Context, Result, ensure};
use e2e::harness::{Api, TestContext, wait_until, with_timeout};
use futures::StreamExt;
use futures::stream::FuturesUnordered;
use serde_json::{Value, json};

use crate::memory::{ensure_within_memory_limit, get_chart_limit};

pub async fn request_over_concurrency_limit_returns_429_immediately(context: TestContext) -> Result<()> {
    const MAX_REQUESTS: usize = 4096;
    let app = context
        .declare_app("send: [{queue: orders}], receive: [{queue: refunds}]")
        .await?;
    // Two connections, because one HTTP/2 connection allows no more streams than the limit.
    let apis = [Api::from_h2c(&app.url)?, Api::from_h2c(&app.url)?];
    let poll = |number: usize| {
        apis[number % 2]
            .receive("refunds")
            .query("wait", "1h")
            .expect_problem(429, "busy")
    };
    let mut polls: FuturesUnordered<_> = (0..=MAX_REQUESTS).map(poll).collect();
    let problem = with_timeout(polls.next())
        .await?
        .context("no request finished")??;
    ensure!(
        problem["detail"].to_string().contains(&MAX_REQUESTS.to_string()),
        "{problem}"
    );

    let rejected = app.send("orders", "x").expect_status(429).await?;
    ensure!(
        rejected.json()["sent"] == "no" && rejected.header("retry-after").is_some(),
        "{rejected:?}"
    );
    app.admin.get("/healthz").expect_status(200).await?;
    drop(polls);
    wait_until(
        || app.send("orders", "x").into_future(),
        |response| response.status == 200,
    )
    .await?;
    Ok(())
}

pub async fn receive_over_lease_limit_returns_429_until_one_is_settled(context: TestContext) -> Result<()> {
    const MAX_LEASES: usize = 20_000;
    let app = context
        .declare_app("send: [{queue: orders}], receive: [{queue: orders}]")
        .with_memory_limit(get_chart_limit()?)
        .await?;
    for _ in 0..3 {
        app.send_batch("orders", &json!(vec![json!({}); MAX_LEASES / 3 + 10]))
            .query("timeout", "2m")
            .expect_status(200)
            .await?;
    }
    let mut leased: Vec<Value> = Vec::new();
    while leased.len() < MAX_LEASES {
        let batch = app
            .receive_batch("orders", 10_000)
            .query("lease", "10m")
            .expect_status(200)
            .await?;
        leased.extend(serde_json::from_slice::<Vec<Value>>(&batch.body)?);
    }
    ensure!(
        leased.len() == MAX_LEASES,
        "{} messages were leased",
        leased.len()
    );
    app.receive("orders")
        .query("wait", "1h")
        .expect_problem(429, "busy")
        .await?;
    app.settle(leased[0]["token"].as_str().unwrap_or_default(), "ack")
        .expect_status(204)
        .await?;
    app.receive_and_ack("orders").await?;
    ensure_within_memory_limit(&app, "20,000 leases")
}

pub async fn oversize_headers_and_deeply_nested_json_are_rejected(context: TestContext) -> Result<()> {
    let app = context.declare_app("send: [{queue: orders}]").await?;
    for api in [Api::from_tcp(&app.url)?, Api::from_h2c(&app.url)?] {
        let send_with_headers = |kib: usize| {
            (0..kib).fold(api.send("orders", "x"), |request, index| {
                request.header(&format!("x-{index}"), "x".repeat(1000))
            })
        };
        send_with_headers(60).expect_status(200).await?;
        send_with_headers(68).expect_status(431).await?;
    }

    let create_nested_array = |depth: usize| "[".repeat(depth) + &"]".repeat(depth);
    let properties = format!(r#"{{"deep": {}}}"#, create_nested_array(10_000));
    app.send("orders", "x")
        .header("Queueside-Properties", &properties)
        .expect_problem(400, "bad_request")
        .await?;
    let send_batch = |items: String| app.post("/v1/send/orders/batch").body(items);
    send_batch(format!(r#"[{{"properties": {properties}}}]"#))
        .expect_problem(400, "bad_request")
        .await?;
    send_batch(create_nested_array(1_000_000))
        .expect_problem(400, "bad_request")
        .await?;
    ensure!(
        context.drain_queue("orders").await? == ["x", "x"],
        "a rejected message was sent"
    );

    // A message body is not parsed, so it has no nesting limit.
    let body = create_nested_array(100_000);
    send_batch(format!(r#"[{{"json": {body}}}]"#))
        .expect_status(200)
        .await?;
    ensure!(
        context.receive_message("orders").await?.body_text() == body,
        "the nested body has changed"
    );
    Ok(())
}
