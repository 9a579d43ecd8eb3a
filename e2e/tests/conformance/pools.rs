//! Session pools, reply queue pools and publish windows grow with demand, stay within their limits and shrink again.

use crate::prelude::*;

pub fn add(suite: &mut Suite) {
    suite.add_for_all_brokers(test_cases![
        pools_are_filled_when_sidecar_is_ready,
        pools_shrink_to_size_after_burst_and_to_zero_after_shutdown,
        single_session_serves_sends_while_requests_are_pending,
        request_returns_429_when_no_reply_queue_is_available,
        one_destination_cannot_use_every_reply_queue,
        pool_resize_fails_no_request_in_progress,
        failed_requests_leak_no_session,
        idle_resources_are_evicted_under_memory_pressure,
        full_publish_window_blocks_and_then_returns_429,
        resources_closed_by_broker_are_not_reused,
    ]);
    suite.add_disruptive(
        &[BrokerKind::RabbitMq],
        test_cases![
            session_limit_of_broker_opens_more_connections,
            lost_overflow_connection_is_replaced_and_counted,
        ],
    );
}

/// Returns the numbers of sessions and reply queues that the broker reports.
async fn count_pooled_resources(app: &Sidecar) -> Result<(u64, usize)> {
    Ok((
        app.count_broker_sessions().await?,
        app.list_broker_reply_queues().await?.len(),
    ))
}

async fn pools_are_filled_when_sidecar_is_ready(context: TestContext) -> Result<()> {
    let spec = "send: [{queue: orders}], request: [{queue: pricing}], \
                pool: {sessions: {size: 3}, replyQueues: {size: 5}}";
    let app = context.declare_app(spec).await?;
    assert_eq!(app.get_metric("pool_sessions state=idle").await?, 3);
    assert_eq!(app.get_metric("reply_queues").await?, 5);
    wait_until_equal((3, 5), || count_pooled_resources(&app)).await?;
    let pool = app.get_pool_status().await?;
    let expected_reply_queues =
        json!({"size": 5, "max": 256, "requestsPerQueue": 1, "idle": 5, "busy": 0, "waiting": 0});
    assert_eq!(pool["replyQueues"], expected_reply_queues);
    assert_eq!(pool["sessions"]["size"], json!(3));

    app.send("orders", "x").expect_status(200).await?;
    let request = spawn_requests(&app, 1);
    echo_requests(&context, 1).await?;
    request.await??;
    // Creating each of the five reply queues also checked out a session.
    let metrics = app.scrape_metrics().await?;
    let checkouts = ["want=one_way", "want=two_way", "result=created"]
        .map(|label| metrics.sum(&format!("pool_checkouts_total {label}")));
    assert_eq!(checkouts, [1.0, 6.0, 0.0], "{metrics:?}");
    assert_eq!(count_pooled_resources(&app).await?, (3, 5));
    Ok(())
}

async fn pools_shrink_to_size_after_burst_and_to_zero_after_shutdown(context: TestContext) -> Result<()> {
    let (handler, gate) = Handler::start_gated_echo()?;
    let push = json!({"url": handler.url(), "concurrency": {"min": 16, "max": 16}, "timeout": "2m"});
    let pricing = context.declare_endpoint(
        "pricing",
        json!({"receive": [{"queue": "pricing", "push": push}]}),
    );
    let app = context
        .declare_app("request: [{queue: pricing, timeout: 2m}], pool: {idleTimeout: 1s, acquireTimeout: 2m}");
    let (app, _) = tokio::try_join!(app, pricing)?;

    let burst = spawn_requests(&app, 1000);
    wait_until(|| context.get_depth("pricing"), |depth| *depth >= 100).await?;
    let queues = wait_until(|| app.list_broker_reply_queues(), |queues| queues.len() >= 100).await?;
    let sessions = app.count_broker_sessions().await?;
    assert!(
        sessions <= 16,
        "{sessions} sessions and {} reply queues",
        queues.len()
    );
    assert!(
        queues.len() <= 256,
        "{sessions} sessions and {} reply queues",
        queues.len()
    );
    gate.open();
    burst.await??;

    wait_until_equal((2, 4), || count_pooled_resources(&app)).await?;
    let queues = [queues, app.list_broker_reply_queues().await?].concat();
    app.stop().await?;
    wait_until_equal(0, || app.count_broker_connections()).await?;
    wait_until(
        || context.broker.list_queue_names(),
        |names| names.iter().all(|name| !queues.contains(name)),
    )
    .await?;
    Ok(())
}

