//! `plan` and `apply`: provision brokers from manifests, with no Kubernetes.
//!
//! Objects that the manifests do not name are left unchanged. No broker is contacted unless every resource
//! resolves.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::bail;
use futures::future::join_all;
use k8s_openapi::jiff::Timestamp;
use queueside_crds::catalog::Catalog;
use queueside_crds::error::ResourceError;
use queueside_crds::key::{Kind, ObjectKey};
use queueside_crds::model::{BindingSet, SubscriptionQueue};
use queueside_crds::names;
use queueside_crds::resolve::{ActiveEntries, ResolvedEndpoint, UserProvisioning};
use queueside_crds::spec::DeletionPolicy;

use super::ManifestArgs;
use super::config_files::{read_config, write_config};
use crate::arguments::{parse_dns_label, parse_interval};
use crate::credentials::{generate_credentials, list_credentials};
use crate::provision::desired::{DesiredEndpoint, DesiredState, Removal, User};
use crate::provision::plan::{Change, Effect};
use crate::provision::{self, Mode, ProvisionReport};

/// The exit code of `plan` when there are changes to make.
const EXIT_CODE_CHANGES: u8 = 2;

/// The flags of `plan` and `apply`.
#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    manifests: ManifestArgs,
    /// Also create the users, and keep each Endpoint's config in DIR/NAMESPACE/ENDPOINT/config.json
    #[arg(long = "out", env = "QUEUESIDE_OUT", value_name = "DIR")]
    output_directory: Option<PathBuf>,
    /// Act as if the resources were deleted: remove their users, their bindings between namespaces, and whatever has deletionPolicy: Delete
    #[arg(long, conflicts_with = "output_directory")]
    delete: bool,
    /// Part of every user's name, so that several installations can share a broker
    #[arg(long, env = "QUEUESIDE_INSTALLATION", default_value = names::LOCAL_INSTALLATION, value_parser = parse_dns_label)]
    installation: String,
    /// How long permissions that only a sidecar's previous config needs are kept; a later run removes them
    #[arg(long, env = "QUEUESIDE_ROTATION_GRACE", value_name = "DURATION", default_value = "10m", value_parser = parse_interval)]
    rotation_grace: Duration,
}

/// What the manifests ask of all brokers.
struct ApplyPlan<'a> {
    catalog: &'a Catalog,
    options: &'a Options,
    /// By Broker.
    desired_states: BTreeMap<ObjectKey, DesiredState>,
    endpoints: BTreeMap<ObjectKey, PendingConfig>,
    errors: Vec<(ObjectKey, ResourceError)>,
}

/// An Endpoint's config before the brokers have checked its entries.
struct PendingConfig {
    resolved: ResolvedEndpoint,
    /// Absent if the output directory has no config for it yet.
    active_entries: Option<ActiveEntries>,
}

type BrokerResults = BTreeMap<ObjectKey, Result<ProvisionReport, ResourceError>>;

/// Runs `plan` or `apply`, and returns the exit code.
pub async fn run(options: &Options, mode: Mode) -> anyhow::Result<ExitCode> {
    let manifests = options.manifests.read()?;
    let catalog = manifests.catalog();
    if catalog.keys().next().is_none() {
        bail!("the files hold no Broker, Queue, Topic or Endpoint");
    }
    let plan = ApplyPlan::build(catalog, options);
    ensure_no_errors(&plan.errors)?;

    let runs = plan
        .desired_states
        .into_iter()
        .map(|(broker, desired)| async move {
            let result = provision_broker(catalog, &broker, desired, mode).await;
            (broker, result)
        });
    let results: BrokerResults = join_all(runs).await.into_iter().collect();

    let errors = collect_errors(&results);
    let changes: Vec<&Change> = results
        .values()
        .flatten()
        .flat_map(|report| &report.changes)
        .collect();
    let has_changes = !changes.is_empty();
    print_changes(changes, mode, errors.is_empty())?;
    if let (Mode::Apply, Some(output_directory)) = (mode, &options.output_directory) {
        for (endpoint, pending) in plan.endpoints {
            pending.write(output_directory, &endpoint, &results)?;
        }
    }
    ensure_no_errors(&errors)?;
    if mode == Mode::Plan && has_changes {
        return Ok(ExitCode::from(EXIT_CODE_CHANGES));
    }
    Ok(ExitCode::SUCCESS)
}

