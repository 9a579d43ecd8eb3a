//! Bodies, headers and properties are preserved between the application and the broker, in both directions.

use std::collections::BTreeMap;

use e2e::fixtures::Body;

use crate::prelude::*;

const APP_SPEC: &str = "send: [{queue: out}, {queue: in}], receive: [{queue: in}]";

pub fn add(suite: &mut Suite) {
    suite.add_for_all_brokers(test_cases![
        bodies_round_trip_byte_for_byte,
        multi_frame_body_round_trips,
        properties_keep_case_and_type_in_both_directions,
        headers_map_to_amqp_fields_and_unknown_headers_are_dropped,
        control_characters_in_headers_and_properties_are_escaped,
        non_string_ids_keep_their_type,
        json_batch_carries_text_json_and_base64_bodies,
        messages_are_durable_unless_persistent_is_false,
        reply_to_header_is_resolved_through_endpoint_names,
    ]);
}

async fn bodies_round_trip_byte_for_byte(context: TestContext) -> Result<()> {
    let app = context.declare_app(APP_SPEC).await?;
    let every_byte: Vec<u8> = (0..=255).collect();
    let cases: [(&str, &[u8]); 7] = [
        ("application/octet-stream", &every_byte),
        ("application/octet-stream", b""),
        ("text/plain", b""),
        (
            "text/plain; charset=utf-8",
            "crème brûlée \u{1f36e}\r\n".as_bytes(),
        ),
        ("text/plain; charset=iso-8859-1", b"cr\xe8me"),
        (
            "application/json",
            b"\xef\xbb\xbf{ \"n\" : 9007199254740993 }\r\n",
        ),
        ("application/xml", b"<a>\0</a>"),
    ];
    for (content_type, body) in cases {
        app.send("out", body.to_vec())
            .header("Content-Type", content_type)
            .expect_status(200)
            .await?;
        let on_broker = context.receive_message("out").await?;
        assert_eq!(on_broker.body_bytes(), body);
        assert_eq!(on_broker.content_type.as_deref(), Some(content_type));

        context.publish_message("in", on_broker).await?;
        let returned = app.receive_and_ack("in").await?;
        assert_eq!(&returned.body[..], body);
        assert_eq!(returned.header("content-type"), Some(content_type));
    }
    Ok(())
}

async fn multi_frame_body_round_trips(context: TestContext) -> Result<()> {
    let app = context.declare_app(APP_SPEC).await?;
    let mut body = vec![0; 1_500_001];
    fastrand::Rng::with_seed(1).fill(&mut body);
    app.send("out", body.clone()).expect_status(200).await?;
    assert!(context.receive_message("out").await?.body_bytes() == body);
    context
        .publish_message("in", ProtonMessage::from_data(body.clone()))
        .await?;
    assert!(app.receive_and_ack("in").await?.body == body);
    Ok(())
}

async fn properties_keep_case_and_type_in_both_directions(context: TestContext) -> Result<()> {
    let app = context.declare_app(APP_SPEC).await?;
    let create_typed_value = |name: &str, value: Value| json!({"type": name, "value": value});
    let uuid = "0f8fad5b-d9cb-469f-a165-70867728950e";
    let cases = [
        ("Region", json!("EU"), AmqpValue::from("EU")),
        ("region", json!("5"), AmqpValue::from("5")),
        ("isRush", json!(true), AmqpValue::Bool(true)),
        ("nothing", json!(null), AmqpValue::Null),
        ("long", json!(-5), AmqpValue::Long(-5)),
        ("double", json!(2.0), AmqpValue::Double(2.0)),
        (
            "huge",
            create_typed_value("long", json!("9007199254740993")),
            AmqpValue::Long(9_007_199_254_740_993),
        ),
        ("int", create_typed_value("int", json!(5)), AmqpValue::Int(5)),
        (
            "short",
            create_typed_value("short", json!(-300)),
            AmqpValue::Short(-300),
        ),
        ("byte", create_typed_value("byte", json!(-3)), AmqpValue::Byte(-3)),
        (
            "float",
            create_typed_value("float", json!(1.5)),
            AmqpValue::Float(1.5),
        ),
        ("uint", create_typed_value("uint", json!(7)), AmqpValue::Uint(7)),
        (
            "when",
            create_typed_value("timestamp", json!(1_700_000_000_123_i64)),
            AmqpValue::Timestamp(1_700_000_000_123),
        ),
        (
            "uuid",
            create_typed_value("uuid", json!(uuid)),
            AmqpValue::Uuid(uuid.to_owned()),
        ),
        (
            "binary",
            create_typed_value("binary", json!("AP8=")),
            AmqpValue::Binary(vec![0, 255]),
        ),
    ];
    let as_json: Value = cases
        .iter()
        .map(|(name, json, _)| (*name, json.clone()))
        .collect();
    let as_amqp: BTreeMap<_, _> = cases
        .into_iter()
        .map(|(name, _, amqp)| (name.to_owned(), amqp))
        .collect();

    app.send("out", "x")
        .header("Queueside-Properties", &as_json)
        .expect_status(200)
        .await?;
    assert_eq!(context.receive_message("out").await?.properties, as_amqp);

    context
        .publish_message(
            "in",
            ProtonMessage {
                properties: as_amqp,
                ..ProtonMessage::from_text("x")
            },
        )
        .await?;
    assert_eq!(app.receive_and_ack("in").await?.properties(), as_json);
    Ok(())
}

