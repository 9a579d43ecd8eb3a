//! Converts received application properties and annotations to the properties that the application sees.
//!
//! Invariant: a send accepts the result, whatever a producer wrote. Names are unique, and values are well formed.

use std::collections::HashSet;

use queueside_amqp::types::{MAX_DEPTH, ValueRef};

use crate::message::SimpleValue;

/// Up to this count, comparing every pair of names costs less than building a set.
const MAX_PAIRWISE_COUNT: usize = 16;

/// Decodes a property's value. Text that is not UTF-8 and malformed values become binaries.
pub fn decode_property_value(value: ValueRef) -> SimpleValue {
    match value.to_simple_value() {
        Some(SimpleValue::Symbol(text)) if !text.is_ascii() => SimpleValue::String(text),
        Some(simple_value) => simple_value,
        None if value.is_well_formed(MAX_DEPTH) => SimpleValue::Encoded(value.encoded.to_vec()),
        None if value.is_text() => SimpleValue::Binary(value.content.to_vec()),
        None => SimpleValue::Binary(value.encoded.to_vec()),
    }
}

/// Keeps the last property of each name, so an application property replaces an annotation.
pub fn remove_repeated_names(properties: &mut Vec<(String, SimpleValue)>) {
    let is_repeated = |index: usize| {
        properties[..index]
            .iter()
            .any(|(name, _)| *name == properties[index].0)
    };
    if properties.len() <= MAX_PAIRWISE_COUNT && !(1..properties.len()).any(is_repeated) {
        return;
    }
    let mut seen_names = HashSet::new();
    properties.reverse();
    properties.retain(|(name, _)| seen_names.insert(name.clone()));
    properties.reverse();
}
