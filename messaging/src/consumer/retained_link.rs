//! Lets a consumer continue on a link that held deliveries keep attached.
//!
//! Detaching that link would return the deliveries, which counts toward the broker's own delivery limit. Attaching
//! a second link beside it would stall a queue with a single active consumer, because the first one stays active.

use std::sync::{Arc, Weak};

use queueside_amqp::Receiver;

use super::link::ConsumerLink;
use crate::broker::BrokerClient;

/// The last link that was served for a redelivery queue. It does not keep that link attached.
#[derive(Default)]
pub struct RetainedLink {
    receiver: Weak<Receiver>,
    broker: Weak<BrokerClient>,
}

impl RetainedLink {
    /// A link that had a corrupt delivery is not retained, because its later deliveries may be corrupt too.
    pub fn new(link: &ConsumerLink) -> Self {
        if !link.suspect_ids.is_empty() {
            return Self::default();
        }
        Self {
            receiver: Arc::downgrade(&link.receiver),
            broker: Arc::downgrade(&link.source.broker),
        }
    }

    /// Returns the receiver, if it is still attached and belongs to `broker`.
    pub fn get_receiver(&self, broker: &Arc<BrokerClient>) -> Option<Arc<Receiver>> {
        let is_same_broker = std::ptr::eq(self.broker.as_ptr(), Arc::as_ptr(broker));
        self.receiver
            .upgrade()
            .filter(|receiver| is_same_broker && receiver.get_error().is_none())
    }
}
