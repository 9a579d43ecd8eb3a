//! Interprets the inventory of a full resync: counts, retained subscriptions and orphaned users.

use std::collections::HashMap;

use queueside_crds::dialects::get_dialect;
use queueside_crds::key::{Kind, ObjectKey};
use queueside_crds::names::{SubscriptionId, find_user_owner};
use queueside_crds::status::Status;

use crate::controller::store::ResourceStore;
use crate::provision::{Inventory, QueueStats};

/// The counts of one Queue or Topic.
pub struct CountUpdate {
    pub key: ObjectKey,
    /// Its current status, with the new counts and retained subscriptions.
    pub status: Status,
    /// The number of waiting messages in each of a Topic's subscriptions.
    pub subscription_backlogs: Box<[(SubscriptionId, u64)]>,
}

/// Computes the counts of every Queue and Topic on `broker`.
pub fn compute_counts(store: &ResourceStore, broker: &ObjectKey, inventory: &Inventory) -> Vec<CountUpdate> {
    let catalog = store.catalog();
    let Some(dialect) = catalog.get_broker_spec(broker).map(get_dialect) else {
        return Vec::new();
    };
    let mut subscriptions_by_topic: HashMap<&str, Vec<(SubscriptionId, QueueStats)>> = HashMap::new();
    for (queue, stats) in &inventory.queues {
        if let Some((id, topic)) = dialect.parse_subscription_queue(queue) {
            subscriptions_by_topic
                .entry(topic)
                .or_default()
                .push((id, *stats));
        }
    }
    let get_stats = |queue: &str| inventory.queues.get(queue).copied().unwrap_or_default();

    let mut updates = Vec::new();
    for key in catalog.list_referrers(broker) {
        let (Ok(resolved), Some(state)) = (catalog.resolve_destination(key), store.get_state(key)) else {
            continue;
        };
        let destination = resolved.destination;
        let mut subscriptions = Vec::new();
        let stats = if key.kind == Kind::Topic {
            subscriptions = subscriptions_by_topic
                .remove(destination.name.as_str())
                .unwrap_or_default();
            subscriptions
                .iter()
                .fold(QueueStats::ZERO, |sum, (_, stats)| sum + *stats)
        } else {
            get_stats(&destination.name)
        };
        let mut retained_subscriptions: Vec<String> = subscriptions
            .iter()
            .filter(|(id, _)| catalog.list_subscribers(key, id).next().is_none())
            .map(|(id, _)| id.to_string())
            .collect();
        retained_subscriptions.sort();
        let status = Status {
            messages: stats.messages,
            consumers: stats.consumers,
            dead_letters: destination
                .dead_letters
                .get_queue_name()
                .and_then(|queue| get_stats(queue).messages),
            retained_subscriptions,
            ..state.status.clone()
        };
        let backlogs = subscriptions
            .into_iter()
            .filter_map(|(id, stats)| Some((id, stats.messages?)));
        updates.push(CountUpdate {
            key: key.clone(),
            status,
            subscription_backlogs: backlogs.collect(),
        });
    }
    updates
}

/// Lists those of `users` that this installation created through `broker`, for an Endpoint that no longer
/// uses that Broker.
pub fn list_orphan_users(store: &ResourceStore, broker: &ObjectKey, users: &[String]) -> Vec<String> {
    let settings = store.settings();
    let is_orphan = |user: &&String| {
        let Some(endpoint) = find_user_owner(user, &settings.installation, broker) else {
            return false;
        };
        match store.get_state(&endpoint) {
            Some(state) => {
                state.spec_error.is_none() && state.has_all_results() && !state.uses_broker(broker)
            }
            // An Endpoint in a namespace that is not watched may exist.
            None => {
                let namespaces = &settings.watched_namespaces;
                namespaces.is_empty()
                    || namespaces
                        .iter()
                        .any(|namespace| **namespace == *endpoint.namespace)
            }
        }
    };
    users.iter().filter(is_orphan).cloned().collect()
}
