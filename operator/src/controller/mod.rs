//! The controller of all four kinds: one event loop that connects four owners of state.
//!
//! ```text
//! watches ─▶ ResourceStore ─▶ WorkQueue ─▶ BrokerWorker ─▶ batch ─▶ broker
//!                 ▲                                          │
//!                 └───────────────── results ◀───────────────┘
//!            ResourceStore ─▶ reconcile::compute_update ─▶ ApiWriter ─▶ API server
//! ```
//!
//! The owners do not refer to each other, and all decisions about resources are made by the pure functions
//! in `reconcile`. The loop never waits for I/O: batches and writes run as tasks.

mod api_calls;
mod api_writer;
mod batch;
mod broker_worker;
mod config_secret;
mod options;
mod reconcile;
mod resource_metrics;
mod resource_state;
mod rotation;
mod store;
mod subscription_policy;
mod watch;
mod work_queue;

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::Context;
use k8s_openapi::jiff::Timestamp;
use kube::Client;
use kube::runtime::events::EventType;
use queueside_crds::error::{Reason, ResourceError};
use queueside_crds::key::{Kind, ObjectKey};
use queueside_crds::names::compute_short_hash;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until};

use self::api_calls::{ApiWrite, WriteError, WriteResult};
use self::api_writer::ApiWriter;
use self::batch::{BatchResult, ResourceResult, build_outage_result, run_batch};
use self::broker_worker::{Batch, BatchKind, BrokerWorker};
pub use self::options::Options;
use self::reconcile::{BrokerHealth, Finalization, resync};
pub use self::resource_metrics::ResourceMetrics;
use self::resource_state::{BrokerResult, Progress, SecretFailure};
use self::store::{BROKER_CLEANUP_GRACE_PERIOD, Invalidation, ResourceStore};
use self::watch::{EVENT_BUFFER_SIZE, WatchEvent, Watches};
use self::work_queue::{Work, WorkQueue};
use crate::provision::desired::{DesiredState, Removal};
use crate::provision::{self, Inventory};

struct Controller {
    watches: Watches,
    store: ResourceStore,
    work_queue: WorkQueue,
    /// By Broker. A Broker on which nothing is provisioned has none.
    workers: BTreeMap<ObjectKey, BrokerWorker>,
    batches: JoinSet<Option<BatchResult>>,
    writer: ApiWriter,
    resync_interval: Duration,
}

/// Runs the controller until the future is dropped. Fails only at startup, or if a task panics.
pub async fn run(client: Client, options: Options, metrics: ResourceMetrics) -> anyhow::Result<()> {
    let settings = options.load_settings(&client).await?;
    tracing::info!(installation = settings.installation, "starting the controllers");
    let (watches, mut watch_events) = Watches::start(client.clone(), &settings.watched_namespaces);
    let mut scrapes = metrics.receive_scrapes();
    let mut controller = Controller {
        watches,
        store: ResourceStore::new(settings),
        work_queue: WorkQueue::default(),
        workers: BTreeMap::new(),
        batches: JoinSet::new(),
        writer: ApiWriter::new(client),
        resync_interval: options.resync_interval,
    };
    let mut events = Vec::new();
    loop {
        let next_batch_at = controller.process_due_work();
        tokio::select! {
            _ = watch_events.recv_many(&mut events, EVENT_BUFFER_SIZE) => {
                for event in events.drain(..) {
                    controller.handle_watch_event(event);
                }
            }
            Some(result) = controller.batches.join_next() => {
                if let Some(result) = result.context("a batch on a broker panicked")? {
                    controller.handle_batch_result(result);
                }
            }
            result = controller.writer.wait_for_result() => {
                controller.handle_write_result(result.context("a write to the API server panicked")?);
            }
            Some(key) = controller.work_queue.wait_for_timer() => controller.handle_timer(key),
            Some(request) = scrapes.recv() => {
                // The scraper may have disconnected.
                let _ = request.send(resource_metrics::encode_gauges(&controller.store).unwrap_or_default());
            }
            () = sleep_until(next_batch_at.unwrap_or_else(Instant::now)), if next_batch_at.is_some() => {}
        }
    }
}

