//! The async handle of a session.

use std::future::poll_fn;
use std::sync::Arc;
use std::task::Poll;

use super::Connection;
use crate::engine::SessionState;
use crate::error::Error;
use crate::frame::WriteBuffer;
use crate::memory_budget::Account;

/// A session. It ends when its last clone and its last link are dropped.
#[derive(Clone)]
pub struct Session(Arc<SessionInner>);

struct SessionInner {
    connection: Connection,
    channel: u16,
}

impl Session {
    pub(super) fn new(connection: Connection, channel: u16) -> Self {
        Self(Arc::new(SessionInner { connection, channel }))
    }

    /// The connection that the session belongs to.
    pub fn connection(&self) -> &Connection {
        &self.0.connection
    }

    /// Runs `access` under the engine's lock. It must not produce output, because the driver is not woken.
    pub(crate) fn with_state<T>(&self, access: impl FnOnce(&mut SessionState) -> T) -> T {
        let mut engine = self.connection().shared().engine.lock();
        let (session, _) = engine.session(self.0.channel);
        access(session)
    }

    /// Runs `update` under the engine's lock, and wakes the driver to write its output.
    pub(crate) fn update_state<T>(&self, update: impl FnOnce(&mut SessionState, &mut WriteBuffer) -> T) -> T {
        let shared = self.connection().shared();
        let mut engine = shared.engine.lock();
        let (session, output) = engine.session(self.0.channel);
        shared.driver_waker.wake();
        update(session, output)
    }

    /// Waits until `is_satisfied` returns true or the session has failed.
    pub(crate) async fn wait_until(
        &self,
        mut is_satisfied: impl FnMut(&mut SessionState) -> bool,
    ) -> Result<(), Error> {
        poll_fn(|cx| {
            self.with_state(|session| {
                if let Some(error) = session.error() {
                    return Poll::Ready(Err(error.clone()));
                }
                if is_satisfied(session) {
                    return Poll::Ready(Ok(()));
                }
                session.wakers.register(cx.waker());
                Poll::Pending
            })
        })
        .await
    }

    /// Waits for the broker's begin frame.
    ///
    /// # Errors
    /// The session or its connection has ended.
    pub async fn wait_until_begun(&self) -> Result<(), Error> {
        self.wait_until(|session| session.is_mapped()).await
    }

    /// Returns the error that ended the session, or `None` while it is open.
    pub fn get_error(&self) -> Option<Error> {
        self.with_state(|session| session.error().cloned())
    }

    /// Returns false if the session has ended, or if one of its links has stalled. The session may be the
    /// cause of the stall, so it should get no new links.
    pub fn is_healthy(&self) -> bool {
        self.with_state(|session| session.is_healthy())
    }

    /// Returns the account that the session's window and received messages count against.
    pub fn get_memory_account(&self) -> Arc<Account> {
        self.with_state(|session| session.budget.account().clone())
    }

    /// Marks a new session as one that is created on demand, so that it does not use up a destination's share of
    /// the memory budget.
    pub fn use_spare_share(&self) {
        self.with_state(|session| session.budget.use_spare_share());
    }

    /// Returns true if a send on any of its links waits for an outcome.
    pub fn has_unconfirmed_sends(&self) -> bool {
        self.with_state(|session| session.has_unconfirmed_sends())
    }

    /// The number of link handles in use, including those of links that are detaching.
    pub fn link_count(&self) -> usize {
        self.with_state(|session| session.link_count())
    }

    /// The maximum number of links. It reflects the broker's `handle-max` once the session has begun.
    pub fn max_links(&self) -> usize {
        self.with_state(|session| session.max_links())
    }
}

impl Drop for SessionInner {
    fn drop(&mut self) {
        let shared = self.connection.shared();
        shared.engine.lock().release_session(self.channel);
        shared.driver_waker.wake();
    }
}
