//! AMQP framing: parses frames from the input, and buffers output frames for vectored writes.

use std::collections::VecDeque;
use std::io::IoSlice;

use bytes::{Buf, BufMut, Bytes, BytesMut};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_amqp::de::Deserializer;
use serde_amqp::read::SliceReader;

use crate::error::Error;
use crate::types::{DecodeError, MAX_DEPTH, ValueRef, Writer};

/// The largest frame that is written or accepted.
pub const MAX_FRAME_BYTES: usize = 64 * 1024;
/// The `max-frame-size` in the open frame. Multiplied by the session window, it bounds the bytes in flight.
pub const ANNOUNCED_FRAME_BYTES: usize = 32 * 1024;
const HEADER_BYTES: usize = 8;
/// The header's data offset counts words of this size.
const WORD_BYTES: usize = 4;
/// A payload of this size or more is written without being copied.
const ZERO_COPY_THRESHOLD_BYTES: usize = 8 * 1024;

/// The type code in a frame header.
#[derive(Clone, Copy)]
pub enum FrameType {
    Amqp = 0,
    Sasl = 1,
}

/// A complete frame, borrowed from the input buffer.
pub struct Frame<'a> {
    pub channel: u16,
    /// Empty in a heartbeat.
    pub body: &'a [u8],
    /// The size of the frame, including its header.
    pub length: usize,
}

impl<'a> Frame<'a> {
    /// Parses the frame at the start of `input`. Returns `None` if it is incomplete.
    pub fn parse(input: &'a [u8]) -> Result<Option<Self>, Error> {
        let Some(&[size @ .., data_offset, _frame_type, channel_high, channel_low]) =
            input.first_chunk::<HEADER_BYTES>()
        else {
            return Ok(None);
        };
        let length = u32::from_be_bytes(size) as usize;
        let body_offset = usize::from(data_offset) * WORD_BYTES;
        if body_offset < HEADER_BYTES || body_offset > length || length > MAX_FRAME_BYTES + HEADER_BYTES {
            return Err(Error::connection_lost(format!(
                "the peer sent a malformed AMQP frame: size {length} (limit {MAX_FRAME_BYTES}), data offset {body_offset}"
            )));
        }
        let channel = u16::from_be_bytes([channel_high, channel_low]);
        Ok(input.get(body_offset..length).map(|body| Self {
            channel,
            body,
            length,
        }))
    }

    pub fn parse_performative(&self) -> Result<RawPerformative<'a>, Error> {
        let (value, payload) = ValueRef::parse(self.body).map_err(to_performative_error)?;
        Ok(RawPerformative {
            code: value.descriptor_code(),
            value,
            payload,
        })
    }
}

/// A frame body, split into the encoded performative and the payload after it.
pub struct RawPerformative<'a> {
    /// The performative's descriptor.
    pub code: Option<u64>,
    pub value: ValueRef<'a>,
    pub payload: &'a [u8],
}

impl RawPerformative<'_> {
    pub fn deserialize<T: DeserializeOwned>(&self) -> Result<T, Error> {
        deserialize_value(self.value)
    }
}

/// Deserializes `value` with `serde_amqp`, which is safe only for a normalized value.
pub fn deserialize_value<T: DeserializeOwned>(value: ValueRef) -> Result<T, Error> {
    let mut writer = Writer::with_capacity(2 * value.encoded.len());
    writer
        .write_normalized(value, MAX_DEPTH)
        .map_err(to_performative_error)?;
    let normalized = writer.into_bytes();
    let mut deserializer = Deserializer::new(SliceReader::new(&normalized));
    Ok(T::deserialize(&mut deserializer)?)
}

pub fn to_performative_error(_: DecodeError) -> Error {
    Error::connection_lost("the peer sent a malformed AMQP performative")
}

