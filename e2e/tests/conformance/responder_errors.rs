//! A dead-lettered request fails its caller with 424, and no other kind of requester gets an error as a reply.

use e2e::fixtures::{JmsMessage, PikaClient, PikaMessage, Release};
use e2e::harness::grpc::proto::RequestRequest;
use e2e::harness::grpc::proto::settle::Action;
use e2e::harness::grpc::{ConsumeStream, create_message};
use tonic::Code;

use crate::jms_messages::get_jms_queue;
use crate::prelude::*;

pub fn add(suite: &mut Suite) {
    suite.add_for_all_brokers(test_cases![
        handler_error_reaches_caller_over_http_and_grpc,
        request_dead_lettered_by_pull_or_stream_fails_caller,
        forwarded_request_with_foreign_reply_to_gets_no_error,
    ]);
    suite.add_for_brokers(
        &[BrokerKind::RabbitMq],
        test_cases![
            pika_and_first_release_requesters_get_no_error,
            application_cannot_forge_error_reply
        ],
    );
    suite.add_for_brokers(
        &[BrokerKind::Artemis],
        test_cases![
            jms_requester_gets_no_error,
            transacted_handler_error_reaches_caller_despite_rollback
        ],
    );
}

const ERROR_BODY: &str = r#"{"error": "unknown sku"}"#;
const REQUESTER_SPEC: &str = "request: [{queue: orders, timeout: 2m}]";

/// Starts a handler that responds 200 to `tea`, disconnects on `crash`, and responds 422 to everything else.
fn start_pricing_handler() -> Result<Handler> {
    Handler::start(|request| match request.text().as_str() {
        "tea" => HandlerResponse::ok()
            .header("Content-Type", "text/plain")
            .body("450"),
        "crash" => HandlerResponse::disconnect(),
        "verbose" => HandlerResponse::from_status(500).body(format!("x{}", "é".repeat(5000))),
        _ => HandlerResponse::from_status(422).body(ERROR_BODY),
    })
}

/// Declares a responder that may reply to any queue, so that only the marker decides who gets an error.
fn declare_open_responder(context: &TestContext, handler: &Handler) -> SidecarBuilder {
    let mut spec = create_push_spec(handler, "");
    spec["receive"][0]["reply"] = json!({"queues": ["replies"]});
    if context.broker_kind() == BrokerKind::RabbitMq {
        spec["receive"][0]["reply"]["to"] = json!("Anywhere");
    }
    spec["send"] = json!([{"queue": "replies"}]);
    context.declare_app(spec)
}

async fn expect_responder_error(shop: &Api, body: impl Into<String>) -> Result<Value> {
    let problem = shop
        .send_request("orders", body.into())
        .expect_problem(424, "responder_error")
        .await?;
    assert_eq!(problem["sent"], "yes");
    Ok(problem)
}

async fn handler_error_reaches_caller_over_http_and_grpc(context: TestContext) -> Result<()> {
    context.declare_queue("orders", "maxDeliveries: 2");
    let handler = start_pricing_handler()?;
    let shop = context.declare_endpoint("shop", REQUESTER_SPEC);
    let (shop, _app) = tokio::try_join!(shop, context.declare_app(create_push_spec(&handler, "")))?;
    // More than would pause the listener if they were not requests.
    for _ in 0..12 {
        let problem = expect_responder_error(&shop, "gravel").await?;
        assert_eq!(
            (&problem["responderStatus"], &problem["responderBody"]),
            (&json!(422), &json!(ERROR_BODY))
        );
    }
    let problem = expect_responder_error(&shop, "verbose").await?;
    assert_eq!(problem["responderBody"], format!("x{}", "é".repeat(2047)));
    let problem = expect_responder_error(&shop, "crash").await?;
    assert_contains_all(&problem["detail"], &["max-deliveries", "on delivery 2"]);
    assert_eq!(
        (problem.get("responderStatus"), problem.get("responderBody")),
        (None, None)
    );

    let request = RequestRequest {
        destination: "orders".into(),
        message: Some(create_message("gravel")),
        ..RequestRequest::default()
    };
    let status = shop
        .connect_grpc()
        .await?
        .request(request)
        .await
        .err()
        .context("the call succeeded")?;
    assert_eq!(status.code(), Code::FailedPrecondition);
    let metadata = status.metadata();
    assert_eq!(
        metadata.get("queueside-code").context("no code")?,
        "responder_error"
    );
    assert_eq!(
        metadata.get("queueside-responder-status").context("no status")?,
        "422"
    );
    assert_eq!(
        metadata
            .get_bin("queueside-responder-body-bin")
            .context("no body")?
            .to_bytes()?,
        ERROR_BODY
    );

    assert_eq!(
        shop.send_request("orders", "tea")
            .expect_status(200)
            .await?
            .text(),
        "450"
    );
    assert_eq!(shop.get_metric("reply_queues_retired_total").await?, 0);
    context.wait_for_depth("orders.dlq", 15).await?;
    Ok(())
}

