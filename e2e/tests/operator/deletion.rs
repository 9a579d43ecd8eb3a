//! The effects on the broker of deleting a resource or removing an entry from an Endpoint.

use crate::prelude::*;

pub fn add(suite: &mut Suite) {
    suite.add_for_brokers(
        &BrokerKind::ALL,
        test_cases![
            retained_destinations_keep_messages_and_are_adopted_again,
            deletion_waits_for_referencing_endpoint_and_names_it,
            retained_subscription_is_listed_in_topic_status_and_can_be_deleted,
        ],
    );
    suite.add_for_brokers(
        BROKERS_WITH_USERS,
        test_cases![
            deleting_endpoint_closes_its_open_connections,
            revoked_permission_takes_effect_on_open_connections,
            endpoint_that_stops_using_broker_has_its_user_removed,
            namespace_deletion_finishes_when_admin_secret_is_deleted_first,
        ],
    );
    suite.add_for_brokers(
        &[RabbitMq],
        test_cases![
            delete_policy_is_applied_when_broker_resource_is_deleted_first,
            namespace_deletion_finishes_when_broker_is_inaccessible,
            retain_does_not_wait_for_broker_and_orphaned_user_is_removed_later,
        ],
    );
}

async fn retained_destinations_keep_messages_and_are_adopted_again(
    context: &OperatorTestContext,
) -> Result<()> {
    let queue = context.shop.apply_queue("orders", "").await?;
    let topic = context.shop.apply_topic("news", "").await?;
    let spec = "receive: [{queue: orders}, {topic: news, subscription: {deletionPolicy: Delete}}]";
    let app = context.shop.apply_ready_endpoint("app", spec).await?;
    context.publish_messages("orders", 3).await?;
    context
        .publish_to_topic("news", ProtonMessage::from_text("extra"))
        .await?;

    tokio::try_join!(queue.delete(), topic.delete())?;
    app.wait_for_reason("NotFound").await?;
    context.wait_for_resyncs().await?;
    assert_eq!(context.get_depth("orders").await?, Some(3));

    tokio::try_join!(queue.replace_spec(""), topic.replace_spec(""))?;
    let client = context.connect_as(&app.wait_until_ready().await?).await?;
    client
        .receive_exactly(&app.get_receive_source("orders").await?, 3)
        .await?;
    assert_eq!(
        client
            .receive(&app.get_receive_source("news").await?)
            .await?
            .body_text(),
        "extra"
    );
    Ok(())
}

async fn deletion_waits_for_referencing_endpoint_and_names_it(context: &OperatorTestContext) -> Result<()> {
    let queue = context
        .shop
        .apply_queue("orders", "deletionPolicy: Delete")
        .await?;
    let topic = context.shop.apply_topic("news", "deletionPolicy: Delete").await?;
    let app = context
        .shop
        .apply_ready_endpoint("app", "send: [{queue: orders}], receive: [{topic: news}]")
        .await?;
    context
        .billing
        .apply_endpoint(
            "unauthorized",
            json!({"send": [{"queue": "orders", "namespace": context.shop.name}]}),
        )
        .await?;
    context.publish_messages("orders", 2).await?;

    tokio::try_join!(queue.begin_deletion(), topic.begin_deletion())?;
    let message = queue.wait_for_reason("InUse").await?;
    assert!(message.contains(&format!("Endpoint {}/app", context.shop.name)));
    assert!(!message.contains("unauthorized"));
    topic.wait_for_reason("InUse").await?;
    context
        .connect_as(&app)
        .await?
        .send(
            &app.get_send_target("orders").await?,
            &ProtonMessage::from_text("x"),
        )
        .await?;
    wait_until_equal(Some(3), || context.get_depth("orders")).await?;

    app.delete().await?;
    tokio::try_join!(queue.wait_until_deleted(), topic.wait_until_deleted())?;
    app.get_config_secret().wait_until_deleted().await?;
    assert_eq!(context.list_broker_objects().await?, [""; 0]);
    Ok(())
}

