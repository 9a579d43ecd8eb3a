//! A dead letter records its source and time, and can be sent back exactly as it was received.

use std::time::SystemTime;

use e2e::harness::grpc::ConsumeStream;

use crate::delivery_counts::create_rabbitmq_queue;
use crate::prelude::*;

const APP: &str =
    "send: [{queue: orders}], receive: [{queue: orders}, {queue: orders, deadLetters: true, as: failed}]";
const SOURCE_HEADER: &str = "queueside-dead-letter-source";
const TIME_HEADER: &str = "queueside-dead-letter-time";

pub fn add(suite: &mut Suite) {
    suite.add_for_all_brokers(test_cases![
        rejected_message_shows_source_and_time_on_every_interface,
        subscription_dead_letter_names_its_subscription,
        expired_dead_letter_has_source_and_is_stored_when_resent,
        message_moved_by_broker_after_rejection_has_source,
        sender_cannot_set_dead_letter_fields,
        copy_from_first_release_has_only_its_reason,
    ]);
    suite.add_for_brokers(
        &[BrokerKind::RabbitMq],
        test_cases![
            classic_queue_dead_letter_has_reason_source_and_time,
            dropped_message_has_source_and_time
        ],
    );
    suite.add_for_brokers(
        &[BrokerKind::Artemis],
        test_cases![message_with_idempotency_key_is_stored_when_resent],
    );
}

#[track_caller]
fn assert_time_since(time: Option<&str>, start: SystemTime) {
    let time = humantime::parse_rfc3339(time.expect("no dead-letter time")).unwrap();
    assert!(
        start - ms(1) <= time && time <= SystemTime::now(),
        "{time:?} is not between {start:?} and now"
    );
}

#[track_caller]
fn assert_dead_letter(dead_letter: &ApiResponse, reason: &str, source: &str, start: SystemTime) {
    assert_eq!(dead_letter.dead_letter_reason(), reason);
    assert_eq!(dead_letter.header(SOURCE_HEADER), Some(source));
    assert_time_since(dead_letter.header(TIME_HEADER), start);
}

async fn reject_next(app: &Api, name: &str) -> Result<()> {
    let delivery = app.lease_message(name).await?;
    app.settle(delivery.token(), "reject")
        .query("reason", "invalid")
        .expect_status(204)
        .await?;
    Ok(())
}

/// Sends `received` to `orders` with all of its message headers.
async fn resend(app: &Api, received: &ApiResponse) -> Result<()> {
    let mut request = app.send("orders", received.body.clone());
    for (name, value) in &received.headers {
        if name.as_str().starts_with("queueside-") || name == "idempotency-key" {
            request = request.header(name.as_str(), value.to_str()?);
        }
    }
    request.expect_status(200).await?;
    Ok(())
}

async fn rejected_message_shows_source_and_time_on_every_interface(context: TestContext) -> Result<()> {
    let app = context.declare_app(APP).await?;
    let source = context.get_name_on_broker("orders");
    let start = SystemTime::now();
    for _ in 0..4 {
        app.send("orders", "order").expect_status(200).await?;
        reject_next(&app, "orders").await?;
    }
    context.wait_for_depth("orders.dlq", 4).await?;

    let assert_json = |message: &Value| {
        assert_eq!(message["deadLetterSource"], source);
        assert_time_since(message["deadLetterTime"].as_str(), start);
    };
    if context.broker_kind() != BrokerKind::RabbitMq {
        assert_json(&app.get("/v1/browse/failed").expect_json().await?[0]);
    }
    assert_dead_letter(
        &app.receive_and_ack("failed").await?,
        "rejected: invalid",
        &source,
        start,
    );
    let batch = lease_batch(&app, "failed", 1).await?;
    assert_json(&batch[0]);
    ack_batch(&app, &batch).await?;

    let mut stream = ConsumeStream::open(&app.connect_grpc().await?, "failed", 1).await?;
    let (_, message) = stream.expect_delivery().await?;
    assert_eq!(message.dead_letter_source, source);
    assert_time_since(Some(&message.dead_letter_time), start);
    app.stop().await?;

    let handler = Handler::start(|_| HandlerResponse::ok())?;
    let entry = json!({"queue": "orders", "deadLetters": true, "push": {"url": handler.url()}});
    let _app = context.declare_app(json!({"receive": [entry]})).await?;
    assert_dead_letter(
        &handler.wait_for_requests(1).await?[0],
        "rejected: invalid",
        &source,
        start,
    );
    Ok(())
}

async fn subscription_dead_letter_names_its_subscription(context: TestContext) -> Result<()> {
    let app = context
        .declare_app(
            "send: [{topic: events}], receive: [{topic: events, subscription: {name: audit.eu}}, \
             {topic: events, subscription: {mode: PerPod}, as: local}, {topic: events, deadLetters: true, as: failed}]",
        )
        .await?;
    let start = SystemTime::now();
    app.send("events", "event").expect_status(200).await?;
    for (entry, subscription) in [("events", "audit.eu"), ("local", "app")] {
        reject_next(&app, entry).await?;
        let source = format!("{}/{subscription}", context.namespace);
        assert_dead_letter(
            &app.receive_and_ack("failed").await?,
            "rejected: invalid",
            &source,
            start,
        );
    }
    Ok(())
}

