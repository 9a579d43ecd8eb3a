//! An HTTP client for the sidecar's application API.

use std::fmt;
use std::panic::Location;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use futures::FutureExt;
use futures::future::BoxFuture;
use http::{HeaderMap, Method};
use reqwest::{Body, Client, ClientBuilder, RequestBuilder};
use serde_json::Value;

use crate::fixtures::{DEFAULT_TIMEOUT, create_http_client_builder};

/// A client for one listener of one sidecar. Clones share a connection pool.
#[derive(Clone)]
pub struct Api {
    client: Client,
    base_url: String,
}

impl Api {
    /// Uses HTTP/1.1. `base_url` is a URL such as `http://127.0.0.1:7070`.
    pub fn from_tcp(base_url: &str) -> Result<Self> {
        Self::new(base_url, create_http_client_builder())
    }

    /// Uses HTTP/2 without TLS.
    pub fn from_h2c(base_url: &str) -> Result<Self> {
        Self::new(base_url, create_http_client_builder().http2_prior_knowledge())
    }

    pub fn from_unix_socket(socket: &Path) -> Result<Self> {
        Self::new(
            "http://localhost",
            create_http_client_builder().unix_socket(socket),
        )
    }

    fn new(base_url: &str, builder: ClientBuilder) -> Result<Self> {
        let client = builder.timeout(DEFAULT_TIMEOUT * 2).build()?;
        Ok(Self {
            client,
            base_url: base_url.to_owned(),
        })
    }

    pub fn build_request(&self, method: Method, path: &str) -> ApiRequest {
        ApiRequest(self.client.request(method, format!("{}{path}", self.base_url)))
    }

    pub fn get(&self, path: &str) -> ApiRequest {
        self.build_request(Method::GET, path)
    }

    pub fn post(&self, path: &str) -> ApiRequest {
        self.build_request(Method::POST, path)
    }

    pub fn patch(&self, path: &str) -> ApiRequest {
        self.build_request(Method::PATCH, path)
    }

    pub fn delete(&self, path: &str) -> ApiRequest {
        self.build_request(Method::DELETE, path)
    }

    pub fn send(&self, name: &str, body: impl Into<Body>) -> ApiRequest {
        self.post(&format!("/v1/send/{name}")).body(body)
    }

    /// Sends `messages`, an array of messages in the API's JSON format.
    pub fn send_batch(&self, name: &str, messages: &Value) -> ApiRequest {
        self.post(&format!("/v1/send/{name}/batch")).json(messages)
    }

    pub fn send_request(&self, name: &str, body: impl Into<Body>) -> ApiRequest {
        self.post(&format!("/v1/request/{name}")).body(body)
    }

    pub fn receive(&self, name: &str) -> ApiRequest {
        self.post(&format!("/v1/receive/{name}"))
    }

    pub fn receive_batch(&self, name: &str, max: usize) -> ApiRequest {
        self.post(&format!("/v1/receive/{name}/batch")).query("max", max)
    }

    /// `action` is `ack`, `nack`, `reject`, `extend` or `reply`.
    pub fn settle(&self, token: &str, action: &str) -> ApiRequest {
        self.post(&format!("/v1/deliveries/{token}/{action}"))
    }

    /// Waits for a message and leases it for 10 minutes, which is longer than any test.
    #[track_caller]
    pub fn lease_message(&self, name: &str) -> impl Future<Output = Result<ApiResponse>> + use<> {
        self.receive(name)
            .query("wait", format!("{}s", DEFAULT_TIMEOUT.as_secs()))
            .query("lease", "10m")
            .expect_status(200)
    }

    /// Waits for a message and acks it.
    #[track_caller]
    pub fn receive_and_ack(&self, name: &str) -> impl Future<Output = Result<ApiResponse>> {
        let leased = self.lease_message(name);
        async move {
            let message = leased.await?;
            self.settle(message.token(), "ack").expect_status(204).await?;
            Ok(message)
        }
    }

    /// Fails if a message arrives within 500 ms.
    #[track_caller]
    pub fn expect_no_message(&self, name: &str) -> impl Future<Output = Result<ApiResponse>> + use<> {
        self.receive(name).query("wait", "500ms").expect_status(204)
    }

