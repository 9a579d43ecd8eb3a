//! A pulled message leaves its queue only when the application acks it, or when it is dead-lettered.

use crate::prelude::*;

const APP_SPEC: &str = "receive: [{queue: orders, retry: {initial: 50ms, max: 100ms}}, \
                   {queue: orders, deadLetters: true, as: failed}], pool: {acquireTimeout: 30s}";

pub fn add(suite: &mut Suite) {
    suite.add_for_all_brokers(test_cases![
        long_poll_returns_message_or_204,
        unacked_message_is_redelivered_after_sidecar_is_killed,
        nacked_message_is_redelivered_after_delay_without_blocking_others,
        lease_expires_unless_extended,
        message_is_dead_lettered_with_reason_after_max_deliveries,
        rejected_message_is_dead_lettered_intact_and_cannot_be_rejected_again,
        batch_is_received_in_order_and_batch_ack_returns_one_result_each,
        receive_without_wait_returns_204_only_for_empty_queue,
        receive_with_ack_parameter_acks_previous_message,
        disconnected_receive_request_consumes_no_message,
        idle_pull_consumer_releases_prefetched_messages,
        token_from_before_reconnect_returns_410_and_settles_nothing,
        message_over_max_body_does_not_block_queue,
    ]);
    suite.add_disruptive(
        &BrokerKind::ALL,
        test_cases![rejected_message_is_retained_while_dead_letter_queue_is_missing],
    );
}

async fn long_poll_returns_message_or_204(context: TestContext) -> Result<()> {
    let app = context.declare_app(APP_SPEC).await?;
    let started_at = Instant::now();
    app.expect_no_message("orders").await?;
    assert!(started_at.elapsed() >= ms(500));
    app.receive("orders")
        .query("wait", "0s")
        .expect_status(204)
        .await?;
    assert_eq!(
        app.receive_batch("orders", 5)
            .query("wait", "0s")
            .expect_json()
            .await?,
        json!([])
    );

    let pending_receive = tokio::spawn(app.lease_message("orders"));
    sleep(ms(200)).await;
    context.publish_messages("orders", ["awaited"]).await?;
    assert_eq!(pending_receive.await??.text(), "awaited");

    context.publish_messages("orders", ["there already"]).await?;
    assert_eq!(
        app.receive("orders")
            .query("wait", "0s")
            .expect_status(200)
            .await?
            .text(),
        "there already"
    );
    Ok(())
}

async fn unacked_message_is_redelivered_after_sidecar_is_killed(context: TestContext) -> Result<()> {
    let first = context.declare_app(APP_SPEC).await?;
    context.publish_messages("orders", ["order-17"]).await?;
    let unacked = first.lease_message("orders").await?;
    let second = first.crash_and_restart().await?;
    let redelivered = second.lease_message("orders").await?;
    assert_eq!(redelivered.text(), "order-17");
    second
        .settle(unacked.token(), "ack")
        .expect_problem(410, "gone")
        .await?;
    second
        .settle(redelivered.token(), "ack")
        .expect_status(204)
        .await?;
    second
        .settle(redelivered.token(), "ack")
        .expect_problem(410, "gone")
        .await?;
    second.stop().await?;
    context.assert_remaining_messages("orders", 0).await?;
    Ok(())
}

async fn nacked_message_is_redelivered_after_delay_without_blocking_others(
    context: TestContext,
) -> Result<()> {
    let app = context.declare_app(APP_SPEC).await?;
    context
        .publish_messages("orders", ["much later", "later"])
        .await?;
    app.settle(app.lease_message("orders").await?.token(), "nack")
        .query("delay", "1h")
        .expect_status(204)
        .await?;
    let message = app.lease_message("orders").await?;
    let nacked_at = Instant::now();
    app.settle(message.token(), "nack")
        .query("delay", "1s")
        .expect_status(204)
        .await?;
    app.settle(message.token(), "ack")
        .expect_problem(410, "gone")
        .await?;
    let redelivered = app.receive_and_ack("orders").await?;
    assert!(nacked_at.elapsed() >= secs(1));
    assert_eq!(redelivered.text().as_str(), "later");
    assert_eq!(redelivered.delivery_count(), 2);
    app.stop().await?;
    context.assert_remaining_messages("orders", 1).await?;
    Ok(())
}

