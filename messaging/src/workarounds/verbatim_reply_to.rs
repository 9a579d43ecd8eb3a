//! Converts between a queue's name and its address, for a broker that does not convert reply-to between protocols.
//!
//! Affected: RabbitMQ 4.1. An AMQP 0-9-1 client names its reply queue `NAME` and an AMQP 1.0 client `/queues/NAME`.
//! From 4.2 the broker converts one to the other. Enabled by the capability `mayPassReplyToVerbatim`.

use std::borrow::Cow;

use percent_encoding::percent_decode_str;
use queueside_config::encode_path_segment;

const QUEUE_ADDRESS_PREFIX: &str = "/queues/";
const AFFECTED_VERSION_PREFIX: &str = "4.1.";

/// Returns the address to which to send a reply for `reply_to`.
pub fn convert_received_reply_to(reply_to: &str) -> Cow<'_, str> {
    if reply_to.starts_with('/') {
        return Cow::Borrowed(reply_to);
    }
    Cow::Owned(format!("{QUEUE_ADDRESS_PREFIX}{}", encode_path_segment(reply_to)))
}

/// Returns the reply-to with which an AMQP 0-9-1 responder reaches the queue at `address`.
pub fn convert_sent_reply_to<'a>(address: &'a str, broker_version: &str) -> Cow<'a, str> {
    match address.strip_prefix(QUEUE_ADDRESS_PREFIX) {
        Some(name) if broker_version.starts_with(AFFECTED_VERSION_PREFIX) => {
            percent_decode_str(name).decode_utf8_lossy()
        }
        _ => Cow::Borrowed(address),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn queue_name_is_sent_only_to_affected_version_and_converted_back() {
        let address = "/queues/a%2Fb";
        assert_eq!(convert_sent_reply_to(address, "4.2.5"), address);
        assert_eq!(convert_sent_reply_to(address, "4.1.3"), "a/b");
        assert_eq!(convert_received_reply_to("a/b"), address);
        assert_eq!(convert_received_reply_to(address), address);
    }
}
