//! Sends to one destination, in order and within a window of unconfirmed messages.
//!
//! A send is prepared (validated and encoded), written, and then confirmed. The invariants are:
//!
//! - Messages are written in the order in which their sends called [`Publisher::write`].
//! - At most `pool.publishWindow` messages, and `--max-body` bytes, are unconfirmed.
//! - A message is written at most once. Only failures before the write are retried.

use std::borrow::Cow;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use queueside_amqp::{self as amqp, EncodedMessage, Outcome, OutcomeFuture, Sender};
use queueside_config::{DestinationKind, Feature, PoolConfig, SendConfig, Terminus, encode_path_segment};
use tokio::sync::{Mutex, Semaphore};
use tokio::time::{Instant, sleep, timeout_at};

use super::link_selector::LinkSelector;
use crate::broker::{BrokerClient, SessionKind};
use crate::codec::MessageAddressing;
use crate::deadline::Deadline;
use crate::error::{Error, ErrorKind, SendStatus};
use crate::log_limiter::LogRateLimiter;
use crate::message::{Message, MessageId};
use crate::metrics::OperationMetrics;
use crate::trace::{Operation, Span};
use crate::workarounds::error_text::classify_error;

/// The delay before a write is retried on a new link.
const RETRY_DELAY: Duration = Duration::from_millis(20);
/// With `fullWithholdsCredit`, a new link that has no credit after this long means that the queue is full.
const INITIAL_CREDIT_TIMEOUT: Duration = Duration::from_secs(2);

/// A message that has been validated and encoded.
pub struct PreparedMessage {
    pub encoded: EncodedMessage,
    pub tracker: SendTracker,
    pub idempotency_key: Option<String>,
    /// Set if its transaction already has a message with the same key. It then succeeds without being written.
    pub is_repeat: bool,
}

/// What is needed to report the result of one send to its caller, the metrics and the trace.
pub struct SendTracker {
    id: MessageId,
    started_at: Instant,
    span: Span,
    is_reply_to_dropped: bool,
}

impl SendTracker {
    /// Returns the receipt of a message that is written but not confirmed.
    pub fn create_unconfirmed_receipt(&self) -> SendReceipt {
        SendReceipt {
            id: self.id.clone(),
            routed: None,
            confirmed: false,
            is_reply_to_dropped: self.is_reply_to_dropped,
        }
    }
}

/// The result of a successful send.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SendReceipt {
    /// The message's id, which was generated if the caller set none.
    pub id: MessageId,
    /// `Some(false)` if the broker reported that a topic has no matching subscription.
    pub routed: Option<bool>,
    /// False if the destination has `confirm: false`, and the message has only been written.
    pub confirmed: bool,
    /// Whether the message was forwarded without its reply-to, which the Endpoint does not list.
    pub is_reply_to_dropped: bool,
}

/// What a write is waiting for, which determines its timeout error.
#[derive(Clone, Copy)]
enum WriteStage {
    Window,
    Session,
    Credit,
}

pub struct Publisher {
    name: String,
    broker: Arc<BrokerClient>,
    config: SendConfig,
    session_kind: SessionKind,
    window_size: u32,
    message_permits: Arc<Semaphore>,
    byte_permits: Arc<Semaphore>,
    /// A fair lock, held from the start of a write until the message is written.
    ordering_lock: Mutex<LinkSelector>,
    /// Whether the last outcome was a rejection because the queue was full.
    was_full: AtomicBool,
    metrics: OperationMetrics,
    failure_log_limiter: LogRateLimiter,
}

impl Publisher {
    /// Creates the publisher of a `send` entry.
    pub fn new(name: &str, broker: &Arc<BrokerClient>, config: SendConfig) -> Self {
        let metrics = OperationMetrics::new(name, "send", "ok");
        Self::with_kind(name, broker, config, SessionKind::OneWay, metrics)
    }

    /// Creates the publisher of the dead-letter copies of the source `name`.
    pub fn for_dead_letters(name: &str, broker: &Arc<BrokerClient>, terminus: &Terminus) -> Self {
        let mut config = SendConfig::default();
        config.destination.terminus = terminus.clone();
        let metrics = OperationMetrics::new(name, "settle", "ack");
        Self::with_kind(name, broker, config, SessionKind::OneWay, metrics)
    }