async fn lease_expires_unless_extended(context: TestContext) -> Result<()> {
    let app = context.declare_app(APP_SPEC).await?;
    context
        .publish_messages("orders", ["extended", "expiring"])
        .await?;
    let extended = app
        .receive("orders")
        .query("lease", "3s")
        .expect_status(200)
        .await?;
    app.settle(extended.token(), "extend")
        .query("lease", "10m")
        .expect_status(204)
        .await?;
    let expiring = app
        .receive("orders")
        .query("lease", "3s")
        .expect_status(200)
        .await?;

    let redelivered = app.receive_and_ack("orders").await?;
    assert_eq!(redelivered.text().as_str(), "expiring");
    assert_eq!(redelivered.delivery_count(), 2);
    app.settle(expiring.token(), "extend")
        .expect_problem(410, "gone")
        .await?;
    assert_eq!(app.get_metric("leases destination=orders").await?, 1);
    app.settle(extended.token(), "ack").expect_status(204).await?;
    assert_eq!(
        app.get_metric("messages_total operation=settle outcome=expired")
            .await?,
        1
    );
    Ok(())
}

async fn message_is_dead_lettered_with_reason_after_max_deliveries(context: TestContext) -> Result<()> {
    context.declare_queue("orders", "maxDeliveries: 3");
    let mut app = context.declare_app(APP_SPEC).await?;
    context.publish_messages("orders", ["poison"]).await?;
    for count in 1..=3 {
        let message = app.lease_message("orders").await?;
        assert_eq!(message.delivery_count(), count);
        app.settle(message.token(), "nack").expect_status(204).await?;
        if count == 1 && context.broker_kind() == BrokerKind::Classic {
            // Classic resets the count when the link closes, which happens when no receive request is waiting.
            context.assert_remaining_messages("orders", 1).await?;
        } else if count == 1 {
            // The broker stores the count with the message, so the next replica continues from it.
            app.stop().await?;
            app = context.build_sidecar("app").await?;
        }
    }
    context.wait_for_depth("orders.dlq", 1).await?;
    let dead_letter = app.receive_and_ack("failed").await?;
    assert_eq!(dead_letter.text(), "poison");
    assert!(
        dead_letter.dead_letter_reason().starts_with("max-deliveries"),
        "{dead_letter:?}"
    );
    app.stop().await?;
    context.assert_remaining_messages("orders", 0).await?;
    Ok(())
}

async fn rejected_message_is_dead_lettered_intact_and_cannot_be_rejected_again(
    context: TestContext,
) -> Result<()> {
    context.declare_queue("orders", "maxDeliveries: 2");
    let app = context.declare_app(APP_SPEC).await?;
    let message = ProtonMessage {
        id: Some("order-17".into()),
        ..ProtonMessage::from_data([0, 255])
    };
    context
        .publish_message("orders", message.with_property("Count", AmqpValue::Int(3)))
        .await?;
    let original = app.lease_message("orders").await?;
    app.settle(original.token(), "reject")
        .query("reason", "no such SKU")
        .expect_status(204)
        .await?;
    context.wait_for_depth("orders.dlq", 1).await?;

    // This exceeds both the queue's delivery limit and the broker's default.
    for _ in 0..22 {
        app.settle(app.lease_message("failed").await?.token(), "nack")
            .query("delay", "0s")
            .expect_status(204)
            .await?;
    }
    let dead_letter = app.lease_message("failed").await?;
    assert_eq!(dead_letter.body, original.body);
    assert_eq!(dead_letter.properties(), original.properties());
    assert_eq!(dead_letter.header("queueside-message-id"), Some("order-17"));
    assert_eq!(dead_letter.dead_letter_reason(), "rejected: no such SKU");
    app.settle(dead_letter.token(), "reject")
        .expect_problem(409, "conflict")
        .await?;
    app.settle(dead_letter.token(), "ack").expect_status(204).await?;
    app.stop().await?;
    context.assert_remaining_messages("orders", 0).await?;
    context.assert_remaining_messages("orders.dlq", 0).await?;
    Ok(())
}

