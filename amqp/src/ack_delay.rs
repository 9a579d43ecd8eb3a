//! Rate-limits the writes that contain only acks. Each write wakes the broker's threads and its journal,
//! whether it has one ack or a hundred.

use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use tokio::time::{Instant, Sleep, sleep_until};

/// The minimum interval between a write with acks and a write that has only acks.
pub const ACK_DELAY: Duration = Duration::from_millis(5);

pub struct AckDelayTimer {
    deadline: Instant,
    /// Reset only when an ack has to wait, so that an isolated ack registers no timer.
    timer: Pin<Box<Sleep>>,
}

impl AckDelayTimer {
    /// Creates a timer that has already elapsed.
    pub fn new() -> Self {
        let now = Instant::now();
        Self {
            deadline: now,
            timer: Box::pin(sleep_until(now)),
        }
    }

    /// Starts the delay. Call it whenever acks are written.
    pub fn restart(&mut self) {
        self.deadline = Instant::now() + ACK_DELAY;
    }

    pub fn poll_elapsed(&mut self, cx: &mut Context) -> Poll<()> {
        if Instant::now() < self.deadline {
            if self.timer.deadline() != self.deadline {
                self.timer.as_mut().reset(self.deadline);
            }
            ready!(self.timer.as_mut().poll(cx));
        }
        Poll::Ready(())
    }
}

#[cfg(test)]
mod tests {
    use std::future::poll_fn;

    use futures::FutureExt;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn ack_is_delayed_only_shortly_after_previous_ack() {
        let mut timer = AckDelayTimer::new();
        let start = Instant::now();
        assert!(poll_fn(|cx| timer.poll_elapsed(cx)).now_or_never().is_some());

        timer.restart();
        poll_fn(|cx| timer.poll_elapsed(cx)).await;

        assert!(start.elapsed() >= ACK_DELAY);
        assert!(poll_fn(|cx| timer.poll_elapsed(cx)).now_or_never().is_some());
    }
}
