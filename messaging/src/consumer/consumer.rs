//! The handle through which callers take messages from one source. Callers are served in order of arrival.
//!
//! Closing or dropping a consumer releases the messages that no caller has taken. Deliveries that were taken can
//! still be settled.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{Notify, watch};
use tokio::time::{Instant, timeout};
use tokio_util::sync::{CancellationToken, DropGuard};

use super::consumer_task::{AttachState, ConsumerTask, SessionMode};
use super::delivery::Delivery;
use super::prefetch_buffer::{AttachMode, FetchRequest, PrefetchBuffer, PrefetchOptions};
use super::redelivery_queue::RedeliveryQueue;
use super::source::Source;
use crate::error::Error;
use crate::wait_queue::SharedWaitQueue;

pub struct Consumer {
    task: Arc<ConsumerTask>,
    _close_on_drop: DropGuard,
}

impl Consumer {
    /// Starts a consumer. It takes over the messages that `predecessor`, the consumer that it replaces after a
    /// config reload, holds for redelivery.
    pub fn start(source: &Arc<Source>, session_mode: SessionMode, predecessor: Option<&Self>) -> Self {
        let config = &source.config;
        let is_application_owned = matches!(session_mode, SessionMode::Application { .. });
        let attach_mode = if config.per_pod {
            AttachMode::PerPod
        } else if is_application_owned || config.push.is_some() {
            AttachMode::Always
        } else {
            AttachMode::OnDemand
        };
        let options = PrefetchOptions {
            prefetch_count: if is_application_owned {
                Some(0)
            } else {
                config.prefetch.map(|count| count as usize)
            },
            attach_mode,
            returns_stay_on_link: source.broker.config.capabilities.returns_stay_on_link,
        };
        let wakeup = Arc::new(Notify::new());
        let redelivery_queue = get_redelivery_queue(source, predecessor, &wakeup);
        let shutdown = &source.broker.shutdown;
        let closed = shutdown.draining.child_token();
        let task = Arc::new(ConsumerTask {
            source: source.clone(),
            session_mode,
            buffer: SharedWaitQueue::new(PrefetchBuffer::new(
                options,
                redelivery_queue.clone(),
                wakeup.clone(),
            )),
            redelivery_queue,
            wakeup,
            closed: closed.clone(),
            attach_state: watch::Sender::new(AttachState::Detached),
        });
        shutdown.background_tasks.spawn(task.clone().run());
        Self {
            task,
            _close_on_drop: closed.drop_guard(),
        }
    }

    pub fn source(&self) -> &Arc<Source> {
        &self.task.source
    }

    /// Waits for 1 to `max_messages` messages. Cancel-safe: it takes none unless it returns them.
    pub async fn take(&self, max_messages: usize) -> Result<Vec<Delivery>, Error> {
        self.task
            .buffer
            .acquire(FetchRequest {
                max_messages,
                first_drain_number: None,
            })
            .await
    }

    /// Takes up to `max_messages` prefetched messages. Returns `None` if there are none or other callers wait.
    pub fn take_ready(&self, max_messages: usize, now: Instant) -> Option<Result<Vec<Delivery>, Error>> {
        self.task.buffer.try_acquire(
            &FetchRequest {
                max_messages,
                first_drain_number: None,
            },
            now,
        )
    }

    /// Like [`Self::take`], but returns no messages after `wait_timeout`. With a timeout of zero, it returns none as
    /// soon as the broker reports an empty queue.
    pub async fn take_within(
        &self,
        max_messages: usize,
        wait_timeout: Duration,
    ) -> Result<Vec<Delivery>, Error> {
        let buffer = &self.task.buffer;
        let broker = &self.source().broker;
        if wait_timeout.is_zero() {
            let first_drain_number = Some(buffer.read(PrefetchBuffer::next_drain_number));
            let acquire = buffer.acquire(FetchRequest {
                max_messages,
                first_drain_number,
            });
            return broker
                .with_acquire_timeout("a response from the broker", acquire)
                .await;
        }
        if let Ok(result) = timeout(wait_timeout, self.take(max_messages)).await {
            return result;
        }
        if !self.is_attached()
            && let Some(error) = broker
                .connections
                .get_connection_error()
                .or_else(|| self.get_attach_error())
        {
            return Err(error);
        }
        Ok(Vec::new())
    }

