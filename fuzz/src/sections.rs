//! Fuzzes the sections of a message. The input is the payload of a delivery, which any client can choose.
//!
//! Invariants: no payload causes a panic or a disproportionate allocation; splitting a payload loses no byte; a
//! body that is converted to JSON is valid JSON; a received message that may be sent is unchanged by sending it;
//! and a dead-letter copy has the body and the properties of its original.

use std::time::Duration;

use bytes::Bytes;
use queueside_amqp::EncodedMessage;
use queueside_amqp::sections::{
    APPLICATION_PROPERTIES, DATA, FOOTER, MESSAGE_ANNOTATIONS, SEQUENCE, VALUE, contains_multiple_messages,
    split_messages,
};
use queueside_amqp::types::{MAX_DEPTH, SimpleValue, ValueRef, Writer};
use queueside_config::{BrokerConfig, ReceiveConfig};
use queueside_messaging::codec::{MessageAddressing, MessageCodec};
use queueside_messaging::message::{Forwarding, Message, MessageId, ReceivedMessage};
use queueside_sidecar::create_message_headers;
use serde::de::IgnoredAny;

use crate::values::{create_properties, get_compound_encodings};
use crate::{assert_identical, run_with_allocation_limit};

const DUPLICATE_ID_PROPERTY: &str = "_AMQ_DUPL_ID";
const RAW_AMQP_CONTENT_TYPE: &str = "application/amqp";
const REASON: &str = "rejected: 400";

/// Panics if `input` violates an invariant.
pub fn check_input(input: &[u8]) {
    let payload = Bytes::copy_from_slice(input);
    let parts: Vec<Bytes> = split_messages(payload.clone()).collect();
    assert_eq!(parts.concat(), input);
    assert_eq!(parts.len() > 1, contains_multiple_messages(input));

    let codec = create_codec();
    let received = run_with_allocation_limit(input, || decode_payload(&codec, payload.clone()));
    let headers = create_message_headers(&received);
    assert!(headers.values().all(|value| value.to_str().is_ok()));
    let message = received.message;
    let has_json_type = message.content_type.as_deref() == Some("application/json");
    let has_own_type = input.windows(16).any(|window| window == b"application/json");
    if has_json_type && !has_own_type {
        serde_json::from_slice::<IgnoredAny>(&message.body).unwrap();
    }

    let copy = run_with_allocation_limit(input, || {
        codec.encode_dead_letter_copy(&payload, REASON, None, &ReceiveConfig::default())
    });
    if message.content_type.as_deref() != Some(RAW_AMQP_CONTENT_TYPE) {
        match copy {
            Some(copy) => check_dead_letter_copy(&decode_payload(&codec, concatenate_parts(copy)), &message),
            // The copy also reads fields that the application does not get.
            None => assert!(!is_well_formed(input), "a valid message has no dead-letter copy"),
        }
    }
    // A reply-to on a send is a name from the Endpoint, and on a received message an address.
    let message = Message {
        reply_to: None,
        forwarding: Forwarding::WithoutDeliveryCount,
        ..message
    };
    if message.validate().is_ok() {
        let actual = Message {
            forwarding: message.forwarding,
            ..sort_properties(codec.decode(encode_message(&codec, &message))).message
        };
        assert_identical(&actual, &message);
    }
}

fn is_well_formed(mut payload: &[u8]) -> bool {
    while let Ok((section, remainder)) = ValueRef::parse(payload)
        && section.is_well_formed(MAX_DEPTH)
    {
        payload = remainder;
    }
    payload.is_empty()
}

fn check_dead_letter_copy(copy: &ReceivedMessage, original: &Message) {
    assert!(copy.dead_letter.is_some());
    assert_eq!(copy.message.body, original.body);
    assert_eq!(copy.message.content_type, original.content_type);
    assert_eq!(copy.message.subject, original.subject);
    assert_eq!(copy.message.correlation_id, original.correlation_id);
    assert_identical(&copy.message.properties, &original.properties);
}

