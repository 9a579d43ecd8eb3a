//! The entries of an Endpoint's `receive`, with their subscription, retry, reply and push settings.

use std::collections::BTreeMap;

use queueside_config::{PushFormat, PushUrl, validate_push_headers};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::target::{ALIAS_PATTERN, ONE_TARGET_MESSAGE, define_entry};
use super::validation::{
    DNS_LABEL_PATTERN, DNS_NAME_PATTERN, EXCEEDS_MAX_MESSAGE, FieldError, ValidationResult,
    ZERO_DURATION_MESSAGE, ensure, validate_dns_name, validate_list, validate_range,
};
use super::{DeletionPolicy, Send, Target};
use crate::key::{MAX_DNS_LABEL_LENGTH, ObjectKey};
use crate::names::SubscriptionId;
use crate::units::DurationSpec;
use crate::{selector, subjects};

const DEFAULT_INITIAL_RETRY_DELAY: DurationSpec = DurationSpec::seconds(1);
const DEFAULT_MAX_RETRY_DELAY: DurationSpec = DurationSpec::seconds(60);
const MAX_LEASE: DurationSpec = DurationSpec::seconds(12 * 3600);

const LEASE_MESSAGE: &str = "must be greater than zero and at most 12h";
const SUBSCRIPTION_MESSAGE: &str = "requires topic, and cannot be combined with deadLetters";
const NO_LOCAL_MESSAGE: &str = "requires topic, and cannot be combined with deadLetters: on a queue it would discard the application's own messages";
const PER_POD_MESSAGE: &str = "PerPod is not durable, so it cannot be combined with name, singleActiveConsumer or deletionPolicy: Delete";
const LOCAL_URL_PATTERN: &str =
    r"^(http://(localhost|127(\.[0-9]{1,3}){3}|\[::1\])(:[0-9]{1,5})?([/?].*)?|unix:/[^:]+(:/.*)?)$";

define_entry! {
    /// A queue or topic from which the application receives messages.
    #[schemars(extend("x-kubernetes-validations" = [
        {"rule": "has(self.queue) != has(self.topic)", "message": ONE_TARGET_MESSAGE},
        {"rule": "!has(self.subscription) || (has(self.topic) && !self.deadLetters)", "fieldPath": ".subscription",
            "message": SUBSCRIPTION_MESSAGE},
        {"rule": "!self.noLocal || (has(self.topic) && !self.deadLetters)", "fieldPath": ".noLocal",
            "message": NO_LOCAL_MESSAGE},
        {"rule": format!("!has(self.lease) || (self.lease.matches('[1-9]') && {})", DurationSpec::build_order_rule("self.lease", "'12h'")),
            "fieldPath": ".lease", "message": LEASE_MESSAGE},
    ]))]
    pub struct Receive {
        /// Whether to receive the dead letters of the queue or topic instead of its messages. Dead letters
        /// can be acknowledged, but not rejected.
        #[serde(default)]
        pub dead_letters: bool,
        /// The settings of the subscription to the topic.
        pub subscription: Option<Subscription>,
        /// A JMS selector, such as "region = 'EU'". RabbitMQ supports one only on a topic, and only with =
        /// and AND.
        #[schemars(length(min = 1, max = 4096))]
        pub selector: Option<String>,
        /// Whether to skip the messages that this Endpoint sent to the topic.
        #[serde(default)]
        pub no_local: bool,
        /// The number of messages that the sidecar fetches before the application asks for them. Default:
        /// adjusted to the rate of consumption.
        #[schemars(range(min = 1, max = 65536))]
        pub prefetch: Option<u32>,
        /// How long the application has to settle a pulled message, unless it asks for another duration. A
        /// pushed message has push.timeout instead. Default: 30s.
        pub lease: Option<DurationSpec>,
        /// The exponential backoff before a failed message is redelivered.
        #[serde(default)]
        pub retry: Retry,
        /// The addresses to which the application may send replies.
        #[serde(default)]
        pub reply: Reply,
        /// Makes the sidecar POST each message to the application. Default: the application pulls messages.
        pub push: Option<Push>,
    }
}

