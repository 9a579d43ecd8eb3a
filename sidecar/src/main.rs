//! The `queueside-sidecar` binary.

use std::process::ExitCode;

use clap::Parser;
use queueside_sidecar::Cli;

fn main() -> ExitCode {
    match queueside_sidecar::run(&Cli::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            tracing::error!("{error:#}");
            ExitCode::FAILURE
        }
    }
}
