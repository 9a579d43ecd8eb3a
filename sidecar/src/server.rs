//! The application API's server: accepts connections, admits requests, and selects their front end.
//!
//! A request is rejected if a web page could have sent it, if too many are in progress, if its headers do not fit
//! in the memory budget, or if the sidecar is shutting down.

use std::convert::Infallible;
use std::future::poll_fn;
use std::net::IpAddr;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use axum::Router;
use axum::body::Body;
use axum::response::{IntoResponse, Response};
use axum::serve::Listener;
use futures::future::{BoxFuture, FutureExt, TryFutureExt};
use http::header::{CONNECTION, HOST, ORIGIN};
use http::uri::Authority;
use http::{HeaderValue, Method, Request, Version};
use hyper::body::Incoming;
use hyper::service::service_fn;
use hyper_util::rt::TokioExecutor;
use hyper_util::server::conn::auto::Builder;
use hyper_util::server::graceful::GracefulShutdown;
use parking_lot::Mutex;
use queueside_messaging::{Error, ErrorKind};
use tokio::sync::{Semaphore, SemaphorePermit};
use tokio::task::yield_now;
use tokio::time::timeout;
use tower_service::Service;

use crate::connection_budget::ConnectionBudget;
use crate::frontend::FrontendState;
use crate::frontend::grpc::{self, GrpcFrontend};
use crate::frontend::rest::{self, ApiError};
use crate::http_common::coalescing_io::CoalescingIo;
use crate::limits::{MAX_CONCURRENT_REQUESTS, MAX_HEADER_BYTES};

/// The connection's window in stream windows. A stream that waits for memory fills its own, so there must be many.
const H2_CONNECTION_WINDOW_COUNT: u32 = 128;
const H2_MAX_FRAME_BYTES: u32 = 64 * 1024;
/// How long shutdown waits for the last responses to be written.
const CLOSE_TIMEOUT: Duration = Duration::from_millis(500);

/// The kind of socket. Only over TCP can a web page have chosen the host name.
#[derive(Clone, Copy, PartialEq)]
pub enum Transport {
    Tcp,
    Unix,
}

/// Serves the application API on any number of sockets.
pub struct Server {
    state: Arc<FrontendState>,
    /// Created on first use, because it includes the OpenAPI document. The fast path does not need it.
    router: OnceLock<Router>,
    grpc: GrpcFrontend,
    connection_budget: Arc<ConnectionBudget>,
    max_requests: usize,
    request_permits: Semaphore,
    is_draining: AtomicBool,
    connections: Mutex<GracefulShutdown>,
}

impl Server {
    pub fn new(state: &Arc<FrontendState>) -> Arc<Self> {
        let plan = state.body_budget.plan();
        let max_requests = plan.scale_down(MAX_CONCURRENT_REQUESTS);
        Arc::new(Self {
            state: state.clone(),
            router: OnceLock::new(),
            grpc: GrpcFrontend::new(state),
            connection_budget: ConnectionBudget::new(plan, state.body_budget.memory_budget()),
            max_requests,
            request_permits: Semaphore::new(max_requests),
            is_draining: AtomicBool::new(false),
            connections: Mutex::new(GracefulShutdown::new()),
        })
    }

    /// Accepts connections forever.
    pub async fn serve_connections(self: Arc<Self>, mut listener: impl Listener, transport: Transport) {
        let builder = create_connection_builder(self.state.body_budget.get_stream_window_bytes() as u32);
        loop {
            let (stream, _) = listener.accept().await;
            let stream = self.connection_budget.admit_connection(stream).await;
            let is_overflow = stream.get_overflow_flag();
            let server = self.clone();
            let service = service_fn(move |request| {
                let is_overflow = is_overflow.clone();
                let is_http1 = Request::version(&request) != Version::HTTP_2;
                server
                    .clone()
                    .handle_request(request, transport)
                    .map_ok(move |mut response| {
                        if is_http1 && is_overflow.load(Relaxed) {
                            response
                                .headers_mut()
                                .insert(CONNECTION, HeaderValue::from_static("close"));
                        }
                        response
                    })
            });
            let connection = builder
                .serve_connection(CoalescingIo::new(stream), service)
                .into_owned();
            tokio::spawn(self.connections.lock().watch(connection));
        }
    }

    async fn handle_request(
        self: Arc<Self>,
        request: Request<Incoming>,
        transport: Transport,
    ) -> Result<Response, Infallible> {
        let is_grpc = grpc::is_grpc_request(&request);
        let _permits = match self
            .admit_request(&request, transport)
            .and_then(|permit| Ok((permit, self.connection_budget.admit_request(&request)?)))
            .map_err(Error::with_default_send_status)
        {
            Ok(permits) => permits,
            Err(error) if is_grpc => return Ok(grpc::create_error_response(error)),
            Err(error) => return Ok(ApiError(error).into_response()),
        };
        let response = if is_grpc {
            Box::pin(self.grpc.handle_request(request)).await
        } else if request.version() == Version::HTTP_2 {
            self.route_rest_request(request).await
        } else {
            yield_if_ready(self.route_rest_request(request)).await
        };
        Ok(response)
    }

