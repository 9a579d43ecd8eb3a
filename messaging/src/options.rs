//! The parameters of [`Client`](crate::Client) operations, with their defaults and validation.
//!
//! `None` always selects the default. An invalid value is an [`ErrorKind::BadRequest`](crate::ErrorKind) error
//! that names the parameter and its limit.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use queueside_config::PoolConfig;

use crate::deadline::Deadline;
use crate::error::Error;
use crate::limits::{self, validate_max_duration, validate_positive_duration};
use crate::memory::MemoryBudget;
use crate::transaction::TransactionToken;

/// The settings that stay the same across config reloads.
#[derive(Clone)]
pub struct ClientOptions {
    /// The maximum size of a message body, sent or received.
    pub max_body_bytes: usize,
    /// The budget from a [`MemoryPlan`](crate::memory::MemoryPlan) with the same `max_body_bytes`.
    pub memory_budget: Arc<MemoryBudget>,
    /// Application-owned connections and sessions are closed when unused for this long.
    pub resource_idle_timeout: Duration,
    /// The directory from which the container's memory usage and limit are read.
    pub cgroup_root: PathBuf,
}

/// The options of a send or request.
#[derive(Clone, Debug, Default)]
pub struct SendOptions {
    /// Defaults to [`limits::DEFAULT_SEND_TIMEOUT`] for a send, and to the Endpoint's `timeout` for a request.
    pub timeout: Option<Duration>,
    /// Joins the transaction of the running handler that was given this token.
    pub transaction: Option<TransactionToken>,
}

impl SendOptions {
    pub(crate) fn validate_timeout(&self) -> Result<Option<Duration>, Error> {
        self.timeout
            .map(|timeout| validate_positive_duration("timeout", timeout, limits::MAX_WAIT_TIMEOUT))
            .transpose()
    }

    pub(crate) fn resolve_timeout(&self) -> Result<Duration, Error> {
        Ok(self.validate_timeout()?.unwrap_or(limits::DEFAULT_SEND_TIMEOUT))
    }

    pub(crate) fn resolve_deadline(&self) -> Result<Deadline, Error> {
        Ok(Deadline::for_send(self.resolve_timeout()?))
    }
}

/// How the messages of a batch relate to each other.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BatchMode {
    /// Each message succeeds or fails on its own.
    Independent,
    /// All messages are sent in one transaction.
    Atomic,
}

/// Identifies a [`LeaseScope`](crate::LeaseScope).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LeaseScopeId(pub(crate) u64);

/// The options of a receive.
#[derive(Clone, Copy, Debug, Default)]
pub struct ReceiveOptions<'a> {
    /// Defaults to [`limits::DEFAULT_BATCH_SIZE`].
    pub max_messages: Option<usize>,
    /// How long to wait for the first message. Defaults to [`limits::DEFAULT_WAIT_TIMEOUT`].
    pub wait_timeout: Option<Duration>,
    /// Defaults to the entry's `lease`, and without one to [`limits::DEFAULT_LEASE_DURATION`].
    pub lease_duration: Option<Duration>,
    /// How long to wait for more messages after the first. A stream passes zero.
    pub batch_linger: Option<Duration>,
    /// The scope whose end also ends the new leases.
    pub scope: Option<LeaseScopeId>,
    /// A lease to ack before receiving. It is not acked if the source or another option is invalid.
    pub ack_token: Option<&'a str>,
}

/// The options of a browse.
#[derive(Clone, Copy, Debug, Default)]
pub struct BrowseOptions<'a> {
    /// Defaults to [`limits::DEFAULT_BATCH_SIZE`].
    pub max_messages: Option<usize>,
    /// A JMS selector that narrows the Endpoint's own.
    pub selector: Option<&'a str>,
}

/// A change to one broker's pool settings. `None` leaves a setting unchanged.
#[derive(Clone, Copy, Debug, Default)]
pub struct PoolUpdate {
    /// The number of sessions that stay open when idle.
    pub sessions_size: Option<u32>,
    /// The maximum number of pooled sessions.
    pub sessions_max: Option<u32>,
    /// The number of reply queues that stay open when idle.
    pub reply_queues_size: Option<u32>,
    /// The maximum number of reply queues.
    pub reply_queues_max: Option<u32>,
    /// The maximum number of concurrent requests on one reply queue.
    pub requests_per_queue: Option<u32>,
    /// How long a surplus session or reply queue may be idle.
    pub idle_timeout: Option<Duration>,
    /// How long an operation waits for a pooled resource.
    pub acquire_timeout: Option<Duration>,
}

impl PoolUpdate {
    pub(crate) fn apply_to(self, mut pool: PoolConfig) -> Result<PoolConfig, Error> {
        pool.sessions_size = self.sessions_size.unwrap_or(pool.sessions_size);
        pool.sessions_max = self.sessions_max.unwrap_or(pool.sessions_max);
        pool.reply_queues_size = self.reply_queues_size.unwrap_or(pool.reply_queues_size);
        pool.reply_queues_max = self.reply_queues_max.unwrap_or(pool.reply_queues_max);
        pool.requests_per_queue = self.requests_per_queue.unwrap_or(pool.requests_per_queue);
        if let Some(timeout) = self.idle_timeout {
            validate_max_duration("idleTimeout", timeout, limits::MAX_LEASE_DURATION)?;
            pool.idle_timeout_ms = timeout.as_millis() as u64;
        }
        if let Some(timeout) = self.acquire_timeout {
            validate_max_duration("acquireTimeout", timeout, limits::MAX_WAIT_TIMEOUT)?;
            pool.acquire_timeout_ms = timeout.as_millis() as u64;
        }
        limits::validate_pool_config(&pool)?;
        Ok(pool)
    }
}

pub(crate) fn resolve_max_messages(max_messages: Option<usize>) -> Result<usize, Error> {
    let max_messages = max_messages.unwrap_or(limits::DEFAULT_BATCH_SIZE);
    if (1..=limits::MAX_BATCH_SIZE).contains(&max_messages) {
        return Ok(max_messages);
    }
    Err(Error::bad_request(format!(
        "max is {max_messages}, and must be from 1 to {}",
        limits::MAX_BATCH_SIZE
    )))
}

pub(crate) fn resolve_wait_timeout(wait_timeout: Option<Duration>) -> Result<Duration, Error> {
    let wait_timeout = wait_timeout.unwrap_or(limits::DEFAULT_WAIT_TIMEOUT);
    validate_max_duration("wait", wait_timeout, limits::MAX_WAIT_TIMEOUT)
}

pub(crate) fn validate_lease_duration(lease_duration: Option<Duration>) -> Result<Option<Duration>, Error> {
    lease_duration
        .map(|duration| validate_positive_duration("lease", duration, limits::MAX_LEASE_DURATION))
        .transpose()
}
