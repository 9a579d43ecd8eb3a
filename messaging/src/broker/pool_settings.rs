//! The pool settings in effect for one broker. A config reload or a resize request changes them at run time.

use std::time::Duration;

use parking_lot::Mutex;
use queueside_config::PoolConfig;

use crate::deadline::Deadline;

pub struct PoolSettings(Mutex<PoolConfig>);

impl PoolSettings {
    pub fn new(config: PoolConfig) -> Self {
        Self(Mutex::new(config))
    }

    pub fn get_config(&self) -> PoolConfig {
        *self.0.lock()
    }

    pub fn set_config(&self, config: PoolConfig) {
        *self.0.lock() = config;
    }

    pub fn acquire_timeout(&self) -> Duration {
        Duration::from_millis(self.0.lock().acquire_timeout_ms)
    }

    /// Returns the deadline for a wait for a pooled resource that starts now.
    pub fn acquire_deadline(&self) -> Deadline {
        Deadline::after(self.acquire_timeout(), "pool.acquireTimeout")
    }

    pub fn idle_timeout(&self) -> Duration {
        Duration::from_millis(self.0.lock().idle_timeout_ms)
    }
}
