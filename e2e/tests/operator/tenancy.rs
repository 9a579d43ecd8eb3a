//! A namespace can access another namespace's destinations only while `allow` or `tenants` permits it.

use crate::prelude::*;

pub fn add(suite: &mut Suite) {
    suite.add_for_brokers(
        &BrokerKind::ALL,
        test_cases![
            permission_is_granted_and_revoked_with_allow,
            special_characters_in_names_are_escaped
        ],
    );
    suite.add_for_brokers(
        BROKERS_WITH_USERS,
        test_cases![
            revoked_subscription_gets_no_new_messages_and_keeps_backlog,
            no_setting_gives_access_to_queue_of_other_namespace,
            namespace_is_tenant_while_labels_match_and_its_limits_are_capped,
        ],
    );
    suite.add_for_brokers(
        &[Classic],
        test_cases![
            subscription_that_cannot_be_stopped_is_reported,
            tenant_gets_shared_credentials_only_with_share_login,
        ],
    );
}

fn allow_billing(context: &OperatorTestContext, verb: &str) -> Value {
    json!({"allow": [{"namespace": context.billing.name, "verbs": [verb]}]})
}

async fn permission_is_granted_and_revoked_with_allow(context: &OperatorTestContext) -> Result<()> {
    let queue = context
        .shop
        .apply_queue("orders", allow_billing(context, "send"))
        .await?
        .wait_until_ready()
        .await?;
    context.billing.apply_queue("own", "").await?;
    let app = context
        .billing
        .apply_ready_endpoint("app", "receive: [{queue: own}]")
        .await?;
    app.replace_spec(
        json!({"receive": [{"queue": "own"}, {"queue": "orders", "namespace": context.shop.name}]}),
    )
    .await?;
    let assert_not_permitted = async || {
        assert_contains_all(
            app.wait_for_reason("NotPermitted").await?,
            &["spec.receive[1]", "spec.allow"],
        );
        assert_eq!(
            Vec::from_iter(app.read_config().await?.receive.into_keys()),
            ["own"]
        );
        if context.broker_kind() != Classic {
            assert_denied(
                context
                    .connect_as(&app)
                    .await?
                    .attach_receiver(&context.get_queue_address("orders"))
                    .await,
            );
        }
        anyhow::Ok(())
    };
    assert_not_permitted().await?;

    queue.replace_spec(allow_billing(context, "receive")).await?;
    context
        .connect_as(&app.wait_until_ready().await?)
        .await?
        .attach_receiver(&app.get_receive_source("orders").await?)
        .await?;
    queue.replace_spec("").await?;
    assert_not_permitted().await
}

async fn subscribe_billing(context: &OperatorTestContext) -> Result<(Resource, Resource)> {
    let topic = context
        .shop
        .apply_topic("news", allow_billing(context, "receive"))
        .await?;
    let entry = json!({"topic": "news", "namespace": context.shop.name, "subscription": {"deletionPolicy": "Delete"}});
    Ok((
        topic,
        context
            .billing
            .apply_ready_endpoint("app", json!({"receive": [entry]}))
            .await?,
    ))
}

async fn revoked_subscription_gets_no_new_messages_and_keeps_backlog(
    context: &OperatorTestContext,
) -> Result<()> {
    let (topic, app) = subscribe_billing(context).await?;
    let credentials = app.read_credentials().await?;
    let source = app.get_receive_source("news").await?;
    context
        .publish_to_topic("news", ProtonMessage::from_text("before"))
        .await?;

    topic.replace_spec("").await?;
    app.wait_for_reason("NotPermitted").await?;
    context
        .publish_to_topic("news", ProtonMessage::from_text("private"))
        .await?;
    assert_denied(
        async {
            context
                .connect(&credentials)
                .await?
                .attach_receiver(&source)
                .await
        }
        .await,
    );

    topic.replace_spec(allow_billing(context, "receive")).await?;
    app.wait_until_ready().await?;
    context
        .publish_to_topic("news", ProtonMessage::from_text("after"))
        .await?;
    let received = context
        .connect_as(&app)
        .await?
        .receive_exactly(&source, 2)
        .await?;
    assert_eq!(
        Vec::from_iter(received.iter().map(ProtonMessage::body_text)),
        ["before", "after"]
    );
    Ok(())
}

