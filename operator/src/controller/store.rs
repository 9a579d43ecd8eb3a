//! The controller's copy of the cluster: the catalog of specs, and a [`ResourceState`] for each resource.
//!
//! Every method that changes how a resource resolves ends that resource's current revision and returns its
//! key in an [`Invalidation`], so a result that was computed from older input is never recorded.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::jiff::Timestamp;
use queueside_crds::catalog::{Catalog, Entry};
use queueside_crds::error::{Reason, ResourceError};
use queueside_crds::key::{Kind, ObjectKey};
use queueside_crds::names::{self, SubscriptionId};
use queueside_crds::resolve::{ActiveEntries, ResolvedEndpoint, UserProvisioning};
use queueside_crds::resource::Spec;
use queueside_crds::status::Status;

use super::config_secret::{ObservedSecret, SecretDigest};
use super::resource_state::{BrokerResult, LastSync, Lifecycle, Progress, ResourceState, SecretFailure};
use super::rotation::CredentialRotation;
use super::subscription_policy::refresh_deletion_policies;
use super::watch::{Metadata, ObjectChange, ResourceSnapshot};

/// How long a deleted Broker stays in the catalog, for the resources that are deleted together with it.
pub const BROKER_CLEANUP_GRACE_PERIOD: Duration = Duration::from_secs(25);

/// The flags that reconciliation depends on.
#[derive(Debug, Default)]
pub struct Settings {
    /// Part of every user's name.
    pub installation: String,
    /// Empty if all namespaces are watched.
    pub watched_namespaces: Vec<String>,
    pub rotation_grace: Duration,
}

/// The work that a change to the store causes.
#[derive(Debug, Default)]
pub struct Invalidation {
    /// Resources that need a new revision.
    pub changed_keys: BTreeSet<ObjectKey>,
    /// A resource whose status, finalizer or Secret must be computed again, without asking its brokers.
    pub outdated_key: Option<ObjectKey>,
    /// Secrets that may have gained their first reference or lost their last.
    pub secret_keys: Vec<ObjectKey>,
    /// A deleted Broker for which to call [`ResourceStore::expire_broker`] after its grace period.
    pub expiring_broker: Option<ObjectKey>,
}

/// All resources that the controller knows.
#[derive(Default)]
pub struct ResourceStore {
    settings: Settings,
    catalog: Catalog,
    resources: BTreeMap<ObjectKey, Box<ResourceState>>,
    /// By Endpoint.
    config_secrets: HashMap<ObjectKey, ObservedSecret>,
    terminating_namespaces: HashSet<String>,
    /// Revisions are unique across resources, so that one that is created again takes no result of its predecessor.
    last_revision: u64,
}

impl ResourceStore {
    pub fn new(settings: Settings) -> Self {
        Self {
            settings,
            ..Self::default()
        }
    }

    pub fn settings(&self) -> &Settings {
        &self.settings
    }

    pub fn catalog(&self) -> &Catalog {
        &self.catalog
    }

    /// Returns the state of a resource that exists in the cluster.
    pub fn get_state(&self, key: &ObjectKey) -> Option<&ResourceState> {
        self.resources.get(key).map(Box::as_ref)
    }

    /// Lists all resources.
    pub fn list_states(&self) -> impl Iterator<Item = (&ObjectKey, &ResourceState)> {
        self.resources.iter().map(|(key, state)| (key, state.as_ref()))
    }

