//! The changes that a plan can make to a node, and the Jolokia requests that carry them out.

use std::collections::BTreeSet;
use std::sync::Arc;

use queueside_config::SecretString;
use queueside_crds::error::{Reason, ResourceError};
use serde_json::{Value, json};

use super::observed::{Divert, Queue};
use super::roles::{PERMISSIONS, Roles};
use super::settings::{self, AddressSettings};
use crate::provision::jolokia::{Jolokia, Node};

/// The operation that takes a `QueueConfiguration` as JSON, and returns the resulting one.
pub const UPDATE_QUEUE: &str = "updateQueue(java.lang.String)";

const ADDRESS_EXISTS: &str = "AMQ229204";
const NO_SUCH_QUEUE: &str = "AMQ229017";
const NO_SUCH_ADDRESS: &str = "AMQ229203";

/// One change to one node.
#[derive(Debug)]
pub struct Action {
    /// The node to change.
    pub node: Arc<Node>,
    /// The change.
    pub operation: Operation,
}

/// One change. A `String` is the name of the object or of the match.
#[derive(Debug)]
pub enum Operation {
    CreateAddress {
        name: String,
        routing_type: &'static str,
    },
    DeleteAddress(String),
    CreateQueue(Queue),
    /// Sets the attributes in [`build_mutable_attributes`].
    UpdateQueue(Queue),
    DestroyQueue(String),
    CreateDivert(Divert),
    /// Sets the filter, the forwarding address and the routing type, without a moment in which no message is copied.
    UpdateDivert(Divert),
    DestroyDivert(String),
    /// Replaces all of a match's own settings.
    SetSettings(String, AddressSettings),
    RemoveSettings(String),
    /// Replaces all of a match's roles.
    SetRoles(String, Roles),
    RemoveRoles(String),
    AddUser {
        name: String,
        password: SecretString,
        roles: BTreeSet<String>,
    },
    /// Without a `password`, the user keeps its current one.
    ResetUser {
        name: String,
        password: Option<SecretString>,
        roles: BTreeSet<String>,
        disconnect: bool,
    },
    RemoveUser(String),
}

/// Returns the smallest update that leaves `queue` unchanged. An update clears a filter that it omits.
pub fn build_queue_identity(queue: &Queue) -> Value {
    let mut configuration = json!({"name": queue.name});
    if !queue.filter.is_empty() {
        configuration["filter-string"] = json!(queue.filter);
    }
    configuration
}

/// Returns the attributes of `queue` that an update sets.
pub fn build_mutable_attributes(queue: &Queue) -> Value {
    let mut configuration = build_queue_identity(queue);
    configuration["exclusive"] = json!(queue.exclusive);
    configuration["enabled"] = json!(queue.enabled);
    configuration["purge-on-no-consumers"] = json!(queue.purge_on_no_consumers);
    configuration["ring-size"] = json!(queue.ring_size);
    if let Some(non_destructive) = queue.non_destructive {
        configuration["non-destructive"] = json!(non_destructive);
    }
    configuration
}

/// Sets every attribute that can lose a message, since an omitted one is taken from the address settings.
fn build_new_queue_configuration(queue: &Queue) -> Value {
    let mut configuration = build_mutable_attributes(queue);
    configuration["address"] = json!(queue.address);
    configuration["routing-type"] = json!(queue.routing_type);
    configuration["durable"] = json!(true);
    // Adds the routing type to an address that lacks it.
    configuration["auto-create-address"] = json!(true);
    configuration["auto-delete"] = json!(false);
    configuration["last-value"] = json!(false);
    configuration["last-value-key"] = json!("");
    configuration
}

/// Names an overloaded operation whose parameters are `string_count` strings and then `other_types`.
fn format_signature(operation: &str, string_count: usize, other_types: &[&str]) -> String {
    let mut types = vec!["java.lang.String"; string_count];
    types.extend(other_types);
    format!("{operation}({})", types.join(","))
}

fn join_names<'a>(names: impl IntoIterator<Item = &'a String>) -> String {
    names
        .into_iter()
        .map(String::as_str)
        .collect::<Vec<_>>()
        .join(",")
}

