//! Artemis's own address settings, queues and diverts: the operator overrides them, or refuses by name.

use crate::artemis_setup::*;
use crate::prelude::*;

pub fn add(suite: &mut Suite) {
    suite.add_exclusive(
        &[Artemis],
        test_cases![queues_survive_reload_and_restart_under_config_delete_force],
    );
    suite.add_for_brokers(
        &[Artemis],
        test_cases![
            broker_without_persistence_is_refused_and_loses_messages_if_allowed,
            lossy_wildcard_settings_are_overridden_on_created_addresses,
            harmless_settings_and_queues_are_ready,
            lossy_adopted_queues_are_refused_and_lose_messages_if_allowed,
            expired_message_is_stored_once_despite_auto_created_expiry_resources,
            capped_dead_letter_queue_beside_ttl_is_refused_and_loses_messages_if_allowed,
            refusal_keeps_active_entries_and_gives_new_ones_nothing,
            native_setting_that_loses_messages_is_refused,
            drop_oldest_adopts_a_ring_queue,
        ],
    );
}

async fn send_messages(context: &OperatorTestContext, queue: &str, count: usize) -> Result<()> {
    let client = context.broker.connect_client().await?;
    client
        .send_all(&context.get_queue_address(queue), &create_messages(count))
        .await
}

async fn wait_for_depth(context: &OperatorTestContext, queue: &str, depth: u64) -> Result<()> {
    context
        .broker
        .wait_for_depth(&context.shop.get_name_on_broker(queue), depth)
        .await
}

async fn queues_survive_reload_and_restart_under_config_delete_force(
    context: &OperatorTestContext,
) -> Result<()> {
    apply_until_ready(context, "Queue", "orders", "").await?;
    context.shop.apply_topic("news", "").await?;
    let spec = "receive: [{topic: news, subscription: {mode: PerPod}}]";
    let app = apply_until_ready(context, "Endpoint", "app", spec).await?;
    context.publish_messages("orders", 10).await?;
    for name in ["adopted", "unmanaged"] {
        // FORCE spares an address that was created automatically with its queue.
        let arguments = json!([context.shop.get_name_on_broker(name), "ANYCAST"]);
        context
            .broker
            .execute_operation("createAddress", arguments)
            .await?;
        create_foreign_queue(context, name, "").await?;
        context.publish_messages(name, 1).await?;
    }
    let force = "configDeleteAddresses: FORCE, configDeleteQueues: FORCE, configDeleteDiverts: FORCE";
    set_address_settings(context, "*", force).await?;
    apply_until_ready(context, "Queue", "adopted", "deadLettering: Broker").await?;
    // Without the operator, nothing that is deleted is created again.
    context.operator().kill().await?;
    set_address_settings(context, "#", force).await?;

    context
        .broker
        .execute_operation("reloadConfigurationFile", json!([]))
        .await?;
    wait_until_equal(None, || context.get_depth("unmanaged")).await?;
    context.broker.restart().await?;

    for (name, depth) in [("orders", 10), ("orders.dlq", 0), ("adopted", 1)] {
        assert_eq!(context.get_depth(name).await?, Some(depth), "{name}");
    }
    let client = context.connect_as(&app).await?;
    let subscription = client
        .attach_receiver(&app.get_receive_source("news").await?)
        .await?;
    context
        .publish_to_topic("news", ProtonMessage::from_text("after restart"))
        .await?;
    assert_eq!(subscription.receive().await?.body_text(), "after restart");
    Ok(())
}

async fn broker_without_persistence_is_refused_and_loses_messages_if_allowed(
    context: &OperatorTestContext,
) -> Result<()> {
    let options = BrokerOptions {
        settings: vec!["persistenceEnabled=false".into()],
        ..BrokerOptions::default()
    };
    let broker = switch_broker(context, options).await?;
    let queue = context.shop.apply_queue("orders", "").await?;
    assert_contains_all(
        queue.wait_for_reason("Unsafe").await?,
        &["persistence-enabled=false", "OperatorPolicy"],
    );

    allow_risk(context, "OperatorPolicy").await?;
    queue.wait_until_ready().await?;
    broker
        .connect_client()
        .await?
        .send_all(&context.get_queue_address("orders"), &create_messages(3))
        .await?;
    broker.restart().await?;
    broker
        .wait_for_depth(&context.shop.get_name_on_broker("orders"), 0)
        .await
}

