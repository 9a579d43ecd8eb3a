//! Reads the resource usage of a process from `/proc`.

use std::fs;
use std::time::Duration;

use anyhow::{Context, Result};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

/// Raises the open file limit to its maximum, for tests with thousands of connections. Child processes inherit it.
pub fn raise_open_file_limit() -> Result<()> {
    let limit = getrlimit(Resource::Nofile);
    Ok(setrlimit(
        Resource::Nofile,
        Rlimit {
            current: limit.maximum,
            ..limit
        },
    )?)
}

pub fn read_resident_kib(pid: u32) -> Result<u64> {
    read_status_field(pid, "VmRSS:")
}

/// Returns the peak resident set size.
pub fn read_peak_resident_kib(pid: u32) -> Result<u64> {
    read_status_field(pid, "VmHWM:")
}

fn read_status_field(pid: u32, name: &str) -> Result<u64> {
    let status = fs::read_to_string(format!("/proc/{pid}/status"))?;
    let value = status
        .lines()
        .find_map(|line| line.strip_prefix(name)?.split_whitespace().next());
    Ok(value
        .with_context(|| format!("process {pid} has no {name}"))?
        .parse()?)
}

pub fn count_file_descriptors(pid: u32) -> Result<u64> {
    Ok(fs::read_dir(format!("/proc/{pid}/fd"))?.count() as u64)
}

/// Returns the user and system time of the running threads. It reads `schedstat`, which counts nanoseconds, because
/// `stat` counts only clock ticks.
pub fn read_cpu_time(pid: u32) -> Result<Duration> {
    let threads = fs::read_dir(format!("/proc/{pid}/task"))?;
    Ok(threads
        .filter_map(|thread| read_schedstat_cpu_time(thread.ok()?.path().join("schedstat")).ok())
        .sum())
}

pub fn read_thread_cpu_time() -> Result<Duration> {
    read_schedstat_cpu_time("/proc/thread-self/schedstat")
}

fn read_schedstat_cpu_time(schedstat: impl AsRef<std::path::Path>) -> Result<Duration> {
    let counters = fs::read_to_string(schedstat)?;
    Ok(Duration::from_nanos(
        counters.split(' ').next().unwrap_or_default().parse()?,
    ))
}
