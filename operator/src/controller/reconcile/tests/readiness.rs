//! The status, the Events and the Secret of resources that are not being deleted.

use queueside_config::DeadLetter;

use super::*;
use crate::provision::{Inventory, QueueStats};

fn refuse_entry(check: &mut EntryCheck) {
    check.refusal = Some(ResourceError::unsafe_configuration(
        "a policy drops messages",
        None,
    ));
}

fn list_send_entries(update: &ResourceUpdate) -> Option<Vec<String>> {
    Some(get_written_config(update)?.send.into_keys().collect())
}

#[test]
fn new_endpoint_gets_secret_only_if_it_is_ready() {
    let cases = [
        (json!({"send": [{"queue": "orders"}]}), None, "Ready"),
        (
            json!({"send": [{"queue": "orders"}, {"queue": "missing"}]}),
            None,
            "NotFound",
        ),
        (json!({"send": [{"queue": "unprovisioned"}]}), None, "Waiting"),
        (json!({"send": "orders"}), None, "Invalid"),
        (
            json!({"send": [{"queue": "orders"}]}),
            Some(Reason::BrokerRefused),
            "BrokerRefused",
        ),
        (
            json!({"send": [{"queue": "unprovisioned"}]}),
            Some(Reason::BrokerUnreachable),
            "BrokerUnreachable",
        ),
    ];
    for (spec, broker_error, expected_reason) in cases {
        let mut cluster = TestCluster::new();
        cluster.apply(
            Kind::Queue,
            "unprovisioned",
            json!({"brokerRef": {"name": "main"}}),
        );
        let key = cluster.apply(Kind::Endpoint, "app", spec.clone());
        let update = match broker_error {
            Some(reason) => cluster.reconcile_failing(&key, reason, 0),
            None => cluster.reconcile(&key),
        };
        assert_eq!(get_reason(&update), expected_reason, "{spec}");
        assert_eq!(update.secret.is_some(), expected_reason == "Ready", "{spec}");
    }
}

#[test]
fn unchanged_endpoint_writes_nothing() {
    let mut cluster = TestCluster::new();
    let key = cluster.apply(
        Kind::Endpoint,
        "app",
        json!({"request": [{"queue": "orders"}], "receive": [{"topic": "news"}]}),
    );
    let first_update = cluster.reconcile(&key);
    let second_update = cluster.reconcile(&key);
    assert_eq!(second_update.status, first_update.status);
    assert!(second_update.secret.is_none() && second_update.events.is_empty());
    assert!(
        second_update
            .build_metadata_patch(cluster.store.get_state(&key).unwrap())
            .is_none()
    );
}

#[test]
fn refusal_keeps_active_entries_and_withholds_new_ones() {
    let cases = [
        (
            json!([{"queue": "orders", "confirm": false}, {"queue": "refunds"}]),
            vec!["orders"],
        ),
        (json!([{"queue": "refunds", "as": "orders"}]), vec![]),
    ];
    for (send, expected_entries) in cases {
        let mut cluster = TestCluster::new();
        let key = cluster.apply(Kind::Endpoint, "app", json!({"send": [{"queue": "orders"}]}));
        cluster.reconcile(&key);
        cluster.apply(Kind::Endpoint, "app", json!({"send": send}));
        let update = cluster.reconcile_with(&key, refuse_entry);
        assert_eq!(get_reason(&update), "Unsafe");
        assert_eq!(list_send_entries(&update).unwrap(), expected_entries, "{send}");
    }
}

#[test]
fn deleted_secret_is_restored_with_its_refused_active_entries() {
    let mut cluster = TestCluster::new();
    let key = cluster.apply(Kind::Endpoint, "app", json!({"send": [{"queue": "orders"}]}));
    let first_config = get_written_config(&cluster.reconcile(&key));
    cluster
        .store
        .apply_change(ObjectChange::ConfigSecret(key.clone(), None));
    assert_eq!(
        get_written_config(&cluster.reconcile_with(&key, refuse_entry)),
        first_config
    );
}

#[test]
fn edit_of_secret_does_not_change_active_entries() {
    let forged_spec = json!({"send": [{"queue": "orders"}, {"queue": "refunds"}]});
    let mut cluster = TestCluster::new();
    let template = cluster.apply(Kind::Endpoint, "template", forged_spec.clone());
    let forged_secret = cluster.reconcile(&template).secret.unwrap();
    for edited_secret in [forged_secret.secret(), &Default::default()] {
        let key = cluster.apply(Kind::Endpoint, "app", json!({"send": [{"queue": "orders"}]}));
        cluster.reconcile(&key);
        cluster.store.apply_change(ObjectChange::ConfigSecret(
            key.clone(),
            Some(edited_secret.into()),
        ));
        cluster.apply(Kind::Endpoint, "app", forged_spec.clone());
        assert_eq!(
            list_send_entries(&cluster.reconcile_with(&key, refuse_entry)).unwrap(),
            ["orders"]
        );
    }

    let key = build_key(Kind::Endpoint, "new");
    cluster.store.apply_change(ObjectChange::ConfigSecret(
        key.clone(),
        Some(forged_secret.secret().into()),
    ));
    cluster.apply(Kind::Endpoint, "new", forged_spec);
    assert!(
        cluster.start_revision(&key).endpoints[0]
            .active_entries
            .is_empty()
    );
}

#[test]
fn secret_that_is_missing_at_startup_is_restored_with_its_entries() {
    let mut cluster = TestCluster::new();
    let key = cluster.apply(Kind::Endpoint, "app", json!({"send": [{"queue": "orders"}]}));
    cluster.reconcile(&key);
    cluster.start_operator();
    assert_eq!(
        list_send_entries(&cluster.reconcile_with(&key, refuse_entry)).unwrap(),
        ["orders"]
    );
}

