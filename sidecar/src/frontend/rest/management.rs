//! The routes that inspect and control pools, listeners and draining.

use std::collections::BTreeMap;
use std::time::Duration;

use axum::extract::Request;
use queueside_messaging::{BrokerStatus, Error, ListenerStatus, PauseStatus, PoolUpdate, ResponderResponse};
use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;
use utoipa::ToSchema;

use super::problem::ApiResult;
use super::request::{BufferedRequest, Path, State};
use super::response::{respond_no_content, respond_with_array, respond_with_json};
use crate::http_common::duration::parse_optional_duration;
use crate::http_common::json::parse_json_object;

/// The settings and usage of one broker's pools.
#[derive(Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
struct PoolStatus {
    connected: bool,
    connections: usize,
    sessions: SessionStatus,
    reply_queues: ReplyQueueStatus,
    idle_timeout: String,
    acquire_timeout: String,
    publish_window: u32,
}

#[derive(Serialize, ToSchema)]
struct SessionStatus {
    size: u32,
    max: u32,
    #[serde(flatten)]
    usage: SessionUsage,
}

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
struct ReplyQueueStatus {
    size: u32,
    max: u32,
    requests_per_queue: u32,
    #[serde(flatten)]
    usage: ReplyQueueUsage,
}

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
#[schema(as = SessionUse)]
struct SessionUsage {
    send_only: usize,
    reply_capable: usize,
    busy: usize,
    waiting: usize,
}

#[derive(Serialize, ToSchema)]
#[schema(as = ReplyQueueUse)]
struct ReplyQueueUsage {
    idle: usize,
    busy: usize,
    waiting: usize,
}

#[derive(Serialize, ToSchema)]
#[schema(as = ListenerStatus)]
struct ListenerView {
    name: String,
    url: String,
    /// `running`, `paused` (`pause` says why) or `stopped`.
    state: &'static str,
    attached: bool,
    concurrency: usize,
    active: usize,
    /// The error that prevents the listener from attaching.
    #[serde(skip_serializing_if = "Option::is_none")]
    error: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pause: Option<PauseView>,
}

/// Why a listener is paused.
#[skip_serializing_none]
#[derive(Serialize, ToSchema)]
#[schema(as = ListenerPause)]
struct PauseView {
    /// `unreachable`, `not_ready` or `dead_letters`.
    reason: &'static str,
    /// The description of the last failed call.
    error: String,
    /// The status code of the handler's last response.
    status: Option<u16>,
    /// The first 4 KiB of that response's body.
    body: Option<String>,
    /// When the pause began, in RFC 3339 format.
    since: String,
    /// The end of the route grace or of a `Retry-After`, in RFC 3339 format.
    until: Option<String>,
}

impl From<PauseStatus> for PauseView {
    fn from(pause: PauseStatus) -> Self {
        let format_time = |time| humantime::format_rfc3339_millis(time).to_string();
        let failure = pause.last_failure;
        Self {
            reason: pause.reason.as_str(),
            status: failure.status(),
            body: failure.response.as_ref().map(ResponderResponse::format_body),
            error: failure.cause,
            since: format_time(pause.since),
            until: pause.until.map(format_time),
        }
    }
}

impl From<ListenerStatus> for ListenerView {
    fn from(status: ListenerStatus) -> Self {
        Self {
            name: status.name,
            url: status.url,
            state: status.state.as_str(),
            attached: status.attached,
            concurrency: status.concurrency,
            active: status.active,
            error: status.error,
            pause: status.pause.map(Into::into),
        }
    }
}

/// New pool settings. An absent field keeps its value.
#[derive(Default, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct PoolChange {
    #[serde(default)]
    sessions: SessionChange,
    #[serde(default)]
    reply_queues: ReplyQueueChange,
    idle_timeout: Option<String>,
    acquire_timeout: Option<String>,
}

#[derive(Default, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct SessionChange {
    size: Option<u32>,
    max: Option<u32>,
}

#[derive(Default, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct ReplyQueueChange {
    size: Option<u32>,
    max: Option<u32>,
    requests_per_queue: Option<u32>,
}

