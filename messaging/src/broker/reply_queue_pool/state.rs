//! The reply queue pool's allocation policy. It performs no I/O and reads no clock.
//!
//! A new slot contains `T::default()`, and a holder creates the queue. The invariants are:
//!
//! - A queue serves one destination for its whole life, so one responder never learns another's reply address.
//! - A queue never serves the same caller-chosen id twice, so a late or repeated reply matches no other request.
//! - A queue is removed only when it has no requests.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::time::Duration;

use tokio::time::Instant;

use crate::wait_queue::AllocationPolicy;

/// A queue is evicted when it has served this many caller-chosen ids, which bounds the memory for them.
const MAX_USED_IDS: usize = 1024;

#[derive(Clone, Debug)]
pub struct ReplyQueueRequest {
    /// The hash of the request destination's terminus.
    pub destination_key: u64,
    /// The hashes of the ids that the caller chose. Generated ids never repeat.
    pub caller_id_hashes: Vec<u64>,
}

pub struct ReplyQueueGrant<T> {
    pub id: u64,
    pub item: T,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum EvictionReason {
    /// A request timed out.
    Timeout,
    /// A request was cancelled after it was written.
    Cancelled,
    /// A reply carried none of its request's ids.
    Uncorrelated,
    /// The queue was surplus.
    Idle,
    /// The link failed, or the pool was closed.
    Closed,
    /// The queue has used the ids that a request needs, or belongs to another destination.
    NotReusable,
}

impl EvictionReason {
    /// Returns the value of the metric label `reason`.
    pub fn as_label(self) -> &'static str {
        match self {
            Self::Timeout => "timeout",
            Self::Cancelled => "cancelled",
            Self::Uncorrelated => "uncorrelated",
            Self::Idle => "idle",
            Self::Closed => "closed",
            Self::NotReusable => "spent",
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct PoolLimits {
    pub size: usize,
    pub max: usize,
    pub requests_per_queue: usize,
    /// The number of destinations that share the pool.
    pub destination_count: usize,
}

pub struct Slot<T> {
    /// `None` until the first request.
    destination_key: Option<u64>,
    request_count: usize,
    /// Once set, the slot is granted no more, and is removed with its last request.
    pending_eviction: Option<EvictionReason>,
    idle_since: Instant,
    used_id_hashes: HashSet<u64>,
    pub item: T,
}

impl<T> Slot<T> {
    pub fn request_count(&self) -> usize {
        self.request_count
    }

    fn has_used_ids_of(&self, request: &ReplyQueueRequest) -> bool {
        request
            .caller_id_hashes
            .iter()
            .any(|hash| self.used_id_hashes.contains(hash))
    }
}

pub struct ReplyQueuePoolState<T> {
    pub limits: PoolLimits,
    slots: BTreeMap<u64, Slot<T>>,
    /// The destination key and id of each idle slot, so that a grant need not scan all slots.
    idle_index: BTreeSet<(Option<u64>, u64)>,
    /// The number of busy slots by destination key.
    busy_counts: BTreeMap<u64, usize>,
    last_id: u64,
    evictions: Vec<EvictionReason>,
}

impl<T: Default + Clone> ReplyQueuePoolState<T> {
    pub fn new(limits: PoolLimits) -> Self {
        Self {
            limits,
            slots: BTreeMap::new(),
            idle_index: BTreeSet::new(),
            busy_counts: BTreeMap::new(),
            last_id: 0,
            evictions: Vec::new(),
        }
    }

    pub fn slots(&self) -> impl Iterator<Item = &Slot<T>> {
        self.slots.values()
    }

    /// Returns the reason for each slot that was removed since the last call.
    pub fn take_evictions(&mut self) -> Vec<EvictionReason> {
        std::mem::take(&mut self.evictions)
    }

    fn create_slot(&mut self, now: Instant) -> u64 {
        self.last_id += 1;
        let slot = Slot {
            destination_key: None,
            request_count: 0,
            pending_eviction: None,
            idle_since: now,
            used_id_hashes: HashSet::new(),
            item: T::default(),
        };
        self.slots.insert(self.last_id, slot);
        self.idle_index.insert((None, self.last_id));
        self.last_id
    }

    /// Creates an idle slot if there are fewer than `size`. A request may be granted it before its queue exists.
    pub fn create_warm_slot(&mut self, now: Instant) -> Option<ReplyQueueGrant<T>> {
        if self.slots.len() >= self.limits.size.min(self.limits.max) {
            return None;
        }
        let id = self.create_slot(now);
        let item = self.slots[&id].item.clone();
        Some(ReplyQueueGrant { id, item })
    }

    /// Ends one request on slot `id`.
    pub fn release(&mut self, id: u64, eviction_reason: Option<EvictionReason>, now: Instant) {
        let Some(slot) = self.slots.get_mut(&id) else {
            return;
        };
        slot.request_count -= 1;
        slot.pending_eviction = slot.pending_eviction.or(eviction_reason);
        if slot.used_id_hashes.len() >= MAX_USED_IDS {
            slot.pending_eviction.get_or_insert(EvictionReason::NotReusable);
        }
        if slot.request_count > 0 {
            return;
        }
        slot.idle_since = now;
        if let Some(busy_count) = slot
            .destination_key
            .and_then(|key| self.busy_counts.get_mut(&key))
        {
            *busy_count -= 1;
        }
        self.idle_index.insert((slot.destination_key, id));
        if let Some(reason) = slot.pending_eviction {
            self.evict(id, reason);
        } else if self.slots.len() > self.limits.max {
            self.evict(id, EvictionReason::Idle);
        }
    }

    /// Removes slot `id` now if it is idle, and otherwise when its last request ends.
    fn evict(&mut self, id: u64, reason: EvictionReason) {
        let Some(slot) = self.slots.get_mut(&id) else {
            return;
        };
        let reason = *slot.pending_eviction.get_or_insert(reason);
        if slot.request_count == 0 {
            self.idle_index.remove(&(slot.destination_key, id));
            self.slots.remove(&id);
            self.evictions.push(reason);
        }
    }

    pub fn evict_where(&mut self, reason: EvictionReason, mut predicate: impl FnMut(&Slot<T>) -> bool) {
        let matching_slots = self.slots.iter().filter(|(_, slot)| predicate(slot));
        let ids: Vec<u64> = matching_slots.map(|(id, _)| *id).collect();
        for id in ids {
            self.evict(id, reason);
        }
    }

    /// Evicts idle slots, newest first: those above `max`, and those above `size` that have been idle for
    /// `idle_timeout`.
    pub fn evict_idle(&mut self, now: Instant, idle_timeout: Duration) {
        let mut idle_ids: Vec<u64> = self.idle_index.iter().map(|(_, id)| *id).collect();
        idle_ids.sort_unstable();
        for id in idle_ids.into_iter().rev() {
            let is_expired = now.duration_since(self.slots[&id].idle_since) >= idle_timeout;
            if self.slots.len() > self.limits.max || (is_expired && self.slots.len() > self.limits.size) {
                self.evict(id, EvictionReason::Idle);
            }
        }
    }

    fn find_idle_slot(&self, destination_key: Option<u64>) -> Option<u64> {
        let mut entries = self
            .idle_index
            .range((destination_key, 0)..=(destination_key, u64::MAX));
        entries.next().map(|(_, id)| *id)
    }

    /// Returns whether this destination may make one more slot busy. Half of the pool is reserved in equal shares,
    /// so that destinations whose requests get no replies cannot starve the others.
    fn has_capacity_for(&self, destination_key: u64) -> bool {
        let PoolLimits {
            max,
            destination_count,
            ..
        } = self.limits;
        let free_count = max.saturating_sub(self.slots.len() - self.idle_index.len());
        let share = (max / (2 * destination_count.max(1))).max(1);
        let reserved_for_others = destination_count.saturating_sub(1) * share;
        if free_count > reserved_for_others
            || self
                .busy_counts
                .get(&destination_key)
                .is_none_or(|&busy_count| busy_count < share)
        {
            return free_count > 0;
        }
        let used_by_others: usize = self
            .busy_counts
            .iter()
            .filter(|(key, _)| **key != destination_key)
            .map(|(_, &busy_count)| busy_count.min(share))
            .sum();
        free_count > reserved_for_others.saturating_sub(used_by_others).min(max / 2)
    }

    /// Finds a busy slot that can serve `request` as well.
    fn find_shareable_slot(&self, request: &ReplyQueueRequest) -> Option<u64> {
        let requests_per_queue = self.limits.requests_per_queue;
        if requests_per_queue <= 1 {
            return None;
        }
        let (id, _) = self.slots.iter().find(|(_, slot)| {
            (1..requests_per_queue).contains(&slot.request_count)
                && slot.pending_eviction.is_none()
                && slot.destination_key == Some(request.destination_key)
                && !slot.has_used_ids_of(request)
        })?;
        Some(*id)
    }

    /// Prefers the destination's own idle slot, then an unused one, then sharing, and then a new slot.
    fn select_slot(&mut self, request: &ReplyQueueRequest, now: Instant) -> Option<u64> {
        if !self.has_capacity_for(request.destination_key) {
            return self.find_shareable_slot(request);
        }
        if let Some(id) = self.find_idle_slot(Some(request.destination_key)) {
            if !self.slots[&id].has_used_ids_of(request) {
                return Some(id);
            }
            self.evict(id, EvictionReason::NotReusable);
        }
        if let Some(id) = self
            .find_idle_slot(None)
            .or_else(|| self.find_shareable_slot(request))
        {
            return Some(id);
        }
        while self.slots.len() >= self.limits.max {
            let (_, id) = *self.idle_index.first()?;
            self.evict(id, EvictionReason::NotReusable);
        }
        Some(self.create_slot(now))
    }
}

impl<T: Default + Clone> AllocationPolicy for ReplyQueuePoolState<T> {
    type Request = ReplyQueueRequest;
    type Grant = ReplyQueueGrant<T>;

    fn grant(&mut self, request: &ReplyQueueRequest, now: Instant) -> Option<ReplyQueueGrant<T>> {
        let id = self.select_slot(request, now)?;
        let slot = self.slots.get_mut(&id)?;
        if self.idle_index.remove(&(slot.destination_key, id)) {
            *self.busy_counts.entry(request.destination_key).or_default() += 1;
        }
        slot.destination_key = Some(request.destination_key);
        slot.request_count += 1;
        slot.used_id_hashes.extend(&request.caller_id_hashes);
        let item = slot.item.clone();
        Some(ReplyQueueGrant { id, item })
    }

    fn cancel_grant(&mut self, grant: ReplyQueueGrant<T>, now: Instant) {
        self.release(grant.id, None, now);
    }

    fn queue_key(request: &ReplyQueueRequest) -> u64 {
        request.destination_key
    }
}
