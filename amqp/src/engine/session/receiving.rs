//! The receiving half of a session: link credit, the incoming window and settlements.
//!
//! Acks and flow frames accumulate until the next flush, so that many share one frame. Every other
//! settlement is written immediately.

use fe2o3_amqp_types::definitions::{Handle, Role};
use fe2o3_amqp_types::messaging::{self, Accepted, DeliveryState, Modified, Rejected, Released};
use fe2o3_amqp_types::performatives::Flow;
use fe2o3_amqp_types::primitives::{Symbol, Value};
use fe2o3_amqp_types::transaction::TransactionalState;

use super::{OUTGOING_WINDOW, SessionState, create_disposition};
use crate::engine::link::LinkState;
use crate::engine::serial_distance;
use crate::frame::WriteBuffer;
use crate::performatives::{Disposition, TransactionId, Transfer};

/// From this many acks in one flush, it is worth committing them in one transaction.
pub const ACK_BATCH_THRESHOLD: usize = 16;

/// The outcome with which a receiver settles a delivery.
pub enum Settlement<'a> {
    /// Acknowledges the message.
    Accept,
    /// Acknowledges the message when the transaction commits.
    AcceptIn(&'a TransactionId),
    /// Requeues the message without counting a delivery attempt.
    Release,
    /// Requeues the message and counts a failed delivery attempt.
    ModifyFailed,
    /// Marks the message as invalid. The broker dead-letters or discards it.
    Reject,
    /// Marks the message as undeliverable, and adds a message annotation.
    ModifyUndeliverable {
        /// The annotation's key, sent as a symbol.
        annotation_key: &'a str,
        /// The annotation's value.
        annotation_value: &'a str,
    },
}

/// When a session writes its acks. A detach and a close write them in either mode.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum AckMode {
    /// At the next flush.
    #[default]
    OnFlush,
    /// At the next call of `write_acks`, which supplies their transaction.
    Deferred,
}

/// The acks that have not been written.
#[derive(Default)]
pub struct AckBatch {
    delivery_ids: Vec<u32>,
    mode: AckMode,
    /// Whether a flush has written [`ACK_BATCH_THRESHOLD`] acks since this flag was last taken.
    has_reached_threshold: bool,
}

impl SessionState {
    /// Adds credit to a receiver. Credit is never reduced: a drain is the only way to withdraw it that every
    /// broker supports.
    pub fn add_credit(&mut self, handle: u32, credit: u32, drain: bool) {
        let link = self.link(handle);
        link.credit = link.credit.saturating_add(credit);
        let has_credit = link.credit > 0;
        let receiver = link.receiver();
        receiver.is_draining = has_credit && (receiver.is_draining || drain);
        if has_credit && !link.is_flow_pending {
            link.is_flow_pending = true;
            self.pending_flows.push(handle);
            self.incoming_window.record_credit();
        }
    }

    pub(in crate::engine) fn repeat_drains(&mut self) {
        for handle in 0..self.links.len() {
            self.repeat_drain(handle as u32);
        }
    }

    /// Resends the link's drain, if one is in progress.
    pub fn repeat_drain(&mut self, handle: u32) {
        if self.links[handle as usize]
            .as_ref()
            .is_some_and(LinkState::is_draining)
        {
            let receiver = self.link(handle).receiver();
            receiver.drain_repeat_count = receiver.drain_repeat_count.saturating_add(1);
            self.add_credit(handle, 0, true);
        }
    }

    pub fn settle_delivery(&mut self, id: u32, settlement: Settlement, output: &mut WriteBuffer) {
        let state = match settlement {
            Settlement::Accept => {
                self.acks.delivery_ids.push(id);
                return;
            }
            Settlement::AcceptIn(transaction) => create_accepted_state(Some(transaction)),
            Settlement::Release => DeliveryState::Released(Released {}),
            Settlement::Reject => DeliveryState::Rejected(Rejected { error: None }),
            Settlement::ModifyFailed => DeliveryState::Modified(Modified {
                delivery_failed: Some(true),
                undeliverable_here: Some(false),
                message_annotations: None,
            }),
            Settlement::ModifyUndeliverable {
                annotation_key,
                annotation_value,
            } => {
                let annotation = (Symbol::from(annotation_key), Value::from(annotation_value));
                DeliveryState::Modified(Modified {
                    delivery_failed: Some(true),
                    undeliverable_here: Some(true),
                    message_annotations: Some([annotation].into_iter().collect()),
                })
            }
        };
        output.write_frame(
            self.channel,
            &create_disposition(Role::Receiver, id, id, Some(state)),
        );
    }

    /// Revokes the unsettled deliveries that the broker takes back with `disposition`.
    pub(super) fn revoke_deliveries(&mut self, disposition: &Disposition, output: &mut WriteBuffer) {
        let is_revocation = matches!(
            disposition.state,
            Some(DeliveryState::Released(_) | DeliveryState::Modified(_) | DeliveryState::Rejected(_))
        );
        if !is_revocation {
            return;
        }
        let span = serial_distance(disposition.first, disposition.last);
        for link in self.links.iter_mut().flatten() {
            if !link.is_receiver() || link.has_sent_detach() {
                continue;
            }
            let receiver = link.receiver();
            for id in receiver.unsettled_ids.revoke_range(disposition.first, span) {
                receiver.revocation_wakers.wake_all();
                // RabbitMQ sends the consumer no more messages until it has confirmed the outcome.
                if !disposition.settled {
                    let confirmation = create_disposition(Role::Receiver, id, id, disposition.state.clone());
                    output.write_frame(self.channel, &confirmation);
                }
            }
        }
    }

