//! Logs why a listener is paused. No line contains the body of a response, which may hold the data of a message.

use std::time::Duration;

use humantime::format_rfc3339_seconds;
use tokio::time::Instant;

use super::state_machine::{LONG_PAUSE_THRESHOLD, Pause, PauseReason};
use super::status::to_system_time;

const LOG_INTERVAL: Duration = Duration::from_secs(30);

/// Logs a pause once it has lasted, again every [`LOG_INTERVAL`], and its end.
#[derive(Default)]
pub struct PauseLog {
    /// The start of the pause that was last logged, and the time of its next line.
    logged_pause: Option<(Instant, Instant)>,
}

impl PauseLog {
    pub fn update(&mut self, destination: &str, pause: Option<&Pause>, now: Instant) {
        let Some(pause) = pause else {
            if self.logged_pause.take().is_some() {
                tracing::info!(destination, "listener resumed");
            }
            return;
        };
        let next_line_at = match self.logged_pause {
            Some((since, next_line_at)) if since == pause.since => next_line_at,
            _ if pause.reason == PauseReason::DeadLetters => pause.since,
            _ => pause.since + LONG_PAUSE_THRESHOLD,
        };
        if now < next_line_at {
            return;
        }
        self.logged_pause = Some((pause.since, now + LOG_INTERVAL));
        let summary = match pause.reason {
            PauseReason::Unreachable | PauseReason::NotReady => "the app is not ready",
            PauseReason::DeadLetters => "messages are dead-lettered, and the handler has never returned 2xx",
        };
        let format_time = |time| format_rfc3339_seconds(to_system_time(time)).to_string();
        tracing::warn!(
            destination,
            reason = pause.reason.as_str(),
            reachable = pause.reason != PauseReason::Unreachable,
            status = pause.last_failure.status(),
            error = pause.last_failure.cause,
            since = format_time(pause.since),
            until = pause.until.map(format_time),
            "listener paused: {summary}"
        );
    }
}
