//! The gRPC API: unary calls, and the publish and consume streams.

use e2e::harness::grpc::proto::consume_request::Command;
use e2e::harness::grpc::proto::consume_response::Event;
use e2e::harness::grpc::proto::publish_response::Result as PublishResult;
use e2e::harness::grpc::proto::settle::Action;
use e2e::harness::grpc::proto::{Message, Property, RequestRequest, SendRequest, Settle, property};
use e2e::harness::grpc::{ConsumeStream, PublishStream, create_message};
use tonic::{Code, Status};

use crate::prelude::*;

const CONSUMER_SPEC: &str = "receive: [{queue: orders, retry: {initial: 50ms}}]";

pub fn add(suite: &mut Suite) {
    suite.add_for_all_brokers(test_cases![
        send_and_request_work_over_tcp_and_unix_socket,
        failed_rpc_carries_error_code_and_sent_status,
        health_and_reflection_services_respond,
        publish_returns_one_result_per_message_and_continues_after_rejection,
        lost_connection_nacks_outstanding_publishes_and_stream_continues,
        consume_delivers_no_more_than_its_credit,
        consume_stream_settles_deliveries,
        unsettled_messages_are_redelivered_when_stream_ends,
    ]);
}

fn create_send_request(destination: &str, message: Message) -> SendRequest {
    SendRequest {
        destination: destination.to_owned(),
        message: Some(message),
    }
}

