//! The HTTP client for all management APIs.
//!
//! It authenticates every request, follows no redirect, records metrics and retries 429 responses. A 429 is
//! never reported as `BrokerUnreachable`.

use std::error::Error;
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use k8s_openapi::jiff::Timestamp;
use parking_lot::Mutex;
use queueside_config::{Credentials, TlsConfig};
use queueside_crds::error::{Reason, ResourceError};
use queueside_crds::model::ManagementConfig;
use queueside_tls::create_client_config;
use reqwest::header::RETRY_AFTER;
use reqwest::{Method, Request, RequestBuilder, Response, StatusCode};
use tokio_util::task::TaskTracker;

use super::throttle::{THROTTLE_TIMEOUT, Throttle, parse_retry_after};
use crate::metrics;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
const REQUEST_TIMEOUT: Duration = Duration::from_secs(30);
/// Shorter than the brokers' idle timeouts, so that no request uses a connection that the broker is closing.
const POOL_IDLE_TIMEOUT: Duration = Duration::from_secs(4);

/// Together with the injector's shutdown, this fits a pod's default termination grace period of 30 s.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(10);

/// The PUT requests in flight, which outlive a cancelled caller. RabbitMQ aborts a request whose connection
/// closes, and repairing an aborted declaration takes seconds.
static PENDING_PUTS: LazyLock<TaskTracker> = LazyLock::new(TaskTracker::new);

/// Waits up to `SHUTDOWN_TIMEOUT` for the responses to the PUT requests in flight. Call it before exiting.
pub async fn wait_for_pending_puts() {
    PENDING_PUTS.close();
    if tokio::time::timeout(SHUTDOWN_TIMEOUT, PENDING_PUTS.wait())
        .await
        .is_err()
    {
        tracing::warn!(
            request_count = PENDING_PUTS.len(),
            "exiting with unanswered PUT requests to brokers"
        );
    }
}

/// A client for the management API of one Broker. Clones share their connections and their rate limit.
#[derive(Clone)]
pub struct ManagementClient {
    client: reqwest::Client,
    credentials: Credentials,
    /// The Broker's `namespace/name`, as a metric label.
    broker_label: String,
    throttle: Arc<Mutex<Throttle>>,
}

impl ManagementClient {
    /// Creates a client. Fails if the certificates or the key in `config.tls` are invalid.
    pub fn new(broker_label: String, config: &ManagementConfig) -> Result<Self, ResourceError> {
        let client = build_client(config).map_err(|error| {
            let message = format!("spec.management.tls cannot be used: {error:#}");
            ResourceError::new(Reason::Invalid, message)
        })?;
        Ok(Self {
            client,
            credentials: config.credentials.clone(),
            broker_label,
            throttle: Arc::default(),
        })
    }

    /// Starts a request with the management credentials.
    pub fn request(&self, method: Method, url: &str) -> RequestBuilder {
        let Credentials { username, password } = &self.credentials;
        self.client
            .request(method, url)
            .basic_auth(username, Some(&password.0))
    }

    /// Sends `request`, and returns the first response whose status is not 429.
    ///
    /// # Errors
    /// `BrokerUnreachable` if there is no response. `LimitExceeded` if the rate limit outlasts `THROTTLE_TIMEOUT`.
    pub async fn send(&self, request: RequestBuilder) -> Result<Response, ResourceError> {
        let request = request.build().map_err(create_unreachable_error)?;
        loop {
            self.wait_for_throttle(&request).await?;
            let Some(attempt) = request.try_clone() else {
                // A streaming body cannot be sent twice.
                return self.execute_request(request).await;
            };
            let response = self.execute_request(attempt).await?;
            if response.status() != StatusCode::TOO_MANY_REQUESTS {
                self.throttle.lock().record_acceptance();
                return Ok(response);
            }
            let header = response
                .headers()
                .get(RETRY_AFTER)
                .and_then(|value| value.to_str().ok());
            let retry_after = header.and_then(|value| parse_retry_after(value, Timestamp::now()));
            self.throttle.lock().record_rejection(Instant::now(), retry_after);
        }
    }

    async fn wait_for_throttle(&self, request: &Request) -> Result<(), ResourceError> {
        // Another request may extend the delay during the sleep.
        loop {
            let delay = self.throttle.lock().get_delay(Instant::now());
            match delay {
                Some(Duration::ZERO) => return Ok(()),
                Some(delay) => tokio::time::sleep(delay).await,
                None => {
                    let message = format!(
                        "the management API at {} responds 429 Too Many Requests for longer than \
                         {THROTTLE_TIMEOUT:?}: raise its rate limit",
                        request.url().origin().ascii_serialization()
                    );
                    return Err(ResourceError::new(Reason::LimitExceeded, message));
                }
            }
        }
    }

    async fn execute_request(&self, request: Request) -> Result<Response, ResourceError> {
        let method = request.method().clone();
        let started_at = Instant::now();
        let response = self.client.execute(request);
        let result = if method == Method::PUT {
            PENDING_PUTS.spawn(response).await.map_err(|error| {
                ResourceError::new(
                    Reason::BrokerUnreachable,
                    format!("a PUT request was aborted: {error}"),
                )
            })?
        } else {
            response.await
        };

        let status = result.as_ref().ok().map(Response::status);
        let status_label = status.as_ref().map_or("none", StatusCode::as_str);
        metrics::record_broker_call(&self.broker_label, method.as_str(), status_label, started_at);
        result.map_err(create_unreachable_error)
    }
}

fn build_client(config: &ManagementConfig) -> anyhow::Result<reqwest::Client> {
    let builder = reqwest::Client::builder()
        .connect_timeout(CONNECT_TIMEOUT)
        .timeout(REQUEST_TIMEOUT)
        .pool_idle_timeout(POOL_IDLE_TIMEOUT)
        .redirect(reqwest::redirect::Policy::none());
    let TlsConfig { ca, cert, key } = &config.tls;
    let builder = if config.urls.iter().all(|url| url.starts_with("http:")) {
        // Loading the system's root certificates is slow, and fails in an image that has none.
        builder.tls_certs_only([])
    } else {
        let identity = cert.as_deref().zip(key.as_ref().map(|key| key.0.as_str()));
        builder.tls_backend_preconfigured(create_client_config(ca.as_deref(), identity)?)
    };
    Ok(builder.build()?)
}

/// Converts a transport error. Only the URL's origin is kept, so that all requests in an outage give one message.
pub fn create_unreachable_error(error: reqwest::Error) -> ResourceError {
    let origin = error
        .url()
        .map(|url| format!(" at {}", url.origin().ascii_serialization()))
        .unwrap_or_default();
    let message = format!(
        "the management API{origin} does not answer: {}",
        format_error_chain(&error.without_url())
    );
    ResourceError::new(Reason::BrokerUnreachable, message)
}

fn format_error_chain(error: &(dyn Error + 'static)) -> String {
    let chain = std::iter::successors(Some(error), |error| (*error).source());
    chain.map(ToString::to_string).collect::<Vec<_>>().join(": ")
}
