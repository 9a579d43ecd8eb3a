//! Table and property tests for the Classic planner, its checks and its subscription history.

use std::collections::{BTreeMap, BTreeSet};

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use queueside_config::{DeadLetter, Feature};
use queueside_crds::dialects::classic::build_queue_terminus;
use queueside_crds::key::{Kind, ObjectKey};
use queueside_crds::model::{
    DeadLetters, Destination, EntryAccess, EntryId, EntryList, Permissions, Settings, SubscriptionQueue,
    Usage,
};
use queueside_crds::spec::Routing;
use serde::de::IgnoredAny;

use super::actions::Operation;
use super::checks;
use super::history::{SubscriptionFault, SubscriptionHistory};
use super::observed::{BrokerAttributes, ObservedNode, QueueAttributes};
use super::plan::build_plan;
use crate::provision::desired::{DesiredState, Removal};
use crate::provision::plan::Effect;
use crate::provision::{QueueStats, strategies};

const SUBSCRIPTION: &str = "Consumer.shop_audit.VirtualTopic.news";

/// Returns a node with the settings of the shipped `activemq.xml`.
fn create_node(queue_names: &[&str]) -> ObservedNode {
    ObservedNode {
        broker: BrokerAttributes {
            persistent: true,
            statistics_enabled: true,
            ..BrokerAttributes::default()
        },
        connector_uris: vec!["tcp://0.0.0.0:61616?maximumConnections=1000".into()],
        queues: queue_names
            .iter()
            .map(|name| (name.to_string(), create_queue(name)))
            .collect(),
        ..ObservedNode::default()
    }
}

fn create_queue(name: &str) -> QueueAttributes {
    QueueAttributes {
        name: name.into(),
        ..QueueAttributes::default()
    }
}

fn create_entry(usage: Usage) -> EntryAccess {
    let is_topic = matches!(usage, Usage::SharedSubscription(_) | Usage::PerPodSubscription);
    let (kind, name) = if is_topic {
        (Kind::Topic, "news")
    } else {
        (Kind::Queue, "orders")
    };
    EntryAccess {
        settings_error: None,
        id: EntryId {
            list: EntryList::Receive,
            name: name.into(),
        },
        index: 0,
        destination: Destination {
            key: ObjectKey::new(kind, "shop", name),
            name: name.into(),
            routing: is_topic.then_some(Routing::Properties),
            settings: Settings::default(),
            dead_letters: DeadLetters::Broker,
            tenant_limits: None,
            queue_type: None,
            address: None,
        },
        usage,
        permissions: Permissions::default(),
        subscription: None,
        dead_letter: Some(DeadLetter::Reject),
    }
}

fn create_subscription_usage() -> Usage {
    Usage::SharedSubscription(SubscriptionQueue {
        topic: "news".into(),
        queue: SUBSCRIPTION.into(),
    })
}

#[test]
fn unsafe_setting_is_refused_by_name_and_harmless_setting_is_accepted() {
    type Case = (&'static [Feature], fn(&mut ObservedNode), Option<&'static str>);
    let cases: [Case; 12] = [
        (&[], |_| {}, None),
        (&[], |node| node.broker.statistics_enabled = false, None),
        (
            &[],
            |node| node.broker.persistent = false,
            Some("persistent=\"false\""),
        ),
        (&[Feature::Delay], |_| {}, Some("schedulerSupport")),
        (
            &[Feature::Delay],
            |node| node.broker.job_scheduler = Some(IgnoredAny),
            None,
        ),
        (&[Feature::Priority], |_| {}, Some("prioritizedMessages")),
        (
            &[Feature::Priority],
            |node| {
                node.queues
                    .values_mut()
                    .for_each(|queue| queue.prioritized_messages = true)
            },
            None,
        ),
        (
            &[],
            |node| {
                node.queues
                    .values_mut()
                    .for_each(|queue| queue.use_message_groups = Some(true))
            },
            None,
        ),
        (
            &[],
            |node| {
                node.queues
                    .values_mut()
                    .for_each(|queue| queue.use_message_groups = Some(false))
            },
            Some("useMessageGroups"),
        ),
        (
            &[],
            |node| node.connector_uris.push("amqp://0.0.0.0:5672".into()),
            None,
        ),
        (
            &[],
            |node| {
                node.connector_uris
                    .push("amqp+nio://0.0.0.0:5672?transport.transformer=RAW".into())
            },
            Some("transformer=raw"),
        ),
        (
            &[],
            |node| {
                node.connector_uris = vec!["amqp://a:1?transport.transformer=raw".into(), "auto://a:2".into()]
            },
            None,
        ),
    ];
    for (index, (features, configure_node, expected_setting)) in cases.into_iter().enumerate() {
        let mut node = create_node(&["orders", SUBSCRIPTION]);
        configure_node(&mut node);
        let desired = DesiredState {
            destinations: vec![create_entry(Usage::Send).destination],
            declared_features: features.iter().copied().collect(),
            ..DesiredState::default()
        };
        let check_usage =
            |usage| checks::check_entry(&node, &desired.declared_features, &create_entry(usage)).err();
        let plan_error = build_plan(&desired, std::slice::from_ref(&node))
            .errors
            .pop()
            .map(|(_, error)| error);
        for error in [
            plan_error,
            check_usage(Usage::Send),
            check_usage(create_subscription_usage()),
        ] {
            assert_eq!(
                error.is_some(),
                expected_setting.is_some(),
                "case {index}: {error:?}"
            );
            if let Some((error, setting)) = error.zip(expected_setting) {
                assert!(error.message.contains(setting), "case {index}: {error}");
            }
        }
        assert_eq!(check_usage(Usage::ReceiveDeadLetters), None, "case {index}");
    }
}

