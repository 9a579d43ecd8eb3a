//! The AMQP primitive types that have no nested values.

/// A value of a simple AMQP type, as allowed in application properties.
#[derive(Clone, Debug, PartialEq)]
pub enum SimpleValue {
    /// `null`.
    Null,
    /// `boolean`.
    Bool(bool),
    /// `byte`.
    Byte(i8),
    /// `short`.
    Short(i16),
    /// `int`.
    Int(i32),
    /// `long`.
    Long(i64),
    /// `ubyte`.
    Ubyte(u8),
    /// `ushort`.
    Ushort(u16),
    /// `uint`.
    Uint(u32),
    /// `ulong`.
    Ulong(u64),
    /// `float`.
    Float(f32),
    /// `double`.
    Double(f64),
    /// `decimal32`, `decimal64` or `decimal128`: 4, 8 or 16 bytes.
    Decimal(Vec<u8>),
    /// `char`.
    Char(char),
    /// `timestamp`, in milliseconds since the Unix epoch.
    Timestamp(i64),
    /// `uuid`.
    Uuid(uuid::Uuid),
    /// `binary`.
    Binary(Vec<u8>),
    /// `string`.
    String(String),
    /// `symbol`.
    Symbol(String),
    /// The encoding of a received value that is not simple, such as a list.
    Encoded(Vec<u8>),
}
