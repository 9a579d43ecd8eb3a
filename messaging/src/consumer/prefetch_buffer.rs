//! A consumer's received messages, and the rules for granting credit and for releasing them.
//!
//! Credit is granted for the demand of waiting callers plus the prefetch count. Messages that no caller requests
//! are released, so that other replicas can consume them. Credit is always drained before a release, or the broker
//! would send the same messages back. The buffer holds only deliveries from the current link, in order of arrival.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tokio::sync::Notify;
use tokio::time::Instant;

use super::delivery::Delivery;
use super::link::ConsumerLink;
use super::prefetch_estimator::PrefetchEstimator;
use super::redelivery_queue::RedeliveryQueue;
use crate::error::Error;
use crate::limits::MAX_BATCH_BYTES;
use crate::wait_queue::AllocationPolicy;
use crate::workarounds::empty_drain::DrainTracker;

/// Prefetched messages are released after this long without a request.
pub const RELEASE_TIMEOUT: Duration = Duration::from_millis(500);
/// How long a disabled consumer waits for its drain before it detaches.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(2);
/// Corrupt deliveries come in bursts. Detaching during one would return only some of the swapped deliveries.
const LINK_REPLACEMENT_DELAY: Duration = Duration::from_secs(1);
const MAX_DEMAND_CREDIT: usize = 4096;
const MIN_PER_POD_PREFETCH: usize = 32;

/// A caller's request for messages.
pub struct FetchRequest {
    pub max_messages: usize,
    /// For a caller that does not wait: the number of the first drain that may prove the queue empty.
    pub first_drain_number: Option<u64>,
}

#[derive(Clone, Copy)]
pub struct PrefetchOptions {
    /// `None` selects the estimate.
    pub prefetch_count: Option<usize>,
    pub attach_mode: AttachMode,
    /// The capability of the same name.
    pub returns_stay_on_link: bool,
}

/// When an enabled consumer has a link.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum AttachMode {
    /// From the first request until the idle timeout.
    OnDemand,
    /// Also while no caller waits.
    Always,
    /// Always, because the queue is deleted with the link. Messages are never released, since no other consumer
    /// could get them.
    PerPod,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum BufferState {
    Enabled,
    /// Enabled, and releases its messages as soon as the credit is drained.
    Releasing,
    /// Serves no request, and releases its messages and its link.
    Disabled {
        since: Instant,
    },
}

/// What the consumer's task does with the link.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum LinkAction {
    Keep,
    Detach,
}

pub struct PrefetchBuffer {
    options: PrefetchOptions,
    state: BufferState,
    link: Option<Arc<ConsumerLink>>,
    /// From this time on, the link gets no credit, and is replaced once the buffer is empty.
    link_expiry: Option<Instant>,
    deliveries: VecDeque<Delivery>,
    /// Its deliveries are served before those of `deliveries`.
    redelivery_queue: Option<Arc<RedeliveryQueue<Delivery>>>,
    /// Whether idle messages are kept, because the caller holds an earlier message that they must not overtake.
    is_pinned: bool,
    /// Set when a paused listener has released its messages, so that it does not fetch them again.
    is_prefetch_suspended: bool,

    /// Set only while the waiting callers are being failed with it.
    attach_error: Option<Error>,
    /// The total `max_messages` of the waiting callers.
    demand: usize,
    last_request_at: Instant,
    idle_timeout: Duration,
    estimator: PrefetchEstimator,
    drains: DrainTracker,
    /// Whether a caller waits to learn that the queue is empty.
    is_drain_requested: bool,
    /// Wakes the consumer's task.
    wakeup: Arc<Notify>,
}

