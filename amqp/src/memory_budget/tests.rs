//! The shares and priorities of the budget.

use proptest::prelude::*;

use super::*;

const MIB: usize = 1 << 20;
const LIMITS: MemoryLimits = MemoryLimits {
    total_bytes: 180 * MIB,
    max_message_bytes: 16 * MIB,
};

/// Reserves 64 KiB at a time until no more is available.
fn fill_account(account: &Arc<Account>, priority: Priority) -> Reservation {
    let mut reservation = account.create_reservation();
    while reservation.try_grow(64 * 1024, priority) {}
    reservation
}

#[test]
fn each_full_account_takes_about_half_of_what_the_previous_left() {
    let budget = MemoryBudget::new(LIMITS);
    let reservations = [(); 3].map(|()| fill_account(&budget.create_account(Share::None), Priority::Normal));
    assert_eq!(
        reservations.each_ref().map(|held| held.byte_count() / MIB),
        [50, 25, 12]
    );
}

#[test]
fn upload_of_twice_the_largest_message_fits_when_received_messages_fill_the_pool() {
    let budget = MemoryBudget::new(LIMITS);
    let _received = fill_account(&budget.create_account(Share::Destination), Priority::Completion);
    let account = budget.create_account(Share::None);

    assert!(account.try_reserve(1, Priority::Small).is_none());
    let upload = account.try_reserve(2 * LIMITS.max_message_bytes, Priority::Exclusive);
    assert!(upload.is_some());
    assert!(account.try_reserve(1, Priority::Exclusive).is_none());
    drop(upload);
    assert!(account.try_reserve(1, Priority::Exclusive).is_some());
}

#[test]
fn every_destination_gets_its_share_when_other_accounts_hold_everything_else() {
    for share_count in [1, 50, MemoryBudget::new(LIMITS).get_max_share_count()] {
        let budget = MemoryBudget::new(LIMITS);
        budget.set_share_count(share_count);
        let mut reservations = vec![fill_account(
            &budget.create_account(Share::Connections),
            Priority::Exclusive,
        )];
        for _ in 0..2000 {
            reservations.extend(
                budget
                    .create_account(Share::Spare)
                    .try_reserve(1024, Priority::Normal),
            );
        }
        for _ in 0..share_count {
            let account = budget.create_account(Share::Destination);
            reservations.push(
                account
                    .try_reserve(budget.get_share_bytes(), Priority::Normal)
                    .unwrap(),
            );
        }
        assert!(reservations.iter().map(Reservation::byte_count).sum::<usize>() <= LIMITS.total_bytes);
    }
}

proptest! {
    #![proptest_config(crate::create_proptest_config())]

    #[test]
    fn reservations_never_exceed_the_total_and_are_all_released(
        steps in prop::collection::vec((0..8_usize, 0..6_usize, 0..25_u32, any::<bool>()), 1..300),
    ) {
        use Priority::*;
        let budget = MemoryBudget::new(LIMITS);
        budget.set_share_count(5);
        let shares = [[Share::Destination; 5].as_slice(), &[Share::Spare, Share::Connections, Share::None]].concat();
        let accounts: Vec<_> = shares.into_iter().map(|share| budget.create_account(share)).collect();
        let mut reservations = VecDeque::new();
        for (account_index, priority_index, size_exponent, releases_oldest) in steps {
            let priority = [Bulk, Normal, Connection, Small, Completion, Exclusive][priority_index];
            reservations.extend(accounts[account_index].try_reserve(3 << size_exponent, priority));
            prop_assert!(reservations.iter().map(Reservation::byte_count).sum::<usize>() <= LIMITS.total_bytes);
            if releases_oldest && size_exponent % 2 == 0 {
                reservations.pop_front();
            }
        }
        reservations.clear();
        let state = budget.state.lock();
        prop_assert_eq!((state.used_pool_bytes, state.used_share_bytes), (0, 0));
    }
}
