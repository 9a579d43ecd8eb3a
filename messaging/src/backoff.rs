//! Exponential retry delays: jittered for reconnects and probes, exact for message redelivery.

use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};

/// An endless sequence of delays that double up to a maximum. Each delay is randomized within the upper half
/// of its range, so that many sidecars do not retry at the same time.
pub struct Backoff {
    builder: ExponentialBuilder,
    delays: ExponentialBackoff,
    max_delay: Duration,
}

impl Backoff {
    /// Creates a sequence whose first delay is at most `initial_delay`, and in which none exceeds `max_delay`.
    pub fn new(initial_delay: Duration, max_delay: Duration) -> Self {
        // backon's jitter adds up to 100% to each delay, so the bounds are halved.
        let builder = ExponentialBuilder::new()
            .with_min_delay(initial_delay / 2)
            .with_max_delay(max_delay / 2)
            .with_jitter()
            .without_max_times();
        Self {
            builder,
            delays: builder.build(),
            max_delay,
        }
    }

    /// Creates the backoff for retrying an operation on a broker.
    pub fn for_broker() -> Self {
        Self::new(Duration::from_millis(200), Duration::from_secs(2))
    }

    /// Returns the delay before the next attempt.
    pub fn next_delay(&mut self) -> Duration {
        self.delays.next().unwrap_or(self.max_delay)
    }

    /// Sleeps for the next delay.
    pub async fn wait(&mut self) {
        tokio::time::sleep(self.next_delay()).await;
    }

    /// Restarts the sequence after a success.
    pub fn reset(&mut self) {
        self.delays = self.builder.build();
    }
}

/// Returns `initial_delay` doubled for each failure after the first, and at most `max_delay`.
pub fn exponential_delay(initial_delay: Duration, max_delay: Duration, failure_count: u32) -> Duration {
    let factor = 2u32.saturating_pow(failure_count.saturating_sub(1));
    initial_delay.saturating_mul(factor).min(max_delay)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn exponential_delay_doubles_up_to_maximum() {
        let seconds = [1, 2, 3, 7, u32::MAX].map(|failure_count| {
            exponential_delay(Duration::from_secs(1), Duration::from_secs(60), failure_count).as_secs()
        });
        assert_eq!(seconds, [1, 2, 4, 60, 60]);
    }

    #[test]
    fn backoff_stays_within_bounds_and_restarts_after_reset() {
        let mut backoff = Backoff::new(Duration::from_secs(1), Duration::from_secs(8));
        for _ in 0..2 {
            for upper_bound in [1.0, 2.0, 4.0, 8.0, 8.0, 8.0] {
                let seconds = backoff.next_delay().as_secs_f64();
                assert!(
                    (upper_bound / 2.0..=upper_bound).contains(&seconds),
                    "{seconds} for {upper_bound}"
                );
            }
            backoff.reset();
        }
    }
}
