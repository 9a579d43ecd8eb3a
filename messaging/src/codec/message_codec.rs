//! Validates, encodes and decodes messages for one broker, according to its capabilities.

use std::collections::{HashMap, HashSet};

use bytes::Bytes;
use parking_lot::Mutex;
use queueside_amqp::{EncodedMessage, generate_random_id};
use queueside_config::{BrokerConfig, Capabilities, DestinationKind, Feature, ReceiveConfig};

use super::dead_letter_copy::{CopyOptions, encode_dead_letter_copy};
use super::decode::{DecodeOptions, decode};
use super::encode::{EncodeOptions, encode};
use crate::error::{Error, ErrorKind};
use crate::message::{Forwarding, Message, ReceivedMessage, SimpleValue};
use crate::workarounds::unsafe_values::is_described;

const DEFAULT_PRIORITY: u8 = 4;

/// The Endpoint's destination names on one broker, each with the address that other clients use for it.
pub type AddressMap = HashMap<String, (String, DestinationKind)>;

/// Where a message is sent, and whether it is durable.
pub struct MessageAddressing<'a> {
    pub to: Option<&'a str>,
    pub kind: Option<DestinationKind>,
    pub durable: bool,
    /// The reply queue of a request, which also accepts an error reply. It overrides the message's own reply-to.
    pub reply_to: Option<(&'a str, DestinationKind)>,
}

/// The codec of one broker.
pub struct MessageCodec {
    broker_name: String,
    type_name: String,
    capabilities: Capabilities,
    endpoint: String,
    max_body_bytes: usize,
    addresses: Mutex<AddressMap>,
    /// The addresses of the queues and topics that the Endpoint receives from.
    source_addresses: Mutex<HashSet<String>>,
}

impl MessageCodec {
    pub fn new(broker_name: &str, config: &BrokerConfig, endpoint: &str, max_body_bytes: usize) -> Self {
        Self {
            broker_name: broker_name.to_owned(),
            type_name: config.type_name.clone(),
            capabilities: config.capabilities.clone(),
            endpoint: endpoint.to_owned(),
            max_body_bytes,
            addresses: Mutex::default(),
            source_addresses: Mutex::default(),
        }
    }

    pub fn max_body_bytes(&self) -> usize {
        self.max_body_bytes
    }

    pub fn set_addresses(&self, addresses: AddressMap) {
        *self.addresses.lock() = addresses;
    }

    pub fn set_source_addresses(&self, addresses: HashSet<String>) {
        *self.source_addresses.lock() = addresses;
    }

    /// Fails with `Unsupported` if the broker lacks `feature`, which `operation` needs.
    pub fn require_feature(&self, feature: Feature, operation: &str) -> Result<(), Error> {
        if self.capabilities.has(feature) {
            return Ok(());
        }
        let detail = format!(
            "{operation} needs the feature {feature:?}, which the broker {:?} of type {} lacks",
            self.broker_name, self.type_name
        );
        Err(Error::new(ErrorKind::Unsupported, detail))
    }

    /// Rejects a message that is malformed, or has a field that this broker would ignore.
    pub fn validate(&self, message: &Message) -> Result<(), Error> {
        message.validate()?;
        if message.body.len() > self.max_body_bytes {
            let detail = format!(
                "the body has {} bytes, which is over the limit of {} bytes (--max-body)",
                message.body.len(),
                self.max_body_bytes
            );
            return Err(Error::new(ErrorKind::TooLarge, detail));
        }
        if self.capabilities.errors_end_session {
            self.reject_described_properties(message)?;
        }
        // A broker delivers these two fields even if it does not act on them.
        if !message.is_forwarded() {
            if message
                .priority
                .is_some_and(|priority| priority != DEFAULT_PRIORITY)
            {
                self.require_feature(Feature::Priority, "a priority")?;
            }
            if message.ttl.is_some() {
                self.require_feature(Feature::TimeToLive, "a time to live")?;
            }
        }
        if message.delay.is_some_and(|delay| !delay.is_zero()) {
            self.require_feature(Feature::Delay, "a delay")?;
        }
        if message.idempotency_key.is_some() {
            self.require_feature(Feature::DuplicateDetection, "an Idempotency-Key")?;
        }
        Ok(())
    }