impl PoolStatus {
    fn from_broker(broker: &BrokerStatus) -> Self {
        let pool = broker.pool_config;
        let format_timeout =
            |timeout_ms| humantime::format_duration(Duration::from_millis(timeout_ms)).to_string();
        Self {
            connected: broker.is_connected,
            connections: broker.connection_count,
            sessions: SessionStatus {
                size: pool.sessions_size,
                max: pool.sessions_max,
                usage: SessionUsage {
                    send_only: broker.sessions.send_only_count,
                    reply_capable: broker.sessions.reply_capable_count,
                    busy: broker.sessions.busy_count,
                    waiting: broker.sessions.waiting_count,
                },
            },
            reply_queues: ReplyQueueStatus {
                size: pool.reply_queues_size,
                max: pool.reply_queues_max,
                requests_per_queue: pool.requests_per_queue,
                usage: ReplyQueueUsage {
                    idle: broker.reply_queues.idle_count,
                    busy: broker.reply_queues.busy_count,
                    waiting: broker.reply_queues.waiting_count,
                },
            },
            idle_timeout: format_timeout(pool.idle_timeout_ms),
            acquire_timeout: format_timeout(pool.acquire_timeout_ms),
            publish_window: pool.publish_window,
        }
    }
}

impl PoolChange {
    fn into_update(self) -> Result<PoolUpdate, Error> {
        Ok(PoolUpdate {
            sessions_size: self.sessions.size,
            sessions_max: self.sessions.max,
            reply_queues_size: self.reply_queues.size,
            reply_queues_max: self.reply_queues.max,
            requests_per_queue: self.reply_queues.requests_per_queue,
            idle_timeout: parse_optional_duration("idleTimeout", self.idle_timeout.as_deref())?,
            acquire_timeout: parse_optional_duration("acquireTimeout", self.acquire_timeout.as_deref())?,
        })
    }
}

/// Returns the configured sizes and the usage of each broker's pools.
#[utoipa::path(
    get,
    path = "/v1/pools",
    operation_id = "pools",
    responses(
        (status = 200, description = "The pools, by broker name.", body = BTreeMap<String, PoolStatus>),
    ),
)]
pub async fn list_pools(state: State) -> ApiResult {
    let status = state.client.get_status();
    let pools: BTreeMap<_, _> = status
        .brokers
        .iter()
        .map(|(name, broker)| (name, PoolStatus::from_broker(broker)))
        .collect();
    Ok(respond_with_json(&pools))
}

/// Resizes a broker's pools until the next config change.
#[utoipa::path(
    patch,
    path = "/v1/pools/{broker}",
    operation_id = "resize_pool",
    params(("broker" = String, Path)),
    request_body = PoolChange,
    responses((status = 200, description = "The pools after the change.", body = PoolStatus)),
)]
pub async fn resize_pool(state: State, Path(name): Path<String>, request: Request) -> ApiResult {
    let request = BufferedRequest::read(&state, "/pools", request).await?;
    let change: PoolChange = parse_json_object(&request.body)?;
    let broker = state.client.resize_pool(&name, change.into_update()?)?;
    Ok(respond_with_json(&PoolStatus::from_broker(&broker)))
}

/// Lists the push listeners.
#[utoipa::path(
    get,
    path = "/v1/listeners",
    operation_id = "listeners",
    responses(
        (status = 200, description = "The listeners, sorted by name.", body = Vec<ListenerView>),
    ),
)]
pub async fn list_listeners(state: State) -> ApiResult {
    let listeners = state.client.get_status().listeners;
    Ok(respond_with_array(listeners.into_iter().map(ListenerView::from)))
}

/// Stops a listener. Handler requests in progress complete, and its other messages are released.
#[utoipa::path(
    post,
    path = "/v1/listeners/{name}/stop",
    operation_id = "stop_listener",
    params(("name" = String, Path)),
    responses((status = 204, description = "The listener is stopped.")),
)]
pub async fn stop_listener(state: State, Path(name): Path<String>) -> ApiResult {
    state.client.set_listener_enabled(&name, false)?;
    Ok(respond_no_content())
}

/// Starts a stopped listener, or ends its pause.
#[utoipa::path(
    post,
    path = "/v1/listeners/{name}/start",
    operation_id = "start_listener",
    params(("name" = String, Path)),
    responses((status = 204, description = "The listener is started.")),
)]
pub async fn start_listener(state: State, Path(name): Path<String>) -> ApiResult {
    state.client.set_listener_enabled(&name, true)?;
    Ok(respond_no_content())
}

/// Stops consuming messages permanently. Sends, requests, acks and replies still work.
#[utoipa::path(
    post,
    path = "/v1/drain",
    operation_id = "drain",
    responses((status = 204, description = "The sidecar is draining.")),
)]
pub async fn start_drain(state: State) -> ApiResult {
    state.client.start_drain();
    Ok(respond_no_content())
}
