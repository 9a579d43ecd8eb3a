//! Tests that the fields of other producers are read with their meaning, and that any message can be forwarded.

use std::time::{Duration, UNIX_EPOCH};

use bytes::Bytes;
use proptest::prelude::*;
use proptest::sample::select;
use queueside_amqp::sections::{
    APPLICATION_PROPERTIES, DATA, HEADER, MESSAGE_ANNOTATIONS, PROPERTIES, SEQUENCE, VALUE,
};
use queueside_amqp::types::Writer;
use queueside_config::{BrokerConfig, Capabilities, Feature, ReceiveConfig};

use super::body::RAW_AMQP_CONTENT_TYPE;
use super::tests::{arbitrary_value, concatenate};
use super::{MessageAddressing, MessageCodec, get_bare_message};
use crate::limits::MAX_SECTION_BYTES;
use crate::message::{Forwarding, Message, Properties, ReceivedMessage, SimpleValue};

const MAX_BODY_BYTES: usize = 64 * 1024;
const NULL: &[u8] = &[0x40];
const GROUP_INDEX: usize = 10;

/// The encoding of one value.
type Encoded = Vec<u8>;

fn create_codec(has_exchanges: bool) -> MessageCodec {
    let capabilities = Capabilities {
        features: [Feature::DuplicateDetection].into(),
        text_as_string: !has_exchanges,
        duplicate_id_property: Some("_AMQ_DUPL_ID".into()),
        internal_exchange_prefix: has_exchanges.then(|| "_qs.".into()),
        converts_group_to_app_id: has_exchanges,
        ..Capabilities::default()
    };
    let config = BrokerConfig {
        capabilities,
        ..BrokerConfig::default()
    };
    MessageCodec::new("main", &config, "shop/checkout", MAX_BODY_BYTES)
}

fn encode_value(value: &SimpleValue) -> Encoded {
    let mut writer = Writer::default();
    writer.write_value(value);
    writer.into_bytes()
}

fn encode_text(text: &str) -> Encoded {
    encode_value(&SimpleValue::String(text.into()))
}

/// Uses the narrow encoding where it fits, as RabbitMQ does. `narrow_code` is that of a list or a map.
fn encode_compound(narrow_code: u8, elements: &[Encoded]) -> Encoded {
    let content = elements.concat();
    let prefix = match u8::try_from(content.len() + 1) {
        Ok(size) => vec![narrow_code, size, elements.len() as u8],
        Err(_) => {
            let fields = [content.len() + 4, elements.len()].map(|field| (field as u32).to_be_bytes());
            [&[narrow_code + 0x10], fields.as_flattened()].concat()
        }
    };
    [prefix, content].concat()
}

fn encode_list(elements: &[Encoded]) -> Encoded {
    encode_compound(0xc0, elements)
}

fn encode_map(entries: &[(&str, Encoded)]) -> Encoded {
    let elements = entries
        .iter()
        .flat_map(|(key, value)| [encode_text(key), value.clone()]);
    encode_compound(0xc1, &elements.collect::<Vec<_>>())
}

fn encode_sections(sections: &[(u8, Encoded)]) -> Bytes {
    let encode_section = |(descriptor, value): &(u8, Encoded)| [&[0, 0x53, *descriptor], &value[..]].concat();
    sections.iter().flat_map(encode_section).collect()
}

/// Encodes a properties section that has `fields` at their indexes.
fn encode_properties(fields: &[(usize, Encoded)]) -> Encoded {
    let count = fields.iter().map(|(index, _)| index + 1).max().unwrap_or(0);
    let mut elements = vec![NULL.to_vec(); count];
    for (index, value) in fields {
        elements[*index].clone_from(value);
    }
    encode_list(&elements)
}

/// Encodes a message as RabbitMQ delivers it from `exchange`.
fn encode_routed(exchange: &str, annotations: &[(&str, Encoded)], properties: Encoded) -> Bytes {
    let route = [
        ("x-exchange", encode_text(exchange)),
        ("x-routing-key", encode_text("parcel.sent")),
    ];
    encode_sections(&[
        (MESSAGE_ANNOTATIONS, encode_map(&[annotations, &route].concat())),
        (PROPERTIES, properties),
        (DATA, encode_value(&SimpleValue::Binary(vec![1]))),
    ])
}

