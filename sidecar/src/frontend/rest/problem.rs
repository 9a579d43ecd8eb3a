//! Errors as RFC 9457 problem responses.

use axum::Json;
use axum::response::{IntoResponse, Response};
use http::HeaderValue;
use http::header::{CONTENT_TYPE, RETRY_AFTER};
use queueside_messaging::{Error, ErrorKind, ResponderResponse, SendStatus, TransactionOutcome};
use serde::Serialize;
use serde_with::skip_serializing_none;
use utoipa::ToSchema;

use crate::http_common::status::to_status_code;

pub const PROBLEM_JSON: &str = "application/problem+json";

pub type ApiResult = Result<Response, ApiError>;

/// An error that responds as an RFC 9457 problem.
pub struct ApiError(pub Error);

impl From<Error> for ApiError {
    fn from(error: Error) -> Self {
        Self(error)
    }
}

/// Whether the broker stored the message of a failed request.
#[derive(Serialize, ToSchema)]
#[serde(rename_all = "lowercase")]
#[schema(as = Sent)]
enum SendStatusView {
    No,
    Unknown,
    Yes,
}

impl From<SendStatus> for SendStatusView {
    fn from(status: SendStatus) -> Self {
        match status {
            SendStatus::No => Self::No,
            SendStatus::Unknown => Self::Unknown,
            SendStatus::Yes => Self::Yes,
        }
    }
}

/// How a transaction ended.
#[derive(Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
#[schema(as = TransactionOutcome)]
pub enum TransactionOutcomeView {
    Committed,
    RolledBack,
    Unknown,
}

impl From<TransactionOutcome> for TransactionOutcomeView {
    fn from(outcome: TransactionOutcome) -> Self {
        match outcome {
            TransactionOutcome::Committed => Self::Committed,
            TransactionOutcome::RolledBack => Self::RolledBack,
            TransactionOutcome::Unknown => Self::Unknown,
        }
    }
}

/// An error, as RFC 9457 problem details.
#[skip_serializing_none]
#[derive(Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
#[schema(as = Problem)]
pub struct ProblemBody {
    #[serde(rename = "type")]
    type_uri: String,
    title: String,
    status: u16,
    /// The stable error code. Programs should match on this field.
    code: &'static str,
    detail: String,
    sent: Option<SendStatusView>,
    outcome: Option<TransactionOutcomeView>,
    /// The index of the batch item that caused the error.
    item: Option<usize>,
    /// With `unknown_name`, the names that the Endpoint lists.
    known: Option<Vec<String>>,
    /// With `responder_error`, the status code of the responder's handler, if it responded.
    responder_status: Option<u16>,
    /// With `responder_error`, the first 4 KiB of the handler's response or of a pull consumer's reason.
    responder_body: Option<String>,
}

impl From<Error> for ProblemBody {
    fn from(error: Error) -> Self {
        let code = error.kind.as_str();
        let response = error.responder_response.as_deref();
        Self {
            type_uri: format!("urn:queueside:problem:{code}"),
            title: code.replace('_', " "),
            status: to_status_code(error.kind).as_u16(),
            code,
            detail: error.detail,
            sent: error.send_status.map(Into::into),
            outcome: error.transaction_outcome.map(Into::into),
            item: error.item_index,
            known: error.known_names,
            responder_status: response.and_then(|response| response.status),
            responder_body: response.map(ResponderResponse::format_body),
        }
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let kind = self.0.kind;
        let mut response = (to_status_code(kind), Json(ProblemBody::from(self.0))).into_response();
        let headers = response.headers_mut();
        headers.insert(CONTENT_TYPE, HeaderValue::from_static(PROBLEM_JSON));
        if kind == ErrorKind::Busy {
            headers.insert(RETRY_AFTER, HeaderValue::from_static("1"));
        }
        response
    }
}
