//! Tests of bindings and of queues that have an `address`, on a simulated node.

use std::collections::BTreeSet;

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use queueside_crds::key::{Kind, ObjectKey};
use queueside_crds::model::{Binding, BindingSet, DeadLetters, Destination, Filter, PruneScope};
use queueside_crds::spec::{QueueLimits, Routing};
use serde_json::json;

use super::binding_diverts::parse_name;
use super::observed::{ANYCAST, Divert, MULTICAST, Queue};
use super::placement::find_send_hazard;
use super::simulator::SimulatedNode;
use super::tests::{build_desired, build_queue};
use crate::provision::desired::DesiredState;

fn build_topic(name: &str) -> Destination {
    Destination {
        key: ObjectKey::new(Kind::Topic, "shop", name),
        routing: Some(Routing::Properties),
        ..build_queue(name, DeadLetters::Never)
    }
}

fn build_addressed_queue(name: &str, address: &str) -> Destination {
    Destination {
        address: Some(address.into()),
        ..build_queue(name, DeadLetters::Own(format!("{name}.dlq")))
    }
}

/// Returns the set of `target`, with a binding for each pair of a topic and a selector.
fn build_set(target: &Destination, bindings: &[(&str, Option<&str>)]) -> BindingSet {
    let build_binding = |(topic, selector): &(&str, Option<&str>)| Binding {
        topic: build_topic(topic),
        filter: Filter {
            selector: selector.map(str::to_owned),
            subjects: Vec::new(),
        },
        grantee: None,
    };
    BindingSet {
        destination: target.clone(),
        bindings: bindings.iter().map(build_binding).collect(),
        prune_scope: PruneScope::Except(BTreeSet::new()),
        grantees: BTreeSet::new(),
    }
}

/// Returns a node whose wildcard sends dead letters to a queue.
fn create_node() -> SimulatedNode {
    let mut node = SimulatedNode::new(json!({"deadLetterAddress": "failed"}));
    node.add_foreign_queue(Queue::new("failed", "failed", ANYCAST));
    node
}

