//! Generates ids that are unique across processes: a random part for the process, and a counter within it.

use std::sync::LazyLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

pub use queueside_amqp::generate_random_id;
use uuid::Uuid;

/// Identifies this process, so that tokens and ids from before a restart are recognized as stale.
pub static INSTANCE_ID: LazyLock<String> = LazyLock::new(|| generate_random_id(6));

/// Returns a message id. It starts with `ID:`, so that JMS clients show it unchanged.
pub fn generate_message_id() -> String {
    static PREFIX: LazyLock<String> = LazyLock::new(|| format!("ID:{}-", generate_random_id(20)));
    static NEXT_NUMBER: AtomicU64 = AtomicU64::new(1);
    append_number(&PREFIX, NEXT_NUMBER.fetch_add(1, Relaxed))
}

/// Returns a UUID that is marked as version 1. It contains no timestamp or MAC address.
pub fn generate_version_1_uuid() -> Uuid {
    static BASE: LazyLock<u128> = LazyLock::new(|| Uuid::new_v4().as_u128());
    static NEXT_OFFSET: AtomicU64 = AtomicU64::new(0);
    let bits = BASE.wrapping_add(NEXT_OFFSET.fetch_add(1, Relaxed).into());
    uuid::Builder::from_u128(bits)
        .with_version(uuid::Version::Mac)
        .with_variant(uuid::Variant::RFC4122)
        .into_uuid()
}

/// Returns `prefix` followed by `number` in decimal. It allocates once, and is faster than `format!`.
pub fn append_number(prefix: &str, number: u64) -> String {
    [prefix, number.format_into(&mut core::fmt::NumBuffer::new())].concat()
}
