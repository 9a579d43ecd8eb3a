//! The state of one link: its lifecycle and credit, plus the fields of its role.

mod liveness;
mod receiver;
mod unsettled;

use std::time::Duration;

use fe2o3_amqp_types::definitions::Role;
use fe2o3_amqp_types::performatives::{Attach, Flow};

pub(super) use self::liveness::{DRAIN_RESPONSE_TIMEOUT, Expectation, Observation};
pub use self::receiver::{IncomingDelivery, ReceiverState};
use super::{Ownership, WakerSet, serial_distance};
use crate::error::Error;
use crate::memory_budget::SessionBudget;
use crate::performatives::Transfer;

/// The attach and detach frames that have been exchanged. A detach from the peer is answered immediately, so
/// there is no "detach received" phase.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum LinkPhase {
    AttachSent,
    /// The peer's attach has arrived. If it was a refusal, the peer's detach follows.
    Attached,
    /// The detach was sent before the peer's attach arrived.
    DetachPipelined,
    DetachSent,
    Detached,
}

/// The fields of the peer's attach that the handles use.
#[derive(Clone, Default)]
pub struct RemoteAttach {
    pub source_address: String,
    pub has_filter: bool,
    pub max_message_size: Option<u64>,
}

/// The fields that only a sending link has.
#[derive(Default)]
pub struct SenderState {
    pub has_received_credit: bool,
    pub unconfirmed_count: usize,
    /// How long the link has had unconfirmed sends without any confirmation.
    pub(super) time_without_confirmation: Duration,
}

pub(super) enum RoleState {
    Sender(SenderState),
    Receiver(ReceiverState),
}

/// The protocol state of one link.
pub struct LinkState {
    name: String,
    pub(super) role: RoleState,
    pub(super) phase: LinkPhase,
    pub(super) ownership: Ownership,
    /// Set when the peer accepts the link, and kept after a detach.
    remote_attach: Option<RemoteAttach>,
    error: Option<Error>,
    pub(super) delivery_count: u32,
    pub(super) credit: u32,
    /// Whether the session's next flush writes a flow frame for this link.
    pub(super) is_flow_pending: bool,
    /// Woken by an attach, a flow, a complete delivery and a failure.
    pub wakers: WakerSet,
}

impl LinkState {
    pub(super) fn new(attach: &Attach) -> Self {
        Self {
            name: attach.name.clone(),
            role: match attach.role {
                Role::Sender => RoleState::Sender(SenderState::default()),
                Role::Receiver => RoleState::Receiver(ReceiverState::default()),
            },
            phase: LinkPhase::AttachSent,
            ownership: Ownership::Held,
            remote_attach: None,
            error: None,
            delivery_count: 0,
            credit: 0,
            is_flow_pending: false,
            wakers: WakerSet::default(),
        }
    }

    pub fn remote_attach(&self) -> Option<&RemoteAttach> {
        self.remote_attach.as_ref()
    }

    pub fn error(&self) -> Option<&Error> {
        self.error.as_ref()
    }

    pub fn credit(&self) -> u32 {
        self.credit
    }

    /// The sender's fields. The role is fixed by the local attach, so peer input cannot cause the panic.
    pub fn sender(&mut self) -> &mut SenderState {
        match &mut self.role {
            RoleState::Sender(sender) => sender,
            RoleState::Receiver(_) => unreachable!("link {:?} is not a sender", self.name),
        }
    }

    /// The receiver's fields. The role is fixed by the local attach, so peer input cannot cause the panic.
    pub fn receiver(&mut self) -> &mut ReceiverState {
        match &mut self.role {
            RoleState::Receiver(receiver) => receiver,
            RoleState::Sender(_) => unreachable!("link {:?} is not a receiver", self.name),
        }
    }

    pub(super) fn is_receiver(&self) -> bool {
        matches!(self.role, RoleState::Receiver(_))
    }

    pub(super) fn is_draining(&self) -> bool {
        matches!(&self.role, RoleState::Receiver(receiver) if receiver.is_draining)
    }

    pub(super) fn has_partial_delivery(&self) -> bool {
        matches!(&self.role, RoleState::Receiver(receiver) if receiver.has_partial_delivery())
    }

    pub(super) fn has_sent_detach(&self) -> bool {
        !matches!(self.phase, LinkPhase::AttachSent | LinkPhase::Attached)
    }

