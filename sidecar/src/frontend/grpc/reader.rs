//! Reads the request messages of an RPC within the memory budget.
//!
//! tonic's decoder is not used, because it buffers a message before its destination is known, and because each
//! stream then keeps a buffer as large as its largest message.

use std::sync::Arc;

use bytes::{Buf, Bytes};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use prost::encoding::{DecodeContext, WireType, decode_key, decode_varint, skip_field};
use queueside_messaging::limits::MAX_SECTION_BYTES;
use queueside_messaging::{Error, ErrorKind};
use tokio::time::timeout;
use tonic::Status;

use super::convert::to_send_status;
use super::proto;
use crate::body_budget::{BodyPermit, WaitOptions, create_upload_timeout_error};
use crate::frontend::FrontendState;
use crate::limits::UPLOAD_TIMEOUT;

/// A compression flag and a 32-bit length.
pub const PREFIX_BYTES: usize = 5;
/// The destination is looked for in this much of a message. Encoders write fields in the order of their numbers.
const HEAD_BYTES: usize = 1024;
/// The budget key of a message whose destination is not known.
const FALLBACK_KEY: &str = "/grpc";
/// What is kept for a message from its decoding until its result has been written.
const PENDING_MESSAGE_BYTES: usize = 768;

/// Where the fields of a request are.
pub trait RequestMessage: prost::Message + Default {
    /// The number of the field `destination`.
    const DESTINATION_FIELD: Option<u32>;
    /// The numbers of the nested fields that lead to the message body.
    const BODY_PATH: &[u32];
    /// The limit for everything but the body. Decoded, it can be many times larger.
    const MAX_METADATA_BYTES: usize = MAX_SECTION_BYTES;
    /// Up to this size the message needs no permit, because its stream has reserved the memory.
    const FREE_BYTES: Option<usize> = None;
}

impl RequestMessage for proto::SendRequest {
    const DESTINATION_FIELD: Option<u32> = Some(1);
    const BODY_PATH: &[u32] = &[2, 1];
}

impl RequestMessage for proto::RequestRequest {
    const DESTINATION_FIELD: Option<u32> = Some(1);
    const BODY_PATH: &[u32] = &[2, 1];
}

impl RequestMessage for proto::PublishRequest {
    const DESTINATION_FIELD: Option<u32> = Some(2);
    const BODY_PATH: &[u32] = &[3, 1];
}

impl RequestMessage for proto::ConsumeRequest {
    const DESTINATION_FIELD: Option<u32> = None;
    const BODY_PATH: &[u32] = &[3, 4, 1];
    /// Room for the tokens of all unsettled messages.
    const MAX_METADATA_BYTES: usize = 4 * MAX_SECTION_BYTES;
    /// An ack must never wait for the memory that it would release.
    const FREE_BYTES: Option<usize> = Some(4096);
}

/// Why no message was read.
pub enum ReadError {
    /// The message did not get its memory, and was discarded. The stream can continue.
    Skipped { head: Bytes, error: Box<Error> },
    /// The stream has failed.
    Failed(Status),
}

impl From<Status> for ReadError {
    fn from(status: Status) -> Self {
        Self::Failed(status)
    }
}

impl From<ReadError> for Status {
    fn from(error: ReadError) -> Self {
        match error {
            ReadError::Skipped { error, .. } => to_send_status(*error),
            ReadError::Failed(status) => status,
        }
    }
}

/// The request body of one RPC.
pub struct MessageReader {
    state: Arc<FrontendState>,
    body: Incoming,
    /// Received and not yet read.
    chunk: Bytes,
}

impl MessageReader {
    pub fn new(state: Arc<FrontendState>, body: Incoming) -> Self {
        Self {
            state,
            body,
            chunk: Bytes::new(),
        }
    }

    /// Reads the only message of a unary RPC.
    pub async fn read_unary<M: RequestMessage>(mut self) -> Result<(M, BodyPermit), Status> {
        let message = self.read_message().await?;
        let message = message.ok_or_else(|| Status::internal("the RPC has no request message"))?;
        if self.fill_chunk().await? {
            return Err(Status::internal("a unary RPC has more than one request message"));
        }
        Ok(message)
    }

    /// Returns the next message with the permit for its memory, or `None` at the end of the stream.
    pub async fn read_message<M: RequestMessage>(&mut self) -> Result<Option<(M, BodyPermit)>, ReadError> {
        if !self.fill_chunk().await? {
            return Ok(None);
        }
        let mut prefix = self.read_bytes(&[], PREFIX_BYTES).await?;
        if prefix.get_u8() != 0 {
            return Err(Status::unimplemented("compressed messages are not supported").into());
        }
        let length = prefix.get_u32() as usize;
        if length > self.state.body_budget.max_body_bytes() + M::MAX_METADATA_BYTES {
            return Err(to_send_status(self.state.body_budget.create_too_large_error()).into());
        }
        let head_length = if self.chunk.len() >= length {
            length
        } else {
            length.min(HEAD_BYTES)
        };
        let mut encoded = self.read_bytes(&[], head_length).await?;
        let permit = match self.acquire_permit::<M>(&encoded, length).await {
            Ok(permit) => permit,
            Err(error) => {
                Box::pin(self.read_chunks(length - head_length, |_| {})).await?;
                return Err(ReadError::Skipped {
                    head: encoded,
                    error: Box::new(error),
                });
            }
        };
        if head_length < length {
            encoded = self.read_bytes(&encoded, length - head_length).await?;
        }
        check_metadata_size::<M>(&encoded).map_err(to_send_status)?;
        let message = M::decode(encoded).map_err(|error| Status::internal(error.to_string()))?;
        Ok(Some((message, permit)))
    }