/// The settings of a subscription to a topic.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
#[schemars(extend("x-kubernetes-validations" = [
    {"rule": "self.mode == 'Shared' || (!has(self.name) && !self.singleActiveConsumer && self.deletionPolicy == 'Retain')",
        "fieldPath": ".mode", "message": PER_POD_MESSAGE},
]))]
pub struct Subscription {
    /// Shared: one durable queue, and each message goes to one replica. PerPod: each replica receives every
    /// message, but only while it is connected.
    #[serde(default)]
    pub mode: SubscriptionMode,
    /// The name of the subscription. Entries in one namespace with the same topic and name share it. Default:
    /// the name of the Endpoint.
    #[schemars(length(max = 63), pattern(DNS_NAME_PATTERN))]
    pub name: Option<String>,
    /// For a Topic with routing: Subject, the subject patterns to match. A pattern is words separated by
    /// dots, where * matches one word and # matches zero or more. Default: all subjects. With routing: Direct,
    /// the exact subjects, which are required. The empty string matches messages without a subject.
    #[serde(default)]
    #[schemars(
        length(max = 64),
        inner(length(max = 255), pattern(r"^(([*#]|[^.*#]+)(\.([*#]|[^.*#]+))*)?$"))
    )]
    pub subjects: Vec<String>,
    /// Whether only one replica at a time receives messages, which preserves their order across pods. Another
    /// takes over if it disconnects.
    #[serde(default)]
    pub single_active_consumer: bool,
    /// What happens when no Endpoint lists the subscription any more. Retain: it keeps accumulating messages.
    /// Delete: it is deleted with its messages.
    #[serde(default)]
    pub deletion_policy: DeletionPolicy,
}

/// How a topic's messages are distributed to an application's replicas.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum SubscriptionMode {
    /// The replicas consume one durable queue.
    #[default]
    Shared,
    /// Each replica receives every message while it is connected.
    PerPod,
}

/// The backoff between deliveries of a failed message.
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(extend("x-kubernetes-validations" = [
    {"rule": format!("!has(self.initial) || !has(self.max) || {}", DurationSpec::build_order_rule("self.initial", "self.max")),
        "fieldPath": ".initial", "message": EXCEEDS_MAX_MESSAGE},
]))]
pub struct Retry {
    /// The delay after the first failure. Default: 1s, or max if that is lower.
    pub initial: Option<DurationSpec>,
    /// The maximum delay. Default: 1m, or initial if that is higher.
    pub max: Option<DurationSpec>,
    /// Whether the pushed messages that are ordered behind a failed one, by concurrency.max: 1 or by their
    /// group, wait for its retry. With false, they overtake it. Default: true.
    pub ordered: Option<bool>,
}

impl Retry {
    /// Returns the initial and the maximum delay. A default is adjusted so that it never contradicts an explicit
    /// value.
    pub fn get_delay_bounds(&self) -> (DurationSpec, DurationSpec) {
        match (self.initial, self.max) {
            (Some(initial), Some(max)) => (initial, max),
            (Some(initial), None) => (initial, DEFAULT_MAX_RETRY_DELAY.max(initial)),
            (None, Some(max)) => (DEFAULT_INITIAL_RETRY_DELAY.min(max), max),
            (None, None) => (DEFAULT_INITIAL_RETRY_DELAY, DEFAULT_MAX_RETRY_DELAY),
        }
    }
}

/// The addresses to which the application may send replies.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Reply {
    /// None: no replies. Endpoints: the Endpoints that list this queue or topic under request. Temporary:
    /// also the temporary queues of other clients. Anywhere: any queue. Default: Endpoints for a queue, None
    /// for a topic and for dead letters.
    pub to: Option<ReplyTo>,
    /// Additional queues that replies may be sent to, by their names under send.
    #[serde(default)]
    #[schemars(length(max = 64), inner(length(max = 253)))]
    pub queues: Vec<String>,
}

