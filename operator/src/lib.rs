//! Turns queueside's resources into configuration on message brokers.
//!
//! - `provision` compares the desired state with one broker and applies the difference.
//! - `controller` derives the desired state from the Kubernetes API and writes the results back.
//! - `injector` adds the sidecar to labelled pods.
//! - `commands` implements the subcommands of [`cli::Command`].

mod arguments;
pub mod cli;
mod commands;
mod controller;
mod credentials;
mod injector;
mod leader_election;
mod metrics;
mod provision;
