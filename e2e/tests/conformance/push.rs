//! The status of a push handler's response determines how the message is settled.

use crate::prelude::*;

pub fn add(suite: &mut Suite) {
    suite.add_for_all_brokers(test_cases![
        status_2xx_acks_and_handler_receives_body_and_headers,
        handler_on_unix_socket_receives_messages,
        status_400_or_422_dead_letters_immediately,
        unreachable_handler_does_not_increase_delivery_count,
        status_429_or_503_does_not_increase_delivery_count,
        route_error_increases_delivery_count_only_after_route_grace,
        failing_message_is_retried_with_backoff_and_then_dead_lettered,
        timeout_disconnect_or_oversize_response_counts_as_one_delivery,
        error_url_receives_each_failure_and_its_response_is_ignored,
        handler_response_is_sent_as_reply,
        reply_to_terminated_requester_is_counted_and_not_retried,
        disallowed_reply_is_counted_and_reported,
        listener_can_be_listed_stopped_and_started,
    ]);
    // A queue on Classic cannot be given a size limit at run time.
    let limited = [BrokerKind::RabbitMq, BrokerKind::Artemis];
    suite.add_for_brokers(
        &limited,
        test_cases![failed_reply_is_retried_without_calling_handler_again],
    );
}

/// Responds with the status in the message's body, or 200 if the body is not a number.
pub fn respond_with_status_from_body(request: &PushRequest) -> HandlerResponse {
    HandlerResponse::from_status(request.text().parse().unwrap_or(200))
}

pub fn get_delivery_counts(requests: &[PushRequest], body: &str) -> Vec<u32> {
    requests
        .iter()
        .filter(|request| request.text() == body)
        .map(|request| request.delivery_count())
        .collect()
}

/// Waits for `ack_count` successful pushes and stops the sidecar. Then checks that `orders` is empty and has
/// `dead_letter_count` dead letters.
pub async fn assert_final_counts(
    context: &TestContext,
    app: &Sidecar,
    ack_count: u64,
    dead_letter_count: u64,
) -> Result<()> {
    app.wait_for_metric(
        "messages_total destination=orders operation=push outcome=ok",
        ack_count,
    )
    .await?;
    app.stop().await?;
    context.assert_remaining_messages("orders", 0).await?;
    context
        .assert_remaining_messages("orders.dlq", dead_letter_count)
        .await?;
    Ok(())
}

async fn status_2xx_acks_and_handler_receives_body_and_headers(context: TestContext) -> Result<()> {
    let handler = Handler::start(respond_with_status_from_body)?;
    let app = context.declare_app(create_push_spec(&handler, "")).await?;
    let id = Some("order-17".into());
    let subject = Some("Placed".to_owned());
    let message = ProtonMessage {
        id,
        subject,
        ..ProtonMessage::from_data([0, 255])
    };
    context
        .publish_message("orders", message.with_property("Region", "EU"))
        .await?;
    context.publish_messages("orders", [201, 202, 204]).await?;

    let first = &handler.wait_for_requests(4).await?[0];
    assert_eq!(first.path.as_str(), "/messages");
    assert_eq!(first.body[..], [0, 255][..]);
    assert_eq!(first.properties(), json!({"Region": "EU"}));
    assert_eq!(first.delivery_count(), 1);
    let headers =
        ["queueside-message-id", "queueside-subject", "queueside-delivery"].map(|name| first.header(name));
    assert_eq!(headers, [Some("order-17"), Some("Placed"), None]);
    app.receive("orders").expect_problem(409, "conflict").await?;
    assert_final_counts(&context, &app, 4, 0).await
}

async fn handler_on_unix_socket_receives_messages(context: TestContext) -> Result<()> {
    let handler = Handler::start_on_unix_socket(
        &context.directory().join("app.sock"),
        respond_with_status_from_body,
    )?;
    let app = context.declare_app(create_push_spec(&handler, "")).await?;
    context.publish_messages("orders", ["over a socket"]).await?;
    let request = &handler.wait_for_requests(1).await?[0];
    assert_eq!(request.path.as_str(), "/messages");
    assert_eq!(request.text().as_str(), "over a socket");
    assert_final_counts(&context, &app, 1, 0).await
}

