//! Reads HTTP and gRPC bodies within the memory budget.
//!
//! A body has a permit from before its first byte is read until it has been written to the broker. Permits are
//! grouped by a key, which is usually the destination's name, so that a stalled destination blocks only itself.

mod permit;

use std::collections::HashMap;
use std::fmt::Display;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http_body_util::BodyExt;
use humantime::format_duration;
use hyper::body::Body;
use parking_lot::Mutex;
use queueside_messaging::memory::{Account, MemoryBudget, MemoryPlan, Share};
use queueside_messaging::{Error, ErrorKind};
use tokio::time::timeout;

use self::permit::UploadAccounts;
pub use self::permit::{BodyPermit, WaitOptions};
use crate::limits::{H2_STREAM_WINDOW_BYTES, SMALL_BODY_BYTES, UPLOAD_TIMEOUT};

/// Fewer unused keys are kept, so that those of the destinations are not created again for each request.
const MIN_SWEPT_KEY_COUNT: usize = 1024;
/// No destination has a longer name.
const MAX_KEY_BYTES: usize = 512;

/// How a body is received and used.
#[derive(Clone, Copy)]
pub struct ReadOptions {
    /// How many times the permit covers the body. A batch needs room for a decoded copy.
    pub copy_count: usize,
    /// Whether the body arrives over HTTP/2, which buffers it while it waits.
    pub is_multiplexed: bool,
}

/// The part of the memory budget for request bodies and handler responses.
pub struct BodyBudget {
    plan: MemoryPlan,
    /// For the buffers of waiting uploads, when their own account has no room.
    overdraft_account: Arc<Account>,
    accounts_by_key: Mutex<HashMap<String, Arc<UploadAccounts>>>,
}

impl BodyBudget {
    /// Creates the budget of a process that has no memory limit.
    pub fn new(max_body_bytes: usize) -> Self {
        Self::from_plan(MemoryPlan::without_limit(max_body_bytes))
    }

    pub fn from_plan(plan: MemoryPlan) -> Self {
        Self {
            plan,
            overdraft_account: plan.create_budget().create_account(Share::None),
            accounts_by_key: Mutex::default(),
        }
    }

    pub fn plan(&self) -> MemoryPlan {
        self.plan
    }

    /// The whole budget, which the rest of the process shares.
    pub fn memory_budget(&self) -> &Arc<MemoryBudget> {
        self.overdraft_account.budget()
    }

    pub fn max_body_bytes(&self) -> usize {
        self.plan.max_body_bytes
    }

    /// Returns how much an HTTP/2 client may send on a stream that is not being read.
    pub fn get_stream_window_bytes(&self) -> usize {
        // A client may use the protocol's default window before it has seen the server's settings.
        self.plan.scale_down(H2_STREAM_WINDOW_BYTES).max(u16::MAX.into())
    }

    pub fn create_too_large_error(&self) -> Error {
        let detail = format!(
            "the body is over the limit of {} bytes (--max-body)",
            self.max_body_bytes()
        );
        Error::new(ErrorKind::TooLarge, detail)
    }

    /// Reads all of an HTTP/1 `body`. It stores a permit in `permit`, which the caller keeps for as long as it keeps
    /// the bytes. `get_acquire_timeout` is called only if the memory is not available at once.
    pub fn read_body<B: Body<Data = Bytes, Error: Display> + Unpin>(
        &self,
        key: &str,
        body: &mut B,
        permit: &mut BodyPermit,
        get_acquire_timeout: impl Fn() -> Duration,
    ) -> impl Future<Output = Result<Bytes, Error>> {
        let options = ReadOptions {
            copy_count: 1,
            is_multiplexed: false,
        };
        self.read_body_with(key, body, permit, options, get_acquire_timeout)
    }

