//! The async handle of a receiving link.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::task::Poll;

use fe2o3_amqp_types::definitions::{Fields, Role};
use fe2o3_amqp_types::messaging::{DistributionMode, FilterSet, Source, Target, TerminusExpiryPolicy};
use fe2o3_amqp_types::primitives::{Symbol, Value};
use serde_amqp::described::Described;
use serde_amqp::descriptor::Descriptor;

use crate::connection::Session;
use crate::engine::{IncomingDelivery, Settlement};
use crate::error::{Error, ErrorKind};
use crate::ids::generate_random_id;
use crate::link::{LinkHandle, Terminus, create_attach_frame, create_source, to_symbol_array};
use crate::types::{SimpleValue, Writer};

/// The descriptor of `apache.org:selector-filter:string`.
const SELECTOR_FILTER: u64 = 0x0000_468C_0000_0004;
/// Half of the low-water mark to which Artemis lets its output buffer fall before it resumes delivery.
const OUTPUT_BACKLOG_THRESHOLD_BYTES: u64 = 16 * 1024;

/// The options of a receiver's attach.
#[derive(Default)]
pub struct ReceiverOptions<'a> {
    /// Defaults to a random name.
    pub link_name: Option<&'a str>,
    /// A JMS message selector.
    pub selector: Option<&'a str>,
    /// Receives copies, and leaves the messages in the queue.
    pub browse: bool,
    /// Asks the broker to settle each delivery when it sends it.
    pub presettled: bool,
}

/// A snapshot of a receiver's flow control.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FlowState {
    /// The remaining credit plus the deliveries that [`Receiver::receive`] has not yet returned.
    pub outstanding_count: usize,
    /// Whether a drain is in progress.
    pub is_draining: bool,
}

impl FlowState {
    /// Returns true if no delivery can arrive without more credit, and no drain is in progress.
    pub fn is_idle(self) -> bool {
        self.outstanding_count == 0 && !self.is_draining
    }
}

/// A receiving link. It starts without credit. Dropping it detaches it, and the broker requeues its unsettled
/// deliveries.
pub struct Receiver {
    link: LinkHandle,
    address: String,
}

impl Receiver {
    /// Attaches to `terminus`. An empty address requests a dynamic queue, which is deleted with the link.
    ///
    /// # Errors
    /// [`ErrorKind::Unsupported`] if the broker ignored the selector. Otherwise, the broker refused the link
    /// or the session has ended.
    pub async fn attach(
        session: &Session,
        terminus: Terminus<'_>,
        options: ReceiverOptions<'_>,
    ) -> Result<Self, Error> {
        Self::attach_with_properties(session, terminus, options, &[]).await
    }

    /// Like [`Self::attach`], and sends `properties` as the link properties.
    ///
    /// # Errors
    /// Those of [`Self::attach`].
    pub async fn attach_with_properties(
        session: &Session,
        terminus: Terminus<'_>,
        options: ReceiverOptions<'_>,
        properties: &[(&str, SimpleValue)],
    ) -> Result<Self, Error> {
        if options.browse {
            session.use_spare_share();
        }
        let dynamic = terminus.address.is_empty();
        let source = Source {
            address: (!dynamic).then(|| terminus.address.to_owned()),
            dynamic,
            expiry_policy: TerminusExpiryPolicy::LinkDetach,
            capabilities: to_symbol_array(terminus.capabilities),
            distribution_mode: options.browse.then_some(DistributionMode::Copy),
            filter: options.selector.map(create_selector_filter),
            ..create_source()
        };
        let name = options
            .link_name
            .map_or_else(|| generate_random_id(16), str::to_owned);
        let mut attach = create_attach_frame(
            name,
            Role::Receiver,
            source,
            Target::default().into(),
            options.presettled,
        );
        attach.properties = to_link_properties(properties)?;
        let link = LinkHandle::start_attach(session, attach)?;
        if options.selector.is_some() && !link.wait_until_attached().await?.has_filter {
            return Err(Error::new(
                ErrorKind::Unsupported,
                "the broker did not apply the selector",
            ));
        }
        Self::from_link(link).await
    }

    pub(crate) async fn from_link(link: LinkHandle) -> Result<Self, Error> {
        let address = link.wait_until_attached().await?.source_address;
        Ok(Self { link, address })
    }

    /// The session that the link belongs to.
    pub fn session(&self) -> &Session {
        &self.link.session
    }

    /// The source address in the broker's attach. For a dynamic queue, this is the generated address.
    pub fn address(&self) -> &str {
        &self.address
    }

    /// Returns the error that ended the link, or `None` while it is open.
    pub fn get_error(&self) -> Option<Error> {
        self.link.with_state(|link| link.error().cloned())
    }

    /// Returns the link's outstanding credit and drain state.
    pub fn get_flow_state(&self) -> FlowState {
        self.link.with_state(|link| FlowState {
            outstanding_count: link.credit() as usize + link.receiver().received_deliveries.len(),
            is_draining: link.receiver().is_draining,
        })
    }

    /// Returns true if the memory budget stops further deliveries until messages of this session are dropped.
    pub fn is_backpressured(&self) -> bool {
        self.session()
            .with_state(|session| session.budget.is_backpressured())
    }

    /// Allows the broker to send `credit` more messages.
    pub fn add_credit(&self, credit: usize) {
        self.issue_credit(credit, false);
    }

