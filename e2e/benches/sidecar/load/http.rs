//! Minimal HTTP clients. They must use little CPU, because they share the cores with the measured process.

use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use bytes::{Buf, Bytes, BytesMut};
use http_body_util::{BodyExt, Full};
use hyper::client::conn::http2;
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpStream, UnixStream};

const TOKEN_HEADER: &str = "queueside-delivery";
/// The number of callers that share one HTTP/2 connection.
pub const STREAMS_PER_CONNECTION: usize = 100;

#[derive(Clone)]
pub enum Server {
    Http1(u16),
    H2c(u16),
    Unix(PathBuf),
}

/// A request that is encoded once and sent many times.
pub struct PreparedRequest {
    method: http::Method,
    path: String,
    content_type: &'static str,
    body: Bytes,
    /// The complete request, encoded as HTTP/1.1.
    encoded: Vec<u8>,
}

impl PreparedRequest {
    pub fn get(path: String) -> Self {
        Self::new(http::Method::GET, path, "application/json", Bytes::new())
    }

    pub fn post(path: String, body: Bytes) -> Self {
        Self::new(http::Method::POST, path, "application/octet-stream", body)
    }

    pub fn json(path: String, body: impl Into<Bytes>) -> Self {
        Self::new(http::Method::POST, path, "application/json", body.into())
    }

    fn new(method: http::Method, path: String, content_type: &'static str, body: Bytes) -> Self {
        let length = body.len();
        let head = format!(
            "{method} {path} HTTP/1.1\r\nhost: localhost\r\ncontent-type: {content_type}\r\ncontent-length: {length}\r\n\r\n"
        );
        Self {
            encoded: [head.as_bytes(), &body].concat(),
            method,
            path,
            content_type,
            body,
        }
    }
}

pub struct Response {
    pub token: Option<String>,
    pub body: Bytes,
}

pub trait Stream: AsyncRead + AsyncWrite + Unpin {}
impl<T: AsyncRead + AsyncWrite + Unpin> Stream for T {}

pub enum Client {
    Http1(Box<dyn Stream>, BytesMut),
    H2c(http2::SendRequest<Full<Bytes>>),
}

pub async fn connect_tcp(port: u16) -> Result<TcpStream> {
    let stream = TcpStream::connect(("127.0.0.1", port)).await?;
    stream.set_nodelay(true)?;
    Ok(stream)
}

impl Server {
    pub async fn connect(&self) -> Result<Client> {
        Ok(match self {
            Self::Http1(port) => Client::Http1(Box::new(connect_tcp(*port).await?), BytesMut::new()),
            Self::Unix(path) => Client::Http1(Box::new(UnixStream::connect(path).await?), BytesMut::new()),
            Self::H2c(port) => {
                let (sender, connection) =
                    http2::handshake(TokioExecutor::new(), TokioIo::new(connect_tcp(*port).await?)).await?;
                tokio::spawn(connection);
                Client::H2c(sender)
            }
        })
    }

    pub async fn connect_clients(&self, count: usize) -> Result<Vec<Client>> {
        let mut clients = Vec::new();
        for index in 0..count {
            clients.push(match clients.last() {
                Some(Client::H2c(shared)) if index % STREAMS_PER_CONNECTION != 0 => {
                    Client::H2c(shared.clone())
                }
                _ => self.connect().await?,
            });
        }
        Ok(clients)
    }
}

impl Client {
    /// Sends the request, and fails unless the status is 2xx.
    pub async fn send(&mut self, prepared: &PreparedRequest) -> Result<Response> {
        let (status, response) = match self {
            Self::Http1(stream, buffer) => {
                stream.write_all(&prepared.encoded).await?;
                read_response(stream, buffer).await?
            }
            Self::H2c(sender) => {
                let request = http::Request::builder()
                    .method(&prepared.method)
                    .uri(format!("http://localhost{}", prepared.path))
                    .header(http::header::CONTENT_TYPE, prepared.content_type)
                    .body(Full::new(prepared.body.clone()))?;
                let (head, body) = sender.send_request(request).await?.into_parts();
                let token = head
                    .headers
                    .get(TOKEN_HEADER)
                    .and_then(|token| token.to_str().ok())
                    .map(str::to_owned);
                (
                    head.status.as_u16(),
                    Response {
                        token,
                        body: body.collect().await?.to_bytes(),
                    },
                )
            }
        };
        ensure!(
            status / 100 == 2,
            "{} returned {status}: {}",
            prepared.path,
            String::from_utf8_lossy(&response.body)
        );
        Ok(response)
    }
}

async fn read_response(stream: &mut Box<dyn Stream>, buffer: &mut BytesMut) -> Result<(u16, Response)> {
    let (status, token, head_length, length) = loop {
        read_more(stream, buffer, 4096).await?;
        let mut headers = [httparse::EMPTY_HEADER; 32];
        let mut response = httparse::Response::new(&mut headers);
        let httparse::Status::Complete(head_length) = response.parse(buffer)? else {
            continue;
        };
        let header = |name: &str| {
            let header = response
                .headers
                .iter()
                .find(|header| header.name.eq_ignore_ascii_case(name))?;
            str::from_utf8(header.value).ok()
        };
        let length = match (header("content-length"), response.code) {
            (Some(length), _) => length.parse::<usize>()?,
            (None, Some(204)) => 0,
            (None, status) => bail!("a response with status {status:?} has no Content-Length"),
        };
        break (
            response.code.context("no status")?,
            header(TOKEN_HEADER).map(str::to_owned),
            head_length,
            length,
        );
    };
    buffer.advance(head_length);
    while buffer.len() < length {
        read_more(stream, buffer, length - buffer.len()).await?;
    }
    Ok((
        status,
        Response {
            token,
            body: buffer.split_to(length).freeze(),
        },
    ))
}

async fn read_more(
    stream: &mut Box<dyn Stream>,
    buffer: &mut BytesMut,
    additional_capacity: usize,
) -> Result<()> {
    buffer.reserve(additional_capacity);
    ensure!(
        stream.read_buf(buffer).await? > 0,
        "the server closed the connection"
    );
    Ok(())
}
