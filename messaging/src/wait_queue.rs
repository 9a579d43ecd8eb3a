//! A cancel-safe FIFO of waiters in front of an [`AllocationPolicy`].
//!
//! - Waiters with the same queue key are served in order of arrival. One that cannot be served blocks only its key.
//! - A waiter may be dropped at any time. A grant that it has not received is returned to the policy.
//! - Waiters are served after every change to the policy, so none waits while it could be served.

#[cfg(test)]
pub mod test_driver;

use std::collections::BTreeMap;
use std::future::poll_fn;
use std::ops::Bound;
use std::task::{Poll, Waker};

use parking_lot::Mutex;
use tokio::time::Instant;

/// Decides which resource a request gets. It must not block.
pub trait AllocationPolicy {
    type Request;
    type Grant;

    /// Returns `None` if `request` must wait.
    fn grant(&mut self, request: &Self::Request, now: Instant) -> Option<Self::Grant>;

    /// Undoes a grant whose waiter was dropped before it received it.
    fn cancel_grant(&mut self, grant: Self::Grant, now: Instant);

    /// Returns the key of the FIFO in which `request` waits.
    fn queue_key(request: &Self::Request) -> u64;

    /// Returns how much a waiting `request` adds to the demand.
    fn weight(_request: &Self::Request) -> usize {
        1
    }

    /// Called after every change, with the total weight of the requests that still wait.
    fn set_demand(&mut self, _demand: usize, _now: Instant) {}
}

/// Orders waiters by queue key, and then by arrival.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct WaiterId {
    queue_key: u64,
    sequence: u64,
}

struct Waiter<R> {
    request: R,
    waker: Waker,
}

/// The synchronous state of a [`SharedWaitQueue`].
struct WaitQueue<P: AllocationPolicy> {
    policy: P,
    last_sequence: u64,
    demand: usize,
    waiters: BTreeMap<WaiterId, Waiter<P::Request>>,
    /// The grants of waiters that have been woken and not yet polled.
    grants: BTreeMap<WaiterId, P::Grant>,
}

impl<P: AllocationPolicy> WaitQueue<P> {
    fn new(policy: P) -> Self {
        Self {
            policy,
            last_sequence: 0,
            demand: 0,
            waiters: BTreeMap::new(),
            grants: BTreeMap::new(),
        }
    }

    /// Grants `request` only if no earlier request waits with the same key.
    fn grant_if_first(&mut self, request: &P::Request, now: Instant) -> Option<P::Grant> {
        let queue_key = P::queue_key(request);
        let first_waiter = self.find_first_waiter(Bound::Included(WaiterId {
            queue_key,
            sequence: 0,
        }));
        if first_waiter.is_some_and(|id| id.queue_key == queue_key) {
            return None;
        }
        self.policy.grant(request, now)
    }

    /// Returns a grant, or else the id under which `request` now waits.
    fn acquire(&mut self, request: P::Request, waker: &Waker, now: Instant) -> Result<P::Grant, WaiterId> {
        let result = match self.grant_if_first(&request, now) {
            Some(grant) => Ok(grant),
            None => Err(self.add_waiter(request, waker.clone())),
        };
        self.policy.set_demand(self.demand, now);
        result
    }

    fn add_waiter(&mut self, request: P::Request, waker: Waker) -> WaiterId {
        self.last_sequence += 1;
        self.demand += P::weight(&request);
        let id = WaiterId {
            queue_key: P::queue_key(&request),
            sequence: self.last_sequence,
        };
        self.waiters.insert(id, Waiter { request, waker });
        id
    }

    fn remove_waiter(&mut self, id: WaiterId) -> Option<Waker> {
        let waiter = self.waiters.remove(&id)?;
        self.demand -= P::weight(&waiter.request);
        Some(waiter.waker)
    }

    fn poll_grant(&mut self, id: WaiterId, waker: &Waker) -> Option<P::Grant> {
        if let Some(waiter) = self.waiters.get_mut(&id) {
            waiter.waker.clone_from(waker);
        }
        self.grants.remove(&id)
    }

