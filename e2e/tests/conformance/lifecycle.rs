//! Sidecar startup, config reloads and shutdown.

use std::cell::Cell;

use crate::prelude::*;

pub fn add(suite: &mut Suite) {
    suite.add_for_all_brokers(test_cases![
        sidecar_serves_immediately_and_is_ready_only_when_connected,
        request_during_initial_connect_waits_for_connection,
        next_url_is_used_when_one_fails,
        rejected_credentials_are_reported_without_password,
        sigterm_waits_for_requests_and_unconfirmed_sends,
        sigterm_releases_leased_messages,
        config_reload_under_load_fails_no_request,
        lease_and_pending_request_survive_config_reload,
        invalid_config_keeps_previous_config_active,
        destination_that_needs_unknown_feature_is_rejected_by_name,
    ]);
}

async fn sidecar_serves_immediately_and_is_ready_only_when_connected(context: TestContext) -> Result<()> {
    let proxy = context.start_proxy().await?;
    proxy.reject_connections();
    let app = context
        .declare_app("send: [{queue: orders}], pool: {acquireTimeout: 200ms}")
        .start_until_healthy()
        .await?;
    app.admin.get("/readyz").expect_status(503).await?;
    assert_eq!(
        app.send("orders", "x")
            .expect_problem(503, "broker_unavailable")
            .await?["sent"],
        "no"
    );
    assert_eq!(app.get_metric("broker_connected").await?, 0);
    assert_eq!(app.get_pool_status().await?["connected"], json!(false));
    assert_contains_all(
        &app.get("/v1/openapi.json").expect_json().await?["paths"],
        &["/v1/send/{name}"],
    );

    proxy.clear_faults();
    app.wait_until_ready().await?;
    assert_eq!(app.get_metric("broker_connected broker=main").await?, 1);
    assert_eq!(context.get_depth("orders").await?, 0);
    Ok(())
}

async fn request_during_initial_connect_waits_for_connection(context: TestContext) -> Result<()> {
    let proxy = context.start_proxy().await?;
    proxy.pause_traffic();
    let app = context
        .declare_app("send: [{queue: orders}], pool: {acquireTimeout: 30s}")
        .start_until_healthy()
        .await?;
    let pending_send = tokio::spawn(app.send("orders", "first").expect_status(200));
    sleep(ms(300)).await;
    assert!(!pending_send.is_finished());
    proxy.clear_faults();
    pending_send.await??;
    assert_eq!(context.drain_queue("orders").await?, ["first"]);
    Ok(())
}

async fn next_url_is_used_when_one_fails(context: TestContext) -> Result<()> {
    let first = context.start_proxy().await?;
    let second = context.start_proxy().await?;
    context.edit_broker(json!({"urls": [first.url(), second.url()]}));
    first.reject_connections();
    let app = context
        .declare_app("send: [{queue: orders}], pool: {acquireTimeout: 30s}")
        .await?;
    app.send("orders", "by the second").expect_status(200).await?;
    first.clear_faults();
    second.reject_connections();
    app.wait_for_metric("reconnects_total", 1).await?;
    app.send("orders", "by the first").expect_status(200).await?;
    assert_eq!(context.get_depth("orders").await?, 2);
    Ok(())
}

async fn rejected_credentials_are_reported_without_password(context: TestContext) -> Result<()> {
    let builder = context.declare_app("send: [{queue: orders}], pool: {acquireTimeout: 200ms}");
    context.apply().await?;
    context.edit_config("app", |config| {
        for credentials in config
            .brokers
            .values_mut()
            .filter_map(|broker| broker.login.as_mut())
        {
            credentials.password.0 = "not-the-password".to_owned();
        }
    })?;
    let app = builder.arg("--log-level", "trace").start_until_healthy().await?;
    let problem = wait_until(
        || app.send("orders", "x").expect_problem(503, "broker_unavailable"),
        |problem| problem.to_string().contains("rejected the credentials"),
    )
    .await?;
    app.admin.get("/readyz").expect_status(503).await?;
    assert!(!format!("{problem}{}", app.process.read_log()).contains("not-the-password"));
    Ok(())
}

async fn sigterm_waits_for_requests_and_unconfirmed_sends(context: TestContext) -> Result<()> {
    let proxy = context.start_proxy().await?;
    let app = context
        .declare_app("send: [{queue: orders, confirm: false}], request: [{queue: pricing}]")
        .await?;
    app.send("orders", "0").expect_status(202).await?;
    let pending_request = tokio::spawn(app.send_request("pricing", "tea").expect_status(200));
    let request = context.receive_message("pricing").await?;
    proxy.pause_traffic();
    app.send_batch("orders", &create_text_batch(1..20))
        .expect_status(200)
        .await?;

    app.process.send_signal(Signal::TERM)?;
    sleep(ms(300)).await;
    app.process.ensure_running()?;
    proxy.clear_faults();
    context
        .get_client()
        .await?
        .send_reply(&request, create_reply(&request, "450"))
        .await?;
    assert_eq!(pending_request.await??.text(), "450");
    assert!(with_timeout(app.process.wait()).await??.success());
    assert_eq!(context.drain_queue("orders").await?, create_numbered_bodies(20));
    Ok(())
}