    /// Like [`Self::read_body`], with `options`.
    pub async fn read_body_with<B: Body<Data = Bytes, Error: Display> + Unpin>(
        &self,
        key: &str,
        body: &mut B,
        permit: &mut BodyPermit,
        options: ReadOptions,
        get_acquire_timeout: impl Fn() -> Duration,
    ) -> Result<Bytes, Error> {
        if body.is_end_stream() {
            return Ok(Bytes::new());
        }
        let max_body_bytes = self.max_body_bytes();
        let declared_length = body
            .size_hint()
            .exact()
            .map(|length| usize::try_from(length).unwrap_or(usize::MAX));
        if declared_length.is_some_and(|length| length > max_body_bytes) {
            return Err(self.create_too_large_error());
        }
        let get_wait_options = || WaitOptions {
            timeout: get_acquire_timeout(),
            buffered_bytes: usize::from(options.is_multiplexed)
                * self
                    .get_stream_window_bytes()
                    .min(declared_length.unwrap_or(usize::MAX)),
        };
        let initial_length = declared_length.unwrap_or(SMALL_BODY_BYTES).min(max_body_bytes);
        *permit = self
            .acquire_permit(key, initial_length * options.copy_count, get_wait_options)
            .await?;
        let read_chunks = async {
            let mut buffer = Vec::new();
            while let Some(frame) = body.frame().await.transpose().map_err(to_read_error)? {
                let Ok(chunk) = frame.into_data() else { continue };
                if buffer.is_empty() && Some(chunk.len()) == declared_length {
                    return Ok(chunk);
                }
                let length = buffer.len() + chunk.len();
                if length > max_body_bytes {
                    return Err(self.create_too_large_error());
                }
                if length > buffer.capacity() {
                    let capacity = declared_length
                        .unwrap_or((2 * length).min(max_body_bytes))
                        .max(length);
                    // Bodies that each waited for a little more could deadlock, so a wait is for the maximum.
                    if !permit.try_grow_to(capacity * options.copy_count) {
                        permit
                            .grow_to(max_body_bytes * options.copy_count, get_wait_options())
                            .await?;
                    }
                    buffer.reserve_exact(capacity - buffer.len());
                }
                buffer.extend_from_slice(&chunk);
            }
            buffer.shrink_to_fit();
            permit.resize(buffer.len() * options.copy_count);
            Ok(buffer.into())
        };
        timeout(UPLOAD_TIMEOUT, read_chunks)
            .await
            .unwrap_or_else(|_| Err(create_upload_timeout_error()))
    }

    /// Waits for a permit for `byte_count` bytes. Fails with [`ErrorKind::Busy`] after the options' timeout.
    pub fn acquire_permit(
        &self,
        key: &str,
        byte_count: usize,
        get_options: impl FnOnce() -> WaitOptions,
    ) -> impl Future<Output = Result<BodyPermit, Error>> {
        self.get_accounts(key).acquire_permit(byte_count, get_options)
    }

    fn get_accounts(&self, key: &str) -> Arc<UploadAccounts> {
        let key = &key[..key.floor_char_boundary(MAX_KEY_BYTES)];
        let mut accounts_by_key = self.accounts_by_key.lock();
        if let Some(accounts) = accounts_by_key.get(key) {
            return accounts.clone();
        }
        // Keys come from requests, so unused entries must not accumulate. The map is swept before it would grow.
        if accounts_by_key.len() == accounts_by_key.capacity() && accounts_by_key.len() >= MIN_SWEPT_KEY_COUNT
        {
            accounts_by_key.retain(|_, accounts| Arc::strong_count(accounts) > 1 || !accounts.is_empty());
        }
        let accounts = Arc::new(UploadAccounts::new(&self.overdraft_account, key));
        accounts_by_key.insert(key.to_owned(), accounts.clone());
        accounts
    }
}

fn to_read_error(error: impl Display) -> Error {
    Error::bad_request(format!("cannot read the body: {error}"))
}

