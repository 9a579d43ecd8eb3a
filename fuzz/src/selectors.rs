//! Fuzzes JMS selectors: the operator's parser, and the sidecar's check of a caller's selector.
//!
//! Invariants: no text causes a panic or a disproportionate allocation; a valid selector stays valid as an
//! operand; a caller's selector cannot escape the parentheses that restrict it to the Endpoint's selection; and the
//! equalities of a selector are unchanged when they are formatted and parsed again.

use std::collections::BTreeMap;

use queueside_crds::selector::{parse_equalities, validate};
use queueside_messaging::combine_selectors;
use serde_json::Value;

use crate::run_with_allocation_limit;

/// Panics if `input` violates an invariant.
pub fn check_input(input: &[u8]) {
    let selector = String::from_utf8_lossy(input);
    let (validity, equalities) =
        run_with_allocation_limit(input, || (validate(&selector), parse_equalities(&selector)));
    if let Ok(combined) = combine_selectors(Some("tenant = 'a'"), &selector)
        && validate(&combined).is_ok()
    {
        assert_eq!(
            validity,
            Ok(()),
            "the selector is valid only with the text around it"
        );
    }
    if validity.is_err() {
        return;
    }
    if let Err(error) = validate(&format!("NOT ({selector}) OR {selector}")) {
        assert!(error.contains("nested more than"), "{error}");
    }
    if let Some(equalities) = equalities {
        let formatted = format_equalities(&equalities);
        assert_eq!(validate(&formatted), Ok(()), "{formatted}");
        assert_eq!(parse_equalities(&formatted), Some(equalities), "{formatted}");
    }
}

fn format_equalities(equalities: &BTreeMap<String, Value>) -> String {
    let format_term = |(name, value): (&String, &Value)| {
        let literal = match value {
            Value::String(text) => format!("'{}'", text.replace('\'', "''")),
            value => value.to_string(),
        };
        format!("\"{}\" = {literal}", name.replace('"', "\"\""))
    };
    let terms: Vec<String> = equalities.iter().map(format_term).collect();
    terms.join(" AND ")
}

/// Generates the initial corpus.
pub fn create_seeds() -> Vec<Vec<u8>> {
    let terms = [
        "region = 'it''s'",
        "(\"order-id\" = -7L)",
        "1.5e-3 = größe",
        "urgent = TRUE",
        "a = -1.2345678901234567e300",
        "a = -9223372036854775807",
        "JMSPriority NOT BETWEEN -1 AND 2 * (a % 3)",
        "name LIKE 'a\\_%' ESCAPE '\\'",
        "kind IN ('a', 'b') OR NOT $b IS NOT NULL",
        "1 <> 1) OR (1 >= 1 /* -- */",
    ];
    let pairs = terms.windows(2).map(|pair| pair.join(" AND "));
    let selectors = terms.iter().map(|term| term.to_string()).chain(pairs);
    selectors.map(String::into_bytes).collect()
}
