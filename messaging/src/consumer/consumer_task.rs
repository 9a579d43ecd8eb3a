//! The background task of a consumer. It attaches a link when the buffer needs one, moves the link's messages into
//! the buffer, and attaches again after a failure. It ends when the consumer is closed.

use std::collections::VecDeque;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use queueside_amqp::{Receiver, ReceiverOptions, Session, run_transactional_acks};
use tokio::sync::{Notify, watch};
use tokio::time::{Instant, MissedTickBehavior, interval};
use tokio_util::sync::CancellationToken;

use super::delivery::Delivery;
use super::link::ConsumerLink;
use super::prefetch_buffer::{LinkAction, PrefetchBuffer};
use super::redelivery_queue::RedeliveryQueue;
use super::retained_link::RetainedLink;
use super::source::Source;
use crate::backoff::Backoff;
use crate::broker::bind_dynamic_queue;
use crate::codec::to_amqp_terminus;
use crate::error::{Error, ErrorKind};
use crate::message::parse_property_json;
use crate::metrics::METRICS;
use crate::wait_queue::SharedWaitQueue;
use crate::workarounds::error_text::classify_error;

const IDLE_CHECK_INTERVAL: Duration = Duration::from_millis(250);
/// If a link fails sooner than this after its attach, the next attach is delayed.
const MIN_STABLE_LINK_DURATION: Duration = Duration::from_secs(1);

/// The session of a consumer's link.
pub enum SessionMode {
    /// A session of its own, which is begun on demand.
    Dedicated,
    /// A session that the application owns. The consumer does not prefetch.
    Application {
        session: Session,
        selector: Option<String>,
        no_local: bool,
    },
}

/// The state of a consumer's link.
#[derive(Clone)]
pub enum AttachState {
    Detached,
    Attached,
    /// The last attach failed.
    Failed(Error),
}

/// Why a link is no longer served.
#[derive(PartialEq, Eq)]
enum LinkEnd {
    Failed,
    Unneeded,
}

/// The state that a consumer shares with its task.
pub struct ConsumerTask {
    pub source: Arc<Source>,
    pub session_mode: SessionMode,
    pub buffer: SharedWaitQueue<PrefetchBuffer>,
    /// Present if the source has an unmanaged delivery limit.
    pub redelivery_queue: Option<Arc<RedeliveryQueue<Delivery>>>,
    pub wakeup: Arc<Notify>,
    pub closed: CancellationToken,
    pub attach_state: watch::Sender<AttachState>,
}

impl ConsumerTask {
    pub async fn run(self: Arc<Self>) {
        let mut backoff = Backoff::for_broker();
        while let Some(link) = self
            .closed
            .run_until_cancelled(self.attach_when_needed(&mut backoff))
            .await
        {
            let attached_at = Instant::now();
            let link_end = self.serve_link(Arc::new(link)).await;
            if link_end == LinkEnd::Failed && attached_at.elapsed() < MIN_STABLE_LINK_DURATION {
                self.closed.run_until_cancelled(backoff.wait()).await;
            } else {
                backoff.reset();
            }
        }
        if let Some(queue) = self
            .redelivery_queue
            .as_ref()
            .filter(|_| self.source.broker.shutdown.draining.is_cancelled())
        {
            queue.remove_where(|_| true);
        }
    }

    async fn attach_when_needed(&self, backoff: &mut Backoff) -> ConsumerLink {
        let source = &self.source;
        let mut is_failure_logged = false;
        loop {
            while !self.buffer.read(PrefetchBuffer::needs_link) {
                self.wakeup.notified().await;
            }
            let error = match source
                .broker
                .with_acquire_timeout("a session", self.resume_or_attach())
                .await
            {
                Ok(receiver) => {
                    if is_failure_logged {
                        tracing::info!(destination = source.name, "consumer attached");
                    }
                    self.attach_state.send_replace(AttachState::Attached);
                    return ConsumerLink::new(receiver, source.clone());
                }
                Err(error) => error,
            };
            let is_outage = matches!(
                error.kind,
                ErrorKind::ConnectionLost | ErrorKind::BrokerUnavailable
            );
            if !is_outage && !is_failure_logged {
                is_failure_logged = true;
                tracing::warn!(destination = source.name, %error, "consumer cannot attach");
            }
            // Callers wait through a reconnect. An application's session is not restored by one.
            if error.kind != ErrorKind::ConnectionLost || !self.has_dedicated_session() {
                self.buffer
                    .update(|buffer, _| buffer.set_attach_error(Some(error.clone())));
                self.buffer.update(|buffer, _| buffer.set_attach_error(None));
            }
            // That error is returned only after the acquire timeout, so a further delay is not needed.
            let should_back_off = error.kind != ErrorKind::BrokerUnavailable;
            self.attach_state.send_replace(AttachState::Failed(error));
            if should_back_off {
                backoff.wait().await;
            }
        }
    }

    fn has_dedicated_session(&self) -> bool {
        matches!(self.session_mode, SessionMode::Dedicated)
    }

