//! The async handle of a sending link.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use fe2o3_amqp_types::definitions::Role;
use fe2o3_amqp_types::messaging::{Target, TargetArchetype};
use tokio::sync::{OwnedSemaphorePermit, oneshot};
use tokio::time::Instant;

use crate::connection::Session;
use crate::engine::{Outcome, OutgoingDelivery};
use crate::error::{Error, ErrorKind};
use crate::ids::generate_random_id;
use crate::link::{LinkHandle, Terminus, create_attach_frame, create_source, to_symbol_array};
use crate::performatives::TransactionId;
use crate::sections::EncodedMessage;

/// A sending link. It detaches when dropped.
pub struct Sender {
    link: LinkHandle,
    max_message_size: Option<u64>,
    presettled: bool,
    attached_at: Instant,
}

impl Sender {
    /// Attaches to `terminus`. Without one, the link is anonymous and each message's `to` field is its
    /// address.
    ///
    /// # Errors
    /// The broker refused the link, or the session has ended.
    pub async fn attach(session: &Session, terminus: Option<Terminus<'_>>) -> Result<Self, Error> {
        let mut target = Target::default();
        if let Some(terminus) = terminus {
            target.address = Some(terminus.address.to_owned());
            target.capabilities = to_symbol_array(terminus.capabilities);
        }
        Self::attach_to_target(session, target.into()).await
    }

    pub(crate) async fn attach_to_target(session: &Session, target: TargetArchetype) -> Result<Self, Error> {
        let name = format!("send-{}", generate_random_id(12));
        let link = LinkHandle::start_attach(
            session,
            create_attach_frame(name, Role::Sender, create_source(), target, false),
        )?;
        Self::from_link(link, false).await
    }

    pub(crate) async fn from_link(link: LinkHandle, presettled: bool) -> Result<Self, Error> {
        let max_message_size = link.wait_until_attached().await?.max_message_size;
        Ok(Self {
            link,
            max_message_size,
            presettled,
            attached_at: Instant::now(),
        })
    }

    /// The time at which the broker accepted the link.
    pub fn attached_at(&self) -> Instant {
        self.attached_at
    }

    /// Returns false once the link, its session or its connection has ended.
    pub fn is_open(&self) -> bool {
        self.link.with_state(|link| link.error().is_none())
    }

    /// Returns true if the link is open and a send on it waits for an outcome.
    pub fn has_unconfirmed_sends(&self) -> bool {
        self.link
            .with_state(|link| link.error().is_none() && link.sender().unconfirmed_count > 0)
    }

    /// Returns true if the link has credit now.
    pub fn has_credit(&self) -> bool {
        self.link.with_state(|link| link.credit() > 0)
    }

    /// Returns true if the link has ever had credit.
    pub fn has_received_credit(&self) -> bool {
        self.link.with_state(|link| link.sender().has_received_credit)
    }

    /// Waits until link credit and the session window allow a send.
    ///
    /// # Errors
    /// The link has ended.
    pub async fn wait_until_ready(&self) -> Result<(), Error> {
        self.link
            .wait_for(|session| session.can_send(self.link.handle).then_some(()))
            .await
    }

    /// Waits for credit, then writes the whole message. If it fails or is cancelled, nothing was written.
    ///
    /// A successful write takes `permits` and holds them until the outcome is known, even if the
    /// [`OutcomeFuture`] is dropped.
    ///
    /// # Errors
    /// [`ErrorKind::TooLarge`] if the message exceeds the link's `max-message-size`; otherwise the link's
    /// error.
    pub async fn write(
        &self,
        message: &EncodedMessage,
        transaction: Option<&TransactionId>,
        permits: &mut Option<[OwnedSemaphorePermit; 2]>,
    ) -> Result<OutcomeFuture, Error> {
        // RabbitMQ ends the whole session when it receives an oversize message.
        if let Some(limit) = self.max_message_size
            && message.len() as u64 > limit
        {
            let description = format!(
                "the encoded message has {} bytes, over the broker's max-message-size of {limit} bytes",
                message.len()
            );
            return Err(Error::new(ErrorKind::TooLarge, description));
        }
        loop {
            let outcome_receiver = self.link.session.update_state(|session, output| {
                if !session.can_send(self.link.handle) {
                    return None;
                }
                let delivery = OutgoingDelivery {
                    message: message.clone(),
                    transaction: transaction.cloned(),
                    permits: permits.take(),
                    presettled: self.presettled,
                };
                Some(session.send_delivery(self.link.handle, delivery, output))
            });
            match outcome_receiver {
                Some(outcome_receiver) => return Ok(OutcomeFuture(outcome_receiver)),
                None => self.wait_until_ready().await?,
            }
        }
    }

    /// Writes `message` outside any transaction, and waits for its outcome.
    ///
    /// # Errors
    /// Those of [`Self::write`].
    pub async fn send(&self, message: &EncodedMessage) -> Result<Outcome, Error> {
        let outcome = self.write(message, None, &mut None).await?;
        Ok(outcome.await)
    }
}

/// The outcome of a written message. Resolves with [`Outcome::Unknown`] if the link ends first.
pub struct OutcomeFuture(oneshot::Receiver<Outcome>);

impl Future for OutcomeFuture {
    type Output = Outcome;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Outcome> {
        let result = ready!(Pin::new(&mut self.0).poll(cx));
        Poll::Ready(
            result.unwrap_or_else(|_| Outcome::Unknown(Error::connection_lost("the connection was closed"))),
        )
    }
}