async fn rejected_message_is_retained_while_dead_letter_queue_is_missing(context: TestContext) -> Result<()> {
    if context.broker_kind() == BrokerKind::RabbitMq {
        // By default, RabbitMQ retries dead-lettering only after three minutes.
        let shorten_timeout =
            "application:set_env(rabbit, dead_letter_worker_publisher_confirm_timeout, 2000).";
        context.broker.run_rabbitmqctl(&["eval", shorten_timeout]).await?;
    }
    let app = context
        .declare_app("receive: [{queue: orders, retry: {initial: 50ms, max: 200ms}}]")
        .await?;
    context
        .broker
        .delete_queue(&context.get_name_on_broker("orders.dlq"))
        .await?;
    context.publish_messages("orders", ["order-17"]).await?;
    app.settle(app.lease_message("orders").await?.token(), "reject")
        .await?;
    // RabbitMQ moves dead letters itself, so the sidecar does not see the failure.
    if context.broker_kind() != BrokerKind::RabbitMq {
        wait_until(
            || app.get_metric("messages_total outcome=dead_letter_failed"),
            |failure_count| *failure_count > 0,
        )
        .await?;
    }

    context.declare_queue("orders", "maxDeliveries: 9");
    context.apply().await?;
    let reject_again = || async {
        let message = app.receive("orders").query("wait", "0s").await?;
        if message.status == 200 {
            app.settle(message.token(), "reject").expect_status(204).await?;
        }
        context.get_depth("orders.dlq").await
    };
    wait_until_equal(1, reject_again).await?;
    assert_eq!(context.drain_queue("orders.dlq").await?, ["order-17"]);
    Ok(())
}

async fn batch_is_received_in_order_and_batch_ack_returns_one_result_each(
    context: TestContext,
) -> Result<()> {
    let app = context.declare_app(APP_SPEC).await?;
    context.publish_messages("orders", 0..250).await?;
    let first = app
        .receive_batch("orders", 10)
        .query("lease", "10m")
        .expect_json()
        .await?;
    let first_count = collect_field(&first, "text").len();
    assert!((1..=10).contains(&first_count));
    let remaining = lease_batch(&app, "orders", 250 - first_count).await?;
    assert_eq!(
        [collect_field(&first, "text"), collect_field(&remaining, "text")].concat(),
        create_numbered_bodies(250)
    );

    let mixed = json!([first[0], {"token": "invalid"}, first[0], remaining[0]]);
    assert_eq!(ack_batch(&app, &mixed).await?, ["204", "410", "410", "204"]);
    ack_batch(&app, &first).await?;
    ack_batch(&app, &remaining).await?;
    app.stop().await?;
    context.assert_remaining_messages("orders", 0).await?;
    Ok(())
}

async fn receive_without_wait_returns_204_only_for_empty_queue(context: TestContext) -> Result<()> {
    let app = context.declare_app(APP_SPEC).await?;
    context.publish_messages("orders", 0..300).await?;
    context.wait_for_depth("orders", 300).await?;
    let mut bodies = Vec::new();
    loop {
        let message = app
            .receive("orders")
            .query("wait", "0s")
            .query("lease", "10m")
            .await?;
        if message.status == 204 {
            break;
        }
        bodies.push(message.text());
    }
    assert_eq!(sort_numerically(bodies), create_numbered_bodies(300));
    Ok(())
}

