//! Messages keep their meaning between the sidecar and MQTT and STOMP clients.

use e2e::fixtures::TextProtocolClient;

use crate::message_forms::*;
use crate::prelude::*;

pub fn add(suite: &mut Suite) {
    suite.add_for_all_brokers(test_cases![stomp_headers_map_in_both_directions]);
    suite.add_for_brokers(
        &[BrokerKind::RabbitMq],
        test_cases![mqtt_topic_and_properties_map_in_both_directions],
    );
}

fn format_stomp_queue(context: &TestContext, name: &str) -> String {
    let prefix = match context.broker_kind() {
        BrokerKind::RabbitMq => "/amq/queue/",
        BrokerKind::Artemis | BrokerKind::Classic => "/queue/",
    };
    format!("{prefix}{}", context.get_name_on_broker(name))
}

async fn stomp_headers_map_in_both_directions(context: TestContext) -> Result<()> {
    let app = context
        .declare_app("send: [{queue: out}], receive: [{queue: in}]")
        .await?;
    let stomp = TextProtocolClient::connect_stomp(&context.broker).await?;
    let is_rabbitmq = context.broker_kind() == BrokerKind::RabbitMq;
    let mut headers = json!({
        "content-type": "application/json", "content-encoding": "UTF-8", "correlation-id": "cart-4", "priority": "7",
        "type": "ParcelSent", "persistent": "true", "x-tenant": "acme", "region": "EU",
    });
    let mut expected = json!({
        "json": {"name": "é"}, "contentType": "application/json", "contentEncoding": "UTF-8",
        "correlationId": "cart-4", "priority": 7,
    });
    if is_rabbitmq {
        headers["app-id"] = json!("depot");
        expected["appId"] = json!("depot");
        expected["type"] = json!("ParcelSent");
    } else {
        headers["JMSXGroupID"] = json!("customer-3");
        expected["group"] = json!("customer-3");
        expected["subject"] = json!("ParcelSent");
    }
    let body = r#"{"name":"é"}"#;
    stomp
        .send(&format_stomp_queue(&context, "in"), body, headers.clone())
        .await?;
    let received = receive_json(&app, "in").await?;
    assert_has_fields(&received, &expected);
    assert_has_fields(
        &received["properties"],
        &json!({"x-tenant": "acme", "region": "EU"}),
    );

    stomp.subscribe(&format_stomp_queue(&context, "out")).await?;
    let results = app.send_batch("out", &json!([received])).expect_json().await?;
    assert_eq!(results[0]["status"], 200, "{results}");
    let forwarded = stomp.receive().await?;
    assert_eq!(forwarded.text, body);
    // The JMS brokers omit or rename these headers when they convert an AMQP message.
    if !is_rabbitmq {
        headers["JMSXGroupID"] = Value::Null;
        headers["JMS_AMQP_ContentType"] = json!("application/json");
    }
    if context.broker_kind() == BrokerKind::Artemis {
        headers["content-type"] = Value::Null;
        headers["_AMQ_GROUP_ID"] = json!("customer-3");
    }
    assert_has_fields(&json!(forwarded.headers), &headers);
    Ok(())
}

async fn mqtt_topic_and_properties_map_in_both_directions(context: TestContext) -> Result<()> {
    let prefix = &context.namespace;
    context.add_manifest(json!({
        "apiVersion": "queueside.dev/v1alpha1", "kind": "Topic", "metadata": {"name": "devices"},
        "spec": {"brokerRef": {"name": TestContext::BROKER}, "name": "amq.topic", "routing": "Subject"},
    }));
    let subscription = json!({"subjects": [format!("{prefix}.sensor.*")]});
    let entry = json!({"topic": "devices", "subscription": subscription, "reply": {"to": "Anywhere"}});
    let app = context
        .declare_app(json!({"send": [{"topic": "devices"}], "receive": [entry]}))
        .await?;
    let mqtt = TextProtocolClient::connect_mqtt(&context.broker).await?;
    mqtt.subscribe(&format!("{prefix}/device/#")).await?;

    let headers = json!({
        "ContentType": "application/json", "CorrelationData": "c1", "ResponseTopic": format!("{prefix}/device/reply"),
        "x-tenant": "acme", "unit": "°C",
    });
    mqtt.send(&format!("{prefix}/sensor/7"), "21.5", headers).await?;
    let request = app.lease_message("devices").await?;
    let expected = json!({
        "subject": format!("{prefix}.sensor.7"), "content-type": "application/json",
        "correlation-id": "ID:AMQP_BINARY:6331", "reply-to": format!("/exchanges/amq.topic/{prefix}.device.reply"),
    });
    assert_has_fields(&collect_headers(&request), &expected);
    let properties = json!({"x-tenant": "acme", "unit": "°C"});
    assert_has_fields(&request.properties(), &properties);

    app.settle(request.token(), "reply")
        .body("stored")
        .expect_status(204)
        .await?;
    let reply = mqtt.receive().await?;
    assert_eq!(
        (reply.destination, reply.text),
        (format!("{prefix}/device/reply"), "stored".into())
    );
    assert_eq!(reply.headers["CorrelationData"], "c1");

    let command = json!({"json": 20, "subject": format!("{prefix}.device.7"), "properties": properties});
    app.send_batch("devices", &json!([command]))
        .expect_status(200)
        .await?;
    let received = mqtt.receive().await?;
    assert_eq!(
        (received.destination, received.text),
        (format!("{prefix}/device/7"), "20".into())
    );
    assert_eq!(received.headers["ContentType"], "application/json");
    assert_has_fields(&json!(received.headers), &properties);
    Ok(())
}
