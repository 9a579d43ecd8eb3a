//! Decides whether a failed call is deferred, retried or dead-lettered, and schedules the result.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::pause::{INITIAL_PROBE_DELAY, MAX_PROBE_DELAY};
use super::{HandlerHealth, Job, PauseReason, PushedMessage, StateMachine, Task, Ticket};
use crate::backoff::exponential_delay;
use crate::listener::failure::{FailureKind, HandlerFailure};

/// What happens to a message whose call has failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NextAction {
    /// The call does not count as a delivery, and is repeated after this delay.
    Defer(Duration),
    /// The call counts as a delivery, and is repeated after this delay.
    Retry(Duration),
    DeadLetter,
    /// It was the final delivery, and the message is dead-lettered when the pause ends.
    DeadLetterAfterPause,
}

impl<T: PushedMessage> StateMachine<T> {
    /// Records a failed call, and decides what happens to its message. [`Self::apply_next_action`] must follow.
    pub fn classify_failure(
        &mut self,
        job: &mut Job<T>,
        failure: &Arc<HandlerFailure>,
        now: Instant,
    ) -> NextAction {
        self.scheduler.get_or_create_history(&mut job.ticket);
        match failure.kind {
            FailureKind::Unreachable => {
                self.health.pauses.record_unreachable(failure, now);
                return NextAction::Defer(Duration::ZERO);
            }
            FailureKind::Busy | FailureKind::WrongRoute => {
                if let Some(delay) = self.defer_not_ready(&mut job.ticket, failure, now) {
                    return NextAction::Defer(delay);
                }
            }
            FailureKind::Incomplete => self.record_success(),
            FailureKind::Rejected | FailureKind::Failed => {}
        }
        self.health.pauses.record_processed();

        let settings = &self.settings;
        let delivery_count = job.item.delivery_count();
        let is_rejected = failure.kind == FailureKind::Rejected;
        let is_final = settings
            .max_deliveries
            .is_some_and(|limit| delivery_count >= limit);
        if !settings.can_dead_letter || !(is_rejected || is_final) {
            let delay = exponential_delay(
                settings.initial_retry_delay,
                settings.max_retry_delay,
                delivery_count,
            );
            NextAction::Retry(delay)
        } else if job.item.accepts_error_reply() || !self.health.pauses.has_reason(PauseReason::DeadLetters) {
            NextAction::DeadLetter
        } else if is_rejected {
            // The call was running when the pause began. The route may be repaired before the pause ends.
            NextAction::Defer(Duration::ZERO)
        } else {
            NextAction::DeadLetterAfterPause
        }
    }

    /// Returns the delay of a message with a not-ready response, or `None` if the response is an ordinary failure.
    fn defer_not_ready(
        &mut self,
        ticket: &mut Ticket,
        failure: &Arc<HandlerFailure>,
        now: Instant,
    ) -> Option<Duration> {
        let HandlerHealth { route, pauses } = &mut self.health;
        let history = self.scheduler.get_or_create_history(ticket);
        let success_count = route.success_count();
        let fails_alone = *history.initial_success_count.get_or_insert(success_count) < success_count;
        if failure.kind == FailureKind::WrongRoute {
            // In a pause, the route may have stopped working since that success.
            let is_route_right = fails_alone && !pauses.has_reason(PauseReason::NotReady);
            if is_route_right || !route.record_wrong_route(self.settings.route_grace, now) {
                return None;
            }
        }
        pauses.record_not_ready(
            &self.settings,
            (!fails_alone).then_some(&mut history.run_id),
            failure,
            now,
        );

        history.deferral_count = history.deferral_count.saturating_add(1);
        let max_delay = if fails_alone {
            self.settings.max_retry_delay.max(MAX_PROBE_DELAY)
        } else {
            MAX_PROBE_DELAY
        };
        let backoff = exponential_delay(INITIAL_PROBE_DELAY, max_delay, history.deferral_count);
        let retry_after = failure.retry_after.unwrap_or_default();
        if !retry_after.is_zero() {
            self.retry_due_at = self.retry_due_at.max(Some(now + retry_after));
        }
        Some(backoff.max(pauses.get_min_deferral(now)).max(retry_after))
    }

    /// Ends the task of a failed call. If the message is to be dead-lettered, returns the task that replaces it.
    pub fn apply_next_action(
        &mut self,
        mut job: Job<T>,
        next_action: NextAction,
        failure: Arc<HandlerFailure>,
        now: Instant,
    ) -> Option<Task<T>> {
        match next_action {
            NextAction::DeadLetter => return Some(self.start_dead_lettering(job, failure, now)),
            NextAction::DeadLetterAfterPause => {
                self.scheduler
                    .get_or_create_history(&mut job.ticket)
                    .final_failure = Some(failure);
                self.scheduler.mark_ready(job);
            }
            NextAction::Defer(delay) => self.delay_job(job, delay, now),
            NextAction::Retry(delay) => {
                job.item.count_failed_delivery();
                self.retry_due_at = self.retry_due_at.max(Some(now + delay));
                self.delay_job(job, delay, now);
            }
        }
        self.running_count -= 1;
        None
    }

    fn delay_job(&mut self, mut job: Job<T>, delay: Duration, now: Instant) {
        let history = self.scheduler.get_or_create_history(&mut job.ticket);
        history
            .content_hash
            .get_or_insert_with(|| job.item.hash_content());
        job.item.start_waiting();
        if delay.is_zero() {
            self.scheduler.mark_ready(job);
        } else {
            self.scheduler.delay(job, now + delay);
        }
    }
}