impl PrefetchBuffer {
    pub fn new(
        options: PrefetchOptions,
        redelivery_queue: Option<Arc<RedeliveryQueue<Delivery>>>,
        wakeup: Arc<Notify>,
    ) -> Self {
        let now = Instant::now();
        Self {
            options,
            state: BufferState::Enabled,
            link: None,
            link_expiry: None,
            deliveries: VecDeque::new(),
            redelivery_queue,
            is_pinned: false,
            is_prefetch_suspended: false,
            attach_error: None,
            demand: 0,
            last_request_at: now,
            idle_timeout: RELEASE_TIMEOUT,
            estimator: PrefetchEstimator::new(now),
            drains: DrainTracker::default(),
            is_drain_requested: false,
            wakeup,
        }
    }

    pub fn next_drain_number(&self) -> u64 {
        self.drains.next_number()
    }

    pub fn is_draining(&self) -> bool {
        self.drains.is_draining()
    }

    pub fn is_backpressured(&self) -> bool {
        self.link
            .as_ref()
            .is_some_and(|link| link.receiver.is_backpressured())
    }

    fn is_disabled(&self) -> bool {
        matches!(self.state, BufferState::Disabled { .. })
    }

    fn is_per_pod(&self) -> bool {
        self.options.attach_mode == AttachMode::PerPod
    }

    pub fn needs_link(&self) -> bool {
        !self.is_disabled() && (self.demand > 0 || self.options.attach_mode != AttachMode::OnDemand)
    }

    pub fn set_enabled(&mut self, is_enabled: bool, now: Instant) {
        if is_enabled == self.is_disabled() {
            self.state = if is_enabled {
                BufferState::Enabled
            } else {
                BufferState::Disabled { since: now }
            };
        }
        self.wakeup.notify_one();
    }

    pub fn set_pinned(&mut self, is_pinned: bool) {
        self.is_pinned = is_pinned;
        self.is_prefetch_suspended &= is_pinned;
    }

    pub fn set_attach_error(&mut self, error: Option<Error>) {
        self.attach_error = error;
    }

    /// Replaces the link, and releases the messages of the previous one in order.
    pub fn set_link(&mut self, link: Option<Arc<ConsumerLink>>, now: Instant) {
        self.release_all();
        self.link = link;
        self.link_expiry = None;
        self.drains.cancel();
        self.last_request_at = now;
    }

    fn release_all(&mut self) {
        self.deliveries.clear();
        if self.state == BufferState::Releasing {
            self.state = BufferState::Enabled;
        }
    }

    /// After a corrupt delivery, every later one on the link may carry its neighbor's message. A PerPod queue has
    /// no other consumer to cause that, and would be deleted with its link.
    pub fn schedule_link_replacement(&mut self, now: Instant) {
        if !self.is_per_pod() {
            self.link_expiry = Some(now + LINK_REPLACEMENT_DELAY);
        }
    }

    fn is_link_expired(&self, now: Instant) -> bool {
        self.link_expiry.is_some_and(|expiry| expiry <= now)
    }

    /// Appends `deliveries`. `arrival_count` also counts the messages that were filtered out.
    pub fn add_deliveries(
        &mut self,
        arrival_count: usize,
        deliveries: impl Iterator<Item = Delivery>,
        now: Instant,
    ) {
        self.deliveries.extend(deliveries);
        let Some(link) = self.link.as_ref().filter(|_| self.drains.is_draining()) else {
            return;
        };
        if arrival_count > 0 {
            self.drains.record_arrival();
        }
        if link.receiver.get_flow_state().is_idle() {
            self.drains.complete(link.receiver.is_drain_inconclusive(), now);
        }
    }

    /// Puts `deliveries` back at the front, and releases all messages together once the credit is drained.
    pub fn release_in_order(&mut self, deliveries: Vec<Delivery>) {
        self.prepend(deliveries);
        if self.state == BufferState::Enabled && !self.is_per_pod() {
            self.state = BufferState::Releasing;
            self.is_prefetch_suspended = self.is_pinned;
        }
        self.wakeup.notify_one();
    }

    /// A delivery from an earlier link is dropped, which requeues it.
    fn prepend(&mut self, mut deliveries: Vec<Delivery>) {
        deliveries.retain(|delivery| self.link.as_ref().is_some_and(|link| delivery.is_from_link(link)));
        for delivery in deliveries.into_iter().rev() {
            self.deliveries.push_front(delivery);
        }
    }

