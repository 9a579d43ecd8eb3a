//! The memory of a delivery beyond its payload, and the ways to free both while it waits.
//!
//! A decoded message can be many times larger than its payload. If that does not fit when it arrives, it stays
//! encoded until a caller takes it.

use bytes::Bytes;
use queueside_amqp::{Priority, Reservation, bytes_with_guard};

use super::{Content, Delivery};
use crate::codec::get_bare_message;
use crate::consumer::decoded_size::estimate_decoded_bytes;
use crate::consumer::link::ConsumerLink;
use crate::message::{Message, ReceivedMessage};
use crate::workarounds::redelivery_counts::Fingerprint;

/// A delivery, and its entry in a buffer or in the lease table.
const DELIVERY_BYTES: usize = size_of::<Content>() + 256;
/// A handler call and its connection.
const HANDLER_CALL_BYTES: usize = 20 * 1024;
/// Up to this decoded size is reserved unconditionally, because the frame that carried the message reserved more.
const SMALL_DECODED_BYTES: usize = 8 * 1024;
/// A smaller message that waits for a retry is kept, because fetching it again would free little.
const MIN_UNLOAD_BYTES: usize = 32 * 1024;

/// How much of its message a delivery has in memory.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum LoadState {
    #[default]
    Decoded,
    /// The body and the properties are only in the payload.
    Encoded,
    /// Only the broker has the body and the properties.
    Unloaded,
}

/// What a delivery has reserved.
#[derive(Default)]
pub struct DeliveryMemory {
    reservation: Option<Reservation>,
    decoded_bytes: usize,
    state: LoadState,
    /// The memory of a handler call, while it is released between two calls.
    released_call_bytes: usize,
}

impl DeliveryMemory {
    /// Reserves the memory of a delivery on `link`, and of `received` even if that is not available.
    pub fn new(link: &ConsumerLink, received: &ReceivedMessage, payload: &Bytes) -> Self {
        let decoded_bytes = estimate_decoded_bytes(received, payload);
        let call_bytes = link.source.config.push.as_ref().map_or(0, |_| HANDLER_CALL_BYTES);
        let byte_count = DELIVERY_BYTES + call_bytes + decoded_bytes;
        Self {
            reservation: Some(link.account.force_reserve(byte_count)),
            decoded_bytes,
            state: LoadState::Decoded,
            released_call_bytes: 0,
        }
    }

    fn split_off_decoded(&mut self) -> Option<Reservation> {
        Some(self.reservation.as_mut()?.split_off(self.decoded_bytes))
    }

    fn try_reserve_decoded(&mut self, priority: Priority) -> bool {
        let reservation = self.reservation.as_mut();
        reservation.is_some_and(|reservation| reservation.try_grow(self.decoded_bytes, priority))
    }

    fn release_call(&mut self) {
        if let Some(reservation) = self
            .reservation
            .as_mut()
            .filter(|_| self.released_call_bytes == 0)
        {
            self.released_call_bytes = reservation.split_off(HANDLER_CALL_BYTES).byte_count();
        }
    }

    /// Reserves the memory of a handler call again, if it was released.
    pub fn restore_call(&mut self) {
        if let Some(reservation) = &mut self.reservation {
            reservation.resize(reservation.byte_count() + std::mem::take(&mut self.released_call_bytes));
        }
    }

    /// Makes a large decoded `message` count for as long as its body exists, in place of the delivery.
    pub fn transfer_to(&mut self, message: &mut Message) {
        if self.decoded_bytes > SMALL_DECODED_BYTES {
            message.body = bytes_with_guard(std::mem::take(&mut message.body), self.split_off_decoded());
            self.decoded_bytes = 0;
        }
    }
}

impl Content {
    fn free_decoded(&mut self, state: LoadState) {
        self.received.message.body = Bytes::new();
        self.received.message.properties = Vec::new();
        self.memory.state = state;
    }
}

impl Delivery {
    /// Returns the size of the decoded message.
    pub fn get_size(&self) -> usize {
        self.received()
            .message
            .body
            .len()
            .max(self.content.memory.decoded_bytes)
    }

    /// Keeps only the payload of a new delivery if the memory for its decoded form is not available.
    pub(super) fn defer_decoding_if_too_large(&mut self) {
        let memory = &mut self.content.memory;
        if memory.decoded_bytes > SMALL_DECODED_BYTES {
            memory.split_off_decoded();
            if !memory.try_reserve_decoded(Priority::Normal) {
                self.content.free_decoded(LoadState::Encoded);
            }
        }
    }

    /// Decodes the message if that was deferred. Returns false if the memory is still not available.
    pub(in crate::consumer) fn try_decode(&mut self) -> bool {
        let content = &mut *self.content;
        let Some(payload) = content
            .payload
            .as_ref()
            .filter(|_| content.memory.state == LoadState::Encoded)
        else {
            return true;
        };
        // Payloads alone may fill the rest of the pool, and then none of them could be consumed.
        if !content.memory.try_reserve_decoded(Priority::Normal)
            && !content.memory.try_reserve_decoded(Priority::Exclusive)
        {
            return false;
        }
        let decoded = self.link.source.decode_message(payload.clone()).message;
        content.received.message.body = decoded.body;
        content.received.message.properties = decoded.properties;
        content.memory.state = LoadState::Decoded;
        true
    }

    /// Frees the message of a delivery whose next step is its return to the broker. Does nothing if the broker
    /// would not deliver it again.
    pub(in crate::consumer) fn unload(&mut self) {
        let content = &mut *self.content;
        if self.id.is_none()
            || content.local_redelivery.is_some()
            || content.memory.state != LoadState::Decoded
        {
            return;
        }
        if let Some(payload) = content.payload.take() {
            content
                .fingerprint
                .get_or_insert_with(|| Fingerprint::new(get_bare_message(&payload)));
        }
        content.memory.split_off_decoded();
        content.free_decoded(LoadState::Unloaded);
    }

    /// Records that a pushed message starts to wait for a retry. A large one is freed if other destinations may need
    /// the memory. The retry must then return the delivery to the broker, which delivers the message again.
    pub fn unload_if_memory_is_low(&mut self) {
        self.content.memory.release_call();
        let is_large = self.get_size() >= MIN_UNLOAD_BYTES;
        if is_large && !self.source().config.per_pod && self.link.account.budget().is_low() {
            self.unload();
        }
    }

    /// Returns true if the message has been freed, and so cannot be passed to the application or dead-lettered.
    pub fn is_unloaded(&self) -> bool {
        self.content.memory.state == LoadState::Unloaded
    }
}
