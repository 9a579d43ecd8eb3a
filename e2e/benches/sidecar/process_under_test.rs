//! The measured process between the load generator and the broker.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use e2e::fixtures::{DEFAULT_TIMEOUT, Process};
use e2e::usage;

use crate::load::http::{PreparedRequest, Server};

pub struct ProcessUnderTest {
    pub process: Arc<Process>,
    pub started: Instant,
    pub ready_after: Duration,
    pub idle_kib: u64,
}

impl ProcessUnderTest {
    /// Requests `path` every millisecond until the response is successful.
    pub async fn wait_until_ready(
        process: Arc<Process>,
        started: Instant,
        port: u16,
        path: &str,
    ) -> Result<Self> {
        let server = Server::Http1(port);
        let probe = PreparedRequest::get(path.to_owned());
        while async { server.connect().await?.send(&probe).await }
            .await
            .is_err()
        {
            process.ensure_running()?;
            ensure!(
                started.elapsed() < DEFAULT_TIMEOUT,
                "the process did not become ready:\n{}",
                process.read_log_tail()
            );
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
        Ok(Self {
            ready_after: started.elapsed(),
            idle_kib: usage::read_resident_kib(process.pid())?,
            process,
            started,
        })
    }
}
