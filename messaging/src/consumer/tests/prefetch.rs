//! When a consumer grants credit, releases messages and detaches.

use std::time::Duration;

use queueside_amqp::test_peer::{LinkRole, PeerOutcome};
use queueside_amqp::types::SimpleValue;
use tokio::time::{Instant, sleep};

use super::{FAILED, QUEUE, REJECTED, SourceFixture, get_body};
use crate::consumer::prefetch_buffer::RELEASE_TIMEOUT;

/// Longer than the default `pool.idleTimeout`.
const LONG_IDLE: Duration = Duration::from_secs(31);

#[tokio::test(start_paused = true)]
async fn slow_consumer_takes_only_requested_messages() {
    let fixture = SourceFixture::start(|_| {}).await;
    fixture.enqueue(&["a", "b", "c"]);
    fixture.peer.wait_until_idle().await;
    assert_eq!(fixture.peer.get_queue_depth(QUEUE), 3);

    fixture.receive().await;
    fixture.peer.wait_until_idle().await;
    assert_eq!(
        (fixture.peer.get_queue_depth(QUEUE), fixture.get_credit()),
        (2, 0)
    );
}

#[tokio::test(start_paused = true)]
async fn unused_credit_is_drained_after_release_timeout() {
    let fixture = SourceFixture::start(|_| {}).await;
    assert!(fixture.try_receive(Duration::from_secs(1)).await.is_none());
    assert_eq!(fixture.get_credit(), 1);
    sleep(2 * RELEASE_TIMEOUT).await;
    assert_eq!(fixture.get_credit(), 0);
}

#[tokio::test(start_paused = true)]
async fn idle_prefetched_messages_are_released_in_order_without_counting() {
    let fixture = SourceFixture::start(|source| source.prefetch = Some(10)).await;
    fixture.enqueue(&["a", "b", "c"]);
    fixture.client.ack(&fixture.receive().await.token).unwrap();
    assert_eq!(fixture.peer.get_queue_depth(QUEUE), 0);

    sleep(LONG_IDLE).await;
    assert_eq!(
        fixture.get_outcomes().await,
        [
            PeerOutcome::Accepted,
            PeerOutcome::Released,
            PeerOutcome::Released
        ]
    );
    assert!(
        fixture
            .peer
            .get_links()
            .iter()
            .all(|link| link.address != QUEUE || !link.is_attached)
    );
    let received = fixture.receive().await.received;
    assert_eq!(
        (get_body(&received).as_str(), received.delivery_count()),
        ("b", 1)
    );
}

#[tokio::test(start_paused = true)]
async fn receive_without_wait_returns_empty_only_after_drain_completes() {
    let fixture = SourceFixture::start(|_| {}).await;
    fixture
        .peer
        .update_behavior(|behavior| behavior.completes_drains = false);
    let start = Instant::now();
    let complete_drain_later = async {
        let link = fixture.peer.wait_for_link(LinkRole::Receiver, QUEUE).await;
        sleep(Duration::from_millis(300)).await;
        fixture
            .peer
            .update_behavior(|behavior| behavior.completes_drains = true);
        fixture.peer.complete_drain(link);
    };
    let receive = async {
        assert!(fixture.try_receive(Duration::ZERO).await.is_none());
        start.elapsed()
    };
    let (elapsed, ()) = tokio::join!(receive, complete_drain_later);
    assert!(elapsed >= Duration::from_millis(300), "{elapsed:?}");
}

#[tokio::test(start_paused = true)]
async fn revoked_prefetched_message_is_delivered_once() {
    let fixture = SourceFixture::start(|source| source.prefetch = Some(10)).await;
    fixture.enqueue(&["a", "b"]);
    fixture.client.ack(&fixture.receive().await.token).unwrap();
    fixture.peer.wait_until_idle().await;
    fixture.peer.revoke_delivery(&fixture.peer.get_deliveries()[1]);
    fixture.peer.wait_until_idle().await;

    let redelivered = fixture.receive().await;
    assert_eq!(get_body(&redelivered.received), "b");
    fixture.client.ack(&redelivered.token).unwrap();
    assert!(fixture.try_receive(Duration::from_secs(1)).await.is_none());
}

