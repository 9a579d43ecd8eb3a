//! Decides how a destination relates to its address and to the other queues on it. Pure.
//!
//! Settings belong to an address. So a Queue gets settings of its own only while nothing else uses its address.

use queueside_crds::dialects::artemis::{format_qualified_name, queue_attributes};
use queueside_crds::error::{Reason, ResourceError};
use queueside_crds::model::{DeadLetters, Destination};

use super::observed::{ANYCAST, MULTICAST, ObservedState, Queue};
use super::roles::{self, CREATED_MARKER, LIFECYCLE_MARKER};
use crate::provision::desired::DesiredState;

/// The first release that routes by the link's address, and not by the JMS destination type in each message.
const MULTICAST_SEND_VERSION: (u32, u32) = (2, 44);

/// Where a destination and its dead letters are on one node.
pub struct Placement {
    /// That of a topic's address, or of a queue.
    pub routing_type: &'static str,
    /// Whether its address also serves queues that it does not own.
    pub is_shared: bool,
    /// The value of `deadLetterAddress` that reaches its dead-letter queue, if it has one.
    pub dead_letter_address: Option<String>,
}

impl Placement {
    /// Places `destination`.
    pub fn new(desired: &DesiredState, observed: &ObservedState, destination: &Destination) -> Self {
        let routing_type = choose_routing_type(desired, observed, destination);
        let address = destination.get_address();
        let has_sibling = || observed.find_sibling(address, &destination.name).is_some();
        let is_shared = if destination.routing.is_some() {
            false
        } else if destination.address.is_none() {
            has_sibling() && !observed.get_markers(address).contains(LIFECYCLE_MARKER)
        } else {
            // A multicast address can have subscribers that no listing shows.
            routing_type == MULTICAST
                || observed.has_address(address, MULTICAST)
                || has_sibling()
                || list_desired_siblings(desired, destination).next().is_some()
        };
        Self {
            routing_type,
            is_shared,
            dead_letter_address: find_dead_letter_address(desired, observed, destination),
        }
    }
}

fn list_desired_siblings<'a>(
    desired: &'a DesiredState,
    queue: &'a Destination,
) -> impl Iterator<Item = &'a Destination> {
    let destinations = desired.destinations.iter();
    destinations
        .filter(|candidate| candidate.key != queue.key && candidate.get_address() == queue.get_address())
}

/// Returns the Topic or Queue of `desired` whose name is the `address` of `queue`.
pub fn find_address_owner<'a>(desired: &'a DesiredState, queue: &'a Destination) -> Option<&'a Destination> {
    queue.address.as_ref()?;
    list_desired_siblings(desired, queue).find(|candidate| candidate.address.is_none())
}

fn choose_routing_type(
    desired: &DesiredState,
    observed: &ObservedState,
    destination: &Destination,
) -> &'static str {
    let Some(address) = &destination.address else {
        return if destination.routing.is_some() {
            MULTICAST
        } else {
            ANYCAST
        };
    };
    if let Some(routing_type) = queue_attributes::get_routing_type(destination) {
        return routing_type;
    }
    let is_multicast = match observed.queues.get(&destination.name) {
        Some(queue) => queue.routing_type == MULTICAST,
        None if observed.addresses.contains_key(address) => !observed.has_address(address, ANYCAST),
        None => find_address_owner(desired, destination).is_some_and(|owner| owner.routing.is_some()),
    };
    if is_multicast { MULTICAST } else { ANYCAST }
}

/// Returns the address or the qualified name that reaches the dead-letter queue of `destination`.
pub fn find_dead_letter_address(
    desired: &DesiredState,
    observed: &ObservedState,
    destination: &Destination,
) -> Option<String> {
    let name = match &destination.dead_letters {
        DeadLetters::Own(name) => return Some(name.clone()),
        DeadLetters::Shared(name) => name,
        DeadLetters::Broker | DeadLetters::Never => return None,
    };
    let address = match observed.queues.get(name) {
        Some(queue) => queue.address.as_str(),
        None => {
            let mut destinations = desired.destinations.iter();
            let planned_queue = destinations.find(|candidate| candidate.name == *name);
            planned_queue.map_or(name.as_str(), Destination::get_address)
        }
    };
    if address == name {
        Some(name.clone())
    } else {
        Some(format_qualified_name(address, name))
    }
}

