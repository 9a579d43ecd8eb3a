//! Identifies the values that a broker accepts but then fails on.
//!
//! Affected: RabbitMQ 4.2.5. It decodes annotations and encodes them again for each delivery. That fails for a null,
//! a described value and some arrays, and closes the consumer's connection, so the message blocks its queue.
//! Application properties are delivered as they were sent. A described one closes the sender's connection.

use queueside_amqp::types::{MAX_DEPTH, ValueRef};

/// Returns true if `encoded` is a list or map that has no array or described value at any depth, like every table
/// of AMQP 0-9-1.
pub fn is_safe_annotation(encoded: &[u8]) -> bool {
    ValueRef::parse(encoded).is_ok_and(|(value, _)| !value.is_null() && is_plain(value, MAX_DEPTH))
}

fn is_plain(value: ValueRef, max_depth: usize) -> bool {
    if max_depth == 0 || value.is_described() || value.is_array() {
        return false;
    }
    let mut elements = value.elements().into_iter().flatten();
    elements.all(|element| element.is_ok_and(|element| is_plain(element, max_depth - 1)))
}

/// Returns true if `encoded` is a described value.
pub fn is_described(encoded: &[u8]) -> bool {
    ValueRef::parse(encoded).is_ok_and(|(value, _)| value.is_described())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_plain_lists_and_maps_are_safe_annotations() {
        let cases: [(&[u8], bool); 5] = [
            (&[0xc0, 3, 2, 0x40, 0x45], true),
            (&[0xc1, 4, 2, 0xa1, 0, 0x41], true),
            (&[0x40], false),
            (&[0xc0, 5, 1, 0xe0, 2, 0, 0x74], false),
            (&[0x00, 0x53, 0x70, 0x45], false),
        ];
        for (encoded, expected) in cases {
            assert_eq!(is_safe_annotation(encoded), expected, "{encoded:x?}");
        }
    }
}
