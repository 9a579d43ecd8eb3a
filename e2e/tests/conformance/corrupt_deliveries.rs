//! Deliveries that do not contain exactly one message, either because of Artemis's delivery race, which a frame proxy
//! simulates, or because they were sent that way.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use e2e::frames::{DETACH, TRANSFER, has_performative};

use crate::frame_proxy::start_frame_proxy;
use crate::prelude::*;

const APP_SPEC: &str = "receive: [{queue: orders, prefetch: 10}]";
const CORRUPT_DELIVERY_METRIC: &str = "messages_total operation=receive outcome=mixed_up";
/// The first delivery id belongs to message 0, whose bytes are the second half of the third delivery.
const SHIFTED: &[&[usize]] = &[&[1], &[2], &[3, 0], &[]];
/// No delivery contains message 1, and the delivery with its id looks valid.
const ONE_MISSING: &[&[usize]] = &[&[0], &[2], &[3], &[]];

pub fn add(suite: &mut Suite) {
    suite.add_for_brokers(
        &[BrokerKind::Artemis],
        test_cases![
            shifted_deliveries_all_reach_app_and_link_is_replaced,
            message_missing_from_all_deliveries_is_redelivered,
            nacked_or_unread_copies_are_dead_lettered,
            concatenated_and_empty_messages_from_sender_do_not_block_queue,
        ],
    );
}

async fn shifted_deliveries_all_reach_app_and_link_is_replaced(context: TestContext) -> Result<()> {
    let detach_count = start_corrupting_proxy(&context, SHIFTED).await?;
    let app = context.declare_app(APP_SPEC).await?;
    context.publish_messages("orders", 0..4).await?;
    assert_eq!(receive_exactly(&app, 4).await?, ["1", "2", "3", "0"]);
    assert_eq!(
        sort_numerically(receive_exactly(&app, 4).await?),
        create_numbered_bodies(4)
    );
    assert_eq!(app.get_metric(CORRUPT_DELIVERY_METRIC).await?, 2);

    wait_until_equal(1, || async { Ok(detach_count.load(Relaxed)) }).await?;
    context.publish_messages("orders", ["later"]).await?;
    assert_eq!(receive_exactly(&app, 1).await?, ["later"]);
    app.stop().await?;
    context.assert_remaining_messages("orders", 0).await?;
    Ok(())
}

async fn message_missing_from_all_deliveries_is_redelivered(context: TestContext) -> Result<()> {
    start_corrupting_proxy(&context, ONE_MISSING).await?;
    let app = context.declare_app(APP_SPEC).await?;
    context.publish_messages("orders", 0..4).await?;
    assert_eq!(receive_exactly(&app, 3).await?, ["0", "2", "3"]);
    assert_eq!(
        sort_numerically(receive_exactly(&app, 4).await?),
        create_numbered_bodies(4)
    );
    app.stop().await?;
    context.assert_remaining_messages("orders", 0).await?;
    Ok(())
}

async fn nacked_or_unread_copies_are_dead_lettered(context: TestContext) -> Result<()> {
    start_corrupting_proxy(&context, SHIFTED).await?;
    let app = context.declare_app(APP_SPEC).await?;
    context.publish_messages("orders", 0..4).await?;
    assert_eq!(receive_exactly(&app, 2).await?, ["1", "2"]);
    let copy = lease_batch(&app, "orders", 1).await?;
    assert_eq!(collect_field(&copy, "text"), ["3"]);
    app.post(&format!(
        "/v1/deliveries/{}/nack",
        collect_field(&copy, "token")[0]
    ))
    .expect_status(204)
    .await?;
    context.wait_for_depth("orders.dlq", 1).await?;

    app.stop().await?;
    context.assert_remaining_messages("orders", 4).await?;
    assert_eq!(
        sort_numerically(context.drain_queue("orders").await?),
        create_numbered_bodies(4)
    );
    assert_eq!(context.drain_queue("orders.dlq").await?, ["3", "0"]);
    Ok(())
}

async fn concatenated_and_empty_messages_from_sender_do_not_block_queue(context: TestContext) -> Result<()> {
    const CONCATENATED: &[u8] = b"\x00\x53\x70\x45\x00\x53\x77\xa1\x01a\x00\x53\x70\x45\x00\x53\x77\xa1\x01b";
    let app = context.declare_app(APP_SPEC).await?;
    let receive_next = || app.receive_and_ack("orders");
    let client = context.get_client().await?;

    assert_eq!(
        client
            .try_send_encoded(&context.get_queue_address("orders"), CONCATENATED)
            .await?,
        Outcome::Accepted
    );
    assert_eq!(
        [receive_next().await?.text(), receive_next().await?.text()],
        ["a", "b"]
    );
    let raw_message = receive_next().await?;
    assert_eq!(raw_message.header("content-type"), Some("application/amqp"));
    assert!(
        raw_message.body.ends_with(&CONCATENATED[4..]),
        "only the header section may differ: {raw_message:?}"
    );

    assert_eq!(
        client
            .try_send_encoded(&context.get_queue_address("orders"), b"")
            .await?,
        Outcome::Accepted
    );
    assert_eq!(receive_next().await?.text(), "");
    app.stop().await?;
    context.assert_remaining_messages("orders", 0).await?;
    Ok(())
}

/// Starts a proxy that rewrites the first deliveries. `layout` lists, for each of them, the messages that it will
/// contain. Returns a counter of the broker's detach frames.
async fn start_corrupting_proxy(
    context: &TestContext,
    layout: &'static [&'static [usize]],
) -> Result<Arc<AtomicUsize>> {
    let detach_count = Arc::new(AtomicUsize::new(0));
    let counter = detach_count.clone();
    let mut buffered = Vec::new();
    let edit = move |mut frame: Vec<u8>| {
        counter.fetch_add(has_performative(DETACH, &frame).into(), Relaxed);
        if !has_performative(TRANSFER, &frame) || buffered.len() == layout.len() {
            return frame;
        }
        assert_eq!(
            frame[11], 0xc0,
            "the transfer must be a short list, whose size is one byte"
        );
        let message = frame.split_off(13 + usize::from(frame[12]));
        buffered.push((frame, message));
        if buffered.len() < layout.len() {
            return Vec::new();
        }
        let mut frames = Vec::new();
        for ((frame_header, _), indexes) in buffered.iter().zip(layout) {
            let messages = indexes.iter().flat_map(|index| &buffered[*index].1);
            let payload: Vec<u8> = frame_header[4..].iter().chain(messages).copied().collect();
            frames.extend(
                (4 + payload.len() as u32)
                    .to_be_bytes()
                    .into_iter()
                    .chain(payload),
            );
        }
        frames
    };
    start_frame_proxy(context, edit).await?;
    Ok(detach_count)
}

/// Receives and acks `count` messages, and returns their bodies.
async fn receive_exactly(app: &Api, count: usize) -> Result<Vec<String>> {
    let mut bodies = Vec::new();
    for _ in 0..count {
        bodies.push(app.receive_and_ack("orders").await?.text().to_owned());
    }
    Ok(bodies)
}
