use queueside_amqp::test_peer::TransactionState;

use super::*;
use crate::BatchMode;

/// Returns a future that sends one message for each of `keys`, with the key as its body.
fn send_atomic_batch(fixture: &Fixture, keys: &[&str]) -> impl Future<Output = Result<usize, Error>> + use<> {
    let client = fixture.client.clone();
    let create_keyed_message = |key: &&str| {
        Ok(Message {
            idempotency_key: Some((*key).to_owned()),
            ..create_message(key)
        })
    };
    let messages: Vec<_> = keys.iter().map(create_keyed_message).collect();
    async move {
        let results = client
            .send_batch("orders", messages, BatchMode::Atomic, SendOptions::default())
            .await?;
        Ok(results.iter().flatten().count())
    }
}

fn set_discharge_outcome(fixture: &Fixture, outcome: Option<PeerOutcome>) {
    fixture
        .peer
        .update_behavior(|behavior| behavior.discharge_outcome = outcome);
}

#[tokio::test(start_paused = true)]
async fn commit_rejected_for_other_reason_than_duplicate_is_not_resent() {
    let fixture = Fixture::start(|_| {}).await;
    set_discharge_outcome(
        &fixture,
        Some(create_rejection("amqp:internal-error", "the journal failed")),
    );

    let result = send_atomic_batch(&fixture, &["a", "b"]).await;

    assert_send_error(
        result,
        ErrorKind::RolledBack,
        SendStatus::No,
        &["the journal failed"],
    );
    assert_eq!(fixture.get_sent_bodies(), ["a", "b"]);
}

#[tokio::test(start_paused = true)]
async fn commit_without_outcome_is_unknown() {
    let fixture = Fixture::start(|_| {}).await;
    set_discharge_outcome(&fixture, None);

    let error = send_atomic_batch(&fixture, &["a"]).await.unwrap_err();

    assert_eq!(error.send_status, Some(SendStatus::Unknown));
    assert_eq!(
        error.transaction_outcome,
        Some(crate::TransactionOutcome::Unknown)
    );
}

#[tokio::test(start_paused = true)]
async fn batch_waits_only_for_running_batch_with_same_key() {
    let fixture = Fixture::start(|_| {}).await;
    fixture.set_transfer_outcome(None);
    let mut batches = Vec::new();
    for keys in [&["a"][..], &["b", "a"], &["c"]] {
        batches.push(tokio::spawn(send_atomic_batch(&fixture, keys)));
        fixture.peer.wait_until_idle().await;
    }
    assert_eq!(fixture.get_sent_bodies(), ["a", "c"]);

    fixture.set_transfer_outcome(Some(PeerOutcome::Accepted));
    fixture.accept_transfer(0);
    fixture.accept_transfer(1);
    for (batch, expected_count) in batches.into_iter().zip([1, 2, 1]) {
        assert_eq!(batch.await.unwrap().unwrap(), expected_count);
    }
    assert_eq!(fixture.get_sent_bodies(), ["a", "c", "b", "a"]);
}

#[tokio::test(start_paused = true)]
async fn cancelled_atomic_batch_still_commits() {
    let fixture = Fixture::start(|_| {}).await;
    fixture.set_transfer_outcome(None);
    let batch = tokio::spawn(send_atomic_batch(&fixture, &["a"]));
    fixture.peer.wait_until_idle().await;

    batch.abort();
    fixture.peer.wait_until_idle().await;
    fixture.accept_transfer(0);
    fixture.peer.wait_until_idle().await;

    assert_eq!(fixture.peer.get_transactions(), [TransactionState::Committed]);
}

#[tokio::test(start_paused = true)]
async fn failure_while_completing_overlapping_batch_is_unknown() {
    let fixture = Fixture::start(|_| {}).await;
    set_discharge_outcome(
        &fixture,
        Some(create_rejection("failed", "Duplicate message detected")),
    );
    fixture.set_transfer_outcome(None);
    let batch = tokio::spawn(send_atomic_batch(&fixture, &["a", "b"]));
    fixture.peer.wait_until_idle().await;

    fixture.set_transfer_outcome(Some(create_rejection("amqp:resource-limit-exceeded", "full")));
    fixture.accept_transfer(0);
    fixture.accept_transfer(1);

    assert_send_error(
        batch.await.unwrap(),
        ErrorKind::QueueFull,
        SendStatus::Unknown,
        &[],
    );
    let transfers = fixture.peer.get_transfers();
    let transaction_indexes: Vec<_> = transfers
        .iter()
        .map(|transfer| transfer.transaction_index)
        .collect();
    assert_eq!(transaction_indexes, [Some(0), Some(0), None, None]);
}
