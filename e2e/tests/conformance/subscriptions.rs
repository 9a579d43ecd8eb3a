//! Topics: which subscriptions and replicas receive which messages.

use crate::prelude::*;

pub fn add(suite: &mut Suite) {
    suite.add_for_all_brokers(test_cases![
        each_shared_subscription_gets_one_copy_for_all_its_replicas,
        shared_subscription_retains_messages_while_no_replica_runs,
        rolling_update_misses_no_message_of_shared_subscription,
        per_pod_subscription_delivers_all_messages_to_each_connected_replica,
        selector_filters_subscription,
        removing_subscription_keeps_stored_messages,
        subject_patterns_filter_subscription,
        no_local_skips_messages_from_same_endpoint,
        message_rejected_by_two_subscriptions_is_dead_lettered_twice,
    ]);
    suite.add_for_brokers(
        &[BrokerKind::RabbitMq, BrokerKind::Artemis],
        test_cases![changing_selector_keeps_stored_messages],
    );
}

fn declare_publisher(context: &TestContext) -> SidecarBuilder {
    context.declare_endpoint("publisher", "send: [{topic: events}]")
}

/// Receives and acks messages until the body is "end", and returns the preceding bodies.
async fn receive_until_end_marker(app: &Api) -> Result<Vec<String>> {
    let mut bodies = Vec::new();
    loop {
        match app.receive_and_ack("events").await?.text() {
            end if end == "end" => return Ok(bodies),
            body => bodies.push(body),
        }
    }
}

async fn each_shared_subscription_gets_one_copy_for_all_its_replicas(context: TestContext) -> Result<()> {
    let billing = context.declare_endpoint("billing", "receive: [{topic: events}]");
    let audit = context.declare_endpoint("audit", "receive: [{topic: events}]");
    let (publisher, first_replica, second_replica, audit) =
        tokio::try_join!(declare_publisher(&context), billing.clone(), billing, audit)?;
    publisher
        .send_batch("events", &create_text_batch(0..20))
        .expect_status(200)
        .await?;
    let first = lease_batch(&first_replica, "events", 10).await?;
    let second = lease_batch(&second_replica, "events", 10).await?;
    assert_eq!(
        sort_numerically([collect_field(&first, "text"), collect_field(&second, "text")].concat()),
        create_numbered_bodies(20)
    );
    first_replica.expect_no_message("events").await?;
    assert_eq!(
        collect_field(&lease_batch(&audit, "events", 20).await?, "text"),
        create_numbered_bodies(20)
    );
    Ok(())
}

async fn shared_subscription_retains_messages_while_no_replica_runs(context: TestContext) -> Result<()> {
    let billing = context.declare_endpoint("billing", "receive: [{topic: events}]");
    let publisher = declare_publisher(&context).await?;
    for body in ["before its first replica", "after a stop"] {
        publisher.send("events", body).expect_status(200).await?;
        let replica = billing.clone().await?;
        assert_eq!(replica.receive_and_ack("events").await?.text(), body);
        replica.stop().await?;
    }
    Ok(())
}

async fn rolling_update_misses_no_message_of_shared_subscription(context: TestContext) -> Result<()> {
    let handler = Handler::start(|_| HandlerResponse::ok())?;
    let billing = context.declare_endpoint(
        "billing",
        json!({"receive": [{"topic": "events", "push": {"url": handler.url()}}]}),
    );
    let (publisher, mut replica) = tokio::try_join!(declare_publisher(&context), billing.clone())?;
    let count_queues = || async {
        let names = context.broker.list_queue_names().await?;
        anyhow::Ok(
            names
                .into_iter()
                .filter(|name| name.contains(&context.namespace))
                .count(),
        )
    };
    let initial_queue_count = count_queues().await?;
    for round in 0..3 {
        let publishing = async {
            for number in round * 40..(round + 1) * 40 {
                publisher
                    .send("events", number.to_string())
                    .expect_status(200)
                    .await?;
            }
            Ok(())
        };
        let rolling = async {
            let next_replica = billing.clone().await?;
            replica.stop().await?;
            anyhow::Ok(next_replica)
        };
        (replica, ()) = tokio::try_join!(rolling, publishing)?;
    }
    handler.wait_for_requests(120).await?;
    assert_eq!(
        sort_numerically(handler.get_bodies()),
        create_numbered_bodies(120)
    );
    assert_eq!(count_queues().await?, initial_queue_count);
    wait_until_equal(1, || replica.count_broker_connections()).await?;
    Ok(())
}

