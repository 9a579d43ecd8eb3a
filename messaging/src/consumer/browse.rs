//! Reads the messages of a queue without consuming them.
//!
//! A browse drains its link repeatedly, because a broker may complete a drain early. It ends at the first drain
//! that returns no message and is conclusive, or at a limit on count, size or time. A message whose body
//! exceeds the body limit is listed without it.

use std::collections::VecDeque;
use std::time::Duration;

use bytes::Bytes;
use queueside_amqp::sections::DATA;
use queueside_amqp::types::ValueRef;
use queueside_amqp::{
    IncomingDelivery, Priority, Receiver, ReceiverOptions, Session, Settlement, bytes_with_guard,
};
use tokio::time::{Instant, timeout, timeout_at};

use super::decoded_size::estimate_decoded_bytes;
use super::source::Source;
use crate::codec::to_amqp_terminus;
use crate::deadline::Deadline;
use crate::error::{Error, ErrorKind};
use crate::limits::MAX_BROWSE_BYTES;
use crate::message::ReceivedMessage;
use crate::metrics::OperationMetrics;
use crate::workarounds::empty_drain::MAX_DRAIN_RETRIES;

/// How often a browse that receives nothing checks why.
const STALL_CHECK_INTERVAL: Duration = Duration::from_millis(10);

/// The first messages of a queue.
#[derive(Default)]
pub struct BrowseResult {
    /// The messages, in queue order.
    pub messages: Vec<ReceivedMessage>,
    /// Whether the queue may have more matching messages.
    pub truncated: bool,
}

/// Browses up to `max_messages` messages. Without `session`, it begins a session of its own.
pub async fn browse(
    source: &Source,
    session: Option<&Session>,
    selector: Option<&str>,
    max_messages: usize,
) -> Result<BrowseResult, Error> {
    let started_at = Instant::now();
    source.check_browsable()?;
    let selector = source.combine_selector(selector)?;
    let deadline = Deadline::fixed();
    let attach = attach_browser(source, session, selector.as_deref());
    let mut result = match source.broker.with_acquire_timeout("a session", attach).await {
        Ok(receiver) => {
            Browser::new(source, receiver, max_messages)
                .read_messages(deadline)
                .await
        }
        Err(error) => Err(error),
    };
    if let Ok(browsed) = &mut result
        && let Some(window_size) = source.broker.config.capabilities.browse_window
    {
        // With a selector, messages that did not match may have filled the broker's window.
        browsed.truncated |= selector.is_some() || browsed.messages.len() >= window_size as usize;
    }
    OperationMetrics::new(&source.name, "browse", "ok").record_result(started_at, &result, |_| "ok");
    result
}

async fn attach_browser(
    source: &Source,
    session: Option<&Session>,
    selector: Option<&str>,
) -> Result<Receiver, Error> {
    let session = match session {
        Some(session) => session.clone(),
        None => source.broker.connections.begin_session().await?,
    };
    let options = ReceiverOptions {
        selector,
        browse: true,
        presettled: true,
        link_name: None,
    };
    Ok(Receiver::attach(
        &session,
        to_amqp_terminus(&source.config.destination.terminus),
        options,
    )
    .await?)
}

struct Browser<'a> {
    source: &'a Source,
    receiver: Receiver,
    max_messages: usize,
    remaining_bytes: usize,
    messages: Vec<ReceivedMessage>,
    is_drain_repeated: bool,
}

impl<'a> Browser<'a> {
    fn new(source: &'a Source, receiver: Receiver, max_messages: usize) -> Self {
        let remaining_bytes = source.broker.codec.max_body_bytes().min(MAX_BROWSE_BYTES);
        Self {
            source,
            receiver,
            max_messages,
            remaining_bytes,
            messages: Vec::new(),
            is_drain_repeated: false,
        }
    }

