//! Refuses keys in `native` that RabbitMQ does not know, because it stores an unknown argument and ignores it.
//!
//! A key that an existing queue already has is accepted: it may belong to a plugin or to the queue's clients.

use queueside_crds::dialects::rabbitmq::EXCHANGE_NATIVE_KEYS;
use queueside_crds::error::{Reason, ResourceError};
use queueside_crds::model::Destination;
use queueside_crds::suggestion::format_suggestion;

use super::effective::EffectiveSettings;
use super::keys::list_known_keys;
use super::observed::ObservedState;

/// Fails for the first unknown key of `destination`, with the nearest known one.
pub fn check_native_keys(observed: &ObservedState, destination: &Destination) -> Result<(), ResourceError> {
    let queue = observed
        .queues
        .get(&destination.name)
        .filter(|_| destination.routing.is_none());
    for key in destination.settings.native.keys() {
        let prefix = if key.starts_with("x-") { "x-" } else { "" };
        let is_exchange_key = destination.routing.is_some() && EXCHANGE_NATIVE_KEYS.contains(&key.as_str());
        if is_exchange_key || list_known_keys().any(|known_key| known_key == &key[prefix.len()..]) {
            continue;
        }
        if let Some(queue) = queue {
            let effective = EffectiveSettings::from_queue(observed, queue)?;
            if effective.arguments.contains_key(key) || effective.definition.contains_key(key) {
                continue;
            }
        }
        let suggestion = format_suggestion(
            key,
            list_known_keys().map(|known_key| format!("{prefix}{known_key}")),
        );
        let message =
            format!("native.{key} is not a known RabbitMQ policy key or queue argument{suggestion}");
        return Err(ResourceError::new(Reason::Invalid, message));
    }
    Ok(())
}
