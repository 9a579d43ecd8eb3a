//! Accounts for every object of a node, for the `import` command.
//!
//! A queue or topic is listed only if the checks that `plan` runs accept its spec. Anything else is skipped with the
//! cause, except the operator's own objects and the broker's built-in addresses.

mod diverts;
mod remote_links;
mod spec;
mod unexpressed;

use std::collections::BTreeSet;

use queueside_crds::model::{DeadLetters, Destination};
use queueside_crds::names::RESERVED_PREFIX;
use queueside_crds::spec::DeadLettering;

pub use self::remote_links::describe_remote_links;
use self::unexpressed::UnexpressedSettings;
use super::observed::{ANYCAST, Address, MULTICAST, ObservedState, Queue};
use super::placement::Placement;
use super::{hazards, safety, wildcards};
use crate::provision::desired::DesiredState;
use crate::provision::{ImportListing, ImportableDestination};

/// Every broker has these, whether or not anything uses them.
const BUILT_IN_NAMES: [&str; 3] = [
    "activemq.notifications",
    "activemq.management",
    "$sys.mqtt.sessions",
];

/// Lists the addresses whose settings [`describe_node`] needs.
pub fn list_described_addresses(observed: &ObservedState) -> impl Iterator<Item = String> {
    let addresses = observed.addresses.values();
    addresses
        .filter(|address| !is_implied(&address.name) && find_address_obstacle(address).is_none())
        .map(|address| address.name.clone())
}

/// Adds the addresses, queues and diverts of `observed` to `listing`.
pub fn describe_node(observed: &ObservedState, listing: &mut ImportListing) {
    if let Some(hazard) = hazards::find_broker_hazard(&observed.broker) {
        listing.skip(
            "setting",
            "persistence",
            format!("plan refuses every resource, because {hazard}"),
        );
    }
    let mut importer = Importer {
        observed,
        listing,
        diverted_addresses: diverts::list_diverted_addresses(observed),
        destinations: Vec::new(),
        unexpressed: UnexpressedSettings::default(),
    };
    for address in observed.addresses.values() {
        importer.describe_address(address);
    }
    let Importer {
        mut destinations,
        unexpressed,
        ..
    } = importer;
    unexpressed.report(listing);
    diverts::describe_diverts(observed, &mut destinations, listing);
    listing.destinations.append(&mut destinations);
}

/// Returns whether the object `name` exists without anyone having asked for it.
fn is_implied(name: &str) -> bool {
    name.starts_with(RESERVED_PREFIX) || BUILT_IN_NAMES.contains(&name)
}

/// Returns why neither `address` nor a queue on it can be adopted.
fn find_address_obstacle(address: &Address) -> Option<&'static str> {
    if address.temporary {
        Some("it is temporary")
    } else if address.internal || address.name.starts_with("activemq.") {
        Some("it is internal to the broker")
    } else if wildcards::is_wildcard(&address.name) {
        Some("it is a wildcard; bind each topic that it matches instead")
    } else {
        None
    }
}

struct Importer<'a> {
    observed: &'a ObservedState,
    listing: &'a mut ImportListing,
    /// The sources and targets of all diverts.
    diverted_addresses: BTreeSet<&'a str>,
    destinations: Vec<ImportableDestination>,
    unexpressed: UnexpressedSettings,
}

