//! The JSON form of a message, used by batches and by browsing.
//!
//! It borrows from the request or the received message wherever possible, so that bodies are not copied. A
//! body is written as `json` or `text` only if that preserves its bytes, and as `base64` otherwise.

use std::borrow::Cow;

use base64::Engine;
use base64::display::Base64Display;
use base64::prelude::BASE64_STANDARD;
use bytes::Bytes;
use queueside_messaging::Error;
use queueside_messaging::message::{
    Forwarding, Message, MessageId, PLAIN_TEXT, Properties, ReceivedMessage, is_json, is_textual,
};
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::value::RawValue;
use serde_with::skip_serializing_none;
use utoipa::ToSchema;

use super::duration::{format_milliseconds, parse_optional_duration};
use super::headers::JSON_MEDIA_TYPE;

/// A string.
// It is borrowed from the request if it has no escapes. Serde borrows a `Cow` only as a direct field.
#[derive(Serialize, Deserialize, ToSchema)]
#[serde(transparent)]
#[schema(value_type = String)]
pub struct Text<'a>(#[serde(borrow)] pub Cow<'a, str>);

impl<'a> Text<'a> {
    fn new(text: impl Into<Cow<'a, str>>) -> Self {
        Self(text.into())
    }

    fn into_string(self) -> String {
        self.0.into_owned()
    }
}

/// A base64 body. Unlike the adapter in `serde_with`, it needs no intermediate string in either direction.
enum Base64Body<'a> {
    /// From a request.
    Encoded(Text<'a>),
    /// For a response.
    Decoded(&'a [u8]),
}

impl Serialize for Base64Body<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self {
            Self::Encoded(text) => text.serialize(serializer),
            Self::Decoded(bytes) => serializer.collect_str(&Base64Display::new(bytes, &BASE64_STANDARD)),
        }
    }
}

impl<'de: 'a, 'a> Deserialize<'de> for Base64Body<'a> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Text::deserialize(deserializer).map(Self::Encoded)
    }
}

/// The field of a [`JsonMessage`] that has its body.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum BodyEncoding {
    Json,
    Text,
    Base64,
}

/// A message. Its body is in at most one of `text`, `json` and `base64`.
#[skip_serializing_none]
#[derive(Default, Serialize, Deserialize, ToSchema)]
#[serde(
    rename_all = "camelCase",
    deny_unknown_fields,
    default,
    bound(deserialize = "'de: 'a")
)]
#[schema(as = Message)]
pub struct JsonMessage<'a> {
    /// Received only: the token that settles the message.
    token: Option<Text<'a>>,
    text: Option<Text<'a>>,
    // `"json": null` is a body, unlike an absent field.
    #[serde(deserialize_with = "serde_with::rust::unwrap_or_skip::deserialize")]
    #[schema(value_type = Value)]
    json: Option<&'a RawValue>,
    #[schema(value_type = Option<Text>)]
    base64: Option<Base64Body<'a>>,
    /// Browsed only: true if the body is left out, because it exceeds the body limit.
    body_omitted: Option<bool>,
    content_type: Option<Text<'a>>,
    content_encoding: Option<Text<'a>>,
    id: Option<Text<'a>>,
    correlation_id: Option<Text<'a>>,
    reply_to: Option<Text<'a>>,
    subject: Option<Text<'a>>,
    /// The AMQP 0-9-1 property `type`.
    #[serde(rename = "type")]
    message_type: Option<Text<'a>>,
    /// The AMQP 0-9-1 property `app_id`.
    app_id: Option<Text<'a>>,
    #[schema(maximum = 255)]
    priority: Option<u8>,
    ttl: Option<Text<'a>>,
    delay: Option<Text<'a>>,
    group: Option<Text<'a>>,
    idempotency_key: Option<Text<'a>>,
    traceparent: Option<Text<'a>>,
    tracestate: Option<Text<'a>>,
    #[schema(value_type = Option<Object>)]
    properties: Option<Properties>,
    /// Received only: the creation time, in RFC 3339 format.
    timestamp: Option<Text<'a>>,
    /// Received only: the user who sent the message.
    user_id: Option<Text<'a>>,
    /// Received only: 1 for the first delivery.
    delivery_count: Option<u32>,
    /// Received only: the reason why the message was dead-lettered.
    dead_letter_reason: Option<Text<'a>>,
    /// Received only: the source queue, or the subscription as `namespace/name`.
    dead_letter_source: Option<Text<'a>>,
    /// Received only: when the message was dead-lettered, in RFC 3339 format.
    dead_letter_time: Option<Text<'a>>,
    /// Received only: the idempotency key of the original send.
    dead_letter_idempotency_key: Option<Text<'a>>,
}

