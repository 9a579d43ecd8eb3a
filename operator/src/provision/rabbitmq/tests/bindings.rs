//! Which bindings a plan creates and deletes.

use queueside_crds::model::{self, BindingSet, Filter, PruneScope};
use queueside_crds::spec::{QueueLimits, Routing};

use super::*;
use crate::provision::rabbitmq::entry::check_entry;
use crate::provision::rabbitmq::observed::QueueCounts;

fn create_topic(namespace: &str, name: &str, routing: Routing) -> Destination {
    Destination {
        key: ObjectKey::new(Kind::Topic, namespace, name),
        routing: Some(routing),
        dead_letters: DeadLetters::Never,
        tenant_limits: Some(QueueLimits::default()),
        ..create_queue(name, Settings::default())
    }
}

/// Returns the state in which `target` binds `topic` with `filter`, or not at all.
fn create_bound_state(topic: &Destination, target: &Destination, filter: Option<Filter>) -> DesiredState {
    let grantee = (topic.key.namespace != target.key.namespace).then(|| target.key.namespace.to_string());
    let binding = filter.map(|filter| model::Binding {
        topic: topic.clone(),
        filter,
        grantee: grantee.clone(),
    });
    let create_set = |destination: &Destination, bindings| BindingSet {
        destination: destination.clone(),
        bindings,
        prune_scope: PruneScope::Except([].into()),
        grantees: grantee.iter().cloned().collect(),
    };
    DesiredState {
        binding_sets: vec![
            create_set(topic, Vec::new()),
            create_set(target, Vec::from_iter(binding)),
        ],
        ..create_desired_state(&[topic.clone(), target.clone()], &[])
    }
}

fn select_subjects(subjects: &[&str]) -> Option<Filter> {
    Some(Filter {
        selector: None,
        subjects: subjects.iter().map(ToString::to_string).collect(),
    })
}

fn list_keys(observed: &ObservedState, source: &str, destination: &str) -> Vec<String> {
    let bindings = observed.iter_bindings_from(source);
    let bindings = bindings.filter(|binding| binding.destination == destination);
    bindings.map(|binding| binding.routing_key.clone()).collect()
}

#[test]
fn only_bindings_that_operator_created_are_deleted() {
    let topic = create_topic("shop", "news", Routing::Direct);
    let queue = create_queue("orders", Settings::default());
    let mut observed = create_broker(&json!({
        "queues": {"orders": {}},
        "exchanges": {"news": "direct"},
        "bindings": [["news", "orders", "adopted"], ["news", "orders", "foreign"]],
    }));
    for (subjects, expected) in [
        (
            select_subjects(&["adopted", "first"]),
            vec!["adopted", "first", "foreign"],
        ),
        (select_subjects(&["second"]), vec!["adopted", "foreign", "second"]),
        (None, vec!["adopted", "foreign"]),
    ] {
        let desired = create_bound_state(&topic, &queue, subjects);
        assert_eq!(apply_plan(&desired, &mut observed), None);
        assert_eq!(list_keys(&observed, "news", "orders"), expected);
        assert!(list_steps(&desired, &observed).is_empty());
    }
}

#[test]
fn foreign_headers_binding_is_used_only_if_it_routes_the_declared_messages() {
    let topic = create_topic("shop", "news", Routing::Properties);
    let queue = Destination {
        dead_letters: DeadLetters::Never,
        ..create_queue("orders", Settings::default())
    };
    let filter = Filter {
        selector: Some("region = 'EU'".into()),
        subjects: Vec::new(),
    };
    for (arguments, is_used) in [
        (json!({"region": "EU"}), true),
        (json!({"x-match": "all", "region": "EU", "x-note": 1}), true),
        (json!({"x-match": "any", "region": "EU", "tier": 1}), true),
        (json!({"x-match": "all", "region": "EU", "tier": 1}), false),
        (
            json!({"x-match": "all-with-x", "region": "EU", "x-note": 1}),
            false,
        ),
        (json!({"region": "US"}), false),
    ] {
        let mut observed =
            create_broker(&json!({"queues": {"orders": {}}, "exchanges": {"news": "headers"}}));
        observed.add_binding(Binding {
            arguments: parse_arguments(&arguments),
            ..Binding::new("news", "orders", "ignored")
        });
        let steps = list_steps(
            &create_bound_state(&topic, &queue, Some(filter.clone())),
            &observed,
        );
        assert_eq!(steps.is_empty(), is_used, "{arguments}");
    }
}

