//! A scripted AMQP 1.0 peer for unit tests. Requires the `test-peer` feature.
//!
//! A [`Connector`](crate::Connector) that is given [`TestPeer::url`] connects to the peer over an in-memory
//! stream, so tests can run with `#[tokio::test(start_paused = true)]`. By default the peer acts as a healthy
//! broker:
//!
//! - It accepts every connection, session and link, keeps senders in credit, and accepts their messages.
//!   It records those messages and does not route them.
//! - It delivers the messages from [`TestPeer::enqueue`] within the link credit and the session window, and
//!   completes drains.
//! - It requeues a delivery in its original position when the client releases it, marks it as failed, or
//!   leaves it unsettled at the end of the link. All but a release increment the header's `delivery-count`.
//! - It runs local transactions.
//!
//! [`Behavior`] turns these responses off, and the other methods inject faults. The peer panics on a frame
//! that it cannot decode and on a transfer without credit.

mod records;
mod server;
mod state;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

pub use self::records::{
    Behavior, DeliveryRecord, DispositionRecord, FlowRecord, LinkId, LinkRecord, LinkRole, PeerOutcome,
    TransactionState, TransferRecord,
};
use self::state::PeerState;
use crate::ack_delay::ACK_DELAY;
use crate::error::PeerError;
use crate::memory_transport::MemoryListener;
use crate::sections;
use crate::types::Writer;

const WAIT_TIMEOUT: Duration = Duration::from_secs(60);
const POLL_INTERVAL: Duration = Duration::from_millis(1);

/// Encodes a message that has only a data section with `body`.
pub fn encode_data_message(body: impl AsRef<[u8]>) -> Bytes {
    let mut writer = Writer::default();
    writer
        .write_descriptor(sections::DATA)
        .write_binary(body.as_ref());
    writer.into_bytes().into()
}

/// Creates an error with a `condition` such as `amqp:not-found`.
pub fn create_peer_error(condition: &str, description: &str) -> PeerError {
    PeerError {
        condition: condition.to_owned(),
        description: Some(description.to_owned()),
    }
}

/// An in-memory broker. Dropping it drops its connections.
pub struct TestPeer {
    listener: MemoryListener,
    state: Arc<Mutex<PeerState>>,
}

impl TestPeer {
    /// Starts a peer with the default [`Behavior`].
    pub fn start() -> Self {
        let state = Arc::<Mutex<PeerState>>::default();
        let listener_state = state.clone();
        let listener = MemoryListener::bind(Box::new(move || {
            if !listener_state.lock().behavior.accepts_connections {
                return None;
            }
            Some(server::accept_connection(listener_state.clone()))
        }));
        Self { listener, state }
    }

    /// The URL that connects to this peer.
    pub fn url(&self) -> String {
        format!("amqp://{}", self.listener.host())
    }

    /// Applies `update`, then sends the deliveries that it has made possible.
    fn update_state(&self, update: impl FnOnce(&mut PeerState)) {
        let mut state = self.state.lock();
        update(&mut state);
        state.dispatch_messages();
    }

    /// Changes the peer's automatic responses.
    pub fn update_behavior(&self, update: impl FnOnce(&mut Behavior)) {
        self.update_state(|state| update(&mut state.behavior));
    }

    /// Refuses later attaches to `address` with `error`, or accepts them again if `error` is `None`.
    pub fn set_attach_error(&self, address: &str, error: Option<PeerError>) {
        self.state.lock().attach_errors.insert(address.to_owned(), error);
    }

    /// Appends a message to the queue at `address`. `payload` is sent as is, and need not be valid.
    pub fn enqueue(&self, address: &str, payload: Bytes) {
        self.update_state(|state| state.enqueue(address, payload));
    }

    /// Appends a message that has only a data section with `body`.
    pub fn enqueue_body(&self, address: &str, body: impl AsRef<[u8]>) {
        self.enqueue(address, encode_data_message(body));
    }

    /// Adds `credit` to a link on which the client sends.
    pub fn grant_credit(&self, link: LinkId, credit: u32) {
        self.update_state(|state| state.grant_credit(link, credit));
    }

    /// Settles a message that the client has sent.
    pub fn settle_transfer(&self, transfer: &TransferRecord, outcome: &PeerOutcome) {
        self.update_state(|state| state.settle_transfer(transfer, outcome));
    }

