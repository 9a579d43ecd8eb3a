//! `Queueside-Session` and other call options take effect or are rejected, over gRPC and HTTP. None is ignored.

use e2e::harness::grpc::proto::consume_request::Command;
use e2e::harness::grpc::proto::consume_response::Event;
use e2e::harness::grpc::proto::publish_response::Result as PublishResult;
use e2e::harness::grpc::proto::settle::Action;
use e2e::harness::grpc::proto::{ConsumeRequest, RequestRequest, SendRequest, Settle};
use e2e::harness::grpc::{ConsumeStream, GrpcClient, PublishStream, create_message, create_request};
use tonic::{Code, Status};

use crate::prelude::*;
use crate::sessions::Session;

const APP_SPEC: &str = "send: [{queue: left}], request: [{queue: pricing}], receive: [{queue: orders}]";
const SESSION_METADATA: &[(&str, &str)] = &[("queueside-session", "k3f9x2")];

pub fn add(suite: &mut Suite) {
    suite.add_for_brokers(
        &[BrokerKind::Artemis, BrokerKind::Classic],
        test_cases![publish_stream_with_session_metadata_joins_handler_transaction],
    );
    // These are rejected before they reach the broker, so one broker type covers them.
    suite.add_for_brokers(
        &[BrokerKind::Artemis],
        test_cases![
            grpc_request_and_consume_with_session_metadata_are_rejected,
            grpc_metadata_that_would_be_ignored_is_rejected,
            grpc_settle_field_that_does_not_match_action_is_rejected,
            http_settlement_and_producer_send_with_session_header_are_rejected,
        ],
    );
}

/// Publishes one message to `left` with the session `token`, and returns its result.
async fn publish_in_session(grpc: &GrpcClient, token: &str, body: String) -> Result<PublishResult> {
    let stream = PublishStream::open_with_metadata(grpc, &[("queueside-session", token)]).await?;
    stream.publish(0, "left", create_message(body));
    stream.finish().await?.remove(0).result.context("no result")
}

async fn publish_stream_with_session_metadata_joins_handler_transaction(context: TestContext) -> Result<()> {
    let gates = [Gate::default(), Gate::default()];
    let handler_gates = gates.clone();
    let handler = Handler::start(move |request| match request.index {
        0 => HandlerResponse::from_status(500).with_gate(&handler_gates[0]),
        _ => HandlerResponse::ok().with_gate(&handler_gates[1]),
    })?;
    let mut spec = create_push_spec(&handler, "transacted: true, timeout: 2m");
    spec["send"] = json!([{"queue": "left"}]);
    let app = context.declare_app(spec).await?;
    let grpc = app.connect_grpc().await?;
    context.publish_messages("orders", ["order-17"]).await?;

    let mut token = String::new();
    for (index, gate) in gates.iter().enumerate() {
        let pushed = handler.wait_for_requests(index + 1).await?.remove(index);
        token = pushed
            .header("queueside-session")
            .context("no session")?
            .to_owned();
        let result = publish_in_session(&grpc, &token, format!("attempt {index}")).await?;
        assert!(matches!(result, PublishResult::Ack(_)), "{result:?}");
        assert_eq!(
            context.get_depth("left").await?,
            0,
            "a message is visible before the commit"
        );
        gate.open();
    }
    context.wait_for_depth("left", 1).await?;

    let PublishResult::Nack(problem) = publish_in_session(&grpc, &token, "late".to_owned()).await? else {
        anyhow::bail!("a publish after the handler returned was acked");
    };
    assert_eq!((problem.code.as_str(), problem.sent.as_str()), ("gone", "no"));
    assert_eq!(context.drain_queue("left").await?, ["attempt 1"]);
    Ok(())
}

#[track_caller]
fn assert_invalid_argument<T: std::fmt::Debug>(result: Result<T, Status>, expected_name: &str) {
    let status = result.expect_err("expected the RPC to fail");
    assert_eq!(status.code(), Code::InvalidArgument, "{status:?}");
    assert_contains_all(status.message(), &[expected_name]);
}

fn create_pricing_request() -> RequestRequest {
    RequestRequest {
        destination: "pricing".to_owned(),
        message: Some(create_message("tea")),
        timeout_ms: Some(500),
    }
}

