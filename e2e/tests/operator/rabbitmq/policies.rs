//! Foreign policies are overridden. Operator policies and arguments that lose messages are refused, and each
//! refusal comes with a demonstration of the loss.

use e2e::fixtures::Outcome;
use e2e::harness::{Sidecar, TestContext};

use super::{Administrator, SEND_AND_RECEIVE, add_apply_tests, fill_queue, get_shared_broker};
use crate::prelude::*;

pub fn add(suite: &mut Suite) {
    add_apply_tests!(
        suite,
        get_shared_broker,
        [
            policy_with_classic_only_key_does_not_disable_max_messages,
            lossy_policy_and_harmless_operator_policy_lose_nothing_on_created_queue,
            alternate_exchange_does_not_confirm_send_to_missing_queue,
            policy_does_not_limit_per_pod_subscription,
            operator_policy_with_ttl_is_refused_and_loses_messages_if_allowed,
            operator_policy_with_drop_head_is_refused_and_loses_messages_if_allowed,
            operator_policy_with_expires_is_refused_and_loses_messages_if_allowed,
            operator_policy_with_delivery_limit_is_refused_and_loses_messages_if_allowed,
            limited_dead_letter_queue_beside_at_most_once_ttl_is_refused_and_loses_messages_if_allowed,
            operator_policy_on_per_pod_subscription_is_refused_and_loses_messages_if_allowed,
            adopted_queue_that_discards_is_refused_until_spec_says_so,
            internal_exchange_is_refused_as_topic,
        ]
    );
    suite.add_for_brokers(
        &[RabbitMq],
        test_cases![refusal_keeps_active_entries_and_withholds_new_entries],
    );
}

async fn count_stored_messages(context: &TestContext) -> Result<u64> {
    Ok(context.get_depth("orders").await? + context.get_depth("orders.dlq").await?)
}

async fn policy_with_classic_only_key_does_not_disable_max_messages(context: TestContext) -> Result<()> {
    Administrator::new(&context)
        .set_policy(r"\.orders", "queue-mode: lazy")
        .await?;
    context.declare_queue("orders", "maxMessages: 5");
    let confirmed_count = fill_queue(&context.declare_app(SEND_AND_RECEIVE).await?, 50).await?;
    assert!(
        (5..=10).contains(&confirmed_count),
        "{confirmed_count} sends were confirmed"
    );
    Ok(())
}

async fn lossy_policy_and_harmless_operator_policy_lose_nothing_on_created_queue(
    context: TestContext,
) -> Result<()> {
    let administrator = Administrator::new(&context);
    let definition = "message-ttl: 1, max-length: 2, overflow: drop-head, expires: 1000, delivery-limit: 0";
    administrator.set_policy(r"\.orders", definition).await?;
    administrator
        .set_operator_policy(r"\.orders", "max-length: 1000, target-group-size: 1")
        .await?;
    let app = context.declare_app(SEND_AND_RECEIVE).await?;
    // The policy's TTL applies to the queue. Its dead-letter queue inherits neither that nor the length limit.
    for expected_depth in 1..=20 {
        wait_until_equal(1, || fill_queue(&app, 1)).await?;
        context.wait_for_depth("orders.dlq", expected_depth).await?;
    }
    Ok(())
}

async fn alternate_exchange_does_not_confirm_send_to_missing_queue(context: TestContext) -> Result<()> {
    let administrator = Administrator::new(&context);
    administrator.declare_queue("unrouted", "").await?;
    administrator
        .declare_route("fallback", "unrouted", "orders")
        .await?;
    let definition = json!({"alternate-exchange": context.get_name_on_broker("fallback")});
    administrator.set_policy("", definition).await?;
    let app = context.declare_app("send: [{queue: orders}]").await?;
    context
        .broker
        .delete_queue(&context.get_name_on_broker("orders"))
        .await?;
    let response = app.send("orders", "order").await?;
    assert_ne!(response.status, 200, "{response:?}");
    assert_eq!(context.get_depth("unrouted").await?, 0);
    Ok(())
}

const PER_POD: &str =
    "send: [{topic: news}], receive: [{topic: news, prefetch: 1, subscription: {mode: PerPod}}]";

