//! Generates topologies on Artemis and Classic, as their administrators and clients would have left them.

use e2e::fixtures::JmsDestination;
use fastrand::Rng;
use queueside_config::Terminus;

use super::create_divert;
use crate::artemis_setup::{create_queue_on, set_address_settings_on};
use crate::prelude::*;

/// The values of the property `color` in probe messages.
pub const COLORS: [&str; 2] = ["red", "blue"];
/// Most of these are not valid in a Kubernetes name.
const NAME_STYLES: [&str; 5] = ["orders", "Orders_IN", "a/b c", "größe", "x-.y"];

/// What has been generated, and what `import` must make of it.
#[derive(Default)]
pub struct Topology {
    /// Where probe messages are sent.
    pub targets: Vec<Terminus>,
    /// The queues that must be imported, by the name with which they are consumed.
    pub queues: Vec<String>,
    /// Those that get dead letters. They must be imported too.
    pub dead_letter_queues: Vec<String>,
    /// The objects that cannot be imported, each with a word of the reason.
    pub skipped_objects: Vec<(String, &'static str)>,
}

/// Adds one seed's objects to a broker. Their names start with the seed.
pub struct Generator<'a> {
    broker: &'a TestBroker,
    topology: &'a mut Topology,
    seed: u64,
    rng: Rng,
    name_count: usize,
}

impl<'a> Generator<'a> {
    pub fn new(broker: &'a TestBroker, topology: &'a mut Topology, seed: u64) -> Self {
        Self {
            broker,
            topology,
            seed,
            rng: Rng::with_seed(seed),
            name_count: 0,
        }
    }

    pub async fn generate(mut self) -> Result<()> {
        if self.broker.kind() == Classic {
            return self.generate_classic().await;
        }
        let mut topics: Vec<String> = Vec::new();
        for _ in 0..self.rng.usize(4..8) {
            let address = self.generate_name();
            let shape = self.rng.u8(..7);
            let source_topic = self.rng.choice(&topics).cloned();
            self.add_address(&address, shape).await?;
            if shape <= 2 {
                self.add_dead_letter_route(&address).await?;
            }
            if let Some(topic) = source_topic.filter(|_| shape == 0 || shape == 2) {
                let fields = json!({"filter-string": self.generate_filter()});
                create_divert(self.broker, &self.generate_name(), &topic, &address, fields).await?;
            }
            if shape == 2 {
                topics.push(address);
            }
        }
        self.add_unimportable_object().await
    }

    fn generate_name(&mut self) -> String {
        self.name_count += 1;
        let style = self.rng.choice(NAME_STYLES).unwrap_or_default();
        format!("s{}.n{}.{style}", self.seed, self.name_count)
    }

    /// An empty filter matches every message.
    fn generate_filter(&mut self) -> String {
        let color = self.rng.choice(COLORS).filter(|_| self.rng.bool());
        color
            .map(|color| format!("color = '{color}'"))
            .unwrap_or_default()
    }

    async fn add_queue(&mut self, address: &str, name: &str, routing_type: &str, filter: &str) -> Result<()> {
        let exclusive = self.rng.u8(..4) == 0;
        let attributes = json!({"name": name, "routing-type": routing_type, "filter-string": filter, "exclusive": exclusive});
        self.topology.queues.push(format!("{address}::{name}"));
        create_queue_on(self.broker, address, attributes).await
    }