    /// Adds `credit`, and asks the broker to use all credit for the available messages and discard the rest.
    pub fn drain(&self, credit: usize) {
        let bytes_read = self.session().connection().get_bytes_read();
        self.session().with_state(|session| {
            let is_window_open = session.is_window_open();
            let receiver = session.link(self.link.handle).receiver();
            let can_be_conclusive = is_window_open && receiver.drain_repeat_count == 0;
            receiver.drain_start_offset = can_be_conclusive.then_some(bytes_read);
            receiver.drain_repeat_count = 0;
        });
        self.issue_credit(credit, true);
    }

    /// Returns true, once, if the link has had credit and no delivery for 10 s. The caller should then drain it,
    /// which makes the broker show that it still serves the link.
    pub fn take_probe_request(&self) -> bool {
        self.link
            .with_state(|link| link.receiver().liveness.take_probe_request())
    }

    /// Returns true if the link was detached because the broker did not respond to a drain.
    pub fn is_stalled(&self) -> bool {
        self.link.with_state(|link| link.receiver().liveness.is_stalled())
    }

    /// Resends the drain in progress now. The connection also does so at least once a second.
    pub fn repeat_drain(&self) {
        self.session()
            .update_state(|session, _| session.repeat_drain(self.link.handle));
    }

    /// Returns true if an empty result of the most recent drain does not prove that the queue is empty.
    ///
    /// Artemis also completes a drain without messages when the session window is closed, and when its output
    /// has a backlog, which then arrives before the response. After a repeated drain, a duplicate response
    /// may complete the next drain.
    pub fn is_drain_inconclusive(&self) -> bool {
        let bytes_read = self.session().connection().get_bytes_read();
        let start_offset = self.link.with_state(|link| link.receiver().drain_start_offset);
        start_offset.is_none_or(|offset| bytes_read - offset >= OUTPUT_BACKLOG_THRESHOLD_BYTES)
    }

    fn issue_credit(&self, credit: usize, drain: bool) {
        let credit = u32::try_from(credit).unwrap_or(u32::MAX);
        self.session().update_state(|session, _| {
            if session.link(self.link.handle).error().is_none() {
                session.add_credit(self.link.handle, credit, drain);
            }
        });
    }

    /// Waits for deliveries and moves them to `deliveries`, which must be empty. With `stop_when_drained`, it
    /// also returns as soon as no drain is in progress. Cancel-safe.
    ///
    /// # Errors
    /// The link has ended. Presettled deliveries that arrived before that are returned first.
    pub async fn receive(
        &self,
        deliveries: &mut VecDeque<IncomingDelivery>,
        stop_when_drained: bool,
    ) -> Result<(), Error> {
        self.link
            .wait_for(|session| {
                let link = session.link(self.link.handle);
                std::mem::swap(&mut link.receiver().received_deliveries, deliveries);
                let is_drained = !link.receiver().is_draining && link.error().is_none();
                let is_done = !deliveries.is_empty() || (stop_when_drained && is_drained);
                is_done.then_some(())
            })
            .await
    }

    /// Returns true if the broker has taken back the unsettled delivery `id`, as RabbitMQ 4.3 does after its
    /// consumer timeout. The broker redelivers the message. Returns false again after [`Self::settle`].
    pub fn is_revoked(&self, id: Option<u32>) -> bool {
        id.is_some_and(|id| {
            self.link
                .with_state(|link| link.receiver().unsettled_ids.is_revoked(id))
        })
    }

    /// Waits until the broker revokes deliveries, and returns their ids. Each id is returned once.
    /// Cancel-safe.
    ///
    /// # Errors
    /// The link has ended.
    pub async fn wait_for_revocations(&self) -> Result<Vec<u32>, Error> {
        poll_fn(|cx| {
            self.link.with_state(|link| {
                let ids = link.receiver().unsettled_ids.take_unreported();
                if !ids.is_empty() {
                    return Poll::Ready(Ok(ids));
                }
                if let Some(error) = link.error() {
                    return Poll::Ready(Err(error.clone()));
                }
                link.receiver().revocation_wakers.register(cx.waker());
                Poll::Pending
            })
        })
        .await
    }

    /// Settles the delivery `id`. Does nothing for a presettled delivery, whose `id` is `None`.
    ///
    /// # Errors
    /// The link has ended or the delivery was revoked. In both cases the broker has requeued the message.
    pub fn settle(&self, id: Option<u32>, settlement: Settlement) -> Result<(), Error> {
        let Some(id) = id else { return Ok(()) };
        self.session().update_state(|session, output| {
            let link = session.link(self.link.handle);
            if let Some(error) = link.error() {
                return Err(error.clone());
            }
            if link.receiver().unsettled_ids.remove(id).is_err() {
                return Err(Error::new(
                    ErrorKind::Other,
                    "the broker revoked the delivery before it was settled",
                ));
            }
            session.settle_delivery(id, settlement, output);
            Ok(())
        })
    }
}

fn create_selector_filter(selector: &str) -> FilterSet {
    let filter = Described {
        descriptor: Descriptor::Code(SELECTOR_FILTER),
        value: Value::from(selector),
    };
    let entry = (Symbol::from("jms-selector"), Value::Described(Box::new(filter)));
    [entry].into_iter().collect()
}

fn to_link_properties(properties: &[(&str, SimpleValue)]) -> Result<Option<Fields>, Error> {
    if properties.is_empty() {
        return Ok(None);
    }
    let mut writer = Writer::default();
    writer.write_map(|map| {
        for (name, value) in properties {
            map.write_symbol(name).write_value(value);
        }
    });
    serde_amqp::from_slice(&writer.into_bytes())
        .map(Some)
        .map_err(|error| Error::new(ErrorKind::Invalid, format!("invalid link properties: {error}")))
}
