//! Combines a caller's JMS selector with the Endpoint's, so that the caller can only narrow the selection.

use crate::error::Error;
use crate::limits::{MAX_NESTING_DEPTH, MAX_SELECTOR_BYTES};

/// Returns the conjunction of both selectors, after validating `caller_selector`.
pub fn combine_selectors(endpoint_selector: Option<&str>, caller_selector: &str) -> Result<String, Error> {
    if caller_selector.len() > MAX_SELECTOR_BYTES {
        return Err(Error::bad_request(format!(
            "the selector has {} bytes, and may have at most {MAX_SELECTOR_BYTES}",
            caller_selector.len()
        )));
    }
    if !has_balanced_parentheses(caller_selector) {
        return Err(Error::bad_request(format!(
            "the selector has unbalanced parentheses or quotes, a comment, or more than {MAX_NESTING_DEPTH} levels of nesting"
        )));
    }
    Ok(match endpoint_selector {
        Some(endpoint_selector) => format!("({endpoint_selector}) AND ({caller_selector})"),
        None => caller_selector.to_owned(),
    })
}

/// Without this check, `1=1) OR (1=1` would widen the Endpoint's selector.
fn has_balanced_parentheses(selector: &str) -> bool {
    let mut depth = 0;
    let mut open_quote = None;
    let mut previous = ' ';
    for character in selector.chars() {
        match (open_quote, character) {
            (Some(quote), _) if character == quote => open_quote = None,
            (None, '\'' | '"') => open_quote = Some(character),
            (None, '(') if depth < MAX_NESTING_DEPTH => depth += 1,
            (None, ')') if depth > 0 => depth -= 1,
            (None, '(' | ')') => return false,
            // A comment could hide a parenthesis from the broker.
            (None, _) if matches!((previous, character), ('-', '-') | ('/', '*')) => return false,
            _ => {}
        }
        previous = character;
    }
    depth == 0 && open_quote.is_none()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn selector_that_could_escape_its_parentheses_is_rejected() {
        for selector in ["a = ')'", "(a = 1) OR (b = 'it''s')", "a - -1 = 2", "a = '--'"] {
            assert_eq!(
                combine_selectors(Some("z = 1"), selector).unwrap(),
                format!("(z = 1) AND ({selector})")
            );
        }
        for selector in ["1=1) OR (1=1", "a = '", "(a", "/*(*/ 1=1) OR (1=1 /*)*/"] {
            assert!(combine_selectors(Some("z = 1"), selector).is_err(), "{selector}");
        }
    }
}
