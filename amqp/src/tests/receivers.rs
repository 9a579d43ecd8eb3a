//! Credit, settlement and revocation on receiving links.

use std::time::Duration;

use futures::FutureExt;
use tokio::time::timeout;

use super::*;
use crate::Settlement;
use crate::test_peer::{LinkRole, PeerOutcome};
use crate::types::{SimpleValue, ValueRef};

fn start_peer_with_messages(count: usize) -> TestPeer {
    let peer = TestPeer::start();
    for index in 0..count {
        peer.enqueue_body(QUEUE, index.to_string());
    }
    peer
}

fn get_outcomes(peer: &TestPeer) -> Vec<(u32, PeerOutcome)> {
    let dispositions = peer.get_dispositions().into_iter();
    dispositions
        .map(|record| (record.delivery.delivery_id, record.outcome))
        .collect()
}

#[tokio::test(start_paused = true)]
async fn attach_sends_link_properties_and_selector() {
    let peer = TestPeer::start();
    let options = ReceiverOptions {
        selector: Some("size > 1"),
        ..ReceiverOptions::default()
    };
    let properties = [("rabbitmq:consumer-timeout", SimpleValue::Uint(43_200_000))];

    Receiver::attach_with_properties(&begin_session(&peer).await, TERMINUS, options, &properties)
        .await
        .unwrap();

    let link = &peer.get_links()[0];
    assert_eq!(
        link.properties,
        properties.map(|(name, value)| (name.to_owned(), value))
    );
    assert_eq!(link.selector.as_deref(), Some("size > 1"));
}

#[tokio::test(start_paused = true)]
async fn drain_delivers_available_messages_and_clears_credit() {
    let peer = start_peer_with_messages(2);
    peer.update_behavior(|behavior| behavior.completes_drains = false);
    let receiver = attach_receiver(&begin_session(&peer).await).await;

    receiver.drain(5);
    peer.wait_until_idle().await;
    assert!(receiver.get_flow_state().is_draining);
    let flow = peer.get_flows()[0];
    assert_eq!((flow.credit, flow.is_drain), (5, true));
    peer.complete_drain(flow.link);
    peer.wait_until_idle().await;

    let mut deliveries = VecDeque::new();
    receiver.receive(&mut deliveries, true).await.unwrap();
    assert_eq!(deliveries.len(), 2);
    assert!(receiver.get_flow_state().is_idle());
}

#[tokio::test(start_paused = true)]
async fn message_larger_than_session_window_arrives_intact() {
    let peer = TestPeer::start();
    let body = vec![7; 5 << 20];
    peer.enqueue_body(QUEUE, &body);
    let receiver = attach_receiver(&begin_session(&peer).await).await;

    assert!(receive_deliveries(&receiver, 1).await[0].payload == encode_data_message(body));
}

#[tokio::test(start_paused = true)]
async fn released_and_failed_messages_are_redelivered_with_their_delivery_counts() {
    let peer = start_peer_with_messages(3);
    let receiver = attach_receiver(&begin_session(&peer).await).await;
    let deliveries = receive_deliveries(&receiver, 3).await;

    receiver.settle(deliveries[0].id, Settlement::Accept).unwrap();
    receiver.settle(deliveries[1].id, Settlement::Release).unwrap();
    receiver
        .settle(deliveries[2].id, Settlement::ModifyFailed)
        .unwrap();
    let redeliveries = receive_deliveries(&receiver, 2).await;

    assert_eq!(redeliveries[0].payload, encode_data_message("1"));
    let (header, body) = ValueRef::parse(&redeliveries[1].payload).unwrap();
    assert_eq!(header.fields::<5>().unwrap()[4].as_u64(), Some(1));
    assert_eq!(body, encode_data_message("2"));
    assert_eq!(peer.get_queue_depth(QUEUE), 0);
}

