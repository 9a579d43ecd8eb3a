//! Sends several messages to one destination. Up to [`BATCH_PIECE_SIZE`] are written before a confirmation is
//! awaited, and in a transaction all of them.

use std::collections::VecDeque;
use std::sync::Arc;

use queueside_amqp::{EncodedMessage, OutcomeFuture, TransactionId};
use tokio::task::coop::consume_budget;

use super::publisher::{PreparedMessage, Publisher, SendReceipt};
use super::unconfirmed_send::UnconfirmedSend;
use crate::broker::DedicatedSession;
use crate::deadline::Deadline;
use crate::error::{Error, ErrorKind};
use crate::limits::BATCH_PIECE_SIZE;
use crate::message::Message;

/// Prepares every message, or fails with the index of the first that is invalid.
pub fn prepare_batch(
    publisher: &Publisher,
    messages: impl IntoIterator<Item = Result<Message, Error>>,
) -> Result<Vec<PreparedMessage>, Error> {
    let prepare_item = |(index, message): (usize, Result<Message, Error>)| {
        message
            .and_then(|message| publisher.prepare(message))
            .map_err(|error| error.with_item_index(index))
    };
    messages.into_iter().enumerate().map(prepare_item).collect()
}

/// Sends `messages` over the publisher's pooled link, and returns a result for each. If one is invalid, nothing is
/// sent and the error has its index.
///
/// Only the first piece stays encoded while the others are validated. Those are encoded again when they are sent.
pub async fn send_independent_batch(
    publisher: &Arc<Publisher>,
    mut messages: impl Iterator<Item = Result<Message, Error>> + Clone,
    deadline: Deadline,
) -> Result<Vec<Result<SendReceipt, Error>>, Error> {
    let first_piece = prepare_batch(publisher, messages.by_ref().take(BATCH_PIECE_SIZE))?;
    let mut message_count = first_piece.len();
    for message in messages.clone() {
        message
            .and_then(|message| publisher.validate(&message))
            .map_err(|error| error.with_item_index(message_count))?;
        message_count += 1;
        consume_budget().await;
    }

    let mut results = Vec::with_capacity(message_count);
    let mut sends = VecDeque::with_capacity(first_piece.len());
    // Once a write has failed, each remaining message would wait for the same timeout, so they fail with it.
    let mut write_error: Option<Error> = None;
    let mut first_piece = first_piece.into_iter();
    loop {
        let message = match first_piece.next() {
            Some(message) => Ok(message),
            None => match messages.next() {
                Some(message) => message.and_then(|message| publisher.prepare(message)),
                None => break,
            },
        };
        let send = match (message, &write_error) {
            (Ok(message), None) => UnconfirmedSend::start(publisher.clone(), message, deadline).await,
            (Ok(message), Some(error)) => Err(publisher.record_failure(message.tracker, error.clone())),
            (Err(error), _) => Err(error.with_default_send_status()),
        };
        if let Err(error) = &send
            && error.kind != ErrorKind::TooLarge
        {
            write_error.get_or_insert_with(|| error.clone());
        }
        sends.push_back(send);
        if sends.len() > BATCH_PIECE_SIZE
            && let Some(send) = sends.pop_front()
        {
            results.push(finish_send(send, deadline).await);
        }
    }
    for send in sends {
        results.push(finish_send(send, deadline).await);
    }
    Ok(results)
}

async fn finish_send(send: Result<UnconfirmedSend, Error>, deadline: Deadline) -> Result<SendReceipt, Error> {
    send?.finish(deadline).await
}

/// Sends `messages` on `session`, and fails at the first that the broker does not accept. Without a transaction
/// there must be only one, because an error would not say which were stored.
pub async fn send_on_session(
    publisher: &Publisher,
    session: &mut DedicatedSession,
    transaction_id: Option<&TransactionId>,
    messages: Vec<PreparedMessage>,
    deadline: Deadline,
) -> Result<Vec<SendReceipt>, Error> {
    let is_batch = messages.len() > 1;
    let new_messages = messages.iter().filter(|message| !message.is_repeat);
    let new_messages: Vec<_> = new_messages.map(|message| &message.encoded).collect();
    let mut outcomes = write_all(publisher, session, transaction_id, &new_messages, deadline)
        .await?
        .into_iter();

    let mut receipts = Vec::with_capacity(messages.len());
    for message in messages {
        let outcome = if message.is_repeat { None } else { outcomes.next() };
        let result = match outcome {
            Some(outcome) => publisher.wait_for_outcome(outcome, deadline).await,
            None => Ok(None),
        };
        match publisher.record_result(message.tracker, result) {
            Ok(receipt) => receipts.push(receipt),
            Err(error) if is_batch => return Err(error.with_item_index(receipts.len())),
            Err(error) => return Err(error),
        }
    }
    Ok(receipts)
}

/// Sends messages whose results are already recorded, without a transaction. After an error, any may be stored.
pub async fn resend_on_session(
    publisher: &Publisher,
    session: &mut DedicatedSession,
    messages: &[EncodedMessage],
    deadline: Deadline,
) -> Result<(), Error> {
    let messages: Vec<_> = messages.iter().collect();
    let outcomes = write_all(publisher, session, None, &messages, deadline).await?;
    for (index, outcome) in outcomes.into_iter().enumerate() {
        let result = publisher.wait_for_outcome(outcome, deadline).await;
        result.map_err(|error| error.with_item_index(index))?;
    }
    Ok(())
}

/// Writes `messages` in order. A single message waits for credit for at most `pool.acquireTimeout`.
async fn write_all(
    publisher: &Publisher,
    session: &mut DedicatedSession,
    transaction_id: Option<&TransactionId>,
    messages: &[&EncodedMessage],
    deadline: Deadline,
) -> Result<Vec<OutcomeFuture>, Error> {
    let broker = publisher.broker();
    let terminus = publisher.terminus().cloned();
    let write = async {
        let mut outcomes = Vec::with_capacity(messages.len());
        for message in messages {
            outcomes.push(session.write(&terminus, message, transaction_id).await?);
        }
        Ok(outcomes)
    };
    let deadline = match messages.len() {
        0 | 1 => deadline.min(broker.settings.acquire_deadline()),
        _ => deadline,
    };
    let result = broker
        .connections
        .with_deadline(deadline, "credit from the broker", write)
        .await;
    result.map_err(Error::with_default_send_status)
}
