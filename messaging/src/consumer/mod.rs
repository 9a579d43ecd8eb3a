//! Receives messages from a broker and settles them.
//!
//! A [`Source`] is one entry of the Endpoint's `receive`. A [`Consumer`] keeps a link to it and serves waiting
//! callers from a prefetch buffer. Each message is a [`Delivery`] until it is settled, and pulled deliveries wait
//! in the [`LeaseTable`].
//!
//! # Invariants
//!
//! - A message is removed from its queue only by an ack or by dead-lettering. Dropping a delivery returns it.
//! - The delivery count rises only when the application had the message.
//! - If the broker may have a delivery limit of its own, a message is returned to it at most once before shutdown.

mod browse;
#[expect(
    clippy::module_inception,
    reason = "the directory is named after its main type"
)]
mod consumer;
mod consumer_task;
mod dead_letter;
mod decoded_size;
mod delivery;
mod leases;
mod link;
mod prefetch_buffer;
mod prefetch_estimator;
mod redelivery_queue;
mod reply;
mod retained_link;
mod selector;
mod source;
#[cfg(test)]
pub(crate) mod tests;

pub use self::browse::{BrowseResult, browse};
pub use self::consumer::Consumer;
pub use self::consumer_task::SessionMode;
pub use self::delivery::Delivery;
pub use self::leases::{LeaseTable, LeasedMessage};
pub use self::selector::combine_selectors;
pub use self::source::Source;
