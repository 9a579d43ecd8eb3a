//! Link pairs: a sender and a receiver with one name, for requests to a node and its responses.

use fe2o3_amqp_types::definitions::Role;
use fe2o3_amqp_types::messaging::{Source, Target};
use fe2o3_amqp_types::primitives::{Symbol, Value};

use crate::connection::Session;
use crate::error::Error;
use crate::link::{LinkHandle, create_attach_frame};
use crate::receiver::Receiver;
use crate::sender::Sender;

/// Attaches two presettled links named `name` to the node at `address`.
///
/// # Errors
/// The broker refused a link, or the session has ended.
pub async fn attach_link_pair(
    session: &Session,
    name: &str,
    address: &str,
) -> Result<(Sender, Receiver), Error> {
    let start_attach = |role| {
        let source = Source {
            address: Some(address.into()),
            ..Source::default()
        };
        let target = Target {
            address: Some(address.into()),
            ..Target::default()
        };
        let mut attach = create_attach_frame(name.to_owned(), role, source, target.into(), true);
        let paired_property = (Symbol::from("paired"), Value::Bool(true));
        attach.properties = Some([paired_property].into_iter().collect());
        LinkHandle::start_attach(session, attach)
    };
    // The broker may respond only once it has both attach frames.
    let request_link = start_attach(Role::Sender)?;
    let response_link = start_attach(Role::Receiver)?;
    let sender = Sender::from_link(request_link, true).await?;
    let receiver = Receiver::from_link(response_link).await?;
    Ok((sender, receiver))
}
