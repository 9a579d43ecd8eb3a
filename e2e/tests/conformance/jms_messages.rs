//! Messages are mapped correctly between the sidecar and each broker's own JMS client.

use std::collections::BTreeMap;

use e2e::fixtures::{JmsBody, JmsClient, JmsDestination, JmsMessage, JmsProtocol};

use crate::message_forms::receive_json;
use crate::prelude::*;

pub const JMS_BROKERS: &[BrokerKind] = &[BrokerKind::Artemis, BrokerKind::Classic];

pub fn add(suite: &mut Suite) {
    suite.add_for_brokers(
        JMS_BROKERS,
        test_cases![
            jms_client_and_sidecar_share_queue_and_topic_without_extra_queues,
            text_maps_to_text_message_and_other_content_to_bytes_message,
            map_and_stream_messages_become_json_and_object_message_stays_bytes,
            jms_headers_and_typed_properties_map_in_both_directions,
            jms_timestamp_and_group_sequence_map_in_both_directions,
            jms_consumer_receives_only_committed_messages,
        ],
    );
}

pub fn get_jms_queue(context: &TestContext, name: &str) -> JmsDestination {
    JmsDestination::Queue(context.get_name_on_broker(name))
}

/// Connects with each JMS protocol of the broker. Artemis supports OpenWire in addition to Core.
async fn connect_jms_clients(context: &TestContext) -> Result<Vec<JmsClient>> {
    let broker = &context.broker;
    let mut clients = vec![broker.connect_jms_client().await?];
    if context.broker_kind() == BrokerKind::Artemis {
        clients.push(
            JmsClient::connect(
                JmsProtocol::OpenWire,
                &broker.jms_url(),
                &broker.admin_credentials(),
            )
            .await?,
        );
    }
    Ok(clients)
}

async fn list_namespace_queues(context: &TestContext) -> Result<Vec<String>> {
    let mut names = context.broker.list_queue_names().await?;
    names.retain(|name| name.contains(&context.namespace));
    Ok(sort_numerically(names))
}

async fn jms_client_and_sidecar_share_queue_and_topic_without_extra_queues(
    context: TestContext,
) -> Result<()> {
    let spec = "send: [{queue: out}, {topic: news}], receive: [{queue: in}, {topic: news}]";
    let app = context.declare_app(spec);
    let other_app = context.declare_endpoint("other", "receive: [{topic: news}]");
    let app = app.await?;
    let other_app = other_app.await?;
    let initial_queues = list_namespace_queues(&context).await?;
    let java = context.broker.connect_jms_client().await?;

    app.send("out", "to java")
        .header("content-type", "text/plain")
        .expect_status(200)
        .await?;
    assert_eq!(
        java.receive(&get_jms_queue(&context, "out")).await?.body,
        JmsBody::Text("to java".into())
    );
    java.send(
        &get_jms_queue(&context, "in"),
        &JmsMessage::from_text("from java"),
    )
    .await?;
    assert_eq!(app.receive_and_ack("in").await?.text(), "from java");

    let prefix = if context.broker_kind() == BrokerKind::Classic {
        "VirtualTopic."
    } else {
        ""
    };
    let news = JmsDestination::Topic(format!("{prefix}{}", context.get_name_on_broker("news")));
    java.send(&news, &JmsMessage::from_text("by java")).await?;
    app.send("news", "by sidecar").expect_status(200).await?;
    for subscriber in [&app, &other_app] {
        assert_eq!(subscriber.receive_and_ack("news").await?.text(), "by java");
        assert_eq!(subscriber.receive_and_ack("news").await?.text(), "by sidecar");
        subscriber.expect_no_message("news").await?;
    }
    assert_eq!(list_namespace_queues(&context).await?, initial_queues);
    Ok(())
}