    pub(super) fn with_kind(
        name: &str,
        broker: &Arc<BrokerClient>,
        config: SendConfig,
        session_kind: SessionKind,
        metrics: OperationMetrics,
    ) -> Self {
        let window_size = broker.settings.get_config().publish_window;
        Self {
            name: name.to_owned(),
            broker: broker.clone(),
            config,
            session_kind,
            window_size,
            message_permits: Arc::new(Semaphore::new(window_size as usize)),
            byte_permits: Arc::new(Semaphore::new(broker.codec.max_body_bytes())),
            ordering_lock: Mutex::new(LinkSelector::new(session_kind)),
            was_full: AtomicBool::new(false),
            metrics,
            failure_log_limiter: LogRateLimiter::new(name, "unconfirmed send failed"),
        }
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn broker(&self) -> &Arc<BrokerClient> {
        &self.broker
    }

    pub fn config(&self) -> &SendConfig {
        &self.config
    }

    /// Returns the destination's address on the broker, which is the scope of its idempotency keys.
    pub fn address(&self) -> &str {
        &self.config.destination.terminus.address
    }

    /// Returns the link's target, or `None` if each message carries its own address.
    pub fn terminus(&self) -> Option<&Terminus> {
        (!self.config.subject_in_address).then_some(&self.config.destination.terminus)
    }

    /// Returns true if a config reload with these values can keep this publisher.
    pub fn is_reusable_for(
        &self,
        broker: &Arc<BrokerClient>,
        config: &SendConfig,
        pool: &PoolConfig,
    ) -> bool {
        Arc::ptr_eq(&self.broker, broker) && self.config == *config && self.window_size == pool.publish_window
    }

    pub fn count_unconfirmed(&self) -> usize {
        self.window_size as usize - self.message_permits.available_permits()
    }

    /// Returns the error that [`Self::prepare`] would return.
    pub(super) fn validate(&self, message: &Message) -> Result<(), Error> {
        self.validate_fields(message)?;
        self.encode(message, self.config.persistent, None).map(drop)
    }

    fn validate_fields(&self, message: &Message) -> Result<(), Error> {
        if self.config.is_expiry_lossy && message.ttl.is_some() {
            let detail = format!(
                "a time to live is not supported on {:?}, because the broker loses a message that expires while its \
                 deadLetterQueue is full: remove maxMessages and maxBytes from that Queue, or use the default \
                 dead-letter queue",
                self.name
            );
            return Err(Error::new(ErrorKind::Unsupported, detail));
        }
        self.broker.codec.validate(message)
    }

    /// Validates and encodes `message`, and starts its span.
    pub fn prepare(&self, message: Message) -> Result<PreparedMessage, Error> {
        self.prepare_with_persistence(message, self.config.persistent)
    }

    pub fn prepare_with_persistence(
        &self,
        mut message: Message,
        is_persistent: bool,
    ) -> Result<PreparedMessage, Error> {
        let started_at = Instant::now();
        let id = message.id.get_or_insert_with(MessageId::generate).clone();
        // Starting the span replaces the trace context, so the caller's values are validated first.
        let validation = self.validate_fields(&message);
        let span = Span::start(
            Operation::Send,
            &self.broker.config.type_name,
            &self.name,
            &mut message,
        );
        let tracker = SendTracker {
            id,
            started_at,
            span,
            is_reply_to_dropped: self.broker.codec.drops_reply_to(&message),
        };
        match validation.and_then(|()| self.encode(&message, is_persistent, None)) {
            Ok(encoded) => Ok(PreparedMessage {
                encoded,
                tracker,
                idempotency_key: message.idempotency_key,
                is_repeat: false,
            }),
            Err(error) => Err(self.record_failure(tracker, error.with_send_status(SendStatus::No))),
        }
    }

    pub(super) fn encode(
        &self,
        message: &Message,
        durable: bool,
        reply_to: Option<(&str, DestinationKind)>,
    ) -> Result<EncodedMessage, Error> {
        let address = self.address();
        let to = match message.subject.as_deref() {
            Some(subject) if self.config.subject_in_address && !subject.is_empty() => {
                Cow::Owned(format!("{address}/{}", encode_path_segment(subject)))
            }
            _ => Cow::Borrowed(address),
        };
        let addressing = MessageAddressing {
            to: Some(&to),
            kind: Some(self.config.destination.kind),
            durable,
            reply_to,
        };
        self.broker.codec.encode(message, addressing)
    }

    /// Writes `encoded` and waits for its confirmation, without recording metrics or a span.
    pub async fn send_encoded(
        &self,
        encoded: &EncodedMessage,
        deadline: Deadline,
    ) -> Result<Option<bool>, Error> {
        let (outcome, _link) = self.write(encoded, deadline).await?;
        self.wait_for_outcome(outcome, deadline).await
    }

    /// Writes `encoded`, waiting at most `pool.acquireTimeout`. After an error nothing was written. The returned
    /// link must be kept until the outcome has arrived.
    pub(super) async fn write(
        &self,
        encoded: &EncodedMessage,
        deadline: Deadline,
    ) -> Result<(OutcomeFuture, Arc<Sender>), Error> {
        let deadline = deadline.min(self.broker.settings.acquire_deadline());
        let mut stage = WriteStage::Window;
        let result = timeout_at(deadline.instant(), self.write_in_order(encoded, &mut stage)).await;
        result
            .unwrap_or_else(|_| Err(self.record_write_timeout(stage, deadline)))
            .map_err(|error| error.with_send_status(SendStatus::No))
    }

    fn record_write_timeout(&self, stage: WriteStage, deadline: Deadline) -> Error {
        let resource = match stage {
            WriteStage::Window => format!(
                "the publish window: {:?} has {} of {} unconfirmed messages (pool.publishWindow), which may total \
                 {} bytes (--max-body)",
                self.name,
                self.count_unconfirmed(),
                self.window_size,
                self.broker.codec.max_body_bytes()
            ),
            WriteStage::Session => {
                self.broker.sessions.count_timeout(self.session_kind);
                let sessions_max = self.broker.settings.get_config().sessions_max;
                format!("a session: the pool has at most {sessions_max} (pool.sessions.max)")
            }
            WriteStage::Credit => format!(
                "credit from the broker, which is blocking publishers to {:?}",
                self.name
            ),
        };
        self.broker.connections.acquire_timeout_error(deadline, &resource)
    }

    async fn write_in_order(
        &self,
        encoded: &EncodedMessage,
        stage: &mut WriteStage,
    ) -> Result<(OutcomeFuture, Arc<Sender>), Error> {
        let mut link_selector = self.ordering_lock.lock().await;
        let byte_count =
            u32::try_from(encoded.len().min(self.broker.codec.max_body_bytes())).unwrap_or(u32::MAX);
        let message_permit = self.message_permits.clone().acquire_owned().await;
        let byte_permit = self.byte_permits.clone().acquire_many_owned(byte_count).await;
        let mut permits = message_permit.ok().zip(byte_permit.ok()).map(<[_; 2]>::from);
        // Nothing is written until this loop returns, so a failed link or connection is safe to retry.
        loop {
            *stage = WriteStage::Session;
            let link = match link_selector.get_busy_link(&self.broker) {
                Some(link) => Ok(link),
                None => Box::pin(link_selector.checkout_link(&self.broker, self.terminus())).await,
            };
            match link {
                Ok(link) => {
                    *stage = WriteStage::Credit;
                    self.check_queue_not_full(&link).await?;
                    match link.write(encoded, None, &mut permits).await {
                        Ok(outcome) => return Ok((outcome, link)),
                        Err(error) if error.kind() == amqp::ErrorKind::TooLarge && link.is_open() => {
                            return Err(error.into());
                        }
                        Err(_) => {}
                    }
                }
                Err(error) if error.kind == ErrorKind::ConnectionLost => {}
                Err(error) => return Err(error),
            }
            Box::pin(sleep(RETRY_DELAY)).await;
        }
    }

    /// Fails early on a broker that signals a full queue by withholding credit.
    async fn check_queue_not_full(&self, link: &Sender) -> Result<(), Error> {
        if !self.broker.config.capabilities.full_withholds_credit || link.has_credit() {
            return Ok(());
        }
        let is_full = if link.has_received_credit() {
            self.was_full.load(Relaxed)
        } else {
            let deadline = link.attached_at() + INITIAL_CREDIT_TIMEOUT;
            timeout_at(deadline, link.wait_until_ready()).await.is_err()
        };
        if is_full {
            let detail = format!("{:?} is full: the broker gives no credit for it", self.name);
            return Err(Error::new(ErrorKind::QueueFull, detail));
        }
        Ok(())
    }

    /// Converts the broker's outcome to [`SendReceipt::routed`], or to an error with a send status.
    pub(super) fn classify_outcome(&self, outcome: Outcome) -> Result<Option<bool>, Error> {
        let is_topic = self.config.destination.kind == DestinationKind::Topic;
        let rejection_kind = match &outcome {
            Outcome::Rejected(error) => Some(classify_error(error)),
            _ => None,
        };
        let is_full = rejection_kind == Some(amqp::ErrorKind::ResourceLimitExceeded);
        self.was_full.store(is_full, Relaxed);
        match outcome {
            Outcome::Accepted | Outcome::Declared(_) => Ok(None),
            Outcome::Released
                if is_topic && self.broker.config.capabilities.has(Feature::UnroutableReported) =>
            {
                Ok(Some(false))
            }
            Outcome::Released => {
                let detail = format!("the broker has no queue for {:?}", self.name);
                Err(Error::new(ErrorKind::DestinationMissing, detail).with_send_status(SendStatus::No))
            }
            // A topic's other subscriptions may have stored it, and an internal broker error proves nothing.
            Outcome::Rejected(error)
                if (is_topic && is_full) || rejection_kind == Some(amqp::ErrorKind::Other) =>
            {
                Err(Error::from(error).with_send_status(SendStatus::Unknown))
            }
            Outcome::Rejected(error) => Err(Error::from(error).with_send_status(SendStatus::No)),
            Outcome::Unknown(error) => Err(Error::from(error).with_send_status(SendStatus::Unknown)),
        }
    }

    pub(super) async fn wait_for_outcome(
        &self,
        outcome: OutcomeFuture,
        deadline: Deadline,
    ) -> Result<Option<bool>, Error> {
        match timeout_at(deadline.instant(), outcome).await {
            Ok(outcome) => self.classify_outcome(outcome),
            Err(_) => {
                let detail = format!("the broker did not confirm the message within {deadline}");
                Err(Error::new(ErrorKind::Timeout, detail).with_send_status(SendStatus::Unknown))
            }
        }
    }

    /// Records the result of a send in its span and the metrics, and converts it to a receipt.
    pub fn record_result(
        &self,
        tracker: SendTracker,
        result: Result<Option<bool>, Error>,
    ) -> Result<SendReceipt, Error> {
        let routed = match result {
            Ok(routed) => routed,
            Err(error) => return Err(self.record_failure(tracker, error)),
        };
        self.metrics
            .count_outcome(if routed == Some(false) { "unrouted" } else { "ok" });
        self.metrics.record_duration(tracker.started_at);
        Ok(SendReceipt {
            id: tracker.id,
            routed,
            confirmed: true,
            is_reply_to_dropped: tracker.is_reply_to_dropped,
        })
    }

    /// Records a failed send in its span and the metrics, and returns `error`.
    pub(super) fn record_failure(&self, tracker: SendTracker, error: Error) -> Error {
        tracker.span.set_error(error.kind.as_str(), &error.detail);
        self.metrics.count_outcome(error.kind.as_str());
        self.metrics.record_duration(tracker.started_at);
        error
    }

    /// Logs the failure of a send whose caller did not wait for the confirmation.
    pub(super) fn log_unconfirmed_failure(&self, error: &Error) {
        if self.failure_log_limiter.should_log() {
            tracing::warn!(destination = self.name, code = error.kind.as_str(), %error, "unconfirmed send failed");
        }
    }
}
