//! Counts the application's connections and requests against the memory budget.
//!
//! hyper enlarges a connection's read buffer to suit its requests, and keeps it. A [`MeteredStream`] therefore
//! reserves the next size before it reads more. When the budget has no room, a connection or a buffer takes one of
//! a few overflow slots, or waits for one, and the connection is closed after its response. So idle keep-alive
//! connections cannot lock out new ones.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use futures::FutureExt;
use futures::future::BoxFuture;
use http::Request;
use queueside_messaging::Error;
use queueside_messaging::memory::{
    Account, MemoryBudget, MemoryPlan, Priority, Reservation, Share, create_exhausted_error,
};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

const KIB: usize = 1024;

/// A connection with its initial buffers, its socket and one HTTP/1 request.
const CONNECTION_BYTES: usize = 16 * KIB;
/// After how many bytes without a response the buffers grow, and by how much.
const BUFFER_STEPS: [(usize, usize); 2] = [(8 * KIB, 24 * KIB), (24 * KIB, 72 * KIB)];
/// The task and the state of an HTTP/2 stream.
const STREAM_BYTES: usize = 4 * KIB;
/// Headers up to this size are covered by [`CONNECTION_BYTES`] or [`STREAM_BYTES`].
const SMALL_HEADER_BYTES: usize = 2 * KIB;
/// Headers exist as received, as a decoded message and as an encoded one.
const HEADER_COPY_COUNT: usize = 3;
/// The overflow slots for connections and for buffers, at the default memory limit or above.
const OVERFLOW_CONNECTION_COUNT: usize = 256;
const OVERFLOW_BUFFER_COUNT: usize = 32;
/// The shortest time between two attempts of one connection to reserve memory.
const RETRY_INTERVAL: Duration = Duration::from_millis(50);

/// The part of the memory budget for the application's connections.
pub struct ConnectionBudget {
    account: Arc<Account>,
    header_account: Arc<Account>,
    overflow_connections: Arc<Semaphore>,
    overflow_buffers: Arc<Semaphore>,
}

impl ConnectionBudget {
    pub fn new(plan: MemoryPlan, budget: &Arc<MemoryBudget>) -> Arc<Self> {
        Arc::new(Self {
            account: budget.create_account(Share::Connections),
            header_account: budget.create_account(Share::Destination),
            overflow_connections: Arc::new(Semaphore::new(plan.scale_down(OVERFLOW_CONNECTION_COUNT))),
            overflow_buffers: Arc::new(Semaphore::new(plan.scale_down(OVERFLOW_BUFFER_COUNT))),
        })
    }

    /// Waits until there is memory for `stream`.
    pub async fn admit_connection<S>(self: &Arc<Self>, stream: S) -> MeteredStream<S> {
        let mut stream = MeteredStream {
            stream,
            budget: self.clone(),
            grants: Vec::new(),
            is_overflow: Arc::default(),
            step_index: 0,
            unanswered_bytes: 0,
            pending_growth: None,
        };
        stream.add_grant(
            self.acquire_memory(CONNECTION_BYTES, &self.overflow_connections)
                .await,
        );
        stream
    }

    async fn acquire_memory(&self, byte_count: usize, overflow_slots: &Arc<Semaphore>) -> Grant {
        let reserve = async {
            loop {
                let released = self.account.budget().wait_for_release();
                if let Some(reservation) = self.account.try_reserve(byte_count, Priority::Connection) {
                    return reservation;
                }
                released.await;
                // Thousands of connections may wait, and every received message releases memory.
                tokio::time::sleep(RETRY_INTERVAL).await;
            }
        };
        tokio::select! {
            biased;
            reservation = reserve => Grant::Reserved { _reservation: reservation },
            Ok(slot) = overflow_slots.clone().acquire_owned() => Grant::Overflow { _slot: slot },
        }
    }

