//! The simulated application: one future that contains all jobs. Dropping it simulates a crash, and not polling it a
//! suspension.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use anyhow::Result;
use e2e::harness::{Api, TestContext, ms, secs};
use futures::FutureExt;
use futures::future::{BoxFuture, join_all};
use tokio::sync::watch;
use tokio::task::JoinHandle;
use tokio::time::{sleep, timeout};

use super::history::{MessageNumber, Recorder, Workload};
use super::system::SystemUnderTest;
use super::{grpc_workload, handler, http_workload};
use crate::consumer_disconnects::receive_and_disconnect;

/// Senders pause while their workload has this many unreceived messages, which keeps the final drain short.
const MAX_BACKLOG: i64 = 4000;
/// The limit for the mixed workload, whose messages must fit in the heap of a test broker.
const MAX_MIXED_BACKLOG: i64 = 40;

/// The state that the jobs share with the run.
pub struct SharedState {
    pub recorder: Recorder,
    /// The bulk senders slow down when this many messages are confirmed.
    pub quota: AtomicUsize,
    pub pause_bounded_consumer: AtomicBool,
    pub queue_full_count: AtomicU64,
    /// Makes the handler reply with the reply for another request.
    pub inject_wrong_reply: AtomicBool,
}

#[derive(Clone, Copy, PartialEq)]
pub enum AppState {
    Running,
    Suspended,
    Stopped,
}

pub struct AppInstance {
    pub shared: Arc<SharedState>,
    state_sender: watch::Sender<AppState>,
    task: JoinHandle<Result<()>>,
}

impl AppInstance {
    pub fn start(system: &SystemUnderTest) -> Self {
        let shared = Arc::new(SharedState {
            recorder: Recorder::new(),
            quota: 0.into(),
            pause_bounded_consumer: false.into(),
            queue_full_count: 0.into(),
            inject_wrong_reply: false.into(),
        });
        let urls = system.sidecars().into_iter().map(|sidecar| sidecar.url).collect();
        let (state_sender, state_receiver) = watch::channel(AppState::Running);
        let task = tokio::spawn(run_app(
            shared.clone(),
            system.context.clone(),
            urls,
            system.handler_port,
            state_receiver,
        ));
        Self {
            shared,
            state_sender,
            task,
        }
    }

    pub fn set_state(&self, state: AppState) {
        self.state_sender.send_replace(state);
    }

    /// Stops the application without letting its jobs finish.
    pub async fn stop_immediately(self) -> Result<()> {
        drop(self.state_sender);
        self.task.await?
    }
}

async fn run_app(
    shared: Arc<SharedState>,
    context: TestContext,
    urls: Vec<String>,
    port: u16,
    mut state_receiver: watch::Receiver<AppState>,
) -> Result<()> {
    while state_receiver
        .wait_for(|state| *state != AppState::Stopped)
        .await
        .is_ok()
    {
        let mut jobs_future = Box::pin(async {
            tokio::try_join!(
                handler::serve(&shared, port),
                run_jobs(&shared, &urls),
                run_dying_consumers(&shared, &context)
            )
        });
        loop {
            let state = *state_receiver.borrow_and_update();
            if state == AppState::Stopped {
                break;
            }
            tokio::select! {
                result = &mut jobs_future, if state == AppState::Running => return result.map(drop),
                changed = state_receiver.changed() => if changed.is_err() { return Ok(()) },
            }
        }
    }
    Ok(())
}

/// Repeatedly takes messages of the contended workload directly from the broker, and drops the connection.
async fn run_dying_consumers(shared: &SharedState, context: &TestContext) -> Result<()> {
    loop {
        // A fault may stop the broker at any step.
        let result = timeout(
            secs(5),
            receive_and_disconnect(context, Workload::Contended.name()),
        )
        .await;
        shared.recorder.history().dying_consumer_count += usize::from(matches!(result, Ok(Ok(true))));
        sleep(ms(400)).await;
    }
}

/// A loop of requests to one destination through one sidecar.
pub struct Job<'a> {
    pub shared: &'a SharedState,
    pub workload: Workload,
    pub sidecar: usize,
    pub url: &'a str,
    pub api: Api,
    /// Whether the last send timed out. The job then sends single messages, so that an overloaded broker recovers.
    pub has_timed_out: AtomicBool,
    name: String,
}

/// One iteration of a job. An error means that the sidecar was unreachable.
type JobIteration = for<'a> fn(&'a Job<'a>) -> BoxFuture<'a, Result<()>>;

