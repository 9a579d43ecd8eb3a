//! The names that queueside derives. They are stored on brokers, so their format must never change.
//!
//! A user's name may not start with [`RESERVED_PREFIX`], and one that collides with a default dead-letter queue is
//! a conflict. Two derived names cannot collide: each kind has its own letter after the prefix, and Kubernetes
//! names are joined with `_`, which they cannot contain.

use std::fmt;

pub use queueside_config::encode_path_segment;
use sha2::{Digest, Sha256};

use crate::key::{Kind, ObjectKey, is_dns_label};

/// The prefix of the broker objects that queueside creates for its own use.
pub const RESERVED_PREFIX: &str = "_qs.";
/// The suffix of a default dead-letter queue.
pub const DEAD_LETTER_SUFFIX: &str = ".dlq";
/// The prefix of every reply exchange and reply address. An [`EndpointId`] follows it.
pub const REPLY_PREFIX: &str = "_qs.r.";
/// The default installation name of `plan` and `apply`.
pub const LOCAL_INSTALLATION: &str = "local";

/// The prefix of a Shared subscription's queue.
pub const SUBSCRIPTION_PREFIX: &str = "_qs.s.";
const USER_PREFIX: &str = "_qs.u.";

/// Returns the name of the default dead-letter queue of the queue or topic `name`.
pub fn derive_dead_letter_queue_name(name: &str) -> String {
    format!("{name}{DEAD_LETTER_SUFFIX}")
}

/// Returns the name of the default dead-letter queue of the built-in topic `name`, whose prefix the broker reserves.
pub fn derive_built_in_dead_letter_queue_name(name: &str) -> String {
    format!("{RESERVED_PREFIX}d.{name}")
}

/// Returns the name of the Secret that contains the config of the Endpoint named `endpoint`.
pub fn derive_config_secret_name(endpoint: &str) -> String {
    format!("queueside-{endpoint}")
}

/// Replaces dots, at which brokers split names. This is reversible, because a Kubernetes name contains no
/// `_`.
fn escape_dots(name: &str) -> String {
    name.replace('.', "__")
}

fn unescape_dots(name: &str) -> String {
    name.replace("__", ".")
}

/// Returns the first `byte_count` bytes of the SHA-256 of `text`, in hexadecimal.
pub fn compute_short_hash(text: &str, byte_count: usize) -> String {
    Sha256::digest(text)
        .iter()
        .take(byte_count)
        .map(|byte| format!("{byte:02x}"))
        .collect()
}

/// Identifies a Shared subscription within its topic. Displays as `namespace/name`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct SubscriptionId {
    /// The namespace of the Endpoints that share it.
    pub namespace: String,
    /// The entry's `subscription.name`, or else the Endpoint's name.
    pub name: String,
}

impl SubscriptionId {
    /// Encodes the id as a string without dots, for use in a broker name.
    pub fn encode(&self) -> String {
        format!("{}_{}", self.namespace, escape_dots(&self.name))
    }

    /// Decodes the result of [`Self::encode`]. Returns `None` for any other string.
    pub fn decode(encoded_id: &str) -> Option<Self> {
        let (namespace, name) = encoded_id.split_once('_')?;
        Self::try_new(namespace, &unescape_dots(name))
    }

    /// Creates an id. Returns `None` unless `namespace` and `name` consist of DNS labels.
    pub fn try_new(namespace: &str, name: &str) -> Option<Self> {
        let is_valid = name.split('.').chain([namespace]).all(is_dns_label);
        is_valid.then(|| Self {
            namespace: namespace.into(),
            name: name.into(),
        })
    }

    /// Returns the name of the subscription's queue for `topic`, on a broker that prescribes no format.
    pub fn to_queue_name(&self, topic: &str) -> String {
        format!("{SUBSCRIPTION_PREFIX}{}.{topic}", self.encode())
    }

    /// Returns the subscription and the topic name of `queue`: the inverse of [`Self::to_queue_name`].
    pub fn from_queue_name(queue: &str) -> Option<(Self, &str)> {
        let (encoded_id, topic) = queue.strip_prefix(SUBSCRIPTION_PREFIX)?.split_once('.')?;
        Some((Self::decode(encoded_id)?, topic))
    }
}

impl fmt::Display for SubscriptionId {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}/{}", self.namespace, self.name)
    }
}

/// Identifies an Endpoint in broker names. It contains no dot.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct EndpointId(String);

impl EndpointId {
    /// Creates the id of `endpoint`. `installation` is `None` unless the operator manages the Endpoint's
    /// user, so that a sidecar that reads the same manifests outside the cluster derives the same names.
    pub fn new(installation: Option<&str>, endpoint: &ObjectKey) -> Self {
        Self(format!(
            "{}_{}_{}",
            installation.unwrap_or(""),
            endpoint.namespace,
            escape_dots(&endpoint.name)
        ))
    }

