//! A reply is delivered only to the request that it is correlated with.

use tokio::task::JoinHandle;

use crate::prelude::*;

const SINGLE_REPLY_QUEUE_SPEC: &str = "request: [{queue: pricing, timeout: 2m}], \
                         pool: {replyQueues: {size: 1, max: 1}, acquireTimeout: 30s}";

pub fn add(suite: &mut Suite) {
    suite.add_for_all_brokers(test_cases![
        concurrent_requests_each_receive_their_own_reply,
        timeout_deletes_reply_queue_and_late_reply_is_not_delivered,
        cancelled_request_deletes_its_reply_queue,
        unmatched_replies_are_discarded_and_counted,
        reply_matches_by_either_id_or_without_id_on_new_queue,
        shared_reply_queue_is_retired_only_after_other_requests_finish,
        request_has_no_ttl_unless_caller_sets_one,
        pull_reply_is_delivered_and_acks_request,
        pull_reply_to_terminated_requester_acks_request,
        disallowed_pull_reply_returns_403_and_keeps_lease,
        reply_to_listed_queue_is_allowed,
    ]);
}

/// Spawns `request`, and receives its message from the queue `pricing`.
async fn spawn_and_receive_request(
    context: &TestContext,
    request: ApiRequest,
) -> Result<(JoinHandle<Result<ApiResponse>>, ProtonMessage)> {
    let pending_request = tokio::spawn(request.into_future());
    Ok((pending_request, context.receive_message("pricing").await?))
}

async fn send_reply(context: &TestContext, request: &ProtonMessage, body: &str) -> Result<Outcome> {
    context
        .get_client()
        .await?
        .send_reply(request, create_reply(request, body))
        .await
}

async fn wait_until_queues_deleted(app: &Sidecar, queues: &[String]) -> Result<()> {
    assert!(!queues.is_empty());
    wait_until(
        || app.list_broker_reply_queues(),
        |current_queues| current_queues.iter().all(|queue| !queues.contains(queue)),
    )
    .await?;
    Ok(())
}

async fn concurrent_requests_each_receive_their_own_reply(context: TestContext) -> Result<()> {
    let app = context
        .declare_app("request: [{queue: pricing, timeout: 2m}], pool: {acquireTimeout: 1m}")
        .await?;
    let requests = spawn_requests(&app, 200);
    echo_requests(&context, 100).await?;
    echo_requests(&context, 100).await?;
    requests.await?
}

async fn timeout_deletes_reply_queue_and_late_reply_is_not_delivered(context: TestContext) -> Result<()> {
    let app = context.declare_app(SINGLE_REPLY_QUEUE_SPEC).await?;
    let (warm_up, request) = spawn_and_receive_request(&context, app.send_request("pricing", "warm")).await?;
    send_reply(&context, &request, "up").await?;
    warm_up.await??;
    let queues = wait_until(|| app.list_broker_reply_queues(), |queues| queues.len() == 1).await?;

    let problem = app
        .send_request("pricing", "A")
        .query("timeout", "2s")
        .expect_problem(504, "timeout")
        .await?;
    assert_eq!(problem["sent"], "yes");
    let timed_out_request = context.receive_message("pricing").await?;
    wait_until_queues_deleted(&app, &queues).await?;
    app.wait_for_metric("reply_queues_retired_total reason=timeout", 1)
        .await?;

    let (pending_request, request) =
        spawn_and_receive_request(&context, app.send_request("pricing", "B")).await?;
    assert_ne!(request.reply_to, timed_out_request.reply_to);
    // The broker may reject these by closing the connection, so each gets its own.
    for reply in [
        create_reply(&timed_out_request, "for A"),
        ProtonMessage::from_text("for A, with no id"),
    ] {
        let _ = context
            .broker
            .connect_client()
            .await?
            .send_reply(&timed_out_request, reply)
            .await;
    }
    send_reply(&context, &request, "for B").await?;
    assert_eq!(pending_request.await??.text(), "for B");
    Ok(())
}

async fn cancelled_request_deletes_its_reply_queue(context: TestContext) -> Result<()> {
    let app = context.declare_app(SINGLE_REPLY_QUEUE_SPEC).await?;
    let (request, _) = spawn_and_receive_request(&context, app.send_request("pricing", "A")).await?;
    let queues = wait_until(|| app.list_broker_reply_queues(), |queues| queues.len() == 1).await?;
    request.abort();
    wait_until_queues_deleted(&app, &queues).await?;
    app.wait_for_metric("reply_queues_retired_total reason=cancelled", 1)
        .await?;
    app.wait_for_metric("reply_queues state=idle", 1).await?;
    Ok(())
}

