//! Decides which message is handled next.
//!
//! Jobs start in order of arrival, and the jobs of one group run one at a time. With ordered retries, a job that
//! waits for a retry blocks the rest of its group.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::sync::Arc;

use tokio::time::Instant;

use crate::listener::failure::HandlerFailure;

/// A message, from its arrival until it is settled or released.
pub struct Job<T> {
    pub ticket: Ticket,
    pub item: T,
}

/// A job's position. It blocks the job's group until it is passed to [`GroupScheduler::complete`].
pub struct Ticket {
    /// The position in the order of arrival.
    sequence_number: u64,
    group: Option<String>,
    /// `None` until a call has failed.
    history: Option<Box<FailureHistory>>,
}

/// What the earlier calls for one message have shown.
#[derive(Default)]
pub struct FailureHistory {
    /// Computed before the message first waits, because it may then free its content.
    pub content_hash: Option<u64>,
    /// The number of calls that did not count as a delivery.
    pub deferral_count: u32,
    /// The listener's number of successful calls at the message's first not-ready response.
    pub initial_success_count: Option<u64>,
    /// The last run of not-ready responses that has counted the message.
    pub run_id: Option<u64>,
    /// The failure of the final delivery, if dead-lettering has to wait for the end of a pause.
    pub final_failure: Option<Arc<HandlerFailure>>,
}

impl Ticket {
    pub fn has_group(&self) -> bool {
        self.group.is_some()
    }

    pub fn take_final_failure(&mut self) -> Option<Arc<HandlerFailure>> {
        self.history.as_mut()?.final_failure.take()
    }
}

pub struct GroupScheduler<T> {
    is_ordered: bool,
    next_sequence_number: u64,
    ready: BTreeMap<u64, Job<T>>,
    /// By due time and sequence number.
    delayed: BTreeMap<(Instant, u64), Job<T>>,
    /// The groups that a job blocks, each with the blocked jobs in order of arrival.
    groups: HashMap<String, VecDeque<Job<T>>>,
    blocked_count: usize,
    failed_count: usize,
    /// The histories of messages that are being refetched, each with the time at which it expires.
    saved_histories: VecDeque<(Instant, Box<FailureHistory>)>,
}

impl<T> GroupScheduler<T> {
    /// `is_ordered` is `retry.ordered`.
    pub fn new(is_ordered: bool) -> Self {
        Self {
            is_ordered,
            next_sequence_number: 0,
            ready: BTreeMap::new(),
            delayed: BTreeMap::new(),
            groups: HashMap::new(),
            blocked_count: 0,
            failed_count: 0,
            saved_histories: VecDeque::new(),
        }
    }

    /// Adds a message. It continues the saved history that has its `content_hash`.
    pub fn add(&mut self, item: T, group: Option<String>, content_hash: Option<u64>) {
        let history = content_hash.and_then(|hash| self.take_saved_history(hash));
        self.failed_count += usize::from(history.is_some());
        let ticket = Ticket {
            sequence_number: self.next_sequence_number,
            group,
            history,
        };
        self.next_sequence_number += 1;
        self.join_group(Job { ticket, item });
    }

    /// Makes `job` ready, or blocks it if another job of its group is ahead of it.
    fn join_group(&mut self, job: Job<T>) {
        if let Some(group) = &job.ticket.group {
            if let Some(blocked_jobs) = self.groups.get_mut(group) {
                self.blocked_count += 1;
                let index = blocked_jobs
                    .partition_point(|other| other.ticket.sequence_number < job.ticket.sequence_number);
                return blocked_jobs.insert(index, job);
            }
            self.groups.insert(group.clone(), VecDeque::new());
        }
        self.mark_ready(job);
    }

    fn unblock_group(&mut self, ticket: &Ticket) {
        let Some(group) = &ticket.group else { return };
        if let Some(next_job) = self.groups.get_mut(group).and_then(VecDeque::pop_front) {
            self.blocked_count -= 1;
            self.mark_ready(next_job);
        } else {
            self.groups.remove(group);
        }
    }

    /// Removes the ready job that arrived first.
    pub fn pop_ready(&mut self) -> Option<Job<T>> {
        self.ready.pop_first().map(|(_, job)| job)
    }

