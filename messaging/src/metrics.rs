//! The Prometheus metrics of the process.
//!
//! Every label value comes from the config or from this crate and never from a caller, so cardinality is bounded.
//! Counters and histograms are updated as messages pass. Gauges are read from their owners at scrape time.

use std::sync::{LazyLock, OnceLock};

use prometheus::core::Collector;
use prometheus::proto::MetricFamily;
use prometheus::{
    Histogram, HistogramOpts, HistogramVec, IntCounter, IntCounterVec, IntGaugeVec, Opts, Registry,
};
use tokio::time::Instant;

use crate::error::Error;

const DURATION_BUCKETS_SECONDS: [f64; 14] = [
    0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.1, 0.25, 1.0, 5.0, 10.0, 30.0,
];

pub(crate) static METRICS: LazyLock<Metrics> =
    LazyLock::new(|| Metrics::new().expect("the metric names are valid and distinct"));

/// Counts one attempt to load a config.
pub fn count_config_load(is_applied: bool) {
    // Both series exist from the first load, so that the first refusal shows as an increase.
    for (result, is_match) in [("ok", is_applied), ("refused", !is_applied)] {
        METRICS
            .config_loads
            .with_label_values(&[result])
            .inc_by(is_match.into());
    }
}

pub(crate) struct Metrics {
    registry: Registry,
    pub checkouts: IntCounterVec,
    pub pool_wait: HistogramVec,
    pub reply_queue_evictions: IntCounterVec,
    pub reconnects: IntCounterVec,
    pub consumer_stalls: IntCounterVec,
    config_loads: IntCounterVec,
    messages: IntCounterVec,
    operation_seconds: HistogramVec,
}

fn register_collector<C: Collector + Clone + 'static>(
    registry: &Registry,
    collector: C,
) -> prometheus::Result<C> {
    registry.register(Box::new(collector.clone()))?;
    Ok(collector)
}

impl Metrics {
    fn new() -> prometheus::Result<Self> {
        let registry = Registry::new();
        let create_counter = |name, help, labels| {
            register_collector(&registry, IntCounterVec::new(Opts::new(name, help), labels)?)
        };
        let create_histogram = |name, help, labels| {
            let options = HistogramOpts::new(name, help).buckets(DURATION_BUCKETS_SECONDS.into());
            register_collector(&registry, HistogramVec::new(options, labels)?)
        };
        Ok(Self {
            checkouts: create_counter(
                "queueside_pool_checkouts_total",
                "Session checkouts from the pool.",
                &["broker", "want", "result"],
            )?,
            pool_wait: create_histogram(
                "queueside_pool_wait_seconds",
                "Time spent waiting for a pooled session.",
                &["broker"],
            )?,
            reply_queue_evictions: create_counter(
                "queueside_reply_queues_retired_total",
                "Reply queues deleted.",
                &["broker", "reason"],
            )?,
            reconnects: create_counter(
                "queueside_reconnects_total",
                "Connections opened after one was lost.",
                &["broker"],
            )?,
            consumer_stalls: create_counter(
                "queueside_consumer_stalls_total",
                "Consumer links replaced because the broker stopped serving them.",
                &["destination"],
            )?,
            config_loads: create_counter(
                "queueside_config_loads_total",
                "Attempts to load a config.",
                &["result"],
            )?,
            messages: create_counter(
                "queueside_messages_total",
                "Messages by operation and outcome.",
                &["destination", "operation", "outcome"],
            )?,
            operation_seconds: create_histogram(
                "queueside_operation_seconds",
                "Duration of operations.",
                &["destination", "operation"],
            )?,
            registry,
        })
    }

    /// Returns all metrics. `collect_gauges` sets the gauges, which start at zero.
    pub fn gather(&self, collect_gauges: impl FnOnce(&Gauges)) -> prometheus::Result<Vec<MetricFamily>> {
        let gauge_registry = Registry::new();
        collect_gauges(&Gauges::new(&gauge_registry)?);
        let mut families = self.registry.gather();
        families.extend(gauge_registry.gather());
        Ok(families)
    }
}

