//! The operator's benchmark. docs/performance.md describes the method.

mod baseline;
mod cluster;
mod scale;
mod speed;
mod topology;

use std::path::PathBuf;

use anyhow::Result;
use clap::{Parser, ValueEnum};

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Part {
    /// One Queue at a time, compared with the broker requests alone
    One,
    /// Many Queues at once, compared with a plain loop
    Many,
    /// Memory and CPU as resources are added, on a Broker of type AMQP
    Scale,
}

#[derive(Parser)]
struct Options {
    /// The parts to run
    #[arg(long, value_delimiter = ',', default_value = "one,many,scale")]
    only: Vec<Part>,
    /// The number of Queues that the part `many` creates
    #[arg(long, default_value_t = 1000)]
    queues: usize,
    /// The final number of resources in the part `scale`
    #[arg(long, default_value_t = 10_000)]
    resources: usize,
    /// A binary of RabbitMQ's messaging-topology-operator, to compare with
    #[arg(long, value_name = "FILE", requires = "topology_crds")]
    topology_operator: Option<PathBuf>,
    /// A directory with that operator's CRDs and the RabbitmqCluster CRD, which it watches
    #[arg(long, value_name = "DIR", requires = "topology_operator")]
    topology_crds: Option<PathBuf>,
    /// Set by `cargo bench`; `cargo test --all-targets` runs this program without it
    #[arg(long, hide = true)]
    bench: bool,
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let options = Options::parse();
    if !options.bench {
        return Ok(());
    }
    e2e::usage::raise_open_file_limit()?;
    let peer = options.topology_operator.zip(options.topology_crds);
    let peer = peer.map(|(binary, crds)| topology::Peer { binary, crds });
    for part in options.only {
        match part {
            Part::One => speed::measure_single_queue().await?,
            Part::Many => speed::measure_many_queues(options.queues, peer.as_ref()).await?,
            Part::Scale => scale::run(options.resources).await?,
        }
    }
    Ok(())
}
