//! How a lease ends: by a settlement, by its deadline, with its scope, or by the broker.

use std::time::Duration;

use queueside_amqp::test_peer::PeerOutcome;
use queueside_config::{DeadLetter, Terminus};
use tokio::time::{Instant, sleep};

use super::{FAILED, QUEUE, REJECTED, SourceFixture};
use crate::limits::DEFAULT_LEASE_DURATION;
use crate::message::Message;
use crate::{ErrorKind, ReceiveOptions};

const SECOND: Duration = Duration::from_secs(1);

#[tokio::test(start_paused = true)]
async fn expired_lease_fails_delivery_and_invalidates_token() {
    let fixture = SourceFixture::start(|_| {}).await;
    fixture.enqueue(&["a"]);
    let leased = fixture.receive().await;
    sleep(DEFAULT_LEASE_DURATION - SECOND).await;
    assert_eq!(fixture.get_outcomes().await, []);

    sleep(2 * SECOND).await;
    assert_eq!(fixture.get_outcomes().await, [FAILED]);
    assert_eq!(
        fixture.client.ack(&leased.token).unwrap_err().kind,
        ErrorKind::Gone
    );
    assert_eq!(fixture.receive().await.received.delivery_count(), 2);
}

#[tokio::test(start_paused = true)]
async fn extended_lease_outlives_its_first_deadline() {
    let fixture = SourceFixture::start(|_| {}).await;
    fixture.enqueue(&["a"]);
    let leased = fixture.receive().await;
    for _ in 0..3 {
        sleep(DEFAULT_LEASE_DURATION - SECOND).await;
        fixture.client.extend_lease(&leased.token, None).unwrap();
    }
    fixture.client.ack(&leased.token).unwrap();
    assert_eq!(fixture.get_outcomes().await, [PeerOutcome::Accepted]);
}

#[tokio::test(start_paused = true)]
async fn nack_delay_doubles_until_message_is_dead_lettered() {
    let fixture = SourceFixture::start(|source| source.max_deliveries = Some(4)).await;
    fixture.enqueue(&["a"]);
    let mut leased = fixture.receive().await;
    for expected_seconds in [1, 2, 4] {
        let nacked_at = Instant::now();
        fixture.client.nack(&leased.token, None).await.unwrap();
        assert_eq!(
            fixture.client.ack(&leased.token).unwrap_err().kind,
            ErrorKind::Gone
        );
        leased = fixture.receive().await;
        assert_eq!(nacked_at.elapsed().as_secs(), expected_seconds);
    }
    fixture.client.nack(&leased.token, None).await.unwrap();
    assert_eq!(fixture.get_outcomes().await, [FAILED, FAILED, FAILED, REJECTED]);
}

#[tokio::test(start_paused = true)]
async fn dropped_scope_fails_only_its_own_leases() {
    let fixture = SourceFixture::start(|_| {}).await;
    fixture.enqueue(&["a", "b"]);
    let unscoped = fixture.receive().await;
    let scope = fixture.client.create_lease_scope();
    let options = ReceiveOptions {
        scope: Some(scope.id()),
        ..ReceiveOptions::default()
    };
    assert_eq!(fixture.client.receive(QUEUE, options).await.unwrap().len(), 1);

    drop(scope);
    assert_eq!(fixture.get_outcomes().await, [FAILED]);
    fixture.client.ack(&unscoped.token).unwrap();
}

#[tokio::test(start_paused = true)]
async fn every_operation_on_revoked_lease_fails_and_sends_no_outcome() {
    let fixture = SourceFixture::start(|_| {}).await;
    let client = &fixture.client;
    fixture.enqueue(&["a"]);
    for operation in ["ack", "extend", "nack", "reject", "reply"] {
        let token = fixture.receive().await.token;
        fixture
            .peer
            .revoke_delivery(fixture.peer.get_deliveries().last().unwrap());
        fixture.peer.wait_until_idle().await;
        let error = match operation {
            "ack" => client.ack(&token).err(),
            "extend" => client.extend_lease(&token, None).err(),
            "nack" => client.nack(&token, None).await.err(),
            "reject" => client.reject(&token, None).await.err(),
            _ => client.send_reply(&token, Message::default()).await.err(),
        };
        assert_eq!(
            error.map(|error| error.kind),
            Some(ErrorKind::Gone),
            "{operation}"
        );
    }
    let outcomes = fixture.get_outcomes().await;
    assert!(
        outcomes.iter().all(|outcome| *outcome == PeerOutcome::Released),
        "{outcomes:?}"
    );
}

#[tokio::test(start_paused = true)]
async fn lease_ends_when_connection_is_lost() {
    let fixture = SourceFixture::start(|_| {}).await;
    fixture.enqueue(&["a"]);
    let leased = fixture.receive().await;
    fixture.peer.drop_connections();
    fixture.peer.wait_until_idle().await;
    assert_eq!(
        fixture.client.extend_lease(&leased.token, None).unwrap_err().kind,
        ErrorKind::Gone
    );
    assert_eq!(fixture.receive().await.received.delivery_count(), 2);
}

#[tokio::test(start_paused = true)]
async fn original_is_accepted_only_after_dead_letter_copy_is_confirmed() {
    let to = Terminus {
        address: "orders.dlq".into(),
        ..Terminus::default()
    };
    let fixture = SourceFixture::start(|source| source.dead_letter = DeadLetter::Forward { to }).await;
    fixture
        .peer
        .update_behavior(|behavior| behavior.transfer_outcome = Some(PeerOutcome::Released));
    fixture.enqueue(&["a"]);
    fixture
        .client
        .reject(&fixture.receive().await.token, None)
        .await
        .unwrap();
    fixture
        .peer
        .wait_until(|peer| peer.get_transfers().len() >= 3)
        .await;
    assert_eq!(fixture.get_outcomes().await, []);

    fixture
        .peer
        .update_behavior(|behavior| behavior.transfer_outcome = Some(PeerOutcome::Accepted));
    sleep(5 * SECOND).await;
    assert_eq!(fixture.get_outcomes().await, [PeerOutcome::Accepted]);
}

#[tokio::test(start_paused = true)]
async fn message_whose_last_delivery_failed_without_a_connection_is_not_delivered_again() {
    let fixture = SourceFixture::start(|source| source.max_deliveries = Some(2)).await;
    fixture.enqueue(&["a"]);
    let first = fixture.receive().await;
    fixture.client.nack(&first.token, None).await.unwrap();
    assert_eq!(fixture.receive().await.received.delivery_count(), 2);

    fixture.peer.drop_connections();
    sleep(DEFAULT_LEASE_DURATION + SECOND).await;
    assert!(fixture.try_receive(10 * SECOND).await.is_none());
    assert_eq!(fixture.get_outcomes().await, [FAILED, REJECTED]);
}
