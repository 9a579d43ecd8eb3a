//! Runs [`queueside_fuzz::headers`] under libFuzzer.

#![no_main]

use queueside_fuzz::headers::{check_input, create_seeds};

libfuzzer_sys::fuzz_target!(
    init: queueside_fuzz::write_seeds(&create_seeds()),
    |input: &[u8]| check_input(input)
);