/// The scope of the addresses that replies may be sent to. Each variant includes the earlier ones.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Deserialize, JsonSchema)]
pub enum ReplyTo {
    /// No address.
    #[default]
    None,
    /// The reply queues of the Endpoints that send requests to this destination.
    Endpoints,
    /// The temporary queues of any client.
    Temporary,
    /// Any queue.
    Anywhere,
}

/// The settings for pushing messages to an HTTP handler in the pod.
#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
#[schemars(extend("x-kubernetes-validations" = [
    {"rule": "self.timeout.matches('[1-9]')", "fieldPath": ".timeout", "message": ZERO_DURATION_MESSAGE},
]))]
pub struct Push {
    /// The URL of the application's handler, which must be in the pod: `http://127.0.0.1:8080/path` or
    /// `unix:/run/app.sock:/path`.
    #[schemars(length(max = 2048), extend("x-kubernetes-validations" = build_local_url_rules()))]
    pub url: String,
    /// The number of concurrent requests to the handler. It grows from min to max while messages are waiting.
    /// A max of 1 preserves order within the pod.
    #[serde(default)]
    pub concurrency: Concurrency,
    /// How long the handler may take to respond before the delivery counts as failed.
    #[serde(default = "super::default_timeout")]
    pub timeout: DurationSpec,
    /// Whether the acknowledgement and the messages that the handler sends are committed in one transaction.
    #[serde(default)]
    pub transacted: bool,
    /// The URL of a handler in the pod that is notified of each failed delivery.
    #[schemars(length(max = 2048), extend("x-kubernetes-validations" = build_local_url_rules()))]
    pub error_url: Option<String>,
    /// Raw: the request's body is the message's body, and its other fields are headers. Json: the request's
    /// body is the JSON form of the message, which no header limit of the handler's server applies to.
    #[serde(default)]
    pub format: PushFormat,
    /// Headers to set on every request to url and errorUrl, such as Host. The headers Queueside-* and those
    /// that frame a request, such as Content-Length, cannot be set.
    #[serde(default)]
    #[schemars(extend(
        "maxProperties" = 32,
        "additionalProperties" = {"type": "string", "maxLength": 4096, "pattern": "^[ -~]*$"},
    ))]
    pub headers: BTreeMap<String, String>,
}

fn build_local_url_rules() -> serde_json::Value {
    serde_json::json!([{
        "rule": format!("self.matches(r'{LOCAL_URL_PATTERN}')"),
        "message": "must be a local URL, such as http://127.0.0.1:8080/path or unix:/run/app.sock:/path",
    }])
}

/// The range of the number of concurrent requests to a push handler.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
#[schemars(extend("x-kubernetes-validations" = [
    {"rule": "self.min <= self.max", "fieldPath": ".min", "message": EXCEEDS_MAX_MESSAGE},
]))]
pub struct Concurrency {
    /// The concurrency limit while idle.
    #[schemars(range(min = 1, max = 4096))]
    pub min: u32,
    /// The concurrency limit under load.
    #[schemars(range(min = 1, max = 4096))]
    pub max: u32,
}

impl Default for Concurrency {
    fn default() -> Self {
        Self { min: 1, max: 1 }
    }
}

impl Receive {
    /// Returns true if the entry subscribes to a topic, and false if it consumes a queue or a dead-letter queue.
    pub fn is_subscription(&self) -> bool {
        self.topic.is_some() && !self.dead_letters
    }

    /// Returns `reply.to`, or its default for this kind of entry.
    pub fn get_reply_scope(&self) -> ReplyTo {
        match self.reply.to {
            Some(scope) => scope,
            None if self.queue.is_some() && !self.dead_letters => ReplyTo::Endpoints,
            None => ReplyTo::None,
        }
    }

