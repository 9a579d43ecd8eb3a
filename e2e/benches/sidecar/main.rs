//! The sidecar's benchmark. docs/performance.md describes the method.

mod camel;
mod case;
mod chart;
mod dapr;
mod goals;
mod load;
mod options;
mod process_under_test;
mod recorder;
mod report;
mod results;
mod setup;

use std::fs;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use clap::Parser;
use e2e::fixtures::tools::get_repository_root;
use e2e::fixtures::{BrokerKind, BrokerOptions, TestBroker, get_binary_path};

use crate::case::{Case, Operation, Via};
use crate::load::handler::SLOW_HANDLER_DELAY;
use crate::options::Options;
use crate::recorder::RunLength;
use crate::results::{Results, Sample, format_number};
use crate::setup::GroupSetup;

const BACKLOG: u64 = 1_000_000;
/// The estimated rate that sizes the backlog of a case's warm-up run. Later runs use the measured rate.
const INITIAL_RATE_ESTIMATE: f64 = 10_000.0;
/// Much more than any consumer prefetches.
const MIN_PREFILL_MESSAGES: u64 = 8_000;
const MAX_PREFILL_BYTES: usize = 512 << 20;
const SLOW_PUSH_TIME: Duration = Duration::from_secs(4);

fn main() -> Result<()> {
    let options = Options::parse();
    let groups = options.groups();
    ensure!(!groups.is_empty(), "none of the selected cases is supported");
    // `cargo test --all-targets` runs this too, without `--bench`.
    if options.list || !options.bench {
        for case in groups.iter().flatten() {
            println!("{case}");
        }
        return Ok(());
    }
    let mut results = options
        .samples
        .as_deref()
        .map(Results::load)
        .transpose()?
        .unwrap_or_default();
    if options.report {
        return write_report(&results, options.docs);
    }
    if options.peers.daprd.is_none() {
        eprintln!("Skipping Dapr, because --daprd is not set.");
    }
    e2e::usage::raise_open_file_limit()?;
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?;
    let failures =
        tokio::task::LocalSet::new().block_on(&runtime, run_all(&options, &groups, &mut results))?;
    write_report(&results, options.docs)?;
    ensure!(
        failures.is_empty(),
        "these cases failed:\n{}",
        failures.join("\n")
    );
    Ok(())
}

/// Runs all groups, continuing after a failed case, and returns the failures.
async fn run_all(options: &Options, groups: &[Vec<Case>], results: &mut Results) -> Result<Vec<String>> {
    // Build the binary first, so that the first run does not count the build as startup time.
    get_binary_path("queueside-sidecar").await?;
    let started_at = Instant::now();
    let mut failures = Vec::new();
    for groups in groups.chunk_by(|left, right| left[0].broker == right[0].broker) {
        let settings = BrokerOptions {
            for_benchmark: true,
            ..BrokerOptions::default()
        };
        let broker = Arc::new(TestBroker::start_with(groups[0][0].broker, settings).await?);
        for group in groups {
            let outcomes = async {
                let setup = GroupSetup::set_up(broker.clone(), group, options.peers.clone()).await?;
                let outcomes = run_alternating(options, &setup, group, started_at).await?;
                setup.delete_queues().await?;
                anyhow::Ok(outcomes)
            };
            let outcomes = outcomes.await.unwrap_or_else(|error| {
                eprintln!("the group of {} failed: {error:?}", group[0]);
                vec![None; group.len()]
            });
            for (&case, outcome) in group.iter().zip(outcomes) {
                if outcome.is_none() {
                    failures.push(case.to_string());
                }
                results.set(case, outcome.unwrap_or_default());
            }
            if let Some(path) = &options.samples {
                results.save(path)?;
            }
        }
    }
    Ok(failures)
}

