//! Helpers that receive a message in each of its forms, and that send it on unchanged.

use e2e::harness::grpc::{ConsumeStream, proto};

use crate::prelude::*;

/// `{"id":"p-2"}`, compressed with gzip.
pub const GZIP_BODY: &[u8] =
    b"\x1f\x8b\x08\0\0\0\0\0\0\xff\xabV\xcaLQ\xb2R*\xd05R\xaa\x05\0\xe8\xfc\xc7$\x0c\0\0\0";

/// Starts a handler that responds with [`GZIP_BODY`], as one with compression middleware does.
pub fn start_gzip_handler() -> Result<Handler> {
    Handler::start(|_| {
        HandlerResponse::ok()
            .header("Content-Type", "application/json")
            .header("Content-Encoding", "gzip")
            .body(GZIP_BODY)
    })
}

/// Creates a POST to `path` with the body and every header of `received`.
pub fn create_forward_request(app: &Api, path: &str, received: &ApiResponse) -> ApiRequest {
    let mut request = app.post(path).body(received.body.clone());
    for (name, value) in &received.headers {
        if name != "content-length" {
            request = request.header(name.as_str(), String::from_utf8_lossy(value.as_bytes()));
        }
    }
    request
}

/// Receives and acks one message in the JSON form.
pub async fn receive_json(app: &Api, name: &str) -> Result<Value> {
    let mut messages = lease_batch(app, name, 1).await?;
    ack_batch(app, &messages).await?;
    Ok(messages[0].take())
}

/// Receives and acks one message over gRPC.
pub async fn receive_grpc(app: &Sidecar, name: &str) -> Result<proto::Message> {
    let mut stream = ConsumeStream::open(&app.connect_grpc().await?, name, 1).await?;
    let (token, message) = stream.expect_delivery().await?;
    app.settle(&token, "ack").expect_status(204).await?;
    Ok(message)
}

/// Asserts that `actual` has every member of the object `expected`. A null member must be absent.
#[track_caller]
pub fn assert_has_fields(actual: &Value, expected: &Value) {
    for (name, value) in expected.as_object().into_iter().flatten() {
        assert_eq!(&actual[name], value, "{name} in {actual}");
    }
}

/// Returns the headers of `message` as an object, without the prefix `queueside-`. The properties are parsed.
pub fn collect_headers(message: &ApiResponse) -> Value {
    let names = message.headers.keys().map(http::HeaderName::as_str);
    let mut headers: Value = names
        .map(|name| (name.trim_start_matches("queueside-"), message.header(name)))
        .collect();
    headers["properties"] = message.properties();
    headers
}
