//! Describes an existing queue or topic as the spec that adopts it.
//!
//! The spec asks explicitly for a ring size, a filter or an expiry that the object already has, and repeats what an
//! earlier installation set. So a plan for it changes nothing.

use std::collections::HashSet;

use queueside_crds::dialects::artemis::address_settings::{Rule, find_rule};
use queueside_crds::dialects::artemis::queue_attributes::{FILTER, ROUTING_TYPE};
use queueside_crds::key::{Kind, ObjectKey};
use queueside_crds::model::{DeadLetters, Destination, Settings};
use queueside_crds::names;
use queueside_crds::spec::{Routing, WhenFull};
use queueside_crds::units::{ByteSize, DurationSpec};

use crate::provision::artemis::dead_letters::{self, Cause, Outcome};
use crate::provision::artemis::observed::{ANYCAST, MULTICAST, ObservedState, Queue, split_qualified_name};
use crate::provision::artemis::placement::{self, Placement};
use crate::provision::artemis::roles::{LIFECYCLE_MARKER, Markers};
use crate::provision::artemis::settings::{self, AddressSettings, REJECT_ALL_THRESHOLD};
use crate::provision::desired::DesiredState;

/// The dead-letter address that `artemis create` configures, so that a new broker has the same route.
pub const STOCK_DEAD_LETTER_ADDRESS: &str = "DLQ";

/// The highest `maxDeliveries` of a spec.
const MAX_DELIVERIES: u64 = 1000;

/// Describes the multicast address `name`.
pub fn describe_topic(observed: &ObservedState, name: &str) -> Destination {
    Destination {
        routing: Some(Routing::Properties),
        ..describe_address(observed, Kind::Topic, name, name)
    }
}

/// Describes the durable queue `queue`.
pub fn describe_queue(observed: &ObservedState, queue: &Queue) -> Destination {
    let mut destination = describe_address(observed, Kind::Queue, &queue.name, &queue.address);
    let mut siblings = observed.list_queues_on(&queue.address);
    let has_competitor =
        siblings.any(|sibling| sibling.routing_type == ANYCAST && sibling.name != queue.name);
    if !queue.is_jms_queue() || has_competitor {
        destination.address = Some(queue.address.clone());
        if Placement::new(&DesiredState::default(), observed, &destination).is_shared {
            destination.settings = Settings::default();
        }
        if observed.has_address(&queue.address, MULTICAST) {
            let native = &mut destination.settings.native;
            native.insert(ROUTING_TYPE.to_owned(), queue.routing_type.as_str().into());
        }
    }
    let spec = &mut destination.settings;
    spec.single_active_consumer = queue.exclusive;
    if !queue.filter.is_empty() {
        spec.native
            .insert(FILTER.to_owned(), queue.filter.as_str().into());
    }
    let has_managed_dead_lettering = observed.get_markers(&queue.address).contains("deadLetterAddress");
    if let Ok(ring_size @ 1..) = u64::try_from(queue.ring_size)
        && (destination.address.is_some() || !has_managed_dead_lettering)
    {
        spec.max_messages = Some(ring_size);
        spec.max_bytes = None;
        spec.when_full = WhenFull::DropOldest;
        // A ring queue cannot have a dead-letter queue in its spec.
        if destination.dead_letters.get_queue_name().is_some() {
            destination.dead_letters = DeadLetters::Broker;
        }
    }
    destination
}

/// Returns the address's own `maxDeliveryAttempts`, so that sidecars give up on a message when other clients do.
pub fn describe_max_deliveries(observed: &ObservedState, destination: &Destination) -> Option<u32> {
    let attempts = settings::get_positive(
        observed.get_settings(destination.get_address()),
        "maxDeliveryAttempts",
    )?;
    // The operator's own limit is above this range.
    let is_expressible =
        (1..=MAX_DELIVERIES).contains(&attempts) && destination.dead_letters != DeadLetters::Never;
    attempts.try_into().ok().filter(|_| is_expressible)
}

fn describe_address(observed: &ObservedState, kind: Kind, name: &str, address: &str) -> Destination {
    Destination {
        key: ObjectKey::new(kind, "", name),
        name: name.to_owned(),
        routing: None,
        queue_type: None,
        address: None,
        settings: describe_settings(observed.get_settings(address), &observed.get_markers(address)),
        dead_letters: describe_dead_letters(observed, name, address),
        tenant_limits: None,
    }
}

