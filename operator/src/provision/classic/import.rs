//! Accounts for every object that Classic's MBeans show, for the `import` command.
//!
//! Queues and virtual topics are imported, and another client's consumer queue as a Queue that binds its topic. The
//! operator's own subscriptions and the broker's advisory topics are left out.

use std::collections::BTreeSet;

use queueside_crds::dialects::classic::{
    find_broker_dead_letter_queue, parse_subscription_queue, parse_subscription_topic, parse_virtual_topic,
};
use queueside_crds::error::ResourceError;
use queueside_crds::model::Filter;
use queueside_crds::names::derive_dead_letter_queue_name;
use queueside_crds::spec::{DeadLettering, Routing};
use serde::Deserialize;

use super::observed::{self, ObservedNode};
use crate::provision::jolokia::{self, Jolokia, Node};
use crate::provision::{ImportListing, ImportableBinding, ImportableDestination};

/// Describes the queues and topics of `nodes`.
pub fn describe_destinations(nodes: &[ObservedNode]) -> ImportListing {
    let mut listing = ImportListing::default();
    let mut topics = BTreeSet::new();
    for name in nodes.iter().flat_map(|node| node.topics.keys()) {
        if let Some(topic) = parse_virtual_topic(name) {
            topics.insert(topic);
        } else if !name.starts_with("ActiveMQ.Advisory.") {
            listing.skip(
                "topic",
                name,
                "a Topic is a virtual topic, whose name starts with VirtualTopic.",
            );
        }
    }
    for name in nodes.iter().flat_map(|node| node.queues.keys()) {
        // The broker creates a virtual topic only at the first publish, and may not restore it after a restart.
        let topic = parse_subscription_topic(name).filter(|_| !is_individual_dead_letter_queue(nodes, name));
        topics.extend(topic);
        if parse_subscription_queue(name).is_some() {
            if topic.is_none() {
                listing.skip(
                    "queue",
                    name,
                    "it holds the expired messages of a Shared subscription",
                );
            }
            continue;
        }
        let binding = topic.map(|topic| ImportableBinding {
            topic: topic.to_owned(),
            filter: Filter::default(),
        });
        listing.destinations.push(ImportableDestination {
            bindings: binding.into_iter().collect(),
            ..describe_destination(nodes, name)
        });
    }
    for name in topics {
        listing.destinations.push(ImportableDestination {
            routing: Some(Routing::Properties),
            ..describe_destination(nodes, name)
        });
    }
    listing
}

/// The dead-letter queue of a consumer queue may have a name that looks like another consumer queue.
fn is_individual_dead_letter_queue(nodes: &[ObservedNode], name: &str) -> bool {
    let source = name.strip_suffix(".dlq").or_else(|| name.strip_suffix(".DLQ"));
    source.is_some_and(|source| observed::has_queue(nodes, source))
}

fn describe_destination(nodes: &[ObservedNode], name: &str) -> ImportableDestination {
    let found_queue = find_broker_dead_letter_queue(name, |queue| observed::has_queue(nodes, queue));
    let (dead_lettering, dead_letter_queue) = match found_queue {
        // That name is reserved for the source's default dead-letter queue, unless the source names it.
        Some(queue) if queue == derive_dead_letter_queue_name(name) => (DeadLettering::Queue, Some(queue)),
        Some(queue) if queue != name => (DeadLettering::Broker, None),
        _ => (DeadLettering::Never, None),
    };
    ImportableDestination {
        name: name.to_owned(),
        dead_lettering,
        dead_letter_queue,
        ..ImportableDestination::default()
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Subscription {
    client_id: Option<String>,
    subscription_name: Option<String>,
    destination_name: Option<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct NamedObject {
    name: String,
}

/// Adds the durable subscriptions, temporary destinations and network connectors of `node` to the skipped objects.
pub async fn describe_other_objects(
    jolokia: &Jolokia,
    node: &Node,
    listing: &mut ImportListing,
) -> Result<(), ResourceError> {
    const TEMPORARY_REASON: &str = "it ends with its client's connection";
    let named_kinds = [
        (
            "temporary queue",
            "destinationType=TempQueue,destinationName=*",
            TEMPORARY_REASON,
        ),
        (
            "temporary topic",
            "destinationType=TempTopic,destinationName=*",
            TEMPORARY_REASON,
        ),
        (
            "network connector",
            "connector=networkConnectors,networkConnectorName=*",
            "it connects brokers, which queueside does not manage",
        ),
    ];
    let build_request = |keys: &str, attributes: &[&str]| {
        jolokia::build_read_request(&format!("{},{keys}", node.mbean), attributes)
    };
    let mut requests = Vec::from_iter(named_kinds.map(|(_, keys, _)| build_request(keys, &["Name"])));
    requests.push(build_request(
        "destinationType=Topic,destinationName=*,endpoint=Consumer,clientId=*,consumerId=Durable*",
        &["ClientId", "SubscriptionName", "DestinationName"],
    ));

    let mut responses = jolokia.send_batch(&node.agent, requests).await?;
    for (kind, _, reason) in named_kinds {
        for object in responses.take_next()?.parse_mbeans::<NamedObject>()? {
            listing.skip(kind, object.name, reason);
        }
    }
    let subscriptions: Vec<Subscription> = responses.take_next()?.parse_mbeans()?;
    for subscription in subscriptions {
        let reason = format!(
            "only its client {} can consume it from the topic {}",
            subscription.client_id.unwrap_or_default(),
            subscription.destination_name.unwrap_or_default()
        );
        listing.skip(
            "durable subscription",
            subscription.subscription_name.unwrap_or_default(),
            reason,
        );
    }
    listing.skip(
        "configuration",
        "destinationInterceptors, destinationPolicy, jmsBridgeConnectors",
        "Jolokia does not show composite destinations, other virtual topics, dead-letter strategies or JMS bridges \
         in activemq.xml; they stay in effect on this broker",
    );
    Ok(())
}
