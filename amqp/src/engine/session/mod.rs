//! The session state machine: its lifecycle and that of its links. `sending` and `receiving` add the
//! transfers in each direction.

mod receiving;
mod sending;
mod stalled_receivers;
mod window;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::time::Duration;

use fe2o3_amqp_types::definitions::{Handle, Role};
use fe2o3_amqp_types::messaging::DeliveryState;
use fe2o3_amqp_types::performatives::{self, Attach, Begin, Detach, End, Flow};

use self::receiving::AckBatch;
pub use self::receiving::{ACK_BATCH_THRESHOLD, AckMode, Settlement};
pub use self::sending::{Outcome, OutgoingDelivery};
use self::sending::{PartialTransfer, UnsettledDelivery};
pub(super) use self::stalled_receivers::DETACH_RESPONSE_TIMEOUT;
use self::window::{INITIAL_FRAMES, IncomingWindow};
use super::link::{LinkPhase, LinkState};
use super::{Ownership, WakerSet, allocate_slot, serial_distance};
use crate::error::{Error, ErrorKind};
use crate::frame::WriteBuffer;
use crate::memory_budget::SessionBudget;
use crate::performatives::Disposition;

const OUTGOING_WINDOW: u32 = i32::MAX as u32;
const MAX_LINKS: usize = 1024;

/// The begin and end frames that have been exchanged (AMQP 1.0, section 2.5.5). An end from the peer is
/// answered immediately, so there is no "end received" phase.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum SessionPhase {
    BeginSent,
    Mapped,
    /// The end frame waits for the peer's begin. Proton-J, which both ActiveMQ brokers use, responds with an
    /// invalid channel to a begin that it reads together with its end.
    EndAwaitingBegin,
    /// The end frame waits until the peer has detached every receiver.
    EndAwaitingDetaches,
    EndSent,
    Unmapped,
}

/// The protocol state of one session.
pub struct SessionState {
    channel: u16,
    phase: SessionPhase,
    ownership: Ownership,
    error: Option<Error>,
    /// Woken by the peer's begin, a large ack batch and a failure.
    pub wakers: WakerSet,

    /// Indexed by local handle.
    links: Vec<Option<LinkState>>,
    local_handles_by_remote: BTreeMap<u32, u32>,
    /// The remote handles of the receivers whose detach the peer has not answered.
    detaching_receivers: BTreeSet<u32>,
    max_links: usize,
    stalled_link_count: usize,
    /// How long the detach of a stalled receiver has waited for a response.
    time_since_stall_detach: Option<Duration>,

    max_outgoing_frame_bytes: usize,
    pub(super) next_outgoing_id: u32,
    pub(super) next_delivery_id: u32,
    remote_incoming_window: u32,
    /// The sends that wait for an outcome, by delivery id.
    unsettled_deliveries: HashMap<u32, UnsettledDelivery>,
    partial_transfer: Option<PartialTransfer>,
    /// Set while no message may be started, because the connection's output buffer is full.
    is_output_full: bool,

    next_incoming_id: u32,
    incoming_window: IncomingWindow,
    acks: AckBatch,
    /// The handles of the links for which the next flush writes a flow frame.
    pending_flows: Vec<u32>,
    pub budget: SessionBudget,
}

impl SessionState {
    /// Writes the begin frame.
    pub(super) fn begin(
        channel: u16,
        max_outgoing_frame_bytes: usize,
        budget: SessionBudget,
        output: &mut WriteBuffer,
    ) -> Self {
        let begin = Begin {
            remote_channel: None,
            next_outgoing_id: 0,
            incoming_window: INITIAL_FRAMES,
            outgoing_window: OUTGOING_WINDOW,
            handle_max: Handle(MAX_LINKS as u32 - 1),
            offered_capabilities: None,
            desired_capabilities: None,
            properties: None,
        };
        output.write_frame(channel, &begin);
        Self {
            channel,
            phase: SessionPhase::BeginSent,
            ownership: Ownership::Held,
            error: None,
            wakers: WakerSet::default(),
            links: Vec::new(),
            local_handles_by_remote: BTreeMap::new(),
            detaching_receivers: BTreeSet::new(),
            max_links: MAX_LINKS,
            stalled_link_count: 0,
            time_since_stall_detach: None,
            max_outgoing_frame_bytes,
            next_outgoing_id: 0,
            next_delivery_id: 0,
            remote_incoming_window: 0,
            unsettled_deliveries: HashMap::new(),
            partial_transfer: None,
            is_output_full: false,
            next_incoming_id: 0,
            incoming_window: IncomingWindow::new(),
            acks: AckBatch::default(),
            pending_flows: Vec::new(),
            budget,
        }
    }

