//! Artemis's address settings, permissions, clusters and backups.

use std::sync::Arc;

use e2e::fixtures::{BrokerOptions, ProtonClient, TestBroker};
use queueside_config::{Credentials, SecretString, Terminus};

use crate::jms_provisioning::{
    connect_as_endpoint, declare_without_sidecar, run_operator, start_dedicated_context,
};
use crate::prelude::*;

pub fn add(suite: &mut Suite) {
    suite.add_for_brokers(
        &[BrokerKind::Artemis],
        test_cases![
            subscription_filter_is_changed_and_removed_in_place,
            queue_is_created_without_auto_creation_and_jolokia_errors_are_reported,
            removed_setting_is_reverted_and_unmanaged_settings_are_kept,
            address_with_wrong_routing_type_is_rejected_and_unchanged,
            existing_client_keeps_permissions_when_queue_is_adopted,
            endpoint_user_can_access_only_listed_destinations,
            revoked_permission_takes_effect_on_open_connection,
            temporary_replies_without_uuid_namespace_are_rejected_naming_the_setting,
            cluster_is_configured_on_every_node_and_routes_requests_between_nodes,
            backup_is_configured_after_it_becomes_active,
        ],
    );
}

pub async fn set_address_settings(broker: &TestBroker, name: &str, settings: Value) -> Result<()> {
    let operation = "addAddressSettings(java.lang.String,java.lang.String)";
    broker
        .execute_operation(operation, json!([name, settings.to_string()]))
        .await?;
    Ok(())
}

async fn query_json(broker: &TestBroker, operation: &str, arguments: Value) -> Result<Value> {
    Ok(broker
        .execute_operation(operation, arguments)
        .await?
        .as_str()
        .context("the operation did not return a string")?
        .parse()?)
}

async fn get_address_settings(context: &TestContext, name: &str) -> Result<Value> {
    query_json(
        &context.broker,
        "getAddressSettingsAsJSON",
        json!([context.get_name_on_broker(name)]),
    )
    .await
}

/// Grants `role` and the administrator permission to send and consume on the address match `name`.
async fn grant_send_and_consume(broker: &TestBroker, name: &str, role: &str) -> Result<()> {
    let roles = format!("amq,{role}");
    let operation = format!("addSecuritySettings({})", ["java.lang.String"; 8].join(","));
    broker
        .execute_operation(
            &operation,
            json!([name, roles, roles, "amq", "amq", "amq", "amq", "amq"]),
        )
        .await?;
    Ok(())
}

fn is_denied<T>(outcome: Result<T>) -> bool {
    outcome.is_err_and(|error| error.to_string().contains("does not have permission"))
}

async fn subscription_filter_is_changed_and_removed_in_place(context: TestContext) -> Result<()> {
    let topic = context
        .broker
        .get_topic_address(&context.get_name_on_broker("news"));
    let mut ids = Vec::new();
    for (selector, filter) in [
        (json!("region = 'EU'"), "region = 'EU'"),
        (
            json!("region = 'US' AND JMSPriority > 3"),
            "region = 'US' AND AMQPriority > 3",
        ),
        (Value::Null, ""),
    ] {
        let subscription = json!({"singleActiveConsumer": true});
        declare_without_sidecar(
            &context,
            "app",
            json!({"receive": [{"topic": "news", "selector": selector, "subscription": subscription}]}),
        );
        context.apply().await?;
        let address_filter =
            json!({"field": "address", "operation": "EQUALS", "value": topic.address}).to_string();
        let listed = query_json(
            &context.broker,
            "listQueues(java.lang.String,int,int)",
            json!([address_filter, 1, 9]),
        )
        .await?;
        assert_eq!(collect_field(&listed["data"], "filter"), [filter]);
        assert_eq!(collect_field(&listed["data"], "exclusive"), ["true"]);
        ids.extend(collect_field(&listed["data"], "id"));
        let news =
            ["EU", "US"].map(|region| ProtonMessage::from_text(region).with_property("region", region));
        context.get_client().await?.send_all(&topic, &news).await?;
    }
    assert!(
        ids.iter().all(|id| *id == ids[0]),
        "the queue was recreated: {ids:?}"
    );
    let source = context.read_config("app")?.receive["news"]
        .destination
        .terminus
        .clone();
    let retained = connect_as_endpoint(&context, "app")
        .await?
        .receive_exactly(&source, 4)
        .await?;
    assert_eq!(
        retained.iter().map(ProtonMessage::body_text).collect::<Vec<_>>(),
        ["EU", "US", "EU", "US"]
    );
    Ok(())
}

