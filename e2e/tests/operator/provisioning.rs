//! Resources are provisioned as working queues, users and Secrets.

use crate::prelude::*;

pub fn add(suite: &mut Suite) {
    suite.add_for_brokers(
        &BrokerKind::ALL,
        test_cases![resources_applied_in_any_order_produce_working_secret],
    );
    suite.add_for_brokers(
        BROKERS_WITH_USERS,
        test_cases![endpoint_user_can_access_only_listed_destinations],
    );
    suite.add_for_brokers(
        &[RabbitMq],
        test_cases![
            queue_is_quorum_queue_that_rejects_when_full_and_topic_is_exchange,
            changed_secret_is_restored_and_unmanaged_secret_is_not_overwritten,
            generic_amqp_broker_is_not_provisioned,
        ],
    );
}

async fn resources_applied_in_any_order_produce_working_secret(context: &OperatorTestContext) -> Result<()> {
    let admin = context.platform.get_resource("Secret", "main-admin");
    context.get_main_broker().delete().await?;
    admin.delete().await?;
    context.restart_operator(&[]).await?;
    let spec = "send: [{queue: orders}, {topic: news}], receive: [{queue: orders}, {topic: news}]";
    let app = context.shop.apply_endpoint("app", spec).await?;
    assert_contains_all(
        app.wait_for_reason("NotFound").await?,
        &["Queue", "orders", "create it"],
    );
    let queue = context.shop.apply_queue("orders", "").await?;
    let topic = context.shop.apply_topic("news", "").await?;
    assert_contains_all(queue.wait_for_reason("NotFound").await?, &["Broker", "main"]);
    assert_contains_all(queue.wait_for_event("NotFound").await?, &["Broker", "main"]);
    assert_eq!(app.get_config_secret().get_object().await?, Value::Null);

    context.add_broker("main", &context.broker).await?;
    tokio::try_join!(
        app.wait_until_ready(),
        queue.wait_until_ready(),
        topic.wait_until_ready()
    )?;
    context.get_main_broker().wait_until_ready().await?;
    assert_eq!(
        queue.get_status_field("name").await?,
        context.shop.get_name_on_broker("orders")
    );
    assert_eq!(app.read_secret_value("url").await?, context.broker.amqp_url());
    let credentials = create_credentials(
        &app.read_secret_value("username").await?,
        &app.read_secret_value("password").await?,
    );
    let client = context.connect(&credentials).await?;
    for name in ["orders", "news"] {
        client
            .send(&app.get_send_target(name).await?, &ProtonMessage::from_text(name))
            .await?;
        assert_eq!(
            client
                .receive(&app.get_receive_source(name).await?)
                .await?
                .body_text(),
            name
        );
    }
    assert!(
        !app.read_secret_value("config.json")
            .await?
            .contains(&context.broker.admin_credentials().password.0)
    );
    Ok(())
}

async fn endpoint_user_can_access_only_listed_destinations(context: &OperatorTestContext) -> Result<()> {
    for name in ["out", "in", "in.more"] {
        context
            .shop
            .apply_queue(name, "")
            .await?
            .wait_until_ready()
            .await?;
    }
    let app = context
        .shop
        .apply_ready_endpoint("app", "send: [{queue: out}], receive: [{queue: in}]")
        .await?;
    let other_app = context
        .shop
        .apply_ready_endpoint("other", "send: [{queue: in}]")
        .await?;
    let connect = async || context.connect_as(&app).await;
    let message = ProtonMessage::from_text("x");
    connect()
        .await?
        .send(&app.get_send_target("out").await?, &message)
        .await?;
    connect()
        .await?
        .attach_receiver(&context.get_queue_address("in"))
        .await?;
    for target in [
        other_app.get_send_target("in").await?,
        context.get_queue_address("in"),
        context.get_queue_address("out.dlq"),
    ] {
        assert_denied(connect().await?.send(&target, &message).await);
    }
    for queue in ["out", "in.more", "in.dlq"] {
        assert_denied(
            connect()
                .await?
                .attach_receiver(&context.get_queue_address(queue))
                .await,
        );
    }
    Ok(())
}

