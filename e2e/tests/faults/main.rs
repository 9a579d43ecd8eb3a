//! Tests the delivery guarantees under injected faults, and the sidecar at its limits. docs/reliability.md describes
//! the method.

mod bodies;
mod consumer_disconnects;
mod limits;
mod memory;
mod memory_load;
mod memory_shares;
mod openapi;
mod reconnecting;
mod run;
mod stream_limits;

use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, anyhow};
use e2e::fixtures::BrokerKind::{self, Artemis, Classic, RabbitMq};
use e2e::fixtures::{self, BrokerOptions, SharedFixture, Test, TestBroker};
use e2e::harness::{TestContext, secs};
use run::{RunLength, checker_tests};

/// A short run starts its broker three times. Each of its steps also has a timeout.
const SHORT_RUN_TIMEOUT: Duration = secs(600);

/// Creates tests from functions of type `async fn(TestContext) -> Result<()>`. They run on shared brokers, which they
/// must not stop.
macro_rules! on_shared_brokers {
    ($kinds:expr => $($module:ident::$test:ident),* $(,)?) => {
        $kinds.into_iter().flat_map(|kind| [$(
            Test::new(format!("{kind}::{}::{}", stringify!($module), stringify!($test)), move || async move {
                run_in_context(get_shared_broker(kind).await?, $module::$test).await
            })
        ),*])
    };
}

macro_rules! checker_tests {
    ($($test:ident),* $(,)?) => {
        [$(Test::new(concat!("checker::", stringify!($test)), checker_tests::$test)),*]
    };
}

fn main() -> Result<ExitCode> {
    e2e::usage::raise_open_file_limit()?;
    // The slowest tests are first, so that the run does not end with one test running alone.
    let mut tests = vec![
        Test::new(
            "rabbitmq::cluster::failover_and_faults_violate_no_guarantee",
            || run_on_cluster(RunLength::Short),
        )
        .with_timeout(SHORT_RUN_TIMEOUT),
    ];
    for kind in BrokerKind::ALL {
        tests.push(
            Test::new(format!("{kind}::run::faults_violate_no_guarantee"), move || {
                run_on_single_broker(kind, RunLength::Short)
            })
            .with_timeout(SHORT_RUN_TIMEOUT),
        );
        tests.push(create_long_test(kind.name(), move || {
            run_on_single_broker(kind, RunLength::Long)
        }));
    }
    tests.push(create_long_test("cluster", || run_on_cluster(RunLength::Long)));
    tests.extend(consumer_disconnects::create_tests());
    tests.extend(
        on_shared_brokers!([Artemis] => openapi::generated_requests_get_documented_responses_and_no_500),
    );
    tests.extend(create_memory_tests());
    tests.extend(on_shared_brokers!([RabbitMq] =>
        run::injected_loss_wrong_reply_and_leak_are_detected,
        memory::prefetched_large_messages_are_released_when_idle,
        memory_shares::large_batch_is_stored_in_order_or_not_at_all_if_an_item_is_invalid,
        memory_shares::concurrent_chunked_requests_reserve_only_what_they_send,
        reconnecting::requests_succeed_within_two_seconds_of_reconnect,
        reconnecting::reconnect_attempts_of_many_sidecars_are_jittered,
        limits::request_over_concurrency_limit_returns_429_immediately,
        limits::oversize_headers_and_deeply_nested_json_are_rejected,
    ));
    tests.extend(on_shared_brokers!([RabbitMq, Artemis] =>
        stream_limits::message_over_max_bytes_is_dead_lettered_and_stream_continues,
        stream_limits::stream_broken_by_large_message_uses_up_no_delivery_of_the_others,
    ));
    tests.extend(on_shared_brokers!([RabbitMq, Artemis, Classic] =>
        reconnecting::silent_peer_is_detected_within_15_seconds_and_idle_connection_is_kept,
        memory::oversize_message_is_dead_lettered_without_being_buffered,
        bodies::edge_case_bodies_and_64_bit_property_are_identical_on_every_path,
    ));
    tests.extend(checker_tests![
        final_state_of_message_must_match_send_result,
        duplicate_is_allowed_only_after_fault_that_can_cause_it,
        late_request_is_allowed_only_during_suspension,
        changed_order_body_or_queue_is_detected,
        changed_mixed_message_is_detected,
        delivery_count_must_follow_handler_response,
        only_message_that_always_fails_may_be_dead_lettered,
        responder_error_must_belong_to_its_request,
        run_without_required_event_is_incomplete,
    ]);
    let exit_code = fixtures::run_tests(tests);
    if memory::should_skip_tests() {
        eprintln!(
            "{0}\nTHE MEMORY TESTS WERE SKIPPED: they need root.\n{0}\n",
            "!".repeat(46)
        );
    }
    Ok(exit_code)
}

