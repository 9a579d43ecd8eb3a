//! The connection state machine. It allocates channels and routes incoming frames to their sessions.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use fe2o3_amqp_types::performatives::{Begin, Close, Open};
use futures::task::AtomicWaker;

use super::allocate_slot;
use super::session::{DETACH_RESPONSE_TIMEOUT, SessionState};
use crate::error::{Error, ErrorKind};
use crate::frame::{Frame, MAX_FRAME_BYTES, RawPerformative, WriteBuffer};
use crate::memory_budget::{MemoryBudget, SessionBudget};
use crate::performatives::{
    ATTACH, BEGIN, CLOSE, DETACH, DISPOSITION, Disposition, END, FLOW, TRANSFER, Transfer,
};

/// The specification's `MIN-MAX-FRAME-SIZE`.
const MIN_FRAME_BYTES: usize = 512;
/// A connection that receives this much between two timer ticks may have a backlog.
const BUSY_BYTES_PER_TICK: u64 = 16 * 1024;
/// A drain or its response may wait behind a backlog in either direction, so the timeouts of receivers are then this many times longer.
const BUSY_TIMEOUT_FACTOR: u32 = 4;

/// The progress of a local close. A failure or a close by the peer only sets `Engine::error`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum ConnectionPhase {
    Opened,
    /// The close frame waits until the peer has detached every receiver.
    ClosePending,
    CloseSent,
}

/// The protocol state of one open connection.
pub struct Engine {
    /// The frames that the driver has not yet written.
    pub output: WriteBuffer,
    phase: ConnectionPhase,
    error: Option<Error>,
    /// Indexed by local channel number.
    pub(super) sessions: Vec<Option<SessionState>>,
    local_channels_by_remote: BTreeMap<u16, u16>,
    max_sessions: usize,
    max_outgoing_frame_bytes: usize,
    memory_budget: Arc<MemoryBudget>,
    driver_waker: Arc<AtomicWaker>,
    bytes_read: u64,
    bytes_read_at_last_tick: u64,
}

impl Engine {
    /// Creates the state after the exchange of open frames. `driver_waker` wakes the task that writes
    /// `output`.
    pub fn new(remote_open: &Open, memory_budget: Arc<MemoryBudget>, driver_waker: Arc<AtomicWaker>) -> Self {
        Self {
            output: WriteBuffer::default(),
            phase: ConnectionPhase::Opened,
            error: None,
            sessions: Vec::new(),
            local_channels_by_remote: BTreeMap::new(),
            max_sessions: usize::from(remote_open.channel_max.0) + 1,
            max_outgoing_frame_bytes: (remote_open.max_frame_size.0 as usize)
                .clamp(MIN_FRAME_BYTES, MAX_FRAME_BYTES),
            memory_budget,
            driver_waker,
            bytes_read: 0,
            bytes_read_at_last_tick: 0,
        }
    }

    pub fn error(&self) -> Option<&Error> {
        self.error.as_ref()
    }

    /// The total size of the frames received so far.
    pub fn bytes_read(&self) -> u64 {
        self.bytes_read
    }

    pub fn is_closing(&self) -> bool {
        self.phase != ConnectionPhase::Opened
    }

    /// Begins a session, which is usable immediately. Returns its channel, or `None` at the peer's
    /// `channel-max`.
    pub fn begin_session(&mut self) -> Result<Option<u16>, Error> {
        if let Some(error) = &self.error {
            return Err(error.clone());
        }
        let Some(index) = allocate_slot(&mut self.sessions, self.max_sessions) else {
            return Ok(None);
        };
        let channel = index as u16;
        let budget = SessionBudget::new(&self.memory_budget, &self.driver_waker);
        self.sessions[index] = Some(SessionState::begin(
            channel,
            self.max_outgoing_frame_bytes,
            budget,
            &mut self.output,
        ));
        Ok(Some(channel))
    }

    /// Borrows a session that has not been released, together with the output buffer.
    pub fn session(&mut self, channel: u16) -> (&mut SessionState, &mut WriteBuffer) {
        let session = self.sessions[usize::from(channel)]
            .as_mut()
            .expect("a session outlives its handle");
        (session, &mut self.output)
    }

    /// Ends a session whose handle was dropped.
    pub fn release_session(&mut self, channel: u16) {
        let (session, output) = self.session(channel);
        session.release(output);
        self.remove_session_if_finished(channel);
    }

    fn remove_session_if_finished(&mut self, channel: u16) {
        self.sessions[usize::from(channel)].take_if(|session| session.is_finished());
    }

    /// Returns true if [`Self::flush`] would write acks.
    pub fn has_pending_acks(&self) -> bool {
        self.sessions.iter().flatten().any(SessionState::has_pending_acks)
    }

    /// Returns true if there is output other than acks, which may be delayed.
    pub fn has_urgent_output(&self) -> bool {
        !self.output.is_empty()
            || self
                .sessions
                .iter()
                .flatten()
                .any(SessionState::has_pending_flows)
    }

    /// Writes the acks and credit that were accumulated so that they could share frames.
    pub fn flush(&mut self) {
        for session in self.sessions.iter_mut().flatten() {
            session.flush(&mut self.output);
        }
    }

    /// Starts a new period for the frame rates by which the sessions size their windows.
    pub fn reset_frame_rates(&mut self) {
        for session in self.sessions.iter_mut().flatten() {
            session.reset_frame_rate();
        }
    }

    /// Records that `output` has been written completely.
    pub fn on_output_written(&mut self) {
        for session in self.sessions.iter_mut().flatten() {
            session.on_output_written();
        }
    }

