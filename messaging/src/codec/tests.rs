//! Tests the codec against an independent AMQP library, against invalid input, and on dead letters.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use bytes::Bytes;
use fe2o3_amqp_types::messaging::message::__private::{Deserializable, Serializable};
use fe2o3_amqp_types::messaging::{self, AmqpValue, Body};
use fe2o3_amqp_types::primitives::{self, Value};
use proptest::prelude::*;
use queueside_amqp::EncodedMessage;
use queueside_amqp::sections::{
    DATA, FOOTER, HEADER, MESSAGE_ANNOTATIONS, PROPERTIES, SEQUENCE, VALUE, contains_multiple_messages,
    split_messages,
};
use queueside_amqp::types::Writer;
use queueside_config::{BrokerConfig, Capabilities, DeadLetterRecord, DestinationKind, ReceiveConfig};

use super::body::RAW_AMQP_CONTENT_TYPE;
use super::{MessageAddressing, MessageCodec};
use crate::message::{DeadLetterInfo, Message, MessageId, ReceivedMessage, SimpleValue};

fn create_codec(text_as_string: bool, dead_letter_record: DeadLetterRecord) -> MessageCodec {
    let capabilities = Capabilities {
        text_as_string,
        duplicate_id_property: Some("dedupe".into()),
        dead_letter_record,
        subscription_queue_prefix: Some("_qs.s.".into()),
        ..Capabilities::default()
    };
    MessageCodec::new(
        "main",
        &BrokerConfig {
            capabilities,
            ..BrokerConfig::default()
        },
        "shop/checkout",
        usize::MAX,
    )
}

fn encode(message: &Message, text_as_string: bool) -> Bytes {
    let addressing = MessageAddressing {
        to: Some("orders"),
        kind: Some(DestinationKind::Topic),
        durable: true,
        reply_to: message
            .reply_to
            .as_deref()
            .map(|address| (address, DestinationKind::Queue)),
    };
    let message = Message {
        reply_to: None,
        ..message.clone()
    };
    concatenate(
        create_codec(text_as_string, DeadLetterRecord::Unknown)
            .encode(&message, addressing)
            .unwrap(),
    )
}

fn decode(payload: Bytes) -> ReceivedMessage {
    create_codec(false, DeadLetterRecord::Unknown).decode_from_source(payload, &ReceiveConfig::default())
}

fn encode_copy(payload: &Bytes) -> Option<Bytes> {
    let codec = create_codec(false, DeadLetterRecord::Unknown);
    codec
        .encode_dead_letter_copy(payload, "rejected", Some("orders"), &ReceiveConfig::default())
        .map(concatenate)
}

pub(super) fn concatenate(encoded: EncodedMessage) -> Bytes {
    [encoded.head, encoded.body].concat().into()
}

fn encode_with_library(body: Value) -> Bytes {
    let message = messaging::Message::builder().body(AmqpValue(body)).build();
    serde_amqp::to_vec(&Serializable(message)).unwrap().into()
}

fn encode_annotated(annotations: &[(&str, SimpleValue)]) -> Bytes {
    let mut writer = Writer::default();
    writer.write_section_map(MESSAGE_ANNOTATIONS, |map| {
        for (key, value) in annotations {
            map.write_symbol(key).write_value(value);
        }
    });
    writer.write_descriptor(DATA).write_binary(b"order");
    writer.into_bytes().into()
}

pub(super) fn arbitrary_value() -> impl Strategy<Value = SimpleValue> {
    prop_oneof![
        Just(SimpleValue::Null),
        any::<bool>().prop_map(SimpleValue::Bool),
        any::<i8>().prop_map(SimpleValue::Byte),
        any::<i16>().prop_map(SimpleValue::Short),
        any::<i32>().prop_map(SimpleValue::Int),
        any::<i64>().prop_map(SimpleValue::Long),
        any::<u8>().prop_map(SimpleValue::Ubyte),
        any::<u16>().prop_map(SimpleValue::Ushort),
        any::<u32>().prop_map(SimpleValue::Uint),
        any::<u64>().prop_map(SimpleValue::Ulong),
        prop::num::f32::NORMAL.prop_map(SimpleValue::Float),
        prop::num::f64::NORMAL.prop_map(SimpleValue::Double),
        prop::sample::select(&[4, 8, 16]).prop_map(|length| SimpleValue::Decimal(vec![7; length])),
        any::<char>().prop_map(SimpleValue::Char),
        any::<i64>().prop_map(SimpleValue::Timestamp),
        any::<u128>().prop_map(|bits| SimpleValue::Uuid(uuid::Uuid::from_u128(bits))),
        prop::collection::vec(any::<u8>(), 0..300).prop_map(SimpleValue::Binary),
        ".{0,300}".prop_map(SimpleValue::String),
        "[a-z]{0,9}".prop_map(SimpleValue::Symbol),
    ]
}

