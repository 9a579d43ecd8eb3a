//! The dimensions of a benchmark case, and the default set of cases.

use std::fmt;

use clap::ValueEnum;
use e2e::fixtures::BrokerKind;
use serde::{Deserialize, Serialize};

/// The number of messages in an HTTP batch, a transaction or a browse.
pub const BATCH_SIZE: u64 = 100;
/// The maximum number of unconfirmed sends on a stream or a direct link: the sidecar's default `publishWindow`.
pub const PUBLISH_WINDOW: usize = 256;

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
pub enum Operation {
    Send,
    /// Send with `confirm: false`
    Unconfirmed,
    /// HTTP batches, or the gRPC Publish stream
    Batch,
    Request,
    /// Request with a new reply queue each time
    Unpooled,
    /// Receive and ack, one message at a time
    Pull,
    /// One message at a time; each receive acks the previous message
    PullNext,
    /// HTTP batch receive and ack, or the gRPC Consume stream
    PullBatch,
    /// `pull-batch` from a queue with a million messages
    Backlog,
    Push,
    /// Push to a handler that takes 50 ms, starting from a concurrency of 1
    SlowPush,
    /// Atomic batches
    Transaction,
    /// Transactions through connections, sessions and producers
    Tree,
    Browse,
}

impl Operation {
    /// Returns true if the operation empties a queue that was filled beforehand.
    pub fn drains_queue(self) -> bool {
        matches!(
            self,
            Self::Pull | Self::PullNext | Self::PullBatch | Self::Backlog | Self::Push | Self::SlowPush
        )
    }

    pub fn is_request(self) -> bool {
        matches!(self, Self::Request | Self::Unpooled)
    }
}

/// The path from the load generator to the broker.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
pub enum Via {
    /// An AMQP client, with no sidecar
    Direct,
    Http,
    H2c,
    Unix,
    Grpc,
    /// The sidecar that --baseline names, over HTTP/1.1
    Baseline,
    /// Dapr over HTTP, with one component
    Dapr,
    /// Dapr over HTTP, with a component for each caller
    DaprMany,
    /// Dapr over gRPC, with a component for each caller
    DaprGrpc,
    /// Camel, with a temporary reply queue
    Camel,
    /// Camel, with an exclusive reply queue
    CamelExclusive,
}

impl Via {
    pub const DAPR: [Self; 3] = [Self::Dapr, Self::DaprMany, Self::DaprGrpc];
    pub const CAMEL: [Self; 2] = [Self::Camel, Self::CamelExclusive];
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
pub enum Size {
    #[value(name = "100B")]
    B100 = 100,
    #[value(name = "1KiB")]
    Kib1 = 1 << 10,
    #[value(name = "64KiB")]
    Kib64 = 64 << 10,
    #[value(name = "4MiB")]
    Mib4 = 4 << 20,
}

impl Size {
    pub fn bytes(self) -> usize {
        self as usize
    }

    /// Returns a deterministic body that does not compress well.
    pub fn body(self) -> Vec<u8> {
        let mut random = fastrand::Rng::with_seed(1);
        (0..self.bytes()).map(|_| random.alphanumeric() as u8).collect()
    }
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "BrokerKind")]
enum BrokerKindDef {
    RabbitMq,
    Artemis,
    Classic,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Case {
    #[serde(with = "BrokerKindDef")]
    pub broker: BrokerKind,
    pub operation: Operation,
    pub via: Via,
    pub size: Size,
    pub callers: usize,
    pub destinations: usize,
    /// The request rate per second, or `None` for no limit.
    pub offered: Option<u32>,
}

impl Case {
    pub fn new(broker: BrokerKind, operation: Operation) -> Self {
        let callers = match operation {
            Operation::Batch | Operation::PullBatch | Operation::Backlog => 4,
            Operation::Transaction | Operation::Tree | Operation::Browse => 1,
            _ => 64,
        };
        Self {
            broker,
            operation,
            via: Via::Http,
            size: Size::Kib1,
            callers,
            destinations: 1,
            offered: None,
        }
    }

    pub fn via(self, via: Via) -> Self {
        Self { via, ..self }
    }

    pub fn size(self, size: Size) -> Self {
        Self { size, ..self }
    }

    pub fn callers(self, callers: usize) -> Self {
        Self { callers, ..self }
    }

    pub fn destinations(self, destinations: usize) -> Self {
        Self { destinations, ..self }
    }

    /// Returns the direct-client case that this case is compared with.
    pub fn direct(self) -> Self {
        let operation = match self.operation {
            Operation::Unpooled => Operation::Request,
            Operation::Tree => Operation::Transaction,
            Operation::PullNext => Operation::Pull,
            Operation::Push => return self.direct_stream(),
            operation => operation,
        };
        Self {
            operation,
            via: Via::Direct,
            ..self
        }
    }

    /// Returns the fastest consuming case: a direct link with many acks in one frame.
    pub fn direct_stream(self) -> Self {
        Self::new(self.broker, Operation::PullBatch)
            .size(self.size)
            .via(Via::Direct)
    }

