//! A broker that requires client certificates from private authorities, on both AMQP and the management API.

use std::fs;

use anyhow::Result;
use e2e::fixtures::{
    BrokerKind, BrokerOptions, CertificateAuthority, TestBroker, allocate_port, create_temp_directory,
};
use e2e::node::BROKER_HOST;
use http::Method;
use serde_json::{Value, json};

use crate::app::{IDLE_SCRIPT, SENDER_SCRIPT, build_pod};
use crate::credentials::ensure_secrets_not_exposed;
use crate::namespace::{TestNamespace, build_resource, build_secret, create_order_sender_spec};

fn build_tls_secret(
    name: &str,
    trusted_authority: &CertificateAuthority,
    issuer: &CertificateAuthority,
) -> Result<Value> {
    let client = issuer.issue_certificate(name, &[])?;
    Ok(build_secret(
        name,
        json!({"ca.crt": trusted_authority.to_pem(), "tls.crt": client.cert, "tls.key": client.key}),
    ))
}

/// Creates a user on the broker, and returns a Secret with its credentials.
async fn create_user_secret(broker: &TestBroker, user: &str) -> Result<Value> {
    let password = format!("{user}-secret");
    let account = json!({"password": password, "tags": ""});
    broker
        .send_rabbitmq_request(Method::PUT, &format!("users/{user}"), Some(account))
        .await?;
    let permissions = json!({"configure": ".*", "write": ".*", "read": ".*"});
    broker
        .send_rabbitmq_request(Method::PUT, &format!("permissions/%2F/{user}"), Some(permissions))
        .await?;
    Ok(build_secret(
        "app-login",
        json!({"username": user, "password": password}),
    ))
}

pub async fn replaced_password_and_client_certificate_work_after_old_ones_are_revoked(
    namespace: &TestNamespace,
) -> Result<()> {
    let [server_ca, admin_ca, old_app_ca, new_app_ca] =
        [(); 4].map(|()| CertificateAuthority::new().unwrap());
    let files = create_temp_directory("tls")?;
    let get_path = |name: &str| files.path().join(name);
    let server = server_ca.issue_certificate("broker", &[BROKER_HOST])?;
    fs::write(get_path("tls.crt"), server.cert)?;
    fs::write(get_path("tls.key"), server.key)?;
    fs::write(get_path("admins.crt"), admin_ca.to_pem())?;
    fs::write(get_path("apps.crt"), old_app_ca.to_pem() + &new_app_ca.to_pem())?;
    let amqps_port = allocate_port()?;
    let https_port = allocate_port()?;
    let mut settings = vec![
        format!("listeners.ssl.default = 127.0.0.1:{amqps_port}"),
        format!("management.ssl.port = {https_port}"),
        "management.ssl.ip = 127.0.0.1".to_owned(),
    ];
    for (listener, client_ca_file) in [("ssl_options", "apps.crt"), ("management.ssl", "admins.crt")] {
        let files = [
            ("certfile", "tls.crt"),
            ("keyfile", "tls.key"),
            ("cacertfile", client_ca_file),
        ];
        settings.extend(files.map(|(key, name)| format!("{listener}.{key} = {}", get_path(name).display())));
        settings.extend(
            ["verify = verify_peer", "fail_if_no_peer_cert = true"]
                .map(|setting| format!("{listener}.{setting}")),
        );
    }
    let options = BrokerOptions {
        settings,
        ..BrokerOptions::default()
    };
    let broker = TestBroker::start_with(BrokerKind::RabbitMq, options).await?;
    namespace.cluster.node.expose_host_port(amqps_port).await?;
    namespace.cluster.node.expose_host_port(https_port).await?;

    let mut manifests = namespace.build_broker_manifests(&broker).await?;
    let spec = &mut manifests[0]["spec"];
    spec["urls"] = json!([format!("amqps://{BROKER_HOST}:{amqps_port}")]);
    spec["tls"] = json!({"secretRef": {"name": "app-tls"}});
    spec["clientSecretRef"] = json!({"name": "app-login"});
    spec["management"]["urls"] = json!([format!("https://{BROKER_HOST}:{https_port}")]);
    spec["management"]["tls"] = json!({"secretRef": {"name": "admin-tls"}});
    let spec = spec.clone();
    manifests.extend([
        build_tls_secret("app-tls", &server_ca, &old_app_ca)?,
        build_tls_secret("admin-tls", &server_ca, &admin_ca)?,
        create_user_secret(&broker, "old").await?,
    ]);
    namespace
        .apply_shop_resources_with(manifests, create_order_sender_spec())
        .await?;
    let app = namespace
        .start_pod(build_pod("web", "shop", SENDER_SCRIPT))
        .await?;
    app.wait_for_more_statuses(200, 2).await?;

    namespace
        .apply(&[
            build_tls_secret("app-tls", &server_ca, &new_app_ca)?,
            create_user_secret(&broker, "new").await?,
        ])
        .await?;
    assert_untrusted_broker_is_not_used(namespace, spec).await?;
    e2e::fixtures::retry_until_ok("the sidecar to connect with the new credentials", || async {
        anyhow::ensure!(
            broker
                .list_connections()
                .await?
                .iter()
                .any(|connection| connection.user == "new")
        );
        Ok(())
    })
    .await?;
    assert!(
        app.read_log("app")
            .await?
            .lines()
            .all(|line| line.ends_with(" 200"))
    );

    broker
        .send_rabbitmq_request(Method::DELETE, "users/old", None)
        .await?;
    fs::write(get_path("apps.crt"), new_app_ca.to_pem())?;
    broker.restart().await?;
    app.stop_and_list_failed_sends(&broker).await?;
    ensure_secrets_not_exposed(&app, &["old-secret", "new-secret", "PRIVATE KEY"]).await
}

/// Without the private authority's certificate, neither the operator nor a sidecar accepts the broker's certificate.
async fn assert_untrusted_broker_is_not_used(namespace: &TestNamespace, trusted_spec: Value) -> Result<()> {
    let mut for_operator = trusted_spec.clone();
    let mut for_sidecar = trusted_spec;
    for_operator["management"]["tls"].take();
    for_sidecar["tls"].take();
    namespace
        .apply(&[
            build_resource("Broker", "untrusted-by-operator", for_operator),
            build_resource("Broker", "untrusted-by-sidecar", for_sidecar),
            build_resource(
                "Queue",
                "untrusted",
                json!({"brokerRef": {"name": "untrusted-by-sidecar"}}),
            ),
            build_resource(
                "Endpoint",
                "untrusting",
                json!({"send": [{"queue": "untrusted"}]}),
            ),
        ])
        .await?;
    let reason = namespace
        .wait_for_ready("brokers", "untrusted-by-operator", "False")
        .await?;
    assert!(reason.contains("certificate"), "{reason}");
    namespace
        .wait_for_ready("endpoints", "untrusting", "True")
        .await?;
    let app = namespace
        .start_pod(build_pod("untrusting", "untrusting", IDLE_SCRIPT))
        .await?;
    let log = app.wait_for_log("queueside", "broker unreachable", 1).await?;
    assert!(log.contains("certificate"), "{log}");
    assert!(!log.contains("broker connected"), "{log}");
    Ok(())
}