#[test]
fn version_older_than_minimum_is_refused() {
    for (version, is_supported) in [
        ("5.9.1", false),
        ("5.17.7", false),
        ("5.18.0", true),
        ("6.0.1", true),
        ("6.5.0-SNAPSHOT", true),
        ("", true),
    ] {
        assert_eq!(checks::check_version(version).is_ok(), is_supported, "{version}");
    }
}

#[test]
fn counts_are_unknown_if_statistics_are_disabled() {
    let queue = QueueAttributes {
        queue_size: 5,
        in_flight_count: 2,
        consumer_count: 1,
        ..create_queue("orders")
    };
    assert_eq!(
        queue.to_stats(&create_node(&[]).broker),
        QueueStats {
            messages: Some(3),
            consumers: Some(1)
        }
    );
    assert_eq!(
        queue.to_stats(&BrokerAttributes::default()),
        QueueStats {
            messages: None,
            consumers: None
        }
    );
}

#[test]
fn broker_dead_lettering_forwards_to_existing_queue_or_keeps_message() {
    let forward_to = |queue| DeadLetter::Forward {
        to: build_queue_terminus(queue),
    };
    let cases: [(Usage, &[&str], DeadLetter); 6] = [
        (Usage::Receive, &["shop.orders.dlq"], DeadLetter::Refuse),
        (Usage::Receive, &["ActiveMQ.DLQ"], forward_to("ActiveMQ.DLQ")),
        (
            Usage::Receive,
            &["ActiveMQ.DLQ", "DLQ.orders"],
            forward_to("DLQ.orders"),
        ),
        (
            create_subscription_usage(),
            &["ActiveMQ.DLQ"],
            forward_to("ActiveMQ.DLQ"),
        ),
        (create_subscription_usage(), &[], DeadLetter::Refuse),
        (Usage::PerPodSubscription, &[], DeadLetter::Reject),
    ];
    for (usage, queue_names, expected) in cases {
        let mut entry = create_entry(usage);
        checks::override_dead_letter(&[create_node(queue_names)], &mut entry);
        assert_eq!(
            entry.dead_letter,
            Some(expected),
            "{:?} with {queue_names:?}",
            entry.usage
        );
    }
}

/// The broker's uptime in seconds, the topic's `EnqueueCount`, and the queue's `EnqueueCount` and `QueueSize`.
type Observation = (u64, u64, Option<(u64, i64)>);

fn replay_observations(observations: &[Observation]) -> Option<SubscriptionFault> {
    let mut history = SubscriptionHistory::default();
    let mut faults = BTreeMap::new();
    for &(uptime_seconds, topic_enqueue_count, queue_counts) in observations {
        let mut node = create_node(&[]);
        node.broker.uptime_millis = uptime_seconds * 1000;
        node.topics
            .insert("VirtualTopic.news".into(), topic_enqueue_count);
        if let Some((enqueue_count, queue_size)) = queue_counts {
            let queue = QueueAttributes {
                enqueue_count,
                queue_size,
                ..create_queue(SUBSCRIPTION)
            };
            node.queues.insert(SUBSCRIPTION.into(), queue);
        }
        faults = history.record_observation(&node, &DesiredState::default());
    }
    faults.remove(SUBSCRIPTION)
}

