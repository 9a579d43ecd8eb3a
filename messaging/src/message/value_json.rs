//! Converts AMQP lists and maps to JSON, with bounded depth and size. Simple values have the form of properties.

use queueside_amqp::types::{DecodeError, MAX_DEPTH, ValueRef};

use super::SimpleValue;

/// Writes a simple value as JSON.
pub type WriteSimpleValue = fn(&mut Vec<u8>, &SimpleValue) -> serde_json::Result<()>;

/// Writes one JSON value. Every method fails if JSON cannot represent its input within the size limit.
pub struct JsonWriter {
    output: Vec<u8>,
    max_bytes: usize,
    write_simple_value: WriteSimpleValue,
}

impl JsonWriter {
    pub fn new(max_bytes: usize, write_simple_value: WriteSimpleValue) -> Self {
        Self {
            output: Vec::new(),
            max_bytes,
            write_simple_value,
        }
    }

    /// Returns `value` as JSON.
    pub fn convert_value(mut self, value: ValueRef) -> Result<Vec<u8>, DecodeError> {
        self.write_value(value, MAX_DEPTH)?;
        self.finish()
    }

    /// Returns `elements` as a JSON array.
    pub fn convert_elements<'a>(
        mut self,
        elements: impl Iterator<Item = Result<ValueRef<'a>, DecodeError>>,
    ) -> Result<Vec<u8>, DecodeError> {
        self.write_array(elements, MAX_DEPTH)?;
        self.finish()
    }

    fn finish(self) -> Result<Vec<u8>, DecodeError> {
        if self.output.len() > self.max_bytes {
            return Err(DecodeError);
        }
        Ok(self.output)
    }

    fn write_value(&mut self, value: ValueRef, max_depth: usize) -> Result<(), DecodeError> {
        if max_depth == 0 || self.output.len() >= self.max_bytes || value.is_described() {
            Err(DecodeError)
        } else if value.is_list() {
            self.write_array(value.elements()?, max_depth - 1)
        } else if value.is_map() {
            self.write_delimited(*b"{}", value.entries()?, |json, (key, value)| {
                let key = key.as_str().ok_or(DecodeError)?;
                serde_json::to_writer(&mut json.output, key).map_err(|_| DecodeError)?;
                json.output.push(b':');
                json.write_value(value, max_depth - 1)
            })
        } else {
            let value = value.to_simple_value().ok_or(DecodeError)?;
            (self.write_simple_value)(&mut self.output, &value).map_err(|_| DecodeError)
        }
    }

    fn write_array<'a>(
        &mut self,
        elements: impl Iterator<Item = Result<ValueRef<'a>, DecodeError>>,
        max_depth: usize,
    ) -> Result<(), DecodeError> {
        self.write_delimited(*b"[]", elements, |json, element| {
            json.write_value(element, max_depth)
        })
    }

    fn write_delimited<T>(
        &mut self,
        [opening, closing]: [u8; 2],
        elements: impl Iterator<Item = Result<T, DecodeError>>,
        mut write_element: impl FnMut(&mut Self, T) -> Result<(), DecodeError>,
    ) -> Result<(), DecodeError> {
        self.output.push(opening);
        for (index, element) in elements.enumerate() {
            if index > 0 {
                self.output.push(b',');
            }
            write_element(self, element?)?;
        }
        self.output.push(closing);
        Ok(())
    }
}
