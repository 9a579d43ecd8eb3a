//! The routes for the JMS-style sessions of an application-owned connection.

use axum::extract::Request;
use queueside_messaging::jms::{AcknowledgeMode, Session};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::jms_paths::{BUDGET_KEY, ConnectionPath, SessionPath, format_session_href};
use super::problem::{ApiResult, TransactionOutcomeView};
use super::request::{BufferedRequest, Path, State};
use super::response::{respond_created, respond_no_content, respond_with_array, respond_with_json};
use crate::http_common::json::parse_json_object;

/// The JMS acknowledgement mode of a session that is not transacted.
#[derive(Clone, Copy, Default, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
#[schema(as = Acknowledge)]
enum AcknowledgeModeView {
    #[default]
    Auto,
    Client,
    DupsOk,
}

#[derive(Default, Deserialize, ToSchema)]
#[serde(deny_unknown_fields, default)]
struct NewSession {
    transacted: bool,
    acknowledge: AcknowledgeModeView,
}

impl NewSession {
    fn into_mode(self) -> AcknowledgeMode {
        if self.transacted {
            return AcknowledgeMode::Transacted;
        }
        match self.acknowledge {
            AcknowledgeModeView::Auto => AcknowledgeMode::Auto,
            AcknowledgeModeView::Client => AcknowledgeMode::Client,
            AcknowledgeModeView::DupsOk => AcknowledgeMode::DupsOk,
        }
    }
}

#[derive(Serialize, ToSchema)]
struct SessionView {
    id: u64,
    href: String,
    transacted: bool,
    /// Absent in a transacted session.
    #[serde(skip_serializing_if = "Option::is_none")]
    acknowledge: Option<AcknowledgeModeView>,
    alive: bool,
}

impl SessionView {
    fn new(broker: &str, connection_id: &str, session: &Session) -> Self {
        Self {
            id: session.id(),
            href: format_session_href(broker, connection_id, session.id()),
            transacted: session.mode() == AcknowledgeMode::Transacted,
            acknowledge: match session.mode() {
                AcknowledgeMode::Auto => Some(AcknowledgeModeView::Auto),
                AcknowledgeMode::Client => Some(AcknowledgeModeView::Client),
                AcknowledgeMode::DupsOk => Some(AcknowledgeModeView::DupsOk),
                AcknowledgeMode::Transacted => None,
            },
            alive: session.is_alive(),
        }
    }
}

#[derive(Serialize, ToSchema)]
#[schema(as = Committed)]
struct CommitResponse {
    outcome: TransactionOutcomeView,
}

/// Lists the connection's sessions.
#[utoipa::path(
    get,
    path = "/v1/brokers/{broker}/connections/{connection}/sessions",
    operation_id = "sessions",
    params(ConnectionPath),
    responses((status = 200, description = "The sessions, oldest first.", body = Vec<SessionView>)),
)]
pub async fn list_sessions(state: State, Path(path): Path<ConnectionPath>) -> ApiResult {
    let sessions = path.get_connection(&state)?.list_sessions();
    let views = sessions
        .iter()
        .map(|session| SessionView::new(&path.broker, &path.connection, session));
    Ok(respond_with_array(views))
}

/// Opens a session.
#[utoipa::path(
    post,
    path = "/v1/brokers/{broker}/connections/{connection}/sessions",
    operation_id = "open_session",
    params(ConnectionPath),
    request_body = Option<NewSession>,
    responses((status = 201, description = "The session is open.", body = SessionView)),
)]
pub async fn open_session(state: State, Path(path): Path<ConnectionPath>, request: Request) -> ApiResult {
    let settings: NewSession =
        parse_json_object(&BufferedRequest::read(&state, BUDGET_KEY, request).await?.body)?;
    let session = path
        .get_connection(&state)?
        .open_session(settings.into_mode())
        .await?;
    let view = SessionView::new(&path.broker, &path.connection, &session);
    Ok(respond_created(&view.href, &view))
}

/// Returns one session.
#[utoipa::path(
    get,
    path = "/v1/brokers/{broker}/connections/{connection}/sessions/{session}",
    operation_id = "session",
    params(SessionPath),
    responses((status = 200, description = "The session.", body = SessionView)),
)]
pub async fn get_session(state: State, Path(path): Path<SessionPath>) -> ApiResult {
    let session = path.get_session(&state)?;
    let view = SessionView::new(&path.broker, &path.connection, &session);
    Ok(respond_with_json(&view))
}

/// Closes a session and its resources, and rolls back its transaction.
///
/// It does not wait for requests in progress.
#[utoipa::path(
    delete,
    path = "/v1/brokers/{broker}/connections/{connection}/sessions/{session}",
    operation_id = "close_session",
    params(SessionPath),
    responses((status = 204, description = "The session is closed.")),
)]
pub async fn close_session(state: State, Path(path): Path<SessionPath>) -> ApiResult {
    path.get_connection(&state)?.close_session(path.session)?;
    Ok(respond_no_content())
}

/// Commits the session's sends and receives. On an error, `outcome` is `rolledBack` or `unknown`.
#[utoipa::path(
    post,
    path = "/v1/brokers/{broker}/connections/{connection}/sessions/{session}/commit",
    operation_id = "commit",
    params(SessionPath),
    responses((status = 200, description = "The transaction is committed.", body = CommitResponse)),
)]
pub async fn commit_session(state: State, Path(path): Path<SessionPath>) -> ApiResult {
    path.get_session(&state)?.commit().await?;
    Ok(respond_with_json(&CommitResponse {
        outcome: TransactionOutcomeView::Committed,
    }))
}

/// Discards the transaction's sends, and requeues its received messages for redelivery.
#[utoipa::path(
    post,
    path = "/v1/brokers/{broker}/connections/{connection}/sessions/{session}/rollback",
    operation_id = "rollback",
    params(SessionPath),
    responses((status = 204, description = "The transaction is rolled back.")),
)]
pub async fn roll_back_session(state: State, Path(path): Path<SessionPath>) -> ApiResult {
    path.get_session(&state)?.rollback().await?;
    Ok(respond_no_content())
}

/// Acks every message that the session has received.
#[utoipa::path(
    post,
    path = "/v1/brokers/{broker}/connections/{connection}/sessions/{session}/acknowledge",
    operation_id = "acknowledge",
    params(SessionPath),
    responses((status = 204, description = "The messages are acked.")),
)]
pub async fn acknowledge_session(state: State, Path(path): Path<SessionPath>) -> ApiResult {
    path.get_session(&state)?.acknowledge().await?;
    Ok(respond_no_content())
}

/// Requeues the session's unacknowledged messages for redelivery.
#[utoipa::path(
    post,
    path = "/v1/brokers/{broker}/connections/{connection}/sessions/{session}/recover",
    operation_id = "recover",
    params(SessionPath),
    responses((status = 204, description = "The messages are requeued.")),
)]
pub async fn recover_session(state: State, Path(path): Path<SessionPath>) -> ApiResult {
    path.get_session(&state)?.recover().await?;
    Ok(respond_no_content())
}
