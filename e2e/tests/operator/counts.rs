//! Queue statistics in `kubectl get` and in the operator's metrics.

use crate::prelude::*;

pub fn add(suite: &mut Suite) {
    suite.add_for_brokers(
        &BrokerKind::ALL,
        test_cases![kubectl_and_metrics_show_messages_consumers_and_dead_letters],
    );
}

async fn kubectl_and_metrics_show_messages_consumers_and_dead_letters(
    context: &OperatorTestContext,
) -> Result<()> {
    let queue = context.shop.apply_queue("orders", "").await?;
    let topic = context.shop.apply_topic("news", "").await?;
    let app = context
        .shop
        .apply_endpoint("app", "receive: [{queue: orders}, {topic: news}]")
        .await?
        .wait_until_ready()
        .await?;
    tokio::try_join!(
        context.publish_messages("orders", 3),
        context.publish_messages("orders.dlq", 2)
    )?;
    context
        .publish_to_topic("news", ProtonMessage::from_text("extra"))
        .await?;
    let _idle_receiver = context
        .broker
        .connect_client()
        .await?
        .attach_receiver(&context.get_queue_address("orders"))
        .await?;
    let get_counts = async || {
        let status = &queue.get_object().await?["status"];
        Ok(json!([
            status["messages"],
            status["consumers"],
            status["deadLetters"],
            topic.get_status_field("messages").await?
        ]))
    };
    wait_until_equal(json!([3, 1, 2, 1]), get_counts).await?;

    let table = context
        .kubectl()
        .run(&["get", "qsq", "--namespace", &context.shop.name])
        .await?;
    let rows = Vec::from_iter(
        table
            .lines()
            .map(|row| Vec::from_iter(row.split_whitespace().take(6)).join(" ")),
    );
    assert_eq!(
        rows,
        [
            "NAME READY REASON MESSAGES CONSUMERS DEAD-LETTERS",
            "orders True Ready 3 1 2"
        ]
    );

    let metrics = context.scrape_metrics().await?;
    let gauges = [
        "resource_ready",
        "queue_messages",
        "queue_consumers",
        "dead_letters",
    ];
    let labels = format!("kind=Queue name=orders namespace={}", context.shop.name);
    assert_eq!(
        gauges.map(|name| metrics.sum(&format!("{name} {labels}"))),
        [1.0, 3.0, 1.0, 2.0]
    );
    assert_eq!(
        metrics.sum(&format!(
            "subscription_messages topic=news subscription={}/app",
            context.shop.name
        )),
        1.0
    );
    for series in [
        "reconciles_total",
        "reconcile_seconds_count",
        "broker_calls_total",
        "broker_call_seconds_count",
    ] {
        assert!(
            metrics.sum(&format!(
                "operator_{series} broker={}/main",
                context.platform.name
            )) > 0.0,
            "{series}"
        );
    }

    tokio::try_join!(app.delete(), queue.delete())?;
    wait_until_equal(0.0, || context.get_metric("queue_messages name=orders")).await?;
    Ok(())
}