async fn request_dead_lettered_by_pull_or_stream_fails_caller(context: TestContext) -> Result<()> {
    context.declare_queue("orders", "maxDeliveries: 1");
    let shop = context.declare_endpoint("shop", REQUESTER_SPEC);
    let app = context
        .declare_app("receive: [{queue: orders}]")
        .arg("--max-body", "8Ki");
    let (shop, app) = tokio::try_join!(shop, app)?;

    let reject = async {
        let request = app.lease_message("orders").await?;
        app.settle(request.token(), "reject")
            .query("reason", "unknown sku")
            .expect_status(204)
            .await
    };
    let (problem, _) = tokio::try_join!(expect_responder_error(&shop, "gravel"), reject)?;
    assert_eq!(
        (problem.get("responderStatus"), &problem["responderBody"]),
        (None, &json!("unknown sku"))
    );

    let let_lease_expire = app
        .receive("orders")
        .query("wait", "2m")
        .query("lease", "50ms")
        .expect_status(200);
    let (problem, _) = tokio::try_join!(expect_responder_error(&shop, "gravel"), let_lease_expire)?;
    assert_contains_all(&problem["detail"], &["its lease expired"]);

    let mut stream = ConsumeStream::open(&app.connect_grpc().await?, "orders", 10).await?;
    for (action, reason) in [(Action::Reject, "rejected"), (Action::Nack, "max-deliveries")] {
        let settle = async {
            let (token, _) = stream.expect_delivery().await?;
            stream.settle(&token, action);
            anyhow::Ok(())
        };
        let (problem, ()) = tokio::try_join!(expect_responder_error(&shop, "gravel"), settle)?;
        assert_contains_all(&problem["detail"], &[reason]);
    }
    assert_contains_all(
        &expect_responder_error(&shop, "x".repeat(300_000)).await?["detail"],
        &["too-large"],
    );
    context.wait_for_depth("orders.dlq", 5).await?;
    Ok(())
}

async fn transacted_handler_error_reaches_caller_despite_rollback(context: TestContext) -> Result<()> {
    let handler = start_pricing_handler()?;
    let shop = context.declare_endpoint("shop", REQUESTER_SPEC);
    let (shop, _app) = tokio::try_join!(
        shop,
        context.declare_app(create_push_spec(&handler, "transacted: true"))
    )?;
    assert_eq!(
        expect_responder_error(&shop, "gravel").await?["responderStatus"],
        422
    );
    Ok(())
}

/// A router copies a sidecar's request with its annotations, and replaces only the reply-to address.
async fn forwarded_request_with_foreign_reply_to_gets_no_error(context: TestContext) -> Result<()> {
    let handler = start_pricing_handler()?;
    let shop = context.declare_endpoint("shop", "request: [{queue: router, timeout: 2m}]");
    let (shop, app) = tokio::try_join!(shop, declare_open_responder(&context, &handler))?;
    let _pending_request = tokio::spawn(shop.send_request("router", "gravel").into_future());
    let mut annotations = context.receive_message("router").await?.annotations;
    annotations.retain(|name, _| name.starts_with("x-opt-queueside-"));
    assert!(!annotations.is_empty());
    let reply_to = Some(
        app.read_config()?.send["replies"]
            .destination
            .public_address
            .clone(),
    );
    for body in ["gravel", "tea"] {
        let request = ProtonMessage {
            reply_to: reply_to.clone(),
            annotations: annotations.clone(),
            ..ProtonMessage::from_text(body)
        };
        context.publish_message("orders", request).await?;
    }
    assert_eq!(context.receive_message("replies").await?.body_text(), "450");
    app.stop().await?;
    assert_eq!(context.get_depth("replies").await?, 0);
    Ok(())
}

async fn jms_requester_gets_no_error(context: TestContext) -> Result<()> {
    let handler = start_pricing_handler()?;
    let app = declare_open_responder(&context, &handler).await?;
    let java = context.broker.connect_jms_client().await?;
    for body in ["gravel", "tea"] {
        let request = JmsMessage {
            reply_to: Some(get_jms_queue(&context, "replies")),
            ..JmsMessage::from_text(body)
        };
        java.send(&get_jms_queue(&context, "orders"), &request).await?;
    }
    assert_eq!(context.receive_message("replies").await?.body_text(), "450");
    app.stop().await?;
    assert_eq!(context.get_depth("replies").await?, 0);
    Ok(())
}

async fn pika_and_first_release_requesters_get_no_error(context: TestContext) -> Result<()> {
    let handler = start_pricing_handler()?;
    let program = Release::V0_1_0.get_binary_path("queueside-sidecar").await?;
    let shop = context
        .declare_endpoint("shop", REQUESTER_SPEC)
        .with_program(program);
    let (shop, app) = tokio::try_join!(shop, declare_open_responder(&context, &handler))?;
    shop.send_request("orders", "tea").expect_status(200).await?;
    shop.send_request("orders", "gravel")
        .query("timeout", "2s")
        .expect_problem(504, "timeout")
        .await?;

    let pika = PikaClient::connect(&context.broker).await?;
    let reply_queue = pika.declare_exclusive_queue().await?;
    for body in ["gravel", "tea"] {
        let request = PikaMessage {
            reply_to: Some(reply_queue.clone()),
            ..PikaMessage::from_text(body)
        };
        pika.send("", &context.get_name_on_broker("orders"), &request)
            .await?;
    }
    assert_eq!(pika.receive(&reply_queue).await?.text, "450");
    context.wait_for_depth("orders.dlq", 2).await?;
    app.wait_for_metric("messages_total operation=reply", 2).await?;
    Ok(())
}

async fn application_cannot_forge_error_reply(context: TestContext) -> Result<()> {
    let app = context.declare_app("send: [{queue: orders}]").await?;
    let send = app
        .send("orders", "")
        .header("Queueside-Properties", json!({"queueside_responder_error": "{}"}));
    assert_contains_all(
        &send.expect_problem(400, "bad_request").await?["detail"],
        &["queueside_responder_error"],
    );
    Ok(())
}
