//! Combines a resolved Endpoint with the broker's checks of its entries.
//!
//! `resolve` knows only resources. Whether an entry is safe also depends on the broker's own configuration,
//! which the operator checks. The rule: an entry enters a config only after it has passed that check, and an
//! entry that is already in a config (an *active* entry) stays there whatever its result is.

use std::collections::{BTreeMap, BTreeSet};
use std::hash::{DefaultHasher, Hash, Hasher};

use queueside_config::{DeadLetter, Destination, SidecarConfig};

use super::ResolvedEndpoint;
use super::receive::override_dead_letter;
use crate::error::ResourceError;
use crate::key::ObjectKey;
use crate::model::{EntryId, EntryList};

/// The result of checking one entry against its broker's effective configuration.
#[derive(Clone, Debug, PartialEq)]
pub struct EntryCheck {
    /// The entry that was checked.
    pub id: EntryId,
    /// Why the entry is refused, prefixed with its field path.
    pub refusal: Option<ResourceError>,
    /// The dead-letter strategy that suits the broker, for an entry of `receive`.
    pub dead_letter: Option<DeadLetter>,
}

/// The entries of a config that pods already have, sorted by id.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ActiveEntries(Box<[ActiveEntry]>);

#[derive(Clone, Debug, PartialEq)]
struct ActiveEntry {
    id: EntryId,
    /// The Broker's name and the destination's public address.
    location: Box<str>,
    /// The address of the queue that it consumes. Empty for a sender and for a PerPod subscription.
    queue_address: Box<str>,
    /// A hash of the addresses that the operator must provision for it.
    address_hash: u64,
    dead_letter: Option<Box<DeadLetter>>,
}

impl From<&SidecarConfig> for ActiveEntries {
    fn from(config: &SidecarConfig) -> Self {
        let entries = list_entries(config).map(|(id, destination)| {
            let receive = config
                .receive
                .get(&id.name)
                .filter(|_| id.list == EntryList::Receive);
            ActiveEntry {
                location: format_location(destination).into(),
                queue_address: get_queue_address(config, &id).into(),
                address_hash: hash_addresses(config, &id, destination),
                dead_letter: receive.map(|receive| Box::new(receive.dead_letter.clone())),
                id,
            }
        });
        Self(entries.collect())
    }
}

impl ActiveEntries {
    /// Returns the entries of `resolved` that are active. One that names another destination, or
    /// consumes another queue, is new.
    pub fn select_ids(&self, resolved: &ResolvedEndpoint) -> BTreeSet<EntryId> {
        let mut ids = BTreeSet::new();
        for entry in resolved.access.values().flat_map(|access| &access.entries) {
            let Some(active_entry) = self.find_entry(&entry.id) else {
                continue;
            };
            // An entry that is omitted from the config because a Secret is missing keeps its permissions.
            let destination = get_destination(&resolved.config, &entry.id);
            let is_unchanged = destination.is_none_or(|destination| {
                *active_entry.location == format_location(destination)
                    && *active_entry.queue_address == *get_queue_address(&resolved.config, &entry.id)
            });
            if is_unchanged {
                ids.insert(entry.id.clone());
            }
        }
        ids
    }

    /// Returns true if an active entry on `broker` attaches to other addresses in `resolved`.
    pub fn has_changed_addresses(&self, resolved: &ResolvedEndpoint, broker: &ObjectKey) -> bool {
        let mut entries = resolved
            .access
            .get(broker)
            .into_iter()
            .flat_map(|access| &access.entries);
        entries.any(|entry| {
            let destination = get_destination(&resolved.config, &entry.id);
            self.find_entry(&entry.id)
                .zip(destination)
                .is_some_and(|(active_entry, destination)| {
                    *active_entry.location == format_location(destination)
                        && active_entry.address_hash
                            != hash_addresses(&resolved.config, &entry.id, destination)
                })
        })
    }

    fn find_entry(&self, id: &EntryId) -> Option<&ActiveEntry> {
        let index = self.0.binary_search_by(|entry| entry.id.cmp(id)).ok()?;
        self.0.get(index)
    }
}

