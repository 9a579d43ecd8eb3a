//! Sessions with a single user: an application-owned session, an atomic batch or a transacted handler.
//!
//! A [`DedicatedSession`] caches its sending links and its transaction coordinator link. It does not track
//! transactions, so only a session with none open may be returned to the [`TransactedSessionPool`].

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use queueside_amqp::{
    Connection, Coordinator, EncodedMessage, OutcomeFuture, Sender, Session, TransactionId,
};
use queueside_config::Terminus;
use tokio::sync::{Semaphore, SemaphorePermit};
use tokio::time::Instant;

use super::connection_manager::{ConnectionManager, begin_session_on};
use crate::codec::to_amqp_terminus;
use crate::error::Error;

pub struct DedicatedSession {
    amqp: Session,
    coordinator: Option<Coordinator>,
    /// By target. `None` is the anonymous link.
    senders: HashMap<Option<Terminus>, Sender>,
}

impl DedicatedSession {
    /// Begins a session on `connection`. It does not wait for the broker's `begin`.
    pub fn begin(connection: &Connection) -> Result<Self, Error> {
        Ok(Self::new(begin_session_on(connection)?))
    }

    fn new(amqp: Session) -> Self {
        Self {
            amqp,
            coordinator: None,
            senders: HashMap::new(),
        }
    }

    pub fn amqp(&self) -> &Session {
        &self.amqp
    }

    /// Returns the coordinator link of the transaction that was declared last.
    pub fn coordinator(&self) -> Option<&Coordinator> {
        self.coordinator.as_ref()
    }

    pub async fn declare_transaction(&mut self) -> Result<TransactionId, Error> {
        let coordinator = match self.coordinator.take().filter(Coordinator::is_open) {
            Some(coordinator) => coordinator,
            None => Coordinator::attach(&self.amqp).await?,
        };
        Ok(self.coordinator.insert(coordinator).declare().await?)
    }

    /// Waits for credit and writes `message` to `terminus`. After an error the message was not written.
    pub async fn write(
        &mut self,
        terminus: &Option<Terminus>,
        message: &EncodedMessage,
        transaction_id: Option<&TransactionId>,
    ) -> Result<OutcomeFuture, Error> {
        if !self.senders.get(terminus).is_some_and(Sender::is_open) {
            let link = Sender::attach(&self.amqp, terminus.as_ref().map(to_amqp_terminus)).await?;
            self.senders.insert(terminus.clone(), link);
        }
        Ok(self.senders[terminus]
            .write(message, transaction_id, &mut None)
            .await?)
    }
}

struct IdleSession {
    session: DedicatedSession,
    idle_since: Instant,
}

/// Keeps the sessions of atomic batches and transacted listeners open between transactions.
pub struct TransactedSessionPool {
    connections: Arc<ConnectionManager>,
    idle_sessions: Mutex<Vec<IdleSession>>,
    batch_permits: Semaphore,
}

impl TransactedSessionPool {
    pub fn new(connections: Arc<ConnectionManager>, max_concurrent_batches: usize) -> Self {
        Self {
            connections,
            idle_sessions: Mutex::default(),
            batch_permits: Semaphore::new(max_concurrent_batches),
        }
    }

    /// Returns a session on `connection`. A transaction can only ack deliveries from its own connection.
    pub fn checkout_on(&self, connection: &Connection) -> Result<DedicatedSession, Error> {
        match self.take_idle(|candidate| candidate.is_same(connection)) {
            Some(session) => Ok(session),
            None => DedicatedSession::begin(connection),
        }
    }

    /// Waits for a batch permit and a session on any connection. The caller bounds the wait.
    pub async fn checkout_for_batch(&self) -> Result<(SemaphorePermit<'_>, DedicatedSession), Error> {
        let permit = self
            .batch_permits
            .acquire()
            .await
            .map_err(|_| Error::shutting_down())?;
        let session = match self.take_idle(|_| true) {
            Some(session) => session,
            None => DedicatedSession::new(self.connections.begin_session().await?),
        };
        Ok((permit, session))
    }

    fn take_idle(&self, is_suitable: impl Fn(&Connection) -> bool) -> Option<DedicatedSession> {
        let mut idle_sessions = self.idle_sessions.lock();
        let index = idle_sessions.iter().rposition(|idle| {
            idle.session.amqp.is_healthy() && is_suitable(idle.session.amqp.connection())
        })?;
        Some(idle_sessions.remove(index).session)
    }

    /// Returns a session that has no open transaction to the pool.
    pub fn release(&self, session: DedicatedSession) {
        let idle_since = Instant::now();
        self.idle_sessions
            .lock()
            .push(IdleSession { session, idle_since });
    }

    /// Closes sessions that have failed or have been idle for `idle_timeout`.
    pub fn evict_idle(&self, idle_timeout: Duration) {
        self.idle_sessions
            .lock()
            .retain(|idle| idle.session.amqp.is_healthy() && idle.idle_since.elapsed() < idle_timeout);
    }
}
