//! Estimates the memory that a received message occupies in addition to its payload.

use bytes::Bytes;

use crate::limits::MAX_SECTION_BYTES;
use crate::message::{ReceivedMessage, SimpleValue};

/// What the allocator adds for the name and the value of one property.
const PROPERTY_OVERHEAD_BYTES: usize = 64;

/// Returns the heap bytes of `received`, which was decoded from `payload`.
pub fn estimate_decoded_bytes(received: &ReceivedMessage, payload: &Bytes) -> usize {
    let message = &received.message;
    let property_bytes = message.properties.capacity() * size_of::<(String, SimpleValue)>()
        + message.properties.len() * PROPERTY_OVERHEAD_BYTES;
    // Every other field is at most a copy of its part of the payload.
    let is_body_shared = payload.as_ptr_range().contains(&message.body.as_ptr());
    if is_body_shared {
        property_bytes + payload.len() - message.body.len()
    } else {
        property_bytes + payload.len().min(MAX_SECTION_BYTES) + message.body.len()
    }
}
