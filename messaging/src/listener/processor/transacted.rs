//! A handler call whose sends, reply and ack are committed in one transaction.

use std::sync::Arc;

use tokio::time::Instant;

use super::failed_commits::FailedCommit;
use super::{DeliveryProcessor, PendingReply, TaskResult, create_incomplete_failure};
use crate::consumer::Delivery;
use crate::error::{ErrorKind, TransactionOutcome};
use crate::listener::failure::{FailureKind, HandlerFailure};
use crate::listener::handler::Handler;
use crate::listener::state_machine::{Job, PushedMessage};
use crate::transaction::Transaction;

impl<H: Handler> DeliveryProcessor<H> {
    pub(super) async fn process_in_transaction(&self, mut job: Job<Delivery>) -> TaskResult {
        let content_hash = job.item.hash_content();
        if let Some(commit) = self.failed_commits.take_failure(content_hash).await {
            job.item.set_delivery_count(commit.delivery_count);
            return TaskResult::Failed(job, create_incomplete_failure(commit.cause));
        }
        let broker = &self.source.broker;
        let transaction = match broker.transacted_sessions.checkout_on(job.item.connection()) {
            Ok(session) => Transaction::new(session),
            Err(error) => {
                return TaskResult::Failed(
                    job,
                    Arc::new(HandlerFailure::new(FailureKind::Busy, error.detail)),
                );
            }
        };
        let registration = self.transactions.register(&broker.name, transaction);
        let call_result = self.call_handler(&mut job.item, Some(registration.token())).await;
        let Some(mut transaction) = registration.close().await else {
            return TaskResult::Finished(job.ticket);
        };
        let result = match call_result {
            Ok(reply) => self.prepare_commit(&mut transaction, &job.item, reply).await,
            Err(failure) => Err(failure),
        };
        let task_result = match result {
            Ok(()) => self.commit(&mut transaction, job, content_hash).await,
            Err(failure) => {
                transaction.rollback().await;
                TaskResult::Failed(job, failure)
            }
        };
        transaction.release_session(broker);
        task_result
    }

    /// Commits `transaction` with the ack of `job`. If that fails, the broker redelivers the message.
    async fn commit(
        &self,
        transaction: &mut Transaction,
        job: Job<Delivery>,
        content_hash: u64,
    ) -> TaskResult {
        let Job {
            ticket,
            item: delivery,
        } = job;
        let delivery_count = delivery.delivery_count();
        let connection = delivery.connection().clone();
        let pending_commit = self.failed_commits.start_commit(content_hash);
        transaction.add_delivery(delivery);
        let Err(error) = transaction.commit().await else {
            self.metrics.count_outcome("ok");
            return TaskResult::Accepted(ticket);
        };
        if self.commit_log.should_log() {
            tracing::warn!(destination = self.source.name, %error, "commit failed");
        }
        // A lost connection is not a failure of the message.
        if error.transaction_outcome != Some(TransactionOutcome::RolledBack)
            || connection.get_error().is_some()
        {
            self.record_failed_delivery();
            return TaskResult::Accepted(ticket);
        }
        pending_commit.record_failure(FailedCommit {
            delivery_count,
            cause: format!("its commit failed: {error}"),
        });
        TaskResult::RolledBack { ticket, content_hash }
    }

    /// Sends the reply in `transaction`. Fails if the transaction must be rolled back.
    async fn prepare_commit(
        &self,
        transaction: &mut Transaction,
        delivery: &Delivery,
        pending_reply: Option<PendingReply>,
    ) -> Result<(), Arc<HandlerFailure>> {
        if let Some(reason) = transaction.rollback_only_reason() {
            return Err(create_incomplete_failure(format!(
                "a send in its transaction failed: {reason}"
            )));
        }
        let Some((reply, span)) = pending_reply.as_deref() else {
            return Ok(());
        };
        let started_at = Instant::now();
        let result = transaction.send_reply(reply).await;
        span.record_result(&result);
        if let Err(error) = &result
            && error.kind != ErrorKind::BrokerDenied
        {
            return Err(create_incomplete_failure(format!(
                "its reply could not be sent: {error}"
            )));
        }
        self.record_reply(delivery, started_at, &result);
        Ok(())
    }
}
