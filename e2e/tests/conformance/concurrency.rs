//! The number and the order of a push listener's concurrent handler requests.

use std::collections::BTreeSet;

use crate::prelude::*;

pub fn add(suite: &mut Suite) {
    suite.add_for_all_brokers(test_cases![
        concurrency_rises_to_max_under_burst_and_returns_to_min,
        concurrency_one_preserves_order_of_1000_messages,
        concurrency_one_preserves_order_across_retries,
        messages_of_one_group_are_handled_sequentially_in_order,
        blocked_replica_releases_prefetched_messages_to_idle_replica,
        concurrent_topic_listener_receives_no_duplicates,
    ]);
}

async fn concurrency_rises_to_max_under_burst_and_returns_to_min(context: TestContext) -> Result<()> {
    let (handler, gate) = Handler::start_gated_echo()?;
    let app = context
        .declare_app(create_push_spec(
            &handler,
            "concurrency: {min: 1, max: 20}, timeout: 2m",
        ))
        .await?;
    assert_eq!(get_listener_field(&app, "concurrency").await?, 1);
    context.publish_messages("orders", 0..100).await?;
    handler.wait_for_requests(20).await?;
    assert_eq!(
        app.get_metric("listener_concurrency destination=orders").await?,
        20
    );
    gate.open();
    handler.wait_for_requests(100).await?;

    let publish_one_and_get_concurrency = || async {
        context.publish_messages("orders", ["probe"]).await?;
        get_listener_field(&app, "concurrency").await
    };
    wait_until_equal(json!(1), publish_one_and_get_concurrency).await?;
    assert_eq!(handler.get_peak_concurrency(), 20);
    assert!(
        handler
            .get_requests()
            .iter()
            .all(|request| request.delivery_count() == 1)
    );
    assert_eq!(
        sort_numerically(
            handler
                .get_bodies()
                .into_iter()
                .filter(|body| body != "probe")
                .collect()
        ),
        create_numbered_bodies(100)
    );
    Ok(())
}

async fn concurrency_one_preserves_order_of_1000_messages(context: TestContext) -> Result<()> {
    let handler = Handler::start(|_| HandlerResponse::ok())?;
    let mut spec = create_push_spec(&handler, "");
    spec["receive"][0]["prefetch"] = json!(50);
    context.declare_app(spec).await?;
    context.publish_messages("orders", 0..1000).await?;
    handler.wait_for_requests(1000).await?;
    assert_eq!(handler.get_bodies(), create_numbered_bodies(1000));
    assert_eq!(handler.get_peak_concurrency(), 1);
    Ok(())
}

async fn concurrency_one_preserves_order_across_retries(context: TestContext) -> Result<()> {
    let handler = Handler::start(
        |request| match (request.text().as_str(), request.delivery_count()) {
            ("1", 1 | 2) | ("3", 1) => HandlerResponse::from_status(500),
            _ => HandlerResponse::ok(),
        },
    )?;
    context.declare_app(create_push_spec(&handler, "")).await?;
    context.publish_messages("orders", 0..5).await?;
    handler.wait_for_requests(8).await?;
    assert_eq!(handler.get_bodies(), ["0", "1", "1", "1", "2", "3", "3", "4"]);
    Ok(())
}

async fn messages_of_one_group_are_handled_sequentially_in_order(context: TestContext) -> Result<()> {
    let handler = Handler::start(
        |request| match (request.text().as_str(), request.delivery_count()) {
            ("2", 1) => HandlerResponse::from_status(500),
            _ => HandlerResponse::ok().with_delay(ms(30)),
        },
    )?;
    let mut spec = create_push_spec(&handler, "concurrency: {min: 8, max: 8}");
    spec["send"] = json!([{"queue": "orders"}]);
    let app = context.declare_app(spec).await?;
    let groups = ["a", "b", "c", "d"];
    let batch = create_numbered_bodies(10)
        .into_iter()
        .flat_map(|text| groups.map(|group| json!({"text": text, "group": group})));
    app.send_batch("orders", &batch.collect())
        .expect_status(200)
        .await?;

    let requests = handler.wait_for_requests(44).await?;
    for group in groups {
        let group_requests: Vec<_> = requests
            .iter()
            .filter(|request| request.header("queueside-group") == Some(group))
            .collect();
        assert_eq!(
            group_requests
                .iter()
                .map(|request| request.text())
                .collect::<String>(),
            "01223456789",
            "{group}"
        );
        assert!(
            group_requests
                .windows(2)
                .all(|pair| pair[0].ended.is_some_and(|ended| ended <= pair[1].started))
        );
    }
    assert!(
        (2..=4).contains(&handler.get_peak_concurrency()),
        "{}",
        handler.get_peak_concurrency()
    );
    Ok(())
}

async fn blocked_replica_releases_prefetched_messages_to_idle_replica(context: TestContext) -> Result<()> {
    let (blocked, _gate) = Handler::start_gated_echo()?;
    let idle = Handler::start(|_| HandlerResponse::ok())?;
    let idle_replica = context.declare_endpoint("idle", create_push_spec(&idle, ""));
    context
        .declare_endpoint("stuck", create_push_spec(&blocked, "timeout: 10m"))
        .await?;
    context.publish_messages("orders", 0..50).await?;
    blocked.wait_for_requests(1).await?;
    idle_replica.await?;
    idle.wait_for_requests(49).await?;
    assert_eq!(
        sort_numerically([blocked.get_bodies(), idle.get_bodies()].concat()),
        create_numbered_bodies(50)
    );
    Ok(())
}

async fn concurrent_topic_listener_receives_no_duplicates(context: TestContext) -> Result<()> {
    for mode in ["Shared", "PerPod"] {
        let handler = Handler::start(|_| HandlerResponse::ok().with_delay(ms(20)))?;
        let push = json!({"url": handler.url(), "concurrency": {"min": 4, "max": 16}});
        let topic = mode.to_lowercase();
        let receive = json!({"topic": topic, "subscription": {"mode": mode}, "push": push});
        let app = context
            .declare_endpoint(&topic, json!({"send": [{"topic": topic}], "receive": [receive]}))
            .await?;
        wait_until_equal(json!(true), || get_listener_field(&app, "attached")).await?;
        app.send_batch(&topic, &create_text_batch(0..100))
            .expect_status(200)
            .await?;
        let count_distinct_bodies =
            || async { Ok(handler.get_bodies().into_iter().collect::<BTreeSet<_>>().len()) };
        wait_until_equal(100, count_distinct_bodies).await?;
        app.stop().await?;
        assert_eq!(
            sort_numerically(handler.get_bodies()),
            create_numbered_bodies(100),
            "{mode}"
        );
    }
    Ok(())
}
