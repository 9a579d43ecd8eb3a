//! Decides which Shared subscriptions are deleted, and which ones an Endpoint's status lists.
//!
//! Deleting a subscription destroys messages, so one is deleted only if no Endpoint is known to use it and
//! none might: an Endpoint whose spec cannot be read counts as listing all that its status lists.

use queueside_crds::key::{Kind, ObjectKey};
use queueside_crds::model::SubscriptionQueue;
use queueside_crds::names::SubscriptionId;
use queueside_crds::resolve::ResolvedEndpoint;
use queueside_crds::spec::DeletionPolicy;
use queueside_crds::status::SubscriptionStatus;

use crate::controller::resource_state::ResourceState;
use crate::controller::store::ResourceStore;

/// The subscriptions that a Topic's annotation names.
#[derive(Default)]
pub struct DeletionRequest {
    /// Those that no Endpoint lists.
    pub to_delete: Vec<SubscriptionId>,
    /// The names that are malformed or still in use.
    pub skipped: Vec<String>,
}

/// Reads the annotation of `topic`, unless it has been carried out.
pub fn parse_deletion_request(
    store: &ResourceStore,
    topic: &ObjectKey,
    state: &ResourceState,
) -> DeletionRequest {
    let mut request = DeletionRequest::default();
    if topic.kind != Kind::Topic || state.is_action_done {
        return request;
    }
    let annotation = state.metadata.action_annotation.as_deref().unwrap_or_default();
    for path in annotation
        .split(',')
        .map(str::trim)
        .filter(|path| !path.is_empty())
    {
        let id = path
            .split_once('/')
            .and_then(|(namespace, name)| SubscriptionId::try_new(namespace, name));
        match id.filter(|id| !is_listed(store, topic, id)) {
            Some(id) => request.to_delete.push(id),
            None => request.skipped.push(path.to_owned()),
        }
    }
    request
}

/// Lists the subscriptions on `broker` that the Endpoint `key` had with `deletionPolicy: Delete`, and that
/// nothing uses any more.
pub fn list_subscriptions_to_delete(
    store: &ResourceStore,
    key: &ObjectKey,
    state: &ResourceState,
    resolved: Option<&ResolvedEndpoint>,
    broker: &ObjectKey,
) -> Vec<SubscriptionQueue> {
    let mut queues = Vec::new();
    for subscription in &state.status.subscriptions {
        if subscription.deletion_policy != DeletionPolicy::Delete
            || subscription.broker != broker.to_namespaced_name()
        {
            continue;
        }
        let queue = SubscriptionQueue {
            topic: subscription.topic_name.clone(),
            queue: subscription.queue.clone(),
        };
        // Another Topic resource may have taken over the name, and with it the queue.
        let mut accesses = resolved.into_iter().flat_map(|resolved| resolved.access.values());
        if accesses.any(|access| access.permissions.subscriptions.contains(&queue)) {
            continue;
        }
        let Some((topic, id)) = parse_subscription(key, subscription) else {
            continue;
        };
        if !is_listed(store, &topic, &id) && !is_retained_elsewhere(store, key, subscription) {
            queues.push(queue);
        }
    }
    queues
}

/// Returns the Endpoint's current subscriptions, and its earlier ones that may still need to be deleted.
pub fn build_subscription_statuses(
    store: &ResourceStore,
    key: &ObjectKey,
    state: &ResourceState,
    resolved: &ResolvedEndpoint,
) -> Vec<SubscriptionStatus> {
    let mut statuses = Vec::new();
    for (broker, access) in resolved
        .access
        .iter()
        .filter(|(broker, _)| store.catalog().is_provisioned(broker))
    {
        statuses.extend(
            access
                .subscriptions
                .iter()
                .map(|subscription| SubscriptionStatus {
                    topic: subscription.topic.key.to_namespaced_name(),
                    name: subscription.id.name.clone(),
                    broker: broker.to_namespaced_name(),
                    topic_name: subscription.topic.name.clone(),
                    queue: subscription.queue.clone(),
                    deletion_policy: subscription.deletion_policy,
                }),
        );
    }
    for earlier in &state.status.subscriptions {
        if statuses.iter().any(|current| has_same_queue(current, earlier)) {
            continue;
        }
        // The spec can still list a subscription that does not resolve, such as one of a deleted Topic.
        let is_in_spec = parse_subscription(key, earlier).is_some_and(|(topic, id)| {
            store
                .catalog()
                .list_subscribers(&topic, &id)
                .any(|(endpoint, _)| endpoint == key)
        });
        let has_broker_failed = state
            .list_broker_errors()
            .any(|(broker, _)| broker.to_namespaced_name() == earlier.broker);
        if is_in_spec || has_broker_failed {
            statuses.push(earlier.clone());
        }
    }
    statuses
}

/// Returns true if some Endpoint lists the subscription `id` of `topic`, or might.
fn is_listed(store: &ResourceStore, topic: &ObjectKey, id: &SubscriptionId) -> bool {
    if store.catalog().list_subscribers(topic, id).next().is_some() {
        return true;
    }
    store
        .list_endpoints(&id.namespace)
        .filter(|(_, state)| state.spec_error.is_some())
        .flat_map(|(_, state)| &state.status.subscriptions)
        .any(|subscription| subscription.name == id.name && subscription.topic == topic.to_namespaced_name())
}

/// Returns true if another Endpoint, which may be being deleted too, has the same queue with `Retain`.
fn is_retained_elsewhere(store: &ResourceStore, key: &ObjectKey, subscription: &SubscriptionStatus) -> bool {
    store
        .list_endpoints(&key.namespace)
        .flat_map(|(_, state)| &state.status.subscriptions)
        .any(|candidate| {
            has_same_queue(candidate, subscription) && candidate.deletion_policy == DeletionPolicy::Retain
        })
}

fn has_same_queue(left: &SubscriptionStatus, right: &SubscriptionStatus) -> bool {
    left.broker == right.broker && left.queue == right.queue
}

fn parse_subscription(
    endpoint: &ObjectKey,
    subscription: &SubscriptionStatus,
) -> Option<(ObjectKey, SubscriptionId)> {
    let id = SubscriptionId {
        namespace: endpoint.namespace.to_string(),
        name: subscription.name.clone(),
    };
    Some((
        ObjectKey::from_namespaced_name(Kind::Topic, &subscription.topic)?,
        id,
    ))
}
