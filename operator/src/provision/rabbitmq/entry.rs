//! Checks one entry of an Endpoint against the broker's configuration, and selects its dead-letter strategy.
//!
//! The strategy is selected even if the entry is refused, because an active entry stays in use.

use queueside_config::DeadLetter;
use queueside_crds::dialects::rabbitmq::format_send_target;
use queueside_crds::error::{Reason, ResourceError};
use queueside_crds::model::{DeadLetters, Destination, EntryAccess, Usage};
use queueside_crds::names::RESERVED_PREFIX;

use super::dynamic_queues::check_dynamic_queues;
use super::effective::EffectiveSettings;
use super::exchange::{build_subscription_settings, check_topic_exchange, is_internal};
use super::guards::check_new_guards;
use super::keys::{DEAD_LETTER_ROUTING_KEY, DELIVERY_LIMIT};
use super::observed::ObservedState;
use super::permissions::check_pattern_length;
use super::queue::{QueuePlan, QueueRequest, Scope, plan_queue};
use super::routing::{Cause, trace_dead_letters};
use super::safety::{PlanContext, QueueRole, find_route, uses_managed_route};
use crate::provision::desired::{DesiredEndpoint, DesiredState};

/// See [`crate::provision::Adapter::check_entry`].
pub fn check_entry(
    desired: &DesiredState,
    observed: &ObservedState,
    endpoint: &DesiredEndpoint,
    entry: &mut EntryAccess,
) -> Result<(), ResourceError> {
    let context = PlanContext { desired, observed };
    let destination = entry.destination.clone();
    let scope = get_scope(desired, &destination);
    let queue_result = check_source_queue(context, endpoint, entry, scope);
    queue_result.map_err(|error| error.with_context(&destination.key))?;
    if entry.usage != Usage::ReceiveDeadLetters {
        check_destination(context, &destination, scope)
            .map_err(|error| error.with_context(&destination.key))?;
    }
    if matches!(entry.usage, Usage::Send | Usage::Request) {
        check_not_internal(observed, &destination)?;
    }
    if matches!(entry.usage, Usage::Request | Usage::PerPodSubscription) {
        check_dynamic_queues(context, &endpoint.access.id, &entry.usage)?;
    }
    if endpoint.access.has_managed_user {
        check_management_user(observed)?;
        check_name_collision(context, entry)?;
        check_new_guards(observed, &endpoint.access, entry)?;
        check_permission_size(observed, endpoint, entry)?;
    }
    Ok(())
}

fn get_scope(desired: &DesiredState, destination: &Destination) -> Scope {
    if desired
        .destinations
        .iter()
        .any(|planned| planned.key == destination.key)
    {
        Scope::Spec
    } else {
        Scope::Consumers
    }
}

/// Checks the queue that `entry` sends to or consumes, if it has one, and sets `entry.dead_letter`.
fn check_source_queue(
    context: PlanContext<'_>,
    endpoint: &DesiredEndpoint,
    entry: &mut EntryAccess,
    mut scope: Scope,
) -> Result<(), ResourceError> {
    let destination = entry.destination.clone();
    let usage = entry.usage.clone();
    let is_owner = endpoint.key.namespace == destination.key.namespace;
    let mut settings = destination.settings.clone();
    let name = match &usage {
        Usage::ReceiveDeadLetters => {
            check_shared_dead_letter_limit(context, &destination)?;
            return check_dead_letter_queue(context, &destination, scope);
        }
        Usage::SharedSubscription(subscription) => {
            scope = if entry.subscription.is_some() {
                Scope::Spec
            } else {
                Scope::Consumers
            };
            let single_active_consumer = entry
                .subscription
                .as_ref()
                .is_some_and(|subscription| subscription.single_active_consumer);
            settings = build_subscription_settings(&destination, single_active_consumer);
            &subscription.queue
        }
        Usage::PerPodSubscription => {
            // A dynamic queue has no dead-letter exchange, so only a copy keeps the message.
            let is_default_queue = matches!(destination.dead_letters, DeadLetters::Own(_));
            if let Some(target) = destination
                .dead_letters
                .get_queue_name()
                .filter(|_| is_owner || is_default_queue)
            {
                forward_dead_letters(entry, target, target);
            }
            return Ok(());
        }
        _ if destination.routing.is_some() => return Ok(()),
        _ => &destination.name,
    };
    let request = QueueRequest {
        name,
        role: QueueRole::Primary(&settings, &destination.dead_letters),
        queue_type: destination.queue_type,
        is_consumed: entry.dead_letter.is_some(),
    };
    let plan = match plan_queue(context, request, scope) {
        Ok(plan) => plan,
        // The Queue's own status reports a spec from which no queue can be created.
        Err(error) if error.reason == Reason::Unsupported => return Ok(()),
        Err(error) => {
            entry.dead_letter = entry.dead_letter.as_ref().map(|_| DeadLetter::Refuse);
            return Err(error);
        }
    };
    if entry
        .dead_letter
        .as_ref()
        .is_some_and(|strategy| *strategy != DeadLetter::Refuse)
    {
        select_dead_letter_strategy(context, request, &plan, entry, is_owner);
    }
    match plan.violation {
        Some(violation) => Err(violation),
        None if request.is_consumed && request.role.find_native_key(DELIVERY_LIMIT).is_some() => {
            check_delivery_limit(context, name, &plan.effective)
        }
        None => Ok(()),
    }
}

