//! A push listener tells a failing message from a failing application, and says why it is paused.

use std::sync::{Arc, OnceLock};
use std::time::SystemTime;

use crate::prelude::*;
use crate::push::{assert_final_counts, get_delivery_counts, respond_with_status_from_body};

pub fn add(suite: &mut Suite) {
    suite.add_for_all_brokers(test_cases![
        not_ready_responses_to_some_messages_delay_no_others,
        route_that_never_worked_pauses_after_ten_dead_letters,
        retry_after_is_honored_across_release,
    ]);
    suite.add_for_brokers(
        &[BrokerKind::RabbitMq],
        test_cases![
            local_redirect_is_followed_with_body_and_headers,
            other_redirect_pauses_as_wrong_route,
            status_413_or_431_dead_letters_immediately,
            oversize_error_response_keeps_its_status,
            dead_letters_carry_response_and_log_counts_suppressed_lines,
            replica_that_is_not_ready_leaves_messages_to_ready_one,
        ],
    );
    suite.add_for_brokers(
        &[BrokerKind::Artemis],
        test_cases![failed_commit_is_retried_with_delays_in_order_up_to_max_deliveries],
    );
}

const CONCURRENT: &str = "concurrency: {min: 1, max: 8}";

async fn wait_for_pause(app: &Api) -> Result<Value> {
    wait_until(|| get_listener_field(app, "pause"), Value::is_object).await
}

/// Waits for a log line whose message starts with `prefix`, and returns the first.
async fn wait_for_log_line(app: &Sidecar, prefix: &str) -> Result<Value> {
    let has_prefix = |line: &Value| {
        line["message"]
            .as_str()
            .is_some_and(|message| message.starts_with(prefix))
    };
    let find_line = || async { Ok(app.read_logs()?.into_iter().find(has_prefix).unwrap_or_default()) };
    wait_until(find_line, Value::is_object).await
}

fn parse_time(time: &Value) -> Result<SystemTime> {
    Ok(humantime::parse_rfc3339(time.as_str().context("no time")?)?)
}

async fn not_ready_responses_to_some_messages_delay_no_others(context: TestContext) -> Result<()> {
    context.declare_queue("orders", "maxDeliveries: 2");
    let handler = Handler::start(respond_with_status_from_body)?;
    let app = context
        .declare_app(create_push_spec(&handler, CONCURRENT))
        .await?;
    context.publish_messages("orders", [404, 503, 429]).await?;
    context.publish_messages("orders", [200; 10]).await?;
    app.wait_for_metric("messages_total operation=push outcome=ok", 10)
        .await?;

    // The 404 is an ordinary failure long before the end of the route grace.
    let dead_letter = app.receive_and_ack("failed").await?;
    assert_contains_all(dead_letter.dead_letter_reason(), &["max-deliveries", "404"]);
    for body in ["503", "429"] {
        let get_counts = || async { Ok(get_delivery_counts(&handler.get_requests(), body)) };
        let counts = wait_until(get_counts, |counts| counts.len() > 2).await?;
        assert!(counts.iter().all(|&count| count == 1), "{counts:?}");
    }
    app.stop().await?;
    context.assert_remaining_messages("orders", 2).await?;
    Ok(())
}

async fn route_that_never_worked_pauses_after_ten_dead_letters(context: TestContext) -> Result<()> {
    let handler = Handler::start(|_| HandlerResponse::from_status(400).body("host is not allowed"))?;
    let app = context
        .declare_app(create_push_spec(&handler, "concurrency: {min: 8, max: 8}"))
        .arg("--route-grace", "1h")
        .await?;
    context.publish_messages("orders", 0..50).await?;
    let pause = wait_for_pause(&app).await?;
    assert_eq!(
        [&pause["reason"], &pause["status"], &pause["body"]],
        [&json!("dead_letters"), &json!(400), &json!("host is not allowed")]
    );
    assert_eq!(
        parse_time(&pause["until"])?,
        parse_time(&pause["since"])? + secs(3600)
    );
    let line = wait_for_log_line(&app, "listener paused").await?;
    assert_eq!(
        (&line["status"], &line["reason"]),
        (&pause["status"], &pause["reason"])
    );
    assert!(parse_time(&line["since"])? <= parse_time(&pause["since"])?);
    context.wait_for_depth("orders.dlq", 10).await?;

    // A reload that leaves the route unchanged does not end the pause.
    app.reconfigure(|config| {
        config
            .receive
            .values_mut()
            .for_each(|entry| entry.retry_max_ms += 1)
    })
    .await?;
    assert_eq!(wait_for_pause(&app).await?["since"], pause["since"]);

    app.post("/v1/listeners/orders/start").expect_status(204).await?;
    context.wait_for_depth("orders.dlq", 30).await?;
    assert_ne!(wait_for_pause(&app).await?["since"], pause["since"]);
    app.stop().await?;
    context.assert_remaining_messages("orders", 20).await?;
    context.assert_remaining_messages("orders.dlq", 30).await?;
    assert!(!app.process.read_log().contains("host is not allowed"));
    Ok(())
}

