//! The pool of AMQP sessions that publishers and reply queues share.
//!
//! A session is checked out only while a link is looked up or attached on it. Messages are written after it is
//! returned, so one session carries many concurrent sends. [`state`] decides which session a request gets.

mod state;
#[cfg(test)]
mod state_tests;

use std::collections::HashMap;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use prometheus::{Histogram, IntCounter};
use queueside_amqp::{Sender, Session};
use tokio::time::Instant;

use self::state::{CheckoutResult, SessionGrant, SessionPoolState};
pub use self::state::{SessionKind, SessionRequest};
use super::connection_manager::ConnectionManager;
use super::dynamic_queue::ManagementLinkPair;
use crate::error::Error;
use crate::metrics::{Gauges, METRICS};
use crate::wait_queue::SharedWaitQueue;

/// A session is full when fewer link handles than this are free. Creating a reply queue needs three at once: its
/// own link and the management link pair.
const RESERVED_LINK_COUNT: usize = 4;
/// The values of the `want` label, in the order of [`SessionKind`].
const KIND_LABELS: [&str; 2] = ["one_way", "two_way"];
/// The values of the `result` label, in the order of [`CheckoutResult`], followed by the label for a timeout.
const RESULT_LABELS: [&str; 5] = ["hit", "borrowed", "upgraded", "created", "timeout"];

/// The content of a pool slot. It is empty until its first holder has begun the session.
type SessionCell = Arc<OnceLock<Arc<PooledSession>>>;

/// A session in the pool, with the links that stay attached on it.
pub struct PooledSession {
    pub id: u64,
    pub amqp: Session,
    /// By the address of the owning publisher's identity.
    senders: Mutex<HashMap<usize, CachedSender>>,
    pub management_links: tokio::sync::Mutex<Option<ManagementLinkPair>>,
    pub reply_queue_count: AtomicUsize,
}

struct CachedSender {
    /// The link is evicted when its publisher has been dropped.
    publisher_identity: Weak<()>,
    link: Arc<Sender>,
}

impl PooledSession {
    /// Returns the open link that the publisher with this identity has on the session.
    pub fn get_sender(&self, publisher_identity: &Arc<()>) -> Option<Arc<Sender>> {
        let senders = self.senders.lock();
        let cached = senders.get(&Arc::as_ptr(publisher_identity).addr())?;
        cached.link.is_open().then(|| cached.link.clone())
    }

    pub fn cache_sender(&self, publisher_identity: &Arc<()>, link: &Arc<Sender>) {
        let cached = CachedSender {
            publisher_identity: Arc::downgrade(publisher_identity),
            link: link.clone(),
        };
        self.senders
            .lock()
            .insert(Arc::as_ptr(publisher_identity).addr(), cached);
    }

    fn evict_unused_senders(&self) {
        self.senders
            .lock()
            .retain(|_, cached| cached.publisher_identity.strong_count() > 0 && cached.link.is_open());
    }

    fn is_full(&self) -> bool {
        let link_count = self.amqp.link_count();
        link_count > 0 && link_count + RESERVED_LINK_COUNT > self.amqp.max_links()
    }

    /// A send that waits for credit has nothing unconfirmed yet, but holds a reference to its link.
    fn is_sending(&self) -> bool {
        self.amqp.has_unconfirmed_sends()
            || self
                .senders
                .lock()
                .values()
                .any(|cached| Arc::strong_count(&cached.link) > 1)
    }
}

/// The usage of a session pool.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct SessionStats {
    /// Open sessions that have only been used for sends.
    pub send_only_count: usize,
    /// Open sessions that have been used for a request.
    pub reply_capable_count: usize,
    /// Sessions of either kind that are checked out.
    pub busy_count: usize,
    /// Operations that wait for a session.
    pub waiting_count: usize,
}

pub struct SessionPool {
    connections: Arc<ConnectionManager>,
    wait_queue: SharedWaitQueue<SessionPoolState<SessionCell>>,
    /// Indexed by [`KIND_LABELS`], then by [`RESULT_LABELS`].
    checkout_counters: [[IntCounter; RESULT_LABELS.len()]; KIND_LABELS.len()],
    wait_seconds: Histogram,
    max_links_per_session: AtomicUsize,
}

impl SessionPool {
    pub fn new(broker_name: &str, connections: Arc<ConnectionManager>) -> Self {
        let create_counters = |kind| {
            RESULT_LABELS.map(|result| METRICS.checkouts.with_label_values(&[broker_name, kind, result]))
        };
        Self {
            connections,
            wait_queue: SharedWaitQueue::new(SessionPoolState::new(0, 1)),
            checkout_counters: KIND_LABELS.map(create_counters),
            wait_seconds: METRICS.pool_wait.with_label_values(&[broker_name]),
            max_links_per_session: AtomicUsize::new(usize::MAX),
        }
    }

    pub fn resize(&self, size: usize, max: usize) {
        self.wait_queue.update(|state, _| state.resize(size, max));
    }

    /// Returns the broker's limit, or `usize::MAX` until the first session has begun.
    pub fn max_links_per_session(&self) -> usize {
        self.max_links_per_session.load(Relaxed)
    }

