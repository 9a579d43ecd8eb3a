//! The routes for the producers, consumers, subscribers and browsers of a JMS-style session.

use axum::extract::Request;
use http::Uri;
use queueside_messaging::Error;
use queueside_messaging::jms::{ResourceKind, ResourceSettings};
use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;
use utoipa::{IntoParams, ToSchema};

use super::jms_paths::{BUDGET_KEY, SessionPath, format_session_href};
use super::problem::ApiResult;
use super::query::{MaxQuery, TimeoutQuery, WaitQuery, parse_max, parse_query};
use super::request::{BufferedRequest, Path, State};
use super::response::{
    SendResponse, respond_created, respond_no_content, respond_with_array, respond_with_browse_result,
    respond_with_json, respond_with_message, respond_with_receipt,
};
use crate::frontend::FrontendState;
use crate::http_common::duration::{format_milliseconds, parse_optional_duration};
use crate::http_common::json::parse_json_object;
use crate::http_common::json_message::JsonMessage;

#[derive(Clone, Copy, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
#[schema(as = Kind)]
enum ResourceCollection {
    Producers,
    Consumers,
    Subscribers,
    Browsers,
}

impl ResourceCollection {
    fn as_path_segment(self) -> &'static str {
        match self {
            Self::Producers => "producers",
            Self::Consumers => "consumers",
            Self::Subscribers => "subscribers",
            Self::Browsers => "browsers",
        }
    }
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Path)]
pub struct KindPath {
    #[param(inline)]
    kind: ResourceCollection,
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Path)]
pub struct ResourcePath {
    /// The id of the producer, consumer, subscriber or browser.
    child: u64,
}

/// The settings of a session's resource. A field that does not apply to the resource's kind is an error.
#[skip_serializing_none]
#[derive(Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
#[schema(as = Settings)]
struct ResourceSettingsView {
    /// A destination name from the Endpoint.
    destination: String,
    /// For a producer: the default priority.
    priority: Option<u8>,
    /// For a producer: the default time to live.
    ttl: Option<String>,
    /// For a producer: whether its messages are durable.
    persistent: Option<bool>,
    /// For a consumer or browser: a JMS message selector.
    selector: Option<String>,
    /// For a consumer or subscriber of a topic: whether to skip the messages that this Endpoint sent.
    no_local: Option<bool>,
}

/// A producer, consumer, subscriber or browser. It also has the fields of its `Settings`.
#[derive(Serialize, ToSchema)]
#[schema(as = ChildView)]
struct ResourceView {
    id: u64,
    href: String,
    #[serde(flatten)]
    #[schema(ignore)]
    settings: ResourceSettingsView,
}

impl ResourceView {
    fn new(path: &SessionPath, collection: ResourceCollection, id: u64, settings: ResourceSettings) -> Self {
        let session_href = format_session_href(&path.broker, &path.connection, path.session);
        Self {
            id,
            href: format!("{session_href}/{}/{id}", collection.as_path_segment()),
            settings: settings.into(),
        }
    }
}

impl From<ResourceCollection> for ResourceKind {
    fn from(collection: ResourceCollection) -> Self {
        match collection {
            ResourceCollection::Producers => Self::Producer,
            ResourceCollection::Consumers => Self::Consumer,
            ResourceCollection::Subscribers => Self::Subscriber,
            ResourceCollection::Browsers => Self::Browser,
        }
    }
}

impl From<ResourceSettings> for ResourceSettingsView {
    fn from(settings: ResourceSettings) -> Self {
        Self {
            destination: settings.destination,
            priority: settings.priority,
            ttl: settings.ttl.map(format_milliseconds),
            persistent: settings.persistent,
            selector: settings.selector,
            no_local: settings.no_local,
        }
    }
}

impl TryFrom<ResourceSettingsView> for ResourceSettings {
    type Error = Error;

    fn try_from(settings: ResourceSettingsView) -> Result<Self, Error> {
        Ok(Self {
            destination: settings.destination,
            priority: settings.priority,
            ttl: parse_optional_duration("ttl", settings.ttl.as_deref())?,
            persistent: settings.persistent,
            selector: settings.selector,
            no_local: settings.no_local,
        })
    }
}

/// Lists the session's resources of one kind.
#[utoipa::path(
    get,
    path = "/v1/brokers/{broker}/connections/{connection}/sessions/{session}/{kind}",
    operation_id = "list",
    params(SessionPath, KindPath),
    responses(
        (status = 200, description = "The resources, oldest first.", body = Vec<ResourceView>),
    ),
)]
pub async fn list_resources(
    state: State,
    Path(path): Path<SessionPath>,
    Path(KindPath { kind }): Path<KindPath>,
) -> ApiResult {
    let resources = path.get_session(&state)?.list_resources(kind.into());
    let views = resources
        .into_iter()
        .map(|(id, settings)| ResourceView::new(&path, kind, id, settings));
    Ok(respond_with_array(views))
}

/// Creates a producer, consumer, subscriber or browser.
#[utoipa::path(
    post,
    path = "/v1/brokers/{broker}/connections/{connection}/sessions/{session}/{kind}",
    operation_id = "create",
    params(SessionPath, KindPath),
    request_body = ResourceSettingsView,
    responses((status = 201, description = "The resource is created.", body = ResourceView)),
)]
pub async fn create_resource(
    state: State,
    Path(path): Path<SessionPath>,
    Path(KindPath { kind }): Path<KindPath>,
    request: Request,
) -> ApiResult {
    let request = BufferedRequest::read(&state, BUDGET_KEY, request).await?;
    let session = path.get_session(&state)?;
    let settings: ResourceSettingsView = parse_json_object(&request.body)?;
    let id = session.create_resource(kind.into(), settings.try_into()?).await?;
    let view = ResourceView::new(&path, kind, id, session.get_resource(kind.into(), id)?);
    Ok(respond_created(&view.href, &view))
}

