//! An HTTP/1.1 client for one URL of the application, with a pool of keep-alive connections.
//!
//! It distinguishes a request that was never written from one that the application may have received, because
//! only the latter counts as a delivery attempt. Only the former is retried.
//!
//! It follows 307 and 308 within the same server. Of a response that is not 2xx it reads only the start, so that
//! neither the size nor the fate of the body hides the status.

use std::error::Error;
use std::time::Duration;

use anyhow::Context;
use bytes::Bytes;
use http::header::{HOST, LOCATION};
use http::{HeaderMap, Method, Request, Response, StatusCode, Uri};
use http_body_util::{BodyExt, Full};
use hyper::body::{Body, Incoming};
use hyper::client::conn::http1::{SendRequest, handshake};
use parking_lot::Mutex;
use queueside_config::PushUrl;
use queueside_messaging::ResponderResponse;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpStream, UnixStream};
use tokio::time::{Instant, timeout, timeout_at};

use super::redirect::RedirectResolver;
use crate::body_budget::{BodyBudget, BodyPermit};
use crate::http_common::coalescing_io::CoalescingIo;

/// Shorter than the keep-alive timeout of common servers. A request on a connection that the server is
/// closing is indistinguishable from a handler crash, and would count as a delivery attempt.
const IDLE_TIMEOUT: Duration = Duration::from_millis(900);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);
/// How long the start of a response's body may take after a status that is not 2xx.
const ERROR_BODY_TIMEOUT: Duration = Duration::from_secs(1);
/// A server may refuse a larger request without reading its body, which then blocks the connection.
const MAX_UNREAD_REQUEST_BYTES: u64 = 16 * 1024;
const MAX_REDIRECTS: usize = 5;

type Connection = SendRequest<Full<Bytes>>;

struct IdleConnection {
    connection: Connection,
    idle_since: Instant,
}

impl IdleConnection {
    fn is_reusable(&self) -> bool {
        self.idle_since.elapsed() < IDLE_TIMEOUT
    }
}

/// A request that got no response, with the cause.
pub enum WebhookError {
    /// The application did not receive the request.
    Unreachable(String),
    /// The application may have received the request.
    Failed(String),
}

/// The failure of a request on one connection.
enum ExchangeError {
    /// The connection closed before any of the request was written.
    NotSent(Box<Request<Full<Bytes>>>),
    Failed(String),
}

/// Marks a response whose body was not read to its end, so that its connection cannot be reused.
#[derive(Clone)]
struct IncompleteBody;

/// Sends POST requests to one URL.
pub struct WebhookClient {
    url: PushUrl,
    path: Uri,
    /// `Host`, and the headers that the client was created with.
    fixed_headers: HeaderMap,
    redirects: RedirectResolver,
    /// The most recently used connection is last.
    idle_connections: Mutex<Vec<IdleConnection>>,
}

impl WebhookClient {
    /// `fixed_headers` are set on every request, and replace its own headers of the same name.
    pub fn new(url: &PushUrl, mut fixed_headers: HeaderMap) -> anyhow::Result<Self> {
        let (host, path) = match url {
            PushUrl::Tcp { host, port, path } if host.contains(':') && !host.starts_with('[') => {
                (format!("[{host}]:{port}"), path)
            }
            PushUrl::Tcp { host, port, path } => (format!("{host}:{port}"), path),
            PushUrl::Unix { path, .. } => ("localhost".to_owned(), path),
        };
        fixed_headers.entry(HOST).or_insert(host.parse()?);
        let is_https = fixed_headers
            .get("x-forwarded-proto")
            .is_some_and(|scheme| scheme == "https");
        let scheme = if is_https { "https" } else { "http" };
        let redirects = RedirectResolver::new(url, scheme, fixed_headers[HOST].to_str()?)
            .context("the Host in push.headers is invalid")?;
        Ok(Self {
            url: url.clone(),
            path: path.parse()?,
            fixed_headers,
            redirects,
            idle_connections: Mutex::default(),
        })
    }

    /// Sends a request, and reads a 2xx response within `body_budget`. `create_headers` is called again for each
    /// redirect. `request_timeout` includes the redirects.
    pub async fn post(
        &self,
        create_headers: impl Fn() -> HeaderMap,
        body: Bytes,
        body_budget: &BodyBudget,
        request_timeout: Duration,
    ) -> Result<Response<Bytes>, WebhookError> {
        let started_at = Instant::now();
        let mut path = self.path.clone();
        let mut redirect_count = 0;
        loop {
            let mut request = Request::new(Full::new(body.clone()));
            *request.method_mut() = Method::POST;
            *request.uri_mut() = path.clone();
            *request.headers_mut() = create_headers();
            for (name, value) in &self.fixed_headers {
                request.headers_mut().insert(name, value.clone());
            }
            let response = self
                .exchange(request, body_budget, started_at, request_timeout)
                .await?;
            match self.get_redirect_path(&path, &response) {
                Some(next_path) if redirect_count < MAX_REDIRECTS => path = next_path,
                _ => return Ok(response),
            }
            redirect_count += 1;
        }
    }

    /// Returns the path to request next, if `response` redirects `path` to the same server and keeps the method.
    fn get_redirect_path(&self, path: &Uri, response: &Response<Bytes>) -> Option<Uri> {
        if !matches!(
            response.status(),
            StatusCode::TEMPORARY_REDIRECT | StatusCode::PERMANENT_REDIRECT
        ) {
            return None;
        }
        self.redirects
            .resolve_path(path, response.headers().get(LOCATION)?)
    }

