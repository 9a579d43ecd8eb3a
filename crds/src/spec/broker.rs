//! The spec of a Broker. The rules that depend on `type` are in [`Dialect`](crate::dialects::Dialect).

use std::collections::BTreeSet;
use std::fmt;

use queueside_config::Feature;
use schemars::JsonSchema;
use serde::Deserialize;
use url::Url;

use super::validation::{IMMUTABLE_MESSAGE, ValidationResult, ensure, validate_list};
use super::{SecretRef, Tenant};

const MAX_URLS: usize = 16;
const MAX_TENANTS: usize = 64;

/// A message broker that queueside configures and connects to. queueside does not run the broker.
#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
#[schemars(extend("x-kubernetes-validations" = [
    {"rule": "self.type == oldSelf.type", "fieldPath": ".type", "message": IMMUTABLE_MESSAGE},
    {"rule": "(has(self.virtualHost) ? self.virtualHost : '/') == (has(oldSelf.virtualHost) ? oldSelf.virtualHost : '/')",
        "fieldPath": ".virtualHost", "message": IMMUTABLE_MESSAGE},
    {"rule": "self.type != 'AMQP' || !has(self.management)", "fieldPath": ".management",
        "message": "is not supported with type AMQP, which is not provisioned"},
    {"rule": "self.type == 'AMQP' || !has(self.amqp)", "fieldPath": ".amqp", "message": "is supported only with type AMQP"},
    {"rule": "self.type in ['AMQP', 'ActiveMQClassic'] || !has(self.features) || size(self.features) == 0",
        "fieldPath": ".features", "message": "is supported only with types AMQP and ActiveMQClassic"},
    {"rule": "self.type in ['AMQP', 'RabbitMQ'] || !has(self.virtualHost) || self.virtualHost == '/'",
        "fieldPath": ".virtualHost", "message": "is supported only with types RabbitMQ and AMQP"},
    {"rule": "!has(self.tls) || self.urls.all(url, url.startsWith('amqps:'))", "fieldPath": ".tls",
        "message": "requires amqps:// in every URL"},
]))]
pub struct BrokerSpec {
    /// The broker product: RabbitMQ, Artemis, ActiveMQClassic, or AMQP for any other AMQP 1.0 broker. Nothing
    /// is provisioned with type AMQP. Cannot be changed.
    #[serde(rename = "type")]
    pub broker_type: BrokerType,
    /// The AMQP addresses, as `amqp://host:port` or `amqps://host:port`, without credentials. A sidecar tries
    /// the next URL when one fails.
    #[schemars(
        length(min = 1, max = 16),
        inner(length(max = 512), pattern(r"^amqps?://[^/@?#\s]+/?$"))
    )]
    pub urls: Vec<String>,
    /// With RabbitMQ, the virtual host, which must exist. With type AMQP, the hostname in the open frame.
    /// Default: "/". Cannot be changed.
    #[schemars(length(min = 1, max = 255))]
    pub virtual_host: Option<String>,
    /// The certificates for amqps URLs. Default: the system's root certificates verify the broker.
    pub tls: Option<Tls>,
    /// A Secret with the keys username and password that all sidecars use. Default: the operator creates a
    /// user for each Endpoint, where the broker supports that.
    pub client_secret_ref: Option<SecretRef>,
    /// The management API through which the operator configures the broker. Pods never receive these
    /// settings.
    pub management: Option<Management>,
    /// The other namespaces that may use this Broker. The first entry that matches a namespace applies.
    /// Default: none.
    #[serde(default)]
    #[schemars(length(max = 64))]
    pub tenants: Vec<Tenant>,
    /// With type AMQP, the features that the broker supports. With ActiveMQClassic, those that its
    /// configuration enables: Delay (schedulerSupport) and Priority (prioritizedMessages).
    #[serde(default)]
    #[schemars(with = "Vec<Feature>", length(max = 32))]
    pub features: BTreeSet<Feature>,
    /// With type AMQP, the broker's address syntax and conventions.
    pub amqp: Option<AmqpSettings>,
    /// The accepted risks in the broker's own configuration. A resource that is exposed to a risk that is not
    /// listed is not Ready. Default: none.
    #[serde(default)]
    #[schemars(with = "Vec<Risk>", length(max = 16))]
    pub allow_unsafe: BTreeSet<Risk>,
}

