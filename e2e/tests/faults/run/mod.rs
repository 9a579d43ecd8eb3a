//! The fault-injection run. An application works through two sidecars while a seeded schedule injects faults. Qpid
//! Proton then drains the queues, and the checker verifies the history.

mod app;
mod checker;
pub mod checker_tests;
mod coverage;
mod failing_handler;
mod grpc_workload;
mod handler;
mod history;
mod http_workload;
mod mixed_messages;
mod nemesis;
mod resource_usage;
mod summary;
mod system;

use std::future::ready;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use e2e::fixtures::{TestBroker, retry_until_ok};
use e2e::harness::{Api, TestContext, ms, secs, wait_until};
use fastrand::Rng;
use futures::future::try_join_all;
use serde_json::json;
use tokio::time::sleep;

use self::app::AppInstance;
use self::checker::{Violation, check_history};
use self::history::{DeliveryOutcome, History, Recorder, Span, Workload};
use self::mixed_messages::Content;
use self::nemesis::Fault;
use self::resource_usage::ResourceUsage;
use self::system::{SystemUnderTest, format_dead_letter_name, supports_max_messages};

const LONG_RUN_FAULT_COUNT: u64 = 200;
const LONG_RUN_MESSAGES_PER_FAULT: usize = 5000;

#[derive(Clone, Copy)]
pub enum RunLength {
    /// Each fault once, except `Silence`, which has its own test.
    Short,
    Long,
}

pub async fn check_guarantees_under_faults(
    context: TestContext,
    nodes: Vec<Arc<TestBroker>>,
    length: RunLength,
) -> Result<()> {
    let seed = read_integer_variable("QUEUESIDE_FAULT_SEED", 1)?;
    let long_fault_count = read_integer_variable("QUEUESIDE_FAULT_COUNT", LONG_RUN_FAULT_COUNT)? as usize;
    let mut rng = Rng::with_seed(seed);
    let is_possible =
        |fault: &Fault| *fault != Fault::FillQueue || supports_max_messages(context.broker_kind());
    let (message_count, mut faults): (_, Vec<_>) = match length {
        RunLength::Short => (
            10_000,
            Fault::iter_all()
                .filter(|fault| *fault != Fault::Silence)
                .filter(is_possible)
                .collect(),
        ),
        RunLength::Long => {
            // Shuffled first, so that an incomplete last cycle does not favor the start of the list.
            let mut cycle: Vec<_> = Fault::iter_weighted().filter(is_possible).collect();
            rng.shuffle(&mut cycle);
            let faults = cycle.into_iter().cycle().take(long_fault_count).collect();
            (long_fault_count * LONG_RUN_MESSAGES_PER_FAULT, faults)
        }
    };
    rng.shuffle(&mut faults);

    let title = format!(
        "{} on {} node(s), seed {seed}",
        context.broker_kind(),
        nodes.len()
    );
    let run = Run::start(SystemUnderTest::start(context, nodes).await?).await?;
    for (fault_index, fault) in faults.iter().enumerate() {
        let step = async {
            run.wait_for_confirms(
                message_count * fault_index / faults.len(),
                message_count * (fault_index + 2) / faults.len(),
            )
            .await?;
            run.inject_fault(*fault, &mut rng).await
        };
        step.await
            .with_context(|| format!("{title}, at {fault:?} after {}", run.format_latest_faults()))?;
        if (fault_index + 1).is_multiple_of(25) {
            let at = run.recorder().now();
            let confirmed = run.recorder().history().confirmed;
            eprintln!(
                "{title}: {} faults and {confirmed} messages in {at:.0?}",
                fault_index + 1
            );
        }
    }
    run.wait_for_confirms(message_count, message_count).await?;
    let list_missing_events = || ready(Ok(coverage::list_missing_events(&run.recorder().history())));
    wait_until(list_missing_events, Vec::is_empty).await?;
    let history = run.finish(secs(30)).await?;
    let check_result = check_history(&history);
    println!("{title}\n{}", summary::format_summary(&history, &check_result));
    ensure!(
        check_result.kinds().is_empty(),
        "{title}\n{check_result}\nfaults: {:.2?}",
        history.faults
    );
    Ok(())
}

fn read_integer_variable(name: &str, default: u64) -> Result<u64> {
    let value = std::env::var(name).map_or(Ok(default), |text| text.parse());
    value.with_context(|| format!("{name} must be an integer"))
}

/// The defects are real and caused externally, so the checker gets its history as in any other run.
pub async fn injected_loss_wrong_reply_and_leak_are_detected(context: TestContext) -> Result<()> {
    let run =
        Run::start(SystemUnderTest::start(context.clone(), vec![context.broker.clone()]).await?).await?;
    let removed = context
        .get_client()
        .await?
        .receive_exactly(&context.get_queue_address(Workload::Stored.name()), 1)
        .await?;

    run.app.shared.inject_wrong_reply.store(true, Relaxed);
    let first_number = run.recorder().history().sends.len();
    let has_reply = || {
        ready(Ok(run
            .recorder()
            .history()
            .replies
            .iter()
            .any(|(number, _)| *number >= first_number)))
    };
    wait_until(has_reply, |is_replied| *is_replied).await?;

    let api = Api::from_tcp(&run.system.sidecars()[0].url)?;
    let connection = api
        .create_resource("/v1/brokers/main/connections", json!({}))
        .await?;
    api.create_resource(&format!("{connection}/sessions"), json!({}))
        .await?;
    drop(api);

    let check_result = check_history(&run.finish(secs(5)).await?);
    let number = removed[0]
        .body_text()
        .split(' ')
        .next()
        .unwrap_or_default()
        .to_owned();
    let has_case = |violation, prefix: &str| {
        check_result
            .cases(violation)
            .iter()
            .any(|case| case.starts_with(prefix))
    };
    ensure!(
        check_result.kinds() == [Violation::Lost, Violation::WrongReply, Violation::Leak].into()
            && check_result.cases(Violation::Lost).len() == 1
            && has_case(Violation::Lost, &format!("message {number}:"))
            && ["connections", "sessions", "file descriptors of sidecar 0"]
                .into_iter()
                .all(|resource| has_case(Violation::Leak, resource)),
        "the checker found:\n{check_result}"
    );
    Ok(())
}

