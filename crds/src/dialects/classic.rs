//! Addresses, names and capabilities of ActiveMQ Classic.
//!
//! A Topic is the virtual topic `VirtualTopic.<topic>`, and a Shared subscription is its consumer queue
//! `Consumer.<subscription>.VirtualTopic.<topic>`. These names are stored on brokers and must not change.

use super::{
    Dialect, PerPodSource, TopologyFeature, build_jms_selector, build_prefix_rule, build_terminus,
    validate_name_syntax,
};
use crate::error::{Reason, ResourceError};
use crate::model::{Binding, DeadLetters, Destination, Filter};
use crate::names::{EndpointId, SubscriptionId};
use crate::spec::{BrokerSpec, BrokerType};
use queueside_config::{Capabilities, DeadLetterRecord, Feature};
use queueside_config::{DeadLetter, DestinationKind, ReplyQueueConfig, ReplyRule, Terminus};

const BROKER_TYPE: BrokerType = BrokerType::ActiveMQClassic;

/// Returns the name of `topic` on the broker.
pub fn format_virtual_topic(topic: &str) -> String {
    format!("VirtualTopic.{topic}")
}

/// The inverse of [`format_virtual_topic`].
pub fn parse_virtual_topic(virtual_topic: &str) -> Option<&str> {
    virtual_topic.strip_prefix("VirtualTopic.")
}

/// Splits a consumer queue's name into the consumer's name and the topic.
fn split_consumer_queue(queue: &str) -> Option<(&str, &str)> {
    let (consumer, virtual_topic) = queue.strip_prefix("Consumer.")?.split_once('.')?;
    Some((consumer, parse_virtual_topic(virtual_topic)?))
}

/// Returns the topic whose messages `queue` receives, whichever client created the queue.
pub fn parse_subscription_topic(queue: &str) -> Option<&str> {
    Some(split_consumer_queue(queue)?.1)
}

/// Returns the subscription and the topic, if `queue` has the name of a Shared subscription.
pub fn parse_subscription_queue(queue: &str) -> Option<(SubscriptionId, &str)> {
    let (consumer, topic) = split_consumer_queue(queue)?;
    Some((SubscriptionId::decode(consumer)?, topic))
}

/// Rejects a `name` that Classic would change or read as a pattern, or that has one of `reserved_prefixes`.
fn validate_destination_name(name: &str, reserved_prefixes: &[&str]) -> Result<(), ResourceError> {
    if name.trim() != name {
        return Err(ResourceError::new(
            Reason::Invalid,
            format!("{BROKER_TYPE} would trim the leading or trailing whitespace from the name {name:?}"),
        ));
    }
    // MBean names escape the last four irreversibly, so two queues could share one MBean.
    let reserved_substrings = [",", "*", ">", "?", "[null]", ":", "=", "'", "\""];
    validate_name_syntax(name, BROKER_TYPE, &reserved_substrings, reserved_prefixes)
}

/// Returns the source or target for `queue`.
pub fn build_queue_terminus(queue: &str) -> Terminus {
    build_terminus(format!("queue://{queue}"), &[])
}

/// Returns the first existing queue among those that the usual dead-letter strategies use for `queue`.
pub fn find_broker_dead_letter_queue(queue: &str, queue_exists: impl Fn(&str) -> bool) -> Option<String> {
    let candidates = [
        format!("{queue}.dlq"),
        format!("{queue}.DLQ"),
        format!("DLQ.{queue}"),
        format!("ActiveMQ.DLQ.Queue.{queue}"),
        "ActiveMQ.DLQ".to_owned(),
    ];
    candidates.into_iter().find(|candidate| queue_exists(candidate))
}

/// The dialect of a Broker of type `ActiveMQClassic`.
pub struct Classic<'a>(pub &'a BrokerSpec);