    /// Returns true if the broker and the path support the operation within the sidecar's default limits.
    pub fn is_supported(self) -> bool {
        use Operation::*;
        let operation = self.operation;
        let is_rabbitmq = self.broker == BrokerKind::RabbitMq;
        let is_supported_by_via = match self.via {
            Via::Direct => !matches!(operation, Unpooled | PullNext | Backlog | Push | SlowPush | Tree),
            Via::Http | Via::Unix | Via::Baseline => true,
            Via::H2c => !matches!(operation, Push | SlowPush),
            Via::Grpc => !matches!(
                operation,
                Push | SlowPush | Transaction | Tree | Browse | Pull | PullNext
            ),
            Via::Dapr => is_rabbitmq && matches!(operation, Send | Push),
            Via::DaprMany | Via::DaprGrpc => is_rabbitmq && operation == Send && self.callers <= 64,
            Via::Camel => self.broker == BrokerKind::Artemis && matches!(operation, Send | Request),
            Via::CamelExclusive => self.broker == BrokerKind::Artemis && operation == Request,
        };
        let uses_batches = matches!(operation, Batch | PullBatch | Transaction | Tree | Browse);
        let is_peer = Via::DAPR.contains(&self.via) || Via::CAMEL.contains(&self.via);
        is_supported_by_via
            && !(is_rabbitmq && matches!(operation, Transaction | Tree | Browse))
            && (self.size != Size::Mib4 || !uses_batches && self.callers <= 64)
            && (self.size == Size::B100 || operation != Backlog)
            && (self.callers <= 64 || !uses_batches)
            && (self.callers <= 16 || operation != Tree)
            && (self.destinations == 1 || !is_peer && matches!(operation, Send | Unconfirmed | Batch | Push))
            && (self.offered.is_none() || matches!(operation, Send | Unconfirmed | Request))
    }

    /// Describes the message size, the callers, the destinations and the offered rate.
    pub fn describe_load(self) -> String {
        let mut load = format!(
            "{}, {} caller{}",
            get_value_name(self.size),
            self.callers,
            if self.callers == 1 { "" } else { "s" }
        );
        if self.destinations > 1 {
            load += &format!(", {} queues", self.destinations);
        }
        if let Some(offered) = self.offered {
            load += &format!(", {offered}/s offered");
        }
        load
    }
}

impl fmt::Display for Case {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{} {} via {}, {}",
            get_value_name(self.broker),
            get_value_name(self.operation),
            get_value_name(self.via),
            self.describe_load()
        )
    }
}

/// Returns `value` as it is spelled on the command line.
pub fn get_value_name(value: impl ValueEnum) -> String {
    value
        .to_possible_value()
        .map(|value| value.get_name().to_owned())
        .unwrap_or_default()
}

/// Returns every case that a goal needs, and one for each operation and interface. The cases in a group run in
/// alternation.
pub fn create_default_groups() -> Vec<Vec<Case>> {
    use Operation::*;
    use Via::*;
    let with_each_via = |case: Case, vias: &[Via]| vias.iter().map(|&via| case.via(via)).collect::<Vec<_>>();
    let with_offered_rate = |case: Case| Case {
        offered: Some(500),
        ..case
    };
    let rabbitmq = |operation| Case::new(BrokerKind::RabbitMq, operation);
    let artemis = |operation| Case::new(BrokerKind::Artemis, operation);
    let pulls = |broker| {
        let pull = Case::new(broker, Pull);
        let next = Case::new(broker, PullNext);
        vec![
            pull.direct(),
            pull,
            next,
            next.via(Unix),
            pull.callers(1).direct(),
            next.callers(1),
        ]
    };
    vec![
        [
            with_each_via(
                rabbitmq(Send),
                &[Direct, Http, Unix, H2c, Grpc, Dapr, DaprMany, DaprGrpc],
            ),
            vec![rabbitmq(Send).callers(1000), rabbitmq(Send).size(Size::B100)],
        ]
        .concat(),
        with_each_via(rabbitmq(Send).callers(1), &[Direct, Http, Dapr, DaprGrpc]),
        with_each_via(with_offered_rate(rabbitmq(Send)), &[Direct, Http, DaprMany]),
        [Size::Kib64, Size::Mib4]
            .iter()
            .flat_map(|&size| with_each_via(rabbitmq(Send).size(size).callers(16), &[Direct, Http]))
            .collect(),
        with_each_via(rabbitmq(Unconfirmed), &[Direct, Http]),
        with_each_via(rabbitmq(Batch), &[Direct, Http, Grpc]),
        [
            with_each_via(rabbitmq(Request), &[Direct, Http]),
            vec![rabbitmq(Unpooled)],
        ]
        .concat(),
        with_each_via(rabbitmq(Request).callers(1), &[Direct, Http]),
        [
            with_each_via(rabbitmq(PullBatch), &[Direct, Http, Grpc]),
            pulls(BrokerKind::RabbitMq),
            with_each_via(rabbitmq(Push), &[Http, Dapr]),
        ]
        .concat(),
        vec![rabbitmq(SlowPush)],
        vec![rabbitmq(Backlog).size(Size::B100)],
        with_each_via(rabbitmq(Send).destinations(200), &[Direct, Http]),
        with_each_via(artemis(Send), &[Direct, Http, Unix, Camel]),
        with_each_via(artemis(Send).callers(1), &[Direct, Http]),
        with_each_via(artemis(Request), &[Direct, Http, Camel, CamelExclusive]),
        with_each_via(artemis(Request).callers(1), &[Direct, Http]),
        [
            with_each_via(artemis(PullBatch), &[Direct, Http]),
            pulls(BrokerKind::Artemis),
            vec![artemis(Push)],
        ]
        .concat(),
        [
            with_each_via(artemis(Transaction), &[Direct, Http]),
            vec![artemis(Tree)],
        ]
        .concat(),
        with_each_via(artemis(Browse), &[Direct, Http]),
    ]
}
