//! Reduces an adapter's listing to the resources that resolve together, so that `plan` accepts all of them.
//!
//! It performs no I/O. Whatever it removes from the listing is added to `skipped`, except queueside's own objects.

use std::collections::{BTreeMap, HashSet};
use std::mem;

use queueside_crds::catalog::{Catalog, Entry};
use queueside_crds::dialects::get_dialect;
use queueside_crds::key::{Kind, ObjectKey};
use queueside_crds::model::{DeadLetters, Filter};
use queueside_crds::names::{DEAD_LETTER_SUFFIX, RESERVED_PREFIX};
use queueside_crds::resource::Spec;
use queueside_crds::spec::{BrokerSpec, DeadLettering, MAX_BINDING_SUBJECTS, MAX_BINDINGS};

use super::manifest::{build_spec, derive_key};
use crate::provision::{ImportListing, ImportableBinding, ImportableDestination};

/// Why a part of one destination cannot be imported.
enum Defect {
    /// The whole queue or topic.
    Destination(String),
    /// Its `deadLetterQueue`.
    DeadLetterQueue(String),
    /// Some of its bindings, by index.
    Bindings(BTreeMap<usize, String>),
}

/// Returns `listing` with only the destinations and bindings that resolve on `broker`. Both lists are sorted.
pub fn select_resolvable(
    mut listing: ImportListing,
    broker: &ObjectKey,
    broker_spec: &BrokerSpec,
) -> ImportListing {
    // Of a queue and a topic that cannot share their name, the queue comes first and so owns it.
    listing.destinations.sort_by(|left, right| {
        (&left.name, left.routing.is_some()).cmp(&(&right.name, right.routing.is_some()))
    });
    remove_derived_destinations(&mut listing, broker_spec);
    remove_defects(&mut listing, |destination| {
        let spec = build_spec(destination, &[], broker);
        let error = Spec::parse(&derive_key(destination, broker), &spec).err()?;
        Some(Defect::Destination(error.to_string()))
    });
    // A removal can invalidate the resources that refer to what was removed.
    loop {
        let catalog = build_catalog(&listing.destinations, broker, broker_spec);
        if !remove_defects(&mut listing, |destination| {
            find_defect(&catalog, &derive_key(destination, broker))
        }) {
            break;
        }
    }
    for destination in &mut listing.destinations {
        destination.bindings = merge_bindings(mem::take(&mut destination.bindings));
    }
    remove_defects(&mut listing, |destination| {
        let reason = format!("a resource has at most {MAX_BINDINGS} bindings");
        let excess = (MAX_BINDINGS..destination.bindings.len()).map(|index| (index, reason.clone()));
        Some(Defect::Bindings(excess.collect()))
    });
    listing.skipped.sort();
    listing.skipped.dedup();
    listing
}

/// Removes what belongs to other resources: internal objects, subscriptions and default dead-letter queues.
fn remove_derived_destinations(listing: &mut ImportListing, broker_spec: &BrokerSpec) {
    listing
        .destinations
        .retain(|destination| !destination.name.starts_with(RESERVED_PREFIX));
    let mut sources = HashSet::new();
    for destination in &mut listing.destinations {
        let has_default_queue =
            destination.dead_lettering == DeadLettering::Queue && destination.dead_letter_queue.is_none();
        // A topic with the name of a queue leaves the default dead-letter queue to that queue.
        if has_default_queue && !sources.insert(destination.name.clone()) {
            destination.dead_lettering = DeadLettering::Never;
        }
    }
    let dialect = get_dialect(broker_spec);
    remove_defects(listing, |destination| {
        let name = &destination.name;
        if destination.routing.is_some() {
            return None;
        }
        let reason = if let Some((id, topic)) = dialect.parse_subscription_queue(name) {
            format!("it is the subscription {id} to {topic:?}, which an Endpoint adopts")
        } else {
            let source = sources.get(name.strip_suffix(DEAD_LETTER_SUFFIX)?)?;
            format!("it is the default dead-letter queue of {source:?}, and is adopted with it")
        };
        Some(Defect::Destination(reason))
    });
}

fn build_catalog(
    destinations: &[ImportableDestination],
    broker: &ObjectKey,
    broker_spec: &BrokerSpec,
) -> Catalog {
    let mut catalog = Catalog::default();
    let mut put_spec = |key: &ObjectKey, spec, created| {
        let entry = Entry {
            spec,
            created,
            assigned_name: None,
        };
        catalog.put_entry(key, Some(entry));
    };
    put_spec(broker, Spec::Broker(Box::new(broker_spec.clone())), 0);
    for (destination, created) in destinations.iter().zip(1..) {
        let key = derive_key(destination, broker);
        // The bindings are not merged yet, so there may be more of them than validation accepts.
        if let Ok(spec) = Spec::from_value(key.kind, &build_spec(destination, &destination.bindings, broker))
        {
            put_spec(&key, spec, created);
        }
    }
    catalog
}

