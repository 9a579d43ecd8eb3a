//! The seeds of the `frames` target: what a broker sends during the life of a session.

use fe2o3_amqp_types::definitions::{self, AmqpError, Handle, Role};
use fe2o3_amqp_types::messaging::{Source, Target};
use fe2o3_amqp_types::performatives::{Attach, Detach, Open};
use queueside_amqp::frame::{FrameType, WriteBuffer};
use queueside_amqp::performatives::{BEGIN, CLOSE, DISPOSITION, END, FLOW, Transfer};
use queueside_amqp::types::SimpleValue::{self, Bool, Encoded, Null, Symbol, Ubyte, Uint, Ushort};
use queueside_amqp::types::Writer;

use crate::values::{create_properties, get_compound_encodings};

/// Separates the records of an input. It is not a format code, and does not occur in UTF-8.
pub const RECORD_SEPARATOR: u8 = 0xfe;

const RECEIVED: u64 = 0x23;
const ACCEPTED: u64 = 0x24;
const REJECTED: u64 = 0x25;
const RELEASED: u64 = 0x26;
const MODIFIED: u64 = 0x27;
const DECLARED: u64 = 0x33;
const TRANSACTIONAL_STATE: u64 = 0x34;
const ERROR: u64 = 0x1d;
const SASL_MECHANISMS: u64 = 0x40;
const SASL_OUTCOME: u64 = 0x44;

pub fn create_open() -> Open {
    Open {
        container_id: "broker".into(),
        hostname: None,
        max_frame_size: 512.into(),
        channel_max: 1.into(),
        idle_time_out: Some(1000),
        outgoing_locales: None,
        incoming_locales: None,
        offered_capabilities: None,
        desired_capabilities: None,
        properties: None,
    }
}

pub fn create_attach(name: &str, role: Role) -> Attach {
    Attach {
        name: name.into(),
        handle: Handle(u32::from(name == "out")),
        role,
        snd_settle_mode: Default::default(),
        rcv_settle_mode: Default::default(),
        source: Some(Box::new(Source::builder().address("orders").build())),
        target: Some(Box::new(Target::default().into())),
        unsettled: None,
        incomplete_unsettled: false,
        initial_delivery_count: Some(0),
        max_message_size: Some(1 << 20),
        offered_capabilities: None,
        desired_capabilities: None,
        properties: None,
    }
}

/// Generates the initial corpus.
pub fn create_seeds() -> Vec<Vec<u8>> {
    let binary = SimpleValue::Binary(vec![1]);
    let accepted = Encoded(encode_composite(ACCEPTED, &[]));
    let mut states = vec![
        encode_composite(ACCEPTED, &[]),
        encode_composite(RELEASED, &[]),
        encode_composite(RECEIVED, &[Uint(0), SimpleValue::Ulong(1)]),
        encode_composite(DECLARED, std::slice::from_ref(&binary)),
        encode_composite(TRANSACTIONAL_STATE, &[binary, accepted]),
    ];
    let mut seeds = vec![
        create_record(b' ', &serde_amqp::to_vec(&create_open()).unwrap()),
        create_record(b' ', &encode_composite(SASL_OUTCOME, &[Ubyte(0)])),
    ];
    let simple_values = create_properties().into_iter().map(|(_, value)| value);
    let compound_values = get_compound_encodings().map(|encoding| Encoded(encoding.into()));
    for value in simple_values.chain(compound_values.clone()) {
        let error = encode_error(value);
        seeds.push(create_record(b' ', &encode_composite(CLOSE, &[error])));
    }
    for value in compound_values {
        let mechanisms = encode_composite(SASL_MECHANISMS, std::slice::from_ref(&value));
        seeds.push(create_record(b' ', &mechanisms));
        let annotations = encode_map(value);
        states.push(encode_composite(MODIFIED, &[Bool(true), Null, annotations]));
    }
    states.push(encode_composite(REJECTED, &[encode_error(Null)]));
    seeds.extend(states.into_iter().map(create_session_records));

    let mut heartbeat = WriteBuffer::default();
    heartbeat.start_frame(FrameType::Amqp, 0, &[], 0);
    seeds.push(heartbeat.take_bytes());
    seeds
}

/// Returns a session in which both links transfer messages, which the broker settles with `state`.
fn create_session_records(state: Vec<u8>) -> Vec<u8> {
    let encode_flow = |handle, is_drain| {
        let mut fields = [0, 3, 0, 9, handle, 4, 9].map(Uint).to_vec();
        fields.extend([Null, Bool(is_drain), Bool(true)]);
        encode_composite(FLOW, &fields)
    };
    let encode_transfer = |id, more| {
        let transfer = Transfer {
            handle: 0,
            id: Some(id),
            settled: false,
            more,
            aborted: false,
        };
        [transfer.encode(None), b"payload".to_vec()].concat()
    };
    let encode_disposition = |is_from_receiver| {
        let state = Encoded(state.clone());
        let fields = [Bool(is_from_receiver), Uint(0), Uint(1), Bool(false), state];
        encode_composite(DISPOSITION, &fields)
    };
    let encode_attach = |name, role| serde_amqp::to_vec(&create_attach(name, role)).unwrap();
    let detach = Detach {
        handle: Handle(0),
        closed: true,
        error: Some(definitions::Error::from(AmqpError::NotFound)),
    };
    let records = [
        (
            b' ',
            encode_composite(BEGIN, &[Ushort(0), Uint(0), Uint(3), Uint(9)]),
        ),
        (b'c', encode_attach("in", Role::Sender)),
        (b' ', encode_attach("out", Role::Receiver)),
        (b's', encode_flow(1, false)),
        (b's', encode_transfer(0, true)),
        (b'd', encode_transfer(0, false)),
        (b'r', encode_disposition(false)),
        (b'a', encode_transfer(1, false)),
        (b'S', encode_disposition(true)),
        (b'R', encode_flow(0, true)),
        (b'E', serde_amqp::to_vec(&detach).unwrap()),
        (b'C', encode_composite(END, &[])),
    ];
    records
        .map(|(action, body)| create_record(action, &body))
        .concat()
}

fn create_record(action: u8, body: &[u8]) -> Vec<u8> {
    let mut record = vec![action, 0];
    record.extend(
        body.iter()
            .map(|&byte| if byte == RECORD_SEPARATOR { 0 } else { byte }),
    );
    record.push(RECORD_SEPARATOR);
    record
}

fn encode_composite(descriptor: u64, fields: &[SimpleValue]) -> Vec<u8> {
    let mut writer = Writer::default();
    writer.write_descriptor(descriptor as u8).write_list(|list| {
        for field in fields {
            list.write_value(field);
        }
    });
    writer.into_bytes()
}

fn encode_map(value: SimpleValue) -> SimpleValue {
    let mut writer = Writer::default();
    writer.write_map(|map| {
        map.write_symbol("key").write_value(&value);
    });
    Encoded(writer.into_bytes())
}

/// Encodes an error whose `info` has `value`.
fn encode_error(value: SimpleValue) -> SimpleValue {
    let description = SimpleValue::String("description".into());
    let fields = [Symbol("amqp:not-found".into()), description, encode_map(value)];
    Encoded(encode_composite(ERROR, &fields))
}
