//! Which deletions destroy messages, and when a finalizer is released.

use super::*;

/// A change that a user makes to a resource.
#[derive(Clone, Copy, Debug)]
enum Edit {
    SetRetain,
    MakeUnreadable,
    RemoveEntry,
    Delete,
}

fn build_subscriber_spec(policy: &str) -> Value {
    json!({"receive": [{"topic": "news", "subscription": {"name": "audit", "deletionPolicy": policy}}]})
}

fn build_queue_spec(policy: &str) -> Value {
    json!({"brokerRef": {"name": "main"}, "deletionPolicy": policy})
}

fn apply_edit(cluster: &mut TestCluster, key: &ObjectKey, edit: Edit) {
    let spec = match edit {
        Edit::SetRetain if key.kind == Kind::Endpoint => build_subscriber_spec("Retain"),
        Edit::SetRetain => build_queue_spec("Retain"),
        Edit::MakeUnreadable => json!({"unknownField": true}),
        Edit::RemoveEntry => json!({}),
        Edit::Delete => return cluster.delete(key),
    };
    cluster.apply(key.kind, &key.name, spec);
}

fn destroys_messages(cluster: &mut TestCluster, key: &ObjectKey) -> bool {
    let removals = cluster.start_revision(key).removals;
    removals
        .iter()
        .any(|(_, removal)| matches!(removal, Removal::Destination(_) | Removal::Subscription(_)))
}

#[test]
fn retained_topic_waits_for_broker_only_if_it_grants_bind() {
    for (verb, is_waiting) in [("bind", true), ("receive", false)] {
        let mut cluster = TestCluster::new();
        let spec =
            json!({"brokerRef": {"name": "main"}, "allow": [{"namespace": "billing", "verbs": [verb]}]});
        let key = cluster.apply(Kind::Topic, "news", spec);
        assert_eq!(cluster.reconcile(&key).needs_finalizer, is_waiting);
        cluster.delete(&key);
        let update = cluster.reconcile_failing(&key, Reason::BrokerUnreachable, 3600);
        assert_eq!(update.needs_finalizer, is_waiting);
        assert!(!cluster.reconcile(&key).needs_finalizer);
    }
}

#[test]
fn withdrawn_grant_keeps_finalizer_until_broker_has_removed_bindings() {
    for is_deleted in [false, true] {
        let mut cluster = TestCluster::new();
        let spec =
            json!({"brokerRef": {"name": "main"}, "allow": [{"namespace": "billing", "verbs": ["bind"]}]});
        let key = cluster.apply(Kind::Topic, "news", spec);
        cluster.reconcile(&key);

        cluster.stop_operator();
        cluster.apply(Kind::Topic, "news", build_queue_spec("Retain"));
        if is_deleted {
            cluster.delete(&key);
        }
        cluster.start_operator();

        assert!(
            cluster
                .reconcile_failing(&key, Reason::BrokerUnreachable, 3600)
                .needs_finalizer
        );
        assert!(cluster.start_revision(&key).binding_sets[0].grantees.is_empty());
        assert!(!cluster.reconcile(&key).needs_finalizer);
    }
}

#[test]
fn messages_are_destroyed_only_if_last_policy_is_known_to_be_delete() {
    use Edit::{Delete, MakeUnreadable, RemoveEntry, SetRetain};
    let cases: [(Kind, &[Edit], bool); 9] = [
        (Kind::Endpoint, &[Delete], true),
        (Kind::Endpoint, &[RemoveEntry], true),
        (Kind::Endpoint, &[SetRetain, Delete], false),
        (Kind::Endpoint, &[SetRetain, RemoveEntry], false),
        (Kind::Endpoint, &[SetRetain, RemoveEntry, Delete], false),
        (Kind::Endpoint, &[MakeUnreadable, Delete], false),
        (Kind::Queue, &[Delete], true),
        (Kind::Queue, &[SetRetain, Delete], false),
        (Kind::Queue, &[MakeUnreadable, Delete], false),
    ];
    for (kind, edits, expected) in cases {
        for is_operator_stopped in [false, true] {
            let mut cluster = TestCluster::new();
            let spec = if kind == Kind::Endpoint {
                build_subscriber_spec("Delete")
            } else {
                build_queue_spec("Delete")
            };
            let key = cluster.apply(kind, "subject", spec);
            assert!(cluster.reconcile(&key).needs_finalizer);
            if is_operator_stopped {
                cluster.stop_operator();
            }
            for edit in edits {
                apply_edit(&mut cluster, &key, *edit);
            }
            if is_operator_stopped {
                cluster.start_operator();
            }
            assert_eq!(
                destroys_messages(&mut cluster, &key),
                expected,
                "{kind} {edits:?}, stopped: {is_operator_stopped}"
            );
        }
    }
}

#[test]
fn shared_subscription_is_kept_while_another_endpoint_may_need_it() {
    use Edit::{Delete, MakeUnreadable, SetRetain};
    let cases: [(&[Edit], bool); 4] = [
        (&[Delete], true),
        (&[], false),
        (&[MakeUnreadable], false),
        (&[SetRetain, Delete], false),
    ];
    for (second_edits, expected) in cases {
        let mut cluster = TestCluster::new();
        let [first, second] = ["first", "second"].map(|name| {
            let key = cluster.apply(Kind::Endpoint, name, build_subscriber_spec("Delete"));
            cluster.reconcile(&key);
            key
        });
        cluster.stop_operator();
        cluster.delete(&first);
        for edit in second_edits {
            apply_edit(&mut cluster, &second, *edit);
        }
        cluster.start_operator();
        assert_eq!(
            destroys_messages(&mut cluster, &first),
            expected,
            "{second_edits:?}"
        );
    }
}

#[test]
fn queue_removal_waits_for_endpoints_that_use_it() {
    let mut cluster = TestCluster::new();
    let queue = cluster.apply(Kind::Queue, "orders", build_queue_spec("Delete"));
    cluster.reconcile(&queue);
    cluster.apply(Kind::Endpoint, "app", json!({"send": [{"queue": "orders"}]}));
    cluster.delete(&queue);
    assert!(!destroys_messages(&mut cluster, &queue));
    let update = cluster.reconcile(&queue);
    assert_eq!((get_reason(&update), update.needs_finalizer), ("InUse", true));

    cluster.apply(Kind::Endpoint, "app", json!({}));
    let update = cluster.reconcile(&queue);
    assert_eq!(
        (update.finalization, update.needs_finalizer),
        (Some(Finalization::Removed), false)
    );
}

#[test]
fn failing_cleanup_is_abandoned_only_if_it_would_delete_no_messages() {
    let cases = [
        ("Retain", Reason::BrokerUnreachable, 0, true),
        ("Retain", Reason::BrokerRefused, 19, false),
        ("Retain", Reason::BrokerRefused, 20, true),
        ("Delete", Reason::BrokerUnreachable, 3_600, false),
    ];
    for (policy, reason, elapsed_seconds, expected) in cases {
        let mut cluster = TestCluster::new();
        let key = cluster.apply(Kind::Endpoint, "app", build_subscriber_spec(policy));
        cluster.reconcile(&key);
        cluster.delete(&key);
        let update = cluster.reconcile_failing(&key, reason, elapsed_seconds);
        let is_abandoned = matches!(update.finalization, Some(Finalization::Abandoned { .. }));
        assert_eq!(
            is_abandoned, expected,
            "{policy}, {reason} after {elapsed_seconds} s"
        );
        assert_eq!(update.needs_finalizer, !expected);
    }
}
