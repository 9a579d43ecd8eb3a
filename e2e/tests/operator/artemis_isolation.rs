//! What an Endpoint's own login can reach and store on Artemis, tested with a client that is not the sidecar.

use e2e::fixtures::{ArtemisLogin, Outcome};
use queueside_config::{DeadLetter, Terminus};

use crate::artemis_setup::*;
use crate::prelude::*;

pub fn add(suite: &mut Suite) {
    suite.add_for_brokers(
        &[Artemis],
        test_cases![
            stock_acceptors_refuse_only_entries_that_can_share_a_queue,
            anonymous_login_refuses_tenants_and_exposes_them_if_allowed,
            disabled_security_refuses_tenants,
            per_pod_subscriber_cannot_read_other_subscriptions,
            receiver_may_send_to_dead_letter_queue_only_if_that_allows_it,
            tenant_source_rejects_sends_while_its_dead_letters_exceed_the_quota,
            max_bytes_alone_is_refused_and_large_messages_close_the_queue,
        ],
    );
}

async fn stock_acceptors_refuse_only_entries_that_can_share_a_queue(
    context: &OperatorTestContext,
) -> Result<()> {
    let _broker = switch_broker(context, BrokerOptions::with_stock_acceptors()).await?;
    apply_until_ready(context, "Queue", "orders", "").await?;
    apply_until_ready(context, "Topic", "news", "").await?;
    let spec = "send: [{queue: orders}], request: [{queue: orders}], receive: [{topic: news, subscription: {mode: PerPod}}]";
    apply_until_ready(context, "Endpoint", "unshared", spec).await?;
    for (name, entry) in [
        ("queue", "queue: orders"),
        ("dead", "queue: orders, deadLetters: true"),
        ("topic", "topic: news"),
    ] {
        let app = context
            .shop
            .apply_endpoint(name, format!("receive: [{{{entry}}}]"))
            .await?;
        assert_contains_all(
            app.wait_for_reason("Unsafe").await?,
            &["remotingThreads=1", r#""amqp""#, r#""native""#, "DeliveryRace"],
        );
    }
    allow_risk(context, "DeliveryRace").await?;
    context.shop.wait_for_reason_count("Endpoint", "Ready", 4).await
}

async fn anonymous_login_refuses_tenants_and_exposes_them_if_allowed(
    context: &OperatorTestContext,
) -> Result<()> {
    let broker = switch_broker(
        context,
        BrokerOptions {
            artemis_login: ArtemisLogin::Anonymous,
            ..BrokerOptions::default()
        },
    )
    .await?;
    context.platform.apply_queue("own", "").await?;
    context
        .platform
        .apply_ready_endpoint("own", "send: [{queue: own}]")
        .await?;
    let queue = context.shop.apply_queue("orders", "").await?;
    let app = context
        .shop
        .apply_endpoint("app", "send: [{queue: orders}]")
        .await?;
    for resource in [&queue, &app] {
        assert_contains_all(
            resource.wait_for_reason("Unsafe").await?,
            &["GuestLoginModule", "AnonymousLogin"],
        );
    }

    allow_risk(context, "AnonymousLogin").await?;
    let credentials = app.wait_until_ready().await?.read_credentials().await?;
    let address = context.get_queue_address("orders");
    ProtonClient::connect(&broker.amqp_url(), &credentials)
        .await?
        .send(&address, &ProtonMessage::from_text("private"))
        .await?;
    let guest = ProtonClient::connect(&broker.amqp_url(), &create_credentials("billing", "wrong")).await?;
    assert_eq!(guest.receive(&address).await?.body_text(), "private");
    Ok(())
}

async fn disabled_security_refuses_tenants(context: &OperatorTestContext) -> Result<()> {
    let options = BrokerOptions {
        settings: vec!["securityEnabled=false".into()],
        ..BrokerOptions::default()
    };
    let _broker = switch_broker(context, options).await?;
    let queue = context.shop.apply_queue("orders", "").await?;
    assert_contains_all(
        queue.wait_for_reason("Unsafe").await?,
        &["security-enabled=false", "AnonymousLogin"],
    );
    Ok(())
}

async fn per_pod_subscriber_cannot_read_other_subscriptions(context: &OperatorTestContext) -> Result<()> {
    let topic = context.shop.apply_topic("news", "deletionPolicy: Delete").await?;
    let spec = "receive: [{topic: news, subscription: {mode: PerPod}}]";
    let app = apply_until_ready(context, "Endpoint", "app", spec).await?;
    let [topic_name, foreign_queue] = ["news", "audit"].map(|name| context.shop.get_name_on_broker(name));
    create_foreign_queue(
        context,
        "news",
        json!({"name": foreign_queue, "routing-type": "MULTICAST"}),
    )
    .await?;
    let client = context.connect_as(&app).await?;
    let source = app.get_receive_source("news").await?;
    let subscription = client.attach_receiver(&source).await?;

    context
        .publish_to_topic("news", ProtonMessage::from_text("x"))
        .await?;

    assert_eq!(subscription.receive().await?.body_text(), "x");
    let create_source = |address: &str| Terminus {
        address: format!("{address}::{foreign_queue}"),
        capabilities: Vec::new(),
    };
    assert_denied(client.attach_receiver(&create_source(&topic_name)).await);
    assert!(
        client
            .attach_receiver(&create_source(&source.address))
            .await
            .is_err()
    );
    assert_eq!(context.get_depth("audit").await?, Some(1));

    // The copies end with the last subscriber, and with the topic.
    let has_copies = async || {
        let names = context
            .broker
            .read_attributes(context.broker.mbean(), &["AddressNames", "DivertNames"])
            .await?;
        Ok(names.to_string().contains(&source.address))
    };
    app.delete().await?;
    wait_until_equal(false, has_copies).await?;
    context
        .shop
        .apply_ready_endpoint("app", spec)
        .await?
        .delete()
        .await?;
    topic.delete().await?;
    assert!(!has_copies().await?);
    Ok(())
}

async fn receiver_may_send_to_dead_letter_queue_only_if_that_allows_it(
    context: &OperatorTestContext,
) -> Result<()> {
    context.restart_operator(&["--rotation-grace", "1s"]).await?;
    let format_grant = |verb: &str| {
        format!(
            "allow: [{{namespace: {}, verbs: [{verb}]}}]",
            context.billing.name
        )
    };
    let dead_letter_queue = context.shop.apply_queue("failed", "").await?;
    context
        .shop
        .apply_queue(
            "orders",
            format!("deadLetterQueue: failed, {}", format_grant("receive")),
        )
        .await?;
    let spec = format!("receive: [{{queue: orders, namespace: {}}}]", context.shop.name);
    let app = context.billing.apply_ready_endpoint("app", spec).await?;
    let is_rejecting =
        async || Ok(app.read_config().await?.receive["orders"].dead_letter == DeadLetter::Reject);
    let send_directly = async || {
        let client = context.connect_as(&app).await?;
        client
            .send(
                &context.get_queue_address("failed"),
                &ProtonMessage::from_text("forged"),
            )
            .await
    };
    assert!(is_rejecting().await?);
    assert_denied(send_directly().await);

    dead_letter_queue.replace_spec(format_grant("send")).await?;
    wait_until_equal(false, is_rejecting).await?;
    send_directly().await?;

    dead_letter_queue.replace_spec("").await?;
    wait_until_equal(true, is_rejecting).await?;
    wait_until_equal(false, async || Ok(send_directly().await.is_ok())).await?;
    assert_denied(send_directly().await);
    Ok(())
}

#[track_caller]
fn assert_rejected_as_full(outcomes: &[Outcome]) {
    assert!(
        matches!(outcomes, [Outcome::Rejected(error)] if error.contains("resource-limit-exceeded")),
        "{outcomes:?}"
    );
}

async fn tenant_source_rejects_sends_while_its_dead_letters_exceed_the_quota(
    context: &OperatorTestContext,
) -> Result<()> {
    let tenants = json!([{"namespaceSelector": {}, "queueLimits": {"maxMessages": 2}}]);
    context
        .get_main_broker()
        .merge_patch(json!({"spec": {"tenants": tenants}}))
        .await?;
    let queue = context.shop.apply_queue("orders", "").await?;
    let app = context
        .shop
        .apply_endpoint("app", "send: [{queue: orders}], receive: [{queue: orders}]")
        .await?;
    let client = context.connect_as(&app.wait_until_ready().await?).await?;
    let [source, dead_letter_queue] = ["orders", "orders.dlq"].map(|name| context.get_queue_address(name));
    client.send_all(&dead_letter_queue, &create_messages(19)).await?;
    context.wait_for_resyncs().await?;
    queue.wait_until_ready().await?;

    client.send_all(&dead_letter_queue, &create_messages(1)).await?;
    assert_contains_all(
        queue.wait_for_reason("LimitExceeded").await?,
        &["orders.dlq", "10 times", "queueLimits.maxMessages"],
    );
    assert_rejected_as_full(&client.try_send_all(&source, &create_messages(1)).await?);
    // The dead-letter queue is not capped, until the login floods it directly.
    client.send_all(&dead_letter_queue, &create_messages(20)).await?;
    context.wait_for_resyncs().await?;
    assert_denied(client.send_all(&dead_letter_queue, &create_messages(1)).await);

    context
        .broker
        .connect_client()
        .await?
        .receive_exactly(&dead_letter_queue, 40)
        .await?;
    queue.wait_until_ready().await?;
    client.send_all(&source, &create_messages(1)).await?;
    client.send_all(&dead_letter_queue, &create_messages(1)).await
}

async fn max_bytes_alone_is_refused_and_large_messages_close_the_queue(
    context: &OperatorTestContext,
) -> Result<()> {
    let queue = context.shop.apply_queue("orders", "maxBytes: 1Mi").await?;
    assert_contains_all(
        queue.wait_for_reason("Unsafe").await?,
        &["maxBytes", "amqpMinLargeMessageSize", "maxMessages"],
    );
    queue
        .replace_spec("maxBytes: 1Mi, maxMessages: 8")
        .await?
        .wait_until_ready()
        .await?;
    let client = context.broker.connect_client().await?;
    let address = context.get_queue_address("orders");

    // The broker alone accepts 3 times the limit.
    context.operator().kill().await?;
    client
        .send_all(&address, &vec![ProtonMessage::from_data(vec![0; 500_000]); 6])
        .await?;
    context.restart_operator(&[]).await?;

    assert_contains_all(
        queue.wait_for_reason("LimitExceeded").await?,
        &["maxBytes (1048576 bytes)"],
    );
    assert_rejected_as_full(&client.try_send_all(&address, &create_messages(1)).await?);
    client.receive_exactly(&address, 6).await?;
    queue.wait_until_ready().await?;
    client.send_all(&address, &create_messages(1)).await
}
