//! The operator's changes to Artemis and Classic, verified through their management APIs and Qpid Proton.

use std::sync::Arc;

use e2e::fixtures::{BrokerOptions, ProtonClient, TestBroker, get_binary_path, run_command};
use tokio::process::Command;

use crate::jms_messages::JMS_BROKERS;
use crate::prelude::*;

pub fn add(suite: &mut Suite) {
    suite.add_for_brokers(
        JMS_BROKERS,
        test_cases![
            special_characters_in_names_are_escaped_and_second_plan_is_empty,
            imported_resources_produce_empty_plan,
            origin_rejected_by_jolokia_is_reported,
        ],
    );
    suite.add_for_brokers(
        &[BrokerKind::Classic],
        test_cases![
            settings_unsupported_by_classic_are_rejected_by_name,
            jolokia_deny_list_is_reported
        ],
    );
    suite.add_disruptive(
        JMS_BROKERS,
        test_cases![provisioned_objects_survive_restart_and_are_recreated_after_data_loss],
    );
}

/// Creates a context on a new broker that no other test uses.
pub async fn start_dedicated_context(kind: BrokerKind, options: BrokerOptions) -> Result<TestContext> {
    TestContext::new(Arc::new(TestBroker::start_with(kind, options).await?))
}

/// Declares an Endpoint without starting its sidecar.
pub fn declare_without_sidecar(context: &TestContext, name: &str, spec: impl IntoSpec) {
    let _builder = context.declare_endpoint(name, spec);
}

/// Runs `queueside-operator <subcommand>` on the context's resources, even if they are unchanged.
pub async fn run_operator(context: &TestContext, subcommand: &str) -> Result<String> {
    let list = json!({"apiVersion": "v1", "kind": "List", "items": context.get_manifests()});
    let mut command = Command::new(get_binary_path("queueside-operator").await?);
    command
        .args([subcommand, "-f"])
        .arg(context.write_file("all.json", &list.to_string())?);
    if subcommand != "import" {
        command.arg("--out").arg(context.directory());
    }
    run_command(&mut command, "").await
}

/// Connects a Proton client with the credentials of `endpoint`.
pub async fn connect_as_endpoint(context: &TestContext, endpoint: &str) -> Result<ProtonClient> {
    let credentials = context.read_config(endpoint)?.brokers[TestContext::BROKER]
        .login
        .clone()
        .context("the config has no credentials")?;
    ProtonClient::connect(&context.broker.amqp_url(), &credentials).await
}

async fn special_characters_in_names_are_escaped_and_second_plan_is_empty(
    context: TestContext,
) -> Result<()> {
    let name = context.get_name_on_broker("größe 100%/a+b!(c)\\d&e");
    let spec = json!({"brokerRef": {"name": TestContext::BROKER}, "name": name});
    context.add_manifest(json!({"apiVersion": "queueside.dev/v1alpha1", "kind": "Queue", "metadata": {"name": "odd"}, "spec": spec}));
    declare_without_sidecar(
        &context,
        "app",
        "send: [{queue: odd}], request: [{queue: ask}], receive: [{topic: news}, {queue: ask}]",
    );
    context.apply().await?;
    assert_eq!(run_operator(&context, "plan").await?, "No changes.\n");

    let target = context.read_config("app")?.send["odd"]
        .destination
        .terminus
        .clone();
    connect_as_endpoint(&context, "app")
        .await?
        .send(&target, &ProtonMessage::from_text("x"))
        .await?;
    assert_eq!(context.broker.get_depth(&name).await?, 1);
    Ok(())
}

