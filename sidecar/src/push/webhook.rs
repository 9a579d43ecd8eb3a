//! Delivers a message as an HTTP POST, in the format of `push.format`, and reports failures to `errorUrl`.

use std::sync::Arc;
use std::time::Duration;

use anyhow::anyhow;
use http::header::CONTENT_TYPE;
use http::{HeaderMap, HeaderName};
use queueside_config::{PushConfig, PushFormat, validate_push_headers};
use queueside_messaging::message::{MessageId, ReceivedMessage};
use queueside_messaging::{
    DeliveryFailure, FailureKind, Handler, HandlerFactory, HandlerFailure, HandlerOutcome, TransactionToken,
};
use tokio::sync::Semaphore;

use super::http_client::{WebhookClient, WebhookError};
use super::json_format::{create_json_headers, encode_json_body};
use super::response::classify_response;
use crate::body_budget::BodyBudget;
use crate::http_common::headers::{self, get_json_content_type};

/// The limit of concurrent requests to `errorUrl`. Further reports are dropped.
const MAX_CONCURRENT_REPORTS: usize = 64;
const REPORT_TIMEOUT: Duration = Duration::from_secs(5);

/// Creates a [`WebhookHandler`] for each push listener.
pub struct WebhookFactory {
    /// Limits the memory of handler responses.
    pub body_budget: Arc<BodyBudget>,
    /// The value of `--route-grace`.
    pub route_grace: Duration,
}

impl HandlerFactory for WebhookFactory {
    type Handler = WebhookHandler;

    fn create_handler(&self, config: &PushConfig) -> anyhow::Result<WebhookHandler> {
        validate_push_headers(&config.headers).map_err(|error| anyhow!("push.headers: {error}"))?;
        let mut fixed_headers = HeaderMap::new();
        for (name, value) in &config.headers {
            fixed_headers.insert(name.parse::<HeaderName>()?, value.parse()?);
        }
        let client = WebhookClient::new(&config.url.parse()?, fixed_headers.clone())?;
        fixed_headers.insert(CONTENT_TYPE, get_json_content_type());
        let error_client = match &config.error_url {
            Some(url) => Some(Arc::new(WebhookClient::new(&url.parse()?, fixed_headers)?)),
            None => None,
        };
        Ok(WebhookHandler {
            client,
            error_client,
            report_permits: Arc::new(Semaphore::new(MAX_CONCURRENT_REPORTS)),
            body_budget: self.body_budget.clone(),
            timeout: Duration::from_millis(config.timeout_ms),
            format: config.format,
        })
    }

    fn route_grace(&self) -> Duration {
        self.route_grace
    }
}

/// Delivers the messages of one listener to its `push.url`.
pub struct WebhookHandler {
    client: WebhookClient,
    error_client: Option<Arc<WebhookClient>>,
    report_permits: Arc<Semaphore>,
    body_budget: Arc<BodyBudget>,
    timeout: Duration,
    format: PushFormat,
}

impl WebhookHandler {
    fn create_headers(
        &self,
        received: &ReceivedMessage,
        transaction: Option<&TransactionToken>,
    ) -> HeaderMap {
        let mut headers = match self.format {
            PushFormat::Raw => headers::create_message_headers(received),
            PushFormat::Json => create_json_headers(received),
        };
        if let Some(token) = transaction {
            headers.insert(headers::SESSION, headers::encode_header_value(token.as_str()));
        }
        headers
    }
}

impl Handler for WebhookHandler {
    async fn handle(
        &self,
        message: &ReceivedMessage,
        transaction: Option<&TransactionToken>,
    ) -> HandlerOutcome {
        let fail = |kind, cause| HandlerOutcome::Failed(HandlerFailure::new(kind, cause));
        let body = match self.format {
            PushFormat::Raw => message.message.body.clone(),
            PushFormat::Json => {
                match Box::pin(encode_json_body(message, &self.body_budget, self.timeout)).await {
                    Ok(body) => body,
                    Err(failure) => return HandlerOutcome::Failed(failure),
                }
            }
        };
        let create_headers = || self.create_headers(message, transaction);
        match self
            .client
            .post(create_headers, body, &self.body_budget, self.timeout)
            .await
        {
            Ok(response) => classify_response(response, self.format, message.expects_reply()),
            Err(WebhookError::Unreachable(cause)) => fail(FailureKind::Unreachable, cause),
            Err(WebhookError::Failed(cause)) => fail(FailureKind::Failed, cause),
        }
    }

    async fn is_reachable(&self) -> bool {
        self.client.is_reachable().await
    }

    fn report_failure(&self, failure: &DeliveryFailure) {
        let Some(client) = self.error_client.clone() else {
            return;
        };
        let Ok(permit) = self.report_permits.clone().try_acquire_owned() else {
            return;
        };
        let report = serde_json::json!({
            "destination": failure.destination,
            "id": failure.message_id.map(MessageId::as_text),
            "deliveryCount": failure.delivery_count,
            "error": failure.error,
            "outcome": failure.outcome.as_str(),
        });
        let body_budget = self.body_budget.clone();
        tokio::spawn(async move {
            let _permit = permit;
            let _ = client
                .post(
                    HeaderMap::new,
                    report.to_string().into(),
                    &body_budget,
                    REPORT_TIMEOUT,
                )
                .await;
        });
    }

    fn evict_idle_connections(&self) {
        self.client.evict_idle_connections();
        if let Some(client) = &self.error_client {
            client.evict_idle_connections();
        }
    }
}
