use std::collections::BTreeSet;
use std::rc::Rc;

use proptest::prelude::*;
use tokio::time::Instant;

use super::state::{CheckoutResult, SessionKind, SessionPoolState, SessionRequest};
use crate::wait_queue::AllocationPolicy;
use crate::wait_queue::test_driver::{
    IDLE_TIMEOUT, PoolSizes, PoolUnderTest, ReleaseMode, generate_steps, run_steps,
};

type TestPool = SessionPoolState<Rc<()>>;

impl PoolUnderTest for TestPool {
    /// The ids of the sessions that were last released as full.
    type Model = BTreeSet<u64>;

    fn create_request(class: u64, attached_session_id: Option<u64>) -> SessionRequest {
        let kind = if class == 0 {
            SessionKind::TwoWay
        } else {
            SessionKind::OneWay
        };
        SessionRequest {
            kind,
            attached_session_id,
        }
    }

    fn get_item(grant: &Self::Grant) -> &Rc<()> {
        &grant.item
    }

    fn assert_valid_grant(
        &self,
        request: &SessionRequest,
        grant: &Self::Grant,
        held: &[Self::Grant],
        full_ids: &mut Self::Model,
    ) {
        assert!(
            held.iter().all(|holder| holder.id != grant.id),
            "session {} has two holders",
            grant.id
        );
        let slot = self.slots().iter().find(|slot| slot.id == grant.id).unwrap();
        assert!(slot.is_reply_capable || request.kind == SessionKind::OneWay);
        assert!(
            !full_ids.contains(&grant.id) || request.attached_session_id == Some(grant.id),
            "the full session {} was granted for a new link",
            grant.id
        );
    }

    fn release_grant(
        &mut self,
        grant: Self::Grant,
        mode: ReleaseMode,
        now: Instant,
        full_ids: &mut Self::Model,
    ) {
        full_ids.remove(&grant.id);
        match mode {
            ReleaseMode::Healthy => self.release(grant.id, false, now),
            ReleaseMode::Failed => self.discard(grant.id),
            ReleaseMode::Full => {
                full_ids.insert(grant.id);
                self.release(grant.id, true, now);
            }
        }
    }

    fn free_capacity(&mut self, now: Instant, full_ids: &mut Self::Model) {
        full_ids.clear();
        self.retain_idle(now, IDLE_TIMEOUT, |slot, _| {
            slot.is_full = false;
            true
        });
    }

    fn set_sizes(&mut self, size: usize, max: usize) {
        self.resize(size, max);
    }

    fn lose_connection(&mut self, now: Instant) {
        self.retain_idle(now, IDLE_TIMEOUT, |_, _| false);
    }

    fn evict_surplus(&mut self, now: Instant) {
        self.retain_idle(now, IDLE_TIMEOUT, |_, is_surplus| !is_surplus);
    }

    fn get_sizes(&self) -> PoolSizes {
        PoolSizes {
            count: self.slots().len(),
            size: self.size(),
            max: self.max(),
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 1000, ..crate::create_seeded_config() })]

    #[test]
    fn session_pool_invariants_hold_for_any_step_sequence(steps in generate_steps()) {
        run_steps(TestPool::new(1, 3), steps);
    }
}

#[test]
fn idle_session_of_other_kind_is_used_before_new_session_is_created() {
    let mut pool = TestPool::new(1, 4);
    let now = Instant::now();
    let warm_grant = pool.create_warm_slot().unwrap();
    pool.release(warm_grant.id, false, now);
    let cases = [
        (SessionKind::OneWay, true, CheckoutResult::Hit),
        (SessionKind::TwoWay, true, CheckoutResult::Upgraded),
        (SessionKind::TwoWay, true, CheckoutResult::Hit),
        (SessionKind::OneWay, false, CheckoutResult::Borrowed),
        (SessionKind::OneWay, false, CheckoutResult::Created),
    ];
    for (kind, should_release, expected_result) in cases {
        let request = SessionRequest {
            kind,
            attached_session_id: None,
        };
        let grant = pool.grant(&request, now).unwrap();
        assert_eq!(grant.result, expected_result);
        if should_release {
            pool.release(grant.id, false, now);
        }
    }
}

#[test]
fn full_session_is_granted_only_to_request_whose_link_it_has() {
    let mut pool = TestPool::new(1, 1);
    let now = Instant::now();
    let id = pool.create_warm_slot().unwrap().id;
    pool.release(id, true, now);

    assert!(pool.grant(&TestPool::create_request(1, None), now).is_none());
    assert_eq!(
        pool.grant(&TestPool::create_request(1, Some(id)), now)
            .unwrap()
            .id,
        id
    );
}
