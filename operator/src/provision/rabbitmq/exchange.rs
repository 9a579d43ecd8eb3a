//! Checks and plans the exchange of a topic: its type, its arguments and its managed policy.

use queueside_crds::dialects::rabbitmq::{
    ALTERNATE_EXCHANGE_ARGUMENT, EXCHANGE_NATIVE_KEYS, INTERNAL_KEY, get_exchange_type,
};
use queueside_crds::error::{Reason, ResourceError};
use queueside_crds::model::{Destination, Settings};
use queueside_crds::names::RESERVED_PREFIX;
use queueside_crds::spec::Routing;
use serde_json::Value;

use super::effective::create_pattern_error;
use super::keys::ALTERNATE_EXCHANGE;
use super::observed::{Arguments, Exchange, ObservedState, Policy};
use super::queue::build_managed_policy;

/// Returns the name of the managed policy of the exchange `name`.
pub fn format_exchange_policy_name(name: &str) -> String {
    format!("_qs.x.{name}")
}

/// Returns the routing of a topic whose exchange has `exchange_type`, unless that is a plugin's type.
pub fn find_routing(exchange_type: &str) -> Option<Routing> {
    [
        Routing::Properties,
        Routing::Subject,
        Routing::Direct,
        Routing::Fanout,
    ]
    .into_iter()
    .find(|routing| get_exchange_type(*routing) == exchange_type)
}

/// Whether the spec of `topic` asks for an exchange that only other exchanges can send to.
pub fn is_internal(topic: &Destination) -> bool {
    topic.settings.native.get(INTERNAL_KEY) == Some(&Value::Bool(true))
}

/// Returns the arguments with which the exchange of `topic` is declared.
pub fn build_exchange_arguments(topic: &Destination) -> Arguments {
    let alternate = topic.settings.native.get(ALTERNATE_EXCHANGE_ARGUMENT);
    Arguments::from_iter(alternate.map(|name| (ALTERNATE_EXCHANGE.to_owned(), name.clone())))
}

/// Returns the settings of a Shared subscription to `topic`: those that are not the exchange's.
pub fn build_subscription_settings(topic: &Destination, single_active_consumer: bool) -> Settings {
    let mut settings = Settings {
        single_active_consumer,
        ..topic.settings.clone()
    };
    settings
        .native
        .retain(|key, _| !EXCHANGE_NATIVE_KEYS.contains(&key.as_str()));
    settings
}

/// Fails if the exchange of `topic` exists and cannot serve it. Does nothing for a queue.
pub fn check_topic_exchange(observed: &ObservedState, topic: &Destination) -> Result<(), ResourceError> {
    let name = &topic.name;
    let (Some(routing), Some(exchange)) = (topic.routing, observed.exchanges.get(name)) else {
        return Ok(());
    };
    let expected_type = get_exchange_type(routing);
    let (property, remedy) = if exchange.exchange_type != expected_type {
        let remedy = find_routing(&exchange.exchange_type).map(|actual| format!(", or routing: {actual:?}"));
        (format!("the type {}", exchange.exchange_type), remedy)
    } else if !exchange.durable {
        ("durable = false".to_owned(), None)
    } else if exchange.auto_delete {
        ("auto_delete = true".to_owned(), None)
    } else if exchange.internal && !is_internal(topic) {
        let remedy = format!(", or native.{INTERNAL_KEY}: true");
        ("internal = true".to_owned(), Some(remedy))
    } else {
        return Ok(());
    };
    let message = format!(
        "routing: {routing:?} needs a durable {expected_type} exchange that clients can send to, but {name} exists \
         with {property}: use another name{}",
        remedy.unwrap_or_default()
    );
    Err(ResourceError::new(Reason::Immutable, message))
}

/// Whether RabbitMQ considers `policy` for exchanges.
fn applies_to_exchanges(policy: &Policy) -> bool {
    matches!(policy.apply_to.as_str(), "all" | "exchanges")
}

