//! The task that owns a connection's stream. It feeds incoming frames to the engine, writes the engine's
//! output, and runs the timers: heartbeats, the read timeout, drain repeats and stalled links.
//!
//! Timeouts are counted in timer ticks, not wall time, so that a suspended process does not time out its
//! peer.

use std::future::poll_fn;
use std::io::{self, IoSlice};
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::{Buf, BytesMut};
use fe2o3_amqp_types::performatives::Open;
use futures::task::AtomicWaker;
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite};
use tokio::time::{Instant, Interval, MissedTickBehavior, interval_at};
use tokio_util::sync::CancellationToken;

use crate::ack_delay::AckDelayTimer;
use crate::engine::Engine;
use crate::error::Error;
use crate::frame::{Frame, MAX_FRAME_BYTES, WriteBuffer};
use crate::memory_budget::MemoryBudget;

/// The `idle-time-out` in the open frame. The peer sends a frame at least this often.
pub const IDLE_TIMEOUT: Duration = Duration::from_secs(8);
/// The connection fails after this long without input.
const READ_IDLE_TIMEOUT: Duration = Duration::from_secs(12);
/// How long a local close waits for the peer's close.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(2);
const MIN_TICK_INTERVAL: Duration = Duration::from_millis(50);
const MAX_TICK_INTERVAL: Duration = Duration::from_secs(1);
const MAX_WRITE_SLICES: usize = 32;

/// A byte stream to the peer.
pub trait Transport: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Transport for T {}

/// The state that a connection's handles share with its driver.
pub struct SharedConnection {
    pub engine: Mutex<Engine>,
    /// A handle wakes it after any change that may have produced output.
    pub driver_waker: Arc<AtomicWaker>,
    /// Cancelled when the driver has stopped.
    pub closed: CancellationToken,
    pub remote_open: Open,
}

impl SharedConnection {
    pub fn new(remote_open: Open, memory_budget: Arc<MemoryBudget>) -> Arc<Self> {
        let driver_waker = Arc::new(AtomicWaker::new());
        let engine = Mutex::new(Engine::new(&remote_open, memory_budget, driver_waker.clone()));
        Arc::new(Self {
            engine,
            driver_waker,
            closed: CancellationToken::new(),
            remote_open,
        })
    }
}

pub struct Driver {
    shared: Arc<SharedConnection>,
    stream: Box<dyn Transport>,
    input: BytesMut,
    ticks: Interval,
    time_since_read: Duration,
    time_since_write: Duration,
    time_since_close: Duration,
    /// `None` if the peer requires no heartbeats.
    heartbeat_interval: Option<Duration>,
    needs_flush: bool,
    ack_delay: AckDelayTimer,
}

impl Driver {
    /// `input` holds the bytes that the handshake read past the open frame.
    pub fn new(shared: Arc<SharedConnection>, stream: Box<dyn Transport>, input: BytesMut) -> Self {
        let remote_idle_timeout_ms = shared
            .remote_open
            .idle_time_out
            .filter(|&timeout_ms| timeout_ms > 0);
        let heartbeat_interval =
            remote_idle_timeout_ms.map(|timeout_ms| Duration::from_millis(timeout_ms.into()) / 3);
        let tick_interval = heartbeat_interval
            .unwrap_or(MAX_TICK_INTERVAL)
            .clamp(MIN_TICK_INTERVAL, MAX_TICK_INTERVAL);
        let mut ticks = interval_at(Instant::now() + tick_interval, tick_interval);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        Self {
            shared,
            stream,
            input,
            ticks,
            time_since_read: Duration::ZERO,
            time_since_write: Duration::ZERO,
            time_since_close: Duration::ZERO,
            heartbeat_interval,
            needs_flush: false,
            ack_delay: AckDelayTimer::new(),
        }
    }

