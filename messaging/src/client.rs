//! [`Client`], the one interface through which front ends use the messaging core.
//!
//! Every error from an operation that sends has a [`SendStatus`](crate::SendStatus).
//!
//! A graceful shutdown calls [`Client::start_drain`], [`Client::wait_for_handlers`],
//! [`Client::wait_for_background_tasks`], [`Client::abort_handlers`] and [`Client::close`], in that order.

use std::sync::Arc;
use std::time::Duration;

use prometheus::proto::MetricFamily;
use queueside_config::SidecarConfig;
use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep, timeout};
use tokio_util::task::AbortOnDropHandle;

use crate::broker::{BrokerFactory, ReplyOutcome};
use crate::consumer::{self, BrowseResult, LeaseTable, LeasedMessage};
use crate::error::Error;
use crate::jms::{self, ConnectionRegistry};
use crate::limits;
use crate::listener::{HandlerFactory, ListenerFactory};
use crate::memory;
use crate::message::{Message, ReceivedMessage};
use crate::metrics::METRICS;
use crate::options::{
    self, BatchMode, BrowseOptions, ClientOptions, PoolUpdate, ReceiveOptions, SendOptions,
};
use crate::producer::SendReceipt;
use crate::pull::{LeaseScope, PullReceiver};
use crate::registry::{ActiveRegistry, DestinationRegistry};
use crate::send::{MessageSender, PendingSend};
use crate::shutdown::Shutdown;
use crate::status::{self, BrokerStatus, ClientStatus};
use crate::transaction::TransactionRegistry;

/// How long a config reload keeps a working connection while its replacement connects.
const REPLACEMENT_CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const REPLACEMENT_POLL_INTERVAL: Duration = Duration::from_millis(10);
const BACKGROUND_TASK_CLOSE_TIMEOUT: Duration = Duration::from_secs(2);
const CONNECTION_CLOSE_TIMEOUT: Duration = Duration::from_secs(3);

