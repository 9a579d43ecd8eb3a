//! Runs Dapr's sidecar on the same broker, with the fastest settings that lose no message.

use std::collections::HashMap;
use std::path::Path;
use std::rc::Rc;
use std::sync::Arc;

use anyhow::{Context, Result};
use bytes::Bytes;
use e2e::fixtures::{Process, allocate_port};
use e2e::harness::TestContext;
use serde_json::{Value, json};
use tokio::process::Command;

use crate::case::{Case, Via};
use crate::load::http::Server;
use crate::load::{grpc, handler, http_api};
use crate::recorder::Recorder;

/// The maximum, because Dapr stores this setting in one byte.
const PREFETCH: u8 = 255;

pub struct Dapr {
    pub process: Arc<Process>,
    pub http_port: u16,
    grpc_port: u16,
    components: Vec<String>,
    topic: String,
}

#[derive(Clone, PartialEq, prost::Message)]
struct PublishEventRequest {
    #[prost(string, tag = 1)]
    pubsub_name: String,
    #[prost(string, tag = 2)]
    topic: String,
    #[prost(bytes = "bytes", tag = 3)]
    data: Bytes,
    #[prost(map = "string, string", tag = 5)]
    metadata: HashMap<String, String>,
}

impl Dapr {
    pub const READY_PATH: &str = "/v1.0/healthz/outbound";

    /// Spawns Dapr. With `app_port`, it pushes the messages of `queue` to that port.
    pub fn spawn(
        daprd: &Path,
        context: &TestContext,
        case: Case,
        queue: &str,
        app_port: Option<u16>,
    ) -> Result<Self> {
        // A component waits for each confirm under a lock, so concurrent sends need several components.
        let count = if case.via == Via::Dapr { 1 } else { case.callers };
        let components: Vec<_> = (0..count).map(|index| format!("rabbitmq{index}")).collect();
        // Dapr publishes to a fanout exchange, and the operator has bound one to the queue.
        let config = context.read_config(crate::setup::ENDPOINT)?;
        let address = &config
            .send
            .values()
            .next()
            .context("the Endpoint has no send entry")?
            .destination
            .terminus
            .address;
        let topic = address.trim_start_matches("/exchanges/").to_owned();

        let mut resources: Vec<_> = components
            .iter()
            .map(|name| build_component(context, name))
            .collect();
        resources
            .extend(app_port.map(|_| build_subscription(&components[0], &context.get_name_on_broker(queue))));
        std::fs::create_dir_all(context.directory().join("dapr"))?;
        context.write_file(
            "dapr/resources.yaml",
            &resources
                .iter()
                .map(|resource| format!("---\n{resource}\n"))
                .collect::<String>(),
        )?;
        let settings = context.write_file(
            "dapr.yaml",
            &build_configuration(&context.directory().join("dapr.db")).to_string(),
        )?;

        let http_port = allocate_port()?;
        let grpc_port = allocate_port()?;
        let mut command = Command::new(daprd);
        // By default, Dapr listens on every interface and looks up the machine's external address.
        command.env_clear().env("DAPR_HOST_IP", "127.0.0.1");
        for flag in [
            "--dapr-listen-addresses",
            "--dapr-internal-grpc-listen-address",
            "--metrics-listen-address",
        ] {
            command.args([flag, "127.0.0.1"]);
        }
        let ports = [
            ("--dapr-http-port", http_port),
            ("--dapr-grpc-port", grpc_port),
            ("--dapr-internal-grpc-port", allocate_port()?),
            ("--metrics-port", allocate_port()?),
        ];
        for (flag, port) in ports.into_iter().chain(app_port.map(|port| ("--app-port", port))) {
            command.args([flag, &port.to_string()]);
        }
        command.args([
            "--app-id",
            "bench",
            "--log-level",
            "warn",
            "--max-body-size",
            "16Mi",
        ]);
        command
            .arg("--config")
            .arg(settings)
            .arg("--resources-path")
            .arg(context.directory().join("dapr"));
        Ok(Self {
            process: context.spawn_process("daprd", &mut command)?,
            http_port,
            grpc_port,
            components,
            topic,
        })
    }

    pub async fn publish(&self, case: Case, recorder: &Rc<Recorder>) -> Result<()> {
        let topic = self.topic.clone();
        if case.via != Via::DaprGrpc {
            let path = |component| format!("/v1.0/publish/{component}/{topic}?metadata.rawPayload=true");
            return http_api::post_messages(
                case,
                &Server::Http1(self.http_port),
                self.components.iter().map(path).collect(),
                recorder,
            )
            .await;
        }
        let metadata = [("rawPayload".to_owned(), "true".to_owned())].into();
        let event = PublishEventRequest {
            pubsub_name: String::new(),
            topic,
            data: case.size.body().into(),
            metadata,
        };
        grpc::run_unary_callers(
            case,
            self.grpc_port,
            &self.components,
            recorder,
            async move |channel, pubsub_name| {
                let mut client = tonic::client::Grpc::new(channel);
                client.ready().await?;
                let request = tonic::Request::new(PublishEventRequest {
                    pubsub_name,
                    ..event.clone()
                });
                let method = http::uri::PathAndQuery::from_static("/dapr.proto.runtime.v1.Dapr/PublishEvent");
                client
                    .unary::<_, (), _>(request, method, tonic_prost::ProstCodec::default())
                    .await?;
                Ok(())
            },
        )
        .await
    }
}

fn build_component(context: &TestContext, name: &str) -> Value {
    let admin = context.broker.admin_credentials();
    let url = format!(
        "amqp://{}:{}@{}",
        admin.username,
        admin.password.0,
        context.broker.amqp_addr()
    );
    let metadata = [
        ("connectionString", url.as_str()),
        ("publisherConfirm", "true"),
        ("deliveryMode", "2"),
        ("durable", "true"),
        ("deletedWhenUnused", "false"),
        ("autoAck", "false"),
        ("requeueInFailure", "true"),
        ("prefetchCount", &PREFETCH.to_string()),
        ("concurrencyMode", "parallel"),
    ]
    .map(|(name, value)| json!({"name": name, "value": value}));
    json!({
        "apiVersion": "dapr.io/v1alpha1",
        "kind": "Component",
        "metadata": {"name": name},
        "spec": {"type": "pubsub.rabbitmq", "version": "v1", "metadata": metadata},
    })
}

fn build_subscription(component: &str, queue: &str) -> Value {
    json!({
        "apiVersion": "dapr.io/v2alpha1",
        "kind": "Subscription",
        "metadata": {"name": "bench"},
        "spec": {
            "pubsubname": component,
            "topic": queue,
            "routes": {"default": handler::PATH},
            "metadata": {"queueName": queue, "queueType": "quorum", "rawPayload": "true"},
        },
    })
}

/// Disables mDNS, which would announce Dapr on the network, and tracing, which is also off in the sidecar.
fn build_configuration(database: &Path) -> Value {
    json!({
        "apiVersion": "dapr.io/v1alpha1",
        "kind": "Configuration",
        "metadata": {"name": "bench"},
        "spec": {
            "nameResolution": {"component": "sqlite", "version": "v1", "configuration": {"connectionString": database}},
            "tracing": {"samplingRate": "0"},
        },
    })
}
