//! The admin port: metrics and health checks.
//!
//! Any pod in the cluster can reach it, so it gives no access to messages, and its connections are limited in
//! number and duration.

use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::extract::State;
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use axum::serve::Listener;
use http::StatusCode;
use http::header::CONTENT_TYPE;
use hyper::server::conn::http1;
use hyper_util::rt::TokioIo;
use hyper_util::service::TowerToHyperService;
use prometheus::TextEncoder;
use queueside_messaging::Client;
use tokio::sync::Semaphore;
use tokio::time::timeout;

use crate::limits::MAX_HEADER_BYTES;

const MAX_CONNECTIONS: usize = 64;
const CONNECTION_TIMEOUT: Duration = Duration::from_secs(10);

/// Serves `/metrics`, `/healthz` and `/readyz`, with one request on each connection.
pub async fn serve_admin(mut listener: impl Listener, client: Client) {
    let router = Router::new()
        .route("/metrics", get(get_metrics))
        .route("/healthz", get(async || "ok\n"))
        .route("/readyz", get(get_readiness))
        .with_state(client);
    let connection_permits = Arc::new(Semaphore::new(MAX_CONNECTIONS));
    let mut builder = http1::Builder::new();
    builder.max_buf_size(MAX_HEADER_BYTES).keep_alive(false);
    while let Ok(permit) = connection_permits.clone().acquire_owned().await {
        let (stream, _) = listener.accept().await;
        let connection =
            builder.serve_connection(TokioIo::new(stream), TowerToHyperService::new(router.clone()));
        tokio::spawn(async move {
            let _permit = permit;
            let _ = timeout(CONNECTION_TIMEOUT, connection).await;
        });
    }
}

async fn get_metrics(client: State<Client>) -> Response {
    let result = client
        .gather_metrics()
        .and_then(|families| TextEncoder::new().encode_to_string(&families));
    match result {
        Ok(text) => ([(CONTENT_TYPE, prometheus::TEXT_FORMAT)], text).into_response(),
        Err(error) => (StatusCode::INTERNAL_SERVER_ERROR, error.to_string()).into_response(),
    }
}

async fn get_readiness(client: State<Client>) -> (StatusCode, &'static str) {
    if client.is_ready() {
        return (StatusCode::OK, "ok\n");
    }
    (
        StatusCode::SERVICE_UNAVAILABLE,
        "a broker is not connected, or its pools have not reached their configured size\n",
    )
}
