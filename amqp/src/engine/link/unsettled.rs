//! Tracks the deliveries that a receiver has not settled, and which of them the broker has revoked.
//!
//! A broker revokes a delivery by giving it a terminal outcome of its own (AMQP 1.0, section 2.6.12), as
//! RabbitMQ 4.3 does after its consumer timeout. Brokers also echo outcomes for deliveries that the receiver
//! has settled, so only the ids of unsettled deliveries can be revoked.
//!
//! Invariant: an id is in at most one of `ids` and `revoked_ids`, and in neither once it is settled.

use std::collections::{BTreeSet, VecDeque};

/// The delivery ids of one receiver that the application has not settled.
#[derive(Default)]
pub struct UnsettledIds {
    /// In arrival order, which is also serial number order.
    ids: VecDeque<u32>,
    revoked_ids: BTreeSet<u32>,
    /// The subset of `revoked_ids` that `take_unreported` has not returned.
    unreported_ids: BTreeSet<u32>,
}

/// The delivery was revoked before the application settled it.
#[derive(Debug, PartialEq, Eq)]
pub struct Revoked;

impl UnsettledIds {
    /// Records a delivery that has arrived.
    pub fn insert(&mut self, id: u32) {
        self.ids.push_back(id);
    }

    /// Forgets a delivery that the application settles. Takes constant time for the oldest delivery.
    pub fn remove(&mut self, id: u32) -> Result<(), Revoked> {
        if let Some(&oldest_id) = self.ids.front() {
            if oldest_id == id {
                self.ids.pop_front();
                return Ok(());
            }
            let get_offset = |id: &u32| id.wrapping_sub(oldest_id);
            if let Ok(index) = self.ids.binary_search_by_key(&get_offset(&id), get_offset) {
                self.ids.remove(index);
                return Ok(());
            }
        }
        if self.revoked_ids.remove(&id) {
            self.unreported_ids.remove(&id);
            return Err(Revoked);
        }
        Ok(())
    }

    /// Revokes the unsettled deliveries with ids from `first_id` to `first_id + span`, and returns their ids.
    pub fn revoke_range(&mut self, first_id: u32, span: u32) -> Vec<u32> {
        let mut revoked_ids = Vec::new();
        self.ids.retain(|&id| {
            let is_in_range = id.wrapping_sub(first_id) <= span;
            if is_in_range {
                revoked_ids.push(id);
            }
            !is_in_range
        });
        self.revoked_ids.extend(&revoked_ids);
        self.unreported_ids.extend(&revoked_ids);
        revoked_ids
    }

    /// Returns true if the broker revoked the delivery and the application has not settled it.
    pub fn is_revoked(&self, id: u32) -> bool {
        self.revoked_ids.contains(&id)
    }

    /// Returns the ids that were revoked since the previous call and are still unsettled.
    pub fn take_unreported(&mut self) -> Vec<u32> {
        std::mem::take(&mut self.unreported_ids).into_iter().collect()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::create_proptest_config())]

        #[test]
        fn only_unsettled_ids_in_range_are_revoked_for_any_settlement_order(
            base_id in prop_oneof![Just(0), Just(u32::MAX - 20)],
            settled_offsets in prop::collection::vec(0..40_u32, 0..40),
            first_offset in 0..40_u32,
            span in 0..50_u32,
        ) {
            let to_id = |offset: u32| base_id.wrapping_add(offset);
            let mut unsettled = UnsettledIds::default();
            for offset in 0..40 {
                unsettled.insert(to_id(offset));
            }
            for &offset in &settled_offsets {
                prop_assert_eq!(unsettled.remove(to_id(offset)), Ok(()));
            }

            let expected_ids: Vec<u32> = (first_offset..=(first_offset + span).min(39))
                .filter(|offset| !settled_offsets.contains(offset))
                .map(to_id)
                .collect();
            prop_assert_eq!(&unsettled.revoke_range(to_id(first_offset), span), &expected_ids);

            for id in (0..40).map(to_id) {
                prop_assert_eq!(unsettled.is_revoked(id), expected_ids.contains(&id));
                prop_assert_eq!(unsettled.remove(id).is_err(), expected_ids.contains(&id));
            }
            prop_assert!(unsettled.ids.is_empty() && unsettled.revoked_ids.is_empty());
            prop_assert!(unsettled.take_unreported().is_empty());
        }
    }
}
