//! Removes the headers of a STOMP `SEND` frame that describe the frame and not its message.
//!
//! Affected: Artemis 2.58, which stores them as properties. If a text message is forwarded with `content-length`,
//! Artemis gives STOMP consumers its internal encoding in place of the text.

const FRAME_HEADERS: [&str; 5] = [
    "content-length",
    "destination",
    "destination-type",
    "receipt",
    "transaction",
];

/// Removes the frame headers if `properties` have both `destination` and `content-length`.
pub fn remove_frame_headers<T>(properties: &mut Vec<(String, T)>) {
    let has_property = |expected: &str| properties.iter().any(|(name, _)| name == expected);
    if has_property("destination") && has_property("content-length") {
        properties.retain(|(name, _)| !FRAME_HEADERS.contains(&name.as_str()));
    }
}
