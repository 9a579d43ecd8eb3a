//! The pool of temporary reply queues.
//!
//! A queue is evicted whenever a reply may still arrive on it that no request waits for, so that a late reply is
//! never taken for the reply to another request. [`state`] decides which queue a request gets.

mod state;
#[cfg(test)]
mod state_tests;

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{Notify, OnceCell};
use tokio::time::Instant;

pub use self::state::{EvictionReason, ReplyQueueRequest};
use self::state::{PoolLimits, ReplyQueueGrant, ReplyQueuePoolState};
use super::pool_settings::PoolSettings;
use super::reply_queue::{ReplyQueue, ReplyQueueFactory};
use super::session_pool::SessionPool;
use crate::error::Error;
use crate::metrics::METRICS;
use crate::wait_queue::SharedWaitQueue;

/// The content of a pool slot. It is empty until one of its holders has created the queue.
type QueueCell = Arc<OnceCell<ReplyQueue>>;

/// The usage of a reply queue pool.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ReplyQueueStats {
    /// Queues with no request.
    pub idle_count: usize,
    /// Queues with at least one request.
    pub busy_count: usize,
    /// Requests that wait for a queue.
    pub waiting_count: usize,
}

pub struct ReplyQueuePool {
    broker_name: String,
    factory: ReplyQueueFactory,
    sessions: Arc<SessionPool>,
    settings: Arc<PoolSettings>,
    /// Notified when an evicted queue should be replaced.
    maintenance_wakeup: Arc<Notify>,
    wait_queue: SharedWaitQueue<ReplyQueuePoolState<QueueCell>>,
}

impl ReplyQueuePool {
    pub fn new(
        broker_name: &str,
        factory: ReplyQueueFactory,
        sessions: Arc<SessionPool>,
        settings: Arc<PoolSettings>,
        maintenance_wakeup: Arc<Notify>,
    ) -> Self {
        let limits = PoolLimits {
            size: 0,
            max: 1,
            requests_per_queue: 1,
            destination_count: 0,
        };
        Self {
            broker_name: broker_name.to_owned(),
            factory,
            sessions,
            settings,
            maintenance_wakeup,
            wait_queue: SharedWaitQueue::new(ReplyQueuePoolState::new(limits)),
        }
    }

    /// Sets the number of request destinations that share the pool. Call [`Self::resize`] afterwards.
    pub fn set_destination_count(&self, count: usize) {
        self.wait_queue
            .update(|state, _| state.limits.destination_count = count);
    }

    /// Applies the current pool settings. Returns the number of sessions that `size` queues need.
    pub fn resize(&self) -> usize {
        let config = self.settings.get_config();
        // Half of a session's link handles are left for senders.
        let queues_per_session = (self.sessions.max_links_per_session() / 2).max(1);
        let session_capacity = queues_per_session.saturating_mul(config.sessions_max as usize);
        self.wait_queue.update(|state, _| {
            let limits = &mut state.limits;
            limits.max = session_capacity.min(config.reply_queues_max as usize);
            limits.size = match limits.destination_count {
                0 => 0,
                _ => limits.max.min(config.reply_queues_size as usize),
            };
            limits.requests_per_queue = config.requests_per_queue as usize;
            limits.size.div_ceil(queues_per_session)
        })
    }

