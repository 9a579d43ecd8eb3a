//! Tests each cell of the capability table: the feature works, or it is rejected by name.

use queueside_config::Feature;

use crate::prelude::*;
use crate::sessions::Session;

const APP_SPEC: &str = "send: [{queue: orders}], receive: [{queue: orders}]";

pub fn add(suite: &mut Suite) {
    suite.add_for_all_brokers(test_cases![
        selector_receives_only_matching_messages,
        malformed_selector_is_rejected_with_reason,
        browse_is_complete_or_marked_truncated_and_consumes_nothing,
        transaction_commits_or_is_unsupported,
        delayed_message_is_delivered_after_delay,
        higher_priority_message_is_delivered_first,
        expired_message_is_not_delivered,
        message_group_is_delivered_to_one_replica,
        repeated_idempotency_key_is_dropped_within_one_endpoint,
        send_to_topic_without_subscriptions_succeeds,
        generic_amqp_broker_supports_only_declared_features,
    ]);
}

fn has_feature(app: &Sidecar, feature: Feature) -> Result<bool> {
    Ok(app.read_config()?.brokers[TestContext::BROKER]
        .capabilities
        .has(feature))
}

/// Returns true if the broker has `feature`. Otherwise checks that `request` sends nothing and gets a 501 that
/// contains `keyword` and the broker's type.
async fn check_feature_support(
    context: &TestContext,
    app: &Sidecar,
    feature: Feature,
    keyword: &str,
    request: ApiRequest,
) -> Result<bool> {
    if has_feature(app, feature)? {
        return Ok(true);
    }
    let initial_depth = context.get_depth("orders").await?;
    let detail = request.expect_problem(501, "unsupported").await?["detail"].to_string();
    assert_contains_all(
        &detail,
        &[&app.read_config()?.brokers[TestContext::BROKER].type_name],
    );
    assert_contains_all(detail.to_lowercase(), &[keyword]);
    assert_eq!(context.get_depth("orders").await?, initial_depth);
    Ok(false)
}

/// Starts a sidecar with `feature` enabled. On Classic, first checks that it is rejected unless the Broker lists it.
async fn start_app_with_feature(
    context: &TestContext,
    feature: Feature,
    keyword: &str,
    header: (&str, &str),
) -> Result<Sidecar> {
    context.edit_broker("features: null");
    let app = context.declare_app(APP_SPEC).await?;
    let request = app.send("orders", "x").header(header.0, header.1);
    if context.broker_kind() != BrokerKind::Classic
        || check_feature_support(context, &app, feature, keyword, request).await?
    {
        return Ok(app);
    }
    context.edit_broker(json!({"features": [feature]}));
    let app = context.build_sidecar("app").await?;
    assert!(has_feature(&app, feature)?);
    Ok(app)
}

async fn selector_receives_only_matching_messages(context: TestContext) -> Result<()> {
    let unfiltered = context.declare_app(APP_SPEC).await?;
    let create_message = |region: &str, text: &str| json!({"text": text, "properties": {"region": region}});
    let batch = json!([create_message("us", "0"), create_message("eu", "a"), {"text": "1"}, create_message("EU", "2"), create_message("eu", "b")]);
    unfiltered.send_batch("orders", &batch).expect_status(200).await?;

    let filtered = context.declare_endpoint(
        "filtered",
        r#"receive: [{queue: orders, selector: "region = 'eu'"}]"#,
    );
    let session = Session::open(&unfiltered, "").await?;
    let consumer = || {
        session
            .post("consumers")
            .json(&json!({"destination": "orders", "selector": "region = 'us'"}))
    };
    if !check_feature_support(&context, &unfiltered, Feature::Selectors, "selector", consumer()).await? {
        assert_contains_all(
            context.expect_apply_error().await?,
            &["selector", context.broker_kind().type_name()],
        );
        return Ok(());
    }
    let filtered = filtered.await?;
    assert_eq!(
        [
            filtered.receive_and_ack("orders").await?.text(),
            filtered.receive_and_ack("orders").await?.text()
        ],
        ["a", "b"]
    );
    filtered.expect_no_message("orders").await?;
    let consumer = consumer().expect_status(201).await?;
    assert_eq!(
        session
            .receive_text(consumer.header("location").context("no Location")?)
            .await?,
        "0"
    );
    let remaining = context
        .get_client()
        .await?
        .receive_exactly(&context.get_queue_address("orders"), 2)
        .await?;
    assert_eq!(
        remaining
            .iter()
            .map(|message| (message.body_bytes(), message.delivery_count))
            .collect::<Vec<_>>(),
        [(&b"1"[..], 0), (b"2", 0)]
    );
    Ok(())
}

