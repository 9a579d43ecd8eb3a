//! Classic's own queues: the consumer queues of virtual topics, and dead-letter queues.

use e2e::harness::TestContext;

use super::{add_manifest_tests, manifest_tests, publish_to_topic};
use crate::artemis_setup::merge_fields;
use crate::prelude::*;

pub fn add(suite: &mut Suite) {
    add_manifest_tests(
        suite,
        Classic,
        manifest_tests![
            consumer_queue_binds_its_topic_and_dead_letters_to_queue_of_the_broker,
            unsupported_topology_is_refused_by_name,
        ],
    );
    suite.add_for_brokers(&[Classic], test_cases![tenant_cannot_adopt_reserved_queue]);
}

/// Declares a Queue whose name on the broker is outside the context's namespace.
fn declare_named_queue(context: &TestContext, name: &str, name_on_broker: &str, fields: &str) {
    let mut spec = json!({"brokerRef": {"name": TestContext::BROKER}, "name": name_on_broker});
    merge_fields(&mut spec, fields);
    let metadata = json!({"name": name});
    context.add_manifest(
        json!({"apiVersion": "queueside.dev/v1alpha1", "kind": "Queue", "metadata": metadata, "spec": spec}),
    );
}

fn format_consumer_queue(context: &TestContext) -> String {
    format!(
        "Consumer.crm.VirtualTopic.{}",
        context.get_name_on_broker("events")
    )
}

async fn consumer_queue_binds_its_topic_and_dead_letters_to_queue_of_the_broker(
    context: &TestContext,
) -> Result<()> {
    let dead_letter_queue = format!("ActiveMQ.DLQ.Queue.{}", context.namespace);
    context.declare_topic("events", "");
    declare_named_queue(context, "parked", &dead_letter_queue, "deadLettering: Never");
    let fields = "bindings: [{topic: events}], deadLetterQueue: parked";
    declare_named_queue(context, "crm", &format_consumer_queue(context), fields);
    let app = context.declare_app("receive: [{queue: crm}]").await?;

    publish_to_topic(context, "events", "failing", "EU").await?;
    let delivery = app.lease_message("crm").await?;
    app.settle(delivery.token(), "reject").expect_status(204).await?;

    let address = context.broker.get_queue_address(&dead_letter_queue);
    assert_eq!(
        context.get_client().await?.receive(&address).await?.body_text(),
        "failing"
    );
    Ok(())
}

async fn unsupported_topology_is_refused_by_name(context: &TestContext) -> Result<()> {
    context.declare_topic("events", "");
    for (spec, expected_text) in [
        ("queueType: Classic", "queueType is not supported"),
        ("address: other", "address is not supported"),
        (
            "bindings: [{topic: events}]",
            "bindings on a Queue that is not a consumer queue",
        ),
    ] {
        context.declare_queue("billing", spec);
        assert_contains_all(context.expect_apply_error().await?, &[expected_text]);
    }
    let fields = "bindings: [{topic: events, selector: 'a = 1'}]";
    declare_named_queue(context, "billing", &format_consumer_queue(context), fields);
    assert_contains_all(
        context.expect_apply_error().await?,
        &["a selector or subjects in bindings"],
    );
    context.remove_manifest("Queue", "billing");

    context.declare_topic("copies", "bindings: [{topic: events}]");
    assert_contains_all(
        context.expect_apply_error().await?,
        &["bindings on a Topic is not supported"],
    );
    Ok(())
}

async fn tenant_cannot_adopt_reserved_queue(context: &OperatorTestContext) -> Result<()> {
    let tenants = json!([{"namespaceSelector": {}, "shareLogin": true, "namePrefix": ""}]);
    context
        .get_main_broker()
        .merge_patch(json!({"spec": {"tenants": tenants}}))
        .await?;
    for (name, name_on_broker) in [
        ("dead", "ActiveMQ.DLQ"),
        ("copies", "Consumer.spy.VirtualTopic.news"),
    ] {
        let queue = context
            .shop
            .apply_queue(name, json!({"name": name_on_broker}))
            .await?;
        assert_contains_all(
            queue.wait_for_reason("Invalid").await?,
            &["reserved by the broker"],
        );
    }
    Ok(())
}
