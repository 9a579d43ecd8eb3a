//! One application-owned session.
//!
//! Operations on a session run one at a time, in order of arrival. Removing the session or the resource that an
//! operation uses ends it with `Gone`, except for a commit that has started, whose result must be true.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use queueside_amqp as amqp;
use tokio::sync::{Mutex, watch};
use tokio::time::{Instant, sleep_until, timeout_at};
use tokio_util::sync::CancellationToken;

use super::collection::{Closeable, ResourceCollection, removed_error};
use super::error_log::ErrorLog;
use super::resources::{ResourceKind, ResourceSettings, SessionResource, check_same_broker};
use super::session_state::{AcknowledgeMode, SessionState};
use crate::broker::{BrokerClient, DedicatedSession};
use crate::consumer::{self, BrowseResult, Consumer, Delivery};
use crate::error::{Error, ErrorKind, SendStatus, TransactionOutcome};
use crate::limits::{MAX_SESSION_RESOURCES, MAX_UNSETTLED_MESSAGES, SESSION_BYTES};
use crate::memory::Reservation;
use crate::message::{Message, ReceivedMessage};
use crate::options::{self, SendOptions};
use crate::producer::SendReceipt;
use crate::registry::ActiveRegistry;

/// A send enforces its own deadline, so only one that is still waiting for the session lock outlasts this margin.
const SESSION_LOCK_MARGIN: Duration = Duration::from_millis(50);

/// What a session shares with its connection.
pub struct SessionDependencies {
    pub broker: Arc<BrokerClient>,
    pub destinations: Arc<ActiveRegistry>,
    pub is_started: watch::Receiver<bool>,
    pub errors: Arc<ErrorLog>,
}

/// A session with its producers, consumers, subscribers and browsers.
pub struct Session {
    id: u64,
    mode: AcknowledgeMode,
    dependencies: SessionDependencies,
    amqp: amqp::Session,
    state: Arc<Mutex<SessionState>>,
    /// Indexed by [`ResourceKind`].
    resources: [ResourceCollection<SessionResource>; ResourceKind::ALL.len()],
    removed: CancellationToken,
    last_used_at: parking_lot::Mutex<Instant>,
    _reservation: Reservation,
}

impl Session {
    pub(super) fn new(
        id: u64,
        mode: AcknowledgeMode,
        session: DedicatedSession,
        dependencies: SessionDependencies,
        reservation: Reservation,
    ) -> Self {
        let create_collection = |kind: ResourceKind| {
            ResourceCollection::new(kind.as_str(), format!("session {id}"), MAX_SESSION_RESOURCES)
        };
        Self {
            id,
            mode,
            dependencies,
            amqp: session.amqp().clone(),
            state: Arc::new(Mutex::new(SessionState::new(mode, session))),
            resources: ResourceKind::ALL.map(create_collection),
            removed: CancellationToken::new(),
            last_used_at: Instant::now().into(),
            _reservation: reservation,
        }
    }

    /// Returns the id, which is unique within its connection.
    pub fn id(&self) -> u64 {
        self.id
    }

    /// Returns the mode that the session was opened with.
    pub fn mode(&self) -> AcknowledgeMode {
        self.mode
    }

    /// Returns false once the session or its connection has failed.
    pub fn is_alive(&self) -> bool {
        self.amqp.get_error().is_none()
    }

    pub(super) fn reset_idle_time(&self) {
        *self.last_used_at.lock() = Instant::now();
    }

    pub(super) fn is_idle_for(&self, idle_timeout: Duration) -> bool {
        self.state.try_lock().is_ok() && self.last_used_at.lock().elapsed() >= idle_timeout
    }

    fn check_alive(&self) -> Result<(), Error> {
        match self.amqp.get_error() {
            Some(error) => Err(Error::new(
                ErrorKind::ConnectionLost,
                format!("this session is dead: {error}"),
            )),
            None => Ok(()),
        }
    }

    fn require_mode(&self, mode: AcknowledgeMode, detail: &str) -> Result<(), Error> {
        if self.mode == mode {
            return Ok(());
        }
        Err(Error::new(ErrorKind::Conflict, detail))
    }

    fn get_collection(&self, kind: ResourceKind) -> &ResourceCollection<SessionResource> {
        &self.resources[kind as usize]
    }

    /// Creates a resource, and returns its id.
    pub async fn create_resource(
        &self,
        kind: ResourceKind,
        settings: ResourceSettings,
    ) -> Result<u64, Error> {
        let destinations = self.dependencies.destinations.load();
        settings.validate(kind, &destinations, &self.dependencies.broker)?;
        self.check_alive()?;
        let collection = self.get_collection(kind);
        collection.check_capacity()?;
        // The settings and the consumer each keep the selector.
        let byte_count = SESSION_BYTES + 2 * settings.selector.as_ref().map_or(0, String::len);
        let reservation = self
            .dependencies
            .broker
            .reserve_memory(&format!("another {}", kind.as_str()), byte_count)?;
        let resource = SessionResource::open(
            kind,
            settings,
            &destinations,
            &self.amqp,
            self.removed.child_token(),
            reservation,
        )
        .await?;
        let (id, _) = collection.insert_with(|_| resource)?;
        Ok(id)
    }

