//! Describes each divert as a binding, or skips it with the cause.

use std::collections::{BTreeSet, HashMap};

use queueside_crds::model::Filter;
use queueside_crds::names::RESERVED_PREFIX;
use queueside_crds::selector;

use crate::provision::artemis::observed::{Divert, ObservedState};
use crate::provision::artemis::{binding_diverts, filter, wildcards};
use crate::provision::{ImportListing, ImportableBinding, ImportableDestination};

/// Returns whether `divert` serves the operator's PerPod or ingress addresses.
fn is_auxiliary(divert: &Divert) -> bool {
    divert.unique_name.starts_with(RESERVED_PREFIX)
        && binding_diverts::parse_name(&divert.unique_name).is_none()
}

/// Lists the sources and the targets of the diverts.
pub fn list_diverted_addresses(observed: &ObservedState) -> BTreeSet<&str> {
    let diverts = observed.diverts.values();
    diverts
        .flat_map(|divert| divert.list_targets().chain([divert.address.as_str()]))
        .collect()
}

/// Adds each divert to the bindings of its target in `destinations`, or else to the skipped objects of `listing`.
pub fn describe_diverts(
    observed: &ObservedState,
    destinations: &mut [ImportableDestination],
    listing: &mut ImportListing,
) {
    let indexes_by_name: HashMap<String, usize> = destinations
        .iter()
        .enumerate()
        .filter(|(_, destination)| destination.address.is_none())
        .map(|(index, destination)| (destination.name.clone(), index))
        .collect();
    for divert in observed.diverts.values().filter(|divert| !is_auxiliary(divert)) {
        let owned_binding = binding_diverts::parse_name(&divert.unique_name);
        let target_name = owned_binding.map_or(divert.forwarding_address.as_str(), |binding| binding.target);
        let target_index = indexes_by_name.get(target_name).copied();
        let source = indexes_by_name
            .get(&divert.address)
            .map(|index| &destinations[*index]);
        let target = target_index.map(|index| &destinations[index]);
        match (find_obstacle(observed, divert, source, target), target_index) {
            (None, Some(index)) => destinations[index].bindings.push(ImportableBinding {
                topic: divert.address.clone(),
                filter: Filter {
                    selector: divert.get_filter().map(str::to_owned),
                    subjects: Vec::new(),
                },
            }),
            (obstacle, _) => {
                let route = format!(
                    "it forwards from {} to {}",
                    divert.address, divert.forwarding_address
                );
                listing.skip(
                    "divert",
                    &divert.unique_name,
                    format!("{route}, but {}", obstacle.unwrap_or_default()),
                );
            }
        }
    }
}

/// Returns why no binding from `source` to `target` can describe `divert`.
fn find_obstacle(
    observed: &ObservedState,
    divert: &Divert,
    source: Option<&ImportableDestination>,
    target: Option<&ImportableDestination>,
) -> Option<String> {
    let is_target_topic = target.is_some_and(|target| target.routing.is_some());
    if divert.exclusive || divert.transformer_class_name.is_some() {
        return binding_diverts::find_obstacle(divert, is_target_topic);
    }
    if wildcards::is_wildcard(&divert.address) {
        return Some("a binding cannot have a wildcard as its source".to_owned());
    }
    if source.is_none_or(|source| source.routing.is_none()) {
        return Some("its source is not imported as a Topic".to_owned());
    }
    let Some(target) = target else {
        return Some("its target is not one Topic, or one Queue with the name of its address".to_owned());
    };
    if !is_target_topic
        && divert.routing_type == "STRIP"
        && observed.find_sibling(&target.name, &target.name).is_some()
    {
        return Some("it also feeds the other queues of its target".to_owned());
    }
    if let Some(expression) = divert.get_filter()
        && (selector::validate(expression).is_err() || filter::from_selector(expression) != expression)
    {
        return Some(format!(
            "no JMS selector is equivalent to its filter {expression:?}"
        ));
    }
    binding_diverts::find_obstacle(divert, is_target_topic)
}
