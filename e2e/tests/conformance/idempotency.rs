//! Idempotency keys in transactions: each key is stored once, and no response misstates what the queue has.

use crate::prelude::*;
use crate::sessions::Session;

const SENDER_SPEC: &str = "send: [{queue: left}, {queue: right}], pool: {acquireTimeout: 30s}";

pub fn add(suite: &mut Suite) {
    suite.add_for_brokers(
        &[BrokerKind::Artemis],
        test_cases![
            repeated_atomic_batch_returns_200_and_stores_one_copy,
            key_used_twice_in_atomic_batch_is_stored_once,
            atomic_batch_with_some_stored_keys_stores_the_missing_messages,
            atomic_batch_with_stored_key_and_unkeyed_message_reports_unknown,
            overlapping_atomic_batch_that_overfills_queue_stores_nothing_until_retried,
            key_of_send_rejected_by_full_queue_is_not_treated_as_repeat,
            concurrent_identical_atomic_batches_store_one_copy,
            key_used_twice_in_session_transaction_is_stored_once_per_destination,
            session_commit_with_stored_key_names_key_and_reports_unknown,
            key_used_twice_by_transacted_handler_is_stored_once,
            idempotency_key_header_on_batch_is_rejected,
        ],
    );
}

/// Returns a batch in which each message's key is its body.
fn create_keyed_batch(keys: impl IntoIterator<Item = impl ToString>) -> Value {
    keys.into_iter()
        .map(|key| json!({"text": key.to_string(), "idempotencyKey": key.to_string()}))
        .collect()
}

fn send_atomic_batch(app: &Api, batch: &Value) -> ApiRequest {
    app.send_batch("left", batch).query("atomic", true)
}

async fn expect_all_stored(app: &Api, batch: &Value) -> Result<()> {
    let results = send_atomic_batch(app, batch).expect_json().await?;
    let message_count = batch.as_array().map_or(0, Vec::len);
    assert_eq!(collect_field(&results, "status"), vec!["200"; message_count]);
    Ok(())
}

async fn repeated_atomic_batch_returns_200_and_stores_one_copy(context: TestContext) -> Result<()> {
    let app = context.declare_app(SENDER_SPEC).await?;
    let batch = create_keyed_batch(0..50);
    expect_all_stored(&app, &batch).await?;
    expect_all_stored(&app, &batch).await?;
    assert_eq!(context.drain_queue("left").await?, create_numbered_bodies(50));
    Ok(())
}

async fn key_used_twice_in_atomic_batch_is_stored_once(context: TestContext) -> Result<()> {
    let app = context.declare_app(SENDER_SPEC).await?;
    expect_all_stored(&app, &create_keyed_batch(["a", "b", "a", "c"])).await?;
    assert_eq!(context.drain_queue("left").await?, ["a", "b", "c"]);
    Ok(())
}

async fn atomic_batch_with_some_stored_keys_stores_the_missing_messages(context: TestContext) -> Result<()> {
    let app = context.declare_app(SENDER_SPEC).await?;
    expect_all_stored(&app, &create_keyed_batch(["b", "d"])).await?;
    expect_all_stored(&app, &create_keyed_batch(["a", "b", "c", "d", "e", "a"])).await?;
    assert_eq!(context.drain_queue("left").await?, ["b", "d", "a", "c", "e"]);
    Ok(())
}

async fn atomic_batch_with_stored_key_and_unkeyed_message_reports_unknown(
    context: TestContext,
) -> Result<()> {
    let app = context.declare_app(SENDER_SPEC).await?;
    let batch = json!([{"text": "keyed", "idempotencyKey": "order-17"}, {"text": "unkeyed"}]);
    expect_all_stored(&app, &batch).await?;

    let problem = send_atomic_batch(&app, &batch)
        .expect_problem(409, "rolled_back")
        .await?;
    assert_eq!(problem["sent"], "unknown");
    assert_contains_all(&problem["detail"], &["order-17", "idempotencyKey"]);
    assert_eq!(context.drain_queue("left").await?, ["keyed", "unkeyed"]);
    Ok(())
}

async fn overlapping_atomic_batch_that_overfills_queue_stores_nothing_until_retried(
    context: TestContext,
) -> Result<()> {
    context.declare_queue("left", "maxMessages: 10");
    let app = context.declare_app(SENDER_SPEC).await?;
    expect_all_stored(&app, &create_keyed_batch(0..8)).await?;

    let batch = create_keyed_batch(0..16);
    send_atomic_batch(&app, &batch)
        .expect_problem(507, "queue_full")
        .await?;
    assert_eq!(context.drain_queue("left").await?, create_numbered_bodies(8));

    wait_until(
        || send_atomic_batch(&app, &batch).into_future(),
        |response| response.status == 200,
    )
    .await?;
    assert_eq!(
        context.drain_queue("left").await?,
        create_numbered_bodies(16)[8..]
    );
    Ok(())
}

