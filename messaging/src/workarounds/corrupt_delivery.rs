//! Detects deliveries that do not carry exactly one message.
//!
//! Affected: Artemis 2.40 to at least 2.58, unless the acceptor has `remotingThreads=1`. Just after another
//! consumer's connection has ended, two broker threads can write to one link. A delivery then carries two messages,
//! none, or the message of a neighboring delivery, and a message may be in no delivery at all. The capability
//! `has_intact_deliveries` disables the detection.

use std::collections::{HashSet, VecDeque};
use std::hash::{BuildHasher, RandomState};

use parking_lot::Mutex;
use queueside_amqp::IncomingDelivery;
use queueside_amqp::sections::{contains_multiple_messages, split_messages};

/// How many deliveries on each side of a corrupt one are suspect. Messages were lost up to five deliveries away.
const NEIGHBOR_COUNT: u32 = 32;
const MAX_SUSPECT_RANGES: usize = 64;
const MAX_SEEN_PAYLOADS: usize = 20_000;

/// The delivery ids around each corrupt delivery on one link. Acking one could remove a message that never arrived.
#[derive(Default)]
pub struct SuspectIdRanges(Mutex<VecDeque<IdRange>>);

/// The ids from `first_id` to `first_id + last_offset`, with wrapping.
struct IdRange {
    first_id: u32,
    last_offset: u32,
}

impl SuspectIdRanges {
    /// Marks the delivery ids within [`NEIGHBOR_COUNT`] of `corrupt_id` as suspect. The range ends at `newest_id`,
    /// so redeliveries are not marked.
    fn insert(&self, corrupt_id: u32, newest_id: u32) {
        let following_count = newest_id.wrapping_sub(corrupt_id).min(NEIGHBOR_COUNT);
        let mut ranges = self.0.lock();
        ranges.truncate(MAX_SUSPECT_RANGES - 1);
        ranges.push_front(IdRange {
            first_id: corrupt_id.wrapping_sub(NEIGHBOR_COUNT),
            last_offset: NEIGHBOR_COUNT + following_count,
        });
    }

    pub fn is_empty(&self) -> bool {
        self.0.lock().is_empty()
    }

    pub fn contains(&self, id: u32) -> bool {
        self.0
            .lock()
            .iter()
            .any(|range| id.wrapping_sub(range.first_id) <= range.last_offset)
    }
}

/// The result of [`CorruptDeliveryDetector::split_corrupt_deliveries`].
#[derive(Default)]
pub struct CorruptDeliveries {
    /// The deliveries to return to the broker. It is not known which message their ack would remove.
    pub ids: Vec<u32>,
    /// Whether any of them carried messages.
    pub has_copies: bool,
}

/// Detects the corrupt deliveries of one source.
#[derive(Default)]
pub struct CorruptDeliveryDetector {
    hasher: RandomState,
    /// The hashes of the payloads that had several messages.
    seen_payloads: Mutex<HashSet<u64>>,
}

impl CorruptDeliveryDetector {
    /// Replaces each corrupt delivery in `deliveries` with copies of the messages that it carried. The copies have
    /// no delivery id. They are needed because the ack of an earlier delivery may have removed their originals.
    ///
    /// `get_bare_message` strips the sections that change between deliveries of one payload.
    pub fn split_corrupt_deliveries(
        &self,
        deliveries: &mut VecDeque<IncomingDelivery>,
        suspect_ids: &SuspectIdRanges,
        get_bare_message: impl Fn(&[u8]) -> &[u8],
    ) -> CorruptDeliveries {
        let mut corrupt = CorruptDeliveries::default();
        if !deliveries.iter().any(is_malformed) {
            return corrupt;
        }
        let newest_id = deliveries.iter().rev().find_map(|delivery| delivery.id);
        for delivery in std::mem::take(deliveries) {
            let is_corrupt = is_malformed(&delivery)
                && (delivery.payload.is_empty() || !self.is_repeated(get_bare_message(&delivery.payload)));
            let Some(id) = delivery.id.filter(|_| is_corrupt) else {
                deliveries.push_back(delivery);
                continue;
            };
            suspect_ids.insert(id, newest_id.unwrap_or(id));
            corrupt.ids.push(id);
            corrupt.has_copies |= !delivery.payload.is_empty();
            for payload in split_messages(delivery.payload) {
                deliveries.push_back(IncomingDelivery {
                    id: None,
                    payload,
                    is_oversize: false,
                });
            }
        }
        corrupt
    }

    /// The race does not produce the same payload twice, so a repeated one was sent that way. A payload that was
    /// sent empty needs no record, because it is redelivered with a header.
    fn is_repeated(&self, bare_message: &[u8]) -> bool {
        let hash = self.hasher.hash_one(bare_message);
        let mut seen_payloads = self.seen_payloads.lock();
        if seen_payloads.len() >= MAX_SEEN_PAYLOADS && !seen_payloads.contains(&hash) {
            seen_payloads.clear();
        }
        !seen_payloads.insert(hash)
    }
}

fn is_malformed(delivery: &IncomingDelivery) -> bool {
    delivery.id.is_some()
        && !delivery.is_oversize
        && (delivery.payload.is_empty() || contains_multiple_messages(&delivery.payload))
}

#[cfg(test)]
mod tests {
    use queueside_amqp::sections::VALUE;

    use super::*;

    #[test]
    fn suspect_range_ends_at_newest_id_and_wraps() {
        let suspect_ids = SuspectIdRanges::default();
        suspect_ids.insert(2, 5);
        suspect_ids.insert(1000, 2000);
        for id in [u32::MAX - 29, 0, 5, 968, 1032] {
            assert!(suspect_ids.contains(id), "{id}");
        }
        for id in [u32::MAX - 30, 6, 967, 1033] {
            assert!(!suspect_ids.contains(id), "{id}");
        }
    }

    #[test]
    fn concatenated_delivery_is_split_once_and_kept_when_repeated() {
        let detector = CorruptDeliveryDetector::default();
        let split = |id| {
            let payload = vec![0, 0x53, VALUE, 0x41, 0, 0x53, VALUE, 0x42].into();
            let mut deliveries = VecDeque::from([IncomingDelivery {
                id: Some(id),
                payload,
                is_oversize: false,
            }]);
            let corrupt =
                detector.split_corrupt_deliveries(&mut deliveries, &SuspectIdRanges::default(), |payload| {
                    payload
                });
            (
                corrupt.ids,
                deliveries.iter().map(|delivery| delivery.id).collect::<Vec<_>>(),
            )
        };
        assert_eq!(split(7), (vec![7], vec![None, None]));
        assert_eq!(split(8), (vec![], vec![Some(8)]));
    }
}
