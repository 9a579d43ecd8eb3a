//! Invalid input gets an error that names the cause, and no message is sent.

use crate::prelude::*;

const APP_SPEC: &str = "send: [{queue: orders}], request: [{queue: pricing}], receive: [{queue: refunds}]";

pub fn add(suite: &mut Suite) {
    suite.add_for_all_brokers(test_cases![
        unlisted_name_or_ungranted_verb_is_rejected,
        invalid_header_or_parameter_is_rejected_by_name,
        body_over_max_body_returns_413,
        malformed_or_oversize_batch_is_rejected_entirely,
        request_from_browser_or_remote_host_is_rejected,
        invalid_endpoint_is_rejected_with_reason,
    ]);
}

async fn unlisted_name_or_ungranted_verb_is_rejected(context: TestContext) -> Result<()> {
    let app = context.declare_app(APP_SPEC).await?;
    for name in [
        "ordres",
        "Orders",
        &context.get_name_on_broker("orders"),
        "..%2Forders",
    ] {
        let problem = app.send(name, "x").expect_problem(404, "unknown_name").await?;
        assert_contains_all(&problem["known"], &["orders"]);
        assert_eq!(problem["sent"], "no");
    }
    app.send("refunds", "x")
        .expect_problem(403, "not_granted")
        .await?;
    app.send("pricing", "x")
        .expect_problem(403, "not_granted")
        .await?;
    app.send_batch("refunds", &create_text_batch(["x"]))
        .expect_problem(403, "not_granted")
        .await?;
    app.send_request("orders", "x")
        .expect_problem(403, "not_granted")
        .await?;
    app.receive("orders").expect_problem(403, "not_granted").await?;
    app.get("/v1/send/orders")
        .expect_problem(405, "method_not_allowed")
        .await?;
    app.get("/v1/receive/refunds")
        .expect_problem(405, "method_not_allowed")
        .await?;
    app.post("/v2/send/orders")
        .expect_problem(404, "not_found")
        .await?;
    app.admin.send("orders", "x").expect_status(404).await?;
    for queue in ["orders", "pricing", "refunds"] {
        assert_eq!(context.get_depth(queue).await?, 0);
    }
    Ok(())
}

