//! Commits the acks of a busy consumer in batches, for brokers that otherwise run one transaction for each
//! ack.
//!
//! Invariant: deferred acks are written together with their commit, so a transaction that contains an ack is
//! never left open.

use std::pin::pin;
use std::time::Duration;

use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use crate::ack_delay::ACK_DELAY;
use crate::connection::Session;
use crate::engine::{ACK_BATCH_THRESHOLD, AckMode, Outcome, SessionState};
use crate::error::{Error, ErrorKind};
use crate::performatives::TransactionId;
use crate::sender::OutcomeFuture;
use crate::transaction::Coordinator;

/// If a declare takes longer than this, acks are written without a transaction until it completes.
const DECLARE_TIMEOUT: Duration = Duration::from_millis(20);
/// How long to wait for the last commit after a stop.
const COMMIT_TIMEOUT: Duration = Duration::from_secs(1);

/// Commits the acks of `session` in transactions whenever they arrive in large batches. Run at most one for a
/// session. After `stop` is cancelled, returns when the last commit is confirmed, or after one second.
///
/// # Errors
/// The broker refused the coordinator link, a declare or a commit.
pub async fn run_transactional_acks(session: &Session, stop: &CancellationToken) -> Result<(), Error> {
    let stop_timeout = async {
        stop.cancelled().await;
        sleep(COMMIT_TIMEOUT).await;
    };
    tokio::select! {
        result = commit_whenever_busy(session, stop) => result,
        () = stop_timeout => Ok(()),
    }
}

async fn commit_whenever_busy(session: &Session, stop: &CancellationToken) -> Result<(), Error> {
    let wait_for_large_batch = || session.wait_until(SessionState::take_ack_threshold_flag);
    let mut cached_coordinator = None;
    while let Some(Ok(())) = stop.run_until_cancelled(wait_for_large_batch()).await {
        let coordinator = match &cached_coordinator {
            Some(coordinator) => coordinator,
            None => cached_coordinator.insert(Coordinator::attach(session).await?),
        };
        commit_while_busy(session, coordinator, stop).await?;
    }
    Ok(())
}

/// Commits one batch every `ACK_DELAY`, until a batch is smaller than `ACK_BATCH_THRESHOLD`.
async fn commit_while_busy(
    session: &Session,
    coordinator: &Coordinator,
    stop: &CancellationToken,
) -> Result<(), Error> {
    let mut previous_commit = None;
    loop {
        let batch_delay = sleep(ACK_DELAY);
        let mut flush_guard = Some(AckFlushGuard::new(session));
        let mut declare = pin!(declare_transaction(coordinator, previous_commit.take()));
        let transaction = match timeout(DECLARE_TIMEOUT, &mut declare).await {
            Ok(result) => result?,
            Err(_) => {
                flush_guard = None;
                declare.await?
            }
        };
        batch_delay.await;
        let ack_count =
            session.update_state(|session, output| session.write_acks(Some(&transaction), output));
        previous_commit = Some(coordinator.discharge(&transaction, false).await?);
        drop(flush_guard);
        if ack_count < ACK_BATCH_THRESHOLD || stop.is_cancelled() {
            return wait_for_commit(previous_commit).await;
        }
    }
}

/// Declares a transaction, and waits for `previous_commit` and for the credit to discharge the new one.
async fn declare_transaction(
    coordinator: &Coordinator,
    previous_commit: Option<OutcomeFuture>,
) -> Result<TransactionId, Error> {
    let (transaction, ()) = tokio::try_join!(coordinator.declare(), wait_for_commit(previous_commit))?;
    coordinator.wait_until_ready().await?;
    Ok(transaction)
}

async fn wait_for_commit(commit: Option<OutcomeFuture>) -> Result<(), Error> {
    let Some(commit) = commit else { return Ok(()) };
    match commit.await {
        Outcome::Accepted => Ok(()),
        Outcome::Rejected(error) | Outcome::Unknown(error) => Err(error),
        Outcome::Released | Outcome::Declared(_) => Err(Error::new(
            ErrorKind::Other,
            "the broker did not commit the transaction",
        )),
    }
}

/// Prevents flushes from writing a session's acks, until it is dropped.
struct AckFlushGuard<'a>(&'a Session);

impl<'a> AckFlushGuard<'a> {
    fn new(session: &'a Session) -> Self {
        session.with_state(|session| session.set_ack_mode(AckMode::Deferred));
        Self(session)
    }
}

impl Drop for AckFlushGuard<'_> {
    fn drop(&mut self) {
        self.0
            .update_state(|session, _| session.set_ack_mode(AckMode::OnFlush));
    }
}