async fn sigterm_releases_leased_messages(context: TestContext) -> Result<()> {
    let app = context
        .declare_app("receive: [{queue: orders}, {queue: idle}]")
        .arg("--shutdown-timeout", "1s")
        .await?;
    context.publish_messages("orders", 0..5).await?;
    app.receive_and_ack("orders").await?;
    app.lease_message("orders").await?;
    let pending_receive = tokio::spawn(app.receive("idle").query("wait", "10m").expect_status(204));
    wait_until_equal(1, || context.get_consumer_count("idle")).await?;
    app.stop().await?;
    pending_receive.await??;
    context.assert_remaining_messages("orders", 4).await?;
    assert_eq!(
        sort_numerically(context.drain_queue("orders").await?),
        ["1", "2", "3", "4"]
    );
    Ok(())
}

async fn config_reload_under_load_fails_no_request(context: TestContext) -> Result<()> {
    let proxy = context.start_proxy().await?;
    let app = context
        .declare_app("send: [{queue: orders}], pool: {acquireTimeout: 30s}")
        .await?;
    let sent_count = Cell::new(0);
    let is_done = Cell::new(false);
    let run_sender = || async {
        while !is_done.get() {
            app.send("orders", sent_count.replace(sent_count.get() + 1).to_string())
                .expect_status(200)
                .await?;
            sleep(ms(10)).await;
        }
        anyhow::Ok(())
    };
    let reloads = async {
        // A changed URL requires a new connection.
        for (window, url) in [
            (8, context.broker.amqp_url()),
            (9, proxy.url()),
            (10, proxy.url()),
        ] {
            app.reconfigure(|config| {
                config.pool.publish_window = window;
                for broker in config.brokers.values_mut() {
                    broker.urls = vec![url.clone()];
                }
            })
            .await?;
        }
        is_done.set(true);
        Ok(())
    };
    tokio::try_join!(try_join_all((0..4).map(|_| run_sender())), reloads)?;
    assert_eq!(app.get_pool_status().await?["publishWindow"], 10);
    assert_eq!(
        sort_numerically(context.drain_queue("orders").await?),
        create_numbered_bodies(sent_count.get())
    );
    wait_until_equal(1, || app.count_broker_connections()).await?;
    Ok(())
}

async fn lease_and_pending_request_survive_config_reload(context: TestContext) -> Result<()> {
    let app = context
        .declare_app("receive: [{queue: orders}], request: [{queue: pricing, timeout: 2m}]")
        .await?;
    context.publish_messages("orders", ["leased"]).await?;
    let leased = app.lease_message("orders").await?;
    let pending_request = tokio::spawn(app.send_request("pricing", "tea").expect_status(200));
    let request = context.receive_message("pricing").await?;

    let proxy = context.start_proxy().await?;
    let _ =
        context.declare_app("receive: [{queue: orders}], request: [{queue: pricing}], send: [{queue: news}]");
    context.apply().await?;
    wait_until(
        || app.send("news", "x").into_future(),
        |response| response.status == 200,
    )
    .await?;
    assert!(!proxy.get_connection_times().is_empty());

    context
        .get_client()
        .await?
        .send_reply(&request, create_reply(&request, "450"))
        .await?;
    assert_eq!(pending_request.await??.text(), "450");
    app.settle(leased.token(), "ack").expect_status(204).await?;
    app.stop().await?;
    context.assert_remaining_messages("orders", 0).await?;
    Ok(())
}

async fn invalid_config_keeps_previous_config_active(context: TestContext) -> Result<()> {
    let app = context.declare_app("send: [{queue: orders}]").await?;
    let valid_config = serde_json::to_value(app.read_config()?)?;
    let replace_field = |field: &str, value: Value| {
        let mut config = valid_config.clone();
        config[field] = value;
        config.to_string()
    };
    let invalid_configs = [
        valid_config.to_string()[..100].to_owned(),
        replace_field("version", json!(999)),
        replace_field("brokers", json!({})),
    ];
    for (rejected_count, text) in (1..).zip(&invalid_configs) {
        app.write_config(text)?;
        app.wait_for_metric("config_loads_total result=refused", rejected_count)
            .await?;
        app.send("orders", "x").expect_status(200).await?;
        app.admin.get("/readyz").expect_status(200).await?;
        assert_contains_all(
            context.build_sidecar("app").expect_startup_error().await?,
            &["config.json"],
        );
    }
    assert_eq!(
        app.count_log_lines("config refused").await?,
        invalid_configs.len()
    );
    app.write_config(&replace_field("fromANewerOperator", json!(true)).replace("\"orders\"", "\"renamed\""))?;
    wait_until(
        || app.send("renamed", "x").into_future(),
        |response| response.status == 200,
    )
    .await?;
    Ok(())
}

async fn destination_that_needs_unknown_feature_is_rejected_by_name(context: TestContext) -> Result<()> {
    let builder = context.declare_app("send: [{queue: orders}, {queue: future}]");
    context.apply().await?;
    context.edit_config("app", |config| {
        config
            .send
            .entry("future".to_owned())
            .or_default()
            .destination
            .required_features
            .push("future-feature".to_owned());
    })?;
    let app = builder.await?;
    assert_contains_all(
        &app.send("future", "x").expect_problem(501, "unsupported").await?["detail"],
        &["future-feature"],
    );
    app.send("orders", "x").expect_status(200).await?;
    assert_eq!(context.get_depth("future").await?, 0);
    Ok(())
}
