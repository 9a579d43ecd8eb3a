//! The writes that a plan consists of, and the management API requests that perform them.

use queueside_crds::error::ResourceError;
use queueside_crds::names::encode_path_segment;
use reqwest::Method;
use serde::Deserialize;
use serde_json::json;

use super::client::RabbitMqClient;
use super::observed::{Arguments, Binding, DestinationType, Exchange, Permissions, Policy, User};

/// One write to the broker. Each is idempotent.
#[derive(Clone, Debug, PartialEq)]
pub enum Action {
    /// Creates the virtual host. RabbitMQ gives its creator full permissions on it.
    PutVirtualHost,
    /// Declares a durable queue.
    PutQueue { name: String, arguments: Arguments },
    /// Declares an exchange.
    PutExchange(Exchange),
    /// Creates or replaces a policy.
    PutPolicy(Policy),
    /// Creates or replaces a user.
    PutUser(User),
    /// Replaces a user's permissions on the virtual host.
    PutPermissions(Permissions),
    /// Creates a binding.
    Bind(Binding),
    /// Deletes a binding.
    Unbind(Binding),
    /// Deletes a queue with its messages and bindings.
    DeleteQueue(String),
    /// Deletes an exchange with its bindings.
    DeleteExchange(String),
    /// Deletes a policy.
    DeletePolicy(String),
    /// Deletes a user, which closes its connections.
    DeleteUser(String),
    /// Closes all connections of a user.
    CloseConnections { user: String },
}

impl Action {
    /// Performs the write.
    pub async fn apply(&self, client: &RabbitMqClient) -> Result<(), ResourceError> {
        let put = async |path: String, body| client.write(Method::PUT, &path, Some(body)).await;
        let delete = async |path: String| client.write(Method::DELETE, &path, None).await;
        match self {
            Self::PutVirtualHost => put(client.format_collection_path("vhosts"), json!({})).await,
            Self::PutQueue { name, arguments } => {
                let body = json!({"durable": true, "arguments": arguments});
                put(client.format_object_path("queues", name), body).await
            }
            Self::PutExchange(exchange) => {
                put(
                    client.format_object_path("exchanges", &exchange.name),
                    json!(exchange),
                )
                .await
            }
            Self::PutPolicy(policy) => {
                put(client.format_object_path("policies", &policy.name), json!(policy)).await
            }
            Self::PutUser(user) => {
                put(format!("users/{}", encode_path_segment(&user.name)), json!(user)).await
            }
            Self::PutPermissions(permissions) => {
                let path = client.format_object_path("permissions", &permissions.user);
                put(path, json!(permissions)).await
            }
            Self::Bind(binding) => {
                let path = format_binding_path(client, binding);
                client.write(Method::POST, &path, Some(json!(binding))).await
            }
            Self::Unbind(binding) => delete_binding(client, binding).await,
            Self::DeleteQueue(name) => delete(client.format_object_path("queues", name)).await,
            Self::DeleteExchange(name) => delete(client.format_object_path("exchanges", name)).await,
            Self::DeletePolicy(name) => delete(client.format_object_path("policies", name)).await,
            Self::DeleteUser(name) => delete(format!("users/{}", encode_path_segment(name))).await,
            Self::CloseConnections { user } => {
                delete(format!("connections/username/{}", encode_path_segment(user))).await
            }
        }
    }
}

fn format_binding_path(client: &RabbitMqClient, binding: &Binding) -> String {
    let type_segment = match binding.destination_type {
        DestinationType::Queue => "q",
        DestinationType::Exchange => "e",
    };
    format!(
        "{}/e/{}/{type_segment}/{}",
        client.format_collection_path("bindings"),
        encode_path_segment(&binding.source),
        encode_path_segment(&binding.destination)
    )
}

/// A binding is addressed by a hash of its arguments, which only the broker can compute.
async fn delete_binding(client: &RabbitMqClient, binding: &Binding) -> Result<(), ResourceError> {
    #[derive(Deserialize)]
    struct ListedBinding {
        #[serde(flatten)]
        binding: Binding,
        properties_key: String,
    }
    let path = format_binding_path(client, binding);
    let listed_bindings: Option<Vec<ListedBinding>> = client.get_optional(&path).await?;
    for listed in listed_bindings.into_iter().flatten() {
        if listed.binding == *binding {
            let binding_path = format!("{path}/{}", encode_path_segment(&listed.properties_key));
            client.write(Method::DELETE, &binding_path, None).await?;
        }
    }
    Ok(())
}
