//! The dialect of a generic AMQP 1.0 broker.
//!
//! Nothing is provisioned. The Broker's `features` and `amqp` fields declare its capabilities and its address
//! syntax.

use std::collections::BTreeMap;

use queueside_config::{
    Capabilities, DeadLetter, DestinationKind, Feature, RedeliveryMarker, ReplyQueueConfig, ReplyRule,
    Terminus,
};

use super::rabbitmq::build_consumer_timeout_properties;
use super::{
    Dialect, PerPodSource, TopologyFeature, TypeSpecificField, build_jms_selector, build_prefix_rule,
    build_terminus, validate_name_syntax,
};
use crate::error::ResourceError;
use crate::model::{DeadLetters, Destination, Filter, Settings};
use crate::names::{EndpointId, SubscriptionId};
use crate::spec::{AmqpSettings, BrokerSpec, BrokerType};

const BROKER_TYPE: BrokerType = BrokerType::Amqp;
const NOT_PROVISIONED_ADVICE: &str =
    "this type is not provisioned; remove the field, and configure the broker directly";

/// The dialect of a Broker with `type: AMQP`.
pub struct Amqp<'a>(pub &'a BrokerSpec);

impl Amqp<'_> {
    /// Returns the field of `spec.amqp` that `select_field` selects, if it is set.
    fn get_setting(&self, select_field: impl Fn(&AmqpSettings) -> &Option<String>) -> Option<&str> {
        select_field(self.0.amqp.as_ref()?).as_deref()
    }

    /// Builds a terminus whose address is `template` with `{name}` replaced, or `name` if there is no template.
    fn expand_terminus(&self, template: Option<&str>, name: &str, capability: &str) -> Terminus {
        let address = template.unwrap_or("{name}").replace("{name}", name);
        let has_capabilities = self.0.amqp.as_ref().is_none_or(|amqp| amqp.terminus_capabilities);
        if has_capabilities {
            build_terminus(address, &[capability])
        } else {
            build_terminus(address, &[])
        }
    }
}

impl Dialect for Amqp<'_> {
    fn get_capabilities(&self) -> Capabilities {
        let duplicate_id_property = self.get_setting(|amqp| &amqp.duplicate_id_property);
        let mut features = self.0.features.clone();
        if duplicate_id_property.is_some() {
            features.insert(Feature::DuplicateDetection);
        } else {
            features.remove(&Feature::DuplicateDetection);
        }
        Capabilities {
            features,
            text_as_string: self.0.amqp.as_ref().is_some_and(|amqp| amqp.text_as_string),
            duplicate_id_property: duplicate_id_property.map(str::to_owned),
            // The broker's behavior is unknown, so the sidecar assumes the worst case.
            errors_end_session: true,
            redelivery_marker: RedeliveryMarker::FirstAcquirer,
            ..Capabilities::default()
        }
    }

    fn is_provisioned(&self) -> bool {
        false
    }

    fn list_supported_fields(&self) -> &'static [TypeSpecificField] {
        &[
            TypeSpecificField::VirtualHost,
            TypeSpecificField::Features,
            TypeSpecificField::Amqp,
        ]
    }

    fn can_create_users(&self) -> bool {
        false
    }

    fn get_open_hostname(&self) -> Option<String> {
        self.0.virtual_host.clone().filter(|host| host != "/")
    }

    /// Rejects the wildcards and list separators of the known brokers, which could match names outside a tenant's
    /// prefix.
    fn validate_name(&self, name: &str) -> Result<(), ResourceError> {
        validate_name_syntax(name, BROKER_TYPE, &[",", "*", ">", "#", "?", "::", "{"], &[])
    }

    fn validate_settings(&self, destination: &Destination, _is_tenant: bool) -> Result<(), ResourceError> {
        let field = match destination.settings.list_non_default_fields().next() {
            Some(field) => field,
            None if matches!(destination.dead_letters, DeadLetters::Shared(_)) => "deadLetterQueue",
            None => return Ok(()),
        };
        Err(ResourceError::unsupported(
            field,
            BROKER_TYPE,
            NOT_PROVISIONED_ADVICE,
        ))
    }

    /// A PerPod subscription filters exact subjects with a selector, as it does patterns.
    fn list_topology_features(&self) -> &'static [TopologyFeature] {
        &[TopologyFeature::DirectRouting, TopologyFeature::FanoutRouting]
    }

    fn format_public_address(&self, destination: &Destination) -> String {
        self.build_target(destination).address
    }

    fn build_target(&self, destination: &Destination) -> Terminus {
        if destination.routing.is_none() {
            return self.build_queue_source(&destination.name);
        }
        let template = self.get_setting(|amqp| &amqp.topic_address);
        self.expand_terminus(template, &destination.name, "topic")
    }

    fn build_queue_source(&self, queue: &str) -> Terminus {
        let template = self.get_setting(|amqp| &amqp.queue_address);
        self.expand_terminus(template, queue, "queue")
    }

    fn format_subscription_queue(&self, _topic: &str, id: &SubscriptionId) -> String {
        id.encode()
    }

    fn build_shared_source(
        &self,
        topic: &Destination,
        queue: &str,
        filter: &Filter,
    ) -> Result<Terminus, ResourceError> {
        if *filter != Filter::default() {
            let feature = "a selector or subjects on a Shared subscription";
            return Err(ResourceError::unsupported(
                feature,
                BROKER_TYPE,
                NOT_PROVISIONED_ADVICE,
            ));
        }
        let Some(template) = self.get_setting(|amqp| &amqp.subscription_address) else {
            let advice = "set amqp.subscriptionAddress on the Broker, or use mode: PerPod";
            return Err(ResourceError::unsupported(
                "a Shared subscription",
                BROKER_TYPE,
                advice,
            ));
        };
        let address = template.replace("{name}", queue).replace("{topic}", &topic.name);
        Ok(build_terminus(address, &[]))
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

    fn get_dead_letter_strategy(&self, _queue: &str) -> DeadLetter {
        DeadLetter::Reject
    }

    fn has_unmanaged_delivery_limit(&self, _dead_letters: &DeadLetters) -> bool {
        true
    }

    /// The peer may be RabbitMQ. Other brokers ignore a link property that they do not know.
    fn get_receiver_link_properties(&self, _settings: &Settings) -> BTreeMap<String, serde_json::Value> {
        build_consumer_timeout_properties()
    }

    fn build_reply_queue_config(&self, _endpoint: &EndpointId) -> ReplyQueueConfig {
        ReplyQueueConfig {
            source: self.expand_terminus(None, "", "temporary-queue"),
            kind: DestinationKind::TemporaryQueue,
            ..ReplyQueueConfig::default()
        }
    }

    fn list_endpoint_reply_rules(&self) -> Vec<ReplyRule> {
        match self.get_setting(|amqp| &amqp.temporary_prefix) {
            Some(prefix) => vec![build_prefix_rule(prefix)],
            None => vec![ReplyRule::Uuid],
        }
    }

    fn list_temporary_reply_rules(&self) -> Vec<ReplyRule> {
        Vec::new()
    }
}