    /// Creates a resource in the collection at `path`, and returns its `Location`.
    #[track_caller]
    pub fn create_resource(&self, path: &str, body: Value) -> impl Future<Output = Result<String>> + use<> {
        let created = self.post(path).json(&body).expect_status(201);
        async move {
            Ok(created
                .await?
                .header("location")
                .context("no Location header")?
                .to_owned())
        }
    }
}

/// An unsent request. Awaiting it returns any response; the `expect_*` methods also check the response.
#[must_use]
pub struct ApiRequest(RequestBuilder);

impl ApiRequest {
    pub fn header(self, name: &str, value: impl fmt::Display) -> Self {
        Self(self.0.header(name, value.to_string().as_bytes()))
    }

    pub fn query(self, name: &str, value: impl fmt::Display) -> Self {
        Self(self.0.query(&[(name, value.to_string())]))
    }

    pub fn body(self, body: impl Into<Body>) -> Self {
        Self(self.0.body(body))
    }

    pub fn json(self, body: &Value) -> Self {
        Self(self.0.json(body))
    }

    /// Sends the request, and fails unless the response has `status`.
    #[track_caller]
    pub fn expect_status(self, status: u16) -> impl Future<Output = Result<ApiResponse>> {
        let location = Location::caller();
        async move {
            let response = self.await.context(location)?;
            ensure!(
                response.status == status,
                "{location}: expected {status}, got {response:?}"
            );
            Ok(response)
        }
    }

    /// Expects 200, and returns the body as JSON.
    #[track_caller]
    pub fn expect_json(self) -> impl Future<Output = Result<Value>> {
        let response = self.expect_status(200);
        async move { Ok(serde_json::from_slice(&response.await?.body)?) }
    }

    /// Expects a well-formed problem details body with `status` and `code`, and returns it.
    #[track_caller]
    pub fn expect_problem(self, status: u16, code: &str) -> impl Future<Output = Result<Value>> {
        let location = Location::caller();
        let response = self.expect_status(status);
        async move {
            let response = response.await?;
            let problem = response.json();
            ensure!(
                response.header("content-type") == Some("application/problem+json")
                    && problem["code"] == code
                    && problem["status"] == status
                    && ["type", "title", "detail"]
                        .iter()
                        .all(|field| problem[field].is_string()),
                "{location}: expected the problem {code}, got {response:?}"
            );
            Ok(problem)
        }
    }
}

impl IntoFuture for ApiRequest {
    type Output = Result<ApiResponse>;
    type IntoFuture = BoxFuture<'static, Result<ApiResponse>>;

    fn into_future(self) -> Self::IntoFuture {
        async move {
            let mut response = self.0.send().await?;
            let headers = std::mem::take(response.headers_mut());
            Ok(ApiResponse {
                status: response.status().as_u16(),
                headers,
                body: response.bytes().await?,
            })
        }
        .boxed()
    }
}

/// A response from the sidecar. With `status` 0, it holds a request that the sidecar pushed to a handler.
#[derive(Clone)]
pub struct ApiResponse {
    pub status: u16,
    pub headers: HeaderMap,
    pub body: Bytes,
}

impl ApiResponse {
    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name)?.to_str().ok()
    }

    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.body).into_owned()
    }

    /// Returns the body, or `Null` if it is not JSON.
    pub fn json(&self) -> Value {
        serde_json::from_slice(&self.body).unwrap_or_default()
    }

    pub fn token(&self) -> &str {
        self.header("queueside-delivery").unwrap_or("no-token")
    }

    /// Returns `Queueside-Delivery-Count`, or 0 if the header is missing.
    pub fn delivery_count(&self) -> u32 {
        self.header("queueside-delivery-count")
            .and_then(|count| count.parse().ok())
            .unwrap_or(0)
    }

    pub fn dead_letter_reason(&self) -> &str {
        self.header("queueside-dead-letter-reason").unwrap_or_default()
    }

    /// Returns `Queueside-Properties`, or `Null` if the header is missing.
    pub fn properties(&self) -> Value {
        self.header("queueside-properties")
            .and_then(|json| json.parse().ok())
            .unwrap_or_default()
    }
}

impl fmt::Debug for ApiResponse {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {:.600} {:?}", self.status, self.text(), self.headers)
    }
}
