//! Responds with a JSON array that is serialized in pieces while the client reads it, so that no copy of a large
//! batch is ever in memory. An array that fits in one piece is sent with a `Content-Length`.

use std::convert::Infallible;

use axum::body::Body;
use axum::response::Response;
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use bytes::{Buf, Bytes};
use futures::stream;
use http::header::CONTENT_TYPE;
use queueside_messaging::bytes_with_guard;
use queueside_messaging::message::ReceivedMessage;
use serde::Serialize;

use crate::http_common::headers::get_json_content_type;
use crate::http_common::json_message::{BodyEncoding, JsonMessage};

/// A piece ends with the item or the part of a body that brings it to this size.
const PIECE_BYTES: usize = 192 * 1024;
/// A larger body is encoded in parts of this size. It is a multiple of 3, so that the base64 parts need no padding.
const BODY_PART_BYTES: usize = 48 * 1024;
/// An estimate of the size of a message's JSON fields other than the body.
const JSON_FIELDS_BYTES: usize = 512;

/// The part of a large body that has not been encoded. Its object is open until it has been.
struct PendingBody {
    encoding: BodyEncoding,
    remainder: Bytes,
}

impl PendingBody {
    /// Appends the next part. Returns true if that was the last one, and the object is closed.
    fn write_part(&mut self, output: &mut Vec<u8>) -> bool {
        let mut part = &self.remainder[..self.remainder.len().min(BODY_PART_BYTES)];
        match self.encoding {
            BodyEncoding::Json => output.extend_from_slice(part),
            BodyEncoding::Base64 => output.extend_from_slice(BASE64_STANDARD.encode(part).as_bytes()),
            BodyEncoding::Text => {
                // The body is valid UTF-8, so this only leaves out a character that the part would split.
                let text = part.utf8_chunks().next().map_or("", |chunk| chunk.valid());
                let quoted = serde_json::to_vec(text).unwrap_or_default();
                output.extend_from_slice(&quoted[1..quoted.len() - 1]);
                part = text.as_bytes();
            }
        }
        self.remainder.advance(part.len());
        if self.remainder.is_empty() {
            output.extend_from_slice(if self.encoding == BodyEncoding::Json {
                b"}"
            } else {
                b"\"}"
            });
        }
        self.remainder.is_empty()
    }
}

struct ArrayPieces<F> {
    item_count: usize,
    /// The index of the next item. It is past `item_count` once the array is closed.
    index: usize,
    write_item: F,
    pending_body: Option<PendingBody>,
    capacity: usize,
}

impl<F: FnMut(usize, &mut Vec<u8>) -> Option<PendingBody>> ArrayPieces<F> {
    fn is_closed(&self) -> bool {
        self.index > self.item_count
    }

    fn write_piece(&mut self) -> Vec<u8> {
        let mut output = Vec::with_capacity(self.capacity);
        if self.index == 0 {
            output.push(b'[');
        }
        while output.len() < PIECE_BYTES && !self.is_closed() {
            if let Some(body) = &mut self.pending_body {
                if body.write_part(&mut output) {
                    self.pending_body = None;
                }
                continue;
            }
            if self.index == self.item_count {
                output.push(b']');
            } else {
                if self.index > 0 {
                    output.push(b',');
                }
                self.pending_body = (self.write_item)(self.index, &mut output);
            }
            self.index += 1;
        }
        output
    }
}

/// `write_item` is kept until the response is written, with the memory reservations that it owns.
fn respond_with_pieces(
    item_count: usize,
    estimated_bytes: usize,
    write_item: impl FnMut(usize, &mut Vec<u8>) -> Option<PendingBody> + Send + 'static,
) -> Response {
    let mut pieces = ArrayPieces {
        item_count,
        index: 0,
        write_item,
        pending_body: None,
        capacity: estimated_bytes.min(PIECE_BYTES + 2 * BODY_PART_BYTES),
    };
    let first_piece = pieces.write_piece();
    let body = if pieces.is_closed() {
        Body::from(bytes_with_guard(first_piece, pieces))
    } else {
        let later_pieces = std::iter::from_fn(move || (!pieces.is_closed()).then(|| pieces.write_piece()));
        let all_pieces = std::iter::once(first_piece).chain(later_pieces);
        Body::from_stream(stream::iter(all_pieces.map(Ok::<_, Infallible>)))
    };
    let mut response = Response::new(body);
    response
        .headers_mut()
        .insert(CONTENT_TYPE, get_json_content_type());
    response
}

/// 200 with the results of a batch. `permit` is released when the response has been written.
pub fn respond_with_results(
    mut results: impl ExactSizeIterator<Item: Serialize> + Send + 'static,
    permit: impl Send + 'static,
) -> Response {
    respond_with_pieces(results.len(), results.len() * 64, move |_, output| {
        let _permit = &permit;
        // The response types have no field whose serialization can fail.
        let _ = serde_json::to_writer(output, &results.next());
        None
    })
}

/// 200 with `items` as messages. `get_message` returns an item's message, and its lease token if it has one.
pub fn respond_with_messages<T: Send + 'static>(
    items: Vec<T>,
    get_message: fn(&T) -> (&ReceivedMessage, Option<&str>),
) -> Response {
    let estimate_item_bytes = |item| get_message(item).0.message.body.len() / 3 * 4 + JSON_FIELDS_BYTES;
    let estimated_bytes = items.iter().map(estimate_item_bytes).sum();
    respond_with_pieces(items.len(), estimated_bytes, move |index, output| {
        let (received, token) = get_message(&items[index]);
        let body = &received.message.body;
        let mut message = JsonMessage::from_received(received, token);
        let encoding = if body.len() > BODY_PART_BYTES {
            message.take_body_encoding()
        } else {
            None
        };
        let _ = serde_json::to_writer(&mut *output, &message);
        let encoding = encoding?;
        // The object has at least a delivery count, so the body follows a comma in place of the closing brace.
        output.pop();
        output.extend_from_slice(match encoding {
            BodyEncoding::Json => br#","json":"#.as_slice(),
            BodyEncoding::Text => br#","text":""#,
            BodyEncoding::Base64 => br#","base64":""#,
        });
        Some(PendingBody {
            encoding,
            remainder: body.clone(),
        })
    })
}

#[cfg(test)]
mod tests {
    use queueside_messaging::message::Message;
    use serde_json::Value;

    use super::*;

    #[tokio::test]
    async fn array_in_pieces_equals_array_in_one_piece() {
        let text = "ab\"€\n😀".repeat(40_000);
        let bodies = [
            ("text/plain", Bytes::from(text.clone())),
            ("application/json", serde_json::to_vec(&text).unwrap().into()),
            ("image/png", text.clone().into()),
            ("image/png", vec![1; 2 * BODY_PART_BYTES].into()),
            ("text/plain", "small".into()),
        ];
        let messages = bodies.map(|(content_type, body)| {
            ReceivedMessage::from(Message {
                body,
                content_type: Some(content_type.into()),
                ..Message::default()
            })
        });
        for count in 0..=messages.len() {
            let messages = &messages[messages.len() - count..];
            let expected: Vec<_> = messages
                .iter()
                .map(|received| JsonMessage::from_received(received, None))
                .collect();

            let response = respond_with_messages(messages.to_vec(), |received| (received, None));

            let json = axum::body::to_bytes(response.into_body(), usize::MAX)
                .await
                .unwrap();
            assert!(
                serde_json::from_slice::<Value>(&json).unwrap() == serde_json::to_value(expected).unwrap()
            );
        }
    }
}