async fn queue_is_created_without_auto_creation_and_jolokia_errors_are_reported(
    context: TestContext,
) -> Result<()> {
    let no_auto_creation = json!({"autoCreateAddresses": false, "autoCreateQueues": false});
    set_address_settings(
        &context.broker,
        &context.get_name_on_broker("#"),
        no_auto_creation,
    )
    .await?;
    context.declare_queue("orders", "");
    context.apply().await?;
    context.publish_messages("orders", ["one"]).await?;
    assert_eq!(context.drain_queue("orders").await?, ["one"]);

    context.declare_queue("orders", "native: {slowConsumerThreshold: many}");
    assert_contains_all(
        context.expect_apply_error().await?,
        &["BrokerRefused", "the broker responded", "slowConsumerThreshold"],
    );
    context.declare_queue("orders", "native: {noSuchSetting: 1}");
    assert_contains_all(context.expect_apply_error().await?, &["Invalid", "noSuchSetting"]);
    Ok(())
}

async fn removed_setting_is_reverted_and_unmanaged_settings_are_kept(context: TestContext) -> Result<()> {
    context
        .broker
        .create_queue(&context.get_name_on_broker("orders"))
        .await?;
    set_address_settings(
        &context.broker,
        &context.get_name_on_broker("orders"),
        json!({"slowConsumerCheckPeriod": 77}),
    )
    .await?;
    context.declare_queue("orders", "");
    context.apply().await?;
    let initial_settings = get_address_settings(&context, "orders").await?;
    assert_eq!(initial_settings["slowConsumerCheckPeriod"], 77);

    context.declare_queue(
        "orders",
        "maxMessages: 5, maxBytes: 1Mi, messageTTL: 1h, native: {defaultGroupBuckets: 8}",
    );
    context.apply().await?;
    let limited = get_address_settings(&context, "orders").await?;
    let names = [
        "maxSizeMessages",
        "maxSizeBytes",
        "maxExpiryDelay",
        "defaultGroupBuckets",
        "addressFullMessagePolicy",
    ];
    assert_eq!(
        json!(names.map(|name| &limited[name])),
        json!([5, 1 << 20, 3_600_000, 8, "FAIL"])
    );

    context.declare_queue("orders", "");
    context.apply().await?;
    assert_eq!(get_address_settings(&context, "orders").await?, initial_settings);
    assert_eq!(run_operator(&context, "plan").await?, "No changes.\n");
    Ok(())
}

async fn address_with_wrong_routing_type_is_rejected_and_unchanged(context: TestContext) -> Result<()> {
    context
        .broker
        .create_queue(&context.get_name_on_broker("news"))
        .await?;
    let initial_settings = get_address_settings(&context, "news").await?;
    context.declare_topic("news", "");
    assert_contains_all(context.expect_apply_error().await?, &["Immutable", "MULTICAST"]);
    assert_eq!(get_address_settings(&context, "news").await?, initial_settings);
    Ok(())
}

