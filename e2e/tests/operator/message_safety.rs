//! The property that holds on every broker that someone else has configured: a Queue is either refused by the
//! name of a setting, or it is Ready and send, nack, reject, expire and fill lose no confirmed message.
//!
//! Each broker type supplies a generator of configurations. `QUEUESIDE_SEED` sets the first seed.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use e2e::fixtures::{DEFAULT_TIMEOUT, Test};
use e2e::harness::{Sidecar, TestContext};
use fastrand::Rng;
use futures::future::LocalBoxFuture;

use crate::prelude::*;

/// The resource name of the Queue under test.
pub const QUEUE: &str = "orders";
/// The number of messages that are sent without a consumer. Generated length limits must be lower.
const FILL_COUNT: usize = 30;
/// More returns than any generated delivery limit allows, and than RabbitMQ's default of 20.
const RETURN_COUNT: usize = 23;
const CI_CASE_COUNT: u64 = 8;
const LONG_RUN_CASE_COUNT: u64 = 200;

/// One generated case. The generator has already configured the broker.
#[derive(Debug, Default)]
pub struct Scenario {
    /// The generated configuration, for the failure message.
    pub description: String,
    /// The spec of the Queue [`QUEUE`]. It must not ask for messages to be discarded.
    pub queue_spec: Value,
    /// The resource-style names of other queues that may hold its dead letters, besides `orders.dlq`.
    pub dead_letter_queues: Vec<String>,
    /// A refusal must contain one of these. If there is none, the Queue must be Ready.
    pub lossy_settings: Vec<String>,
    /// The longest TTL that was generated. The messages stay unconsumed for that long.
    pub max_ttl: Duration,
}

/// Configures the broker at random, only for names in the context's namespace, and describes the result.
pub type Generator = for<'a> fn(&'a TestContext, &'a mut Rng) -> LocalBoxFuture<'a, Result<Scenario>>;

/// Adds the property test for `kind`, and its ignored long run.
pub fn add_for_broker(suite: &mut Suite, kind: BrokerKind, generate: Generator) {
    let name =
        format!("{kind}::message_safety::generated_configuration_is_refused_by_name_or_loses_no_message");
    let long_run = Test::new(format!("{name}_long"), move || {
        run_cases(kind, generate, LONG_RUN_CASE_COUNT)
    });
    suite.add_standalone(long_run.with_timeout(secs(3600)).with_ignored_flag(true));
    suite.add_standalone(Test::new(name, move || run_cases(kind, generate, CI_CASE_COUNT)));
}

async fn run_cases(kind: BrokerKind, generate: Generator, case_count: u64) -> Result<()> {
    let first_seed: u64 = std::env::var("QUEUESIDE_SEED").map_or(Ok(1), |seed| seed.parse())?;
    let broker = TestBroker::get_shared(kind).await?;
    let mut ready_count = 0;
    for seed in first_seed..first_seed + case_count {
        let context = TestContext::new(broker.clone())?;
        let scenario = generate(&context, &mut Rng::with_seed(seed)).await?;
        let is_ready = run_case(&context, &scenario).await.with_context(|| {
            let Scenario {
                description,
                queue_spec,
                ..
            } = &scenario;
            format!(
                "seed {seed}: {description}; spec {queue_spec}\n{}",
                context.format_logs()
            )
        })?;
        ready_count += u64::from(is_ready);
    }
    println!("{kind}: {ready_count} of {case_count} generated configurations were Ready and lost no message");
    ensure!(
        ready_count * 4 >= case_count,
        "only {ready_count} of {case_count} cases were Ready"
    );
    Ok(())
}

/// Returns whether the Queue was Ready.
async fn run_case(context: &TestContext, scenario: &Scenario) -> Result<bool> {
    context.declare_queue(QUEUE, scenario.queue_spec.clone());
    let mut receive_entries = vec![json!({"queue": QUEUE})];
    if has_dead_letter_queue(scenario) {
        receive_entries.push(json!({"queue": QUEUE, "deadLetters": true, "as": "dead"}));
    }
    let sidecar_builder =
        context.declare_app(json!({"send": [{"queue": QUEUE}], "receive": receive_entries}));
    if let Err(error) = context.apply().await {
        // Only the error lines count: the printed plan can mention the same settings.
        let output = format!("{error:#}");
        let names_setting = |line: &str| {
            ["Unsafe", "Immutable"].iter().any(|reason| line.contains(reason))
                && scenario
                    .lossy_settings
                    .iter()
                    .any(|setting| line.contains(setting))
        };
        ensure!(
            output.lines().any(names_setting),
            "refused without naming one of {:?}: {output}",
            scenario.lossy_settings
        );
        return Ok(false);
    }
    let sidecar = sidecar_builder.await?;
    let confirmed_bodies = exercise_queue(&sidecar, scenario).await?;
    sidecar.stop().await?;
    tokio::time::sleep(scenario.max_ttl).await;
    let lost_bodies = find_lost_messages(context, scenario, confirmed_bodies).await?;
    ensure!(
        lost_bodies.is_empty(),
        "the Queue is Ready, but lost {lost_bodies:?}"
    );
    Ok(true)
}

