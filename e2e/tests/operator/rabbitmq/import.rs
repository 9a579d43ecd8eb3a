//! `import` as a round trip: its resources change nothing where they come from, and rebuild the routes elsewhere.
//!
//! `QUEUESIDE_SEED` sets the first seed. With `QUEUESIDE_DEFINITIONS`, a file of definitions for one virtual host
//! replaces the generated ones. It must not name another host, as a shovel or a federation upstream does.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use e2e::fixtures::tools::{CondaEnvironment, get_repository_root};
use e2e::fixtures::{Test, run_command};
use e2e::harness::TestContext;
use fastrand::Rng;

use super::topology_generator::generate_definitions;
use super::virtual_host::{VirtualHost, format_resource};
use super::{add_apply_tests, get_shared_broker};
use crate::prelude::*;

const CI_CASE_COUNT: u64 = 3;
const LONG_RUN_CASE_COUNT: u64 = 100;

pub fn add(suite: &mut Suite) {
    let name = "rabbitmq::rabbitmq::import::probes_take_same_routes_after_adoption_and_on_empty_virtual_host";
    suite.add_standalone(Test::new(name, || run_cases(CI_CASE_COUNT)).with_timeout(secs(600)));
    let long_run = Test::new(format!("{name}_long"), || run_cases(LONG_RUN_CASE_COUNT));
    suite.add_standalone(long_run.with_timeout(secs(3600)).with_ignored_flag(true));
    add_apply_tests!(
        suite,
        start_broker_with_plugins,
        [object_without_resource_is_named_with_reason]
    );
}

async fn start_broker_with_plugins() -> Result<Arc<TestBroker>> {
    let broker = TestBroker::start(RabbitMq).await?;
    broker
        .enable_rabbitmq_plugins(&["rabbitmq_shovel", "rabbitmq_federation"])
        .await?;
    Ok(Arc::new(broker))
}

async fn run_cases(case_count: u64) -> Result<()> {
    let broker = get_shared_broker().await?;
    if let Ok(paths) = std::env::var("QUEUESIDE_DEFINITIONS") {
        let mut failure_count = 0;
        for path in std::env::split_paths(&paths) {
            let result = run_round_trip(&broker, &serde_json::from_slice(&std::fs::read(&path)?)?).await;
            failure_count += usize::from(result.is_err());
            println!(
                "{}: {}",
                path.display(),
                result.unwrap_or_else(|error| format!("{error:#}"))
            );
        }
        ensure!(failure_count == 0, "{failure_count} files failed");
        return Ok(());
    }
    let first_seed: u64 = std::env::var("QUEUESIDE_SEED").map_or(Ok(1), |seed| seed.parse())?;
    for seed in first_seed..first_seed + case_count {
        let definitions = generate_definitions(&mut Rng::with_seed(seed));
        let report = (run_round_trip(&broker, &definitions).await)
            .with_context(|| format!("seed {seed}: {definitions}"))?;
        for kind in ["queue", "exchange", "binding", "Queue", "Topic"] {
            ensure!(!report.contains(&format!(": {kind} \"")), "seed {seed}: {report}");
        }
    }
    Ok(())
}