async fn subscription_that_cannot_be_stopped_is_reported(context: &OperatorTestContext) -> Result<()> {
    let (topic, app) = subscribe_billing(context).await?;
    topic.replace_spec("").await?;
    assert_contains_all(
        app.wait_for_reason("NotPermitted").await?,
        &["spec.allow", "receives new messages until"],
    );
    assert!(app.read_config().await?.receive.is_empty());
    Ok(())
}

async fn no_setting_gives_access_to_queue_of_other_namespace(context: &OperatorTestContext) -> Result<()> {
    context
        .shop
        .apply_queue("orders", "")
        .await?
        .wait_until_ready()
        .await?;
    let shop_queue = context.shop.get_name_on_broker("orders");
    let [dead_letter_setting, forbidden_setting] = if context.broker_kind() == RabbitMq {
        ["dead-letter-routing-key", "federation-upstream"]
    } else {
        ["deadLetterAddress", "deadLetterQueuePrefix"]
    };
    let cases = [
        (json!({"name": shop_queue}), "NotPermitted"),
        (json!({"deadLetterQueue": "orders"}), "NotFound"),
        (
            json!({"native": {dead_letter_setting: shop_queue}}),
            "Unsupported",
        ),
        (json!({"native": {forbidden_setting: shop_queue}}), "NotPermitted"),
    ];
    for (index, (spec, reason)) in cases.into_iter().enumerate() {
        context
            .billing
            .apply_queue(&format!("try-{index}"), spec)
            .await?
            .wait_for_reason(reason)
            .await?;
    }
    assert!(
        context
            .broker
            .list_queue_names()
            .await?
            .iter()
            .all(|name| !name.starts_with(&context.billing.name))
    );

    context.billing.apply_queue("own", "").await?;
    let app = context
        .billing
        .apply_endpoint("app", "receive: [{queue: own, reply: {to: Anywhere}}]")
        .await?;
    assert_contains_all(app.wait_for_reason("NotPermitted").await?, &["replyAnywhere"]);
    app.replace_spec(
        json!({"receive": [{"queue": "orders", "namespace": context.shop.name, "deadLetters": true}]}),
    )
    .await?;
    app.wait_for_reason("NotPermitted").await?;

    let credentials = json!([{"brokerRef": {"name": "main", "namespace": context.platform.name}, "secretRef": {"name": "main-admin"}}]);
    app.replace_spec(json!({"receive": [{"queue": "own"}], "credentials": credentials}))
        .await?;
    assert_contains_all(
        app.wait_for_reason("NotFound").await?,
        &[&format!("Secret {}/main-admin", context.billing.name)],
    );
    assert_eq!(app.get_config_secret().get_object().await?, Value::Null);
    Ok(())
}