/// Sends 20 messages to the PerPod subscription of `app`, and returns how many of them it receives.
async fn count_per_pod_deliveries(app: &Sidecar) -> Result<usize> {
    for index in 0..20 {
        app.send("news", index.to_string()).expect_status(200).await?;
    }
    let mut delivery_count = 1;
    while app.receive_and_ack("news").await?.text() != "19" {
        delivery_count += 1;
    }
    Ok(delivery_count)
}

async fn policy_does_not_limit_per_pod_subscription(context: TestContext) -> Result<()> {
    Administrator::new(&context)
        .set_policy("_app-", "max-length: 0")
        .await?;
    let app = context.declare_app(PER_POD).await?;
    assert_eq!(count_per_pod_deliveries(&app).await?, 20);
    Ok(())
}

/// Requires a refusal that contains `expected_words`, then accepts the risk and starts the Endpoint's sidecar.
async fn expect_refusal_then_allow(
    context: &TestContext,
    endpoint_spec: &str,
    expected_words: &[&str],
) -> Result<Sidecar> {
    let sidecar_builder = context.declare_app(endpoint_spec);
    let output = context.expect_apply_error().await?;
    assert_contains_all(
        &output,
        &["Unsafe", "operator policy", "allowUnsafe: [OperatorPolicy]"],
    );
    assert_contains_all(&output, expected_words);
    context.edit_broker("allowUnsafe: [OperatorPolicy]");
    sidecar_builder.await
}

async fn operator_policy_with_ttl_is_refused_and_loses_messages_if_allowed(
    context: TestContext,
) -> Result<()> {
    Administrator::new(&context)
        .set_operator_policy(r"\.orders", "message-ttl: 200")
        .await?;
    let app = expect_refusal_then_allow(&context, SEND_AND_RECEIVE, &["message-ttl = 200"]).await?;
    assert_eq!(fill_queue(&app, 10).await?, 10);
    wait_until_equal(0, || count_stored_messages(&context)).await?;
    app.expect_no_message("orders").await?;
    assert_eq!(count_stored_messages(&context).await?, 0);
    Ok(())
}

async fn operator_policy_with_drop_head_is_refused_and_loses_messages_if_allowed(
    context: TestContext,
) -> Result<()> {
    Administrator::new(&context)
        .set_operator_policy(r"\.orders", "max-length: 5, overflow: drop-head")
        .await?;
    let app = expect_refusal_then_allow(&context, SEND_AND_RECEIVE, &["drop-head", "max-length = 5"]).await?;
    assert_eq!(fill_queue(&app, 50).await?, 50);
    wait_until_equal(10, || count_stored_messages(&context)).await?;
    Ok(())
}

async fn operator_policy_with_expires_is_refused_and_loses_messages_if_allowed(
    context: TestContext,
) -> Result<()> {
    let administrator = Administrator::new(&context);
    administrator
        .set_operator_policy(r"\.orders$", "expires: 600000")
        .await?;
    let app = expect_refusal_then_allow(&context, "send: [{queue: orders}]", &["expires = 600000"]).await?;
    assert_eq!(fill_queue(&app, 1).await?, 1);
    administrator
        .set_operator_policy(r"\.orders$", "expires: 100")
        .await?;
    let name = context.get_name_on_broker("orders");
    wait_until(
        || context.broker.list_queue_names(),
        |names| !names.contains(&name),
    )
    .await?;
    assert_eq!(context.get_depth("orders.dlq").await?, 0);
    Ok(())
}

async fn operator_policy_with_delivery_limit_is_refused_and_loses_messages_if_allowed(
    context: TestContext,
) -> Result<()> {
    Administrator::new(&context)
        .set_operator_policy(r"\.orders$", "delivery-limit: 1")
        .await?;
    context.declare_queue("orders", "deadLettering: Never");
    let app = expect_refusal_then_allow(&context, SEND_AND_RECEIVE, &["delivery-limit = 1"]).await?;
    assert_eq!(fill_queue(&app, 1).await?, 1);
    for _ in 0..2 {
        app.settle(app.lease_message("orders").await?.token(), "nack")
            .expect_status(204)
            .await?;
    }
    app.stop().await?;
    context.assert_remaining_messages("orders", 0).await?;
    Ok(())
}