    /// Lists the Endpoints of one namespace, including those whose spec cannot be read.
    pub fn list_endpoints<'a>(
        &'a self,
        namespace: &'a str,
    ) -> impl Iterator<Item = (&'a ObjectKey, &'a ResourceState)> {
        self.resources
            .range(ObjectKey::new(Kind::Endpoint, namespace, "")..)
            .take_while(move |(key, _)| *key.namespace == *namespace)
            .map(|(key, state)| (key, state.as_ref()))
    }

    /// Returns the last known config Secret of an Endpoint.
    pub fn get_config_secret(&self, endpoint: &ObjectKey) -> Option<&ObservedSecret> {
        self.config_secrets.get(endpoint)
    }

    /// Returns true if the namespace is being deleted.
    pub fn is_terminating(&self, namespace: &str) -> bool {
        self.terminating_namespaces.contains(namespace)
    }

    /// Returns the resolution of an Endpoint, unless it is being deleted or has never had a readable spec.
    pub fn resolve_endpoint(&self, key: &ObjectKey) -> Option<Arc<ResolvedEndpoint>> {
        if let Some(resolution) = &self.get_state(key)?.resolution {
            return Some(resolution.clone());
        }
        let users = UserProvisioning::Managed(&self.settings.installation);
        self.catalog.resolve_endpoint(key, users).ok().map(Arc::new)
    }

    /// Records a change that a watch has reported.
    pub fn apply_change(&mut self, change: ObjectChange) -> Invalidation {
        let mut invalidation = Invalidation::default();
        match change {
            ObjectChange::Resource(key, Some(snapshot)) => {
                self.update_resource(&key, *snapshot, &mut invalidation)
            }
            ObjectChange::Resource(key, None) => self.remove_resource(&key, &mut invalidation),
            ObjectChange::Namespace(name, snapshot) => {
                self.terminating_namespaces.remove(&name);
                if snapshot.as_ref().is_some_and(|snapshot| snapshot.is_terminating) {
                    self.terminating_namespaces.insert(name.clone());
                }
                invalidation.changed_keys = self
                    .catalog
                    .put_labels(&name, snapshot.map(|snapshot| snapshot.labels));
            }
            ObjectChange::ConfigSecret(endpoint, secret) => {
                if self.record_watched_secret(&endpoint, secret) {
                    invalidation.outdated_key = Some(endpoint);
                }
            }
            // An event can still arrive after the watch on its Secret has been stopped.
            ObjectChange::Secret(key, _) if self.catalog.list_referrers(&key).next().is_none() => {}
            ObjectChange::Secret(key, data) => {
                invalidation.changed_keys = self.catalog.put_secret(&key, data)
            }
        }
        self.end_revisions(invalidation)
    }

    fn update_resource(
        &mut self,
        key: &ObjectKey,
        snapshot: ResourceSnapshot,
        invalidation: &mut Invalidation,
    ) {
        let ResourceSnapshot {
            metadata,
            created,
            spec,
            status,
        } = snapshot;
        if self
            .get_state(key)
            .is_some_and(|state| state.metadata.uid != metadata.uid)
        {
            self.resources.remove(key);
            self.put_entry(key, None, invalidation);
        }
        let state = self
            .resources
            .entry(key.clone())
            .or_insert_with(|| Box::new(ResourceState::new(status)));
        if state.metadata == metadata {
            return;
        }
        state.metadata.finalizers.clone_from(&metadata.finalizers);
        if state.metadata == metadata {
            invalidation.outdated_key = Some(key.clone());
            return;
        }
        let last_generation = state
            .metadata
            .generation
            .max(state.status.observed_generation.unwrap_or_default());
        // Setting the deletion timestamp also increments the generation.
        let deletion_count = i64::from(metadata.deletion_timestamp.is_some() && !state.is_deleting());
        let has_missed_spec = metadata.generation > last_generation + 1 + deletion_count;
        if let (Lifecycle::Active, Some(since)) = (state.lifecycle, metadata.deletion_timestamp) {
            state.lifecycle = Lifecycle::Deleting { since };
        }
        state.metadata = metadata;
        state.is_action_done = false;

        // An Endpoint's entries are validated one by one, when it is resolved.
        let spec = spec.and_then(|spec| {
            if key.kind == Kind::Endpoint {
                Ok(spec)
            } else {
                spec.validate(key).map(|()| spec)
            }
        });
        state.spec_error = spec
            .as_ref()
            .err()
            .map(|error| ResourceError::new(Reason::Invalid, error.to_string()));
        let endpoint_spec = if let Ok(Spec::Endpoint(spec)) = &spec {
            Some(&**spec)
        } else {
            None
        };
        refresh_deletion_policies(
            &mut state.status.subscriptions,
            key,
            endpoint_spec,
            has_missed_spec,
        );

        let assigned_name = self
            .catalog
            .get_entry(key)
            .and_then(|entry| entry.assigned_name.clone());
        let assigned_name = assigned_name
            .or_else(|| state.status.name.clone())
            .or_else(|| state.status.identity.clone());
        if key.kind == Kind::Endpoint && state.is_deleting() {
            self.put_entry(key, None, invalidation);
        } else if let Ok(spec) = spec {
            self.put_entry(
                key,
                Some(Entry {
                    spec,
                    created,
                    assigned_name,
                }),
                invalidation,
            );
        }
        invalidation.changed_keys.insert(key.clone());
    }

    fn remove_resource(&mut self, key: &ObjectKey, invalidation: &mut Invalidation) {
        if let Some(state) = self
            .resources
            .remove(key)
            .filter(|state| state.lifecycle != Lifecycle::Finalized)
        {
            log_retained_objects(
                key,
                &state.format_broker_objects(key, &self.settings.installation),
            );
        }
        if self
            .config_secrets
            .get(key)
            .is_some_and(|secret| secret.digest.is_none())
        {
            self.config_secrets.remove(key);
        }
        if key.kind == Kind::Broker && self.is_needed_for_cleanup(key) {
            invalidation.expiring_broker = Some(key.clone());
        } else {
            self.put_entry(key, None, invalidation);
        }
    }

    /// Deleting a namespace, or every resource in a file, can delete a Broker before the resources on it.
    fn is_needed_for_cleanup(&self, broker: &ObjectKey) -> bool {
        let has_finalizer = |key| self.get_state(key).is_some_and(ResourceState::has_finalizer);
        self.is_terminating(&broker.namespace) || self.catalog.list_referrers(broker).any(has_finalizer)
    }

    /// Removes a deleted Broker from the catalog, unless it has been created again.
    pub fn expire_broker(&mut self, broker: &ObjectKey) -> Invalidation {
        let mut invalidation = Invalidation::default();
        if !self.resources.contains_key(broker) {
            self.put_entry(broker, None, &mut invalidation);
        }
        self.end_revisions(invalidation)
    }

    fn put_entry(&mut self, key: &ObjectKey, entry: Option<Entry>, invalidation: &mut Invalidation) {
        let old_references = self.catalog.list_references(key);
        // The deletion of a referenced resource may be waiting for this change.
        let is_deleting =
            |reference: &&ObjectKey| self.get_state(reference).is_some_and(ResourceState::is_deleting);
        invalidation
            .changed_keys
            .extend(old_references.iter().filter(is_deleting).cloned());
        invalidation
            .changed_keys
            .extend(self.catalog.put_entry(key, entry));
        let references = old_references
            .into_iter()
            .chain(self.catalog.list_references(key));
        for secret in references.filter(|reference| reference.kind == Kind::Secret) {
            if self.catalog.list_referrers(&secret).next().is_none() {
                self.catalog.put_secret(&secret, None);
            }
            invalidation.secret_keys.push(secret);
        }
    }

    fn end_revisions(&mut self, invalidation: Invalidation) -> Invalidation {
        for key in &invalidation.changed_keys {
            self.end_revision(key);
        }
        invalidation
    }

    /// Discards the results and the cached resolution of a resource.
    pub fn end_revision(&mut self, key: &ObjectKey) {
        if let Some(state) = self.resources.get_mut(key) {
            self.last_revision += 1;
            state.revision = self.last_revision;
            state.progress = Progress::NotStarted;
            state.resolution = None;
        }
    }

    /// Starts a revision on `brokers`, and generates the passwords that an Endpoint needs for it.
    pub fn start_revision(&mut self, key: &ObjectKey, brokers: &BTreeSet<ObjectKey>, now: Timestamp) {
        let Some(state) = self.resources.get_mut(key) else {
            return;
        };
        state.progress = Progress::Started(brokers.iter().map(|broker| (broker.clone(), None)).collect());
        if key.kind != Kind::Endpoint {
            return;
        }
        if state.rotation.is_none() {
            initialize_active_entries(&mut self.config_secrets, key, state);
        }
        let access_by_broker = state.resolution.iter().flat_map(|resolved| &resolved.access);
        let user_names: Vec<_> = access_by_broker
            .filter(|(_, access)| access.has_managed_user)
            .map(|(broker, _)| names::derive_user_names(&self.settings.installation, key, broker))
            .collect();
        let rotation = state.rotation.get_or_insert_with(|| {
            Box::new(
                self.config_secrets
                    .get(key)
                    .map(CredentialRotation::from)
                    .unwrap_or_default(),
            )
        });
        let request = state.metadata.action_annotation.as_deref();
        rotation.start_revision(request, state.status.secret.is_some(), &user_names, now);
    }

    /// Resolves an Endpoint, and keeps the result until its next update is recorded.
    pub fn cache_resolution(&mut self, key: &ObjectKey) {
        if key.kind == Kind::Endpoint {
            let resolution = self.resolve_endpoint(key);
            self.modify_state(key, |state| state.resolution = resolution);
        }
    }

    /// Assigns a Queue or Topic the name that it is about to be provisioned with.
    pub fn assign_name(&mut self, key: &ObjectKey) {
        if let Ok(resolved) = self.catalog.resolve_destination(key) {
            // It already had the first claim to the name, so no other resource resolves differently.
            self.catalog.assign_name(key, &resolved.destination.name);
        }
    }

    /// Records the digest of the identity that a broker reports.
    pub fn record_broker_identity(&mut self, broker: &ObjectKey, identity: &str) -> Invalidation {
        let changed_keys = self.catalog.assign_name(broker, identity);
        self.end_revisions(Invalidation {
            changed_keys,
            ..Invalidation::default()
        })
    }

    /// Records that a resource's broker was replaced, so that provisioning it again is reported as drift.
    pub fn record_broker_replacement(&mut self, key: &ObjectKey) {
        self.modify_state(key, |state| {
            if state.is_in_sync() {
                state.last_sync = LastSync::Earlier;
            }
        });
    }

    /// Records the result of `broker` for `revision`, with the `changes` that were made there. Returns false
    /// if the result is discarded because that revision has ended. `None` stands for the current revision.
    pub fn record_broker_result(
        &mut self,
        key: &ObjectKey,
        broker: &ObjectKey,
        revision: Option<u64>,
        result: BrokerResult,
        changes: &[String],
    ) -> bool {
        let Some(state) = self.resources.get_mut(key) else {
            return false;
        };
        let is_drift = !changes.is_empty() && result.error.is_none() && state.is_in_sync();
        if revision.is_some_and(|revision| revision != state.revision) {
            return false;
        }
        let Progress::Started(results) = &mut state.progress else {
            return false;
        };
        let Some((_, slot)) = results.iter_mut().find(|(key, _)| key == broker) else {
            return false;
        };
        *slot = Some(result);
        if is_drift {
            state.drift_notes.push(format!(
                "{broker} differed from the spec, and was repaired: {}",
                changes.join("; ")
            ));
        }
        true
    }

    /// Records the result of a reconcile.
    pub fn record_update(&mut self, key: &ObjectKey, status: Status, rotation: Option<CredentialRotation>) {
        let Some(state) = self.resources.get_mut(key) else {
            return;
        };
        if state.is_provisioned() {
            state.last_sync = LastSync::Revision(state.revision);
            state.is_action_done = key.kind == Kind::Topic && state.metadata.action_annotation.is_some();
        }
        if state.has_all_results() {
            let is_refused = state
                .list_broker_errors()
                .any(|(_, error)| error.reason == Reason::BrokerRefused);
            state.has_retried_error = is_refused;
        }
        if let Some(rotation) = rotation {
            state.rotation = Some(Box::new(rotation));
        }
        state.drift_notes = Vec::new();
        state.resolution = None;
        state.status = status;
    }

    /// Records the counts from a full resync. Returns true if `status` differs from the previous one.
    pub fn record_counts(
        &mut self,
        key: &ObjectKey,
        status: &Status,
        backlogs: Box<[(SubscriptionId, u64)]>,
    ) -> bool {
        let Some(state) = self.resources.get_mut(key) else {
            return false;
        };
        state.subscription_backlogs = backlogs;
        let is_changed = state.status != *status;
        state.status.clone_from(status);
        is_changed
    }

    /// Records that nothing more is done for a deleted resource.
    pub fn record_finalization(&mut self, key: &ObjectKey) {
        self.modify_state(key, |state| state.lifecycle = Lifecycle::Finalized);
    }

    /// Records the `finalizers` that the controller has written over `previous`, unless the watch has
    /// already reported a later version.
    pub fn record_finalizers(&mut self, key: &ObjectKey, previous: &Metadata, finalizers: Vec<String>) {
        if let Some(state) = self
            .resources
            .get_mut(key)
            .filter(|state| state.metadata == *previous)
        {
            state.metadata.finalizers = finalizers;
        }
    }

    /// Records that `secret` is about to be written for an Endpoint.
    pub fn record_submitted_secret(&mut self, endpoint: &ObjectKey, digest: SecretDigest) {
        self.modify_state(endpoint, |state| {
            state.submitted_secret_digest = Some(Box::new(digest))
        });
    }

    /// Anyone who may edit Secrets can change one, so only the controller's own writes change the active entries.
    fn record_watched_secret(&mut self, endpoint: &ObjectKey, mut secret: Option<ObservedSecret>) -> bool {
        if let Some(secret) = &mut secret
            && let Some(state) = self.get_state(endpoint).filter(|state| state.rotation.is_some())
            && secret.digest.as_ref() != state.submitted_secret_digest.as_deref()
        {
            let previous = self.config_secrets.get(endpoint);
            secret.active_entries = previous
                .map(|previous| previous.active_entries.clone())
                .unwrap_or_default();
        }
        self.record_config_secret(endpoint, secret)
    }

    /// Records an Endpoint's Secret, or its deletion. Returns true if it differs from the previous one.
    pub fn record_config_secret(&mut self, endpoint: &ObjectKey, secret: Option<ObservedSecret>) -> bool {
        let previous_digest = self
            .config_secrets
            .get(endpoint)
            .and_then(|previous| previous.digest);
        let is_changed = previous_digest != secret.as_ref().and_then(|secret| secret.digest);
        match (secret, self.resources.get_mut(endpoint)) {
            (Some(secret), state) => {
                if let Some(state) = state {
                    state.secret_failure = None;
                    state
                        .rotation
                        .iter_mut()
                        .for_each(|rotation| rotation.record_secret(&secret));
                }
                self.config_secrets.insert(endpoint.clone(), secret);
            }
            // Running pods keep their config, so its entries stay active.
            (None, Some(_)) => {
                self.config_secrets
                    .entry(endpoint.clone())
                    .and_modify(|previous| previous.digest = None);
            }
            (None, None) => {
                self.config_secrets.remove(endpoint);
            }
        }
        is_changed
    }

    /// Records that an Endpoint's Secret could not be written.
    pub fn record_secret_failure(&mut self, endpoint: &ObjectKey, failure: SecretFailure) {
        self.modify_state(endpoint, |state| state.secret_failure = Some(Box::new(failure)));
    }

    fn modify_state(&mut self, key: &ObjectKey, modify: impl FnOnce(&mut ResourceState)) {
        if let Some(state) = self.resources.get_mut(key) {
            modify(state);
        }
    }
}

/// Decides which entries are active when an Endpoint is reconciled for the first time in this process. Its status,
/// which users cannot write, says whether its pods have ever had a config.
fn initialize_active_entries(
    secrets: &mut HashMap<ObjectKey, ObservedSecret>,
    key: &ObjectKey,
    state: &ResourceState,
) {
    if state.status.secret.is_none() {
        secrets
            .entry(key.clone())
            .and_modify(|secret| secret.active_entries = ActiveEntries::default());
    } else if let Some(resolved) = state.resolution.as_ref().filter(|_| state.is_in_sync()) {
        // The Secret may have been deleted while no operator was running.
        secrets.entry(key.clone()).or_insert_with(|| ObservedSecret {
            active_entries: ActiveEntries::from(&resolved.config),
            ..ObservedSecret::default()
        });
    }
}

/// Logs the objects, if any, that a deleted resource leaves on its broker on purpose.
pub fn log_retained_objects(key: &ObjectKey, object_names: &str) {
    if !object_names.is_empty() {
        tracing::info!(resource = %key, left = object_names, "deleted, leaving the broker as it is");
    }
}
