//! The capabilities, addresses and permitted settings of ActiveMQ Artemis 2.40 and later.

pub mod address_settings;
pub mod queue_attributes;

use super::{
    Dialect, PerPodSource, TopologyFeature, build_jms_selector, build_prefix_rule, build_terminus,
    validate_name_syntax,
};
use crate::error::{Reason, ResourceError};
use crate::model::{Binding, DeadLetters, Destination, Filter};
use crate::names::{EndpointId, REPLY_PREFIX, RESERVED_PREFIX, SUBSCRIPTION_PREFIX};
use crate::spec::{BrokerType, WhenFull};
use queueside_config::{Capabilities, DeadLetterRecord, Feature, RedeliveryMarker};
use queueside_config::{DeadLetter, DestinationKind, ReplyQueueConfig, ReplyRule, Terminus};

const BROKER_TYPE: BrokerType = BrokerType::Artemis;

/// The address settings that tenants may give in `native`. They affect only the address itself.
const TENANT_SETTINGS: [&str; 3] = [
    "defaultGroupBuckets",
    "defaultGroupRebalance",
    "slowConsumerThreshold",
];

/// Returns the address on which PerPod subscribers with a managed user receive a copy of `topic`.
///
/// The permission to consume from an address covers every queue on it, so on the topic's own address they
/// could read other clients' subscriptions.
pub fn format_per_pod_address(topic: &str) -> String {
    format!("{RESERVED_PREFIX}p.{topic}")
}

/// Returns the address to which sidecars send the messages of the queue or topic `name`, if it has bindings.
///
/// Such a destination must not detect duplicates itself: a key that arrives from two of the topics that it binds
/// would fail the second publish. This address detects them in its place.
pub fn format_ingress_address(name: &str) -> String {
    format!("{RESERVED_PREFIX}i.{name}")
}

/// Returns the fully qualified name of `queue`, which selects it among the queues of `address`.
pub fn format_qualified_name(address: &str, queue: &str) -> String {
    format!("{address}::{queue}")
}

/// The dialect of `type: Artemis`.
pub struct Artemis;

impl Dialect for Artemis {
    fn get_capabilities(&self) -> Capabilities {
        use Feature::{
            Browse, Delay, DuplicateDetection, Groups, Priority, Selectors, TimeToLive, Transactions,
        };
        Capabilities {
            features: [
                Selectors,
                Browse,
                Transactions,
                Delay,
                Priority,
                TimeToLive,
                Groups,
                DuplicateDetection,
            ]
            .into(),
            text_as_string: true,
            duplicate_id_property: Some("_AMQ_DUPL_ID".into()),
            full_withholds_credit: true,
            commits_each_ack: true,
            redelivery_marker: RedeliveryMarker::DeliveryCount,
            dead_letter_record: DeadLetterRecord::OriginalQueue,
            subscription_queue_prefix: Some(SUBSCRIPTION_PREFIX.into()),
            ..Capabilities::default()
        }
    }

    fn can_create_users(&self) -> bool {
        true
    }

    fn validate_name(&self, name: &str) -> Result<(), ResourceError> {
        validate_name_syntax(
            name,
            BROKER_TYPE,
            &["::", "#", "*", "?", ",", "://", "~", "\"", "[null]"],
            &["activemq.", "$"],
        )
    }

    fn validate_settings(&self, destination: &Destination, is_tenant: bool) -> Result<(), ResourceError> {
        check_when_full(destination)?;
        for (name, value) in &destination.settings.native {
            if !queue_attributes::is_queue_attribute(name) {
                check_native_setting(name, value, is_tenant)?;
            }
        }
        queue_attributes::validate_attributes(destination)
    }