async fn unmatched_replies_are_discarded_and_counted(context: TestContext) -> Result<()> {
    let app = context.declare_app(SINGLE_REPLY_QUEUE_SPEC).await?;
    let request_with_id = |id: &str| {
        app.send_request("pricing", "x")
            .header("Queueside-Correlation-Id", id)
    };
    let (pending_request, request_a) = spawn_and_receive_request(&context, request_with_id("a")).await?;
    send_reply(&context, &request_a, "for A").await?;
    assert_eq!(pending_request.await??.text(), "for A");

    let (pending_request, request_b) = spawn_and_receive_request(&context, request_with_id("b")).await?;
    assert_eq!(request_b.reply_to, request_a.reply_to);
    send_reply(&context, &request_a, "for A again").await?;
    context
        .get_client()
        .await?
        .send_reply(&request_a, ProtonMessage::from_text("for A, with no id"))
        .await?;
    app.wait_for_metric("messages_total operation=request outcome=stray", 2)
        .await?;
    send_reply(&context, &request_b, "for B").await?;
    assert_eq!(pending_request.await??.text(), "for B");

    let (pending_request, request_c) = spawn_and_receive_request(&context, request_with_id("b")).await?;
    assert_ne!(request_c.reply_to, request_b.reply_to);
    let _ = context
        .broker
        .connect_client()
        .await?
        .send_reply(&request_b, create_reply(&request_b, "for B again"))
        .await;
    send_reply(&context, &request_c, "for C").await?;
    assert_eq!(pending_request.await??.text(), "for C");
    Ok(())
}

async fn reply_matches_by_either_id_or_without_id_on_new_queue(context: TestContext) -> Result<()> {
    let app = context.declare_app(SINGLE_REPLY_QUEUE_SPEC).await?;
    let mut addresses = Vec::new();
    for convention in ["none", "message id", "correlation id"] {
        let api_request = app
            .send_request("pricing", "x")
            .header("Queueside-Correlation-Id", convention);
        let (pending_request, request) = spawn_and_receive_request(&context, api_request).await?;
        let correlation_id = match convention {
            "message id" => request.id.clone(),
            "correlation id" => request.correlation_id.clone(),
            _ => None,
        };
        let reply = ProtonMessage {
            correlation_id,
            ..ProtonMessage::from_text(convention)
        };
        context
            .get_client()
            .await?
            .send_reply(&request, reply.with_property("Price", AmqpValue::Long(450)))
            .await?;
        let reply = pending_request.await??;
        assert_eq!(reply.text().as_str(), convention);
        assert_eq!(reply.properties(), json!({"Price": 450}));
        addresses.push(request.reply_to);
    }
    assert!(addresses[0] != addresses[1], "{addresses:?}");
    assert!(addresses[1] == addresses[2], "{addresses:?}");
    app.wait_for_metric("reply_queues_retired_total reason=uncorrelated", 1)
        .await?;
    Ok(())
}

async fn shared_reply_queue_is_retired_only_after_other_requests_finish(context: TestContext) -> Result<()> {
    let app = context
        .declare_app(SINGLE_REPLY_QUEUE_SPEC.replace("max: 1", "max: 1, requestsPerQueue: 8"))
        .await?;
    let (long_request, request) =
        spawn_and_receive_request(&context, app.send_request("pricing", "long")).await?;
    let queues = wait_until(|| app.list_broker_reply_queues(), |queues| queues.len() == 1).await?;
    let (short_request, timed_out_request) = spawn_and_receive_request(
        &context,
        app.send_request("pricing", "short").query("timeout", "2s"),
    )
    .await?;
    assert_eq!(timed_out_request.reply_to, request.reply_to);
    assert_eq!(short_request.await??.status, 504);

    send_reply(&context, &timed_out_request, "too late").await?;
    assert_eq!(
        send_reply(&context, &request, "in time").await?,
        Outcome::Accepted
    );
    assert_eq!(long_request.await??.text(), "in time");
    wait_until_queues_deleted(&app, &queues).await
}

async fn request_has_no_ttl_unless_caller_sets_one(context: TestContext) -> Result<()> {
    let app = context.declare_app("request: [{queue: pricing}]").await?;
    let (_pending_request, without_ttl) =
        spawn_and_receive_request(&context, app.send_request("pricing", "x")).await?;
    assert_eq!(without_ttl.ttl_ms, None);
    assert_eq!(without_ttl.expires_at, None);
    assert!(without_ttl.durable);
    assert_eq!(without_ttl.correlation_id, without_ttl.id);
    let (_pending_request, with_ttl) = spawn_and_receive_request(
        &context,
        app.send_request("pricing", "x").header("Queueside-TTL", "1h"),
    )
    .await?;
    assert!(with_ttl.ttl_ms.is_some(), "{with_ttl:?}");
    assert!(with_ttl.expires_at.is_some(), "{with_ttl:?}");
    Ok(())
}

