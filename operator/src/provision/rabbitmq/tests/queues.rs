//! What the planner overrides and refuses on queues and exchanges.

use queueside_crds::error::Reason;
use queueside_crds::spec::{QueueLimits, Risk, WhenFull};
use queueside_crds::units::DurationSpec;

use queueside_crds::spec;

use super::*;
use crate::provision::rabbitmq::observed::QueueCounts;

/// Returns the Queue `orders` with the settings that `spec` names.
fn create_orders(spec: &str) -> Destination {
    let mut queue = create_queue("orders", Settings::default());
    for word in spec.split_whitespace() {
        match word {
            "maxMessages" => queue.settings.max_messages = Some(6),
            "messageTTL" => queue.settings.message_ttl = Some(DurationSpec { millis: 5 }),
            "DropOldest" => queue.settings.when_full = WhenFull::DropOldest,
            "singleActiveConsumer" => queue.settings.single_active_consumer = true,
            "Classic" => queue.queue_type = Some(spec::QueueType::Classic),
            "Never" => queue.dead_letters = DeadLetters::Never,
            "Broker" => queue.dead_letters = DeadLetters::Broker,
            "deadLetterQueue" => queue.dead_letters = DeadLetters::Shared("failed".into()),
            _ => panic!("unknown word {word}"),
        }
    }
    queue
}

#[test]
fn managed_policy_inherits_only_settings_that_lose_nothing() {
    // The foreign policy, the spec, and the expected managed policies of the queue and its dead-letter queue.
    for (policy, spec, expected) in [
        (
            json!({"queue-mode": "lazy"}),
            "maxMessages",
            json!([{"max-length": 6}, null]),
        ),
        (json!({"consumer-timeout": 9}), "", json!([null, null])),
        (
            json!({"max-length": 9, "message-ttl": 5, "expires": 9, "delivery-limit": 1}),
            "",
            json!([{"max-length": 9, "message-ttl": 5}, {"overflow": "reject-publish"}]),
        ),
        (
            json!({"message-ttl": 5}),
            "Never",
            json!([{"overflow": "reject-publish"}, null]),
        ),
        (
            json!({"overflow": "reject-publish-dlx", "plugin-key": 1, "target-group-size": 3}),
            "",
            json!([{"overflow": "reject-publish", "target-group-size": 3}, {"target-group-size": 3}]),
        ),
    ] {
        let mut observed = create_broker(&json!({"policy": policy}));
        assert_eq!(
            apply_plan(&create_desired_state(&[create_orders(spec)], &[]), &mut observed),
            None
        );
        let definitions = ["_qs.p.orders", "_qs.p.orders.dlq"].map(|name| get_definition(&observed, name));
        assert_eq!(json!(definitions), expected, "{policy}");
        let expected_priority = if policy["queue-mode"].is_null() { 501 } else { 100 };
        for managed_policy in observed.managed_policies.values() {
            assert_eq!(managed_policy.priority, expected_priority, "{policy}");
        }
    }
}