    fn cancel_waiter(&mut self, id: WaiterId, now: Instant) {
        self.remove_waiter(id);
        if let Some(grant) = self.grants.remove(&id) {
            self.policy.cancel_grant(grant, now);
        }
        self.serve_waiters(now);
    }

    /// Must be called after every change to the policy.
    fn serve_waiters(&mut self, now: Instant) {
        while self.serve_oldest_waiter(now) {}
        self.policy.set_demand(self.demand, now);
    }

    /// Serves the oldest waiter that is first for its key and can be granted. Returns false if there is none.
    fn serve_oldest_waiter(&mut self, now: Instant) -> bool {
        let find_next_head = |head: &WaiterId| {
            self.find_first_waiter(Bound::Excluded(WaiterId {
                queue_key: head.queue_key,
                sequence: u64::MAX,
            }))
        };
        let mut heads: Vec<WaiterId> =
            std::iter::successors(self.find_first_waiter(Bound::Unbounded), find_next_head).collect();
        heads.sort_unstable_by_key(|head| head.sequence);
        for id in heads {
            if let Some(grant) = self.policy.grant(&self.waiters[&id].request, now) {
                self.grants.insert(id, grant);
                if let Some(waker) = self.remove_waiter(id) {
                    waker.wake();
                }
                return true;
            }
        }
        false
    }

    fn find_first_waiter(&self, lower_bound: Bound<WaiterId>) -> Option<WaiterId> {
        let (id, _) = self.waiters.range((lower_bound, Bound::Unbounded)).next()?;
        Some(*id)
    }

    fn count_waiters(&self) -> usize {
        self.waiters.len()
    }
}

/// A policy with its waiters, shared between tasks.
pub struct SharedWaitQueue<P: AllocationPolicy>(Mutex<WaitQueue<P>>);

impl<P: AllocationPolicy> SharedWaitQueue<P> {
    pub fn new(policy: P) -> Self {
        Self(Mutex::new(WaitQueue::new(policy)))
    }

    /// Waits until the policy grants `request`. Cancel-safe.
    pub async fn acquire(&self, request: P::Request) -> P::Grant {
        let waker = poll_fn(|cx| Poll::Ready(cx.waker().clone())).await;
        let result = self.0.lock().acquire(request, &waker, Instant::now());
        let id = match result {
            Ok(grant) => return grant,
            Err(id) => id,
        };
        let mut guard = WaiterGuard {
            queue: self,
            id: Some(id),
        };
        let grant = poll_fn(|cx| {
            self.0
                .lock()
                .poll_grant(id, cx.waker())
                .map_or(Poll::Pending, Poll::Ready)
        })
        .await;
        guard.id = None;
        grant
    }

    /// Returns a grant only if that needs no wait.
    pub fn try_acquire(&self, request: &P::Request, now: Instant) -> Option<P::Grant> {
        let queue = &mut *self.0.lock();
        let grant = queue.grant_if_first(request, now)?;
        queue.policy.set_demand(queue.demand, now);
        Some(grant)
    }

    /// Changes the policy, and then serves the waiters that the change unblocks.
    pub fn update<T>(&self, update: impl FnOnce(&mut P, Instant) -> T) -> T {
        let mut queue = self.0.lock();
        let now = Instant::now();
        let result = update(&mut queue.policy, now);
        queue.serve_waiters(now);
        result
    }

    pub fn read<T>(&self, read: impl FnOnce(&P) -> T) -> T {
        read(&self.0.lock().policy)
    }

    pub fn count_waiters(&self) -> usize {
        self.0.lock().count_waiters()
    }
}

/// Cancels a waiter that is dropped before it has received its grant.
struct WaiterGuard<'a, P: AllocationPolicy> {
    queue: &'a SharedWaitQueue<P>,
    id: Option<WaiterId>,
}

impl<P: AllocationPolicy> Drop for WaiterGuard<'_, P> {
    fn drop(&mut self) {
        if let Some(id) = self.id {
            self.queue.0.lock().cancel_waiter(id, Instant::now());
        }
    }
}
