//! A send between its write and the broker's outcome.

use std::sync::Arc;

use queueside_amqp::{OutcomeFuture, Sender};

use super::publisher::{PreparedMessage, Publisher, SendReceipt, SendTracker};
use crate::deadline::Deadline;
use crate::error::Error;

/// A written message. Dropping it does not cancel the send.
pub struct UnconfirmedSend {
    publisher: Arc<Publisher>,
    tracker: SendTracker,
    outcome: OutcomeFuture,
    /// Keeps the link attached until the outcome arrives.
    _link: Arc<Sender>,
}

impl UnconfirmedSend {
    /// Writes `message`. It returns as soon as the next message can be written after it.
    pub async fn start(
        publisher: Arc<Publisher>,
        message: PreparedMessage,
        deadline: Deadline,
    ) -> Result<Self, Error> {
        let PreparedMessage { encoded, tracker, .. } = message;
        match publisher.write(&encoded, deadline).await {
            Ok((outcome, link)) => Ok(Self {
                publisher,
                tracker,
                outcome,
                _link: link,
            }),
            Err(error) => Err(publisher.record_failure(tracker, error)),
        }
    }

    pub async fn wait_for_confirmation(self, deadline: Deadline) -> Result<SendReceipt, Error> {
        let result = self.publisher.wait_for_outcome(self.outcome, deadline).await;
        self.publisher
            .broker()
            .reply_queues
            .evict_if_idle_timeout_is_zero();
        self.publisher.record_result(self.tracker, result)
    }

    /// Waits for the confirmation. With `confirm: false` it returns at once, and a background task waits instead.
    pub async fn finish(self, deadline: Deadline) -> Result<SendReceipt, Error> {
        if self.publisher.config().confirm {
            return self.wait_for_confirmation(deadline).await;
        }
        let receipt = self.tracker.create_unconfirmed_receipt();
        let publisher = self.publisher.clone();
        let background_tasks = publisher.broker().shutdown.background_tasks.clone();
        background_tasks.spawn(async move {
            if let Err(error) = self.wait_for_confirmation(Deadline::fixed()).await {
                publisher.log_unconfirmed_failure(&error);
            }
        });
        Ok(receipt)
    }
}