async fn retained_subscription_is_listed_in_topic_status_and_can_be_deleted(
    context: &OperatorTestContext,
) -> Result<()> {
    let topic = context.shop.apply_topic("news", "").await?;
    let kept = context
        .shop
        .apply_ready_endpoint("kept", "receive: [{topic: news}]")
        .await?;
    let used = context
        .shop
        .apply_ready_endpoint("used", "receive: [{topic: news}]")
        .await?;
    let spec = "receive: [{topic: news, subscription: {deletionPolicy: Delete}}]";
    let dropped = context.shop.apply_ready_endpoint("dropped", spec).await?;
    let (kept_queue, used_queue, dropped_queue) = tokio::try_join!(
        kept.get_subscription_queue(),
        used.get_subscription_queue(),
        dropped.get_subscription_queue()
    )?;
    tokio::try_join!(kept.delete(), dropped.delete())?;
    assert_eq!(context.broker.get_queue_counts(&dropped_queue).await?, None);
    context
        .publish_to_topic("news", ProtonMessage::from_text("extra"))
        .await?;
    context.broker.wait_for_depth(&kept_queue, 1).await?;
    let namespace = &context.shop.name;
    wait_until_equal(json!([format!("{namespace}/kept")]), || {
        topic.get_status_field("retainedSubscriptions")
    })
    .await?;

    topic
        .annotate(
            "queueside.dev/delete-subscriptions",
            &format!("{namespace}/kept, {namespace}/used"),
        )
        .await?;
    wait_until(
        || topic.get_object(),
        |actual| actual["metadata"]["annotations"].is_null(),
    )
    .await?;
    assert_eq!(context.broker.get_queue_counts(&kept_queue).await?, None);
    assert_eq!(context.broker.get_depth(&used_queue).await?, 1);
    assert_contains_all(
        topic.wait_for_event("NotDeleted").await?,
        &[&format!("{namespace}/used")],
    );
    wait_until_equal(Value::Null, || topic.get_status_field("retainedSubscriptions")).await?;
    Ok(())
}

async fn deleting_endpoint_closes_its_open_connections(context: &OperatorTestContext) -> Result<()> {
    context.shop.apply_queue("orders", "").await?;
    let app = context
        .shop
        .apply_ready_endpoint("app", "receive: [{queue: orders}]")
        .await?;
    let credentials = app.read_credentials().await?;
    let client = context.connect_as(&app).await?;
    let _receiver = client
        .attach_receiver(&context.get_queue_address("orders"))
        .await?;
    app.delete().await?;
    assert_eq!(context.list_users().await?, [""; 0]);
    wait_until_closed(&client).await?;
    assert_denied(context.connect(&credentials).await);
    Ok(())
}

async fn revoked_permission_takes_effect_on_open_connections(context: &OperatorTestContext) -> Result<()> {
    tokio::try_join!(
        context.shop.apply_queue("in", ""),
        context.shop.apply_queue("out", "")
    )?;
    let app = context
        .shop
        .apply_ready_endpoint("app", "receive: [{queue: in}]")
        .await?;
    let client = context.connect_as(&app).await?;
    let _receiver = client.attach_receiver(&context.get_queue_address("in")).await?;

    app.replace_spec("send: [{queue: out}], receive: [{queue: in}]")
        .await?
        .wait_until_ready()
        .await?;
    let out_target = app.get_send_target("out").await?;
    let message = ProtonMessage::from_text("x");
    client
        .send(&out_target, &message)
        .await
        .context("adding a permission must not close the connection")?;

    app.replace_spec("send: [{queue: out}]")
        .await?
        .wait_until_ready()
        .await?;
    wait_until_closed(&client).await?;
    assert_denied(
        context
            .connect_as(&app)
            .await?
            .attach_receiver(&context.get_queue_address("in"))
            .await,
    );

    let client = context.connect_as(&app).await?;
    client.send(&out_target, &message).await?;
    app.replace_spec("receive: [{queue: in}]")
        .await?
        .wait_until_ready()
        .await?;
    assert!(client.send(&out_target, &message).await.is_err());
    assert_eq!(context.get_depth("out").await?, Some(2));
    Ok(())
}