async fn receive_with_ack_parameter_acks_previous_message(context: TestContext) -> Result<()> {
    let app = context.declare_app(APP_SPEC).await?;
    context.publish_messages("orders", ["first", "second"]).await?;
    let first = app.lease_message("orders").await?;
    app.receive("ordres")
        .query("ack", first.token())
        .expect_problem(404, "unknown_name")
        .await?;
    let second = app
        .receive("orders")
        .query("ack", first.token())
        .expect_status(200)
        .await?;
    assert_eq!(second.text(), "second");

    context.publish_messages("orders", ["third"]).await?;
    app.receive("orders")
        .query("ack", first.token())
        .expect_problem(410, "gone")
        .await?;
    let third = app
        .receive("orders")
        .query("ack", second.token())
        .expect_status(200)
        .await?;
    assert_eq!(third.text().as_str(), "third");
    assert_eq!(third.delivery_count(), 1);
    app.stop().await?;
    context.assert_remaining_messages("orders", 1).await?;
    assert_eq!(context.drain_queue("orders").await?, ["third"]);
    Ok(())
}

async fn disconnected_receive_request_consumes_no_message(context: TestContext) -> Result<()> {
    context.declare_queue("orders", "maxDeliveries: 1");
    let app = context.declare_app(APP_SPEC).await?;
    let pending_receive = tokio::spawn(app.lease_message("orders"));
    wait_until_equal(1, || context.get_consumer_count("orders")).await?;
    pending_receive.abort();
    let _ = pending_receive.await;
    // This takes 500 ms, in which the sidecar detects the disconnect.
    app.expect_no_message("orders").await?;

    context.publish_messages("orders", ["order-17"]).await?;
    let received = context
        .build_sidecar("app")
        .await?
        .receive_and_ack("orders")
        .await?;
    assert_eq!(received.text().as_str(), "order-17");
    assert_eq!(received.delivery_count(), 1);
    Ok(())
}

async fn idle_pull_consumer_releases_prefetched_messages(context: TestContext) -> Result<()> {
    let (idle, busy) = tokio::try_join!(context.declare_app(APP_SPEC), context.build_sidecar("app"))?;
    context.publish_messages("orders", 0..50).await?;
    for _ in 0..5 {
        idle.receive_and_ack("orders").await?;
    }
    let remaining = lease_batch(&busy, "orders", 45).await?;
    assert_eq!(
        sort_numerically(collect_field(&remaining, "text")),
        create_numbered_bodies(50)[5..]
    );
    assert_eq!(collect_field(&remaining, "deliveryCount"), ["1"; 45]);
    Ok(())
}

async fn token_from_before_reconnect_returns_410_and_settles_nothing(context: TestContext) -> Result<()> {
    let proxy = context.start_proxy().await?;
    let app = context
        .declare_app(APP_SPEC)
        .arg("--shutdown-timeout", "1s")
        .await?;
    context.publish_messages("orders", 0..10).await?;
    let stale = lease_batch(&app, "orders", 10).await?;
    proxy.disconnect_all();
    app.wait_for_metric("reconnects_total", 1).await?;
    let current = lease_batch(&app, "orders", 10).await?;
    assert_eq!(
        sort_numerically(collect_field(&current, "text")),
        create_numbered_bodies(10)
    );

    assert_eq!(ack_batch(&app, &stale).await?, ["410"; 10]);
    app.settle(&collect_field(&stale, "token")[0], "reject")
        .expect_problem(410, "gone")
        .await?;
    assert_eq!(
        ack_batch(&app, &json!(current.as_array().map(|messages| &messages[..7]))).await?,
        ["204"; 7]
    );
    assert_eq!(app.get_metric("leases").await?, 3);
    app.stop().await?;
    context.assert_remaining_messages("orders", 3).await?;
    assert_eq!(
        sort_numerically(context.drain_queue("orders").await?),
        sort_numerically(collect_field(&current, "text")[7..].to_vec())
    );
    assert_eq!(context.get_depth("orders.dlq").await?, 0);
    Ok(())
}

async fn message_over_max_body_does_not_block_queue(context: TestContext) -> Result<()> {
    let app = context.declare_app(APP_SPEC).arg("--max-body", "4Ki").await?;
    let large = "x".repeat(300_000);
    context
        .publish_messages("orders", [large.as_str(), "small"])
        .await?;
    assert_eq!(app.receive_and_ack("orders").await?.text(), "small");
    context.wait_for_depth("orders.dlq", 1).await?;
    assert!(context.drain_queue("orders.dlq").await? == [large]);
    Ok(())
}
