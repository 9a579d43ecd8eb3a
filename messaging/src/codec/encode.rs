//! Encodes a [`Message`] as AMQP sections. The header is always written, because brokers read a message without
//! one as not durable.

use queueside_amqp::EncodedMessage;
use queueside_amqp::sections::{
    APPLICATION_PROPERTIES, DATA, HEADER, MESSAGE_ANNOTATIONS, PROPERTIES, VALUE,
};
use queueside_amqp::types::Writer;
use queueside_config::{Capabilities, DestinationKind};

use super::annotations::{
    APP_ID_ANNOTATION, DELAY_ANNOTATION, ERROR_TO_ANNOTATION, JMS_DESTINATION_ANNOTATION,
    JMS_DESTINATION_KINDS, JMS_REPLY_TO_ANNOTATION, JMS_TYPE_ANNOTATION, ORIGIN_ANNOTATION, TYPE_ANNOTATION,
    get_epoch_millis,
};
use crate::message::{
    GROUP_SEQUENCE_PROPERTY, Message, MessageId, REPLY_TO_GROUP_PROPERTY, SimpleValue, is_textual,
};
use crate::workarounds::unsafe_values::is_safe_annotation;

const JMS_BYTES_MESSAGE: i8 = 3;
const JMS_TEXT_MESSAGE: i8 = 5;
/// Enough for the sections before the body of a typical message.
const INITIAL_HEAD_CAPACITY: usize = 320;

/// The fields of a message that come from its destination and not from the application.
pub struct EncodeOptions<'a> {
    pub capabilities: &'a Capabilities,
    /// The sending Endpoint.
    pub endpoint: &'a str,
    /// Two messages are duplicates if this scope and their idempotency keys are equal. It contains no `:`.
    pub duplicate_scope: &'a str,
    pub durable: bool,
    pub to: Option<&'a str>,
    pub kind: Option<DestinationKind>,
    pub reply_to: Option<(&'a str, DestinationKind)>,
    /// The value of [`ERROR_TO_ANNOTATION`].
    pub error_to: Option<&'a str>,
}

pub fn encode(message: &Message, options: &EncodeOptions) -> EncodedMessage {
    let ttl_ms = message
        .ttl
        .map(|ttl| u32::try_from(ttl.as_millis()).unwrap_or(u32::MAX));
    let is_string_body = options.capabilities.text_as_string
        && message.content_type.as_deref().is_some_and(is_textual)
        && str::from_utf8(&message.body).is_ok();

    let mut writer = Writer::with_capacity(INITIAL_HEAD_CAPACITY);
    writer.write_descriptor(HEADER).write_list(|header| {
        header.write_bool(options.durable);
        header.write_value(&message.priority.map_or(SimpleValue::Null, SimpleValue::Ubyte));
        header.write_value(&ttl_ms.map_or(SimpleValue::Null, SimpleValue::Uint));
    });
    writer.write_section_map(MESSAGE_ANNOTATIONS, |map| {
        write_annotations(map, message, options, is_string_body)
    });
    writer
        .write_descriptor(PROPERTIES)
        .write_list(|fields| write_properties(fields, message, options, ttl_ms));
    writer.write_section_map(APPLICATION_PROPERTIES, |map| {
        write_application_properties(map, message, options)
    });
    if is_string_body {
        writer
            .write_descriptor(VALUE)
            .write_string_header(message.body.len());
    } else {
        writer
            .write_descriptor(DATA)
            .write_binary_header(message.body.len());
    }
    EncodedMessage {
        head: writer.into_bytes().into(),
        body: message.body.clone(),
    }
}

fn write_annotations(map: &mut Writer, message: &Message, options: &EncodeOptions, is_string_body: bool) {
    if options.capabilities.text_as_string {
        write_destination_kind(map, JMS_DESTINATION_ANNOTATION, options.kind);
        write_destination_kind(
            map,
            JMS_REPLY_TO_ANNOTATION,
            options.reply_to.map(|(_, kind)| kind),
        );
        let jms_type = if is_string_body {
            JMS_TEXT_MESSAGE
        } else {
            JMS_BYTES_MESSAGE
        };
        map.write_symbol(JMS_TYPE_ANNOTATION)
            .write_value(&SimpleValue::Byte(jms_type));
    }
    if options.kind == Some(DestinationKind::Topic) {
        map.write_symbol(ORIGIN_ANNOTATION).write_string(options.endpoint);
    }
    if let Some(address) = options.error_to {
        map.write_symbol(ERROR_TO_ANNOTATION).write_string(address);
    }
    write_basic_annotations(map, message);
    for (name, value) in &message.properties {
        if let PropertySection::Annotations = select_section(message, name, value) {
            map.write_symbol(name).write_value(value);
        }
    }
    // A relative delay does not depend on the pod's clock, as a delivery time would.
    if let Some(delay) = message.delay.filter(|delay| !delay.is_zero()) {
        map.write_symbol(DELAY_ANNOTATION)
            .write_value(&SimpleValue::Long(delay.as_millis() as i64));
    }
}

/// Writes the AMQP 0-9-1 properties that AMQP 1.0 has no field for.
pub fn write_basic_annotations(map: &mut Writer, message: &Message) {
    if let Some(message_type) = &message.message_type {
        map.write_symbol(TYPE_ANNOTATION).write_string(message_type);
    }
    if let Some(app_id) = &message.app_id {
        map.write_symbol(APP_ID_ANNOTATION).write_string(app_id);
    }
}

