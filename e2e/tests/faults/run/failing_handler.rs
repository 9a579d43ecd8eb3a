//! How the handler of the failing workload responds to each message, and the rules for what must follow.
//!
//! The behavior depends only on the message number and on the number of earlier calls, so the checker knows which
//! messages may become dead letters.

use std::collections::BTreeMap;
use std::time::Duration;

use super::checker::{CheckResult, FAULT_DETECTION_TIME, Violation};
use super::history::{DeliveryOutcome, History, MessageNumber, Span, Workload};

/// The queue's `maxDeliveries`. It is more than the faults during the life of one message can use up.
pub const MAX_DELIVERIES: u32 = 20;
/// A behavior that recovers fails this many calls.
const FAILED_CALL_COUNT: usize = 2;
/// Each replica may count a message's push retries separately.
const REPLICA_COUNT: usize = 2;

/// How the handler treats one message.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Behavior {
    Accept,
    /// Redirects to another path on the same server, which accepts the message.
    Redirect,
    /// Responds with this status at first, and then accepts the message.
    FailAtFirst(u16),
    /// Closes the connection at first, and then accepts the message.
    DisconnectAtFirst,
    /// Responds with 429 or 503 at first, and then accepts the message.
    BusyAtFirst(u16),
    /// Always responds with 500.
    AlwaysFail,
    /// Responds with a status that dead-letters the message immediately.
    Reject(u16),
}

impl Behavior {
    pub const FAILURES: [Self; 11] = [
        Self::Redirect,
        Self::FailAtFirst(500),
        Self::FailAtFirst(404),
        Self::DisconnectAtFirst,
        Self::BusyAtFirst(429),
        Self::BusyAtFirst(503),
        Self::AlwaysFail,
        Self::Reject(400),
        Self::Reject(413),
        Self::Reject(422),
        Self::Reject(431),
    ];

    /// Returns the behavior for a message. Consecutive numbers cycle through the failures, and two of three succeed.
    pub fn for_message(number: MessageNumber) -> Self {
        if number.is_multiple_of(3) {
            Self::FAILURES[number / 3 % Self::FAILURES.len()]
        } else {
            Self::Accept
        }
    }

    /// Returns the behavior of the call that follows `call_count` earlier calls for the message.
    pub fn after_calls(self, call_count: usize) -> Self {
        match self {
            Self::FailAtFirst(_) | Self::DisconnectAtFirst | Self::BusyAtFirst(_)
                if call_count >= FAILED_CALL_COUNT =>
            {
                Self::Accept
            }
            behavior => behavior,
        }
    }
}

/// One call of the handler, other than a redirected one.
#[derive(Clone, Copy, Debug)]
pub struct HandlerCall {
    pub at: Duration,
    /// The value of `Queueside-Delivery-Count`.
    pub delivery_count: u32,
    pub behavior: Behavior,
}

/// The calls for each message, in order.
pub type HandlerCalls = BTreeMap<MessageNumber, Vec<HandlerCall>>;

pub fn check_handler_calls(history: &History, check_result: &mut CheckResult) {
    for (number, calls) in &history.handler_calls {
        if let Some(description) = find_count_violation(history, calls) {
            check_result.add(
                Violation::WrongDeliveryCount,
                format!("message {number} {description}: {calls:.2?}"),
            );
        }
    }
    for delivery in &history.deliveries {
        if delivery.workload != Workload::Failing || delivery.outcome != DeliveryOutcome::DeadLetter {
            continue;
        }
        let calls = history.handler_calls.get(&delivery.number);
        let behavior = Behavior::for_message(delivery.number);
        if !matches!(behavior, Behavior::AlwaysFail | Behavior::Reject(_)) {
            check_result.add(
                Violation::WrongDeadLetter,
                format!(
                    "message {}: {behavior:?}, with the calls {calls:.2?}",
                    delivery.number
                ),
            );
        }
    }
}

fn find_count_violation(history: &History, calls: &[HandlerCall]) -> Option<&'static str> {
    let has_fault_between = |first: &HandlerCall, last: &HandlerCall| {
        let span = Span {
            from: first.at.saturating_sub(FAULT_DETECTION_TIME),
            to: last.at,
        };
        history
            .faults
            .iter()
            .any(|(_, fault)| fault.overlap(span).is_some())
    };
    if calls.iter().any(|call| call.delivery_count > MAX_DELIVERIES) {
        return Some("has a delivery count above maxDeliveries");
    }
    let max_call_count = REPLICA_COUNT * MAX_DELIVERIES as usize;
    let mut excess_runs = calls.windows(max_call_count + 1);
    if excess_runs.any(|run| !has_fault_between(&run[0], &run[max_call_count])) {
        return Some("was delivered more often than maxDeliveries allows");
    }
    let is_busy_response_counted = |[call, next_call]: &[HandlerCall; 2]| {
        matches!(call.behavior, Behavior::BusyAtFirst(_))
            && next_call.delivery_count > call.delivery_count
            && !has_fault_between(call, next_call)
    };
    let is_counted = calls.array_windows().any(is_busy_response_counted);
    is_counted.then_some("used up a delivery for a 429 or 503")
}
