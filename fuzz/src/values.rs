//! Sample AMQP values for the seeds.

use queueside_amqp::types::SimpleValue;

/// Returns properties that have one value of each simple type.
pub fn create_properties() -> Vec<(String, SimpleValue)> {
    let values = [
        SimpleValue::Null,
        SimpleValue::Bool(true),
        SimpleValue::Byte(-1),
        SimpleValue::Short(-2),
        SimpleValue::Int(-3),
        SimpleValue::Long(i64::MIN),
        SimpleValue::Long(4),
        SimpleValue::Ubyte(5),
        SimpleValue::Ushort(6),
        SimpleValue::Uint(7),
        SimpleValue::Ulong(u64::MAX),
        SimpleValue::Float(0.1),
        SimpleValue::Double(2.5e-10),
        SimpleValue::Double(f64::NAN),
        SimpleValue::Decimal(vec![8; 8]),
        SimpleValue::Char('é'),
        SimpleValue::Timestamp(1_700_000_000_000),
        SimpleValue::Uuid(Default::default()),
        SimpleValue::Binary(vec![0, 255]),
        SimpleValue::String("größe 😀".into()),
        SimpleValue::Symbol("symbol".into()),
    ];
    ('a'..).map(String::from).zip(values).collect()
}

/// Returns the encodings of compound values that `Writer` does not produce.
pub fn get_compound_encodings() -> [&'static [u8]; 6] {
    [
        // A list8 of an empty list and a described null.
        &[0xc0, 6, 2, 0x45, 0x00, 0x53, 0x24, 0x40],
        // A map8 from a string to a small uint.
        &[0xc1, 6, 2, 0xa1, 1, b'k', 0x52, 1],
        // An array8 of two symbols.
        &[0xe0, 6, 2, 0xa3, 1, b'a', 1, b'b'],
        // An array32 of three booleans that have zero width.
        &[0xf0, 0, 0, 0, 5, 0, 0, 0, 3, 0x41],
        // An array8 of two arrays of nulls.
        &[0xe0, 8, 2, 0xe0, 2, 9, 0x40, 2, 9, 0x40],
        // An array8 of two ubytes with a symbolic descriptor.
        &[0xe0, 8, 2, 0x00, 0xa3, 1, b'd', 0x50, 1, 2],
    ]
}