struct Run {
    system: SystemUnderTest,
    app: AppInstance,
    baseline: ResourceUsage,
}

impl Run {
    async fn start(system: SystemUnderTest) -> Result<Self> {
        let baseline = ResourceUsage::measure_when_stable(&system).await?;
        let run = Self {
            app: AppInstance::start(&system),
            system,
            baseline,
        };
        run.wait_for_progress(|_| true).await?;
        Ok(run)
    }

    fn recorder(&self) -> &Recorder {
        &self.app.shared.recorder
    }

    /// Waits until each job selected by `is_selected` has completed a request that started after this call. The bulk
    /// senders are throttled meanwhile, because on a slow machine they would make the other jobs time out.
    async fn wait_for_progress(&self, is_selected: fn(&str) -> bool) -> Result<()> {
        self.app.shared.quota.store(0, Relaxed);
        let since = self.recorder().now();
        let check = || async {
            let history = self.recorder().history();
            let stalled_jobs: Vec<_> = history
                .last_successes
                .iter()
                .filter(|(job, last_success)| is_selected(job) && **last_success < since)
                .collect();
            ensure!(
                stalled_jobs.is_empty() && !history.last_successes.is_empty(),
                "no progress since {since:.1?} in: {stalled_jobs:.1?}\nproblems: {:?}\nbacklog: {:?}\nlast protocol error: {:?}",
                history.problems,
                history.backlog,
                history.protocol_errors.last()
            );
            Ok(())
        };
        retry_until_ok("the application's jobs to make progress", check).await
    }

    /// Waits until `messages` messages are confirmed, and lets the bulk senders run at full speed up to `quota`.
    async fn wait_for_confirms(&self, messages: usize, quota: usize) -> Result<()> {
        self.app.shared.quota.store(quota, Relaxed);
        wait_until(
            || ready(Ok(self.recorder().history().confirmed)),
            |confirmed_count| *confirmed_count >= messages,
        )
        .await?;
        Ok(())
    }

    /// Injects `fault`. Most faults are followed by a recovery; after the others, the next fault starts while the
    /// sidecars are reconnecting.
    async fn inject_fault(&self, fault: Fault, rng: &mut Rng) -> Result<()> {
        let delay = ms(rng.u64(..300));
        let recovery = rng.u32(..10);
        sleep(delay).await;
        let from = self.recorder().now();
        fault.inject(&self.system, &self.app, rng).await?;
        self.recorder().history().faults.push((
            fault,
            Span {
                from,
                to: self.recorder().now(),
            },
        ));
        match recovery {
            0..2 => Ok(()),
            2 => self.wait_for_progress(|_| true).await,
            _ => self.wait_for_progress(|job| job.starts_with("send pushed")).await,
        }
    }

    fn format_latest_faults(&self) -> String {
        let history = self.recorder().history();
        format!(
            "{:.1?}",
            &history.faults[history.faults.len().saturating_sub(5)..]
        )
    }

    /// Stops the application and drains the queues. The sidecars get `release_timeout` to release their idle
    /// resources.
    async fn finish(self, release_timeout: Duration) -> Result<History> {
        self.wait_for_progress(|_| true)
            .await
            .with_context(|| format!("after {}", self.format_latest_faults()))?;
        let Self {
            system,
            app,
            baseline,
        } = self;
        let shared = app.shared.clone();
        let recorder = &shared.recorder;
        let from = recorder.now();
        app.stop_immediately().await?;
        recorder.history().faults.push((
            Fault::KillApp,
            Span {
                from,
                to: recorder.now(),
            },
        ));
        let resource_usages = baseline.compare_with_current(&system, release_timeout).await?;
        try_join_all(system.sidecars().iter().map(|sidecar| sidecar.stop())).await?;
        try_join_all(Workload::ALL.map(|workload| drain_queues(&system.context, workload, recorder))).await?;
        Ok(History {
            resource_usages,
            ..std::mem::take(&mut recorder.history())
        })
    }
}

async fn drain_queues(context: &TestContext, workload: Workload, recorder: &Recorder) -> Result<()> {
    let client = context.broker.connect_client().await?;
    let config = context.read_config("app")?;
    for (name, outcome) in [
        (workload.name().to_owned(), DeliveryOutcome::Drained),
        (format_dead_letter_name(workload), DeliveryOutcome::DeadLetter),
    ] {
        let receiver = client
            .attach_receiver(&config.receive[&name].destination.terminus)
            .await?;
        loop {
            let messages = receiver.receive_up_to(5000, secs(2)).await?;
            if messages.is_empty() {
                break;
            }
            for message in messages {
                let mut history = recorder.history();
                let delivery = if workload == Workload::Mixed {
                    let content = Content {
                        body: message.body_bytes().to_vec(),
                        content_type: message.content_type.clone().unwrap_or_default(),
                        properties: None,
                    };
                    history.record_mixed_delivery(&content, recorder.now(), outcome)
                } else {
                    history.record_delivery(workload, &message.body_text(), recorder.now(), outcome)
                };
                if delivery.is_none() {
                    eprintln!(
                        "{name} has a message that was never sent: {:.2000}",
                        format!("{message:?}")
                    );
                }
            }
        }
    }
    Ok(())
}
