//! The routes that receive and browse messages.
//!
//! A receive reads its request body although it has no use for it: hyper detects that a client has
//! disconnected, and cancels the wait, only after the body has been read.

use axum::extract::Request;
use http::Uri;
use queueside_messaging::{BrowseOptions, ReceiveOptions};

use super::json_array::respond_with_messages;
use super::problem::ApiResult;
use super::query::{
    BrowseQuery, ReceiveBatchQuery, ReceiveQuery, parse_max, parse_non_transactional_query, parse_query,
};
use super::request::{BufferedRequest, Path, State};
use super::response::{respond_no_content, respond_with_browse_result, respond_with_message};
use crate::frontend::FrontendState;
use crate::http_common::duration::parse_optional_duration;
use crate::http_common::headers::{DELIVERY, encode_header_value};
use crate::http_common::json_message::JsonMessage;

/// Waits for one message, and leases it. With `ack`, it first acks the message that has that token.
#[utoipa::path(
    post,
    path = "/v1/receive/{name}",
    operation_id = "receive",
    params(("name" = String, Path), ReceiveQuery),
    responses(
        (status = 200, description = "A message, with its token in `Queueside-Delivery`."),
        (status = 204, description = "No message arrived within `wait`."),
    ),
)]
pub async fn receive_message(state: State, Path(name): Path<String>, request: Request) -> ApiResult {
    receive_from_source(&state, &name, request).await
}

/// The implementation of `POST /v1/receive/{name}`, which the server also calls without the router.
pub async fn receive_from_source(state: &FrontendState, name: &str, request: Request) -> ApiResult {
    // The request is a temporary, so that its body permit is released before the wait.
    let query: ReceiveQuery =
        parse_non_transactional_query(&BufferedRequest::read(state, name, request).await?.head)?;
    let options = ReceiveOptions {
        max_messages: Some(1),
        wait_timeout: parse_optional_duration("wait", query.wait.as_deref())?,
        lease_duration: parse_optional_duration("lease", query.lease.as_deref())?,
        ack_token: query.ack.as_deref(),
        ..ReceiveOptions::default()
    };
    let Some(leased) = state.client.receive(name, options).await?.pop() else {
        return Ok(respond_no_content());
    };
    let mut response = respond_with_message(leased.received);
    response
        .headers_mut()
        .insert(DELIVERY, encode_header_value(&leased.token));
    Ok(response)
}

/// Waits for a message, and leases up to `max` available messages.
#[utoipa::path(
    post,
    path = "/v1/receive/{name}/batch",
    operation_id = "receive_batch",
    params(("name" = String, Path), ReceiveBatchQuery),
    responses(
        (status = 200, description = "The messages, each with its token.", body = Vec<JsonMessage>),
    ),
)]
pub async fn receive_batch(state: State, Path(name): Path<String>, request: Request) -> ApiResult {
    let query: ReceiveBatchQuery =
        parse_non_transactional_query(&BufferedRequest::read(&state, &name, request).await?.head)?;
    let options = ReceiveOptions {
        max_messages: parse_max(query.max.as_deref())?,
        wait_timeout: parse_optional_duration("wait", query.wait.as_deref())?,
        lease_duration: parse_optional_duration("lease", query.lease.as_deref())?,
        ..ReceiveOptions::default()
    };
    let leased_messages = state.client.receive(&name, options).await?;
    Ok(respond_with_messages(leased_messages, |leased| {
        (&leased.received, Some(&leased.token))
    }))
}

/// Returns messages without removing them from the queue.
#[utoipa::path(
    get,
    path = "/v1/browse/{name}",
    operation_id = "browse",
    params(("name" = String, Path), BrowseQuery),
    responses(
        (status = 200, description = "The messages. With `Queueside-Truncated: true` there may be more.", body = Vec<JsonMessage>),
    ),
)]
pub async fn browse_messages(state: State, Path(name): Path<String>, uri: Uri) -> ApiResult {
    let query: BrowseQuery = parse_query(&uri)?;
    let options = BrowseOptions {
        max_messages: parse_max(query.max.as_deref())?,
        selector: query.selector.as_deref(),
    };
    let result = state.client.browse(&name, options).await?;
    Ok(respond_with_browse_result(result))
}