/// Returns one resource of a session.
#[utoipa::path(
    get,
    path = "/v1/brokers/{broker}/connections/{connection}/sessions/{session}/{kind}/{child}",
    operation_id = "describe",
    params(SessionPath, KindPath, ResourcePath),
    responses((status = 200, description = "The resource.", body = ResourceView)),
)]
pub async fn get_resource(
    state: State,
    Path(path): Path<SessionPath>,
    Path(KindPath { kind }): Path<KindPath>,
    Path(ResourcePath { child: id }): Path<ResourcePath>,
) -> ApiResult {
    let settings = path.get_session(&state)?.get_resource(kind.into(), id)?;
    Ok(respond_with_json(&ResourceView::new(&path, kind, id, settings)))
}

/// Closes one resource of a session. With automatic acks, a consumer's last message is acked.
#[utoipa::path(
    delete,
    path = "/v1/brokers/{broker}/connections/{connection}/sessions/{session}/{kind}/{child}",
    operation_id = "remove",
    params(SessionPath, KindPath, ResourcePath),
    responses((status = 204, description = "The resource is closed.")),
)]
pub async fn remove_resource(
    state: State,
    Path(path): Path<SessionPath>,
    Path(KindPath { kind }): Path<KindPath>,
    Path(ResourcePath { child: id }): Path<ResourcePath>,
) -> ApiResult {
    path.get_session(&state)?.remove_resource(kind.into(), id)?;
    Ok(respond_no_content())
}

/// Sends the body as one message. In a transacted session, the send joins the transaction.
#[utoipa::path(
    post,
    path = "/v1/brokers/{broker}/connections/{connection}/sessions/{session}/producers/{child}/send",
    operation_id = "produce",
    params(SessionPath, ResourcePath, TimeoutQuery),
    request_body(content_type = "application/octet-stream"),
    responses(
        (status = 200, description = "The broker accepted the message.", body = SendResponse),
    ),
)]
pub async fn send_with_producer(
    state: State,
    Path(path): Path<SessionPath>,
    Path(ResourcePath { child: id }): Path<ResourcePath>,
    request: Request,
) -> ApiResult {
    let send = async {
        let mut request = BufferedRequest::read(&state, BUDGET_KEY, request).await?;
        let options = request.parse_send_options()?;
        let session = path.get_session(&state)?;
        session.send(id, request.take_message()?, options).await
    };
    let receipt = send.await.map_err(Error::with_default_send_status)?;
    Ok(respond_with_receipt(receipt))
}

/// Waits for a consumer's next message.
#[utoipa::path(
    post,
    path = "/v1/brokers/{broker}/connections/{connection}/sessions/{session}/consumers/{child}/receive",
    operation_id = "consume",
    params(SessionPath, ResourcePath, WaitQuery),
    responses(
        (status = 200, description = "A message."),
        (status = 204, description = "No message arrived within `wait`."),
    ),
)]
pub async fn receive_from_consumer(
    state: State,
    Path(path): Path<SessionPath>,
    Path(ResourcePath { child: id }): Path<ResourcePath>,
    request: Request,
) -> ApiResult {
    receive_from_resource(&state, &path, ResourceKind::Consumer, id, request).await
}

/// Waits for a subscriber's next message.
#[utoipa::path(
    post,
    path = "/v1/brokers/{broker}/connections/{connection}/sessions/{session}/subscribers/{child}/receive",
    operation_id = "consume_subscription",
    params(SessionPath, ResourcePath, WaitQuery),
    responses(
        (status = 200, description = "A message."),
        (status = 204, description = "No message arrived within `wait`."),
    ),
)]
pub async fn receive_from_subscriber(
    state: State,
    Path(path): Path<SessionPath>,
    Path(ResourcePath { child: id }): Path<ResourcePath>,
    request: Request,
) -> ApiResult {
    receive_from_resource(&state, &path, ResourceKind::Subscriber, id, request).await
}

async fn receive_from_resource(
    state: &FrontendState,
    path: &SessionPath,
    kind: ResourceKind,
    id: u64,
    request: Request,
) -> ApiResult {
    let session = path.get_session(state)?;
    let query: WaitQuery = parse_query(&BufferedRequest::read(state, BUDGET_KEY, request).await?.head.uri)?;
    let wait_timeout = parse_optional_duration("wait", query.wait.as_deref())?;
    match session.receive(kind, id, wait_timeout).await? {
        Some(received) => Ok(respond_with_message(received)),
        None => Ok(respond_no_content()),
    }
}

/// Returns a browser's messages without removing them from the queue.
#[utoipa::path(
    get,
    path = "/v1/brokers/{broker}/connections/{connection}/sessions/{session}/browsers/{child}/messages",
    operation_id = "messages",
    params(SessionPath, ResourcePath, MaxQuery),
    responses(
        (status = 200, description = "The messages. With `Queueside-Truncated: true` there may be more.", body = Vec<JsonMessage>),
    ),
)]
pub async fn list_browser_messages(
    state: State,
    Path(path): Path<SessionPath>,
    Path(ResourcePath { child: id }): Path<ResourcePath>,
    uri: Uri,
) -> ApiResult {
    let query: MaxQuery = parse_query(&uri)?;
    let session = path.get_session(&state)?;
    let result = session.browse(id, parse_max(query.max.as_deref())?).await?;
    Ok(respond_with_browse_result(result))
}
