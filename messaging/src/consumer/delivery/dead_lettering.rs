//! Moves a delivery to its dead-letter queue, and tells its requester.
//!
//! If the sidecar sends a copy, it accepts the original only after the broker has confirmed that copy.

use queueside_amqp::{EncodedMessage, Settlement};
use queueside_config::DeadLetter;

use super::{Delivery, DeliveryState};
use crate::backoff::Backoff;
use crate::codec::REASON_ANNOTATION;
use crate::error::{Error, ResponderResponse};

const MAX_REASON_BYTES: usize = 512;

impl Delivery {
    pub(super) fn spawn_dead_letter(self, reason: String) {
        let tasks = self.source().broker.shutdown.background_tasks.clone();
        tasks.spawn(self.dead_letter(reason));
    }

    /// Dead-letters a message that the application rejected, with its explanation `details`.
    pub async fn reject(self, details: Option<&str>) {
        let response = details.map(|details| ResponderResponse::new(None, details.as_bytes()));
        self.dead_letter_with_response("rejected".to_owned(), response.as_ref())
            .await;
    }

    /// Like [`Self::dead_letter`]. The start of `response` is appended to the reason, and passed to the requester.
    pub async fn dead_letter_with_response(
        mut self,
        mut reason: String,
        response: Option<&ResponderResponse>,
    ) {
        reason.truncate(reason.floor_char_boundary(MAX_REASON_BYTES));
        if let Some(target) = self.content.reply_target.take().filter(|_| self.can_settle()) {
            target.spawn_error_reply(self.source(), &reason, response);
        }
        if let Some(response) = response.filter(|response| !response.body.is_empty()) {
            reason = format!("{reason}: {}", response.format_summary());
            reason.truncate(reason.floor_char_boundary(MAX_REASON_BYTES));
            // A header could carry trailing white space only as a display string.
            reason.truncate(reason.trim_end().len());
        }
        self.move_to_dead_letter_queue(reason).await;
    }

    /// Moves the message to its dead-letter queue, and tells its requester.
    pub async fn dead_letter(self, reason: String) {
        self.dead_letter_with_response(reason, None).await;
    }

    /// If the dead-letter queue does not accept a copy, the message stays unsettled and the copy is retried in the
    /// background.
    async fn move_to_dead_letter_queue(mut self, reason: String) {
        let source = self.source().clone();
        let sender_and_payload = source
            .dead_letter_sender
            .as_ref()
            .zip(self.content.payload.as_ref());
        let Some(copy) =
            sender_and_payload.and_then(|(sender, payload)| sender.encode_copy(payload, &reason))
        else {
            if source.config.is_reject_lossy {
                // No outcome is sent, so the broker requeues the message when the link is detached.
                self.state = DeliveryState::Settled;
                return;
            }
            let settlement = match source.config.dead_letter {
                DeadLetter::Annotate => Settlement::ModifyUndeliverable {
                    annotation_key: REASON_ANNOTATION,
                    annotation_value: &reason,
                },
                _ => Settlement::Reject,
            };
            let _ = self.settle_and_count(settlement, "dead_lettered");
            return;
        };
        if self.forward_copy(&copy).await.is_ok() {
            return;
        }
        let shutdown = &source.broker.shutdown;
        shutdown
            .background_tasks
            .spawn(shutdown.draining.clone().run_until_cancelled_owned(async move {
                let mut backoff = Backoff::for_broker();
                loop {
                    backoff.wait().await;
                    if self.forward_copy(&copy).await.is_ok() {
                        return;
                    }
                }
            }));
    }

    /// Sends `copy` and accepts the original. Does nothing if the broker has taken the original back.
    async fn forward_copy(&mut self, copy: &EncodedMessage) -> Result<(), Error> {
        let source = self.source().clone();
        let Some(sender) = source.dead_letter_sender.as_ref().filter(|_| self.can_settle()) else {
            return Ok(());
        };
        if let Err(error) = sender.send_copy(copy).await {
            source.settlements.count_outcome("dead_letter_failed");
            if source.dead_letter_log.should_log() {
                tracing::error!(destination = source.name, %error, "dead-lettering failed; the message is kept");
            }
            return Err(error);
        }
        // If this fails, the message is in both queues.
        let _ = self.accept("dead_lettered");
        Ok(())
    }
}