async fn retry_after_is_honored_across_release(context: TestContext) -> Result<()> {
    context.declare_queue("orders", "maxDeliveries: 1");
    let handler = Handler::start(|request| match request.index {
        0 => HandlerResponse::from_status(429).header("Retry-After", 4),
        _ => HandlerResponse::ok(),
    })?;
    let app = context.declare_app(create_push_spec(&handler, "")).await?;
    context.publish_messages("orders", ["first", "second"]).await?;
    let requests = handler.wait_for_requests(3).await?;
    assert!(requests[1].started - requests[0].started >= secs(4));
    assert_eq!(handler.get_bodies(), ["first", "first", "second"]);
    assert_eq!(get_delivery_counts(&requests, "first"), [1, 1]);
    assert_final_counts(&context, &app, 2, 0).await
}

async fn local_redirect_is_followed_with_body_and_headers(context: TestContext) -> Result<()> {
    let handler = Handler::start(|request| match request.path.as_str() {
        "/messages" => {
            let host = request.header("host").unwrap_or_default();
            HandlerResponse::from_status(307).header("Location", format!("http://{host}/messages/"))
        }
        "/messages/" => HandlerResponse::from_status(308).header("Location", "in?v=2"),
        _ => HandlerResponse::ok(),
    })?;
    let app = context
        .declare_app(create_push_spec(&handler, "headers: {Host: shop.example}"))
        .await?;
    context.publish_messages("orders", 0..5).await?;
    assert_final_counts(&context, &app, 5, 0).await?;
    let mut requests = handler.get_requests();
    requests.retain(|request| request.path == "/messages/in?v=2" && request.delivery_count() == 1);
    assert_eq!(
        requests.iter().map(|request| request.text()).collect::<Vec<_>>(),
        create_numbered_bodies(5)
    );
    Ok(())
}

async fn other_redirect_pauses_as_wrong_route(context: TestContext) -> Result<()> {
    context.declare_queue("orders", "maxDeliveries: 1");
    let other_server = Handler::start(|_| HandlerResponse::ok())?;
    let other_url = other_server.url();
    let handler = Handler::start(move |request| match request.index {
        0 => HandlerResponse::from_status(302).header("Location", "/login"),
        1 => HandlerResponse::from_status(307).header("Location", &other_url),
        2 => HandlerResponse::from_status(307),
        _ => HandlerResponse::from_status(308).header("Location", "/messages?token=secret"),
    })?;
    let app = context.declare_app(create_push_spec(&handler, "")).await?;
    context.publish_messages("orders", ["order"]).await?;
    let pause = wait_until(
        || get_listener_field(&app, "pause"),
        |pause| pause["status"] == 308,
    )
    .await?;
    assert_eq!(pause["reason"], "not_ready");
    assert_contains_all(&pause["error"], &["a redirect to /messages,"]);
    assert!(
        handler
            .get_requests()
            .iter()
            .all(|request| request.path.starts_with("/messages"))
    );
    assert!(other_server.get_requests().is_empty());
    app.stop().await?;
    context.assert_remaining_messages("orders", 1).await?;
    Ok(())
}

async fn status_413_or_431_dead_letters_immediately(context: TestContext) -> Result<()> {
    let handler = Handler::start(respond_with_status_from_body)?;
    let app = context.declare_app(create_push_spec(&handler, "")).await?;
    context.publish_messages("orders", [413, 431, 200]).await?;
    for words in [["rejected: ", "413"], ["431", "push.format: Json"]] {
        assert_contains_all(app.receive_and_ack("failed").await?.dead_letter_reason(), &words);
    }
    assert_final_counts(&context, &app, 1, 0).await?;
    assert_eq!(handler.get_bodies(), ["413", "431", "200"]);
    Ok(())
}

async fn oversize_error_response_keeps_its_status(context: TestContext) -> Result<()> {
    context.declare_queue("orders", "maxDeliveries: 1");
    let handler = Handler::start(|request| match request.index {
        0 => HandlerResponse::from_status(503).body(vec![b'x'; 1 << 20]),
        _ => HandlerResponse::ok(),
    })?;
    let app = context
        .declare_app(create_push_spec(&handler, ""))
        .arg("--max-body", "8Ki")
        .await?;
    context.publish_messages("orders", ["order"]).await?;
    assert_final_counts(&context, &app, 1, 0).await
}