#[test]
fn lossy_setting_is_refused_by_name_and_harmless_setting_is_accepted() {
    let adopt = |arguments: Value| json!({"queues": {"orders": arguments}});
    let adopt_with_policy =
        |policy: Value| json!({"queues": {"orders": {}}, "pattern": "^orders$", "policy": policy});
    let add_operator_policy = |pattern: &str, policy: Value| json!({"queues": {"failed": {}}, "pattern": pattern, "operatorPolicy": policy});
    let create_retry_loop = |source_ttl: Option<u64>, return_key: &str| {
        let mut broker = json!({
            "queues": {
                "orders": {"x-dead-letter-exchange": "retry"},
                "wait": {"x-message-ttl": 9, "x-dead-letter-exchange": "main"},
            },
            "exchanges": {"retry": "direct", "main": "direct"},
            "bindings": [["retry", "wait", "orders"], ["main", "orders", return_key], ["retry", "wait", return_key]],
        });
        if let Some(ttl) = source_ttl {
            broker["queues"]["orders"]["x-message-ttl"] = json!(ttl);
        }
        broker
    };
    for (broker, spec, expected_text) in [
        (
            add_operator_policy(".*", json!({"max-length": 9, "target-group-size": 3})),
            "",
            None,
        ),
        (
            add_operator_policy("^orders$", json!({"message-ttl": 9, "delivery-limit": 9})),
            "",
            None,
        ),
        (
            add_operator_policy(".*", json!({"overflow": "drop-head"})),
            "",
            None,
        ),
        (
            add_operator_policy(".*", json!({"message-ttl": 9})),
            "",
            Some("message-ttl = 9"),
        ),
        (
            add_operator_policy(".*", json!({"message-ttl": 1})),
            "Never messageTTL",
            Some("message-ttl = 1"),
        ),
        (
            add_operator_policy(".*", json!({"expires": 9})),
            "",
            Some("expires = 9"),
        ),
        (
            add_operator_policy(".*", json!({"delivery-limit": 9})),
            "",
            Some("delivery-limit = 9"),
        ),
        (
            add_operator_policy(".*", json!({"acquired-limit": 9})),
            "Never",
            Some("acquired-limit = 9"),
        ),
        (
            add_operator_policy(".*", json!({"plugin-key": 9})),
            "",
            Some("plugin-key = 9"),
        ),
        (
            add_operator_policy(".*", json!({"overflow": "drop-head"})),
            "maxMessages",
            Some("overflow"),
        ),
        (
            add_operator_policy(".*", json!({"overflow": "reject-publish"})),
            "maxMessages DropOldest",
            Some("overflow"),
        ),
        (
            add_operator_policy("dlq$", json!({"max-length": 9})),
            "messageTTL DropOldest",
            None,
        ),
        (
            add_operator_policy("^failed$", json!({"max-length": 9, "overflow": "reject-publish"})),
            "messageTTL DropOldest deadLetterQueue",
            Some("max-length = 9"),
        ),
        (
            add_operator_policy("^failed$", json!({"message-ttl": 9})),
            "deadLetterQueue",
            Some("message-ttl = 9"),
        ),
        (
            adopt(json!({"x-max-priority": 9, "x-application-tag": 1})),
            "",
            None,
        ),
        (adopt(json!({"x-message-ttl": 5})), "", None),
        (adopt(json!({"x-message-ttl": 5})), "Never messageTTL", None),
        (
            adopt(json!({"x-message-ttl": 5})),
            "Never",
            Some("x-message-ttl = 5"),
        ),
        (adopt(json!({"x-max-length": 5})), "DropOldest", None),
        (adopt(json!({"x-max-length": 5})), "", Some("x-max-length = 5")),
        (
            adopt(json!({"x-max-length": 5})),
            "maxMessages",
            Some("maxMessages"),
        ),
        (
            adopt(json!({})),
            "singleActiveConsumer",
            Some("singleActiveConsumer"),
        ),
        (adopt(json!({"x-expires": 5})), "", Some("x-expires = 5")),
        (
            adopt(json!({"x-message-deduplication": true})),
            "",
            Some("x-message-deduplication"),
        ),
        (
            adopt(json!({"x-queue-type": "quorum", "x-delivery-limit": 3})),
            "",
            None,
        ),
        (
            adopt(json!({"x-queue-type": "quorum", "x-delivery-limit": 3})),
            "Broker",
            Some("x-delivery-limit = 3"),
        ),
        (
            adopt(json!({"x-dead-letter-exchange": "missing"})),
            "Broker",
            None,
        ),
        (
            adopt(json!({"x-dead-letter-exchange": "missing"})),
            "",
            Some("x-dead-letter-exchange"),
        ),
        (
            adopt_with_policy(json!({"dead-letter-exchange": "missing"})),
            "",
            None,
        ),
        (adopt_with_policy(json!({"expires": 5})), "", Some("expires = 5")),
        (
            adopt_with_policy(json!({"plugin-key": 5})),
            "",
            Some("plugin-key = 5"),
        ),
        (create_retry_loop(None, "orders"), "", None),
        (
            create_retry_loop(None, "other"),
            "",
            Some("routes the key \"orders\" to no durable queue"),
        ),
        (create_retry_loop(Some(5), "orders"), "", Some("cycle")),
    ] {
        let mut desired = create_desired_state(&[create_orders(spec)], &[]);
        let plan = build_plan(&desired, &create_broker(&broker));
        let message = plan.errors.first().map(|(_, error)| error.message.as_str());
        let case = format!("{broker} with {spec:?}: {message:?}");
        assert_eq!(message.is_some(), expected_text.is_some(), "{case}");
        assert!(
            message
                .unwrap_or_default()
                .contains(expected_text.unwrap_or_default()),
            "{case}"
        );

        desired.allowed_risks.insert(Risk::OperatorPolicy);
        let is_refused_for_other_cause = expected_text.is_some() && broker["operatorPolicy"].is_null();
        let plan = build_plan(&desired, &create_broker(&broker));
        assert_eq!(!plan.errors.is_empty(), is_refused_for_other_cause, "{case}");
        assert!(
            !is_refused_for_other_cause || plan.steps.is_empty(),
            "{case}: {:?}",
            plan.steps
        );
    }
}

