//! Duplicate detection inside a transaction on Artemis (run on 2.40; unchanged in the source of 2.57).
//!
//! Outside a transaction, Artemis accepts and drops a message whose duplicate id it has stored. Inside one:
//!
//! - It accepts the message, and then rejects the commit. Nothing in the transaction is stored or acked, and the
//!   error describes only the last duplicate, so the other messages may or may not have been stored before.
//! - It records the ids only at the commit. So it does not detect an id that is used twice in one transaction, or
//!   in two transactions that overlap in time.

use queueside_amqp::Error;

/// Returns the broker's description of the duplicate if `commit_error` rejects a commit because of one.
pub fn find_duplicate_description(commit_error: &Error) -> Option<&str> {
    let description = commit_error.peer_error()?.description.as_deref()?;
    description
        .contains("Duplicate message detected")
        .then_some(description)
}

/// Returns true if `description` appears to show a message with `idempotency_key`. The description includes other
/// text from the message, so use this only to improve an error message.
pub fn mentions_key(description: &str, idempotency_key: &str) -> bool {
    [',', '}']
        .iter()
        .any(|terminator| description.contains(&format!(":{idempotency_key}{terminator}")))
}
