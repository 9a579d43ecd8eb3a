//! Recognizes a missing destination from the text of a broker's error.

use queueside_amqp::{Error, ErrorKind};

/// Returns the kind of `error`, corrected for brokers that report a missing destination with another
/// condition. Use it instead of [`Error::kind`] for any error that a broker may have sent.
pub fn classify_error(error: &Error) -> ErrorKind {
    let description = error
        .peer_error()
        .and_then(|peer_error| peer_error.description.as_deref());
    if description.is_some_and(is_not_found_description) {
        ErrorKind::NotFound
    } else {
        error.kind()
    }
}

/// The ActiveMQ brokers report a missing destination as a right to create it, or with no condition of note.
fn is_not_found_description(description: &str) -> bool {
    const PHRASES: [&str; 5] = [
        "permission='CREATE_ADDRESS'",
        "not authorized to create",
        "does not exist",
        "deleted Destination",
        "permission='CREATE_DURABLE_QUEUE'",
    ];
    PHRASES.iter().any(|phrase| description.contains(phrase)) || description.starts_with("temp-")
}