async fn single_session_serves_sends_while_requests_are_pending(context: TestContext) -> Result<()> {
    let spec = "send: [{queue: orders}], request: [{queue: pricing, timeout: 2m}], \
                pool: {sessions: {size: 1, max: 1}, replyQueues: {size: 0}, acquireTimeout: 30s}";
    let app = context.declare_app(spec).await?;
    assert_eq!(app.get_metric("pool_sessions kind=send_only").await?, 1);
    let pending_requests = spawn_requests(&app, 3);
    context.wait_for_depth("pricing", 3).await?;
    assert_eq!(
        app.get_metric("pool_checkouts_total want=two_way result=upgraded")
            .await?,
        1
    );

    app.send("orders", "x").expect_status(200).await?;
    assert_eq!(
        app.get_metric("pool_checkouts_total want=one_way result=borrowed")
            .await?,
        1
    );
    assert_eq!(
        app.get_metric("pool_sessions kind=reply_capable state=idle")
            .await?,
        1
    );
    wait_until_equal((1, 3), || count_pooled_resources(&app)).await?;
    echo_requests(&context, 3).await?;
    pending_requests.await?
}

async fn request_returns_429_when_no_reply_queue_is_available(context: TestContext) -> Result<()> {
    let spec = "request: [{queue: pricing, timeout: 2m}], \
                pool: {replyQueues: {size: 1, max: 1}, acquireTimeout: 30s}";
    let app = context.declare_app(spec).await?;
    let first = spawn_requests(&app, 1);
    context.wait_for_depth("pricing", 1).await?;
    let mut waiters = Vec::new();
    for position in 1..=3 {
        waiters.push(tokio::spawn(
            app.send_request("pricing", position.to_string())
                .expect_status(200),
        ));
        wait_until(
            || app.get_pool_status(),
            |pool| pool["replyQueues"]["waiting"] == position,
        )
        .await?;
    }

    app.patch("/v1/pools/main")
        .json(&json!({"acquireTimeout": "200ms"}))
        .expect_status(200)
        .await?;
    let rejected = app.send_request("pricing", "x").expect_status(429).await?;
    assert_eq!(rejected.json()["code"], json!("busy"));
    assert_eq!(rejected.json()["sent"], json!("no"));
    assert!(rejected.header("retry-after").is_some());
    app.patch("/v1/pools/main")
        .json(&json!({"acquireTimeout": "30s"}))
        .expect_status(200)
        .await?;

    // Waiting requests are served in order of arrival.
    for position in create_numbered_bodies(4) {
        let request = context.receive_message("pricing").await?;
        assert_eq!(request.body_text(), position);
        context
            .get_client()
            .await?
            .send_reply(&request, create_reply(&request, &position))
            .await?;
    }
    for reply in try_join_all(waiters).await? {
        reply?;
    }
    first.await?
}

async fn one_destination_cannot_use_every_reply_queue(context: TestContext) -> Result<()> {
    let spec = "request: [{queue: stalled, timeout: 2m}, {queue: pricing, timeout: 2m}], \
                pool: {replyQueues: {max: 8}, acquireTimeout: 2m}";
    let app = context.declare_app(spec).await?;
    for _ in 0..12 {
        tokio::spawn(app.send_request("stalled", "x").into_future());
    }
    let count = |pool: &Value, field: &str| pool["replyQueues"][field].as_u64().unwrap_or(0);
    wait_until(
        || app.get_pool_status(),
        |pool| count(pool, "busy") + count(pool, "waiting") == 12,
    )
    .await?;
    let request = spawn_requests(&app, 1);
    echo_requests(&context, 1).await?;
    request.await?
}

