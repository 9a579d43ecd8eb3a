//! Checks for lost messages while other consumers of a sidecar's queue disconnect many times a second.
//!
//! This provokes Artemis's delivery race, in which two deliveries can swap their messages. The swap loses a message
//! only if one of the two is acked and the other is not, so the app nacks a tenth of its deliveries. A message is lost
//! if it was confirmed, the app never acked it, and it is in neither the queue nor its dead-letter queue.

use std::cell::RefCell;
use std::collections::HashSet;
use std::net::Shutdown;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, ensure};
use e2e::direct::DirectClient;
use e2e::fixtures::{BrokerKind, BrokerOptions, Release, Test, TestBroker};
use e2e::harness::{Sidecar, TestContext, ms, secs, wait_until_equal};
use futures::future::try_join_all;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::net::TcpStream;
use tokio::time::{sleep, timeout};

/// A loss is visible only after the queue is drained, so a run consists of rounds that each end with a drain.
const ROUND_DURATION: Duration = secs(10);
const LONG_RUN_DURATION: Duration = secs(45);
/// The race is rare, so a run that must show it continues until it does, for at most this long.
const MAX_LOSS_RUN_DURATION: Duration = secs(900);
const LONG_RUN_COUNT: usize = 5;
const BATCH_SIZE: usize = 250;
/// The sender keeps this many messages in the queue, so that each disconnect returns some.
const BACKLOG_SIZE: usize = 5000;

#[derive(Clone, Copy, PartialEq)]
enum Scenario {
    /// A broker that is Ready without `allowUnsafe`. Must lose nothing.
    Safe(BrokerKind),
    /// Artemis's stock acceptors. Release 0.1.0 must lose a message, or the safe runs show nothing. The current
    /// release, with `allowUnsafe`, must lose one or receive a corrupt delivery.
    StockArtemis(Release),
}

/// Returns a short run for CI, and the ignored long runs.
pub fn create_tests() -> Vec<Test> {
    let create_long_test = |name: &str, scenario| {
        let duration = match scenario {
            Scenario::Safe(_) => LONG_RUN_DURATION,
            Scenario::StockArtemis(_) => MAX_LOSS_RUN_DURATION,
        };
        Test::new(format!("long::consumer_disconnects::{name}"), move || {
            run_scenario(scenario, duration)
        })
        .with_timeout(duration + secs(300))
        .with_ignored_flag(true)
    };
    let mut tests = vec![
        Test::new(
            "artemis::consumer_disconnects::nacking_app_loses_no_message",
            || run_scenario(Scenario::Safe(BrokerKind::Artemis), ROUND_DURATION),
        ),
        create_long_test(
            "release_0_1_0_loses_messages_on_stock_artemis",
            Scenario::StockArtemis(Release::V0_1_0),
        ),
        create_long_test(
            "allow_unsafe_admits_delivery_race_on_stock_artemis",
            Scenario::StockArtemis(Release::Current),
        ),
    ];
    for kind in BrokerKind::ALL {
        for run_number in 1..=LONG_RUN_COUNT {
            tests.push(create_long_test(
                &format!("{kind}::loses_no_message::run_{run_number}"),
                Scenario::Safe(kind),
            ));
        }
    }
    tests
}

async fn create_context(scenario: Scenario) -> Result<TestContext> {
    match scenario {
        Scenario::Safe(kind) => TestContext::new(Arc::new(TestBroker::start(kind).await?)),
        Scenario::StockArtemis(release) => {
            let broker =
                TestBroker::start_with(BrokerKind::Artemis, BrokerOptions::with_stock_acceptors()).await?;
            let context = TestContext::with_release(Arc::new(broker), release)?;
            if release == Release::Current {
                context.edit_broker("allowUnsafe: [DeliveryRace]");
            }
            Ok(context)
        }
    }
}