async fn limited_dead_letter_queue_beside_at_most_once_ttl_is_refused_and_loses_messages_if_allowed(
    context: TestContext,
) -> Result<()> {
    let administrator = Administrator::new(&context);
    administrator.declare_queue("orders", "").await?;
    administrator.declare_queue("orders.dlq", "").await?;
    administrator
        .set_operator_policy(r"\.orders\.dlq$", "max-length: 2")
        .await?;
    context.declare_queue("orders", "messageTTL: 1ms");
    let app = expect_refusal_then_allow(
        &context,
        "send: [{queue: orders}]",
        &["max-length = 2", "at most once"],
    )
    .await?;
    for _ in 0..20 {
        assert_eq!(fill_queue(&app, 1).await?, 1);
        context.wait_for_depth("orders", 0).await?;
    }
    let stored_count = count_stored_messages(&context).await?;
    assert!(stored_count < 20, "{stored_count} messages are stored");
    Ok(())
}

async fn operator_policy_on_per_pod_subscription_is_refused_and_loses_messages_if_allowed(
    context: TestContext,
) -> Result<()> {
    Administrator::new(&context)
        .set_operator_policy("_app-", "max-length: 2, overflow: drop-head")
        .await?;
    let app = expect_refusal_then_allow(&context, PER_POD, &["PerPod", "drop-head"]).await?;
    let delivery_count = count_per_pod_deliveries(&app).await?;
    assert!(delivery_count < 20, "{delivery_count} messages were delivered");
    Ok(())
}

async fn adopted_queue_that_discards_is_refused_until_spec_says_so(context: TestContext) -> Result<()> {
    for (name, arguments, expected_word, explicit_fields, remaining_count) in [
        (
            "limited",
            "x-max-length: 2",
            "x-max-length = 2",
            "whenFull: DropOldest",
            2,
        ),
        (
            "expiring",
            "x-message-ttl: 100",
            "x-message-ttl = 100",
            "messageTTL: 100ms",
            0,
        ),
    ] {
        Administrator::new(&context)
            .declare_queue(name, arguments)
            .await?;
        context.declare_queue(name, "deadLettering: Never");
        assert_contains_all(context.expect_apply_error().await?, &["Unsafe", expected_word]);

        context.declare_queue(name, format!("deadLettering: Never, {explicit_fields}"));
        context.apply().await?;
        context.publish_messages(name, 0..10).await?;
        context.wait_for_depth(name, remaining_count).await?;
    }
    Ok(())
}

async fn internal_exchange_is_refused_as_topic(context: TestContext) -> Result<()> {
    let path = format!("exchanges/%2F/{}", context.get_name_on_broker("news"));
    let declaration = json!({"type": "headers", "durable": true, "internal": true});
    Administrator::new(&context)
        .send_request(Method::PUT, path, Some(declaration))
        .await?;
    context.declare_topic("news", "");
    assert_contains_all(context.expect_apply_error().await?, &["internal = true"]);
    Ok(())
}

async fn refusal_keeps_active_entries_and_withholds_new_entries(context: &OperatorTestContext) -> Result<()> {
    let administrator = Administrator::for_shop(context);
    let queue = context.shop.apply_queue("orders", "").await?;
    let app = context
        .shop
        .apply_ready_endpoint("app", "send: [{queue: orders}]")
        .await?;
    let client = context.connect_as(&app).await?;

    administrator
        .set_operator_policy(r"\.orders", "message-ttl: 600000")
        .await?;
    wait_until(
        || queue.wait_for_reason("Unsafe"),
        |message| message.contains("message-ttl = 600000"),
    )
    .await?;
    app.replace_spec(SEND_AND_RECEIVE).await?;
    assert_contains_all(app.wait_for_reason("Unsafe").await?, &["message-ttl"]);
    context.wait_for_resyncs().await?;
    assert!(app.read_config().await?.receive.is_empty());
    let outcomes = client
        .try_send_all(
            &app.get_send_target("orders").await?,
            &[ProtonMessage::from_text("a")],
        )
        .await?;
    assert_eq!(outcomes, [Outcome::Accepted]);
    assert_denied(
        context
            .connect_as(&app)
            .await?
            .receive(&context.get_queue_address("orders"))
            .await,
    );

    administrator.delete_operator_policy().await?;
    queue.wait_until_ready().await?;
    app.wait_until_ready().await?;
    let message = context
        .connect_as(&app)
        .await?
        .receive(&app.get_receive_source("orders").await?)
        .await?;
    assert_eq!(message.body_text(), "a");
    Ok(())
}
