//! Converts between the fields of a message and HTTP headers.
//!
//! Invariant: any text survives a round trip. A value that HTTP would alter is written as an RFC 9651 display
//! string. The headers of a received message are valid on a send, so that a message can be forwarded.

use std::fmt::Write;

use http::header::CONTENT_TYPE;
use http::{HeaderMap, HeaderName, HeaderValue};
use mime::Mime;
use percent_encoding::percent_decode_str;
use queueside_messaging::message::{
    Forwarding, Message, MessageId, Properties, ReceivedMessage, SimpleValue,
};
use queueside_messaging::{Error, TransactionToken};

use super::content_coding::{parse_content_encoding, reject_content_coding};
use super::duration::{format_milliseconds, parse_duration};

const CONTENT_ENCODING: HeaderName = HeaderName::from_static("queueside-content-encoding");
const MESSAGE_ID: HeaderName = HeaderName::from_static("queueside-message-id");
const CORRELATION_ID: HeaderName = HeaderName::from_static("queueside-correlation-id");
const REPLY_TO: HeaderName = HeaderName::from_static("queueside-reply-to");
const SUBJECT: HeaderName = HeaderName::from_static("queueside-subject");
const TYPE: HeaderName = HeaderName::from_static("queueside-type");
const APP_ID: HeaderName = HeaderName::from_static("queueside-app-id");
const TIMESTAMP: HeaderName = HeaderName::from_static("queueside-timestamp");
const USER_ID: HeaderName = HeaderName::from_static("queueside-user-id");
const PRIORITY: HeaderName = HeaderName::from_static("queueside-priority");
const TTL: HeaderName = HeaderName::from_static("queueside-ttl");
const GROUP: HeaderName = HeaderName::from_static("queueside-group");
const PROPERTIES: HeaderName = HeaderName::from_static("queueside-properties");
const DELIVERY_COUNT: HeaderName = HeaderName::from_static("queueside-delivery-count");
const DEAD_LETTER_REASON: HeaderName = HeaderName::from_static("queueside-dead-letter-reason");
const DEAD_LETTER_SOURCE: HeaderName = HeaderName::from_static("queueside-dead-letter-source");
const DEAD_LETTER_TIME: HeaderName = HeaderName::from_static("queueside-dead-letter-time");
const DEAD_LETTER_IDEMPOTENCY_KEY: HeaderName =
    HeaderName::from_static("queueside-dead-letter-idempotency-key");
const IDEMPOTENCY_KEY: HeaderName = HeaderName::from_static("idempotency-key");
const TRACEPARENT: HeaderName = HeaderName::from_static("traceparent");
const TRACESTATE: HeaderName = HeaderName::from_static("tracestate");
/// The token that settles a leased message.
pub const DELIVERY: HeaderName = HeaderName::from_static("queueside-delivery");
/// The token of a handler's transaction.
pub const SESSION: HeaderName = HeaderName::from_static("queueside-session");
/// On the response to a request: the fields that it was forwarded without.
pub const DROPPED: HeaderName = HeaderName::from_static("queueside-dropped");
/// Set on a browse response that may not contain every message.
pub const TRUNCATED: HeaderName = HeaderName::from_static("queueside-truncated");

/// How a response names a reply-to that was dropped.
pub const REPLY_TO_FIELD: &str = "replyTo";

/// A `static`, so that its text can be borrowed for `'static`.
pub static JSON_MEDIA_TYPE: Mime = mime::APPLICATION_JSON;

const DISPLAY_STRING_PREFIX: &str = "%\"";
const DUPLICATE_HEADER_ERROR: &str = "the header occurs more than once";

/// Returns the `Content-Type` value for JSON, without allocating.
pub fn get_json_content_type() -> HeaderValue {
    HeaderValue::from_static(JSON_MEDIA_TYPE.as_ref())
}

