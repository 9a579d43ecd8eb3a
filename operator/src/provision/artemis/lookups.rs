//! The names whose settings and roles a plan needs.
//!
//! Artemis cannot list address settings or security settings. It can only look them up by name, and then
//! shows them merged with all that they inherit from wildcards.

use std::collections::BTreeSet;

use queueside_crds::dialects::artemis::{
    format_ingress_address, format_per_pod_address, format_qualified_name,
};
use queueside_crds::model::Destination;
use queueside_crds::names::RESERVED_PREFIX;
use queueside_crds::spec::Risk;

use super::observed::{ANYCAST, ObservedState, split_qualified_name};
use super::roles::{ADOPTED_MARKER, ISOLATED_MARKER, LIFECYCLE_MARKER};
use super::{roles, settings};
use crate::provision::desired::{DesiredEndpoint, DesiredState, Removal};

/// What to read from each node, in addition to its listings.
#[derive(Default)]
pub struct Lookups {
    /// The addresses whose settings and roles are read, each with its wildcard probe address.
    pub addresses: BTreeSet<String>,
    /// The qualified names of queues that have an `address`, whose roles and unlisted attributes are read.
    pub queue_matches: BTreeSet<String>,
    /// The topics that are being removed.
    pub removed_topics: BTreeSet<String>,
    /// Whether every queue's unlisted attributes are read.
    pub inspects_all_queues: bool,
    /// Further matches, of which only the roles are read.
    pub role_matches: BTreeSet<String>,
    /// The addresses whose queues' stored bytes are read.
    pub measured_addresses: BTreeSet<String>,
    /// Whether the users are listed.
    pub needs_users: bool,
    /// Whether the node is checked for anonymous logins.
    pub needs_login_probe: bool,
}

/// Returns a name that the same wildcards match as `address`, but no exact match does. Looking it up shows
/// what `address` inherits.
pub fn format_wildcard_probe_address(address: &str) -> String {
    if address == settings::SAMPLE_REPLY_ADDRESS {
        // The operator's own match for replies is a wildcard, which the probe has to avoid too.
        return settings::REPLY_PROBE_ADDRESS.to_owned();
    }
    format!("{address}~")
}

impl Lookups {
    /// Returns what checking and planning `desired` needs.
    pub fn from_desired(desired: &DesiredState) -> Self {
        let mut lookups = Self {
            needs_users: desired.is_full_resync,
            ..Self::default()
        };
        for destination in &desired.destinations {
            lookups.add_destination(destination);
        }
        for endpoint in &desired.endpoints {
            lookups.add_endpoint(endpoint);
        }
        for (_, removal) in &desired.removals {
            match removal {
                Removal::Destination(destination) => {
                    lookups.add_destination(destination);
                    if destination.routing.is_some() {
                        lookups.removed_topics.insert(destination.name.clone());
                    }
                }
                Removal::Replies(name) => {
                    lookups.role_matches.insert(roles::format_reply_match(name));
                }
                Removal::User(_) => lookups.needs_users = true,
                Removal::Subscription(_) => {}
            }
        }
        if desired.allowed_risks.contains(&Risk::AnonymousLogin) {
            lookups.needs_login_probe = false;
        }
        lookups
    }

    /// Lists the names whose settings and roles are read with the listings.
    pub fn list_matches(&self) -> Vec<String> {
        self.addresses
            .iter()
            .flat_map(|name| [name.clone(), format_wildcard_probe_address(name)])
            .collect()
    }

    /// Lists the further addresses whose settings are needed, given the listings: those that receive dead letters.
    pub fn list_dependent_addresses(&self, observed: &ObservedState) -> BTreeSet<String> {
        let targets = observed.settings.values().flat_map(|settings| {
            ["deadLetterAddress", "expiryAddress"].map(|name| settings::get_address(settings, name))
        });
        // A `deadLetterQueue` is looked up by its name, and may be on another address.
        let queues = self.addresses.iter().filter_map(|name| observed.queues.get(name));
        targets
            .flatten()
            .map(|target| split_qualified_name(target).0)
            .chain(queues.map(|queue| queue.address.as_str()))
            .filter(|address| !observed.settings.contains_key(*address))
            .map(str::to_owned)
            .collect()
    }

    /// Lists the further matches of single queues whose roles are needed, given the listings.
    pub fn list_dependent_role_matches(&self, observed: &ObservedState) -> BTreeSet<String> {
        let mut matches = self.queue_matches.clone();
        matches.extend(
            self.queue_matches
                .iter()
                .map(|name| format_wildcard_probe_address(name)),
        );
        for address in &self.addresses {
            let markers = observed.get_markers(address);
            let is_created = markers.contains(LIFECYCLE_MARKER) && !markers.contains(ADOPTED_MARKER);
            let may_have_own_match = !is_created
                || markers.contains(ISOLATED_MARKER)
                || observed.find_sibling(address, address).is_some();
            if observed.has_address(address, ANYCAST) && may_have_own_match {
                let name = format_qualified_name(address, address);
                matches.extend([format_wildcard_probe_address(&name), name]);
            }
            // Their roles show which of them belong to Queue resources.
            for queue in observed.list_queues_on(address) {
                let is_relevant = queue.routing_type == ANYCAST || self.removed_topics.contains(address);
                if is_relevant && queue.name != *address && !queue.name.starts_with(RESERVED_PREFIX) {
                    matches.insert(format_qualified_name(address, &queue.name));
                }
            }
        }
        matches.retain(|name| !observed.roles.contains_key(name));
        matches
    }

    fn add_queue_address(&mut self, queue: &str, address: &str) {
        self.addresses.insert(address.to_owned());
        self.queue_matches.insert(format_qualified_name(address, queue));
    }

    fn add_destination(&mut self, destination: &Destination) {
        let dead_letter_queue = destination.dead_letters.get_queue_name().map(str::to_owned);
        self.addresses.insert(destination.get_address().to_owned());
        if let Some(address) = &destination.address {
            self.add_queue_address(&destination.name, address);
        }
        self.addresses.extend(dead_letter_queue.clone());
        if destination.settings.max_bytes.is_some() {
            self.measured_addresses
                .insert(destination.get_address().to_owned());
            self.measured_addresses.extend(dead_letter_queue);
        }
        self.needs_login_probe |= destination.tenant_limits.is_some();
    }

    fn add_endpoint(&mut self, endpoint: &DesiredEndpoint) {
        let access = &endpoint.access;
        self.needs_users |= !endpoint.users.is_empty();
        self.needs_login_probe |= access.is_tenant;
        for entry in &access.entries {
            self.add_destination(&entry.destination);
        }
        self.addresses.extend(
            access
                .permissions
                .send_queues
                .union(&access.permissions.receive_queues)
                .cloned(),
        );
        for (queue, address) in &access.permissions.queue_addresses {
            self.add_queue_address(queue, address);
        }
        for name in &access.permissions.ingress_names {
            self.addresses.insert(format_ingress_address(name));
        }
        for topic in &access.permissions.per_pod_topics {
            self.addresses.insert(format_per_pod_address(topic));
        }
        for subscription in &access.permissions.subscriptions {
            self.role_matches
                .insert(format_qualified_name(&subscription.topic, &subscription.queue));
        }
        self.addresses.insert(settings::SAMPLE_REPLY_ADDRESS.to_owned());
        self.role_matches
            .insert(roles::format_reply_match(&access.id.to_reply_name()));
        self.role_matches
            .extend([roles::SAMPLE_TEMPORARY_QUEUE, roles::SAMPLE_ADDRESS].map(String::from));
    }
}