    /// Releases the messages that no caller requests, and decides whether the link is still needed.
    pub fn release_idle_messages(&mut self, idle_timeout: Duration, now: Instant) -> LinkAction {
        self.idle_timeout = idle_timeout.max(RELEASE_TIMEOUT);
        if self.is_link_expired(now) && self.deliveries.is_empty() {
            return self.end_expired_link();
        }
        let Some(link) = self.link.clone().filter(|_| self.should_stop_fetching(now)) else {
            return LinkAction::Keep;
        };
        let should_release = !(self.is_pinned && self.state == BufferState::Enabled);
        let has_all_deliveries = link.count_deliveries() == self.deliveries.len();
        // A drain cannot complete while these same messages keep the session window closed.
        if should_release
            && self.redelivery_queue.is_none()
            && has_all_deliveries
            && !self.deliveries.is_empty()
            && link.receiver.is_backpressured()
        {
            return LinkAction::Detach;
        }
        if !link.receiver.get_flow_state().is_idle() {
            self.start_drain(&link, 0);
            return match self.state {
                BufferState::Disabled { since } if now.duration_since(since) >= DRAIN_TIMEOUT => {
                    LinkAction::Detach
                }
                _ => LinkAction::Keep,
            };
        }
        if !should_release {
            return LinkAction::Keep;
        }
        self.release_after_drain(&link, has_all_deliveries, now)
    }

    /// Held deliveries keep a link attached, so its credit is drained first: nothing would read further messages.
    fn end_expired_link(&mut self) -> LinkAction {
        let can_stay_attached = self.redelivery_queue.is_some() && !self.is_disabled();
        match self.link.clone() {
            Some(link) if can_stay_attached && !link.receiver.get_flow_state().is_idle() => {
                self.start_drain(&link, 0);
                LinkAction::Keep
            }
            _ => LinkAction::Detach,
        }
    }

    fn release_after_drain(
        &mut self,
        link: &ConsumerLink,
        has_all_deliveries: bool,
        now: Instant,
    ) -> LinkAction {
        if self.is_disabled() {
            return LinkAction::Detach;
        }
        self.state = BufferState::Enabled;
        if !self.options.returns_stay_on_link {
            self.release_all();
        } else if has_all_deliveries && (!self.deliveries.is_empty() || link.has_returned.load(Relaxed)) {
            return LinkAction::Detach;
        }
        let is_unused = self.options.attach_mode == AttachMode::OnDemand
            && has_all_deliveries
            && now.duration_since(self.last_request_at) >= self.idle_timeout;
        if is_unused {
            LinkAction::Detach
        } else {
            LinkAction::Keep
        }
    }

    fn should_stop_fetching(&self, now: Instant) -> bool {
        let timeout = if self.options.prefetch_count > Some(0) {
            self.idle_timeout
        } else {
            RELEASE_TIMEOUT
        };
        let is_idle = self.demand == 0 && now.duration_since(self.last_request_at) >= timeout;
        self.state != BufferState::Enabled || (is_idle && !self.is_per_pod())
    }

    /// Drains a link that has been silent, so that a stall is detected. Its credit is restored afterwards.
    pub fn probe_link(&mut self, link: &ConsumerLink) {
        self.start_drain(link, 0);
    }

    fn start_drain(&mut self, link: &ConsumerLink, additional_credit: usize) {
        if !self.drains.is_draining() {
            link.receiver.drain(additional_credit);
            self.drains.start();
            self.is_drain_requested = false;
            self.wakeup.notify_one();
        }
    }