#[test]
fn subscription_that_misses_topic_messages_is_not_routed() {
    let not_routed = Some(SubscriptionFault::NotRouted);
    // The uptime in seconds, and the topic's and the queue's `EnqueueCount`.
    type Counts = (u64, u64, u64);
    let cases: [(&str, &[Counts], _); 8] = [
        ("never routed", &[(0, 7, 0), (15, 8, 0), (30, 8, 0)], not_routed),
        (
            "no longer routed",
            &[(0, 5, 5), (15, 5, 5), (30, 6, 5), (45, 6, 5)],
            not_routed,
        ),
        ("routed", &[(0, 0, 0), (15, 4, 4), (30, 9, 9), (45, 9, 9)], None),
        (
            "created after the messages",
            &[(0, 7, 0), (15, 7, 0), (30, 7, 0)],
            None,
        ),
        (
            "topic counts late",
            &[(0, 4, 5), (1, 4, 5), (15, 5, 5), (30, 5, 5), (45, 5, 5)],
            None,
        ),
        ("queue counts late", &[(0, 0, 0), (15, 1, 0), (16, 1, 0)], None),
        (
            "routed again",
            &[(0, 0, 0), (15, 1, 0), (30, 1, 0), (45, 2, 1)],
            None,
        ),
        (
            "broker restarted",
            &[(10, 0, 0), (25, 1, 0), (40, 1, 0), (5, 0, 0)],
            None,
        ),
    ];
    for (description, counts, expected) in cases {
        let observations: Vec<Observation> = counts
            .iter()
            .map(|&(uptime, topic_count, queue_count)| (uptime, topic_count, Some((queue_count, 0))))
            .collect();
        assert_eq!(replay_observations(&observations), expected, "{description}");
    }
}

#[test]
fn empty_subscription_that_disappears_three_times_is_garbage_collected() {
    for (deletion_count, queue_size, expected) in [
        (2, 0, None),
        (3, 0, Some(SubscriptionFault::GarbageCollected)),
        (3, 1, None),
    ] {
        let observations = [(0, 0, Some((0, queue_size))), (0, 0, None), (0, 0, None)].repeat(deletion_count);
        assert_eq!(
            replay_observations(&observations),
            expected,
            "{deletion_count} deletions at size {queue_size}"
        );
    }
}

/// Returns the names that `removal` may delete. The property's subscriptions are `a` and `b`.
fn list_removable_names(removal: &Removal) -> Vec<String> {
    let Removal::Destination(destination) = removal else {
        return match removal {
            Removal::Subscription(subscription) => vec![subscription.queue.clone()],
            _ => Vec::new(),
        };
    };
    let mut names = match destination.routing {
        None => vec!["orders".to_owned()],
        Some(_) => [
            "VirtualTopic.news",
            "Consumer.a.VirtualTopic.news",
            "Consumer.b.VirtualTopic.news",
        ]
        .map(String::from)
        .into(),
    };
    if let DeadLetters::Own(queue) = &destination.dead_letters {
        names.push(queue.clone());
    }
    names
}

/// Generates a state in which each of the queue and the topic is either desired or removed.
fn arbitrary_mixed_state() -> impl Strategy<Value = DesiredState> {
    let params =
        strategies::BrokerTestParams::for_jms_broker(|name| format!("Consumer.{name}.VirtualTopic.news"));
    (
        strategies::generate_desired_state(params),
        proptest::option::of(0..2usize),
    )
        .prop_map(|(mut desired, removed_index)| {
            if let Some(index) = removed_index.filter(|index| *index < desired.destinations.len()) {
                let destination = desired.destinations.remove(index);
                if destination.routing.is_some() {
                    desired.endpoints.clear();
                }
                desired.add_removal(&destination.key.clone(), Removal::Destination(destination));
            }
            desired
        })
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn plan_converges_and_destroys_only_what_a_removal_names(states in vec(arbitrary_mixed_state(), 1..6)) {
        let mut nodes = [create_node(&["Consumer.a.VirtualTopic.news.eu", "orders.eu", "failed"])];
        for desired in states {
            let removable_names: BTreeSet<_> =
                desired.removals.iter().flat_map(|(_, removal)| list_removable_names(removal)).collect();
            for step in build_plan(&desired, &nodes).steps {
                let [node] = &mut nodes;
                let name = step.action.name;
                let is_removal = matches!(step.action.operation, Operation::RemoveQueue | Operation::RemoveTopic);
                prop_assert_eq!(is_removal, removable_names.contains(&name), "{}", name);
                prop_assert_eq!(is_removal, step.change.effect == Effect::Destroy);
                match step.action.operation {
                    Operation::AddQueue => _ = node.queues.insert(name.clone(), create_queue(&name)),
                    Operation::AddTopic => _ = node.topics.insert(name, 0),
                    Operation::RemoveQueue => _ = node.queues.remove(&name),
                    Operation::RemoveTopic => _ = node.topics.remove(&name),
                }
            }
            prop_assert!(build_plan(&desired, &nodes).steps.is_empty());
            for name in removable_names {
                prop_assert!(!nodes[0].queues.contains_key(&name) && !nodes[0].topics.contains_key(&name), "{}", name);
            }
        }
    }
}
