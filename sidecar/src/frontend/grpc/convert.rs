//! Converts between the messaging crate's types and the protobuf types.

use std::time::Duration;

use queueside_messaging::message::{
    Forwarding, Message, MessageId, PropertyJson, ReceivedMessage, SimpleValue, parse_property_json_text,
};
use queueside_messaging::{Error, SendReceipt, SendStatus};
use tonic::metadata::MetadataValue;
use tonic::{Code, Status};

use super::proto::{self, property::Value};
use crate::http_common::headers::REPLY_TO_FIELD;
use crate::http_common::status::to_status_code;

/// Converts a message to send. An absent message is an empty one.
pub fn parse_message(message: Option<proto::Message>) -> Result<Message, Error> {
    let message = message.unwrap_or_default();
    let received_only_fields = [
        &message.timestamp,
        &message.user_id,
        &message.dead_letter_reason,
        &message.dead_letter_source,
        &message.dead_letter_time,
        &message.dead_letter_idempotency_key,
    ];
    let forwarding = Forwarding::from_fields(
        message.delivery_count > 0,
        received_only_fields.iter().any(|field| !field.is_empty()),
    );
    let parse_priority = |priority| {
        u8::try_from(priority)
            .map_err(|_| Error::bad_request(format!("the priority is {priority}, and must be from 0 to 9")))
    };
    Ok(Message {
        forwarding,
        body: message.body,
        content_type: to_optional(message.content_type),
        content_encoding: to_optional(message.content_encoding),
        id: to_optional(message.id).map(MessageId::parse).transpose()?,
        correlation_id: to_optional(message.correlation_id)
            .map(MessageId::parse)
            .transpose()?,
        reply_to: to_optional(message.reply_to),
        subject: to_optional(message.subject),
        message_type: to_optional(message.r#type),
        app_id: to_optional(message.app_id),
        priority: message.priority.map(parse_priority).transpose()?,
        ttl: message.ttl_ms.map(Duration::from_millis),
        delay: message.delay_ms.map(Duration::from_millis),
        group: to_optional(message.group),
        idempotency_key: to_optional(message.idempotency_key),
        traceparent: to_optional(message.traceparent),
        tracestate: to_optional(message.tracestate),
        properties: message
            .properties
            .into_iter()
            .map(parse_property)
            .collect::<Result<_, _>>()?,
    })
}

/// In proto3, an empty string is an absent field.
fn to_optional(text: String) -> Option<String> {
    if text.is_empty() { None } else { Some(text) }
}

fn parse_property((name, property): (String, proto::Property)) -> Result<(String, SimpleValue), Error> {
    let value = match property.value {
        None => SimpleValue::Null,
        Some(Value::StringValue(text)) => SimpleValue::String(text),
        Some(Value::BoolValue(value)) => SimpleValue::Bool(value),
        Some(Value::LongValue(value)) => SimpleValue::Long(value),
        Some(Value::DoubleValue(value)) => SimpleValue::Double(value),
        Some(Value::JsonValue(json)) => parse_property_json_text(&json)
            .map_err(|reason| Error::bad_request(format!("the property {name:?}: {reason}")))?,
    };
    Ok((name, value))
}

impl From<SimpleValue> for proto::Property {
    fn from(value: SimpleValue) -> Self {
        let value = match value {
            SimpleValue::Null => None,
            SimpleValue::String(text) => Some(Value::StringValue(text)),
            SimpleValue::Bool(value) => Some(Value::BoolValue(value)),
            SimpleValue::Long(value) => Some(Value::LongValue(value)),
            SimpleValue::Double(value) => Some(Value::DoubleValue(value)),
            value => serde_json::to_string(&PropertyJson(&value))
                .ok()
                .map(Value::JsonValue),
        };
        Self { value }
    }
}

impl From<ReceivedMessage> for proto::Message {
    fn from(received: ReceivedMessage) -> Self {
        let delivery_count = received.delivery_count();
        let timestamp = received.format_timestamp().unwrap_or_default();
        let message = received.message;
        let dead_letter = received.dead_letter.map(|info| *info).unwrap_or_default();
        Self {
            body: message.body,
            content_type: message.content_type.unwrap_or_default(),
            content_encoding: message.content_encoding.unwrap_or_default(),
            id: message.id.map(MessageId::into_text).unwrap_or_default(),
            correlation_id: message
                .correlation_id
                .map(MessageId::into_text)
                .unwrap_or_default(),
            reply_to: message.reply_to.unwrap_or_default(),
            subject: message.subject.unwrap_or_default(),
            r#type: message.message_type.unwrap_or_default(),
            app_id: message.app_id.unwrap_or_default(),
            timestamp,
            user_id: received.user_id.unwrap_or_default(),
            priority: message.priority.map(u32::from),
            ttl_ms: message.ttl.map(|ttl| ttl.as_millis() as u64),
            delay_ms: None,
            group: message.group.unwrap_or_default(),
            idempotency_key: message.idempotency_key.unwrap_or_default(),
            traceparent: message.traceparent.unwrap_or_default(),
            tracestate: message.tracestate.unwrap_or_default(),
            properties: message
                .properties
                .into_iter()
                .map(|(name, value)| (name, value.into()))
                .collect(),
            delivery_count,
            dead_letter_time: dead_letter.format_time().unwrap_or_default(),
            dead_letter_reason: dead_letter.reason,
            dead_letter_source: dead_letter.source.unwrap_or_default(),
            dead_letter_idempotency_key: dead_letter.idempotency_key.unwrap_or_default(),
        }
    }
}

impl From<SendReceipt> for proto::SendResponse {
    fn from(receipt: SendReceipt) -> Self {
        Self {
            id: receipt.id.into_text(),
            routed: receipt.routed,
            confirmed: receipt.confirmed,
            dropped: list_dropped_fields(receipt.is_reply_to_dropped),
        }
    }
}

/// Returns the `dropped` field of a response.
pub fn list_dropped_fields(is_reply_to_dropped: bool) -> Vec<String> {
    Vec::from_iter(is_reply_to_dropped.then(|| REPLY_TO_FIELD.to_owned()))
}

impl From<Error> for proto::Problem {
    fn from(error: Error) -> Self {
        Self {
            code: error.kind.as_str().into(),
            status: to_status_code(error.kind).as_u16().into(),
            detail: error.detail,
            sent: error
                .send_status
                .map(SendStatus::as_str)
                .unwrap_or_default()
                .into(),
        }
    }
}

/// Converts `error` to a status with the metadata `queueside-code` and, if it has a send status,
/// `queueside-sent`. A responder's response is in `queueside-responder-status` and `queueside-responder-body-bin`.
pub fn to_status(error: Error) -> Status {
    let code = match to_status_code(error.kind).as_u16() {
        400 => Code::InvalidArgument,
        403 => Code::PermissionDenied,
        404 | 410 => Code::NotFound,
        409 | 424 => Code::FailedPrecondition,
        413 => Code::OutOfRange,
        429 | 507 => Code::ResourceExhausted,
        405 | 501 => Code::Unimplemented,
        408 | 504 => Code::DeadlineExceeded,
        _ => Code::Unavailable,
    };
    let mut status = Status::new(code, error.detail);
    let metadata = status.metadata_mut();
    metadata.insert("queueside-code", MetadataValue::from_static(error.kind.as_str()));
    if let Some(send_status) = error.send_status {
        metadata.insert("queueside-sent", MetadataValue::from_static(send_status.as_str()));
    }
    if let Some(response) = error.responder_response {
        if let Some(responder_status) = response.status {
            metadata.insert("queueside-responder-status", responder_status.into());
        }
        metadata.insert_bin(
            "queueside-responder-body-bin",
            MetadataValue::from_bytes(&response.body),
        );
    }
    status
}

/// Converts the error of an RPC that sends a message. The status always has `queueside-sent`.
pub fn to_send_status(error: Error) -> Status {
    to_status(error.with_default_send_status())
}
