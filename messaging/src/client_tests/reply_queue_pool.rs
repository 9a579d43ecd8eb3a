use queueside_amqp::sections::{DATA, PROPERTIES};
use queueside_amqp::test_peer::encode_data_message;
use queueside_amqp::types::{SimpleValue, Writer};
use tokio::time::sleep;

use super::*;
use crate::message::MessageId;

/// A request that the peer has received.
struct SentRequest {
    task: JoinHandle<Result<ReceivedMessage, Error>>,
    reply_to: String,
    correlation_id: String,
}

async fn start_requester(edit_pool: impl FnOnce(&mut PoolConfig)) -> Fixture {
    Fixture::start(|config| {
        add_request_destination(config, "pricing");
        config.pool.reply_queues_size = 1;
        edit_pool(&mut config.pool);
    })
    .await
}

async fn spawn_request(fixture: &Fixture, destination: &'static str, message: Message) -> SentRequest {
    let client = fixture.client.clone();
    let index = fixture.peer.get_transfers().len();
    let task = tokio::spawn(async move {
        client
            .send_request(destination, message, SendOptions::default())
            .await
    });
    fixture
        .peer
        .wait_until(|peer| peer.get_transfers().len() > index)
        .await;
    fixture.peer.wait_until_idle().await;
    let request = fixture.decode_transfer(&fixture.peer.get_transfers()[index]);
    SentRequest {
        task,
        reply_to: request.reply_to.unwrap(),
        correlation_id: request.correlation_id.unwrap().into_text(),
    }
}

async fn spawn_pricing_request(fixture: &Fixture) -> SentRequest {
    spawn_request(fixture, "pricing", create_message("tea")).await
}

impl SentRequest {
    fn send_reply(&self, fixture: &Fixture, body: &str) {
        let mut writer = Writer::default();
        writer.write_descriptor(PROPERTIES).write_list(|fields| {
            // The correlation id is the sixth field.
            for _ in 0..5 {
                fields.write_value(&SimpleValue::Null);
            }
            fields.write_string(&self.correlation_id);
        });
        writer.write_descriptor(DATA).write_binary(body.as_bytes());
        fixture.peer.enqueue(&self.reply_to, writer.into_bytes().into());
    }

    /// Replies with `body`, checks that the caller gets it, and returns the reply queue's address.
    async fn complete(self, fixture: &Fixture, body: &str) -> String {
        self.send_reply(fixture, body);
        assert_eq!(self.task.await.unwrap().unwrap().message.body, body);
        self.reply_to
    }
}

/// Returns the addresses of the open reply queues.
async fn list_reply_queues(fixture: &Fixture) -> Vec<String> {
    fixture.peer.wait_until_idle().await;
    let links = fixture.get_attached_links(LinkRole::Receiver);
    links.into_iter().map(|link| link.address).collect()
}

async fn assert_queue_replaced(fixture: &Fixture, evicted_address: &str) {
    let addresses = list_reply_queues(fixture).await;
    assert_eq!(addresses.len(), 1);
    assert_ne!(addresses[0], evicted_address);
}

#[tokio::test(start_paused = true)]
async fn sequential_requests_reuse_warm_queue() {
    let fixture = start_requester(|_| {}).await;
    let warm_addresses = list_reply_queues(&fixture).await;

    for body in ["first", "second"] {
        let address = spawn_pricing_request(&fixture)
            .await
            .complete(&fixture, body)
            .await;
        assert_eq!([address], *warm_addresses);
    }
    assert_eq!(list_reply_queues(&fixture).await, warm_addresses);
}

#[tokio::test(start_paused = true)]
async fn timed_out_request_evicts_its_queue() {
    let fixture = start_requester(|_| {}).await;
    let request = spawn_pricing_request(&fixture).await;

    assert_send_error(
        request.task.await.unwrap(),
        ErrorKind::Timeout,
        SendStatus::Yes,
        &["30s (timeout)"],
    );

    assert_queue_replaced(&fixture, &request.reply_to).await;
}

#[tokio::test(start_paused = true)]
async fn cancelled_request_evicts_its_queue() {
    let fixture = start_requester(|_| {}).await;
    let request = spawn_pricing_request(&fixture).await;

    request.task.abort();

    assert_queue_replaced(&fixture, &request.reply_to).await;
}

