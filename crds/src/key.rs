//! The kinds of Kubernetes object that queueside reads, the key that identifies one object, and the syntax of
//! names.

use std::fmt;
use std::sync::Arc;

use kube::core::{ApiResource, GroupVersionKind};

/// The API group of the custom resources.
pub const GROUP: &str = "queueside.dev";
/// The API version of the custom resources, without the group.
pub const VERSION: &str = "v1alpha1";
/// The `apiVersion` of the custom resources.
pub const API_VERSION: &str = "queueside.dev/v1alpha1";

pub(crate) const MAX_DNS_LABEL_LENGTH: usize = 63;
const MAX_DNS_NAME_LENGTH: usize = 253;

/// A kind of object. An Endpoint sorts after Queues and Topics, and those after Brokers and Secrets.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Kind {
    /// A core Secret, with credentials or certificates.
    Secret,
    /// A message broker.
    Broker,
    /// A durable queue on a Broker.
    Queue,
    /// A topic on a Broker.
    Topic,
    /// The queues and topics of one application.
    Endpoint,
}

impl Kind {
    /// The kinds that queueside defines.
    pub const CUSTOM: [Kind; 4] = [Kind::Broker, Kind::Queue, Kind::Topic, Kind::Endpoint];

    /// Returns the `kind` as it is written in a manifest.
    pub fn name(self) -> &'static str {
        match self {
            Kind::Secret => "Secret",
            Kind::Broker => "Broker",
            Kind::Queue => "Queue",
            Kind::Topic => "Topic",
            Kind::Endpoint => "Endpoint",
        }
    }

    /// Returns the descriptor for a `kube::Api<DynamicObject>` of this kind.
    pub fn to_api_resource(self) -> ApiResource {
        let (group, version) = if self == Kind::Secret {
            ("", "v1")
        } else {
            (GROUP, VERSION)
        };
        let plural = format!("{}s", self.name().to_lowercase());
        ApiResource::from_gvk_with_plural(&GroupVersionKind::gvk(group, version, self.name()), &plural)
    }
}

impl fmt::Display for Kind {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(self.name())
    }
}

/// Identifies one namespaced object. It is cheap to clone, and displays as `Queue shop/orders`.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct ObjectKey {
    /// The object's kind.
    pub kind: Kind,
    /// The object's `metadata.namespace`.
    pub namespace: Arc<str>,
    /// The object's `metadata.name`.
    pub name: Arc<str>,
}

impl ObjectKey {
    /// Creates a key. The names are not validated.
    pub fn new(kind: Kind, namespace: &str, name: &str) -> Self {
        Self {
            kind,
            namespace: namespace.into(),
            name: name.into(),
        }
    }

    /// Returns the key that a reference in this object refers to. `namespace` defaults to this object's.
    pub fn resolve_reference(&self, kind: Kind, namespace: Option<&str>, name: &str) -> Self {
        Self {
            kind,
            namespace: namespace.map_or_else(|| self.namespace.clone(), Into::into),
            name: name.into(),
        }
    }

    /// Returns `namespace/name`.
    pub fn to_namespaced_name(&self) -> String {
        format!("{}/{}", self.namespace, self.name)
    }

    /// Parses `namespace/name`. Returns `None` if there is no slash.
    pub fn from_namespaced_name(kind: Kind, namespaced_name: &str) -> Option<Self> {
        let (namespace, name) = namespaced_name.split_once('/')?;
        Some(Self::new(kind, namespace, name))
    }
}

impl fmt::Display for ObjectKey {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{} {}/{}", self.kind, self.namespace, self.name)
    }
}

/// Returns true if `text` is an RFC 1123 label, as a namespace must be.
pub fn is_dns_label(text: &str) -> bool {
    text.len() <= MAX_DNS_LABEL_LENGTH && has_label_syntax(text)
}

/// Returns true if `text` is a valid `metadata.name`.
pub fn is_dns_name(text: &str) -> bool {
    text.len() <= MAX_DNS_NAME_LENGTH && text.split('.').all(has_label_syntax)
}

fn has_label_syntax(text: &str) -> bool {
    !text.is_empty()
        && !text.starts_with('-')
        && !text.ends_with('-')
        && text
            .chars()
            .all(|character| matches!(character, 'a'..='z' | '0'..='9' | '-'))
}
