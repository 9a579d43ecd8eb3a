//! How quickly a sidecar detects a lost connection, and how it reconnects.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::future::ready;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use e2e::fixtures::{ProtonMessage, TestBroker};
use e2e::harness::{Sidecar, TestContext, ms, secs, wait_until};
use e2e::proxy::Proxy;
use futures::future::try_join_all;
use serde_json::json;
use tokio::time::sleep;

/// Waits for the connection attempt with `index`, and returns its time.
async fn wait_for_connection_attempt(proxy: &Proxy, index: usize) -> Result<Instant> {
    wait_until(
        || ready(Ok(proxy.get_connection_times().get(index).copied())),
        Option::is_some,
    )
    .await?
    .context("the connection attempt is missing")
}

pub async fn silent_peer_is_detected_within_15_seconds_and_idle_connection_is_kept(
    context: TestContext,
) -> Result<()> {
    let spec = "send: [{queue: orders}], request: [{queue: pricing}], receive: [{queue: refunds}]";
    let idle_app = context.declare_endpoint("idle", "send: [{queue: orders}]");
    let proxied_context = TestContext::new(context.broker.clone())?;
    let proxy = proxied_context.start_proxy().await?;
    let (idle_app, app) = tokio::try_join!(idle_app, proxied_context.declare_app(spec))?;
    let idle_since = Instant::now();
    app.send("orders", "before").expect_status(200).await?;

    proxy.blackhole_connections();
    let silent_since = Instant::now();
    let (send, request, _) = tokio::try_join!(
        app.send("orders", "blackholed")
            .query("timeout", "2s")
            .expect_problem(504, "timeout"),
        app.send_request("pricing", "blackholed")
            .query("timeout", "2s")
            .into_future(),
        app.receive("refunds").query("wait", "2s").into_future(),
    )?;
    ensure!(
        send["sent"] == "unknown" && matches!(request.status, 429 | 504),
        "{send} {request:?}"
    );
    ensure!(
        proxy.get_connection_times().len() == 1,
        "the requests timed out only when the connection was closed"
    );
    let problem = app
        .send("orders", "blackholed")
        .query("timeout", "1h")
        .expect_problem(502, "connection_lost")
        .await?;
    ensure!(problem["sent"] == "unknown", "{problem}");

    let detection_time = wait_for_connection_attempt(&proxy, 1).await? - silent_since;
    ensure!(
        detection_time < secs(15),
        "the sidecar reconnected after {detection_time:?}"
    );
    app.send("orders", "after").expect_status(200).await?;
    ensure!(
        proxied_context.drain_queue("orders").await? == ["before", "after"],
        "the queue has unexpected messages"
    );

    // The idle connection has carried only heartbeats for longer than the read timeout.
    sleep(secs(15).saturating_sub(idle_since.elapsed())).await;
    ensure!(
        idle_app.count_log_lines("broker unreachable").await? == 0,
        "the idle connection was closed"
    );
    println!(
        "{}: reconnected after {detection_time:.1?} of silence",
        context.broker_kind()
    );
    Ok(())
}

pub async fn requests_succeed_within_two_seconds_of_reconnect(context: TestContext) -> Result<()> {
    let proxy = context.start_proxy().await?;
    let app = context
        .declare_app("send: [{queue: orders}], receive: [{queue: orders}]")
        .await?;
    let mut durations = Vec::new();
    for _ in 0..3 {
        proxy.reject_connections();
        wait_for_connection_attempt(&proxy, proxy.get_connection_times().len() + 1).await?;
        let next_index = proxy.get_connection_times().len();
        proxy.clear_faults();
        let connected_at = wait_for_connection_attempt(&proxy, next_index).await?;
        app.send("orders", "x").expect_status(200).await?;
        app.receive_and_ack("orders").await?;
        durations.push(connected_at.elapsed());
    }
    // Load on the machine can only increase the duration, so the fastest round is the best estimate.
    ensure!(
        durations.iter().any(|duration| *duration < secs(2)),
        "a send, a receive and an ack took {durations:?}"
    );
    println!("a send, a receive and an ack were done {durations:.0?} after the attempt");
    Ok(())
}