async fn per_pod_subscription_delivers_all_messages_to_each_connected_replica(
    context: TestContext,
) -> Result<()> {
    let cache = context.declare_endpoint(
        "cache",
        "receive: [{topic: events, subscription: {mode: PerPod}}]",
    );
    let publisher = declare_publisher(&context).await?;
    publisher.send("events", "too early").expect_status(200).await?;
    let (first_replica, second_replica) = tokio::try_join!(cache.clone(), cache)?;
    publisher
        .send_batch("events", &create_text_batch(["0", "1", "end"]))
        .expect_status(200)
        .await?;
    assert_eq!(
        receive_until_end_marker(&first_replica).await?,
        create_numbered_bodies(2)
    );
    assert_eq!(
        receive_until_end_marker(&second_replica).await?,
        create_numbered_bodies(2)
    );

    // Messages that arrive between two receives are retained, and so are nacked messages.
    publisher.send("events", "later").expect_status(200).await?;
    first_replica
        .settle(first_replica.lease_message("events").await?.token(), "nack")
        .query("delay", "0s")
        .expect_status(204)
        .await?;
    assert_eq!(first_replica.receive_and_ack("events").await?.text(), "later");

    first_replica.stop().await?;
    publisher.send("events", "while away").expect_status(200).await?;
    let new_replica = context.build_sidecar("cache").await?;
    publisher.send("events", "end").expect_status(200).await?;
    assert_eq!(
        receive_until_end_marker(&new_replica).await?,
        create_numbered_bodies(0)
    );
    Ok(())
}

/// Subscribes in each mode with `selector` and `subjects`, sends `batch`, and checks that exactly `expected` arrives.
async fn assert_subscription_filters(
    context: &TestContext,
    selector: Value,
    subjects: Value,
    batch: Value,
    expected: &[&str],
) -> Result<()> {
    for mode in ["PerPod", "Shared"] {
        let receive = json!({"topic": "events", "selector": selector, "subscription": {"mode": mode, "subjects": subjects}});
        let builder = context.declare_endpoint(
            &mode.to_lowercase(),
            json!({"send": [{"topic": "events"}], "receive": [receive]}),
        );
        // Classic cannot store a filter with a queue.
        if (context.broker_kind(), mode) == (BrokerKind::Classic, "Shared") {
            assert_contains_all(
                context.expect_apply_error().await?,
                &["selector", "Shared", context.broker_kind().type_name()],
            );
            continue;
        }
        let app = builder.await?;
        app.send_batch("events", &batch).expect_status(200).await?;
        assert_eq!(receive_until_end_marker(&app).await?, expected, "{mode}");
    }
    Ok(())
}

fn create_regional_message(region: &str, text: &str) -> Value {
    json!({"text": text, "properties": {"region": region, "tier": 1}})
}

async fn selector_filters_subscription(context: TestContext) -> Result<()> {
    let batch = json!([create_regional_message("US", "a"), create_regional_message("EU", "b"), {"text": "c"}, create_regional_message("eu", "d"), create_regional_message("EU", "end")]);
    assert_subscription_filters(
        &context,
        json!("region = 'EU' AND tier = 1"),
        json!([]),
        batch,
        &["b"],
    )
    .await
}

async fn subject_patterns_filter_subscription(context: TestContext) -> Result<()> {
    context.declare_topic("events", "routing: Subject");
    let subjects = [
        "eu.paris",
        "eu",
        "eu.fr.paris",
        "asia.eu.x",
        "euxparis",
        "us",
        "us.ny.nyc",
        "eu.a b/c%d",
    ];
    let mut batch: Vec<_> = subjects
        .iter()
        .map(|subject| json!({"text": subject, "subject": subject}))
        .collect();
    batch.extend([
        json!({"text": "no subject"}),
        json!({"text": "end", "subject": "eu.end"}),
    ]);
    let expected = ["eu.paris", "us", "us.ny.nyc", "eu.a b/c%d"];
    assert_subscription_filters(
        &context,
        Value::Null,
        json!(["eu.*", "us.#"]),
        batch.into(),
        &expected,
    )
    .await
}

