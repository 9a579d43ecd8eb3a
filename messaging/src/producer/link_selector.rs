//! Chooses the link for a publisher's next message.
//!
//! While a link has unconfirmed messages, later ones use the same link, so the broker receives them in order.
//! Otherwise the link comes from whichever pooled session is free, and is attached there if necessary.

use std::sync::{Arc, Weak};

use queueside_amqp::{Sender, Session};
use queueside_config::Terminus;

use crate::broker::{AttachProbeCache, BrokerClient, SessionKind, SessionRequest};
use crate::codec::to_amqp_terminus;
use crate::error::Error;

struct LastLink {
    session_id: u64,
    link: Weak<Sender>,
}

pub struct LinkSelector {
    session_kind: SessionKind,
    /// Identifies the publisher in the sessions' link caches.
    identity: Arc<()>,
    probe_cache: AttachProbeCache,
    last_link: Option<LastLink>,
}

impl LinkSelector {
    pub fn new(session_kind: SessionKind) -> Self {
        Self {
            session_kind,
            identity: Arc::new(()),
            probe_cache: AttachProbeCache::default(),
            last_link: None,
        }
    }

    /// Returns the last link if it has unconfirmed sends. Also returns it if its session is checked out: using
    /// another session would need an attach, which would keep that session checked out too.
    pub fn get_busy_link(&self, broker: &BrokerClient) -> Option<Arc<Sender>> {
        let LastLink { session_id, link } = self.last_link.as_ref()?;
        let link = link.upgrade()?;
        let is_busy =
            link.has_unconfirmed_sends() || (link.is_open() && broker.sessions.is_checked_out(*session_id));
        if !is_busy {
            return None;
        }
        broker.sessions.record_link_reuse(*session_id, self.session_kind);
        Some(link)
    }

    /// Waits for a pooled session, and returns the link to `terminus` on it. The caller bounds the wait.
    pub async fn checkout_link(
        &mut self,
        broker: &BrokerClient,
        terminus: Option<&Terminus>,
    ) -> Result<Arc<Sender>, Error> {
        let attached_session_id = self
            .last_link
            .as_ref()
            .filter(|last| last.link.upgrade().is_some_and(|link| link.is_open()))
            .map(|last| last.session_id);
        let request = SessionRequest {
            kind: self.session_kind,
            attached_session_id,
        };
        let (_guard, session) = broker.sessions.checkout(request).await?;
        let link = match session.get_sender(&self.identity) {
            Some(link) => link,
            None => {
                let attach = async |probe_session: Option<Session>| {
                    let amqp_session = probe_session.as_ref().unwrap_or(&session.amqp);
                    Ok(Sender::attach(amqp_session, terminus.map(to_amqp_terminus)).await?)
                };
                let attach_after_probe =
                    broker
                        .connections
                        .attach_after_probe(&session.amqp, &self.probe_cache, attach);
                let link = Arc::new(Box::pin(attach_after_probe).await?);
                session.cache_sender(&self.identity, &link);
                link
            }
        };
        self.last_link = Some(LastLink {
            session_id: session.id,
            link: Arc::downgrade(&link),
        });
        Ok(link)
    }
}
