//! Value parsers for command-line flags that several subcommands share.

use std::time::Duration;

/// Accepts a DNS label, such as a namespace or an installation name.
pub fn parse_dns_label(text: &str) -> Result<String, &'static str> {
    if queueside_crds::key::is_dns_label(text) {
        Ok(text.to_owned())
    } else {
        Err("must be at most 63 lower-case letters, digits and dashes")
    }
}

/// Accepts a duration from 100 ms to 30 days.
pub fn parse_interval(text: &str) -> Result<Duration, String> {
    let interval = humantime::parse_duration(text).map_err(|error| error.to_string())?;
    let valid_range = Duration::from_millis(100)..=Duration::from_secs(30 * 86_400);
    if valid_range.contains(&interval) {
        Ok(interval)
    } else {
        Err("must be from 100ms to 30 days".into())
    }
}
