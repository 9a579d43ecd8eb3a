//! `bindings` and `routing` on Artemis, where a binding is a divert.

use e2e::harness::TestContext;

use super::{
    add_manifest_tests, create_divert, ensure_empty_plan, list_diverts, manifest_tests, publish_to_topic,
};
use crate::prelude::*;

pub fn add(suite: &mut Suite) {
    add_manifest_tests(
        suite,
        Artemis,
        manifest_tests![
            bound_queue_stores_each_matching_message_once,
            direct_and_fanout_topics_feed_queues,
            same_idempotency_key_on_two_bound_topics_is_no_duplicate,
            bound_copy_gets_ttl_of_its_queue,
            full_bound_queue_refuses_sends_and_publishes,
            foreign_divert_serves_as_binding_and_is_never_removed,
            binding_that_closes_cycle_of_diverts_is_refused,
            unsupported_topology_is_refused_by_name,
        ],
    );
    for kind in [Artemis, Classic] {
        add_manifest_tests(
            suite,
            kind,
            manifest_tests![direct_and_fanout_topics_feed_subscriptions],
        );
    }
}

async fn bound_queue_stores_each_matching_message_once(context: &TestContext) -> Result<()> {
    context.declare_topic("events", "routing: Subject");
    context.declare_queue(
        "billing",
        "bindings: [{topic: events, subjects: ['order.*'], selector: \"region = 'EU'\"}, \
         {topic: events, subjects: [order.paid, 'refund.#']}]",
    );
    let app = context
        .declare_app("receive: [{queue: billing}, {queue: billing, deadLetters: true, as: failed}]")
        .await?;
    for (subject, region) in [
        ("order.paid", "EU"),
        ("order.sent", "US"),
        ("order.sent.late", "EU"),
        ("order.new", "EU"),
        ("refund", "US"),
    ] {
        publish_to_topic(context, "events", subject, region).await?;
    }

    for subject in ["order.paid", "order.new"] {
        let message = app.receive_and_ack("billing").await?;
        assert_eq!(message.text(), subject);
        assert_eq!(message.header("queueside-subject"), Some(subject));
        assert_eq!(message.header("queueside-dead-letter-reason"), None);
    }
    let delivery = app.lease_message("billing").await?;
    app.settle(delivery.token(), "reject").expect_status(204).await?;
    let dead_letter = app.receive_and_ack("failed").await?;
    assert_eq!(dead_letter.text(), "refund");
    let source = context.get_name_on_broker("billing");
    assert_eq!(
        dead_letter.header("queueside-dead-letter-source"),
        Some(source.as_str())
    );
    ensure_empty_plan(context).await?;
    app.stop().await?;

    for (spec, expected_bodies) in [
        ("bindings: [{topic: events, subjects: [b]}]", &["b"][..]),
        ("bindings: [{topic: events}]", &["a", "b"]),
        ("", &[]),
    ] {
        context.declare_queue("billing", spec);
        context.apply().await?;
        for subject in ["a", "b"] {
            publish_to_topic(context, "events", subject, "EU").await?;
        }
        context
            .wait_for_depth("billing", expected_bodies.len() as u64)
            .await?;
        assert_eq!(context.drain_queue("billing").await?, expected_bodies, "{spec}");
        ensure_empty_plan(context).await?;
    }
    assert_eq!(list_diverts(&context.broker, &context.namespace).await?, [""; 0]);
    Ok(())
}

async fn direct_and_fanout_topics_feed_queues(context: &TestContext) -> Result<()> {
    context.declare_topic("jobs", "routing: Direct");
    context.declare_topic(
        "all",
        "routing: Fanout, bindings: [{topic: jobs, subjects: [a_c, last]}]",
    );
    context.declare_queue("exact", "bindings: [{topic: jobs, subjects: ['a%', last]}]");
    context.declare_queue("copies", "bindings: [{topic: all}]");
    context.apply().await?;

    for subject in ["abc", "a%", "a_c", "a_c.d", "last"] {
        publish_to_topic(context, "jobs", subject, "EU").await?;
    }

    for (queue, expected_body) in [("exact", "a%"), ("copies", "a_c")] {
        let messages = context
            .get_client()
            .await?
            .receive_exactly(&context.get_queue_address(queue), 2)
            .await?;
        assert_eq!(
            Vec::from_iter(messages.iter().map(ProtonMessage::body_text)),
            [expected_body, "last"]
        );
    }
    ensure_empty_plan(context).await
}

async fn direct_and_fanout_topics_feed_subscriptions(context: &TestContext) -> Result<()> {
    context.declare_topic("jobs", "routing: Direct");
    context.declare_topic("all", "routing: Fanout");
    let app = context
        .declare_app(
            "send: [{topic: jobs}, {topic: all}], \
             receive: [{topic: jobs, subscription: {mode: PerPod, subjects: [resize]}}, {topic: all}]",
        )
        .await?;
    app.expect_no_message("jobs").await?;

    for topic in ["jobs", "all"] {
        for subject in ["resize.large", "resize"] {
            app.send(topic, subject)
                .header("Queueside-Subject", subject)
                .expect_status(200)
                .await?;
        }
    }

    for (topic, expected_body) in [("jobs", "resize"), ("all", "resize.large"), ("all", "resize")] {
        assert_eq!(app.receive_and_ack(topic).await?.text(), expected_body);
    }
    Ok(())
}

