//! Detects subscriptions that lose messages, by comparing consecutive observations of one node.
//!
//! JMX shows neither the virtual destinations nor `gcInactiveDestinations`, only their effects. The broker's uptime
//! is the clock. The history is reset when the broker restarts, which a change to `activemq.xml` requires.

use std::collections::{BTreeMap, BTreeSet};

use queueside_crds::dialects::classic::{format_virtual_topic, parse_subscription_queue};

use super::observed::{ObservedNode, QueueAttributes};
use crate::provision::desired::DesiredState;

/// The number of disappearances that is attributed to the broker. Fewer can be manual deletions.
pub const MAX_DISAPPEARANCES: u32 = 3;
/// The broker counts a message on the queue and on the topic at different times, at most this far apart.
const COUNTER_SKEW_MILLIS: u64 = 2_000;

/// How a subscription has lost messages.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SubscriptionFault {
    /// The topic's `EnqueueCount` increased and the queue's did not.
    NotRouted,
    /// The queue disappeared `MAX_DISAPPEARANCES` times while it was empty and had no consumer.
    GarbageCollected,
}

/// What is known since the queue's `EnqueueCount` last changed. Times are the broker's uptime.
#[derive(Clone, Copy, Debug)]
enum RoutingState {
    /// The topic may not have counted the queue's last message yet.
    Active { since_millis: u64 },
    /// Both counters are up to date.
    Idle { topic_enqueue_count: u64 },
    /// The topic has counted a message that the queue has not.
    Lagging { since_millis: u64 },
}

#[derive(Debug)]
struct QueueSample {
    enqueue_count: u64,
    is_collectable: bool,
    routing: RoutingState,
}

#[derive(Debug, Default)]
struct QueueHistory {
    /// Absent if the queue was missing from the last observation.
    last_sample: Option<QueueSample>,
    disappearance_count: u32,
}

/// The history of the subscription queues on one node.
#[derive(Debug, Default)]
pub struct SubscriptionHistory {
    uptime_millis: u64,
    queues: BTreeMap<String, QueueHistory>,
}

impl SubscriptionHistory {
    /// Adds an observation, and returns the fault of each subscription queue that has one.
    pub fn record_observation(
        &mut self,
        node: &ObservedNode,
        desired: &DesiredState,
    ) -> BTreeMap<String, SubscriptionFault> {
        let now_millis = node.broker.uptime_millis;
        if now_millis < self.uptime_millis {
            self.queues.clear();
        }
        self.uptime_millis = now_millis;

        for (name, history) in &mut self.queues {
            if !node.queues.contains_key(name)
                && history
                    .last_sample
                    .take()
                    .is_some_and(|sample| sample.is_collectable)
            {
                history.disappearance_count = history.disappearance_count.saturating_add(1);
            }
        }
        for (name, queue) in &node.queues {
            if let Some((_, topic)) = parse_subscription_queue(name) {
                let topic_enqueue_count = node
                    .topics
                    .get(&format_virtual_topic(topic))
                    .copied()
                    .unwrap_or(0);
                self.queues.entry(name.clone()).or_default().record_sample(
                    queue,
                    topic_enqueue_count,
                    now_millis,
                );
            }
        }
        if desired.is_full_resync {
            let subscriptions = desired
                .endpoints
                .iter()
                .flat_map(|endpoint| &endpoint.access.subscriptions);
            let desired_queues: BTreeSet<_> = subscriptions.map(|subscription| &subscription.queue).collect();
            self.queues
                .retain(|name, history| history.last_sample.is_some() || desired_queues.contains(name));
        }
        self.queues
            .iter()
            .filter_map(|(name, history)| Some((name.clone(), history.get_fault(now_millis)?)))
            .collect()
    }

    /// Discards the history of a queue that the operator has deleted.
    pub fn forget_queue(&mut self, name: &str) {
        self.queues.remove(name);
    }
}

impl QueueHistory {
    fn record_sample(&mut self, queue: &QueueAttributes, topic_enqueue_count: u64, now_millis: u64) {
        let unchanged_sample = self
            .last_sample
            .as_ref()
            .filter(|sample| sample.enqueue_count == queue.enqueue_count);
        let idle = RoutingState::Idle { topic_enqueue_count };
        let routing = match unchanged_sample.map(|sample| sample.routing) {
            None if queue.enqueue_count == 0 => idle,
            None => RoutingState::Active {
                since_millis: now_millis,
            },
            Some(RoutingState::Active { since_millis })
                if now_millis - since_millis >= COUNTER_SKEW_MILLIS =>
            {
                idle
            }
            Some(RoutingState::Idle {
                topic_enqueue_count: idle_count,
            }) if topic_enqueue_count > idle_count => RoutingState::Lagging {
                since_millis: now_millis,
            },
            Some(RoutingState::Idle { .. }) => idle,
            Some(routing) => routing,
        };
        self.last_sample = Some(QueueSample {
            enqueue_count: queue.enqueue_count,
            is_collectable: queue.queue_size == 0 && queue.consumer_count == 0,
            routing,
        });
    }

    fn get_fault(&self, now_millis: u64) -> Option<SubscriptionFault> {
        if self.disappearance_count >= MAX_DISAPPEARANCES {
            return Some(SubscriptionFault::GarbageCollected);
        }
        match self.last_sample.as_ref()?.routing {
            RoutingState::Lagging { since_millis } if now_millis - since_millis >= COUNTER_SKEW_MILLIS => {
                Some(SubscriptionFault::NotRouted)
            }
            _ => None,
        }
    }
}
