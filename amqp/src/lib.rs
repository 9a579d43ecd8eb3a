//! An AMQP 1.0 client.
//!
//! A [`Connector`] opens a [`Connection`], which begins [`Session`]s, to which [`Sender`]s, [`Receiver`]s and
//! transaction [`Coordinator`]s attach. Messages are opaque bytes; [`types`] and [`sections`] encode and
//! decode them.
//!
//! The protocol state of a connection is in an engine that has no socket and no clock. Handles lock the
//! engine and write frames into its buffer, and one task for each connection moves the bytes.
//!
//! Invariants:
//! - Dropping a handle closes its connection, session or link. A child handle keeps its parent open.
//! - Every future may be cancelled. A message is written completely or not at all.
//! - The memory for received messages is bounded by a [`MemoryBudget`].
//!
//! The hidden modules are public only for the fuzz targets.

#![deny(missing_docs)]

mod ack_delay;
mod connection;
mod connector;
mod driver;
#[doc(hidden)]
pub mod engine;
mod error;
#[doc(hidden)]
pub mod frame;
mod guarded_bytes;
mod ids;
mod link;
mod link_pair;
mod memory_budget;
#[cfg(any(test, feature = "test-peer"))]
mod memory_transport;
#[doc(hidden)]
pub mod performatives;
mod receiver;
pub mod sections;
mod sender;
#[cfg(any(test, feature = "test-peer"))]
pub mod test_peer;
#[cfg(test)]
mod tests;
mod transaction;
mod transactional_acks;
pub mod types;

pub use connection::{Connection, Session};
pub use connector::{ConnectOptions, Connector, Credentials, TlsOptions};
pub use engine::{IncomingDelivery, Outcome, Settlement};
pub use error::{Error, ErrorKind, PeerError};
pub use guarded_bytes::bytes_with_guard;
pub use ids::generate_random_id;
pub use link::Terminus;
pub use link_pair::attach_link_pair;
pub use memory_budget::{Account, MemoryBudget, MemoryLimits, Priority, Reservation, Share};
pub use performatives::TransactionId;
pub use receiver::{FlowState, Receiver, ReceiverOptions};
pub use sections::EncodedMessage;
pub use sender::{OutcomeFuture, Sender};
pub use transaction::Coordinator;
pub use transactional_acks::run_transactional_acks;

/// Returns a configuration with a fixed seed, so that property tests run the same cases every time.
#[cfg(test)]
fn create_proptest_config() -> proptest::test_runner::Config {
    use proptest::test_runner::{Config, RngSeed};
    Config {
        rng_seed: RngSeed::Fixed(7070),
        failure_persistence: None,
        ..Config::default()
    }
}
