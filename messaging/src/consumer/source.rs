//! One entry of the Endpoint's `receive`, and the state that its consumers and deliveries share.
//!
//! A source's config never changes. A config reload that changes it creates a new source.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::time::Duration;

use bytes::Bytes;
use queueside_config::{Feature, ReceiveConfig, RedeliveryMarker};
use tokio::time::Instant;

use super::dead_letter::DeadLetterSender;
use super::selector::combine_selectors;
use crate::backoff::exponential_delay;
use crate::broker::{BrokerClient, ReplyOutcome};
use crate::error::{Error, ErrorKind};
use crate::limits::DEFAULT_LEASE_DURATION;
use crate::log_limiter::LogRateLimiter;
use crate::message::{Acquisition, ReceivedMessage};
use crate::metrics::OperationMetrics;
use crate::workarounds::corrupt_delivery::CorruptDeliveryDetector;
use crate::workarounds::large_message_count::may_lack_delivery_count;
use crate::workarounds::redelivery_counts::RedeliveryCountCache;

/// A queue or subscription that the application receives from.
pub struct Source {
    pub name: String,
    pub broker: Arc<BrokerClient>,
    pub config: ReceiveConfig,
    pub receives: OperationMetrics,
    pub settlements: OperationMetrics,
    replies: OperationMetrics,
    /// The number of messages that the application has pulled and not settled.
    pub leased_count: AtomicUsize,
    /// Present if the sidecar dead-letters by sending a copy.
    pub(super) dead_letter_sender: Option<DeadLetterSender>,
    pub(super) dead_letter_log: LogRateLimiter,
    pub(super) oversize_log: LogRateLimiter,
    pub(super) redelivery_counts: Arc<RedeliveryCountCache>,
    pub(super) corrupt_deliveries: CorruptDeliveryDetector,
    pub(super) corrupt_delivery_log: LogRateLimiter,
}

impl Source {
    /// Creates a source. It continues the delivery counts of `predecessor`, the source that it replaces.
    pub fn new(
        name: &str,
        broker: &Arc<BrokerClient>,
        config: ReceiveConfig,
        predecessor: Option<&Source>,
    ) -> Arc<Self> {
        let settlements = OperationMetrics::new(name, "settle", "ack");
        // Exported as 0, so that the first dead letter shows as an increase.
        settlements.count_outcomes("dead_lettered", 0);
        let mut source = Self {
            name: name.to_owned(),
            broker: broker.clone(),
            receives: OperationMetrics::new(name, "receive", "ok"),
            settlements,
            replies: OperationMetrics::new(name, "reply", "ok"),
            leased_count: AtomicUsize::new(0),
            dead_letter_sender: DeadLetterSender::new(name, broker, &config),
            dead_letter_log: LogRateLimiter::new(name, "dead-lettering failed"),
            oversize_log: LogRateLimiter::new(name, "a message on the broker is over the body limit"),
            redelivery_counts: Arc::new(RedeliveryCountCache::new(
                broker.record_account.create_reservation(),
            )),
            corrupt_deliveries: CorruptDeliveryDetector::default(),
            corrupt_delivery_log: LogRateLimiter::new(name, "a delivery had several messages or none"),
            config,
        };
        if let Some(predecessor) = predecessor.filter(|predecessor| source.selects_same_messages(predecessor))
        {
            source.redelivery_counts = predecessor.redelivery_counts.clone();
        }
        Arc::new(source)
    }

    /// Returns true if both sources read the same queue on the same broker, with the same filter.
    pub(super) fn selects_same_messages(&self, other_source: &Self) -> bool {
        !self.config.per_pod
            && self.config.destination.terminus == other_source.config.destination.terminus
            && self.config.selector == other_source.config.selector
            && self.config.no_local == other_source.config.no_local
            && self.broker.config.urls == other_source.broker.config.urls
            && self.broker.config.open_hostname == other_source.broker.config.open_hostname
    }

    pub(super) fn decode_message(&self, payload: Bytes) -> ReceivedMessage {
        self.broker.codec.decode_from_source(payload, &self.config)
    }

    /// Returns false if the broker shows that `received` has never failed. A cached count for its content then
    /// belongs to an identical message.
    pub(super) fn may_have_failed(&self, received: &ReceivedMessage, payload: &[u8]) -> bool {
        match self.broker.config.capabilities.redelivery_marker {
            RedeliveryMarker::FirstAcquirer => received.acquisition != Acquisition::First,
            RedeliveryMarker::DeliveryCount => {
                received.acquisition == Acquisition::Counted || may_lack_delivery_count(payload)
            }
            RedeliveryMarker::None => true,
        }
    }

    /// Returns the delay before the retry that follows failure number `failure_count`.
    pub fn get_retry_delay(&self, failure_count: u32) -> Duration {
        let initial_delay = Duration::from_millis(self.config.retry_initial_ms);
        let max_delay = Duration::from_millis(self.config.retry_max_ms);
        exponential_delay(initial_delay, max_delay, failure_count)
    }

    /// Returns `duration`, or the default lease duration of this source.
    pub fn resolve_lease_duration(&self, duration: Option<Duration>) -> Duration {
        duration
            .or(self.config.lease_ms.map(Duration::from_millis))
            .unwrap_or(DEFAULT_LEASE_DURATION)
    }

    /// Returns the Endpoint's selector, narrowed by `caller_selector`.
    pub fn combine_selector(&self, caller_selector: Option<&str>) -> Result<Option<String>, Error> {
        let Some(caller_selector) = caller_selector.filter(|selector| !selector.trim().is_empty()) else {
            return Ok(self.config.selector.clone());
        };
        self.broker
            .codec
            .require_feature(Feature::Selectors, "a selector")?;
        combine_selectors(self.config.selector.as_deref(), caller_selector).map(Some)
    }

    pub fn check_browsable(&self) -> Result<(), Error> {
        self.broker.codec.require_feature(Feature::Browse, "browsing")?;
        if self.config.per_pod {
            return Err(Error::new(
                ErrorKind::Conflict,
                "a PerPod subscription stores no messages, so it cannot be browsed",
            ));
        }
        Ok(())
    }

    pub fn record_reply(&self, started_at: Instant, result: &Result<ReplyOutcome, Error>) {
        self.replies
            .record_result(started_at, result, |outcome| match outcome {
                ReplyOutcome::Sent => "ok",
                ReplyOutcome::QueueNotFound => "gone",
            });
    }
}