/// A way in which a broker's own configuration can lose or expose messages.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize, JsonSchema)]
pub enum Risk {
    /// Artemis can lose a message when an AMQP consumer disconnects, unless remotingThreads=1.
    DeliveryRace,
    /// Artemis accepts a wrong password, so tenants are not isolated from each other.
    AnonymousLogin,
    /// A RabbitMQ operator policy, or a setting on Artemis, discards messages and cannot be overridden.
    OperatorPolicy,
}

/// The broker product, which selects the dialect and the adapter.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, JsonSchema)]
pub enum BrokerType {
    /// RabbitMQ.
    RabbitMQ,
    /// ActiveMQ Artemis.
    Artemis,
    /// ActiveMQ Classic.
    ActiveMQClassic,
    /// Any other AMQP 1.0 broker. Nothing is provisioned on it.
    #[serde(rename = "AMQP")]
    Amqp,
}

impl fmt::Display for BrokerType {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Amqp => formatter.write_str("AMQP"),
            _ => fmt::Debug::fmt(self, formatter),
        }
    }
}

/// The certificates of a TLS connection.
#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Tls {
    /// A Secret with the key ca.crt to verify the broker, and the keys tls.crt and tls.key for mutual TLS.
    pub secret_ref: SecretRef,
}

/// The connection settings for a broker's management API.
#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
#[schemars(extend("x-kubernetes-validations" = [
    {"rule": "!has(self.tls) || self.urls.all(url, url.startsWith('https:'))", "fieldPath": ".tls",
        "message": "requires https:// in every URL"},
]))]
pub struct Management {
    /// The URLs of RabbitMQ's management API or of Jolokia, without credentials. If each node stores its own
    /// configuration, list every node: the operator configures all that are active.
    #[schemars(
        length(min = 1, max = 16),
        inner(length(max = 512), pattern(r"^https?://[^/@?#\s]+(/[^?#\s]*)?$"))
    )]
    pub urls: Vec<String>,
    /// A Secret with an administrator's credentials, in the keys username and password.
    pub secret_ref: SecretRef,
    /// The certificates for https URLs. Default: the system's root certificates verify the broker.
    pub tls: Option<Tls>,
    /// The Origin header for Jolokia requests, which jolokia-access.xml must allow. Default: the origin of
    /// each URL.
    #[schemars(length(max = 512))]
    pub origin: Option<String>,
}

/// The address syntax and conventions of a generic AMQP 1.0 broker.
#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct AmqpSettings {
    /// The address template for a queue. {name} is replaced with the queue's name. Default: {name}.
    #[schemars(length(max = 255), pattern(r"\{name\}"))]
    pub queue_address: Option<String>,
    /// The address template for a topic. {name} is replaced with the topic's name. Default: {name}.
    #[schemars(length(max = 255), pattern(r"\{name\}"))]
    pub topic_address: Option<String>,
    /// The address template for a Shared subscription, which must already exist on the broker. {name} is
    /// replaced with `<namespace>_<subscription name>`, and {topic} with the topic's name. Without it, only
    /// PerPod subscriptions are supported.
    #[schemars(length(max = 255), pattern(r"\{name\}"))]
    pub subscription_address: Option<String>,
    /// The address prefix of the broker's temporary queues. Replies are sent only to such addresses. Default:
    /// their addresses are plain UUIDs.
    #[schemars(length(min = 1, max = 255))]
    pub temporary_prefix: Option<String>,
    /// Whether links declare the capabilities queue, topic and temporary-queue, as JMS clients do. Without
    /// them, a broker that creates addresses on demand may accept a message without storing it.
    #[serde(default = "super::default_true")]
    pub terminus_capabilities: bool,
    /// Whether text, JSON and XML bodies are sent as an AMQP string, which JMS clients receive as a
    /// TextMessage.
    #[serde(default)]
    pub text_as_string: bool,
    /// The application property that the broker's duplicate detection reads. Setting it enables
    /// Idempotency-Key.
    #[schemars(length(min = 1, max = 255))]
    pub duplicate_id_property: Option<String>,
}

