//! The system under test: the broker nodes, a proxy for each URL, and two replicas of one Endpoint.

use std::sync::Arc;

use anyhow::Result;
use e2e::fixtures::{BrokerKind, TestBroker, allocate_port};
use e2e::harness::{Sidecar, TestContext};
use e2e::proxy::Proxy;
use futures::future::try_join_all;
use parking_lot::Mutex;
use serde_json::{Value, json};

use super::failing_handler::MAX_DELIVERIES;
use super::history::Workload;

/// The index of the sidecar that is killed and restarted. The other runs for the whole test, so that its leaks
/// accumulate.
pub const RESTARTABLE_INDEX: usize = 1;

pub struct SystemUnderTest {
    pub context: TestContext,
    pub nodes: Vec<Arc<TestBroker>>,
    pub proxies: Vec<Proxy>,
    pub handler_port: u16,
    sidecars: Mutex<Vec<Sidecar>>,
}

impl SystemUnderTest {
    pub async fn start(context: TestContext, nodes: Vec<Arc<TestBroker>>) -> Result<Self> {
        let proxied_nodes = nodes.iter().cycle().take(nodes.len().max(2));
        let proxies = try_join_all(proxied_nodes.map(|node| Proxy::start(node.amqp_addr().port()))).await?;
        context.edit_broker(json!({"urls": proxies.iter().map(Proxy::url).collect::<Vec<_>>()}));
        if supports_max_messages(context.broker_kind()) {
            context.declare_queue(Workload::Bounded.name(), "maxMessages: 200");
        }
        context.declare_queue(Workload::Failing.name(), json!({"maxDeliveries": MAX_DELIVERIES}));
        context.declare_queue(Workload::Contended.name(), "maxDeliveries: 1000");
        let handler_port = allocate_port()?;
        let builder = context.declare_app(create_endpoint_spec(handler_port));
        let sidecars = Mutex::new(vec![builder.clone().await?, builder.await?]);
        Ok(Self {
            context,
            nodes,
            proxies,
            handler_port,
            sidecars,
        })
    }

    pub fn sidecars(&self) -> Vec<Sidecar> {
        self.sidecars.lock().clone()
    }

    /// Restarts the restartable sidecar after it has exited.
    pub async fn restart_sidecar(&self) -> Result<()> {
        let restarted = self.sidecars()[RESTARTABLE_INDEX].respawn().await?;
        self.sidecars.lock()[RESTARTABLE_INDEX] = restarted.clone();
        restarted
            .process
            .wait_until_ready(|| restarted.admin.get("/healthz").expect_status(200))
            .await?;
        Ok(())
    }
}

pub fn supports_max_messages(kind: BrokerKind) -> bool {
    kind != BrokerKind::Classic
}

pub fn format_dead_letter_name(workload: Workload) -> String {
    format!("{}-failed", workload.name())
}

fn create_endpoint_spec(handler_port: u16) -> Value {
    let mut send = Vec::new();
    let mut request = Vec::new();
    let mut receive = Vec::new();
    for workload in Workload::ALL {
        let mut entry = json!({if workload == Workload::Topic { "topic" } else { "queue" }: workload.name()});
        if workload == Workload::Requested {
            request.push(entry.clone());
        } else {
            send.push(entry.clone());
        }
        // The application does not receive dead letters. This entry adds their address to the config, for the final
        // drain.
        let mut dead_letters = entry.clone();
        dead_letters["deadLetters"] = json!(true);
        dead_letters["as"] = json!(format_dead_letter_name(workload));
        let max_retry_delay = if workload == Workload::Failing {
            "100ms"
        } else {
            "500ms"
        };
        entry["retry"] = json!({"initial": "50ms", "max": max_retry_delay});
        if matches!(
            workload,
            Workload::Pushed | Workload::Requested | Workload::Failing
        ) {
            let url = format!("http://127.0.0.1:{handler_port}/{}", workload.name());
            entry["push"] = json!({"url": url, "concurrency": {"min": 1, "max": 8}});
        }
        receive.extend([entry, dead_letters]);
    }
    let pool = json!({"idleTimeout": "1s", "acquireTimeout": "1s"});
    json!({"send": send, "request": request, "receive": receive, "pool": pool})
}
