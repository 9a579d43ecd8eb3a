//! Dead-letter strategies, refusals of entries, and permissions.

use queueside_crds::error::Reason;
use queueside_crds::spec::WhenFull;

use super::*;
use crate::provision::rabbitmq::entry::check_entry;
use crate::provision::rabbitmq::version::Version;

/// Checks the entry at `index` of the first Endpoint, and returns its strategy and its refusal.
fn check_entry_at(
    desired: &DesiredState,
    observed: &ObservedState,
    index: usize,
) -> (String, Option<ResourceError>) {
    let endpoint = &desired.endpoints[0];
    let mut entry = endpoint.access.entries[index].clone();
    let refusal = check_entry(desired, observed, endpoint, &mut entry).err();
    let strategy = match entry.dead_letter.unwrap() {
        DeadLetter::Forward { to } => {
            assert_eq!(entry.permissions.send_queues.len(), 1);
            to.address
        }
        strategy => format!("{strategy:?}"),
    };
    (strategy, refusal)
}

#[test]
fn dead_letter_strategy_depends_on_queue_type_and_route() {
    let own = DeadLetters::Own("orders.dlq".into());
    let shared = DeadLetters::Shared("failed".into());
    let quorum = json!({"x-queue-type": "quorum"});
    let routed = json!({"x-dead-letter-exchange": "failures"});
    let uncapped = json!({});
    let capped = json!({"x-max-length": 5, "x-overflow": "reject-publish"});
    for (arguments, dead_letters, target_arguments, namespace, expected_strategy) in [
        (&quorum, &own, &uncapped, "shop", "Annotate"),
        (&quorum, &shared, &capped, "billing", "Annotate"),
        (&quorum, &DeadLetters::Broker, &uncapped, "shop", "Refuse"),
        (
            &json!({}),
            &own,
            &uncapped,
            "billing",
            "/exchanges/_qs.q.orders.dlq/orders",
        ),
        (
            &json!({}),
            &shared,
            &capped,
            "shop",
            "/exchanges/_qs.q.failed/orders",
        ),
        (&json!({}), &shared, &uncapped, "billing", "Annotate"),
        (&json!({}), &shared, &capped, "billing", "Refuse"),
        (&routed, &own, &uncapped, "shop", "Annotate"),
        (
            &routed,
            &DeadLetters::Broker,
            &capped,
            "shop",
            "/exchanges/_qs.q.failed/orders",
        ),
        (
            &json!({"x-dead-letter-exchange": "missing"}),
            &own,
            &uncapped,
            "shop",
            "Refuse",
        ),
    ] {
        let observed = create_broker(&json!({
            "queues": {"orders": arguments, "failed": target_arguments},
            "exchanges": {"failures": "direct"},
            "bindings": [["failures", "failed", "orders"]],
        }));
        let queues = [Destination {
            dead_letters: dead_letters.clone(),
            ..create_queue("orders", Settings::default())
        }];
        let desired = create_desired_state(&queues, &[create_consumer(namespace, &queues)]);
        let (strategy, _) = check_entry_at(&desired, &observed, 0);
        assert_eq!(
            strategy, expected_strategy,
            "{arguments} {dead_letters:?} {target_arguments} {namespace}"
        );
    }
}

#[test]
fn drop_oldest_queue_dead_letters_by_copy() {
    let settings = Settings {
        when_full: WhenFull::DropOldest,
        ..Settings::default()
    };
    let queues = [create_queue("orders", settings)];
    let desired = create_desired_state(&queues, &[create_consumer("shop", &queues)]);
    let result = check_entry_at(&desired, &create_broker(&json!({})), 0);
    assert_eq!(result, ("/exchanges/_qs.q.orders.dlq/orders".into(), None));
}

