//! Fuzzes the HTTP headers of a send, including the JSON of `Queueside-Properties`.
//!
//! The input has one `name:value` on each line. A line without a valid name is a value of `Queueside-Properties`.
//!
//! Invariants: no header causes a panic or a disproportionate allocation; an error names its header; the headers
//! of a received message are printable ASCII; and they parse to the same message, with every property's type and
//! value.

use std::time::Duration;

use http::{HeaderMap, HeaderName, HeaderValue};
use queueside_messaging::message::{Forwarding, Message, MessageId, ReceivedMessage};
use queueside_sidecar::{create_message_headers, parse_message_headers};

use crate::values::create_properties;
use crate::{assert_identical, run_with_allocation_limit};

const PROPERTIES: HeaderName = HeaderName::from_static("queueside-properties");

/// Panics if `input` violates an invariant.
pub fn check_input(input: &[u8]) {
    let headers: HeaderMap = input
        .split(|&byte| byte == b'\n')
        .filter_map(parse_line)
        .collect();
    match run_with_allocation_limit(input, || parse_message_headers(&headers)) {
        Ok(message) if message.validate().is_ok() => check_round_trip(message),
        Ok(_) => {}
        Err(error) => {
            let detail = error.detail.to_lowercase();
            let has_name = headers.keys().any(|name| detail.contains(name.as_str()));
            assert!(has_name, "the error names no header: {detail}");
        }
    }
}

fn parse_line(line: &[u8]) -> Option<(HeaderName, HeaderValue)> {
    let named_value = line.iter().position(|&byte| byte == b':').and_then(|index| {
        let name = HeaderName::from_bytes(&line[..index]).ok()?;
        Some((name, &line[index + 1..]))
    });
    let (name, value) = named_value.unwrap_or((PROPERTIES, line));
    let value = HeaderValue::from_bytes(value.trim_ascii()).ok()?;
    (!line.is_empty()).then_some((name, value))
}

fn check_round_trip(message: Message) {
    // A received message has no delay, and AMQP stores a time to live in milliseconds.
    let expected = Message {
        delay: None,
        ttl: message
            .ttl
            .map(|ttl| Duration::from_millis(ttl.as_millis() as u64)),
        forwarding: Forwarding::WithDeliveryCount,
        ..message
    };
    let headers = create_message_headers(&ReceivedMessage::from(expected.clone()));
    for value in headers.values() {
        let text = value.to_str().expect("the value is printable ASCII");
        assert_eq!(
            text.trim_ascii(),
            text,
            "HTTP removes the whitespace around a value"
        );
    }
    assert_identical(&parse_message_headers(&headers).unwrap(), &expected);
}

/// Generates the initial corpus.
pub fn create_seeds() -> Vec<Vec<u8>> {
    let mut messages = vec![Message {
        content_type: Some("text/plain".into()),
        content_encoding: Some("gzip".into()),
        id: Some(MessageId::Uuid(Default::default())),
        correlation_id: Some(MessageId::Binary(vec![0, 171])),
        reply_to: Some("replies".into()),
        subject: Some(" größe\n".into()),
        priority: Some(7),
        ttl: Some(Duration::from_millis(1500)),
        group: Some("%\"group\"".into()),
        idempotency_key: Some("key".into()),
        traceparent: Some("00-1-2-01".into()),
        tracestate: Some("a=1".into()),
        ..Message::default()
    }];
    messages.extend(create_properties().chunks(2).map(|properties| Message {
        properties: properties.to_vec(),
        ..Message::default()
    }));
    let mut seeds = vec![
        b"queueside-delay:1h 2.5s\ntracestate:a=1\ntracestate:b=2\nqueueside-message-id:ID:AMQP_ULONG:7"
            .to_vec(),
        b"queueside-delivery-count:1\ncontent-encoding:gzip\n{\"a\":{\"type\":\"amqp\",\"value\":\"wAMCQUA=\"}}".to_vec(),
        br#"{"a":1.2345678901234567e-300,"b":{"type":"double","value":1e-7}}"#.to_vec(),
    ];
    for message in messages {
        let headers = create_message_headers(&message.into());
        let format_line = |(name, value): (&HeaderName, &HeaderValue)| {
            [name.as_str().as_bytes(), b":", value.as_bytes(), b"\n"].concat()
        };
        seeds.push(headers.iter().flat_map(format_line).collect());
    }
    seeds
}