async fn text_maps_to_text_message_and_other_content_to_bytes_message(context: TestContext) -> Result<()> {
    let app = context
        .declare_app("send: [{queue: out}], receive: [{queue: in}]")
        .await?;
    let text = "Grüße, 世界 🌍";
    let binary = vec![0x00, 0x53, 0x77, 0xff];
    for java in connect_jms_clients(&context).await? {
        for (content_type, body, expected) in [
            (
                "text/plain; charset=utf-8",
                text.as_bytes(),
                JmsBody::Text(text.into()),
            ),
            (
                "application/json",
                br#"{"a":1}"#,
                JmsBody::Text(r#"{"a":1}"#.into()),
            ),
            ("application/xml", b"<a/>", JmsBody::Text("<a/>".into())),
            (
                "application/octet-stream",
                &binary,
                JmsBody::Bytes(binary.clone()),
            ),
            ("text/plain", &binary, JmsBody::Bytes(binary.clone())),
        ] {
            app.send("out", body.to_vec())
                .header("content-type", content_type)
                .expect_status(200)
                .await?;
            assert_eq!(
                java.receive(&get_jms_queue(&context, "out")).await?.body,
                expected,
                "{content_type}"
            );
        }

        java.send(&get_jms_queue(&context, "in"), &JmsMessage::from_text(text))
            .await?;
        let received = app.receive_and_ack("in").await?;
        assert_eq!(received.text(), text);
        assert_eq!(received.header("content-type"), Some("text/plain; charset=utf-8"));
        java.send(
            &get_jms_queue(&context, "in"),
            &JmsMessage::new(JmsBody::Bytes(binary.clone())),
        )
        .await?;
        assert_eq!(app.receive_and_ack("in").await?.body, binary);
    }
    Ok(())
}

async fn map_and_stream_messages_become_json_and_object_message_stays_bytes(
    context: TestContext,
) -> Result<()> {
    let app = context.declare_app("receive: [{queue: in}]").await?;
    let java = context.broker.connect_jms_client().await?;
    let send_and_receive = async |body| {
        java.send(&get_jms_queue(&context, "in"), &JmsMessage::new(body))
            .await?;
        app.receive_and_ack("in").await
    };

    let entries = [
        ("sku".to_owned(), "é".into()),
        ("count".to_owned(), AmqpValue::Int(3)),
    ];
    let map = send_and_receive(JmsBody::Map(entries.into())).await?;
    assert_eq!(map.header("content-type"), Some("application/json"));
    assert_eq!(
        map.json(),
        json!({"sku": "é", "count": {"type": "int", "value": 3}})
    );

    let stream = send_and_receive(JmsBody::Stream(vec![
        AmqpValue::Long(7),
        AmqpValue::Bool(true),
        "x".into(),
    ]))
    .await?;
    assert_eq!(stream.json(), json!([7, true, "x"]));

    let object = send_and_receive(JmsBody::Object("hi".into())).await?;
    assert_eq!(
        object.header("content-type"),
        Some("application/x-java-serialized-object")
    );
    // Classic's client ends the stream with a reset marker.
    assert!(
        object.body.starts_with(b"\xac\xed\x00\x05t\x00\x02hi"),
        "{object:?}"
    );

    assert_eq!(send_and_receive(JmsBody::None).await?.body, "");
    Ok(())
}

async fn jms_headers_and_typed_properties_map_in_both_directions(context: TestContext) -> Result<()> {
    let app = context
        .declare_app("send: [{queue: out}, {queue: replies}], receive: [{queue: in}]")
        .await?;
    let java = context.broker.connect_jms_client().await?;
    let json_properties = json!({
        "Region": "EU", "urgent": true, "total": 5, "rate": 1.5,
        "count": {"type": "int", "value": 3}, "flags": {"type": "byte", "value": -1},
    });
    let jms_properties: BTreeMap<String, AmqpValue> = [
        ("Region", "EU".into()),
        ("urgent", AmqpValue::Bool(true)),
        ("total", AmqpValue::Long(5)),
        ("rate", AmqpValue::Double(1.5)),
        ("count", AmqpValue::Int(3)),
        ("flags", AmqpValue::Byte(-1)),
    ]
    .map(|(name, value)| (name.to_owned(), value))
    .into();

    let send = app
        .send("out", "x")
        .header("queueside-properties", &json_properties)
        .header("queueside-group", "g1");
    let send = send
        .header("queueside-correlation-id", "order-17")
        .header("queueside-subject", "Placed");
    let send = send
        .header("queueside-reply-to", "replies")
        .header("queueside-priority", 7);
    send.header("queueside-ttl", "1h").expect_status(200).await?;
    let actual = java.receive(&get_jms_queue(&context, "out")).await?;
    assert_eq!(actual.correlation_id.as_deref(), Some("order-17"));
    assert_eq!(actual.jms_type.as_deref(), Some("Placed"));
    assert_eq!(actual.reply_to, Some(get_jms_queue(&context, "replies")));
    assert_eq!(actual.priority, 7);
    assert!(actual.persistent);
    assert!(actual.expires_at > 0);
    assert_eq!(actual.properties.get("JMSXGroupID"), Some(&"g1".into()));
    for (name, value) in &jms_properties {
        assert_eq!(actual.properties.get(name), Some(value), "{name}");
    }

    let message = JmsMessage {
        properties: jms_properties,
        body: JmsBody::Text("x".into()),
        ..actual
    };
    let id = java.send(&get_jms_queue(&context, "in"), &message).await?;
    let received = app.receive_and_ack("in").await?;
    assert_eq!(received.header("queueside-message-id"), Some(id.as_str()));
    assert_eq!(received.header("queueside-correlation-id"), Some("order-17"));
    assert_eq!(received.header("queueside-subject"), Some("Placed"));
    assert_eq!(received.header("queueside-reply-to"), Some("replies"));
    assert_eq!(received.properties(), json_properties);
    Ok(())
}

async fn jms_timestamp_and_group_sequence_map_in_both_directions(context: TestContext) -> Result<()> {
    let app = context
        .declare_app("send: [{queue: out}], receive: [{queue: in}]")
        .await?;
    let mut message = JmsMessage::from_text("x");
    message.properties.insert("JMSXGroupID".into(), "g1".into());
    message
        .properties
        .insert("JMSXGroupSeq".into(), AmqpValue::Int(3));
    for java in connect_jms_clients(&context).await? {
        let start = std::time::SystemTime::now() - secs(1);
        java.send(&get_jms_queue(&context, "in"), &message).await?;
        let received = receive_json(&app, "in").await?;
        let timestamp = humantime::parse_rfc3339(received["timestamp"].as_str().context("no timestamp")?)?;
        assert!((start..=std::time::SystemTime::now()).contains(&timestamp));
        assert_eq!(received["group"], "g1");
        assert_eq!(
            received["properties"]["JMSXGroupSeq"],
            json!({"type": "int", "value": 3})
        );

        app.send_batch("out", &json!([received]))
            .expect_status(200)
            .await?;
        let forwarded = context
            .broker
            .connect_jms_client()
            .await?
            .receive(&get_jms_queue(&context, "out"))
            .await?;
        assert_eq!(forwarded.properties.get("JMSXGroupSeq"), Some(&AmqpValue::Int(3)));
    }
    Ok(())
}

async fn jms_consumer_receives_only_committed_messages(context: TestContext) -> Result<()> {
    let app = context.declare_app("send: [{queue: out}]").await?;
    let java = context.broker.connect_jms_client().await?;
    let out = get_jms_queue(&context, "out");
    let connection = app
        .create_resource("/v1/brokers/main/connections", json!({}))
        .await?;
    let session = app
        .create_resource(&format!("{connection}/sessions"), json!({"transacted": true}))
        .await?;
    let producer = app
        .create_resource(&format!("{session}/producers"), json!({"destination": "out"}))
        .await?;
    for (text, action) in [("dropped", "rollback"), ("kept", "commit")] {
        let sent = app
            .post(&format!("{producer}/send"))
            .header("content-type", "text/plain")
            .body(text)
            .await?;
        assert!(sent.status < 300, "{sent:?}");
        assert_eq!(java.try_receive(&out, None, ms(300)).await?, None);
        let response = app.post(&format!("{session}/{action}")).await?;
        assert!(response.status < 300, "{response:?}");
    }
    assert_eq!(java.receive(&out).await?.body, JmsBody::Text("kept".into()));
    context.assert_remaining_messages("out", 0).await?;
    Ok(())
}