    async fn exchange(
        &self,
        mut request: Request<Full<Bytes>>,
        body_budget: &BodyBudget,
        started_at: Instant,
        request_timeout: Duration,
    ) -> Result<Response<Bytes>, WebhookError> {
        let request_bytes = request.body().size_hint().lower();
        loop {
            let idle_connection = self.take_idle_connection();
            let is_reused = idle_connection.is_some();
            let mut connection = match idle_connection {
                Some(connection) => connection,
                None => Box::pin(self.open_connection())
                    .await
                    .map_err(WebhookError::Unreachable)?,
            };
            let exchange = self.send_request(&mut connection, request, body_budget, request_timeout);
            let Ok(result) = timeout_at(started_at + request_timeout, exchange).await else {
                let duration = humantime::format_duration(request_timeout);
                return Err(WebhookError::Failed(format!(
                    "the handler timed out after {duration}"
                )));
            };
            match result {
                Ok(response) => {
                    if can_reuse_connection(&response, request_bytes) {
                        self.add_idle_connection(connection);
                    }
                    return Ok(response);
                }
                Err(ExchangeError::NotSent(unsent_request)) if is_reused => request = *unsent_request,
                Err(ExchangeError::NotSent(_)) => {
                    let cause = "the connection was closed before the request was written";
                    return Err(WebhookError::Unreachable(cause.to_owned()));
                }
                Err(ExchangeError::Failed(cause)) => {
                    return Err(WebhookError::Failed(format!(
                        "the request to the handler failed: {cause}"
                    )));
                }
            }
        }
    }

    async fn send_request(
        &self,
        connection: &mut Connection,
        request: Request<Full<Bytes>>,
        body_budget: &BodyBudget,
        acquire_timeout: Duration,
    ) -> Result<Response<Bytes>, ExchangeError> {
        // If the connection is closed, `try_send_request` reports it and returns the request.
        let _ = connection.ready().await;
        let response =
            connection
                .try_send_request(request)
                .await
                .map_err(|mut error| match error.take_message() {
                    Some(request) => ExchangeError::NotSent(Box::new(request)),
                    None => ExchangeError::Failed(format_error_chain(error.error())),
                })?;
        if !response.status().is_success() {
            return Ok(Box::pin(read_error_response(response)).await);
        }
        let (head, mut body) = response.into_parts();
        let mut permit = BodyPermit::default();
        let body = body_budget
            .read_body(self.path.path(), &mut body, &mut permit, || acquire_timeout)
            .await
            .map_err(|error| ExchangeError::Failed(error.detail))?;
        Ok(Response::from_parts(head, permit.attach_to(body)))
    }

    /// Returns true if a new connection succeeds. The connection is kept for the next request.
    pub async fn is_reachable(&self) -> bool {
        let Ok(connection) = self.open_connection().await else {
            return false;
        };
        self.add_idle_connection(connection);
        true
    }

    /// Closes the connections that have been idle for [`IDLE_TIMEOUT`].
    pub fn evict_idle_connections(&self) {
        self.idle_connections.lock().retain(IdleConnection::is_reusable);
    }

    fn add_idle_connection(&self, connection: Connection) {
        self.idle_connections.lock().push(IdleConnection {
            connection,
            idle_since: Instant::now(),
        });
    }

    fn take_idle_connection(&self) -> Option<Connection> {
        let idle = self
            .idle_connections
            .lock()
            .pop()
            .filter(IdleConnection::is_reusable)?;
        Some(idle.connection)
    }

    async fn open_connection(&self) -> Result<Connection, String> {
        let connect = async {
            match &self.url {
                PushUrl::Unix { socket, .. } => spawn_connection(UnixStream::connect(socket).await?).await,
                PushUrl::Tcp { host, port, .. } => {
                    let stream = TcpStream::connect((host.trim_matches(['[', ']']), *port)).await?;
                    stream.set_nodelay(true)?;
                    spawn_connection(stream).await
                }
            }
        };
        match timeout(CONNECT_TIMEOUT, connect).await {
            Ok(result) => result.map_err(|error| error.to_string()),
            Err(_) => Err(format!("connect timed out after {CONNECT_TIMEOUT:?}")),
        }
    }
}

/// Returns false if the next request on the connection could fail because of this exchange.
fn can_reuse_connection(response: &Response<Bytes>, request_bytes: u64) -> bool {
    let status = response.status();
    // After an unhandled exception, uvicorn responds with 500 and then closes the connection without notice.
    status.is_success()
        || (!status.is_server_error()
            && request_bytes <= MAX_UNREAD_REQUEST_BYTES
            && response.extensions().get::<IncompleteBody>().is_none())
}

/// Reads the start of the body of `response`, or as much of that as arrives.
async fn read_error_response(response: Response<Incoming>) -> Response<Bytes> {
    let (mut head, mut body) = response.into_parts();
    let mut prefix = Vec::new();
    let read_to_end = async {
        while let Some(frame) = body.frame().await {
            let chunk = frame.ok()?.into_data().unwrap_or_default();
            let free_bytes = ResponderResponse::MAX_BODY_BYTES - prefix.len();
            prefix.extend_from_slice(&chunk[..chunk.len().min(free_bytes)]);
            if chunk.len() > free_bytes {
                return None;
            }
        }
        Some(())
    };
    if timeout(ERROR_BODY_TIMEOUT, read_to_end).await != Ok(Some(())) {
        head.extensions.insert(IncompleteBody);
    }
    Response::from_parts(head, prefix.into())
}

/// Spawns the task that drives `stream`. The task ends when the returned handle is dropped.
async fn spawn_connection(
    stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
) -> anyhow::Result<Connection> {
    let (connection, driver) = handshake(CoalescingIo::new(stream)).await?;
    tokio::spawn(driver);
    Ok(connection)
}

fn format_error_chain(error: &(dyn Error + 'static)) -> String {
    let messages: Vec<String> = anyhow::Chain::new(error).map(ToString::to_string).collect();
    messages.join(": ")
}
