//! Sends copies of messages to a dead-letter queue, for brokers that would not record the reason or not keep
//! the message. The caller accepts the original only after the broker has confirmed the copy.

use std::sync::Arc;

use bytes::Bytes;
use queueside_amqp::EncodedMessage;
use queueside_config::{DeadLetter, ReceiveConfig};

use crate::broker::BrokerClient;
use crate::deadline::Deadline;
use crate::error::Error;
use crate::producer::Publisher;

/// Copies the dead letters of one source.
pub struct DeadLetterSender {
    publisher: Publisher,
    /// The source that each copy records.
    source_name: Option<String>,
    source: ReceiveConfig,
}

impl DeadLetterSender {
    /// Returns `None` unless `config` dead-letters by forwarding.
    pub fn new(name: &str, broker: &Arc<BrokerClient>, config: &ReceiveConfig) -> Option<Self> {
        let DeadLetter::Forward { to } = &config.dead_letter else {
            return None;
        };
        // A PerPod subscription has no lasting queue, so it is named after its Endpoint.
        let source_name = if config.per_pod {
            Some(broker.endpoint.clone())
        } else {
            config.queue_name.clone()
        };
        Some(Self {
            publisher: Publisher::for_dead_letters(name, broker, to),
            source_name,
            source: config.clone(),
        })
    }

    /// Returns `None` if `payload` cannot be decoded.
    pub fn encode_copy(&self, payload: &Bytes, reason: &str) -> Option<EncodedMessage> {
        self.publisher.broker().codec.encode_dead_letter_copy(
            payload,
            reason,
            self.source_name.as_deref(),
            &self.source,
        )
    }

    /// Sends `copy` and waits for the broker's confirmation.
    pub async fn send_copy(&self, copy: &EncodedMessage) -> Result<(), Error> {
        self.publisher.send_encoded(copy, Deadline::fixed()).await?;
        Ok(())
    }
}
