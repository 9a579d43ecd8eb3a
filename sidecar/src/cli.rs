//! The command line. Flag names derive from the field names and must not change; doc comments are the
//! `--help` text.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use clap::{Parser, Subcommand};
use queueside_crds::units::ByteSize;

/// The error for a command line that leaves the application API without any socket.
pub const NO_SOCKET_ERROR: &str = "--socket is required with --listen off";

/// Gives the application in this pod pooled AMQP 1.0 messaging over localhost HTTP and gRPC.
#[derive(Parser)]
#[command(version)]
pub struct Cli {
    /// The subcommand; without one, the sidecar runs
    #[command(subcommand)]
    pub command: Option<Command>,

    /// The config.json that the operator wrote; reloaded when it changes
    #[arg(
        long,
        env = "QUEUESIDE_CONFIG",
        value_name = "FILE",
        conflicts_with = "manifests"
    )]
    pub config: Option<PathBuf>,

    /// Manifests with the resources and Secrets to use instead of --config: files or directories
    #[arg(short = 'f', long, env = "QUEUESIDE_MANIFESTS", value_name = "PATH", num_args = 1.., value_delimiter = ',')]
    pub manifests: Vec<PathBuf>,

    /// Also read the subdirectories of a directory in --manifests
    #[arg(short = 'R', long, env = "QUEUESIDE_RECURSIVE")]
    pub recursive: bool,

    /// The Endpoint to use, if the manifests contain several
    #[arg(long, env = "QUEUESIDE_ENDPOINT", value_name = "NAME")]
    pub endpoint: Option<String>,

    /// The loopback address of the application API, or `off`
    #[arg(long, env = "QUEUESIDE_LISTEN", value_name = "ADDR", default_value = "127.0.0.1:7070", value_parser = parse_loopback_address, global = true)]
    pub listen: ListenAddress,

    /// A Unix socket on which the application API is also served
    #[arg(long, env = "QUEUESIDE_SOCKET", value_name = "PATH", global = true)]
    pub socket: Option<PathBuf>,

    /// The address that serves /metrics, /healthz and /readyz, or `off`
    #[arg(long, env = "QUEUESIDE_ADMIN_LISTEN", value_name = "ADDR", default_value = "127.0.0.1:7071", value_parser = parse_listen_address)]
    pub admin_listen: ListenAddress,

    /// The log level: error, warn, info, debug or trace
    #[arg(
        long,
        env = "QUEUESIDE_LOG_LEVEL",
        value_name = "LEVEL",
        default_value = "info"
    )]
    pub log_level: tracing::Level,

    /// The maximum size of a message body or a batch [default: 16Mi, or less with a memory limit below 256Mi]
    #[arg(long, env = "QUEUESIDE_MAX_BODY", value_name = "SIZE", value_parser = parse_max_body)]
    pub max_body: Option<usize>,

    /// The most memory that the sidecar uses [default: the container's limit, or 256Mi without one]
    #[arg(long, env = "QUEUESIDE_MEMORY_LIMIT", value_name = "SIZE", value_parser = parse_size)]
    pub memory_limit: Option<usize>,

    /// The idle time after which connections and sessions that the application created are closed
    #[arg(long, env = "QUEUESIDE_RESOURCE_IDLE_TIMEOUT", value_name = "DURATION", default_value = "10m", value_parser = humantime::parse_duration)]
    pub resource_idle_timeout: Duration,

    /// How long a handler's 401, 403, 404, 405 or redirect does not count as a delivery, and how long a
    /// listener whose handler has never returned 2xx pauses after a run of dead letters
    #[arg(long, env = "QUEUESIDE_ROUTE_GRACE", value_name = "DURATION", default_value = "5m", value_parser = humantime::parse_duration)]
    pub route_grace: Duration,

    /// How long to wait for work in progress after SIGTERM
    #[arg(long, env = "QUEUESIDE_SHUTDOWN_TIMEOUT", value_name = "DURATION", default_value = "25s", value_parser = humantime::parse_duration)]
    pub shutdown_timeout: Duration,

    /// The cgroup directory with the container's memory usage and limit
    #[arg(
        long,
        env = "QUEUESIDE_CGROUP_ROOT",
        value_name = "DIR",
        default_value = "/sys/fs/cgroup"
    )]
    pub cgroup_root: PathBuf,
}

/// A subcommand that acts on a running sidecar.
#[derive(Clone, Copy, Subcommand)]
pub enum Command {
    /// Tells the running sidecar to stop consuming messages; used as the preStop hook
    Drain,
    /// Exits with 0 once the running sidecar accepts connections, regardless of its brokers
    Probe,
}

/// A TCP address to listen on, or `None` for `off`.
#[derive(Clone, Copy)]
pub struct ListenAddress(pub Option<SocketAddr>);

fn parse_listen_address(text: &str) -> Result<ListenAddress, String> {
    if text == "off" {
        return Ok(ListenAddress(None));
    }
    match text.parse() {
        Ok(address) => Ok(ListenAddress(Some(address))),
        Err(_) => Err("expected an address such as 127.0.0.1:7070, or off".into()),
    }
}

fn parse_loopback_address(text: &str) -> Result<ListenAddress, String> {
    let listen_address = parse_listen_address(text)?;
    if listen_address
        .0
        .is_some_and(|address| !address.ip().is_loopback())
    {
        return Err("expected a loopback address, because the application API has no authentication".into());
    }
    Ok(listen_address)
}

fn parse_size(text: &str) -> Result<usize, String> {
    let size: ByteSize = serde_json::from_value(text.into()).map_err(|error| error.to_string())?;
    usize::try_from(size.bytes).map_err(|error| error.to_string())
}

fn parse_max_body(text: &str) -> Result<usize, String> {
    let byte_count = parse_size(text)?;
    if !(1..=1 << 30).contains(&byte_count) {
        return Err("expected a size from 1 byte to 1Gi".into());
    }
    Ok(byte_count)
}
