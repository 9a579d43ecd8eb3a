//! A listener's task. It feeds the state machine with messages, results and time, and runs the tasks that it starts.
//!
//! A stopped listener starts no task, and releases the messages that are not running.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use futures::future::{BoxFuture, FutureExt};
use futures::stream::FuturesUnordered;
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::time::{Instant, sleep_until};

use super::failure::HandlerFailure;
use super::handler::Handler;
use super::pause_log::PauseLog;
use super::processor::{DeliveryProcessor, TaskResult};
use super::state_machine::{HandlerHealth, Job, NextAction, Pause, PushedMessage, StateMachine, Task};
use crate::consumer::{Consumer, Delivery};

/// The concurrency target is the peak of the current and the previous period of this length.
const PEAK_PERIOD: Duration = Duration::from_secs(1);

/// What the dispatcher publishes for status and metrics.
#[derive(Clone, Default)]
pub struct ListenerStats {
    /// The recent peak of concurrent handler calls.
    pub concurrency: usize,
    /// The number of running handler calls.
    pub active: usize,
    pub pause: Option<Pause>,
}

pub struct Dispatcher<H> {
    consumer: Arc<Consumer>,
    processor: Arc<DeliveryProcessor<H>>,
    machine: StateMachine<Delivery>,
    min_concurrency: usize,
    is_enabled: watch::Receiver<bool>,
    stats: Arc<Mutex<ListenerStats>>,
    is_stopped: bool,
    running_tasks: FuturesUnordered<BoxFuture<'static, TaskResult>>,
    pause_log: PauseLog,
    /// The value last passed to [`Consumer::set_pinned`].
    is_buffer_pinned: bool,
    current_peak: usize,
    previous_peak: usize,
    period_end: Instant,
}

impl<H: Handler> Dispatcher<H> {
    pub fn new(
        consumer: Arc<Consumer>,
        processor: DeliveryProcessor<H>,
        machine: StateMachine<Delivery>,
        min_concurrency: usize,
        is_enabled: watch::Receiver<bool>,
        stats: Arc<Mutex<ListenerStats>>,
    ) -> Self {
        Self {
            consumer,
            processor: Arc::new(processor),
            machine,
            min_concurrency,
            is_enabled,
            stats,
            is_stopped: true,
            running_tasks: FuturesUnordered::new(),
            pause_log: PauseLog::default(),
            is_buffer_pinned: false,
            current_peak: 0,
            previous_peak: 0,
            period_end: Instant::now(),
        }
    }

    /// Runs until the consumer is closed and the last task has ended.
    pub async fn run(mut self) -> HandlerHealth {
        let consumer = self.consumer.clone();
        let mut timer = pin!(sleep_until(Instant::now()));
        let mut closed = pin!(consumer.closed_token().cancelled().fuse());
        loop {
            let now = Instant::now();
            let is_closed = consumer.closed_token().is_cancelled();
            self.apply_switch(is_closed);
            if is_closed && self.running_tasks.is_empty() {
                return self.machine.health().clone();
            }
            let mut next_deadline = None;
            let mut fetch_count = 0;
            if !self.is_stopped {
                self.machine.advance_time(now);
                self.probe_if_unreachable(now).await;
                self.start_tasks(now);
                next_deadline = self.machine.get_next_deadline(now);
                fetch_count = self.get_fetch_count(now);
            }
            self.publish_stats(now);
            let next_deadline = next_deadline.map_or(self.period_end, |time| time.min(self.period_end));
            if timer.deadline() != next_deadline {
                timer.as_mut().reset(next_deadline);
            }
            tokio::select! {
                biased;
                () = &mut closed => {}
                Ok(()) = self.is_enabled.changed() => self.is_enabled.mark_changed(),
                Some(result) = self.running_tasks.next() => {
                    self.apply_result(result);
                    while let Some(Some(result)) = self.running_tasks.next().now_or_never() {
                        self.apply_result(result);
                    }
                }
                result = consumer.take(fetch_count), if fetch_count > 0 => {
                    // The consumer logs an attach error and retries the attach.
                    for delivery in result.unwrap_or_default() {
                        let group = delivery.received().message.group.clone();
                        self.machine.add_message(delivery, group);
                    }
                }
                () = &mut timer => self.processor.handler().evict_idle_connections(),
            }
        }
    }

