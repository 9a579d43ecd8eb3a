//! The fixed limits and defaults of the messaging core. docs/sidecar.md lists them for users.

use std::time::Duration;

use humantime::format_duration;
use queueside_config::PoolConfig;

use crate::error::Error;

const KIB: usize = 1024;
const MIB: usize = 1024 * KIB;
const HOUR: Duration = Duration::from_secs(3600);

/// The most messages in one send, receive or browse batch.
pub const MAX_BATCH_SIZE: usize = 10_000;
/// The most messages of an independent send batch that are encoded or unconfirmed at the same time.
pub const BATCH_PIECE_SIZE: usize = 1024;
/// A received batch ends with the message that brings the total size of its decoded messages to this value.
pub const MAX_BATCH_BYTES: usize = 4 * MIB;
/// The most bytes of encoded messages in one browse, unless the first is larger or `--max-body` is smaller.
pub const MAX_BROWSE_BYTES: usize = 24 * MIB;
/// The maximum size of an id, subject, group, property name or similar field.
pub const MAX_FIELD_BYTES: usize = 255;
/// The maximum size of `tracestate`.
pub const MAX_TRACE_STATE_BYTES: usize = KIB;
/// The maximum size of a selector.
pub const MAX_SELECTOR_BYTES: usize = 8 * KIB;
/// The most application properties in one message.
pub const MAX_PROPERTY_COUNT: usize = 256;
/// The maximum total size of a message's application properties.
pub const MAX_PROPERTY_BYTES: usize = 32 * KIB;
/// The maximum size of a received message's sections other than the body.
pub const MAX_SECTION_BYTES: usize = 128 * KIB;
/// The maximum nesting depth of a selector or an AMQP value.
pub const MAX_NESTING_DEPTH: usize = 64;
/// The most unsettled messages for one source or one application-owned session.
pub const MAX_UNSETTLED_MESSAGES: usize = 20_000;
/// The maximum of a send, request or receive timeout.
pub const MAX_WAIT_TIMEOUT: Duration = HOUR;
/// The maximum duration of a lease or a nack delay.
pub const MAX_LEASE_DURATION: Duration = HOUR.saturating_mul(12);
/// The maximum time to live or delay. JMS brokers read a time to live as signed 32-bit milliseconds.
pub const MAX_MESSAGE_DURATION: Duration = HOUR.saturating_mul(24 * 24);
/// The most sessions or reply queues in a pool, and the most requests on one reply queue.
pub const MAX_POOL_SIZE: u32 = 65_536;
/// The most distinct idempotency keys in one transaction.
pub const MAX_TRANSACTION_KEYS: usize = 20_000;
/// The most application-owned connections to one broker.
pub const MAX_CONNECTIONS: usize = 32;
/// The most sessions on one application-owned connection.
pub const MAX_SESSIONS: usize = 32;
/// The most producers, consumers, subscribers or browsers on one application-owned session.
pub const MAX_SESSION_RESOURCES: usize = 64;
/// The memory of an application-owned connection, which is mostly its buffers.
pub const CONNECTION_BYTES: usize = 256 * KIB;
/// The memory of an application-owned session, or of one of its resources without a selector.
pub const SESSION_BYTES: usize = 4 * KIB;
/// The number of recent errors that an application-owned connection retains.
pub const MAX_CONNECTION_ERRORS: usize = 32;

/// The timeout of a send that specifies none, and of a commit or reply.
pub const DEFAULT_SEND_TIMEOUT: Duration = Duration::from_secs(30);
/// How long a receive waits for the first message by default.
pub const DEFAULT_WAIT_TIMEOUT: Duration = Duration::from_secs(20);
/// The duration of a lease that specifies none.
pub const DEFAULT_LEASE_DURATION: Duration = Duration::from_secs(30);
/// The most messages that a receive or browse returns by default.
pub const DEFAULT_BATCH_SIZE: usize = 100;

/// Returns `duration`, or an error that names `parameter` if it exceeds `limit`.
pub(crate) fn validate_max_duration(
    parameter: &str,
    duration: Duration,
    limit: Duration,
) -> Result<Duration, Error> {
    if duration <= limit {
        return Ok(duration);
    }
    Err(Error::bad_request(format!(
        "{parameter} is {}, and may be at most {}",
        format_duration(duration),
        format_duration(limit)
    )))
}

/// Returns `duration`, or an error that names `parameter` if it is zero or exceeds `limit`.
pub(crate) fn validate_positive_duration(
    parameter: &str,
    duration: Duration,
    limit: Duration,
) -> Result<Duration, Error> {
    if duration.is_zero() {
        return Err(Error::bad_request(format!("{parameter} must be more than 0s")));
    }
    validate_max_duration(parameter, duration, limit)
}

/// Returns an error that names the first setting of `pool` that is out of range.
pub(crate) fn validate_pool_config(pool: &PoolConfig) -> Result<(), Error> {
    let settings = [
        ("sessions.max", pool.sessions_max, 1..=MAX_POOL_SIZE),
        ("sessions.size", pool.sessions_size, 0..=pool.sessions_max),
        ("replyQueues.max", pool.reply_queues_max, 1..=MAX_POOL_SIZE),
        (
            "replyQueues.size",
            pool.reply_queues_size,
            0..=pool.reply_queues_max,
        ),
        (
            "replyQueues.requestsPerQueue",
            pool.requests_per_queue,
            1..=MAX_POOL_SIZE,
        ),
        ("publishWindow", pool.publish_window, 1..=u32::MAX),
    ];
    for (setting, value, range) in settings {
        if !range.contains(&value) {
            return Err(Error::bad_request(format!(
                "{setting} is {value}, and must be from {} to {}",
                range.start(),
                range.end()
            )));
        }
    }
    Ok(())
}
