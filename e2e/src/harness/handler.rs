//! A scripted push handler that records the requests it receives.

use std::future::ready;
use std::ops::Deref;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use bytes::Bytes;
use futures::FutureExt;
use futures::future::BoxFuture;
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpSocket, UnixListener};
use tokio::sync::watch;
use tokio::task::JoinSet;

use super::api::ApiResponse;
use super::wait::wait_until;

/// A request that the handler received.
#[derive(Clone, Debug)]
pub struct PushRequest {
    /// The zero-based position in order of arrival.
    pub index: usize,
    pub path: String,
    pub message: ApiResponse,
    pub started: Instant,
    /// When the handler responded or the sidecar disconnected.
    pub ended: Option<Instant>,
    /// The number of requests in progress when this one started, including this one.
    pub running: usize,
}

impl Deref for PushRequest {
    type Target = ApiResponse;

    fn deref(&self) -> &ApiResponse {
        &self.message
    }
}

/// Blocks responses until it is opened.
#[derive(Clone, Default)]
pub struct Gate(watch::Sender<bool>);

impl Gate {
    pub fn open(&self) {
        self.0.send_replace(true);
    }

    pub async fn wait_until_open(&self) {
        let _ = self.0.subscribe().wait_for(|open| *open).await;
    }
}

/// The scripted response to one request.
#[derive(Clone, Default)]
pub struct HandlerResponse {
    status: Option<u16>,
    headers: Vec<(&'static str, String)>,
    body: Bytes,
    delay: Duration,
    gate: Option<Gate>,
}

impl HandlerResponse {
    pub fn ok() -> Self {
        Self::from_status(200)
    }

    pub fn from_status(status: u16) -> Self {
        Self {
            status: Some(status),
            ..Self::default()
        }
    }

    /// Closes the connection without a response.
    pub fn disconnect() -> Self {
        Self::default()
    }

    pub fn body(self, body: impl Into<Bytes>) -> Self {
        Self {
            body: body.into(),
            ..self
        }
    }

    pub fn header(mut self, name: &'static str, value: impl ToString) -> Self {
        self.headers.push((name, value.to_string()));
        self
    }

    pub fn with_delay(self, delay: Duration) -> Self {
        Self { delay, ..self }
    }

    pub fn with_gate(self, gate: &Gate) -> Self {
        Self {
            gate: Some(gate.clone()),
            ..self
        }
    }
}

type Script = dyn Fn(PushRequest) -> BoxFuture<'static, HandlerResponse> + Send + Sync;

struct HandlerState {
    script: Box<Script>,
    request_log: Mutex<RequestLog>,
}

#[derive(Default)]
struct RequestLog {
    requests: Vec<PushRequest>,
    running: usize,
}

/// An HTTP server that runs until it is dropped.
pub struct Handler {
    base_url: String,
    state: Arc<HandlerState>,
    /// A socket that is bound, to reserve the port, but is not listening yet.
    bound_socket: Option<TcpSocket>,
    tasks: JoinSet<()>,
}

impl Handler {
    pub fn start(script: impl Fn(&PushRequest) -> HandlerResponse + Send + Sync + 'static) -> Result<Self> {
        Self::start_async(move |request| ready(script(&request)))
    }

    /// Starts a handler that echoes each request body after the returned gate is opened.
    pub fn start_gated_echo() -> Result<(Self, Gate)> {
        let gate = Gate::default();
        let handler_gate = gate.clone();
        Ok((
            Self::start(move |request| {
                HandlerResponse::ok()
                    .body(request.body.clone())
                    .with_gate(&handler_gate)
            })?,
            gate,
        ))
    }

    /// Starts a handler whose script is async, so that it can send requests itself.
    pub fn start_async<F: Future<Output = HandlerResponse> + Send + 'static>(
        script: impl Fn(PushRequest) -> F + Send + Sync + 'static,
    ) -> Result<Self> {
        let mut handler = Self::bind(Box::new(move |request| script(request).boxed()))?;
        handler.listen()?;
        Ok(handler)
    }

    /// Creates a handler that refuses connections until [`Self::listen`], like an application that is starting.
    pub fn bind_without_listening(
        script: impl Fn(&PushRequest) -> HandlerResponse + Send + Sync + 'static,
    ) -> Result<Self> {
        Self::bind(Box::new(move |request| ready(script(&request)).boxed()))
    }

    pub fn start_on_unix_socket(
        path: &Path,
        script: impl Fn(&PushRequest) -> HandlerResponse + Send + Sync + 'static,
    ) -> Result<Self> {
        let listener = UnixListener::bind(path)?;
        let base_url = format!("unix:{}:", path.display());
        let mut handler = Self::new(base_url, Box::new(move |request| ready(script(&request)).boxed()));
        handler.tasks.spawn(serve(listener, handler.state.clone()));
        Ok(handler)
    }

