//! Local transactions (AMQP 1.0, part 4).

use fe2o3_amqp_types::messaging::TargetArchetype;
use fe2o3_amqp_types::transaction::{self, TxnCapability};

use crate::connection::Session;
use crate::engine::Outcome;
use crate::error::{Error, ErrorKind};
use crate::performatives::TransactionId;
use crate::sections::EncodedMessage;
use crate::sender::{OutcomeFuture, Sender};
use crate::types::Writer;

pub const DECLARE: u8 = 0x31;
const DISCHARGE: u8 = 0x32;

/// A link to the broker's transaction coordinator. When it detaches, the broker rolls back its transactions.
pub struct Coordinator(Sender);

impl Coordinator {
    /// Attaches to the coordinator.
    ///
    /// # Errors
    /// The broker refused the link, or the session has ended.
    pub async fn attach(session: &Session) -> Result<Self, Error> {
        let capabilities = Some(vec![TxnCapability::LocalTransactions].into());
        let target = TargetArchetype::Coordinator(transaction::Coordinator { capabilities });
        Ok(Self(Sender::attach_to_target(session, target).await?))
    }

    /// Returns false once the link, its session or its connection has ended.
    pub fn is_open(&self) -> bool {
        self.0.is_open()
    }

    /// Starts a transaction.
    ///
    /// # Errors
    /// The broker rejected the declare, or the link has ended.
    pub async fn declare(&self) -> Result<TransactionId, Error> {
        let mut declare = Writer::default();
        declare.write_descriptor(DECLARE).write_list(|_| {});
        match self.0.send(&EncodedMessage::from_value(declare)).await? {
            Outcome::Declared(id) => Ok(id),
            Outcome::Rejected(error) | Outcome::Unknown(error) => Err(error),
            Outcome::Accepted | Outcome::Released => Err(Error::new(
                ErrorKind::Other,
                "the broker responded to a declare without a transaction id",
            )),
        }
    }

    /// Waits until [`Self::discharge`] can write without waiting for credit.
    ///
    /// # Errors
    /// The link has ended.
    pub async fn wait_until_ready(&self) -> Result<(), Error> {
        self.0.wait_until_ready().await
    }

    /// Writes a commit of the transaction `id`, or a rollback if `fail` is true.
    ///
    /// # Errors
    /// The link has ended. Nothing was written, so the transaction cannot commit.
    pub async fn discharge(&self, id: &TransactionId, fail: bool) -> Result<OutcomeFuture, Error> {
        let mut discharge = Writer::default();
        discharge.write_descriptor(DISCHARGE).write_list(|fields| {
            fields.write_binary(&id.0).write_bool(fail);
        });
        self.0
            .write(&EncodedMessage::from_value(discharge), None, &mut None)
            .await
    }
}
