//! The part of a listener's config that its state machine acts on.

use std::time::Duration;

use queueside_config::{DeadLetter, PushConfig, ReceiveConfig};

/// Longer delays are cut to this, so that adding one to a time cannot overflow.
const MAX_DELAY: Duration = Duration::from_secs(365 * 24 * 3600);

#[derive(Clone, Debug)]
pub struct Settings {
    pub max_concurrency: usize,
    /// `retry.ordered`.
    pub is_ordered: bool,
    /// False if returning messages to the broker could use up a delivery limit of its own.
    pub can_release: bool,
    pub can_dead_letter: bool,
    pub max_deliveries: Option<u32>,
    pub initial_retry_delay: Duration,
    pub max_retry_delay: Duration,
    pub route_grace: Duration,
}

impl Settings {
    pub fn new(source: &ReceiveConfig, push: &PushConfig, route_grace: Duration) -> Self {
        Self {
            max_concurrency: push.concurrency_max.max(1) as usize,
            is_ordered: source.retry_ordered,
            can_release: !source.has_unmanaged_delivery_limit,
            can_dead_letter: source.dead_letter != DeadLetter::Refuse,
            max_deliveries: source.max_deliveries,
            initial_retry_delay: Duration::from_millis(source.retry_initial_ms),
            max_retry_delay: Duration::from_millis(source.retry_max_ms).min(MAX_DELAY),
            route_grace: route_grace.min(MAX_DELAY),
        }
    }

    /// Returns true if every message is ordered behind all earlier ones.
    pub fn is_sequential(&self) -> bool {
        self.is_ordered && self.max_concurrency == 1
    }
}
