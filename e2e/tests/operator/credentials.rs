//! Credentials: those that the operator generates and rotates, and those that it reads from Secrets.

use crate::prelude::*;

const ROTATE_ANNOTATION: &str = "queueside.dev/rotate";

pub fn add(suite: &mut Suite) {
    suite.add_for_brokers(
        BROKERS_WITH_USERS,
        test_cases![rotated_credentials_work_until_grace_period_ends_across_restart],
    );
    suite.add_for_brokers(
        &BrokerKind::ALL,
        test_cases![corrected_admin_secret_is_used_without_waiting_for_resync],
    );
    suite.add_for_brokers(
        &[RabbitMq],
        test_cases![changed_admin_password_is_reloaded_and_never_exposed],
    );
    suite.add_for_brokers(
        &[Classic],
        test_cases![changed_client_secret_reaches_endpoint_and_is_not_rotated],
    );
}

async fn assert_passwords_not_exposed(context: &OperatorTestContext, passwords: &[&str]) -> Result<()> {
    let mut output = context.operator().read_log() + &context.operator().scrape_metrics().await?;
    for namespace in [&context.platform, &context.shop] {
        output += &json!(namespace.list_events().await?).to_string();
        for kind in ["Broker", "Queue", "Endpoint"] {
            output += &json!(namespace.list_objects(kind).await?).to_string();
        }
    }
    ensure!(
        !passwords.iter().any(|password| output.contains(password)),
        "a password appears in {output}"
    );
    Ok(())
}

async fn rotated_credentials_work_until_grace_period_ends_across_restart(
    context: &OperatorTestContext,
) -> Result<()> {
    context.restart_operator(&["--log-level", "debug"]).await?;
    context.shop.apply_queue("orders", "").await?;
    let app = context
        .shop
        .apply_ready_endpoint("app", "send: [{queue: orders}]")
        .await?;
    let first = app.read_credentials().await?;
    let open_client = context.connect_as(&app).await?;
    let target = app.get_send_target("orders").await?;
    let message = ProtonMessage::from_text("x");

    app.annotate(ROTATE_ANNOTATION, "1").await?;
    let second = wait_until(|| app.read_credentials(), |credentials| *credentials != first).await?;
    context.connect(&second).await?.send(&target, &message).await?;
    wait_until_equal(json!("1"), || app.get_status_field("rotation")).await?;
    app.wait_for_event("Rotated").await?;
    assert_passwords_not_exposed(context, &[&first.password.0, &second.password.0]).await?;

    app.annotate(ROTATE_ANNOTATION, "2").await?;
    context.restart_operator(&[]).await?;
    context.wait_for_resyncs().await?;
    assert_eq!(app.read_credentials().await?, second);
    open_client.send(&target, &message).await?;
    context.connect(&first).await?;

    // Moves the end of the 10-minute grace period into the past.
    context.operator().kill().await?;
    app.get_config_secret()
        .annotate("queueside.dev/old-login-until", "2000-01-01T00:00:00Z")
        .await?;
    context.restart_operator(&["--rotation-grace", "1s"]).await?;
    let third = wait_until(|| app.read_credentials(), |credentials| *credentials != second).await?;
    wait_until_equal(vec![third.username.clone()], || context.list_users()).await?;
    wait_until_closed(&open_client).await?;
    for credentials in [first, second] {
        assert_denied(context.connect(&credentials).await);
    }
    context.connect(&third).await?.send(&target, &message).await
}

async fn corrected_admin_secret_is_used_without_waiting_for_resync(
    context: &OperatorTestContext,
) -> Result<()> {
    context.restart_operator(&["--resync", "1h"]).await?;
    context.get_main_broker().wait_until_ready().await?;
    context
        .platform
        .apply_secret(
            "main-admin",
            json!(create_credentials("admin", "mistyped-password")),
        )
        .await?;
    let failed_condition = wait_until(
        || context.get_main_broker_condition(),
        |condition| condition["status"] == "False",
    )
    .await?;
    assert_contains_all(failed_condition["message"].to_string(), &["401", "secretRef"]);
    let queue = context.shop.apply_queue("orders", "").await?;
    wait_until(
        || queue.get_status_field("conditions"),
        |conditions| conditions[0]["status"] == "False",
    )
    .await?;

    context
        .platform
        .apply_secret("main-admin", json!(context.broker.admin_credentials()))
        .await?;
    queue.wait_until_ready().await?;
    assert_passwords_not_exposed(
        context,
        &[
            "mistyped-password",
            &context.broker.admin_credentials().password.0,
        ],
    )
    .await
}

async fn changed_admin_password_is_reloaded_and_never_exposed(context: &OperatorTestContext) -> Result<()> {
    let user = format!("{}-admin", context.installation);
    for (password, queue) in [("first-password", "one"), ("second-password", "two")] {
        context
            .put_to_rabbitmq(
                &format!("users/{user}"),
                json!({"password": password, "tags": "administrator"}),
            )
            .await?;
        context
            .put_to_rabbitmq(
                &format!("permissions/%2F/{user}"),
                "configure: '.*', write: '.*', read: '.*'",
            )
            .await?;
        context
            .platform
            .apply_secret("main-admin", json!(create_credentials(&user, password)))
            .await?;
        context
            .shop
            .apply_queue(queue, "")
            .await?
            .wait_until_ready()
            .await?;
        context.wait_for_resyncs().await?;
        context.get_main_broker().wait_until_ready().await?;
    }
    assert_passwords_not_exposed(context, &["first-password", "second-password"]).await
}

async fn changed_client_secret_reaches_endpoint_and_is_not_rotated(
    context: &OperatorTestContext,
) -> Result<()> {
    context.shop.apply_queue("orders", "").await?;
    let app = context
        .shop
        .apply_ready_endpoint("app", "send: [{queue: orders}]")
        .await?;
    let old_credentials = context.broker.app_credentials();
    let new_credentials = context.broker.other_app_credentials();
    context
        .platform
        .apply_secret("main-login", json!(new_credentials))
        .await?;
    wait_until_equal(new_credentials.clone(), || app.read_credentials()).await?;

    app.annotate(ROTATE_ANNOTATION, "1").await?;
    assert_contains_all(app.wait_for_event("NotRotated").await?, &["Secret"]);
    assert_passwords_not_exposed(
        context,
        &[&old_credentials.password.0, &new_credentials.password.0],
    )
    .await
}
