//! JMS clients that use a queue before and after it is imported, and while an Endpoint uses it too.

use e2e::fixtures::{JmsClient, JmsDestination, JmsMessage, JmsProtocol};
use e2e::harness::TestContext;

use super::{import_resources, look_up};
use crate::artemis_setup::{create_queue_on, set_address_settings_on};
use crate::prelude::*;

const REDELIVERY_DELAY_MILLIS: i64 = 150;
const MAX_DELIVERY_ATTEMPTS: usize = 3;

pub fn add(suite: &mut Suite) {
    // `import` reads every queue, so no other test may change the broker meanwhile.
    suite.add_exclusive(
        &[Artemis],
        test_cases![adoption_keeps_roles_redelivery_and_dead_letters_of_jms_clients],
    );
    suite.add_exclusive(
        &[Classic],
        test_cases![adoption_keeps_queues_and_virtual_topics_of_jms_clients],
    );
}

/// Declares the imported resources whose names on the broker contain the namespace. Returns the resource name of
/// each Queue.
async fn adopt_imported_resources(context: &TestContext) -> Result<Vec<Value>> {
    let (mut resources, _) = import_resources(context).await?;
    resources.retain(|resource| resource["spec"]["name"].to_string().contains(&context.namespace));
    let mut queue_names = Vec::new();
    for resource in resources {
        if resource["kind"] == "Queue" {
            queue_names.push(resource["metadata"]["name"].clone());
        }
        context.add_manifest(resource);
    }
    Ok(queue_names)
}

/// Declares an Endpoint that sends to and receives from each of `queue_names`, and applies everything.
async fn apply_endpoint_for_queues(context: &TestContext, queue_names: &[Value]) -> Result<()> {
    let entries = Value::from_iter(queue_names.iter().map(|name| json!({"queue": name})));
    let _builder = context.declare_app(json!({"send": entries, "receive": entries}));
    context.apply().await
}

/// Lets `role` send and consume on `match_name`, beside the administrator.
async fn grant_access(broker: &TestBroker, match_name: &str, role: &str) -> Result<()> {
    let roles = format!("amq,{role}");
    let mut arguments = vec![match_name, &roles, &roles];
    arguments.extend(["amq"; 8]);
    let operation = format!(
        "addSecuritySettings({})",
        vec!["java.lang.String"; arguments.len()].join(",")
    );
    broker.execute_operation(&operation, json!(arguments)).await?;
    Ok(())
}