/// The gauges of one scrape.
pub(crate) struct Gauges {
    pub sessions: Gauge,
    pub reply_queues: Gauge,
    pub connected: Gauge,
    pub in_flight: Gauge,
    pub concurrency: Gauge,
    pub paused: Gauge,
    pub leases: Gauge,
}

impl Gauges {
    fn new(registry: &Registry) -> prometheus::Result<Self> {
        let create_gauge = |name, help, labels| {
            register_collector(registry, IntGaugeVec::new(Opts::new(name, help), labels)?).map(Gauge)
        };
        Ok(Self {
            sessions: create_gauge(
                "queueside_pool_sessions",
                "Pooled sessions.",
                &["broker", "kind", "state"],
            )?,
            reply_queues: create_gauge("queueside_reply_queues", "Reply queues.", &["broker", "state"])?,
            connected: create_gauge(
                "queueside_broker_connected",
                "1 while the broker is connected.",
                &["broker"],
            )?,
            in_flight: create_gauge(
                "queueside_publish_in_flight",
                "Sent messages that are not confirmed yet.",
                &["destination"],
            )?,
            concurrency: create_gauge(
                "queueside_listener_concurrency",
                "Concurrent handler calls of a listener.",
                &["destination"],
            )?,
            paused: create_gauge(
                "queueside_listener_paused",
                "1 while a listener waits for the app to be ready.",
                &["destination"],
            )?,
            leases: create_gauge(
                "queueside_leases",
                "Pulled messages that the app has not settled.",
                &["destination"],
            )?,
        })
    }
}

pub(crate) struct Gauge(IntGaugeVec);

impl Gauge {
    pub fn add(&self, labels: &[&str], value: impl Into<usize>) {
        self.0.with_label_values(labels).add(value.into() as i64);
    }
}

/// The outcome counters and the duration histogram of one operation on one destination.
pub(crate) struct OperationMetrics {
    destination: String,
    operation: &'static str,
    success_outcome: &'static str,
    /// Looked up in advance, because nearly every message increments it.
    success_counter: IntCounter,
    /// Created on first use, so that an unused operation exports no buckets.
    duration_histogram: OnceLock<Histogram>,
}

impl OperationMetrics {
    pub fn new(destination: &str, operation: &'static str, success_outcome: &'static str) -> Self {
        Self {
            destination: destination.to_owned(),
            operation,
            success_outcome,
            success_counter: METRICS
                .messages
                .with_label_values(&[destination, operation, success_outcome]),
            duration_histogram: OnceLock::new(),
        }
    }

    pub fn count_outcome(&self, outcome: &'static str) {
        self.count_outcomes(outcome, 1);
    }

    pub fn count_outcomes(&self, outcome: &'static str, count: usize) {
        if outcome == self.success_outcome {
            self.success_counter.inc_by(count as u64);
        } else {
            let labels = [self.destination.as_str(), self.operation, outcome];
            METRICS.messages.with_label_values(&labels).inc_by(count as u64);
        }
    }

    pub fn record_duration(&self, started_at: Instant) {
        let histogram = self.duration_histogram.get_or_init(|| {
            METRICS
                .operation_seconds
                .with_label_values(&[&self.destination, self.operation])
        });
        histogram.observe(started_at.elapsed().as_secs_f64());
    }

    /// Records the duration, and counts the error's code or the outcome that `get_outcome` returns.
    pub fn record_result<T>(
        &self,
        started_at: Instant,
        result: &Result<T, Error>,
        get_outcome: impl FnOnce(&T) -> &'static str,
    ) {
        self.count_outcome(match result {
            Ok(value) => get_outcome(value),
            Err(error) => error.kind.as_str(),
        });
        self.record_duration(started_at);
    }
}
