//! Calls the handler with one message, and carries out the result: reply and ack, commit, or dead-letter.
//!
//! A message is acked only after its reply is confirmed. A failed reply is retried without calling the handler
//! again. A message that the broker has taken back is neither retried nor dead-lettered. Whether a failed call
//! counts as a delivery is left to the state machine.

mod failed_commits;
mod transacted;

use std::sync::Arc;
use std::time::Duration;

use queueside_config::PushConfig;
use tokio::time::{Instant, sleep};

use self::failed_commits::FailedCommits;
use super::failure::{FailureKind, HandlerFailure};
use super::handler::{DeliveryFailure, FailureOutcome, Handler, HandlerOutcome};
use super::state_machine::{Job, PushedMessage, Ticket};
use crate::backoff::Backoff;
use crate::broker::{PreparedReply, ReplyOutcome};
use crate::consumer::{Delivery, Source};
use crate::error::{Error, ErrorKind};
use crate::log_limiter::LogRateLimiter;
use crate::message::Message;
use crate::metrics::OperationMetrics;
use crate::trace::{Operation, Span};
use crate::transaction::{TransactionRegistry, TransactionToken};

/// A failed commit is remembered for this long beyond the retry delay that another replica may apply.
const FAILED_COMMIT_MARGIN: Duration = Duration::from_secs(60);

pub struct DeliveryProcessor<H> {
    source: Arc<Source>,
    handler: H,
    transactions: Arc<TransactionRegistry>,
    is_transacted: bool,
    failed_commits: FailedCommits,
    metrics: OperationMetrics,
    failure_log: LogRateLimiter,
    dead_letter_log: LogRateLimiter,
    deferral_log: LogRateLimiter,
    commit_log: LogRateLimiter,
}

/// How a task of the listener ended.
pub enum TaskResult {
    /// The handler returned 2xx, and the message is no longer the listener's.
    Accepted(Ticket),
    /// The message was dead-lettered, or the broker has taken it back.
    Finished(Ticket),
    /// The call has not been counted as a delivery.
    Failed(Job<Delivery>, Arc<HandlerFailure>),
    /// The handler returned 2xx, and the broker rolled back the commit and will deliver the message again.
    RolledBack { ticket: Ticket, content_hash: u64 },
}

/// An encoded reply, and the span of its send.
type PendingReply = Box<(PreparedReply, Span)>;

impl PushedMessage for Delivery {
    fn delivery_count(&self) -> u32 {
        self.received().delivery_count()
    }

    fn count_failed_delivery(&mut self) {
        self.mark_delivered();
        self.count_failure();
    }

    fn accepts_error_reply(&self) -> bool {
        self.is_requester_notified()
    }

    fn hash_content(&self) -> u64 {
        self.hash_bare_message()
    }

    fn start_waiting(&mut self) {
        self.unload_if_memory_is_low();
    }

    fn needs_refetch(&self) -> bool {
        self.is_unloaded()
    }
}

impl<H: Handler> DeliveryProcessor<H> {
    pub fn new(
        source: &Arc<Source>,
        push: &PushConfig,
        handler: H,
        transactions: Arc<TransactionRegistry>,
    ) -> Self {
        let max_retry_delay = source.get_retry_delay(u32::MAX);
        Self {
            source: source.clone(),
            handler,
            transactions,
            is_transacted: push.transacted,
            failed_commits: FailedCommits::new(max_retry_delay.saturating_add(FAILED_COMMIT_MARGIN)),
            metrics: OperationMetrics::new(&source.name, "push", "ok"),
            failure_log: LogRateLimiter::new(&source.name, "push failed"),
            dead_letter_log: LogRateLimiter::new(&source.name, "push failed (dead_lettered)"),
            deferral_log: LogRateLimiter::new(&source.name, "push deferred"),
            commit_log: LogRateLimiter::new(&source.name, "commit failed"),
        }
    }

    pub fn handler(&self) -> &H {
        &self.handler
    }

