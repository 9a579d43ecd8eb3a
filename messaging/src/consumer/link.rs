//! A consumer's AMQP link. Every delivery holds a reference to it, so it stays attached until the last one is
//! settled, even after its consumer is closed.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

use queueside_amqp::{Account, IncomingDelivery, Receiver, Settlement};

use super::source::Source;
use crate::codec::get_bare_message;
use crate::workarounds::corrupt_delivery::SuspectIdRanges;

pub struct ConsumerLink {
    pub receiver: Arc<Receiver>,
    pub source: Arc<Source>,
    /// The memory of the link's session.
    pub account: Arc<Account>,
    /// The number of live `Delivery` values on this link.
    pub delivery_count: AtomicUsize,
    /// Whether a message has been returned to the broker over this link.
    pub has_returned: AtomicBool,
    pub suspect_ids: SuspectIdRanges,
}

impl ConsumerLink {
    pub fn new(receiver: Arc<Receiver>, source: Arc<Source>) -> Self {
        Self {
            account: receiver.session().get_memory_account(),
            receiver,
            source,
            delivery_count: AtomicUsize::new(0),
            has_returned: AtomicBool::new(false),
            suspect_ids: SuspectIdRanges::default(),
        }
    }

    pub fn count_deliveries(&self) -> usize {
        self.delivery_count.load(Relaxed)
    }

    /// Returns the corrupt deliveries in `incoming` to the broker, and replaces them with copies of their messages.
    /// Returns true if it added a copy.
    pub fn replace_corrupt_deliveries(&self, incoming: &mut VecDeque<IncomingDelivery>) -> bool {
        let source = &self.source;
        if source.broker.config.capabilities.has_intact_deliveries {
            return false;
        }
        let corrupt =
            source
                .corrupt_deliveries
                .split_corrupt_deliveries(incoming, &self.suspect_ids, get_bare_message);
        for id in corrupt.ids {
            source.receives.count_outcome("mixed_up");
            if source.corrupt_delivery_log.should_log() {
                tracing::warn!(
                    destination = source.name,
                    "a delivery had several messages or none; it was returned to the broker"
                );
            }
            // If the link has failed, the broker has already taken the delivery back.
            let _ = self.receiver.settle(Some(id), Settlement::ModifyFailed);
        }
        corrupt.has_copies
    }
}
