//! Decides whether the whole listener pauses, how it probes the application, and when it releases its messages.
//!
//! A *run* is a series of not-ready responses with no processed message between them. It counts different messages:
//!
//! | messages in the run | the listener |
//! |---|---|
//! | one | runs, unless every other message is ordered behind that one |
//! | two or more | is paused, but still tries each new message at once |
//! | the run's limit | is throttled: it probes with a message that it has, one call at a time and with backoff |
//!
//! A throttled listener would never get past failing messages at the head of its queue. At doubling intervals it
//! therefore *scans*: it doubles the limit until its next release. Releases keep a replica that is not ready from
//! withholding messages from the others.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::settings::Settings;
use crate::backoff::exponential_delay;
use crate::listener::failure::HandlerFailure;

pub const INITIAL_PROBE_DELAY: Duration = Duration::from_millis(50);
pub const MAX_PROBE_DELAY: Duration = Duration::from_secs(2);
/// A pause is reported as lasting, and releases its messages, after this long.
pub const LONG_PAUSE_THRESHOLD: Duration = Duration::from_secs(2);
/// No message is fetched for this long after a release, so that other replicas can take the released ones.
const REFETCH_DELAY: Duration = Duration::from_millis(500);
/// The interval between the releases of a listener that is paused and not throttled.
const RELEASE_INTERVAL: Duration = Duration::from_secs(10);
/// The limit of a run, unless `concurrency.max` is higher.
const MIN_RUN_LIMIT: usize = 16;
const INITIAL_SCAN_INTERVAL: Duration = Duration::from_secs(8);
/// The limit and the interval of scans double this many times.
const MAX_SCAN_DOUBLINGS: u32 = 4;

/// Why a listener is paused.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PauseReason {
    /// The application accepts no connection.
    Unreachable,
    /// The application gives not-ready responses, and processes no message.
    NotReady,
    /// The handler has never returned 2xx, and a run of messages was dead-lettered.
    DeadLetters,
}

impl PauseReason {
    /// Returns the value that applications and logs see.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Unreachable => "unreachable",
            Self::NotReady => "not_ready",
            Self::DeadLetters => "dead_letters",
        }
    }
}

/// The description of a pause.
#[derive(Clone)]
pub struct Pause {
    pub reason: PauseReason,
    pub since: Instant,
    /// The end of the route grace or of a `Retry-After`, before which no call starts.
    pub until: Option<Instant>,
    pub last_failure: Arc<HandlerFailure>,
}

#[derive(Clone, Default)]
pub struct PauseController {
    state: State,
    /// `None` while the listener runs.
    pause: Option<Pause>,
    /// The number of failed probes in this pause.
    probe_count: u32,
    /// No probe starts before this time.
    next_probe_at: Option<Instant>,
    release_at: Option<Instant>,
    last_run_id: u64,
}

#[derive(Clone, Default)]
enum State {
    #[default]
    Ready,
    Unreachable,
    NotReady(Run),
    DeadLetters,
}

#[derive(Clone)]
struct Run {
    message_count: usize,
    limit: usize,
    scan_count: u32,
    next_scan_at: Option<Instant>,
}

impl Run {
    fn is_throttled(&self) -> bool {
        self.message_count >= self.limit
    }

    fn is_scanning(&self, settings: &Settings) -> bool {
        self.limit > get_run_limit(settings)
    }
}

/// Returns the number of different not-ready messages that can occupy the listener's slots.
fn get_slot_count(settings: &Settings) -> usize {
    if settings.is_sequential() {
        1
    } else {
        settings.max_concurrency.max(2)
    }
}

fn get_run_limit(settings: &Settings) -> usize {
    // A listener that cannot release its messages takes no more than it has slots for.
    if settings.is_sequential() || !settings.can_release {
        get_slot_count(settings)
    } else {
        settings.max_concurrency.max(MIN_RUN_LIMIT)
    }
}

impl PauseController {
    pub fn pause(&self) -> Option<&Pause> {
        self.pause.as_ref()
    }

