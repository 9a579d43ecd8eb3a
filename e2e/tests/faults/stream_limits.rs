//! A message over a gRPC client's size limit affects no other message of its `Consume` stream.

use anyhow::{Result, ensure};
use e2e::harness::grpc::proto::consume_response::Event;
use e2e::harness::grpc::proto::settle::Action;
use e2e::harness::grpc::{self, ConsumeStream, GrpcClient, proto};
use e2e::harness::{Sidecar, TestContext};

const DEFAULT_CLIENT_LIMIT: u32 = 4 << 20;
const SMALL_BODIES: [&str; 5] = ["a", "b", "c", "d", "e"];

/// Returns a sidecar whose queue has one message of 5 MiB among the small ones, and a client with default limits.
async fn prepare_queue(context: &TestContext) -> Result<(Sidecar, GrpcClient)> {
    context.declare_queue("orders", "maxDeliveries: 3");
    let app = context
        .declare_app("send: [{queue: orders}], receive: [{queue: orders}, {queue: orders, deadLetters: true, as: failed}]")
        .await?;
    for (index, body) in SMALL_BODIES.into_iter().enumerate() {
        if index == 3 {
            app.send("orders", vec![7; 5 << 20]).expect_status(200).await?;
        }
        app.send("orders", body).expect_status(200).await?;
    }
    let client = GrpcClient::new(grpc::connect_channel(&app.url).await?);
    Ok((app, client))
}

/// Returns the reason of the only dead letter, which must be the large message.
async fn expect_only_large_dead_letter(context: &TestContext, app: &Sidecar) -> Result<String> {
    let dead_letter = app.receive_and_ack("failed").await?;
    ensure!(
        dead_letter.body.len() == 5 << 20,
        "a small message was dead-lettered"
    );
    app.stop().await?;
    context.assert_remaining_messages("orders.dlq", 0).await?;
    Ok(dead_letter.dead_letter_reason().to_owned())
}

pub async fn message_over_max_bytes_is_dead_lettered_and_stream_continues(
    context: TestContext,
) -> Result<()> {
    let (app, client) = prepare_queue(&context).await?;
    let start = proto::Start {
        destination: "orders".into(),
        credit: 5,
        lease_ms: Some(600_000),
        max_bytes: Some(DEFAULT_CLIENT_LIMIT),
    };
    let mut stream = ConsumeStream::open_with_start(&client, start).await?;
    for expected in SMALL_BODIES {
        let (token, message) = stream.expect_delivery().await?;
        ensure!(
            message.body == expected && message.delivery_count == 1,
            "{message:?}"
        );
        stream.settle(&token, Action::Ack);
    }
    let reason = expect_only_large_dead_letter(&context, &app).await?;
    ensure!(reason.contains("max_bytes of 4194304"), "{reason}");
    Ok(())
}

/// The client acks nothing, so every small message is unsettled whenever the large one breaks the stream.
pub async fn stream_broken_by_large_message_uses_up_no_delivery_of_the_others(
    context: TestContext,
) -> Result<()> {
    let (app, client) = prepare_queue(&context).await?;
    for _ in 0..3 {
        let mut stream = ConsumeStream::open(&client, "orders", 10).await?;
        while let Ok(Some(response)) = stream.read().await {
            if let Some(Event::Delivery(delivery)) = response.event {
                let message = delivery.message.unwrap_or_default();
                ensure!(message.delivery_count == 1, "{message:?}");
            }
        }
        drop(stream);
        app.wait_for_metric("leases", 0).await?;
    }
    for _ in SMALL_BODIES {
        let response = app.receive_and_ack("orders").await?;
        ensure!(response.delivery_count() == 1, "{response:?}");
    }
    expect_only_large_dead_letter(&context, &app).await?;
    Ok(())
}