#[tokio::test(start_paused = true)]
async fn attach_carries_configured_link_properties() {
    let timeout_ms = serde_json::json!({"type": "uint", "value": u32::MAX});
    let fixture =
        SourceFixture::start(|source| source.link_properties = [("timeout".into(), timeout_ms)].into()).await;
    fixture.try_receive(Duration::ZERO).await;
    let link = fixture.peer.wait_for_link(LinkRole::Receiver, QUEUE).await;
    assert_eq!(
        fixture.peer.get_link(link).properties,
        [("timeout".to_owned(), SimpleValue::Uint(u32::MAX))]
    );
}

#[tokio::test(start_paused = true)]
async fn counted_message_is_redelivered_from_memory_under_unmanaged_limit() {
    let mut fixture = SourceFixture::start(|source| {
        source.has_unmanaged_delivery_limit = true;
        source.max_deliveries = Some(5);
    })
    .await;
    fixture.enqueue(&["a"]);
    for expected_count in 1..=5 {
        let leased = fixture.receive().await;
        assert_eq!(
            (
                get_body(&leased.received).as_str(),
                leased.received.delivery_count()
            ),
            ("a", expected_count)
        );
        fixture
            .client
            .nack(&leased.token, Some(Duration::ZERO))
            .await
            .unwrap();
        sleep(LONG_IDLE).await;
        fixture.reconfigure(|source| source.retry_max_ms += 1).await;
    }
    assert_eq!(fixture.get_outcomes().await, [FAILED, REJECTED]);
    assert_eq!(fixture.peer.get_deliveries().len(), 2);
}

#[tokio::test(start_paused = true)]
async fn message_held_for_redelivery_is_returned_on_drain() {
    let fixture = SourceFixture::start(|source| source.has_unmanaged_delivery_limit = true).await;
    fixture.enqueue(&["a"]);
    for _ in 0..2 {
        fixture
            .client
            .nack(&fixture.receive().await.token, Some(Duration::ZERO))
            .await
            .unwrap();
    }
    assert_eq!(fixture.get_outcomes().await, [FAILED]);

    fixture.client.start_drain();
    fixture.client.wait_for_background_tasks().await;
    assert_eq!(fixture.get_outcomes().await, [FAILED, FAILED]);
    assert_eq!(fixture.peer.get_queue_depth(QUEUE), 1);
}

#[tokio::test(start_paused = true)]
async fn oversize_message_without_dead_letter_queue_is_fetched_once_under_unmanaged_limit() {
    let fixture = SourceFixture::start(|source| {
        source.has_unmanaged_delivery_limit = true;
        source.dead_letter = queueside_config::DeadLetter::Refuse;
    })
    .await;
    fixture.enqueue(&[&"x".repeat(2048)]);
    for _ in 0..3 {
        assert!(fixture.try_receive(Duration::from_secs(1)).await.is_none());
        sleep(LONG_IDLE).await;
    }
    assert_eq!(fixture.peer.get_deliveries().len(), 1);
    assert_eq!(fixture.get_outcomes().await, []);
}

#[tokio::test(start_paused = true)]
async fn oversize_message_is_rejected_only_if_broker_keeps_it() {
    for (is_reject_lossy, expected_outcome_count) in [(false, 1), (true, 0)] {
        let fixture = SourceFixture::start(|source| source.is_reject_lossy = is_reject_lossy).await;
        fixture.enqueue(&[&"x".repeat(2048)]);
        assert!(fixture.try_receive(Duration::from_secs(1)).await.is_none());
        assert_eq!(fixture.get_outcomes().await.len(), expected_outcome_count);
    }
}
