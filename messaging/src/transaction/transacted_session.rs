//! A session on which one transaction at a time is declared, used and discharged.
//!
//! - The transaction is declared by the first send, or by the commit if it only acks.
//! - Acks are written only at the commit, in the same write as the discharge. A rollback is therefore an ordinary
//!   nack, and the broker never holds an open transaction with acks.
//! - A send that fails or is cancelled makes the transaction rollback-only.
//! - A message with the same idempotency key and address as an earlier one in the transaction is dropped here,
//!   because the broker would store both.

use std::collections::HashMap;
use std::time::Duration;

use queueside_amqp::{self as amqp, EncodedMessage, Outcome, TransactionId};
use tokio::time::{timeout, timeout_at};

use crate::broker::{BrokerClient, DedicatedSession, PreparedReply, ReplyOutcome};
use crate::consumer::Delivery;
use crate::deadline::Deadline;
use crate::error::{Error, ErrorKind, SendStatus, TransactionOutcome};
use crate::limits::MAX_TRANSACTION_KEYS;
use crate::memory::Reservation;
use crate::producer::{self, PreparedMessage, Publisher, SendReceipt};
use crate::workarounds::transacted_duplicate::{find_duplicate_description, mentions_key};

const ROLLBACK_TIMEOUT: Duration = Duration::from_secs(5);
/// An entry of `sent_keys` without its text.
const SENT_KEY_BYTES: usize = 160;

/// The current transaction of one session. After a commit or rollback it represents the next one.
pub struct Transaction {
    session: DedicatedSession,
    /// `None` until the transaction is declared.
    id: Option<TransactionId>,
    rollback_only_reason: Option<String>,
    /// The deliveries that the commit acks.
    deliveries: Vec<Delivery>,
    /// Each with its memory.
    sent_keys: HashMap<SentKey, Reservation>,
}

#[derive(PartialEq, Eq, Hash)]
struct SentKey {
    address: String,
    idempotency_key: String,
}

impl Transaction {
    pub fn new(session: DedicatedSession) -> Self {
        Self {
            session,
            id: None,
            rollback_only_reason: None,
            deliveries: Vec::new(),
            sent_keys: HashMap::new(),
        }
    }

    /// Returns why the transaction can no longer commit.
    pub fn rollback_only_reason(&self) -> Option<&str> {
        self.rollback_only_reason.as_deref()
    }

    /// Adds a delivery that the commit acks and a rollback nacks.
    pub fn add_delivery(&mut self, delivery: Delivery) {
        self.deliveries.push(delivery);
    }

    pub fn delivery_count(&self) -> usize {
        self.deliveries.len()
    }

    /// Returns the session to the pool of `broker`, or closes it if a transaction may still be open.
    pub fn release_session(self, broker: &BrokerClient) {
        if self.id.is_none() && self.rollback_only_reason.is_none() {
            broker.transacted_sessions.release(self.session);
        }
    }

    async fn declare_if_needed(&mut self) -> Result<TransactionId, Error> {
        let id = match self.id.clone() {
            Some(id) => id,
            None => self.session.declare_transaction().await?,
        };
        Ok(self.id.insert(id).clone())
    }

    /// Sends `messages` in the transaction. After an error the transaction cannot commit, so none was sent.
    pub async fn send(
        &mut self,
        publisher: &Publisher,
        mut messages: Vec<PreparedMessage>,
        deadline: Deadline,
    ) -> Result<Vec<SendReceipt>, Error> {
        // Set before the first `.await` and replaced after the last, so that a cancelled send leaves it set.
        let previous_reason = self
            .rollback_only_reason
            .replace("a send was cancelled".to_owned());
        let send = async {
            self.mark_repeats(publisher, &mut messages)?;
            let broker = publisher.broker();
            let declare_deadline = deadline.min(broker.settings.acquire_deadline());
            let declare = self.declare_if_needed();
            let id = broker
                .connections
                .with_deadline(declare_deadline, "a transaction", declare)
                .await?;
            producer::send_on_session(publisher, &mut self.session, Some(&id), messages, deadline).await
        };
        let result = send.await;
        self.rollback_only_reason = previous_reason.or_else(|| result.as_ref().err().map(Error::to_string));
        result.map_err(|error| error.with_send_status(SendStatus::No))
    }

    fn mark_repeats(&mut self, publisher: &Publisher, messages: &mut [PreparedMessage]) -> Result<(), Error> {
        for message in messages {
            let Some(idempotency_key) = message.idempotency_key.take() else {
                continue;
            };
            let address = publisher.address().to_owned();
            let byte_count = SENT_KEY_BYTES + address.len() + idempotency_key.len();
            let reservation = publisher
                .broker()
                .reserve_memory("another idempotency key", byte_count)?;
            let key = SentKey {
                address,
                idempotency_key,
            };
            message.is_repeat = self.sent_keys.insert(key, reservation).is_some();
            if self.sent_keys.len() > MAX_TRANSACTION_KEYS {
                let detail = format!(
                    "a transaction may have at most {MAX_TRANSACTION_KEYS} idempotency keys; commit more often"
                );
                return Err(Error::new(ErrorKind::TooLarge, detail));
            }
        }
        Ok(())
    }

    /// Sends `messages` on the session, but not in a transaction. After an error, any of them may be stored.
    pub(super) async fn send_outside_transaction(
        &mut self,
        publisher: &Publisher,
        messages: &[EncodedMessage],
        deadline: Deadline,
    ) -> Result<(), Error> {
        producer::resend_on_session(publisher, &mut self.session, messages, deadline).await
    }