    pub fn set_ack_mode(&mut self, mode: AckMode) {
        self.acks.mode = mode;
    }

    /// Returns true if a flush has written [`ACK_BATCH_THRESHOLD`] acks since the previous call.
    pub fn take_ack_threshold_flag(&mut self) -> bool {
        std::mem::take(&mut self.acks.has_reached_threshold)
    }

    pub(in crate::engine) fn has_pending_acks(&self) -> bool {
        self.error.is_none() && self.acks.mode == AckMode::OnFlush && !self.acks.delivery_ids.is_empty()
    }

    /// Returns true if the next flush gives the broker more credit or a larger window.
    pub(in crate::engine) fn has_pending_flows(&self) -> bool {
        self.error.is_none() && (!self.pending_flows.is_empty() || self.incoming_window.is_half_used())
    }

    pub(in crate::engine) fn reset_frame_rate(&mut self) {
        self.incoming_window.record_tick();
    }

    pub fn is_window_open(&self) -> bool {
        self.incoming_window.remaining_frames() > 0
    }

    /// Enlarges the window if it is due and the memory budget allows it. Returns true if it has grown.
    fn refill_window(&mut self) -> bool {
        let window = &mut self.incoming_window;
        let is_due = window.is_half_used() || (window.is_in_use() && !self.pending_flows.is_empty());
        if !is_due && !self.budget.is_in_completion_queue() {
            return false;
        }
        let mut credit = 0_u32;
        let mut partial_bytes = 0;
        for link in self.links.iter_mut().flatten().filter(|link| link.is_receiver()) {
            credit = credit.saturating_add(link.credit);
            partial_bytes += link.receiver().get_partial_bytes();
        }
        if partial_bytes == 0 {
            self.budget.leave_completion_queue();
        }
        let current_frames = window.remaining_frames();
        is_due
            && window.refill(credit, |target_frames| {
                self.budget
                    .reserve_window(current_frames, target_frames, partial_bytes)
            })
    }

    /// Writes the accumulated acks, one frame for each range of consecutive ids. Returns the number of acks.
    pub fn write_acks(&mut self, transaction: Option<&TransactionId>, output: &mut WriteBuffer) -> usize {
        if self.error.is_some() {
            return 0;
        }
        let ids = &mut self.acks.delivery_ids;
        ids.sort_unstable();
        for range in ids.chunk_by(|id, next_id| id.checked_add(1) == Some(*next_id)) {
            let state = Some(create_accepted_state(transaction));
            let disposition = create_disposition(Role::Receiver, range[0], range[range.len() - 1], state);
            output.write_frame(self.channel, &disposition);
        }
        let ack_count = ids.len();
        ids.clear();
        ack_count
    }

    /// Writes the accumulated acks and flow frames.
    pub(in crate::engine) fn flush(&mut self, output: &mut WriteBuffer) {
        if self.error.is_some() {
            return;
        }
        if self.has_pending_acks() {
            let ack_count = self.write_acks(None, output);
            if ack_count >= ACK_BATCH_THRESHOLD {
                self.acks.has_reached_threshold = true;
                self.wakers.wake_all();
            }
        }
        self.write_flows(output);
    }

    fn write_flows(&mut self, output: &mut WriteBuffer) {
        let mut needs_session_flow = self.refill_window();
        while let Some(handle) = self.pending_flows.pop() {
            let mut flow = self.create_session_flow();
            let Some(link) = self.links[handle as usize]
                .as_mut()
                .filter(|link| !link.has_sent_detach())
            else {
                continue;
            };
            link.is_flow_pending = false;
            flow.handle = Some(Handle(handle));
            flow.delivery_count = Some(link.delivery_count);
            flow.link_credit = Some(link.credit);
            flow.drain = link.is_draining();
            output.write_frame(self.channel, &flow);
            // A link's flow frame also carries the session window.
            needs_session_flow = false;
        }
        if needs_session_flow {
            output.write_frame(self.channel, &self.create_session_flow());
        }
    }

    fn create_session_flow(&self) -> Flow {
        Flow {
            next_incoming_id: Some(self.next_incoming_id),
            incoming_window: self.incoming_window.remaining_frames(),
            next_outgoing_id: self.next_outgoing_id,
            outgoing_window: OUTGOING_WINDOW,
            handle: None,
            delivery_count: None,
            link_credit: None,
            available: None,
            drain: false,
            echo: false,
            properties: None,
        }
    }

    pub(in crate::engine) fn on_transfer(&mut self, transfer: &Transfer, payload: &[u8]) {
        self.next_incoming_id = self.next_incoming_id.wrapping_add(1);
        let handle = self.local_handles_by_remote.get(&transfer.handle);
        let link = handle.and_then(|&handle| self.links[handle as usize].as_mut());
        let is_whole_delivery = link
            .as_ref()
            .is_none_or(|link| link.is_single_frame_delivery(transfer));
        self.incoming_window.record_frame(is_whole_delivery);
        if let Some(link) = link {
            link.on_transfer(transfer, payload, &mut self.budget);
        }
    }
}

fn create_accepted_state(transaction: Option<&TransactionId>) -> DeliveryState {
    match transaction {
        None => DeliveryState::Accepted(Accepted {}),
        Some(transaction) => DeliveryState::TransactionalState(TransactionalState {
            txn_id: transaction.0.to_vec().into(),
            outcome: Some(messaging::Outcome::Accepted(Accepted {})),
        }),
    }
}
