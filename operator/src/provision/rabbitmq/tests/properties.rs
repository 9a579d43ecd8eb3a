//! Properties of plans over random histories of desired states.

use fancy_regex::Regex;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;
use queueside_crds::names::SubscriptionId;

use super::*;
use crate::provision::desired::Removal;
use crate::provision::plan::Effect;
use crate::provision::rabbitmq::permissions::{build_permissions, escape_pattern};
use crate::provision::strategies::{self, BrokerTestParams};

const TEST_PARAMS: BrokerTestParams = BrokerTestParams {
    format_subscription_queue: |name| {
        let id = SubscriptionId {
            namespace: "shop".into(),
            name: name.into(),
        };
        id.to_queue_name("news")
    },
    native_setting: "consumer-timeout",
    selector_pattern: "region = '[ab]'",
};

fn generate_broker() -> impl Strategy<Value = ObservedState> {
    let queues = vec![
        json!({"failed": {}}),
        json!({"failed": {}, "orders": {}}),
        json!({"failed": {}, "orders": {"x-queue-type": "quorum"}}),
        json!({"failed": {}, "orders": {"x-max-length": 1, "x-dead-letter-exchange": "theirs"}}),
    ];
    let policies = vec![
        Value::Null,
        json!({"max-length": 9}),
        json!({"queue-mode": "lazy", "max-length": 9}),
        json!({"message-ttl": 5, "expires": 9, "delivery-limit": 1}),
        json!({"alternate-exchange": "theirs", "dead-letter-exchange": "theirs"}),
    ];
    let operator_policies = vec![
        Value::Null,
        json!({"max-length": 1000}),
        json!({"message-ttl": 5}),
    ];
    (select(queues), select(policies), select(operator_policies)).prop_map(
        |(queues, policy, operator_policy)| {
            create_broker(&json!({"queues": queues, "policy": policy, "operatorPolicy": operator_policy}))
        },
    )
}

/// Returns a state that may remove one destination while it changes the other and the Endpoints.
fn generate_mixed_state() -> impl Strategy<Value = DesiredState> {
    (strategies::generate_desired_state(TEST_PARAMS), 0..4usize).prop_map(|(mut desired, removed_index)| {
        if removed_index < desired.destinations.len() {
            let removed = desired.destinations.remove(removed_index);
            for endpoint in &mut desired.endpoints {
                let access = &mut endpoint.access;
                access
                    .subscriptions
                    .retain(|subscription| subscription.topic.name != removed.name);
                access.permissions.send_queues.remove(&removed.name);
            }
            desired.add_removal(&removed.key.clone(), Removal::Destination(removed));
        }
        desired
    })
}

/// Whether `queue` is the queue, the default dead-letter queue or a subscription of a removed destination.
fn is_removal_requested(desired: &DesiredState, queue: &str) -> bool {
    desired.removals.iter().any(|(_, removal)| match removal {
        Removal::Destination(removed) if removed.dead_letters == DeadLetters::Own(queue.into()) => true,
        Removal::Destination(removed) if removed.routing.is_none() => removed.name == queue,
        Removal::Destination(removed) => queue.starts_with("_qs.s.") && queue.ends_with(&removed.name),
        Removal::Subscription(removed) => removed.queue == queue,
        Removal::User(_) | Removal::Replies(_) => false,
    })
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn plan_is_empty_after_apply_even_if_an_earlier_apply_crashed(
        mut observed in generate_broker(),
        history in vec((generate_mixed_state(), 0..30usize), 1..5),
    ) {
        for (desired, steps_before_crash) in history {
            for step in list_steps(&desired, &observed).into_iter().take(steps_before_crash) {
                perform_action(&mut observed, step.action);
            }
            apply_plan(&desired, &mut observed);
            let remaining_steps = list_steps(&desired, &observed);
            prop_assert!(remaining_steps.is_empty(), "{remaining_steps:?}");
        }
    }

    #[test]
    fn only_removed_destination_or_one_without_dead_letter_queue_loses_messages(
        mut observed in generate_broker(),
        history in vec(generate_mixed_state(), 1..5),
    ) {
        for desired in history {
            for Step { change, action, .. } in list_steps(&desired, &observed) {
                if let Action::DeleteQueue(queue) = &action {
                    prop_assert!(is_removal_requested(&desired, queue), "{change}");
                    prop_assert_eq!(change.effect, Effect::Destroy);
                } else if change.effect == Effect::Destroy {
                    let owner_name = if change.owner.kind == Kind::Queue { "orders" } else { "news" };
                    let owner = desired.destinations.iter().find(|destination| destination.name == owner_name);
                    prop_assert!(owner.is_some_and(|owner| owner.dead_letters.get_queue_name().is_none()), "{change}");
                }
                perform_action(&mut observed, action);
            }
        }
    }

    #[test]
    fn permission_pattern_matches_exactly_one_name(
        name in r"[a.|()\\*^$\[\]ö #-]{1,5}",
        other_name in r"[a.|()\\*^$\[\]ö #-]{0,5}",
    ) {
        let access = create_consumer("shop", &[create_queue(&name, Settings::default())]).access;
        let read_pattern = Regex::new(&build_permissions("user", &access.id, &access.permissions).read).unwrap();
        prop_assert!(read_pattern.is_match(&name).unwrap());
        prop_assert_eq!(read_pattern.is_match(&other_name).unwrap(), name == other_name);
        prop_assert!(!escape_pattern(&name).contains('|'));
    }
}
