//! Makes atomic batches that share an idempotency key run one after the other.
//!
//! The broker does not detect a key that two open transactions both use. Without these locks, a retry that arrives
//! while the first attempt is still running would store the batch twice.

use std::collections::HashSet;
use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::Notify;

use crate::producer::{PreparedMessage, Publisher};

/// The keys of the running atomic batches, as hashes. A collision only makes a batch wait.
#[derive(Default)]
pub struct KeyLocks {
    hasher: RandomState,
    locked_hashes: Mutex<HashSet<u64>>,
    unlocked: Notify,
}

impl KeyLocks {
    /// Waits until none of the keys in `messages` is locked, and then locks all of them at once.
    pub async fn lock_keys(
        self: &Arc<Self>,
        publisher: &Publisher,
        messages: &[PreparedMessage],
    ) -> KeyGuard {
        let broker_name = &publisher.broker().name;
        let hashes: Vec<u64> = messages
            .iter()
            .filter_map(|message| message.idempotency_key.as_ref())
            .map(|key| self.hasher.hash_one((broker_name, publisher.address(), key)))
            .collect();
        loop {
            let unlocked = self.unlocked.notified();
            if self.try_lock(&hashes) {
                let locks = self.clone();
                return KeyGuard { locks, hashes };
            }
            unlocked.await;
        }
    }

    fn try_lock(&self, hashes: &[u64]) -> bool {
        let mut locked_hashes = self.locked_hashes.lock();
        if hashes.iter().any(|hash| locked_hashes.contains(hash)) {
            return false;
        }
        locked_hashes.extend(hashes);
        true
    }
}

/// Unlocks its keys when dropped.
pub struct KeyGuard {
    locks: Arc<KeyLocks>,
    hashes: Vec<u64>,
}

impl Drop for KeyGuard {
    fn drop(&mut self) {
        let mut locked_hashes = self.locks.locked_hashes.lock();
        for hash in &self.hashes {
            locked_hashes.remove(hash);
        }
        self.locks.unlocked.notify_waiters();
    }
}
