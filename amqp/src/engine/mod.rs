//! The state machines of one connection, its sessions and their links. They have no socket and no clock:
//! frames and method calls go in, and frames come out in a `WriteBuffer`.
//!
//! Invariants:
//! - A channel number or link handle is reused only after the peer has closed it and the application has
//!   released it, so an async handle never refers to another session or link.
//! - The first error of a connection, session or link is permanent. After it, only the frames of an orderly
//!   close are written.
//! - Peer input never causes a panic. A protocol violation fails the connection.

mod connection;
mod link;
mod session;
#[cfg(test)]
mod tests;

use std::task::Waker;

pub use self::connection::Engine;
pub use self::link::{IncomingDelivery, LinkState, RemoteAttach};
#[cfg(any(test, feature = "test-peer"))]
pub use self::session::create_disposition;
pub use self::session::{ACK_BATCH_THRESHOLD, AckMode, Outcome, OutgoingDelivery, SessionState, Settlement};

/// Whether the application still has a handle to a session or link.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Ownership {
    Held,
    Released,
}

/// The tasks that wait for a state change.
#[derive(Default)]
pub struct WakerSet(Vec<Waker>);

impl WakerSet {
    /// Adds `waker`, unless its task is already registered.
    pub fn register(&mut self, waker: &Waker) {
        if !self.0.iter().any(|registered| registered.will_wake(waker)) {
            self.0.push(waker.clone());
        }
    }

    fn wake_all(&mut self) {
        for waker in self.0.drain(..) {
            waker.wake();
        }
    }
}

/// Returns the index of an empty slot, or `None` if `max_slots` are in use.
fn allocate_slot<T>(slots: &mut Vec<Option<T>>, max_slots: usize) -> Option<usize> {
    if let Some(index) = slots.iter().position(Option::is_none) {
        return Some(index);
    }
    if slots.len() >= max_slots {
        return None;
    }
    slots.push(None);
    Some(slots.len() - 1)
}

/// Returns how far the RFC 1982 serial number `to` is ahead of `from`, or 0 if it is behind.
pub fn serial_distance(from: u32, to: u32) -> u32 {
    let distance = to.wrapping_sub(from);
    if distance <= i32::MAX as u32 { distance } else { 0 }
}
