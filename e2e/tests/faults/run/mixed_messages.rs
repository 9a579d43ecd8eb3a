//! The content of the mixed workload's messages: text and binary bodies from a few bytes to 4 MiB, with typed
//! properties. It depends only on the message number, so a receiver can verify every byte.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use fastrand::Rng;
use serde_json::{Value, json};

use super::history::{MessageNumber, format_body};

const KIB: usize = 1024;
/// From this size on, a body has many frames, and Artemis stores it as a file.
pub const LARGE_BODY_BYTES: usize = 128 * KIB;
/// The length of the pattern that fills a body. It is prime, so that a misplaced frame changes the body.
const PATTERN_BYTES: usize = 251;

/// The fields of a message that must arrive unchanged.
#[derive(Clone, PartialEq)]
pub struct Content {
    pub body: Vec<u8>,
    pub content_type: String,
    /// The JSON form, or `None` if the receiver is not a sidecar.
    pub properties: Option<Value>,
}

impl Content {
    /// Returns the content of message `number`. Its body starts with the result of [`format_body`].
    pub fn generate(number: MessageNumber) -> Self {
        let mut rng = Rng::with_seed(number as u64);
        let filler_length = match rng.u32(..100) {
            0 => rng.usize(1024 * KIB..4096 * KIB),
            1..15 => rng.usize(LARGE_BODY_BYTES..512 * KIB),
            15..40 => rng.usize(16 * KIB..LARGE_BODY_BYTES),
            _ => rng.usize(..KIB),
        };
        let is_text = rng.bool();
        let generate_byte = |_| {
            if is_text {
                rng.alphanumeric() as u8
            } else {
                rng.u8(..)
            }
        };
        let pattern: Vec<u8> = (0..PATTERN_BYTES).map(generate_byte).collect();
        let mut body = format!("{} ", format_body(number)).into_bytes();
        body.extend_from_slice(&pattern.repeat(filler_length / PATTERN_BYTES + 1)[..filler_length]);
        let mut properties = json!({
            "number": number,
            "ratio": f64::from(rng.u16(..)) / 8.0,
            "small": {"type": "short", "value": rng.i16(..)},
            "padding": "é".repeat(rng.usize(1..500)),
        });
        for index in 0..rng.usize(..20) {
            properties[format!("flag{index}")] = rng.bool().into();
        }
        Self {
            body,
            content_type: if is_text {
                "text/plain"
            } else {
                "application/octet-stream"
            }
            .into(),
            properties: Some(properties),
        }
    }

    /// Reads a received message in the JSON form. A missing field is read as empty.
    pub fn from_json(message: &Value) -> Self {
        let get_text = |field: &str| message[field].as_str().unwrap_or_default();
        let body = match message["base64"].as_str() {
            Some(encoded) => BASE64_STANDARD.decode(encoded).unwrap_or_default(),
            None => get_text("text").into(),
        };
        Self {
            body,
            content_type: get_text("contentType").into(),
            properties: Some(message["properties"].clone()),
        }
    }

    /// Returns the message number at the start of the body.
    pub fn parse_number(&self) -> Option<MessageNumber> {
        let digits = self.body.split(|&byte| byte == b' ').next()?;
        str::from_utf8(digits).ok()?.parse().ok()
    }

    /// Describes the first field that differs from the content of message `number`.
    pub fn find_difference(&self, number: MessageNumber) -> Option<String> {
        let expected = Self::generate(number);
        if self.body != expected.body {
            let pairs = self.body.iter().zip(&expected.body);
            let offset = pairs.take_while(|(actual, expected)| actual == expected).count();
            Some(format!(
                "its body has {} of {} bytes, and differs at offset {offset}",
                self.body.len(),
                expected.body.len()
            ))
        } else if self.content_type != expected.content_type {
            Some(format!("its content type is {:?}", self.content_type))
        } else {
            let properties = self.properties.as_ref()?;
            (self.properties != expected.properties).then(|| format!("its properties are {properties}"))
        }
    }
}
