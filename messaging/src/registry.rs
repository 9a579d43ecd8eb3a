//! Maps destination names to the publishers, requesters and consumers built from one `SidecarConfig`.
//!
//! A [`DestinationRegistry`] is immutable. A config reload builds a new one, which reuses every broker and
//! destination whose config is unchanged, with its open links. A destination that this build cannot serve
//! stays listed with an error, and does not affect the others.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::sync::Arc;

use anyhow::{Context as _, ensure};
use parking_lot::Mutex;
use queueside_config::{
    CONFIG_VERSION, Destination, PoolConfig, PushUrl, ReceiveConfig, RequestConfig, SendConfig, SidecarConfig,
};

use crate::broker::{BrokerClient, BrokerFactory};
use crate::codec::AddressMap;
use crate::consumer::{Consumer, SessionMode, Source};
use crate::error::{Error, ErrorKind};
use crate::limits;
use crate::listener::{Listener, ListenerFactory};
use crate::producer::{Publisher, Requester};

/// The values of a destination's `needs` that this build implements.
const SUPPORTED_FEATURES: &[&str] = &[
    "push",
    "transacted-push",
    "push-json",
    "push-headers",
    "unordered-retry",
    "lease",
    "bindings",
    "selector",
    "no-local",
    "subject-in-address",
    "dead-letter-forward",
    "dead-letter-annotate",
];

/// Destinations by name, each either active or refused with an error.
type Entries<T> = BTreeMap<String, Result<T, Error>>;
pub type BrokerMap = BTreeMap<String, Arc<BrokerClient>>;

/// Holds the registry of the config in effect.
#[derive(Default)]
pub struct ActiveRegistry(Mutex<Arc<DestinationRegistry>>);

impl ActiveRegistry {
    pub fn load(&self) -> Arc<DestinationRegistry> {
        self.0.lock().clone()
    }

    /// Activates `registry`, and returns the previous one.
    pub fn swap(&self, registry: DestinationRegistry) -> Arc<DestinationRegistry> {
        std::mem::replace(&mut *self.0.lock(), Arc::new(registry))
    }
}

#[derive(Default)]
pub struct DestinationRegistry {
    brokers: BrokerMap,
    publishers: Entries<Arc<Publisher>>,
    requesters: Entries<Arc<Requester>>,
    sources: Entries<SourceEntry>,
}

/// One entry of the Endpoint's `receive`.
#[derive(Clone)]
pub struct SourceEntry {
    pub consumer: Arc<Consumer>,
    /// Set if the source is pushed. It then cannot be pulled.
    pub listener: Option<Arc<Listener>>,
}

impl DestinationRegistry {
    /// Validates `config` and returns its brokers: this registry's own where unchanged, and otherwise new ones
    /// that connect in the background. Nothing in use is modified, so an error leaves this registry working.
    pub fn prepare_brokers(
        &self,
        config: &SidecarConfig,
        factory: &BrokerFactory,
    ) -> anyhow::Result<BrokerMap> {
        validate_config(config)?;
        let mut brokers = BrokerMap::new();
        for (name, broker_config) in &config.brokers {
            let broker = match self.brokers.get(name) {
                Some(existing)
                    if existing.config == *broker_config && existing.endpoint == config.endpoint =>
                {
                    existing.clone()
                }
                _ => factory
                    .start_broker(name, broker_config, &config.endpoint, config.pool)
                    .with_context(|| format!("broker {name:?}"))?,
            };
            brokers.insert(name.clone(), broker);
        }
        Ok(brokers)
    }

    /// Returns true if one of `brokers` is not connected and would replace a broker that is.
    pub fn is_replacement_connecting(&self, brokers: &BrokerMap) -> bool {
        brokers.iter().any(|(name, replacement)| {
            let existing = self.brokers.get(name);
            existing.is_some_and(|existing| existing.connections.is_connected())
                && !replacement.connections.is_connected()
        })
    }