    /// Returns the settings of one resource.
    pub fn get_resource(&self, kind: ResourceKind, id: u64) -> Result<ResourceSettings, Error> {
        Ok(self.get_collection(kind).get(id)?.settings.clone())
    }

    /// Returns the ids and settings of all resources of `kind`, oldest first.
    pub fn list_resources(&self, kind: ResourceKind) -> Vec<(u64, ResourceSettings)> {
        let resources = self.get_collection(kind).list().into_iter();
        resources
            .map(|(id, resource)| (id, resource.settings.clone()))
            .collect()
    }

    /// Removes one resource. With automatic acks, this acks a consumer's last message.
    pub fn remove_resource(&self, kind: ResourceKind, id: u64) -> Result<(), Error> {
        self.get_collection(kind).remove(id)?.ack_last_delivery();
        Ok(())
    }

    /// Runs `operation` after all earlier ones, unless `removed` is cancelled first.
    async fn with_session_lock<T>(
        &self,
        removed: &CancellationToken,
        operation: impl AsyncFnOnce(&mut SessionState) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let result = removed
            .run_until_cancelled(async { operation(&mut *self.state.lock().await).await })
            .await;
        self.reset_idle_time();
        let result = result.unwrap_or_else(|| Err(removed_error("resource")));
        if let Err(error) = &result
            && is_connection_error(error.kind)
        {
            self.dependencies.errors.push(error.detail.clone());
        }
        result
    }

    /// Commits the sends and acks of a transacted session. An error has a [`TransactionOutcome`].
    pub async fn commit(&self) -> Result<(), Error> {
        self.require_mode(AcknowledgeMode::Transacted, "commit needs a transacted session")?;
        let Some(mut state) = self.removed.run_until_cancelled(self.state.lock()).await else {
            return Err(removed_error("session").with_transaction_outcome(TransactionOutcome::RolledBack));
        };
        let result = state.acknowledge_all().await;
        self.reset_idle_time();
        result.inspect_err(|error| self.dependencies.errors.push(error.detail.clone()))
    }

    /// Discards the sends of a transacted session, and has its received messages redelivered.
    pub async fn rollback(&self) -> Result<(), Error> {
        self.require_mode(AcknowledgeMode::Transacted, "rollback needs a transacted session")?;
        self.release_unacknowledged().await
    }

    /// Has the unacknowledged messages of a session without transactions redelivered.
    pub async fn recover(&self) -> Result<(), Error> {
        if self.mode == AcknowledgeMode::Transacted {
            return Err(Error::new(
                ErrorKind::Conflict,
                "a transacted session has rollback instead of recover",
            ));
        }
        self.release_unacknowledged().await
    }

    async fn release_unacknowledged(&self) -> Result<(), Error> {
        self.with_session_lock(&self.removed, async |state| {
            state.release_unacknowledged().await;
            for (_, resource) in self.resources.iter().flat_map(ResourceCollection::list) {
                if let Some(delivery) = resource.last_delivery.lock().take() {
                    delivery.fail("its session recovered");
                }
            }
            self.check_alive()
        })
        .await
    }

    /// Acks every message that a session with [`AcknowledgeMode::Client`] has received.
    pub async fn acknowledge(&self) -> Result<(), Error> {
        self.require_mode(
            AcknowledgeMode::Client,
            "acknowledge needs a session with client acknowledgement",
        )?;
        self.with_session_lock(&self.removed, async |state| {
            let result = state.acknowledge_all().await;
            self.check_alive().and(result)
        })
        .await
    }

    /// Sends `message` with a producer, in the session's transaction if it is transacted.
    pub async fn send(
        &self,
        producer_id: u64,
        message: Message,
        options: SendOptions,
    ) -> Result<SendReceipt, Error> {
        let mut has_started = false;
        let result = self
            .try_send(producer_id, message, options, &mut has_started)
            .await;
        // An interrupted send makes a transaction rollback-only. Without one, it may have been written.
        let default_status = if has_started && self.mode != AcknowledgeMode::Transacted {
            SendStatus::Unknown
        } else {
            SendStatus::No
        };
        result.map_err(|mut error| {
            error.send_status.get_or_insert(default_status);
            error
        })
    }

