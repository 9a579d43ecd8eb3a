//! The two keys of `native` that are attributes of a queue, and not settings of its address.
//!
//! They affect only that queue, so tenants may set them.

use serde_json::Value;

use super::BROKER_TYPE;
use crate::error::ResourceError;
use crate::model::Destination;

/// The key of the queue's filter, in Artemis's own syntax.
pub const FILTER: &str = "filter";
/// The key of the routing type of a queue that has an `address`.
pub const ROUTING_TYPE: &str = "routingType";
/// The routing type of queues that take turns at the messages of their address.
pub const ANYCAST: &str = "ANYCAST";
/// The routing type of queues that each get every message of their address.
pub const MULTICAST: &str = "MULTICAST";

/// Returns true if the `native` key `name` is an attribute of the queue.
pub fn is_queue_attribute(name: &str) -> bool {
    name == FILTER || name == ROUTING_TYPE
}

/// Returns `native.filter`.
pub fn get_filter(queue: &Destination) -> Option<&str> {
    queue.settings.native.get(FILTER)?.as_str()
}

/// Returns `native.routingType`, as [`ANYCAST`] or [`MULTICAST`].
pub fn get_routing_type(queue: &Destination) -> Option<&'static str> {
    let value = queue.settings.native.get(ROUTING_TYPE)?;
    [ANYCAST, MULTICAST].into_iter().find(|name| value == name)
}

/// Rejects an attribute that has an invalid value, or that `destination` cannot have.
pub(super) fn validate_attributes(destination: &Destination) -> Result<(), ResourceError> {
    let native = &destination.settings.native;
    let is_expression = |value: &Value| value.as_str().is_some_and(|text| !text.trim().is_empty());
    let (name, advice) = if native.contains_key(FILTER) && destination.routing.is_some() {
        (FILTER, "only a Queue has one; give each subscription a selector")
    } else if native.get(FILTER).is_some_and(|value| !is_expression(value)) {
        (FILTER, "give a filter expression as a string")
    } else if native.contains_key(ROUTING_TYPE) && destination.address.is_none() {
        (ROUTING_TYPE, "it requires a Queue with an address")
    } else if native.contains_key(ROUTING_TYPE) && get_routing_type(destination).is_none() {
        (ROUTING_TYPE, "use ANYCAST or MULTICAST")
    } else {
        return Ok(());
    };
    let field = format!("native.{name}: {}", native[name]);
    Err(ResourceError::unsupported(field, BROKER_TYPE, advice))
}
