//! Encodes the copy of a message that the sidecar sends to a dead-letter queue.
//!
//! The copy is durable and has the original's body bytes. It has no field that would make a broker expire, delay,
//! reroute, drop or reject it, and no dead-letter record but its own. A field that the application
//! received from a broker's annotation or property, such as a routing key, is written as that field.

use std::collections::HashSet;

use bytes::Bytes;
use queueside_amqp::EncodedMessage;
use queueside_amqp::sections::{APPLICATION_PROPERTIES, HEADER, MESSAGE_ANNOTATIONS, PROPERTIES};
use queueside_amqp::types::{DecodeError, ValueRef, Writer};

use super::annotations::{
    DUPLICATE_ID_ANNOTATION, JMS_REPLY_TO_ANNOTATION, JMS_TYPE_ANNOTATION, SOURCE_ANNOTATION,
    TIME_ANNOTATION, USER_ID_ANNOTATION, get_epoch_millis,
};
use super::decode::{DecodeOptions, decode_metadata};
use super::encode::{write_basic_annotations, write_message_id};
use crate::message::{
    DEAD_LETTER_REASON_PROPERTY, Message, SimpleValue, is_header_annotation, is_reserved_property,
};
use crate::workarounds::long_header::parse_long_string;

const PROPERTIES_FIELD_COUNT: usize = 13;

/// What a copy records.
pub struct CopyOptions<'a> {
    pub reason: &'a str,
    /// The value of [`SOURCE_ANNOTATION`].
    pub source: Option<&'a str>,
    /// Where the original was received.
    pub decode_options: DecodeOptions<'a>,
}

/// Encodes the dead-letter copy of the message `payload`.
pub fn encode_dead_letter_copy(
    payload: &Bytes,
    options: &CopyOptions,
) -> Result<EncodedMessage, DecodeError> {
    let mut header = ValueRef::NULL;
    let mut annotations = ValueRef::NULL;
    let mut properties = ValueRef::NULL;
    let mut application_properties = ValueRef::NULL;
    let mut body = &payload[..];
    while let Ok((section, remainder)) = ValueRef::parse(body) {
        match u8::try_from(section.descriptor_code().ok_or(DecodeError)?) {
            Ok(HEADER) => header = section,
            Ok(MESSAGE_ANNOTATIONS) => annotations = section,
            Ok(PROPERTIES) => properties = section,
            Ok(APPLICATION_PROPERTIES) => application_properties = section,
            // Delivery annotations apply to one hop only.
            Ok(code) if code == HEADER + 1 => {}
            _ => break,
        }
        body = remainder;
    }
    let [_durable, priority] = header.fields()?;
    let fields: [ValueRef; PROPERTIES_FIELD_COUNT] = properties.fields()?;
    let annotations: Vec<(ValueRef, ValueRef)> = annotations.entries()?.collect::<Result<_, _>>()?;
    // A null annotation is not safe (see `workarounds::unsafe_values`), so it becomes an application property.
    let (null_annotations, annotations): (Vec<_>, Vec<_>) =
        annotations.into_iter().partition(|(_, value)| value.is_null());
    let application_properties: Vec<_> = application_properties.entries()?.collect::<Result<_, _>>()?;
    let (original, _) = decode_metadata(payload, options.decode_options);
    let duplicate_id_property = options
        .decode_options
        .capabilities
        .duplicate_id_property
        .as_deref();
    let is_duplicate_id = |name: &str| Some(name) == duplicate_id_property;
    let duplicate_id = application_properties
        .iter()
        .find(|(name, _)| name.as_str().is_some_and(is_duplicate_id));

    let mut writer = Writer::default();
    writer.write_descriptor(HEADER).write_list(|header| {
        header.write_bool(true).write_raw(priority.encoded);
    });
    writer.write_section_map(MESSAGE_ANNOTATIONS, |map| {
        copy_entries(map, &annotations, &original.message, |key| {
            is_header_annotation(key) || matches!(key, JMS_TYPE_ANNOTATION | JMS_REPLY_TO_ANNOTATION)
        });
        write_basic_annotations(map, &original.message);
        if let Some(user_id) = &original.user_id {
            map.write_symbol(USER_ID_ANNOTATION).write_string(user_id);
        }
        map.write_symbol(TIME_ANNOTATION)
            .write_value(&SimpleValue::Long(get_epoch_millis()));
        if let Some(source) = options.source {
            map.write_symbol(SOURCE_ANNOTATION).write_string(source);
        }
        if let Some(duplicate_id) = duplicate_id.and_then(|(_, value)| value.as_str()) {
            map.write_symbol(DUPLICATE_ID_ANNOTATION)
                .write_string(duplicate_id);
        }
    });
    writer
        .write_descriptor(PROPERTIES)
        .write_list(|list| write_properties(list, fields, &original.message));
    writer.write_section_map(APPLICATION_PROPERTIES, |map| {
        copy_entries(map, &application_properties, &original.message, |name| {
            !is_reserved_property(name) && !is_duplicate_id(name)
        });
        let mut names: HashSet<_> = application_properties
            .iter()
            .filter_map(|(key, _)| key.as_str())
            .collect();
        for name in null_annotations.iter().filter_map(|(key, _)| key.as_str()) {
            if is_header_annotation(name) && names.insert(name) {
                map.write_string(name).write_null();
            }
        }
        map.write_string(DEAD_LETTER_REASON_PROPERTY)
            .write_string(options.reason);
    });
    Ok(EncodedMessage {
        head: writer.into_bytes().into(),
        body: payload.slice_ref(body),
    })
}

fn write_properties(list: &mut Writer, fields: [ValueRef; PROPERTIES_FIELD_COUNT], original: &Message) {
    let [
        _,
        _,
        _,
        _,
        reply_to,
        correlation_id,
        _,
        content_encoding,
        _,
        later_fields @ ..,
    ] = fields;
    list.write_optional(original.id.as_ref(), write_message_id);
    list.write_null(); // user-id
    list.write_null(); // to
    list.write_optional(original.subject.as_deref(), Writer::write_string);
    list.write_raw(reply_to.encoded).write_raw(correlation_id.encoded);
    list.write_optional(original.content_type.as_deref(), Writer::write_symbol);
    list.write_raw(content_encoding.encoded);
    list.write_null(); // absolute-expiry-time
    for field in later_fields {
        list.write_raw(field.encoded);
    }
}

fn copy_entries(
    map: &mut Writer,
    entries: &[(ValueRef, ValueRef)],
    original: &Message,
    should_copy: impl Fn(&str) -> bool,
) {
    for (key, value) in entries {
        let Some(name) = key.to_lossy_str().filter(|name| should_copy(name)) else {
            continue;
        };
        map.write_raw(key.encoded);
        let was_received_as_string = |_: &&str| {
            let mut properties = original.properties.iter();
            properties
                .any(|(other_name, value)| *other_name == name && matches!(value, SimpleValue::String(_)))
        };
        match parse_long_string(value.content).filter(was_received_as_string) {
            Some(text) if value.is_binary() => map.write_string(text),
            _ => map.write_raw(value.encoded),
        };
    }
}