impl BrokerSpec {
    /// Returns `virtualHost`, or its default, `/`.
    pub fn get_virtual_host(&self) -> &str {
        self.virtual_host.as_deref().unwrap_or("/")
    }

    /// Lists every Secret that the spec refers to.
    pub fn list_secret_refs(&self) -> impl Iterator<Item = &SecretRef> {
        let management = self.management.as_ref();
        let secret_refs = [
            self.tls.as_ref().map(|tls| &tls.secret_ref),
            self.client_secret_ref.as_ref(),
            management.and_then(|management| Some(&management.tls.as_ref()?.secret_ref)),
            management.map(|management| &management.secret_ref),
        ];
        secret_refs.into_iter().flatten()
    }

    /// Applies the rules that are the same for every broker type.
    pub(crate) fn validate(&self) -> ValidationResult {
        validate_urls(&self.urls, "amqp", self.tls.as_ref())?;
        ensure(
            !self.get_virtual_host().is_empty(),
            "virtualHost",
            "must not be empty",
        )?;
        if let Some(secret_ref) = &self.client_secret_ref {
            secret_ref.validate("clientSecretRef")?;
        }
        if let Some(management) = &self.management {
            management
                .validate()
                .map_err(|error| error.with_parent("management"))?;
        }
        if let Some(amqp) = &self.amqp {
            amqp.validate().map_err(|error| error.with_parent("amqp"))?;
        }
        validate_list("tenants", &self.tenants, MAX_TENANTS, Tenant::validate)
    }
}

impl Management {
    fn validate(&self) -> ValidationResult {
        validate_urls(&self.urls, "http", self.tls.as_ref())?;
        self.secret_ref.validate("secretRef")
    }
}

impl AmqpSettings {
    fn validate(&self) -> ValidationResult {
        let templates = [
            ("queueAddress", &self.queue_address),
            ("topicAddress", &self.topic_address),
            ("subscriptionAddress", &self.subscription_address),
        ];
        for (field, template) in templates {
            if let Some(template) = template {
                ensure(template.contains("{name}"), field, "must contain {name}")?;
            }
        }
        ensure(
            self.temporary_prefix.as_deref() != Some(""),
            "temporaryPrefix",
            "must not be empty",
        )
    }
}

/// Validates the sibling fields `urls` and `tls`. `scheme` is the scheme without TLS: `amqp` or `http`.
fn validate_urls(urls: &[String], scheme: &str, tls: Option<&Tls>) -> ValidationResult {
    let tls_scheme = format!("{scheme}s");
    let is_valid_url = |url: Url| {
        [scheme, &tls_scheme].contains(&url.scheme())
            && url.has_host()
            && !url.authority().contains('@')
            && (scheme == "http" || matches!(url.path(), "" | "/"))
            && url.query().is_none()
            && url.fragment().is_none()
    };
    // The message omits the URL, which may contain a password.
    let message =
        format!("must have the form {scheme}://host:port or {tls_scheme}://host:port, without credentials");
    ensure(!urls.is_empty(), "urls", "must have at least one URL")?;
    validate_list("urls", urls, MAX_URLS, |url| {
        ensure(Url::parse(url).is_ok_and(is_valid_url), "", &message)
    })?;

    if let Some(tls) = tls {
        let is_encrypted = urls.iter().all(|url| url.starts_with(&tls_scheme));
        ensure(
            is_encrypted,
            "tls",
            &format!("requires {tls_scheme}:// in every URL"),
        )?;
        tls.secret_ref.validate("tls.secretRef")?;
    }
    Ok(())
}
