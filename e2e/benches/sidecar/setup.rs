//! Sets up the queues that a group of cases shares, and executes runs on them.

use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use e2e::fixtures::{BrokerKind, TestBroker, allocate_port, retry_until_ok};
use e2e::harness::TestContext;
use e2e::usage;
use futures::{StreamExt, TryStreamExt, stream};
use http::Method;
use serde_json::{Value, json};
use tokio::net::{TcpListener, UnixListener};
use tokio::task::JoinSet;

use crate::camel::Camel;
use crate::case::{BATCH_SIZE, Case, Operation, Via};
use crate::dapr::Dapr;
use crate::load::handler::{self, Handler};
use crate::load::http::Server;
use crate::load::responder::Responder;
use crate::load::{direct, grpc, http_api};
use crate::options::PeerPrograms;
use crate::process_under_test::ProcessUnderTest;
use crate::recorder::{MeasuredPids, Recorder, RunLength};
use crate::results::Sample;

pub const ENDPOINT: &str = "app";
/// A run that takes longer is considered stuck.
const RUN_TIMEOUT: Duration = Duration::from_secs(180);

pub struct GroupSetup {
    context: TestContext,
    queues: Vec<String>,
    /// Dapr declares the queue that it consumes, which fails for a queue with the operator's arguments.
    dapr_queue: String,
    peers: PeerPrograms,
    camel: Option<Camel>,
}

/// The push handler and its address.
struct App {
    handler: Rc<Handler>,
    port: u16,
    url: String,
    _tasks: JoinSet<()>,
}

impl GroupSetup {
    pub async fn set_up(broker: Arc<TestBroker>, cases: &[Case], peers: PeerPrograms) -> Result<Self> {
        let count = cases.iter().map(|case| case.destinations).max().unwrap_or(1);
        let queues: Vec<_> = (0..count).map(|index| format!("q{index}")).collect();
        let context = TestContext::new(broker)?;
        let dapr_queue = "dapr".to_owned();
        let mut setup = Self {
            context,
            queues,
            dapr_queue,
            peers,
            camel: None,
        };
        let _ = setup
            .context
            .declare_app(json!({"send": setup.create_entries(count, json!({}))}));
        setup.context.apply().await?;
        setup
            .context
            .broker
            .create_queue(&setup.context.get_name_on_broker(&setup.dapr_queue))
            .await?;
        if let Some(callers) = cases
            .iter()
            .filter(|case| Via::CAMEL.contains(&case.via))
            .map(|case| case.callers)
            .max()
        {
            setup.camel = Some(Camel::start(&setup.context, &setup.queues[0], callers).await?);
        }
        Ok(setup)
    }

    /// Deletes the group's queues, because idle queues use broker resources that would affect later cases.
    pub async fn delete_queues(self) -> Result<()> {
        let names = self.context.broker.list_queue_names().await?;
        let group_queues = names
            .iter()
            .filter(|name| name.contains(&self.context.namespace) && !name.starts_with("amq."));
        stream::iter(group_queues)
            .map(Ok)
            .try_for_each_concurrent(8, |name| self.context.broker.delete_queue(name))
            .await
    }

    /// Executes one run, and checks that the broker then has exactly the messages that the load generator counted.
    pub async fn run(&self, case: Case, run_length: RunLength) -> Result<Sample> {
        let prefill_count = match run_length {
            RunLength::Messages(count) => count,
            RunLength::Time(_) if case.operation == Operation::Browse => BATCH_SIZE,
            RunLength::Time(_) => 0,
        };
        if prefill_count > 0 {
            let prefill_case = Case::new(case.broker, Operation::Batch).size(case.size);
            self.run_direct(
                prefill_case,
                self.get_queues(case),
                &self.create_recorder(prefill_case, RunLength::Messages(prefill_count), None)?,
            )
            .await?;
        }
        let start_responder = || {
            Responder::start(
                self.context.broker.clone(),
                self.context.get_queue_address(&self.queues[0]),
            )
        };
        let responder = case.operation.is_request().then(start_responder);
        let measured = tokio::time::timeout(RUN_TIMEOUT, self.measure(case, run_length)).await;
        let reply_count = responder.map(Responder::stop).transpose()?;
        let (sample, message_count) = measured
            .context("the run timed out")
            .flatten()
            .with_context(|| self.context.format_logs())?;
        ensure!(
            reply_count.is_none_or(|reply_count| reply_count == message_count),
            "the responder replied to {reply_count:?} requests, expected {message_count}"
        );
        ensure!(
            !case.operation.drains_queue() || message_count == prefill_count,
            "received {message_count} messages, expected {prefill_count}"
        );
        let expected_depth = match case.operation {
            Operation::Browse => prefill_count,
            operation if operation.drains_queue() || operation.is_request() => 0,
            _ => message_count,
        };
        self.wait_for_total_depth(self.get_queues(case), expected_depth)
            .await?;
        self.purge(case).await?;
        Ok(sample)
    }

