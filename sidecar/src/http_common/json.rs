//! Parses JSON request bodies: one object.

use std::fmt;
use std::marker::PhantomData;

use queueside_messaging::Error;
use serde::de::value::MapAccessDeserializer;
use serde::de::{DeserializeOwned, MapAccess, Visitor};
use serde::{Deserialize, Deserializer};

pub(super) fn strip_byte_order_mark(json: &[u8]) -> &[u8] {
    json.strip_prefix("\u{feff}".as_bytes()).unwrap_or(json)
}

/// Parses one JSON object. An empty body is equivalent to `{}`.
pub fn parse_json_object<T: DeserializeOwned>(body: &[u8]) -> Result<T, Error> {
    let json: &[u8] = match strip_byte_order_mark(body).trim_ascii() {
        [] => b"{}",
        json => json,
    };
    let JsonObject(value) =
        serde_json::from_slice(json).map_err(|error| Error::bad_request(format!("invalid body: {error}")))?;
    Ok(value)
}

/// Deserializes `T` only from an object. Serde also accepts an array of a struct's fields, which would make
/// `["hello"]` a valid message.
pub struct JsonObject<T>(pub T);

impl<'de, T: Deserialize<'de>> Deserialize<'de> for JsonObject<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(ObjectVisitor(PhantomData)).map(Self)
    }
}

struct ObjectVisitor<T>(PhantomData<T>);

impl<'de, T: Deserialize<'de>> Visitor<'de> for ObjectVisitor<T> {
    type Value = T;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(self, map: A) -> Result<T, A::Error> {
        T::deserialize(MapAccessDeserializer::new(map))
    }
}
