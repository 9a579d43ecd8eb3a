//! Checks that a run has exercised each workload, so that it cannot pass because nothing happened.

use super::failing_handler::Behavior;
use super::history::History;

/// Returns the events that every run must have, and that `history` lacks.
pub fn list_missing_events(history: &History) -> Vec<String> {
    let counts = [
        ("a large message", history.large_delivery_count),
        ("a nack beside dying consumers", history.contended_nack_count),
        ("a dying consumer", history.dying_consumer_count),
        ("a responder's error", history.responder_errors.len()),
    ];
    let mut missing_events: Vec<String> = counts
        .into_iter()
        .filter(|(_, count)| *count == 0)
        .map(|(event, _)| event.to_owned())
        .collect();
    for behavior in Behavior::FAILURES {
        let mut calls = history.handler_calls.values().flatten();
        if !calls.any(|call| call.behavior == behavior) {
            missing_events.push(format!("the handler behavior {behavior:?}"));
        }
    }
    missing_events
}
