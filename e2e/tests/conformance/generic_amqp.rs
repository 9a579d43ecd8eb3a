//! On a Broker of `type: AMQP`, the broker's own delivery limit and address auto-creation lose no message.

use std::sync::Arc;
use std::sync::atomic::{AtomicU16, Ordering};

use crate::delivery_counts::{create_rabbitmq_queue, use_generic_amqp};
use crate::prelude::*;

/// More repetitions than the delivery limit of the queue that [`create_limited_queue`] creates.
const REPETITIONS: usize = 5;

pub fn add(suite: &mut Suite) {
    suite.add_for_all_brokers(test_cases![send_to_missing_queue_is_stored_or_fails]);
    suite.add_for_brokers(
        &[BrokerKind::RabbitMq],
        test_cases![
            paused_listener_keeps_message_across_restarts_and_reloads,
            idle_prefetch_does_not_use_up_delivery_limit,
            nacks_beyond_broker_limit_keep_message,
        ],
    );
}

/// Creates a quorum queue that deletes a message on its third return.
async fn create_limited_queue(context: &TestContext) -> Result<()> {
    let arguments = json!({"x-queue-type": "quorum", "x-delivery-limit": 2});
    create_rabbitmq_queue(context, "orders", arguments).await?;
    use_generic_amqp(context);
    Ok(())
}

async fn send_to_missing_queue_is_stored_or_fails(context: TestContext) -> Result<()> {
    use_generic_amqp(&context);
    let app = context.declare_app("send: [{queue: missing}]").await?;
    let response = app.send("missing", "order").await?;
    if response.status == 200 {
        context.wait_for_depth("missing", 1).await?;
        assert_eq!(context.drain_queue("missing").await?, ["order"]);
    } else {
        assert_eq!(response.json()["sent"], "no");
    }
    Ok(())
}

async fn paused_listener_keeps_message_across_restarts_and_reloads(context: TestContext) -> Result<()> {
    create_limited_queue(&context).await?;
    let status = Arc::new(AtomicU16::new(503));
    let handler_status = status.clone();
    let handler =
        Handler::start(move |_| HandlerResponse::from_status(handler_status.load(Ordering::SeqCst)))?;
    let app = context
        .declare_app(json!({"receive": [{"queue": "orders", "push": {"url": handler.url()}}]}))
        .await?;
    context.publish_messages("orders", ["first", "second"]).await?;
    handler.wait_for_requests(1).await?;

    let wait_for_next_request = || handler.wait_for_requests(handler.get_requests().len() + 1);
    for _ in 0..REPETITIONS {
        app.post("/v1/listeners/orders/stop").expect_status(204).await?;
        wait_until_equal(json!(false), || get_listener_field(&app, "attached")).await?;
        app.post("/v1/listeners/orders/start").expect_status(204).await?;
        wait_for_next_request().await?;

        app.reconfigure(|config| {
            config
                .receive
                .values_mut()
                .for_each(|entry| entry.retry_max_ms += 1)
        })
        .await?;
        wait_for_next_request().await?;
    }
    wait_until(
        || app.count_log_lines("listener paused: the app is not ready"),
        |count| *count > 0,
    )
    .await?;
    wait_for_next_request().await?;
    assert_eq!(
        context.get_depth("orders").await?,
        1,
        "a paused listener takes no further message"
    );
    assert!(handler.get_bodies().iter().all(|body| body == "first"));

    status.store(200, Ordering::SeqCst);
    app.wait_for_metric("messages_total operation=push outcome=ok", 2)
        .await?;
    assert!(
        handler
            .get_requests()
            .iter()
            .all(|request| request.delivery_count() == 1)
    );
    Ok(())
}

async fn idle_prefetch_does_not_use_up_delivery_limit(context: TestContext) -> Result<()> {
    create_limited_queue(&context).await?;
    context.declare_queue("orders", "maxDeliveries: 100");
    let app = context
        .declare_app("receive: [{queue: orders, prefetch: 20}], pool: {idleTimeout: 0s}")
        .await?;
    let bodies = create_numbered_bodies(REPETITIONS);
    context.publish_messages("orders", &bodies).await?;

    // Each receive prefetches all remaining messages, which are then idle for longer than the release timeout.
    let mut received_bodies = Vec::new();
    for _ in &bodies {
        received_bodies.push(app.receive_and_ack("orders").await?.text());
        sleep(secs(1)).await;
    }
    assert_eq!(received_bodies, bodies);
    Ok(())
}

async fn nacks_beyond_broker_limit_keep_message(context: TestContext) -> Result<()> {
    create_limited_queue(&context).await?;
    let app = context.declare_app("receive: [{queue: orders}]").await?;
    context.publish_messages("orders", ["order"]).await?;
    for expected_count in 1..=REPETITIONS {
        let delivery = app.lease_message("orders").await?;
        assert_eq!(
            (delivery.text().as_str(), delivery.delivery_count() as usize),
            ("order", expected_count)
        );
        app.settle(delivery.token(), "nack")
            .query("delay", "0s")
            .expect_status(204)
            .await?;
    }
    app.stop().await?;
    context.assert_remaining_messages("orders", 1).await?;
    Ok(())
}