#[test]
fn consumer_is_refused_only_if_exchange_of_same_name_carries_other_messages() {
    for (exchange_type, bindings, is_refused) in [
        ("direct", json!([["orders", "orders", "a"]]), false),
        (
            "fanout",
            json!([["orders", "orders", ""], ["orders", "audit", ""]]),
            false,
        ),
        (
            "direct",
            json!([["orders", "orders", "a"], ["orders", "audit", "b"]]),
            true,
        ),
        ("fanout", json!([["orders", "audit", ""]]), true),
    ] {
        let observed = create_broker(&json!({
            "queues": {"orders": {}, "audit": {}},
            "exchanges": {"orders": exchange_type},
            "bindings": bindings,
        }));
        let queues = [create_queue("orders", Settings::default())];
        let desired = create_desired_state(&queues, &[create_consumer("shop", &queues)]);
        assert_eq!(
            check_entry_at(&desired, &observed, 0).1.is_some(),
            is_refused,
            "{exchange_type} {bindings}"
        );
    }
}

#[test]
fn entries_beyond_pattern_limit_are_refused_and_active_entries_have_priority() {
    let queues =
        Vec::from_iter((0..6).map(|index| create_queue(&index.to_string().repeat(200), Settings::default())));
    let mut desired = create_desired_state(&queues, &[create_consumer("shop", &queues)]);
    let mut observed = create_broker(&json!({}));
    observed.version = Version(4, 2, 8);
    let list_refused = |desired: &DesiredState| {
        let is_refused = |index: &usize| {
            let (_, refusal) = check_entry_at(desired, &observed, *index);
            refusal.is_some_and(|error| error.reason == Reason::LimitExceeded)
        };
        Vec::from_iter((0..6).filter(is_refused))
    };
    assert_eq!(list_refused(&desired), [5]);

    let last_id = desired.endpoints[0].access.entries[5].id.clone();
    desired.endpoints[0].active_entries.insert(last_id);
    assert_eq!(list_refused(&desired), [4]);
}

fn create_consumer_state(queue_names: &[&str]) -> DesiredState {
    let queues = Vec::from_iter(
        queue_names
            .iter()
            .map(|name| create_queue(name, Settings::default())),
    );
    create_desired_state(&[], &[create_consumer("shop", &queues)])
}

fn closes_connections(steps: &[Step<Action>]) -> bool {
    steps
        .iter()
        .any(|step| matches!(step.action, Action::CloseConnections { .. }))
}

#[test]
fn revocation_closes_connections_even_after_crash_at_any_step() {
    let mut initial_state = create_broker(&json!({}));
    apply_plan(&create_consumer_state(&["a", "b"]), &mut initial_state);
    assert!(!closes_connections(&list_steps(
        &create_consumer_state(&["a", "b", "c"]),
        &initial_state
    )));

    let revoking_state = create_consumer_state(&["a"]);
    let steps = list_steps(&revoking_state, &initial_state);
    for applied_steps in (0..=steps.len()).map(|count| &steps[..count]) {
        let mut observed = initial_state.clone();
        for step in applied_steps {
            perform_action(&mut observed, step.action.clone());
        }
        let remaining_steps = list_steps(&revoking_state, &observed);
        assert!(
            closes_connections(applied_steps) || closes_connections(&remaining_steps),
            "after {applied_steps:?}"
        );
    }
}

#[test]
fn list_of_reply_exchanges_becomes_prefix_without_closing_connections() {
    let desired = create_consumer_state(&["a"]);
    let mut observed = create_broker(&json!({}));
    apply_plan(&desired, &mut observed);
    let permissions = get_accounts(&mut observed).permissions.get_mut("user").unwrap();
    permissions.write = r"^(_qs\.r\.test_shop_one|_qs\.r\.test_shop_two)$".into();

    assert!(!closes_connections(&list_steps(&desired, &observed)));
    apply_plan(&desired, &mut observed);
    assert_eq!(
        get_accounts(&mut observed).permissions["user"].write,
        r"^(_qs\.r\..*)$"
    );
}