async fn special_characters_in_names_are_escaped(context: &OperatorTestContext) -> Result<()> {
    let special_name = if context.broker_kind() == RabbitMq {
        r"x|.*)|(.*/../ ?#%2F\größe"
    } else {
        r"x|.+/../ %2F\!größe&"
    };
    let name = context.billing.get_name_on_broker(special_name);
    context
        .shop
        .apply_queue("orders", "")
        .await?
        .wait_until_ready()
        .await?;
    let queue = context
        .billing
        .apply_queue("odd", json!({"name": name, "deletionPolicy": "Delete"}))
        .await?;
    let app = context
        .billing
        .apply_ready_endpoint("app", "send: [{queue: odd}], receive: [{queue: odd}]")
        .await?;
    let client = context.connect_as(&app).await?;
    client
        .send(&app.get_send_target("odd").await?, &ProtonMessage::from_text("x"))
        .await?;
    context.broker.wait_for_depth(&name, 1).await?;
    client.receive(&app.get_receive_source("odd").await?).await?;
    if context.broker_kind() != Classic {
        assert_denied(client.attach_receiver(&context.get_queue_address("orders")).await);
    }
    context.wait_for_resyncs().await?;
    assert_eq!(
        [
            queue.list_event_messages("DriftRepaired").await?,
            app.list_event_messages("DriftRepaired").await?
        ]
        .concat(),
        [""; 0]
    );
    tokio::try_join!(app.delete(), queue.delete())?;
    assert_eq!(context.broker.get_queue_counts(&name).await?, None);

    if context.broker_kind() != RabbitMq {
        let wildcard = context
            .billing
            .apply_queue("wild", json!({"name": context.billing.get_name_on_broker("*")}))
            .await?;
        assert_contains_all(wildcard.wait_for_reason("Invalid").await?, &["has a meaning"]);
    }
    Ok(())
}

async fn namespace_is_tenant_while_labels_match_and_its_limits_are_capped(
    context: &OperatorTestContext,
) -> Result<()> {
    let tenants = "[{namespaceSelector: {matchLabels: {team: shop}}, queueLimits: {maxMessages: 20}}]";
    context
        .get_main_broker()
        .merge_patch(format!("spec: {{tenants: {tenants}}}"))
        .await?;
    context.get_main_broker().wait_until_ready().await?;
    let queue = context.shop.apply_queue("orders", "maxMessages: 1000").await?;
    assert_contains_all(queue.wait_for_reason("NotPermitted").await?, &["spec.tenants"]);
    assert_eq!(context.get_depth("orders").await?, None);

    context.shop.set_labels(json!({"team": "shop"})).await?;
    assert_contains_all(queue.wait_for_reason("Ready").await?, &["queueLimits"]);
    wait_until_equal(Some(20), || context.get_max_length("orders")).await?;
    let app = context
        .shop
        .apply_ready_endpoint("app", "receive: [{queue: orders}]")
        .await?;
    let client = context.connect_as(&app).await?;
    let _idle_receiver = client
        .attach_receiver(&context.get_queue_address("orders"))
        .await?;
    context.publish_messages("orders", 1).await?;

    context.shop.set_labels(json!({})).await?;
    tokio::try_join!(
        queue.wait_for_reason("NotPermitted"),
        app.wait_for_reason("NotPermitted"),
        wait_until_closed(&client)
    )?;
    assert_eq!(context.list_users().await?, [""; 0]);
    assert_eq!(context.get_depth("orders").await?, Some(1));
    Ok(())
}

async fn tenant_gets_shared_credentials_only_with_share_login(context: &OperatorTestContext) -> Result<()> {
    context.shop.apply_queue("orders", "").await?;
    let app = context
        .shop
        .apply_ready_endpoint("app", "send: [{queue: orders}]")
        .await?;
    assert_eq!(app.read_credentials().await?, context.broker.app_credentials());
    context
        .get_main_broker()
        .merge_patch("spec: {tenants: [{namespaceSelector: {}}]}")
        .await?;
    assert_contains_all(
        app.wait_for_reason("NotPermitted").await?,
        &["shareLogin", "spec.credentials"],
    );
    assert!(app.read_credentials().await.is_err());
    assert!(app.read_secret_value("password").await.is_err());

    context
        .shop
        .apply_secret("own", json!(context.broker.other_app_credentials()))
        .await?;
    let credentials = json!([{"brokerRef": {"name": "main", "namespace": context.platform.name}, "secretRef": {"name": "own"}}]);
    app.replace_spec(json!({"send": [{"queue": "orders"}], "credentials": credentials}))
        .await?
        .wait_until_ready()
        .await?;
    assert_eq!(
        app.read_credentials().await?,
        context.broker.other_app_credentials()
    );
    Ok(())
}
