//! The limits on application properties, and the names that a sender may not use.

use std::collections::HashSet;

use super::SimpleValue;
use crate::error::Error;
use crate::limits::{MAX_FIELD_BYTES, MAX_PROPERTY_BYTES, MAX_PROPERTY_COUNT};

/// The reason on a dead-letter copy. It is a property and not an annotation, so that JMS clients can read it.
pub const DEAD_LETTER_REASON_PROPERTY: &str = "queueside_dead_letter_reason";
/// Marks a reply as an error. Its value is described in `error_reply`.
pub const RESPONDER_ERROR_PROPERTY: &str = "queueside_responder_error";

/// The AMQP field `group-sequence`, by its JMS name.
pub const GROUP_SEQUENCE_PROPERTY: &str = "JMSXGroupSeq";
/// The AMQP field `reply-to-group-id`, by the name that Qpid JMS gives it.
pub const REPLY_TO_GROUP_PROPERTY: &str = "JMS_AMQP_REPLY_TO_GROUP_ID";

const RESERVED_PREFIXES: [&str; 6] = [
    "_AMQ_",
    "__AMQ_",
    "__HDR_",
    "AMQ_SCHEDULED_",
    "AMQ_SCHEDULER_",
    "JMS_AMQP_",
];
/// The prefixes of the annotations that a broker or the sidecar sets or interprets.
const RESERVED_ANNOTATION_PREFIXES: [&str; 11] = [
    "x-opt-jms-",
    "x-opt-queueside-",
    "x-opt-amq-",
    "x-opt-delivery-",
    "x-opt-ORIG-",
    "x-opt-original-",
    "x-opt-rabbitmq-",
    "x-amqp-1.0-",
    "x-first-death-",
    "x-last-death-",
    "x-qs-",
];

/// Returns true if a broker or the sidecar interprets the property or annotation `name`. Such a property is neither
/// sent, shown to the application, nor copied to a dead letter.
pub fn is_reserved_property(name: &str) -> bool {
    if name.starts_with("x-") {
        return is_reserved_annotation(name);
    }
    (RESERVED_PREFIXES.iter().any(|prefix| name.starts_with(prefix)) && name != REPLY_TO_GROUP_PROPERTY)
        || matches!(
            name,
            "CC" | "BCC" | DEAD_LETTER_REASON_PROPERTY | RESPONDER_ERROR_PROPERTY
        )
}

/// Returns true if the annotation `key` is a producer's own. RabbitMQ delivers the `x-` headers of AMQP 0-9-1, MQTT
/// and STOMP producers as annotations.
pub fn is_header_annotation(key: &str) -> bool {
    key.starts_with("x-") && !is_reserved_annotation(key)
}

fn is_reserved_annotation(key: &str) -> bool {
    RESERVED_ANNOTATION_PREFIXES
        .iter()
        .any(|prefix| key.starts_with(prefix))
        || matches!(
            key,
            "x-acquired-count"
                | "x-basic-app-id"
                | "x-basic-delivery-mode"
                | "x-basic-expiration"
                | "x-basic-priority"
                | "x-basic-type"
                | "x-cc"
                | "x-death"
                | "x-deduplication-header"
                | "x-delay"
                | "x-delivery-count"
                | "x-exchange"
                | "x-routing-key"
                | "x-opt-ACTUAL-EXPIRY"
                | "x-opt-deaths"
                | "x-opt-deferral-token"
                | "x-opt-ingress-time"
                | "x-opt-locked-until"
                | "x-opt-reply-type"
                | "x-opt-routing-type"
                | "x-opt-scheduled-enqueue-time"
                | "x-opt-to-type"
        )
}

/// Rejects the names that only a forwarded message may have.
pub(super) fn validate_new_property_names(properties: &[(String, SimpleValue)]) -> Result<(), Error> {
    for (name, _) in properties {
        let violation = match name.as_str() {
            "" => "has an empty name",
            "traceparent" | "tracestate" => "must be set as a header",
            _ => continue,
        };
        return Err(Error::bad_request(format!("the property {name:?} {violation}")));
    }
    Ok(())
}

pub(super) fn validate_properties(properties: &[(String, SimpleValue)]) -> Result<(), Error> {
    let count = properties.len();
    let total_bytes: usize = properties
        .iter()
        .map(|(name, value)| name.len() + get_value_size(value))
        .sum();
    if count > MAX_PROPERTY_COUNT || total_bytes > MAX_PROPERTY_BYTES {
        return Err(Error::bad_request(format!(
            "the message has {count} properties in {total_bytes} bytes, and may have at most {MAX_PROPERTY_COUNT} properties in {} KiB",
            MAX_PROPERTY_BYTES / 1024
        )));
    }
    let mut seen_names = HashSet::new();
    for (name, _) in properties {
        let violation = match name.as_str() {
            _ if name.len() > MAX_FIELD_BYTES => format!("has a name of more than {MAX_FIELD_BYTES} bytes"),
            _ if is_reserved_property(name) => "is reserved for the broker or the sidecar".to_owned(),
            _ if !seen_names.insert(name) => "is given twice".to_owned(),
            _ => continue,
        };
        return Err(Error::bad_request(format!("the property {name:?} {violation}")));
    }
    Ok(())
}

fn get_value_size(value: &SimpleValue) -> usize {
    match value {
        SimpleValue::String(text) | SimpleValue::Symbol(text) => text.len(),
        SimpleValue::Binary(bytes) | SimpleValue::Encoded(bytes) => bytes.len(),
        _ => 8,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::message::Message;

    #[test]
    fn reserved_or_repeated_name_is_rejected_by_name() {
        for names in [
            &["_AMQ_DUPL_ID"][..],
            &[DEAD_LETTER_REASON_PROPERTY],
            &["traceparent"],
            &["x-cc"],
            &["x-qs-partition"],
            &["x-first-death-queue"],
            &["size", "size"],
        ] {
            let properties: Vec<_> = names
                .iter()
                .map(|name| (name.to_string(), SimpleValue::Null))
                .collect();
            let message = Message {
                properties,
                ..Message::default()
            };
            let error = message.validate().unwrap_err();
            assert!(error.detail.contains(names[0]), "{error}");
        }
    }
}