    /// At `deadline`, the messages so far are a truncated result. Without any, it is an error.
    async fn read_messages(mut self, deadline: Deadline) -> Result<BrowseResult, Error> {
        let mut incoming = VecDeque::new();
        let mut count_at_drain_start = None;
        let mut inconclusive_drain_count = 0;
        loop {
            if self.receiver.get_flow_state().is_idle() {
                if count_at_drain_start == Some(self.messages.len()) {
                    let is_inconclusive = self.receiver.is_drain_inconclusive();
                    if !is_inconclusive || inconclusive_drain_count == MAX_DRAIN_RETRIES {
                        return Ok(self.into_result(is_inconclusive));
                    }
                    inconclusive_drain_count += 1;
                }
                count_at_drain_start = Some(self.messages.len());
                // One additional message shows whether the result is truncated.
                self.receiver.drain(self.max_messages + 1 - self.messages.len());
            }
            match timeout_at(deadline.instant(), self.wait_for_progress(&mut incoming)).await {
                Ok(Ok(true)) => {}
                Ok(Err(error)) => return Err(error),
                Err(_) if self.messages.is_empty() => {
                    let detail =
                        format!("timed out after {deadline}: the broker did not complete the browse");
                    return Err(Error::new(ErrorKind::Timeout, detail));
                }
                Ok(Ok(false)) | Err(_) => return Ok(self.into_result(true)),
            }
            for delivery in incoming.drain(..) {
                self.receiver.settle(delivery.id, Settlement::Accept)?;
                if !self.try_add_message(delivery) {
                    return Ok(self.into_result(true));
                }
            }
        }
    }

    /// Waits for messages or for the end of the drain. Returns false if the memory budget blocks both.
    async fn wait_for_progress(&mut self, incoming: &mut VecDeque<IncomingDelivery>) -> Result<bool, Error> {
        loop {
            if let Ok(result) = timeout(STALL_CHECK_INTERVAL, self.receiver.receive(incoming, true)).await {
                result?;
                return Ok(true);
            }
            if self.messages.is_empty() {
                continue;
            }
            // Browses that waited for each other's memory would deadlock.
            if self.receiver.is_backpressured() {
                return Ok(false);
            }
            // Artemis may ignore a drain that immediately follows the first.
            if !self.is_drain_repeated {
                self.is_drain_repeated = true;
                self.receiver.repeat_drain();
            }
        }
    }

    /// Returns false if the message exceeds a limit. The first message may exceed `remaining_bytes`.
    fn try_add_message(&mut self, delivery: IncomingDelivery) -> bool {
        let mut size = delivery.payload.len();
        let mut received = self.source.decode_message(delivery.payload.clone());
        if delivery.is_oversize || received.message.body.len() > self.source.broker.codec.max_body_bytes() {
            let head = copy_sections_before_body(&delivery.payload);
            size = head.len();
            received = self.source.decode_message(head);
            received.is_body_omitted = true;
        }
        let is_within_size = size <= self.remaining_bytes || self.messages.is_empty();
        if !is_within_size || self.messages.len() >= self.max_messages {
            return false;
        }
        let decoded_bytes =
            size_of::<ReceivedMessage>() + estimate_decoded_bytes(&received, &delivery.payload);
        let account = self.receiver.session().get_memory_account();
        let reservation = match account.try_reserve(decoded_bytes, Priority::Normal) {
            Some(reservation) => reservation,
            None if self.messages.is_empty() => account.force_reserve(decoded_bytes),
            None => return false,
        };
        received.message.body = bytes_with_guard(received.message.body, reservation);
        self.remaining_bytes = self.remaining_bytes.saturating_sub(size);
        self.source
            .broker
            .codec
            .resolve_reply_to_name(&mut received.message);
        self.messages.push(received);
        true
    }

    fn into_result(self, truncated: bool) -> BrowseResult {
        BrowseResult {
            messages: self.messages,
            truncated,
        }
    }
}

/// Copies the complete sections that precede the body of `payload`, which may be only a prefix of a message.
fn copy_sections_before_body(payload: &[u8]) -> Bytes {
    let mut remainder = payload;
    while let Ok((section, after_section)) = ValueRef::parse(remainder)
        && section.descriptor_code().is_some_and(|code| code < DATA.into())
    {
        remainder = after_section;
    }
    Bytes::copy_from_slice(&payload[..payload.len() - remainder.len()])
}
