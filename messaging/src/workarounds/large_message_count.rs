//! Recognizes messages whose delivery count the broker may not report.
//!
//! Affected: Artemis up to at least 2.58. It streams a message over `amqpMinLargeMessageSize` from a file, with the
//! header that the sender wrote, so its `delivery-count` stays 0 however often it has failed.

/// Far below the setting's default of 100 KiB, because an acceptor may lower it.
const MIN_LARGE_MESSAGE_BYTES: usize = 4 * 1024;

/// Returns true if a delivery count of 0 does not show that `payload` has never failed.
pub fn may_lack_delivery_count(payload: &[u8]) -> bool {
    payload.len() >= MIN_LARGE_MESSAGE_BYTES
}
