//! The message annotations that the sidecar writes. They are stored on brokers, so their names must not change.
//!
//! Their names are reserved properties, so an application cannot forge them through a sidecar.

use std::time::{SystemTime, UNIX_EPOCH};

use queueside_config::DestinationKind;

/// The dead-letter reason, where the broker stores the annotations of a `modified` outcome.
pub const REASON_ANNOTATION: &str = "x-opt-queueside-reason";
/// On a dead-letter copy: the source queue's name on the broker, or the Endpoint of a PerPod subscription.
pub const SOURCE_ANNOTATION: &str = "x-opt-queueside-source";
/// On a dead-letter copy: its time in epoch milliseconds. It is a `long`, because JMS has no timestamp property.
pub const TIME_ANNOTATION: &str = "x-opt-queueside-time";
/// On a dead-letter copy: the duplicate-detection id of the original.
pub const DUPLICATE_ID_ANNOTATION: &str = "x-opt-queueside-duplicate-id";
/// On a dead-letter copy: the user id of the original, which a broker accepts only from that user.
pub const USER_ID_ANNOTATION: &str = "x-opt-queueside-user-id";
/// The AMQP 0-9-1 property `type`, which RabbitMQ converts to and from this annotation.
pub const TYPE_ANNOTATION: &str = "x-basic-type";
/// The app id. RabbitMQ hides annotations that start with `x-basic-` from AMQP 0-9-1 consumers. A `group-id` with the
/// same value and no `group-sequence` repeats it for them, and is not a group.
pub const APP_ID_ANNOTATION: &str = "x-basic-app-id";
/// The Endpoint that published a message to a topic.
pub const ORIGIN_ANNOTATION: &str = "x-opt-queueside-origin";
/// On a request whose sender understands an error reply: its reply-to address. A client that forwards the request
/// with a reply-to of its own therefore invalidates the marker.
pub const ERROR_TO_ANNOTATION: &str = "x-opt-queueside-error-to";
pub const DELAY_ANNOTATION: &str = "x-opt-delivery-delay";
pub const JMS_TYPE_ANNOTATION: &str = "x-opt-jms-msg-type";
pub const JMS_DESTINATION_ANNOTATION: &str = "x-opt-jms-dest";
pub const JMS_REPLY_TO_ANNOTATION: &str = "x-opt-jms-reply-to";

/// Indexed by the value of [`JMS_DESTINATION_ANNOTATION`] and [`JMS_REPLY_TO_ANNOTATION`].
pub const JMS_DESTINATION_KINDS: [DestinationKind; 4] = [
    DestinationKind::Queue,
    DestinationKind::Topic,
    DestinationKind::TemporaryQueue,
    DestinationKind::TemporaryTopic,
];

/// Returns the current time in epoch milliseconds.
pub fn get_epoch_millis() -> i64 {
    SystemTime::now()
        .duration_since(UNIX_EPOCH)
        .unwrap_or_default()
        .as_millis() as i64
}