/// Runs rounds until the scenario's violation has occurred or `duration` has passed.
async fn run_scenario(scenario: Scenario, duration: Duration) -> Result<()> {
    let context = create_context(scenario).await?;
    context.declare_queue("orders", "maxDeliveries: 1000");
    let app = context.declare_app("send: [{queue: orders}], receive: [{queue: orders}]");
    let ledger = RefCell::new(Ledger::default());
    let mut sidecar = app.clone().await?;
    let started_at = Instant::now();
    loop {
        let result = run_round(&context, &sidecar, &ledger).await;
        result.map_err(|error| anyhow!("{error:#}\n{}", context.format_logs()))?;
        if ledger.borrow().has_violation(scenario) || started_at.elapsed() >= duration {
            break;
        }
        sidecar = app.clone().await?;
    }
    context.ensure_no_panic()?;

    let has_violation = ledger.borrow().has_violation(scenario);
    let Ledger {
        pending_numbers,
        counts,
        ..
    } = ledger.into_inner();
    let summary = format!(
        "{} lost in {:.0?}: {counts:?}",
        pending_numbers.len(),
        started_at.elapsed()
    );
    println!("{summary}");
    ensure!(
        counts.disconnects > 0 && counts.nacks > 0,
        "the run did not exercise the race: {summary}"
    );
    ensure!(
        counts.corrupt_bodies == 0,
        "the app received a body that was not sent: {summary}"
    );
    match scenario {
        Scenario::Safe(_) => ensure!(!has_violation, "{summary}"),
        Scenario::StockArtemis(_) => ensure!(has_violation, "the race did not occur: {summary}"),
    }
    Ok(())
}

#[derive(Debug, Default)]
struct Counts {
    confirmed: usize,
    disconnects: usize,
    nacks: usize,
    dead_letters: usize,
    mixed_up: u64,
    corrupt_bodies: usize,
}

/// Each message's body is its sequence number.
#[derive(Default)]
struct Ledger {
    next_number: usize,
    /// Sent and not yet acked. Any that remain after a round are lost.
    pending_numbers: HashSet<usize>,
    counts: Counts,
}

impl Ledger {
    fn has_violation(&self, scenario: Scenario) -> bool {
        let has_loss = !self.pending_numbers.is_empty();
        match scenario {
            Scenario::StockArtemis(Release::V0_1_0) => has_loss,
            _ => has_loss || self.counts.mixed_up > 0,
        }
    }

    fn record_processed(&mut self, body: &str) {
        match body.parse() {
            Ok(number) if number < self.next_number => _ = self.pending_numbers.remove(&number),
            _ => self.counts.corrupt_bodies += 1,
        }
    }
}

async fn run_round(context: &TestContext, sidecar: &Sidecar, ledger: &RefCell<Ledger>) -> Result<()> {
    let deadline = Instant::now() + ROUND_DURATION;
    let consume_until_empty = async {
        while consume_batch(sidecar, ledger).await? > 0 || Instant::now() < deadline {}
        Ok(())
    };
    tokio::try_join!(
        send_batches(sidecar, ledger, deadline),
        consume_until_empty,
        disconnect_repeatedly(context, ledger, deadline),
        disconnect_repeatedly(context, ledger, deadline),
    )?;
    let mixed_up_count = sidecar.get_metric("messages_total outcome=mixed_up").await?;
    sidecar.stop().await?;

    // Messages that a consumer holds are neither drained nor lost, so wait until there is no consumer.
    wait_until_equal(0, || context.get_consumer_count("orders")).await?;
    let remaining_bodies = context.drain_queue("orders").await?;
    let dead_letter_bodies = context.drain_queue("orders.dlq").await?;
    let mut ledger = ledger.borrow_mut();
    ledger.counts.mixed_up += mixed_up_count;
    ledger.counts.dead_letters += dead_letter_bodies.len();
    for body in remaining_bodies.iter().chain(&dead_letter_bodies) {
        ledger.record_processed(body);
    }
    Ok(())
}

