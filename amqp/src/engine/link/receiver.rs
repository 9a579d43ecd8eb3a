//! The fields that only a receiving link has: delivery reassembly, unsettled ids and the drain.

use std::collections::VecDeque;

use bytes::Bytes;

use super::liveness::Liveness;
use super::unsettled::UnsettledIds;
use crate::engine::WakerSet;
use crate::memory_budget::{Reservation, SessionBudget};
use crate::performatives::Transfer;

/// How much of an oversize message is kept: enough to decode the sections before its body.
const OVERSIZE_PREFIX_BYTES: usize = 64 * 1024;

/// A message received from the broker.
pub struct IncomingDelivery {
    /// The delivery id to settle, or `None` if the broker sent the message presettled.
    pub id: Option<u32>,
    /// The encoded sections. They count against the memory budget until their last slice is dropped.
    pub payload: Bytes,
    /// True if the message exceeds `MemoryLimits::max_message_bytes`. `payload` is then only a prefix.
    pub is_oversize: bool,
}

/// The frames of a delivery that have arrived so far.
pub(super) struct PartialDelivery {
    id: Option<u32>,
    payload: Vec<u8>,
    is_oversize: bool,
    reservation: Reservation,
}

/// The fields that only a receiving link has.
#[derive(Default)]
pub struct ReceiverState {
    /// The complete deliveries that the handle has not taken.
    pub received_deliveries: VecDeque<IncomingDelivery>,
    partial_delivery: Option<PartialDelivery>,
    pub unsettled_ids: UnsettledIds,
    /// Separate from the link's wakers, so that deliveries do not wake these tasks.
    pub revocation_wakers: WakerSet,
    /// True from a drain request until the broker has used or discarded all credit.
    pub is_draining: bool,
    /// How often the most recent drain was resent. The broker may respond to each copy.
    pub drain_repeat_count: u32,
    /// The connection's `bytes_read` when the most recent drain started. `None` if that drain was
    /// inconclusive from the start.
    pub drain_start_offset: Option<u64>,
    pub liveness: Box<Liveness>,
}

impl ReceiverState {
    pub(super) fn has_partial_delivery(&self) -> bool {
        self.partial_delivery.is_some()
    }

    /// Returns the reserved size of the delivery whose last frame has not arrived.
    pub(in crate::engine) fn get_partial_bytes(&self) -> usize {
        let partial_delivery = self.partial_delivery.as_ref();
        partial_delivery.map_or(0, |delivery| delivery.reservation.byte_count())
    }

    /// Appends a frame to the current delivery. Returns the delivery after its last frame.
    pub(super) fn append_frame(
        &mut self,
        transfer: &Transfer,
        payload: &[u8],
        budget: &mut SessionBudget,
    ) -> Option<PartialDelivery> {
        let mut delivery = self.partial_delivery.take().unwrap_or_else(|| PartialDelivery {
            id: transfer.id,
            payload: Vec::with_capacity(payload.len()),
            is_oversize: false,
            reservation: budget.account().create_reservation(),
        });
        if transfer.settled {
            delivery.id = None;
        }
        delivery.append_payload(payload, budget.max_message_bytes());
        budget.resize_message(&mut delivery.reservation, delivery.payload.len());
        if transfer.more && !transfer.aborted {
            self.partial_delivery = Some(delivery);
            return None;
        }
        Some(delivery)
    }

    /// Makes a delivery whose last frame has arrived available to the handle.
    pub(super) fn push_delivery(&mut self, delivery: PartialDelivery, budget: &mut SessionBudget) {
        if let Some(id) = delivery.id {
            self.unsettled_ids.insert(id);
        }
        self.received_deliveries.push_back(IncomingDelivery {
            id: delivery.id,
            payload: budget.complete_message(delivery.reservation, delivery.payload),
            is_oversize: delivery.is_oversize,
        });
    }

    /// Keeps only the presettled deliveries, because the broker requeues the others.
    pub(super) fn on_link_failure(&mut self) {
        self.received_deliveries.retain(|delivery| delivery.id.is_none());
        self.partial_delivery = None;
        self.revocation_wakers.wake_all();
    }
}

impl PartialDelivery {
    fn append_payload(&mut self, payload: &[u8], max_message_bytes: usize) {
        if self.is_oversize {
            return;
        }
        let length = self.payload.len();
        let required_length = length + payload.len();
        if required_length > max_message_bytes {
            self.is_oversize = true;
            self.payload.truncate(OVERSIZE_PREFIX_BYTES);
            self.payload.shrink_to_fit();
            return;
        }
        if required_length > self.payload.capacity() {
            // Doubling without the cap would allocate twice the size of the largest messages.
            let capacity = (2 * length).min(max_message_bytes).max(required_length);
            self.payload.reserve_exact(capacity - length);
        }
        self.payload.extend_from_slice(payload);
    }
}
