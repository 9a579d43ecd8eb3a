//! Describes bindings as the `bindings` of the Queues and Topics that they lead to.

use std::collections::HashMap;

use queueside_crds::model::Filter;
use queueside_crds::selector;
use queueside_crds::spec::Routing;
use serde_json::Value;

use super::is_derived;
use crate::provision::rabbitmq::bindings::{Condition, OWNER_ARGUMENT, list_conditions};
use crate::provision::rabbitmq::observed::{Arguments, Binding, DestinationType, ObservedState};
use crate::provision::{ImportListing, ImportableBinding};

/// Adds every binding of `observed` to its destination in `listing`, or to the skipped objects.
pub fn add_bindings(observed: &ObservedState, listing: &mut ImportListing) {
    let mut indexes = HashMap::new();
    for (index, destination) in listing.destinations.iter().enumerate() {
        let destination_type = match destination.routing {
            Some(_) => DestinationType::Exchange,
            None => DestinationType::Queue,
        };
        indexes.insert((destination_type, destination.name.clone()), index);
    }
    let mut bindings: Vec<&Binding> = observed
        .iter_bindings()
        .filter(|binding| !is_derived(&binding.source) && !is_derived(&binding.destination))
        .collect();
    bindings.sort_by_cached_key(ToString::to_string);
    for binding in bindings {
        let source_index = indexes.get(&(DestinationType::Exchange, binding.source.clone()));
        let routing = source_index.and_then(|index| listing.destinations[*index].routing);
        let target_index = indexes.get(&(binding.destination_type, binding.destination.clone()));
        let result = match (routing, target_index) {
            (None, _) => Err(format!("the exchange {} is not imported", binding.source)),
            (_, None) => Err(format!("{} has no resource of its own", binding.destination)),
            (Some(routing), Some(index)) => {
                describe_filters(binding, routing).map(|filters| (*index, filters))
            }
        };
        let (index, filters) = match result {
            Ok(imported) => imported,
            Err(reason) => {
                listing.skip("binding", binding.to_string(), reason);
                continue;
            }
        };
        for filter in filters {
            let topic = binding.source.clone();
            listing.destinations[index]
                .bindings
                .push(ImportableBinding { topic, filter });
        }
        let has_arguments = binding.arguments.keys().any(|name| name != OWNER_ARGUMENT);
        if has_arguments && routing != Some(Routing::Properties) {
            let reason = "only a headers exchange routes by them, and they stay on the binding";
            listing.skip("setting", format!("the arguments of binding {binding}"), reason);
        }
    }
}

/// Returns the filters whose union `binding` routes.
fn describe_filters(binding: &Binding, routing: Routing) -> Result<Vec<Filter>, String> {
    let to_filter = |condition| match condition {
        Condition::Key(key) => Ok(Filter {
            selector: None,
            subjects: vec![key.to_owned()],
        }),
        Condition::Headers(headers) if headers.is_empty() => Ok(Filter::default()),
        Condition::Headers(headers) => Ok(Filter {
            selector: Some(format_selector(&headers)?),
            subjects: Vec::new(),
        }),
    };
    list_conditions(binding, routing)?
        .into_iter()
        .map(to_filter)
        .collect()
}

/// Returns the selector that requires all of `headers`.
fn format_selector(headers: &Arguments) -> Result<String, String> {
    let mut terms = Vec::new();
    for (name, value) in headers {
        let literal = match value {
            Value::String(text) => format!("'{}'", text.replace('\'', "''")),
            _ => value.to_string(),
        };
        let expected = Some(Arguments::from([(name.clone(), value.clone())]));
        let term = [name.clone(), format!("\"{}\"", name.replace('"', "\"\""))]
            .into_iter()
            .map(|identifier| format!("{identifier} = {literal}"))
            .find(|term| selector::validate(term).is_ok() && selector::parse_equalities(term) == expected);
        terms.push(term.ok_or_else(|| format!("a selector cannot compare the header {name} with {value}"))?);
    }
    Ok(terms.join(" AND "))
}