async fn adoption_keeps_roles_redelivery_and_dead_letters_of_jms_clients(
    operator_context: &OperatorTestContext,
) -> Result<()> {
    let context = TestContext::new(operator_context.broker.clone())?;
    let broker = &context.broker;
    let name = |name: &str| context.get_name_on_broker(name);
    let user = &context.namespace;
    broker
        .execute_operation("addUser", json!([user, "secret", user, true]))
        .await?;
    for (address, queue) in [
        ("wild.orders", "wild.orders"),
        ("intake", "workers"),
        ("exact", "exact"),
        ("private", "private"),
        ("failures", "parked"),
    ] {
        create_queue_on(broker, &name(address), json!({"name": name(queue)})).await?;
    }
    // The client's role is on a wildcard, on an address, and on an address and its queue.
    let exact_queue = format!("{0}::{0}", name("exact"));
    for match_name in [name("wild.#"), name("intake"), name("exact"), exact_queue] {
        grant_access(broker, &match_name, user).await?;
    }
    let settings = json!({
        "deadLetterAddress": name("failures"),
        "maxDeliveryAttempts": MAX_DELIVERY_ATTEMPTS,
        "redeliveryDelay": REDELIVERY_DELAY_MILLIS,
        "autoCreateDeadLetterResources": false,
        "configDeleteQueues": "OFF",
        "configDeleteAddresses": "OFF",
        "configDeleteDiverts": "OFF",
    });
    set_address_settings_on(broker, &name("#"), settings).await?;
    let addresses = ["wild.orders", "intake", "exact", "failures"].map(name);
    let read_settings = || {
        futures::future::try_join_all(
            addresses
                .iter()
                .map(|address| look_up(broker, "getAddressSettingsAsJSON", address)),
        )
    };
    let initial_settings = read_settings().await?;
    let credentials = create_credentials(user, "secret");
    let core_client = JmsClient::connect(JmsProtocol::Core, &broker.jms_url(), &credentials).await?;

    let queue_names = adopt_imported_resources(&context).await?;
    assert_eq!(queue_names.len(), 5);
    apply_endpoint_for_queues(&context, &queue_names).await?;

    assert_eq!(read_settings().await?, initial_settings);
    let workers = format!("{}::{}", name("intake"), name("workers"));
    let queues = [name("wild.orders"), workers, name("exact")].map(JmsDestination::Queue);
    let open_wire_client = JmsClient::connect(JmsProtocol::OpenWire, &broker.jms_url(), &credentials).await?;
    for (index, queue) in queues.into_iter().enumerate() {
        core_client
            .send(&queue, &JmsMessage::from_text("delivered"))
            .await?;
        assert_eq!(
            open_wire_client.receive(&queue).await?.body,
            JmsMessage::from_text("delivered").body
        );

        open_wire_client
            .send(&queue, &JmsMessage::from_text("failing"))
            .await?;
        let delivery_times = core_client.roll_back(&queue, MAX_DELIVERY_ATTEMPTS).await?;
        assert_eq!(delivery_times.len(), MAX_DELIVERY_ATTEMPTS);
        assert!(
            delivery_times[2] - delivery_times[0] >= REDELIVERY_DELAY_MILLIS,
            "{delivery_times:?}"
        );
        context.wait_for_depth("parked", index as u64 + 1).await?;
    }
    let private = JmsDestination::Queue(name("private"));
    assert_denied(core_client.send(&private, &JmsMessage::from_text("x")).await);

    // The sidecar's own role must not be hidden by the match of the queue, and it keeps its own delivery limit.
    context.remove_manifest("Queue", &name("exact"));
    context.declare_queue("exact", json!({"deadLetterQueue": name("parked")}));
    let app = context
        .declare_app("send: [{queue: exact}], receive: [{queue: exact}]")
        .await?;
    app.send("exact", "failing").expect_status(200).await?;
    for expected_count in 1..=MAX_DELIVERY_ATTEMPTS as u32 + 1 {
        let delivery = app.lease_message("exact").await?;
        assert_eq!(delivery.delivery_count(), expected_count);
        app.settle(delivery.token(), "nack")
            .query("delay", "0s")
            .expect_status(204)
            .await?;
    }
    let delivery = app.lease_message("exact").await?;
    app.settle(delivery.token(), "reject").expect_status(204).await?;
    context.wait_for_depth("parked", 4).await?;
    Ok(())
}

async fn adoption_keeps_queues_and_virtual_topics_of_jms_clients(
    operator_context: &OperatorTestContext,
) -> Result<()> {
    let context = TestContext::new(operator_context.broker.clone())?;
    let broker = &context.broker;
    let orders = context.get_name_on_broker("orders");
    let topic = format!("VirtualTopic.{}", context.get_name_on_broker("events"));
    let consumer_queue = format!("Consumer.crm.{topic}");
    for queue in [&orders, &format!("{orders}.dlq"), &consumer_queue] {
        broker.create_queue(queue).await?;
    }
    // The client dead-letters a message itself, by the broker's strategy, after its own redelivery policy.
    let url = format!(
        "{}?jms.redeliveryPolicy.maximumRedeliveries=2&jms.redeliveryPolicy.initialRedeliveryDelay=10&\
         jms.redeliveryPolicy.redeliveryDelay=10",
        broker.jms_url()
    );
    let client = JmsClient::connect(JmsProtocol::OpenWire, &url, &broker.other_app_credentials()).await?;
    let [orders, consumer_queue] = [orders, consumer_queue].map(JmsDestination::Queue);
    client.send(&orders, &JmsMessage::from_text("waiting")).await?;
    let list_queues = async || {
        let mut names = broker.list_queue_names().await?;
        names.retain(|name| name.contains(&context.namespace));
        names.sort();
        anyhow::Ok(names)
    };
    let initial_queues = list_queues().await?;

    let queue_names = adopt_imported_resources(&context).await?;
    assert_eq!(queue_names.len(), 3);
    apply_endpoint_for_queues(&context, &queue_names).await?;

    assert_eq!(list_queues().await?, initial_queues);
    assert_eq!(
        client.roll_back(&orders, MAX_DELIVERY_ATTEMPTS).await?.len(),
        MAX_DELIVERY_ATTEMPTS
    );
    assert_eq!(
        context.receive_message("orders.dlq").await?.body_text(),
        "waiting"
    );
    let event = JmsMessage::from_text("event");
    client.send(&JmsDestination::Topic(topic), &event).await?;
    assert_eq!(client.receive(&consumer_queue).await?.body, event.body);
    Ok(())
}
