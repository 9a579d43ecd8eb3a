//! The sidecar's behavior when the broker crashes, restarts, runs low on memory or stops serving a session.

use std::cell::RefCell;
use std::collections::BTreeSet;

use e2e::frames::{DISPOSITION, END, has_performative};

use crate::frame_proxy::start_frame_proxy;
use crate::prelude::*;

pub fn add(suite: &mut Suite) {
    suite.add_disruptive(
        &BrokerKind::ALL,
        test_cases![
            broker_crash_during_sends_ends_all_requests_and_loses_no_confirmed_message,
            listeners_reattach_without_leaks_across_broker_restarts,
        ],
    );
    suite.add_disruptive(
        &[BrokerKind::RabbitMq],
        test_cases![
            memory_alarm_blocks_sends_but_not_deliveries_and_acks,
            handler_may_run_longer_than_broker_consumer_timeout,
        ],
    );
    suite.add_for_brokers(
        &[BrokerKind::Artemis],
        test_cases![blocked_address_blocks_only_its_own_sends],
    );
    suite.add_for_all_brokers(test_cases![session_without_confirms_is_replaced]);
}

async fn broker_crash_during_sends_ends_all_requests_and_loses_no_confirmed_message(
    context: TestContext,
) -> Result<()> {
    let spec = "send: [{queue: orders}], request: [{queue: pricing}], pool: {acquireTimeout: 2s}";
    let app = context.declare_app(spec).await?;
    let created_at = Instant::now();
    let outstanding = tokio::spawn(
        app.send_request("pricing", "x")
            .query("timeout", "10m")
            .into_future(),
    );
    let old_request = context.receive_message("pricing").await?;

    let responses = RefCell::new(Vec::new());
    let run_sender = async |sender_index: usize| {
        for number in 0.. {
            let body = format!("{sender_index}-{number}");
            let started_at = Instant::now();
            let response = app.send("orders", body.clone()).query("timeout", "5s").await?;
            assert!(
                started_at.elapsed() < secs(15),
                "a send took {:?}",
                started_at.elapsed()
            );
            responses
                .borrow_mut()
                .push((body, response.status, response.json()["sent"].take()));
            if response.status == 503 {
                break;
            }
            sleep(ms(20)).await;
        }
        anyhow::Ok(())
    };
    let crash = async {
        // RabbitMQ can lose a quorum queue that was created just before the crash.
        wait_until(
            || context.get_depth("orders"),
            |depth| *depth >= 50 && created_at.elapsed() > secs(2),
        )
        .await?;
        context.broker.kill().await
    };
    tokio::try_join!(try_join_all((0..8).map(run_sender)), crash)?;
    assert_eq!(
        with_timeout(outstanding).await???.json()["code"],
        "connection_lost"
    );
    app.admin.get("/readyz").expect_status(503).await?;

    context.broker.start_process().await?;
    app.wait_until_ready().await?;
    let client = context.broker.connect_client().await?;
    wait_until(
        || app.send("orders", "last").into_future(),
        |response| response.status == 200,
    )
    .await?;
    let count = context.get_depth("orders").await? as usize;
    let stored = client
        .receive_exactly(&context.get_queue_address("orders"), count)
        .await?;
    for (body, status, sent) in responses.take() {
        let copy_count = stored
            .iter()
            .filter(|message| message.body_text() == body)
            .count();
        let is_consistent = match (status, sent.as_str()) {
            (200, _) => copy_count == 1,
            (_, Some("no")) => copy_count == 0,
            (_, Some("unknown")) => copy_count <= 1,
            _ => false,
        };
        assert!(
            is_consistent,
            "{body} got status {status} with sent={sent}, but the queue has {copy_count} copies"
        );
    }

    let pending_request = tokio::spawn(app.send_request("pricing", "new").expect_status(200));
    let receiver = client
        .attach_receiver(&context.get_queue_address("pricing"))
        .await?;
    let new_request = wait_until(|| receiver.receive(), |request| request.body_text() == "new").await?;
    assert_ne!(new_request.reply_to, old_request.reply_to);
    client
        .send_reply(&new_request, create_reply(&new_request, "450"))
        .await?;
    assert_eq!(pending_request.await??.text(), "450");
    Ok(())
}

