//! Converts a queue or topic on a broker to the resource that adopts it.

use queueside_crds::key::{API_VERSION, Kind, ObjectKey, is_dns_label};
use queueside_crds::names::compute_short_hash;
use queueside_crds::spec::{DeadLettering, WhenFull};
use serde_json::{Value, json};

use crate::provision::{ImportableBinding, ImportableDestination};

/// Returns the key of the resource for `destination`, in the namespace of `broker`.
pub fn derive_key(destination: &ImportableDestination, broker: &ObjectKey) -> ObjectKey {
    let kind = if destination.routing.is_some() {
        Kind::Topic
    } else {
        Kind::Queue
    };
    broker.resolve_reference(kind, None, &derive_resource_name(&destination.name))
}

/// Builds the resource that adopts `destination`.
pub fn build_manifest(destination: &ImportableDestination, broker: &ObjectKey) -> Value {
    let key = derive_key(destination, broker);
    json!({
        "apiVersion": API_VERSION,
        "kind": key.kind.name(),
        "metadata": {"name": *key.name, "namespace": *key.namespace},
        "spec": build_spec(destination, &destination.bindings, broker),
    })
}

/// Builds the spec of `destination` with `bindings`, without the fields that have their default value.
pub fn build_spec(
    destination: &ImportableDestination,
    bindings: &[ImportableBinding],
    broker: &ObjectKey,
) -> Value {
    let settings = &destination.settings;
    let bindings: Vec<Value> = bindings.iter().map(build_binding).collect();
    remove_null_fields(json!({
        "brokerRef": {"name": *broker.name},
        "name": destination.name,
        "routing": destination.routing,
        "queueType": destination.queue_type,
        "address": destination.address,
        "maxMessages": settings.max_messages,
        "maxBytes": settings.max_bytes,
        "whenFull": (settings.when_full != WhenFull::Reject).then_some(settings.when_full),
        "messageTTL": settings.message_ttl,
        "maxDeliveries": destination.max_deliveries,
        "singleActiveConsumer": settings.single_active_consumer.then_some(true),
        "native": (!settings.native.is_empty()).then_some(&settings.native),
        "deadLettering": (destination.dead_lettering != DeadLettering::Queue).then_some(destination.dead_lettering),
        "deadLetterQueue": destination.dead_letter_queue.as_deref().map(derive_resource_name),
        "bindings": (!bindings.is_empty()).then_some(bindings),
    }))
}

fn build_binding(binding: &ImportableBinding) -> Value {
    let filter = &binding.filter;
    remove_null_fields(json!({
        "topic": derive_resource_name(&binding.topic),
        "subjects": (!filter.subjects.is_empty()).then_some(&filter.subjects),
        "selector": filter.selector,
    }))
}

fn remove_null_fields(mut object: Value) -> Value {
    if let Some(fields) = object.as_object_mut() {
        fields.retain(|_, value| !value.is_null());
    }
    object
}

/// Returns `name` if it is a valid Kubernetes name. Otherwise returns its alphanumeric words in lower case,
/// followed by a hash that keeps the result unique.
fn derive_resource_name(name: &str) -> String {
    if name.split('.').all(is_dns_label) {
        return name.to_owned();
    }
    let mut words: Vec<String> = name
        .split(|character: char| !character.is_ascii_alphanumeric())
        .filter(|word| !word.is_empty())
        .map(str::to_ascii_lowercase)
        .collect();
    words.push(compute_short_hash(name, 4));
    words.join("-")
}
