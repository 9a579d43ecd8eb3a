//! Exchange types, built-in exchanges, bindings, classic queues, existing dead-letter queues and virtual hosts.

use std::collections::BTreeSet;

use e2e::fixtures::{PikaClient, PikaMessage};
use e2e::harness::TestContext;

use super::virtual_host::{VirtualHost, format_resource};
use super::{Administrator, SEND_AND_RECEIVE, add_apply_tests, fill_queue, get_shared_broker};
use crate::prelude::*;

pub fn add(suite: &mut Suite) {
    add_apply_tests!(
        suite,
        get_shared_broker,
        [
            existing_direct_and_fanout_exchanges_route_to_subscriptions_and_bindings,
            built_in_exchange_is_adopted_and_never_deleted,
            new_classic_queue_rejects_when_full_and_dead_letters_at_max_deliveries,
            existing_dead_letter_queue_keeps_its_route,
            missing_virtual_host_is_created_by_apply_and_never_deleted,
        ]
    );
    suite.add_for_brokers(
        &[RabbitMq],
        test_cases![
            declared_bindings_are_repaired_and_foreign_ones_stay,
            foreign_binding_between_tenants_survives_adoption_and_withdrawal,
            missing_virtual_host_is_reported_until_login_can_create_it,
        ],
    );
}

async fn existing_direct_and_fanout_exchanges_route_to_subscriptions_and_bindings(
    context: TestContext,
) -> Result<()> {
    let [direct, fanout] = ["direct", "fanout"].map(|name| context.get_name_on_broker(name));
    for (name, exchange_type) in [(&direct, "direct"), (&fanout, "fanout")] {
        let declaration = json!({"type": exchange_type, "durable": true});
        Administrator::new(&context)
            .send_request(Method::PUT, format!("exchanges/%2F/{name}"), Some(declaration))
            .await?;
    }
    context.declare_topic("direct", "routing: Subject");
    assert_contains_all(
        context.expect_apply_error().await?,
        &["Immutable", "routing: Direct"],
    );

    context.declare_topic("direct", "routing: Direct");
    context.declare_topic(
        "fanout",
        "routing: Fanout, bindings: [{topic: direct, subjects: [paid, '']}]",
    );
    context.declare_queue(
        "audit",
        "bindings: [{topic: fanout}, {topic: direct, subjects: [paid]}]",
    );
    let entries = "{topic: direct, subscription: {subjects: [sent]}}, {topic: fanout}";
    let app = context
        .declare_app(format!(
            "send: [{{topic: direct}}, {{topic: fanout}}], receive: [{entries}]"
        ))
        .await?;
    let pika = PikaClient::connect(&context.broker).await?;
    for key in ["paid", "paid.late", "sent"] {
        pika.send(&direct, key, &PikaMessage::from_text(key)).await?;
    }
    app.send("direct", "sent by app")
        .header("Queueside-Subject", "sent")
        .expect_status(200)
        .await?;
    app.send("direct", "no subject").expect_status(200).await?;
    app.send("fanout", "broadcast").expect_status(200).await?;

    let fanout_bodies = ["paid", "no subject", "broadcast"];
    assert_eq!(context.drain_queue("audit").await?, fanout_bodies);
    for (name, bodies) in [
        ("direct", &["sent", "sent by app"][..]),
        ("fanout", &fanout_bodies),
    ] {
        for body in bodies {
            assert_eq!(app.receive_and_ack(name).await?.text(), *body);
        }
    }
    Ok(())
}

async fn built_in_exchange_is_adopted_and_never_deleted(context: TestContext) -> Result<()> {
    let host = VirtualHost::new(&context.broker)?;
    let format_topic = |extra_fields: &str| {
        let spec = format!("brokerRef: {{name: main}}, name: amq.topic, routing: Subject, {extra_fields}");
        format_resource("Topic", "events", spec)
    };
    let resources = format_topic("")
        + &format_resource(
            "Queue",
            "audit",
            "brokerRef: {name: main}, bindings: [{topic: events, subjects: ['a.*']}]",
        )
        + &format_resource(
            "Endpoint",
            "app",
            "receive: [{topic: events, subscription: {subjects: ['#.b']}}]",
        );
    let applied = host.expect_success("apply", &resources).await?;
    assert!(!applied.stdout.contains("exchange amq.topic"), "{applied:?}");
    host.expect_success("plan", &resources).await?;
    for (key, is_routed) in [("a.x", true), ("x.b", true), ("x.x", false)] {
        let message =
            json!({"routing_key": key, "properties": {}, "payload": "", "payload_encoding": "string"});
        let result = host
            .send_request(Method::POST, "exchanges/HOST/amq.topic/publish", Some(message))
            .await?;
        assert_eq!(result["routed"], is_routed, "{key}");
    }

    host.expect_success("apply --delete", &format_topic("deletionPolicy: Delete"))
        .await?;
    assert_eq!(
        host.send_request(Method::GET, "exchanges/HOST/amq.topic", None)
            .await?["type"],
        "topic"
    );
    host.delete().await
}

