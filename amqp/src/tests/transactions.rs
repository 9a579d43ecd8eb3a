//! Local transactions, and acks that share one.

use std::assert_matches;

use tokio_util::sync::CancellationToken;

use super::*;
use crate::test_peer::{PeerOutcome, TransactionState, create_peer_error};
use crate::{Coordinator, ErrorKind, Outcome, Settlement, run_transactional_acks};

#[tokio::test(start_paused = true)]
async fn discharge_applies_to_sends_and_acks_of_the_transaction() {
    for (fail, expected_state, expected_depth) in [
        (false, TransactionState::Committed, 0),
        (true, TransactionState::RolledBack, 1),
    ] {
        let peer = TestPeer::start();
        peer.enqueue_body(QUEUE, "request");
        let session = begin_session(&peer).await;
        let receiver = attach_receiver(&session).await;
        let sender = attach_sender(&session).await;
        let coordinator = Coordinator::attach(&session).await.unwrap();
        let transaction = coordinator.declare().await.unwrap();

        let id = receive_deliveries(&receiver, 1).await[0].id;
        receiver.settle(id, Settlement::AcceptIn(&transaction)).unwrap();
        sender
            .write(&create_message("reply"), Some(&transaction), &mut None)
            .await
            .unwrap()
            .await;
        assert_matches!(
            coordinator.discharge(&transaction, fail).await.unwrap().await,
            Outcome::Accepted
        );

        assert_eq!(peer.get_transfers()[0].transaction_index, Some(0));
        assert_eq!(peer.get_dispositions()[0].transaction_index, Some(0));
        assert_eq!(peer.get_transactions(), [expected_state]);
        assert_eq!(peer.get_queue_depth(QUEUE), expected_depth);
    }
}

#[tokio::test(start_paused = true)]
async fn commit_rejected_with_transaction_error_reports_rolled_back() {
    let peer = TestPeer::start();
    let peer_error = create_peer_error("amqp:transaction:rollback", "disk is full");
    peer.update_behavior(|behavior| {
        behavior.discharge_outcome = Some(PeerOutcome::Rejected(Some(peer_error)))
    });
    let coordinator = Coordinator::attach(&begin_session(&peer).await).await.unwrap();
    let transaction = coordinator.declare().await.unwrap();

    let outcome = coordinator.discharge(&transaction, false).await.unwrap().await;

    assert_matches!(outcome, Outcome::Rejected(error) if error.kind() == ErrorKind::RolledBack);
}

#[tokio::test(start_paused = true)]
async fn acks_of_busy_receiver_are_committed_in_transactions() {
    const BATCH_COUNT: usize = 20;
    const BATCH_SIZE: usize = 32;
    let peer = TestPeer::start();
    for _ in 0..BATCH_COUNT * BATCH_SIZE {
        peer.enqueue_body(QUEUE, "order");
    }
    let session = begin_session(&peer).await;
    let receiver = attach_receiver(&session).await;
    let stop = CancellationToken::new();
    let consume = async {
        for _ in 0..BATCH_COUNT {
            for delivery in receive_deliveries(&receiver, BATCH_SIZE).await {
                receiver.settle(delivery.id, Settlement::Accept).unwrap();
            }
        }
        stop.cancel();
    };

    let (result, ()) = tokio::join!(run_transactional_acks(&session, &stop), consume);
    peer.wait_until_idle().await;

    result.unwrap();
    let dispositions = peer.get_dispositions();
    assert_eq!(dispositions.len(), BATCH_COUNT * BATCH_SIZE);
    assert_eq!(dispositions[0].transaction_index, None);
    assert!(dispositions.last().unwrap().transaction_index.is_some());
    assert!(
        peer.get_transactions()
            .iter()
            .all(|&state| state == TransactionState::Committed)
    );
}
