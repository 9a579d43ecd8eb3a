//! Tests of the operator on a real API server and real brokers.
//!
//! A test is named `<broker>::<module>::<test>`, so `cargo test --test operator rabbitmq::drift` runs a subset.

mod adoption;
mod artemis;
mod artemis_generator;
mod artemis_isolation;
mod artemis_settings;
mod artemis_setup;
mod changes;
mod classic;
mod context;
mod counts;
mod credentials;
mod deletion;
mod drift;
mod endpoint_secret;
mod files;
mod input_forms;
mod isolation;
mod jms_topology;
mod message_safety;
mod ownership;
mod prelude;
mod provisioning;
mod public_names;
mod rabbitmq;
mod rate_limits;
mod resource;
mod schema;
mod stale_input;
mod suite;
mod tenancy;

use std::process::ExitCode;

use suite::Suite;

fn main() -> ExitCode {
    let mut suite = Suite::default();
    // The slowest modules are first, so that the run does not end with one test running alone.
    artemis::add(&mut suite);
    artemis_generator::add(&mut suite);
    artemis_isolation::add(&mut suite);
    artemis_settings::add(&mut suite);
    classic::add(&mut suite);
    jms_topology::add(&mut suite);
    drift::add(&mut suite);
    isolation::add(&mut suite);
    deletion::add(&mut suite);
    credentials::add(&mut suite);
    changes::add(&mut suite);
    ownership::add(&mut suite);
    rabbitmq::add(&mut suite);
    tenancy::add(&mut suite);
    adoption::add(&mut suite);
    provisioning::add(&mut suite);
    rate_limits::add(&mut suite);
    counts::add(&mut suite);
    files::add(&mut suite);
    input_forms::add(&mut suite);
    endpoint_secret::add(&mut suite);
    public_names::add(&mut suite);
    stale_input::add(&mut suite);
    schema::add(&mut suite);
    suite.run()
}