async fn expired_dead_letter_has_source_and_is_stored_when_resent(context: TestContext) -> Result<()> {
    let app = context.declare_app(APP).await?;
    let start = SystemTime::now();
    let mut request = app.send("orders", "order").header("Queueside-TTL", "200ms");
    let idempotency_key = (context.broker_kind() == BrokerKind::Artemis).then_some("order-17");
    if let Some(key) = idempotency_key {
        request = request.header("Idempotency-Key", key);
    }
    request.expect_status(200).await?;

    let dead_letter = app.lease_message("failed").await?;
    assert_dead_letter(
        &dead_letter,
        "expired",
        &context.get_name_on_broker("orders"),
        start,
    );
    assert_eq!(
        dead_letter.header("queueside-dead-letter-idempotency-key"),
        idempotency_key
    );
    resend(&app, &dead_letter).await?;
    app.settle(dead_letter.token(), "ack").expect_status(204).await?;

    let stored = context.receive_message("orders").await?;
    assert_eq!((stored.body_text().as_str(), stored.ttl_ms), ("order", None));
    Ok(())
}

async fn message_with_idempotency_key_is_stored_when_resent(context: TestContext) -> Result<()> {
    let app = context.declare_app(APP).await?;
    app.send("orders", "order")
        .header("Idempotency-Key", "order-17")
        .expect_status(200)
        .await?;
    for _ in 0..2 {
        let received = app.receive_and_ack("orders").await?;
        assert_eq!(received.header("idempotency-key"), Some("order-17"));
        resend(&app, &received).await?;
    }

    reject_next(&app, "orders").await?;
    let batch = lease_batch(&app, "failed", 1).await?;
    assert_eq!(
        (&batch[0]["deadLetterIdempotencyKey"], &batch[0]["idempotencyKey"]),
        (&json!("order-17"), &Value::Null)
    );
    app.send_batch("orders", &batch).expect_status(200).await?;
    assert_eq!(context.receive_message("orders").await?.body_text(), "order");
    Ok(())
}

/// The sidecar cannot copy an oversize message, so it rejects it and the broker moves it.
async fn message_moved_by_broker_after_rejection_has_source(context: TestContext) -> Result<()> {
    let limited_app = context.declare_app(APP).arg("--max-body", "4Ki").await?;
    let start = SystemTime::now();
    context
        .publish_message("orders", ProtonMessage::from_data(vec![0; 200_000]))
        .await?;
    context.publish_messages("orders", ["small"]).await?;
    assert_eq!(limited_app.receive_and_ack("orders").await?.text(), "small");

    let dead_letter = context
        .build_sidecar("app")
        .await?
        .receive_and_ack("failed")
        .await?;
    assert_eq!(
        dead_letter.header(SOURCE_HEADER),
        Some(context.get_name_on_broker("orders").as_str())
    );
    match context.broker_kind() {
        BrokerKind::RabbitMq => assert_time_since(dead_letter.header(TIME_HEADER), start),
        BrokerKind::Artemis | BrokerKind::Classic => assert_eq!(dead_letter.header(TIME_HEADER), None),
    }
    Ok(())
}

async fn sender_cannot_set_dead_letter_fields(context: TestContext) -> Result<()> {
    let app = context.declare_app(APP).await?;
    let start = SystemTime::now();
    app.send("orders", "order")
        .header(SOURCE_HEADER, "forged")
        .header(TIME_HEADER, "2001-01-01T00:00:00Z")
        .expect_status(200)
        .await?;
    let received = app.receive_and_ack("orders").await?;
    assert_eq!(
        [received.header(SOURCE_HEADER), received.header(TIME_HEADER)],
        [None, None]
    );
    app.send("orders", "order")
        .header(
            "Queueside-Properties",
            r#"{"queueside_dead_letter_reason": "forged"}"#,
        )
        .expect_problem(400, "bad_request")
        .await?;

    let mut forged = ProtonMessage::from_text("order");
    for key in ["x-opt-queueside-source", "x-last-death-queue", "x-opt-ORIG-QUEUE"] {
        forged.annotations.insert(key.to_owned(), "forged".into());
    }
    forged
        .annotations
        .insert("x-opt-queueside-time".to_owned(), AmqpValue::Long(1));
    context.publish_message("orders", forged).await?;
    reject_next(&app, "orders").await?;
    let source = context.get_name_on_broker("orders");
    assert_dead_letter(
        &app.receive_and_ack("failed").await?,
        "rejected: invalid",
        &source,
        start,
    );
    Ok(())
}

/// Release 0.1.0 stored only the reason on its copies.
async fn copy_from_first_release_has_only_its_reason(context: TestContext) -> Result<()> {
    let app = context.declare_app(APP).await?;
    let copy =
        ProtonMessage::from_text("order").with_property("queueside_dead_letter_reason", "rejected: invalid");
    context.publish_message("orders.dlq", copy).await?;
    let dead_letter = app.receive_and_ack("failed").await?;
    assert_eq!(dead_letter.dead_letter_reason(), "rejected: invalid");
    assert_eq!(
        [dead_letter.header(SOURCE_HEADER), dead_letter.header(TIME_HEADER)],
        [None, None]
    );
    Ok(())
}

async fn classic_queue_dead_letter_has_reason_source_and_time(context: TestContext) -> Result<()> {
    create_rabbitmq_queue(&context, "orders", json!({"x-queue-type": "classic"})).await?;
    let app = context.declare_app(APP).await?;
    let start = SystemTime::now();
    app.send("orders", "order").expect_status(200).await?;
    reject_next(&app, "orders").await?;
    let source = context.get_name_on_broker("orders");
    assert_dead_letter(
        &app.receive_and_ack("failed").await?,
        "rejected: invalid",
        &source,
        start,
    );
    Ok(())
}

async fn dropped_message_has_source_and_time(context: TestContext) -> Result<()> {
    context.declare_queue("orders", "maxMessages: 1, whenFull: DropOldest");
    let app = context.declare_app(APP).await?;
    let start = SystemTime::now();
    context.publish_messages("orders", 0..3).await?;
    let source = context.get_name_on_broker("orders");
    assert_dead_letter(&app.receive_and_ack("failed").await?, "maxlen", &source, start);
    Ok(())
}