    fn bind(script: Box<Script>) -> Result<Self> {
        let socket = TcpSocket::new_v4()?;
        socket.bind(([127, 0, 0, 1], 0).into())?;
        let base_url = format!("http://{}", socket.local_addr()?);
        Ok(Self {
            bound_socket: Some(socket),
            ..Self::new(base_url, script)
        })
    }

    fn new(base_url: String, script: Box<Script>) -> Self {
        let state = Arc::new(HandlerState {
            script,
            request_log: Mutex::default(),
        });
        Self {
            base_url,
            state,
            bound_socket: None,
            tasks: JoinSet::new(),
        }
    }

    pub fn listen(&mut self) -> Result<()> {
        let listener = self
            .bound_socket
            .take()
            .context("the handler is already listening")?
            .listen(1024)?;
        self.tasks.spawn(serve(listener, self.state.clone()));
        Ok(())
    }

    /// Returns the value for `push.url`.
    pub fn url(&self) -> String {
        format!("{}/messages", self.base_url)
    }

    /// Returns the requests received so far, in order of arrival.
    pub fn get_requests(&self) -> Vec<PushRequest> {
        self.state.request_log.lock().requests.clone()
    }

    pub fn get_bodies(&self) -> Vec<String> {
        self.state
            .request_log
            .lock()
            .requests
            .iter()
            .map(|request| request.text())
            .collect()
    }

    /// Returns the maximum number of concurrent requests so far.
    pub fn get_peak_concurrency(&self) -> usize {
        self.state
            .request_log
            .lock()
            .requests
            .iter()
            .map(|request| request.running)
            .max()
            .unwrap_or(0)
    }

    /// Waits until at least `count` requests have arrived, and returns all of them.
    #[track_caller]
    pub fn wait_for_requests(&self, count: usize) -> impl Future<Output = Result<Vec<PushRequest>>> {
        let get_request_count = || ready(Ok(self.state.request_log.lock().requests.len()));
        let wait_for_count = wait_until(get_request_count, move |requests| *requests >= count);
        async move { wait_for_count.await.map(|_| self.get_requests()) }
    }
}

async fn serve(mut listener: impl axum::serve::Listener, state: Arc<HandlerState>) {
    let mut connections = JoinSet::new();
    loop {
        let (stream, _) = listener.accept().await;
        connections.spawn(serve_connection(stream, state.clone()));
        while connections.try_join_next().is_some() {}
    }
}

async fn serve_connection(stream: impl AsyncRead + AsyncWrite + Unpin, state: Arc<HandlerState>) {
    let service = service_fn(|request| handle_request(request, state.clone()));
    // An error means that one side disconnected, which tests do on purpose.
    let _ = http1::Builder::new()
        .serve_connection(TokioIo::new(stream), service)
        .await;
}

async fn handle_request(
    request: http::Request<Incoming>,
    state: Arc<HandlerState>,
) -> Result<http::Response<Full<Bytes>>> {
    let (head, body) = request.into_parts();
    let message = ApiResponse {
        status: 0,
        headers: head.headers,
        body: body.collect().await?.to_bytes(),
    };
    let push_request = {
        let mut request_log = state.request_log.lock();
        request_log.running += 1;
        let index = request_log.requests.len();
        let running = request_log.running;
        let path = head.uri.to_string();
        let push_request = PushRequest {
            index,
            path,
            message,
            started: Instant::now(),
            ended: None,
            running,
        };
        request_log.requests.push(push_request.clone());
        push_request
    };
    let _in_progress_guard = InProgressGuard {
        state: &state,
        index: push_request.index,
    };
    let scripted = (state.script)(push_request).await;
    if let Some(gate) = &scripted.gate {
        gate.wait_until_open().await;
    }
    if !scripted.delay.is_zero() {
        tokio::time::sleep(scripted.delay).await;
    }
    let mut response =
        http::Response::builder().status(scripted.status.context("the script closes the connection")?);
    for (name, value) in scripted.headers {
        response = response.header(name, value);
    }
    Ok(response.body(Full::new(scripted.body))?)
}

/// Records the end of a request on drop, which also covers a disconnect.
struct InProgressGuard<'a> {
    state: &'a HandlerState,
    index: usize,
}

impl Drop for InProgressGuard<'_> {
    fn drop(&mut self) {
        let mut request_log = self.state.request_log.lock();
        request_log.running -= 1;
        request_log.requests[self.index].ended = Some(Instant::now());
    }
}
