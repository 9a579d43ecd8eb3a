//! Wires the sidecar together, and runs it from start-up to graceful shutdown.

use std::sync::Arc;

use anyhow::ensure;
use axum::serve::ListenerExt;
use queueside_messaging::memory::MemoryPlan;
use queueside_messaging::{Client, ClientOptions};
use tokio::signal::unix::{SignalKind, signal};
use tokio::task::JoinSet;
use tokio::time::timeout;

use crate::admin::serve_admin;
use crate::body_budget::BodyBudget;
use crate::cli::{Cli, NO_SOCKET_ERROR};
use crate::config_watcher::ConfigWatcher;
use crate::frontend::FrontendState;
use crate::limits::MAX_CONCURRENT_REQUESTS;
use crate::push::webhook::WebhookFactory;
use crate::server::{Server, Transport};
use crate::sockets::{bind_tcp, bind_unix};

/// Every client may connect at the same time.
const LISTEN_BACKLOG: u32 = MAX_CONCURRENT_REQUESTS as u32;

/// Loads the config, serves until SIGTERM or SIGINT, and shuts down.
pub async fn serve_until_signal(cli: &Cli) -> anyhow::Result<()> {
    ensure!(cli.listen.0.is_some() || cli.socket.is_some(), NO_SOCKET_ERROR);
    let mut sigterm = signal(SignalKind::terminate())?;
    let mut sigint = signal(SignalKind::interrupt())?;
    let limit_bytes = cli
        .memory_limit
        .or_else(|| MemoryPlan::read_container_limit(&cli.cgroup_root));
    let plan = MemoryPlan::new(limit_bytes, cli.max_body)?;
    let body_budget = Arc::new(BodyBudget::from_plan(plan));
    let client = create_client(cli, body_budget.clone());
    let mut config_watcher = ConfigWatcher::new(cli, client.clone())?;
    config_watcher.load_if_changed().await?;

    let server = Server::new(&Arc::new(FrontendState {
        client: client.clone(),
        body_budget,
    }));
    let mut tasks = spawn_accept_loops(cli, &client, &server).await?;
    let config_task = tasks.spawn(config_watcher.watch_files());
    tracing::info!(
        version = env!("CARGO_PKG_VERSION"),
        listen = cli.listen.0.map(|address| address.to_string()),
        memory_limit_bytes = plan.limit_bytes,
        max_body_bytes = plan.max_body_bytes,
        "serving"
    );

    tokio::select! {
        _ = sigterm.recv() => {}
        _ = sigint.recv() => {}
    }
    config_task.abort();
    shut_down(cli, &client, &server, tasks).await;
    Ok(())
}

fn create_client(cli: &Cli, body_budget: Arc<BodyBudget>) -> Client {
    let options = ClientOptions {
        max_body_bytes: body_budget.max_body_bytes(),
        memory_budget: body_budget.memory_budget().clone(),
        resource_idle_timeout: cli.resource_idle_timeout,
        cgroup_root: cli.cgroup_root.clone(),
    };
    let handler_factory = WebhookFactory {
        body_budget,
        route_grace: cli.route_grace,
    };
    Client::new(options, handler_factory)
}

async fn spawn_accept_loops(cli: &Cli, client: &Client, server: &Arc<Server>) -> anyhow::Result<JoinSet<()>> {
    let mut tasks = JoinSet::new();
    if let Some(address) = cli.listen.0 {
        let listener = bind_tcp(address, LISTEN_BACKLOG)?.tap_io(|stream| {
            // On failure the connection still works, with more latency.
            let _ = stream.set_nodelay(true);
        });
        tasks.spawn(server.clone().serve_connections(listener, Transport::Tcp));
    }
    if let Some(address) = cli.admin_listen.0 {
        tasks.spawn(serve_admin(bind_tcp(address, LISTEN_BACKLOG)?, client.clone()));
    }
    // Bound last, because the start-up probe treats this socket as proof that start-up is complete.
    if let Some(path) = &cli.socket {
        tasks.spawn(
            server
                .clone()
                .serve_connections(bind_unix(path).await?, Transport::Unix),
        );
    }
    Ok(tasks)
}

async fn shut_down(cli: &Cli, client: &Client, server: &Server, mut tasks: JoinSet<()>) {
    let mut failures = Vec::new();
    if timeout(cli.shutdown_timeout, wait_for_work_in_progress(client, server))
        .await
        .is_err()
    {
        failures.push(format!(
            "work was still in progress after {} (--shutdown-timeout)",
            humantime::format_duration(cli.shutdown_timeout)
        ));
    }
    client.abort_handlers();
    tasks.shutdown().await;
    server.close_connections().await;
    if let Err(error) = client.close().await {
        failures.push(error.to_string());
    }
    if let Some(path) = &cli.socket {
        // A file that remains is replaced at the next start.
        let _ = std::fs::remove_file(path);
    }
    if failures.is_empty() {
        tracing::info!("stopped");
    } else {
        tracing::warn!(failures = failures.join("; "), "stopped");
    }
}

/// The order matters: handlers may still make requests, and requests may leave unconfirmed sends.
async fn wait_for_work_in_progress(client: &Client, server: &Server) {
    client.start_drain();
    client.wait_for_handlers().await;
    server.drain_requests().await;
    client.wait_for_background_tasks().await;
}