async fn status_400_or_422_dead_letters_immediately(context: TestContext) -> Result<()> {
    let handler = Handler::start(respond_with_status_from_body)?;
    let app = context.declare_app(create_push_spec(&handler, "")).await?;
    context.publish_messages("orders", [400, 422, 200]).await?;
    for _ in 0..2 {
        let dead_letter = app.receive_and_ack("failed").await?;
        assert_contains_all(
            dead_letter.dead_letter_reason(),
            &["rejected: ", &dead_letter.text()],
        );
    }
    assert_final_counts(&context, &app, 1, 0).await?;
    assert_eq!(handler.get_bodies(), ["400", "422", "200"]);
    Ok(())
}

async fn unreachable_handler_does_not_increase_delivery_count(context: TestContext) -> Result<()> {
    context.declare_queue("orders", "maxDeliveries: 1");
    let mut handler = Handler::bind_without_listening(|_| HandlerResponse::ok())?;
    let app = context.declare_app(create_push_spec(&handler, "")).await?;
    context.publish_messages("orders", 0..20).await?;
    // When this is logged, the listener has also released its prefetched messages.
    wait_until(
        || app.count_log_lines("listener paused: the app is not ready"),
        |lines| *lines > 0,
    )
    .await?;
    wait_until_equal(json!("paused"), || get_listener_field(&app, "state")).await?;
    app.wait_for_metric("listener_paused destination=orders", 1)
        .await?;

    handler.listen()?;
    let requests = handler.wait_for_requests(20).await?;
    assert_eq!(handler.get_bodies(), create_numbered_bodies(20));
    assert!(requests.iter().all(|request| request.delivery_count() == 1));
    wait_until_equal(json!("running"), || get_listener_field(&app, "state")).await?;
    assert_final_counts(&context, &app, 20, 0).await
}

async fn status_429_or_503_does_not_increase_delivery_count(context: TestContext) -> Result<()> {
    context.declare_queue("orders", "maxDeliveries: 1");
    let handler = Handler::start(|request| {
        HandlerResponse::from_status(*[429, 503, 429, 503].get(request.index).unwrap_or(&200))
    })?;
    let app = context.declare_app(create_push_spec(&handler, "")).await?;
    context.publish_messages("orders", ["first", "second"]).await?;
    let requests = handler.wait_for_requests(6).await?;
    assert_eq!(get_delivery_counts(&requests, "first"), vec![1; 5]);
    assert_eq!(get_delivery_counts(&requests[5..], "second"), vec![1]);
    assert_final_counts(&context, &app, 2, 0).await
}

async fn route_error_increases_delivery_count_only_after_route_grace(context: TestContext) -> Result<()> {
    context.declare_queue("orders", "maxDeliveries: 1");
    let recovering = Handler::start(|request| {
        HandlerResponse::from_status(*[401, 403, 404, 405].get(request.index).unwrap_or(&200))
    })?;
    let app = context.declare_app(create_push_spec(&recovering, "")).await?;
    context.publish_messages("orders", ["delivered"]).await?;
    assert_eq!(
        get_delivery_counts(&recovering.wait_for_requests(5).await?, "delivered"),
        [1; 5]
    );
    assert_final_counts(&context, &app, 1, 0).await?;

    let always_404 = Handler::start(|_| HandlerResponse::from_status(404))?;
    let app = context
        .declare_app(create_push_spec(&always_404, ""))
        .arg("--route-grace", "1s")
        .await?;
    let sent_at = Instant::now();
    context.publish_messages("orders", ["undeliverable"]).await?;
    assert!(
        app.receive_and_ack("failed")
            .await?
            .dead_letter_reason()
            .starts_with("max-deliveries")
    );
    assert!(sent_at.elapsed() >= secs(1));
    Ok(())
}

async fn failing_message_is_retried_with_backoff_and_then_dead_lettered(context: TestContext) -> Result<()> {
    context.declare_queue("orders", "maxDeliveries: 3");
    let handler = Handler::start(respond_with_status_from_body)?;
    let mut spec = create_push_spec(&handler, "concurrency: {min: 2, max: 2}");
    spec["receive"][0]["retry"] = json!({"initial": "400ms", "max": "1m"});
    let app = context.declare_app(spec).await?;
    context.publish_messages("orders", [500, 200]).await?;

    let dead_letter = app.receive_and_ack("failed").await?;
    assert_eq!(dead_letter.text(), "500");
    assert_contains_all(dead_letter.dead_letter_reason(), &["max-deliveries", "500"]);
    context.publish_messages("orders", [204]).await?;
    assert_final_counts(&context, &app, 2, 0).await?;
    let attempts: Vec<_> = handler
        .get_requests()
        .into_iter()
        .filter(|request| request.text() == "500")
        .collect();
    assert_eq!(get_delivery_counts(&attempts, "500"), [1, 2, 3]);
    let delays = [
        attempts[1].started - attempts[0].started,
        attempts[2].started - attempts[1].started,
    ];
    assert!(delays[0] >= ms(400), "{delays:?}");
    assert!(delays[1] >= ms(800), "{delays:?}");
    Ok(())
}