    /// Returns the Shared subscription that the entry consumes, if any. `endpoint` contains the entry.
    pub fn get_shared_subscription(&self, endpoint: &ObjectKey) -> Option<SubscriptionId> {
        let subscription = self.subscription.as_ref();
        let is_shared = subscription.is_none_or(|subscription| subscription.mode == SubscriptionMode::Shared);
        if !self.is_subscription() || !is_shared {
            return None;
        }
        let name = subscription.and_then(|subscription| subscription.name.as_deref());
        Some(SubscriptionId {
            namespace: endpoint.namespace.to_string(),
            name: name.unwrap_or(&endpoint.name).to_owned(),
        })
    }

    /// Validates the entry. `send_entries` is the Endpoint's `send`, to which `reply.queues` refers.
    pub(crate) fn validate(&self, send_entries: &[Send]) -> ValidationResult {
        self.target().validate()?;
        ensure(
            self.is_subscription() || !self.no_local,
            "noLocal",
            NO_LOCAL_MESSAGE,
        )?;
        if let Some(subscription) = &self.subscription {
            ensure(self.is_subscription(), "subscription", SUBSCRIPTION_MESSAGE)?;
            subscription
                .validate()
                .map_err(|error| error.with_parent("subscription"))?;
        }
        if let Some(text) = &self.selector {
            ensure(
                text.chars().count() <= 4096,
                "selector",
                "must be at most 4096 characters",
            )?;
            selector::validate(text)
                .map_err(|cause| FieldError::new("selector", format!("is not a JMS selector: {cause}")))?;
        }
        validate_range("prefetch", self.prefetch, 1..=65536)?;
        let is_valid_lease = |lease: DurationSpec| lease.millis > 0 && lease <= MAX_LEASE;
        ensure(self.lease.is_none_or(is_valid_lease), "lease", LEASE_MESSAGE)?;
        let (initial_delay, max_delay) = self.retry.get_delay_bounds();
        ensure(initial_delay <= max_delay, "retry.initial", EXCEEDS_MAX_MESSAGE)?;
        validate_list("reply.queues", &self.reply.queues, 64, |name| {
            let is_listed = send_entries
                .iter()
                .any(|entry| entry.queue.is_some() && entry.target().alias() == name);
            ensure(is_listed, "", "must be the name of a queue under send")
        })?;
        if let Some(push) = &self.push {
            push.validate().map_err(|error| error.with_parent("push"))?;
        }
        Ok(())
    }
}

impl Subscription {
    fn validate(&self) -> ValidationResult {
        let needs_durable_queue = self.name.is_some()
            || self.single_active_consumer
            || self.deletion_policy == DeletionPolicy::Delete;
        ensure(
            self.mode == SubscriptionMode::Shared || !needs_durable_queue,
            "mode",
            PER_POD_MESSAGE,
        )?;
        if let Some(name) = &self.name {
            validate_dns_name("name", name)?;
            ensure(
                name.len() <= MAX_DNS_LABEL_LENGTH,
                "name",
                "must be at most 63 characters",
            )?;
        }
        validate_list("subjects", &self.subjects, 64, |pattern| {
            ensure(pattern.len() <= 255, "", "must be at most 255 bytes")?;
            ensure(subjects::is_valid_pattern(pattern), "", subjects::PATTERN_RULE)
        })
    }
}

impl Push {
    fn validate(&self) -> ValidationResult {
        validate_push_url("url", &self.url)?;
        if let Some(error_url) = &self.error_url {
            validate_push_url("errorUrl", error_url)?;
        }
        validate_push_headers(&self.headers)
            .map_err(|error| FieldError::new("headers", error.to_string()))?;
        let Concurrency { min, max } = self.concurrency;
        validate_range("concurrency.min", Some(min), 1..=4096)?;
        validate_range("concurrency.max", Some(max), 1..=4096)?;
        ensure(min <= max, "concurrency.min", EXCEEDS_MAX_MESSAGE)?;
        ensure(self.timeout.millis > 0, "timeout", ZERO_DURATION_MESSAGE)
    }
}

fn validate_push_url(field: &str, url: &str) -> ValidationResult {
    match url.parse::<PushUrl>() {
        Ok(_) => Ok(()),
        Err(error) => Err(FieldError::new(field, error.to_string())),
    }
}