impl<'a> JsonMessage<'a> {
    /// Borrows `received`, with the `token` of its lease if it has one.
    pub fn from_received(received: &'a ReceivedMessage, token: Option<&'a str>) -> Self {
        let message = &received.message;
        let dead_letter = received.dead_letter.as_deref();
        let borrow_text = |text: &'a Option<String>| text.as_deref().map(Text::new);
        let body_fields = if received.is_body_omitted {
            Self {
                body_omitted: Some(true),
                ..Self::default()
            }
        } else {
            Self::from_body(&message.body, message.content_type.as_deref().unwrap_or_default())
        };
        Self {
            token: token.map(Text::new),
            content_type: borrow_text(&message.content_type),
            content_encoding: borrow_text(&message.content_encoding),
            id: message.id.as_ref().map(|id| Text(id.as_text())),
            correlation_id: message.correlation_id.as_ref().map(|id| Text(id.as_text())),
            reply_to: borrow_text(&message.reply_to),
            subject: borrow_text(&message.subject),
            message_type: borrow_text(&message.message_type),
            app_id: borrow_text(&message.app_id),
            timestamp: received.format_timestamp().map(Text::new),
            user_id: borrow_text(&received.user_id),
            priority: message.priority,
            ttl: message.ttl.map(format_milliseconds).map(Text::new),
            group: borrow_text(&message.group),
            idempotency_key: borrow_text(&message.idempotency_key),
            traceparent: borrow_text(&message.traceparent),
            tracestate: borrow_text(&message.tracestate),
            properties: (!message.properties.is_empty()).then(|| Properties(message.properties.clone())),
            delivery_count: Some(received.delivery_count()),
            dead_letter_reason: dead_letter.map(|info| Text::new(&info.reason)),
            dead_letter_source: dead_letter.and_then(|info| borrow_text(&info.source)),
            dead_letter_time: dead_letter.and_then(|info| info.format_time()).map(Text::new),
            dead_letter_idempotency_key: dead_letter.and_then(|info| borrow_text(&info.idempotency_key)),
            ..body_fields
        }
    }

    /// Removes the body, for a caller that writes it in parts, and returns the field that it was in.
    pub fn take_body_encoding(&mut self) -> Option<BodyEncoding> {
        let json = self.json.take().map(|_| BodyEncoding::Json);
        let text = self.text.take().map(|_| BodyEncoding::Text);
        let base64 = self.base64.take().map(|_| BodyEncoding::Base64);
        json.or(text).or(base64)
    }

    /// Creates a message that has only a body.
    fn from_body(body: &'a [u8], content_type: &str) -> Self {
        let mut message = Self::default();
        if is_textual(content_type)
            && !contains_control_characters(body)
            && let Ok(text) = str::from_utf8(body)
        {
            // A raw value excludes surrounding whitespace, so it must span the whole body.
            if is_json(content_type)
                && let Ok(json) = serde_json::from_str::<&RawValue>(text)
                && json.get().len() == body.len()
            {
                message.json = Some(json);
            } else {
                message.text = Some(Text::new(text));
            }
        } else {
            message.base64 = Some(Base64Body::Decoded(body));
        }
        message
    }