    pub fn error(&self) -> Option<&Error> {
        self.error.as_ref()
    }

    pub fn is_mapped(&self) -> bool {
        self.phase == SessionPhase::Mapped
    }

    pub fn is_healthy(&self) -> bool {
        self.error.is_none() && self.stalled_link_count == 0
    }

    /// Borrows a link that has not been released.
    pub fn link(&mut self, handle: u32) -> &mut LinkState {
        self.links[handle as usize]
            .as_mut()
            .expect("a link outlives its handle")
    }

    pub fn link_count(&self) -> usize {
        self.links.iter().flatten().count()
    }

    pub fn max_links(&self) -> usize {
        self.max_links
    }

    /// Allocates a handle for `attach`, writes the frame, and returns the handle.
    pub fn attach_link(&mut self, mut attach: Attach, output: &mut WriteBuffer) -> Result<u32, Error> {
        if let Some(error) = &self.error {
            return Err(error.clone().with_kind(ErrorKind::ConnectionLost));
        }
        let Some(index) = allocate_slot(&mut self.links, self.max_links) else {
            let description = format!(
                "link limit reached: the session has {0} of {0} links (handle-max)",
                self.max_links
            );
            return Err(Error::new(ErrorKind::Other, description));
        };
        let handle = index as u32;
        attach.handle = Handle(handle);
        output.write_frame(self.channel, &attach);
        self.links[index] = Some(LinkState::new(&attach));
        Ok(handle)
    }

    /// Detaches a link whose handle was dropped.
    pub fn release_link(&mut self, handle: u32, output: &mut WriteBuffer) {
        self.detach_link(handle, output);
        self.link(handle).release();
        if self.error.is_some() || self.link(handle).phase == LinkPhase::Detached {
            self.links[handle as usize] = None;
        }
    }

    fn detach_link(&mut self, handle: u32, output: &mut WriteBuffer) {
        if self.error.is_none() && !self.link(handle).has_sent_detach() {
            self.write_acks(None, output);
            self.link(handle).mark_detach_sent();
            if self.link(handle).is_receiver()
                && let Some(remote_handle) = self.find_remote_handle(handle)
            {
                self.detaching_receivers.insert(remote_handle);
            }
            let detach = Detach {
                handle: Handle(handle),
                closed: true,
                error: None,
            };
            output.write_frame(self.channel, &detach);
        }
        if self
            .partial_transfer
            .as_ref()
            .is_some_and(|partial| partial.transfer.handle == handle)
        {
            self.partial_transfer = None;
            self.wake_senders();
        }
    }

    fn find_remote_handle(&self, handle: u32) -> Option<u32> {
        self.local_handles_by_remote
            .iter()
            .find(|(_, local_handle)| **local_handle == handle)
            .map(|(remote_handle, _)| *remote_handle)
    }

    /// Detaches every receiver, before the connection closes.
    pub(super) fn detach_receivers(&mut self, output: &mut WriteBuffer) {
        for handle in 0..self.links.len() {
            if self.links[handle].as_ref().is_some_and(LinkState::is_receiver) {
                self.detach_link(handle as u32, output);
            }
        }
    }

    /// While this is true, no end or close frame may be written. Artemis would requeue messages that it is
    /// still writing, and corrupt their deliveries on the links of other consumers.
    pub(super) fn has_detaching_receivers(&self) -> bool {
        !self.detaching_receivers.is_empty()
    }

    /// Ends a session whose handle was dropped.
    pub(super) fn release(&mut self, output: &mut WriteBuffer) {
        self.ownership = Ownership::Released;
        self.start_end(output);
        self.fail(&Error::connection_lost("the session was closed"));
    }

    fn start_end(&mut self, output: &mut WriteBuffer) {
        if self.error.is_none() {
            self.phase = match self.phase {
                SessionPhase::BeginSent => SessionPhase::EndAwaitingBegin,
                SessionPhase::Mapped => SessionPhase::EndAwaitingDetaches,
                phase => phase,
            };
        }
        self.write_end_if_ready(output);
    }

    fn write_end_if_ready(&mut self, output: &mut WriteBuffer) {
        if self.phase == SessionPhase::EndAwaitingDetaches && !self.has_detaching_receivers() {
            self.phase = SessionPhase::EndSent;
            output.write_frame(self.channel, &End { error: None });
        }
    }

    /// Returns true if the session's channel can be reused.
    pub(super) fn is_finished(&self) -> bool {
        self.ownership == Ownership::Released && self.phase == SessionPhase::Unmapped
    }