fn receive(codec: &MessageCodec, payload: Bytes) -> ReceivedMessage {
    let source = ReceiveConfig {
        keyless_exchanges: ["broadcast".to_owned()].into(),
        ..ReceiveConfig::default()
    };
    codec.decode_from_source(payload, &source)
}

fn send(codec: &MessageCodec, message: &Message) -> Bytes {
    codec.validate(message).unwrap();
    let addressing = MessageAddressing {
        to: Some("orders"),
        kind: None,
        durable: true,
        reply_to: None,
    };
    concatenate(codec.encode(message, addressing).unwrap())
}

/// Any value that a reader can skip, including text that is not UTF-8 and lists whose content is malformed.
fn arbitrary_encoded_value() -> impl Strategy<Value = Encoded> {
    let sized_bytes = (
        select(&[0xa1, 0xa3, 0xc0, 0xc1, 0xe0]),
        prop::collection::vec(any::<u8>(), 0..9),
    );
    let leaf = prop_oneof![
        4 => arbitrary_value().prop_map(|value| encode_value(&value)).prop_filter("field size", |value| value.len() < 80),
        2 => select(&["", "é", "text/plain; charset=latin1", "amqp-1.0", "a/b:c"]).prop_map(encode_text),
        1 => sized_bytes.prop_map(|(code, bytes)| [vec![code, bytes.len() as u8], bytes].concat()),
    ];
    leaf.prop_recursive(3, 8, 3, |inner| {
        prop_oneof![
            prop::collection::vec(inner.clone(), 0..3).prop_map(|elements| encode_list(&elements)),
            inner.clone().prop_map(|value| encode_map(&[("key", value)])),
            inner.prop_map(|value| [vec![0, 0x53, 9], value].concat()),
        ]
    })
}

fn arbitrary_entries() -> impl Strategy<Value = Encoded> {
    let names = select(&[
        "",
        "region",
        "x-tenant",
        "x-é",
        "x-opt-custom",
        "x-cc",
        "x-qs-a",
        "x-exchange",
        "x-routing-key",
        "x-basic-type",
        "x-basic-app-id",
        "x-last-death-reason",
        "traceparent",
        "tracestate",
        "content-type",
        "JMSXGroupSeq",
        "CC",
        "JMS_AMQP_REPLY_TO_GROUP_ID",
        "_AMQ_DUPL_ID",
        "_AMQ_CONTENT_TYPE",
        "__HDR_MESSAGE_ID",
    ]);
    prop::collection::vec((names, arbitrary_encoded_value()), 0..8).prop_map(|entries| encode_map(&entries))
}

prop_compose! {
    fn arbitrary_payload()(
        (priority, ttl) in any::<(u8, u32)>(),
        annotations in arbitrary_entries(),
        fields in prop::collection::vec(prop_oneof![Just(NULL.to_vec()), arbitrary_encoded_value()], 0..14),
        application_properties in arbitrary_entries(),
        body in (select(&[DATA, SEQUENCE, VALUE]), arbitrary_encoded_value()),
    ) -> Bytes {
        let header = [SimpleValue::Bool(true), SimpleValue::Ubyte(priority), SimpleValue::Uint(ttl)];
        encode_sections(&[
            (HEADER, encode_list(&header.each_ref().map(encode_value))),
            (MESSAGE_ANNOTATIONS, annotations),
            (PROPERTIES, encode_list(&fields)),
            (APPLICATION_PROPERTIES, application_properties),
            body,
        ])
    }
}

/// Formats `message` with its properties in the order of their names.
fn format_fields(mut message: Message) -> String {
    message.properties.sort_by(|left, right| left.0.cmp(&right.0));
    format!("{message:?}")
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 1000, ..crate::create_seeded_config() })]

    #[test]
    fn any_received_message_is_forwarded_with_same_fields(payload in arbitrary_payload(), has_exchanges: bool) {
        let codec = create_codec(has_exchanges);
        let received = receive(&codec, payload).message;
        let json = serde_json::to_string(&Properties(received.properties.clone())).unwrap();
        let forwarded = Message {
            properties: serde_json::from_str::<Properties>(&json).unwrap().0,
            forwarding: Forwarding::WithDeliveryCount,
            ..received.clone()
        };
        prop_assert_eq!(codec.drops_reply_to(&forwarded), received.reply_to.is_some());

        let actual = receive(&codec, send(&codec, &forwarded)).message;
        let mut expected = Message { reply_to: None, ..received };
        expected.properties.retain(|(name, _)| match name.as_str() {
            "traceparent" => expected.traceparent.is_none(),
            "tracestate" => expected.tracestate.is_none(),
            _ => true,
        });
        prop_assert_eq!(format_fields(actual), format_fields(expected));
    }
}

