//! The messaging core of queueside, behind one [`Client`].
//!
//! Every protocol front end parses its input, calls one `Client` method and formats the result. Defaults,
//! limits and the [`SendStatus`] of a failed send are decided here, so that they are the same for all
//! protocols. Push delivery calls a [`Handler`], which the embedding program implements.
//!
//! # Invariants
//!
//! - The crate runs on a current-thread Tokio runtime. Code between two `.await` points is never preempted.
//! - Every future may be dropped at any `.await`. Permits, pool slots and deliveries are released by `Drop`.
//! - A module imports only the modules that are declared in earlier groups below.

#![deny(missing_docs)]

mod workarounds;

pub mod error;

mod backoff;
mod cgroup;
mod ids;
pub mod limits;
mod log_limiter;
mod shutdown;
mod wait_queue;

mod deadline;
pub mod memory;
pub mod message;

pub mod metrics;
pub mod trace;

// The hidden items are public only for the fuzz targets.
#[doc(hidden)]
pub mod codec;

mod broker;

mod producer;

mod consumer;

mod transaction;

mod listener;

mod registry;

mod options;

pub mod jms;
mod pull;
mod send;
mod status;

mod client;
#[cfg(test)]
mod client_tests;

pub use broker::{ReplyOutcome, ReplyQueueStats, SessionStats};
pub use client::{Client, ConfigError, ShutdownError};
#[doc(hidden)]
pub use consumer::combine_selectors;
pub use consumer::{BrowseResult, LeasedMessage};
pub use error::{Error, ErrorKind, ResponderResponse, SendStatus, TransactionOutcome};
pub use listener::{
    DeliveryFailure, FailureKind, FailureOutcome, Handler, HandlerFactory, HandlerFailure, HandlerOutcome,
    ListenerState, ListenerStatus, PauseReason, PauseStatus,
};
pub use options::{
    BatchMode, BrowseOptions, ClientOptions, LeaseScopeId, PoolUpdate, ReceiveOptions, SendOptions,
};
pub use producer::SendReceipt;
pub use pull::LeaseScope;
pub use queueside_amqp::bytes_with_guard;
pub use send::PendingSend;
pub use status::{BrokerStatus, ClientStatus};
pub use transaction::TransactionToken;

/// Returns a proptest configuration with a fixed seed, so that every run generates the same cases.
#[cfg(test)]
fn create_seeded_config() -> proptest::test_runner::Config {
    use proptest::test_runner::{Config, RngSeed};
    Config {
        rng_seed: RngSeed::Fixed(7070),
        failure_persistence: None,
        ..Config::default()
    }
}
