//! What the responses so far show about the handler's URL: the route grace, and the limit on the dead letters of a
//! route that has never worked.

use std::time::Duration;

use tokio::time::Instant;

/// The number of dead letters before the first pause. It doubles after each pause.
const INITIAL_DEAD_LETTER_LIMIT: u64 = 10;

#[derive(Clone, Default)]
pub struct RouteHealth {
    success_count: u64,
    /// The time of the first wrong-route response since the last success.
    grace_start: Option<Instant>,
    /// The number of dead letters since the last pause.
    dead_letter_count: u64,
    pause_count: u32,
}

impl RouteHealth {
    /// The number of 2xx responses.
    pub fn success_count(&self) -> u64 {
        self.success_count
    }

    pub fn record_success(&mut self) {
        self.success_count += 1;
        self.grace_start = None;
    }

    /// Records a wrong-route response, and returns true if it is within the route grace.
    pub fn record_wrong_route(&mut self, grace: Duration, now: Instant) -> bool {
        now - *self.grace_start.get_or_insert(now) < grace
    }

    /// Records a dead letter, and returns true if the listener must pause.
    pub fn record_dead_letter(&mut self) -> bool {
        if self.success_count > 0 {
            return false;
        }
        self.dead_letter_count += 1;
        if self.dead_letter_count
            < INITIAL_DEAD_LETTER_LIMIT.saturating_mul(2u64.saturating_pow(self.pause_count))
        {
            return false;
        }
        self.dead_letter_count = 0;
        self.pause_count += 1;
        true
    }
}
