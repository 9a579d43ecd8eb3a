//! Rewrites a value from a peer into an encoding that `serde_amqp` reads as the same value.
//!
//! That crate has no depth limit, and ignores the size of a list, map or array. Unused bytes in one, the
//! constructor of an empty array, or an array of compound values make it continue at the wrong offset, where a
//! binary can hide any nesting. A normalized value has none of those.

use super::format_code::*;
use super::reader::{DecodeError, ValueRef};
use super::writer::Writer;

/// An array8 with the size 1 and no elements.
const EMPTY_ARRAY: [u8; 3] = [ARRAY8, 1, 0];

impl Writer {
    /// Writes the normalized form of `value`. An array of compound values becomes a list.
    ///
    /// # Errors
    /// `value` is malformed, is nested more than `max_depth` deep, or has an array of described values. The
    /// writer's content is then unspecified.
    pub fn write_normalized(&mut self, value: ValueRef, max_depth: usize) -> Result<(), DecodeError> {
        if let Some(descriptor) = value.descriptor {
            let (undescribed, _) = ValueRef::parse(&value.encoded[1 + descriptor.len()..])?;
            self.bytes.push(DESCRIBED);
            self.bytes.extend_from_slice(descriptor);
            return self.write_normalized(undescribed, max_depth.checked_sub(1).ok_or(DecodeError)?);
        }
        if value.code < LIST8 {
            self.write_raw(value.encoded);
            return Ok(());
        }
        let nested_depth = max_depth.checked_sub(1).ok_or(DecodeError)?;
        let mut elements = value.elements()?;
        if value.is_map() && elements.remaining_count % 2 == 1 {
            return Err(DecodeError);
        }
        if value.code >= ARRAY8 {
            match value.elements()?.next().transpose()? {
                None => {
                    self.write_raw(&EMPTY_ARRAY);
                    return Ok(());
                }
                Some(first) if first.is_described() => return Err(DecodeError),
                Some(first) if first.code < LIST8 => return self.write_simple_array(value, first.code),
                Some(_) => {}
            }
        }
        let mut result = Ok(());
        self.write_compound(if value.is_map() { MAP32 } else { LIST32 }, |writer| {
            result = elements.try_for_each(|element| writer.write_normalized(element?, nested_depth));
        });
        result
    }

    fn write_simple_array(&mut self, array: ValueRef, element_code: u8) -> Result<(), DecodeError> {
        let mut elements = array.elements()?;
        let mut result = Ok(());
        self.write_compound(ARRAY32, |writer| {
            writer.bytes.push(element_code);
            result =
                elements.try_for_each(|element| element.map(|element| _ = writer.write_raw(element.encoded)));
        });
        result
    }
}

#[cfg(test)]
mod tests {
    use fe2o3_amqp_types::primitives::{Array, Value};

    use super::*;
    use crate::frame::deserialize_value;

    fn deserialize_encoding(encoded: &[u8]) -> Option<Value> {
        deserialize_value(ValueRef::parse(encoded).unwrap().0).ok()
    }

    #[test]
    fn value_after_irregular_compound_is_read_at_its_own_offset() {
        let ubyte_list = |byte| Value::List(vec![Value::Ubyte(byte)]);
        let cases: [(&[u8], Value); 4] = [
            (&[LIST8, 4, 1, UBYTE, 1, NULL], ubyte_list(1)),
            (&[ARRAY8, 2, 0, SYMBOL8], Value::Array(Array(Vec::new()))),
            (
                &[ARRAY8, 4, 1, UBYTE, 1, NULL],
                Value::Array(Array(vec![Value::Ubyte(1)])),
            ),
            (
                &[ARRAY8, 10, 2, LIST8, 3, 1, UBYTE, 1, 3, 1, UBYTE, 2],
                Value::List(vec![ubyte_list(1), ubyte_list(2)]),
            ),
        ];
        for (encoding, expected) in cases {
            let mut writer = Writer::default();
            writer.write_list(|list| {
                list.write_raw(encoding).write_bool(true);
            });
            assert_eq!(
                deserialize_encoding(&writer.into_bytes()),
                Some(Value::List(vec![expected, Value::Bool(true)]))
            );
        }
    }

    #[test]
    fn map_with_key_but_no_value_is_rejected() {
        assert_eq!(deserialize_encoding(&[LIST8, 6, 2, MAP8, 2, 1, NULL, NULL]), None);
    }

    #[test]
    fn nesting_in_unused_bytes_of_list_does_not_overflow_stack() {
        let mut writer = Writer::default();
        writer.write_list(|outer| {
            outer.write_list(|inner| inner.bytes.extend([LIST8, 1, 1].repeat(20_000)));
            outer.write_null();
        });
        assert_eq!(
            deserialize_encoding(&writer.into_bytes()),
            Some(Value::List(vec![Value::List(Vec::new()), Value::Null]))
        );
    }
}
