//! The messages that the application has pulled, by token, until it settles them or their lease expires.
//!
//! A token is valid for one settlement, and only in the process that issued it. A lease also ends when the broker
//! takes its delivery back. Every operation on an ended lease fails with [`ErrorKind::Gone`].
//!
//! One task scans the table when the earliest deadline has passed. A `DelayQueue` would instead create and cancel a
//! timer for every message, although almost all leases are settled long before they expire.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, LazyLock};
use std::time::{Duration, SystemTime};

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep};

use super::delivery::{Delivery, DeliveryState, lease_lost_error};
use super::source::Source;
use crate::broker::ReplyOutcome;
use crate::error::{Error, ErrorKind, SendStatus};
use crate::ids::{INSTANCE_ID, append_number};
use crate::message::{Message, ReceivedMessage};

const EXPIRY_CHECK_INTERVAL: Duration = Duration::from_millis(50);
/// How often the table is scanned for deliveries that the broker has taken back.
const REVOCATION_CHECK_INTERVAL: Duration = Duration::from_secs(1);
const NACK_CAUSE: &str = "the app nacked it";

static TOKEN_PREFIX: LazyLock<String> = LazyLock::new(|| format!("{}-", *INSTANCE_ID));

/// A message that the application must settle before its lease expires.
pub struct LeasedMessage {
    /// Identifies the lease in `ack`, `nack` and the other settlements.
    pub token: String,
    /// The message.
    pub received: ReceivedMessage,
}

/// The leases of all sources.
#[derive(Default)]
pub struct LeaseTable {
    state: Mutex<TableState>,
    /// Notified when the first lease is inserted.
    wakeup: Notify,
}

#[derive(Default)]
struct TableState {
    last_id: u64,
    leases: BTreeMap<u64, Lease>,
    /// No lease expires before this time. `None` if the last scan left the table empty.
    earliest_deadline: Option<Instant>,
}

struct Lease {
    delivery: Delivery,
    deadline: Instant,
    state: LeaseState,
    _count_guard: LeasedCountGuard,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum LeaseState {
    Active {
        scope_id: Option<u64>,
    },
    /// The token is used up, and the message is requeued at the deadline.
    Nacked,
}

/// Decrements [`Source::leased_count`] when it is dropped.
struct LeasedCountGuard(Arc<Source>);

impl Drop for LeasedCountGuard {
    fn drop(&mut self) {
        self.0.leased_count.fetch_sub(1, Relaxed);
    }
}

impl LeaseTable {
    /// Leases `deliveries` for `duration`. `wait_start` is the start time of their receive spans.
    pub fn grant(
        &self,
        deliveries: Vec<Delivery>,
        duration: Option<Duration>,
        scope_id: Option<u64>,
        wait_start: SystemTime,
    ) -> Vec<LeasedMessage> {
        let Some(source) = deliveries.first().map(|delivery| delivery.source().clone()) else {
            return Vec::new();
        };
        source.receives.count_outcomes("ok", deliveries.len());
        source.leased_count.fetch_add(deliveries.len(), Relaxed);
        let deadline = Instant::now() + source.resolve_lease_duration(duration);
        let mut messages = Vec::with_capacity(deliveries.len());
        let mut state = self.state.lock();
        for mut delivery in deliveries {
            let received = delivery.take_message(wait_start);
            state.last_id += 1;
            let id = state.last_id;
            let lease = Lease {
                delivery,
                deadline,
                state: LeaseState::Active { scope_id },
                _count_guard: LeasedCountGuard(source.clone()),
            };
            self.insert_lease(&mut state, id, lease);
            messages.push(LeasedMessage {
                token: append_number(&TOKEN_PREFIX, id),
                received,
            });
        }
        messages
    }

    fn insert_lease(&self, state: &mut TableState, id: u64, lease: Lease) {
        if state.earliest_deadline.is_none() {
            self.wakeup.notify_one();
        }
        if state
            .earliest_deadline
            .is_none_or(|earliest| lease.deadline < earliest)
        {
            state.earliest_deadline = Some(lease.deadline);
        }
        state.leases.insert(id, lease);
    }

    /// Removes the active lease `token` from the table until the guard is dropped.
    fn check_out(&self, token: &str) -> Result<LeaseGuard<'_>, Error> {
        let id = parse_token(token).ok_or_else(unknown_token_error)?;
        let lease = self
            .state
            .lock()
            .leases
            .remove(&id)
            .ok_or_else(unknown_token_error)?;
        if !lease.delivery.can_settle() {
            return Err(lease_lost_error(
                "the broker took the delivery back, or its link was detached",
            ));
        }
        let is_active = lease.state != LeaseState::Nacked && Instant::now() < lease.deadline;
        let guard = LeaseGuard {
            table: self,
            id,
            lease: Some(lease),
        };
        if is_active {
            Ok(guard)
        } else {
            Err(unknown_token_error())
        }
    }

    pub fn ack(&self, token: &str) -> Result<(), Error> {
        self.check_out(token)?.into_delivery().ack()
    }

    /// Makes the lease expire `duration` from now.
    pub fn extend(&self, token: &str, duration: Option<Duration>) -> Result<(), Error> {
        let mut guard = self.check_out(token)?;
        let lease = guard.lease_mut();
        lease.deadline = Instant::now() + lease.delivery.source().resolve_lease_duration(duration);
        Ok(())
    }

