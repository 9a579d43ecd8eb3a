//! The descriptors of the performatives, and a zero-copy codec for the two that accompany every message.
//!
//! With `serde_amqp`, which handles all other performatives, transfers and dispositions would take about a
//! tenth of the CPU time for a message.

use bytes::Bytes;
use fe2o3_amqp_types::messaging::{Accepted, DeliveryState};

use crate::error::Error;
use crate::frame::{deserialize_value, to_performative_error};
use crate::types::{DecodeError, SimpleValue, ValueRef, Writer};

pub const BEGIN: u64 = 0x11;
pub const ATTACH: u64 = 0x12;
pub const FLOW: u64 = 0x13;
pub const TRANSFER: u64 = 0x14;
pub const DISPOSITION: u64 = 0x15;
pub const DETACH: u64 = 0x16;
pub const END: u64 = 0x17;
pub const CLOSE: u64 = 0x18;
const ACCEPTED: u64 = 0x24;
const TRANSACTIONAL_STATE: u8 = 0x34;

/// Identifies a transaction that the broker has declared.
#[derive(Clone, Debug)]
pub struct TransactionId(pub(crate) Bytes);

/// The fields of a transfer frame that the engine uses.
#[derive(Debug, PartialEq)]
pub struct Transfer {
    pub handle: u32,
    /// The delivery id. A broker may omit it after the first frame.
    pub id: Option<u32>,
    pub settled: bool,
    pub more: bool,
    pub aborted: bool,
}

impl Transfer {
    pub fn decode(performative: ValueRef) -> Result<Self, Error> {
        let decode = || {
            let [
                handle,
                id,
                _tag,
                _format,
                settled,
                more,
                _settle_mode,
                _state,
                _resume,
                aborted,
            ] = performative.fields()?;
            Ok(Self {
                handle: decode_optional_u32(handle)?.ok_or(DecodeError)?,
                id: decode_optional_u32(id)?,
                settled: decode_flag(settled)?,
                more: decode_flag(more)?,
                aborted: decode_flag(aborted)?,
            })
        };
        decode().map_err(to_performative_error)
    }

    /// Encodes the performative. The delivery id is also the delivery tag.
    pub fn encode(&self, transaction: Option<&TransactionId>) -> Vec<u8> {
        let mut writer = Writer::with_capacity(48);
        writer.write_descriptor(TRANSFER as u8).write_list(|fields| {
            fields.write_value(&SimpleValue::Uint(self.handle));
            fields.write_optional(self.id, |writer, id| writer.write_value(&SimpleValue::Uint(id)));
            fields.write_optional(self.id, |writer, id| writer.write_binary(&id.to_be_bytes()));
            fields
                .write_value(&SimpleValue::Uint(0))
                .write_bool(self.settled)
                .write_bool(self.more)
                .write_null();
            fields.write_optional(transaction, |writer, transaction| {
                writer.write_descriptor(TRANSACTIONAL_STATE).write_list(|state| {
                    state.write_binary(&transaction.0);
                })
            });
            fields.write_bool(false).write_bool(self.aborted);
        });
        writer.into_bytes()
    }
}

/// The fields of a disposition frame, which updates the deliveries from `first` to `last`.
pub struct Disposition {
    pub is_from_receiver: bool,
    pub first: u32,
    pub last: u32,
    pub settled: bool,
    pub state: Option<DeliveryState>,
}

impl Disposition {
    pub fn decode(performative: ValueRef) -> Result<Self, Error> {
        let [role, first, last, settled, state] = performative.fields().map_err(to_performative_error)?;
        let state = match state.descriptor_code() {
            Some(ACCEPTED) => Some(DeliveryState::Accepted(Accepted {})),
            _ => deserialize_value(state)?,
        };
        let decode = || {
            let first = decode_optional_u32(first)?.ok_or(DecodeError)?;
            Ok(Self {
                is_from_receiver: role.as_bool().ok_or(DecodeError)?,
                first,
                last: decode_optional_u32(last)?.unwrap_or(first),
                settled: decode_flag(settled)?,
                state,
            })
        };
        decode().map_err(to_performative_error)
    }
}

fn decode_optional_u32(field: ValueRef) -> Result<Option<u32>, DecodeError> {
    if field.is_null() {
        return Ok(None);
    }
    let value = field.as_u64().ok_or(DecodeError)?;
    u32::try_from(value).map(Some).map_err(|_| DecodeError)
}

/// Decodes a boolean whose default is false.
fn decode_flag(field: ValueRef) -> Result<bool, DecodeError> {
    if field.is_null() {
        return Ok(false);
    }
    field.as_bool().ok_or(DecodeError)
}

