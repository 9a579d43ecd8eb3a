//! Tests of the prefetch buffer and the leases against a scripted peer, with paused time.

mod leases;
mod prefetch;
mod stalls;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use queueside_amqp::test_peer::{PeerOutcome, TestPeer};
use queueside_config::{BrokerConfig, CONFIG_VERSION, PushConfig, ReceiveConfig, SidecarConfig};
use tokio::time::{Instant, sleep};

use crate::memory::MemoryPlan;
use crate::message::ReceivedMessage;
use crate::{
    Client, ClientOptions, DeliveryFailure, FailureOutcome, Handler, HandlerFactory, HandlerOutcome,
    LeasedMessage, ReceiveOptions, TransactionToken,
};

/// The source's name, and its address on the peer.
pub const QUEUE: &str = "orders";
pub const FAILED: PeerOutcome = PeerOutcome::Modified {
    delivery_failed: true,
    undeliverable_here: false,
};
pub const REJECTED: PeerOutcome = PeerOutcome::Rejected(None);
/// The duration of every handler call.
pub const CALL_DURATION: Duration = Duration::from_millis(10);

/// One call of a [`RecordingHandler`].
#[derive(Clone, Debug)]
pub struct HandlerCall {
    pub body: String,
    pub delivery_count: u32,
    pub started_at: Instant,
}

type Script = dyn Fn(&HandlerCall) -> HandlerOutcome + Send;

/// A handler that records its calls, and responds as its script says.
#[derive(Clone, Default)]
pub struct RecordingHandler(Arc<Mutex<HandlerState>>);

#[derive(Default)]
struct HandlerState {
    /// Without a script, every message is accepted.
    script: Option<Box<Script>>,
    calls: Vec<HandlerCall>,
    failures: Vec<FailureOutcome>,
}

impl RecordingHandler {
    pub fn set_script(&self, script: impl Fn(&HandlerCall) -> HandlerOutcome + Send + 'static) {
        self.0.lock().script = Some(Box::new(script));
    }

    pub fn get_calls(&self) -> Vec<HandlerCall> {
        self.0.lock().calls.clone()
    }

    pub fn get_failures(&self) -> Vec<FailureOutcome> {
        self.0.lock().failures.clone()
    }
}

impl HandlerFactory for RecordingHandler {
    type Handler = Self;

    fn create_handler(&self, _config: &PushConfig) -> anyhow::Result<Self> {
        Ok(self.clone())
    }
}

impl Handler for RecordingHandler {
    async fn handle(
        &self,
        received: &ReceivedMessage,
        _transaction: Option<&TransactionToken>,
    ) -> HandlerOutcome {
        let call = HandlerCall {
            body: get_body(received),
            delivery_count: received.delivery_count(),
            started_at: Instant::now(),
        };
        self.0.lock().calls.push(call.clone());
        sleep(CALL_DURATION).await;
        match &self.0.lock().script {
            Some(script) => script(&call),
            None => HandlerOutcome::Accepted { reply: None },
        }
    }

    async fn is_reachable(&self) -> bool {
        true
    }

    fn report_failure(&self, failure: &DeliveryFailure) {
        self.0.lock().failures.push(failure.outcome);
    }

    fn evict_idle_connections(&self) {}
}

pub fn get_body(received: &ReceivedMessage) -> String {
    String::from_utf8_lossy(&received.message.body).into_owned()
}

/// A client with one source on a scripted peer.
pub struct SourceFixture {
    pub peer: TestPeer,
    pub client: Client,
    pub handler: RecordingHandler,
    config: SidecarConfig,
}

impl SourceFixture {
    pub async fn start(configure: impl FnOnce(&mut ReceiveConfig)) -> Self {
        let peer = TestPeer::start();
        let handler = RecordingHandler::default();
        let options = ClientOptions {
            max_body_bytes: 1024,
            memory_budget: MemoryPlan::without_limit(1024).create_budget(),
            resource_idle_timeout: Duration::from_secs(600),
            cgroup_root: "/nonexistent".into(),
        };
        let broker = BrokerConfig {
            urls: vec![peer.url()],
            ..BrokerConfig::default()
        };
        let mut source = ReceiveConfig::default();
        source.destination.broker = "main".into();
        source.destination.terminus.address = QUEUE.into();
        let config = SidecarConfig {
            version: CONFIG_VERSION,
            endpoint: "shop/checkout".into(),
            brokers: BTreeMap::from([("main".into(), broker)]),
            receive: BTreeMap::from([(QUEUE.into(), source)]),
            ..SidecarConfig::default()
        };
        let client = Client::new(options, handler.clone());
        let mut fixture = Self {
            peer,
            client,
            handler,
            config,
        };
        fixture.reconfigure(configure).await;
        fixture
    }

    pub async fn reconfigure(&mut self, configure: impl FnOnce(&mut ReceiveConfig)) {
        configure(self.config.receive.get_mut(QUEUE).unwrap());
        self.client.apply_config(&self.config).await.unwrap();
        self.peer.wait_until_idle().await;
    }

    pub fn enqueue(&self, bodies: &[&str]) {
        for body in bodies {
            self.peer.enqueue_body(QUEUE, body);
        }
    }

    async fn try_receive(&self, wait_timeout: Duration) -> Option<LeasedMessage> {
        let options = ReceiveOptions {
            max_messages: Some(1),
            wait_timeout: Some(wait_timeout),
            ..ReceiveOptions::default()
        };
        self.client.receive(QUEUE, options).await.unwrap().pop()
    }

    async fn receive(&self) -> LeasedMessage {
        self.try_receive(Duration::from_secs(120))
            .await
            .expect("no message arrived")
    }

    /// Returns the outcomes that the client has sent so far.
    pub async fn get_outcomes(&self) -> Vec<PeerOutcome> {
        self.peer.wait_until_idle().await;
        self.peer
            .get_dispositions()
            .into_iter()
            .map(|disposition| disposition.outcome)
            .collect()
    }

    /// Returns the credit of all attached links to the queue.
    pub fn get_credit(&self) -> u32 {
        let links = self.peer.get_links().into_iter();
        links
            .filter(|link| link.is_attached && link.address == QUEUE)
            .map(|link| link.credit)
            .sum()
    }
}
