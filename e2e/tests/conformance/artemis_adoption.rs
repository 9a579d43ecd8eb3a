//! Adopting Artemis queues whose own configuration discards messages, with `import` and a sidecar.

use e2e::direct::{DirectClient, ReceivedDelivery};
use e2e::fixtures::BrokerOptions;
use fe2o3_amqp::types::messaging::Modified;

use crate::jms_artemis::set_address_settings;
use crate::jms_provisioning::{run_operator, start_dedicated_context};
use crate::prelude::*;

pub fn add(suite: &mut Suite) {
    suite.add_for_brokers(
        &[BrokerKind::Artemis],
        test_cases![
            lossy_behavior_is_imported_explicitly_or_not_at_all,
            delivery_limit_without_dead_letter_address_is_refused_and_loses_messages_if_allowed,
            failing_message_is_kept_if_broker_has_no_dead_letter_address,
        ],
    );
}

async fn lossy_behavior_is_imported_explicitly_or_not_at_all(_: TestContext) -> Result<()> {
    // On a shared broker, other tests' queues would be imported too.
    let context = start_dedicated_context(BrokerKind::Artemis, BrokerOptions::default()).await?;
    let broker = &context.broker;
    for (name, attribute, value) in [
        ("stored", "exclusive", json!(false)),
        ("unrouted", "exclusive", json!(false)),
        ("expiring", "exclusive", json!(false)),
        ("ring", "ring-size", json!(5)),
        ("latest", "last-value", json!(true)),
    ] {
        let configuration = json!({"name": name, "routing-type": "ANYCAST", attribute: value});
        broker
            .execute_operation(
                "createQueue(java.lang.String)",
                json!([configuration.to_string()]),
            )
            .await?;
    }
    set_address_settings(
        broker,
        "unrouted",
        json!({"deadLetterAddress": "", "maxDeliveryAttempts": -1}),
    )
    .await?;
    set_address_settings(
        broker,
        "expiring",
        json!({"expiryAddress": "", "expiryDelay": 60_000}),
    )
    .await?;

    let imported = run_operator(&context, "import").await?;

    let resources = serde_saphyr::from_multiple::<Value>(&imported)?;
    for (name, field, expected) in [
        ("stored", "deadLettering", json!("Broker")),
        ("unrouted", "deadLettering", json!("Never")),
        ("expiring", "messageTTL", json!("1m")),
        ("ring", "whenFull", json!("DropOldest")),
        ("ring", "maxMessages", json!(5)),
    ] {
        let resource = resources
            .iter()
            .find(|resource| resource["spec"]["name"] == name)
            .context(name)?;
        assert_eq!(resource["spec"][field], expected, "{name}");
    }
    assert!(!imported.contains("latest"), "{imported}");
    for resource in resources {
        context.add_manifest(resource);
    }
    context.apply().await
}

/// Declares a Queue that adopts an address which has no dead-letter address, and one message.
async fn declare_unrouted_queue(context: &TestContext, max_attempts: i32) -> Result<()> {
    let name = context.get_name_on_broker("orders");
    context.broker.create_queue(&name).await?;
    let settings =
        json!({"deadLetterAddress": "", "maxDeliveryAttempts": max_attempts, "redeliveryDelay": 0});
    set_address_settings(&context.broker, &name, settings).await?;
    context.publish_messages("orders", ["failing"]).await?;
    context.declare_queue("orders", "deadLettering: Broker, maxDeliveries: 2");
    Ok(())
}

async fn delivery_limit_without_dead_letter_address_is_refused_and_loses_messages_if_allowed(
    context: TestContext,
) -> Result<()> {
    declare_unrouted_queue(&context, 3).await?;
    assert_contains_all(
        context.expect_apply_error().await?,
        &["maxDeliveryAttempts=3", "no deadLetterAddress"],
    );

    context.edit_broker("allowUnsafe: [OperatorPolicy]");
    context.apply().await?;
    // A sidecar retries such a message locally, so it takes another client to use up the broker's attempts.
    let mut client = DirectClient::connect(&context.broker).await?;
    let mut receiver = client
        .attach_receiver(&context.get_queue_address("orders"))
        .await?;
    for _ in 0..3 {
        let delivery: ReceivedDelivery = receiver.recv().await?;
        let failure = Modified {
            delivery_failed: Some(true),
            undeliverable_here: None,
            message_annotations: None,
        };
        receiver.modify(&delivery, failure).await?;
    }

    receiver.close().await?;
    // Artemis reports a negative count after it has discarded a message, so the test receives to check.
    let proton_client = context.get_client().await?;
    assert_eq!(
        proton_client
            .receive_up_to(&context.get_queue_address("orders"), 1, secs(1))
            .await?,
        []
    );
    Ok(())
}

async fn failing_message_is_kept_if_broker_has_no_dead_letter_address(context: TestContext) -> Result<()> {
    declare_unrouted_queue(&context, -1).await?;
    let app = context
        .declare_app("receive: [{queue: orders, retry: {initial: 1ms, max: 1ms}}]")
        .await?;

    for _ in 0..12 {
        let delivery = app.lease_message("orders").await?;
        app.settle(delivery.token(), "nack").expect_status(204).await?;
    }
    let delivery = app.lease_message("orders").await?;
    app.settle(delivery.token(), "reject").expect_status(409).await?;

    app.stop().await?;
    assert_eq!(context.drain_queue("orders").await?, ["failing"]);
    Ok(())
}