fn build_bound_state(queue: &Destination, set: BindingSet) -> DesiredState {
    DesiredState {
        binding_sets: vec![set],
        ..build_desired(&[&build_topic("a"), &build_topic("b"), queue])
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn bindings_converge_to_one_divert_for_each_topic_and_spare_foreign_diverts(
        is_topic in any::<bool>(),
        history in vec(vec((prop::sample::select(vec!["a", "b"]), prop::option::of(Just("x = 1"))), 0..4), 1..5),
    ) {
        let mut node = create_node();
        node.add_divert(Divert::new("foreign".into(), "a", "failed"));
        let target = if is_topic { build_topic("target") } else { build_queue("target", DeadLetters::Never) };
        for bindings in history {
            prop_assert_eq!(node.provision(&build_bound_state(&target, build_set(&target, &bindings))), [""; 0]);

            let topics = Vec::from_iter(node.diverts.keys().filter_map(|name| Some(parse_name(name)?.topic)));
            let expected_topics = BTreeSet::from_iter(bindings.iter().map(|(topic, _)| *topic));
            prop_assert_eq!(topics, Vec::from_iter(expected_topics));
            prop_assert!(node.diverts.contains_key("foreign"));
            let is_detection_off = node.get_settings("target").get("idCacheSize") == Some(&json!(0));
            prop_assert_eq!(is_detection_off, !bindings.is_empty());
        }
    }
}

#[test]
fn divert_keeps_its_filter_while_another_entry_for_its_topic_is_invalid() {
    let mut node = create_node();
    let queue = build_queue("orders", DeadLetters::Never);
    let set = build_set(&queue, &[("a", Some("x = 1")), ("a", Some("JMSPriority > 4"))]);
    node.provision(&build_bound_state(&queue, set));

    let mut set = build_set(&queue, &[("a", Some("x = 1"))]);
    set.prune_scope = PruneScope::Except(["a".to_owned()].into());
    node.provision(&build_bound_state(&queue, set));

    let divert = &node.diverts["_qs.b.queue~a~orders~"];
    assert_eq!(divert.filter.as_deref(), Some("(x = 1) OR (AMQPriority > 4)"));
}

#[test]
fn refused_queue_and_missing_topic_get_no_divert() {
    let mut node = create_node();
    node.add_foreign_queue(Queue {
        last_value: true,
        ..Queue::new("latest", "latest", ANYCAST)
    });
    for (name, topic, expected_text) in [
        ("latest", "a", "last-value"),
        ("orders", "c", "not on the broker yet"),
    ] {
        let queue = build_queue(name, DeadLetters::Never);
        let errors = node.provision(&build_bound_state(&queue, build_set(&queue, &[(topic, None)])));
        assert!(errors[0].contains(expected_text), "{errors:?}");
        assert!(node.diverts.is_empty());
    }
}

#[test]
fn bound_queue_over_its_dead_letter_quota_fails_diverted_messages_too() {
    let mut node = create_node();
    let mut queue = build_queue("orders", DeadLetters::Own("orders.dlq".into()));
    queue.settings.max_messages = Some(5);
    queue.tenant_limits = Some(QueueLimits {
        max_messages: Some(5),
        ..QueueLimits::default()
    });
    let desired = build_bound_state(&queue, build_set(&queue, &[("a", None)]));
    node.provision(&desired);

    for (dead_letter_count, expected_limit) in [(50, 1), (0, 5)] {
        node.queues.get_mut("orders.dlq").unwrap().message_count = dead_letter_count;
        node.provision(&desired);
        let settings = node.get_settings("orders");
        assert_eq!(settings["addressFullMessagePolicy"], "FAIL");
        assert_eq!(settings["maxSizeMessages"], expected_limit);
    }
}

#[test]
fn operators_own_queues_may_share_an_anycast_address() {
    let mut node = create_node();
    for name in ["first", "second", "first"] {
        let errors = node.provision(&build_desired(&[&build_addressed_queue(name, "intake")]));
        assert_eq!(errors, [""; 0]);
    }
    // Only the protection against deletion on reload stays, which no client can observe.
    let mut settings = node.get_settings("intake");
    settings.retain(|name, _| !name.starts_with("configDelete"));
    assert_eq!(settings, node.wildcard_settings);

    let errors = node.provision(&build_desired(&[&build_queue("intake", DeadLetters::Never)]));
    assert!(errors[0].contains("would take a share"), "{errors:?}");
}

#[test]
fn queue_on_a_topic_is_multicast_and_keeps_the_topics_settings() {
    let mut node = create_node();
    let mut topic = build_topic("events");
    topic.dead_letters = DeadLetters::Own("events.dlq".into());
    topic.settings.max_messages = Some(5);
    let queue = build_addressed_queue("audit", "events");
    assert_eq!(node.provision(&build_desired(&[&queue, &topic])), [""; 0]);
    let (settings, roles) = (node.get_settings("events"), node.roles["events"].clone());

    assert_eq!(node.provision(&build_desired(&[&queue])), [""; 0]);

    assert_eq!(node.queues["audit"].routing_type, MULTICAST);
    assert_eq!(node.get_settings("events"), settings);
    assert_eq!(node.roles["events"], roles);
}

#[test]
fn send_to_multicast_queue_is_unsafe_on_old_release_and_beside_divert() {
    let mut observed = create_node().observe(&DesiredState::default()).remove(0);
    let queue = Queue::new("audit", "events", MULTICAST);
    assert_eq!(find_send_hazard(&observed, &queue), None);

    observed
        .diverts
        .insert("copy".into(), Divert::new("copy".into(), "#", "log"));
    assert!(
        find_send_hazard(&observed, &queue)
            .unwrap()
            .contains("the divert copy")
    );
    observed.broker.version = "2.43.0".into();
    assert!(find_send_hazard(&observed, &queue).unwrap().contains("2.44"));
}