async fn invalid_header_or_parameter_is_rejected_by_name(context: TestContext) -> Result<()> {
    let app = context.declare_app(APP_SPEC).await?;
    let long_id = "x".repeat(256);
    let too_many_properties: Value = (0..257).map(|number| (format!("p{number}"), json!(1))).collect();
    for (header, value, expected_detail) in [
        ("Queueside-TTL", "soon", "ttl"),
        ("Queueside-TTL", "30", "ttl"),
        ("Queueside-TTL", "-1s", "ttl"),
        ("Queueside-Priority", "10", "priority"),
        ("Queueside-Priority", "high", "priority"),
        ("Queueside-Message-Id", &long_id, "255"),
        ("Queueside-Subjet", "typo", "queueside-subjet"),
        ("Queueside-Properties", "{region: EU}", "properties"),
        ("Queueside-Properties", "[1]", "properties"),
        ("Queueside-Properties", &too_many_properties.to_string(), "256"),
        ("Queueside-Properties", r#"{"items": [1]}"#, "items"),
        (
            "Queueside-Properties",
            r#"{"count": {"type": "byte", "value": 300}}"#,
            "count",
        ),
        (
            "Queueside-Properties",
            r#"{"count": {"type": "bignum", "value": 3}}"#,
            "count",
        ),
        ("Queueside-Properties", r#"{"_AMQ_DUPL_ID": "a"}"#, "_amq_dupl_id"),
        (
            "Queueside-Properties",
            r#"{"AMQ_SCHEDULED_DELAY": 5}"#,
            "amq_scheduled_delay",
        ),
        ("Queueside-Properties", r#"{"BCC": "other"}"#, "bcc"),
    ] {
        let problem = app
            .send("orders", "x")
            .header(header, value)
            .expect_problem(400, "bad_request")
            .await?;
        assert_contains_all(problem["detail"].to_string().to_lowercase(), &[expected_detail]);
        assert_eq!(problem["sent"], "no", "{header}: {value}");
    }
    for (request, parameter, value) in [
        (app.send("orders", "x"), "timeout", "5 parsecs"),
        (app.send("orders", "x"), "timout", "5s"),
        (app.send_request("pricing", "x"), "timeout", "2h"),
        (app.receive("refunds"), "wait", "20"),
        (app.receive("refunds"), "lease", "13h"),
        (app.post("/v1/receive/refunds/batch"), "max", "10001"),
        (app.post("/v1/receive/refunds/batch"), "max", "0"),
    ] {
        let problem = request
            .query(parameter, value)
            .expect_problem(400, "bad_request")
            .await?;
        assert_contains_all(&problem["detail"], &[parameter]);
    }
    assert_eq!(context.get_depth("orders").await?, 0);
    assert_eq!(context.get_depth("pricing").await?, 0);
    Ok(())
}

async fn body_over_max_body_returns_413(context: TestContext) -> Result<()> {
    let with_small_limit = context.declare_app(APP_SPEC).arg("--max-body", "4Ki").await?;
    assert_eq!(
        with_small_limit
            .send("orders", vec![0; 4097])
            .expect_problem(413, "too_large")
            .await?["sent"],
        "no"
    );
    with_small_limit
        .send_request("pricing", vec![0; 4097])
        .expect_problem(413, "too_large")
        .await?;
    with_small_limit
        .send_batch("orders", &create_text_batch(vec!["x".repeat(1000); 5]))
        .expect_problem(413, "too_large")
        .await?;
    assert_eq!(context.get_depth("orders").await?, 0);
    assert_eq!(context.get_depth("pricing").await?, 0);
    with_small_limit
        .send("orders", vec![0; 4096])
        .expect_status(200)
        .await?;

    let with_default_limit = context.build_sidecar("app").await?;
    with_default_limit
        .send("orders", vec![0; (16 << 20) + 1])
        .expect_problem(413, "too_large")
        .await?;
    assert_eq!(context.get_depth("orders").await?, 1);
    Ok(())
}

async fn malformed_or_oversize_batch_is_rejected_entirely(context: TestContext) -> Result<()> {
    let app = context.declare_app(APP_SPEC).await?;
    for invalid_item in [
        json!({"text": "a", "json": 1}),
        json!({"base64": "not base64!"}),
        json!({"txet": "a"}),
        json!({"text": "a", "ttl": "soon"}),
        json!({"text": "a", "properties": {"_AMQ_DUPL_ID": "a"}}),
        json!("a"),
    ] {
        let batch = json!([{"text": "0"}, {"text": "1"}, invalid_item, {"text": "3"}]);
        let problem = app
            .send_batch("orders", &batch)
            .expect_problem(400, "bad_request")
            .await?;
        assert_eq!(problem["item"], json!(2), "{invalid_item}");
        assert_eq!(problem["sent"], json!("no"), "{invalid_item}");
    }
    for body in ["", r#"{"text": "a"}"#, r#"[{"text": "a"},"#] {
        app.post("/v1/send/orders/batch")
            .body(body)
            .expect_problem(400, "bad_request")
            .await?;
    }
    app.send_batch("orders", &create_text_batch(0..10_001))
        .expect_problem(413, "too_large")
        .await?;
    assert_eq!(context.get_depth("orders").await?, 0);
    Ok(())
}

async fn request_from_browser_or_remote_host_is_rejected(context: TestContext) -> Result<()> {
    let app = context.declare_app(APP_SPEC).await?;
    for (header, value) in [
        ("Origin", "https://shop.invalid"),
        ("Origin", "null"),
        ("Sec-Fetch-Site", "cross-site"),
        ("Host", "shop.invalid"),
        ("Host", "localhost.shop.invalid:7070"),
        ("Host", "127.0.0.1.shop.invalid"),
    ] {
        app.send("orders", "x")
            .header(header, value)
            .expect_problem(403, "not_local")
            .await?;
        app.get("/v1/pools")
            .header(header, value)
            .expect_problem(403, "not_local")
            .await?;
    }
    assert_eq!(context.get_depth("orders").await?, 0);
    for host in ["localhost", "localhost:7070", "127.0.0.1", "[::1]:7070"] {
        app.send("orders", "x")
            .header("Host", host)
            .expect_status(200)
            .await?;
    }
    Api::from_unix_socket(&app.socket)?
        .send("orders", "x")
        .header("Host", "anything")
        .expect_status(200)
        .await?;
    Ok(())
}

/// No sidecar is started for these specs, so the URLs receive no requests.
async fn invalid_endpoint_is_rejected_with_reason(context: TestContext) -> Result<()> {
    let url = "url: 'http://127.0.0.1:8080/'";
    for (spec, expected_error) in [
        (
            format!("receive: [{{queue: a, push: {{{url}, concurrency: {{min: 3, max: 2}}}}}}]"),
            "concurrency",
        ),
        (
            "receive: [{queue: a, push: {url: 'http://shop.invalid/'}}]".to_owned(),
            "local",
        ),
        (
            format!("receive: [{{queue: a, push: {{{url}, errorUrl: 'http://shop.invalid/'}}}}]"),
            "local",
        ),
        ("receive: [{queue: a, noLocal: true}]".to_owned(), "noLocal"),
        (
            "send: [{queue: a, as: twice}, {queue: b, as: twice}]".to_owned(),
            "two entries with the same name",
        ),
        (
            "send: [{queue: a}], pool: {sessions: {size: 3, max: 2}}".to_owned(),
            "size",
        ),
    ] {
        let _ = context.declare_app(spec);
        assert_contains_all(context.expect_apply_error().await?, &[expected_error]);
        assert!(!context.get_config_path("app").exists());
    }
    Ok(())
}