async fn changing_selector_keeps_stored_messages(context: TestContext) -> Result<()> {
    let declare_billing = |selector: &str| {
        context.declare_endpoint("billing", format!("receive: [{{topic: events, {selector}}}]"))
    };
    let _ = declare_billing(r#"selector: "region = 'EU'""#);
    let publisher = declare_publisher(&context).await?;
    let publish = |round: u32| {
        let messages =
            ["EU", "US"].map(|region| create_regional_message(region, &format!("{region}{round}")));
        publisher
            .send_batch("events", &json!(messages))
            .expect_status(200)
    };
    publish(1).await?;
    let _ = declare_billing(r#"selector: "region = 'US'""#);
    context.apply().await?;
    publish(2).await?;
    let app = declare_billing("").await?;
    publish(3).await?;
    assert_eq!(
        collect_field(&lease_batch(&app, "events", 4).await?, "text"),
        ["EU1", "US2", "EU3", "US3"]
    );
    Ok(())
}

async fn removing_subscription_keeps_stored_messages(context: TestContext) -> Result<()> {
    let declare_subscriber = || context.declare_endpoint("billing", "receive: [{topic: events}]");
    let _ = declare_subscriber();
    declare_publisher(&context)
        .await?
        .send("events", "stored")
        .expect_status(200)
        .await?;
    let _ = context.declare_endpoint("billing", "send: [{queue: invoices}]");
    context.apply().await?;
    assert_eq!(
        declare_subscriber()
            .await?
            .receive_and_ack("events")
            .await?
            .text(),
        "stored"
    );
    Ok(())
}

async fn no_local_skips_messages_from_same_endpoint(context: TestContext) -> Result<()> {
    let app = context.declare_app("send: [{topic: events}], receive: [{topic: events, noLocal: true}]");
    let audit = context.declare_endpoint("audit", "receive: [{topic: events}]");
    let (publisher, first_replica, second_replica, audit) =
        tokio::try_join!(declare_publisher(&context), app.clone(), app, audit)?;
    first_replica.send("events", "own").expect_status(200).await?;
    second_replica
        .send("events", "a replica's")
        .expect_status(200)
        .await?;
    publisher
        .send_batch("events", &create_text_batch(["another's", "end"]))
        .expect_status(200)
        .await?;
    assert_eq!(receive_until_end_marker(&first_replica).await?, ["another's"]);

    let own_message = audit.receive_and_ack("events").await?;
    assert_eq!(own_message.text(), "own");
    assert_eq!(
        own_message
            .properties()
            .as_object()
            .map_or(0, |properties| properties.len()),
        0,
        "the noLocal marker must not be visible as a property: {own_message:?}"
    );
    Ok(())
}

async fn message_rejected_by_two_subscriptions_is_dead_lettered_twice(context: TestContext) -> Result<()> {
    let spec = "receive: [{topic: events}, {topic: events, deadLetters: true, as: failed}]";
    let billing = context.declare_endpoint("billing", spec);
    let audit = context.declare_endpoint("audit", spec);
    let (publisher, billing, audit) = tokio::try_join!(declare_publisher(&context), billing, audit)?;
    publisher.send("events", "odd").expect_status(200).await?;
    for (app, reason) in [(&billing, "billing"), (&audit, "audit")] {
        app.settle(app.lease_message("events").await?.token(), "reject")
            .query("reason", reason)
            .expect_status(204)
            .await?;
    }
    let dead_letters = lease_batch(&audit, "failed", 2).await?;
    assert_eq!(
        sort_numerically(collect_field(&dead_letters, "deadLetterReason")),
        ["rejected: audit", "rejected: billing"]
    );
    Ok(())
}
