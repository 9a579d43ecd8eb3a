//! Messages keep their meaning between the sidecar and RabbitMQ's AMQP 0-9-1 clients, pika and Spring AMQP.

use e2e::fixtures::{JavaProgram, PikaClient, PikaMessage, run_command};
use e2e::harness::grpc::{create_message, proto};

use crate::message_forms::*;
use crate::prelude::*;

const TIMESTAMP: &str = "2023-11-14T22:13:20.000Z";

pub fn add(suite: &mut Suite) {
    suite.add_for_brokers(
        &[BrokerKind::RabbitMq],
        test_cases![
            spring_amqp_exchanges_compressed_json_in_both_directions,
            routing_key_is_subject_only_through_subject_or_direct_topic,
            pika_fields_arrive_as_headers_json_grpc_and_push,
            messages_with_one_app_id_are_pushed_concurrently,
            group_of_sidecar_or_amqp_1_0_client_stays_group,
            pika_receives_type_app_id_and_headers_from_every_form,
            broker_headers_are_hidden_on_receipt_and_refused_on_send,
            dead_letters_keep_pika_fields_and_routing_key,
            pika_message_with_unusual_values_is_forwarded,
        ],
    );
}

fn create_pika_message() -> PikaMessage {
    PikaMessage {
        message_type: Some("ParcelSent".into()),
        app_id: Some("depot".into()),
        user_id: Some("admin".into()),
        timestamp: Some(1_700_000_000),
        headers: Some(json!({"x-tenant": "acme", "x-unset": null, "region": "EU"})),
        ..PikaMessage::from_text("parcel")
    }
}

#[track_caller]
fn assert_pika_headers(message: &ApiResponse) {
    let expected = json!({
        "subject": "parcel.sent", "type": "ParcelSent", "app-id": "depot", "user-id": "admin", "timestamp": TIMESTAMP,
        "group": null, "properties": {"x-tenant": "acme", "x-unset": null, "region": "EU"},
    });
    assert_has_fields(&collect_headers(message), &expected);
}

async fn publish_with_pika(context: &TestContext, topic: &str, message: &PikaMessage) -> Result<()> {
    let pika = PikaClient::connect(&context.broker).await?;
    pika.send(&context.get_name_on_broker(topic), "parcel.sent", message)
        .await
}

async fn routing_key_is_subject_only_through_subject_or_direct_topic(context: TestContext) -> Result<()> {
    let topics = [
        ("by-pattern", "Subject", Some("parcel.sent")),
        ("by-key", "Direct", Some("parcel.sent")),
        ("to-all", "Fanout", None),
        ("by-property", "Properties", None),
    ];
    for (topic, routing, _) in topics {
        context.declare_topic(topic, json!({"routing": routing}));
    }
    context.declare_queue(
        "bound",
        "bindings: [{topic: by-pattern, subjects: ['parcel.*']}, {topic: by-key, subjects: [parcel.sent]},
            {topic: to-all}, {topic: by-property}]",
    );
    let spec = "send: [{queue: bound}], receive: [{queue: bound}, {topic: to-all}, {topic: by-property},
        {topic: by-pattern, subscription: {subjects: ['parcel.*']}},
        {topic: by-key, subscription: {subjects: [parcel.sent]}}]";
    let app = context.declare_app(spec).await?;
    for (topic, _, expected) in topics {
        publish_with_pika(&context, topic, &PikaMessage::from_text("parcel")).await?;
        for source in [topic, "bound"] {
            let received = app.receive_and_ack(source).await?;
            assert_eq!(
                received.header("queueside-subject"),
                expected,
                "{topic} to {source}"
            );
        }
    }

    let pika = PikaClient::connect(&context.broker).await?;
    pika.send(
        "",
        &context.get_name_on_broker("bound"),
        &PikaMessage::from_text("direct"),
    )
    .await?;
    app.send("bound", "direct").expect_status(200).await?;
    for _ in 0..2 {
        assert_eq!(
            app.receive_and_ack("bound").await?.header("queueside-subject"),
            None
        );
    }
    Ok(())
}

