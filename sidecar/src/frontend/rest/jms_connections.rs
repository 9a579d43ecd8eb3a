//! The routes for brokers, and for the JMS-style connections that the application owns.

use axum::extract::Request;
use queueside_config::{Credentials, SecretString};
use queueside_messaging::jms::{ConnectOptions, Connection, ErrorRecord};
use queueside_messaging::{BrokerStatus, Error};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::jms_paths::{BUDGET_KEY, BrokerPath, ConnectionPath, format_broker_href, format_connection_href};
use super::problem::ApiResult;
use super::request::{BufferedRequest, Path, State};
use super::response::{respond_created, respond_no_content, respond_with_array, respond_with_json};
use crate::http_common::json::parse_json_object;

#[derive(Serialize, ToSchema)]
struct BrokerView {
    name: String,
    #[serde(rename = "type")]
    type_name: String,
    href: String,
}

impl BrokerView {
    fn new(name: &str, broker: &BrokerStatus) -> Self {
        Self {
            name: name.to_owned(),
            type_name: broker.type_name.clone(),
            href: format_broker_href(name),
        }
    }
}

#[derive(Deserialize, ToSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct NewConnection {
    username: Option<String>,
    // Deserialized as any JSON value, because a type error from serde would quote the password.
    #[schema(value_type = Option<String>)]
    password: Option<serde_json::Value>,
    client_id: Option<String>,
}

impl NewConnection {
    fn into_options(self) -> Result<ConnectOptions, Error> {
        let credentials = match (self.username, self.password) {
            (Some(username), Some(serde_json::Value::String(password))) => Some(Credentials {
                username,
                password: SecretString(password),
            }),
            (None, None) => None,
            _ => {
                return Err(Error::bad_request(
                    "username and password must both be strings, or both be absent",
                ));
            }
        };
        Ok(ConnectOptions {
            credentials,
            client_id: self.client_id,
        })
    }
}

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
struct ConnectionView {
    id: String,
    href: String,
    /// Null if the connection uses the Endpoint's credentials.
    username: Option<String>,
    client_id: Option<String>,
    started: bool,
    connected: bool,
}

impl ConnectionView {
    fn new(connection: &Connection) -> Self {
        Self {
            id: connection.id().to_owned(),
            href: format_connection_href(connection.broker_name(), connection.id()),
            username: connection.username().map(str::to_owned),
            client_id: connection.client_id().map(str::to_owned),
            started: connection.is_started(),
            connected: connection.is_connected(),
        }
    }
}

#[derive(Serialize, ToSchema)]
#[schema(as = ErrorRecord)]
struct ErrorRecordView {
    /// In RFC 3339 format.
    time: String,
    error: String,
}

impl From<ErrorRecord> for ErrorRecordView {
    fn from(record: ErrorRecord) -> Self {
        Self {
            time: humantime::format_rfc3339_millis(record.time).to_string(),
            error: record.detail,
        }
    }
}

#[derive(Serialize, ToSchema)]
struct Metadata {
    product: Option<String>,
    version: Option<String>,
    protocol: &'static str,
    capabilities: Vec<String>,
}

/// Lists the brokers that the Endpoint uses.
#[utoipa::path(
    get,
    path = "/v1/brokers",
    operation_id = "brokers",
    responses((status = 200, description = "The brokers, sorted by name.", body = Vec<BrokerView>)),
)]
pub async fn list_brokers(state: State) -> ApiResult {
    let status = state.client.get_status();
    let views = status
        .brokers
        .iter()
        .map(|(name, broker)| BrokerView::new(name, broker));
    Ok(respond_with_array(views))
}

/// Returns one broker.
#[utoipa::path(
    get,
    path = "/v1/brokers/{broker}",
    operation_id = "broker",
    params(BrokerPath),
    responses((status = 200, description = "The broker.", body = BrokerView)),
)]
pub async fn get_broker(state: State, Path(path): Path<BrokerPath>) -> ApiResult {
    let status = state.client.get_broker_status(&path.broker)?;
    Ok(respond_with_json(&BrokerView::new(&path.broker, &status)))
}

/// Lists the application's connections to a broker.
#[utoipa::path(
    get,
    path = "/v1/brokers/{broker}/connections",
    operation_id = "connections",
    params(BrokerPath),
    responses(
        (status = 200, description = "The connections, oldest first.", body = Vec<ConnectionView>),
    ),
)]
pub async fn list_connections(state: State, Path(path): Path<BrokerPath>) -> ApiResult {
    let connections = state.client.jms_connections().list_connections(&path.broker)?;
    let views = connections
        .iter()
        .map(|connection| ConnectionView::new(connection));
    Ok(respond_with_array(views))
}

