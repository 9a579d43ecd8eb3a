//! The operator repairs drift on a broker, and writes nothing when there is none.

use e2e::fixtures::{Process, allocate_port, create_temp_directory, get_binary_path};
use e2e::harness::Api;
use tokio::process::Command;

use crate::prelude::*;

pub fn add(suite: &mut Suite) {
    suite.add_exclusive(
        &BrokerKind::ALL,
        test_cases![
            broker_without_data_is_reprovisioned_and_running_sidecar_resumes,
            restart_of_operator_and_broker_causes_no_writes,
        ],
    );
    suite.add_for_brokers(
        &BrokerKind::ALL,
        test_cases![deleted_queue_or_subscription_is_recreated_with_event],
    );
    suite.add_for_brokers(
        BROKERS_WITH_USERS,
        test_cases![changed_limits_and_permissions_are_restored],
    );
    suite.add_for_brokers(
        &[RabbitMq],
        test_cases![default_resync_interval_repairs_drift_within_30_seconds],
    );
}

async fn deleted_queue_or_subscription_is_recreated_with_event(context: &OperatorTestContext) -> Result<()> {
    let queue = context.shop.apply_queue("orders", "").await?;
    let _ = context.shop.apply_topic("news", "").await?;
    let app = context
        .shop
        .apply_ready_endpoint("app", "send: [{queue: orders}], receive: [{topic: news}]")
        .await?;
    let subscription = app.get_subscription_queue().await?;
    for name in [
        &context.shop.get_name_on_broker("orders"),
        &context.shop.get_name_on_broker("orders.dlq"),
        &subscription,
    ] {
        context.broker.delete_queue(name).await?;
        wait_until(|| context.broker.get_queue_counts(name), Option::is_some).await?;
    }
    assert_contains_all(
        queue.wait_for_event("DriftRepaired").await?,
        &[&context.shop.get_name_on_broker("orders")],
    );
    assert_contains_all(app.wait_for_event("DriftRepaired").await?, &[&subscription]);

    let client = context.connect_as(&app).await?;
    client
        .send(
            &app.get_send_target("orders").await?,
            &ProtonMessage::from_text("x"),
        )
        .await?;
    context
        .publish_to_topic("news", ProtonMessage::from_text("extra"))
        .await?;
    assert_eq!(
        client
            .receive(&app.get_receive_source("news").await?)
            .await?
            .body_text(),
        "extra"
    );
    Ok(())
}

async fn default_resync_interval_repairs_drift_within_30_seconds(
    context: &OperatorTestContext,
) -> Result<()> {
    context.restart_operator_with_defaults().await?;
    context
        .shop
        .apply_queue("orders", "")
        .await?
        .wait_until_ready()
        .await?;
    context
        .broker
        .delete_queue(&context.shop.get_name_on_broker("orders"))
        .await?;
    tokio::time::timeout(
        secs(30),
        wait_until_equal(Some(0), || context.get_depth("orders")),
    )
    .await??;
    Ok(())
}

async fn changed_limits_and_permissions_are_restored(context: &OperatorTestContext) -> Result<()> {
    let queue = context.shop.apply_queue("orders", "maxMessages: 7").await?;
    let name = context.shop.get_name_on_broker("orders");
    context
        .shop
        .apply_queue("secrets", "")
        .await?
        .wait_until_ready()
        .await?;
    let app = context
        .shop
        .apply_ready_endpoint("app", "receive: [{queue: orders}]")
        .await?;
    let user = app.read_credentials().await?.username;
    if context.broker_kind() == RabbitMq {
        let policy =
            json!({"pattern": format!("^{name}$"), "priority": 500, "definition": {"max-length": 1}});
        context
            .put_to_rabbitmq(&format!("policies/%2F/_qs.p.{name}"), policy)
            .await?;
        context
            .put_to_rabbitmq(
                &format!("permissions/%2F/{user}"),
                "configure: '.*', write: '.*', read: '.*'",
            )
            .await?;
    } else {
        let settings = json!([name, json!({"maxSizeMessages": 1}).to_string()]);
        context
            .broker
            .execute_operation("addAddressSettings(java.lang.String,java.lang.String)", settings)
            .await?;
        let reset = "resetUser(java.lang.String,java.lang.String,java.lang.String,boolean)";
        context
            .broker
            .execute_operation(reset, json!([user, "other", "amq", true]))
            .await?;
    }
    tokio::try_join!(
        queue.wait_for_event("DriftRepaired"),
        app.wait_for_event("DriftRepaired")
    )?;
    wait_until_equal(Some(7), || context.get_max_length("orders")).await?;
    let client = context.connect_as(&app).await?;
    client
        .attach_receiver(&context.get_queue_address("orders"))
        .await?;
    assert_denied(
        client
            .attach_receiver(&context.get_queue_address("secrets"))
            .await,
    );
    Ok(())
}

