//! Whatever one caller or destination makes the sidecar hold counts against its budget, and starves no other.

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use e2e::fixtures::{AmqpValue, Body, ProtonMessage};
use e2e::harness::grpc::proto::{RequestRequest, SendRequest};
use e2e::harness::{
    Gate, Handler, HandlerResponse, Sidecar, TestContext, grpc, secs, wait_until, wait_until_equal,
};
use futures::future::try_join_all;
use serde_json::{Value, json};
use tokio::io::AsyncWriteExt;

use crate::memory::{MIB, connect, ensure_within_memory_limit, get_chart_limit, read_status};

const SMALL_LIMIT: usize = 64 * MIB;

pub async fn concurrent_batches_of_small_items_are_served_within_64_mib(context: TestContext) -> Result<()> {
    send_concurrent_batches(context, 8, SMALL_LIMIT).await
}

pub async fn sixty_four_batches_of_small_items_are_served(context: TestContext) -> Result<()> {
    send_concurrent_batches(context.clone(), 64, get_chart_limit()?).await?;
    send_concurrent_batches(context, 64, SMALL_LIMIT).await
}

/// The topic has no subscription, so that the broker's disk does not determine the duration.
async fn send_concurrent_batches(
    context: TestContext,
    caller_count: usize,
    limit_bytes: usize,
) -> Result<()> {
    const ITEM_COUNT: usize = 10_000;
    let app = context
        .declare_app("send: [{topic: events}], pool: {acquireTimeout: 1m}")
        .with_memory_limit(limit_bytes)
        .await?;
    let batch = json!(vec![json!({"json": {"n": 1}}); ITEM_COUNT]);
    let send_batch = async |_| {
        let results = app
            .send_batch("events", &batch)
            .query("timeout", "2m")
            .expect_json()
            .await?;
        let results = results.as_array().context("the response is not an array")?;
        let failure = results.iter().find(|result| result["status"] != 200);
        ensure!(results.len() == ITEM_COUNT && failure.is_none(), "{failure:?}");
        Ok(())
    };
    try_join_all((0..caller_count).map(send_batch)).await?;
    ensure_within_memory_limit(&app, &format!("{caller_count} batches of {ITEM_COUNT} items"))
}

pub async fn large_batch_is_stored_in_order_or_not_at_all_if_an_item_is_invalid(
    context: TestContext,
) -> Result<()> {
    let app = context.declare_app("send: [{queue: orders}]").await?;
    let expected: Vec<_> = (0..2500).map(|number| number.to_string()).collect();
    let mut items: Vec<_> = expected.iter().map(|text| json!({"text": text})).collect();
    items.push(json!({"priority": 200}));
    let problem = app
        .send_batch("orders", &json!(items))
        .expect_problem(400, "bad_request")
        .await?;
    ensure!(problem["item"] == 2500 && problem["sent"] == "no", "{problem}");

    items.pop();
    app.send_batch("orders", &json!(items))
        .query("timeout", "2m")
        .expect_status(200)
        .await?;
    context.wait_for_depth("orders", 2500).await?;
    ensure!(
        context.drain_queue("orders").await? == expected,
        "the order has changed"
    );
    Ok(())
}

/// The small messages make each session's window grow before the large one arrives.
pub async fn fifty_subscriptions_each_get_8_mib_after_small_messages(context: TestContext) -> Result<()> {
    const SUBSCRIPTION_COUNT: usize = 50;
    let gate = Gate::default();
    let handler_gate = gate.clone();
    let handler = Handler::start(move |request| match request.body.len() {
        ..MIB => HandlerResponse::ok(),
        _ => HandlerResponse::ok().with_gate(&handler_gate),
    })?;
    let create_entry = |number| {
        let name = format!("s{number}");
        json!({"topic": "events", "as": name, "subscription": {"name": name},
            "push": {"url": handler.url(), "timeout": "2m"}})
    };
    let receive: Vec<_> = (0..SUBSCRIPTION_COUNT).map(create_entry).collect();
    let app = context
        .declare_app(json!({"send": [{"topic": "events"}], "receive": receive}))
        .with_memory_limit(get_chart_limit()?)
        .await?;
    for _ in 0..3 {
        app.send("events", "small").expect_status(200).await?;
    }
    handler.wait_for_requests(3 * SUBSCRIPTION_COUNT).await?;

    app.send("events", vec![7; 8 * MIB])
        .query("timeout", "2m")
        .expect_status(200)
        .await?;

    // The handler responds only once the sidecar has stopped receiving, so that the messages are in memory together.
    let sample_count_twice = || async {
        let before = handler.get_requests().len();
        tokio::time::sleep(secs(2)).await;
        Ok((before, handler.get_requests().len()))
    };
    wait_until(sample_count_twice, |(before, after)| {
        *before > 3 * SUBSCRIPTION_COUNT && before == after
    })
    .await?;
    gate.open();

    let requests = handler.wait_for_requests(4 * SUBSCRIPTION_COUNT).await?;
    let large_count = requests
        .iter()
        .filter(|request| request.body.len() == 8 * MIB)
        .count();
    ensure!(
        large_count == SUBSCRIPTION_COUNT,
        "{large_count} large messages arrived"
    );
    ensure_within_memory_limit(&app, "50 subscriptions receiving 8 MiB")
}

