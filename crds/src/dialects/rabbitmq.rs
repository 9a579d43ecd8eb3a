//! Addresses and capabilities of RabbitMQ 4.1 and later.
//!
//! The permission to send to `/queues/NAME` is the permission to send to every queue. Each queue therefore has
//! its own exchange for sends, and each requester has one for its replies.

mod native;

use std::collections::BTreeMap;

use serde_json::Value;

pub use self::native::{
    ALTERNATE_EXCHANGE_ARGUMENT, EXCHANGE_NATIVE_KEYS, INTERNAL_KEY, REJECT_AND_DEAD_LETTER,
};
use super::{
    Dialect, PerPodSource, TopologyFeature, build_prefix_rule, build_terminus, validate_name_syntax,
};
use crate::error::{Reason, ResourceError};
use crate::model::{self, Destination, Filter, Settings};
use crate::names::{EndpointId, REPLY_PREFIX, RESERVED_PREFIX, SUBSCRIPTION_PREFIX, encode_path_segment};
use crate::selector;
use crate::spec::{BrokerSpec, BrokerType, ReplyTo, Routing};
use queueside_config::{Binding, DeadLetter, DestinationKind, ReplyQueueConfig, ReplyRule, Terminus};
use queueside_config::{Capabilities, DeadLetterRecord, Feature, RedeliveryMarker};

const TYPE: BrokerType = BrokerType::RabbitMQ;
const MAX_NAME_BYTES: usize = 255;

/// Every managed queue dead-letters to this exchange, with its own name as the routing key. A queue's arguments
/// are immutable, but the binding from this exchange can change.
pub const DEAD_LETTER_EXCHANGE: &str = "_qs.dead";

/// The broker names a dynamic queue with this prefix, followed by the container id of its connection.
pub const DYNAMIC_QUEUE_PREFIX: &str = "amq.dyn-";

/// Returns the name of the fanout exchange through which sidecars send to `queue`.
pub fn format_send_exchange(queue: &str) -> String {
    format!("_qs.q.{queue}")
}

/// Returns the target through which a sidecar sends to `queue`. The exchange ignores `routing_key`, but the
/// message keeps it, and a dead-letter exchange routes by it.
pub fn format_send_target(queue: &str, routing_key: &str) -> Terminus {
    let exchange = format_exchange_address(&format_send_exchange(queue));
    build_terminus(format!("{exchange}/{}", encode_path_segment(routing_key)), &[])
}

/// Returns the name of the managed policy of `queue`.
pub fn format_policy_name(queue: &str) -> String {
    format!("_qs.p.{queue}")
}

/// Returns the type of the exchange of a topic with `routing`.
pub fn get_exchange_type(routing: Routing) -> &'static str {
    match routing {
        Routing::Properties => "headers",
        Routing::Subject => "topic",
        Routing::Direct => "direct",
        Routing::Fanout => "fanout",
    }
}

/// The exchanges that every virtual host has and that a Topic can adopt.
pub const BUILT_IN_EXCHANGES: [(&str, Routing); 5] = [
    ("amq.direct", Routing::Direct),
    ("amq.fanout", Routing::Fanout),
    ("amq.headers", Routing::Properties),
    ("amq.match", Routing::Properties),
    ("amq.topic", Routing::Subject),
];

/// Returns the routing of the exchange `name`, if it is one of [`BUILT_IN_EXCHANGES`].
pub fn get_built_in_routing(name: &str) -> Option<Routing> {
    let mut exchanges = BUILT_IN_EXCHANGES.into_iter();
    exchanges.find_map(|(built_in_name, routing)| (built_in_name == name).then_some(routing))
}

