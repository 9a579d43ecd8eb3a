//! Checks a history against the delivery guarantees. It performs no I/O and reads no clock.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::time::Duration;

use e2e::harness::secs;

use super::failing_handler::check_handler_calls;
use super::history::{
    DeliveryOutcome, History, ObservedDelivery, RequestRecord, SendResult, Span, Workload, format_body,
    format_refusal, format_reply,
};
use super::nemesis::Fault;

/// The time by which a request may exceed its timeout on a loaded machine.
const TIMEOUT_TOLERANCE: Duration = secs(3);
/// How long after a fault a sidecar may still accept an ack for a connection that the fault broke.
pub const FAULT_DETECTION_TIME: Duration = secs(1);
/// How long an ack may take to become durable on the broker.
const ACK_PERSIST_TIME: Duration = secs(5);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Violation {
    Lost,
    NotSentButDelivered,
    Duplicate,
    OutOfOrder,
    WrongReply,
    WrongDeliveryCount,
    WrongDeadLetter,
    RejectIgnored,
    Late,
    Leak,
    ProtocolError,
}

#[derive(Default)]
pub struct CheckResult {
    violations: BTreeMap<Violation, Vec<String>>,
    /// The number of duplicate deliveries that a fault explains.
    pub redelivered: usize,
    /// The longest time by which a request exceeded its timeout.
    pub worst_overrun: Duration,
}

impl CheckResult {
    pub fn kinds(&self) -> BTreeSet<Violation> {
        self.violations.keys().copied().collect()
    }

    pub fn cases(&self, violation: Violation) -> &[String] {
        self.violations.get(&violation).map_or(&[], Vec::as_slice)
    }

    pub fn add(&mut self, violation: Violation, case: String) {
        self.violations.entry(violation).or_default().push(case);
    }
}

impl fmt::Display for CheckResult {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (violation, cases) in &self.violations {
            writeln!(f, "{violation:?}: {}", cases.len())?;
            for case in cases.iter().step_by(cases.len().div_ceil(30)) {
                writeln!(f, "  {case}")?;
            }
        }
        Ok(())
    }
}

pub fn check_history(history: &History) -> CheckResult {
    let mut check_result = CheckResult::default();
    check_messages(history, &mut check_result);
    check_order(history, &mut check_result);
    check_replies(history, &mut check_result);
    check_handler_calls(history, &mut check_result);
    for request in &history.requests {
        let overrun = compute_overrun(history, request);
        check_result.worst_overrun = check_result.worst_overrun.max(overrun);
        if overrun > TIMEOUT_TOLERANCE {
            check_result.add(
                Violation::Late,
                format!(
                    "a request to {:?} with the timeout {:?} lasted {:.1?}",
                    request.workload, request.timeout, request.span
                ),
            );
        }
    }
    for (resource, usage) in history
        .resource_usages
        .iter()
        .filter(|(_, usage)| usage.has_leaked())
    {
        check_result.add(Violation::Leak, format!("{resource}: {usage}"));
    }
    for description in &history.protocol_errors {
        check_result.add(Violation::ProtocolError, description.clone());
    }
    check_result
}

fn check_replies(history: &History, check_result: &mut CheckResult) {
    for (number, reply) in &history.replies {
        if *reply != format_reply(&format_body(*number)) || format_refusal(*number).is_some() {
            check_result.add(
                Violation::WrongReply,
                format!("request {number} got the reply {reply:?}"),
            );
        }
    }
    for (number, body) in &history.responder_errors {
        if format_refusal(*number).as_ref() != Some(body) {
            check_result.add(
                Violation::WrongReply,
                format!("request {number} got the error {body:?}"),
            );
        }
    }
}

