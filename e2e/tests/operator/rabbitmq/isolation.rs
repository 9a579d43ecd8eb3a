//! What a native client can reach with an Endpoint's own login, and how large that login's patterns get.

use e2e::fixtures::{Outcome, PikaClient};
use e2e::harness::TestContext;
use queueside_config::Terminus;

use super::proxy::{ManagementProxy, Simulation};
use super::{Administrator, add_apply_tests, get_broker_without_metrics, get_shared_broker};
use crate::prelude::*;

pub fn add(suite: &mut Suite) {
    add_apply_tests!(
        suite,
        get_shared_broker,
        [
            responder_cannot_read_or_forge_reply_to_request_of_another_responder,
            entry_beyond_pattern_limit_is_refused_by_name,
            entry_is_refused_if_object_of_other_kind_has_same_name,
        ]
    );
    add_apply_tests!(
        suite,
        get_broker_without_metrics,
        [five_hundred_requesters_change_no_permission_of_responder]
    );
    suite.add_for_brokers(
        &[RabbitMq],
        test_cases![bindings_that_subscriber_created_end_with_its_grant],
    );
}

/// Puts a proxy that simulates RabbitMQ 4.2.8 in front of the management API.
async fn simulate_pattern_limit(context: &TestContext) -> Result<ManagementProxy> {
    let simulation = Simulation {
        version: Some("4.2.8"),
        max_pattern_bytes: Some(1024),
        ..Simulation::default()
    };
    let proxy = ManagementProxy::start(&context.broker, simulation).await?;
    context.edit_broker(json!({"management": {"urls": [proxy.url], "secretRef": {"name": "main-admin"}}}));
    Ok(proxy)
}

/// `apply` writes no first config for an Endpoint that has a refused entry.
async fn create_initial_config(context: &TestContext) -> Result<()> {
    let _builder = context.declare_app("receive: [{queue: allowed}]");
    context.apply().await
}

fn read_credentials(context: &TestContext, endpoint: &str) -> Result<Credentials> {
    let config = context.read_config(endpoint)?;
    config.brokers[TestContext::BROKER]
        .login
        .clone()
        .context("the config has no login")
}

async fn five_hundred_requesters_change_no_permission_of_responder(context: TestContext) -> Result<()> {
    let proxy = simulate_pattern_limit(&context).await?;
    let responder = context
        .declare_endpoint("responder", "receive: [{queue: prices}]")
        .await?;
    proxy.take_requests();
    for index in 0..500 {
        let _builder = context.declare_endpoint(&format!("requester-{index}"), "request: [{queue: prices}]");
    }
    context.apply().await?;
    // RabbitMQ 4.3.9 and 4.4.2 close a user's connections on any change of its permissions.
    let responder_user = read_credentials(&context, "responder")?.username;
    let requests = proxy.take_requests();
    let responder_requests = Vec::from_iter(
        requests
            .iter()
            .filter(|request| request.uri.path().contains(&responder_user)),
    );
    assert!(responder_requests.is_empty(), "{responder_requests:?}");

    for name in ["requester-0", "requester-499"] {
        let requester = context.build_sidecar(name).await?;
        let respond = async {
            let request = responder.lease_message("prices").await?;
            responder
                .settle(request.token(), "reply")
                .body(request.text())
                .await
        };
        let (reply, _) =
            tokio::try_join!(requester.send_request("prices", name).expect_status(200), respond)?;
        assert_eq!(reply.text(), name);
    }
    Ok(())
}

async fn responder_cannot_read_or_forge_reply_to_request_of_another_responder(
    context: TestContext,
) -> Result<()> {
    let _builder = context.declare_endpoint("other", "receive: [{queue: stock}], request: [{queue: prices}]");
    let _builder = context.declare_endpoint("responder", "receive: [{queue: prices}]");
    let requester = context
        .declare_app("request: [{queue: prices}, {queue: stock}]")
        .await?;
    let connect_as = async |endpoint| {
        ProtonClient::connect(&context.broker.amqp_url(), &read_credentials(&context, endpoint)?).await
    };
    let create_reply = |request: &ProtonMessage, body: &str| ProtonMessage {
        correlation_id: request.correlation_id.clone(),
        ..ProtonMessage::from_text(body)
    };

    // The other responder learns all that one request to its own queue reveals.
    let other = connect_as("other").await?;
    let respond_to_own_request = async {
        let request = other.receive(&context.get_queue_address("stock")).await?;
        other
            .send_reply(&request, create_reply(&request, "in stock"))
            .await?;
        anyhow::Ok(request)
    };
    let (_, known_request) = tokio::try_join!(
        requester.send_request("stock", "?").expect_status(200),
        respond_to_own_request
    )?;
    let known_address = known_request.reply_to.clone().context("no reply-to")?;
    let (exchange_address, known_key) = known_address.rsplit_once('/').context("no routing key")?;
    assert!(known_key.len() >= 20, "{known_key}");

    let respond_after_other = async {
        let responder = connect_as("responder").await?;
        let request = responder.receive(&context.get_queue_address("prices")).await?;
        // Even with the right correlation id, a reply to the known address or to a wildcard must not arrive.
        other
            .send_reply(&known_request, create_reply(&request, "forged"))
            .await?;
        let wildcard = Terminus {
            address: format!("{exchange_address}/%23"),
            ..Terminus::default()
        };
        assert_eq!(
            other
                .try_send_all(&wildcard, &[create_reply(&request, "forged")])
                .await?,
            [Outcome::Released]
        );

        let reply_exchange = exchange_address.trim_start_matches("/exchanges/");
        let own_exchange = reply_exchange.replace("_app", "_other");
        let pika = PikaClient::connect_as(&context.broker, &read_credentials(&context, "other")?).await?;
        let error = pika
            .bind_exchange(reply_exchange, &own_exchange, known_key)
            .await
            .err()
            .context("it could bind")?;
        assert_contains_all(format!("{error:#}"), &["ACCESS_REFUSED"]);
        let reply_queues =
            wait_until(|| requester.list_broker_reply_queues(), |names| !names.is_empty()).await?;
        let reply_queue = context
            .broker
            .get_queue_address(reply_queues.first().context("no reply queue")?);
        assert_denied(connect_as("other").await?.receive(&reply_queue).await);
        responder.send_reply(&request, create_reply(&request, "42")).await
    };
    let request = requester
        .send_request("prices", "?")
        .query("timeout", "2m")
        .expect_status(200);
    let (reply, _) = tokio::try_join!(request, respond_after_other)?;
    assert_eq!(reply.text(), "42");
    Ok(())
}

