//! Whatever an application receives, it can send on unchanged.

use e2e::fixtures::Body;
use e2e::harness::grpc::proto;
use fastrand::Rng;

use crate::message_forms::*;
use crate::prelude::*;

const APP_SPEC: &str = "send: [{queue: out}], receive: [{queue: in}, {queue: out}]";
const SEED: u64 = 7070;
const MESSAGES_PER_FORM: usize = 8;

pub fn add(suite: &mut Suite) {
    suite.add_for_all_brokers(test_cases![
        generated_messages_are_forwarded_unchanged_in_every_form,
        unlisted_reply_to_is_dropped_only_from_forwarded_message,
    ]);
}

fn choose_text(rng: &mut Rng, choices: &[&str]) -> Option<String> {
    rng.bool().then(|| choices[rng.usize(..choices.len())].to_owned())
}

fn generate_value(rng: &mut Rng) -> AmqpValue {
    match rng.u8(..9) {
        0 => AmqpValue::Null,
        1 => AmqpValue::Int(rng.i32(..)),
        2 => AmqpValue::Long(rng.i64(..)),
        3 => AmqpValue::Double(rng.f64()),
        4 => AmqpValue::Binary(vec![0xff, rng.u8(..)]),
        5 => AmqpValue::List(vec![AmqpValue::Bool(rng.bool()), "é".into()]),
        6 => AmqpValue::Map(vec![("key".into(), AmqpValue::Long(rng.i64(..)))]),
        _ => " \"é\r\n".into(),
    }
}

fn generate_message(rng: &mut Rng, index: usize) -> ProtonMessage {
    let body = match rng.u8(..4) {
        0 => Body::Data(vec![0xff, rng.u8(..)]),
        1 => Body::Value("é".into()),
        2 => Body::Value(AmqpValue::Map(vec![("key".into(), AmqpValue::Int(rng.i32(..)))])),
        _ => Body::Data(b"{}".to_vec()),
    };
    let mut message = ProtonMessage {
        id: Some(AmqpValue::String(format!("m{index}"))),
        correlation_id: rng.bool().then(|| AmqpValue::Ulong(rng.u64(..1 << 60))),
        reply_to: choose_text(rng, &["elsewhere"]),
        subject: choose_text(rng, &["parcel.sent", " é "]),
        content_type: choose_text(rng, &["application/json", "text/plain; charset=iso-8859-1"]),
        content_encoding: choose_text(rng, &["gzip"]),
        group_id: choose_text(rng, &["customer-3"]),
        priority: Some([0, 9, 10, 100][rng.usize(..4)]),
        // Thirty days, which a new message may not have.
        expires_at: rng.bool().then(|| get_epoch_millis() + 30 * 86_400_000),
        ..ProtonMessage::new(body)
    };
    for name in ["region", "Region", "size"] {
        message.properties.insert(name.to_owned(), generate_value(rng));
    }
    // RabbitMQ 4.2 cannot deliver a null annotation.
    let value = generate_value(rng);
    if value != AmqpValue::Null {
        message.annotations.insert("x-tenant".to_owned(), value);
    }
    message
        .annotations
        .insert("x-basic-type".to_owned(), "ParcelSent".into());
    message
}

fn get_epoch_millis() -> i64 {
    std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as i64
}

/// Removes the fields that a forward changes. Brokers reduce the time to live.
fn remove_delivery_fields(mut message: Value) -> Value {
    for field in ["token", "timestamp", "replyTo", "deliveryCount"] {
        message[field] = Value::Null;
    }
    message["ttl"] = json!(message["ttl"].is_string());
    message
}

