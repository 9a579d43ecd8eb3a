//! The `queueside-operator` program.

use std::process::ExitCode;

use clap::Parser;
use queueside_operator::cli::Command;

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    // On a usage error clap exits with 2, which `plan` uses for "there are changes".
    let command = match Command::try_parse() {
        Ok(command) => command,
        Err(error) => {
            let _ = error.print();
            return if error.use_stderr() {
                ExitCode::FAILURE
            } else {
                ExitCode::SUCCESS
            };
        }
    };
    #[allow(deprecated, reason = "ring builds into a static binary with no CMake")]
    let _ = rustls::crypto::ring::default_provider().install_default();
    match command.execute().await {
        Ok(exit_code) => exit_code,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}
