//! The state of a test peer, and the lifecycle of its connections, sessions and links.
//!
//! The peer uses the client's channel numbers and link handles for its own frames. Entries are never removed
//! from `connections`, `sessions` and `links`, so their indexes stay valid.

mod deliveries;
mod transfers;

use std::collections::{BTreeMap, HashMap};

use fe2o3_amqp_types::definitions::{self, ErrorCondition, Handle, Role, SenderSettleMode};
use fe2o3_amqp_types::messaging::{DistributionMode, Source, TargetArchetype};
use fe2o3_amqp_types::performatives::{Attach, Begin, Close, Detach, End, Flow, Performative};
use fe2o3_amqp_types::primitives::Value;
use serde::Serialize;
use tokio::sync::mpsc::UnboundedSender;

use self::deliveries::{PartialDelivery, QueuedMessage, UnsettledDelivery};
use self::transfers::Transaction;
use super::records::{
    Behavior, DeliveryRecord, DispositionRecord, FlowRecord, LinkId, LinkRecord, LinkRole, TransferRecord,
};
use crate::engine::serial_distance;
use crate::error::PeerError;
use crate::frame::{Frame, WriteBuffer};
use crate::types::{SimpleValue, ValueRef};

/// The peer never limits the client by its session window.
const SESSION_WINDOW: u32 = i32::MAX as u32;

#[derive(Default)]
pub struct PeerState {
    pub behavior: Behavior,
    pub attach_errors: HashMap<String, Option<PeerError>>,
    /// The outgoing frames of each connection; `None` once it is dropped.
    pub connections: Vec<Option<UnboundedSender<Vec<u8>>>>,
    pub sessions: Vec<PeerSession>,
    pub links: Vec<PeerLink>,
    /// The available messages by address and sequence number.
    pub queues: HashMap<String, BTreeMap<u64, QueuedMessage>>,
    next_sequence_number: u64,
    pub transactions: Vec<Transaction>,
    pub transfers: Vec<TransferRecord>,
    pub deliveries: Vec<DeliveryRecord>,
    pub dispositions: Vec<DispositionRecord>,
    pub flows: Vec<FlowRecord>,
}

#[derive(Default)]
pub struct PeerSession {
    connection_index: usize,
    channel: u16,
    pub is_open: bool,
    next_incoming_id: u32,
    next_outgoing_id: u32,
    next_delivery_id: u32,
    client_window: u32,
    partial_delivery: Option<PartialDelivery>,
    unsettled_deliveries: BTreeMap<u32, UnsettledDelivery>,
}

pub struct PeerLink {
    pub record: LinkRecord,
    handle: u32,
    is_presettled: bool,
    delivery_count: u32,
    /// The frames so far of a message that the client is sending.
    partial_payload: Vec<u8>,
    /// The sequence number from which a browser continues.
    browse_position: u64,
    /// The ids of revoked deliveries that the client has not settled.
    revoked_ids: Vec<u32>,
}

impl PeerState {
    pub fn add_connection(&mut self, frame_sender: UnboundedSender<Vec<u8>>) -> usize {
        self.connections.push(Some(frame_sender));
        self.connections.len() - 1
    }

    pub fn drop_connection(&mut self, connection_index: usize) {
        self.connections[connection_index] = None;
        for session_index in 0..self.sessions.len() {
            if self.sessions[session_index].connection_index == connection_index {
                self.end_session(session_index, None);
            }
        }
    }

    pub fn on_frame(&mut self, connection_index: usize, frame: &Frame) {
        if frame.body.is_empty() || self.connections[connection_index].is_none() {
            return;
        }
        let raw = frame
            .parse_performative()
            .expect("the client sends valid performatives");
        match raw.deserialize().expect("the client sends valid performatives") {
            Performative::Open(_) => {}
            Performative::Begin(begin) => self.on_begin(connection_index, frame.channel, begin),
            Performative::Close(_) => {
                self.send_on_channel(connection_index, 0, &Close { error: None });
                self.drop_connection(connection_index);
            }
            performative => {
                let session_index = self.sessions.iter().position(|session| {
                    session.is_open
                        && session.connection_index == connection_index
                        && session.channel == frame.channel
                });
                if let Some(session_index) = session_index {
                    self.on_session_frame(session_index, performative, raw.payload);
                }
            }
        }
        self.dispatch_messages();
    }

