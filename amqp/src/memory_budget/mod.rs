//! The one budget for everything that callers and brokers can make the process hold.
//!
//! Memory is reserved by an [`Account`], usually one for each destination and direction. An account first uses its
//! [`Share`], which no other account can take, and then the common pool. The request's [`Priority`] decides how
//! much of the pool it may use:
//!
//! ```text
//! | shares | pool: ordinary part | completion reserve | upload reserve |
//! ```
//!
//! Invariants:
//! - No account can take the whole ordinary part, because each must leave as much free as it holds.
//! - Partial messages cannot deadlock the pool, because one at a time may use the completion reserve.
//! - Received messages never use the upload reserve, so an application that holds them can still send.

mod account;
mod session;
#[cfg(test)]
mod tests;

use std::collections::VecDeque;
use std::sync::Arc;

use futures::task::AtomicWaker;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::sync::futures::Notified;

pub use self::account::{Account, Reservation};
pub use self::session::SessionBudget;

const MAX_SHARE_BYTES: usize = 1024 * 1024;
/// One frame of a session window, and a small message beside it.
const MIN_SHARE_BYTES: usize = 48 * 1024;

/// The size of a [`MemoryBudget`], in bytes.
#[derive(Clone, Copy, Debug)]
pub struct MemoryLimits {
    /// The sum of all reservations. It must be at least five times `max_message_bytes`.
    pub total_bytes: usize,
    /// A larger message is truncated and marked as oversize.
    pub max_message_bytes: usize,
}

/// The memory that an account can use however full the pool is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Share {
    /// An equal share for each of the accounts that [`MemoryBudget::set_share_count`] counts.
    Destination,
    /// The minimum share, as long as a quarter of all shares lasts. For accounts that are created on demand.
    Spare,
    /// One of the two larger shares, for the application's connections and for its streams.
    Connections,
    /// None.
    None,
}

/// How much of the pool a reservation may use.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Priority {
    /// The ordinary part, of which the account leaves three times as much free as it holds.
    Bulk,
    /// The ordinary part, of which the account leaves as much free as it holds.
    Normal,
    /// All of the ordinary part.
    Connection,
    /// Like `Normal`, and also the completion reserve. For small reservations that are released soon.
    Small,
    /// Everything but the upload reserve. For one partial message at a time.
    Completion,
    /// The whole pool. An account has at most one reservation with this priority.
    Exclusive,
}

/// Limits the memory of all connections and requests that share it.
pub struct MemoryBudget {
    limits: MemoryLimits,
    state: Mutex<BudgetState>,
    released: Notify,
}

struct BudgetState {
    layout: Layout,
    /// The bytes in `Destination` and `Spare` shares.
    used_share_bytes: usize,
    used_pool_bytes: usize,
    /// The part of all session windows that exceeds their shares.
    excess_window_bytes: usize,
    /// The ids of the sessions that wait to complete a partial message. The first may use the completion reserve.
    completion_queue: VecDeque<u64>,
    last_session_id: u64,
    /// The drivers of sessions whose window is closed for lack of memory.
    blocked_drivers: Vec<Arc<AtomicWaker>>,
    has_waiters: bool,
}

/// The sizes of the budget's parts.
#[derive(Clone, Copy)]
struct Layout {
    destination_share_bytes: usize,
    total_share_bytes: usize,
    connection_share_bytes: usize,
    pool_bytes: usize,
    /// The ordinary part and the completion reserve.
    completion_limit_bytes: usize,
    ordinary_bytes: usize,
}

impl Layout {
    fn new(limits: MemoryLimits, share_count: usize) -> Self {
        let total_bytes = limits.total_bytes;
        let destination_share_bytes =
            (total_bytes / 16 * 3 / 4 / share_count.max(1)).clamp(MIN_SHARE_BYTES, MAX_SHARE_BYTES);
        let total_share_bytes = (destination_share_bytes * share_count * 4 / 3).max(total_bytes / 16);
        let connection_share_bytes = total_bytes / 32;
        let pool_bytes = total_bytes.saturating_sub(total_share_bytes + 2 * connection_share_bytes);
        // A batch needs its body, a decoded copy of it, and its items.
        let upload_reserve_bytes = 2 * limits.max_message_bytes + total_bytes / 32;
        let completion_limit_bytes = pool_bytes.saturating_sub(upload_reserve_bytes);
        let completion_reserve_bytes = limits.max_message_bytes + total_bytes / 64;
        Self {
            destination_share_bytes,
            total_share_bytes,
            connection_share_bytes,
            pool_bytes,
            completion_limit_bytes,
            ordinary_bytes: completion_limit_bytes.saturating_sub(completion_reserve_bytes),
        }
    }
}

impl MemoryBudget {
    /// Creates an empty budget.
    pub fn new(limits: MemoryLimits) -> Arc<Self> {
        Arc::new(Self {
            limits,
            state: Mutex::new(BudgetState {
                layout: Layout::new(limits, 1),
                used_share_bytes: 0,
                used_pool_bytes: 0,
                excess_window_bytes: 0,
                completion_queue: VecDeque::new(),
                last_session_id: 0,
                blocked_drivers: Vec::new(),
                has_waiters: false,
            }),
            released: Notify::new(),
        })
    }

    /// The limits that the budget was created with.
    pub fn limits(&self) -> MemoryLimits {
        self.limits
    }

    /// Returns the most accounts that can each have a [`Share::Destination`], beside the reserves and an ordinary
    /// part of an eighth of the budget.
    pub fn get_max_share_count(&self) -> usize {
        let layout = Layout::new(self.limits, 0);
        let spare_bytes = layout.ordinary_bytes.saturating_sub(self.limits.total_bytes / 8);
        (layout.total_share_bytes + spare_bytes) * 3 / 4 / MIN_SHARE_BYTES
    }

    /// Divides the shares among `share_count` accounts. Existing reservations are not affected.
    pub fn set_share_count(&self, share_count: usize) {
        let mut state = self.state.lock();
        state.layout = Layout::new(self.limits, share_count);
        self.wake_waiters(&mut state);
    }

    /// Returns the size of a [`Share::Destination`].
    pub fn get_share_bytes(&self) -> usize {
        self.state.lock().layout.destination_share_bytes
    }

    /// Returns the size of the largest reservation that can be granted.
    pub fn get_pool_bytes(&self) -> usize {
        self.state.lock().layout.pool_bytes
    }

    /// Returns true if half of the pool's ordinary part is in use. Optional memory should then be freed.
    pub fn is_low(&self) -> bool {
        let state = self.state.lock();
        state.used_pool_bytes >= state.layout.ordinary_bytes / 2
    }

    /// Creates an account that holds nothing.
    pub fn create_account(self: &Arc<Self>, share: Share) -> Arc<Account> {
        Arc::new(Account::new(self.clone(), share))
    }

    /// Returns a future that completes when any memory is released after this call.
    pub fn wait_for_release(&self) -> Notified<'_> {
        let released = self.released.notified();
        self.state.lock().has_waiters = true;
        released
    }

    fn wake_waiters(&self, state: &mut BudgetState) {
        for driver_waker in state.blocked_drivers.drain(..) {
            driver_waker.wake();
        }
        if std::mem::take(&mut state.has_waiters) {
            self.released.notify_waiters();
        }
    }
}
