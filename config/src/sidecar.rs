//! The top level of `config.json`. It contains addresses and capability flags, so the sidecar has no
//! knowledge of broker types.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::lenient::deserialize_destinations;
use crate::{BrokerConfig, ReceiveConfig, RequestConfig, SendConfig};

/// The schema version. Increment it only if a sidecar that ignores unknown fields would misread the whole file.
pub const CONFIG_VERSION: u32 = 1;

/// The key of the config in the Secret `queueside-<endpoint>`.
pub const CONFIG_KEY: &str = "config.json";

/// The complete configuration of the sidecars of one Endpoint.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct SidecarConfig {
    /// Must equal [`CONFIG_VERSION`].
    pub version: u32,
    /// The Endpoint as `namespace/name`. It scopes idempotency keys and marks messages for `noLocal`.
    pub endpoint: String,
    /// The pool limits, which apply to each broker.
    #[serde(default)]
    pub pool: PoolConfig,
    /// The brokers, by the name that is used in URLs and metric labels.
    #[serde(default)]
    pub brokers: BTreeMap<String, BrokerConfig>,
    /// The destinations that the application may send to, by name.
    #[serde(default, deserialize_with = "deserialize_destinations")]
    pub send: BTreeMap<String, SendConfig>,
    /// The destinations that the application may send requests to, by name.
    #[serde(default, deserialize_with = "deserialize_destinations")]
    pub request: BTreeMap<String, RequestConfig>,
    /// The sources that the application may receive from, by name.
    #[serde(default, deserialize_with = "deserialize_destinations")]
    pub receive: BTreeMap<String, ReceiveConfig>,
}

/// The sizes and timeouts of the session pool and the reply queue pool.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct PoolConfig {
    /// The number of sessions that stay open while idle.
    pub sessions_size: u32,
    /// The maximum number of pooled sessions.
    pub sessions_max: u32,
    /// The number of reply queues that stay open while idle.
    pub reply_queues_size: u32,
    /// The maximum number of reply queues.
    pub reply_queues_max: u32,
    /// The maximum number of concurrent requests that share one reply queue.
    pub requests_per_queue: u32,
    /// How long a resource above the pool's size may be idle before it is closed.
    pub idle_timeout_ms: u64,
    /// How long a request waits for a pooled resource.
    pub acquire_timeout_ms: u64,
    /// The maximum number of unconfirmed messages for each destination.
    pub publish_window: u32,
}

impl Default for PoolConfig {
    fn default() -> Self {
        Self {
            sessions_size: 2,
            sessions_max: 16,
            reply_queues_size: 4,
            reply_queues_max: 256,
            requests_per_queue: 1,
            idle_timeout_ms: 30_000,
            acquire_timeout_ms: 5_000,
            publish_window: 256,
        }
    }
}
