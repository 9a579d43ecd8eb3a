//! The application-owned connections to all brokers. They are not affected by a config reload.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use queueside_config::Credentials;
use tokio::time::sleep;

use super::collection::ResourceCollection;
use super::connection::Connection;
use crate::error::{Error, ErrorKind};
use crate::ids::INSTANCE_ID;
use crate::limits::{CONNECTION_BYTES, MAX_CONNECTIONS, MAX_FIELD_BYTES};
use crate::registry::ActiveRegistry;

const MIN_EXPIRY_INTERVAL: Duration = Duration::from_millis(50);
const MAX_EXPIRY_INTERVAL: Duration = Duration::from_secs(10);

/// The options of [`ConnectionRegistry::open_connection`].
#[derive(Clone, Debug, Default)]
pub struct ConnectOptions {
    /// Defaults to the Endpoint's credentials.
    pub credentials: Option<Credentials>,
    /// The AMQP container id. Defaults to a random one.
    pub client_id: Option<String>,
}

impl ConnectOptions {
    fn validate(&self) -> Result<(), Error> {
        let credentials = self.credentials.iter();
        let mut values = credentials
            .flat_map(|credentials| [&credentials.username, &credentials.password.0])
            .chain(&self.client_id);
        if values.any(|value| value.is_empty() || value.len() > MAX_FIELD_BYTES || value.contains('\0')) {
            return Err(Error::bad_request(format!(
                "username, password and clientId must have 1 to {MAX_FIELD_BYTES} bytes, none of them NUL"
            )));
        }
        Ok(())
    }
}

/// Opens, finds and closes application-owned connections.
pub struct ConnectionRegistry {
    destinations: Arc<ActiveRegistry>,
    connections_by_broker: Mutex<BTreeMap<String, Arc<ResourceCollection<Connection>>>>,
}

impl ConnectionRegistry {
    pub(crate) fn new(destinations: Arc<ActiveRegistry>) -> Self {
        Self {
            destinations,
            connections_by_broker: Mutex::default(),
        }
    }

    fn get_collection(&self, broker_name: &str) -> Result<Arc<ResourceCollection<Connection>>, Error> {
        self.destinations.load().get_broker(broker_name)?;
        let create_collection = || {
            let parent = format!("broker {broker_name:?}");
            Arc::new(ResourceCollection::new("connection", parent, MAX_CONNECTIONS))
        };
        let mut collections = self.connections_by_broker.lock();
        Ok(collections
            .entry(broker_name.to_owned())
            .or_insert_with(create_collection)
            .clone())
    }

    /// Opens a connection to the broker `broker_name`. It is started.
    pub async fn open_connection(
        &self,
        broker_name: &str,
        options: ConnectOptions,
    ) -> Result<Arc<Connection>, Error> {
        options.validate()?;
        let broker = self.destinations.load().get_broker(broker_name)?.clone();
        let collection = self.get_collection(broker_name)?;
        collection.check_capacity()?;
        let reservation = broker.reserve_memory("another connection", CONNECTION_BYTES)?;
        let ConnectOptions {
            credentials,
            client_id,
        } = options;
        let connect = broker
            .connections
            .open_dedicated_connection(credentials.as_ref(), client_id.as_deref());
        let amqp = broker.with_acquire_timeout("a connection", connect).await?;
        let username = credentials.map(|credentials| credentials.username);
        let (_, connection) = collection.insert_with(|index| {
            let id = format!("{index}-{}", *INSTANCE_ID);
            Connection::new(
                id,
                broker,
                self.destinations.clone(),
                amqp,
                username,
                client_id,
                reservation,
            )
        })?;
        Ok(connection)
    }

    /// Returns a connection, and resets its idle time.
    pub fn get_connection(&self, broker_name: &str, id: &str) -> Result<Arc<Connection>, Error> {
        let connection = self
            .get_collection(broker_name)?
            .get(parse_connection_index(id)?)?;
        connection.reset_idle_time();
        Ok(connection)
    }

    /// Returns the connections to one broker, oldest first.
    pub fn list_connections(&self, broker_name: &str) -> Result<Vec<Arc<Connection>>, Error> {
        let connections = self.get_collection(broker_name)?.list();
        Ok(connections
            .into_iter()
            .map(|(_, connection)| connection)
            .collect())
    }

    /// Closes a connection with its sessions, which roll back.
    pub fn close_connection(&self, broker_name: &str, id: &str) -> Result<(), Error> {
        self.get_collection(broker_name)?
            .remove(parse_connection_index(id)?)?;
        Ok(())
    }

    pub(crate) fn close_all(&self) {
        for collection in self.connections_by_broker.lock().values() {
            collection.remove_all();
        }
    }

    /// Closes sessions and connections that have been unused for `idle_timeout`. It never returns.
    pub(crate) async fn run_expiry_loop(&self, idle_timeout: Duration) {
        loop {
            sleep((idle_timeout / 4).clamp(MIN_EXPIRY_INTERVAL, MAX_EXPIRY_INTERVAL)).await;
            for collection in self.connections_by_broker.lock().values() {
                collection.remove_where(|connection| {
                    connection.close_idle_sessions(idle_timeout);
                    connection.is_idle_for(idle_timeout)
                });
            }
        }
    }
}

/// A connection id is `<index>-<instance id>`, so that one from before a restart is recognized.
fn parse_connection_index(id: &str) -> Result<u64, Error> {
    let parts = id
        .split_once('-')
        .and_then(|(index, instance_id)| Some((index.parse().ok()?, instance_id)));
    match parts {
        Some((index, instance_id)) if instance_id == *INSTANCE_ID => Ok(index),
        Some(_) => Err(Error::new(
            ErrorKind::Gone,
            format!("the connection {id:?} is from before the sidecar restarted"),
        )),
        None => Err(Error::new(
            ErrorKind::NotFound,
            format!("{id:?} is not a connection id such as 0-k3f9x2"),
        )),
    }
}
