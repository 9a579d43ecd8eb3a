//! The messages that a test peer sends: its queues, deliveries within credit, and their settlement.

use bytes::Bytes;
use fe2o3_amqp_types::definitions::Role;
use fe2o3_amqp_types::messaging::{DeliveryState, Released};
use fe2o3_amqp_types::performatives::Disposition;

use super::PeerState;
use super::transfers::get_transaction_index;
use crate::engine::create_disposition;
use crate::error::PeerError;
use crate::frame::{ANNOUNCED_FRAME_BYTES, FrameType, WriteBuffer};
use crate::performatives::Transfer;
use crate::sections::HEADER;
use crate::test_peer::records::{DeliveryRecord, DispositionRecord, LinkId, LinkRole, PeerOutcome};
use crate::types::{SimpleValue, ValueRef, Writer};

/// Leaves space in a frame for its header and the transfer performative.
const MAX_PAYLOAD_BYTES: usize = ANNOUNCED_FRAME_BYTES - 128;

#[derive(Clone)]
pub struct QueuedMessage {
    address: String,
    sequence_number: u64,
    payload: Bytes,
    failure_count: u32,
}

pub struct UnsettledDelivery {
    record: DeliveryRecord,
    /// `None` if the message is in its queue: the delivery is a browser's copy, or was revoked.
    message: Option<QueuedMessage>,
}

/// A delivery that waits for the client's session window.
pub struct PartialDelivery {
    link: LinkId,
    delivery_id: u32,
    remaining_payload: Bytes,
}

impl PeerState {
    pub fn enqueue(&mut self, address: &str, payload: Bytes) {
        let message = QueuedMessage {
            address: address.to_owned(),
            sequence_number: self.next_sequence_number,
            payload,
            failure_count: 0,
        };
        self.next_sequence_number += 1;
        self.insert_message(message, false);
    }

    pub(super) fn insert_message(&mut self, mut message: QueuedMessage, delivery_failed: bool) {
        message.failure_count += u32::from(delivery_failed);
        let queue = self.queues.entry(message.address.clone()).or_default();
        queue.insert(message.sequence_number, message);
    }

    /// Sends every message that credit and session windows allow, oldest link first, and completes drains.
    pub fn dispatch_messages(&mut self) {
        for id in (0..self.links.len()).map(LinkId) {
            let record = &self.links[id.0].record;
            if !record.is_attached || !matches!(record.role, LinkRole::Receiver | LinkRole::Browser) {
                continue;
            }
            let session_index = record.session_index;
            loop {
                self.send_partial_delivery(session_index);
                if self.sessions[session_index].partial_delivery.is_some() {
                    break;
                }
                let Some(message) = self.take_next_message(id) else {
                    if self.behavior.completes_drains && self.links[id.0].record.is_draining {
                        self.complete_drain(id);
                    }
                    break;
                };
                self.start_delivery(id, message);
            }
        }
    }

    fn take_next_message(&mut self, id: LinkId) -> Option<QueuedMessage> {
        let link = &mut self.links[id.0];
        if link.record.credit == 0 || !link.revoked_ids.is_empty() {
            return None;
        }
        let queue = self.queues.get_mut(&link.record.address)?;
        if link.record.role == LinkRole::Receiver {
            return queue.pop_first().map(|(_, message)| message);
        }
        let (sequence_number, message) = queue.range(link.browse_position..).next()?;
        link.browse_position = sequence_number + 1;
        Some(message.clone())
    }

    fn start_delivery(&mut self, id: LinkId, message: QueuedMessage) {
        let link = &mut self.links[id.0];
        link.record.credit -= 1;
        link.delivery_count += 1;
        let session = &mut self.sessions[link.record.session_index];
        let delivery_id = session.next_delivery_id;
        session.next_delivery_id += 1;
        session.partial_delivery = Some(PartialDelivery {
            link: id,
            delivery_id,
            remaining_payload: message.encode(),
        });
        let record = DeliveryRecord {
            link: id,
            delivery_id,
            payload: message.payload.clone(),
        };
        self.deliveries.push(record.clone());
        if !link.is_presettled {
            let message = (link.record.role == LinkRole::Receiver).then_some(message);
            session
                .unsettled_deliveries
                .insert(delivery_id, UnsettledDelivery { record, message });
        }
    }

    fn send_partial_delivery(&mut self, session_index: usize) {
        let session = &mut self.sessions[session_index];
        let mut output = WriteBuffer::default();
        while session.client_window > 0
            && let Some(delivery) = &mut session.partial_delivery
        {
            let link = &self.links[delivery.link.0];
            let length = delivery.remaining_payload.len().min(MAX_PAYLOAD_BYTES);
            let transfer = Transfer {
                handle: link.handle,
                id: Some(delivery.delivery_id),
                settled: link.is_presettled,
                more: length < delivery.remaining_payload.len(),
                aborted: false,
            };
            output.start_frame(FrameType::Amqp, session.channel, &transfer.encode(None), length);
            output.write_payload(&mut delivery.remaining_payload, length);
            session.client_window -= 1;
            session.next_outgoing_id += 1;
            if !transfer.more {
                session.partial_delivery = None;
            }
        }
        let connection_index = session.connection_index;
        self.send_output(connection_index, output);
    }

