//! Durations (`30s`) and byte sizes (`1Gi`) as they are written in resources.
//!
//! Both serialize in the largest unit that represents the value exactly, so formatting and parsing round-trip.
//! Days are parsed, but serialized as hours.

use std::borrow::Cow;
use std::fmt;
use std::time::Duration;

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::Deserialize;
use serde_json::Value;
use serde_with::SerializeDisplay;

/// Unit suffixes with their milliseconds, largest first.
const TIME_UNITS: [(&str, u64); 4] = [("h", 3_600_000), ("m", 60_000), ("s", 1_000), ("ms", 1)];

const DURATION_PATTERN: &str = "^([0-9]{1,5}d)?([0-9]{1,6}h|[0-9]{1,8}m|[0-9]{1,9}s|[0-9]{1,12}ms)*$";
const DURATION_EXAMPLES: &str = "500ms, 30s, 5m, 1h30m or 7d";

/// Unit suffixes with their bytes, largest first.
const SIZE_UNITS: [(&str, u64); 9] = [
    ("Ti", 1 << 40),
    ("T", 1_000_000_000_000),
    ("Gi", 1 << 30),
    ("G", 1_000_000_000),
    ("Mi", 1 << 20),
    ("M", 1_000_000),
    ("Ki", 1 << 10),
    ("k", 1_000),
    ("", 1),
];

/// A duration in whole days, hours, minutes, seconds and milliseconds, such as `1h30m`.
// Deserialized from any value, so that `timeout: 30` gets an error that shows the syntax, not a type error.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, SerializeDisplay, Deserialize)]
#[serde(try_from = "Value")]
pub struct DurationSpec {
    /// The duration in milliseconds.
    pub millis: u64,
}

impl DurationSpec {
    /// Creates a duration of whole seconds.
    pub const fn seconds(seconds: u64) -> Self {
        Self {
            millis: seconds * 1_000,
        }
    }

    /// Returns a CEL rule that the duration in the field `shorter` does not exceed that in `longer`.
    pub(crate) fn build_order_rule(shorter: &str, longer: &str) -> String {
        // CEL's `duration()` has no unit for days, and a duration cannot be multiplied.
        let [shorter, longer] = [shorter, longer].map(|field| {
            format!(
                "timestamp({field}.contains('d') ? int({field}.find('[0-9]+')) * 86400 : 0) + \
                 duration('0s' + {field}.substring({field}.indexOf('d') + 1))"
            )
        });
        format!("{shorter} <= {longer}")
    }

    /// Accepts the syntax of [`DURATION_PATTERN`]: optional days, followed by what CEL's `duration()` accepts.
    fn parse(text: &str) -> Option<Self> {
        let is_known_unit =
            |unit: &str| unit.is_empty() || TIME_UNITS.iter().any(|(suffix, _)| *suffix == unit);
        let after_first_number = text.trim_start_matches(|character: char| character.is_ascii_digit());
        let after_days = after_first_number.strip_prefix('d').unwrap_or(text);
        let mut units = after_days.split(|character: char| character.is_ascii_digit());
        if !text.ends_with(char::is_alphabetic) || !units.all(is_known_unit) {
            return None;
        }
        let duration = humantime::parse_duration(text).ok()?;
        let millis = duration.as_millis().try_into().ok()?;
        Some(Self { millis })
    }
}

impl TryFrom<Value> for DurationSpec {
    type Error = String;

    fn try_from(value: Value) -> Result<Self, String> {
        let duration = value.as_str().and_then(Self::parse);
        duration
            .ok_or_else(|| format!("{value} is not a duration: expected a value such as {DURATION_EXAMPLES}"))
    }
}

impl From<DurationSpec> for Duration {
    fn from(duration: DurationSpec) -> Self {
        Duration::from_millis(duration.millis)
    }
}

impl fmt::Display for DurationSpec {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write_in_largest_unit(formatter, self.millis, &TIME_UNITS)
    }
}

impl JsonSchema for DurationSpec {
    fn schema_name() -> Cow<'static, str> {
        "DurationSpec".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({
            "type": "string",
            "maxLength": 32,
            // The error for a `pattern` would show only the regular expression.
            "x-kubernetes-validations": [{
                "rule": format!("self != '' && self.matches('{DURATION_PATTERN}')"),
                "message": format!("must be a duration such as {DURATION_EXAMPLES}"),
            }],
        })
    }
}

/// A positive size, written as a number of bytes or as a Kubernetes quantity such as `1.5Gi`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, SerializeDisplay, Deserialize)]
#[serde(try_from = "Value")]
pub struct ByteSize {
    /// The size in bytes.
    pub bytes: u64,
}

