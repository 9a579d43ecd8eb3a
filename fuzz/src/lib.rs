//! The fuzz targets for the parsers of untrusted input.
//!
//! Each target is a module with two functions: `check_input` panics if an input violates an invariant of the
//! parser, and `create_seeds` generates the initial corpus. The programs in `src/bin` pass them to libFuzzer,
//! and `.ci/fuzz` builds and runs those programs.

#![deny(missing_docs)]

pub mod frames;
pub mod headers;
pub mod sections;
pub mod selectors;

mod frame_seeds;
mod values;

use std::fmt::Debug;
use std::path::Path;

/// A parser may allocate this many bytes for each byte of its input, plus [`ALLOCATION_SLACK_BYTES`]. One byte
/// can encode a value, and a vector of decoded values has spare capacity.
const MAX_ALLOCATION_FACTOR: u64 = 256;
const ALLOCATION_SLACK_BYTES: u64 = 128 * 1024;

/// Writes each seed to a file in the directory `QUEUESIDE_FUZZ_CORPUS`, if that variable is set.
pub fn write_seeds(seeds: &[Vec<u8>]) {
    let Some(corpus_directory) = std::env::var_os("QUEUESIDE_FUZZ_CORPUS") else {
        return;
    };
    for (index, seed) in seeds.iter().enumerate() {
        let path = Path::new(&corpus_directory).join(format!("seed-{index}"));
        std::fs::write(&path, seed)
            .unwrap_or_else(|error| panic!("cannot write {}: {error}", path.display()));
    }
}

/// Returns the result of `parse`. Panics if its peak allocation is out of proportion to the size of `input`.
fn run_with_allocation_limit<T>(input: &[u8], parse: impl FnOnce() -> T) -> T {
    let mut result = None;
    let peak_bytes = allocation_counter::measure(|| result = Some(parse())).bytes_max;
    let limit_bytes = input.len() as u64 * MAX_ALLOCATION_FACTOR + ALLOCATION_SLACK_BYTES;
    assert!(
        peak_bytes <= limit_bytes,
        "an input of {} bytes allocated {peak_bytes} bytes, and may allocate at most {limit_bytes}",
        input.len()
    );
    result.expect("measure calls its argument")
}

/// Compares the `Debug` output of two values, so that NaN equals NaN and 0.0 differs from -0.0.
#[track_caller]
fn assert_identical<T: Debug>(actual: &T, expected: &T) {
    assert_eq!(format!("{actual:?}"), format!("{expected:?}"));
}

#[cfg(test)]
mod tests {
    use super::*;

    fn check_seeds_and_prefixes(seeds: &[Vec<u8>], check_input: fn(&[u8])) {
        assert!(!seeds.is_empty());
        for seed in seeds {
            for length in (0..=seed.len()).rev().step_by(11) {
                check_input(&seed[..length]);
            }
        }
    }

    #[test]
    fn seeds_and_their_prefixes_satisfy_the_invariants() {
        check_seeds_and_prefixes(&frames::create_seeds(), frames::check_input);
        check_seeds_and_prefixes(&headers::create_seeds(), headers::check_input);
        check_seeds_and_prefixes(&sections::create_seeds(), sections::check_input);
        check_seeds_and_prefixes(&selectors::create_seeds(), selectors::check_input);
    }

    #[test]
    #[should_panic(expected = "an input of 1 bytes allocated 1048576 bytes")]
    fn allocation_out_of_proportion_to_input_is_reported() {
        run_with_allocation_limit(&[0], || vec![0_u8; 1 << 20]);
    }
}