async fn pool_resize_fails_no_request_in_progress(context: TestContext) -> Result<()> {
    let app = context
        .declare_app("request: [{queue: pricing, timeout: 2m}], pool: {acquireTimeout: 30s}")
        .await?;
    let resize = |size: u32, max: u32| {
        let sizes = json!({"size": size, "max": max});
        app.patch("/v1/pools/main")
            .json(&json!({"sessions": sizes, "replyQueues": sizes}))
    };
    assert_eq!(resize(6, 32).expect_json().await?["sessions"]["max"], 32);
    wait_until_equal((6, 6), || count_pooled_resources(&app)).await?;

    let requests = spawn_requests(&app, 12);
    context.wait_for_depth("pricing", 12).await?;
    resize(1, 1).expect_status(200).await?;
    echo_requests(&context, 12).await?;
    requests.await??;
    wait_until_equal((1, 1), || count_pooled_resources(&app)).await?;

    resize(3, 2).expect_problem(400, "bad_request").await?;
    app.patch("/v1/pools/main")
        .json(&json!({"sesions": {}}))
        .expect_problem(400, "bad_request")
        .await?;
    assert_eq!(app.patch("/v1/pools/other").json(&json!({})).await?.status, 404);
    assert_eq!(app.get_pool_status().await?["sessions"]["max"], 1);

    app.reconfigure(|config| config.pool.publish_window = 7).await?;
    wait_until_equal((2, 4), || count_pooled_resources(&app)).await?;
    Ok(())
}

async fn failed_requests_leak_no_session(context: TestContext) -> Result<()> {
    let spec = "send: [{queue: orders}, {queue: gone}], request: [{queue: gone}], \
                pool: {sessions: {size: 4, max: 4}, acquireTimeout: 30s}";
    let app = context.declare_app(spec).await?;
    context
        .broker
        .delete_queue(&context.get_name_on_broker("gone"))
        .await?;
    let requests = (0..100).map(|number| match number % 3 {
        0 => app.send("gone", "x"),
        1 => app.send_request("gone", "x"),
        _ => app
            .send_batch("gone", &create_text_batch(["x"]))
            .query("atomic", true),
    });
    for response in try_join_all(requests.map(IntoFuture::into_future)).await? {
        assert!(matches!(response.status, 501 | 503), "{response:?}");
    }
    for gauge in [
        "pool_sessions state=busy",
        "reply_queues state=busy",
        "publish_in_flight",
    ] {
        app.wait_for_metric(gauge, 0).await?;
    }
    app.send("orders", "x").expect_status(200).await?;
    wait_until_equal(4, || app.count_broker_sessions()).await?;
    Ok(())
}

async fn idle_resources_are_evicted_under_memory_pressure(context: TestContext) -> Result<()> {
    let builder =
        context.declare_app("request: [{queue: pricing}], pool: {idleTimeout: 1h, acquireTimeout: 30s}");
    std::fs::create_dir_all(context.directory().join("v1/memory"))?;
    std::fs::create_dir_all(context.directory().join("v2"))?;
    for (root, usage_file, limit_file) in [
        ("v2", "v2/memory.current", "v2/memory.max"),
        (
            "v1",
            "v1/memory/memory.usage_in_bytes",
            "v1/memory/memory.limit_in_bytes",
        ),
    ] {
        context.write_file(usage_file, "10000000\n")?;
        context.write_file(limit_file, "100000000\n")?;
        let app = builder
            .clone()
            .arg("--cgroup-root", context.directory().join(root))
            .await?;
        let requests = spawn_requests(&app, 10);
        echo_requests(&context, 10).await?;
        requests.await??;
        wait_until(|| count_pooled_resources(&app), |(_, queues)| *queues >= 10).await?;
        context.write_file(usage_file, "99000000\n")?;
        wait_until(
            || count_pooled_resources(&app),
            |(sessions, queues)| *sessions <= 2 && *queues <= 4,
        )
        .await
        .context(root)?;
        app.stop().await?;
    }
    Ok(())
}

