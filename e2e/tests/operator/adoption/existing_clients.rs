//! What RabbitMQ's other clients can observe, before and after an Endpoint uses every imported resource.

use e2e::fixtures::{Test, get_binary_path, run_command};
use e2e::harness::TestContext;
use tokio::process::Command;

use crate::prelude::*;

pub fn add(suite: &mut Suite) {
    let name =
        "rabbitmq::adoption::existing_clients::endpoint_changes_no_existing_object_but_lossy_delivery_limit";
    suite.add_standalone(Test::new(name, async || {
        let context = TestContext::new(TestBroker::get_shared(RabbitMq).await?)?;
        let result = endpoint_changes_no_existing_object_but_lossy_delivery_limit(&context).await;
        result.with_context(|| context.format_logs())
    }));
}

/// The method, the path with `H` for the virtual host, and the body of each request that creates the topology.
const TOPOLOGY: &[(Method, &str, &str)] = &[
    (Method::PUT, "vhosts/H", ""),
    (Method::PUT, "users/H", "password: secret, tags: ''"),
    (
        Method::PUT,
        "permissions/H/H",
        "configure: '^$', write: '^events$', read: '^work'",
    ),
    (
        Method::PUT,
        "policies/H/limits",
        "pattern: '^(work|retry)', apply-to: queues, definition: {max-length: 500, overflow: reject-publish}",
    ),
    (
        Method::PUT,
        "policies/H/unrouted",
        "pattern: '.*', apply-to: exchanges, definition: {alternate-exchange: failures}",
    ),
    (Method::PUT, "exchanges/H/events", "durable: true, type: topic"),
    (Method::PUT, "exchanges/H/tasks", "durable: true, type: direct"),
    (Method::PUT, "exchanges/H/failures", "durable: true, type: fanout"),
    (
        Method::PUT,
        "queues/H/failed",
        "durable: true, arguments: {x-queue-type: classic}",
    ),
    (
        Method::PUT,
        "queues/H/work",
        "durable: true, arguments: {x-queue-type: quorum, x-dead-letter-exchange: failures, x-delivery-limit: 3}",
    ),
    (
        Method::PUT,
        "queues/H/work-classic",
        "durable: true, arguments: {x-queue-type: classic, x-dead-letter-exchange: failures, x-max-priority: 5}",
    ),
    (
        Method::PUT,
        "queues/H/retry",
        "durable: true, arguments: {x-queue-type: classic, x-message-ttl: 60000, x-dead-letter-exchange: '', x-dead-letter-routing-key: work}",
    ),
    (
        Method::PUT,
        "queues/H/latest",
        "durable: true, arguments: {x-queue-type: classic, x-max-length: 1, x-single-active-consumer: true}",
    ),
    (
        Method::PUT,
        "queues/H/routeless",
        "durable: true, arguments: {x-queue-type: quorum}",
    ),
    (Method::POST, "bindings/H/e/failures/q/failed", ""),
    (
        Method::POST,
        "bindings/H/e/events/q/work",
        "routing_key: 'order.*'",
    ),
    (Method::POST, "bindings/H/e/events/e/tasks", "routing_key: '#'"),
    (
        Method::POST,
        "bindings/H/e/tasks/q/work-classic",
        "routing_key: email",
    ),
    (
        Method::POST,
        "bindings/H/e/amq.topic/q/latest",
        "routing_key: 'sensor.#'",
    ),
];

/// The listings that decide what a client can observe, each with the fields to compare.
const LISTINGS: [(&str, &[&str]); 5] = [
    (
        "queues/H",
        &["name", "type", "arguments", "effective_policy_definition"],
    ),
    (
        "exchanges/H",
        &["name", "type", "arguments", "internal", "policy"],
    ),
    (
        "bindings/H",
        &[
            "source",
            "destination",
            "destination_type",
            "routing_key",
            "arguments",
        ],
    ),
    ("policies/H", &["name", "pattern", "priority", "definition"]),
    ("users/H/permissions", &["vhost", "configure", "write", "read"]),
];

async fn send_request(
    context: &TestContext,
    method: Method,
    path: &str,
    body: Option<Value>,
) -> Result<Value> {
    let path = path.replace('H', &context.namespace);
    context.broker.send_rabbitmq_request(method, &path, body).await
}

/// Lists the objects of the virtual host, except those that queueside or its sidecars have added.
async fn list_existing_objects(context: &TestContext) -> Result<Vec<Value>> {
    let mut objects = Vec::new();
    for (path, fields) in LISTINGS {
        for object in iter_array(&send_request(context, Method::GET, path, None).await?) {
            let mut names = ["name", "source", "destination"]
                .into_iter()
                .filter_map(|field| object[field].as_str());
            if !names.any(|name| name.starts_with("_qs.") || name.starts_with("amq.dyn-")) {
                objects.push(
                    fields
                        .iter()
                        .map(|field| (*field, object[field].clone()))
                        .collect(),
                );
            }
        }
    }
    objects.sort_by_key(Value::to_string);
    Ok(objects)
}

async fn endpoint_changes_no_existing_object_but_lossy_delivery_limit(context: &TestContext) -> Result<()> {
    for (method, path, body) in TOPOLOGY {
        send_request(context, method.clone(), path, Some(body.into_json())).await?;
    }
    // A queue's effective policy is listed only after its first statistics.
    let has_statistics = |object: &Value| {
        object
            .get("effective_policy_definition")
            .is_none_or(Value::is_object)
    };
    let mut expected = wait_until(
        || list_existing_objects(context),
        |objects| objects.iter().all(has_statistics),
    )
    .await?;

    context.edit_broker(json!({"virtualHost": context.namespace}));
    let broker_list = json!({"apiVersion": "v1", "kind": "List", "items": context.get_manifests()});
    let mut import = Command::new(get_binary_path("queueside-operator").await?);
    let imported = run_command(import.args(["import", "-f", "-"]), &broker_list.to_string()).await?;
    let mut entries = Vec::new();
    for resource in serde_saphyr::from_multiple::<Value>(&imported)? {
        let field = if resource["kind"] == "Queue" {
            "queue"
        } else {
            "topic"
        };
        entries.push(json!({field: resource["metadata"]["name"]}));
        context.add_manifest(resource);
    }
    assert_eq!(entries.len(), 10, "{imported}");

    let mut receive = entries.clone();
    for entry in receive.iter_mut().filter(|entry| entry["topic"] == "tasks") {
        entry["subscription"] = json!({"mode": "PerPod", "subjects": ["email"]});
    }
    let sidecar = context
        .declare_app(json!({"send": entries, "request": entries, "receive": receive}))
        .await?;

    // A delivery limit without a dead-letter route would discard a message that the sidecar has not acked.
    for queue in expected.iter_mut().filter(|object| object["name"] == "routeless") {
        queue["effective_policy_definition"] = json!({"delivery-limit": -1});
    }
    expected.sort_by_key(Value::to_string);
    wait_until_equal(expected, || list_existing_objects(context)).await?;

    sidecar.stop().await?;
    send_request(context, Method::DELETE, "vhosts/H", None).await?;
    Ok(())
}
