//! The adapter for ActiveMQ Classic, which is managed through Jolokia.
//!
//! Only queues and topics can be created at run time. Users, permissions and policies are in the broker's files,
//! so the adapter cannot override them: `checks` refuses the unsafe settings that JMX shows, and `history` detects
//! two more from their effects. Each active node has its own destinations and is planned separately.

mod actions;
mod checks;
mod history;
mod import;
mod observed;
mod plan;
#[cfg(test)]
mod tests;

use std::collections::HashMap;

use futures::future::try_join_all;
use parking_lot::Mutex;
use queueside_crds::error::ResourceError;
use queueside_crds::model::{EntryAccess, ManagementConfig};

use self::actions::{Action, Operation};
use self::history::SubscriptionHistory;
use self::observed::ObservedNode;
use super::desired::{DesiredEndpoint, DesiredState};
use super::http_client::ManagementClient;
use super::jolokia::{BrokerMBeanSpec, Jolokia};
use super::plan::Plan;
use super::{Adapter, ImportListing, Inventory};

static BROKER_MBEAN: BrokerMBeanSpec = BrokerMBeanSpec {
    name: "ActiveMQ Classic",
    path: "/api/jolokia",
    pattern: "org.apache.activemq:type=Broker,brokerName=*",
    active: ("Slave", false),
};

/// The adapter for one Broker of type `ActiveMQClassic`.
pub struct Classic {
    jolokia: Jolokia,
    /// By the origin of each node's management URL.
    histories: Mutex<HashMap<String, SubscriptionHistory>>,
}

impl Classic {
    /// Creates the adapter. Sends no request.
    pub fn new(client: ManagementClient, config: &ManagementConfig) -> Self {
        Self {
            jolokia: Jolokia::new(client, config, &BROKER_MBEAN),
            histories: Mutex::default(),
        }
    }

    async fn observe_nodes(&self) -> Result<Vec<ObservedNode>, ResourceError> {
        let nodes = self.jolokia.discover_nodes().await?.active;
        try_join_all(
            nodes
                .into_iter()
                .map(|node| observed::observe_node(&self.jolokia, node)),
        )
        .await
    }
}

impl Adapter for Classic {
    type Observed = Vec<ObservedNode>;
    type Action = Action;

    async fn observe(&self, desired: &DesiredState) -> Result<(Vec<ObservedNode>, Inventory), ResourceError> {
        let mut nodes = self.observe_nodes().await?;
        let mut inventory = Inventory::default();
        for node in &mut nodes {
            checks::check_version(&node.broker.broker_version)?;
            let mut histories = self.histories.lock();
            let history = histories
                .entry(node.jolokia_node.agent.origin.clone())
                .or_default();
            node.subscription_faults = history.record_observation(node, desired);
            if desired.is_full_resync {
                for (name, queue) in &node.queues {
                    inventory.add_queue_stats(name, queue.to_stats(&node.broker));
                }
            }
        }
        if let Some(broker) = nodes
            .iter()
            .map(|node| &node.broker)
            .min_by_key(|broker| &broker.broker_id)
        {
            inventory.identity.clone_from(&broker.broker_id);
            inventory.version.clone_from(&broker.broker_version);
        }
        Ok((nodes, inventory))
    }

    fn check_entry(
        desired: &DesiredState,
        nodes: &Vec<ObservedNode>,
        _endpoint: &DesiredEndpoint,
        entry: &mut EntryAccess,
    ) -> Result<(), ResourceError> {
        checks::override_dead_letter(nodes, entry);
        nodes
            .iter()
            .try_for_each(|node| checks::check_entry(node, &desired.declared_features, entry))
    }

    fn plan(desired: &DesiredState, nodes: &Vec<ObservedNode>) -> Plan<Action> {
        plan::build_plan(desired, nodes)
    }

    async fn apply(&self, action: &Action) -> Result<(), ResourceError> {
        action.execute(&self.jolokia).await?;
        if action.operation == Operation::RemoveQueue
            && let Some(history) = self.histories.lock().get_mut(&action.node.agent.origin)
        {
            history.forget_queue(&action.name);
        }
        Ok(())
    }

    async fn list_importable(&self) -> Result<ImportListing, ResourceError> {
        let nodes = self.observe_nodes().await?;
        let mut listing = import::describe_destinations(&nodes);
        for node in &nodes {
            import::describe_other_objects(&self.jolokia, &node.jolokia_node, &mut listing).await?;
        }
        listing.remove_duplicates();
        Ok(listing)
    }
}
