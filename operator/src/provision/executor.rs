//! Runs an adapter once: observes the broker, checks the entries, plans, and applies the plan's steps.
//!
//! The rules that hold on every broker are enforced here, between `observe` and `plan`: a refused entry
//! gets no permissions unless it is already active, and nothing is deleted on a broker of unknown identity.

use std::collections::BTreeMap;

use futures::future::BoxFuture;
use futures::{FutureExt, StreamExt, stream};
use queueside_crds::error::{Reason, ResourceError};
use queueside_crds::key::{Kind, ObjectKey};
use queueside_crds::resolve::EntryCheck;

use super::desired::{DesiredState, Removal};
use super::plan::{Change, Stage, Step};
use super::{Adapter, ImportListing, IntentRecord, Inventory};

/// The number of resources whose steps run on one broker at the same time.
const MAX_CONCURRENT_RESOURCES: usize = 16;

/// Whether the plan's steps are carried out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    /// Only lists the steps.
    Plan,
    /// Applies the steps.
    Apply,
}

/// The result of one run against one broker.
#[derive(Debug, Default)]
pub struct ProvisionReport {
    /// The broker's state before the changes.
    pub inventory: Inventory,
    /// The changes that were made, or with [`Mode::Plan`] would be.
    pub changes: Vec<Change>,
    /// The first error of each resource.
    pub errors: BTreeMap<ObjectKey, ResourceError>,
    /// For each Endpoint, the check of each of its entries on this broker.
    pub entry_checks: BTreeMap<ObjectKey, Vec<EntryCheck>>,
}

/// An [`Adapter`] with its associated types erased.
pub trait Provisioner: Send + Sync {
    /// Brings the broker to `desired`. Fails only if the broker as a whole cannot be used.
    fn provision(
        &self,
        desired: DesiredState,
        mode: Mode,
    ) -> BoxFuture<'_, Result<ProvisionReport, ResourceError>>;

    /// See [`Adapter::list_importable`].
    fn list_importable(&self) -> BoxFuture<'_, Result<ImportListing, ResourceError>>;
}

impl<A: Adapter> Provisioner for A {
    fn provision(
        &self,
        desired: DesiredState,
        mode: Mode,
    ) -> BoxFuture<'_, Result<ProvisionReport, ResourceError>> {
        provision(self, desired, mode).boxed()
    }

    fn list_importable(&self) -> BoxFuture<'_, Result<ImportListing, ResourceError>> {
        Adapter::list_importable(self).boxed()
    }
}

async fn provision<A: Adapter>(
    adapter: &A,
    mut desired: DesiredState,
    mode: Mode,
) -> Result<ProvisionReport, ResourceError> {
    let (mut observed, mut inventory) = adapter.observe(&desired).await?;
    if mode == Mode::Apply && adapter.repair_interrupted_writes(&observed).await? {
        (observed, inventory) = adapter.observe(&desired).await?;
    }

    let mut report = ProvisionReport {
        inventory,
        ..ProvisionReport::default()
    };
    report.entry_checks = check_entries::<A>(&mut desired, &observed);
    if report.inventory.identity.is_empty() {
        report.errors = refuse_destructive_removals(&mut desired);
    }
    let plan = A::plan(&desired, &observed);
    // Both can be large, and applying a plan can take minutes.
    drop(observed);
    drop(desired);
    for (key, error) in plan.errors {
        report.errors.entry(key).or_insert(error);
    }
    let mut stages: BTreeMap<Stage, BTreeMap<ObjectKey, Vec<_>>> = BTreeMap::new();
    for step in plan.steps {
        let steps_by_owner = stages.entry(step.stage).or_default();
        steps_by_owner
            .entry(step.change.owner.clone())
            .or_default()
            .push(step);
    }
    for steps_by_owner in stages.into_values() {
        match mode {
            Mode::Plan => report
                .changes
                .extend(steps_by_owner.into_values().flatten().map(|step| step.change)),
            Mode::Apply => apply_stage(adapter, steps_by_owner, &mut report).await?,
        }
    }
    Ok(report)
}