async fn pika_fields_arrive_as_headers_json_grpc_and_push(context: TestContext) -> Result<()> {
    let handler = Handler::start(|_| HandlerResponse::ok())?;
    context.declare_topic("events", "routing: Subject");
    let entries = ["headers", "json", "grpc", "push"].map(|name| {
        let mut entry = json!({"topic": "events", "as": name, "subscription": {"name": name}});
        if name == "push" {
            entry["push"] = json!({"url": handler.url()});
        }
        entry
    });
    let app = context.declare_app(json!({"receive": entries})).await?;
    publish_with_pika(&context, "events", &create_pika_message()).await?;

    assert_pika_headers(&app.receive_and_ack("headers").await?);
    assert_pika_headers(&handler.wait_for_requests(1).await?[0]);
    let expected = json!({
        "subject": "parcel.sent", "type": "ParcelSent", "appId": "depot", "userId": "admin", "timestamp": TIMESTAMP,
        "group": null, "properties": {"x-tenant": "acme", "x-unset": null, "region": "EU"},
    });
    assert_has_fields(&receive_json(&app, "json").await?, &expected);
    let message = receive_grpc(&app, "grpc").await?;
    assert_eq!(
        [
            message.subject,
            message.r#type,
            message.app_id,
            message.user_id,
            message.timestamp,
            message.group
        ],
        ["parcel.sent", "ParcelSent", "depot", "admin", TIMESTAMP, ""]
    );
    let tenant = proto::property::Value::StringValue("acme".into());
    assert_eq!(message.properties["x-tenant"].value, Some(tenant));
    Ok(())
}

async fn messages_with_one_app_id_are_pushed_concurrently(context: TestContext) -> Result<()> {
    let (handler, gate) = Handler::start_gated_echo()?;
    let spec = create_push_spec(&handler, "concurrency: {min: 8, max: 8}, timeout: 5m");
    let _app = context.declare_app(spec).await?;
    let pika = PikaClient::connect(&context.broker).await?;
    for _ in 0..8 {
        pika.send("", &context.get_name_on_broker("orders"), &create_pika_message())
            .await?;
    }
    for request in handler.wait_for_requests(8).await? {
        assert_has_fields(
            &collect_headers(&request),
            &json!({"app-id": "depot", "group": null}),
        );
    }
    assert_eq!(handler.get_peak_concurrency(), 8);
    gate.open();
    Ok(())
}

async fn group_of_sidecar_or_amqp_1_0_client_stays_group(context: TestContext) -> Result<()> {
    let app = context
        .declare_app("send: [{queue: in}, {queue: out}], receive: [{queue: in}]")
        .await?;
    let message = ProtonMessage {
        group_id: Some("customer-3".into()),
        ..ProtonMessage::from_data("order")
    };
    context.publish_message("in", message).await?;
    assert_has_fields(
        &receive_json(&app, "in").await?,
        &json!({"group": "customer-3", "appId": null}),
    );

    let pika = PikaClient::connect(&context.broker).await?;
    let cases = [
        (json!({"group": "customer-3", "appId": null}), "customer-3"),
        (json!({"group": null, "appId": "depot"}), "depot"),
        (json!({"group": "customer-3", "appId": "depot"}), "customer-3"),
    ];
    for (fields, expected_app_id) in cases {
        for destination in ["in", "out"] {
            app.send_batch(destination, &json!([fields]))
                .expect_status(200)
                .await?;
        }
        assert_has_fields(&receive_json(&app, "in").await?, &fields);
        let received = pika.receive(&context.get_name_on_broker("out")).await?;
        assert_eq!(received.app_id.as_deref(), Some(expected_app_id));
    }
    Ok(())
}

