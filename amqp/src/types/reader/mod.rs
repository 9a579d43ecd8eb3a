//! A zero-copy reader for the AMQP type encoding.
//!
//! The input is untrusted. No method panics or allocates more than the size of its input, and only
//! [`ValueRef::is_well_formed`] recurses, to a given depth.

mod well_formed;

use std::borrow::Cow;

use super::format_code::*;
use super::value::SimpleValue;

/// The nesting depth to which values from a peer are decoded.
pub const MAX_DEPTH: usize = 64;

/// An array may have this many elements even if they have zero width.
const MAX_ZERO_WIDTH_ELEMENTS: usize = 256;

/// The input is not a valid encoding of the expected type.
#[derive(Debug, thiserror::Error)]
#[error("malformed AMQP value")]
pub struct DecodeError;

/// One encoded value, borrowed from the input. Its nested values are decoded on demand.
#[derive(Clone, Copy)]
pub struct ValueRef<'a> {
    /// The whole encoding, including the constructor. An array element has no constructor of its own.
    pub encoded: &'a [u8],
    pub(super) descriptor: Option<&'a [u8]>,
    pub(super) code: u8,
    /// The bytes after the constructor and the size.
    pub content: &'a [u8],
}

impl<'a> ValueRef<'a> {
    /// The null value.
    pub const NULL: ValueRef<'static> = ValueRef {
        encoded: &[NULL],
        descriptor: None,
        code: NULL,
        content: &[],
    };

    /// Returns the first value of `input`, and the remaining bytes.
    #[inline(always)]
    pub fn parse(input: &'a [u8]) -> Result<(Self, &'a [u8]), DecodeError> {
        let (descriptor, code, rest) = parse_constructor(input)?;
        let (content, rest) = split_content(code, rest)?;
        Ok((
            Self {
                encoded: &input[..input.len() - rest.len()],
                descriptor,
                code,
                content,
            },
            rest,
        ))
    }

    /// Returns the numeric descriptor. The symbolic descriptor of a message section is converted to its code.
    pub fn descriptor_code(&self) -> Option<u64> {
        const FIRST_SECTION_CODE: u64 = 0x70;
        const SECTION_NAMES: [&str; 9] = [
            "amqp:header:list",
            "amqp:delivery-annotations:map",
            "amqp:message-annotations:map",
            "amqp:properties:list",
            "amqp:application-properties:map",
            "amqp:data:binary",
            "amqp:amqp-sequence:list",
            "amqp:amqp-value:*",
            "amqp:footer:map",
        ];
        // Fast path: nearly every descriptor has this encoding, and each message has several.
        if let Some(&[SMALL_ULONG, code]) = self.descriptor {
            return Some(code.into());
        }
        let (descriptor, _) = ValueRef::parse(self.descriptor?).ok()?;
        descriptor.as_u64().or_else(|| {
            let name = descriptor.as_str()?;
            SECTION_NAMES
                .iter()
                .position(|section| *section == name)
                .map(|index| FIRST_SECTION_CODE + index as u64)
        })
    }

    /// Returns the value without its outermost descriptor.
    pub fn strip_descriptor(&self) -> Result<Self, DecodeError> {
        match self.code {
            DESCRIBED => Ok(ValueRef::parse(self.content)?.0),
            _ => Ok(Self {
                descriptor: None,
                ..*self
            }),
        }
    }

    /// Returns true if the value has a descriptor.
    pub fn is_described(&self) -> bool {
        self.descriptor.is_some()
    }

    /// Returns true for null.
    pub fn is_null(&self) -> bool {
        self.code == NULL
    }

    /// Returns true for a binary.
    pub fn is_binary(&self) -> bool {
        matches!(self.code, BINARY8 | BINARY32)
    }

    /// Returns true for a string, and false for a symbol.
    pub fn is_string(&self) -> bool {
        matches!(self.code, STRING8 | STRING32)
    }

    /// Returns true for a string or a symbol.
    pub fn is_text(&self) -> bool {
        matches!(self.code, STRING8 | STRING32 | SYMBOL8 | SYMBOL32)
    }

    /// Returns true for a map.
    pub fn is_map(&self) -> bool {
        matches!(self.code, MAP8 | MAP32)
    }

    /// Returns true for an array.
    pub fn is_array(&self) -> bool {
        matches!(self.code, ARRAY8 | ARRAY32)
    }

    /// Returns true for a list or an array.
    pub fn is_list(&self) -> bool {
        matches!(self.code, LIST0 | LIST8 | LIST32 | ARRAY8 | ARRAY32)
    }

    /// Returns a string or symbol, if it is valid UTF-8.
    pub fn as_str(&self) -> Option<&'a str> {
        self.is_text().then(|| str::from_utf8(self.content).ok())?
    }

    /// Returns a string or symbol, with a replacement character for each sequence that is not UTF-8.
    pub fn to_lossy_str(&self) -> Option<Cow<'a, str>> {
        match self.as_str() {
            Some(text) => Some(text.into()),
            None => self.is_text().then(|| String::from_utf8_lossy(self.content)),
        }
    }

    /// Returns an unsigned integer of any width.
    pub fn as_u64(&self) -> Option<u64> {
        match self.code {
            UINT0 | ULONG0 | UBYTE | SMALL_UINT | SMALL_ULONG | USHORT | UINT | ULONG => {
                Some(self.read_bits())
            }
            _ => None,
        }
    }

    /// Returns a boolean in any of its encodings.
    pub fn as_bool(&self) -> Option<bool> {
        match self.code {
            TRUE => Some(true),
            FALSE => Some(false),
            BOOLEAN => Some(self.read_bits() != 0),
            _ => None,
        }
    }

    /// Reads the content as a big-endian integer.
    fn read_bits(&self) -> u64 {
        self.content
            .iter()
            .fold(0, |bits, &byte| bits << 8 | u64::from(byte))
    }

    /// Copies a simple value. Returns `None` for a list, array, map, described value or invalid UTF-8.
    pub fn to_simple_value(&self) -> Option<SimpleValue> {
        if self.is_described() {
            return None;
        }
        Some(match self.code {
            NULL => SimpleValue::Null,
            TRUE | FALSE | BOOLEAN => SimpleValue::Bool(self.as_bool()?),
            UBYTE => SimpleValue::Ubyte(self.read_bits() as u8),
            USHORT => SimpleValue::Ushort(self.read_bits() as u16),
            UINT0 | SMALL_UINT | UINT => SimpleValue::Uint(self.read_bits() as u32),
            ULONG0 | SMALL_ULONG | ULONG => SimpleValue::Ulong(self.read_bits()),
            BYTE => SimpleValue::Byte(self.read_bits() as i8),
            SHORT => SimpleValue::Short(self.read_bits() as i16),
            SMALL_INT => SimpleValue::Int((self.read_bits() as i8).into()),
            INT => SimpleValue::Int(self.read_bits() as i32),
            SMALL_LONG => SimpleValue::Long((self.read_bits() as i8).into()),
            LONG => SimpleValue::Long(self.read_bits() as i64),
            FLOAT => SimpleValue::Float(f32::from_bits(self.read_bits() as u32)),
            DOUBLE => SimpleValue::Double(f64::from_bits(self.read_bits())),
            CHAR => SimpleValue::Char(char::from_u32(self.read_bits() as u32)?),
            TIMESTAMP => SimpleValue::Timestamp(self.read_bits() as i64),
            UUID => SimpleValue::Uuid(uuid::Uuid::from_slice(self.content).ok()?),
            DECIMAL32 | DECIMAL64 | DECIMAL128 => SimpleValue::Decimal(self.content.to_vec()),
            BINARY8 | BINARY32 => SimpleValue::Binary(self.content.to_vec()),
            STRING8 | STRING32 => SimpleValue::String(self.as_str()?.to_owned()),
            SYMBOL8 | SYMBOL32 => SimpleValue::Symbol(self.as_str()?.to_owned()),
            _ => return None,
        })
    }

    /// Iterates over a list or array, or over a map's alternating keys and values. Null has no elements.
    pub fn elements(&self) -> Result<Elements<'a>, DecodeError> {
        let width = match self.code {
            LIST0 | NULL => 0,
            LIST8 | MAP8 | ARRAY8 => 1,
            LIST32 | MAP32 | ARRAY32 => 4,
            _ => return Err(DecodeError),
        };
        let (count, mut rest) = read_size(self.content, width)?;
        let mut array_constructor = None;
        if self.code >= ARRAY8 && count > 0 {
            let (descriptor, code, elements) = parse_constructor(rest)?;
            array_constructor = Some((descriptor, code));
            rest = elements;
        }
        // Without this limit, a few bytes could encode billions of zero-width elements.
        if count > self.content.len().max(MAX_ZERO_WIDTH_ELEMENTS) {
            return Err(DecodeError);
        }
        Ok(Elements {
            remaining_count: count,
            rest,
            array_constructor,
        })
    }

    /// Iterates over the keys and values of a map. Null has no entries.
    pub fn entries(
        &self,
    ) -> Result<impl Iterator<Item = Result<(ValueRef<'a>, ValueRef<'a>), DecodeError>> + use<'a>, DecodeError>
    {
        if !self.is_map() && !self.is_null() {
            return Err(DecodeError);
        }
        let mut elements = self.elements()?;
        Ok(std::iter::from_fn(move || {
            let key = elements.next()?;
            Some(key.and_then(|key| Ok((key, elements.next().ok_or(DecodeError)??))))
        }))
    }

    /// Returns the value that a map has for the string or symbol `key`.
    pub fn get(&self, key: &str) -> Option<ValueRef<'a>> {
        let mut entries = self.entries().ok()?.flatten();
        let (_, value) = entries.find(|(entry_key, _)| entry_key.as_str() == Some(key))?;
        Some(value)
    }

    /// Returns the first `N` fields of a list. Omitted fields are null.
    pub fn fields<const N: usize>(&self) -> Result<[ValueRef<'a>; N], DecodeError> {
        // The elements of an array have no constructor, so a caller could not copy their encodings.
        if self.code >= ARRAY8 {
            return Err(DecodeError);
        }
        let mut fields = [ValueRef::NULL; N];
        for (field, element) in fields.iter_mut().zip(self.elements()?) {
            *field = element?;
        }
        Ok(fields)
    }
}

