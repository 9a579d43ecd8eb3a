//! The session pool's allocation policy. It performs no I/O and reads no clock.
//!
//! A slot has at most one holder. A new slot contains `T::default()`, and its first holder begins the session.
//! A request prefers an idle session of its own kind, then one of the other kind, and only then a new one.

use std::time::Duration;

use tokio::time::Instant;

use crate::wait_queue::AllocationPolicy;

/// What a session is requested for. The variant order indexes metric labels.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SessionKind {
    /// A send.
    OneWay,
    /// A request or its reply queue.
    TwoWay,
}

#[derive(Clone, Copy, Debug)]
pub struct SessionRequest {
    pub kind: SessionKind,
    /// A session on which the caller's link is already attached. It may be granted even if it is full.
    pub attached_session_id: Option<u64>,
}

/// How a request was served. The variant order indexes metric labels.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CheckoutResult {
    /// An idle session of the requested kind.
    Hit,
    /// A reply-capable session for a send.
    Borrowed,
    /// A send-only session that became reply-capable.
    Upgraded,
    /// A new slot.
    Created,
}

pub struct SessionGrant<T> {
    pub id: u64,
    pub result: CheckoutResult,
    pub item: T,
}

pub struct Slot<T> {
    pub id: u64,
    pub is_reply_capable: bool,
    /// `None` while it is checked out.
    pub idle_since: Option<Instant>,
    /// The session has too few free link handles for another attach.
    pub is_full: bool,
    pub item: T,
}

impl<T> Slot<T> {
    fn record_use(&mut self, kind: SessionKind) -> CheckoutResult {
        match (kind, self.is_reply_capable) {
            (SessionKind::OneWay, false) | (SessionKind::TwoWay, true) => CheckoutResult::Hit,
            (SessionKind::OneWay, true) => CheckoutResult::Borrowed,
            (SessionKind::TwoWay, false) => {
                self.is_reply_capable = true;
                CheckoutResult::Upgraded
            }
        }
    }
}

pub struct SessionPoolState<T> {
    size: usize,
    max: usize,
    /// Oldest first. Granting the first match lets the newest sessions become idle and be evicted.
    slots: Vec<Slot<T>>,
    last_id: u64,
}

impl<T: Default + Clone> SessionPoolState<T> {
    pub fn new(size: usize, max: usize) -> Self {
        Self {
            size,
            max,
            slots: Vec::new(),
            last_id: 0,
        }
    }

    pub fn resize(&mut self, size: usize, max: usize) {
        self.size = size;
        self.max = max;
    }

    #[cfg(test)]
    pub fn size(&self) -> usize {
        self.size
    }

    pub fn max(&self) -> usize {
        self.max
    }

    pub fn slots(&self) -> &[Slot<T>] {
        &self.slots
    }

    pub fn is_checked_out(&self, id: u64) -> bool {
        self.slots
            .iter()
            .any(|slot| slot.id == id && slot.idle_since.is_none())
    }

    fn find_slot(&mut self, id: u64) -> Option<&mut Slot<T>> {
        self.slots.iter_mut().find(|slot| slot.id == id)
    }

    fn create_slot(&mut self, is_reply_capable: bool) -> SessionGrant<T> {
        self.last_id += 1;
        let item = T::default();
        self.slots.push(Slot {
            id: self.last_id,
            is_reply_capable,
            idle_since: None,
            is_full: false,
            item: item.clone(),
        });
        SessionGrant {
            id: self.last_id,
            result: CheckoutResult::Created,
            item,
        }
    }

    /// Creates and grants a slot if there are fewer than `size`.
    pub fn create_warm_slot(&mut self) -> Option<SessionGrant<T>> {
        if self.slots.len() >= self.size.min(self.max) {
            return None;
        }
        Some(self.create_slot(false))
    }

    pub fn release(&mut self, id: u64, is_full: bool, now: Instant) {
        if let Some(slot) = self.find_slot(id) {
            slot.idle_since = Some(now);
            slot.is_full = is_full;
        }
    }

    pub fn discard(&mut self, id: u64) {
        self.slots.retain(|slot| slot.id != id);
    }

    /// Records a use of session `id` that needed no checkout. Returns `None` if it has left the pool.
    pub fn record_link_reuse(&mut self, id: u64, kind: SessionKind, now: Instant) -> Option<CheckoutResult> {
        let slot = self.find_slot(id)?;
        if let Some(idle_since) = &mut slot.idle_since {
            *idle_since = now;
        }
        Some(slot.record_use(kind))
    }

    /// Removes each idle slot for which `should_retain` returns false. Its second argument is true for a surplus
    /// slot: one above `max`, or one above `size` that has been idle for `idle_timeout`.
    pub fn retain_idle(
        &mut self,
        now: Instant,
        idle_timeout: Duration,
        mut should_retain: impl FnMut(&mut Slot<T>, bool) -> bool,
    ) {
        let mut retained_count = 0;
        self.slots.retain_mut(|slot| {
            if let Some(idle_since) = slot.idle_since {
                let is_expired = now.duration_since(idle_since) >= idle_timeout;
                let is_surplus = retained_count >= self.max || (retained_count >= self.size && is_expired);
                if !should_retain(slot, is_surplus) {
                    return false;
                }
            }
            retained_count += 1;
            true
        });
    }
}

impl<T: Default + Clone> AllocationPolicy for SessionPoolState<T> {
    type Request = SessionRequest;
    type Grant = SessionGrant<T>;

    fn grant(&mut self, request: &SessionRequest, _now: Instant) -> Option<SessionGrant<T>> {
        let is_two_way = request.kind == SessionKind::TwoWay;
        let is_available = |slot: &&mut Slot<T>| {
            slot.idle_since.is_some() && (!slot.is_full || request.attached_session_id == Some(slot.id))
        };
        let best_slot = self
            .slots
            .iter_mut()
            .take(self.max)
            .filter(is_available)
            .min_by_key(|slot| slot.is_reply_capable != is_two_way);
        if let Some(slot) = best_slot {
            slot.idle_since = None;
            return Some(SessionGrant {
                id: slot.id,
                result: slot.record_use(request.kind),
                item: slot.item.clone(),
            });
        }
        if self.slots.len() >= self.max {
            return None;
        }
        Some(self.create_slot(is_two_way))
    }

    fn cancel_grant(&mut self, grant: SessionGrant<T>, now: Instant) {
        match self.find_slot(grant.id) {
            Some(slot) if grant.result != CheckoutResult::Created => slot.idle_since = Some(now),
            _ => self.discard(grant.id),
        }
    }

    fn queue_key(request: &SessionRequest) -> u64 {
        request.attached_session_id.unwrap_or(0)
    }
}