fn create_codec() -> MessageCodec {
    let mut config = BrokerConfig::default();
    config.capabilities.duplicate_id_property = Some(DUPLICATE_ID_PROPERTY.into());
    config.capabilities.subscription_queue_prefix = Some("_qs.s.".into());
    MessageCodec::new("main", &config, "shop/checkout", usize::MAX)
}

fn decode_payload(codec: &MessageCodec, payload: Bytes) -> ReceivedMessage {
    sort_properties(codec.decode_from_source(payload, &ReceiveConfig::default()))
}

/// Properties come from several sections, so their order can change.
fn sort_properties(mut received: ReceivedMessage) -> ReceivedMessage {
    received
        .message
        .properties
        .sort_by(|left, right| left.0.cmp(&right.0));
    received
}

fn encode_message(codec: &MessageCodec, message: &Message) -> Bytes {
    let addressing = MessageAddressing {
        to: Some("orders"),
        kind: None,
        durable: true,
        reply_to: None,
    };
    concatenate_parts(codec.encode(message, addressing).unwrap())
}

fn concatenate_parts(message: EncodedMessage) -> Bytes {
    [message.head, message.body].concat().into()
}

/// Generates the initial corpus.
pub fn create_seeds() -> Vec<Vec<u8>> {
    let codec = create_codec();
    let message = Message {
        body: Bytes::from_static(b"body"),
        content_type: Some("text/plain".into()),
        id: Some(MessageId::Ulong(1)),
        correlation_id: Some(MessageId::Binary(vec![2])),
        subject: Some("subject".into()),
        priority: Some(7),
        ttl: Some(Duration::from_secs(1)),
        group: Some("group".into()),
        message_type: Some("type".into()),
        app_id: Some("app".into()),
        idempotency_key: Some("key".into()),
        traceparent: Some("00-1-2-01".into()),
        properties: create_properties(),
        ..Message::default()
    };
    let payload = encode_message(&codec, &message);
    let copy = codec.encode_dead_letter_copy(
        &payload,
        REASON,
        Some("_qs.s.shop_a__b.events"),
        &ReceiveConfig::default(),
    );
    let mut seeds = vec![
        payload.to_vec(),
        concatenate_parts(copy.unwrap()).to_vec(),
        encode_message(&codec, &Message::default()).repeat(2),
        b"\x00\xa3\x10amqp:data:binary\xa0\x01a".to_vec(),
        create_dead_letter_record(),
    ];
    for encoding in get_compound_encodings() {
        for descriptors in [&[VALUE][..], &[SEQUENCE, SEQUENCE, FOOTER]] {
            let mut writer = Writer::default();
            writer.write_section_map(APPLICATION_PROPERTIES, |map| {
                map.write_string("compound").write_raw(encoding);
            });
            for &descriptor in descriptors {
                writer.write_descriptor(descriptor).write_raw(encoding);
            }
            seeds.push(writer.into_bytes());
        }
    }
    let mut writer = Writer::default();
    writer.write_section_map(VALUE, |map| {
        for (name, value) in &message.properties {
            map.write_string(name).write_value(value);
        }
    });
    seeds.push(writer.into_bytes());
    seeds
}

/// Returns a message with the annotations that the brokers write on a dead letter, and two data sections.
fn create_dead_letter_record() -> Vec<u8> {
    let time = SimpleValue::Timestamp(1_700_000_000_000);
    let mut writer = Writer::default();
    writer.write_section_map(MESSAGE_ANNOTATIONS, |map| {
        map.write_symbol("x-exchange").write_string("events");
        map.write_symbol("x-tenant").write_string("a");
        map.write_symbol("x-last-death-reason").write_string("expired");
        map.write_symbol("x-last-death-queue").write_string("orders");
        map.write_symbol("x-opt-ORIG-QUEUE").write_string("orders");
        map.write_symbol("x-opt-ACTUAL-EXPIRY").write_value(&time);
        map.write_symbol("x-opt-deaths").write_list(|deaths| {
            deaths.write_map(|death| {
                death.write_symbol("last-time").write_value(&time);
            });
        });
    });
    for part in [b"a", b"b"] {
        writer.write_descriptor(DATA).write_binary(part);
    }
    writer.into_bytes()
}
