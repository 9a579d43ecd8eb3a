//! Resolves the topic subscriptions among the entries of an Endpoint's `receive`.
//!
//! Entries of one namespace that give the same subscription name share one queue. The entry in the oldest
//! Endpoint defines it, and an entry with another definition is a `Conflict`.

use queueside_config::ReceiveConfig;

use super::broker::TenantScope;
use super::endpoint::Resolver;
use super::receive::Source;
use super::topology::validate_filter;
use super::{ResolvedDestination, validate_deletion_policy};
use crate::catalog::Catalog;
use crate::dialects::get_dialect;
use crate::error::{Reason, ResourceError};
use crate::key::ObjectKey;
use crate::model::{Destination, Filter, Settings, Subscription, SubscriptionQueue};
use crate::names::SubscriptionId;
use crate::spec::{DeletionPolicy, Receive};

/// The settings on which entries must agree to share a subscription.
#[derive(PartialEq)]
struct SubscriptionDefinition {
    filter: Filter,
    single_active_consumer: bool,
    deletion_policy: DeletionPolicy,
}

impl From<&Receive> for SubscriptionDefinition {
    fn from(entry: &Receive) -> Self {
        let subscription = entry.subscription.clone().unwrap_or_default();
        Self {
            filter: Filter {
                selector: entry.selector.clone(),
                subjects: subscription.subjects,
            },
            single_active_consumer: subscription.single_active_consumer,
            deletion_policy: subscription.deletion_policy,
        }
    }
}

impl Catalog {
    /// Lists the entries that consume the Shared subscription `id` of `topic`, each with its Endpoint.
    pub fn list_subscribers<'a>(
        &'a self,
        topic: &'a ObjectKey,
        id: &'a SubscriptionId,
    ) -> impl Iterator<Item = (&'a ObjectKey, &'a Receive)> {
        let endpoints = self
            .list_referrers(topic)
            .filter(|key| *key.namespace == *id.namespace);
        let entries = endpoints.flat_map(|key| {
            let entries = self
                .get_endpoint_spec(key)
                .into_iter()
                .flat_map(|spec| &spec.receive);
            entries.map(move |entry| (key, entry))
        });
        entries.filter(move |(key, entry)| {
            entry.get_shared_subscription(key).as_ref() == Some(id)
                && entry.target().resolve_key(key) == *topic
        })
    }
}

impl Resolver<'_> {
    /// Resolves `entry`'s subscription to `topic`, and sets the fields of `config` that say how to attach to it.
    pub(super) fn resolve_subscription(
        &self,
        entry: &Receive,
        topic: &Destination,
        scope: &TenantScope<'_>,
        config: &mut ReceiveConfig,
    ) -> Result<Source, ResourceError> {
        let dialect = get_dialect(scope.spec);
        let definition = SubscriptionDefinition::from(entry);
        validate_filter(&definition.filter, topic, "subscription.subjects")?;

        let Some(id) = entry.get_shared_subscription(self.key) else {
            let source = dialect.build_per_pod_source(topic, &definition.filter)?;
            config.destination.terminus = match dialect.get_isolated_per_pod_terminus(topic) {
                Some(isolated_terminus) if self.has_managed_user(scope) => isolated_terminus,
                _ => source.terminus,
            };
            config.bindings = source.bindings;
            config.selector = source.selector;
            config.per_pod = true;
            return Ok(Source::PerPod);
        };

        self.validate_definition(&definition, &topic.key, &id)?;
        let queue = dialect.format_subscription_queue(&topic.name, &id);
        config.destination.terminus = dialect.build_shared_source(topic, &queue, &definition.filter)?;
        config.queue_name = Some(queue.clone());
        if definition.single_active_consumer {
            // A broker supports the setting on a subscription if it supports it on the topic.
            let mut exclusive_topic = topic.clone();
            exclusive_topic.settings = Settings {
                single_active_consumer: true,
                ..Settings::default()
            };
            dialect.validate_settings(&exclusive_topic, false)?;
        }
        validate_deletion_policy(definition.deletion_policy, scope.spec)?;
        Ok(Source::Shared(Box::new(Subscription {
            id,
            topic: topic.clone(),
            queue,
            filter: definition.filter,
            single_active_consumer: definition.single_active_consumer
                || topic.settings.single_active_consumer,
            deletion_policy: definition.deletion_policy,
        })))
    }

    /// Records that `entry`'s Shared subscription, if it has one, is no longer authorized.
    pub(super) fn revoke_subscription(&mut self, entry: &Receive, topic: &ResolvedDestination) {
        if let Some(id) = entry.get_shared_subscription(self.key)
            && let Some(broker_spec) = self.catalog.get_broker_spec(&topic.broker)
        {
            let topic_name = &topic.destination.name;
            let queue = SubscriptionQueue {
                topic: topic_name.clone(),
                queue: get_dialect(broker_spec).format_subscription_queue(topic_name, &id),
            };
            self.get_or_create_access(&topic.broker)
                .revoked_subscriptions
                .push(queue);
        }
    }

    /// Succeeds if `definition` equals that of the oldest entry that uses the subscription `id` of `topic`.
    fn validate_definition(
        &self,
        definition: &SubscriptionDefinition,
        topic: &ObjectKey,
        id: &SubscriptionId,
    ) -> Result<(), ResourceError> {
        let get_creation_order = |key: &ObjectKey| self.catalog.get_entry(key).map(|entry| entry.created);
        let subscribers = self.catalog.list_subscribers(topic, id);
        if let Some((owner, oldest_entry)) = subscribers.min_by_key(|(key, _)| get_creation_order(key))
            && SubscriptionDefinition::from(oldest_entry) != *definition
        {
            let message = format!(
                "{owner} defines the subscription {} with different settings: use the same settings, or set subscription.name",
                id.name
            );
            return Err(ResourceError::new(Reason::Conflict, message));
        }
        Ok(())
    }
}
