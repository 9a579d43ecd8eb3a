//! Edits that the operator did not see, because it was not running, never lead to the deletion of messages.

use crate::prelude::*;
use crate::resource::Resource;

const MESSAGE_COUNT: u64 = 10;

pub fn add(suite: &mut Suite) {
    suite.add_for_brokers(
        &BrokerKind::ALL,
        test_cases![retain_set_before_endpoint_deletion_keeps_backlog],
    );
    suite.add_for_brokers(
        &[RabbitMq],
        test_cases![
            retain_set_before_entry_removal_keeps_backlog,
            endpoint_deleted_with_delete_policy_while_operator_is_down_loses_subscription,
        ],
    );
}

fn build_subscriber_spec(deletion_policy: &str) -> String {
    format!("receive: [{{topic: news, subscription: {{deletionPolicy: {deletion_policy}}}}}]")
}

/// Creates a subscription with `deletionPolicy: Delete` and a backlog, and kills the operator. Returns the
/// Endpoint and the subscription's queue.
async fn create_backlog_and_stop_operator(context: &OperatorTestContext) -> Result<(Resource, String)> {
    context.shop.apply_topic("news", "").await?;
    let endpoint = context
        .shop
        .apply_endpoint("app", build_subscriber_spec("Delete").as_str())
        .await?;
    let queue = endpoint
        .wait_until_ready()
        .await?
        .get_subscription_queue()
        .await?;
    for _ in 0..MESSAGE_COUNT {
        context
            .publish_to_topic("news", ProtonMessage::from_text("backlog"))
            .await?;
    }
    context.broker.wait_for_depth(&queue, MESSAGE_COUNT).await?;
    context.operator().kill().await?;
    Ok((endpoint, queue))
}

async fn retain_set_before_endpoint_deletion_keeps_backlog(context: &OperatorTestContext) -> Result<()> {
    let (endpoint, queue) = create_backlog_and_stop_operator(context).await?;
    endpoint
        .replace_spec(build_subscriber_spec("Retain").as_str())
        .await?;
    endpoint.begin_deletion().await?;

    context.restart_operator(&[]).await?;
    endpoint.wait_until_deleted().await?;

    assert_eq!(context.broker.get_depth(&queue).await?, MESSAGE_COUNT);
    Ok(())
}

async fn retain_set_before_entry_removal_keeps_backlog(context: &OperatorTestContext) -> Result<()> {
    let (endpoint, queue) = create_backlog_and_stop_operator(context).await?;
    endpoint
        .replace_spec(build_subscriber_spec("Retain").as_str())
        .await?;
    endpoint.replace_spec("send: [{topic: news}]").await?;

    context.restart_operator(&[]).await?;
    wait_until_equal(Value::Null, || endpoint.get_status_field("subscriptions")).await?;

    assert_eq!(context.broker.get_depth(&queue).await?, MESSAGE_COUNT);
    Ok(())
}

async fn endpoint_deleted_with_delete_policy_while_operator_is_down_loses_subscription(
    context: &OperatorTestContext,
) -> Result<()> {
    let (endpoint, queue) = create_backlog_and_stop_operator(context).await?;
    endpoint.begin_deletion().await?;

    context.restart_operator(&[]).await?;
    endpoint.wait_until_deleted().await?;

    assert_eq!(context.broker.get_queue_counts(&queue).await?, None);
    Ok(())
}
