//! Validates `spec.native` on RabbitMQ. A key with the prefix `x-` is an argument, and any other a policy key.

use serde_json::Value;

use super::TYPE;
use crate::error::{Reason, ResourceError};
use crate::model::{DeadLetters, Destination};
use crate::names::RESERVED_PREFIX;

/// The key that declares a Topic's exchange with the argument `alternate-exchange`.
pub const ALTERNATE_EXCHANGE_ARGUMENT: &str = "x-alternate-exchange";
/// The key that makes a Topic's exchange internal: only other exchanges can send to it.
pub const INTERNAL_KEY: &str = "internal";
/// The keys of a Topic that configure its exchange. All others configure its subscriptions.
pub const EXCHANGE_NATIVE_KEYS: [&str; 3] = ["alternate-exchange", ALTERNATE_EXCHANGE_ARGUMENT, INTERNAL_KEY];
/// The value of `overflow` for which `whenFull` has no equivalent.
pub const REJECT_AND_DEAD_LETTER: &str = "reject-publish-dlx";

const ROUTE_ADVICE: &str = "use deadLetterQueue, or set deadLettering: Broker";

/// The keys that `native` must not contain, with advice: the spec has a field for them, or they lose messages.
const FORBIDDEN_KEYS: [(&str, &str); 12] = [
    ("max-length", "use maxMessages"),
    ("max-length-bytes", "use maxBytes"),
    ("overflow", "use whenFull"),
    ("message-ttl", "use messageTTL"),
    ("delivery-limit", "use maxDeliveries"),
    ("acquired-limit", "use maxDeliveries"),
    ("single-active-consumer", "use singleActiveConsumer"),
    ("dead-letter-exchange", ROUTE_ADVICE),
    ("dead-letter-routing-key", ROUTE_ADVICE),
    ("dead-letter-strategy", "dead-lettering is always at least once"),
    ("expires", "it deletes the queue with its messages"),
    ("queue-type", "use queueType"),
];

/// The keys that a tenant may set. They affect only the queue itself.
const TENANT_KEYS: [&str; 5] = [
    "consumer-timeout",
    "queue-leader-locator",
    "target-group-size",
    "quorum-initial-group-size",
    "quorum-target-group-size",
];

/// Fails for the first entry of the `native` of `destination` that it may not have.
pub fn validate(destination: &Destination, is_tenant: bool) -> Result<(), ResourceError> {
    let native = &destination.settings.native;
    let has_native_route = ["dead-letter-exchange", "x-dead-letter-exchange"]
        .into_iter()
        .any(|key| native.contains_key(key));
    let has_foreign_route = match destination.dead_letters {
        DeadLetters::Own(_) => false,
        DeadLetters::Shared(_) => has_native_route,
        DeadLetters::Broker | DeadLetters::Never => true,
    };
    for (key, value) in native {
        let setting = key.strip_prefix("x-").unwrap_or(key);
        if !(has_foreign_route && describes_route(setting, value))
            && let Some((_, advice)) = FORBIDDEN_KEYS.iter().find(|(name, _)| *name == setting)
        {
            return Err(ResourceError::unsupported(format!("native.{key}"), TYPE, advice));
        }
        if is_tenant && !TENANT_KEYS.contains(&setting) {
            let message = format!(
                "native.{key} is not for tenants, who may set {}",
                TENANT_KEYS.join(", ")
            );
            return Err(ResourceError::new(Reason::NotPermitted, message));
        }
        let requirement = match setting {
            "dead-letter-exchange" | "alternate-exchange"
                if value
                    .as_str()
                    .is_none_or(|name| name.starts_with(RESERVED_PREFIX)) =>
            {
                "must be the name of an exchange, and must not start with _qs."
            }
            INTERNAL_KEY if key != INTERNAL_KEY || !value.is_boolean() || destination.routing.is_none() => {
                "must be written internal: true, on a Topic"
            }
            _ => continue,
        };
        return Err(ResourceError::new(
            Reason::Invalid,
            format!("native.{key} {requirement}"),
        ));
    }
    Ok(())
}

/// Whether `setting` is part of a dead-letter route that the operator does not manage.
fn describes_route(setting: &str, value: &Value) -> bool {
    setting.starts_with("dead-letter-")
        || setting == "delivery-limit"
        || (setting == "overflow" && value == REJECT_AND_DEAD_LETTER)
}