#[test]
fn group_id_is_app_id_only_in_section_that_broker_wrote() {
    let group = (GROUP_INDEX, encode_text("billing"));
    let with_field = |index, value| encode_properties(&[group.clone(), (index, encode_value(&value))]);
    let mut wide_list = Writer::default();
    wide_list.write_list(|fields| {
        for _ in 0..GROUP_INDEX {
            fields.write_null();
        }
        fields.write_string("billing");
    });
    let cases = [
        (with_field(9, SimpleValue::Timestamp(5000)), true),
        (with_field(12, SimpleValue::Null), true),
        (with_field(0, SimpleValue::String("i".repeat(234))), true),
        (with_field(0, SimpleValue::String("i".repeat(235))), true),
        (with_field(2, SimpleValue::String("/queues/orders".into())), false),
        (with_field(9, SimpleValue::Timestamp(5001)), false),
        (with_field(11, SimpleValue::Uint(0)), false),
        (wide_list.into_bytes(), false),
    ];
    for (index, (properties, is_app_id)) in cases.into_iter().enumerate() {
        let message = receive(&create_codec(true), encode_routed("", &[], properties)).message;
        let expected = if is_app_id {
            (Some("billing"), None)
        } else {
            (None, Some("billing"))
        };
        assert_eq!(
            (message.app_id.as_deref(), message.group.as_deref()),
            expected,
            "case {index}"
        );
    }
}

#[test]
fn app_id_and_group_are_received_as_sent() {
    for has_exchanges in [true, false] {
        for (app_id, group) in [
            (Some("a"), None),
            (None, Some("a")),
            (Some("a"), Some("a")),
            (Some("a"), Some("b")),
        ] {
            let message = Message {
                app_id: app_id.map(str::to_owned),
                group: group.map(str::to_owned),
                ..Message::default()
            };
            let codec = create_codec(has_exchanges);
            assert_eq!(receive(&codec, send(&codec, &message)).message, message);
        }
    }
}

#[test]
fn subject_is_original_routing_key_unless_exchange_is_internal_or_keyless() {
    let encode_death = |exchange, key| {
        let keys = encode_list(&[encode_text(key), encode_text("cc")]);
        encode_map(&[("exchange", encode_text(exchange)), ("routing-keys", keys)])
    };
    let encode_deaths = |first_exchange| {
        let deaths = [
            encode_death("retry", "work"),
            encode_death(first_exchange, "parcel.lost"),
        ];
        vec![("x-opt-deaths", encode_list(&deaths))]
    };
    let cases = [
        ("events", vec![], Some("parcel.sent")),
        ("", vec![], None),
        ("_qs.q.orders", vec![], None),
        ("broadcast", vec![], None),
        ("_qs.dead", encode_deaths("events"), Some("parcel.lost")),
        ("failures", encode_deaths(""), None),
    ];
    for (exchange, annotations, expected) in cases {
        let payload = encode_routed(exchange, &annotations, encode_list(&[]));
        assert_eq!(
            receive(&create_codec(true), payload).message.subject.as_deref(),
            expected,
            "{exchange}"
        );
    }
    let payload = encode_routed("events", &[], encode_properties(&[(3, encode_text("own"))]));
    assert_eq!(
        receive(&create_codec(true), payload).message.subject.as_deref(),
        Some("own")
    );
}