async fn grpc_request_and_consume_with_session_metadata_are_rejected(context: TestContext) -> Result<()> {
    let app = context.declare_app(APP_SPEC).await?;
    let mut grpc = app.connect_grpc().await?;

    let request = create_request(create_pricing_request(), SESSION_METADATA)?;
    assert_invalid_argument(grpc.request(request).await, "Queueside-Session");
    assert_eq!(context.get_depth("pricing").await?, 0);

    let commands = futures::stream::pending::<ConsumeRequest>();
    assert_invalid_argument(
        grpc.consume(create_request(commands, SESSION_METADATA)?).await,
        "Queueside-Session",
    );
    Ok(())
}

async fn grpc_metadata_that_would_be_ignored_is_rejected(context: TestContext) -> Result<()> {
    let app = context.declare_app(APP_SPEC).await?;
    let mut grpc = app.connect_grpc().await?;
    let cases: [(&[(&str, &str)], &str); 4] = [
        (&[("idempotency-key", "order-17")], "Idempotency-Key"),
        (&[("queueside-ttl", "5s")], "Queueside-TTL"),
        (&[("queueside-sesion", "k3f9x2")], "Queueside-Sesion"),
        (
            &[("queueside-session", "first"), ("queueside-session", "second")],
            "Queueside-Session",
        ),
    ];
    for (metadata, expected_name) in cases {
        let send = SendRequest {
            destination: "left".to_owned(),
            message: Some(create_message("x")),
        };
        assert_invalid_argument(grpc.send(create_request(send, metadata)?).await, expected_name);
        let request = create_request(create_pricing_request(), metadata)?;
        assert_invalid_argument(grpc.request(request).await, expected_name);
        let publish = create_request(futures::stream::empty(), metadata)?;
        assert_invalid_argument(grpc.publish(publish).await, expected_name);
    }
    assert_eq!(context.get_depth("left").await?, 0);
    assert_eq!(context.get_depth("pricing").await?, 0);
    Ok(())
}

async fn grpc_settle_field_that_does_not_match_action_is_rejected(context: TestContext) -> Result<()> {
    let app = context.declare_app(APP_SPEC).await?;
    context.publish_messages("orders", ["order-17"]).await?;
    let mut stream = ConsumeStream::open(&app.connect_grpc().await?, "orders", 1).await?;
    let (token, _) = stream.expect_delivery().await?;
    let ack = Settle {
        tokens: vec![token],
        action: Action::Ack.into(),
        ..Settle::default()
    };
    let cases = [
        (
            Settle {
                reply: Some(create_message("done")),
                ..ack.clone()
            },
            "reply",
        ),
        (
            Settle {
                delay_ms: Some(1000),
                ..ack
            },
            "delay_ms",
        ),
    ];
    // Sending both first makes a sidecar that accepts the first report `gone` for the second.
    for (settle, _) in &cases {
        stream.send_command(Command::Settle(settle.clone()));
    }
    for (_, expected_field) in cases {
        let event = stream.read().await?.and_then(|response| response.event);
        let Some(Event::SettleFailure(failure)) = event else {
            anyhow::bail!("expected a settle failure, got {event:?}");
        };
        let problem = failure.problem.context("no problem")?;
        assert_eq!(problem.code, "bad_request");
        assert_contains_all(problem.detail, &[expected_field]);
    }
    app.kill().await?;
    context.assert_remaining_messages("orders", 1).await?;
    Ok(())
}

async fn http_settlement_and_producer_send_with_session_header_are_rejected(
    context: TestContext,
) -> Result<()> {
    let app = context.declare_app(APP_SPEC).await?;
    context.publish_messages("orders", ["order-17"]).await?;
    let leased = app.lease_message("orders").await?;
    let session = Session::open(&app, "").await?;
    let producer = session.create_child("producers", "left").await?;
    let requests = [
        session.send(&producer, "x"),
        app.settle(leased.token(), "ack"),
        app.settle(leased.token(), "reject"),
        app.settle(leased.token(), "reply"),
        app.post("/v1/deliveries/ack").json(&json!([leased.token()])),
        app.post("/v1/receive/orders").query("ack", leased.token()),
    ];
    for request in requests {
        let problem = request
            .header("Queueside-Session", "k3f9x2")
            .expect_problem(400, "bad_request")
            .await?;
        assert_contains_all(&problem["detail"], &["Queueside-Session"]);
    }
    app.kill().await?;
    context.assert_remaining_messages("orders", 1).await?;
    assert_eq!(context.get_depth("left").await?, 0);
    Ok(())
}
