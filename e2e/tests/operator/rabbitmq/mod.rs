//! RabbitMQ as someone else has configured it: policies, existing queues, restricted logins and other versions.

mod dead_letters;
mod generator;
mod import;
mod isolation;
mod listings;
mod policies;
mod proxy;
mod topology;
mod topology_generator;
mod virtual_host;

use std::sync::Arc;

use e2e::fixtures::{SharedFixture, Test};
use e2e::harness::TestContext;

use crate::message_safety;
use crate::prelude::*;

pub fn add(suite: &mut Suite) {
    message_safety::add_for_broker(suite, RabbitMq, |context, rng| {
        Box::pin(generator::generate_scenario(context, rng))
    });
    policies::add(suite);
    dead_letters::add(suite);
    isolation::add(suite);
    listings::add(suite);
    topology::add(suite);
    import::add(suite);
}

/// Adds `async fn(TestContext) -> Result<()>`s of the calling module, which use `apply` and no cluster.
macro_rules! add_apply_tests {
    ($suite:expr, $get_broker:expr, [$($test:ident),* $(,)?]) => {
        $($suite.add_standalone(super::create_test(
            concat!(module_path!(), "::", stringify!($test)),
            $get_broker,
            $test,
        ));)*
    };
}
use add_apply_tests;

fn create_test<B, T>(path: &str, get_broker: fn() -> B, test: fn(TestContext) -> T) -> Test
where
    B: Future<Output = Result<Arc<TestBroker>>> + 'static,
    T: Future<Output = Result<()>> + 'static,
{
    Test::new(
        path.replacen("operator", RabbitMq.name(), 1),
        move || async move {
            let context = TestContext::new(get_broker().await?)?;
            test(context.clone()).await.with_context(|| context.format_logs())
        },
    )
}

async fn get_shared_broker() -> Result<Arc<TestBroker>> {
    TestBroker::get_shared(RabbitMq).await
}

/// Returns a second broker, whose metrics collector is disabled. Tests that create many objects use it too.
async fn get_broker_without_metrics() -> Result<Arc<TestBroker>> {
    static BROKER: SharedFixture<TestBroker> = SharedFixture::new();
    let options = BrokerOptions {
        settings: vec!["management_agent.disable_metrics_collector = true".into()],
        ..BrokerOptions::default()
    };
    BROKER
        .get_or_start(|| TestBroker::start_with(RabbitMq, options))
        .await
}

/// Configures the default virtual host as its administrator. Names are relative to `namespace`.
struct Administrator<'a> {
    broker: &'a TestBroker,
    namespace: &'a str,
}

impl<'a> Administrator<'a> {
    fn new(context: &'a TestContext) -> Self {
        Self {
            broker: &context.broker,
            namespace: &context.namespace,
        }
    }

    fn for_shop(context: &'a OperatorTestContext) -> Self {
        Self {
            broker: &context.broker,
            namespace: &context.shop.name,
        }
    }

    fn qualify_name(&self, name: &str) -> String {
        format!("{}.{name}", self.namespace)
    }

    async fn send_request(&self, method: Method, path: String, body: Option<Value>) -> Result<()> {
        self.broker.send_rabbitmq_request(method, &path, body).await?;
        Ok(())
    }

    /// Declares a durable queue, which is classic unless `arguments` say otherwise.
    async fn declare_queue(&self, name: &str, arguments: impl IntoSpec) -> Result<()> {
        let mut arguments = arguments.into_json();
        if arguments["x-queue-type"].is_null() {
            arguments["x-queue-type"] = json!("classic");
        }
        let body = json!({"durable": true, "arguments": arguments});
        self.send_request(
            Method::PUT,
            format!("queues/%2F/{}", self.qualify_name(name)),
            Some(body),
        )
        .await
    }

    /// Declares the direct exchange `exchange`, and binds `queue` to it with the name of `key_queue` as the key.
    async fn declare_route(&self, exchange: &str, queue: &str, key_queue: &str) -> Result<()> {
        let [exchange, queue, key] = [exchange, queue, key_queue].map(|name| self.qualify_name(name));
        let declaration = json!({"type": "direct", "durable": true});
        self.send_request(
            Method::PUT,
            format!("exchanges/%2F/{exchange}"),
            Some(declaration),
        )
        .await?;
        let path = format!("bindings/%2F/e/{exchange}/q/{queue}");
        self.send_request(Method::POST, path, Some(json!({"routing_key": key})))
            .await
    }

    /// Sets the policy `name` in `collection`. It applies to the names that contain the namespace and then
    /// match `suffix_pattern`.
    async fn put_policy(
        &self,
        collection: &str,
        name: &str,
        suffix_pattern: &str,
        priority: i64,
        definition: impl IntoSpec,
    ) -> Result<()> {
        let body = json!({
            "pattern": format!("{}{suffix_pattern}", self.namespace),
            "apply-to": if collection == "policies" { "all" } else { "queues" },
            "priority": priority,
            "definition": definition.into_json(),
        });
        self.send_request(
            Method::PUT,
            format!("{collection}/%2F/{}", self.qualify_name(name)),
            Some(body),
        )
        .await
    }

    async fn set_policy(&self, suffix_pattern: &str, definition: impl IntoSpec) -> Result<()> {
        self.put_policy("policies", "company", suffix_pattern, 200, definition)
            .await
    }

    async fn set_operator_policy(&self, suffix_pattern: &str, definition: impl IntoSpec) -> Result<()> {
        self.put_policy("operator-policies", "company", suffix_pattern, 200, definition)
            .await
    }

    async fn delete_operator_policy(&self) -> Result<()> {
        let path = format!("operator-policies/%2F/{}", self.qualify_name("company"));
        self.send_request(Method::DELETE, path, None).await
    }
}

/// Sends `count` messages to `orders` through `sidecar`. Returns how many were confirmed; the rest got 507.
async fn fill_queue(sidecar: &e2e::harness::Sidecar, count: u64) -> Result<u64> {
    let mut confirmed_count = 0;
    for index in 0..count {
        let response = sidecar.send("orders", index.to_string()).await?;
        ensure!(matches!(response.status, 200 | 507), "{response:?}");
        confirmed_count += u64::from(response.status == 200);
    }
    Ok(confirmed_count)
}

const SEND_AND_RECEIVE: &str = "send: [{queue: orders}], receive: [{queue: orders}]";
