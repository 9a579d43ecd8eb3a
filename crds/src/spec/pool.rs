//! An Endpoint's `pool`: the sizes and timeouts of the sidecar's session and reply-queue pools.

use queueside_config::PoolConfig;
use schemars::JsonSchema;
use serde::Deserialize;

use super::validation::{EXCEEDS_MAX_MESSAGE, ValidationResult, ensure, validate_range};
use crate::units::DurationSpec;

/// The limits of the sidecar's pools, for each broker.
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Pool {
    /// The pool of AMQP sessions that sends and requests share.
    #[serde(default)]
    pub sessions: SessionPool,
    /// The pool of temporary queues that receive replies.
    #[serde(default)]
    pub reply_queues: ReplyQueuePool,
    /// How long a session or reply queue above the pool's size stays open while idle. With 0s it is closed
    /// when it is released. Default: 30s.
    pub idle_timeout: Option<DurationSpec>,
    /// How long a request waits for a connection, a session, a reply queue or capacity in publishWindow.
    /// Default: 5s.
    pub acquire_timeout: Option<DurationSpec>,
    /// The maximum number of unconfirmed messages for each destination. Default: 256.
    #[schemars(range(min = 1, max = 65536))]
    pub publish_window: Option<u32>,
}

/// The size of the session pool.
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(extend("x-kubernetes-validations" = [
    {"rule": "!has(self.size) || !has(self.max) || self.size <= self.max", "fieldPath": ".size", "message": EXCEEDS_MAX_MESSAGE},
]))]
pub struct SessionPool {
    /// The number of sessions that stay open while idle. Default: 2, or max if that is lower.
    #[schemars(range(max = 1024))]
    pub size: Option<u32>,
    /// The maximum number of sessions. Default: 16, or size if that is higher.
    #[schemars(range(min = 1, max = 1024))]
    pub max: Option<u32>,
}

/// The size of the reply-queue pool.
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
#[schemars(extend("x-kubernetes-validations" = [
    {"rule": "!has(self.size) || !has(self.max) || self.size <= self.max", "fieldPath": ".size", "message": EXCEEDS_MAX_MESSAGE},
]))]
pub struct ReplyQueuePool {
    /// The number of reply queues that are created in advance. Default: 4, or max if that is lower.
    #[schemars(range(max = 65536))]
    pub size: Option<u32>,
    /// The maximum number of reply queues. Default: 256, or size if that is higher.
    #[schemars(range(min = 1, max = 65536))]
    pub max: Option<u32>,
    /// The maximum number of concurrent requests that share one reply queue. Default: 1.
    #[schemars(range(min = 1, max = 65536))]
    pub requests_per_queue: Option<u32>,
}

impl Pool {
    /// Converts the settings to the sidecar's config, with defaults for those that are not set.
    pub fn to_config(&self) -> PoolConfig {
        let defaults = PoolConfig::default();
        let Self {
            sessions,
            reply_queues,
            ..
        } = self;
        let (sessions_size, sessions_max) = resolve_bounds(
            sessions.size,
            sessions.max,
            defaults.sessions_size,
            defaults.sessions_max,
        );
        let (reply_queues_size, reply_queues_max) = resolve_bounds(
            reply_queues.size,
            reply_queues.max,
            defaults.reply_queues_size,
            defaults.reply_queues_max,
        );
        PoolConfig {
            sessions_size,
            sessions_max,
            reply_queues_size,
            reply_queues_max,
            requests_per_queue: reply_queues
                .requests_per_queue
                .unwrap_or(defaults.requests_per_queue),
            idle_timeout_ms: self
                .idle_timeout
                .map_or(defaults.idle_timeout_ms, |timeout| timeout.millis),
            acquire_timeout_ms: self
                .acquire_timeout
                .map_or(defaults.acquire_timeout_ms, |timeout| timeout.millis),
            publish_window: self.publish_window.unwrap_or(defaults.publish_window),
        }
    }

    pub(super) fn validate(&self) -> ValidationResult {
        let config = self.to_config();
        validate_range("sessions.size", self.sessions.size, 0..=1024)?;
        validate_range("sessions.max", self.sessions.max, 1..=1024)?;
        validate_range("replyQueues.size", self.reply_queues.size, 0..=65536)?;
        validate_range("replyQueues.max", self.reply_queues.max, 1..=65536)?;
        validate_range(
            "replyQueues.requestsPerQueue",
            self.reply_queues.requests_per_queue,
            1..=65536,
        )?;
        validate_range("publishWindow", self.publish_window, 1..=65536)?;
        ensure(
            config.sessions_size <= config.sessions_max,
            "sessions.size",
            EXCEEDS_MAX_MESSAGE,
        )?;
        ensure(
            config.reply_queues_size <= config.reply_queues_max,
            "replyQueues.size",
            EXCEEDS_MAX_MESSAGE,
        )
    }
}

/// Returns a pool's size and maximum. A default is adjusted so that it never contradicts an explicit value.
fn resolve_bounds(size: Option<u32>, max: Option<u32>, default_size: u32, default_max: u32) -> (u32, u32) {
    let max = max.unwrap_or(default_max.max(size.unwrap_or(0)));
    let size = size.unwrap_or(default_size.min(max));
    (size, max)
}