impl ResolvedEndpoint {
    /// Applies the results of `broker`'s checks to `self.config`. `checks` is absent if the broker could
    /// not be reached: its new entries then wait, and its active entries keep their dead-letter strategy.
    pub fn apply_entry_checks(
        &mut self,
        broker: &ObjectKey,
        checks: Option<&[EntryCheck]>,
        active_entries: &ActiveEntries,
    ) {
        let active_ids = active_entries.select_ids(self);
        let checks: BTreeMap<&EntryId, &EntryCheck> = checks
            .into_iter()
            .flatten()
            .map(|check| (&check.id, check))
            .collect();
        for entry in self
            .access
            .get(broker)
            .into_iter()
            .flat_map(|access| &access.entries)
        {
            let check = checks.get(&entry.id);
            let has_passed = check.is_some_and(|check| check.refusal.is_none());
            if !has_passed && !active_ids.contains(&entry.id) {
                remove_entry(&mut self.config, &entry.id);
                continue;
            }
            let dead_letter = match check {
                Some(check) => check.dead_letter.as_ref(),
                None => active_entries
                    .find_entry(&entry.id)
                    .and_then(|active| active.dead_letter.as_deref()),
            };
            if let Some(dead_letter) = dead_letter
                && let Some(receive) = self.config.receive.get_mut(&entry.id.name)
            {
                override_dead_letter(receive, dead_letter.clone());
            }
        }
        remove_unused_brokers(&mut self.config);
    }
}

/// Lists the entries in the order of their ids.
fn list_entries(config: &SidecarConfig) -> impl Iterator<Item = (EntryId, &Destination)> {
    let send = config
        .send
        .iter()
        .map(|(name, entry)| (EntryList::Send, name, &entry.destination));
    let request = config
        .request
        .iter()
        .map(|(name, entry)| (EntryList::Request, name, &entry.send.destination));
    let receive = config
        .receive
        .iter()
        .map(|(name, entry)| (EntryList::Receive, name, &entry.destination));
    send.chain(request)
        .chain(receive)
        .map(|(list, name, destination)| {
            let name = name.clone();
            (EntryId { list, name }, destination)
        })
}

fn get_destination<'a>(config: &'a SidecarConfig, id: &EntryId) -> Option<&'a Destination> {
    match id.list {
        EntryList::Send => Some(&config.send.get(&id.name)?.destination),
        EntryList::Request => Some(&config.request.get(&id.name)?.send.destination),
        EntryList::Receive => Some(&config.receive.get(&id.name)?.destination),
    }
}

fn get_queue_address<'a>(config: &'a SidecarConfig, id: &EntryId) -> &'a str {
    match config.receive.get(&id.name) {
        Some(receive) if id.list == EntryList::Receive && !receive.per_pod => {
            &receive.destination.terminus.address
        }
        _ => "",
    }
}

fn hash_addresses(config: &SidecarConfig, id: &EntryId, destination: &Destination) -> u64 {
    let mut hasher = DefaultHasher::new();
    destination.terminus.address.hash(&mut hasher);
    let reply_queues = config
        .brokers
        .get(&destination.broker)
        .and_then(|broker| broker.reply_queues.as_ref());
    if let Some(reply_queues) = reply_queues.filter(|_| id.list == EntryList::Request) {
        reply_queues.source.address.hash(&mut hasher);
        reply_queues.reply_to.hash(&mut hasher);
    }
    hasher.finish()
}

/// Omits the namespace, which a broker's label gains when a second Broker has the same name.
fn format_location(destination: &Destination) -> String {
    let broker_name = destination.broker.rsplit('_').next().unwrap_or_default();
    format!("{broker_name} {}", destination.public_address)
}

fn remove_entry(config: &mut SidecarConfig, id: &EntryId) {
    match id.list {
        EntryList::Send => config.send.retain(|name, _| *name != id.name),
        EntryList::Request => config.request.retain(|name, _| *name != id.name),
        EntryList::Receive => config.receive.retain(|name, _| *name != id.name),
    }
}

/// Removes the brokers that no entry uses, and the reply queues of brokers that no request uses.
fn remove_unused_brokers(config: &mut SidecarConfig) {
    let used_labels: BTreeSet<String> = list_entries(config)
        .map(|(_, destination)| destination.broker.clone())
        .collect();
    config.brokers.retain(|label, _| used_labels.contains(label));
    for (label, broker) in &mut config.brokers {
        if config
            .request
            .values()
            .all(|request| request.send.destination.broker != *label)
        {
            broker.reply_queues = None;
        }
    }
}
