//! The command line: parses a subcommand and dispatches to `commands`.

use std::io::Write;
use std::process::ExitCode;

use crate::commands::{ManifestArgs, apply, import, run};
use crate::provision::Mode;

/// Turns queueside resources into configuration on message brokers
#[derive(clap::Parser)]
#[command(name = "queueside-operator", version, about)]
pub enum Command {
    /// Run the controllers, against the usual kubeconfig or service account
    Run(Box<run::Options>),
    /// Print the CustomResourceDefinitions
    Crds,
    /// Show what `apply` would change; exit with 0 for nothing, 2 for changes and 1 on an error
    Plan(apply::Options),
    /// Configure brokers from files, with no Kubernetes
    Apply(apply::Options),
    /// Print Queues and Topics for what the Broker in a file already has
    Import(ManifestArgs),
}

impl Command {
    /// Runs the subcommand and returns the exit code of the process.
    pub async fn execute(self) -> anyhow::Result<ExitCode> {
        match self {
            Self::Run(options) => run::run(*options).await?,
            Self::Crds => std::io::stdout().write_all(queueside_crds::schema::render_yaml()?.as_bytes())?,
            Self::Plan(options) => return apply::run(&options, Mode::Plan).await,
            Self::Apply(options) => return apply::run(&options, Mode::Apply).await,
            Self::Import(manifests) => import::run(&manifests).await?,
        }
        Ok(ExitCode::SUCCESS)
    }
}
