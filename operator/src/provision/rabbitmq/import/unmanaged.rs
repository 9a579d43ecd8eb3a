//! Names the objects that no resource describes: policies, shovels, federation, limits and permissions.
//!
//! Only names are read. The value of a parameter can contain a URI with a password.

use queueside_crds::error::ResourceError;
use serde::Deserialize;
use serde_json::json;

use super::is_derived;
use crate::provision::ImportListing;
use crate::provision::rabbitmq::client::RabbitMqClient;
use crate::provision::rabbitmq::listing::is_administrator;
use crate::provision::rabbitmq::observed::ObservedState;

/// Names the foreign policies and the operator policies.
pub fn skip_policies(observed: &ObservedState, listing: &mut ImportListing) {
    for policy in observed.foreign_policies.iter() {
        let reason = format!(
            "it stays in effect; of {}, each spec that it matches repeats the limits and routes",
            json!(policy.definition)
        );
        listing.skip("policy", &policy.name, reason);
    }
    for policy in observed.operator_policies.iter() {
        let reason = format!(
            "it stays in effect, and no spec can set {}",
            json!(policy.definition)
        );
        listing.skip("operator policy", &policy.name, reason);
    }
}

/// Names the virtual host's runtime parameters, which configure shovels, federation, limits and other plugins.
pub async fn skip_parameters(
    client: &RabbitMqClient,
    listing: &mut ImportListing,
) -> Result<(), ResourceError> {
    #[derive(Deserialize)]
    struct Parameter {
        vhost: String,
        component: String,
        name: String,
    }
    let parameters: Vec<Parameter> = client.get("parameters?columns=vhost,component,name").await?;
    for Parameter {
        vhost,
        component,
        name,
    } in parameters
    {
        if vhost == client.virtual_host() && !matches!(&*component, "policy" | "operator_policy") {
            listing.skip(
                component,
                name,
                "no resource describes it, and it stays in effect",
            );
        }
    }
    Ok(())
}

/// Names the users that have permissions on the virtual host, or says that they are not visible.
pub async fn skip_permissions(
    client: &RabbitMqClient,
    listing: &mut ImportListing,
) -> Result<(), ResourceError> {
    #[derive(Deserialize)]
    struct Grant {
        user: String,
        /// Present in a topic permission.
        exchange: Option<String>,
    }
    if !is_administrator(client).await? {
        let reason = "listing them needs the tag administrator; they stay in effect";
        listing.skip("permissions", "all users", reason);
        return Ok(());
    }
    for (collection, kind) in [
        ("permissions", "permissions"),
        ("topic-permissions", "topic permissions"),
    ] {
        let grants: Vec<Grant> = client
            .get(&client.format_object_path("vhosts", collection))
            .await?;
        for Grant { user, exchange } in grants.into_iter().filter(|grant| !is_derived(&grant.user)) {
            let name = exchange.map_or(user.clone(), |exchange| format!("{user} on {exchange}"));
            listing.skip(
                kind,
                name,
                "they stay in effect; an Endpoint gets a user of its own",
            );
        }
    }
    Ok(())
}
