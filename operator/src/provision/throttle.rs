//! Backoff for a management API that responds 429 Too Many Requests. No I/O and no clock.
//!
//! One `Throttle` is shared by all requests to a broker, so that a `Retry-After` delays all of them, and a broker
//! that never stops responding 429 costs `THROTTLE_TIMEOUT` once and not for each request.

use std::time::{Duration, Instant};

use k8s_openapi::jiff::Timestamp;
use k8s_openapi::jiff::fmt::rfc2822::DateTimeParser;

/// How long requests are retried without any other response than 429.
pub const THROTTLE_TIMEOUT: Duration = Duration::from_secs(120);
const MIN_RETRY_DELAY: Duration = Duration::from_millis(100);
/// The longest delay without a `Retry-After` header.
const MAX_BACKOFF_DELAY: Duration = Duration::from_secs(5);
/// The longest `Retry-After` that is honored.
const MAX_RETRY_AFTER: Duration = Duration::from_secs(3600);

/// The rate-limiting state of one broker.
#[derive(Debug, Default)]
pub struct Throttle {
    /// The first of the consecutive 429 responses.
    throttled_since: Option<Instant>,
    /// No request may be sent before this time.
    retry_at: Option<Instant>,
}

impl Throttle {
    /// Returns how long to wait before the next request, or `None` if that wait would end after `THROTTLE_TIMEOUT`.
    pub fn get_delay(&self, now: Instant) -> Option<Duration> {
        let Some(retry_at) = self.retry_at.filter(|retry_at| *retry_at > now) else {
            return Some(Duration::ZERO);
        };
        let deadline = self.throttled_since.unwrap_or(now) + THROTTLE_TIMEOUT;
        (retry_at <= deadline).then_some(retry_at - now)
    }

    /// Records a 429 response. Without `retry_after`, the delay is the time throttled so far, so it doubles.
    pub fn record_rejection(&mut self, now: Instant, retry_after: Option<Duration>) {
        let throttled_for = now - *self.throttled_since.get_or_insert(now);
        let delay = retry_after.unwrap_or(throttled_for.min(MAX_BACKOFF_DELAY));
        self.retry_at = self
            .retry_at
            .max(Some(now + delay.clamp(MIN_RETRY_DELAY, MAX_RETRY_AFTER)));
    }

    /// Records any response other than 429. A pending `Retry-After` still applies.
    pub fn record_acceptance(&mut self) {
        self.throttled_since = None;
    }
}

/// Parses a `Retry-After` header, which is a number of seconds or an HTTP date.
pub fn parse_retry_after(value: &str, now: Timestamp) -> Option<Duration> {
    if let Ok(seconds) = value.trim().parse() {
        return Some(Duration::from_secs(seconds));
    }
    let retry_at = DateTimeParser::new().parse_timestamp(value).ok()?;
    Some(retry_at.duration_since(now).try_into().unwrap_or_default())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn retry_after_is_parsed_as_seconds_or_http_date() {
        let now: Timestamp = "2026-10-21T07:27:30Z".parse().unwrap();
        for (value, expected_seconds) in [
            ("7", Some(7)),
            ("Wed, 21 Oct 2026 07:28:00 GMT", Some(30)),
            ("Wed, 21 Oct 2026 07:00:00 GMT", Some(0)),
            ("-1", None),
            ("soon", None),
        ] {
            assert_eq!(
                parse_retry_after(value, now),
                expected_seconds.map(Duration::from_secs),
                "{value}"
            );
        }
    }

    #[test]
    fn delay_doubles_without_retry_after_until_timeout() {
        let start = Instant::now();
        let mut now = start;
        let mut throttle = Throttle::default();
        let mut delays = Vec::new();
        while let Some(delay) = throttle.get_delay(now) {
            delays.push(delay.as_millis());
            now += delay;
            throttle.record_rejection(now, None);
        }
        assert_eq!(delays[..9], [0, 100, 100, 200, 400, 800, 1600, 3200, 5000]);
        assert!(now - start <= THROTTLE_TIMEOUT && now - start + MAX_BACKOFF_DELAY > THROTTLE_TIMEOUT);
        assert_eq!(throttle.get_delay(now + MAX_BACKOFF_DELAY), Some(Duration::ZERO));
    }

    #[test]
    fn retry_after_applies_despite_concurrent_responses() {
        let now = Instant::now();
        let mut throttle = Throttle::default();
        throttle.record_rejection(now, Some(Duration::from_secs(30)));
        throttle.record_rejection(now, None);
        throttle.record_acceptance();
        assert_eq!(throttle.get_delay(now), Some(Duration::from_secs(30)));
    }

    #[test]
    fn retry_after_beyond_timeout_fails_requests_until_it_has_passed() {
        let now = Instant::now();
        let mut throttle = Throttle::default();
        throttle.record_rejection(now, Some(Duration::MAX));
        assert_eq!(throttle.get_delay(now), None);
        assert_eq!(throttle.get_delay(now + MAX_RETRY_AFTER), Some(Duration::ZERO));
    }
}
