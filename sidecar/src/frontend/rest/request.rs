//! Extractors for a request: the shared state, the path, and the body within the body budget.

use std::sync::Arc;
use std::time::Duration;

use axum::body::{Body, HttpBody};
use axum::extract::{FromRequestParts, Request};
use bytes::Bytes;
use http::Version;
use http::header::EXPECT;
use http::request::Parts;
use http_body_util::BodyExt;
use queueside_messaging::message::Message;
use queueside_messaging::{Error, ErrorKind, SendOptions};
use serde::de::DeserializeOwned;
use tokio::time::timeout;

use super::problem::ApiError;
use super::query::{TimeoutQuery, parse_query};
use crate::body_budget::{BodyPermit, ReadOptions, WaitOptions};
use crate::frontend::FrontendState;
use crate::http_common::duration::parse_optional_duration;
use crate::http_common::headers::{parse_message_headers, parse_transaction_token};

/// How long the rest of a rejected body is read and discarded.
const DISCARD_TIMEOUT: Duration = Duration::from_secs(2);

pub type State = axum::extract::State<Arc<FrontendState>>;

/// A request whose body has been read. Handlers read the body before any validation, because many clients do
/// not read a response while they are still writing.
pub struct BufferedRequest {
    pub head: Parts,
    pub body: Bytes,
    pub permit: BodyPermit,
}

impl BufferedRequest {
    /// Reads the body. `budget_key` is the destination name, or starts with `/` for a route that has none.
    pub fn read(
        state: &FrontendState,
        budget_key: &str,
        request: Request,
    ) -> impl Future<Output = Result<Self, Error>> {
        Self::read_with(state, budget_key, request, 1, || {
            state.client.get_max_acquire_timeout()
        })
    }

    /// Like [`Self::read`]. The permit covers `copy_count` copies of the body.
    pub async fn read_with(
        state: &FrontendState,
        budget_key: &str,
        request: Request,
        copy_count: usize,
        get_acquire_timeout: impl Fn() -> Duration,
    ) -> Result<Self, Error> {
        let (head, mut body) = request.into_parts();
        let error = {
            let mut permit = BodyPermit::default();
            let options = ReadOptions {
                copy_count,
                is_multiplexed: head.version == Version::HTTP_2,
            };
            match state
                .body_budget
                .read_body_with(budget_key, &mut body, &mut permit, options, get_acquire_timeout)
                .await
            {
                Ok(body) => return Ok(Self { head, body, permit }),
                Err(error) => error,
            }
        };
        let is_waiting_for_continue = head.headers.contains_key(EXPECT) && body.size_hint().exact().is_some();
        if !is_waiting_for_continue && error.kind != ErrorKind::UploadTimeout {
            let _ = Box::pin(timeout(DISCARD_TIMEOUT, discard_body(body))).await;
        }
        Err(error)
    }

    /// Returns the message that the headers and the body form.
    pub fn take_message(&mut self) -> Result<Message, Error> {
        let mut message = parse_message_headers(&self.head.headers)?;
        message.body = self.permit.share_with(std::mem::take(&mut self.body));
        Ok(message)
    }

    /// Waits for at most `timeout` until the permit has `byte_count` more bytes.
    pub async fn reserve_more(&mut self, byte_count: usize, timeout: Duration) -> Result<(), Error> {
        let options = WaitOptions {
            timeout,
            buffered_bytes: 0,
        };
        self.permit
            .grow_to(self.permit.byte_count() + byte_count, options)
            .await
    }

    /// Parses the options of a send whose query is a [`TimeoutQuery`].
    pub fn parse_send_options(&self) -> Result<SendOptions, Error> {
        let query: TimeoutQuery = parse_query(&self.head.uri)?;
        self.parse_send_options_with_timeout(query.timeout.as_deref())
    }

    /// Parses the options of a send, given the value of its `timeout` parameter.
    pub fn parse_send_options_with_timeout(&self, timeout: Option<&str>) -> Result<SendOptions, Error> {
        Ok(SendOptions {
            timeout: parse_optional_duration("timeout", timeout)?,
            transaction: parse_transaction_token(&self.head.headers)?,
        })
    }
}

async fn discard_body(mut body: Body) {
    while let Some(Ok(_)) = body.frame().await {}
}

/// Like axum's `Path`, but its rejection is a 404 problem.
pub struct Path<T>(pub T);

impl<T: DeserializeOwned + Send, S: Send + Sync> FromRequestParts<S> for Path<T> {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> Result<Self, ApiError> {
        match axum::extract::Path::from_request_parts(parts, state).await {
            Ok(axum::extract::Path(path)) => Ok(Self(path)),
            Err(rejection) => Err(Error::new(ErrorKind::NotFound, rejection.body_text()).into()),
        }
    }
}
