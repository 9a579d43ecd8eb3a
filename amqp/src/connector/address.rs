//! Parses a broker URL, and opens its TCP or TLS stream.

use std::sync::Arc;
use std::{fmt, io};

use anyhow::{Context as _, bail};
use queueside_tls::create_client_config;
use rustls::pki_types::ServerName;
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use url::{Host, Url};

use crate::driver::Transport;

const AMQP_PORT: u16 = 5672;
const AMQPS_PORT: u16 = 5671;

/// TLS certificates and keys, as PEM text.
#[derive(Clone, Default)]
pub struct TlsOptions {
    /// The CA certificates that verify the broker. Defaults to the system's roots.
    pub ca: Option<String>,
    /// The client certificate chain. Used only together with `key`.
    pub cert: Option<String>,
    /// The private key of the client certificate.
    pub key: Option<String>,
}

/// A validated broker URL. Displays as `host:port`.
pub struct Address {
    host: String,
    port: u16,
    tls: Option<(TlsConnector, ServerName<'static>)>,
}

impl Address {
    pub fn parse(url: &str, tls_options: &TlsOptions) -> anyhow::Result<Self> {
        let url = Url::parse(url)?;
        let host = match url.host().context("the host is missing")? {
            // Without the brackets that `Host` displays.
            Host::Ipv6(address) => address.to_string(),
            host => host.to_string(),
        };
        let tls = match url.scheme() {
            "amqp" => None,
            "amqps" => Some((
                create_tls_connector(tls_options)?,
                ServerName::try_from(host.clone())?,
            )),
            _ => bail!("the scheme must be amqp:// or amqps://"),
        };
        let default_port = if tls.is_some() { AMQPS_PORT } else { AMQP_PORT };
        Ok(Self {
            host,
            port: url.port().unwrap_or(default_port),
            tls,
        })
    }

    pub fn host(&self) -> &str {
        &self.host
    }

    pub fn uses_tls(&self) -> bool {
        self.tls.is_some()
    }

    pub async fn open_stream(&self) -> io::Result<Box<dyn Transport>> {
        #[cfg(any(test, feature = "test-peer"))]
        if let Some(stream) = crate::memory_transport::connect(&self.host) {
            return Ok(Box::new(stream?));
        }
        let socket = self.open_socket().await?;
        Ok(match &self.tls {
            Some((connector, server_name)) => Box::new(connector.connect(server_name.clone(), socket).await?),
            None => Box::new(socket),
        })
    }

    async fn open_socket(&self) -> io::Result<TcpStream> {
        let socket = TcpStream::connect((self.host.as_str(), self.port)).await?;
        socket.set_nodelay(true)?;
        Ok(socket)
    }
}

impl fmt::Display for Address {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{}:{}", self.host, self.port)
    }
}

fn create_tls_connector(options: &TlsOptions) -> anyhow::Result<TlsConnector> {
    let identity = options.cert.as_deref().zip(options.key.as_deref());
    Ok(Arc::new(create_client_config(options.ca.as_deref(), identity)?).into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn socket_has_nagle_algorithm_disabled() {
        let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("amqp://{}", listener.local_addr().unwrap());
        let address = Address::parse(&url, &TlsOptions::default()).unwrap();

        assert!(address.open_socket().await.unwrap().nodelay().unwrap());
    }
}