/// Refuses a consumer of the queue `name` if its delivery limit drops messages. Call it only for a limit that the
/// operator may not override, as it does not one that `native` sets.
fn check_delivery_limit(
    context: PlanContext<'_>,
    name: &str,
    effective: &EffectiveSettings<'_>,
) -> Result<(), ResourceError> {
    if let Some(limit) = effective.get(DELIVERY_LIMIT).filter(|limit| limit.value.is_u64())
        && !uses_managed_route(effective)
        && !limit.is_from_operator_policy()
        && let Err(missing_route) = trace_dead_letters(context.observed, name, effective, Cause::Rejection)
    {
        let message = format!(
            "{limit} drops a message that is returned too often, because {missing_route}: remove the limit from \
             the native of {name}, and set deadLettering: Queue"
        );
        return context.refuse_unless_allowed(message, None);
    }
    Ok(())
}

/// Checks the delivery limit of the `deadLetterQueue` of `source`. If that Queue is not in this batch, its `native`
/// may set the limit, and the next resync decides.
fn check_shared_dead_letter_limit(
    context: PlanContext<'_>,
    source: &Destination,
) -> Result<(), ResourceError> {
    let DeadLetters::Shared(name) = &source.dead_letters else {
        return Ok(());
    };
    let is_overridden = context.find_desired_queue(name).is_some_and(|target| {
        let role = QueueRole::Primary(&target.settings, &target.dead_letters);
        role.find_native_key(DELIVERY_LIMIT).is_none()
    });
    match context.observed.queues.get(name) {
        Some(queue) if !is_overridden => check_delivery_limit(
            context,
            name,
            &EffectiveSettings::from_queue(context.observed, queue)?,
        ),
        _ => Ok(()),
    }
}

fn check_not_internal(observed: &ObservedState, destination: &Destination) -> Result<(), ResourceError> {
    let exchange = observed.exchanges.get(&destination.name);
    if destination.routing.is_none()
        || !exchange.map_or(is_internal(destination), |exchange| exchange.internal)
    {
        return Ok(());
    }
    let message = format!(
        "{} has native.internal: true, so only bindings can feed it: send to a topic that it binds",
        destination.key
    );
    Err(ResourceError::new(Reason::Unsupported, message))
}

/// Keeps the broker's dead-lettering where that cannot lose the message. Otherwise the sidecar copies the
/// message and waits for the confirmation, or never rejects.
fn select_dead_letter_strategy(
    context: PlanContext<'_>,
    request: QueueRequest<'_>,
    plan: &QueuePlan<'_>,
    entry: &mut EntryAccess,
    is_owner: bool,
) {
    let effective = &plan.effective;
    let Ok(targets) = find_route(
        context.observed,
        request.name,
        request.role,
        effective,
        Cause::Rejection,
    ) else {
        match entry.destination.dead_letters.clone() {
            DeadLetters::Shared(target) if is_owner && request.role.has_native_route() => {
                forward_dead_letters(entry, &target, request.name);
            }
            _ => entry.dead_letter = Some(DeadLetter::Refuse),
        }
        return;
    };
    if effective.dead_letters_at_least_once() {
        return;
    }
    let dead_letters = &entry.destination.dead_letters;
    let may_be_full = targets
        .iter()
        .any(|target| context.find_target_limit(target, dead_letters).is_some());
    let is_managed_route = uses_managed_route(effective);
    // A copy needs the permission to send. Another namespace gets that only for the default dead-letter queue.
    let may_send = is_owner || (is_managed_route && matches!(dead_letters, DeadLetters::Own(_)));
    // A foreign route's consumers expect the death headers and the routing key that only the broker provides.
    let prefers_copy = may_be_full || (is_managed_route && dead_letters.get_queue_name().is_some());
    match targets.first() {
        Some(target) if prefers_copy && may_send && targets.len() == 1 => {
            let routing_key = effective
                .get_text(DEAD_LETTER_ROUTING_KEY)
                .unwrap_or(request.name);
            forward_dead_letters(entry, target, routing_key);
        }
        _ if may_be_full => entry.dead_letter = Some(DeadLetter::Refuse),
        _ => {}
    }
}

