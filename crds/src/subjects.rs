//! Subject patterns, and their translation to JMS selectors for brokers without subject routing.
//!
//! A pattern is words separated by dots. The word `*` matches exactly one word, and `#` matches zero or more.
//! The empty pattern matches the messages that have no subject.

/// The maximum number of `#` in a translated pattern. Each one doubles the length of the selector.
pub(crate) const MAX_HASH_COUNT: usize = 3;

/// The rule of [`is_valid_pattern`], for error messages.
pub(crate) const PATTERN_RULE: &str =
    "must be words separated by dots, where a whole word may be * (one word) or # (zero or more)";

/// Returns true if a whole word of `pattern` is `*` or `#`.
pub fn has_wildcard(pattern: &str) -> bool {
    pattern.split('.').any(|word| matches!(word, "*" | "#"))
}

/// Returns true if `pattern` is empty, or if none of its words is empty and every wildcard is a whole word.
pub fn is_valid_pattern(pattern: &str) -> bool {
    let is_literal = |word: &str| !word.is_empty() && !word.contains(['*', '#']);
    pattern.is_empty()
        || pattern
            .split('.')
            .all(|word| matches!(word, "*" | "#") || is_literal(word))
}

/// Builds a JMS selector for the messages whose subject (`JMSType`) matches one of `patterns`. Returns `None` if
/// every message matches.
///
/// # Errors
/// The first pattern that `LIKE` cannot express: one that has both wildcards, or more than three `#`.
pub fn build_selector(patterns: &[String]) -> Result<Option<String>, &str> {
    if patterns.is_empty() || patterns.iter().any(|pattern| pattern == "#") {
        return Ok(None);
    }
    let mut terms = Vec::new();
    for pattern in patterns {
        let words: Vec<&str> = pattern.split('.').collect();
        let hash_count = words.iter().filter(|word| **word == "#").count();
        let has_star = words.contains(&"*");
        if hash_count > MAX_HASH_COUNT || (hash_count > 0 && has_star) {
            return Err(pattern);
        }
        if pattern.is_empty() {
            terms.push("JMSType IS NULL OR JMSType = ''".to_owned());
        } else if has_star {
            // `%` also matches dots, so a second term excludes subjects with more words.
            let longer_pattern = vec!["%"; words.len() + 1].join(".");
            terms.push(format!(
                "({} AND JMSType NOT LIKE '{longer_pattern}')",
                format_like_term(&words)
            ));
        } else {
            terms.extend(
                expand_hashes(&words)
                    .iter()
                    .map(|variant| format_like_term(variant)),
            );
        }
    }
    Ok(Some(terms.join(" OR ")))
}

/// Returns every variant of `words` with each `#` either kept or omitted. `LIKE 'eu.%'` requires the dot, so
/// matching zero words takes a term of its own.
fn expand_hashes<'a>(words: &[&'a str]) -> Vec<Vec<&'a str>> {
    let mut variants = vec![Vec::new()];
    for &word in words {
        let variants_without_word = if word == "#" { variants.clone() } else { Vec::new() };
        for variant in &mut variants {
            variant.push(word);
        }
        variants.extend(variants_without_word);
    }
    variants
}

/// Formats a `LIKE` term in which wildcards become `%`, and every other character is literal.
fn format_like_term(words: &[&str]) -> String {
    let escape_word = |word: &&str| match *word {
        "*" | "#" => "%".to_owned(),
        literal => literal
            .replace('!', "!!")
            .replace('%', "!%")
            .replace('_', "!_")
            .replace('\'', "''"),
    };
    let escaped_words: Vec<String> = words.iter().map(escape_word).collect();
    format!("JMSType LIKE '{}' ESCAPE '!'", escaped_words.join("."))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn translate_pattern(pattern: &str) -> Option<String> {
        build_selector(&[pattern.to_owned()]).unwrap()
    }

    #[test]
    fn star_matches_exactly_one_word() {
        assert_eq!(
            translate_pattern("eu.*").unwrap(),
            "(JMSType LIKE 'eu.%' ESCAPE '!' AND JMSType NOT LIKE '%.%.%')"
        );
    }

    #[test]
    fn hash_also_matches_zero_words() {
        assert_eq!(
            translate_pattern("eu.#").unwrap(),
            "JMSType LIKE 'eu.%' ESCAPE '!' OR JMSType LIKE 'eu' ESCAPE '!'"
        );
        assert_eq!(translate_pattern("#"), None);
    }

    #[test]
    fn like_metacharacters_in_words_are_escaped() {
        assert_eq!(
            translate_pattern("it's_50%").unwrap(),
            "JMSType LIKE 'it''s!_50!%' ESCAPE '!'"
        );
    }

    #[test]
    fn pattern_with_both_wildcards_is_rejected() {
        assert_eq!(build_selector(&["*.b.#".to_owned()]), Err("*.b.#"));
    }
}