    fn reject_described_properties(&self, message: &Message) -> Result<(), Error> {
        for (name, value) in &message.properties {
            if matches!(value, SimpleValue::Encoded(encoded) if is_described(encoded)) {
                let detail = format!(
                    "the property {name:?} is a described value, which the broker {:?} of type {} does not accept",
                    self.broker_name, self.type_name
                );
                return Err(Error::new(ErrorKind::Unsupported, detail));
            }
        }
        Ok(())
    }

    /// Returns true if [`Self::encode`] omits the reply-to of `message`. A forwarded message can have an address that
    /// the Endpoint does not list, and the application may not direct replies there.
    pub fn drops_reply_to(&self, message: &Message) -> bool {
        let is_unlisted = |name: &String| !self.addresses.lock().contains_key(name);
        message.is_forwarded() && message.reply_to.as_ref().is_some_and(is_unlisted)
    }

    /// Encodes a message that has passed [`Self::validate`].
    pub fn encode(&self, message: &Message, addressing: MessageAddressing) -> Result<EncodedMessage, Error> {
        let named_reply_to = message
            .reply_to
            .as_ref()
            .filter(|_| !self.drops_reply_to(message))
            .map(|name| self.resolve_address(name))
            .transpose()?;
        let named_reply_to = named_reply_to
            .as_ref()
            .map(|(address, kind)| (address.as_str(), *kind));
        let resend_scope = self.generate_resend_scope(message, addressing.to);
        let options = EncodeOptions {
            capabilities: &self.capabilities,
            endpoint: &self.endpoint,
            duplicate_scope: resend_scope.as_deref().unwrap_or(&self.endpoint),
            durable: addressing.durable,
            to: addressing.to,
            kind: addressing.kind,
            reply_to: addressing.reply_to.or(named_reply_to),
            error_to: addressing.reply_to.map(|(address, _)| address),
        };
        Ok(encode(message, &options))
    }

    /// Returns a unique duplicate-detection scope if the application sends a received message back to one of its
    /// sources. In the Endpoint's own scope the broker would drop it as a repeat of the original.
    fn generate_resend_scope(&self, message: &Message, address: Option<&str>) -> Option<String> {
        let is_resend = message.forwarding == Forwarding::WithDeliveryCount
            && message.idempotency_key.is_some()
            && self.source_addresses.lock().contains(address?);
        is_resend.then(|| format!("{}#{}", self.endpoint, generate_random_id(16)))
    }

    /// Encodes the dead-letter copy of `payload`, or returns `None` if `payload` cannot be decoded.
    pub fn encode_dead_letter_copy(
        &self,
        payload: &Bytes,
        reason: &str,
        source_name: Option<&str>,
        source: &ReceiveConfig,
    ) -> Option<EncodedMessage> {
        encode_dead_letter_copy(
            payload,
            &CopyOptions {
                reason,
                source: source_name,
                decode_options: self.get_decode_options(Some(source)),
            },
        )
        .ok()
    }

    fn resolve_address(&self, name: &str) -> Result<(String, DestinationKind), Error> {
        self.addresses.lock().get(name).cloned().ok_or_else(|| {
            Error::bad_request(format!(
                "reply-to {name:?} is not a name that the Endpoint lists on the broker {:?}",
                self.broker_name
            ))
        })
    }

    fn get_decode_options<'a>(&'a self, source: Option<&'a ReceiveConfig>) -> DecodeOptions<'a> {
        DecodeOptions {
            capabilities: &self.capabilities,
            source,
            max_body_bytes: self.max_body_bytes,
        }
    }

    /// Decodes a reply.
    pub fn decode(&self, payload: Bytes) -> ReceivedMessage {
        decode(payload, self.get_decode_options(None))
    }

    /// Decodes a message from `source`, which may be a dead letter.
    pub fn decode_from_source(&self, payload: Bytes, source: &ReceiveConfig) -> ReceivedMessage {
        decode(payload, self.get_decode_options(Some(source)))
    }

    /// Replaces a received reply-to address by the Endpoint's name for it, if it has one.
    pub fn resolve_reply_to_name(&self, message: &mut Message) {
        let Some(reply_to) = &mut message.reply_to else {
            return;
        };
        let addresses = self.addresses.lock();
        let names = addresses.iter().filter(|(_, (address, _))| address == reply_to);
        if let Some(name) = names.map(|(name, _)| name).min() {
            reply_to.clone_from(name);
        }
    }
}
