//! Broker transactions are atomic, and the sidecar reports their outcome accurately.

use crate::prelude::*;
use crate::sessions::Session;

const MOVER_SPEC: &str =
    "receive: [{queue: in}], send: [{queue: left}, {queue: right}], pool: {acquireTimeout: 30s}";

pub fn add(suite: &mut Suite) {
    suite.add_for_brokers(
        &[BrokerKind::Artemis, BrokerKind::Classic],
        test_cases![
            transactions_move_10000_messages_exactly_once_across_sidecar_crashes,
            sends_are_invisible_before_commit_and_after_rollback,
            rejected_send_fails_commit_and_input_is_redelivered,
            deleting_session_rolls_back,
            commit_after_lost_connection_reports_rolled_back,
            disconnect_during_commit_reports_unknown,
            disconnect_during_atomic_batch_stores_nothing,
            transacted_push_commits_sends_reply_and_ack_atomically,
        ],
    );
}

/// A transacted session with a consumer of `in`, and producers for `left` and `right`.
struct Mover<'a> {
    session: Session<'a>,
    input: String,
    outputs: [String; 2],
}

impl<'a> Mover<'a> {
    async fn open(app: &'a Api) -> Result<Self> {
        let session = Session::open(app, "transacted: true").await?;
        let input = session.create_child("consumers", "in").await?;
        let outputs = [
            session.create_child("producers", "left").await?,
            session.create_child("producers", "right").await?,
        ];
        Ok(Self {
            session,
            input,
            outputs,
        })
    }

    /// Receives one message and sends it to both outputs, without committing. Returns false if none arrives within
    /// `wait`.
    async fn copy_message(&self, wait: &str) -> Result<bool> {
        let message = self.session.receive(&self.input, wait).await?;
        if message.status == 204 {
            return Ok(false);
        }
        anyhow::ensure!(message.status == 200, "{message:?}");
        for output in &self.outputs {
            self.session
                .send(output, &message.text())
                .expect_status(200)
                .await?;
        }
        Ok(true)
    }

    async fn commit(&self) -> Result<()> {
        assert_eq!(
            self.session.post("commit").expect_json().await?,
            json!({"outcome": "committed"})
        );
        Ok(())
    }
}

async fn get_output_depths(context: &TestContext) -> Result<[u64; 2]> {
    Ok([
        context.get_depth("left").await?,
        context.get_depth("right").await?,
    ])
}

/// Moves messages in transactions of 25 until an error occurs.
async fn run_mover_loop(app: &Api) -> Result<()> {
    let mover = Mover::open(app).await?;
    loop {
        for _ in 0..25 {
            if !mover.copy_message("100ms").await? {
                break;
            }
        }
        mover.commit().await?;
    }
}

async fn transactions_move_10000_messages_exactly_once_across_sidecar_crashes(
    context: TestContext,
) -> Result<()> {
    const MESSAGE_COUNT: u64 = 10_000;
    let mut app = context.declare_app(MOVER_SPEC).await?;
    context.publish_messages("in", 0..MESSAGE_COUNT).await?;
    let mut random = fastrand::Rng::with_seed(7);
    let mut target_count = 0;
    loop {
        target_count = MESSAGE_COUNT.min(target_count + random.u64(400..1000));
        let progress = async {
            while context.get_depth("left").await? < target_count {
                sleep(ms(100)).await;
            }
            anyhow::Ok(())
        };
        let mut movers = Box::pin(try_join_all((0..4).map(|_| run_mover_loop(&app))));
        tokio::select! {
            failed = &mut movers => failed.map(drop)?,
            reached = progress => reached?,
        }
        app.kill().await?;
        drop(movers);
        if target_count == MESSAGE_COUNT {
            break;
        }
        app = app.crash_and_restart().await?;
    }
    context.assert_remaining_messages("in", 0).await?;
    assert_eq!(context.get_depth("in.dlq").await?, 0);
    for output in ["left", "right"] {
        assert!(
            sort_numerically(context.drain_queue(output).await?)
                == create_numbered_bodies(MESSAGE_COUNT as usize),
            "{output} does not contain each message exactly once"
        );
    }
    Ok(())
}