pub async fn five_destinations_retrying_15_mib_do_not_starve_a_sixth(context: TestContext) -> Result<()> {
    check_retries_do_not_starve(context, 5, 15 * MIB, get_chart_limit()?).await
}

pub async fn retries_that_total_more_than_the_limit_do_not_starve_another_destination(
    context: TestContext,
) -> Result<()> {
    check_retries_do_not_starve(context, 24, 3 * MIB - 1024, SMALL_LIMIT).await
}

async fn check_retries_do_not_starve(
    context: TestContext,
    failing_count: usize,
    body_bytes: usize,
    limit_bytes: usize,
) -> Result<()> {
    let handler = Handler::start(|_| HandlerResponse::from_status(500))?;
    let failing_queues: Vec<_> = (0..failing_count).map(|number| format!("q{number}")).collect();
    let mut send = vec![json!({"queue": "orders"})];
    let mut receive = send.clone();
    for queue in &failing_queues {
        send.push(json!({"queue": queue}));
        receive.push(
            json!({"queue": queue, "push": {"url": handler.url()}, "retry": {"initial": "1h", "max": "1h"}}),
        );
    }
    let app = context
        .declare_app(json!({"send": send, "receive": receive, "pool": {"acquireTimeout": "1m"}}))
        .with_memory_limit(limit_bytes)
        .await?;
    let body = Bytes::from(vec![7; body_bytes]);
    for queue in &failing_queues {
        app.send(queue, body.clone())
            .query("timeout", "2m")
            .expect_status(200)
            .await?;
    }
    handler.wait_for_requests(failing_count).await?;

    let bodies = [body.slice(..body_bytes.min(4 * MIB)), Bytes::from("small")];
    for body in &bodies {
        app.send("orders", body.clone()).expect_status(200).await?;
    }
    for body in bodies {
        ensure!(
            app.receive_and_ack("orders").await?.body == body,
            "the message has changed"
        );
    }
    ensure_within_memory_limit(&app, &format!("{failing_count} retries of {body_bytes} bytes"))
}

/// The messages do not fit in memory together, so most are fetched again for their retry.
pub async fn retried_large_messages_keep_their_body_count_and_order(context: TestContext) -> Result<()> {
    const QUEUE_COUNT: u8 = 8;
    let handler = Handler::start(|request| match request.delivery_count() {
        1 if request.body.len() > 1 => HandlerResponse::from_status(500),
        _ => HandlerResponse::ok(),
    })?;
    let send: Vec<_> = (0..QUEUE_COUNT)
        .map(|number| json!({"queue": format!("q{number}")}))
        .collect();
    let mut receive = send.clone();
    for entry in &mut receive {
        entry["push"] = json!({"url": handler.url()});
        entry["retry"] = json!({"initial": "2s"});
    }
    let sender = context.declare_endpoint("sender", json!({"send": send}));
    let app = context
        .declare_app(json!({"receive": receive}))
        .with_memory_limit(SMALL_LIMIT);
    let sender = sender.await?;
    for number in 0..QUEUE_COUNT {
        for body_bytes in [2 * MIB, 1] {
            sender
                .send(&format!("q{number}"), vec![number; body_bytes])
                .expect_status(200)
                .await?;
        }
    }

    let app = app.await?;

    let requests = handler.wait_for_requests(3 * usize::from(QUEUE_COUNT)).await?;
    for number in 0..QUEUE_COUNT {
        let own_requests = requests
            .iter()
            .filter(|request| request.body.first() == Some(&number));
        let calls: Vec<_> = own_requests
            .map(|request| (request.body.len(), request.delivery_count()))
            .collect();
        ensure!(
            calls == [(2 * MIB, 1), (2 * MIB, 2), (1, 1)],
            "queue {number} got {calls:?}"
        );
    }
    ensure_within_memory_limit(&app, "8 retries of 2 MiB")
}