/// The iterator of [`ValueRef::elements`]. It ends after the first error.
pub struct Elements<'a> {
    pub(super) remaining_count: usize,
    rest: &'a [u8],
    /// The descriptor and format code that all elements of an array share.
    array_constructor: Option<(Option<&'a [u8]>, u8)>,
}

impl<'a> Iterator for Elements<'a> {
    type Item = Result<ValueRef<'a>, DecodeError>;

    #[inline]
    fn next(&mut self) -> Option<Self::Item> {
        self.remaining_count = self.remaining_count.checked_sub(1)?;
        let input = self.rest;
        let result = match self.array_constructor {
            None => ValueRef::parse(input),
            Some((descriptor, code)) => split_content(code, input).map(|(content, rest)| {
                let encoded = &input[..input.len() - rest.len()];
                (
                    ValueRef {
                        encoded,
                        descriptor,
                        code,
                        content,
                    },
                    rest,
                )
            }),
        };
        match result {
            Ok((element, rest)) => {
                self.rest = rest;
                Some(Ok(element))
            }
            Err(error) => {
                self.remaining_count = 0;
                Some(Err(error))
            }
        }
    }
}

/// The descriptor, the format code and the remaining bytes. If there is a second descriptor, the code is
/// `DESCRIBED` and the remaining bytes start with that descriptor.
type Constructor<'a> = (Option<&'a [u8]>, u8, &'a [u8]);

