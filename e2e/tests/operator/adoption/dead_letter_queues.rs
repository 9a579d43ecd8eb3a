//! A Queue that adopts the name of another resource's default dead-letter queue.

use crate::prelude::*;

pub fn add(suite: &mut Suite) {
    suite.add_for_brokers(
        &BrokerKind::ALL,
        test_cases![
            named_dead_letter_queue_is_deleted_only_by_its_own_policy,
            conflict_over_dead_letter_queue_deletes_no_message,
        ],
    );
}

async fn apply_failed_queue(context: &OperatorTestContext, policy: &str) -> Result<Resource> {
    let spec = json!({"name": context.shop.get_name_on_broker("orders.dlq"), "deletionPolicy": policy});
    context.shop.apply_queue("failed", spec).await
}

async fn apply_source_with_dead_letters(context: &OperatorTestContext) -> Result<Resource> {
    let source = context
        .shop
        .apply_queue("orders", "deletionPolicy: Delete")
        .await?;
    source.wait_until_ready().await?;
    context.publish_messages("orders.dlq", 2).await?;
    Ok(source)
}

async fn named_dead_letter_queue_is_deleted_only_by_its_own_policy(
    context: &OperatorTestContext,
) -> Result<()> {
    let source = apply_source_with_dead_letters(context).await?;
    let failed = apply_failed_queue(context, "Delete").await?;
    assert_contains_all(
        failed.wait_for_reason("Conflict").await?,
        &["orders", "deadLetterQueue: failed"],
    );

    source.merge_patch("spec: {deadLetterQueue: failed}").await?;
    source.wait_until_ready().await?;
    failed.wait_until_ready().await?;
    source.delete().await?;
    assert_eq!(context.get_depth("orders").await?, None);
    assert_eq!(context.get_depth("orders.dlq").await?, Some(2));

    // A new source cannot take the name from the Queue that has it.
    let source = context
        .shop
        .apply_queue("orders", "deletionPolicy: Delete")
        .await?;
    source.wait_for_reason("Conflict").await?;
    source.delete().await?;
    assert_eq!(context.get_depth("orders.dlq").await?, Some(2));

    failed.wait_until_ready().await?.delete().await?;
    assert_eq!(context.list_broker_objects().await?, [""; 0]);
    Ok(())
}

async fn conflict_over_dead_letter_queue_deletes_no_message(context: &OperatorTestContext) -> Result<()> {
    let source = apply_source_with_dead_letters(context).await?;
    let failed = apply_failed_queue(context, "Delete").await?;
    failed.wait_for_reason("Conflict").await?;
    failed.delete().await?;
    assert_eq!(context.get_depth("orders.dlq").await?, Some(2));

    let failed = apply_failed_queue(context, "Retain").await?;
    failed.wait_for_reason("Conflict").await?;
    source.delete().await?;
    failed.wait_until_ready().await?;
    assert_eq!(context.get_depth("orders").await?, None);
    assert_eq!(context.get_depth("orders.dlq").await?, Some(2));
    Ok(())
}
