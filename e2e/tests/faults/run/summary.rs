//! Formats the statistics of a run.

use std::collections::BTreeMap;

use super::checker::CheckResult;
use super::history::History;

pub fn format_summary(history: &History, check_result: &CheckResult) -> String {
    // The last fault is the final stop of the application.
    let Some(((_, end), faults)) = history.faults.split_last() else {
        return String::new();
    };
    let resource_usages: Vec<_> = history
        .resource_usages
        .iter()
        .map(|(name, usage)| format!("{name} {usage}"))
        .collect();
    let lines = [
        format!("time: {:.0?}", end.from),
        format!(
            "faults: {} {:?}",
            faults.len(),
            count_occurrences(faults.iter().map(|(fault, _)| fault))
        ),
        format!(
            "longest fault: {:.1?}",
            faults
                .iter()
                .map(|(fault, span)| (span.to - span.from, fault))
                .max()
        ),
        format!(
            "sends: {:?}",
            count_occurrences(history.sends.iter().map(|send| format!("{:?}", send.result)))
        ),
        format!(
            "sends by workload: {:?}",
            count_occurrences(history.sends.iter().map(|send| send.workload))
        ),
        format!(
            "copies: {:?}",
            count_occurrences(
                history
                    .deliveries
                    .iter()
                    .map(|copy| format!("{:?}", copy.outcome))
            )
        ),
        format!(
            "redelivered after a fault lost the ack: {}",
            check_result.redelivered
        ),
        format!(
            "replies: {}, responder errors: {}",
            history.replies.len(),
            history.responder_errors.len()
        ),
        format!("large deliveries: {}", history.large_delivery_count),
        format!(
            "failing handler: {:?}",
            count_occurrences(history.handler_calls.values().flatten().map(|call| call.behavior))
        ),
        format!(
            "dying consumers: {}, beside {} nacks",
            history.dying_consumer_count, history.contended_nack_count
        ),
        format!("problems: {:?}", history.problems),
        format!("worst timeout overrun: {:.2?}", check_result.worst_overrun),
        format!("at rest: {}", resource_usages.join(", ")),
    ];
    lines.map(|line| format!("  {line}\n")).concat()
}

fn count_occurrences<T: Ord>(items: impl Iterator<Item = T>) -> BTreeMap<T, usize> {
    let mut counts = BTreeMap::new();
    for item in items {
        *counts.entry(item).or_default() += 1;
    }
    counts
}