/// Returns an Endpoint of the namespace of `target` that may read the exchange `source` and write to `target`.
fn create_relay(source: &Destination, target: &Destination) -> DesiredEndpoint {
    let mut endpoint = create_consumer(&target.key.namespace, &[source.clone(), target.clone()]);
    let mut entries = endpoint.access.entries.clone();
    entries[0].usage = Usage::PerPodSubscription;
    entries[0].permissions = Permissions {
        per_pod_topics: [source.name.clone()].into(),
        ..Permissions::default()
    };
    entries[1].usage = Usage::Send;
    entries[1].permissions = Permissions {
        send_topics: [target.name.clone()].into(),
        ..Permissions::default()
    };
    endpoint.access.replace_entries(entries);
    endpoint
}

#[test]
fn binding_between_tenants_is_deleted_only_if_a_user_could_have_created_it() {
    let source = create_topic("shop", "news", Routing::Direct);
    let target = create_topic("billing", "relay", Routing::Direct);
    let create_binding = |key, arguments| Binding {
        destination_type: DestinationType::Exchange,
        arguments: parse_arguments(&arguments),
        ..Binding::new("news", "relay", key)
    };
    let mut observed = create_broker(&json!({"exchanges": {"news": "direct", "relay": "direct"}}));
    let mut desired = create_bound_state(&source, &target, select_subjects(&["declared"]));
    observed.add_binding(create_binding("older", json!({})));
    apply_plan(&desired, &mut observed);
    assert_eq!(list_keys(&observed, "news", "relay"), ["declared", "older"]);

    let relay = create_relay(&source, &target);
    let check_relay = |observed: &ObservedState| {
        check_entry(
            &DesiredState::default(),
            observed,
            &relay,
            &mut relay.access.entries[0].clone(),
        )
    };
    let error = check_relay(&observed).unwrap_err();
    assert!(error.message.contains("could bind news to relay"), "{error}");
    observed.remove_bindings(|binding| binding.routing_key == "older");
    assert_eq!(check_relay(&observed), Ok(()));
    apply_plan(&create_desired_state(&[], &[relay]), &mut observed);

    observed.add_binding(create_binding("unmarked", json!({})));
    observed.add_binding(create_binding("forged", json!({"x-qs-binding": ""})));
    // The target's resource is gone, so only the source's batch can delete them.
    desired.binding_sets.truncate(1);
    apply_plan(&desired, &mut observed);
    assert_eq!(list_keys(&observed, "news", "relay"), ["declared"]);
}

#[test]
fn dead_letter_quota_blocks_bound_queue_and_every_key_of_direct_topic() {
    let limits = Some(QueueLimits {
        max_messages: Some(1),
        ..QueueLimits::default()
    });
    let mut topic = create_topic("shop", "news", Routing::Direct);
    topic.dead_letters = DeadLetters::Own("news.dlq".into());
    let mut queue = create_queue("orders", Settings::default());
    topic.tenant_limits = limits;
    queue.tenant_limits = limits;
    let desired = create_bound_state(&topic, &queue, select_subjects(&["paid"]));
    let mut observed = create_broker(&json!({}));
    apply_plan(&desired, &mut observed);
    for (count, expected_keys, expected_policy) in [
        (10, vec!["#", "paid"], json!({"max-length": 0})),
        (0, vec![], Value::Null),
    ] {
        for name in ["news.dlq", "orders.dlq"] {
            let counts = QueueCounts {
                messages: Some(count),
                ..QueueCounts::default()
            };
            observed.queue_counts.insert(name.into(), counts);
        }
        apply_plan(&desired, &mut observed);
        assert_eq!(list_keys(&observed, "news", "_qs.full"), expected_keys);
        assert_eq!(get_definition(&observed, "_qs.p.orders"), expected_policy);
    }
}

#[test]
fn alternate_exchange_gets_managed_policy_only_if_none_is_in_effect() {
    let mut topic = create_topic("shop", "news", Routing::Fanout);
    topic
        .settings
        .native
        .insert("alternate-exchange".into(), json!("unrouted"));
    for (policy, expected) in [
        (json!({"alternate-exchange": "unrouted"}), Value::Null),
        (
            json!({"alternate-exchange": "other", "federation-upstream-set": "all"}),
            json!({"alternate-exchange": "unrouted", "federation-upstream-set": "all"}),
        ),
    ] {
        let mut observed = create_broker(&json!({"policy": policy}));
        assert_eq!(
            apply_plan(&create_desired_state(&[topic.clone()], &[]), &mut observed),
            None
        );
        assert_eq!(get_definition(&observed, "_qs.x.news"), expected);

        let plain_topic = create_topic("shop", "news", Routing::Fanout);
        apply_plan(&create_desired_state(&[plain_topic], &[]), &mut observed);
        assert_eq!(get_definition(&observed, "_qs.x.news"), Value::Null);
    }
}