async fn entry_beyond_pattern_limit_is_refused_by_name(context: TestContext) -> Result<()> {
    let _proxy = simulate_pattern_limit(&context).await?;
    create_initial_config(&context).await?;
    let names = Vec::from_iter((0..16).map(|index| format!("queue-{index:02}-{}", "x".repeat(50))));
    for name in &names {
        context.declare_queue(name, "deadLettering: Never");
    }
    let _builder =
        context.declare_app(json!({"send": Vec::from_iter(names.iter().map(|name| json!({"queue": name})))}));
    let output = context.expect_apply_error().await?;
    assert_contains_all(
        output,
        &[
            "LimitExceeded",
            "spec.send[13]",
            "write permission pattern",
            "4.2.8 accepts 1024",
        ],
    );

    let config = context.read_config("app")?;
    assert_eq!(config.send.len(), 13);
    let client =
        ProtonClient::connect(&context.broker.amqp_url(), &read_credentials(&context, "app")?).await?;
    client
        .send(
            &config.send[&names[12]].destination.terminus,
            &ProtonMessage::from_text("x"),
        )
        .await
}

async fn entry_is_refused_if_object_of_other_kind_has_same_name(context: TestContext) -> Result<()> {
    create_initial_config(&context).await?;
    let administrator = Administrator::new(&context);
    administrator.declare_queue("news", "").await?;
    context.publish_messages("news", ["private"]).await?;
    administrator.declare_route("orders", "news", "news").await?;
    let entries = "{topic: news, subscription: {mode: PerPod}}, {queue: orders}, {queue: allowed}";
    let _builder = context.declare_app(format!("receive: [{entries}]"));
    let output = context.expect_apply_error().await?;
    assert_contains_all(output, &["Unsafe", "spec.receive[0]", "same name"]);

    assert_eq!(
        Vec::from_iter(context.read_config("app")?.receive.into_keys()),
        ["allowed"]
    );
    let client =
        ProtonClient::connect(&context.broker.amqp_url(), &read_credentials(&context, "app")?).await?;
    assert_denied(client.receive(&context.get_queue_address("news")).await);
    Ok(())
}

async fn bindings_that_subscriber_created_end_with_its_grant(context: &OperatorTestContext) -> Result<()> {
    let grant = json!({"allow": [{"namespace": context.billing.name, "verbs": ["receive"]}]});
    let topic = context
        .shop
        .apply_topic("news", grant)
        .await?
        .wait_until_ready()
        .await?;
    context.billing.apply_queue("inbox", "").await?;
    context.billing.apply_topic("relay", "").await?;
    let spec = json!({
        "send": [{"queue": "inbox"}, {"topic": "relay"}],
        "receive": [{"topic": "news", "namespace": context.shop.name, "subscription": {"mode": "PerPod"}}, {"topic": "relay"}],
    });
    let app = context.billing.apply_ready_endpoint("app", spec).await?;
    let inbox = context.billing.get_name_on_broker("inbox");
    let subscription = format!(
        "_qs.s.{}_app.{}",
        context.billing.name,
        context.billing.get_name_on_broker("relay")
    );
    let count_received =
        async || Ok(context.broker.get_depth(&inbox).await? + context.broker.get_depth(&subscription).await?);

    // With the operator stopped, the bindings deliver.
    context.operator().kill().await?;
    let pika = PikaClient::connect_as(&context.broker, &app.read_credentials().await?).await?;
    for destination in [
        format!("_qs.q.{inbox}"),
        context.billing.get_name_on_broker("relay"),
    ] {
        pika.bind_exchange(&context.shop.get_name_on_broker("news"), &destination, "")
            .await?;
    }
    context
        .publish_to_topic("news", ProtonMessage::from_text("before"))
        .await?;
    wait_until_equal(2, count_received).await?;

    topic.replace_spec("").await?;
    context.restart_operator(&[]).await?;
    app.wait_for_reason("NotPermitted").await?;
    context.wait_for_resyncs().await?;
    context
        .publish_to_topic("news", ProtonMessage::from_text("after"))
        .await?;
    assert_eq!(count_received().await?, 2);
    Ok(())
}
