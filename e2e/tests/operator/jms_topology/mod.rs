//! Adopting the addresses, queues and routes that Artemis and ActiveMQ Classic already have.

mod addresses;
mod bindings;
mod classic;
mod controller;
mod existing_clients;
mod generator;
mod round_trip;

use e2e::fixtures::{Test, get_binary_path};
use e2e::harness::TestContext;
use futures::future::LocalBoxFuture;
use tokio::process::Command;

use crate::artemis_setup::merge_fields;
use crate::prelude::*;

/// A test that runs `apply` and sidecars, and needs no API server.
type ManifestTest = (&'static str, fn(&TestContext) -> LocalBoxFuture<'_, Result<()>>);

/// Lists functions of the calling module, each of type `async fn(&TestContext) -> Result<()>`.
macro_rules! manifest_tests {
    ($($test:ident),* $(,)?) => {
        &[$((concat!(module_path!(), "::", stringify!($test)), |context| Box::pin($test(context)))),*]
    };
}
use manifest_tests;

pub fn add(suite: &mut Suite) {
    round_trip::add(suite);
    existing_clients::add(suite);
    controller::add(suite);
    addresses::add(suite);
    bindings::add(suite);
    classic::add(suite);
}

fn add_manifest_tests(suite: &mut Suite, kind: BrokerKind, tests: &[ManifestTest]) {
    for &(path, test) in tests {
        suite.add_standalone(Test::new(
            path.replacen("operator", kind.name(), 1),
            move || async move {
                let context = TestContext::new(TestBroker::get_shared(kind).await?)?;
                test(&context).await.with_context(|| context.format_logs())
            },
        ));
    }
}

/// What a run of the operator printed.
struct OperatorOutput {
    exit_code: Option<i32>,
    stdout: String,
    stderr: String,
}

/// Runs `queueside-operator <subcommand>` on the manifests of `context`.
async fn run_subcommand(context: &TestContext, subcommand: &str) -> Result<OperatorOutput> {
    let documents = context
        .get_manifests()
        .into_iter()
        .map(|manifest| format!("---\n{manifest}\n"));
    let file = context.write_file("subcommand.yaml", &documents.collect::<String>())?;
    let mut command = Command::new(get_binary_path("queueside-operator").await?);
    command.args([subcommand, "-f"]).arg(file);
    if subcommand != "import" {
        command.arg("--out").arg(context.directory());
    }
    let output = command.output().await?;
    Ok(OperatorOutput {
        exit_code: output.status.code(),
        stdout: String::from_utf8(output.stdout)?,
        stderr: String::from_utf8(output.stderr)?,
    })
}

/// Runs `import`, and returns the resources and the report of what it did not import.
async fn import_resources(context: &TestContext) -> Result<(Vec<Value>, String)> {
    let OperatorOutput {
        exit_code,
        stdout,
        stderr,
    } = run_subcommand(context, "import").await?;
    ensure!(exit_code == Some(0), "import failed: {stderr}");
    Ok((serde_saphyr::from_multiple(&stdout)?, stderr))
}

async fn ensure_empty_plan(context: &TestContext) -> Result<()> {
    let output = run_subcommand(context, "plan").await?;
    ensure!(
        output.exit_code == Some(0),
        "the plan is not empty: {}{}",
        output.stdout,
        output.stderr
    );
    Ok(())
}

/// Declares the Queue `name` on `address`. Both are names in the context's namespace.
fn declare_addressed_queue(context: &TestContext, name: &str, address: &str, fields: &str) {
    let mut spec = json!({"address": context.get_name_on_broker(address)});
    merge_fields(&mut spec, fields);
    context.declare_queue(name, spec);
}

/// Connects a Proton client with the login of the Endpoint `app`.
async fn connect_as_app(context: &TestContext) -> Result<ProtonClient> {
    let login = context.read_config("app")?.brokers[TestContext::BROKER]
        .login
        .clone();
    ProtonClient::connect(
        &context.broker.amqp_url(),
        &login.context("the config has no login")?,
    )
    .await
}

/// Publishes a message to the Topic `topic` with Proton. Its body is its subject.
async fn publish_to_topic(context: &TestContext, topic: &str, subject: &str, region: &str) -> Result<()> {
    let prefix = if context.broker_kind() == Classic {
        "VirtualTopic."
    } else {
        ""
    };
    let address = context
        .broker
        .get_topic_address(&format!("{prefix}{}", context.get_name_on_broker(topic)));
    let message = ProtonMessage {
        subject: Some(subject.to_owned()),
        ..ProtonMessage::from_text(subject).with_property("region", region)
    };
    context.get_client().await?.send(&address, &message).await
}

/// Returns the result of an Artemis operation that takes the name `name` and returns JSON text.
async fn look_up(broker: &TestBroker, operation: &str, name: &str) -> Result<Value> {
    let text = broker.execute_operation(operation, json!([name])).await?;
    Ok(text
        .as_str()
        .context("the operation did not return a string")?
        .parse()?)
}

/// Lists the names of the diverts that contain `text`.
async fn list_diverts(broker: &TestBroker, text: &str) -> Result<Vec<String>> {
    let attributes = broker
        .read_attributes(broker.mbean(), &["DivertNames", "Name"])
        .await?;
    let names = iter_array(&attributes["DivertNames"]).filter_map(Value::as_str);
    Ok(names
        .filter(|name| name.contains(text))
        .map(str::to_owned)
        .collect())
}

/// Creates a divert. `fields` are those of Artemis's `DivertConfiguration`.
async fn create_divert(
    broker: &TestBroker,
    name: &str,
    source: &str,
    target: &str,
    fields: impl IntoSpec,
) -> Result<()> {
    let mut configuration =
        json!({"name": name, "routing-name": name, "address": source, "forwarding-address": target});
    merge_fields(&mut configuration, fields);
    broker
        .execute_operation(
            "createDivert(java.lang.String)",
            json!([configuration.to_string()]),
        )
        .await?;
    Ok(())
}
