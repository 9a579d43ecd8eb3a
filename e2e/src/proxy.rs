//! A loopback TCP proxy that injects network faults: disconnects, stalls and black holes.

use std::net::{Ipv4Addr, SocketAddr};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use anyhow::Result;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::tcp::{ReadHalf, WriteHalf};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::task::{JoinHandle, JoinSet};

use crate::frames::{self, DISPOSITION, TRANSFER};

/// How long a disconnect after a transfer waits for the broker's disposition, which it discards.
const DISPOSITION_TIMEOUT: Duration = Duration::from_secs(5);

/// Forwards connections to one address until it is dropped.
pub struct Proxy {
    address: SocketAddr,
    shared: Arc<ProxyShared>,
    task: JoinHandle<()>,
}

struct ProxyShared {
    faults: watch::Sender<Faults>,
    state: Mutex<ProxyState>,
}

/// The active faults. Connections are numbered from 0 in order of arrival.
#[derive(Clone, Copy, Default)]
struct Faults {
    disconnect_below: usize,
    black_hole_below: usize,
    is_paused: bool,
    is_rejecting: bool,
}

#[derive(Default)]
struct ProxyState {
    connection_times: Vec<Instant>,
    scheduled_disconnect: Option<ScheduledDisconnect>,
}

#[derive(Clone, Copy)]
enum ScheduledDisconnect {
    BeforeTransfer,
    AfterTransfer,
}

impl ProxyShared {
    fn lock_state(&self) -> MutexGuard<'_, ProxyState> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Proxy {
    /// Listens on a free port, and forwards to `port` on loopback.
    pub async fn start(port: u16) -> Result<Self> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
        let address = listener.local_addr()?;
        let shared = Arc::new(ProxyShared {
            faults: watch::Sender::new(Faults::default()),
            state: Mutex::default(),
        });
        let task = tokio::spawn(accept_connections(
            listener,
            (Ipv4Addr::LOCALHOST, port).into(),
            shared.clone(),
        ));
        Ok(Self {
            address,
            shared,
            task,
        })
    }

    pub fn port(&self) -> u16 {
        self.address.port()
    }

    /// Returns the value for a Broker's `urls`.
    pub fn url(&self) -> String {
        format!("amqp://{}", self.address)
    }

    /// Closes every open connection. New connections are not affected.
    pub fn disconnect_all(&self) {
        let next_index = self.shared.lock_state().connection_times.len();
        self.shared
            .faults
            .send_modify(|faults| faults.disconnect_below = next_index);
    }

    /// Closes every open connection, and each new one immediately, until [`Self::clear_faults`].
    pub fn reject_connections(&self) {
        self.shared
            .faults
            .send_modify(|faults| faults.is_rejecting = true);
        self.disconnect_all();
    }

    /// Stops forwarding on all connections, including new ones, until [`Self::clear_faults`]. No data is lost.
    pub fn pause_traffic(&self) {
        self.shared.faults.send_modify(|faults| faults.is_paused = true);
    }

    /// Discards all data on the open connections, and does not propagate their close. New connections are not
    /// affected.
    pub fn blackhole_connections(&self) {
        let next_index = self.shared.lock_state().connection_times.len();
        self.shared
            .faults
            .send_modify(|faults| faults.black_hole_below = next_index);
    }

    /// Closes the connection that next carries an AMQP transfer to the broker, without forwarding the transfer.
    pub fn disconnect_before_next_transfer(&self) {
        self.shared.lock_state().scheduled_disconnect = Some(ScheduledDisconnect::BeforeTransfer);
    }

    /// Forwards the next AMQP transfer frame to the broker, and closes that connection instead of forwarding the
    /// disposition.
    pub fn disconnect_after_next_transfer(&self) {
        self.shared.lock_state().scheduled_disconnect = Some(ScheduledDisconnect::AfterTransfer);
    }

    /// Resumes traffic, accepts connections again, cancels a scheduled disconnect and closes the black-holed
    /// connections.
    pub fn clear_faults(&self) {
        self.shared.lock_state().scheduled_disconnect = None;
        self.shared.faults.send_modify(|faults| {
            *faults = Faults {
                disconnect_below: faults.disconnect_below.max(faults.black_hole_below),
                ..Faults::default()
            }
        });
    }

    /// Returns the arrival time of each connection, including rejected ones.
    pub fn get_connection_times(&self) -> Vec<Instant> {
        self.shared.lock_state().connection_times.clone()
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.task.abort();
    }
}

