//! Connections and sessions that the application owns: the JMS object model.
//!
//! A [`Connection`] is a dedicated AMQP connection that is never reconnected. It has [`Session`]s, and a session has
//! producers, consumers, subscribers and browsers. Ids are sequential within their parent and never reused. Closing
//! a parent closes its children, and ends their waiting operations with `Gone`.

mod collection;
mod connection;
mod connection_registry;
mod error_log;
mod resources;
mod session;
mod session_state;

pub use connection::{Connection, ConnectionMetadata};
pub use connection_registry::{ConnectOptions, ConnectionRegistry};
pub use error_log::ErrorRecord;
pub use resources::{ResourceKind, ResourceSettings};
pub use session::Session;
pub use session_state::AcknowledgeMode;
