//! Input as users write it: directories of manifests, durations in days, misspelled `native` keys, and
//! certificates from `openssl req -x509`.

use std::fs;
use std::path::Path;
use std::sync::Arc;

use e2e::fixtures::tools::CondaEnvironment;
use e2e::fixtures::{Test, allocate_port, create_temp_directory, get_binary_path, run_command};
use e2e::harness::TestContext;
use tokio::process::Command;

use crate::prelude::*;

pub fn add(suite: &mut Suite) {
    suite.add_for_brokers(
        BROKERS_WITH_USERS,
        test_cases![unknown_native_key_is_refused_with_nearest_key],
    );
    suite.add_for_brokers(
        &[RabbitMq],
        test_cases![
            ttl_in_days_reaches_broker,
            unknown_argument_of_existing_queue_may_be_repeated,
            operator_and_sidecar_read_directories,
        ],
    );
    suite.add_standalone(Test::new(
        "rabbitmq::input_forms::self_signed_certificate_is_trusted_and_no_other",
        self_signed_certificate_is_trusted_and_no_other,
    ));
}

async fn unknown_native_key_is_refused_with_nearest_key(context: &OperatorTestContext) -> Result<()> {
    let cases = match context.broker_kind() {
        RabbitMq => [
            ("x-mesage-ttl", "x-message-ttl"),
            ("consumer-timout", "consumer-timeout"),
        ],
        _ => [
            ("defaultGroupBukets", "defaultGroupBuckets"),
            ("redelivery-delay", "redeliveryDelay"),
        ],
    };
    for (index, (key, nearest_key)) in cases.into_iter().enumerate() {
        for kind in ["Queue", "Topic"] {
            let name = format!("{}-{index}", kind.to_lowercase());
            let spec = json!({"name": context.shop.get_name_on_broker(&name), "native": {key: 5}});
            let manifest = context.platform.build_manifest(kind, &name, spec);
            let message = context
                .platform
                .apply(&manifest)
                .await?
                .wait_for_reason("Invalid")
                .await?;
            assert_contains_all(
                message,
                &[
                    &format!("native.{key}"),
                    &format!("did you mean {nearest_key:?}?"),
                ],
            );
        }
    }
    assert_eq!(context.list_broker_objects().await?, [""; 0]);
    Ok(())
}

async fn unknown_argument_of_existing_queue_may_be_repeated(context: &OperatorTestContext) -> Result<()> {
    let name = context.shop.get_name_on_broker("orders");
    let queue = "durable: true, arguments: {x-queue-type: quorum, x-owner: billing}";
    context
        .put_to_rabbitmq(&format!("queues/%2F/{name}"), queue)
        .await?;

    let spec = json!({"name": name, "native": {"x-owner": "billing"}});
    context
        .platform
        .apply_queue("orders", spec)
        .await?
        .wait_until_ready()
        .await?;
    Ok(())
}

async fn ttl_in_days_reaches_broker(context: &OperatorTestContext) -> Result<()> {
    context
        .shop
        .apply_queue("orders", "messageTTL: 7d")
        .await?
        .wait_until_ready()
        .await?;

    let get_ttl = async || Ok(context.get_effective_policy("orders").await?["message-ttl"].take());
    wait_until_equal(json!(7 * 24 * 3_600_000), get_ttl).await?;
    Ok(())
}

async fn run_operator(arguments: &[&str], path: &Path) -> Result<String> {
    let mut operator = Command::new(get_binary_path("queueside-operator").await?);
    run_command(operator.args(arguments).arg("-f").arg(path), "").await
}

/// Writes each manifest of `context` to its own file. Secrets go to `secret_directory`.
fn write_manifests(context: &TestContext, directory: &Path, secret_directory: &Path) -> Result<()> {
    fs::create_dir_all(secret_directory)?;
    for manifest in context.get_manifests() {
        let [kind, name] = [&manifest["kind"], &manifest["metadata"]["name"]]
            .map(|field| field.as_str().unwrap_or_default());
        let parent = if kind == "Secret" {
            secret_directory
        } else {
            directory
        };
        fs::write(
            parent.join(format!("{kind}-{name}.yaml")),
            serde_saphyr::to_string(&manifest)?,
        )?;
    }
    Ok(())
}

