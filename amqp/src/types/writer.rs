//! An append-only writer for the AMQP type encoding.

use super::format_code::*;
use super::value::SimpleValue;

/// The size of the size and count fields of a list or map.
const COMPOUND_FIELD_BYTES: usize = 4;

/// Encodes values into a buffer. The methods return the writer, so that calls can be chained.
#[derive(Default)]
pub struct Writer {
    pub(super) bytes: Vec<u8>,
    /// The number of values written in the innermost list or map.
    element_count: u32,
}

impl Writer {
    /// Creates a writer whose buffer has space for `capacity` bytes.
    pub fn with_capacity(capacity: usize) -> Self {
        Self {
            bytes: Vec::with_capacity(capacity),
            element_count: 0,
        }
    }

    /// Returns the encoded bytes.
    pub fn into_bytes(self) -> Vec<u8> {
        self.bytes
    }

    /// Writes the constructor of a binary whose `length` bytes the caller supplies separately.
    pub fn write_binary_header(&mut self, length: usize) -> &mut Self {
        self.write_size_prefix(BINARY8, length)
    }

    /// Writes the constructor of a string whose `length` bytes the caller supplies separately.
    pub fn write_string_header(&mut self, length: usize) -> &mut Self {
        self.write_size_prefix(STRING8, length)
    }

    /// Writes one value that is already encoded.
    pub fn write_raw(&mut self, encoded: &[u8]) -> &mut Self {
        self.bytes.extend_from_slice(encoded);
        self.element_count += 1;
        self
    }

    fn write_fixed_width(&mut self, code: u8, content: &[u8]) -> &mut Self {
        self.bytes.push(code);
        self.write_raw(content)
    }

    /// Writes the constructor and size of a variable-width value. `code` is that of its 8-bit encoding.
    fn write_size_prefix(&mut self, code: u8, length: usize) -> &mut Self {
        match u8::try_from(length) {
            Ok(length) => self.bytes.extend([code, length]),
            Err(_) => {
                self.bytes.push(code + WIDTH_STEP);
                self.bytes.extend((length as u32).to_be_bytes());
            }
        }
        self
    }

    /// Writes the numeric descriptor of the next value.
    pub fn write_descriptor(&mut self, code: u8) -> &mut Self {
        self.bytes.extend([DESCRIBED, SMALL_ULONG, code]);
        self
    }

    /// Writes null.
    pub fn write_null(&mut self) -> &mut Self {
        self.write_raw(&[NULL])
    }

    /// Writes a boolean.
    pub fn write_bool(&mut self, value: bool) -> &mut Self {
        self.write_raw(&[if value { TRUE } else { FALSE }])
    }

    /// Writes a binary.
    pub fn write_binary(&mut self, bytes: &[u8]) -> &mut Self {
        self.write_size_prefix(BINARY8, bytes.len()).write_raw(bytes)
    }

    /// Writes a string.
    pub fn write_string(&mut self, text: &str) -> &mut Self {
        self.write_size_prefix(STRING8, text.len())
            .write_raw(text.as_bytes())
    }

    /// Writes a symbol.
    pub fn write_symbol(&mut self, text: &str) -> &mut Self {
        self.write_size_prefix(SYMBOL8, text.len())
            .write_raw(text.as_bytes())
    }

    /// Writes `value` with `write`, or null if it is `None`.
    pub fn write_optional<T>(
        &mut self,
        value: Option<T>,
        write: impl FnOnce(&mut Self, T) -> &mut Self,
    ) -> &mut Self {
        match value {
            Some(value) => write(self, value),
            None => self.write_null(),
        }
    }

    /// Writes any simple value.
    pub fn write_value(&mut self, value: &SimpleValue) -> &mut Self {
        match value {
            SimpleValue::Null => self.write_null(),
            SimpleValue::Bool(value) => self.write_bool(*value),
            SimpleValue::Ubyte(value) => self.write_fixed_width(UBYTE, &value.to_be_bytes()),
            SimpleValue::Ushort(value) => self.write_fixed_width(USHORT, &value.to_be_bytes()),
            SimpleValue::Uint(value) => self.write_fixed_width(UINT, &value.to_be_bytes()),
            SimpleValue::Ulong(value) => self.write_fixed_width(ULONG, &value.to_be_bytes()),
            SimpleValue::Byte(value) => self.write_fixed_width(BYTE, &value.to_be_bytes()),
            SimpleValue::Short(value) => self.write_fixed_width(SHORT, &value.to_be_bytes()),
            SimpleValue::Int(value) => self.write_fixed_width(INT, &value.to_be_bytes()),
            SimpleValue::Long(value) => self.write_fixed_width(LONG, &value.to_be_bytes()),
            SimpleValue::Float(value) => self.write_fixed_width(FLOAT, &value.to_be_bytes()),
            SimpleValue::Double(value) => self.write_fixed_width(DOUBLE, &value.to_be_bytes()),
            SimpleValue::Char(value) => self.write_fixed_width(CHAR, &u32::from(*value).to_be_bytes()),
            SimpleValue::Timestamp(value) => self.write_fixed_width(TIMESTAMP, &value.to_be_bytes()),
            SimpleValue::Uuid(value) => self.write_fixed_width(UUID, value.as_bytes()),
            SimpleValue::Decimal(bytes) => {
                self.write_fixed_width(DECIMAL32 + WIDTH_STEP * (bytes.len() / 8) as u8, bytes)
            }
            SimpleValue::Binary(bytes) => self.write_binary(bytes),
            SimpleValue::String(text) => self.write_string(text),
            SimpleValue::Symbol(text) => self.write_symbol(text),
            SimpleValue::Encoded(encoded) => self.write_raw(encoded),
        }
    }

    /// Writes a list of the values that `write_elements` writes.
    pub fn write_list(&mut self, write_elements: impl FnOnce(&mut Self)) -> &mut Self {
        self.write_compound(LIST32, write_elements)
    }

    /// Writes a map of the alternating keys and values that `write_entries` writes.
    pub fn write_map(&mut self, write_entries: impl FnOnce(&mut Self)) -> &mut Self {
        self.write_compound(MAP32, write_entries)
    }

    /// Writes a map with the descriptor `code`, or nothing if `write_entries` writes no entries.
    pub fn write_section_map(&mut self, code: u8, write_entries: impl FnOnce(&mut Self)) {
        let start = self.bytes.len();
        let mut is_empty = true;
        self.write_descriptor(code).write_map(|map| {
            write_entries(map);
            is_empty = map.element_count == 0;
        });
        if is_empty {
            self.bytes.truncate(start);
        }
    }

    pub(super) fn write_compound(&mut self, code: u8, write_elements: impl FnOnce(&mut Self)) -> &mut Self {
        let size_offset = self.bytes.len() + 1;
        let count_offset = size_offset + COMPOUND_FIELD_BYTES;
        // The size and count are filled in once the elements have been written.
        self.bytes.extend([code, 0, 0, 0, 0, 0, 0, 0, 0]);
        let outer_count = std::mem::take(&mut self.element_count);
        write_elements(self);
        let size = (self.bytes.len() - count_offset) as u32;
        self.bytes[size_offset..count_offset].copy_from_slice(&size.to_be_bytes());
        self.bytes[count_offset..count_offset + COMPOUND_FIELD_BYTES]
            .copy_from_slice(&self.element_count.to_be_bytes());
        self.element_count = outer_count + 1;
        self
    }
}