    fn list_topology_features(&self) -> &'static [TopologyFeature] {
        use TopologyFeature::{Address, DirectRouting, FanoutRouting, QueueBindings, TopicBindings};
        &[
            DirectRouting,
            FanoutRouting,
            QueueBindings,
            TopicBindings,
            Address,
        ]
    }

    fn validate_binding(&self, target: &Destination, binding: &Binding) -> Result<(), ResourceError> {
        if target.address.is_some() {
            let advice = "a multicast queue already receives what is sent to its address, and native.filter \
                          selects from that; bind other topics with a Queue that has no address";
            return Err(ResourceError::unsupported(
                "bindings on a Queue with an address",
                BROKER_TYPE,
                advice,
            ));
        }
        build_jms_selector(&binding.filter, BROKER_TYPE).map(drop)
    }

    fn format_public_address(&self, destination: &Destination) -> String {
        self.build_target(destination).address
    }

    fn build_target(&self, destination: &Destination) -> Terminus {
        if let Some(terminus) = self.build_addressed_terminus(destination) {
            return terminus;
        }
        build_terminus(
            &destination.name,
            &[if destination.routing.is_some() {
                "topic"
            } else {
                "queue"
            }],
        )
    }

    fn build_queue_source(&self, queue: &str) -> Terminus {
        build_terminus(queue, &["queue"])
    }

    /// Without a capability, the link takes the routing type of the address.
    fn build_addressed_terminus(&self, queue: &Destination) -> Option<Terminus> {
        let address = queue.address.as_ref()?;
        Some(build_terminus(format_qualified_name(address, &queue.name), &[]))
    }

    fn build_ingress_target(&self, destination: &Destination) -> Option<Terminus> {
        let terminus = build_terminus(format_ingress_address(&destination.name), &["topic"]);
        destination.address.is_none().then_some(terminus)
    }

    fn build_shared_source(
        &self,
        topic: &Destination,
        queue: &str,
        filter: &Filter,
    ) -> Result<Terminus, ResourceError> {
        build_jms_selector(filter, BROKER_TYPE)
            .map(|_| build_terminus(format_qualified_name(&topic.name, queue), &[]))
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

    fn get_isolated_per_pod_terminus(&self, topic: &Destination) -> Option<Terminus> {
        Some(build_terminus(format_per_pod_address(&topic.name), &["topic"]))
    }

    fn get_dead_letter_strategy(&self, queue: &str) -> DeadLetter {
        DeadLetter::Forward {
            to: self.build_queue_source(queue),
        }
    }

    /// A message that expires while that queue is full is in neither queue until the broker restarts.
    fn may_lose_expired_messages(&self, queue: &Destination) -> bool {
        let settings = &queue.settings;
        settings.when_full == WhenFull::Reject
            && (settings.max_messages.is_some() || settings.max_bytes.is_some())
    }

    /// An adopted address that already dead-letters to its `deadLetterQueue` keeps its own limit too.
    fn has_unmanaged_delivery_limit(&self, dead_letters: &DeadLetters) -> bool {
        matches!(dead_letters, DeadLetters::Broker | DeadLetters::Shared(_))
    }

    /// A reply queue is a non-durable subscription, which is deleted with its address when its link closes.
    /// An auto-created queue would remain until the broker's next scan.
    fn build_reply_queue_config(&self, endpoint: &EndpointId) -> ReplyQueueConfig {
        ReplyQueueConfig {
            source: build_terminus(format!("{}.{{id}}", endpoint.to_reply_name()), &["topic"]),
            kind: DestinationKind::Topic,
            ..ReplyQueueConfig::default()
        }
    }

    fn list_endpoint_reply_rules(&self) -> Vec<ReplyRule> {
        vec![build_prefix_rule(REPLY_PREFIX)]
    }

    /// Core and AMQP clients name a temporary queue with a UUID, and OpenWire clients with the prefix `ID:`.
    fn list_temporary_reply_rules(&self) -> Vec<ReplyRule> {
        vec![ReplyRule::Uuid, build_prefix_rule("ID:")]
    }
}

/// `DropOldest` is a ring queue, which counts only messages and does not dead-letter those that it drops.
fn check_when_full(destination: &Destination) -> Result<(), ResourceError> {
    let settings = &destination.settings;
    let fits_ring_queue = destination.routing.is_none()
        && settings.max_messages.is_some()
        && settings.max_bytes.is_none()
        && destination.dead_letters.get_queue_name().is_none();
    if settings.when_full == WhenFull::DropOldest && !fits_ring_queue {
        let advice = "use Reject; a ring queue needs a Queue with maxMessages, without maxBytes, and with \
                      deadLettering: Broker or Never";
        return Err(ResourceError::unsupported(
            "whenFull: DropOldest",
            BROKER_TYPE,
            advice,
        ));
    }
    Ok(())
}

fn check_native_setting(name: &str, value: &serde_json::Value, is_tenant: bool) -> Result<(), ResourceError> {
    let field = format!("native.{name}");
    if let Some(advice) = address_settings::find_native_objection(name, value) {
        return Err(ResourceError::unsupported(field, BROKER_TYPE, &advice));
    }
    if address_settings::find_rule(name).is_none() {
        let known_names = address_settings::RULES.iter().map(|(known_name, _)| known_name);
        let suggestion = crate::suggestion::format_suggestion(name, known_names);
        let message = format!("{field} is not the camelCase name of a known address setting{suggestion}");
        return Err(ResourceError::new(Reason::Invalid, message));
    }
    if value.is_null() {
        return Err(ResourceError::unsupported(
            field,
            BROKER_TYPE,
            "give the address setting a value",
        ));
    }
    if is_tenant && !TENANT_SETTINGS.contains(&name) {
        let message = format!(
            "{field} is not for tenants, who may set {}",
            TENANT_SETTINGS.join(", ")
        );
        return Err(ResourceError::new(Reason::NotPermitted, message));
    }
    Ok(())
}
