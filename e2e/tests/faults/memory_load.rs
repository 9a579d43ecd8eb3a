//! Runs seeded random loads against one sidecar under an enforced memory limit.
//!
//! Each round runs several loads at once for a fixed time, and then abandons them. A load may get any refusal. The
//! sidecar must not be killed, and after each round an unrelated destination must carry a body of the maximum size.
//! The sidecar is not restarted between rounds, so a fragmented heap and a leaked reservation both accumulate.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use e2e::harness::grpc::proto::{Property, SendRequest, property, settle::Action};
use e2e::harness::grpc::{self, ConsumeStream, PublishStream};
use e2e::harness::{Api, ApiRequest, Handler, HandlerResponse, Sidecar, TestContext, ms, secs, wait_until};
use e2e::proxy::Proxy;
use fastrand::Rng;
use futures::future::{pending, try_join_all};
use serde_json::{Map, Value, json};
use tokio::io::AsyncWriteExt;
use tokio::time::{sleep, timeout};

use crate::memory::{MIB, connect, ensure_within_memory_limit, get_chart_limit};

const PULLED_QUEUES: [&str; 3] = ["pulled0", "pulled1", "pulled2"];
/// Their handler accepts, fails and never responds, respectively.
const PUSHED_QUEUES: [&str; 3] = ["accepted", "failed", "stalled"];
const LOADS_PER_ROUND: usize = 6;
const ROUND_DURATION: Duration = secs(4);

#[derive(Clone, Copy, Debug)]
enum Operation {
    Send,
    SendOverHttp2,
    SendBatch,
    SendOverGrpc,
    Publish,
    /// Withholds the last byte of the body.
    StallUpload,
    Receive,
    ReceiveBatch,
    ReceiveAndNack,
    ReceiveAndKeepLease,
    /// Never reads the response.
    StallReceive,
    Consume,
    /// Grants credit, and never reads the stream.
    StallConsume,
    /// Stops the traffic to the broker for half of the round.
    StallBroker,
}

#[derive(Debug)]
struct Load {
    operation: Operation,
    queue: &'static str,
    caller_count: usize,
    body_bytes: usize,
    property_count: usize,
}

/// Returns a number from 1 to `max` whose logarithm is uniformly distributed, or sometimes `max` itself.
fn choose_magnitude(rng: &mut Rng, max: usize) -> usize {
    ((max as f64).powf(rng.f64() * 1.2) as usize).clamp(1, max)
}

impl Load {
    fn choose(rng: &mut Rng, is_sending: bool, max_body_bytes: usize) -> Self {
        use Operation::*;
        let (operations, queues) = if is_sending {
            let operations = [Send, SendOverHttp2, SendBatch, SendOverGrpc, Publish, StallUpload];
            (operations.to_vec(), [PULLED_QUEUES, PUSHED_QUEUES].concat())
        } else {
            let operations = [
                Receive,
                ReceiveBatch,
                ReceiveAndNack,
                ReceiveAndKeepLease,
                StallReceive,
                Consume,
                StallConsume,
                StallBroker,
            ];
            (operations.to_vec(), PULLED_QUEUES.to_vec())
        };
        Self {
            operation: operations[rng.usize(..operations.len())],
            queue: queues[rng.usize(..queues.len())],
            caller_count: choose_magnitude(rng, 500),
            body_bytes: choose_magnitude(rng, max_body_bytes / 64) * 64,
            property_count: [0, 0, 5, 250][rng.usize(..4)],
        }
    }
}

/// What the callers of one load share.
struct LoadRun<'a> {
    load: &'a Load,
    app: &'a Sidecar,
    proxy: &'a Proxy,
    h2c: Api,
    grpc: grpc::GrpcClient,
    body: Bytes,
    batch: Bytes,
    properties: Map<String, Value>,
    /// Limits the broker's backlog.
    remaining_bytes: AtomicUsize,
}

