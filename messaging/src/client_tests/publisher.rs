use queueside_config::DestinationKind;
use tokio::time::{Instant, sleep};

use super::*;
use crate::BatchMode;
use crate::limits::DEFAULT_SEND_TIMEOUT;

#[tokio::test(start_paused = true)]
async fn send_to_full_window_fails_after_acquire_timeout_and_other_destination_is_unaffected() {
    let fixture = Fixture::start(|config| config.pool.publish_window = 2).await;
    fixture.set_transfer_outcome(None);
    fixture.spawn_send("orders", "first").await;
    fixture.spawn_send("orders", "second").await;

    let started_at = Instant::now();
    let result = fixture.send("orders", "third").await;

    assert_eq!(started_at.elapsed(), ACQUIRE_TIMEOUT);
    let expected_texts = ["5s (pool.acquireTimeout)", "2 of 2", "pool.publishWindow"];
    assert_send_error(result, ErrorKind::Busy, SendStatus::No, &expected_texts);
    fixture.set_transfer_outcome(Some(PeerOutcome::Accepted));
    fixture.send("invoices", "invoice").await.unwrap();
    assert_eq!(fixture.get_sent_bodies(), ["first", "second", "invoice"]);
}

#[tokio::test(start_paused = true)]
async fn waiting_sends_are_written_in_order_and_cancelled_send_is_skipped() {
    let fixture = Fixture::start(|config| config.pool.publish_window = 1).await;
    fixture.set_transfer_outcome(None);
    let mut sends = Vec::new();
    for body in ["0", "1", "cancelled", "2", "3"] {
        sends.push(fixture.spawn_send("orders", body).await);
    }
    sends.remove(2).abort();

    for (index, send) in sends.into_iter().enumerate() {
        fixture.peer.wait_until_idle().await;
        assert_eq!(fixture.peer.get_transfers().len(), index + 1);
        fixture.accept_transfer(index);
        send.await.unwrap().unwrap();
    }
    assert_eq!(fixture.get_sent_bodies(), ["0", "1", "2", "3"]);
}

#[tokio::test(start_paused = true)]
async fn unconfirmed_bytes_are_limited_to_max_body() {
    let fixture = Fixture::start(|_| {}).await;
    fixture.set_transfer_outcome(None);
    let body = "x".repeat(MAX_BODY_BYTES * 3 / 4);
    fixture.spawn_send("orders", &body).await;
    fixture.spawn_send("orders", &body).await;
    assert_eq!(fixture.peer.get_transfers().len(), 1);

    fixture.accept_transfer(0);
    fixture.peer.wait_until_idle().await;
    assert_eq!(fixture.peer.get_transfers().len(), 2);
}

#[tokio::test(start_paused = true)]
async fn send_without_credit_fails_at_its_own_timeout_and_is_never_written() {
    let fixture = Fixture::start(|_| {}).await;
    fixture
        .peer
        .update_behavior(|behavior| behavior.sender_credit = 0);
    let options = SendOptions {
        timeout: Some(Duration::from_secs(1)),
        ..SendOptions::default()
    };

    let result = fixture
        .client
        .send("orders", create_message("late"), options)
        .await;

    assert_send_error(
        result,
        ErrorKind::Busy,
        SendStatus::No,
        &["1s (timeout)", "credit"],
    );
    let link = fixture.peer.wait_for_link(LinkRole::Sender, "orders").await;
    fixture.peer.grant_credit(link, 10);
    fixture.send("orders", "next").await.unwrap();
    assert_eq!(fixture.get_sent_bodies(), ["next"]);
}

#[tokio::test(start_paused = true)]
async fn send_fails_as_queue_full_if_broker_withholds_initial_credit() {
    let fixture = Fixture::start(|config| {
        config
            .brokers
            .get_mut(BROKER)
            .unwrap()
            .capabilities
            .full_withholds_credit = true;
    })
    .await;
    fixture
        .peer
        .update_behavior(|behavior| behavior.sender_credit = 0);
    let started_at = Instant::now();

    let result = fixture.send("orders", "x").await;

    assert_send_error(result, ErrorKind::QueueFull, SendStatus::No, &["orders"]);
    assert_eq!(started_at.elapsed(), Duration::from_secs(2));
}

