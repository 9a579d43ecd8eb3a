//! Tests of the resolution of routing, bindings, built-in topics, addresses and adopted dead-letter queues.

use queueside_crds::catalog::Catalog;
use queueside_crds::error::Reason::{self, Conflict, Invalid, NotFound, NotPermitted, Unsupported};
use queueside_crds::key::{Kind, ObjectKey};
use queueside_crds::manifests::Manifests;
use queueside_crds::model::{DeadLetters, PruneScope};
use queueside_crds::resolve::{ResolvedBindings, UserProvisioning};

use crate::{format_resource, parse_key, parse_manifests};

/// Parses a Broker of `broker_type` in the namespace `mq`, and `resources` of the form `KIND NAMESPACE/NAME SPEC`.
/// The namespaces `shop` and `billing` are tenants without a name prefix.
fn parse_resources(broker_type: &str, resources: &[&str]) -> (Manifests, Vec<ObjectKey>) {
    let selector = "{key: kubernetes.io/metadata.name, operator: In, values: [shop, billing]}";
    let tenant = format!("{{namespaceSelector: {{matchExpressions: [{selector}]}}, namePrefix: ''}}");
    let spec = format!(
        "type: {broker_type}, urls: ['amqp://mq'], management: {}, tenants: [{tenant}]",
        if broker_type == "AMQP" {
            "null"
        } else {
            "{urls: ['http://mq'], secretRef: {name: admin}}"
        }
    );
    let mut text = format_resource("Broker", "mq/main", &spec);
    let mut keys = Vec::new();
    for resource in resources {
        let mut words = resource.splitn(3, ' ');
        let [kind_name, namespaced_name, spec] = [(); 3].map(|()| words.next().unwrap_or_default());
        let kind = Kind::CUSTOM
            .into_iter()
            .find(|kind| kind.name() == kind_name)
            .unwrap();
        let broker_ref = if kind == Kind::Endpoint {
            ""
        } else {
            "brokerRef: {name: main, namespace: mq}, "
        };
        text += &format_resource(kind_name, namespaced_name, &format!("{broker_ref}{spec}"));
        keys.push(parse_key(kind, namespaced_name));
    }
    (parse_manifests(&text), keys)
}

fn resolve_bindings(catalog: &Catalog, key: &ObjectKey) -> ResolvedBindings {
    catalog.resolve_bindings(&catalog.resolve_destination(key).unwrap())
}

/// Returns the reason and the message of the first error of `key`.
fn find_error(catalog: &Catalog, key: &ObjectKey) -> Option<(Reason, String)> {
    let error = if key.kind == Kind::Endpoint {
        let resolved = catalog.resolve_endpoint(key, UserProvisioning::Managed("test"));
        resolved.unwrap().errors.into_iter().next()
    } else {
        match catalog.resolve_destination(key) {
            Ok(resolved) => catalog
                .resolve_bindings(&resolved)
                .list_field_errors()
                .next()
                .or(resolved.settings_error),
            Err(error) => Some(error),
        }
    };
    error.map(|error| (error.reason, error.message))
}

/// Asserts that only the last of `resources` can have an error, and that it has the `expected` reason and word.
#[track_caller]
fn assert_last_error(broker_type: &str, resources: &[&str], expected: Option<(Reason, &str)>) {
    let (manifests, keys) = parse_resources(broker_type, resources);
    let mut errors = Vec::from_iter(keys.iter().map(|key| find_error(manifests.catalog(), key)));
    let is_expected = match (errors.pop().flatten(), expected) {
        (Some((reason, message)), Some((expected_reason, word))) => {
            assert!(message.contains(word), "{resources:?}: {message}");
            reason == expected_reason
        }
        (error, _) => {
            assert_eq!(error, None, "{resources:?}");
            expected.is_none()
        }
    };
    assert!(is_expected, "{resources:?} does not have the error {expected:?}");
    assert!(errors.iter().all(Option::is_none), "{resources:?}: {errors:?}");
}

