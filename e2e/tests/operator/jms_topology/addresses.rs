//! Artemis queues whose address has another name, or has other queues.

use e2e::harness::TestContext;

use super::{
    add_manifest_tests, connect_as_app, declare_addressed_queue, ensure_empty_plan, look_up, manifest_tests,
};
use crate::artemis_setup::{create_queue_on, set_address_settings_on};
use crate::prelude::*;

const APP_WITH_DEAD_LETTERS: &str =
    "send: [{queue: workers}], receive: [{queue: workers}, {queue: workers, deadLetters: true, as: failed}]";

pub fn add(suite: &mut Suite) {
    add_manifest_tests(
        suite,
        Artemis,
        manifest_tests![
            second_queue_on_foreign_anycast_address_is_refused_and_first_is_adopted,
            anycast_queue_leaves_its_sibling_unaffected,
            multicast_queue_leaves_its_sibling_unaffected,
            queue_with_name_of_its_address_cannot_read_multicast_sibling,
            sole_queue_has_address_settings_until_it_gets_a_sibling,
            dead_letter_queue_on_other_address_gets_rejected_and_expired_messages,
            senders_ttl_is_refused_beside_capped_dead_letter_queue,
            filtered_queue_needs_its_filter_in_the_spec_and_takes_no_sends,
        ],
    );
}

async fn create_foreign_queue(
    context: &TestContext,
    address: &str,
    name: &str,
    routing_type: &str,
) -> Result<()> {
    let attributes = json!({"name": context.get_name_on_broker(name), "routing-type": routing_type});
    create_queue_on(&context.broker, &context.get_name_on_broker(address), attributes).await
}

/// Returns the terminus of the queue `name` alone.
fn get_qualified_address(context: &TestContext, address: &str, name: &str) -> queueside_config::Terminus {
    let [address, name] = [address, name].map(|name| context.get_name_on_broker(name));
    context.broker.get_queue_address(&format!("{address}::{name}"))
}

async fn get_address_settings(context: &TestContext, address: &str) -> Result<Value> {
    look_up(
        &context.broker,
        "getAddressSettingsAsJSON",
        &context.get_name_on_broker(address),
    )
    .await
}

/// Creates a queue of the administrator's that gets the dead letters of the namespace, and stops deletion on reload.
async fn set_safe_wildcard_settings(context: &TestContext) -> Result<()> {
    let dead_letter_address = context.get_name_on_broker("company-dlq");
    create_queue_on(&context.broker, &dead_letter_address, "").await?;
    let settings = json!({
        "deadLetterAddress": dead_letter_address,
        "autoCreateDeadLetterResources": false,
        "configDeleteQueues": "OFF",
        "configDeleteAddresses": "OFF",
        "configDeleteDiverts": "OFF",
    });
    set_address_settings_on(&context.broker, &context.get_name_on_broker("#"), settings).await
}

async fn second_queue_on_foreign_anycast_address_is_refused_and_first_is_adopted(
    context: &TestContext,
) -> Result<()> {
    create_foreign_queue(context, "intake", "workers", "ANYCAST").await?;
    let [intake, workers] = ["intake", "workers"].map(|name| context.get_name_on_broker(name));
    context.edit_broker("allowUnsafe: [OperatorPolicy]");
    context.declare_queue("intake", "");
    assert_contains_all(
        context.expect_apply_error().await?,
        &[&format!("name: {workers} and address: {intake}")],
    );
    context.remove_manifest("Queue", "intake");
    declare_addressed_queue(context, "extra", "intake", "");
    assert_contains_all(
        context.expect_apply_error().await?,
        &["would take a share", &workers],
    );
    context.remove_manifest("Queue", "extra");
    context.declare_queue("workers", "");
    assert_contains_all(
        context.expect_apply_error().await?,
        &[&format!("address: {intake}")],
    );
    context.edit_broker("allowUnsafe: null");

    declare_addressed_queue(context, "workers", "intake", "");
    let app = context.declare_app(APP_WITH_DEAD_LETTERS).await?;
    context.publish_messages("intake", 0..10).await?;
    app.send("workers", "10").expect_status(200).await?;

    for number in 0..=10 {
        assert_eq!(app.receive_and_ack("workers").await?.text(), number.to_string());
    }
    ensure_empty_plan(context).await
}

