//! Translates between bindings and the non-exclusive diverts that implement them. Pure.
//!
//! One divert serves all bindings from one topic to one target, so a message that matches several is copied once.
//! Its name marks it as the operator's. That name is stored on brokers, so its format can never change.

use std::collections::BTreeMap;

use queueside_crds::dialects::artemis::format_qualified_name;
use queueside_crds::dialects::build_jms_selector;
use queueside_crds::key::Kind;
use queueside_crds::model::{Binding, BindingSet, Destination};
use queueside_crds::spec::BrokerType;

use super::filter;
use super::observed::{ANYCAST, Divert, MULTICAST, ObservedState};
use crate::provision::bindings::OwnedBinding;

const QUEUE_PREFIX: &str = "_qs.b.queue~";
const TOPIC_PREFIX: &str = "_qs.b.topic~";
/// No topic, queue or namespace has this character in its name.
const SEPARATOR: char = '~';

fn format_name(binding: &Binding, target: &Destination) -> String {
    let prefix = if target.routing.is_some() {
        TOPIC_PREFIX
    } else {
        QUEUE_PREFIX
    };
    let grantee = binding.grantee.as_deref().unwrap_or_default();
    format!(
        "{prefix}{}{SEPARATOR}{}{SEPARATOR}{grantee}",
        binding.topic.name, target.name
    )
}

/// Returns the binding that the divert `name` implements, if it is the operator's.
pub fn parse_name(name: &str) -> Option<OwnedBinding<'_>> {
    let (target_kind, fields) = match name.strip_prefix(QUEUE_PREFIX) {
        Some(fields) => (Kind::Queue, fields),
        None => (Kind::Topic, name.strip_prefix(TOPIC_PREFIX)?),
    };
    let (topic, fields) = fields.split_once(SEPARATOR)?;
    let (target, grantee) = fields.split_once(SEPARATOR)?;
    Some(OwnedBinding {
        topic,
        target,
        target_kind,
        grantee: Some(grantee).filter(|grantee| !grantee.is_empty()),
    })
}

/// Returns the diverts that `set` needs. A binding for which someone else's divert exists needs none.
pub fn build_diverts(observed: &ObservedState, set: &BindingSet) -> Vec<Divert> {
    let target = &set.destination;
    let mut filters_by_name: BTreeMap<String, (&str, Vec<Option<String>>)> = BTreeMap::new();
    for binding in &set.bindings {
        // The dialect has accepted the filter.
        let Ok(selector) = build_jms_selector(&binding.filter, BrokerType::Artemis) else {
            continue;
        };
        let filter = selector.as_deref().map(filter::from_selector);
        let topic = binding.topic.name.as_str();
        let is_equivalent = |divert: &Divert| {
            divert.address == topic
                && divert.forwarding_address == target.name
                && find_obstacle(divert, target.routing.is_some()).is_none()
                && divert
                    .get_filter()
                    .is_none_or(|existing| Some(existing) == filter.as_deref())
                && parse_name(&divert.unique_name).is_none()
        };
        if !observed.diverts.values().any(is_equivalent) {
            let entry = filters_by_name.entry(format_name(binding, target));
            entry.or_insert((topic, Vec::new())).1.push(filter);
        }
    }
    let build_divert = |(name, (topic, filters))| Divert {
        filter: join_filters(filters),
        ..build_unfiltered_divert(name, topic, target)
    };
    filters_by_name.into_iter().map(build_divert).collect()
}

/// Returns the divert `name`, which copies every message of `source` to `target`.
pub fn build_unfiltered_divert(name: String, source: &str, target: &Destination) -> Divert {
    if target.routing.is_some() {
        return Divert::new(name, source, &target.name);
    }
    // The qualified name has a duplicate cache of its own, so the keys that the queue already has do not matter.
    Divert {
        routing_type: ANYCAST.to_owned(),
        ..Divert::new(name, source, &format_qualified_name(&target.name, &target.name))
    }
}

/// Returns the union of `filters`, in which `None` matches every message.
fn join_filters(filters: Vec<Option<String>>) -> Option<String> {
    let mut filters: Vec<String> = filters.into_iter().collect::<Option<_>>()?;
    if filters.len() == 1 {
        return filters.pop();
    }
    Some(format!("({})", filters.join(") OR (")))
}

/// Returns why `divert`, whose source is a topic, does not work as a binding does.
pub fn find_obstacle(divert: &Divert, is_target_topic: bool) -> Option<String> {
    let target_type = if is_target_topic { MULTICAST } else { ANYCAST };
    let routing_type = match divert.routing_type.as_str() {
        "STRIP" => target_type,
        "PASS" => MULTICAST,
        routing_type => routing_type,
    };
    if divert.exclusive {
        Some("it is exclusive, and a binding only copies messages".to_owned())
    } else if let Some(class_name) = &divert.transformer_class_name {
        Some(format!("it has the transformer {class_name}"))
    } else if routing_type != target_type {
        Some(format!(
            "its routing type is {}, and its target is {target_type}",
            divert.routing_type
        ))
    } else {
        None
    }
}
