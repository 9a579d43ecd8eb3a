//! Reads one Classic node's state from its MBeans, in one Jolokia request.
//!
//! Field names follow the MBean attributes. An attribute that older releases lack is an `Option`. Only `read` is
//! used, which the shipped `jolokia-access.xml` allows.

use std::collections::BTreeMap;
use std::sync::Arc;

use queueside_crds::error::ResourceError;
use serde::Deserialize;
use serde::de::IgnoredAny;

use super::history::SubscriptionFault;
use crate::provision::QueueStats;
use crate::provision::jolokia::{self, Jolokia, Node};

const BROKER_ATTRIBUTES: &[&str] = &[
    "BrokerId",
    "BrokerVersion",
    "UptimeMillis",
    "Persistent",
    "StatisticsEnabled",
    "JMSJobScheduler",
];
const QUEUE_ATTRIBUTES: &[&str] = &[
    "Name",
    "QueueSize",
    "InFlightCount",
    "ConsumerCount",
    "EnqueueCount",
    "PrioritizedMessages",
    "UseMessageGroups",
];

/// The state of one active node.
#[derive(Clone, Debug, Default)]
pub struct ObservedNode {
    /// Where requests for this node go.
    pub jolokia_node: Arc<Node>,
    /// The attributes of the broker MBean.
    pub broker: BrokerAttributes,
    /// The URIs of the transport connectors, with their options. Empty on a release that does not show them.
    pub connector_uris: Vec<String>,
    /// The queues by name.
    pub queues: BTreeMap<String, QueueAttributes>,
    /// The `EnqueueCount` of each topic.
    pub topics: BTreeMap<String, u64>,
    /// The subscription queues that have lost messages, by name.
    pub subscription_faults: BTreeMap<String, SubscriptionFault>,
}

/// The attributes of `BrokerViewMBean` that the adapter uses.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct BrokerAttributes {
    /// Identifies the broker.
    pub broker_id: String,
    /// Such as `6.4.1`.
    pub broker_version: String,
    /// The time since the broker started.
    pub uptime_millis: u64,
    /// The broker's `persistent` setting.
    pub persistent: bool,
    /// The broker's `enableStatistics` setting. Without it, every counter reads 0.
    pub statistics_enabled: bool,
    /// Present only with `schedulerSupport`.
    #[serde(rename = "JMSJobScheduler")]
    pub job_scheduler: Option<IgnoredAny>,
}

/// The attributes of `QueueViewMBean` that the adapter uses.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(rename_all = "PascalCase", default)]
pub struct QueueAttributes {
    /// The queue's name.
    pub name: String,
    /// Unacknowledged messages, including those in flight.
    pub queue_size: i64,
    /// Messages that consumers hold.
    pub in_flight_count: i64,
    /// Attached consumers.
    pub consumer_count: u64,
    /// Messages added since the broker started.
    pub enqueue_count: u64,
    /// The policy entry's `prioritizedMessages`.
    pub prioritized_messages: bool,
    /// The policy entry's `useMessageGroups`.
    pub use_message_groups: Option<bool>,
}

impl QueueAttributes {
    /// Returns the queue's counts, which are unknown if `broker` has statistics disabled.
    pub fn to_stats(&self, broker: &BrokerAttributes) -> QueueStats {
        if !broker.statistics_enabled {
            return QueueStats::default();
        }
        let waiting_count = self.queue_size.saturating_sub(self.in_flight_count);
        QueueStats {
            messages: Some(waiting_count.try_into().unwrap_or(0)),
            consumers: Some(self.consumer_count),
        }
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct TopicAttributes {
    name: String,
    enqueue_count: u64,
}

#[derive(Deserialize)]
struct ConnectorAttributes {
    #[serde(rename = "URI")]
    uri: Option<String>,
}

/// Reads the broker's attributes, connectors, topics and queues.
pub async fn observe_node(jolokia: &Jolokia, node: Arc<Node>) -> Result<ObservedNode, ResourceError> {
    // `history` requires that topics are read before queues.
    let requests = vec![
        jolokia::build_read_request(&node.mbean, BROKER_ATTRIBUTES),
        jolokia::build_read_request(
            &format!("{},connector=clientConnectors,connectorName=*", node.mbean),
            &["URI"],
        ),
        jolokia::build_read_request(
            &format_destination_mbean(&node, "Topic", "*"),
            &["Name", "EnqueueCount"],
        ),
        build_queue_read(&node, "*"),
    ];
    let mut responses = jolokia.send_batch(&node.agent, requests).await?;
    let broker = responses.take_next()?.parse()?;
    // An older release has no `URI` attribute, and an access policy may hide it.
    let connectors: Vec<ConnectorAttributes> = responses.take_next()?.parse_mbeans().unwrap_or_default();
    let topics: Vec<TopicAttributes> = responses.take_next()?.parse_mbeans()?;
    let queues: Vec<QueueAttributes> = responses.take_next()?.parse_mbeans()?;
    Ok(ObservedNode {
        jolokia_node: node,
        broker,
        connector_uris: connectors
            .into_iter()
            .filter_map(|connector| connector.uri)
            .collect(),
        queues: queues
            .into_iter()
            .map(|queue| (queue.name.clone(), queue))
            .collect(),
        topics: topics
            .into_iter()
            .map(|topic| (topic.name, topic.enqueue_count))
            .collect(),
        subscription_faults: BTreeMap::new(),
    })
}

/// Builds a request for the attributes of the queues that match `name_pattern`.
///
/// `Queu?` makes the MBean name a pattern even for one queue, because Jolokia then omits an attribute that the release lacks.
/// `name_pattern` is `*` or a name that the dialect has validated, so it has no separator of an MBean name.
pub fn build_queue_read(node: &Node, name_pattern: &str) -> serde_json::Value {
    jolokia::build_read_request(
        &format_destination_mbean(node, "Queu?", name_pattern),
        QUEUE_ATTRIBUTES,
    )
}

fn format_destination_mbean(node: &Node, type_pattern: &str, name_pattern: &str) -> String {
    format!(
        "{},destinationType={type_pattern},destinationName={name_pattern}",
        node.mbean
    )
}

/// Returns true if every node has the queue `name`.
pub fn has_queue(nodes: &[ObservedNode], name: &str) -> bool {
    nodes.iter().all(|node| node.queues.contains_key(name))
}