async fn send_bodies(app: &Sidecar, message_count: usize, body_bytes: usize) -> Result<()> {
    let body = Bytes::from(vec![7; body_bytes]);
    for _ in 0..message_count / 10 {
        try_join_all((0..10).map(|_| app.send("orders", body.clone()).expect_status(200))).await?;
    }
    Ok(())
}

pub async fn thousand_messages_of_100_kb_can_wait_for_a_delayed_nack(context: TestContext) -> Result<()> {
    let app = context
        .declare_app("send: [{queue: orders}], receive: [{queue: orders}]")
        .with_memory_limit(SMALL_LIMIT)
        .await?;
    send_bodies(&app, 1000, 100_000).await?;
    for _ in 0..1000 {
        let response = app.lease_message("orders").await?;
        ensure!(
            response.delivery_count() == 1,
            "a message was delivered again before its delay"
        );
        app.settle(response.token(), "nack")
            .query("delay", "1h")
            .expect_status(204)
            .await?;
    }
    app.stop().await?;
    context.assert_remaining_messages("orders", 1000).await?;
    Ok(())
}

/// On Artemis a lease keeps its message, for the copy that a reject would send.
pub async fn receive_returns_429_while_leases_fill_the_memory_of_their_destination(
    context: TestContext,
) -> Result<()> {
    let app = context
        .declare_app("send: [{queue: orders}, {queue: news}], receive: [{queue: orders}, {queue: news}]")
        .with_memory_limit(SMALL_LIMIT)
        .await?;
    send_bodies(&app, 30, MIB).await?;
    let mut tokens = Vec::new();
    let problem = loop {
        let response = app
            .receive("orders")
            .query("wait", "1s")
            .query("lease", "1h")
            .await?;
        match response.status {
            200 => tokens.push(response.token().to_owned()),
            204 => ensure!(tokens.len() < 30, "all messages fit in memory"),
            _ => break response.json(),
        }
    };
    ensure!(
        problem["code"] == "busy" && problem["detail"].to_string().contains("--memory-limit"),
        "{problem}"
    );
    app.send("news", vec![7; 3 * MIB]).expect_status(200).await?;
    app.receive_and_ack("news").await?;

    for token in &tokens {
        app.settle(token, "ack").expect_status(204).await?;
    }
    app.receive_and_ack("orders").await?;
    ensure_within_memory_limit(&app, "leases of 1 MiB")
}

pub async fn unanswered_max_size_grpc_requests_do_not_block_another_destination(
    context: TestContext,
) -> Result<()> {
    let app = context
        .declare_app("request: [{queue: pricing}], send: [{queue: orders}], pool: {acquireTimeout: 30s}")
        .with_memory_limit(get_chart_limit()?)
        .await?;
    let mut client = app.connect_grpc().await?;
    let request = RequestRequest {
        destination: "pricing".into(),
        message: Some(grpc::create_message(vec![7; 16 * MIB - 1024])),
        timeout_ms: Some(600_000),
    };
    let mut requests = tokio::task::JoinSet::new();
    for _ in 0..2 {
        let (mut client, request) = (client.clone(), request.clone());
        requests.spawn(async move { client.request(request).await });
    }
    context.wait_for_depth("pricing", 2).await?;

    let send = SendRequest {
        destination: "orders".into(),
        message: Some(grpc::create_message(vec![7; 20 * 1024])),
    };
    client.send(send).await?;
    context.wait_for_depth("orders", 1).await?;
    ensure_within_memory_limit(&app, "two unanswered gRPC requests")
}

/// The last request ends first, so none can be waiting for an earlier one.
pub async fn concurrent_chunked_requests_reserve_only_what_they_send(context: TestContext) -> Result<()> {
    const BODY_BYTES: usize = 17 * 1024;
    let app = context.declare_app("send: [{queue: orders}]").await?;
    let head = "POST /v1/send/orders HTTP/1.1\r\nHost: localhost\r\nTransfer-Encoding: chunked\r\n\r\n";
    let request = format!("{head}{BODY_BYTES:x}\r\n{}\r\n", "x".repeat(BODY_BYTES));
    let mut connections = Vec::new();
    for _ in 0..30 {
        let mut connection = connect(&app).await?;
        connection.write_all(request.as_bytes()).await?;
        connections.push(connection);
    }
    for connection in connections.iter_mut().rev() {
        connection.write_all(b"0\r\n\r\n").await?;
        let status = read_status(connection).await?;
        ensure!(status == 200, "a chunked request got status {status}");
    }
    context.wait_for_depth("orders", 30).await?;
    Ok(())
}

