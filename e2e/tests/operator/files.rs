//! The subcommands `plan`, `apply` and `import`, which do not need Kubernetes.

use e2e::fixtures::{create_temp_directory, get_binary_path};
use tokio::process::Command;

use crate::prelude::*;

pub fn add(suite: &mut Suite) {
    suite.add_for_brokers(
        &BrokerKind::ALL,
        test_cases![plan_matches_apply_and_marks_destructive_steps],
    );
    suite.add_for_brokers(
        &[RabbitMq],
        test_cases![
            limit_that_would_drop_messages_is_marked_destructive,
            imported_resources_produce_empty_plan,
            invalid_manifest_is_reported_and_nothing_is_applied,
        ],
    );
}

/// Runs `queueside-operator <command> -f …`, and returns its exit code and its output without warnings.
async fn run_operator(command: &str, broker: &[Value], resources: &str) -> Result<(i32, String)> {
    let (code, output) = run_with_warnings(command, broker, resources).await?;
    Ok((
        code,
        output
            .split_inclusive('\n')
            .filter(|line| !line.starts_with("warning: "))
            .collect(),
    ))
}

async fn run_with_warnings(command: &str, broker: &[Value], resources: &str) -> Result<(i32, String)> {
    let directory = create_temp_directory("manifests")?;
    let list = json!({"apiVersion": "v1", "kind": "List", "items": broker});
    std::fs::write(directory.path().join("broker.json"), list.to_string())?;
    std::fs::write(directory.path().join("app.yaml"), resources)?;
    let mut operator = Command::new(get_binary_path("queueside-operator").await?);
    operator
        .current_dir(&directory)
        .args(command.split(' '))
        .args(["-f", "broker.json", "app.yaml"]);
    let output = operator.output().await?;
    Ok((
        output
            .status
            .code()
            .context("the operator was killed by a signal")?,
        String::from_utf8([output.stdout, output.stderr].concat())?,
    ))
}

fn build_broker_manifests(context: &OperatorTestContext) -> Result<Vec<Value>> {
    context.broker.build_manifests(&context.platform.name, "main")
}

fn build_queue_yaml(context: &OperatorTestContext, name: &str, spec: &str) -> String {
    format!(
        "---\n{}\n",
        context.platform.build_manifest(
            "Queue",
            name,
            format!("name: {}, {spec}", context.shop.get_name_on_broker(name))
        )
    )
}

const NO_CHANGES: &str = "No changes.\n";

async fn plan_matches_apply_and_marks_destructive_steps(context: &OperatorTestContext) -> Result<()> {
    let broker = build_broker_manifests(context)?;
    let deleted = context.shop.get_name_on_broker("deleted");
    let resources = build_queue_yaml(context, "kept", "")
        + &build_queue_yaml(context, "deleted", "deletionPolicy: Delete");
    let (code, planned) = run_operator("plan", &broker, &resources).await?;
    assert_eq!(code, 2);
    assert_eq!(context.list_broker_objects().await?, [""; 0]);
    assert_contains_all(
        &planned,
        &[&format!("  + queue {deleted}\n"), "destroying messages: 0."],
    );

    let (code, applied) = run_operator("apply", &broker, &resources).await?;
    // Another test may create the shared exchange between the two runs.
    let parse_steps = |text: &str| {
        Vec::from_iter(
            text.lines()
                .filter(|line| line.starts_with("  ") && !line.ends_with("exchange _qs.dead"))
                .map(str::to_owned),
        )
    };
    assert_eq!(code, 0);
    assert_eq!(parse_steps(&applied), parse_steps(&planned));
    assert_eq!(
        run_operator("plan", &broker, &resources).await?,
        (0, NO_CHANGES.into())
    );

    let (code, planned) = run_operator("plan --delete", &broker, &resources).await?;
    assert_contains_all(
        &planned,
        &[
            &format!("  ! queue {deleted} (DESTROYS MESSAGES)"),
            "destroying messages: 2.",
        ],
    );
    assert_eq!(code, 2);
    assert!(!planned.contains("kept"));
    assert_eq!(context.get_depth("deleted").await?, Some(0));
    assert_eq!(run_operator("apply --delete", &broker, &resources).await?.0, 0);
    assert_eq!(
        context.list_broker_objects().await?,
        ["kept", "kept.dlq"].map(|name| context.shop.get_name_on_broker(name))
    );
    Ok(())
}