#[cfg(test)]
mod tests {
    use fe2o3_amqp_types::definitions::{Handle, Role};
    use fe2o3_amqp_types::messaging::{Rejected, Released};
    use fe2o3_amqp_types::performatives as library;
    use fe2o3_amqp_types::transaction::TransactionalState;
    use proptest::option;
    use proptest::prelude::*;

    use super::*;

    /// Covers the three encodings of a uint.
    fn any_u32() -> impl Strategy<Value = u32> {
        prop_oneof![Just(0), 1..256_u32, any::<u32>()]
    }

    fn parse_value(encoded: &[u8]) -> ValueRef<'_> {
        ValueRef::parse(encoded).unwrap().0
    }

    proptest! {
        #![proptest_config(crate::create_proptest_config())]

        #[test]
        fn transfer_codec_matches_serde_amqp(
            (handle, id) in (any_u32(), option::of(any_u32())),
            (settled, more, aborted) in any::<(Option<bool>, bool, bool)>(),
            transaction in option::of(any::<Vec<u8>>()),
        ) {
            let create_state = |id: Vec<u8>| TransactionalState { txn_id: id.into(), outcome: None };
            let expected = library::Transfer {
                handle: Handle(handle),
                delivery_id: id,
                delivery_tag: id.map(|id| id.to_be_bytes().to_vec().into()),
                message_format: Some(0),
                settled,
                more,
                rcv_settle_mode: None,
                state: transaction.clone().map(create_state).map(DeliveryState::TransactionalState),
                resume: false,
                aborted,
                batchable: false,
            };
            let actual = Transfer { handle, id, settled: settled == Some(true), more, aborted };
            prop_assert_eq!(&Transfer::decode(parse_value(&serde_amqp::to_vec(&expected).unwrap())).unwrap(), &actual);

            let encoded = actual.encode(transaction.map(|id| TransactionId(id.into())).as_ref());
            let expected = library::Transfer { settled: Some(actual.settled), ..expected };
            prop_assert_eq!(serde_amqp::from_slice::<library::Transfer>(&encoded).unwrap(), expected);
        }

        #[test]
        fn disposition_decoder_matches_serde_amqp(
            (first, last) in (any_u32(), option::of(any_u32())),
            (is_from_receiver, settled) in any::<(bool, bool)>(),
            state in option::of(prop_oneof![
                Just(DeliveryState::Accepted(Accepted {})),
                Just(DeliveryState::Released(Released {})),
                Just(DeliveryState::Rejected(Rejected { error: None })),
            ]),
        ) {
            let role = if is_from_receiver { Role::Receiver } else { Role::Sender };
            let expected = library::Disposition { role, first, last, settled, state, batchable: false };
            let actual = Disposition::decode(parse_value(&serde_amqp::to_vec(&expected).unwrap())).unwrap();
            prop_assert_eq!(
                (actual.is_from_receiver, actual.first, actual.last, actual.settled, actual.state),
                (is_from_receiver, first, last.unwrap_or(first), settled, expected.state)
            );
        }
    }

    #[test]
    fn decode_fails_for_missing_or_mistyped_field() {
        use SimpleValue::{Bool, Null, Symbol, Uint, Ulong};

        let encode_list = |fields: &[SimpleValue]| {
            let mut writer = Writer::default();
            writer.write_list(|list| {
                for field in fields {
                    list.write_value(field);
                }
            });
            writer.into_bytes()
        };

        let is_valid_transfer =
            |fields: &[SimpleValue]| Transfer::decode(parse_value(&encode_list(fields))).is_ok();
        assert!(is_valid_transfer(&[Uint(1), Null]));
        assert!(!is_valid_transfer(&[]));
        assert!(!is_valid_transfer(&[Ulong(1 << 32)]));
        assert!(!is_valid_transfer(&[Uint(1), Symbol("1".into())]));
        assert!(!is_valid_transfer(&[Uint(1), Uint(1), Null, Null, Uint(1)]));

        let is_valid_disposition =
            |fields: &[SimpleValue]| Disposition::decode(parse_value(&encode_list(fields))).is_ok();
        assert!(is_valid_disposition(&[Bool(true), Uint(1)]));
        assert!(!is_valid_disposition(&[Bool(true)]));
        assert!(!is_valid_disposition(&[Null, Uint(1)]));
        assert!(!is_valid_disposition(&[
            Bool(true),
            Uint(1),
            Null,
            Null,
            SimpleValue::String("1".into())
        ]));
    }
}