async fn accept_connections(listener: TcpListener, upstream: SocketAddr, shared: Arc<ProxyShared>) {
    let mut connections = JoinSet::new();
    while let Ok((client, _)) = listener.accept().await {
        let connection_index = {
            let mut state = shared.lock_state();
            state.connection_times.push(Instant::now());
            state.connection_times.len() - 1
        };
        if !shared.faults.borrow().is_rejecting {
            connections.spawn(proxy_connection(
                client,
                upstream,
                connection_index,
                shared.clone(),
            ));
        }
        while connections.try_join_next().is_some() {}
    }
}

async fn proxy_connection(
    mut client: TcpStream,
    upstream: SocketAddr,
    connection_index: usize,
    shared: Arc<ProxyShared>,
) -> Result<()> {
    let mut broker = TcpStream::connect(upstream).await?;
    client.set_nodelay(true)?;
    broker.set_nodelay(true)?;
    let (from_client, to_client) = client.split();
    let (from_broker, to_broker) = broker.split();
    let mut to_broker_pipe = Pipe::new(from_client, to_broker, connection_index, &shared);
    let mut to_client_pipe = Pipe::new(from_broker, to_client, connection_index, &shared);
    let mut faults = shared.faults.subscribe();
    let final_write_length = tokio::select! {
        biased;
        _ = faults.wait_for(|faults| connection_index < faults.disconnect_below) => None,
        final_write_length = to_broker_pipe.forward(true) => final_write_length?,
        _ = to_client_pipe.forward(false) => None,
    };
    if let Some(length) = final_write_length {
        to_broker_pipe
            .to
            .write_all(&to_broker_pipe.buffer[..length])
            .await?;
        tokio::time::timeout(DISPOSITION_TIMEOUT, to_client_pipe.discard_through(DISPOSITION)).await??;
    }
    Ok(())
}

/// One direction of a connection.
struct Pipe<'a> {
    from: ReadHalf<'a>,
    to: WriteHalf<'a>,
    connection_index: usize,
    shared: &'a ProxyShared,
    frames: FrameScanner,
    buffer: Vec<u8>,
}

impl<'a> Pipe<'a> {
    fn new(from: ReadHalf<'a>, to: WriteHalf<'a>, connection_index: usize, shared: &'a ProxyShared) -> Self {
        Self {
            from,
            to,
            connection_index,
            shared,
            frames: FrameScanner::default(),
            buffer: vec![0; 64 * 1024],
        }
    }

    /// Forwards data until the connection must close. Returns the number of buffered bytes that the broker must still
    /// receive.
    async fn forward(&mut self, applies_scheduled_disconnect: bool) -> Result<Option<usize>> {
        let mut faults = self.shared.faults.subscribe();
        loop {
            let length = self.from.read(&mut self.buffer).await.unwrap_or(0);
            let faults = *faults.wait_for(|faults| !faults.is_paused).await?;
            // When the faults are cleared, a black-holed connection must forward nothing more, because its stream has
            // a gap.
            match (
                self.connection_index < faults.black_hole_below.max(faults.disconnect_below),
                length,
            ) {
                (true, 0) => return std::future::pending().await,
                (true, _) => continue,
                (false, 0) => return Ok(None),
                (false, _) => {}
            }
            if let Some(end) = self.frames.find_frame_end(TRANSFER, &self.buffer[..length])
                && applies_scheduled_disconnect
                && let Some(scheduled_disconnect) = self.shared.lock_state().scheduled_disconnect.take()
            {
                return Ok(matches!(scheduled_disconnect, ScheduledDisconnect::AfterTransfer).then_some(end));
            }
            self.to.write_all(&self.buffer[..length]).await?;
        }
    }

    async fn discard_through(&mut self, performative: u8) -> Result<()> {
        loop {
            let length = self.from.read(&mut self.buffer).await?;
            if length == 0
                || self
                    .frames
                    .find_frame_end(performative, &self.buffer[..length])
                    .is_some()
            {
                return Ok(());
            }
        }
    }
}

