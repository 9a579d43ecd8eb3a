//! A message on the broker that exceeds `--max-body` hides and blocks no other message.

use crate::delivery_counts::{create_rabbitmq_queue, use_generic_amqp};
use crate::prelude::*;

pub fn add(suite: &mut Suite) {
    suite.add_for_brokers(
        &[BrokerKind::Artemis, BrokerKind::Classic],
        test_cases![browse_lists_oversize_messages_without_bodies],
    );
    suite.add_for_brokers(
        &[BrokerKind::RabbitMq],
        test_cases![held_oversize_message_does_not_stall_single_active_consumer],
    );
}

async fn browse_lists_oversize_messages_without_bodies(context: TestContext) -> Result<()> {
    let spec = "send: [{queue: orders}], receive: [{queue: orders, deadLetters: true, as: failed}]";
    let app = context.declare_app(spec).arg("--max-body", "8Ki").await?;
    // The first is discarded as it arrives, and the third is only just over the limit.
    for size in [300_000, 5, 8193, 6] {
        let message = ProtonMessage {
            id: Some(size.to_string().as_str().into()),
            content_type: Some("text/plain".into()),
            ..ProtonMessage::from_data(vec![b'x'; size])
        };
        context.publish_message("orders.dlq", message).await?;
    }
    context.wait_for_depth("orders.dlq", 4).await?;
    let messages = app.get("/v1/browse/failed").expect_json().await?;
    assert_eq!(collect_field(&messages, "id"), ["300000", "5", "8193", "6"]);
    assert_eq!(
        collect_field(&messages, "text"),
        ["null", "xxxxx", "null", "xxxxxx"]
    );
    assert_eq!(
        collect_field(&messages, "bodyOmitted"),
        ["true", "null", "true", "null"]
    );
    assert_eq!(collect_field(&messages, "contentType"), ["text/plain"; 4]);

    let problem = app
        .send_batch("orders", &json!([messages[0]]))
        .expect_problem(400, "bad_request")
        .await?;
    assert_contains_all(&problem["detail"], &["bodyOmitted"]);
    Ok(())
}

async fn held_oversize_message_does_not_stall_single_active_consumer(context: TestContext) -> Result<()> {
    let arguments =
        json!({"x-queue-type": "quorum", "x-delivery-limit": 2, "x-single-active-consumer": true});
    create_rabbitmq_queue(&context, "orders", arguments).await?;
    use_generic_amqp(&context);
    context.declare_queue("orders", "deadLettering: Never");
    let handler = Handler::start(|_| HandlerResponse::ok())?;
    let spec = json!({"receive": [{"queue": "orders", "push": {"url": handler.url()}}]});
    let app = context.declare_app(spec).arg("--max-body", "8Ki").await?;
    context.publish_messages("orders", ["x".repeat(300_000)]).await?;
    app.wait_for_metric("messages_total operation=receive outcome=too_large", 1)
        .await?;

    // More restarts and reloads than the queue's delivery limit.
    for number in 0..8 {
        if number % 2 == 0 {
            app.post("/v1/listeners/orders/stop").expect_status(204).await?;
            wait_until_equal(json!(false), || get_listener_field(&app, "attached")).await?;
            app.post("/v1/listeners/orders/start").expect_status(204).await?;
        } else {
            app.reconfigure(|config| {
                config
                    .receive
                    .values_mut()
                    .for_each(|entry| entry.retry_max_ms += 1)
            })
            .await?;
        }
        context.publish_messages("orders", [number]).await?;
        app.wait_for_metric("messages_total operation=push outcome=ok", number + 1)
            .await?;
    }
    assert_eq!(handler.get_bodies(), create_numbered_bodies(8));
    app.stop().await?;
    context.assert_remaining_messages("orders", 1).await?;
    Ok(())
}
