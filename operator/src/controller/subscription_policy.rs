//! Keeps the `deletionPolicy` of the subscriptions in an Endpoint's status in line with its spec.
//!
//! When an entry is removed from the spec, the status is the only record of its policy. That record decides
//! whether messages are deleted, so it says `Delete` only if the last spec that listed the subscription is
//! known to have said so.

use queueside_crds::key::ObjectKey;
use queueside_crds::spec::{DeletionPolicy, EndpointSpec};
use queueside_crds::status::SubscriptionStatus;

/// Updates `subscriptions` for a new version of the Endpoint `key`.
///
/// `spec` is absent if it cannot be read. `has_missed_spec` is true if there was a version between the last
/// one that the operator saw and this one.
pub fn refresh_deletion_policies(
    subscriptions: &mut [SubscriptionStatus],
    key: &ObjectKey,
    spec: Option<&EndpointSpec>,
    has_missed_spec: bool,
) {
    for subscription in subscriptions {
        let listed_policy = spec.and_then(|spec| find_listed_policy(subscription, key, spec));
        if let Some(policy) = listed_policy {
            subscription.deletion_policy = policy;
        } else if spec.is_none() || has_missed_spec {
            subscription.deletion_policy = DeletionPolicy::Retain;
        }
    }
}

fn find_listed_policy(
    subscription: &SubscriptionStatus,
    key: &ObjectKey,
    spec: &EndpointSpec,
) -> Option<DeletionPolicy> {
    let entry = spec.receive.iter().find(|entry| {
        entry
            .get_shared_subscription(key)
            .is_some_and(|id| id.name == subscription.name)
            && entry.target().resolve_key(key).to_namespaced_name() == subscription.topic
    })?;
    Some(
        entry
            .subscription
            .as_ref()
            .map(|options| options.deletion_policy)
            .unwrap_or_default(),
    )
}
