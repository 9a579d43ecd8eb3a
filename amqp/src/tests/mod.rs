//! Tests of the public handles against the test peer, with paused time.

mod connections;
mod receivers;
mod senders;
mod transactions;

use std::collections::VecDeque;

use bytes::Bytes;
use tokio_util::task::TaskTracker;

use crate::test_peer::{TestPeer, encode_data_message};
use crate::{
    ConnectOptions, Connection, Connector, EncodedMessage, Error, IncomingDelivery, MemoryBudget,
    MemoryLimits, Receiver, ReceiverOptions, Sender, Session, Terminus,
};

const QUEUE: &str = "orders";
const TERMINUS: Terminus = Terminus {
    address: QUEUE,
    capabilities: &[],
};

async fn connect(peer: &TestPeer) -> Result<Connection, Error> {
    let options = ConnectOptions {
        urls: vec![peer.url()],
        ..ConnectOptions::default()
    };
    let memory_budget = MemoryBudget::new(MemoryLimits {
        max_message_bytes: 8 << 20,
        total_bytes: 64 << 20,
    });
    let connector = Connector::new(options, memory_budget, TaskTracker::new()).unwrap();
    connector.connect(0, None, None).await
}

async fn begin_session(peer: &TestPeer) -> Session {
    connect(peer).await.unwrap().begin_session().unwrap().unwrap()
}

async fn attach_sender(session: &Session) -> Sender {
    Sender::attach(session, Some(TERMINUS)).await.unwrap()
}

async fn attach_receiver(session: &Session) -> Receiver {
    Receiver::attach(session, TERMINUS, ReceiverOptions::default())
        .await
        .unwrap()
}

/// Adds `count` credit, and waits for that many deliveries.
async fn receive_deliveries(receiver: &Receiver, count: usize) -> Vec<IncomingDelivery> {
    receiver.add_credit(count);
    let mut deliveries = Vec::new();
    while deliveries.len() < count {
        let mut batch = VecDeque::new();
        receiver.receive(&mut batch, false).await.unwrap();
        deliveries.extend(batch);
    }
    deliveries
}

fn create_message(body: impl AsRef<[u8]>) -> EncodedMessage {
    EncodedMessage {
        head: Bytes::new(),
        body: encode_data_message(body),
    }
}
