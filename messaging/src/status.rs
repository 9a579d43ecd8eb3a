//! Snapshots of a client's state, for status APIs, readiness probes and gauges.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;

use queueside_config::PoolConfig;

use crate::broker::{BrokerClient, ReplyQueueStats, SessionStats};
use crate::listener::ListenerStatus;
use crate::metrics::Gauges;
use crate::registry::DestinationRegistry;

/// The state of a client's brokers and listeners.
#[derive(Clone, Debug)]
pub struct ClientStatus {
    /// The brokers by name.
    pub brokers: BTreeMap<String, BrokerStatus>,
    /// The push listeners, ordered by name.
    pub listeners: Vec<ListenerStatus>,
}

/// The state of one broker's connections and pools.
#[derive(Clone, Debug)]
pub struct BrokerStatus {
    /// The broker's type, such as `RabbitMQ`.
    pub type_name: String,
    /// Whether the primary connection is open.
    pub is_connected: bool,
    /// The number of open shared connections.
    pub connection_count: usize,
    /// The pool settings in effect.
    pub pool_config: PoolConfig,
    /// The usage of the session pool.
    pub sessions: SessionStats,
    /// The usage of the reply queue pool.
    pub reply_queues: ReplyQueueStats,
}

impl ClientStatus {
    pub(crate) fn from_registry(registry: &DestinationRegistry) -> Self {
        Self {
            brokers: registry
                .brokers()
                .map(|broker| (broker.name.clone(), BrokerStatus::from_broker(broker)))
                .collect(),
            listeners: registry
                .listeners()
                .map(|(_, listener)| listener.get_status())
                .collect(),
        }
    }
}

impl BrokerStatus {
    pub(crate) fn from_broker(broker: &BrokerClient) -> Self {
        Self {
            type_name: broker.config.type_name.clone(),
            is_connected: broker.connections.is_connected(),
            connection_count: broker.connections.count_connections(),
            pool_config: broker.settings.get_config(),
            sessions: broker.sessions.get_stats(),
            reply_queues: broker.reply_queues.get_stats(),
        }
    }
}

/// Sets `gauges` from the current state of every broker and destination in `registry`.
pub fn collect_gauges(registry: &DestinationRegistry, gauges: &Gauges) {
    for broker in registry.brokers() {
        let name = broker.name.as_str();
        gauges.connected.add(&[name], broker.connections.is_connected());
        broker.sessions.collect_gauges(name, gauges);
        let reply_queues = broker.reply_queues.get_stats();
        gauges.reply_queues.add(&[name, "idle"], reply_queues.idle_count);
        gauges.reply_queues.add(&[name, "busy"], reply_queues.busy_count);
    }
    for publisher in registry.publishers() {
        gauges
            .in_flight
            .add(&[publisher.name()], publisher.count_unconfirmed());
    }
    for consumer in registry.consumers() {
        let source = consumer.source();
        gauges
            .leases
            .add(&[&source.name], source.leased_count.load(Relaxed));
    }
    for (name, listener) in registry.listeners() {
        let stats = listener.get_stats();
        gauges.concurrency.add(&[name], stats.concurrency);
        gauges.paused.add(&[name], stats.pause.is_some());
    }
}