fn forward_dead_letters(entry: &mut EntryAccess, target: &str, routing_key: &str) {
    entry.dead_letter = Some(DeadLetter::Forward {
        to: format_send_target(target, routing_key),
    });
    entry.permissions.send_queues.insert(target.to_owned());
}

fn check_dead_letter_queue(
    context: PlanContext<'_>,
    destination: &Destination,
    scope: Scope,
) -> Result<(), ResourceError> {
    let DeadLetters::Own(name) = &destination.dead_letters else {
        return Ok(());
    };
    let request = QueueRequest {
        name,
        role: QueueRole::DeadLetters,
        queue_type: None,
        is_consumed: true,
    };
    plan_queue(context, request, scope)?.violation.map_or(Ok(()), Err)
}

fn check_destination(
    context: PlanContext<'_>,
    destination: &Destination,
    scope: Scope,
) -> Result<(), ResourceError> {
    check_topic_exchange(context.observed, destination)?;
    check_dead_letter_queue(context, destination, scope)
}

/// Fails unless the management user can create users.
pub fn check_management_user(observed: &ObservedState) -> Result<(), ResourceError> {
    if observed.accounts.is_some() {
        return Ok(());
    }
    let message = "creating a user needs the tag administrator on the Broker's management.secretRef: add the \
        tag, or provide a login through the Broker's clientSecretRef or the Endpoint's credentials";
    Err(ResourceError::new(Reason::BrokerRefused, message))
}

/// A permission pattern matches a name, whether a queue or an exchange has it. Refuses the entry if its
/// permission would also expose an object of the other kind that carries other messages.
fn check_name_collision(context: PlanContext<'_>, entry: &EntryAccess) -> Result<(), ResourceError> {
    let observed = context.observed;
    let create_error = |kind: &str, name: &str, verb: &str| {
        let message = format!(
            "the {kind} {name} has the same name, and RabbitMQ permissions match names, so this entry could also \
             {verb} that {kind}: rename one of the two, or provide a login through credentials"
        );
        Err(ResourceError::unsafe_configuration(message, None))
    };
    let granted = &entry.permissions;
    for topic in &granted.per_pod_topics {
        if observed.queues.contains_key(topic) || context.find_desired_queue(topic).is_some() {
            return create_error("queue", topic, "consume");
        }
    }
    for topic in &granted.send_topics {
        if observed.queues.contains_key(topic) && observed.list_bindings_between(topic, topic).is_empty() {
            return create_error("queue", topic, "bind to");
        }
    }
    for queue in &granted.receive_queues {
        if exposes_other_messages(observed, queue) {
            return create_error("exchange", queue, "subscribe to");
        }
    }
    Ok(())
}

/// Whether the exchange `name` routes messages that the queue `name` does not get. Frameworks commonly give a
/// queue an exchange of the same name that only feeds it.
fn exposes_other_messages(observed: &ObservedState, name: &str) -> bool {
    let Some(exchange) = observed.exchanges.get(name) else {
        return false;
    };
    if observed.list_bindings_between(name, name).is_empty() {
        return true;
    }
    let feeds_other_queue = observed
        .iter_bindings_from(name)
        .any(|binding| !binding.leads_to_queue(name) && !binding.destination.starts_with(RESERVED_PREFIX));
    exchange.exchange_type != "fanout" && feeds_other_queue
}

/// Active entries have priority, and new entries are admitted in order.
fn check_permission_size(
    observed: &ObservedState,
    endpoint: &DesiredEndpoint,
    entry: &EntryAccess,
) -> Result<(), ResourceError> {
    let is_active = endpoint.active_entries.contains(&entry.id);
    let mut granted = entry.permissions.clone();
    for sibling in &endpoint.access.entries {
        let is_earlier = (sibling.id.list, sibling.index) < (entry.id.list, entry.index);
        if endpoint.active_entries.contains(&sibling.id) || (is_earlier && !is_active) {
            granted.extend(&sibling.permissions);
        }
    }
    check_pattern_length(&endpoint.access.id, &granted, observed.version)
}