    async fn try_send(
        &self,
        producer_id: u64,
        mut message: Message,
        options: SendOptions,
        has_started: &mut bool,
    ) -> Result<SendReceipt, Error> {
        let deadline = options.resolve_deadline()?;
        if options.transaction.is_some() {
            return Err(Error::bad_request(
                "a producer's send cannot have a Queueside-Session: it belongs to the producer's own session",
            ));
        }
        let producer = self.get_collection(ResourceKind::Producer).get(producer_id)?;
        let settings = &producer.settings;
        let publisher = self
            .dependencies
            .destinations
            .load()
            .get_publisher(&settings.destination)?
            .clone();
        check_same_broker(publisher.name(), publisher.broker(), &self.dependencies.broker)?;
        message.priority = message.priority.or(settings.priority);
        message.ttl = message.ttl.or(settings.ttl);
        let is_persistent = settings.persistent.unwrap_or(publisher.config().persistent);
        let message = publisher.prepare_with_persistence(message, is_persistent)?;

        let send = self.with_session_lock(&producer.removed, async |state| {
            self.check_alive()?;
            *has_started = true;
            state.send(&publisher, message, deadline).await
        });
        timeout_at(deadline.instant() + SESSION_LOCK_MARGIN, send)
            .await
            .unwrap_or_else(|_| {
                let detail =
                    format!("timed out after {deadline} waiting for an earlier operation on this session");
                Err(Error::new(ErrorKind::Busy, detail))
            })
    }

    /// Waits for the next message of a consumer or subscriber.
    pub async fn receive(
        &self,
        kind: ResourceKind,
        id: u64,
        wait_timeout: Option<Duration>,
    ) -> Result<Option<ReceivedMessage>, Error> {
        let resource = self.get_collection(kind).get(id)?;
        let Some(consumer) = &resource.consumer else {
            return Err(Error::bad_request(format!("a {} cannot receive", kind.as_str())));
        };
        // A config reload may have removed the source since the consumer was created.
        self.dependencies
            .destinations
            .load()
            .get_source(&resource.settings.destination)?;
        let deadline = Instant::now() + options::resolve_wait_timeout(wait_timeout)?;
        let start_time = SystemTime::now();
        self.with_session_lock(&resource.removed, async |state| {
            self.check_alive()?;
            resource.ack_last_delivery();
            if state.count_unacknowledged() >= MAX_UNSETTLED_MESSAGES {
                let detail = format!(
                    "unsettled message limit reached: session {} has {MAX_UNSETTLED_MESSAGES} unsettled messages; \
                     acknowledge or commit first",
                    self.id
                );
                return Err(Error::new(ErrorKind::Busy, detail));
            }
            let mut delivery = match self.take_while_started(consumer, deadline).await {
                Ok(Some(delivery)) => delivery,
                Ok(None) => return Ok(None),
                Err(error) => return self.check_alive().and(Err(error)),
            };
            delivery.source().receives.count_outcome("ok");
            let message = delivery.take_message(start_time);
            match self.mode {
                AcknowledgeMode::Auto | AcknowledgeMode::DupsOk => *resource.last_delivery.lock() = Some(delivery),
                AcknowledgeMode::Client | AcknowledgeMode::Transacted => state.add_unacknowledged(delivery),
            }
            Ok(Some(message))
        })
        .await
    }

    /// Takes one delivery before `deadline`, and only while the connection is started.
    async fn take_while_started(
        &self,
        consumer: &Consumer,
        deadline: Instant,
    ) -> Result<Option<Delivery>, Error> {
        let mut started = self.dependencies.is_started.clone();
        loop {
            let is_started = *started.borrow_and_update();
            let wait_timeout = deadline.saturating_duration_since(Instant::now());
            tokio::select! {
                biased;
                Ok(()) = started.changed() => {}
                deliveries = consumer.take_within(1, wait_timeout), if is_started => return Ok(deliveries?.pop()),
                () = sleep_until(deadline), if !is_started => return Ok(None),
            }
        }
    }

    /// Reads a browser's messages without consuming them.
    pub async fn browse(&self, browser_id: u64, max_messages: Option<usize>) -> Result<BrowseResult, Error> {
        let browser = self.get_collection(ResourceKind::Browser).get(browser_id)?;
        let settings = &browser.settings;
        let source = self
            .dependencies
            .destinations
            .load()
            .get_source(&settings.destination)?
            .consumer
            .source()
            .clone();
        let max_messages = options::resolve_max_messages(max_messages)?;
        check_same_broker(&source.name, &source.broker, &self.dependencies.broker)?;
        self.with_session_lock(&browser.removed, async |_| {
            consumer::browse(
                &source,
                Some(&self.amqp),
                settings.selector.as_deref(),
                max_messages,
            )
            .await
        })
        .await
    }
}

impl Closeable for Session {
    fn close(&self) {
        self.removed.cancel();
        for collection in &self.resources {
            collection.remove_all();
        }
        let state = self.state.clone();
        let background_tasks = &self.dependencies.broker.shutdown.background_tasks;
        background_tasks.spawn(async move { state.lock().await.release_unacknowledged().await });
    }
}

/// Returns true if an error of this kind comes from the broker or the connection, and not from the caller.
fn is_connection_error(kind: ErrorKind) -> bool {
    use ErrorKind::*;
    matches!(
        kind,
        BrokerDenied
            | RolledBack
            | Unsupported
            | ConnectionLost
            | BrokerError
            | BrokerUnavailable
            | DestinationMissing
            | ShuttingDown
            | Timeout
            | QueueFull
    )
}
