//! Sending to the Endpoint's destinations: single messages, batches and requests.

mod batch;
mod link_selector;
mod publisher;
mod requester;
mod unconfirmed_send;

pub use batch::{prepare_batch, resend_on_session, send_independent_batch, send_on_session};
pub use publisher::{PreparedMessage, Publisher, SendReceipt};
pub use requester::Requester;
pub use unconfirmed_send::UnconfirmedSend;