#[tokio::test(start_paused = true)]
async fn send_without_outcome_times_out_as_unknown() {
    let fixture = Fixture::start(|_| {}).await;
    fixture.set_transfer_outcome(None);
    let started_at = Instant::now();

    let result = fixture.send("orders", "x").await;

    assert!(started_at.elapsed() <= DEFAULT_SEND_TIMEOUT);
    assert_eq!(result.unwrap_err().send_status, Some(SendStatus::Unknown));
    assert_eq!(fixture.get_sent_bodies(), ["x"]);
}

#[tokio::test(start_paused = true)]
async fn outcome_determines_error_kind_and_send_status() {
    use DestinationKind::{Queue, Topic};
    let full = || create_rejection("amqp:resource-limit-exceeded", "full");
    let cases = [
        (
            Queue,
            PeerOutcome::Released,
            ErrorKind::DestinationMissing,
            SendStatus::No,
        ),
        (Queue, full(), ErrorKind::QueueFull, SendStatus::No),
        (Topic, full(), ErrorKind::QueueFull, SendStatus::Unknown),
        (
            Queue,
            create_rejection("amqp:unauthorized-access", "denied"),
            ErrorKind::BrokerDenied,
            SendStatus::No,
        ),
        (
            Queue,
            create_rejection("amqp:internal-error", "failed"),
            ErrorKind::BrokerError,
            SendStatus::Unknown,
        ),
    ];
    for (kind, outcome, expected_kind, expected_status) in cases {
        let fixture =
            Fixture::start(|config| config.send.get_mut("orders").unwrap().destination.kind = kind).await;
        fixture.set_transfer_outcome(Some(outcome));
        assert_send_error(
            fixture.send("orders", "x").await,
            expected_kind,
            expected_status,
            &[],
        );
    }
}

#[tokio::test(start_paused = true)]
async fn lost_connection_fails_written_send_and_retries_unwritten_send() {
    let fixture = Fixture::start(|config| config.pool.publish_window = 1).await;
    fixture.set_transfer_outcome(None);
    let written = fixture.spawn_send("orders", "written").await;
    let unwritten = fixture.spawn_send("orders", "unwritten").await;
    fixture.set_transfer_outcome(Some(PeerOutcome::Accepted));

    fixture.peer.drop_connections();

    assert_send_error(
        written.await.unwrap(),
        ErrorKind::ConnectionLost,
        SendStatus::Unknown,
        &[],
    );
    unwritten.await.unwrap().unwrap();
    assert_eq!(fixture.get_sent_bodies(), ["written", "unwritten"]);
}

#[tokio::test(start_paused = true)]
async fn independent_batch_during_outage_waits_for_one_acquire_timeout() {
    let fixture = Fixture::start(|_| {}).await;
    fixture
        .peer
        .update_behavior(|behavior| behavior.accepts_connections = false);
    fixture.peer.drop_connections();
    fixture.peer.wait_until_idle().await;
    let messages = ["0", "1", "2"].map(|body| Ok(create_message(body)));
    let started_at = Instant::now();

    let send = fixture
        .client
        .send_batch("orders", messages, BatchMode::Independent, SendOptions::default());
    let results = send.await.unwrap();

    assert_eq!(started_at.elapsed(), ACQUIRE_TIMEOUT);
    assert_eq!(results.len(), 3);
    for result in results {
        assert_send_error(result, ErrorKind::BrokerUnavailable, SendStatus::No, &[BROKER]);
    }
}

#[tokio::test(start_paused = true)]
async fn send_without_confirm_returns_after_write_and_shutdown_waits_for_outcome() {
    let fixture = Fixture::start(|config| config.send.get_mut("orders").unwrap().confirm = false).await;
    fixture.set_transfer_outcome(None);

    assert!(!fixture.send("orders", "x").await.unwrap().confirmed);

    let client = fixture.client.clone();
    let shutdown = tokio::spawn(async move { client.wait_for_background_tasks().await });
    sleep(Duration::from_secs(1)).await;
    assert!(!shutdown.is_finished());
    fixture.accept_transfer(0);
    fixture.peer.wait_until_idle().await;
    assert!(shutdown.is_finished());
}
