//! The routes that send: one message, a batch, or a request.
//!
//! Every error of these routes has a send status, including one that occurs before the client is called.

use axum::extract::Request;
use bytes::Bytes;
use http::HeaderValue;
use queueside_messaging::limits::{BATCH_PIECE_SIZE, DEFAULT_SEND_TIMEOUT, MAX_WAIT_TIMEOUT};
use queueside_messaging::message::Message;
use queueside_messaging::{BatchMode, Error, SendReceipt, SendStatus};

use super::json_array::respond_with_results;
use super::problem::ApiResult;
use super::query::{SendBatchQuery, TimeoutQuery, parse_query};
use super::request::{BufferedRequest, Path, State};
use super::response::{
    BATCH_RESULT_BYTES, BatchItemResult, SendResponse, respond_with_message, respond_with_receipt,
};
use crate::body_budget::BodyPermit;
use crate::frontend::FrontendState;
use crate::http_common::duration::parse_optional_duration;
use crate::http_common::headers::{DROPPED, REPLY_TO_FIELD, reject_message_fields};
use crate::http_common::json::JsonObject;
use crate::http_common::json_items::{JsonItems, count_max_items};
use crate::http_common::json_message::JsonMessage;

/// A batch is in memory as JSON, and as the bodies and properties that were decoded from it.
const BATCH_COPY_COUNT: usize = 2;
/// An encoded message that waits for its confirmation, without its body and properties.
const ENCODED_ITEM_BYTES: usize = 768;

/// Sends the body as one message. The message's other fields are `Queueside-*` headers.
#[utoipa::path(
    post,
    path = "/v1/send/{name}",
    operation_id = "send",
    params(("name" = String, Path), TimeoutQuery),
    request_body(content_type = "application/octet-stream"),
    responses(
        (status = 200, description = "The broker confirmed the message.", body = SendResponse),
        (status = 202, description = "Written but not confirmed (`confirm: false`).", body = SendResponse),
    ),
)]
pub async fn send_message(state: State, Path(name): Path<String>, request: Request) -> ApiResult {
    send_to_destination(&state, &name, request).await
}

/// The implementation of `POST /v1/send/{name}`, which the server also calls without the router.
pub async fn send_to_destination(state: &FrontendState, name: &str, request: Request) -> ApiResult {
    let send = async {
        let mut request = BufferedRequest::read(state, name, request).await?;
        let options = request.parse_send_options()?;
        state.client.send(name, request.take_message()?, options).await
    };
    let receipt = send.await.map_err(Error::with_default_send_status)?;
    Ok(respond_with_receipt(receipt))
}

/// Sends several messages in order.
#[utoipa::path(
    post,
    path = "/v1/send/{name}/batch",
    operation_id = "send_batch",
    params(("name" = String, Path), SendBatchQuery),
    request_body = Vec<JsonMessage>,
    responses(
        (status = 200, description = "One result for each message.", body = Vec<BatchItemResult>),
    ),
)]
pub async fn send_batch(state: State, Path(name): Path<String>, request: Request) -> ApiResult {
    let result = send_json_batch(&state, name, request).await;
    let (results, permit) = result.map_err(Error::with_default_send_status)?;
    Ok(respond_with_results(
        results.into_iter().map(BatchItemResult::from_send),
        permit,
    ))
}

/// Returns the results, and the permit that covers them.
async fn send_json_batch(
    state: &FrontendState,
    name: String,
    request: Request,
) -> Result<(Vec<Result<SendReceipt, Error>>, BodyPermit), Error> {
    let query = parse_query::<SendBatchQuery>(request.uri());
    let timeout_text = query.as_ref().ok().and_then(|query| query.timeout.as_deref());
    // Earlier batches may hold the memory for as long as a send takes, which `pool.acquireTimeout` does not cover.
    let wait_timeout = parse_optional_duration("timeout", timeout_text)
        .unwrap_or_default()
        .map_or(DEFAULT_SEND_TIMEOUT, |timeout| timeout.min(MAX_WAIT_TIMEOUT));
    let mut request =
        BufferedRequest::read_with(state, &name, request, BATCH_COPY_COUNT, || wait_timeout).await?;
    let query = query?;
    let options = request.parse_send_options_with_timeout(query.timeout.as_deref())?;
    reject_message_fields(&request.head.headers)?;
    let is_atomic = query.atomic == Some(true);

    let item_count = count_max_items(&request.body, b'{');
    let encoded_count = if is_atomic || options.transaction.is_some() {
        item_count
    } else {
        item_count.min(BATCH_PIECE_SIZE)
    };
    let result_bytes = item_count * BATCH_RESULT_BYTES;
    request
        .reserve_more(result_bytes + encoded_count * ENCODED_ITEM_BYTES, wait_timeout)
        .await?;

    let BufferedRequest { body, mut permit, .. } = request;
    let client = state.client.clone();
    let send = async move {
        let body = permit.share_with(body);
        let messages = parse_messages(&body)?;
        let mode = if is_atomic {
            BatchMode::Atomic
        } else {
            BatchMode::Independent
        };
        let results = client.send_batch(&name, messages, mode, options).await?;
        permit.resize(results.len() * BATCH_RESULT_BYTES);
        Ok((results, permit))
    };
    if !is_atomic {
        return send.await;
    }
    // An atomic batch outlives a caller that disconnects, and so must its permit.
    let task = state.client.spawn_background_task(send);
    task.await
        .unwrap_or_else(|_| Err(Error::shutting_down().with_send_status(SendStatus::Unknown)))
}

/// Returns an iterator that parses each message when it is needed.
fn parse_messages(
    body: &Bytes,
) -> Result<impl Iterator<Item = Result<Message, Error>> + Clone + Send, Error> {
    let mut items = JsonItems::<JsonObject<JsonMessage>>::new(body)?;
    Ok(std::iter::from_fn(move || {
        Some(items.next()?.and_then(|JsonObject(item)| item.into_message(body)))
    }))
}

/// Sends the body as a request message, and waits for its reply.
#[utoipa::path(
    post,
    path = "/v1/request/{name}",
    operation_id = "request",
    params(("name" = String, Path), TimeoutQuery),
    request_body(content_type = "application/octet-stream"),
    responses((status = 200, description = "The reply message.")),
)]
pub async fn send_request(state: State, Path(name): Path<String>, request: Request) -> ApiResult {
    let send = async {
        let mut request = BufferedRequest::read(&state, &name, request).await?;
        let options = request.parse_send_options()?;
        let message = request.take_message()?;
        let is_reply_to_dropped = message.has_forwarded_reply_to();
        let mut response = respond_with_message(state.client.send_request(&name, message, options).await?);
        if is_reply_to_dropped {
            response
                .headers_mut()
                .insert(DROPPED, HeaderValue::from_static(REPLY_TO_FIELD));
        }
        Ok(response)
    };
    Ok(send.await.map_err(Error::with_default_send_status)?)
}