async fn operator_and_sidecar_read_directories(context: &OperatorTestContext) -> Result<()> {
    let context = TestContext::new(context.broker.clone())?;
    let admin_secret = context
        .get_manifests()
        .into_iter()
        .find(|manifest| manifest["kind"] == "Secret");
    let admin_secret = admin_secret.context("the Broker has no Secret")?;
    context.edit_broker(json!({"clientSecretRef": {"name": admin_secret["metadata"]["name"]}}));
    context.declare_queue("orders", "");
    let app = context.declare_app("send: [{queue: orders}]");
    let directory = context.directory().join("deploy");
    let secret_directory = directory.join("secrets");
    write_manifests(&context, &directory, &secret_directory)?;
    fs::write(directory.join("README.md"), "{ not a manifest")?;

    let error = run_operator(&["apply"], &directory)
        .await
        .err()
        .context("a subdirectory was read")?;
    assert_contains_all(format!("{error:#}"), &["Secret", "does not exist"]);
    run_operator(&["apply", "-R"], &directory).await?;
    assert_eq!(context.get_depth("orders").await?, 0);
    assert_contains_all(run_operator(&["plan", "-R"], &directory).await?, &["No changes."]);

    let sidecar = app
        .with_manifests(&directory)
        .env("QUEUESIDE_RECURSIVE", true)
        .await?;
    sidecar.send("orders", "first").expect_status(200).await?;
    // A new file is loaded, and replaces the Endpoint because its name sorts last.
    let mut endpoint = context
        .get_manifests()
        .into_iter()
        .find(|manifest| manifest["kind"] == "Endpoint");
    let endpoint = endpoint.as_mut().context("no Endpoint")?;
    endpoint["spec"]["send"][0]["as"] = "renamed".into();
    fs::write(directory.join("z.json"), endpoint.to_string())?;
    wait_until(|| sidecar.send("renamed", "second").expect_status(200), |_| true).await?;
    assert_eq!(context.drain_queue("orders").await?, ["first", "second"]);
    Ok(())
}

/// Writes `<name>.crt` and `<name>.key` to `directory`, and returns the certificate.
async fn create_self_signed_certificate(directory: &Path, name: &str) -> Result<String> {
    let mut openssl = CondaEnvironment::install_base().await?.create_command("openssl");
    let arguments =
        format!("req -x509 -newkey rsa:2048 -nodes -subj /CN=rabbitmq -keyout {name}.key -out {name}.crt");
    run_command(openssl.current_dir(directory).args(arguments.split(' ')), "").await?;
    Ok(fs::read_to_string(directory.join(format!("{name}.crt")))?)
}

async fn self_signed_certificate_is_trusted_and_no_other() -> Result<()> {
    let directory = create_temp_directory("certificates")?;
    let served_certificate = create_self_signed_certificate(directory.path(), "served").await?;
    let other_certificate = create_self_signed_certificate(directory.path(), "other").await?;
    let amqp_port = allocate_port()?;
    let management_port = allocate_port()?;
    let mut settings = vec![
        format!("listeners.ssl.default = 127.0.0.1:{amqp_port}"),
        "management.ssl.ip = 127.0.0.1".to_owned(),
        format!("management.ssl.port = {management_port}"),
    ];
    for section in ["ssl_options", "management.ssl"] {
        for (key, file) in [
            ("cacertfile", "served.crt"),
            ("certfile", "served.crt"),
            ("keyfile", "served.key"),
        ] {
            settings.push(format!(
                "{section}.{key} = {}",
                directory.path().join(file).display()
            ));
        }
    }
    let options = BrokerOptions {
        settings,
        ..BrokerOptions::default()
    };
    let context = TestContext::new(Arc::new(TestBroker::start_with(RabbitMq, options).await?))?;
    let set_ca = |name: &str, certificate: &str| {
        context.add_manifest(json!({
            "apiVersion": "v1", "kind": "Secret", "metadata": {"name": name}, "stringData": {"ca.crt": certificate},
        }));
    };
    let mut management = context
        .get_manifests()
        .iter()
        .find_map(|manifest| manifest["spec"].get("management").cloned());
    let management = management.as_mut().context("the Broker has no management")?;
    management["urls"] = json!([format!("https://127.0.0.1:{management_port}")]);
    management["tls"] = json!({"secretRef": {"name": "management-ca"}});
    context.edit_broker(json!({
        "urls": [format!("amqps://127.0.0.1:{amqp_port}")],
        "tls": {"secretRef": {"name": "amqp-ca"}},
        "management": management,
    }));
    context.declare_queue("orders", "");
    let app = context.declare_app("send: [{queue: orders}]");

    set_ca("amqp-ca", &other_certificate);
    set_ca("management-ca", &other_certificate);
    assert_contains_all(
        context.expect_apply_error().await?,
        &["BrokerUnreachable", "certificate"],
    );

    set_ca("management-ca", &served_certificate);
    let sidecar = app.start_until_healthy().await?;
    let get_log = async || Ok(sidecar.process.read_log());
    wait_until(get_log, |log| log.contains("invalid peer certificate")).await?;

    set_ca("amqp-ca", &served_certificate);
    context.apply().await?;
    sidecar.wait_until_ready().await?;
    sidecar.send("orders", "trusted").expect_status(200).await?;
    assert_eq!(context.drain_queue("orders").await?, ["trusted"]);
    Ok(())
}