    /// Applies the last call of `Listener::set_enabled`. Starting ends a pause, even if the listener was not stopped.
    fn apply_switch(&mut self, is_closed: bool) {
        let switch = self.is_enabled.borrow_and_update();
        if *switch && switch.has_changed() {
            self.machine.resume();
        }
        let is_stopped = !*switch || is_closed;
        drop(switch);
        if self.is_stopped != is_stopped {
            self.is_stopped = is_stopped;
            self.consumer.set_enabled(!is_stopped);
        }
        // A call that ends after the stop may add a job again.
        if is_stopped {
            self.consumer.release_in_order(self.machine.drain_pending());
        }
    }

    async fn probe_if_unreachable(&mut self, now: Instant) {
        if !self.machine.is_connection_probe_due(now) {
            return;
        }
        if self.processor.handler().is_reachable().await {
            self.machine.resume();
        } else {
            self.machine.record_failed_connection_probe(now);
        }
    }

    /// Returns the number of messages to fetch: as many as are running, so that concurrency doubles under load.
    fn get_fetch_count(&self, now: Instant) -> usize {
        let running_count = self.running_tasks.len();
        let increase = running_count
            .max(self.min_concurrency)
            .max(self.get_recent_peak().saturating_sub(running_count));
        self.machine.get_fetch_limit(now).min(increase)
    }

    fn get_recent_peak(&self) -> usize {
        self.current_peak.max(self.previous_peak)
    }

    fn start_tasks(&mut self, now: Instant) {
        self.consumer
            .release_in_order(self.machine.take_due_releases(now));
        while let Some(task) = self.machine.start_task(now) {
            self.run_task(task);
        }
        let pause = self.machine.pause();
        self.pause_log.update(&self.consumer.source().name, pause, now);
        let should_pin = self.machine.has_pending() || pause.is_some();
        if self.is_buffer_pinned != should_pin {
            self.is_buffer_pinned = should_pin;
            self.consumer.set_pinned(should_pin);
        }
    }

    fn run_task(&mut self, task: Task<Delivery>) {
        let processor = self.processor.clone();
        match task {
            Task::Call(job) => self.running_tasks.push(processor.process(job).boxed()),
            Task::DeadLetter(job, failure) => self
                .running_tasks
                .push(processor.dead_letter(job, failure).boxed()),
            Task::Refetch(delivery) => drop(delivery),
            Task::RefetchInOrder(deliveries) => self.consumer.release_in_order(deliveries),
        }
    }

    fn apply_result(&mut self, result: TaskResult) {
        match result {
            TaskResult::Accepted(ticket) => {
                self.machine.record_success();
                self.machine.complete_task(ticket);
            }
            TaskResult::Finished(ticket) => self.machine.complete_task(ticket),
            TaskResult::RolledBack { ticket, content_hash } => {
                self.machine.record_success();
                self.machine
                    .expect_redelivery(ticket, content_hash, Instant::now());
            }
            TaskResult::Failed(job, failure) => self.apply_failure(job, failure),
        }
    }

    fn apply_failure(&mut self, mut job: Job<Delivery>, failure: Arc<HandlerFailure>) {
        let now = Instant::now();
        let next_action = self.machine.classify_failure(&mut job, &failure, now);
        if let NextAction::Defer(_) = next_action {
            self.processor
                .record_deferral(&job.item, &failure, self.machine.pause().is_some());
        } else {
            self.processor.record_failed_delivery();
            if !job.item.can_settle() {
                job.item.count_failed_delivery();
                return self.machine.complete_task(job.ticket);
            }
            if let NextAction::Retry(_) = next_action {
                self.processor.record_retry(&job.item, &failure);
            }
        }
        if let Some(task) = self.machine.apply_next_action(job, next_action, failure, now) {
            self.run_task(task);
        }
    }

    fn publish_stats(&mut self, now: Instant) {
        if now >= self.period_end {
            self.previous_peak = std::mem::take(&mut self.current_peak);
            self.period_end = now + PEAK_PERIOD;
        }
        let active = self.running_tasks.len();
        self.current_peak = self.current_peak.max(active);
        let concurrency = if self.is_stopped {
            active
        } else {
            self.get_recent_peak().max(self.min_concurrency)
        };
        *self.stats.lock() = ListenerStats {
            concurrency,
            active,
            pause: self.machine.pause().filter(|_| !self.is_stopped).cloned(),
        };
    }
}
