//! One received message, from its arrival until it is settled.
//!
//! A delivery is settled exactly once. If it is dropped before that, it is returned to its queue: as a failed
//! delivery if the application had it, and as released otherwise.

mod dead_lettering;
mod memory;

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::time::SystemTime;

use bytes::Bytes;
use queueside_amqp::{Connection, IncomingDelivery, Settlement, TransactionId};
use queueside_config::DeadLetter;

use self::memory::DeliveryMemory;
use super::link::ConsumerLink;
use super::redelivery_queue::RedeliveryQueue;
use super::reply::ReplyTarget;
use super::source::Source;
use crate::broker::PreparedReply;
use crate::codec::get_bare_message;
use crate::error::{Error, ErrorKind};
use crate::message::{Acquisition, Message, ReceivedMessage};
use crate::trace::{Operation, Span};
use crate::workarounds::redelivery_counts::Fingerprint;

pub struct Delivery {
    link: Arc<ConsumerLink>,
    /// `None` if there is nothing to settle: the broker presettled it, or it is a copy from a corrupt delivery.
    id: Option<u32>,
    state: DeliveryState,
    content: Box<Content>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum DeliveryState {
    /// The application has not had the message.
    Received,
    /// The application has the message. Returning it adds a failure.
    Delivered,
    /// The application had the message, and `failed_deliveries` includes that failure.
    Failed,
    Settled,
}

#[derive(Default)]
struct Content {
    received: ReceivedMessage,
    reply_target: Option<Box<ReplyTarget>>,
    /// The encoded message. `None` if it is oversize, or was freed by [`Delivery::take_message`].
    payload: Option<Bytes>,
    /// Set no later than when `payload` is freed.
    fingerprint: Option<Fingerprint>,
    /// Set if the message must not be returned to the broker: where it goes instead, and its index there.
    local_redelivery: Option<(Weak<RedeliveryQueue<Delivery>>, u64)>,
    memory: DeliveryMemory,
}

impl Content {
    fn decode(link: &ConsumerLink, payload: Bytes) -> Box<Self> {
        let source = &link.source;
        let mut received = source.decode_message(payload.clone());
        let reply_target = ReplyTarget::from_request(&received);
        source.broker.codec.resolve_reply_to_name(&mut received.message);
        Box::new(Self {
            memory: DeliveryMemory::new(link, &received, &payload),
            received,
            reply_target,
            payload: Some(payload),
            fingerprint: None,
            local_redelivery: None,
        })
    }

    /// Raises the failure count to the one that this sidecar recorded when it returned the message, and returns that.
    fn restore_failure_count(&mut self, source: &Source) -> Option<u32> {
        let payload = self.payload.as_ref();
        let payload = payload.filter(|payload| source.may_have_failed(&self.received, payload))?;

        let bare_message = get_bare_message(payload);
        let fingerprint = self.fingerprint.insert(Fingerprint::new(bare_message));
        let failure_count = source.redelivery_counts.remove(fingerprint, bare_message)?;
        self.received.failed_deliveries = self.received.failed_deliveries.max(failure_count);
        Some(failure_count)
    }

