//! The command-line options, and the cases that they select.

use std::path::PathBuf;

use clap::{Parser, ValueEnum};
use e2e::fixtures::BrokerKind;

use crate::case::{Case, Operation, Size, Via, create_default_groups};

/// Benchmarks the sidecar against a direct AMQP client, Dapr and Camel. Without a case selection, it runs the default
/// set. Each selection flag takes a comma-separated list, and all supported combinations are run.
#[derive(Parser)]
#[command(bin_name = "cargo bench -p e2e --bench sidecar --")]
pub struct Options {
    #[command(flatten)]
    selection: CaseSelection,
    #[command(flatten)]
    pub peers: PeerPrograms,
    /// Timed runs of each case
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u16).range(1..))]
    pub rounds: u16,
    /// The duration of a run in seconds
    #[arg(long, default_value_t = 1.25)]
    pub seconds: f64,
    /// Also write the tables and the chart into docs/
    #[arg(long)]
    pub docs: bool,
    /// Store the samples in this JSON file, and include its existing samples of other cases in the report
    #[arg(long)]
    pub samples: Option<PathBuf>,
    /// Report the samples in --samples without running a case
    #[arg(long, requires = "samples")]
    pub report: bool,
    /// Print the cases without running them
    #[arg(long)]
    pub list: bool,
    /// Set by `cargo bench`
    #[arg(long, hide = true)]
    pub bench: bool,
}

/// The programs that are compared with the sidecar and that the benchmark cannot install.
#[derive(clap::Args, Clone)]
pub struct PeerPrograms {
    /// A daprd binary; without one, Dapr is skipped
    #[arg(long, env = "QUEUESIDE_DAPRD")]
    pub daprd: Option<PathBuf>,
    /// Another build of the sidecar. It runs every case of `--via http` too, alternating with this build
    #[arg(long)]
    pub baseline: Option<PathBuf>,
}

#[derive(clap::Args, Default, PartialEq)]
#[command(next_help_heading = "Case selection")]
struct CaseSelection {
    /// [default: rabbitmq]
    #[arg(long, value_delimiter = ',')]
    broker: Vec<BrokerKind>,
    /// [default: send]
    #[arg(long, value_delimiter = ',')]
    operation: Vec<Operation>,
    /// [default: direct,http]
    #[arg(long, value_delimiter = ',')]
    via: Vec<Via>,
    /// [default: 1KiB]
    #[arg(long, value_delimiter = ',')]
    size: Vec<Size>,
    /// [default: 64; 4 for batches; 1 for transactions and browsing]
    #[arg(long, value_delimiter = ',', value_parser = clap::value_parser!(u16).range(1..))]
    callers: Vec<u16>,
    /// [default: 1]
    #[arg(long, value_delimiter = ',', value_parser = clap::value_parser!(u16).range(1..))]
    destinations: Vec<u16>,
    /// Requests per second, or 0 for no limit [default: 0]
    #[arg(long, value_delimiter = ',')]
    offered: Vec<u32>,
    /// Use every value of each selection flag that is not set. With no other flag, this takes hours
    #[arg(long)]
    all: bool,
}

impl Options {
    /// Returns the selected cases. The cases in a group share their queues and run in alternation.
    pub fn groups(&self) -> Vec<Vec<Case>> {
        let mut groups = if self.selection == CaseSelection::default() {
            create_default_groups()
        } else {
            self.selection.groups()
        };
        for group in &mut groups {
            group.retain(|case| case.is_supported() && case.via != Via::Baseline);
            group.retain(|case| self.peers.daprd.is_some() || !Via::DAPR.contains(&case.via));
            if self.peers.baseline.is_some() {
                *group = group.iter().copied().flat_map(add_baseline_case).collect();
            }
        }
        groups.retain(|group| !group.is_empty());
        groups
    }
}

/// Returns `case`, followed by the same case for the baseline if it runs over HTTP/1.1.
fn add_baseline_case(case: Case) -> Vec<Case> {
    if case.via == Via::Http {
        vec![case, case.via(Via::Baseline)]
    } else {
        vec![case]
    }
}

impl CaseSelection {
    fn select_values<'a, T>(&self, selected: &'a [T], defaults: &'a [T], all: &'a [T]) -> &'a [T] {
        match selected {
            [] if self.all => all,
            [] => defaults,
            _ => selected,
        }
    }

    fn groups(&self) -> Vec<Vec<Case>> {
        let mut groups = Vec::new();
        for &broker in self.select_values(&self.broker, &[BrokerKind::RabbitMq], &BrokerKind::ALL) {
            for &operation in
                self.select_values(&self.operation, &[Operation::Send], Operation::value_variants())
            {
                for &count in self.select_values(&self.destinations, &[1], &[1, 200]) {
                    groups.push(self.expand_case(Case::new(broker, operation).destinations(count.into())));
                }
            }
        }
        groups
    }

    fn expand_case(&self, base_case: Case) -> Vec<Case> {
        let default_size = if base_case.operation == Operation::Backlog {
            Size::B100
        } else {
            base_case.size
        };
        let mut cases = Vec::new();
        for &size in self.select_values(&self.size, &[default_size], Size::value_variants()) {
            for &callers in self.select_values(&self.callers, &[base_case.callers as u16], &[1, 16, 64, 1000])
            {
                for &offered in self.select_values(&self.offered, &[0], &[0, 500]) {
                    for &via in
                        self.select_values(&self.via, &[Via::Direct, Via::Http], Via::value_variants())
                    {
                        let case = Case {
                            size,
                            callers: callers.into(),
                            offered: (offered > 0).then_some(offered),
                            via,
                            ..base_case
                        };
                        let case = if via == Via::Direct { case.direct() } else { case };
                        if !cases.contains(&case) {
                            cases.push(case);
                        }
                    }
                }
            }
        }
        cases
    }
}
