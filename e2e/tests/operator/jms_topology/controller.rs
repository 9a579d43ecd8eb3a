//! What the running operator does to Artemis's bindings and shared addresses over time.

use super::{create_divert, list_diverts};
use crate::artemis_setup::{apply_until_ready, create_foreign_queue};
use crate::prelude::*;

pub fn add(suite: &mut Suite) {
    suite.add_for_brokers(
        &[Artemis],
        test_cases![
            removed_or_changed_divert_is_restored,
            binding_of_other_namespace_exists_only_while_granted,
            deletion_spares_siblings_and_queues_of_other_resources,
        ],
    );
    suite.add_exclusive(
        &[Artemis],
        test_cases![bindings_and_their_removal_survive_restart],
    );
}

const EU_BINDING: &str = "bindings: [{topic: events, selector: \"region = 'EU'\"}]";

async fn publish_event(context: &OperatorTestContext, region: &str) -> Result<()> {
    let message = ProtonMessage::from_text(region).with_property("region", region);
    context.publish_to_topic("events", message).await
}

/// Publishes a message that must not reach the Queue `orders`, and then one that must.
async fn check_only_eu_is_routed(context: &OperatorTestContext) -> Result<()> {
    for region in ["US", "EU"] {
        publish_event(context, region).await?;
    }
    let client = context.broker.connect_client().await?;
    assert_eq!(
        client
            .receive(&context.get_queue_address("orders"))
            .await?
            .body_text(),
        "EU"
    );
    Ok(())
}

async fn removed_or_changed_divert_is_restored(context: &OperatorTestContext) -> Result<()> {
    let broker = &context.broker;
    // The Queue comes first, so it has to wait for its Topic.
    let queue = context.shop.apply_queue("orders", EU_BINDING).await?;
    apply_until_ready(context, "Topic", "events", "").await?;
    queue.wait_until_ready().await?;
    let divert = list_diverts(broker, &context.installation).await?.remove(0);
    let [events, orders] = ["events", "orders"].map(|name| context.shop.get_name_on_broker(name));

    for replacement in [None, Some("exclusive: false"), Some("exclusive: true")] {
        context.operator().kill().await?;
        broker.execute_operation("destroyDivert", json!([divert])).await?;
        if let Some(fields) = replacement {
            create_divert(broker, &divert, &events, &orders, fields).await?;
        }
        context.restart_operator(&[]).await?;
        context.wait_for_resyncs().await?;
        check_only_eu_is_routed(context).await?;
    }
    Ok(())
}

async fn binding_of_other_namespace_exists_only_while_granted(context: &OperatorTestContext) -> Result<()> {
    let count_diverts = async || Ok(list_diverts(&context.broker, &context.installation).await?.len());
    let topic = apply_until_ready(context, "Topic", "events", "").await?;
    let spec = json!({"bindings": [{"topic": "events", "namespace": context.shop.name}]});
    let queue = context.billing.apply_queue("copies", spec).await?;
    queue.wait_for_reason("NotPermitted").await?;
    assert_eq!(count_diverts().await?, 0);
    let grant = json!({"allow": [{"namespace": context.billing.name, "verbs": ["bind"]}]});
    let copies = context.billing.get_name_on_broker("copies");

    topic.replace_spec(grant.clone()).await?;
    queue.wait_until_ready().await?;
    publish_event(context, "granted").await?;
    context.broker.wait_for_depth(&copies, 1).await?;

    topic.replace_spec("").await?;
    wait_until_equal(0, count_diverts).await?;
    publish_event(context, "withdrawn").await?;

    topic.replace_spec(grant).await?;
    wait_until_equal(1, count_diverts).await?;
    queue.delete().await?;
    assert_eq!(count_diverts().await?, 0);
    assert_eq!(context.broker.get_depth(&copies).await?, 1);
    Ok(())
}

async fn deletion_spares_siblings_and_queues_of_other_resources(context: &OperatorTestContext) -> Result<()> {
    let name_on_broker = |name| context.shop.get_name_on_broker(name);
    for name in ["workers", "sibling"] {
        create_foreign_queue(context, "intake", json!({"name": name_on_broker(name)})).await?;
    }
    let spec = json!({"address": name_on_broker("intake"), "deletionPolicy": "Delete"});
    let workers = apply_until_ready(context, "Queue", "workers", spec).await?;
    let topic = apply_until_ready(context, "Topic", "events", "deletionPolicy: Delete").await?;
    let spec = json!({"address": name_on_broker("events"), "deadLettering": "Broker"});
    apply_until_ready(context, "Queue", "audit", spec).await?;
    let spec = format!("deletionPolicy: Delete, {EU_BINDING}");
    let orders = apply_until_ready(context, "Queue", "orders", spec).await?;

    orders.delete().await?;
    publish_event(context, "EU").await?;
    workers.delete().await?;
    topic.delete().await?;

    assert_eq!(
        context.list_broker_objects().await?,
        ["audit", "sibling"].map(name_on_broker)
    );
    assert_eq!(context.get_depth("audit").await?, Some(1));
    assert_eq!(
        list_diverts(&context.broker, &context.installation).await?,
        [""; 0]
    );
    Ok(())
}

async fn bindings_and_their_removal_survive_restart(context: &OperatorTestContext) -> Result<()> {
    apply_until_ready(context, "Topic", "events", "").await?;
    let orders = apply_until_ready(context, "Queue", "orders", "bindings: [{topic: events}]").await?;
    let unbound = apply_until_ready(context, "Queue", "unbound", EU_BINDING).await?;
    orders.replace_spec(EU_BINDING).await?.wait_until_ready().await?;
    unbound.replace_spec("").await?.wait_until_ready().await?;

    context.operator().kill().await?;
    context.broker.restart().await?;

    check_only_eu_is_routed(context).await?;
    assert_eq!(
        list_diverts(&context.broker, &context.installation).await?.len(),
        1
    );
    Ok(())
}
