//! The `run` command. Every replica serves the admin endpoints and the injector; only the leader runs the
//! controller.
//!
//! SIGTERM and SIGINT cancel the controller and the injector, and the process exits when both have stopped
//! and the brokers have answered the PUT requests in flight.

use std::net::SocketAddr;

use anyhow::Context;
use axum::Router;
use axum::extract::State;
use axum::routing::get;
use prometheus::TextEncoder;
use tokio::net::TcpListener;
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;

use crate::controller::{self, ResourceMetrics};
use crate::provision::http_client::wait_for_pending_puts;
use crate::{injector, leader_election};

/// The flags of `run`.
#[derive(clap::Args)]
#[group(id = "run")]
pub struct Options {
    /// The address on which to serve /metrics, /healthz and /readyz
    #[arg(
        long,
        env = "QUEUESIDE_ADMIN_LISTEN",
        value_name = "ADDR",
        default_value = "127.0.0.1:7072"
    )]
    admin_listen: SocketAddr,
    /// The log level: error, warn, info, debug or trace
    #[arg(
        long,
        env = "QUEUESIDE_LOG_LEVEL",
        value_name = "LEVEL",
        default_value = "info"
    )]
    log_level: tracing::Level,
    #[command(flatten)]
    controller: controller::Options,
    #[command(flatten)]
    injector: injector::Options,
    #[command(flatten)]
    leader: leader_election::Options,
}

/// Runs the operator until it receives SIGTERM or SIGINT, or one of its tasks fails.
pub async fn run(options: Options) -> anyhow::Result<()> {
    tracing_subscriber::fmt()
        .json()
        .flatten_event(true)
        .with_max_level(options.log_level)
        .init();
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    let client = kube::Client::try_default()
        .await
        .context("cannot find a kubeconfig or a service account")?;
    let address = options.admin_listen;
    let listener = TcpListener::bind(address)
        .await
        .with_context(|| format!("cannot listen on {address}"))?;
    let stop = CancellationToken::new();
    let resource_metrics = ResourceMetrics::default();
    let routes = Router::new()
        .route("/healthz", get("ok"))
        .route("/readyz", get("ok"))
        .route("/metrics", get(render_metrics));
    let admin_server = axum::serve(listener, routes.with_state(resource_metrics.clone()));
    let controllers = async {
        let controllers = controller::run(client.clone(), options.controller, resource_metrics);
        let result = stop.run_until_cancelled(controllers).await;
        // The Lease is released after this, so the next leader's writes follow these.
        wait_for_pending_puts().await;
        result.unwrap_or(Ok(()))
    };
    let run_until_stopped = async {
        let injector = injector::serve(client.clone(), options.injector, stop.clone());
        tokio::try_join!(
            injector,
            leader_election::run_as_leader(client.clone(), options.leader, stop.clone(), controllers)
        )
    };
    let serve_until_exit = async {
        let cancel_on_signal = async {
            tokio::select! {
                _ = terminate.recv() => {}
                _ = interrupt.recv() => {}
            }
            stop.cancel();
            Ok(())
        };
        tokio::try_join!(admin_server.into_future(), cancel_on_signal)
    };
    tokio::select! {
        result = run_until_stopped => result.map(|_| ()),
        result = serve_until_exit => result.map(|_| ()).context("the admin server failed"),
    }
}

async fn render_metrics(State(resource_metrics): State<ResourceMetrics>) -> String {
    let registry_text = TextEncoder::new().encode_to_string(&prometheus::gather());
    registry_text.unwrap_or_default() + &resource_metrics.scrape().await
}
