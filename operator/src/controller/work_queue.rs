//! The resources that the controller has yet to work on, and its timers.
//!
//! A key is in each set at most once, so a burst of changes costs one reconcile. Each key has at most one
//! timer.

use std::collections::{BTreeSet, HashMap};
use std::time::Duration;

use futures::StreamExt;
use queueside_crds::key::ObjectKey;
use tokio::time::Instant;
use tokio_util::time::{DelayQueue, delay_queue};

/// What to do next for one resource.
#[derive(Debug, PartialEq, Eq)]
pub enum Work {
    /// Start a revision, which asks the resource's brokers.
    StartRevision(ObjectKey),
    /// Compute its status, finalizer and Secret from the results that are known.
    ComputeUpdate(ObjectKey),
}

/// Pending work, in the order in which kinds depend on each other.
#[derive(Default)]
pub struct WorkQueue {
    changed_keys: BTreeSet<ObjectKey>,
    outdated_keys: BTreeSet<ObjectKey>,
    keys_waiting_for_secret: BTreeSet<ObjectKey>,
    timers: DelayQueue<ObjectKey>,
    timer_handles: HashMap<ObjectKey, delay_queue::Key>,
}

impl WorkQueue {
    /// Queues [`Work::StartRevision`] for each of `keys`.
    pub fn add_changed(&mut self, keys: impl IntoIterator<Item = ObjectKey>) {
        self.changed_keys.extend(keys);
    }

    /// Queues [`Work::ComputeUpdate`] for `key`.
    pub fn add_outdated(&mut self, key: ObjectKey) {
        self.outdated_keys.insert(key);
    }

    /// Holds `key` back until [`Self::resume_secret_waiters`].
    pub fn wait_for_secret(&mut self, key: ObjectKey) {
        self.keys_waiting_for_secret.insert(key);
    }

    /// Queues a revision for every key that waits for a Secret.
    pub fn resume_secret_waiters(&mut self) {
        self.changed_keys.append(&mut self.keys_waiting_for_secret);
    }

    /// Returns the next piece of work. Revisions come first, so that no update is computed from input that
    /// is known to have changed.
    pub fn pop(&mut self) -> Option<Work> {
        match self.changed_keys.pop_first() {
            Some(key) => Some(Work::StartRevision(key)),
            None => self.outdated_keys.pop_first().map(Work::ComputeUpdate),
        }
    }

    /// Sets the timer of `key` to `delay`, unless it already expires sooner.
    pub fn requeue_after(&mut self, key: &ObjectKey, delay: Duration) {
        let deadline = Instant::now() + delay;
        if self
            .timer_handles
            .get(key)
            .is_none_or(|handle| deadline < self.timers.deadline(handle))
        {
            self.reset_timer(key, delay);
        }
    }

    /// Sets the timer of `key` to `delay`.
    pub fn reset_timer(&mut self, key: &ObjectKey, delay: Duration) {
        let handle = self.timers.insert(key.clone(), delay);
        if let Some(previous_handle) = self.timer_handles.insert(key.clone(), handle) {
            self.timers.remove(&previous_handle);
        }
    }

    /// Waits for the next timer, and returns its key; `None` at once if no timer is set. Cancel-safe.
    pub async fn wait_for_timer(&mut self) -> Option<ObjectKey> {
        let key = self.timers.next().await?.into_inner();
        self.timer_handles.remove(&key);
        Some(key)
    }
}

#[cfg(test)]
mod tests {
    use queueside_crds::key::Kind;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn timer_fires_once_at_earliest_requested_deadline() {
        let key = ObjectKey::new(Kind::Queue, "shop", "orders");
        let start = Instant::now();
        let mut queue = WorkQueue::default();
        for seconds in [5, 1, 3] {
            queue.requeue_after(&key, Duration::from_secs(seconds));
        }
        assert_eq!(queue.wait_for_timer().await, Some(key));
        assert_eq!(start.elapsed().as_secs(), 1);
        assert_eq!(queue.wait_for_timer().await, None);
    }

    #[tokio::test]
    async fn revisions_precede_updates_and_follow_dependency_order() {
        let [broker, endpoint] =
            [Kind::Broker, Kind::Endpoint].map(|kind| ObjectKey::new(kind, "shop", "main"));
        let mut queue = WorkQueue::default();
        queue.add_outdated(broker.clone());
        queue.add_changed([endpoint.clone(), broker.clone(), endpoint.clone()]);
        let expected = [
            Work::StartRevision(broker.clone()),
            Work::StartRevision(endpoint),
            Work::ComputeUpdate(broker),
        ];
        assert_eq!(Vec::from_iter(std::iter::from_fn(|| queue.pop())), expected);
    }
}
