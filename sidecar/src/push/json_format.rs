//! The request of `push.format: Json`, whose headers no message can make exceed a server's limit.

use std::io::{self, Write};
use std::time::Duration;

use bytes::Bytes;
use http::HeaderMap;
use http::header::CONTENT_TYPE;
use queueside_messaging::limits::MAX_TRACE_STATE_BYTES;
use queueside_messaging::message::{Message, ReceivedMessage};
use queueside_messaging::{FailureKind, HandlerFailure, bytes_with_guard};

use crate::body_budget::{BodyBudget, BodyPermit, WaitOptions};
use crate::http_common::headers::{create_message_headers, get_json_content_type};
use crate::http_common::json_message::JsonMessage;

/// The account of the encoded bodies. It differs from those of the responses, which are read while a body is held.
const BUDGET_KEY: &str = "/push-json";
/// The memory that each handler call has reserved covers a body up to this size.
const MAX_UNRESERVED_BYTES: usize = 4096;

/// Returns only the delivery count, and the trace context, which instrumented servers read from headers.
pub fn create_json_headers(received: &ReceivedMessage) -> HeaderMap {
    let copy_if_short = |text: &Option<String>| {
        text.as_ref()
            .filter(|text| text.len() <= MAX_TRACE_STATE_BYTES)
            .cloned()
    };
    let mut envelope = ReceivedMessage::from(Message {
        traceparent: copy_if_short(&received.message.traceparent),
        tracestate: copy_if_short(&received.message.tracestate),
        ..Message::default()
    });
    envelope.failed_deliveries = received.failed_deliveries;
    let mut headers = create_message_headers(&envelope);
    headers.insert(CONTENT_TYPE, get_json_content_type());
    headers
}

/// Encodes `received` within `body_budget`. If no memory is free within `timeout`, the message is deferred.
pub async fn encode_json_body(
    received: &ReceivedMessage,
    body_budget: &BodyBudget,
    timeout: Duration,
) -> Result<Bytes, HandlerFailure> {
    let write_json = |writer: &mut dyn Write| {
        serde_json::to_writer(writer, &JsonMessage::from_received(received, None)).map_err(|error| {
            HandlerFailure::new(FailureKind::Rejected, format!("it has no JSON form: {error}"))
        })
    };
    let mut counter = ByteCounter(0);
    write_json(&mut counter)?;
    let mut permit = BodyPermit::default();
    if counter.0 > MAX_UNRESERVED_BYTES {
        let options = WaitOptions {
            timeout,
            buffered_bytes: 0,
        };
        permit = body_budget
            .acquire_permit(BUDGET_KEY, counter.0, || options)
            .await
            .map_err(|error| HandlerFailure::new(FailureKind::Busy, error.detail))?;
    }
    let mut json = Vec::with_capacity(counter.0);
    write_json(&mut json)?;
    Ok(bytes_with_guard(Bytes::from(json), permit))
}

struct ByteCounter(usize);

impl Write for ByteCounter {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0 += bytes.len();
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
