//! The adapter for ActiveMQ Artemis.
//!
//! Each node keeps its own configuration, so each active node is read and planned separately, and a resource
//! must be safe on all of them. `reader` fills in an `ObservedState`. `address_plan` overrides the unsafe
//! values that the operator may override, `safety` refuses the rest, and `plan` turns the result into `actions`.

mod acceptors;
mod actions;
mod address_plan;
mod binding_diverts;
mod bindings;
mod dead_letters;
mod filter;
mod hazards;
mod import;
mod ingress;
mod login_probe;
mod lookups;
mod mbeans;
mod observed;
mod permissions;
mod placement;
mod plan;
mod queue_plan;
mod queues;
mod quotas;
mod reader;
mod removals;
mod roles;
mod safety;
mod settings;
#[cfg(test)]
mod simulator;
mod subscriptions;
#[cfg(test)]
mod tests;
#[cfg(test)]
mod topology_tests;
mod wildcards;

use std::collections::{BTreeMap, BTreeSet};

use futures::future::try_join_all;
use queueside_crds::error::{Reason, ResourceError};
use queueside_crds::model::{EntryAccess, ManagementConfig};

use self::actions::Action;
use self::login_probe::LoginProbe;
use self::lookups::Lookups;
use self::observed::ObservedState;
use self::plan::Planner;
use super::desired::{DesiredEndpoint, DesiredState};
use super::http_client::ManagementClient;
use super::jolokia::{BrokerMBeanSpec, Jolokia};
use super::plan::Plan;
use super::{Adapter, ImportListing, Inventory};

static BROKER_MBEAN: BrokerMBeanSpec = BrokerMBeanSpec {
    name: "Artemis",
    path: "/console/jolokia",
    pattern: "org.apache.activemq.artemis:broker=*",
    active: ("Active", true),
};

/// Provisions one Artemis broker or cluster.
pub struct Artemis {
    jolokia: Jolokia,
    login_probe: LoginProbe,
}

impl Artemis {
    /// Creates the adapter. Sends no request.
    pub fn new(http: ManagementClient, management: &ManagementConfig) -> Self {
        Self {
            jolokia: Jolokia::new(http, management, &BROKER_MBEAN),
            login_probe: LoginProbe::default(),
        }
    }

    /// Reads each live node of the cluster once. Fails if one of them has no management URL that responds.
    async fn observe_nodes(&self, lookups: &Lookups) -> Result<Vec<ObservedState>, ResourceError> {
        let discovered = self.jolokia.discover_nodes().await?;
        let reads = discovered
            .active
            .into_iter()
            .map(|node| reader::read_node(&self.jolokia, node, lookups));
        let mut nodes = try_join_all(reads).await?;
        nodes.sort_by(|left, right| left.broker.node_id.cmp(&right.broker.node_id));
        nodes.dedup_by(|left, right| left.broker.node_id == right.broker.node_id);
        if let Some(address) = find_uncovered_member(&nodes) {
            let context = format!("the cluster's node at {address} is not covered");
            return Err(match discovered.failures.into_iter().next() {
                Some(failure) => failure.with_context(context),
                None => ResourceError::new(
                    Reason::BrokerRefused,
                    format!("{context}: add its Jolokia to spec.management.urls"),
                ),
            });
        }
        if lookups.needs_login_probe {
            for node in &mut nodes {
                node.anonymous_login = self.login_probe.find_anonymous_login(&self.jolokia, node).await?;
            }
        }
        Ok(nodes)
    }
}

/// Returns the host and port of a live cluster member that is not among `nodes`.
fn find_uncovered_member(nodes: &[ObservedState]) -> Option<&String> {
    let members = nodes.iter().flat_map(|node| &node.members);
    members
        .filter(|member| nodes.iter().all(|node| node.broker.node_id != member.node_id))
        .find_map(|member| member.primary.as_ref())
}

impl Adapter for Artemis {
    type Observed = Vec<ObservedState>;
    type Action = Action;

    async fn observe(&self, desired: &DesiredState) -> Result<(Self::Observed, Inventory), ResourceError> {
        let nodes = self.observe_nodes(&Lookups::from_desired(desired)).await?;
        let mut inventory = Inventory::default();
        if let Some(first_node) = nodes.first() {
            inventory.identity = first_node.broker.node_id.clone();
            inventory.version = first_node.broker.version.clone();
        }
        if desired.is_full_resync {
            for queue in nodes.iter().flat_map(|node| node.queues.values()) {
                inventory.add_queue_stats(&queue.name, queue.get_stats());
            }
            let user_names: BTreeSet<&String> = nodes
                .iter()
                .flat_map(|node| &node.users)
                .flat_map(BTreeMap::keys)
                .collect();
            inventory.users = user_names.into_iter().cloned().collect();
        }
        Ok((nodes, inventory))
    }

    fn check_entry(
        desired: &DesiredState,
        nodes: &Self::Observed,
        endpoint: &DesiredEndpoint,
        entry: &mut EntryAccess,
    ) -> Result<(), ResourceError> {
        // Every node is checked, even after a refusal, because each may override the dead-letter strategy.
        let mut result = Ok(());
        for node in nodes {
            result = result.and(safety::check_entry(
                desired,
                node,
                endpoint.access.is_tenant,
                entry,
            ));
        }
        result
    }

    fn plan(desired: &DesiredState, nodes: &Self::Observed) -> Plan<Action> {
        let mut plan = Plan::default();
        for node in nodes {
            Planner::new(&mut plan, desired, node, nodes.len()).plan_all();
        }
        plan
    }

    async fn apply(&self, action: &Action) -> Result<(), ResourceError> {
        action.operation.execute(&self.jolokia, &action.node).await
    }

    async fn list_importable(&self) -> Result<ImportListing, ResourceError> {
        let listings = self.observe_nodes(&Lookups::default()).await?;
        let lookups = Lookups {
            addresses: listings
                .iter()
                .flat_map(import::list_described_addresses)
                .collect(),
            inspects_all_queues: true,
            ..Lookups::default()
        };
        let mut listing = ImportListing::default();
        for node in self.observe_nodes(&lookups).await? {
            import::describe_node(&node, &mut listing);
            import::describe_remote_links(&self.jolokia, &node.node, &mut listing).await?;
        }
        listing.remove_duplicates();
        Ok(listing)
    }
}