    async fn measure(&self, case: Case, run_length: RunLength) -> Result<(Sample, u64)> {
        let app = self.start_app(case).await?;
        let create_recorder_for = |pid| {
            let recorder = self.create_recorder(case, run_length, Some(pid))?;
            app.handler.set_recorder(&recorder);
            anyhow::Ok(recorder)
        };
        let is_push = matches!(case.operation, Operation::Push | Operation::SlowPush);
        let names = self.get_queues(case);
        let (recorder, measured) = match case.via {
            Via::Direct => {
                let recorder = self.create_recorder(case, run_length, None)?;
                self.run_direct(case, names, &recorder).await?;
                return Ok((
                    Sample {
                        timing: recorder.timing()?,
                        ..Sample::default()
                    },
                    recorder.messages(),
                ));
            }
            Via::Camel | Via::CamelExclusive => {
                let camel = self.camel.as_ref().context("Camel is not running")?;
                let recorder = create_recorder_for(camel.measured.process.pid())?;
                camel.run_case(case, &recorder).await?;
                return Ok((create_sample(&recorder, &camel.measured)?, recorder.messages()));
            }
            Via::Dapr | Via::DaprMany | Via::DaprGrpc => {
                let daprd = self.peers.daprd.as_deref().context("--daprd is not set")?;
                self.declare_endpoint(Case::new(case.broker, Operation::Send), &app)
                    .await?;
                let started = Instant::now();
                let dapr = Dapr::spawn(daprd, &self.context, case, &names[0], is_push.then_some(app.port))?;
                let recorder = create_recorder_for(dapr.process.pid())?;
                let measured = ProcessUnderTest::wait_until_ready(
                    dapr.process.clone(),
                    started,
                    dapr.http_port,
                    Dapr::READY_PATH,
                )
                .await?;
                if is_push {
                    recorder.wait_until_finished().await;
                    // Dapr still has to write its last acks, and their completion is not observable.
                    tokio::time::sleep(Duration::from_millis(300)).await;
                } else {
                    dapr.publish(case, &recorder).await?;
                }
                (recorder, measured)
            }
            Via::Http | Via::H2c | Via::Unix | Via::Grpc | Via::Baseline => {
                self.declare_endpoint(case, &app).await?;
                let port = allocate_port()?;
                let admin_port = allocate_port()?;
                let mut builder = self
                    .context
                    .build_sidecar(ENDPOINT)
                    .arg("--listen", format!("127.0.0.1:{port}"));
                if case.via == Via::Baseline {
                    builder =
                        builder.with_program(self.peers.baseline.clone().context("--baseline is not set")?);
                }
                let started = Instant::now();
                let sidecar = builder
                    .arg("--admin-listen", format!("127.0.0.1:{admin_port}"))
                    .spawn()
                    .await?;
                let recorder = create_recorder_for(sidecar.process.pid())?;
                let measured =
                    ProcessUnderTest::wait_until_ready(sidecar.process, started, admin_port, "/readyz")
                        .await?;
                match case.via {
                    Via::Grpc => grpc::run_case(case, port, names, &recorder).await?,
                    Via::H2c => http_api::run_case(case, &Server::H2c(port), names, &recorder).await?,
                    Via::Unix => {
                        http_api::run_case(case, &Server::Unix(sidecar.socket), names, &recorder).await?
                    }
                    _ => http_api::run_case(case, &Server::Http1(port), names, &recorder).await?,
                }
                (recorder, measured)
            }
        };
        let mut sample = create_sample(&recorder, &measured)?;
        if case.operation == Operation::SlowPush {
            let reached = app.handler.find_ramp_up_end(case.callers);
            sample.ramp_up_s = Some((reached.unwrap_or_else(Instant::now) - measured.started).as_secs_f64());
        }
        measured.process.stop().await?;
        Ok((sample, recorder.messages()))
    }

    fn get_queues(&self, case: Case) -> &[String] {
        match (case.via, case.operation) {
            (Via::Dapr, Operation::Push) => std::slice::from_ref(&self.dapr_queue),
            _ => &self.queues[..case.destinations],
        }
    }

    fn create_recorder(
        &self,
        case: Case,
        run_length: RunLength,
        measured: Option<u32>,
    ) -> Result<Rc<Recorder>> {
        Ok(Recorder::new(
            run_length,
            case.offered,
            MeasuredPids {
                measured,
                broker: self.context.broker.get_running_process()?.pid(),
            },
        ))
    }

    async fn run_direct(&self, case: Case, names: &[String], recorder: &Rc<Recorder>) -> Result<()> {
        let queues: Vec<_> = names
            .iter()
            .map(|queue| self.context.get_queue_address(queue))
            .collect();
        direct::run(case, &self.context.broker, &queues, recorder).await
    }

