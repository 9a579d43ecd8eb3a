//! The protocols that applications use. A front end parses a request, calls one [`Client`] method and formats
//! the result. No front end imports another.

pub mod grpc;
pub mod rest;

use std::sync::Arc;

use queueside_messaging::Client;

use crate::body_budget::BodyBudget;

/// The state that all front ends share.
pub struct FrontendState {
    pub client: Client,
    pub body_budget: Arc<BodyBudget>,
}
