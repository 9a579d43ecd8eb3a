//! Reads the HTTP headers that say how a body is encoded.
//!
//! The sidecar never decodes a body. Invariant: an encoded body is stored with its encoding, or it is refused.

use http::header::{CONTENT_ENCODING, TRANSFER_ENCODING};
use http::{HeaderMap, HeaderName};
use queueside_messaging::Error;

/// Returns the content encoding of a message with `headers`, whose `Queueside-Content-Encoding` is `own_encoding`.
pub fn parse_content_encoding(
    headers: &HeaderMap,
    own_encoding: Option<String>,
) -> Result<Option<String>, Error> {
    if let Some(codings) = list_codings(headers, TRANSFER_ENCODING, "chunked") {
        return Err(Error::bad_request(format!(
            "Transfer-Encoding: {codings:?} is not supported; name the body's encoding in Content-Encoding"
        )));
    }
    match (own_encoding, list_codings(headers, CONTENT_ENCODING, "identity")) {
        (Some(own_encoding), Some(codings)) if !own_encoding.eq_ignore_ascii_case(&codings) => {
            Err(Error::bad_request(format!(
                "Content-Encoding is {codings:?}, but Queueside-Content-Encoding is {own_encoding:?}; set only one"
            )))
        }
        (own_encoding, codings) => Ok(own_encoding.or(codings)),
    }
}

/// Fails if the body is encoded, for a request whose body the sidecar must parse.
pub fn reject_content_coding(headers: &HeaderMap) -> Result<(), Error> {
    match parse_content_encoding(headers, None)? {
        Some(codings) => Err(Error::bad_request(format!(
            "Content-Encoding: {codings:?} is not allowed on this request; set the content encoding in each message"
        ))),
        None => Ok(()),
    }
}

/// Joins the codings in all lines of the header `name`, except `neutral_coding`. Returns `None` if there are none.
fn list_codings(headers: &HeaderMap, name: HeaderName, neutral_coding: &str) -> Option<String> {
    let codings: Vec<_> = headers
        .get_all(name)
        .iter()
        .flat_map(|line| line.as_bytes().split(|&byte| byte == b','))
        .map(|coding| String::from_utf8_lossy(coding.trim_ascii()))
        .filter(|coding| !coding.is_empty() && !coding.eq_ignore_ascii_case(neutral_coding))
        .collect();
    (!codings.is_empty()).then(|| codings.join(", "))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn coding_is_kept_in_order_and_conflict_is_rejected() {
        let parse = |name: &HeaderName, lines: &[&str], own_encoding: Option<&str>| {
            let headers = lines
                .iter()
                .map(|line| (name.clone(), line.parse().unwrap()))
                .collect();
            parse_content_encoding(&headers, own_encoding.map(str::to_owned)).ok()
        };
        let cases: [(_, &[&str], _, _); 7] = [
            (CONTENT_ENCODING, &["gzip"], None, Some(Some("gzip"))),
            (
                CONTENT_ENCODING,
                &["gzip,identity", "br"],
                None,
                Some(Some("gzip, br")),
            ),
            (CONTENT_ENCODING, &["Identity"], None, Some(None)),
            (CONTENT_ENCODING, &["GZIP"], Some("gzip"), Some(Some("gzip"))),
            (CONTENT_ENCODING, &["br"], Some("gzip"), None),
            (TRANSFER_ENCODING, &["chunked"], Some("gzip"), Some(Some("gzip"))),
            (TRANSFER_ENCODING, &["gzip, chunked"], None, None),
        ];
        for (name, lines, own_encoding, expected) in cases {
            let actual = parse(&name, lines, own_encoding);
            assert_eq!(
                actual.as_ref().map(Option::as_deref),
                expected,
                "{name}: {lines:?}"
            );
        }
    }
}
