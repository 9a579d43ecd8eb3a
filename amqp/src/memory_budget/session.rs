//! The memory of one session: its incoming window, and the messages that arrived through it.
//!
//! Link credit counts messages, whose sizes are not known in advance, so a session bounds bytes with its window.
//! Every frame that the window allows is reserved at its maximum size before the window is announced, and a frame
//! that arrives moves its bytes from that reservation to its message.
//!
//! A window cannot be withdrawn, and an idle session keeps it. So the part of all windows that exceeds their
//! sessions' shares is limited to a third of the pool's ordinary part.

use std::sync::Arc;

use bytes::Bytes;
use futures::task::AtomicWaker;

use super::{Account, BudgetState, MemoryBudget, Priority, Reservation, Share};
use crate::frame::ANNOUNCED_FRAME_BYTES;
use crate::guarded_bytes::bytes_with_guard;

/// The allocations that accompany the payload of a message.
const MESSAGE_OVERHEAD_BYTES: usize = 192;

/// One session's part of a [`MemoryBudget`].
pub struct SessionBudget {
    id: u64,
    account: Arc<Account>,
    window: Reservation,
    /// This session's part of `BudgetState::excess_window_bytes`.
    excess_window_bytes: usize,
    state: WindowState,
    driver_waker: Arc<AtomicWaker>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum WindowState {
    Open,
    /// Closed until memory is released.
    Blocked,
    /// In the completion queue until its partial message is complete.
    Queued,
}

impl SessionBudget {
    pub fn new(budget: &Arc<MemoryBudget>, driver_waker: &Arc<AtomicWaker>) -> Self {
        let account = budget.create_account(Share::Destination);
        let mut state = budget.state.lock();
        state.last_session_id += 1;
        Self {
            id: state.last_session_id,
            window: account.create_reservation(),
            account,
            excess_window_bytes: 0,
            state: WindowState::Open,
            driver_waker: driver_waker.clone(),
        }
    }

    pub fn account(&self) -> &Arc<Account> {
        &self.account
    }

    /// Gives the session a [`Share::Spare`], unless it has already reserved a window.
    pub fn use_spare_share(&mut self) {
        if self.account.get_reserved_bytes() == 0 {
            self.account = self.account.budget.create_account(Share::Spare);
            self.window = self.account.create_reservation();
        }
    }

    pub fn max_message_bytes(&self) -> usize {
        self.account.budget.limits.max_message_bytes
    }

    /// Returns true if the window stays closed until memory is released, and the session holds some itself.
    pub fn is_backpressured(&self) -> bool {
        self.state == WindowState::Blocked && self.account.get_reserved_bytes() > 0
    }

    pub fn is_in_completion_queue(&self) -> bool {
        self.state == WindowState::Queued
    }

    /// Reserves a window of up to `target_frames`, and returns its size, which is at least `current_frames`. A
    /// window that fits in the session's share may be larger than the target. `partial_bytes` is the size of the
    /// session's incomplete messages.
    pub fn reserve_window(&mut self, current_frames: u32, target_frames: u32, partial_bytes: usize) -> u32 {
        let budget = self.account.budget.clone();
        let state = &mut *budget.state.lock();
        let share_bytes = self.account.get_share_capacity(state);
        let share_frames = to_frames(share_bytes).max(1);
        state.excess_window_bytes -= self.excess_window_bytes;
        let excess_frames =
            to_frames((state.layout.ordinary_bytes / 3).saturating_sub(state.excess_window_bytes) / 2);
        let target_frames = target_frames.clamp(share_frames, share_frames.saturating_add(excess_frames));
        let mut frames = target_frames.min(self.get_available_frames(state, Priority::Normal));

        if frames < share_frames && partial_bytes > 0 {
            let complete_bytes = self
                .account
                .get_reserved_bytes()
                .saturating_sub(partial_bytes + self.window.byte_count());
            // A session that holds complete messages can make room by dropping them.
            if self.state != WindowState::Queued && complete_bytes < share_bytes {
                self.state = WindowState::Queued;
                state.completion_queue.push_back(self.id);
            }
            // What is left of this window after the message fits in the share, and so frees the reserve.
            if state.completion_queue.front() == Some(&self.id) {
                frames = share_frames.min(self.get_available_frames(state, Priority::Completion));
            }
        }

        let frames = frames.max(current_frames);
        self.window.resize_locked(state, to_bytes(frames));
        self.excess_window_bytes = to_bytes(frames.saturating_sub(share_frames));
        state.excess_window_bytes += self.excess_window_bytes;
        if self.state != WindowState::Queued {
            self.state = if frames == 0 {
                WindowState::Blocked
            } else {
                WindowState::Open
            };
        }
        let is_own_driver = |waker| Arc::ptr_eq(waker, &self.driver_waker);
        if frames == 0 && !state.blocked_drivers.iter().any(is_own_driver) {
            state.blocked_drivers.push(self.driver_waker.clone());
        }
        frames
    }

    fn get_available_frames(&self, state: &BudgetState, priority: Priority) -> u32 {
        to_frames(self.window.byte_count() + self.account.get_available_bytes(state, priority))
    }

    /// Lets the next session use the completion reserve.
    pub fn leave_completion_queue(&mut self) {
        if self.state == WindowState::Queued {
            self.state = WindowState::Open;
            let budget = &self.account.budget;
            let mut state = budget.state.lock();
            state.completion_queue.retain(|&id| id != self.id);
            budget.wake_waiters(&mut state);
        }
    }

    /// Releases the window of a session that buffers no more frames.
    pub fn release_window(&mut self) {
        self.leave_completion_queue();
        self.state = WindowState::Open;
        self.window.resize(0);
        self.account.budget.state.lock().excess_window_bytes -= std::mem::take(&mut self.excess_window_bytes);
    }

    /// Makes `reservation` cover a message of which `byte_count` bytes are buffered.
    pub fn resize_message(&mut self, reservation: &mut Reservation, byte_count: usize) {
        reservation.resize_from(&mut self.window, byte_count + MESSAGE_OVERHEAD_BYTES);
    }

    /// Ties `reservation` to `payload`, which then counts until its last slice is dropped.
    pub fn complete_message(&mut self, reservation: Reservation, mut payload: Vec<u8>) -> Bytes {
        self.leave_completion_queue();
        payload.shrink_to_fit();
        bytes_with_guard(payload, reservation)
    }
}

impl Drop for SessionBudget {
    fn drop(&mut self) {
        self.release_window();
    }
}

fn to_frames(byte_count: usize) -> u32 {
    u32::try_from(byte_count / ANNOUNCED_FRAME_BYTES).unwrap_or(u32::MAX)
}

fn to_bytes(frames: u32) -> usize {
    frames as usize * ANNOUNCED_FRAME_BYTES
}