    pub fn complete_drain(&mut self, id: LinkId) {
        let link = &mut self.links[id.0];
        link.delivery_count = link.delivery_count.wrapping_add(link.record.credit);
        link.record.credit = 0;
        link.record.is_draining = false;
        self.send_link_flow(id, true);
    }

    pub fn revoke_delivery(&mut self, delivery: &DeliveryRecord) {
        let id = delivery.delivery_id;
        let link = &mut self.links[delivery.link.0];
        let session_index = link.record.session_index;
        let unsettled = self.sessions[session_index].unsettled_deliveries.get_mut(&id);
        if let Some(message) = unsettled.and_then(|unsettled| unsettled.message.take()) {
            link.revoked_ids.push(id);
            self.insert_message(message, false);
        }
        let released = create_disposition(Role::Sender, id, id, Some(DeliveryState::Released(Released {})));
        self.send_frame(
            session_index,
            &Disposition {
                settled: false,
                ..released
            },
        );
    }

    pub(super) fn on_disposition(&mut self, session_index: usize, disposition: Disposition) {
        let Some(state) = disposition.state.filter(|_| disposition.role == Role::Receiver) else {
            return;
        };
        let transaction_index = get_transaction_index(&state);
        let outcome = to_peer_outcome(state);
        for id in disposition.first..=disposition.last.unwrap_or(disposition.first) {
            let Some(unsettled) = self.sessions[session_index].unsettled_deliveries.remove(&id) else {
                continue;
            };
            self.links[unsettled.record.link.0]
                .revoked_ids
                .retain(|&revoked_id| revoked_id != id);
            self.dispositions.push(DispositionRecord {
                delivery: unsettled.record,
                outcome: outcome.clone(),
                transaction_index,
            });
            let Some(message) = unsettled.message else {
                continue;
            };
            match (transaction_index, &outcome) {
                (Some(index), _) => self.transactions[index].acked_messages.push(message),
                (None, PeerOutcome::Released) => self.insert_message(message, false),
                (
                    None,
                    &PeerOutcome::Modified {
                        delivery_failed,
                        undeliverable_here: false,
                    },
                ) => self.insert_message(message, delivery_failed),
                (None, _) => {}
            }
        }
    }

    pub(super) fn requeue_unsettled_deliveries(&mut self, id: LinkId) {
        let session = &mut self.sessions[self.links[id.0].record.session_index];
        session.partial_delivery.take_if(|delivery| delivery.link == id);
        let messages: Vec<QueuedMessage> = session
            .unsettled_deliveries
            .extract_if(.., |_, unsettled| unsettled.record.link == id)
            .filter_map(|(_, unsettled)| unsettled.message)
            .collect();
        for message in messages {
            self.insert_message(message, true);
        }
    }
}

impl QueuedMessage {
    /// Returns the payload, with `failure_count` added to the header's `delivery-count`.
    fn encode(&self) -> Bytes {
        if self.failure_count == 0 {
            return self.payload.clone();
        }
        let (header, other_sections) = ValueRef::parse(&self.payload)
            .ok()
            .filter(|(section, _)| section.descriptor_code() == Some(HEADER.into()))
            .unwrap_or((ValueRef::NULL, &self.payload));
        let [other_fields @ .., delivery_count] = header.fields::<5>().unwrap_or([ValueRef::NULL; 5]);
        let delivery_count = delivery_count.as_u64().unwrap_or(0) as u32 + self.failure_count;
        let mut writer = Writer::default();
        writer.write_descriptor(HEADER).write_list(|fields| {
            for field in other_fields {
                fields.write_raw(field.encoded);
            }
            fields.write_value(&SimpleValue::Uint(delivery_count));
        });
        writer.write_raw(other_sections);
        writer.into_bytes().into()
    }
}

fn to_peer_outcome(state: DeliveryState) -> PeerOutcome {
    match state {
        DeliveryState::Accepted(_) => PeerOutcome::Accepted,
        DeliveryState::Released(_) => PeerOutcome::Released,
        DeliveryState::Rejected(rejected) => {
            PeerOutcome::Rejected(rejected.error.as_ref().map(PeerError::from_frame_error))
        }
        DeliveryState::Modified(modified) => PeerOutcome::Modified {
            delivery_failed: modified.delivery_failed == Some(true),
            undeliverable_here: modified.undeliverable_here == Some(true),
        },
        DeliveryState::TransactionalState(state) => {
            to_peer_outcome(state.outcome.expect("the client settles with an outcome").into())
        }
        state => panic!("the client settled a delivery with the state {state:?}"),
    }
}
