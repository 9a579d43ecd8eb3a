//! AMQP local transactions: sends, and the acks of received messages, that commit together.

mod atomic_batch;
mod key_locks;
mod registry;
mod transacted_session;

pub use atomic_batch::AtomicBatchSender;
pub use registry::{TransactionRegistry, TransactionToken};
pub use transacted_session::Transaction;