pub async fn reconnect_attempts_of_many_sidecars_are_jittered(context: TestContext) -> Result<()> {
    const SIDECAR_COUNT: usize = 30;
    let proxy = context.start_proxy().await?;
    let builder = context.declare_app("send: [{queue: orders}]");
    let sidecars = try_join_all((0..SIDECAR_COUNT).map(|_| builder.clone().into_future())).await?;

    proxy.reject_connections();
    let outage_start = Instant::now();
    wait_for_connection_attempt(&proxy, proxy.get_connection_times().len() + 6 * SIDECAR_COUNT).await?;
    let outage = outage_start.elapsed();
    ensure!(outage > secs(2), "six attempts each took only {outage:?}");
    let next_index = proxy.get_connection_times().len();
    proxy.clear_faults();
    try_join_all(sidecars.iter().map(Sidecar::wait_until_ready)).await?;

    let reconnect_times = &proxy.get_connection_times()[next_index..];
    let count_in_window = |start: &Instant| {
        reconnect_times
            .iter()
            .filter(|time| (*start..*start + ms(100)).contains(*time))
            .count()
    };
    let max_in_window = reconnect_times
        .iter()
        .map(count_in_window)
        .max()
        .unwrap_or_default();
    ensure!(
        max_in_window <= SIDECAR_COUNT / 2,
        "{max_in_window} of {SIDECAR_COUNT} sidecars reconnected within 100 ms"
    );
    println!("at most {max_in_window} of {SIDECAR_COUNT} sidecars reconnected in any 100 ms");
    Ok(())
}

/// The sidecar first connects to the first node, which is also the queue's leader.
pub async fn sends_continue_through_another_node(
    context: TestContext,
    nodes: &[Arc<TestBroker>],
) -> Result<()> {
    context.edit_broker(json!({"urls": nodes.iter().map(|node| node.amqp_url()).collect::<Vec<_>>()}));
    let app = context.declare_app("send: [{queue: orders}]").await?;
    let confirmed = RefCell::new(Vec::new());
    let send_loop = async {
        for number in 0u64.. {
            if app.send("orders", number.to_string()).await?.status == 200 {
                confirmed.borrow_mut().push((number.to_string(), Instant::now()));
            }
            sleep(ms(10)).await;
        }
        anyhow::Ok(())
    };
    let wait_for_50_confirms = || {
        let count = || ready(Ok(confirmed.borrow().len()));
        let target_count = confirmed.borrow().len() + 50;
        wait_until(count, move |count| *count >= target_count)
    };
    let stop_first_node = async {
        wait_for_50_confirms().await?;
        nodes[0].stop().await?;
        wait_for_50_confirms().await
    };
    tokio::select! {
            result = send_loop => result?,
    result = stop_first_node => { result?; }
        }
    let confirmed = confirmed.take();
    let gap: Duration = confirmed
        .windows(2)
        .map(|pair| pair[1].1 - pair[0].1)
        .max()
        .unwrap_or_default();
    ensure!(gap < secs(15), "no send was confirmed for {gap:?}");
    ensure!(
        app.get_metric("reconnects_total").await? > 0,
        "the sidecar was not connected to the stopped node"
    );
    app.stop().await?;

    let count = nodes[1]
        .get_depth(&context.get_name_on_broker("orders"))
        .await?
        .try_into()?;
    let stored = nodes[1]
        .connect_client()
        .await?
        .receive_exactly(&context.get_queue_address("orders"), count)
        .await?;
    let stored: BTreeSet<_> = stored.iter().map(ProtonMessage::body_text).collect();
    let lost: Vec<_> = confirmed
        .iter()
        .filter(|(body, _)| !stored.contains(body))
        .collect();
    ensure!(
        lost.is_empty() && stored.len() == count,
        "lost messages: {lost:?}; {} of {count} stored messages are distinct",
        stored.len()
    );
    println!("the longest wait for a confirm while a node stopped was {gap:.1?}");
    nodes[0].start_process().await
}