#[tokio::test(start_paused = true)]
async fn rejected_request_keeps_its_queue() {
    let fixture = start_requester(|_| {}).await;
    fixture.set_transfer_outcome(Some(create_rejection("amqp:resource-limit-exceeded", "full")));
    let request = spawn_pricing_request(&fixture).await;

    assert_send_error(
        request.task.await.unwrap(),
        ErrorKind::QueueFull,
        SendStatus::No,
        &[],
    );

    assert_eq!(list_reply_queues(&fixture).await, [request.reply_to]);
}

#[tokio::test(start_paused = true)]
async fn uncorrelated_reply_is_accepted_on_new_queue_which_is_then_evicted() {
    let fixture = start_requester(|_| {}).await;
    let request = spawn_pricing_request(&fixture).await;

    fixture
        .peer
        .enqueue(&request.reply_to, encode_data_message("no ids"));

    assert_eq!(request.task.await.unwrap().unwrap().message.body, "no ids");
    assert_queue_replaced(&fixture, &request.reply_to).await;
}

#[tokio::test(start_paused = true)]
async fn uncorrelated_reply_is_ignored_on_reused_queue() {
    let fixture = start_requester(|_| {}).await;
    spawn_pricing_request(&fixture)
        .await
        .complete(&fixture, "first")
        .await;
    let request = spawn_pricing_request(&fixture).await;

    fixture.peer.enqueue(
        &request.reply_to,
        encode_data_message("second reply to the first request"),
    );
    fixture.peer.wait_until_idle().await;

    request.complete(&fixture, "second").await;
}

#[tokio::test(start_paused = true)]
async fn queue_is_not_reused_for_repeated_caller_id_or_other_destination() {
    let fixture = Fixture::start(|config| {
        add_request_destination(config, "pricing");
        add_request_destination(config, "stock");
        config.pool.reply_queues_size = 1;
        config.pool.reply_queues_max = 1;
    })
    .await;
    let message = Message {
        id: Some(MessageId::Text("order-17".to_owned())),
        ..create_message("tea")
    };

    let mut addresses = Vec::new();
    for destination in ["pricing", "pricing", "stock"] {
        let request = spawn_request(&fixture, destination, message.clone()).await;
        let address = request.complete(&fixture, "reply").await;
        assert!(
            !addresses.contains(&address),
            "{address} was reused for {destination}"
        );
        addresses.push(address);
    }
}

#[tokio::test(start_paused = true)]
async fn exhausted_pool_fails_request_by_setting_name() {
    let fixture = start_requester(|pool| pool.reply_queues_max = 1).await;
    let first = spawn_pricing_request(&fixture).await;

    let result = fixture
        .client
        .send_request("pricing", create_message("x"), SendOptions::default())
        .await;

    let expected_texts = ["5s (pool.acquireTimeout)", "at most 1 (pool.replyQueues.max)"];
    assert_send_error(result, ErrorKind::Busy, SendStatus::No, &expected_texts);
    first.complete(&fixture, "reply").await;
}

#[tokio::test(start_paused = true)]
async fn shared_queue_routes_out_of_order_replies_by_correlation_id() {
    let fixture = start_requester(|pool| pool.requests_per_queue = 2).await;
    let first = spawn_pricing_request(&fixture).await;
    let second = spawn_pricing_request(&fixture).await;
    assert_eq!(first.reply_to, second.reply_to);

    second.complete(&fixture, "second").await;
    first.complete(&fixture, "first").await;
}

#[tokio::test(start_paused = true)]
async fn surplus_queues_are_deleted_after_idle_timeout() {
    let fixture = start_requester(|_| {}).await;
    let mut requests = Vec::new();
    for _ in 0..3 {
        requests.push(spawn_pricing_request(&fixture).await);
    }
    assert_eq!(fixture.get_status().reply_queues.busy_count, 3);
    for request in requests {
        request.complete(&fixture, "reply").await;
    }

    sleep(IDLE_TIMEOUT - Duration::from_secs(1)).await;
    assert_eq!(list_reply_queues(&fixture).await.len(), 3);
    sleep(Duration::from_secs(2)).await;
    assert_eq!(list_reply_queues(&fixture).await.len(), 1);
}

#[tokio::test(start_paused = true)]
async fn lost_connection_fails_confirmed_request_as_sent() {
    let fixture = start_requester(|_| {}).await;
    let request = spawn_pricing_request(&fixture).await;

    fixture.peer.drop_connections();

    assert_send_error(
        request.task.await.unwrap(),
        ErrorKind::ConnectionLost,
        SendStatus::Yes,
        &[],
    );
    spawn_pricing_request(&fixture)
        .await
        .complete(&fixture, "reply")
        .await;
}
