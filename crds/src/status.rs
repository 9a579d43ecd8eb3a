//! The status that the operator writes.
//!
//! All kinds share one type, and each kind's schema contains only the fields that it uses. The doc comments
//! of the fields are the text of `kubectl explain`.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::key::{Kind, ObjectKey};
use crate::spec::DeletionPolicy;

/// The state that the operator last observed.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct Status {
    /// The metadata.generation that this status describes. It is -1 until the operator has processed the resource.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub observed_generation: Option<i64>,
    /// The Ready condition. If it is False, its message gives the cause and the correction.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[schemars(extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["type"]))]
    pub conditions: Vec<Condition>,
    /// A digest of the id that the broker reports. Brokers with the same identity are one broker, so their
    /// queue and topic names can conflict.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub identity: Option<String>,
    /// The version that the broker reports.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub version: Option<String>,
    /// Whether it may have bindings between namespaces, which are removed when it is deleted.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub has_granted_bindings: bool,
    /// The name on the broker. It never changes after it is set.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
    /// The address for clients without a sidecar. It is set when the queue or topic exists on the broker.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub address: Option<String>,
    /// The details of the cause, and how to correct an error.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub messages: Option<u64>,
    /// The number of attached consumers.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub consumers: Option<u64>,
    /// The number of messages in the dead-letter queue.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub dead_letters: Option<u64>,
    /// The subscriptions that no Endpoint in this cluster lists, as namespace/name. They keep accumulating
    /// messages. To delete some, list them, separated by commas, in the annotation
    /// queueside.dev/delete-subscriptions.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub retained_subscriptions: Vec<String>,
    /// The name of the Secret that contains the sidecar config.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub secret: Option<String>,
    /// The Brokers on which the Endpoint may have objects to remove when it is deleted, as namespace/name.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub brokers: Vec<String>,
    /// The Endpoint's Shared subscriptions.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub subscriptions: Vec<SubscriptionStatus>,
    /// The value of the annotation queueside.dev/rotate for which the current passwords were generated.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rotation: Option<String>,
}

impl Status {
    /// Lists `brokers` as keys.
    pub fn list_broker_keys(&self) -> impl Iterator<Item = ObjectKey> {
        self.brokers
            .iter()
            .filter_map(|namespaced_name| ObjectKey::from_namespaced_name(Kind::Broker, namespaced_name))
    }

    /// Returns true if the status of `kind` uses `field`, given by its JSON name.
    pub(crate) fn has_field(kind: Kind, field: &str) -> bool {
        match field {
            "hasGrantedBindings" => matches!(kind, Kind::Queue | Kind::Topic),
            "identity" | "version" => kind == Kind::Broker,
            "name" | "address" | "messages" | "consumers" | "deadLetters" => {
                matches!(kind, Kind::Queue | Kind::Topic)
            }
            "retainedSubscriptions" => kind == Kind::Topic,
            "secret" | "brokers" | "subscriptions" | "rotation" => kind == Kind::Endpoint,
            _ => true,
        }
    }
}

/// A Kubernetes status condition.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Condition {
    /// The type of the condition, which is always Ready.
    #[serde(rename = "type")]
    pub condition_type: String,
    /// True or False.
    pub status: String,
    /// The cause, as one CamelCase identifier.
    pub reason: String,
    /// What is wrong and what to do.
    pub message: String,
    /// The metadata.generation that this condition describes.
    #[serde(default)]
    pub observed_generation: i64,
    /// When the status last changed between True and False.
    #[schemars(extend("format" = "date-time"))]
    pub last_transition_time: String,
}

/// A Shared subscription that the Endpoint has on a broker.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct SubscriptionStatus {
    /// The Topic, as namespace/name.
    pub topic: String,
    /// The name of the subscription.
    pub name: String,
    /// The Broker, as namespace/name.
    pub broker: String,
    /// The name of the topic on the broker.
    pub topic_name: String,
    /// The name of the subscription's queue on the broker.
    pub queue: String,
    /// What happens to the subscription when the Endpoint no longer lists it.
    pub deletion_policy: DeletionPolicy,
}
