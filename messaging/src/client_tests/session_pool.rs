use tokio::time::sleep;

use super::*;
use crate::PoolUpdate;

/// With this limit a session is full once it has one link.
const SMALL_MAX_LINKS: u32 = 4;

async fn start_with_small_sessions(sessions_max: u32) -> Fixture {
    let peer = TestPeer::start();
    peer.update_behavior(|behavior| behavior.max_links = SMALL_MAX_LINKS);
    Fixture::start_with_peer(peer, |config| {
        config.pool.sessions_size = 1;
        config.pool.sessions_max = sessions_max;
    })
    .await
}

#[tokio::test(start_paused = true)]
async fn pool_is_filled_to_size_at_start_and_after_reconnect() {
    let fixture = Fixture::start(|config| config.pool.sessions_size = 3).await;
    assert_eq!(fixture.peer.count_sessions(), 3);

    fixture.peer.drop_connections();
    fixture.peer.wait_until(|_| !fixture.client.is_ready()).await;
    fixture.peer.wait_until(|_| fixture.client.is_ready()).await;

    assert_eq!(fixture.peer.count_sessions(), 3);
    assert_eq!(fixture.get_status().sessions.send_only_count, 3);
}

#[tokio::test(start_paused = true)]
async fn unconfirmed_sends_to_two_destinations_share_one_session() {
    let fixture = Fixture::start(|config| {
        config.pool.sessions_size = 1;
        config.pool.sessions_max = 1;
    })
    .await;
    fixture.set_transfer_outcome(None);

    for destination in ["orders", "invoices", "orders"] {
        fixture.spawn_send(destination, destination).await;
    }

    assert_eq!(fixture.get_sent_bodies(), ["orders", "invoices", "orders"]);
    assert_eq!(fixture.get_attached_links(LinkRole::Sender).len(), 2);
    assert_eq!(fixture.peer.count_sessions(), 1);
    assert_eq!(fixture.get_status().sessions.busy_count, 0);
}

#[tokio::test(start_paused = true)]
async fn full_session_causes_new_session_which_closes_after_idle_timeout() {
    let fixture = start_with_small_sessions(2).await;
    fixture.send("orders", "x").await.unwrap();
    fixture.send("invoices", "x").await.unwrap();
    assert_eq!(fixture.peer.count_sessions(), 2);

    sleep(IDLE_TIMEOUT - Duration::from_secs(1)).await;
    assert_eq!(fixture.peer.count_sessions(), 2);
    sleep(Duration::from_secs(2)).await;
    assert_eq!(fixture.peer.count_sessions(), 1);
}

#[tokio::test(start_paused = true)]
async fn exhausted_pool_fails_send_by_setting_name_and_resize_serves_waiter() {
    let fixture = start_with_small_sessions(1).await;
    fixture.send("orders", "x").await.unwrap();

    let result = fixture.send("invoices", "x").await;
    assert_send_error(
        result,
        ErrorKind::Busy,
        SendStatus::No,
        &["at most 1 (pool.sessions.max)"],
    );
    assert_eq!(fixture.get_status().sessions.waiting_count, 0);

    let waiting_send = fixture.spawn_send("invoices", "x").await;
    assert_eq!(fixture.get_status().sessions.waiting_count, 1);
    // The full session still serves the destination whose link it has.
    fixture.send("orders", "x").await.unwrap();
    let update = PoolUpdate {
        sessions_max: Some(2),
        ..PoolUpdate::default()
    };
    fixture.client.resize_pool(BROKER, update).unwrap();
    waiting_send.await.unwrap().unwrap();
}

#[tokio::test(start_paused = true)]
async fn session_that_broker_ended_is_not_reused() {
    let fixture = Fixture::start(|_| {}).await;
    fixture.send("orders", "before").await.unwrap();
    let ended_link = fixture.get_attached_links(LinkRole::Sender).remove(0);

    fixture.peer.end_session(
        ended_link.id,
        Some(create_peer_error("amqp:internal-error", "failed")),
    );
    fixture.peer.wait_until_idle().await;
    fixture.send("orders", "after").await.unwrap();

    assert_ne!(
        fixture.get_attached_links(LinkRole::Sender)[0].session_index,
        ended_link.session_index
    );
    assert_eq!(fixture.get_sent_bodies(), ["before", "after"]);
}

#[tokio::test(start_paused = true)]
async fn refused_attach_leaks_no_session() {
    let fixture = Fixture::start(|config| config.pool.sessions_max = 2).await;
    fixture.peer.set_attach_error(
        "orders",
        Some(create_peer_error("amqp:not-found", "no such queue")),
    );

    for _ in 0..5 {
        let result = fixture.send("orders", "x").await;
        assert_send_error(
            result,
            ErrorKind::DestinationMissing,
            SendStatus::No,
            &["no such queue"],
        );
    }

    assert_eq!(fixture.get_status().sessions.busy_count, 0);
    fixture.send("invoices", "x").await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn sessions_beyond_channel_max_use_overflow_connection() {
    let peer = TestPeer::start();
    peer.update_behavior(|behavior| behavior.max_sessions = 2);
    let fixture = Fixture::start_with_peer(peer, |config| config.pool.sessions_size = 3).await;
    assert_eq!(
        (fixture.peer.count_connections(), fixture.peer.count_sessions()),
        (2, 3)
    );

    let update = PoolUpdate {
        sessions_size: Some(1),
        ..PoolUpdate::default()
    };
    fixture.client.resize_pool(BROKER, update).unwrap();
    sleep(IDLE_TIMEOUT + Duration::from_secs(1)).await;
    assert_eq!(
        (fixture.peer.count_connections(), fixture.peer.count_sessions()),
        (1, 1)
    );
}