/// Creates the tests that run the sidecar in a cgroup with a memory limit.
fn create_memory_tests() -> Vec<Test> {
    let mut tests = Vec::new();
    tests.extend(on_shared_brokers!([RabbitMq] =>
        memory::slow_uploads_time_out_and_do_not_block_other_destinations,
        memory::two_thousand_concurrent_requests_are_served,
        memory::concurrent_max_size_sends_stay_within_memory_limit,
        memory::max_size_receives_from_many_destinations_stay_within_memory_limit,
        limits::receive_over_lease_limit_returns_429_until_one_is_settled,
        memory_load::random_loads_stay_within_64_mib,
        memory_shares::concurrent_batches_of_small_items_are_served_within_64_mib,
        memory_shares::fifty_subscriptions_each_get_8_mib_after_small_messages,
        memory_shares::five_destinations_retrying_15_mib_do_not_starve_a_sixth,
        memory_shares::retries_that_total_more_than_the_limit_do_not_starve_another_destination,
        memory_shares::unanswered_max_size_grpc_requests_do_not_block_another_destination,
        memory_shares::messages_that_grow_when_decoded_stay_within_64_mib,
        memory_shares::idle_connections_beyond_the_budget_do_not_lock_out_new_ones,
        memory_shares::body_limit_follows_memory_limit_and_one_that_cannot_fit_is_refused,
    ));
    // The heap of the Classic fixture is too small for that many large messages.
    tests.extend(on_shared_brokers!([RabbitMq, Artemis] =>
        memory::concurrent_max_size_receives_stay_within_memory_limit,
        memory_shares::retried_large_messages_keep_their_body_count_and_order,
    ));
    tests.extend(on_shared_brokers!([Artemis] =>
        memory_shares::receive_returns_429_while_leases_fill_the_memory_of_their_destination,
        memory_shares::truncated_browses_leave_no_session_on_the_broker,
    ));
    // Artemis keeps these messages on its heap, which would starve other tests on a shared broker.
    tests.push(Test::new(
        "artemis::memory::concurrent_large_browses_all_finish",
        || {
            run_on_dedicated_artemis(
                BrokerOptions::default(),
                memory::concurrent_large_browses_all_finish,
            )
        },
    ));
    tests.push(Test::new(
        "artemis::memory_shares::thousand_messages_of_100_kb_can_wait_for_a_delayed_nack",
        || {
            let test = memory_shares::thousand_messages_of_100_kb_can_wait_for_a_delayed_nack;
            run_on_dedicated_artemis(BrokerOptions::default(), test)
        },
    ));
    let should_skip = memory::should_skip_tests();
    let mut tests: Vec<_> = tests
        .into_iter()
        .map(|test| test.with_ignored_flag(should_skip))
        .collect();

    let extended_tests = on_shared_brokers!([RabbitMq] =>
        memory_shares::sixty_four_batches_of_small_items_are_served,
        memory_load::many_random_loads_stay_within_64_mib_and_the_chart_limit,
    );
    tests.extend(extended_tests.map(|test| test.with_timeout(secs(3600)).with_ignored_flag(true)));
    tests
}

fn create_long_test<F: Future<Output = Result<()>> + 'static>(
    name: &str,
    body: impl FnOnce() -> F + Send + 'static,
) -> Test {
    Test::new(format!("long::{name}"), body)
        .with_timeout(secs(2 * 3600))
        .with_ignored_flag(true)
}

/// The broker has a company's own policies and settings. The cluster has none.
async fn run_on_single_broker(kind: BrokerKind, length: RunLength) -> Result<()> {
    let options = BrokerOptions {
        preconfigured: true,
        ..BrokerOptions::default()
    };
    let broker = Arc::new(TestBroker::start_with(kind, options).await?);
    run_in_context(broker.clone(), |context| {
        run::check_guarantees_under_faults(context, vec![broker], length)
    })
    .await
}

async fn run_on_dedicated_artemis<F: Future<Output = Result<()>>>(
    options: BrokerOptions,
    test: impl FnOnce(TestContext) -> F,
) -> Result<()> {
    run_in_context(Arc::new(TestBroker::start_with(Artemis, options).await?), test).await
}

/// Runs two checks in one test, because three nodes are slow to start.
async fn run_on_cluster(length: RunLength) -> Result<()> {
    let nodes = TestBroker::start_cluster(RabbitMq, BrokerOptions::default(), 3).await?;
    let nodes: Vec<_> = nodes.into_iter().map(Arc::new).collect();
    let get_first_node = || nodes[0].clone();
    run_in_context(get_first_node(), |context| {
        reconnecting::sends_continue_through_another_node(context, &nodes)
    })
    .await?;
    run_in_context(get_first_node(), |context| {
        run::check_guarantees_under_faults(context, nodes.clone(), length)
    })
    .await
}

async fn get_shared_broker(kind: BrokerKind) -> Result<Arc<TestBroker>> {
    static BROKERS: [SharedFixture<TestBroker>; 3] = [const { SharedFixture::new() }; 3];
    // With its default limit, RabbitMQ would reject every message that is too large for the sidecar.
    let mut settings = Vec::new();
    if kind == RabbitMq {
        settings.push(format!("max_message_size = {}", 128 << 20));
    }
    let options = BrokerOptions {
        settings,
        ..BrokerOptions::default()
    };
    BROKERS[kind as usize]
        .get_or_start(|| TestBroker::start_with(kind, options))
        .await
}

/// Runs `test` in a new context. An error includes the logs of the context's processes.
async fn run_in_context<F: Future<Output = Result<()>>>(
    broker: Arc<TestBroker>,
    test: impl FnOnce(TestContext) -> F,
) -> Result<()> {
    let context = TestContext::new(broker)?;
    let result = test(context.clone())
        .await
        .and_then(|()| context.ensure_no_panic());
    result.map_err(|error| anyhow!("{error:#}\n{}", context.format_logs()))
}
