//! Generates foreign policies, operator policies and existing queues for the `message_safety` property.

use e2e::harness::TestContext;
use fastrand::Rng;

use super::Administrator;
use crate::message_safety::{QUEUE, Scenario};
use crate::prelude::*;

const TTL_MS: u64 = 400;

/// Selects each of `candidates` with `probability`.
pub fn select_settings(rng: &mut Rng, probability: f64, candidates: Value) -> Value {
    let Value::Object(mut settings) = candidates else {
        return json!({});
    };
    settings.retain(|_, _| rng.f64() < probability);
    Value::Object(settings)
}

pub fn choose<T: Copy>(rng: &mut Rng, options: &[T]) -> T {
    options[rng.usize(..options.len())]
}

pub async fn generate_scenario(context: &TestContext, rng: &mut Rng) -> Result<Scenario> {
    let administrator = Administrator::new(context);
    // A third queue is left out of every pattern: it stands for a dead-letter queue that the company owns.
    administrator.declare_queue("failed", "").await?;
    administrator.declare_route("failures", "failed", QUEUE).await?;
    let exchange = context.get_name_on_broker(choose(rng, &["failures", "failures", "missing"]));
    let overflow = choose(rng, &["drop-head", "reject-publish", "reject-publish-dlx"]);
    let mut layers = serde_json::Map::new();

    let queue_type = choose(rng, &[None, None, Some("classic"), Some("quorum")]);
    if let Some(queue_type) = queue_type {
        let candidates = json!({
            "x-message-ttl": TTL_MS, "x-max-length": 5, "x-overflow": overflow, "x-dead-letter-exchange": exchange,
            "x-application-tag": "billing",
        });
        let mut arguments = select_settings(rng, 0.25, candidates);
        if queue_type == "quorum" && rng.f64() < 0.2 {
            arguments["x-delivery-limit"] = json!(2);
        }
        arguments["x-queue-type"] = json!(queue_type);
        administrator.declare_queue(QUEUE, arguments.clone()).await?;
        layers.insert("arguments".into(), arguments);
    }
    for name in ["first-policy", "second-policy"] {
        let candidates = json!({
            "message-ttl": TTL_MS, "expires": 60_000, "max-length": 4, "max-length-bytes": 60, "overflow": overflow,
            "delivery-limit": 1, "dead-letter-exchange": exchange, "dead-letter-routing-key": "unbound",
            "queue-mode": "lazy", "max-age": "1h", "consumer-timeout": 600_000, "alternate-exchange": exchange,
        });
        let definition = select_settings(rng, 0.18, candidates);
        if definition != json!({}) {
            let pattern = choose(rng, &[r"\.orders", r"\.orders$", r"\.orders\.dlq$"]);
            let priority = choose(rng, &[170, 200, 200]);
            administrator
                .put_policy("policies", name, pattern, priority, definition.clone())
                .await?;
            layers.insert(
                format!("{name} on {pattern} with priority {priority}"),
                definition,
            );
        }
    }
    let mut operator_definition = json!({});
    if rng.f64() < 0.4 {
        let pattern = choose(rng, &[r"\.orders", r"\.orders$"]);
        // The broker retries a dead letter for a full queue only after 3 minutes, so that limit is not reached.
        let max_length = if pattern.ends_with('$') { 6 } else { 1000 };
        let candidates = json!({
            "message-ttl": TTL_MS, "expires": 60_000, "max-length": max_length, "overflow": overflow,
            "delivery-limit": 2, "target-group-size": 1,
        });
        operator_definition = select_settings(rng, 0.25, candidates);
        if operator_definition != json!({}) {
            administrator
                .set_operator_policy(pattern, operator_definition.clone())
                .await?;
            layers.insert(
                format!("operator policy on {pattern}"),
                operator_definition.clone(),
            );
        }
    }

    let mut queue_spec = select_settings(rng, 0.3, json!({"maxMessages": 5, "maxDeliveries": 3}));
    queue_spec["deadLettering"] = json!(choose(rng, &["Queue", "Queue", "Broker", "Never"]));
    if queue_spec["deadLettering"] == "Queue" && rng.f64() < 0.3 {
        queue_spec["messageTTL"] = json!(format!("{TTL_MS}ms"));
    }

    if queue_type.is_none() && rng.bool() {
        queue_spec["queueType"] = json!("Classic");
    }

    // On a queue that the operator creates, only an operator policy is a reason to refuse.
    let description = json!(layers).to_string();
    let refusable_text = if queue_type.is_some() {
        description.clone()
    } else {
        operator_definition.to_string()
    };
    let lossy_keys = [
        "message-ttl",
        "expires",
        "max-length",
        "overflow",
        "delivery-limit",
        "dead-letter-exchange",
    ];
    Ok(Scenario {
        lossy_settings: lossy_keys
            .into_iter()
            .filter(|key| refusable_text.contains(key))
            .map(Into::into)
            .collect(),
        description,
        queue_spec,
        dead_letter_queues: vec!["failed".into()],
        max_ttl: ms(TTL_MS),
    })
}