async fn headers_map_to_amqp_fields_and_unknown_headers_are_dropped(context: TestContext) -> Result<()> {
    let app = context.declare_app(APP_SPEC).await?;
    let trace = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01";
    let headers = [
        ("Content-Type", "application/vnd.shop+cbor"),
        ("Queueside-Message-Id", "order-17"),
        ("Queueside-Correlation-Id", "cart-4"),
        ("Queueside-Subject", "OrderPlaced"),
        ("Queueside-Group", "customer-9"),
        ("traceparent", trace),
        ("tracestate", "shop=1"),
    ];
    let send = app
        .send("out", "x")
        .header("Authorization", "Bearer private")
        .header("X-Custom", "1");
    let send = headers
        .iter()
        .fold(send, |send, (name, value)| send.header(name, value));
    assert_eq!(send.expect_json().await?["id"], "order-17");

    let on_broker = context.receive_message("out").await?;
    assert_eq!(on_broker.body, Body::Data(b"x".to_vec()));
    assert_eq!(on_broker.id, Some("order-17".into()));
    assert_eq!(on_broker.correlation_id, Some("cart-4".into()));
    assert_eq!(on_broker.subject.as_deref(), Some("OrderPlaced"));
    assert_eq!(on_broker.group_id.as_deref(), Some("customer-9"));
    let expected = ProtonMessage::default()
        .with_property("traceparent", trace)
        .with_property("tracestate", "shop=1");
    assert_eq!(on_broker.properties, expected.properties);

    context.publish_message("in", on_broker).await?;
    let returned = app.receive_and_ack("in").await?;
    for (name, value) in headers {
        assert_eq!(returned.header(name), Some(value), "{name}");
    }
    assert_eq!(returned.delivery_count(), 1);
    Ok(())
}

