//! Provisions brokers through their management APIs, with one [`Adapter`] for each broker type.
//!
//! A run has three phases: observe the broker, compute a [`Plan`], and apply its steps. Planning has no I/O
//! and no clock, so a dry run prints exactly the steps that a real run would apply. An adapter never imports
//! another.

mod artemis;
pub mod bindings;
mod classic;
pub mod desired;
mod executor;
pub mod http_client;
mod import;
mod jolokia;
pub mod plan;
mod rabbitmq;
#[cfg(test)]
mod strategies;
mod throttle;

use std::collections::HashMap;
use std::sync::Arc;

use queueside_crds::error::ResourceError;
use queueside_crds::key::ObjectKey;
use queueside_crds::model::{EntryAccess, ManagementConfig};
use queueside_crds::spec::BrokerType;

use self::desired::{DesiredEndpoint, DesiredState};
pub use self::executor::{Mode, ProvisionReport, Provisioner};
use self::http_client::ManagementClient;
pub use self::import::{ImportListing, ImportableBinding, ImportableDestination};
use self::plan::Plan;

/// Provisions one type of broker.
///
/// An error with the reason `BrokerUnreachable` makes the whole broker back off. Any other error from `apply`
/// affects only the resource that owns the step.
pub trait Adapter: Send + Sync + 'static {
    /// The state that `observe` read. If each node stores its own configuration, it covers every active node.
    type Observed: Send + Sync;
    /// One write to the broker, with its node if that matters.
    type Action: Send + Sync;

    /// Reads the state that `plan` needs. The number of requests does not grow with the size of `desired`.
    fn observe(
        &self,
        desired: &DesiredState,
    ) -> impl Future<Output = Result<(Self::Observed, Inventory), ResourceError>> + Send;

    /// Decides whether `entry` keeps the promises under the broker's effective configuration. Pure.
    ///
    /// It may override `entry.dead_letter`, and add the permissions that the override needs. It does so
    /// for an entry that it refuses too, because one that is already active stays in use.
    fn check_entry(
        desired: &DesiredState,
        observed: &Self::Observed,
        endpoint: &DesiredEndpoint,
        entry: &mut EntryAccess,
    ) -> Result<(), ResourceError> {
        let _ = (desired, observed, endpoint, entry);
        Ok(())
    }

    /// Computes the steps from `observed` to `desired`. Pure. After they are applied, the next plan is empty.
    fn plan(desired: &DesiredState, observed: &Self::Observed) -> Plan<Self::Action>;

    /// Performs one step of a plan.
    fn apply(&self, action: &Self::Action) -> impl Future<Output = Result<(), ResourceError>> + Send;

    /// Returns a record of `actions`, which are about to run, if one of them cannot be completed by repeating it.
    fn build_intent_record(_actions: &[&Self::Action]) -> Option<IntentRecord<Self::Action>> {
        None
    }

    /// Repairs the writes whose [`IntentRecord`] is still in `observed`. Returns whether `observed` is outdated.
    fn repair_interrupted_writes(
        &self,
        _observed: &Self::Observed,
    ) -> impl Future<Output = Result<bool, ResourceError>> + Send {
        async { Ok(false) }
    }

    /// Lists the broker's objects: each queue and topic that a resource could adopt, with the settings and bindings
    /// for which its plan is empty, and every other object with the reason.
    fn list_importable(&self) -> impl Future<Output = Result<ImportListing, ResourceError>> + Send;
}

/// An object that exists on the broker while the steps of one stage run, and remains if they are interrupted.
pub struct IntentRecord<Action> {
    /// Runs before the steps.
    pub create: Action,
    /// Runs once the broker has responded to every step.
    pub delete: Action,
}

/// The broker-independent part of an observation.
#[derive(Clone, Debug, Default)]
pub struct Inventory {
    /// An id that is the same for every URL of the broker, and differs between virtual hosts. Empty if the
    /// broker does not report one; no object that contains messages is then deleted.
    pub identity: String,
    /// The version that the broker reports.
    pub version: String,
    /// On a full resync, every queue by its full name, including subscriptions and dead-letter queues.
    pub queues: HashMap<String, QueueStats>,
    /// On a full resync, the name of every user.
    pub users: Vec<String>,
}

impl Inventory {
    /// Adds one node's counts to the totals of `queue`.
    fn add_queue_stats(&mut self, queue: &str, node_stats: QueueStats) {
        self.queues
            .entry(queue.to_owned())
            .and_modify(|stats| *stats = *stats + node_stats)
            .or_insert(node_stats);
    }
}

/// The counts of one queue. A count that the broker does not report is absent, never 0.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct QueueStats {
    /// Waiting messages, without those that a consumer holds.
    pub messages: Option<u64>,
    /// Attached consumers.
    pub consumers: Option<u64>,
}

impl QueueStats {
    /// The counts of a queue that is known to be empty and unused.
    pub const ZERO: Self = Self {
        messages: Some(0),
        consumers: Some(0),
    };
}

/// A sum is unknown if either of its terms is.
impl std::ops::Add for QueueStats {
    type Output = Self;

    fn add(self, addend: Self) -> Self {
        let add_counts = |left: Option<u64>, right: Option<u64>| Some(left?.saturating_add(right?));
        Self {
            messages: add_counts(self.messages, addend.messages),
            consumers: add_counts(self.consumers, addend.consumers),
        }
    }
}

/// Creates the provisioner for `broker`. Sends no request.
pub fn connect(broker: &ObjectKey, config: &ManagementConfig) -> Result<Arc<dyn Provisioner>, ResourceError> {
    let client = ManagementClient::new(broker.to_namespaced_name(), config)?;
    match config.broker_type {
        BrokerType::RabbitMQ => Ok(Arc::new(rabbitmq::RabbitMq::new(client, broker, config))),
        BrokerType::Artemis => Ok(Arc::new(artemis::Artemis::new(client, config))),
        BrokerType::ActiveMQClassic => Ok(Arc::new(classic::Classic::new(client, config))),
        BrokerType::Amqp => Err(ResourceError::unsupported(
            "provisioning",
            config.broker_type,
            "this type has no management API",
        )),
    }
}
