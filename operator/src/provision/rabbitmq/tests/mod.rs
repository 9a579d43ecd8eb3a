//! Unit tests of the planner, against a model of the broker. The operator suite runs the same actions on a real one.

mod bindings;
mod entries;
mod import;
mod properties;
mod queues;

use queueside_config::{DeadLetter, SecretString};
use queueside_crds::error::ResourceError;
use queueside_crds::key::{Kind, ObjectKey};
use queueside_crds::model::{
    DeadLetters, Destination, EndpointAccess, EntryAccess, EntryId, EntryList, Permissions, Settings, Usage,
};
use queueside_crds::names::{EndpointId, derive_dead_letter_queue_name};
use serde_json::{Value, json};

use super::actions::Action;
use super::observed::{
    Accounts, Arguments, Binding, DestinationType, Exchange, ObservedState, Policy, Queue, QueueType,
};
use super::plan::build_plan;
use crate::provision::desired::{DesiredEndpoint, DesiredState, User};
use crate::provision::plan::Step;

/// Applies `action` to the model, and panics where RabbitMQ would refuse it.
fn perform_action(observed: &mut ObservedState, action: Action) {
    match action {
        Action::PutQueue { name, arguments } => {
            let is_quorum = arguments
                .get("x-queue-type")
                .is_some_and(|queue_type| queue_type == "quorum");
            let queue = Queue {
                name: name.clone(),
                queue_type: if is_quorum {
                    QueueType::Quorum
                } else {
                    QueueType::Classic
                },
                durable: true,
                auto_delete: false,
                exclusive: false,
                arguments,
                policy: None,
                operator_policy: None,
                effective_policy_definition: None,
            };
            assert_eq!(
                observed.queues.insert(name, queue),
                None,
                "a queue is declared twice"
            );
        }
        Action::PutVirtualHost => observed.missing_virtual_host = None,
        Action::PutExchange(exchange) => {
            observed.exchanges.insert(exchange.name.clone(), exchange);
        }
        Action::PutPolicy(policy) => observed.add_policy(policy),
        Action::PutUser(user) => {
            get_accounts(observed).users.insert(user.name.clone(), user);
        }
        Action::PutPermissions(permissions) => {
            get_accounts(observed)
                .permissions
                .insert(permissions.user.clone(), permissions);
        }
        Action::Bind(binding) => {
            assert!(
                observed.exchanges.contains_key(&binding.source),
                "{binding:?} precedes its exchange"
            );
            let has_destination = match binding.destination_type {
                DestinationType::Queue => observed.queues.contains_key(&binding.destination),
                DestinationType::Exchange => observed.exchanges.contains_key(&binding.destination),
            };
            assert!(has_destination, "{binding:?} precedes its destination");
            observed.add_binding(binding);
        }
        Action::Unbind(removed) => observed.remove_bindings(|binding| *binding == removed),
        Action::DeleteQueue(name) => {
            observed.queues.remove(&name);
            observed.remove_bindings(|binding| binding.leads_to_queue(&name));
        }
        Action::DeleteExchange(name) => {
            observed.exchanges.remove(&name);
            observed.remove_bindings(|binding| binding.source == name);
        }
        Action::DeletePolicy(name) => {
            observed.managed_policies.remove(&name);
        }
        Action::DeleteUser(name) => {
            get_accounts(observed).users.remove(&name);
            get_accounts(observed).permissions.remove(&name);
        }
        Action::CloseConnections { .. } => {}
    }
}

fn get_accounts(observed: &mut ObservedState) -> &mut Accounts {
    observed.accounts.get_or_insert_default()
}

fn list_steps(desired: &DesiredState, observed: &ObservedState) -> Vec<Step<Action>> {
    let mut steps = build_plan(desired, observed).steps;
    steps.sort_by_key(|step| step.stage);
    steps
}