impl<'a> ApplyPlan<'a> {
    fn build(catalog: &'a Catalog, options: &'a Options) -> Self {
        let mut plan = Self {
            catalog,
            options,
            desired_states: BTreeMap::new(),
            endpoints: BTreeMap::new(),
            errors: Vec::new(),
        };
        for key in catalog.keys() {
            let result = match (key.kind, options.delete) {
                (Kind::Queue | Kind::Topic, false) => plan.add_destination(key),
                (Kind::Queue | Kind::Topic, true) => plan.remove_destination(key),
                (Kind::Endpoint, false) => plan.add_endpoint(key),
                (Kind::Endpoint, true) => plan.remove_endpoint(key),
                (Kind::Broker | Kind::Secret, _) => Ok(()),
            };
            if let Err(error) = result {
                plan.errors.push((key.clone(), error));
            }
        }
        plan
    }

    fn get_desired_state(&mut self, broker: &ObjectKey) -> &mut DesiredState {
        self.desired_states.entry(broker.clone()).or_insert_with(|| {
            DesiredState::new(
                self.catalog.get_broker_spec(broker),
                Timestamp::now(),
                self.options.rotation_grace,
            )
        })
    }

    fn resolve_endpoint(&mut self, key: &ObjectKey) -> Result<ResolvedEndpoint, ResourceError> {
        let resolved = self
            .catalog
            .resolve_endpoint(key, UserProvisioning::Managed(&self.options.installation))?;
        self.errors
            .extend(resolved.errors.iter().map(|error| (key.clone(), error.clone())));
        Ok(resolved)
    }

    fn add_destination(&mut self, key: &ObjectKey) -> Result<(), ResourceError> {
        let resolved = self.catalog.resolve_destination(key)?;
        if let Some(error) = resolved.settings_error {
            return Err(error);
        }
        let bindings = self.catalog.resolve_bindings(&resolved);
        self.errors
            .extend(bindings.list_field_errors().map(|error| (key.clone(), error)));
        let desired = self.get_desired_state(&resolved.broker);
        desired.destinations.push(resolved.destination);
        desired.binding_sets.push(bindings.set);
        Ok(())
    }

    fn remove_destination(&mut self, key: &ObjectKey) -> Result<(), ResourceError> {
        if self.catalog.has_delete_policy(key) {
            let resolved = self.catalog.resolve_destination(key)?;
            self.get_desired_state(&resolved.broker)
                .add_removal(key, Removal::Destination(resolved.destination));
        } else if self.catalog.has_granted_bindings(key) {
            let resolved = self.catalog.resolve_destination(key)?;
            self.get_desired_state(&resolved.broker)
                .binding_sets
                .push(BindingSet::for_retained(resolved.destination));
        }
        Ok(())
    }

    fn add_endpoint(&mut self, key: &ObjectKey) -> Result<(), ResourceError> {
        let options = self.options;
        let mut resolved = self.resolve_endpoint(key)?;
        let previous_config = options
            .output_directory
            .as_ref()
            .and_then(|directory| read_config(directory, key));
        let previous_credentials = previous_config.as_ref().map(list_credentials).unwrap_or_default();
        let active_entries = previous_config.as_ref().map(ActiveEntries::from);
        let active_ids = active_entries
            .as_ref()
            .map(|entries| entries.select_ids(&resolved));
        for (broker, access) in resolved.access.clone() {
            let mut users = Vec::new();
            if access.has_managed_user && options.output_directory.is_some() {
                let [name, _] = names::derive_user_names(&options.installation, key, &broker);
                let credentials = match previous_credentials
                    .iter()
                    .find(|previous| previous.username == name)
                {
                    Some(previous) => previous.clone(),
                    None => generate_credentials(&name),
                };
                users.push(User {
                    name,
                    password: Some(credentials.password.clone()),
                });
                resolved.set_credentials(&broker, credentials);
            }
            self.get_desired_state(&broker).endpoints.push(DesiredEndpoint {
                key: key.clone(),
                access,
                users,
                active_entries: active_ids.clone().unwrap_or_default(),
            });
        }
        self.endpoints.insert(
            key.clone(),
            PendingConfig {
                resolved,
                active_entries,
            },
        );
        Ok(())
    }