async fn disconnect_repeatedly(
    context: &TestContext,
    ledger: &RefCell<Ledger>,
    deadline: Instant,
) -> Result<()> {
    while Instant::now() < deadline {
        receive_and_disconnect(context, "orders").await?;
        ledger.borrow_mut().counts.disconnects += 1;
    }
    Ok(())
}

/// Closes a socket that the tasks of a client also hold.
struct ShutdownOnDrop(std::net::TcpStream);

impl Drop for ShutdownOnDrop {
    fn drop(&mut self) {
        // The broker may have closed it first.
        let _ = self.0.shutdown(Shutdown::Both);
    }
}

/// Grants credit for 1,000 messages, and closes the socket when the first one arrives. Returns false if none arrived
/// within a second.
pub async fn receive_and_disconnect(context: &TestContext, queue: &str) -> Result<bool> {
    let socket = ShutdownOnDrop(TcpStream::connect(context.broker.amqp_addr()).await?.into_std()?);
    let mut client =
        DirectClient::from_socket(TcpStream::from_std(socket.0.try_clone()?)?, &context.broker).await?;
    let mut receiver = client.attach_receiver(&context.get_queue_address(queue)).await?;
    // A corrupt delivery counts as a message.
    let has_received = timeout(secs(1), receiver.recv::<String>()).await.is_ok();
    drop(socket);
    Ok(has_received)
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct SendResult {
    status: u16,
}

async fn send_batches(sidecar: &Sidecar, ledger: &RefCell<Ledger>, deadline: Instant) -> Result<()> {
    while Instant::now() < deadline {
        if ledger.borrow().pending_numbers.len() > BACKLOG_SIZE {
            sleep(ms(2)).await;
            continue;
        }
        let first_number = ledger.borrow().next_number;
        let numbers = first_number..first_number + BATCH_SIZE;
        ledger.borrow_mut().next_number = numbers.end;
        ledger.borrow_mut().pending_numbers.extend(numbers.clone());
        let batch: Value = numbers
            .clone()
            .map(|number| json!({"text": number.to_string()}))
            .collect();
        let response = sidecar.send_batch("orders", &batch).await?;
        // The race can make Artemis close the sidecar's connection, which fails sends.
        let results: Vec<SendResult> = serde_json::from_slice(&response.body).unwrap_or_default();
        let mut ledger = ledger.borrow_mut();
        for (index, number) in numbers.enumerate() {
            if results.get(index).is_some_and(|result| result.status == 200) {
                ledger.counts.confirmed += 1;
            } else {
                ledger.pending_numbers.remove(&number);
            }
        }
    }
    Ok(())
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Delivery {
    text: String,
    token: String,
}

/// Receives one batch, nacks a random tenth and acks the rest. Returns the batch's size.
async fn consume_batch(sidecar: &Sidecar, ledger: &RefCell<Ledger>) -> Result<usize> {
    let response = sidecar
        .receive_batch("orders", 2 * BATCH_SIZE)
        .query("wait", "2s")
        .await?;
    let deliveries: Vec<Delivery> = serde_json::from_slice(&response.body).unwrap_or_default();
    let (to_nack, to_ack): (Vec<_>, Vec<_>) = deliveries.iter().partition(|_| fastrand::u8(..10) == 0);
    ledger.borrow_mut().counts.nacks += to_nack.len();
    for delivery in &to_ack {
        ledger.borrow_mut().record_processed(&delivery.text);
    }
    // A settlement fails with 410 if the connection was closed, and the message is then redelivered.
    let nacks = to_nack.iter().map(|delivery| {
        sidecar
            .settle(&delivery.token, "nack")
            .query("delay", "0s")
            .into_future()
    });
    try_join_all(nacks).await?;
    if !to_ack.is_empty() {
        let tokens: Value = to_ack.iter().map(|delivery| json!(delivery.token)).collect();
        sidecar
            .post("/v1/deliveries/ack")
            .json(&tokens)
            .expect_status(200)
            .await?;
    }
    Ok(deliveries.len())
}