#[test]
fn dead_letter_copy_keeps_converted_fields_and_shows_user_id_only_in_dead_letter_queue() {
    let annotations = [
        ("x-basic-type", encode_text("ParcelSent")),
        ("x-tenant", encode_text("acme")),
        ("x-note", encode_value(&SimpleValue::Binary(vec![b'n'; 4097]))),
    ];
    let properties = encode_properties(&[
        (1, encode_value(&SimpleValue::Binary(b"alice".to_vec()))),
        (9, encode_value(&SimpleValue::Timestamp(5000))),
        (GROUP_INDEX, encode_text("billing")),
    ]);
    let payload = encode_routed("events", &annotations, properties);
    let expected = Message {
        body: vec![1].into(),
        subject: Some("parcel.sent".into()),
        message_type: Some("ParcelSent".into()),
        app_id: Some("billing".into()),
        properties: vec![
            ("x-tenant".into(), SimpleValue::String("acme".into())),
            ("x-note".into(), SimpleValue::String("n".repeat(4097))),
        ],
        ..Message::default()
    };
    let codec = create_codec(true);
    assert_eq!(receive(&codec, payload.clone()).message, expected);

    let copy = codec.encode_dead_letter_copy(&payload, "rejected", None, &ReceiveConfig::default());
    let copy = concatenate(copy.unwrap());
    let dead_letter_queue = ReceiveConfig {
        is_dead_letter_queue: true,
        ..ReceiveConfig::default()
    };
    let dead_letter = codec.decode_from_source(copy.clone(), &dead_letter_queue);
    assert_eq!(dead_letter.message, expected);
    assert_eq!(dead_letter.timestamp, Some(UNIX_EPOCH + Duration::from_secs(5)));
    assert_eq!(dead_letter.user_id.as_deref(), Some("alice"));
    assert_eq!(receive(&codec, copy).user_id, None);
}

#[test]
fn user_id_is_read_from_properties_only_on_jms_broker() {
    for name in ["_AMQ_VALIDATED_USER", "__HDR_USER_ID"] {
        let payload = encode_sections(&[(
            APPLICATION_PROPERTIES,
            encode_map(&[(name, encode_text("alice"))]),
        )]);
        assert_eq!(
            receive(&create_codec(false), payload.clone()).user_id.as_deref(),
            Some("alice")
        );
        assert_eq!(receive(&create_codec(true), payload).user_id, None);
    }
}

#[test]
fn content_type_and_encoding_describe_converted_body() {
    let labels = [
        (6, encode_text("text/csv;charset=ISO-8859-1;header=present")),
        (7, encode_text("gzip")),
    ];
    let cases = [
        (
            encode_text("é"),
            "text/csv;header=present; charset=utf-8",
            Some("gzip"),
        ),
        (encode_list(&[]), "application/json", None),
        (
            encode_list(&vec![NULL.to_vec(); MAX_BODY_BYTES / 4]),
            RAW_AMQP_CONTENT_TYPE,
            None,
        ),
    ];
    for (body, content_type, content_encoding) in cases {
        let payload = encode_sections(&[(PROPERTIES, encode_properties(&labels)), (VALUE, body)]);
        let message = receive(&create_codec(false), payload).message;
        assert_eq!(message.content_type.as_deref(), Some(content_type));
        assert_eq!(message.content_encoding.as_deref(), content_encoding);
    }
}

#[test]
fn message_with_oversize_sections_is_delivered_as_raw_amqp() {
    let properties = encode_map(&vec![("a", NULL.to_vec()); MAX_SECTION_BYTES / 4]);
    let payload = encode_sections(&[
        (APPLICATION_PROPERTIES, properties),
        (VALUE, encode_text("order")),
    ]);
    let message = receive(&create_codec(false), payload.clone()).message;
    assert!(message.body == payload && message.properties.is_empty());
}

#[test]
fn dead_letter_copy_has_null_annotation_as_application_property() {
    let annotations = encode_map(&[("x-unset", NULL.to_vec()), ("x-cc", NULL.to_vec())]);
    let payload = encode_sections(&[(MESSAGE_ANNOTATIONS, annotations), (VALUE, encode_text("order"))]);
    let codec = create_codec(true);
    let copy = codec.encode_dead_letter_copy(&payload, "rejected", None, &ReceiveConfig::default());
    let copy = concatenate(copy.unwrap());
    let without_annotations = copy.slice_ref(get_bare_message(&copy));
    for payload in [copy.clone(), without_annotations] {
        assert_eq!(
            receive(&codec, payload).message.properties,
            [("x-unset".to_owned(), SimpleValue::Null)]
        );
    }
}
