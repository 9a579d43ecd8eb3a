//! Reads one virtual host from the management API's listings.
//!
//! No response contains another virtual host's objects, and only users and permissions need the tag
//! `administrator`. The definitions export has neither property, so it is never used.

use queueside_crds::dialects::rabbitmq::{BUILT_IN_EXCHANGES, get_exchange_type};
use queueside_crds::error::ResourceError;
use queueside_crds::key::ObjectKey;
use serde::Deserialize;
use serde_json::Value;

use super::client::RabbitMqClient;
use super::observed::{
    Accounts, Binding, Exchange, MissingVirtualHost, ObservedState, Permissions, Policy, Queue, QueueCounts,
    User,
};
use super::version::Version;
use crate::provision::desired::{DesiredState, Removal};
use crate::provision::{Inventory, QueueStats};

const QUEUE_COLUMNS: &str =
    "name,type,durable,auto_delete,exclusive,arguments,policy,operator_policy,effective_policy_definition";
const EXCHANGE_COLUMNS: &str = "name,type,durable,auto_delete,internal,arguments";
const BINDING_COLUMNS: &str = "source,destination,destination_type,routing_key,arguments";
const COUNT_COLUMNS: &str = "name,messages_ready,messages,message_bytes,consumers";
/// Excludes the queues that the broker names. They are created and deleted constantly, which shifts pages.
const NAMED_QUEUES_PATTERN: &str = r"^(?!amq\.)";
const MANAGED_USERS_PATTERN: &str = r"^_qs\.u\.";

/// Reads everything that planning `desired` needs. Fails if the version of `broker` is not supported, or if its
/// virtual host is missing and cannot be created.
pub async fn observe(
    client: &RabbitMqClient,
    broker: &ObjectKey,
    desired: &DesiredState,
) -> Result<(ObservedState, Inventory), ResourceError> {
    // The listings of an unsupported version may not parse, so the version's error takes precedence.
    let version_text = get_version_text(client).await?;
    let version = Version::parse_supported(&version_text)?;
    let policies = client
        .get_optional(&client.format_collection_path("policies"))
        .await?;
    let has_virtual_host = policies.is_some();
    let list_objects = async {
        match policies {
            Some(policies) => tokio::try_join!(
                list_topology(client, policies),
                list_queue_counts(client, desired)
            ),
            None => Ok((describe_missing_host(client, broker).await?, Vec::new())),
        }
    };
    let ((mut observed, queue_counts), identity, accounts) = tokio::try_join!(
        list_objects,
        get_identity(client),
        list_accounts(client, desired, has_virtual_host),
    )?;
    let mut inventory = Inventory {
        identity,
        version: version_text,
        ..Inventory::default()
    };
    for counts in queue_counts {
        let stats = QueueStats {
            messages: counts.messages_ready,
            consumers: counts.consumers,
        };
        inventory.queues.insert(counts.name.clone(), stats);
        observed.queue_counts.insert(counts.name.clone(), counts);
    }
    if desired.is_full_resync
        && let Some(accounts) = &accounts
    {
        inventory.users = accounts.users.keys().cloned().collect();
    }
    observed.version = version;
    observed.accounts = accounts;
    Ok((observed, inventory))
}

async fn get_version_text(client: &RabbitMqClient) -> Result<String, ResourceError> {
    #[derive(Deserialize)]
    struct Overview {
        rabbitmq_version: String,
    }
    if let Some(version) = client.get_optional("version").await? {
        return Ok(version);
    }
    // RabbitMQ 3 has only the overview, which counts the objects of every virtual host.
    let overview: Overview = client.get("overview?disable_stats=true").await?;
    Ok(overview.rabbitmq_version)
}

/// Returns an empty string if the broker does not list its cluster id. The format is stored in Broker statuses.
async fn get_identity(client: &RabbitMqClient) -> Result<String, ResourceError> {
    #[derive(Deserialize)]
    struct Parameter {
        name: String,
        value: Value,
    }
    let parameters: Vec<Parameter> = client.get("global-parameters").await?;
    Ok(parameters
        .iter()
        .find(|parameter| parameter.name == "internal_cluster_id")
        .map(|cluster_id| format!("{} {}", cluster_id.value, client.virtual_host()))
        .unwrap_or_default())
}

/// Returns the state that the virtual host has once it is created.
async fn describe_missing_host(
    client: &RabbitMqClient,
    broker: &ObjectKey,
) -> Result<ObservedState, ResourceError> {
    if !is_administrator(client).await? {
        return Err(client.create_missing_host_error(
            "the user of management.secretRef needs the tag administrator to create it. Add the tag, create it on \
             the broker",
        ));
    }
    let mut observed = ObservedState::default();
    observed.missing_virtual_host = Some(MissingVirtualHost {
        name: client.virtual_host().to_owned(),
        broker: broker.clone(),
    });
    for (name, routing) in BUILT_IN_EXCHANGES {
        observed
            .exchanges
            .insert(name.into(), Exchange::new(name, get_exchange_type(routing)));
    }
    Ok(observed)
}