async fn full_publish_window_blocks_and_then_returns_429(context: TestContext) -> Result<()> {
    let proxy = context.start_proxy().await?;
    let spec = "send: [{queue: orders, confirm: false}, {queue: big, confirm: false}], \
                pool: {publishWindow: 4, acquireTimeout: 30s}";
    let app = context.declare_app(spec).arg("--max-body", "10Ki").await?;
    app.send("orders", "0").expect_status(202).await?;
    app.send("big", "first").expect_status(202).await?;
    app.wait_for_metric("publish_in_flight", 0).await?;
    app.patch("/v1/pools/main")
        .json(&json!({"acquireTimeout": "300ms"}))
        .expect_status(200)
        .await?;

    proxy.pause_traffic();
    for body in 1..=4 {
        app.send("orders", body.to_string()).expect_status(202).await?;
    }
    let started_at = Instant::now();
    assert_eq!(
        app.send("orders", "refused").expect_problem(429, "busy").await?["sent"],
        "no"
    );
    assert!(started_at.elapsed() >= ms(300));
    assert_eq!(app.get_metric("publish_in_flight destination=orders").await?, 4);
    // Another destination has its own window, which is also limited in bytes.
    app.send("big", vec![0; 6000]).expect_status(202).await?;
    app.send("big", vec![0; 6000]).expect_problem(429, "busy").await?;

    proxy.clear_faults();
    app.wait_for_metric("publish_in_flight", 0).await?;
    app.send("orders", "5").expect_status(202).await?;
    context.wait_for_depth("orders", 6).await?;
    assert_eq!(context.drain_queue("orders").await?, create_numbered_bodies(6));
    Ok(())
}

async fn resources_closed_by_broker_are_not_reused(context: TestContext) -> Result<()> {
    let app = context
        .declare_app("request: [{queue: pricing}], pool: {acquireTimeout: 30s}")
        .await?;
    let old_queues = wait_until(|| app.list_broker_reply_queues(), |queues| queues.len() == 4).await?;
    let outstanding = tokio::spawn(
        app.send_request("pricing", "x")
            .query("timeout", "10m")
            .into_future(),
    );
    context.receive_message("pricing").await?;
    app.wait_for_metric("publish_in_flight", 0).await?;
    context
        .broker
        .close_connections_by_owner(&app.get_container_prefix()?)
        .await?;
    let problem = with_timeout(outstanding).await???.json();
    assert_eq!(problem["code"], json!("connection_lost"));
    assert_eq!(problem["sent"], json!("yes"));

    app.wait_for_metric("reconnects_total", 1).await?;
    let requests = spawn_requests(&app, 4);
    echo_requests(&context, 4).await?;
    requests.await??;
    wait_until(
        || app.list_broker_reply_queues(),
        |queues| queues.len() >= 4 && queues.iter().all(|queue| !old_queues.contains(queue)),
    )
    .await?;
    Ok(())
}

/// Only RabbitMQ has a configurable session limit. The disruptive one allows four sessions per connection.
async fn session_limit_of_broker_opens_more_connections(context: TestContext) -> Result<()> {
    let spec = "send: [{queue: orders}], receive: [{queue: orders}], pool: {sessions: {size: 10}}";
    let app = context.declare_app(spec).await?;
    wait_until_equal(10, || app.count_broker_sessions()).await?;
    assert_eq!(app.count_broker_connections().await?, 3);
    assert_eq!(app.get_pool_status().await?["connections"], json!(3));
    try_join_all((0..50).map(|_| app.send("orders", "x").expect_status(200))).await?;
    app.receive_and_ack("orders").await?;
    app.stop().await?;
    wait_until_equal(0, || app.count_broker_connections()).await?;
    context.assert_remaining_messages("orders", 49).await?;
    Ok(())
}

async fn lost_overflow_connection_is_replaced_and_counted(context: TestContext) -> Result<()> {
    let spec = "send: [{queue: orders}], pool: {sessions: {size: 6}}";
    let app = context.declare_app(spec).await?;
    wait_until_equal(6, || app.count_broker_sessions()).await?;
    let owner = app.get_container_prefix()?;
    assert_eq!(context.broker.close_connections_by_owner(&owner).await?, 2);

    app.wait_for_metric("reconnects_total", 2).await?;
    assert_eq!(app.count_log_lines("overflow connection lost").await?, 1);
    wait_until_equal(6, || app.count_broker_sessions()).await?;
    Ok(())
}
