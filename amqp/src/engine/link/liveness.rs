//! Measures how long a receiver has waited for the broker.
//!
//! An empty queue and a link that the broker has stopped serving are both silent. A drain distinguishes them,
//! because a broker must respond to it. A flow frame with `echo` would not: Proton-J, which both ActiveMQ brokers
//! use, ignores that field. The state advances on timer ticks only, so it costs nothing for each message.

use std::time::Duration;

/// After this long with credit and without a delivery, a receiver should be drained.
const PROBE_INTERVAL: Duration = Duration::from_secs(10);
/// A receiver has stalled if a drain makes no progress for this long.
pub const DRAIN_RESPONSE_TIMEOUT: Duration = Duration::from_secs(20);

/// What a receiver expects from the broker.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Expectation {
    /// The link has no credit, or the session window is closed.
    #[default]
    Nothing,
    Delivery,
    DrainResponse,
}

/// The state of a receiver at a timer tick. Any change from one tick to the next is progress.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Observation {
    pub expectation: Expectation,
    pub delivery_count: u32,
    /// The session's next transfer id, while a delivery is partly received.
    pub next_transfer_id: Option<u32>,
}

/// The time since a receiver's last progress.
#[derive(Default)]
pub struct Liveness {
    last_observation: Observation,
    time_without_progress: Duration,
}

impl Liveness {
    pub fn record_tick(&mut self, observation: Observation, elapsed: Duration) {
        if observation == self.last_observation {
            self.time_without_progress += elapsed;
        } else {
            self.last_observation = observation;
            self.time_without_progress = Duration::ZERO;
        }
    }

    /// Returns true once for each [`PROBE_INTERVAL`] in which the link had credit and got no delivery.
    pub fn take_probe_request(&mut self) -> bool {
        let is_due = self.has_waited(Expectation::Delivery, PROBE_INTERVAL);
        if is_due {
            self.time_without_progress = Duration::ZERO;
        }
        is_due
    }

    pub fn is_stalled(&self) -> bool {
        self.has_waited(Expectation::DrainResponse, DRAIN_RESPONSE_TIMEOUT)
    }

    fn has_waited(&self, expectation: Expectation, duration: Duration) -> bool {
        self.last_observation.expectation == expectation && self.time_without_progress >= duration
    }
}
