//! Waits for the memory of one upload, in the accounts of its destination.
//!
//! Small and large uploads have separate accounts, so that large ones that stall do not block small ones. Each
//! account serves its waiters in order of arrival. A permit that grows goes before them, because it already holds
//! memory that they may be waiting for.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use queueside_messaging::memory::{
    Account, MemoryBudget, Priority, Reservation, Share, create_exhausted_error,
};
use queueside_messaging::{Error, bytes_with_guard};
use tokio::sync::Mutex;
use tokio::time::timeout;

/// An upload is small up to this size, or up to its destination's share if that is larger.
const MIN_SMALL_UPLOAD_BYTES: usize = 128 * 1024;
/// An upload up to this size may overtake those that wait.
const OVERTAKING_UPLOAD_BYTES: usize = 20 * 1024;
/// The AMQP engine copies a smaller body into its own bounded buffer, so the body does not outlive its request.
const SHARED_BODY_BYTES: usize = 8 * 1024;
/// The buffers of waiting uploads may exceed the pool by this fraction of the budget.
const OVERDRAFT_DIVISOR: usize = 20;

/// The conditions of a wait for memory.
#[derive(Clone, Copy)]
pub struct WaitOptions {
    pub timeout: Duration,
    /// How much of the body the HTTP/2 layer may buffer during the wait.
    pub buffered_bytes: usize,
}

/// The accounts of the uploads to one destination.
pub struct UploadAccounts {
    key: String,
    small_uploads: UploadQueue,
    large_uploads: UploadQueue,
    /// What is buffered for uploads that wait.
    buffered_account: Arc<Account>,
    /// Takes its place while uploads in progress fill the pool. All destinations share it.
    overdraft_account: Arc<Account>,
}

struct UploadQueue {
    account: Arc<Account>,
    priority: Priority,
    /// A fair lock that the first waiter holds.
    order: Mutex<()>,
    /// Each upload that waits for a new permit holds a clone.
    waiter_token: Arc<()>,
    /// Each permit that waits to grow holds a clone.
    growth_token: Arc<()>,
}

impl UploadQueue {
    fn new(account: Arc<Account>, priority: Priority) -> Self {
        Self {
            account,
            priority,
            order: Mutex::new(()),
            waiter_token: Arc::new(()),
            growth_token: Arc::new(()),
        }
    }

    fn try_reserve(&self, byte_count: usize) -> Option<Reservation> {
        let reservation = self.account.try_reserve(byte_count, self.priority);
        if reservation.is_some() || Arc::strong_count(&self.growth_token) > 1 {
            return reservation;
        }
        // The upload reserve is not for a destination that already has as much in progress, which may be stalled.
        if self.priority == Priority::Bulk && self.account.get_reserved_bytes() >= byte_count {
            return None;
        }
        self.account.try_reserve(byte_count, Priority::Exclusive)
    }
}

impl UploadAccounts {
    pub fn new(overdraft_account: &Arc<Account>, key: &str) -> Self {
        let budget = overdraft_account.budget();
        Self {
            key: key.to_owned(),
            small_uploads: UploadQueue::new(budget.create_account(Share::Destination), Priority::Small),
            large_uploads: UploadQueue::new(budget.create_account(Share::None), Priority::Bulk),
            overdraft_account: overdraft_account.clone(),
            buffered_account: budget.create_account(Share::None),
        }
    }

    pub fn is_empty(&self) -> bool {
        let queues = [&self.small_uploads, &self.large_uploads];
        queues.iter().all(|queue| queue.account.get_reserved_bytes() == 0)
    }

    fn budget(&self) -> &MemoryBudget {
        self.buffered_account.budget()
    }

    fn is_small(&self, byte_count: usize) -> bool {
        byte_count <= MIN_SMALL_UPLOAD_BYTES || byte_count <= self.budget().get_share_bytes()
    }

    fn get_queue(&self, is_small: bool) -> &UploadQueue {
        if is_small {
            &self.small_uploads
        } else {
            &self.large_uploads
        }
    }

    /// Waits for a permit for `byte_count` bytes. `get_options` is called only if they are not available at once.
    pub async fn acquire_permit(
        self: Arc<Self>,
        byte_count: usize,
        get_options: impl FnOnce() -> WaitOptions,
    ) -> Result<BodyPermit, Error> {
        let is_small = self.is_small(byte_count);
        let queue = self.get_queue(is_small);
        let mut reservation = None;
        if byte_count <= OVERTAKING_UPLOAD_BYTES || Arc::strong_count(&queue.waiter_token) == 1 {
            reservation = queue.try_reserve(byte_count);
        }
        let reservation = match reservation {
            Some(reservation) => reservation,
            None => {
                let wait_in_order = async {
                    let _token = queue.waiter_token.clone();
                    let _order = queue.order.lock().await;
                    self.retry_after_each_release(|| queue.try_reserve(byte_count))
                        .await
                };
                // Boxed, so that the rare wait does not enlarge the future of every request.
                Box::pin(self.limit_wait(byte_count, get_options(), wait_in_order)).await?
            }
        };
        Ok(BodyPermit(Some(GrantedPermit {
            reservation,
            accounts: self,
            is_small,
        })))
    }