async fn send_and_request_work_over_tcp_and_unix_socket(context: TestContext) -> Result<()> {
    let app = context
        .declare_app("send: [{queue: orders}], request: [{queue: pricing}]")
        .await?;
    for url in [app.url.clone(), format!("unix://{}", app.socket.display())] {
        let mut grpc = grpc::connect(&url).await?;
        let mut order = Message {
            subject: "Placed".to_owned(),
            ..create_message(vec![0, 255])
        };
        let int_value = property::Value::JsonValue(r#"{"type": "int", "value": 5}"#.to_owned());
        for (name, value) in [
            ("Big", property::Value::LongValue(i64::MAX)),
            ("Small", int_value),
        ] {
            order
                .properties
                .insert(name.to_owned(), Property { value: Some(value) });
        }
        let sent = grpc
            .send(create_send_request("orders", order))
            .await?
            .into_inner();
        let arrived = context.receive_message("orders").await?;
        assert!(sent.confirmed);
        assert_eq!(arrived.body_bytes(), &[0, 255][..]);
        assert_eq!(arrived.subject.as_deref(), Some("Placed"));
        assert_eq!(
            arrived.properties.into_values().collect::<Vec<_>>(),
            [AmqpValue::Long(i64::MAX), AmqpValue::Int(5)]
        );
        assert_eq!(arrived.id, Some(AmqpValue::String(sent.id)));

        let request = RequestRequest {
            destination: "pricing".into(),
            message: Some(create_message("tea")),
            timeout_ms: None,
        };
        let (reply, ()) = tokio::try_join!(
            async { Ok(grpc.request(request).await?) },
            echo_requests(&context, 1)
        )?;
        assert_eq!(reply.into_inner().reply.context("no reply")?.body, "tea");
    }
    Ok(())
}

#[track_caller]
fn assert_error_status<T: std::fmt::Debug>(result: Result<T, Status>, expected: (Code, &str, &str)) {
    let status = result.expect_err("expected the RPC to fail");
    let field = |name| {
        status
            .metadata()
            .get(name)
            .and_then(|value| value.to_str().ok())
            .unwrap_or_default()
    };
    assert_eq!(
        (status.code(), field("queueside-code"), field("queueside-sent")),
        expected,
        "{status:?}"
    );
}

async fn failed_rpc_carries_error_code_and_sent_status(context: TestContext) -> Result<()> {
    let app = context
        .declare_app("send: [{queue: orders}], request: [{queue: pricing}]")
        .arg("--max-body", "4Ki")
        .await?;
    let mut grpc = app.connect_grpc().await?;
    assert_error_status(
        grpc.send(create_send_request("ordres", create_message("x")))
            .await,
        (Code::NotFound, "unknown_name", "no"),
    );
    assert_error_status(
        grpc.send(create_send_request("pricing", create_message("x")))
            .await,
        (Code::PermissionDenied, "not_granted", "no"),
    );
    assert_error_status(
        grpc.send(create_send_request("orders", create_message(vec![0; 4097])))
            .await,
        (Code::OutOfRange, "too_large", "no"),
    );
    let invalid_message = Message {
        priority: Some(10),
        ..create_message("x")
    };
    assert_error_status(
        grpc.send(create_send_request("orders", invalid_message)).await,
        (Code::InvalidArgument, "bad_request", "no"),
    );
    let request = RequestRequest {
        destination: "pricing".into(),
        message: Some(create_message("x")),
        timeout_ms: Some(2000),
    };
    assert_error_status(
        grpc.request(request).await,
        (Code::DeadlineExceeded, "timeout", "yes"),
    );

    let consuming = async { ConsumeStream::open(&grpc, "orders", 1).await?.read().await };
    let status = consuming
        .await
        .err()
        .context("Consume succeeded without permission")?
        .downcast::<Status>()?;
    assert_eq!(status.code(), Code::PermissionDenied);
    assert_eq!(context.get_depth("orders").await?, 0);
    Ok(())
}

async fn health_and_reflection_services_respond(context: TestContext) -> Result<()> {
    let api = Api::from_h2c(&context.declare_app("send: [{queue: orders}]").await?.url)?;
    let invoke = |method: &str, message: &[u8]| {
        let frame = [&[0, 0, 0, 0, message.len() as u8], message].concat();
        api.post(method)
            .header("Content-Type", "application/grpc")
            .header("TE", "trailers")
            .body(frame)
            .expect_status(200)
    };
    let serving = [0x08, 1];
    let list_services = [0x3a, 0];
    assert!(
        invoke("/grpc.health.v1.Health/Check", &[])
            .await?
            .body
            .ends_with(&serving)
    );
    let services = invoke(
        "/grpc.reflection.v1.ServerReflection/ServerReflectionInfo",
        &list_services,
    )
    .await?;
    assert_contains_all(services.text(), &["queueside.v1.Messaging"]);
    Ok(())
}

async fn publish_returns_one_result_per_message_and_continues_after_rejection(
    context: TestContext,
) -> Result<()> {
    let spec = "send: [{queue: orders, confirm: false}, {queue: gone}], \
                pool: {publishWindow: 16, acquireTimeout: 30s}";
    let app = context.declare_app(spec).await?;
    context
        .broker
        .delete_queue(&context.get_name_on_broker("gone"))
        .await?;
    let stream = PublishStream::open(&app.connect_grpc().await?).await?;
    for body in create_numbered_bodies(500) {
        if body == "250" {
            stream.publish("unknown_name", "ordres", create_message("x"));
            stream.publish("destination_missing", "gone", create_message("x"));
            stream.publish(
                "bad_request",
                "orders",
                Message {
                    priority: Some(10),
                    ..create_message("x")
                },
            );
        }
        stream.publish(&body, "orders", create_message(body.clone()));
    }
    let mut acked = Vec::new();
    let mut nack_count = 0;
    for result in stream.finish().await? {
        match result.result.context("no result")? {
            PublishResult::Ack(ack) if ack.confirmed => acked.push(result.key),
            PublishResult::Nack(problem) if problem.code == result.key && problem.sent == "no" => {
                nack_count += 1
            }
            unexpected => panic!("{}: {unexpected:?}", result.key),
        }
    }
    assert_eq!(sort_numerically(acked), create_numbered_bodies(500));
    assert_eq!(nack_count, 3);
    assert_eq!(context.drain_queue("orders").await?, create_numbered_bodies(500));
    Ok(())
}

async fn lost_connection_nacks_outstanding_publishes_and_stream_continues(
    context: TestContext,
) -> Result<()> {
    let proxy = context.start_proxy().await?;
    let app = context
        .declare_app("send: [{queue: orders, confirm: false}], pool: {acquireTimeout: 30s}")
        .await?;
    let mut stream = PublishStream::open(&app.connect_grpc().await?).await?;
    stream.publish("before", "orders", create_message("before"));
    stream.read().await?;
    proxy.pause_traffic();
    for key in 0..5 {
        stream.publish(key, "orders", create_message("lost"));
    }
    app.wait_for_metric("publish_in_flight", 5).await?;
    proxy.disconnect_all();
    proxy.clear_faults();
    for _ in 0..5 {
        let result = stream.read().await?.and_then(|response| response.result);
        assert!(
            matches!(&result, Some(PublishResult::Nack(problem)) if problem.sent == "unknown"),
            "{result:?}"
        );
    }
    stream.publish("after", "orders", create_message("after"));
    let remaining = stream.finish().await?;
    assert!(
        matches!(&remaining[..], [last] if matches!(last.result, Some(PublishResult::Ack(_)))),
        "{remaining:?}"
    );
    assert_eq!(
        context.drain_queue("orders").await?.last().map(String::as_str),
        Some("after")
    );
    Ok(())
}

async fn consume_delivers_no_more_than_its_credit(context: TestContext) -> Result<()> {
    let app = context.declare_app(CONSUMER_SPEC).await?;
    context.publish_messages("orders", 0..300).await?;
    let mut stream = ConsumeStream::open(&app.connect_grpc().await?, "orders", 3).await?;
    let mut received = Vec::new();
    for _ in 0..3 {
        received.push(stream.expect_delivery().await?);
    }
    assert!(
        tokio::time::timeout(ms(500), stream.read()).await.is_err(),
        "a message was delivered without credit"
    );
    stream.add_credit(297);
    for _ in 3..300 {
        received.push(stream.expect_delivery().await?);
    }
    let (tokens, messages): (Vec<_>, Vec<_>) = received.into_iter().unzip();
    assert_eq!(
        messages
            .into_iter()
            .map(|message| message.body)
            .collect::<Vec<_>>(),
        create_numbered_bodies(300)
    );

    stream.send_command(Command::Settle(Settle {
        tokens,
        action: Action::Ack.into(),
        ..Settle::default()
    }));
    stream.close();
    assert_eq!(stream.read().await?, None);
    app.stop().await?;
    context.assert_remaining_messages("orders", 0).await?;
    Ok(())
}

async fn consume_stream_settles_deliveries(context: TestContext) -> Result<()> {
    let shop = context.declare_endpoint("shop", "request: [{queue: orders, timeout: 2m}]");
    let (shop, app) = tokio::try_join!(shop, context.declare_app(CONSUMER_SPEC))?;
    let mut stream = ConsumeStream::open(&app.connect_grpc().await?, "orders", 10).await?;
    context.publish_messages("orders", ["twice"]).await?;
    for (count, action) in [(1, Action::Nack), (2, Action::Reject)] {
        let (token, message) = stream.expect_delivery().await?;
        assert_eq!(message.body[..], b"twice"[..]);
        assert_eq!(message.delivery_count, count);
        stream.settle(&token, Action::Extend);
        stream.settle(&token, action);
    }
    context.wait_for_depth("orders.dlq", 1).await?;

    let request = tokio::spawn(shop.send_request("orders", "tea").expect_status(200));
    let (token, _) = stream.expect_delivery().await?;
    let tokens = vec![token.clone()];
    let reply = Some(create_message("450"));
    stream.send_command(Command::Settle(Settle {
        tokens,
        action: Action::Reply.into(),
        reply,
        ..Settle::default()
    }));
    assert_eq!(request.await??.text(), "450");

    app.wait_for_metric("leases", 0).await?;
    stream.settle(&token, Action::Ack);
    let Some(Event::SettleFailure(failure)) = stream.read().await?.and_then(|response| response.event) else {
        panic!("a second ack should fail");
    };
    assert_eq!(failure.token, token);
    assert_eq!(failure.problem.map(|problem| problem.status), Some(410));
    app.stop().await?;
    context.assert_remaining_messages("orders", 0).await?;
    Ok(())
}

async fn unsettled_messages_are_redelivered_when_stream_ends(context: TestContext) -> Result<()> {
    let app = context.declare_app(CONSUMER_SPEC).await?;
    context.publish_messages("orders", 0..5).await?;
    let mut stream = ConsumeStream::open(&app.connect_grpc().await?, "orders", 100).await?;
    for _ in 0..5 {
        stream.expect_delivery().await?;
    }
    drop(stream);
    assert_eq!(
        sort_numerically(collect_field(&lease_batch(&app, "orders", 5).await?, "text")),
        create_numbered_bodies(5)
    );
    Ok(())
}
