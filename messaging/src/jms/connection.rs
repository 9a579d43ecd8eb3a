//! One application-owned connection and its sessions.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use queueside_amqp as amqp;
use queueside_config::Feature;
use tokio::sync::watch;
use tokio::time::Instant;
use tokio_util::task::AbortOnDropHandle;

use super::collection::{Closeable, ResourceCollection};
use super::error_log::{ErrorLog, ErrorRecord};
use super::session::{Session, SessionDependencies};
use super::session_state::AcknowledgeMode;
use crate::broker::{BrokerClient, DedicatedSession};
use crate::error::Error;
use crate::limits::{MAX_SESSIONS, SESSION_BYTES};
use crate::memory::Reservation;
use crate::registry::ActiveRegistry;

/// What the broker says about itself, and what it supports.
#[derive(Clone, Debug)]
pub struct ConnectionMetadata {
    /// The `product` property of the broker's open frame.
    pub product: Option<String>,
    /// The `version` property of the broker's open frame.
    pub version: Option<String>,
    /// The features that the config lists for the broker.
    pub features: BTreeSet<Feature>,
}

/// A dedicated AMQP connection. When it fails, its sessions fail permanently.
pub struct Connection {
    id: String,
    broker: Arc<BrokerClient>,
    destinations: Arc<ActiveRegistry>,
    amqp: amqp::Connection,
    username: Option<String>,
    client_id: Option<String>,
    is_started: watch::Sender<bool>,
    errors: Arc<ErrorLog>,
    sessions: ResourceCollection<Session>,
    last_used_at: Mutex<Instant>,
    /// Adds the reason why the connection closed to `errors`.
    _close_watcher: AbortOnDropHandle<()>,
    _reservation: Reservation,
}

impl Connection {
    pub(super) fn new(
        id: String,
        broker: Arc<BrokerClient>,
        destinations: Arc<ActiveRegistry>,
        amqp: amqp::Connection,
        username: Option<String>,
        client_id: Option<String>,
        reservation: Reservation,
    ) -> Self {
        let errors = Arc::<ErrorLog>::default();
        let closed = amqp.wait_until_closed();
        let watcher_errors = errors.clone();
        let close_watcher = tokio::spawn(async move { watcher_errors.push(closed.await.to_string()) });
        Self {
            sessions: ResourceCollection::new("session", format!("connection {id:?}"), MAX_SESSIONS),
            id,
            broker,
            destinations,
            amqp,
            username,
            client_id,
            is_started: watch::Sender::new(true),
            errors,
            last_used_at: Mutex::new(Instant::now()),
            _close_watcher: AbortOnDropHandle::new(close_watcher),
            _reservation: reservation,
        }
    }

    /// Returns the id, which is unique for its broker.
    pub fn id(&self) -> &str {
        &self.id
    }

    /// Returns the broker's name in the Endpoint's config.
    pub fn broker_name(&self) -> &str {
        &self.broker.name
    }

    /// Returns the username, or `None` if the connection uses the Endpoint's credentials.
    pub fn username(&self) -> Option<&str> {
        self.username.as_deref()
    }

    /// Returns the client id that the connection was opened with.
    pub fn client_id(&self) -> Option<&str> {
        self.client_id.as_deref()
    }

    /// Returns false once the connection has failed.
    pub fn is_connected(&self) -> bool {
        self.amqp.get_error().is_none()
    }

    /// Returns whether its consumers deliver messages.
    pub fn is_started(&self) -> bool {
        *self.is_started.borrow()
    }

    /// Resumes or pauses delivery. Sending is not affected.
    pub fn set_started(&self, is_started: bool) {
        self.is_started.send_replace(is_started);
    }

    /// Returns the broker's product, version and features.
    pub fn get_metadata(&self) -> ConnectionMetadata {
        ConnectionMetadata {
            product: self.amqp.get_peer_property("product"),
            version: self.amqp.get_peer_property("version"),
            features: self.broker.config.capabilities.features.clone(),
        }
    }

    /// Returns the most recent errors, oldest first.
    pub fn list_errors(&self) -> Vec<ErrorRecord> {
        self.errors.list()
    }

    /// Opens a session, and waits until the broker has begun it.
    pub async fn open_session(&self, mode: AcknowledgeMode) -> Result<Arc<Session>, Error> {
        if mode == AcknowledgeMode::Transacted {
            self.broker
                .codec
                .require_feature(Feature::Transactions, "a transacted session")?;
        }
        self.sessions.check_capacity()?;
        let reservation = self.broker.reserve_memory("another session", SESSION_BYTES)?;
        let dedicated_session = DedicatedSession::begin(&self.amqp)?;
        dedicated_session.amqp().use_spare_share();
        let begin = async { Ok(dedicated_session.amqp().wait_until_begun().await?) };
        self.broker.with_acquire_timeout("a session", begin).await?;
        let dependencies = SessionDependencies {
            broker: self.broker.clone(),
            destinations: self.destinations.clone(),
            is_started: self.is_started.subscribe(),
            errors: self.errors.clone(),
        };
        let (_, session) = self
            .sessions
            .insert_with(|id| Session::new(id, mode, dedicated_session, dependencies, reservation))?;
        Ok(session)
    }

    /// Returns a session, and resets its idle time.
    pub fn get_session(&self, id: u64) -> Result<Arc<Session>, Error> {
        let session = self.sessions.get(id)?;
        session.reset_idle_time();
        Ok(session)
    }

    /// Returns the sessions, oldest first.
    pub fn list_sessions(&self) -> Vec<Arc<Session>> {
        self.sessions
            .list()
            .into_iter()
            .map(|(_, session)| session)
            .collect()
    }

    /// Closes a session with its resources, and rolls it back. It does not wait for running operations.
    pub fn close_session(&self, id: u64) -> Result<(), Error> {
        self.sessions.remove(id)?;
        Ok(())
    }

    pub(super) fn reset_idle_time(&self) {
        *self.last_used_at.lock() = Instant::now();
    }

    pub(super) fn close_idle_sessions(&self, idle_timeout: Duration) {
        self.sessions
            .remove_where(|session| session.is_idle_for(idle_timeout));
    }

    pub(super) fn is_idle_for(&self, idle_timeout: Duration) -> bool {
        self.sessions.is_empty() && self.last_used_at.lock().elapsed() >= idle_timeout
    }
}

impl Closeable for Connection {
    fn close(&self) {
        self.sessions.remove_all();
    }
}
