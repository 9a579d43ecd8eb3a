//! Everything that the destinations on one broker share: connections, pools and the message codec.
//!
//! This file only assembles the parts. Each part is given its dependencies and never refers to
//! [`BrokerClient`], so dropping the last `Arc<BrokerClient>` stops all tasks and closes the connections.

mod connection_manager;
mod dedicated_session;
mod dynamic_queue;
mod maintenance;
mod pool_settings;
mod reply_queue;
mod reply_queue_pool;
mod reply_sender;
mod session_pool;

use std::path::PathBuf;
use std::sync::Arc;

use queueside_config::{BrokerConfig, PoolConfig};
use tokio::sync::Notify;
use tokio_util::task::AbortOnDropHandle;

pub use self::connection_manager::AttachProbeCache;
use self::connection_manager::ConnectionManager;
pub use self::dedicated_session::DedicatedSession;
use self::dedicated_session::TransactedSessionPool;
pub use self::dynamic_queue::bind_dynamic_queue;
use self::maintenance::Maintenance;
use self::pool_settings::PoolSettings;
use self::reply_queue::ReplyQueueFactory;
pub use self::reply_queue::{ReceivedReply, ReplyFuture};
use self::reply_queue_pool::ReplyQueuePool;
pub use self::reply_queue_pool::{EvictionReason, ReplyQueueGuard, ReplyQueueRequest, ReplyQueueStats};
use self::reply_sender::ReplySender;
pub use self::reply_sender::{PreparedReply, ReplyOutcome};
use self::session_pool::SessionPool;
pub use self::session_pool::{SessionKind, SessionRequest, SessionStats};
use crate::codec::MessageCodec;
use crate::error::Error;
use crate::memory::{Account, MemoryBudget, Priority, Reservation, Share, create_exhausted_error};
use crate::shutdown::Shutdown;

/// Starts brokers that share one memory budget and one shutdown state.
pub struct BrokerFactory {
    max_body_bytes: usize,
    cgroup_root: PathBuf,
    memory_budget: Arc<MemoryBudget>,
    shutdown: Arc<Shutdown>,
}

impl BrokerFactory {
    pub fn new(
        max_body_bytes: usize,
        memory_budget: Arc<MemoryBudget>,
        cgroup_root: PathBuf,
        shutdown: Arc<Shutdown>,
    ) -> Self {
        Self {
            max_body_bytes,
            cgroup_root,
            memory_budget,
            shutdown,
        }
    }

    pub fn memory_budget(&self) -> &MemoryBudget {
        &self.memory_budget
    }

    /// Creates a broker client, which connects in the background.
    pub fn start_broker(
        &self,
        name: &str,
        config: &BrokerConfig,
        endpoint: &str,
        pool_config: PoolConfig,
    ) -> anyhow::Result<Arc<BrokerClient>> {
        let wakeup = Arc::new(Notify::new());
        let codec = Arc::new(MessageCodec::new(name, config, endpoint, self.max_body_bytes));
        let settings = Arc::new(PoolSettings::new(pool_config));
        let connections = Arc::new(ConnectionManager::start(
            name,
            config,
            self.memory_budget.clone(),
            self.shutdown.connection_tasks.clone(),
            wakeup.clone(),
        )?);
        let sessions = Arc::new(SessionPool::new(name, connections.clone()));
        let reply_queue_factory = ReplyQueueFactory::new(
            config.reply_queues.clone(),
            connections.clone(),
            sessions.clone(),
            codec.clone(),
        );
        let reply_queues = Arc::new(ReplyQueuePool::new(
            name,
            reply_queue_factory,
            sessions.clone(),
            settings.clone(),
            wakeup.clone(),
        ));
        let transacted_sessions = Arc::new(TransactedSessionPool::new(
            connections.clone(),
            pool_config.sessions_max as usize,
        ));
        let reply_sender = Arc::new(ReplySender::new(connections.clone(), settings.clone()));
        let maintenance = Arc::new(Maintenance {
            broker_name: name.to_owned(),
            cgroup_root: self.cgroup_root.clone(),
            settings: settings.clone(),
            connections: connections.clone(),
            sessions: sessions.clone(),
            reply_queues: reply_queues.clone(),
            transacted_sessions: transacted_sessions.clone(),
            reply_sender: reply_sender.clone(),
            is_warm: false.into(),
            wakeup,
        });
        let maintenance_task = tokio::spawn(maintenance.clone().run());
        Ok(Arc::new(BrokerClient {
            name: name.to_owned(),
            config: config.clone(),
            endpoint: endpoint.to_owned(),
            shutdown: self.shutdown.clone(),
            codec,
            settings,
            connections,
            sessions,
            reply_queues,
            transacted_sessions,
            reply_sender,
            record_account: self.memory_budget.create_account(Share::None),
            resource_account: self.memory_budget.create_account(Share::Destination),
            maintenance,
            _maintenance_task: AbortOnDropHandle::new(maintenance_task),
        }))
    }
}

/// One broker, as one Endpoint uses it.
pub struct BrokerClient {
    pub name: String,
    pub config: BrokerConfig,
    /// The Endpoint's `namespace/name`.
    pub endpoint: String,
    pub shutdown: Arc<Shutdown>,
    pub codec: Arc<MessageCodec>,
    pub settings: Arc<PoolSettings>,
    pub connections: Arc<ConnectionManager>,
    pub sessions: Arc<SessionPool>,
    pub reply_queues: Arc<ReplyQueuePool>,
    pub transacted_sessions: Arc<TransactedSessionPool>,
    pub reply_sender: Arc<ReplySender>,
    /// The memory of what the application creates on this broker.
    resource_account: Arc<Account>,
    /// The memory of the delivery counts that the sidecar keeps for this broker.
    pub record_account: Arc<Account>,
    maintenance: Arc<Maintenance>,
    _maintenance_task: AbortOnDropHandle<()>,
}

impl BrokerClient {
    /// Returns true if the broker is connected and its pools have reached their `size`.
    pub fn is_ready(&self) -> bool {
        self.connections.is_connected() && self.maintenance.is_warm()
    }

    /// Reserves `byte_count` bytes for `resource`, which the application creates.
    pub fn reserve_memory(&self, resource: &str, byte_count: usize) -> Result<Reservation, Error> {
        let account = &self.resource_account;
        let reservation = account.try_reserve(byte_count, Priority::Normal);
        reservation.ok_or_else(|| create_exhausted_error(account.budget(), resource))
    }

    pub fn resize_pools(&self, pool_config: PoolConfig) {
        self.settings.set_config(pool_config);
        self.maintenance.apply_pool_sizes();
    }

    /// Runs `operation`, which waits for `resource`, for at most `pool.acquireTimeout`.
    pub fn with_acquire_timeout<T>(
        &self,
        resource: &str,
        operation: impl Future<Output = Result<T, Error>>,
    ) -> impl Future<Output = Result<T, Error>> {
        self.connections
            .with_deadline(self.settings.acquire_deadline(), resource, operation)
    }

    /// Closes all pools and connections. Returns a description of each session or reply queue that had failed.
    pub fn close(&self) -> Vec<String> {
        let mut failures = self.reply_queues.close();
        failures.extend(self.sessions.close());
        self.transacted_sessions.evict_idle(std::time::Duration::ZERO);
        self.reply_sender.evict_idle(std::time::Duration::ZERO);
        self.connections.close();
        failures
    }
}
