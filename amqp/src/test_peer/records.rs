//! The settings of a test peer, and its records of the frames that the client sent.

use bytes::Bytes;

use crate::error::PeerError;
use crate::types::SimpleValue;

/// The peer's automatic responses. The default is a healthy broker.
#[derive(Clone, Debug)]
pub struct Behavior {
    /// If false, a new connection fails with "connection refused".
    pub accepts_connections: bool,
    /// If false, the client ends an otherwise idle connection after its read timeout.
    pub sends_heartbeats: bool,
    /// The most sessions on a new connection.
    pub max_sessions: u16,
    /// The most links on a new session.
    pub max_links: u32,
    /// The `max-message-size` of a new link.
    pub max_message_size: Option<u64>,
    /// The capabilities that a new connection offers.
    pub offered_capabilities: Vec<String>,
    /// The credit of a new sender, restored after each transfer. With 0, only `grant_credit` gives credit.
    pub sender_credit: u32,
    /// The outcome of each message that the client sends. With `None`, only `settle_transfer` settles it.
    pub transfer_outcome: Option<PeerOutcome>,
    /// The outcome of each discharge. Any outcome but `Accepted` rolls the transaction back. With `None`,
    /// the peer does not respond.
    pub discharge_outcome: Option<PeerOutcome>,
    /// If false, a drain stays in progress until `complete_drain`.
    pub completes_drains: bool,
}

impl Default for Behavior {
    fn default() -> Self {
        Self {
            accepts_connections: true,
            sends_heartbeats: true,
            max_sessions: 1024,
            max_links: 1024,
            max_message_size: None,
            offered_capabilities: vec!["ANONYMOUS-RELAY".to_owned()],
            sender_credit: 1000,
            transfer_outcome: Some(PeerOutcome::Accepted),
            discharge_outcome: Some(PeerOutcome::Accepted),
            completes_drains: true,
        }
    }
}

/// An AMQP outcome, sent by the peer or by the client.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum PeerOutcome {
    /// The message was processed.
    Accepted,
    /// The message was not processed.
    Released,
    /// The message is invalid, with an optional reason.
    Rejected(Option<PeerError>),
    /// The message was not processed, and its header changes.
    Modified {
        /// Whether the delivery counts as a failed attempt.
        delivery_failed: bool,
        /// Whether the message must not be redelivered on this link. The peer discards it.
        undeliverable_here: bool,
    },
}

/// Identifies a link for the life of the peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LinkId(pub(super) usize);

/// The client's role on a link.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LinkRole {
    /// The client sends messages.
    Sender,
    /// The client consumes messages.
    Receiver,
    /// The client receives copies of messages.
    Browser,
    /// The client declares and discharges transactions.
    Coordinator,
}

/// A link that the client has requested.
#[derive(Clone, Debug)]
pub struct LinkRecord {
    /// The link's identity in the peer's methods.
    pub id: LinkId,
    /// The link's connection. Connections are numbered from 0 in the order of their creation.
    pub connection_index: usize,
    /// The link's session. Sessions are numbered from 0, across all connections.
    pub session_index: usize,
    /// The link name in the attach frame.
    pub name: String,
    /// The client's role.
    pub role: LinkRole,
    /// The source or target address. Empty for an anonymous sender, and `dynamic-N` for a dynamic source.
    pub address: String,
    /// The JMS selector. The peer confirms it but does not evaluate it.
    pub selector: Option<String>,
    /// The link properties in the attach frame.
    pub properties: Vec<(String, SimpleValue)>,
    /// False once the link was refused or detached, or its session or connection has ended.
    pub is_attached: bool,
    /// The remaining link credit.
    pub credit: u32,
    /// Whether the client has requested a drain that is not complete.
    pub is_draining: bool,
}

/// A message that the client has sent.
#[derive(Clone, Debug)]
pub struct TransferRecord {
    /// The link that carried the message.
    pub link: LinkId,
    /// The delivery id within the link's session.
    pub delivery_id: u32,
    /// The link's target address.
    pub address: String,
    /// The encoded sections.
    pub payload: Bytes,
    /// The index of the message's transaction in `TestPeer::get_transactions`.
    pub transaction_index: Option<usize>,
}

/// A message that the peer has sent to the client.
#[derive(Clone, Debug)]
pub struct DeliveryRecord {
    /// The link that carried the message.
    pub link: LinkId,
    /// The delivery id within the link's session.
    pub delivery_id: u32,
    /// The encoded sections, as they were enqueued.
    pub payload: Bytes,
}

/// The client's settlement of one delivery. A disposition frame for a range yields one record for each id.
#[derive(Clone, Debug)]
pub struct DispositionRecord {
    /// The settled delivery.
    pub delivery: DeliveryRecord,
    /// The client's outcome.
    pub outcome: PeerOutcome,
    /// The index of the settlement's transaction in `TestPeer::get_transactions`.
    pub transaction_index: Option<usize>,
}

/// A link flow frame that the client has sent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FlowRecord {
    /// The link that the frame refers to.
    pub link: LinkId,
    /// The `link-credit` field.
    pub credit: u32,
    /// The `drain` field.
    pub is_drain: bool,
}

/// The state of a transaction that the client has declared.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TransactionState {
    /// Declared and not discharged.
    Active,
    /// Discharged successfully.
    Committed,
    /// Rolled back by a discharge, or by the end of its coordinator link.
    RolledBack,
}