async fn malformed_selector_is_rejected_with_reason(context: TestContext) -> Result<()> {
    for kind in ["queue", "topic"] {
        let builder = context.declare_app(format!("receive: [{{{kind}: {kind}, selector: 'region = = 5'}}]"));
        let reason = match context.apply().await {
            Err(error) => format!("{error:#}"),
            // Only the broker validates the selector, when a consumer attaches.
            Ok(()) => {
                let app = builder.start_until_healthy().await?;
                let response = app.receive(kind).await?;
                assert!(response.status >= 400, "{response:?}");
                response.text()
            }
        };
        assert_contains_all(reason.to_lowercase(), &["selector"]);
    }
    Ok(())
}

async fn browse_is_complete_or_marked_truncated_and_consumes_nothing(context: TestContext) -> Result<()> {
    let app = context.declare_app(APP_SPEC).await?;
    let batch = (0..1000).map(|number| json!({"text": number.to_string(), "properties": {"n": number}}));
    app.send_batch("orders", &batch.collect())
        .expect_status(200)
        .await?;
    let browse = |max: u32| app.get("/v1/browse/orders").query("max", max);
    if !check_feature_support(&context, &app, Feature::Browse, "brows", browse(1)).await? {
        return Ok(());
    }
    let full_response = browse(2000).expect_status(200).await?;
    let bodies = collect_field(&full_response.json(), "text");
    assert!(
        bodies.len() == 1000
            || (bodies.len() >= 200 && full_response.header("queueside-truncated") == Some("true"))
    );
    assert_eq!(bodies, create_numbered_bodies(bodies.len()));
    let partial_response = browse(3).expect_status(200).await?;
    assert_eq!(
        collect_field(&partial_response.json(), "text"),
        create_numbered_bodies(3)
    );
    assert_eq!(partial_response.header("queueside-truncated"), Some("true"));
    assert_eq!(
        collect_field(
            &browse(9)
                .query("selector", "n = 5 OR n = 7")
                .expect_json()
                .await?,
            "text"
        ),
        ["5", "7"]
    );

    let browser = Session::open(&app, "")
        .await?
        .create_child("browsers", "orders")
        .await?;
    assert_eq!(
        collect_field(
            &app.get(&format!("{browser}/messages?max=2"))
                .expect_json()
                .await?,
            "text"
        ),
        create_numbered_bodies(2)
    );
    let remaining = context
        .get_client()
        .await?
        .receive_exactly(&context.get_queue_address("orders"), 1000)
        .await?;
    assert!(
        remaining
            .iter()
            .zip(create_numbered_bodies(1000))
            .all(|(message, body)| message.body_text() == body && message.delivery_count == 0)
    );
    assert_eq!(browse(5).expect_json().await?, json!([]));
    Ok(())
}

async fn transaction_commits_or_is_unsupported(context: TestContext) -> Result<()> {
    let app = context.declare_app(APP_SPEC).await?;
    let send_atomic_batch = || {
        app.send_batch("orders", &create_text_batch(0..3))
            .query("atomic", true)
    };
    if check_feature_support(
        &context,
        &app,
        Feature::Transactions,
        "transaction",
        send_atomic_batch(),
    )
    .await?
    {
        send_atomic_batch().expect_status(200).await?;
        assert_eq!(context.drain_queue("orders").await?, create_numbered_bodies(3));
        return Ok(());
    }
    let sessions = format!("{}/sessions", Session::open(&app, "").await?.connection);
    let begin = app.post(&sessions).json(&json!({"transacted": true}));
    check_feature_support(&context, &app, Feature::Transactions, "transaction", begin).await?;
    let _ = context.declare_endpoint(
        "listener",
        create_push_spec(&Handler::start(|_| HandlerResponse::ok())?, "transacted: true"),
    );
    assert_contains_all(
        context.expect_apply_error().await?,
        &["transact", context.broker_kind().type_name()],
    );
    Ok(())
}

