//! Measures the time until Queues are Ready on RabbitMQ.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use e2e::fixtures::{BrokerKind, BrokerOptions, Process, TestBroker};
use e2e::usage::{read_cpu_time, read_peak_resident_kib};
use http::Method;
use queueside_crds::key::Kind;
use serde_json::{Value, json};

use crate::baseline::{self, ManagementClient};
use crate::cluster::{CONCURRENCY, Cluster, NAMESPACE, build_queue, run_concurrently};
use crate::topology::{self, Peer};

const WARM_UP_ROUNDS: usize = 3;
const ROUNDS: usize = 30;

async fn start_cluster_and_broker() -> Result<(Cluster, TestBroker)> {
    let options = BrokerOptions {
        for_benchmark: true,
        ..BrokerOptions::default()
    };
    tokio::try_join!(
        Cluster::start(),
        TestBroker::start_with(BrokerKind::RabbitMq, options)
    )
}

async fn measure_duration(work: impl Future<Output = Result<()>>) -> Result<Duration> {
    let started_at = Instant::now();
    work.await?;
    Ok(started_at.elapsed())
}

pub async fn measure_single_queue() -> Result<()> {
    let (cluster, broker) = start_cluster_and_broker().await?;
    let _operator = cluster
        .start_operator(&broker.build_manifests(NAMESPACE, "main")?)
        .await?;
    let management = ManagementClient::new(&broker)?;
    let kind = Kind::Queue.to_api_resource();
    let mut rounds = Vec::new();
    for round in 0..WARM_UP_ROUNDS + ROUNDS {
        let operator_duration =
            measure_duration(cluster.create_ready(&kind, &[build_queue(&format!("ours-{round}"))])).await?;
        rounds.push([
            measure_duration(management.create_queue_objects(&format!("plain-{round}"))).await?,
            operator_duration,
        ]);
    }
    println!("\n| one Queue, {ROUNDS} times | median | slowest |\n|---|---|---|");
    for (column, title) in ["the broker's calls alone", "from `create` to Ready"]
        .into_iter()
        .enumerate()
    {
        let mut times = Vec::from_iter(
            rounds[WARM_UP_ROUNDS..]
                .iter()
                .map(|round| round[column].as_millis()),
        );
        times.sort_unstable();
        println!(
            "| {title} | {} ms | {} ms |",
            times[ROUNDS / 2],
            times[ROUNDS - 1]
        );
    }
    Ok(())
}

#[derive(Clone, Copy)]
enum Implementation<'a> {
    Loop,
    Queueside,
    Topology(&'a Peer, usize),
}

pub async fn measure_many_queues(count: usize, peer: Option<&Peer>) -> Result<()> {
    let names = Vec::from_iter((0..count).map(|number| format!("queue-{number}")));
    let peers = peer
        .into_iter()
        .flat_map(|peer| [CONCURRENCY, 1].map(|workers| Implementation::Topology(peer, workers)));
    println!("\n| {count} Queues | time | against the loop | CPU | peak memory |\n|---|---|---|---|---|");
    let mut baseline_result = None;
    for implementation in [Implementation::Loop, Implementation::Queueside]
        .into_iter()
        .chain(peers)
    {
        let (cluster, broker) = start_cluster_and_broker().await?;
        let (title, duration, usage) = implementation.run(&cluster, &broker, &names).await?;
        let definitions = list_definitions(&broker).await?;
        let (baseline_duration, baseline_definitions) =
            baseline_result.get_or_insert_with(|| (duration, definitions.clone()));
        ensure!(
            definitions == *baseline_definitions,
            "{title} created different objects than the loop"
        );
        println!(
            "| {title} | {:.1} s | {:.2} | {usage} |",
            duration.as_secs_f64(),
            duration.div_duration_f64(*baseline_duration)
        );
    }
    Ok(())
}

impl Implementation<'_> {
    async fn run(
        self,
        cluster: &Cluster,
        broker: &TestBroker,
        names: &[String],
    ) -> Result<(String, Duration, String)> {
        let kind = Kind::Queue.to_api_resource();
        let manifests = Vec::from_iter(names.iter().map(|name| build_queue(name)));
        match self {
            Self::Loop => {
                let management = ManagementClient::new(broker)?;
                management
                    .create_object(&baseline::build_dead_letter_exchange())
                    .await?;
                let work = run_concurrently(
                    names
                        .iter()
                        .map(|name| baseline::provision_queue(cluster, &management, name)),
                );
                Ok((
                    "a plain loop".into(),
                    measure_duration(cluster.wait_until_ready(&kind, &manifests, work)).await?,
                    " | ".into(),
                ))
            }
            Self::Queueside => {
                let operator = cluster
                    .start_operator(&broker.build_manifests(NAMESPACE, "main")?)
                    .await?;
                let duration = measure_duration(cluster.create_ready(&kind, &manifests)).await?;
                Ok(("queueside".into(), duration, format_usage(&operator)?))
            }
            Self::Topology(peer, workers) => {
                let operator = peer.start(cluster, broker, workers).await?;
                let objects =
                    Vec::from_iter(names.iter().flat_map(|name| baseline::build_queue_objects(name)));
                let duration =
                    measure_duration(topology::create_objects(cluster, &objects, "object")).await?;
                Ok((
                    format!("messaging-topology-operator, {workers} at a time"),
                    duration,
                    format_usage(&operator)?,
                ))
            }
        }
    }
}

fn format_usage(process: &Process) -> Result<String> {
    let cpu = read_cpu_time(process.pid())?;
    let kib = read_peak_resident_kib(process.pid())?;
    Ok(format!("{:.1} s | {} MiB", cpu.as_secs_f64(), kib.div_ceil(1024)))
}

/// Lists the broker's objects in sorted order, for comparison.
async fn list_definitions(broker: &TestBroker) -> Result<Vec<String>> {
    let definitions = broker
        .send_rabbitmq_request(Method::GET, "definitions/%2F", None)
        .await?;
    let fields = [
        "name",
        "type",
        "arguments",
        "source",
        "destination",
        "routing_key",
    ];
    let describe = |object: &Value| json!(fields.map(|field| &object[field])).to_string();
    let objects = ["queues", "exchanges", "bindings", "policies"].map(|kind| definitions[kind].as_array());
    let mut described = Vec::from_iter(objects.into_iter().flatten().flatten().map(describe));
    described.sort();
    Ok(described)
}