async fn imported_resources_produce_empty_plan(context: TestContext) -> Result<()> {
    // A dedicated broker, because other tests create and delete queues on the shared one.
    let context = start_dedicated_context(context.broker_kind(), BrokerOptions::default()).await?;
    let broker = &context.broker;
    broker.create_queue("Legacy.Orders").await?;
    if context.broker_kind() == BrokerKind::Artemis {
        broker
            .execute_operation("createAddress", json!(["news", "MULTICAST"]))
            .await?;
        let limits =
            json!({"maxSizeMessages": 7, "addressFullMessagePolicy": "FAIL", "maxExpiryDelay": 60_000});
        crate::jms_artemis::set_address_settings(broker, "Legacy.#", limits).await?;
    } else {
        broker
            .execute_operation("addTopic", json!(["VirtualTopic.news"]))
            .await?;
    }

    let spec = if context.broker_kind() == BrokerKind::Artemis {
        "maxBytes: 1Mi, maxMessages: 1000, native: {defaultGroupBuckets: 8}"
    } else {
        ""
    };
    context.declare_queue("earlier", spec);
    context.apply().await?;
    context.remove_manifest("Queue", "earlier");

    let imported = run_operator(&context, "import").await?;
    assert_contains_all(
        &imported,
        &["Legacy.Orders", "kind: Topic", "name: news", "earlier"],
    );
    assert_eq!(
        imported.contains("maxMessages: 7"),
        context.broker_kind() == BrokerKind::Artemis,
        "{imported}"
    );
    for resource in serde_saphyr::from_multiple::<Value>(&imported)? {
        context.add_manifest(resource);
    }
    // An inherited config-delete policy is the one setting that is overridden on an imported address.
    if context.broker_kind() == BrokerKind::Artemis {
        let inherited = broker
            .execute_operation("getAddressSettingsAsJSON", json!(["#"]))
            .await?;
        if inherited.to_string().contains("FORCE") {
            context.apply().await?;
        }
    }
    assert_eq!(run_operator(&context, "plan").await?, "No changes.\n");
    Ok(())
}

async fn origin_rejected_by_jolokia_is_reported(context: TestContext) -> Result<()> {
    let urls = [context.broker.management_url()];
    let secret = json!({"name": "main-admin"});
    context.edit_broker(
        json!({"management": {"urls": urls, "secretRef": secret, "origin": "http://example.test"}}),
    );
    context.declare_queue("orders", "");
    assert_contains_all(
        context.expect_apply_error().await?,
        &["jolokia-access.xml", "spec.management.origin"],
    );
    Ok(())
}

async fn settings_unsupported_by_classic_are_rejected_by_name(context: TestContext) -> Result<()> {
    for (field, value) in [
        ("maxMessages", "10"),
        ("messageTTL", "1h"),
        ("singleActiveConsumer", "true"),
    ] {
        context.declare_queue("orders", format!("{field}: {value}"));
        assert_contains_all(context.expect_apply_error().await?, &[field, "ActiveMQClassic"]);
    }
    assert_eq!(
        context
            .broker
            .get_queue_counts(&context.get_name_on_broker("orders"))
            .await?,
        None
    );
    context.remove_manifest("Queue", "orders");
    declare_without_sidecar(
        &context,
        "app",
        r#"receive: [{topic: news, selector: "region = 'EU'"}]"#,
    );
    assert_contains_all(
        context.expect_apply_error().await?,
        &["selector", "ActiveMQClassic"],
    );
    Ok(())
}

async fn jolokia_deny_list_is_reported(context: TestContext) -> Result<()> {
    let denied_operations = ["addQueue", "addTopic", "removeQueue", "removeTopic"]
        .map(String::from)
        .into();
    let context = start_dedicated_context(
        context.broker_kind(),
        BrokerOptions {
            denied_operations,
            ..BrokerOptions::default()
        },
    )
    .await?;
    context.declare_queue("orders", "");
    assert_contains_all(
        context.expect_apply_error().await?,
        &["BrokerRefused", "deny list", "jolokia-access.xml", "addQueue"],
    );
    Ok(())
}

async fn provisioned_objects_survive_restart_and_are_recreated_after_data_loss(
    context: TestContext,
) -> Result<()> {
    declare_without_sidecar(
        &context,
        "app",
        "send: [{topic: news}], request: [{queue: ask}], receive: [{topic: news}]",
    );
    context.apply().await?;
    let config = context.read_config("app")?;
    let assert_endpoint_works = async || {
        let app = connect_as_endpoint(&context, "app").await?;
        app.send(
            &config.request["ask"].send.destination.terminus,
            &ProtonMessage::from_text("x"),
        )
        .await?;
        app.send(
            &config.send["news"].destination.terminus,
            &ProtonMessage::from_text("extra"),
        )
        .await?;
        assert_eq!(
            app.receive(&config.receive["news"].destination.terminus)
                .await?
                .body_text(),
            "extra"
        );
        assert_eq!(run_operator(&context, "plan").await?, "No changes.\n");
        anyhow::Ok(())
    };
    context.broker.restart().await?;
    assert_endpoint_works().await?;
    context.broker.restart_without_data().await?;
    run_operator(&context, "apply").await?;
    assert_endpoint_works().await
}