    /// Returns true if no message can arrive until memory is released.
    pub fn is_backpressured(&self) -> bool {
        self.task.buffer.read(PrefetchBuffer::is_backpressured)
    }

    pub fn is_attached(&self) -> bool {
        matches!(*self.task.attach_state.borrow(), AttachState::Attached)
    }

    /// Returns true for an enabled PerPod subscription without a link, which misses the messages published meanwhile.
    pub fn is_subscription_detached(&self) -> bool {
        self.source().config.per_pod
            && self.task.buffer.read(PrefetchBuffer::needs_link)
            && !self.is_attached()
    }

    /// Returns the error of the last attach, if it failed.
    pub fn get_attach_error(&self) -> Option<Error> {
        match &*self.task.attach_state.borrow() {
            AttachState::Failed(error) => Some(error.clone()),
            AttachState::Detached | AttachState::Attached => None,
        }
    }

    /// Waits for the result of the first attach.
    pub async fn wait_until_attached(&self) -> Result<(), Error> {
        let mut attach_state = self.task.attach_state.subscribe();
        let wait_for_result = async {
            attach_state
                .wait_for(|state| !matches!(state, AttachState::Detached))
                .await
                .is_ok()
        };
        if self.task.closed.run_until_cancelled(wait_for_result).await != Some(true) {
            return Err(Error::shutting_down());
        }
        self.get_attach_error().map_or(Ok(()), Err)
    }

    /// A disabled consumer releases its messages and its link, and serves no caller.
    pub fn set_enabled(&self, is_enabled: bool) {
        let is_enabled = is_enabled && !self.task.closed.is_cancelled();
        self.task
            .buffer
            .update(|buffer, now| buffer.set_enabled(is_enabled, now));
    }

    /// While pinned, idle prefetched messages are kept. The link's credit is still drained.
    pub fn set_pinned(&self, is_pinned: bool) {
        self.task.buffer.update(|buffer, _| buffer.set_pinned(is_pinned));
    }

    /// Returns `deliveries` to their queue and then the prefetched messages, which preserves their order.
    pub fn release_in_order(&self, deliveries: Vec<Delivery>) {
        if !deliveries.is_empty() {
            self.task
                .buffer
                .update(|buffer, _| buffer.release_in_order(deliveries));
        }
    }

    /// Disables the consumer permanently, and ends its task.
    pub fn close(&self) {
        self.task.closed.cancel();
        self.set_enabled(false);
    }

    /// Cancelled when the consumer is closed, or the client starts draining.
    pub fn closed_token(&self) -> &CancellationToken {
        &self.task.closed
    }
}

/// Returns the predecessor's queue if it holds messages of the same source, and otherwise a new one.
fn get_redelivery_queue(
    source: &Source,
    predecessor: Option<&Consumer>,
    wakeup: &Arc<Notify>,
) -> Option<Arc<RedeliveryQueue<Delivery>>> {
    if !source.config.has_unmanaged_delivery_limit {
        return None;
    }
    // A held delivery keeps the config of its link, so it is returned if the rules for settling it change.
    let predecessor = predecessor.filter(|predecessor| {
        let previous = predecessor.source();
        source.selects_same_messages(previous)
            && source.config.dead_letter == previous.config.dead_letter
            && source.config.max_deliveries == previous.config.max_deliveries
            && source.config.reply == previous.config.reply
    });
    let Some(queue) = predecessor.and_then(|predecessor| predecessor.task.redelivery_queue.clone()) else {
        return Some(Arc::new(RedeliveryQueue::new(wakeup.clone())));
    };
    queue.set_wakeup(wakeup.clone());
    Some(queue)
}