    fn on_session_frame(&mut self, session_index: usize, performative: Performative, payload: &[u8]) {
        match performative {
            Performative::Attach(attach) => self.on_attach(session_index, attach),
            Performative::Flow(flow) => self.on_flow(session_index, &flow),
            Performative::Transfer(transfer) => self.on_transfer(session_index, transfer, payload),
            Performative::Disposition(disposition) => self.on_disposition(session_index, disposition),
            Performative::Detach(detach) => {
                if let Some(link) = self.find_link(session_index, &detach.handle) {
                    self.detach_link(link, None);
                }
            }
            Performative::End(_) => self.end_session(session_index, None),
            Performative::Open(_) | Performative::Begin(_) | Performative::Close(_) => {}
        }
    }

    fn on_begin(&mut self, connection_index: usize, channel: u16, begin: Begin) {
        self.sessions.push(PeerSession {
            connection_index,
            channel,
            is_open: true,
            client_window: begin.incoming_window,
            ..PeerSession::default()
        });
        let response = Begin {
            remote_channel: Some(channel),
            incoming_window: SESSION_WINDOW,
            handle_max: Handle(self.behavior.max_links - 1),
            ..begin
        };
        self.send_on_channel(connection_index, channel, &response);
    }

    pub fn end_session(&mut self, session_index: usize, error: Option<PeerError>) {
        if !self.sessions[session_index].is_open {
            return;
        }
        self.send_frame(
            session_index,
            &End {
                error: error.map(to_frame_error),
            },
        );
        self.sessions[session_index].is_open = false;
        for link_index in 0..self.links.len() {
            if self.links[link_index].record.session_index == session_index {
                self.close_link(LinkId(link_index));
            }
        }
    }

    fn on_attach(&mut self, session_index: usize, mut attach: Attach) {
        let id = LinkId(self.links.len());
        let source = attach.source.get_or_insert_default();
        if source.dynamic {
            source.address = Some(format!("dynamic-{}", id.0));
        }
        let (role, address) = match attach.target.as_deref() {
            Some(TargetArchetype::Coordinator(_)) => (LinkRole::Coordinator, None),
            Some(TargetArchetype::Target(target)) if attach.role == Role::Sender => {
                (LinkRole::Sender, target.address.clone())
            }
            _ if matches!(source.distribution_mode, Some(DistributionMode::Copy)) => {
                (LinkRole::Browser, source.address.clone())
            }
            _ => (LinkRole::Receiver, source.address.clone()),
        };
        let properties = attach.properties.take().into_iter().flatten();
        let record = LinkRecord {
            id,
            connection_index: self.sessions[session_index].connection_index,
            session_index,
            name: attach.name.clone(),
            role,
            address: address.unwrap_or_default(),
            selector: get_selector(source),
            properties: properties
                .map(|(name, value)| (name.0, to_simple_value(&value)))
                .collect(),
            is_attached: true,
            credit: 0,
            is_draining: false,
        };
        let error = self.attach_errors.get(&record.address).cloned().flatten();
        self.links.push(PeerLink {
            record,
            handle: attach.handle.0,
            is_presettled: attach.snd_settle_mode == SenderSettleMode::Settled,
            delivery_count: 0,
            partial_payload: Vec::new(),
            browse_position: 0,
            revoked_ids: Vec::new(),
        });

        let is_client_sender = attach.role == Role::Sender;
        attach.role = if is_client_sender {
            Role::Receiver
        } else {
            Role::Sender
        };
        attach.initial_delivery_count = Some(0);
        attach.max_message_size = self.behavior.max_message_size;
        if error.is_some() {
            self.send_frame(
                session_index,
                &Attach {
                    source: None,
                    target: None,
                    ..attach
                },
            );
            self.detach_link(id, error);
            return;
        }
        self.send_frame(session_index, &attach);
        if is_client_sender {
            self.replenish_credit(id);
        }
    }

