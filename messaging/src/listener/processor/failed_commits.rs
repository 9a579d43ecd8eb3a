//! Connects a transacted push whose commit failed with the redelivery of its message.
//!
//! A rollback returns the message to the broker, which delivers it again at once and may not count the failure. The
//! redelivery therefore inherits the failure in place of a handler call, which gives it the delay of `retry` and
//! the limit of `maxDeliveries`. It can arrive before the commit's outcome, so it waits for that.
//!
//! A message is identified by the hash of its content. It may be redelivered to another replica, so records expire.

use std::collections::VecDeque;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::Instant;

const MAX_RECORD_COUNT: usize = 4096;

/// The failure of one commit.
pub struct FailedCommit {
    /// The number of the delivery that the commit was to ack.
    pub delivery_count: u32,
    pub cause: String,
}

struct Record {
    content_hash: u64,
    created_at: Instant,
    commit: FailedCommit,
}

pub struct FailedCommits {
    record_lifetime: Duration,
    /// The content hashes of the messages whose commits have no outcome yet.
    pending_hashes: Mutex<Vec<u64>>,
    commit_ended: Notify,
    /// The oldest is first.
    records: Mutex<VecDeque<Record>>,
}

impl FailedCommits {
    pub fn new(record_lifetime: Duration) -> Self {
        Self {
            record_lifetime,
            pending_hashes: Mutex::default(),
            commit_ended: Notify::new(),
            records: Mutex::default(),
        }
    }

    /// Marks the commit of a message as pending until the guard is dropped.
    pub fn start_commit(&self, content_hash: u64) -> PendingCommit<'_> {
        self.pending_hashes.lock().push(content_hash);
        PendingCommit {
            commits: self,
            content_hash,
        }
    }

    /// Waits for the pending commits of a message, and removes and returns the failure of one.
    pub async fn take_failure(&self, content_hash: u64) -> Option<FailedCommit> {
        while self.pending_hashes.lock().contains(&content_hash) {
            self.commit_ended.notified().await;
        }
        let mut records = self.records.lock();
        records.retain(|record| record.created_at.elapsed() < self.record_lifetime);
        let index = records
            .iter()
            .position(|record| record.content_hash == content_hash)?;
        records.remove(index).map(|record| record.commit)
    }
}

pub struct PendingCommit<'a> {
    commits: &'a FailedCommits,
    content_hash: u64,
}

impl PendingCommit<'_> {
    pub fn record_failure(self, commit: FailedCommit) {
        let mut records = self.commits.records.lock();
        if records.len() == MAX_RECORD_COUNT {
            records.pop_front();
        }
        records.push_back(Record {
            content_hash: self.content_hash,
            created_at: Instant::now(),
            commit,
        });
    }
}

impl Drop for PendingCommit<'_> {
    fn drop(&mut self) {
        let mut hashes = self.commits.pending_hashes.lock();
        if let Some(index) = hashes.iter().position(|&hash| hash == self.content_hash) {
            hashes.swap_remove(index);
        }
        self.commits.commit_ended.notify_waiters();
    }
}
