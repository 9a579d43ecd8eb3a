//! Keeps one primary connection to a broker open, and opens overflow connections when the broker's
//! `channel-max` allows no more sessions on it.
//!
//! One task reconnects the primary connection, trying the broker's URLs in turn. Methods that need a connection
//! wait for it without a limit, so callers bound them with [`ConnectionManager::with_deadline`].

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use queueside_amqp::{ConnectOptions, Connection, Connector, MemoryBudget, Session, TlsOptions};
use queueside_config::{BrokerConfig, Credentials};
use tokio::sync::{Mutex, Notify, watch};
use tokio::time::{Instant, timeout_at};
use tokio_util::task::{AbortOnDropHandle, TaskTracker};

use crate::backoff::Backoff;
use crate::deadline::Deadline;
use crate::error::{Error, ErrorKind};
use crate::metrics::METRICS;

/// A connection that lasted less than this does not reset the reconnect backoff.
const MIN_STABLE_DURATION: Duration = Duration::from_secs(2);

#[derive(Clone)]
enum ConnectionState {
    Disconnected { reason: String },
    Connected(PrimaryConnection),
}

#[derive(Clone)]
struct PrimaryConnection {
    connection: Connection,
    url_index: usize,
    /// Starts at 1, and increases with every reconnect.
    generation: u64,
}

impl ConnectionState {
    fn get_open_connection(&self) -> Option<&PrimaryConnection> {
        match self {
            Self::Connected(primary) if primary.connection.get_error().is_none() => Some(primary),
            _ => None,
        }
    }
}

/// The generation of the connection on which one particular attach last succeeded, or 0.
#[derive(Default)]
pub struct AttachProbeCache(AtomicU64);

pub struct ConnectionManager {
    broker_name: String,
    connector: Arc<Connector>,
    errors_end_session: bool,
    state: watch::Sender<ConnectionState>,
    overflow_connections: Mutex<Vec<Connection>>,
    reconnect_task: AbortOnDropHandle<()>,
}

impl ConnectionManager {
    /// Starts connecting. `state_changed` is notified after every connect and disconnect.
    pub fn start(
        broker_name: &str,
        config: &BrokerConfig,
        memory_budget: Arc<MemoryBudget>,
        connection_tasks: TaskTracker,
        state_changed: Arc<Notify>,
    ) -> anyhow::Result<Self> {
        let connector = Arc::new(Connector::new(
            to_connect_options(config),
            memory_budget,
            connection_tasks,
        )?);
        let state = watch::Sender::new(ConnectionState::Disconnected {
            reason: "still connecting".into(),
        });
        let reconnect_task = tokio::spawn(run_reconnect_loop(
            broker_name.to_owned(),
            connector.clone(),
            state.clone(),
            state_changed,
        ));
        Ok(Self {
            broker_name: broker_name.to_owned(),
            connector,
            errors_end_session: config.capabilities.errors_end_session,
            state,
            overflow_connections: Mutex::default(),
            reconnect_task: AbortOnDropHandle::new(reconnect_task),
        })
    }

    pub fn is_connected(&self) -> bool {
        self.state.borrow().get_open_connection().is_some()
    }

    pub fn count_connections(&self) -> usize {
        let overflow_count = self
            .overflow_connections
            .try_lock()
            .map_or(0, |connections| connections.len());
        usize::from(self.is_connected()) + overflow_count
    }

    /// Returns a `BrokerUnavailable` error if the primary connection is not open.
    pub fn get_connection_error(&self) -> Option<Error> {
        let reason = match &*self.state.borrow() {
            ConnectionState::Disconnected { reason } => reason.clone(),
            ConnectionState::Connected(primary) => primary.connection.get_error()?.to_string(),
        };
        Some(Error::new(
            ErrorKind::BrokerUnavailable,
            format!("the broker {:?} is not connected: {reason}", self.broker_name),
        ))
    }

    /// Returns the error for a wait for `resource` that reached `deadline`: `BrokerUnavailable` during an
    /// outage, and otherwise `Busy`.
    pub fn acquire_timeout_error(&self, deadline: Deadline, resource: &str) -> Error {
        self.get_connection_error().unwrap_or_else(|| {
            Error::new(
                ErrorKind::Busy,
                format!("timed out after {deadline} waiting for {resource}"),
            )
        })
    }

    /// Runs `operation`, which waits for `resource`, until `deadline`.
    pub async fn with_deadline<T>(
        &self,
        deadline: Deadline,
        resource: &str,
        operation: impl Future<Output = Result<T, Error>>,
    ) -> Result<T, Error> {
        match timeout_at(deadline.instant(), operation).await {
            Ok(result) => result,
            Err(_) => Err(self.acquire_timeout_error(deadline, resource)),
        }
    }

    async fn wait_for_connection(&self) -> PrimaryConnection {
        let mut state = self.state.subscribe();
        loop {
            if let Some(primary) = state.borrow_and_update().get_open_connection() {
                return primary.clone();
            }
            // This cannot fail, because `self` holds the sender.
            let _ = state.changed().await;
        }
    }

    /// Begins a session on a shared connection. It does not wait for the broker's `begin`.
    pub async fn begin_session(&self) -> Result<Session, Error> {
        let primary = self.wait_for_connection().await;
        if let Some(session) = primary.connection.begin_session()? {
            return Ok(session);
        }
        let mut overflow_connections = self.overflow_connections.lock().await;
        for connection in overflow_connections.iter() {
            if let Ok(Some(session)) = connection.begin_session() {
                return Ok(session);
            }
        }
        let connection = self.connector.connect(primary.url_index, None, None).await?;
        overflow_connections.push(connection.clone());
        begin_session_on(&connection)
    }