/// Returns the path of a listing that the broker serves from its metadata store, without calling a queue process.
fn format_listing_path(client: &RabbitMqClient, collection: &str, columns: &str) -> String {
    let collection_path = client.format_collection_path(collection);
    format!("{collection_path}?disable_stats=true&columns={columns}")
}

/// Lists the queues whose names match `name_pattern`, and possibly others.
pub async fn list_queues(client: &RabbitMqClient, name_pattern: &str) -> Result<Vec<Queue>, ResourceError> {
    let path = format_listing_path(client, "queues", QUEUE_COLUMNS) + "&enable_queue_totals=false";
    client.list_paged(&path, name_pattern).await
}

async fn list_topology(
    client: &RabbitMqClient,
    policies: Vec<Policy>,
) -> Result<ObservedState, ResourceError> {
    let exchanges_path = format_listing_path(client, "exchanges", EXCHANGE_COLUMNS);
    let bindings_path = format_listing_path(client, "bindings", BINDING_COLUMNS);
    let operator_policies_path = client.format_collection_path("operator-policies");
    let (queues, exchanges, bindings, operator_policies) = tokio::try_join!(
        list_queues(client, NAMED_QUEUES_PATTERN),
        client.list_paged::<Exchange>(&exchanges_path, ""),
        // Bindings cannot be filtered by name, so those of reply queues would shift every page.
        client.get::<Vec<Binding>>(&bindings_path),
        client.get::<Vec<Policy>>(&operator_policies_path),
    )?;
    let mut observed = ObservedState::default();
    for queue in queues {
        observed.queues.insert(queue.name.clone(), queue);
    }
    for exchange in exchanges {
        observed.exchanges.insert(exchange.name.clone(), exchange);
    }
    for binding in bindings {
        observed.add_binding(binding);
    }
    for policy in policies {
        observed.add_policy(policy);
    }
    for policy in operator_policies {
        observed.operator_policies.insert(policy);
    }
    Ok(observed)
}

async fn list_queue_counts(
    client: &RabbitMqClient,
    desired: &DesiredState,
) -> Result<Vec<QueueCounts>, ResourceError> {
    if !desired.is_full_resync {
        return Ok(Vec::new());
    }
    // `enable_queue_totals` takes effect only if the metrics collector is disabled.
    let queues_path = client.format_collection_path("queues");
    let path = format!("{queues_path}?enable_queue_totals=true&columns={COUNT_COLUMNS}");
    client.list_paged(&path, NAMED_QUEUES_PATTERN).await
}

/// Whether the management user has the tag `administrator`. The broker logs a warning for each request that it
/// denies, so ask before a request that needs the tag.
pub async fn is_administrator(client: &RabbitMqClient) -> Result<bool, ResourceError> {
    #[derive(Deserialize)]
    struct CurrentUser {
        tags: Vec<String>,
    }
    let current_user: CurrentUser = client.get("whoami").await?;
    Ok(current_user.tags.iter().any(|tag| tag == "administrator"))
}

async fn list_accounts(
    client: &RabbitMqClient,
    desired: &DesiredState,
    has_virtual_host: bool,
) -> Result<Option<Accounts>, ResourceError> {
    let is_user_removal = |(_, removal): &(_, Removal)| matches!(removal, Removal::User(_));
    let needs_accounts = desired.is_full_resync
        || desired
            .endpoints
            .iter()
            .any(|endpoint| endpoint.access.has_managed_user || !endpoint.users.is_empty())
        || desired.removals.iter().any(is_user_removal);
    if !needs_accounts || !is_administrator(client).await? {
        return Ok(None);
    }
    let list_permissions = async {
        if !has_virtual_host {
            return Ok(Vec::new());
        }
        client
            .get::<Vec<Permissions>>(&client.format_object_path("vhosts", "permissions"))
            .await
    };
    let (users, permissions) = tokio::try_join!(
        client.list_paged::<User>(
            "users?columns=name,password_hash,hashing_algorithm,tags",
            MANAGED_USERS_PATTERN
        ),
        list_permissions,
    )?;
    let mut accounts = Accounts::default();
    for user in users {
        accounts.users.insert(user.name.clone(), user);
    }
    for patterns in permissions {
        accounts.permissions.insert(patterns.user.clone(), patterns);
    }
    Ok(Some(accounts))
}
