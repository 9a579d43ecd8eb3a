//! Imports and helpers that every test uses.

pub use anyhow::{Context, Result, ensure};
pub use e2e::fixtures::BrokerKind::{Artemis, Classic, RabbitMq};
pub use e2e::fixtures::{BrokerKind, BrokerOptions, ProtonClient, ProtonMessage, TestBroker};
pub use e2e::harness::{IntoSpec, ms, secs, wait_until, wait_until_equal};
pub use http::Method;
pub use queueside_config::{Credentials, SecretString};
pub use serde_json::{Value, json};

pub use crate::context::OperatorTestContext;
pub use crate::resource::{Namespace, Resource};
pub use crate::suite::Suite;
pub(crate) use crate::suite::test_cases;

/// The brokers on which the operator creates users and sets limits.
pub const BROKERS_WITH_USERS: &[BrokerKind] = &[RabbitMq, Artemis];

#[track_caller]
pub fn assert_contains_all(text: impl AsRef<str>, words: &[&str]) {
    let text = text.as_ref();
    for word in words {
        assert!(text.contains(word), "expected {word:?} in: {text}");
    }
}

/// Asserts that the broker denied the operation. A timeout or a missing destination does not count.
#[track_caller]
pub fn assert_denied<T>(result: Result<T>) {
    let reason = result.map_or_else(
        |error| format!("{error:#}"),
        |_| "the operation was allowed".to_owned(),
    );
    assert!(
        ["unauthorized-access", "does not have permission"]
            .iter()
            .any(|denial_text| reason.contains(denial_text)),
        "{reason}"
    );
}

/// Waits until the broker has closed the connection.
pub async fn wait_until_closed(client: &ProtonClient) -> Result<()> {
    wait_until_equal(false, async || Ok(client.ensure_open().await.is_ok())).await?;
    Ok(())
}

pub fn iter_array(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

pub fn create_credentials(username: &str, password: &str) -> Credentials {
    Credentials {
        username: username.into(),
        password: SecretString(password.into()),
    }
}
