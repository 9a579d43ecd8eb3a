//! The decisions of a push listener: what to fetch, which call to start, and what a failed call means.
//!
//! It performs no I/O and reads no clock. The dispatcher passes in each event with its time.
//!
//! # Invariants
//!
//! - A failed call delays only its own message and those that are ordered behind it, unless the listener pauses.
//! - Order is never given up to find out whether other messages work.
//! - A call that is deferred does not count as a delivery, and no message has more than `maxDeliveries` that do.
//! - While the listener is paused because of dead letters, it dead-letters only requests whose callers are told.

mod next_action;
mod pause;
mod route;
mod scheduler;
mod settings;
#[cfg(test)]
mod simulation;
#[cfg(test)]
mod tests;

use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

pub use self::next_action::NextAction;
use self::pause::PauseController;
pub use self::pause::{LONG_PAUSE_THRESHOLD, Pause, PauseReason};
use self::route::RouteHealth;
use self::scheduler::GroupScheduler;
pub use self::scheduler::{Job, Ticket};
pub use self::settings::Settings;
use super::failure::HandlerFailure;

/// No message is fetched while this many wait for a retry, or for a group while a message is being retried.
const MAX_WAITING_JOBS: usize = 1000;
/// Without a failure, no message is fetched while this many wait for their group, for each allowed handler call.
const MAX_BLOCKED_JOBS_PER_CALL: usize = 8;
/// How long the messages behind one that the broker took back wait for it. It may have gone to another replica.
const REDELIVERY_TIMEOUT: Duration = Duration::from_secs(2);
/// The number of messages that are fetched at a time to find such a message.
const REDELIVERY_FETCH_COUNT: usize = 64;
/// How long the history of a refetched message waits for it.
const SAVED_HISTORY_LIFETIME: Duration = Duration::from_secs(10);

/// What the state machine needs from a message.
pub trait PushedMessage {
    /// The number of the current delivery, starting at 1.
    fn delivery_count(&self) -> u32;
    /// Counts the current delivery as failed.
    fn count_failed_delivery(&mut self);
    /// Returns true for a request whose caller is told when it is dead-lettered.
    fn accepts_error_reply(&self) -> bool;
    /// Returns a hash that is equal for all deliveries of one message.
    fn hash_content(&self) -> u64;
    /// Called when the message starts to wait for another call. It may then free its content.
    fn start_waiting(&mut self);
    /// Returns true if the content has been freed, so that the broker must deliver the message again.
    fn needs_refetch(&self) -> bool;
}

/// What a listener has learned about its handler. It outlives a config reload that keeps that handler.
#[derive(Clone, Default)]
pub struct HandlerHealth {
    route: RouteHealth,
    pauses: PauseController,
}

/// Work for the dispatcher. A task with a job occupies a slot until its ticket is returned.
pub enum Task<T> {
    Call(Job<T>),
    /// The failure is that of the message's last call.
    DeadLetter(Job<T>, Arc<HandlerFailure>),
    /// Returns a message to the broker, which delivers it again.
    Refetch(T),
    /// Returns such a message together with those that must not overtake it.
    RefetchInOrder(Vec<T>),
}

/// The position of a message that the broker has taken back and will deliver again.
struct Vacancy {
    ticket: Ticket,
    content_hash: u64,
    deadline: Instant,
}

pub struct StateMachine<T> {
    settings: Settings,
    health: HandlerHealth,
    scheduler: GroupScheduler<T>,
    vacancies: Vec<Vacancy>,
    running_count: usize,
    /// The latest end of a retry delay or of a `Retry-After` among the pending jobs.
    retry_due_at: Option<Instant>,
}

impl<T: PushedMessage> StateMachine<T> {
    pub fn new(settings: Settings, health: HandlerHealth) -> Self {
        Self {
            scheduler: GroupScheduler::new(settings.is_ordered),
            settings,
            health,
            vacancies: Vec::new(),
            running_count: 0,
            retry_due_at: None,
        }
    }

    pub fn health(&self) -> &HandlerHealth {
        &self.health
    }

    pub fn pause(&self) -> Option<&Pause> {
        self.health.pauses.pause()
    }

    /// Returns true if a message waits in the listener, so that later ones must not go to other replicas.
    pub fn has_pending(&self) -> bool {
        self.scheduler.pending_count() + self.vacancies.len() > 0
    }

    /// Returns the next time after `now` at which [`Self::advance_time`] has an effect or a release is due.
    pub fn get_next_deadline(&self, now: Instant) -> Option<Instant> {
        let deadlines = [
            self.scheduler.get_next_due_time(),
            self.health.pauses.get_next_deadline(now),
            self.vacancies.first().map(|vacancy| vacancy.deadline),
        ];
        deadlines.into_iter().flatten().min()
    }

    pub fn advance_time(&mut self, now: Instant) {
        self.health.pauses.advance_time(&self.settings, now);
        self.scheduler.queue_due_jobs(now);
        self.scheduler.expire_saved_histories(now);
        for vacancy in self.vacancies.extract_if(.., |vacancy| vacancy.deadline <= now) {
            self.scheduler.complete(vacancy.ticket);
        }
    }

    fn get_call_limit(&self, now: Instant) -> usize {
        if self.settings.is_sequential() && self.scheduler.delayed_count() + self.vacancies.len() > 0 {
            return 0;
        }
        self.health.pauses.get_call_limit(&self.settings, now)
    }