async fn timeout_disconnect_or_oversize_response_counts_as_one_delivery(context: TestContext) -> Result<()> {
    let handler = Handler::start(
        |request| match (request.text().as_str(), request.delivery_count()) {
            ("hang", 1) => HandlerResponse::ok().with_gate(&Gate::default()),
            ("disconnect", 1) => HandlerResponse::disconnect(),
            ("oversize", 1) => HandlerResponse::ok().body(vec![0; 4097]),
            _ => HandlerResponse::ok(),
        },
    )?;
    let app = context
        .declare_app(create_push_spec(&handler, "timeout: 3s"))
        .arg("--max-body", "4Ki")
        .await?;
    let bodies = ["hang", "disconnect", "oversize"];
    context.publish_messages("orders", bodies).await?;
    assert_final_counts(&context, &app, 3, 0).await?;
    for body in bodies {
        assert_eq!(
            get_delivery_counts(&handler.get_requests(), body),
            [1, 2],
            "{body}"
        );
    }
    Ok(())
}

async fn error_url_receives_each_failure_and_its_response_is_ignored(context: TestContext) -> Result<()> {
    context.declare_queue("orders", "maxDeliveries: 2");
    let handler = Handler::start(respond_with_status_from_body)?;
    let error_handler = Handler::start(|request| {
        if request.index == 0 {
            HandlerResponse::disconnect()
        } else {
            HandlerResponse::from_status(500)
        }
    })?;
    let app = context
        .declare_app(create_push_spec(
            &handler,
            &format!("errorUrl: '{}'", error_handler.url()),
        ))
        .await?;
    context
        .publish_message(
            "orders",
            ProtonMessage {
                id: Some("order-17".into()),
                ..ProtonMessage::from_text("502")
            },
        )
        .await?;
    context.publish_messages("orders", [200]).await?;

    let mut reports: Vec<Value> = error_handler
        .wait_for_requests(2)
        .await?
        .iter()
        .map(|request| request.json())
        .collect();
    reports.sort_by_key(|report| report["deliveryCount"].as_u64());
    let reports = Value::from(reports);
    assert_eq!(collect_field(&reports, "outcome"), ["retry", "dead_lettered"]);
    assert_eq!(collect_field(&reports, "deliveryCount"), ["1", "2"]);
    assert_eq!(reports[0]["id"], json!("order-17"));
    assert_eq!(reports[0]["destination"], json!("orders"));
    assert_contains_all(&reports[0]["error"], &["502"]);
    assert_final_counts(&context, &app, 1, 1).await?;
    assert_eq!(error_handler.get_requests().len(), 2);
    Ok(())
}

