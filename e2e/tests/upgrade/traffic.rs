//! Continuous sends, receives, rejects and requests through replicas of two Endpoints.
//!
//! `shop/checkout` sends orders and events, and requests prices. `billing/warehouse`, in another namespace, consumes
//! the orders, has a Shared and a PerPod subscription to the events, and responds to the requests. Every failed call
//! is recorded, and fails the test at its next check.

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use e2e::fixtures::{BrokerKind, ProtonMessage, Release, retry_until_ok};
use e2e::harness::{Api, ms};
use parking_lot::Mutex;
use serde_json::Value;
use tokio::task::JoinSet;
use tokio::time::sleep;

use crate::cluster::{Cluster, Configs, build_resource};
use crate::pod::{Pod, PodSpec};

const SEND_INTERVAL: Duration = ms(100);
const DEAD_LETTER_QUEUE: &str = "shop.failed-orders";

/// Returns the resources that the traffic uses.
pub fn build_manifests(kind: BrokerKind) -> Vec<Value> {
    let allow = "allow: [{namespace: billing, verbs: [receive]}]";
    let limits = if kind == BrokerKind::Classic {
        ""
    } else {
        ", maxMessages: 10000, maxBytes: 64Mi"
    };
    let receive = "receive: [{queue: orders, namespace: shop}, {queue: pricing, namespace: shop}, \
        {topic: events, namespace: shop}, {topic: events, namespace: shop, as: live, subscription: {mode: PerPod}}]";
    vec![
        build_resource(
            "Queue",
            "shop/orders",
            format!("{allow}, deadLetterQueue: failed-orders{limits}"),
        ),
        build_resource("Queue", "shop/failed-orders", ""),
        build_resource("Queue", "shop/pricing", allow),
        build_resource("Topic", "shop/events", allow),
        build_resource(
            "Endpoint",
            "shop/checkout",
            "send: [{queue: orders}, {topic: events}], request: [{queue: pricing}]",
        ),
        build_resource("Endpoint", "billing/warehouse", receive),
    ]
}

/// One kind of call that each replica makes in a loop.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Workload {
    Send(&'static str),
    Receive(&'static str),
    Request,
    Respond,
}

const PRODUCER_WORKLOADS: [Workload; 3] = [
    Workload::Send("orders"),
    Workload::Send("events"),
    Workload::Request,
];
const CONSUMER_WORKLOADS: [Workload; 4] = [
    Workload::Receive("orders"),
    Workload::Receive("events"),
    Workload::Receive("live"),
    Workload::Respond,
];

/// A successful call by the replica with the given index.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Progress {
    Call(usize, Workload),
    Reject(usize),
    Reply { requester: usize, responder: usize },
}

