//! The parts that senders and receivers share: the attach frame, and the handle that owns a link.

use std::future::poll_fn;
use std::task::Poll;

use fe2o3_amqp_types::definitions::{Handle, ReceiverSettleMode, Role, SenderSettleMode};
use fe2o3_amqp_types::messaging::{Source, TargetArchetype};
use fe2o3_amqp_types::performatives::Attach;
use fe2o3_amqp_types::primitives::{Array, Symbol};

use crate::connection::Session;
use crate::engine::{LinkState, RemoteAttach, SessionState};
use crate::error::Error;

/// The source or target that a link attaches to.
#[derive(Clone, Copy, Debug, Default)]
pub struct Terminus<'a> {
    /// The address of the node, in the broker's syntax.
    pub address: &'a str,
    /// The terminus capabilities, such as `queue` or `topic`.
    pub capabilities: &'a [String],
}

/// Owns a link, and detaches it when dropped.
pub struct LinkHandle {
    pub session: Session,
    pub handle: u32,
}

impl LinkHandle {
    /// Writes `attach` immediately. [`Self::wait_until_attached`] waits for the response.
    pub fn start_attach(session: &Session, attach: Attach) -> Result<Self, Error> {
        let handle = session.update_state(|session, output| session.attach_link(attach, output))?;
        Ok(Self {
            session: session.clone(),
            handle,
        })
    }

    /// Runs `access` under the engine's lock.
    pub fn with_state<T>(&self, access: impl FnOnce(&mut LinkState) -> T) -> T {
        self.session
            .with_state(|session| access(session.link(self.handle)))
    }

    /// Waits until `get_value` returns a value or the link has failed. A value takes precedence over the
    /// error.
    pub async fn wait_for<T>(
        &self,
        mut get_value: impl FnMut(&mut SessionState) -> Option<T>,
    ) -> Result<T, Error> {
        poll_fn(|cx| {
            self.session.with_state(|session| {
                if let Some(value) = get_value(session) {
                    return Poll::Ready(Ok(value));
                }
                let link = session.link(self.handle);
                if let Some(error) = link.error() {
                    return Poll::Ready(Err(error.clone()));
                }
                link.wakers.register(cx.waker());
                Poll::Pending
            })
        })
        .await
    }

    pub async fn wait_until_attached(&self) -> Result<RemoteAttach, Error> {
        self.wait_for(|session| session.link(self.handle).remote_attach().cloned())
            .await
    }
}

impl Drop for LinkHandle {
    fn drop(&mut self) {
        self.session
            .update_state(|session, output| session.release_link(self.handle, output));
    }
}

/// Creates an attach frame. The session assigns its handle.
pub fn create_attach_frame(
    name: String,
    role: Role,
    source: Source,
    target: TargetArchetype,
    presettled: bool,
) -> Attach {
    Attach {
        name,
        handle: Handle(0),
        initial_delivery_count: (role == Role::Sender).then_some(0),
        role,
        snd_settle_mode: if presettled {
            SenderSettleMode::Settled
        } else {
            SenderSettleMode::Unsettled
        },
        rcv_settle_mode: ReceiverSettleMode::First,
        source: Some(Box::new(source)),
        target: Some(Box::new(target)),
        unsettled: None,
        incomplete_unsettled: false,
        max_message_size: None,
        offered_capabilities: None,
        desired_capabilities: None,
        properties: None,
    }
}

/// Converts `names` to a symbol array, or to `None` if there are none.
pub fn to_symbol_array(names: &[impl AsRef<str>]) -> Option<Array<Symbol>> {
    if names.is_empty() {
        return None;
    }
    let symbols: Vec<Symbol> = names.iter().map(|name| Symbol::from(name.as_ref())).collect();
    Some(symbols.into())
}

/// Creates a source that lists every outcome. A broker replaces an unlisted outcome with its default outcome.
pub fn create_source() -> Source {
    let outcomes = [
        "amqp:accepted:list",
        "amqp:rejected:list",
        "amqp:released:list",
        "amqp:modified:list",
    ];
    Source {
        outcomes: to_symbol_array(&outcomes),
        ..Source::default()
    }
}