async fn forward_message(app: &Sidecar, form: &str) -> Result<()> {
    match form {
        "headers" => {
            let received = app.receive_and_ack("in").await?;
            create_forward_request(app, "/v1/send/out", &received)
                .expect_status(200)
                .await?;
        }
        "json" => {
            let batch = json!([receive_json(app, "in").await?]);
            let results = app.send_batch("out", &batch).expect_json().await?;
            assert_eq!(results[0]["status"], 200, "{batch}: {results}");
        }
        _ => {
            let message = Some(receive_grpc(app, "in").await?);
            let destination = "out".to_owned();
            app.connect_grpc()
                .await?
                .send(proto::SendRequest { destination, message })
                .await?;
        }
    }
    Ok(())
}

async fn generated_messages_are_forwarded_unchanged_in_every_form(context: TestContext) -> Result<()> {
    let app = context.declare_app(APP_SPEC).await?;
    let mut rng = Rng::with_seed(SEED);
    for form in ["headers", "json", "grpc"] {
        for index in 0..MESSAGES_PER_FORM {
            let message = generate_message(&mut rng, index);
            context.publish_message("out", message.clone()).await?;
            let original = receive_json(&app, "out").await?;
            assert_eq!(original["type"], "ParcelSent", "{original}");

            context.publish_message("in", message).await?;
            forward_message(&app, form).await?;
            let forwarded = receive_json(&app, "out").await?;
            assert_eq!(forwarded["replyTo"], Value::Null);
            assert_eq!(
                remove_delivery_fields(forwarded),
                remove_delivery_fields(original),
                "{form}"
            );
        }
    }
    Ok(())
}

async fn unlisted_reply_to_is_dropped_only_from_forwarded_message(context: TestContext) -> Result<()> {
    // The handler echoes every header of the request, including its reply-to.
    let handler = Handler::start(|request| {
        let names = [
            "queueside-reply-to",
            "queueside-delivery-count",
            "queueside-timestamp",
        ];
        let echo_header =
            |response: HandlerResponse, name| response.header(name, request.header(name).unwrap_or_default());
        names.into_iter().fold(HandlerResponse::ok(), echo_header)
    })?;
    let spec = json!({
        "send": [{"queue": "out"}, {"queue": "in"}],
        "request": [{"queue": "pricing", "as": "ask"}],
        "receive": [{"queue": "pricing", "push": {"url": handler.url()}}],
    });
    let app = context.declare_app(spec).await?;
    let create_send = |path, reply_to| app.post(path).header("Queueside-Reply-To", reply_to);

    for path in ["/v1/send/out", "/v1/request/ask"] {
        create_send(path, "elsewhere")
            .expect_problem(400, "bad_request")
            .await?;
    }
    for (name, value) in [("Queueside-Delivery-Count", "1"), ("Queueside-User-Id", "alice")] {
        let response = create_send("/v1/send/out", "elsewhere")
            .header(name, value)
            .expect_json()
            .await?;
        assert_eq!(response["dropped"], json!(["replyTo"]));
        assert_eq!(context.receive_message("out").await?.reply_to, None);
    }
    let batch = json!([{"replyTo": "in", "deliveryCount": 1}, {"replyTo": "elsewhere", "deliveryCount": 1}]);
    let results = app.send_batch("out", &batch).expect_json().await?;
    assert_eq!(collect_field(&results, "dropped"), ["null", r#"["replyTo"]"#]);
    assert!(context.receive_message("out").await?.reply_to.is_some());

    let request = create_send("/v1/request/ask", "elsewhere").header("Queueside-Delivery-Count", 1);
    let reply = request.expect_status(200).await?;
    assert_has_fields(
        &collect_headers(&reply),
        &json!({"dropped": "replyTo", "reply-to": null}),
    );

    let message = Some(proto::Message {
        reply_to: "elsewhere".into(),
        delivery_count: 1,
        ..proto::Message::default()
    });
    let destination = "out".to_owned();
    let response = app
        .connect_grpc()
        .await?
        .send(proto::SendRequest { destination, message })
        .await?;
    assert_eq!(response.into_inner().dropped, ["replyTo"]);
    Ok(())
}