async fn start_requester_and_responder(context: &TestContext, reply: &str) -> Result<(Sidecar, Sidecar)> {
    let shop = context.declare_endpoint("shop", "request: [{queue: pricing, timeout: 2m}]");
    let pricing = context.declare_endpoint(
        "pricing",
        format!("receive: [{{queue: pricing, reply: {{{reply}}}}}]"),
    );
    tokio::try_join!(shop, pricing)
}

async fn pull_reply_is_delivered_and_acks_request(context: TestContext) -> Result<()> {
    let (shop, pricing) = start_requester_and_responder(&context, "").await?;
    let pending_request = tokio::spawn(
        shop.send_request("pricing", "tea")
            .header("Queueside-Correlation-Id", "cart-4")
            .expect_status(200),
    );
    let request = pricing.lease_message("pricing").await?;
    pricing
        .settle(request.token(), "reply")
        .json(&json!({"cents": 450}))
        .expect_status(204)
        .await?;
    let reply = pending_request.await??;
    assert_eq!(reply.json(), json!({"cents": 450}));
    assert_eq!(reply.header("content-type"), Some("application/json"));
    assert_eq!(reply.header("queueside-correlation-id"), Some("cart-4"));
    pricing
        .settle(request.token(), "reply")
        .expect_problem(410, "gone")
        .await?;
    pricing.stop().await?;
    context.assert_remaining_messages("pricing", 0).await?;
    Ok(())
}

async fn pull_reply_to_terminated_requester_acks_request(context: TestContext) -> Result<()> {
    let (shop, pricing) = start_requester_and_responder(&context, "").await?;
    let _pending_request = tokio::spawn(shop.send_request("pricing", "tea").into_future());
    let request = pricing.lease_message("pricing").await?;
    kill_requester(&context, &shop).await?;
    assert_eq!(
        pricing
            .settle(request.token(), "reply")
            .body("450")
            .expect_json()
            .await?,
        json!({"routed": false})
    );
    pricing.stop().await?;
    context.assert_remaining_messages("pricing", 0).await?;
    Ok(())
}

async fn disallowed_pull_reply_returns_403_and_keeps_lease(context: TestContext) -> Result<()> {
    context.declare_queue("payments", "");
    let (_, pricing) = start_requester_and_responder(&context, "").await?;
    let reply_to = Some(context.get_queue_address("payments").address);
    context
        .publish_message(
            "pricing",
            ProtonMessage {
                reply_to,
                ..ProtonMessage::from_text("elsewhere")
            },
        )
        .await?;
    let request = pricing.lease_message("pricing").await?;
    let problem = pricing
        .settle(request.token(), "reply")
        .body("x")
        .expect_problem(403, "reply_not_allowed")
        .await?;
    assert_eq!(problem["sent"], "no");
    pricing.settle(request.token(), "ack").expect_status(204).await?;

    context.publish_messages("pricing", ["no reply-to"]).await?;
    let message = pricing.lease_message("pricing").await?;
    pricing
        .settle(message.token(), "reply")
        .body("x")
        .expect_problem(409, "conflict")
        .await?;
    pricing.settle(message.token(), "ack").expect_status(204).await?;
    assert_eq!(context.get_depth("payments").await?, 0);
    Ok(())
}

async fn reply_to_listed_queue_is_allowed(context: TestContext) -> Result<()> {
    let app = context
        .declare_app("send: [{queue: replies}], receive: [{queue: pricing, reply: {queues: [replies]}}]")
        .await?;
    let id = Some(AmqpValue::Ulong(7));
    let reply_to = Some(
        app.read_config()?.send["replies"]
            .destination
            .public_address
            .clone(),
    );
    context
        .publish_message(
            "pricing",
            ProtonMessage {
                id: id.clone(),
                reply_to,
                ..ProtonMessage::from_text("tea")
            },
        )
        .await?;
    app.settle(app.lease_message("pricing").await?.token(), "reply")
        .body("450")
        .expect_status(204)
        .await?;
    let reply = context.receive_message("replies").await?;
    assert_eq!(reply.body_text().as_str(), "450");
    assert_eq!(reply.correlation_id, id);
    Ok(())
}