    async fn add_address(&mut self, address: &str, shape: u8) -> Result<()> {
        let [first_queue, second_queue] = [(); 2].map(|()| self.generate_name());
        let [first_filter, second_filter] = [(); 2].map(|()| self.generate_filter());
        let [red, blue] = COLORS.map(|color| format!("color = '{color}'"));
        let queues: &[(&str, &str, &str)] = match shape {
            0 => &[(address, "ANYCAST", "")],
            1 => &[(&first_queue, "ANYCAST", &first_filter)],
            2 => &[
                (&first_queue, "MULTICAST", &first_filter),
                (&second_queue, "MULTICAST", &second_filter),
            ],
            3 => &[(address, "ANYCAST", ""), (&first_queue, "ANYCAST", "")],
            4 => &[(&first_queue, "ANYCAST", &red), (&second_queue, "ANYCAST", &blue)],
            5 => &[
                (address, "ANYCAST", ""),
                (&first_queue, "MULTICAST", &first_filter),
            ],
            _ => &[
                (address, "MULTICAST", ""),
                (&first_queue, "MULTICAST", &first_filter),
            ],
        };
        for (name, routing_type, filter) in queues {
            self.add_queue(address, name, routing_type, filter).await?;
            let target = match *routing_type {
                "ANYCAST" => self.broker.get_queue_address(address),
                _ => self.broker.get_topic_address(address),
            };
            if !self.topology.targets.contains(&target) {
                self.topology.targets.push(target);
            }
        }
        Ok(())
    }

    async fn add_dead_letter_route(&mut self, source: &str) -> Result<()> {
        let (address, queue) = match self.rng.u8(..4) {
            0 => return Ok(()),
            1 => (self.generate_name(), self.generate_name()),
            2 => (format!("{source}.dlq"), format!("{source}.dlq")),
            _ => (format!("DLQ.{source}"), format!("DLQ.{source}")),
        };
        create_queue_on(self.broker, &address, json!({"name": queue})).await?;
        self.topology
            .dead_letter_queues
            .push(format!("{address}::{queue}"));
        let settings = json!({"deadLetterAddress": address, "maxDeliveryAttempts": self.rng.u8(2..20)});
        set_address_settings_on(self.broker, source, settings).await
    }

    /// The kinds take turns, so that a few seeds have all of them.
    async fn add_unimportable_object(&mut self) -> Result<()> {
        let [name, source, target] = [(); 3].map(|()| self.generate_name());
        let broker = self.broker;
        let (name, reason) = match self.seed % 7 {
            0 => {
                create_queue_on(broker, &name, "last-value: true").await?;
                (name, "last-value")
            }
            1 => {
                let attributes = json!({"name": name, "routing-type": "MULTICAST"});
                create_queue_on(broker, &format!("{source}.#"), attributes).await?;
                (name, "wildcard")
            }
            2 => {
                create_divert(broker, &name, &source, &target, "exclusive: true").await?;
                (name, "exclusive")
            }
            3 => {
                create_queue_on(broker, &source, "").await?;
                create_divert(broker, &name, &source, &target, "").await?;
                (name, "not imported as a Topic")
            }
            4 => {
                create_queue_on(broker, &name, "durable: false").await?;
                (name, "not durable")
            }
            5 => {
                broker
                    .execute_operation("createAddress", json!([name, "ANYCAST"]))
                    .await?;
                (name, "has no queue")
            }
            _ => {
                create_queue_on(broker, &name, "purge-on-no-consumers: true").await?;
                (name, "purge-on-no-consumers")
            }
        };
        self.topology.skipped_objects.push((name, reason));
        Ok(())
    }

    async fn generate_classic(&mut self) -> Result<()> {
        let broker = self.broker;
        for _ in 0..self.rng.usize(2..5) {
            let name = self.generate_name();
            let mut queues = Vec::new();
            if self.rng.bool() {
                self.topology.targets.push(broker.get_queue_address(&name));
                queues.extend(self.rng.choice([format!("{name}.dlq"), format!("DLQ.{name}")]));
                queues.push(name);
            } else {
                let topic = format!("VirtualTopic.{name}");
                broker.execute_operation("addTopic", json!([topic])).await?;
                self.topology.targets.push(broker.get_topic_address(&topic));
                queues.extend((0..self.rng.u8(..3)).map(|index| format!("Consumer.App{index}.{topic}")));
            }
            for queue in queues {
                broker.create_queue(&queue).await?;
                self.topology.queues.push(queue);
            }
        }
        let [topic, subscription] = [(); 2].map(|()| self.generate_name());
        let client = broker.connect_jms_client().await?;
        client
            .subscribe_durably(&JmsDestination::Topic(topic.clone()), &subscription)
            .await?;
        self.topology
            .skipped_objects
            .extend([(topic, "virtual topic"), (subscription, "only its client")]);
        Ok(())
    }
}