async fn lossy_wildcard_settings_are_overridden_on_created_addresses(
    context: &OperatorTestContext,
) -> Result<()> {
    let settings = "defaultLastValueQueue: true, defaultLastValueKey: _AMQ_LVQ_NAME, defaultRingSize: 1, \
        defaultNonDestructive: true, defaultPurgeOnNoConsumers: true, defaultMaxConsumers: 0, \
        defaultConsumersBeforeDispatch: 5, autoDeleteCreatedQueues: true, autoDeleteQueuesMessageCount: -1, \
        addressFullMessagePolicy: DROP, maxSizeMessages: 20, retroactiveMessageCount: 2";
    set_address_settings(context, "#", settings).await?;
    apply_until_ready(context, "Queue", "orders", "").await?;
    apply_until_ready(context, "Topic", "news", "").await?;
    let app = apply_until_ready(context, "Endpoint", "app", "receive: [{topic: news}]").await?;
    let client = context.broker.connect_client().await?;

    let topic = context
        .broker
        .get_topic_address(&context.shop.get_name_on_broker("news"));
    let [queue, dead_letter_queue] = ["orders", "orders.dlq"].map(|name| context.get_queue_address(name));
    let subscription = app.get_receive_source("news").await?;
    for (target, source) in [
        (&queue, &queue),
        (&dead_letter_queue, &dead_letter_queue),
        (&topic, &subscription),
    ] {
        client.send_all(target, &create_messages(5)).await?;
        client.receive_exactly(source, 5).await?;
        assert_eq!(
            client.receive_up_to(source, 1, ms(200)).await?,
            [],
            "{}",
            source.address
        );
    }
    // The administrator's limit stays, but refuses messages. The dead-letter queue has none.
    let outcomes = client.try_send_all(&queue, &create_messages(30)).await?;
    let accepted_count = outcomes
        .iter()
        .filter(|outcome| **outcome == e2e::fixtures::Outcome::Accepted)
        .count();
    assert!((20..30).contains(&accepted_count), "{outcomes:?}");
    wait_for_depth(context, "orders", accepted_count.try_into()?).await?;
    context.publish_messages("orders.dlq", 30).await
}

async fn harmless_settings_and_queues_are_ready(context: &OperatorTestContext) -> Result<()> {
    let settings = "addressFullMessagePolicy: BLOCK, maxSizeMessages: 1000, redeliveryDelay: 50, maxDeliveryAttempts: 2, \
        expiryDelay: 3600000, slowConsumerPolicy: KILL, defaultRingSize: 1, autoDeleteQueues: true";
    set_address_settings(context, "#", settings).await?;
    create_foreign_queue(context, "audit", "ring-size: -1").await?;
    for (name, spec) in [
        ("queue", ""),
        ("broker", "deadLettering: Broker"),
        ("never", "deadLettering: Never"),
    ] {
        create_foreign_queue(
            context,
            name,
            "ring-size: -1, exclusive: true, max-consumers: 3, auto-delete: true",
        )
        .await?;
        create_divert(context, name, "audit", false).await?;
        apply_until_ready(context, "Queue", name, spec).await?;
        send_messages(context, name, 3).await?;
        wait_for_depth(context, name, 3).await?;
    }
    Ok(())
}