async fn run_jobs(shared: &SharedState, urls: &[String]) -> Result<()> {
    let job_specs: [(&str, Workload, JobIteration); 18] = [
        ("send", Workload::Batched, |job| {
            http_workload::send_batch(job).boxed()
        }),
        ("pull", Workload::Batched, |job| {
            http_workload::pull(job, 500).boxed()
        }),
        ("publish", Workload::Streamed, |job| {
            grpc_workload::publish(job).boxed()
        }),
        ("consume", Workload::Streamed, |job| {
            grpc_workload::consume(job, 200).boxed()
        }),
        ("send", Workload::Pushed, |job| http_workload::send(job).boxed()),
        ("request", Workload::Requested, |job| {
            http_workload::request(job).boxed()
        }),
        ("request", Workload::Requested, |job| {
            http_workload::request(job).boxed()
        }),
        ("request", Workload::Requested, |job| {
            http_workload::request(job).boxed()
        }),
        ("send", Workload::Bounded, |job| {
            http_workload::send_batch(job).boxed()
        }),
        ("pull", Workload::Bounded, |job| {
            http_workload::pull(job, 100).boxed()
        }),
        ("send", Workload::Topic, |job| {
            http_workload::send_batch(job).boxed()
        }),
        ("pull", Workload::Topic, |job| {
            http_workload::pull(job, 20).boxed()
        }),
        ("send", Workload::Stored, |job| {
            http_workload::send_batch(job).boxed()
        }),
        ("send", Workload::Mixed, |job| {
            http_workload::send_mixed(job).boxed()
        }),
        ("pull", Workload::Mixed, |job| {
            http_workload::pull(job, 10).boxed()
        }),
        ("send", Workload::Failing, |job| {
            http_workload::send_batch(job).boxed()
        }),
        ("send", Workload::Contended, |job| {
            http_workload::send_batch(job).boxed()
        }),
        ("pull", Workload::Contended, |job| {
            http_workload::pull(job, 50).boxed()
        }),
    ];
    let mut loops = Vec::new();
    for (sidecar, url) in urls.iter().enumerate() {
        let api = Api::from_tcp(url)?;
        for (verb, workload, run_iteration) in job_specs {
            let name = format!("{verb} {} through sidecar {sidecar}", workload.name());
            shared
                .recorder
                .history()
                .last_successes
                .entry(name.clone())
                .or_default();
            let job = Job {
                shared,
                workload,
                sidecar,
                url,
                api: api.clone(),
                has_timed_out: false.into(),
                name,
            };
            loops.push(async move {
                loop {
                    if run_iteration(&job).await.is_err() {
                        sleep(ms(50)).await;
                    }
                }
            });
        }
    }
    join_all(loops).await;
    Ok(())
}

impl Job<'_> {
    /// Records that a request that started at `started_at` has succeeded.
    pub fn record_success(&self, started_at: Duration) {
        self.shared
            .recorder
            .history()
            .last_successes
            .insert(self.name.clone(), started_at);
    }

    /// Waits until this job should send again, and allocates numbers for its messages.
    pub async fn next_messages(&self) -> Range<MessageNumber> {
        let is_behind = self.shared.recorder.history().confirmed < self.shared.quota.load(Relaxed);
        let (delay_ms, count) = match self.workload {
            Workload::Batched if is_behind => (2, 250),
            Workload::Streamed if is_behind => (2, 100),
            Workload::Batched | Workload::Streamed | Workload::Bounded => (100, 10),
            Workload::Contended => (200, 5),
            Workload::Failing => (300, 3),
            Workload::Mixed => (300, 1),
            Workload::Topic | Workload::Stored => (100, 3),
            Workload::Pushed | Workload::Requested => (100, 1),
        };
        let count = if self.has_timed_out.load(Relaxed) {
            1
        } else {
            count
        };
        sleep(ms(delay_ms)).await;
        let max_backlog = if self.workload == Workload::Mixed {
            MAX_MIXED_BACKLOG
        } else {
            MAX_BACKLOG
        };
        let get_backlog = || self.shared.recorder.history().backlog[self.workload as usize];
        while self.workload != Workload::Stored && get_backlog() > max_backlog {
            sleep(ms(20)).await;
        }
        let recorder = &self.shared.recorder;
        let first = recorder
            .history()
            .begin_sends(self.workload, self.sidecar, recorder.now(), count);
        first..first + count
    }
}