/// Finds the boundaries of AMQP frames in a stream that arrives in chunks of any size.
#[derive(Default)]
struct FrameScanner {
    /// The frame header, followed by the performative's descriptor: `00 53 <code>`.
    header: [u8; 11],
    consumed_bytes: usize,
}

impl FrameScanner {
    /// Consumes all of `bytes`, and returns the offset at which the first frame with `performative` ends.
    fn find_frame_end(&mut self, performative: u8, bytes: &[u8]) -> Option<usize> {
        let mut offset = 0;
        let mut frame_end = None;
        while offset < bytes.len() {
            let step = if let Some(slot) = self.header.get_mut(self.consumed_bytes) {
                *slot = bytes[offset];
                1
            } else {
                (self.frame_length() - self.consumed_bytes).min(bytes.len() - offset)
            };
            offset += step;
            self.consumed_bytes += step;
            if self.consumed_bytes >= self.frame_length() {
                if frames::has_performative(performative, &self.header) {
                    frame_end = frame_end.or(Some(offset));
                }
                *self = Self::default();
            }
        }
        frame_end
    }

    fn frame_length(&self) -> usize {
        let [a, b, c, d, ..] = self.header;
        frames::get_frame_length([a, b, c, d])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn build_frame(performative: u8, payload_length: usize) -> Vec<u8> {
        let length = (11 + payload_length as u32).to_be_bytes();
        [
            &length[..],
            &[2, 0, 0, 0, 0x00, 0x53, performative],
            &vec![TRANSFER; payload_length],
        ]
        .concat()
    }

    #[test]
    fn scanner_finds_transfer_end_for_every_chunk_size() {
        let heartbeat = [0, 0, 0, 8, 2, 0, 0, 0];
        let until_end = [
            &b"AMQP\0\x01\0\0"[..],
            &build_frame(0x10, 30),
            &heartbeat,
            &build_frame(TRANSFER, 300),
        ]
        .concat();
        let stream = [&until_end[..], &build_frame(0x13, 5)].concat();
        for chunk_size in 1..=stream.len() {
            let mut scanner = FrameScanner::default();
            let ends: Vec<_> = (stream.chunks(chunk_size).enumerate())
                .filter_map(|(index, bytes)| {
                    Some(index * chunk_size + scanner.find_frame_end(TRANSFER, bytes)?)
                })
                .collect();
            assert_eq!(ends, [until_end.len()], "with chunks of {chunk_size} bytes");
        }
    }

    async fn connect(proxy: &Proxy, server: &TcpListener) -> Result<(TcpStream, TcpStream)> {
        Ok((TcpStream::connect(proxy.address).await?, server.accept().await?.0))
    }

    async fn read_remaining(mut stream: TcpStream) -> Vec<u8> {
        let mut bytes = Vec::new();
        let _ = stream.read_to_end(&mut bytes).await;
        bytes
    }

    #[tokio::test]
    async fn blackhole_discards_data_on_open_connections_only() -> Result<()> {
        let server = TcpListener::bind("127.0.0.1:0").await?;
        let proxy = Proxy::start(server.local_addr()?.port()).await?;
        let (mut old_client, old_server_side) = connect(&proxy, &server).await?;
        proxy.blackhole_connections();
        old_client.write_all(b"lost").await?;
        let (mut new_client, mut new_server_side) = connect(&proxy, &server).await?;
        new_client.write_u8(7).await?;
        assert_eq!(new_server_side.read_u8().await?, 7);
        proxy.clear_faults();
        assert_eq!(read_remaining(old_server_side).await, b"");
        Ok(())
    }

    #[tokio::test]
    async fn disconnect_after_transfer_forwards_it_and_drops_disposition() -> Result<()> {
        let server = TcpListener::bind("127.0.0.1:0").await?;
        let proxy = Proxy::start(server.local_addr()?.port()).await?;
        let (mut client, mut broker) = connect(&proxy, &server).await?;
        proxy.disconnect_after_next_transfer();
        client.write_all(&build_frame(TRANSFER, 20)).await?;
        let mut arrived = build_frame(0, 20);
        broker.read_exact(&mut arrived).await?;
        broker.write_all(&build_frame(DISPOSITION, 4)).await?;
        assert_eq!(arrived, build_frame(TRANSFER, 20));
        assert_eq!(read_remaining(client).await, b"");
        Ok(())
    }
}