/// Compares three virtual hosts: one with `definitions`, one where they are also adopted and used by an Endpoint, and
/// one that only the imported resources created. Returns the number of routes, and the standard error of `import`.
async fn run_round_trip(broker: &Arc<TestBroker>, definitions: &Value) -> Result<String> {
    let original = VirtualHost::create(broker, definitions).await?;
    let adopted = VirtualHost::create(broker, definitions).await?;
    let copy = VirtualHost::new(broker)?;
    let import = adopted.expect_success("import", "").await?;
    let resources: Vec<Value> = serde_saphyr::from_multiple(&import.stdout)?;
    let imported = select_imported(definitions, &resources, &import.stderr)?;

    adopted.expect_success("plan", &import.stdout).await?;
    let manifests = import.stdout.clone() + &format_endpoint(&resources);
    let applied = adopted.expect_success("apply", &manifests).await?;
    for step in applied.stdout.lines().filter(|line| line.starts_with("  ")) {
        let is_unobservable = step.contains("_qs.q.") || step.contains(r#""delivery-limit":-1"#);
        ensure!(
            step.starts_with("  + ") && is_unobservable,
            "the Endpoint changed the broker: {step}"
        );
    }
    copy.expect_success("apply", &import.stdout).await?;
    copy.expect_success("plan", &import.stdout).await?;

    let hosts = [&original, &adopted, &copy];
    let routes = probe_routes(hosts, definitions, &imported, &resources).await?;
    let expected = &routes[&original.name];
    ensure!(!expected.is_empty(), "no probe reached a queue");
    for (role, host) in [("adopted", &adopted), ("copied", &copy)] {
        let differences = Vec::from_iter(expected.symmetric_difference(&routes[&host.name]).take(10));
        ensure!(
            differences.is_empty(),
            "the {role} routes differ in {differences:#?}:\n{}{}",
            import.stdout,
            import.stderr
        );
    }
    for host in hosts {
        host.delete().await?;
    }
    Ok(format!(
        "{} resources, {} routes\n{}",
        resources.len(),
        expected.len(),
        import.stderr
    ))
}

fn iter_kind<'a>(resources: &'a [Value], kind: &'a str) -> impl Iterator<Item = &'a Value> {
    resources.iter().filter(move |resource| resource["kind"] == kind)
}

fn is_imported(resources: &[Value], kind: &str, name: &Value) -> bool {
    iter_kind(resources, kind).any(|resource| resource["spec"]["name"] == *name)
}

/// Returns the queues and exchanges of `definitions` that have a resource. Fails unless `report` names all others.
fn select_imported(definitions: &Value, resources: &[Value], report: &str) -> Result<Value> {
    let mut imported = json!({});
    for (collection, kind) in [("queues", "Queue"), ("exchanges", "Topic"), ("policies", "")] {
        let (objects, skipped): (Vec<&Value>, Vec<&Value>) = iter_array(&definitions[collection])
            .partition(|object| is_imported(resources, kind, &object["name"]));
        for object in skipped {
            ensure!(
                report.contains(&object["name"].to_string()),
                "{object} is not named in:\n{report}"
            );
        }
        imported[collection] = json!(objects);
    }
    Ok(imported)
}

/// Returns an Endpoint that sends to every Queue, and receives from those that accept a consumer.
fn format_endpoint(resources: &[Value]) -> String {
    let accepts_consumer = |queue: &&Value| {
        let spec = &queue["spec"];
        let drops_returned_messages =
            spec["deadLettering"] == "Never" && spec["native"].to_string().contains("delivery-limit");
        !drops_returned_messages && !is_imported(resources, "Topic", &spec["name"])
    };
    let to_entry = |queue: &Value| json!({"queue": queue["metadata"]["name"]});
    let spec = json!({
        "send": Vec::from_iter(iter_kind(resources, "Queue").map(to_entry)),
        "receive": Vec::from_iter(iter_kind(resources, "Queue").filter(accepts_consumer).map(to_entry)),
    });
    format_resource("Endpoint", "app", spec)
}

/// Returns the probes: one to each queue, and to each exchange one that matches each binding, and some that almost do.
fn list_probes(definitions: &Value, resources: &[Value]) -> Vec<Value> {
    let mut keys = BTreeSet::from(["unbound".to_owned()]);
    let mut header_sets = vec![json!({})];
    for binding in iter_array(&definitions["bindings"]) {
        let pattern = binding["routing_key"].as_str().unwrap_or_default();
        keys.insert(pattern.replace('*', "one").replace('#', "two.words"));
        let mut headers = binding["arguments"].as_object().cloned().unwrap_or_default();
        headers.remove("x-match");
        let single_headers = headers.iter().map(|(name, value)| json!({name: value}));
        for headers in single_headers.chain([json!(headers)]) {
            if !header_sets.contains(&headers) {
                header_sets.push(headers);
            }
        }
    }
    let keys = Vec::from_iter(keys);
    let mut probes = Vec::from_iter(
        iter_kind(resources, "Queue")
            .map(|queue| json!({"exchange": "", "key": queue["spec"]["name"], "headers": {}})),
    );
    for topic in iter_kind(resources, "Topic").filter(|topic| topic["spec"]["native"]["internal"] != true) {
        for index in 0..keys.len().max(header_sets.len()) {
            let (key, headers) = (&keys[index % keys.len()], &header_sets[index % header_sets.len()]);
            probes.push(json!({"exchange": topic["spec"]["name"], "key": key, "headers": headers}));
        }
    }
    probes
}

/// Returns the routes of the probes, by virtual host. In the second of `hosts`, pika first declares `imported` again.
async fn probe_routes(
    hosts: [&VirtualHost; 3],
    definitions: &Value,
    imported: &Value,
    resources: &[Value],
) -> Result<BTreeMap<String, BTreeSet<String>>> {
    let broker = &hosts[0].broker;
    let request = json!({
        "port": broker.amqp_addr().port(),
        "login": broker.admin_credentials(),
        "virtual_hosts": hosts.map(|host| &host.name),
        "redeclare_in": hosts[1].name,
        "definitions": imported,
        "queues": Vec::from_iter(iter_array(&imported["queues"]).map(|queue| &queue["name"])),
        "probes": list_probes(definitions, resources),
    });
    let mut python = CondaEnvironment::install_named("python")
        .await?
        .create_command("python");
    python
        .arg("-B")
        .arg(get_repository_root().join("e2e/python/route_probe.py"));
    Ok(serde_json::from_str(
        &run_command(&mut python, &request.to_string()).await?,
    )?)
}

async fn object_without_resource_is_named_with_reason(context: TestContext) -> Result<()> {
    let definitions = "
        queues: [
            {name: orders, durable: true, arguments: {x-queue-type: quorum, x-team: billing}},
            {name: log, durable: true, arguments: {x-queue-type: stream}},
            {name: session, durable: true, auto_delete: true, arguments: {x-queue-type: classic}},
            {name: idle, durable: true, arguments: {x-queue-type: classic, x-expires: 3600000}},
        ],
        exchanges: [
            {name: news, type: headers, durable: true},
            {name: scratch, type: fanout, durable: true, auto_delete: true},
            {name: nearest, type: x-local-random, durable: true},
        ],
        bindings: [
            {source: news, destination: log, destination_type: queue, routing_key: '', arguments: {}},
            {source: scratch, destination: orders, destination_type: queue, routing_key: '', arguments: {}},
            {source: news, destination: orders, destination_type: queue, routing_key: '',
                arguments: {x-match: all-with-x, x-tenant: acme}},
        ],
        policies: [{name: placement, pattern: '.*', apply-to: queues, definition: {queue-leader-locator: balanced}}],
    ";
    let mut host = VirtualHost::create(&context.broker, &definitions.replace('\n', " ").into_json()).await?;
    let user = context.broker.admin_credentials().username;
    // Nothing connects to the upstream, because no policy selects it. The shovel's URIs name the node itself.
    let upstream = format!(
        "value: {{uri: 'amqp://relay:hidden@{}'}}",
        context.broker.amqp_addr()
    );
    let shovel = format!(
        "value: {{src-uri: 'amqp:///{0}', src-queue: orders, dest-uri: 'amqp:///{0}', dest-exchange: news}}",
        host.name
    );
    for (path, body) in [
        (
            "parameters/federation-upstream/HOST/branch".to_owned(),
            &*upstream,
        ),
        ("parameters/shovel/HOST/archive".to_owned(), &*shovel),
        ("users/reader".to_owned(), "password: secret, tags: policymaker"),
        (
            "permissions/HOST/reader".to_owned(),
            "configure: '.*', read: '.*', write: '.*'",
        ),
        (
            "operator-policies/HOST/guard".to_owned(),
            "pattern: '^none$', apply-to: queues, definition: {max-length: 9}",
        ),
        ("vhost-limits/HOST/max-queues".to_owned(), "value: 100"),
        (
            format!("topic-permissions/HOST/{user}"),
            "exchange: amq.topic, read: '.*', write: '.*'",
        ),
    ] {
        host.send_request(Method::PUT, &path, Some(body.into_json()))
            .await?;
    }

    let import = host.expect_success("import", "").await?;
    let resources: Vec<Value> = serde_saphyr::from_multiple(&import.stdout)?;
    let names = BTreeSet::from_iter(
        resources
            .iter()
            .filter_map(|resource| resource["spec"]["name"].as_str()),
    );
    assert_eq!(names, BTreeSet::from(["news", "orders"]));
    for (object, reason) in [
        (r#"stream "log""#, "cannot adopt a stream"),
        (r#"queue "session""#, "auto-delete"),
        (r#"queue "idle""#, "x-expires"),
        (r#"exchange "scratch""#, "auto-delete"),
        (r#"exchange "nearest""#, "x-local-random"),
        ("from news to log", "log has no resource"),
        ("from scratch to orders", "scratch is not imported"),
        ("from news to orders", "cannot compare the header x-tenant"),
        ("x-team of queue orders", "no effect"),
        ("delivery-limit of queue orders", "once an Endpoint receives"),
        (r#"policy "placement""#, "stays in effect"),
        (r#"operator policy "guard""#, "max-length"),
        (r#"shovel "archive""#, "stays in effect"),
        (r#"federation-upstream "branch""#, "stays in effect"),
        ("vhost-limits", "stays in effect"),
        (&format!("permissions \"{user}\""), "stay in effect"),
        (&format!("{user} on amq.topic"), "stay in effect"),
    ] {
        let is_named = import
            .stderr
            .lines()
            .any(|line| line.contains(object) && line.contains(reason));
        assert!(
            is_named,
            "expected {object} with {reason:?} in:\n{}",
            import.stderr
        );
    }
    assert!(!import.stderr.contains("hidden"), "{}", import.stderr);
    host.expect_success("plan", &import.stdout).await?;

    host.manifests[1]["stringData"] = json!({"username": "reader", "password": "secret"});
    let restricted_import = host.expect_success("import", "").await?;
    assert_eq!(restricted_import.stdout, import.stdout);
    assert_contains_all(
        restricted_import.stderr,
        &["archive", "needs the tag administrator"],
    );
    Ok(())
}
