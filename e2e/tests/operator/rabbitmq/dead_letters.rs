//! Dead-lettering on adopted queues, which have their own type, routes and delivery limit.

use e2e::harness::{Sidecar, TestContext};

use super::{Administrator, SEND_AND_RECEIVE, add_apply_tests, get_shared_broker};
use crate::prelude::*;

pub fn add(suite: &mut Suite) {
    add_apply_tests!(
        suite,
        get_shared_broker,
        [
            rejected_and_expired_messages_follow_foreign_direct_exchange,
            rejected_message_returns_through_foreign_retry_loop,
            queue_without_dead_letter_route_keeps_message_beyond_delivery_limit,
            classic_queue_keeps_rejected_messages_while_dead_letter_queue_is_full,
        ]
    );
    suite.add_for_brokers(
        &[RabbitMq],
        test_cases![tenant_sends_are_refused_while_dead_letters_exceed_quota],
    );
}

async fn send_and_reject(app: &Sidecar, body: &str) -> Result<()> {
    app.send("orders", body.to_owned()).expect_status(200).await?;
    let delivery = app.lease_message("orders").await?;
    app.settle(delivery.token(), "reject")
        .query("reason", "invalid")
        .expect_status(204)
        .await?;
    Ok(())
}

async fn rejected_and_expired_messages_follow_foreign_direct_exchange(context: TestContext) -> Result<()> {
    let administrator = Administrator::new(&context);
    let arguments = json!({"x-dead-letter-exchange": context.get_name_on_broker("failures")});
    administrator.declare_queue("orders", arguments).await?;
    administrator.declare_queue("failed", "").await?;
    administrator
        .declare_route("failures", "failed", "orders")
        .await?;
    let app = context.declare_app(SEND_AND_RECEIVE).await?;

    app.send("orders", "expired")
        .header("Queueside-TTL", "1ms")
        .expect_status(200)
        .await?;
    assert_eq!(context.receive_message("failed").await?.body_text(), "expired");
    send_and_reject(&app, "rejected").await?;
    assert_eq!(context.receive_message("failed").await?.body_text(), "rejected");
    Ok(())
}

async fn rejected_message_returns_through_foreign_retry_loop(context: TestContext) -> Result<()> {
    let administrator = Administrator::new(&context);
    let [retry_exchange, main_exchange] = ["retry", "main"].map(|name| context.get_name_on_broker(name));
    let arguments = json!({"x-queue-type": "quorum", "x-dead-letter-exchange": retry_exchange});
    administrator.declare_queue("orders", arguments).await?;
    let arguments = json!({"x-message-ttl": 50, "x-dead-letter-exchange": main_exchange});
    administrator.declare_queue("waiting", arguments).await?;
    administrator.declare_route("retry", "waiting", "orders").await?;
    context.declare_queue("orders", "");
    // Until the loop is closed, a rejected message would expire into an exchange that does not exist.
    assert_contains_all(
        context.expect_apply_error().await?,
        &["Unsafe", "x-dead-letter-exchange", "waiting"],
    );

    administrator.declare_route("main", "orders", "orders").await?;
    let app = context.declare_app(SEND_AND_RECEIVE).await?;
    send_and_reject(&app, "retried").await?;
    assert_eq!(app.receive_and_ack("orders").await?.text(), "retried");
    Ok(())
}

async fn queue_without_dead_letter_route_keeps_message_beyond_delivery_limit(
    context: TestContext,
) -> Result<()> {
    Administrator::new(&context)
        .declare_queue("orders", "x-queue-type: quorum")
        .await?;
    context.declare_queue("orders", "deadLettering: Broker, maxDeliveries: 2");
    let sidecar_builder = context.declare_app(SEND_AND_RECEIVE);
    context.apply().await?;
    // Each request returns the message to the queue, which the broker counts against its default limit of 20.
    context.publish_messages("orders", ["kept"]).await?;
    let path = format!("queues/%2F/{}/get", context.get_name_on_broker("orders"));
    for _ in 0..25 {
        context.wait_for_depth("orders", 1).await?;
        let request = json!({"count": 1, "ackmode": "ack_requeue_true", "encoding": "auto"});
        let messages = context
            .broker
            .send_rabbitmq_request(Method::POST, &path, Some(request))
            .await?;
        assert_eq!(iter_array(&messages).count(), 1);
    }
    let app = sidecar_builder.await?;
    for _ in 0..3 {
        let delivery = app.lease_message("orders").await?;
        app.settle(delivery.token(), "reject").expect_status(409).await?;
        app.settle(delivery.token(), "nack").expect_status(204).await?;
    }
    app.stop().await?;
    context.assert_remaining_messages("orders", 1).await?;
    Ok(())
}

