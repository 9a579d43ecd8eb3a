//! The specs that `import` derives from queues.

use queueside_crds::spec::DeadLettering;

use super::*;
use crate::provision::ImportableDestination;
use crate::provision::rabbitmq::entry::check_entry;
use crate::provision::rabbitmq::import::describe_topology;

fn to_destination(imported: &ImportableDestination) -> Destination {
    let mut queue = create_queue(&imported.name, imported.settings.clone());
    queue.queue_type = imported.queue_type;
    queue.dead_letters = match (imported.dead_lettering, &imported.dead_letter_queue) {
        (DeadLettering::Queue, None) => queue.dead_letters,
        (DeadLettering::Queue, Some(target)) => DeadLetters::Shared(target.clone()),
        (DeadLettering::Broker, _) => DeadLetters::Broker,
        (DeadLettering::Never, _) => DeadLetters::Never,
    };
    queue
}

#[test]
fn imported_queue_has_empty_plan_and_explicit_lossy_settings() {
    let observed = create_broker(&json!({
        "queues": {
            "capped": {"x-max-length": 5},
            "expiring": {"x-message-ttl": 5, "x-dead-letter-exchange": "missing"},
            "retried": {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": "waiting"},
            "routed": {"x-queue-type": "quorum", "x-dead-letter-exchange": "", "x-dead-letter-routing-key": "capped"},
            "unused": {"x-expires": 5},
            "waiting": {"x-message-ttl": 5, "x-dead-letter-exchange": "", "x-dead-letter-routing-key": "retried"},
        },
        "policy": {"plugin-key": 1},
        "operatorPolicy": {"max-length-bytes": 1_000_000},
    }));
    let listing = describe_topology(&observed);
    let mut summaries = Vec::new();
    for queue in listing.destinations.iter().map(to_destination) {
        let Settings {
            when_full,
            message_ttl,
            ..
        } = queue.settings;
        summaries.push(format!(
            "{} {:?} {when_full:?} {}",
            queue.name,
            queue.dead_letters,
            message_ttl.is_some()
        ));
        let plan = build_plan(&create_desired_state(&[queue], &[]), &observed);
        assert!(plan.steps.is_empty() && plan.errors.is_empty(), "{plan:?}");
    }
    assert_eq!(
        summaries,
        [
            "capped Never DropOldest false",
            "expiring Never DropOldest true",
            "retried Broker DropOldest false",
            "routed Shared(\"capped\") DropOldest false",
            "waiting Broker DropOldest true",
        ]
    );
    let skipped_names = Vec::from_iter(listing.skipped.iter().map(|object| object.name.as_str()));
    assert_eq!(
        skipped_names,
        [
            "dead-lettering of queue expiring",
            "unused",
            "policy",
            "operatorPolicy"
        ]
    );
}

#[test]
fn explicit_delivery_limit_without_route_is_kept_and_refuses_consumers() {
    for description in [
        json!({"queues": {"orders": {"x-queue-type": "quorum", "x-delivery-limit": 3}}}),
        json!({"queues": {"orders": {"x-queue-type": "quorum"}}, "policy": {"delivery-limit": 3}}),
    ] {
        let observed = create_broker(&description);
        let queues = [to_destination(&describe_topology(&observed).destinations[0])];
        let mut consumer = create_consumer("shop", &queues);
        consumer.users.clear();
        let desired = create_desired_state(&queues, &[consumer.clone()]);
        let plan = build_plan(&desired, &observed);
        assert!(plan.steps.is_empty() && plan.errors.is_empty(), "{plan:?}");

        let mut entry = consumer.access.entries[0].clone();
        let error = check_entry(&desired, &observed, &consumer, &mut entry).unwrap_err();
        assert!(error.message.contains("delivery-limit = 3"), "{error}");

        entry.usage = Usage::ReceiveDeadLetters;
        entry.destination = Destination {
            dead_letters: DeadLetters::Shared("orders".into()),
            ..create_queue("source", Settings::default())
        };
        let error = check_entry(&desired, &observed, &consumer, &mut entry).unwrap_err();
        assert!(error.message.contains("delivery-limit = 3"), "{error}");
    }
}

#[test]
fn managed_queue_is_imported_with_its_own_spec() {
    let mut observed = create_broker(&json!({}));
    let queues = [create_queue("orders", Settings::default())];
    apply_plan(&create_desired_state(&queues, &[]), &mut observed);
    let listing = describe_topology(&observed);
    assert_eq!(to_destination(&listing.destinations[0]), queues[0]);
    assert_eq!(listing.skipped, []);
}

#[test]
fn route_for_only_some_keys_names_its_dead_letter_queue_and_sidecar_sends_copies() {
    let observed = create_broker(&json!({
        "queues": {"orders": {"x-dead-letter-exchange": "failures"}, "orders.dlq": {}},
        "exchanges": {"events": "direct", "failures": "direct"},
        "bindings": [["events", "orders", "paid"], ["failures", "orders.dlq", "paid"]],
    }));
    let queues = [to_destination(&describe_topology(&observed).destinations[0])];
    assert_eq!(queues[0].dead_letters, DeadLetters::Shared("orders.dlq".into()));
    let desired = create_desired_state(&queues, &[]);
    let plan = build_plan(&desired, &observed);
    assert!(plan.steps.is_empty() && plan.errors.is_empty(), "{plan:?}");

    let consumer = create_consumer("shop", &queues);
    let mut entry = consumer.access.entries[0].clone();
    check_entry(&desired, &observed, &consumer, &mut entry).unwrap();
    assert!(
        matches!(entry.dead_letter, Some(DeadLetter::Forward { .. })),
        "{entry:?}"
    );
    assert!(entry.permissions.send_queues.contains("orders.dlq"));
}
