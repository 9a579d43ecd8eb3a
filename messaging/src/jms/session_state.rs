//! The part of an application-owned session that one operation at a time may use.

use crate::broker::DedicatedSession;
use crate::consumer::Delivery;
use crate::deadline::Deadline;
use crate::error::Error;
use crate::producer::{self, PreparedMessage, Publisher, SendReceipt};
use crate::transaction::Transaction;

/// When a session's received messages are acked.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AcknowledgeMode {
    /// A consumer's next receive, or its removal, acks its previous message.
    Auto,
    /// The same as [`Self::Auto`].
    DupsOk,
    /// `acknowledge` acks every message that the session has received.
    Client,
    /// `commit` acks every received message, together with the session's sends.
    Transacted,
}

pub enum SessionState {
    Transacted(Transaction),
    NonTransacted {
        session: DedicatedSession,
        /// Used only with [`AcknowledgeMode::Client`].
        unacknowledged: Vec<Delivery>,
    },
}

impl SessionState {
    pub fn new(mode: AcknowledgeMode, session: DedicatedSession) -> Self {
        match mode {
            AcknowledgeMode::Transacted => Self::Transacted(Transaction::new(session)),
            _ => Self::NonTransacted {
                session,
                unacknowledged: Vec::new(),
            },
        }
    }

    pub async fn send(
        &mut self,
        publisher: &Publisher,
        message: PreparedMessage,
        deadline: Deadline,
    ) -> Result<SendReceipt, Error> {
        let messages = vec![message];
        let mut receipts = match self {
            Self::Transacted(transaction) => transaction.send(publisher, messages, deadline).await?,
            Self::NonTransacted { session, .. } => {
                producer::send_on_session(publisher, session, None, messages, deadline).await?
            }
        };
        Ok(receipts.remove(0))
    }

    pub fn count_unacknowledged(&self) -> usize {
        match self {
            Self::Transacted(transaction) => transaction.delivery_count(),
            Self::NonTransacted { unacknowledged, .. } => unacknowledged.len(),
        }
    }

    pub fn add_unacknowledged(&mut self, delivery: Delivery) {
        match self {
            Self::Transacted(transaction) => transaction.add_delivery(delivery),
            Self::NonTransacted { unacknowledged, .. } => unacknowledged.push(delivery),
        }
    }

    /// Acks every received message, even after one fails: commits, or acks each. Returns the first error.
    pub async fn acknowledge_all(&mut self) -> Result<(), Error> {
        match self {
            Self::Transacted(transaction) => transaction.commit().await,
            Self::NonTransacted { unacknowledged, .. } => {
                let mut result = Ok(());
                for delivery in unacknowledged.drain(..) {
                    result = result.and(delivery.ack());
                }
                result
            }
        }
    }

    /// Has every received message redelivered, and discards the sends of a transaction.
    pub async fn release_unacknowledged(&mut self) {
        match self {
            Self::Transacted(transaction) => transaction.rollback().await,
            Self::NonTransacted { unacknowledged, .. } => {
                for delivery in unacknowledged.drain(..) {
                    delivery.fail("its session rolled back");
                }
            }
        }
    }
}