/// Applies the plan for `desired`, and returns its first error.
fn apply_plan(desired: &DesiredState, observed: &mut ObservedState) -> Option<ResourceError> {
    let first_error = build_plan(desired, observed).errors.into_iter().next();
    for step in list_steps(desired, observed) {
        perform_action(observed, step.action);
    }
    first_error.map(|(_, error)| error)
}

fn parse_arguments(object: &Value) -> Arguments {
    serde_json::from_value(object.clone()).unwrap()
}

/// Builds a virtual host from `queues` (name to arguments), `exchanges` (name to type), `bindings` (exchange,
/// queue and key), and the definitions of a `policy` and an `operatorPolicy` that match `pattern`.
fn create_broker(description: &Value) -> ObservedState {
    let mut observed = ObservedState::default();
    observed.accounts = Some(Accounts::default());
    for (name, arguments) in description["queues"].as_object().into_iter().flatten() {
        let action = Action::PutQueue {
            name: name.clone(),
            arguments: parse_arguments(arguments),
        };
        perform_action(&mut observed, action);
    }
    for (name, exchange_type) in description["exchanges"].as_object().into_iter().flatten() {
        let action = Action::PutExchange(Exchange::new(name, exchange_type.as_str().unwrap()));
        perform_action(&mut observed, action);
    }
    for binding in description["bindings"].as_array().into_iter().flatten() {
        let [exchange, queue, key] = [0, 1, 2].map(|index| binding[index].as_str().unwrap());
        perform_action(&mut observed, Action::Bind(Binding::new(exchange, queue, key)));
    }
    let create_policy = |name: &str| {
        description[name].is_object().then(|| Policy {
            name: name.into(),
            pattern: description["pattern"].as_str().unwrap_or(".*").into(),
            apply_to: "all".into(),
            priority: 500,
            definition: parse_arguments(&description[name]),
        })
    };
    if let Some(policy) = create_policy("policy") {
        observed.add_policy(policy);
    }
    if let Some(policy) = create_policy("operatorPolicy") {
        observed.operator_policies.insert(policy);
    }
    observed
}

/// Returns the Queue `name` with its default dead-letter queue.
fn create_queue(name: &str, settings: Settings) -> Destination {
    Destination {
        key: ObjectKey::new(Kind::Queue, "shop", name),
        name: name.into(),
        routing: None,
        settings,
        dead_letters: DeadLetters::Own(derive_dead_letter_queue_name(name)),
        tenant_limits: None,
        queue_type: None,
        address: None,
    }
}

/// Returns an Endpoint in `namespace` that has a managed user and receives from each of `queues`.
fn create_consumer(namespace: &str, queues: &[Destination]) -> DesiredEndpoint {
    let key = ObjectKey::new(Kind::Endpoint, namespace, "app");
    let mut access = EndpointAccess::new(EndpointId::new(Some("test"), &key));
    access.has_managed_user = true;
    for (index, queue) in queues.iter().enumerate() {
        access.add_entry(EntryAccess {
            settings_error: None,
            id: EntryId {
                list: EntryList::Receive,
                name: queue.name.clone(),
            },
            index,
            destination: queue.clone(),
            usage: Usage::Receive,
            permissions: Permissions {
                receive_queues: [queue.name.clone()].into(),
                reply_destinations: [queue.name.clone()].into(),
                ..Permissions::default()
            },
            subscription: None,
            dead_letter: Some(DeadLetter::Annotate),
        });
    }
    DesiredEndpoint {
        key,
        access,
        users: vec![User {
            name: "user".into(),
            password: Some(SecretString("password".into())),
        }],
        active_entries: [].into(),
    }
}

fn create_desired_state(destinations: &[Destination], endpoints: &[DesiredEndpoint]) -> DesiredState {
    DesiredState {
        destinations: destinations.to_vec(),
        endpoints: endpoints.to_vec(),
        ..DesiredState::default()
    }
}

/// Returns the definition of the managed policy `name`, or null.
fn get_definition(observed: &ObservedState, name: &str) -> Value {
    json!(
        observed
            .managed_policies
            .get(name)
            .map(|policy| &policy.definition)
    )
}
