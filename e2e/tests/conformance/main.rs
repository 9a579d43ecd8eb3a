//! Black-box tests of the sidecar on every broker.
//!
//! A test is named `<broker>::<module>::<test>`, so `cargo test --test conformance artemis::push` runs a subset.

mod ack_batching;
mod amqp_0_9_1;
mod artemis_adoption;
mod bad_input;
mod capabilities;
mod concurrency;
mod content_encoding;
mod corrupt_deliveries;
mod dead_letters;
mod delivery_counts;
mod draining;
mod examples;
mod forwarding;
mod frame_proxy;
mod generic_amqp;
mod idempotency;
mod jms_artemis;
mod jms_messages;
mod jms_provisioning;
mod jms_requests;
mod lifecycle;
mod manifests;
mod message_forms;
mod messages;
mod mqtt_and_stomp;
mod outages;
mod oversize_messages;
mod pools;
mod prelude;
mod pull;
mod push;
mod push_failures;
mod push_frameworks;
mod push_settings;
mod queues;
mod requests;
mod responder_errors;
mod revoked_deliveries;
mod sending;
mod sessions;
mod stalled_consumers;
mod streams;
mod subscriptions;
mod suite;
mod telemetry;
mod transaction_tokens;
mod transactions;
mod unknown_config_values;

use std::process::ExitCode;

use suite::Suite;

fn main() -> ExitCode {
    let mut suite = Suite::default();
    // The slowest modules are first, so that the run does not end with one test running alone.
    transactions::add(&mut suite);
    pools::add(&mut suite);
    examples::add(&mut suite);
    push_frameworks::add(&mut suite);
    outages::add(&mut suite);
    stalled_consumers::add(&mut suite);
    messages::add(&mut suite);
    amqp_0_9_1::add(&mut suite);
    mqtt_and_stomp::add(&mut suite);
    forwarding::add(&mut suite);
    content_encoding::add(&mut suite);
    sending::add(&mut suite);
    artemis_adoption::add(&mut suite);
    jms_artemis::add(&mut suite);
    jms_messages::add(&mut suite);
    jms_provisioning::add(&mut suite);
    jms_requests::add(&mut suite);
    bad_input::add(&mut suite);
    manifests::add(&mut suite);
    lifecycle::add(&mut suite);
    capabilities::add(&mut suite);
    queues::add(&mut suite);
    requests::add(&mut suite);
    pull::add(&mut suite);
    ack_batching::add(&mut suite);
    corrupt_deliveries::add(&mut suite);
    push::add(&mut suite);
    push_failures::add(&mut suite);
    push_settings::add(&mut suite);
    responder_errors::add(&mut suite);
    delivery_counts::add(&mut suite);
    dead_letters::add(&mut suite);
    generic_amqp::add(&mut suite);
    oversize_messages::add(&mut suite);
    revoked_deliveries::add(&mut suite);
    concurrency::add(&mut suite);
    draining::add(&mut suite);
    subscriptions::add(&mut suite);
    streams::add(&mut suite);
    sessions::add(&mut suite);
    telemetry::add(&mut suite);
    idempotency::add(&mut suite);
    transaction_tokens::add(&mut suite);
    unknown_config_values::add(&mut suite);
    suite.run()
}
