//! Converts the body sections of a message to the bytes that the application receives.
//!
//! Binary and string bodies are passed through. Maps, lists and other values are converted to JSON. A body that
//! JSON cannot represent is passed through as encoded AMQP.
//!
//! Invariant: the content type and the content encoding describe the resulting bytes.

use bytes::Bytes;
use queueside_amqp::sections::{DATA, SEQUENCE, VALUE};
use queueside_amqp::types::{DecodeError, ValueRef};

use crate::message::{Message, PLAIN_TEXT, create_json_writer, set_utf8_charset};

/// The content type of a body that is delivered as encoded AMQP.
pub const RAW_AMQP_CONTENT_TYPE: &str = "application/amqp";

/// The JSON may be this many times larger than the AMQP that it represents, plus [`JSON_SLACK_BYTES`].
const MAX_JSON_EXPANSION: usize = 16;
const JSON_SLACK_BYTES: usize = 4096;

/// Sets the body of `message` from `encoded`, which starts with the first body section. A conversion to JSON
/// produces at most `max_body_bytes`.
pub fn decode_body(encoded: Bytes, max_body_bytes: usize, message: &mut Message) -> Result<(), DecodeError> {
    let (first_section, mut remainder) = ValueRef::parse(&encoded)?;
    let descriptor = first_section.descriptor_code();
    while !remainder.is_empty() {
        let (section, after_section) = ValueRef::parse(remainder)?;
        if section.descriptor_code() != descriptor {
            break;
        }
        remainder = after_section;
    }
    let sections = &encoded[..encoded.len() - remainder.len()];
    let first_value = first_section.strip_descriptor()?;
    let is_single = sections.len() == first_section.encoded.len();

    if is_single && (first_value.is_binary() || first_value.is_null() || first_value.is_string()) {
        message.body = encoded.slice_ref(first_value.content);
        if first_value.is_string() {
            // An AMQP string is UTF-8, whatever charset the text had before a broker converted it.
            set_utf8_charset(message.content_type.get_or_insert_with(|| PLAIN_TEXT.into()));
        }
        return Ok(());
    }
    let values = || iterate_section_values(sections);
    if descriptor == Some(DATA.into()) && values().all(|value| value.is_binary()) {
        message.body = values().flat_map(|value| value.content).copied().collect();
        return Ok(());
    }

    let max_json_bytes = sections.len() * MAX_JSON_EXPANSION + JSON_SLACK_BYTES;
    let writer = create_json_writer(max_json_bytes.min(max_body_bytes));
    let json = if descriptor == Some(SEQUENCE.into()) && values().all(|value| value.elements().is_ok()) {
        writer.convert_elements(values().flat_map(|value| value.elements()).flatten())
    } else if descriptor == Some(VALUE.into()) && is_single {
        writer.convert_value(first_value)
    } else {
        Err(DecodeError)
    };
    match json {
        Ok(json) => set_converted_body(message, json.into(), "application/json"),
        Err(DecodeError) => set_converted_body(message, encoded.slice_ref(sections), RAW_AMQP_CONTENT_TYPE),
    }
    Ok(())
}

/// Sets a body that the sender's content type and content encoding do not describe.
pub fn set_converted_body(message: &mut Message, body: Bytes, content_type: &str) {
    message.body = body;
    message.content_type = Some(content_type.into());
    message.content_encoding = None;
}

/// Iterates over the values of `sections`, which have been parsed before.
fn iterate_section_values(mut sections: &[u8]) -> impl Iterator<Item = ValueRef<'_>> {
    std::iter::from_fn(move || {
        let (section, remainder) = ValueRef::parse(sections).ok()?;
        sections = remainder;
        section.strip_descriptor().ok()
    })
}
