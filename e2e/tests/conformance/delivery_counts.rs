//! Delivery counts rise by one for each failure, and `maxDeliveries` applies, on every kind of queue.

use e2e::harness::grpc::ConsumeStream;
use e2e::harness::grpc::proto::settle::Action;
use http::Method;

use crate::prelude::*;

const RETRY: &str = "retry: {initial: 10ms, max: 10ms}";

pub fn add(suite: &mut Suite) {
    suite.add_for_all_brokers(test_cases![
        managed_queue_counts_identical_messages_separately,
        per_pod_subscription_counts_deliveries_and_dead_letters,
        generic_amqp_queue_counts_deliveries,
        push_count_rises_by_one_across_listener_restart,
    ]);
    suite.add_for_brokers(
        &[BrokerKind::RabbitMq],
        test_cases![
            classic_queue_counts_deliveries_and_dead_letters,
            classic_queue_does_not_apply_stale_count_to_new_message,
        ],
    );
}

#[derive(Clone, Copy, Debug)]
enum Interface {
    Pull,
    Grpc,
    Push,
}

/// Declares the Broker as `type: AMQP`, so that nothing is provisioned.
pub fn use_generic_amqp(context: &TestContext) {
    set_client_secret(context);
    let address_template = context
        .broker
        .get_queue_address("NAME")
        .address
        .replace("NAME", "{name}");
    context
        .edit_broker(json!({"type": "AMQP", "management": null, "amqp": {"queueAddress": address_template}}));
}

/// Creates a RabbitMQ queue without the operator.
pub async fn create_rabbitmq_queue(context: &TestContext, queue: &str, arguments: Value) -> Result<()> {
    let path = format!("queues/%2F/{}", context.get_name_on_broker(queue));
    let body = json!({"durable": true, "arguments": arguments});
    context
        .broker
        .send_rabbitmq_request(Method::PUT, &path, Some(body))
        .await?;
    Ok(())
}

/// Starts a sidecar with the `receive` entry `entry` as `work`, publishes two identical messages without ids to
/// `target`, and fails every delivery. Each message must be delivered with the counts 1, 2 and 3.
async fn fail_identical_messages(
    context: &TestContext,
    entry: &str,
    target: &queueside_config::Terminus,
    interface: Interface,
) -> Result<Sidecar> {
    let handler = Handler::start(|_| HandlerResponse::from_status(500))?;
    let push = match interface {
        Interface::Push => format!(", push: {{url: '{}'}}", handler.url()),
        Interface::Pull | Interface::Grpc => String::new(),
    };
    let app = context
        .declare_app(format!("receive: [{{{entry}, as: work, {RETRY}{push}}}]"))
        .await?;
    let message = ProtonMessage::from_text("identical");
    context
        .get_client()
        .await?
        .send_all(target, &[message.clone(), message])
        .await?;

    let mut counts = Vec::new();
    match interface {
        Interface::Pull => {
            // Both are leased at once, so that their failures are recorded under the same content.
            for _ in 0..3 {
                let deliveries = [app.lease_message("work").await?, app.lease_message("work").await?];
                for delivery in deliveries {
                    counts.push(delivery.delivery_count());
                    app.settle(delivery.token(), "nack").expect_status(204).await?;
                }
            }
        }
        Interface::Grpc => {
            let mut stream = ConsumeStream::open(&app.connect_grpc().await?, "work", 6).await?;
            for _ in 0..6 {
                let (token, message) = stream.expect_delivery().await?;
                counts.push(message.delivery_count);
                stream.settle(&token, Action::Nack);
            }
            app.wait_for_metric("messages_total outcome=dead_lettered", 2)
                .await?;
        }
        Interface::Push => {
            counts.extend(
                handler
                    .wait_for_requests(6)
                    .await?
                    .iter()
                    .map(|request| request.delivery_count()),
            );
        }
    }
    counts.sort_unstable();
    assert_eq!(counts, [1, 1, 2, 2, 3, 3], "{interface:?}");
    app.wait_for_metric("messages_total outcome=dead_lettered", 2)
        .await?;
    Ok(app)
}

