//! Pull consumption: takes deliveries from a source's shared consumer and leases them to the caller.
//!
//! A receive is cancel-safe: a delivery that is not returned is released. A receive that is waiting when a config
//! reload replaces its consumer continues on the new consumer.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, SystemTime};

use tokio::time::{Instant, sleep};

use crate::consumer::{Consumer, Delivery, LeaseTable, LeasedMessage};
use crate::error::{Error, ErrorKind};
use crate::limits::{MAX_BATCH_BYTES, MAX_UNSETTLED_MESSAGES};
use crate::options::{self, LeaseScopeId, ReceiveOptions};
use crate::registry::ActiveRegistry;
use crate::shutdown::Shutdown;

/// While draining, an empty result is delayed by this long, so that a receive loop does not spin.
const DRAINING_DELAY: Duration = Duration::from_secs(1);
const DEFAULT_BATCH_LINGER: Duration = Duration::from_millis(20);
/// A batch is returned early if no further message arrives for this long.
const BATCH_IDLE_TIMEOUT: Duration = Duration::from_millis(2);

/// Groups leases so that they end together. Dropping it ends every lease that was granted in it.
pub struct LeaseScope {
    id: LeaseScopeId,
    leases: Arc<LeaseTable>,
    suspect_token: OnceLock<String>,
}

impl LeaseScope {
    pub(crate) fn new(leases: Arc<LeaseTable>) -> Self {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        Self {
            id: LeaseScopeId(NEXT_ID.fetch_add(1, Relaxed)),
            leases,
            suspect_token: OnceLock::new(),
        }
    }

    /// Returns the value for [`ReceiveOptions::scope`].
    pub fn id(&self) -> LeaseScopeId {
        self.id
    }

    /// Names a message that may be the cause if the scope ends before it is settled. Only its delivery then counts
    /// as failed. Later calls have no effect.
    pub fn set_suspect(&self, token: &str) {
        self.suspect_token.get_or_init(|| token.to_owned());
    }
}

impl Drop for LeaseScope {
    fn drop(&mut self) {
        self.leases
            .end_scope(self.id.0, self.suspect_token.get().map(String::as_str));
    }
}

/// Serves the receive operations of one client.
pub struct PullReceiver {
    registry: Arc<ActiveRegistry>,
    leases: Arc<LeaseTable>,
    shutdown: Arc<Shutdown>,
}

impl PullReceiver {
    pub fn new(registry: Arc<ActiveRegistry>, leases: Arc<LeaseTable>, shutdown: Arc<Shutdown>) -> Self {
        Self {
            registry,
            leases,
            shutdown,
        }
    }

    /// Returns the error that [`Self::receive`] would return for an invalid source or option.
    pub fn validate(&self, source_name: &str, options: &ReceiveOptions) -> Result<(), Error> {
        self.get_pull_consumer(source_name)?;
        options::resolve_max_messages(options.max_messages)?;
        options::resolve_wait_timeout(options.wait_timeout)?;
        options::validate_lease_duration(options.lease_duration)?;
        Ok(())
    }

    pub async fn receive(
        &self,
        source_name: &str,
        options: ReceiveOptions<'_>,
    ) -> Result<Vec<LeasedMessage>, Error> {
        let max_messages = options::resolve_max_messages(options.max_messages)?;
        let wait_timeout = options::resolve_wait_timeout(options.wait_timeout)?;
        let lease_duration = options::validate_lease_duration(options.lease_duration)?;
        if let Some(token) = options.ack_token {
            self.get_pull_consumer(source_name)?;
            self.leases.ack(token)?;
        }

        let start_time = SystemTime::now();
        let mut deliveries = self
            .receive_deliveries(source_name, max_messages, wait_timeout)
            .await?;
        // The broker uses a batch's credit over several socket reads, so more messages usually follow the first.
        let linger_deadline = Instant::now() + options.batch_linger.unwrap_or(DEFAULT_BATCH_LINGER);
        while (1..max_messages).contains(&deliveries.len())
            && Instant::now() < linger_deadline
            && deliveries.iter().map(Delivery::get_size).sum::<usize>() < MAX_BATCH_BYTES
        {
            let remaining_count = max_messages - deliveries.len();
            match self
                .receive_deliveries(source_name, remaining_count, BATCH_IDLE_TIMEOUT)
                .await
            {
                Ok(additional) if !additional.is_empty() => deliveries.extend(additional),
                _ => break,
            }
        }

        // Concurrent receives may have leased messages meanwhile. Dropping the excess releases it.
        let leased_count = deliveries
            .first()
            .map_or(0, |delivery| delivery.source().leased_count.load(Relaxed));
        deliveries.truncate(MAX_UNSETTLED_MESSAGES.saturating_sub(leased_count));
        let scope_id = options.scope.map(|scope| scope.0);
        Ok(self
            .leases
            .grant(deliveries, lease_duration, scope_id, start_time))
    }

    fn get_pull_consumer(&self, source_name: &str) -> Result<Arc<Consumer>, Error> {
        let registry = self.registry.load();
        let entry = registry.get_source(source_name)?;
        if entry.listener.is_some() {
            return Err(Error::new(
                ErrorKind::Conflict,
                format!("{source_name:?} is pushed to the app, so it cannot also be pulled"),
            ));
        }
        Ok(entry.consumer.clone())
    }

    /// Returns up to `max_messages` deliveries as soon as there is one, or none after `wait_timeout`.
    async fn receive_deliveries(
        &self,
        source_name: &str,
        max_messages: usize,
        wait_timeout: Duration,
    ) -> Result<Vec<Delivery>, Error> {
        let started_at = Instant::now();
        if self.shutdown.draining.is_cancelled() {
            self.get_pull_consumer(source_name)?;
            Box::pin(sleep(wait_timeout.min(DRAINING_DELAY))).await;
        }
        while !self.shutdown.draining.is_cancelled() {
            let consumer = self.get_pull_consumer(source_name)?;
            let source = consumer.source();
            let capacity = MAX_UNSETTLED_MESSAGES.saturating_sub(source.leased_count.load(Relaxed));
            if capacity == 0 {
                return Err(Error::new(
                    ErrorKind::Busy,
                    format!(
                        "unsettled message limit reached: {MAX_UNSETTLED_MESSAGES} messages from \
                         {source_name:?} are unsettled; ack, nack or reject some first"
                    ),
                ));
            }
            let max_messages = max_messages.min(capacity);
            let mut result = consumer.take_ready(max_messages, started_at);
            if result.is_none() {
                let take =
                    consumer.take_within(max_messages, wait_timeout.saturating_sub(started_at.elapsed()));
                // `None` if the consumer was closed. The next iteration then looks up its replacement.
                result = Box::pin(consumer.closed_token().run_until_cancelled(take)).await;
            }
            if let Some(mut result) = result {
                if result.as_ref().is_ok_and(Vec::is_empty)
                    && capacity < MAX_UNSETTLED_MESSAGES
                    && consumer.is_backpressured()
                {
                    let detail = format!(
                        "the unsettled messages from {source_name:?} fill its part of the memory budget \
                         (--memory-limit); ack, nack or reject some first"
                    );
                    result = Err(Error::new(ErrorKind::Busy, detail));
                }
                source.receives.record_duration(started_at);
                return result.inspect_err(|error| source.receives.count_outcome(error.kind.as_str()));
            }
        }
        Ok(Vec::new())
    }
}
