//! A group that release 0.1.0 stored on RabbitMQ is not taken for the `app_id` of an AMQP 0-9-1 message.

use anyhow::{Context, Result};
use e2e::fixtures::{BrokerKind, Release, TestBroker};
use e2e::harness::TestContext;
use queueside_config::DeadLetter;
use serde_json::json;

const GROUP: &str = "customer-3";

/// Checks a waiting message, a dead letter that the broker moved, and one that the old sidecar copied.
pub async fn verify_stored_groups() -> Result<()> {
    let context = TestContext::new(TestBroker::start(BrokerKind::RabbitMq).await?.into())?;
    // A copy is sent directly to the dead-letter queue, which an Endpoint's own user may not do.
    let admin = context.broker.admin_credentials();
    context.add_manifest(
        json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "client"}, "stringData": admin}),
    );
    context.edit_broker("clientSecretRef: {name: client}");
    let spec = "send: [{queue: waiting}, {queue: failing}],
        receive: [{queue: waiting}, {queue: failing}, {queue: failing, deadLetters: true, as: failed}]";
    let old_program = Release::V0_1_0.get_binary_path("queueside-sidecar").await?;
    let old_sidecar = context.declare_app(spec).with_program(old_program).await?;
    let send = |destination| {
        old_sidecar
            .send(destination, "order")
            .header("Queueside-Group", GROUP)
    };
    let store_dead_letter = async |expected_count| {
        send("failing").expect_status(200).await?;
        let delivery = old_sidecar.lease_message("failing").await?;
        old_sidecar
            .settle(delivery.token(), "reject")
            .expect_status(204)
            .await?;
        context.wait_for_depth("failing.dlq", expected_count).await
    };
    send("waiting").expect_status(200).await?;
    store_dead_letter(1).await?;
    let mut failing = old_sidecar
        .read_config()?
        .receive
        .remove("failing")
        .context("no entry")?;
    failing.dead_letter = DeadLetter::Forward {
        to: context.get_queue_address("failing.dlq"),
    };
    old_sidecar
        .reconfigure(|config| drop(config.receive.insert("failing".into(), failing)))
        .await?;
    store_dead_letter(2).await?;
    old_sidecar.stop().await?;

    let sidecar = context.build_sidecar("app").await?;
    for source in ["waiting", "failed", "failed"] {
        let message = sidecar.receive_and_ack(source).await?;
        assert_eq!(message.header("queueside-group"), Some(GROUP), "{message:?}");
        assert_eq!(message.header("queueside-app-id"), None, "{message:?}");
    }
    Ok(())
}