/// Parses every field of a message except its body. An error names the header.
pub fn parse_message_headers(headers: &HeaderMap) -> Result<Message, Error> {
    let mut message = Message::default();
    let mut properties = None;
    let mut has_coding_header = false;
    for (name, value) in headers {
        has_coding_header |= matches!(name.as_str(), "content-encoding" | "transfer-encoding");
        parse_message_header(name, value, &mut message, &mut properties)
            .map_err(|reason| create_header_error(name, &reason))?;
    }
    if has_coding_header {
        message.content_encoding = parse_content_encoding(headers, message.content_encoding)?;
    }
    message.properties = properties.unwrap_or_default().0;
    Ok(message)
}

fn parse_message_header(
    name: &HeaderName,
    value: &HeaderValue,
    message: &mut Message,
    properties: &mut Option<Properties>,
) -> Result<(), String> {
    let decode_text = || decode_header_value(value);
    let decode_duration = || parse_duration(&decode_text()?);
    let decode_id = || MessageId::parse(decode_text()?).map_err(|error| error.detail);
    match name.as_str() {
        "content-type" => set_once(&mut message.content_type, decode_text()?)?,
        "queueside-content-encoding" => set_once(&mut message.content_encoding, decode_text()?)?,
        "queueside-message-id" => set_once(&mut message.id, decode_id()?)?,
        "queueside-correlation-id" => set_once(&mut message.correlation_id, decode_id()?)?,
        "queueside-reply-to" => set_once(&mut message.reply_to, decode_text()?)?,
        "queueside-subject" => set_once(&mut message.subject, decode_text()?)?,
        "queueside-type" => set_once(&mut message.message_type, decode_text()?)?,
        "queueside-app-id" => set_once(&mut message.app_id, decode_text()?)?,
        "queueside-group" => set_once(&mut message.group, decode_text()?)?,
        "queueside-ttl" => set_once(&mut message.ttl, decode_duration()?)?,
        "queueside-delay" => set_once(&mut message.delay, decode_duration()?)?,
        "idempotency-key" => set_once(&mut message.idempotency_key, decode_text()?)?,
        "traceparent" => set_once(&mut message.traceparent, decode_text()?)?,
        "queueside-priority" => {
            let priority = decode_text()?
                .parse()
                .map_err(|_| "the priority must be from 0 to 9")?;
            set_once(&mut message.priority, priority)?;
        }
        "queueside-properties" => {
            let parsed = serde_json::from_slice(value.as_bytes()).map_err(|error| error.to_string())?;
            set_once(properties, parsed)?;
        }
        // W3C trace context allows this header to be split over several lines.
        "tracestate" => {
            let part = decode_text()?;
            message.tracestate = Some(match message.tracestate.take() {
                Some(previous_parts) => format!("{previous_parts},{part}"),
                None => part,
            });
        }
        "queueside-delivery-count" => message.forwarding = Forwarding::WithDeliveryCount,
        "queueside-session" => {}
        name if is_received_only(name) => {
            message.forwarding = message.forwarding.max(Forwarding::WithoutDeliveryCount);
        }
        name if name.starts_with("queueside-") => return Err("unknown header".into()),
        _ => {}
    }
    Ok(())
}

/// Returns true for the headers that a send ignores, because only a received message has them.
fn is_received_only(name: &str) -> bool {
    matches!(
        name,
        "queueside-delivery"
            | "queueside-delivery-count"
            | "queueside-timestamp"
            | "queueside-user-id"
            | "queueside-dropped"
            | "queueside-dead-letter-reason"
            | "queueside-dead-letter-source"
            | "queueside-dead-letter-time"
            | "queueside-dead-letter-idempotency-key"
    )
}

fn set_once<T>(field: &mut Option<T>, value: T) -> Result<(), String> {
    if field.is_some() {
        return Err(DUPLICATE_HEADER_ERROR.into());
    }
    *field = Some(value);
    Ok(())
}