/// A config that was refused. The previous config stays in effect.
#[derive(Debug, thiserror::Error)]
#[error(transparent)]
pub struct ConfigError(#[from] anyhow::Error);

/// Everything that failed during [`Client::close`].
#[derive(Debug, thiserror::Error)]
#[error("{}", failures.join("; "))]
pub struct ShutdownError {
    failures: Vec<String>,
}

/// A handle to the brokers and destinations of one Endpoint. Clones share all state.
#[derive(Clone)]
pub struct Client(Arc<ClientInner>);

struct ClientInner {
    registry: Arc<ActiveRegistry>,
    broker_factory: BrokerFactory,
    listener_factory: ListenerFactory,
    leases: Arc<LeaseTable>,
    pull_receiver: PullReceiver,
    sender: MessageSender,
    jms_connections: Arc<ConnectionRegistry>,
    shutdown: Arc<Shutdown>,
    /// Expires leases and idle application-owned resources.
    expiry_task: AbortOnDropHandle<()>,
}

impl Client {
    /// Creates a client with no destinations. `handler_factory` creates the handler of each push listener.
    ///
    /// # Panics
    /// Outside a Tokio runtime, which must be a current-thread runtime.
    pub fn new(options: ClientOptions, handler_factory: impl HandlerFactory) -> Self {
        let shutdown = Arc::<Shutdown>::default();
        let registry = Arc::<ActiveRegistry>::default();
        let leases = Arc::<LeaseTable>::default();
        let transactions = Arc::<TransactionRegistry>::default();
        let jms_connections = Arc::new(ConnectionRegistry::new(registry.clone()));
        let expiry_task = tokio::spawn(run_expiry_loops(
            leases.clone(),
            jms_connections.clone(),
            options.resource_idle_timeout,
        ));
        Self(Arc::new(ClientInner {
            broker_factory: BrokerFactory::new(
                options.max_body_bytes,
                options.memory_budget,
                options.cgroup_root,
                shutdown.clone(),
            ),
            listener_factory: ListenerFactory::new(handler_factory, transactions.clone()),
            pull_receiver: PullReceiver::new(registry.clone(), leases.clone(), shutdown.clone()),
            sender: MessageSender::new(registry.clone(), transactions),
            registry,
            leases,
            jms_connections,
            shutdown,
            expiry_task: AbortOnDropHandle::new(expiry_task),
        }))
    }

    /// Activates `config`. Brokers and destinations that it leaves unchanged keep their links and messages.
    /// Calls must not overlap.
    pub async fn apply_config(&self, config: &SidecarConfig) -> Result<(), ConfigError> {
        let previous = self.0.registry.load();
        let brokers = previous.prepare_brokers(config, &self.0.broker_factory)?;
        let deadline = Instant::now() + REPLACEMENT_CONNECT_TIMEOUT;
        while previous.is_replacement_connecting(&brokers) && Instant::now() < deadline {
            sleep(REPLACEMENT_POLL_INTERVAL).await;
        }
        memory::assign_shares(self.0.broker_factory.memory_budget(), config);
        let rebuilt = previous.rebuild(config, brokers, &self.0.listener_factory);
        self.0.registry.swap(rebuilt);
        Ok(())
    }

    /// Sends `message` and waits for the broker's confirmation, unless the destination has `confirm: false`.
    pub fn send(
        &self,
        destination: &str,
        message: Message,
        options: SendOptions,
    ) -> impl Future<Output = Result<SendReceipt, Error>> {
        self.0.sender.send(destination, message, options)
    }

    /// Returns when `message` is written, so that the next message can follow it in order. In a transaction it
    /// returns when the broker has accepted the message.
    pub fn start_send(
        &self,
        destination: &str,
        message: Message,
        options: SendOptions,
    ) -> impl Future<Output = Result<PendingSend, Error>> {
        self.0.sender.start_send(destination, message, options)
    }

    /// Sends `messages` in order, and returns a result for each. A batch in a transaction is always atomic.
    ///
    /// The items are `Result`s so that a front end can parse them lazily. If one is an error or invalid, nothing
    /// is sent and the error has its index. A large independent batch is iterated twice: first to validate it, and
    /// then to send it in pieces.
    pub async fn send_batch(
        &self,
        destination: &str,
        messages: impl IntoIterator<Item = Result<Message, Error>, IntoIter: Clone>,
        mode: BatchMode,
        options: SendOptions,
    ) -> Result<Vec<Result<SendReceipt, Error>>, Error> {
        self.0
            .sender
            .send_batch(destination, messages, mode, options)
            .await
    }

    /// Sends `message` as a request and returns the reply.
    ///
    /// # Errors
    /// `BadRequest` if `options.transaction` is set.
    pub fn send_request(
        &self,
        destination: &str,
        message: Message,
        options: SendOptions,
    ) -> impl Future<Output = Result<ReceivedMessage, Error>> {
        self.0.sender.send_request(destination, message, options)
    }

    /// Leases up to `options.max_messages` messages. Cancel-safe.
    pub fn receive<'a>(
        &'a self,
        source: &'a str,
        options: ReceiveOptions<'a>,
    ) -> impl Future<Output = Result<Vec<LeasedMessage>, Error>> + 'a {
        self.0.pull_receiver.receive(source, options)
    }

    /// Checks `source` and `options` as [`Self::receive`] does, without receiving.
    pub fn validate_receive(&self, source: &str, options: &ReceiveOptions) -> Result<(), Error> {
        self.0.pull_receiver.validate(source, options)
    }

    /// Creates a scope for [`ReceiveOptions::scope`]. A stream holds one.
    pub fn create_lease_scope(&self) -> LeaseScope {
        LeaseScope::new(self.0.leases.clone())
    }

    /// Removes the leased message from its queue.
    pub fn ack(&self, token: &str) -> Result<(), Error> {
        self.0.leases.ack(token)
    }

    /// Makes the lease end `duration` from now.
    pub fn extend_lease(&self, token: &str, duration: Option<Duration>) -> Result<(), Error> {
        self.0
            .leases
            .extend(token, options::validate_lease_duration(duration)?)
    }

    /// Has the leased message redelivered after `delay` (by default the Endpoint's `retry`), or dead-lettered
    /// if it has reached `maxDeliveries`.
    pub async fn nack(&self, token: &str, delay: Option<Duration>) -> Result<(), Error> {
        if let Some(delay) = delay {
            limits::validate_max_duration("delay", delay, limits::MAX_LEASE_DURATION)?;
        }
        self.0.leases.nack(token, delay).await
    }

    /// Dead-letters the leased message.
    pub async fn reject(&self, token: &str, reason: Option<&str>) -> Result<(), Error> {
        self.0.leases.reject(token, reason).await
    }

    /// Sends `message` to the leased message's reply-to address, and then acks the leased message.
    pub async fn send_reply(&self, token: &str, message: Message) -> Result<ReplyOutcome, Error> {
        let result = self.0.leases.reply(token, message).await;
        result.map_err(Error::with_default_send_status)
    }

    /// Reads messages without consuming them.
    pub async fn browse(&self, source: &str, options: BrowseOptions<'_>) -> Result<BrowseResult, Error> {
        let source = self
            .0
            .registry
            .load()
            .get_source(source)?
            .consumer
            .source()
            .clone();
        let max_messages = options::resolve_max_messages(options.max_messages)?;
        consumer::browse(&source, None, options.selector, max_messages).await
    }

    /// Returns the connections that the application owns.
    pub fn jms_connections(&self) -> &jms::ConnectionRegistry {
        &self.0.jms_connections
    }

    /// Returns true if every broker is connected with warm pools, and every PerPod subscription is attached.
    pub fn is_ready(&self) -> bool {
        let registry = self.0.registry.load();
        registry.brokers().all(|broker| broker.is_ready())
            && !registry
                .consumers()
                .any(|consumer| consumer.is_subscription_detached())
    }

    /// Returns a snapshot of all brokers and listeners.
    pub fn get_status(&self) -> ClientStatus {
        ClientStatus::from_registry(&self.0.registry.load())
    }

    /// Returns a snapshot of one broker.
    pub fn get_broker_status(&self, broker: &str) -> Result<BrokerStatus, Error> {
        Ok(BrokerStatus::from_broker(
            self.0.registry.load().get_broker(broker)?,
        ))
    }

    /// Returns the current values of all metrics.
    pub fn gather_metrics(&self) -> prometheus::Result<Vec<MetricFamily>> {
        METRICS.gather(|gauges| status::collect_gauges(&self.0.registry.load(), gauges))
    }

    /// Returns the longest `pool.acquireTimeout` of any broker. Front ends bound their own waits with it.
    pub fn get_max_acquire_timeout(&self) -> Duration {
        let registry = self.0.registry.load();
        let timeouts = registry.brokers().map(|broker| broker.settings.acquire_timeout());
        timeouts.max().unwrap_or_default()
    }

    /// Changes one broker's pool settings until the next config change.
    pub fn resize_pool(&self, broker: &str, update: PoolUpdate) -> Result<BrokerStatus, Error> {
        let registry = self.0.registry.load();
        let broker = registry.get_broker(broker)?;
        broker.resize_pools(update.apply_to(broker.settings.get_config())?);
        Ok(BrokerStatus::from_broker(broker))
    }

    /// Starts or stops a push listener. Stopping lets running handlers finish and releases the other messages.
    pub fn set_listener_enabled(&self, source: &str, is_enabled: bool) -> Result<(), Error> {
        self.0
            .registry
            .load()
            .get_listener(source)?
            .set_enabled(is_enabled);
        Ok(())
    }

    /// Spawns a task that [`Self::wait_for_background_tasks`] waits for.
    pub fn spawn_background_task<T: Send + 'static>(
        &self,
        task: impl Future<Output = T> + Send + 'static,
    ) -> JoinHandle<T> {
        self.0.shutdown.background_tasks.spawn(task)
    }

    /// Stops consuming for good, and releases prefetched messages. Sends and settlements still work.
    pub fn start_drain(&self) {
        if !self.0.shutdown.draining.is_cancelled() {
            tracing::info!("draining");
        }
        self.0.shutdown.draining.cancel();
    }

    /// Waits for running handlers, which may still send. Then ends streams and closes application-owned
    /// connections.
    pub async fn wait_for_handlers(&self) {
        let shutdown = &self.0.shutdown;
        shutdown.listener_tasks.close();
        shutdown.listener_tasks.wait().await;
        shutdown.stopping.cancel();
        self.0.jms_connections.close_all();
    }

    /// Returns true once [`Self::wait_for_handlers`] has completed. Streams must then end.
    pub fn is_stopping(&self) -> bool {
        self.0.shutdown.stopping.is_cancelled()
    }

    /// Completes when [`Self::is_stopping`] becomes true.
    pub fn wait_until_stopping(&self) -> impl Future<Output = ()> {
        self.0.shutdown.stopping.cancelled()
    }

    /// Waits for unconfirmed sends, rollbacks and the release of prefetched messages.
    pub async fn wait_for_background_tasks(&self) {
        self.0.shutdown.background_tasks.close();
        self.0.shutdown.background_tasks.wait().await;
    }

    /// Aborts handlers that are still running. Their messages are redelivered.
    pub fn abort_handlers(&self) {
        self.0.shutdown.force_shutdown.cancel();
    }

    /// Releases all leased messages and closes all connections. A failed step does not skip later ones.
    pub async fn close(&self) -> Result<(), ShutdownError> {
        let shutdown = &self.0.shutdown;
        let mut failures = Vec::new();
        self.0.expiry_task.abort();
        self.0.leases.release_all();
        self.0.jms_connections.close_all();
        if timeout(BACKGROUND_TASK_CLOSE_TIMEOUT, self.wait_for_background_tasks())
            .await
            .is_err()
        {
            failures.push(format!(
                "{} background tasks did not finish within {BACKGROUND_TASK_CLOSE_TIMEOUT:?}",
                shutdown.background_tasks.len()
            ));
        }

        for broker in self.0.registry.swap(DestinationRegistry::default()).brokers() {
            for failure in broker.close() {
                failures.push(format!("broker {:?}: {failure}", broker.name));
            }
        }
        shutdown.connection_tasks.close();
        if timeout(CONNECTION_CLOSE_TIMEOUT, shutdown.connection_tasks.wait())
            .await
            .is_err()
        {
            failures.push(format!(
                "{} connections did not close within {CONNECTION_CLOSE_TIMEOUT:?}",
                shutdown.connection_tasks.len()
            ));
        }

        if failures.is_empty() {
            Ok(())
        } else {
            Err(ShutdownError { failures })
        }
    }
}

async fn run_expiry_loops(
    leases: Arc<LeaseTable>,
    connections: Arc<ConnectionRegistry>,
    idle_timeout: Duration,
) {
    tokio::join!(
        leases.run_expiry_loop(),
        connections.run_expiry_loop(idle_timeout)
    );
}
