//! Translates a JMS selector into a queue's stored filter, which has Artemis's own names for the headers.

const HEADERS: [(&str, &str); 6] = [
    ("JMSDeliveryMode", "AMQDurable"),
    ("JMSPriority", "AMQPriority"),
    ("JMSTimestamp", "AMQTimestamp"),
    ("JMSMessageID", "AMQUserID"),
    ("JMSExpiration", "AMQExpiration"),
    ("JMSXGroupID", "_AMQ_GROUP_ID"),
];

/// Returns the filter that is equivalent to `selector`.
pub fn from_selector(selector: &str) -> String {
    let mut last_identifier = "";
    let mut parts = Vec::new();
    // Every second part is a string literal. An escaped quote gives an empty part, which changes nothing.
    for (index, part) in selector.trim().split('\'').enumerate() {
        if index % 2 == 1 {
            let is_delivery_mode =
                last_identifier == "JMSDeliveryMode" && matches!(part, "PERSISTENT" | "NON_PERSISTENT");
            parts.push(if is_delivery_mode {
                part.replace("PERSISTENT", "DURABLE")
            } else {
                part.to_owned()
            });
            continue;
        }
        let is_delimiter = |character: char| !character.is_alphanumeric() && !matches!(character, '_' | '$');
        let mut translated = String::new();
        for token in part.split_inclusive(is_delimiter) {
            let word = token.trim_end_matches(is_delimiter);
            if !word.is_empty() && !["IN", "NOT"].contains(&word.to_ascii_uppercase().as_str()) {
                last_identifier = word;
            }
            translated += HEADERS
                .iter()
                .find(|(jms_name, _)| *jms_name == word)
                .map_or(word, |(_, artemis_name)| artemis_name);
            translated += &token[word.len()..];
        }
        parts.push(translated);
    }
    parts.join("'")
}

#[cfg(test)]
mod tests {
    use super::from_selector;

    #[test]
    fn headers_are_renamed_outside_string_literals() {
        for (selector, filter) in [
            (
                " JMSPriority>4 AND région = 'EU' ",
                "AMQPriority>4 AND région = 'EU'",
            ),
            (
                "JMSDeliveryMode IN ('NON_PERSISTENT', 'PERSISTENT')",
                "AMQDurable IN ('NON_DURABLE', 'DURABLE')",
            ),
            (
                "mode = 'PERSISTENT' OR myJMSPriority = 1",
                "mode = 'PERSISTENT' OR myJMSPriority = 1",
            ),
            (
                "note = 'it''s JMSPriority' OR JMSXGroupID = 'a'",
                "note = 'it''s JMSPriority' OR _AMQ_GROUP_ID = 'a'",
            ),
        ] {
            assert_eq!(from_selector(selector), filter);
        }
    }
}