    pub fn has_reason(&self, reason: PauseReason) -> bool {
        self.pause.as_ref().is_some_and(|pause| pause.reason == reason)
    }

    pub fn is_throttled(&self) -> bool {
        matches!(&self.state, State::NotReady(run) if run.is_throttled())
    }

    fn is_probe_due(&self, now: Instant) -> bool {
        self.next_probe_at.is_none_or(|time| time <= now)
    }

    pub fn is_connection_probe_due(&self, now: Instant) -> bool {
        matches!(self.state, State::Unreachable) && self.is_probe_due(now)
    }

    /// Returns the number of handler calls that may run at `now`.
    pub fn get_call_limit(&self, settings: &Settings, now: Instant) -> usize {
        match &self.state {
            State::Ready => settings.max_concurrency,
            State::NotReady(run) if self.is_probe_due(now) => {
                if run.is_throttled() || run.is_scanning(settings) {
                    1
                } else {
                    settings.max_concurrency
                }
            }
            _ => 0,
        }
    }

    /// Returns the next time after `now` at which the call limit changes or a release is due.
    pub fn get_next_deadline(&self, now: Instant) -> Option<Instant> {
        let next_scan_at = match &self.state {
            State::Ready => return None,
            State::NotReady(run) => run.next_scan_at,
            _ => None,
        };
        let deadlines = [self.next_probe_at, self.release_at, next_scan_at];
        deadlines.into_iter().flatten().filter(|&time| time > now).min()
    }

    /// Ends any pause.
    pub fn resume(&mut self) {
        if !matches!(self.state, State::Ready) {
            *self = Self {
                last_run_id: self.last_run_id,
                ..Self::default()
            };
        }
    }

    /// Records a 2xx response. A call that was already running does not show that connections succeed again.
    pub fn record_success(&mut self) {
        if !matches!(self.state, State::Unreachable) {
            self.resume();
        }
    }

    /// Records a failure that counts as a delivery, which shows that the application processes messages.
    pub fn record_processed(&mut self) {
        if matches!(self.state, State::NotReady(_)) {
            self.resume();
        }
    }

    pub fn record_unreachable(&mut self, failure: &Arc<HandlerFailure>, now: Instant) {
        if matches!(self.state, State::Ready | State::NotReady(_)) {
            self.resume();
            self.state = State::Unreachable;
            self.update_pause(PauseReason::Unreachable, failure, now);
            self.record_failed_probe(now);
        }
    }

    pub fn record_failed_probe(&mut self, now: Instant) {
        // Only a probe lengthens the backoff, and not a call that was already running.
        if self.is_probe_due(now) {
            self.probe_count = self.probe_count.saturating_add(1);
            let delay = exponential_delay(INITIAL_PROBE_DELAY, MAX_PROBE_DELAY, self.probe_count);
            self.next_probe_at = Some(now + delay);
        }
    }

    /// Pauses for one route grace.
    pub fn record_dead_letter_limit(
        &mut self,
        settings: &Settings,
        failure: &Arc<HandlerFailure>,
        now: Instant,
    ) {
        self.resume();
        self.state = State::DeadLetters;
        self.update_pause(PauseReason::DeadLetters, failure, now);
        self.block_calls_until(now + settings.route_grace);
    }