async fn anycast_queue_leaves_its_sibling_unaffected(context: &TestContext) -> Result<()> {
    check_sibling_is_unaffected(context, "ANYCAST").await
}

async fn multicast_queue_leaves_its_sibling_unaffected(context: &TestContext) -> Result<()> {
    check_sibling_is_unaffected(context, "MULTICAST").await
}

async fn check_sibling_is_unaffected(context: &TestContext, routing_type: &str) -> Result<()> {
    set_safe_wildcard_settings(context).await?;
    for name in ["workers", "sibling"] {
        create_foreign_queue(context, "intake", name, routing_type).await?;
    }
    let initial_settings = get_address_settings(context, "intake").await?;
    for field in [
        "maxMessages: 5",
        "messageTTL: 1h",
        "native: {defaultGroupBuckets: 8}",
    ] {
        declare_addressed_queue(context, "workers", "intake", field);
        let name = field.replace(": {", ".");
        let name = name.split(':').next().unwrap_or_default();
        assert_contains_all(
            context.expect_apply_error().await?,
            &[name, "would apply to all of the address"],
        );
    }

    declare_addressed_queue(context, "workers", "intake", "singleActiveConsumer: true");
    let app_builder = context.declare_app(APP_WITH_DEAD_LETTERS);
    // A release before 2.44 cannot send to a multicast queue alone.
    if routing_type == "MULTICAST" && context.broker.is_artemis_older_than("2.44") {
        assert_contains_all(
            context.expect_apply_error().await?,
            &["upgrade the broker to 2.44"],
        );
        return Ok(());
    }
    let app = app_builder.await?;
    for body in ["acked", "rejected"] {
        app.send("workers", body).expect_status(200).await?;
    }
    assert_eq!(app.receive_and_ack("workers").await?.text(), "acked");
    let delivery = app.lease_message("workers").await?;
    app.settle(delivery.token(), "reject").expect_status(204).await?;
    assert_eq!(app.receive_and_ack("failed").await?.text(), "rejected");

    assert_eq!(context.get_depth("sibling").await?, 0);
    assert_eq!(get_address_settings(context, "intake").await?, initial_settings);
    let sibling = get_qualified_address(context, "intake", "sibling");
    let mut whole_address = context.get_queue_address("intake");
    whole_address.capabilities.clear();
    for terminus in [&sibling, &whole_address] {
        let client = connect_as_app(context).await?;
        assert_denied(client.send(terminus, &ProtonMessage::from_text("x")).await);
    }
    assert_denied(connect_as_app(context).await?.attach_receiver(&sibling).await);
    // The administrator's role comes from a wildcard, and the queue's own match has to repeat it.
    let workers = get_qualified_address(context, "intake", "workers");
    context.get_client().await?.attach_receiver(&workers).await?;
    ensure_empty_plan(context).await
}

async fn queue_with_name_of_its_address_cannot_read_multicast_sibling(context: &TestContext) -> Result<()> {
    set_safe_wildcard_settings(context).await?;
    create_foreign_queue(context, "workers", "workers", "ANYCAST").await?;
    create_foreign_queue(context, "workers", "audit", "MULTICAST").await?;
    let initial_settings = get_address_settings(context, "workers").await?;

    let app = context.declare_app(APP_WITH_DEAD_LETTERS).await?;
    app.send("workers", "job").expect_status(200).await?;

    assert_eq!(app.receive_and_ack("workers").await?.text(), "job");
    assert_eq!(context.get_depth("audit").await?, 0);
    assert_eq!(get_address_settings(context, "workers").await?, initial_settings);
    let audit = get_qualified_address(context, "workers", "audit");
    assert_denied(connect_as_app(context).await?.attach_receiver(&audit).await);
    ensure_empty_plan(context).await
}

