//! Collects metric names, types, label names and label values from Prometheus's text format.

use e2e::harness::Metrics;

use super::{Names, Snapshot};
use crate::prelude::*;

/// Labels whose values come from a fixed set. The values of the others are names that users choose, or HTTP terms.
const ENUMERATED_LABELS: [&str; 8] = [
    "kind",
    "operation",
    "outcome",
    "reason",
    "result",
    "state",
    "want",
    "what",
];

/// Verifies the categories `<program>_metrics` and `<program>_label_values`.
///
/// A series exists only after its event has occurred, so the second category holds the values that the test's
/// workload always produces.
pub async fn verify_metrics(program: &str, scrape: impl AsyncFn() -> Result<Metrics>) -> Result<()> {
    Snapshot::load(&format!("{program}_label_values"))?
        .without_addition_tracking()
        .wait_and_verify(async || Ok(parse_label_values(&scrape().await?)))
        .await?;
    Snapshot::load(&format!("{program}_metrics"))?
        .wait_and_verify(async || Ok(parse_metric_names(&scrape().await?)))
        .await
}

fn parse_metric_names(metrics: &Metrics) -> Names {
    let types = metrics
        .0
        .lines()
        .filter_map(|line| line.strip_prefix("# TYPE ")?.split_once(' '));
    let mut names: Names = types
        .map(|(metric, metric_type)| format!("{metric} type {metric_type}"))
        .collect();
    names.extend(iter_labels(metrics).map(|(metric, label, _)| format!("{metric} label {label}")));
    names
}

fn parse_label_values(metrics: &Metrics) -> Names {
    iter_labels(metrics)
        .filter(|(_, label, _)| ENUMERATED_LABELS.contains(label))
        .map(|(metric, label, value)| format!("{metric} {label}={value}"))
        .collect()
}

/// Yields the metric name, label name and label value for each label. A histogram is represented by its `_count`.
fn iter_labels(metrics: &Metrics) -> impl Iterator<Item = (&str, &str, &str)> {
    metrics
        .0
        .lines()
        .filter(|line| !line.starts_with('#'))
        .filter_map(|line| line.rsplit_once('}')?.0.split_once('{'))
        .filter(|(metric, _)| !metric.ends_with("_bucket") && !metric.ends_with("_sum"))
        .flat_map(|(metric, labels)| {
            let pairs = labels.split(',').filter_map(|pair| pair.split_once('='));
            pairs.map(move |(label, value)| {
                (metric.trim_end_matches("_count"), label, value.trim_matches('"'))
            })
        })
}
