//! When the controller creates, keeps and removes bindings.

use super::drain_queue;
use crate::prelude::*;

pub fn add(suite: &mut Suite) {
    suite.add_for_brokers(
        &[RabbitMq, Artemis],
        test_cases![
            binding_waits_for_topic_and_follows_spec_across_restart,
            binding_within_namespace_stays_when_resources_are_deleted_with_retain,
            binding_between_namespaces_exists_only_while_it_is_granted,
            binding_between_namespaces_is_removed_when_either_resource_is_deleted,
            deletion_of_topic_waits_for_queue_that_binds_it,
        ],
    );
}

/// Publishes a message to the shop's Topic `news`, with `text` as its body and as its property `label`.
async fn publish_text(context: &OperatorTestContext, text: &str) -> Result<()> {
    let message = ProtonMessage::from_text(text).with_property("label", text);
    context.publish_to_topic("news", message).await
}

/// Publishes one message, and returns true if it reaches the Queue `inbox` of `namespace`.
async fn is_bound(context: &OperatorTestContext, namespace: &Namespace) -> Result<bool> {
    publish_text(context, "probe").await?;
    let bodies = drain_queue(context, &namespace.get_name_on_broker("inbox")).await?;
    ensure!(bodies.len() <= 1, "one message arrived as {bodies:?}");
    Ok(!bodies.is_empty())
}

fn build_grant(context: &OperatorTestContext, verb: &str) -> Value {
    json!({"allow": [{"namespace": context.billing.name, "verbs": [verb]}]})
}

async fn apply_billing_queue(context: &OperatorTestContext) -> Result<Resource> {
    let spec = json!({"bindings": [{"topic": "news", "namespace": context.shop.name}]});
    context.billing.apply_queue("inbox", spec).await
}

async fn binding_waits_for_topic_and_follows_spec_across_restart(
    context: &OperatorTestContext,
) -> Result<()> {
    let build_spec =
        |label: &str| json!({"bindings": [{"topic": "news", "selector": format!("label = '{label}'")}]});
    let list_routed_labels = async || {
        publish_text(context, "a").await?;
        publish_text(context, "b").await?;
        drain_queue(context, &context.shop.get_name_on_broker("inbox")).await
    };
    let queue = context.shop.apply_queue("inbox", build_spec("a")).await?;
    assert_contains_all(
        queue.wait_for_reason("NotFound").await?,
        &["spec.bindings[0]", "news"],
    );
    context
        .shop
        .apply_ready_endpoint("app", "send: [{queue: inbox}]")
        .await?;

    context.shop.apply_topic("news", "").await?;
    queue.wait_until_ready().await?;
    assert_eq!(list_routed_labels().await?, ["a"]);

    for (spec, expected) in [(build_spec("b"), &["b"][..]), (json!({}), &[])] {
        context.operator().kill().await?;
        queue.replace_spec(spec).await?;
        context.restart_operator(&[]).await?;
        queue.wait_until_ready().await?;
        assert_eq!(list_routed_labels().await?, expected);
    }
    Ok(())
}

async fn binding_within_namespace_stays_when_resources_are_deleted_with_retain(
    context: &OperatorTestContext,
) -> Result<()> {
    // The grant gives the Topic a finalizer, so its deletion reaches the broker.
    let topic = context
        .shop
        .apply_topic("news", build_grant(context, "bind"))
        .await?;
    let queue = context
        .shop
        .apply_queue("inbox", "bindings: [{topic: news}]")
        .await?;
    queue.wait_until_ready().await?;
    topic.wait_until_ready().await?;

    topic.delete().await?;
    queue.wait_for_reason("NotFound").await?;
    assert!(is_bound(context, &context.shop).await?);
    queue.delete().await?;
    context.wait_for_resyncs().await?;
    assert!(is_bound(context, &context.shop).await?);
    Ok(())
}

async fn binding_between_namespaces_exists_only_while_it_is_granted(
    context: &OperatorTestContext,
) -> Result<()> {
    let topic = context
        .shop
        .apply_topic("news", build_grant(context, "receive"))
        .await?;
    topic.wait_until_ready().await?;
    let queue = apply_billing_queue(context).await?;
    assert_contains_all(
        queue.wait_for_reason("NotPermitted").await?,
        &["spec.bindings[0]", "bind"],
    );
    assert!(!is_bound(context, &context.billing).await?);

    topic.replace_spec(build_grant(context, "bind")).await?;
    queue.wait_until_ready().await?;
    publish_text(context, "granted").await?;

    // A Queue whose own settings cannot be applied must not keep the binding.
    queue.merge_patch("spec: {deadLetterQueue: missing}").await?;
    queue.wait_for_reason("NotFound").await?;
    topic.replace_spec("").await?.wait_until_ready().await?;
    publish_text(context, "withdrawn").await?;
    assert_eq!(
        drain_queue(context, &context.billing.get_name_on_broker("inbox")).await?,
        ["granted"]
    );

    topic.replace_spec(build_grant(context, "bind")).await?;
    queue.merge_patch("spec: {deadLetterQueue: null}").await?;
    queue.wait_until_ready().await?;
    assert!(is_bound(context, &context.billing).await?);

    let selector = json!({"matchLabels": {"kubernetes.io/metadata.name": context.shop.name}});
    let patch = json!({"spec": {"tenants": [{"namespaceSelector": selector}]}});
    context.get_main_broker().merge_patch(patch).await?;
    queue.wait_for_reason("NotPermitted").await?;
    wait_until_equal(false, || is_bound(context, &context.billing)).await?;
    Ok(())
}

async fn binding_between_namespaces_is_removed_when_either_resource_is_deleted(
    context: &OperatorTestContext,
) -> Result<()> {
    let topic = context
        .shop
        .apply_topic("news", build_grant(context, "bind"))
        .await?;
    topic.wait_until_ready().await?;
    for resource in [context.billing.get_resource("Queue", "inbox"), topic] {
        apply_billing_queue(context).await?.wait_until_ready().await?;
        publish_text(context, "before").await?;

        context.operator().kill().await?;
        resource.begin_deletion().await?;
        context.restart_operator(&[]).await?;
        resource.wait_until_deleted().await?;

        publish_text(context, "after").await?;
        assert_eq!(
            drain_queue(context, &context.billing.get_name_on_broker("inbox")).await?,
            ["before"]
        );
    }
    Ok(())
}

async fn deletion_of_topic_waits_for_queue_that_binds_it(context: &OperatorTestContext) -> Result<()> {
    let topic = context.shop.apply_topic("news", "deletionPolicy: Delete").await?;
    let spec = "deletionPolicy: Delete, bindings: [{topic: news}]";
    let queue = context
        .shop
        .apply_queue("inbox", spec)
        .await?
        .wait_until_ready()
        .await?;
    topic.wait_until_ready().await?;

    topic.begin_deletion().await?;
    assert_contains_all(topic.wait_for_reason("InUse").await?, &["Queue", "inbox"]);
    assert!(is_bound(context, &context.shop).await?);

    queue.delete().await?;
    topic.wait_until_deleted().await?;
    assert_eq!(context.list_broker_objects().await?, [""; 0]);
    Ok(())
}
