//! The sending half of a session: transfer frames within the peer's window, and their outcomes.
//!
//! Invariants: a message that has been started is completed even if its caller cancels, and no other transfer
//! of the session is interleaved with its frames. Every send gets exactly one [`Outcome`].

use std::time::Duration;

use bytes::Bytes;
use fe2o3_amqp_types::definitions::Role;
use fe2o3_amqp_types::messaging::DeliveryState;
use tokio::sync::{OwnedSemaphorePermit, oneshot};

use super::{SessionState, create_disposition};
use crate::engine::serial_distance;
use crate::error::{Error, ErrorKind};
use crate::frame::{FrameType, WriteBuffer};
use crate::performatives::{Disposition, TransactionId, Transfer};
use crate::sections::EncodedMessage;

/// The space in a frame for its header and the transfer performative.
const TRANSFER_OVERHEAD_BYTES: usize = 160;
/// A session starts no message while the connection has copied this many bytes that it has not written.
const MAX_COPIED_OUTPUT_BYTES: usize = 512 * 1024;
/// A sender with a cancelled send is detached after this long without any confirmation.
const STALLED_LINK_TIMEOUT: Duration = Duration::from_secs(30);

/// The result of a send.
#[derive(Debug)]
pub enum Outcome {
    /// The broker has taken responsibility for the message.
    Accepted,
    /// The broker did not route the message to any queue.
    Released,
    /// The broker rejected or returned the message.
    Rejected(Error),
    /// The response to a declare: the broker has started this transaction.
    Declared(TransactionId),
    /// The link ended first, or the broker gave no outcome. It may or may not have the message.
    Unknown(Error),
}

/// A message to send, with its options.
pub struct OutgoingDelivery {
    pub message: EncodedMessage,
    pub transaction: Option<TransactionId>,
    /// Released when the outcome is known, even if the caller has cancelled.
    pub permits: Option<[OwnedSemaphorePermit; 2]>,
    pub presettled: bool,
}

/// A send that waits for its outcome.
pub struct UnsettledDelivery {
    pub handle: u32,
    outcome_sender: oneshot::Sender<Outcome>,
    _permits: Option<[OwnedSemaphorePermit; 2]>,
}

impl UnsettledDelivery {
    pub fn complete(self, outcome: Outcome) {
        // An error only means that the caller has cancelled.
        let _ = self.outcome_sender.send(outcome);
    }

    fn is_cancelled(&self) -> bool {
        self.outcome_sender.is_closed()
    }
}

/// The remainder of a message that did not fit in the peer's window.
pub struct PartialTransfer {
    pub transfer: Transfer,
    transaction: Option<TransactionId>,
    message: EncodedMessage,
}

impl SessionState {
    pub fn has_unconfirmed_sends(&self) -> bool {
        !self.unsettled_deliveries.is_empty()
    }

    /// Returns true if the link is open and a message can be started on it now.
    pub fn can_send(&mut self, handle: u32) -> bool {
        let is_session_ready =
            self.remote_incoming_window > 0 && self.partial_transfer.is_none() && !self.is_output_full;
        let link = self.link(handle);
        is_session_ready && link.error().is_none() && link.credit > 0
    }

    /// Starts a delivery. Requires [`Self::can_send`].
    pub fn send_delivery(
        &mut self,
        handle: u32,
        delivery: OutgoingDelivery,
        output: &mut WriteBuffer,
    ) -> oneshot::Receiver<Outcome> {
        // If this message is a request, the credit for its response must arrive first.
        self.flush(output);
        let id = self.next_delivery_id;
        self.next_delivery_id = id.wrapping_add(1);
        self.link(handle).consume_credit(1);

        let (outcome_sender, outcome_receiver) = oneshot::channel();
        let unsettled = UnsettledDelivery {
            handle,
            outcome_sender,
            _permits: delivery.permits,
        };
        if delivery.presettled {
            unsettled.complete(Outcome::Accepted);
        } else {
            self.link(handle).sender().unconfirmed_count += 1;
            self.unsettled_deliveries.insert(id, unsettled);
        }

        let partial = PartialTransfer {
            transfer: Transfer {
                handle,
                id: Some(id),
                settled: delivery.presettled,
                more: false,
                aborted: false,
            },
            transaction: delivery.transaction,
            message: delivery.message,
        };
        self.write_transfer_frames(partial, output);
        self.is_output_full = output.copied_bytes() >= MAX_COPIED_OUTPUT_BYTES;
        outcome_receiver
    }

    /// Lets senders continue that were waiting for the output buffer to be written.
    pub(in crate::engine) fn on_output_written(&mut self) {
        if std::mem::take(&mut self.is_output_full) {
            self.wake_senders();
        }
    }