#[test]
fn filter_of_binding_and_of_subscription_must_suit_routing() {
    for (routing, subjects, selector, expected_word) in [
        ("Properties", "[]", "'a = 1'", None),
        ("Properties", "[a]", "null", Some("requires routing")),
        ("Subject", "['a.*', '']", "null", None),
        ("Direct", "[a.b, '']", "null", None),
        ("Direct", "[]", "null", Some("is required")),
        ("Direct", "['a.*']", "null", Some("wildcards")),
        ("Fanout", "[]", "null", None),
        ("Fanout", "[a]", "null", Some("requires routing")),
        ("Fanout", "[]", "'a = 1'", Some("does not filter")),
    ] {
        let topic = format!("Topic shop/news routing: {routing}");
        let queue =
            format!("Queue shop/a bindings: [{{topic: news, subjects: {subjects}, selector: {selector}}}]");
        let endpoint = format!(
            "Endpoint shop/a receive: [{{topic: news, selector: {selector}, subscription: {{subjects: {subjects}}}}}]"
        );
        for broker_type in ["RabbitMQ", "Artemis"] {
            for resource in [&queue, &endpoint] {
                assert_last_error(
                    broker_type,
                    &[&topic, resource],
                    expected_word.map(|word| (Invalid, word)),
                );
            }
        }
    }
}

#[test]
fn binding_needs_existing_topic_and_bind_grant() {
    let queue = "Queue billing/a bindings: [{topic: news, namespace: shop}]";
    for (topic, expected) in [
        (
            "Topic shop/news allow: [{namespace: billing, verbs: [bind]}]",
            None,
        ),
        (
            "Topic shop/news allow: [{namespace: billing, verbs: [send, request, receive]}]",
            Some((NotPermitted, "verb bind")),
        ),
        (
            "Topic shop/news allow: [{namespace: other, verbs: [bind]}]",
            Some((NotPermitted, "verb bind")),
        ),
        (
            "Topic shop/other",
            Some((NotFound, "spec.bindings[0]: Topic shop/news")),
        ),
    ] {
        assert_last_error("RabbitMQ", &[topic, queue], expected);
    }
}

#[test]
fn topic_grants_bind_only_to_tenants() {
    let topic = "Topic shop/news allow: [{namespace: billing, verbs: [bind]}, {namespace: other, verbs: [bind]}, \
        {namespace: mq, verbs: [receive]}]";
    let (manifests, keys) = parse_resources("RabbitMQ", &[topic]);
    let grantees = resolve_bindings(manifests.catalog(), &keys[0]).set.grantees;
    assert_eq!(Vec::from_iter(grantees), ["billing"]);
}

#[test]
fn binding_that_does_not_resolve_is_not_pruned() {
    let to_set = |names: &[&str]| names.iter().map(ToString::to_string).collect();
    for (second_binding, expected) in [
        ("{topic: b}", PruneScope::Except(to_set(&[]))),
        ("{topic: b, subjects: [x]}", PruneScope::Except(to_set(&["b"]))),
        ("{topic: missing}", PruneScope::Only(to_set(&["a"]))),
    ] {
        let queue = format!("Queue shop/q bindings: [{{topic: a}}, {second_binding}]");
        let (manifests, keys) = parse_resources("RabbitMQ", &[&queue, "Topic shop/a", "Topic shop/b"]);
        let set = resolve_bindings(manifests.catalog(), &keys[0]).set;
        assert_eq!(set.bindings[0].topic.name, "a");
        assert_eq!(set.prune_scope, expected);
    }
}

#[test]
fn cycle_of_topics_is_refused_unless_broker_stops_it() {
    let topics = [
        "Topic shop/a bindings: [{topic: b}]",
        "Topic shop/b bindings: [{topic: c}]",
        "Topic shop/c bindings: [{topic: a}]",
    ];
    assert_last_error("RabbitMQ", &topics, None);
    let (manifests, keys) = parse_resources("Artemis", &topics);
    let (reason, message) = find_error(manifests.catalog(), &keys[0]).unwrap();
    assert!(reason == Unsupported && message.contains("cycle"), "{message}");
    assert_last_error(
        "RabbitMQ",
        &["Topic shop/a bindings: [{topic: a}]"],
        Some((Invalid, "itself")),
    );
}

#[test]
fn field_without_equivalent_is_refused_by_name() {
    for (broker_type, resource, field) in [
        ("AMQP", "Queue shop/a bindings: [{topic: news}]", "bindings"),
        ("AMQP", "Topic shop/a bindings: [{topic: news}]", "bindings"),
        ("AMQP", "Queue shop/a queueType: Classic", "queueType"),
        ("AMQP", "Queue shop/a address: b", "address"),
        ("Artemis", "Queue shop/a queueType: Quorum", "queueType"),
        ("RabbitMQ", "Queue shop/a address: b", "address"),
    ] {
        assert_last_error(
            broker_type,
            &["Topic shop/news", resource],
            Some((Unsupported, field)),
        );
    }
}