async fn limit_that_would_drop_messages_is_marked_destructive(context: &OperatorTestContext) -> Result<()> {
    let broker = build_broker_manifests(context)?;
    context
        .broker
        .create_queue(&context.shop.get_name_on_broker("orders"))
        .await?;
    for (spec, is_destructive) in [
        ("deadLettering: Never, messageTTL: 1h", true),
        ("deadLettering: Never, maxMessages: 5, whenFull: DropOldest", true),
        ("deadLettering: Never, maxMessages: 5", false),
        ("messageTTL: 1h", false),
    ] {
        let (code, planned) =
            run_operator("plan", &broker, &build_queue_yaml(context, "orders", spec)).await?;
        assert_eq!(code, 2, "{spec}: {planned}");
        assert_eq!(
            planned.contains("DESTROYS MESSAGES"),
            is_destructive,
            "{spec}: {planned}"
        );
    }
    Ok(())
}

/// The conformance suite has the same test for Artemis and Classic.
async fn imported_resources_produce_empty_plan(context: &OperatorTestContext) -> Result<()> {
    let host = &context.installation;
    let mut broker = build_broker_manifests(context)?;
    broker[0]["spec"]["virtualHost"] = json!(host);
    for (path, body) in [
        ("vhosts/H", ""),
        (
            "queues/H/Legacy%20Orders",
            "durable: true, arguments: {x-max-length: 5, x-max-priority: 9}",
        ),
        (
            "queues/H/quorum",
            "durable: true, arguments: {x-queue-type: quorum, x-dead-letter-exchange: news}",
        ),
        (
            "queues/H/stream",
            "durable: true, arguments: {x-queue-type: stream}",
        ),
        (
            "policies/H/ttl",
            "pattern: '^quorum$', definition: {message-ttl: 60000}",
        ),
        ("exchanges/H/news", "durable: true, type: topic"),
    ] {
        context.put_to_rabbitmq(&path.replace('H', host), body).await?;
    }
    let earlier = build_queue_yaml(
        context,
        "earlier",
        "maxBytes: 1Mi, deadLetterQueue: failed, native: {consumer-timeout: 60000}",
    ) + &build_queue_yaml(context, "failed", "singleActiveConsumer: true");
    assert_eq!(run_operator("apply", &broker, &earlier).await?.0, 0);

    let (code, imported) = run_operator("import", &broker, "").await?;
    let fields = [
        "Legacy Orders",
        "maxMessages: 5",
        "messageTTL: 1m",
        "routing: Subject",
        "maxBytes: 1Mi",
    ];
    assert_contains_all(&imported, &fields);
    assert_eq!(code, 0, "{imported}");
    assert_eq!(imported.matches("kind: ").count(), 5, "{imported}");
    assert_eq!(
        run_operator("plan", &broker, &imported).await?,
        (0, NO_CHANGES.into())
    );
    for resource in serde_saphyr::from_multiple::<Value>(&imported)? {
        context.platform.dry_run(&resource).await?;
    }
    context
        .broker
        .send_rabbitmq_request(Method::DELETE, &format!("vhosts/{host}"), None)
        .await?;
    Ok(())
}

async fn invalid_manifest_is_reported_and_nothing_is_applied(context: &OperatorTestContext) -> Result<()> {
    for (invalid_spec, expected_words) in [
        ("maxMesages: 5", ["app.yaml:4", "maxMesages"]),
        ("messageTTL: 1week", ["app.yaml:4", "not a duration"]),
        ("deadLetterQueue: missing", ["NotFound", "missing"]),
    ] {
        let resources =
            build_queue_yaml(context, "good", "") + &build_queue_yaml(context, "bad", invalid_spec);
        let (code, output) = run_operator("apply", &build_broker_manifests(context)?, &resources).await?;
        assert_contains_all(output, &expected_words);
        assert_eq!(code, 1);
        assert_eq!(context.list_broker_objects().await?, [""; 0]);
    }
    Ok(())
}
