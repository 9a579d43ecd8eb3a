//! Classifies content types. Parsing does not allocate, because it runs for every message.

/// The content type of a text body that has none of its own.
pub const PLAIN_TEXT: &str = "text/plain; charset=utf-8";

/// Returns true for JSON, unless its `charset` is not UTF-8.
pub fn is_json(content_type: &str) -> bool {
    parse_utf8_essence(content_type).is_some_and(|essence| has_syntax(essence, "json"))
}

/// Returns true for text, JSON and XML, unless its `charset` is not UTF-8.
pub fn is_textual(content_type: &str) -> bool {
    parse_utf8_essence(content_type).is_some_and(|essence| {
        let is_text = essence
            .split_once('/')
            .is_some_and(|(top_level_type, _)| top_level_type.eq_ignore_ascii_case("text"));
        is_text || has_syntax(essence, "json") || has_syntax(essence, "xml")
    })
}

/// Replaces the `charset` parameter of `content_type` by UTF-8, if it names an incompatible one.
pub fn set_utf8_charset(content_type: &mut String) {
    if parse_utf8_essence(content_type).is_some() {
        return;
    }
    let is_charset = |part: &str| {
        part.split_once('=')
            .is_some_and(|(name, _)| name.trim_start().eq_ignore_ascii_case("charset"))
    };
    let other_parts: Vec<_> = content_type.split(';').filter(|part| !is_charset(part)).collect();
    *content_type = other_parts.join(";") + "; charset=utf-8";
}

/// Returns the media type without its parameters, or `None` if a `charset` parameter is not UTF-8 or ASCII.
fn parse_utf8_essence(content_type: &str) -> Option<&str> {
    let mut parts = content_type.split(';').map(str::trim);
    let essence = parts.next()?;
    for (name, value) in parts.filter_map(|parameter| parameter.split_once('=')) {
        let charset = value.trim_matches('"');
        let is_utf8 = charset.eq_ignore_ascii_case("utf-8") || charset.eq_ignore_ascii_case("us-ascii");
        if name.eq_ignore_ascii_case("charset") && !is_utf8 {
            return None;
        }
    }
    Some(essence)
}

/// Returns true if the subtype of `essence`, or its `+` suffix, is `syntax`.
fn has_syntax(essence: &str, syntax: &str) -> bool {
    essence
        .rsplit(['/', '+'])
        .next()
        .is_some_and(|suffix| suffix.eq_ignore_ascii_case(syntax))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_utf8_text_json_and_xml_are_textual() {
        let cases = [
            ("text/plain", true),
            ("Text/CSV; charset=\"UTF-8\"", true),
            ("application/json", true),
            ("application/soap+xml; a=b", true),
            ("", false),
            ("image/png", false),
            ("text/plain; charset=iso-8859-1", false),
            ("application/jsonl", false),
            ("tëxt/plain", false),
        ];
        for (content_type, expected) in cases {
            assert_eq!(is_textual(content_type), expected, "{content_type}");
        }
    }
}