#[test]
fn entry_that_consumes_another_queue_is_new() {
    let mut cluster = TestCluster::new();
    let build_spec = |mode| json!({"receive": [{"topic": "news", "subscription": {"mode": mode}}]});
    let key = cluster.apply(Kind::Endpoint, "app", build_spec("PerPod"));
    cluster.reconcile(&key);
    cluster.apply(Kind::Endpoint, "app", build_spec("Shared"));
    let update = cluster.reconcile_with(&key, refuse_entry);
    assert!(get_written_config(&update).unwrap().receive.is_empty());
}

#[test]
fn outage_removes_deleted_entries_and_adds_no_new_ones() {
    let mut cluster = TestCluster::new();
    let key = cluster.apply(
        Kind::Endpoint,
        "app",
        json!({"send": [{"queue": "orders"}, {"topic": "news"}]}),
    );
    cluster.reconcile(&key);
    cluster.apply(
        Kind::Endpoint,
        "app",
        json!({"send": [{"queue": "orders"}, {"queue": "refunds"}]}),
    );
    let update = cluster.reconcile_failing(&key, Reason::BrokerUnreachable, 0);
    assert_eq!(list_send_entries(&update).unwrap(), ["orders"]);
    assert!(
        update.events.is_empty(),
        "an outage is an Event on the Broker only"
    );
    assert!(cluster.reconcile(&key).events.is_empty());
}

#[test]
fn entry_keeps_its_address_until_broker_has_the_new_one() {
    let mut cluster = TestCluster::new();
    let build_spec = |name| json!({"receive": [{"topic": "news", "subscription": {"name": name}}]});
    let key = cluster.apply(Kind::Endpoint, "app", build_spec("first"));
    cluster.reconcile(&key);
    cluster.apply(Kind::Endpoint, "app", build_spec("second"));
    assert!(
        cluster
            .reconcile_failing(&key, Reason::BrokerUnreachable, 0)
            .secret
            .is_none()
    );
    assert!(cluster.reconcile(&key).secret.is_some());
}

#[test]
fn dead_letter_override_is_published_and_survives_outage() {
    let mut cluster = TestCluster::new();
    let key = cluster.apply(Kind::Endpoint, "app", json!({"receive": [{"queue": "orders"}]}));
    let update = cluster.reconcile_with(&key, |check| check.dead_letter = Some(DeadLetter::Refuse));
    let entry = &get_written_config(&update).unwrap().receive["orders"];
    assert_eq!(
        (&entry.dead_letter, entry.max_deliveries),
        (&DeadLetter::Refuse, None)
    );
    assert!(
        cluster
            .reconcile_failing(&key, Reason::BrokerUnreachable, 0)
            .secret
            .is_none()
    );
}

#[test]
fn refused_call_is_retried_immediately_only_once() {
    let mut cluster = TestCluster::new();
    let key = build_key(Kind::Queue, "orders");
    let delays = [(); 2].map(|()| {
        cluster
            .reconcile_failing(&key, Reason::BrokerRefused, 0)
            .requeue_delay
    });
    assert_eq!(delays, [Some(REFUSAL_RETRY_DELAY), None]);
}

#[test]
fn result_of_ended_revision_is_discarded() {
    let mut cluster = TestCluster::new();
    let key = build_key(Kind::Queue, "orders");
    cluster.start_revision(&key);
    let old_revision = cluster.store.get_state(&key).unwrap().revision;
    cluster.apply(
        Kind::Queue,
        "orders",
        json!({"brokerRef": {"name": "main"}, "maxMessages": 5}),
    );
    cluster.start_revision(&key);
    assert!(!cluster.store.record_broker_result(
        &key,
        &cluster.broker,
        Some(old_revision),
        BrokerResult::default(),
        &[]
    ));
    assert!(compute_update(&cluster.store, &key, None, NOW).is_none());
}

#[test]
fn change_on_broker_is_drift_only_if_resource_was_in_sync() {
    for (starts_new_revision, expected_events) in [(false, vec!["DriftRepaired"]), (true, vec![])] {
        let mut cluster = TestCluster::new();
        let key = build_key(Kind::Queue, "orders");
        if starts_new_revision {
            cluster.start_revision(&key);
        }
        let changes = ["+ queue orders".to_owned()];
        cluster
            .store
            .record_broker_result(&key, &cluster.broker, None, BrokerResult::default(), &changes);
        let update = compute_update(&cluster.store, &key, None, NOW).unwrap();
        assert_eq!(list_event_reasons(&update), expected_events);
    }
}

#[test]
fn topic_count_is_absent_if_any_subscription_count_is_unknown() {
    for (second_count, expected_sum) in [(Some(3), Some(5)), (None, None)] {
        let cluster = TestCluster::new();
        let queues = [
            ("_qs.s.shop_first.news", Some(2)),
            ("_qs.s.shop_second.news", second_count),
        ]
        .map(|(queue, messages)| {
            (
                queue.to_owned(),
                QueueStats {
                    messages,
                    consumers: Some(0),
                },
            )
        });
        let inventory = Inventory {
            queues: queues.into(),
            ..Inventory::default()
        };
        let counts = resync::compute_counts(&cluster.store, &cluster.broker, &inventory);
        let status = &counts
            .iter()
            .find(|counts| counts.key.kind == Kind::Topic)
            .unwrap()
            .status;
        assert_eq!(status.messages, expected_sum);
        assert_eq!(status.retained_subscriptions, ["shop/first", "shop/second"]);
    }
}