impl ByteSize {
    /// Rounds a fraction down to whole bytes. Returns `None` unless the result is from 1 to `i64::MAX`.
    fn parse(text: &str) -> Option<Self> {
        let unit_index = text.find(char::is_alphabetic).unwrap_or(text.len());
        let (number, unit) = text.split_at(unit_index);
        let (_, multiplier) = SIZE_UNITS.iter().find(|(suffix, _)| *suffix == unit)?;
        let (integer_part, fraction) = number.split_once('.').unwrap_or((number, ""));
        let mantissa: u128 = format!("{integer_part}{fraction}").parse().ok()?;
        let divisor = 10u128.checked_pow(fraction.len().try_into().ok()?)?;
        let bytes = i64::try_from(mantissa.checked_mul(u128::from(*multiplier))? / divisor).ok()?;
        if bytes == 0 {
            return None;
        }
        Some(Self {
            bytes: bytes.unsigned_abs(),
        })
    }
}

impl TryFrom<Value> for ByteSize {
    type Error = String;

    fn try_from(value: Value) -> Result<Self, String> {
        let size = match &value {
            Value::String(text) => Self::parse(text),
            Value::Number(number) => Self::parse(&number.to_string()),
            _ => None,
        };
        size.ok_or_else(|| {
            format!("{value} is not a positive size: expected a value such as 4096, 500M or 1Gi")
        })
    }
}

impl fmt::Display for ByteSize {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write_in_largest_unit(formatter, self.bytes, &SIZE_UNITS)
    }
}

impl JsonSchema for ByteSize {
    fn schema_name() -> Cow<'static, str> {
        "ByteSize".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({
            "x-kubernetes-int-or-string": true,
            "minimum": 1,
            "pattern": "^([1-9][0-9]{0,17}|([1-9][0-9]{0,5}(\\.[0-9]{1,3})?|0\\.[1-9][0-9]{0,2})(k|Ki|M|Mi|G|Gi|T|Ti))$",
        })
    }
}

/// Writes `amount` in the first of `units` that divides it.
fn write_in_largest_unit(
    formatter: &mut fmt::Formatter<'_>,
    amount: u64,
    units: &[(&str, u64)],
) -> fmt::Result {
    let (suffix, multiplier) = units
        .iter()
        .find(|(_, multiplier)| amount.is_multiple_of(*multiplier))
        .unwrap_or(&("", 1));
    write!(formatter, "{}{suffix}", amount / multiplier)
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn duration_parser_accepts_only_whole_units_up_to_days() {
        for (text, millis) in [
            ("0s", 0),
            ("250ms", 250),
            ("5m", 300_000),
            ("1h30m", 5_400_000),
            ("7d", 604_800_000),
            ("1d12h", 129_600_000),
        ] {
            assert_eq!(DurationSpec::parse(text), Some(DurationSpec { millis }), "{text}");
        }
        for text in [
            "", "30", "0", "s", "1 s", "1M", "1w", "d", "1h1d", "1dms", "1days", "-1s", "1.5s",
        ] {
            assert_eq!(DurationSpec::parse(text), None, "{text}");
        }
    }

    #[test]
    fn size_parser_accepts_only_positive_kubernetes_quantities() {
        for (text, bytes) in [
            ("4096", 4096),
            ("1Gi", 1 << 30),
            ("1.5Ki", 1536),
            ("2M", 2_000_000),
        ] {
            assert_eq!(ByteSize::parse(text), Some(ByteSize { bytes }), "{text}");
        }
        for text in ["", "0", "1GB", "1m", "-1", "Gi", "99999999999Ti"] {
            assert_eq!(ByteSize::parse(text), None, "{text}");
        }
    }

    #[test]
    fn json_number_is_a_size_but_not_a_duration() {
        assert_eq!(from_value::<ByteSize>(json!(4096)).unwrap().bytes, 4096);
        let error = from_value::<DurationSpec>(json!(30)).unwrap_err().to_string();
        assert!(error.starts_with("30 is not a duration"), "{error}");
    }

    proptest::proptest! {
        #[test]
        fn serialized_value_deserializes_to_original(amount in 1u64..1 << 40) {
            let duration = DurationSpec { millis: amount };
            assert_eq!(from_value::<DurationSpec>(json!(duration)).unwrap(), duration);
            let size = ByteSize { bytes: amount };
            assert_eq!(from_value::<ByteSize>(json!(size)).unwrap(), size);
        }
    }
}