/// Returns the bindings from the exchange of `topic` that route the messages that `filter` selects.
pub fn build_bindings(topic: &Destination, filter: &Filter) -> Result<Vec<Binding>, ResourceError> {
    let create_binding = |key: &str, arguments| Binding {
        exchange: topic.name.clone(),
        key: key.into(),
        arguments,
    };
    let routing = topic.routing.unwrap_or_default();
    if routing == Routing::Fanout {
        return Ok(vec![create_binding("", BTreeMap::new())]);
    }
    if routing.uses_subjects() {
        if filter.selector.is_some() {
            let feature = format!("a selector with routing: {routing:?}");
            return Err(ResourceError::unsupported(feature, TYPE, "use subjects"));
        }
        let catch_all = filter.subjects.is_empty().then_some("#");
        let keys = filter.subjects.iter().map(String::as_str).chain(catch_all);
        return Ok(keys.map(|key| create_binding(key, BTreeMap::new())).collect());
    }
    let mut arguments = match &filter.selector {
        None => BTreeMap::new(),
        Some(text) => selector::parse_equalities(text)
            .filter(|equalities| !equalities.keys().any(|name| name.starts_with("x-")))
            .ok_or_else(|| {
                let advice = "only properties compared with = and joined by AND are";
                ResourceError::unsupported(format!("the selector {text:?}"), TYPE, advice)
            })?,
    };
    arguments.insert("x-match".into(), Value::from("all"));
    Ok(vec![create_binding("", arguments)])
}

/// Returns link properties that set the longest consumer timeout, about 49 days.
///
/// From 4.3.0 a quorum queue takes back a delivery that is unsettled for 30 minutes, but a lease can be extended
/// without limit. The value must be an AMQP `uint` of milliseconds. Earlier releases ignore the property.
pub(super) fn build_consumer_timeout_properties() -> BTreeMap<String, Value> {
    let timeout_ms = serde_json::json!({"type": "uint", "value": u32::MAX});
    [("rabbitmq:consumer-timeout".to_owned(), timeout_ms)].into()
}

fn check_length(name: &str) -> Result<(), ResourceError> {
    if name.len() <= MAX_NAME_BYTES {
        return Ok(());
    }
    Err(ResourceError::new(
        Reason::Invalid,
        format!(
            "{name:?} has {} bytes, and RabbitMQ accepts {MAX_NAME_BYTES}: use shorter names",
            name.len()
        ),
    ))
}

fn format_queue_address(queue: &str) -> String {
    format!("/queues/{}", encode_path_segment(queue))
}

fn format_exchange_address(exchange: &str) -> String {
    format!("/exchanges/{}", encode_path_segment(exchange))
}

fn create_dynamic_source() -> Terminus {
    build_terminus("", &["temporary-queue"])
}

/// The dialect of a Broker of type RabbitMQ.
pub struct RabbitMq<'a>(pub &'a BrokerSpec);

