//! Tests of a push listener against a scripted peer, with paused time.

use std::time::Duration;

use queueside_amqp::test_peer::PeerOutcome;
use queueside_config::{PushConfig, ReceiveConfig};
use tokio::time::sleep;

use crate::consumer::tests::{CALL_DURATION, FAILED, HandlerCall, QUEUE, REJECTED, SourceFixture};
use crate::{FailureOutcome, HandlerFailure, HandlerOutcome, ListenerState};

const MINUTE: Duration = Duration::from_secs(60);

async fn start_listener(max_concurrency: u32, configure: impl FnOnce(&mut ReceiveConfig)) -> SourceFixture {
    SourceFixture::start(|source| {
        source.push = Some(PushConfig {
            url: "http://127.0.0.1/".into(),
            concurrency_max: max_concurrency,
            ..PushConfig::default()
        });
        configure(source);
    })
    .await
}

fn accept(_call: &HandlerCall) -> HandlerOutcome {
    HandlerOutcome::Accepted { reply: None }
}

fn fail(_call: &HandlerCall) -> HandlerOutcome {
    HandlerOutcome::Failed(HandlerFailure::from_response(500, b"", None))
}

fn report_not_ready(_call: &HandlerCall) -> HandlerOutcome {
    HandlerOutcome::Failed(HandlerFailure::from_response(503, b"", None))
}

/// Returns each call as its body and delivery count, such as `a1`.
fn describe_calls(fixture: &SourceFixture) -> Vec<String> {
    fixture
        .handler
        .get_calls()
        .iter()
        .map(|call| format!("{}{}", call.body, call.delivery_count))
        .collect()
}

async fn restart_listener(fixture: &SourceFixture) {
    for is_enabled in [false, true] {
        fixture.client.set_listener_enabled(QUEUE, is_enabled).unwrap();
        sleep(Duration::from_secs(1)).await;
    }
}

#[tokio::test(start_paused = true)]
async fn failing_message_is_retried_with_backoff_before_next_message() {
    let fixture = start_listener(1, |source| source.max_deliveries = Some(3)).await;
    fixture.handler.set_script(|call| {
        if call.body == "a" {
            fail(call)
        } else {
            accept(call)
        }
    });
    fixture.enqueue(&["a", "b"]);
    sleep(MINUTE).await;

    assert_eq!(describe_calls(&fixture), ["a1", "a2", "a3", "b1"]);
    let calls = fixture.handler.get_calls();
    let delays = [1, 2].map(|index| (calls[index].started_at - calls[index - 1].started_at).as_secs());
    assert_eq!(delays, [1, 2]);
    assert_eq!(fixture.get_outcomes().await, [REJECTED, PeerOutcome::Accepted]);
    assert_eq!(
        fixture.handler.get_failures(),
        [
            FailureOutcome::Retry,
            FailureOutcome::Retry,
            FailureOutcome::DeadLettered
        ]
    );
}

#[tokio::test(start_paused = true)]
async fn concurrency_grows_to_maximum_and_no_further() {
    let fixture = start_listener(4, |_| {}).await;
    fixture.enqueue(&["a"; 40]);
    sleep(MINUTE).await;

    let calls = fixture.handler.get_calls();
    let count_running_at = |time| {
        calls
            .iter()
            .filter(|call| (call.started_at..call.started_at + CALL_DURATION).contains(&time))
            .count()
    };
    assert_eq!(calls.len(), 40);
    assert_eq!(
        calls.iter().map(|call| count_running_at(call.started_at)).max(),
        Some(4)
    );
}

#[tokio::test(start_paused = true)]
async fn restart_during_retry_delay_keeps_delivery_count() {
    let fixture = start_listener(1, |source| source.retry_initial_ms = 1000).await;
    fixture.handler.set_script(fail);
    fixture.enqueue(&["a"]);
    sleep(Duration::from_millis(1500)).await;
    restart_listener(&fixture).await;

    // The peer has counted one failure, and the sidecar two.
    assert_eq!(fixture.get_outcomes().await, [FAILED]);
    assert_eq!(describe_calls(&fixture), ["a1", "a2", "a3"]);
}

