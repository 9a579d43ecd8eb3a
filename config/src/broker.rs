//! How the sidecar connects to one broker and creates reply queues on it. Secrets never appear in `Debug`
//! output.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::{Binding, Capabilities, DestinationKind, Terminus};

/// A string that is redacted in `Debug` output, and therefore in logs and errors.
#[derive(Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct SecretString(pub String);

impl fmt::Debug for SecretString {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("<hidden>")
    }
}

/// The connection settings and capabilities of one broker.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct BrokerConfig {
    /// The broker's type. It is used only in error messages and traces.
    #[serde(rename = "type")]
    pub type_name: String,
    /// `amqp://` or `amqps://` URLs. If one fails, the next is tried.
    pub urls: Vec<String>,
    /// The `hostname` of the AMQP open frame. Default: the URL's host.
    pub open_hostname: Option<String>,
    /// If absent, the sidecar uses SASL EXTERNAL with a client certificate, and ANONYMOUS without one.
    pub login: Option<Credentials>,
    /// The certificates for `amqps://` URLs.
    pub tls: TlsConfig,
    /// Every container id is this prefix, followed by at most 24 random characters.
    pub container_prefix: String,
    /// The broker's features and behavior flags.
    pub capabilities: Capabilities,
    /// Absent if the Endpoint sends no requests on this broker.
    pub reply_queues: Option<ReplyQueueConfig>,
}

/// A user name and password.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Credentials {
    /// The user name on the broker.
    pub username: String,
    /// The user's password.
    pub password: SecretString,
}

/// Certificates and keys in PEM format.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct TlsConfig {
    /// The certificates that verify the broker. Default: the system's roots.
    pub ca: Option<String>,
    /// The client certificate chain.
    pub cert: Option<String>,
    /// The private key of `cert`.
    pub key: Option<SecretString>,
}

/// How to create a reply queue. In each string, `{id}` is replaced with the queue's random id, which is also
/// the name of its link.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct ReplyQueueConfig {
    /// The source to attach to. An empty address requests a dynamic queue.
    pub source: Terminus,
    /// The bindings that route replies to the queue.
    pub bindings: Vec<Binding>,
    /// The reply-to address of a request. Default: the address that the broker assigned to the source.
    pub reply_to: Option<String>,
    /// The JMS destination type of the reply-to address.
    pub kind: DestinationKind,
}
