//! Converts between [`Message`](crate::message::Message) and AMQP sections, following the AMQP JMS mapping.
//!
//! Any client can put a message on a queue, so decoding never fails, never panics, and has bounded recursion
//! depth and output size. Sections are read in place, and bodies are not copied in either direction.

mod annotations;
mod body;
mod dead_letter_copy;
mod dead_letter_info;
mod decode;
mod encode;
#[cfg(test)]
mod foreign_tests;
mod message_codec;
mod property_value;
mod routing_key;
#[cfg(test)]
mod tests;

use queueside_config::Terminus;

pub use self::annotations::REASON_ANNOTATION;
pub use self::decode::{decode_management_response, get_bare_message};
pub use self::encode::encode_management_request;
pub use self::message_codec::{AddressMap, MessageAddressing, MessageCodec};

/// Borrows a configured terminus for an attach.
pub fn to_amqp_terminus(terminus: &Terminus) -> queueside_amqp::Terminus<'_> {
    queueside_amqp::Terminus {
        address: &terminus.address,
        capabilities: &terminus.capabilities,
    }
}
