//! Each setting of a Queue is enforced on the broker, or the Queue is rejected with the setting's name.

use crate::prelude::*;

const APP_SPEC: &str = "send: [{queue: orders}], pool: {acquireTimeout: 3s}, \
                   receive: [{queue: orders}, {queue: orders, deadLetters: true, as: failed}]";

pub fn add(suite: &mut Suite) {
    suite.add_for_all_brokers(test_cases![
        full_queue_returns_507_and_drops_nothing,
        queue_over_max_bytes_returns_507,
        full_topic_subscription_reports_sent_unknown,
        drop_oldest_keeps_newest_messages,
        expired_message_is_dead_lettered,
        dead_letters_go_to_configured_dead_letter_queue,
        single_active_consumer_fails_over_when_it_stops,
    ]);
}

/// Starts the sidecar, or returns `None` if the operator rejects the resources. RabbitMQ must accept them; on the
/// other brokers, the error must name `field` and the broker's type.
async fn start_if_supported(
    context: &TestContext,
    builder: SidecarBuilder,
    field: &str,
) -> Result<Option<Sidecar>> {
    match context.apply().await {
        Ok(()) => Ok(Some(builder.await?)),
        Err(error) if context.broker_kind() == BrokerKind::RabbitMq => Err(error),
        Err(error) => {
            assert_contains_all(format!("{error:#}"), &[field, context.broker_kind().type_name()]);
            Ok(None)
        }
    }
}

/// Sends numbers padded by `size` bytes until one is rejected. Returns the number of accepted messages and the
/// problem details.
async fn send_until_full(app: &Api, name: &str, size: usize) -> Result<(usize, Value)> {
    for number in 0..40 {
        let response = app.send(name, format!("{number}{}", " ".repeat(size))).await?;
        if response.status != 200 {
            assert_eq!(response.status, 507, "{response:?}");
            assert_eq!(response.json()["code"], json!("queue_full"), "{response:?}");
            return Ok((number, response.json()));
        }
    }
    anyhow::bail!("{name} accepted 40 messages without becoming full")
}

async fn full_queue_returns_507_and_drops_nothing(context: TestContext) -> Result<()> {
    context.declare_queue("orders", "maxMessages: 10");
    let Some(app) = start_if_supported(&context, context.declare_app(APP_SPEC), "maxMessages").await? else {
        return Ok(());
    };
    let (accepted_count, problem) = send_until_full(&app, "orders", 0).await?;
    assert!((10..=11).contains(&accepted_count), "{accepted_count}");
    assert_eq!(problem["sent"], "no");
    // A sender that attaches when the queue is already full gets the same error.
    context
        .build_sidecar("app")
        .await?
        .send("orders", "x")
        .expect_problem(507, "queue_full")
        .await?;
    assert_eq!(
        collect_field(
            &app.send_batch("orders", &create_text_batch(0..2))
                .expect_json()
                .await?,
            "code"
        ),
        ["queue_full"; 2]
    );

    assert_eq!(
        context.drain_queue("orders").await?,
        create_numbered_bodies(accepted_count)
    );
    wait_until(
        || app.send("orders", "again").into_future(),
        |response| response.status == 200,
    )
    .await?;
    assert_eq!(context.get_depth("orders").await?, 1);
    assert_eq!(context.get_depth("orders.dlq").await?, 0);
    Ok(())
}

async fn queue_over_max_bytes_returns_507(context: TestContext) -> Result<()> {
    // Artemis accepts `maxBytes` only together with `maxMessages`.
    let limits = match context.broker.kind() {
        BrokerKind::Artemis => "maxBytes: 256Ki, maxMessages: 1000",
        _ => "maxBytes: 256Ki",
    };
    context.declare_queue("orders", limits);
    let Some(app) = start_if_supported(&context, context.declare_app(APP_SPEC), "maxBytes").await? else {
        return Ok(());
    };
    let (accepted_count, _) = send_until_full(&app, "orders", 32 << 10).await?;
    assert!((3..=10).contains(&accepted_count), "{accepted_count}");
    assert_eq!(context.get_depth("orders").await?, accepted_count as u64);
    Ok(())
}

