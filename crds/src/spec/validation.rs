//! [`FieldError`], and the validators that the specs share.
//!
//! An error's path is relative to the value being validated. Each caller prepends its own field, so the path is
//! complete when the error reaches the user.

use std::fmt::Display;
use std::ops::RangeInclusive;

use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::key::{Kind, MAX_DNS_LABEL_LENGTH, ObjectKey, is_dns_label, is_dns_name};

pub(super) const DNS_LABEL_PATTERN: &str = "^[a-z0-9]([-a-z0-9]*[a-z0-9])?$";
pub(super) const DNS_NAME_PATTERN: &str =
    r"^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$";

/// The largest integer that the API server stores.
pub(super) const MAX_INTEGER: u64 = i64::MAX.unsigned_abs();

pub(super) const IMMUTABLE_MESSAGE: &str = "cannot be changed";
pub(super) const ZERO_DURATION_MESSAGE: &str = "must be greater than zero";
pub(super) const EXCEEDS_MAX_MESSAGE: &str = "must not be greater than max";

/// A field of a manifest that is invalid.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{field}: {message}")]
pub struct FieldError {
    /// The field's path, such as `spec.receive[0].push.url`.
    pub field: String,
    /// The rule that the field violates.
    pub message: String,
}

impl FieldError {
    /// Creates an error for the path `field`. An empty path means the value being validated itself.
    pub fn new(field: impl Into<String>, message: impl Into<String>) -> Self {
        Self {
            field: field.into(),
            message: message.into(),
        }
    }

    /// Prepends `parent` to the field's path.
    #[must_use]
    pub fn with_parent(self, parent: &str) -> Self {
        let separator = if self.field.is_empty() || parent.is_empty() {
            ""
        } else {
            "."
        };
        Self {
            field: format!("{parent}{separator}{}", self.field),
            ..self
        }
    }
}

pub(super) type ValidationResult = Result<(), FieldError>;

/// Deserializes `value`, the content of `field`. An error has the path of the nested field that is invalid.
pub(crate) fn deserialize_field<T: DeserializeOwned>(field: &str, value: &Value) -> Result<T, FieldError> {
    serde_path_to_error::deserialize(value).map_err(|error| {
        // An empty path displays as `.`.
        let is_root = error.path().iter().next().is_none();
        let path = if is_root {
            String::new()
        } else {
            error.path().to_string()
        };
        let mut message = error.into_inner().to_string();
        for rust_type in ["u32", "u64"] {
            message = message.replace(
                &format!("expected {rust_type}"),
                "expected a non-negative integer",
            );
        }
        FieldError::new(path, message).with_parent(field)
    })
}

/// Validates the name and the namespace of the resource `key`.
pub(crate) fn validate_metadata(key: &ObjectKey) -> ValidationResult {
    validate_dns_name("metadata.name", &key.name)?;
    validate_dns_label("metadata.namespace", &key.namespace)?;
    ensure(
        key.kind != Kind::Endpoint || key.name.len() <= MAX_DNS_LABEL_LENGTH,
        "metadata.name",
        "must be at most 63 characters, because it is used as a label value",
    )
}

/// Fails with `message` for `field` unless `condition` is true.
pub(super) fn ensure(condition: bool, field: &str, message: &str) -> ValidationResult {
    if condition {
        Ok(())
    } else {
        Err(FieldError::new(field, message))
    }
}

/// Fails if `value` is present and outside `range`.
pub(super) fn validate_range<T: PartialOrd + Display>(
    field: &str,
    value: Option<T>,
    range: RangeInclusive<T>,
) -> ValidationResult {
    match value {
        Some(value) if !range.contains(&value) => {
            let message = format!(
                "must be from {} to {}, but is {value}",
                range.start(),
                range.end()
            );
            Err(FieldError::new(field, message))
        }
        _ => Ok(()),
    }
}

/// Validates the length of the list `field`, and then each of its `items`.
pub(super) fn validate_list<T>(
    field: &str,
    items: &[T],
    max_length: usize,
    validate_item: impl Fn(&T) -> ValidationResult,
) -> ValidationResult {
    if items.len() > max_length {
        let message = format!("must have at most {max_length} items, but has {}", items.len());
        return Err(FieldError::new(field, message));
    }
    for (index, item) in items.iter().enumerate() {
        validate_item(item).map_err(|error| error.with_parent(&format!("{field}[{index}]")))?;
    }
    Ok(())
}

pub(super) fn validate_dns_label(field: &str, text: &str) -> ValidationResult {
    let message = "must be a DNS label: at most 63 lower-case letters, digits and dashes";
    ensure(is_dns_label(text), field, message)
}

pub(super) fn validate_dns_name(field: &str, text: &str) -> ValidationResult {
    let message = "must be a Kubernetes name: at most 253 lower-case letters, digits, dashes and dots";
    ensure(is_dns_name(text), field, message)
}
