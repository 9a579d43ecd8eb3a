//! The queueside sidecar: pooled AMQP 1.0 messaging for the application in its pod, over localhost HTTP and
//! gRPC.
//!
//! This crate has the flags, sockets, protocol front ends and push handlers. All messaging logic is behind
//! [`queueside_messaging::Client`]. A module imports only the modules that are declared in earlier groups
//! below.

#![deny(missing_docs)]

mod cli;
mod limits;
mod sockets;
mod telemetry;

mod body_budget;
mod connection_budget;
mod http_common;

mod frontend;
mod push;

mod admin;
mod config_watcher;
mod server;

mod commands;
mod run;

pub use crate::cli::Cli;
// Public only for the fuzz targets.
#[doc(hidden)]
pub use crate::http_common::headers::{create_message_headers, parse_message_headers};

/// Runs the sidecar until SIGTERM or SIGINT, or runs the subcommand in `cli`.
///
/// # Errors
/// The first config is invalid, a socket cannot be bound, or the subcommand failed.
pub fn run(cli: &Cli) -> anyhow::Result<()> {
    telemetry::init_logging(cli.log_level);
    // One thread uses less CPU for each message than two, and is faster than a broker. The messaging crate
    // also requires it: code between two awaits must not be preempted.
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?;
    if let Some(command) = cli.command {
        return runtime.block_on(commands::run_command(cli, command));
    }

    let tracer_provider = telemetry::init_span_exporter()?;
    let result = runtime.block_on(run::serve_until_signal(cli));
    // A blocked DNS lookup must not delay the exit.
    runtime.shutdown_background();
    if let Some(provider) = tracer_provider
        && let Err(error) = provider.shutdown()
    {
        tracing::warn!(%error, "the last spans were not exported");
    }
    result
}

/// Returns a proptest configuration with a fixed seed, so that every run generates the same cases.
#[cfg(test)]
fn create_seeded_config() -> proptest::test_runner::Config {
    use proptest::test_runner::{Config, RngSeed};
    Config {
        rng_seed: RngSeed::Fixed(7070),
        failure_persistence: None,
        ..Config::default()
    }
}
