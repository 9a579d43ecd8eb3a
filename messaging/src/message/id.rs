//! Message ids and correlation ids. Their text form is that of the AMQP JMS mapping, which preserves the AMQP type.

use std::borrow::Cow;
use std::fmt::Write;

use crate::error::Error;
use crate::ids::{generate_message_id, generate_version_1_uuid};

const UUID_PREFIX: &str = "ID:AMQP_UUID:";
const ULONG_PREFIX: &str = "ID:AMQP_ULONG:";
const BINARY_PREFIX: &str = "ID:AMQP_BINARY:";
const STRING_PREFIX: &str = "ID:AMQP_STRING:";
const TYPE_PREFIXES: [&str; 4] = [UUID_PREFIX, ULONG_PREFIX, BINARY_PREFIX, STRING_PREFIX];
/// The prefixes that clients of other protocols add to an id that they received, longest match first.
const JMS_ID_PREFIXES: [&str; 5] = [
    "ID:AMQP_NO_PREFIX:",
    STRING_PREFIX,
    UUID_PREFIX,
    "ID:",
    "urn:uuid:",
];

/// A message id or correlation id, in one of the four types that AMQP allows.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum MessageId {
    /// An AMQP `string`.
    Text(String),
    /// An AMQP `uuid`.
    Uuid(uuid::Uuid),
    /// An AMQP `ulong`.
    Ulong(u64),
    /// An AMQP `binary`.
    Binary(Vec<u8>),
}

impl MessageId {
    /// Generates a unique text id.
    pub fn generate() -> Self {
        Self::Text(generate_message_id())
    }

    /// Generates a version 1 UUID, the only kind of id that Artemis Core clients can copy into a correlation id.
    pub fn generate_for_jms() -> Self {
        Self::Uuid(generate_version_1_uuid())
    }

    /// Parses the text form.
    ///
    /// # Errors
    /// `text` has a type prefix, and the rest is not a value of that type.
    pub fn parse(text: String) -> Result<Self, Error> {
        let id = if let Some(uuid) = text.strip_prefix(UUID_PREFIX) {
            uuid.parse().ok().map(Self::Uuid)
        } else if let Some(number) = text.strip_prefix(ULONG_PREFIX) {
            number.parse().ok().map(Self::Ulong)
        } else if let Some(hex) = text.strip_prefix(BINARY_PREFIX) {
            decode_hex(hex).map(Self::Binary)
        } else if let Some(escaped) = text.strip_prefix(STRING_PREFIX) {
            Some(Self::Text(escaped.to_owned()))
        } else {
            return Ok(Self::Text(text));
        };
        id.ok_or_else(|| {
            Error::bad_request(format!(
                "the id {text:?} is not of the type that its prefix names"
            ))
        })
    }

    /// Returns the text form, which [`Self::parse`] converts back to this id.
    pub fn as_text(&self) -> Cow<'_, str> {
        match self {
            Self::Text(text) if has_type_prefix(text) => format!("{STRING_PREFIX}{text}").into(),
            Self::Text(text) => text.into(),
            Self::Uuid(uuid) => format!("{UUID_PREFIX}{uuid}").into(),
            Self::Ulong(number) => format!("{ULONG_PREFIX}{number}").into(),
            Self::Binary(bytes) => {
                let mut text = BINARY_PREFIX.to_owned();
                for byte in bytes {
                    let _ = write!(text, "{byte:02X}");
                }
                text.into()
            }
        }
    }

    /// Like [`Self::as_text`], without copying a text id.
    pub fn into_text(self) -> String {
        match self {
            Self::Text(text) if !has_type_prefix(&text) => text,
            id => id.as_text().into_owned(),
        }
    }

    /// Returns the form in which a reply's correlation id is compared with its request's. A responder on another
    /// protocol returns the id as text, with the prefix that its client library added.
    pub(crate) fn to_match_key(&self) -> Cow<'_, str> {
        match self {
            Self::Text(text) => JMS_ID_PREFIXES
                .iter()
                .find_map(|prefix| text.strip_prefix(prefix))
                .unwrap_or(text)
                .into(),
            Self::Uuid(uuid) => uuid.to_string().into(),
            Self::Ulong(_) | Self::Binary(_) => self.as_text().trim_start_matches("ID:").to_owned().into(),
        }
    }

    pub(super) fn len(&self) -> usize {
        match self {
            Self::Text(text) => text.len(),
            Self::Binary(bytes) => bytes.len(),
            Self::Uuid(_) | Self::Ulong(_) => 16,
        }
    }
}

fn has_type_prefix(text: &str) -> bool {
    TYPE_PREFIXES.iter().any(|prefix| text.starts_with(prefix))
}

fn decode_hex(hex: &str) -> Option<Vec<u8>> {
    let decode_byte = |index| u8::from_str_radix(hex.get(index..index + 2)?, 16).ok();
    (0..hex.len()).step_by(2).map(decode_byte).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_id_type_round_trips_through_text() {
        let ids = [
            MessageId::Text("a".into()),
            MessageId::Text("ID:AMQP_ULONG:x".into()),
            MessageId::Ulong(7),
            MessageId::Uuid(uuid::Uuid::max()),
            MessageId::Binary(vec![0, 171]),
        ];
        for id in ids {
            assert_eq!(MessageId::parse(id.clone().into_text()).unwrap(), id);
        }
        assert_eq!(MessageId::Binary(vec![0, 171]).as_text(), "ID:AMQP_BINARY:00AB");
    }

    #[test]
    fn id_that_does_not_match_its_type_prefix_is_rejected() {
        for text in [
            "ID:AMQP_UUID:1",
            "ID:AMQP_ULONG:-1",
            "ID:AMQP_BINARY:abc",
            "ID:AMQP_BINARY:é1",
        ] {
            assert!(MessageId::parse(text.into()).is_err(), "{text}");
        }
    }

    #[test]
    fn id_with_jms_prefix_has_same_match_key() {
        let uuid = MessageId::generate_for_jms();
        let cases = [
            ("ID:AMQP_NO_PREFIX:a".to_owned(), MessageId::Text("a".into())),
            ("ID:AMQP_ULONG:7".to_owned(), MessageId::Ulong(7)),
            (format!("ID:{}", uuid.to_match_key()), uuid),
        ];
        for (jms_text, id) in cases {
            assert_eq!(MessageId::Text(jms_text).to_match_key(), id.to_match_key());
        }
    }
}
