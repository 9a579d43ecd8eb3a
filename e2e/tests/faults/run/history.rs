//! The record of a run, as the application observed it.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use parking_lot::{Mutex, MutexGuard};

use super::failing_handler::HandlerCalls;
use super::mixed_messages::{Content, LARGE_BODY_BYTES};
use super::nemesis::Fault;

/// A destination, named after the way in which the application uses it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Workload {
    /// Sent, pulled and acked in batches.
    Batched,
    /// Published and consumed over gRPC streams.
    Streamed,
    /// Sent one at a time, and pushed.
    Pushed,
    /// Requests that a push handler replies to.
    Requested,
    /// A queue with a low `maxMessages`.
    Bounded,
    /// A topic with one shared subscription.
    Topic,
    /// Received only after the run, so that a redelivery cannot hide a duplicate send.
    Stored,
    /// Messages of many sizes and types, with properties.
    Mixed,
    /// Pushed to a handler that fails in every way that the API distinguishes.
    Failing,
    /// Pulled with many nacks, while other clients take messages and lose their connections.
    Contended,
}

impl Workload {
    pub const ALL: [Self; 10] = [
        Self::Batched,
        Self::Streamed,
        Self::Pushed,
        Self::Requested,
        Self::Bounded,
        Self::Topic,
        Self::Stored,
        Self::Mixed,
        Self::Failing,
        Self::Contended,
    ];

    pub fn name(self) -> &'static str {
        [
            "batched",
            "streamed",
            "pushed",
            "requested",
            "bounded",
            "topic",
            "stored",
            "mixed",
            "failing",
            "contended",
        ][self as usize]
    }
}

/// A message's index in [`History::sends`].
pub type MessageNumber = usize;

pub fn format_body(number: MessageNumber) -> String {
    format!(
        "{number} {:016x}",
        (number as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15)
    )
}

pub fn format_reply(request: &str) -> String {
    format!("re: {request}")
}

/// Returns the body with which the handler refuses request `number`, or `None` if it replies.
pub fn format_refusal(number: MessageNumber) -> Option<String> {
    number
        .is_multiple_of(23)
        .then(|| format!("refused: {}", format_body(number)))
}

/// The result that the sidecar reported for a send.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SendResult {
    Confirmed,
    NotSent,
    /// The sidecar reported `unknown`, or did not respond.
    Unknown,
}

#[derive(Clone, Copy, Debug)]
pub struct SendRecord {
    pub workload: Workload,
    pub sidecar: usize,
    pub at: Duration,
    pub result: SendResult,
}

/// How one delivery of a message was settled.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DeliveryOutcome {
    /// The application nacked it, did not settle it, or was told that its lease had ended. It must be redelivered.
    Unsettled,
    /// The sidecar accepted the ack.
    Acked,
    /// The application acked it without confirmation: a handler's 200, an ack on a stream, or an interrupted request.
    AckUnconfirmed,
    /// The application rejected it, so the final drain must find it in the dead-letter queue.
    Rejected,
    Drained,
    DeadLetter,
}

#[derive(Clone, Copy, Debug)]
pub struct ObservedDelivery {
    pub number: MessageNumber,
    pub workload: Workload,
    pub at: Duration,
    pub outcome: DeliveryOutcome,
}

#[derive(Clone, Copy, Debug)]
pub struct Span {
    pub from: Duration,
    pub to: Duration,
}

impl Span {
    /// Returns the length of the intersection, or `None` if the spans are disjoint.
    pub fn overlap(self, other: Self) -> Option<Duration> {
        self.to.min(other.to).checked_sub(self.from.max(other.from))
    }
}

#[derive(Clone, Copy, Debug)]
pub struct RequestRecord {
    pub workload: Workload,
    pub span: Span,
    pub timeout: Duration,
}

#[derive(Default)]
pub struct History {
    pub sends: Vec<SendRecord>,
    pub deliveries: Vec<ObservedDelivery>,
    pub requests: Vec<RequestRecord>,
    /// Each request that got a reply, with that reply.
    pub replies: Vec<(MessageNumber, String)>,
    /// Each request that got a 424 with the handler's response, with that response's body.
    pub responder_errors: Vec<(MessageNumber, String)>,
    /// The calls of the failing workload's handler.
    pub handler_calls: HandlerCalls,
    pub large_delivery_count: usize,
    pub contended_nack_count: usize,
    pub dying_consumer_count: usize,
    pub faults: Vec<(Fault, Span)>,
    /// The number of responses with each problem code.
    pub problems: BTreeMap<String, u64>,
    /// Descriptions of responses and bodies that the API does not allow.
    pub protocol_errors: Vec<String>,
    /// The idle resource usage before and after the run.
    pub resource_usages: Vec<(String, super::resource_usage::UsageChange)>,
    pub confirmed: usize,
    /// For each workload, the number of confirmed sends minus the number of acks.
    pub backlog: [i64; Workload::ALL.len()],
    /// For each job, the start time of its last successful request.
    pub last_successes: BTreeMap<String, Duration>,
}

