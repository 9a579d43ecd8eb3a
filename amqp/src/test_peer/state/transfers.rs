//! The messages that a test peer receives: their credit and outcomes, and the transaction coordinator.

use fe2o3_amqp_types::definitions::Role;
use fe2o3_amqp_types::messaging::{Accepted, DeliveryState, Modified, Rejected, Released};
use fe2o3_amqp_types::performatives::Transfer;
use fe2o3_amqp_types::transaction::Declared;

use super::deliveries::QueuedMessage;
use super::{PeerState, to_frame_error};
use crate::engine::create_disposition;
use crate::test_peer::records::{LinkId, LinkRole, PeerOutcome, TransactionState, TransferRecord};
use crate::transaction::DECLARE;
use crate::types::ValueRef;

const COORDINATOR_CREDIT: u32 = 100;

/// A transaction. Its id is its index, as a big-endian `usize`.
pub struct Transaction {
    pub state: TransactionState,
    coordinator: LinkId,
    /// The messages that a rollback requeues.
    pub(super) acked_messages: Vec<QueuedMessage>,
}

impl PeerState {
    pub fn grant_credit(&mut self, id: LinkId, credit: u32) {
        self.links[id.0].record.credit += credit;
        self.send_link_flow(id, false);
    }

    pub(super) fn replenish_credit(&mut self, id: LinkId) {
        let record = &self.links[id.0].record;
        let expected_credit = match record.role {
            LinkRole::Coordinator => COORDINATOR_CREDIT,
            _ => self.behavior.sender_credit,
        };
        if record.credit < expected_credit {
            self.grant_credit(id, expected_credit - record.credit);
        }
    }

    pub(super) fn on_transfer(&mut self, session_index: usize, transfer: Transfer, payload: &[u8]) {
        self.sessions[session_index].next_incoming_id += 1;
        let Some(id) = self.find_link(session_index, &transfer.handle) else {
            return;
        };
        let link = &mut self.links[id.0];
        link.partial_payload.extend_from_slice(payload);
        if transfer.more {
            return;
        }
        assert!(
            link.record.credit > 0,
            "the client sent a message without credit: {:?}",
            link.record
        );
        link.record.credit -= 1;
        link.delivery_count += 1;
        let record = TransferRecord {
            link: id,
            delivery_id: transfer
                .delivery_id
                .expect("the client sends the delivery id in every frame"),
            address: link.record.address.clone(),
            payload: std::mem::take(&mut link.partial_payload).into(),
            transaction_index: transfer.state.as_ref().and_then(get_transaction_index),
        };
        let role = link.record.role;
        self.replenish_credit(id);
        if role == LinkRole::Coordinator {
            self.on_coordinator_request(&record);
            return;
        }
        if let Some(outcome) = &self.behavior.transfer_outcome
            && transfer.settled != Some(true)
        {
            self.settle_transfer(&record, outcome);
        }
        self.transfers.push(record);
    }

    pub fn settle_transfer(&self, transfer: &TransferRecord, outcome: &PeerOutcome) {
        let state = match *outcome {
            PeerOutcome::Accepted => DeliveryState::Accepted(Accepted {}),
            PeerOutcome::Released => DeliveryState::Released(Released {}),
            PeerOutcome::Rejected(ref error) => DeliveryState::Rejected(Rejected {
                error: error.clone().map(to_frame_error),
            }),
            PeerOutcome::Modified {
                delivery_failed,
                undeliverable_here,
            } => DeliveryState::Modified(Modified {
                delivery_failed: Some(delivery_failed),
                undeliverable_here: Some(undeliverable_here),
                message_annotations: None,
            }),
        };
        self.send_delivery_state(transfer, state);
    }

    fn send_delivery_state(&self, transfer: &TransferRecord, state: DeliveryState) {
        let id = transfer.delivery_id;
        let session_index = self.links[transfer.link.0].record.session_index;
        self.send_frame(
            session_index,
            &create_disposition(Role::Receiver, id, id, Some(state)),
        );
    }

    fn on_coordinator_request(&mut self, request: &TransferRecord) {
        const INVALID_REQUEST: &str = "a coordinator request is a declare or a discharge";
        let (section, _) = ValueRef::parse(&request.payload).expect(INVALID_REQUEST);
        let body = section.strip_descriptor().expect(INVALID_REQUEST);
        if body.descriptor_code() == Some(DECLARE.into()) {
            let txn_id = self.transactions.len().to_be_bytes().to_vec().into();
            self.transactions.push(Transaction {
                state: TransactionState::Active,
                coordinator: request.link,
                acked_messages: Vec::new(),
            });
            self.send_delivery_state(request, DeliveryState::Declared(Declared { txn_id }));
            return;
        }
        let Some(outcome) = self.behavior.discharge_outcome.clone() else {
            return;
        };
        let [transaction_id, fail] = body.fields().expect(INVALID_REQUEST);
        let index = parse_transaction_id(transaction_id.content);
        if outcome == PeerOutcome::Accepted && fail.as_bool() != Some(true) {
            self.transactions[index].state = TransactionState::Committed;
        } else {
            self.roll_back_transaction(index);
        }
        self.settle_transfer(request, &outcome);
    }

    /// Rolls back the active transactions that were declared on `coordinator`.
    pub(super) fn roll_back_transactions(&mut self, coordinator: LinkId) {
        for index in 0..self.transactions.len() {
            let transaction = &self.transactions[index];
            if transaction.coordinator == coordinator && transaction.state == TransactionState::Active {
                self.roll_back_transaction(index);
            }
        }
    }

    fn roll_back_transaction(&mut self, index: usize) {
        self.transactions[index].state = TransactionState::RolledBack;
        for message in std::mem::take(&mut self.transactions[index].acked_messages) {
            self.insert_message(message, true);
        }
    }
}

pub fn get_transaction_index(state: &DeliveryState) -> Option<usize> {
    match state {
        DeliveryState::TransactionalState(state) => Some(parse_transaction_id(&state.txn_id)),
        _ => None,
    }
}

fn parse_transaction_id(id: &[u8]) -> usize {
    usize::from_be_bytes(id.try_into().expect("the peer issued the transaction id"))
}