async fn lossy_adopted_queues_are_refused_and_lose_messages_if_allowed(
    context: &OperatorTestContext,
) -> Result<()> {
    // The name, the queue's attributes, a word of the refusal, and how many of 4 confirmed messages are stored.
    let cases = [
        ("last-value", "last-value: true", "last-value=true", 1),
        ("ring", "ring-size: 2", "ring-size=2", 2),
        (
            "purged",
            "purge-on-no-consumers: true",
            "purge-on-no-consumers=true",
            0,
        ),
        ("disabled", "enabled: false", "enabled=false", 0),
        ("filtered", "filter-string: \"color = 'red'\"", "color = 'red'", 0),
        ("dropping", "", "addressFullMessagePolicy=DROP", 2),
        ("diverted", "", "exclusive divert", 0),
        ("shared", "", "workers", 2),
        ("expiring", "", "expiryDelay=1", 0),
        (
            "non-destructive",
            "non-destructive: true",
            "non-destructive=true",
            4,
        ),
        (
            "deleted",
            "auto-delete: true, auto-delete-message-count: -1, auto-delete-delay: 0",
            "auto-delete=true",
            4,
        ),
        ("limited", "", "maxDeliveryAttempts=3", 4),
    ];
    set_address_settings(
        context,
        "dropping",
        "addressFullMessagePolicy: DROP, maxSizeMessages: 2",
    )
    .await?;
    set_address_settings(context, "expiring", "expiryDelay: 1, expiryAddress: ''").await?;
    set_address_settings(
        context,
        "limited",
        "maxDeliveryAttempts: 3, deadLetterAddress: ''",
    )
    .await?;
    create_foreign_queue(
        context,
        "shared",
        json!({"name": context.shop.get_name_on_broker("workers")}),
    )
    .await?;
    create_foreign_queue(context, "elsewhere", "").await?;
    for (name, attributes, ..) in cases {
        create_foreign_queue(context, name, attributes).await?;
    }
    create_divert(context, "diverted", "elsewhere", true).await?;
    for (name, _, expected_word, _) in cases {
        let queue = context.shop.apply_queue(name, "deadLettering: Broker").await?;
        assert_contains_all(
            queue.wait_for_reason("Unsafe").await?,
            &[expected_word, "OperatorPolicy"],
        );
    }

    allow_risk(context, "OperatorPolicy").await?;
    context
        .shop
        .wait_for_reason_count("Queue", "Ready", cases.len())
        .await?;
    for (name, _, _, stored_count) in cases {
        send_messages(context, name, 4).await?;
        wait_for_depth(context, name, stored_count).await?;
    }
    let client = context.broker.connect_client().await?;
    for _ in 0..2 {
        client
            .receive_exactly(&context.get_queue_address("non-destructive"), 4)
            .await?;
    }
    // The broker deletes the queue with the other 3 messages, and the operator creates an empty one.
    client.receive(&context.get_queue_address("deleted")).await?;
    wait_for_depth(context, "deleted", 0).await
}

async fn expired_message_is_stored_once_despite_auto_created_expiry_resources(
    context: &OperatorTestContext,
) -> Result<()> {
    let settings = "autoCreateExpiryResources: true, autoCreateDeadLetterResources: true, noExpiry: true";
    set_address_settings(context, "#", settings).await?;
    apply_until_ready(context, "Queue", "orders", "messageTTL: 100ms").await?;
    send_messages(context, "orders", 3).await?;
    wait_for_depth(context, "orders.dlq", 3).await?;
    assert_eq!(
        context.list_broker_objects().await?,
        ["orders", "orders.dlq"].map(|name| context.shop.get_name_on_broker(name))
    );
    Ok(())
}

async fn capped_dead_letter_queue_beside_ttl_is_refused_and_loses_messages_if_allowed(
    context: &OperatorTestContext,
) -> Result<()> {
    apply_until_ready(context, "Queue", "failed", "maxMessages: 2").await?;
    let queue = apply_until_ready(context, "Queue", "orders", "deadLetterQueue: failed").await?;
    queue
        .replace_spec("deadLetterQueue: failed, messageTTL: 100ms")
        .await?;
    assert_contains_all(
        queue.wait_for_reason("Unsafe").await?,
        &["messageTTL", "maxSizeMessages=2"],
    );
    // While it is refused the TTL is not applied, so senders that are in use lose nothing.
    send_messages(context, "orders", 20).await?;
    let client = context.broker.connect_client().await?;
    let messages = client
        .receive_exactly(&context.get_queue_address("orders"), 20)
        .await?;
    assert!(
        messages
            .iter()
            .all(|message| message.expires_at.unwrap_or(0) == 0)
    );

    allow_risk(context, "OperatorPolicy").await?;
    queue.wait_until_ready().await?;
    send_messages(context, "orders", 20).await?;
    wait_until(|| context.get_depth("failed"), |depth| *depth >= Some(2)).await?;
    let mut received_count = 0;
    for name in ["failed", "orders"] {
        received_count += client
            .receive_up_to(&context.get_queue_address(name), 20, secs(1))
            .await?
            .len();
    }
    assert!(received_count < 20, "{received_count}");
    Ok(())
}

