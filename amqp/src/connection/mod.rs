//! The async handles of a connection and of its sessions.

mod session;

use std::sync::Arc;

use fe2o3_amqp_types::primitives::Value;

pub use self::session::Session;
use crate::driver::SharedConnection;
use crate::error::Error;

/// An open connection. It closes when its last clone and its last session are dropped.
#[derive(Clone)]
pub struct Connection(Arc<ConnectionInner>);

/// Closes the connection when dropped. The driver holds only `shared`, so it does not keep the connection
/// open.
struct ConnectionInner {
    shared: Arc<SharedConnection>,
}

impl Connection {
    pub(crate) fn new(shared: Arc<SharedConnection>) -> Self {
        Self(Arc::new(ConnectionInner { shared }))
    }

    fn shared(&self) -> &SharedConnection {
        &self.0.shared
    }

    /// Begins a session, which is usable immediately. Returns `None` at the broker's `channel-max`.
    ///
    /// # Errors
    /// The connection has closed or failed.
    pub fn begin_session(&self) -> Result<Option<Session>, Error> {
        let channel = self.shared().engine.lock().begin_session()?;
        self.shared().driver_waker.wake();
        Ok(channel.map(|channel| Session::new(self.clone(), channel)))
    }

    /// Returns the error that ended the connection, or `None` while it is open.
    pub fn get_error(&self) -> Option<Error> {
        self.shared().engine.lock().error().cloned()
    }

    pub(crate) fn get_bytes_read(&self) -> u64 {
        self.shared().engine.lock().bytes_read()
    }

    /// Resolves with the cause when the connection has ended. The future does not keep the connection open.
    pub fn wait_until_closed(&self) -> impl Future<Output = Error> + use<> {
        let shared = self.0.shared.clone();
        async move {
            shared.closed.cancelled().await;
            let error = shared.engine.lock().error().cloned();
            error.unwrap_or_else(|| Error::connection_lost("the connection was closed"))
        }
    }

    /// Closes the connection, even if other handles refer to it.
    pub fn close(&self) {
        self.0.close();
    }

    /// Returns true if both handles refer to the same connection.
    pub fn is_same(&self, connection: &Self) -> bool {
        Arc::ptr_eq(&self.0, &connection.0)
    }

    /// Returns true if a session or another clone refers to the connection.
    pub fn is_shared(&self) -> bool {
        Arc::strong_count(&self.0) > 1
    }

    /// Returns true if the broker's open frame offers `capability`, such as `ANONYMOUS-RELAY`.
    pub fn offers_capability(&self, capability: &str) -> bool {
        let Some(capabilities) = &self.shared().remote_open.offered_capabilities else {
            return false;
        };
        capabilities.iter().any(|offered| offered.as_str() == capability)
    }

    /// Returns a text property of the broker's open frame, such as `product` or `version`.
    pub fn get_peer_property(&self, name: &str) -> Option<String> {
        match self.shared().remote_open.properties.as_ref()?.get(name)? {
            Value::String(text) => Some(text.clone()),
            Value::Symbol(text) => Some(text.0.clone()),
            _ => None,
        }
    }
}

impl ConnectionInner {
    fn close(&self) {
        self.shared.engine.lock().close();
        self.shared.driver_waker.wake();
    }
}

impl Drop for ConnectionInner {
    fn drop(&mut self) {
        self.close();
    }
}
