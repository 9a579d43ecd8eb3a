//! A lease ends when the broker takes its delivery back, as RabbitMQ 4.3 does after its consumer timeout.
//!
//! A proxy inserts the broker's `released` disposition. The sidecar confirms it, so the real broker requeues
//! the message.

use e2e::frames;
use e2e::harness::grpc::ConsumeStream;
use e2e::harness::grpc::proto::consume_response::Event;
use e2e::harness::grpc::proto::settle::Action;

use crate::frame_proxy::start_frame_proxy;
use crate::prelude::*;
use crate::sessions::Session;

const JOB: &str = "long-running job";
/// The delivery of a message with this body is preceded by the revocation of the last delivery of [`JOB`].
const TRIGGER: &str = "revocation trigger";

pub fn add(suite: &mut Suite) {
    suite.add_for_brokers(
        &[BrokerKind::RabbitMq],
        test_cases![
            every_settlement_of_revoked_delivery_returns_410,
            stream_reports_settle_failure_for_revoked_delivery,
            session_acknowledge_fails_for_revoked_delivery,
            listener_does_not_retry_revoked_delivery,
        ],
    );
}

async fn start_revoking_proxy(context: &TestContext) -> Result<()> {
    let mut revocation = Vec::new();
    start_frame_proxy(context, move |frame| {
        let contains = |body: &str| frame.windows(body.len()).any(|window| window == body.as_bytes());
        if !frames::has_performative(frames::TRANSFER, &frame) {
            return frame;
        }
        if contains(JOB) {
            revocation = encode_revocation(&frame);
        }
        if contains(TRIGGER) {
            return [std::mem::take(&mut revocation), frame].concat();
        }
        frame
    })
    .await
}

/// Returns a disposition from the sender that sets the delivery in `transfer` to `released`, without settling it.
fn encode_revocation(transfer: &[u8]) -> Vec<u8> {
    let get_uint_length = |encoded: &[u8]| match encoded[0] {
        0x43 => 1,
        0x52 => 2,
        _ => 5,
    };
    let list = &transfer[11..];
    let handle = if list[0] == 0xc0 { &list[3..] } else { &list[9..] };
    let delivery_id = &handle[get_uint_length(handle)..];
    let delivery_id = &delivery_id[..get_uint_length(delivery_id)];
    // role = sender, first, last = null, settled = false, state = released
    let fields = [&[0x42], delivery_id, &[0x40, 0x42, 0, 0x53, 0x26, 0x45]].concat();
    let list_header = [0, 0x53, frames::DISPOSITION, 0xc0, fields.len() as u8 + 1, 5];
    let frame_length = (8 + list_header.len() + fields.len()) as u32;
    [
        &frame_length.to_be_bytes(),
        &transfer[4..8],
        &list_header,
        &fields,
    ]
    .concat()
}

async fn every_settlement_of_revoked_delivery_returns_410(context: TestContext) -> Result<()> {
    start_revoking_proxy(&context).await?;
    let app = context.declare_app("receive: [{queue: orders}]").await?;
    for action in ["ack", "nack", "reject", "extend", "reply"] {
        let reply_to = Some("/exchanges/_qs.r.requester/key".to_owned());
        context
            .publish_message(
                "orders",
                ProtonMessage {
                    reply_to,
                    ..ProtonMessage::from_text(JOB)
                },
            )
            .await?;
        let revoked = app.lease_message("orders").await?;
        context.publish_messages("orders", [TRIGGER]).await?;
        assert_eq!(app.receive_and_ack("orders").await?.text(), TRIGGER);

        app.settle(revoked.token(), action)
            .expect_problem(410, "gone")
            .await
            .context(action)?;
        assert_eq!(app.receive_and_ack("orders").await?.text(), JOB);
    }
    app.stop().await?;
    context.assert_remaining_messages("orders", 0).await?;
    context.assert_remaining_messages("orders.dlq", 0).await?;
    Ok(())
}

async fn stream_reports_settle_failure_for_revoked_delivery(context: TestContext) -> Result<()> {
    start_revoking_proxy(&context).await?;
    let app = context.declare_app("receive: [{queue: orders}]").await?;
    context.publish_messages("orders", [JOB]).await?;
    let mut stream = ConsumeStream::open(&app.connect_grpc().await?, "orders", 2).await?;
    let (revoked_token, _) = stream.expect_delivery().await?;
    context.publish_messages("orders", [TRIGGER]).await?;
    assert_eq!(stream.expect_delivery().await?.1.body, TRIGGER);

    stream.settle(&revoked_token, Action::Ack);
    let event = stream.read().await?.and_then(|response| response.event);
    let Some(Event::SettleFailure(failure)) = event else {
        anyhow::bail!("expected a settle failure, got {event:?}");
    };
    assert_eq!(failure.problem.context("no problem")?.status, 410);
    stream.add_credit(1);
    assert_eq!(stream.expect_delivery().await?.1.body, JOB);
    Ok(())
}

async fn session_acknowledge_fails_for_revoked_delivery(context: TestContext) -> Result<()> {
    start_revoking_proxy(&context).await?;
    let app = context.declare_app("receive: [{queue: orders}]").await?;
    let session = Session::open(&app, "acknowledge: client").await?;
    let consumer = session.create_child("consumers", "orders").await?;
    for body in [JOB, TRIGGER] {
        context.publish_messages("orders", [body]).await?;
        assert_eq!(
            session.receive(&consumer, "60s").expect_status(200).await?.text(),
            body
        );
    }
    session.post("acknowledge").expect_problem(410, "gone").await?;
    assert_eq!(
        session.receive(&consumer, "60s").expect_status(200).await?.text(),
        JOB
    );
    session.post("acknowledge").expect_status(204).await?;
    Ok(())
}

async fn listener_does_not_retry_revoked_delivery(context: TestContext) -> Result<()> {
    start_revoking_proxy(&context).await?;
    context.declare_queue("orders", "maxDeliveries: 1");
    let gate = Gate::default();
    let first_request_gate = gate.clone();
    let handler = Handler::start(move |request| match request.index {
        0 => HandlerResponse::from_status(500).with_gate(&first_request_gate),
        _ => HandlerResponse::ok(),
    })?;
    let app = context
        .declare_app(create_push_spec(
            &handler,
            "concurrency: {min: 2, max: 2}, timeout: 2m",
        ))
        .await?;
    context.publish_messages("orders", [JOB]).await?;
    handler.wait_for_requests(1).await?;
    context.publish_messages("orders", [TRIGGER]).await?;
    app.wait_for_metric("messages_total operation=settle outcome=ack", 2)
        .await?;

    gate.open();
    app.wait_for_metric("messages_total operation=push outcome=failed", 1)
        .await?;
    app.stop().await?;
    assert_eq!(handler.get_bodies(), [JOB, TRIGGER, JOB]);
    context.assert_remaining_messages("orders", 0).await?;
    context.assert_remaining_messages("orders.dlq", 0).await?;
    Ok(())
}
