//! The webhook's HTTPS server.
//!
//! The port is bound only after a certificate is in the CA bundle. Each connection uses the certificate that is
//! current when it is accepted, so a renewal needs no restart.

use std::net::SocketAddr;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use axum::extract::{DefaultBodyLimit, Query, State};
use axum::http::StatusCode;
use axum::routing::{get, post};
use axum::{Json, Router};
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::server::graceful::GracefulShutdown;
use hyper_util::service::TowerToHyperService;
use kube::api::DynamicObject;
use kube::core::admission::{AdmissionResponse, AdmissionReview};
use serde::Deserialize;
use tokio::net::TcpListener;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::CancellationToken;
use tracing::{debug, info, warn};

use super::admission::AdmissionHandler;
use super::certificate_manager::CertificateManager;

/// The API server accepts objects of up to 3 MiB, and a review contains both the old and the new object.
const MAX_REVIEW_BYTES: usize = 7 << 20;
const MAX_CONNECTIONS: usize = 1024;
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
/// Longer than the API server's idle timeout, so that the API server closes idle connections first.
const IDLE_TIMEOUT: Duration = Duration::from_secs(120);
/// The Service keeps routing connections to a pod for a short time after SIGTERM.
const SHUTDOWN_DELAY: Duration = Duration::from_secs(3);
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(10);
const ACCEPT_RETRY_DELAY: Duration = Duration::from_millis(100);
/// For a request without a `timeout`, which the API server always sets.
const DEFAULT_REVIEW_TIMEOUT: Duration = Duration::from_secs(3);
const MAX_REVIEW_TIMEOUT: Duration = Duration::from_secs(30);

/// Serves `/inject`, `/check` and `/readyz` on `address` until `SHUTDOWN_DELAY` after `stop` is cancelled.
pub async fn serve(
    address: SocketAddr,
    certificate_manager: Arc<CertificateManager>,
    admission_handler: AdmissionHandler,
    stop: CancellationToken,
) -> anyhow::Result<()> {
    // The port stays closed, and the pod unready, until the API server trusts a certificate.
    if stop
        .run_until_cancelled(certificate_manager.wait_for_acceptor())
        .await
        .is_none()
    {
        return Ok(());
    }
    let listener = TcpListener::bind(address)
        .await
        .with_context(|| format!("cannot listen on {address}"))?;
    info!(%address, "injector serving");
    let routes = Router::new()
        .route("/inject", post(handle_pod_review))
        .route("/check", post(handle_resource_review))
        .route("/readyz", get(async || "ok"))
        .layer(DefaultBodyLimit::max(MAX_REVIEW_BYTES))
        .with_state(Arc::new(admission_handler));

    let graceful = GracefulShutdown::new();
    let mut connections = JoinSet::new();
    let mut stopped = pin!(async {
        stop.cancelled().await;
        sleep(SHUTDOWN_DELAY).await;
    });
    loop {
        let accepted = tokio::select! {
            () = &mut stopped => break,
            Some(_) = connections.join_next() => continue,
            accepted = listener.accept(), if connections.len() < MAX_CONNECTIONS => accepted,
        };
        let stream = match accepted {
            Ok((stream, _)) => stream,
            Err(error) => {
                warn!(%error, "the injector cannot accept a connection");
                sleep(ACCEPT_RETRY_DELAY).await;
                continue;
            }
        };
        let acceptor = certificate_manager.wait_for_acceptor().await;
        let watcher = graceful.watcher();
        let service = TowerToHyperService::new(routes.clone());
        connections.spawn(async move {
            let serve_connection = async {
                stream.set_nodelay(true)?;
                let stream = timeout(HANDSHAKE_TIMEOUT, acceptor.accept(stream)).await??;
                let mut http = http1::Builder::new();
                http.timer(TokioTimer::new()).header_read_timeout(IDLE_TIMEOUT);
                anyhow::Ok(
                    watcher
                        .watch(http.serve_connection(TokioIo::new(stream), service))
                        .await?,
                )
            };
            if let Err(error) = serve_connection.await {
                debug!(%error, "a connection to the injector failed");
            }
        });
    }
    // Close the port while the open connections drain.
    drop(listener);
    let _ = timeout(SHUTDOWN_TIMEOUT, graceful.shutdown()).await;
    Ok(())
}

#[derive(Deserialize)]
struct ReviewQuery {
    /// How long the API server waits for the response, such as `10s`.
    timeout: Option<String>,
}

impl ReviewQuery {
    /// Returns when the reads must end, so that the response still arrives in time.
    fn compute_deadline(&self) -> Instant {
        let timeout = self
            .timeout
            .as_deref()
            .and_then(|text| humantime::parse_duration(text).ok());
        Instant::now() + timeout.unwrap_or(DEFAULT_REVIEW_TIMEOUT).min(MAX_REVIEW_TIMEOUT) * 2 / 3
    }
}

async fn handle_pod_review(
    State(admission_handler): State<Arc<AdmissionHandler>>,
    Query(query): Query<ReviewQuery>,
    Json(review): Json<AdmissionReview<DynamicObject>>,
) -> Json<AdmissionReview<DynamicObject>> {
    let response = match review.try_into() {
        Ok(request) => {
            admission_handler
                .inject_sidecar(&request, query.compute_deadline())
                .await
        }
        Err(error) => AdmissionResponse::invalid(error),
    };
    Json(response.into_review())
}

async fn handle_resource_review(
    State(admission_handler): State<Arc<AdmissionHandler>>,
    Query(query): Query<ReviewQuery>,
    Json(review): Json<AdmissionReview<DynamicObject>>,
) -> Result<Json<AdmissionReview<DynamicObject>>, StatusCode> {
    // The API server ignores an HTTP error from this webhook, whereas an invalid response would deny the request.
    let request = review.try_into().map_err(|_| StatusCode::BAD_REQUEST)?;
    let response = admission_handler
        .check_resource(&request, query.compute_deadline())
        .await;
    Ok(Json(response.into_review()))
}
