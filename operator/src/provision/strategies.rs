//! Proptest strategies for the desired state of a broker.
//!
//! They use few names, so that successive states often refer to objects that already exist.

use proptest::prelude::*;
use proptest::{collection, option, sample};
use queueside_config::SecretString;
use queueside_crds::key::{Kind, ObjectKey};
use queueside_crds::model::{
    DeadLetters, Destination, EndpointAccess, Filter, Permissions, Settings, Subscription, SubscriptionQueue,
};
use queueside_crds::names::{EndpointId, SubscriptionId, derive_dead_letter_queue_name};
use queueside_crds::spec::{DeletionPolicy, Routing};
use queueside_crds::units::{ByteSize, DurationSpec};

use super::desired::{DesiredEndpoint, DesiredState, Removal, User};

/// The broker-specific inputs of the strategies.
#[derive(Clone, Copy)]
pub struct BrokerTestParams {
    /// Returns the queue of the named Endpoint's subscription to the topic `news`.
    pub format_subscription_queue: fn(&str) -> String,
    /// The name of a `native` setting whose value is a number.
    pub native_setting: &'static str,
    /// A regular expression that generates selectors that the broker accepts.
    pub selector_pattern: &'static str,
}

impl BrokerTestParams {
    /// Returns the inputs for a broker that supports JMS selectors.
    pub fn for_jms_broker(format_subscription_queue: fn(&str) -> String) -> Self {
        Self {
            format_subscription_queue,
            native_setting: "defaultGroupBuckets",
            selector_pattern: "JMSPriority > [12]",
        }
    }
}

fn generate_destination(
    kind: Kind,
    name: &'static str,
    params: BrokerTestParams,
) -> impl Strategy<Value = Destination> {
    let own_dead_letters = DeadLetters::Own(derive_dead_letter_queue_name(name));
    let dead_letters = sample::select(vec![
        own_dead_letters,
        DeadLetters::Shared("failed".into()),
        DeadLetters::Broker,
    ]);
    let limits = (
        option::of(1..3u64),
        option::of(sample::select(vec![1 << 10, 1 << 30])),
        option::of(1..3u64),
    );
    (dead_letters, limits, any::<bool>(), option::of(1..3u64)).prop_map(
        move |(dead_letters, (max_messages, bytes, ttl), single_active_consumer, native_value)| Destination {
            key: ObjectKey::new(kind, "shop", name),
            name: name.into(),
            routing: (kind == Kind::Topic).then_some(Routing::Properties),
            settings: Settings {
                max_messages,
                max_bytes: bytes.map(|bytes| ByteSize { bytes }),
                message_ttl: ttl.map(DurationSpec::seconds),
                single_active_consumer,
                native: native_value
                    .map(|value| (params.native_setting.into(), value.into()))
                    .into_iter()
                    .collect(),
                ..Settings::default()
            },
            dead_letters,
            tenant_limits: None,
            queue_type: None,
            address: None,
        },
    )
}

fn generate_endpoint(
    name: &'static str,
    topic: Destination,
    params: BrokerTestParams,
) -> impl Strategy<Value = DesiredEndpoint> {
    let queue = (params.format_subscription_queue)(name);
    let generate_queues = || collection::btree_set(Just("orders".to_owned()), 0..2);
    let subscription_options = option::of((option::of(params.selector_pattern), any::<bool>()));
    // The outer option is whether the user is managed, and the inner one whether its password is known.
    let user_password = option::of(option::of("[ab]"));
    let inputs = (
        generate_queues(),
        generate_queues(),
        subscription_options,
        user_password,
    );
    inputs.prop_map(
        move |(send_queues, receive_queues, subscription_options, user_password)| {
            let key = ObjectKey::new(Kind::Endpoint, "shop", name);
            let mut access = EndpointAccess::new(EndpointId::new(Some("test"), &key));
            access.permissions = Permissions {
                requests: send_queues.clone(),
                send_queues,
                receive_queues,
                ..Permissions::default()
            };

            let subscription_queue = SubscriptionQueue {
                topic: topic.name.clone(),
                queue: queue.clone(),
            };
            if let Some((selector, single_active_consumer)) = subscription_options {
                access.permissions.subscriptions.insert(subscription_queue);
                access.subscriptions.push(Subscription {
                    id: SubscriptionId {
                        namespace: "shop".into(),
                        name: name.into(),
                    },
                    topic: topic.clone(),
                    queue: queue.clone(),
                    filter: Filter {
                        selector,
                        subjects: Vec::new(),
                    },
                    single_active_consumer,
                    deletion_policy: DeletionPolicy::Retain,
                });
            } else {
                access.revoked_subscriptions.push(subscription_queue);
            }

            let mut users = Vec::new();
            if let Some(password) = user_password {
                access.has_managed_user = true;
                users.push(User {
                    name: name.into(),
                    password: password.map(SecretString),
                });
            }
            DesiredEndpoint {
                key,
                access,
                active_entries: Default::default(),
                users,
            }
        },
    )
}

/// Generates the queue `orders`, the topic `news` and two Endpoints, or, in one case of five, their removal.
pub fn generate_desired_state(params: BrokerTestParams) -> impl Strategy<Value = DesiredState> {
    let destinations = (
        generate_destination(Kind::Queue, "orders", params),
        generate_destination(Kind::Topic, "news", params),
    );
    destinations.prop_flat_map(move |(queue, topic)| {
        let endpoints = ["a", "b"].map(|name| generate_endpoint(name, topic.clone(), params));
        (endpoints, proptest::bool::weighted(0.2)).prop_map(move |(endpoints, should_remove)| {
            let destinations = vec![queue.clone(), topic.clone()];
            if !should_remove {
                return DesiredState {
                    destinations,
                    endpoints: endpoints.into(),
                    ..DesiredState::default()
                };
            }
            let mut removals = Vec::from_iter(
                destinations
                    .into_iter()
                    .map(|destination| (destination.key.clone(), Removal::Destination(destination))),
            );
            for DesiredEndpoint { key, access, .. } in endpoints {
                let endpoint_removals = [
                    Removal::User(key.name.to_string()),
                    Removal::Replies(access.id.to_reply_name()),
                ];
                removals.extend(endpoint_removals.map(|removal| (key.clone(), removal)));
            }
            DesiredState {
                removals,
                ..DesiredState::default()
            }
        })
    })
}