    async fn start_app(&self, case: Case) -> Result<App> {
        let port = allocate_port()?;
        let slow = case.operation == Operation::SlowPush;
        let (url, (handler, _tasks)) = if case.via == Via::Unix {
            let socket = self.context.directory().join(format!("app-{port}.sock"));
            (
                format!("unix:{}:", socket.display()),
                Handler::serve(UnixListener::bind(socket)?, slow),
            )
        } else {
            (
                format!("http://127.0.0.1:{port}"),
                Handler::serve(TcpListener::bind(("127.0.0.1", port)).await?, slow),
            )
        };
        Ok(App {
            handler,
            port,
            url: url + handler::PATH,
            _tasks,
        })
    }

    /// Applies an Endpoint with default settings, except for those that `case` measures.
    async fn declare_endpoint(&self, case: Case, app: &App) -> Result<()> {
        let create_entries_with = |settings| self.create_entries(case.destinations, settings);
        let push = json!({"push": {"url": app.url, "concurrency": {"min": 1, "max": case.callers}}});
        let spec = match case.operation {
            Operation::Unconfirmed => json!({"send": create_entries_with(json!({"confirm": false}))}),
            Operation::Request => json!({"request": create_entries_with(json!({}))}),
            Operation::Unpooled => {
                json!({"request": create_entries_with(json!({})), "pool": {"replyQueues": {"size": 0}, "idleTimeout": "0s"}})
            }
            Operation::Push | Operation::SlowPush => json!({"receive": create_entries_with(push)}),
            Operation::Pull
            | Operation::PullNext
            | Operation::PullBatch
            | Operation::Backlog
            | Operation::Browse => {
                json!({"receive": create_entries_with(json!({}))})
            }
            Operation::Send | Operation::Batch | Operation::Transaction | Operation::Tree => {
                json!({"send": create_entries_with(json!({}))})
            }
        };
        let _ = self.context.declare_app(spec);
        self.context.apply().await
    }

    fn create_entries(&self, count: usize, settings: Value) -> Vec<Value> {
        let entry = |queue: &String| {
            let mut entry = settings.clone();
            entry["queue"] = json!(queue);
            entry
        };
        self.queues[..count].iter().map(entry).collect()
    }

    /// Waits until `queues` have no consumers, whose unacked messages the depth would omit, and have `expected`
    /// messages in total.
    async fn wait_for_total_depth(&self, queues: &[String], expected: u64) -> Result<()> {
        retry_until_ok("the broker's count to match", || async {
            let counts = stream::iter(queues).map(async |queue| {
                let counts = self
                    .context
                    .broker
                    .get_queue_counts(&self.context.get_name_on_broker(queue))
                    .await?;
                counts.with_context(|| format!("queue {queue} does not exist"))
            });
            let counts: Vec<_> = counts.buffer_unordered(8).try_collect().await?;
            let total_depth: u64 = counts.iter().map(|queue| queue.depth).sum();
            let consumers: u64 = counts.iter().map(|queue| queue.consumers).sum();
            ensure!(consumers == 0, "{consumers} consumers are still attached");
            ensure!(
                total_depth == expected,
                "the broker has {total_depth} messages, expected {expected}"
            );
            Ok(())
        })
        .await
    }

    pub async fn purge(&self, case: Case) -> Result<()> {
        stream::iter(self.get_queues(case))
            .map(Ok)
            .try_for_each_concurrent(8, |queue| self.purge_queue(queue))
            .await
    }

    async fn purge_queue(&self, queue: &str) -> Result<()> {
        let broker = &self.context.broker;
        let name = self.context.get_name_on_broker(queue);
        let (selector, operation) = match broker.kind() {
            BrokerKind::RabbitMq => {
                broker
                    .send_rabbitmq_request(Method::DELETE, &format!("queues/%2F/{name}/contents"), None)
                    .await?;
                return Ok(());
            }
            BrokerKind::Artemis => (
                format!(
                    r#"component=addresses,address="{name}",subcomponent=queues,routing-type="anycast",queue="{name}""#
                ),
                "removeAllMessages()",
            ),
            BrokerKind::Classic => (format!("destinationType=Queue,destinationName={name}"), "purge()"),
        };
        let mbean = format!("{},{selector}", broker.mbean());
        broker
            .send_jolokia_request(json!({"type": "exec", "mbean": mbean, "operation": operation}))
            .await?;
        Ok(())
    }
}

fn create_sample(recorder: &Recorder, measured: &ProcessUnderTest) -> Result<Sample> {
    let mib = |kib: u64| Some(kib as f64 / 1024.0);
    Ok(Sample {
        timing: recorder.timing()?,
        ready_ms: Some(measured.ready_after.as_secs_f64() * 1e3),
        idle_mib: mib(measured.idle_kib),
        peak_mib: mib(usage::read_peak_resident_kib(measured.process.pid())?),
        ramp_up_s: None,
    })
}