/// Returns the value of `Queueside-Session`.
pub fn parse_transaction_token(headers: &HeaderMap) -> Result<Option<TransactionToken>, Error> {
    let mut values = headers.get_all(SESSION).into_iter();
    let Some(value) = values.next() else {
        return Ok(None);
    };
    if values.next().is_some() {
        return Err(create_header_error(&SESSION, DUPLICATE_HEADER_ERROR));
    }
    let token = String::from_utf8_lossy(value.as_bytes()).into_owned();
    Ok(Some(token.into()))
}

/// Fails if `headers` has `Queueside-Session`, for an `operation` that would take effect despite a rollback.
pub fn reject_transaction_token(headers: &HeaderMap, operation: &str) -> Result<(), Error> {
    if headers.contains_key(SESSION) {
        return Err(Error::bad_request(format!(
            "{operation} cannot have a Queueside-Session: only sends join a handler's transaction"
        )));
    }
    Ok(())
}

/// Fails if `headers` has a message field, for a request whose messages carry their own fields: a batch or a
/// gRPC call. Ignoring an `Idempotency-Key` there would store the duplicates that it is meant to prevent.
pub fn reject_message_fields(headers: &HeaderMap) -> Result<(), Error> {
    reject_content_coding(headers)?;
    for name in headers.keys() {
        let is_ignored_on_send = name == SESSION || is_received_only(name.as_str());
        if name == IDEMPOTENCY_KEY || (name.as_str().starts_with("queueside-") && !is_ignored_on_send) {
            return Err(create_header_error(
                name,
                "not allowed as a header or metadata of this request; set message fields in each message",
            ));
        }
    }
    Ok(())
}

/// Creates an error that names the header with its documented capitalization, such as `Queueside-TTL`.
fn create_header_error(name: &HeaderName, reason: &str) -> Error {
    let capitalize_word = |word: &str| match word.split_at_checked(1) {
        Some((initial, rest)) if word != "ttl" => initial.to_ascii_uppercase() + rest,
        _ => word.to_ascii_uppercase(),
    };
    let words: Vec<String> = name.as_str().split('-').map(capitalize_word).collect();
    Error::bad_request(format!("{}: {reason}", words.join("-")))
}

/// Returns the headers for every field of `received` except its body.
pub fn create_message_headers(received: &ReceivedMessage) -> HeaderMap {
    let message = &received.message;
    let mut headers = HeaderMap::with_capacity(6);
    let mut insert_text = |name, text: Option<&str>| {
        if let Some(text) = text {
            headers.insert(name, encode_header_value(text));
        }
    };
    insert_text(CONTENT_TYPE, message.content_type.as_deref());
    insert_text(CONTENT_ENCODING, message.content_encoding.as_deref());
    insert_text(MESSAGE_ID, message.id.as_ref().map(MessageId::as_text).as_deref());
    insert_text(
        CORRELATION_ID,
        message.correlation_id.as_ref().map(MessageId::as_text).as_deref(),
    );
    insert_text(REPLY_TO, message.reply_to.as_deref());
    insert_text(SUBJECT, message.subject.as_deref());
    insert_text(TYPE, message.message_type.as_deref());
    insert_text(APP_ID, message.app_id.as_deref());
    insert_text(TIMESTAMP, received.format_timestamp().as_deref());
    insert_text(USER_ID, received.user_id.as_deref());
    insert_text(GROUP, message.group.as_deref());
    insert_text(TTL, message.ttl.map(format_milliseconds).as_deref());
    insert_text(IDEMPOTENCY_KEY, message.idempotency_key.as_deref());
    insert_text(TRACEPARENT, message.traceparent.as_deref());
    insert_text(TRACESTATE, message.tracestate.as_deref());
    if let Some(dead_letter) = &received.dead_letter {
        insert_text(DEAD_LETTER_REASON, Some(&dead_letter.reason));
        insert_text(DEAD_LETTER_SOURCE, dead_letter.source.as_deref());
        insert_text(DEAD_LETTER_TIME, dead_letter.format_time().as_deref());
        insert_text(
            DEAD_LETTER_IDEMPOTENCY_KEY,
            dead_letter.idempotency_key.as_deref(),
        );
    }
    if !message.properties.is_empty() {
        insert_text(PROPERTIES, Some(&to_ascii_json(&message.properties)));
    }
    if let Some(priority) = message.priority {
        headers.insert(PRIORITY, u16::from(priority).into());
    }
    headers.insert(DELIVERY_COUNT, received.delivery_count().into());
    headers
}

