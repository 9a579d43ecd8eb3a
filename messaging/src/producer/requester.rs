//! Request-reply with one destination.
//!
//! A request is registered on a pooled reply queue before it is written, so no reply can be missed. From the write
//! until a correlated reply arrives, ending the request for any reason evicts the queue.
//!
//! Every request is marked as accepting an error reply, which becomes [`ErrorKind::ResponderError`].

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use queueside_amqp::{EncodedMessage, OutcomeFuture};
use queueside_config::{PoolConfig, RequestConfig};
use tokio::time::{Instant, sleep, timeout_at};

use super::publisher::Publisher;
use crate::broker::{
    BrokerClient, EvictionReason, ReceivedReply, ReplyFuture, ReplyQueueGuard, ReplyQueueRequest, SessionKind,
};
use crate::deadline::Deadline;
use crate::error::{Error, ErrorKind, SendStatus};
use crate::message::{Message, MessageId, ReceivedMessage, parse_error_reply};
use crate::metrics::OperationMetrics;
use crate::trace::{Operation, Span};

/// The delay before creating a reply queue is retried after a lost connection.
const RETRY_DELAY: Duration = Duration::from_millis(20);

type Hasher = BuildHasherDefault<DefaultHasher>;

/// A request that has a reply queue and is ready to be written.
struct RegisteredRequest<'a> {
    guard: ReplyQueueGuard<'a>,
    encoded: EncodedMessage,
    reply: ReplyFuture,
}

pub struct Requester {
    config: RequestConfig,
    publisher: Publisher,
    /// Identifies the terminus in the reply queue pool, so that aliases of one destination share queues.
    destination_key: u64,
    metrics: Arc<OperationMetrics>,
}

impl Requester {
    pub fn new(name: &str, broker: &Arc<BrokerClient>, config: RequestConfig) -> Self {
        let create_metrics = || OperationMetrics::new(name, "request", "ok");
        Self {
            publisher: Publisher::with_kind(
                name,
                broker,
                config.send.clone(),
                SessionKind::TwoWay,
                create_metrics(),
            ),
            destination_key: Hasher::new().hash_one(&config.send.destination.terminus),
            metrics: Arc::new(create_metrics()),
            config,
        }
    }

    pub fn publisher(&self) -> &Publisher {
        &self.publisher
    }

    /// Returns true if a config reload with these values can keep this requester.
    pub fn is_reusable_for(
        &self,
        broker: &Arc<BrokerClient>,
        config: &RequestConfig,
        pool: &PoolConfig,
    ) -> bool {
        self.config == *config && self.publisher.is_reusable_for(broker, &config.send, pool)
    }

    /// Sends `message` and returns its reply. `timeout` defaults to the Endpoint's.
    pub async fn send_request(
        &self,
        mut message: Message,
        timeout: Option<Duration>,
    ) -> Result<ReceivedMessage, Error> {
        let name = self.publisher.name();
        let broker_config = &self.publisher.broker().config;
        let started_at = Instant::now();
        let deadline = Deadline::for_send(timeout.unwrap_or(Duration::from_millis(self.config.timeout_ms)));

        let caller_ids = [&message.id, &message.correlation_id].into_iter().flatten();
        let queue_request = ReplyQueueRequest {
            destination_key: self.destination_key,
            caller_id_hashes: caller_ids
                .map(|id| Hasher::new().hash_one(id.to_match_key()))
                .collect(),
        };
        let generate_id = if broker_config.capabilities.text_as_string {
            MessageId::generate_for_jms
        } else {
            MessageId::generate
        };
        let id = message.id.get_or_insert_with(generate_id);
        message.correlation_id.get_or_insert_with(|| id.clone());

        let span = Span::start(Operation::Send, &broker_config.type_name, name, &mut message);
        let mut result = self
            .exchange_messages(message, queue_request, deadline)
            .await
            .map_err(Error::with_default_send_status);
        if let Ok(reply) = &mut result
            && Span::is_exported()
        {
            let operation = Operation::Receive(SystemTime::now());
            Span::start(operation, &broker_config.type_name, name, &mut reply.message);
        }
        span.record_result(&result);
        self.metrics.record_result(started_at, &result, |_| "ok");
        result
    }