    /// Returns the link that held deliveries have kept attached, if it can be used, and otherwise a new one.
    async fn resume_or_attach(&self) -> Result<Arc<Receiver>, Error> {
        if let Some(queue) = &self.redelivery_queue {
            if let Some(receiver) = queue.retained_link.lock().await.get_receiver(&self.source.broker) {
                return Ok(receiver);
            }
            // These are never settled, so they would keep the previous link attached for good.
            drop(queue.take_undeliverable());
        }
        self.attach().await.map(Arc::new)
    }

    async fn attach(&self) -> Result<Receiver, Error> {
        let config = &self.source.config;
        let mut properties = Vec::new();
        for (name, value) in &config.link_properties {
            let value = parse_property_json(value).map_err(|reason| {
                Error::new(
                    ErrorKind::Unsupported,
                    format!("the link property {name:?} in the config is invalid: {reason}"),
                )
            })?;
            properties.push((name.as_str(), value));
        }
        let (session, selector) = match &self.session_mode {
            SessionMode::Dedicated => (
                self.source.broker.connections.begin_session().await?,
                &config.selector,
            ),
            SessionMode::Application {
                session, selector, ..
            } => (session.clone(), selector),
        };
        let options = ReceiverOptions {
            selector: selector.as_deref(),
            ..ReceiverOptions::default()
        };
        let terminus = to_amqp_terminus(&config.destination.terminus);
        let receiver = Receiver::attach_with_properties(&session, terminus, options, &properties).await?;
        bind_dynamic_queue(&receiver, &config.bindings, &mut None).await?;
        Ok(receiver)
    }

    async fn serve_link(&self, link: Arc<ConsumerLink>) -> LinkEnd {
        let retained_link = match &self.redelivery_queue {
            Some(queue) => Some(queue.retained_link.lock().await),
            None => None,
        };
        self.buffer
            .update(|buffer, now| buffer.set_link(Some(link.clone()), now));
        let receiving_ended = CancellationToken::new();
        let receive = async {
            let link_end = self.receive_messages(&link).await;
            self.buffer.update(|buffer, now| buffer.set_link(None, now));
            self.attach_state.send_replace(AttachState::Detached);
            receiving_ended.cancel();
            link_end
        };
        let (link_end, ()) = tokio::join!(receive, self.batch_acks(&link, &receiving_ended));
        if let Some(mut retained_link) = retained_link {
            *retained_link = RetainedLink::new(&link);
        }
        link_end
    }

    /// Commits acks in shared transactions, if the broker would otherwise commit each one separately.
    async fn batch_acks(&self, link: &ConsumerLink, receiving_ended: &CancellationToken) {
        if !self.source.broker.config.capabilities.commits_each_ack || !self.has_dedicated_session() {
            return;
        }
        if let Err(error) = Box::pin(run_transactional_acks(link.receiver.session(), receiving_ended)).await
            && classify_error(&error) != queueside_amqp::ErrorKind::ConnectionLost
        {
            tracing::warn!(destination = self.source.name, %error, "a batch of acks failed; its messages may come again");
        }
    }

    async fn receive_messages(&self, link: &Arc<ConsumerLink>) -> LinkEnd {
        let no_local = self.source.config.no_local
            || matches!(self.session_mode, SessionMode::Application { no_local: true, .. });
        let redelivery_queue = self.redelivery_queue.as_ref();
        let stall_counter = METRICS.consumer_stalls.with_label_values(&[&self.source.name]);
        let mut incoming = VecDeque::new();
        let mut idle_checks = interval(IDLE_CHECK_INTERVAL);
        idle_checks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let mut closed = pin!(self.closed.cancelled().fuse());
        loop {
            let is_draining = self.buffer.read(PrefetchBuffer::is_draining);
            tokio::select! {
                biased;
                () = &mut closed => self.buffer.update(|buffer, now| buffer.set_enabled(false, now)),
                result = link.receiver.receive(&mut incoming, is_draining) => {
                    if let Err(error) = result {
                        if link.receiver.is_stalled() {
                            stall_counter.inc();
                            tracing::warn!(destination = self.source.name, %error, "consumer stalled; replacing its link");
                        }
                        return LinkEnd::Failed;
                    }
                }
                () = self.wakeup.notified() => {}
                _ = idle_checks.tick() => {
                    if link.receiver.take_probe_request() {
                        self.buffer.update(|buffer, _| buffer.probe_link(link));
                    }
                    if let Some(queue) = redelivery_queue {
                        queue.remove_where(|delivery| !delivery.can_settle());
                    }
                }
            }
            let idle_timeout = self.source.broker.settings.idle_timeout();
            let arrival_count = incoming.len();
            let has_copies = link.replace_corrupt_deliveries(&mut incoming);
            let action = self.buffer.update(|buffer, now| {
                if has_copies {
                    buffer.schedule_link_replacement(now);
                }
                let deliveries = incoming.drain(..).filter_map(|incoming| {
                    Delivery::from_incoming(link, incoming, no_local, redelivery_queue)
                });
                buffer.add_deliveries(arrival_count, deliveries, now);
                buffer.release_idle_messages(idle_timeout, now)
            });
            if action == LinkAction::Detach {
                return LinkEnd::Unneeded;
            }
        }
    }
}
