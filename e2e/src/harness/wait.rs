//! Wait helpers whose errors contain the source location of the caller.

use std::fmt::Debug;
use std::panic::Location;
use std::time::Duration;

use anyhow::{Result, anyhow, ensure};
use tokio::time::timeout;

use crate::fixtures::{DEFAULT_TIMEOUT, retry_until_ok};

pub const fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

pub const fn secs(seconds: u64) -> Duration {
    Duration::from_secs(seconds)
}

/// Polls `get_value` until `predicate` accepts the result, and returns that result. Errors are retried.
#[track_caller]
pub fn wait_until<T: Debug, F: Future<Output = Result<T>>>(
    get_value: impl Fn() -> F,
    predicate: impl Fn(&T) -> bool,
) -> impl Future<Output = Result<T>> {
    let description = format!("the condition at {}", Location::caller());
    async move {
        let check = || async {
            let actual = get_value().await?;
            ensure!(
                predicate(&actual),
                "the last value was {:.2000}",
                format!("{actual:?}")
            );
            Ok(actual)
        };
        retry_until_ok(&description, check).await
    }
}

/// Polls `get_value` until it returns `expected`.
#[track_caller]
pub fn wait_until_equal<T: Debug + PartialEq, F: Future<Output = Result<T>>>(
    expected: T,
    get_value: impl Fn() -> F,
) -> impl Future<Output = Result<T>> {
    wait_until(get_value, move |actual| *actual == expected)
}

/// Awaits `future`, and fails after [`DEFAULT_TIMEOUT`].
#[track_caller]
pub fn with_timeout<T>(future: impl IntoFuture<Output = T>) -> impl Future<Output = Result<T>> {
    let location = Location::caller();
    async move {
        timeout(DEFAULT_TIMEOUT, future)
            .await
            .map_err(|_| anyhow!("{location}: timed out after {DEFAULT_TIMEOUT:?}"))
    }
}
