//! Credit and outcomes on sending links.

use std::assert_matches;
use std::pin::pin;
use std::time::Duration;

use tokio::time::timeout;

use super::*;
use crate::test_peer::{LinkRole, PeerOutcome, create_peer_error};
use crate::{ErrorKind, Outcome};

#[tokio::test(start_paused = true)]
async fn multi_frame_message_arrives_intact_and_is_accepted() {
    let peer = TestPeer::start();
    let sender = attach_sender(&begin_session(&peer).await).await;
    let message = create_message(vec![7; 500_000]);

    assert_matches!(sender.send(&message).await, Ok(Outcome::Accepted));
    assert!(peer.get_transfers()[0].payload == message.body);
}

#[tokio::test(start_paused = true)]
async fn send_without_credit_waits_until_credit_is_granted() {
    let peer = TestPeer::start();
    peer.update_behavior(|behavior| behavior.sender_credit = 0);
    let sender = attach_sender(&begin_session(&peer).await).await;
    let message = create_message("order");
    let mut send = pin!(sender.send(&message));
    assert!(timeout(Duration::from_secs(60), &mut send).await.is_err());
    assert!(peer.get_transfers().is_empty() && !sender.has_received_credit());

    peer.grant_credit(peer.wait_for_link(LinkRole::Sender, QUEUE).await, 1);

    assert_matches!(send.await, Ok(Outcome::Accepted));
    assert!(sender.has_received_credit() && !sender.has_credit());
}

#[tokio::test(start_paused = true)]
async fn outcomes_match_their_messages_and_are_unknown_after_disconnect() {
    let peer = TestPeer::start();
    peer.update_behavior(|behavior| behavior.transfer_outcome = None);
    let sender = attach_sender(&begin_session(&peer).await).await;
    let message = create_message("order");
    let first = sender.write(&message, None, &mut None).await.unwrap();
    let second = sender.write(&message, None, &mut None).await.unwrap();
    peer.wait_until_idle().await;

    let peer_error = create_peer_error("amqp:resource-limit-exceeded", "queue is full");
    peer.settle_transfer(&peer.get_transfers()[1], &PeerOutcome::Rejected(Some(peer_error)));
    assert_matches!(second.await, Outcome::Rejected(error) if error.kind() == ErrorKind::ResourceLimitExceeded);
    assert!(sender.has_unconfirmed_sends());

    peer.drop_connections();
    assert_matches!(first.await, Outcome::Unknown(error) if error.kind() == ErrorKind::ConnectionLost);
}

#[tokio::test(start_paused = true)]
async fn message_over_max_message_size_is_not_written() {
    let peer = TestPeer::start();
    peer.update_behavior(|behavior| behavior.max_message_size = Some(100));
    let sender = attach_sender(&begin_session(&peer).await).await;

    let error = sender.send(&create_message([7; 100])).await.unwrap_err();
    peer.wait_until_idle().await;

    assert_eq!(error.kind(), ErrorKind::TooLarge);
    assert!(peer.get_transfers().is_empty() && sender.is_open());
}

#[tokio::test(start_paused = true)]
async fn refused_attach_reports_peer_error_and_frees_the_handle() {
    let peer = TestPeer::start();
    let peer_error = create_peer_error("amqp:not-found", "no such queue");
    peer.set_attach_error(QUEUE, Some(peer_error.clone()));
    let session = begin_session(&peer).await;

    let error = Sender::attach(&session, Some(TERMINUS)).await.err().unwrap();

    assert_eq!(error.kind(), ErrorKind::NotFound);
    assert_eq!(error.peer_error(), Some(&peer_error));
    assert_eq!(session.link_count(), 0);
    peer.set_attach_error(QUEUE, None);
    assert!(attach_sender(&session).await.is_open());
}
