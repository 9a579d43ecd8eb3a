//! Artemis clusters, backups and automatically created objects. Each node stores its own configuration.

use crate::prelude::*;

pub fn add(suite: &mut Suite) {
    suite.add_for_brokers(
        &[Artemis],
        test_cases![
            new_cluster_node_is_reported_until_its_management_url_is_listed,
            backup_is_configured_when_it_becomes_active,
            queue_is_created_with_auto_creation_disabled,
            short_lived_reply_queues_do_not_fail_resync,
            topic_with_temporary_subscriber_can_be_deleted,
        ],
    );
}

async fn set_management_urls(context: &OperatorTestContext, nodes: &[TestBroker]) -> Result<()> {
    let urls = Vec::from_iter(nodes.iter().map(TestBroker::management_url));
    context
        .get_main_broker()
        .merge_patch(json!({"spec": {"management": {"urls": urls}}}))
        .await
}

async fn new_cluster_node_is_reported_until_its_management_url_is_listed(
    context: &OperatorTestContext,
) -> Result<()> {
    let nodes = TestBroker::start_cluster(Artemis, BrokerOptions::default(), 3).await?;
    nodes[2].stop().await?;
    set_management_urls(context, &nodes[..2]).await?;
    context.get_main_broker().wait_until_ready().await?;
    let queue = context
        .shop
        .apply_queue("orders", "maxMessages: 9")
        .await?
        .wait_until_ready()
        .await?;
    let name = context.shop.get_name_on_broker("orders");

    nodes[2].start_process().await?;
    assert_contains_all(
        context.get_main_broker().wait_for_reason("BrokerRefused").await?,
        &["not covered", "spec.management.urls"],
    );
    queue.wait_for_reason("Waiting").await?;
    set_management_urls(context, &nodes).await?;
    queue.wait_until_ready().await?;
    for node in &nodes {
        assert_eq!(node.get_depth(&name).await?, 0);
        let settings = node
            .execute_operation("getAddressSettingsAsJSON", json!([name]))
            .await?;
        assert_contains_all(settings.as_str().unwrap_or_default(), &[r#""maxSizeMessages":9"#]);
    }
    Ok(())
}

async fn backup_is_configured_when_it_becomes_active(context: &OperatorTestContext) -> Result<()> {
    let nodes = TestBroker::start_artemis_with_backup().await?;
    set_management_urls(context, &nodes).await?;
    context.get_main_broker().wait_until_ready().await?;
    context.shop.apply_queue("orders", "").await?;
    let app = context
        .shop
        .apply_ready_endpoint("app", "send: [{queue: orders}]")
        .await?;
    let credentials = app.read_credentials().await?;
    let target = app.get_send_target("orders").await?;

    nodes[0].kill().await?;
    let send = async || {
        let client = ProtonClient::connect(&nodes[1].amqp_url(), &credentials).await?;
        client.send(&target, &ProtonMessage::from_text("x")).await
    };
    e2e::fixtures::retry_until_ok("the backup to accept a message", send).await?;
    app.wait_until_ready().await?;
    Ok(())
}

async fn queue_is_created_with_auto_creation_disabled(context: &OperatorTestContext) -> Result<()> {
    let no_auto_creation = json!({"autoCreateAddresses": false, "autoCreateQueues": false}).to_string();
    let operation = "addAddressSettings(java.lang.String,java.lang.String)";
    context
        .broker
        .execute_operation(
            operation,
            json!([context.shop.get_name_on_broker("#"), no_auto_creation]),
        )
        .await?;
    context
        .shop
        .apply_queue("orders", "")
        .await?
        .wait_until_ready()
        .await?;
    context.publish_messages("orders", 1).await
}

async fn short_lived_reply_queues_do_not_fail_resync(context: &OperatorTestContext) -> Result<()> {
    context.restart_operator(&["--resync", "100ms"]).await?;
    context
        .shop
        .apply_queue("orders", "")
        .await?
        .wait_until_ready()
        .await?;
    let client = context.broker.connect_client().await?;
    let address = context.broker.get_dynamic_address();
    for _ in 0..200 {
        client.attach_receiver(&address).await?.close().await?;
    }
    assert_eq!(
        context
            .get_metric("operator_reconciles_total result=failed")
            .await?,
        0.0
    );
    Ok(())
}

async fn topic_with_temporary_subscriber_can_be_deleted(context: &OperatorTestContext) -> Result<()> {
    let topic = context
        .shop
        .apply_topic("news", "deletionPolicy: Delete")
        .await?
        .wait_until_ready()
        .await?;
    let name = context.shop.get_name_on_broker("news");
    let _subscriber = context
        .broker
        .connect_client()
        .await?
        .attach_receiver(&context.broker.get_topic_address(&name))
        .await?;
    topic.delete().await?;
    let addresses = context
        .query_artemis("listAddresses(java.lang.String,int,int)", json!(["", -1, -1]))
        .await?;
    assert!(iter_array(&addresses["data"]).all(|address| address["name"] != name));
    Ok(())
}
