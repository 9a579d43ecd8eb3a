//! Parses the destinations of a config that a newer operator may have written.
//!
//! A destination with an unknown enum variant is replaced by one whose `required_features` names that variant. No
//! sidecar supports that feature, so it refuses the destination by name and serves the others. Any other error
//! still rejects the whole file.

use std::collections::BTreeMap;

use serde::de::{DeserializeOwned, Error as _};
use serde::{Deserialize, Deserializer};
use serde_json::{Value, json};

pub(crate) fn deserialize_destinations<'de, D, T>(deserializer: D) -> Result<BTreeMap<String, T>, D::Error>
where
    D: Deserializer<'de>,
    T: DeserializeOwned,
{
    let mut destinations = BTreeMap::new();
    for (name, value) in BTreeMap::<String, Value>::deserialize(deserializer)? {
        let destination =
            parse_destination(&value).map_err(|error| D::Error::custom(format!("{name:?}: {error}")))?;
        destinations.insert(name, destination);
    }
    Ok(destinations)
}

fn parse_destination<T: DeserializeOwned>(value: &Value) -> serde_json::Result<T> {
    T::deserialize(value).or_else(|error| match find_unknown_variant(&error.to_string()) {
        Some(variant) => T::deserialize(json!({
            "broker": value["broker"],
            "needs": [format!("config value {variant}")],
        })),
        None => Err(error),
    })
}

/// Serde reports an unknown variant only in the text of its error.
fn find_unknown_variant(error_text: &str) -> Option<&str> {
    let (variant, _) = error_text.strip_prefix("unknown variant `")?.split_once('`')?;
    Some(variant)
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use crate::SidecarConfig;

    fn parse_config(section: &str, fields: Value) -> serde_json::Result<Value> {
        let mut entry = fields;
        entry["broker"] = json!("main");
        let sibling = json!({"broker": "main", "terminus": {"address": "sibling"}});
        let config =
            json!({"version": 1, "endpoint": "shop/app", section: {"future": entry, "sibling": sibling}});
        let config: SidecarConfig = serde_json::from_str(&config.to_string())?;
        Ok(serde_json::to_value(config)?[section].take())
    }

    #[test]
    fn unknown_variant_becomes_required_feature_of_its_destination_only() {
        let cases = [
            ("send", json!({"kind": "Stream"}), "Stream"),
            ("request", json!({"kind": "Stream"}), "Stream"),
            ("receive", json!({"kind": "Stream"}), "Stream"),
            ("receive", json!({"deadLetter": {"by": "archive"}}), "archive"),
            (
                "receive",
                json!({"reply": [{"match": "any"}, {"match": "regex"}]}),
                "regex",
            ),
        ];
        for (section, fields, variant) in cases {
            let entries = parse_config(section, fields).unwrap();
            assert_eq!(
                entries["future"]["needs"],
                json!([format!("config value {variant}")])
            );
            assert_eq!(entries["future"]["broker"], "main");
            assert_eq!(entries["sibling"]["needs"], json!([]));
            assert_eq!(entries["sibling"]["terminus"]["address"], "sibling");
        }
    }

    #[test]
    fn wrong_type_rejects_config_and_names_destination() {
        let error = parse_config("receive", json!({"prefetch": "many"})).unwrap_err();
        assert!(
            error.to_string().starts_with("\"future\": invalid type"),
            "{error}"
        );
    }
}
