//! Tests of the engine against explicit frames, for event orders that real brokers rarely produce.

mod lifecycle;
mod memory;
mod receiving;
mod sending;

use std::assert_matches;
use std::sync::Arc;
use std::time::Duration;

use bytes::{Bytes, BytesMut};
use fe2o3_amqp_types::definitions::{Handle, Role};
use fe2o3_amqp_types::messaging::{self, DeliveryState, Source, Target};
use fe2o3_amqp_types::performatives::{Begin, Close, Detach, Disposition, End, Flow, Open, Transfer};
use proptest::prelude::*;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::sync::oneshot;

use super::*;
use crate::connector::handshake::create_open_frame;
use crate::frame::{ANNOUNCED_FRAME_BYTES, Frame, FrameType, MAX_FRAME_BYTES, WriteBuffer};
use crate::link::create_attach_frame;
use crate::performatives::{CLOSE, DETACH, DISPOSITION, END, FLOW, TRANSFER};
use crate::{EncodedMessage, Error, ErrorKind, MemoryBudget, MemoryLimits, TransactionId};

const MAX_MESSAGE_BYTES: usize = 1 << 20;
const TOTAL_BYTES: usize = 180 << 20;

fn create_budget(max_message_bytes: usize) -> Arc<MemoryBudget> {
    MemoryBudget::new(MemoryLimits {
        total_bytes: TOTAL_BYTES,
        max_message_bytes,
    })
}

/// An engine with one session. The test acts as the broker.
struct Fixture {
    engine: Engine,
    /// The frames that the engine has written and the test has not taken.
    unread_frames: Vec<Vec<u8>>,
}

fn encode_frame(performative: &impl Serialize, payload: &[u8]) -> Vec<u8> {
    let mut output = WriteBuffer::default();
    output.start_frame(
        FrameType::Amqp,
        0,
        &serde_amqp::to_vec(performative).unwrap(),
        payload.len(),
    );
    output.write_bytes(payload);
    output.take_bytes()
}

fn create_begin(window: u32) -> Begin {
    Begin {
        remote_channel: Some(0),
        next_outgoing_id: 0,
        incoming_window: window,
        outgoing_window: window,
        handle_max: Handle(255),
        offered_capabilities: None,
        desired_capabilities: None,
        properties: None,
    }
}

fn create_attach(name: &str, role: Role) -> fe2o3_amqp_types::performatives::Attach {
    create_attach_frame(
        name.into(),
        role,
        Source::default(),
        Target::default().into(),
        false,
    )
}

fn create_flow(next_incoming_id: u32, window: u32, handle: u32, delivery_count: u32, credit: u32) -> Flow {
    Flow {
        next_incoming_id: Some(next_incoming_id),
        incoming_window: window,
        next_outgoing_id: 0,
        outgoing_window: window,
        handle: Some(Handle(handle)),
        delivery_count: Some(delivery_count),
        link_credit: Some(credit),
        available: None,
        drain: false,
        echo: false,
        properties: None,
    }
}

fn create_transfer(handle: u32, id: u32, more: bool) -> Transfer {
    Transfer {
        handle: Handle(handle),
        delivery_id: Some(id),
        delivery_tag: Some(vec![1].into()),
        message_format: Some(0),
        settled: Some(false),
        more,
        rcv_settle_mode: None,
        state: None,
        resume: false,
        aborted: false,
        batchable: false,
    }
}

fn create_accept(first: u32, last: u32) -> Disposition {
    let state = Some(DeliveryState::Accepted(messaging::Accepted {}));
    Disposition {
        role: Role::Receiver,
        first,
        last: Some(last),
        settled: true,
        state,
        batchable: false,
    }
}

fn create_detach(handle: u32) -> Detach {
    Detach {
        handle: Handle(handle),
        closed: true,
        error: None,
    }
}

impl Fixture {
    fn new(window: u32) -> Self {
        Self::with_budget(&create_budget(MAX_MESSAGE_BYTES), window)
    }

    fn with_budget(memory_budget: &Arc<MemoryBudget>, window: u32) -> Self {
        let open = create_open_frame("broker".into(), "localhost".into());
        let peer = Open {
            max_frame_size: (MAX_FRAME_BYTES as u32).into(),
            ..open
        };
        let mut fixture = Self {
            engine: Engine::new(&peer, memory_budget.clone(), Arc::default()),
            unread_frames: Vec::new(),
        };
        assert_eq!(fixture.engine.begin_session().unwrap(), Some(0));
        fixture.receive_frame(&create_begin(window), &[]);
        fixture
    }

    fn session(&mut self) -> &mut SessionState {
        self.engine.session(0).0
    }

    fn receive_frame(&mut self, performative: &impl Serialize, payload: &[u8]) {
        let bytes = encode_frame(performative, payload);
        self.engine
            .on_frame(&Frame::parse(&bytes).unwrap().unwrap())
            .unwrap();
    }

    fn request_link(&mut self, name: &str, role: Role) -> u32 {
        let (session, output) = self.engine.session(0);
        session.attach_link(create_attach(name, role), output).unwrap()
    }

    /// Attaches a link. The broker uses the same handle as the client.
    fn attach_link(&mut self, name: &str, role: Role) -> u32 {
        let peer_role = if role == Role::Sender {
            Role::Receiver
        } else {
            Role::Sender
        };
        let handle = self.request_link(name, role);
        let mut response = create_attach(name, peer_role);
        response.handle = Handle(handle);
        self.receive_frame(&response, &[]);
        handle
    }

    fn release(&mut self, handle: u32) {
        let (session, output) = self.engine.session(0);
        session.release_link(handle, output);
    }

    fn send(&mut self, handle: u32, body: impl Into<Bytes>) -> oneshot::Receiver<Outcome> {
        let (session, output) = self.engine.session(0);
        assert!(session.can_send(handle));
        let message = EncodedMessage {
            head: Bytes::new(),
            body: body.into(),
        };
        session.send_delivery(
            handle,
            OutgoingDelivery {
                message,
                transaction: None,
                permits: None,
                presettled: false,
            },
            output,
        )
    }

    /// Flushes the engine, and takes the written frames with the descriptor `code`, each with its payload.
    fn take_frames<T: DeserializeOwned>(&mut self, code: u64) -> Vec<(T, Vec<u8>)> {
        self.engine.flush();
        let mut bytes = BytesMut::from(&self.engine.output.take_bytes()[..]);
        while let Some(frame) = Frame::parse(&bytes).unwrap() {
            self.unread_frames.push(bytes.split_to(frame.length).to_vec());
        }
        let mut matching_frames = Vec::new();
        self.unread_frames.retain(|bytes| {
            let performative = Frame::parse(bytes)
                .unwrap()
                .unwrap()
                .parse_performative()
                .unwrap();
            let is_match = performative.code == Some(code);
            if is_match {
                matching_frames.push((performative.deserialize().unwrap(), performative.payload.to_vec()));
            }
            !is_match
        });
        matching_frames
    }

    fn take_last_flow(&mut self) -> Option<Flow> {
        self.take_frames(FLOW).pop().map(|(flow, _)| flow)
    }
}
