//! A deadline that remembers which setting it comes from, so that a timeout error can name it.

use std::fmt;
use std::time::Duration;

use tokio::time::Instant;

use crate::limits::DEFAULT_SEND_TIMEOUT;

/// Displays as the timeout and its setting, for example `5s (pool.acquireTimeout)`.
#[derive(Clone, Copy, Debug)]
pub struct Deadline {
    instant: Instant,
    timeout: Duration,
    setting: &'static str,
}

impl Deadline {
    /// Creates a deadline `timeout` from now. `setting` is the name under which users change `timeout`.
    pub fn after(timeout: Duration, setting: &'static str) -> Self {
        Self {
            instant: Instant::now() + timeout,
            timeout,
            setting,
        }
    }

    /// Creates the deadline of a send or request from its `timeout` parameter.
    pub fn for_send(timeout: Duration) -> Self {
        Self::after(timeout, "timeout")
    }

    /// Creates the deadline of an operation whose timeout cannot be configured, such as a commit or reply.
    pub fn fixed() -> Self {
        Self::after(DEFAULT_SEND_TIMEOUT, "a fixed limit")
    }

    pub fn instant(self) -> Instant {
        self.instant
    }

    /// Returns whichever deadline is earlier.
    pub fn min(self, other: Self) -> Self {
        if other.instant < self.instant { other } else { self }
    }
}

impl fmt::Display for Deadline {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(
            formatter,
            "{} ({})",
            humantime::format_duration(self.timeout),
            self.setting
        )
    }
}