#[test]
fn queue_that_is_not_permanent_or_is_a_stream_is_refused() {
    type Edit = fn(&mut Queue);
    let cases: [(Edit, &str); 4] = [
        (|queue| queue.queue_type = QueueType::Other, "stream"),
        (|queue| queue.exclusive = true, "exclusive"),
        (|queue| queue.auto_delete = true, "auto-delete"),
        (|queue| queue.durable = false, "non-durable"),
    ];
    for (edit_queue, expected_text) in cases {
        let mut observed = create_broker(&json!({"queues": {"orders": {}}}));
        edit_queue(observed.queues.get_mut("orders").unwrap());
        let error = apply_plan(&create_desired_state(&[create_orders("")], &[]), &mut observed).unwrap();
        assert!(
            error.reason == Reason::Immutable && error.message.contains(expected_text),
            "{error}"
        );
    }
}

#[test]
fn queue_is_refused_if_broker_reports_another_effective_policy() {
    let desired = create_desired_state(&[create_orders("maxMessages")], &[]);
    let mut observed = create_broker(&json!({}));
    apply_plan(&desired, &mut observed);
    for (reported, is_refused) in [
        (json!({"max-length": 6, "consumer-timeout": 9}), false),
        (json!({}), true),
        (json!({"max-length": 6, "message-ttl": 9}), true),
    ] {
        observed
            .queues
            .get_mut("orders")
            .unwrap()
            .effective_policy_definition = Some(parse_arguments(&reported));
        assert_eq!(
            apply_plan(&desired, &mut observed).is_some(),
            is_refused,
            "{reported}"
        );
    }
}

#[test]
fn tie_between_foreign_policies_is_broken_by_managed_policy() {
    let mut observed = create_broker(&json!({"policy": {"consumer-timeout": 9}}));
    let mut tied_policy = observed.foreign_policies.iter().next().unwrap().clone();
    tied_policy.name = "tied".into();
    tied_policy.definition = parse_arguments(&json!({"expires": 9}));
    observed.add_policy(tied_policy);
    apply_plan(&create_desired_state(&[create_orders("")], &[]), &mut observed);
    assert_eq!(
        get_definition(&observed, "_qs.p.orders"),
        json!({"consumer-timeout": 9})
    );
}

#[test]
fn delivery_limit_of_imported_queue_is_disabled_once_it_is_consumed() {
    let queues = [create_orders("Never")];
    let mut observed = create_broker(&json!({"queues": {"orders": {"x-queue-type": "quorum"}}}));
    let queue_only = create_desired_state(&queues, &[]);
    assert!(list_steps(&queue_only, &observed).is_empty());

    apply_plan(
        &create_desired_state(&[], &[create_consumer("shop", &queues)]),
        &mut observed,
    );
    assert_eq!(
        get_definition(&observed, "_qs.p.orders"),
        json!({"delivery-limit": -1})
    );
    assert!(list_steps(&queue_only, &observed).is_empty());
}

