//! Runs the state machine against a simulated queue and a scripted handler, on a virtual clock.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::{Job, NextAction, PushedMessage, Settings, StateMachine, Task};
use crate::listener::failure::HandlerFailure;

pub const ROUTE_GRACE: Duration = Duration::from_secs(30);

/// One message, and how the handler responds to it.
#[derive(Clone, Debug, Default)]
pub struct Script {
    /// The status of each call. The last one repeats.
    pub statuses: Vec<u16>,
    pub retry_after: Option<Duration>,
    pub call_duration: Duration,
    pub group: Option<u8>,
    pub is_request: bool,
    /// Whether the message frees its content whenever it waits.
    pub is_large: bool,
}

impl Script {
    pub fn from_status(status: u16) -> Self {
        Self {
            statuses: vec![status],
            call_duration: Duration::from_millis(10),
            ..Self::default()
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Call {
    pub index: usize,
    pub status: u16,
    pub delivery_count: u32,
    pub start: Duration,
    pub end: Duration,
    /// `None` after a 2xx.
    pub next_action: Option<NextAction>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MessageState {
    /// In the queue or in the listener.
    Waiting,
    Running,
    Acked,
    DeadLettered(Duration),
}

pub struct Message {
    index: usize,
    failure_count: u32,
    is_request: bool,
    is_large: bool,
    is_unloaded: bool,
}

impl PushedMessage for Message {
    fn delivery_count(&self) -> u32 {
        self.failure_count + 1
    }

    fn count_failed_delivery(&mut self) {
        self.failure_count += 1;
    }

    fn accepts_error_reply(&self) -> bool {
        self.is_request
    }

    fn hash_content(&self) -> u64 {
        assert!(!self.is_unloaded);
        self.index as u64
    }

    fn start_waiting(&mut self) {
        self.is_unloaded = self.is_large;
    }

    fn needs_refetch(&self) -> bool {
        self.is_unloaded
    }
}

pub fn create_settings(max_concurrency: usize) -> Settings {
    Settings {
        max_concurrency,
        is_ordered: true,
        can_release: true,
        can_dead_letter: true,
        max_deliveries: Some(3),
        initial_retry_delay: Duration::from_secs(1),
        max_retry_delay: Duration::from_secs(4),
        route_grace: ROUTE_GRACE,
    }
}

pub struct Simulation {
    pub machine: StateMachine<Message>,
    pub scripts: Vec<Script>,
    pub states: Vec<MessageState>,
    /// The calls that have ended, in that order.
    pub calls: Vec<Call>,
    /// The messages on the broker, by index.
    pub queue: BTreeMap<usize, Message>,
    pub elapsed: Duration,
    origin: Instant,
    call_counts: Vec<usize>,
    running_calls: Vec<(Call, Job<Message>)>,
}

impl Simulation {
    pub fn new(settings: Settings, scripts: impl IntoIterator<Item = Script>) -> Self {
        let mut simulation = Self {
            machine: StateMachine::new(settings, super::HandlerHealth::default()),
            scripts: Vec::new(),
            states: Vec::new(),
            calls: Vec::new(),
            queue: BTreeMap::new(),
            elapsed: Duration::ZERO,
            origin: Instant::now(),
            call_counts: Vec::new(),
            running_calls: Vec::new(),
        };
        for script in scripts {
            simulation.enqueue(script);
        }
        simulation
    }

    pub fn enqueue(&mut self, script: Script) {
        let index = self.scripts.len();
        let message = Message {
            index,
            failure_count: 0,
            is_request: script.is_request,
            is_large: script.is_large,
            is_unloaded: false,
        };
        self.queue.insert(index, message);
        self.scripts.push(script);
        self.states.push(MessageState::Waiting);
        self.call_counts.push(0);
    }

    pub fn list_dead_letter_times(&self) -> Vec<Duration> {
        let get_time = |(state, script): (&MessageState, &Script)| match state {
            MessageState::DeadLettered(time) if !script.is_request => Some(*time),
            _ => None,
        };
        let mut times: Vec<_> = self
            .states
            .iter()
            .zip(&self.scripts)
            .filter_map(get_time)
            .collect();
        times.sort_unstable();
        times
    }

    pub fn run_for(&mut self, duration: Duration) {
        self.run_and_inspect(duration, |_| {});
    }

    /// Calls `inspect` each time that the listener has nothing to do until time passes.
    pub fn run_and_inspect(&mut self, duration: Duration, mut inspect: impl FnMut(&Self)) {
        let end = self.elapsed + duration;
        while self.elapsed < end {
            let now = self.origin + self.elapsed;
            self.end_calls(now);
            self.start_tasks(now);
            inspect(self);
            let deadline = self.machine.get_next_deadline(now).map(|time| time - self.origin);
            let call_ends = self.running_calls.iter().map(|(call, _)| call.end);
            let next_time = call_ends.chain(deadline).fold(end, Duration::min);
            assert!(next_time > self.elapsed, "a deadline is not in the future");
            self.elapsed = next_time;
        }
    }

    fn start_tasks(&mut self, now: Instant) {
        loop {
            self.machine.advance_time(now);
            let released = self.machine.take_due_releases(now);
            self.requeue(released);
            if let Some(task) = self.machine.start_task(now) {
                self.run_task(task);
            } else if self.machine.get_fetch_limit(now) > 0
                && let Some((index, message)) = self.queue.pop_first()
            {
                let group = self.scripts[index].group.map(|group| group.to_string());
                self.machine.add_message(message, group);
            } else {
                return;
            }
        }
    }

    fn requeue(&mut self, messages: Vec<Message>) {
        for mut message in messages {
            message.is_unloaded = false;
            self.queue.insert(message.index, message);
        }
    }

    fn run_task(&mut self, task: Task<Message>) {
        match task {
            Task::Refetch(message) => self.requeue(vec![message]),
            Task::RefetchInOrder(messages) => self.requeue(messages),
            Task::Call(job) => {
                let index = job.item.index;
                let script = &self.scripts[index];
                let call = Call {
                    index,
                    status: script.statuses[self.call_counts[index].min(script.statuses.len() - 1)],
                    delivery_count: job.item.delivery_count(),
                    start: self.elapsed,
                    end: self.elapsed + script.call_duration,
                    next_action: None,
                };
                self.call_counts[index] += 1;
                self.states[index] = MessageState::Running;
                self.running_calls.push((call, job));
            }
            Task::DeadLetter(job, _) => {
                self.states[job.item.index] = MessageState::DeadLettered(self.elapsed);
                self.machine.complete_task(job.ticket);
            }
        }
    }

    fn end_calls(&mut self, now: Instant) {
        let elapsed = self.elapsed;
        let ended_calls: Vec<_> = self
            .running_calls
            .extract_if(.., |(call, _)| call.end <= elapsed)
            .collect();
        for (mut call, mut job) in ended_calls {
            if (200..300).contains(&call.status) {
                self.states[call.index] = MessageState::Acked;
                self.machine.record_success();
                self.machine.complete_task(job.ticket);
            } else {
                self.states[call.index] = MessageState::Waiting;
                let retry_after = self.scripts[call.index].retry_after;
                let failure = Arc::new(HandlerFailure::from_response(call.status, b"", retry_after));
                let next_action = self.machine.classify_failure(&mut job, &failure, now);
                call.next_action = Some(next_action);
                if let Some(task) = self.machine.apply_next_action(job, next_action, failure, now) {
                    self.run_task(task);
                }
            }
            self.calls.push(call);
        }
    }
}
