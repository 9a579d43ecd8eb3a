//! Decides whether a drain that returned no message proves that the queue is empty.
//!
//! Affected: Artemis 2.40 to at least 2.58. It completes a drain without a message while the session window is
//! closed or its output is backed up. After a drain that returned messages it may also send a second, late
//! completion, which ends the next drain early. The checks cost at most a few extra drains, so they run on every
//! broker.

use std::time::Duration;

use tokio::time::Instant;

/// How often an inconclusive drain is repeated. On a busy connection, every drain may be inconclusive.
pub const MAX_DRAIN_RETRIES: u8 = 4;
/// The time to wait for a late completion after a drain that returned messages.
const LATE_COMPLETION_TIMEOUT: Duration = Duration::from_millis(100);

/// The drains of one consumer. They are numbered from 1.
#[derive(Default)]
pub struct DrainTracker {
    state: DrainState,
    started_count: u64,
    /// When the previous drain completed, if it returned messages.
    nonempty_completion: Option<Instant>,
    /// The number of consecutive drains that were empty and inconclusive.
    inconclusive_drain_count: u8,
    /// The number of the last drain that proved the queue empty.
    last_empty_number: u64,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum DrainState {
    #[default]
    Idle,
    Draining {
        received_any: bool,
    },
}

impl DrainTracker {
    pub fn is_draining(&self) -> bool {
        self.state != DrainState::Idle
    }

    pub fn next_number(&self) -> u64 {
        self.started_count + 1
    }

    /// Returns true if the drain `number` or a later one proved the queue empty.
    pub fn is_empty_since(&self, number: u64) -> bool {
        self.last_empty_number >= number
    }

    /// Returns true unless a late completion of the previous drain may still arrive.
    pub fn can_start(&self, now: Instant) -> bool {
        self.nonempty_completion
            .is_none_or(|completion| now.duration_since(completion) >= LATE_COMPLETION_TIMEOUT)
    }

    pub fn start(&mut self) {
        self.started_count += 1;
        self.state = DrainState::Draining { received_any: false };
    }

    /// Forgets the drain in progress, because its link is detached.
    pub fn cancel(&mut self) {
        self.state = DrainState::Idle;
    }

    pub fn record_arrival(&mut self) {
        if let DrainState::Draining { received_any } = &mut self.state {
            *received_any = true;
        }
    }

    /// Ends the drain in progress. `is_inconclusive` is whether flow control may have held messages back.
    pub fn complete(&mut self, is_inconclusive: bool, now: Instant) {
        let received_any = std::mem::take(&mut self.state) == DrainState::Draining { received_any: true };
        let follows_nonempty_drain = self.nonempty_completion.is_some();
        self.nonempty_completion = received_any.then_some(now);
        if !received_any && is_inconclusive && self.inconclusive_drain_count < MAX_DRAIN_RETRIES {
            self.inconclusive_drain_count += 1;
            return;
        }
        self.inconclusive_drain_count = 0;
        if !received_any && !follows_nonempty_drain {
            self.last_empty_number = self.started_count;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Runs empty drains until one proves the queue empty, and returns how many that took.
    fn count_drains_until_empty(tracker: &mut DrainTracker, is_inconclusive: bool) -> u64 {
        let first_number = tracker.next_number();
        while !tracker.is_empty_since(first_number) {
            tracker.start();
            tracker.complete(is_inconclusive, Instant::now());
        }
        tracker.next_number() - first_number
    }

    #[test]
    fn inconclusive_drain_is_repeated_up_to_retry_limit() {
        let mut tracker = DrainTracker::default();
        assert_eq!(count_drains_until_empty(&mut tracker, false), 1);
        assert_eq!(
            count_drains_until_empty(&mut tracker, true),
            u64::from(MAX_DRAIN_RETRIES) + 1
        );
    }

    #[test]
    fn drain_after_nonempty_drain_is_delayed_and_proves_nothing() {
        let mut tracker = DrainTracker::default();
        let now = Instant::now();
        tracker.start();
        tracker.record_arrival();
        tracker.complete(false, now);
        assert!(!tracker.can_start(now));
        assert!(tracker.can_start(now + LATE_COMPLETION_TIMEOUT));
        assert_eq!(count_drains_until_empty(&mut tracker, false), 2);
    }
}
