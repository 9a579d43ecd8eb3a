//! Traces, logs and metric labels.

use prost::Message;

use crate::prelude::*;

pub fn add(suite: &mut Suite) {
    suite.add_for_all_brokers(test_cases![
        trace_continues_from_sender_through_broker_to_handler_and_reply,
        logs_are_json_and_contain_no_body_or_password,
        outage_is_logged_at_start_and_end_not_per_request,
        request_input_never_becomes_metric_label,
    ]);
}

/// The fields of OTLP's `ExportTraceServiceRequest` that the test reads.
#[derive(Message)]
struct Export {
    #[prost(message, repeated, tag = "1")]
    resources: Vec<ResourceSpans>,
}

#[derive(Message)]
struct ResourceSpans {
    #[prost(message, repeated, tag = "2")]
    scopes: Vec<ScopeSpans>,
}

#[derive(Message)]
struct ScopeSpans {
    #[prost(message, repeated, tag = "2")]
    spans: Vec<Span>,
}

#[derive(Message)]
struct Span {
    #[prost(bytes, tag = "1")]
    trace: Vec<u8>,
    #[prost(bytes, tag = "2")]
    id: Vec<u8>,
    #[prost(bytes, tag = "4")]
    parent: Vec<u8>,
    #[prost(string, tag = "5")]
    name: String,
    #[prost(message, repeated, tag = "9")]
    attributes: Vec<Attribute>,
}

#[derive(Message)]
struct Attribute {
    #[prost(string, tag = "1")]
    key: String,
}

fn encode_hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

fn decode_spans(collector: &Handler) -> Result<Vec<Span>> {
    let exports = collector
        .get_requests()
        .into_iter()
        .map(|request| Export::decode(request.body.clone()));
    let resources = exports
        .collect::<Result<Vec<_>, _>>()?
        .into_iter()
        .flat_map(|export| export.resources);
    Ok(resources
        .flat_map(|resource| resource.scopes)
        .flat_map(|scope| scope.spans)
        .collect())
}

async fn trace_continues_from_sender_through_broker_to_handler_and_reply(context: TestContext) -> Result<()> {
    let trace_id = "0af7651916cd43dd8448eb211c80319c";
    let caller_span_id = "b7ad6b7169203331";
    let collector =
        Handler::start(|_| HandlerResponse::ok().header("Content-Type", "application/x-protobuf"))?;
    let handler = Handler::start(|_| HandlerResponse::ok().body("450"))?;
    let with_tracing =
        |builder: SidecarBuilder| builder.env("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", collector.url());
    let shop = with_tracing(context.declare_endpoint("shop", "request: [{queue: orders}]"));
    let (shop, app) = tokio::try_join!(
        shop,
        with_tracing(context.declare_app(create_push_spec(&handler, "")))
    )?;
    let request = shop
        .send_request("orders", "tea")
        .header("traceparent", format!("00-{trace_id}-{caller_span_id}-01"));
    let reply = request.header("tracestate", "shop=1").expect_status(200).await?;
    // Shutdown must flush the spans that are not exported yet.
    tokio::try_join!(shop.stop(), app.stop())?;

    let spans = decode_spans(&collector)?;
    assert!(
        spans.iter().all(|span| encode_hex(&span.trace) == trace_id),
        "{spans:?}"
    );
    // Lists the spans from the one in `traceparent` up to the caller's span.
    let get_ancestor_names = |message: &ApiResponse| {
        let mut id = message
            .header("traceparent")
            .and_then(|traceparent| traceparent.split('-').nth(2))
            .map(str::to_owned);
        let mut names = Vec::new();
        while let Some(span) = spans.iter().find(|span| Some(encode_hex(&span.id)) == id) {
            names.push(span.name.clone());
            id = Some(encode_hex(&span.parent));
        }
        assert_eq!(id.as_deref(), Some(caller_span_id), "{message:?} in {spans:?}");
        names
    };
    let pushed = &handler.get_requests()[0];
    assert_eq!(get_ancestor_names(pushed), ["process orders", "send orders"]);
    assert_eq!(pushed.header("tracestate"), Some("shop=1"));
    assert!(get_ancestor_names(&reply).ends_with(&get_ancestor_names(pushed)));
    for span in &spans {
        let keys = format!("{:?}", span.attributes);
        assert_contains_all(
            keys,
            &[
                "messaging.system",
                "messaging.operation.name",
                "messaging.destination.",
            ],
        );
    }
    Ok(())
}