    fn record_failure_count(&self, source: &Source) {
        let bare_message = self.payload.as_deref().map(get_bare_message);
        if let Some(fingerprint) = self.fingerprint.or_else(|| bare_message.map(Fingerprint::new)) {
            source
                .redelivery_counts
                .insert(&fingerprint, bare_message, self.received.failed_deliveries);
        }
    }
}

impl Delivery {
    /// Returns `None` for a message that the application must not get: its own with `no_local`, an oversize one,
    /// or one that has used up its deliveries.
    pub(super) fn from_incoming(
        link: &Arc<ConsumerLink>,
        incoming: IncomingDelivery,
        no_local: bool,
        redelivery_queue: Option<&Arc<RedeliveryQueue<Self>>>,
    ) -> Option<Self> {
        let source = &link.source;
        let mut content = Content::decode(link, incoming.payload);
        if incoming.is_oversize {
            content.payload = None;
        }
        let recorded_failure_count = content.restore_failure_count(source);

        let mut delivery = Self::new(link.clone(), incoming.id, DeliveryState::Received, content);

        let received = &delivery.content.received;
        if no_local && received.origin.as_ref() == Some(&source.broker.endpoint) {
            source.receives.count_outcome("skipped");
            let _ = delivery.settle(Settlement::Accept);
            return None;
        }
        if incoming.is_oversize || received.message.body.len() > source.broker.codec.max_body_bytes() {
            delivery.handle_oversize(redelivery_queue);
            return None;
        }
        // Its last delivery failed in this sidecar, and the link ended before it was dead-lettered.
        if let Some(count) = recorded_failure_count.filter(|count| delivery.is_attempt_limit_reached(*count))
        {
            delivery.state = DeliveryState::Failed;
            delivery.spawn_dead_letter(format!("max-deliveries: delivery {count} failed"));
            return None;
        }
        if let Some(queue) = redelivery_queue.filter(|_| received.acquisition == Acquisition::Counted) {
            delivery.content.local_redelivery = Some((Arc::downgrade(queue), queue.allocate_index()));
        }
        delivery.defer_decoding_if_too_large();
        Some(delivery)
    }

    fn new(link: Arc<ConsumerLink>, id: Option<u32>, state: DeliveryState, content: Box<Content>) -> Self {
        link.delivery_count.fetch_add(1, Relaxed);
        Self {
            link,
            id,
            state,
            content,
        }
    }

    fn handle_oversize(mut self, redelivery_queue: Option<&Arc<RedeliveryQueue<Self>>>) {
        let source = self.source();
        let max_body_bytes = source.broker.codec.max_body_bytes();
        source.receives.count_outcome(ErrorKind::TooLarge.as_str());
        if source.oversize_log.should_log() {
            tracing::warn!(
                destination = source.name,
                max_body_bytes,
                "a message on the broker is over the body limit"
            );
        }
        let can_move = self.content.payload.is_some() || !source.config.is_reject_lossy;
        if self.can_dead_letter() && can_move {
            return self.spawn_dead_letter(format!("too-large: over {max_body_bytes} bytes"));
        }
        // No outcome is sent, so the message does not block the queue while the link is attached.
        self.state = DeliveryState::Settled;
        if let Some(queue) = redelivery_queue {
            *self.content = Content::default();
            queue.insert_undeliverable(self);
        }
    }

    pub fn source(&self) -> &Arc<Source> {
        &self.link.source
    }

    /// The message. After [`Self::take_message`], only its delivery count is left.
    pub fn received(&self) -> &ReceivedMessage {
        &self.content.received
    }

    pub fn connection(&self) -> &Connection {
        self.link.receiver.session().connection()
    }

    pub(super) fn is_from_link(&self, link: &Arc<ConsumerLink>) -> bool {
        Arc::ptr_eq(&self.link, link)
    }

    /// Returns false if the broker has taken the message back, by revoking the delivery or because the link ended.
    pub fn can_settle(&self) -> bool {
        let receiver = &self.link.receiver;
        self.id.is_none() || (receiver.get_error().is_none() && !receiver.is_revoked(self.id))
    }

    /// Marks the message as delivered, and returns the previous state for [`Self::restore_state`].
    pub fn mark_delivered(&mut self) -> DeliveryState {
        self.content.memory.restore_call();
        std::mem::replace(&mut self.state, DeliveryState::Delivered)
    }

    /// Undoes [`Self::mark_delivered`], because the application did not process the message.
    pub fn restore_state(&mut self, state: DeliveryState) {
        self.state = state;
    }

    /// Counts the current delivery to the application as failed, if there is one.
    pub fn count_failure(&mut self) {
        if self.state == DeliveryState::Delivered {
            self.state = DeliveryState::Failed;
            self.content.received.failed_deliveries = self.content.received.delivery_count();
        }
    }