fn arbitrary_id() -> impl Strategy<Value = Option<MessageId>> {
    prop::option::of(prop_oneof![
        ".{0,9}".prop_map(MessageId::Text),
        any::<u64>().prop_map(MessageId::Ulong),
        any::<u128>().prop_map(|bits| MessageId::Uuid(uuid::Uuid::from_u128(bits))),
        any::<Vec<u8>>().prop_map(MessageId::Binary),
    ])
}

prop_compose! {
    fn arbitrary_message()(
        body in prop_oneof![any::<Vec<u8>>(), ".{0,300}".prop_map(String::into_bytes)],
        content_type in prop::option::of(prop::sample::select(&["text/plain", "application/json", "image/png"])),
        [id, correlation_id] in [arbitrary_id(), arbitrary_id()],
        [message_type, app_id] in prop::array::uniform2(prop::option::of(".{1,7}")),
        [reply_to, subject, group, idempotency_key, traceparent] in prop::array::uniform5(prop::option::of(".{1,9}")),
        priority in prop::option::of(0..10u8),
        ttl in prop::option::of(1..1_000_000u64),
        properties in prop::collection::btree_map("p.{0,9}", arbitrary_value(), 0..6),
    ) -> Message {
        Message {
            body: body.into(),
            content_type: content_type.map(str::to_owned),
            id, correlation_id, reply_to, subject, group, idempotency_key, traceparent, priority, message_type, app_id,
            ttl: ttl.map(Duration::from_millis),
            properties: properties.into_iter().collect(),
            ..Message::default()
        }
    }
}

proptest! {
    #![proptest_config(crate::create_seeded_config())]

    #[test]
    fn encoded_message_decodes_to_same_message(message in arbitrary_message(), text_as_string: bool) {
        let received = decode(encode(&message, text_as_string));
        prop_assert_eq!(received.origin.as_deref(), Some("shop/checkout"));
        prop_assert_eq!(received.dead_letter, None);
        prop_assert_eq!(received.message, message);
    }

    #[test]
    fn dead_letter_copy_keeps_all_but_ttl_and_moves_idempotency_key(message in arbitrary_message(), text_as_string: bool) {
        let start = SystemTime::now() - Duration::from_millis(1);
        let copy = encode_copy(&encode(&message, text_as_string)).unwrap();
        let expected_message = Message { ttl: None, idempotency_key: None, ..message.clone() };
        // As a reply, the copy is decoded without the special handling of dead letters.
        prop_assert_eq!(&create_codec(false, DeadLetterRecord::Unknown).decode(copy.clone()).message, &expected_message);

        let dead_letter = decode(copy).dead_letter.unwrap();
        prop_assert_eq!((dead_letter.reason.as_str(), dead_letter.source.as_deref()), ("rejected", Some("orders")));
        prop_assert!((start..=SystemTime::now()).contains(&dead_letter.time.unwrap()));
        prop_assert_eq!(dead_letter.idempotency_key, message.idempotency_key);
    }

    #[test]
    fn concatenated_messages_are_split_and_never_decoded_as_one(
        messages in prop::collection::vec((arbitrary_message(), any::<bool>()), 1..4),
    ) {
        let parts: Vec<_> = messages.iter().map(|(message, text_as_string)| encode(message, *text_as_string)).collect();
        let payload = Bytes::from(parts.concat());
        prop_assert_eq!(contains_multiple_messages(&payload), parts.len() > 1);
        prop_assert_eq!(decode(payload.clone()).message.body == payload, parts.len() > 1);
        prop_assert_eq!(split_messages(payload).collect::<Vec<_>>(), parts);
    }

    #[test]
    fn corrupted_message_is_decoded_without_panic_in_bounded_size(
        message in arbitrary_message(),
        corruptions in prop::collection::vec(prop::collection::vec(any::<(prop::sample::Index, u8)>(), 1..5), 40),
    ) {
        for changes in corruptions {
            let mut bytes = encode(&message, true).to_vec();
            for (index, byte) in changes {
                *index.get_mut(&mut bytes) = byte;
            }
            let bytes = Bytes::from(bytes);
            encode_copy(&bytes);
            prop_assert_eq!(split_messages(bytes.clone()).collect::<Vec<_>>().concat(), &bytes[..]);
            prop_assert!(decode(bytes.clone()).message.body.len() <= 20 * bytes.len() + 8192);
        }
    }
}

#[test]
fn encoded_message_is_decoded_by_library() {
    let message = Message {
        body: "héllo".into(),
        content_type: Some("text/plain".into()),
        correlation_id: Some(MessageId::Ulong(7)),
        properties: vec![("Size".into(), SimpleValue::Short(-2))],
        ..Message::default()
    };
    let Deserializable(decoded): Deserializable<messaging::Message<Body<Value>>> =
        serde_amqp::from_slice(&encode(&message, true)).unwrap();
    assert!(decoded.header.unwrap().durable);
    assert_eq!(decoded.properties.unwrap().correlation_id, Some(7u64.into()));
    assert_eq!(
        decoded.application_properties.unwrap().get("Size"),
        Some(&primitives::SimpleValue::Short(-2))
    );
    assert_eq!(decoded.body, Body::Value(AmqpValue(Value::from("héllo"))));
}

