//! The load generator, with one module for each client protocol. It runs on a single thread.

pub mod direct;
pub mod grpc;
pub mod handler;
pub mod http;
pub mod http_api;
pub mod responder;