async fn logs_are_json_and_contain_no_body_or_password(context: TestContext) -> Result<()> {
    context.declare_queue("orders", "maxDeliveries: 2");
    let handler = Handler::start(|_| HandlerResponse::from_status(500).body("confidential response"))?;
    let mut spec = create_push_spec(&handler, "");
    spec["send"] = json!([{"queue": "orders"}]);
    let app = context.declare_app(spec).arg("--log-level", "trace").await?;
    let forged = "x\n{\"level\": \"ERROR\", \"message\": \"forged\"}";
    app.send_batch("orders", &json!([{"text": "confidential order", "id": forged}]))
        .expect_status(200)
        .await?;
    app.send("ordres", "confidential order")
        .expect_status(404)
        .await?;
    app.send_batch("orders", &json!([{"base64": "confidential order"}]))
        .expect_status(400)
        .await?;
    app.receive_and_ack("failed").await?;
    app.stop().await?;

    let lines = app.read_logs()?;
    assert!(
        lines
            .iter()
            .all(|line| line["level"].is_string() && line["message"].is_string()),
        "{lines:?}"
    );
    assert_eq!(app.count_log_lines("config loaded").await?, 1);
    assert_eq!(app.count_log_lines("forged").await?, 0);
    let password = app.read_config()?.brokers[TestContext::BROKER]
        .login
        .clone()
        .context("no login")?
        .password
        .0;
    assert!(!app.process.read_log().contains("confidential"));
    assert!(!app.process.read_log().contains(&password));
    Ok(())
}

async fn outage_is_logged_at_start_and_end_not_per_request(context: TestContext) -> Result<()> {
    let proxy = context.start_proxy().await?;
    let handler = Handler::start(|_| HandlerResponse::ok())?;
    let mut spec = create_push_spec(&handler, "");
    spec["send"] = json!([{"queue": "orders"}]);
    spec["pool"] = json!({"acquireTimeout": "50ms"});
    let app = context.declare_app(spec).await?;
    wait_until_equal(json!(true), || get_listener_field(&app, "attached")).await?;
    let initial_line_count = app.read_logs()?.len();
    let initial_attempt_count = proxy.get_connection_times().len();

    proxy.reject_connections();
    app.wait_for_metric("broker_connected", 0).await?;
    try_join_all((0..50).map(|_| app.send("orders", "x").expect_problem(503, "broker_unavailable"))).await?;
    wait_until(
        || async { Ok(proxy.get_connection_times().len()) },
        |attempt_count| *attempt_count >= initial_attempt_count + 4,
    )
    .await?;
    proxy.clear_faults();
    app.wait_until_ready().await?;
    wait_until_equal(2, || app.count_log_lines("broker connected")).await?;
    assert_eq!(app.count_log_lines("broker unreachable").await?, 1);
    assert!(
        app.read_logs()?.len() <= initial_line_count + 5,
        "the outage logged more than 5 lines"
    );
    Ok(())
}

async fn request_input_never_becomes_metric_label(context: TestContext) -> Result<()> {
    let app = context
        .declare_app("send: [{queue: orders}], receive: [{queue: orders}]")
        .await?;
    app.send("orders", "x")
        .header("Queueside-Subject", "invented")
        .expect_status(200)
        .await?;
    app.settle(app.lease_message("orders").await?.token(), "reject")
        .query("reason", "invented")
        .expect_status(204)
        .await?;
    for path in [
        "send/invented",
        "request/invented",
        "receive/invented",
        "deliveries/invented/ack",
        "invented",
    ] {
        app.post(&format!("/v1/{path}")).await?;
    }
    app.patch("/v1/pools/invented").json(&json!({})).await?;
    let metrics = app.scrape_metrics().await?;
    assert!(!metrics.0.contains("invented"), "{metrics:?}");
    assert_eq!(
        metrics.sum("messages_total destination=orders operation=send outcome=ok"),
        1.0
    );
    assert_eq!(
        metrics.sum("operation_seconds_count destination=orders operation=send"),
        1.0
    );
    Ok(())
}
