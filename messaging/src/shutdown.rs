//! The phases of a shutdown, and the tasks that it waits for.
//!
//! The phases start in the order of the fields of [`Shutdown`], and none is ever undone.

use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

/// The shutdown state of one client. It outlives every config.
#[derive(Default)]
pub struct Shutdown {
    /// Cancelled when the client stops taking messages from brokers.
    pub draining: CancellationToken,
    /// Cancelled when the last handler has returned. Streams then end.
    pub stopping: CancellationToken,
    /// Cancelled when the shutdown waits no longer. Running handlers are then aborted.
    pub force_shutdown: CancellationToken,
    /// One task for each push listener.
    pub listener_tasks: TaskTracker,
    /// Consumers that are releasing messages, rollbacks and unconfirmed sends.
    pub background_tasks: TaskTracker,
    /// One task for each AMQP connection, until its socket is closed.
    pub connection_tasks: TaskTracker,
}
