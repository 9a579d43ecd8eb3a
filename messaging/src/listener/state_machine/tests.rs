//! Table tests and seeded property tests of the state machine. The properties are stated in terms of status codes
//! and of what the handler observes, independently of the machine's own state.

use std::collections::BTreeSet;
use std::iter::repeat_n;
use std::time::Duration;

use proptest::prelude::*;

use super::simulation::{Call, MessageState, ROUTE_GRACE, Script, Simulation, create_settings};
use super::{NextAction, PauseReason, Settings};

const SECOND: Duration = Duration::from_secs(1);
const MINUTE: Duration = Duration::from_secs(60);

fn is_success(status: u16) -> bool {
    (200..300).contains(&status)
}

fn is_busy(status: u16) -> bool {
    matches!(status, 429 | 503)
}

fn is_wrong_route(status: u16) -> bool {
    matches!(status, 300..=399 | 401 | 403 | 404 | 405)
}

fn is_rejection(status: u16) -> bool {
    matches!(status, 400 | 413 | 422 | 431)
}

fn create_scripts(statuses_and_counts: &[(u16, usize)]) -> Vec<Script> {
    let repeat_script = |&(status, count): &(u16, usize)| repeat_n(Script::from_status(status), count);
    statuses_and_counts.iter().flat_map(repeat_script).collect()
}

fn list_calls(simulation: &Simulation, index: usize) -> Vec<Call> {
    simulation
        .calls
        .iter()
        .filter(|call| call.index == index)
        .copied()
        .collect()
}

fn count_acks(simulation: &Simulation) -> usize {
    simulation
        .states
        .iter()
        .filter(|state| **state == MessageState::Acked)
        .count()
}

fn get_pause_reason(simulation: &Simulation) -> Option<PauseReason> {
    simulation.machine.pause().map(|pause| pause.reason)
}

/// Returns true if the message `index` must wait for an earlier one, or for a running one of its group.
fn is_ordered_behind_another(simulation: &Simulation, settings: &Settings, index: usize) -> bool {
    let group = simulation.scripts[index].group;
    simulation.states.iter().enumerate().any(|(other_index, state)| {
        let shares_group = group.is_some() && simulation.scripts[other_index].group == group;
        let is_ahead = settings.is_ordered && other_index < index && *state == MessageState::Waiting;
        (shares_group && *state == MessageState::Running)
            || (is_ahead && (shares_group || settings.max_concurrency == 1))
    })
}

/// Returns true if the responses so far allow the whole listener to pause.
fn may_pause(simulation: &Simulation) -> bool {
    let calls = simulation.calls.iter().rev();
    let calls_since_success = calls.take_while(|call| !is_success(call.status));
    let not_ready_calls =
        calls_since_success.filter(|call| is_busy(call.status) || is_wrong_route(call.status));
    let not_ready_indexes: BTreeSet<_> = not_ready_calls.map(|call| call.index).collect();
    let is_in_dead_letter_pause =
        count_acks(simulation) == 0 && simulation.list_dead_letter_times().len() >= 10;
    not_ready_indexes.len() >= 2 || is_in_dead_letter_pause
}

fn assert_no_healthy_message_waits_for_free_slot(simulation: &Simulation, settings: &Settings) {
    let count_state = |state| simulation.states.iter().filter(|other| **other == state).count();
    let running_count = count_state(MessageState::Running);
    assert!(running_count <= settings.max_concurrency);
    // A group that is only slow may fill the listener's buffer.
    let held_count = count_state(MessageState::Waiting) - simulation.queue.len();
    let is_unsettled = |call: &Call| {
        matches!(
            simulation.states[call.index],
            MessageState::Waiting | MessageState::Running
        )
    };
    let is_buffer_full = held_count >= 8 * settings.max_concurrency
        && !simulation
            .calls
            .iter()
            .any(|call| is_unsettled(call) && !simulation.queue.contains_key(&call.index));
    if running_count == settings.max_concurrency || is_buffer_full || may_pause(simulation) {
        return;
    }
    for (index, script) in simulation.scripts.iter().enumerate() {
        let is_waiting = is_success(script.statuses[0]) && simulation.states[index] == MessageState::Waiting;
        assert!(
            !is_waiting || is_ordered_behind_another(simulation, settings, index),
            "message {index} waits at {:?}",
            simulation.elapsed
        );
    }
}

