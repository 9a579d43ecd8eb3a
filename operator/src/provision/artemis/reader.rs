//! Reads one node's state through Jolokia, in two bulk requests however many resources there are.
//!
//! The first has the listings and the lookups. The second has what depends on the first: the settings of
//! dead-letter and expiry addresses, the roles of single queues, and the queue attributes that the listing lacks.
//! Neither changes anything.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use queueside_crds::dialects::artemis::format_qualified_name;
use queueside_crds::error::{Reason, ResourceError};
use queueside_crds::names::SubscriptionId;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};

use super::acceptors::{self, Acceptor};
use super::actions::{UPDATE_QUEUE, build_queue_identity};
use super::lookups::Lookups;
use super::observed::{Address, BrokerAttributes, Divert, ObservedState, Queue};
use super::roles::Roles;
use super::{mbeans, roles, settings};
use crate::provision::jolokia::{self, BatchResponse, Jolokia, Node};

/// The oldest supported release, as major and minor version.
const MIN_VERSION: (u32, u32) = (2, 40);
/// Reply queues are deleted so often that a listing which included them might never succeed.
const NOT_TEMPORARY: &str = r#"{"field": "temporary", "operation": "EQUALS", "value": "false"}"#;
/// Artemis fails a listing if an object in it is deleted meanwhile.
const MAX_ATTEMPTS: usize = 4;

#[derive(Deserialize)]
struct Page<T> {
    data: Vec<T>,
}

#[derive(Deserialize)]
struct User {
    username: String,
    roles: BTreeSet<String>,
}

/// The part of a `QueueConfiguration` that no listing or attribute shows.
#[derive(Deserialize)]
#[serde(rename_all = "kebab-case")]
struct UnlistedAttributes {
    non_destructive: Option<bool>,
    auto_delete_message_count: Option<i64>,
}

/// Reads the listings of `node`, and `lookups`. Fails with `Unsupported` if its release is too old.
pub async fn read_node(
    jolokia: &Jolokia,
    node: Arc<Node>,
    lookups: &Lookups,
) -> Result<ObservedState, ResourceError> {
    let mut attempt = 1;
    let mut observed = loop {
        match read_listings(jolokia, node.clone(), lookups).await {
            Err(error) if error.reason == Reason::BrokerRefused && attempt < MAX_ATTEMPTS => attempt += 1,
            result => break result?,
        }
    };
    read_details(jolokia, &mut observed, lookups).await?;
    Ok(observed)
}

async fn read_listings(
    jolokia: &Jolokia,
    node: Arc<Node>,
    lookups: &Lookups,
) -> Result<ObservedState, ResourceError> {
    let addresses = lookups.list_matches();
    let role_matches = || addresses.iter().chain(&lookups.role_matches);
    let mut requests = vec![
        jolokia::build_read_request(&node.mbean, &BrokerAttributes::ATTRIBUTES),
        jolokia::build_read_request(&mbeans::format_acceptor_pattern(&node), &acceptors::ATTRIBUTES),
        jolokia::build_read_request(&mbeans::format_divert_pattern(&node), &Divert::ATTRIBUTES),
        node.build_exec_request("listNetworkTopology", json!([])),
        node.build_exec_request(
            "listQueues(java.lang.String,int,int)",
            json!([NOT_TEMPORARY, -1, -1]),
        ),
        node.build_exec_request("listAddresses(java.lang.String,int,int)", json!(["", -1, -1])),
    ];
    if lookups.needs_users {
        requests.push(node.build_exec_request("listUser", json!([""])));
    }
    requests.extend(
        addresses
            .iter()
            .map(|address| build_settings_request(&node, address)),
    );
    requests.extend(role_matches().map(|name| build_roles_request(&node, name)));

    let mut responses = jolokia.send_batch(&node.agent, requests).await?;
    let broker: BrokerAttributes = responses.take_next()?.parse()?;
    check_version(&broker)?;
    let mut observed = ObservedState::new(node, broker);
    // A login that may not read the acceptors can still provision for senders.
    let acceptors: Vec<Acceptor> = responses.take_next()?.parse_mbeans().unwrap_or_default();
    observed.delivery_race = acceptors::find_delivery_race(&acceptors);
    for divert in responses.take_next()?.parse_mbeans::<Divert>()? {
        observed.diverts.insert(divert.unique_name.clone(), divert);
    }
    observed.members = responses.take_next()?.parse_text()?;
    for queue in responses.take_next()?.parse_text::<Page<Queue>>()?.data {
        observed.insert_queue(queue);
    }
    for address in responses.take_next()?.parse_text::<Page<Address>>()?.data {
        observed.addresses.insert(address.name.clone(), address);
    }
    if lookups.needs_users {
        let users = responses.take_next()?.parse_text::<Vec<User>>();
        observed.users = users.map(|users| {
            users
                .into_iter()
                .map(|user| (user.username, user.roles))
                .collect()
        });
    }
    observed.settings = parse_lookups(addresses.iter(), &mut responses, |settings| settings)?;
    observed.roles = parse_role_lookups(role_matches(), &mut responses)?;
    Ok(observed)
}

