//! One temporary reply queue, and the requests that wait for a reply on it.
//!
//! A task reads the queue's link and passes each reply to the request whose message id or correlation id it
//! carries. A reply that matches none goes to the waiting request only if that is the first request that the queue
//! has ever served. The queue then accepts no more requests, because a later reply could not be attributed.

use std::borrow::Cow;
use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;
use queueside_amqp::{self as amqp, Receiver, ReceiverOptions, Session, Settlement};
use queueside_config::{Binding, Capabilities, ReplyQueueConfig, Terminus};
use tokio::sync::oneshot;
use tokio_util::task::AbortOnDropHandle;

use super::connection_manager::{AttachProbeCache, ConnectionManager};
use super::dynamic_queue::{ManagementLinkPair, bind_dynamic_queue};
use super::session_pool::{PooledSession, SessionKind, SessionPool, SessionRequest};
use crate::codec::{MessageCodec, to_amqp_terminus};
use crate::error::{Error, ErrorKind};
use crate::ids::generate_random_id;
use crate::message::{MessageId, ReceivedMessage};
use crate::metrics::OperationMetrics;
use crate::workarounds::verbatim_reply_to::convert_sent_reply_to;

/// Replies are read as they arrive, so the credit only has to cover one burst.
const LINK_CREDIT: usize = 128;

/// Resolves to the reply to one request. It fails to receive if the reply queue is closed.
pub type ReplyFuture = oneshot::Receiver<Result<ReceivedReply, Error>>;

pub struct ReceivedReply {
    pub message: ReceivedMessage,
    /// False if the reply carried neither of the request's ids. The queue must then be evicted.
    pub is_correlated: bool,
}

/// Creates reply queues on pooled sessions.
pub struct ReplyQueueFactory {
    config: Option<ReplyQueueConfig>,
    connections: Arc<ConnectionManager>,
    sessions: Arc<SessionPool>,
    codec: Arc<MessageCodec>,
    probe_cache: AttachProbeCache,
}

impl ReplyQueueFactory {
    pub fn new(
        config: Option<ReplyQueueConfig>,
        connections: Arc<ConnectionManager>,
        sessions: Arc<SessionPool>,
        codec: Arc<MessageCodec>,
    ) -> Self {
        Self {
            config,
            connections,
            sessions,
            codec,
            probe_cache: AttachProbeCache::default(),
        }
    }

    pub async fn create_queue(&self) -> Result<ReplyQueue, Error> {
        let Some(config) = &self.config else {
            return Err(Error::new(
                ErrorKind::Unsupported,
                "cannot create a reply queue: the config has no replyQueues for this broker",
            ));
        };
        let request = SessionRequest {
            kind: SessionKind::TwoWay,
            attached_session_id: None,
        };
        let (_guard, session) = self.sessions.checkout(request).await?;
        let attach = async |probe_session: Option<Session>| match probe_session {
            Some(probe_session) => attach_queue(config, &probe_session, &mut None).await,
            None => attach_queue(config, &session.amqp, &mut *session.management_links.lock().await).await,
        };
        let (receiver, reply_to) = self
            .connections
            .attach_after_probe(&session.amqp, &self.probe_cache, attach)
            .await?;
        let receiver = Arc::new(receiver);
        let pending_requests = Arc::<Mutex<PendingRequests>>::default();
        let reader_task = tokio::spawn(read_replies(
            self.codec.clone(),
            receiver.clone(),
            pending_requests.clone(),
        ));
        session.reply_queue_count.fetch_add(1, Relaxed);
        Ok(ReplyQueue {
            session: session.clone(),
            receiver,
            reply_to,
            pending_requests,
            _reader_task: AbortOnDropHandle::new(reader_task),
        })
    }
}

/// Dropping it detaches the link, which deletes the queue.
pub struct ReplyQueue {
    session: Arc<PooledSession>,
    receiver: Arc<Receiver>,
    reply_to: String,
    pending_requests: Arc<Mutex<PendingRequests>>,
    _reader_task: AbortOnDropHandle<()>,
}

impl ReplyQueue {
    /// Returns the reply-to that names the queue itself, for `replyAddress: Queue`.
    pub fn get_direct_reply_to(&self, capabilities: &Capabilities) -> Cow<'_, str> {
        let version = self.receiver.session().connection().get_peer_property("version");
        match version.filter(|_| capabilities.may_pass_reply_to_verbatim) {
            Some(version) => convert_sent_reply_to(self.address(), &version),
            None => Cow::Borrowed(self.address()),
        }
    }

    pub fn session_id(&self) -> u64 {
        self.session.id
    }

    /// Returns the address that the broker gave the queue.
    pub fn address(&self) -> &str {
        self.receiver.address()
    }

    /// Returns the address that requests carry as reply-to by default. It may be an exchange that routes here.
    pub fn reply_to(&self) -> &str {
        &self.reply_to
    }

    pub fn get_error(&self) -> Option<amqp::Error> {
        self.receiver.get_error()
    }

    /// Registers a request whose reply will carry one of `ids`. Returns `None` if the queue accepts no more.
    pub fn register_request(
        &self,
        ids: [&MessageId; 2],
        metrics: &Arc<OperationMetrics>,
    ) -> Option<ReplyFuture> {
        let mut pending_requests = self.pending_requests.lock();
        if pending_requests.is_closed || self.get_error().is_some() {
            return None;
        }
        let (reply_sender, reply_future) = oneshot::channel();
        pending_requests
            .requests
            .retain(|request| !request.reply_sender.is_closed());
        pending_requests.requests.push(PendingRequest {
            match_keys: ids.map(|id| id.to_match_key().into_owned()),
            reply_sender,
        });
        pending_requests.total_request_count += 1;
        pending_requests
            .unmatched_reply_metrics
            .get_or_insert_with(|| metrics.clone());
        Some(reply_future)
    }
}

