//! How the operator reads the broker: the login that it needs, the cost, the counts, the identity and the version.

use e2e::fixtures::Test;
use e2e::harness::TestContext;

use super::proxy::{ManagementProxy, Simulation};
use super::{Administrator, add_apply_tests, get_broker_without_metrics, get_shared_broker};
use crate::prelude::*;

pub fn add(suite: &mut Suite) {
    add_apply_tests!(
        suite,
        get_shared_broker,
        [unsupported_version_is_refused_before_any_write]
    );
    add_apply_tests!(
        suite,
        get_broker_without_metrics,
        [plan_is_empty_for_objects_on_later_pages]
    );
    suite.add_for_brokers(
        &[RabbitMq],
        test_cases![
            policymaker_login_suffices_unless_users_are_created,
            identity_comes_from_global_parameters_and_its_absence_blocks_deletion,
            message_count_is_reported_without_metrics_collector,
        ],
    );
    let name = "rabbitmq::rabbitmq::listings::resync_cost_is_independent_of_other_virtual_host";
    suite.add_standalone(Test::new(name, || compare_resync_cost(200)));
    let long_run = Test::new(format!("{name}_long"), || compare_resync_cost(20_000));
    suite.add_standalone(long_run.with_timeout(secs(3600)).with_ignored_flag(true));
}

async fn start_proxy(
    context: &OperatorTestContext,
    broker_name: &str,
    simulation: Simulation,
) -> Result<ManagementProxy> {
    let proxy = ManagementProxy::start(&context.broker, simulation).await?;
    let broker = context.platform.get_resource("Broker", broker_name);
    broker
        .merge_patch(json!({"spec": {"management": {"urls": [proxy.url]}}}))
        .await?;
    broker.wait_until_ready().await?;
    Ok(proxy)
}

async fn unsupported_version_is_refused_before_any_write(context: TestContext) -> Result<()> {
    context.declare_queue("orders", "");
    for version in ["3.13.7", "4.0.9"] {
        let simulation = Simulation {
            version: Some(version),
            ..Simulation::default()
        };
        let proxy = ManagementProxy::start(&context.broker, simulation).await?;
        context
            .edit_broker(json!({"management": {"urls": [proxy.url], "secretRef": {"name": "main-admin"}}}));
        assert_contains_all(
            context.expect_apply_error().await?,
            &["Unsupported", version, "4.1.0"],
        );
        assert!(
            proxy
                .take_requests()
                .iter()
                .all(|request| request.method == Method::GET)
        );
    }
    Ok(())
}

/// Creates `count` classic queues and as many exchanges in the new virtual host `virtual_host`.
async fn create_foreign_objects(broker: &TestBroker, virtual_host: &str, count: usize) -> Result<()> {
    broker
        .send_rabbitmq_request(Method::PUT, &format!("vhosts/{virtual_host}"), Some(json!({})))
        .await?;
    let names = Vec::from_iter((0..count).map(|index| format!("foreign-{index}")));
    for chunk in names.chunks(200) {
        let objects = Vec::from_iter(chunk.iter().map(
            |name| json!({"name": name, "type": "direct", "durable": true, "auto_delete": false, "arguments": {}}),
        ));
        let definitions = json!({"queues": objects, "exchanges": objects});
        broker
            .send_rabbitmq_request(
                Method::POST,
                &format!("definitions/{virtual_host}"),
                Some(definitions),
            )
            .await?;
    }
    Ok(())
}

async fn delete_virtual_host(broker: &TestBroker, virtual_host: &str) -> Result<()> {
    broker
        .send_rabbitmq_request(Method::DELETE, &format!("vhosts/{virtual_host}"), None)
        .await?;
    Ok(())
}

async fn plan_is_empty_for_objects_on_later_pages(context: TestContext) -> Result<()> {
    create_foreign_objects(&context.broker, &context.namespace, 520).await?;
    let proxy = ManagementProxy::start(&context.broker, Simulation::default()).await?;
    let management = json!({"urls": [proxy.url], "secretRef": {"name": "main-admin"}});
    context.edit_broker(json!({"virtualHost": context.namespace, "management": management}));
    // Listings are sorted by name, so this queue follows the foreign ones.
    for max_deliveries in [1, 2] {
        let spec = json!({"brokerRef": {"name": "main"}, "name": "orders", "maxDeliveries": max_deliveries});
        let metadata = json!({"name": "orders"});
        context.add_manifest(json!({"apiVersion": "queueside.dev/v1alpha1", "kind": "Queue", "metadata": metadata, "spec": spec}));
        proxy.take_requests();
        context.apply().await?;
    }
    let requests = proxy.take_requests();
    assert!(
        requests.iter().all(|request| request.method == Method::GET),
        "{requests:?}"
    );
    assert!(
        requests
            .iter()
            .any(|request| request.uri.to_string().contains("page=2")),
        "{requests:?}"
    );
    delete_virtual_host(&context.broker, &context.namespace).await
}