/// Runs [`fail_identical_messages`] through every interface. `dead_letter_queue` must receive each message.
async fn assert_counts_and_dead_letters(
    context: &TestContext,
    entry: &str,
    target: &queueside_config::Terminus,
    dead_letter_queue: Option<&str>,
) -> Result<()> {
    for interface in [Interface::Pull, Interface::Grpc, Interface::Push] {
        let app = fail_identical_messages(context, entry, target, interface).await?;
        if let Some(queue) = dead_letter_queue {
            context.wait_for_depth(queue, 2).await?;
            assert_eq!(context.drain_queue(queue).await?, ["identical"; 2]);
        }
        app.stop().await?;
    }
    Ok(())
}

async fn assert_queue_counts(context: &TestContext, dead_letter_queue: Option<&str>) -> Result<()> {
    context.declare_queue("orders", "maxDeliveries: 3");
    let target = context.get_queue_address("orders");
    assert_counts_and_dead_letters(context, "queue: orders", &target, dead_letter_queue).await?;
    context.assert_remaining_messages("orders", 0).await?;
    Ok(())
}

async fn managed_queue_counts_identical_messages_separately(context: TestContext) -> Result<()> {
    assert_queue_counts(&context, Some("orders.dlq")).await
}

async fn classic_queue_counts_deliveries_and_dead_letters(context: TestContext) -> Result<()> {
    create_rabbitmq_queue(&context, "orders", json!({"x-queue-type": "classic"})).await?;
    assert_queue_counts(&context, Some("orders.dlq")).await
}

/// The dead letters go wherever the broker's own configuration puts rejected messages.
async fn generic_amqp_queue_counts_deliveries(context: TestContext) -> Result<()> {
    context
        .broker
        .create_queue(&context.get_name_on_broker("orders"))
        .await?;
    use_generic_amqp(&context);
    assert_queue_counts(&context, None).await
}

async fn per_pod_subscription_counts_deliveries_and_dead_letters(context: TestContext) -> Result<()> {
    context.declare_topic("events", "maxDeliveries: 3");
    let prefix = if context.broker_kind() == BrokerKind::Classic {
        "VirtualTopic."
    } else {
        ""
    };
    let topic = format!("{prefix}{}", context.get_name_on_broker("events"));
    let target = context.broker.get_topic_address(&topic);
    let entry = "topic: events, subscription: {mode: PerPod}";
    assert_counts_and_dead_letters(&context, entry, &target, Some("events.dlq")).await
}

async fn classic_queue_does_not_apply_stale_count_to_new_message(context: TestContext) -> Result<()> {
    create_rabbitmq_queue(&context, "orders", json!({"x-queue-type": "classic"})).await?;
    let app = context.declare_app("receive: [{queue: orders}]").await?;
    context.publish_messages("orders", ["tick"]).await?;
    let failed = app.lease_message("orders").await?;
    app.settle(failed.token(), "nack")
        .query("delay", "0s")
        .expect_status(204)
        .await?;
    assert_eq!(context.receive_message("orders").await?.body_text(), "tick");

    context.publish_messages("orders", ["tick"]).await?;
    assert_eq!(app.receive_and_ack("orders").await?.delivery_count(), 1);
    Ok(())
}

async fn push_count_rises_by_one_across_listener_restart(context: TestContext) -> Result<()> {
    let handler = Handler::start(|_| HandlerResponse::from_status(500))?;
    let mut spec = create_push_spec(&handler, "");
    spec["receive"][0]["retry"] = json!({"initial": "1h", "max": "1h"});
    let app = context.declare_app(spec).await?;
    context.publish_messages("orders", ["failing"]).await?;
    for failure_count in 1..=2 {
        app.wait_for_metric("messages_total operation=settle outcome=nack", failure_count)
            .await?;
        app.post("/v1/listeners/orders/stop").expect_status(204).await?;
        context.assert_remaining_messages("orders", 1).await?;
        app.post("/v1/listeners/orders/start").expect_status(204).await?;
    }
    let requests = handler.wait_for_requests(3).await?;
    assert_eq!(
        requests
            .iter()
            .map(|request| request.delivery_count())
            .collect::<Vec<_>>(),
        [1, 2, 3]
    );
    Ok(())
}
