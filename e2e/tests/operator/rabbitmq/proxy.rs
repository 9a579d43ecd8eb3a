//! An HTTP proxy in front of the management API. It records requests, and simulates releases that cannot be
//! installed by what their source code does.

use std::sync::Arc;

use axum::Router;
use axum::body::Bytes;
use axum::extract::State;
use http::{HeaderMap, StatusCode, Uri, header};
use parking_lot::Mutex;
use tokio::net::TcpListener;
use tokio::task::JoinHandle;

use crate::prelude::*;

/// How the simulated release differs from the real broker.
#[derive(Clone, Copy, Default)]
pub struct Simulation {
    /// The version to report. RabbitMQ 3 has no `/api/version`.
    pub version: Option<&'static str>,
    /// The length at which a permission pattern is refused.
    pub max_pattern_bytes: Option<usize>,
    /// The path whose response omits `internal_cluster_id`.
    pub hides_cluster_id_in: Option<&'static str>,
}

/// One request and the size of its response.
#[derive(Clone, Debug)]
pub struct LoggedRequest {
    pub method: Method,
    pub uri: Uri,
    pub response_bytes: usize,
}

struct ProxyState {
    upstream_url: String,
    client: reqwest::Client,
    simulation: Mutex<Simulation>,
    requests: Mutex<Vec<LoggedRequest>>,
}

/// Stops when it is dropped.
pub struct ManagementProxy {
    pub url: String,
    state: Arc<ProxyState>,
    server: JoinHandle<std::io::Result<()>>,
}

impl ManagementProxy {
    pub async fn start(broker: &TestBroker, simulation: Simulation) -> Result<Self> {
        let state = Arc::new(ProxyState {
            upstream_url: broker.management_url(),
            client: e2e::fixtures::create_http_client_builder().build()?,
            simulation: Mutex::new(simulation),
            requests: Mutex::default(),
        });
        let listener = TcpListener::bind("127.0.0.1:0").await?;
        let url = format!("http://{}", listener.local_addr()?);
        let router = Router::new().fallback(handle_request).with_state(state.clone());
        let server = tokio::spawn(axum::serve(listener, router).into_future());
        Ok(Self { url, state, server })
    }

    pub fn set_simulation(&self, simulation: Simulation) {
        *self.state.simulation.lock() = simulation;
    }

    /// Returns the requests since the last call.
    pub fn take_requests(&self) -> Vec<LoggedRequest> {
        std::mem::take(&mut self.state.requests.lock())
    }
}

impl Drop for ManagementProxy {
    fn drop(&mut self) {
        self.server.abort();
    }
}

async fn handle_request(
    State(state): State<Arc<ProxyState>>,
    method: Method,
    uri: Uri,
    headers: HeaderMap,
    body: Bytes,
) -> (StatusCode, String) {
    let result = forward_request(&state, &method, &uri, &headers, body).await;
    let (status, text) = result.unwrap_or_else(|error| (StatusCode::BAD_GATEWAY, error.to_string()));
    let response_bytes = text.len();
    state.requests.lock().push(LoggedRequest {
        method,
        uri,
        response_bytes,
    });
    (status, text)
}

async fn forward_request(
    state: &ProxyState,
    method: &Method,
    uri: &Uri,
    headers: &HeaderMap,
    body: Bytes,
) -> Result<(StatusCode, String)> {
    let simulation = *state.simulation.lock();
    let path = uri.path();
    match (path, simulation.version) {
        ("/api/version", Some(version)) if version.starts_with("3.") => {
            return Ok((StatusCode::NOT_FOUND, String::new()));
        }
        ("/api/version", Some(version)) => return Ok((StatusCode::OK, json!(version).to_string())),
        ("/api/overview", Some(version)) => {
            return Ok((StatusCode::OK, json!({"rabbitmq_version": version}).to_string()));
        }
        _ => {}
    }
    if let Some(max_bytes) = simulation.max_pattern_bytes
        && method == Method::PUT
        && path.starts_with("/api/permissions/")
    {
        let permissions: Value = serde_json::from_slice(&body)?;
        let is_too_long = |verb: &str| permissions[verb].as_str().unwrap_or_default().len() > max_bytes;
        if ["configure", "write", "read"].into_iter().any(is_too_long) {
            return Ok((
                StatusCode::BAD_REQUEST,
                json!({"reason": "pattern_too_long"}).to_string(),
            ));
        }
    }
    let mut request = state
        .client
        .request(method.clone(), format!("{}{uri}", state.upstream_url));
    for name in [header::AUTHORIZATION, header::CONTENT_TYPE] {
        if let Some(value) = headers.get(&name) {
            request = request.header(name, value);
        }
    }
    let response = request.body(body).send().await?;
    let status = response.status();
    let mut text = response.text().await?;
    if simulation.hides_cluster_id_in == Some(path) {
        text = text.replace("internal_cluster_id", "other_parameter");
    }
    Ok((status, text))
}