async fn key_of_send_rejected_by_full_queue_is_not_treated_as_repeat(context: TestContext) -> Result<()> {
    context.declare_queue("left", "maxMessages: 5");
    let app = context.declare_app(SENDER_SPEC).await?;
    let results = app
        .send_batch("left", &create_keyed_batch(0..9))
        .expect_json()
        .await?;
    assert!(
        collect_field(&results, "status").contains(&"507".to_owned()),
        "{results}"
    );
    let mut bodies = context.drain_queue("left").await?;

    for key in 0..9 {
        let send = || {
            app.send("left", key.to_string())
                .header("Idempotency-Key", key)
                .into_future()
        };
        wait_until(send, |response| response.status == 200).await?;
    }
    bodies.extend(context.drain_queue("left").await?);
    assert_eq!(sort_numerically(bodies), create_numbered_bodies(9));
    Ok(())
}

async fn concurrent_identical_atomic_batches_store_one_copy(context: TestContext) -> Result<()> {
    let app = context.declare_app(SENDER_SPEC).await?;
    let batch = create_keyed_batch(0..20);
    try_join_all((0..4).map(|_| expect_all_stored(&app, &batch))).await?;
    assert_eq!(context.drain_queue("left").await?, create_numbered_bodies(20));
    Ok(())
}

async fn send_keyed(session: &Session<'_>, producer: &str, key: &str) -> Result<()> {
    session
        .send(producer, key)
        .header("Idempotency-Key", key)
        .expect_status(200)
        .await?;
    Ok(())
}

async fn key_used_twice_in_session_transaction_is_stored_once_per_destination(
    context: TestContext,
) -> Result<()> {
    let app = context.declare_app(SENDER_SPEC).await?;
    let session = Session::open(&app, "transacted: true").await?;
    let left = session.create_child("producers", "left").await?;
    let right = session.create_child("producers", "right").await?;

    // A key that was rolled back is not a repeat.
    send_keyed(&session, &left, "a").await?;
    session.post("rollback").expect_status(204).await?;
    for producer in [&left, &left, &right] {
        send_keyed(&session, producer, "a").await?;
    }
    session.post("commit").expect_status(200).await?;

    assert_eq!(context.drain_queue("left").await?, ["a"]);
    assert_eq!(context.drain_queue("right").await?, ["a"]);
    Ok(())
}

async fn session_commit_with_stored_key_names_key_and_reports_unknown(context: TestContext) -> Result<()> {
    let app = context.declare_app(SENDER_SPEC).await?;
    let session = Session::open(&app, "transacted: true").await?;
    let left = session.create_child("producers", "left").await?;
    send_keyed(&session, &left, "order-17").await?;
    session.post("commit").expect_status(200).await?;

    send_keyed(&session, &left, "order-17").await?;
    send_keyed(&session, &left, "order-18").await?;
    let problem = session.post("commit").expect_problem(409, "rolled_back").await?;
    assert_eq!(problem["outcome"], "rolledBack");
    assert_eq!(problem["sent"], "unknown");
    assert_contains_all(&problem["detail"], &["Idempotency-Key", "order-17"]);
    assert_eq!(context.get_depth("left").await?, 1);

    send_keyed(&session, &left, "order-18").await?;
    session.post("commit").expect_status(200).await?;
    assert_eq!(context.drain_queue("left").await?, ["order-17", "order-18"]);
    Ok(())
}

async fn key_used_twice_by_transacted_handler_is_stored_once(context: TestContext) -> Result<()> {
    let (handler, gate) = Handler::start_gated_echo()?;
    let mut spec = create_push_spec(&handler, "transacted: true, timeout: 2m");
    spec["send"] = json!([{"queue": "left"}]);
    let app = context.declare_app(spec).await?;
    context.publish_messages("orders", ["order-17"]).await?;
    let pushed = handler.wait_for_requests(1).await?.remove(0);
    let token = pushed.header("queueside-session").context("no session")?;

    for keys in [["a", "b"], ["b", "c"]] {
        let send = app.send_batch("left", &create_keyed_batch(keys));
        send.header("Queueside-Session", token).expect_status(200).await?;
    }
    gate.open();

    context.wait_for_depth("orders", 0).await?;
    wait_until(|| context.get_depth("left"), |depth| *depth > 0).await?;
    assert_eq!(context.drain_queue("left").await?, ["a", "b", "c"]);
    Ok(())
}

async fn idempotency_key_header_on_batch_is_rejected(context: TestContext) -> Result<()> {
    let app = context.declare_app(SENDER_SPEC).await?;
    let send = send_atomic_batch(&app, &create_text_batch(0..2)).header("Idempotency-Key", "batch-1");
    let problem = send.expect_problem(400, "bad_request").await?;
    assert_eq!(problem["sent"], "no");
    assert_contains_all(&problem["detail"], &["Idempotency-Key"]);
    assert_eq!(context.get_depth("left").await?, 0);
    Ok(())
}
