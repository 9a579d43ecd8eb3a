//! Counts failed deliveries for brokers that do not.
//!
//! Affected: RabbitMQ classic queues before 4.3, which always report a count of 0, and ActiveMQ Classic (up to at
//! least 6.4.1), which resets the count when a link is detached. Both would redeliver a poison message forever.
//! On every broker the cache also keeps the count of a push listener's retries, which the broker does not see.
//!
//! A message is identified by its content, because it may have no id. The cache holds one record for each returned
//! message, so identical messages are counted separately. Another replica may settle a message, so old records
//! are evicted.

use std::collections::BTreeMap;
use std::hash::{BuildHasher, RandomState};

use parking_lot::Mutex;
use queueside_amqp::{Priority, Reservation};

/// The cache holds at most twice this many records.
const GENERATION_CAPACITY: usize = 20_000;
/// The capacity of a generation while the memory budget has no room.
const MIN_GENERATION_CAPACITY: usize = 256;
/// A record in a half-full node of a B-tree.
const RECORD_BYTES: usize = 80;
/// Long enough to include a typical message id, which is the first field of a bare message.
const HEAD_SAMPLE_BYTES: usize = 96;
const TAIL_SAMPLE_BYTES: usize = 32;

/// Identifies a message after its payload has been freed. Creating one copies a fixed number of bytes and hashes
/// nothing, so a message that is acked on its first delivery costs almost nothing.
#[derive(Clone, Copy)]
pub struct Fingerprint {
    sample: Sample,
    /// The hash of the whole bare message. It distinguishes messages with equal samples.
    content_hash: Option<u64>,
}

#[derive(Clone, Copy, Hash)]
struct Sample {
    length: usize,
    head: [u8; HEAD_SAMPLE_BYTES],
    tail: [u8; TAIL_SAMPLE_BYTES],
}

impl Fingerprint {
    pub fn new(bare_message: &[u8]) -> Self {
        let tail_start = bare_message.len().saturating_sub(TAIL_SAMPLE_BYTES);
        let sample = Sample {
            length: bare_message.len(),
            head: copy_prefix(bare_message),
            tail: copy_prefix(&bare_message[tail_start..]),
        };
        Self {
            sample,
            content_hash: None,
        }
    }
}