async fn sends_are_invisible_before_commit_and_after_rollback(context: TestContext) -> Result<()> {
    let app = context.declare_app(MOVER_SPEC).await?;
    context.publish_messages("in", ["order-17"]).await?;
    let mover = Mover::open(&app).await?;
    let receiver = context
        .get_client()
        .await?
        .attach_receiver(&context.get_queue_address("left"))
        .await?;
    assert!(mover.copy_message("60s").await?);
    assert_eq!(receiver.receive_up_to(1, ms(300)).await?, []);
    mover
        .session
        .post("acknowledge")
        .expect_problem(409, "conflict")
        .await?;
    mover.session.post("rollback").expect_status(204).await?;
    assert_eq!(receiver.receive_up_to(1, ms(300)).await?, []);

    assert!(mover.copy_message("60s").await?);
    mover.commit().await?;
    assert_eq!(receiver.receive().await?.body_text(), "order-17");
    mover.commit().await?;
    app.kill().await?;
    context.assert_remaining_messages("in", 0).await?;
    assert_eq!(get_output_depths(&context).await?, [0, 1]);
    Ok(())
}

async fn rejected_send_fails_commit_and_input_is_redelivered(context: TestContext) -> Result<()> {
    let app = context.declare_app(MOVER_SPEC).await?;
    context.publish_messages("in", ["order-17"]).await?;
    let Mover {
        session,
        input,
        outputs: [left, right],
    } = Mover::open(&app).await?;
    context
        .broker
        .delete_queue(&context.get_name_on_broker("right"))
        .await?;
    session.receive_text(&input).await?;
    session.send(&left, "first").expect_status(200).await?;
    assert!(session.send(&right, "second").await?.status >= 400);
    session.send(&left, "third").await?;
    assert_eq!(
        session.post("commit").expect_problem(409, "rolled_back").await?["outcome"],
        "rolledBack"
    );
    assert_eq!(context.get_depth("left").await?, 0);

    assert_eq!(session.receive_text(&input).await?, "order-17");
    session.send(&left, "next time").expect_status(200).await?;
    session.post("commit").expect_status(200).await?;
    assert_eq!(context.drain_queue("left").await?, ["next time"]);
    Ok(())
}

/// Returns a mover that has copied the only message and has not committed.
async fn start_uncommitted_move<'a>(context: &TestContext, app: &'a Api) -> Result<Mover<'a>> {
    context.publish_messages("in", ["order-17"]).await?;
    let mover = Mover::open(app).await?;
    assert!(mover.copy_message("60s").await?);
    Ok(mover)
}

async fn assert_rolled_back(context: &TestContext) -> Result<()> {
    context.assert_remaining_messages("in", 1).await?;
    assert_eq!(get_output_depths(context).await?, [0, 0]);
    Ok(())
}

async fn deleting_session_rolls_back(context: TestContext) -> Result<()> {
    let app = context.declare_app(MOVER_SPEC).await?;
    let mover = start_uncommitted_move(&context, &app).await?;
    app.delete(&mover.session.path).expect_status(204).await?;
    mover.session.post("commit").expect_problem(410, "gone").await?;
    assert_rolled_back(&context).await
}

async fn commit_after_lost_connection_reports_rolled_back(context: TestContext) -> Result<()> {
    let proxy = context.start_proxy().await?;
    let app = context.declare_app(MOVER_SPEC).await?;
    let mover = start_uncommitted_move(&context, &app).await?;
    proxy.disconnect_all();
    let errors = format!("{}/errors", mover.session.connection);
    wait_until(|| app.get(&errors).expect_json(), |errors| !errors[0].is_null()).await?;
    assert_eq!(
        mover.session.post("commit").await?.json()["outcome"],
        "rolledBack"
    );
    assert_rolled_back(&context).await
}