async fn pika_receives_type_app_id_and_headers_from_every_form(context: TestContext) -> Result<()> {
    let app = context.declare_app("send: [{queue: out}]").await?;
    let properties = json!({"x-tenant": "acme"});
    app.send("out", "parcel")
        .header("Queueside-Type", "ParcelSent")
        .header("Queueside-App-Id", "depot")
        .header("Queueside-User-Id", "someone-else")
        .header("Queueside-Timestamp", TIMESTAMP)
        .header("Queueside-Properties", &properties)
        .expect_status(200)
        .await?;
    let item = json!({"text": "parcel", "type": "ParcelSent", "appId": "depot", "properties": properties});
    app.send_batch("out", &json!([item])).expect_status(200).await?;
    let tenant = Some(proto::property::Value::StringValue("acme".into()));
    let message = Some(proto::Message {
        r#type: "ParcelSent".into(),
        app_id: "depot".into(),
        properties: [("x-tenant".into(), proto::Property { value: tenant })].into(),
        ..create_message("parcel")
    });
    let destination = "out".to_owned();
    app.connect_grpc()
        .await?
        .send(proto::SendRequest { destination, message })
        .await?;

    let pika = PikaClient::connect(&context.broker).await?;
    for _ in 0..3 {
        let received = pika.receive(&context.get_name_on_broker("out")).await?;
        assert_eq!(received.message_type.as_deref(), Some("ParcelSent"));
        assert_eq!(received.app_id.as_deref(), Some("depot"));
        let mut headers = received.headers.clone().unwrap_or_default();
        // The broker adds this header to a message that pika prefetched and returned.
        headers
            .as_object_mut()
            .context("no headers")?
            .remove("x-delivery-count");
        assert_eq!(headers, properties);
        assert_eq!(received.user_id, None);
        assert!(received.timestamp > Some(1_700_000_000), "{received:?}");
    }
    Ok(())
}

async fn broker_headers_are_hidden_on_receipt_and_refused_on_send(context: TestContext) -> Result<()> {
    let app = context
        .declare_app("send: [{queue: in}], receive: [{queue: in}]")
        .await?;
    let names = [
        "x-qs-partition",
        "x-cc",
        "x-death",
        "x-first-death-queue",
        "x-opt-queueside-user-id",
        "_AMQ_VALIDATED_USER",
    ];
    let mut headers: Value = names.iter().map(|name| (*name, "forged")).collect();
    headers["CC"] = json!(["no-such-queue"]);
    headers["queueside_dead_letter_reason"] = json!("rejected");
    headers["x-opt-tenant"] = json!("acme");
    let message = PikaMessage {
        headers: Some(headers),
        ..PikaMessage::from_text("parcel")
    };
    let pika = PikaClient::connect(&context.broker).await?;
    pika.send("", &context.get_name_on_broker("in"), &message).await?;
    let expected = json!({"properties": {"x-opt-tenant": "acme"}, "userId": null});
    assert_has_fields(&receive_json(&app, "in").await?, &expected);

    for name in names {
        let send = app
            .send("in", "parcel")
            .header("Queueside-Delivery-Count", 1)
            .header("Queueside-Properties", json!({name: "forged"}));
        assert_contains_all(
            send.expect_problem(400, "bad_request").await?,
            &[name, "reserved"],
        );
    }
    Ok(())
}

/// The broker moves the dead letters of a Shared subscription, and the sidecar copies those of a PerPod one.
async fn dead_letters_keep_pika_fields_and_routing_key(context: TestContext) -> Result<()> {
    context.declare_topic("events", "routing: Subject");
    let spec =
        "receive: [{topic: events, as: shared}, {topic: events, subscription: {mode: PerPod}, as: local},
        {topic: events, deadLetters: true, as: failed}]";
    let app = context.declare_app(spec).await?;
    publish_with_pika(&context, "events", &create_pika_message()).await?;
    for source in ["shared", "local"] {
        let delivery = app.lease_message(source).await?;
        app.settle(delivery.token(), "reject").expect_status(204).await?;
        let dead_letter = app.receive_and_ack("failed").await?;
        assert_contains_all(dead_letter.dead_letter_reason(), &["rejected"]);
        assert_pika_headers(&dead_letter);
    }
    Ok(())
}