#[test]
fn map_body_is_decoded_as_typed_json() {
    let entries = [
        ("n", Value::Int(5)),
        ("list", Value::List(vec![Value::Bool(true), Value::Null])),
    ];
    let map = Value::Map(
        entries
            .into_iter()
            .map(|(key, value)| (Value::from(key), value))
            .collect(),
    );
    let message = decode(encode_with_library(map)).message;
    assert_eq!(message.content_type.as_deref(), Some("application/json"));
    assert_eq!(
        message.body,
        r#"{"n":{"type":"int","value":5},"list":[true,null]}"#
    );
}

#[test]
fn body_without_json_form_is_delivered_as_raw_amqp() {
    let integer_keys = encode_with_library(Value::Map([(Value::Int(1), Value::Null)].into_iter().collect()));
    let deeply_nested = encode_with_library((0..100).fold(Value::Null, |inner, _| Value::List(vec![inner])));
    let huge_null_array =
        Bytes::from_static(&[0, 0x53, VALUE, 0xf0, 0, 0, 0, 5, 0xff, 0xff, 0xff, 0xff, 0x40]);
    for payload in [
        integer_keys,
        deeply_nested,
        huge_null_array,
        Bytes::from_static(b"not AMQP"),
    ] {
        let message = decode(payload.clone()).message;
        assert_eq!(
            (message.content_type.as_deref(), message.body),
            (Some(RAW_AMQP_CONTENT_TYPE), payload)
        );
    }
}

#[test]
fn message_ends_at_first_section_that_is_out_of_order() {
    let cases: [(&[u8], usize); 9] = [
        (&[], 0),
        (&[MESSAGE_ANNOTATIONS, HEADER, PROPERTIES, DATA, DATA, FOOTER], 1),
        (&[SEQUENCE, SEQUENCE], 1),
        (&[HEADER, PROPERTIES, HEADER, PROPERTIES], 2),
        (&[HEADER, VALUE, PROPERTIES, VALUE], 2),
        (&[VALUE, VALUE], 2),
        (&[DATA, SEQUENCE], 2),
        (&[DATA, FOOTER, DATA], 2),
        (&[DATA, FOOTER, FOOTER], 2),
    ];
    for (descriptors, expected_count) in cases {
        let payload = descriptors
            .iter()
            .flat_map(|&descriptor| [0, 0x53, descriptor, 0x40])
            .collect();
        assert_eq!(
            split_messages(payload).count(),
            expected_count,
            "{descriptors:x?}"
        );
    }
}

#[test]
fn dead_letter_info_comes_from_record_that_this_broker_writes() {
    let text = |text: &str| SimpleValue::String(text.into());
    let payload = encode_annotated(&[
        ("x-opt-queueside-reason", text("rejected: invalid")),
        ("x-opt-queueside-source", text("copied")),
        ("x-opt-queueside-time", SimpleValue::Long(i64::MAX)),
        ("x-last-death-reason", text("delivery_limit")),
        ("x-last-death-queue", text("_qs.s.shop_audit__eu.order.events")),
        ("x-opt-ORIG-QUEUE", text("moved")),
        ("x-opt-ACTUAL-EXPIRY", SimpleValue::Long(1500)),
    ]);
    let cases = [
        (
            DeadLetterRecord::DeathAnnotations,
            "max-deliveries",
            "shop/audit.eu",
            None,
        ),
        (
            DeadLetterRecord::OriginalQueue,
            "expired",
            "moved",
            Some(UNIX_EPOCH + Duration::from_millis(1500)),
        ),
        (DeadLetterRecord::None, "rejected: invalid", "copied", None),
    ];
    for (record, reason, source, time) in cases {
        let received =
            create_codec(false, record).decode_from_source(payload.clone(), &ReceiveConfig::default());
        let expected = DeadLetterInfo {
            reason: reason.into(),
            source: Some(source.into()),
            time,
            idempotency_key: None,
        };
        assert_eq!(received.dead_letter.as_deref(), Some(&expected), "{record:?}");
    }
}

#[test]
fn diverted_message_on_subscription_is_not_dead_letter() {
    let payload = encode_annotated(&[("x-opt-ORIG-QUEUE", SimpleValue::String("divert".into()))]);
    let mut source = ReceiveConfig::default();
    source.destination.kind = DestinationKind::Topic;
    let codec = create_codec(false, DeadLetterRecord::OriginalQueue);
    assert_eq!(codec.decode_from_source(payload, &source).dead_letter, None);
}

#[test]
fn dead_letter_copy_keeps_sender_annotations_and_omits_broker_annotations() {
    let keys = [
        "x-tenant",
        "x-cc",
        "x-opt-delivery-time",
        "x-last-death-queue",
        "x-delivery-count",
        "reserved",
    ];
    let copy = encode_copy(&encode_annotated(&keys.map(|key| (key, SimpleValue::Long(1))))).unwrap();
    let copied_keys: Vec<_> = keys
        .into_iter()
        .filter(|key| copy.windows(key.len()).any(|window| window == key.as_bytes()))
        .collect();
    assert_eq!(copied_keys, ["x-tenant"]);
}
