//! Workarounds for broker defects. Each file describes one defect and names the affected versions.
//!
//! The modules take plain data and return decisions. They perform no I/O and import nothing from this crate.

pub mod app_id_as_group;
pub mod corrupt_delivery;
pub mod empty_drain;
pub mod error_text;
pub mod large_message_count;
pub mod long_header;
pub mod redelivery_counts;
pub mod stomp_frame_headers;
pub mod transacted_duplicate;
pub mod unsafe_values;
pub mod verbatim_reply_to;
