//! Detaches the receivers that the broker has stopped serving on a connection that is otherwise alive.
//!
//! The broker requeues a link's unsettled messages when it processes the detach. If it does not respond to the
//! detach either, only the end of the connection frees them.

use std::time::Duration;

use super::SessionState;
use crate::engine::link::{DRAIN_RESPONSE_TIMEOUT, Expectation, Observation};
use crate::error::Error;
use crate::frame::WriteBuffer;

/// How long the broker has to respond to the detach of a stalled receiver.
pub const DETACH_RESPONSE_TIMEOUT: Duration = Duration::from_secs(10);

impl SessionState {
    /// Advances the timers of all receivers by `elapsed`, and detaches those that have stalled.
    pub(in crate::engine) fn detach_stalled_receivers(
        &mut self,
        elapsed: Duration,
        output: &mut WriteBuffer,
    ) {
        self.time_since_stall_detach = self
            .time_since_stall_detach
            .filter(|_| self.has_detaching_receivers())
            .map(|time| time + elapsed);
        let is_window_open = self.is_window_open();
        for handle in 0..self.links.len() as u32 {
            let Some(link) = &mut self.links[handle as usize] else {
                continue;
            };
            if !link.is_receiver() || link.error().is_some() || link.has_sent_detach() {
                continue;
            }
            let expectation = match (is_window_open, link.is_draining(), link.credit) {
                (true, true, _) => Expectation::DrainResponse,
                (true, false, 1..) => Expectation::Delivery,
                _ => Expectation::Nothing,
            };
            let observation = Observation {
                expectation,
                delivery_count: link.delivery_count,
                next_transfer_id: link.has_partial_delivery().then_some(self.next_incoming_id),
            };
            link.receiver().liveness.record_tick(observation, elapsed);
            if link.receiver().liveness.is_stalled() {
                link.fail(Error::connection_lost(format!(
                    "the broker did not respond to a drain on the link within {DRAIN_RESPONSE_TIMEOUT:?}"
                )));
                self.stalled_link_count += 1;
                self.detach_link(handle, output);
                self.time_since_stall_detach.get_or_insert_default();
            }
        }
    }

    /// Returns true if the broker has not responded in time to the detach of a stalled receiver.
    pub(in crate::engine) fn has_detach_timed_out(&self) -> bool {
        self.time_since_stall_detach >= Some(DETACH_RESPONSE_TIMEOUT)
    }
}
