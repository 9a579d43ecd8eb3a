//! Messages and dead letters that one release stores, and that must be intact under another.
//!
//! Verifying consumes the messages, so each set has its own Queues, Topic and Endpoint in the namespace `shop`.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use e2e::fixtures::{AmqpValue, BrokerKind, ProtonMessage, Release};
use e2e::harness::{ApiRequest, wait_until_equal};
use queueside_config::SidecarConfig;
use serde_json::{Value, json};

use crate::cluster::{Cluster, build_resource};
use crate::pod::{Pod, PodSpec};

const BACKLOG_BODIES: [&str; 3] = ["first", "second", "third"];
/// The body of each dead letter is its reason.
const DEAD_LETTER_REASONS: [&str; 3] = ["rejected", "max-deliveries", "expired"];

/// A backlog in a queue and in a Shared subscription, and a dead letter for each reason.
pub struct StoredMessages {
    cluster: Arc<Cluster>,
    name: &'static str,
}

impl StoredMessages {
    /// `name` is the Endpoint's name, and the prefix of the other resources' names.
    pub fn new(cluster: &Arc<Cluster>, name: &'static str) -> Self {
        Self {
            cluster: cluster.clone(),
            name,
        }
    }

    /// Returns this set's resources.
    pub fn build_manifests(&self) -> Vec<Value> {
        let name = self.name;
        let limits = match self.cluster.broker.kind() {
            BrokerKind::Classic => "",
            _ => "maxMessages: 100, maxBytes: 64Mi, messageTTL: 1h",
        };
        let backlog = format!("{{queue: {name}-backlog, as: backlog}}");
        let failing = format!("{{queue: {name}-failing, as: failing}}");
        let news = format!("{{topic: {name}-news, as: news}}");
        let dead_letters = format!("{{queue: {name}-failing, deadLetters: true, as: dead-letters}}");
        let entries =
            format!("send: [{backlog}, {failing}, {news}], receive: [{failing}, {news}, {dead_letters}]");
        vec![
            build_resource("Queue", &format!("shop/{name}-backlog"), limits),
            build_resource("Queue", &format!("shop/{name}-failing"), "maxDeliveries: 2"),
            build_resource("Topic", &format!("shop/{name}-news"), limits),
            build_resource("Endpoint", &format!("shop/{name}"), entries),
        ]
    }

    async fn start_pod(&self, release: Release) -> Result<Pod> {
        let endpoint = format!("shop/{}", self.name);
        let configs = self.cluster.read_configs().await?;
        let spec = PodSpec {
            endpoint: &endpoint,
            release,
            config_delay: Duration::ZERO,
            initial_configs: &configs,
        };
        Pod::start(&self.cluster, spec).await
    }

    /// Stores the messages through a sidecar of `release`.
    pub async fn store(&self, release: Release) -> Result<()> {
        let pod = self.start_pod(release).await?;
        for body in BACKLOG_BODIES {
            for destination in ["backlog", "news"] {
                build_send(&pod, destination, body).expect_status(200).await?;
            }
        }
        build_send(&pod, "failing", "expired")
            .header("Queueside-TTL", "300ms")
            .expect_status(200)
            .await?;
        self.wait_for_dead_letters(1).await?;

        build_send(&pod, "failing", "rejected").expect_status(200).await?;
        pod.settle(pod.lease_message("failing").await?.token(), "reject")
            .expect_status(204)
            .await?;
        build_send(&pod, "failing", "max-deliveries")
            .expect_status(200)
            .await?;
        for _ in 0..2 {
            let delivery = pod.lease_message("failing").await?;
            pod.settle(delivery.token(), "nack")
                .query("delay", "0s")
                .expect_status(204)
                .await?;
        }
        self.wait_for_dead_letters(3).await?;
        pod.stop().await
    }

    async fn wait_for_dead_letters(&self, count: u64) -> Result<()> {
        let queue = format!("shop.{}-failing.dlq", self.name);
        wait_until_equal(count, || self.cluster.broker.get_depth(&queue)).await?;
        Ok(())
    }

    /// Checks that a sidecar of `release` reads each dead letter's reason. Then consumes all messages with Proton,
    /// and checks their fields.
    pub async fn verify(&self, release: Release) -> Result<()> {
        let pod = self.start_pod(release).await?;
        let mut tokens = Vec::new();
        for _ in DEAD_LETTER_REASONS {
            let dead_letter = pod.lease_message("dead-letters").await?;
            let body = dead_letter.text();
            // Release 0.1.0 reports no reason for a message that Classic has expired.
            let has_no_reason = release == Release::V0_1_0
                && self.cluster.broker.kind() == BrokerKind::Classic
                && body == "expired";
            let expected_reason = if has_no_reason { "" } else { &body };
            ensure!(
                dead_letter.dead_letter_reason().split(':').next() == Some(expected_reason),
                "{}: {dead_letter:?}",
                self.name
            );
            tokens.push(dead_letter.token().to_owned());
        }
        for token in tokens {
            pod.settle(&token, "nack")
                .query("delay", "0s")
                .expect_status(204)
                .await?;
        }
        pod.stop().await?;

        let broker = &self.cluster.broker;
        let client = broker.connect_client().await?;
        let configs = self.cluster.read_configs().await?;
        let config: SidecarConfig = serde_json::from_str(&configs[&format!("shop/{}", self.name)])?;
        let subscription = config
            .receive
            .get("news")
            .context("the subscription is not in the config")?;
        let backlog = broker.get_queue_address(&format!("shop.{}-backlog", self.name));
        for source in [&backlog, &subscription.destination.terminus] {
            let messages = client.receive_exactly(source, BACKLOG_BODIES.len()).await?;
            assert_eq!(
                Vec::from_iter(messages.iter().map(ProtonMessage::body_text)),
                BACKLOG_BODIES
            );
            messages.iter().for_each(assert_fields);
        }
        self.wait_for_dead_letters(3).await?;
        let dead_letter_queue = broker.get_queue_address(&format!("shop.{}-failing.dlq", self.name));
        let dead_letters = client
            .receive_exactly(&dead_letter_queue, DEAD_LETTER_REASONS.len())
            .await?;
        let bodies: BTreeSet<_> = dead_letters.iter().map(ProtonMessage::body_text).collect();
        assert_eq!(bodies, DEAD_LETTER_REASONS.map(String::from).into());
        dead_letters.iter().for_each(assert_fields);
        Ok(())
    }
}

fn build_send(pod: &Pod, destination: &str, body: &'static str) -> ApiRequest {
    pod.send(destination, body)
        .header("Content-Type", "application/octet-stream")
        .header("Queueside-Message-Id", format!("id-{body}"))
        .header("Queueside-Correlation-Id", "order-17")
        .header("Queueside-Subject", "order.paid")
        .header("Queueside-Group", "customer-3")
        .header("Queueside-Priority", 7)
        .header("Queueside-Properties", json!({"region": "EU", "express": true}))
}

fn assert_fields(message: &ProtonMessage) {
    let mut expected = message.clone();
    expected.id = Some(AmqpValue::String(format!("id-{}", message.body_text())));
    expected.correlation_id = Some("order-17".into());
    expected.subject = Some("order.paid".into());
    expected.content_type = Some("application/octet-stream".into());
    expected.group_id = Some("customer-3".into());
    expected.priority = Some(7);
    expected.durable = true;
    expected.properties.insert("region".into(), "EU".into());
    expected
        .properties
        .insert("express".into(), AmqpValue::Bool(true));
    assert_eq!(*message, expected);
}
