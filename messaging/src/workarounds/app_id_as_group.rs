//! Distinguishes the `app_id` of an AMQP 0-9-1 message from the group of an AMQP 1.0 message.
//!
//! Affected: RabbitMQ 4.1 to 4.4, which converts `app_id` to `group-id` and does not record a message's protocol.
//! It passes an AMQP 1.0 client's properties section on byte for byte, and writes that of a converted message
//! itself. A section is therefore a client's own if it has anything that the conversion never writes. Every sidecar
//! sets `to`, Qpid Proton C sets `group-sequence`, and most other libraries always use the wide list encoding.

use queueside_amqp::types::ValueRef;

/// RabbitMQ uses the narrow list encoding for up to this many bytes of count and fields.
const MAX_NARROW_LIST_BYTES: usize = 255;
/// The bytes of a section before the count: the descriptor, the format code and a narrow size.
const NARROW_PREFIX_BYTES: usize = 5;
/// A wide count has this many bytes more than a narrow one.
const EXTRA_WIDE_COUNT_BYTES: usize = 3;

/// Returns true if RabbitMQ could have written the properties `section` for an AMQP 0-9-1 message.
pub fn has_converted_form(section: ValueRef) -> bool {
    let Ok(
        [
            _,
            _,
            to,
            subject,
            _,
            _,
            _,
            _,
            expiry_time,
            creation_time,
            _,
            group_sequence,
            reply_to_group,
        ],
    ) = section.fields()
    else {
        return false;
    };
    let is_narrow = section.encoded.len() <= section.content.len() + NARROW_PREFIX_BYTES;
    let needs_wide_list = section.content.len() > MAX_NARROW_LIST_BYTES + EXTRA_WIDE_COUNT_BYTES;
    // AMQP 0-9-1 timestamps are whole seconds.
    let has_milliseconds =
        <[u8; 8]>::try_from(creation_time.content).is_ok_and(|millis| i64::from_be_bytes(millis) % 1000 != 0);
    (is_narrow || needs_wide_list)
        && !has_milliseconds
        && [to, subject, expiry_time, group_sequence, reply_to_group]
            .iter()
            .all(ValueRef::is_null)
}
