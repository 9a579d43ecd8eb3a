//! The operator on ActiveMQ Classic brokers with their own configuration: what is Ready, and what is refused.
//!
//! Each test starts its own broker, because Classic reads its configuration only at startup.

use std::sync::Arc;

use e2e::fixtures::{AmqpValue, Test, get_binary_path, run_command};
use e2e::harness::TestContext;
use tokio::process::Command;

use crate::prelude::*;

macro_rules! add_tests {
    ($suite:ident; $($test:ident),* $(,)?) => {
        $($suite.add_standalone(Test::new(concat!("activemq-classic::configuration::", stringify!($test)), $test));)*
    };
}

pub fn add(suite: &mut Suite) {
    add_tests![suite;
        subscription_that_is_garbage_collected_is_reported,
        subscription_without_virtual_topics_is_reported,
        shipped_configuration_is_ready_unless_features_are_declared,
        non_persistent_broker_is_refused,
        raw_transformer_is_refused,
        discarding_strategy_loses_no_rejected_message,
        company_configuration_without_statistics_is_ready,
    ];
}

async fn start_broker(settings: &[&str]) -> Result<Arc<TestBroker>> {
    let options = BrokerOptions {
        settings: settings.iter().map(ToString::to_string).collect(),
        ..BrokerOptions::default()
    };
    Ok(Arc::new(TestBroker::start_with(Classic, options).await?))
}

async fn shipped_configuration_is_ready_unless_features_are_declared() -> Result<()> {
    let broker = start_broker(&["shipped=true"]).await?;
    for (feature, setting) in [("Delay", "schedulerSupport"), ("Priority", "prioritizedMessages")] {
        let context = TestContext::new(broker.clone())?;
        context.edit_broker(json!({"features": [feature]}));
        context.declare_queue("orders", "");
        // The first run creates the queue, and the second finds it.
        for _ in 0..2 {
            assert_contains_all(
                context.expect_apply_error().await?,
                &["Unsupported", feature, setting],
            );
        }
    }

    let context = TestContext::new(broker)?;
    context.edit_broker("features: null");
    context.broker.create_queue("ActiveMQ.DLQ").await?;
    context.declare_topic("news", "deadLettering: Broker");
    let receive = "[{queue: orders}, {topic: news, as: a, subscription: {name: a}}, {topic: news, as: b, subscription: {name: b}}]";
    let app = context
        .declare_app(format!(
            "send: [{{queue: orders}}, {{topic: news}}], receive: {receive}"
        ))
        .await?;

    // The broker does ignore both features: neither the delay nor the priority changes the order.
    let mut delayed = ProtonMessage {
        priority: Some(0),
        ..ProtonMessage::from_text("delayed")
    };
    delayed
        .annotations
        .insert("x-opt-delivery-delay".into(), AmqpValue::Long(3_600_000));
    context.publish_message("orders", delayed).await?;
    context
        .publish_message(
            "orders",
            ProtonMessage {
                priority: Some(9),
                ..ProtonMessage::from_text("urgent")
            },
        )
        .await?;
    app.send("orders", "sent").expect_status(200).await?;
    for expected in ["delayed", "urgent", "sent"] {
        assert_eq!(app.receive_and_ack("orders").await?.text(), expected);
    }

    // With the `rejected` outcome, the default strategy's duplicate audit would drop the second copy.
    app.send("news", "poison").expect_status(200).await?;
    for subscription in ["a", "b"] {
        let delivery = app.lease_message(subscription).await?;
        app.settle(delivery.token(), "reject").expect_status(204).await?;
    }
    context.broker.wait_for_depth("ActiveMQ.DLQ", 2).await
}

async fn non_persistent_broker_is_refused() -> Result<()> {
    let context = TestContext::new(start_broker(&["broker.persistent=false"]).await?)?;
    let _builder = context.declare_app("send: [{queue: orders}, {topic: news}]");
    assert_contains_all(
        context.expect_apply_error().await?,
        &["Unsafe", "persistent=\"false\"", "orders", "news"],
    );
    assert!(context.read_config("app").unwrap_or_default().send.is_empty());

    context.publish_messages("orders", ["confirmed"]).await?;
    context.broker.restart().await?;
    assert_eq!(
        context
            .broker
            .get_queue_counts(&context.get_name_on_broker("orders"))
            .await?,
        None
    );
    Ok(())
}

async fn raw_transformer_is_refused() -> Result<()> {
    let context = TestContext::new(start_broker(&["transformer=raw"]).await?)?;
    context.declare_queue("orders", "");
    assert_contains_all(
        context.expect_apply_error().await?,
        &["Unsupported", "transport.transformer=raw"],
    );

    let expired = ProtonMessage {
        expires_at: Some(1_000),
        ..ProtonMessage::from_text("expired")
    };
    context.publish_message("orders", expired).await?;
    assert_eq!(
        context.get_depth("orders").await?,
        1,
        "the broker should ignore the expiry"
    );
    Ok(())
}

