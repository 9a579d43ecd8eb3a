//! Follows docs/adopting.md, with the commands taken from the page, while pika clients use the broker.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;

use e2e::fixtures::tools::{CondaEnvironment, get_repository_root};
use e2e::fixtures::{
    JsonLinesRpc, Process, allocate_port, create_temp_directory, get_binary_path, run_command,
};
use e2e::harness::{Api, Handler, HandlerResponse};
use serde::Deserialize;
use tempfile::TempDir;
use tokio::process::Command;

use crate::prelude::*;

pub fn add(suite: &mut Suite) {
    suite.add_for_brokers(
        &[RabbitMq],
        test_cases![guide_moves_service_to_sidecar_and_pika_clients_lose_nothing],
    );
}

const CONSUMED_QUEUES: [&str; 4] = ["invoices", "shipping", "emails", "audit"];

/// What the pika clients have done so far. Each body is a number below `published_count`.
#[derive(Deserialize)]
struct Report {
    published_count: u64,
    /// The routing key and the body of each message, by queue.
    received: BTreeMap<String, Vec<(String, String)>>,
    errors: Vec<String>,
}

/// The pika clients of `e2e/python/legacy_services.py`.
struct LegacyServices(JsonLinesRpc);

impl LegacyServices {
    /// Creates the virtual host with a policy and a user, and starts the clients, which declare the topology.
    async fn start(context: &OperatorTestContext) -> Result<Self> {
        let host = &context.installation;
        for (path, body) in [
            (format!("vhosts/{host}"), ""),
            (format!("users/{host}"), "password: secret, tags: ''"),
            (
                format!("permissions/{host}/{host}"),
                "configure: '.*', write: '.*', read: '.*'",
            ),
            (
                format!("policies/{host}/company"),
                "pattern: '^(invoices|shipping|emails)$', definition: {max-length-bytes: 1000000000, overflow: reject-publish}",
            ),
        ] {
            context.put_to_rabbitmq(&path, body).await?;
        }
        let mut python = CondaEnvironment::install_named("python")
            .await?
            .create_command("python");
        python
            .arg("-B")
            .arg(get_repository_root().join("e2e/python/legacy_services.py"))
            .arg(format!(
                "amqp://{host}:secret@{}/{host}?socket_timeout=60&stack_timeout=60",
                context.broker.amqp_addr()
            ));
        let services = Self(JsonLinesRpc::spawn("legacy-services", &mut python)?);
        let () = services
            .0
            .call(json!({"method": "start", "arguments": {"queues": CONSUMED_QUEUES}}))
            .await?;
        Ok(services)
    }

    /// Stops the producer, or the consumer of the queue `name`.
    async fn stop(&self, name: &str) -> Result<()> {
        self.0
            .call(json!({"method": "stop", "arguments": {"name": name}}))
            .await
    }

    /// Returns the report, or fails if a client has seen an error.
    async fn get_report(&self) -> Result<Report> {
        let report: Report = self
            .0
            .call(json!({"method": "get_report", "arguments": {}}))
            .await?;
        ensure!(
            report.errors.is_empty(),
            "pika clients failed: {:?}",
            report.errors
        );
        Ok(report)
    }

    /// Waits until the producer has published enough messages to have declared the topology again.
    async fn wait_for_traffic(&self) -> Result<()> {
        let initial_count = self.get_report().await?.published_count;
        wait_until(
            async || Ok(self.get_report().await?.published_count),
            |count| *count > initial_count + 20,
        )
        .await?;
        Ok(())
    }
}

/// Runs the page's code blocks in one directory.
struct Shell<'a> {
    context: &'a OperatorTestContext,
    directory: TempDir,
    search_path: OsString,
    sidecar_address: String,
}

impl<'a> Shell<'a> {
    async fn new(context: &'a OperatorTestContext) -> Result<Self> {
        let mut directories = Vec::new();
        for program in ["queueside-operator", "queueside-sidecar"] {
            directories.extend(get_binary_path(program).await?.parent().map(ToOwned::to_owned));
        }
        directories.push(CondaEnvironment::install_named("curl").await?.get_bin_directory());
        directories.extend(std::env::split_paths(
            &CondaEnvironment::install_base().await?.get_search_path(),
        ));
        Ok(Self {
            context,
            directory: create_temp_directory("guide")?,
            search_path: std::env::join_paths(directories)?,
            sidecar_address: format!("127.0.0.1:{}", allocate_port()?),
        })
    }

    /// Returns the page's shell blocks, with this test's addresses, credentials and names.
    fn read_scripts(&self, handler: &Handler) -> Result<Vec<String>> {
        let (broker, namespace) = (&self.context.broker, &self.context.platform.name);
        let credentials = broker.admin_credentials();
        let mut page = std::fs::read_to_string(get_repository_root().join("docs/adopting.md"))?;
        for (placeholder, value) in [
            ("USERNAME", credentials.username),
            ("PASSWORD", credentials.password.0),
            ("amqp://rabbitmq.messaging:5672", broker.amqp_url()),
            ("http://rabbitmq.messaging:15672", broker.management_url()),
            ("http://127.0.0.1:8080/invoices", handler.url()),
            ("localhost:7070", self.sidecar_address.clone()),
            (
                "virtualHost: shop",
                format!("virtualHost: {}", self.context.installation),
            ),
            ("messaging", namespace.clone()),
        ] {
            ensure!(page.contains(placeholder), "the page has no {placeholder}");
            page = page.replace(placeholder, &value);
        }
        let blocks = page
            .split("```sh\n")
            .skip(1)
            .filter_map(|text| text.split_once("```"));
        Ok(blocks.map(|(script, _)| script.to_owned()).collect())
    }

