//! The property of `import`: every object is imported or named, the result changes nothing on its own broker, and
//! on an empty broker it gives probe messages the same routes.
//!
//! `QUEUESIDE_SEED` sets the first seed.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use e2e::direct::{DirectClient, ReceivedDelivery};
use e2e::fixtures::{JmsDestination, Test};
use e2e::harness::TestContext;

use super::generator::{COLORS, Generator, Topology};
use super::{ensure_empty_plan, import_resources};
use crate::artemis_setup::{create_queue_on, set_address_settings_on};
use crate::prelude::*;

/// The topologies that share one pair of brokers.
const SEEDS_PER_BROKER: u64 = 7;
const LONG_RUN_BROKER_COUNT: u64 = 20;

/// The sorted bodies that each queue has received.
type Routes = BTreeMap<String, Vec<String>>;

pub fn add(suite: &mut Suite) {
    for kind in [Artemis, Classic] {
        let name =
            format!("{kind}::jms_topology::round_trip::imported_topology_routes_alike_on_empty_broker");
        let long_run = Test::new(format!("{name}_long"), move || {
            run_batches(kind, LONG_RUN_BROKER_COUNT)
        });
        suite.add_standalone(long_run.with_timeout(secs(3600)).with_ignored_flag(true));
        suite.add_standalone(Test::new(name, move || run_batches(kind, 1)).with_timeout(secs(900)));
    }
}

async fn run_batches(kind: BrokerKind, batch_count: u64) -> Result<()> {
    let first_seed: u64 = std::env::var("QUEUESIDE_SEED").map_or(Ok(1), |seed| seed.parse())?;
    for batch_index in 0..batch_count {
        let start = first_seed + batch_index * SEEDS_PER_BROKER;
        run_round_trip(kind, start..start + SEEDS_PER_BROKER)
            .await
            .with_context(|| format!("QUEUESIDE_SEED={start}"))?;
    }
    Ok(())
}

async fn start_context(kind: BrokerKind) -> Result<TestContext> {
    let broker = TestBroker::start(kind).await?;
    if kind == Artemis {
        // A preconfigured broker would otherwise add queues of its own, and be changed by `apply`.
        let settings = "deadLetterAddress: DLQ, expiryAddress: ExpiryQueue, autoDeleteQueues: false";
        set_address_settings_on(&broker, "#", settings).await?;
    }
    TestContext::new(Arc::new(broker))
}

async fn run_round_trip(kind: BrokerKind, seeds: Range<u64>) -> Result<()> {
    let (original, copy) = tokio::try_join!(start_context(kind), start_context(kind))?;
    let mut topology = Topology::default();
    for seed in seeds {
        Generator::new(&original.broker, &mut topology, seed)
            .generate()
            .await?;
    }
    if kind == Artemis {
        add_fixed_artemis_objects(&original.broker, &mut topology).await?;
    }

    let (resources, report) = import_resources(&original).await?;
    for (name, reason) in &topology.skipped_objects {
        let is_named = report
            .lines()
            .any(|line| line.contains(name) && line.contains(reason));
        ensure!(is_named, "{name} is not named with {reason:?}:\n{report}");
    }
    for queue in topology.queues.iter().chain(&topology.dead_letter_queues) {
        let name = queue.rsplit("::").next().unwrap_or(queue);
        let is_imported = resources
            .iter()
            .any(|resource| resource["kind"] == "Queue" && resource["spec"]["name"] == name);
        ensure!(is_imported, "{queue} is not imported:\n{report}");
    }
    for resource in resources {
        original.add_manifest(resource.clone());
        copy.add_manifest(resource);
    }
    ensure_empty_plan(&original).await?;
    copy.apply().await?;
    ensure_empty_plan(&copy).await?;

    let (expected_routes, routes) =
        tokio::try_join!(probe_routes(&original, &topology), probe_routes(&copy, &topology))?;
    ensure!(
        expected_routes.len() * 2 >= topology.queues.len(),
        "too few queues got a probe: {expected_routes:?}"
    );
    for name in expected_routes.keys().chain(routes.keys()) {
        let (expected, actual) = (expected_routes.get(name), routes.get(name));
        ensure!(
            expected == actual,
            "{name} got {actual:?}, and on the original broker {expected:?}"
        );
    }
    println!(
        "{kind}: {} queues and {} targets route alike",
        topology.queues.len(),
        topology.targets.len()
    );
    Ok(())
}

