//! A terminating sidecar stops consuming, finishes the work in progress and releases its other messages.

use e2e::fixtures::{get_binary_path, run_command};
use tokio::process::Command;

use crate::prelude::*;

pub fn add(suite: &mut Suite) {
    suite.add_for_all_brokers(test_cases![
        drain_stops_deliveries_but_allows_sends_and_acks,
        sigterm_lets_running_handler_send_and_be_acked,
        rolling_updates_do_not_increase_delivery_counts,
        sigterm_abandons_hung_handler_after_shutdown_timeout,
    ]);
}

/// Runs `queueside-sidecar drain` or `probe`. `flag` and `address` select the sidecar's listener.
async fn run_subcommand(name: &str, flag: &str, address: impl AsRef<std::ffi::OsStr>) -> Result<String> {
    run_command(
        Command::new(get_binary_path("queueside-sidecar").await?)
            .env_clear()
            .args([name, flag])
            .arg(address),
        "",
    )
    .await
}

async fn drain_stops_deliveries_but_allows_sends_and_acks(context: TestContext) -> Result<()> {
    let (handler, gate) = Handler::start_gated_echo()?;
    let push = json!({"url": handler.url(), "timeout": "2m"});
    let receive =
        json!([{"queue": "orders", "push": push, "prefetch": 8}, {"queue": "refunds", "prefetch": 8}]);
    let app = context
        .declare_app(json!({"send": [{"queue": "news"}], "receive": receive}))
        .await?;
    context.publish_messages("orders", 0..10).await?;
    context.publish_messages("refunds", 0..10).await?;
    handler.wait_for_requests(1).await?;
    let leased = app.lease_message("refunds").await?;

    let socket = app.socket.clone();
    let draining = tokio::spawn(async move { run_subcommand("drain", "--socket", socket).await });
    wait_until_equal(json!("stopped"), || get_listener_field(&app, "state")).await?;
    app.receive("refunds")
        .query("wait", "10m")
        .expect_status(204)
        .await?;
    app.send("news", "x").expect_status(200).await?;
    app.settle(leased.token(), "ack").expect_status(204).await?;
    gate.open();
    draining.await??;
    context.assert_remaining_messages("orders", 9).await?;
    context.assert_remaining_messages("refunds", 9).await?;
    assert_eq!(handler.get_bodies(), ["0"]);

    run_subcommand("probe", "--listen", app.url.trim_start_matches("http://")).await?;
    app.stop().await?;
    assert!(run_subcommand("probe", "--socket", &app.socket).await.is_err());
    Ok(())
}

async fn sigterm_lets_running_handler_send_and_be_acked(context: TestContext) -> Result<()> {
    let (handler, gate) = Handler::start_gated_echo()?;
    let mut spec = create_push_spec(&handler, "timeout: 2m");
    spec["send"] = json!([{"queue": "done"}]);
    let app = context.declare_app(spec).arg("--shutdown-timeout", "10m").await?;
    context.publish_messages("orders", ["slow", "next"]).await?;
    handler.wait_for_requests(1).await?;

    app.process.send_signal(Signal::TERM)?;
    wait_until_equal(json!("stopped"), || get_listener_field(&app, "state")).await?;
    // Use a new connection, as a handler might.
    Api::from_tcp(&app.url)?
        .send("done", "slow")
        .expect_status(200)
        .await?;
    gate.open();
    assert!(with_timeout(app.process.wait()).await??.success());
    context.assert_remaining_messages("orders", 1).await?;
    assert_eq!(context.drain_queue("done").await?, ["slow"]);
    assert_eq!(context.drain_queue("orders").await?, ["next"]);
    Ok(())
}

async fn rolling_updates_do_not_increase_delivery_counts(context: TestContext) -> Result<()> {
    context.declare_queue("orders", "maxDeliveries: 1");
    let handler = Handler::start(|request| {
        HandlerResponse::ok().with_delay(ms(if request.index < 100 { 50 } else { 0 }))
    })?;
    let mut spec = create_push_spec(&handler, "");
    spec["receive"][0]["prefetch"] = json!(50);
    let builder = context.declare_app(spec);
    context.apply().await?;
    context.publish_messages("orders", 0..300).await?;
    for _ in 0..10 {
        let request_count = handler.get_requests().len();
        let replica = builder.clone().spawn().await?;
        handler.wait_for_requests((request_count + 1).min(300)).await?;
        replica.stop().await?;
    }
    let last_replica = builder.await?;
    handler.wait_for_requests(300).await?;
    last_replica.stop().await?;
    assert_eq!(
        sort_numerically(handler.get_bodies()),
        create_numbered_bodies(300)
    );
    assert!(
        handler
            .get_requests()
            .iter()
            .all(|request| request.delivery_count() == 1)
    );
    context.assert_remaining_messages("orders", 0).await?;
    context.assert_remaining_messages("orders.dlq", 0).await?;
    Ok(())
}

async fn sigterm_abandons_hung_handler_after_shutdown_timeout(context: TestContext) -> Result<()> {
    let (handler, _gate) = Handler::start_gated_echo()?;
    let app = context
        .declare_app(create_push_spec(&handler, "timeout: 10m"))
        .arg("--shutdown-timeout", "2s")
        .await?;
    context.publish_messages("orders", ["unfinished"]).await?;
    handler.wait_for_requests(1).await?;
    let started_at = Instant::now();
    app.stop().await?;
    let elapsed = started_at.elapsed();
    // With the default of 25s, the sidecar cannot exit within this range.
    assert!(
        (secs(2)..secs(20)).contains(&elapsed),
        "with --shutdown-timeout 2s, the sidecar exited {elapsed:?} after SIGTERM"
    );
    context.assert_remaining_messages("orders", 1).await?;
    Ok(())
}