async fn new_classic_queue_rejects_when_full_and_dead_letters_at_max_deliveries(
    context: TestContext,
) -> Result<()> {
    let lossy_policy = "message-ttl: 1, expires: 1, max-length: 2, overflow: drop-head";
    Administrator::new(&context)
        .set_policy(r"\.kept$", lossy_policy)
        .await?;
    context.declare_queue("kept", "queueType: Classic, deadLettering: Never");
    context.declare_queue("orders", "queueType: Classic, maxMessages: 3, maxDeliveries: 2");
    let app = context.declare_app(SEND_AND_RECEIVE).await?;
    context.publish_messages("kept", ["first", "second"]).await?;
    let path = format!(
        "queues/%2F/{}?disable_stats=true",
        context.get_name_on_broker("orders")
    );
    assert_eq!(
        context
            .broker
            .send_rabbitmq_request(Method::GET, &path, None)
            .await?["type"],
        "classic"
    );

    assert_eq!(fill_queue(&app, 10).await?, 3);
    assert_eq!(context.drain_queue("orders").await?, ["0", "1", "2"]);
    app.send("orders", "failing").expect_status(200).await?;
    for expected_count in [1, 2] {
        let delivery = app.lease_message("orders").await?;
        assert_eq!(delivery.delivery_count(), expected_count);
        app.settle(delivery.token(), "nack").expect_status(204).await?;
    }
    assert_eq!(
        context.receive_message("orders.dlq").await?.body_text(),
        "failing"
    );
    assert_eq!(context.drain_queue("kept").await?, ["first", "second"]);
    Ok(())
}

async fn existing_dead_letter_queue_keeps_its_route(context: TestContext) -> Result<()> {
    let administrator = Administrator::new(&context);
    let arguments = json!({"x-dead-letter-exchange": context.get_name_on_broker("failures")});
    administrator.declare_queue("orders", arguments).await?;
    administrator.declare_queue("orders.dlq", "").await?;
    administrator
        .declare_route("failures", "orders.dlq", "orders")
        .await?;
    context.declare_queue("orders.dlq", "deadLettering: Never");
    context.declare_queue("orders", "deadLetterQueue: orders.dlq");
    let entries = "{queue: orders}, {queue: orders, deadLetters: true, as: failed}";
    let app = context
        .declare_app(format!("send: [{{queue: orders}}], receive: [{entries}]"))
        .await?;

    app.send("orders", "invalid").expect_status(200).await?;
    let delivery = app.lease_message("orders").await?;
    app.settle(delivery.token(), "reject").expect_status(204).await?;
    assert_eq!(app.receive_and_ack("failed").await?.text(), "invalid");
    let policies = context
        .broker
        .send_rabbitmq_request(Method::GET, "policies/%2F", None)
        .await?;
    assert!(!policies.to_string().contains(&context.namespace), "{policies}");
    Ok(())
}

async fn missing_virtual_host_is_created_by_apply_and_never_deleted(context: TestContext) -> Result<()> {
    let host = VirtualHost::new(&context.broker)?;
    let resources = format_resource(
        "Queue",
        "orders",
        "brokerRef: {name: main}, deletionPolicy: Delete",
    );
    let import = host.run_operator("import", "").await?;
    assert_eq!(import.exit_code, Some(1));
    assert_contains_all(import.stderr, &[&host.name, "does not exist"]);
    host.expect_success("apply --delete", &resources).await?;
    let planned = host.run_operator("plan", &resources).await?;
    assert_contains_all(
        planned.stdout,
        &[&format!("+ virtual host {}", host.name), "+ queue orders"],
    );
    assert!(!host.exists().await?);

    host.expect_success("apply", &resources).await?;
    host.expect_success("plan", &resources).await?;
    let deleted = host.expect_success("apply --delete", &resources).await?;
    assert_contains_all(deleted.stdout, &["! queue orders"]);
    assert!(host.exists().await?);
    host.delete().await
}

async fn missing_virtual_host_is_reported_until_login_can_create_it(
    context: &OperatorTestContext,
) -> Result<()> {
    let mut host = VirtualHost::new(&context.broker)?;
    let user_path = format!("users/{}", host.name);
    context
        .put_to_rabbitmq(&user_path, "password: secret, tags: policymaker")
        .await?;
    host.manifests = context.broker.build_manifests(&context.platform.name, "new")?;
    host.manifests[0]["spec"]["virtualHost"] = json!(host.name);
    host.manifests[1]["stringData"] = json!({"username": host.name, "password": "secret"});
    context.platform.apply_all(&host.manifests).await?;
    let queue = context
        .platform
        .apply_queue("orders", "brokerRef: {name: new}")
        .await?;
    let broker = context.platform.get_resource("Broker", "new");
    assert_contains_all(
        broker.wait_for_reason("BrokerRefused").await?,
        &[&host.name, "tag administrator"],
    );

    context
        .put_to_rabbitmq(&user_path, "password: secret, tags: administrator")
        .await?;
    queue.wait_until_ready().await?;
    queue.delete().await?;
    broker.delete().await?;
    assert!(host.exists().await?);
    context.operator().stop().await?;
    host.send_request(Method::DELETE, &user_path, None).await?;
    host.delete().await
}