/// As JSON, each message is five times larger than on the broker.
pub async fn messages_that_grow_when_decoded_stay_within_64_mib(context: TestContext) -> Result<()> {
    const MESSAGE_COUNT: usize = 40;
    const ELEMENT_COUNT: usize = 4000;
    let app = context
        .declare_app("receive: [{queue: orders, prefetch: 100}]")
        .with_memory_limit(SMALL_LIMIT)
        .await?;
    let control_characters = AmqpValue::from("\u{1}".repeat(100).as_str());
    let message = ProtonMessage {
        body: Body::Value(AmqpValue::List(vec![control_characters; ELEMENT_COUNT])),
        ..ProtonMessage::default()
    };
    for _ in 0..MESSAGE_COUNT {
        context.publish_message("orders", message.clone()).await?;
    }
    for _ in 0..MESSAGE_COUNT {
        let response = app.receive_and_ack("orders").await?;
        let elements: Vec<Value> = serde_json::from_slice(&response.body)?;
        ensure!(
            elements.len() == ELEMENT_COUNT,
            "a message has {} elements",
            elements.len()
        );
    }
    ensure_within_memory_limit(&app, "40 messages that grow to 2.4 MB")
}

pub async fn idle_connections_beyond_the_budget_do_not_lock_out_new_ones(context: TestContext) -> Result<()> {
    let app = context
        .declare_app("send: [{queue: orders}]")
        .with_memory_limit(SMALL_LIMIT)
        .await?;
    let request = format!(
        "GET /v1/listeners HTTP/1.1\r\nHost: localhost\r\nX-Padding: {}\r\n\r\n",
        "x".repeat(60_000)
    );
    let mut connections = Vec::new();
    for _ in 0..2000 {
        let mut connection = connect(&app).await?;
        connection.write_all(request.as_bytes()).await?;
        let status = read_status(&mut connection).await?;
        ensure!(
            status == 200,
            "connection {} got status {status}",
            connections.len()
        );
        connections.push(connection);
    }
    app.send("orders", vec![7; 3 * MIB]).expect_status(200).await?;
    ensure_within_memory_limit(&app, "2,000 connections after 60 kB of headers")
}

pub async fn body_limit_follows_memory_limit_and_one_that_cannot_fit_is_refused(
    context: TestContext,
) -> Result<()> {
    let builder = context.declare_app("send: [{queue: orders}], receive: [{queue: orders}]");
    let in_container = builder.clone().with_memory_limit(SMALL_LIMIT);
    for builder in [in_container, builder.arg("--memory-limit", "64Mi")] {
        let output = builder
            .clone()
            .arg("--max-body", "16Mi")
            .expect_startup_error()
            .await?;
        ensure!(
            output.contains("--max-body") && output.contains("136Mi"),
            "{output}"
        );

        let app = builder.await?;
        app.send("orders", vec![7; 3 * MIB + 1])
            .expect_problem(413, "too_large")
            .await?;
        app.send("orders", vec![7; 3 * MIB]).expect_status(200).await?;
        ensure!(
            app.receive_and_ack("orders").await?.body.len() == 3 * MIB,
            "the body has changed"
        );
        app.stop().await?;
    }
    Ok(())
}

/// Each browse ends while the broker still has messages for it behind a closed session window.
pub async fn truncated_browses_leave_no_session_on_the_broker(context: TestContext) -> Result<()> {
    let app = context
        .declare_app("send: [{queue: orders}], receive: [{queue: orders}]")
        .with_memory_limit(SMALL_LIMIT)
        .await?;
    send_bodies(&app, 10, MIB).await?;
    let initial_count = wait_until(|| app.count_broker_sessions(), |count| *count > 0).await?;
    try_join_all((0..6).map(|_| app.get("/v1/browse/orders").expect_status(200))).await?;
    wait_until_equal(true, || async {
        Ok(app.count_broker_sessions().await? <= initial_count)
    })
    .await?;
    ensure_within_memory_limit(&app, "6 browses of 10 MiB")
}