async fn listeners_reattach_without_leaks_across_broker_restarts(context: TestContext) -> Result<()> {
    let (handler, gate) = Handler::start_gated_echo()?;
    let queues: Vec<String> = (0..10).map(|number| format!("q{number}")).collect();
    let push = json!({"url": handler.url(), "timeout": "10m"});
    let receive: Value = queues
        .iter()
        .map(|queue| json!({"queue": queue, "push": push, "prefetch": 3}))
        .collect();
    let builder = context.declare_app(json!({"receive": receive}));
    context.apply().await?;
    for queue in &queues {
        context
            .publish_messages(queue, (0..10).map(|number| format!("{queue}-{number}")))
            .await?;
    }

    context.broker.stop().await?;
    let app = builder.start_until_healthy().await?;
    let get_attached_states = || async {
        Ok(collect_field(
            &app.get("/v1/listeners").expect_json().await?,
            "attached",
        ))
    };
    assert_eq!(get_attached_states().await?, ["false"; 10]);
    context.broker.start_process().await?;
    handler.wait_for_requests(10).await?;

    let container_prefix = app.get_container_prefix()?;
    // For the sidecar, a closed connection is equivalent to a restart, and it is much faster.
    for round in 0..5 {
        let reconnects = app.get_metric("reconnects_total").await?;
        if round == 0 {
            context.broker.restart().await?;
        } else {
            wait_until(
                || context.broker.close_connections_by_owner(&container_prefix),
                |closed| *closed > 0,
            )
            .await?;
        }
        wait_until(|| app.get_metric("reconnects_total"), |count| *count > reconnects).await?;
        wait_until(get_attached_states, |states| states == &["true"; 10]).await?;
    }
    gate.open();
    wait_until_equal(100, || async {
        Ok(handler.get_bodies().into_iter().collect::<BTreeSet<_>>().len())
    })
    .await?;
    // Expect ten listener sessions and two pooled sessions. This RabbitMQ allows four sessions per connection, and
    // the probe session of a new connection may still occupy one of them.
    let expected_connections = if context.broker_kind() == BrokerKind::RabbitMq {
        3..=4
    } else {
        1..=1
    };
    let get_broker_usage = || async {
        Ok((
            app.count_broker_connections().await?,
            app.count_broker_sessions().await?,
        ))
    };
    wait_until(get_broker_usage, |(connection_count, sessions)| {
        expected_connections.contains(connection_count) && *sessions == 12
    })
    .await?;
    for queue in &queues {
        wait_until_equal((1, 0), || async {
            Ok((
                context.get_consumer_count(queue).await?,
                context.get_depth(queue).await?,
            ))
        })
        .await?;
    }
    app.stop().await?;
    for queue in &queues {
        context.assert_remaining_messages(queue, 0).await?;
    }
    Ok(())
}

async fn memory_alarm_blocks_sends_but_not_deliveries_and_acks(context: TestContext) -> Result<()> {
    let spec =
        "send: [{queue: news}], receive: [{queue: orders}], pool: {acquireTimeout: 1s, publishWindow: 8}";
    let app = context.declare_app(spec).await?;
    context.publish_messages("orders", 0..50).await?;
    app.send("news", "before").expect_status(200).await?;
    context.broker.set_memory_alarm(true).await?;
    let check_during_alarm = async {
        let send = || app.send("news", "x").query("timeout", "2s").into_future();
        wait_until(send, |response| response.status != 200).await?;
        let responses = try_join_all((0..30).map(|_| send())).await?;
        assert!(
            responses
                .iter()
                .all(|response| matches!(response.status, 429 | 504)),
            "{responses:?}"
        );
        assert!(responses.iter().any(|response| response.status == 429));
        assert!(app.get_metric("publish_in_flight").await? <= 8);
        let backlog = lease_batch(&app, "orders", 50).await?;
        assert_eq!(ack_batch(&app, &backlog).await?, ["204"; 50]);
        anyhow::Ok(())
    };
    // Clear the alarm even after a failure, because the next test uses this broker.
    let outcome = futures::FutureExt::catch_unwind(std::panic::AssertUnwindSafe(check_during_alarm)).await;
    context.broker.set_memory_alarm(false).await?;
    outcome.unwrap_or_else(|panic| std::panic::resume_unwind(panic))?;

    wait_until(
        || app.send("news", "after").into_future(),
        |response| response.status == 200,
    )
    .await?;
    app.stop().await?;
    context.assert_remaining_messages("orders", 0).await?;
    Ok(())
}

