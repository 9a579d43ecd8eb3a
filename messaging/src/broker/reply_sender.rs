//! Sends replies to the reply-to addresses of received messages.
//!
//! Other clients choose those addresses, and an invalid one can end a link or its session. Replies therefore use
//! a session of their own and never a pooled one.

use std::sync::Arc;
use std::time::Duration;

use queueside_amqp::{self as amqp, EncodedMessage, Outcome, OutcomeFuture, Sender, Session};
use queueside_config::{DestinationKind, Terminus};
use tokio::sync::Mutex;
use tokio::time::{Instant, timeout_at};

use super::connection_manager::ConnectionManager;
use super::pool_settings::PoolSettings;
use crate::codec::to_amqp_terminus;
use crate::deadline::Deadline;
use crate::error::{Error, ErrorKind, SendStatus};
use crate::workarounds::error_text::classify_error;

/// A reply that has been validated and encoded.
pub struct PreparedReply {
    pub address: String,
    pub kind: Option<DestinationKind>,
    pub encoded: EncodedMessage,
}

/// The result of a reply that did not fail.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ReplyOutcome {
    /// The broker confirmed the reply.
    Sent,
    /// The requester's reply queue no longer exists.
    QueueNotFound,
}

impl ReplyOutcome {
    /// Waits for the broker's outcome for a written reply, and classifies it.
    pub(crate) async fn wait_for(outcome: OutcomeFuture, deadline: Deadline) -> Result<Self, Error> {
        let Ok(outcome) = timeout_at(deadline.instant(), outcome).await else {
            let detail = format!("the broker did not confirm the reply within {deadline}");
            return Err(Error::new(ErrorKind::Timeout, detail).with_send_status(SendStatus::Unknown));
        };
        match outcome {
            Outcome::Accepted | Outcome::Declared(_) => Ok(Self::Sent),
            Outcome::Released => Ok(Self::QueueNotFound),
            Outcome::Rejected(error) if classify_error(&error) == amqp::ErrorKind::NotFound => {
                Ok(Self::QueueNotFound)
            }
            Outcome::Rejected(error) => Err(Error::from(error).with_send_status(SendStatus::No)),
            Outcome::Unknown(error) => Err(Error::from(error).with_send_status(SendStatus::Unknown)),
        }
    }
}

/// One anonymous link, which carries replies to any address.
struct SharedLink {
    link: Arc<Sender>,
    last_used_at: Instant,
}

pub struct ReplySender {
    connections: Arc<ConnectionManager>,
    settings: Arc<PoolSettings>,
    shared_link: Mutex<Option<SharedLink>>,
}

impl ReplySender {
    pub fn new(connections: Arc<ConnectionManager>, settings: Arc<PoolSettings>) -> Self {
        Self {
            connections,
            settings,
            shared_link: Mutex::default(),
        }
    }

    /// Sends `reply` and waits for the broker's confirmation.
    pub async fn send_reply(&self, reply: &PreparedReply) -> Result<ReplyOutcome, Error> {
        let shared_link = self
            .connections
            .with_deadline(
                self.settings.acquire_deadline(),
                "a session",
                self.get_shared_link(),
            )
            .await
            .map_err(Error::with_default_send_status)?;
        let mut send_status = SendStatus::No;
        if let Some(link) = shared_link {
            match self.write_and_confirm(&link, reply).await {
                // An invalid reply address detached the shared link. Retry on a dedicated session, so that only
                // that reply fails.
                Err(error) if !link.is_open() && self.connections.is_connected() => {
                    send_status = error.send_status.unwrap_or(SendStatus::Unknown);
                }
                result => return result,
            }
        }
        let result = Box::pin(self.send_on_dedicated_link(reply)).await;
        // The first attempt may have been stored, whatever happened to the second.
        result.map_err(|error| match send_status {
            SendStatus::No => error.with_default_send_status(),
            _ => error.with_send_status(send_status),
        })
    }

    async fn send_on_dedicated_link(&self, reply: &PreparedReply) -> Result<ReplyOutcome, Error> {
        let attach = async { attach_reply_link(&self.connections.begin_session().await?, reply).await };
        let deadline = self.settings.acquire_deadline();
        match self
            .connections
            .with_deadline(deadline, "a session", attach)
            .await
        {
            Ok(link) => self.write_and_confirm(&link, reply).await,
            Err(error) if error.kind == ErrorKind::DestinationMissing => Ok(ReplyOutcome::QueueNotFound),
            Err(error) => Err(error),
        }
    }

    /// Returns `None` if the broker does not support anonymous links.
    async fn get_shared_link(&self) -> Result<Option<Arc<Sender>>, Error> {
        let mut shared_link = self.shared_link.lock().await;
        let link = match shared_link.as_ref().filter(|shared| shared.link.is_open()) {
            Some(shared) => shared.link.clone(),
            None => {
                let session = self.connections.begin_session().await?;
                if !session.connection().offers_capability("ANONYMOUS-RELAY") {
                    return Ok(None);
                }
                Arc::new(Sender::attach(&session, None).await?)
            }
        };
        *shared_link = Some(SharedLink {
            link: link.clone(),
            last_used_at: Instant::now(),
        });
        Ok(Some(link))
    }

    async fn write_and_confirm(&self, link: &Sender, reply: &PreparedReply) -> Result<ReplyOutcome, Error> {
        let write = async { Ok(link.write(&reply.encoded, None, &mut None).await?) };
        let outcome = self
            .connections
            .with_deadline(self.settings.acquire_deadline(), "credit from the broker", write)
            .await
            .map_err(Error::with_default_send_status)?;
        ReplyOutcome::wait_for(outcome, Deadline::fixed()).await
    }

    /// Closes the shared link if it has failed or has been unused for `idle_timeout`.
    pub fn evict_idle(&self, idle_timeout: Duration) {
        if let Ok(mut shared_link) = self.shared_link.try_lock() {
            shared_link.take_if(|shared| {
                let is_idle =
                    shared.last_used_at.elapsed() >= idle_timeout && Arc::strong_count(&shared.link) == 1;
                is_idle || !shared.link.is_open()
            });
        }
    }
}

async fn attach_reply_link(session: &Session, reply: &PreparedReply) -> Result<Sender, Error> {
    let capability = reply.kind.map(|kind| match kind {
        DestinationKind::Queue => "queue",
        DestinationKind::Topic => "topic",
        DestinationKind::TemporaryQueue => "temporary-queue",
        DestinationKind::TemporaryTopic => "temporary-topic",
    });
    let terminus = Terminus {
        address: reply.address.clone(),
        capabilities: capability.into_iter().map(str::to_owned).collect(),
    };
    Ok(Sender::attach(session, Some(to_amqp_terminus(&terminus))).await?)
}