#[derive(Default)]
struct Ledger {
    next_number: u64,
    /// The destination and body of each message whose send was confirmed.
    confirmed: BTreeSet<(&'static str, String)>,
    /// The source and body of each message that was acked or rejected.
    settled: BTreeSet<(&'static str, String)>,
    rejected_orders: BTreeSet<String>,
    progress: BTreeSet<Progress>,
    failures: Vec<String>,
}

/// A sidecar and the tasks that call it.
struct App {
    pod: Pod,
    is_stopping: Arc<AtomicBool>,
    tasks: JoinSet<()>,
}

impl App {
    /// Lets each task finish its call, and then stops the sidecar.
    async fn stop(self) -> Result<()> {
        self.is_stopping.store(true, Ordering::Relaxed);
        self.tasks.join_all().await;
        self.pod.stop().await
    }
}

/// One pod of each Endpoint, with the same release.
struct Replica {
    index: usize,
    producer: App,
    consumer: App,
}

/// The running replicas and the record of their calls.
pub struct Traffic {
    cluster: Arc<Cluster>,
    ledger: Arc<Mutex<Ledger>>,
    replicas: VecDeque<Replica>,
}

impl Traffic {
    /// Starts with no replica.
    pub fn new(cluster: &Arc<Cluster>) -> Self {
        Self {
            cluster: cluster.clone(),
            ledger: Arc::default(),
            replicas: VecDeque::new(),
        }
    }

    /// Adds a replica. Its consumer gets new configs after `config_delay`, and its producer after half of that.
    pub async fn start_replica(
        &mut self,
        release: Release,
        config_delay: Duration,
        configs: &Configs,
    ) -> Result<()> {
        let index = self.replicas.back().map_or(0, |replica| replica.index + 1);
        let create_spec = |endpoint, config_delay| PodSpec {
            endpoint,
            release,
            config_delay,
            initial_configs: configs,
        };
        let (producer, consumer) = tokio::try_join!(
            self.start_app(
                index,
                create_spec("shop/checkout", config_delay / 2),
                &PRODUCER_WORKLOADS
            ),
            self.start_app(
                index,
                create_spec("billing/warehouse", config_delay),
                &CONSUMER_WORKLOADS
            ),
        )?;
        self.replicas.push_back(Replica {
            index,
            producer,
            consumer,
        });
        Ok(())
    }

    async fn start_app(
        &self,
        replica_index: usize,
        spec: PodSpec<'_>,
        workloads: &[Workload],
    ) -> Result<App> {
        let release = spec.release;
        let pod = Pod::start(&self.cluster, spec).await?;
        let is_stopping = Arc::new(AtomicBool::new(false));
        let mut tasks = JoinSet::new();
        for &workload in workloads {
            let caller = Caller {
                api: pod.clone(),
                replica_index,
                ledger: self.ledger.clone(),
            };
            let is_stopping = is_stopping.clone();
            tasks.spawn(async move {
                while !is_stopping.load(Ordering::Relaxed) {
                    if let Err(error) = caller.run_workload(workload).await {
                        let failure =
                            format!("replica {replica_index} ({release:?}), {workload:?}: {error:#}");
                        caller.ledger.lock().failures.push(failure);
                        sleep(SEND_INTERVAL).await;
                    }
                }
            });
        }
        Ok(App {
            pod,
            is_stopping,
            tasks,
        })
    }

    /// Stops the replica that was started first, as a rolling update does.
    pub async fn stop_oldest_replica(&mut self) -> Result<()> {
        let replica = self.replicas.pop_front().context("there is no replica")?;
        replica.producer.stop().await?;
        replica.consumer.stop().await
    }

    /// Waits until every pod's config file is current.
    pub async fn wait_for_configs(&self) -> Result<()> {
        for replica in &self.replicas {
            replica.producer.pod.wait_for_config(&self.cluster).await?;
            replica.consumer.pod.wait_for_config(&self.cluster).await?;
        }
        Ok(())
    }

    /// Waits until every replica has again made every kind of call, and has had a reply from every replica. Fails if
    /// any call has failed so far.
    pub async fn wait_for_progress(&self, phase: &str) -> Result<()> {
        let mut expected = BTreeSet::new();
        for &Replica { index, .. } in &self.replicas {
            expected.extend(
                PRODUCER_WORKLOADS
                    .iter()
                    .chain(&CONSUMER_WORKLOADS)
                    .map(|workload| Progress::Call(index, *workload)),
            );
            expected.insert(Progress::Reject(index));
            expected.extend(self.replicas.iter().map(|responder| Progress::Reply {
                requester: index,
                responder: responder.index,
            }));
        }
        self.ledger.lock().progress.clear();
        let result = retry_until_ok("every kind of call to succeed", async || {
            let ledger = self.ledger.lock();
            let missing: Vec<_> = expected.difference(&ledger.progress).collect();
            ensure!(
                missing.is_empty() || !ledger.failures.is_empty(),
                "missing {missing:?}"
            );
            Ok(())
        })
        .await;
        self.ensure_no_failure()
            .and(result)
            .with_context(|| phase.to_owned())
    }

    fn ensure_no_failure(&self) -> Result<()> {
        let failures = &self.ledger.lock().failures;
        ensure!(
            failures.is_empty(),
            "{} calls failed, first:\n{}",
            failures.len(),
            failures[..failures.len().min(5)].join("\n")
        );
        Ok(())
    }

    /// Stops all replicas. Checks that every confirmed message was received, and that Proton finds every rejected
    /// order in the dead-letter queue.
    pub async fn stop_and_verify(mut self) -> Result<()> {
        let mut consumers = Vec::new();
        while let Some(replica) = self.replicas.pop_front() {
            replica.producer.stop().await?;
            consumers.push(replica.consumer);
        }
        retry_until_ok("every confirmed message to be received", async || {
            let ledger = self.ledger.lock();
            let missing: Vec<_> = ledger.confirmed.difference(&ledger.settled).collect();
            ensure!(missing.is_empty(), "missing {missing:?}");
            Ok(())
        })
        .await?;
        futures::future::try_join_all(consumers.into_iter().map(App::stop)).await?;
        self.ensure_no_failure()?;

        let broker = &self.cluster.broker;
        let client = broker.connect_client().await?;
        let mut missing_orders = self.ledger.lock().rejected_orders.clone();
        let rejected_count = missing_orders.len();
        while !missing_orders.is_empty() {
            let dead_letters = client
                .receive_exactly(&broker.get_queue_address(DEAD_LETTER_QUEUE), missing_orders.len())
                .await;
            let dead_letters =
                dead_letters.with_context(|| format!("rejected orders are missing: {missing_orders:?}"))?;
            for body in dead_letters.iter().map(ProtonMessage::body_text) {
                missing_orders.remove(&body);
            }
        }
        let confirmed_count = self.ledger.lock().confirmed.len();
        println!(
            "{}: {confirmed_count} confirmed sends and {rejected_count} rejects, none lost",
            broker.kind()
        );
        Ok(())
    }
}

/// Makes one replica's calls, and records them.
struct Caller {
    api: Api,
    replica_index: usize,
    ledger: Arc<Mutex<Ledger>>,
}

impl Caller {
    async fn run_workload(&self, workload: Workload) -> Result<()> {
        match workload {
            Workload::Send(destination) => self.send_message(destination).await,
            Workload::Receive(source) => self.receive_message(source).await,
            Workload::Request => self.send_request().await,
            Workload::Respond => self.send_reply().await,
        }
    }

    fn record_progress(&self, workload: Workload) {
        self.ledger
            .lock()
            .progress
            .insert(Progress::Call(self.replica_index, workload));
    }

    /// Waits for a random time, so that round-robin dispatch does not always pair the same replicas, and returns a
    /// unique body.
    async fn wait_for_next_body(&self) -> String {
        sleep(SEND_INTERVAL.mul_f32(0.5 + fastrand::f32())).await;
        let mut ledger = self.ledger.lock();
        ledger.next_number += 1;
        ledger.next_number.to_string()
    }

    async fn send_message(&self, destination: &'static str) -> Result<()> {
        let body = self.wait_for_next_body().await;
        self.api
            .send(destination, body.clone())
            .expect_status(200)
            .await?;
        self.ledger.lock().confirmed.insert((destination, body));
        self.record_progress(Workload::Send(destination));
        Ok(())
    }

    /// Returns the next message's token and body, or `None` if none arrives within a second.
    async fn poll_message(&self, source: &str) -> Result<Option<(String, String)>> {
        let response = self.api.receive(source).query("wait", "1s").await?;
        ensure!(
            [200, 204].contains(&response.status),
            "receive failed: {response:?}"
        );
        Ok((response.status == 200).then(|| (response.token().to_owned(), response.text())))
    }

    /// Acks the next message, or rejects it if it is an order whose number ends in 0 or 5.
    async fn receive_message(&self, source: &'static str) -> Result<()> {
        let Some((token, body)) = self.poll_message(source).await? else {
            return Ok(());
        };
        if source == "orders" && body.ends_with(['0', '5']) {
            self.api.settle(&token, "reject").expect_status(204).await?;
            let mut ledger = self.ledger.lock();
            ledger.rejected_orders.insert(body.clone());
            ledger.progress.insert(Progress::Reject(self.replica_index));
        } else {
            self.api.settle(&token, "ack").expect_status(204).await?;
            self.record_progress(Workload::Receive(source));
        }
        self.ledger.lock().settled.insert((source, body));
        Ok(())
    }

    async fn send_request(&self) -> Result<()> {
        let body = self.wait_for_next_body().await;
        let reply = self
            .api
            .send_request("pricing", body.clone())
            .expect_status(200)
            .await?
            .text();
        let responder = reply
            .strip_prefix(&format!("{body} from "))
            .and_then(|index| index.parse().ok());
        let responder = responder.with_context(|| format!("request {body} got the reply {reply:?}"))?;
        self.ledger.lock().progress.insert(Progress::Reply {
            requester: self.replica_index,
            responder,
        });
        self.record_progress(Workload::Request);
        Ok(())
    }

    async fn send_reply(&self) -> Result<()> {
        let Some((token, body)) = self.poll_message("pricing").await? else {
            return Ok(());
        };
        let reply = format!("{body} from {}", self.replica_index);
        self.api
            .settle(&token, "reply")
            .body(reply)
            .expect_status(204)
            .await?;
        self.record_progress(Workload::Respond);
        Ok(())
    }
}