fn check_messages(history: &History, check_result: &mut CheckResult) {
    let mut deliveries = history.deliveries.clone();
    deliveries.sort_by_key(|delivery| delivery.number);
    let mut by_message = deliveries
        .chunk_by(|left, right| left.number == right.number)
        .peekable();
    for (number, send) in history.sends.iter().enumerate() {
        let copies = by_message
            .next_if(|copies| copies[0].number == number)
            .unwrap_or_default();
        let terminal_count = copies
            .iter()
            .filter(|copy| {
                !matches!(
                    copy.outcome,
                    DeliveryOutcome::Unsettled | DeliveryOutcome::Rejected
                )
            })
            .count();
        let is_reject_ignored = copies.array_windows().any(|[copy, next]| {
            copy.outcome == DeliveryOutcome::Rejected
                && next.outcome != DeliveryOutcome::DeadLetter
                && !may_lose_settlement(history, copy, next)
        });
        let violation = match (send.result, terminal_count) {
            (SendResult::NotSent, _) if !copies.is_empty() => Violation::NotSentButDelivered,
            // Regardless of the send result, a message that was delivered was on the queue.
            (result, 0) if result == SendResult::Confirmed || !copies.is_empty() => Violation::Lost,
            _ if is_reject_ignored => Violation::RejectIgnored,
            (_, 0 | 1) => continue,
            _ if terminal_count - 1
                > copies
                    .windows(2)
                    .filter(|pair| may_lose_settlement(history, &pair[0], &pair[1]))
                    .count() =>
            {
                Violation::Duplicate
            }
            _ => {
                check_result.redelivered += terminal_count - 1;
                continue;
            }
        };
        let copies: Vec<_> = copies
            .iter()
            .map(|delivery| (delivery.at, delivery.outcome))
            .collect();
        check_result.add(
            violation,
            format!("message {number}: {send:.2?}, then {copies:.2?}"),
        );
    }
}

/// Returns true if a fault can have prevented the settlement of `copy` from reaching the broker before `next` was
/// delivered.
fn may_lose_settlement(history: &History, copy: &ObservedDelivery, next: &ObservedDelivery) -> bool {
    // A request is acked only after the broker has confirmed its reply, and a rejected message after the broker has
    // confirmed its dead-letter copy. Neither has a time limit.
    let is_redelivered_reject =
        copy.outcome == DeliveryOutcome::Rejected && next.outcome != DeliveryOutcome::DeadLetter;
    let to = if copy.workload == Workload::Requested || is_redelivered_reject {
        next.at
    } else {
        next.at.min(copy.at + ACK_PERSIST_TIME)
    };
    let at_risk = Span {
        from: copy.at.saturating_sub(FAULT_DETECTION_TIME),
        to,
    };
    let loses_settlement = |fault: Fault| match copy.outcome {
        DeliveryOutcome::Acked => fault.can_lose_accepted_ack(),
        DeliveryOutcome::AckUnconfirmed | DeliveryOutcome::Rejected => {
            fault.can_lose_accepted_ack() || fault.can_lose_unread_ack()
        }
        DeliveryOutcome::Unsettled | DeliveryOutcome::Drained | DeliveryOutcome::DeadLetter => false,
    };
    history
        .faults
        .iter()
        .any(|(fault, span)| loses_settlement(*fault) && span.overlap(at_risk).is_some())
}

/// Each sidecar has one sender to the stored queue, and its message numbers increase.
fn check_order(history: &History, check_result: &mut CheckResult) {
    let mut latest = BTreeMap::new();
    for ObservedDelivery { number, .. } in history
        .deliveries
        .iter()
        .filter(|delivery| delivery.workload == Workload::Stored)
    {
        let send = history.sends[*number];
        if send.result == SendResult::Confirmed
            && let Some(previous_number) = latest.insert(send.sidecar, *number)
            && previous_number > *number
        {
            check_result.add(
                Violation::OutOfOrder,
                format!("message {number} is behind message {previous_number}: {send:.2?}"),
            );
        }
    }
}

/// Returns the time by which `request` exceeded its timeout, excluding suspensions of the application or a sidecar.
fn compute_overrun(history: &History, request: &RequestRecord) -> Duration {
    let excess = (request.span.to - request.span.from).saturating_sub(request.timeout);
    if excess.is_zero() {
        return excess;
    }
    let suspensions = history
        .faults
        .iter()
        .filter(|(fault, _)| matches!(fault, Fault::SuspendApp | Fault::SuspendSidecar));
    excess.saturating_sub(
        suspensions
            .filter_map(|(_, span)| span.overlap(request.span))
            .sum(),
    )
}
