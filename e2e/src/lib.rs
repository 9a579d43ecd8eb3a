//! Support code for the end-to-end suites, the benchmarks and the demo.

pub mod direct;
pub mod fixtures;
pub mod frames;
pub mod harness;
pub mod node;
pub mod proxy;
pub mod usage;