async fn discarding_strategy_loses_no_rejected_message() -> Result<()> {
    let context = TestContext::new(start_broker(&["discardDeadLetters=true"]).await?)?;
    context.broker.create_queue("legacy").await?;
    let manifests = json!({"apiVersion": "v1", "kind": "List", "items": context.get_manifests()});
    let mut import = Command::new(get_binary_path("queueside-operator").await?);
    import
        .args(["import", "-f"])
        .arg(context.write_file("broker.json", &manifests.to_string())?);
    let imported: Vec<Value> = serde_saphyr::from_multiple(&run_command(&mut import, "").await?)?;
    let legacy = imported
        .iter()
        .find(|resource| resource["spec"]["name"] == "legacy")
        .context("not imported")?;
    assert_eq!(legacy["spec"]["deadLettering"], "Never");

    context.declare_queue("orders", "maxDeliveries: 1");
    context.declare_queue("adopted", "maxDeliveries: 1, deadLettering: Broker");
    let app = context
        .declare_app("receive: [{queue: orders}, {queue: adopted}]")
        .await?;
    for queue in ["orders", "adopted"] {
        context.publish_messages(queue, ["poison"]).await?;
        let delivery = app.lease_message(queue).await?;
        app.settle(delivery.token(), "nack").expect_status(204).await?;
    }
    context.wait_for_depth("orders.dlq", 1).await?;
    assert_eq!(app.lease_message("adopted").await?.text(), "poison");
    Ok(())
}

async fn company_configuration_without_statistics_is_ready() -> Result<()> {
    let broker = start_broker(&["preconfigured=true", "broker.enableStatistics=false"]).await?;
    let context = OperatorTestContext::new(broker).await?;
    let queue = context
        .shop
        .apply_queue("orders", "")
        .await?
        .wait_until_ready()
        .await?;
    context
        .shop
        .apply_topic("news", "")
        .await?
        .wait_until_ready()
        .await?;
    let spec = "send: [{queue: orders}], receive: [{queue: orders}, {topic: news}]";
    let endpoint = context.shop.apply_ready_endpoint("app", spec).await?;

    let client = context.connect_as(&endpoint).await?;
    client
        .send(
            &endpoint.get_send_target("orders").await?,
            &ProtonMessage::from_text("order"),
        )
        .await?;
    context
        .publish_to_topic("news", ProtonMessage::from_text("event"))
        .await?;
    context.wait_for_resyncs().await?;
    assert_eq!(queue.get_status_field("messages").await?, Value::Null);
    for (entry, expected) in [("orders", "order"), ("news", "event")] {
        assert_eq!(
            client
                .receive(&endpoint.get_receive_source(entry).await?)
                .await?
                .body_text(),
            expected
        );
    }
    Ok(())
}

/// Applies the Topic `news` and an Endpoint with a Shared subscription to it.
async fn subscribe_to_topic(context: &OperatorTestContext) -> Result<(Resource, Resource)> {
    let topic = context
        .shop
        .apply_topic("news", "")
        .await?
        .wait_until_ready()
        .await?;
    let endpoint = context
        .shop
        .apply_endpoint("audit", "receive: [{topic: news}]")
        .await?;
    Ok((topic, endpoint))
}

async fn subscription_without_virtual_topics_is_reported() -> Result<()> {
    let broker = start_broker(&["broker.useVirtualTopics=false"]).await?;
    let context = OperatorTestContext::new(broker).await?;
    let (topic, endpoint) = subscribe_to_topic(&context).await?;
    endpoint.wait_until_ready().await?;
    context.wait_for_resyncs().await?;

    context
        .publish_to_topic("news", ProtonMessage::from_text("lost"))
        .await?;
    for resource in [&topic, &endpoint] {
        assert_contains_all(
            resource.wait_for_reason("Unsafe").await?,
            &["useVirtualTopics", "selectorAware"],
        );
    }
    assert_eq!(
        context
            .broker
            .get_depth(&endpoint.get_subscription_queue().await?)
            .await?,
        0
    );
    Ok(())
}

async fn subscription_that_is_garbage_collected_is_reported() -> Result<()> {
    let settings = [
        "broker.schedulePeriodForDestinationPurge=200",
        "policy.gcInactiveDestinations=true",
        "policy.inactiveTimeoutBeforeGC=2000",
    ];
    let context = OperatorTestContext::new(start_broker(&settings).await?).await?;
    let (topic, _) = subscribe_to_topic(&context).await?;
    assert_contains_all(
        topic.wait_for_reason("Unsafe").await?,
        &["gcInactiveDestinations"],
    );
    Ok(())
}