async fn same_idempotency_key_on_two_bound_topics_is_no_duplicate(context: &TestContext) -> Result<()> {
    for topic in ["paid", "sent"] {
        context.declare_topic(topic, "");
    }
    context.declare_queue("audit", "bindings: [{topic: paid}, {topic: sent}]");
    context.declare_topic("all", "bindings: [{topic: paid}, {topic: sent}]");
    let app = context
        .declare_app(
            "send: [{topic: paid}, {topic: sent}, {topic: all}, {queue: audit}], \
             receive: [{queue: audit}, {topic: all}]",
        )
        .await?;

    for destination in ["paid", "sent", "audit", "all"] {
        for _ in 0..2 {
            let request = app
                .send(destination, destination)
                .header("Idempotency-Key", "order-17");
            request.expect_status(200).await?;
        }
    }
    app.send("paid", "last").expect_status(200).await?;

    for destination in ["audit", "all"] {
        for expected_body in ["paid", "sent", destination, "last"] {
            assert_eq!(app.receive_and_ack(destination).await?.text(), expected_body);
        }
    }
    ensure_empty_plan(context).await
}

async fn bound_copy_gets_ttl_of_its_queue(context: &TestContext) -> Result<()> {
    context.declare_topic("events", "");
    context.declare_queue("billing", "messageTTL: 200ms, bindings: [{topic: events}]");
    context.apply().await?;

    publish_to_topic(context, "events", "late", "EU").await?;

    assert_eq!(context.receive_message("billing.dlq").await?.body_text(), "late");
    Ok(())
}

async fn full_bound_queue_refuses_sends_and_publishes(context: &TestContext) -> Result<()> {
    context.declare_topic("events", "");
    context.declare_queue("billing", "maxMessages: 2, bindings: [{topic: events}]");
    let app = context
        .declare_app("send: [{topic: events}, {queue: billing}]")
        .await?;
    for destination in ["events", "billing"] {
        app.send(destination, "stored").expect_status(200).await?;
    }

    for destination in ["events", "billing"] {
        app.send(destination, "refused").expect_status(507).await?;
    }

    assert_eq!(context.drain_queue("billing").await?, ["stored"; 2]);
    app.send("billing", "stored").expect_status(200).await?;
    Ok(())
}

async fn foreign_divert_serves_as_binding_and_is_never_removed(context: &TestContext) -> Result<()> {
    context.declare_topic("events", "");
    context.declare_queue("billing", "");
    context.apply().await?;
    let [divert, events, billing] =
        ["divert", "events", "billing"].map(|name| context.get_name_on_broker(name));
    create_divert(
        &context.broker,
        &divert,
        &events,
        &billing,
        "filter-string: \"region = 'EU'\"",
    )
    .await?;

    context.declare_queue(
        "billing",
        "bindings: [{topic: events, selector: \"region = 'EU'\"}]",
    );
    ensure_empty_plan(context).await?;
    context.declare_queue("billing", "bindings: []");
    context.apply().await?;

    assert_eq!(list_diverts(&context.broker, &context.namespace).await?, [divert]);
    Ok(())
}

async fn binding_that_closes_cycle_of_diverts_is_refused(context: &TestContext) -> Result<()> {
    context.declare_topic("first", "");
    context.declare_topic("second", "");
    context.apply().await?;
    let [divert, first, second] = ["divert", "first", "second"].map(|name| context.get_name_on_broker(name));
    create_divert(&context.broker, &divert, &first, &second, "").await?;

    context.declare_topic("first", "bindings: [{topic: second}]");

    assert_contains_all(context.expect_apply_error().await?, &[&divert, "circulate"]);
    assert_eq!(list_diverts(&context.broker, &context.namespace).await?, [divert]);
    Ok(())
}

async fn unsupported_topology_is_refused_by_name(context: &TestContext) -> Result<()> {
    context.declare_topic("events", "routing: Subject");
    for (spec, expected_text) in [
        ("queueType: Quorum", "queueType is not supported"),
        (
            "address: other, bindings: [{topic: events}]",
            "bindings on a Queue with an address",
        ),
        (
            "bindings: [{topic: events, subjects: ['*.a.#']}]",
            "the subject pattern",
        ),
        (
            "native: {routingType: MULTICAST}",
            "requires a Queue with an address",
        ),
        (
            "address: other, native: {routingType: multicast}",
            "use ANYCAST or MULTICAST",
        ),
        ("native: {filter: 5}", "native.filter"),
    ] {
        context.declare_queue("billing", spec);
        assert_contains_all(context.expect_apply_error().await?, &[expected_text]);
    }
    Ok(())
}