/// Runs the cases in alternation. Returns the samples of each case, or `None` if one of its runs failed. Round 0 is
/// an unreported warm-up.
async fn run_alternating(
    options: &Options,
    setup: &GroupSetup,
    cases: &[Case],
    started_at: Instant,
) -> Result<Vec<Option<Vec<Sample>>>> {
    let mut outcomes = vec![Some(Vec::new()); cases.len()];
    let mut rates = vec![INITIAL_RATE_ESTIMATE; cases.len()];
    for round in 0..=options.rounds {
        for ((&case, rate), outcome) in cases.iter().zip(&mut rates).zip(&mut outcomes) {
            let Some((samples, get_run_length)) =
                outcome
                    .as_mut()
                    .zip(get_run_length(case, round, options.seconds, *rate))
            else {
                continue;
            };
            match setup.run(case, get_run_length).await {
                Ok(sample) => {
                    *rate = sample.timing.rate;
                    let elapsed_seconds = started_at.elapsed().as_secs();
                    let cpu = format_number(sample.timing.cpu_us);
                    eprintln!(
                        "{elapsed_seconds:4} s, round {round}: {case}: {}/s, {cpu} µs of CPU each",
                        format_number(*rate)
                    );
                    if round > 0 {
                        samples.push(sample);
                    }
                }
                Err(error) => {
                    eprintln!("{case} failed: {error:?}");
                    *outcome = None;
                    setup.purge(case).await?;
                }
            }
        }
    }
    Ok(outcomes)
}

/// Returns `None` if the case skips this round. `rate` is the rate of its previous run.
fn get_run_length(case: Case, round: u16, seconds: f64, rate: f64) -> Option<RunLength> {
    let seconds = seconds * if round == 0 { get_warm_up_factor(case) } else { 1.0 };
    match case.operation {
        Operation::Backlog => (round == 1).then_some(RunLength::Messages(BACKLOG)),
        Operation::SlowPush => (round > 0).then(|| {
            RunLength::Messages(
                SLOW_PUSH_TIME.div_duration_f64(SLOW_HANDLER_DELAY) as u64 * case.callers as u64,
            )
        }),
        operation if operation.drains_queue() => {
            let max_messages = (MAX_PREFILL_BYTES / case.size.bytes()) as u64;
            Some(RunLength::Messages(
                ((rate * seconds) as u64)
                    .max(MIN_PREFILL_MESSAGES)
                    .min(max_messages),
            ))
        }
        // A single caller sends too few requests for a 99th percentile, and attaching many links takes time.
        Operation::Send if case.callers == 1 || case.destinations > 1 => {
            Some(RunLength::Time(Duration::from_secs_f64(seconds * 3.0)))
        }
        _ => Some(RunLength::Time(Duration::from_secs_f64(seconds))),
    }
}

/// A JVM needs a longer warm-up for its JIT compiler.
fn get_warm_up_factor(case: Case) -> f64 {
    match (case.broker, Via::CAMEL.contains(&case.via)) {
        (_, true) => 12.0,
        (BrokerKind::RabbitMq, _) => 0.4,
        _ => 4.0,
    }
}

fn write_report(results: &Results, docs: bool) -> Result<()> {
    let mut goals = String::new();
    report::write_goals(&mut goals, results)?;
    println!("\n## goals\n\n{goals}");
    let mut sections = Vec::new();
    for broker in BrokerKind::ALL
        .into_iter()
        .filter(|&broker| results.cases().any(|case| case.broker == broker))
    {
        let mut table = String::new();
        report::write_cases(&mut table, results, broker)?;
        sections.push((broker.name(), table));
    }
    for (name, table) in &sections {
        println!("\n## {name}\n\n{table}");
    }
    if docs {
        let path = get_repository_root().join("docs/performance.md");
        let mut page = fs::read_to_string(&path)?;
        for (name, table) in &sections {
            page = report::replace_section(&page, name, table)
                .with_context(|| format!("{} has no marker for {name}", path.display()))?;
        }
        let mut svg = String::new();
        chart::draw_chart(&mut svg, results)?;
        fs::write(path.with_extension("svg"), svg)?;
        fs::write(path, page)?;
    }
    Ok(())
}