impl Drop for ReplyQueue {
    fn drop(&mut self) {
        self.session.reply_queue_count.fetch_sub(1, Relaxed);
    }
}

#[derive(Default)]
struct PendingRequests {
    requests: Vec<PendingRequest>,
    total_request_count: u64,
    /// Set after an uncorrelated reply.
    is_closed: bool,
    unmatched_reply_metrics: Option<Arc<OperationMetrics>>,
}

struct PendingRequest {
    match_keys: [String; 2],
    reply_sender: oneshot::Sender<Result<ReceivedReply, Error>>,
}

impl PendingRequests {
    /// Passes `reply` to its request, or `size_error` in its place if that is set.
    fn dispatch_reply(&mut self, reply: ReceivedMessage, size_error: Option<Error>) {
        // A responder that sets no correlation id may copy the request's message id into its own.
        let reply_id = reply
            .message
            .correlation_id
            .as_ref()
            .or(reply.message.id.as_ref());
        let matching_index = reply_id.map(MessageId::to_match_key).and_then(|reply_key| {
            self.requests
                .iter()
                .position(|request| request.match_keys.iter().any(|key| *key == reply_key))
        });
        let index = match matching_index {
            Some(index) => index,
            None if self.total_request_count == 1 && !self.requests.is_empty() => {
                self.is_closed = true;
                0
            }
            None => {
                if let Some(metrics) = &self.unmatched_reply_metrics {
                    metrics.count_outcome("stray");
                }
                return;
            }
        };
        let result = match size_error {
            Some(error) => Err(error),
            None => Ok(ReceivedReply {
                message: reply,
                is_correlated: matching_index.is_some(),
            }),
        };
        // The request may have been cancelled.
        let _ = self.requests.swap_remove(index).reply_sender.send(result);
    }
}

/// Attaches and binds a new queue. Returns its link and its reply-to address.
async fn attach_queue(
    config: &ReplyQueueConfig,
    session: &Session,
    management_links: &mut Option<ManagementLinkPair>,
) -> Result<(Receiver, String), Error> {
    let id = generate_random_id(20);
    let expand_template = |template: &str| template.replace("{id}", &id);
    let source = Terminus {
        address: expand_template(&config.source.address),
        capabilities: config.source.capabilities.clone(),
    };
    let options = ReceiverOptions {
        link_name: Some(&id),
        presettled: true,
        ..ReceiverOptions::default()
    };
    let receiver = Receiver::attach(session, to_amqp_terminus(&source), options).await?;
    let bindings = config.bindings.iter().map(|binding| Binding {
        key: expand_template(&binding.key),
        ..binding.clone()
    });
    bind_dynamic_queue(&receiver, &bindings.collect::<Vec<_>>(), management_links).await?;
    receiver.add_credit(LINK_CREDIT);
    let reply_to = match &config.reply_to {
        Some(template) => expand_template(template),
        None => receiver.address().to_owned(),
    };
    Ok((receiver, reply_to))
}

async fn read_replies(
    codec: Arc<MessageCodec>,
    receiver: Arc<Receiver>,
    pending_requests: Arc<Mutex<PendingRequests>>,
) {
    let mut deliveries = VecDeque::new();
    let link_error = loop {
        if let Err(error) = receiver.receive(&mut deliveries, false).await {
            break error;
        }
        for delivery in deliveries.drain(..) {
            // A failure shows in the next `receive`.
            let _ = receiver.settle(delivery.id, Settlement::Accept);
            let mut reply = codec.decode(delivery.payload);
            codec.resolve_reply_to_name(&mut reply.message);
            let max_body_bytes = codec.max_body_bytes();
            let is_body_too_large =
                reply.message.body.len() > max_body_bytes && reply.responder_error.is_none();
            let is_too_large = delivery.is_oversize || is_body_too_large;
            let size_error = is_too_large.then(|| {
                let detail =
                    format!("the reply is over the body limit of {max_body_bytes} bytes (--max-body)");
                Error::new(ErrorKind::TooLarge, detail)
            });
            pending_requests.lock().dispatch_reply(reply, size_error);
        }
        let outstanding_count = receiver.get_flow_state().outstanding_count;
        if outstanding_count <= LINK_CREDIT / 2 {
            receiver.add_credit(LINK_CREDIT - outstanding_count);
        }
    };
    for request in pending_requests.lock().requests.drain(..) {
        let error = Error::new(
            ErrorKind::ConnectionLost,
            format!("the reply queue was deleted: {link_error}"),
        );
        let _ = request.reply_sender.send(Err(error));
    }
}
