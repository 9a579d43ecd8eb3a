//! Matches addresses against patterns in Artemis's default wildcard syntax.

/// Returns whether a word of `address` is a wildcard.
pub fn is_wildcard(address: &str) -> bool {
    address.split('.').any(|word| word == "*" || word == "#")
}

/// Returns whether `pattern` matches `address`. `*` matches one dot-separated word and `#` any number of them.
pub fn matches_wildcard(pattern: &str, address: &str) -> bool {
    if !is_wildcard(pattern) {
        return pattern == address;
    }
    let words: Vec<&str> = address.split('.').collect();
    // Whether the pattern so far matches the first `index` words.
    let mut matches_prefix = vec![false; words.len() + 1];
    matches_prefix[0] = true;
    for pattern_word in pattern.split('.') {
        if pattern_word == "#" {
            for index in 1..=words.len() {
                matches_prefix[index] |= matches_prefix[index - 1];
            }
            continue;
        }
        for (index, word) in words.iter().enumerate().rev() {
            matches_prefix[index + 1] =
                matches_prefix[index] && (pattern_word == "*" || pattern_word == *word);
        }
        matches_prefix[0] = false;
    }
    matches_prefix[words.len()]
}

#[cfg(test)]
mod tests {
    #[test]
    fn wildcards_match_whole_words() {
        for pattern in [
            "shop.orders",
            "#",
            "shop.#",
            "*.orders",
            "shop.orders.#",
            "#.orders",
            "shop.#.orders",
        ] {
            assert!(super::matches_wildcard(pattern, "shop.orders"), "{pattern}");
        }
        for pattern in ["shop", "*", "shop.order", "shop.orders.*", "billing.#", "#.shop"] {
            assert!(!super::matches_wildcard(pattern, "shop.orders"), "{pattern}");
        }
    }
}
