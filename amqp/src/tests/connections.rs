//! The lifecycle of connections and sessions.

use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::*;
use crate::ErrorKind;
use crate::test_peer::{LinkRole, create_peer_error};

#[tokio::test(start_paused = true)]
async fn refused_connection_fails_with_host_and_port() {
    let peer = TestPeer::start();
    peer.update_behavior(|behavior| behavior.accepts_connections = false);

    let error = connect(&peer).await.err().unwrap();

    assert_eq!(error.kind(), ErrorKind::ConnectionLost);
    assert!(
        error.to_string().contains(".invalid:5672: connection refused"),
        "{error}"
    );
}

#[tokio::test(start_paused = true)]
async fn idle_connection_stays_open_until_heartbeats_stop() {
    let peer = TestPeer::start();
    let connection = connect(&peer).await.unwrap();
    sleep(Duration::from_secs(60)).await;
    assert!(connection.get_error().is_none());

    peer.update_behavior(|behavior| behavior.sends_heartbeats = false);
    let start = Instant::now();
    let error = connection.wait_until_closed().await;

    assert_eq!(error.kind(), ErrorKind::ConnectionLost);
    assert!(
        (8..=13).contains(&start.elapsed().as_secs()),
        "{:?}",
        start.elapsed()
    );
}

#[tokio::test(start_paused = true)]
async fn connection_closes_when_its_last_link_is_dropped() {
    let peer = TestPeer::start();
    let receiver = attach_receiver(&begin_session(&peer).await).await;
    peer.wait_until_idle().await;
    assert_eq!((peer.count_connections(), peer.count_sessions()), (1, 1));

    drop(receiver);
    peer.wait_until_idle().await;

    assert_eq!((peer.count_connections(), peer.count_sessions()), (0, 0));
}

#[tokio::test(start_paused = true)]
async fn begin_session_returns_none_at_channel_max_until_a_session_ends() {
    let peer = TestPeer::start();
    peer.update_behavior(|behavior| behavior.max_sessions = 1);
    let connection = connect(&peer).await.unwrap();
    peer.wait_until_idle().await;
    let session = connection.begin_session().unwrap().unwrap();
    assert!(connection.begin_session().unwrap().is_none());

    drop(session);
    peer.wait_until_idle().await;

    assert!(connection.begin_session().unwrap().is_some());
}

#[tokio::test(start_paused = true)]
async fn session_error_keeps_peer_error_but_attached_links_report_connection_lost() {
    let peer = TestPeer::start();
    let session = begin_session(&peer).await;
    let receiver = attach_receiver(&session).await;
    let peer_error = create_peer_error("amqp:unauthorized-access", "access denied");

    peer.end_session(
        peer.wait_for_link(LinkRole::Receiver, QUEUE).await,
        Some(peer_error.clone()),
    );
    peer.wait_until_idle().await;

    let session_error = session.get_error().unwrap();
    assert_eq!(session_error.kind(), ErrorKind::Unauthorized);
    assert_eq!(session_error.peer_error(), Some(&peer_error));
    let link_error = receiver.get_error().unwrap();
    assert_eq!(link_error.kind(), ErrorKind::ConnectionLost);
    assert_eq!(link_error.peer_error(), None);
    assert!(session.connection().get_error().is_none());
}
