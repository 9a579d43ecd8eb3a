//! The gauges of each resource. They are built from the store for each scrape, so they use no memory in
//! between and never report a deleted resource.

use std::sync::{Arc, OnceLock};

use prometheus::core::Collector;
use prometheus::{IntGaugeVec, Opts, TextEncoder};
use tokio::sync::{mpsc, oneshot};

use super::resource_state::ResourceState;
use super::store::ResourceStore;

const MAX_PENDING_SCRAPES: usize = 4;

/// Receives the text of one scrape.
pub type ScrapeRequest = oneshot::Sender<String>;
type ReadValue = fn(&ResourceState) -> Option<u64>;

const RESOURCE_GAUGES: [(&str, &str, ReadValue); 4] = [
    (
        "queueside_resource_ready",
        "Whether a resource is Ready",
        |state| Some(state.is_ready().into()),
    ),
    ("queueside_queue_messages", "Messages that wait", |state| {
        state.status.messages
    }),
    (
        "queueside_queue_consumers",
        "Consumers that are attached",
        |state| state.status.consumers,
    ),
    (
        "queueside_dead_letters",
        "Messages in the dead-letter queue",
        |state| state.status.dead_letters,
    ),
];

/// A handle through which the admin server scrapes the controller.
#[derive(Clone, Default)]
pub struct ResourceMetrics(Arc<OnceLock<mpsc::Sender<ScrapeRequest>>>);

impl ResourceMetrics {
    /// Returns the scrape requests that the controller must serve from now on.
    pub(super) fn receive_scrapes(&self) -> mpsc::Receiver<ScrapeRequest> {
        let (sender, receiver) = mpsc::channel(MAX_PENDING_SCRAPES);
        self.0.get_or_init(|| sender);
        receiver
    }

    /// Returns the gauges in Prometheus's text format; nothing on a replica that is not the leader.
    pub async fn scrape(&self) -> String {
        let (request, response) = oneshot::channel();
        match self.0.get() {
            Some(controller) if controller.send(request).await.is_ok() => response.await.unwrap_or_default(),
            _ => String::new(),
        }
    }
}

/// Encodes the gauges of all resources in `store`.
pub fn encode_gauges(store: &ResourceStore) -> prometheus::Result<String> {
    let mut text = String::new();
    for (name, help, read_value) in RESOURCE_GAUGES {
        let gauges = IntGaugeVec::new(Opts::new(name, help), &["kind", "name", "namespace"])?;
        for (key, state) in store.list_states() {
            if let Some(value) = read_value(state) {
                set_gauge(&gauges, [key.kind.name(), &key.name, &key.namespace], value);
            }
        }
        append_gauges(&gauges, &mut text)?;
    }
    let options = Opts::new(
        "queueside_subscription_messages",
        "Messages that wait in one subscription",
    );
    let gauges = IntGaugeVec::new(options, &["namespace", "subscription", "topic"])?;
    for (topic, state) in store.list_states() {
        for (subscription, message_count) in &state.subscription_backlogs {
            set_gauge(
                &gauges,
                [&topic.namespace, &subscription.to_string(), &topic.name],
                *message_count,
            );
        }
    }
    append_gauges(&gauges, &mut text)?;
    Ok(text)
}

fn set_gauge(gauges: &IntGaugeVec, label_values: [&str; 3], value: u64) {
    gauges
        .with_label_values(&label_values)
        .set(value.try_into().unwrap_or(i64::MAX));
}

fn append_gauges(gauges: &IntGaugeVec, text: &mut String) -> prometheus::Result<()> {
    let mut families = gauges.collect();
    // The encoder rejects a family that has no series.
    families.retain(|family| !family.get_metric().is_empty());
    TextEncoder::new().encode_utf8(&families, text)
}
