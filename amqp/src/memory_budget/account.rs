//! Accounts, and the reservations that they hold in a [`MemoryBudget`].
//!
//! An account's counters change only under the budget's lock. Its share is filled first and emptied last.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

use super::{BudgetState, MIN_SHARE_BYTES, MemoryBudget, Priority, Share};

/// The memory of one user of a [`MemoryBudget`].
pub struct Account {
    pub(super) budget: Arc<MemoryBudget>,
    share: Share,
    share_bytes: AtomicUsize,
    pool_bytes: AtomicUsize,
    has_exclusive_reservation: AtomicBool,
}

impl Account {
    pub(super) fn new(budget: Arc<MemoryBudget>, share: Share) -> Self {
        Self {
            budget,
            share,
            share_bytes: AtomicUsize::new(0),
            pool_bytes: AtomicUsize::new(0),
            has_exclusive_reservation: AtomicBool::new(false),
        }
    }

    /// The budget that the account belongs to.
    pub fn budget(&self) -> &Arc<MemoryBudget> {
        &self.budget
    }

    /// Returns the sum of the account's reservations.
    pub fn get_reserved_bytes(&self) -> usize {
        self.share_bytes.load(Relaxed) + self.pool_bytes.load(Relaxed)
    }

    /// Creates a reservation of zero bytes.
    pub fn create_reservation(self: &Arc<Self>) -> Reservation {
        Reservation {
            account: self.clone(),
            byte_count: 0,
            is_exclusive: false,
        }
    }

    /// Reserves `byte_count` bytes, or returns `None` if they are not available at `priority`.
    pub fn try_reserve(self: &Arc<Self>, byte_count: usize, priority: Priority) -> Option<Reservation> {
        let mut reservation = self.create_reservation();
        reservation.try_grow(byte_count, priority).then_some(reservation)
    }

    /// Reserves `byte_count` bytes even if they are not available. See [`Reservation::resize`].
    pub fn force_reserve(self: &Arc<Self>, byte_count: usize) -> Reservation {
        let mut reservation = self.create_reservation();
        reservation.resize(byte_count);
        reservation
    }

    pub(super) fn get_share_capacity(&self, state: &BudgetState) -> usize {
        match self.share {
            Share::Destination => state.layout.destination_share_bytes,
            Share::Spare => MIN_SHARE_BYTES,
            Share::Connections => state.layout.connection_share_bytes,
            Share::None => 0,
        }
    }

    fn get_free_share_bytes(&self, state: &BudgetState) -> usize {
        let free_bytes = self
            .get_share_capacity(state)
            .saturating_sub(self.share_bytes.load(Relaxed));
        let total_limit_bytes = match self.share {
            Share::Destination => state.layout.total_share_bytes,
            Share::Spare => state.layout.total_share_bytes / 4,
            Share::Connections | Share::None => return free_bytes,
        };
        free_bytes.min(total_limit_bytes.saturating_sub(state.used_share_bytes))
    }

    pub(super) fn get_available_bytes(&self, state: &BudgetState, priority: Priority) -> usize {
        let layout = &state.layout;
        let held_bytes = self.pool_bytes.load(Relaxed);
        let (limit_bytes, kept_free_bytes) = match priority {
            Priority::Bulk => (layout.ordinary_bytes, 3 * held_bytes),
            Priority::Normal => (layout.ordinary_bytes, held_bytes),
            Priority::Connection => (layout.ordinary_bytes, 0),
            Priority::Small => (layout.completion_limit_bytes, held_bytes),
            Priority::Completion => (layout.completion_limit_bytes, 0),
            Priority::Exclusive => (layout.pool_bytes, 0),
        };
        self.get_free_share_bytes(state) + limit_bytes.saturating_sub(state.used_pool_bytes + kept_free_bytes)
    }

