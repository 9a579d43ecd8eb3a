//! The state of a listener, as status APIs report it.

use std::sync::LazyLock;
use std::time::SystemTime;

use tokio::time::Instant;

use super::failure::HandlerFailure;
use super::state_machine::{Pause, PauseReason};

/// Whether a listener delivers messages.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ListenerState {
    /// It delivers messages.
    Running,
    /// It waits for the application, as [`ListenerStatus::pause`] describes.
    Paused,
    /// It was stopped, or the client is draining.
    Stopped,
}

impl ListenerState {
    /// Returns the value that applications see.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Running => "running",
            Self::Paused => "paused",
            Self::Stopped => "stopped",
        }
    }
}

/// A snapshot of one push listener.
#[derive(Clone, Debug)]
pub struct ListenerStatus {
    /// The source's name in the Endpoint.
    pub name: String,
    /// The handler's URL.
    pub url: String,
    /// Whether it delivers messages.
    pub state: ListenerState,
    /// Whether its link is attached.
    pub attached: bool,
    /// The recent peak of concurrent handler calls.
    pub concurrency: usize,
    /// The number of running handler calls.
    pub active: usize,
    /// Why it is not attached.
    pub error: Option<String>,
    /// Why it is paused.
    pub pause: Option<PauseStatus>,
}

/// Why a listener is paused.
#[derive(Clone, Debug)]
pub struct PauseStatus {
    /// The kind of pause.
    pub reason: PauseReason,
    /// The last failed call.
    pub last_failure: HandlerFailure,
    /// When the pause began.
    pub since: SystemTime,
    /// The time before which no call starts, if a route grace or a `Retry-After` sets one.
    pub until: Option<SystemTime>,
}

impl From<&Pause> for PauseStatus {
    fn from(pause: &Pause) -> Self {
        Self {
            reason: pause.reason,
            last_failure: HandlerFailure::clone(&pause.last_failure),
            since: to_system_time(pause.since),
            until: pause.until.map(to_system_time),
        }
    }
}

/// Converts `time` relative to a fixed origin, so that repeated conversions agree.
pub fn to_system_time(time: Instant) -> SystemTime {
    static ORIGIN: LazyLock<(Instant, SystemTime)> = LazyLock::new(|| (Instant::now(), SystemTime::now()));
    let (origin, system_origin) = *ORIGIN;
    system_origin + time.duration_since(origin) - origin.duration_since(time)
}
