//! The failure of one broker, resource or process does not delay the others.

use std::time::Instant;

use e2e::usage::read_peak_resident_kib;

use crate::prelude::*;

pub fn add(suite: &mut Suite) {
    suite.add_exclusive(
        &[Classic],
        test_cases![unreachable_broker_uses_one_backoff_and_does_not_delay_others],
    );
    suite.add_for_brokers(
        &BrokerKind::ALL,
        test_cases![operator_killed_during_reconcile_finishes_after_restart],
    );
    suite.add_for_brokers(
        &[BrokerKind::RabbitMq],
        test_cases![queues_declared_during_shutdown_or_crash_accept_messages],
    );
    suite.add_for_brokers(
        &[Classic],
        test_cases![
            unresponsive_broker_does_not_delay_others,
            unparsable_resource_does_not_block_others,
            unrelated_secrets_do_not_increase_memory_use,
        ],
    );
}

async fn create_and_delete_queue_on_other_broker(context: &OperatorTestContext) -> Result<()> {
    let healthy = TestBroker::get_shared(Artemis).await?;
    context.add_broker("healthy", &healthy).await?;
    let queue = context
        .billing
        .apply_queue("invoices", "brokerRef: {name: healthy}, deletionPolicy: Delete")
        .await?;
    queue.wait_until_ready().await?.delete().await?;
    assert_eq!(
        healthy
            .get_queue_counts(&context.billing.get_name_on_broker("invoices"))
            .await?,
        None
    );
    Ok(())
}

async fn unreachable_broker_uses_one_backoff_and_does_not_delay_others(
    context: &OperatorTestContext,
) -> Result<()> {
    const QUEUE_COUNT: usize = 100;
    let build_queue = |number| {
        context
            .shop
            .build_manifest("Queue", &format!("q{number}"), "deadLettering: Broker")
    };
    context
        .shop
        .apply_all(&Vec::from_iter((0..QUEUE_COUNT).map(build_queue)))
        .await?;
    context
        .shop
        .wait_for_reason_count("Queue", "Ready", QUEUE_COUNT)
        .await?;

    context.broker.stop().await?;
    let stopped_at = Instant::now();
    let failed_requests_metric = "operator_broker_calls_total status=none";
    context
        .shop
        .wait_for_reason_count("Queue", "BrokerUnreachable", QUEUE_COUNT)
        .await?;
    create_and_delete_queue_on_other_broker(context).await?;
    let request_count = context.get_metric(failed_requests_metric).await?;
    assert!(
        (2.0..=6.0 + stopped_at.elapsed().as_secs_f64() / 5.0).contains(&request_count),
        "{request_count} failed management requests"
    );
    context
        .get_main_broker()
        .wait_for_event("BrokerUnreachable")
        .await?;
    assert!(
        context
            .shop
            .list_events()
            .await?
            .iter()
            .all(|event| event.type_.as_deref() == Some("Normal"))
    );

    context.broker.start_process().await?;
    context
        .shop
        .wait_for_reason_count("Queue", "Ready", QUEUE_COUNT)
        .await
}

async fn unresponsive_broker_does_not_delay_others(context: &OperatorTestContext) -> Result<()> {
    TestBroker::get_shared(Artemis).await?;
    let proxy = context.start_management_proxy().await?;
    proxy.pause_traffic();
    let pending_queue = context.shop.apply_queue("orders", "").await?;
    create_and_delete_queue_on_other_broker(context).await?;
    assert_eq!(context.get_depth("orders").await?, None);
    proxy.clear_faults();
    pending_queue.wait_until_ready().await?;
    Ok(())
}

