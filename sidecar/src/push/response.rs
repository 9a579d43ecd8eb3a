//! Converts a handler's HTTP response to a [`HandlerOutcome`].

use std::time::{Duration, SystemTime};

use bytes::Bytes;
use http::header::{LOCATION, RETRY_AFTER};
use http::{HeaderValue, Response, StatusCode};
use queueside_config::PushFormat;
use queueside_messaging::message::Message;
use queueside_messaging::{FailureKind, HandlerFailure, HandlerOutcome};

use crate::http_common::headers::parse_message_headers;

const MAX_LOCATION_CHARACTERS: usize = 200;

/// Classifies the `response` to a request in `format`. If `expects_reply`, a 2xx response is the reply.
pub fn classify_response(
    response: Response<Bytes>,
    format: PushFormat,
    expects_reply: bool,
) -> HandlerOutcome {
    if !response.status().is_success() {
        return HandlerOutcome::Failed(create_failure(&response, format));
    }
    if !expects_reply {
        return HandlerOutcome::Accepted { reply: None };
    }
    let (head, body) = response.into_parts();
    match parse_message_headers(&head.headers) {
        Ok(reply) => HandlerOutcome::Accepted {
            reply: Some(Message { body, ..reply }),
        },
        Err(error) => {
            let cause = format!("the handler's response is not a valid reply: {error}");
            HandlerOutcome::Failed(HandlerFailure::new(FailureKind::Incomplete, cause))
        }
    }
}

fn create_failure(response: &Response<Bytes>, format: PushFormat) -> HandlerFailure {
    let status = response.status();
    let headers = response.headers();
    let retry_after = headers
        .get(RETRY_AFTER)
        .and_then(|value| parse_retry_after(value, SystemTime::now()));
    let mut failure = HandlerFailure::from_response(status.as_u16(), response.body(), retry_after);
    if status == StatusCode::REQUEST_HEADER_FIELDS_TOO_LARGE && format == PushFormat::Raw {
        failure.cause += " (the headers exceed its server's limit; set push.format: Json)";
    }
    if status.is_redirection()
        && let Some(location) = headers.get(LOCATION).and_then(|value| value.to_str().ok())
    {
        // The query may contain a credential, and the cause is logged.
        let characters = location.chars().take_while(|&character| character != '?');
        let location: String = characters.take(MAX_LOCATION_CHARACTERS).collect();
        failure.cause += &format!(" (a redirect to {location}, which is not followed)");
    }
    failure
}

/// Parses a number of seconds or an HTTP date. Fractions, which some frameworks write, are accepted too.
fn parse_retry_after(value: &HeaderValue, now: SystemTime) -> Option<Duration> {
    let text = value.to_str().ok()?.trim();
    if text.starts_with(|character: char| character.is_ascii_digit()) {
        return Some(Duration::try_from_secs_f64(text.parse().ok()?).unwrap_or(Duration::MAX));
    }
    httpdate::parse_http_date(text).ok()?.duration_since(now).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn retry_after_is_seconds_or_future_date() {
        let now = httpdate::parse_http_date("Fri, 08 Jan 2027 15:00:00 GMT").unwrap();
        let cases = [
            ("60", Some(Duration::from_secs(60))),
            ("1.5", Some(Duration::from_millis(1500))),
            ("99999999999999999999999", Some(Duration::MAX)),
            ("Fri, 08 Jan 2027 15:02:00 GMT", Some(Duration::from_secs(120))),
            ("Fri, 08 Jan 2027 14:00:00 GMT", None),
            ("-1", None),
            ("NaN", None),
            ("5 minutes", None),
            ("", None),
        ];
        for (text, expected) in cases {
            assert_eq!(
                parse_retry_after(&HeaderValue::from_static(text), now),
                expected,
                "{text}"
            );
        }
    }
}