    async fn acquire_permit<M: RequestMessage>(
        &mut self,
        head: &[u8],
        length: usize,
    ) -> Result<BodyPermit, Error> {
        if M::FREE_BYTES.is_some_and(|free_bytes| length <= free_bytes) {
            return Ok(BodyPermit::default());
        }
        let destination = M::DESTINATION_FIELD.and_then(|field| find_text_field(head, field));
        let state = &*self.state;
        let get_options = || WaitOptions {
            timeout: state.client.get_max_acquire_timeout(),
            buffered_bytes: state
                .body_budget
                .get_stream_window_bytes()
                .min(length - head.len()),
        };
        let key = destination.unwrap_or(FALLBACK_KEY);
        state
            .body_budget
            .acquire_permit(key, length + PENDING_MESSAGE_BYTES, get_options)
            .await
    }

    /// Waits until `chunk` has data. Returns false at the end of the stream.
    async fn fill_chunk(&mut self) -> Result<bool, Status> {
        while self.chunk.is_empty() {
            let Some(frame) = self.body.frame().await else {
                return Ok(false);
            };
            let frame = frame.map_err(|error| Status::from_error(error.into()))?;
            self.chunk = frame.into_data().unwrap_or_default();
        }
        Ok(true)
    }

    /// Returns `head`, followed by the next `length` bytes.
    async fn read_bytes(&mut self, head: &[u8], length: usize) -> Result<Bytes, Status> {
        if head.is_empty() && self.chunk.len() >= length {
            return Ok(self.chunk.split_to(length));
        }
        let mut buffer = Vec::with_capacity(head.len() + length);
        buffer.extend_from_slice(head);
        Box::pin(self.read_chunks(length, |chunk| buffer.extend_from_slice(chunk))).await?;
        Ok(buffer.into())
    }

    /// Passes the next `length` bytes to `consume`, within the upload timeout.
    async fn read_chunks(&mut self, mut length: usize, mut consume: impl FnMut(&[u8])) -> Result<(), Status> {
        let read = async {
            while length > 0 {
                if !self.fill_chunk().await? {
                    return Err(Status::internal("the stream ended in the middle of a message"));
                }
                let chunk = self.chunk.split_to(length.min(self.chunk.len()));
                length -= chunk.len();
                consume(&chunk);
            }
            Ok(())
        };
        let result = timeout(UPLOAD_TIMEOUT, read).await;
        result.unwrap_or_else(|_| Err(to_send_status(create_upload_timeout_error())))
    }
}

/// Makes the body of `message` keep its part of `permit`. See [`BodyPermit::share_with`].
pub fn share_permit(message: Option<proto::Message>, permit: &mut BodyPermit) -> Option<proto::Message> {
    let mut message = message?;
    message.body = permit.share_with(message.body);
    Some(message)
}

fn check_metadata_size<M: RequestMessage>(encoded: &[u8]) -> Result<(), Error> {
    if encoded.len() <= M::MAX_METADATA_BYTES {
        return Ok(());
    }
    let body = M::BODY_PATH
        .iter()
        .try_fold(encoded, |message, &field| find_field(message, field));
    let metadata_bytes = encoded.len() - body.map_or(0, <[u8]>::len);
    if metadata_bytes <= M::MAX_METADATA_BYTES {
        return Ok(());
    }
    let detail = format!(
        "the request has {metadata_bytes} bytes besides the message body, and may have at most {} bytes",
        M::MAX_METADATA_BYTES
    );
    Err(Error::new(ErrorKind::TooLarge, detail))
}

/// Returns the first length-delimited value of `field` in `message`, which may be incomplete.
fn find_field(mut message: &[u8], field: u32) -> Option<&[u8]> {
    loop {
        let (number, wire_type) = decode_key(&mut message).ok()?;
        if number == field && wire_type == WireType::LengthDelimited {
            let length = usize::try_from(decode_varint(&mut message).ok()?).ok()?;
            return message.get(..length);
        }
        skip_field(wire_type, number, &mut message, DecodeContext::default()).ok()?;
    }
}

/// Like [`find_field`], for a string.
pub fn find_text_field(message: &[u8], field: u32) -> Option<&str> {
    str::from_utf8(find_field(message, field)?).ok()
}

#[cfg(test)]
mod tests {
    use prost::Message as _;

    use super::*;

    fn create_request(body_bytes: usize, subject_bytes: usize) -> Vec<u8> {
        let message = proto::Message {
            body: vec![7; body_bytes].into(),
            subject: "s".repeat(subject_bytes),
            ..proto::Message::default()
        };
        let request = proto::PublishRequest {
            key: "17".into(),
            destination: "orders".into(),
            message: Some(message),
        };
        request.encode_to_vec()
    }

    #[test]
    fn destination_is_found_in_head_of_message() {
        let encoded = create_request(100_000, 0);
        assert_eq!(find_text_field(&encoded[..HEAD_BYTES], 2), Some("orders"));
        assert_eq!(find_text_field(&encoded[..8], 2), None);
    }

    #[test]
    fn only_body_may_exceed_metadata_limit() {
        let check = |encoded: Vec<u8>| check_metadata_size::<proto::PublishRequest>(&encoded).is_ok();
        assert!(check(create_request(1 << 20, 1000)));
        assert!(!check(create_request(1 << 20, MAX_SECTION_BYTES)));
        assert!(!check(create_request(0, MAX_SECTION_BYTES)));
    }
}
