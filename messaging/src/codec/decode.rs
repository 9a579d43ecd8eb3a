//! Decodes AMQP sections as a [`ReceivedMessage`].
//!
//! A broker stores the fields of other protocols in annotations and application properties. They are read here as
//! the fields that they were; docs/messages.md has the mapping. Invariant: a send accepts every decoded message as
//! a forwarded one, within the size limits.

use std::borrow::Cow;
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use queueside_amqp::sections::{
    APPLICATION_PROPERTIES, DATA, HEADER, MESSAGE_ANNOTATIONS, PROPERTIES, SEQUENCE, VALUE,
    skip_first_message,
};
use queueside_amqp::types::{DecodeError, ValueRef};
use queueside_config::{Capabilities, ReceiveConfig};

use super::annotations::{
    APP_ID_ANNOTATION, ERROR_TO_ANNOTATION, JMS_DESTINATION_KINDS, JMS_REPLY_TO_ANNOTATION,
    ORIGIN_ANNOTATION, TYPE_ANNOTATION,
};
use super::body::{RAW_AMQP_CONTENT_TYPE, decode_body, set_converted_body};
use super::dead_letter_info::{DeadLetterFields, decode_time, parse_idempotency_key};
use super::property_value::{decode_property_value, remove_repeated_names};
use super::routing_key::RouteFields;
use crate::limits::MAX_SECTION_BYTES;
use crate::message::{
    Acquisition, ENCODED_BODY_TYPE, GROUP_SEQUENCE_PROPERTY, MAX_FORWARDED_TTL, MessageId,
    REPLY_TO_GROUP_PROPERTY, RESPONDER_ERROR_PROPERTY, ReceivedMessage, SimpleValue, is_header_annotation,
    is_reserved_property,
};
use crate::workarounds::app_id_as_group::has_converted_form;
use crate::workarounds::long_header::parse_long_string;
use crate::workarounds::stomp_frame_headers::remove_frame_headers;

/// Where a message was received.
#[derive(Clone, Copy)]
pub struct DecodeOptions<'a> {
    pub capabilities: &'a Capabilities,
    /// `None` for a reply, which cannot be a dead letter.
    pub source: Option<&'a ReceiveConfig>,
    pub max_body_bytes: usize,
}

/// Decodes `payload`. If it is not exactly one valid message, or if its sections before the body exceed
/// [`MAX_SECTION_BYTES`], all of it becomes an `application/amqp` body.
pub fn decode(payload: Bytes, options: DecodeOptions) -> ReceivedMessage {
    let (mut received, body) = decode_metadata(&payload, options);
    let decode_sections = |sections: &[u8]| match sections {
        [] => Ok(()),
        _ => decode_body(
            payload.slice_ref(sections),
            options.max_body_bytes,
            &mut received.message,
        ),
    };
    let is_valid =
        body.and_then(decode_sections).is_ok() && skip_first_message(&payload).is_ok_and(<[u8]>::is_empty);
    if !is_valid {
        set_converted_body(&mut received.message, payload, RAW_AMQP_CONTENT_TYPE);
    }
    received
}

/// Decodes every field except the body. Also returns the body sections, or an error if an earlier one is invalid.
pub fn decode_metadata<'a>(
    payload: &'a [u8],
    options: DecodeOptions<'a>,
) -> (ReceivedMessage, Result<&'a [u8], DecodeError>) {
    let mut decoder = Decoder {
        options,
        received: ReceivedMessage::default(),
        dead_letter_fields: DeadLetterFields::default(),
        route_fields: RouteFields::default(),
        properties_section: ValueRef::NULL,
        has_value_body: false,
    };
    let body = decoder.read_sections(payload);
    (decoder.finish(), body)
}

/// Decodes a response from a `/management` link pair.
pub fn decode_management_response(payload: Bytes) -> ReceivedMessage {
    decode(
        payload,
        DecodeOptions {
            capabilities: &Capabilities::default(),
            source: None,
            max_body_bytes: usize::MAX,
        },
    )
}