/// Where a property is written.
enum PropertySection<'a> {
    ApplicationProperties,
    /// An `x-` header with a list or map, which AMQP does not allow in an application property.
    Annotations,
    GroupSequence(u32),
    ReplyToGroup(&'a str),
    /// The trace context of the message replaces it.
    Omitted,
}

fn select_section<'a>(message: &Message, name: &str, value: &'a SimpleValue) -> PropertySection<'a> {
    match (name, value) {
        (GROUP_SEQUENCE_PROPERTY, &SimpleValue::Int(sequence))
            if sequence != 0 && message.group.is_some() =>
        {
            PropertySection::GroupSequence(sequence.cast_unsigned())
        }
        (REPLY_TO_GROUP_PROPERTY, SimpleValue::String(group)) => PropertySection::ReplyToGroup(group),
        ("traceparent", _) if message.traceparent.is_some() => PropertySection::Omitted,
        ("tracestate", _) if message.tracestate.is_some() => PropertySection::Omitted,
        (_, SimpleValue::Encoded(encoded))
            if name.starts_with("x-") && name.is_ascii() && is_safe_annotation(encoded) =>
        {
            PropertySection::Annotations
        }
        _ => PropertySection::ApplicationProperties,
    }
}

fn write_destination_kind(map: &mut Writer, key: &str, kind: Option<DestinationKind>) {
    if let Some(index) = JMS_DESTINATION_KINDS
        .iter()
        .position(|&jms_kind| Some(jms_kind) == kind)
    {
        map.write_symbol(key).write_value(&SimpleValue::Byte(index as i8));
    }
}

fn write_properties(fields: &mut Writer, message: &Message, options: &EncodeOptions, ttl_ms: Option<u32>) {
    let creation_time = get_epoch_millis();
    let expiry_time = ttl_ms.map(|ttl_ms| creation_time + i64::from(ttl_ms));
    fields.write_optional(message.id.as_ref(), write_message_id);
    fields.write_null(); // user-id
    fields.write_optional(options.to, Writer::write_string);
    fields.write_optional(message.subject.as_deref(), Writer::write_string);
    fields.write_optional(options.reply_to.map(|(address, _)| address), Writer::write_string);
    fields.write_optional(message.correlation_id.as_ref(), write_message_id);
    fields.write_optional(message.content_type.as_deref(), Writer::write_symbol);
    fields.write_optional(message.content_encoding.as_deref(), Writer::write_symbol);
    fields.write_value(&expiry_time.map_or(SimpleValue::Null, SimpleValue::Timestamp));
    fields.write_value(&SimpleValue::Timestamp(creation_time));
    write_group_fields(fields, message, options.capabilities);
}

fn write_group_fields(fields: &mut Writer, message: &Message, capabilities: &Capabilities) {
    let app_id = message
        .app_id
        .as_deref()
        .filter(|_| capabilities.converts_group_to_app_id);
    fields.write_optional(message.group.as_deref().or(app_id), Writer::write_string);

    // A sequence shows that the group is not a repetition of the app id.
    let mut group_sequence = (message.group.is_some() && message.group == message.app_id).then_some(0);
    let mut reply_to_group = None;
    for (name, value) in &message.properties {
        match select_section(message, name, value) {
            PropertySection::GroupSequence(sequence) => group_sequence = Some(sequence),
            PropertySection::ReplyToGroup(group) => reply_to_group = Some(group),
            _ => {}
        }
    }
    if group_sequence.is_some() || reply_to_group.is_some() {
        fields.write_value(&group_sequence.map_or(SimpleValue::Null, SimpleValue::Uint));
        fields.write_optional(reply_to_group, Writer::write_string);
    }
}

fn write_application_properties(map: &mut Writer, message: &Message, options: &EncodeOptions) {
    for (name, value) in &message.properties {
        if let PropertySection::ApplicationProperties = select_section(message, name, value) {
            map.write_string(name).write_value(value);
        }
    }
    if let Some(traceparent) = &message.traceparent {
        map.write_string("traceparent").write_string(traceparent);
    }
    if let Some(tracestate) = &message.tracestate {
        map.write_string("tracestate").write_string(tracestate);
    }
    if let Some(name) = &options.capabilities.duplicate_id_property
        && let Some(key) = &message.idempotency_key
    {
        map.write_string(name)
            .write_string(&format!("{}:{key}", options.duplicate_scope));
    }
}

pub fn write_message_id<'a>(writer: &'a mut Writer, id: &MessageId) -> &'a mut Writer {
    match id {
        MessageId::Text(text) => writer.write_string(text),
        MessageId::Binary(bytes) => writer.write_binary(bytes),
        MessageId::Uuid(uuid) => writer.write_value(&SimpleValue::Uuid(*uuid)),
        MessageId::Ulong(number) => writer.write_value(&SimpleValue::Ulong(*number)),
    }
}

/// Encodes an HTTP-over-AMQP request for a `/management` link pair.
pub fn encode_management_request(id: &str, method: &str, path: &str, body: Writer) -> EncodedMessage {
    let mut writer = Writer::default();
    writer.write_descriptor(PROPERTIES).write_list(|fields| {
        fields.write_string(id);
        fields.write_null(); // user-id
        fields.write_string(path); // to
        fields.write_string(method); // subject
        fields.write_string("$me"); // reply-to
    });
    writer.write_descriptor(VALUE);
    EncodedMessage {
        head: writer.into_bytes().into(),
        body: body.into_bytes().into(),
    }
}
