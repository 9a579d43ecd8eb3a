//! Runs one batch of a broker worker, and splits its report into a result for each resource.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use queueside_crds::error::{Reason, ResourceError};
use queueside_crds::key::ObjectKey;
use tokio_util::sync::CancellationToken;

use super::broker_worker::{Batch, BatchKind};
use super::resource_state::BrokerResult;
use crate::metrics;
use crate::provision::desired::{DesiredState, Removal};
use crate::provision::{Inventory, Mode, ProvisionReport};

/// The outcome of one batch.
pub struct BatchResult {
    pub broker: ObjectKey,
    pub kind: BatchKind,
    /// If this is cancelled, the result belongs to settings that have been replaced.
    pub cancellation: CancellationToken,
    pub duration: Duration,
    /// An error if the broker as a whole could not be used.
    pub outcome: Result<(Inventory, Vec<ResourceResult>), ResourceError>,
}

/// The outcome of one batch for one resource.
pub struct ResourceResult {
    pub key: ObjectKey,
    /// The revision that the desired state was built from.
    pub revision: u64,
    pub result: BrokerResult,
    /// The changes that were made for it.
    pub changes: Vec<String>,
}

/// Provisions `desired`, which was built from `revisions`. Returns `None` if the batch is cancelled.
pub async fn run_batch(
    broker: ObjectKey,
    batch: Batch,
    desired: DesiredState,
    revisions: Vec<(ObjectKey, u64)>,
) -> Option<BatchResult> {
    let started_at = Instant::now();
    let removals = desired
        .removals
        .iter()
        .filter(|(_, removal)| matches!(removal, Removal::Destination(_)));
    let removed_keys: HashSet<ObjectKey> = removals.map(|(key, _)| key.clone()).collect();
    let report = batch
        .cancellation
        .run_until_cancelled(batch.provisioner.provision(desired, Mode::Apply))
        .await?;
    let result_label = match &report {
        Ok(report) if !report.errors.is_empty() => "refused",
        Ok(report) if report.changes.is_empty() => "unchanged",
        Ok(_) => "changed",
        Err(_) => "failed",
    };
    metrics::record_reconcile(&broker.to_namespaced_name(), result_label, started_at);
    Some(BatchResult {
        outcome: report.map(|report| split_report(&broker, report, revisions, &removed_keys)),
        broker,
        kind: batch.kind,
        cancellation: batch.cancellation,
        duration: started_at.elapsed(),
    })
}

fn split_report(
    broker: &ObjectKey,
    mut report: ProvisionReport,
    revisions: Vec<(ObjectKey, u64)>,
    removed_keys: &HashSet<ObjectKey>,
) -> (Inventory, Vec<ResourceResult>) {
    let mut changes_by_owner: HashMap<ObjectKey, Vec<String>> = HashMap::new();
    for change in report.changes {
        tracing::info!(broker = broker.to_namespaced_name(), resource = %change.owner, "{change}");
        changes_by_owner
            .entry(change.owner.clone())
            .or_default()
            .push(change.to_string());
    }
    let mut results = Vec::new();
    for (key, revision) in revisions {
        let result = BrokerResult {
            error: report.errors.remove(&key).map(Arc::new),
            entry_checks: report.entry_checks.remove(&key).map(Vec::into_boxed_slice),
            is_removal: removed_keys.contains(&key),
        };
        let changes = changes_by_owner.remove(&key).unwrap_or_default();
        results.push(ResourceResult {
            key,
            revision,
            result,
            changes,
        });
    }
    (report.inventory, results)
}

/// Returns the result of a resource whose Broker fails with `error`. The details stay on the Broker: they
/// vary during an outage, and are not meant for tenants.
pub fn build_outage_result(broker: &ObjectKey, error: &ResourceError) -> BrokerResult {
    let reason = if error.reason == Reason::BrokerUnreachable {
        error.reason
    } else {
        Reason::Waiting
    };
    ResourceError::new(reason, format!("{broker} is not ready: its status says why")).into()
}