    /// Returns the exchange or the address prefix through which the Endpoint receives replies.
    pub fn to_reply_name(&self) -> String {
        format!("{REPLY_PREFIX}{}", self.0)
    }

    /// Returns the prefix of its sidecars' AMQP container ids. The length is bounded, because RabbitMQ
    /// includes only a short container id in a dynamic queue's name.
    pub fn to_container_prefix(&self) -> String {
        let without_installation = self.0.split_once('_').map_or("", |(_, suffix)| suffix);
        let readable_part: String = without_installation.chars().take(24).collect();
        format!("qs-{readable_part}-{}.", compute_short_hash(&self.0, 10))
    }
}

impl fmt::Display for EndpointId {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.0)
    }
}

/// Returns the two user names between which `endpoint` alternates when its password is rotated. They contain
/// a hash of `broker`, because two Broker resources can be virtual hosts that share one user database.
pub fn derive_user_names(installation: &str, endpoint: &ObjectKey, broker: &ObjectKey) -> [String; 2] {
    let id = EndpointId::new(Some(installation), endpoint);
    let broker_hash = compute_short_hash(&broker.to_namespaced_name(), 6);
    ["a", "b"].map(|suffix| format!("{USER_PREFIX}{id}.{broker_hash}.{suffix}"))
}

/// Returns the Endpoint for which `installation` derives the name `user` on `broker`, if there is one.
pub fn find_user_owner(user: &str, installation: &str, broker: &ObjectKey) -> Option<ObjectKey> {
    let (id, _) = user.strip_prefix(USER_PREFIX)?.split_once('.')?;
    let (_installation, without_installation) = id.split_once('_')?;
    let (namespace, name) = without_installation.split_once('_')?;
    let endpoint = ObjectKey::new(Kind::Endpoint, namespace, &unescape_dots(name));
    let derived_names = derive_user_names(installation, &endpoint, broker);
    let is_derived = derived_names.iter().any(|derived_name| derived_name == user);
    is_derived.then_some(endpoint)
}

#[cfg(test)]
mod tests {
    use super::*;

    const NAMESPACE_PATTERN: &str = "[ab](-?[ab]){0,2}";
    const NAME_PATTERN: &str = "[ab]([.-]?[ab]){0,2}";

    #[test]
    fn derived_names_match_released_format() {
        let endpoint = ObjectKey::new(Kind::Endpoint, "shop", "checkout.v2");
        let id = EndpointId::new(Some("prod"), &endpoint);
        let subscription = SubscriptionId {
            namespace: "shop".into(),
            name: "checkout.v2".into(),
        };
        assert_eq!(derive_dead_letter_queue_name("shop.orders"), "shop.orders.dlq");
        assert_eq!(derive_config_secret_name("checkout"), "queueside-checkout");
        assert_eq!(
            subscription.to_queue_name("shop.stock"),
            "_qs.s.shop_checkout__v2.shop.stock"
        );
        assert_eq!(id.to_reply_name(), "_qs.r.prod_shop_checkout__v2");
        assert_eq!(
            EndpointId::new(None, &endpoint).to_reply_name(),
            "_qs.r._shop_checkout__v2"
        );
        assert_eq!(
            id.to_container_prefix(),
            "qs-shop_checkout__v2-44be09e5e2288d3b5135."
        );
        assert_eq!(
            derive_user_names(
                "prod",
                &endpoint,
                &ObjectKey::new(Kind::Broker, "messaging", "main")
            ),
            [
                "_qs.u.prod_shop_checkout__v2.a8f28b6abe7f.a",
                "_qs.u.prod_shop_checkout__v2.a8f28b6abe7f.b"
            ]
        );
    }

    proptest::proptest! {
        #[test]
        fn subscription_queue_name_parses_to_original_id_and_topic(namespace in NAMESPACE_PATTERN, name in NAME_PATTERN, topic in "[ab._]{1,6}") {
            let id = SubscriptionId { namespace, name };
            let queue = id.to_queue_name(&topic);
            assert_eq!(SubscriptionId::from_queue_name(&queue), Some((id, topic.as_str())));
        }

        #[test]
        fn user_name_has_owner_only_for_same_installation_and_broker(namespace in NAMESPACE_PATTERN, name in NAME_PATTERN) {
            let endpoint = ObjectKey::new(Kind::Endpoint, &namespace, &name);
            let [broker, second_broker] = ["main", "other"].map(|name| ObjectKey::new(Kind::Broker, "messaging", name));
            for user in derive_user_names("a", &endpoint, &broker) {
                assert_eq!(find_user_owner(&user, "a", &broker).as_ref(), Some(&endpoint));
                assert_eq!(find_user_owner(&user, "a-b", &broker), None);
                assert_eq!(find_user_owner(&user, "a", &second_broker), None);
            }
        }
    }
}
