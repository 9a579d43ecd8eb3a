//! The capabilities, address syntax and validation rules of each broker type.
//!
//! A dialect performs no I/O. This is the only module of the crate that branches on [`BrokerType`]: to
//! support another broker, add a [`Dialect`] and return it from [`get_dialect`].

pub mod amqp;
pub mod artemis;
pub mod classic;
#[cfg(test)]
mod docs_table;
pub mod rabbitmq;

use std::collections::BTreeMap;

use queueside_config::{Binding, Capabilities, DeadLetter, ReplyQueueConfig, ReplyRule, Terminus};

use crate::error::{Reason, ResourceError};
use crate::model::{self, DeadLetters, Destination, Filter, Settings};
use crate::names::{EndpointId, SubscriptionId};
use crate::spec::{BrokerSpec, BrokerType, FieldError, ReplyTo, Routing};
use crate::subjects;

/// How a sidecar attaches to a PerPod subscription.
#[derive(Debug, Default)]
pub struct PerPodSource {
    /// The source of the receiving link.
    pub terminus: Terminus,
    /// The bindings that the sidecar creates from the topic to its dynamic queue.
    pub bindings: Vec<Binding>,
    /// The selector of the receiving link.
    pub selector: Option<String>,
}

/// A field of a Broker's spec that only some broker types accept.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TypeSpecificField {
    /// `virtualHost`, with a value other than `/`.
    VirtualHost,
    /// `features`, with at least one item.
    Features,
    /// `management`
    Management,
    /// `amqp`
    Amqp,
}

/// A part of a Queue's or Topic's spec that only some broker types can apply.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TopologyFeature {
    /// `routing: Direct`
    DirectRouting,
    /// `routing: Fanout`
    FanoutRouting,
    /// `bindings` on a Queue.
    QueueBindings,
    /// `bindings` on a Topic.
    TopicBindings,
    /// Topics that feed each other. The broker must route a message through each topic at most once.
    BindingCycles,
    /// `queueType`
    QueueType,
    /// `address`
    Address,
    /// A Queue that has the name of a Topic that it binds.
    SharedNames,
}

/// The behavior that differs between broker types and needs no connection to the broker.
pub trait Dialect {
    /// Returns the features and behavior flags that go in the sidecar's config.
    fn get_capabilities(&self) -> Capabilities;

    /// Returns true if the operator creates and deletes objects on the broker.
    fn is_provisioned(&self) -> bool {
        true
    }