/// Returns `payload` without the header and the annotations, which change from one delivery to the next.
pub fn get_bare_message(mut payload: &[u8]) -> &[u8] {
    while let Ok((section, remainder)) = ValueRef::parse(payload)
        && section.descriptor_code() < Some(PROPERTIES.into())
    {
        payload = remainder;
    }
    payload
}

struct Decoder<'a> {
    options: DecodeOptions<'a>,
    received: ReceivedMessage,
    dead_letter_fields: DeadLetterFields<'a>,
    route_fields: RouteFields<'a>,
    properties_section: ValueRef<'a>,
    /// Whether the body is an amqp-value or amqp-sequence, which only an AMQP 1.0 client writes.
    has_value_body: bool,
}

impl<'a> Decoder<'a> {
    /// Reads the sections before the body, and returns the remaining bytes.
    fn read_sections(&mut self, payload: &'a [u8]) -> Result<&'a [u8], DecodeError> {
        let mut remainder = payload;
        while !remainder.is_empty() {
            let (section, after_section) = ValueRef::parse(remainder)?;
            let descriptor = section.descriptor_code().ok_or(DecodeError)?;
            match u8::try_from(descriptor).map_err(|_| DecodeError)? {
                DATA => break,
                SEQUENCE | VALUE => {
                    self.has_value_body = true;
                    break;
                }
                _ if payload.len() - after_section.len() > MAX_SECTION_BYTES => return Err(DecodeError),
                HEADER => self.read_header(section)?,
                MESSAGE_ANNOTATIONS => self.read_annotations(section)?,
                PROPERTIES => self.read_properties(section)?,
                APPLICATION_PROPERTIES => self.read_application_properties(section)?,
                _ => {}
            }
            remainder = after_section;
        }
        Ok(remainder)
    }

    /// Sets the fields that depend on more than one section.
    fn finish(mut self) -> ReceivedMessage {
        remove_repeated_names(&mut self.received.message.properties);
        self.restore_converted_fields();
        let DecodeOptions {
            capabilities, source, ..
        } = self.options;
        let mut received = self.received;
        if capabilities.text_as_string {
            remove_frame_headers(&mut received.message.properties);
        }
        let Some(source) = source else {
            return received;
        };
        if received.message.subject.is_none() {
            received.message.subject = self.route_fields.resolve_subject(capabilities, source);
        }
        if let Some(mut dead_letter) = self.dead_letter_fields.resolve(capabilities, source) {
            received.message.ttl = None;
            dead_letter.idempotency_key = received
                .message
                .idempotency_key
                .take()
                .or(dead_letter.idempotency_key);
            received.dead_letter = Some(Box::new(dead_letter));
            if received.user_id.is_none() {
                received.user_id = self
                    .dead_letter_fields
                    .get_copy_user_id(source)
                    .map(str::to_owned);
            }
        }
        received
    }

    /// Reverses what a broker changed when it converted the message from AMQP 0-9-1.
    fn restore_converted_fields(&mut self) {
        // A copy that release 0.1.0 made has no `to`, like a converted message.
        if self.route_fields.exchange.is_none() || self.has_value_body || self.dead_letter_fields.is_copy() {
            return;
        }
        let is_converted = || has_converted_form(self.properties_section);
        let message = &mut self.received.message;
        if message.group.is_some() && is_converted() {
            message.app_id = message.group.take();
        }
        for (_, value) in &mut message.properties {
            if let SimpleValue::Binary(bytes) = value
                && let Some(text) = parse_long_string(bytes)
                && is_converted()
            {
                *value = SimpleValue::String(text.to_owned());
            }
        }
    }

    fn read_header(&mut self, section: ValueRef) -> Result<(), DecodeError> {
        let [_durable, priority, ttl, first_acquirer, delivery_count] = section.fields()?;
        let received = &mut self.received;
        received.message.priority = priority
            .as_u64()
            .map(|priority| u8::try_from(priority).unwrap_or(u8::MAX));
        received.message.ttl = ttl
            .as_u64()
            .filter(|&millis| millis > 0)
            .map(|millis| Duration::from_millis(millis).min(MAX_FORWARDED_TTL));
        received.failed_deliveries = delivery_count.as_u64().unwrap_or(0).min(i32::MAX as u64) as u32;
        if received.failed_deliveries > 0 {
            received.acquisition = Acquisition::Counted;
        } else if first_acquirer.as_bool() == Some(true) {
            received.acquisition = Acquisition::First;
        }
        Ok(())
    }

    fn read_annotations(&mut self, section: ValueRef<'a>) -> Result<(), DecodeError> {
        for entry in section.entries()? {
            let (key, value) = entry?;
            let message = &mut self.received.message;
            match &*key.to_lossy_str().unwrap_or_default() {
                "x-exchange" => self.route_fields.exchange = Some(value),
                "x-routing-key" => self.route_fields.routing_key = Some(value),
                TYPE_ANNOTATION => {
                    message.message_type = decode_string(value).filter(|name| name != ENCODED_BODY_TYPE);
                }
                APP_ID_ANNOTATION => message.app_id = decode_string(value),
                ORIGIN_ANNOTATION => self.received.origin = decode_string(value),
                ERROR_TO_ANNOTATION => self.received.error_to = decode_string(value),
                JMS_REPLY_TO_ANNOTATION => {
                    let index = value.content.first().map(|&index| usize::from(index));
                    self.received.reply_kind =
                        index.and_then(|index| JMS_DESTINATION_KINDS.get(index)).copied();
                }
                // A quorum queue also counts releases here: in the first up to RabbitMQ 4.2, and then in the second.
                "x-delivery-count" | "x-acquired-count" => {
                    if value.content.iter().any(|&byte| byte != 0) {
                        self.received.acquisition = Acquisition::Counted;
                    }
                }
                key if is_header_annotation(key) => {
                    message
                        .properties
                        .push((key.to_owned(), decode_property_value(value)));
                }
                key => {
                    if key == "x-opt-deaths" {
                        self.route_fields.deaths = Some(value);
                    }
                    self.dead_letter_fields.read_annotation(key, value);
                }
            }
        }
        Ok(())
    }

    fn read_properties(&mut self, section: ValueRef<'a>) -> Result<(), DecodeError> {
        let [
            id,
            user_id,
            _to,
            subject,
            reply_to,
            correlation_id,
            content_type,
            content_encoding,
            expiry_time,
            creation_time,
            group,
            group_sequence,
            reply_to_group,
        ] = section.fields()?;
        self.properties_section = section;
        self.received.timestamp = decode_time(creation_time);
        self.received.user_id = decode_text_or_binary(user_id).filter(|user_id| !user_id.is_empty());
        let message = &mut self.received.message;
        message.id = decode_message_id(id);
        message.subject = decode_string(subject);
        message.reply_to = decode_string(reply_to);
        message.correlation_id = decode_message_id(correlation_id);
        message.content_type = decode_string(content_type);
        message.content_encoding = decode_string(content_encoding);
        let repeats_app_id =
            |group: &String| group_sequence.is_null() && Some(group) == message.app_id.as_ref();
        message.group = decode_string(group).filter(|group| !repeats_app_id(group));
        // Several clients write the sequence 0 on every message.
        if let Some(sequence @ 1..) = group_sequence.as_u64().filter(|_| message.group.is_some()) {
            let sequence = SimpleValue::Int((sequence as u32).cast_signed());
            message
                .properties
                .push((GROUP_SEQUENCE_PROPERTY.to_owned(), sequence));
        }
        if let Some(group) = decode_string(reply_to_group) {
            message
                .properties
                .push((REPLY_TO_GROUP_PROPERTY.to_owned(), SimpleValue::String(group)));
        }
        if message.ttl.is_none() {
            message.ttl = decode_time(expiry_time).and_then(get_remaining_ttl);
        }
        self.dead_letter_fields.read_expiry_time(expiry_time);
        Ok(())
    }

    fn read_application_properties(&mut self, section: ValueRef<'a>) -> Result<(), DecodeError> {
        for entry in section.entries()? {
            let (key, value) = entry?;
            let name = key.to_lossy_str().ok_or(DecodeError)?;
            self.dead_letter_fields.read_application_property(&name, value);
            self.read_application_property(name, value);
        }
        Ok(())
    }

    fn read_application_property(&mut self, name: Cow<str>, value: ValueRef) {
        let capabilities = self.options.capabilities;
        let is_jms_broker = capabilities.text_as_string;
        let received = &mut self.received;
        let message = &mut received.message;
        let is_text = value.is_text() || (value.is_binary() && str::from_utf8(value.content).is_ok());
        let text = || decode_text_or_binary(value);
        match &*name {
            "traceparent" if is_text => message.traceparent = text(),
            "tracestate" if is_text => message.tracestate = text(),
            name if is_text && Some(name) == capabilities.duplicate_id_property.as_deref() => {
                message.idempotency_key = text().as_deref().map(parse_idempotency_key);
            }
            // The id by which an OpenWire sender on Artemis correlates the reply.
            "__HDR_MESSAGE_ID" if value.is_text() => message.id = text().map(MessageId::Text),
            // On another broker, these properties would bypass its check of `user-id`.
            "__HDR_USER_ID" if is_jms_broker && received.user_id.is_none() => received.user_id = text(),
            "_AMQ_VALIDATED_USER" if is_jms_broker && is_text => received.user_id = text(),
            "_AMQ_CONTENT_TYPE" if message.content_type.is_none() => message.content_type = text(),
            RESPONDER_ERROR_PROPERTY if is_text => received.responder_error = text().map(Into::into),
            name if is_reserved_property(name) || name == "JMSXDeliveryCount" => {}
            _ => {
                // A JMS broker stores these headers of a STOMP frame as properties.
                match &*name {
                    "content-type" if is_jms_broker && message.content_type.is_none() => {
                        message.content_type = decode_string(value);
                    }
                    "content-encoding" if is_jms_broker && message.content_encoding.is_none() => {
                        message.content_encoding = decode_string(value);
                    }
                    _ => {}
                }
                message
                    .properties
                    .push((name.into_owned(), decode_property_value(value)));
            }
        }
    }
}

/// Returns `None` if less than a millisecond is left.
fn get_remaining_ttl(expiry_time: SystemTime) -> Option<Duration> {
    let remaining = expiry_time.duration_since(SystemTime::now()).ok()?;
    let millis = remaining.min(MAX_FORWARDED_TTL).as_millis() as u64;
    (millis > 0).then(|| Duration::from_millis(millis))
}

fn decode_message_id(value: ValueRef) -> Option<MessageId> {
    match value.to_simple_value() {
        Some(SimpleValue::String(text) | SimpleValue::Symbol(text)) => Some(MessageId::Text(text)),
        Some(SimpleValue::Uuid(uuid)) => Some(MessageId::Uuid(uuid)),
        Some(SimpleValue::Binary(bytes)) => Some(MessageId::Binary(bytes)),
        // RabbitMQ writes the bytes of an AMQP 0-9-1 id as a string, even if they are not UTF-8.
        None if value.is_text() => Some(MessageId::Binary(value.content.to_vec())),
        _ => value.as_u64().map(MessageId::Ulong),
    }
}

fn decode_string(value: ValueRef) -> Option<String> {
    value.to_lossy_str().map(Cow::into_owned)
}

fn decode_text_or_binary(value: ValueRef) -> Option<String> {
    (value.is_text() || value.is_binary()).then(|| String::from_utf8_lossy(value.content).into_owned())
}