    /// Returns true if `attach` is the peer's response to this link's attach.
    pub(super) fn is_waiting_for(&self, attach: &Attach) -> bool {
        matches!(self.phase, LinkPhase::AttachSent | LinkPhase::DetachPipelined)
            && self.is_receiver() == (attach.role == Role::Sender)
            && self.name == attach.name
    }

    pub(super) fn mark_detach_sent(&mut self) {
        self.phase = match self.phase {
            LinkPhase::AttachSent => LinkPhase::DetachPipelined,
            LinkPhase::Attached => LinkPhase::DetachSent,
            phase => phase,
        };
    }

    /// Records that the handle was dropped, and frees the deliveries that it has not taken.
    pub(super) fn release(&mut self) {
        self.ownership = Ownership::Released;
        if let RoleState::Receiver(receiver) = &mut self.role {
            receiver.received_deliveries.clear();
        }
    }

    pub(super) fn on_attach(&mut self, attach: Attach) {
        self.phase = match self.phase {
            LinkPhase::DetachPipelined => LinkPhase::DetachSent,
            _ => LinkPhase::Attached,
        };
        // A refusal has no terminus. Its error follows in a detach.
        let is_refusal = if self.is_receiver() {
            attach.source.is_none()
        } else {
            attach.target.is_none()
        };
        if is_refusal {
            return;
        }
        if self.is_receiver() {
            self.delivery_count = attach.initial_delivery_count.unwrap_or(0);
        }
        let source = attach.source.unwrap_or_default();
        self.remote_attach = Some(RemoteAttach {
            source_address: source.address.unwrap_or_default(),
            has_filter: source.filter.is_some_and(|filters| !filters.is_empty()),
            max_message_size: attach.max_message_size.filter(|&size| size > 0),
        });
        self.wakers.wake_all();
    }

    pub(super) fn on_flow(&mut self, flow: &Flow) {
        match &mut self.role {
            RoleState::Sender(sender) => {
                if let Some(credit) = flow.link_credit {
                    let deliveries_in_flight =
                        serial_distance(flow.delivery_count.unwrap_or(0), self.delivery_count);
                    self.credit = credit.saturating_sub(deliveries_in_flight);
                    sender.has_received_credit |= self.credit > 0;
                }
            }
            RoleState::Receiver(_) => {
                // Only a drain advances the delivery count without a transfer.
                let drained_credit = match flow.delivery_count {
                    Some(remote_count) if flow.drain => serial_distance(self.delivery_count, remote_count),
                    _ => 0,
                };
                self.consume_credit(drained_credit);
            }
        }
        self.is_flow_pending |= flow.echo;
        self.wakers.wake_all();
    }

    pub(super) fn consume_credit(&mut self, credit: u32) {
        self.delivery_count = self.delivery_count.wrapping_add(credit);
        self.credit = self.credit.saturating_sub(credit);
        if let RoleState::Receiver(receiver) = &mut self.role
            && self.credit == 0
            && !receiver.has_partial_delivery()
        {
            receiver.is_draining = false;
        }
    }

    /// Returns true if `transfer` is the only frame of its delivery.
    pub(super) fn is_single_frame_delivery(&self, transfer: &Transfer) -> bool {
        !transfer.more
            && matches!(&self.role, RoleState::Receiver(receiver) if !receiver.has_partial_delivery())
    }

    /// Buffers one frame of a delivery. A sending link ignores it.
    pub(super) fn on_transfer(&mut self, transfer: &Transfer, payload: &[u8], budget: &mut SessionBudget) {
        let RoleState::Receiver(receiver) = &mut self.role else {
            return;
        };
        let Some(delivery) = receiver.append_frame(transfer, payload, budget) else {
            return;
        };
        if !transfer.aborted && self.ownership == Ownership::Held {
            receiver.push_delivery(delivery, budget);
        }
        self.consume_credit(1);
        self.wakers.wake_all();
    }

    /// Fails the link. An earlier error takes precedence.
    pub(super) fn fail(&mut self, error: Error) {
        self.error.get_or_insert(error);
        if let RoleState::Receiver(receiver) = &mut self.role {
            receiver.on_link_failure();
        }
        self.wakers.wake_all();
    }
}
