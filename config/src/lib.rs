//! The schema of `config.json`, the only interface between the operator and the sidecar.
//!
//! This crate holds data types only. It performs no I/O and depends on no other workspace crate.
//!
//! # Compatibility
//!
//! The operator can be newer or older than the sidecar. Unknown fields are ignored and missing fields have
//! defaults. A destination that cannot work without a new field lists a name in
//! [`Destination::required_features`]. Never add a variant to [`DeadLetter`], [`ReplyRule`] or
//! [`DestinationKind`]: a 0.1.0 sidecar rejects the whole file if it contains an unknown one.

#![deny(missing_docs)]

mod broker;
mod capabilities;
mod destination;
mod lenient;
mod path_segment;
mod push_headers;
mod push_url;
mod receive;
mod sidecar;

pub use broker::{BrokerConfig, Credentials, ReplyQueueConfig, SecretString, TlsConfig};
pub use capabilities::{Capabilities, DeadLetterRecord, Feature, RedeliveryMarker};
pub use destination::{Binding, Destination, DestinationKind, RequestConfig, SendConfig, Terminus};
pub use path_segment::encode_path_segment;
pub use push_headers::{PushHeaderError, validate_push_headers};
pub use push_url::{PushUrl, PushUrlError};
pub use receive::{DeadLetter, PushConfig, PushFormat, ReceiveConfig, ReplyRule};
pub use sidecar::{CONFIG_KEY, CONFIG_VERSION, PoolConfig, SidecarConfig};