    /// Reserves what `request` needs in addition to its connection and its body.
    pub fn admit_request<B>(&self, request: &Request<B>) -> Result<[Option<Reservation>; 2], Error> {
        // The limit on requests bounds the total.
        let is_multiplexed = request.version() == http::Version::HTTP_2;
        let stream = is_multiplexed.then(|| self.account.force_reserve(STREAM_BYTES));
        let headers = request.headers().iter();
        let header_bytes = headers
            .map(|(name, value)| name.as_str().len() + value.len())
            .sum::<usize>()
            + request
                .uri()
                .path_and_query()
                .map_or(0, |path| path.as_str().len());
        if header_bytes <= SMALL_HEADER_BYTES {
            return Ok([stream, None]);
        }
        match self
            .header_account
            .try_reserve(HEADER_COPY_COUNT * header_bytes, Priority::Small)
        {
            Some(reservation) => Ok([stream, Some(reservation)]),
            None => Err(create_exhausted_error(
                self.account.budget(),
                &format!("{header_bytes} bytes of headers"),
            )),
        }
    }
}

enum Grant {
    Reserved { _reservation: Reservation },
    Overflow { _slot: OwnedSemaphorePermit },
}

/// A socket that holds the memory of its connection.
pub struct MeteredStream<S> {
    stream: S,
    budget: Arc<ConnectionBudget>,
    grants: Vec<Grant>,
    is_overflow: Arc<AtomicBool>,
    /// The number of [`BUFFER_STEPS`] that `grants` covers.
    step_index: usize,
    /// The bytes read since the last write.
    unanswered_bytes: usize,
    pending_growth: Option<BoxFuture<'static, Grant>>,
}

impl<S> MeteredStream<S> {
    /// Returns a flag that is set once the connection must be closed after its response.
    pub fn get_overflow_flag(&self) -> Arc<AtomicBool> {
        self.is_overflow.clone()
    }

    fn add_grant(&mut self, grant: Grant) {
        if matches!(grant, Grant::Overflow { .. }) {
            self.is_overflow.store(true, Relaxed);
        }
        self.grants.push(grant);
    }

    fn record_write(&mut self) {
        if self.pending_growth.is_none() {
            self.unanswered_bytes = 0;
        }
    }

    fn poll_buffer_memory(&mut self, cx: &mut Context) -> Poll<()> {
        while let Some(&(threshold_bytes, byte_count)) = BUFFER_STEPS.get(self.step_index)
            && self.unanswered_bytes >= threshold_bytes
        {
            let growth = self.pending_growth.get_or_insert_with(|| {
                let budget = self.budget.clone();
                async move { budget.acquire_memory(byte_count, &budget.overflow_buffers).await }.boxed()
            });
            let grant = ready!(growth.poll_unpin(cx));
            self.pending_growth = None;
            // An overflow slot covers the largest buffer, so that its holder never waits for a second one.
            self.step_index = match grant {
                Grant::Reserved { .. } => self.step_index + 1,
                Grant::Overflow { .. } => BUFFER_STEPS.len(),
            };
            self.add_grant(grant);
        }
        Poll::Ready(())
    }
}

impl<S: AsyncRead + Unpin> AsyncRead for MeteredStream<S> {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context, buffer: &mut ReadBuf) -> Poll<io::Result<()>> {
        ready!(self.poll_buffer_memory(cx));
        let initial_length = buffer.filled().len();
        ready!(Pin::new(&mut self.stream).poll_read(cx, buffer))?;
        self.unanswered_bytes = self
            .unanswered_bytes
            .saturating_add(buffer.filled().len() - initial_length);
        Poll::Ready(Ok(()))
    }
}

impl<S: AsyncWrite + Unpin> AsyncWrite for MeteredStream<S> {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.record_write();
        Pin::new(&mut self.stream).poll_write(cx, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context,
        slices: &[IoSlice],
    ) -> Poll<io::Result<usize>> {
        self.record_write();
        Pin::new(&mut self.stream).poll_write_vectored(cx, slices)
    }

    fn is_write_vectored(&self) -> bool {
        self.stream.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}
