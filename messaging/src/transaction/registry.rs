//! The transactions of running push handlers, by the token that each handler was given.
//!
//! A token is unguessable, and valid only from [`TransactionRegistry::register`] until its guard is closed or
//! dropped. Sends in one transaction run one at a time, in order of arrival.

use std::collections::HashMap;
use std::sync::Arc;

use tokio::sync::Mutex;
use tokio::time::timeout_at;

use super::transacted_session::Transaction;
use crate::deadline::Deadline;
use crate::error::{Error, ErrorKind};
use crate::ids::generate_random_id;
use crate::producer::{PreparedMessage, Publisher, SendReceipt};

/// Identifies the transaction of a running handler. Applications see it as `Queueside-Session`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct TransactionToken(String);

impl TransactionToken {
    /// Returns the text to pass to the application.
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl From<String> for TransactionToken {
    fn from(text: String) -> Self {
        Self(text)
    }
}

struct Entry {
    broker_name: String,
    /// `None` once the handler has returned.
    transaction: Mutex<Option<Transaction>>,
}

#[derive(Default)]
pub struct TransactionRegistry(parking_lot::Mutex<HashMap<TransactionToken, Arc<Entry>>>);

impl TransactionRegistry {
    /// Lets sends to the broker `broker_name` join `transaction`.
    pub fn register(&self, broker_name: &str, transaction: Transaction) -> TransactionGuard<'_> {
        let token = TransactionToken(generate_random_id(20));
        let entry = Arc::new(Entry {
            broker_name: broker_name.to_owned(),
            transaction: Mutex::new(Some(transaction)),
        });
        self.0.lock().insert(token.clone(), entry.clone());
        TransactionGuard {
            registry: self,
            token,
            entry,
        }
    }

    /// Sends `messages` in the transaction `token`.
    pub async fn send(
        &self,
        token: &TransactionToken,
        publisher: &Publisher,
        messages: Vec<PreparedMessage>,
        deadline: Deadline,
    ) -> Result<Vec<SendReceipt>, Error> {
        let entry = self.0.lock().get(token).cloned().ok_or_else(ended_error)?;
        if entry.broker_name != publisher.broker().name {
            let detail = format!(
                "{:?} is not on the broker {:?}, where this transaction is",
                publisher.name(),
                entry.broker_name
            );
            return Err(Error::new(ErrorKind::Conflict, detail));
        }
        let Ok(mut transaction) = timeout_at(deadline.instant(), entry.transaction.lock()).await else {
            let detail = format!("timed out after {deadline} waiting for earlier sends in this transaction");
            return Err(Error::new(ErrorKind::Busy, detail));
        };
        let transaction = transaction.as_mut().ok_or_else(ended_error)?;
        transaction.send(publisher, messages, deadline).await
    }

    /// Sends one message in the transaction `token`.
    pub async fn send_one(
        &self,
        token: &TransactionToken,
        publisher: &Publisher,
        message: PreparedMessage,
        deadline: Deadline,
    ) -> Result<SendReceipt, Error> {
        let result = self.send(token, publisher, vec![message], deadline).await;
        Ok(result.map_err(Error::with_default_send_status)?.remove(0))
    }
}

/// Keeps a transaction registered.
pub struct TransactionGuard<'a> {
    registry: &'a TransactionRegistry,
    token: TransactionToken,
    entry: Arc<Entry>,
}

impl TransactionGuard<'_> {
    pub fn token(&self) -> &TransactionToken {
        &self.token
    }

    /// Waits for running sends and returns the transaction. Later sends fail with `Gone`.
    pub async fn close(self) -> Option<Transaction> {
        self.entry.transaction.lock().await.take()
    }
}

impl Drop for TransactionGuard<'_> {
    fn drop(&mut self) {
        self.registry.0.lock().remove(&self.token);
    }
}

fn ended_error() -> Error {
    Error::new(
        ErrorKind::Gone,
        "the transaction has ended: no running handler has this Queueside-Session",
    )
}
