//! An Endpoint's `secretTemplate`: the labels and annotations of its config Secret.
//!
//! The rules are those of the API server for any object's metadata, so that a valid template never makes the
//! write of the Secret fail.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Value, json};

use super::validation::{FieldError, ValidationResult, ensure};
use crate::key::{GROUP, MAX_DNS_LABEL_LENGTH, is_dns_name};

const MAX_KEYS: usize = 48;
/// With `MAX_KEYS`, this keeps the annotations within the API server's limit of 256 KiB.
const MAX_ANNOTATION_LENGTH: usize = 1024;
const KEY_PATTERN: &str = "^([a-z0-9]([-a-z0-9]*[a-z0-9])?([.][a-z0-9]([-a-z0-9]*[a-z0-9])?)*/)?\
    [A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?$";
const LABEL_VALUE_PATTERN: &str = "^([A-Za-z0-9]([-A-Za-z0-9_.]*[A-Za-z0-9])?)?$";
const KEY_MESSAGE: &str =
    "a key must be a name of at most 63 characters with an optional DNS prefix, such as example.com/team";
const RESERVED_KEY_MESSAGE: &str = "a key must not start with queueside.dev/, which the operator uses";

/// The metadata of the Secret `queueside-<endpoint>`.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct SecretTemplate {
    /// The labels to add to the Secret.
    #[schemars(extend(
        "maxProperties" = MAX_KEYS,
        "additionalProperties" = {"type": "string", "maxLength": MAX_DNS_LABEL_LENGTH, "pattern": LABEL_VALUE_PATTERN},
        "x-kubernetes-validations" = build_key_rules(),
    ))]
    #[serde(default)]
    pub labels: BTreeMap<String, String>,
    /// The annotations to add to the Secret.
    #[schemars(extend(
        "maxProperties" = MAX_KEYS,
        "additionalProperties" = {"type": "string", "maxLength": MAX_ANNOTATION_LENGTH},
        "x-kubernetes-validations" = build_key_rules(),
    ))]
    #[serde(default)]
    pub annotations: BTreeMap<String, String>,
}

fn build_key_rules() -> Value {
    json!([
        {"rule": format!("self.all(key, key.matches('{KEY_PATTERN}') && key.indexOf('/') <= 253)"), "message": KEY_MESSAGE},
        {"rule": format!("self.all(key, !key.startsWith('{GROUP}/'))"), "message": RESERVED_KEY_MESSAGE},
    ])
}

impl SecretTemplate {
    pub(super) fn validate(&self) -> ValidationResult {
        validate_keys("labels", &self.labels)?;
        validate_keys("annotations", &self.annotations)?;
        for (key, value) in &self.labels {
            ensure(
                value.is_empty() || is_label_name(value),
                &format!("labels.{key}"),
                "must be at most 63 letters, digits, dashes, dots and underscores, starting and ending with a letter or digit",
            )?;
        }
        for (key, value) in &self.annotations {
            ensure(
                value.chars().count() <= MAX_ANNOTATION_LENGTH,
                &format!("annotations.{key}"),
                &format!("must be at most {MAX_ANNOTATION_LENGTH} characters"),
            )?;
        }
        Ok(())
    }
}

fn validate_keys(field: &str, entries: &BTreeMap<String, String>) -> ValidationResult {
    if entries.len() > MAX_KEYS {
        let message = format!("must have at most {MAX_KEYS} keys, but has {}", entries.len());
        return Err(FieldError::new(field, message));
    }
    for key in entries.keys() {
        let message = match key.split_once('/') {
            Some((GROUP, _)) => RESERVED_KEY_MESSAGE,
            Some((prefix, name)) if is_dns_name(prefix) && is_label_name(name) => continue,
            None if is_label_name(key) => continue,
            _ => KEY_MESSAGE,
        };
        return Err(FieldError::new(field, format!("{key:?}: {message}")));
    }
    Ok(())
}

fn is_label_name(text: &str) -> bool {
    let is_alphanumeric = |character: char| character.is_ascii_alphanumeric();
    text.len() <= MAX_DNS_LABEL_LENGTH
        && text.starts_with(is_alphanumeric)
        && text.ends_with(is_alphanumeric)
        && text
            .chars()
            .all(|character| is_alphanumeric(character) || matches!(character, '-' | '_' | '.'))
}