    /// Completes the drain on `link` by discarding its remaining credit.
    pub fn complete_drain(&self, link: LinkId) {
        self.update_state(|state| state.complete_drain(link));
    }

    /// Takes back a delivery as RabbitMQ 4.3 does after its consumer timeout: requeues the message, sends
    /// `released`, and delivers nothing on the link until the client has settled the delivery.
    pub fn revoke_delivery(&self, delivery: &DeliveryRecord) {
        self.update_state(|state| state.revoke_delivery(delivery));
    }

    /// Detaches `link` with an optional error.
    pub fn detach_link(&self, link: LinkId, error: Option<PeerError>) {
        self.update_state(|state| state.detach_link(link, error));
    }

    /// Ends the session of `link` with an optional error.
    pub fn end_session(&self, link: LinkId, error: Option<PeerError>) {
        self.update_state(|state| state.end_session(state.links[link.0].record.session_index, error));
    }

    /// Closes the stream of every connection, without a close frame.
    pub fn drop_connections(&self) {
        let mut state = self.state.lock();
        for index in 0..state.connections.len() {
            state.drop_connection(index);
        }
    }

    /// Returns the number of open connections.
    pub fn count_connections(&self) -> usize {
        self.state.lock().connections.iter().flatten().count()
    }

    /// Returns the number of open sessions.
    pub fn count_sessions(&self) -> usize {
        self.state
            .lock()
            .sessions
            .iter()
            .filter(|session| session.is_open)
            .count()
    }

    /// Returns the number of messages at `address` that are available for delivery.
    pub fn get_queue_depth(&self, address: &str) -> usize {
        self.state.lock().queues.get(address).map_or(0, BTreeMap::len)
    }

    /// Returns every link that the client has requested, including detached links.
    pub fn get_links(&self) -> Vec<LinkRecord> {
        self.state
            .lock()
            .links
            .iter()
            .map(|link| link.record.clone())
            .collect()
    }

    /// Returns the current state of `link`.
    pub fn get_link(&self, link: LinkId) -> LinkRecord {
        self.state.lock().links[link.0].record.clone()
    }

    /// Returns every message that the client has sent, except declares and discharges.
    pub fn get_transfers(&self) -> Vec<TransferRecord> {
        self.state.lock().transfers.clone()
    }

    /// Returns every message that the peer has sent, including redeliveries.
    pub fn get_deliveries(&self) -> Vec<DeliveryRecord> {
        self.state.lock().deliveries.clone()
    }

    /// Returns the client's settlements.
    pub fn get_dispositions(&self) -> Vec<DispositionRecord> {
        self.state.lock().dispositions.clone()
    }

    /// Returns the client's link flow frames.
    pub fn get_flows(&self) -> Vec<FlowRecord> {
        self.state.lock().flows.clone()
    }

    /// Returns the state of every transaction, in the order of declaration.
    pub fn get_transactions(&self) -> Vec<TransactionState> {
        self.state
            .lock()
            .transactions
            .iter()
            .map(|transaction| transaction.state)
            .collect()
    }

    /// With paused time, waits until every task is blocked and the client has written its delayed acks.
    /// Advances the clock by 10 ms.
    pub async fn wait_until_idle(&self) {
        sleep(2 * ACK_DELAY).await;
    }

    /// Waits until `is_satisfied` returns true, checking it every millisecond.
    ///
    /// # Panics
    /// After 60 s.
    pub async fn wait_until(&self, mut is_satisfied: impl FnMut(&Self) -> bool) {
        let deadline = Instant::now() + WAIT_TIMEOUT;
        while !is_satisfied(self) {
            assert!(
                Instant::now() < deadline,
                "the condition is still false after {WAIT_TIMEOUT:?}; links: {:#?}",
                self.get_links()
            );
            sleep(POLL_INTERVAL).await;
        }
    }

    /// Waits for an attached link with `role` and `address`, and returns the most recent one.
    ///
    /// # Panics
    /// After 60 s.
    pub async fn wait_for_link(&self, role: LinkRole, address: &str) -> LinkId {
        let find_link = || {
            let mut links = self.get_links().into_iter();
            links.rfind(|link| link.is_attached && link.role == role && link.address == address)
        };
        self.wait_until(|_| find_link().is_some()).await;
        find_link()
            .expect("the link was found without an await in between")
            .id
    }
}

impl Drop for TestPeer {
    fn drop(&mut self) {
        self.drop_connections();
    }
}