async fn disconnect_during_commit_reports_unknown(context: TestContext) -> Result<()> {
    let proxy = context.start_proxy().await?;
    let app = context.declare_app(MOVER_SPEC).await?;
    let mover = start_uncommitted_move(&context, &app).await?;
    proxy.disconnect_after_next_transfer();
    assert_eq!(
        mover
            .session
            .post("commit")
            .expect_problem(502, "connection_lost")
            .await?["outcome"],
        "unknown"
    );
    // The broker received the commit, so `rolledBack` would have been wrong.
    wait_until_equal([1, 1], || get_output_depths(&context)).await?;
    context.assert_remaining_messages("in", 0).await?;
    Ok(())
}

async fn disconnect_during_atomic_batch_stores_nothing(context: TestContext) -> Result<()> {
    let proxy = context.start_proxy().await?;
    let app = context
        .declare_app(MOVER_SPEC.replace("acquireTimeout", "publishWindow: 16, acquireTimeout"))
        .await?;
    let send_atomic_batch = |bodies| {
        app.send_batch("left", &create_text_batch(bodies))
            .query("atomic", true)
    };
    assert_eq!(
        collect_field(&send_atomic_batch(0..100).expect_json().await?, "status"),
        ["200"; 100]
    );
    proxy.disconnect_after_next_transfer();
    assert_eq!(
        send_atomic_batch(100..200)
            .expect_problem(502, "connection_lost")
            .await?["sent"],
        "no"
    );
    send_atomic_batch(100..101).expect_status(200).await?;
    assert_eq!(context.drain_queue("left").await?, create_numbered_bodies(101));
    Ok(())
}

async fn transacted_push_commits_sends_reply_and_ack_atomically(context: TestContext) -> Result<()> {
    let gates = [Gate::default(), Gate::default()];
    let handler_gates = gates.clone();
    let handler = Handler::start(move |request| match request.index {
        0 => HandlerResponse::from_status(500)
            .body("failed")
            .with_gate(&handler_gates[0]),
        _ => HandlerResponse::ok().body("done").with_gate(&handler_gates[1]),
    })?;
    let mut spec = create_push_spec(&handler, "transacted: true, timeout: 2m");
    spec["send"] = json!([{"queue": "left"}, {"queue": "right"}]);
    let shop = context.declare_endpoint("shop", "request: [{queue: orders, timeout: 2m}]");
    let (shop, app) = tokio::try_join!(shop, context.declare_app(spec))?;

    let request = tokio::spawn(shop.send_request("orders", "tea").expect_status(200));
    for (attempt, gate) in (1..).zip(&gates) {
        // Send within the transaction, as the handler would before it responds.
        let pushed = handler.wait_for_requests(attempt).await?.remove(attempt - 1);
        assert_eq!(pushed.delivery_count() as usize, attempt);
        let session = pushed.header("queueside-session").context("no session")?;
        app.send("left", attempt.to_string())
            .header("Queueside-Session", session)
            .expect_status(200)
            .await?;
        app.send_batch("right", &create_text_batch([attempt]))
            .header("Queueside-Session", session)
            .expect_status(200)
            .await?;
        assert_eq!(get_output_depths(&context).await?, [0, 0]);
        gate.open();
    }
    assert_eq!(request.await??.text(), "done");
    wait_until_equal([1, 1], || get_output_depths(&context)).await?;
    assert_eq!(
        [
            context.drain_queue("left").await?,
            context.drain_queue("right").await?
        ],
        [["2"], ["2"]]
    );

    for request in handler.get_requests() {
        let stale_session = request.header("queueside-session").context("no session")?;
        app.send("left", "late")
            .header("Queueside-Session", stale_session)
            .expect_problem(410, "gone")
            .await?;
    }
    app.kill().await?;
    context.assert_remaining_messages("orders", 0).await?;
    Ok(())
}