    /// Makes this delivery continue delivery number `delivery_count`, which was rolled back.
    pub fn set_delivery_count(&mut self, delivery_count: u32) {
        self.content.received.failed_deliveries = delivery_count.saturating_sub(1);
    }

    /// Returns a hash that is equal for all deliveries of this message. Call it before [`Self::take_message`].
    pub fn hash_bare_message(&self) -> u64 {
        let bare_message = self.content.payload.as_deref().map(get_bare_message);
        BuildHasherDefault::<DefaultHasher>::new().hash_one(bare_message)
    }

    /// Moves the message out for the application, and frees the payload unless settling may need it.
    pub fn take_message(&mut self, wait_start: SystemTime) -> ReceivedMessage {
        self.mark_delivered();
        let source = &self.link.source;
        let content = &mut *self.content;
        let needs_payload = source.dead_letter_sender.is_some() || content.local_redelivery.is_some();
        if let Some(payload) = content.payload.take_if(|_| !needs_payload) {
            content
                .fingerprint
                .get_or_insert_with(|| Fingerprint::new(get_bare_message(&payload)));
        }
        let mut received = std::mem::take(&mut content.received);
        content.received.failed_deliveries = received.failed_deliveries;
        content.memory.transfer_to(&mut received.message);
        Span::start(
            Operation::Receive(wait_start),
            &source.broker.config.type_name,
            &source.name,
            &mut received.message,
        );
        received
    }

    /// Removes the message from its queue.
    pub fn ack(mut self) -> Result<(), Error> {
        self.accept("ack")
    }

    /// Acks in `transaction`. Returns the link, which must stay attached until the transaction has ended.
    pub fn ack_in_transaction(mut self, transaction: &TransactionId) -> Arc<ConsumerLink> {
        // If this fails, so does the commit.
        let _ = self.settle_and_count(Settlement::AcceptIn(transaction), "ack");
        self.link.clone()
    }

    fn accept(&mut self, outcome: &'static str) -> Result<(), Error> {
        if self.id.is_some_and(|id| self.link.suspect_ids.contains(id)) {
            self.link.has_returned.store(true, Relaxed);
            return self.settle_and_count(Settlement::Release, outcome);
        }
        self.settle_and_count(Settlement::Accept, outcome)
    }

    fn settle(&mut self, settlement: Settlement) -> Result<(), Error> {
        self.state = DeliveryState::Settled;
        self.link
            .receiver
            .settle(self.id, settlement)
            .map_err(|error| lease_lost_error(&error.to_string()))
    }

    fn settle_and_count(&mut self, settlement: Settlement, outcome: &'static str) -> Result<(), Error> {
        self.settle(settlement)?;
        self.source().settlements.count_outcome(outcome);
        Ok(())
    }

    /// Makes the message available for another delivery, and counts `outcome`.
    fn requeue(&mut self, outcome: &'static str) {
        self.count_failure();
        let source = self.source().clone();
        if self.id.is_none() && source.dead_letter_sender.is_some() {
            // The broker may no longer have the original of a copy. There is no outcome to send, and as `Settled`
            // the copy is not dead-lettered a second time if its task is dropped.
            let mut copy = self.move_content();
            copy.state = DeliveryState::Settled;
            return copy.spawn_dead_letter("mixed-up: its original may have been delivered too".into());
        }
        if let Some((queue, index)) = self.get_redelivery_slot() {
            source.settlements.count_outcome(outcome);
            return queue.insert(index, self.move_content());
        }
        // A message that arrived with a count at the limit still gets one delivery from this sidecar.
        let failure_count = self.content.received.failed_deliveries;
        let is_untried =
            self.state == DeliveryState::Received && self.is_attempt_limit_reached(failure_count);
        if failure_count > 0 && !is_untried {
            self.content.record_failure_count(&source);
        }
        self.link.has_returned.store(true, Relaxed);
        let settlement = if self.state == DeliveryState::Received {
            Settlement::Release
        } else {
            Settlement::ModifyFailed
        };
        // If this fails, the broker has already taken the message back.
        let _ = self.settle_and_count(settlement, outcome);
    }

