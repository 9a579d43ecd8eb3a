//! Queues the controller's writes to the API server, and retries those that fail.
//!
//! Each resource has at most one write running and one pending; a new write is merged into the pending one.
//! Writes that only change counts have a queue of their own, which is rate-limited.

use std::collections::{HashMap, HashSet, VecDeque};
use std::time::Duration;

use futures::StreamExt;
use kube::Client;
use queueside_crds::key::ObjectKey;
use queueside_crds::status::Status;
use tokio::task::{JoinError, JoinSet};
use tokio::time::{Instant, sleep_until};
use tokio_util::time::DelayQueue;

use super::api_calls::{ApiWrite, WriteError, WriteResult, execute_write};

/// The delay before a failed write is tried again.
pub const RETRY_DELAY: Duration = Duration::from_secs(5);
const MAX_CONCURRENT_WRITES: usize = 16;
/// However many queues are busy, their counts cost at most 20 writes a second.
const COUNT_WRITE_INTERVAL: Duration = Duration::from_millis(50);

/// A FIFO queue that holds each key at most once.
#[derive(Default)]
struct DedupQueue {
    order: VecDeque<ObjectKey>,
    members: HashSet<ObjectKey>,
}

impl DedupQueue {
    fn push(&mut self, key: &ObjectKey) {
        if self.members.insert(key.clone()) {
            self.order.push_back(key.clone());
        }
    }

    fn pop(&mut self) -> Option<ObjectKey> {
        let key = self.order.pop_front()?;
        self.members.remove(&key);
        Some(key)
    }
}

/// Owns all writes to the API server.
pub struct ApiWriter {
    client: Client,
    pending_writes: HashMap<ObjectKey, ApiWrite>,
    ready_keys: DedupQueue,
    count_keys: DedupQueue,
    next_count_write: Instant,
    retry_timers: DelayQueue<ObjectKey>,
    /// Keys whose last write was outdated. The next submission makes them ready, whatever it holds.
    conflicted_keys: HashSet<ObjectKey>,
    running_keys: HashSet<ObjectKey>,
    tasks: JoinSet<WriteResult>,
}

impl ApiWriter {
    pub fn new(client: Client) -> Self {
        Self {
            client,
            pending_writes: HashMap::new(),
            ready_keys: DedupQueue::default(),
            count_keys: DedupQueue::default(),
            next_count_write: Instant::now(),
            retry_timers: DelayQueue::new(),
            conflicted_keys: HashSet::new(),
            running_keys: HashSet::new(),
            tasks: JoinSet::new(),
        }
    }

    /// Queues `write`. Its metadata and Secret replace the pending ones even if they are absent.
    pub fn submit(&mut self, key: &ObjectKey, mut write: ApiWrite) {
        let was_conflicted = self.conflicted_keys.remove(key);
        if was_conflicted || !write.is_empty() {
            self.ready_keys.push(key);
        }
        if let Some(earlier_write) = self.pending_writes.remove(key) {
            merge_earlier_write(&mut write, earlier_write);
        }
        // An empty write is kept while one is running, because it supersedes what that one fails to write.
        if !write.is_empty() || self.running_keys.contains(key) {
            self.pending_writes.insert(key.clone(), write);
        }
    }

    /// Queues a status in which only counts have changed.
    pub fn submit_counts(&mut self, key: &ObjectKey, uid: &str, status: Status) {
        let write = self.pending_writes.entry(key.clone()).or_default();
        if write.uid != uid {
            *write = ApiWrite {
                uid: uid.to_owned(),
                ..ApiWrite::default()
            };
        }
        write.status = Some(Box::new(status));
        self.count_keys.push(key);
    }

    /// Runs the queued writes, and returns the result of the next one that ends. Cancel-safe.
    pub async fn wait_for_result(&mut self) -> Result<WriteResult, JoinError> {
        loop {
            self.start_writes();
            tokio::select! {
                Some(result) = self.tasks.join_next() => {
                    let mut result = result?;
                    self.finish_write(&mut result);
                    return Ok(result);
                }
                Some(expired) = self.retry_timers.next() => {
                    self.conflicted_keys.remove(expired.get_ref());
                    self.ready_keys.push(expired.get_ref());
                }
                () = sleep_until(self.next_count_write), if !self.count_keys.order.is_empty() => {
                    self.next_count_write = Instant::now() + COUNT_WRITE_INTERVAL;
                    if let Some(key) = self.count_keys.pop() {
                        self.ready_keys.push(&key);
                    }
                }
                else => std::future::pending().await,
            }
        }
    }

    fn start_writes(&mut self) {
        while self.running_keys.len() < MAX_CONCURRENT_WRITES
            && let Some(key) = self.ready_keys.pop()
        {
            // `finish_write` queues a running key again.
            if !self.running_keys.contains(&key)
                && let Some(write) = self.pending_writes.remove(&key).filter(|write| !write.is_empty())
            {
                self.running_keys.insert(key.clone());
                self.tasks.spawn(execute_write(self.client.clone(), key, write));
            }
        }
    }

    fn finish_write(&mut self, result: &mut WriteResult) {
        let key = &result.key;
        self.running_keys.remove(key);
        let mut unwritten = std::mem::take(&mut result.unwritten);
        let mut is_ready = self.pending_writes.contains_key(key);
        match &result.error {
            None => {}
            Some(WriteError::NotFound) => unwritten = ApiWrite::default(),
            // The controller responds with a status that reports the error.
            Some(WriteError::Secret(_)) => {
                unwritten.events.retain(|event| event.reason != "Ready");
                self.conflicted_keys.insert(key.clone());
                self.retry_timers.insert(key.clone(), RETRY_DELAY);
                is_ready = false;
            }
            Some(WriteError::Conflict(message)) if unwritten.metadata.is_some() => {
                tracing::debug!(resource = %key, "the write is outdated: {message}");
                self.conflicted_keys.insert(key.clone());
                self.retry_timers.insert(key.clone(), RETRY_DELAY);
            }
            Some(WriteError::Conflict(message) | WriteError::Other(message)) => {
                tracing::warn!(resource = %key, "cannot write to the API server: {message}");
                self.retry_timers.insert(key.clone(), RETRY_DELAY);
                is_ready = false;
            }
        }
        let next_write = match self.pending_writes.remove(key) {
            None => unwritten,
            Some(mut write) => {
                write
                    .metadata
                    .take_if(|patch| Some(&*patch) == result.written.metadata.as_ref());
                write
                    .secret
                    .take_if(|secret| Some(&*secret) == result.written.secret.as_ref());
                merge_earlier_write(&mut write, unwritten);
                write
            }
        };
        if next_write.is_empty() {
            return;
        }
        self.pending_writes.insert(key.clone(), next_write);
        if is_ready {
            self.ready_keys.push(key);
        }
    }
}

/// Adds to `write` the status and the Events of `earlier_write` that it does not supersede.
fn merge_earlier_write(write: &mut ApiWrite, earlier_write: ApiWrite) {
    if write.uid == earlier_write.uid {
        write.status = write.status.take().or(earlier_write.status);
        write.events.splice(..0, earlier_write.events);
    }
}