    /// Lists the type-specific fields that a Broker of this type may set.
    fn list_supported_fields(&self) -> &'static [TypeSpecificField] {
        &[TypeSpecificField::Management]
    }

    /// Rejects the fields of `spec` that this broker type does not support. The error's path is relative to `spec`.
    fn validate_spec(&self, spec: &BrokerSpec) -> Result<(), FieldError> {
        use TypeSpecificField::{Amqp, Features, Management, VirtualHost};
        let fields = [
            (VirtualHost, "virtualHost", spec.get_virtual_host() != "/"),
            (Features, "features", !spec.features.is_empty()),
            (Management, "management", spec.management.is_some()),
            (Amqp, "amqp", spec.amqp.is_some()),
        ];
        for (field, field_name, is_set) in fields {
            if is_set && !self.list_supported_fields().contains(&field) {
                let message = format!("is not supported with type {}", spec.broker_type);
                return Err(FieldError::new(field_name, message));
            }
        }
        Ok(())
    }

    /// Returns true if the operator can create a user for each Endpoint.
    fn can_create_users(&self) -> bool;

    /// Returns the `hostname` of the AMQP open frame, if the broker needs a specific one.
    fn get_open_hostname(&self) -> Option<String> {
        None
    }

    /// Rejects a `name` that contains address syntax, or that the broker reserves.
    fn validate_name(&self, name: &str) -> Result<(), ResourceError>;

    /// Rejects the settings of `destination` that the broker does not support, and, if `is_tenant`, those
    /// that a tenant may not set. The error names the field.
    fn validate_settings(&self, destination: &Destination, is_tenant: bool) -> Result<(), ResourceError>;

    /// Lists the topology features of the broker. Resolution refuses the others by their field names.
    fn list_topology_features(&self) -> &'static [TopologyFeature] {
        &[]
    }

    /// Returns true if [`Self::list_topology_features`] contains `feature`.
    fn supports(&self, feature: TopologyFeature) -> bool {
        self.list_topology_features().contains(&feature)
    }

    /// Rejects a `binding` to `target` that the broker cannot store. Its filter is valid for its topic's routing.
    fn validate_binding(
        &self,
        _target: &Destination,
        _binding: &model::Binding,
    ) -> Result<(), ResourceError> {
        Ok(())
    }

    /// Returns the routing of the topic `name`, if the broker itself creates that topic and never deletes it.
    fn get_built_in_routing(&self, _name: &str) -> Option<Routing> {
        None
    }

    /// Returns true if the Broker's own namespace may adopt the queue `name`, although [`Self::validate_name`]
    /// rejects it because the broker routes other clients' messages to it.
    fn is_adoptable_reserved_queue(&self, _name: &str) -> bool {
        false
    }

    /// Returns `status.address`: the address that clients without a sidecar use.
    fn format_public_address(&self, destination: &Destination) -> String;

    /// Returns the address of `destination` in the reply-to field of a message.
    fn format_reply_address(&self, destination: &Destination) -> String {
        self.build_target(destination).address
    }

    /// Lists every reply-to address by which a requester can refer to `queue`.
    fn list_reply_to_aliases(&self, queue: &Destination) -> Vec<String> {
        vec![self.format_reply_address(queue)]
    }

    /// Returns the target of a link that sends to `destination`.
    fn build_target(&self, destination: &Destination) -> Terminus;

    /// Returns true if a topic reads the subject from the address.
    fn has_subject_in_address(&self) -> bool {
        false
    }

    /// Returns the source of a link that receives from `queue`.
    fn build_queue_source(&self, queue: &str) -> Terminus;

    /// Returns the terminus that sends to and receives from `queue` alone, if that queue has an `address`.
    fn build_addressed_terminus(&self, _queue: &Destination) -> Option<Terminus> {
        None
    }

    /// Returns the target of a link that sends to `destination`, if one with `bindings` needs a separate target.
    fn build_ingress_target(&self, _destination: &Destination) -> Option<Terminus> {
        None
    }

    /// Returns the name of the queue of the Shared subscription `id` to `topic`.
    fn format_subscription_queue(&self, topic: &str, id: &SubscriptionId) -> String {
        id.to_queue_name(topic)
    }

    /// Returns the subscription and the topic name of `queue`: the inverse of [`Self::format_subscription_queue`].
    fn parse_subscription_queue<'a>(&self, queue: &'a str) -> Option<(SubscriptionId, &'a str)> {
        SubscriptionId::from_queue_name(queue)
    }

    /// Returns the source of a link that receives from `queue`, a Shared subscription of `topic`. Rejects a
    /// `filter` that the broker cannot store.
    fn build_shared_source(
        &self,
        topic: &Destination,
        queue: &str,
        filter: &Filter,
    ) -> Result<Terminus, ResourceError>;

    /// Returns how to attach a PerPod subscription to `topic`. Rejects a `filter` that the broker cannot
    /// apply.
    fn build_per_pod_source(
        &self,
        topic: &Destination,
        filter: &Filter,
    ) -> Result<PerPodSource, ResourceError>;

    /// Returns where a PerPod subscriber with a managed user attaches, if the permission to attach to `topic`
    /// itself would also reach other clients' subscriptions.
    fn get_isolated_per_pod_terminus(&self, _topic: &Destination) -> Option<Terminus> {
        None
    }

    /// Returns the strategy by which a sidecar moves a message to the dead-letter queue `queue`.
    fn get_dead_letter_strategy(&self, queue: &str) -> DeadLetter;

    /// Returns true if the broker may enforce a delivery limit that the operator does not control, on a queue
    /// whose dead letters go to `dead_letters`.
    fn has_unmanaged_delivery_limit(&self, dead_letters: &DeadLetters) -> bool {
        *dead_letters == DeadLetters::Broker
    }

    /// Returns true if the broker can lose a message that expires into the dead-letter queue `queue`.
    fn may_lose_expired_messages(&self, _queue: &Destination) -> bool {
        false
    }

    /// Returns the attach properties of a link that receives from a queue with `settings`.
    fn get_receiver_link_properties(&self, _settings: &Settings) -> BTreeMap<String, serde_json::Value> {
        BTreeMap::new()
    }

    /// Returns how the sidecars of `endpoint` create their reply queues.
    fn build_reply_queue_config(&self, endpoint: &EndpointId) -> ReplyQueueConfig;

    /// Lists the rules that match the reply queues of all Endpoints. The broker's permissions restrict them
    /// to actual requesters, so a new requester gets replies before any responder's config has changed.
    fn list_endpoint_reply_rules(&self) -> Vec<ReplyRule>;

    /// Lists the rules that match other clients' temporary queues.
    fn list_temporary_reply_rules(&self) -> Vec<ReplyRule>;

    /// Returns the narrowest `reply.to` whose broker permissions allow sending to every queue.
    fn get_min_scope_with_global_send(&self) -> ReplyTo {
        ReplyTo::Anywhere
    }
}

