//! Status 200 means that the broker has stored the message. Every error states whether it may have been sent.

use crate::prelude::*;

pub fn add(suite: &mut Suite) {
    suite.add_for_all_brokers(test_cases![
        tcp_h2c_and_unix_socket_serve_same_api,
        send_to_deleted_queue_returns_503_and_creates_nothing,
        missing_queue_does_not_fail_sends_to_other_queue,
        unconfirmed_sends_return_202_and_arrive_in_order,
        failed_unconfirmed_send_is_counted_and_logged,
        concurrent_senders_each_keep_their_order,
        batch_arrives_in_order_with_one_result_per_message,
        send_retried_after_lost_connection_is_stored_once,
        disconnect_before_confirm_reports_sent_unknown,
    ]);
}

async fn tcp_h2c_and_unix_socket_serve_same_api(context: TestContext) -> Result<()> {
    let app = context.declare_app("send: [{queue: orders}]").await?;
    app.send("orders", "tcp").expect_status(200).await?;
    Api::from_h2c(&app.url)?
        .send("orders", "h2c")
        .expect_status(200)
        .await?;
    Api::from_unix_socket(&app.socket)?
        .send("orders", "unix")
        .expect_status(200)
        .await?;
    assert_eq!(context.drain_queue("orders").await?, ["tcp", "h2c", "unix"]);
    Ok(())
}

async fn send_to_deleted_queue_returns_503_and_creates_nothing(context: TestContext) -> Result<()> {
    let app = context.declare_app("send: [{queue: orders}]").await?;
    app.send("orders", "first").expect_status(200).await?;
    context
        .broker
        .delete_queue(&context.get_name_on_broker("orders"))
        .await?;
    // The first send uses the link that is already attached, the second a new link.
    for _ in 0..2 {
        let problem = app
            .send("orders", "lost?")
            .expect_problem(503, "destination_missing")
            .await?;
        assert_eq!(problem["sent"], "no");
    }
    assert_eq!(
        context
            .broker
            .get_queue_counts(&context.get_name_on_broker("orders"))
            .await?,
        None
    );
    Ok(())
}

async fn missing_queue_does_not_fail_sends_to_other_queue(context: TestContext) -> Result<()> {
    let app = context
        .declare_app("send: [{queue: orders}, {queue: gone}], pool: {sessions: {size: 1, max: 1}}")
        .await?;
    context
        .broker
        .delete_queue(&context.get_name_on_broker("gone"))
        .await?;
    let failing_sends = (0..20).map(|_| app.send("gone", "x").expect_problem(503, "destination_missing"));
    let valid_sends = create_numbered_bodies(100)
        .into_iter()
        .map(|body| app.send("orders", body).expect_status(200));
    tokio::try_join!(try_join_all(failing_sends), try_join_all(valid_sends))?;
    assert_eq!(
        sort_numerically(context.drain_queue("orders").await?),
        create_numbered_bodies(100)
    );
    Ok(())
}

async fn unconfirmed_sends_return_202_and_arrive_in_order(context: TestContext) -> Result<()> {
    let app = context
        .declare_app("send: [{queue: orders, confirm: false}], pool: {publishWindow: 16}")
        .await?;
    for body in create_numbered_bodies(200) {
        app.send("orders", body).expect_status(202).await?;
    }
    context.wait_for_depth("orders", 200).await?;
    assert_eq!(context.drain_queue("orders").await?, create_numbered_bodies(200));
    app.wait_for_metric("publish_in_flight", 0).await?;
    Ok(())
}

async fn failed_unconfirmed_send_is_counted_and_logged(context: TestContext) -> Result<()> {
    let proxy = context.start_proxy().await?;
    let app = context
        .declare_app("send: [{queue: orders, as: unconfirmed, confirm: false}]")
        .await?;
    app.send("unconfirmed", "first").expect_status(202).await?;
    app.wait_for_metric(
        "messages_total destination=unconfirmed operation=send outcome=ok",
        1,
    )
    .await?;
    proxy.pause_traffic();
    app.send("unconfirmed", "second").expect_status(202).await?;
    proxy.disconnect_all();
    app.wait_for_metric(
        "messages_total destination=unconfirmed operation=send outcome=connection_lost",
        1,
    )
    .await?;
    let is_warning = |line: &Value| line["level"] != "INFO" && line.to_string().contains("unconfirmed");
    wait_until(|| async { app.read_logs() }, |lines| lines.iter().any(is_warning)).await?;
    Ok(())
}

async fn concurrent_senders_each_keep_their_order(context: TestContext) -> Result<()> {
    let app = &context
        .declare_app("send: [{queue: orders, confirm: false}], pool: {sessions: {size: 4}}")
        .await?;
    let run_sender = |name: char| async move {
        for number in 0..40 {
            app.send("orders", format!("{name}{number}"))
                .expect_status(202)
                .await?;
        }
        anyhow::Ok(())
    };
    try_join_all(('a'..='h').map(run_sender)).await?;
    context.wait_for_depth("orders", 320).await?;
    let arrived = context.drain_queue("orders").await?;
    for name in 'a'..='h' {
        assert_eq!(
            arrived
                .iter()
                .filter_map(|body| body.strip_prefix(name))
                .collect::<Vec<_>>(),
            create_numbered_bodies(40)
        );
    }
    Ok(())
}

async fn batch_arrives_in_order_with_one_result_per_message(context: TestContext) -> Result<()> {
    let app = context
        .declare_app("send: [{queue: orders}], pool: {publishWindow: 32}")
        .await?;
    let results = app
        .send_batch("orders", &create_text_batch(0..300))
        .expect_json()
        .await?;
    assert_eq!(collect_field(&results, "status"), ["200"; 300]);
    let arrived = context
        .get_client()
        .await?
        .receive_exactly(&context.get_queue_address("orders"), 300)
        .await?;
    for ((message, id), body) in arrived
        .iter()
        .zip(collect_field(&results, "id"))
        .zip(create_numbered_bodies(300))
    {
        assert_eq!(message.body_text(), body);
        assert_eq!(message.id, Some(AmqpValue::String(id)));
    }
    assert_eq!(
        app.send_batch("orders", &json!([])).expect_json().await?,
        json!([])
    );
    Ok(())
}

async fn send_retried_after_lost_connection_is_stored_once(context: TestContext) -> Result<()> {
    let proxy = context.start_proxy().await?;
    let app = context
        .declare_app("send: [{queue: orders}], pool: {acquireTimeout: 30s}")
        .await?;
    proxy.disconnect_before_next_transfer();
    let first = app.send("orders", "once").await?;
    if first.status != 200 {
        assert_eq!(first.json()["code"], "connection_lost");
        app.send("orders", "once").expect_status(200).await?;
    }
    assert_eq!(context.drain_queue("orders").await?, ["once"]);
    Ok(())
}

async fn disconnect_before_confirm_reports_sent_unknown(context: TestContext) -> Result<()> {
    let proxy = context.start_proxy().await?;
    let app = context
        .declare_app("send: [{queue: orders}], pool: {acquireTimeout: 30s}")
        .await?;
    proxy.disconnect_after_next_transfer();
    assert_eq!(
        app.send("orders", "maybe")
            .expect_problem(502, "connection_lost")
            .await?["sent"],
        "unknown"
    );
    app.send("orders", "next").expect_status(200).await?;
    assert_eq!(context.drain_queue("orders").await?, ["maybe", "next"]);
    Ok(())
}
