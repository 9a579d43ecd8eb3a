//! Writes the response messages of an RPC.
//!
//! tonic's encoder is not used, because it copies each message out of the memory that is reserved for it, and each
//! stream then keeps a buffer as large as its largest message. Here a large body is written from where it is.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::task::{Context, Poll};

use axum::body::Body;
use bytes::{BufMut, Bytes};
use futures::stream::{self, BoxStream, StreamExt};
use http::header::CONTENT_TYPE;
use http::{HeaderMap, HeaderValue, Response};
use http_body_util::StreamBody;
use hyper::body::Frame;
use prost::Message as _;
use prost::encoding::{WireType, encode_key, encode_varint};
use tonic::Status;

use super::proto::{self, consume_response::Event};

/// Messages that are ready together share a frame of up to about this size.
const FRAME_BYTES: usize = 32 * 1024;
/// A body of this size or more is not copied.
const SHARED_BODY_BYTES: usize = 16 * 1024;

/// The messages that enclose a body, from the inside out. Each is encoded without the field that leads to the body,
/// and has that field's number.
type EnclosingMessages = Vec<(Vec<u8>, u32)>;

/// A response that may contain a message body.
pub trait ResponseMessage: prost::Message + Send + 'static {
    /// Takes the response apart if it has a large body.
    fn take_large_body(&mut self) -> Option<(Bytes, EnclosingMessages)> {
        None
    }
}

impl ResponseMessage for proto::SendResponse {}

impl ResponseMessage for proto::PublishResponse {}

impl ResponseMessage for proto::RequestResponse {
    fn take_large_body(&mut self) -> Option<(Bytes, EnclosingMessages)> {
        let (body, mut enclosing) = take_message_with_large_body(&mut self.reply)?;
        enclosing.push((self.encode_to_vec(), 1));
        Some((body, enclosing))
    }
}

impl ResponseMessage for proto::ConsumeResponse {
    fn take_large_body(&mut self) -> Option<(Bytes, EnclosingMessages)> {
        let Some(Event::Delivery(delivery)) = &mut self.event else {
            return None;
        };
        let (body, mut enclosing) = take_message_with_large_body(&mut delivery.message)?;
        enclosing.extend([(delivery.encode_to_vec(), 2), (Vec::new(), 1)]);
        Some((body, enclosing))
    }
}

fn take_message_with_large_body(message: &mut Option<proto::Message>) -> Option<(Bytes, EnclosingMessages)> {
    let mut message = message.take_if(|message| message.body.len() >= SHARED_BODY_BYTES)?;
    let body = std::mem::take(&mut message.body);
    Some((body, vec![(message.encode_to_vec(), 1)]))
}

/// Appends `message` with its length prefix to `output`. Returns a large body, which must be written next.
fn encode_message(mut message: impl ResponseMessage, output: &mut Vec<u8>) -> Option<Bytes> {
    output.put_u8(0);
    let Some((body, enclosing)) = message.take_large_body() else {
        let length = message.encoded_len();
        output.put_u32(length as u32);
        output.reserve(length);
        message.encode_raw(output);
        return None;
    };
    // Fields may be in any order, so the one that leads to the body is last at every level.
    let mut head = Vec::new();
    for (mut outer_head, field) in enclosing {
        encode_key(field, WireType::LengthDelimited, &mut outer_head);
        encode_varint((head.len() + body.len()) as u64, &mut outer_head);
        outer_head.append(&mut head);
        head = outer_head;
    }
    output.put_u32((head.len() + body.len()) as u32);
    output.append(&mut head);
    Some(body)
}

struct FrameWriter<M> {
    /// `None` after the trailers have been queued.
    messages: Option<BoxStream<'static, Result<M, Status>>>,
    frames: VecDeque<Frame<Bytes>>,
}

impl<M: ResponseMessage> FrameWriter<M> {
    fn poll_frame(&mut self, cx: &mut Context) -> Poll<Option<Frame<Bytes>>> {
        let mut output = Vec::new();
        while self.frames.is_empty()
            && output.len() < FRAME_BYTES
            && let Some(messages) = &mut self.messages
            && let Poll::Ready(result) = messages.poll_next_unpin(cx)
        {
            match result {
                Some(Ok(message)) => self
                    .frames
                    .extend(encode_message(message, &mut output).map(Frame::data)),
                Some(Err(status)) => self.queue_trailers(&status),
                None => self.queue_trailers(&Status::ok("")),
            }
        }
        if !output.is_empty() {
            return Poll::Ready(Some(Frame::data(output.into())));
        }
        match self.frames.pop_front() {
            None if self.messages.is_some() => Poll::Pending,
            frame => Poll::Ready(frame),
        }
    }

    fn queue_trailers(&mut self, status: &Status) {
        let mut trailers = HeaderMap::new();
        if let Err(encoding_failure) = status.add_header(&mut trailers) {
            let _ = encoding_failure.add_header(&mut trailers);
        }
        self.frames.push_back(Frame::trailers(trailers));
        self.messages = None;
    }
}

/// Responds with `messages`. The first error becomes the status of the RPC.
pub fn respond_with_stream<M: ResponseMessage>(
    messages: BoxStream<'static, Result<M, Status>>,
) -> Response<Body> {
    let mut writer = FrameWriter {
        messages: Some(messages),
        frames: VecDeque::new(),
    };
    let frames = stream::poll_fn(move |cx| writer.poll_frame(cx)).map(Ok::<_, Infallible>);
    let mut response = Response::new(Body::new(StreamBody::new(frames)));
    response
        .headers_mut()
        .insert(CONTENT_TYPE, HeaderValue::from_static("application/grpc"));
    response
}

/// Responds to a unary RPC.
pub fn respond_with_message(message: impl ResponseMessage) -> Response<Body> {
    respond_with_stream(stream::iter([Ok(message)]).boxed())
}

#[cfg(test)]
mod tests {
    use super::super::reader::PREFIX_BYTES;
    use super::*;

    fn assert_round_trip<M: ResponseMessage + Clone + Default + PartialEq>(response: &M) {
        let mut encoded = Vec::new();
        let body = encode_message(response.clone(), &mut encoded);
        encoded.extend(body.unwrap_or_default());
        assert_eq!(
            encoded[1..PREFIX_BYTES],
            (response.encoded_len() as u32).to_be_bytes()
        );
        assert!(M::decode(&encoded[PREFIX_BYTES..]).unwrap() == *response);
    }

    #[test]
    fn response_with_body_of_any_size_is_decoded_unchanged() {
        for body_bytes in [0, SHARED_BODY_BYTES - 1, SHARED_BODY_BYTES, 3 << 20] {
            let message = Some(proto::Message {
                body: vec![7; body_bytes].into(),
                subject: "paid".into(),
                ..proto::Message::default()
            });
            assert_round_trip(&proto::RequestResponse {
                reply: message.clone(),
                dropped: vec!["replyTo".into()],
            });
            let token = "k3f9x2-17".to_owned();
            assert_round_trip(&proto::ConsumeResponse {
                event: Some(Event::Delivery(proto::Delivery { token, message })),
            });
        }
    }
}