    /// Builds the registry for `config`, and closes the consumers that it does not reuse.
    pub fn rebuild(&self, config: &SidecarConfig, brokers: BrokerMap, listeners: &ListenerFactory) -> Self {
        for (name, broker) in &brokers {
            let requests = config.request.values();
            let request_destination_count = requests
                .filter(|request| request.send.destination.broker == *name)
                .count();
            broker.codec.set_addresses(build_address_map(name, config));
            broker
                .codec
                .set_source_addresses(collect_source_addresses(name, config));
            broker
                .reply_queues
                .set_destination_count(request_destination_count);
            broker.resize_pools(config.pool);
        }

        let mut rebuilt = Self::default();
        for (name, send) in &config.send {
            let entry = resolve_broker(name, &send.destination, &brokers)
                .map(|broker| self.build_publisher(name, broker, send, &config.pool));
            rebuilt.publishers.insert(name.clone(), entry);
        }
        for (name, request) in &config.request {
            let entry = resolve_broker(name, &request.send.destination, &brokers)
                .map(|broker| self.build_requester(name, broker, request, &config.pool));
            rebuilt.requesters.insert(name.clone(), entry);
        }
        for (name, receive) in &config.receive {
            let entry = resolve_broker(name, &receive.destination, &brokers)
                .and_then(|broker| self.build_source(name, broker, receive, listeners));
            rebuilt.sources.insert(name.clone(), entry);
        }
        rebuilt.brokers = brokers;

        for consumer in self.consumers() {
            let is_reused = get_active_entry(&rebuilt.sources, &consumer.source().name)
                .is_some_and(|entry| Arc::ptr_eq(&entry.consumer, consumer));
            if !is_reused {
                consumer.close();
            }
        }
        rebuilt
    }

    fn build_publisher(
        &self,
        name: &str,
        broker: &Arc<BrokerClient>,
        config: &SendConfig,
        pool: &PoolConfig,
    ) -> Arc<Publisher> {
        match get_active_entry(&self.publishers, name) {
            Some(existing) if existing.is_reusable_for(broker, config, pool) => existing.clone(),
            _ => Arc::new(Publisher::new(name, broker, config.clone())),
        }
    }

    fn build_requester(
        &self,
        name: &str,
        broker: &Arc<BrokerClient>,
        config: &RequestConfig,
        pool: &PoolConfig,
    ) -> Arc<Requester> {
        match get_active_entry(&self.requesters, name) {
            Some(existing) if existing.is_reusable_for(broker, config, pool) => existing.clone(),
            _ => Arc::new(Requester::new(name, broker, config.clone())),
        }
    }

    fn build_source(
        &self,
        name: &str,
        broker: &Arc<BrokerClient>,
        config: &ReceiveConfig,
        listeners: &ListenerFactory,
    ) -> Result<SourceEntry, Error> {
        let existing = get_active_entry(&self.sources, name);
        if let Some(existing) = existing {
            let source = existing.consumer.source();
            if source.config == *config && Arc::ptr_eq(&source.broker, broker) {
                return Ok(existing.clone());
            }
        }
        let previous_consumer = existing.map(|existing| &*existing.consumer);
        let previous_source = previous_consumer.map(|consumer| &**consumer.source());
        let source = Source::new(name, broker, config.clone(), previous_source);
        let consumer = Arc::new(Consumer::start(
            &source,
            SessionMode::Dedicated,
            previous_consumer,
        ));
        let predecessor = existing.and_then(|existing| existing.listener.as_deref());
        let listener = config
            .push
            .as_ref()
            .map(|push| {
                listeners
                    .start_listener(&consumer, push, predecessor)
                    .map(Arc::new)
            })
            .transpose()
            .map_err(|error| {
                Error::new(
                    ErrorKind::Unsupported,
                    format!("{name:?} cannot be pushed: {error}"),
                )
            })?;
        Ok(SourceEntry { consumer, listener })
    }

    pub fn get_publisher(&self, name: &str) -> Result<&Arc<Publisher>, Error> {
        self.get_destination(&self.publishers, name, "send")
    }

    pub fn get_requester(&self, name: &str) -> Result<&Arc<Requester>, Error> {
        self.get_destination(&self.requesters, name, "request")
    }

    pub fn get_source(&self, name: &str) -> Result<&SourceEntry, Error> {
        self.get_destination(&self.sources, name, "receive")
    }

    pub fn get_listener(&self, name: &str) -> Result<&Listener, Error> {
        get_active_entry(&self.sources, name)
            .and_then(|entry| entry.listener.as_deref())
            .ok_or_else(|| unknown_name_error("push listener", name, self.listeners().map(|(name, _)| name)))
    }

    pub fn get_broker(&self, name: &str) -> Result<&Arc<BrokerClient>, Error> {
        get_broker(&self.brokers, name)
    }

    pub fn brokers(&self) -> impl Iterator<Item = &Arc<BrokerClient>> {
        self.brokers.values()
    }

    /// Iterates over the publishers of all `send` and `request` entries.
    pub fn publishers(&self) -> impl Iterator<Item = &Publisher> {
        let requesters = self.requesters.values().flatten();
        let publishers = self.publishers.values().flatten();
        publishers
            .map(Arc::as_ref)
            .chain(requesters.map(|requester| requester.publisher()))
    }

    pub fn consumers(&self) -> impl Iterator<Item = &Arc<Consumer>> {
        self.sources.values().flatten().map(|entry| &entry.consumer)
    }