#[test]
fn sends_are_refused_while_dead_letters_exceed_tenant_quota() {
    let mut queues = [
        create_orders("deadLetterQueue"),
        create_queue("failed", Settings::default()),
    ];
    for queue in &mut queues {
        queue.tenant_limits = Some(QueueLimits {
            max_messages: Some(10),
            ..QueueLimits::default()
        });
    }
    let desired = create_desired_state(&queues, &[]);
    let mut observed = create_broker(&json!({}));
    // Without a count, the previous state is kept.
    for (dead_letter_count, expected_target) in [
        (Some(99), "orders"),
        (Some(100), "_qs.full"),
        (None, "_qs.full"),
        (Some(0), "orders"),
        (None, "orders"),
    ] {
        let counts = QueueCounts {
            messages: dead_letter_count,
            ..QueueCounts::default()
        };
        observed.queue_counts.insert("failed.dlq".into(), counts.clone());
        let messages = counts.messages.map(|count| count.min(10));
        observed
            .queue_counts
            .insert("failed".into(), QueueCounts { messages, ..counts });
        let error = apply_plan(&desired, &mut observed);
        let targets = Vec::from_iter(
            observed
                .iter_bindings_from("_qs.q.orders")
                .map(|binding| &binding.destination),
        );
        assert_eq!(targets, [expected_target], "{dead_letter_count:?}");
        assert_eq!(error.is_some(), expected_target == "_qs.full");
    }
}

#[test]
fn new_classic_queue_rejects_at_its_limit_and_can_change_when_full() {
    let mut observed = create_broker(&json!({"policy": {"message-ttl": 9, "expires": 9}}));
    for (spec, expected) in [
        (
            "Classic Never maxMessages",
            json!({"max-length": 6, "overflow": "reject-publish"}),
        ),
        ("Classic Never maxMessages DropOldest", json!({"max-length": 6})),
    ] {
        let desired = create_desired_state(&[create_orders(spec)], &[]);
        assert_eq!(apply_plan(&desired, &mut observed), None, "{spec}");
        assert_eq!(observed.queues["orders"].queue_type, QueueType::Classic);
        assert_eq!(get_definition(&observed, "_qs.p.orders"), expected, "{spec}");
    }
}

#[test]
fn existing_queue_of_another_type_than_queue_type_is_refused() {
    let mut observed = create_broker(&json!({"queues": {"orders": {"x-queue-type": "quorum"}}}));
    let desired = create_desired_state(&[create_orders("Classic")], &[]);
    assert!(list_steps(&desired, &observed).is_empty());
    let error = apply_plan(&desired, &mut observed).unwrap();
    assert!(
        error.reason == Reason::Immutable && error.message.contains("queueType"),
        "{error}"
    );
}

#[test]
fn ttl_is_refused_if_new_classic_dead_letter_queue_has_limit() {
    let mut target = create_orders("Classic maxMessages");
    target.name = "failed".into();
    let queues = [create_orders("Classic messageTTL deadLetterQueue"), target];
    let error = apply_plan(
        &create_desired_state(&queues, &[]),
        &mut create_broker(&json!({})),
    )
    .unwrap();
    assert!(error.message.contains("limited by maxMessages"), "{error}");
}

#[test]
fn dead_letter_queue_is_refused_unless_native_route_reaches_it() {
    let mut queue = create_orders("deadLetterQueue");
    queue
        .settings
        .native
        .insert("x-dead-letter-exchange".into(), json!("failures"));
    let desired = create_desired_state(&[queue], &[]);
    let mut observed = create_broker(&json!({"queues": {"failed": {}}, "exchanges": {"failures": "fanout"}}));
    assert_eq!(apply_plan(&desired, &mut observed), None);
    let error = apply_plan(&desired, &mut observed).unwrap();
    assert!(
        error.message.contains("do not reach the deadLetterQueue failed"),
        "{error}"
    );

    perform_action(
        &mut observed,
        Action::Bind(Binding::new("failures", "failed", "")),
    );
    assert_eq!(apply_plan(&desired, &mut observed), None);
}
