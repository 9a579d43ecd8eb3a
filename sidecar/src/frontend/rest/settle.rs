//! `/v1/deliveries`: the routes that settle a leased message or extend its lease.

use axum::extract::Request;
use http::request::Parts;
use queueside_messaging::{Error, ReplyOutcome};

use super::json_array::respond_with_results;
use super::problem::ApiResult;
use super::query::{EmptyQuery, ExtendQuery, NackQuery, RejectQuery, parse_non_transactional_query};
use super::request::{BufferedRequest, Path, State};
use super::response::{
    BATCH_RESULT_BYTES, BatchItemResult, SendResponse, respond_no_content, respond_unrouted,
};
use crate::http_common::duration::parse_optional_duration;
use crate::http_common::json_items::{JsonItems, count_max_items};
use crate::http_common::json_message::Text;

/// Acks a message, which removes it from its queue.
#[utoipa::path(
    post,
    path = "/v1/deliveries/{token}/ack",
    operation_id = "ack",
    params(("token" = String, Path)),
    responses((status = 204, description = "The message is acked.")),
)]
pub async fn ack_delivery(state: State, Path(token): Path<String>, head: Parts) -> ApiResult {
    parse_non_transactional_query::<EmptyQuery>(&head)?;
    state.client.ack(&token)?;
    Ok(respond_no_content())
}

/// Acks the messages with the given tokens.
#[utoipa::path(
    post,
    path = "/v1/deliveries/ack",
    operation_id = "ack_batch",
    request_body = Vec<String>,
    responses(
        (status = 200, description = "One result for each token.", body = Vec<BatchItemResult>),
    ),
)]
pub async fn ack_batch(state: State, request: Request) -> ApiResult {
    let mut request = BufferedRequest::read(&state, "/acks", request).await?;
    parse_non_transactional_query::<EmptyQuery>(&request.head)?;
    let result_bytes = count_max_items(&request.body, b',') * BATCH_RESULT_BYTES;
    request
        .reserve_more(result_bytes, state.client.get_max_acquire_timeout())
        .await?;
    let mut tokens = Vec::new();
    for token in JsonItems::<Text>::new(&request.body)? {
        tokens.push(token.map_err(|error| error.with_item_index(tokens.len()))?);
    }
    let results: Vec<_> = tokens.iter().map(|Text(token)| state.client.ack(token)).collect();
    Ok(respond_with_results(
        results.into_iter().map(BatchItemResult::from_ack),
        request.permit,
    ))
}

/// Requeues a message for redelivery, or dead-letters it after `maxDeliveries` attempts.
#[utoipa::path(
    post,
    path = "/v1/deliveries/{token}/nack",
    operation_id = "nack",
    params(("token" = String, Path), NackQuery),
    responses((status = 204, description = "The message is nacked.")),
)]
pub async fn nack_delivery(state: State, Path(token): Path<String>, head: Parts) -> ApiResult {
    let query: NackQuery = parse_non_transactional_query(&head)?;
    let delay = parse_optional_duration("delay", query.delay.as_deref())?;
    state.client.nack(&token, delay).await?;
    Ok(respond_no_content())
}

/// Dead-letters a message.
#[utoipa::path(
    post,
    path = "/v1/deliveries/{token}/reject",
    operation_id = "reject",
    params(("token" = String, Path), RejectQuery),
    responses((status = 204, description = "The message is rejected.")),
)]
pub async fn reject_delivery(state: State, Path(token): Path<String>, head: Parts) -> ApiResult {
    let query: RejectQuery = parse_non_transactional_query(&head)?;
    state.client.reject(&token, query.reason.as_deref()).await?;
    Ok(respond_no_content())
}

/// Sets a message's lease to expire `lease` from now.
#[utoipa::path(
    post,
    path = "/v1/deliveries/{token}/extend",
    operation_id = "extend",
    params(("token" = String, Path), ExtendQuery),
    responses((status = 204, description = "The lease is extended.")),
)]
pub async fn extend_lease(state: State, Path(token): Path<String>, head: Parts) -> ApiResult {
    let query: ExtendQuery = parse_non_transactional_query(&head)?;
    let duration = parse_optional_duration("lease", query.lease.as_deref())?;
    state.client.extend_lease(&token, duration)?;
    Ok(respond_no_content())
}

/// Sends the body to a message's reply-to address, then acks the message.
#[utoipa::path(
    post,
    path = "/v1/deliveries/{token}/reply",
    operation_id = "reply",
    params(("token" = String, Path)),
    request_body(content_type = "application/octet-stream"),
    responses(
        (status = 204, description = "The reply is sent and the message is acked."),
        (status = 200, description = "Acked; the reply queue no longer exists.", body = SendResponse),
    ),
)]
pub async fn send_reply(state: State, Path(token): Path<String>, request: Request) -> ApiResult {
    let send = async {
        let mut request = BufferedRequest::read(&state, "/replies", request).await?;
        parse_non_transactional_query::<EmptyQuery>(&request.head)?;
        state.client.send_reply(&token, request.take_message()?).await
    };
    match send.await.map_err(Error::with_default_send_status)? {
        ReplyOutcome::Sent => Ok(respond_no_content()),
        ReplyOutcome::QueueNotFound => Ok(respond_unrouted()),
    }
}
