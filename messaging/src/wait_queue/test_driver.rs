//! Drives an [`AllocationPolicy`] through random sequences of acquire, release, cancel, resize and connection loss.
//!
//! It checks what holds for every pool: FIFO order for each queue key, no growth past `max`, no starved waiter
//! and no leaked item. Each pool adds its own invariants through [`PoolUnderTest`].

use std::collections::BTreeSet;
use std::rc::{Rc, Weak};
use std::task::Waker;
use std::time::Duration;

use proptest::prelude::*;
use proptest::sample::Index;
use tokio::time::Instant;

use super::{AllocationPolicy, WaitQueue, WaiterId};

pub const IDLE_TIMEOUT: Duration = Duration::from_secs(30);
/// The number of distinct values of [`Step::Acquire::class`].
pub const REQUEST_CLASS_COUNT: u64 = 3;

#[derive(Clone, Debug)]
pub enum Step {
    /// Each pool interprets `class` and `id` as the fields of its own request.
    Acquire {
        class: u64,
        id: Option<u64>,
    },
    /// Waiters that have a grant are polled, and become holders.
    Poll,
    Release(Index, ReleaseMode),
    /// A waiter is dropped, with or without a grant.
    Cancel(Index),
    Resize {
        size: usize,
        max: usize,
    },
    LoseConnection,
    AdvanceSeconds(u64),
}

#[derive(Clone, Copy, Debug)]
pub enum ReleaseMode {
    Healthy,
    /// The session has no free link handles. A reply queue treats this as healthy.
    Full,
    /// The session broke, or the reply did not arrive.
    Failed,
}

pub fn generate_steps() -> impl Strategy<Value = Vec<Step>> {
    let release_mode = prop_oneof![
        3 => Just(ReleaseMode::Healthy),
        1 => Just(ReleaseMode::Full),
        1 => Just(ReleaseMode::Failed),
    ];
    let step = prop_oneof![
        6 => (0..REQUEST_CLASS_COUNT, prop::option::of(0..4u64)).prop_map(|(class, id)| Step::Acquire { class, id }),
        3 => Just(Step::Poll),
        5 => (any::<Index>(), release_mode).prop_map(|(index, mode)| Step::Release(index, mode)),
        2 => any::<Index>().prop_map(Step::Cancel),
        1 => (0..4usize, 1..7usize).prop_map(|(size, max)| Step::Resize { size: size.min(max), max }),
        1 => Just(Step::LoseConnection),
        1 => (0..40u64).prop_map(Step::AdvanceSeconds),
    ];
    prop::collection::vec(step, 0..150)
}

pub struct PoolSizes {
    pub count: usize,
    pub size: usize,
    pub max: usize,
}

/// A pool whose items are `Rc`s, so that a leak shows in their reference counts.
pub trait PoolUnderTest: AllocationPolicy<Request: Clone> + Sized {
    /// What the test remembers about earlier grants, independently of the pool.
    type Model: Default;

    fn create_request(class: u64, id: Option<u64>) -> Self::Request;
    fn get_item(grant: &Self::Grant) -> &Rc<()>;
    fn assert_valid_grant(
        &self,
        request: &Self::Request,
        grant: &Self::Grant,
        held: &[Self::Grant],
        model: &mut Self::Model,
    );
    fn release_grant(&mut self, grant: Self::Grant, mode: ReleaseMode, now: Instant, model: &mut Self::Model);
    /// Frees capacity that only a detached link would free, so that every waiter can be served at the end.
    fn free_capacity(&mut self, _now: Instant, _model: &mut Self::Model) {}
    fn set_sizes(&mut self, size: usize, max: usize);
    fn lose_connection(&mut self, now: Instant);
    fn evict_surplus(&mut self, now: Instant);
    fn get_sizes(&self) -> PoolSizes;
}

struct Driver<P: PoolUnderTest> {
    queue: WaitQueue<P>,
    now: Instant,
    waiters: Vec<(WaiterId, P::Request)>,
    held: Vec<P::Grant>,
    items: Vec<Weak<()>>,
    model: P::Model,
}