async fn dead_letters_carry_response_and_log_counts_suppressed_lines(context: TestContext) -> Result<()> {
    let body = format!("{{\"error\":\r\n  \"unknown sku\"}}{}", "x".repeat(10_000));
    let handler = Handler::start(move |request| respond_with_status_from_body(request).body(body.clone()))?;
    let app = context.declare_app(create_push_spec(&handler, "")).await?;
    context
        .publish_messages("orders", [200].into_iter().chain([422; 20]))
        .await?;
    for _ in 0..20 {
        let dead_letter = app.receive_and_ack("failed").await?;
        let reason = dead_letter.dead_letter_reason();
        let expected_start = r#"rejected: the handler responded with status 422: {"error": "unknown sku"}xx"#;
        assert!(
            reason.starts_with(expected_start) && reason.len() == 512,
            "{reason}"
        );
        let source = context.get_name_on_broker("orders");
        assert_eq!(
            dead_letter.header("queueside-dead-letter-source"),
            Some(source.as_str())
        );
        assert!(dead_letter.header("queueside-dead-letter-time").is_some());
    }
    let count_occurrences = || async {
        let suppressed_count: u64 = app
            .read_logs()?
            .iter()
            .filter_map(|line| line["suppressed"].as_u64())
            .sum();
        Ok(app.count_log_lines("push failed").await? as u64 + suppressed_count)
    };
    wait_until_equal(20, count_occurrences).await?;
    assert!(app.count_log_lines("push failed").await? < 20);
    assert!(!app.process.read_log().contains("unknown sku"));
    Ok(())
}

async fn replica_that_is_not_ready_leaves_messages_to_ready_one(context: TestContext) -> Result<()> {
    context.declare_queue("orders", "maxDeliveries: 1");
    let starting = Handler::start(|_| HandlerResponse::from_status(503))?;
    let ready = Handler::start(|_| HandlerResponse::ok())?;
    let ready_replica = context.declare_endpoint("ready", create_push_spec(&ready, CONCURRENT));
    let app = context
        .declare_app(create_push_spec(&starting, CONCURRENT))
        .await?;
    context.publish_messages("orders", 0..40).await?;
    assert_eq!(wait_for_pause(&app).await?["status"], 503);
    let _ready_replica = ready_replica.await?;
    let requests = ready.wait_for_requests(39).await?;
    assert!(requests.iter().all(|request| request.delivery_count() == 1));
    Ok(())
}

async fn failed_commit_is_retried_with_delays_in_order_up_to_max_deliveries(
    context: TestContext,
) -> Result<()> {
    context.declare_queue("orders", "maxDeliveries: 3");
    for max_concurrency in [1, 4] {
        let api = Arc::new(OnceLock::<Api>::new());
        let handler_api = api.clone();
        // Each message is its key, and the key `stored` fails every commit.
        let handler = Handler::start_async(move |request| {
            let send = handler_api
                .wait()
                .send("invoices", "invoice")
                .header("Idempotency-Key", request.text());
            let send = send.header(
                "Queueside-Session",
                request.header("queueside-session").unwrap_or_default(),
            );
            async move { HandlerResponse::from_status(send.await.map_or(500, |response| response.status)) }
        })?;
        let push =
            format!("transacted: true, concurrency: {{min: {max_concurrency}, max: {max_concurrency}}}");
        let mut spec = create_push_spec(&handler, &push);
        spec["receive"][0]["retry"] = json!({"initial": "300ms"});
        spec["receive"][0]["prefetch"] = json!(10);
        spec["send"] = json!([{"queue": "invoices"}]);
        let app = context.declare_app(spec).await?;
        api.get_or_init(|| Api::clone(&app));
        app.send("invoices", "invoice")
            .header("Idempotency-Key", "stored")
            .expect_status(200)
            .await?;
        let next_key = format!("next-{max_concurrency}");
        context.publish_messages("orders", ["stored", &next_key]).await?;

        let dead_letter = app.receive_and_ack("failed").await?;
        assert_contains_all(
            dead_letter.dead_letter_reason(),
            &["max-deliveries", "commit failed", "stored"],
        );
        assert_final_counts(&context, &app, 1, 0).await?;
        if max_concurrency == 1 {
            assert_eq!(handler.get_bodies(), ["stored", "stored", "stored", &next_key]);
        }
        let mut attempts = handler.get_requests();
        assert_eq!(get_delivery_counts(&attempts, "stored"), [1, 2, 3]);
        attempts.retain(|request| request.text() == "stored");
        assert!(attempts[1].started - attempts[0].started >= ms(300));
        assert!(attempts[2].started - attempts[1].started >= ms(600));
    }
    assert_eq!(context.get_depth("invoices").await?, 3);
    Ok(())
}