    async fn retry_after_each_release<T>(&self, mut try_reserve: impl FnMut() -> Option<T>) -> T {
        loop {
            let released = self.budget().wait_for_release();
            if let Some(reservation) = try_reserve() {
                return reservation;
            }
            released.await;
        }
    }

    fn reserve_buffered_bytes(&self, byte_count: usize) -> Option<Reservation> {
        let overdraft = &self.overdraft_account;
        self.buffered_account
            .try_reserve(byte_count, Priority::Small)
            .or_else(|| {
                let max_overdraft_bytes = self.budget().limits().total_bytes / OVERDRAFT_DIVISOR;
                (overdraft.get_reserved_bytes() + byte_count <= max_overdraft_bytes)
                    .then(|| overdraft.force_reserve(byte_count))
            })
    }

    async fn limit_wait<T>(
        &self,
        byte_count: usize,
        options: WaitOptions,
        wait: impl Future<Output = T>,
    ) -> Result<T, Error> {
        let create_error = || {
            let subject = format!("{byte_count} more bytes for {:?}", self.key);
            create_exhausted_error(self.budget(), &subject)
        };
        let _buffered = self
            .reserve_buffered_bytes(options.buffered_bytes)
            .ok_or_else(create_error)?;
        timeout(options.timeout, wait).await.map_err(|_| create_error())
    }
}

/// The memory of one upload. Dropping it releases the memory.
#[derive(Default)]
pub struct BodyPermit(Option<GrantedPermit>);

struct GrantedPermit {
    reservation: Reservation,
    accounts: Arc<UploadAccounts>,
    is_small: bool,
}

impl BodyPermit {
    pub fn byte_count(&self) -> usize {
        self.0
            .as_ref()
            .map_or(0, |permit| permit.reservation.byte_count())
    }

    /// Returns `body`, which holds the permit until its last slice is dropped.
    pub fn attach_to(mut self, body: Bytes) -> Bytes {
        self.share_with(body)
    }

    /// Moves the permit's part for `body` into the result, if the body may outlive its request.
    pub fn share_with(&mut self, body: Bytes) -> Bytes {
        match self.0.take_if(|_| body.len() >= SHARED_BODY_BYTES) {
            Some(mut permit) => {
                let surplus_bytes = permit.reservation.byte_count().saturating_sub(body.len());
                self.0 = Some(GrantedPermit {
                    reservation: permit.reservation.split_off(surplus_bytes),
                    accounts: permit.accounts,
                    is_small: permit.is_small,
                });
                bytes_with_guard(body, permit.reservation)
            }
            None => body,
        }
    }

    /// Sets the size without waiting. See [`Reservation::resize`].
    pub fn resize(&mut self, byte_count: usize) {
        if let Some(permit) = &mut self.0 {
            permit.reservation.resize(byte_count);
        }
    }

    /// Grows the permit to `byte_count` bytes if they are available without the upload reserve.
    pub fn try_grow_to(&mut self, byte_count: usize) -> bool {
        let Some(permit) = &mut self.0 else {
            return true;
        };
        let priority = if permit.accounts.is_small(byte_count) {
            permit.accounts.get_queue(permit.is_small).priority
        } else {
            Priority::Bulk
        };
        let missing_bytes = byte_count.saturating_sub(permit.reservation.byte_count());
        permit.reservation.try_grow(missing_bytes, priority)
    }

    /// Waits until the permit has `byte_count` bytes. The caller must be able to finish with them.
    pub async fn grow_to(&mut self, byte_count: usize, options: WaitOptions) -> Result<(), Error> {
        if self.try_grow_to(byte_count) {
            return Ok(());
        }
        let Some(permit) = &self.0 else {
            return Ok(());
        };
        let accounts = permit.accounts.clone();
        let _token = accounts.get_queue(permit.is_small).growth_token.clone();
        // Beside a small limit, the estimate for the largest atomic batch could otherwise never be granted.
        let byte_count = byte_count.min(accounts.budget().get_pool_bytes() / 4 * 3);
        let missing_bytes = byte_count.saturating_sub(self.byte_count());
        let wait = accounts.retry_after_each_release(|| {
            let has_grown = self.try_grow_to(byte_count)
                || self
                    .0
                    .as_mut()?
                    .reservation
                    .try_grow(missing_bytes, Priority::Exclusive);
            has_grown.then_some(())
        });
        Box::pin(accounts.limit_wait(missing_bytes, options, wait)).await
    }
}
