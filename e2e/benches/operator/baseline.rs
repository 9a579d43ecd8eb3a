//! The baseline: makes the same requests for a Queue as the operator does, without observing or planning.

use anyhow::Result;
use e2e::fixtures::{TestBroker, create_http_client_builder};
use http::Method;
use k8s_openapi::jiff::Timestamp;
use kube::api::{ApiResource, Patch, PatchParams};
use queueside_crds::key::{API_VERSION, Kind};
use serde_json::{Value, json};

use crate::cluster::{self, Cluster, NAMESPACE};

/// An object that RabbitMQ needs for a Queue.
pub enum Object {
    Queue {
        name: String,
        arguments: Value,
    },
    Exchange {
        name: String,
        kind: &'static str,
    },
    Binding {
        exchange: String,
        queue: String,
        key: String,
    },
}

/// Returns the exchange that all Queues share.
pub fn build_dead_letter_exchange() -> Object {
    Object::Exchange {
        name: "_qs.dead".into(),
        kind: "direct",
    }
}

pub fn build_queue_objects(name: &str) -> [Object; 5] {
    let send_exchange = format!("_qs.q.{name}");
    let dead_letters = format!("{name}.dlq");
    let dead_letter_arguments =
        json!({"x-queue-type": "quorum", "x-overflow": "reject-publish", "x-delivery-limit": -1});
    let primary_arguments = json!({
        "x-queue-type": "quorum",
        "x-overflow": "reject-publish",
        "x-delivery-limit": 10_000,
        "x-dead-letter-exchange": "_qs.dead",
        "x-dead-letter-routing-key": name,
        "x-dead-letter-strategy": "at-least-once",
    });
    [
        Object::Queue {
            name: name.into(),
            arguments: primary_arguments,
        },
        Object::Exchange {
            name: send_exchange.clone(),
            kind: "fanout",
        },
        Object::Binding {
            exchange: send_exchange,
            queue: name.into(),
            key: String::new(),
        },
        Object::Queue {
            name: dead_letters.clone(),
            arguments: dead_letter_arguments,
        },
        Object::Binding {
            exchange: "_qs.dead".into(),
            queue: dead_letters,
            key: name.into(),
        },
    ]
}

/// A client for RabbitMQ's management API that reuses its connections.
pub struct ManagementClient<'a> {
    broker: &'a TestBroker,
    http: reqwest::Client,
}

impl<'a> ManagementClient<'a> {
    pub fn new(broker: &'a TestBroker) -> Result<Self> {
        Ok(Self {
            broker,
            http: create_http_client_builder().build()?,
        })
    }

    pub async fn create_object(&self, object: &Object) -> Result<()> {
        let (method, path, body) = match object {
            Object::Queue { name, arguments } => (
                Method::PUT,
                format!("queues/%2F/{name}"),
                json!({"durable": true, "arguments": arguments}),
            ),
            Object::Exchange { name, kind } => (
                Method::PUT,
                format!("exchanges/%2F/{name}"),
                json!({"type": kind, "durable": true}),
            ),
            Object::Binding { exchange, queue, key } => (
                Method::POST,
                format!("bindings/%2F/e/{exchange}/q/{queue}"),
                json!({"routing_key": key}),
            ),
        };
        let admin = self.broker.admin_credentials();
        let url = format!("{}/api/{path}", self.broker.management_url());
        let request = self
            .http
            .request(method, url)
            .basic_auth(admin.username, Some(admin.password.0));
        request
            .json(&body)
            .send()
            .await?
            .error_for_status()?
            .bytes()
            .await?;
        Ok(())
    }

    pub async fn create_queue_objects(&self, name: &str) -> Result<()> {
        for object in &build_queue_objects(name) {
            self.create_object(object).await?;
        }
        Ok(())
    }
}

/// Creates the resource, configures the broker, and writes the status and the Event.
pub async fn provision_queue(cluster: &Cluster, management: &ManagementClient<'_>, name: &str) -> Result<()> {
    let queues = Kind::Queue.to_api_resource();
    cluster.create(&queues, &cluster::build_queue(name)).await?;
    management.create_queue_objects(name).await?;
    let now = Timestamp::now();
    let message = "it is on the broker";
    let ready = json!({
        "type": "Ready",
        "status": "True",
        "reason": "Ready",
        "message": message,
        "observedGeneration": 1,
        "lastTransitionTime": format!("{now:.0}"),
    });
    let status = json!({"observedGeneration": 1, "conditions": [ready], "name": name, "address": format!("/queues/{name}")});
    cluster
        .get_api(&queues)
        .patch_status(
            name,
            &PatchParams::default(),
            &Patch::Merge(json!({"status": status})),
        )
        .await?;
    let event = json!({
        "metadata": {"generateName": format!("{name}-")},
        "regarding": {"apiVersion": API_VERSION, "kind": "Queue", "namespace": NAMESPACE, "name": name},
        "eventTime": format!("{now:.6}"),
        "type": "Normal",
        "action": "Reconcile",
        "reason": "Ready",
        "note": message,
        "reportingController": "queueside.dev/benchmark",
        "reportingInstance": "benchmark",
    });
    let events = ApiResource::erase::<k8s_openapi::api::events::v1::Event>(&());
    cluster.create(&events, &event).await?;
    Ok(())
}
