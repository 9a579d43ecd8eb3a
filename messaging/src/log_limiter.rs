//! Rate limiting for recurring log lines.
//!
//! Every occurrence is accounted for: it is either logged, or counted in the field `suppressed` of a summary line.
//! The summary is written when the interval ends or the limiter is dropped, so it needs no further occurrence.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::{Instant, sleep_until};

const LOG_INTERVAL: Duration = Duration::from_secs(10);

/// Limits one log line of one destination to one in every [`LOG_INTERVAL`].
pub struct LogRateLimiter(Arc<Mutex<State>>);

struct State {
    destination: String,
    line: &'static str,
    interval_end: Option<Instant>,
    suppressed_count: u64,
}

impl LogRateLimiter {
    /// Creates a limiter for the log line whose message is `line`.
    pub fn new(destination: &str, line: &'static str) -> Self {
        Self(Arc::new(Mutex::new(State {
            destination: destination.to_owned(),
            line,
            interval_end: None,
            suppressed_count: 0,
        })))
    }

    /// Returns true if the line should be logged now, which starts an interval. Otherwise counts it as suppressed.
    pub fn should_log(&self) -> bool {
        let now = Instant::now();
        let mut state = self.0.lock();
        let Some(interval_end) = state.interval_end.filter(|&end| now < end) else {
            state.log_summary();
            state.interval_end = Some(now + LOG_INTERVAL);
            return true;
        };
        state.suppressed_count += 1;
        if state.suppressed_count == 1 {
            let state = Arc::downgrade(&self.0);
            tokio::spawn(async move {
                sleep_until(interval_end).await;
                if let Some(state) = state.upgrade() {
                    state.lock().log_summary();
                }
            });
        }
        false
    }
}

impl State {
    fn log_summary(&mut self) {
        let suppressed = std::mem::take(&mut self.suppressed_count);
        if suppressed > 0 {
            tracing::warn!(
                destination = self.destination,
                line = self.line,
                suppressed,
                "repeated log lines were suppressed"
            );
        }
    }
}

impl Drop for State {
    fn drop(&mut self) {
        self.log_summary();
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::sleep;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn suppressed_count_is_flushed_at_end_of_interval_without_further_occurrence() {
        let limiter = LogRateLimiter::new("orders", "push failed");
        for _ in 0..2 {
            assert_eq!(
                [(); 4].map(|()| limiter.should_log()),
                [true, false, false, false]
            );
            sleep(LOG_INTERVAL / 2).await;
            assert_eq!(limiter.0.lock().suppressed_count, 3);
            sleep(LOG_INTERVAL).await;
            assert_eq!(limiter.0.lock().suppressed_count, 0);
        }
    }
}