async fn unparsable_resource_does_not_block_others(context: &OperatorTestContext) -> Result<()> {
    // Simulates the CRDs of a later release being installed before its operator.
    let field = "/spec/versions/0/schema/openAPIV3Schema/properties/spec/properties/fromTheFuture";
    let patch = json!([{"op": "add", "path": field, "value": {"type": "string"}}]).to_string();
    context
        .kubectl()
        .run(&[
            "patch",
            "crd",
            "topics.queueside.dev",
            "--type=json",
            "--patch",
            &patch,
        ])
        .await?;
    let unparsable_name = wait_until(
        async || {
            Ok(context
                .shop
                .apply_topic("unparsable", "fromTheFuture: x")
                .await?
                .name)
        },
        |_| true,
    )
    .await?;
    context.restart_operator(&[]).await?;
    assert_contains_all(
        context
            .shop
            .get_resource("Topic", &unparsable_name)
            .wait_for_reason("Invalid")
            .await?,
        &["fromTheFuture"],
    );

    let topic = context
        .shop
        .apply_topic("news", "")
        .await?
        .wait_until_ready()
        .await?;
    let app = context
        .shop
        .apply_ready_endpoint("app", "send: [{topic: news}]")
        .await?;
    topic
        .replace_spec("fromTheFuture: x")
        .await?
        .wait_for_reason("Invalid")
        .await?;
    app.replace_spec(r#"send: [{topic: news}], receive: [{topic: news, selector: "region = "}]"#)
        .await?;
    assert_contains_all(
        app.wait_for_reason("Invalid").await?,
        &["spec.receive[0]", "selector"],
    );
    app.get_send_target("news").await?;
    Ok(())
}

async fn unrelated_secrets_do_not_increase_memory_use(context: &OperatorTestContext) -> Result<()> {
    let measure_peak_after_restart = async |queue: &str| {
        context.restart_operator(&[]).await?;
        context
            .shop
            .apply_queue(queue, "")
            .await?
            .wait_until_ready()
            .await?;
        read_peak_resident_kib(context.operator().pid())
    };
    let baseline_kib = measure_peak_after_restart("one").await?;
    for number in 0..30 {
        context
            .platform
            .apply_secret(
                &format!("unrelated-{number}"),
                json!({"password": "x".repeat(500_000)}),
            )
            .await?;
    }
    let peak_kib = measure_peak_after_restart("two").await?;
    assert!(
        peak_kib < baseline_kib + 5_000,
        "peak memory rose from {baseline_kib} KiB to {peak_kib} KiB with 15 MB of unrelated Secrets"
    );
    Ok(())
}

async fn queues_declared_during_shutdown_or_crash_accept_messages(
    context: &OperatorTestContext,
) -> Result<()> {
    const QUEUES_PER_SHUTDOWN: usize = 8;
    const SHUTDOWN_COUNT: usize = 5;
    let names = Vec::from_iter((0..QUEUES_PER_SHUTDOWN * SHUTDOWN_COUNT).map(|number| format!("q{number}")));
    context.operator().stop().await?;
    for (batch_index, batch) in names.chunks(QUEUES_PER_SHUTDOWN).enumerate() {
        let build_queue = |name: &String| {
            context
                .shop
                .build_manifest("Queue", name, "deletionPolicy: Delete")
        };
        context
            .shop
            .apply_all(&Vec::from_iter(batch.iter().map(build_queue)))
            .await?;
        let first_queue = context.shop.get_name_on_broker(&batch[0]);
        let queue_path = format!("queues/%2F/{first_queue}?disable_stats=true");
        let get_queue = || {
            context
                .broker
                .send_rabbitmq_request(Method::GET, &queue_path, None)
        };
        // A declaration takes milliseconds, so there is no delay between the polls.
        let wait_for_declaration = async {
            while get_queue().await?.is_null() {}
            anyhow::Ok(())
        };
        context.restart_operator(&[]).await?;
        tokio::time::timeout(e2e::fixtures::DEFAULT_TIMEOUT, wait_for_declaration).await??;
        if batch_index == 0 {
            context.operator().stop().await?;
        } else {
            context.operator().kill().await?;
        }
    }

    context.restart_operator(&[]).await?;
    context
        .shop
        .wait_for_reason_count("Queue", "Ready", names.len())
        .await?;
    let entries = Vec::from_iter(names.iter().map(|name| format!("{{queue: {name}, as: {name}}}")));
    let manifest = context
        .shop
        .build_manifest("Endpoint", "app", format!("send: [{}]", entries.join(", ")));
    let resources = context.shop.apply_all(&[manifest]).await?;
    let app = &resources[0];
    let client = context.connect_as(&app.wait_until_ready().await?).await?;
    for name in &names {
        client
            .send(&app.get_send_target(name).await?, &ProtonMessage::from_text("x"))
            .await?;
    }
    Ok(())
}

async fn operator_killed_during_reconcile_finishes_after_restart(
    context: &OperatorTestContext,
) -> Result<()> {
    const APP_COUNT: usize = 6;
    let mut manifests = Vec::new();
    for name in (0..APP_COUNT).map(|number| format!("app-{number}")) {
        manifests.push(
            context
                .shop
                .build_manifest("Queue", &name, "deletionPolicy: Delete"),
        );
        manifests.push(context.shop.build_manifest(
            "Endpoint",
            &name,
            format!("send: [{{queue: {name}, as: out}}]"),
        ));
    }
    let kill_during_reconcile = async || {
        context.restart_operator(&[]).await?;
        wait_until(
            || context.get_metric("operator_broker_calls_total"),
            |requests| *requests > 6.0,
        )
        .await?;
        context.restart_operator(&[]).await?;
        let count_steps = async || {
            Ok(context.get_metric("operator_api_writes_total").await?
                + context.get_metric("operator_reconciles_total").await?)
        };
        wait_until(count_steps, |steps| *steps > 3.0).await?;
        context.restart_operator(&[]).await
    };
    context.operator().kill().await?;
    let resources = context.shop.apply_all(&manifests).await?;
    kill_during_reconcile().await?;
    for app in resources.iter().skip(1).step_by(2) {
        let client = context.connect_as(&app.wait_until_ready().await?).await?;
        client
            .send(&app.get_send_target("out").await?, &ProtonMessage::from_text("x"))
            .await?;
    }

    context.operator().kill().await?;
    futures::future::try_join_all(resources.iter().map(Resource::begin_deletion)).await?;
    kill_during_reconcile().await?;
    futures::future::try_join_all(resources.iter().map(Resource::wait_until_deleted)).await?;
    assert_eq!(context.list_broker_objects().await?, [""; 0]);
    Ok(())
}
