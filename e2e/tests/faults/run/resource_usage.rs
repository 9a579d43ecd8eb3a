//! Measures the resources that idle sidecars use on the broker and in the kernel.

use std::fmt;
use std::time::Duration;

use anyhow::{Result, ensure};
use e2e::fixtures::{retry_until_ok, retry_until_ok_within};
use e2e::harness::secs;
use e2e::usage::{count_file_descriptors, read_resident_kib};
use tokio::time::sleep;

use super::history::Workload;
use super::system::SystemUnderTest;

/// Allows for code pages that were loaded during the run, and for freed memory that the allocator retains.
const MEMORY_ALLOWANCE_KIB: u64 = 24 * 1024;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct UsageChange {
    before: u64,
    after: u64,
    allowance: u64,
}

impl UsageChange {
    pub fn has_leaked(&self) -> bool {
        self.after > self.before + self.allowance
    }
}

impl fmt::Display for UsageChange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} -> {}", self.before, self.after)
    }
}

pub struct ResourceUsage(Vec<(String, UsageChange)>);

impl ResourceUsage {
    async fn measure(system: &SystemUnderTest) -> Result<Self> {
        let mut usages = Vec::new();
        let mut record = |name: String, amount, allowance| {
            usages.push((
                name,
                UsageChange {
                    before: amount,
                    after: amount,
                    allowance,
                },
            ));
        };
        let sidecars = system.sidecars();
        let connections = sidecars[0].count_broker_connections().await?;
        ensure!(
            connections >= sidecars.len(),
            "the broker lists {connections} connections"
        );
        record("connections".into(), connections as u64, 0);
        record("sessions".into(), sidecars[0].count_broker_sessions().await?, 0);
        // Count all queues, because a temporary queue that has outlived its connection has no owner.
        record(
            "queues".into(),
            system.context.broker.list_queue_names().await?.len() as u64,
            0,
        );
        for workload in Workload::ALL
            .into_iter()
            .filter(|workload| *workload != Workload::Topic)
        {
            record(
                format!("consumers of {}", workload.name()),
                system.context.get_consumer_count(workload.name()).await?,
                0,
            );
        }
        for (index, sidecar) in sidecars.iter().enumerate() {
            let pid = sidecar.process.pid();
            record(
                format!("file descriptors of sidecar {index}"),
                count_file_descriptors(pid)?,
                0,
            );
            record(
                format!("KiB resident in sidecar {index}"),
                read_resident_kib(pid)?,
                MEMORY_ALLOWANCE_KIB,
            );
            // Measured last, because the scrape uses a file descriptor.
            record(
                format!("pooled sessions of sidecar {index}"),
                sidecar.get_metric("pool_sessions").await?,
                0,
            );
        }
        Ok(Self(usages))
    }

    /// Measures until two consecutive results are equal, because a broker updates its lists asynchronously.
    pub async fn measure_when_stable(system: &SystemUnderTest) -> Result<Self> {
        let measure_twice = || async {
            let first = Self::measure(system).await?;
            sleep(secs(1)).await;
            let second = Self::measure(system).await?;
            first.ensure_no_growth(&second)?;
            second.ensure_no_growth(&first)?;
            Ok(second)
        };
        retry_until_ok("the sidecars' resource usage to stabilize", measure_twice).await
    }

    /// Waits up to `timeout` for the sidecars to release their idle resources, and compares their usage with this
    /// one.
    pub async fn compare_with_current(
        &self,
        system: &SystemUnderTest,
        timeout: Duration,
    ) -> Result<Vec<(String, UsageChange)>> {
        let measure_without_growth = || async {
            let current = Self::measure(system).await?;
            self.ensure_no_growth(&current)?;
            Ok(current)
        };
        let current = match retry_until_ok_within(timeout, "no leak", measure_without_growth).await {
            Ok(current) => current,
            Err(_) => Self::measure(system).await?,
        };
        Ok(self.compare_with(&current))
    }

    fn compare_with(&self, later: &Self) -> Vec<(String, UsageChange)> {
        let pairs = self.0.iter().zip(&later.0);
        pairs
            .map(|((name, earlier), (_, current))| {
                (
                    name.clone(),
                    UsageChange {
                        after: current.after,
                        ..*earlier
                    },
                )
            })
            .collect()
    }

    fn ensure_no_growth(&self, later: &Self) -> Result<()> {
        let usages = self.compare_with(later);
        ensure!(!usages.iter().any(|(_, usage)| usage.has_leaked()), "{usages:?}");
        Ok(())
    }
}