async fn existing_client_keeps_permissions_when_queue_is_adopted(context: TestContext) -> Result<()> {
    let broker = &context.broker;
    let user = &context.namespace;
    broker
        .execute_operation("addUser", json!([user, "secret", user, true]))
        .await?;
    for (queue, granted_on) in [("exact", "exact"), ("wild.orders", "wild.#")] {
        broker.create_queue(&context.get_name_on_broker(queue)).await?;
        grant_send_and_consume(broker, &context.get_name_on_broker(granted_on), user).await?;
    }
    let credentials = Credentials {
        username: user.clone(),
        password: SecretString("secret".into()),
    };
    let legacy = ProtonClient::connect(&broker.amqp_url(), &credentials).await?;
    let exact = context.get_queue_address("exact");
    let wildcard = context.get_queue_address("wild.orders");
    let message = ProtonMessage::from_text("x");
    legacy.send(&exact, &message).await?;

    declare_without_sidecar(&context, "app", "receive: [{queue: exact}, {queue: wild.orders}]");
    context.apply().await?;
    legacy.send(&exact, &message).await?;
    legacy.send(&wildcard, &message).await?;
    assert_eq!(context.get_depth("exact").await?, 2);

    // A permission that the owner revokes on a wildcard match must also be removed from the operator's copy.
    grant_send_and_consume(broker, &context.get_name_on_broker("wild.#"), "nobody").await?;
    run_operator(&context, "apply").await?;
    assert!(is_denied(legacy.send(&wildcard, &message).await));
    legacy.send(&exact, &message).await
}

async fn endpoint_user_can_access_only_listed_destinations(context: TestContext) -> Result<()> {
    let get_unmanaged_roles =
        async || query_json(&context.broker, "getRolesAsJSON", json!(["undotted"])).await;
    let initial_roles = get_unmanaged_roles().await?;
    declare_without_sidecar(
        &context,
        "shop",
        "request: [{queue: pricing}], receive: [{topic: news}]",
    );
    declare_without_sidecar(
        &context,
        "pricing",
        "receive: [{queue: pricing}, {topic: news, subscription: {mode: PerPod}}]",
    );
    declare_without_sidecar(&context, "other", "request: [{queue: elsewhere}]");
    context.apply().await?;
    assert_eq!(get_unmanaged_roles().await?, initial_roles);

    let shop = connect_as_endpoint(&context, "shop").await?;
    let pricing = connect_as_endpoint(&context, "pricing").await?;
    let unrelated = connect_as_endpoint(&context, "other").await?;
    let message = ProtonMessage::from_text("x");
    let config = context.read_config("shop")?;
    let source = &config.brokers[TestContext::BROKER]
        .reply_queues
        .as_ref()
        .context("no reply queues")?
        .source;
    let replies = Terminus {
        address: source.address.replace("{id}", "1"),
        ..source.clone()
    };
    let receiver = shop.attach_receiver(&replies).await?;
    pricing.send(&replies, &message).await?;
    receiver.receive().await?;

    assert!(is_denied(unrelated.send(&replies, &message).await));
    assert!(is_denied(unrelated.attach_receiver(&replies).await));
    assert!(is_denied(pricing.attach_receiver(&replies).await));
    assert!(is_denied(
        pricing
            .attach_receiver(&config.receive["news"].destination.terminus)
            .await
    ));
    assert!(is_denied(
        pricing
            .send(&context.get_queue_address("pricing"), &message)
            .await
    ));
    assert!(is_denied(
        shop.attach_receiver(&context.get_queue_address("pricing")).await
    ));
    assert!(is_denied(
        shop.attach_receiver(
            &context
                .broker
                .get_topic_address(&context.get_name_on_broker("news"))
        )
        .await
    ));
    assert!(is_denied(
        shop.send(&context.get_queue_address("made-up"), &message).await
    ));
    Ok(())
}

async fn revoked_permission_takes_effect_on_open_connection(context: TestContext) -> Result<()> {
    declare_without_sidecar(&context, "app", "send: [{queue: old}], receive: [{queue: in}]");
    context.apply().await?;
    let app = connect_as_endpoint(&context, "app").await?;
    let message = ProtonMessage::from_text("x");
    let _receiver = app.attach_receiver(&context.get_queue_address("in")).await?;
    app.send(&context.get_queue_address("old"), &message).await?;

    declare_without_sidecar(&context, "app", "send: [{queue: new}], receive: [{queue: in}]");
    context.apply().await?;
    assert!(is_denied(
        app.send(&context.get_queue_address("old"), &message).await
    ));
    app.send(&context.get_queue_address("new"), &message).await?;

    declare_without_sidecar(&context, "app", "send: [{queue: new}]");
    context.apply().await?;
    context.assert_remaining_messages("in", 0).await?;
    assert!(is_denied(
        connect_as_endpoint(&context, "app")
            .await?
            .attach_receiver(&context.get_queue_address("in"))
            .await
    ));
    Ok(())
}

