//! Imports and helpers that most tests use.

pub use std::time::Instant;

pub use anyhow::{Context, Result};
pub use e2e::fixtures::{AmqpValue, BrokerKind, Outcome, ProtonMessage, Signal};
pub use e2e::harness::*;
pub use futures::future::try_join_all;
pub use serde_json::{Value, json};
pub use tokio::time::sleep;

pub use crate::suite::Suite;
pub(crate) use crate::suite::test_cases;

/// Returns the bodies "0", "1" and so on, up to `count - 1`.
pub fn create_numbered_bodies(count: usize) -> Vec<String> {
    (0..count).map(|number| number.to_string()).collect()
}

/// Returns a JSON batch with a text message for each of `bodies`.
pub fn create_text_batch(bodies: impl IntoIterator<Item = impl ToString>) -> Value {
    bodies
        .into_iter()
        .map(|body| json!({"text": body.to_string()}))
        .collect()
}

/// Returns `field` of each item of a JSON array, as text.
pub fn collect_field(array: &Value, field: &str) -> Vec<String> {
    let text = |value: &Value| value.as_str().map_or_else(|| value.to_string(), str::to_owned);
    array
        .as_array()
        .into_iter()
        .flatten()
        .map(|item| text(&item[field]))
        .collect()
}

/// Sorts by length and then lexically, which is numeric order for numbers.
pub fn sort_numerically(mut bodies: Vec<String>) -> Vec<String> {
    bodies.sort_by(|left, right| (left.len(), left).cmp(&(right.len(), right)));
    bodies
}

#[track_caller]
pub fn assert_contains_all(text: impl ToString, words: &[&str]) {
    let text = text.to_string();
    for word in words {
        assert!(text.contains(word), "expected {word:?} in: {text}");
    }
}

/// Receives batches until `count` messages are leased, and returns them as one array.
pub async fn lease_batch(app: &Api, name: &str, count: usize) -> Result<Value> {
    let mut messages = Vec::new();
    while messages.len() < count {
        let request = app
            .receive_batch(name, count - messages.len())
            .query("wait", "60s")
            .query("lease", "10m");
        let batch: Vec<Value> = serde_json::from_value(request.expect_json().await?)?;
        anyhow::ensure!(
            !batch.is_empty(),
            "received {} of {count} messages from {name}",
            messages.len()
        );
        messages.extend(batch);
    }
    Ok(messages.into())
}

/// Acks the `messages` that [`lease_batch`] returned, and returns the status of each.
pub async fn ack_batch(app: &Api, messages: &Value) -> Result<Vec<String>> {
    Ok(collect_field(
        &app.post("/v1/deliveries/ack")
            .json(&json!(collect_field(messages, "token")))
            .expect_json()
            .await?,
        "status",
    ))
}

/// Creates a reply that is correlated with `request`.
pub fn create_reply(request: &ProtonMessage, body: &str) -> ProtonMessage {
    let correlation_id = request.correlation_id.clone().or(request.id.clone());
    ProtonMessage {
        correlation_id,
        ..ProtonMessage::from_text(body)
    }
}

/// Returns an Endpoint spec that pushes `orders` to `handler` with short retry delays, and receives its dead letters
/// as `failed`. `push` holds additional fields of `push` as YAML.
pub fn create_push_spec(handler: &Handler, push: &str) -> Value {
    let mut push = push.into_json();
    push["url"] = json!(handler.url());
    json!({"receive": [
        {"queue": "orders", "push": push, "retry": {"initial": "50ms", "max": "200ms"}},
        {"queue": "orders", "deadLetters": true, "as": "failed"},
    ]})
}

/// Returns `field` of the first push listener in `GET /v1/listeners`.
pub async fn get_listener_field(app: &Api, field: &str) -> Result<Value> {
    Ok(app.get("/v1/listeners").expect_json().await?[0][field].take())
}

/// Kills `requester`, waits until the broker has deleted its reply queues, and returns their names.
pub async fn kill_requester(context: &TestContext, requester: &Sidecar) -> Result<Vec<String>> {
    let queues = wait_until(
        || requester.list_broker_reply_queues(),
        |queues| !queues.is_empty(),
    )
    .await?;
    requester.kill().await?;
    wait_until(
        || context.broker.list_queue_names(),
        |names| names.iter().all(|name| !queues.contains(name)),
    )
    .await?;
    if context.broker_kind() == BrokerKind::Artemis {
        let addresses = || {
            context.broker.send_jolokia_request(
                json!({"type": "read", "mbean": context.broker.mbean(), "attribute": "AddressNames"}),
            )
        };
        let source = requester.read_config()?.brokers[TestContext::BROKER]
            .reply_queues
            .clone()
            .context("the config has no reply queues")?
            .source;
        wait_until(addresses, |names| {
            !names
                .to_string()
                .contains(source.address.trim_end_matches("{id}"))
        })
        .await?;
    }
    Ok(queues)
}

/// Receives `count` requests from `pricing`, and then replies to each with its own body, in reverse order.
pub async fn echo_requests(context: &TestContext, count: usize) -> Result<()> {
    let client = context.get_client().await?;
    let requests = client
        .receive_exactly(&context.get_queue_address("pricing"), count)
        .await?;
    let create_echo = |request: &ProtonMessage| ProtonMessage {
        to: request.reply_to.clone(),
        ..create_reply(request, &request.body_text())
    };
    client
        .send_all(
            &Default::default(),
            &requests.iter().rev().map(create_echo).collect::<Vec<_>>(),
        )
        .await
}

/// Spawns `count` requests to `pricing`. The task fails unless each reply echoes its request's body.
pub fn spawn_requests(app: &Api, count: usize) -> tokio::task::JoinHandle<Result<()>> {
    let requests: Vec<_> = (0..count)
        .map(|body| app.send_request("pricing", body.to_string()).expect_status(200))
        .collect();
    tokio::spawn(async move {
        assert_eq!(
            try_join_all(requests)
                .await?
                .iter()
                .map(ApiResponse::text)
                .collect::<Vec<_>>(),
            create_numbered_bodies(count)
        );
        Ok(())
    })
}

/// Sets the Broker's `clientSecretRef` to a Secret with the administrator's credentials.
pub fn set_client_secret(context: &TestContext) {
    context.add_manifest(
        json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "client"},
        "stringData": context.broker.admin_credentials()}),
    );
    context.edit_broker("clientSecretRef: {name: client}");
}