fn assert_delivery_counts(simulation: &Simulation, settings: &Settings, index: usize) {
    let calls = list_calls(simulation, index);
    // Only these responses may be deferred, so every other one is a delivery.
    let is_delivery =
        |call: &&Call| !(is_busy(call.status) || is_wrong_route(call.status) || is_rejection(call.status));
    let max_deliveries = settings.max_deliveries.unwrap();
    assert!(
        calls.iter().filter(is_delivery).count() <= max_deliveries as usize,
        "{calls:?}"
    );
    assert!(
        calls.iter().all(|call| call.delivery_count <= max_deliveries),
        "{calls:?}"
    );
    for [call, next_call] in calls.array_windows() {
        if is_busy(call.status) {
            assert_eq!(next_call.delivery_count, call.delivery_count, "{calls:?}");
            let retry_after = simulation.scripts[index].retry_after.unwrap_or_default();
            assert!(next_call.start >= call.end + retry_after, "{calls:?}");
        } else if is_delivery(&call) {
            assert_eq!(next_call.delivery_count, call.delivery_count + 1, "{calls:?}");
            assert!(
                next_call.start >= call.end + settings.initial_retry_delay,
                "{calls:?}"
            );
        }
    }
    if let MessageState::DeadLettered(_) = simulation.states[index] {
        let call = calls.last().unwrap();
        assert!(
            !is_busy(call.status) && (is_rejection(call.status) || call.delivery_count == max_deliveries),
            "{calls:?}"
        );
    }
}

fn assert_order(simulation: &Simulation, settings: &Settings) {
    for (position, call) in simulation.calls.iter().enumerate() {
        let group = simulation.scripts[call.index].group;
        let is_related = |other: &&Call| {
            settings.max_concurrency == 1
                || (group.is_some() && simulation.scripts[other.index].group == group)
        };
        if let Some(previous) = simulation.calls[..position].iter().rfind(is_related) {
            assert!(previous.end <= call.start, "{previous:?} overlaps {call:?}");
            assert!(
                !settings.is_ordered || previous.index <= call.index,
                "{previous:?} overtook {call:?}"
            );
        }
    }
}

fn assert_dead_letter_limit(simulation: &Simulation) {
    let first_success = simulation.calls.iter().find(|call| is_success(call.status));
    let grace_end = first_success.map_or(ROUTE_GRACE, |call| call.end.min(ROUTE_GRACE));
    let times = simulation.list_dead_letter_times();
    assert!(
        times.iter().filter(|time| **time < grace_end).count() <= 10,
        "{times:?}"
    );
}

fn assert_properties(settings: &Settings, scripts: Vec<Script>) -> Simulation {
    let mut simulation = Simulation::new(settings.clone(), scripts);
    simulation.run_and_inspect(3 * ROUTE_GRACE, |simulation| {
        assert_no_healthy_message_waits_for_free_slot(simulation, settings);
    });
    for index in 0..simulation.scripts.len() {
        assert_delivery_counts(&simulation, settings, index);
    }
    assert_order(&simulation, settings);
    assert_dead_letter_limit(&simulation);
    simulation
}

fn generate_status() -> impl Strategy<Value = u16> {
    let special_statuses = vec![307, 400, 404, 413, 422, 429, 431, 500, 503];
    prop_oneof![100..1000u16, prop::sample::select(special_statuses)]
}

prop_compose! {
    fn generate_script(healthy_weight: u32)(
        statuses in prop_oneof![
            healthy_weight => Just(vec![200]),
            4 => prop::collection::vec(generate_status(), 1..4),
        ],
        retry_after_seconds in prop::option::weighted(0.2, 0..20u64),
        call_millis in 1..1500u64,
        group in prop::option::weighted(0.3, 0..3u8),
        is_request in prop::bool::weighted(0.1),
        is_large in prop::bool::weighted(0.1),
    ) -> Script {
        Script {
            statuses,
            retry_after: retry_after_seconds.map(Duration::from_secs),
            call_duration: Duration::from_millis(call_millis),
            group,
            is_request,
            is_large,
        }
    }
}

