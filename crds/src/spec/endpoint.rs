//! The spec of an Endpoint, with the entries of `send` and `request`.

use std::collections::BTreeSet;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::target::{ALIAS_PATTERN, ONE_TARGET_MESSAGE, define_entry};
use super::validation::{
    DNS_LABEL_PATTERN, DNS_NAME_PATTERN, FieldError, ValidationResult, ZERO_DURATION_MESSAGE, ensure,
    validate_list,
};
use super::{BrokerRef, Pool, Receive, SecretRef, SecretTemplate, Target};
use crate::units::DurationSpec;

/// The maximum length of `send`, `request` and `receive`.
pub const MAX_ENTRIES: usize = 256;
const MAX_CREDENTIALS: usize = 16;
pub(crate) const DUPLICATE_NAME_MESSAGE: &str = "has two entries with the same name: rename one with `as`";
/// The CEL rule for unique entry names. Above 64 entries it would exceed the API server's cost limit, so
/// [`crate::resolve`] detects duplicates too.
const UNIQUE_NAMES_RULE: &str = "size(self) > 64 || self.all(a, self.exists_one(b, \
    (has(a.__as__) ? a.__as__ : has(a.queue) ? a.queue : has(a.topic) ? a.topic : '') == \
    (has(b.__as__) ? b.__as__ : has(b.queue) ? b.queue : has(b.topic) ? b.topic : '')))";

/// The queues and topics that one application sends to and receives from. Its pods cannot use any others.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct EndpointSpec {
    /// The queues and topics to which the application sends one-way messages.
    #[serde(default)]
    #[schemars(length(max = 256), extend("x-kubernetes-validations" = [{"rule": UNIQUE_NAMES_RULE, "message": DUPLICATE_NAME_MESSAGE}]))]
    pub send: Vec<Send>,
    /// The queues and topics to which the application sends requests that expect a reply.
    #[serde(default)]
    #[schemars(length(max = 256), extend("x-kubernetes-validations" = [{"rule": UNIQUE_NAMES_RULE, "message": DUPLICATE_NAME_MESSAGE}]))]
    pub request: Vec<Request>,
    /// The queues and topics from which the application receives messages, by pull or by push.
    #[serde(default)]
    #[schemars(length(max = 256), extend("x-kubernetes-validations" = [{"rule": UNIQUE_NAMES_RULE, "message": DUPLICATE_NAME_MESSAGE}]))]
    pub receive: Vec<Receive>,
    /// The application's own credentials, for brokers on which the operator cannot or should not create a
    /// user.
    #[serde(default)]
    #[schemars(length(max = 16))]
    pub credentials: Vec<CredentialsRef>,
    /// The limits of the sidecar's pools. They apply to each broker separately.
    #[serde(default)]
    pub pool: Pool,
    /// The labels and annotations of the Secret that the operator writes for this Endpoint.
    #[serde(default)]
    pub secret_template: SecretTemplate,
}

define_entry! {
    /// A queue or topic to which the application sends one-way messages.
    #[schemars(extend("x-kubernetes-validations" = [{"rule": "has(self.queue) != has(self.topic)", "message": ONE_TARGET_MESSAGE}]))]
    pub struct Send {
        /// Whether a send waits for the broker's confirmation. If false, it succeeds when the message is
        /// written, and the message can be lost without an error.
        #[serde(default = "super::default_true")]
        pub confirm: bool,
        /// Whether the broker stores the messages durably. If false, a broker restart may lose them.
        #[serde(default = "super::default_true")]
        pub persistent: bool,
    }
}

define_entry! {
    /// A queue or topic to which the application sends requests.
    #[schemars(extend("x-kubernetes-validations" = [
        {"rule": "has(self.queue) != has(self.topic)", "message": ONE_TARGET_MESSAGE},
        {"rule": "self.timeout.matches('[1-9]')", "fieldPath": ".timeout", "message": ZERO_DURATION_MESSAGE},
    ]))]
    pub struct Request {
        /// How long the sidecar waits for a reply, unless the request sets its own timeout. The request
        /// message does not expire.
        #[serde(default = "super::default_timeout")]
        pub timeout: DurationSpec,
        /// The reply-to address of a request. Private: an address that only this Endpoint's responders can
        /// send to. Queue: the address of the reply queue itself, which RabbitMQ's AMQP 0-9-1 responders
        /// require.
        #[serde(default)]
        pub reply_address: ReplyAddress,
        /// Whether the broker stores the requests durably. If false, a broker restart may lose them.
        #[serde(default = "super::default_true")]
        pub persistent: bool,
    }
}

/// The kind of reply-to address that a request carries.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum ReplyAddress {
    /// An address that only this Endpoint's responders can send to.
    #[default]
    Private,
    /// The address of the reply queue itself.
    Queue,
}

/// The application's own credentials for one Broker.
#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct CredentialsRef {
    /// The Broker that the credentials are for.
    pub broker_ref: BrokerRef,
    /// A Secret with the keys username and password, or tls.crt and tls.key, or both pairs.
    pub secret_ref: SecretRef,
}

impl EndpointSpec {
    /// Lists the targets of all entries of `send`, `request` and `receive`.
    pub fn list_targets(&self) -> impl Iterator<Item = Target<'_>> {
        let send_targets = self.send.iter().map(Send::target);
        let request_targets = self.request.iter().map(Request::target);
        let receive_targets = self.receive.iter().map(Receive::target);
        send_targets.chain(request_targets).chain(receive_targets)
    }

    pub(crate) fn validate(&self) -> ValidationResult {
        validate_list("send", &self.send, MAX_ENTRIES, |entry| entry.target().validate())?;
        validate_list("request", &self.request, MAX_ENTRIES, |entry| {
            entry.target().validate()?;
            ensure(entry.timeout.millis > 0, "timeout", ZERO_DURATION_MESSAGE)
        })?;
        validate_list("receive", &self.receive, MAX_ENTRIES, |entry| {
            entry.validate(&self.send)
        })?;
        validate_unique_names("send", self.send.iter().map(Send::target))?;
        validate_unique_names("request", self.request.iter().map(Request::target))?;
        validate_unique_names("receive", self.receive.iter().map(Receive::target))?;
        validate_list("credentials", &self.credentials, MAX_CREDENTIALS, |credentials| {
            credentials.broker_ref.validate()?;
            credentials.secret_ref.validate("secretRef")
        })?;
        self.secret_template
            .validate()
            .map_err(|error| error.with_parent("secretTemplate"))?;
        self.pool.validate().map_err(|error| error.with_parent("pool"))
    }
}

fn validate_unique_names<'a>(field: &str, targets: impl Iterator<Item = Target<'a>>) -> ValidationResult {
    let mut names = BTreeSet::new();
    for (index, target) in targets.enumerate() {
        if !names.insert(target.alias()) {
            let message = format!("the list {DUPLICATE_NAME_MESSAGE}");
            return Err(FieldError::new(format!("{field}[{index}]"), message));
        }
    }
    Ok(())
}