    /// Resends every drain in progress. Artemis ignores a drain that arrives while it completes the
    /// previous one.
    pub fn repeat_drains(&mut self) {
        for session in self.sessions.iter_mut().flatten() {
            session.repeat_drains();
        }
    }

    /// Advances the confirmation timers of all senders by `elapsed`, and detaches those that have stalled.
    pub fn detach_stalled_senders(&mut self, elapsed: Duration) {
        for session in self.sessions.iter_mut().flatten() {
            session.detach_stalled_senders(elapsed, &mut self.output);
        }
    }

    /// Advances the timers of all receivers by `elapsed`, and detaches those that have stalled. Closes the
    /// connection if the broker does not respond to such a detach.
    pub fn detach_stalled_receivers(&mut self, mut elapsed: Duration) {
        let previous_bytes_read = std::mem::replace(&mut self.bytes_read_at_last_tick, self.bytes_read);
        let mut sessions = self.sessions.iter().flatten();
        let is_busy = self.bytes_read - previous_bytes_read >= BUSY_BYTES_PER_TICK
            || !self.output.is_empty()
            || sessions.any(SessionState::has_unconfirmed_sends);
        if is_busy {
            elapsed /= BUSY_TIMEOUT_FACTOR;
        }
        let mut has_detach_timed_out = false;
        for session in self.sessions.iter_mut().flatten() {
            session.detach_stalled_receivers(elapsed, &mut self.output);
            has_detach_timed_out |= session.has_detach_timed_out();
        }
        if has_detach_timed_out && self.error.is_none() {
            tracing::warn!(
                "the broker did not respond to the detach of a stalled consumer within {DETACH_RESPONSE_TIMEOUT:?}; closing the connection"
            );
            self.close();
        }
    }

    /// Starts an orderly close: writes pending acks, detaches the receivers, and fails every handle.
    pub fn close(&mut self) {
        if self.error.is_some() {
            return;
        }
        for session in self.sessions.iter_mut().flatten() {
            session.write_acks(None, &mut self.output);
            session.detach_receivers(&mut self.output);
        }
        self.phase = ConnectionPhase::ClosePending;
        self.fail(Error::connection_lost("the connection was closed"));
        self.write_close_if_ready();
    }

    fn write_close_if_ready(&mut self) {
        if self.phase == ConnectionPhase::ClosePending
            && !self
                .sessions
                .iter()
                .flatten()
                .any(SessionState::has_detaching_receivers)
        {
            self.phase = ConnectionPhase::CloseSent;
            self.output.write_frame(0, &Close { error: None });
        }
    }

    /// Fails the connection and all its sessions. An earlier error takes precedence.
    pub fn fail(&mut self, error: Error) {
        let error = self.error.get_or_insert(error);
        for session in self.sessions.iter_mut().flatten() {
            session.fail(error);
        }
    }

    /// Processes one incoming frame.
    ///
    /// # Errors
    /// The frame is a close or violates the protocol. The caller must fail the connection.
    pub fn on_frame(&mut self, frame: &Frame) -> Result<(), Error> {
        self.bytes_read += frame.length as u64;
        if frame.body.is_empty() {
            return Ok(());
        }
        let performative = frame.parse_performative()?;
        match performative.code {
            Some(CLOSE) => {
                let close: Close = performative.deserialize()?;
                let error = Error::from_peer(close.error, ErrorKind::ConnectionLost, "closed the connection");
                Err(error.with_kind(ErrorKind::ConnectionLost))
            }
            Some(BEGIN) => self.on_begin(frame.channel, &performative.deserialize()?),
            _ => self.on_session_frame(frame.channel, &performative),
        }
    }

    fn on_begin(&mut self, remote_channel: u16, begin: &Begin) -> Result<(), Error> {
        let Some(channel) = begin.remote_channel else {
            return Err(Error::connection_lost(
                "the broker sent a begin frame without remote-channel",
            ));
        };
        let Some(Some(session)) = self.sessions.get_mut(usize::from(channel)) else {
            return Err(Error::connection_lost(format!(
                "the broker sent a begin frame for the unused channel {channel}"
            )));
        };
        session.on_begin(begin, &mut self.output);
        self.local_channels_by_remote.insert(remote_channel, channel);
        Ok(())
    }

    fn on_session_frame(&mut self, remote_channel: u16, performative: &RawPerformative) -> Result<(), Error> {
        let Some(&channel) = self.local_channels_by_remote.get(&remote_channel) else {
            return Ok(());
        };
        let Some(session) = self.sessions[usize::from(channel)].as_mut() else {
            return Ok(());
        };
        let output = &mut self.output;
        match performative.code {
            Some(END) => {
                session.on_end(performative.deserialize()?, output);
                self.local_channels_by_remote.remove(&remote_channel);
                self.remove_session_if_finished(channel);
            }
            Some(DETACH) => session.on_detach(performative.deserialize()?, output),
            _ if session.error().is_some() => {}
            Some(TRANSFER) => {
                session.on_transfer(&Transfer::decode(performative.value)?, performative.payload)
            }
            Some(DISPOSITION) => session.on_disposition(&Disposition::decode(performative.value)?, output),
            Some(FLOW) => session.on_flow(&performative.deserialize()?, output),
            Some(ATTACH) => session.on_attach(performative.deserialize()?),
            _ => return Err(Error::connection_lost("the broker sent an unknown performative")),
        }
        self.write_close_if_ready();
        Ok(())
    }
}