/// Returns the foreign policies of the highest priority that match the exchange `name`.
pub fn find_foreign_policies<'a>(
    observed: &'a ObservedState,
    name: &str,
) -> Result<Vec<&'a Policy>, ResourceError> {
    (observed.foreign_policies.find_matches(name, applies_to_exchanges))
        .map_err(|policy| create_pattern_error(policy, name))
}

/// Returns the alternate exchange that a policy gives the exchange `name`, if every policy that may apply agrees.
pub fn get_alternate_from_policy<'a>(observed: &'a ObservedState, name: &str) -> Option<&'a Value> {
    // `plan` overrides the policy on exchanges that have the reserved prefix.
    if name.starts_with(RESERVED_PREFIX) {
        return None;
    }
    if let Some(policy) = observed.managed_policies.get(&format_exchange_policy_name(name)) {
        return policy.definition.get(ALTERNATE_EXCHANGE);
    }
    get_common_alternate(&find_foreign_policies(observed, name).ok()?)
}

fn get_common_alternate<'a>(policies: &[&'a Policy]) -> Option<&'a Value> {
    let mut alternates = (policies.iter()).map(|policy| policy.definition.get(ALTERNATE_EXCHANGE));
    let first_alternate = alternates.next()?;
    first_alternate.filter(|_| alternates.all(|alternate| alternate == first_alternate))
}

/// Returns the exchange that receives the messages that `exchange` does not route.
pub fn get_alternate_exchange<'a>(observed: &'a ObservedState, exchange: &'a Exchange) -> Option<&'a str> {
    let argument = exchange.arguments.get(ALTERNATE_EXCHANGE);
    (argument.or_else(|| get_alternate_from_policy(observed, &exchange.name))).and_then(Value::as_str)
}

/// Returns the managed policy that the exchange of `topic` must have, if any. Fails if `native` contradicts the
/// way in which that exchange was declared.
pub fn plan_exchange_policy(
    observed: &ObservedState,
    topic: &Destination,
) -> Result<Option<Policy>, ResourceError> {
    let Destination { name, settings, .. } = topic;
    let create_error = |key: &str, declaration: String| {
        let message = format!(
            "native.{key} cannot be changed: the exchange was declared {declaration}. Undo the change, or use \
             another name"
        );
        Err(ResourceError::new(Reason::Immutable, message))
    };
    let exchange = observed.exchanges.get(name);
    if exchange.is_some_and(|exchange| !exchange.internal) && is_internal(topic) {
        return create_error(INTERNAL_KEY, "with internal = false".into());
    }
    let expected_argument = settings.native.get(ALTERNATE_EXCHANGE_ARGUMENT);
    let argument = exchange.map_or(expected_argument, |exchange| {
        exchange.arguments.get(ALTERNATE_EXCHANGE)
    });
    let format_declaration = || match argument {
        Some(value) => format!("with {ALTERNATE_EXCHANGE} = {value}"),
        None => format!("without {ALTERNATE_EXCHANGE}"),
    };
    if expected_argument.is_some() && expected_argument != argument {
        return create_error(ALTERNATE_EXCHANGE_ARGUMENT, format_declaration());
    }
    let Some(alternate) = settings.native.get(ALTERNATE_EXCHANGE) else {
        return Ok(None);
    };
    if argument.is_some_and(|argument| argument != alternate) {
        return create_error(ALTERNATE_EXCHANGE, format_declaration());
    }
    let policies = find_foreign_policies(observed, name)?;
    if argument.is_some() || get_common_alternate(&policies) == Some(alternate) {
        return Ok(None);
    }
    let overridden = policies.first().copied();
    let mut definition = overridden
        .map(|policy| policy.definition.clone())
        .unwrap_or_default();
    definition.insert(ALTERNATE_EXCHANGE.into(), alternate.clone());
    let policy_name = format_exchange_policy_name(name);
    Ok(Some(build_managed_policy(
        policy_name,
        name,
        "exchanges",
        overridden,
        definition,
    )))
}
