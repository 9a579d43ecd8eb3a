//! The fixed limits of the front ends. docs/sidecar.md lists them for users.

use std::time::Duration;

/// The maximum size of a request's headers.
pub const MAX_HEADER_BYTES: usize = 64 * 1024;
/// The maximum number of requests in progress, over all connections, at the default memory limit or above.
pub const MAX_CONCURRENT_REQUESTS: usize = 4096;
/// The window of an HTTP/2 stream, at the default memory limit or above.
pub const H2_STREAM_WINDOW_BYTES: usize = 512 * 1024;
/// The kernel's send buffer of a connection. It counts against the container, and would grow to megabytes for each
/// response that is not read.
pub const SEND_BUFFER_BYTES: u32 = 128 * 1024;
/// The kernel's receive buffer of a connection. It counts against the container, and would grow to megabytes for
/// each upload that waits for memory.
pub const RECEIVE_BUFFER_BYTES: u32 = 192 * 1024;
/// What a body of unknown length reserves at first.
pub const SMALL_BODY_BYTES: usize = 16 * 1024;
/// The timeout for receiving a request body.
pub const UPLOAD_TIMEOUT: Duration = Duration::from_secs(30);
