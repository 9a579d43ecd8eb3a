//! Black-box test harness for real sidecars.
//!
//! A [`TestContext`] holds one test's resources on a broker, applies them with the operator, and starts a [`Sidecar`]
//! for an Endpoint. A sidecar dereferences to its [`Api`]. A [`Handler`] is the application that it pushes to.

mod api;
mod context;
pub mod grpc;
mod handler;
mod metrics;
mod sidecar;
mod wait;

pub use api::{Api, ApiRequest, ApiResponse};
pub use context::{IntoSpec, TestContext};
pub use handler::{Gate, Handler, HandlerResponse, PushRequest};
pub use metrics::Metrics;
pub use sidecar::{Sidecar, SidecarBuilder};
pub use wait::{ms, secs, wait_until, wait_until_equal, with_timeout};