#[tokio::test(start_paused = true)]
async fn browser_receives_presettled_copies() {
    let peer = start_peer_with_messages(2);
    let options = ReceiverOptions {
        browse: true,
        presettled: true,
        ..ReceiverOptions::default()
    };
    let browser = Receiver::attach(&begin_session(&peer).await, TERMINUS, options)
        .await
        .unwrap();

    let copies = receive_deliveries(&browser, 2).await;

    assert_eq!(
        (copies[1].id, &copies[1].payload),
        (None, &encode_data_message("1"))
    );
    assert_eq!(peer.get_queue_depth(QUEUE), 2);
}

#[tokio::test(start_paused = true)]
async fn settle_fails_after_peer_detaches_link() {
    let peer = start_peer_with_messages(1);
    let receiver = attach_receiver(&begin_session(&peer).await).await;
    let deliveries = receive_deliveries(&receiver, 1).await;

    peer.detach_link(peer.wait_for_link(LinkRole::Receiver, QUEUE).await, None);

    assert!(
        timeout(Duration::from_secs(1), receiver.wait_for_revocations())
            .await
            .unwrap()
            .is_err()
    );
    assert!(receiver.settle(deliveries[0].id, Settlement::Accept).is_err());
    assert_eq!(peer.get_queue_depth(QUEUE), 1);
}

#[tokio::test(start_paused = true)]
async fn revoked_delivery_is_reported_once_and_cannot_be_settled() {
    let peer = start_peer_with_messages(2);
    let receiver = attach_receiver(&begin_session(&peer).await).await;
    let deliveries = receive_deliveries(&receiver, 2).await;

    peer.revoke_delivery(&peer.get_deliveries()[1]);

    assert_eq!(receiver.wait_for_revocations().await.unwrap(), [1]);
    assert!(receiver.wait_for_revocations().now_or_never().is_none());
    assert!(!receiver.is_revoked(deliveries[0].id) && receiver.is_revoked(deliveries[1].id));
    receiver.settle(deliveries[1].id, Settlement::Accept).unwrap_err();
    receiver.settle(deliveries[0].id, Settlement::Accept).unwrap();
    peer.wait_until_idle().await;
    assert_eq!(
        get_outcomes(&peer),
        [(1, PeerOutcome::Released), (0, PeerOutcome::Accepted)]
    );
}

#[tokio::test(start_paused = true)]
async fn link_resumes_after_revocation_without_application_settlement() {
    let peer = start_peer_with_messages(1);
    let receiver = attach_receiver(&begin_session(&peer).await).await;
    let deliveries = receive_deliveries(&receiver, 1).await;

    peer.revoke_delivery(&peer.get_deliveries()[0]);
    let redeliveries = timeout(Duration::from_secs(1), receive_deliveries(&receiver, 1))
        .await
        .unwrap();

    assert_eq!(redeliveries[0].payload, deliveries[0].payload);
    assert!(receiver.is_revoked(deliveries[0].id) && !receiver.is_revoked(redeliveries[0].id));
}

#[tokio::test(start_paused = true)]
async fn revocation_affects_only_unsettled_deliveries_of_their_own_link() {
    let peer = start_peer_with_messages(2);
    let session = begin_session(&peer).await;
    let settled_receiver = attach_receiver(&session).await;
    let revoked_receiver = attach_receiver(&session).await;
    let settled_id = receive_deliveries(&settled_receiver, 1).await[0].id;
    receive_deliveries(&revoked_receiver, 1).await;
    settled_receiver.settle(settled_id, Settlement::Accept).unwrap();
    peer.wait_until_idle().await;

    for delivery in peer.get_deliveries() {
        peer.revoke_delivery(&delivery);
    }

    assert_eq!(revoked_receiver.wait_for_revocations().await.unwrap(), [1]);
    assert!(settled_receiver.wait_for_revocations().now_or_never().is_none());
    assert!(!settled_receiver.is_revoked(settled_id));
}
