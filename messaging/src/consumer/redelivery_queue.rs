//! Holds unsettled deliveries that must not be returned to the broker, until they are delivered again.
//!
//! Some brokers count every return toward a delivery limit, and at the limit delete the message. If the operator
//! does not control that limit, a message that the broker has already counted is kept here and redelivered from
//! memory. The queue outlives links, listener restarts and config reloads. Dropping it returns its deliveries.
//!
//! Its size is bounded by the memory budget, because each delivery keeps its payload.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::Notify;

use super::retained_link::RetainedLink;

/// Deliveries in the order of their first arrival. No method drops an item while the lock is held, because
/// dropping a delivery may insert it again.
pub struct RedeliveryQueue<T> {
    state: Mutex<State<T>>,
    /// Locked by the task that serves the link, so that its successor waits for the handover.
    pub retained_link: tokio::sync::Mutex<RetainedLink>,
}

struct State<T> {
    next_index: u64,
    items: BTreeMap<u64, T>,
    /// Items that are never delivered, and only keep their link attached.
    undeliverable_items: Vec<T>,
    /// Wakes the task of the consumer that currently owns the queue.
    wakeup: Arc<Notify>,
}

impl<T> RedeliveryQueue<T> {
    pub fn new(wakeup: Arc<Notify>) -> Self {
        let state = Mutex::new(State {
            next_index: 0,
            items: BTreeMap::new(),
            undeliverable_items: Vec::new(),
            wakeup,
        });
        Self {
            state,
            retained_link: tokio::sync::Mutex::default(),
        }
    }

    pub fn set_wakeup(&self, wakeup: Arc<Notify>) {
        self.state.lock().wakeup = wakeup;
    }

    /// Returns the position that a message which arrives now has whenever it is in the queue.
    pub fn allocate_index(&self) -> u64 {
        let mut state = self.state.lock();
        state.next_index += 1;
        state.next_index
    }

    /// Inserts `item` at `index`, which must come from [`Self::allocate_index`] and be vacant.
    pub fn insert(&self, index: u64, item: T) {
        let mut state = self.state.lock();
        state.items.insert(index, item);
        state.wakeup.notify_one();
    }

    pub fn insert_undeliverable(&self, item: T) {
        self.state.lock().undeliverable_items.push(item);
    }

    pub fn take_undeliverable(&self) -> Vec<T> {
        std::mem::take(&mut self.state.lock().undeliverable_items)
    }

    pub fn pop_first(&self) -> Option<T> {
        self.state.lock().items.pop_first().map(|(_, item)| item)
    }

    /// Drops the items for which `should_remove` is true.
    pub fn remove_where(&self, should_remove: impl Fn(&T) -> bool) {
        let mut removed_items = Vec::new();
        let mut state = self.state.lock();
        removed_items.extend(
            state
                .items
                .extract_if(.., |_, item| should_remove(item))
                .map(|(_, item)| item),
        );
        removed_items.extend(
            state
                .undeliverable_items
                .extract_if(.., |item| should_remove(item)),
        );
        // `state` is declared last, so the lock is released before `removed_items` is dropped.
    }
}
