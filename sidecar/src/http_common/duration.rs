//! Durations in headers, query parameters and JSON fields.

use std::time::Duration;

use queueside_messaging::Error;

/// Parses a duration such as `250ms`. The caller adds the name of the header or parameter to the error.
pub fn parse_duration(text: &str) -> Result<Duration, String> {
    humantime::parse_duration(text)
        .map_err(|_| format!("{text:?} is not a duration such as 250ms, 30s or 5m"))
}

/// Parses the optional parameter or field `name`.
pub fn parse_optional_duration(name: &str, text: Option<&str>) -> Result<Option<Duration>, Error> {
    text.map(parse_duration)
        .transpose()
        .map_err(|reason| Error::bad_request(format!("{name}: {reason}")))
}

/// Formats `duration` as whole milliseconds, such as `1500ms`.
pub fn format_milliseconds(duration: Duration) -> String {
    format!("{}ms", duration.as_millis())
}