impl Dialect for Classic<'_> {
    fn get_capabilities(&self) -> Capabilities {
        use Feature::{Browse, Delay, Groups, Priority, Selectors, TimeToLive, Transactions};
        let declared_features = [Delay, Priority]
            .into_iter()
            .filter(|feature| self.0.features.contains(feature));
        Capabilities {
            features: [Selectors, Browse, Transactions, TimeToLive, Groups]
                .into_iter()
                .chain(declared_features)
                .collect(),
            text_as_string: true,
            browse_window: Some(400),
            returns_stay_on_link: true,
            dead_letter_record: DeadLetterRecord::None,
            has_intact_deliveries: true,
            subscription_queue_prefix: Some("Consumer.".into()),
            ..Capabilities::default()
        }
    }

    fn list_supported_fields(&self) -> &'static [super::TypeSpecificField] {
        use super::TypeSpecificField::{Features, Management};
        &[Features, Management]
    }

    fn can_create_users(&self) -> bool {
        false
    }

    fn validate_name(&self, name: &str) -> Result<(), ResourceError> {
        validate_destination_name(name, &["ActiveMQ.", "Consumer.", "VirtualTopic."])
    }

    /// The broker's dead-letter queues, and other clients' consumer queues of virtual topics.
    fn is_adoptable_reserved_queue(&self, name: &str) -> bool {
        let is_dead_letter_queue = name == "ActiveMQ.DLQ" || name.starts_with("ActiveMQ.DLQ.");
        let is_foreign_consumer_queue =
            name.starts_with("Consumer.") && parse_subscription_queue(name).is_none();
        (is_dead_letter_queue || is_foreign_consumer_queue) && validate_destination_name(name, &[]).is_ok()
    }

    fn list_topology_features(&self) -> &'static [TopologyFeature] {
        use TopologyFeature::{DirectRouting, FanoutRouting, QueueBindings};
        &[DirectRouting, FanoutRouting, QueueBindings]
    }

    /// The only route that needs no change to `activemq.xml` is that of a virtual topic to its consumer queues.
    fn validate_binding(&self, target: &Destination, binding: &Binding) -> Result<(), ResourceError> {
        let topic = &binding.topic.name;
        if parse_subscription_topic(&target.name) != Some(topic) {
            let advice = format!(
                "subscribe to the Topic in an Endpoint, or in the Broker's namespace give the Queue the name \
                 Consumer.<any word>.{}",
                format_virtual_topic(topic)
            );
            return Err(ResourceError::unsupported(
                "bindings on a Queue that is not a consumer queue of the Topic",
                BROKER_TYPE,
                &advice,
            ));
        }
        if binding.filter != Filter::default() {
            return Err(ResourceError::unsupported(
                "a selector or subjects in bindings",
                BROKER_TYPE,
                "a consumer queue stores every message of its topic; filter in the app",
            ));
        }
        Ok(())
    }

    fn validate_settings(&self, destination: &Destination, _is_tenant: bool) -> Result<(), ResourceError> {
        match destination.settings.list_non_default_fields().next() {
            Some(field) => Err(ResourceError::unsupported(
                field,
                BROKER_TYPE,
                "remove it, and set a policyEntry in activemq.xml",
            )),
            None => Ok(()),
        }
    }

    fn format_public_address(&self, destination: &Destination) -> String {
        match destination.routing {
            None => destination.name.clone(),
            Some(_) => format_virtual_topic(&destination.name),
        }
    }

    fn list_reply_to_aliases(&self, queue: &Destination) -> Vec<String> {
        vec![self.format_reply_address(queue), queue.name.clone()]
    }

    fn build_target(&self, destination: &Destination) -> Terminus {
        match destination.routing {
            None => self.build_queue_source(&destination.name),
            Some(_) => build_terminus(
                format!("topic://{}", format_virtual_topic(&destination.name)),
                &[],
            ),
        }
    }

    fn build_queue_source(&self, queue: &str) -> Terminus {
        build_queue_terminus(queue)
    }

    fn format_subscription_queue(&self, topic: &str, id: &SubscriptionId) -> String {
        format!("Consumer.{}.{}", id.encode(), format_virtual_topic(topic))
    }

    fn parse_subscription_queue<'a>(&self, queue: &'a str) -> Option<(SubscriptionId, &'a str)> {
        parse_subscription_queue(queue)
    }

    fn build_shared_source(
        &self,
        _topic: &Destination,
        queue: &str,
        filter: &Filter,
    ) -> Result<Terminus, ResourceError> {
        if build_jms_selector(filter, BROKER_TYPE)?.is_some() {
            let advice =
                "messages that do not match would accumulate; use mode: PerPod, or filter in the app";
            return Err(ResourceError::unsupported(
                "a selector or subjects on a Shared subscription",
                BROKER_TYPE,
                advice,
            ));
        }
        Ok(self.build_queue_source(queue))
    }

    fn build_per_pod_source(
        &self,
        topic: &Destination,
        filter: &Filter,
    ) -> Result<PerPodSource, ResourceError> {
        Ok(PerPodSource {
            terminus: self.build_target(topic),
            bindings: Vec::new(),
            selector: build_jms_selector(filter, BROKER_TYPE)?,
        })
    }

    fn get_dead_letter_strategy(&self, queue: &str) -> DeadLetter {
        DeadLetter::Forward {
            to: self.build_queue_source(queue),
        }
    }

    /// Classic has no delivery limit for AMQP consumers.
    fn has_unmanaged_delivery_limit(&self, _dead_letters: &DeadLetters) -> bool {
        false
    }

    fn build_reply_queue_config(&self, _endpoint: &EndpointId) -> ReplyQueueConfig {
        ReplyQueueConfig {
            source: build_terminus("", &["temporary-queue"]),
            kind: DestinationKind::TemporaryQueue,
            ..ReplyQueueConfig::default()
        }
    }

    fn list_endpoint_reply_rules(&self) -> Vec<ReplyRule> {
        vec![build_prefix_rule("temp-queue://")]
    }

    fn list_temporary_reply_rules(&self) -> Vec<ReplyRule> {
        vec![build_prefix_rule("temp-topic://")]
    }
}