async fn control_characters_in_headers_and_properties_are_escaped(context: TestContext) -> Result<()> {
    let app = context.declare_app(APP_SPEC).await?;
    let special_text = "café\r\nInjected: yes";
    let message = ProtonMessage {
        subject: Some(special_text.to_owned()),
        ..ProtonMessage::from_text("x")
    };
    context
        .publish_message("in", message.with_property("note", special_text))
        .await?;
    let received = app.receive_and_ack("in").await?;
    let subject = received.header("queueside-subject").context("no subject")?;
    assert_eq!(subject, r#"%"caf%c3%a9%0d%0aInjected: yes""#);
    assert_eq!(received.properties(), json!({"note": special_text}));
    assert_eq!(received.header("injected"), None);

    app.send("out", "x")
        .header("Queueside-Subject", subject)
        .header("Queueside-Group", "thé")
        .expect_status(200)
        .await?;
    let on_broker = context.receive_message("out").await?;
    assert_eq!(on_broker.subject.as_deref(), Some(special_text));
    assert_eq!(on_broker.group_id.as_deref(), Some("thé"));
    Ok(())
}

async fn non_string_ids_keep_their_type(context: TestContext) -> Result<()> {
    let app = context.declare_app(APP_SPEC).await?;
    let uuid = "0f8fad5b-d9cb-469f-a165-70867728950e";
    for (text, id) in [
        (format!("ID:AMQP_UUID:{uuid}"), AmqpValue::Uuid(uuid.to_owned())),
        ("ID:AMQP_ULONG:42".to_owned(), AmqpValue::Ulong(42)),
        ("ID:AMQP_BINARY:0102".to_owned(), AmqpValue::Binary(vec![1, 2])),
    ] {
        app.send("out", "x")
            .header("Queueside-Correlation-Id", &text)
            .expect_status(200)
            .await?;
        assert_eq!(
            context.receive_message("out").await?.correlation_id.as_ref(),
            Some(&id)
        );
        context
            .publish_message(
                "in",
                ProtonMessage {
                    id: Some(id),
                    ..ProtonMessage::from_text("x")
                },
            )
            .await?;
        assert_eq!(
            app.receive_and_ack("in").await?.header("queueside-message-id"),
            Some(text.as_str())
        );
    }
    Ok(())
}

async fn json_batch_carries_text_json_and_base64_bodies(context: TestContext) -> Result<()> {
    let app = context.declare_app(APP_SPEC).await?;
    let batch = json!([
        {"text": "thé", "id": "a", "subject": "s", "properties": {"N": 1}},
        {"json": {"n": 9_007_199_254_740_993_i64}, "id": "b"},
        {"base64": "AP8=", "contentType": "image/png", "id": "c"},
    ]);
    app.send_batch("out", &batch).expect_status(200).await?;
    let on_broker = context
        .get_client()
        .await?
        .receive_exactly(&context.get_queue_address("out"), 3)
        .await?;
    let actual: Vec<_> = on_broker
        .iter()
        .map(|message| (message.body_bytes(), message.content_type.as_deref()))
        .collect();
    let expected = [
        ("thé".as_bytes(), Some("text/plain; charset=utf-8")),
        (br#"{"n":9007199254740993}"#, Some("application/json")),
        (&[0, 255], Some("image/png")),
    ];
    assert_eq!(actual, expected);

    context
        .get_client()
        .await?
        .send_all(&context.get_queue_address("in"), &on_broker)
        .await?;
    let returned = lease_batch(&app, "in", 3).await?;
    for (index, sent) in batch.as_array().into_iter().flatten().enumerate() {
        for (field, value) in sent.as_object().into_iter().flatten() {
            assert_eq!(&returned[index][field], value, "{field} of item {index}");
        }
    }
    // A received batch can be sent again unchanged.
    assert_eq!(
        collect_field(&app.send_batch("out", &returned).expect_json().await?, "status"),
        ["200"; 3]
    );
    Ok(())
}

async fn messages_are_durable_unless_persistent_is_false(context: TestContext) -> Result<()> {
    let app = context
        .declare_app("send: [{queue: out}, {queue: out, as: transient, persistent: false}]")
        .await?;
    for (name, durable) in [("out", true), ("transient", false)] {
        app.send(name, "x").expect_status(200).await?;
        assert_eq!(context.receive_message("out").await?.durable, durable, "{name}");
    }
    Ok(())
}

async fn reply_to_header_is_resolved_through_endpoint_names(context: TestContext) -> Result<()> {
    let app = context.declare_app(APP_SPEC).await?;
    app.send("out", "request")
        .header("Queueside-Reply-To", "in")
        .expect_status(200)
        .await?;
    let request = context.receive_message("out").await?;
    assert_eq!(
        context
            .get_client()
            .await?
            .send_reply(&request, ProtonMessage::from_text("reply"))
            .await?,
        Outcome::Accepted
    );
    assert_eq!(app.receive_and_ack("in").await?.text(), "reply");

    context.publish_message("in", request).await?;
    assert_eq!(
        app.receive_and_ack("in").await?.header("queueside-reply-to"),
        Some("in")
    );

    let rejected = app
        .send("out", "x")
        .header("Queueside-Reply-To", context.get_queue_address("in").address)
        .await?;
    assert!(matches!(rejected.status, 400 | 404), "{rejected:?}");
    assert_eq!(context.get_depth("out").await?, 0);
    Ok(())
}