    /// Requeues the message after `delay`, by default the source's retry delay, or dead-letters it at `maxDeliveries`.
    pub async fn nack(&self, token: &str, delay: Option<Duration>) -> Result<(), Error> {
        let mut guard = self.check_out(token)?;
        let lease = guard.lease_mut();
        let delivery = &lease.delivery;
        let delay = delay.unwrap_or_else(|| {
            delivery
                .source()
                .get_retry_delay(delivery.received().delivery_count())
        });
        if delivery.is_final_attempt() {
            let reason = delivery.format_max_deliveries_reason(NACK_CAUSE);
            guard.into_delivery().dead_letter(reason).await;
        } else if delay.is_zero() {
            guard.into_delivery().fail(NACK_CAUSE);
        } else {
            lease.state = LeaseState::Nacked;
            lease.deadline = Instant::now() + delay;
            lease.delivery.unload();
        }
        Ok(())
    }

    /// Dead-letters the message. If its source has no dead-letter queue, the lease continues.
    pub async fn reject(&self, token: &str, details: Option<&str>) -> Result<(), Error> {
        let mut guard = self.check_out(token)?;
        let delivery = &guard.lease_mut().delivery;
        if !delivery.can_dead_letter() {
            let detail = format!(
                "{:?} has no dead-letter queue, or is one; ack the message to delete it, or nack it to keep it",
                delivery.source().name
            );
            return Err(Error::new(ErrorKind::Conflict, detail));
        }
        guard.into_delivery().reject(details).await;
        Ok(())
    }

    /// Sends `reply` to the message's reply-to, and then acks the message. If the send fails, the lease continues.
    pub async fn reply(&self, token: &str, reply: Message) -> Result<ReplyOutcome, Error> {
        let started_at = Instant::now();
        let mut guard = self.check_out(token).map_err(Error::with_default_send_status)?;
        let delivery = &guard.lease_mut().delivery;
        let source = delivery.source().clone();
        let result = match delivery.prepare_reply(reply) {
            Ok((reply, span)) => {
                let result = source.broker.reply_sender.send_reply(&reply).await;
                span.record_result(&result);
                result
            }
            Err(error) => Err(error.with_default_send_status()),
        };
        source.record_reply(started_at, &result);
        let outcome = result?;
        guard
            .into_delivery()
            .ack()
            .map_err(|error| error.with_send_status(SendStatus::Yes))?;
        Ok(outcome)
    }

    fn remove_where(&self, should_remove: impl Fn(&Lease) -> bool) -> Vec<Lease> {
        let mut state = self.state.lock();
        let removed_leases = state
            .leases
            .extract_if(.., |_, lease| should_remove(lease))
            .map(|(_, lease)| lease)
            .collect();
        state.earliest_deadline = state.leases.values().map(|lease| lease.deadline).min();
        removed_leases
    }

    /// Fails the active leases of a scope. If `suspect_token` is among them, the others are released without
    /// counting a delivery.
    pub fn end_scope(&self, scope_id: u64, suspect_token: Option<&str>) {
        let scope_state = LeaseState::Active {
            scope_id: Some(scope_id),
        };
        let mut spared_leases = Vec::new();
        if let Some(suspect_id) = suspect_token.and_then(parse_token) {
            let leases = &mut self.state.lock().leases;
            if leases
                .get(&suspect_id)
                .is_some_and(|lease| lease.state == scope_state)
            {
                spared_leases.extend(
                    leases.extract_if(.., |&id, lease| lease.state == scope_state && id != suspect_id),
                );
            }
        }
        for lease in self.remove_where(|lease| lease.state == scope_state) {
            lease.delivery.fail_with_outcome("expired", "its stream ended");
        }
        for (_, mut lease) in spared_leases {
            lease.delivery.restore_state(DeliveryState::Received);
        }
    }

    /// Returns every leased message to its queue.
    pub fn release_all(&self) {
        self.remove_where(|_| true);
    }

    /// Fails expired leases, and requeues nacked messages after their delay. It never returns.
    pub async fn run_expiry_loop(&self) {
        let mut next_full_scan = Instant::now();
        loop {
            let earliest_deadline = self.state.lock().earliest_deadline;
            let Some(earliest_deadline) = earliest_deadline else {
                self.wakeup.notified().await;
                continue;
            };
            let now = Instant::now();
            if now >= earliest_deadline.min(next_full_scan) {
                next_full_scan = now + REVOCATION_CHECK_INTERVAL;
                for lease in self.remove_where(|lease| lease.deadline <= now || !lease.delivery.can_settle())
                {
                    let outcome = if lease.state == LeaseState::Nacked {
                        "nack"
                    } else {
                        "expired"
                    };
                    lease.delivery.fail_with_outcome(outcome, "its lease expired");
                }
            }
            sleep(EXPIRY_CHECK_INTERVAL).await;
        }
    }
}

fn parse_token(token: &str) -> Option<u64> {
    token.strip_prefix(TOKEN_PREFIX.as_str())?.parse().ok()
}

fn unknown_token_error() -> Error {
    Error::new(
        ErrorKind::Gone,
        "no lease has this token: it expired, was settled, was taken back by the broker, or is from before a restart",
    )
}

/// A lease that is checked out of the table. Dropping the guard puts it back, which makes operations cancel-safe.
struct LeaseGuard<'a> {
    table: &'a LeaseTable,
    id: u64,
    /// `None` only during [`Self::into_delivery`].
    lease: Option<Lease>,
}

impl LeaseGuard<'_> {
    fn lease_mut(&mut self) -> &mut Lease {
        self.lease
            .as_mut()
            .expect("a guard holds its lease until it is consumed")
    }

    /// Ends the lease.
    fn into_delivery(mut self) -> Delivery {
        self.lease
            .take()
            .expect("a guard holds its lease until it is consumed")
            .delivery
    }
}

impl Drop for LeaseGuard<'_> {
    fn drop(&mut self) {
        if let Some(lease) = self.lease.take() {
            self.table
                .insert_lease(&mut self.table.state.lock(), self.id, lease);
        }
    }
}