impl Dialect for RabbitMq<'_> {
    fn get_capabilities(&self) -> Capabilities {
        Capabilities {
            features: [
                Feature::Priority,
                Feature::TimeToLive,
                Feature::UnroutableReported,
            ]
            .into(),
            errors_end_session: true,
            redelivery_marker: RedeliveryMarker::FirstAcquirer,
            dead_letter_record: DeadLetterRecord::DeathAnnotations,
            has_intact_deliveries: true,
            may_pass_reply_to_verbatim: true,
            subscription_queue_prefix: Some(SUBSCRIPTION_PREFIX.into()),
            internal_exchange_prefix: Some(RESERVED_PREFIX.into()),
            converts_group_to_app_id: true,
            ..Capabilities::default()
        }
    }

    fn list_supported_fields(&self) -> &'static [super::TypeSpecificField] {
        use super::TypeSpecificField::{Management, VirtualHost};
        &[VirtualHost, Management]
    }

    fn can_create_users(&self) -> bool {
        true
    }

    fn get_open_hostname(&self) -> Option<String> {
        Some(format!("vhost:{}", self.0.virtual_host.as_deref().unwrap_or("/")))
    }

    fn validate_name(&self, name: &str) -> Result<(), ResourceError> {
        if matches!(name, "." | "..") {
            return Err(ResourceError::new(
                Reason::Invalid,
                format!("the name {name:?} cannot be a segment of a URL path"),
            ));
        }
        check_length(&format_policy_name(&crate::names::derive_dead_letter_queue_name(
            name,
        )))?;
        validate_name_syntax(name, TYPE, &[], &["amq."])
    }

    fn validate_settings(&self, destination: &Destination, is_tenant: bool) -> Result<(), ResourceError> {
        native::validate(destination, is_tenant)
    }

    fn list_topology_features(&self) -> &'static [TopologyFeature] {
        &[
            TopologyFeature::DirectRouting,
            TopologyFeature::FanoutRouting,
            TopologyFeature::QueueBindings,
            TopologyFeature::TopicBindings,
            TopologyFeature::BindingCycles,
            TopologyFeature::QueueType,
            TopologyFeature::SharedNames,
        ]
    }

    fn validate_binding(&self, _target: &Destination, binding: &model::Binding) -> Result<(), ResourceError> {
        build_bindings(&binding.topic, &binding.filter).map(|_| ())
    }

    fn get_built_in_routing(&self, name: &str) -> Option<Routing> {
        get_built_in_routing(name)
    }

    fn format_public_address(&self, destination: &Destination) -> String {
        match destination.routing {
            None => format_queue_address(&destination.name),
            Some(_) => format_exchange_address(&destination.name),
        }
    }

    fn format_reply_address(&self, destination: &Destination) -> String {
        self.format_public_address(destination)
    }

    fn list_reply_to_aliases(&self, queue: &Destination) -> Vec<String> {
        vec![
            self.format_public_address(queue),
            self.build_target(queue).address,
            format_exchange_address(&format_send_exchange(&queue.name)),
            queue.name.clone(),
        ]
    }

    fn build_target(&self, destination: &Destination) -> Terminus {
        match destination.routing {
            None => format_send_target(&destination.name, &destination.name),
            Some(_) => build_terminus(format_exchange_address(&destination.name), &[]),
        }
    }

    fn has_subject_in_address(&self) -> bool {
        true
    }

    fn build_queue_source(&self, queue: &str) -> Terminus {
        build_terminus(format_queue_address(queue), &[])
    }

    fn build_shared_source(
        &self,
        topic: &Destination,
        queue: &str,
        filter: &Filter,
    ) -> Result<Terminus, ResourceError> {
        check_length(&format_policy_name(queue))?;
        build_bindings(topic, filter).map(|_| self.build_queue_source(queue))
    }

    fn build_per_pod_source(
        &self,
        topic: &Destination,
        filter: &Filter,
    ) -> Result<PerPodSource, ResourceError> {
        Ok(PerPodSource {
            terminus: create_dynamic_source(),
            bindings: build_bindings(topic, filter)?,
            selector: None,
        })
    }

    fn get_dead_letter_strategy(&self, _queue: &str) -> DeadLetter {
        DeadLetter::Annotate
    }

    /// An explicit `native` consumer timeout applies, so the link must not override it.
    fn get_receiver_link_properties(&self, settings: &Settings) -> BTreeMap<String, Value> {
        let keys = ["consumer-timeout", "x-consumer-timeout"];
        if keys.iter().any(|key| settings.native.contains_key(*key)) {
            return BTreeMap::new();
        }
        build_consumer_timeout_properties()
    }

    fn build_reply_queue_config(&self, endpoint: &EndpointId) -> ReplyQueueConfig {
        let exchange = endpoint.to_reply_name();
        ReplyQueueConfig {
            source: create_dynamic_source(),
            reply_to: Some(format!("{}/{{id}}", format_exchange_address(&exchange))),
            bindings: vec![Binding {
                exchange,
                key: "{id}".into(),
                arguments: BTreeMap::new(),
            }],
            kind: DestinationKind::TemporaryQueue,
        }
    }

    fn list_endpoint_reply_rules(&self) -> Vec<ReplyRule> {
        vec![build_prefix_rule(format_exchange_address(REPLY_PREFIX))]
    }

    fn list_temporary_reply_rules(&self) -> Vec<ReplyRule> {
        ["amq.gen-", DYNAMIC_QUEUE_PREFIX, "amq.rabbitmq.reply-to."]
            .map(|name| build_prefix_rule(format_queue_address(name)))
            .into()
    }

    fn get_min_scope_with_global_send(&self) -> ReplyTo {
        ReplyTo::Temporary
    }
}