    fn create_command(&self, script: &str) -> Command {
        let kubectl = self.context.kubectl().create_command();
        let kubectl_variables = kubectl
            .as_std()
            .get_envs()
            .filter_map(|(name, value)| Some((name, value?)));
        let mut command = Command::new("/bin/sh");
        command
            .args(["-ec", script])
            .current_dir(&self.directory)
            .env_clear()
            .envs(kubectl_variables)
            .env("PATH", &self.search_path)
            .env("QUEUESIDE_LISTEN", &self.sidecar_address)
            .env("QUEUESIDE_ADMIN_LISTEN", "off");
        command
    }

    /// Runs `script`, and returns both of its output streams.
    async fn run(&self, script: &str) -> Result<String> {
        run_command(&mut self.create_command(&format!("exec 2>&1\n{script}")), "").await
    }
}

async fn guide_moves_service_to_sidecar_and_pika_clients_lose_nothing(
    context: &OperatorTestContext,
) -> Result<()> {
    let services = LegacyServices::start(context).await?;
    let handler = Handler::start(|request| match request.message.text().as_str() {
        "invalid" => HandlerResponse::from_status(422),
        _ => HandlerResponse::ok(),
    })?;
    let shell = Shell::new(context).await?;
    let scripts = shell.read_scripts(&handler)?;
    let [
        describe,
        import,
        plan,
        apply,
        start_sidecar,
        send,
        hand_over,
        remove_user,
    ] = &scripts[..]
    else {
        anyhow::bail!(
            "the page has {} shell blocks, and this test runs 8",
            scripts.len()
        );
    };
    services.wait_for_traffic().await?;

    shell.run(describe).await?;
    let skipped = shell.run(import).await?;
    assert_contains_all(
        skipped,
        &["\"history\"", "order-events to history", "\"company\""],
    );
    assert_eq!(shell.run(plan).await?, "No changes.\n");
    let applied = shell.run(apply).await?;
    let mut steps = applied.lines().filter(|line| line.starts_with("  "));
    assert!(steps.all(|step| step.contains("_qs.u.")), "{applied}");
    services.wait_for_traffic().await?;

    let sidecar = Process::spawn(
        "sidecar",
        &mut shell.create_command(&format!("exec {start_sidecar}")),
    )?;
    let api = Api::from_tcp(&format!("http://{}", shell.sidecar_address))?;
    let first_request = handler.wait_for_requests(1).await?.remove(0);
    assert_eq!(
        first_request.message.header("Queueside-Subject"),
        Some("order.paid")
    );
    api.get("/v1/listeners").expect_status(200).await?;
    shell.run(send).await?;
    services.stop("invoices").await?;
    assert_rejection_takes_existing_route(context).await?;

    shell.run(hand_over).await?;
    services.wait_for_traffic().await?;
    services.stop("producer").await?;
    wait_until_equal(BTreeMap::new(), || list_missing_messages(&services, &handler)).await?;
    sidecar.stop().await?;
    assert_contains_all(shell.run(remove_user).await?, &["- user _qs.u.local_"]);

    let report = services.get_report().await?;
    assert!(report.received["emails"].contains(&("email".into(), "invoice 17 is ready".into())));
    for (queue, sidecar_count) in [("shipping", 0), ("emails", 1), ("audit", 0)] {
        assert_eq!(
            report.received[queue].len() as u64,
            report.published_count + sidecar_count,
            "{queue}"
        );
    }
    assert_eq!(shell.run(plan).await?, "No changes.\n");
    context.operator().kill().await?;
    let path = format!("vhosts/{}", context.installation);
    context
        .broker
        .send_rabbitmq_request(Method::DELETE, &path, None)
        .await?;
    Ok(())
}

/// Publishes a message that the handler rejects, and waits for it in `invoices.dlq`.
async fn assert_rejection_takes_existing_route(context: &OperatorTestContext) -> Result<()> {
    let host = &context.installation;
    let post = async |path: String, body: Value| {
        context
            .broker
            .send_rabbitmq_request(Method::POST, &path, Some(body))
            .await
    };
    let message = json!({"routing_key": "invoices", "payload": "invalid", "payload_encoding": "string", "properties": {}});
    post(format!("exchanges/{host}/amq.default/publish"), message).await?;
    let get_dead_letter = async || {
        let options = json!({"count": 1, "ackmode": "ack_requeue_true", "encoding": "auto"});
        Ok(post(format!("queues/{host}/invoices.dlq/get"), options).await?[0]["payload"].clone())
    };
    wait_until_equal(json!("invalid"), get_dead_letter).await?;
    Ok(())
}

/// Lists, for each queue that has any, the published numbers that no consumer has received.
async fn list_missing_messages(
    services: &LegacyServices,
    handler: &Handler,
) -> Result<BTreeMap<&'static str, Vec<u64>>> {
    let report = services.get_report().await?;
    let mut missing_numbers = BTreeMap::new();
    for queue in CONSUMED_QUEUES {
        let mut bodies = BTreeSet::from_iter(report.received[queue].iter().map(|(_, body)| body.clone()));
        if queue == "invoices" {
            bodies.extend(handler.get_bodies());
        }
        let numbers = (0..report.published_count).filter(|number| !bodies.contains(&number.to_string()));
        missing_numbers.insert(queue, Vec::from_iter(numbers));
    }
    missing_numbers.retain(|_, numbers| !numbers.is_empty());
    Ok(missing_numbers)
}