    /// The rarer paths are boxed, so that they do not enlarge the future of every call.
    pub async fn process(self: Arc<Self>, mut job: Job<Delivery>) -> TaskResult {
        if !job.item.can_settle() {
            return TaskResult::Finished(job.ticket);
        }
        if self.is_transacted {
            return Box::pin(self.process_in_transaction(job)).await;
        }
        let reply = match self.call_handler(&mut job.item, None).await {
            Ok(reply) => reply,
            Err(failure) => return TaskResult::Failed(job, failure),
        };
        self.metrics.count_outcome("ok");
        if let Some(reply) = reply {
            Box::pin(self.reply_and_ack(job.item, reply)).await;
        } else {
            // If the ack fails, the broker redelivers the message.
            let _ = job.item.ack();
        }
        TaskResult::Accepted(job.ticket)
    }

    /// Dead-letters a message whose last call ended with `failure`.
    pub async fn dead_letter(
        self: Arc<Self>,
        job: Job<Delivery>,
        failure: Arc<HandlerFailure>,
    ) -> TaskResult {
        let Job {
            ticket,
            item: mut delivery,
        } = job;
        delivery.mark_delivered();
        if delivery.can_settle() {
            self.report_failure(&delivery, &failure.cause, FailureOutcome::DeadLettered);
            let reason = match failure.kind {
                FailureKind::Rejected => format!("rejected: {}", failure.cause),
                _ => delivery.format_max_deliveries_reason(&failure.cause),
            };
            delivery
                .dead_letter_with_response(reason, failure.response.as_ref())
                .await;
        }
        TaskResult::Finished(ticket)
    }

    /// Counts and logs a failed call that is not a delivery. A pause has a log line of its own.
    pub fn record_deferral(&self, delivery: &Delivery, failure: &HandlerFailure, is_paused: bool) {
        self.metrics.count_outcome("not_ready");
        if !is_paused && self.deferral_log.should_log() {
            let id = delivery.received().message.id.as_ref().map(|id| id.as_text());
            tracing::warn!(
                destination = self.source.name,
                id = id.as_deref(),
                error = failure.cause,
                "push deferred"
            );
        }
    }

    /// Counts a failed call that is a delivery.
    pub fn record_failed_delivery(&self) {
        self.metrics.count_outcome("failed");
    }

    pub fn record_retry(&self, delivery: &Delivery, failure: &HandlerFailure) {
        self.report_failure(delivery, &failure.cause, FailureOutcome::Retry);
        self.source.settlements.count_outcome("nack");
    }

    /// After an error, `delivery` has the state that it had before the call.
    async fn call_handler(
        &self,
        delivery: &mut Delivery,
        transaction: Option<&TransactionToken>,
    ) -> Result<Option<PendingReply>, Arc<HandlerFailure>> {
        let started_at = Instant::now();
        // A span replaces the message's trace context. A retry must start from the original, so it gets a copy.
        let mut traced = None;
        if Span::is_exported() {
            let mut received = Box::new(delivery.received().clone());
            let system = &self.source.broker.config.type_name;
            let span = Span::start(
                Operation::Process,
                system,
                &self.source.name,
                &mut received.message,
            );
            delivery.set_reply_trace_context(&received.message);
            traced = Some((received, span));
        }
        // Set before the call, so that it counts as a delivery if a shutdown aborts it.
        let previous_state = delivery.mark_delivered();
        let received = traced
            .as_ref()
            .map_or(delivery.received(), |(received, _)| received);
        let result = match self.handler.handle(received, transaction).await {
            HandlerOutcome::Accepted { reply: None } => Ok(None),
            HandlerOutcome::Accepted { reply: Some(reply) } => self.prepare_reply(delivery, reply),
            HandlerOutcome::Failed(failure) => Err(Arc::new(failure)),
        };
        self.metrics.record_duration(started_at);
        if let Err(failure) = &result {
            delivery.restore_state(previous_state);
            if let Some((_, span)) = &traced {
                let error_type = match failure.kind {
                    FailureKind::Unreachable | FailureKind::Busy | FailureKind::WrongRoute => "not_ready",
                    FailureKind::Rejected | FailureKind::Failed | FailureKind::Incomplete => "failed",
                };
                span.set_error(error_type, &failure.cause);
            }
        }
        result
    }