    fn admit_request(
        &self,
        request: &Request<Incoming>,
        transport: Transport,
    ) -> Result<SemaphorePermit<'_>, Error> {
        if !has_local_origin(request, transport) {
            let detail = "a web page could have sent this request: it has an Origin or Sec-Fetch-Site header, \
                          or its Host is not localhost or a loopback address";
            return Err(Error::new(ErrorKind::NotLocal, detail));
        }
        if self.is_draining.load(Relaxed) {
            return Err(Error::shutting_down());
        }
        self.request_permits.try_acquire().map_err(|_| {
            let detail = format!(
                "request limit reached: {} requests are in progress",
                self.max_requests
            );
            Error::new(ErrorKind::Busy, detail)
        })
    }

    fn route_rest_request(&self, request: Request<Incoming>) -> BoxFuture<'_, Response> {
        let state = &self.state;
        let request = request.map(Body::new);
        if let Some(name) = match_fast_path(&request, "/v1/send/") {
            Box::pin(async move {
                rest::send_to_destination(state, &name, request)
                    .await
                    .into_response()
            })
        } else if let Some(name) = match_fast_path(&request, "/v1/receive/") {
            Box::pin(async move {
                rest::receive_from_source(state, &name, request)
                    .await
                    .into_response()
            })
        } else {
            let mut router = self
                .router
                .get_or_init(|| rest::create_router(state.clone()))
                .clone();
            Box::pin(router.call(request).map(IntoResponse::into_response))
        }
    }

    /// Rejects new requests, and waits for those in progress.
    pub async fn drain_requests(&self) {
        self.is_draining.store(true, Relaxed);
        let _ = self.request_permits.acquire_many(self.max_requests as u32).await;
    }

    /// Closes the connections once their last responses are written, waiting at most [`CLOSE_TIMEOUT`].
    pub async fn close_connections(&self) {
        let connections = std::mem::take(&mut *self.connections.lock());
        let _ = timeout(CLOSE_TIMEOUT, connections.shutdown()).await;
    }
}

/// Yields once if `future` is ready at its first poll. The responses to all requests that have already
/// arrived are then written together, which wakes the application once and not for each response.
async fn yield_if_ready(mut future: BoxFuture<'_, Response>) -> Response {
    let mut poll_count = 0_u64;
    let response = poll_fn(|cx| {
        poll_count += 1;
        future.poll_unpin(cx)
    })
    .await;
    if poll_count == 1 {
        yield_now().await;
    }
    response
}

/// Returns the destination name of a POST to `prefix`, if it needs no decoding. The most frequent requests
/// bypass the router this way.
fn match_fast_path<B>(request: &Request<B>, prefix: &str) -> Option<String> {
    let name = request.uri().path().strip_prefix(prefix)?;
    if request.method() != Method::POST || name.is_empty() || name.contains(['/', '%']) {
        return None;
    }
    Some(name.to_owned())
}

fn create_connection_builder(stream_window_bytes: u32) -> Builder<TokioExecutor> {
    let mut builder = Builder::new(TokioExecutor::new());
    builder
        .http1()
        .max_buf_size(MAX_HEADER_BYTES)
        .auto_date_header(false);
    builder
        .http2()
        .max_header_list_size(MAX_HEADER_BYTES as u32)
        .max_concurrent_streams(MAX_CONCURRENT_REQUESTS as u32)
        .initial_stream_window_size(stream_window_bytes)
        .initial_connection_window_size(H2_CONNECTION_WINDOW_COUNT * stream_window_bytes)
        .max_send_buf_size(stream_window_bytes as usize / 4)
        .max_frame_size(H2_MAX_FRAME_BYTES)
        .auto_date_header(false);
    builder
}

/// Returns false if a browser could have sent `request` for a web page, directly or by DNS rebinding.
fn has_local_origin<B>(request: &Request<B>, transport: Transport) -> bool {
    let headers = request.headers();
    if headers
        .keys()
        .any(|name| name == ORIGIN || name.as_str() == "sec-fetch-site")
    {
        return false;
    }
    if transport == Transport::Unix {
        return true;
    }
    if let Some(host) = request.uri().host() {
        return is_local_host(host);
    }
    let Some(host) = headers.get(HOST) else {
        return true;
    };
    // The most common value needs no parsing.
    host.as_bytes().starts_with(b"127.0.0.1:")
        || Authority::try_from(host.as_bytes()).is_ok_and(|authority| is_local_host(authority.host()))
}

fn is_local_host(host: &str) -> bool {
    host.eq_ignore_ascii_case("localhost")
        || host
            .trim_matches(['[', ']'])
            .parse::<IpAddr>()
            .is_ok_and(|address| address.is_loopback())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tcp_request_is_local_only_with_localhost_or_loopback_host() {
        let cases = [
            ("localhost", true),
            ("LOCALHOST:7070", true),
            ("127.0.0.1:7070", true),
            ("127.0.0.2", true),
            ("[::1]:7070", true),
            ("example.com", false),
            ("localhost.example.com", false),
            ("127.0.0.1.example.com:7070", false),
            ("10.0.0.1", false),
            ("", false),
        ];
        for (host, expected) in cases {
            let request = Request::builder().header(HOST, host).body(()).unwrap();
            assert_eq!(has_local_origin(&request, Transport::Tcp), expected, "{host}");
        }
    }
}