    /// Runs until the connection has closed or failed.
    pub async fn run(mut self) {
        let error = poll_fn(|cx| match self.poll_io(cx) {
            Ok(()) => Poll::Pending,
            Err(error) => Poll::Ready(error),
        })
        .await;
        let mut engine = self.shared.engine.lock();
        engine.fail(error);
        engine.output = WriteBuffer::default();
        self.shared.closed.cancel();
    }

    /// Does all the work that is possible without blocking. An error ends the connection.
    fn poll_io(&mut self, cx: &mut Context) -> Result<(), Error> {
        self.shared.driver_waker.register(cx.waker());
        self.dispatch_frames()?;
        while let Poll::Ready(result) = self.poll_read(cx) {
            if result? == 0 {
                return Err(Error::connection_lost("the broker closed the socket"));
            }
            self.time_since_read = Duration::ZERO;
            self.dispatch_frames()?;
        }
        while self.ticks.poll_tick(cx).is_ready() {
            self.on_tick()?;
        }
        match self.poll_write(cx) {
            Poll::Ready(Err(error)) => Err(error.into()),
            _ => Ok(()),
        }
    }

    fn poll_read(&mut self, cx: &mut Context) -> Poll<io::Result<usize>> {
        self.input.reserve(MAX_FRAME_BYTES);
        pin!(self.stream.read_buf(&mut self.input)).poll(cx)
    }

    fn dispatch_frames(&mut self) -> Result<(), Error> {
        while let Some(frame) = Frame::parse(&self.input)? {
            self.shared.engine.lock().on_frame(&frame)?;
            self.input.advance(frame.length);
        }
        Ok(())
    }

    fn on_tick(&mut self) -> Result<(), Error> {
        let elapsed = self.ticks.period();
        let mut engine = self.shared.engine.lock();
        engine.repeat_drains();
        engine.detach_stalled_receivers(elapsed);
        engine.detach_stalled_senders(elapsed);
        self.time_since_read += elapsed;
        self.time_since_write += elapsed;
        engine.reset_frame_rates();
        if engine.is_closing() {
            self.time_since_close += elapsed;
        } else if self
            .heartbeat_interval
            .is_some_and(|interval| self.time_since_write >= interval)
        {
            engine.output.write_heartbeat();
        }
        if self.time_since_read > READ_IDLE_TIMEOUT {
            return Err(Error::connection_lost(format!(
                "read timeout: no frame or heartbeat from the broker for {READ_IDLE_TIMEOUT:?}"
            )));
        }
        if self.time_since_close > CLOSE_TIMEOUT {
            return Err(Error::connection_lost(format!(
                "no close frame from the broker within {CLOSE_TIMEOUT:?}"
            )));
        }
        Ok(())
    }

    fn poll_write(&mut self, cx: &mut Context) -> Poll<io::Result<()>> {
        let mut engine = self.shared.engine.lock();
        if engine.has_pending_acks() {
            if !engine.has_urgent_output() && !self.needs_flush {
                ready!(self.ack_delay.poll_elapsed(cx));
            }
            self.ack_delay.restart();
        }
        engine.flush();
        while !engine.output.is_empty() {
            let mut slices = [IoSlice::new(&[]); MAX_WRITE_SLICES];
            let slice_count = engine.output.fill_slices(&mut slices);
            let stream = Pin::new(&mut self.stream);
            let byte_count = ready!(match &slices[..slice_count] {
                [slice] => stream.poll_write(cx, slice),
                slices => stream.poll_write_vectored(cx, slices),
            })?;
            if byte_count == 0 {
                return Poll::Ready(Err(io::ErrorKind::WriteZero.into()));
            }
            engine.output.advance(byte_count);
            self.time_since_write = Duration::ZERO;
            self.needs_flush = true;
        }
        if self.needs_flush {
            engine.on_output_written();
            ready!(Pin::new(&mut self.stream).poll_flush(cx))?;
            self.needs_flush = false;
        }
        Poll::Ready(Ok(()))
    }
}
