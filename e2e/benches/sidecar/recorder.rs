//! Paces the callers of one run, and records its timing.

use std::cell::RefCell;
use std::rc::Rc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use e2e::usage;
use serde::{Deserialize, Serialize};
use tokio::sync::Notify;
use tokio::task::JoinSet;

/// The first fifth of every run is not timed.
const WARM_UP_DIVISOR: u32 = 5;

/// The length of a run.
#[derive(Clone, Copy)]
pub enum RunLength {
    Time(Duration),
    Messages(u64),
}

/// The pids of the processes whose CPU time is measured.
#[derive(Clone, Copy)]
pub struct MeasuredPids {
    /// If `None`, the load generator's thread is measured as the client.
    pub measured: Option<u32>,
    pub broker: u32,
}

impl MeasuredPids {
    fn read(self) -> Option<[Duration; 2]> {
        let measured = self
            .measured
            .map_or_else(usage::read_thread_cpu_time, usage::read_cpu_time);
        Some([measured.ok()?, usage::read_cpu_time(self.broker).ok()?])
    }
}

pub struct Recorder {
    run_length: RunLength,
    interval: Option<Duration>,
    pids: MeasuredPids,
    state: RefCell<State>,
    progress: Notify,
}

#[derive(Default)]
struct State {
    first_request_at: Option<Instant>,
    request_count: u32,
    messages: u64,
    timed_start: Option<Checkpoint>,
    timed_end: Option<Checkpoint>,
    latencies: Vec<Duration>,
}

/// A snapshot at the start or end of the timed part.
#[derive(Clone, Copy)]
struct Checkpoint {
    at: Instant,
    messages: u64,
    cpu: Option<[Duration; 2]>,
}

/// The results of the timed part of one run.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Timing {
    pub rate: f64,
    pub p50_ms: Option<f64>,
    pub p99_ms: Option<f64>,
    pub cpu_us: f64,
    pub broker_cpu_us: f64,
}

impl Recorder {
    pub fn new(run_length: RunLength, offered: Option<u32>, pids: MeasuredPids) -> Rc<Self> {
        let interval = offered.map(|rate| Duration::from_secs(1) / rate);
        Rc::new(Self {
            run_length,
            interval,
            pids,
            state: RefCell::default(),
            progress: Notify::new(),
        })
    }

    /// Waits until the next request is due and returns its start time, or `None` when the run is over. A late request
    /// is timed from when it was due, which avoids coordinated omission.
    pub async fn wait_for_next_request(&self) -> Option<Instant> {
        let now = Instant::now();
        let due = {
            let mut state = self.state.borrow_mut();
            let first_request_at = *state.first_request_at.get_or_insert(now);
            let due = self
                .interval
                .map_or(now, |interval| first_request_at + interval * state.request_count);
            let is_over = match self.run_length {
                RunLength::Time(_) => state.timed_end.is_some(),
                RunLength::Messages(total) => {
                    u64::from(state.request_count) >= total || state.timed_end.is_some()
                }
            };
            if is_over {
                return None;
            }
            state.request_count += 1;
            due
        };
        if due <= now {
            return Some(due);
        }
        tokio::time::sleep_until(due.into()).await;
        Some(Instant::now())
    }

    /// Records `messages` as finished, and the latency of their request if `started_at` is set.
    pub fn record(&self, messages: u64, started_at: Option<Instant>) {
        let now = Instant::now();
        let mut state = self.state.borrow_mut();
        let elapsed = now - *state.first_request_at.get_or_insert(now);
        state.messages += messages;
        let create_checkpoint = |state: &State| {
            Some(Checkpoint {
                at: now,
                messages: state.messages,
                cpu: self.pids.read(),
            })
        };
        let (is_warm, is_over) = match (self.run_length, state.timed_start) {
            (RunLength::Time(time), None) => (elapsed >= time / WARM_UP_DIVISOR, false),
            (RunLength::Time(time), Some(timed_start)) => (true, now - timed_start.at >= time),
            (RunLength::Messages(total), _) => (
                state.messages >= total / u64::from(WARM_UP_DIVISOR),
                state.messages >= total,
            ),
        };
        if state.timed_start.is_none() {
            state.timed_start = if is_warm { create_checkpoint(&state) } else { None };
        } else if state.timed_end.is_none() {
            state
                .latencies
                .extend(started_at.map(|started_at| now - started_at));
        }
        if is_over && state.timed_end.is_none() {
            state.timed_end = create_checkpoint(&state);
            self.progress.notify_waiters();
        }
    }

    /// Runs one caller: invokes `call` repeatedly. Each invocation returns the number of messages that it
    /// transferred.
    pub async fn repeat(&self, mut call: impl AsyncFnMut() -> Result<u64>) -> Result<()> {
        while let Some(started_at) = self.wait_for_next_request().await {
            self.record(call().await?, Some(started_at));
        }
        Ok(())
    }

    pub async fn wait_until_finished(&self) {
        while self.state.borrow().timed_end.is_none() {
            self.progress.notified().await;
        }
    }

    /// Waits for the callers. Callers that are still blocked on an emptied queue are aborted.
    pub async fn join(&self, mut callers: JoinSet<Result<()>>) -> Result<()> {
        let all_callers = async {
            while let Some(caller) = callers.join_next().await {
                caller??;
            }
            Ok(())
        };
        tokio::select! {
            result = all_callers => result,
            () = self.wait_until_finished(), if matches!(self.run_length, RunLength::Messages(_)) => Ok(()),
        }
    }

    /// Returns the number of messages, including those in the warm-up.
    pub fn messages(&self) -> u64 {
        self.state.borrow().messages
    }

    pub fn timing(&self) -> Result<Timing> {
        let mut state = self.state.borrow_mut();
        let (timed_start, timed_end) = (state.timed_start.zip(state.timed_end))
            .filter(|(timed_start, timed_end)| timed_end.messages > timed_start.messages)
            .context("the run was too short to time")?;
        let messages = (timed_end.messages - timed_start.messages) as f64;
        let (before, after) = timed_start
            .cpu
            .zip(timed_end.cpu)
            .context("cannot read the CPU time of a process")?;
        let get_cpu_us_per_message =
            |clock: usize| after[clock].saturating_sub(before[clock]).as_secs_f64() * 1e6 / messages;
        state.latencies.sort_unstable();
        let percentile = |percent: usize| {
            state
                .latencies
                .get(state.latencies.len() * percent / 100)
                .map(|latency| latency.as_secs_f64() * 1e3)
        };
        Ok(Timing {
            rate: messages / (timed_end.at - timed_start.at).as_secs_f64(),
            p50_ms: percentile(50),
            p99_ms: percentile(99),
            cpu_us: get_cpu_us_per_message(0),
            broker_cpu_us: get_cpu_us_per_message(1),
        })
    }
}