fn find_defect(catalog: &Catalog, key: &ObjectKey) -> Option<Defect> {
    let resolved = match catalog.resolve_destination(key) {
        Ok(resolved) => resolved,
        Err(error) => return Some(Defect::Destination(error.message)),
    };
    if let Some(error) = resolved.settings_error {
        let has_unresolved_queue = resolved.destination.dead_letters == DeadLetters::Never
            && catalog.get_destination_spec(key)?.dead_letter_queue.is_some();
        return Some(if has_unresolved_queue {
            Defect::DeadLetterQueue("that queue is not imported, or leads back to its source".into())
        } else {
            Defect::Destination(error.message)
        });
    }
    let topics: Vec<ObjectKey> = catalog.list_bound_topics(key).collect();
    let mut reasons = BTreeMap::new();
    for (index, error) in catalog.resolve_bindings(&resolved).errors {
        let is_topic_imported = catalog
            .resolve_destination(&topics[index])
            .is_ok_and(|topic| topic.settings_error.is_none());
        let reason = if is_topic_imported {
            error.message
        } else {
            "its source is not imported".into()
        };
        reasons.insert(index, reason);
    }
    (!reasons.is_empty()).then_some(Defect::Bindings(reasons))
}

/// Moves the defect of each destination to `listing.skipped`. Returns true if there was any.
fn remove_defects(
    listing: &mut ImportListing,
    find_defect: impl Fn(&ImportableDestination) -> Option<Defect>,
) -> bool {
    let initial_count = listing.skipped.len();
    for mut destination in mem::take(&mut listing.destinations) {
        let name = destination.name.clone();
        match find_defect(&destination) {
            None => {}
            Some(Defect::Destination(reason)) => {
                for binding in &destination.bindings {
                    listing.skip(
                        "binding",
                        format_binding(binding, &name),
                        "its target is not imported",
                    );
                }
                let kind = destination.routing.map_or(Kind::Queue, |_| Kind::Topic);
                listing.skip(kind.name(), name, reason);
                continue;
            }
            Some(Defect::DeadLetterQueue(reason)) => {
                let queue = destination.dead_letter_queue.take().unwrap_or_default();
                destination.dead_lettering = DeadLettering::Broker;
                listing.skip("dead-letter route", format!("{name} -> {queue}"), reason);
            }
            Some(Defect::Bindings(mut reasons)) => {
                for (index, binding) in mem::take(&mut destination.bindings).into_iter().enumerate() {
                    match reasons.remove(&index) {
                        Some(reason) => listing.skip("binding", format_binding(&binding, &name), reason),
                        None => destination.bindings.push(binding),
                    }
                }
            }
        }
        listing.destinations.push(destination);
    }
    listing.skipped.len() > initial_count
}

fn format_binding(binding: &ImportableBinding, target: &str) -> String {
    let Filter { selector, subjects } = &binding.filter;
    let terms: Vec<&str> = subjects.iter().chain(selector).map(String::as_str).collect();
    if terms.is_empty() {
        return format!("{} -> {target}", binding.topic);
    }
    format!("{} -> {target} ({})", binding.topic, terms.join(", "))
}

/// Sorts `bindings`, and combines those from one topic that differ only in their subjects.
fn merge_bindings(mut bindings: Vec<ImportableBinding>) -> Vec<ImportableBinding> {
    let has_only_subjects = |filter: &Filter| filter.selector.is_none() && !filter.subjects.is_empty();
    bindings.sort_by_cached_key(|ImportableBinding { topic, filter }| {
        (topic.clone(), filter.selector.clone(), filter.subjects.clone())
    });
    bindings.dedup();
    let mut merged_bindings: Vec<ImportableBinding> = Vec::new();
    for binding in bindings {
        if let Some(previous) = merged_bindings.last_mut()
            && previous.topic == binding.topic
            && has_only_subjects(&previous.filter)
            && has_only_subjects(&binding.filter)
            && previous.filter.subjects.len() + binding.filter.subjects.len() <= MAX_BINDING_SUBJECTS
        {
            previous.filter.subjects.extend(binding.filter.subjects);
        } else {
            merged_bindings.push(binding);
        }
    }
    merged_bindings
}