prop_compose! {
    fn generate_settings()(
        max_concurrency in prop::sample::select(vec![1, 2, 3, 8, 32]),
        is_ordered in prop::bool::weighted(0.7),
        can_release in prop::bool::weighted(0.8),
        max_deliveries in 1..5u32,
    ) -> Settings {
        Settings { is_ordered, can_release, max_deliveries: Some(max_deliveries), ..create_settings(max_concurrency) }
    }
}

proptest! {
    #![proptest_config(crate::create_seeded_config())]

    #[test]
    fn random_responses_keep_every_property(
        settings in generate_settings(),
        scripts in (0..4u32).prop_flat_map(|level| prop::collection::vec(generate_script(level * level * 2), 1..50)),
    ) {
        assert_properties(&settings, scripts);
    }

    #[test]
    fn route_that_never_works_keeps_every_property(
        settings in generate_settings(),
        status in generate_status().prop_filter("a failure", |status| !is_success(*status)),
        scripts in prop::collection::vec(generate_script(0), 11..60),
    ) {
        let set_status = |script| Script { statuses: vec![status], ..script };
        assert_properties(&settings, scripts.into_iter().map(set_status).collect());
    }
}

#[test]
fn every_status_of_one_message_delays_no_other_and_has_documented_result() {
    for status in 100..1000 {
        let simulation = assert_properties(&create_settings(8), create_scripts(&[(status, 1), (200, 10)]));
        let mut healthy_calls = simulation.calls.iter().filter(|call| call.index > 0);
        assert!(
            healthy_calls.all(|call| call.end <= Duration::from_millis(20)),
            "{status}"
        );
        let counts: Vec<_> = list_calls(&simulation, 0)
            .iter()
            .map(|call| call.delivery_count)
            .collect();
        let is_dead_lettered = matches!(simulation.states[0], MessageState::DeadLettered(_));
        assert_eq!(
            is_dead_lettered,
            !is_success(status) && !is_busy(status),
            "{status}"
        );
        match status {
            _ if is_success(status) || is_rejection(status) => assert_eq!(counts, [1], "{status}"),
            _ if is_wrong_route(status) => assert_eq!(counts, [1, 1, 2, 3], "{status}"),
            _ if is_busy(status) => assert!(counts.len() > 3 && counts.iter().all(|&count| count == 1)),
            _ => assert_eq!(counts, [1, 2, 3], "{status}"),
        }
    }
}

#[test]
fn every_status_of_route_that_never_works_dead_letters_at_most_ten_in_first_grace() {
    for status in (100..600).filter(|status| !is_success(*status)) {
        let mut simulation = Simulation::new(create_settings(32), create_scripts(&[(status, 40)]));
        simulation.run_for(ROUTE_GRACE);
        let expected_count = if is_busy(status) || is_wrong_route(status) {
            0
        } else {
            10
        };
        assert_eq!(
            simulation.list_dead_letter_times().len(),
            expected_count,
            "{status}"
        );
        assert!(simulation.machine.pause().is_some(), "{status}");
    }
}

#[test]
fn dead_letter_limit_doubles_after_each_pause_and_ends_with_first_success() {
    let mut simulation = Simulation::new(
        create_settings(4),
        create_scripts(&[(400, 100), (200, 1), (400, 200)]),
    );
    for expected_count in [10, 30, 70] {
        simulation.run_for(ROUTE_GRACE);
        assert_eq!(simulation.list_dead_letter_times().len(), expected_count);
        assert_eq!(get_pause_reason(&simulation), Some(PauseReason::DeadLetters));
    }
    simulation.run_for(ROUTE_GRACE);
    assert_eq!(simulation.list_dead_letter_times().len(), 300);
}

