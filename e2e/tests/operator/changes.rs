//! A spec change is applied in place or is rejected. A queue is never recreated.

use crate::prelude::*;

pub fn add(suite: &mut Suite) {
    suite.add_for_brokers(
        BROKERS_WITH_USERS,
        test_cases![
            limit_is_set_changed_and_removed_without_losing_messages,
            edit_rejected_by_broker_is_never_ready_at_new_generation,
            subscription_filter_is_changed_and_removed_without_losing_backlog,
        ],
    );
    suite.add_for_brokers(&[Classic], test_cases![unsupported_setting_is_rejected_by_name]);
    suite.add_for_brokers(
        &[RabbitMq],
        test_cases![
            ttl_change_is_applied_and_immutable_settings_are_rejected,
            dead_letters_follow_changed_dead_letter_queue,
        ],
    );
}

async fn limit_is_set_changed_and_removed_without_losing_messages(
    context: &OperatorTestContext,
) -> Result<()> {
    let queue = context
        .shop
        .apply_queue("orders", "")
        .await?
        .wait_until_ready()
        .await?;
    context.publish_messages("orders", 3).await?;
    for limit in [Some(100), Some(2), None] {
        queue
            .replace_spec(
                limit
                    .map(|max_messages| format!("maxMessages: {max_messages}"))
                    .unwrap_or_default(),
            )
            .await?
            .wait_until_ready()
            .await?;
        wait_until_equal(limit, || context.get_max_length("orders")).await?;
        assert_eq!(context.get_depth("orders").await?, Some(3));
    }
    assert_eq!(queue.list_event_messages("DriftRepaired").await?, [""; 0]);
    context.publish_messages("orders", 3).await
}

async fn unsupported_setting_is_rejected_by_name(context: &OperatorTestContext) -> Result<()> {
    let queue = context
        .shop
        .apply_queue("orders", "")
        .await?
        .wait_until_ready()
        .await?;
    context.publish_messages("orders", 1).await?;
    queue.replace_spec("maxMessages: 5").await?;
    assert_contains_all(
        queue.wait_for_reason("Unsupported").await?,
        &["maxMessages", "ActiveMQClassic"],
    );
    queue.replace_spec("").await?.wait_until_ready().await?;
    assert_eq!(context.get_depth("orders").await?, Some(1));
    Ok(())
}

/// Returns a spec for the Broker's own namespace, where every `native` setting is allowed. It uses the name of the
/// shop's queue `orders`.
fn create_platform_spec(context: &OperatorTestContext, extra_fields: &str) -> String {
    format!(
        "name: {}, {extra_fields}",
        context.shop.get_name_on_broker("orders")
    )
}

async fn edit_rejected_by_broker_is_never_ready_at_new_generation(
    context: &OperatorTestContext,
) -> Result<()> {
    let queue = context
        .platform
        .apply_queue("orders", create_platform_spec(context, ""))
        .await?
        .wait_until_ready()
        .await?;
    let setting = if context.broker_kind() == RabbitMq {
        "consumer-timeout"
    } else {
        "slowConsumerThreshold"
    };
    queue
        .replace_spec(create_platform_spec(
            context,
            &format!("native: {{{setting}: many}}"),
        ))
        .await?;
    let observed = wait_until(
        || queue.get_object(),
        |actual| actual["status"]["observedGeneration"] == 2,
    )
    .await?;
    assert_eq!(observed["status"]["conditions"][0]["status"], "False");
    let response_prefix = if context.broker_kind() == RabbitMq {
        "responded 400"
    } else {
        "the broker responded"
    };
    assert_contains_all(
        queue.wait_for_reason("BrokerRefused").await?,
        &[response_prefix, setting],
    );
    queue.wait_for_event("BrokerRefused").await?;

    context.wait_for_resyncs().await?;
    let later = queue.get_object().await?;
    assert_eq!(
        json!([later["metadata"]["generation"], later["spec"]["native"][setting]]),
        json!([2, "many"])
    );
    assert_eq!(queue.list_event_messages("BrokerRefused").await?.len(), 1);
    queue
        .replace_spec(create_platform_spec(context, ""))
        .await?
        .wait_until_ready()
        .await?;
    Ok(())
}