impl Controller {
    /// Empties the work queue and starts the batches that are due. Returns when the next batch is due.
    fn process_due_work(&mut self) -> Option<Instant> {
        // Acting on a partial list would revoke permissions that the rest of the list grants.
        if !self.watches.has_initial_lists() {
            return None;
        }
        while let Some(work) = self.work_queue.pop() {
            match work {
                Work::StartRevision(key) => self.start_revision(key),
                Work::ComputeUpdate(key) => self.update_resource(&key),
            }
        }
        self.start_batches();
        self.workers
            .values()
            .filter_map(BrokerWorker::next_deadline)
            .min()
    }

    fn handle_watch_event(&mut self, event: WatchEvent) {
        match event {
            WatchEvent::Changed(change) => {
                let invalidation = self.store.apply_change(change);
                self.handle_invalidation(invalidation);
            }
            WatchEvent::InitialListDone => self.watches.record_initial_list(),
            WatchEvent::SecretSynced(secret) => {
                self.watches.record_secret_sync(&secret);
                self.work_queue.resume_secret_waiters();
            }
        }
    }

    fn handle_invalidation(&mut self, invalidation: Invalidation) {
        self.work_queue.add_changed(invalidation.changed_keys);
        if let Some(key) = invalidation.outdated_key {
            self.work_queue.add_outdated(key);
        }
        for secret in &invalidation.secret_keys {
            if self.store.catalog().list_referrers(secret).next().is_some() {
                self.watches.watch_secret(secret);
            } else {
                self.watches.unwatch_secret(secret);
                self.work_queue.resume_secret_waiters();
            }
        }
        if let Some(broker) = &invalidation.expiring_broker {
            self.work_queue.reset_timer(broker, BROKER_CLEANUP_GRACE_PERIOD);
        }
    }

    fn handle_timer(&mut self, key: ObjectKey) {
        match self.store.get_state(&key) {
            None if key.kind == Kind::Broker => {
                let invalidation = self.store.expire_broker(&key);
                self.handle_invalidation(invalidation);
            }
            None => {}
            // A new revision would discard the running batch, so deletion would never finish on a slow broker.
            Some(state) if state.is_deleting() && !state.has_all_results() => {
                self.work_queue.add_outdated(key)
            }
            Some(_) => self.work_queue.add_changed([key]),
        }
    }

    /// Hands a resource to the workers of its brokers, unless a Secret that it needs is still loading.
    fn start_revision(&mut self, key: ObjectKey) {
        self.store.end_revision(&key);
        self.store.cache_resolution(&key);
        let brokers = reconcile::list_brokers(&self.store, &key);
        let catalog = self.store.catalog();
        let references: Vec<ObjectKey> = brokers
            .iter()
            .chain([&key])
            .flat_map(|key| catalog.list_references(key))
            .collect();
        if references
            .iter()
            .any(|reference| self.watches.is_secret_unsynced(reference))
        {
            self.work_queue.wait_for_secret(key);
            return;
        }
        if key.kind == Kind::Broker {
            self.configure_worker(&key);
        }
        self.store.start_revision(&key, &brokers, Timestamp::now());
        for broker in &brokers {
            let immediate_result = match self.workers.get_mut(broker) {
                Some(worker) => worker
                    .enqueue(&key)
                    .map(|error| build_outage_result(broker, error)),
                None if self.store.catalog().get_broker_spec(broker).is_some() => {
                    Some(BrokerResult::default())
                }
                None => Some(ResourceError::new(Reason::NotFound, format!("{broker} does not exist")).into()),
            };
            if let Some(result) = immediate_result {
                self.store.record_broker_result(&key, broker, None, result, &[]);
            }
        }
        self.update_resource(&key);
    }

    fn configure_worker(&mut self, broker: &ObjectKey) {
        let catalog = self.store.catalog();
        match catalog.resolve_management_config(broker).transpose() {
            Some(management) => {
                let worker = self.workers.entry(broker.clone()).or_default();
                worker.configure(catalog.get_broker_spec(broker), management, |management| {
                    provision::connect(broker, management)
                });
            }
            None => {
                self.workers.remove(broker);
            }
        }
    }