impl LoadRun<'_> {
    fn take_bytes(&self, byte_count: usize) -> bool {
        let subtract = |remaining: usize| remaining.checked_sub(byte_count.max(4096));
        self.remaining_bytes
            .try_update(Relaxed, Relaxed, subtract)
            .is_ok()
    }

    fn create_grpc_message(&self) -> grpc::proto::Message {
        let mut message = grpc::create_message(self.body.clone());
        let value = Some(property::Value::BoolValue(true));
        let to_entry = |name: &String| (name.clone(), Property { value: value.clone() });
        message.properties = self.properties.keys().map(to_entry).collect();
        message
    }

    async fn run_caller(&self) -> Result<()> {
        let (app, queue) = (self.app, self.load.queue);
        match self.load.operation {
            Operation::Send | Operation::SendOverHttp2 => {
                let api = if matches!(self.load.operation, Operation::Send) {
                    app
                } else {
                    &self.h2c
                };
                while self.take_bytes(self.body.len()) {
                    call(
                        api.send(queue, self.body.clone())
                            .header("Queueside-Properties", json!(self.properties)),
                    )
                    .await?;
                }
            }
            Operation::SendBatch => {
                while self.take_bytes(self.batch.len()) {
                    call(
                        app.post(&format!("/v1/send/{queue}/batch"))
                            .body(self.batch.clone()),
                    )
                    .await?;
                }
            }
            Operation::SendOverGrpc => {
                while self.take_bytes(self.body.len()) {
                    let request = SendRequest {
                        destination: queue.into(),
                        message: Some(self.create_grpc_message()),
                    };
                    let _ = self.grpc.clone().send(request).await;
                }
            }
            Operation::Publish => {
                if let Ok(stream) = PublishStream::open(&self.grpc).await {
                    for _ in (0..2000).take_while(|_| self.take_bytes(self.body.len())) {
                        stream.publish(0, queue, self.create_grpc_message());
                    }
                    pending::<()>().await;
                }
            }
            Operation::StallUpload => {
                let path = format!("/v1/send/{queue}");
                self.stall_request(&path, self.body.len() + 1, &self.body).await?;
            }
            Operation::StallReceive => {
                self.stall_request(&format!("/v1/receive/{queue}/batch?max=1000&lease=3s"), 0, b"")
                    .await?;
            }
            Operation::Receive | Operation::ReceiveAndNack | Operation::ReceiveAndKeepLease => loop {
                let Some(response) = call(app.receive(queue).query("lease", "3s")).await? else {
                    continue;
                };
                match self.load.operation {
                    Operation::Receive => call(app.settle(response.token(), "ack")).await?,
                    Operation::ReceiveAndNack => {
                        call(app.settle(response.token(), "nack").query("delay", "2s")).await?
                    }
                    _ => None,
                };
            },
            Operation::ReceiveBatch => loop {
                let Some(response) = call(app.receive_batch(queue, 10_000).query("lease", "3s")).await?
                else {
                    continue;
                };
                let messages: Vec<Value> = serde_json::from_slice(&response.body)?;
                let tokens: Vec<_> = messages.iter().map(|message| &message["token"]).collect();
                call(app.post("/v1/deliveries/ack").json(&json!(tokens))).await?;
            },
            Operation::Consume | Operation::StallConsume => {
                let Ok(mut stream) = ConsumeStream::open(&self.grpc, queue, 10_000).await else {
                    return Ok(());
                };
                if matches!(self.load.operation, Operation::StallConsume) {
                    pending::<()>().await;
                }
                while let Ok((token, _)) = stream.expect_delivery().await {
                    stream.settle(&token, Action::Ack);
                }
            }
            Operation::StallBroker => {
                self.proxy.pause_traffic();
                sleep(ROUND_DURATION / 2).await;
                self.proxy.clear_faults();
            }
        }
        Ok(())
    }

    async fn stall_request(&self, path: &str, length: usize, body: &[u8]) -> Result<()> {
        let mut connection = connect(self.app).await?;
        let head = format!("POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {length}\r\n\r\n");
        // The sidecar may refuse the request and close the connection.
        let _ = connection.write_all(head.as_bytes()).await;
        let _ = connection.write_all(body).await;
        pending().await
    }
}

/// Returns a response with status 200. A refusal or a closed connection is expected, and an internal error is not.
async fn call(request: ApiRequest) -> Result<Option<e2e::harness::ApiResponse>> {
    match request.await {
        Ok(response) if response.status == 200 => return Ok(Some(response)),
        Ok(response) if response.status == 204 => return Ok(None),
        Ok(response) => ensure!(!matches!(response.status, 400 | 404 | 500), "{response:?}"),
        Err(_) => {}
    }
    sleep(ms(100)).await;
    Ok(None)
}