    pub fn detach_link(&mut self, id: LinkId, error: Option<PeerError>) {
        let link = &self.links[id.0];
        if link.record.is_attached {
            let detach = Detach {
                handle: Handle(link.handle),
                closed: true,
                error: error.map(to_frame_error),
            };
            self.send_frame(link.record.session_index, &detach);
            self.close_link(id);
        }
    }

    fn close_link(&mut self, id: LinkId) {
        self.links[id.0].record.is_attached = false;
        self.requeue_unsettled_deliveries(id);
        self.roll_back_transactions(id);
    }

    fn on_flow(&mut self, session_index: usize, flow: &Flow) {
        let session = &mut self.sessions[session_index];
        let frames_in_flight = serial_distance(flow.next_incoming_id.unwrap_or(0), session.next_outgoing_id);
        session.client_window = flow.incoming_window.saturating_sub(frames_in_flight);

        let Some(id) = flow
            .handle
            .as_ref()
            .and_then(|handle| self.find_link(session_index, handle))
        else {
            return;
        };
        let credit = flow.link_credit.unwrap_or(0);
        self.flows.push(FlowRecord {
            link: id,
            credit,
            is_drain: flow.drain,
        });
        let link = &mut self.links[id.0];
        let deliveries_in_flight = serial_distance(flow.delivery_count.unwrap_or(0), link.delivery_count);
        link.record.credit = credit.saturating_sub(deliveries_in_flight);
        link.record.is_draining = flow.drain;
    }

    fn find_link(&self, session_index: usize, handle: &Handle) -> Option<LinkId> {
        self.links
            .iter()
            .find(|link| {
                link.record.is_attached
                    && link.record.session_index == session_index
                    && link.handle == handle.0
            })
            .map(|link| link.record.id)
    }

    fn send_link_flow(&self, id: LinkId, drain: bool) {
        let link = &self.links[id.0];
        if !link.record.is_attached {
            return;
        }
        let session = &self.sessions[link.record.session_index];
        let flow = Flow {
            next_incoming_id: Some(session.next_incoming_id),
            incoming_window: SESSION_WINDOW,
            next_outgoing_id: session.next_outgoing_id,
            outgoing_window: SESSION_WINDOW,
            handle: Some(Handle(link.handle)),
            delivery_count: Some(link.delivery_count),
            link_credit: Some(link.record.credit),
            available: None,
            drain,
            echo: false,
            properties: None,
        };
        self.send_frame(link.record.session_index, &flow);
    }

    fn send_frame(&self, session_index: usize, performative: &impl Serialize) {
        let session = &self.sessions[session_index];
        if session.is_open {
            self.send_on_channel(session.connection_index, session.channel, performative);
        }
    }

    fn send_on_channel(&self, connection_index: usize, channel: u16, performative: &impl Serialize) {
        let mut output = WriteBuffer::default();
        output.write_frame(channel, performative);
        self.send_output(connection_index, output);
    }

    fn send_output(&self, connection_index: usize, mut output: WriteBuffer) {
        if let Some(frame_sender) = &self.connections[connection_index]
            && !output.is_empty()
        {
            // The receiver is dropped only when the connection's task has ended.
            let _ = frame_sender.send(output.take_bytes());
        }
    }
}

fn to_simple_value(value: &Value) -> SimpleValue {
    let encoded = serde_amqp::to_vec(value).expect("encoding into memory cannot fail");
    let simple_value = ValueRef::parse(&encoded)
        .ok()
        .and_then(|(value, _)| value.to_simple_value());
    simple_value.unwrap_or(SimpleValue::Encoded(encoded))
}

fn get_selector(source: &Source) -> Option<String> {
    match source.filter.as_ref()?.values().next()? {
        Value::Described(filter) => String::try_from(filter.value.clone()).ok(),
        _ => None,
    }
}

fn to_frame_error(error: PeerError) -> definitions::Error {
    definitions::Error {
        condition: ErrorCondition::Custom(error.condition.into()),
        description: error.description,
        info: None,
    }
}