    fn add_bytes(&self, state: &mut BudgetState, byte_count: usize) {
        let share_bytes = byte_count.min(self.get_free_share_bytes(state));
        let pool_bytes = byte_count - share_bytes;
        update_counter(&self.share_bytes, |bytes| bytes + share_bytes);
        update_counter(&self.pool_bytes, |bytes| bytes + pool_bytes);
        state.used_pool_bytes += pool_bytes;
        if self.share != Share::Connections {
            state.used_share_bytes += share_bytes;
        }
    }

    fn remove_bytes(&self, state: &mut BudgetState, byte_count: usize) {
        let pool_bytes = byte_count.min(self.pool_bytes.load(Relaxed));
        let share_bytes = byte_count - pool_bytes;
        update_counter(&self.share_bytes, |bytes| bytes - share_bytes);
        update_counter(&self.pool_bytes, |bytes| bytes - pool_bytes);
        state.used_pool_bytes -= pool_bytes;
        if self.share != Share::Connections {
            state.used_share_bytes -= share_bytes;
        }
        self.budget.wake_waiters(state);
    }
}

/// The caller holds the budget's lock, so no atomic read-modify-write is needed.
fn update_counter(counter: &AtomicUsize, update: impl FnOnce(usize) -> usize) {
    counter.store(update(counter.load(Relaxed)), Relaxed);
}

/// Bytes that count against an [`Account`] until they are dropped.
pub struct Reservation {
    account: Arc<Account>,
    byte_count: usize,
    is_exclusive: bool,
}

impl Reservation {
    /// The number of reserved bytes.
    pub fn byte_count(&self) -> usize {
        self.byte_count
    }

    /// Adds `byte_count` bytes. Returns false, and adds none, if they are not available at `priority`.
    pub fn try_grow(&mut self, byte_count: usize, priority: Priority) -> bool {
        let account = &*self.account;
        let mut state = account.budget.state.lock();
        if byte_count > account.get_available_bytes(&state, priority) {
            return false;
        }
        if priority == Priority::Exclusive && !self.is_exclusive {
            if account.has_exclusive_reservation.swap(true, Relaxed) {
                return false;
            }
            self.is_exclusive = true;
        }
        account.add_bytes(&mut state, byte_count);
        self.byte_count += byte_count;
        true
    }

    /// Sets the size even if the bytes are not available. It is for memory that is already allocated, and whose
    /// amount is bounded by something that was reserved before. Later reservations wait until it is released.
    pub fn resize(&mut self, byte_count: usize) {
        if byte_count != self.byte_count {
            let account = &*self.account;
            set_size(
                account,
                &mut account.budget.state.lock(),
                self.byte_count,
                byte_count,
            );
            self.byte_count = byte_count;
        }
    }

    pub(super) fn resize_locked(&mut self, state: &mut BudgetState, byte_count: usize) {
        set_size(&self.account, state, self.byte_count, byte_count);
        self.byte_count = byte_count;
    }

    /// Moves up to `byte_count` bytes to a new reservation.
    pub fn split_off(&mut self, byte_count: usize) -> Self {
        let mut part = self.account.create_reservation();
        part.byte_count = byte_count.min(self.byte_count);
        self.byte_count -= part.byte_count;
        part
    }

    /// Like [`Self::resize`], but takes additional bytes from `source` first, which has the same account.
    pub(super) fn resize_from(&mut self, source: &mut Self, byte_count: usize) {
        let moved_bytes = byte_count.saturating_sub(self.byte_count).min(source.byte_count);
        source.byte_count -= moved_bytes;
        self.byte_count += moved_bytes;
        self.resize(byte_count);
    }
}

fn set_size(account: &Account, state: &mut BudgetState, old_bytes: usize, new_bytes: usize) {
    if new_bytes < old_bytes {
        account.remove_bytes(state, old_bytes - new_bytes);
    } else {
        account.add_bytes(state, new_bytes - old_bytes);
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        if self.byte_count == 0 && !self.is_exclusive {
            return;
        }
        let account = &*self.account;
        let mut state = account.budget.state.lock();
        if self.is_exclusive {
            account.has_exclusive_reservation.store(false, Relaxed);
        }
        account.remove_bytes(&mut state, self.byte_count);
    }
}
