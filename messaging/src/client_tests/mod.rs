//! Tests of sends, pools and transactions through [`Client`], against a scripted AMQP peer with paused time.

mod publisher;
mod reply_queue_pool;
mod session_pool;
mod transactions;

use std::time::Duration;

use queueside_amqp::test_peer::{
    LinkRecord, LinkRole, PeerOutcome, TestPeer, TransferRecord, create_peer_error,
};
use queueside_config::{
    BrokerConfig, CONFIG_VERSION, Destination, Feature, PoolConfig, PushConfig, ReplyQueueConfig,
    RequestConfig, SendConfig, SidecarConfig, Terminus,
};
use tokio::task::JoinHandle;

use crate::codec::MessageCodec;
use crate::memory::MemoryPlan;
use crate::message::{Message, ReceivedMessage};
use crate::{
    BrokerStatus, Client, ClientOptions, DeliveryFailure, Error, ErrorKind, Handler, HandlerFactory,
    HandlerOutcome, SendOptions, SendReceipt, SendStatus, TransactionToken,
};

const BROKER: &str = "main";
const MAX_BODY_BYTES: usize = 4096;
/// The defaults of `pool.acquireTimeout` and `pool.idleTimeout`.
const ACQUIRE_TIMEOUT: Duration = Duration::from_secs(5);
const IDLE_TIMEOUT: Duration = Duration::from_secs(30);

/// These tests configure no push listener.
struct NoHandlers;

enum NoHandler {}

impl HandlerFactory for NoHandlers {
    type Handler = NoHandler;

    fn create_handler(&self, _: &PushConfig) -> anyhow::Result<NoHandler> {
        anyhow::bail!("push is not configured")
    }
}

impl Handler for NoHandler {
    async fn handle(&self, _: &ReceivedMessage, _: Option<&TransactionToken>) -> HandlerOutcome {
        match *self {}
    }

    async fn is_reachable(&self) -> bool {
        match *self {}
    }

    fn report_failure(&self, _: &DeliveryFailure) {}

    fn evict_idle_connections(&self) {}
}

/// A ready client that may send to `orders` and `invoices`, and the peer that it is connected to.
struct Fixture {
    peer: TestPeer,
    client: Client,
    config: SidecarConfig,
}

impl Fixture {
    async fn start(edit_config: impl FnOnce(&mut SidecarConfig)) -> Self {
        Self::start_with_peer(TestPeer::start(), edit_config).await
    }

    async fn start_with_peer(peer: TestPeer, edit_config: impl FnOnce(&mut SidecarConfig)) -> Self {
        let mut broker = BrokerConfig {
            urls: vec![peer.url()],
            reply_queues: Some(ReplyQueueConfig::default()),
            ..BrokerConfig::default()
        };
        broker.capabilities.features = [Feature::Transactions, Feature::DuplicateDetection].into();
        broker.capabilities.duplicate_id_property = Some("duplicate_id".to_owned());
        let mut config = SidecarConfig {
            version: CONFIG_VERSION,
            endpoint: "shop/app".to_owned(),
            pool: PoolConfig::default(),
            brokers: [(BROKER.to_owned(), broker)].into(),
            send: ["orders", "invoices"]
                .map(|name| (name.to_owned(), create_send_config(name)))
                .into(),
            ..SidecarConfig::default()
        };
        edit_config(&mut config);
        let options = ClientOptions {
            max_body_bytes: MAX_BODY_BYTES,
            memory_budget: MemoryPlan::without_limit(MAX_BODY_BYTES).create_budget(),
            resource_idle_timeout: Duration::from_secs(600),
            cgroup_root: "no-such-cgroup".into(),
        };
        let client = Client::new(options, NoHandlers);
        client.apply_config(&config).await.unwrap();
        peer.wait_until(|_| client.is_ready()).await;
        Self { peer, client, config }
    }

    async fn send(&self, destination: &str, body: &str) -> Result<SendReceipt, Error> {
        self.client
            .send(destination, create_message(body), SendOptions::default())
            .await
    }

    /// Starts a send, and returns once it has been written or is blocked.
    async fn spawn_send(
        &self,
        destination: &'static str,
        body: &str,
    ) -> JoinHandle<Result<SendReceipt, Error>> {
        let client = self.client.clone();
        let message = create_message(body);
        let task =
            tokio::spawn(async move { client.send(destination, message, SendOptions::default()).await });
        self.peer.wait_until_idle().await;
        task
    }

    fn get_status(&self) -> BrokerStatus {
        self.client.get_broker_status(BROKER).unwrap()
    }

    fn decode_transfer(&self, transfer: &TransferRecord) -> Message {
        let codec = MessageCodec::new(BROKER, &self.config.brokers[BROKER], "shop/app", MAX_BODY_BYTES);
        codec.decode(transfer.payload.clone()).message
    }

    /// Returns the body of every message that the peer has received, in order.
    fn get_sent_bodies(&self) -> Vec<String> {
        let transfers = self.peer.get_transfers();
        let bodies = transfers
            .iter()
            .map(|transfer| self.decode_transfer(transfer).body);
        bodies
            .map(|body| String::from_utf8(body.to_vec()).unwrap())
            .collect()
    }

    fn get_attached_links(&self, role: LinkRole) -> Vec<LinkRecord> {
        let links = self.peer.get_links().into_iter();
        links
            .filter(|link| link.is_attached && link.role == role)
            .collect()
    }

    fn set_transfer_outcome(&self, outcome: Option<PeerOutcome>) {
        self.peer
            .update_behavior(|behavior| behavior.transfer_outcome = outcome);
    }

    fn accept_transfer(&self, index: usize) {
        self.peer
            .settle_transfer(&self.peer.get_transfers()[index], &PeerOutcome::Accepted);
    }
}

fn create_send_config(address: &str) -> SendConfig {
    let terminus = Terminus {
        address: address.to_owned(),
        ..Terminus::default()
    };
    SendConfig {
        destination: Destination {
            broker: BROKER.to_owned(),
            terminus,
            ..Destination::default()
        },
        ..SendConfig::default()
    }
}

fn add_request_destination(config: &mut SidecarConfig, name: &str) {
    let request = RequestConfig {
        send: create_send_config(name),
        ..RequestConfig::default()
    };
    config.request.insert(name.to_owned(), request);
}

fn create_message(body: &str) -> Message {
    Message {
        body: body.to_owned().into(),
        ..Message::default()
    }
}

fn create_rejection(condition: &str, description: &str) -> PeerOutcome {
    PeerOutcome::Rejected(Some(create_peer_error(condition, description)))
}

#[track_caller]
fn assert_send_error<T: std::fmt::Debug>(
    result: Result<T, Error>,
    expected_kind: ErrorKind,
    expected_status: SendStatus,
    expected_texts: &[&str],
) {
    let error = result.expect_err("expected the operation to fail");
    assert_eq!(
        (error.kind, error.send_status),
        (expected_kind, Some(expected_status)),
        "{error}"
    );
    for text in expected_texts {
        assert!(error.detail.contains(text), "expected {text:?} in: {error}");
    }
}