async fn temporary_replies_without_uuid_namespace_are_rejected_naming_the_setting(
    context: TestContext,
) -> Result<()> {
    let context = start_dedicated_context(
        context.broker_kind(),
        BrokerOptions {
            without_uuid_namespace: true,
            ..BrokerOptions::default()
        },
    )
    .await?;
    declare_without_sidecar(
        &context,
        "app",
        "receive: [{queue: pricing, reply: {to: Temporary}}]",
    );
    assert_contains_all(
        context.expect_apply_error().await?,
        &["reply.to: Temporary", "uuid-namespace", "broker.xml"],
    );
    Ok(())
}

fn set_management_urls(context: &TestContext, nodes: &[&TestBroker]) {
    let urls: Vec<String> = nodes.iter().map(|node| node.management_url()).collect();
    context.edit_broker(json!({"management": {"urls": urls, "secretRef": {"name": "main-admin"}}}));
}

async fn cluster_is_configured_on_every_node_and_routes_requests_between_nodes(
    context: TestContext,
) -> Result<()> {
    let mut nodes = TestBroker::start_cluster(context.broker_kind(), BrokerOptions::default(), 2).await?;
    let remote_node = nodes.remove(1);
    let context = TestContext::new(Arc::new(nodes.remove(0)))?;
    declare_without_sidecar(
        &context,
        "shop",
        "send: [{queue: orders}, {topic: news}], request: [{queue: pricing}]",
    );
    declare_without_sidecar(
        &context,
        "worker",
        "receive: [{queue: orders}, {queue: pricing}, {topic: news}]",
    );
    assert_contains_all(
        context.expect_apply_error().await?,
        &["not covered", "spec.management.urls"],
    );

    set_management_urls(&context, &[&context.broker, &remote_node]);
    context.apply().await?;
    context.edit_config("worker", |config| {
        for broker in config.brokers.values_mut() {
            broker.urls = vec![remote_node.amqp_url()];
        }
    })?;
    let shop = context.build_sidecar("shop").await?;
    shop.send("orders", "sent before there was a consumer")
        .expect_status(200)
        .await?;
    shop.send("news", "extra").expect_status(200).await?;
    let worker = context.build_sidecar("worker").await?;
    assert_eq!(
        worker.receive_and_ack("orders").await?.text(),
        "sent before there was a consumer"
    );
    assert_eq!(worker.receive_and_ack("news").await?.text(), "extra");
    worker.expect_no_message("news").await?;
    let respond = async {
        let request = worker.lease_message("pricing").await?;
        assert_eq!(
            remote_node
                .get_consumer_count(&context.get_name_on_broker("pricing"))
                .await?,
            1
        );
        worker
            .settle(request.token(), "reply")
            .body("42")
            .expect_status(204)
            .await
    };
    assert_eq!(
        tokio::try_join!(shop.send_request("pricing", "?").expect_status(200), respond)?
            .0
            .text(),
        "42"
    );
    Ok(())
}

async fn backup_is_configured_after_it_becomes_active(_: TestContext) -> Result<()> {
    let [primary, backup] = TestBroker::start_artemis_with_backup().await?;
    let context = TestContext::new(Arc::new(primary))?;
    set_management_urls(&context, &[&backup, &context.broker]);
    context.edit_broker(json!({"urls": [context.broker.amqp_url(), backup.amqp_url()]}));
    let app = context
        .declare_app("send: [{queue: orders}], receive: [{queue: orders}]")
        .await?;
    app.send("orders", "before").expect_status(200).await?;

    context.broker.kill().await?;
    // Each node stores users in its own files, so the backup has none until this succeeds.
    wait_until(
        || run_operator(&context, "apply"),
        |changes| changes.contains("user"),
    )
    .await?;
    app.wait_until_ready().await?;
    assert_eq!(app.receive_and_ack("orders").await?.text(), "before");
    Ok(())
}
