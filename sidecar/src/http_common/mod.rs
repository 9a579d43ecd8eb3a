//! HTTP code that the front ends and the push handlers share.

pub mod coalescing_io;
mod content_coding;
pub mod duration;
pub mod headers;
pub mod json;
pub mod json_items;
pub mod json_message;
pub mod status;