    /// Records a not-ready response. `run_id` is the last run that has counted the message, and is updated. It is
    /// `None` for a message that is known to fail on its own, which no run counts.
    pub fn record_not_ready(
        &mut self,
        settings: &Settings,
        run_id: Option<&mut Option<u64>>,
        failure: &Arc<HandlerFailure>,
        now: Instant,
    ) {
        if matches!(self.state, State::Ready) && run_id.is_some() {
            self.last_run_id += 1;
            self.state = State::NotReady(Run {
                message_count: 0,
                limit: get_run_limit(settings),
                scan_count: 0,
                next_scan_at: None,
            });
        }
        let State::NotReady(run) = &mut self.state else {
            return;
        };
        let was_throttled = run.is_throttled();
        let is_new = run_id.is_some_and(|id| id.replace(self.last_run_id) != Some(self.last_run_id));
        run.message_count += usize::from(is_new);
        if failure.retry_after.is_some() {
            // The application has asked for fewer calls, so no further messages are tried.
            run.limit = get_slot_count(settings);
            run.next_scan_at = None;
        }
        let is_throttled = run.is_throttled();
        if !was_throttled && (is_throttled || (is_new && run.is_scanning(settings))) {
            self.release_at = Some(now + LONG_PAUSE_THRESHOLD);
        }
        if is_throttled && failure.retry_after.is_none() && settings.can_release && !settings.is_sequential()
        {
            let interval = INITIAL_SCAN_INTERVAL * (1 << run.scan_count);
            run.next_scan_at.get_or_insert(now + interval);
        }
        if is_throttled || run.message_count > 1 || self.pause.is_some() {
            self.update_pause(PauseReason::NotReady, failure, now);
        }
        if is_throttled {
            self.record_failed_probe(now);
            if let Some(delay) = failure.retry_after {
                self.block_calls_until(now + delay);
            }
        }
    }

    fn update_pause(&mut self, reason: PauseReason, failure: &Arc<HandlerFailure>, now: Instant) {
        if let Some(pause) = &mut self.pause {
            pause.last_failure = failure.clone();
            pause.until.take_if(|until| *until <= now);
            return;
        }
        self.release_at = Some(now + LONG_PAUSE_THRESHOLD);
        self.pause = Some(Pause {
            reason,
            since: now,
            until: None,
            last_failure: failure.clone(),
        });
    }

    fn block_calls_until(&mut self, time: Instant) {
        self.next_probe_at = self.next_probe_at.max(Some(time));
        if let Some(pause) = &mut self.pause {
            pause.until = pause.until.max(Some(time));
        }
    }

    /// Ends a pause whose route grace has elapsed, and starts a scan that is due.
    pub fn advance_time(&mut self, settings: &Settings, now: Instant) {
        let is_probe_due = self.is_probe_due(now);
        match &mut self.state {
            State::DeadLetters if is_probe_due => self.resume(),
            State::NotReady(run) if is_probe_due && run.next_scan_at.is_some_and(|time| time <= now) => {
                run.scan_count = (run.scan_count + 1).min(MAX_SCAN_DOUBLINGS);
                run.limit = get_run_limit(settings) << run.scan_count;
                run.message_count = 0;
                run.next_scan_at = None;
                self.release_at = Some(now + LONG_PAUSE_THRESHOLD);
            }
            _ => {}
        }
    }

    /// Returns the minimum delay of a message that is not ready, which rises with the length of the pause.
    pub fn get_min_deferral(&self, now: Instant) -> Duration {
        let elapsed = self.pause.as_ref().map(|pause| now - pause.since);
        elapsed.unwrap_or_default().min(MAX_PROBE_DELAY)
    }

    /// Returns true if the pending messages are to be released at `now`. A released message loses its delay, so
    /// the release waits until none could be called before `retry_due_at`.
    pub fn is_release_due(&self, retry_due_at: Option<Instant>, now: Instant) -> bool {
        let can_shorten_delay =
            !matches!(self.state, State::Unreachable) && retry_due_at > self.next_probe_at.max(Some(now));
        self.release_at.is_some_and(|time| time <= now) && !can_shorten_delay
    }

    pub fn record_release(&mut self, settings: &Settings, now: Instant) {
        self.release_at = None;
        let State::NotReady(run) = &mut self.state else {
            return;
        };
        self.next_probe_at = self.next_probe_at.max(Some(now + REFETCH_DELAY));
        run.limit = run.limit.min(get_run_limit(settings));
        if !run.is_throttled() {
            // The same messages are counted again if they come back.
            run.message_count = 0;
            self.release_at = Some(now + RELEASE_INTERVAL);
        }
    }
}