pub fn create_upload_timeout_error() -> Error {
    let detail = format!(
        "the body did not arrive within the upload timeout of {}",
        format_duration(UPLOAD_TIMEOUT)
    );
    Error::new(ErrorKind::UploadTimeout, detail)
}

#[cfg(test)]
mod tests {
    use std::convert::Infallible;

    use futures::{StreamExt, stream};
    use http_body_util::StreamBody;
    use hyper::body::Frame;

    use super::*;

    const MAX_BODY_BYTES: usize = 4 * SMALL_BODY_BYTES;
    const ACQUIRE_TIMEOUT: Duration = Duration::from_secs(5);

    const MIB: usize = 1 << 20;
    const WAIT: WaitOptions = WaitOptions {
        timeout: ACQUIRE_TIMEOUT,
        buffered_bytes: 0,
    };

    async fn acquire_all(budget: &BodyBudget, key: &str, byte_count: usize) -> Vec<BodyPermit> {
        let mut permits = Vec::new();
        while let Ok(permit) = budget.acquire_permit(key, byte_count, || WAIT).await {
            permits.push(permit);
        }
        permits
    }

    #[tokio::test(start_paused = true)]
    async fn stalled_key_leaves_memory_for_its_small_bodies_and_for_other_keys() {
        let budget = BodyBudget::new(16 * MIB);
        let mut stalled_permits = acquire_all(&budget, "orders", 16 * MIB).await;
        assert_eq!(stalled_permits.len(), 2);

        assert!(acquire_all(&budget, "orders", SMALL_BODY_BYTES).await.len() >= 1000);
        for key in ["a", "b", "c", "d", "e", "f"] {
            let permits = acquire_all(&budget, key, 16 * MIB).await;
            assert!(!permits.is_empty(), "{key}");
            stalled_permits.extend(permits);
        }

        let waiting = budget.acquire_permit("orders", 16 * MIB, || WAIT);
        let (result, ()) = tokio::join!(waiting, async { stalled_permits.clear() });
        assert!(result.is_ok());
    }

    #[tokio::test(start_paused = true)]
    async fn many_chunked_bodies_of_maximum_size_all_complete() {
        let budget = BodyBudget::from_plan(MemoryPlan::new(Some(32 * MIB), None).unwrap());
        let read_body = async |_| {
            let chunks = stream::iter(0..MIB / SMALL_BODY_BYTES).then(async |_| {
                tokio::task::yield_now().await;
                Ok::<_, Infallible>(Frame::data(Bytes::from_static(&[7; SMALL_BODY_BYTES])))
            });
            let mut body = StreamBody::new(Box::pin(chunks));
            let mut permit = BodyPermit::default();
            let result = budget
                .read_body("orders", &mut body, &mut permit, || ACQUIRE_TIMEOUT)
                .await;
            result.map(|body| body.len()).ok()
        };
        assert_eq!(
            futures::future::join_all((0..40).map(read_body)).await,
            [Some(MIB); 40]
        );
    }

    #[tokio::test(start_paused = true)]
    async fn chunked_body_fails_when_over_limit_or_stalled() {
        let cases = [
            (4, false, Ok(MAX_BODY_BYTES)),
            (5, false, Err(ErrorKind::TooLarge)),
            (1, true, Err(ErrorKind::UploadTimeout)),
        ];
        for (chunk_count, stalls, expected) in cases {
            let chunks = stream::repeat_with(|| {
                Ok::<_, Infallible>(Frame::data(Bytes::from(vec![7; SMALL_BODY_BYTES])))
            });
            let ending = stream::pending().take(usize::from(stalls));
            let mut body = StreamBody::new(chunks.take(chunk_count).chain(ending));

            let result = BodyBudget::new(MAX_BODY_BYTES)
                .read_body("orders", &mut body, &mut BodyPermit::default(), || {
                    ACQUIRE_TIMEOUT
                })
                .await;

            assert_eq!(
                result.map(|body| body.len()).map_err(|error| error.kind),
                expected
            );
        }
    }
}
