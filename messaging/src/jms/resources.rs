//! The producers, consumers, subscribers and browsers of an application-owned session.

use std::time::Duration;

use parking_lot::Mutex;
use queueside_amqp as amqp;
use queueside_config::DestinationKind;
use tokio_util::sync::CancellationToken;

use super::collection::Closeable;
use crate::broker::BrokerClient;
use crate::consumer::{Consumer, Delivery, SessionMode};
use crate::error::Error;
use crate::limits::{self, MAX_MESSAGE_DURATION};
use crate::memory::Reservation;
use crate::message::Message;
use crate::registry::DestinationRegistry;

/// The kinds of resource that a session has. Each kind has its own ids.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ResourceKind {
    /// Sends to one destination.
    Producer,
    /// Receives from one source.
    Consumer,
    /// Receives from a Shared topic subscription.
    Subscriber,
    /// Reads one source's messages without consuming them.
    Browser,
}

impl ResourceKind {
    pub(super) const ALL: [Self; 4] = [Self::Producer, Self::Consumer, Self::Subscriber, Self::Browser];

    pub(super) fn as_str(self) -> &'static str {
        match self {
            Self::Producer => "producer",
            Self::Consumer => "consumer",
            Self::Subscriber => "subscriber",
            Self::Browser => "browser",
        }
    }
}

/// The settings of a session's resource. A field that does not apply to the kind must be `None`.
#[derive(Clone, Debug, Default)]
pub struct ResourceSettings {
    /// A destination name from the Endpoint.
    pub destination: String,
    /// A producer's default priority.
    pub priority: Option<u8>,
    /// A producer's default time to live.
    pub ttl: Option<Duration>,
    /// Overrides the destination's `persistent` for a producer.
    pub persistent: Option<bool>,
    /// A consumer's or browser's JMS selector.
    pub selector: Option<String>,
    /// Whether a consumer or subscriber of a topic skips this Endpoint's own messages.
    pub no_local: Option<bool>,
}

impl ResourceSettings {
    fn validate_fields(&self, kind: ResourceKind) -> Result<(), Error> {
        use ResourceKind::{Browser, Consumer, Producer, Subscriber};
        let fields: [(&str, bool, &[ResourceKind]); 5] = [
            ("priority", self.priority.is_some(), &[Producer]),
            ("ttl", self.ttl.is_some(), &[Producer]),
            ("persistent", self.persistent.is_some(), &[Producer]),
            ("selector", self.selector.is_some(), &[Consumer, Browser]),
            ("noLocal", self.no_local.is_some(), &[Consumer, Subscriber]),
        ];
        for (field, is_set, kinds) in fields {
            if is_set && !kinds.contains(&kind) {
                return Err(Error::bad_request(format!(
                    "the field {field} does not apply to a {}",
                    kind.as_str()
                )));
            }
        }
        Ok(())
    }

    /// Checks the settings against the destination, which must be on `broker`.
    pub(super) fn validate(
        &self,
        kind: ResourceKind,
        destinations: &DestinationRegistry,
        broker: &BrokerClient,
    ) -> Result<(), Error> {
        self.validate_fields(kind)?;
        let name = &self.destination;
        if kind == ResourceKind::Producer {
            let publisher = destinations.get_publisher(name)?;
            if let Some(ttl) = self.ttl {
                limits::validate_max_duration("ttl", ttl, MAX_MESSAGE_DURATION)?;
            }
            check_same_broker(name, publisher.broker(), broker)?;
            return publisher.broker().codec.validate(&Message {
                priority: self.priority,
                ttl: self.ttl,
                ..Message::default()
            });
        }

        let source = destinations.get_source(name)?.consumer.source();
        let is_topic = source.config.destination.kind == DestinationKind::Topic;
        if kind == ResourceKind::Subscriber && (!is_topic || source.config.per_pod) {
            return Err(Error::bad_request(format!(
                "{name:?} is not a Shared subscription; create a consumer for it"
            )));
        }
        if self.no_local == Some(true) && !is_topic {
            return Err(Error::bad_request(format!(
                "noLocal is for topics, and {name:?} is a queue"
            )));
        }
        check_same_broker(name, &source.broker, broker)?;
        if kind == ResourceKind::Browser {
            source.check_browsable()?;
        }
        source.combine_selector(self.selector.as_deref())?;
        Ok(())
    }
}

/// A config reload can move a destination to another broker, so this is checked on every use.
pub fn check_same_broker(name: &str, actual: &BrokerClient, expected: &BrokerClient) -> Result<(), Error> {
    if actual.name == expected.name {
        return Ok(());
    }
    Err(Error::bad_request(format!(
        "{name:?} is on the broker {:?}, not on {:?}",
        actual.name, expected.name
    )))
}

/// One resource of any kind.
pub struct SessionResource {
    pub settings: ResourceSettings,
    /// Cancelled when the resource or its session is removed.
    pub removed: CancellationToken,
    /// Set for a consumer or subscriber.
    pub consumer: Option<Consumer>,
    /// With automatic acks, the delivery that the next receive acks.
    pub last_delivery: Mutex<Option<Delivery>>,
    _reservation: Reservation,
}

impl SessionResource {
    /// Creates a resource from validated `settings`. A consumer or subscriber is attached on `session`.
    pub async fn open(
        kind: ResourceKind,
        mut settings: ResourceSettings,
        destinations: &DestinationRegistry,
        session: &amqp::Session,
        removed: CancellationToken,
        reservation: Reservation,
    ) -> Result<Self, Error> {
        let consumer = match kind {
            ResourceKind::Producer | ResourceKind::Browser => None,
            ResourceKind::Consumer | ResourceKind::Subscriber => {
                let source = destinations.get_source(&settings.destination)?.consumer.source();
                let mode = SessionMode::Application {
                    session: session.clone(),
                    selector: source.combine_selector(settings.selector.as_deref())?,
                    no_local: *settings.no_local.get_or_insert(false),
                };
                let consumer = Consumer::start(source, mode, None);
                consumer.wait_until_attached().await?;
                Some(consumer)
            }
        };
        Ok(Self {
            settings,
            removed,
            consumer,
            last_delivery: Mutex::default(),
            _reservation: reservation,
        })
    }

    pub fn ack_last_delivery(&self) {
        if let Some(delivery) = self.last_delivery.lock().take() {
            // If its link has closed, the broker redelivers the message.
            let _ = delivery.ack();
        }
    }
}

impl Closeable for SessionResource {
    fn close(&self) {
        self.removed.cancel();
        if let Some(consumer) = &self.consumer {
            consumer.close();
        }
    }
}
