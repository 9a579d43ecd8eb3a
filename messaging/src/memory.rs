//! Derives the memory budget and the body limit from the container's memory limit.
//!
//! The budget is three quarters of what remains after the program itself. The last quarter is for the allocator's
//! free blocks, for socket buffers, and for the copies that exist only while one message is decoded.

use std::path::Path;
use std::sync::Arc;

pub use queueside_amqp::{Account, MemoryBudget, MemoryLimits, Priority, Reservation, Share};
use queueside_config::SidecarConfig;

use crate::cgroup;
use crate::error::{Error, ErrorKind};
use crate::limits::MAX_SECTION_BYTES;

const KIB: usize = 1024;
const MIB: usize = 1024 * KIB;

/// The limit that applies in a container without one. It is also the chart's default.
pub const DEFAULT_LIMIT_BYTES: usize = 256 * MIB;
const MIN_LIMIT_BYTES: usize = 16 * MIB;
/// The program's code, its config and its connections to brokers.
const PROGRAM_BYTES: usize = 16 * MIB;
const DEFAULT_MAX_BODY_BYTES: usize = 16 * MIB;
/// The usable memory must hold this many bodies of the default maximum size, or half as many of an explicit one.
const DEFAULT_BODY_COUNT: usize = 15;
/// The accounts that belong to no destination, such as those for acks, replies and request headers.
const FIXED_SHARE_COUNT: usize = 8;
/// The most pooled sessions with reply queues that are counted for the shares, on each broker.
const MAX_REPLY_SHARE_COUNT: usize = 16;

/// A memory limit that cannot be kept.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum MemoryPlanError {
    /// The program and its smallest budget do not fit.
    #[error(
        "the memory limit is {limit_bytes} bytes, and must be at least {}Mi (--memory-limit, or the container's limit)",
        MIN_LIMIT_BYTES / MIB
    )]
    LimitTooSmall {
        /// The memory limit.
        limit_bytes: usize,
    },
    /// The budget would hold too few bodies of the maximum size.
    #[error(
        "--max-body is {max_body_bytes} bytes, and may be at most {} bytes with a memory limit of {limit_bytes} bytes; \
         lower it, or set the container's limit to at least {}Mi",
        get_largest_max_body(*limit_bytes),
        get_required_limit(*max_body_bytes).div_ceil(MIB)
    )]
    MaxBodyTooLarge {
        /// The explicit body limit.
        max_body_bytes: usize,
        /// The memory limit.
        limit_bytes: usize,
    },
}

/// The memory limit of the process, and the sizes that follow from it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MemoryPlan {
    /// The most memory that the process uses.
    pub limit_bytes: usize,
    /// The maximum size of a message body, sent or received.
    pub max_body_bytes: usize,
}

impl MemoryPlan {
    /// Creates the plan for `limit_bytes`. `max_body_bytes` defaults to a size that suits the limit.
    ///
    /// # Errors
    /// The limit is too small for the program, or for `max_body_bytes`.
    pub fn new(limit_bytes: Option<usize>, max_body_bytes: Option<usize>) -> Result<Self, MemoryPlanError> {
        let Some(limit_bytes) = limit_bytes else {
            return Ok(Self::without_limit(
                max_body_bytes.unwrap_or(DEFAULT_MAX_BODY_BYTES),
            ));
        };
        if limit_bytes < MIN_LIMIT_BYTES {
            return Err(MemoryPlanError::LimitTooSmall { limit_bytes });
        }
        let max_body_bytes = max_body_bytes.unwrap_or_else(|| {
            let byte_count = (get_usable_bytes(limit_bytes) / DEFAULT_BODY_COUNT).min(DEFAULT_MAX_BODY_BYTES);
            let unit = if byte_count >= MIB { MIB } else { 256 * KIB };
            byte_count / unit * unit
        });
        if max_body_bytes > get_largest_max_body(limit_bytes) {
            return Err(MemoryPlanError::MaxBodyTooLarge {
                max_body_bytes,
                limit_bytes,
            });
        }
        Ok(Self {
            limit_bytes,
            max_body_bytes,
        })
    }

    /// Creates the plan for a process that has no memory limit.
    pub fn without_limit(max_body_bytes: usize) -> Self {
        Self {
            limit_bytes: DEFAULT_LIMIT_BYTES.max(PROGRAM_BYTES + DEFAULT_BODY_COUNT * max_body_bytes),
            max_body_bytes,
        }
    }