/// Checks every entry, and removes from `desired` those that are refused and not yet active.
fn check_entries<A: Adapter>(
    desired: &mut DesiredState,
    observed: &A::Observed,
) -> BTreeMap<ObjectKey, Vec<EntryCheck>> {
    let mut checks_by_endpoint = BTreeMap::new();
    for endpoint_index in 0..desired.endpoints.len() {
        let endpoint = &desired.endpoints[endpoint_index];
        let mut checks = Vec::new();
        let mut kept_entries = Vec::new();
        for mut entry in endpoint.access.entries.iter().cloned() {
            let is_active = endpoint.active_entries.contains(&entry.id);
            let settings_error = entry.settings_error.clone().filter(|_| !is_active);
            let refusal = A::check_entry(desired, observed, endpoint, &mut entry)
                .err()
                .or(settings_error);
            let mut field_path = entry.id.list.format_field_path(entry.index);
            if is_active {
                field_path.push_str(" (still in use)");
            }
            let is_kept = is_active || refusal.is_none();
            checks.push(EntryCheck {
                id: entry.id.clone(),
                refusal: refusal.map(|error| error.with_context(field_path)),
                dead_letter: entry.dead_letter.clone(),
            });
            if is_kept {
                kept_entries.push(entry);
            }
        }
        checks_by_endpoint.insert(endpoint.key.clone(), checks);
        desired.endpoints[endpoint_index]
            .access
            .replace_entries(kept_entries);
    }
    checks_by_endpoint
}

/// Without the broker's identity, another Broker resource may own the same names unnoticed.
fn refuse_destructive_removals(desired: &mut DesiredState) -> BTreeMap<ObjectKey, ResourceError> {
    const MESSAGE: &str = "the broker does not report its identity, so another Broker resource may own the same \
        queue; delete the queue on the broker, or set deletionPolicy: Retain";
    desired
        .removals
        .extract_if(.., |(_, removal)| {
            matches!(removal, Removal::Destination(_) | Removal::Subscription(_))
        })
        .map(|(key, _)| (key, ResourceError::unsafe_configuration(MESSAGE, None)))
        .collect()
}

async fn apply_stage<A: Adapter>(
    adapter: &A,
    steps_by_owner: BTreeMap<ObjectKey, Vec<Step<A::Action>>>,
    report: &mut ProvisionReport,
) -> Result<(), ResourceError> {
    let actions: Vec<_> = steps_by_owner
        .values()
        .flatten()
        .map(|step| &step.action)
        .collect();
    let mut record = A::build_intent_record(&actions);
    if let Some(IntentRecord { create, .. }) = &record
        && let Err(error) = adapter.apply(create).await
    {
        if error.reason == Reason::BrokerUnreachable {
            return Err(error);
        }
        // The steps are refused for the same cause, and report it on their own resources.
        record = None;
    }
    let runs: Vec<_> = steps_by_owner
        .into_values()
        .map(|steps| apply_steps(adapter, steps))
        .collect();
    let mut runs = stream::iter(runs).buffer_unordered(MAX_CONCURRENT_RESOURCES);
    while let Some((applied_changes, failure)) = runs.next().await {
        report.changes.extend(applied_changes);
        let Some((change, error)) = failure else { continue };
        if error.reason == Reason::BrokerUnreachable {
            return Err(error);
        }
        let error = error.with_context(change.description);
        if change.owner.kind == Kind::Broker {
            return Err(error);
        }
        report.errors.entry(change.owner).or_insert(error);
    }
    match record {
        Some(record) => adapter.apply(&record.delete).await,
        None => Ok(()),
    }
}

/// Applies one resource's steps in order. Returns those that succeeded, and the first that failed.
async fn apply_steps<A: Adapter>(
    adapter: &A,
    steps: Vec<Step<A::Action>>,
) -> (Vec<Change>, Option<(Change, ResourceError)>) {
    let mut applied_changes = Vec::new();
    for step in steps {
        match adapter.apply(&step.action).await {
            Ok(()) => applied_changes.push(step.change),
            Err(error) => return (applied_changes, Some((step.change, error))),
        }
    }
    (applied_changes, None)
}