async fn endpoint_that_stops_using_broker_has_its_user_removed(context: &OperatorTestContext) -> Result<()> {
    context
        .add_broker("other", &*TestBroker::get_shared(Classic).await?)
        .await?;
    tokio::try_join!(
        context.shop.apply_queue("near", ""),
        context.shop.apply_queue("far", "brokerRef: {name: other}")
    )?;
    let app = context
        .shop
        .apply_ready_endpoint("app", "send: [{queue: near}, {queue: far}]")
        .await?;
    let credentials = app.read_credentials().await?;
    context.connect(&credentials).await?;

    app.replace_spec("send: [{queue: far}]")
        .await?
        .wait_until_ready()
        .await?;
    assert_eq!(context.list_users().await?, [""; 0]);
    assert_denied(context.connect(&credentials).await);
    assert_eq!(
        Vec::from_iter(app.read_config().await?.brokers.into_keys()),
        ["other"]
    );
    Ok(())
}

/// Applies two Queues and an Endpoint in the Broker's own namespace.
async fn apply_resources_in_platform_namespace(context: &OperatorTestContext) -> Result<()> {
    for (name, policy) in [("kept", "Retain"), ("deleted", "Delete")] {
        context
            .platform
            .apply_queue(
                name,
                json!({"name": context.shop.get_name_on_broker(name), "deletionPolicy": policy}),
            )
            .await?;
    }
    context
        .platform
        .apply_ready_endpoint("app", "send: [{queue: kept}, {queue: deleted}]")
        .await?;
    Ok(())
}

async fn namespace_deletion_finishes_when_admin_secret_is_deleted_first(
    context: &OperatorTestContext,
) -> Result<()> {
    apply_resources_in_platform_namespace(context).await?;
    context
        .platform
        .get_resource("Secret", "main-admin")
        .delete()
        .await?;
    assert_contains_all(
        context.get_main_broker().wait_for_reason("NotFound").await?,
        &["main-admin"],
    );
    context.platform.delete().await?;
    assert_eq!(
        context.list_broker_objects().await?,
        ["kept", "kept.dlq"].map(|name| context.shop.get_name_on_broker(name))
    );
    assert_contains_all(
        context.operator().read_log(),
        &[&format!(
            r#""left":"{}""#,
            context.shop.get_name_on_broker("kept")
        )],
    );
    Ok(())
}

async fn namespace_deletion_finishes_when_broker_is_inaccessible(
    context: &OperatorTestContext,
) -> Result<()> {
    apply_resources_in_platform_namespace(context).await?;
    context.operator().kill().await?;
    context
        .platform
        .get_resource("Secret", "main-admin")
        .delete()
        .await?;
    context.restart_operator(&[]).await?;
    context.platform.delete().await?;
    let log = context.operator().read_log();
    let retained_log_lines: String = log.lines().filter(|line| line.contains(r#""left":"#)).collect();
    assert_contains_all(
        retained_log_lines,
        &[
            &context.shop.get_name_on_broker("kept"),
            &context.shop.get_name_on_broker("deleted"),
            &context.list_users().await?[0],
        ],
    );
    Ok(())
}

async fn delete_policy_is_applied_when_broker_resource_is_deleted_first(
    context: &OperatorTestContext,
) -> Result<()> {
    let queue = context
        .shop
        .apply_queue("orders", "deletionPolicy: Delete")
        .await?
        .wait_until_ready()
        .await?;
    context.get_main_broker().delete().await?;
    queue.delete().await?;
    assert_eq!(context.list_broker_objects().await?, [""; 0]);
    Ok(())
}

async fn retain_does_not_wait_for_broker_and_orphaned_user_is_removed_later(
    context: &OperatorTestContext,
) -> Result<()> {
    let proxy = context.start_management_proxy().await?;
    let kept = context.shop.apply_queue("kept", "").await?;
    let deleted = context
        .shop
        .apply_queue("deleted", "deletionPolicy: Delete")
        .await?
        .wait_until_ready()
        .await?;
    let app = context
        .shop
        .apply_ready_endpoint("app", "send: [{queue: kept}]")
        .await?;
    proxy.reject_connections();
    proxy.disconnect_all();
    deleted.wait_for_reason("BrokerUnreachable").await?;

    deleted.begin_deletion().await?;
    tokio::try_join!(kept.delete(), app.delete())?;
    deleted.wait_for_reason("BrokerUnreachable").await?;
    assert_eq!(context.list_users().await?.len(), 1);

    proxy.clear_faults();
    deleted.wait_until_deleted().await?;
    wait_until_equal(
        Vec::from(["kept", "kept.dlq"].map(|name| context.shop.get_name_on_broker(name))),
        || context.list_broker_objects(),
    )
    .await?;
    Ok(())
}