impl<'a> Importer<'a> {
    fn describe_address(&mut self, address: &'a Address) {
        let observed = self.observed;
        let name = &address.name;
        let mut queues: Vec<&Queue> = observed.list_queues_on(name).collect();
        queues.retain(|queue| !is_implied(&queue.name));
        if let Some(obstacle) = find_address_obstacle(address) {
            if !is_implied(name) {
                self.listing.skip("address", name, obstacle);
            }
            for queue in queues {
                self.listing.skip(
                    "queue",
                    &queue.name,
                    format!("its address is {name}, and {obstacle}"),
                );
            }
            return;
        }
        if is_implied(name) {
            for queue in queues {
                self.listing
                    .skip("queue", &queue.name, format!("its address {name} is reserved"));
            }
            return;
        }

        // A Queue and a Topic cannot have the same name. The Queue keeps more of the routes, unless diverts exist.
        let namesake = queues.iter().find(|queue| queue.name == *name && queue.durable);
        let is_topic = address.has_routing_type(MULTICAST)
            && namesake.is_none_or(|queue| {
                queue.routing_type == MULTICAST && self.diverted_addresses.contains(name.as_str())
            });
        // The other queues of the address are checked against the settings that its own resource gives it.
        let mut owners = DesiredState::default();
        if is_topic {
            owners
                .destinations
                .extend(self.add_destination(&owners, spec::describe_topic(observed, name)));
        } else if address.has_routing_type(MULTICAST) {
            let reason =
                "a queue has its name, so it is imported as the address of its queues, and not as a Topic";
            self.listing.skip("multicast address", name, reason);
        } else if queues.is_empty() {
            self.listing
                .skip("address", name, format!("it is {ANYCAST} and has no queue"));
        }
        queues.sort_by_key(|queue| queue.name != *name);
        for queue in queues {
            if let Some(obstacle) = find_queue_obstacle(queue, is_topic) {
                self.listing.skip("queue", &queue.name, obstacle);
                continue;
            }
            let mut destination = spec::describe_queue(observed, queue);
            if let Some(owner) = owners.destinations.first() {
                destination.settings.message_ttl = owner.settings.message_ttl;
            }
            let imported = self.add_destination(&owners, destination);
            owners
                .destinations
                .extend(imported.filter(|queue| queue.address.is_none()));
        }
    }

    /// Lists `destination` and returns it, unless `plan` would refuse it beside `owners`.
    fn add_destination(&mut self, owners: &DesiredState, destination: Destination) -> Option<Destination> {
        let observed = self.observed;
        let kind = if destination.routing.is_some() {
            "address"
        } else {
            "queue"
        };
        let placement = Placement::new(owners, observed, &destination);
        let (plan, hazard) = safety::plan_and_find_hazard(owners, observed, &destination, &placement);
        if let Some(hazard) = hazard {
            self.listing.skip(kind, &destination.name, hazard);
            return None;
        }
        self.unexpressed.add_overrides(observed, &plan);
        if owners.destinations.is_empty() {
            self.unexpressed.add_address(observed, &destination, &plan);
        }
        self.destinations.push(ImportableDestination {
            max_deliveries: spec::describe_max_deliveries(observed, &destination),
            ..to_importable(destination.clone())
        });
        Some(destination)
    }
}

/// Returns why `queue` cannot be adopted, whatever its settings are.
fn find_queue_obstacle(queue: &Queue, has_topic: bool) -> Option<String> {
    let address = &queue.address;
    if queue.name.starts_with("federated.") || queue.name.starts_with("federation.") {
        Some(format!(
            "a federation created it, to forward the messages of {address} to another broker"
        ))
    } else if !queue.durable {
        Some("it is not durable".to_owned())
    } else if has_topic && queue.name == *address {
        Some(format!(
            "the Topic for its address has the same name; to adopt the queue in its place, set address: {address}"
        ))
    } else {
        None
    }
}

fn to_importable(destination: Destination) -> ImportableDestination {
    let (dead_lettering, dead_letter_queue) = match destination.dead_letters {
        DeadLetters::Own(_) => (DeadLettering::Queue, None),
        DeadLetters::Shared(queue) => (DeadLettering::Queue, Some(queue)),
        DeadLetters::Broker => (DeadLettering::Broker, None),
        DeadLetters::Never => (DeadLettering::Never, None),
    };
    ImportableDestination {
        name: destination.name,
        routing: destination.routing,
        address: destination.address,
        settings: destination.settings,
        dead_lettering,
        dead_letter_queue,
        ..ImportableDestination::default()
    }
}
