//! The sections of a message: their descriptors, and the boundaries between messages.
//!
//! AMQP allows one message in each delivery, but brokers forward any payload unchecked, and Artemis can
//! concatenate messages.

use bytes::Bytes;

use crate::types::{DecodeError, ValueRef, Writer};

/// The descriptor of the header section.
pub const HEADER: u8 = 0x70;
/// The descriptor of the message-annotations section.
pub const MESSAGE_ANNOTATIONS: u8 = 0x72;
/// The descriptor of the properties section.
pub const PROPERTIES: u8 = 0x73;
/// The descriptor of the application-properties section.
pub const APPLICATION_PROPERTIES: u8 = 0x74;
/// The descriptor of a data section.
pub const DATA: u8 = 0x75;
/// The descriptor of an amqp-sequence section.
pub const SEQUENCE: u8 = 0x76;
/// The descriptor of the amqp-value section.
pub const VALUE: u8 = 0x77;
/// The descriptor of the footer section.
pub const FOOTER: u8 = 0x78;

/// An encoded message: `head` followed by `body`. They are separate so that the body need not be copied.
#[derive(Clone)]
pub struct EncodedMessage {
    /// The bytes before `body`, usually up to and including the constructor of the body section.
    pub head: Bytes,
    /// The remaining bytes.
    pub body: Bytes,
}

impl EncodedMessage {
    /// Creates a message that has only an amqp-value section, with the one value in `writer`.
    pub fn from_value(writer: Writer) -> Self {
        Self {
            head: Bytes::from_static(&[0x00, 0x53, VALUE]),
            body: writer.into_bytes().into(),
        }
    }

    /// The encoded size in bytes.
    pub fn len(&self) -> usize {
        self.head.len() + self.body.len()
    }

    /// Returns true if the message has no bytes.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }
}

/// Returns true if `payload` has a well-formed message that is followed by the start of another.
pub fn contains_multiple_messages(payload: &[u8]) -> bool {
    skip_first_message(payload).is_ok_and(|rest| !rest.is_empty())
}

/// Splits `payload` into its messages. A malformed remainder becomes the last item.
pub fn split_messages(mut payload: Bytes) -> impl Iterator<Item = Bytes> {
    std::iter::from_fn(move || {
        if payload.is_empty() {
            return None;
        }
        let remaining_length = skip_first_message(&payload).map_or(0, <[u8]>::len);
        Some(payload.split_to(payload.len() - remaining_length))
    })
}

/// Returns the bytes after the first message, which ends at the first section that it cannot contain. The
/// sections before the body may have any order, as old releases of Artemis wrote them.
///
/// # Errors
/// A value in the first message is malformed or is not a section.
pub fn skip_first_message(mut payload: &[u8]) -> Result<&[u8], DecodeError> {
    const BODY_OR_FOOTER_MASK: u16 = u16::MAX << (DATA - HEADER);
    let mut seen_mask = 0;
    while !payload.is_empty() {
        let (section, rest) = ValueRef::parse(payload)?;
        let Some(Ok(code @ HEADER..=FOOTER)) = section.descriptor_code().map(u8::try_from) else {
            return Err(DecodeError);
        };
        let section_mask = 1_u16 << (code - HEADER);
        let invalid_predecessor_mask = match code {
            DATA | SEQUENCE => BODY_OR_FOOTER_MASK & !section_mask,
            FOOTER => section_mask,
            _ => BODY_OR_FOOTER_MASK | section_mask,
        };
        if seen_mask & invalid_predecessor_mask != 0 {
            break;
        }
        seen_mask |= section_mask;
        payload = rest;
    }
    Ok(payload)
}
