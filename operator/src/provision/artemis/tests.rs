//! Tests of the planner and of the entry check, on a simulated node.

use std::collections::BTreeSet;
use std::time::Duration;

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::subsequence;
use proptest::test_runner::RngSeed;
use queueside_config::DeadLetter;
use queueside_crds::key::{Kind, ObjectKey};
use queueside_crds::model::{
    DeadLetters, Destination, EntryAccess, EntryId, EntryList, Permissions, Settings, SubscriptionQueue,
    Usage,
};
use queueside_crds::spec::{Risk, Routing};
use queueside_crds::units::DurationSpec;
use serde_json::{Value, json};

use super::observed::{ANYCAST, Divert, Queue};
use super::roles::{self, Markers, Roles};
use super::safety;
use super::simulator::SimulatedNode;
use crate::provision::desired::{DesiredState, Removal};
use crate::provision::strategies;

pub fn build_queue(name: &str, dead_letters: DeadLetters) -> Destination {
    Destination {
        key: ObjectKey::new(Kind::Queue, "shop", name),
        name: name.into(),
        routing: None,
        settings: Settings::default(),
        dead_letters,
        tenant_limits: None,
        queue_type: None,
        address: None,
    }
}

pub fn build_desired(destinations: &[&Destination]) -> DesiredState {
    DesiredState {
        destinations: destinations.iter().copied().cloned().collect(),
        ..DesiredState::default()
    }
}

fn generate_wildcard_settings() -> impl Strategy<Value = Value> {
    let candidates = vec![
        ("expiryDelay", json!(5)),
        ("minExpiryDelay", json!(9000)),
        ("noExpiry", json!(true)),
        ("maxSizeBytes", json!(-1)),
        ("addressFullMessagePolicy", json!("DROP")),
        ("pageFullMessagePolicy", json!("DROP")),
        ("pageLimitMessages", json!(7)),
        ("configDeleteAddresses", json!("FORCE")),
        ("autoCreateExpiryResources", json!(true)),
        ("deadLetterAddress", json!("failed")),
        ("defaultRingSize", json!(3)),
    ];
    subsequence(candidates, 0..6).prop_map(|settings| settings.into_iter().collect())
}

/// Turns a part of a generated state into removals, so that one plan has both removals and other changes.
fn generate_mixed_state() -> impl Strategy<Value = DesiredState> {
    let states =
        strategies::generate_desired_state(strategies::BrokerTestParams::for_jms_broker(str::to_owned));
    (states, any::<[bool; 2]>()).prop_map(|(mut desired, [removes_queue, removes_subscription])| {
        desired.allowed_risks.insert(Risk::OperatorPolicy);
        for queue in desired
            .destinations
            .extract_if(.., |destination| removes_queue && destination.routing.is_none())
        {
            desired
                .removals
                .push((queue.key.clone(), Removal::Destination(queue)));
        }
        if let Some(endpoint) = desired.endpoints.first_mut().filter(|_| removes_subscription) {
            endpoint.access.subscriptions.clear();
            endpoint.access.permissions.subscriptions.clear();
            let subscription = SubscriptionQueue {
                topic: "news".into(),
                queue: endpoint.key.name.to_string(),
            };
            desired
                .removals
                .push((endpoint.key.clone(), Removal::Subscription(subscription)));
        }
        desired
    })
}

fn is_removed(queue: &Queue, desired: &DesiredState) -> bool {
    desired.removals.iter().any(|(_, removal)| match removal {
        Removal::Destination(destination) => {
            queue.address == destination.name
                || destination.dead_letters == DeadLetters::Own(queue.name.clone())
        }
        Removal::Subscription(subscription) => queue.name == subscription.queue,
        Removal::User(_) | Removal::Replies(_) => false,
    })
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn plan_converges_and_destroys_exactly_the_removed_queues(
        wildcard_settings in generate_wildcard_settings(),
        history in vec(generate_mixed_state(), 1..5),
    ) {
        let mut node = SimulatedNode::new(wildcard_settings);
        node.add_foreign_queue(Queue::new("failed", "failed", ANYCAST));
        for desired in history {
            // A message in each queue shows whether it was destroyed, even if it is created again.
            for queue in node.queues.values_mut() {
                queue.message_count = 1;
            }
            let kept_queues = node.queues.values().filter(|queue| !is_removed(queue, &desired));
            let expected: BTreeSet<String> = kept_queues.map(|queue| queue.name.clone()).collect();

            prop_assert_eq!(node.provision(&desired), [""; 0]);

            let filled_queues = node.queues.values().filter(|queue| queue.message_count == 1);
            prop_assert_eq!(filled_queues.map(|queue| queue.name.clone()).collect::<BTreeSet<_>>(), expected);
            for destination in &desired.destinations {
                let settings = node.get_settings(&destination.name);
                prop_assert_eq!(settings.get("maxSizeMessages").and_then(Value::as_u64), destination.settings.max_messages);
                prop_assert!(settings.values().all(|value| value != "DROP" && value != "FORCE"), "{settings:?}");
            }
        }
    }
}