async fn delayed_message_is_delivered_after_delay(context: TestContext) -> Result<()> {
    let app = start_app_with_feature(&context, Feature::Delay, "delay", ("Queueside-Delay", "1s")).await?;
    let send_delayed = |delay: &str| {
        app.send("orders", delay.to_owned())
            .header("Queueside-Delay", delay)
    };
    if check_feature_support(&context, &app, Feature::Delay, "delay", send_delayed("1h")).await? {
        send_delayed("1h").expect_status(200).await?;
        let sent_at = Instant::now();
        send_delayed("2s").expect_status(200).await?;
        assert_eq!(app.receive_and_ack("orders").await?.text(), "2s");
        assert!(sent_at.elapsed() >= ms(1500), "{:?}", sent_at.elapsed());
    }
    Ok(())
}

async fn higher_priority_message_is_delivered_first(context: TestContext) -> Result<()> {
    let app = start_app_with_feature(
        &context,
        Feature::Priority,
        "priority",
        ("Queueside-Priority", "9"),
    )
    .await?;
    let send_with_priority = |priority: u8| {
        app.send("orders", priority.to_string())
            .header("Queueside-Priority", priority)
    };
    if check_feature_support(
        &context,
        &app,
        Feature::Priority,
        "priority",
        send_with_priority(9),
    )
    .await?
    {
        for priority in [1, 1, 1, 9] {
            send_with_priority(priority).expect_status(200).await?;
        }
        let first = app.receive_and_ack("orders").await?;
        assert_eq!(first.text().as_str(), "9");
        assert_eq!(first.header("queueside-priority"), Some("9"));
    }
    Ok(())
}

async fn expired_message_is_not_delivered(context: TestContext) -> Result<()> {
    let app = context.declare_app(APP_SPEC).await?;
    let send_with_ttl = |ttl: &str| app.send("orders", ttl.to_owned()).header("Queueside-TTL", ttl);
    if check_feature_support(&context, &app, Feature::TimeToLive, "live", send_with_ttl("1h")).await? {
        send_with_ttl("1s").expect_status(200).await?;
        sleep(ms(1500)).await;
        send_with_ttl("1h").expect_status(200).await?;
        let received = app.receive_and_ack("orders").await?;
        assert_eq!(received.text(), "1h");
        let ttl: u64 = received
            .header("queueside-ttl")
            .context("no TTL")?
            .trim_end_matches("ms")
            .parse()?;
        assert!((3_500_000..=3_600_000).contains(&ttl), "{ttl}");
    }
    Ok(())
}

/// Without the feature, the group id is still transferred, and `singleActiveConsumer` keeps the group on one replica.
async fn message_group_is_delivered_to_one_replica(context: TestContext) -> Result<()> {
    let sender = context
        .declare_endpoint("sender", "send: [{queue: orders}]")
        .await?;
    let mut queue = "orders";
    let groups = ["a", "b", "c", "d"];
    if !has_feature(&sender, Feature::Groups)? {
        queue = "single";
        context.declare_queue(queue, "singleActiveConsumer: true");
    }
    let handlers = [
        Handler::start(|_| HandlerResponse::ok().with_delay(ms(5)))?,
        Handler::start(|_| HandlerResponse::ok().with_delay(ms(5)))?,
    ];
    let declare_replica = |name: &str, handler: &Handler| {
        let push = json!({"url": handler.url(), "concurrency": {"max": 4}});
        context.declare_endpoint(
            name,
            json!({"send": [{"queue": queue}], "receive": [{"queue": queue, "push": push}]}),
        )
    };
    let (first, second) = tokio::try_join!(
        declare_replica("one", &handlers[0]),
        declare_replica("other", &handlers[1])
    )?;
    for app in [&first, &second] {
        wait_until_equal(json!(true), || get_listener_field(app, "attached")).await?;
    }
    let batch = create_numbered_bodies(20)
        .into_iter()
        .flat_map(|text| groups.map(|group| json!({"text": text, "group": group})));
    first
        .send_batch(queue, &batch.collect())
        .expect_status(200)
        .await?;
    wait_until_equal(80, || async {
        Ok(handlers[0].get_requests().len() + handlers[1].get_requests().len())
    })
    .await?;
    for group in groups {
        let actual = handlers.each_ref().map(|handler| {
            let group_requests = handler
                .get_requests()
                .into_iter()
                .filter(|request| request.header("queueside-group") == Some(group));
            group_requests.map(|request| request.text()).collect::<Vec<_>>()
        });
        assert!(
            actual.contains(&create_numbered_bodies(20)),
            "{group}: {actual:?}"
        );
    }
    Ok(())
}

