//! Generates the definitions of a virtual host in which `import` can describe every queue, exchange and binding.

use fastrand::Rng;

use super::generator::{choose, select_settings};
use crate::prelude::*;

/// No message expires during a test.
const TTL_MS: u64 = 3_600_000;
const EXCHANGE_TYPES: [&str; 4] = ["direct", "fanout", "topic", "headers"];
const BUILT_IN_EXCHANGES: [(&str, &str); 4] = [
    ("amq.direct", "direct"),
    ("amq.fanout", "fanout"),
    ("amq.topic", "topic"),
    ("amq.match", "headers"),
];
/// Some are not valid Kubernetes names, and two differ only in case. `tasks` is also a queue.
const EXCHANGE_NAMES: [&str; 6] = [
    "events",
    "Events",
    "Shop.Contracts:OrderPaid",
    "dlx",
    "un/routed",
    "tasks",
];
const QUEUE_NAMES: [&str; 7] = [
    "orders",
    "Order Audit",
    "retry_5s",
    "failed",
    "señal",
    "tasks",
    "old.dlq",
];

pub fn generate_definitions(rng: &mut Rng) -> Value {
    let own_exchanges = EXCHANGE_NAMES.map(|name| (name, choose(rng, &EXCHANGE_TYPES)));
    let sources = [&own_exchanges[..], &[choose(rng, &BUILT_IN_EXCHANGES)]].concat();
    let mut exchanges = Vec::new();
    let mut bindings = Vec::new();
    for (name, exchange_type) in own_exchanges {
        let arguments = json!({"alternate-exchange": choose(rng, &sources).0});
        exchanges.push(json!({
            "name": name, "type": exchange_type, "durable": true, "auto_delete": false,
            "internal": rng.f64() < 0.15, "arguments": select_settings(rng, 0.2, arguments),
        }));
        let source = choose(rng, &sources);
        if source.0 != name && rng.bool() {
            bindings.push(generate_binding(rng, source, "exchange", name));
        }
    }

    let mut queues = Vec::new();
    for name in QUEUE_NAMES {
        queues.push(generate_queue(rng, name, &sources));
        for _ in 0..rng.usize(1..4) {
            let source = choose(rng, &sources);
            bindings.push(generate_binding(rng, source, "queue", name));
        }
    }
    bindings.push(generate_binding(rng, own_exchanges[5], "queue", "tasks"));
    // A queue whose name is that of a default dead-letter queue, at the end of a route of its own.
    // Without a routing key, only the messages that come through `amq.direct` reach it.
    let mut route = select_settings(rng, 0.5, json!({"x-dead-letter-routing-key": "job"}));
    route["x-dead-letter-exchange"] = json!("job-failures");
    exchanges.push(json!({"name": "job-failures", "type": "direct", "durable": true, "auto_delete": false}));
    for (source, queue) in [("amq.direct", "jobs"), ("job-failures", "jobs.dlq")] {
        bindings.push(json!({
            "source": source, "destination": queue, "destination_type": "queue", "routing_key": "job", "arguments": {},
        }));
    }
    for (name, arguments) in [("jobs", route), ("jobs.dlq", json!({}))] {
        queues.push(json!({"name": name, "durable": true, "auto_delete": false, "arguments": arguments}));
    }

    let queue_definition = json!({"max-length": 9000, "dead-letter-exchange": choose(rng, &sources).0});
    let exchange_definition = json!({"alternate-exchange": choose(rng, &sources).0});
    let policies = [
        ("queues", choose(rng, &["^orders", "^(failed|retry)"]), queue_definition),
        ("exchanges", choose(rng, &["vents$", "^(dlx|tasks)$", "^amq\\.(direct|topic)"]), exchange_definition),
    ]
    .map(|(apply_to, pattern, definition)| {
        json!({"name": apply_to, "pattern": pattern, "apply-to": apply_to, "priority": 0, "definition": definition})
    });
    json!({"queues": queues, "exchanges": exchanges, "bindings": bindings, "policies": policies})
}

fn generate_queue(rng: &mut Rng, name: &str, exchanges: &[(&str, &str)]) -> Value {
    let queue_type = choose(rng, &["classic", "classic", "quorum"]);
    let mut candidates = json!({
        "x-message-ttl": TTL_MS, "x-max-length": 10_000, "x-max-length-bytes": 100_000_000,
        "x-overflow": choose(rng, &["drop-head", "reject-publish", "reject-publish-dlx"]), "x-team": "billing",
    });
    if queue_type == "quorum" {
        candidates["x-delivery-limit"] = json!(5);
    } else {
        candidates["x-max-priority"] = json!(5);
    }
    let mut arguments = select_settings(rng, 0.3, candidates);
    arguments["x-queue-type"] = json!(queue_type);
    if rng.bool() {
        arguments["x-dead-letter-exchange"] = json!(choose(rng, exchanges).0);
        if rng.bool() {
            arguments["x-dead-letter-routing-key"] = json!(choose(rng, &["order.paid", "failed"]));
        }
    } else if rng.f64() < 0.2 {
        arguments["x-dead-letter-exchange"] = json!("");
        arguments["x-dead-letter-routing-key"] = json!(choose(rng, &QUEUE_NAMES));
    }
    json!({"name": name, "durable": true, "auto_delete": false, "arguments": arguments})
}

fn generate_binding(rng: &mut Rng, source: (&str, &str), destination_type: &str, destination: &str) -> Value {
    let (source, exchange_type) = source;
    let key = match exchange_type {
        "topic" => choose(
            rng,
            &["#", "order.*", "#.paid", "order.paid", "*.eu.#", "failed", ""],
        ),
        _ => choose(rng, &["", "order.paid", "failed", "Order Paid", "a..b"]),
    };
    let mut arguments = json!({});
    if exchange_type == "headers" {
        let headers = json!({"region": "it's", "content-kind": "invoice", "tier": -2, "urgent": true});
        arguments = select_settings(rng, 0.4, headers);
        let mode = if arguments == json!({}) {
            "all"
        } else {
            choose(rng, &["all", "any"])
        };
        arguments["x-match"] = json!(mode);
    }
    json!({
        "source": source, "destination": destination, "destination_type": destination_type, "routing_key": key,
        "arguments": arguments,
    })
}