async fn refusal_keeps_active_entries_and_gives_new_ones_nothing(
    context: &OperatorTestContext,
) -> Result<()> {
    let spec = "send: [{queue: orders}, {queue: safe}], receive: [{queue: orders}]";
    let queue = context.shop.apply_queue("orders", "").await?;
    context.shop.apply_queue("safe", "").await?;
    let active_app = apply_until_ready(context, "Endpoint", "active", spec).await?;
    let active_client = context.connect_as(&active_app).await?;
    let new_app = apply_until_ready(context, "Endpoint", "new", "send: [{queue: safe}]").await?;

    let divert = create_divert(context, "orders.dlq", "safe", true).await?;
    assert_contains_all(queue.wait_for_reason("Unsafe").await?, &[&divert]);
    assert_contains_all(active_app.wait_for_reason("Unsafe").await?, &[&divert]);
    new_app.replace_spec(spec).await?;
    assert_contains_all(new_app.wait_for_reason("Unsafe").await?, &[&divert]);

    let message = ProtonMessage::from_text("x");
    active_client
        .send(&active_app.get_send_target("orders").await?, &message)
        .await?;
    active_client
        .receive(&active_app.get_receive_source("orders").await?)
        .await?;
    let config = new_app.read_config().await?;
    assert_eq!(
        Vec::from_iter(config.send.keys().chain(config.receive.keys())),
        ["safe"]
    );
    let new_client = context.connect_as(&new_app).await?;
    assert_denied(
        new_client
            .send(&context.get_queue_address("orders"), &message)
            .await,
    );
    assert_denied(
        new_client
            .attach_receiver(&context.get_queue_address("orders"))
            .await,
    );

    context
        .broker
        .execute_operation("destroyDivert", json!([divert]))
        .await?;
    new_app.wait_until_ready().await?;
    context
        .connect_as(&new_app)
        .await?
        .send(&new_app.get_send_target("orders").await?, &message)
        .await
}

async fn native_setting_that_loses_messages_is_refused(context: &OperatorTestContext) -> Result<()> {
    let name = context.shop.get_name_on_broker("orders");
    for setting in [
        "defaultRingSize: 5",
        "configDeleteAddresses: FORCE",
        "pageFullMessagePolicy: DROP",
    ] {
        let queue = context
            .platform
            .apply_queue("orders", format!("name: {name}, native: {{{setting}}}"))
            .await?;
        let (setting_name, _) = setting.split_once(':').context("no value")?;
        assert_contains_all(
            queue.wait_for_reason("Unsupported").await?,
            &[&format!("native.{setting_name}")],
        );
    }
    assert_eq!(context.get_depth("orders").await?, None);
    Ok(())
}

async fn drop_oldest_adopts_a_ring_queue(context: &OperatorTestContext) -> Result<()> {
    create_foreign_queue(context, "prices", "ring-size: 2").await?;
    let spec = "maxMessages: 3, whenFull: DropOldest, deadLettering: Broker";
    let queue = apply_until_ready(context, "Queue", "prices", spec).await?;
    send_messages(context, "prices", 5).await?;
    wait_for_depth(context, "prices", 3).await?;

    queue
        .replace_spec("deadLettering: Broker")
        .await?
        .wait_until_ready()
        .await?;
    context.publish_messages("prices", 5).await
}