/// Opens a connection, by default with the Endpoint's credentials.
#[utoipa::path(
    post,
    path = "/v1/brokers/{broker}/connections",
    operation_id = "connect",
    params(BrokerPath),
    request_body = Option<NewConnection>,
    responses(
        (status = 201, description = "The connection is open and started.", body = ConnectionView),
    ),
)]
pub async fn open_connection(state: State, Path(path): Path<BrokerPath>, request: Request) -> ApiResult {
    let settings: NewConnection =
        parse_json_object(&BufferedRequest::read(&state, BUDGET_KEY, request).await?.body)?;
    let options = settings.into_options()?;
    let connection = state
        .client
        .jms_connections()
        .open_connection(&path.broker, options)
        .await?;
    let view = ConnectionView::new(&connection);
    Ok(respond_created(&view.href, &view))
}

/// Returns one connection.
#[utoipa::path(
    get,
    path = "/v1/brokers/{broker}/connections/{connection}",
    operation_id = "connection",
    params(ConnectionPath),
    responses((status = 200, description = "The connection.", body = ConnectionView)),
)]
pub async fn get_connection(state: State, Path(path): Path<ConnectionPath>) -> ApiResult {
    let connection = path.get_connection(&state)?;
    Ok(respond_with_json(&ConnectionView::new(&connection)))
}

/// Closes a connection and its sessions, and rolls back their transactions.
#[utoipa::path(
    delete,
    path = "/v1/brokers/{broker}/connections/{connection}",
    operation_id = "disconnect",
    params(ConnectionPath),
    responses((status = 204, description = "The connection is closed.")),
)]
pub async fn close_connection(state: State, Path(path): Path<ConnectionPath>) -> ApiResult {
    state
        .client
        .jms_connections()
        .close_connection(&path.broker, &path.connection)?;
    Ok(respond_no_content())
}

/// Resumes delivery to the connection's consumers.
#[utoipa::path(
    post,
    path = "/v1/brokers/{broker}/connections/{connection}/start",
    operation_id = "start",
    params(ConnectionPath),
    responses((status = 204, description = "The connection is started.")),
)]
pub async fn start_connection(state: State, Path(path): Path<ConnectionPath>) -> ApiResult {
    path.get_connection(&state)?.set_started(true);
    Ok(respond_no_content())
}

/// Pauses delivery to the connection's consumers. Sends still work.
#[utoipa::path(
    post,
    path = "/v1/brokers/{broker}/connections/{connection}/stop",
    operation_id = "stop",
    params(ConnectionPath),
    responses((status = 204, description = "The connection is stopped.")),
)]
pub async fn stop_connection(state: State, Path(path): Path<ConnectionPath>) -> ApiResult {
    path.get_connection(&state)?.set_started(false);
    Ok(respond_no_content())
}

/// Returns the broker's product name, version and capabilities.
#[utoipa::path(
    get,
    path = "/v1/brokers/{broker}/connections/{connection}/metadata",
    operation_id = "metadata",
    params(ConnectionPath),
    responses((status = 200, description = "The connection's metadata.", body = Metadata)),
)]
pub async fn get_metadata(state: State, Path(path): Path<ConnectionPath>) -> ApiResult {
    let metadata = path.get_connection(&state)?.get_metadata();
    let capabilities = metadata.features.iter().map(|feature| format!("{feature:?}"));
    Ok(respond_with_json(&Metadata {
        product: metadata.product,
        version: metadata.version,
        protocol: "AMQP 1.0",
        capabilities: capabilities.collect(),
    }))
}

/// Lists the connection's most recent errors.
#[utoipa::path(
    get,
    path = "/v1/brokers/{broker}/connections/{connection}/errors",
    operation_id = "errors",
    params(ConnectionPath),
    responses(
        (status = 200, description = "The errors, oldest first.", body = Vec<ErrorRecordView>),
    ),
)]
pub async fn list_errors(state: State, Path(path): Path<ConnectionPath>) -> ApiResult {
    let errors = path.get_connection(&state)?.list_errors();
    Ok(respond_with_array(errors.into_iter().map(ErrorRecordView::from)))
}