async fn queue_is_quorum_queue_that_rejects_when_full_and_topic_is_exchange(
    context: &OperatorTestContext,
) -> Result<()> {
    context
        .shop
        .apply_queue("orders", "maxMessages: 2, maxBytes: 1Mi")
        .await?
        .wait_until_ready()
        .await?;
    let get_definition = async |kind, name| {
        context
            .get_from_rabbitmq(&format!("{kind}/%2F/{}", context.shop.get_name_on_broker(name)))
            .await
    };
    for name in ["orders", "orders.dlq"] {
        let queue = get_definition("queues", name).await?;
        assert_eq!(json!([queue["type"], queue["durable"]]), json!(["quorum", true]));
    }
    assert_eq!(
        get_definition("queues", "orders.dlq").await?["arguments"]["x-delivery-limit"],
        -1
    );
    wait_until(
        || context.get_effective_policy("orders"),
        |policy| policy["max-length-bytes"] == 1 << 20,
    )
    .await?;

    let client = context.broker.connect_client().await?;
    let mut accepted_count = 0;
    while client
        .send(
            &context.get_queue_address("orders"),
            &ProtonMessage::from_text("x"),
        )
        .await
        .is_ok()
    {
        accepted_count += 1;
        assert!(
            accepted_count < 10,
            "the queue accepted 10 messages with maxMessages: 2"
        );
    }
    assert_eq!(context.get_depth("orders").await?, Some(accepted_count));

    for (name, routing, kind) in [("news", "Properties", "headers"), ("stock", "Subject", "topic")] {
        context
            .shop
            .apply_topic(name, json!({"routing": routing}))
            .await?
            .wait_until_ready()
            .await?;
        assert_eq!(get_definition("exchanges", name).await?["type"], kind);
    }
    Ok(())
}

async fn changed_secret_is_restored_and_unmanaged_secret_is_not_overwritten(
    context: &OperatorTestContext,
) -> Result<()> {
    context.shop.apply_queue("orders", "").await?;
    let unmanaged_secret = context
        .shop
        .apply_secret("queueside-app", json!({"note": "mine"}))
        .await?;
    let app = context
        .shop
        .apply_endpoint("app", "send: [{queue: orders}]")
        .await?;
    assert_contains_all(app.wait_for_reason("Conflict").await?, &["Secret", "delete it"]);
    assert_eq!(app.read_secret_value("note").await?, "mine");
    assert!(app.read_secret_value("config.json").await.is_err());

    unmanaged_secret.begin_deletion().await?;
    let config = app
        .wait_until_ready()
        .await?
        .read_secret_value("config.json")
        .await?;
    app.get_config_secret().begin_deletion().await?;
    wait_until_equal(config.clone(), || app.read_secret_value("config.json")).await?;
    app.get_config_secret()
        .merge_patch("stringData: {config.json: broken}")
        .await?;
    wait_until_equal(config, || app.read_secret_value("config.json")).await?;
    context.connect_as(&app).await?;
    Ok(())
}

async fn generic_amqp_broker_is_not_provisioned(context: &OperatorTestContext) -> Result<()> {
    let spec = json!({
        "type": "AMQP",
        "urls": [context.broker.amqp_url()],
        "amqp": {"queueAddress": "/queues/{name}"},
        "tenants": [{"namespaceSelector": {}}],
    });
    context
        .platform
        .apply(&context.platform.build_manifest("Broker", "plain", spec))
        .await?
        .wait_until_ready()
        .await?;
    let queue = context
        .shop
        .apply_queue("orders", "brokerRef: {name: plain}")
        .await?
        .wait_until_ready()
        .await?;
    let app = context
        .shop
        .apply_ready_endpoint("app", "send: [{queue: orders}]")
        .await?;
    let target = app.get_send_target("orders").await?;
    assert_eq!(target.address, context.get_queue_address("orders").address);
    assert_eq!(target.capabilities, ["queue"]);
    assert_eq!(context.get_depth("orders").await?, None);
    assert_eq!(context.list_users().await?, [""; 0]);

    queue
        .replace_spec("brokerRef: {name: plain}, maxMessages: 5")
        .await?;
    assert_contains_all(
        queue.wait_for_reason("Unsupported").await?,
        &["maxMessages", "AMQP"],
    );
    Ok(())
}