async fn compare_resync_cost(foreign_queue_count: usize) -> Result<()> {
    let context = OperatorTestContext::new(get_broker_without_metrics().await?).await?;
    let [own_host, foreign_host] = ["own", "foreign"].map(|name| format!("{}-{name}", context.installation));
    create_foreign_objects(&context.broker, &own_host, 0).await?;
    let mut manifests = context
        .broker
        .build_manifests(&context.platform.name, "measured")?;
    manifests[0]["spec"]["virtualHost"] = json!(own_host);
    context.platform.apply_all(&manifests).await?;
    let proxy = start_proxy(&context, "measured", Simulation::default()).await?;
    context
        .platform
        .apply_queue("orders", "brokerRef: {name: measured}")
        .await?
        .wait_until_ready()
        .await?;
    context
        .platform
        .apply_ready_endpoint("app", "receive: [{queue: orders}]")
        .await?;

    // Returns the number of requests and of response bytes in one resync.
    let measure_resync = async || {
        proxy.take_requests();
        let mut requests = Vec::new();
        let is_first_of_resync = |request: &super::proxy::LoggedRequest| request.uri.path() == "/api/version";
        let deadline = std::time::Instant::now() + e2e::fixtures::DEFAULT_TIMEOUT;
        while requests
            .iter()
            .filter(|request| is_first_of_resync(request))
            .count()
            < 4
        {
            ensure!(std::time::Instant::now() < deadline, "no resync");
            tokio::time::sleep(ms(50)).await;
            requests.extend(proxy.take_requests());
        }
        let resync = requests.split(is_first_of_resync).nth(3).context("no resync")?;
        assert!(
            resync
                .iter()
                .all(|request| !request.uri.path().contains("definitions"))
        );
        // Other tests create users meanwhile, which belong to no virtual host.
        let scoped_requests =
            Vec::from_iter(resync.iter().filter(|request| request.uri.path() != "/api/users"));
        let byte_count: usize = scoped_requests.iter().map(|request| request.response_bytes).sum();
        anyhow::Ok((scoped_requests.len(), byte_count))
    };
    let initial_cost = measure_resync().await?;
    create_foreign_objects(&context.broker, &foreign_host, foreign_queue_count).await?;
    let final_cost = measure_resync().await?;
    println!(
        "requests and bytes of a resync: {initial_cost:?}, and {final_cost:?} with {foreign_queue_count} queues"
    );
    assert_eq!(final_cost, initial_cost);
    delete_virtual_host(&context.broker, &foreign_host).await
}

async fn policymaker_login_suffices_unless_users_are_created(context: &OperatorTestContext) -> Result<()> {
    let user = format!("{}-policymaker", context.installation);
    context
        .put_to_rabbitmq(&format!("users/{user}"), "password: secret, tags: policymaker")
        .await?;
    context
        .put_to_rabbitmq(
            &format!("permissions/%2F/{user}"),
            "configure: '.*', write: '.*', read: '.*'",
        )
        .await?;
    context
        .platform
        .apply_secret("policymaker", json!({"username": user, "password": "secret"}))
        .await?;
    let secret = json!({"name": "policymaker"});
    let broker = context.get_main_broker();
    broker
        .merge_patch(json!({"spec": {"management": {"secretRef": secret}, "clientSecretRef": secret}}))
        .await?;
    broker.wait_until_ready().await?;

    let queue = context
        .shop
        .apply_queue("orders", "maxMessages: 5, deletionPolicy: Delete")
        .await?;
    let app = context
        .shop
        .apply_ready_endpoint("app", "send: [{queue: orders}]")
        .await?;
    let target = app.get_send_target("orders").await?;
    context
        .connect_as(&app)
        .await?
        .send(&target, &ProtonMessage::from_text("order"))
        .await?;
    wait_until_equal(json!(1), || queue.get_status_field("messages")).await?;

    broker
        .merge_patch(json!({"spec": {"clientSecretRef": null}}))
        .await?;
    assert_contains_all(
        app.wait_for_reason("BrokerRefused").await?,
        &["administrator", "clientSecretRef"],
    );
    app.delete().await?;
    queue.delete().await?;
    assert_eq!(context.get_depth("orders").await?, None);
    Ok(())
}

async fn identity_comes_from_global_parameters_and_its_absence_blocks_deletion(
    context: &OperatorTestContext,
) -> Result<()> {
    let hide_cluster_id = |path| Simulation {
        hides_cluster_id_in: Some(path),
        ..Simulation::default()
    };
    context.add_broker("twin", &context.broker).await?;
    let main_proxy = start_proxy(context, "main", hide_cluster_id("/api/definitions")).await?;
    let _twin_proxy = start_proxy(context, "twin", hide_cluster_id("/api/definitions")).await?;
    let queue = context
        .shop
        .apply_queue("orders", "deletionPolicy: Delete")
        .await?
        .wait_until_ready()
        .await?;
    context.publish_messages("orders", 3).await?;
    let twin_spec = json!({"brokerRef": {"name": "twin"}, "name": context.shop.get_name_on_broker("orders")});
    let twin_queue = context.platform.apply_queue("orders", twin_spec).await?;
    twin_queue.wait_for_reason("Conflict").await?;
    twin_queue.delete().await?;

    main_proxy.set_simulation(hide_cluster_id("/api/global-parameters"));
    context.wait_for_resyncs().await?;
    queue.begin_deletion().await?;
    assert_contains_all(queue.wait_for_reason("Unsafe").await?, &["identity"]);
    assert_eq!(context.get_depth("orders").await?, Some(3));
    main_proxy.set_simulation(Simulation::default());
    queue.wait_until_deleted().await
}

async fn message_count_is_reported_without_metrics_collector(context: &OperatorTestContext) -> Result<()> {
    let broker = get_broker_without_metrics().await?;
    context.add_broker("quiet", &broker).await?;
    let administrator = Administrator {
        broker: &broker,
        namespace: &context.shop.name,
    };
    administrator.declare_queue("classic", "").await?;
    for name in ["quorum", "classic"] {
        let queue = context
            .shop
            .apply_queue(name, "brokerRef: {name: quiet}")
            .await?
            .wait_until_ready()
            .await?;
        let address = broker.get_queue_address(&administrator.qualify_name(name));
        broker
            .connect_client()
            .await?
            .send_all(&address, &vec![ProtonMessage::from_text("x"); 10])
            .await?;
        wait_until_equal(json!(10), || queue.get_status_field("messages")).await?;
        assert_eq!(queue.get_status_field("consumers").await?, Value::Null);
    }
    Ok(())
}
