//! Tests of a consumer whose link the broker has stopped serving.

use queueside_amqp::test_peer::LinkRole;

use super::*;

fn count_links(fixture: &SourceFixture) -> usize {
    let links = fixture.peer.get_links();
    links.iter().filter(|link| link.address == QUEUE).count()
}

async fn start_listener() -> SourceFixture {
    SourceFixture::start(|source| {
        source.push = Some(PushConfig {
            url: "http://127.0.0.1/".into(),
            ..PushConfig::default()
        })
    })
    .await
}

#[tokio::test(start_paused = true)]
async fn idle_listener_is_probed_and_keeps_its_link() {
    let fixture = start_listener().await;

    sleep(Duration::from_secs(125)).await;

    let flows = fixture.peer.get_flows();
    let drain_count = flows.iter().filter(|flow| flow.is_drain).count();
    assert!((10..=12).contains(&drain_count), "{drain_count} drains");
    assert_eq!(count_links(&fixture), 1);
    fixture.enqueue(&["a"]);
    fixture.peer.wait_until_idle().await;
    assert_eq!(fixture.handler.get_calls().len(), 1);
}

#[tokio::test(start_paused = true)]
async fn listener_that_gets_messages_is_not_probed() {
    let fixture = start_listener().await;

    for _ in 0..10 {
        fixture.enqueue(&["a"]);
        sleep(Duration::from_secs(8)).await;
    }

    assert!(fixture.peer.get_flows().iter().all(|flow| !flow.is_drain));
}

#[tokio::test(start_paused = true)]
async fn link_that_does_not_respond_to_probe_is_replaced_on_same_connection() {
    let fixture = start_listener().await;
    let stalled_link = fixture.peer.wait_for_link(LinkRole::Receiver, QUEUE).await;
    fixture
        .peer
        .update_behavior(|behavior| behavior.completes_drains = false);

    sleep(Duration::from_secs(29)).await;
    assert_eq!(count_links(&fixture), 1);
    sleep(Duration::from_secs(5)).await;
    assert_eq!(count_links(&fixture), 2);
    assert!(!fixture.peer.get_link(stalled_link).is_attached);

    fixture
        .peer
        .update_behavior(|behavior| behavior.completes_drains = true);
    sleep(Duration::from_secs(120)).await;
    assert_eq!(
        count_links(&fixture),
        2,
        "a new connection would have a third link"
    );
}

#[tokio::test(start_paused = true)]
async fn message_leased_from_stalled_link_is_redelivered() {
    let fixture = SourceFixture::start(|_| {}).await;
    fixture.enqueue(&["a"]);
    let options = ReceiveOptions {
        lease_duration: Some(Duration::from_secs(3600)),
        ..ReceiveOptions::default()
    };
    assert_eq!(fixture.client.receive(QUEUE, options).await.unwrap().len(), 1);
    fixture
        .peer
        .update_behavior(|behavior| behavior.completes_drains = false);

    fixture.receive().await;

    assert_eq!(fixture.peer.get_deliveries().len(), 2);
    assert_eq!(count_links(&fixture), 2);
}