fn describe_dead_letters(observed: &ObservedState, name: &str, address: &str) -> DeadLetters {
    let effective = observed.get_settings(address);
    let markers = observed.get_markers(address);
    let is_managed = markers.contains("deadLetterAddress");
    let target = find_dead_letter_queue(observed, address);

    let default_name = names::derive_dead_letter_queue_name(name);
    let default_markers = observed.get_markers(&default_name);
    let has_default_queue = [LIFECYCLE_MARKER, "noExpiry"]
        .iter()
        .all(|marker| default_markers.contains(*marker));
    // A queue on a shared address has its default dead-letter queue without the address's settings.
    if has_default_queue
        && (name != address || (is_managed && target.is_some_and(|queue| queue.name == default_name)))
    {
        return DeadLetters::Own(default_name);
    }
    if let Some(queue) = target.filter(|_| is_managed) {
        return DeadLetters::Shared(queue.name.clone());
    }
    let predict_outcome =
        |cause| dead_letters::predict_outcome(&DesiredState::default(), observed, effective, cause);
    if predict_outcome(Cause::Rejection) != Outcome::Stored || markers.contains("maxDeliveryAttempts") {
        return DeadLetters::Never;
    }
    let discards_expired_messages = settings::find_imposed_expiry(effective).is_some()
        && predict_outcome(Cause::Expiry) != Outcome::Stored;
    match target {
        Some(queue)
            if queue.address != STOCK_DEAD_LETTER_ADDRESS
                && !discards_expired_messages
                && !settings::is_enabled(effective, "autoCreateDeadLetterResources")
                && placement::find_send_hazard(observed, queue).is_none()
                && !is_in_dead_letter_cycle(observed, address) =>
        {
            DeadLetters::Shared(queue.name.clone())
        }
        _ => DeadLetters::Broker,
    }
}

/// Returns the queue that gets the dead letters of `address`, if exactly one does.
fn find_dead_letter_queue<'a>(observed: &'a ObservedState, address: &str) -> Option<&'a Queue> {
    let target = settings::get_address(observed.get_settings(address), "deadLetterAddress")?;
    let (target_address, queue_name) = split_qualified_name(target);
    let mut queues = observed
        .list_queues_on(target_address)
        .filter(|queue| queue_name.is_none_or(|name| name == queue.name));
    queues.next().filter(|_| queues.next().is_none())
}

/// Returns whether following dead letters from `address` leads back to it, which `deadLetterQueue` does not permit.
fn is_in_dead_letter_cycle(observed: &ObservedState, address: &str) -> bool {
    let mut visited_addresses = HashSet::new();
    let mut current_address = address;
    while let Some(queue) = find_dead_letter_queue(observed, current_address) {
        current_address = &queue.address;
        if !visited_addresses.insert(current_address) {
            break;
        }
    }
    visited_addresses.contains(address)
}

fn describe_settings(effective: &AddressSettings, markers: &Markers) -> Settings {
    let is_rejecting_all =
        settings::get_number(effective, "maxSizeBytesRejectThreshold") == Some(REJECT_ALL_THRESHOLD);
    let get_limit = |name| {
        settings::get_positive(effective, name)
            .filter(|_| is_rejecting_all || settings::fails_when_full(effective))
    };
    let max_messages = get_limit("maxSizeMessages");
    // `maxBytes` alone is refused. An address's own limit stays in effect without it.
    let max_bytes =
        get_limit("maxSizeBytes").filter(|_| max_messages.is_some() || markers.contains("maxSizeBytes"));
    let ttl_millis =
        settings::find_imposed_expiry(effective).and_then(|name| settings::get_positive(effective, name));

    let lifecycle_settings = settings::build_managed_lifecycle_settings();
    let mut native = effective.clone();
    native.retain(|name, value| {
        let is_derived = match find_rule(name) {
            Some(Rule::Field(_)) => true,
            Some(Rule::Guarded(guard)) => {
                name == "addressFullMessagePolicy" || *value == guard.get_safe_value()
            }
            Some(Rule::Harmless) | None => {
                lifecycle_settings.get(name) == Some(value) || *value == REJECT_ALL_THRESHOLD
            }
        };
        markers.contains(name) && !is_derived
    });
    Settings {
        max_messages,
        max_bytes: max_bytes.map(|bytes| ByteSize { bytes }),
        message_ttl: ttl_millis.map(|millis| DurationSpec { millis }),
        native: native.into_iter().collect(),
        ..Settings::default()
    }
}
