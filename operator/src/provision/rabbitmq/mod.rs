//! The RabbitMQ adapter, which works through the HTTP management API.
//!
//! - `client` and `listing` read one virtual host into `observed`.
//! - `keys`, `effective`, `bindings` and `routing` compute what the broker does with a message.
//! - `queue` overrides the settings that would lose messages, and `safety` refuses those that remain.
//! - `exchange` checks the exchange of a topic, and `guards` limits the bindings that a user can create.
//! - `entry` checks each entry of an Endpoint, and chooses how its sidecar dead-letters.
//! - `plan` and `permissions` produce `actions`.
//! - `import` describes what exists as specs.
//! - `interrupted_writes` repairs what an aborted request leaves behind.
//!
//! Only `client`, `listing`, `actions`, `import` and `interrupted_writes` perform I/O.

mod actions;
mod bindings;
mod client;
mod dynamic_queues;
mod effective;
mod entry;
mod exchange;
mod guards;
mod import;
mod interrupted_writes;
mod keys;
mod listing;
mod native;
mod observed;
mod permissions;
mod plan;
mod queue;
mod routing;
mod safety;
#[cfg(test)]
mod tests;
mod version;

use queueside_crds::error::ResourceError;
use queueside_crds::key::ObjectKey;
use queueside_crds::model::{EntryAccess, ManagementConfig};

use self::actions::Action;
use self::client::RabbitMqClient;
use self::observed::ObservedState;
use super::desired::{DesiredEndpoint, DesiredState};
use super::http_client::ManagementClient;
use super::plan::Plan;
use super::{Adapter, ImportListing, IntentRecord, Inventory};

/// The adapter for one virtual host.
pub struct RabbitMq {
    client: RabbitMqClient,
    /// The Broker resource, which owns the creation of the virtual host.
    broker: ObjectKey,
}

impl RabbitMq {
    /// Creates the adapter. Sends no request.
    pub fn new(http: ManagementClient, broker: &ObjectKey, config: &ManagementConfig) -> Self {
        Self {
            client: RabbitMqClient::new(http, config),
            broker: broker.clone(),
        }
    }
}

impl Adapter for RabbitMq {
    type Observed = ObservedState;
    type Action = Action;

    async fn observe(&self, desired: &DesiredState) -> Result<(ObservedState, Inventory), ResourceError> {
        listing::observe(&self.client, &self.broker, desired).await
    }

    fn check_entry(
        desired: &DesiredState,
        observed: &ObservedState,
        endpoint: &DesiredEndpoint,
        entry: &mut EntryAccess,
    ) -> Result<(), ResourceError> {
        entry::check_entry(desired, observed, endpoint, entry)
    }

    fn plan(desired: &DesiredState, observed: &ObservedState) -> Plan<Action> {
        plan::build_plan(desired, observed)
    }

    async fn apply(&self, action: &Action) -> Result<(), ResourceError> {
        action.apply(&self.client).await
    }

    fn build_intent_record(actions: &[&Action]) -> Option<IntentRecord<Action>> {
        interrupted_writes::build_intent_record(actions)
    }

    async fn repair_interrupted_writes(&self, observed: &ObservedState) -> Result<bool, ResourceError> {
        interrupted_writes::repair(&self.client, observed).await
    }

    async fn list_importable(&self) -> Result<ImportListing, ResourceError> {
        let (observed, _) = self.observe(&DesiredState::default()).await?;
        import::list_importable(&self.client, observed).await
    }
}
