//! The JSON form of application properties.
//!
//! Null, booleans, strings, and the longs and doubles that JSON represents exactly are plain JSON values. Every
//! other value is `{"type": …, "value": …}`. A value keeps its AMQP type through a round trip. A list or map
//! has the type `amqp`, and also a `json` member for reading, which a send ignores.

use std::fmt;
use std::str::FromStr;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use queueside_amqp::types::{MAX_DEPTH, ValueRef};
use serde::de::{self, MapAccess, Visitor};
use serde::ser::SerializeMap;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::Value;
use serde_json::value::RawValue;

use super::SimpleValue;
use super::value_json::JsonWriter;
use crate::limits::{MAX_PROPERTY_BYTES, MAX_PROPERTY_COUNT};

/// JavaScript rounds a JSON number above this value.
const MAX_SAFE_INTEGER: u64 = 1 << 53;
/// The length of a `\uXXXX` escape, the most that JSON uses for one byte.
const MAX_ESCAPE_LENGTH: usize = 6;
/// The `json` member of a list or map may be this many times larger than its encoding, plus [`JSON_SLACK_BYTES`].
const MAX_JSON_EXPANSION: usize = 8;
const JSON_SLACK_BYTES: usize = 64;
/// The maximum size of the `json` member, which repeats the value in a header of limited size.
const MAX_JSON_MEMBER_BYTES: usize = 4096;

/// Creates a writer for at most `max_bytes` of JSON, whose simple values have the form of properties.
pub fn create_json_writer(max_bytes: usize) -> JsonWriter {
    JsonWriter::new(max_bytes, |output, value| {
        serde_json::to_writer(output, &PropertyJson(value))
    })
}

/// Parses one property value from JSON text.
///
/// # Errors
/// A description of why `text` is not a property value.
pub fn parse_property_json_text(text: &str) -> Result<SimpleValue, String> {
    let text = text.trim_ascii();
    if text.len() > MAX_ESCAPE_LENGTH * MAX_PROPERTY_BYTES {
        Err(format!(
            "the value exceeds the limit of {MAX_PROPERTY_BYTES} bytes for all properties"
        ))
    } else if text.bytes().all(|byte| byte.is_ascii_digit() || byte == b'-') {
        // serde_json would parse an integer that overflows as a floating-point number.
        text.parse()
            .map(SimpleValue::Long)
            .map_err(|_| format!("{text} does not fit a long"))
    } else if text.starts_with(|first: char| first.is_ascii_digit() || first == '-') {
        // serde_json's conversion can be wrong in the last bit.
        let number = text.parse().ok().filter(|number: &f64| number.is_finite());
        number
            .map(SimpleValue::Double)
            .ok_or_else(|| format!("{text} is not a double"))
    } else {
        match parse_property_json(&serde_json::from_str(text).map_err(|error| error.to_string())?)? {
            SimpleValue::Double(value) => Ok(SimpleValue::Double(parse_exact_double(text).unwrap_or(value))),
            value => Ok(value),
        }
    }
}

/// Returns the double that is nearest to the JSON number in `text`, which is plain or typed. serde_json may return
/// its neighbor.
fn parse_exact_double(text: &str) -> Option<f64> {
    #[derive(Deserialize)]
    struct TypedValue<'a> {
        #[serde(borrow)]
        value: &'a serde_json::value::RawValue,
    }
    let number = if text.starts_with('{') {
        serde_json::from_str::<TypedValue>(text).ok()?.value.get()
    } else {
        text
    };
    number.parse().ok().filter(|double: &f64| double.is_finite())
}