async fn blocked_address_blocks_only_its_own_sends(context: TestContext) -> Result<()> {
    let spec = "send: [{queue: orders}, {queue: news}], receive: [{queue: orders}], \
                pool: {acquireTimeout: 1s, sessions: {size: 1, max: 1}}";
    let app = context.declare_app(spec).await?;
    let block_settings = json!({"addressFullMessagePolicy": "BLOCK", "maxSizeMessages": 5}).to_string();
    let operation = "addAddressSettings(java.lang.String,java.lang.String)";
    context
        .broker
        .execute_operation(
            operation,
            json!([context.get_name_on_broker("orders"), block_settings]),
        )
        .await?;
    // Artemis blocks by withholding credit, so the initial credit must be used up first.
    let send_large_batch = || {
        app.send_batch("orders", &create_text_batch(0..500))
            .query("timeout", "10s")
            .expect_json()
    };
    wait_until(send_large_batch, |results| {
        collect_field(results, "status")
            .iter()
            .any(|status| status != "200")
    })
    .await?;
    let rejected = app.send("orders", "x").await?;
    assert!(matches!(rejected.status, 429 | 507), "{rejected:?}");
    assert!(rejected.json()["sent"] == "no", "{rejected:?}");

    app.send("news", "x").expect_status(200).await?;
    let backlog = lease_batch(&app, "orders", context.get_depth("orders").await? as usize).await?;
    ack_batch(&app, &backlog).await?;
    wait_until(
        || app.send("orders", "after").into_future(),
        |response| response.status == 200,
    )
    .await?;
    Ok(())
}

/// The disruptive RabbitMQ has a consumer timeout of 1s, which version 4.2 applies only to AMQP 0-9-1.
async fn handler_may_run_longer_than_broker_consumer_timeout(context: TestContext) -> Result<()> {
    context
        .broker
        .run_rabbitmqctl(&["eval", "application:set_env(rabbit, channel_tick_interval, 500)."])
        .await?;
    let handler = Handler::start(|request| {
        HandlerResponse::ok().with_delay(secs(if request.text() == "slow" { 4 } else { 0 }))
    })?;
    let app = context.declare_app(create_push_spec(&handler, "")).await?;
    context.publish_messages("orders", ["slow", "next"]).await?;
    wait_until(
        || async { Ok(handler.get_bodies()) },
        |bodies| bodies.contains(&"next".to_owned()),
    )
    .await?;
    app.stop().await?;
    assert_eq!(handler.get_bodies(), ["slow", "next"]);
    context.assert_remaining_messages("orders", 0).await?;
    Ok(())
}

async fn session_without_confirms_is_replaced(context: TestContext) -> Result<()> {
    let mut stuck_channel = None;
    let mut has_ended = false;
    let drop_confirms = move |frame: Vec<u8>| {
        let channel = [frame[6], frame[7]];
        has_ended |= has_performative(END, &frame) && stuck_channel == Some(channel);
        let is_dropped = has_performative(DISPOSITION, &frame)
            && *stuck_channel.get_or_insert(channel) == channel
            && !has_ended;
        if is_dropped { Vec::new() } else { frame }
    };
    start_frame_proxy(&context, drop_confirms).await?;
    let pool = "pool: {acquireTimeout: 1s, publishWindow: 1, sessions: {size: 1, max: 1}}";
    let app = context
        .declare_app(format!("send: [{{queue: orders}}], {pool}"))
        .await?;
    let send = |body| app.send("orders", body).query("timeout", "2s");
    send("unconfirmed").expect_status(504).await?;
    send("refused").expect_status(429).await?;

    wait_until(|| send("after").into_future(), |response| response.status == 200).await?;
    assert_eq!(app.get_metric("reconnects_total").await?, 0);
    context.wait_for_depth("orders", 2).await?;
    assert_eq!(context.drain_queue("orders").await?, ["unconfirmed", "after"]);
    Ok(())
}