async fn repeated_idempotency_key_is_dropped_within_one_endpoint(context: TestContext) -> Result<()> {
    let other_app = context.declare_endpoint("other", APP_SPEC);
    let (app, replica, other_app) = tokio::try_join!(
        context.declare_app(APP_SPEC),
        context.build_sidecar("app"),
        other_app
    )?;
    let send_with_key =
        |app: &Api, body: &'static str, key| app.send("orders", body).header("Idempotency-Key", key);
    if check_feature_support(
        &context,
        &app,
        Feature::DuplicateDetection,
        "duplicate",
        send_with_key(&app, "x", "1"),
    )
    .await?
    {
        send_with_key(&app, "first", "1").expect_status(200).await?;
        send_with_key(&replica, "repeat", "1").expect_status(200).await?;
        send_with_key(&other_app, "another app's", "1")
            .expect_status(200)
            .await?;
        send_with_key(&app, "second", "2").expect_status(200).await?;
        assert_eq!(
            context.drain_queue("orders").await?,
            ["first", "another app's", "second"]
        );
    }
    Ok(())
}

async fn send_to_topic_without_subscriptions_succeeds(context: TestContext) -> Result<()> {
    let app = context
        .declare_app("send: [{topic: unsubscribed}, {topic: subscribed}], receive: [{topic: subscribed}]")
        .await?;
    let expected_routed = has_feature(&app, Feature::UnroutableReported)?.then_some(false);
    assert_eq!(
        app.send("unsubscribed", "x").expect_json().await?["routed"],
        json!(expected_routed)
    );
    assert_ne!(app.send("subscribed", "x").expect_json().await?["routed"], false);
    Ok(())
}

/// Each of the three brokers is used as a generic AMQP 1.0 peer.
async fn generic_amqp_broker_supports_only_declared_features(context: TestContext) -> Result<()> {
    for queue in ["orders", "pricing"] {
        context
            .broker
            .create_queue(&context.get_name_on_broker(queue))
            .await?;
    }
    let initial_queues = context.broker.list_queue_names().await?;
    set_client_secret(&context);
    let address_template = context
        .broker
        .get_queue_address("NAME")
        .address
        .replace("NAME", "{name}");
    let amqp = json!({"queueAddress": address_template, "terminusCapabilities": true});
    context
        .edit_broker(json!({"type": "AMQP", "management": null, "amqp": amqp, "features": ["TimeToLive"]}));
    let app = context
        .declare_app("send: [{queue: orders}], receive: [{queue: orders}], request: [{queue: pricing}]")
        .await?;

    app.send("orders", "round trip")
        .header("Queueside-TTL", "1h")
        .expect_status(200)
        .await?;
    context
        .publish_message("orders", context.receive_message("orders").await?)
        .await?;
    assert_eq!(app.receive_and_ack("orders").await?.text(), "round trip");
    let request = spawn_requests(&app, 1);
    echo_requests(&context, 1).await?;
    request.await??;

    let priority_send = app.send("orders", "x").header("Queueside-Priority", 9);
    assert!(!check_feature_support(&context, &app, Feature::Priority, "priority", priority_send).await?);
    assert!(
        !check_feature_support(
            &context,
            &app,
            Feature::Browse,
            "brows",
            app.get("/v1/browse/orders")
        )
        .await?
    );
    app.stop().await?;
    let is_new_queue = |name: &String| name.contains(&context.namespace) && !initial_queues.contains(name);
    wait_until(
        || context.broker.list_queue_names(),
        |names| !names.iter().any(is_new_queue),
    )
    .await?;

    context.declare_queue("orders", "maxMessages: 10");
    assert_contains_all(context.expect_apply_error().await?, &["maxMessages", "AMQP"]);
    Ok(())
}