    /// Calls `attach(None)`, which must attach a link on `shared_session`.
    ///
    /// On a broker where a refused attach ends the session, and so its other links, `attach` must first succeed
    /// on a temporary session, which it is passed. `probe_cache` limits that to once for each connection.
    pub async fn attach_after_probe<T, F>(
        &self,
        shared_session: &Session,
        probe_cache: &AttachProbeCache,
        attach: impl Fn(Option<Session>) -> F,
    ) -> Result<T, Error>
    where
        F: Future<Output = Result<T, Error>>,
    {
        let generation = self.wait_for_connection().await.generation;
        let is_probed = probe_cache.0.load(Relaxed) == generation;
        if self.errors_end_session && !is_probed && shared_session.link_count() > 0 {
            attach(Some(self.begin_session().await?)).await?;
        }
        let result = attach(None).await;
        let probed_generation = if result.is_ok() { generation } else { 0 };
        probe_cache.0.store(probed_generation, Relaxed);
        result
    }

    /// Opens a connection that is not shared and is not reconnected.
    pub async fn open_dedicated_connection(
        &self,
        credentials: Option<&Credentials>,
        client_id: Option<&str>,
    ) -> Result<Connection, Error> {
        let url_index = self.wait_for_connection().await.url_index;
        let credentials = credentials.map(to_amqp_credentials);
        Ok(self
            .connector
            .connect(url_index, credentials.as_ref(), client_id)
            .await?)
    }

    /// Closes overflow connections that have failed or have no sessions. A failed one counts as a reconnect,
    /// because the users of its sessions begin them again on another connection.
    pub fn evict_unused(&self) {
        let Ok(mut connections) = self.overflow_connections.try_lock() else {
            return;
        };
        connections.retain(|connection| {
            let Some(error) = connection.get_error() else {
                return connection.is_shared();
            };
            tracing::warn!(broker = self.broker_name, %error, "overflow connection lost");
            METRICS.reconnects.with_label_values(&[&self.broker_name]).inc();
            false
        });
    }

    /// Closes all shared connections, and stops reconnecting.
    pub fn close(&self) {
        self.reconnect_task.abort();
        let previous_state = self.state.send_replace(ConnectionState::Disconnected {
            reason: Error::shutting_down().detail,
        });
        if let ConnectionState::Connected(primary) = previous_state {
            primary.connection.close();
        }
        if let Ok(mut connections) = self.overflow_connections.try_lock() {
            for connection in connections.drain(..) {
                connection.close();
            }
        }
    }
}

/// Begins a session on `connection`, or fails with `Busy` if the broker allows no more.
pub fn begin_session_on(connection: &Connection) -> Result<Session, Error> {
    connection.begin_session()?.ok_or_else(|| {
        Error::new(
            ErrorKind::Busy,
            "the broker allows no more sessions on this connection (its channel-max)",
        )
    })
}

fn to_connect_options(config: &BrokerConfig) -> ConnectOptions {
    ConnectOptions {
        urls: config.urls.clone(),
        open_hostname: config.open_hostname.clone(),
        credentials: config.login.as_ref().map(to_amqp_credentials),
        tls: TlsOptions {
            ca: config.tls.ca.clone(),
            cert: config.tls.cert.clone(),
            key: config.tls.key.as_ref().map(|key| key.0.clone()),
        },
        container_prefix: config.container_prefix.clone(),
    }
}

fn to_amqp_credentials(credentials: &Credentials) -> queueside_amqp::Credentials {
    queueside_amqp::Credentials {
        username: credentials.username.clone(),
        password: credentials.password.0.clone(),
    }
}

async fn run_reconnect_loop(
    broker: String,
    connector: Arc<Connector>,
    state: watch::Sender<ConnectionState>,
    state_changed: Arc<Notify>,
) {
    let reconnects = METRICS.reconnects.with_label_values(&[&broker]);
    let mut backoff = Backoff::for_broker();
    let mut generation = 0;
    let mut failure_count = 0;
    let mut is_outage_logged = false;
    for url_index in (0..connector.url_count()).cycle() {
        let error = match connector.connect(url_index, None, None).await {
            Ok(connection) => {
                tracing::info!(broker, "broker connected");
                if generation > 0 {
                    reconnects.inc();
                }
                generation += 1;
                failure_count = 0;
                is_outage_logged = false;
                let connected_at = Instant::now();
                let closed = connection.wait_until_closed();
                state.send_replace(ConnectionState::Connected(PrimaryConnection {
                    connection,
                    url_index,
                    generation,
                }));
                state_changed.notify_one();
                let error = closed.await;
                if connected_at.elapsed() >= MIN_STABLE_DURATION {
                    backoff.reset();
                }
                error
            }
            Err(error) => {
                failure_count += 1;
                error
            }
        };
        if !is_outage_logged {
            tracing::warn!(broker, %error, "broker unreachable");
            is_outage_logged = true;
        }
        state.send_replace(ConnectionState::Disconnected {
            reason: error.to_string(),
        });
        state_changed.notify_one();
        // Back off after a lost connection, and after each full pass over the URLs.
        if failure_count % connector.url_count() == 0 {
            backoff.wait().await;
        }
    }
}
