//! The demo's steps: two applications send, receive, request and publish through their sidecars.

use anyhow::{Context, Result};

use crate::setup::{App, DemoSetup};
use crate::terminal::{Terminal, print_heading};

const ORDER: &str = r#"{"id":"A-17","sku":"tea","quantity":3}"#;
const PRICE_REQUEST: &str = r#"{"sku":"tea","quantity":3}"#;
const PRICE: &str = r#"{"totalCents":1350}"#;
const EVENT: &str = r#"{"id":"A-17","state":"packed"}"#;

pub async fn run_scenario(setup: &DemoSetup) -> Result<()> {
    let DemoSetup {
        terminal,
        checkout,
        warehouse,
        ..
    } = setup;

    print_heading("Send: checkout gets a response once the broker has stored the order");
    terminal
        .run_and_expect(
            &checkout.format_curl(&format_body_flags(ORDER), "/v1/send/orders"),
            r#"{"id":"#,
        )
        .await?;
    print_heading("Receive: the order leaves its queue when the warehouse acknowledges it");
    receive_and_ack(terminal, warehouse, "orders", ORDER).await?;

    print_heading("Request: checkout requests a price and waits for the warehouse's reply");
    let request_line = checkout.format_curl(&format_body_flags(PRICE_REQUEST), "/v1/request/pricing");
    let requester = terminal.start("the request", &request_line)?;
    let token = receive(terminal, warehouse, "pricing", PRICE_REQUEST).await?;
    let reply = warehouse.format_curl(
        &format!("-i {}", format_body_flags(PRICE)),
        &format!("/v1/deliveries/{token}/reply"),
    );
    terminal.run_and_expect(&reply, "204 No Content").await?;
    requester.wait().await?;
    println!("$ wait\n  {}", requester.read_log());
    anyhow::ensure!(requester.read_log() == PRICE, "expected the reply {PRICE}");

    print_heading("Publish: each subscription of a topic gets a copy");
    terminal
        .run_and_expect(
            &warehouse.format_curl(&format_body_flags(EVENT), "/v1/send/events"),
            r#"{"id":"#,
        )
        .await?;
    for app in [checkout, warehouse] {
        receive_and_ack(terminal, app, "events", EVENT).await?;
    }

    print_heading("An app can do only what its Endpoint lists");
    terminal
        .run_and_expect(
            &checkout.format_curl("-X POST", "/v1/receive/orders"),
            "not_granted",
        )
        .await?;

    print_heading("The sidecar's pool metrics");
    let pool_filter =
        "grep -E '^queueside_(pool_sessions|pool_checkouts_total|reply_queues)[{]' | grep -v ' 0$'";
    terminal
        .run_and_expect(
            &format!("{} | {pool_filter}", checkout.format_metrics_curl()),
            "queueside_pool_sessions",
        )
        .await?;
    Ok(())
}

fn format_body_flags(json: &str) -> String {
    format!("-H 'Content-Type: application/json' -d '{json}'")
}

/// Returns the delivery's token.
async fn receive(terminal: &Terminal, app: &App, name: &str, expected: &str) -> Result<String> {
    let response = terminal
        .run_and_expect(
            &app.format_curl("-i -X POST", &format!("/v1/receive/{name}")),
            expected,
        )
        .await?;
    let mut headers = response.lines().filter_map(|line| line.split_once(": "));
    let token = headers.find(|(name, _)| name.eq_ignore_ascii_case("Queueside-Delivery"));
    Ok(token
        .context("the response has no Queueside-Delivery header")?
        .1
        .to_owned())
}

async fn receive_and_ack(terminal: &Terminal, app: &App, name: &str, expected: &str) -> Result<()> {
    let token = receive(terminal, app, name, expected).await?;
    terminal
        .run_and_expect(
            &app.format_curl("-i -X POST", &format!("/v1/deliveries/{token}/ack")),
            "204 No Content",
        )
        .await?;
    Ok(())
}
