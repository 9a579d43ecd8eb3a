//! Consecutive acks are batched into one write, and on Artemis into one transaction. Batching must not lose an ack or
//! ack another message.

use e2e::proxy::Proxy;

use crate::prelude::*;

const APP_SPEC: &str = "receive: [{queue: orders}], pool: {acquireTimeout: 30s}";
const MESSAGE_COUNT: usize = 1000;
/// Enough acks in one request for the sidecar to use a transaction.
const ACK_BATCH_SIZE: usize = 20;

pub fn add(suite: &mut Suite) {
    suite.add_for_all_brokers(test_cases![
        shutdown_after_batched_acks_leaves_exactly_the_unacked_messages
    ]);
    suite.add_for_brokers(
        &[BrokerKind::Artemis],
        test_cases![disconnect_during_ack_transaction_leaves_no_message_unacked],
    );
}

async fn publish_and_lease_all(context: &TestContext, app: &Sidecar) -> Result<Vec<Value>> {
    context.publish_messages("orders", 0..MESSAGE_COUNT).await?;
    Ok(serde_json::from_value(
        lease_batch(app, "orders", MESSAGE_COUNT).await?,
    )?)
}

async fn shutdown_after_batched_acks_leaves_exactly_the_unacked_messages(context: TestContext) -> Result<()> {
    let app = context.declare_app(APP_SPEC).await?;
    let mut nacked_bodies = Vec::new();
    for messages in publish_and_lease_all(&context, &app)
        .await?
        .chunks(ACK_BATCH_SIZE + 5)
    {
        let (nacked, acked) = messages.split_at(1);
        app.settle(&collect_field(&json!(nacked), "token")[0], "nack")
            .query("delay", "1h")
            .expect_status(204)
            .await?;
        nacked_bodies.extend(collect_field(&json!(nacked), "text"));
        assert_eq!(ack_batch(&app, &json!(acked)).await?, ["204"; ACK_BATCH_SIZE + 4]);
    }
    app.stop().await?;
    context
        .assert_remaining_messages("orders", nacked_bodies.len() as u64)
        .await?;
    assert_eq!(
        sort_numerically(context.drain_queue("orders").await?),
        sort_numerically(nacked_bodies)
    );
    Ok(())
}

/// The application sends nothing, so the only transfers are those that declare and commit transactions.
async fn disconnect_during_ack_transaction_leaves_no_message_unacked(context: TestContext) -> Result<()> {
    let proxy = context.start_proxy().await?;
    let app = context.declare_app(APP_SPEC).await?;
    let faults = [
        Proxy::disconnect_before_next_transfer,
        Proxy::disconnect_after_next_transfer,
    ];
    for (round, inject_fault) in (1..).zip(faults) {
        for (batch_index, messages) in publish_and_lease_all(&context, &app)
            .await?
            .chunks(ACK_BATCH_SIZE)
            .enumerate()
        {
            if batch_index == MESSAGE_COUNT / ACK_BATCH_SIZE / 2 {
                inject_fault(&proxy);
            }
            ack_batch(&app, &json!(messages)).await?;
        }
        app.wait_for_metric("reconnects_total", round).await?;
        let ack_redeliveries = || async {
            let redelivered = app
                .receive_batch("orders", MESSAGE_COUNT)
                .query("wait", "100ms")
                .expect_json()
                .await?;
            if redelivered != json!([]) {
                ack_batch(&app, &redelivered).await?;
            }
            read_queue_counters(&context).await
        };
        wait_until_equal(
            json!({"MessageCount": 0, "MessagesAcknowledged": round * MESSAGE_COUNT as u64}),
            ack_redeliveries,
        )
        .await?;
    }
    Ok(())
}

/// Reads the queue's counters. Unlike the depth, `MessageCount` includes messages held by a consumer or a
/// transaction.
async fn read_queue_counters(context: &TestContext) -> Result<Value> {
    let name = context.get_name_on_broker("orders");
    let queue = format!(r#"address="{name}",subcomponent=queues,routing-type="anycast",queue="{name}""#);
    let mbean = format!("{},component=addresses,{queue}", context.broker.mbean());
    context
        .broker
        .read_attributes(&mbean, &["MessageCount", "MessagesAcknowledged"])
        .await
}