async fn full_topic_subscription_reports_sent_unknown(context: TestContext) -> Result<()> {
    context.declare_topic("events", "maxMessages: 5");
    let builder = context
        .declare_app("send: [{topic: events}], receive: [{topic: events}], pool: {acquireTimeout: 3s}");
    let Some(app) = start_if_supported(&context, builder, "maxMessages").await? else {
        return Ok(());
    };
    let (accepted_count, problem) = send_until_full(&app, "events", 0).await?;
    assert_eq!(problem["sent"], "unknown");
    for body in create_numbered_bodies(accepted_count) {
        assert_eq!(app.receive_and_ack("events").await?.text(), body);
    }
    Ok(())
}

async fn drop_oldest_keeps_newest_messages(context: TestContext) -> Result<()> {
    context.declare_queue("orders", "maxMessages: 3, whenFull: DropOldest");
    let field = if context.broker_kind() == BrokerKind::Classic {
        "maxMessages"
    } else {
        "DropOldest"
    };
    let Some(app) = start_if_supported(&context, context.declare_app(APP_SPEC), field).await? else {
        return Ok(());
    };
    for body in create_numbered_bodies(6) {
        app.send("orders", body).expect_status(200).await?;
    }
    context.wait_for_depth("orders", 3).await?;
    assert_eq!(context.drain_queue("orders").await?, ["3", "4", "5"]);
    Ok(())
}

async fn expired_message_is_dead_lettered(context: TestContext) -> Result<()> {
    context.declare_queue("orders", "messageTTL: 1s");
    let Some(app) = start_if_supported(&context, context.declare_app(APP_SPEC), "messageTTL").await? else {
        return Ok(());
    };
    app.send("orders", "stale").expect_status(200).await?;
    sleep(ms(1500)).await;
    app.expect_no_message("orders").await?;
    let dead_letter = app.receive_and_ack("failed").await?;
    assert_eq!(dead_letter.text(), "stale");
    assert!(
        dead_letter.dead_letter_reason().starts_with("expired"),
        "{dead_letter:?}"
    );
    Ok(())
}

async fn dead_letters_go_to_configured_dead_letter_queue(context: TestContext) -> Result<()> {
    context.declare_queue("parked", "");
    context.declare_queue("orders", "deadLetterQueue: parked");
    let app = context.declare_app("receive: [{queue: orders}]").await?;
    context.publish_messages("orders", ["odd"]).await?;
    app.settle(app.lease_message("orders").await?.token(), "reject")
        .expect_status(204)
        .await?;
    assert_eq!(context.receive_message("parked").await?.body_text(), "odd");
    Ok(())
}

async fn single_active_consumer_fails_over_when_it_stops(context: TestContext) -> Result<()> {
    context.declare_queue("orders", "singleActiveConsumer: true");
    let active = Handler::start(|_| HandlerResponse::ok())?;
    let standby = Handler::start(|_| HandlerResponse::ok())?;
    let second = context.declare_endpoint("second", create_push_spec(&standby, ""));
    let first = context.declare_endpoint("first", create_push_spec(&active, ""));
    let Some(first) = start_if_supported(&context, first, "singleActiveConsumer").await? else {
        return Ok(());
    };
    context.publish_messages("orders", 0..1).await?;
    active.wait_for_requests(1).await?;
    let second = second.await?;
    wait_until_equal(json!(true), || get_listener_field(&second, "attached")).await?;

    context.publish_messages("orders", 1..20).await?;
    active.wait_for_requests(20).await?;
    first.stop().await?;
    context.publish_messages("orders", 20..30).await?;
    standby.wait_for_requests(10).await?;
    assert_eq!(
        [active.get_bodies(), standby.get_bodies()].concat(),
        create_numbered_bodies(30)
    );
    Ok(())
}