impl Operation {
    /// Carries out the change on `node`.
    pub async fn execute(&self, jolokia: &Jolokia, node: &Node) -> Result<(), ResourceError> {
        let (operation, arguments) = self.build_invocation();
        if let Self::AddUser { .. } | Self::ResetUser { .. } | Self::RemoveUser(_) = self {
            return self
                .change_user(jolokia, node, node.build_exec_request(&operation, arguments))
                .await;
        }
        // Every publish to the source fails while a divert's target is missing, as after a failed earlier step.
        if let Self::CreateDivert(divert) = self {
            for target in divert.list_targets() {
                let response = jolokia
                    .execute_operation(node, "getAddressInfo", json!([target]))
                    .await?;
                response.into_value()?;
            }
        }
        let response = jolokia.execute_operation(node, &operation, arguments).await?;
        match self {
            Self::CreateAddress { .. } => response.ignore_error_code(ADDRESS_EXISTS),
            Self::DeleteAddress(_) => response.ignore_error_code(NO_SUCH_ADDRESS),
            Self::DestroyQueue(_) => response.ignore_error_code(NO_SUCH_QUEUE),
            // Artemis ignores a setting that it does not know.
            Self::SetSettings(_, desired) => {
                match settings::find_mismatch(desired, &response.parse_text()?) {
                    Some(name) => Err(ResourceError::new(
                        Reason::BrokerRefused,
                        format!("Artemis ignored the address setting {name}"),
                    )),
                    None => Ok(()),
                }
            }
            _ => response.into_value().map(drop),
        }
    }

    /// Returns the name and the arguments of the JMX operation.
    fn build_invocation(&self) -> (String, Value) {
        match self {
            Self::CreateAddress { name, routing_type } => {
                ("createAddress".into(), json!([name, routing_type]))
            }
            // Forced, because a plan does not see temporary subscriptions.
            Self::DeleteAddress(name) => (
                format_signature("deleteAddress", 1, &["boolean"]),
                json!([name, true]),
            ),
            Self::CreateQueue(queue) => (
                format_signature("createQueue", 1, &["boolean"]),
                json!([build_new_queue_configuration(queue).to_string(), true]),
            ),
            Self::UpdateQueue(queue) => (
                UPDATE_QUEUE.into(),
                json!([build_mutable_attributes(queue).to_string()]),
            ),
            Self::DestroyQueue(name) => (
                format_signature("destroyQueue", 1, &["boolean", "boolean"]),
                json!([name, true, false]),
            ),
            Self::CreateDivert(divert) => {
                let string = "java.lang.String";
                (
                    format_signature("createDivert", 4, &["boolean", string, string, string]),
                    json!([
                        divert.unique_name,
                        divert.unique_name,
                        divert.address,
                        divert.forwarding_address,
                        divert.exclusive,
                        divert.filter,
                        null,
                        divert.routing_type
                    ]),
                )
            }
            Self::UpdateDivert(divert) => (
                format_signature("updateDivert", 4, &["java.util.Map", "java.lang.String"]),
                json!([
                    divert.unique_name,
                    divert.forwarding_address,
                    divert.filter,
                    null,
                    null,
                    divert.routing_type
                ]),
            ),
            Self::DestroyDivert(name) => ("destroyDivert".into(), json!([name])),
            Self::SetSettings(name, settings) => (
                format_signature("addAddressSettings", 2, &[]),
                json!([name, json!(settings).to_string()]),
            ),
            Self::RemoveSettings(name) => ("removeAddressSettings".into(), json!([name])),
            Self::SetRoles(name, roles) => {
                let mut arguments = vec![name.clone()];
                for permission in PERMISSIONS {
                    arguments.push(join_names(
                        roles.keys().filter(|role| roles[*role].contains(permission)),
                    ));
                }
                (
                    format_signature("addSecuritySettings", arguments.len(), &[]),
                    json!(arguments),
                )
            }
            Self::RemoveRoles(name) => ("removeSecuritySettings".into(), json!([name])),
            Self::AddUser {
                name,
                password,
                roles,
            } => (
                "addUser".into(),
                json!([name, password, join_names(roles), false]),
            ),
            Self::ResetUser {
                name,
                password,
                roles,
                ..
            } => (
                format_signature("resetUser", 3, &["boolean"]),
                json!([name, password, join_names(roles), false]),
            ),
            Self::RemoveUser(name) => ("removeUser".into(), json!([name])),
        }
    }

    /// Uses one bulk request, so that an operator that crashes cannot leave a revoked connection open.
    async fn change_user(&self, jolokia: &Jolokia, node: &Node, change: Value) -> Result<(), ResourceError> {
        let mut requests = vec![
            change,
            node.build_exec_request("clearAuthenticationCache", json!([])),
            node.build_exec_request("clearAuthorizationCache", json!([])),
        ];
        if let Self::ResetUser {
            name,
            disconnect: true,
            ..
        }
        | Self::RemoveUser(name) = self
        {
            requests.push(node.build_exec_request("closeConnectionsForUser", json!([name])));
        }
        let request_count = requests.len();
        let mut responses = jolokia.send_batch(&node.agent, requests).await?;
        for _ in 0..request_count {
            responses.take_next()?.into_value()?;
        }
        Ok(())
    }
}