impl History {
    /// Allocates `count` message numbers and returns the first. Their send result is `Unknown` until one is recorded.
    pub fn begin_sends(
        &mut self,
        workload: Workload,
        sidecar: usize,
        at: Duration,
        count: usize,
    ) -> MessageNumber {
        let first = self.sends.len();
        self.sends.resize(
            first + count,
            SendRecord {
                workload,
                sidecar,
                at,
                result: SendResult::Unknown,
            },
        );
        first
    }

    pub fn record_confirm(&mut self, number: MessageNumber) {
        self.sends[number].result = SendResult::Confirmed;
        self.confirmed += 1;
        self.backlog[self.sends[number].workload as usize] += 1;
    }

    pub fn record_send_error(&mut self, number: MessageNumber, status: u16, code: &str, sent: &str) {
        if (self.sends[number].workload, status) != (Workload::Requested, 424) {
            self.record_problem(status, code);
        }
        match sent {
            "yes" => self.record_confirm(number),
            "no" => self.sends[number].result = SendResult::NotSent,
            "unknown" => {}
            _ => self
                .protocol_errors
                .push(format!("{status} {code} with the invalid `sent` value {sent:?}")),
        }
    }

    pub fn record_problem(&mut self, status: u16, code: &str) {
        *self.problems.entry(code.to_owned()).or_default() += 1;
        if ![410, 429, 502, 503, 504, 507].contains(&status) {
            self.protocol_errors
                .push(format!("unexpected response {status} {code}"));
        }
    }

    /// Records a delivery and returns its index, or `None` if `body` was never sent to `workload`.
    pub fn record_delivery(
        &mut self,
        workload: Workload,
        body: &str,
        at: Duration,
        outcome: DeliveryOutcome,
    ) -> Option<usize> {
        let number = body.split(' ').next().and_then(|number| number.parse().ok());
        let was_sent = |number: &MessageNumber| {
            self.sends
                .get(*number)
                .is_some_and(|send| send.workload == workload)
                && body == format_body(*number)
        };
        let Some(number) = number.filter(was_sent) else {
            self.protocol_errors.push(format!(
                "unexpected body {body:?} in {workload:?}, at {at:.2?}, as {outcome:?}"
            ));
            return None;
        };
        self.deliveries.push(ObservedDelivery {
            number,
            workload,
            at,
            outcome: DeliveryOutcome::Unsettled,
        });
        self.settle(self.deliveries.len() - 1, outcome);
        Some(self.deliveries.len() - 1)
    }

    /// Like [`Self::record_delivery`] for the mixed workload. A message that differs from the one sent is an error.
    pub fn record_mixed_delivery(
        &mut self,
        content: &Content,
        at: Duration,
        outcome: DeliveryOutcome,
    ) -> Option<usize> {
        let number = content.parse_number();
        if let Some(number) = number
            && let Some(difference) = content.find_difference(number)
        {
            self.protocol_errors
                .push(format!("message {number} was changed, at {at:.2?}: {difference}"));
        }
        self.large_delivery_count += usize::from(content.body.len() >= LARGE_BODY_BYTES);
        self.record_delivery(
            Workload::Mixed,
            &number.map(format_body).unwrap_or_default(),
            at,
            outcome,
        )
    }

    pub fn settle(&mut self, delivery: usize, outcome: DeliveryOutcome) {
        let delivery = &mut self.deliveries[delivery];
        self.backlog[delivery.workload as usize] += i64::from(outcome == DeliveryOutcome::Unsettled)
            - i64::from(delivery.outcome == DeliveryOutcome::Unsettled);
        delivery.outcome = outcome;
    }
}

/// A history that is being recorded, with its clock.
pub struct Recorder {
    started_at: Instant,
    history: Mutex<History>,
}

impl Recorder {
    pub fn new() -> Self {
        Self {
            started_at: Instant::now(),
            history: Mutex::default(),
        }
    }

    pub fn now(&self) -> Duration {
        self.started_at.elapsed()
    }

    pub fn history(&self) -> MutexGuard<'_, History> {
        self.history.lock()
    }

    /// Starts timing a request. It is recorded when the result is dropped, which covers one that hangs until the
    /// application is killed.
    pub fn start_timing(&self, workload: Workload, timeout: Duration) -> RequestTimer<'_> {
        RequestTimer {
            recorder: self,
            workload,
            timeout,
            from: self.now(),
        }
    }
}

pub struct RequestTimer<'a> {
    recorder: &'a Recorder,
    workload: Workload,
    timeout: Duration,
    from: Duration,
}

impl Drop for RequestTimer<'_> {
    fn drop(&mut self) {
        let span = Span {
            from: self.from,
            to: self.recorder.now(),
        };
        self.recorder.history().requests.push(RequestRecord {
            workload: self.workload,
            span,
            timeout: self.timeout,
        });
    }
}