    fn start_batches(&mut self) {
        let now = Instant::now();
        let mut batches = Vec::new();
        self.workers.retain(|broker, worker| {
            let batch = worker.poll_batch(now, |key| {
                let state = self.store.get_state(key);
                state.is_some_and(|state| {
                    matches!(state.progress, Progress::NotStarted) || state.uses_broker(broker)
                })
            });
            let is_needed = self.store.catalog().get_broker_spec(broker).is_some() || worker.has_work();
            batches.extend(batch.filter(|_| is_needed).map(|batch| (broker.clone(), batch)));
            is_needed
        });
        for (broker, batch) in batches {
            self.start_batch(broker, batch);
        }
    }

    fn start_batch(&mut self, broker: ObjectKey, batch: Batch) {
        let rotation_grace = self.store.settings().rotation_grace;
        let mut desired = DesiredState::new(
            self.store.catalog().get_broker_spec(&broker),
            Timestamp::now(),
            rotation_grace,
        );
        desired.is_full_resync = batch.kind == BatchKind::FullResync;
        if let Some(worker) = self.workers.get(&broker).filter(|_| desired.is_full_resync) {
            for user in resync::list_orphan_users(&self.store, &broker, worker.orphan_users()) {
                desired.add_removal(&broker, Removal::User(user));
            }
        }
        let mut revisions = Vec::new();
        for key in batch.keys.iter().filter(|key| key.kind != Kind::Broker) {
            let Some(state) = self
                .store
                .get_state(key)
                .filter(|state| state.uses_broker(&broker))
            else {
                continue;
            };
            revisions.push((key.clone(), state.revision));
            self.store.assign_name(key);
            reconcile::add_desired_state(&self.store, key, &broker, &mut desired);
        }
        self.batches.spawn(run_batch(broker, batch, desired, revisions));
    }

    fn handle_batch_result(&mut self, result: BatchResult) {
        let BatchResult {
            broker,
            kind,
            cancellation,
            duration,
            outcome,
        } = result;
        let Some(worker) = self
            .workers
            .get_mut(&broker)
            .filter(|_| !cancellation.is_cancelled())
        else {
            return;
        };
        let (inventory, results) = match outcome {
            Ok(outcome) => outcome,
            Err(error) => {
                if worker.record_failure(&error, duration, Instant::now()) {
                    tracing::warn!(broker = broker.to_namespaced_name(), "{error}");
                    let result = build_outage_result(&broker, &error);
                    for key in worker.resource_keys().clone() {
                        self.record_result(&key, &broker, None, result.clone(), &[]);
                    }
                }
                return;
            }
        };
        worker.record_success(kind, &inventory.version, Instant::now(), self.resync_interval);
        for ResourceResult {
            key,
            revision,
            result,
            changes,
        } in results
        {
            self.record_result(&key, &broker, Some(revision), result, &changes);
        }
        self.record_identity(&broker, &inventory.identity);
        self.record_result(&broker, &broker, None, BrokerResult::default(), &[]);
        if kind == BatchKind::FullResync {
            self.record_inventory(&broker, &inventory);
        }
    }

    fn record_result(
        &mut self,
        key: &ObjectKey,
        broker: &ObjectKey,
        revision: Option<u64>,
        result: BrokerResult,
        changes: &[String],
    ) {
        if self
            .store
            .record_broker_result(key, broker, revision, result, changes)
        {
            self.update_resource(key);
        }
    }