#[test]
fn adopted_queue_with_lossy_attribute_is_refused_by_name_and_unchanged() {
    let plain = Queue::new("orders", "orders", ANYCAST);
    for (queue, expected) in [
        (
            Queue {
                last_value: true,
                ..plain.clone()
            },
            "last-value",
        ),
        (
            Queue {
                ring_size: 3,
                ..plain.clone()
            },
            "ring-size=3",
        ),
        (
            Queue {
                purge_on_no_consumers: true,
                ..plain.clone()
            },
            "purge-on-no-consumers",
        ),
        (
            Queue {
                non_destructive: Some(true),
                ..plain.clone()
            },
            "non-destructive",
        ),
        (
            Queue {
                enabled: false,
                ..plain.clone()
            },
            "enabled=false",
        ),
        (
            Queue {
                filter: "a = 1".into(),
                ..plain.clone()
            },
            "filter",
        ),
        (
            Queue {
                auto_delete: true,
                auto_delete_message_count: Some(-1),
                ..plain.clone()
            },
            "auto-delete",
        ),
        (
            Queue {
                name: "workers".into(),
                ..plain.clone()
            },
            "anycast queue workers",
        ),
    ] {
        let mut node = SimulatedNode::default();
        node.add_foreign_queue(queue);
        let errors = node.provision(&build_desired(&[&build_queue(
            "orders",
            DeadLetters::Own("orders.dlq".into()),
        )]));
        assert!(
            errors.len() == 1 && errors[0].contains(expected),
            "{expected}: {errors:?}"
        );
        assert!(
            node.settings.is_empty() && node.roles.is_empty() && node.queues.len() == 1,
            "{expected}"
        );
    }
}

#[test]
fn adopted_queue_stays_adopted_after_it_gets_a_dead_letter_queue() {
    let desired = build_desired(&[&build_queue("orders", DeadLetters::Own("orders.dlq".into()))]);
    let mut node = SimulatedNode::default();
    node.add_foreign_queue(Queue::new("orders", "orders", ANYCAST));
    assert_eq!(node.provision(&desired), [""; 0]);

    node.wildcard_settings
        .insert("addressFullMessagePolicy".into(), "DROP".into());

    assert!(node.provision(&desired)[0].contains("addressFullMessagePolicy=DROP"));
    assert_eq!(node.get_settings("orders")["addressFullMessagePolicy"], "DROP");
}

#[test]
fn only_exclusive_divert_is_refused() {
    for (address, exclusive, error_count) in [
        ("#", true, 1),
        ("orders.dlq", true, 1),
        ("orders", false, 0),
        ("other", true, 0),
    ] {
        let mut node = SimulatedNode::default();
        node.add_divert(Divert {
            exclusive,
            ..Divert::new("audit".into(), address, "log")
        });
        let errors = node.provision(&build_desired(&[&build_queue(
            "orders",
            DeadLetters::Own("orders.dlq".into()),
        )]));
        assert_eq!(errors.len(), error_count, "{address}: {errors:?}");
    }
}

#[test]
fn capped_dead_letter_queue_is_refused_only_beside_a_ttl() {
    let mut failed = build_queue("failed", DeadLetters::Never);
    failed.settings.max_messages = Some(2);
    let mut orders = build_queue("orders", DeadLetters::Shared("failed".into()));
    let mut node = SimulatedNode::default();
    assert_eq!(node.provision(&build_desired(&[&failed, &orders])), [""; 0]);

    orders.settings.message_ttl = Some(DurationSpec::seconds(1));

    assert!(node.provision(&build_desired(&[&orders]))[0].contains("maxSizeMessages=2"));
    assert_eq!(node.get_settings("orders")["maxExpiryDelay"], -1);
}

