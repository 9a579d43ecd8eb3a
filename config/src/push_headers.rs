//! The rules for `push.headers`, which the operator and the sidecar both apply.

use std::collections::{BTreeMap, BTreeSet};

const MAX_HEADER_COUNT: usize = 32;
const MAX_NAME_BYTES: usize = 128;
const MAX_VALUE_BYTES: usize = 4096;

/// The headers that frame a request or manage its connection.
const TRANSPORT_HEADERS: [&str; 8] = [
    "connection",
    "content-length",
    "expect",
    "keep-alive",
    "te",
    "trailer",
    "transfer-encoding",
    "upgrade",
];

/// Why `push.headers` is invalid. No variant contains a value, which may be a credential.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum PushHeaderError {
    /// There are too many headers.
    #[error("must have at most {MAX_HEADER_COUNT} headers, but has {0}")]
    TooMany(usize),
    /// A name is not an HTTP token, or is too long.
    #[error("{0:?} is not an HTTP header name of at most {MAX_NAME_BYTES} characters")]
    InvalidName(String),
    /// The value of this header has a character that HTTP does not preserve, or is too long.
    #[error("the value of {0:?} must be at most {MAX_VALUE_BYTES} printable ASCII characters")]
    InvalidValue(String),
    /// The sidecar controls this header.
    #[error("{0:?} cannot be set, because the sidecar controls it")]
    Reserved(String),
    /// This name differs from another only in letter case.
    #[error("{0:?} occurs more than once")]
    Duplicate(String),
}

/// Validates the names and values of `push.headers`.
pub fn validate_push_headers(headers: &BTreeMap<String, String>) -> Result<(), PushHeaderError> {
    if headers.len() > MAX_HEADER_COUNT {
        return Err(PushHeaderError::TooMany(headers.len()));
    }
    let is_token_byte = |byte: u8| byte.is_ascii_alphanumeric() || b"!#$%&'*+-.^_`|~".contains(&byte);
    let mut seen_names = BTreeSet::new();
    for (name, value) in headers {
        if !(1..=MAX_NAME_BYTES).contains(&name.len()) || !name.bytes().all(is_token_byte) {
            return Err(PushHeaderError::InvalidName(name.clone()));
        }
        if value.len() > MAX_VALUE_BYTES || !value.bytes().all(|byte| (b' '..=b'~').contains(&byte)) {
            return Err(PushHeaderError::InvalidValue(name.clone()));
        }
        let lowercase_name = name.to_ascii_lowercase();
        if lowercase_name.starts_with("queueside-") || TRANSPORT_HEADERS.contains(&lowercase_name.as_str()) {
            return Err(PushHeaderError::Reserved(name.clone()));
        }
        if !seen_names.insert(lowercase_name) {
            return Err(PushHeaderError::Duplicate(name.clone()));
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::PushHeaderError::{Duplicate, InvalidName, InvalidValue, Reserved};
    use super::*;

    #[test]
    fn header_that_would_corrupt_or_forge_a_request_is_rejected_by_name() {
        let cases = [
            ("Authorization", "Bearer a.b", Ok(())),
            ("X-Empty", "", Ok(())),
            ("", "a", Err(InvalidName(String::new()))),
            ("X Tenant", "a", Err(InvalidName("X Tenant".into()))),
            (
                "X-Tenant",
                "a\r\nX-Other: b",
                Err(InvalidValue("X-Tenant".into())),
            ),
            ("X-Tenant", "é", Err(InvalidValue("X-Tenant".into()))),
            ("Content-Length", "0", Err(Reserved("Content-Length".into()))),
            (
                "queueside-session",
                "a",
                Err(Reserved("queueside-session".into())),
            ),
            ("host", "b", Err(Duplicate("host".into()))),
        ];
        for (name, value, expected) in cases {
            let headers =
                [("Host", "shop.example"), (name, value)].map(|(name, value)| (name.into(), value.into()));
            assert_eq!(validate_push_headers(&headers.into()), expected);
        }
    }
}