    async fn exchange_messages(
        &self,
        message: Message,
        queue_request: ReplyQueueRequest,
        deadline: Deadline,
    ) -> Result<ReceivedMessage, Error> {
        let broker = self.publisher.broker();
        if message.reply_to.is_some() {
            return Err(Error::bad_request(
                "a request gets its reply-to from the sidecar; use a send to name your own",
            ));
        }
        broker.codec.validate(&message)?;
        let acquire_deadline = deadline.min(broker.settings.acquire_deadline());
        let registration = timeout_at(
            acquire_deadline.instant(),
            self.register_request(message, queue_request),
        );
        let Ok(registered) = registration.await else {
            let max = broker.settings.get_config().reply_queues_max;
            let resource = format!("a reply queue: the pool has at most {max} (pool.replyQueues.max)");
            return Err(broker
                .connections
                .acquire_timeout_error(acquire_deadline, &resource));
        };
        let RegisteredRequest {
            mut guard,
            encoded,
            reply,
        } = registered?;
        let (outcome, _link) = self.publisher.write(&encoded, acquire_deadline).await?;
        // The body counts against a memory budget, and is not needed while the request waits.
        drop(encoded);

        guard.set_eviction_reason(Some(EvictionReason::Cancelled));
        let result = self.wait_for_reply(outcome, reply, deadline).await;
        guard.set_eviction_reason(match &result {
            Ok(reply) if reply.is_correlated => None,
            Ok(_) => Some(EvictionReason::Uncorrelated),
            Err(error) if error.send_status == Some(SendStatus::No) => None,
            Err(error) if error.kind == ErrorKind::Timeout => Some(EvictionReason::Timeout),
            Err(_) => Some(EvictionReason::Closed),
        });
        let reply = result?.message;
        match parse_error_reply(&reply) {
            Some(error) => Err(error),
            None => Ok(reply),
        }
    }

    /// Waits for the reply, which may arrive before the broker's outcome for the request.
    async fn wait_for_reply(
        &self,
        outcome: OutcomeFuture,
        mut reply: ReplyFuture,
        deadline: Deadline,
    ) -> Result<ReceivedReply, Error> {
        let mut send_status = SendStatus::Unknown;
        let wait = async {
            let reply = tokio::select! {
                biased;
                outcome = outcome => {
                    if self.publisher.classify_outcome(outcome)? == Some(false) {
                        let detail = format!("the topic {:?} has no subscriber to respond", self.publisher.name());
                        return Err(Error::new(ErrorKind::DestinationMissing, detail).with_send_status(SendStatus::No));
                    }
                    send_status = SendStatus::Yes;
                    reply.await
                }
                reply = &mut reply => reply,
            };
            match reply {
                // An oversize reply proves that the request arrived.
                Ok(Err(error)) if error.kind == ErrorKind::TooLarge => {
                    Err(error.with_send_status(SendStatus::Yes))
                }
                Ok(result) => result,
                Err(_) => Err(Error::new(
                    ErrorKind::ConnectionLost,
                    "the reply queue was closed",
                )),
            }
        };
        let result = timeout_at(deadline.instant(), wait).await;
        let result = result.unwrap_or_else(|_| {
            Err(Error::new(
                ErrorKind::Timeout,
                format!("no reply arrived within {deadline}"),
            ))
        });
        result.map_err(|mut error| {
            error.send_status.get_or_insert(send_status);
            error
        })
    }

    /// Acquires a reply queue, registers `message` on it, and encodes `message` with that queue as its reply-to.
    async fn register_request(
        &self,
        message: Message,
        queue_request: ReplyQueueRequest,
    ) -> Result<RegisteredRequest<'_>, Error> {
        let broker = self.publisher.broker();
        let queue_kind = broker
            .config
            .reply_queues
            .as_ref()
            .map(|config| config.kind)
            .unwrap_or_default();
        let ids = message
            .id
            .as_ref()
            .zip(message.correlation_id.as_ref())
            .map(<[&MessageId; 2]>::from);
        loop {
            let mut guard = broker.reply_queues.acquire(queue_request.clone()).await;
            match guard.get_or_create().await {
                Ok(queue) => {
                    if let Some(reply) = ids.and_then(|ids| queue.register_request(ids, &self.metrics)) {
                        let address = if self.config.name_reply_queue {
                            queue.get_direct_reply_to(&broker.config.capabilities)
                        } else {
                            queue.reply_to().into()
                        };
                        let reply_to = Some((&*address, queue_kind));
                        let encoded =
                            self.publisher
                                .encode(&message, self.config.send.persistent, reply_to)?;
                        return Ok(RegisteredRequest {
                            guard,
                            encoded,
                            reply,
                        });
                    }
                }
                Err(error) if error.kind == ErrorKind::ConnectionLost => sleep(RETRY_DELAY).await,
                Err(error) => return Err(error),
            }
            guard.set_eviction_reason(Some(EvictionReason::Closed));
        }
    }
}
