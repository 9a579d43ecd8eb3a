//! The most recent errors of one application-owned connection, like those that a JMS `ExceptionListener` gets.

use std::collections::VecDeque;
use std::time::SystemTime;

use parking_lot::Mutex;

use crate::limits::MAX_CONNECTION_ERRORS;

/// One error of a connection or its sessions.
#[derive(Clone, Debug)]
pub struct ErrorRecord {
    /// When it occurred.
    pub time: SystemTime,
    /// The error's description.
    pub detail: String,
}

#[derive(Default)]
pub struct ErrorLog(Mutex<VecDeque<ErrorRecord>>);

impl ErrorLog {
    pub fn push(&self, detail: String) {
        let mut records = self.0.lock();
        if records.len() == MAX_CONNECTION_ERRORS {
            records.pop_front();
        }
        let time = SystemTime::now();
        records.push_back(ErrorRecord { time, detail });
    }

    pub fn list(&self) -> Vec<ErrorRecord> {
        self.0.lock().iter().cloned().collect()
    }
}