    /// Converts a message that was parsed from `request_body`. The body shares that buffer where possible.
    pub fn into_message(self, request_body: &Bytes) -> Result<Message, Error> {
        if self.body_omitted == Some(true) {
            return Err(Error::bad_request(
                "bodyOmitted: a browsed message without its body cannot be sent",
            ));
        }
        let received_only_fields = [
            &self.token,
            &self.timestamp,
            &self.user_id,
            &self.dead_letter_reason,
            &self.dead_letter_source,
            &self.dead_letter_time,
            &self.dead_letter_idempotency_key,
        ];
        let forwarding = Forwarding::from_fields(
            self.delivery_count.is_some(),
            received_only_fields.iter().any(|field| field.is_some()),
        );
        let (body, default_content_type) = match (self.text, self.json, self.base64) {
            (None, None, None) => (Bytes::new(), None),
            (Some(Text(Cow::Borrowed(text))), None, None) => {
                (request_body.slice_ref(text.as_bytes()), Some(PLAIN_TEXT))
            }
            (Some(Text(Cow::Owned(text))), None, None) => (text.into(), Some(PLAIN_TEXT)),
            (None, Some(json), None) => (
                request_body.slice_ref(json.get().as_bytes()),
                Some(JSON_MEDIA_TYPE.as_ref()),
            ),
            (None, None, Some(Base64Body::Encoded(Text(encoded)))) => (decode_base64(&encoded)?, None),
            _ => return Err(Error::bad_request("only one of text, json and base64 may be set")),
        };
        let parse_id = |text: Option<Text>| text.map(Text::into_string).map(MessageId::parse).transpose();
        let parse_duration =
            |name, text: Option<Text>| parse_optional_duration(name, text.map(|text| text.0).as_deref());
        Ok(Message {
            forwarding,
            body,
            content_type: self
                .content_type
                .map(Text::into_string)
                .or_else(|| default_content_type.map(str::to_owned)),
            content_encoding: self.content_encoding.map(Text::into_string),
            id: parse_id(self.id)?,
            correlation_id: parse_id(self.correlation_id)?,
            reply_to: self.reply_to.map(Text::into_string),
            subject: self.subject.map(Text::into_string),
            message_type: self.message_type.map(Text::into_string),
            app_id: self.app_id.map(Text::into_string),
            priority: self.priority,
            ttl: parse_duration("ttl", self.ttl)?,
            delay: parse_duration("delay", self.delay)?,
            group: self.group.map(Text::into_string),
            idempotency_key: self.idempotency_key.map(Text::into_string),
            traceparent: self.traceparent.map(Text::into_string),
            tracestate: self.tracestate.map(Text::into_string),
            properties: self.properties.unwrap_or_default().0,
        })
    }
}

/// Returns true if `body` has a control character whose JSON escape takes six bytes.
fn contains_control_characters(body: &[u8]) -> bool {
    // Without an early exit, the compiler vectorizes the loop.
    let mut has_control_character = false;
    for &byte in body {
        has_control_character |= byte < b' ' && !matches!(byte, b'\t' | b'\n' | b'\r');
    }
    has_control_character
}

fn decode_base64(encoded: &str) -> Result<Bytes, Error> {
    match BASE64_STANDARD.decode(encoded) {
        Ok(bytes) => Ok(bytes.into()),
        Err(error) => Err(Error::bad_request(format!("base64: {error}"))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn body_uses_the_most_readable_field_that_preserves_its_bytes() {
        let cases: [(&str, &[u8], &str); 7] = [
            ("application/json", br#"{"a": 1}"#, r#"{"json":{"a": 1}}"#),
            ("application/json", b"null", r#"{"json":null}"#),
            ("application/json", b"1\n", r#"{"text":"1\n"}"#),
            ("text/plain", b"1", r#"{"text":"1"}"#),
            ("text/plain", b"\x00", r#"{"base64":"AA=="}"#),
            ("text/plain", b"\xff", r#"{"base64":"/w=="}"#),
            ("image/png", b"1", r#"{"base64":"MQ=="}"#),
        ];
        for (content_type, body, expected_json) in cases {
            let json = Bytes::from(serde_json::to_vec(&JsonMessage::from_body(body, content_type)).unwrap());
            assert_eq!(json, expected_json);

            let parsed: JsonMessage = serde_json::from_slice(&json).unwrap();
            assert_eq!(parsed.into_message(&json).unwrap().body, body);
        }
    }
}