/// Converts a JSON value to a property value.
///
/// # Errors
/// A description of why `value` is not a property value.
pub fn parse_property_json(value: &Value) -> Result<SimpleValue, String> {
    match value {
        Value::Null => Ok(SimpleValue::Null),
        Value::Bool(value) => Ok(SimpleValue::Bool(*value)),
        Value::String(text) => Ok(SimpleValue::String(text.clone())),
        Value::Number(number) if number.is_f64() => {
            number.as_f64().map(SimpleValue::Double).ok_or_else(String::new)
        }
        Value::Number(number) => number
            .as_i64()
            .map(SimpleValue::Long)
            .ok_or_else(|| format!("{number} does not fit a long")),
        Value::Object(object) => match (object.get("type"), object.get("value"), object.len()) {
            (Some(Value::String(type_name)), Some(value), 2) => parse_typed_property(type_name, value),
            (Some(type_name), Some(value), 3) if type_name == "amqp" && object.contains_key("json") => {
                parse_typed_property("amqp", value)
            }
            _ => Err(r#"an object must be {"type": …, "value": …}"#.into()),
        },
        Value::Array(_) => Err("a list is not allowed".into()),
    }
}

fn parse_typed_property(type_name: &str, value: &Value) -> Result<SimpleValue, String> {
    fn parse_scalar<T: FromStr>(value: &Value) -> Option<T> {
        match value {
            Value::String(text) => text.parse().ok(),
            Value::Number(number) => number.to_string().parse().ok(),
            _ => None,
        }
    }
    let decode_base64 = || BASE64_STANDARD.decode(value.as_str()?).ok();
    let parse_decimal = |length: usize| {
        decode_base64()
            .filter(|bytes| bytes.len() == length)
            .map(SimpleValue::Decimal)
    };
    let property = match type_name {
        "boolean" => value.as_bool().map(SimpleValue::Bool),
        "string" => value.as_str().map(|text| SimpleValue::String(text.into())),
        "byte" => parse_scalar(value).map(SimpleValue::Byte),
        "short" => parse_scalar(value).map(SimpleValue::Short),
        "int" => parse_scalar(value).map(SimpleValue::Int),
        "long" => parse_scalar(value).map(SimpleValue::Long),
        "ubyte" => parse_scalar(value).map(SimpleValue::Ubyte),
        "ushort" => parse_scalar(value).map(SimpleValue::Ushort),
        "uint" => parse_scalar(value).map(SimpleValue::Uint),
        "ulong" => parse_scalar(value).map(SimpleValue::Ulong),
        "float" => parse_scalar(value)
            .filter(|float: &f32| float.is_finite() || value.is_string())
            .map(SimpleValue::Float),
        "double" => parse_scalar(value).map(SimpleValue::Double),
        "timestamp" => parse_scalar(value).map(SimpleValue::Timestamp),
        "char" => value
            .as_str()
            .and_then(|text| text.parse().ok())
            .map(SimpleValue::Char),
        "uuid" => parse_scalar(value).map(SimpleValue::Uuid),
        "symbol" => value
            .as_str()
            .filter(|text| text.is_ascii())
            .map(|text| SimpleValue::Symbol(text.into())),
        "binary" => decode_base64().map(SimpleValue::Binary),
        "amqp" => decode_base64().and_then(parse_encoded_value),
        "decimal32" => parse_decimal(4),
        "decimal64" => parse_decimal(8),
        "decimal128" => parse_decimal(16),
        _ => return Err(format!("unknown type {type_name:?}")),
    };
    property.ok_or_else(|| format!("the value is not a valid {type_name}"))
}

/// Returns `None` unless `encoded` is exactly one well-formed AMQP value.
fn parse_encoded_value(encoded: Vec<u8>) -> Option<SimpleValue> {
    let (value, remainder) = ValueRef::parse(&encoded).ok()?;
    if !remainder.is_empty() || !value.is_well_formed(MAX_DEPTH) {
        return None;
    }
    let simple_value = value.to_simple_value();
    Some(simple_value.unwrap_or(SimpleValue::Encoded(encoded)))
}

/// Returns the `json` member of an encoded value, if JSON can represent it within the limits.
fn convert_encoded_value(encoded: &[u8]) -> Option<Box<RawValue>> {
    let max_bytes = (encoded.len() * MAX_JSON_EXPANSION + JSON_SLACK_BYTES).min(MAX_JSON_MEMBER_BYTES);
    let (value, _) = ValueRef::parse(encoded).ok()?;
    let json = create_json_writer(max_bytes).convert_value(value).ok()?;
    RawValue::from_string(String::from_utf8(json).ok()?).ok()
}

/// Serializes a property value in its JSON form.
pub struct PropertyJson<'a>(pub &'a SimpleValue);

