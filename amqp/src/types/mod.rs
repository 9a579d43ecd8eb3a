//! The AMQP type system: a zero-copy reader and an append-only writer.

mod format_code;
mod normalize;
mod reader;
mod value;
mod writer;

pub use reader::{DecodeError, Elements, MAX_DEPTH, ValueRef};
pub use value::SimpleValue;
pub use writer::Writer;
