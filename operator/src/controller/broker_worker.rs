//! Schedules the work on one Broker: batches of changed resources, full resyncs, and backoff.
//!
//! A worker has at most one batch running and backs off as a whole, so a broker that is down or slow delays
//! no other. It provisions nothing until the broker has reported its identity, because the identity decides
//! which resource owns a name. It performs no I/O and reads no clock.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};
use queueside_crds::error::ResourceError;
use queueside_crds::key::{Kind, ObjectKey};
use queueside_crds::model::ManagementConfig;
use queueside_crds::spec::BrokerSpec;
use tokio::time::Instant;
use tokio_util::sync::{CancellationToken, DropGuard};

use crate::provision::Provisioner;

/// The most changed resources in one batch, so that a long backlog shows progress.
const MAX_BATCH_SIZE: usize = 250;
const MAX_BACKOFF: Duration = Duration::from_secs(15);
/// Jitter adds up to 100%, so the delays are at most 0.5 s at first and at most `MAX_BACKOFF` in the end.
const BACKOFF: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(Duration::from_millis(250))
    .with_max_delay(Duration::from_millis(7_500))
    .with_jitter()
    .without_max_times();

/// A client of a management API, with the settings that it was created from.
struct Connection {
    management: ManagementConfig,
    provisioner: Arc<dyn Provisioner>,
}

#[derive(Debug, Default)]
enum BrokerState {
    /// The next batch only asks for the broker's identity.
    #[default]
    Identifying,
    Ready {
        next_resync: Instant,
    },
    /// The last batch failed. After `until` the broker is identified again.
    BackingOff {
        until: Instant,
    },
}

/// The purpose of a batch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BatchKind {
    /// Reads the broker's identity and version, and provisions nothing.
    Identify,
    /// Provisions resources that have changed.
    Changes,
    /// Provisions every resource, and lists the broker's queues and users.
    FullResync,
}

/// One run of the broker's adapter.
pub struct Batch {
    pub kind: BatchKind,
    pub keys: Vec<ObjectKey>,
    pub provisioner: Arc<dyn Provisioner>,
    /// Cancelled if the worker is reconfigured or dropped. The result must then be discarded.
    pub cancellation: CancellationToken,
}

/// The scheduling state of one Broker.
#[derive(Default)]
pub struct BrokerWorker {
    /// The last one that could be created. It outlives the Broker and its Secret, for cleanup.
    connection: Option<Connection>,
    /// Why the current spec and Secrets give no connection.
    config_error: Option<ResourceError>,
    /// Why the last batches failed.
    outage: Option<ResourceError>,
    state: BrokerState,
    /// Present from a failed batch until resources are provisioned again.
    backoff: Option<ExponentialBackoff>,
    running_batch: Option<DropGuard>,
    /// Every resource that may have objects on this broker.
    resource_keys: BTreeSet<ObjectKey>,
    pending_keys: BTreeSet<ObjectKey>,
    identity: Option<String>,
    version: Option<String>,
    /// This installation's users that the last full resync found.
    orphan_users: Vec<String>,
}

impl BrokerWorker {
    /// Applies the Broker's current `management` settings; `spec` is absent if the Broker is deleted. New
    /// settings end the backoff and cancel the running batch.
    pub fn configure(
        &mut self,
        spec: Option<&BrokerSpec>,
        management: Result<ManagementConfig, ResourceError>,
        connect: impl FnOnce(&ManagementConfig) -> Result<Arc<dyn Provisioner>, ResourceError>,
    ) {
        // A broker that the resource no longer points to must not be configured any more.
        if let Some((spec, connection)) = spec.zip(self.connection.as_ref())
            && !connection.management.has_same_target(spec)
        {
            self.replace_connection(None);
        }
        let result = management.and_then(|management| {
            if self
                .connection
                .as_ref()
                .is_none_or(|connection| connection.management != management)
            {
                let provisioner = connect(&management)?;
                self.replace_connection(Some(Connection {
                    management,
                    provisioner,
                }));
            }
            Ok(())
        });
        self.config_error = result.err();
    }

    fn replace_connection(&mut self, connection: Option<Connection>) {
        let resource_keys = std::mem::take(&mut self.resource_keys);
        *self = Self {
            connection,
            pending_keys: resource_keys.clone(),
            resource_keys,
            ..Self::default()
        };
    }

    /// Returns true if the worker can still reach its broker for some resource.
    pub fn has_work(&self) -> bool {
        self.connection.is_some() && !self.resource_keys.is_empty()
    }

    /// Adds `key` to the next batch. Returns the error that will keep the batch from running soon, if any.
    pub fn enqueue(&mut self, key: &ObjectKey) -> Option<&ResourceError> {
        self.resource_keys.insert(key.clone());
        self.pending_keys.insert(key.clone());
        self.outage
            .as_ref()
            .or(self.config_error.as_ref().filter(|_| self.connection.is_none()))
    }