#[tokio::test(start_paused = true)]
async fn paused_listener_releases_once_under_managed_limit() {
    let fixture = start_listener(1, |_| {}).await;
    fixture.handler.set_script(report_not_ready);
    fixture.enqueue(&["a", "b"]);
    sleep(20 * MINUTE).await;
    assert_eq!(fixture.get_outcomes().await, [PeerOutcome::Released]);
    assert_eq!(fixture.peer.get_queue_depth(QUEUE), 1);
}

#[tokio::test(start_paused = true)]
async fn paused_listener_holds_messages_and_takes_no_more_under_unmanaged_limit() {
    let fixture = start_listener(2, |source| {
        source.has_unmanaged_delivery_limit = true;
        source.prefetch = Some(10);
    })
    .await;
    fixture.handler.set_script(report_not_ready);
    fixture.enqueue(&["a", "b"]);
    sleep(MINUTE).await;
    fixture.enqueue(&["c"]);
    sleep(20 * MINUTE).await;
    assert_eq!(
        fixture.client.get_status().listeners[0].state,
        ListenerState::Paused
    );
    assert_eq!(fixture.get_outcomes().await, []);
    assert_eq!(
        (fixture.peer.get_queue_depth(QUEUE), fixture.get_credit()),
        (1, 0)
    );

    fixture.handler.set_script(accept);
    sleep(MINUTE).await;
    assert_eq!(fixture.get_outcomes().await, vec![PeerOutcome::Accepted; 3]);
    assert!(
        fixture
            .handler
            .get_calls()
            .iter()
            .all(|call| call.delivery_count == 1)
    );
}

#[tokio::test(start_paused = true)]
async fn restarts_and_reloads_return_message_once_under_unmanaged_limit() {
    let mut fixture = start_listener(1, |source| {
        source.has_unmanaged_delivery_limit = true;
        source.retry_initial_ms = 60_000;
    })
    .await;
    fixture.handler.set_script(fail);
    fixture.enqueue(&["a", "b"]);
    sleep(Duration::from_secs(1)).await;
    for _ in 0..3 {
        restart_listener(&fixture).await;
        fixture.reconfigure(|source| source.retry_max_ms += 1).await;
        sleep(Duration::from_secs(1)).await;
    }
    assert_eq!(
        describe_calls(&fixture),
        ["a1", "a2", "a3", "a4", "a5", "a6", "a7"]
    );
    assert_eq!(fixture.get_outcomes().await, [FAILED]);
}

#[tokio::test(start_paused = true)]
async fn delivery_revoked_during_retry_delay_is_not_retried() {
    let fixture = start_listener(1, |_| {}).await;
    fixture.handler.set_script(fail);
    fixture.enqueue(&["a"]);
    sleep(Duration::from_millis(500)).await;
    fixture.handler.set_script(accept);
    fixture.peer.revoke_delivery(&fixture.peer.get_deliveries()[0]);
    sleep(MINUTE).await;

    // The second call has the redelivery. A retry of the revoked delivery would be a third.
    assert_eq!(fixture.handler.get_calls().len(), 2);
    assert_eq!(fixture.get_outcomes().await.last(), Some(&PeerOutcome::Accepted));
}

#[tokio::test(start_paused = true)]
async fn paused_listener_with_fixed_prefetch_does_not_fetch_released_messages_again() {
    let fixture = start_listener(1, |source| source.prefetch = Some(10)).await;
    fixture.handler.set_script(report_not_ready);
    fixture.enqueue(&["a", "b", "c", "d"]);
    sleep(20 * MINUTE).await;
    assert_eq!(fixture.peer.get_queue_depth(QUEUE), 3);
}

#[tokio::test(start_paused = true)]
async fn held_message_is_not_rejected_after_reload_disables_dead_lettering() {
    let mut fixture = start_listener(1, |source| {
        source.has_unmanaged_delivery_limit = true;
        source.max_deliveries = Some(4);
        source.retry_initial_ms = 60_000;
    })
    .await;
    fixture.handler.set_script(fail);
    fixture.enqueue(&["a"]);
    sleep(Duration::from_secs(1)).await;
    restart_listener(&fixture).await;
    sleep(Duration::from_secs(1)).await;
    fixture
        .reconfigure(|source| {
            source.dead_letter = queueside_config::DeadLetter::Refuse;
            source.max_deliveries = None;
        })
        .await;
    sleep(20 * MINUTE).await;
    assert!(fixture.handler.get_calls().len() > 4);
    assert_eq!(fixture.get_outcomes().await, [FAILED, FAILED]);
}
