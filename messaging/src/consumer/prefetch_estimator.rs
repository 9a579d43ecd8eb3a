//! Estimates how many messages to prefetch: about as many as the application consumes in 100 ms.
//!
//! That keeps a fast consumer supplied while the broker processes new credit, which a replicated queue first writes
//! to disk. A slow or bursty consumer gets no prefetch, so it holds no messages that another replica could process.

use std::time::Duration;

use tokio::time::Instant;

const WINDOW: Duration = Duration::from_millis(50);
/// The estimate is reset if no window starts for this long.
const RESET_TIMEOUT: Duration = WINDOW.saturating_mul(4);
const MAX_PREFETCH_COUNT: usize = 1024;

pub struct PrefetchEstimator {
    window_start: Instant,
    current_window_count: usize,
    previous_window_count: usize,
    prefetch_count: usize,
}

impl PrefetchEstimator {
    pub fn new(now: Instant) -> Self {
        Self {
            window_start: now,
            current_window_count: 0,
            previous_window_count: 0,
            prefetch_count: 0,
        }
    }

    pub fn record_consumed(&mut self, count: usize, now: Instant) {
        self.advance_window(now);
        self.current_window_count += count;
    }

    pub fn get_prefetch_count(&mut self, now: Instant) -> usize {
        self.advance_window(now);
        self.prefetch_count
    }

    fn advance_window(&mut self, now: Instant) {
        let elapsed = now.duration_since(self.window_start);
        if elapsed >= RESET_TIMEOUT {
            *self = Self::new(now);
        } else if elapsed >= WINDOW {
            let sustained_count = self
                .current_window_count
                .min(self.previous_window_count)
                .saturating_sub(1);
            // The estimate at most halves. Otherwise one broker stall would lower it enough to cause the next.
            self.prefetch_count = (2 * sustained_count)
                .max(self.prefetch_count / 2)
                .min(MAX_PREFETCH_COUNT);
            self.previous_window_count = std::mem::take(&mut self.current_window_count);
            self.window_start = now;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Consumes 400 batches, and returns the estimator and the time of the last batch.
    fn consume_batches(batch_size: usize, interval: Duration) -> (PrefetchEstimator, Instant) {
        let start = Instant::now();
        let mut estimator = PrefetchEstimator::new(start);
        for index in 0..400 {
            estimator.record_consumed(batch_size, start + interval * index);
        }
        (estimator, start + interval * 399)
    }

    #[test]
    fn only_sustained_fast_consumption_enables_prefetch() {
        let cases = [
            (1, 1, 98),
            (100, 1, MAX_PREFETCH_COUNT),
            (1, 10, 8),
            (1, 60, 0),
            (100, 1000, 0),
        ];
        for (batch_size, interval_ms, expected) in cases {
            let (mut estimator, now) = consume_batches(batch_size, Duration::from_millis(interval_ms));
            assert_eq!(
                estimator.get_prefetch_count(now),
                expected,
                "{batch_size} every {interval_ms} ms"
            );
        }
    }

    #[test]
    fn short_pause_halves_estimate_and_long_pause_resets_it() {
        let (mut estimator, now) = consume_batches(100, Duration::from_millis(1));
        estimator.get_prefetch_count(now + WINDOW);
        assert_eq!(
            estimator.get_prefetch_count(now + WINDOW * 2),
            MAX_PREFETCH_COUNT / 2
        );
        assert_eq!(estimator.get_prefetch_count(now + WINDOW * 10), 0);
    }
}
