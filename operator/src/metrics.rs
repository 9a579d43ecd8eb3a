//! The operator's counters and latency histograms, in Prometheus's default registry.
//!
//! A metric is registered on first use. The metric names and the label names are user-facing.

use std::sync::LazyLock;
use std::time::Instant;

use prometheus::{HistogramVec, IntCounterVec, register_histogram_vec, register_int_counter_vec};

/// A counter and a latency histogram for one kind of operation. The last label is the result, which only the
/// counter has.
struct OperationMetrics {
    counter: IntCounterVec,
    histogram: HistogramVec,
}

impl OperationMetrics {
    /// Returns `None` if the registry rejects a name. The operation is then not recorded.
    fn register(counter_name: &str, histogram_name: &str, help: &str, label_names: &[&str]) -> Option<Self> {
        let (_result_label, histogram_labels) = label_names.split_last()?;
        Some(Self {
            counter: register_int_counter_vec!(counter_name, help, label_names).ok()?,
            histogram: register_histogram_vec!(histogram_name, help, histogram_labels).ok()?,
        })
    }
}

fn record_operation(metrics: Option<&OperationMetrics>, label_values: &[&str], started_at: Instant) {
    if let Some(metrics) = metrics
        && let Some((_result, histogram_values)) = label_values.split_last()
    {
        let seconds = started_at.elapsed().as_secs_f64();
        metrics.counter.with_label_values(label_values).inc();
        metrics
            .histogram
            .with_label_values(histogram_values)
            .observe(seconds);
    }
}

/// Records a completed request to `broker`'s management API.
pub fn record_broker_call(broker: &str, method: &str, status: &str, started_at: Instant) {
    static METRICS: LazyLock<Option<OperationMetrics>> = LazyLock::new(|| {
        OperationMetrics::register(
            "queueside_operator_broker_calls_total",
            "queueside_operator_broker_call_seconds",
            "Requests to a broker's management API",
            &["broker", "method", "status"],
        )
    });
    record_operation(METRICS.as_ref(), &[broker, method, status], started_at);
}

/// Records a completed reconcile batch on `broker`.
pub fn record_reconcile(broker: &str, result: &str, started_at: Instant) {
    static METRICS: LazyLock<Option<OperationMetrics>> = LazyLock::new(|| {
        OperationMetrics::register(
            "queueside_operator_reconciles_total",
            "queueside_operator_reconcile_seconds",
            "Reconcile batches (observe, plan and apply) on a broker",
            &["broker", "result"],
        )
    });
    record_operation(METRICS.as_ref(), &[broker, result], started_at);
}

/// Records a completed write to the Kubernetes API server. `target` is the kind of data that was written.
pub fn record_api_write(target: &str, result: &str, started_at: Instant) {
    static METRICS: LazyLock<Option<OperationMetrics>> = LazyLock::new(|| {
        OperationMetrics::register(
            "queueside_operator_api_writes_total",
            "queueside_operator_api_write_seconds",
            "Writes to the Kubernetes API server",
            &["what", "result"],
        )
    });
    record_operation(METRICS.as_ref(), &[target, result], started_at);
}