/// The bytes that wait to be written: all of `chunks`, followed by `tail`.
#[derive(Default)]
pub struct WriteBuffer {
    chunks: VecDeque<Bytes>,
    tail: BytesMut,
    /// The bytes that were moved from `tail` to `chunks` since the buffer was last empty.
    frozen_bytes: usize,
}

impl WriteBuffer {
    /// Appends an AMQP frame that has no payload.
    pub fn write_frame(&mut self, channel: u16, performative: &impl Serialize) {
        self.start_frame(FrameType::Amqp, channel, &serialize_performative(performative), 0);
    }

    pub fn write_sasl_frame(&mut self, performative: &impl Serialize) {
        self.start_frame(FrameType::Sasl, 0, &serialize_performative(performative), 0);
    }

    /// Appends a frame header and an encoded performative. The caller must append `payload_length` bytes
    /// next.
    pub fn start_frame(
        &mut self,
        frame_type: FrameType,
        channel: u16,
        performative: &[u8],
        payload_length: usize,
    ) {
        let length = (HEADER_BYTES + performative.len() + payload_length) as u32;
        let mut header = [0; HEADER_BYTES];
        header[..4].copy_from_slice(&length.to_be_bytes());
        header[4] = (HEADER_BYTES / WORD_BYTES) as u8;
        header[5] = frame_type as u8;
        header[6..].copy_from_slice(&channel.to_be_bytes());
        self.tail.put_slice(&header);
        self.tail.put_slice(performative);
    }

    pub fn write_heartbeat(&mut self) {
        self.start_frame(FrameType::Amqp, 0, &[], 0);
    }

    pub fn write_bytes(&mut self, bytes: &[u8]) {
        self.tail.put_slice(bytes);
    }

    /// Moves the first `length` bytes of `payload` into the buffer.
    pub fn write_payload(&mut self, payload: &mut Bytes, length: usize) {
        if length < ZERO_COPY_THRESHOLD_BYTES {
            self.tail.put_slice(&payload[..length]);
            payload.advance(length);
            return;
        }
        if !self.tail.is_empty() {
            self.frozen_bytes += self.tail.len();
            self.chunks.push_back(self.tail.split().freeze());
        }
        self.chunks.push_back(payload.split_to(length));
    }

    /// An upper bound of the bytes that the buffer owns. Larger payloads are shared, and their owner counts them.
    pub fn copied_bytes(&self) -> usize {
        self.frozen_bytes + self.tail.len()
    }

    pub fn is_empty(&self) -> bool {
        self.chunks.is_empty() && self.tail.is_empty()
    }

    /// Points `slices` at the start of the buffer, and returns the number of slices filled.
    pub fn fill_slices<'a>(&'a self, slices: &mut [IoSlice<'a>]) -> usize {
        let chunks = self.chunks.iter().map(|chunk| &chunk[..]).chain([&self.tail[..]]);
        let mut slice_count = 0;
        for (slice, chunk) in slices.iter_mut().zip(chunks) {
            *slice = IoSlice::new(chunk);
            slice_count += 1;
        }
        slice_count
    }

    /// Removes and returns a copy of the whole buffer.
    pub fn take_bytes(&mut self) -> Vec<u8> {
        let Self { mut chunks, tail, .. } = std::mem::take(self);
        chunks.push_back(tail.freeze());
        chunks.make_contiguous().concat()
    }

    /// Removes the first `byte_count` bytes, after they have been written.
    pub fn advance(&mut self, mut byte_count: usize) {
        while let Some(chunk) = self.chunks.front_mut() {
            if byte_count < chunk.len() {
                chunk.advance(byte_count);
                return;
            }
            byte_count -= chunk.len();
            self.chunks.pop_front();
        }
        self.frozen_bytes = 0;
        self.tail.advance(byte_count);
    }
}

fn serialize_performative(performative: &impl Serialize) -> Vec<u8> {
    serde_amqp::to_vec(performative).expect("encoding a performative into memory cannot fail")
}