/// Fails if the queue of `destination`, which has an `address`, exists with other immutable attributes.
pub fn check_addressed_queue(
    observed: &ObservedState,
    destination: &Destination,
    routing_type: &str,
) -> Result<(), ResourceError> {
    let address = destination.get_address();
    let conflict = match observed.queues.get(&destination.name) {
        Some(queue) if !queue.durable => "is not durable".to_owned(),
        Some(queue) if queue.address != address || queue.routing_type != routing_type => {
            format!("is {} on the address {}", queue.routing_type, queue.address)
        }
        _ => return Ok(()),
    };
    Err(build_immutable_error(format!(
        "the broker's queue {} {conflict}",
        destination.name
    )))
}

/// Returns the error for an existing object that `conflict` describes.
pub fn build_immutable_error(conflict: String) -> ResourceError {
    let message =
        format!("{conflict}, which cannot be changed: use another name, or delete it on the broker");
    ResourceError::new(Reason::Immutable, message)
}

/// Fails if creating the anycast queue `name` on `address` would take a share of another queue's messages.
///
/// With `is_addressed`, the operator's own queues that have an `address` may share one. And a queue that it managed
/// before it was deleted is restored.
pub fn check_new_anycast_queue(
    observed: &ObservedState,
    address: &str,
    name: &str,
    is_addressed: bool,
) -> Result<(), ResourceError> {
    let get_roles = |queue: &str| observed.get_roles(&format_qualified_name(address, queue));
    if observed.queues.contains_key(name) || (is_addressed && roles::is_managed(get_roles(name))) {
        return Ok(());
    }
    let may_share =
        |queue: &Queue| is_addressed && roles::parse_markers(get_roles(&queue.name)).contains(CREATED_MARKER);
    let mut siblings = observed.list_queues_on(address);
    match siblings.find(|queue| queue.routing_type == ANYCAST && !may_share(queue)) {
        Some(sibling) => Err(build_competition_error(address, &sibling.name, name)),
        None => Ok(()),
    }
}

/// Like [`check_new_anycast_queue`], for a Queue whose `address` is another Queue of the same batch.
pub fn check_desired_siblings(
    desired: &DesiredState,
    observed: &ObservedState,
    queue: &Destination,
) -> Result<(), ResourceError> {
    match find_address_owner(desired, queue) {
        Some(owner) if owner.routing.is_none() && !observed.queues.contains_key(&queue.name) => {
            Err(build_competition_error(&owner.name, &owner.name, &queue.name))
        }
        _ => Ok(()),
    }
}

fn build_competition_error(address: &str, sibling: &str, name: &str) -> ResourceError {
    let message = format!(
        "the address {address} has the anycast queue {sibling}, from which a new queue {name} would take a share \
         of the messages: adopt that queue with name: {sibling} and address: {address}, or use another address"
    );
    ResourceError::unsafe_configuration(message, None)
}

/// Finds why a message that a sidecar sends to `queue` may be discarded, or may reach other queues.
pub fn find_send_hazard(observed: &ObservedState, queue: &Queue) -> Option<String> {
    let Queue { name, address, .. } = queue;
    if !queue.filter.is_empty() {
        return Some(format!(
            "the queue {name} has the filter {:?}, so it confirms and discards all other messages: only receive \
             from it, or remove the filter",
            queue.filter
        ));
    }
    if queue.routing_type != MULTICAST {
        return None;
    }
    if !observed.broker.is_at_least(MULTICAST_SEND_VERSION) {
        let (major, minor) = MULTICAST_SEND_VERSION;
        return Some(format!(
            "Artemis {} confirms and discards a message that is sent to the multicast queue {name}: send to a \
             Topic for the address {address}, or upgrade the broker to {major}.{minor}",
            observed.broker.version
        ));
    }
    let divert = observed
        .diverts
        .values()
        .find(|divert| divert.applies_to(address))?;
    Some(format!(
        "the divert {} also forwards a message that is sent to the multicast queue {name}: send to a Topic for \
         the address {address}",
        divert.unique_name
    ))
}