impl<P: PoolUnderTest> Driver<P> {
    fn hold_grant(&mut self, request: &P::Request, grant: P::Grant) {
        self.queue
            .policy
            .assert_valid_grant(request, &grant, &self.held, &mut self.model);
        self.items.push(Rc::downgrade(P::get_item(&grant)));
        self.held.push(grant);
    }

    fn poll_waiters(&mut self) {
        let mut blocked_keys = BTreeSet::new();
        for (id, request) in std::mem::take(&mut self.waiters) {
            if let Some(grant) = self.queue.poll_grant(id, Waker::noop()) {
                assert!(
                    !blocked_keys.contains(&id.queue_key),
                    "{id:?} was served before an earlier waiter"
                );
                self.hold_grant(&request, grant);
            } else {
                blocked_keys.insert(id.queue_key);
                self.waiters.push((id, request));
            }
        }
    }

    fn apply_step(&mut self, step: Step) {
        let count_before = self.queue.policy.get_sizes().count;
        match step {
            Step::Acquire { class, id } => {
                let request = P::create_request(class, id);
                match self.queue.acquire(request.clone(), Waker::noop(), self.now) {
                    Ok(grant) => self.hold_grant(&request, grant),
                    Err(id) => self.waiters.push((id, request)),
                }
            }
            Step::Poll => self.poll_waiters(),
            Step::Release(index, mode) if !self.held.is_empty() => {
                let grant = self.held.remove(index.index(self.held.len()));
                self.queue
                    .policy
                    .release_grant(grant, mode, self.now, &mut self.model);
            }
            Step::Cancel(index) if !self.waiters.is_empty() => {
                let (id, _) = self.waiters.remove(index.index(self.waiters.len()));
                self.queue.cancel_waiter(id, self.now);
            }
            Step::Release(..) | Step::Cancel(_) => {}
            Step::Resize { size, max } => self.queue.policy.set_sizes(size, max),
            Step::LoseConnection => self.queue.policy.lose_connection(self.now),
            Step::AdvanceSeconds(seconds) => {
                self.now += Duration::from_secs(seconds);
                self.queue.policy.evict_surplus(self.now);
            }
        }
        self.queue.serve_waiters(self.now);
        let PoolSizes { count, max, .. } = self.queue.policy.get_sizes();
        assert!(
            count <= max.max(count_before),
            "the pool grew to {count} slots, and max is {max}"
        );
    }

    fn assert_pool_drains(mut self) {
        self.poll_waiters();
        self.queue.policy.free_capacity(self.now, &mut self.model);
        loop {
            self.queue.serve_waiters(self.now);
            self.poll_waiters();
            let Some(grant) = self.held.pop() else {
                break;
            };
            self.queue
                .policy
                .release_grant(grant, ReleaseMode::Healthy, self.now, &mut self.model);
        }
        assert_eq!(
            (self.waiters.len(), self.queue.count_waiters()),
            (0, 0),
            "a waiter was starved"
        );

        let policy = &mut self.queue.policy;
        policy.evict_surplus(self.now + IDLE_TIMEOUT);
        let PoolSizes { count, size, .. } = policy.get_sizes();
        assert!(count <= size, "{count} idle slots remain, and size is {size}");
        policy.set_sizes(0, 1);
        policy.evict_surplus(self.now + IDLE_TIMEOUT);
        assert!(
            self.items.iter().all(|item| item.strong_count() == 0),
            "an item has leaked"
        );
    }
}

/// Applies `steps` to `policy`, and then releases everything. Panics if an invariant is violated.
pub fn run_steps<P: PoolUnderTest>(policy: P, steps: Vec<Step>) {
    let mut driver = Driver {
        queue: WaitQueue::new(policy),
        now: Instant::now(),
        waiters: Vec::new(),
        held: Vec::new(),
        items: Vec::new(),
        model: Default::default(),
    };
    for step in steps {
        driver.apply_step(step);
    }
    driver.assert_pool_drains();
}