async fn handler_response_is_sent_as_reply(context: TestContext) -> Result<()> {
    let handler = Handler::start(|request| {
        let response = HandlerResponse::ok()
            .header("Content-Type", "text/csv")
            .header("Set-Cookie", "private");
        response
            .header("Queueside-Properties", r#"{"Cached": true}"#)
            .body(format!("{},450", request.text()))
    })?;
    let shop = context.declare_endpoint("shop", "request: [{queue: orders}]");
    let (shop, app) = tokio::try_join!(shop, context.declare_app(create_push_spec(&handler, "")))?;
    let reply = shop.send_request("orders", "tea").expect_status(200).await?;
    assert_eq!(reply.text().as_str(), "tea,450");
    assert_eq!(reply.header("content-type"), Some("text/csv"));
    assert_eq!(reply.properties(), json!({"Cached": true}));
    assert_eq!(reply.header("set-cookie"), None);
    assert_final_counts(&context, &app, 1, 0).await
}

async fn reply_to_terminated_requester_is_counted_and_not_retried(context: TestContext) -> Result<()> {
    let (handler, gate) = Handler::start_gated_echo()?;
    let shop = context.declare_endpoint("shop", "request: [{queue: orders, timeout: 2m}]");
    let (first, app) = tokio::try_join!(
        shop,
        context.declare_app(create_push_spec(&handler, "timeout: 2m"))
    )?;
    let _pending_request = tokio::spawn(first.send_request("orders", "first").into_future());
    handler.wait_for_requests(1).await?;
    let queues = kill_requester(&context, &first).await?;
    gate.open();

    let second = context.build_sidecar("shop").await?;
    assert_eq!(
        second
            .send_request("orders", "second")
            .expect_status(200)
            .await?
            .text(),
        "second"
    );
    assert_eq!(
        app.get_metric("messages_total operation=reply outcome=gone")
            .await?,
        1
    );
    assert_eq!(handler.get_bodies(), ["first", "second"]);
    assert!(
        context
            .broker
            .list_queue_names()
            .await?
            .iter()
            .all(|name| !queues.contains(name))
    );
    assert_final_counts(&context, &app, 2, 0).await
}

async fn disallowed_reply_is_counted_and_reported(context: TestContext) -> Result<()> {
    context.declare_queue("payments", "");
    let handler = Handler::start(|_| HandlerResponse::ok().body("x"))?;
    let error_handler = Handler::start(respond_with_status_from_body)?;
    let app = context
        .declare_app(create_push_spec(
            &handler,
            &format!("errorUrl: '{}'", error_handler.url()),
        ))
        .await?;
    let reply_to = Some(context.get_queue_address("payments").address);
    context
        .publish_message(
            "orders",
            ProtonMessage {
                reply_to,
                ..ProtonMessage::from_text("x")
            },
        )
        .await?;
    assert_eq!(
        error_handler.wait_for_requests(1).await?[0].json()["outcome"],
        "reply_refused"
    );
    app.wait_for_metric("messages_total operation=reply outcome=reply_not_allowed", 1)
        .await?;
    assert_final_counts(&context, &app, 1, 0).await?;
    assert_eq!(handler.get_requests().len(), 1);
    assert_eq!(context.get_depth("payments").await?, 0);
    Ok(())
}

async fn failed_reply_is_retried_without_calling_handler_again(context: TestContext) -> Result<()> {
    context.declare_queue("replies", "maxMessages: 1");
    context.declare_queue("orders", "maxDeliveries: 500");
    let handler = Handler::start(|_| HandlerResponse::ok().body("450"))?;
    let mut spec = create_push_spec(&handler, "");
    spec["receive"][0]["reply"] = json!({"queues": ["replies"]});
    spec["send"] = json!([{"queue": "replies"}]);
    spec["pool"] = json!({"acquireTimeout": "500ms"});
    let app = context.declare_app(spec).await?;
    wait_until(
        || app.send("replies", "filler").into_future(),
        |response| response.status == 507,
    )
    .await?;

    let reply_to = Some(
        app.read_config()?.send["replies"]
            .destination
            .public_address
            .clone(),
    );
    context
        .publish_message(
            "orders",
            ProtonMessage {
                reply_to,
                ..ProtonMessage::from_text("tea")
            },
        )
        .await?;
    wait_until(
        || app.get_metric("messages_total operation=reply outcome=queue_full"),
        |attempt_count| *attempt_count >= 2,
    )
    .await?;
    while context.receive_message("replies").await?.body_text() != "450" {}
    assert_final_counts(&context, &app, 1, 0).await?;
    assert_eq!(handler.get_requests().len(), 1);
    Ok(())
}

async fn listener_can_be_listed_stopped_and_started(context: TestContext) -> Result<()> {
    context.declare_queue("orders", "maxDeliveries: 1");
    let (handler, gate) = Handler::start_gated_echo()?;
    let app = context
        .declare_app(create_push_spec(&handler, "timeout: 2m"))
        .await?;
    context.publish_messages("orders", 0..10).await?;
    handler.wait_for_requests(1).await?;
    let running = json!([{"name": "orders", "url": handler.url(), "state": "running",
        "attached": true, "concurrency": 1, "active": 1}]);
    assert_eq!(app.get("/v1/listeners").expect_json().await?, running);

    let stopping = tokio::spawn(app.post("/v1/listeners/orders/stop").expect_status(204));
    wait_until_equal(json!("stopped"), || get_listener_field(&app, "state")).await?;
    gate.open();
    stopping.await??;
    context.assert_remaining_messages("orders", 9).await?;
    assert_eq!(handler.get_bodies(), ["0"]);

    app.post("/v1/listeners/other/start")
        .expect_problem(404, "unknown_name")
        .await?;
    app.post("/v1/listeners/orders/start").expect_status(204).await?;
    assert_final_counts(&context, &app, 10, 0).await?;
    assert_eq!(handler.get_bodies(), create_numbered_bodies(10));
    Ok(())
}