    /// When a broker's identity changes, the other Broker resources that had the old one get the new one
    /// too, until they have asked for themselves. Otherwise a name would briefly have two owners.
    fn record_identity(&mut self, broker: &ObjectKey, reported_identity: &str) {
        let Some(worker) = self
            .workers
            .get_mut(broker)
            .filter(|_| !reported_identity.is_empty())
        else {
            return;
        };
        let identity = compute_short_hash(reported_identity, 16);
        let mut same_brokers = vec![broker.clone()];
        if let Some(previous_identity) = worker.replace_identity(&identity) {
            for key in worker.resource_keys() {
                self.store.record_broker_replacement(key);
            }
            for (key, worker) in self.workers.iter_mut().filter(|(key, _)| *key != broker) {
                if self
                    .store
                    .catalog()
                    .get_entry(key)
                    .is_some_and(|entry| entry.assigned_name.as_ref() == Some(&previous_identity))
                {
                    worker.require_identification();
                    same_brokers.push(key.clone());
                }
            }
        }
        for key in &same_brokers {
            let invalidation = self.store.record_broker_identity(key, &identity);
            self.handle_invalidation(invalidation);
        }
    }

    fn record_inventory(&mut self, broker: &ObjectKey, inventory: &Inventory) {
        for counts in resync::compute_counts(&self.store, broker, inventory) {
            if self
                .store
                .record_counts(&counts.key, &counts.status, counts.subscription_backlogs)
                && let Some(state) = self.store.get_state(&counts.key)
            {
                self.writer
                    .submit_counts(&counts.key, &state.metadata.uid, counts.status);
            }
        }
        if let Some(worker) = self.workers.get_mut(broker) {
            worker.set_orphan_users(resync::list_orphan_users(&self.store, broker, &inventory.users));
        }
    }

    /// Computes a resource's update, records it in the store and submits its writes.
    fn update_resource(&mut self, key: &ObjectKey) {
        let health = self.workers.get(key).map(|worker| BrokerHealth {
            version: worker.version(),
            error: worker.get_error(),
        });
        let Some(update) = reconcile::compute_update(&self.store, key, health, Timestamp::now()) else {
            return;
        };
        let Some(state) = self.store.get_state(key) else {
            return;
        };
        for event in update
            .events
            .iter()
            .filter(|event| event.event_type == EventType::Warning)
        {
            tracing::warn!(resource = %key, reason = event.reason, "{}", event.note);
        }
        let write = ApiWrite {
            uid: state.metadata.uid.clone(),
            metadata: update.build_metadata_patch(state),
            secret: update.secret,
            status: (update.status != state.status).then(|| Box::new(update.status.clone())),
            events: update.events,
        };
        if let Some(finalization) = &update.finalization {
            let object_names = state.format_broker_objects(key, &self.store.settings().installation);
            log_finalization(key, finalization, &object_names);
            self.store.record_finalization(key);
        }
        if let Some(secret_write) = &write.secret {
            self.store
                .record_submitted_secret(key, config_secret::compute_digest(secret_write.secret()));
        }
        self.writer.submit(key, write);
        self.store.record_update(key, update.status, update.rotation);
        self.work_queue.add_changed(update.affected_keys);
        if let Some(delay) = update.requeue_delay {
            self.work_queue.requeue_after(key, delay);
        }
    }

    fn handle_write_result(&mut self, result: WriteResult) {
        let WriteResult {
            key, written, error, ..
        } = result;
        if self
            .store
            .get_state(&key)
            .is_none_or(|state| state.metadata.uid != written.uid)
        {
            return;
        }
        if let Some(write) = written.secret {
            self.store.record_config_secret(&key, Some(write.secret().into()));
            self.work_queue.add_outdated(key.clone());
        }
        if let Some(patch) = written.metadata {
            self.store
                .record_finalizers(&key, &patch.expected, patch.finalizers);
        }
        if let Some(WriteError::Secret(error)) = error {
            let retry_at = Timestamp::now() + api_writer::RETRY_DELAY;
            self.store
                .record_secret_failure(&key, SecretFailure { error, retry_at });
            self.work_queue.add_outdated(key);
        }
    }
}

fn log_finalization(key: &ObjectKey, finalization: &Finalization, object_names: &str) {
    match finalization {
        Finalization::Removed => {}
        Finalization::Retained => store::log_retained_objects(key, object_names),
        Finalization::Abandoned { cause } => {
            tracing::warn!(resource = %key, left = object_names, "not cleaned up on the broker: {cause}");
        }
    }
}