#[test]
fn receiver_rejects_only_if_the_broker_stores_rejected_messages() {
    for (wildcard_settings, expected) in [
        (json!({"deadLetterAddress": "DLQ"}), DeadLetter::Reject),
        (
            json!({"deadLetterAddress": "new", "autoCreateDeadLetterResources": true}),
            DeadLetter::Reject,
        ),
        (json!({}), DeadLetter::Refuse),
        (json!({"deadLetterAddress": "missing"}), DeadLetter::Refuse),
        (
            json!({"deadLetterAddress": "DLQ", "addressFullMessagePolicy": "DROP"}),
            DeadLetter::Refuse,
        ),
        (
            json!({"deadLetterAddress": "DLQ", "addressFullMessagePolicy": "FAIL", "maxSizeMessages": 5}),
            DeadLetter::Refuse,
        ),
        (
            json!({"deadLetterAddress": "DLQ", "expiryDelay": 5}),
            DeadLetter::Refuse,
        ),
    ] {
        let mut node = SimulatedNode::new(wildcard_settings.clone());
        node.add_foreign_queue(Queue::new("DLQ", "DLQ", ANYCAST));
        let orders = build_queue("orders", DeadLetters::Broker);
        let desired = build_desired(&[&orders]);
        let mut entry = EntryAccess {
            settings_error: None,
            id: EntryId {
                list: EntryList::Receive,
                name: "orders".into(),
            },
            index: 0,
            destination: orders,
            usage: Usage::Receive,
            permissions: Permissions::default(),
            subscription: None,
            dead_letter: Some(DeadLetter::Reject),
        };
        assert_eq!(
            safety::check_entry(&desired, &node.observe(&desired)[0], false, &mut entry),
            Ok(())
        );
        assert_eq!(entry.dead_letter, Some(expected), "{wildcard_settings}");
    }
}

#[test]
fn broker_that_confirms_before_writing_to_disk_is_refused() {
    let orders = build_queue("orders", DeadLetters::Never);
    let desired = build_desired(&[&orders]);
    let mut observed = SimulatedNode::default().observe(&desired).remove(0);
    observed.broker.journal_sync_non_transactional = false;
    let refusal = safety::evaluate_destination(&desired, &observed, &orders)
        .unwrap()
        .refusal
        .unwrap();
    assert!(
        refusal.message.contains("journal-sync-non-transactional=false"),
        "{refusal}"
    );
}

#[test]
fn permission_to_subscribe_to_the_topic_itself_ends_after_the_grace_period() {
    let topic = Destination {
        routing: Some(Routing::Properties),
        ..build_queue("news", DeadLetters::Never)
    };
    let mut desired = DesiredState {
        config_grace: Duration::from_secs(60),
        ..build_desired(&[&topic])
    };
    let mut node = SimulatedNode::default();
    node.provision(&desired);
    let role = roles::format_subscribe_role("news");
    assert!(!node.roles["news"].contains_key(&role));
    node.roles
        .entry("news".into())
        .or_default()
        .insert(role.clone(), ["consume"].into());

    for (elapsed_seconds, is_kept) in [(0, true), (59, true), (1, false)] {
        desired.now += Duration::from_secs(elapsed_seconds);
        node.provision(&desired);
        assert_eq!(
            node.roles["news"].contains_key(&role),
            is_kept,
            "at {}",
            desired.now
        );
    }
}

#[test]
fn role_names_never_change() {
    let inherited = Roles::new();
    let markers = Markers::from(["exclusive".to_owned(), "maxSizeBytes".to_owned()]);
    let queue_roles = roles::build_queue_roles("shop.größe,1", &markers);
    let address_roles = roles::build_address_roles(queue_roles, &markers, &inherited, &inherited);
    let mut names: Vec<String> = address_roles
        .into_keys()
        .chain(roles::build_topic_roles("news", Some(7)).into_keys())
        .collect();
    names.push(roles::format_password_role("user", "password"));
    assert_eq!(
        names,
        [
            "_qs.anywhere",
            "_qs.inherits",
            "_qs.receive.shop.gr__e_1.e4addf1931271b8a43b4",
            "_qs.send.shop.gr__e_1.e4addf1931271b8a43b4",
            "_qs.set.exclusive.maxSizeBytes",
            "_qs.send.news.19fba0e995b9794fc2c2",
            "_qs.send.until_7",
            "_qs.subscribe.news.19fba0e995b9794fc2c2",
            "_qs.key.908459fefd51c3a8e1f9",
        ]
    );
}
