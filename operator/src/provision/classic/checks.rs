//! Checks a node's effective configuration against the delivery guarantees and the Broker's `features`. Pure.
//!
//! Every error names the setting in `activemq.xml`. docs/activemq-classic.md lists the decision for each
//! setting, including those that JMX does not show.

use std::collections::BTreeSet;

use queueside_config::{DeadLetter, Feature};
use queueside_crds::dialects::classic::{
    build_queue_terminus, find_broker_dead_letter_queue, parse_subscription_topic,
};
use queueside_crds::error::{Reason, ResourceError};
use queueside_crds::model::{Destination, EntryAccess, Usage};
use url::Url;

use super::history::{MAX_DISAPPEARANCES, SubscriptionFault};
use super::observed::{self, ObservedNode, QueueAttributes};

/// The oldest supported release, as major and minor version.
const MIN_VERSION: (u32, u32) = (5, 18);

/// Refuses a release older than `MIN_VERSION`. A version that cannot be parsed, such as a vendor's, is accepted.
pub fn check_version(version: &str) -> Result<(), ResourceError> {
    let mut numbers = version.split('.').map(str::parse::<u32>);
    if let (Some(Ok(major)), Some(Ok(minor))) = (numbers.next(), numbers.next())
        && (major, minor) < MIN_VERSION
    {
        let (min_major, min_minor) = MIN_VERSION;
        let message = format!(
            "ActiveMQ Classic {version} is not supported: upgrade to {min_major}.{min_minor} or later"
        );
        return Err(ResourceError::new(Reason::Unsupported, message));
    }
    Ok(())
}

/// Checks a Queue or Topic. `features` are those that the Broker declares.
pub fn check_destination(
    node: &ObservedNode,
    features: &BTreeSet<Feature>,
    destination: &Destination,
) -> Result<(), ResourceError> {
    check_broker(node, features)?;
    if destination.routing.is_none() {
        return check_existing_queue(node, features, &destination.name);
    }
    for (queue, fault) in &node.subscription_faults {
        if parse_subscription_topic(queue) == Some(&destination.name) {
            return Err(describe_subscription_fault(queue, *fault));
        }
    }
    Ok(())
}

/// Checks one entry of an Endpoint. Reading dead letters is always allowed, so that they can be recovered.
pub fn check_entry(
    node: &ObservedNode,
    features: &BTreeSet<Feature>,
    entry: &EntryAccess,
) -> Result<(), ResourceError> {
    if entry.usage == Usage::ReceiveDeadLetters {
        return Ok(());
    }
    check_destination(node, features, &entry.destination)?;
    match &entry.usage {
        Usage::SharedSubscription(subscription) => check_existing_queue(node, features, &subscription.queue),
        _ => Ok(()),
    }
}

/// Replaces the `rejected` outcome of `deadLettering: Broker`, because JMX does not show the dead-letter strategy.
///
/// The strategy may discard a rejected message, and the default one discards non-persistent messages and the
/// copies of a topic's message after the first. So the sidecar copies the message to the broker's dead-letter
/// queue itself, and keeps it in its queue if the broker has none.
pub fn override_dead_letter(nodes: &[ObservedNode], entry: &mut EntryAccess) {
    let source_queue = match &entry.usage {
        Usage::Receive => &entry.destination.name,
        Usage::SharedSubscription(subscription) => &subscription.queue,
        _ => return,
    };
    if entry.dead_letter != Some(DeadLetter::Reject) {
        return;
    }
    entry.dead_letter =
        match find_broker_dead_letter_queue(source_queue, |queue| observed::has_queue(nodes, queue)) {
            Some(queue) => Some(DeadLetter::Forward {
                to: build_queue_terminus(&queue),
            }),
            None => Some(DeadLetter::Refuse),
        };
}

/// Checks the policy entry that applies to `queue`.
pub fn check_queue_policy(
    queue: &QueueAttributes,
    features: &BTreeSet<Feature>,
) -> Result<(), ResourceError> {
    let name = &queue.name;
    if features.contains(&Feature::Priority) && !queue.prioritized_messages {
        return Err(create_feature_error(format!(
            "the Broker declares the feature Priority, but the queue {name} ignores priorities: set \
             prioritizedMessages=\"true\" in its policyEntry in activemq.xml, or remove Priority from spec.features"
        )));
    }
    if queue.use_message_groups == Some(false) {
        return Err(create_feature_error(format!(
            "the queue {name} ignores Queueside-Group: remove useMessageGroups=\"false\" from its policyEntry in \
             activemq.xml"
        )));
    }
    Ok(())
}

fn check_existing_queue(
    node: &ObservedNode,
    features: &BTreeSet<Feature>,
    name: &str,
) -> Result<(), ResourceError> {
    node.queues
        .get(name)
        .map_or(Ok(()), |queue| check_queue_policy(queue, features))
}

fn check_broker(node: &ObservedNode, features: &BTreeSet<Feature>) -> Result<(), ResourceError> {
    if !node.broker.persistent {
        let message = "the broker has persistent=\"false\", so it loses confirmed messages when it restarts: \
                       remove that attribute from <broker> in activemq.xml";
        return Err(ResourceError::unsafe_configuration(message, None));
    }
    if features.contains(&Feature::Delay) && node.broker.job_scheduler.is_none() {
        return Err(create_feature_error(
            "the Broker declares the feature Delay, but the broker delivers delayed messages immediately: set \
             schedulerSupport=\"true\" on <broker> in activemq.xml, or remove Delay from spec.features",
        ));
    }
    if has_only_raw_amqp_connectors(&node.connector_uris) {
        return Err(create_feature_error(
            "every AMQP transportConnector has transport.transformer=raw, so the broker ignores TTLs, selectors \
             and groups: set transport.transformer=jms in activemq.xml",
        ));
    }
    Ok(())
}

/// A Service or load balancer hides which connector the sidecars use, so one that parses messages is enough.
fn has_only_raw_amqp_connectors(connector_uris: &[String]) -> bool {
    let is_raw = |uri: &Url| {
        uri.query_pairs().any(|(option, value)| {
            [
                "transport.transformer",
                "wireFormat.transformer",
                "wireFormat.amqp.transformer",
            ]
            .contains(&&*option)
                && value.eq_ignore_ascii_case("raw")
        })
    };
    let amqp_uris: Vec<Url> = connector_uris
        .iter()
        .filter_map(|uri| Url::parse(uri).ok())
        .filter(|uri| uri.scheme().starts_with("amqp") || uri.scheme().starts_with("auto"))
        .collect();
    !amqp_uris.is_empty() && amqp_uris.iter().all(is_raw)
}

fn create_feature_error(message: impl Into<String>) -> ResourceError {
    ResourceError::new(Reason::Unsupported, message)
}

fn describe_subscription_fault(queue: &str, fault: SubscriptionFault) -> ResourceError {
    let message = match fault {
        SubscriptionFault::NotRouted => format!(
            "the topic accepted messages that did not reach the subscription queue {queue}: in activemq.xml, keep \
             useVirtualTopics, and if there are destinationInterceptors, add <virtualTopic name=\"VirtualTopic.>\" \
             prefix=\"Consumer.*.\" selectorAware=\"false\"/>"
        ),
        SubscriptionFault::GarbageCollected => format!(
            "the idle subscription queue {queue} was deleted {MAX_DISAPPEARANCES} times, and missed the messages \
             that were published until it was recreated: set gcInactiveDestinations=\"false\" in its policyEntry \
             in activemq.xml"
        ),
    };
    ResourceError::unsafe_configuration(message, None)
}