    /// Waits for a session, and for the broker to be connected. The caller bounds the wait.
    pub async fn checkout(
        &self,
        request: SessionRequest,
    ) -> Result<(SessionGuard<'_>, Arc<PooledSession>), Error> {
        let started_at = Instant::now();
        loop {
            let grant = self.wait_queue.acquire(request).await;
            let guard = SessionGuard { pool: self, grant };
            let session = guard.get_or_begin().await?;
            // Otherwise dropping the guard discards the session.
            if session.amqp.is_healthy() {
                self.count_checkout(request.kind, guard.grant.result);
                self.wait_seconds.observe(started_at.elapsed().as_secs_f64());
                return Ok((guard, session));
            }
        }
    }

    /// Records a send that reuses a link on `session_id` without a checkout.
    pub fn record_link_reuse(&self, session_id: u64, kind: SessionKind) {
        let result = self
            .wait_queue
            .update(|state, now| state.record_link_reuse(session_id, kind, now));
        if let Some(result) = result {
            self.count_checkout(kind, result);
        }
    }

    pub fn is_checked_out(&self, session_id: u64) -> bool {
        self.wait_queue.read(|state| state.is_checked_out(session_id))
    }

    fn count_checkout(&self, kind: SessionKind, result: CheckoutResult) {
        self.checkout_counters[kind as usize][result as usize].inc();
    }

    pub fn count_timeout(&self, kind: SessionKind) {
        self.checkout_counters[kind as usize][RESULT_LABELS.len() - 1].inc();
    }

    /// Begins sessions until the pool has `size` of them.
    pub async fn warm_up(&self) -> Result<(), Error> {
        while let Some(grant) = self.wait_queue.update(|state, _| state.create_warm_slot()) {
            SessionGuard { pool: self, grant }.get_or_begin().await?;
        }
        Ok(())
    }

    /// Closes failed sessions, and surplus sessions that have been idle for `idle_timeout`. Returns the ids of the
    /// surplus sessions that stay open only because they have reply queues.
    pub fn evict_idle(&self, idle_timeout: Duration) -> Vec<u64> {
        let mut pinned_session_ids = Vec::new();
        self.wait_queue.update(|state, now| {
            state.retain_idle(now, idle_timeout, |slot, is_surplus| {
                let Some(session) = slot.item.get().filter(|session| session.amqp.is_healthy()) else {
                    return false;
                };
                session.evict_unused_senders();
                slot.is_full = session.is_full();
                if !is_surplus || session.is_sending() {
                    return true;
                }
                let has_reply_queues = session.reply_queue_count.load(Relaxed) > 0;
                if has_reply_queues {
                    pinned_session_ids.push(session.id);
                }
                has_reply_queues
            });
        });
        pinned_session_ids
    }

    /// Closes all idle sessions. Returns a description of each that had failed.
    pub fn close(&self) -> Vec<String> {
        let mut failures = Vec::new();
        self.wait_queue.update(|state, now| {
            state.resize(0, state.max());
            state.retain_idle(now, Duration::ZERO, |slot, _| {
                if let Some(error) = slot.item.get().and_then(|session| session.amqp.get_error()) {
                    failures.push(format!("session {}: {error}", slot.id));
                }
                false
            });
        });
        failures
    }

    /// Counts open sessions by kind (send-only first) and then by state (idle first).
    fn count_sessions(&self) -> [[usize; 2]; 2] {
        let mut counts = [[0; 2]; 2];
        self.wait_queue.read(|state| {
            for slot in state.slots().iter().filter(|slot| slot.item.get().is_some()) {
                counts[usize::from(slot.is_reply_capable)][usize::from(slot.idle_since.is_none())] += 1;
            }
        });
        counts
    }

    pub fn get_stats(&self) -> SessionStats {
        let [send_only, reply_capable] = self.count_sessions();
        SessionStats {
            send_only_count: send_only.iter().sum(),
            reply_capable_count: reply_capable.iter().sum(),
            busy_count: send_only[1] + reply_capable[1],
            waiting_count: self.wait_queue.count_waiters(),
        }
    }

    pub fn collect_gauges(&self, broker_name: &str, gauges: &Gauges) {
        for (kind, counts) in ["send_only", "reply_capable"]
            .into_iter()
            .zip(self.count_sessions())
        {
            for (state, count) in ["idle", "busy"].into_iter().zip(counts) {
                gauges.sessions.add(&[broker_name, kind, state], count);
            }
        }
    }
}

/// Exclusive use of one pool slot. Dropping it returns a healthy session and discards any other.
pub struct SessionGuard<'a> {
    pool: &'a SessionPool,
    grant: SessionGrant<SessionCell>,
}

impl SessionGuard<'_> {
    async fn get_or_begin(&self) -> Result<Arc<PooledSession>, Error> {
        if let Some(session) = self.grant.item.get() {
            return Ok(session.clone());
        }
        let amqp = self.pool.connections.begin_session().await?;
        amqp.wait_until_begun().await?;
        self.pool.max_links_per_session.store(amqp.max_links(), Relaxed);
        let session = PooledSession {
            id: self.grant.id,
            amqp,
            senders: Mutex::default(),
            management_links: Default::default(),
            reply_queue_count: AtomicUsize::new(0),
        };
        Ok(self.grant.item.get_or_init(|| Arc::new(session)).clone())
    }
}

impl Drop for SessionGuard<'_> {
    fn drop(&mut self) {
        let healthy_session = self.grant.item.get().filter(|session| session.amqp.is_healthy());
        let is_full = healthy_session.map(|session| session.is_full());
        self.pool.wait_queue.update(|state, now| match is_full {
            Some(is_full) => state.release(self.grant.id, is_full, now),
            None => state.discard(self.grant.id),
        });
    }
}
