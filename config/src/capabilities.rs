//! Capability flags that describe a broker's features and behavior. The sidecar reads these flags and never
//! the broker's type.

use std::collections::BTreeSet;

use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, Serialize};
use serde_with::{DeserializeAs, Same, VecSkipError};

/// Something that an app can ask for and that not every broker has.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
pub enum Feature {
    /// A consumer's JMS selector.
    Selectors,
    /// Reading a queue without consuming.
    Browse,
    /// AMQP 1.0 local transactions.
    Transactions,
    /// `Queueside-Delay`.
    Delay,
    /// `Queueside-Priority`.
    Priority,
    /// `Queueside-TTL`.
    TimeToLive,
    /// The broker gives all messages of one group to one consumer.
    Groups,
    /// `Idempotency-Key`.
    DuplicateDetection,
    /// A send says when no subscription took the message.
    UnroutableReported,
}

/// How a delivery shows that its message cannot have failed before.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum RedeliveryMarker {
    /// The header's `first-acquirer` is true. The broker may or may not count failures.
    FirstAcquirer,
    /// The header's `delivery-count` is 0. The broker counts every failure.
    DeliveryCount,
    /// It does not: any delivery may be a redelivery.
    #[default]
    #[serde(other)]
    None,
}

/// What a broker records on a message when it moves the message to a dead-letter queue.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum DeadLetterRecord {
    /// The annotations `x-last-death-reason`, `x-last-death-queue` and `x-opt-deaths`.
    DeathAnnotations,
    /// The annotations `x-opt-ORIG-QUEUE` and `x-opt-ACTUAL-EXPIRY`.
    OriginalQueue,
    /// Nothing that an AMQP client can read.
    None,
    /// Not known. The sidecar reads both sets of annotations.
    #[default]
    #[serde(other)]
    Unknown,
}

/// The features and behavior flags of one broker.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Capabilities {
    /// The supported features. Unknown names are skipped, because the operator can be newer than the sidecar.
    #[serde(deserialize_with = "deserialize_known_features")]
    pub features: BTreeSet<Feature>,
    /// Text, JSON and XML are encoded as an AMQP string, which JMS clients receive as a `TextMessage`.
    pub text_as_string: bool,
    /// The application property that the broker's duplicate detection reads.
    pub duplicate_id_property: Option<String>,
    /// The number of messages after which the broker may end a browse without an error.
    pub browse_window: Option<u32>,
    /// A rejected attach or transfer can end the session, including its other links.
    pub errors_end_session: bool,
    /// A released message is not delivered to another consumer until its link is detached.
    pub returns_stay_on_link: bool,
    /// A full queue grants senders no credit, instead of rejecting the message.
    pub full_withholds_credit: bool,
    /// The broker commits each non-transactional ack separately, so acks cost less in a shared transaction.
    pub commits_each_ack: bool,
    /// Every delivery carries exactly its own message, so the sidecar need not check for corrupt deliveries.
    pub has_intact_deliveries: bool,
    /// Some releases pass reply-to between protocols unchanged, so it can be a queue's name instead of its address.
    pub may_pass_reply_to_verbatim: bool,
    /// How a first delivery is distinguished from a redelivery.
    pub redelivery_marker: RedeliveryMarker,
    /// What the broker records on the dead letters that it moves.
    pub dead_letter_record: DeadLetterRecord,
    /// The queue of a Shared subscription is named `<prefix><namespace>_<name>.<topic>`, with each dot of
    /// `<name>` written as `__`. Absent if the broker's owner names those queues.
    pub subscription_queue_prefix: Option<String>,
    /// Present if deliveries are annotated with their exchange and routing key: the prefix of the exchanges that
    /// the operator creates for its own use, whose routing keys are not subjects.
    pub internal_exchange_prefix: Option<String>,
    /// The broker gives `group-id` to AMQP 0-9-1 consumers as `app_id`.
    pub converts_group_to_app_id: bool,
}

impl Capabilities {
    /// Returns true if the broker supports `feature`.
    pub fn has(&self, feature: Feature) -> bool {
        self.features.contains(&feature)
    }
}

fn deserialize_known_features<'de, D: Deserializer<'de>>(input: D) -> Result<BTreeSet<Feature>, D::Error> {
    let features: Vec<Feature> = VecSkipError::<Same>::deserialize_as(input)?;
    Ok(features.into_iter().collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn unknown_features_and_variants_parse_as_defaults() {
        let json = r#"{"features": ["Browse", "New"], "redeliveryMarker": "new", "deadLetterRecord": "new"}"#;
        let expected = Capabilities {
            features: [Feature::Browse].into(),
            ..Capabilities::default()
        };
        assert_eq!(serde_json::from_str::<Capabilities>(json).unwrap(), expected);
    }
}