fn decode_header_value(value: &HeaderValue) -> Result<String, String> {
    let to_error = |_| "the value is not valid UTF-8".to_owned();
    let text = str::from_utf8(value.as_bytes()).map_err(to_error)?;
    let Some(escaped) = text
        .strip_prefix(DISPLAY_STRING_PREFIX)
        .and_then(|rest| rest.strip_suffix('"'))
    else {
        return Ok(text.to_owned());
    };
    let decoded = percent_decode_str(escaped).decode_utf8().map_err(to_error)?;
    Ok(decoded.into_owned())
}

/// Returns `text` unchanged if HTTP preserves it, and otherwise as an RFC 9651 display string.
pub fn encode_header_value(text: &str) -> HeaderValue {
    let is_preserved = text.bytes().all(is_printable_ascii)
        && text.trim_ascii() == text
        && !text.starts_with(DISPLAY_STRING_PREFIX);
    let value = if is_preserved {
        HeaderValue::from_str(text)
    } else {
        HeaderValue::try_from(to_display_string(text))
    };
    value.expect("printable ASCII is a valid header value")
}

fn is_printable_ascii(byte: u8) -> bool {
    (b' '..=b'~').contains(&byte)
}

/// RFC 9651 requires lower-case hex digits, which the `percent_encoding` crate does not write.
fn to_display_string(text: &str) -> String {
    let mut escaped = String::from(DISPLAY_STRING_PREFIX);
    for byte in text.bytes() {
        if is_printable_ascii(byte) && byte != b'%' && byte != b'"' {
            escaped.push(byte.into());
        } else {
            let _ = write!(escaped, "%{byte:02x}");
        }
    }
    escaped.push('"');
    escaped
}

/// Serializes `properties` as JSON in which every non-ASCII character is a `\u` escape.
fn to_ascii_json(properties: &[(String, SimpleValue)]) -> String {
    let json = serde_json::to_string(&Properties(properties.to_vec())).unwrap_or_default();
    let mut ascii = String::with_capacity(json.len());
    for code_unit in json.encode_utf16() {
        if let Ok(byte @ ..0x7f) = u8::try_from(code_unit) {
            ascii.push(byte.into());
        } else {
            let _ = write!(ascii, "\\u{code_unit:04x}");
        }
    }
    ascii
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::create_seeded_config())]

        #[test]
        fn any_text_is_unchanged_after_header_round_trip(text in "(%\"| )?(?s:.){0,20}", name in "(?s:.){1,8}") {
            let message = Message {
                subject: Some(text.clone()),
                id: Some(MessageId::Text(text.clone())),
                properties: vec![(name, SimpleValue::String(text))],
                forwarding: Forwarding::WithDeliveryCount,
                ..Message::default()
            };
            let headers = create_message_headers(&ReceivedMessage::from(message.clone()));
            prop_assert!(headers.values().all(|value| value.to_str().is_ok()));
            prop_assert_eq!(parse_message_headers(&headers).unwrap(), message);
        }
    }

    #[test]
    fn error_for_invalid_header_names_the_header() {
        let cases = [
            ("queueside-ttl", "soon", "Queueside-TTL: \"soon\""),
            ("queueside-subjet", "x", "Queueside-Subjet: "),
            ("queueside-properties", "[1]", "Queueside-Properties: "),
        ];
        for (name, value, expected_prefix) in cases {
            let headers =
                HeaderMap::from_iter([(HeaderName::from_static(name), HeaderValue::from_static(value))]);
            let detail = parse_message_headers(&headers).unwrap_err().detail;
            assert!(detail.starts_with(expected_prefix), "{detail}");
        }
    }
}