    /// A reply that the Endpoint does not allow is reported and omitted. An invalid reply fails the call.
    fn prepare_reply(
        &self,
        delivery: &Delivery,
        reply: Message,
    ) -> Result<Option<PendingReply>, Arc<HandlerFailure>> {
        match delivery.prepare_reply(reply) {
            Ok(reply) => Ok(Some(Box::new(reply))),
            Err(error) if error.kind == ErrorKind::ReplyNotAllowed => {
                self.record_reply(delivery, Instant::now(), &Err(error));
                Ok(None)
            }
            Err(error) => Err(create_incomplete_failure(format!(
                "the handler's response is not a valid reply: {error}"
            ))),
        }
    }

    async fn reply_and_ack(&self, delivery: Delivery, pending_reply: PendingReply) {
        let (reply, span) = &*pending_reply;
        let started_at = Instant::now();
        let mut backoff = Backoff::for_broker();
        let mut rejection_count = 0;
        let result = loop {
            let result = self.source.broker.reply_sender.send_reply(reply).await;
            let Err(error) = &result else { break result };
            match error.kind {
                ErrorKind::BrokerDenied | ErrorKind::TooLarge | ErrorKind::BadRequest => break result,
                _ if !delivery.can_settle() => return,
                ErrorKind::QueueFull | ErrorKind::BrokerError => {
                    rejection_count += 1;
                    self.source.record_reply(started_at, &result);
                    // One requester's full queue must not block the listener forever.
                    if delivery.is_attempt_limit_reached(rejection_count) {
                        self.report_failure(&delivery, &error.detail, FailureOutcome::DeadLettered);
                        return delivery
                            .dead_letter(format!("rejected: its reply could not be sent: {error}"))
                            .await;
                    }
                    sleep(self.source.get_retry_delay(rejection_count)).await;
                }
                _ => backoff.wait().await,
            }
        };
        span.record_result(&result);
        self.record_reply(&delivery, started_at, &result);
        // If the ack fails, the broker redelivers the message.
        let _ = delivery.ack();
    }

    fn record_reply(&self, delivery: &Delivery, started_at: Instant, result: &Result<ReplyOutcome, Error>) {
        self.source.record_reply(started_at, result);
        match result {
            Ok(ReplyOutcome::Sent) => {}
            Ok(ReplyOutcome::QueueNotFound) => {
                self.report_failure(
                    delivery,
                    "the requester's reply queue no longer exists",
                    FailureOutcome::ReplyQueueNotFound,
                );
            }
            Err(error) => self.report_failure(delivery, &error.detail, FailureOutcome::ReplyRefused),
        }
    }

    /// Logs a failure, and reports it to the application.
    fn report_failure(&self, delivery: &Delivery, error: &str, outcome: FailureOutcome) {
        let received = delivery.received();
        let message_id = received.message.id.as_ref();
        let log = match outcome {
            FailureOutcome::DeadLettered => &self.dead_letter_log,
            _ => &self.failure_log,
        };
        if log.should_log() {
            let id = message_id.map(|id| id.as_text());
            tracing::warn!(
                destination = self.source.name,
                id = id.as_deref(),
                error,
                outcome = outcome.as_str(),
                "push failed"
            );
        }
        self.handler.report_failure(&DeliveryFailure {
            destination: &self.source.name,
            message_id,
            delivery_count: received.delivery_count(),
            error,
            outcome,
        });
    }
}

/// Creates the failure of a call whose handler returned 2xx.
fn create_incomplete_failure(cause: String) -> Arc<HandlerFailure> {
    Arc::new(HandlerFailure::new(FailureKind::Incomplete, cause))
}
