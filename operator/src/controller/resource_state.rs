//! What the controller knows about one resource, apart from its spec in the catalog.
//!
//! A *revision* is one attempt to provision the resource. It starts whenever the resource or something that
//! it depends on changes, and is complete when each of its brokers has returned a result. A result for an
//! earlier revision is discarded.

use std::sync::Arc;

use k8s_openapi::jiff::Timestamp;
use queueside_crds::error::ResourceError;
use queueside_crds::key::ObjectKey;
use queueside_crds::names::{self, SubscriptionId};
use queueside_crds::resolve::{EntryCheck, ResolvedEndpoint};
use queueside_crds::status::Status;

use super::config_secret::SecretDigest;
use super::rotation::CredentialRotation;
use super::watch::Metadata;

/// Holds a resource until what it has on its brokers is removed.
pub const FINALIZER: &str = "queueside.dev/cleanup";

/// The result of provisioning one resource on one broker.
#[derive(Clone, Debug, Default)]
pub struct BrokerResult {
    /// Shared, because an outage gives every resource of the broker the same error.
    pub error: Option<Arc<ResourceError>>,
    /// The checks of an Endpoint's entries. Absent if the broker has not checked them.
    pub entry_checks: Option<Box<[EntryCheck]>>,
    /// Whether the batch removed the Queue or Topic from the broker.
    pub is_removal: bool,
}

impl From<ResourceError> for BrokerResult {
    fn from(error: ResourceError) -> Self {
        Self {
            error: Some(Arc::new(error)),
            ..Self::default()
        }
    }
}

/// How far the current revision has come.
#[derive(Debug, Default)]
pub enum Progress {
    /// It is queued, or waits for a Secret.
    #[default]
    NotStarted,
    /// Each of the resource's Brokers, with its result once that is known.
    Started(Vec<(ObjectKey, Option<BrokerResult>)>),
}

/// Where a resource is between creation and deletion.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Lifecycle {
    #[default]
    Active,
    /// It has a deletion timestamp, and may still have objects to remove from its brokers.
    Deleting { since: Timestamp },
    /// Nothing more is done for it, and its finalizer can be removed.
    Finalized,
}

/// When the brokers last matched the resource. A change that they need after that is drift.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum LastSync {
    #[default]
    Never,
    /// Before this process started, or before the broker was replaced.
    Earlier,
    Revision(u64),
}

/// A failed write of an Endpoint's Secret.
#[derive(Debug)]
pub struct SecretFailure {
    pub error: ResourceError,
    pub retry_at: Timestamp,
}

/// The state of one resource. Only the store modifies it.
#[derive(Debug, Default)]
pub struct ResourceState {
    pub metadata: Metadata,
    pub lifecycle: Lifecycle,
    /// Why the spec cannot be read. The last readable spec stays in the catalog.
    pub spec_error: Option<ResourceError>,
    /// Read from the API server once; after that this copy is authoritative.
    pub status: Status,
    pub revision: u64,
    pub progress: Progress,
    pub last_sync: LastSync,
    /// The changes that brokers needed although the resource was in sync, until they are reported.
    pub drift_notes: Vec<String>,
    /// Whether the current error of a broker has had its one immediate retry.
    pub has_retried_error: bool,
    /// Whether the subscriptions that a Topic's annotation names have been deleted.
    pub is_action_done: bool,
    /// The number of waiting messages in each of a Topic's subscriptions.
    pub subscription_backlogs: Box<[(SubscriptionId, u64)]>,
    /// An Endpoint's resolution, cached from the start of a revision or batch until its status is computed.
    pub resolution: Option<Arc<ResolvedEndpoint>>,
    /// An Endpoint's passwords, from its first revision on.
    pub rotation: Option<Box<CredentialRotation>>,
    /// The digest of the last Secret that the controller has asked to write.
    pub submitted_secret_digest: Option<Box<SecretDigest>>,
    pub secret_failure: Option<Box<SecretFailure>>,
}

impl ResourceState {
    /// Returns the state of a resource that is seen for the first time.
    pub fn new(status: Status) -> Self {
        let mut state = Self {
            status,
            ..Self::default()
        };
        if state.is_ready() {
            state.last_sync = LastSync::Earlier;
        }
        state
    }

    /// Returns true if the Ready condition is True.
    pub fn is_ready(&self) -> bool {
        self.status
            .conditions
            .first()
            .is_some_and(|condition| condition.status == "True")
    }

    /// Returns true if the resource has a deletion timestamp.
    pub fn is_deleting(&self) -> bool {
        self.lifecycle != Lifecycle::Active
    }

    /// Returns true if the resource has [`FINALIZER`].
    pub fn has_finalizer(&self) -> bool {
        self.metadata
            .finalizers
            .iter()
            .any(|finalizer| finalizer == FINALIZER)
    }

    /// Returns true if the brokers matched the resource as it is now.
    pub fn is_in_sync(&self) -> bool {
        self.status.observed_generation == Some(self.metadata.generation)
            && !self.is_deleting()
            && [LastSync::Earlier, LastSync::Revision(self.revision)].contains(&self.last_sync)
    }

    /// Lists the Brokers of the current revision, each with its result if that is known.
    pub fn list_results(&self) -> &[(ObjectKey, Option<BrokerResult>)] {
        match &self.progress {
            Progress::NotStarted => &[],
            Progress::Started(results) => results,
        }
    }

    /// Returns true if `broker` is one of the Brokers of the current revision.
    pub fn uses_broker(&self, broker: &ObjectKey) -> bool {
        self.list_results().iter().any(|(key, _)| key == broker)
    }

    /// Returns true if the current revision has started and every broker has returned a result.
    pub fn has_all_results(&self) -> bool {
        matches!(&self.progress, Progress::Started(results) if results.iter().all(|(_, result)| result.is_some()))
    }

    /// Lists the errors that brokers have returned in the current revision, each with its Broker.
    pub fn list_broker_errors(&self) -> impl Iterator<Item = (&ObjectKey, &ResourceError)> {
        self.list_results()
            .iter()
            .filter_map(|(broker, result)| Some((broker, result.as_ref()?.error.as_deref()?)))
    }

    /// Returns the first of [`Self::list_broker_errors`].
    pub fn get_broker_error(&self) -> Option<&ResourceError> {
        self.list_broker_errors().next().map(|(_, error)| error)
    }

    /// Returns true if the resource has brokers, and all have provisioned the current revision.
    pub fn is_provisioned(&self) -> bool {
        !self.list_results().is_empty() && self.has_all_results() && self.get_broker_error().is_none()
    }

    /// Returns the names of the objects that the resource `key` has on its brokers, separated by commas.
    pub fn format_broker_objects(&self, key: &ObjectKey, installation: &str) -> String {
        let mut object_names = Vec::from_iter(self.status.name.clone());
        object_names.extend(
            self.status
                .subscriptions
                .iter()
                .map(|subscription| subscription.queue.clone()),
        );
        for broker in self.status.list_broker_keys() {
            object_names.extend(names::derive_user_names(installation, key, &broker));
        }
        object_names.join(", ")
    }
}