/// Lists the routing keys of the bindings at `path`, such as `bindings/%2F/e/news/q/orders`.
async fn list_keys(context: &OperatorTestContext, path: &str) -> Result<BTreeSet<String>> {
    let bindings = context.get_from_rabbitmq(path).await?;
    Ok(iter_array(&bindings)
        .filter_map(|binding| Some(binding["routing_key"].as_str()?.to_owned()))
        .collect())
}

async fn wait_for_keys(context: &OperatorTestContext, path: &str, keys: &[&str]) -> Result<()> {
    let expected = BTreeSet::from_iter(keys.iter().map(ToString::to_string));
    wait_until_equal(expected, || list_keys(context, path)).await?;
    Ok(())
}

async fn bind_as_administrator(context: &OperatorTestContext, path: &str, key: &str) -> Result<()> {
    let binding = json!({"routing_key": key});
    context
        .broker
        .send_rabbitmq_request(Method::POST, path, Some(binding))
        .await?;
    Ok(())
}

async fn declared_bindings_are_repaired_and_foreign_ones_stay(context: &OperatorTestContext) -> Result<()> {
    let [news, orders] = ["news", "orders"].map(|name| context.shop.get_name_on_broker(name));
    let path = format!("bindings/%2F/e/{news}/q/{orders}");
    let queue = context
        .shop
        .apply_queue("orders", "bindings: [{topic: news, subjects: [first]}]")
        .await?;
    context.shop.apply_topic("news", "routing: Direct").await?;
    queue.wait_until_ready().await?;
    assert_eq!(
        list_keys(context, &path).await?,
        BTreeSet::from(["first".to_owned()])
    );
    for key in ["adopted", "foreign"] {
        bind_as_administrator(context, &path, key).await?;
    }
    queue
        .replace_spec("bindings: [{topic: news, subjects: [adopted, second]}]")
        .await?;
    wait_for_keys(context, &path, &["adopted", "foreign", "second"]).await?;
    queue
        .replace_spec("bindings: [{topic: news, subjects: [second]}]")
        .await?
        .wait_until_ready()
        .await?;
    context.wait_for_resyncs().await?;
    wait_for_keys(context, &path, &["adopted", "foreign", "second"]).await?;

    let exchange_path = format!("exchanges/%2F/{news}");
    context
        .broker
        .send_rabbitmq_request(Method::DELETE, &exchange_path, None)
        .await?;
    wait_for_keys(context, &path, &["second"]).await?;
    queue.delete().await?;
    context.wait_for_resyncs().await?;
    wait_for_keys(context, &path, &["second"]).await
}

async fn foreign_binding_between_tenants_survives_adoption_and_withdrawal(
    context: &OperatorTestContext,
) -> Result<()> {
    let (news, relay) = (
        context.shop.get_name_on_broker("news"),
        context.billing.get_name_on_broker("relay"),
    );
    let path = format!("bindings/%2F/e/{news}/e/{relay}");
    for name in [&news, &relay] {
        context
            .put_to_rabbitmq(&format!("exchanges/%2F/{name}"), "type: direct, durable: true")
            .await?;
    }
    bind_as_administrator(context, &path, "foreign").await?;
    let granting_spec =
        json!({"routing": "Direct", "allow": [{"namespace": context.billing.name, "verbs": ["bind"]}]});
    let source = context.shop.apply_topic("news", granting_spec.clone()).await?;
    let binding = json!({"topic": "news", "namespace": context.shop.name, "subjects": ["declared"]});
    let target = context
        .billing
        .apply_topic("relay", json!({"routing": "Direct", "bindings": [binding]}))
        .await?;
    target.wait_until_ready().await?;
    context.wait_for_resyncs().await?;
    assert_eq!(
        Vec::from_iter(list_keys(context, &path).await?),
        ["declared", "foreign"]
    );

    source.replace_spec("routing: Direct").await?;
    target.wait_for_reason("NotPermitted").await?;
    wait_for_keys(context, &path, &["foreign"]).await?;
    source.replace_spec(granting_spec).await?;
    wait_for_keys(context, &path, &["declared", "foreign"]).await?;
    target.delete().await?;
    wait_for_keys(context, &path, &["foreign"]).await
}