    /// Fails the session, its links and its unconfirmed sends. An earlier error takes precedence.
    ///
    /// Only the probable cause gets the kind of `error`: a link that is still attaching, or the sends of the
    /// only link. The others get `ErrorKind::ConnectionLost`.
    pub(super) fn fail(&mut self, error: &Error) {
        if self.error.is_some() {
            return;
        }
        self.error = Some(error.clone());
        self.budget.release_window();
        self.partial_transfer = None;
        let indirect_error = error.clone().with_kind(ErrorKind::ConnectionLost);
        let send_error = if self.link_count() == 1 {
            error
        } else {
            &indirect_error
        };
        for (_, delivery) in self.unsettled_deliveries.drain() {
            delivery.complete(Outcome::Unknown(send_error.clone()));
        }
        for link in self.links.iter_mut().flatten() {
            let link_error = if link.remote_attach().is_none() {
                error
            } else {
                &indirect_error
            };
            link.fail(link_error.clone());
        }
        self.wakers.wake_all();
    }

    pub(super) fn on_begin(&mut self, begin: &Begin, output: &mut WriteBuffer) {
        self.phase = match self.phase {
            SessionPhase::BeginSent => SessionPhase::Mapped,
            SessionPhase::EndAwaitingBegin => SessionPhase::EndAwaitingDetaches,
            phase => phase,
        };
        self.write_end_if_ready(output);
        self.next_incoming_id = begin.next_outgoing_id;
        self.remote_incoming_window = begin.incoming_window;
        self.max_links = MAX_LINKS.min((begin.handle_max.0 as usize).saturating_add(1));
        self.wakers.wake_all();
    }

    pub(super) fn on_end(&mut self, end: End, output: &mut WriteBuffer) {
        self.detaching_receivers.clear();
        self.start_end(output);
        self.phase = SessionPhase::Unmapped;
        self.fail(&Error::from_peer(
            end.error,
            ErrorKind::ConnectionLost,
            "ended the session",
        ));
    }

    pub(super) fn on_attach(&mut self, attach: Attach) {
        let index = self
            .links
            .iter()
            .position(|link| link.as_ref().is_some_and(|link| link.is_waiting_for(&attach)));
        if let Some(index) = index {
            self.local_handles_by_remote.insert(attach.handle.0, index as u32);
            self.link(index as u32).on_attach(attach);
        }
    }

    pub(super) fn on_detach(&mut self, detach: Detach, output: &mut WriteBuffer) {
        self.detaching_receivers.remove(&detach.handle.0);
        if self.error.is_some() {
            self.write_end_if_ready(output);
            return;
        }
        let Some(handle) = self.local_handles_by_remote.remove(&detach.handle.0) else {
            return;
        };
        let error = match self.link(handle).error() {
            Some(error) => error.clone(),
            None => Error::from_peer(detach.error, ErrorKind::Other, "closed the link"),
        };
        self.detach_link(handle, output);
        for (_, delivery) in self
            .unsettled_deliveries
            .extract_if(|_, delivery| delivery.handle == handle)
        {
            delivery.complete(Outcome::Unknown(error.clone()));
        }
        let link = self.link(handle);
        link.phase = LinkPhase::Detached;
        link.fail(error);
        if link.ownership == Ownership::Released {
            self.links[handle as usize] = None;
        }
    }

    pub(super) fn on_flow(&mut self, flow: &Flow, output: &mut WriteBuffer) {
        let was_window_closed = self.remote_incoming_window == 0;
        let frames_in_flight = serial_distance(flow.next_incoming_id.unwrap_or(0), self.next_outgoing_id);
        self.remote_incoming_window = flow.incoming_window.saturating_sub(frames_in_flight);
        if let Some(remote_handle) = &flow.handle
            && let Some(&handle) = self.local_handles_by_remote.get(&remote_handle.0)
        {
            self.link(handle).on_flow(flow);
            if flow.echo {
                self.pending_flows.push(handle);
            }
        }
        if let Some(partial) = self.partial_transfer.take() {
            self.write_transfer_frames(partial, output);
        }
        if was_window_closed {
            self.wake_senders();
        }
    }

    pub(super) fn on_disposition(&mut self, disposition: &Disposition, output: &mut WriteBuffer) {
        if disposition.is_from_receiver {
            self.confirm_sends(disposition, output);
        } else {
            self.revoke_deliveries(disposition, output);
        }
    }
}

/// Creates a disposition that settles the deliveries from `first` to `last`.
pub fn create_disposition(
    role: Role,
    first: u32,
    last: u32,
    state: Option<DeliveryState>,
) -> performatives::Disposition {
    performatives::Disposition {
        role,
        first,
        last: Some(last),
        settled: true,
        state,
        batchable: false,
    }
}