async fn run_load(load: &Load, app: &Sidecar, proxy: &Proxy, max_body_bytes: usize) -> Result<()> {
    let properties: Map<_, _> = (0..load.property_count)
        .map(|index| (format!("p{index}"), json!(true)))
        .collect();
    let text = "x".repeat(load.body_bytes.min(max_body_bytes - 8192));
    let item = json!({"text": format!("\n{text}"), "properties": properties}).to_string();
    let item_count = (max_body_bytes / (item.len() + 2)).clamp(1, 10_000);
    let run = LoadRun {
        load,
        app,
        proxy,
        h2c: Api::from_h2c(&app.url)?,
        grpc: app.connect_grpc().await?,
        body: vec![7; load.body_bytes].into(),
        batch: format!("[{}]", vec![item; item_count].join(",")).into(),
        properties,
        remaining_bytes: AtomicUsize::new(32 * max_body_bytes),
    };
    try_join_all((0..load.caller_count).map(|_| run.run_caller())).await?;
    Ok(())
}

async fn run_rounds(context: &TestContext, seed: u64, round_count: usize, limit_bytes: usize) -> Result<()> {
    let max_body_bytes = if limit_bytes == 64 * MIB {
        3 * MIB
    } else {
        16 * MIB
    };
    let proxy = context.start_proxy().await?;
    let handler = Handler::start(|request| match request.path.rsplit('/').next() {
        Some("accepted") => HandlerResponse::ok(),
        Some("failed") => HandlerResponse::from_status(500),
        _ => HandlerResponse::ok().with_delay(secs(3600)),
    })?;
    let to_entry = |queue: &&str| json!({"queue": queue});
    let mut receive: Vec<_> = PULLED_QUEUES.iter().chain(&["probe"]).map(to_entry).collect();
    let send = [receive.clone(), PUSHED_QUEUES.iter().map(to_entry).collect()].concat();
    for queue in PUSHED_QUEUES {
        let push = json!({"url": format!("{}/{queue}", handler.url()), "concurrency": {"max": 200}, "timeout": "1h"});
        receive.push(json!({"queue": queue, "push": push, "retry": {"initial": "20s"}}));
    }
    let spec = json!({"send": send, "receive": receive});
    let app = context.declare_app(spec).with_memory_limit(limit_bytes).await?;

    let mut rng = Rng::with_seed(seed);
    for round in 0..round_count {
        let loads: Vec<_> = (0..LOADS_PER_ROUND)
            .map(|index| Load::choose(&mut rng, index % 3 != 0, max_body_bytes))
            .collect();
        let run_round = async {
            let runs = loads
                .iter()
                .map(|load| run_load(load, &app, &proxy, max_body_bytes));
            timeout(ROUND_DURATION, try_join_all(runs))
                .await
                .ok()
                .transpose()?;
            proxy.clear_faults();
            app.process.ensure_running()?;
            check_probe_destination(&app, max_body_bytes).await
        };
        run_round
            .await
            .with_context(|| format!("seed {seed}, round {round}: {loads:#?}"))?;
    }
    ensure_within_memory_limit(&app, &format!("{round_count} rounds of seed {seed}"))?;
    app.kill().await?;
    for queue in [PULLED_QUEUES, PUSHED_QUEUES].concat() {
        context
            .broker
            .delete_queue(&context.get_name_on_broker(queue))
            .await?;
    }
    Ok(())
}

async fn check_probe_destination(app: &Sidecar, max_body_bytes: usize) -> Result<()> {
    let body = Bytes::from(vec![9; max_body_bytes]);
    let get_send_status = || async { Ok(app.send("probe", body.clone()).await?.status) };
    wait_until(get_send_status, |status| *status == 200).await?;
    ensure!(
        app.receive_and_ack("probe").await?.body == body,
        "the probe has changed"
    );
    Ok(())
}

fn get_first_seed() -> Result<u64> {
    let seed = std::env::var("QUEUESIDE_FAULT_SEED").map_or(Ok(1), |seed| seed.parse());
    seed.context("QUEUESIDE_FAULT_SEED must be an integer")
}

pub async fn random_loads_stay_within_64_mib(context: TestContext) -> Result<()> {
    run_rounds(&context, get_first_seed()?, 4, 64 * MIB).await
}

pub async fn many_random_loads_stay_within_64_mib_and_the_chart_limit(context: TestContext) -> Result<()> {
    let first_seed = get_first_seed()?;
    for seed in first_seed..first_seed + 8 {
        let limit_bytes = if seed % 2 == 1 {
            64 * MIB
        } else {
            get_chart_limit()?
        };
        let context = TestContext::new(context.broker.clone())?;
        let result = run_rounds(&context, seed, 12, limit_bytes).await;
        result
            .and_then(|()| context.ensure_no_panic())
            .with_context(|| context.format_logs())?;
    }
    Ok(())
}