fn has_dead_letter_queue(scenario: &Scenario) -> bool {
    scenario.queue_spec["deadLettering"]
        .as_str()
        .is_none_or(|mode| mode == "Queue")
}

/// Returns the bodies of the messages whose sends were confirmed. It acks none of them.
async fn exercise_queue(sidecar: &Sidecar, scenario: &Scenario) -> Result<BTreeSet<String>> {
    let mut confirmed_bodies = BTreeSet::new();
    let mut send_message = async |body: String, ttl: Option<&str>| {
        let mut request = sidecar.send(QUEUE, body.clone());
        if let Some(ttl) = ttl {
            request = request.header("Queueside-TTL", ttl);
        }
        let response = request.await?;
        match response.status {
            200 => {
                confirmed_bodies.insert(body);
            }
            507 => {}
            _ => anyhow::bail!("sending {body}: {response:?}"),
        }
        Ok(())
    };
    // Without a dead-letter queue, a message's own TTL asks for it to be discarded.
    if has_dead_letter_queue(scenario) {
        send_message("expired".into(), Some("1ms")).await?;
    }
    send_message("nacked".into(), None).await?;
    settle_repeatedly(sidecar, QUEUE, "nack").await?;
    send_message("rejected".into(), None).await?;
    settle_repeatedly(sidecar, QUEUE, "reject").await?;
    if has_dead_letter_queue(scenario) {
        settle_repeatedly(sidecar, "dead", "nack").await?;
    }
    for index in 0..FILL_COUNT {
        send_message(format!("fill-{index}"), None).await?;
    }
    ensure!(!confirmed_bodies.is_empty(), "no send was confirmed");
    Ok(confirmed_bodies)
}

/// Settles the deliveries from `source` with `action`, until none arrives or one message has had [`RETURN_COUNT`].
async fn settle_repeatedly(sidecar: &Sidecar, source: &str, action: &str) -> Result<()> {
    let mut delivered_bodies = Vec::new();
    loop {
        let delivery = sidecar.receive(source).query("wait", "300ms").await?;
        if delivery.status == 204 {
            return Ok(());
        }
        ensure!(delivery.status == 200, "receiving from {source}: {delivery:?}");
        let mut response = sidecar.settle(delivery.token(), action).await?;
        if response.status == 409 {
            // A queue without a dead-letter route refuses `reject`, and the lease continues.
            response = sidecar.settle(delivery.token(), "nack").await?;
        }
        ensure!(response.status == 204, "{action} on {source}: {response:?}");
        delivered_bodies.push(delivery.text());
        if delivered_bodies
            .iter()
            .filter(|body| **body == delivery.text())
            .count()
            >= RETURN_COUNT
        {
            return Ok(());
        }
    }
}

/// Drains the queue and its dead-letter queues with Proton. Returns the bodies that are in none of them.
async fn find_lost_messages(
    context: &TestContext,
    scenario: &Scenario,
    mut missing_bodies: BTreeSet<String>,
) -> Result<BTreeSet<String>> {
    let default_queues = [QUEUE.to_owned(), format!("{QUEUE}.dlq")];
    let mut addresses = Vec::new();
    for queue in default_queues.iter().chain(&scenario.dead_letter_queues) {
        if context
            .broker
            .get_queue_counts(&context.get_name_on_broker(queue))
            .await?
            .is_some()
        {
            addresses.push(context.get_queue_address(queue));
        }
    }
    let client = context.get_client().await?;
    let deadline = Instant::now() + DEFAULT_TIMEOUT;
    while !missing_bodies.is_empty() && Instant::now() < deadline {
        for address in &addresses {
            for message in client.receive_up_to(address, 2 * FILL_COUNT, ms(200)).await? {
                missing_bodies.remove(&message.body_text());
            }
        }
    }
    Ok(missing_bodies)
}