    /// Waits for a slot. The caller bounds the wait.
    pub async fn acquire(&self, request: ReplyQueueRequest) -> ReplyQueueGuard<'_> {
        ReplyQueueGuard {
            pool: self,
            grant: self.wait_queue.acquire(request).await,
            eviction_reason: None,
        }
    }

    async fn get_or_create<'a>(&self, cell: &'a QueueCell) -> Result<&'a ReplyQueue, Error> {
        match cell.get() {
            Some(queue) => Ok(queue),
            None => Box::pin(cell.get_or_try_init(|| self.factory.create_queue())).await,
        }
    }

    /// Creates queues until the pool has `size` of them.
    pub async fn warm_up(&self) -> Result<(), Error> {
        while let Some(grant) = self.wait_queue.update(|state, now| state.create_warm_slot(now)) {
            self.get_or_create(&grant.item).await?;
        }
        Ok(())
    }

    /// Applies `update`, and counts the evictions since the last call.
    fn update_state(&self, update: impl FnOnce(&mut ReplyQueuePoolState<QueueCell>, Instant)) {
        let evictions = self.wait_queue.update(|state, now| {
            update(state, now);
            state.take_evictions()
        });
        for reason in evictions {
            let labels = [self.broker_name.as_str(), reason.as_label()];
            METRICS.reply_queue_evictions.with_label_values(&labels).inc();
            if !matches!(reason, EvictionReason::Idle | EvictionReason::Closed) {
                self.maintenance_wakeup.notify_one();
            }
        }
    }

    /// Evicts failed queues, and surplus queues that have been idle for `idle_timeout`.
    pub fn evict_idle(&self, idle_timeout: Duration) {
        self.update_state(|state, now| {
            state.evict_where(EvictionReason::Closed, |slot| match slot.item.get() {
                Some(queue) => queue.get_error().is_some(),
                // No holder is left to create the queue.
                None => Arc::strong_count(&slot.item) == 1,
            });
            state.evict_idle(now, idle_timeout);
        });
    }

    /// With `pool.idleTimeout: 0s`, evicts surplus queues and sessions now instead of in the next maintenance run.
    pub fn evict_if_idle_timeout_is_zero(&self) {
        if self.settings.idle_timeout().is_zero() {
            self.evict_idle(Duration::ZERO);
            self.sessions.evict_idle(Duration::ZERO);
        }
    }

    /// Once the pool has shrunk to `size`, evicts the queues on `session_ids`, so that those sessions can close.
    pub fn evict_from_sessions(&self, session_ids: &[u64]) {
        self.update_state(|state, _| {
            if state.slots().count() <= state.limits.size {
                state.evict_where(EvictionReason::Idle, |slot| {
                    slot.item
                        .get()
                        .is_some_and(|queue| session_ids.contains(&queue.session_id()))
                });
            }
        });
    }

    /// Evicts every queue. Returns a description of each that had failed.
    pub fn close(&self) -> Vec<String> {
        let mut failures = Vec::new();
        self.wait_queue.update(|state, _| {
            state.limits.size = 0;
            state.evict_where(EvictionReason::Closed, |slot| {
                if let Some(queue) = slot.item.get()
                    && let Some(error) = queue.get_error()
                {
                    failures.push(format!("reply queue {}: {error}", queue.address()));
                }
                true
            });
        });
        failures
    }

    pub fn get_stats(&self) -> ReplyQueueStats {
        let mut stats = ReplyQueueStats {
            waiting_count: self.wait_queue.count_waiters(),
            ..ReplyQueueStats::default()
        };
        self.wait_queue.read(|state| {
            for slot in state.slots().filter(|slot| slot.item.initialized()) {
                match slot.request_count() {
                    0 => stats.idle_count += 1,
                    _ => stats.busy_count += 1,
                }
            }
        });
        stats
    }
}

/// One request's use of a reply queue. Dropping it returns the queue to the pool, or evicts it.
pub struct ReplyQueueGuard<'a> {
    pool: &'a ReplyQueuePool,
    grant: ReplyQueueGrant<QueueCell>,
    eviction_reason: Option<EvictionReason>,
}

impl ReplyQueueGuard<'_> {
    /// Returns the queue, creating it on the broker if necessary.
    pub async fn get_or_create(&self) -> Result<&ReplyQueue, Error> {
        self.pool.get_or_create(&self.grant.item).await
    }

    /// Sets whether dropping the guard evicts the queue. A reason must be set while a reply may still arrive.
    pub fn set_eviction_reason(&mut self, reason: Option<EvictionReason>) {
        self.eviction_reason = reason;
    }
}

impl Drop for ReplyQueueGuard<'_> {
    fn drop(&mut self) {
        // Give up this reference first, so that an evicted queue is closed before its session is examined.
        self.grant.item = QueueCell::default();
        self.pool
            .update_state(|state, now| state.release(self.grant.id, self.eviction_reason, now));
        self.pool.evict_if_idle_timeout_is_zero();
    }
}