#[test]
fn dead_lettered_requests_do_not_count_toward_pause() {
    let request = Script {
        is_request: true,
        ..Script::from_status(422)
    };
    let mut simulation = Simulation::new(create_settings(1), repeat_n(request, 50));
    simulation.run_for(SECOND);
    assert_eq!(
        (simulation.calls.len(), get_pause_reason(&simulation)),
        (50, None)
    );
}

#[test]
fn route_grace_is_not_restarted_by_other_failures() {
    let script = Script {
        statuses: [404, 503, 404, 500]
            .into_iter()
            .chain([404, 429].repeat(100))
            .collect(),
        ..Script::from_status(404)
    };
    let mut simulation = Simulation::new(create_settings(1), [script]);
    simulation.run_for(2 * ROUTE_GRACE);
    let is_counted =
        |call: &&Call| call.status == 404 && !matches!(call.next_action, Some(NextAction::Defer(_)));
    let first_counted_at = simulation.calls.iter().find(is_counted).unwrap().end;
    assert!(
        (ROUTE_GRACE..ROUTE_GRACE + 5 * SECOND).contains(&first_counted_at),
        "{first_counted_at:?}"
    );
}

#[test]
fn listener_paused_by_few_messages_handles_new_message_within_a_second() {
    for status in [404, 503] {
        let mut simulation = Simulation::new(create_settings(2), create_scripts(&[(status, 15)]));
        simulation.run_for(20 * SECOND);
        assert_eq!(get_pause_reason(&simulation), Some(PauseReason::NotReady));
        simulation.enqueue(Script::from_status(200));
        simulation.run_for(SECOND);
        assert_eq!(count_acks(&simulation), 1);
    }
}

#[test]
fn throttled_listener_scans_past_failing_messages_at_head_of_queue() {
    let mut simulation = Simulation::new(create_settings(8), create_scripts(&[(503, 100), (200, 10)]));
    simulation.run_for(2 * MINUTE);
    assert_eq!(count_acks(&simulation), 10);
}

#[test]
fn app_that_is_never_ready_gets_few_calls_and_mostly_one_message_is_held() {
    let mut simulation = Simulation::new(create_settings(8), create_scripts(&[(503, 1000)]));
    let mut hoarding_seconds = 0;
    for _ in 0..1800 {
        simulation.run_for(SECOND);
        hoarding_seconds += usize::from(simulation.queue.len() < 999);
    }
    assert!(hoarding_seconds < 120, "{hoarding_seconds}");
    assert!(simulation.calls.len() < 1800 * 4, "{}", simulation.calls.len());
}

#[test]
fn retry_after_from_every_message_stops_calls_once_slots_are_used() {
    let script = Script {
        retry_after: Some(MINUTE),
        ..Script::from_status(429)
    };
    for max_concurrency in [1, 8] {
        let mut simulation = Simulation::new(create_settings(max_concurrency), repeat_n(script.clone(), 100));
        simulation.run_for(MINUTE);
        assert!(
            simulation.calls.len() < 2 * max_concurrency,
            "{}",
            simulation.calls.len()
        );
        assert_eq!(simulation.queue.len(), 100);
    }
}

#[test]
fn failing_group_with_long_backlog_does_not_delay_other_messages() {
    let mut scripts = create_scripts(&[(500, 1), (200, 500)]);
    for script in &mut scripts[..500] {
        script.group = Some(0);
    }
    let mut simulation = Simulation::new(create_settings(2), scripts);
    simulation.run_for(SECOND / 10);
    assert_eq!(simulation.states[500], MessageState::Acked);
}

#[test]
fn refetched_message_keeps_its_backoff_its_next_action_and_its_position() {
    for (max_concurrency, status) in [(8, 503), (8, 404), (1, 500), (1, 503)] {
        let [kept_calls, refetched_calls] = [false, true].map(|is_large| {
            let mut scripts = create_scripts(&[(status, 1), (200, 10)]);
            scripts[0].is_large = is_large;
            let simulation = assert_properties(&create_settings(max_concurrency), scripts);
            simulation
                .calls
                .iter()
                .map(|call| (call.index, call.delivery_count))
                .collect::<Vec<_>>()
        });
        assert_eq!(refetched_calls, kept_calls, "{status}");
    }
}
