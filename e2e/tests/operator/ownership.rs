//! Which resource owns a name on a broker, and how existing queues are adopted.

use crate::prelude::*;

pub fn add(suite: &mut Suite) {
    suite.add_for_brokers(
        &BrokerKind::ALL,
        test_cases![
            older_resource_owns_queue_until_it_is_deleted,
            name_has_one_owner_across_two_broker_resources,
            existing_client_keeps_working_through_adoption_and_retain,
        ],
    );
    suite.add_for_brokers(
        BROKERS_WITH_USERS,
        test_cases![second_installation_changes_only_its_own_objects_and_can_adopt_queues],
    );
    suite.add_for_brokers(
        &[RabbitMq],
        test_cases![existing_policy_survives_adoption_and_tracks_owner_changes],
    );
}

async fn older_resource_owns_queue_until_it_is_deleted(context: &OperatorTestContext) -> Result<()> {
    let spec = json!({"name": context.shop.get_name_on_broker("orders"), "deletionPolicy": "Delete"});
    let older = context
        .shop
        .apply_queue("older", spec.clone())
        .await?
        .wait_until_ready()
        .await?;
    context.publish_messages("orders", 2).await?;

    let newer = context.shop.apply_queue("newer", spec.clone()).await?;
    assert_contains_all(
        newer.wait_for_reason("Conflict").await?,
        &[&format!("Queue {}/older", context.shop.name)],
    );
    newer.delete().await?;
    context.wait_for_resyncs().await?;
    assert_eq!(context.get_depth("orders").await?, Some(2));

    newer
        .replace_spec(spec)
        .await?
        .wait_for_reason("Conflict")
        .await?;
    context.restart_operator(&[]).await?;
    older.delete().await?;
    newer.wait_until_ready().await?;
    assert_eq!(context.get_depth("orders").await?, Some(2));
    Ok(())
}

async fn name_has_one_owner_across_two_broker_resources(context: &OperatorTestContext) -> Result<()> {
    let older = context
        .shop
        .apply_queue("orders", "")
        .await?
        .wait_until_ready()
        .await?;
    context.publish_messages("orders", 1).await?;
    let mut duplicate_broker = context.broker.build_manifests(&context.platform.name, "twin")?;
    duplicate_broker[0]["spec"]["management"]["urls"][0] = context
        .broker
        .management_url()
        .replace("127.0.0.1", "localhost")
        .into();
    let spec = json!({"brokerRef": {"name": "twin"}, "name": context.shop.get_name_on_broker("orders"), "deletionPolicy": "Delete"});
    let newer = context.platform.apply_queue("orders", spec).await?;
    context.platform.apply_all(&duplicate_broker).await?;

    assert_contains_all(
        newer.wait_for_reason("Conflict").await?,
        &[&format!("Queue {}/orders", context.shop.name)],
    );
    newer.delete().await?;
    older.wait_until_ready().await?;
    assert_eq!(context.get_depth("orders").await?, Some(1));
    Ok(())
}

async fn existing_client_keeps_working_through_adoption_and_retain(
    context: &OperatorTestContext,
) -> Result<()> {
    context
        .broker
        .create_queue(&context.shop.get_name_on_broker("legacy.orders"))
        .await?;
    let credentials = context.create_unmanaged_user("legacy").await?;
    let address = context.get_queue_address("legacy.orders");
    let open_client = context.connect(&credentials).await?;
    open_client
        .send(&address, &ProtonMessage::from_text("before"))
        .await?;
    let check_client = async |expected: &str, next: &str| {
        open_client
            .send(&address, &ProtonMessage::from_text(next))
            .await?;
        ensure!(
            context
                .connect(&credentials)
                .await?
                .receive(&address)
                .await?
                .body_text()
                == expected,
            "the received body is not {expected}"
        );
        Ok(())
    };

    let queue = context.shop.apply_queue("legacy.orders", "").await?;
    let app = context
        .shop
        .apply_ready_endpoint("app", "receive: [{queue: legacy.orders}]")
        .await?;
    check_client("before", "adopted").await?;
    tokio::try_join!(queue.delete(), app.delete())?;
    context.wait_for_resyncs().await?;
    check_client("adopted", "retained").await
}

async fn existing_policy_survives_adoption_and_tracks_owner_changes(
    context: &OperatorTestContext,
) -> Result<()> {
    let name = context.shop.get_name_on_broker("orders");
    let set_owner_policy = async |bytes: u64| {
        let definition = json!({"max-length-bytes": bytes, "message-ttl": 60_000});
        let policy = json!({"pattern": format!("^{name}$"), "priority": 200, "definition": definition});
        context
            .put_to_rabbitmq(&format!("policies/%2F/{name}"), policy)
            .await
    };
    let get_effective_limits = async || {
        let policy = context.get_effective_policy("orders").await?;
        Ok(json!([
            policy["max-length-bytes"],
            policy["message-ttl"],
            policy["max-length"]
        ]))
    };
    context.broker.create_queue(&name).await?;
    set_owner_policy(5000).await?;
    let queue = context
        .shop
        .apply_queue("orders", "maxMessages: 9")
        .await?
        .wait_until_ready()
        .await?;
    wait_until_equal(json!([5000, 60_000, 9]), get_effective_limits).await?;
    set_owner_policy(6000).await?;
    wait_until_equal(json!([6000, 60_000, 9]), get_effective_limits).await?;
    queue.delete().await?;
    context.wait_for_resyncs().await?;
    assert_eq!(get_effective_limits().await?, json!([6000, 60_000, 9]));
    Ok(())
}

async fn second_installation_changes_only_its_own_objects_and_can_adopt_queues(
    context: &OperatorTestContext,
) -> Result<()> {
    context
        .broker
        .create_queue(&context.shop.get_name_on_broker("legacy.orders"))
        .await?;
    let legacy = context.create_unmanaged_user("legacy").await?;
    context.shop.apply_queue("orders", "maxMessages: 50").await?;
    let app = context
        .shop
        .apply_ready_endpoint("app", "receive: [{queue: orders}]")
        .await?;
    context.publish_messages("orders", 2).await?;

    // To the broker, this is a second Kubernetes cluster.
    let second = OperatorTestContext::new(context.broker.clone()).await?;
    second.get_main_broker().wait_until_ready().await?;
    second.wait_for_resyncs().await?;
    assert_eq!(
        second
            .get_metric("operator_reconciles_total result=changed")
            .await?,
        0.0
    );

    let adopting_spec = json!({"name": context.shop.get_name_on_broker("orders"), "maxMessages": 50});
    second.platform.apply_queue("orders", adopting_spec).await?;
    let moved = second
        .platform
        .apply_ready_endpoint("app", "receive: [{queue: orders}]")
        .await?;
    let count_changes = async || {
        tokio::try_join!(context.wait_for_resyncs(), second.wait_for_resyncs())?;
        let changed_metric = "operator_reconciles_total result=changed";
        tokio::try_join!(
            context.get_metric(changed_metric),
            second.get_metric(changed_metric)
        )
    };
    assert_eq!(count_changes().await?, count_changes().await?);
    for endpoint in [&app, &moved] {
        context
            .connect_as(endpoint)
            .await?
            .receive(&context.get_queue_address("orders"))
            .await?;
    }
    context
        .connect(&legacy)
        .await?
        .send(
            &context.get_queue_address("legacy.orders"),
            &ProtonMessage::from_text("x"),
        )
        .await
}
