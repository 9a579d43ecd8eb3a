//! Restores the type of a long string in the headers of an AMQP 0-9-1 message.
//!
//! Affected: RabbitMQ 4.1 to 4.4, which delivers a string of more than 4,096 bytes as a binary, to avoid checking
//! that it is UTF-8.

/// RabbitMQ checks strings of up to this size.
const MAX_CHECKED_BYTES: usize = 4096;

/// Returns the string that RabbitMQ delivered as the binary `bytes`, if it would have been one below the limit.
pub fn parse_long_string(bytes: &[u8]) -> Option<&str> {
    if bytes.len() <= MAX_CHECKED_BYTES || bytes.contains(&0) {
        return None;
    }
    str::from_utf8(bytes).ok()
}
