use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use proptest::prelude::*;
use tokio::time::Instant;

use super::state::{EvictionReason, PoolLimits, ReplyQueuePoolState, ReplyQueueRequest};
use crate::wait_queue::AllocationPolicy;
use crate::wait_queue::test_driver::{
    IDLE_TIMEOUT, PoolSizes, PoolUnderTest, REQUEST_CLASS_COUNT, ReleaseMode, generate_steps, run_steps,
};

type TestPool = ReplyQueuePoolState<Rc<()>>;

fn assert_slot_exists(pool: &TestPool, item: &Rc<()>) {
    assert!(
        pool.slots().any(|slot| Rc::ptr_eq(&slot.item, item)),
        "a queue was removed while it had a request"
    );
}

impl PoolUnderTest for TestPool {
    /// For each queue id, its destination key and the caller-chosen ids that it has served.
    type Model = BTreeMap<u64, (u64, BTreeSet<u64>)>;

    fn create_request(destination_key: u64, id: Option<u64>) -> ReplyQueueRequest {
        ReplyQueueRequest {
            destination_key,
            caller_id_hashes: id.into_iter().collect(),
        }
    }

    fn get_item(grant: &Self::Grant) -> &Rc<()> {
        &grant.item
    }

    fn assert_valid_grant(
        &self,
        request: &ReplyQueueRequest,
        grant: &Self::Grant,
        held: &[Self::Grant],
        model: &mut Self::Model,
    ) {
        let holder_count = held.iter().filter(|holder| holder.id == grant.id).count();
        assert!(
            holder_count < self.limits.requests_per_queue,
            "queue {} has too many requests",
            grant.id
        );
        let (destination_key, used_ids) = model
            .entry(grant.id)
            .or_insert((request.destination_key, BTreeSet::new()));
        assert_eq!(
            *destination_key, request.destination_key,
            "queue {} serves two destinations",
            grant.id
        );
        for id in &request.caller_id_hashes {
            assert!(
                used_ids.insert(*id),
                "queue {} serves the id {id} twice",
                grant.id
            );
        }
        assert_slot_exists(self, &grant.item);
    }

    fn release_grant(&mut self, grant: Self::Grant, mode: ReleaseMode, now: Instant, _: &mut Self::Model) {
        assert_slot_exists(self, &grant.item);
        let eviction_reason = match mode {
            ReleaseMode::Healthy | ReleaseMode::Full => None,
            ReleaseMode::Failed => Some(EvictionReason::Timeout),
        };
        self.release(grant.id, eviction_reason, now);
    }

    fn set_sizes(&mut self, size: usize, max: usize) {
        self.limits.size = size;
        self.limits.max = max;
    }

    fn lose_connection(&mut self, _: Instant) {
        self.evict_where(EvictionReason::Closed, |_| true);
    }

    fn evict_surplus(&mut self, now: Instant) {
        self.evict_idle(now, IDLE_TIMEOUT);
    }

    fn get_sizes(&self) -> PoolSizes {
        PoolSizes {
            count: self.slots().count(),
            size: self.limits.size,
            max: self.limits.max,
        }
    }
}

fn create_pool(max: usize, requests_per_queue: usize) -> TestPool {
    TestPool::new(PoolLimits {
        size: 1,
        max,
        requests_per_queue,
        destination_count: REQUEST_CLASS_COUNT as usize,
    })
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 1000, ..crate::create_seeded_config() })]

    #[test]
    fn reply_queue_pool_invariants_hold_for_any_step_sequence(requests_per_queue in 1..4usize, steps in generate_steps()) {
        run_steps(create_pool(4, requests_per_queue), steps);
    }
}

#[test]
fn shared_queue_with_timed_out_request_is_not_granted_and_is_removed_with_last_request() {
    let mut pool = create_pool(4, 3);
    let now = Instant::now();
    let request = TestPool::create_request(0, None);
    let first = pool.grant(&request, now).unwrap();
    let second = pool.grant(&request, now).unwrap();
    assert_eq!(first.id, second.id);

    pool.release(first.id, Some(EvictionReason::Timeout), now);
    assert_ne!(pool.grant(&request, now).unwrap().id, first.id);
    assert_eq!(pool.take_evictions(), []);

    pool.release(second.id, None, now);
    assert_eq!(pool.take_evictions(), [EvictionReason::Timeout]);
}

#[test]
fn destination_without_replies_leaves_reserved_queues_for_others() {
    let mut pool = create_pool(24, 1);
    let now = Instant::now();
    let grant_counts = [0, 1, 2].map(|destination_key| {
        let request = TestPool::create_request(destination_key, None);
        std::iter::from_fn(|| pool.grant(&request, now)).count()
    });
    assert_eq!(grant_counts, [16, 4, 4]);
}
