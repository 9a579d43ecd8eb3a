//! Measures the operator's memory and CPU time as resources are added. Half are Queues, and half are Endpoints that
//! use two Queues.

use anyhow::{Result, ensure};
use e2e::fixtures::{Operator, retry_until_ok};
use e2e::harness::Metrics;
use e2e::usage::{read_cpu_time, read_peak_resident_kib};
use queueside_crds::key::Kind;
use serde_json::json;

use crate::cluster::{Cluster, build_manifest, build_queue};

const STEPS: usize = 4;

pub async fn run(resource_count: usize) -> Result<()> {
    let cluster = Cluster::start().await?;
    let broker = build_manifest(
        Kind::Broker,
        "main",
        json!({"type": "AMQP", "urls": ["amqp://127.0.0.1"]}),
    );
    let operator = cluster.start_operator(&[broker]).await?;
    let pairs_per_step = resource_count / STEPS / 2;
    let build_endpoint = |number: usize| {
        let receive_queue = format!("queue-{number}");
        let send_queue = format!("queue-{}", number / 2);
        build_manifest(
            Kind::Endpoint,
            &format!("app-{number}"),
            json!({"send": [{"queue": send_queue}], "receive": [{"queue": receive_queue}]}),
        )
    };
    println!("\n| resources | CPU so far | for each resource | peak memory |\n|---|---|---|---|");
    for step in 0..STEPS {
        let numbers = step * pairs_per_step..(step + 1) * pairs_per_step;
        let queues = Vec::from_iter(
            numbers
                .clone()
                .map(|number| build_queue(&format!("queue-{number}"))),
        );
        cluster
            .create_ready(&Kind::Queue.to_api_resource(), &queues)
            .await?;
        cluster
            .create_ready(
                &Kind::Endpoint.to_api_resource(),
                &Vec::from_iter(numbers.map(build_endpoint)),
            )
            .await?;
        print_row(&operator, 2 * pairs_per_step * (step + 1), "")?;
    }

    operator.stop().await?;
    let operator = Operator::start(cluster.api.kubeconfig(), &[]).await?;
    let total = 2 * pairs_per_step * STEPS;
    retry_until_ok("the operator to load all resources", || async {
        let ready = Metrics(operator.scrape_metrics().await?).sum("resource_ready");
        ensure!(ready > total as f64, "{ready} resources are Ready");
        Ok(())
    })
    .await?;
    // The operator serves a scrape only between iterations of its loop, so by the next scrape it has reconciled all
    // resources.
    let writes = Metrics(operator.scrape_metrics().await?).sum("operator_api_writes_total");
    ensure!(writes == 0.0, "the restart led to {writes} writes");
    print_row(&operator, total, ", restarted and scraped")
}

fn print_row(operator: &Operator, resource_count: usize, note: &str) -> Result<()> {
    let seconds = read_cpu_time(operator.pid())?.as_secs_f64();
    let kib = read_peak_resident_kib(operator.pid())?;
    let ms_per_resource = seconds * 1000.0 / resource_count as f64;
    println!(
        "| {resource_count}{note} | {seconds:.1} s | {ms_per_resource:.2} ms | {} MiB |",
        kib.div_ceil(1024)
    );
    Ok(())
}