async fn sole_queue_has_address_settings_until_it_gets_a_sibling(context: &TestContext) -> Result<()> {
    set_safe_wildcard_settings(context).await?;
    let initial_settings = get_address_settings(context, "intake").await?;
    declare_addressed_queue(context, "workers", "intake", "maxMessages: 50, messageTTL: 300ms");
    let app = context
        .declare_app("send: [{queue: workers}], receive: [{queue: workers, deadLetters: true, as: failed}]")
        .await?;

    app.send("workers", "from the sidecar").expect_status(200).await?;
    context
        .publish_messages("intake", ["from another client"])
        .await?;
    for _ in 0..2 {
        assert_eq!(
            app.receive_and_ack("failed").await?.dead_letter_reason(),
            "expired"
        );
    }
    assert_eq!(
        get_address_settings(context, "intake").await?["maxSizeMessages"],
        50
    );
    ensure_empty_plan(context).await?;

    create_foreign_queue(context, "intake", "sibling", "ANYCAST").await?;
    declare_addressed_queue(context, "workers", "intake", "");
    context.apply().await?;
    assert_eq!(get_address_settings(context, "intake").await?, initial_settings);
    ensure_empty_plan(context).await
}

async fn dead_letter_queue_on_other_address_gets_rejected_and_expired_messages(
    context: &TestContext,
) -> Result<()> {
    set_safe_wildcard_settings(context).await?;
    for name in ["parked", "sibling"] {
        create_foreign_queue(context, "failures", name, "ANYCAST").await?;
    }
    declare_addressed_queue(context, "parked", "failures", "deadLettering: Broker");
    context.declare_queue("workers", "deadLetterQueue: parked");
    let app = context.declare_app(APP_WITH_DEAD_LETTERS).await?;

    for _ in 0..2 {
        app.send("workers", "rejected").expect_status(200).await?;
        let delivery = app.lease_message("workers").await?;
        app.settle(delivery.token(), "reject").expect_status(204).await?;
        assert_eq!(app.receive_and_ack("failed").await?.text(), "rejected");
    }
    for _ in 0..2 {
        let message = ProtonMessage {
            ttl_ms: Some(1),
            expires_at: Some(1),
            ..ProtonMessage::from_text("expired")
        };
        context.publish_message("workers", message).await?;
        assert_eq!(app.receive_and_ack("failed").await?.text(), "expired");
    }

    assert_eq!(context.get_depth("sibling").await?, 0);
    ensure_empty_plan(context).await
}

async fn senders_ttl_is_refused_beside_capped_dead_letter_queue(context: &TestContext) -> Result<()> {
    context.declare_queue("parked", "maxMessages: 2");
    context.declare_queue("workers", "deadLetterQueue: parked");
    let app = context.declare_app("send: [{queue: workers}]").await?;

    let request = app.send("workers", "expiring").header("Queueside-TTL", "1h");
    assert_contains_all(
        request.expect_status(501).await?.text(),
        &["deadLetterQueue is full"],
    );
    app.send("workers", "stored").expect_status(200).await?;

    assert_eq!(context.drain_queue("workers").await?, ["stored"]);
    Ok(())
}

async fn filtered_queue_needs_its_filter_in_the_spec_and_takes_no_sends(context: &TestContext) -> Result<()> {
    set_safe_wildcard_settings(context).await?;
    let attributes = json!({"name": context.get_name_on_broker("workers"), "filter-string": "color = 'red'"});
    create_queue_on(&context.broker, &context.get_name_on_broker("intake"), attributes).await?;
    declare_addressed_queue(context, "workers", "intake", "");
    assert_contains_all(
        context.expect_apply_error().await?,
        &["color = 'red'", "native.filter"],
    );
    declare_addressed_queue(
        context,
        "workers",
        "intake",
        "native: {filter: \"color = 'red'\"}",
    );
    let _builder = context.declare_app("send: [{queue: workers}]");
    assert_contains_all(
        context.expect_apply_error().await?,
        &["spec.send[0]", "confirms and discards"],
    );

    let app = context.declare_app("receive: [{queue: workers}]").await?;
    for color in ["blue", "red"] {
        let message = ProtonMessage::from_text(color).with_property("color", color);
        context.publish_message("intake", message).await?;
    }

    assert_eq!(app.receive_and_ack("workers").await?.text(), "red");
    Ok(())
}