#[inline(always)]
fn parse_constructor(input: &[u8]) -> Result<Constructor<'_>, DecodeError> {
    match input {
        [DESCRIBED, described @ ..] => {
            let undescribed = skip_descriptor(described)?;
            let descriptor = Some(&described[..described.len() - undescribed.len()]);
            match undescribed {
                [DESCRIBED, ..] => Ok((descriptor, DESCRIBED, undescribed)),
                [code, rest @ ..] => Ok((descriptor, *code, rest)),
                [] => Err(DecodeError),
            }
        }
        [code, rest @ ..] => Ok((None, *code, rest)),
        [] => Err(DecodeError),
    }
}

/// Skips a descriptor, which must be a simple value.
fn skip_descriptor(input: &[u8]) -> Result<&[u8], DecodeError> {
    match input {
        [code @ NULL..LIST8, rest @ ..] => Ok(split_content(*code, rest)?.1),
        _ => Err(DecodeError),
    }
}

/// Returns the encoded length of a value with any number of descriptors, without recursion.
#[cold]
fn get_described_length(input: &[u8]) -> Result<usize, DecodeError> {
    let mut rest = input;
    while let [DESCRIBED, described @ ..] = rest {
        rest = skip_descriptor(described)?;
    }
    let (code, rest) = rest.split_first().ok_or(DecodeError)?;
    Ok(input.len() - split_content(*code, rest)?.1.len())
}

/// Splits `input` into the content of a value with the format `code`, and the remaining bytes.
#[inline(always)]
fn split_content(code: u8, input: &[u8]) -> Result<(&[u8], &[u8]), DecodeError> {
    let (length, rest) = match code >> 4 {
        _ if code == DESCRIBED => (get_described_length(input)?, input),
        0x4 => (0, input),
        subcategory @ 0x5..=0x9 => (1 << (subcategory - 5), input),
        0xa | 0xc | 0xe => read_size(input, 1)?,
        0xb | 0xd | 0xf => read_size(input, 4)?,
        _ => return Err(DecodeError),
    };
    rest.split_at_checked(length).ok_or(DecodeError)
}

/// Reads a big-endian size or count of `width` bytes.
#[inline(always)]
fn read_size(input: &[u8], width: usize) -> Result<(usize, &[u8]), DecodeError> {
    let (bytes, rest) = input.split_at_checked(width).ok_or(DecodeError)?;
    Ok((
        bytes.iter().fold(0, |size, &byte| size << 8 | usize::from(byte)),
        rest,
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn array_has_elements_but_no_entries_or_fields() {
        let (array, _) = ValueRef::parse(&[ARRAY8, 6, 2, SYMBOL8, 1, b'a', 1, b'b']).unwrap();
        assert_eq!(array.elements().unwrap().count(), 2);
        assert!(array.entries().is_err());
        assert!(array.fields::<2>().is_err());
    }
}
