//! The credentials that the operator generates for an Endpoint.

use std::time::Duration;

use anyhow::{Result, ensure};
use e2e::fixtures::{ProtonClient, ProtonMessage, retry_until_ok, retry_until_ok_within};
use queueside_config::{SidecarConfig, Terminus};
use serde_json::json;

use crate::app::{App, POD_TIMEOUT, SENDER_SCRIPT, build_pod};
use crate::namespace::{TestNamespace, build_resource, create_order_sender_spec, decode_base64};

pub async fn rotation_fails_no_request_and_exposes_no_password(namespace: &TestNamespace) -> Result<()> {
    let broker = &namespace.cluster.broker;
    namespace.apply_shop_resources(create_order_sender_spec()).await?;
    let app = namespace
        .start_pod(build_pod("web", "shop", SENDER_SCRIPT))
        .await?;
    let old_credentials = namespace.get_shop_credentials().await?;

    namespace
        .run_kubectl("annotate qse shop queueside.dev/rotate=now")
        .await?;
    let new_credentials = retry_until_ok("a new password", || async {
        let new_credentials = namespace.get_shop_credentials().await?;
        ensure!(new_credentials.password != old_credentials.password);
        Ok(new_credentials)
    })
    .await?;
    // A pod whose Secret the kubelet has not updated yet may have to reconnect.
    ProtonClient::connect(&broker.amqp_url(), &old_credentials).await?;
    app.wait_for_log("queueside", "config loaded", 2).await?;
    retry_until_ok_within(POD_TIMEOUT, "the old password to stop working", || async {
        tokio::time::sleep(Duration::from_secs(1)).await;
        ensure!(
            ProtonClient::connect(&broker.amqp_url(), &old_credentials)
                .await
                .is_err()
        );
        Ok(())
    })
    .await?;

    ProtonClient::connect(&broker.amqp_url(), &new_credentials).await?;
    app.ensure_no_send_failed().await?;
    ensure_secrets_not_exposed(
        &app,
        &[
            &old_credentials.password.0,
            &new_credentials.password.0,
            &broker.admin_credentials().password.0,
        ],
    )
    .await
}

/// Fails if one of `secrets` appears in the logs, statuses, Events or pod specs.
pub async fn ensure_secrets_not_exposed(app: &App<'_>, secrets: &[&str]) -> Result<()> {
    let resources = app
        .namespace
        .run_kubectl("get queueside,events,pods -o json")
        .await?;
    let output = [
        resources,
        app.read_log("queueside").await?,
        app.namespace.cluster.read_operator_logs().await?,
    ]
    .concat();
    ensure!(
        secrets.iter().all(|secret| !output.contains(secret)),
        "a secret appears in the logs or resources"
    );
    Ok(())
}

pub async fn pod_credentials_cannot_access_unlisted_queue(namespace: &TestNamespace) -> Result<()> {
    let broker = &namespace.cluster.broker;
    let create_spec = |queue| json!({"send": [{"queue": queue}], "receive": [{"queue": queue}]});
    namespace.apply_shop_resources(create_spec("orders")).await?;
    namespace
        .apply(&[build_resource("Endpoint", "other", create_spec("refunds"))])
        .await?;
    namespace.wait_for_ready("endpoints", "other", "True").await?;
    namespace.publish_message("refunds", "private").await?;

    let get_addresses = async |endpoint: &str, queue: &str| -> Result<(Terminus, Terminus)> {
        let path = format!(
            "/api/v1/namespaces/{}/secrets/queueside-{endpoint}",
            namespace.name
        );
        let config = decode_base64(&namespace.cluster.get(&path).await?["data"]["config.json"])?;
        assert!(!config.contains(&broker.admin_credentials().password.0));
        let config: SidecarConfig = serde_json::from_str(&config)?;
        Ok((
            config.send[queue].destination.terminus.clone(),
            config.receive[queue].destination.terminus.clone(),
        ))
    };
    let credentials = namespace.get_shop_credentials().await?;
    let url = broker.amqp_url();
    // A denied operation ends the session, so each attempt has its own connection.
    let connect = || ProtonClient::connect(&url, &credentials);
    let (to_orders, from_orders) = get_addresses("shop", "orders").await?;
    connect()
        .await?
        .send(&to_orders, &ProtonMessage::from_data("mine"))
        .await?;
    assert_eq!(connect().await?.receive(&from_orders).await?.body_text(), "mine");

    let (to_refunds, from_refunds) = get_addresses("other", "refunds").await?;
    let message = ProtonMessage::from_data("not mine");
    for result in [
        connect().await?.send(&to_refunds, &message).await,
        connect().await?.send(&from_refunds, &message).await,
        connect().await?.receive(&from_refunds).await.map(drop),
    ] {
        let error = format!("{:#}", result.unwrap_err());
        assert!(error.contains("unauthorized-access"), "{error}");
    }
    assert_eq!(namespace.receive_exactly("refunds", 1).await?, ["private"]);
    Ok(())
}