/// Adds the objects that need no variation: a JMS durable subscription, a ring queue and a bridge.
async fn add_fixed_artemis_objects(broker: &TestBroker, topology: &mut Topology) -> Result<()> {
    let client = broker.connect_jms_client().await?;
    client
        .subscribe_durably(&JmsDestination::Topic("prices".into()), "crm")
        .await?;
    topology.queues.push("prices::crm.crm".into());
    topology.targets.push(broker.get_topic_address("prices"));

    create_queue_on(broker, "recent", "ring-size: 3").await?;
    topology.queues.push("recent::recent".into());
    topology.targets.push(broker.get_queue_address("recent"));

    // The bridge connects the broker to itself, and has no message to move.
    create_queue_on(broker, "outbox", "").await?;
    broker
        .execute_operation("addConnector", json!(["self", broker.jms_url()]))
        .await?;
    let admin = broker.admin_credentials();
    let bridge = json!({
        "name": "to-headquarters", "queue-name": "outbox", "forwarding-address": "DLQ",
        "static-connectors": ["self"], "user": admin.username, "password": admin.password.0,
    });
    broker
        .execute_operation("createBridge(java.lang.String)", json!([bridge.to_string()]))
        .await?;
    topology
        .skipped_objects
        .push(("to-headquarters".into(), "connects brokers"));
    Ok(())
}

/// Sends probes to every target, and returns where they arrive. On Artemis it then rejects them, and adds where the
/// dead letters arrive.
async fn probe_routes(context: &TestContext, topology: &Topology) -> Result<Routes> {
    let broker = &context.broker;
    let client = context.get_client().await?;
    for target in &topology.targets {
        // Each probe is sent twice, so that each of two competing queues gets it once.
        let create_probes = |color| {
            let body = format!("{color} to {} {:?}", target.address, target.capabilities);
            [(); 2].map(|()| ProtonMessage::from_text(&body).with_property("color", color))
        };
        client
            .send_all(target, COLORS.map(create_probes).as_flattened())
            .await?;
    }

    let mut routes = Routes::new();
    let mut rejected_count = 0;
    let mut rejecting_client = DirectClient::connect(broker).await?;
    for queue in &topology.queues {
        let depth = broker.get_depth(queue).await?;
        if depth == 0 {
            continue;
        }
        let mut receiver = rejecting_client
            .attach_receiver(&broker.get_queue_address(queue))
            .await?;
        let bodies = routes.entry(queue.clone()).or_default();
        for _ in 0..depth {
            let delivery: ReceivedDelivery = receiver.recv().await?;
            bodies.push(format!("{:?}", delivery.body()));
            if broker.kind() == Artemis {
                receiver.reject(&delivery, None).await?;
                rejected_count += 1;
            } else {
                receiver.accept(&delivery).await?;
            }
        }
        receiver.close().await?;
    }

    if broker.kind() == Artemis {
        let stock_queue = "DLQ::DLQ".to_owned();
        let dead_letter_queues = Vec::from_iter(topology.dead_letter_queues.iter().chain([&stock_queue]));
        let get_depths =
            || futures::future::try_join_all(dead_letter_queues.iter().map(|queue| broker.get_depth(queue)));
        let depths = wait_until(get_depths, |depths| depths.iter().sum::<u64>() == rejected_count).await?;
        for (queue, depth) in dead_letter_queues.iter().zip(depths) {
            let messages = client
                .receive_exactly(&broker.get_queue_address(queue), depth.try_into()?)
                .await?;
            routes.insert(
                (*queue).clone(),
                messages.iter().map(ProtonMessage::body_text).collect(),
            );
        }
    }
    routes.values_mut().for_each(|bodies| bodies.sort());
    Ok(routes)
}