async fn broker_without_data_is_reprovisioned_and_running_sidecar_resumes(
    context: &OperatorTestContext,
) -> Result<()> {
    let queue = context.shop.apply_queue("orders", "").await?;
    let topic = context.shop.apply_topic("news", "").await?;
    let spec = "send: [{queue: orders}, {topic: news}], receive: [{queue: orders}, {topic: news}]";
    let app = context.shop.apply_ready_endpoint("app", spec).await?;
    let directory = create_temp_directory("sidecar")?;
    let config = app.read_secret_value("config.json").await?;
    std::fs::write(directory.path().join("config.json"), &config)?;
    let listen = format!("127.0.0.1:{}", allocate_port()?);
    let mut command = Command::new(get_binary_path("queueside-sidecar").await?);
    command
        .current_dir(&directory)
        .args(["--config", "config.json", "--listen", &listen]);
    let _sidecar = Process::spawn("sidecar", command.args(["--admin-listen", "127.0.0.1:0"]))?;
    let sidecar = Api::from_tcp(&format!("http://{listen}"))?;
    let check_round_trips = async || {
        for name in ["orders", "news"] {
            sidecar.send(name, name).expect_status(200).await?;
            ensure!(
                sidecar.receive_and_ack(name).await?.text() == name,
                "received an unexpected message"
            );
        }
        Ok(())
    };
    e2e::fixtures::retry_until_ok("the sidecar", check_round_trips).await?;

    context.broker.restart_without_data().await?;
    tokio::try_join!(
        queue.wait_for_event("DriftRepaired"),
        topic.wait_for_event("DriftRepaired"),
        app.wait_for_event("DriftRepaired")
    )?;
    tokio::try_join!(
        queue.wait_until_ready(),
        topic.wait_until_ready(),
        app.wait_until_ready()
    )?;
    assert_eq!(app.read_secret_value("config.json").await?, config);
    e2e::fixtures::retry_until_ok("the sidecar to resume", check_round_trips).await
}

/// Returns the number of Events and the `resourceVersion` of every object that the operator could write.
async fn list_resource_versions(context: &OperatorTestContext) -> Result<Vec<Value>> {
    let mut versions = Vec::new();
    for namespace in [&context.platform, &context.shop] {
        versions.push(namespace.list_events().await?.len().into());
        for kind in ["Broker", "Queue", "Topic", "Endpoint", "Secret"] {
            versions.extend(
                namespace
                    .list_objects(kind)
                    .await?
                    .iter()
                    .map(|object| object["metadata"]["resourceVersion"].clone()),
            );
        }
    }
    Ok(versions)
}

async fn restart_of_operator_and_broker_causes_no_writes(context: &OperatorTestContext) -> Result<()> {
    const APP_COUNT: usize = 8;
    context.shop.apply_topic("news", "").await?;
    for name in (0..APP_COUNT).map(|number| format!("app-{number}")) {
        context.shop.apply_queue(&name, "deletionPolicy: Delete").await?;
        let spec = format!("request: [{{queue: app-0}}], receive: [{{queue: {name}}}, {{topic: news}}]");
        context.shop.apply_endpoint(&name, spec).await?;
    }
    let wait_for_steady_state = async || {
        context.wait_for_resyncs().await?;
        context
            .shop
            .wait_for_reason_count("Endpoint", "Ready", APP_COUNT)
            .await?;
        context
            .shop
            .wait_for_reason_count("Queue", "Ready", APP_COUNT)
            .await?;
        wait_until(
            || context.shop.list_objects("Queue"),
            |queues| queues.iter().all(|queue| queue["status"]["messages"] == 0),
        )
        .await?;
        context.wait_for_resyncs().await?;
        list_resource_versions(context).await
    };
    let initial_versions = wait_for_steady_state().await?;
    context.restart_operator(&[]).await?;
    assert_eq!(wait_for_steady_state().await?, initial_versions);
    assert_eq!(context.get_metric("operator_api_writes_total").await?, 0.0);
    assert_eq!(
        context
            .get_metric("operator_reconciles_total result=changed")
            .await?,
        0.0
    );

    context.operator().kill().await?;
    tokio::try_join!(context.broker.restart(), context.restart_operator(&[]))?;
    wait_until(
        || context.get_metric("operator_reconciles_total result=unchanged"),
        |reconciles| *reconciles > 0.0,
    )
    .await?;
    let initial_versions = wait_for_steady_state().await?;
    let names = [
        "api_writes_total",
        "reconciles_total result=changed",
        "reconciles_total",
        "broker_calls_total",
    ];
    let read_counters = async || {
        let metrics = context.scrape_metrics().await?;
        anyhow::Ok(names.map(|name| metrics.sum(&format!("operator_{name}"))))
    };
    let started_at = std::time::Instant::now();
    let initial_counters = read_counters().await?;
    assert_eq!(wait_for_steady_state().await?, initial_versions);
    let final_counters = read_counters().await?;
    let [writes, changes, reconciles, requests] =
        std::array::from_fn(|index| final_counters[index] - initial_counters[index]);
    assert_eq!([writes, changes], [0.0, 0.0]);
    assert!(
        reconciles <= 1.0 + started_at.elapsed().div_duration_f64(ms(500)),
        "{reconciles} reconciles"
    );
    let max_requests = match context.broker_kind() {
        // One listing for each kind of object.
        RabbitMq => 11.0,
        // A third request, for what depends on the listings: unlisted attributes and stored bytes.
        Artemis => 3.0,
        Classic => 2.0,
    };
    assert!(
        requests <= max_requests * (reconciles + 1.0),
        "{requests} management requests in {reconciles} reconciles"
    );
    Ok(())
}