    /// Queues a job that already blocks its group.
    pub fn mark_ready(&mut self, job: Job<T>) {
        self.ready.insert(job.ticket.sequence_number, job);
    }

    /// Returns the history of a job whose call has failed.
    pub fn get_or_create_history<'a>(&mut self, ticket: &'a mut Ticket) -> &'a mut FailureHistory {
        ticket.history.get_or_insert_with(|| {
            self.failed_count += 1;
            Box::default()
        })
    }

    /// Keeps the history of `ticket` until its message is added again, or until `expires_at`.
    pub fn save_history(&mut self, ticket: &mut Ticket, expires_at: Instant) {
        if let Some(history) = ticket.history.take() {
            self.failed_count -= 1;
            self.saved_histories.push_back((expires_at, history));
        }
    }

    pub fn has_saved_histories(&self) -> bool {
        !self.saved_histories.is_empty()
    }

    fn take_saved_history(&mut self, content_hash: u64) -> Option<Box<FailureHistory>> {
        let mut histories = self.saved_histories.iter();
        let index = histories.position(|(_, history)| history.content_hash == Some(content_hash))?;
        self.saved_histories.remove(index).map(|(_, history)| history)
    }

    pub fn expire_saved_histories(&mut self, now: Instant) {
        while self
            .saved_histories
            .pop_front_if(|(expires_at, _)| *expires_at <= now)
            .is_some()
        {}
    }

    pub fn delay(&mut self, job: Job<T>, due_at: Instant) {
        if !self.is_ordered {
            self.unblock_group(&job.ticket);
        }
        self.delayed.insert((due_at, job.ticket.sequence_number), job);
    }

    pub fn get_next_due_time(&self) -> Option<Instant> {
        self.delayed.first_key_value().map(|((due_at, _), _)| *due_at)
    }

    /// Queues the delayed jobs that are due at `now`.
    pub fn queue_due_jobs(&mut self, now: Instant) {
        while let Some(entry) = self.delayed.first_entry()
            && entry.key().0 <= now
        {
            let job = entry.remove();
            if self.is_ordered {
                self.mark_ready(job);
            } else {
                self.join_group(job);
            }
        }
    }

    pub fn complete(&mut self, ticket: Ticket) {
        self.failed_count -= usize::from(ticket.history.is_some());
        self.unblock_group(&ticket);
    }

    /// Removes and returns the first item that waits behind `ticket` and for which `is_match` is true.
    pub fn take_item_behind(&mut self, ticket: &Ticket, is_match: impl Fn(&T) -> bool) -> Option<T> {
        let is_candidate = |job: &Job<T>| job.ticket.history.is_none() && is_match(&job.item);
        let job = if let Some(group) = &ticket.group {
            let blocked_jobs = self.groups.get_mut(group)?;
            let index = blocked_jobs.iter().position(is_candidate)?;
            self.blocked_count -= 1;
            blocked_jobs.remove(index)
        } else {
            let mut matches = self
                .ready
                .extract_if(.., |_, job| !job.ticket.has_group() && is_candidate(job));
            matches.next().map(|(_, job)| job)
        };
        job.map(|job| job.item)
    }

    pub fn ready_count(&self) -> usize {
        self.ready.len()
    }

    pub fn delayed_count(&self) -> usize {
        self.delayed.len()
    }

    /// The number of jobs that wait for an earlier job of their group.
    pub fn blocked_count(&self) -> usize {
        self.blocked_count
    }

    /// The number of jobs, running or not, for which a call has failed.
    pub fn failed_count(&self) -> usize {
        self.failed_count
    }

    /// The number of jobs that are ready, delayed or blocked.
    pub fn pending_count(&self) -> usize {
        self.ready_count() + self.delayed_count() + self.blocked_count
    }

    /// Returns true if a job only waits to be dead-lettered.
    pub fn has_final_failure(&self) -> bool {
        let mut histories = self.ready.values().filter_map(|job| job.ticket.history.as_ref());
        histories.any(|history| history.final_failure.is_some())
    }

    /// Returns the items of `job` and of the jobs that it blocks, in order of arrival, and completes them all.
    pub fn drain_group(&mut self, job: Job<T>) -> Vec<T> {
        let group = job.ticket.group.as_ref();
        let mut jobs = group
            .and_then(|group| self.groups.remove(group))
            .unwrap_or_default();
        self.blocked_count -= jobs.len();
        jobs.push_front(job);
        self.failed_count -= jobs.iter().filter(|job| job.ticket.history.is_some()).count();
        jobs.into_iter().map(|job| job.item).collect()
    }

    /// Removes every job that is not running, and returns their items in order of arrival.
    pub fn drain_pending(&mut self) -> Vec<T> {
        let mut jobs: Vec<_> = self
            .groups
            .values_mut()
            .flat_map(|blocked_jobs| blocked_jobs.drain(..))
            .collect();
        self.blocked_count = 0;
        for job in std::mem::take(&mut self.ready).into_values() {
            self.unblock_group(&job.ticket);
            jobs.push(job);
        }
        for job in std::mem::take(&mut self.delayed).into_values() {
            if self.is_ordered {
                self.unblock_group(&job.ticket);
            }
            jobs.push(job);
        }
        self.failed_count -= jobs.iter().filter(|job| job.ticket.history.is_some()).count();
        jobs.sort_unstable_by_key(|job| job.ticket.sequence_number);
        jobs.into_iter().map(|job| job.item).collect()
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    /// Each item is its index in `groups`.
    fn create_scheduler(is_ordered: bool, groups: &[Option<&str>]) -> GroupScheduler<usize> {
        let mut scheduler = GroupScheduler::new(is_ordered);
        for (index, group) in groups.iter().enumerate() {
            scheduler.add(index, group.map(str::to_owned), None);
        }
        scheduler
    }

    #[test]
    fn delayed_job_blocks_only_its_group() {
        let due_at = Instant::now();
        let mut scheduler = create_scheduler(true, &[Some("a"), Some("a"), None]);
        let first_job = scheduler.pop_ready().unwrap();
        scheduler.delay(first_job, due_at);
        scheduler.queue_due_jobs(due_at - Duration::from_millis(1));
        assert_eq!(scheduler.pop_ready().unwrap().item, 2);
        assert!(scheduler.pop_ready().is_none());

        scheduler.queue_due_jobs(due_at);
        let job = scheduler.pop_ready().unwrap();
        assert_eq!((job.item, scheduler.ready_count()), (0, 0));
        scheduler.complete(job.ticket);
        assert_eq!(scheduler.pop_ready().unwrap().item, 1);
    }

    #[test]
    fn unordered_retry_is_overtaken_and_then_waits_only_for_running_job_of_its_group() {
        let due_at = Instant::now();
        let mut scheduler = create_scheduler(false, &[Some("a"); 3]);
        let first_job = scheduler.pop_ready().unwrap();
        scheduler.delay(first_job, due_at);
        let second_job = scheduler.pop_ready().unwrap();
        scheduler.queue_due_jobs(due_at);
        assert_eq!((second_job.item, scheduler.ready_count()), (1, 0));
        scheduler.complete(second_job.ticket);
        assert_eq!(scheduler.pop_ready().unwrap().item, 0);
    }

    #[test]
    fn drain_returns_pending_jobs_in_order_and_running_job_keeps_its_group() {
        let mut scheduler = create_scheduler(true, &[Some("a"), Some("b"), Some("a"), None, Some("b")]);
        let running_job = scheduler.pop_ready().unwrap();
        for seconds in [2, 1] {
            let job = scheduler.pop_ready().unwrap();
            scheduler.delay(job, Instant::now() + Duration::from_secs(seconds));
        }
        assert_eq!(scheduler.drain_pending(), [1, 2, 3, 4]);
        assert_eq!(scheduler.pending_count(), 0);

        scheduler.add(5, Some("a".into()), None);
        scheduler.add(6, Some("b".into()), None);
        assert_eq!((scheduler.ready_count(), scheduler.blocked_count()), (1, 1));
        scheduler.complete(running_job.ticket);
        assert_eq!(scheduler.ready_count(), 2);
    }
}
