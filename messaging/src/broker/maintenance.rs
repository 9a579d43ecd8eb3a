//! The background task that keeps one broker's pools at their configured sizes.
//!
//! It runs every [`MAINTENANCE_INTERVAL`] and when woken. Each run evicts failed and idle resources, and then
//! fills the pools up to `size`. Near the container's memory limit, the idle timeout is treated as zero.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use tokio::sync::Notify;
use tokio::time::{Instant, timeout};

use super::connection_manager::ConnectionManager;
use super::dedicated_session::TransactedSessionPool;
use super::pool_settings::PoolSettings;
use super::reply_queue_pool::ReplyQueuePool;
use super::reply_sender::ReplySender;
use super::session_pool::SessionPool;
use crate::backoff::Backoff;
use crate::cgroup;
use crate::deadline::Deadline;
use crate::error::Error;

const MAINTENANCE_INTERVAL: Duration = Duration::from_millis(250);
const MEMORY_CHECK_INTERVAL: Duration = Duration::from_secs(1);
const WARM_UP_TIMEOUT: Duration = Duration::from_secs(10);

pub struct Maintenance {
    pub broker_name: String,
    pub cgroup_root: PathBuf,
    pub settings: Arc<PoolSettings>,
    pub connections: Arc<ConnectionManager>,
    pub sessions: Arc<SessionPool>,
    pub reply_queues: Arc<ReplyQueuePool>,
    pub transacted_sessions: Arc<TransactedSessionPool>,
    pub reply_sender: Arc<ReplySender>,
    pub is_warm: AtomicBool,
    pub wakeup: Arc<Notify>,
}

impl Maintenance {
    /// Returns true if the pools have been filled since the broker last connected.
    pub fn is_warm(&self) -> bool {
        self.is_warm.load(Relaxed)
    }

    /// Applies the current pool settings. The session pool keeps enough sessions for the warm reply queues.
    pub fn apply_pool_sizes(&self) {
        let config = self.settings.get_config();
        let reply_session_count = self.reply_queues.resize();
        let session_count = reply_session_count.max(config.sessions_size as usize);
        self.sessions.resize(session_count, config.sessions_max as usize);
        self.wakeup.notify_one();
    }

    pub async fn run(self: Arc<Self>) {
        let mut backoff = Backoff::for_broker();
        let mut logged_error_kind = None;
        let mut next_warm_up_at = Instant::now();
        let mut memory_checked_at = Instant::now();
        let mut is_near_memory_limit = false;
        loop {
            let _ = timeout(MAINTENANCE_INTERVAL, self.wakeup.notified()).await;
            if memory_checked_at.elapsed() >= MEMORY_CHECK_INTERVAL {
                memory_checked_at = Instant::now();
                is_near_memory_limit = cgroup::is_near_limit(&self.cgroup_root);
            }
            let idle_timeout = if is_near_memory_limit {
                Duration::ZERO
            } else {
                self.settings.idle_timeout()
            };
            self.evict_idle_resources(idle_timeout);

            if !self.connections.is_connected() {
                self.is_warm.store(false, Relaxed);
                logged_error_kind = None;
                continue;
            }
            if Instant::now() < next_warm_up_at {
                continue;
            }
            let deadline = Deadline::after(WARM_UP_TIMEOUT, "a fixed limit");
            match self
                .connections
                .with_deadline(deadline, "a session", self.warm_up())
                .await
            {
                Ok(()) => {
                    self.is_warm.store(true, Relaxed);
                    backoff.reset();
                }
                Err(error) => {
                    if self.connections.is_connected() && logged_error_kind != Some(error.kind) {
                        logged_error_kind = Some(error.kind);
                        tracing::warn!(broker = self.broker_name, %error, "pool warm-up failed");
                    }
                    next_warm_up_at = Instant::now() + backoff.next_delay();
                }
            }
        }
    }

    fn evict_idle_resources(&self, idle_timeout: Duration) {
        self.reply_queues.evict_idle(idle_timeout);
        let pinned_session_ids = self.sessions.evict_idle(idle_timeout);
        if !pinned_session_ids.is_empty() {
            self.reply_queues.evict_from_sessions(&pinned_session_ids);
            // Close those sessions before the warm-up, or it would create the replacement queues on them.
            self.sessions.evict_idle(idle_timeout);
        }
        self.transacted_sessions.evict_idle(idle_timeout);
        self.reply_sender.evict_idle(idle_timeout);
        self.connections.evict_unused();
    }

    async fn warm_up(&self) -> Result<(), Error> {
        self.sessions.warm_up().await?;
        if !self.is_warm() {
            // The broker's limit on links for each session is known only once a session has begun.
            self.apply_pool_sizes();
        }
        self.reply_queues.warm_up().await
    }
}
