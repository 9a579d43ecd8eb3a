//! Random identifiers, for link names and container ids.

use uuid::Uuid;

/// Returns `length` unpredictable lower-case letters and digits. `length` must be at most 22.
pub fn generate_random_id(length: usize) -> String {
    // The multiplication diffuses the fixed version and variant bits in the middle of the UUID.
    let bits = Uuid::new_v4()
        .as_u128()
        .wrapping_mul(0x9e37_79b9_7f4a_7c15_f39c_c060_5ced_c835);
    let digits = std::iter::successors(Some(bits), |bits| Some(bits / 36));
    digits
        .take(length)
        .filter_map(|bits| char::from_digit((bits % 36) as u32, 36))
        .collect()
}
