//! A consumer whose link or session the broker has stopped serving, on a connection that is otherwise alive.
//!
//! A proxy discards the frames of that session. The broker still counts the discarded messages as delivered, so they
//! return only if the sidecar gets the broker to release them.

use std::collections::BTreeSet;
use std::sync::Arc;

use e2e::frames::{ATTACH, END, FLOW, TRANSFER, has_performative};
use parking_lot::Mutex;

use crate::frame_proxy::start_bidirectional_frame_proxy;
use crate::prelude::*;

const MESSAGE_COUNT: usize = 20;

pub fn add(suite: &mut Suite) {
    suite.add_for_all_brokers(test_cases![stalled_consumer_is_replaced_and_loses_no_message]);
}

/// Runs both scenarios at once, because each waits for the sidecar's timeouts.
async fn stalled_consumer_is_replaced_and_loses_no_message(context: TestContext) -> Result<()> {
    let second_context = TestContext::new(context.broker.clone())?;
    let session_scenario = async {
        let result = check_stalled_session(&second_context).await;
        result.with_context(|| second_context.format_logs())
    };
    tokio::try_join!(check_stalled_link(&context), session_scenario)?;
    second_context.ensure_no_panic()
}

/// The broker responds to the detach, so the other consumers of the connection notice nothing.
async fn check_stalled_link(context: &TestContext) -> Result<()> {
    let stall = Stall::start_proxy(context, StallScope::Link).await?;
    let handler = Handler::start(|_| HandlerResponse::ok())?;
    let idle_handler = Handler::start(|_| HandlerResponse::ok())?;
    let receive = json!([
        {"queue": "orders", "push": {"url": handler.url()}},
        {"queue": "idle", "push": {"url": idle_handler.url()}},
        {"queue": "leased"},
    ]);
    let app = context.declare_app(json!({"receive": receive})).await?;
    context.publish_messages("leased", ["first"]).await?;
    let lease_request = app.receive("leased").query("lease", "10m");
    let leased = lease_request.expect_status(200).await?;
    let waiting_receive = tokio::spawn(app.receive("leased").query("wait", "10m").into_future());

    stall_and_wait_for_messages(context, &stall, &handler).await?;

    assert_eq!(
        app.get_metric("consumer_stalls_total destination=orders").await?,
        1
    );
    assert_eq!(app.get_metric("consumer_stalls_total").await?, 1);
    assert_eq!(app.get_metric("reconnects_total").await?, 0);
    app.settle(leased.token(), "ack").expect_status(204).await?;
    context.publish_messages("leased", ["second"]).await?;
    assert_eq!(with_timeout(waiting_receive).await???.text(), "second");
    context.publish_messages("idle", ["first"]).await?;
    idle_handler.wait_for_requests(1).await?;
    app.stop().await?;
    context.assert_remaining_messages("orders", 0).await?;
    Ok(())
}

/// The broker never sees the detach, so only a new connection frees the messages.
async fn check_stalled_session(context: &TestContext) -> Result<()> {
    let stall = Stall::start_proxy(context, StallScope::Session).await?;
    let handler = Handler::start(|_| HandlerResponse::ok())?;
    let app = context.declare_app(create_push_spec(&handler, "")).await?;

    stall_and_wait_for_messages(context, &stall, &handler).await?;

    assert_eq!(app.get_metric("consumer_stalls_total").await?, 1);
    assert_eq!(app.get_metric("reconnects_total").await?, 1);
    app.stop().await?;
    context.assert_remaining_messages("orders", 0).await?;
    Ok(())
}

async fn stall_and_wait_for_messages(
    context: &TestContext,
    stall: &Mutex<Stall>,
    handler: &Handler,
) -> Result<()> {
    let bodies = create_numbered_bodies(MESSAGE_COUNT);
    // The stall starts at the first transfer, so the broker has credit and holds a message for the stalled link.
    context.publish_messages("orders", &bodies).await?;
    wait_until_equal(StallPhase::Ended, || async { Ok(stall.lock().phase) }).await?;
    wait_until_equal(BTreeSet::from_iter(bodies), || async {
        Ok(BTreeSet::from_iter(handler.get_bodies()))
    })
    .await?;
    Ok(())
}

#[derive(Clone, Copy, PartialEq)]
enum StallScope {
    /// The broker's transfer and flow frames are discarded, until the session ends.
    Link,
    /// All frames of the session are discarded in both directions, until the connection ends.
    Session,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum StallPhase {
    Pending,
    Active,
    Ended,
}

#[derive(Clone, Copy, PartialEq)]
enum Direction {
    ToBroker,
    ToSidecar,
}

/// Stalls the first consumer of the queue `orders`.
struct Stall {
    scope: StallScope,
    phase: StallPhase,
    queue_name: String,
    /// The channel of the consumer's session, indexed by [`Direction`].
    channels: [Option<[u8; 2]>; 2],
}

impl Stall {
    async fn start_proxy(context: &TestContext, scope: StallScope) -> Result<Arc<Mutex<Self>>> {
        let stall = Arc::new(Mutex::new(Self {
            scope,
            phase: StallPhase::Pending,
            queue_name: context.get_name_on_broker("orders"),
            channels: [None; 2],
        }));
        let create_filter = |direction| {
            let stall = stall.clone();
            move |frame: Vec<u8>| {
                let is_discarded = stall.lock().should_discard(direction, &frame);
                if is_discarded { Vec::new() } else { frame }
            }
        };
        let to_broker = create_filter(Direction::ToBroker);
        start_bidirectional_frame_proxy(context, to_broker, create_filter(Direction::ToSidecar)).await?;
        Ok(stall)
    }

    fn should_discard(&mut self, direction: Direction, frame: &[u8]) -> bool {
        let channel = [frame[6], frame[7]];
        let is_from_broker = direction == Direction::ToSidecar;
        if self.phase == StallPhase::Pending
            && has_performative(ATTACH, frame)
            && String::from_utf8_lossy(frame).contains(&self.queue_name)
        {
            self.channels[direction as usize] = Some(channel);
        }
        // A heartbeat or protocol header has no body, and belongs to no session.
        let is_on_session = frame.len() > 8 && self.channels[direction as usize] == Some(channel);
        if self.phase == StallPhase::Pending && is_on_session && has_performative(TRANSFER, frame) {
            self.phase = StallPhase::Active;
        }
        if self.phase != StallPhase::Active {
            return false;
        }
        let has_ended = match self.scope {
            StallScope::Link => is_from_broker && is_on_session && has_performative(END, frame),
            StallScope::Session => frame.starts_with(b"AMQP"),
        };
        if has_ended {
            self.phase = StallPhase::Ended;
        }
        let is_delivery =
            is_from_broker && (has_performative(TRANSFER, frame) || has_performative(FLOW, frame));
        is_on_session && (self.scope == StallScope::Session || is_delivery)
    }
}