    /// Writes as many frames as the peer's window allows, and stores the remainder.
    pub(super) fn write_transfer_frames(&mut self, mut partial: PartialTransfer, output: &mut WriteBuffer) {
        let max_payload_bytes = self.max_outgoing_frame_bytes - TRANSFER_OVERHEAD_BYTES;
        while self.remote_incoming_window > 0 {
            let message = &mut partial.message;
            let payload_length = message.len().min(max_payload_bytes);
            partial.transfer.more = payload_length < message.len();
            let performative = partial.transfer.encode(partial.transaction.as_ref());
            output.start_frame(FrameType::Amqp, self.channel, &performative, payload_length);
            let head_length = payload_length.min(message.head.len());
            output.write_payload(&mut message.head, head_length);
            output.write_payload(&mut message.body, payload_length - head_length);
            self.remote_incoming_window -= 1;
            self.next_outgoing_id = self.next_outgoing_id.wrapping_add(1);
            if !partial.transfer.more {
                return;
            }
        }
        self.partial_transfer = Some(partial);
    }

    pub(super) fn wake_senders(&mut self) {
        for link in self.links.iter_mut().flatten() {
            if !link.is_receiver() {
                link.wakers.wake_all();
            }
        }
    }

    /// A broker can stop serving one link of a healthy connection, and the link's sends would then hold their
    /// permits forever. They keep the permits until the peer answers the detach, so that no more is sent to a
    /// broker that has stopped reading.
    pub(in crate::engine) fn detach_stalled_senders(&mut self, elapsed: Duration, output: &mut WriteBuffer) {
        for handle in 0..self.links.len() as u32 {
            let Some(link) = &mut self.links[handle as usize] else {
                continue;
            };
            if link.is_receiver() || link.error().is_some() || link.sender().unconfirmed_count == 0 {
                continue;
            }
            link.sender().time_without_confirmation += elapsed;
            let is_stalled = link.sender().time_without_confirmation >= STALLED_LINK_TIMEOUT
                && self
                    .unsettled_deliveries
                    .values()
                    .any(|delivery| delivery.handle == handle && delivery.is_cancelled());
            if is_stalled {
                let description = format!(
                    "the broker confirmed nothing on a link for {} s",
                    STALLED_LINK_TIMEOUT.as_secs()
                );
                tracing::warn!("{description}; detaching the link");
                link.fail(Error::connection_lost(description));
                self.stalled_link_count += 1;
                self.detach_link(handle, output);
            }
        }
    }

    /// Completes the sends in the range of `disposition`, if its state is terminal.
    pub(super) fn confirm_sends(&mut self, disposition: &Disposition, output: &mut WriteBuffer) {
        let state = disposition.state.as_ref();
        if !disposition.settled && state.and_then(to_outcome).is_none() {
            return;
        }
        let first_id = disposition.first;
        let span = serial_distance(first_id, disposition.last);
        // The peer chooses the span, so iterate over the smaller of the range and the map.
        if span as usize <= self.unsettled_deliveries.len() {
            for offset in 0..=span {
                self.confirm_send(first_id.wrapping_add(offset), state);
            }
        } else {
            let ids: Vec<u32> = self
                .unsettled_deliveries
                .keys()
                .copied()
                .filter(|id| id.wrapping_sub(first_id) <= span)
                .collect();
            for id in ids {
                self.confirm_send(id, state);
            }
        }
        if !disposition.settled {
            output.write_frame(
                self.channel,
                &create_disposition(Role::Sender, first_id, disposition.last, None),
            );
        }
    }

    fn confirm_send(&mut self, id: u32, state: Option<&DeliveryState>) {
        let Some(delivery) = self.unsettled_deliveries.remove(&id) else {
            return;
        };
        let sender = self.link(delivery.handle).sender();
        sender.unconfirmed_count -= 1;
        sender.time_without_confirmation = Duration::ZERO;
        let outcome = state.and_then(to_outcome).unwrap_or_else(|| {
            Outcome::Unknown(Error::new(
                ErrorKind::Other,
                "the broker settled the message without an outcome",
            ))
        });
        delivery.complete(outcome);
    }
}

/// Returns `None` if `state` is not terminal.
fn to_outcome(state: &DeliveryState) -> Option<Outcome> {
    Some(match state {
        DeliveryState::Accepted(_) => Outcome::Accepted,
        DeliveryState::Released(_) => Outcome::Released,
        DeliveryState::Modified(_) => Outcome::Rejected(Error::new(
            ErrorKind::Other,
            "the broker returned the message (outcome: modified)",
        )),
        // RabbitMQ sends no error, and rejects only when a queue is full or cannot store the message.
        DeliveryState::Rejected(rejected) => Outcome::Rejected(Error::from_peer(
            rejected.error.clone(),
            ErrorKind::ResourceLimitExceeded,
            "rejected the message",
        )),
        DeliveryState::Declared(declared) => {
            Outcome::Declared(TransactionId(Bytes::copy_from_slice(&declared.txn_id)))
        }
        DeliveryState::TransactionalState(state) => return to_outcome(&state.outcome.clone()?.into()),
        DeliveryState::Received(_) => return None,
    })
}