#[test]
fn built_in_topic_is_adopted_only_in_broker_namespace() {
    for (resource, expected) in [
        ("Topic mq/a name: amq.topic, routing: Subject", None),
        (
            "Topic shop/a name: amq.topic, routing: Subject",
            Some((NotPermitted, "built-in")),
        ),
        ("Topic mq/a name: amq.topic", Some((Invalid, "routing: Subject"))),
        (
            "Topic mq/a name: amq.match, deletionPolicy: Delete",
            Some((Unsupported, "deletionPolicy")),
        ),
        ("Topic mq/a name: amq.default", Some((Invalid, "reserved"))),
        ("Queue mq/a name: amq.topic", Some((Invalid, "reserved"))),
    ] {
        assert_last_error("RabbitMQ", &[resource], expected);
    }
    let (manifests, keys) = parse_resources("RabbitMQ", &["Topic mq/a name: amq.match"]);
    let destination = manifests
        .catalog()
        .resolve_destination(&keys[0])
        .unwrap()
        .destination;
    assert_eq!(
        destination.dead_letters,
        DeadLetters::Own("_qs.d.amq.match".into())
    );
}

#[test]
fn queue_with_dead_letter_name_conflicts_unless_source_names_it() {
    let conflict = Some((Conflict, "set deadLetterQueue: failed"));
    for (source, expected) in [
        ("Queue shop/other", None),
        ("Queue shop/orders deadLetterQueue: failed", None),
        ("Topic shop/orders deadLetterQueue: failed", None),
        ("Queue shop/orders", conflict),
        ("Queue shop/orders deadLettering: Never", conflict),
        ("Topic billing/orders", conflict),
    ] {
        assert_last_error(
            "RabbitMQ",
            &[source, "Queue shop/failed name: orders.dlq"],
            expected,
        );
    }
}

#[test]
fn queue_shares_name_only_with_topic_that_it_binds() {
    let conflict = Some((Conflict, "already owns"));
    let topic = "Topic shop/celery deadLettering: Never, allow: [{namespace: billing, verbs: [bind]}]";
    for (broker_type, topic, queue, expected) in [
        (
            "RabbitMQ",
            topic,
            "Queue shop/celery bindings: [{topic: celery}]",
            None,
        ),
        ("RabbitMQ", topic, "Queue shop/celery", conflict),
        (
            "RabbitMQ",
            topic,
            "Queue billing/celery bindings: [{topic: celery, namespace: shop}]",
            conflict,
        ),
        (
            "RabbitMQ",
            "Topic shop/celery",
            "Queue shop/celery bindings: [{topic: celery}]",
            conflict,
        ),
        (
            "Artemis",
            topic,
            "Queue shop/celery bindings: [{topic: celery}]",
            conflict,
        ),
    ] {
        assert_last_error(broker_type, &[topic, queue], expected);
    }
}

#[test]
fn address_is_shared_only_within_namespace() {
    let conflict = Some((Conflict, "address"));
    for (first, second, expected) in [
        ("Queue shop/a address: in", "Queue shop/b address: in", None),
        (
            "Queue shop/a address: in",
            "Queue billing/b address: in",
            conflict,
        ),
        ("Queue shop/a address: in", "Topic billing/in", conflict),
        ("Queue shop/a address: in.dlq", "Queue billing/in", conflict),
        ("Queue shop/in", "Queue billing/b address: in", conflict),
        ("Queue shop/in", "Queue billing/b address: in.dlq", conflict),
    ] {
        assert_last_error("Artemis", &[first, second], expected);
    }
}

#[test]
fn subject_is_in_address_unless_no_topic_can_route_by_it() {
    for (routing, other_resource, expected) in [
        ("Direct", "Queue shop/b", true),
        ("Fanout", "Queue shop/b", true),
        ("Properties", "Queue shop/b bindings: [{topic: a}]", false),
        (
            "Properties",
            "Topic shop/b routing: Subject, bindings: [{topic: a}]",
            true,
        ),
    ] {
        let topic = format!("Topic shop/a routing: {routing}");
        let (manifests, keys) = parse_resources(
            "RabbitMQ",
            &["Endpoint shop/app send: [{topic: a}]", &topic, other_resource],
        );
        let resolved = manifests
            .catalog()
            .resolve_endpoint(&keys[0], UserProvisioning::Managed("test"));
        assert_eq!(
            resolved.unwrap().config.send["a"].subject_in_address,
            expected,
            "{routing}"
        );
    }
}