    /// Returns the most messages that may be fetched at `now`.
    pub fn get_fetch_limit(&self, now: Instant) -> usize {
        let scheduler = &self.scheduler;
        if !self.vacancies.is_empty() && scheduler.pending_count() < MAX_WAITING_JOBS {
            return REDELIVERY_FETCH_COUNT;
        }
        let mut max_blocked_count = self.settings.max_concurrency * MAX_BLOCKED_JOBS_PER_CALL;
        if scheduler.failed_count() > 0 {
            max_blocked_count = max_blocked_count.max(MAX_WAITING_JOBS);
        }
        if scheduler.delayed_count() >= MAX_WAITING_JOBS
            || scheduler.blocked_count() >= max_blocked_count
            || (self.health.pauses.is_throttled() && self.has_pending())
        {
            return 0;
        }
        self.get_call_limit(now)
            .saturating_sub(self.running_count + scheduler.ready_count())
    }

    pub fn add_message(&mut self, item: T, group: Option<String>) {
        if self.vacancies.is_empty() && !self.scheduler.has_saved_histories() {
            return self.scheduler.add(item, group, None);
        }
        let content_hash = item.hash_content();
        let is_match = |vacancy: &Vacancy| vacancy.content_hash == content_hash;
        match self.vacancies.iter().position(is_match) {
            Some(index) => {
                let ticket = self.vacancies.remove(index).ticket;
                self.scheduler.mark_ready(Job { ticket, item });
            }
            None => self.scheduler.add(item, group, Some(content_hash)),
        }
    }

    /// Returns the next task, if one may start at `now`.
    pub fn start_task(&mut self, now: Instant) -> Option<Task<T>> {
        if self.running_count >= self.get_call_limit(now) {
            return None;
        }
        let mut job = self.scheduler.pop_ready()?;
        if job.item.needs_refetch() {
            return Some(self.start_refetch(job, now));
        }
        self.running_count += 1;
        Some(match job.ticket.take_final_failure() {
            Some(failure) => self.start_dead_lettering(job, failure, now),
            None => Task::Call(job),
        })
    }

    fn start_refetch(&mut self, mut job: Job<T>, now: Instant) -> Task<T> {
        self.scheduler
            .save_history(&mut job.ticket, now + SAVED_HISTORY_LIFETIME);
        if self.settings.is_sequential() {
            self.scheduler.mark_ready(job);
            return Task::RefetchInOrder(self.drain_pending());
        }
        if self.has_followers(&job.ticket) {
            return Task::RefetchInOrder(self.scheduler.drain_group(job));
        }
        self.scheduler.complete(job.ticket);
        Task::Refetch(job.item)
    }

    /// Returns true if other messages may be ordered behind the job of `ticket`.
    fn has_followers(&self, ticket: &Ticket) -> bool {
        self.settings.is_sequential() || (self.settings.is_ordered && ticket.has_group())
    }

    fn start_dead_lettering(&mut self, job: Job<T>, failure: Arc<HandlerFailure>, now: Instant) -> Task<T> {
        if !job.item.accepts_error_reply() && self.health.route.record_dead_letter() {
            self.health
                .pauses
                .record_dead_letter_limit(&self.settings, &failure, now);
        }
        Task::DeadLetter(job, failure)
    }

    /// Records that the handler returned 2xx.
    pub fn record_success(&mut self) {
        self.health.route.record_success();
        self.health.pauses.record_success();
    }

    /// Ends a task whose message is settled, or belongs to the broker again.
    pub fn complete_task(&mut self, ticket: Ticket) {
        self.running_count -= 1;
        self.scheduler.complete(ticket);
    }

    /// Ends a task whose message the broker has taken back. The messages that are ordered behind it wait for its
    /// redelivery, which has the hash `content_hash`.
    pub fn expect_redelivery(&mut self, ticket: Ticket, content_hash: u64, now: Instant) {
        if !self.has_followers(&ticket) {
            return self.complete_task(ticket);
        }
        self.running_count -= 1;
        let is_match = |item: &T| item.hash_content() == content_hash;
        match self.scheduler.take_item_behind(&ticket, is_match) {
            Some(item) => self.scheduler.mark_ready(Job { ticket, item }),
            None => self.vacancies.push(Vacancy {
                ticket,
                content_hash,
                deadline: now + REDELIVERY_TIMEOUT,
            }),
        }
    }

    /// Returns true if the application is unreachable, and a connection is to be attempted at `now`.
    pub fn is_connection_probe_due(&self, now: Instant) -> bool {
        self.running_count == 0 && self.health.pauses.is_connection_probe_due(now)
    }

    pub fn record_failed_connection_probe(&mut self, now: Instant) {
        self.health.pauses.record_failed_probe(now);
    }

    /// Ends any pause. Each message keeps its own delay.
    pub fn resume(&mut self) {
        self.health.pauses.resume();
    }

    /// Returns the messages that a paused listener releases at `now`, in order of arrival.
    pub fn take_due_releases(&mut self, now: Instant) -> Vec<T> {
        let is_due = self.settings.can_release
            && self.running_count == 0
            && self.health.pauses.is_release_due(self.retry_due_at, now)
            // Such a message would be delivered once more than `maxDeliveries` allows.
            && !self.scheduler.has_final_failure();
        if !is_due {
            return Vec::new();
        }
        self.health.pauses.record_release(&self.settings, now);
        self.drain_pending()
    }

    /// Removes every message that is not running, and returns them in order of arrival.
    pub fn drain_pending(&mut self) -> Vec<T> {
        self.retry_due_at = None;
        for vacancy in self.vacancies.drain(..) {
            self.scheduler.complete(vacancy.ticket);
        }
        self.scheduler.drain_pending()
    }
}