    /// Returns the lowest memory limit of the process's cgroup and its ancestors.
    pub fn read_container_limit(cgroup_root: &Path) -> Option<usize> {
        cgroup::read_limit(cgroup_root).and_then(|limit_bytes| usize::try_from(limit_bytes).ok())
    }

    /// Returns `default_value` at the default limit or above, and proportionally less below it.
    pub fn scale_down(&self, default_value: usize) -> usize {
        default_value * (self.limit_bytes.min(DEFAULT_LIMIT_BYTES) / MIB) / (DEFAULT_LIMIT_BYTES / MIB)
    }

    /// Creates the budget, of which a process has one.
    pub fn create_budget(&self) -> Arc<MemoryBudget> {
        MemoryBudget::new(MemoryLimits {
            total_bytes: get_usable_bytes(self.limit_bytes) / 4 * 3,
            max_message_bytes: self.max_body_bytes + MAX_SECTION_BYTES,
        })
    }
}

fn get_usable_bytes(limit_bytes: usize) -> usize {
    limit_bytes.saturating_sub(PROGRAM_BYTES).max(limit_bytes / 3)
}

fn get_largest_max_body(limit_bytes: usize) -> usize {
    get_usable_bytes(limit_bytes) / DEFAULT_BODY_COUNT * 2
}

fn get_required_limit(max_body_bytes: usize) -> usize {
    PROGRAM_BYTES + max_body_bytes.div_ceil(2) * DEFAULT_BODY_COUNT
}

/// Divides the shares of `budget` among the destinations of `config`.
pub(crate) fn assign_shares(budget: &MemoryBudget, config: &SidecarConfig) {
    let listener_count = config
        .receive
        .values()
        .filter(|source| source.push.is_some())
        .count();
    let reply_session_count = config.brokers.len().min(config.request.len())
        * MAX_REPLY_SHARE_COUNT.min(config.pool.sessions_max as usize);
    let share_count = config.send.len()
        + config.request.len()
        + config.receive.len()
        + listener_count
        + reply_session_count
        + FIXED_SHARE_COUNT;
    let max_share_count = budget.get_max_share_count();
    if share_count > max_share_count {
        tracing::warn!(
            share_count,
            max_share_count,
            "the memory limit is too small to reserve a share for every destination"
        );
    }
    budget.set_share_count(share_count.min(max_share_count));
}

/// Returns the error for `subject`, for which `budget` has no memory.
pub fn create_exhausted_error(budget: &MemoryBudget, subject: &str) -> Error {
    let detail = format!(
        "no memory for {subject}: its part of the memory budget of {} bytes is in use (--memory-limit)",
        budget.limits().total_bytes
    );
    Error::new(ErrorKind::Busy, detail)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn default_body_limit_follows_memory_limit() {
        for (limit_mib, expected_kib) in [(16, 256), (32, 1024), (64, 3072), (256, 16_384), (4096, 16_384)] {
            let plan = MemoryPlan::new(Some(limit_mib * MIB), None).unwrap();
            assert_eq!(plan.max_body_bytes, expected_kib * KIB, "{limit_mib} MiB");
        }
        assert_eq!(
            MemoryPlan::new(None, None),
            MemoryPlan::new(Some(256 * MIB), None)
        );
    }

    #[test]
    fn body_limit_that_does_not_fit_names_a_memory_limit_that_fits() {
        let error = MemoryPlan::new(Some(64 * MIB), Some(16 * MIB))
            .unwrap_err()
            .to_string();
        assert!(
            error.contains("at most 6710886 bytes") && error.ends_with("136Mi"),
            "{error}"
        );
        assert!(MemoryPlan::new(Some(136 * MIB), Some(16 * MIB)).is_ok());
        assert!(MemoryPlan::new(None, Some(1024 * MIB)).is_ok());
        assert!(MemoryPlan::new(Some(15 * MIB), None).is_err());
    }

    #[test]
    fn largest_body_limit_leaves_shares_and_an_ordinary_pool() {
        for limit_bytes in [16, 24, 64, 256, 4096].map(|mib| mib * MIB) {
            let plan = MemoryPlan::new(Some(limit_bytes), Some(get_largest_max_body(limit_bytes))).unwrap();
            let budget = plan.create_budget();
            budget.set_share_count(budget.get_max_share_count());
            let account = budget.create_account(Share::None);
            assert!(
                account.try_reserve(limit_bytes / 64, Priority::Normal).is_some(),
                "{limit_bytes}"
            );
        }
    }
}