    fn get_redelivery_slot(&self) -> Option<(Arc<RedeliveryQueue<Self>>, u64)> {
        let (queue, index) = self.content.local_redelivery.as_ref()?;
        if !self.can_settle() || self.source().broker.shutdown.draining.is_cancelled() {
            return None;
        }
        Some((queue.upgrade()?, *index))
    }

    /// Moves the unsettled message to a new delivery, in which it is decoded again. `Drop` cannot move `self`.
    fn move_content(&mut self) -> Self {
        let mut content = Content::decode(&self.link, self.content.payload.take().unwrap_or_default());
        content.received.failed_deliveries = self.content.received.failed_deliveries;
        content.local_redelivery = self.content.local_redelivery.take();
        let state = std::mem::replace(&mut self.state, DeliveryState::Settled);
        Self::new(self.link.clone(), self.id, state, content)
    }

    pub fn can_dead_letter(&self) -> bool {
        self.source().config.dead_letter != DeadLetter::Refuse
    }

    /// Returns true if a message is dead-lettered after `attempt_count` failed attempts.
    pub fn is_attempt_limit_reached(&self, attempt_count: u32) -> bool {
        self.can_dead_letter()
            && self
                .source()
                .config
                .max_deliveries
                .is_some_and(|limit| attempt_count >= limit)
    }

    /// Returns true if the message is dead-lettered when the current delivery fails.
    pub fn is_final_attempt(&self) -> bool {
        self.is_attempt_limit_reached(self.received().delivery_count())
    }

    /// Returns the dead-letter reason for a final attempt that failed because of `cause`.
    pub fn format_max_deliveries_reason(&self, cause: &str) -> String {
        format!(
            "max-deliveries: {cause} on delivery {}",
            self.received().delivery_count()
        )
    }

    /// Ends a failed delivery: the message is redelivered, or dead-lettered at `maxDeliveries`.
    pub fn fail(self, cause: &str) {
        self.fail_with_outcome("nack", cause);
    }

    /// Like [`Self::fail`], and counts a redelivery under the metric label `outcome`.
    pub(super) fn fail_with_outcome(mut self, outcome: &'static str, cause: &str) {
        if self.is_final_attempt() && self.can_settle() {
            let reason = self.format_max_deliveries_reason(cause);
            self.spawn_dead_letter(reason);
        } else {
            self.requeue(outcome);
        }
    }

    /// Addresses `reply` to this message's reply-to, if the Endpoint allows that.
    pub fn prepare_reply(&self, reply: Message) -> Result<(PreparedReply, Span), Error> {
        match &self.content.reply_target {
            Some(target) => target.prepare_reply(self.source(), reply),
            None => Err(Error::new(ErrorKind::Conflict, "the message has no reply-to")),
        }
    }

    /// Returns true if the message is a request whose sender is told when it is dead-lettered.
    pub fn is_requester_notified(&self) -> bool {
        let target = self.content.reply_target.as_ref();
        target.is_some_and(|target| target.accepts_error(self.source()))
    }

    /// Makes a reply without a trace context continue the trace of `message`.
    pub fn set_reply_trace_context(&mut self, message: &Message) {
        if let Some(target) = &mut self.content.reply_target {
            target.set_trace_context(message);
        }
    }
}

impl Drop for Delivery {
    fn drop(&mut self) {
        if self.state != DeliveryState::Settled {
            self.requeue("returned");
        }
        self.link.delivery_count.fetch_sub(1, Relaxed);
    }
}

/// Returns the error for a delivery that the broker has taken back because of `cause`.
pub(super) fn lease_lost_error(cause: &str) -> Error {
    Error::new(
        ErrorKind::Gone,
        format!("the lease has ended, and the broker will deliver the message again: {cause}"),
    )
}