fn copy_prefix<const N: usize>(bytes: &[u8]) -> [u8; N] {
    let mut prefix = [0; N];
    let length = bytes.len().min(N);
    prefix[..length].copy_from_slice(&bytes[..length]);
    prefix
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct RecordKey {
    sample_hash: u64,
    content_hash: Option<u64>,
    sequence_number: u64,
}

/// The failure counts of the messages that were returned to one queue.
#[derive(Default)]
pub struct RedeliveryCountCache {
    hasher: RandomState,
    records: Mutex<Records>,
}

#[derive(Default)]
struct Records {
    next_sequence_number: u64,
    older: BTreeMap<RecordKey, u32>,
    newer: BTreeMap<RecordKey, u32>,
    reservation: Option<Reservation>,
}

impl RedeliveryCountCache {
    /// Creates a cache whose records count against `reservation`.
    pub fn new(reservation: Reservation) -> Self {
        let cache = Self::default();
        cache.records.lock().reservation = Some(reservation);
        cache
    }

    /// Records that a message is returned after `failure_count` failures. Pass `bare_message` if it is available.
    pub fn insert(&self, fingerprint: &Fingerprint, bare_message: Option<&[u8]>, failure_count: u32) {
        let content_hash = fingerprint
            .content_hash
            .or_else(|| bare_message.map(|bytes| self.hasher.hash_one(bytes)));
        let records = &mut *self.records.lock();
        if records.is_generation_full() {
            records.older = std::mem::take(&mut records.newer);
        }
        records.next_sequence_number += 1;
        let key = RecordKey {
            sample_hash: self.hasher.hash_one(fingerprint.sample),
            content_hash,
            sequence_number: records.next_sequence_number,
        };
        records.newer.insert(key, failure_count);
        records.update_reservation();
    }

    /// Removes the oldest record of the message, and returns its failure count. `bare_message` is hashed only if a
    /// record has the same sample, and the hash is then stored in `fingerprint`.
    pub fn remove(&self, fingerprint: &mut Fingerprint, bare_message: &[u8]) -> Option<u32> {
        let records = &mut *self.records.lock();
        if records.older.is_empty() && records.newer.is_empty() {
            return None;
        }
        let sample_hash = self.hasher.hash_one(fingerprint.sample);
        records.find_key(sample_hash, None, Some(u64::MAX))?;
        let content_hash = Some(self.hasher.hash_one(bare_message));
        fingerprint.content_hash = content_hash;
        let key = records
            .find_key(sample_hash, content_hash, content_hash)
            .or_else(|| records.find_key(sample_hash, None, None))?;
        let failure_count = records.older.remove(&key).or_else(|| records.newer.remove(&key));
        records.update_reservation();
        failure_count
    }
}

impl Records {
    fn is_generation_full(&mut self) -> bool {
        let is_exhausted =
            |reservation: &mut Reservation| !reservation.try_grow(RECORD_BYTES, Priority::Bulk);
        let record_count = self.newer.len();
        record_count >= GENERATION_CAPACITY
            || (record_count >= MIN_GENERATION_CAPACITY
                && self.reservation.as_mut().is_some_and(is_exhausted))
    }

    fn update_reservation(&mut self) {
        if let Some(reservation) = &mut self.reservation {
            reservation.resize((self.older.len() + self.newer.len()) * RECORD_BYTES);
        }
    }

    /// Returns the first key with `sample_hash` and a content hash from `min_hash` to `max_hash`.
    fn find_key(&self, sample_hash: u64, min_hash: Option<u64>, max_hash: Option<u64>) -> Option<RecordKey> {
        let first = RecordKey {
            sample_hash,
            content_hash: min_hash,
            sequence_number: 0,
        };
        let last = RecordKey {
            sample_hash,
            content_hash: max_hash,
            sequence_number: u64::MAX,
        };
        let mut matches = self
            .older
            .range(first..=last)
            .chain(self.newer.range(first..=last));
        matches.next().map(|(&key, _)| key)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn remove(cache: &RedeliveryCountCache, message: &[u8]) -> Option<u32> {
        cache.remove(&mut Fingerprint::new(message), message)
    }

    #[test]
    fn identical_messages_have_separate_records_in_order_of_return() {
        let cache = RedeliveryCountCache::default();
        for failure_count in [2, 1] {
            cache.insert(&Fingerprint::new(b"tick"), None, failure_count);
        }
        assert_eq!(remove(&cache, b"tock"), None);
        assert_eq!(
            [(); 3].map(|()| remove(&cache, b"tick")),
            [Some(2), Some(1), None]
        );
    }

    #[test]
    fn messages_with_equal_samples_are_distinguished_after_first_redelivery() {
        let cache = RedeliveryCountCache::default();
        let [first, second] = [1, 2].map(|middle| [&[0; 200][..], &[middle], &[0; 200]].concat());
        let mut fingerprint = Fingerprint::new(&first);
        cache.insert(&fingerprint, None, 1);
        assert_eq!(cache.remove(&mut fingerprint, &first), Some(1));

        cache.insert(&fingerprint, None, 2);
        assert_eq!(remove(&cache, &second), None);
        assert_eq!(remove(&cache, &first), Some(2));
    }

    #[test]
    fn oldest_records_are_evicted_at_capacity() {
        let cache = RedeliveryCountCache::default();
        for index in 0..=2 * GENERATION_CAPACITY {
            cache.insert(&Fingerprint::new(&index.to_be_bytes()), None, 1);
        }
        assert_eq!(remove(&cache, &(GENERATION_CAPACITY - 1).to_be_bytes()), None);
        assert_eq!(remove(&cache, &GENERATION_CAPACITY.to_be_bytes()), Some(1));
    }
}
