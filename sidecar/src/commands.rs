//! The `drain` and `probe` subcommands, which are clients of a running sidecar.

use std::time::Duration;

use anyhow::{Context as _, bail};
use bytes::Bytes;
use http::HeaderMap;
use queueside_config::PushUrl;
use tokio::time::{sleep, timeout};

use crate::body_budget::BodyBudget;
use crate::cli::{Cli, Command, NO_SOCKET_ERROR};
use crate::limits::SMALL_BODY_BYTES;
use crate::push::http_client::{WebhookClient, WebhookError};

const COMMAND_TIMEOUT: Duration = Duration::from_secs(5);
const PROBE_INTERVAL: Duration = Duration::from_millis(10);

/// Runs `command` against the sidecar at `--socket`, or else at `--listen`.
pub async fn run_command(cli: &Cli, command: Command) -> anyhow::Result<()> {
    let client = WebhookClient::new(&get_drain_url(cli)?, HeaderMap::new())?;
    match command {
        Command::Probe => wait_until_reachable(&client).await,
        Command::Drain => request_drain(&client).await,
    }
}

fn get_drain_url(cli: &Cli) -> anyhow::Result<PushUrl> {
    let path = "/v1/drain".to_owned();
    if let Some(socket) = cli.socket.clone() {
        return Ok(PushUrl::Unix { socket, path });
    }
    let address = cli.listen.0.context(NO_SOCKET_ERROR)?;
    Ok(PushUrl::Tcp {
        host: address.ip().to_string(),
        port: address.port(),
        path,
    })
}

async fn wait_until_reachable(client: &WebhookClient) -> anyhow::Result<()> {
    let poll_until_reachable = async {
        while !client.is_reachable().await {
            sleep(PROBE_INTERVAL).await;
        }
    };
    timeout(COMMAND_TIMEOUT, poll_until_reachable)
        .await
        .with_context(|| format!("no sidecar accepted a connection within {COMMAND_TIMEOUT:?}"))
}

async fn request_drain(client: &WebhookClient) -> anyhow::Result<()> {
    let body_budget = BodyBudget::new(SMALL_BODY_BYTES);
    match client
        .post(HeaderMap::new, Bytes::new(), &body_budget, COMMAND_TIMEOUT)
        .await
    {
        Ok(response) if response.status().is_success() => Ok(()),
        Ok(response) => bail!("the sidecar responded with status {}", response.status()),
        Err(WebhookError::Unreachable(cause) | WebhookError::Failed(cause)) => {
            bail!("cannot reach the sidecar: {cause}")
        }
    }
}
