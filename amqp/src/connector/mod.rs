//! Opens connections: TCP, TLS, SASL and the exchange of open frames.

mod address;
pub mod handshake;

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context as _, ensure};
use tokio::time::timeout;
use tokio_util::task::TaskTracker;

use self::address::Address;
pub use self::address::TlsOptions;
pub use self::handshake::Credentials;
use self::handshake::{Handshake, create_open_frame};
use crate::connection::Connection;
use crate::driver::{Driver, SharedConnection};
use crate::error::Error;
use crate::ids::generate_random_id;
use crate::memory_budget::MemoryBudget;

/// Covers everything from name resolution to the first session's begin.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(4);

/// The addresses, credentials and identity of the connections to one broker.
#[derive(Clone, Default)]
pub struct ConnectOptions {
    /// `amqp://` or `amqps://` URLs.
    pub urls: Vec<String>,
    /// The `hostname` of the open frame. Defaults to the URL's host.
    pub open_hostname: Option<String>,
    /// Without credentials, SASL EXTERNAL is used if there is a client certificate, and ANONYMOUS otherwise.
    pub credentials: Option<Credentials>,
    /// The certificates for `amqps://` URLs.
    pub tls: TlsOptions,
    /// The prefix of generated container ids.
    pub container_prefix: String,
}

/// Opens connections to one broker.
pub struct Connector {
    addresses: Vec<Address>,
    options: ConnectOptions,
    memory_budget: Arc<MemoryBudget>,
    driver_tasks: TaskTracker,
}

impl Connector {
    /// Validates `options`. `driver_tasks` tracks each connection until its socket is closed.
    ///
    /// # Errors
    /// There is no URL, or a URL or certificate is invalid.
    pub fn new(
        options: ConnectOptions,
        memory_budget: Arc<MemoryBudget>,
        driver_tasks: TaskTracker,
    ) -> anyhow::Result<Self> {
        ensure!(!options.urls.is_empty(), "urls must contain at least one URL");
        let mut addresses = Vec::new();
        for (index, url) in options.urls.iter().enumerate() {
            // The error gives the index, because a URL may contain a password.
            addresses.push(Address::parse(url, &options.tls).with_context(|| format!("URL {}", index + 1))?);
        }
        Ok(Self {
            addresses,
            options,
            memory_budget,
            driver_tasks,
        })
    }

    /// The number of URLs in the options.
    pub fn url_count(&self) -> usize {
        self.addresses.len()
    }

    /// Connects to the URL at `url_index`, modulo [`Self::url_count`]. `credentials` overrides those in the
    /// options, and `container_id` defaults to a generated id.
    ///
    /// # Errors
    /// [`ErrorKind::Unauthorized`](crate::ErrorKind::Unauthorized) if SASL fails. Every error starts with the
    /// host and port.
    pub async fn connect(
        &self,
        url_index: usize,
        credentials: Option<&Credentials>,
        container_id: Option<&str>,
    ) -> Result<Connection, Error> {
        let address = &self.addresses[url_index % self.addresses.len()];
        let result = match timeout(
            CONNECT_TIMEOUT,
            self.open_connection(address, credentials, container_id),
        )
        .await
        {
            Ok(result) => result,
            Err(_) => Err(Error::connection_lost(format!(
                "connect timed out after {CONNECT_TIMEOUT:?}"
            ))),
        };
        result.map_err(|error| error.with_context(&address.to_string()))
    }

    async fn open_connection(
        &self,
        address: &Address,
        credentials: Option<&Credentials>,
        container_id: Option<&str>,
    ) -> Result<Connection, Error> {
        let options = &self.options;
        let hostname = options.open_hostname.as_deref().unwrap_or(address.host());
        let credentials = credentials.or(options.credentials.as_ref());
        let has_certificate = address.uses_tls() && options.tls.cert.is_some();
        let container_id = match container_id {
            Some(container_id) => container_id.to_owned(),
            None => format!("{}{}", options.container_prefix, generate_random_id(12)),
        };

        let mut handshake = Handshake::new(address.open_stream().await?);
        handshake
            .authenticate(credentials, has_certificate, hostname)
            .await?;
        let remote_open = handshake
            .exchange_open_frames(&create_open_frame(container_id, hostname.to_owned()))
            .await?;
        let (stream, input) = handshake.into_parts();

        let shared = SharedConnection::new(remote_open, self.memory_budget.clone());
        self.driver_tasks
            .spawn(Driver::new(shared.clone(), stream, input).run());
        let connection = Connection::new(shared);
        // A broker that rejects the container id or virtual host may send its open frame before its close.
        if let Some(session) = connection.begin_session()? {
            session.wait_until_begun().await?;
        }
        Ok(connection)
    }
}