async fn pika_message_with_unusual_values_is_forwarded(context: TestContext) -> Result<()> {
    let app = context
        .declare_app("send: [{queue: out}], receive: [{queue: in}]")
        .await?;
    let headers = json!({"x-route": {"hops": ["a", true, null]}, "note": "n".repeat(5000), "traceparent": 7, "": "empty"});
    let message = PikaMessage {
        priority: Some(10),
        expiration: Some("3000000000".into()),
        content_type: Some("text/plain; name=é".into()),
        reply_to: Some("amq.gen-elsewhere".into()),
        headers: Some(headers.clone()),
        ..create_pika_message()
    };
    let pika = PikaClient::connect(&context.broker).await?;
    pika.send("", &context.get_name_on_broker("in"), &message).await?;
    let received = app.receive_and_ack("in").await?;
    assert_eq!(received.properties()["x-route"]["json"], headers["x-route"]);
    assert_eq!(received.properties()["note"], headers["note"]);

    let response = create_forward_request(&app, "/v1/send/out", &received)
        .expect_json()
        .await?;
    assert_eq!(response["dropped"], json!(["replyTo"]));
    let forwarded = pika.receive(&context.get_name_on_broker("out")).await?;
    let expected = PikaMessage {
        message_id: response["id"].as_str().map(str::to_owned),
        timestamp: forwarded.timestamp,
        reply_to: None,
        user_id: None,
        ..message
    };
    assert_eq!(forwarded, expected);
    Ok(())
}

async fn spring_amqp_exchanges_compressed_json_in_both_directions(context: TestContext) -> Result<()> {
    let program = JavaProgram::build("e2e/java/spring-amqp", &[]).await?;
    let handler = start_gzip_handler()?;
    context.declare_topic("events", "routing: Subject");
    let pricing = json!({"queue": "pricing", "push": {"url": handler.url()}, "reply": {"to": "Temporary"}});
    let spec = json!({"send": [{"queue": "out"}], "receive": [{"topic": "events"}, pricing]});
    let app = context.declare_app(spec).await?;

    let admin = context.broker.admin_credentials();
    let mut java = program.create_fast_start_command();
    java.args(["SpringAmqpClient", &context.broker.amqp_addr().port().to_string()]);
    java.args([admin.username, admin.password.0]);
    java.args(["events", "out", "pricing"].map(|name| context.get_name_on_broker(name)));
    let forward = async {
        let received = app.receive_and_ack("events").await?;
        create_forward_request(&app, "/v1/send/out", &received)
            .expect_status(200)
            .await?;
        Ok(received)
    };
    let (output, received) = tokio::try_join!(run_command(&mut java, ""), forward)?;

    let expected = json!({
        "subject": "parcel.sent", "type": "ParcelSent", "app-id": "depot", "user-id": "admin", "timestamp": TIMESTAMP,
        "content-type": "application/json", "content-encoding": "gzip, UTF-8", "group": null,
    });
    assert_has_fields(&collect_headers(&received), &expected);
    let headers = json!({"__TypeId__": "SpringAmqpClient$Parcel", "x-tenant": "acme"});
    assert_has_fields(&received.properties(), &headers);
    assert_eq!(
        received.properties()["x-tags"]["json"],
        json!(["fragile", "heavy"])
    );

    let report: Value = output.parse()?;
    let expected = json!({"parcelId": "p-1", "type": "ParcelSent", "appId": "depot", "reply": {"id": "p-2"}});
    assert_has_fields(&report, &expected);
    assert_has_fields(&report["headers"], &headers);
    assert_eq!(report["headers"]["x-tags"], json!(["fragile", "heavy"]));
    Ok(())
}
