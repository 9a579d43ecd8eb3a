//! Runs [`queueside_fuzz::selectors`] under libFuzzer.

#![no_main]

use queueside_fuzz::selectors::{check_input, create_seeds};

libfuzzer_sys::fuzz_target!(
    init: queueside_fuzz::write_seeds(&create_seeds()),
    |input: &[u8]| check_input(input)
);
