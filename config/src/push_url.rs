//! The URL of a push handler. Parsing accepts only loopback addresses and Unix sockets.

use std::path::PathBuf;
use std::str::FromStr;

use url::{Host, Position, Url};

/// A validated `push.url` or `push.errorUrl`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum PushUrl {
    /// `http://127.0.0.1:8080/stock`.
    Tcp {
        /// `localhost` or a loopback address, without brackets.
        host: String,
        /// The TCP port.
        port: u16,
        /// The path and query.
        path: String,
    },
    /// `unix:/run/app.sock:/stock`.
    Unix {
        /// The absolute path of the socket.
        socket: PathBuf,
        /// The path and query. Default: `/`.
        path: String,
    },
}

/// Why a string is not a valid [`PushUrl`].
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum PushUrlError {
    /// It is neither an `http://` URL without credentials nor a `unix:` URL with an absolute path.
    #[error("expected a URL such as http://127.0.0.1:8080/path or unix:/run/app.sock:/path")]
    Malformed,
    /// The host is not a loopback address.
    #[error("{0} is not local: the host must be localhost, 127.0.0.1 or [::1]")]
    NotLocal(String),
}

impl FromStr for PushUrl {
    type Err = PushUrlError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        if let Some(rest) = text.strip_prefix("unix:") {
            let (socket, path) = rest.split_once(':').unwrap_or((rest, "/"));
            if !socket.starts_with('/') || !path.starts_with('/') {
                return Err(PushUrlError::Malformed);
            }
            let url = parse_http_url(&format!("http://localhost{path}"))?;
            return Ok(Self::Unix {
                socket: socket.into(),
                path: get_path_and_query(&url),
            });
        }
        let url = parse_http_url(text)?;
        let host = match url.host().ok_or(PushUrlError::Malformed)? {
            Host::Domain("localhost") => "localhost".to_owned(),
            Host::Ipv4(address) if address.is_loopback() => address.to_string(),
            Host::Ipv6(address) if address.is_loopback() => address.to_string(),
            remote_host => return Err(PushUrlError::NotLocal(remote_host.to_string())),
        };
        Ok(Self::Tcp {
            host,
            port: url.port().unwrap_or(80),
            path: get_path_and_query(&url),
        })
    }
}

fn parse_http_url(text: &str) -> Result<Url, PushUrlError> {
    Url::parse(text)
        .ok()
        .filter(|url| url.scheme() == "http" && url.username().is_empty() && url.password().is_none())
        .ok_or(PushUrlError::Malformed)
}

fn get_path_and_query(url: &Url) -> String {
    url[Position::BeforePath..Position::AfterQuery].to_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn local_url_is_parsed_with_its_query() {
        let tcp = |host: &str, port, path: &str| {
            Ok(PushUrl::Tcp {
                host: host.into(),
                port,
                path: path.into(),
            })
        };
        assert_eq!(
            "http://127.0.0.1:8080/a?b=c".parse(),
            tcp("127.0.0.1", 8080, "/a?b=c")
        );
        assert_eq!("http://[::1]".parse(), tcp("::1", 80, "/"));
        assert_eq!(
            "unix:/run/app.sock:/a b?c=d:e".parse(),
            Ok(PushUrl::Unix {
                socket: "/run/app.sock".into(),
                path: "/a%20b?c=d:e".into()
            })
        );
    }

    #[test]
    fn remote_or_malformed_url_is_rejected() {
        for text in [
            "http://shop.example/",
            "http://localhost.shop.example/",
            "http://localhost@shop.example/",
            "http://192.0.2.1/",
            "https://localhost/",
            "unix:app.sock",
            "localhost:8080",
        ] {
            assert!(text.parse::<PushUrl>().is_err(), "{text}");
        }
    }
}