    /// Sends `reply` in the transaction. A failure does not make it rollback-only: the caller decides.
    pub async fn send_reply(&mut self, reply: &PreparedReply) -> Result<ReplyOutcome, Error> {
        let deadline = Deadline::fixed();
        let write = async {
            let id = self.declare_if_needed().await?;
            self.session.write(&None, &reply.encoded, Some(&id)).await
        };
        let Ok(outcome) = timeout_at(deadline.instant(), write).await else {
            let detail = format!("the broker gave no credit for the reply within {deadline}");
            return Err(Error::new(ErrorKind::Timeout, detail));
        };
        ReplyOutcome::wait_for(outcome?, deadline).await
    }

    /// Commits the sends and acks. An error has a [`TransactionOutcome`].
    pub async fn commit(&mut self) -> Result<(), Error> {
        let deadline = Deadline::fixed();
        let prepared = timeout_at(deadline.instant(), self.prepare_commit()).await;
        let id =
            match prepared.unwrap_or_else(|_| Err(format!("the broker did not respond within {deadline}"))) {
                Ok(Some(id)) => id,
                Ok(None) => return Ok(()),
                Err(reason) => {
                    self.rollback().await;
                    return Err(rolled_back_error(&reason));
                }
            };
        // Nothing waits from here to the discharge, so the acks and the commit are written together or not at all.
        self.id = None;
        let sent_keys = std::mem::take(&mut self.sent_keys);
        let _links: Vec<_> = self
            .deliveries
            .drain(..)
            .map(|delivery| delivery.ack_in_transaction(&id))
            .collect();
        let Some(coordinator) = self.session.coordinator() else {
            return Err(rolled_back_error("the session has no transaction coordinator"));
        };
        let outcome = coordinator
            .discharge(&id, false)
            .await
            .map_err(|error| rolled_back_error(&error.to_string()))?;
        match timeout_at(deadline.instant(), outcome).await {
            Ok(Outcome::Accepted) => Ok(()),
            Ok(Outcome::Rejected(error)) => Err(match find_duplicate_description(&error) {
                Some(description) => duplicate_rollback_error(description, &sent_keys),
                None => rolled_back_error(&error.to_string()),
            }),
            Ok(Outcome::Unknown(error)) if error.kind() == amqp::ErrorKind::RolledBack => {
                Err(rolled_back_error(&error.to_string()))
            }
            Ok(Outcome::Unknown(error)) => Err(unknown_outcome_error(
                ErrorKind::ConnectionLost,
                error.to_string(),
            )),
            Ok(Outcome::Released | Outcome::Declared(_)) => Err(unknown_outcome_error(
                ErrorKind::BrokerError,
                "the broker neither accepted nor rejected the commit".to_owned(),
            )),
            Err(_) => Err(unknown_outcome_error(
                ErrorKind::Timeout,
                format!("the broker did not confirm the commit within {deadline}"),
            )),
        }
    }

    /// Returns the id to discharge, `None` if the transaction is empty, or the reason why it cannot commit.
    async fn prepare_commit(&mut self) -> Result<Option<TransactionId>, String> {
        if let Some(reason) = &self.rollback_only_reason {
            return Err(reason.clone());
        }
        if let Some(error) = self.session.amqp().get_error() {
            return Err(error.to_string());
        }
        if self.id.is_none() && self.deliveries.is_empty() {
            return Ok(None);
        }
        let id = self.declare_if_needed().await.map_err(|error| error.detail)?;
        if let Some(coordinator) = self.session.coordinator() {
            coordinator
                .wait_until_ready()
                .await
                .map_err(|error| error.to_string())?;
        }
        if !self.deliveries.iter().all(Delivery::can_settle) {
            return Err("the link of a message that was received in it has closed".to_owned());
        }
        Ok(Some(id))
    }

    /// Discards the sends and nacks the deliveries. It cannot fail, because a transaction that is never
    /// discharged never commits either.
    pub async fn rollback(&mut self) {
        self.rollback_only_reason = None;
        self.sent_keys = HashMap::new();
        for delivery in self.deliveries.drain(..) {
            delivery.fail("its session rolled back");
        }
        if let Some(id) = self.id.take()
            && let Some(coordinator) = self.session.coordinator()
        {
            let discharge = async { Some(coordinator.discharge(&id, true).await.ok()?.await) };
            let _ = timeout(ROLLBACK_TIMEOUT, discharge).await;
        }
    }
}

fn rolled_back_error(reason: &str) -> Error {
    Error::new(
        ErrorKind::RolledBack,
        format!("the transaction was rolled back: {reason}"),
    )
    .with_send_status(SendStatus::No)
    .with_transaction_outcome(TransactionOutcome::RolledBack)
}

/// This attempt stored nothing, but the broker has at least one of its messages, so the send status is `Unknown`.
fn duplicate_rollback_error(description: &str, sent_keys: &HashMap<SentKey, Reservation>) -> Error {
    let mut keys = sent_keys.keys().map(|sent_key| &sent_key.idempotency_key);
    let key_text = match keys.find(|key| mentions_key(description, key)) {
        Some(key) => format!("the Idempotency-Key {key:?}"),
        None => "one of its Idempotency-Keys".to_owned(),
    };
    let reason = format!(
        "the broker had already stored a message with {key_text}, and does not report which of the other messages it has"
    );
    rolled_back_error(&reason).with_send_status(SendStatus::Unknown)
}

/// Returns true if a commit failed with `error` because the broker had already stored one of its keys.
pub(super) fn is_duplicate_rollback(error: &Error) -> bool {
    error.kind == ErrorKind::RolledBack && error.send_status == Some(SendStatus::Unknown)
}

fn unknown_outcome_error(kind: ErrorKind, detail: String) -> Error {
    Error::new(kind, detail)
        .with_send_status(SendStatus::Unknown)
        .with_transaction_outcome(TransactionOutcome::Unknown)
}