async fn classic_queue_keeps_rejected_messages_while_dead_letter_queue_is_full(
    context: TestContext,
) -> Result<()> {
    let administrator = Administrator::new(&context);
    administrator.declare_queue("orders", "").await?;
    administrator.declare_queue("failed", "").await?;
    context.declare_queue("failed", "maxMessages: 1");
    context.declare_queue("orders", "deadLetterQueue: failed");
    let app = context
        .declare_app("send: [{queue: orders}], receive: [{queue: orders}, {queue: failed}]")
        .await?;
    for body in ["first", "second", "third"] {
        send_and_reject(&app, body).await?;
    }
    let mut bodies = Vec::new();
    for _ in 0..3 {
        let dead_letter = app.receive_and_ack("failed").await?;
        assert_eq!(dead_letter.dead_letter_reason(), "rejected: invalid");
        bodies.push(dead_letter.text());
    }
    bodies.sort();
    assert_eq!(bodies, ["first", "second", "third"]);

    // The broker moves expired messages itself, and would drop them while that queue is full.
    context.declare_queue("orders", "deadLetterQueue: failed, messageTTL: 1h");
    assert_contains_all(
        context.expect_apply_error().await?,
        &["Unsafe", "maxMessages", "at most once"],
    );
    Ok(())
}

async fn tenant_sends_are_refused_while_dead_letters_exceed_quota(
    context: &OperatorTestContext,
) -> Result<()> {
    use e2e::fixtures::Outcome;

    let tenants = "spec: {tenants: [{namespaceSelector: {}, queueLimits: {maxMessages: 2}}]}";
    context.get_main_broker().merge_patch(tenants).await?;
    context.get_main_broker().wait_until_ready().await?;
    let queue = context.shop.apply_queue("orders", "whenFull: DropOldest").await?;
    let topic = context.shop.apply_topic("news", "whenFull: DropOldest").await?;
    let spec = "send: [{queue: orders}, {topic: news}], receive: [{topic: news}]";
    let app = context.shop.apply_ready_endpoint("app", spec).await?;
    let client = context.connect_as(&app).await?;
    for (resource, name) in [(queue, "orders"), (topic, "news")] {
        let target = app.get_send_target(name).await?;
        let send_messages = async |count| {
            client
                .try_send_all(&target, &vec![ProtonMessage::from_text("x"); count])
                .await
        };
        let dead_letter_queue = format!("{name}.dlq");
        send_messages(30).await?;
        let message = resource.wait_for_reason("LimitExceeded").await?;
        assert_contains_all(message, &[&dead_letter_queue, "20 messages", "queueLimits"]);

        context.wait_for_resyncs().await?;
        let dead_letter_count = context
            .get_depth(&dead_letter_queue)
            .await?
            .context("no dead-letter queue")?;
        let outcomes = send_messages(200).await?;
        assert!(
            outcomes
                .iter()
                .all(|outcome| matches!(outcome, Outcome::Rejected(_))),
            "{outcomes:?}"
        );
        assert_eq!(
            context.get_depth(&dead_letter_queue).await?,
            Some(dead_letter_count)
        );

        let address = context.get_queue_address(&dead_letter_queue);
        context
            .broker
            .connect_client()
            .await?
            .receive_exactly(&address, dead_letter_count.try_into()?)
            .await?;
        resource.wait_until_ready().await?;
        wait_until(|| send_messages(1), |outcomes| *outcomes == [Outcome::Accepted]).await?;
    }
    Ok(())
}
