//! What an Endpoint's Secret contains besides the config, and what its status claims.

use e2e::fixtures::allocate_port;

use crate::prelude::*;

pub fn add(suite: &mut Suite) {
    suite.add_for_brokers(
        &[RabbitMq],
        test_cases![
            templated_metadata_is_added_repaired_and_removed,
            secret_has_ca_certificate_while_broker_has_one,
            status_does_not_claim_that_untested_amqp_port_works,
        ],
    );
}

/// Returns the labels and annotations of `secret`, without the operator's own.
async fn get_user_metadata(secret: &Resource) -> Result<Value> {
    let object = secret.get_object().await?;
    let select_entries = |field: &str| {
        let mut entries = object["metadata"][field].as_object().cloned().unwrap_or_default();
        entries.retain(|key, _| !key.starts_with("queueside.dev/"));
        entries
    };
    Ok(json!({"labels": select_entries("labels"), "annotations": select_entries("annotations")}))
}

async fn templated_metadata_is_added_repaired_and_removed(context: &OperatorTestContext) -> Result<()> {
    context.shop.apply_queue("orders", "").await?;
    let build_spec = |template: &Value| json!({"send": [{"queue": "orders"}], "secretTemplate": template});
    let template =
        json!({"labels": {"team": "shop", "example.com/tier": "1"}, "annotations": {"copy-to": "a, b"}});
    let app = context.shop.apply_endpoint("app", build_spec(&template)).await?;
    app.wait_until_ready().await?;
    let secret = app.get_config_secret();
    let config = app.read_secret_value("config.json").await?;
    assert_eq!(get_user_metadata(&secret).await?, template);

    secret
        .merge_patch("metadata: {labels: {team: edited, backup: daily}, annotations: {copy-to: null}}")
        .await?;
    let mut expected = template.clone();
    expected["labels"]["backup"] = "daily".into();
    wait_until_equal(expected, || get_user_metadata(&secret)).await?;

    // The keys to remove are known to an operator that did not add them.
    context.operator().kill().await?;
    app.replace_spec(build_spec(&json!({"labels": {"team": "billing"}})))
        .await?;
    context.restart_operator(&[]).await?;
    let expected = json!({"labels": {"team": "billing", "backup": "daily"}, "annotations": {}});
    wait_until_equal(expected, || get_user_metadata(&secret)).await?;

    app.replace_spec("send: [{queue: orders}]").await?;
    let expected = json!({"labels": {"backup": "daily"}, "annotations": {}});
    wait_until_equal(expected, || get_user_metadata(&secret)).await?;
    assert_eq!(app.read_secret_value("config.json").await?, config);
    Ok(())
}

async fn secret_has_ca_certificate_while_broker_has_one(context: &OperatorTestContext) -> Result<()> {
    let ca = context.broker.authority().to_pem();
    context.platform.apply_secret("ca", json!({"ca.crt": ca})).await?;
    let broker = context.get_main_broker();
    broker
        .merge_patch(
            json!({"spec": {"urls": [context.broker.amqps_url()], "tls": {"secretRef": {"name": "ca"}}}}),
        )
        .await?;
    context.shop.apply_queue("orders", "").await?;
    let app = context
        .shop
        .apply_endpoint("app", "send: [{queue: orders}]")
        .await?;
    wait_until_equal(ca, || app.read_secret_value("ca.crt")).await?;

    broker
        .merge_patch(json!({"spec": {"urls": [context.broker.amqp_url()], "tls": null}}))
        .await?;
    wait_until_equal(context.broker.amqp_url(), || app.read_secret_value("url")).await?;
    assert_eq!(
        app.get_config_secret().get_object().await?["data"]["ca.crt"],
        Value::Null
    );
    Ok(())
}

async fn status_does_not_claim_that_untested_amqp_port_works(context: &OperatorTestContext) -> Result<()> {
    let closed_url = format!("amqp://127.0.0.1:{}", allocate_port()?);
    context
        .get_main_broker()
        .merge_patch(json!({"spec": {"urls": [closed_url]}}))
        .await?;
    context.shop.apply_queue("orders", "").await?;
    let app = context
        .shop
        .apply_endpoint("app", "send: [{queue: orders}]")
        .await?;

    let message = app.wait_for_reason("Ready").await?;
    assert!(!message.contains("connect"), "{message}");
    assert_contains_all(message, &["does not test", "spec.urls"]);
    Ok(())
}
