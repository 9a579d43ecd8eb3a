//! Looks up a destination and sends to it: directly, in a handler's transaction, or as an atomic batch.
//!
//! Every error that leaves this module has a [`SendStatus`](crate::SendStatus).

use std::sync::Arc;
use std::time::Duration;

use crate::deadline::Deadline;
use crate::error::Error;
use crate::message::{Message, ReceivedMessage};
use crate::options::{BatchMode, SendOptions};
use crate::producer::{self, PreparedMessage, Publisher, SendReceipt, UnconfirmedSend};
use crate::registry::ActiveRegistry;
use crate::transaction::{AtomicBatchSender, TransactionRegistry};

/// A message that has been written to the broker, from [`Client::start_send`](crate::Client::start_send).
pub struct PendingSend(PendingState);

enum PendingState {
    Written {
        send: UnconfirmedSend,
        timeout: Duration,
    },
    Confirmed(SendReceipt),
}

impl PendingSend {
    /// Waits for the broker's confirmation, even if the destination has `confirm: false`.
    pub async fn wait_for_confirmation(self) -> Result<SendReceipt, Error> {
        match self.0 {
            PendingState::Written { send, timeout } => {
                send.wait_for_confirmation(Deadline::for_send(timeout)).await
            }
            PendingState::Confirmed(receipt) => Ok(receipt),
        }
    }
}

/// Serves the send operations of one client. [`Client`](crate::Client) documents them.
pub struct MessageSender {
    registry: Arc<ActiveRegistry>,
    transactions: Arc<TransactionRegistry>,
    atomic_batches: AtomicBatchSender,
}

impl MessageSender {
    pub fn new(registry: Arc<ActiveRegistry>, transactions: Arc<TransactionRegistry>) -> Self {
        Self {
            registry,
            transactions,
            atomic_batches: AtomicBatchSender::default(),
        }
    }

    pub async fn send(
        &self,
        destination: &str,
        message: Message,
        options: SendOptions,
    ) -> Result<SendReceipt, Error> {
        let deadline = options
            .resolve_deadline()
            .map_err(Error::with_default_send_status)?;
        let (publisher, message) = self.prepare_message(destination, message)?;
        match &options.transaction {
            None => {
                let send = UnconfirmedSend::start(publisher, message, deadline).await?;
                send.finish(deadline).await
            }
            Some(token) => Box::pin(self.transactions.send_one(token, &publisher, message, deadline)).await,
        }
    }

    pub async fn start_send(
        &self,
        destination: &str,
        message: Message,
        options: SendOptions,
    ) -> Result<PendingSend, Error> {
        let timeout = options
            .resolve_timeout()
            .map_err(Error::with_default_send_status)?;
        let deadline = Deadline::for_send(timeout);
        let (publisher, message) = self.prepare_message(destination, message)?;
        let state = match &options.transaction {
            None => {
                let send = UnconfirmedSend::start(publisher, message, deadline).await?;
                PendingState::Written { send, timeout }
            }
            Some(token) => {
                let send = self.transactions.send_one(token, &publisher, message, deadline);
                PendingState::Confirmed(Box::pin(send).await?)
            }
        };
        Ok(PendingSend(state))
    }

    fn prepare_message(
        &self,
        destination: &str,
        message: Message,
    ) -> Result<(Arc<Publisher>, PreparedMessage), Error> {
        let registry = self.registry.load();
        let publisher = registry
            .get_publisher(destination)
            .map_err(Error::with_default_send_status)?;
        Ok((publisher.clone(), publisher.prepare(message)?))
    }

    pub async fn send_batch(
        &self,
        destination: &str,
        messages: impl IntoIterator<Item = Result<Message, Error>, IntoIter: Clone>,
        mode: BatchMode,
        options: SendOptions,
    ) -> Result<Vec<Result<SendReceipt, Error>>, Error> {
        let send = async {
            let deadline = options.resolve_deadline()?;
            let publisher = self.registry.load().get_publisher(destination)?.clone();
            if options.transaction.is_none() && mode == BatchMode::Independent {
                return producer::send_independent_batch(&publisher, messages.into_iter(), deadline).await;
            }
            let messages = producer::prepare_batch(&publisher, messages)?;
            let receipts = match &options.transaction {
                Some(token) => {
                    self.transactions
                        .send(token, &publisher, messages, deadline)
                        .await?
                }
                None => {
                    self.atomic_batches
                        .send_batch(publisher, messages, deadline)
                        .await?
                }
            };
            Ok(receipts.into_iter().map(Ok).collect())
        };
        send.await.map_err(Error::with_default_send_status)
    }

    pub async fn send_request(
        &self,
        destination: &str,
        mut message: Message,
        options: SendOptions,
    ) -> Result<ReceivedMessage, Error> {
        let timeout = options
            .validate_timeout()
            .map_err(Error::with_default_send_status)?;
        if options.transaction.is_some() {
            let detail =
                "a request cannot have a Queueside-Session: no responder would see it before the commit";
            return Err(Error::bad_request(detail).with_default_send_status());
        }
        let requester = self.registry.load().get_requester(destination).cloned();
        let requester = requester.map_err(Error::with_default_send_status)?;
        if message.has_forwarded_reply_to() {
            message.reply_to = None;
        }
        requester.send_request(message, timeout).await
    }
}