async fn ttl_change_is_applied_and_immutable_settings_are_rejected(
    context: &OperatorTestContext,
) -> Result<()> {
    let queue = context
        .platform
        .apply_queue("orders", create_platform_spec(context, "messageTTL: 1h"))
        .await?
        .wait_until_ready()
        .await?;
    context.publish_messages("orders", 2).await?;
    queue
        .replace_spec(create_platform_spec(context, "messageTTL: 2h"))
        .await?
        .wait_until_ready()
        .await?;
    wait_until(
        || context.get_effective_policy("orders"),
        |policy| policy["message-ttl"] == 7_200_000,
    )
    .await?;

    for (change, field) in [
        (
            "native: {x-quorum-initial-group-size: 5}",
            "native.x-quorum-initial-group-size",
        ),
        ("singleActiveConsumer: true", "singleActiveConsumer"),
    ] {
        queue.replace_spec(create_platform_spec(context, change)).await?;
        assert_contains_all(queue.wait_for_reason("Immutable").await?, &[field]);
    }
    queue
        .replace_spec(create_platform_spec(context, ""))
        .await?
        .wait_until_ready()
        .await?;
    assert_eq!(context.get_depth("orders").await?, Some(2));
    Ok(())
}

async fn dead_letters_follow_changed_dead_letter_queue(context: &OperatorTestContext) -> Result<()> {
    let queue = context
        .shop
        .apply_queue("orders", "messageTTL: 1ms")
        .await?
        .wait_until_ready()
        .await?;
    let client = context.broker.connect_client().await?;
    let message = ProtonMessage::from_text("x");
    client
        .send(&context.get_queue_address("orders"), &message)
        .await?;
    wait_until_equal(Some(1), || context.get_depth("orders.dlq")).await?;

    queue
        .replace_spec("messageTTL: 1ms, deadLetterQueue: failed")
        .await?;
    assert_contains_all(
        queue.wait_for_reason("NotFound").await?,
        &["deadLetterQueue", "failed"],
    );
    let failed = context
        .shop
        .apply_queue("failed", "")
        .await?
        .wait_until_ready()
        .await?;
    queue.wait_until_ready().await?;
    client
        .send(&context.get_queue_address("orders"), &message)
        .await?;
    wait_until_equal(Some(1), || context.get_depth("failed")).await?;
    assert_eq!(context.get_depth("orders.dlq").await?, Some(1));

    failed.replace_spec("deadLetterQueue: orders").await?;
    assert_contains_all(failed.wait_for_reason("Invalid").await?, &["cycle"]);
    Ok(())
}

async fn subscription_filter_is_changed_and_removed_without_losing_backlog(
    context: &OperatorTestContext,
) -> Result<()> {
    context.shop.apply_topic("news", "").await?;
    let app = context.shop.get_resource("Endpoint", "app");
    for selector in [r#"selector: "region = 'EU'""#, r#"selector: "region = 'US'""#, ""] {
        app.replace_spec(format!("receive: [{{topic: news, {selector}}}]"))
            .await?
            .wait_until_ready()
            .await?;
        for region in ["EU", "US"] {
            context
                .publish_to_topic(
                    "news",
                    ProtonMessage::from_text(region).with_property("region", region),
                )
                .await?;
        }
    }
    assert_eq!(
        context
            .broker
            .get_depth(&app.get_subscription_queue().await?)
            .await?,
        4
    );
    let backlog = context
        .connect_as(&app)
        .await?
        .receive_exactly(&app.get_receive_source("news").await?, 4)
        .await?;
    assert_eq!(
        Vec::from_iter(backlog.iter().map(ProtonMessage::body_text)),
        ["EU", "US", "EU", "US"]
    );
    Ok(())
}
