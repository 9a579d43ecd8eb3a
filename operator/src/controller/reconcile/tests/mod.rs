//! Table tests of the reconcile functions, on a store that the tests fill as the watches would.

mod deletion;
mod readiness;

use std::collections::BTreeMap;
use std::sync::Arc;

use queueside_config::{CONFIG_KEY, SecretString, SidecarConfig};
use queueside_crds::error::ResourceError;
use queueside_crds::model::EntryAccess;
use queueside_crds::resolve::EntryCheck;
use queueside_crds::resource::Spec;
use queueside_crds::status::Status;
use serde_json::{Value, json};

use super::*;
use crate::controller::resource_state::{BrokerResult, FINALIZER};
use crate::controller::store::Settings;
use crate::controller::watch::{Metadata, ObjectChange, ResourceSnapshot};
use crate::provision::desired::Removal;

const NOW: Timestamp = Timestamp::UNIX_EPOCH;

fn build_key(kind: Kind, name: &str) -> ObjectKey {
    ObjectKey::new(kind, "shop", name)
}

/// A resource as the API server stores it.
#[derive(Clone, Default)]
struct StoredResource {
    metadata: Metadata,
    spec: Value,
    status: Status,
}

/// The resources of one namespace with one Broker, and the controller's store of them.
struct TestCluster {
    resources: BTreeMap<ObjectKey, StoredResource>,
    store: ResourceStore,
    broker: ObjectKey,
    is_operator_running: bool,
}

impl TestCluster {
    /// Returns a cluster with the Queue `orders`, the Queue `refunds` and the Topic `news`, all Ready.
    fn new() -> Self {
        let mut cluster = Self {
            resources: BTreeMap::new(),
            store: ResourceStore::default(),
            broker: build_key(Kind::Broker, "main"),
            is_operator_running: false,
        };
        let management = json!({"urls": ["http://broker"], "secretRef": {"name": "admin"}});
        cluster.apply(
            Kind::Broker,
            "main",
            json!({"type": "Artemis", "urls": ["amqp://broker"], "management": management}),
        );
        cluster.start_operator();
        for (kind, name) in [
            (Kind::Queue, "orders"),
            (Kind::Queue, "refunds"),
            (Kind::Topic, "news"),
        ] {
            let key = cluster.apply(kind, name, json!({"brokerRef": {"name": "main"}}));
            cluster.reconcile(&key);
        }
        cluster
    }

    fn stop_operator(&mut self) {
        self.is_operator_running = false;
    }

    /// Replaces the store with one that has seen only the current version of each resource.
    fn start_operator(&mut self) {
        self.is_operator_running = true;
        self.store = ResourceStore::new(Settings {
            installation: "test".into(),
            ..Settings::default()
        });
        for key in Vec::from_iter(self.resources.keys().cloned()) {
            self.notify(&key);
        }
        let data = ["username", "password"].map(|key| (key, SecretString("admin".into())));
        self.store.apply_change(ObjectChange::Secret(
            build_key(Kind::Secret, "admin"),
            Some(data.into()),
        ));
    }

    fn notify(&mut self, key: &ObjectKey) {
        if !self.is_operator_running {
            return;
        }
        let StoredResource {
            metadata,
            spec,
            status,
        } = self.resources[key].clone();
        let snapshot = ResourceSnapshot {
            metadata,
            created: 0,
            spec: Spec::from_value(key.kind, &spec),
            status,
        };
        self.store
            .apply_change(ObjectChange::Resource(key.clone(), Some(Box::new(snapshot))));
    }

    fn apply(&mut self, kind: Kind, name: &str, spec: Value) -> ObjectKey {
        let key = build_key(kind, name);
        let resource = self.resources.entry(key.clone()).or_default();
        resource.metadata.uid = key.to_string();
        resource.metadata.generation += 1;
        resource.spec = spec;
        self.notify(&key);
        key
    }

    fn delete(&mut self, key: &ObjectKey) {
        let metadata = &mut self.resources.get_mut(key).unwrap().metadata;
        metadata.deletion_timestamp = Some(NOW);
        metadata.generation += 1;
        self.notify(key);
    }

    /// Starts a revision, and returns what it asks of the broker.
    fn start_revision(&mut self, key: &ObjectKey) -> DesiredState {
        self.store.end_revision(key);
        self.store.cache_resolution(key);
        let brokers = list_brokers(&self.store, key);
        self.store.start_revision(key, &brokers, NOW);
        self.store.assign_name(key);
        let mut desired = DesiredState::default();
        add_desired_state(&self.store, key, &self.broker, &mut desired);
        desired
    }

    /// Records the broker's `result`, and stores the update as the controller and the API server would.
    fn finish_revision(&mut self, key: &ObjectKey, result: BrokerResult, now: Timestamp) -> ResourceUpdate {
        self.store
            .record_broker_result(key, &self.broker.clone(), None, result, &[]);
        let update = compute_update(&self.store, key, None, now).expect("the revision is not complete");
        self.store
            .record_update(key, update.status.clone(), update.rotation.clone());
        if let Some(write) = &update.secret {
            self.store.record_config_secret(key, Some(write.secret().into()));
        }
        let resource = self.resources.get_mut(key).unwrap();
        resource.status = update.status.clone();
        resource.metadata.finalizers = Vec::from_iter(update.needs_finalizer.then(|| FINALIZER.to_owned()));
        self.notify(key);
        update
    }

    /// Runs a revision in which the broker succeeds, and `check_entry` changes each entry's check.
    fn reconcile_with(&mut self, key: &ObjectKey, check_entry: impl Fn(&mut EntryCheck)) -> ResourceUpdate {
        let desired = self.start_revision(key);
        let build_check = |entry: &EntryAccess| {
            let mut check = EntryCheck {
                id: entry.id.clone(),
                refusal: None,
                dead_letter: entry.dead_letter.clone(),
            };
            check_entry(&mut check);
            check
        };
        let entries = desired
            .endpoints
            .iter()
            .flat_map(|endpoint| &endpoint.access.entries);
        let result = BrokerResult {
            error: None,
            entry_checks: Some(entries.map(build_check).collect()),
            is_removal: desired
                .removals
                .iter()
                .any(|(_, removal)| matches!(removal, Removal::Destination(_))),
        };
        self.finish_revision(key, result, NOW)
    }

    fn reconcile(&mut self, key: &ObjectKey) -> ResourceUpdate {
        self.reconcile_with(key, |_| {})
    }

    /// Runs a revision in which the broker fails with `reason`, `elapsed_seconds` after any deletion.
    fn reconcile_failing(&mut self, key: &ObjectKey, reason: Reason, elapsed_seconds: u64) -> ResourceUpdate {
        self.start_revision(key);
        let result = BrokerResult {
            error: Some(Arc::new(ResourceError::new(reason, "failed"))),
            ..BrokerResult::default()
        };
        self.finish_revision(key, result, NOW + Duration::from_secs(elapsed_seconds))
    }
}

fn get_reason(update: &ResourceUpdate) -> &str {
    &update.status.conditions[0].reason
}

fn list_event_reasons(update: &ResourceUpdate) -> Vec<&str> {
    update.events.iter().map(|event| event.reason.as_str()).collect()
}

/// Returns the config in the Secret that `update` writes.
fn get_written_config(update: &ResourceUpdate) -> Option<SidecarConfig> {
    let data = update.secret.as_ref()?.secret().data.as_ref()?;
    Some(serde_json::from_slice(&data[CONFIG_KEY].0).unwrap())
}
