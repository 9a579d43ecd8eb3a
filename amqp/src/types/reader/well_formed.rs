//! The check for an encoded value that is copied into an outgoing message.

use super::{ValueRef, parse_constructor};

impl ValueRef<'_> {
    /// Returns true if every decoder reads the same value from these bytes: all types are known, all text is UTF-8,
    /// and each size agrees with its count. Some brokers ignore sizes, and would read surplus bytes as further
    /// entries of the enclosing section.
    pub fn is_well_formed(&self, max_depth: usize) -> bool {
        let Some(nested_depth) = max_depth.checked_sub(1) else {
            return false;
        };
        if let Some(descriptor) = self.descriptor {
            return ValueRef::parse(descriptor).is_ok_and(|(value, _)| value.to_simple_value().is_some())
                && self
                    .strip_descriptor()
                    .is_ok_and(|value| value.is_well_formed(nested_depth));
        }
        if !self.is_list() && !self.is_map() {
            return self.to_simple_value().is_some();
        }
        let Ok(mut elements) = self.elements() else {
            return false;
        };
        let count = elements.remaining_count;
        if self.is_array() && count == 0 && !elements.rest.is_empty() {
            return parse_constructor(elements.rest).is_ok_and(|(_, _, rest)| rest.is_empty());
        }
        (self.is_list() || count.is_multiple_of(2))
            && elements.all(|element| element.is_ok_and(|element| element.is_well_formed(nested_depth)))
            && elements.rest.is_empty()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn value_with_surplus_bytes_or_unknown_type_is_not_well_formed() {
        let cases: [(&[u8], bool); 10] = [
            (&[0x45], true),
            (&[0xc0, 3, 2, 0x41, 0x40], true),
            (&[0xe0, 2, 0, 0xa1], true),
            (&[0x00, 0x53, 7, 0xe0, 4, 2, 0x50, 1, 2], true),
            (&[0xc0, 3, 1, 0x41, 0x40], false),
            (&[0xe0, 3, 0, 0xa1, 0x40], false),
            (&[0xc1, 2, 1, 0x40], false),
            (&[0xc0, 3, 1, 0x57, 0], false),
            (&[0xc0, 4, 1, 0xa1, 1, 0xff], false),
            (&[0xc0, 8, 1, 0xc0, 5, 1, 0xc0, 2, 1, 0x45], false),
        ];
        for (encoded, expected) in cases {
            let (value, _) = ValueRef::parse(encoded).unwrap();
            assert_eq!(value.is_well_formed(3), expected, "{encoded:x?}");
        }
    }
}