    pub fn listeners(&self) -> impl Iterator<Item = (&String, &Listener)> {
        self.sources
            .iter()
            .filter_map(|(name, entry)| Some((name, entry.as_ref().ok()?.listener.as_deref()?)))
    }

    /// Looks up `name` in `entries`, which holds the Endpoint's list `section`.
    fn get_destination<'a, T>(
        &self,
        entries: &'a Entries<T>,
        name: &str,
        section: &str,
    ) -> Result<&'a T, Error> {
        if let Some(entry) = entries.get(name) {
            return entry.as_ref().map_err(Error::clone);
        }
        let known_names: BTreeSet<&String> = self
            .publishers
            .keys()
            .chain(self.requesters.keys())
            .chain(self.sources.keys())
            .collect();
        if known_names.iter().any(|known_name| *known_name == name) {
            return Err(Error::new(
                ErrorKind::NotGranted,
                format!("the Endpoint lists {name:?}, but not under `{section}`"),
            ));
        }
        Err(unknown_name_error("destination", name, known_names.into_iter()))
    }
}

fn get_active_entry<'a, T>(entries: &'a Entries<T>, name: &str) -> Option<&'a T> {
    entries.get(name)?.as_ref().ok()
}

fn get_broker<'a>(brokers: &'a BrokerMap, name: &str) -> Result<&'a Arc<BrokerClient>, Error> {
    brokers
        .get(name)
        .ok_or_else(|| unknown_name_error("broker", name, brokers.keys()))
}

fn unknown_name_error<'a>(kind: &str, name: &str, known_names: impl Iterator<Item = &'a String>) -> Error {
    let known_names: Vec<String> = known_names.cloned().collect();
    let name_list = if known_names.is_empty() {
        "none".to_owned()
    } else {
        known_names.join(", ")
    };
    let detail = format!("the Endpoint has no {kind} {name:?}; it has: {name_list}");
    Error {
        known_names: Some(known_names),
        ..Error::new(ErrorKind::UnknownName, detail)
    }
}

/// Returns the broker of `destination`, or an error if it needs a feature that this build lacks.
fn resolve_broker<'a>(
    name: &str,
    destination: &Destination,
    brokers: &'a BrokerMap,
) -> Result<&'a Arc<BrokerClient>, Error> {
    let unsupported_feature = destination
        .required_features
        .iter()
        .find(|feature| !SUPPORTED_FEATURES.contains(&feature.as_str()));
    if let Some(feature) = unsupported_feature {
        tracing::warn!(destination = name, feature, "destination refused");
        let detail = format!(
            "{name:?} needs the feature {feature:?}, which this sidecar lacks; restart the pod to get a newer one"
        );
        return Err(Error::new(ErrorKind::Unsupported, detail));
    }
    get_broker(brokers, &destination.broker)
}

/// Iterates over `request`, `send` and `receive`. For a name in several, the last entry defines its reply-to address.
fn iterate_destinations(config: &SidecarConfig) -> impl Iterator<Item = (&String, &Destination)> {
    let request = config
        .request
        .iter()
        .map(|(name, request)| (name, &request.send.destination));
    let send = config.send.iter().map(|(name, send)| (name, &send.destination));
    let receive = config
        .receive
        .iter()
        .map(|(name, receive)| (name, &receive.destination));
    request.chain(send).chain(receive)
}

fn build_address_map(broker_name: &str, config: &SidecarConfig) -> AddressMap {
    iterate_destinations(config)
        .filter(|(_, destination)| {
            destination.broker == broker_name && !destination.public_address.is_empty()
        })
        .map(|(name, destination)| {
            (
                name.clone(),
                (destination.public_address.clone(), destination.kind),
            )
        })
        .collect()
}

fn collect_source_addresses(broker_name: &str, config: &SidecarConfig) -> HashSet<String> {
    let sources = config.receive.values().map(|receive| &receive.destination);
    sources
        .filter(|source| source.broker == broker_name)
        .map(|source| source.public_address.clone())
        .collect()
}

fn validate_config(config: &SidecarConfig) -> anyhow::Result<()> {
    ensure!(
        config.version == CONFIG_VERSION,
        "the config has version {}, and this sidecar reads version {CONFIG_VERSION}",
        config.version
    );
    limits::validate_pool_config(&config.pool)?;
    for (name, destination) in iterate_destinations(config) {
        ensure!(
            config.brokers.contains_key(&destination.broker),
            "{name:?} is on the unknown broker {:?}",
            destination.broker
        );
    }
    for (name, receive) in &config.receive {
        let Some(push) = &receive.push else {
            continue;
        };
        for url in std::iter::once(&push.url).chain(&push.error_url) {
            url.parse::<PushUrl>()
                .with_context(|| format!("the push URL of {name:?}"))?;
        }
    }
    Ok(())
}
