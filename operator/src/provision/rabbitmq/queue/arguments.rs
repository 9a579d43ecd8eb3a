//! The arguments with which the operator declares a queue, and their comparison with those of an existing one.

use queueside_crds::dialects::rabbitmq::DEAD_LETTER_EXCHANGE;
use queueside_crds::error::{Reason, ResourceError};
use queueside_crds::model::{BROKER_DELIVERY_LIMIT, Settings};
use serde_json::{Value, json};

use super::QueueRequest;
use crate::provision::rabbitmq::effective::EffectiveSettings;
use crate::provision::rabbitmq::keys::{
    AT_LEAST_ONCE, DEAD_LETTER_EXCHANGE_KEY, DEAD_LETTER_ROUTING_KEY, DEAD_LETTER_STRATEGY, DELIVERY_LIMIT,
    OVERFLOW, QUEUE_TYPE, REJECT_PUBLISH, SINGLE_ACTIVE_CONSUMER,
};
use crate::provision::rabbitmq::observed::{Arguments, QueueType};
use crate::provision::rabbitmq::safety::QueueRole;

/// The value of `delivery-limit` that disables it.
pub const NO_DELIVERY_LIMIT: i64 = -1;
/// The argument, without `x-`, that marks a managed queue whose other arguments do not. RabbitMQ ignores it.
pub const MANAGED_KEY: &str = "qs-managed";
/// The arguments that the operator sets on its own queues, apart from those that the spec asks for.
const STANDARD_ARGUMENTS: [&str; 7] = [
    QUEUE_TYPE,
    OVERFLOW,
    DELIVERY_LIMIT,
    DEAD_LETTER_EXCHANGE_KEY,
    DEAD_LETTER_ROUTING_KEY,
    DEAD_LETTER_STRATEGY,
    MANAGED_KEY,
];

/// Whether a queue has the arguments that [`build_arguments`] produces. They are the only record of its creator.
pub fn has_managed_arguments(effective: &EffectiveSettings<'_>) -> bool {
    if effective.get_argument(MANAGED_KEY).is_some() {
        return true;
    }
    match effective.get_argument(DEAD_LETTER_EXCHANGE_KEY) {
        Some(exchange) => exchange == DEAD_LETTER_EXCHANGE,
        None => {
            effective.get_argument(OVERFLOW) == Some(&json!(REJECT_PUBLISH))
                && effective.get_argument(DELIVERY_LIMIT) == Some(&json!(NO_DELIVERY_LIMIT))
        }
    }
}

/// Returns the arguments of a new queue.
pub fn build_arguments(request: QueueRequest<'_>) -> Arguments {
    let QueueRequest { name, role, .. } = request;
    let queue_type = QueueType::from_spec(request.queue_type);
    let has_native_dead_lettering = [DEAD_LETTER_EXCHANGE_KEY, DELIVERY_LIMIT, OVERFLOW]
        .into_iter()
        .any(|key| role.find_native_key(key).is_some());
    let mut entries = vec![(QUEUE_TYPE, json!(queue_type))];
    // On a classic queue `x-overflow` would take precedence over the policy, and make `whenFull` immutable.
    if queue_type == QueueType::Classic || has_native_dead_lettering {
        entries.push((MANAGED_KEY, json!(true)));
    } else {
        entries.push((OVERFLOW, json!(REJECT_PUBLISH)));
        entries.push((DELIVERY_LIMIT, json!(NO_DELIVERY_LIMIT)));
    }
    let mut arguments = Arguments::new();
    if let QueueRole::Primary(settings, dead_letters) = role {
        if dead_letters.get_queue_name().is_some() && !role.has_native_route() {
            entries.extend(build_managed_route(name, queue_type));
            if queue_type == QueueType::Quorum {
                entries.push((DELIVERY_LIMIT, json!(BROKER_DELIVERY_LIMIT)));
            }
        }
        if settings.single_active_consumer {
            entries.push((SINGLE_ACTIVE_CONSUMER, json!(true)));
        }
        arguments = settings.native.clone();
        arguments.retain(|key, _| key.starts_with("x-"));
    }
    arguments.extend(
        entries
            .into_iter()
            .map(|(key, value)| (format!("x-{key}"), value)),
    );
    arguments
}

/// Returns the settings that route the dead letters of the queue `name` through [`DEAD_LETTER_EXCHANGE`].
pub fn build_managed_route(name: &str, queue_type: QueueType) -> Vec<(&'static str, Value)> {
    let mut entries = vec![
        (DEAD_LETTER_EXCHANGE_KEY, json!(DEAD_LETTER_EXCHANGE)),
        (DEAD_LETTER_ROUTING_KEY, json!(name)),
    ];
    if queue_type == QueueType::Quorum {
        entries.push((DEAD_LETTER_STRATEGY, json!(AT_LEAST_ONCE)));
    }
    entries
}

/// Fails if `request`, which has `settings`, needs another declaration than `declared`. An adopted queue keeps the
/// arguments that the spec does not mention. A managed queue has none such.
pub fn check_arguments(
    request: QueueRequest<'_>,
    settings: &Settings,
    declared: &EffectiveSettings<'_>,
) -> Result<(), ResourceError> {
    if request.queue_type.is_some() && QueueType::from_spec(request.queue_type) != declared.queue_type {
        let message = format!(
            "queueType cannot be changed: {} exists with the type {:?}. Set that type, or move to a new queue",
            request.name, declared.queue_type
        );
        return Err(ResourceError::new(Reason::Immutable, message));
    }
    let expected = build_arguments(request);
    let actual = &declared.arguments;
    let is_from_spec = |argument: &&String| {
        let key = argument.trim_start_matches("x-");
        !STANDARD_ARGUMENTS.contains(&key) || settings.native.contains_key(*argument)
    };
    let has_managed_route =
        declared.get_argument(DEAD_LETTER_EXCHANGE_KEY) == Some(&json!(DEAD_LETTER_EXCHANGE));
    let changed_argument = expected
        .keys()
        .chain(actual.keys().filter(|_| has_managed_route))
        .filter(is_from_spec)
        .find(|argument| expected.get(*argument) != actual.get(*argument));
    match changed_argument {
        None => Ok(()),
        Some(argument) if argument.strip_prefix("x-") == Some(SINGLE_ACTIVE_CONSUMER) => {
            Err(create_immutable_error("singleActiveConsumer", argument, actual))
        }
        Some(argument) => Err(create_immutable_error(
            &format!("native.{argument}"),
            argument,
            actual,
        )),
    }
}

/// Returns the refusal of the spec's `field`, which contradicts `argument` in `arguments`.
pub fn create_immutable_error(field: &str, argument: &str, arguments: &Arguments) -> ResourceError {
    let declaration = match arguments.get(argument) {
        Some(value) => format!("with {argument} = {value}"),
        None => format!("without {argument}"),
    };
    let message = format!(
        "{field} cannot be changed: the queue was declared {declaration}. Undo the change, or move to a new queue"
    );
    ResourceError::new(Reason::Immutable, message)
}