/// Returns the dialect for the type of `spec`.
pub fn get_dialect(spec: &BrokerSpec) -> Box<dyn Dialect + '_> {
    match spec.broker_type {
        BrokerType::RabbitMQ => Box::new(rabbitmq::RabbitMq(spec)),
        BrokerType::Artemis => Box::new(artemis::Artemis),
        BrokerType::ActiveMQClassic => Box::new(classic::Classic(spec)),
        BrokerType::Amqp => Box::new(amqp::Amqp(spec)),
    }
}

fn build_terminus(address: impl Into<String>, capabilities: &[&str]) -> Terminus {
    Terminus {
        address: address.into(),
        capabilities: capabilities
            .iter()
            .map(|capability| (*capability).to_owned())
            .collect(),
    }
}

fn build_prefix_rule(prefix: impl Into<String>) -> ReplyRule {
    ReplyRule::Prefix {
        prefix: prefix.into(),
    }
}

/// Rejects a `name` that contains one of `reserved_substrings`, or starts with one of `reserved_prefixes`.
fn validate_name_syntax(
    name: &str,
    broker_type: BrokerType,
    reserved_substrings: &[&str],
    reserved_prefixes: &[&str],
) -> Result<(), ResourceError> {
    let cause = if let Some(substring) = reserved_substrings
        .iter()
        .find(|substring| name.contains(**substring))
    {
        format!("{substring:?} has a meaning in its address syntax")
    } else if let Some(prefix) = reserved_prefixes.iter().find(|prefix| name.starts_with(**prefix)) {
        format!("the prefix {prefix:?} is reserved by the broker")
    } else {
        return Ok(());
    };
    let message = format!("the name {name:?} cannot be used on {broker_type}: {cause}");
    Err(ResourceError::new(Reason::Invalid, message))
}

/// Converts `filter` to one JMS selector, for a broker that exposes the subject only as `JMSType`. Returns `None` if
/// the filter matches every message.
///
/// # Errors
/// `Unsupported` if a subject pattern cannot be expressed with `LIKE`.
pub fn build_jms_selector(filter: &Filter, broker_type: BrokerType) -> Result<Option<String>, ResourceError> {
    let subject_selector = subjects::build_selector(&filter.subjects).map_err(|pattern| {
        let advice = format!(
            "use either * or # in one pattern, and # at most {} times",
            subjects::MAX_HASH_COUNT
        );
        ResourceError::unsupported(format!("the subject pattern {pattern:?}"), broker_type, &advice)
    })?;
    Ok(match (subject_selector, &filter.selector) {
        (Some(subject_selector), Some(selector)) => Some(format!("({subject_selector}) AND ({selector})")),
        (Some(subject_selector), None) => Some(subject_selector),
        (None, selector) => selector.clone(),
    })
}
