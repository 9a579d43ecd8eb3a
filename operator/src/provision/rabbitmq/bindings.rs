//! What a binding routes, and whether the operator created it.
//!
//! The operator marks each binding that it creates for `spec.bindings` with the argument [`OWNER_ARGUMENT`]. No
//! exchange type routes by it. A binding's arguments are part of its identity, so a client that binds or unbinds
//! the same key affects only a binding of its own.

use queueside_crds::dialects::rabbitmq::build_bindings;
use queueside_crds::error::ResourceError;
use queueside_crds::key::Kind;
use queueside_crds::model::{self, Destination};
use queueside_crds::spec::Routing;
use serde_json::Value;

use super::observed::{Arguments, Binding, DestinationType};
use crate::provision::bindings::OwnedBinding;

/// Its value is the binding's grantee, or the empty string.
pub const OWNER_ARGUMENT: &str = "x-qs-binding";
const MATCH_ARGUMENT: &str = "x-match";
/// How the management API formats the void value, with which a headers binding tests for a header's presence.
const VOID_VALUE: &str = "undefined";

/// One condition under which a binding routes a message.
#[derive(Clone, Debug, PartialEq)]
pub enum Condition<'a> {
    /// The routing key equals or matches this binding key.
    Key(&'a str),
    /// The message has all of these headers. If there are none, every message is routed.
    Headers(Arguments),
}

/// Returns the conditions of `binding`, of which one must hold. `routing` is that of its source.
///
/// # Errors
/// A sentence that says why no filter of a spec is equivalent.
pub fn list_conditions(binding: &Binding, routing: Routing) -> Result<Vec<Condition<'_>>, String> {
    match routing {
        Routing::Subject | Routing::Direct => Ok(vec![Condition::Key(&binding.routing_key)]),
        Routing::Fanout => Ok(vec![Condition::Headers(Arguments::new())]),
        Routing::Properties => list_header_conditions(binding),
    }
}

fn list_header_conditions(binding: &Binding) -> Result<Vec<Condition<'static>>, String> {
    let mode = binding.arguments.get(MATCH_ARGUMENT).and_then(Value::as_str);
    let mode = mode.unwrap_or("all");
    let mut headers = binding.arguments.clone();
    headers
        .retain(|name, _| name != MATCH_ARGUMENT && (mode.ends_with("-with-x") || !name.starts_with("x-")));
    for (name, value) in &headers {
        if name.starts_with("x-") {
            return Err(format!("a selector cannot compare the header {name}"));
        }
        if value.is_null() || value == VOID_VALUE {
            return Err(format!(
                "a selector cannot test whether the header {name} is present"
            ));
        }
    }
    if mode.starts_with("all") {
        return Ok(vec![Condition::Headers(headers)]);
    }
    if headers.is_empty() {
        return Err(format!(
            "with {MATCH_ARGUMENT} = {mode} and no header, it routes no message"
        ));
    }
    let to_condition = |header| Condition::Headers(Arguments::from([header]));
    Ok(headers.into_iter().map(to_condition).collect())
}

/// Whether `existing` has every condition of `declared`. Both have the same source, which has `routing`.
pub fn covers(existing: &Binding, declared: &Binding, routing: Routing) -> bool {
    match (
        list_conditions(existing, routing),
        list_conditions(declared, routing),
    ) {
        (Ok(existing), Ok(declared)) => declared.iter().all(|condition| existing.contains(condition)),
        _ => false,
    }
}

/// Returns what the bindings to `destination` lead to.
pub fn get_destination_type(destination: &Destination) -> DestinationType {
    match destination.routing {
        Some(_) => DestinationType::Exchange,
        None => DestinationType::Queue,
    }
}

/// Returns the marked bindings that route the messages of `binding` to `target`.
pub fn build_owned_bindings(
    target: &Destination,
    binding: &model::Binding,
) -> Result<Vec<Binding>, ResourceError> {
    let mut bindings = Vec::new();
    for mut unmarked in build_bindings(&binding.topic, &binding.filter)? {
        let grantee = binding.grantee.as_deref().unwrap_or_default();
        unmarked.arguments.insert(OWNER_ARGUMENT.into(), grantee.into());
        bindings.push(Binding {
            destination_type: get_destination_type(target),
            arguments: unmarked.arguments,
            ..Binding::new(&binding.topic.name, &target.name, &unmarked.key)
        });
    }
    Ok(bindings)
}

/// Returns `None` unless `binding` has the operator's mark.
pub fn parse_owned_binding(binding: &Binding) -> Option<OwnedBinding<'_>> {
    let grantee = binding.arguments.get(OWNER_ARGUMENT)?.as_str()?;
    Some(OwnedBinding {
        topic: &binding.source,
        target: &binding.destination,
        target_kind: match binding.destination_type {
            DestinationType::Queue => Kind::Queue,
            DestinationType::Exchange => Kind::Topic,
        },
        grantee: Some(grantee).filter(|grantee| !grantee.is_empty()),
    })
}

/// Whether `binding` has the operator's mark.
pub fn is_owned(binding: &Binding) -> bool {
    parse_owned_binding(binding).is_some()
}
