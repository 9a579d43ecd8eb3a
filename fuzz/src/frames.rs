//! Fuzzes AMQP frames: the header, the performatives, and the engine that processes them.
//!
//! The input is a list of records, separated by `RECORD_SEPARATOR` so that a mutation need not correct a frame's
//! size. A record has a byte that selects an action of the application, a channel byte, and a frame body.
//!
//! Invariants: no frame causes a panic or a disproportionate allocation; a written frame parses to the same
//! channel and body; the transfer and disposition decoders agree with `serde_amqp`; and the engine responds with
//! valid frames only.

use std::sync::Arc;

use bytes::Bytes;
use fe2o3_amqp_types::definitions::Role;
use fe2o3_amqp_types::performatives::{self as library, Performative};
use fe2o3_amqp_types::sasl::{SaslMechanisms, SaslOutcome};
use queueside_amqp::engine::{Engine, OutgoingDelivery};
use queueside_amqp::frame::{Frame, FrameType, MAX_FRAME_BYTES, RawPerformative, WriteBuffer};
use queueside_amqp::performatives::{Disposition, Transfer};
use queueside_amqp::types::ValueRef;
use queueside_amqp::{EncodedMessage, MemoryBudget, MemoryLimits, Settlement};

pub use crate::frame_seeds::create_seeds;
use crate::frame_seeds::{RECORD_SEPARATOR, create_attach, create_open};
use crate::run_with_allocation_limit;

const CHANNEL: u16 = 0;
const MAX_MESSAGE_BYTES: usize = 1024;

/// Panics if `input` violates an invariant.
pub fn check_input(input: &[u8]) {
    if let Ok(Some(frame)) = Frame::parse(input) {
        assert!(input[..frame.length].ends_with(frame.body));
    }
    let mut application = Application::new();
    for record in input.split(|&byte| byte == RECORD_SEPARATOR) {
        let [action, channel, body @ ..] = record else {
            continue;
        };
        let body = &body[..body.len().min(MAX_FRAME_BYTES)];
        let mut buffer = WriteBuffer::default();
        buffer.start_frame(FrameType::Amqp, (*channel).into(), body, 0);
        let encoded = buffer.take_bytes();
        let frame = Frame::parse(&encoded).unwrap().unwrap();
        assert_eq!((frame.channel, frame.body), ((*channel).into(), body));
        assert!(Frame::parse(&encoded[..encoded.len() - 1]).unwrap().is_none());

        if let Ok(performative) = frame.parse_performative() {
            run_with_allocation_limit(body, || check_decoders(&performative));
        }
        if run_with_allocation_limit(input, || application.engine.on_frame(&frame)).is_err() {
            return;
        }
        application.perform_action(*action);
        application.engine.flush();
        check_output(&application.engine.output.take_bytes());
    }
}

fn check_decoders(performative: &RawPerformative) {
    // The handshake decodes these three before there is an engine.
    let _ = performative.deserialize::<library::Open>();
    let _ = performative.deserialize::<SaslMechanisms>();
    let _ = performative.deserialize::<SaslOutcome>();

    if let Ok(transfer) = Transfer::decode(performative.value) {
        let decoded: library::Transfer = serde_amqp::from_slice(&transfer.encode(None)).unwrap();
        assert_eq!(convert_transfer(&decoded), transfer);
    }
    if let Ok(expected) = performative.deserialize::<library::Transfer>()
        && let Ok(encoded) = serde_amqp::to_vec(&expected)
    {
        let actual = Transfer::decode(ValueRef::parse(&encoded).unwrap().0).unwrap();
        assert_eq!(actual, convert_transfer(&expected));
    }
    if let Ok(expected) = performative.deserialize::<library::Disposition>()
        && let Ok(actual) = Disposition::decode(performative.value)
    {
        assert_eq!(actual.is_from_receiver, expected.role == Role::Receiver);
        assert_eq!(actual.first, expected.first);
        assert_eq!(actual.last, expected.last.unwrap_or(expected.first));
        assert_eq!(actual.settled, expected.settled);
    }
}

fn convert_transfer(transfer: &library::Transfer) -> Transfer {
    Transfer {
        handle: transfer.handle.0,
        id: transfer.delivery_id,
        settled: transfer.settled == Some(true),
        more: transfer.more,
        aborted: transfer.aborted,
    }
}

fn check_output(mut output: &[u8]) {
    while !output.is_empty() {
        let frame = Frame::parse(output).unwrap().expect("the last frame is complete");
        let performative = frame.parse_performative().unwrap();
        performative.deserialize::<Performative>().unwrap();
        output = &output[frame.length..];
    }
}

/// Uses an engine as the handles do: one session, with a receiver and a sender. A released link is `None`.
struct Application {
    engine: Engine,
    has_session: bool,
    receiver_handle: Option<u32>,
    sender_handle: Option<u32>,
}

impl Application {
    fn new() -> Self {
        let memory_budget = MemoryBudget::new(MemoryLimits {
            max_message_bytes: MAX_MESSAGE_BYTES,
            total_bytes: 1 << 20,
        });
        let mut engine = Engine::new(&create_open(), memory_budget, Arc::default());
        assert_eq!(engine.begin_session().unwrap(), Some(CHANNEL));
        let (session, output) = engine.session(CHANNEL);
        let receiver_handle = session.attach_link(create_attach("in", Role::Receiver), output);
        let sender_handle = session.attach_link(create_attach("out", Role::Sender), output);
        engine.output.take_bytes();
        Self {
            engine,
            has_session: true,
            receiver_handle: Some(receiver_handle.unwrap()),
            sender_handle: Some(sender_handle.unwrap()),
        }
    }

    fn perform_action(&mut self, action: u8) {
        if !self.has_session {
            return;
        }
        let (session, output) = self.engine.session(CHANNEL);
        match (action, self.receiver_handle, self.sender_handle) {
            (b'c' | b'd', Some(handle), _) => session.add_credit(handle, 4, action == b'd'),
            (b'a' | b'r', Some(handle), _) => {
                while let Some(delivery) = session.link(handle).receiver().received_deliveries.pop_front() {
                    assert!(delivery.payload.len() <= MAX_MESSAGE_BYTES);
                    let settlement = match action {
                        b'a' => Settlement::Accept,
                        _ => Settlement::Release,
                    };
                    if let Some(id) = delivery.id {
                        session.settle_delivery(id, settlement, output);
                    }
                }
            }
            (b's', _, Some(handle)) if session.can_send(handle) => {
                let delivery = OutgoingDelivery {
                    message: EncodedMessage {
                        head: Bytes::from_static(b"head"),
                        body: Bytes::from_static(&[0; 600]),
                    },
                    transaction: None,
                    permits: None,
                    presettled: false,
                };
                drop(session.send_delivery(handle, delivery, output));
            }
            (b'R', Some(handle), _) => {
                self.receiver_handle = None;
                session.release_link(handle, output);
            }
            (b'S', _, Some(handle)) => {
                self.sender_handle = None;
                session.release_link(handle, output);
            }
            (b'E', None, None) => {
                self.has_session = false;
                self.engine.release_session(CHANNEL);
            }
            (b'C', ..) => self.engine.close(),
            _ => {}
        }
    }
}