impl Serialize for PropertyJson<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        fn serialize_typed<S: Serializer>(
            serializer: S,
            type_name: &str,
            value: impl Serialize,
        ) -> Result<S::Ok, S::Error> {
            let mut map = serializer.serialize_map(Some(2))?;
            map.serialize_entry("type", type_name)?;
            map.serialize_entry("value", &value)?;
            map.end()
        }
        let format_non_finite = |value: f64| match value {
            f64::INFINITY => "Infinity",
            f64::NEG_INFINITY => "-Infinity",
            _ => "NaN",
        };
        let encode_base64 = |bytes| BASE64_STANDARD.encode(bytes);
        match self.0 {
            SimpleValue::Null => serializer.serialize_unit(),
            SimpleValue::Bool(value) => serializer.serialize_bool(*value),
            SimpleValue::String(text) => serializer.serialize_str(text),
            SimpleValue::Long(value) if value.unsigned_abs() <= MAX_SAFE_INTEGER => {
                serializer.serialize_i64(*value)
            }
            SimpleValue::Long(value) => serialize_typed(serializer, "long", value.to_string()),
            SimpleValue::Double(value) if value.is_finite() => serializer.serialize_f64(*value),
            SimpleValue::Double(value) => serialize_typed(serializer, "double", format_non_finite(*value)),
            SimpleValue::Float(value) if value.is_finite() => serialize_typed(serializer, "float", value),
            SimpleValue::Float(value) => {
                serialize_typed(serializer, "float", format_non_finite((*value).into()))
            }
            SimpleValue::Byte(value) => serialize_typed(serializer, "byte", value),
            SimpleValue::Short(value) => serialize_typed(serializer, "short", value),
            SimpleValue::Int(value) => serialize_typed(serializer, "int", value),
            SimpleValue::Ubyte(value) => serialize_typed(serializer, "ubyte", value),
            SimpleValue::Ushort(value) => serialize_typed(serializer, "ushort", value),
            SimpleValue::Uint(value) => serialize_typed(serializer, "uint", value),
            SimpleValue::Ulong(value) if *value <= MAX_SAFE_INTEGER => {
                serialize_typed(serializer, "ulong", value)
            }
            SimpleValue::Ulong(value) => serialize_typed(serializer, "ulong", value.to_string()),
            SimpleValue::Decimal(bytes) => serialize_typed(
                serializer,
                &format!("decimal{}", bytes.len() * 8),
                encode_base64(bytes),
            ),
            SimpleValue::Char(value) => serialize_typed(serializer, "char", value),
            SimpleValue::Timestamp(value) => serialize_typed(serializer, "timestamp", value),
            SimpleValue::Uuid(value) => serialize_typed(serializer, "uuid", value.to_string()),
            SimpleValue::Binary(bytes) => serialize_typed(serializer, "binary", encode_base64(bytes)),
            SimpleValue::Symbol(text) => serialize_typed(serializer, "symbol", text),
            SimpleValue::Encoded(bytes) => {
                let mut map = serializer.serialize_map(None)?;
                map.serialize_entry("type", "amqp")?;
                map.serialize_entry("value", &encode_base64(bytes))?;
                if let Some(json) = convert_encoded_value(bytes) {
                    map.serialize_entry("json", &json)?;
                }
                map.end()
            }
        }
    }
}

/// Application properties as one JSON object. The order of the keys is preserved.
#[derive(Clone, Debug, Default)]
pub struct Properties(pub Vec<(String, SimpleValue)>);

impl Serialize for Properties {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.0.iter().map(|(name, value)| (name, PropertyJson(value))))
    }
}

impl<'de> Deserialize<'de> for Properties {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        input.deserialize_map(Self::default())
    }
}

impl<'de> Visitor<'de> for Properties {
    type Value = Self;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("a JSON object of properties")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some((name, raw)) = map.next_entry::<String, &RawValue>()? {
            if self.0.len() == MAX_PROPERTY_COUNT {
                return Err(de::Error::custom(format!(
                    "a message may have at most {MAX_PROPERTY_COUNT} properties"
                )));
            }
            let value = parse_property_json_text(raw.get())
                .map_err(|reason| de::Error::custom(format!("the property {name:?}: {reason}")))?;
            self.0.push((name, value));
        }
        Ok(self)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn round_trip_keeps_case_type_and_order() {
        let json = r#"{"b":1,"B":1.0,"a":{"type":"int","value":5},"big":{"type":"long","value":"9007199254740993"},"f":{"type":"float","value":0.1},"n":{"type":"double","value":"-Infinity"},"l":{"type":"amqp","value":"wAUCoQFhQQ==","json":["a",true]}}"#;
        let properties: Properties = serde_json::from_str(json).unwrap();
        assert_eq!(properties.0[1].1, SimpleValue::Double(1.0));
        assert_eq!(properties.0[3].1, SimpleValue::Long(9_007_199_254_740_993));
        assert_eq!(serde_json::to_string(&properties).unwrap(), json);
    }

    #[test]
    fn double_is_parsed_to_nearest_value() {
        for expected in [1.2145456699999999e-300, 0.9238829120510785, 123.45678901234567] {
            for text in [
                format!("{expected:e}"),
                format!(r#"{{"type":"double","value":{expected:e}}}"#),
            ] {
                assert_eq!(parse_property_json_text(&text), Ok(SimpleValue::Double(expected)));
            }
        }
    }

    #[test]
    fn value_that_would_lose_precision_is_rejected_by_name() {
        for value in [
            "99999999999999999999999",
            "[1]",
            r#"{"type":"byte","value":128}"#,
            r#"{"type":"int","value":1.5}"#,
            r#"{"type":"float","value":1e99}"#,
            r#"{"type":"amqp","value":"wAMBQUA="}"#,
            r#"{"type":"amqp","value":"RUU="}"#,
            "1e999",
            "{}",
        ] {
            let error = serde_json::from_str::<Properties>(&format!(r#"{{"size":{value}}}"#)).unwrap_err();
            assert!(error.to_string().contains("\"size\""), "{value}: {error}");
        }
    }
}