    fn remove_endpoint(&mut self, key: &ObjectKey) -> Result<(), ResourceError> {
        let catalog = self.catalog;
        let installation = &self.options.installation;
        for (broker, access) in self.resolve_endpoint(key)?.access {
            let desired = self.get_desired_state(&broker);
            desired.remove_users(installation, key, &broker, &[]);
            desired.remove_replies(installation, key);
            for subscription in access.subscriptions {
                // Removing a topic removes its subscriptions.
                let is_topic_removed = catalog.has_delete_policy(&subscription.topic.key);
                if subscription.deletion_policy == DeletionPolicy::Delete && !is_topic_removed {
                    let queue = SubscriptionQueue {
                        topic: subscription.topic.name,
                        queue: subscription.queue,
                    };
                    desired.add_removal(key, Removal::Subscription(queue));
                }
            }
        }
        Ok(())
    }
}

impl PendingConfig {
    /// Writes the config if every broker has provisioned the Endpoint. A first config is written only if no
    /// entry is refused.
    fn write(
        mut self,
        output_directory: &Path,
        endpoint: &ObjectKey,
        results: &BrokerResults,
    ) -> anyhow::Result<()> {
        let is_first_config = self.active_entries.is_none();
        let active_entries = self.active_entries.unwrap_or_default();
        let brokers: Vec<ObjectKey> = self.resolved.access.keys().cloned().collect();
        for broker in &brokers {
            let Some(Ok(report)) = results.get(broker) else {
                return Ok(());
            };
            if report.errors.contains_key(endpoint) || (is_first_config && !report.errors.is_empty()) {
                return Ok(());
            }
            // Entries on a broker of type AMQP are not checked.
            let Some(checks) = report.entry_checks.get(endpoint) else {
                continue;
            };
            if is_first_config && checks.iter().any(|check| check.refusal.is_some()) {
                return Ok(());
            }
            self.resolved
                .apply_entry_checks(broker, Some(checks), &active_entries);
        }
        write_config(output_directory, endpoint, &self.resolved.config)
    }
}

async fn provision_broker(
    catalog: &Catalog,
    broker: &ObjectKey,
    desired: DesiredState,
    mode: Mode,
) -> Result<ProvisionReport, ResourceError> {
    match catalog.resolve_management_config(broker)? {
        Some(management) => {
            provision::connect(broker, &management)?
                .provision(desired, mode)
                .await
        }
        None => Ok(ProvisionReport::default()),
    }
}

/// Lists the errors of all brokers, resources and entries.
fn collect_errors(results: &BrokerResults) -> Vec<(ObjectKey, ResourceError)> {
    let mut errors = Vec::new();
    for (broker, result) in results {
        let report = match result {
            Ok(report) => report,
            Err(error) => {
                errors.push((broker.clone(), error.clone()));
                continue;
            }
        };
        errors.extend(report.errors.clone());
        for (endpoint, checks) in &report.entry_checks {
            let refusals = checks.iter().filter_map(|check| check.refusal.clone());
            errors.extend(refusals.map(|refusal| (endpoint.clone(), refusal)));
        }
    }
    errors
}

fn ensure_no_errors(errors: &[(ObjectKey, ResourceError)]) -> anyhow::Result<()> {
    if errors.is_empty() {
        return Ok(());
    }
    let lines: String = errors
        .iter()
        .map(|(key, error)| format!("\n  {key}: {}: {error}", error.reason))
        .collect();
    bail!("not everything can be applied:{lines}")
}

fn print_changes(mut changes: Vec<&Change>, mode: Mode, is_complete: bool) -> io::Result<()> {
    let mut output = io::stdout().lock();
    changes.sort_by_key(|change| &change.owner);
    for owner_changes in changes.chunk_by(|left, right| left.owner == right.owner) {
        writeln!(output, "{}", owner_changes[0].owner)?;
        for change in owner_changes {
            writeln!(output, "  {change}")?;
        }
    }
    let destructive_count = changes
        .iter()
        .filter(|change| change.effect == Effect::Destroy)
        .count();
    match (changes.len(), mode) {
        (0, _) if is_complete => writeln!(output, "No changes."),
        (0, _) => Ok(()),
        (count, Mode::Plan) => {
            writeln!(
                output,
                "Changes to make: {count}; of them destroying messages: {destructive_count}."
            )
        }
        (count, Mode::Apply) => writeln!(output, "Changes made: {count}."),
    }
}
