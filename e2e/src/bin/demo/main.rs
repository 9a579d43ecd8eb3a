//! `cargo demo`: runs queueside on a real API server and a real broker, and prints the commands that a user would
//! type.

mod scenario;
mod setup;
mod terminal;

use anyhow::Result;
use clap::Parser;
use e2e::fixtures::BrokerKind;

use self::setup::DemoSetup;

/// Applies examples/ to a new cluster, then sends, requests and publishes through two sidecars.
#[derive(Parser)]
#[command(bin_name = "cargo demo")]
struct Arguments {
    /// The broker to start.
    #[arg(long, value_enum, default_value_t = BrokerKind::RabbitMq)]
    broker: BrokerKind,
    /// Leave everything running until Ctrl-C.
    #[arg(long)]
    keep: bool,
    /// Run the operator and the sidecars as plain processes even as root, with no images, Helm or pods.
    #[arg(long)]
    no_pods: bool,
}

#[tokio::main]
async fn main() -> Result<()> {
    let arguments = Arguments::parse();
    let setup = if e2e::node::is_root() && !arguments.no_pods {
        DemoSetup::start_with_pods(arguments.broker).await?
    } else {
        DemoSetup::start_with_processes(arguments.broker).await?
    };
    scenario::run_scenario(&setup).await?;
    if arguments.keep {
        setup.print_usage();
        tokio::signal::ctrl_c().await?;
    } else {
        terminal::print_heading("Done. `cargo demo --keep` leaves everything running.");
    }
    Ok(())
}