    /// Returns the next batch, if one is due. Resources for which `is_in_use` is false are forgotten.
    pub fn poll_batch(&mut self, now: Instant, is_in_use: impl Fn(&ObjectKey) -> bool) -> Option<Batch> {
        let provisioner = self
            .connection
            .as_ref()
            .filter(|_| self.running_batch.is_none())?
            .provisioner
            .clone();
        let kind = match self.state {
            BrokerState::BackingOff { until } if now < until => return None,
            BrokerState::Identifying | BrokerState::BackingOff { .. } => BatchKind::Identify,
            BrokerState::Ready { next_resync } if next_resync <= now => BatchKind::FullResync,
            BrokerState::Ready { .. } if self.pending_keys.is_empty() => return None,
            BrokerState::Ready { .. } => BatchKind::Changes,
        };
        if kind != BatchKind::Changes {
            self.resource_keys.retain(is_in_use);
        }
        let mut keys = Vec::new();
        if kind != BatchKind::Identify {
            keys.extend(std::iter::from_fn(|| self.pending_keys.pop_first()).take(MAX_BATCH_SIZE));
        }
        if kind == BatchKind::FullResync {
            keys = self
                .resource_keys
                .difference(&self.pending_keys)
                .cloned()
                .collect();
        }
        let cancellation = CancellationToken::new();
        self.running_batch = Some(cancellation.clone().drop_guard());
        Some(Batch {
            kind,
            keys,
            provisioner,
            cancellation,
        })
    }

    /// Returns when [`Self::poll_batch`] will next return a batch, unless more keys are enqueued.
    pub fn next_deadline(&self) -> Option<Instant> {
        match self.state {
            _ if self.connection.is_none() || self.running_batch.is_some() => None,
            BrokerState::Identifying => None,
            BrokerState::Ready { next_resync } => Some(next_resync),
            BrokerState::BackingOff { until } => Some(until),
        }
    }

    /// Records that the running batch of `kind` has reached the broker, which reports `version`.
    pub fn record_success(
        &mut self,
        kind: BatchKind,
        version: &str,
        now: Instant,
        resync_interval: Duration,
    ) {
        self.running_batch = None;
        self.outage = None;
        self.version = Some(version.to_owned());
        let has_resources = self.resource_keys.iter().any(|key| key.kind != Kind::Broker);
        match kind {
            // After an outage the broker may have lost objects, and the failed batch must be repeated.
            BatchKind::Identify if self.backoff.is_some() => {
                self.state = BrokerState::Ready { next_resync: now }
            }
            BatchKind::Identify => {
                self.state = BrokerState::Ready {
                    next_resync: now + resync_interval,
                }
            }
            BatchKind::FullResync => {
                if let BrokerState::Ready { next_resync } = &mut self.state {
                    *next_resync = now + resync_interval;
                }
            }
            BatchKind::Changes => {}
        }
        // A broker that can be identified but fails every other batch must keep backing off.
        if kind != BatchKind::Identify || !has_resources {
            self.backoff = None;
        }
    }

    /// Records that the running batch failed after `duration`. Returns true if `error` is to be reported:
    /// it is new, and not a first quick failure such as one dropped connection.
    pub fn record_failure(&mut self, error: &ResourceError, duration: Duration, now: Instant) -> bool {
        self.running_batch = None;
        let is_transient = self.backoff.is_none() && duration < MAX_BACKOFF;
        let delay = self
            .backoff
            .get_or_insert_with(|| BACKOFF.build())
            .next()
            .unwrap_or(MAX_BACKOFF);
        self.state = BrokerState::BackingOff { until: now + delay };
        if is_transient || self.outage.as_ref() == Some(error) {
            return false;
        }
        self.outage = Some(error.clone());
        true
    }

    /// Records the broker's identity. Returns the previous one if it differs.
    pub fn replace_identity(&mut self, identity: &str) -> Option<String> {
        self.identity
            .replace(identity.to_owned())
            .filter(|previous| previous != identity)
    }

    /// Stops provisioning until the broker has reported its identity again.
    pub fn require_identification(&mut self) {
        if matches!(self.state, BrokerState::Ready { .. }) {
            self.state = BrokerState::Identifying;
        }
    }

    /// Returns why the Broker is not Ready, if that is known here.
    pub fn get_error(&self) -> Option<&ResourceError> {
        self.config_error.as_ref().or(self.outage.as_ref())
    }

    pub fn version(&self) -> Option<&str> {
        self.version.as_deref()
    }

    pub fn resource_keys(&self) -> &BTreeSet<ObjectKey> {
        &self.resource_keys
    }

    pub fn orphan_users(&self) -> &[String] {
        &self.orphan_users
    }

    pub fn set_orphan_users(&mut self, users: Vec<String>) {
        self.orphan_users = users;
    }
}

#[cfg(test)]
mod tests;
