//! Push delivery: a listener takes messages from a consumer and calls the application's [`Handler`] with each.
//!
//! Each listener has one task, the dispatcher. Its state machine orders the messages and decides what a failed call
//! means, and its processor makes one handler call and settles the message.
//!
//! # Invariants
//!
//! - At most `concurrency.max` handler calls run at once, also across a config reload.
//! - The messages of one group are handled one at a time and in order, including retries unless
//!   `retry.ordered` is false.
//! - A call that the application was not ready for does not count as a delivery.

mod dispatcher;
mod failure;
mod handler;
mod pause_log;
mod processor;
mod state_machine;
mod status;
#[cfg(test)]
mod tests;

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use queueside_config::PushConfig;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use self::dispatcher::{Dispatcher, ListenerStats};
pub use self::failure::{FailureKind, HandlerFailure};
pub use self::handler::{DeliveryFailure, FailureOutcome, Handler, HandlerFactory, HandlerOutcome};
use self::processor::DeliveryProcessor;
pub use self::state_machine::PauseReason;
use self::state_machine::{HandlerHealth, Settings, StateMachine};
pub use self::status::{ListenerState, ListenerStatus, PauseStatus};
use crate::consumer::Consumer;
use crate::transaction::TransactionRegistry;

type StartListener =
    dyn Fn(&Arc<Consumer>, &PushConfig, Option<&Listener>) -> anyhow::Result<Listener> + Send + Sync;

/// Starts listeners. It hides the handler's type, so that only the listener's own task is generic.
pub struct ListenerFactory(Box<StartListener>);

impl ListenerFactory {
    pub fn new(handlers: impl HandlerFactory, transactions: Arc<TransactionRegistry>) -> Self {
        Self(Box::new(move |consumer, push, predecessor| {
            let handler = handlers.create_handler(push)?;
            let processor = DeliveryProcessor::new(consumer.source(), push, handler, transactions.clone());
            Ok(Listener::start(
                consumer,
                push,
                processor,
                handlers.route_grace(),
                predecessor,
            ))
        }))
    }

    /// Starts a listener that runs until `consumer` is closed. It first waits for the handler calls of
    /// `predecessor`, the listener that it replaces, and is stopped if that one was.
    pub fn start_listener(
        &self,
        consumer: &Arc<Consumer>,
        push: &PushConfig,
        predecessor: Option<&Listener>,
    ) -> anyhow::Result<Listener> {
        self.0(consumer, push, predecessor)
    }
}

/// The handle of a push listener. Dropping it closes the consumer, which ends the listener's task.
pub struct Listener {
    consumer: Arc<Consumer>,
    push: PushConfig,
    is_enabled: watch::Sender<bool>,
    stats: Arc<Mutex<ListenerStats>>,
    /// Set when the task has ended, for the listener that replaces this one.
    final_health: Arc<Mutex<HandlerHealth>>,
    /// Cancelled when the task has ended.
    finished: CancellationToken,
}

impl Listener {
    fn start<H: Handler>(
        consumer: &Arc<Consumer>,
        push: &PushConfig,
        processor: DeliveryProcessor<H>,
        route_grace: Duration,
        predecessor: Option<&Self>,
    ) -> Self {
        let listener = Self {
            consumer: consumer.clone(),
            push: push.clone(),
            is_enabled: watch::Sender::new(
                predecessor.is_none_or(|predecessor| *predecessor.is_enabled.borrow()),
            ),
            stats: Arc::default(),
            final_health: Arc::default(),
            finished: CancellationToken::new(),
        };
        // The dispatcher enables it once the predecessor has finished.
        consumer.set_enabled(false);
        let settings = Settings::new(&consumer.source().config, push, route_grace);
        let min_concurrency = (push.concurrency_min as usize).clamp(1, settings.max_concurrency);
        let task_consumer = consumer.clone();
        let is_enabled = listener.is_enabled.subscribe();
        let stats = listener.stats.clone();
        let final_health = listener.final_health.clone();
        let inherited_health = predecessor
            .filter(|predecessor| predecessor.makes_same_requests(push))
            .map(|predecessor| predecessor.final_health.clone());
        let predecessor_finished = predecessor.map(|predecessor| predecessor.finished.clone());
        let finished_guard = listener.finished.clone().drop_guard();
        let task = async move {
            let _finished_guard = finished_guard;
            if let Some(predecessor_finished) = predecessor_finished {
                predecessor_finished.cancelled().await;
            }
            let health = inherited_health.map(|health| health.lock().clone());
            let machine = StateMachine::new(settings, health.unwrap_or_default());
            let dispatcher = Dispatcher::new(
                task_consumer,
                processor,
                machine,
                min_concurrency,
                is_enabled,
                stats,
            );
            let health = dispatcher.run().await;
            *final_health.lock() = health;
        };
        let shutdown = &consumer.source().broker.shutdown;
        shutdown
            .listener_tasks
            .spawn(shutdown.force_shutdown.clone().run_until_cancelled_owned(task));
        listener
    }

    /// Returns true if `push` has this listener's route, so that what it has learned about that route still holds.
    fn makes_same_requests(&self, push: &PushConfig) -> bool {
        self.push.url == push.url && self.push.headers == push.headers && self.push.format == push.format
    }

    /// Starts or stops the listener. Starting also ends a pause, and stopping lets the running handler calls finish.
    pub fn set_enabled(&self, is_enabled: bool) {
        self.is_enabled.send_replace(is_enabled);
    }

    pub fn get_stats(&self) -> ListenerStats {
        self.stats.lock().clone()
    }

    pub fn get_status(&self) -> ListenerStatus {
        let stats = self.get_stats();
        let state = if !*self.is_enabled.borrow() || self.consumer.closed_token().is_cancelled() {
            ListenerState::Stopped
        } else if stats.pause.is_some() {
            ListenerState::Paused
        } else {
            ListenerState::Running
        };
        ListenerStatus {
            name: self.consumer.source().name.clone(),
            url: self.push.url.clone(),
            state,
            attached: self.consumer.is_attached(),
            concurrency: stats.concurrency,
            active: stats.active,
            error: self.consumer.get_attach_error().map(|error| error.detail),
            pause: stats
                .pause
                .as_ref()
                .filter(|_| state == ListenerState::Paused)
                .map(PauseStatus::from),
        }
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        self.consumer.close();
    }
}
