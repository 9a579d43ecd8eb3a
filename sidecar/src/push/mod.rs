//! The [`Handler`](queueside_messaging::Handler) implementations that deliver pushed messages to the
//! application.

pub mod http_client;
mod json_format;
mod redirect;
mod response;
pub mod webhook;