    fn replenish_credit(&mut self, now: Instant) {
        let Some(link) = &self.link else {
            if self.needs_link() {
                self.wakeup.notify_one();
            }
            return;
        };
        if self.drains.is_draining() || self.should_stop_fetching(now) || self.is_link_expired(now) {
            return;
        }
        let min_prefetch_count = if self.is_per_pod() {
            MIN_PER_POD_PREFETCH
        } else {
            0
        };
        let prefetch_count = match self.options.prefetch_count {
            _ if self.is_prefetch_suspended => 0,
            Some(count) => count,
            None => self.estimator.get_prefetch_count(now).max(min_prefetch_count),
        };
        let available_count = self.deliveries.len() + link.receiver.get_flow_state().outstanding_count;
        let demand = self.demand.min(MAX_DEMAND_CREDIT);
        if self.is_drain_requested && demand > 0 && self.drains.can_start(now) {
            self.start_drain(&link.clone(), demand.saturating_sub(available_count));
        } else if available_count < demand + prefetch_count.div_ceil(2) {
            link.receiver
                .add_credit(demand + prefetch_count - available_count);
        }
    }

    fn take_redeliveries(&self, max_messages: usize) -> Vec<Delivery> {
        let Some(queue) = &self.redelivery_queue else {
            return Vec::new();
        };
        let mut batch_bytes = 0;
        let mut batch = Vec::new();
        while batch.len() < max_messages
            && batch_bytes < MAX_BATCH_BYTES
            && let Some(delivery) = queue.pop_first()
        {
            if delivery.can_settle() {
                batch_bytes += delivery.get_size();
                batch.push(delivery);
            }
        }
        batch
    }

    fn take_prefetched(&mut self, max_messages: usize, now: Instant) -> Option<Vec<Delivery>> {
        loop {
            let first = self.deliveries.front()?;
            // It is about to be released together with the later messages, which must not overtake it.
            if first.is_unloaded() && self.state == BufferState::Releasing {
                return None;
            }
            // A broker revokes the oldest deliveries first.
            if first.can_settle() && !first.is_unloaded() {
                break;
            }
            self.deliveries.pop_front();
        }
        let mut batch_bytes = 0;
        let mut count = 0;
        for delivery in self.deliveries.iter_mut().take(max_messages) {
            if batch_bytes >= MAX_BATCH_BYTES || delivery.is_unloaded() || !delivery.try_decode() {
                break;
            }
            batch_bytes += delivery.get_size();
            count += 1;
        }
        if count == 0 {
            return None;
        }
        self.estimator.record_consumed(count, now);
        Some(self.deliveries.drain(..count).collect())
    }
}

impl AllocationPolicy for PrefetchBuffer {
    type Request = FetchRequest;
    type Grant = Result<Vec<Delivery>, Error>;

    fn grant(&mut self, request: &FetchRequest, now: Instant) -> Option<Self::Grant> {
        self.last_request_at = now;
        if self.is_disabled() {
            return None;
        }
        let redeliveries = self.take_redeliveries(request.max_messages);
        if !redeliveries.is_empty() {
            return Some(Ok(redeliveries));
        }
        if let Some(deliveries) = self.take_prefetched(request.max_messages, now) {
            return Some(Ok(deliveries));
        }
        if let Some(error) = &self.attach_error {
            return Some(Err(error.clone()));
        }
        let is_queue_empty =
            self.drains.is_empty_since(request.first_drain_number?) && self.deliveries.is_empty();
        self.is_drain_requested = !is_queue_empty;
        is_queue_empty.then_some(Ok(Vec::new()))
    }

    fn cancel_grant(&mut self, grant: Self::Grant, _now: Instant) {
        self.prepend(grant.unwrap_or_default());
    }

    /// Callers that do not wait have a queue of their own, so that they are not blocked by those that do.
    fn queue_key(request: &FetchRequest) -> u64 {
        request.first_drain_number.is_some().into()
    }

    fn weight(request: &FetchRequest) -> usize {
        request.max_messages
    }

    fn set_demand(&mut self, demand: usize, now: Instant) {
        if self.demand > 0 {
            self.last_request_at = now;
        }
        self.demand = demand;
        self.replenish_credit(now);
    }
}