async fn read_details(
    jolokia: &Jolokia,
    observed: &mut ObservedState,
    lookups: &Lookups,
) -> Result<(), ResourceError> {
    let node = observed.node.clone();
    let target_addresses = lookups.list_dependent_addresses(observed);
    let role_matches = lookups.list_dependent_role_matches(observed);
    let clone_queues_on = |addresses: &BTreeSet<String>| -> Vec<Queue> {
        addresses
            .iter()
            .flat_map(|address| observed.list_queues_on(address))
            .cloned()
            .collect()
    };
    let mut inspected_queues = clone_queues_on(&lookups.addresses);
    inspected_queues.retain(|queue| needs_unlisted_attributes(observed, lookups, queue));
    let measured_queues = clone_queues_on(&lookups.measured_addresses);

    let mut requests: Vec<Value> = target_addresses
        .iter()
        .map(|address| build_settings_request(&node, address))
        .collect();
    requests.extend(role_matches.iter().map(|name| build_roles_request(&node, name)));
    // An update that changes nothing is the only operation that returns a queue's whole configuration.
    for queue in &inspected_queues {
        requests
            .push(node.build_exec_request(UPDATE_QUEUE, json!([build_queue_identity(queue).to_string()])));
    }
    for queue in &measured_queues {
        requests.push(jolokia::build_read_request(
            &mbeans::format_queue_mbean(&node, queue),
            &["PersistentSize", "Name"],
        ));
    }
    if requests.is_empty() {
        return Ok(());
    }

    let mut responses = jolokia.send_batch(&node.agent, requests).await?;
    observed.settings.extend(parse_lookups(
        target_addresses.iter(),
        &mut responses,
        |settings| settings,
    )?);
    observed
        .roles
        .extend(parse_role_lookups(role_matches.iter(), &mut responses)?);
    // A queue may have been deleted meanwhile, and a read-only login may not update one. The checks then
    // assume that the queue has its address's defaults.
    for mut queue in inspected_queues {
        if let Ok(attributes) = responses.take_next()?.parse_text::<UnlistedAttributes>() {
            queue.non_destructive = attributes.non_destructive;
            queue.auto_delete_message_count = attributes.auto_delete_message_count;
            observed.insert_queue(queue);
        }
    }
    for Queue { name, .. } in measured_queues {
        let attributes = responses.take_next()?.into_value().unwrap_or_default();
        if let Some(queue) = observed.queues.get_mut(&name) {
            queue.stored_bytes = attributes["PersistentSize"].as_u64().unwrap_or(0);
        }
    }
    Ok(())
}

/// A queue with a filter is left out where possible, since the update would undo a concurrent change to it.
fn needs_unlisted_attributes(observed: &ObservedState, lookups: &Lookups, queue: &Queue) -> bool {
    let qualified_name = format_qualified_name(&queue.address, &queue.name);
    if queue.is_jms_queue() || lookups.inspects_all_queues || lookups.queue_matches.contains(&qualified_name)
    {
        return queue.filter.is_empty();
    }
    let address_settings = [
        observed.get_settings(&queue.address),
        observed.get_inherited_settings(&queue.address),
    ];
    SubscriptionId::from_queue_name(&queue.name).is_some()
        && address_settings
            .iter()
            .any(|settings| settings::is_enabled(settings, "defaultNonDestructive"))
}

fn build_settings_request(node: &Node, address: &str) -> Value {
    node.build_exec_request("getAddressSettingsAsJSON", json!([address]))
}

fn build_roles_request(node: &Node, match_name: &str) -> Value {
    node.build_exec_request("getRolesAsJSON", json!([match_name]))
}

fn parse_role_lookups<'a>(
    names: impl Iterator<Item = &'a String>,
    responses: &mut BatchResponse,
) -> Result<HashMap<String, Arc<Roles>>, ResourceError> {
    parse_lookups(names, responses, |rows: Vec<Map<String, Value>>| {
        roles::parse_roles(&rows)
    })
}

fn check_version(broker: &BrokerAttributes) -> Result<(), ResourceError> {
    if broker.is_at_least(MIN_VERSION) {
        return Ok(());
    }
    let version = &broker.version;
    let (min_major, min_minor) = MIN_VERSION;
    let message =
        format!("Artemis {version} is not supported: upgrade the broker to {min_major}.{min_minor} or later");
    Err(ResourceError::new(Reason::Unsupported, message))
}

/// Parses one response for each of `names`. Most names inherit the same, so equal responses share one copy.
fn parse_lookups<'a, Raw: DeserializeOwned, T>(
    names: impl Iterator<Item = &'a String>,
    responses: &mut BatchResponse,
    convert: impl Fn(Raw) -> T,
) -> Result<HashMap<String, Arc<T>>, ResourceError> {
    let mut values_by_name = HashMap::new();
    let mut values_by_text = HashMap::<String, Arc<T>>::new();
    for name in names {
        let text: String = responses.take_next()?.parse()?;
        let value = match values_by_text.get(&text) {
            Some(value) => value.clone(),
            None => Arc::new(convert(
                serde_json::from_str(&text).map_err(jolokia::create_parse_error)?,
            )),
        };
        values_by_text.insert(text, value.clone());
        values_by_name.insert(name.clone(), value);
    }
    Ok(values_by_name)
}

#[cfg(test)]
mod tests {
    use super::{BrokerAttributes, ResourceError};

    fn check_version(version: &str) -> Result<(), ResourceError> {
        super::check_version(&BrokerAttributes {
            version: version.into(),
            ..BrokerAttributes::default()
        })
    }

    #[test]
    fn release_below_minimum_is_refused_by_version() {
        for version in ["2.40.0", "2.100.1", "2.40.0.redhat-00004", "3.0.0-SNAPSHOT"] {
            assert_eq!(check_version(version), Ok(()));
        }
        for version in ["2.39.0", "2.9.0", "1.50.0", "unknown"] {
            let message = check_version(version).unwrap_err().message;
            assert!(message.contains(version) && message.contains("2.40"), "{message}");
        }
    }
}
