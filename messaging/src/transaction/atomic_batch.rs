//! Sends a batch in a transaction of its own.
//!
//! If the broker has already stored one of the batch's idempotency keys, it rejects the commit without saying which
//! of the other messages it has (see [`transacted_duplicate`](crate::workarounds::transacted_duplicate)). Then:
//!
//! - If every message has a key, the batch is sent again without a transaction, and the broker drops exactly the
//!   repeats. A full retry stores nothing. A partial overlap, of which a part was visible already, is completed.
//! - Otherwise nothing is stored, and the send status is `Unknown`: a message without a key may have been stored
//!   with the earlier batch, and sending it again could duplicate it.

use std::sync::Arc;

use queueside_amqp::EncodedMessage;
use queueside_config::Feature;

use super::key_locks::KeyLocks;
use super::transacted_session::{Transaction, is_duplicate_rollback};
use crate::deadline::Deadline;
use crate::error::{Error, SendStatus};
use crate::producer::{PreparedMessage, Publisher, SendReceipt};

/// Sends the atomic batches of one client.
#[derive(Default)]
pub struct AtomicBatchSender {
    key_locks: Arc<KeyLocks>,
}

impl AtomicBatchSender {
    /// Sends all of `messages` or none. It runs to completion in a background task even if the caller is dropped,
    /// so no transaction is left open on the broker.
    pub async fn send_batch(
        &self,
        publisher: Arc<Publisher>,
        messages: Vec<PreparedMessage>,
        deadline: Deadline,
    ) -> Result<Vec<SendReceipt>, Error> {
        let broker = publisher.broker().clone();
        broker
            .codec
            .require_feature(Feature::Transactions, "an atomic batch")?;
        let lock_keys = async { Ok(self.key_locks.lock_keys(&publisher, &messages).await) };
        let key_guard = broker
            .connections
            .with_deadline(
                deadline,
                "an earlier atomic batch with the same idempotency key",
                lock_keys,
            )
            .await
            // The earlier batch may still be stored.
            .map_err(|error| error.with_send_status(SendStatus::Unknown))?;
        let task = broker.shutdown.background_tasks.spawn(async move {
            let _key_guard = key_guard;
            send_on_pooled_session(&publisher, messages, deadline).await
        });
        task.await
            .unwrap_or_else(|_| Err(Error::shutting_down().with_send_status(SendStatus::Unknown)))
    }
}

async fn send_on_pooled_session(
    publisher: &Publisher,
    messages: Vec<PreparedMessage>,
    deadline: Deadline,
) -> Result<Vec<SendReceipt>, Error> {
    let broker = publisher.broker();
    let checkout = broker.transacted_sessions.checkout_for_batch();
    let resource = "a session: the number of concurrent atomic batches is limited by pool.sessions.max";
    let (_permit, session) = broker.with_acquire_timeout(resource, checkout).await?;
    let mut transaction = Transaction::new(session);
    let result = send_and_commit(&mut transaction, publisher, messages, deadline).await;
    transaction.release_session(broker);
    result
}

async fn send_and_commit(
    transaction: &mut Transaction,
    publisher: &Publisher,
    messages: Vec<PreparedMessage>,
    deadline: Deadline,
) -> Result<Vec<SendReceipt>, Error> {
    // `None` unless every message has a key. The clones share their bytes with `messages`.
    let idempotent_messages: Option<Vec<EncodedMessage>> = messages
        .iter()
        .map(|message| message.idempotency_key.as_ref().map(|_| message.encoded.clone()))
        .collect();
    let receipts = match transaction.send(publisher, messages, deadline).await {
        Ok(receipts) => receipts,
        Err(error) => {
            transaction.rollback().await;
            return Err(error);
        }
    };
    match (transaction.commit().await, idempotent_messages) {
        (Ok(()), _) => Ok(receipts),
        (Err(error), Some(messages)) if is_duplicate_rollback(&error) => {
            let resend = transaction.send_outside_transaction(publisher, &messages, deadline);
            resend
                .await
                .map_err(|error| error.with_send_status(SendStatus::Unknown))?;
            Ok(receipts)
        }
        (Err(mut error), None) if is_duplicate_rollback(&error) => {
            error.detail +=
                "; give every message of an atomic batch an idempotencyKey to make its retry succeed";
            Err(error)
        }
        (Err(error), _) => Err(error),
    }
}
