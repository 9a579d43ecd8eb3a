//! The responses of successful requests.

use axum::body::Body;
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use http::header::{CONTENT_TYPE, LOCATION};
use http::{HeaderValue, StatusCode};
use queueside_messaging::message::ReceivedMessage;
use queueside_messaging::{BrowseResult, Error, SendReceipt};
use serde::Serialize;
use serde_with::skip_serializing_none;
use utoipa::ToSchema;

use super::json_array::respond_with_messages;
use super::problem::ProblemBody;
use crate::http_common::headers::{
    REPLY_TO_FIELD, TRUNCATED, create_message_headers, encode_header_value, get_json_content_type,
};

/// The memory for the result of one item of a batch, which may be an error with its text.
pub const BATCH_RESULT_BYTES: usize = 384;

/// The result of a successful send or settlement.
#[skip_serializing_none]
#[derive(Default, Serialize, ToSchema)]
// Without this, a problem would also match this schema in `BatchItemResult`.
#[serde(deny_unknown_fields)]
#[schema(as = Sending)]
pub struct SendResponse {
    /// In a batch, the status code of the item.
    status: Option<u16>,
    /// The message id.
    id: Option<String>,
    /// False if the broker reports that it routed the message to no queue.
    routed: Option<bool>,
    /// `["replyTo"]` if the message was forwarded without its reply-to, which the Endpoint does not list.
    dropped: Option<Vec<&'static str>>,
}

impl From<SendReceipt> for SendResponse {
    fn from(receipt: SendReceipt) -> Self {
        Self {
            status: None,
            id: Some(receipt.id.into_text()),
            routed: receipt.routed,
            dropped: receipt.is_reply_to_dropped.then(|| vec![REPLY_TO_FIELD]),
        }
    }
}

/// The result of one item of a batch.
#[derive(Serialize, ToSchema)]
#[serde(untagged)]
#[schema(as = Item)]
pub enum BatchItemResult {
    Succeeded(SendResponse),
    Failed(Box<ProblemBody>),
}

impl BatchItemResult {
    pub fn from_send(result: Result<SendReceipt, Error>) -> Self {
        match result {
            Ok(receipt) => Self::Succeeded(SendResponse {
                status: Some(get_receipt_status(&receipt).as_u16()),
                ..receipt.into()
            }),
            Err(error) => Self::Failed(Box::new(error.into())),
        }
    }

    pub fn from_ack(result: Result<(), Error>) -> Self {
        match result {
            Ok(()) => Self::Succeeded(SendResponse {
                status: Some(StatusCode::NO_CONTENT.as_u16()),
                ..SendResponse::default()
            }),
            Err(error) => Self::Failed(Box::new(error.into())),
        }
    }
}

fn get_receipt_status(receipt: &SendReceipt) -> StatusCode {
    if receipt.confirmed {
        StatusCode::OK
    } else {
        StatusCode::ACCEPTED
    }
}

fn serialize_json(value: &impl Serialize) -> Bytes {
    // The response types have no field whose serialization can fail.
    serde_json::to_vec(value).unwrap_or_default().into()
}

fn respond_with_json_bytes(status: StatusCode, json: Bytes) -> Response {
    let mut response = Response::new(Body::from(json));
    *response.status_mut() = status;
    response
        .headers_mut()
        .insert(CONTENT_TYPE, get_json_content_type());
    response
}

/// 200 with a JSON body.
pub fn respond_with_json(value: &impl Serialize) -> Response {
    respond_with_json_bytes(StatusCode::OK, serialize_json(value))
}

/// 200 with a JSON array.
pub fn respond_with_array(items: impl Iterator<Item: Serialize>) -> Response {
    respond_with_json(&items.collect::<Vec<_>>())
}

/// 201 with the new resource, and `href` as its `Location`.
pub fn respond_created(href: &str, resource: &impl Serialize) -> Response {
    let mut response = respond_with_json_bytes(StatusCode::CREATED, serialize_json(resource));
    response.headers_mut().insert(LOCATION, encode_header_value(href));
    response
}

/// 204.
pub fn respond_no_content() -> Response {
    StatusCode::NO_CONTENT.into_response()
}

/// 200 for a confirmed send, and 202 for an unconfirmed one.
pub fn respond_with_receipt(receipt: SendReceipt) -> Response {
    let status = get_receipt_status(&receipt);
    respond_with_json_bytes(status, serialize_json(&SendResponse::from(receipt)))
}

/// 200 with `routed: false`.
pub fn respond_unrouted() -> Response {
    respond_with_json(&SendResponse {
        routed: Some(false),
        ..SendResponse::default()
    })
}

/// 200 with the message's body, and its other fields as headers.
pub fn respond_with_message(received: ReceivedMessage) -> Response {
    let headers = create_message_headers(&received);
    let mut response = Response::new(Body::from(received.message.body));
    *response.headers_mut() = headers;
    response
}

/// 200 with the browsed messages, and `Queueside-Truncated` if there may be more.
pub fn respond_with_browse_result(result: BrowseResult) -> Response {
    let mut response = respond_with_messages(result.messages, |received| (received, None));
    if result.truncated {
        response
            .headers_mut()
            .insert(TRUNCATED, HeaderValue::from_static("true"));
    }
    response
}
